/* Promises 1 and 2: death is always noticed, each op ends once, and being slow is not death. */
#include <malloc.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "promises/traffic.h"

enum { SURVIVOR, BYSTANDER, FIRST_VICTIM, VICTIMS = 14, WARM_UP = 2 };

struct stage {
    weft_address addresses[FIRST_VICTIM + VICTIMS];
    sem_t cues[FIRST_VICTIM + VICTIMS], ready;
};

static void make_progress(void) {
    progress_for(20 * MICROSECOND);
}

/* So that what a worker opens once, for its first large bodies, is not taken for a leak. */
static void bounce_large_bodies(weft_peer *peer, bool first) {
    uint8_t *bytes = test_alloc(MIB);
    for (int turn = first; turn < 6 + first; turn++)
        assert_ok(turn % 2 ? weft_send(peer, bytes, MIB, 98, NULL)
                           : weft_recv(self.worker, peer, bytes, MIB, 98, NULL));
}

static void play_bystander(struct stage *stage) {
    self.peers[SURVIVOR] = self_peer(&stage->addresses[SURVIVOR]);
    bounce_large_bodies(self.peers[SURVIVOR], false);
    weft_status status;
    while ((status = weft_recv(self.worker, self.peers[SURVIVOR], NULL, 0, 99, NULL)) == WEFT_OK)
        assert_ok(weft_send(self.peers[SURVIVOR], NULL, 0, 99, NULL));
    assert_status(status, WEFT_ERR_PEER_CLOSED);
    self_close();
}

/* Every other victim leaves a child behind, which has inherited a connection in use. */
static _Noreturn void play_victim(struct stage *stage, int rank) {
    struct traffic *traffic =
        traffic_start(self.worker, self_peer(&stage->addresses[SURVIVOR]), (uint64_t)rank);
    while (rank % 2 && !traffic_tally(traffic).successes)
        make_progress();
    if (rank % 2) {
        pid_t child = fork();
        assert_true(child >= 0);
        if (child == 0)
            for (;;)
                pause();
        sem_post(&stage->ready);
    }
    for (;;) {
        make_progress();
        assert_int_equal(traffic_tally(traffic).failures, 0);
    }
}

/* Returns the time from the kill to the end of the last op. */
static uint64_t outlive(struct stage *stage, int victim) {
    sem_post(&stage->cues[victim]);
    sem_wait(&stage->ready);
    weft_peer *peer = self_peer(&stage->addresses[victim]);
    struct traffic *traffic = traffic_start(self.worker, peer, (uint64_t)victim);
    while (victim % 2 && sem_trywait(&stage->ready) != 0)
        make_progress();
    /* From the middle of the handshake to well into the traffic. */
    progress_for(random_below((8 * MILLISECOND) >> random_below(6)));
    assert_int_equal(traffic_tally(traffic).failures, 0);
    ranks_expect_kill(victim);
    uint64_t start = clock_now();
    assert_int_equal(kill(ranks_pid(victim), SIGKILL), 0);
    while (traffic_tally(traffic).pending)
        make_progress();
    uint64_t took = clock_now() - start;
    uint64_t failures = traffic_tally(traffic).failures;
    if (victim % 2 || failures != failure_bit(WEFT_ERR_UNREACHABLE))
        assert_int_equal(failures, failure_bit(WEFT_ERR_PEER_LOST));
    assert_ok(weft_am_handle(self.worker, (uint64_t)victim, NULL, NULL));
    traffic_free(traffic);
    weft_peer_close(peer);
    weft_peer_release(peer);
    return took;
}

static void greet_bystander(void) {
    assert_ok(weft_send(self.peers[BYSTANDER], NULL, 0, 99, NULL));
    assert_ok(weft_recv(self.worker, self.peers[BYSTANDER], NULL, 0, 99, NULL));
}

static int count_resources(void) {
    return count_entries("/proc/self/fd") + count_lines("/proc/self/maps", "memfd:");
}

static void play_survivor(struct stage *stage) {
    sem_post(&stage->cues[BYSTANDER]);
    sem_wait(&stage->ready);
    self.peers[BYSTANDER] = self_peer(&stage->addresses[BYSTANDER]);
    bounce_large_bodies(self.peers[BYSTANDER], true);
    greet_bystander();
    int resources = count_resources(), late = 0;
    size_t heap = 0;
    uint64_t total = 0, worst = 0;
    /* A provider keeps its own memory and sockets for each peer, until its endpoint closes. */
    bool all_ours = strcmp(test_variant(), "fabric") != 0;
    for (int i = 0; i < VICTIMS; i++) {
        uint64_t took = outlive(stage, FIRST_VICTIM + i);
        assert_true(took < 10 * SECOND);
        late += took > 100 * MILLISECOND;
        total += took;
        worst = took > worst ? took : worst;
        greet_bystander();
        /* The async thread lets go of them a moment later. */
        for (uint64_t end = clock_now() + 10 * SECOND; all_ours && count_resources() > resources;) {
            assert_true(clock_now() < end);
            progress_for(MILLISECOND);
        }
        if (i == WARM_UP)
            heap = mallinfo2().uordblks;
    }
    printf("%d kills: mean %.1f ms, worst %.1f ms\n", VICTIMS, (double)total / VICTIMS / 1e6,
           (double)worst / 1e6);
    /* A loaded machine may hold up a few. In an emulator, the exit alone takes that long. */
    if (!getenv("TEST_EMULATED"))
        assert_in_range(late, 0, VICTIMS / 2);
    if (all_ours && !SANITIZED) /* which has its own allocator, and reports leaks itself */
        assert_in_range(mallinfo2().uordblks, 0, heap + 32 * KIB);
    self_close();
}

static void play(int rank, void *argument) {
    struct stage *stage = argument;
    if (rank != SURVIVOR)
        sem_wait(&stage->cues[rank]);
    self_open(0, NULL);
    stage->addresses[rank] = self.address;
    if (rank == SURVIVOR) {
        play_survivor(stage);
        return;
    }
    sem_post(&stage->ready);
    if (rank == BYSTANDER)
        play_bystander(stage);
    else
        play_victim(stage, rank);
}

static const char *const every_path[] = {"shm", "shm-direct", "shm-pipeline", "tcp"};

TEST_EACH(peers_killed_at_random_points_end_each_op_once_and_leave_nothing, every_path) {
    struct stage *stage = test_alloc_shared(sizeof *stage);
    sem_init(&stage->ready, 1, 0);
    for (size_t i = 0; i < COUNT_OF(stage->cues); i++)
        sem_init(&stage->cues[i], 1, 0);
    ranks_run(FIRST_VICTIM + VICTIMS, play, stage);
}

static void send_and_die(int rank, void *unused) {
    (void)unused;
    enum { COUNT = 100 };
    self_join(rank, 0, NULL);
    if (rank == 1) {
        for (uint64_t i = 0; i < COUNT; i++)
            assert_ok(weft_send(self.peers[0], &i, sizeof i, 1, NULL));
        sleep_ms(200); /* for a burst that was held back */
        ranks_expect_kill(rank);
        raise(SIGKILL);
    }
    weft_op from_anyone = {0};
    assert_status(weft_recv(self.worker, NULL, NULL, 0, 2, &from_anyone), WEFT_PENDING);
    ranks_await_end(1);
    assert_status(weft_peer_watch(self.peers[1], NULL), WEFT_ERR_PEER_LOST);
    for (uint64_t i = 0, got; i < COUNT; i++) {
        assert_ok(weft_recv(self.worker, self.peers[1], &got, sizeof got, 1, NULL));
        assert_int_equal(got, i);
    }
    assert_status(weft_recv(self.worker, self.peers[1], NULL, 0, 1, NULL), WEFT_ERR_PEER_LOST);
    assert_contains(weft_last_error(), "was lost");
    assert_status(weft_test(&from_anyone), WEFT_PENDING);
    self_close();
}

TEST_EACH(what_a_dead_peer_sent_can_still_be_received, transports) {
    ranks_run(2, send_and_die, NULL);
}

/* Rank 1 is stopped and rank 2 computes, each for twice the keepalive, behind a full window. */
static void outwait(int rank, void *unused) {
    (void)unused;
    enum { SIZE = 30000, COUNT = 400 };
    self_join(rank, 0, "WEFT_KEEPALIVE=1s");
    uint8_t *bytes = test_alloc(SIZE);
    if (rank == 0) {
        weft_op *sends = test_alloc(2 * COUNT * sizeof *sends), watches[2] = {0};
        pattern_fill(bytes, SIZE, 1);
        stop_rank(1);
        for (int i = 0; i < 2 * COUNT; i++)
            assert_true(weft_send(self.peers[1 + i % 2], bytes, SIZE, 1, &sends[i]) >= WEFT_OK);
        for (int i = 0; i < 2; i++)
            assert_status(weft_peer_watch(self.peers[1 + i], &watches[i]), WEFT_PENDING);
        progress_for(2 * SECOND);
        for (int i = 0; i < 2; i++) {
            assert_status(weft_test(&watches[i]), WEFT_PENDING);
            assert_status(weft_test(&sends[2 * COUNT - 1 - i]), WEFT_PENDING);
            weft_cancel(&watches[i]);
        }
        kill(ranks_pid(1), SIGCONT);
        ranks_meet();
        for (int i = 0; i < 2 * COUNT; i++)
            assert_ok(weft_wait(&sends[i]));
    } else {
        ranks_meet();
        for (int i = 0; i < COUNT; i++) {
            assert_ok(weft_recv(self.worker, self.peers[0], bytes, SIZE, 1, NULL));
            assert_pattern(bytes, SIZE, 1);
        }
    }
    self_close();
}

/* Only TCP has a keepalive, so shared memory has no time after which to be wrong. */
TEST_EACH(stopped_or_computing_peer_is_not_lost, ((const char *const[]){"tcp"})) {
    ranks_run(3, outwait, NULL);
}

/* The receiver has posted its receive, and is stopped a random time into the transfer. */
static void cancel_while_stopped(int rank, void *argument) {
    enum { SIZE = 64 << 20, ROUNDS = 3 };
    _Atomic bool *receiving = argument;
    self_join(rank, 0, NULL);
    uint8_t *bytes = test_alloc(SIZE);
    for (int round = 0; round < ROUNDS; round++) {
        weft_op op = {0};
        memset(bytes, rank == 0 ? 'o' : 0, SIZE);
        self_meet();
        if (rank == 1) {
            assert_status(weft_recv(self.worker, self.peers[0], bytes, SIZE, 1, &op), WEFT_PENDING);
            receiving[round] = true;
            weft_status status = weft_wait(&op);
            if (status == WEFT_OK)
                assert_true(bytes[0] == 'o' && memcmp(bytes, bytes + 1, SIZE - 1) == 0);
            else
                assert_status(status, WEFT_ERR_CANCELLED);
            assert_true(round > 0 || status != WEFT_OK);
            continue;
        }
        while (!receiving[round])
            sleep_ms(1);
        if (round == 0)
            stop_rank(1);
        assert_status(weft_send(self.peers[1], bytes, SIZE, 1, &op), WEFT_PENDING);
        progress_for(random_below(3 * MILLISECOND));
        stop_rank(1);
        weft_cancel(&op);
        assert_true(weft_test(&op) == WEFT_ERR_CANCELLED || (round && weft_test(&op) == WEFT_OK));
        memset(bytes, 'n', SIZE);
        kill(ranks_pid(1), SIGCONT);
    }
    self_meet();
    self_close();
}

TEST_EACH(cancelled_send_to_a_stopped_receiver_gives_the_old_bytes_or_an_error, body_paths) {
    ranks_run(2, cancel_while_stopped, test_alloc_shared(KIB));
}
