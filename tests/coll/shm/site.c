#include "coll/shm/site.h"

#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "coll/sample.h"
#include "coll/team/team.h"

struct site {
    void (*body)(weft_team *world);
};

static void member_main(int rank, void *arg) {
    const struct site *site = arg;
    const char *settings[] = {"WEFT_INTERFACES=lo", NULL};
    weft_context *context;
    weft_worker *worker;
    weft_team *world;
    weft_address own;
    weft_address *all = test_alloc((size_t)ranks_count() * sizeof *all);
    assert_ok(weft_context_open(WEFT_ARGS(weft_context_args, .settings = settings), &context));
    assert_ok(weft_worker_open(context, NULL, &worker));
    assert_ok(weft_worker_address(worker, &own));
    ranks_share(&own, sizeof own, all);
    assert_ok(team_open_world(worker, rank, ranks_count(), all, NULL, &world));
    site->body(world);
    weft_team_close(world);
    weft_worker_close(worker);
    weft_context_close(context);
}

void site_run(int size, void (*body)(weft_team *world)) {
    ranks_run(size, member_main, &(struct site){body});
}

void assert_in_shared_memory(const weft_team *team) {
    assert_non_null(team->shm);
    assert_int_equal(team->shm->state, ENGINE_READY);
    assert_true(team->shm->read > team->shm->first_step);
}

void open_engine(weft_team *team) {
    for (int call = 0; call <= CALLS_BEFORE_OPENING; call++)
        assert_ok(weft_barrier(team, NULL));
    assert_in_shared_memory(team);
}

void make_progress(void *worker) {
    assert_true(weft_progress(worker) >= 0);
}

struct segment_use segment_use(void) {
    struct segment_use use = {0};
    char text[256];
    DIR *folder = opendir("/proc/self/fd");
    assert_non_null(folder);
    for (struct dirent *entry; (entry = readdir(folder));) {
        struct stat file;
        ssize_t length = readlinkat(dirfd(folder), entry->d_name, text, sizeof text - 1);
        text[length < 0 ? 0 : length] = 0;
        if (strstr(text, "weft-team") && fstatat(dirfd(folder), entry->d_name, &file, 0) == 0) {
            use.descriptors++;
            use.resident += (uint64_t)file.st_blocks * 512;
        }
    }
    (void)closedir(folder);
    FILE *maps = fopen("/proc/self/maps", "re");
    assert_non_null(maps);
    while (fgets(text, sizeof text, maps))
        use.mappings += strstr(text, "weft-team") != NULL;
    (void)fclose(maps);
    return use;
}
