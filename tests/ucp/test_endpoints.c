/* Listeners, failure and settings. */
#include <arpa/inet.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ucp/pair.h"

static ucp_conn_request_h waiting;
static ucp_listener_h listener;
static ucp_listener_attr_t place = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};

static void hold(ucp_conn_request_h request, void *argument) {
    *(ucp_conn_request_h *)argument = request;
}

static void b_listens(void) {
    struct sockaddr_in home = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    ucp_listener_params_t params = {UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                        UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                    {(struct sockaddr *)&home, sizeof home},
                                    .conn_handler = {hold, &waiting}};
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
        servers[i] =
            party_connect(&b, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                                                .conn_request = waiting});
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

TEST_EACH(the_death_of_a_peer_ends_its_sends_and_reaches_the_handler, transports) {
    int ends[2];
    char address[4096];
    assert_int_equal(pipe(ends), 0);
    pid_t child = fork();
    party_open(&a, UCS_THREAD_MODE_SINGLE);
    if (!child) {
        ucp_address_t *own;
        size_t length;
        ucp_worker_get_address(a.worker, &own, &length);
        assert_int_equal(write(ends[1], own, length), length);
        for (;;)
            ucp_worker_wait(a.worker), pair_progress();
    }
    assert_true(read(ends[0], address, sizeof address) > 0);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (ucp_address_t *)address};
    assert_done(ucp_tag_send_nbx(party_connect(&a, params), "x", 1, 1, &plain));
    void *unmatched = ucp_tag_send_sync_nbx(a.ep, "x", 1, 1, &plain);
    kill(child, SIGKILL);
    assert_int_equal(finished(unmatched), UCS_ERR_CONNECTION_RESET);
    PROGRESS_UNTIL(a.error == UCS_ERR_CONNECTION_RESET);
    a.error = UCS_OK;
    party_connect(&a, params);
    assert_int_equal(a.error, UCS_OK);
    PROGRESS_UNTIL(a.error == UCS_ERR_CONNECTION_RESET);
    pair_close();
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
