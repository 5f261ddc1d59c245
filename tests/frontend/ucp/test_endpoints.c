/* Listeners and settings. */
#include <arpa/inet.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/ucp/pair.h"
#include "frontend/ucx_settings.h"

static _Atomic(ucp_conn_request_h) waiting;
static ucp_listener_h listener;
static ucp_listener_attr_t place = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};

static void hold(ucp_conn_request_h request, void *argument) {
    assert_ptr_equal(argument, &b);
    waiting = request;
}

static void b_listens(void) {
    struct sockaddr_in home = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    ucp_listener_params_t params = {UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                        UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                    {(struct sockaddr *)&home, sizeof home},
                                    .conn_handler = {hold, &b}};
    party_open(&a, UCS_THREAD_MODE_SINGLE);
    party_open(&b, UCS_THREAD_MODE_SINGLE);
    assert_int_equal(ucp_listener_create(b.worker, &params, &listener), UCS_OK);
    assert_int_equal(ucp_listener_query(listener, &place), UCS_OK);
    params.sockaddr.addr = (struct sockaddr *)&place.sockaddr;
    assert_int_equal(ucp_listener_create(a.worker, &params, &(ucp_listener_h){0}), UCS_ERR_BUSY);
}

static ucp_ep_h a_dials(void) {
    waiting = NULL;
    return party_connect(
        &a, (ucp_ep_params_t){
                .field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
                .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID,
                .sockaddr = {(struct sockaddr *)&place.sockaddr, sizeof place.sockaddr}});
}

static ucp_ep_h accept_at(struct party *party, ucp_conn_request_h request) {
    return party_connect(party, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                                                  .conn_request = request});
}

TEST(each_connection_has_its_own_stream_and_its_own_end) {
    ucp_ep_h clients[2], servers[2];
    b_listens();
    for (int i = 0; i < 2; i++) {
        ucp_conn_request_attr_t attr = {.field_mask = UINT64_MAX};
        ucp_ep_attr_t client = {.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR};
        void *early = ucp_stream_send_nbx(clients[i] = a_dials(), &"01"[i], 1, &plain);
        PROGRESS_UNTIL(waiting);
        ucp_conn_request_query(waiting, &attr);
        assert_int_equal(attr.client_id, 77);
        servers[i] = accept_at(&b, waiting);
        assert_done(early);
        assert_int_equal(ucp_ep_query(clients[i], &client), UCS_OK);
        assert_memory_equal(&client.local_sockaddr, &attr.client_address,
                            sizeof(struct sockaddr_in));
    }
    for (int i = 2; i--;) {
        char byte;
        size_t length;
        assert_done(ucp_ep_flush_nbx(servers[i], &plain));
        assert_done(ucp_ep_close_nbx(clients[i], &plain));
        PROGRESS_UNTIL(b.error);
        assert_int_equal(b.error, UCS_ERR_CONNECTION_RESET);
        b.error = UCS_OK;
        assert_done(ucp_stream_recv_nbx(servers[i], &byte, 1, &length, &plain));
        assert_int_equal(byte, "01"[i]);
        assert_done(ucp_ep_close_nbx(servers[i], &plain));
    }
    assert_int_equal(a.error, UCS_OK);
    pair_close();
}

TEST(a_clients_last_message_outlives_both_endpoints) {
    for (int force = 0; force < 2; force++) {
        char word[4] = "";
        b_listens();
        void *send = ucp_tag_send_nbx(a_dials(), "bye", 4, 1, &plain);
        PROGRESS_UNTIL(waiting);
        accept_at(&b, waiting);
        assert_done(send);
        assert_done(ucp_ep_close_nbx(a.ep, &plain));
        PROGRESS_UNTIL(b.error);
        assert_done(
            ucp_ep_close_nb(b.ep, force ? UCP_EP_CLOSE_MODE_FORCE : UCP_EP_CLOSE_MODE_FLUSH));
        pair_progress();
        assert_null(ucp_tag_recv_nbx(b.worker, word, 4, 1, UINT64_MAX, &plain));
        assert_string_equal(word, "bye");
        pair_close();
    }
}

TEST(a_flush_of_the_worker_covers_access_that_waits_for_the_connection) {
    enum { SIZE = 300000 };
    char *memory = test_alloc(SIZE);
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
    ucp_mem_h memh;
    ucp_rkey_h rkey;
    void *packed;
    size_t size;
    b_listens();
    ucp_mem_map_params_t params = {UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                   memory, .length = SIZE};
    assert_int_equal(ucp_mem_map(b.context, &params, &memh), UCS_OK);
    assert_int_equal(ucp_rkey_pack(b.context, memh, &packed, &size), UCS_OK);
    assert_int_equal(ucp_ep_rkey_unpack(a_dials(), packed, &rkey), UCS_OK);
    assert_int_equal(ucp_ep_query(a.ep, &attr), UCS_OK);
    assert_memory_equal(&attr.remote_sockaddr, &place.sockaddr, sizeof(struct sockaddr_in));
    ucp_put_nbi(a.ep, patterned(SIZE, 1), SIZE, (uintptr_t)memory, rkey);
    ucp_worker_fence(a.worker);
    ucp_put_nbi(a.ep, "last", 5, (uintptr_t)memory + SIZE - 5, rkey);
    void *flush = ucp_worker_flush_nbx(a.worker, &plain);
    assert_true(UCS_PTR_IS_PTR(flush));
    PROGRESS_UNTIL(waiting);
    accept_at(&b, waiting);
    assert_done(flush);
    assert_pattern(memory, SIZE - 5, 1);
    assert_string_equal(memory + SIZE - 5, "last");
    ucp_rkey_buffer_release(packed);
    ucp_rkey_destroy(rkey);
    ucp_mem_unmap(b.context, memh);
    pair_close();
}

static void send_third(void *request, ucs_status_t status, void *unused) {
    (void)unused;
    assert_int_equal(status, UCS_OK);
    ucp_request_free(request);
    assert_done(ucp_stream_send_nbx(a.ep, "3", 2, &plain));
}

TEST(a_callbacks_send_stays_behind_those_that_waited_for_the_connection) {
    char in[4];
    size_t length;
    b_listens();
    ucp_stream_send_nbx(a_dials(), "1", 1,
                        PARAM(UCP_OP_ATTR_FIELD_CALLBACK, .cb.send = send_third));
    void *second = ucp_stream_send_nbx(a.ep, "2", 1, &plain);
    PROGRESS_UNTIL(waiting);
    assert_done(
        ucp_stream_recv_nbx(accept_at(&b, waiting), in, sizeof in, &length,
                            PARAM(UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_STREAM_RECV_FLAG_WAITALL)));
    assert_string_equal(in, "123");
    assert_done(second);
    pair_close();
}

TEST(a_close_behind_a_send_that_waits_succeeds_and_then_hangs_up) {
    char word[4] = "";
    b_listens();
    void *send = ucp_tag_send_nbx(a_dials(), "bye", 4, 1, &plain);
    void *close = ucp_ep_close_nbx(a.ep, &plain);
    PROGRESS_UNTIL(waiting);
    accept_at(&b, waiting);
    assert_done(send);
    assert_done(close);
    PROGRESS_UNTIL(b.error);
    assert_done(ucp_tag_recv_nbx(b.worker, word, 4, 1, UINT64_MAX, &plain));
    assert_string_equal(word, "bye");
    pair_close();
}

static void close_other(void *request, ucs_status_t status, void *other) {
    (void)status;
    ucp_request_free(request);
    void *close = ucp_ep_close_nb(other, UCP_EP_CLOSE_MODE_FORCE);
    if (close)
        ucp_request_free(close);
}

/* One call of progress finds both connections made, and the first's callback closes the second. */
TEST(a_forced_close_hangs_up_on_a_connection_that_has_just_been_made) {
    ucp_ep_h clients[2];
    ucp_conn_request_h requests[2];
    b_listens();
    for (int i = 0; i < 2; i++) {
        clients[i] = a_dials();
        PROGRESS_UNTIL(waiting);
        requests[i] = waiting;
    }
    ucp_tag_send_nbx(clients[0], "x", 1, 1,
                     PARAM(NOTED, .cb.send = close_other, .user_data = clients[1]));
    for (int i = 0; i < 2; i++)
        accept_at(&b, requests[i]);
    while (ucp_worker_progress(b.worker))
        continue;
    PROGRESS_UNTIL(b.error);
    assert_int_equal(a.error, UCS_OK);
    pair_close();
}

enum { CLIENTS = 12 };
static atomic_int served;

static void *serve_on_own_worker(void *unused) {
    struct party server = {0};
    assert_int_equal(ucp_worker_create(b.context, &(ucp_worker_params_t){0}, &server.worker),
                     UCS_OK);
    while (served < CLIENTS) {
        ucp_conn_request_h request = atomic_exchange(&waiting, NULL);
        if (request) {
            accept_at(&server, request);
            /* Orders nothing, so that the thread sanitizer sees a list without a lock. */
            atomic_fetch_add_explicit(&served, 1, memory_order_relaxed);
        }
        sched_yield();
    }
    ucp_worker_destroy(server.worker);
    return unused;
}

TEST(another_threads_worker_accepts_while_the_listener_goes_on) {
    pthread_t thread;
    b_listens();
    assert_int_equal(pthread_create(&thread, NULL, serve_on_own_worker, NULL), 0);
    for (int client = 0; client < CLIENTS; client++) {
        a_dials();
        PROGRESS_UNTIL(atomic_load_explicit(&served, memory_order_relaxed) > client);
    }
    pthread_join(thread, NULL);
    pair_close();
}

TEST(a_client_that_is_turned_away_hears_of_it) {
    b_listens();
    void *early = ucp_tag_send_nbx(a_dials(), "x", 1, 1, &plain);
    void *flush = ucp_ep_flush_nbx(a.ep, &plain);
    PROGRESS_UNTIL(waiting);
    ucp_listener_reject(listener, waiting);
    assert_int_equal(finished(early), UCS_ERR_REJECTED);
    assert_int_equal(finished(flush), UCS_ERR_REJECTED);
    assert_int_equal(a.error, UCS_ERR_REJECTED);

    early = ucp_tag_send_nbx(a_dials(), "x", 1, 1, &plain);
    assert_done(ucp_ep_close_nb(a.ep, UCP_EP_CLOSE_MODE_FORCE));
    assert_int_equal(finished(early), UCS_ERR_CANCELED);
    ucp_listener_destroy(listener);
    assert_int_equal(finished(ucp_tag_send_nbx(a_dials(), "x", 1, 1, &plain)), UCS_ERR_UNREACHABLE);
    ucp_request_free(ucp_tag_send_nbx(a_dials(), "x", 1, 1, &plain));
    pair_close();
}

/* Whether a client with one key, or none for NULL, gets through to a server with another. */
static bool gets_in(const char *client_key, const char *server_key) {
    server_key ? setenv("WEFT_KEY", server_key, 1) : unsetenv("WEFT_KEY");
    b_listens();
    ucp_worker_destroy(a.worker);
    ucp_cleanup(a.context);
    client_key ? setenv("WEFT_KEY", client_key, 1) : unsetenv("WEFT_KEY");
    party_open(&a, UCS_THREAD_MODE_SINGLE);
    void *send = ucp_tag_send_nbx(a_dials(), "x", 1, 1, &plain);
    PROGRESS_UNTIL(waiting || a.error);
    bool asked = waiting;
    if (asked)
        accept_at(&b, waiting);
    assert_int_equal(finished(send), asked ? UCS_OK : UCS_ERR_REJECTED);
    pair_close();
    return asked;
}

TEST(a_listener_demands_weft_key_where_that_is_set) {
    const char *key = "the job's key, which is long enough";
    assert_true(gets_in(key, key));
    assert_false(gets_in(NULL, key));
    assert_false(gets_in("another job's key, just as long", key));
    assert_true(gets_in(key, NULL));
    assert_true(gets_in(NULL, NULL));
}

/* NULL if no context can be made. */
static const char *resources_with(const char *tls) {
    char *text = test_alloc(1000);
    ucp_context_h context;
    setenv("UCX_TLS", tls, 1);
    if (ucp_init(&(ucp_params_t){0}, NULL, &context) != UCS_OK)
        return NULL;
    FILE *stream = fmemopen(text, 999, "w");
    ucp_context_print_info(context, stream);
    fclose(stream);
    ucp_cleanup(context);
    return test_format("%s%s", strstr(text, "shm/") ? "shm " : "",
                       strstr(text, "tcp/") ? "tcp" : "");
}

TEST(ucx_tls_chooses_the_transports_unless_weft_transports_does) {
    const char *const cases[][2] = {{"all", "shm tcp"},     {"posix,self,cuda_copy", "shm "},
                                    {"^sm", "tcp"},         {"^tcp,ib", "shm "},
                                    {"rc_x,sm", "shm tcp"}, {"self", ""},
                                    {"\\tcp:aux", "tcp"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_string_equal(resources_with(cases[i][0]), cases[i][1]);
    assert_null(resources_with("carrier_pigeon"));
    setenv("WEFT_TRANSPORTS", "tcp", 1);
    assert_string_equal(resources_with("sm"), "tcp");
}

TEST(ucx_net_devices_names_interfaces_and_rdma_devices) {
    char room[UCX_VALUE_MAX];
    const char *list = "mlx5_0:1,lo,mlx5_3:2";
    assert_string_equal(devices_for(list, false, room), "lo");
    assert_string_equal(devices_for(list, true, room), "mlx5_0:1,mlx5_3:2");
    assert_string_equal(devices_for("all", true, room), "");
    setenv("UCX_NET_DEVICES", list, 1);
    assert_string_equal(resources_with("all"), "shm tcp");
}

/* Mercury's, when its own log is off. */
TEST(an_empty_log_level_is_the_default) {
    ucp_config_t *config;
    assert_int_equal(ucp_config_read(NULL, NULL, &config), UCS_OK);
    assert_int_equal(ucp_config_modify(config, "LOG_LEVEL", ""), UCS_OK);
    assert_int_equal(ucp_init(&(ucp_params_t){0}, config, &a.context), UCS_OK);
    ucp_config_release(config);
    pair_close();
}
