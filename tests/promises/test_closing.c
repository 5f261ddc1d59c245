/* Promises 3 and 6: a completed send arrives with no further call, and objects close in any order.
 */

#include "promises/traffic.h"

enum ending { SITS_STILL, CLOSES, EXITS };

struct burst {
    enum ending ending;
    _Atomic uint64_t completed; /* set once the sender has made its last send */
};

/* The sender goes on until it would have to wait, while the receiver is away. */
static void send_burst(int rank, void *argument) {
    struct burst *burst = argument;
    uint64_t words[40] = {0};
    self_join(rank, 0, NULL);
    ranks_meet();
    if (rank == 0) {
        weft_send_args args = {sizeof args, WEFT_NOW, .buffer.base = words};
        for (weft_status status = WEFT_OK; status == WEFT_OK; words[0] += status == WEFT_OK) {
            args.buffer.length = 8 + words[0] % 300;
            status = weft_send_with(self.peers[1], &args, NULL);
            assert_true(status == WEFT_OK || (status == WEFT_AGAIN && words[0] > 100));
        }
        burst->completed = words[0];
        if (burst->ending == EXITS)
            return;
        if (burst->ending == SITS_STILL)
            ranks_meet();
        self_close();
        return;
    }
    while (!burst->completed)
        sleep_ms(1);
    sleep_ms(30); /* the sender is gone by then, unless it has to linger */
    for (uint64_t i = 0; i < burst->completed; i++) {
        assert_ok(weft_recv(self.worker, self.peers[0], words, sizeof words, 0, NULL));
        assert_int_equal(words[0], i);
    }
    ranks_meet();
    assert_status(weft_peer_watch(self.peers[0], NULL),
                  burst->ending == EXITS ? WEFT_ERR_PEER_LOST : WEFT_ERR_PEER_CLOSED);
    self_close();
}

static void run_burst(enum ending ending) {
    struct burst *burst = test_alloc_shared(sizeof *burst);
    burst->ending = ending;
    ranks_run(2, send_burst, burst);
}

TEST_EACH(completed_burst_arrives_with_no_further_call, transports) {
    run_burst(SITS_STILL);
}

TEST_EACH(completed_burst_arrives_after_the_sender_has_closed, transports) {
    run_burst(CLOSES);
}

TEST_EACH(completed_burst_arrives_after_an_exit_without_closing, transports) {
    run_burst(EXITS);
}

/* The receiver answers each message, so that the sender leaves with input unread. */
static void leave_mid_conversation(int rank, void *argument) {
    enum { SIZE = 20000, COUNT = 500 };
    uint8_t *bytes = test_alloc(SIZE);
    self_join(rank, 0, NULL);
    for (uint64_t i = 0; i < COUNT; i++) {
        if (rank == 0) {
            pattern_fill(bytes, SIZE, i);
            assert_ok(weft_send(self.peers[1], bytes, SIZE, 0, NULL));
        } else {
            assert_ok(weft_recv(self.worker, self.peers[0], bytes, SIZE, 0, NULL));
            assert_pattern(bytes, SIZE, i);
            (void)!weft_send_with(self.peers[0], WEFT_ARGS(weft_send_args, .flags = WEFT_NOW),
                                  NULL);
        }
    }
    if (rank == 1 || *(enum ending *)argument == CLOSES)
        self_close();
}

TEST_EACH(completed_sends_arrive_though_the_sender_leaves_with_input_unread, transports) {
    ranks_run(2, leave_mid_conversation, &(enum ending){CLOSES});
    ranks_run(2, leave_mid_conversation, &(enum ending){EXITS});
}

/* ---- Closing in random order ---- */

enum action { CLOSE_CONTEXT, CLOSE_WORKER, CLOSE_PEER, RELEASE_PEER, RELEASE_MESSAGE, ACTIONS };

static void close_in_random_order(weft_peer *peer, weft_message *held) {
    enum action order[ACTIONS] = {0};
    for (enum action action = 1; action < ACTIONS; action++) {
        uint64_t place = random_below(action + 1);
        order[action] = order[place];
        order[place] = action;
    }
    /* The traffic posts on the peer until it has ended, so it has a handle of its own. */
    weft_peer *handle = weft_peer_retain(peer);
    for (size_t i = 0; i < ACTIONS; i++) {
        if (self.worker)
            progress_for(random_below(300 * MICROSECOND));
        if (order[i] == CLOSE_CONTEXT)
            weft_context_close(self.context);
        else if (order[i] == CLOSE_WORKER)
            weft_worker_close(self.worker), self.worker = NULL;
        else if (order[i] == CLOSE_PEER)
            weft_peer_close(handle);
        else if (order[i] == RELEASE_PEER)
            weft_peer_release(handle), handle = NULL;
        else
            weft_message_release(held);
    }
}

static void open_and_close(int rank, void *unused) {
    (void)unused;
    int descriptors = 0, threads = 0;
    for (int round = 0; round < 20; round++) {
        self_join(rank, 0, NULL);
        weft_peer *peer = self.peers[1 - rank];
        weft_op send = {0};
        weft_message *held;
        static uint8_t bytes[LARGE];
        assert_true(weft_send(peer, bytes, round % 2 ? LARGE : SMALL, 99, &send) >= WEFT_OK);
        while (weft_probe(self.worker, WEFT_ARGS(weft_recv_args, .tag = 99), NULL, &held) !=
               WEFT_OK)
            progress_for(20 * MICROSECOND);
        self_meet();
        struct traffic *traffic = traffic_start(self.worker, peer, 1);
        close_in_random_order(peer, held);
        assert_int_not_equal(weft_test(&send), WEFT_PENDING);
        uint64_t failures = traffic_tally(traffic).failures;
        assert_int_equal(
            failures & ~failure_bit(WEFT_ERR_CLOSED) & ~failure_bit(WEFT_ERR_PEER_CLOSED), 0);
        traffic_free(traffic);
        weft_peer_release(peer);
        self = (struct self){0};
        if (round == 0) {
            descriptors = count_entries("/proc/self/fd");
            threads = count_entries("/proc/self/task");
        }
    }
    assert_int_equal(count_entries("/proc/self/fd"), descriptors);
    assert_int_equal(count_lines("/proc/self/maps", "memfd:"), 0);
    while (count_entries("/proc/self/task") > threads)
        sleep_ms(1);
}

TEST_EACH(objects_close_in_any_order_with_ops_pending, body_paths) {
    ranks_run(2, open_and_close, NULL);
}
