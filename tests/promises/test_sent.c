/* Promise 3: what is reported complete has left the process, and closing waits for it. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "promises/self.h"

enum { SENDER, RECEIVER };

static const char *const paths[] = {"shm", "tcp", "tcp-encrypted"};
static const char *const tcp_only[] = {"tcp"};

/* ---- A sender that is stopped can write nothing more ---- */

enum verb { TAGGED, ACTIVE, STREAM, PUT, ATOMIC, VERBS };
enum form { BLOCKING, AT_ONCE, WITH_OPS, FORMS };
enum { BURST = 24, KEY = 7, SLOT = 20000 };

static weft_status post(enum verb verb, uint64_t flags, const uint8_t *bytes, uint64_t size,
                        uint64_t index, weft_op *op) {
    static const uint64_t one = 1;
    weft_peer *to = self.peers[RECEIVER];
    weft_buffer buffer = {.base = (void *)bytes, .length = size};
    const weft_send_args *args = WEFT_ARGS(weft_send_args, .flags = flags, .buffer = buffer);
    switch (verb) {
    case TAGGED:
        return flags ? weft_send_with(to, args, op) : weft_send(to, bytes, size, 0, op);
    case ACTIVE:
        return weft_am_send_with(to, args, op);
    case STREAM:
        return weft_stream_send_with(to, args, op);
    case PUT:
        return weft_put_with(to,
                             WEFT_ARGS(weft_rma_args, .flags = flags, .buffer = buffer, .key = KEY,
                                       .offset = index * SLOT),
                             op);
    default:
        return weft_atomic_with(to,
                                WEFT_ARGS(weft_atomic_args, .flags = flags, .kind = WEFT_ATOMIC_ADD,
                                          .type = WEFT_U64, .count = 1, .operand = &one,
                                          .key = KEY),
                                op);
    }
}

static void post_burst(enum verb verb, enum form form, const uint8_t *bytes, uint64_t size) {
    weft_op ops[BURST] = {0};
    for (uint64_t i = 0; i < BURST; i++) {
        weft_status status;
        while ((status = post(verb, form == AT_ONCE ? WEFT_NOW : 0, bytes, size, i,
                              form == WITH_OPS ? &ops[i] : NULL)) == WEFT_AGAIN)
            weft_progress(self.worker);
        assert_true(status == WEFT_OK || (status == WEFT_PENDING && form == WITH_OPS));
    }
    for (uint64_t i = 0; i < BURST && form == WITH_OPS; i++)
        assert_ok(weft_wait(&ops[i]));
}

static void count_message(void *count, weft_message *message, const weft_envelope *envelope) {
    assert_pattern(envelope->body, envelope->length, 1);
    ++*(unsigned *)count;
    weft_message_release(message);
}

static void take_burst(enum verb verb, uint8_t *memory, uint64_t size) {
    unsigned handled = 0;
    if (verb == ACTIVE)
        assert_ok(weft_am_handle(self.worker, 0, count_message, &handled));
    for (unsigned i = 0; i < BURST; i++) {
        uint8_t *slot = memory + (size_t)i * SLOT;
        if (verb == TAGGED)
            assert_ok(weft_recv(self.worker, NULL, slot, size, 0, NULL));
        if (verb == STREAM)
            assert_ok(weft_stream_recv(self.peers[SENDER], slot, size, NULL));
        while (verb == ACTIVE   ? handled <= i
               : verb == ATOMIC ? *(uint64_t *)memory <= i
                                : pattern_mismatch(slot, size, 1) != size)
            progress_for(100 * MICROSECOND);
    }
    assert_ok(weft_am_handle(self.worker, 0, NULL, NULL));
}

static void burst_then_stop(int rank, void *unused) {
    (void)unused;
    uint8_t *memory = test_alloc((size_t)BURST * SLOT);
    weft_region *region;
    self_join(rank, 0, NULL);
    assert_ok(weft_region_open(self.context,
                               WEFT_ARGS(weft_region_args, .flags = WEFT_CHOSEN_KEY, .key = KEY,
                                         .base = memory, .length = (size_t)BURST * SLOT),
                               &region));
    for (unsigned round = 0; round < 2 * VERBS * FORMS; round++) {
        enum verb verb = round % VERBS;
        uint64_t size = round < VERBS * FORMS ? 16 : 9000;
        memset(memory, 0, (size_t)BURST * SLOT);
        self_meet();
        if (rank == SENDER) {
            pattern_fill(memory, size, 1);
            post_burst(verb, round / VERBS % FORMS, memory, size);
            raise(SIGSTOP);
        } else {
            take_burst(verb, memory, size);
            while (!count_lines(test_format("/proc/%d/status", ranks_pid(SENDER)), "(stopped)"))
                progress_for(100 * MICROSECOND);
            kill(ranks_pid(SENDER), SIGCONT);
        }
    }
    self_meet();
    weft_region_close(region);
    self_close();
}

TEST_EACH(every_completed_burst_is_in_the_kernel_when_its_sender_stops, paths) {
    ranks_run(2, burst_then_stop, NULL);
}

/* Until the link is full, so that the last write is one that the kernel takes in part. */
static void fill_then_stop(int rank, void *argument) {
    enum { SIZE = 30000 };
    _Atomic uint64_t *completed = argument;
    uint8_t *bytes = test_alloc(SIZE);
    self_join(rank, 0, NULL);
    for (int i = 0; i < 600; i++) /* the credit grows beyond what the link holds */
        assert_ok(rank == SENDER ? weft_send(self.peers[RECEIVER], bytes, SIZE, 0, NULL)
                                 : weft_recv(self.worker, NULL, bytes, SIZE, 0, NULL));
    self_meet();
    if (rank == SENDER) {
        uint64_t count = 0;
        while (post(TAGGED, WEFT_NOW, bytes, SIZE, 0, NULL) == WEFT_OK)
            count++;
        *completed = count + 1;
        raise(SIGSTOP);
    } else {
        while (!*completed)
            sleep_ms(1);
        stop_rank(SENDER);
        for (uint64_t i = 1; i < *completed; i++)
            assert_ok(weft_recv(self.worker, NULL, bytes, SIZE, 0, NULL));
        kill(ranks_pid(SENDER), SIGCONT);
        progress_for(20 * MILLISECOND);
        assert_status(weft_probe(self.worker, WEFT_ARGS(weft_recv_args, .tag = 0), NULL, NULL),
                      WEFT_AGAIN);
    }
    self_meet();
    self_close();
}

TEST_EACH(send_at_once_is_all_in_the_kernel_or_not_sent, paths) {
    ranks_run(2, fill_then_stop, test_alloc_shared(sizeof(uint64_t)));
}

/* ---- Bad buffers ---- */

static void die_at_fault(int number) {
    (void)number;
    raise(SIGKILL);
}

static void send_unmapped(int rank, void *argument) {
    size_t size = *(size_t *)argument;
    self_join(rank, 0, NULL);
    if (rank == SENDER) {
        ranks_expect_kill(SENDER);
        signal(SIGSEGV, die_at_fault);
        void *nothing = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        assert_true(weft_send(self.peers[RECEIVER], nothing, size, 0, NULL) < WEFT_OK);
        assert_contains(weft_last_error(), "not accessible");
    } else {
        assert_status(weft_recv(self.worker, self.peers[SENDER], test_alloc(size), size, 0, NULL),
                      WEFT_ERR_PEER_LOST);
    }
    self_close();
}

TEST_EACH(send_from_unmapped_memory_fails_or_faults, paths) {
    if (SANITIZED)
        test_skip("a sanitizer takes the fault for its own");
    for (size_t size = 200; size < 4 * MIB; size *= 10)
        ranks_run(2, send_unmapped, &size);
}

/* ---- Answers that find the link full ---- */

enum leaving { COMPUTES, CLOSES, EXITS };
enum { ASKED = 1500, FILLER = 30000 };

/* With puts, which need no credit. Returns how many have ended. */
static uint64_t fill_link(weft_peer *to, weft_op *op) {
    static uint8_t filler[FILLER];
    uint64_t count = 0;
    for (uint64_t size = FILLER; size; size /= 8) {
        while (weft_put(to, filler, size, KEY, 0, op) == WEFT_OK ||
               weft_wait_at_most(op, 20 * MILLISECOND) == WEFT_OK)
            count++;
        assert_status(weft_test(op), WEFT_PENDING);
        weft_cancel(op);
    }
    return count;
}

static void answer_into_full_link(int rank, void *argument) {
    enum leaving leaving = *(enum leaving *)argument;
    weft_op *ops = test_alloc((ASKED + 1) * sizeof *ops);
    weft_region *region;
    setenv("WEFT_CMA", "off", 1); /* so that the puts take the link */
    self_join(rank, 0, NULL);
    assert_ok(weft_region_open(self.context,
                               WEFT_ARGS(weft_region_args, .flags = WEFT_CHOSEN_KEY, .key = KEY,
                                         .base = test_alloc(FILLER), .length = FILLER),
                               &region));
    self_meet();
    for (int peer = 0; peer < 2; peer++) { /* each learns how the other's region is reached */
        if (rank == peer)
            assert_ok(weft_get(self.peers[1 - rank], ops, 0, KEY, 0, NULL));
        self_meet();
    }
    if (rank == SENDER) {
        for (int i = 0; i < ASKED; i++)
            assert_status(weft_send_with(self.peers[RECEIVER],
                                         WEFT_ARGS(weft_send_args, .flags = WEFT_MATCHED), &ops[i]),
                          WEFT_PENDING);
        assert_ok(weft_send(self.peers[RECEIVER], NULL, 0, 1, NULL));
        ranks_meet();
        ranks_meet();
        uint64_t old;
        assert_status(
            weft_atomic(self.peers[RECEIVER], WEFT_ATOMIC_ADD, 1, &old, KEY, 0, &ops[ASKED]),
            WEFT_PENDING);
        sleep_ms(5);
        ranks_meet();
        ranks_meet();
        sleep_ms(20);
        for (int i = 0; i <= ASKED; i++)
            assert_ok(weft_wait(&ops[i]));
        ranks_meet();
    } else {
        assert_ok(weft_recv(self.worker, NULL, NULL, 0, 1, NULL));
        ranks_meet();
        assert_true(fill_link(self.peers[SENDER], ops) > 0);
        ranks_meet();
        ranks_meet();
        progress_for(5 * MILLISECOND);
        for (int i = 0; i < ASKED; i++)
            assert_ok(weft_recv(self.worker, NULL, NULL, 0, 0, NULL));
        ranks_meet();
        if (leaving == EXITS)
            exit(0);
        if (leaving == COMPUTES)
            ranks_meet();
    }
    weft_region_close(region);
    self_close();
}

TEST_EACH(answers_leave_a_full_link_with_no_further_call, paths) {
    ranks_run(2, answer_into_full_link, &(enum leaving){COMPUTES});
}

TEST_EACH(answers_leave_a_full_link_after_a_close_or_an_exit, paths) {
    ranks_run(2, answer_into_full_link, &(enum leaving){CLOSES});
    ranks_run(2, answer_into_full_link, &(enum leaving){EXITS});
}

/* ---- Lingering ---- */

enum { PIECE = 10000 };

/* Sends more than the receiver's kernel holds. Returns how many sends have succeeded. */
static uint64_t overfill(weft_peer *to) {
    static uint8_t bytes[PIECE];
    uint64_t count = 0;
    while (weft_send_with(
               to, WEFT_ARGS(weft_send_args, WEFT_NOW, .buffer = {.base = bytes, .length = PIECE}),
               NULL) == WEFT_OK)
        count++;
    return count;
}

/* Lets the credit grow past what a socket holds, whose size the kernel may then not raise. */
static void widen_credit(weft_peer *peer) {
    static uint8_t bytes[PIECE];
    assert_ok(weft_send(peer, NULL, 0, 0, NULL));
    assert_ok(weft_recv(self.worker, peer, NULL, 0, 0, NULL));
    for (int fd = 0; fd < 256; fd++)
        (void)setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &(int){64 << 10}, sizeof(int));
    for (int i = 0; i < 700; i++) {
        assert_ok(weft_send(peer, bytes, PIECE, 0, NULL));
        assert_ok(weft_recv(self.worker, peer, bytes, PIECE, 0, NULL));
    }
}

/* Ranks 0 and 2 leave, by closing and by exiting, while 1 and 3 compute. */
static void leave_early(int rank, void *argument) {
    _Atomic uint64_t *sent = (_Atomic uint64_t *)argument + rank / 2;
    self_join(rank, 0, NULL);
    weft_peer *peer = self.peers[rank ^ 1];
    widen_credit(peer);
    ranks_meet();
    if (rank % 2 == 0) {
        *sent = overfill(peer);
        if (rank == 2)
            exit(0);
    } else {
        sleep_ms(11000); /* longer than WEFT_LINGER's default */
        assert_true(*sent > 0);
        for (uint64_t i = 0; i < *sent; i++)
            assert_ok(weft_recv(self.worker, peer, test_alloc(PIECE), PIECE, 0, NULL));
    }
    self_close();
}

TEST_EACH(leaving_waits_as_long_as_the_receiver_computes, tcp_only) {
    ranks_run(4, leave_early, test_alloc_shared(2 * sizeof(uint64_t)));
}

/* The bits of the argument say which ranks exit in place of closing. */
static void leave_together(int rank, void *argument) {
    self_join(rank, 0, NULL);
    widen_credit(self.peers[1 - rank]);
    ranks_meet();
    assert_true(overfill(self.peers[1 - rank]) > 0);
    ranks_meet();
    if (*(unsigned *)argument >> rank & 1)
        exit(0);
    self_close();
}

TEST_EACH(two_that_leave_with_unread_data_do_not_wait_for_each_other, paths) {
    for (unsigned exits = 0; exits < 4; exits++)
        ranks_run(2, leave_together, &exits);
}

static void keep_line(void *log, weft_log_level level, const char *line) {
    if (level == WEFT_LOG_WARN)
        snprintf(log, 400, "%s", line);
}

static void give_up(int rank, void *unused) {
    (void)unused;
    char *log = test_alloc(400);
    self_join(rank, 0, "WEFT_LINGER=100ms");
    widen_credit(self.peers[1 - rank]);
    ranks_meet();
    if (rank == SENDER) {
        overfill(self.peers[RECEIVER]);
        weft_log_to(keep_line, log);
        self_close();
        assert_contains(log, "gave up waiting for");
        assert_contains(log, "WEFT_LINGER");
    }
    ranks_meet();
    self_close();
}

TEST_EACH(closing_gives_up_on_a_socket_after_the_linger_that_was_set_and_says_so, tcp_only) {
    ranks_run(2, give_up, NULL);
}

static void outlive(int rank, void *unused) {
    (void)unused;
    self_join(rank, 0, NULL);
    widen_credit(self.peers[1 - rank]);
    ranks_expect_kill(RECEIVER);
    ranks_meet();
    if (rank == RECEIVER) {
        sleep_ms(300);
        raise(SIGKILL);
    }
    overfill(self.peers[RECEIVER]);
    self_close();
}

TEST_EACH(closing_ends_when_the_receiver_dies, tcp_only) {
    ranks_run(2, outlive, NULL);
}
