/* `weft info --pid` for a launcher: asks all its descendants at once, and says who waits for whom.
 */
#include <glob.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tool.h"

enum { WAITS_SHOWN = 4, AWAITED_MAX = 256, LINE_MAX_SIZE = 400, ASKER_STACK = 256 << 10 };

struct process {
    int pid, parent;
    bool descends;
};

struct rank {
    int pid;
    int number; /* in its job, or -1 */
    pthread_t asker;
    bool has_asker, has_worker, answered;
    char trouble[LINE_MAX_SIZE]; /* why it gave no answer */
    int wait_count;
    char waits[WAITS_SHOWN][LINE_MAX_SIZE];
    bool waits_actively;
    int awaited_count;
    int awaited[AWAITED_MAX];            /* numbers of ranks */
    enum { UNSEEN, ON_PATH, SEEN } mark; /* for find_circle() */
    struct rank *next_on_path;
};

struct ranks {
    struct rank *of;
    size_t count;
};

/* ---- Finding the processes ---- */

static bool read_parent(const char *stat_path, struct process *process) {
    char line[512] = "";
    FILE *file = fopen(stat_path, "re");
    if (!file)
        return false;
    (void)!fread(line, 1, sizeof line - 1, file);
    (void)fclose(file);
    const char *name_end = strrchr(line, ')'); /* the state and the parent follow */
    if (!name_end || strlen(name_end) < strlen(") S 1"))
        return false;
    *process = (struct process){(int)strtol(line, NULL, 10),
                                (int)strtol(name_end + strlen(") S "), NULL, 10), false};
    return true;
}

static struct ranks find_descendants(int launcher) {
    glob_t paths = {0};
    size_t count = 0;
    (void)glob("/proc/[0-9]*/stat", GLOB_NOSORT, NULL, &paths);
    struct process *all = allocate(paths.gl_pathc + 1, sizeof *all);
    int *queue = allocate(paths.gl_pathc + 1, sizeof *queue);
    for (size_t i = 0; i < paths.gl_pathc; i++)
        count += read_parent(paths.gl_pathv[i], &all[count]);
    globfree(&paths);
    size_t found = 0;
    queue[0] = launcher;
    for (size_t at = 0; at <= found; at++) {
        for (struct process *process = all; process < all + count; process++) {
            if (process->parent == queue[at] && !process->descends) {
                process->descends = true;
                queue[++found] = process->pid;
            }
        }
    }
    struct ranks ranks = {allocate(found + 1, sizeof *ranks.of), found};
    for (size_t i = 0; i < found; i++) {
        ranks.of[i].pid = queue[i + 1];
        ranks.of[i].number = -1;
    }
    free(queue);
    free(all);
    return ranks;
}

/* ---- Asking them ---- */

static bool awaits(const struct rank *rank, int number) {
    for (int i = 0; i < rank->awaited_count; i++)
        if (rank->awaited[i] == number)
            return true;
    return false;
}

/* The list is like "1, 4-7". */
static void add_awaited(struct rank *rank, const char *list) {
    for (char *end; *list; list = end + strspn(end, ", ")) {
        long first = strtol(list, &end, 10);
        if (end == list || first < 0)
            return;
        long last = *end == '-' ? strtol(end + 1, &end, 10) : first;
        for (long number = first; number <= last && rank->awaited_count < AWAITED_MAX; number++)
            if (!awaits(rank, (int)number))
                rank->awaited[rank->awaited_count++] = (int)number;
    }
}

static void note_fact(void *user, const weft_fact *fact) {
    struct rank *rank = user;
    if (fact->kind == WEFT_FACT_WORKER) {
        rank->has_worker = true;
        rank->answered |= fact->active;
        if (*fact->value)
            rank->number = (int)strtol(fact->value, NULL, 10);
        if (!fact->active)
            (void)snprintf(rank->trouble, sizeof rank->trouble, "%s", fact->note);
    } else if (fact->kind == WEFT_FACT_WAIT) {
        if (rank->wait_count < WAITS_SHOWN)
            (void)snprintf(rank->waits[rank->wait_count], sizeof *rank->waits, "%s: %s",
                           fact->subject, fact->note);
        rank->wait_count++;
        rank->waits_actively |= fact->active;
        add_awaited(rank, fact->value);
    }
}

static void *ask(void *user) {
    struct rank *rank = user;
    weft_status status = weft_process_describe(rank->pid, note_fact, rank);
    /* Otherwise it is a shell or a daemon, or has ended. */
    if (status < WEFT_OK && status != WEFT_ERR_UNREACHABLE && status != WEFT_ERR_INVALID) {
        rank->has_worker = true;
        (void)snprintf(rank->trouble, sizeof rank->trouble, "%s", weft_last_error());
    }
    return NULL;
}

static int compare_numbers(const void *a, const void *b) {
    return (*(const int *)a > *(const int *)b) - (*(const int *)a < *(const int *)b);
}

static int compare_ranks(const void *left, const void *right) {
    const struct rank *a = left, *b = right;
    return a->number != b->number ? compare_numbers(&a->number, &b->number)
                                  : compare_numbers(&a->pid, &b->pid);
}

/* Each that makes no progress takes 2 s, so all are asked together. Keeps those that use Weft. */
static void ask_all(struct ranks *ranks) {
    pthread_attr_t small;
    size_t kept = 0;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, ASKER_STACK);
    for (struct rank *rank = ranks->of; rank < ranks->of + ranks->count; rank++)
        rank->has_asker = !pthread_create(&rank->asker, &small, ask, rank);
    pthread_attr_destroy(&small);
    for (struct rank *rank = ranks->of; rank < ranks->of + ranks->count; rank++) {
        if (rank->has_asker)
            pthread_join(rank->asker, NULL);
        else
            ask(rank);
        if (rank->has_worker)
            ranks->of[kept++] = *rank;
    }
    ranks->count = kept;
    qsort(ranks->of, kept, sizeof *ranks->of, compare_ranks);
}

/* ---- The summary ---- */

/* Sorts them, and prints "rank 1" or "ranks 1, 4-7". Returns how many differ. */
static int print_numbers(int *numbers, size_t count) {
    size_t distinct = 0;
    qsort(numbers, count, sizeof *numbers, compare_numbers);
    for (size_t i = 0; i < count; i++)
        if (!i || numbers[i] != numbers[distinct - 1])
            numbers[distinct++] = numbers[i];
    printf("rank%s ", distinct > 1 ? "s" : "");
    for (size_t at = 0; at < distinct; at++) {
        size_t first = at;
        while (at + 1 < distinct && numbers[at + 1] - 1 == numbers[at])
            at++;
        printf("%s%d", first ? ", " : "", numbers[first]);
        if (at > first)
            printf("-%d", numbers[at]);
    }
    return (int)distinct;
}

static void print_rank(struct rank *rank) {
    if (rank->number >= 0)
        printf("  rank %d (pid %d)", rank->number, rank->pid);
    else
        printf("  pid %d", rank->pid);
    if (!rank->answered) {
        printf(": %s", rank->trouble);
    } else if (rank->awaited_count) {
        printf(" waits for ");
        print_numbers(rank->awaited, (size_t)rank->awaited_count);
    } else {
        printf(rank->waits_actively ? " waits" : " waits for nothing that Weft carries");
    }
    for (int i = 0; i < rank->wait_count && i < WAITS_SHOWN; i++)
        printf("\n    %s", rank->waits[i]);
    if (rank->wait_count > WAITS_SHOWN)
        printf("\n    and %d more: see `weft info --pid %d`", rank->wait_count - WAITS_SHOWN,
               rank->pid);
    putchar('\n');
}

static struct rank *find_rank(const struct ranks *ranks, int number) {
    for (struct rank *rank = ranks->of; rank < ranks->of + ranks->count; rank++)
        if (rank->number == number)
            return rank;
    return NULL;
}

/* The ends of the chains: ranks that are awaited, and either wait for nobody or are not here. */
static void print_ends(const struct ranks *ranks, bool here) {
    int *numbers = allocate(ranks->count * AWAITED_MAX, sizeof *numbers);
    size_t count = 0;
    for (const struct rank *rank = ranks->of; rank < ranks->of + ranks->count; rank++) {
        for (int i = 0; i < rank->awaited_count; i++) {
            const struct rank *other = find_rank(ranks, rank->awaited[i]);
            if (here ? other && !other->awaited_count : !other)
                numbers[count++] = rank->awaited[i];
        }
    }
    if (count) {
        printf(here ? "Held up by " : "Awaited, but not found on this host: ");
        print_numbers(numbers, count);
        putchar('\n');
    }
    free(numbers);
}

/* A rank on a circle, along which `next_on_path` then leads; or NULL. */
/* NOLINTNEXTLINE(misc-no-recursion): no deeper than there are ranks on a host */
static struct rank *find_circle(const struct ranks *ranks, struct rank *from) {
    if (!from || from->mark != UNSEEN)
        return from && from->mark == ON_PATH ? from : NULL;
    from->mark = ON_PATH;
    for (int i = 0; i < from->awaited_count; i++) {
        from->next_on_path = find_rank(ranks, from->awaited[i]);
        struct rank *circle = find_circle(ranks, from->next_on_path);
        if (circle)
            return circle;
    }
    from->mark = SEEN;
    return NULL;
}

static void print_circle(const struct ranks *ranks) {
    const struct rank *first = NULL;
    for (size_t i = 0; i < ranks->count && !first; i++)
        first = find_circle(ranks, &ranks->of[i]);
    if (!first)
        return;
    printf("A circle of waits, which is a deadlock if it stays: rank %d", first->number);
    for (const struct rank *rank = first->next_on_path; rank != first; rank = rank->next_on_path)
        printf(" -> %d", rank->number);
    printf(" -> %d\n", first->number);
}

bool describe_job(int launcher) {
    struct ranks ranks = find_descendants(launcher);
    ask_all(&ranks);
    if (ranks.count) {
        printf("Process %d has %zu rank%s on this host\n", launcher, ranks.count,
               ranks.count > 1 ? "s" : "");
        for (size_t i = 0; i < ranks.count; i++)
            print_rank(&ranks.of[i]);
        print_ends(&ranks, true);
        print_ends(&ranks, false);
        print_circle(&ranks);
    }
    free(ranks.of);
    return ranks.count;
}
