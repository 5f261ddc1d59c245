/* Promise 4 in a server whose clients come and go, and which neither watches nor closes them. */
#include <malloc.h>
#include <string.h>

#include "promises/self.h"

enum { SERVER, CLIENTS };
enum { REQUEST = 1, UNWANTED };

static const char *const ways[] = {"shm", "tcp", "tcp-keyless"};

static uint64_t way_flags(void) {
    return strstr(test_variant(), "keyless") ? WEFT_KEYLESS | WEFT_ANONYMOUS : 0;
}

static void accept_and_forget(void *unused, weft_request *request, const weft_request_info *info) {
    (void)unused, (void)info;
    weft_peer *client;
    if (weft_accept(self.worker, request, NULL, 0, &client) == WEFT_OK)
        weft_peer_release(client);
}

static weft_listener *listener;
static uint16_t port;

static void open_both(int rank, const char *setting) {
    int ports[2], mine = 0;
    self_open(0, setting);
    if (rank == SERVER) {
        assert_ok(weft_listen(self.worker,
                              WEFT_ARGS(weft_listen_args, .flags = way_flags() & WEFT_KEYLESS,
                                        .host = "127.0.0.1", .handler = accept_and_forget),
                              &listener));
        mine = weft_listener_port(listener);
    }
    ranks_share(&mine, sizeof mine, ports);
    port = (uint16_t)ports[SERVER];
}

static void close_both(void) {
    self_meet();
    weft_listener_close(listener);
    self_close();
}

static weft_peer *connect_anew(weft_worker **worker) {
    weft_peer *server;
    assert_ok(weft_worker_open(self.context, NULL, worker));
    assert_ok(weft_connect_with(
        *worker,
        WEFT_ARGS(weft_connect_args, .flags = way_flags(), .host = "127.0.0.1", .port = port),
        &server, NULL));
    return server;
}

/* One client's life. Returns the status of its unwanted message, if it has one. */
static weft_status visit(uint64_t number, uint64_t unwanted) {
    static uint8_t bytes[30000];
    weft_worker *worker;
    weft_peer *server = connect_anew(&worker);
    weft_status status = WEFT_OK;
    if (unwanted)
        status = weft_send_with(server,
                                WEFT_ARGS(weft_send_args, .flags = WEFT_NOW,
                                          .buffer = {.base = bytes, .length = unwanted},
                                          .tag = UNWANTED),
                                NULL);
    assert_ok(weft_send(server, &number, sizeof number, REQUEST, NULL));
    assert_ok(weft_recv(worker, server, NULL, 0, REQUEST, NULL));
    weft_peer_release(server);
    weft_worker_close(worker);
    return status;
}

/* Returns the client, which is only lent, and sets its number. */
static weft_peer *serve(uint64_t *number) {
    weft_op op = {0};
    if (weft_recv(self.worker, NULL, number, sizeof *number, REQUEST, &op) == WEFT_PENDING)
        assert_ok(weft_wait(&op));
    assert_ok(weft_send(op.source, NULL, 0, REQUEST, NULL));
    return op.source;
}

static uint64_t memory_in_use(void) {
    malloc_trim(0);
    return read_size("/proc/self/status", "RssAnon");
}

/* ---- Clients that leave nothing behind ---- */

enum { WARM = 400, MANY = SANITIZED ? 600 : 1400 };

static void assert_every_call_fails(weft_peer *gone) {
    uint64_t word = 0;
    void *base;
    weft_peer_info info = {.size = sizeof info};
    const weft_recv_args *from = WEFT_ARGS(weft_recv_args, .source = gone);
    const weft_status statuses[] = {
        weft_send(gone, &word, 8, 0, NULL),
        weft_send_with(gone, WEFT_ARGS(weft_send_args, .buffer = {.base = &word, .length = 8}),
                       NULL),
        weft_am_send(gone, 0, &word, 8, NULL),
        weft_stream_send(gone, &word, 8, NULL),
        weft_stream_recv(gone, &word, 8, NULL),
        weft_recv(self.worker, gone, &word, 8, 0, NULL),
        weft_recv_with(self.worker, from, NULL),
        weft_probe(self.worker, from, NULL, NULL),
        weft_put(gone, &word, 8, 1, 0, NULL),
        weft_get(gone, &word, 8, 1, 0, NULL),
        weft_atomic(gone, WEFT_ATOMIC_ADD, 1, &word, 1, 0, NULL),
        weft_map(gone, 1, &base, NULL, NULL),
        weft_flush(self.worker, gone, NULL),
        weft_notify(gone, &(weft_notice){0}, NULL),
        weft_peer_watch(gone, NULL),
        weft_peer_query(gone, &info) == WEFT_OK ? info.status : WEFT_OK,
    };
    for (size_t i = 0; i < COUNT_OF(statuses); i++)
        assert_status(statuses[i], WEFT_ERR_PEER_CLOSED);
    weft_peer_set_user(gone, &word);
    assert_ptr_equal(weft_peer_retain(gone), gone);
    weft_peer_close(gone);
    weft_peer_release(gone);
}

static void come_and_go(int rank, void *unused) {
    (void)unused;
    weft_peer **sources = test_alloc(MANY * sizeof(weft_peer *));
    uint64_t before = 0, number;
    memset(sources, 1, MANY * sizeof(weft_peer *));
    open_both(rank, NULL);
    for (uint64_t i = 0; i < MANY; i++) {
        if (i == WARM)
            before = memory_in_use();
        if (rank == SERVER)
            sources[i] = serve(&number);
        else
            assert_ok(visit(i, 0));
    }
    self_meet();
    if (rank == SERVER) {
        progress_for(20 * MILLISECOND);
        assert_true(SANITIZED || memory_in_use() < before + 100 * (MANY - WARM));
        /* No later client has taken an earlier one's address, and the last are still known. */
        for (uint64_t i = 1; i < MANY; i++)
            assert_ptr_not_equal(sources[i], sources[0]);
        weft_peer_info info = {.size = sizeof info};
        assert_ok(weft_peer_query(sources[MANY - 100], &info));
        assert_int_not_equal(info.identity, 0);
        for (uint64_t i = 0; i < MANY; i += 7)
            assert_every_call_fails(sources[i]);
    }
    close_both();
}

TEST_EACH(clients_that_nobody_holds_cost_nothing_and_their_sources_stay_safe, ways) {
    ranks_run(2, come_and_go, NULL);
}

/* ---- Clients that leave messages behind ---- */

enum { LAST = 1 << 30 };

/* Returns how many have left their message before one had to wait. */
static uint64_t fill_budget(uint64_t size) {
    uint64_t count = 0;
    while (visit(count, size) == WEFT_OK)
        assert_true(++count < 2 * MIB / size);
    return count;
}

static void leave_messages(int rank, void *unused) {
    (void)unused;
    enum { SIZE = 30000 };
    uint64_t left[2], count = 0, number = 0;
    open_both(rank, "WEFT_BUDGET=1M");
    for (int round = 0; round < 2; round++) {
        if (rank == CLIENTS) {
            count = fill_budget(SIZE);
            assert_in_range(count, MIB / SIZE * 3 / 4, MIB / SIZE + 4);
            assert_ok(visit(LAST, 0)); /* a client whose messages are wanted is still served */
        }
        for (number = 0; rank == SERVER && number != LAST;)
            serve(&number);
        ranks_share(&count, sizeof count, left);
        /* Nothing was dropped, and receiving it makes room for the next round. */
        for (uint64_t i = 0; rank == SERVER && i < left[CLIENTS]; i++)
            assert_ok(weft_recv(self.worker, NULL, test_alloc(SIZE), SIZE, UNWANTED, NULL));
        self_meet();
    }
    close_both();
}

TEST_EACH(messages_of_departed_clients_count_against_the_budget, ways) {
    ranks_run(2, leave_messages, NULL);
}

static void receive_stream(weft_peer *from, uint64_t flags, uint64_t size) {
    uint8_t *bytes = test_alloc(size);
    const weft_recv_args *args =
        WEFT_ARGS(weft_recv_args, .flags = flags, .buffer = {.base = bytes, .length = size});
    weft_status status;
    while ((status = weft_stream_recv_with(from, args, NULL)) == WEFT_AGAIN)
        progress_for(100 * MICROSECOND);
    assert_ok(status);
    assert_pattern(bytes, size, size);
}

static void stream_past_full_budget(int rank, void *flags) {
    static const uint64_t sizes[] = {8, 5000, LARGE};
    uint64_t number = 0;
    open_both(rank, "WEFT_BUDGET=1M");
    if (rank == CLIENTS) {
        weft_worker *worker;
        uint8_t *bytes = test_alloc(LARGE);
        fill_budget(30000);
        weft_peer *server = connect_anew(&worker);
        assert_ok(weft_send(server, &(uint64_t){LAST}, sizeof number, REQUEST, NULL));
        for (size_t i = 0; i < COUNT_OF(sizes); i++) {
            pattern_fill(bytes, sizes[i], sizes[i]);
            assert_ok(weft_stream_send(server, bytes, sizes[i], NULL));
        }
        weft_peer_release(server);
        weft_worker_close(worker);
    } else {
        weft_peer *client = NULL;
        while (number != LAST)
            client = serve(&number);
        progress_for(10 * MILLISECOND); /* its sender is waiting by the time of the first receive */
        for (size_t i = 0; i < COUNT_OF(sizes); i++)
            receive_stream(client, *(uint64_t *)flags, sizes[i]);
    }
    close_both();
}

TEST_EACH(a_stream_that_is_read_flows_while_departed_clients_fill_the_budget, ways) {
    ranks_run(2, stream_past_full_budget, &(uint64_t){0});
    ranks_run(2, stream_past_full_budget, &(uint64_t){WEFT_NOW});
}

static void leave_streams(int rank, void *unused) {
    (void)unused;
    enum { SIZE = 30000 };
    const weft_send_args *args =
        WEFT_ARGS(weft_send_args, WEFT_NOW, .buffer = {.base = test_alloc(SIZE), .length = SIZE});
    open_both(rank, "WEFT_BUDGET=1M");
    for (uint64_t sent = 0; rank == CLIENTS && sent < 3 * MIB; sent += SIZE) {
        weft_worker *worker;
        weft_peer *server = connect_anew(&worker);
        assert_ok(weft_stream_send_with(server, args, NULL));
        weft_peer_release(server);
        weft_worker_close(worker);
    }
    close_both();
}

static const char *const keyless[] = {"tcp-keyless"};

TEST_EACH(streams_that_nobody_could_read_any_more_are_not_kept, keyless) {
    ranks_run(2, leave_streams, NULL);
}
