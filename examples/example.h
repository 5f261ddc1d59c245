/* How the examples deal with errors: they print the cause and exit. The other ranks then get an
 * error of their own from whatever still needs this one. */
#pragma once

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <weft/weft.h>

__attribute__((format(printf, 1, 2))) static inline _Noreturn void fail(const char *format, ...) {
    char text[2048];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(text, sizeof text, format, args);
    va_end(args);
    (void)fflush(stdout);
    (void)fprintf(stderr, "%s: %s\n", program_invocation_short_name, text);
    _exit(EXIT_FAILURE);
}

/* Errors are negative. WEFT_PENDING is none: it says that the op will end later. */
static inline void check(weft_status status) {
    if (status < 0)
        fail("%s", weft_last_error());
}

/* Zeroed memory. */
static inline void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory)
        fail("out of memory");
    return memory;
}

/* A number from the command line, or `otherwise` if it has no such argument. */
static inline long number_argument(int argc, char **argv, int index, long otherwise, long least,
                                   long most) {
    char *end;
    if (index >= argc)
        return otherwise;
    long value = strtol(argv[index], &end, 10);
    if (end == argv[index] || *end || value < least || value > most)
        fail("\"%s\" is not a number from %ld to %ld", argv[index], least, most);
    return value;
}
