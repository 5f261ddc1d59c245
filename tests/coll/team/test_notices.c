/* The news of a failure does not wait for members that make no progress. */
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "coll/crew.h"
#include "core/worker.h"

static const struct recipe allreduce = {.kind = WEFT_ALLREDUCE, .count = 2};

/* ---- Simulated ---- */

static void pause_all_but(struct troupe *troupe, int first, int second) {
    for (int rank = 0; rank < troupe->size; rank++)
        sim_pause(troupe->actors[rank].transports, rank != first && rank != second);
}

TEST(any_two_members_need_no_third_to_pass_on_a_failure) {
    for (int turn = 0; turn < 30; turn++) {
        int size = 17 + (int)random_below(200);
        int origin = (int)random_below((uint64_t)size);
        int blocked = (origin + 1 + (int)random_below((uint64_t)size - 1)) % size;
        struct troupe *troupe = troupe_open(size, 4, NULL);
        pause_all_but(troupe, origin, blocked);
        troupe_post(troupe, origin, allreduce);
        if (turn % 3 == 0) {
            weft_team_close(troupe->actors[origin].team);
            troupe->actors[origin].team = NULL;
            troupe_expect(troupe, origin, WEFT_ERR_CLOSED, "closed the team");
            sim_run(troupe->sim, SECOND);
        } else {
            weft_cancel(&troupe->actors[origin].op);
            troupe_expect(troupe, origin, WEFT_ERR_CANCELLED, "cancelled");
        }
        sim_pause(troupe->actors[origin].transports, true);
        troupe_post(troupe, blocked, allreduce);
        troupe_expect(troupe, blocked, turn % 3 ? WEFT_ERR_CANCELLED : WEFT_ERR_PEER_CLOSED,
                      test_format("rank %d ", origin));
        troupe_close(troupe);
    }
}

TEST(a_member_watches_the_ranks_of_one_that_has_stopped_watching) {
    struct troupe *troupe = troupe_open(100, 4, NULL);
    pause_all_but(troupe, 10, 13);
    troupe_post(troupe, 10, allreduce);
    troupe_post(troupe, 13, allreduce);
    sim_run(troupe->sim, SECOND);
    assert_true(troupe->actors[10].worker->links < 20);
    sim_pause(troupe->actors[13].transports, true);
    sim_run(troupe->sim, SECOND);
    sim_kill(troupe->actors[77].transports, MILLISECOND);
    troupe_expect(troupe, 10, WEFT_ERR_PEER_LOST, "rank 77 is lost");
    sim_pause(troupe->actors[13].transports, false);
    troupe_expect(troupe, 13, WEFT_ERR_PEER_LOST, "rank 77 is lost");
    troupe_close(troupe);
}

static unsigned most_links(const struct troupe *troupe) {
    unsigned most = 0;
    for (int rank = 0; rank < troupe->size; rank++)
        most = (unsigned)max_u64(most, troupe->actors[rank].worker->links);
    return most;
}

static const char *const stragglers[] = {"1", "128", "255"};

/* Watches add at most 3 log2(N) connections, and 2 log2(N) come from the call. */
TEST_EACH(a_short_wait_for_stragglers_takes_few_connections, stragglers) {
    enum { SIZE = 256 };
    int late = (int)strtol(test_variant(), NULL, 10);
    struct troupe *troupe = troupe_open(SIZE, 1, NULL);
    for (int rank = 0; rank < SIZE; rank++) {
        sim_pause(troupe->actors[rank].transports, rank < late);
        if (rank >= late)
            troupe_post(troupe, rank, allreduce);
    }
    sim_run(troupe->sim, late == 1 ? 5 * SECOND : 900 * MILLISECOND);
    for (int rank = 0; rank < late; rank++) {
        sim_pause(troupe->actors[rank].transports, false);
        troupe_post(troupe, rank, allreduce);
    }
    for (int rank = 0; rank < SIZE; rank++)
        troupe_expect(troupe, rank, WEFT_OK, "");
    assert_in_range(most_links(troupe), 1, 5 * 8);
    troupe_close(troupe);
}

/* ---- Real processes: rank BLOCKED is no neighbour of rank FAILING, nor ever its partner ---- */

enum { MEMBERS = 24, FAILING = 2, BLOCKED = 13 };

static bool is_bystander(const weft_team *world) {
    return weft_rank(world) != FAILING && weft_rank(world) != BLOCKED;
}

/* Every other one of them is stopped, and the rest call nothing of Weft's. */
static void halt_bystanders(weft_team *world) {
    sample_run(world, allreduce);
    ranks_meet();
    if (is_bystander(world) && weft_rank(world) % 2)
        assert_int_equal(raise(SIGSTOP), 0);
    for (int rank = 1; rank < MEMBERS && !is_bystander(world); rank += 2)
        if (rank != BLOCKED)
            ranks_await_stop(rank);
}

static void block_until(weft_team *world, weft_status status, const char *words) {
    weft_op op = {.timeout_ns = 10 * SECOND};
    double start = now_seconds();
    (void)weft_barrier(world, &op);
    assert_status(weft_wait(&op), status);
    assert_contains(weft_op_error(&op), words);
    assert_true(SANITIZED || now_seconds() - start < 4);
    for (int rank = 0; rank < MEMBERS; rank++)
        (void)kill(ranks_pid(rank), SIGCONT);
}

static void cancel_beside_bystanders(weft_team *world) {
    halt_bystanders(world);
    if (weft_rank(world) == FAILING) {
        weft_op op = {0};
        sleep_ms(100);
        assert_status(weft_barrier(world, &op), WEFT_PENDING);
        weft_cancel(&op);
        assert_status(weft_wait(&op), WEFT_ERR_CANCELLED);
    } else if (weft_rank(world) == BLOCKED) {
        block_until(world, WEFT_ERR_CANCELLED, "rank 2 cancelled");
    }
    ranks_meet();
}

TEST_EACH(a_failure_passes_members_that_compute_or_are_stopped, crew_transports) {
    crew_run(MEMBERS, cancel_beside_bystanders);
}

static void die_beside_bystanders(weft_team *world) {
    ranks_expect_kill(FAILING);
    halt_bystanders(world);
    if (weft_rank(world) == FAILING) {
        sleep_ms(1500);
        ranks_kill(FAILING);
    } else if (weft_rank(world) == BLOCKED) {
        block_until(world, WEFT_ERR_PEER_LOST, "rank 2 is lost");
    }
    ranks_meet();
}

TEST_EACH(so_does_a_death, crew_transports) {
    crew_run(MEMBERS, die_beside_bystanders);
}

/* Rank 1 waits for rank 0 and watches the others, which leave without another call. */
static void leave_while_watched(weft_team *world) {
    int32_t in = 1, out[MEMBERS];
    int rank = weft_rank(world);
    sleep_ms(rank == 0 ? 1000 : 0);
    assert_ok(weft_collective_with(world,
                                   WEFT_ARGS(weft_collective_args, .kind = WEFT_GATHER, .root = 1,
                                             .in = &in, .out = out, .count = 1, .type = WEFT_I32,
                                             .algorithm = "knomial radix=2"),
                                   NULL));
    sleep_ms(rank > 1 ? 30 * rank : 0);
}

TEST_EACH(a_watched_member_may_leave, crew_transports) {
    crew_run(MEMBERS, leave_while_watched);
}

/* ---- Out of descriptors ---- */

static int spare_descriptors;

static void progress(void *worker) {
    (void)!weft_worker_wait(worker, MILLISECOND);
}

/* With an odd number to spare, the others come only after rank 0 has given up on them. */
static void call_without_descriptors(weft_team *world) {
    enum { LIMIT = 128 };
    int32_t sum = 1;
    weft_op op = {.timeout_ns = 10 * SECOND};
    if (weft_rank(world) == 0) {
        assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}), 0);
        while (open("/dev/null", O_RDONLY | O_CLOEXEC) >= 0)
            continue;
        for (int fd = LIMIT - spare_descriptors; fd < LIMIT; fd++)
            close(fd);
    }
    ranks_meet();
    sleep_ms(weft_rank(world) && spare_descriptors % 2 ? 400 : 0);
    (void)weft_allreduce(world, &sum, &sum, 1, WEFT_I32, WEFT_SUM, &op);
    if (weft_wait(&op) == WEFT_OK)
        assert_int_equal(sum, weft_size(world));
    else
        assert_status(weft_test(&op), WEFT_ERR_PEER_LOST);
    ranks_meet_while(progress, weft_team_worker(world));
    for (int fd = LIMIT - 16; weft_rank(world) == 0 && fd < LIMIT - 8; fd++)
        close(fd); /* a sanitizer needs some as the process ends */
}

TEST_EACH(a_member_without_descriptors_leaves_nobody_waiting, crew_transports) {
    assert_int_equal(setenv("WEFT_CONNECT_TIMEOUT", "300ms", 1), 0);
    for (spare_descriptors = 0; spare_descriptors < 4; spare_descriptors++)
        crew_run(3, call_without_descriptors);
}

/* Closing fails the team anew, from the first call, while the second waits for its notices. */
TEST(closing_ends_an_op_that_is_kept_pending_for_its_notices) {
    struct troupe *troupe = troupe_open(20, 1, NULL);
    struct actor *actor = &troupe->actors[1];
    weft_op ops[2] = {0};
    for (int at = 0; at < 2; at++)
        assert_status(weft_barrier(actor->team, &ops[at]), WEFT_PENDING);
    weft_cancel(&ops[1]);
    sim_run(troupe->sim, 100);
    assert_status(weft_test(&ops[1]), WEFT_PENDING);
    troupe_close(troupe);
    assert_status(weft_test(&ops[1]), WEFT_ERR_CANCELLED);
    assert_true(weft_test(&ops[0]) < WEFT_OK);
}
