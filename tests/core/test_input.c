/* Bad input: each call says what is wrong, posts nothing, and leaves the worker usable. */
#include <string.h>

#include "cm/address.h"
#include "proto/parties.h"

static const char *const one_path[] = {"shm"};
static const char *const real_transports[] = {"shm", "tcp"};

#define assert_refused(call, status, words)                                                        \
    (assert_status(call, status), assert_contains(weft_last_error(), words))
#define assert_invalid(call, words) assert_refused(call, WEFT_ERR_INVALID, words)

static char byte;

static void never_called(void *user, weft_message *message, const weft_envelope *envelope) {
    (void)user, (void)message, (void)envelope;
    test_fail("a refused handler ran");
}

TEST_EACH(null_is_named_in_the_sentence, one_path) {
    parties_open(2, NULL);
    const weft_send_args *send = WEFT_ARGS(weft_send_args, .tag = 1);
    const weft_recv_args *recv = WEFT_ARGS(weft_recv_args, .tag = 1);
    weft_worker *worker;
    weft_peer *peer;
    weft_address address;
    assert_invalid(weft_context_open(NULL, NULL), "context");
    assert_invalid(weft_context_describe(NULL, NULL, NULL), "context");
    assert_invalid(weft_context_describe(a.context, NULL, NULL), "function");
    assert_invalid(weft_worker_open(NULL, NULL, &worker), "context");
    assert_invalid(weft_worker_open(a.context, NULL, NULL), "place for the worker");
    assert_invalid(weft_worker_address(NULL, &address), "worker");
    assert_invalid(weft_worker_address(a.worker, NULL), "place for the address");
    assert_invalid(weft_progress(NULL), "weft_progress");
    assert_invalid(weft_worker_wait(NULL, 0), "weft_worker_wait");
    assert_invalid(weft_worker_fd(NULL), "weft_worker_fd");
    assert_invalid(weft_worker_arm(NULL), "weft_worker_arm");
    assert_invalid(weft_test(NULL), "weft_test");
    assert_invalid(weft_wait(NULL), "weft_wait");
    assert_invalid(weft_peer_open(NULL, &b.address, sizeof b.address, &peer), "the worker");
    assert_invalid(weft_peer_open(a.worker, NULL, sizeof b.address, &peer), "address is NULL");
    assert_invalid(weft_peer_open(a.worker, &b.address, sizeof b.address, NULL), "place");
    assert_invalid(weft_peer_watch(NULL, NULL), "the peer");
    assert_invalid(weft_peer_query(NULL, WEFT_ARGS(weft_peer_info, .identity = 0)), "the peer");
    assert_invalid(weft_peer_query(a.b, NULL), "place");
    assert_invalid(weft_send(NULL, &byte, 1, 1, NULL), "weft_send: the peer");
    assert_invalid(weft_am_send(NULL, 1, &byte, 1, NULL), "weft_am_send: the peer");
    assert_invalid(weft_stream_send(NULL, &byte, 1, NULL), "weft_stream_send: the peer");
    assert_invalid(weft_send_with(NULL, send, NULL), "the peer");
    assert_invalid(weft_send_with(a.b, NULL, NULL), "argument struct");
    assert_invalid(weft_am_send_with(a.b, NULL, NULL), "argument struct");
    assert_invalid(weft_stream_send_with(a.b, NULL, NULL), "argument struct");
    assert_invalid(weft_recv(NULL, NULL, &byte, 1, 1, NULL), "weft_recv: the worker");
    assert_invalid(weft_recv_with(NULL, recv, NULL), "the worker");
    assert_invalid(weft_recv_with(a.worker, NULL, NULL), "argument struct");
    assert_invalid(weft_probe(NULL, recv, NULL, NULL), "the worker");
    assert_invalid(weft_probe(a.worker, NULL, NULL, NULL), "argument struct");
    assert_invalid(weft_message_recv(NULL, &recv->buffer, NULL), "the message");
    assert_invalid(weft_am_handle(NULL, 1, never_called, NULL), "the worker");
    assert_invalid(weft_stream_recv(NULL, &byte, 1, NULL), "the peer");
    assert_invalid(weft_stream_recv_with(a.b, NULL, NULL), "argument struct");
    assert_invalid(weft_send(a.b, NULL, 1, 1, NULL), "buffer is NULL");
    assert_invalid(weft_am_send(a.b, 1, NULL, 1, NULL), "buffer is NULL");
    assert_invalid(weft_stream_send(a.b, NULL, 1, NULL), "buffer is NULL");
    assert_invalid(weft_recv(a.worker, NULL, NULL, 1, 1, NULL), "buffer is NULL");
    assert_invalid(weft_stream_recv(a.b, NULL, 1, NULL), "buffer is NULL");
    greet();
}

static void *place;

/* Whatever was there before. */
#define assert_cleared(call)                                                                       \
    (place = &byte, assert_status(call, WEFT_ERR_INVALID), assert_null(place))

TEST(a_failed_call_leaves_null_in_the_place_for_its_object) {
    void *at = &place;
    assert_cleared(weft_context_open(WEFT_ARGS(weft_context_args, .flags = 1), at));
    assert_cleared(weft_worker_open(NULL, NULL, at));
    assert_cleared(weft_peer_open(NULL, NULL, 0, at));
    assert_cleared(weft_listen(NULL, NULL, at));
    assert_cleared(weft_accept(NULL, NULL, NULL, 0, at));
    assert_cleared(weft_connect(NULL, NULL, 0, at, NULL));
    assert_cleared(weft_region_open(NULL, NULL, at));
    assert_cleared(weft_map(NULL, 0, at, NULL, NULL));
    assert_cleared(weft_batch_open(NULL, 1, at));
    assert_cleared(weft_team_open(NULL, NULL, at, NULL));
    assert_cleared(weft_team_select(NULL, NULL, 0, 0, at));
    assert_cleared(weft_team_duplicate(NULL, at));
    assert_cleared(weft_team_split(NULL, 0, 0, at, NULL));
    assert_cleared(weft_team_shrink(NULL, at, NULL));
    assert_cleared(weft_collective_prepare(NULL, NULL, at));
}

TEST_EACH(a_layout_of_a_later_version_works_unless_it_uses_a_new_field, one_path) {
    struct {
        weft_layout layout;
        uint64_t later;
    } grown = {.layout = {.size = sizeof grown, .kind = WEFT_LAYOUT_STRIDED, .block = 1}};
    const weft_send_args *args =
        WEFT_ARGS(weft_send_args, .buffer = {.base = &byte, .length = 1, .layout = &grown.layout});
    parties_open(2, NULL);
    greet();
    assert_ok(weft_send_with(a.b, args, NULL));
    grown.later = 1;
    assert_refused(weft_send_with(a.b, args, NULL), WEFT_ERR_UNSUPPORTED, "newer Weft");
}

TEST(closing_null_does_nothing) {
    weft_context_close(NULL);
    weft_worker_close(NULL);
    weft_worker_wake(NULL);
    weft_peer_close(NULL);
    weft_peer_release(NULL);
    weft_message_release(NULL);
    weft_cancel(NULL);
    assert_null(weft_peer_retain(NULL));
    assert_null(weft_worker_context(NULL));
    assert_string_equal(weft_op_error(NULL), "");
}

TEST_EACH(refused_op_holds_the_status_and_the_sentence_and_gets_no_callback, one_path) {
    parties_open(2, NULL);
    weft_op op = {.callback = weft_cancel};
    assert_invalid(weft_send(a.b, NULL, 1, 1, &op), "buffer is NULL");
    assert_invalid(weft_progress(NULL), "worker");
    assert_contains(weft_op_error(&op), "buffer is NULL");
    assert_invalid(weft_wait(&op), "buffer is NULL");
    assert_int_equal(weft_progress(a.worker), 0);
}

TEST_EACH(unknown_flags_and_sizes_are_refused, one_path) {
    parties_open(2, NULL);
    const uint64_t flag = 1ULL << 40;
    weft_context *context;
    weft_worker *worker;
    const weft_send_args *send = WEFT_ARGS(weft_send_args, .flags = flag);
    const weft_recv_args *recv = WEFT_ARGS(weft_recv_args, .flags = flag);
    const char *words = "unknown flag 0x10000000000";
    assert_invalid(weft_context_open(WEFT_ARGS(weft_context_args, .flags = flag), &context), words);
    assert_invalid(weft_worker_open(a.context, WEFT_ARGS(weft_worker_args, .flags = flag), &worker),
                   words);
    assert_invalid(weft_send_with(a.b, send, NULL), words);
    assert_invalid(weft_am_send_with(a.b, send, NULL), words);
    assert_invalid(weft_stream_send_with(a.b, send, NULL), words);
    assert_invalid(weft_recv_with(a.worker, recv, NULL), words);
    assert_invalid(weft_stream_recv_with(a.b, recv, NULL), words);
    assert_invalid(weft_probe(a.worker, recv, NULL, NULL), words);
    assert_invalid(weft_recv_with(a.worker, WEFT_ARGS(weft_recv_args, .flags = WEFT_PARTIAL), NULL),
                   "unknown flag");
    assert_invalid(
        weft_stream_send_with(a.b, WEFT_ARGS(weft_send_args, .flags = WEFT_HAS_DATA), NULL),
        "unknown flag");
    assert_invalid(weft_send_with(a.b, &(weft_send_args){0}, NULL), "size is 0");
    assert_invalid(weft_recv_with(a.worker, &(weft_recv_args){0}, NULL), "size is 0");
    assert_invalid(weft_peer_query(a.b, &(weft_peer_info){0}), "size");
}

TEST_EACH(a_query_fills_in_only_the_fields_that_its_caller_has, one_path) {
    parties_open(2, NULL);
    greet();
    weft_peer_info info = {.size = offsetof(weft_peer_info, linger_ns), .linger_ns = 7, .full = 7};
    assert_ok(weft_peer_query(a.b, &info));
    assert_true(info.status == WEFT_OK && info.identity && info.linger_ns == 7 && info.full == 7);
    info.size = sizeof info;
    assert_ok(weft_peer_query(a.b, &info));
    assert_true(info.linger_ns != 7 && !info.full);
}

TEST_EACH(arguments_of_an_older_or_newer_weft_work_unless_they_ask_for_more, one_path) {
    parties_open(2, NULL);
    greet();
    struct {
        weft_send_args args;
        uint64_t novelty;
    } newer = {{.size = sizeof newer, .tag = 1}, 1};
    assert_refused(weft_send_with(a.b, &newer.args, NULL), WEFT_ERR_UNSUPPORTED, "newer Weft");
    newer.novelty = 0;
    assert_ok(weft_send_with(a.b, &newer.args, NULL));
    assert_received(start_recv(&b, b.a, 0, 1), b.a, 1, 0);
    weft_send_args older = {.size = offsetof(weft_send_args, space), .tag = 2, .space = 9};
    assert_ok(weft_send_with(a.b, &older, NULL));
    assert_received(start_recv(&b, b.a, 0, 2), b.a, 2, 0);
}

TEST_EACH(arguments_that_do_not_go_together_are_refused, one_path) {
    parties_open(2, NULL);
    weft_op op = {0};
    weft_send_args send = {.size = sizeof send, .flags = WEFT_NOW | WEFT_MATCHED};
    assert_invalid(weft_send_with(a.b, &send, NULL), "WEFT_NOW cannot wait");
    send = (weft_send_args){.size = sizeof send, .header_length = 1};
    assert_invalid(weft_am_send_with(a.b, &send, NULL), "header is NULL");
    send.header = &byte;
    assert_invalid(weft_send_with(a.b, &send, NULL), "other messages none");
    send.header_length = WEFT_MAX_HEADER + 1;
    assert_invalid(weft_am_send_with(a.b, &send, NULL), "8193 bytes");
    assert_invalid(weft_am_send_with(a.b, WEFT_ARGS(weft_send_args, .space = 1), NULL), "space");

    assert_invalid(weft_recv(a.worker, b.a, &byte, 1, 1, NULL), "another worker");
    weft_recv_args recv = {.size = sizeof recv, .handler = never_called};
    assert_invalid(weft_recv_with(a.worker, &recv, NULL), "needs an op");
    assert_invalid(weft_stream_recv_with(a.b, &recv, &op), "no handler");
    recv.buffer = (weft_buffer){.base = &byte, .length = 1};
    assert_invalid(weft_recv_with(a.worker, &recv, &op), "no buffer");
    assert_invalid(
        weft_stream_recv_with(a.b, WEFT_ARGS(weft_recv_args, .flags = WEFT_PARTIAL), NULL),
        "needs an op");
}

TEST_EACH(bad_layouts_and_memory_kinds_are_refused, one_path) {
    parties_open(2, NULL);
    const size_t size = sizeof(weft_layout);
    const weft_iovec few = {&byte, 1}, absent = {NULL, 2};
    const struct {
        weft_layout layout;
        const char *words;
    } cases[] = {
        {{.kind = WEFT_LAYOUT_STRIDED}, "layout's size"},
        {{size, .kind = 9}, "layout kind 9"},
        {{size, WEFT_LAYOUT_IOVEC, .piece_count = 1}, "list of pieces"},
        {{size, WEFT_LAYOUT_IOVEC, &few, .piece_count = 1}, "pieces hold 1"},
        {{size, WEFT_LAYOUT_IOVEC, &absent, .piece_count = 1}, "piece 0"},
        {{size, .kind = WEFT_LAYOUT_STRIDED}, "block is 0"},
        {{size, .kind = WEFT_LAYOUT_CALLBACKS}, "pack callback"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        weft_buffer buffer = {.base = &byte, .length = 2, .layout = &cases[i].layout};
        assert_invalid(weft_send_with(a.b, WEFT_ARGS(weft_send_args, .buffer = buffer), NULL),
                       cases[i].words);
        assert_invalid(weft_recv_with(a.worker, WEFT_ARGS(weft_recv_args, .buffer = buffer), NULL),
                       cases[i].words);
    }
    assert_invalid(weft_send_with(a.b, WEFT_ARGS(weft_send_args, .buffer.memory = 9), NULL),
                   "memory kind 9");
    assert_refused(
        weft_send_with(a.b, WEFT_ARGS(weft_send_args, .buffer.memory = WEFT_MEMORY_CUDA), NULL),
        WEFT_ERR_UNSUPPORTED, "host memory");
}

TEST_EACH(truncated_foreign_and_newer_addresses_are_refused, one_path) {
    parties_open(2, NULL);
    weft_peer *peer = a.b;
    for (size_t size = 0; size < sizeof b.address; size++)
        assert_invalid(weft_peer_open(a.worker, &b.address, size, &peer), "truncated");
    assert_null(peer);
    weft_address address = {"tcp://a-host:7000"};
    assert_invalid(weft_peer_open(a.worker, &address, sizeof address, &peer), "foreign");
    address = b.address;
    address.bytes[1] = 99;
    assert_refused(weft_peer_open(a.worker, &address, sizeof address, &peer), WEFT_ERR_VERSION,
                   test_format("version 99, and this Weft reads version %d", ADDRESS_VERSION));
}

TEST_EACH(wrong_secret_is_refused_and_the_right_one_then_works, real_transports) {
    parties_open(2, NULL);
    struct post *from_anyone = start_recv(&b, NULL, SMALL, 1);
    struct address_parts parts = address_unpack(&b.address);
    parts.secret[0] ^= 1;
    weft_address wrong = address_pack(&parts);
    weft_peer_release(a.b);
    assert_ok(weft_peer_open(a.worker, &wrong, sizeof wrong, &a.b));
    struct post *send = start_send(a.b, 1, 1, 0);
    /* Without the secret, a local worker's socket cannot even be found. */
    assert_ends(send, strcmp(test_variant(), "tcp") == 0 ? WEFT_ERR_DENIED : WEFT_ERR_UNREACHABLE);
    assert_contains(weft_op_error(&send->op), "secret");
    assert_pending(from_anyone);
    weft_peer_release(a.b);
    assert_ok(weft_peer_open(a.worker, &b.address, sizeof b.address, &a.b));
    start_send(a.b, SMALL, 1, 0);
    assert_received(from_anyone, b.a, 1, SMALL);
}
