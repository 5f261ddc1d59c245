/* The verbs transport on a model of the hardware: the choice of devices and addresses, what each
 * kind of message costs, and the ways in which a NIC fails. slow_verbs.c has the real driver. */
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <weft/weft.h>

#include "core/peer.h"
#include "support/command.h"
#include "transport/adapters.h"

#define GIVEN(...) ((const char *const[]){__VA_ARGS__, NULL})
#define VERBS "WEFT_TRANSPORTS=verbs"
#define EITHER "WEFT_TRANSPORTS=verbs,tcp", "WEFT_LOG=off"
#define INSTALL(...)                                                                               \
    install((struct adapter[]){__VA_ARGS__}, COUNT_OF(((struct adapter[]){__VA_ARGS__})))

enum { SIDES_MOST = 8 };

static struct adapter adapters[8];
static struct side {
    weft_context *context;
    weft_worker *worker;
    weft_address address;
    weft_peer *peers[SIDES_MOST];
} sides[SIDES_MOST];
static size_t side_count;

static void install(const struct adapter *given, size_t count) {
    memcpy(adapters, given, count * sizeof *given);
    adapters_install(adapters, count);
}

static weft_status open_context(const char *const *settings, weft_context **context) {
    return weft_context_open(WEFT_ARGS(weft_context_args, .settings = settings), context);
}

static struct side *side_open(const char *const *settings) {
    struct side *side = &sides[side_count++];
    assert_ok(open_context(settings, &side->context));
    assert_ok(weft_worker_open(side->context, NULL, &side->worker));
    assert_ok(weft_worker_address(side->worker, &side->address));
    return side;
}

static void close_last(void) {
    struct side *side = &sides[--side_count];
    weft_worker_close(side->worker);
    for (size_t i = 0; i < SIDES_MOST; i++)
        weft_peer_release(side->peers[i]);
    weft_context_close(side->context);
    *side = (struct side){0};
}

static void close_all(void) {
    while (side_count)
        close_last();
    assert_int_equal(adapters_counts().locked, 0);
    assert_int_equal(adapters_counts().connections, 0);
}

static weft_peer *peer_of(const struct side *side, const struct side *other) {
    weft_peer **peer = &sides[side - sides].peers[other - sides];
    if (!*peer)
        assert_ok(weft_peer_open(side->worker, &other->address, sizeof other->address, peer));
    return *peer;
}

static weft_status await(weft_status posted, weft_op *op) {
    while (posted == WEFT_PENDING && weft_test(op) == WEFT_PENDING)
        for (size_t i = 0; i < side_count; i++)
            weft_progress(sides[i].worker);
    return posted == WEFT_PENDING ? weft_test(op) : posted;
}

static weft_status transfer(const struct side *from, const struct side *to, size_t size) {
    char *out = test_alloc(size), *in = test_alloc(size);
    weft_op *send = test_alloc(sizeof *send), *receive = test_alloc(sizeof *receive);
    pattern_fill(out, size, size);
    weft_status posted = weft_recv(to->worker, NULL, in, size, 1, receive);
    weft_status status = await(weft_send(peer_of(from, to), out, size, 1, send), send);
    if (status != WEFT_OK)
        return status;
    assert_ok(await(posted, receive));
    assert_pattern(in, size, size);
    return WEFT_OK;
}

static const char *transport_between(const struct side *a, const struct side *b) {
    weft_peer_info info = {.size = sizeof info};
    assert_ok(transfer(a, b, 100));
    assert_ok(transfer(b, a, 100000));
    assert_ok(weft_peer_query(peer_of(a, b), &info));
    return info.transport;
}

static void keep_verbs_fact(void *user, const weft_fact *fact) {
    if (fact->kind == WEFT_FACT_TRANSPORT && !strcmp(fact->name, "verbs"))
        *(const char **)user = test_format("%s", fact->active ? fact->value : fact->note);
}

static const char *verbs_fact(const char *const *settings) {
    weft_context *context;
    const char *text = "";
    assert_ok(open_context(settings, &context));
    assert_ok(weft_context_describe(context, keep_verbs_fact, &text));
    weft_context_close(context);
    return text;
}

static void assert_refused(const char *const *settings, const char *why) {
    weft_context *context;
    assert_status(open_context(settings, &context), WEFT_ERR_UNSUPPORTED);
    assert_contains(weft_last_error(), "WEFT_TRANSPORTS names verbs, which cannot work here");
    assert_contains(weft_last_error(), why);
}

static void assert_in_order(const char *text, const char *const *names) {
    for (; *names; names++) {
        assert_contains(text, *names);
        text = strstr(text, *names);
    }
}

/* ---- Choosing ---- */

TEST(naming_verbs_without_a_device_is_an_error_and_not_naming_it_is_a_fact) {
    setenv("SYSFS_PATH", test_folder(), 1);
    assert_true(strlen(verbs_fact(NULL)) > 0);
    assert_string_equal(weft_last_error(), "");
    assert_refused(GIVEN("WEFT_TRANSPORTS=shm,verbs,tcp"), verbs_fact(NULL));
    assert_string_equal(verbs_fact(GIVEN("WEFT_TRANSPORTS=tcp")), "not in WEFT_TRANSPORTS");
}

TEST(each_port_that_cannot_be_used_says_why) {
    INSTALL({.down = true}, {.pkeys = {0xffff}});
    assert_refused(GIVEN(VERBS, "WEFT_VERBS_PKEY=5"),
                   "model_0:1 is not active, model_1:1 is not in the partition");
    assert_refused(GIVEN(VERBS, "WEFT_VERBS_GID=2"), "model_1:1 has no address at WEFT_VERBS_GID");
    assert_refused(GIVEN(VERBS, "WEFT_VERBS_DEVICES=mlx*"), "is not in WEFT_VERBS_DEVICES");
}

TEST(faster_devices_come_first_and_then_nearer_ones_unless_they_are_named) {
    unsigned node = 0;
    cpu_set_t one = {0};
    CPU_SET(sched_getcpu(), &one);
    assert_true(!sched_setaffinity(0, sizeof one, &one) && !syscall(SYS_getcpu, NULL, &node, NULL));
    INSTALL({"slowest", .gigabits = 10}, {"far", .numa_node = 999}, {"slow", .gigabits = 25},
            {"near", .numa_node = (int)node}, {"fast", .gigabits = 400, .numa_node = 999});
    assert_in_order(verbs_fact(NULL),
                    GIVEN("fast:1 (InfiniBand LID 11", "near:1", "far:1", "slow:1"));
    assert_null(strstr(verbs_fact(NULL), "slowest"));
    assert_in_order(verbs_fact(GIVEN("WEFT_VERBS_DEVICES=slow:1,f*")),
                    GIVEN("slow", "fast", "far"));
}

TEST(roce_takes_the_address_that_can_be_routed) {
    INSTALL({.ethernet = true,
             .gids = {"v1 fe80::9", "v2 fe80::9", "v1 ::ffff:10.1.2.3", "v2 ::ffff:10.1.2.3"}},
            {.ethernet = true, .gids = {"v2 fe80::8", "v2 fd00::8"}});
    assert_in_order(verbs_fact(NULL), GIVEN("RoCE 10.1.2.3, GID 3", "RoCE fd00::8, GID 1"));
    assert_contains(verbs_fact(GIVEN("WEFT_VERBS_GID=0")), "RoCE fe80::9, GID 0");
    const char *const *settings = GIVEN(VERBS, "WEFT_VERBS_TRAFFIC_CLASS=106");
    assert_string_equal(transport_between(side_open(settings), side_open(settings)), "verbs");
    assert_int_equal(adapters_counts().traffic_class, 106);
    close_all();
}

TEST(unequal_adapters_agree_on_the_lesser_limits_and_find_the_partition) {
    INSTALL({.mtu_code = 3, .reads = 2, .inline_max = 64, .pkeys = {0xffff, 0x0005, 0x8005}},
            {.pkeys = {0x0005, 0xffff}});
    struct side *a = side_open(
        GIVEN(VERBS, "WEFT_VERBS_DEVICES=model_0", "WEFT_VERBS_PKEY=5", "WEFT_VERBS_SL=3"));
    struct side *b = side_open(
        GIVEN(VERBS, "WEFT_VERBS_DEVICES=model_1", "WEFT_VERBS_PKEY=0x8005", "WEFT_VERBS_SL=3"));
    assert_string_equal(transport_between(a, b), "verbs");
    struct adapter_counts counts = adapters_counts();
    assert_true(counts.mtu_code == 3 && counts.level == 3 && !counts.global);
    assert_int_equal(counts.pkey & 0x7fff, 5);
    close_all();
}

TEST(a_pair_that_lets_nothing_through_gives_way_to_the_next_and_then_to_tcp) {
    INSTALL({.deaf = true}, {0});
    assert_string_equal(transport_between(side_open(GIVEN(VERBS)), side_open(GIVEN(VERBS))),
                        "verbs");
    adapters_deafen(&adapters[1]);
    assert_string_equal(transport_between(side_open(GIVEN(EITHER)), side_open(GIVEN(EITHER))),
                        "tcp");
    assert_status(transfer(side_open(GIVEN(VERBS)), side_open(GIVEN(EITHER)), 8),
                  WEFT_ERR_UNREACHABLE);
    assert_contains(weft_last_error(), "model_1:1: the other side's device does not answer");
    close_all();
}

TEST(a_pair_that_lets_only_short_packets_through_gives_way_too) {
    INSTALL({.longest = 1500}, {0});
    assert_string_equal(transport_between(side_open(GIVEN(VERBS)), side_open(GIVEN(VERBS))),
                        "verbs");
    close_all();
}

TEST(a_port_is_left_to_the_one_in_its_subnet) {
    INSTALL({.ethernet = true, .deaf = true, .gids = {"v2 ::ffff:10.1.0.1"}},
            {.ethernet = true, .gids = {"v2 ::ffff:10.2.0.1"}});
    struct side *one = side_open(GIVEN(VERBS, "WEFT_VERBS_DEVICES=model_1"));
    assert_string_equal(transport_between(side_open(GIVEN(VERBS)), one), "verbs");
    close_all();
}

static void keep_fabric_fact(void *user, const weft_fact *fact) {
    if (fact->kind == WEFT_FACT_TRANSPORT && !strcmp(fact->name, "fabric"))
        *(bool *)user = fact->active;
}

#define RXM "WEFT_FABRIC_PROVIDER=tcp;ofi_rxm", "WEFT_INTERFACES=lo"

TEST(a_named_provider_is_loaded_and_a_vendors_network_goes_before_verbs) {
    INSTALL({0});
    weft_context *context;
    if (open_context(GIVEN("WEFT_TRANSPORTS=fabric", RXM), &context))
        test_skip("%s", weft_last_error());
    weft_context_close(context);
    bool active = false;
    assert_ok(weft_context_describe(side_open(GIVEN(RXM))->context, keep_fabric_fact, &active));
    assert_true(active);
    const char *const *both = GIVEN("WEFT_TRANSPORTS=verbs,fabric", RXM);
    assert_string_equal(transport_between(side_open(both), side_open(both)), "verbs");
    command_ok("mkdir -p class/cxi/cxi0");
    assert_string_equal(transport_between(side_open(both), side_open(both)), "fabric");
    close_all();
}

TEST(sides_that_differ_use_what_they_share_or_say_that_there_is_nothing) {
    INSTALL({0}, {.ethernet = true});
    struct side *tcp = side_open(GIVEN("WEFT_TRANSPORTS=tcp"));
    struct side *either = side_open(GIVEN(EITHER, "WEFT_VERBS_DEVICES=model_0"));
    struct side *roce = side_open(GIVEN(VERBS, "WEFT_VERBS_DEVICES=model_1"));
    assert_string_equal(transport_between(either, tcp), "tcp");
    assert_string_equal(transport_between(either, side_open(GIVEN(VERBS))), "verbs");
    assert_string_equal(transport_between(side_open(GIVEN(VERBS)), roce), "verbs");
    assert_status(transfer(tcp, roce, 8), WEFT_ERR_UNREACHABLE);
    assert_contains(weft_last_error(), "no transport in common");
    assert_status(transfer(roce, either, 8), WEFT_ERR_UNREACHABLE);
    assert_contains(weft_last_error(), "no transport in common");
    close_all();
}

/* ---- Failing ---- */

TEST(a_low_limit_on_locked_memory_is_lived_with_or_named) {
    INSTALL({0});
    assert_int_equal(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){64 * KIB, 64 * KIB}), 0);
    adapters_locked_limit = 64 * KIB;
    assert_status(transfer(side_open(GIVEN(VERBS)), side_open(GIVEN(VERBS)), 8),
                  WEFT_ERR_UNREACHABLE);
    assert_contains(weft_last_error(), "locked memory is 64 KiB; raise ulimit -l");
    close_all();
    adapters_locked_limit = 600 * KIB;
    assert_ok(transfer(side_open(GIVEN(VERBS)), side_open(GIVEN(VERBS)), 3 * MIB));
    close_all();
}

TEST(a_path_that_breaks_ends_what_waits_at_both_sides) {
    INSTALL({0});
    struct side *a = side_open(GIVEN(VERBS)), *b = side_open(GIVEN(VERBS));
    assert_ok(transfer(a, b, 8));
    weft_op at_a = {0}, at_b = {0};
    weft_status first = weft_peer_watch(peer_of(a, b), &at_a),
                second = weft_peer_watch(peer_of(b, a), &at_b);
    adapters_deafen(&adapters[0]);
    assert_ok(weft_send(peer_of(a, b), "lost", 4, 1, NULL));
    assert_status(await(first, &at_a), WEFT_ERR_PEER_LOST);
    assert_contains(weft_last_error(), "model_0:1: the other side's device does not answer");
    assert_status(await(second, &at_b), WEFT_ERR_PEER_LOST);
    assert_contains(weft_last_error(), "on its side, model_0:1");
    close_all();
}

static char lent[8];

/* Gets from a new region of `to`, until the NIC carries them: then no packet is needed. */
static weft_region *lease(const struct side *from, const struct side *to) {
    weft_region *region;
    weft_op op = {0};
    assert_ok(weft_region_open(to->context, WEFT_ARGS(weft_region_args, .base = lent, .length = 8),
                               &region));
    for (uint64_t before = UINT64_MAX; before != adapters_counts().receive_completions;) {
        before = adapters_counts().receive_completions;
        assert_ok(await(
            weft_get(peer_of(from, to), test_alloc(8), 8, weft_region_key(region), 0, &op), &op));
    }
    return region;
}

TEST(a_read_that_ends_before_the_arming_keeps_its_worker_awake) {
    INSTALL({0});
    struct side *a = side_open(GIVEN(VERBS)), *b = side_open(GIVEN(VERBS));
    weft_region *region = lease(a, b);
    weft_op op = {0};
    while (weft_worker_arm(a->worker) != WEFT_OK)
        weft_progress(a->worker);
    assert_status(weft_get(peer_of(a, b), test_alloc(8), 8, weft_region_key(region), 0, &op),
                  WEFT_PENDING);
    assert_status(weft_worker_arm(a->worker), WEFT_AGAIN);
    assert_ok(weft_wait(&op));
    weft_region_close(region);
    close_all();
}

TEST(a_target_keeps_no_connection_of_the_clients_that_have_left) {
    INSTALL({0});
    struct side *server = side_open(GIVEN(VERBS));
    assert_ok(transfer(side_open(GIVEN(VERBS)), server, 8));
    for (int i = 0; i < 3; i++) {
        weft_region_close(lease(side_open(GIVEN(VERBS)), server));
        close_last();
    }
    while (adapters_counts().connections > 2)
        weft_progress(server->worker);
    close_all();
}

static const char *const deaths[] = {"silent", "refusing"};

TEST_EACH(a_device_that_has_died_holds_up_no_cancel_and_no_close, deaths) {
    INSTALL({0});
    const char *const *settings = GIVEN(VERBS, "WEFT_LINGER=0");
    struct side *a = side_open(settings), *b = side_open(settings);
    weft_region *region = lease(a, b);
    weft_op op = {0};
    adapters_kill(!strcmp(test_variant(), "refusing"));
    assert_status(weft_get(peer_of(a, b), test_alloc(8), 8, weft_region_key(region), 0, &op),
                  WEFT_PENDING);
    weft_cancel(&op);
    assert_status(weft_test(&op), WEFT_ERR_CANCELLED);
    weft_region_close(region);
    close_all();
}

/* Together they send more packets than there are receives. */
TEST(senders_can_close_while_their_receiver_is_away_and_its_memory_does_not_grow) {
    enum { SENDERS = 12, EACH = 20, SIZE = 5000 };
    INSTALL({0});
    struct side *root = side_open(GIVEN(VERBS));
    char *bytes = test_alloc(SIZE);
    uint64_t locked = 0;
    for (uint64_t i = 0; i < SENDERS; i++) {
        struct side *sender = side_open(GIVEN(VERBS));
        weft_peer *peer = peer_of(sender, root);
        pattern_fill(bytes, SIZE, i);
        for (int j = 0; j < EACH; j++)
            assert_ok(weft_send(peer, bytes, SIZE, 1, NULL));
        close_last();
        locked = i ? locked : adapters_counts().locked;
    }
    assert_int_equal(adapters_counts().locked, locked);
    unsigned got[SENDERS] = {0};
    for (int i = 0; i < SENDERS * EACH; i++) {
        assert_ok(weft_recv(root->worker, NULL, bytes, SIZE, 1, NULL));
        for (uint64_t sender = 0; sender < SENDERS; sender++)
            got[sender] += pattern_mismatch(bytes, SIZE, sender) == SIZE;
    }
    for (int i = 0; i < SENDERS; i++)
        assert_int_equal(got[i], EACH);
    close_all();
}

/* ---- Costs: docs/design/rdma.md has these figures ---- */

static void assert_each_had(uint64_t count, uint64_t messages, double expected) {
    double each = (double)count / (double)messages;
    if (each < expected * 0.9 - 0.03 || each > expected * 1.1 + 0.03)
        test_fail("each message had %.2f where %.2f were expected", each, expected);
}

enum verb { TAGGED, ACTIVE, STREAM, PUT, GET, ADD };

static const char *const kinds[] = {"tagged-8",    "tagged-1K", "tagged-16000", "tagged-1M-copied",
                                    "tagged-1M",   "active-8",  "stream-8",     "put-8",
                                    "put-1M",      "get-8",     "get-1M",       "add-8",
                                    "add-8-by-nic"};

static const struct cost {
    enum verb verb;
    size_t size;
    double posts, packets, inlined, send_completions;
} costs[COUNT_OF(kinds)] = {{TAGGED, 8, 1.06, 1.06, 1.06, 0.06},
                            {TAGGED, KIB, 1.06, 1.06, 0.06, 1},
                            {TAGGED, 16000, 1.1, 1.1, 0.1, 1},
                            {TAGGED, MIB, 23, 70, 6, 17},
                            {TAGGED, MIB, 3, 2, 2, 1.12},
                            {ACTIVE, 8, 1.06, 1.06, 1.06, 0.06},
                            {STREAM, 8, 1.06, 1.06, 1.06, 0.06},
                            {PUT, 8, 2, 2, 2, 0.12},
                            {PUT, MIB, 1, 0, 0, 1},
                            {GET, 8, 1, 0, 0, 1},
                            {GET, MIB, 1, 0, 0, 1},
                            {ADD, 8, 2, 2, 2, 0.12},
                            {ADD, 8, 1, 0, 0, 1}};

static struct {
    const struct cost *cost;
    weft_peer *to, *from;
    char *here, *there;
    uint64_t key, flags;
    bool handled;
} measured;

static void take_active(void *user, weft_message *message, const weft_envelope *envelope) {
    (void)user;
    memcpy(measured.there, envelope->body, envelope->length);
    weft_message_release(message);
    measured.handled = true;
}

static weft_status post_measured(weft_op *op) {
    static const uint64_t one = 1;
    const size_t size = measured.cost->size;
    switch (measured.cost->verb) {
    case TAGGED:
        return weft_send(measured.to, measured.here, size, 1, op);
    case ACTIVE:
        return weft_am_send(measured.to, 1, measured.here, size, op);
    case STREAM:
        return weft_stream_send(measured.to, measured.here, size, op);
    case PUT:
        return weft_put_with(measured.to,
                             WEFT_ARGS(weft_rma_args, .flags = WEFT_DELIVERED, .key = measured.key,
                                       .buffer = {.base = measured.here, .length = size}),
                             op);
    case GET:
        return weft_get(measured.to, measured.here, size, measured.key, 0, op);
    default:
        return weft_atomic_with(measured.to,
                                WEFT_ARGS(weft_atomic_args, .flags = measured.flags,
                                          .kind = WEFT_ATOMIC_ADD, .type = WEFT_U64, .count = 1,
                                          .operand = &one, .old = measured.here,
                                          .key = measured.key),
                                op);
    }
}

/* One at a time, each to its end. */
static void repeat(unsigned count) {
    static weft_op op, receive;
    enum verb verb = measured.cost->verb;
    while (count--) {
        weft_status posted =
            verb == TAGGED
                ? weft_recv(sides[1].worker, NULL, measured.there, measured.cost->size, 1, &receive)
            : verb == STREAM
                ? weft_stream_recv(measured.from, measured.there, measured.cost->size, &receive)
                : WEFT_OK;
        measured.handled = verb != ACTIVE;
        assert_ok(await(post_measured(&op), &op));
        assert_ok(await(posted, &receive));
        while (!measured.handled)
            weft_progress(sides[0].worker), weft_progress(sides[1].worker);
    }
}

TEST_EACH(the_posts_and_completions_are_those_of_the_manual, kinds) {
    size_t row = 0;
    while (strcmp(kinds[row], test_variant()) != 0)
        row++;
    const struct cost *cost = measured.cost = &costs[row];
    INSTALL({0});
    const char *const *settings =
        GIVEN(VERBS, strstr(kinds[row], "copied") ? "WEFT_ZERO_COPY=off" : NULL);
    struct side *a = side_open(settings), *b = side_open(settings);
    weft_region *region;
    measured.to = peer_of(a, b);
    measured.from = peer_of(b, a);
    measured.here = test_alloc(cost->size);
    measured.there = test_alloc(cost->size);
    measured.flags = strstr(kinds[row], "by-nic") ? WEFT_NIC_ATOMICS : 0;
    assert_ok(weft_am_handle(b->worker, 1, take_active, NULL));
    assert_ok(weft_region_open(b->context,
                               WEFT_ARGS(weft_region_args, .flags = measured.flags,
                                         .base = measured.there, .length = cost->size),
                               &region));
    measured.key = weft_region_key(region);
    unsigned count = cost->size < MIB ? 256 : 16;
    repeat(count);
    pattern_fill(cost->verb == GET ? measured.there : measured.here, cost->size, 1);
    /* bench/rdma-costs counts the instructions between these two looks. */
    struct adapter_counts before = adapters_counts();
    repeat(count);
    struct adapter_counts after = adapters_counts();
    print_message("%u calls\n", count);
    if (cost->verb == ADD)
        assert_memory_equal(measured.there, &(uint64_t){2 * count}, 8);
    else
        assert_pattern(cost->verb == GET ? measured.here : measured.there, cost->size, 1);
    assert_each_had(after.posts - before.posts, count, cost->posts);
    assert_each_had(after.receive_completions - before.receive_completions, count, cost->packets);
    assert_each_had(after.inlined - before.inlined, count, cost->inlined);
    assert_each_had(after.send_completions - before.send_completions, count,
                    cost->send_completions);
    weft_region_close(region);
    close_all();
}

TEST(a_burst_shares_packets_and_needs_no_further_call) {
    enum { COUNT = 1000 };
    INSTALL({0});
    struct side *a = side_open(GIVEN(VERBS)), *b = side_open(GIVEN(VERBS));
    assert_ok(transfer(a, b, 8));
    weft_peer *peer = peer_of(a, b);
    weft_op *ops = test_alloc(COUNT * sizeof *ops);
    uint64_t before = adapters_counts().posts, sent = 0;
    for (uint64_t *numbers = test_alloc(8 * COUNT); sent < COUNT; sent++) {
        numbers[sent] = sent;
        assert_true(weft_send(peer, &numbers[sent], 8, 1, &ops[sent]) >= WEFT_OK);
        if (!list_empty(&peer->out[CHANNEL_TAG].queue))
            break; /* the window is full */
    }
    for (uint64_t i = 0, got; i < sent; i++) {
        assert_ok(weft_recv(b->worker, NULL, &got, 8, 1, NULL));
        assert_int_equal(got, i);
    }
    for (uint64_t i = 0; i < sent; i++)
        assert_ok(weft_wait(&ops[i]));
    /* Slow sends are no burst, and go one by one until the window is full. */
    assert_true(sent >= 60);
    assert_true(SANITIZED || adapters_counts().posts - before < sent / 4);
    close_all();
}
