/* What becomes of requests, endpoints and peers that the client has let go of, or that have gone.
 */
#include <arpa/inet.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "frontend/ucp/pair.h"
#include "support/ranks.h"

#define ALL UINT64_MAX
enum { LONG = 8 << 20 };

static ucp_ep_params_t way_to(const void *address) {
    return (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
}

/* ---- Requests ---- */

static void release_own(void *request, ucs_status_t status, void *calls) {
    assert_int_equal(status, UCS_OK);
    ++*(int *)calls;
    ucp_request_release(request);
}

TEST(a_request_that_is_released_twice_is_handed_out_once) {
    void (*const releases[])(void *) = {ucp_request_release, ucp_request_free};
    char in;
    pair_open(UCS_THREAD_MODE_SINGLE);
    for (int way = 0; way < 4; way++) {
        int calls = 0;
        void *send = ucp_tag_send_sync_nbx(
            a.ep, "x", 1, 1, PARAM(NOTED, .cb.send = release_own, .user_data = &calls));
        if (way / 2)
            ucp_request_release(send);
        assert_done(ucp_tag_recv_nbx(b.worker, &in, 1, 1, ALL, &plain));
        PROGRESS_UNTIL(calls);
        releases[way % 2](send);
        void *first = ucp_tag_recv_nbx(a.worker, &in, 1, 2, ALL, &plain);
        void *second = ucp_tag_recv_nbx(a.worker, &in, 1, 2, ALL, &plain);
        assert_ptr_not_equal(first, second);
        ucp_request_cancel(a.worker, first);
        ucp_request_cancel(a.worker, second);
        assert_int_equal(finished(first), UCS_ERR_CANCELED);
        assert_int_equal(finished(second), UCS_ERR_CANCELED);
    }
    pair_close();
}

/* ---- Freed sends, between two processes ---- */

static void meet_the_other(int me, ucs_thread_mode_t mode) {
    char mine[RANKS_SHARE_SIZE], all[2][RANKS_SHARE_SIZE];
    ucp_address_t *address;
    size_t length;
    party_open(&a, mode);
    assert_int_equal(ucp_worker_get_address(a.worker, &address, &length), UCS_OK);
    memcpy(mine, address, sizeof mine);
    ucp_worker_release_address(a.worker, address);
    ranks_share(mine, sizeof mine, all);
    party_connect(&a, way_to(all[!me]));
}

enum ending { DESTROY, CLOSE_AND_DESTROY, STAY_AWAY, STAY_AWAY_LOCKED, ENDINGS };

static void send_and_let_go(int me, void *argument) {
    static const size_t sizes[] = {8, LONG, 8000, 100000};
    enum ending ending = *(enum ending *)argument;
    char *bytes = patterned(LONG, me);
    meet_the_other(me, ending == STAY_AWAY_LOCKED ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE);
    if (me == 1)
        sleep_ms(200);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        if (me == 1) {
            memset(bytes, 0, sizes[i]);
            assert_done(ucp_tag_recv_nbx(a.worker, bytes, sizes[i], i, ALL, &plain));
            assert_pattern(bytes, sizes[i], 0);
            continue;
        }
        void *send = ucp_tag_send_nbx(a.ep, bytes, sizes[i], i, &plain);
        if (send && ending != CLOSE_AND_DESTROY)
            ucp_request_free(send);
    }
    if (me == 0 && ending == CLOSE_AND_DESTROY)
        assert_done(ucp_ep_close_nbx(a.ep, &plain));
    if (ending >= STAY_AWAY)
        ranks_meet();
    pair_close();
}

TEST_EACH(sends_that_were_let_go_of_reach_a_late_receiver, transports) {
    for (enum ending ending = DESTROY; ending < ENDINGS; ending++)
        ranks_run(2, send_and_let_go, &ending);
}

static void send_what_nobody_wants(int me, void *both) {
    meet_the_other(me, UCS_THREAD_MODE_SINGLE);
    double start = now_seconds();
    if (me == 0 || both)
        ucp_request_free(ucp_tag_send_nbx(a.ep, patterned(LONG, 1), LONG, 1, &plain));
    if (me == 0 || both)
        pair_close();
    assert_true(now_seconds() - start < 8);
    ranks_meet();
    pair_close();
}

TEST_EACH(freed_sends_that_nobody_receives_let_the_worker_go, transports) {
    ranks_run(2, send_what_nobody_wants, "both");
    setenv("WEFT_LINGER", "200ms", 1);
    ranks_run(2, send_what_nobody_wants, NULL);
}

/* ---- An owner that has died ---- */

static void outlive_the_owner(int me, void *unused) {
    (void)unused;
    struct {
        uint64_t address;
        char key[64];
    } mine, all[2];
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .length = 8,
                                   .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h memh;
    ucp_rkey_h rkey;
    void *packed;
    size_t size;
    meet_the_other(me, UCS_THREAD_MODE_SINGLE);
    assert_int_equal(ucp_mem_map(a.context, &params, &memh), UCS_OK);
    assert_int_equal(ucp_mem_query(memh, &attr), UCS_OK);
    assert_int_equal(ucp_rkey_pack(a.context, memh, &packed, &size), UCS_OK);
    mine.address = (uintptr_t)attr.address;
    memcpy(mine.key, packed, size);
    ucp_rkey_buffer_release(packed);
    ranks_share(&mine, sizeof mine, all);
    if (me == 1)
        pause(); /* until it is killed */
    assert_int_equal(ucp_ep_rkey_unpack(a.ep, all[1].key, &rkey), UCS_OK);
    assert_int_equal(ucp_put(a.ep, "x", 1, all[1].address, rkey), UCS_OK);
    ranks_kill(1);
    assert_int_equal(ucp_worker_flush(a.worker), UCS_ERR_CONNECTION_RESET);
    assert_int_equal(ucp_put(a.ep, "x", 1, all[1].address, rkey), UCS_ERR_CONNECTION_RESET);
    assert_int_equal(ucp_ep_flush(a.ep), UCS_ERR_CONNECTION_RESET);
    ucp_rkey_destroy(rkey);
    ucp_mem_unmap(a.context, memh);
    pair_close();
}

TEST(a_flush_after_the_death_of_a_mapped_owner_fails) {
    test_skip_under_qemu_user("has no robust futexes");
    ranks_run(2, outlive_the_owner, NULL);
}

/* ---- Clients that come and go. `b` is the server. ---- */

static ucp_ep_h first_reply_ep;
static ucp_ep_params_t way_to_server;
static size_t served;

static ucs_status_t serve(void *unused, const void *header, size_t header_length, void *data,
                          size_t length, const ucp_am_recv_param_t *param) {
    (void)unused, (void)header, (void)header_length, (void)data, (void)length;
    served++;
    if (!(param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP))
        return UCS_OK;
    if (!first_reply_ep)
        first_reply_ep = param->reply_ep;
    void *send = ucp_tag_send_nbx(param->reply_ep, "x", 1, 1, &plain);
    if (UCS_PTR_IS_PTR(send))
        ucp_request_free(send);
    return UCS_OK;
}

static void accept_client(ucp_conn_request_h request, void *with_handler) {
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                              .conn_request = request};
    if (with_handler)
        party_connect(&b, params);
    else
        assert_int_equal(ucp_ep_create(b.worker, &params, &b.ep), UCS_OK);
}

static void open_server(const char *kind) {
    static struct sockaddr_in home = {.sin_family = AF_INET};
    static ucp_listener_attr_t place = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    home.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_AM | UCP_FEATURE_TAG | UCP_FEATURE_STREAM};
    assert_int_equal(ucp_init(&wanted, NULL, &b.context), UCS_OK);
    assert_int_equal(ucp_init(&wanted, NULL, &a.context), UCS_OK);
    assert_int_equal(ucp_worker_create(b.context, &(ucp_worker_params_t){0}, &b.worker), UCS_OK);
    ucp_worker_set_am_recv_handler(b.worker, &(ucp_am_handler_param_t){ALL, 1, 0, serve, NULL});
    if (!strstr(kind, "listener")) {
        ucp_address_t *address;
        size_t length;
        assert_int_equal(ucp_worker_get_address(b.worker, &address, &length), UCS_OK);
        way_to_server = way_to(memcpy(test_alloc(length), address, length));
        ucp_worker_release_address(b.worker, address);
        return;
    }
    ucp_listener_h listener;
    ucp_listener_params_t params = {UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                        UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                    {(struct sockaddr *)&home, sizeof home},
                                    .conn_handler = {accept_client, strstr(kind, "handler")}};
    assert_int_equal(ucp_listener_create(b.worker, &params, &listener), UCS_OK);
    assert_int_equal(ucp_listener_query(listener, &place), UCS_OK);
    way_to_server =
        (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
                          .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                          .sockaddr = {(struct sockaddr *)&place.sockaddr, sizeof place.sockaddr}};
}

static void *destroy_worker(void *worker) {
    ucp_worker_destroy(worker);
    return NULL;
}

/* Over TCP it waits for the server's side, which therefore goes on meanwhile. */
static void client_leaves(void) {
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, destroy_worker, a.worker), 0);
    a.worker = NULL;
    while (pthread_tryjoin_np(thread, NULL))
        pair_progress(), sched_yield();
}

static void one_client(const char *kind) {
    bool replies = strstr(kind, "reply");
    size_t before = served;
    char in;
    assert_int_equal(ucp_worker_create(a.context, &(ucp_worker_params_t){0}, &a.worker), UCS_OK);
    party_connect(&a, way_to_server);
    if (strstr(kind, "listener")) /* nobody reads this */
        assert_done(ucp_stream_send_nbx(a.ep, "x", 1, &plain));
    if (strstr(kind, "unread"))
        assert_done(ucp_stream_send_nbx(a.ep, "abc", 3, &plain));
    assert_done(ucp_am_send_nbx(
        a.ep, 1, NULL, 0, "x", 1,
        PARAM(UCP_OP_ATTR_FIELD_FLAGS, .flags = replies ? UCP_AM_SEND_FLAG_REPLY : 0)));
    PROGRESS_UNTIL(served > before);
    if (replies)
        assert_done(ucp_tag_recv_nbx(a.worker, &in, 1, 1, ALL, &plain));
    client_leaves();
    PROGRESS_UNTIL(b.error || !strstr(kind, "handler"));
    if (b.ep)
        assert_done(ucp_ep_close_nbx(b.ep, &plain));
    b.ep = NULL;
    b.error = UCS_OK;
}

/* The heap, and the private pages outside it. */
static size_t memory_when_calm(size_t *resident) {
    for (int calm = 0; calm < 20; calm = ucp_worker_progress(b.worker) ? 0 : calm + 1)
        sleep_ms(1);
    char line[128];
    FILE *status = fopen("/proc/self/status", "re");
    assert_non_null(status);
    while (fgets(line, sizeof line, status))
        if (!strncmp(line, "RssAnon:", strlen("RssAnon:")))
            *resident = strtoul(line + strlen("RssAnon:"), NULL, 10) << 10;
    (void)fclose(status);
    return mallinfo2().uordblks;
}

static const char *const client_kinds[] = {"reply-shm", "reply-tcp", "silent-shm", "listener-tcp",
                                           "listener-handler-reply-tcp"};

TEST_EACH(a_server_keeps_nothing_of_departed_clients, client_kinds) {
    const char *kind = test_variant();
    size_t resident_before = 0, resident = 0;
    test_allow_seconds(180);
    setenv("WEFT_TRANSPORTS", strrchr(kind, '-') + 1, 1);
    open_server(kind);
    for (int i = 0; i < (SANITIZED ? 10 : 400); i++) /* Weft keeps the last 256 peers that ended */
        one_client(kind);
    size_t heap = memory_when_calm(&resident_before);
    for (int i = 0; i < (SANITIZED ? 100 : 2000); i++)
        one_client(kind);
    if (!SANITIZED) { /* which has an allocator of its own */
        assert_in_range(memory_when_calm(&resident), 0, heap + 32 * KIB);
        assert_in_range(resident, 1, resident_before + 600 * KIB);
    }
    pair_close();
}

TEST(a_departed_clients_unread_stream_takes_little_memory_and_can_be_read) {
    enum { CLIENTS = 100 };
    size_t resident;
    open_server("reply");
    one_client("reply");
    size_t heap = memory_when_calm(&resident);
    for (int i = 0; i < CLIENTS; i++)
        one_client("reply-unread");
    assert_in_range(memory_when_calm(&resident), 0, heap + 8 * KIB * CLIENTS);
    ucp_stream_poll_ep_t ready[CLIENTS];
    assert_int_equal(ucp_stream_worker_poll(b.worker, ready, CLIENTS, 0), CLIENTS);
    for (int i = 0; i < CLIENTS; i++) {
        char in[3];
        size_t length;
        assert_done(ucp_stream_recv_nbx(
            ready[i].ep, in, 3, &length,
            PARAM(UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL)));
        assert_memory_equal(in, "abc", 3);
    }
    pair_close();
}

TEST(a_reply_endpoint_that_was_kept_refuses_calls_once_its_client_has_gone) {
    size_t unused;
    open_server("reply");
    for (int i = 0; i < 40; i++)
        one_client("reply");
    memory_when_calm(&unused);
    ucp_ep_h ep = first_reply_ep;
    assert_int_equal(finished(ucp_tag_send_nbx(ep, "x", 1, 1, &plain)), UCS_ERR_CONNECTION_RESET);
    assert_int_equal(finished(ucp_am_send_nbx(ep, 1, NULL, 0, "x", 1, &plain)),
                     UCS_ERR_CONNECTION_RESET);
    assert_int_equal(finished(ucp_stream_send_nbx(ep, "x", 1, &plain)), UCS_ERR_CONNECTION_RESET);
    assert_int_equal(ucp_ep_flush(ep), UCS_ERR_CONNECTION_RESET);
    assert_done(ucp_ep_close_nbx(ep, &plain));
    pair_close();
}

TEST(closing_an_endpoint_keeps_the_messages_of_a_client_that_is_still_there) {
    ucp_tag_recv_info_t info;
    char word[4] = "";
    open_server("listener");
    assert_int_equal(ucp_worker_create(a.context, &(ucp_worker_params_t){0}, &a.worker), UCS_OK);
    assert_done(ucp_tag_send_nbx(party_connect(&a, way_to_server), "bye", 4, 1, &plain));
    PROGRESS_UNTIL(ucp_tag_probe_nb(b.worker, 1, ALL, 0, &info));
    assert_done(ucp_ep_close_nbx(b.ep, &plain));
    PROGRESS_UNTIL(a.error);
    assert_null(ucp_tag_recv_nbx(b.worker, word, 4, 1, ALL, &plain));
    assert_string_equal(word, "bye");
    pair_close();
}
