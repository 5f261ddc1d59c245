/* Opens and closes a rank's objects, and reads /proc. */
#include "promises/self.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { GREETING = 0x4e110 };

const char *const transports[] = {"shm", "tcp"};
const char *const body_paths[] = {"shm-direct", "shm-pipeline", "tcp"};

struct self self;

void self_open(uint64_t worker_flags, const char *setting) {
    assert_ok(weft_context_open(WEFT_ARGS(weft_context_args, .settings = path_settings(setting)),
                                &self.context));
    assert_ok(weft_worker_open(self.context, WEFT_ARGS(weft_worker_args, .flags = worker_flags),
                               &self.worker));
    assert_ok(weft_worker_address(self.worker, &self.address));
}

weft_peer *self_peer(const weft_address *address) {
    weft_peer *peer;
    assert_ok(weft_peer_open(self.worker, address, sizeof *address, &peer));
    return peer;
}

void self_join(int rank, uint64_t worker_flags, const char *setting) {
    weft_address addresses[RANKS_MOST];
    self_open(worker_flags, setting);
    ranks_share(&self.address, sizeof self.address, addresses);
    for (int other = 0; other < ranks_count(); other++) {
        if (other == rank)
            continue;
        self.peers[other] = self_peer(&addresses[other]);
        assert_ok(weft_send(self.peers[other], NULL, 0, GREETING, NULL));
        assert_ok(weft_recv(self.worker, self.peers[other], NULL, 0, GREETING, NULL));
    }
    self_meet();
}

static void make_progress(void *unused) {
    (void)unused;
    weft_progress(self.worker);
}

void self_meet(void) {
    ranks_meet_while(make_progress, NULL);
}

void self_close(void) {
    for (size_t i = 0; i < COUNT_OF(self.peers); i++)
        weft_peer_release(self.peers[i]);
    weft_worker_close(self.worker);
    weft_context_close(self.context);
    self = (struct self){0};
}

void progress_for(uint64_t duration) {
    for (uint64_t now, end = clock_now() + duration; (now = clock_now()) < end;) {
        weft_status status = weft_worker_wait(self.worker, end - now);
        assert_true(status == WEFT_OK || status == WEFT_ERR_TIMEOUT);
    }
}

void stop_rank(int rank) {
    const char *path = test_format("/proc/%d/status", (int)ranks_pid(rank));
    assert_int_equal(kill(ranks_pid(rank), SIGSTOP), 0);
    while (!count_lines(path, "(stopped)"))
        sleep_ms(1);
}

int count_entries(const char *folder) {
    DIR *entries = opendir(folder);
    assert_non_null(entries);
    int count = -2; /* itself and its parent */
    while (readdir(entries))
        count++;
    closedir(entries);
    return count;
}

/* Returns how many lines contain `part`, and leaves the number after it in the last of them. */
static int scan(const char *path, const char *part, uint64_t *number) {
    FILE *file = fopen(path, "re");
    assert_non_null(file);
    int count = 0;
    for (char line[1024]; fgets(line, sizeof line, file);) {
        const char *found = strstr(line, part);
        if (found)
            *number = strtoull(found + strlen(part), NULL, 10);
        count += found != NULL;
    }
    fclose(file);
    return count;
}

int count_lines(const char *path, const char *part) {
    return scan(path, part, &(uint64_t){0});
}

uint64_t read_size(const char *path, const char *name) {
    uint64_t kib = 0;
    assert_int_equal(scan(path, test_format("%s:", name), &kib), 1);
    return kib * KIB;
}
