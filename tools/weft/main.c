/* The `weft` program: it picks a command, and holds the few helpers that all commands use. */
#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "bench.h"
#include "tool.h"

enum { RANKS_MAX = 65536 };

static const struct command {
    const char *name;
    int (*main)(int argc, char **argv);
    const char *help; /* NULL for one that only the tool itself starts */
} commands[] = {
    {"run", run_main, "start the ranks of a program on this host"},
    {"exec", exec_main, "run a program that was built for UCX on Weft"},
    {"bench", bench_main, "measure latency, rate, bandwidth and collectives"},
    {"info", info_main, "show the version, transports, interfaces and settings"},
    {"tune", tune_main, "find the fastest algorithms for collectives, for WEFT_TUNING"},
    {PROBE_COMMAND, probe_main, NULL},
};

static char title[32] = "weft";

static PRINTF_LIKE(2, 0) void say(bool hint, const char *format, va_list args) {
    char text[2048];
    (void)vsnprintf(text, sizeof text, format, args);
    if (hint)
        (void)fprintf(stderr, "%s: %s; see `%s --help`\n", title, text, title);
    else
        (void)fprintf(stderr, "%s: %s\n", title, text);
}

void complain(const char *format, ...) {
    va_list args;
    va_start(args, format);
    say(false, format, args);
    va_end(args);
}

void die(const char *format, ...) {
    va_list args;
    va_start(args, format);
    say(false, format, args);
    va_end(args);
    (void)fflush(stdout);
    _exit(EXIT_FAILURE); /* other threads may be in the middle of their work */
}

void die_of_usage(const char *format, ...) {
    va_list args;
    va_start(args, format);
    say(true, format, args);
    va_end(args);
    _exit(EXIT_USAGE);
}

int next_option(int argc, char **argv, const char *letters, const struct option *options) {
    int option = getopt_long(argc, argv, letters, options, NULL);
    if (option == ':')
        die_of_usage("%s needs a value", argv[optind - 1]);
    if (option == '?' && optopt && strncmp(argv[optind - 1], "--", 2) != 0)
        die_of_usage("there is no option -%c", optopt);
    if (option == '?')
        die_of_usage("there is no option %s", argv[optind - 1]);
    return option;
}

int parse_ranks(const char *text) {
    char *end;
    long ranks = strtol(text, &end, 10);
    if (*end || ranks < 1 || ranks > RANKS_MAX)
        die_of_usage("-n takes a number of ranks from 1 to %d, not \"%s\"", RANKS_MAX, text);
    return (int)ranks;
}

static void cross_off(void *name, const weft_fact *fact) {
    const char **sought = name;
    if (*sought && fact->active && !strcmp(fact->name, *sought))
        *sought = NULL;
}

bool setting_is_set(weft_context *context, const char *name) {
    must(weft_context_describe(context, cross_off, &name));
    return !name;
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory)
        die("out of memory");
    return memory;
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

char *own_path(void) {
    static char path[PATH_MAX];
    if (readlink("/proc/self/exe", path, sizeof path - 1) < 0)
        return program_invocation_name;
    return path;
}

static void print_help(FILE *to) {
    (void)fputs("Usage: weft COMMAND [ARGUMENTS...]\n\n", to);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (commands[i].help)
            (void)fprintf(to, "  %-7s%s\n", commands[i].name, commands[i].help);
    (void)fputs("\n`weft COMMAND --help` says more; `weft --version` prints the version.\n", to);
}

static int dispatch(int argc, char **argv) {
    if (argc < 2) {
        print_help(stderr);
        return EXIT_USAGE;
    }
    if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help")) {
        print_help(stdout);
        return 0;
    }
    if (!strcmp(argv[1], "--version") || !strcmp(argv[1], "-V")) {
        printf("weft %s\n", weft_version());
        return 0;
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (!strcmp(argv[1], commands[i].name)) {
            (void)snprintf(title, sizeof title, "weft %s", commands[i].name);
            return commands[i].main(argc - 1, argv + 1);
        }
    }
    die_of_usage("there is no command \"%s\"", argv[1]);
}

int main(int argc, char **argv) {
    int status = dispatch(argc, argv);
    if (fflush(stdout) || ferror(stdout))
        die("cannot write the output: %m");
    return status;
}
