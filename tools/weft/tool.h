/* What the commands of the tool share. It uses the library through the public header alone. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <weft/weft.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF_LIKE(string, first) __attribute__((format(printf, string, first)))

enum { EXIT_USAGE = 2 };

/* Each takes the arguments from its own name on, and returns the exit status. */
int run_main(int argc, char **argv);
int exec_main(int argc, char **argv);
int bench_main(int argc, char **argv);
int info_main(int argc, char **argv);
int tune_main(int argc, char **argv);

/* One line on standard error, after the command's name. */
PRINTF_LIKE(1, 2) void complain(const char *format, ...);
/* The same, and the process exits with EXIT_FAILURE. */
_Noreturn PRINTF_LIKE(1, 2) void die(const char *format, ...);
/* The same with a pointer to --help, and EXIT_USAGE. */
_Noreturn PRINTF_LIKE(1, 2) void die_of_usage(const char *format, ...);

static inline void must(weft_status status) {
    if (status < 0)
        die("%s", weft_last_error());
}

struct option;
/* getopt_long(), but a bad option ends the process. `letters` starts with ":" or "+:". */
int next_option(int argc, char **argv, const char *letters, const struct option *options);
int parse_ranks(const char *text);

/* Whether it differs from its default. */
bool setting_is_set(weft_context *context, const char *name);

/* Empties the file, and names it in WEFT_TRACE for the processes that we start. */
void set_trace(const char *path);
/* Prints who waits for whom among the process's descendants. False if none of them uses Weft. */
bool describe_job(int launcher);

/* Zeroed. */
void *allocate(size_t count, size_t size) __attribute__((returns_nonnull));
/* From a monotonic clock. */
double seconds_now(void);
/* The path of this program. */
char *own_path(void);
