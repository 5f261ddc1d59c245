/* `weft info`: what a context that is opened here and now finds, or what a live process does. */
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tool.h"

static const char help[] =
    "Usage: weft info [--pid PID]\n"
    "\n"
    "Shows the version, each transport with the reason if it is unusable, the network\n"
    "interfaces, and every setting but secrets.\n"
    "\n"
    "  -p, --pid PID  ask a running rank of yours what it waits for, who has not entered its\n"
    "                 collectives, and which paths it uses. For a launcher, such as mpirun,\n"
    "                 show who waits for whom among its ranks on this host\n";

static void print_fact(void *user, const weft_fact *fact) {
    const char *value = fact->value ? fact->value : "";
    const char *note = fact->note ? fact->note : "";
    if (fact->kind != *(const weft_fact_kind *)user)
        return;
    switch (fact->kind) {
    case WEFT_FACT_TRANSPORT:
    case WEFT_FACT_MEMORY:
        printf("  %-8s%s", fact->name, fact->active ? "usable" : "unusable");
        printf("%s%s%s%s\n", *value ? ", " : "", value, *note ? ": " : "", note);
        break;
    case WEFT_FACT_INTERFACE:
        printf("  %-15s %-27s %s", fact->name, value, fact->active ? "advertised" : "unused");
        printf("%s%s\n", *note ? ": " : "", note);
        break;
    case WEFT_FACT_SETTING:
        printf("%c %s=%s\n      %s\n", fact->active ? '*' : ' ', fact->name, value, note);
        break;
    default:
        break;
    }
}

/* A worker's facts come mixed, so each kind is gathered in a text of its own. */
struct sections {
    struct section {
        FILE *file;
        char *text;
        size_t size;
    } of[WEFT_FACT_COUNTER + 1];
    char counted[256]; /* the subject and path of the line of counters that is open */
    bool answered;
};

static void print_sections(struct sections *sections) {
    static const char *const headings[] = {
        [WEFT_FACT_WAIT] = "Waits", [WEFT_FACT_PATH] = "Paths", [WEFT_FACT_COUNTER] = "Counters"};
    for (int kind = WEFT_FACT_WAIT; sections->answered && kind <= WEFT_FACT_COUNTER; kind++) {
        struct section *section = &sections->of[kind];
        if (fclose(section->file))
            die("out of memory");
        printf("  %s%s\n", headings[kind], section->size ? section->text : ": none");
        free(section->text);
    }
    *sections = (struct sections){0};
}

static void gather_fact(void *user, const weft_fact *fact) {
    struct sections *sections = user;
    char counted[sizeof sections->counted];
    if (fact->kind == WEFT_FACT_WORKER) {
        print_sections(sections);
        printf("%s%s%s\n", fact->subject, *fact->note ? ": " : "", fact->note);
        sections->answered = fact->active;
        for (int kind = WEFT_FACT_WAIT; fact->active && kind <= WEFT_FACT_COUNTER; kind++) {
            struct section *section = &sections->of[kind];
            if (!(section->file = open_memstream(&section->text, &section->size)))
                die("out of memory");
        }
    }
    FILE *to = fact->kind <= WEFT_FACT_COUNTER ? sections->of[fact->kind].file : NULL;
    if (to && fact->kind == WEFT_FACT_WAIT)
        (void)fprintf(to, "\n    %s: %s", fact->subject, fact->note);
    if (to && fact->kind == WEFT_FACT_PATH)
        (void)fprintf(to, "\n    %s: %s %s: %s", fact->subject,
                      fact->active ? "uses" : "does not use", fact->name, fact->note);
    if (!to || fact->kind != WEFT_FACT_COUNTER || !fact->count)
        return;
    (void)snprintf(counted, sizeof counted, "\n    %s%s%s:", fact->subject,
                   *fact->value ? ", " : "", fact->value);
    (void)fprintf(to, "%s %s %" PRIu64, strcmp(counted, sections->counted) ? counted : ",",
                  fact->name, fact->count);
    memcpy(sections->counted, counted, sizeof counted);
}

static int ask_process(const char *text) {
    struct sections sections = {0};
    char *end;
    long pid = strtol(text, &end, 10);
    if (*end || pid < 1 || pid > INT32_MAX)
        die_of_usage("--pid takes the number of a process, not \"%s\"", text);
    weft_status status = weft_process_describe((int)pid, gather_fact, &sections);
    print_sections(&sections);
    if (status != WEFT_ERR_UNREACHABLE)
        must(status);
    else if (!describe_job((int)pid))
        die("process %ld has no Weft context, nor has any that it started; name a rank or its "
            "launcher, and ask from inside its container",
            pid);
    return 0;
}

int info_main(int argc, char **argv) {
    static const struct option options[] = {
        {"pid", required_argument, NULL, 'p'}, {"help", no_argument, NULL, 'h'}, {0}};
    static const char *const headings[] = {
        [WEFT_FACT_TRANSPORT] = "Transports",
        [WEFT_FACT_INTERFACE] = "Interfaces",
        [WEFT_FACT_SETTING] = "Settings (* is not the default)",
        [WEFT_FACT_MEMORY] = "Device memory",
    };
    const char *pid = NULL;
    for (int option; (option = next_option(argc, argv, ":p:h", options)) != -1; pid = optarg)
        if (option == 'h')
            return fputs(help, stdout) < 0;
    if (optind < argc)
        die_of_usage("it takes no argument, but got \"%s\"", argv[optind]);
    if (pid)
        return ask_process(pid);

    weft_context *context;
    printf("Weft %s\n", weft_version());
    (void)fflush(stdout);
    must(weft_context_open(NULL, &context));
    /* The library starts no driver unasked. Why this fails, if it does, becomes a fact. */
    weft_region *region;
    if (weft_region_open(
            context,
            WEFT_ARGS(weft_region_args, .flags = WEFT_ALLOCATE, .memory = WEFT_MEMORY_CUDA),
            &region) == WEFT_OK)
        weft_region_close(region);
    for (weft_fact_kind kind = WEFT_FACT_TRANSPORT; kind <= WEFT_FACT_SETTING; kind++) {
        printf("\n%s\n", headings[kind]);
        must(weft_context_describe(context, print_fact, &kind));
    }
    weft_context_close(context);
    return 0;
}
