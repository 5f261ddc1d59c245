/* What the suites of the tool and the examples share. */
#pragma once

#include "support/command.h"

#define WEFT "'" BUILD_DIR "/bin/weft'"
#define EXAMPLE(name) "'" BUILD_DIR "/examples/" name "'"
#define DEMO "BUILD='" BUILD_DIR "' '" SOURCE_DIR "/scripts/demo'"

void write_file(const char *path, const void *data, size_t size);
int count_lines(const char *text);

#define assert_lacks(text, part) check_lacks(text, part, __FILE__, __LINE__)
void check_lacks(const char *text, const char *part, const char *file, int line);

/* The command must end with this status, and say `part` on its standard error. */
#define assert_fails(command, status, part) check_fails(command, status, part, __FILE__, __LINE__)
void check_fails(struct command command, int status, const char *part, const char *file, int line);
