/* Jobs that are too large to meet directly at rank 0, and all that can go wrong in them. */
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "boot/allgather.h"
#include "boot/launch.h"
#include "boot/meeting.h"
#include "support/isolate.h"
#include "support/ranks.h"

enum { SIZE = 24 };

_Static_assert((int)SIZE > JOB_DIRECT_MAX + 1, "these jobs need a tree");

static const char *const sizes[] = {"17", "64", "150"};

TEST_EACH(joining_by_the_meeting_point_is_cheap, sizes) {
    int size = (int)strtol(test_variant(), NULL, 10);
    if (SANITIZED && size > 64)
        test_skip("so many sanitized processes take too long");
    test_skip_under_qemu_user("shows its own descriptors and mappings in /proc");
    assert_joined_cheaply(command_ok(BUILD_DIR "/bin/weft run -n %d " COUNTER, size), size, 1);
}

TEST(each_host_gets_one_table) {
    test_skip_under_qemu_user("shows its own descriptors and mappings in /proc");
    command_require("nsenter");
    netns_make_hosts(3, NETNS_IPV4);
    pid_t hosts[3];
    for (int host = 0; host < 3; host++) {
        netns_enter(host);
        hosts[host] = command_start("exec sleep 600").pid;
    }
    assert_joined_cheaply(
        command_ok(
            "export WEFT_SIZE=36 WEFT_MEET=10.99.0.1:7000 WEFT_RANK=0; for round in $(seq 12);"
            " do for host in %d %d %d; do nsenter -n -t $host " COUNTER
            " & WEFT_RANK=$((WEFT_RANK + 1)); done; done | cat",
            hosts[0], hosts[1], hosts[2]),
        36, 3);
}

static void meet_again_and_again(int rank, void *arg) {
    (void)arg;
    meeting_seat(rank, SIZE);
    for (int round = 0; round < 3; round++) {
        sleep_ms((unsigned)random_below(10));
        assert_ok(find_as(rank, SIZE));
    }
}

static const char *const ways[] = {"shm", "tcp"};

/* Without shm, each rank has its own table, and is sent it. */
TEST_EACH(ranks_meet_in_any_order_and_again_at_once, ways) {
    meeting_reserve();
    setenv("WEFT_TRANSPORTS", test_variant(), 1);
    ranks_run(SIZE, meet_again_and_again, NULL);
}

static void meet_without_proc(int rank, void *arg) {
    if (rank % 2) {
        isolate(CLONE_NEWNS);
        command_ok("mount -t tmpfs none /proc/%d", ranks_pid(0));
    }
    meet_again_and_again(rank, arg);
}

TEST(ranks_that_cannot_open_the_hosts_table_are_sent_it) {
    meeting_reserve();
    ranks_run(SIZE, meet_without_proc, NULL);
}

/* ---- Failures ---- */

static void miss_a_rank(int rank, void *arg) {
    (void)arg;
    meeting_seat(rank, SIZE + 1);
    if (rank == SIZE - 1) {
        sleep_ms(500);
        setenv("WEFT_JOIN_TIMEOUT", "2", 1);
    }
    assert_not_found(rank, SIZE + 1, WEFT_ERR_TIMEOUT, "rank 24 did not join this job of 25");
}

TEST(a_missing_rank_is_named_to_all_at_the_first_deadline) {
    meeting_reserve();
    ranks_run(SIZE, miss_a_rank, NULL);
}

/* The last process is to come once the others are in the tree, where they sleep in poll(). */
static void await_the_others(void) {
    ranks_meet();
    for (int quiet = 0, rank = 0; quiet < 5 * SIZE; rank = (rank + 1) % (SIZE - 1)) {
        const char *awake =
            command_ok("cat /proc/%d/task/*/stat | grep -v ') S' || true", ranks_pid(rank));
        quiet = *awake ? 0 : quiet + 4;
    }
    sleep_ms(200);
}

static const char *const mistakes[] = {"rank", "size", "small_size"};

static void make_a_mistake(int process, void *arg) {
    (void)arg;
    bool duplicate = strcmp(test_variant(), "rank") == 0;
    int rank = process, size = SIZE;
    if (process == SIZE - 1) {
        await_the_others();
        rank = 5;
        size = duplicate ? SIZE : strcmp(test_variant(), "size") == 0 ? SIZE + 1 : 6;
    } else {
        ranks_meet();
    }
    meeting_seat(rank, size);
    assert_not_found(rank, size, WEFT_ERR_MISMATCH,
                     duplicate ? "two processes claim to be rank 5" : "size is 24 at rank 0 but");
}

TEST_EACH(all_hear_of_a_wrong, mistakes) {
    meeting_reserve();
    ranks_run(SIZE, make_a_mistake, NULL);
}

static const char *const victims[] = {"0", "1", "22"};

static void lose_a_rank(int rank, void *arg) {
    (void)arg;
    int victim = (int)strtol(test_variant(), NULL, 10);
    if (rank == SIZE - 1) {
        await_the_others();
        ranks_kill(victim);
        return;
    }
    ranks_meet();
    meeting_seat(rank, SIZE);
    assert_not_found(rank, SIZE, WEFT_ERR_PEER_LOST, test_format("rank %d died", victim));
}

TEST_EACH(all_hear_at_once_of_the_death_of_rank, victims) {
    meeting_reserve();
    ranks_run(SIZE, lose_a_rank, NULL);
}

static void stop_a_rank(int rank, void *arg) {
    (void)arg;
    meeting_seat(rank, SIZE);
    if (rank == SIZE - 1) {
        await_the_others();
        kill(ranks_pid(3), SIGSTOP);
        ranks_await_stop(3);
        setenv("WEFT_JOIN_TIMEOUT", "1", 1);
    } else {
        ranks_meet();
    }
    /* The stopped rank's children hear of it only from their own deadlines, or once it runs. */
    assert_not_found(rank, SIZE, WEFT_ERR_TIMEOUT, "fell silent");
    if (rank == SIZE - 1)
        kill(ranks_pid(3), SIGCONT);
}

TEST(a_stopped_rank_fails_all_at_the_deadline) {
    meeting_reserve();
    ranks_run(SIZE, stop_a_rank, NULL);
}

static void bring_another_key(int rank, void *arg) {
    if (rank == 7) {
        const char *key = test_format("%s", getenv("WEFT_KEY"));
        meeting_seat(rank, SIZE);
        setenv("WEFT_KEY", "the key of some other job", 1);
        assert_not_found(rank, SIZE, WEFT_ERR_DENIED, "has another key");
        setenv("WEFT_KEY", key, 1);
    }
    meet_again_and_again(rank, arg);
}

TEST(a_wrong_key_fails_only_its_owner) {
    meeting_reserve();
    setenv("WEFT_LOG", "off", 1);
    ranks_run(SIZE, bring_another_key, NULL);
}

TEST(a_body_shows_nothing_of_its_contents) {
    enum { BYTES = 4096 };
    struct tree *tree = test_alloc(sizeof *tree);
    uint8_t *first = test_alloc(BYTES + TREE_SEAL), *second = test_alloc(BYTES + TREE_SEAL);
    tree_seal(tree, &tree->parent, first, BYTES);
    tree_seal(tree, &tree->parent, second, BYTES);
    for (size_t at = 0; at < BYTES; at += 16) {
        assert_memory_not_equal(first + at, (uint8_t[16]){0}, 16);
        assert_memory_not_equal(first + at, second + at, 16);
    }
}
