/* The error string behind weft_last_error(), one for each thread, and the check of argument
 * structs. An error string names the cause and what to try. It starts in lower case and has no full
 * stop. */
#pragma once

#include <weft/core.h>

#include "base/common.h"

enum { ERROR_MAX = 1024 };

/* An argument may be weft_last_error() itself, to add to it. */
COLD PRINTF_LIKE(1, 2) void error_write(const char *format, ...);
/* The same, followed by ": " and the text of errno. */
COLD PRINTF_LIKE(1, 2) void error_write_errno(const char *format, ...);

/* Each sets the error string and yields the status. They are macros so that analysers see that. */
#define error_set(status, ...) (error_write(__VA_ARGS__), (status))
#define error_errno(...) (error_write_errno(__VA_ARGS__), WEFT_ERR_SYSTEM)
#define error_null(call, what) error_set(WEFT_ERR_INVALID, "%s: the %s is NULL", call, what)
#define error_no_memory(what) error_set(WEFT_ERR_NO_MEMORY, "out of memory for %s", what)

enum { ARGS_MAX = 4096 }; /* a larger size is taken for one that was not set */

/* Refuses a struct of their size that uses a field beyond ours. */
weft_status args_check_later(const char *call, const void *args, size_t ours, size_t theirs);
/* Copies a struct that begins with its size and its flags into `to`, of our size. Fields that the
 * caller lacks become zero, and so does all of it for NULL. Fields that we lack must be zero. */
weft_status args_read(const char *call, void *to, size_t size, const void *args,
                      uint64_t known_flags);
