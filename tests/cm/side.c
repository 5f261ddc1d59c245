/* The steps that tests of connections have in common. */
#include "cm/side.h"

#include <stdlib.h>
#include <string.h>

#include "support/ranks.h"

struct side *side_open_with(const char *const *settings) {
    struct side *side = test_alloc(sizeof *side);
    assert_ok(
        weft_context_open(WEFT_ARGS(weft_context_args, .settings = settings), &side->context));
    assert_ok(weft_worker_open(side->context, NULL, &side->worker));
    return side;
}

void side_close(struct side *side) {
    weft_listener_close(side->listener);
    weft_worker_close(side->worker);
    weft_context_close(side->context);
    *side = (struct side){0};
}

const char *variant_setting(void) {
    return strcmp(test_variant(), "tcp") == 0 ? "WEFT_TRANSPORTS=tcp" : "WEFT_TRANSPORTS=";
}

static void progress(void *worker) {
    weft_progress(worker);
}

void side_meet(struct side *side) {
    ranks_meet_while(progress, side->worker);
}

weft_peer *side_pair(struct side *side, int other) {
    weft_address mine, all[RANKS_MOST];
    weft_peer *peer;
    assert_ok(weft_worker_address(side->worker, &mine));
    ranks_share(&mine, sizeof mine, all);
    assert_ok(weft_peer_open(side->worker, &all[other], sizeof mine, &peer));
    return peer;
}

uint16_t side_serve(struct side *side, int rank, uint64_t flags) {
    int port = 0, ports[RANKS_MOST];
    if (rank == 0) {
        assert_ok(side_listen(side, NULL, 0, flags));
        port = weft_listener_port(side->listener);
    }
    ranks_share(&port, sizeof port, ports);
    assert_in_range(ports[0], 1, UINT16_MAX);
    return (uint16_t)ports[0];
}

static void on_request(void *user, weft_request *request, const weft_request_info *info) {
    struct side *side = user;
    assert_null(side->request);
    side->requests++;
    side->request = request;
    side->info = info;
}

weft_status side_listen(struct side *side, const char *host, uint16_t port, uint64_t flags) {
    return weft_listen(side->worker,
                       WEFT_ARGS(weft_listen_args, .flags = flags, .host = host, .port = port,
                                 .handler = on_request, .user = side),
                       &side->listener);
}

weft_request *side_await_request(struct side *side) {
    while (!side->request)
        assert_ok(weft_worker_wait(side->worker, WEFT_FOREVER));
    weft_request *request = side->request;
    side->request = NULL;
    return request;
}

weft_peer *side_accept(struct side *side) {
    weft_peer *peer;
    assert_ok(weft_accept(side->worker, side_await_request(side), NULL, 0, &peer));
    return peer;
}

static weft_status try_connect(struct side *side, const char *host, uint16_t port, uint64_t flags,
                               weft_peer **peer) {
    return weft_connect_with(
        side->worker, WEFT_ARGS(weft_connect_args, .flags = flags, .host = host, .port = port),
        peer, NULL);
}

weft_peer *side_connect(struct side *side, const char *host, uint16_t port, uint64_t flags) {
    weft_peer *peer;
    assert_ok(try_connect(side, host, port, flags, &peer));
    return peer;
}

const char *side_connect_fails(struct side *side, const char *host, uint16_t port, uint64_t flags,
                               weft_status status) {
    weft_peer *peer;
    assert_status(try_connect(side, host, port, flags, &peer), status);
    assert_null(peer);
    return test_format("%s", weft_last_error());
}

void side_exchange(struct side *side, weft_peer *peer, size_t size) {
    uint64_t seed = random_u64();
    char *out = malloc(size), *in = calloc(size, 1);
    weft_op receive = {0};
    pattern_fill(out, size, seed);
    assert_true(weft_recv_with(side->worker,
                               WEFT_ARGS(weft_recv_args, .source = peer, .ignore = WEFT_ANY_TAG,
                                         .buffer = {.base = in, .length = size}),
                               &receive) >= WEFT_OK);
    assert_ok(weft_send(peer, out, size, seed, NULL));
    assert_ok(weft_wait(&receive));
    assert_int_equal(receive.length, size);
    assert_pattern(in, size, receive.tag);
    free(out);
    free(in);
}

weft_peer_info peer_info(weft_peer *peer) {
    weft_peer_info info = {.size = sizeof info};
    assert_ok(weft_peer_query(peer, &info));
    return info;
}

const char *peer_ends(weft_peer *peer, weft_status status) {
    assert_status(weft_peer_watch(peer, NULL), status);
    return test_format("%s", weft_last_error());
}
