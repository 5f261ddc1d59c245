/* `weft tune`: times each collective's algorithms on the ranks of this job, and writes a selection
 * table of those that clearly beat the built-in choice. All ranks get the same timings, so they
 * take the same decisions. */
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bench.h"

#define USUAL_FILE "weft.tuning"
#define USUAL_SIZES "8,64,512,4K,32K,256K,2M"

static const char help[] =
    "Usage: weft tune [COLLECTIVE...] [-n RANKS] [-o FILE] [--sizes 8,4K,1M] [--quick]\n"
    "\n"
    "Times the algorithms of collectives, and writes a file for WEFT_TUNING with those that beat\n"
    "the built-in choice. It holds for this number and placement of ranks, so run it as the job\n"
    "will run. It starts its own ranks on this host, unless a launcher did.\n"
    "\n"
    "  -n, --ranks RANKS  how many ranks to start (2)\n"
    "  -o, --output FILE  where rank 0 writes the table (" USUAL_FILE ")\n"
    "  -s, --sizes SIZES  in place of " USUAL_SIZES "\n"
    "      --quick        short rounds, to see that all works; the choices are rough\n"
    "\n"
    "Collectives (all by default):\n";

static const double ROUND_SECONDS = 0.002;
static const double QUICK_ROUND_SECONDS = 0.0001;
/* A rival must take at most this share of the time, so that noise does not choose. */
static const double CLEAR_WIN = 0.9;

enum {
    FORMAT_VERSION = 1,
    DUELS = 3,
    REACH = 4, /* a size speaks for those within this factor of it */
    TINY = 64, /* and one up to here, for all below it */
    SLICES_MAX = 1024,
    SMALLEST_FRAGMENT = 64 << 10,
    USUAL_BLOCKS_MAX = 256 << 20 /* of a size for every rank, unless --sizes asks for more */
};

static const struct collective {
    const char *name; /* as in the table */
    weft_collective_kind kind;
    bool has_blocks;
    double (*measure)(struct bench *bench);
} collectives[] = {
    {"barrier", WEFT_BARRIER, false, measure_barrier},
    {"broadcast", WEFT_BROADCAST, false, measure_bcast},
    {"reduce", WEFT_REDUCE, false, measure_reduce},
    {"allreduce", WEFT_ALLREDUCE, false, measure_allreduce},
    {"gather", WEFT_GATHER, true, measure_gather},
    {"scatter", WEFT_SCATTER, true, measure_scatter},
    {"allgather", WEFT_ALLGATHER, true, measure_allgather},
    {"alltoall", WEFT_ALLTOALL, true, measure_alltoall},
    {"reduce_scatter", WEFT_REDUCE_SCATTER, true, measure_reduce_scatter},
    {"scan", WEFT_SCAN, false, measure_scan},
};

struct tuner {
    struct bench bench;
    const struct collective *collective;
    uint64_t sizes[SIZES_MAX]; /* rising */
    int size_count;
    bool sizes_given;
    const char *placement;
    FILE *table; /* in memory, so that a failed run leaves an earlier file as it was */
    int rows;
};

struct choice {
    char text[64]; /* as at the end of a row */
    double seconds;
};

/* ---- The job ---- */

/* As for the library, a host is a network namespace of a running kernel. */
struct host {
    char boot[40];
    uint64_t network;
};

static int by_host(const void *left, const void *right) {
    return memcmp(left, right, sizeof(struct host));
}

static const char *find_placement(const struct bench *bench) {
    struct host mine = {0};
    struct stat network;
    FILE *boot = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (!boot || !fgets(mine.boot, sizeof mine.boot, boot) || stat("/proc/self/ns/net", &network))
        die("cannot tell from /proc which host this is: %m");
    (void)fclose(boot);
    mine.network = network.st_ino;

    struct host *all = allocate((size_t)bench->size, sizeof *all);
    must(weft_allgather(bench->team, &mine, all, sizeof mine, WEFT_U8, NULL));
    qsort(all, (size_t)bench->size, sizeof *all, by_host);
    int hosts = 1;
    for (int i = 1; i < bench->size; i++)
        hosts += by_host(&all[i - 1], &all[i]) != 0;
    free(all);
    if (hosts == 1)
        return "one_host";
    return hosts == bench->size ? "spread" : "hosts";
}

/* ---- Choosing ---- */

/* NULL is the built-in choice. One that cannot do the call takes for ever. */
static double time_algorithm(struct tuner *tuner, const char *algorithm) {
    tuner->bench.algorithm = algorithm;
    if (algorithm && !bench_algorithm_fits(&tuner->bench, tuner->collective->kind))
        return INFINITY;
    return tuner->collective->measure(&tuner->bench);
}

static void challenge(struct tuner *tuner, struct choice *best, struct choice rival, double share) {
    rival.seconds = time_algorithm(tuner, rival.text);
    tuner->bench.algorithm = NULL;
    if (rival.seconds < best->seconds * share)
        *best = rival;
}

/* Tries `first`, `first * factor` and so on, while below `limit`, as an option of the best. */
static void refine(struct tuner *tuner, struct choice *best, const char *option, uint64_t first,
                   uint64_t factor, uint64_t limit) {
    struct choice base = *best;
    for (uint64_t value = first; value < limit; value *= factor) {
        struct choice rival = base;
        size_t length = strlen(rival.text);
        (void)snprintf(rival.text + length, sizeof rival.text - length, " %s=%s", option,
                       bench_size_text(value));
        challenge(tuner, best, rival, CLEAR_WIN);
    }
}

static struct choice find_fastest(struct tuner *tuner) {
    struct choice best = {.seconds = INFINITY};
    const char *name;
    for (int i = 0; (name = weft_collective_algorithm(tuner->collective->kind, i)); i++) {
        struct choice rival = {0};
        (void)snprintf(rival.text, sizeof rival.text, "%s", name);
        challenge(tuner, &best, rival, 1);
    }
    if (isinf(best.seconds))
        return best;
    int ranks = tuner->bench.size;
    if (ranks > 2)
        refine(tuner, &best, "radix", 2, 2, ranks < 8 ? 2 * (uint64_t)ranks : 16);
    if (strncmp(best.text, "levels", strlen("levels")) == 0)
        refine(tuner, &best, "slices", 1, 4, ranks < SLICES_MAX ? 2 * (uint64_t)ranks : SLICES_MAX);
    refine(tuner, &best, "fragment", SMALLEST_FRAGMENT, 4, tuner->bench.bytes);
    return best;
}

/* The fastest of many may only have been lucky, so it meets the built-in choice afresh. */
static bool wins_every_duel(struct tuner *tuner, struct choice *choice, double *built_in) {
    bool wins = true;
    for (int i = 0; i < DUELS && wins; i++) {
        *built_in = time_algorithm(tuner, NULL);
        choice->seconds = time_algorithm(tuner, choice->text);
        wins = choice->seconds < *built_in * CLEAR_WIN;
    }
    tuner->bench.algorithm = NULL;
    return wins;
}

/* ---- Writing ---- */

/* The end of the sizes that a measured one speaks for: neighbours meet at their geometric mean. */
static uint64_t reach_up(const struct tuner *tuner, int index) {
    uint64_t size = tuner->sizes[index];
    uint64_t most = size * REACH;
    if (index + 1 == tuner->size_count)
        return most;
    uint64_t middle = (uint64_t)sqrt((double)size * (double)tuner->sizes[index + 1]);
    return middle < most ? middle : most;
}

static uint64_t reach_down(const struct tuner *tuner, int index) {
    uint64_t least = tuner->sizes[index] <= TINY ? 0 : tuner->sizes[index] / REACH;
    uint64_t free_from = index ? reach_up(tuner, index - 1) + 1 : 0;
    return least > free_from ? least : free_from;
}

/* A size at which the built-in choice stays gets its row as a comment. */
static void tune_size(struct tuner *tuner, int index) {
    struct bench *bench = &tuner->bench;
    char range[48] = "any";
    bench->bytes = 0;
    if (tuner->collective->kind != WEFT_BARRIER) {
        bench->bytes = tuner->sizes[index];
        (void)snprintf(range, sizeof range, "%" PRIu64 "-%" PRIu64, reach_down(tuner, index),
                       reach_up(tuner, index));
    }
    double built_in = 0;
    struct choice best = find_fastest(tuner);
    if (isinf(best.seconds))
        return;
    bool wins = wins_every_duel(tuner, &best, &built_in);
    if (bench->rank != 0)
        return;
    const char *size = bench_size_text(bench->bytes);
    tuner->rows += wins;
    (void)fprintf(tuner->table, "%c %-15s %-16s %-5d %-9s %-28s # at %s: %.2f us, built-in %.2f\n",
                  wins ? ' ' : '#', bench->name, range, bench->size, tuner->placement, best.text,
                  size, best.seconds * 1e6, built_in * 1e6);
    printf("%-15s%8s%12.2f", bench->name, size, built_in * 1e6);
    if (wins)
        printf("%12.2f  %s", best.seconds * 1e6, best.text);
    printf("\n");
    (void)fflush(stdout);
}

static void tune_collective(struct tuner *tuner, const struct collective *collective) {
    tuner->collective = collective;
    tuner->bench.name = collective->name;
    int count = collective->kind == WEFT_BARRIER ? 1 : tuner->size_count;
    for (int i = 0; i < count; i++)
        if (tuner->sizes_given || !collective->has_blocks ||
            tuner->sizes[i] * (uint64_t)tuner->bench.size <= USUAL_BLOCKS_MAX)
            tune_size(tuner, i);
}

/* Before the measuring, which takes a while. */
static void check_writable(const char *path) {
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd >= 0)
        unlink(path);
    else if (errno == EEXIST)
        fd = open(path, O_WRONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        die("cannot write %s: %m; name another file with -o", path);
    close(fd);
}

static void begin_table(struct tuner *tuner) {
    const struct bench *bench = &tuner->bench;
    char job[128];
    (void)snprintf(job, sizeof job, "Weft %s, %d ranks (%s), ranks 0 and 1 over %s", weft_version(),
                   bench->size, tuner->placement, bench->transport);
    (void)fprintf(tuner->table,
                  "weft-tuning %d\n# From `weft tune`: %s.\n"
                  "# A row that is a comment did not clearly beat the built-in choice.\n"
                  "# collective      bytes            ranks placement algorithm\n",
                  FORMAT_VERSION, job);
    printf("%s\n%-15s%8s%12s%12s\n", job, "collective", "bytes", "built-in us", "tuned us");
}

static void save_table(const struct tuner *tuner, const char *text, const char *path) {
    FILE *file = fopen(path, "we");
    if (!file || fputs(text, file) < 0 || fclose(file))
        die("cannot write %s: %m", path);
    printf("Wrote %s, with %d row%s; use it as WEFT_TUNING=%s on every rank.\n", path, tuner->rows,
           tuner->rows == 1 ? "" : "s", path);
}

/* `wanted` has a bit for each collective. */
static void tune(struct tuner *tuner, unsigned wanted, const char *path) {
    struct bench *bench = &tuner->bench;
    char *text = NULL;
    size_t length = 0;
    if (setting_is_set(weft_worker_context(bench->worker), "WEFT_TUNING"))
        die("the settings file sets WEFT_TUNING, which would stand in for the built-in choice; "
            "unset WEFT_CONFIG for this run");
    tuner->placement = find_placement(bench);
    tuner->table = open_memstream(&text, &length);
    if (!tuner->table)
        die("out of memory");
    if (bench->rank == 0) {
        check_writable(path);
        begin_table(tuner);
    }
    for (size_t i = 0; i < COUNT_OF(collectives); i++)
        if (!wanted || wanted & 1U << i)
            tune_collective(tuner, &collectives[i]);
    if (fclose(tuner->table))
        die("out of memory");
    if (bench->rank == 0)
        save_table(tuner, text, path);
    free(text);
}

/* ---- The command line ---- */

static int by_size(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left;
    uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* In whole floats, rising, and each once. */
static void read_sizes(struct tuner *tuner, const char *text) {
    uint64_t given[SIZES_MAX];
    int count = bench_parse_sizes(text, given);
    qsort(given, (size_t)count, sizeof *given, by_size);
    tuner->size_count = 0;
    for (int i = 0; i < count; i++) {
        uint64_t size = (given[i] + sizeof(float) - 1) / sizeof(float) * sizeof(float);
        if (!i || size != tuner->sizes[tuner->size_count - 1])
            tuner->sizes[tuner->size_count++] = size;
    }
}

static unsigned collective_bit(const char *name) {
    if (!strcmp(name, "bcast")) /* as `weft bench` calls it */
        name = "broadcast";
    for (size_t i = 0; i < COUNT_OF(collectives); i++)
        if (!strcmp(name, collectives[i].name))
            return 1U << i;
    die_of_usage("there is no collective \"%s\" to tune", name);
}

static void print_help(void) {
    printf("%s ", help);
    for (size_t i = 0; i < COUNT_OF(collectives); i++)
        printf(" %s", collectives[i].name);
    printf("\n");
}

int tune_main(int argc, char **argv) {
    static const struct option options[] = {
        {"ranks", required_argument, NULL, 'n'}, {"output", required_argument, NULL, 'o'},
        {"sizes", required_argument, NULL, 's'}, {"quick", no_argument, NULL, 'Q'},
        {"help", no_argument, NULL, 'h'},        {0}};
    struct tuner tuner = {0};
    const char *path = USUAL_FILE;
    const char *sizes = NULL;
    double round_seconds = ROUND_SECONDS;
    int ranks = 0;
    for (int option; (option = next_option(argc, argv, ":n:o:s:h", options)) != -1;) {
        if (option == 'h') {
            print_help();
            return 0;
        }
        if (option == 'n')
            ranks = parse_ranks(optarg);
        if (option == 'o')
            path = optarg;
        if (option == 's')
            sizes = optarg;
        if (option == 'Q')
            round_seconds = QUICK_ROUND_SECONDS;
    }
    tuner.sizes_given = sizes;
    read_sizes(&tuner, sizes ? sizes : USUAL_SIZES);
    unsigned wanted = 0;
    for (int i = optind; i < argc; i++)
        wanted |= collective_bit(argv[i]);

    unsetenv("WEFT_TUNING"); /* rows are held against the built-in table */
    if (!bench_is_launched() && ranks != 1)
        return bench_launch(ranks ? ranks : 2, NULL, argc, argv);
    bench_begin(&tuner.bench, bench_join(ranks), round_seconds);
    if (tuner.bench.size < 2)
        die_of_usage("there is nothing to choose on 1 rank");
    tune(&tuner, wanted, path);
    bench_end(&tuner.bench);
    weft_leave(tuner.bench.team);
    return 0;
}
