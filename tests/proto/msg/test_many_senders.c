/* Flow control among many peers: thousands in the simulator, and hundreds in real processes. */
#include <malloc.h>

#include "core/context.h"
#include "core/peer.h"
#include "proto/msg/credit_ticket.h"
#include "proto/parties.h"
#include "support/ranks.h"

#define BUDGET "WEFT_BUDGET=4M"

enum {
    BUDGET_BYTES = 4 * MIB,
    FLOORS_MOST = 6 * FULL_FLOOR_LINKS_MIN * CREDIT_FLOOR, /* on one channel, under that budget */
    DEAREST = 60000,
};

TEST(floors_add_up_to_a_bound_at_any_number_of_peers) {
    for (uint64_t budget = MIB; budget <= 4096 * (uint64_t)MIB; budget *= 4) {
        uint64_t sum = 0, whole = 0, links = 0;
        for (int64_t floor; (floor = ticket_floor(ticket_make(budget, links))); links++) {
            assert_true(links < TICKET_LINKS_MAX);
            sum += (uint64_t)floor;
            whole += floor == CREDIT_FLOOR;
        }
        assert_int_equal(whole, max_u64(min_u64(budget / (2 * MIB), 1024), 4));
        assert_in_range(sum, 0, 6 * whole * CREDIT_FLOOR);
        assert_int_equal(ticket_floor(ticket_make(budget, UINT32_MAX) + 100000), 0);
    }
}

/* ---- In the simulator ---- */

static weft_worker *receiver;
static weft_address address;

static void open_receiver(const char *setting) {
    sim = sim_open(&(struct sim_options){.settings = (const char *const[]){setting, NULL},
                                         .max_frame = 128 << 10,
                                         .capacity = 4 * MIB});
    receiver = sim_worker(sim, 0);
    assert_ok(weft_worker_address(receiver, &address));
}

/* Each is a new worker's handle on the receiver. */
static weft_peer **open_senders(int count) {
    weft_peer **senders = test_alloc((size_t)count * sizeof(weft_peer *));
    for (int at = 0; at < count; at++)
        assert_ok(weft_peer_open(sim_worker(sim, 1), &address, sizeof address, &senders[at]));
    return senders;
}

static void close_all(weft_peer **senders, int count) {
    for (int at = 0; at < count; at++)
        weft_peer_release(senders[at]);
    sim_close(sim);
    sim = NULL;
}

/* Each sender's messages have the tags from `first` on. */
static weft_op *send_from_all(weft_peer **senders, int count, int each, uint64_t size,
                              uint64_t first) {
    weft_op *ops = test_alloc((size_t)count * (size_t)each * sizeof *ops);
    void *bytes = test_alloc(size);
    pattern_fill(bytes, size, size);
    for (int at = 0; at < count * each; at++)
        assert_true(weft_send(senders[at / each], bytes, size, first + (uint64_t)(at % each),
                              &ops[at]) >= WEFT_OK);
    return ops;
}

static void receive_one(uint64_t size, uint64_t tag, uint64_t ignore) {
    static uint8_t bytes[DEAREST];
    memset(bytes, 0, size);
    assert_ok(weft_recv_with(
        receiver,
        WEFT_ARGS(weft_recv_args, .buffer = {bytes, .length = size}, .tag = tag, .ignore = ignore),
        NULL));
    assert_pattern(bytes, size, size);
}

static void assert_all_sent(weft_op *ops, int count) {
    sim_run(sim, SECOND);
    for (int at = 0; at < count; at++)
        assert_ok(weft_test(&ops[at]));
}

static const char *const sizes[] = {"8", "3000", "60000"};

TEST_EACH(thousands_of_senders_keep_to_the_budget_and_all_get_through, sizes) {
    enum { SENDERS = 3000 };
    uint64_t size = strtoul(test_variant(), NULL, 10);
    int each = size == 8 ? 40 : size == DEAREST ? 2 : 4;
    open_receiver(BUDGET);
    weft_peer **senders = open_senders(SENDERS);
    /* They all connect while the receiver computes. */
    sim_pause(receiver->transports, true);
    weft_op *ops = send_from_all(senders, SENDERS, each, size, 0);
    sim_run(sim, SECOND);
    sim_pause(receiver->transports, false);
    sim_run(sim, 10 * SECOND);
    assert_in_range(receiver->credits.users.held, BUDGET_BYTES / 2, BUDGET_BYTES + FLOORS_MOST);
    for (int at = 0; at < SENDERS * each; at++) {
        receive_one(size, 0, WEFT_ANY_TAG);
        assert_in_range(receiver->credits.users.held, 0, 3 * BUDGET_BYTES + FLOORS_MOST);
    }
    assert_all_sent(ops, SENDERS * each);
    close_all(senders, SENDERS);
}

TEST(a_receive_reaches_the_last_message_of_each_of_thousands) {
    enum { SENDERS = 2000, EACH = 3, SIZE = 5000 };
    open_receiver(BUDGET);
    weft_peer **senders = open_senders(SENDERS);
    weft_op *ops = send_from_all(senders, SENDERS, EACH, SIZE, 0);
    sim_run(sim, SECOND);
    for (uint64_t tag = EACH; tag-- > 0;)
        for (int at = 0; at < SENDERS; at++) {
            receive_one(SIZE, tag, 0);
            assert_in_range(receiver->credits.users.held, 0, 3 * BUDGET_BYTES + FLOORS_MOST);
        }
    assert_all_sent(ops, SENDERS * EACH);
    close_all(senders, SENDERS);
}

TEST(a_flood_to_the_hard_limit_starves_no_peer_whose_floor_is_small) {
    enum { SENDERS = 1000, FLOOD = 120000 };
    open_receiver(BUDGET);
    weft_peer **senders = open_senders(SENDERS);
    send_from_all(senders, SENDERS, 1, 8, 0);
    sim_run(sim, SECOND);
    send_from_all(senders, 1, FLOOD, 8, 0);
    weft_op never = {0};
    assert_status(weft_recv(receiver, NULL, NULL, 0, UINT64_MAX, &never), WEFT_PENDING);
    sim_run(sim, SECOND);
    assert_true(receiver->credits.users.held > 3 * BUDGET_BYTES - CREDIT_FLOOR);
    uint64_t began = sim_now(sim);
    for (uint64_t tag = FLOOD; tag < FLOOD + 10; tag++) {
        send_from_all(&senders[SENDERS - 1], 1, 1, DEAREST, tag);
        receive_one(DEAREST, tag, 0);
    }
    assert_in_range(sim_now(sim) - began, 0, MILLISECOND);
    close_all(senders, SENDERS);
}

static void count_warning(void *count, weft_log_level level, const char *line) {
    *(int *)count += level == WEFT_LOG_WARN && strstr(line, "the budget grows");
}

TEST(the_default_budget_grows_for_thousands_that_each_wait_for_a_send) {
    enum { SENDERS = 1000 };
    open_receiver(BUDGET);
    receiver->context->settings.budget_named = false;
    int warnings = 0;
    weft_log_to(count_warning, &warnings);
    weft_peer **senders = open_senders(SENDERS);
    weft_op never = {0};
    weft_op *ops = send_from_all(senders, SENDERS, 1, 10000, 0);
    assert_status(weft_recv(receiver, NULL, NULL, 0, UINT64_MAX, &never), WEFT_PENDING);
    sim_run(sim, 20 * SECOND);
    assert_all_sent(ops, SENDERS);
    assert_int_equal(warnings, 1);
    weft_log_to(NULL, NULL);
    close_all(senders, SENDERS);
}

/* The simulated time for a stream of messages that are received as they come. */
static uint64_t time_stream(weft_peer **sender) {
    enum { COUNT = 2000, SIZE = 16000 };
    uint64_t began = sim_now(sim);
    send_from_all(sender, 1, COUNT, SIZE, 0);
    for (uint64_t tag = 0; tag < COUNT; tag++)
        receive_one(SIZE, tag, 0);
    return sim_now(sim) - began;
}

/* The idle ones were busy once, so their windows have taken all that the budget promises. */
TEST(a_busy_peer_is_as_fast_among_thousands_of_idle_ones_as_alone) {
    enum { SENDERS = 2000 };
    open_receiver("WEFT_BUDGET=64M");
    weft_peer **senders = open_senders(SENDERS);
    uint64_t alone = time_stream(&senders[0]);
    for (int at = 1; at < SENDERS - 1; at++) {
        send_from_all(&senders[at], 1, 1, 20000, 0);
        receive_one(20000, 0, 0);
    }
    assert_true(receiver->credits.users.promised >= (32 << 20) - CREDIT_FLOOR);
    sim_run(sim, SECOND);
    assert_in_range(time_stream(&senders[SENDERS - 1]), 0, alone + alone / 50);
    weft_peer *busy = CONTAINER_OF(receiver->all_peers.prev, weft_peer, all);
    assert_true(busy->in[CHANNEL_TAG].window >= 2 * CREDIT_FLOOR);
    close_all(senders, SENDERS);
}

/* ---- In real processes ---- */

enum { PROCESSES = 30, WORKERS = 10, SENDERS = PROCESSES * WORKERS, EACH = 40, SIZE = 4000 };

static void progress_all(void *workers) {
    int work = 0;
    for (weft_worker **worker = workers; *worker; worker++)
        work += weft_progress(*worker);
    if (!work)
        sleep_ms(2);
}

static uint64_t heap_in_use(void) {
    return mallinfo2().uordblks + mallinfo2().hblkhd;
}

static void send_from_workers(weft_context *context, const weft_address *to) {
    weft_worker *workers[WORKERS + 1] = {0};
    weft_peer *peers[WORKERS];
    for (int at = 0; at < WORKERS; at++) {
        assert_ok(weft_worker_open(context, NULL, &workers[at]));
        assert_ok(weft_peer_open(workers[at], to, sizeof *to, &peers[at]));
    }
    send_from_all(peers, WORKERS, 1, 8, 0);
    ranks_meet_while(progress_all, workers);
    weft_op *ops = send_from_all(peers, WORKERS, EACH, SIZE, 1);
    ranks_meet_while(progress_all, workers);
    for (int at = 0; at < WORKERS * EACH; at++)
        assert_ok(weft_wait(&ops[at]));
    for (int at = 0; at < WORKERS; at++) {
        weft_peer_release(peers[at]);
        weft_worker_close(workers[at]);
    }
}

static void receive_from_all(void) {
    weft_worker *workers[] = {receiver, NULL};
    uint64_t before = heap_in_use();
    for (int at = 0; at < SENDERS; at++)
        receive_one(8, 0, 0);
    uint64_t per_peer = (heap_in_use() - before) / SENDERS + sizeof(weft_peer);
    print_message("an idle peer takes %llu bytes, %zu of them in weft_peer\n",
                  (unsigned long long)per_peer, sizeof(weft_peer));
    assert_in_range(sizeof(weft_peer), 0, 1536);
    if (!SANITIZED)
        assert_in_range(per_peer, 0, 4096);
    ranks_meet_while(progress_all, workers);
    while (receiver->credits.users.held < BUDGET_BYTES / 2)
        progress_all(workers);
    while (weft_worker_wait(receiver, 200 * MILLISECOND) == WEFT_OK)
        continue;
    assert_in_range(receiver->credits.users.held, 0, BUDGET_BYTES + FLOORS_MOST);
    for (int at = 0; at < SENDERS * EACH; at++)
        receive_one(SIZE, 0, WEFT_ANY_TAG);
    ranks_meet_while(progress_all, workers);
}

static void play(int rank, void *unused) {
    (void)unused;
    weft_context *context;
    weft_address all[PROCESSES + 1];
    const char *const settings[] = {BUDGET, test_format("WEFT_TRANSPORTS=%s", test_variant()),
                                    NULL};
    assert_ok(weft_context_open(WEFT_ARGS(weft_context_args, .settings = settings), &context));
    if (rank == 0) {
        assert_ok(weft_worker_open(context, NULL, &receiver));
        assert_ok(weft_worker_address(receiver, &address));
    }
    ranks_share(&address, sizeof address, all);
    if (rank == 0)
        receive_from_all();
    else
        send_from_workers(context, &all[0]);
    weft_worker_close(receiver);
    weft_context_close(context);
}

static const char *const ways[] = {"shm", "tcp"};

TEST_EACH(hundreds_of_real_senders_are_cheap_when_idle_and_keep_to_the_budget, ways) {
    ranks_run(PROCESSES + 1, play, NULL);
}
