/* Reads the files that people write, settings and tuning tables, however an editor has saved them.
 */
#pragma once

#include <weft/core.h>

#include "base/common.h"

/* Drops byte order marks, and makes each line end a "\n" and each no-break space a plain one. */
void text_normalise(char *text);
/* The whole file, normalised, for text_free(). WEFT_ERR_INVALID if it cannot be read, is not text
 * or is longer than `most`; `kind` names it in the error string, as in "settings file". */
weft_status text_file_read(const char *path, const char *kind, size_t most, char **text);
/* Wipes it first, since it may hold a key. */
void text_free(char *text);
