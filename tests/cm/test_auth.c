/* Keys, open listeners, other versions, and clients that have no business on a port. Every socket
 * here leads to a server or a mock of the test's own. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "cm/handshake.h"
#include "cm/rig.h"
#include "cm/side.h"
#include "core/peer.h"
#include "support/ranks.h"

#define HOME "127.0.0.1"
#define OUR_KEY "WEFT_KEY=the key of this job"
#define THEIR_KEY "WEFT_KEY=the key of another job"

static const char *const transports[] = {"shm", "tcp"};

static uint16_t listen_at_home(struct side *side, uint64_t flags) {
    assert_ok(side_listen(side, HOME, 0, flags));
    return (uint16_t)weft_listener_port(side->listener);
}

static weft_address address_of(const struct side *side) {
    weft_address address;
    assert_ok(weft_worker_address(side->worker, &address));
    return address;
}

static void try_keys(int rank, void *unused) {
    (void)unused;
    struct side *side = side_open(OUR_KEY);
    uint16_t port = side_serve(side, rank, 0);
    const char *const wrong_keys[] = {THEIR_KEY, "WEFT_KEY="};
    for (size_t i = 0; rank && i < 2 * COUNT_OF(wrong_keys); i++) {
        struct side *outsider = side_open(wrong_keys[i / 2]);
        const char *why =
            side_connect_fails(outsider, HOME, port, i % 2 ? WEFT_KEYLESS : 0, WEFT_ERR_DENIED);
        assert_contains(why, "the key is wrong");
        assert_contains(why, "WEFT_KEY");
        assert_null(strstr(why, "the key of"));
        side_close(outsider);
    }
    weft_peer *peer = rank ? side_connect(side, HOME, port, 0) : side_accept(side);
    side_exchange(side, peer, 8);
    assert_int_equal(side->requests, rank == 0);
    side_meet(side);
    weft_peer_release(peer);
    side_close(side);
}

TEST(only_the_right_key_reaches_the_handler) {
    ranks_run(2, try_keys, NULL);
}

static void connect_to_open_listener(int rank, void *unused) {
    (void)unused;
    bool keyed = strcmp(test_variant(), "same key") == 0;
    bool homeless = strcmp(test_variant(), "no key at all") == 0;
    if (homeless)
        setenv("XDG_CONFIG_HOME", "/dev/null", 1);
    struct side *side = side_open(homeless ? "WEFT_KEY=" : rank && !keyed ? THEIR_KEY : OUR_KEY);
    uint16_t port = side_serve(side, rank, WEFT_KEYLESS);
    weft_peer *peer;
    if (rank) {
        if (!keyed && !homeless)
            assert_contains(side_connect_fails(side, HOME, port, 0, WEFT_ERR_DENIED),
                            "WEFT_KEYLESS");
        peer = side_connect(side, HOME, port, WEFT_KEYLESS);
    } else {
        weft_request *request = side_await_request(side);
        assert_int_equal(side->info->keyed, keyed);
        assert_ok(weft_accept(side->worker, request, NULL, 0, &peer));
    }
    side_exchange(side, peer, 1 << 20);
    assert_transport(peer, keyed ? "shm" : "tcp");
    assert_int_equal(peer->link->trusted, keyed);
    assert_int_equal(link_has(peer->link, LINK_SHARED_MEMORY), keyed);
    assert_int_equal(link_has(peer->link, LINK_CMA), keyed);
    side_meet(side);
    weft_peer *real = side_pair(side, !rank);
    assert_int_equal(real == peer, keyed);
    weft_peer_release(real);
    weft_peer_release(peer);
    side_close(side);
}

static const char *const client_keys[] = {"same key", "another key", "no key at all"};

TEST_EACH(open_listener_gives_direct_access_and_identity_only_for_the_key, client_keys) {
    ranks_run(2, connect_to_open_listener, NULL);
}

/* A read that blocked would hold the lock on descriptors, which the async thread needs. */
static void read_message(struct handshake *handshake) {
    assert_int_equal(poll(&(struct pollfd){.fd = handshake->socket, .events = POLLIN}, 1, -1), 1);
    assert_int_equal(handshake_read(handshake), READ_WHOLE);
}

static struct conn_message read_sealed(struct handshake *handshake) {
    struct conn_message message;
    read_message(handshake);
    assert_true(handshake_parse_sealed(handshake, &message));
    return message;
}

static void assert_anonymous(struct conn_message message) {
    assert_int_equal(message.answer, ANSWER_YES);
    assert_memory_equal(&message.address, &(weft_address){{0}}, sizeof(weft_address));
    assert_int_equal(message.token | message.boot | (uint64_t)CPU_COUNT(&message.cpus), 0);
}

TEST(keyless_client_is_sent_no_secret_and_its_claim_to_an_identity_is_ignored) {
    struct side *server = side_open(), *other = side_open();
    struct handshake handshake;
    weft_address claimed = address_of(other);
    handshake_begin(&handshake, plain_connect(listen_at_home(server, WEFT_KEYLESS)), false);
    assert_true(handshake_send_auth_req(&handshake, CONN_KEYLESS, 0, (uint8_t[NOISE_KEY]){0}));
    assert_anonymous(read_sealed(&handshake));
    assert_true(
        handshake_send_sealed(&handshake, &(struct conn_message){.address = claimed}, NULL, 0));
    weft_peer *peer = side_accept(server);
    assert_anonymous(read_sealed(&handshake));
    assert_int_not_equal(peer_info(peer).identity, address_identity(&claimed));
    handshake_end(&handshake);
    peer_ends(peer, WEFT_ERR_PEER_LOST);
    weft_peer_release(peer);
    side_close(server);
    side_close(other);
}

TEST(each_anonymous_connection_is_a_peer_of_its_own) {
    struct side *server = side_open(), *client = side_open();
    uint16_t port = listen_at_home(server, WEFT_KEYLESS);
    weft_peer *accepted[2], *connected[2];
    for (int i = 0; i < 2; i++) {
        weft_op op = {0};
        assert_status(weft_connect_with(client->worker,
                                        WEFT_ARGS(weft_connect_args, .flags = WEFT_ANONYMOUS,
                                                  .host = HOME, .port = port),
                                        &connected[i], &op),
                      WEFT_PENDING);
        accepted[i] = side_accept(server);
        assert_ok(weft_wait(&op));
    }
    assert_ptr_not_equal(accepted[0], accepted[1]);
    assert_ptr_not_equal(connected[0], connected[1]);
    for (int i = 0; i < 2; i++) {
        weft_peer_release(accepted[i]);
        weft_peer_release(connected[i]);
    }
    side_close(client);
    side_close(server);
}

TEST(keyless_server_is_sent_no_secret) {
    struct side *client = side_open("WEFT_KEY=");
    setenv("XDG_CONFIG_HOME", "/dev/null", 1);
    uint16_t port;
    int mock = plain_listen(&port);
    weft_peer *peer;
    weft_op op = {0};
    assert_status(weft_connect_with(client->worker,
                                    WEFT_ARGS(weft_connect_args, .flags = WEFT_KEYLESS,
                                              .host = HOME, .port = port),
                                    &peer, &op),
                  WEFT_PENDING);
    struct handshake handshake;
    handshake_begin(&handshake, accept(mock, NULL, NULL), false);
    read_message(&handshake);
    assert_true(handshake_verify_auth_req(&handshake, (uint8_t[NOISE_KEY]){0}));
    assert_true(handshake_send_sealed(&handshake, &(struct conn_message){0}, NULL, 0));
    assert_anonymous(read_sealed(&handshake));
    side_close(client);
}

static const char *const mocks[] = {"version 9", "http", "silent"};

TEST_EACH(client_says_what_answers_on_a_wrong_port, mocks) {
    bool newer = strcmp(test_variant(), "version 9") == 0;
    bool silent = strcmp(test_variant(), "silent") == 0;
    const char *answer = newer ? "WEFT\x09\x02\x01\x01" : "HTTP/1.1 400 Bad Request\r\n\r\n";
    struct side *client = side_open(silent ? "WEFT_CONNECT_TIMEOUT=300ms" : "WEFT_PORT=");
    uint16_t port;
    int mock = plain_listen(&port);
    weft_peer *peer;
    weft_op op = {0};
    assert_status(weft_connect(client->worker, HOME, port, &peer, &op), WEFT_PENDING);
    if (!silent)
        assert_true(write(accept(mock, NULL, NULL), answer, strlen(answer)) > 0);
    assert_status(weft_wait(&op), newer ? WEFT_ERR_VERSION : WEFT_ERR_UNREACHABLE);
    assert_contains(weft_op_error(&op),
                    newer    ? test_format("has version 9, and ours version %d", HANDSHAKE_VERSION)
                    : silent ? "within WEFT_CONNECT_TIMEOUT"
                             : "what answers is not Weft");
    side_close(client);
}

TEST(client_of_another_version_is_told_ours_and_the_log_names_both) {
    struct side *server = side_open("WEFT_LOG=info");
    capture_errors();
    int socket = plain_connect(listen_at_home(server, 0));
    char head[HANDSHAKE_HEAD];
    assert_int_equal(write(socket, "WEFT\x09\x01\x00\x00", 8), 8);
    assert_int_equal(recv(socket, head, sizeof head, MSG_WAITALL), sizeof head);
    assert_memory_equal(head, "WEFT", 4);
    assert_int_equal(head[4], HANDSHAKE_VERSION);
    assert_contains(captured_errors(), test_format("version 9; ours is %d", HANDSHAKE_VERSION));
    side_close(server);
}

TEST(address_of_another_version_or_with_a_wrong_secret_is_refused) {
    struct side *ours = side_open(), *theirs = side_open();
    weft_address newer = address_of(theirs);
    weft_peer *peer;
    newer.bytes[1] = 9;
    assert_status(weft_peer_open(ours->worker, &newer, sizeof newer, &peer), WEFT_ERR_VERSION);
    assert_contains(weft_last_error(), "version 9, and this Weft reads version 2");

    weft_address wrong = address_of(theirs);
    wrong.bytes[20] ^= 1;
    assert_ok(weft_peer_open(ours->worker, &wrong, sizeof wrong, &peer));
    assert_contains(peer_ends(peer, WEFT_ERR_DENIED), "secret is wrong");
    weft_peer_release(peer);
    side_close(ours);
    side_close(theirs);
}

static void send_text(int socket, const char *text) {
    assert_int_equal(send(socket, text, strlen(text), MSG_NOSIGNAL), strlen(text));
}

/* More silent clients than the lobby holds. Returns the last, which is still there. */
static int crowd_the_port(uint16_t port) {
    int http = plain_connect(port);
    send_text(http, "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n");
    assert_int_equal(plain_drain(http), 0);
    struct side *other_job = side_open(THEIR_KEY);
    weft_peer *peer;
    weft_status status = weft_connect(other_job->worker, HOME, port, &peer, NULL);
    assert_true(status == WEFT_ERR_DENIED || strstr(weft_last_error(), "not a listener"));
    side_close(other_job);
    int socket = -1;
    for (int i = 0; i < 300; i++) {
        socket = plain_connect(port);
        if (i % 2)
            send_text(socket, "WEF");
    }
    return socket;
}

static void serve_among_strangers(int rank, void *unused) {
    (void)unused;
    bool by_address = strcmp(test_variant(), "context") == 0;
    struct side *side = side_open(OUR_KEY, "WEFT_TRANSPORTS=tcp");
    uint16_t port = side_serve(side, rank, 0);
    weft_peer *peer = by_address ? side_pair(side, !rank) : NULL;
    size_t before = open_descriptors();
    int silent = rank ? crowd_the_port(peer ? address_unpack(&peer->address).port : port) : -1;
    ranks_meet();
    double start = now_seconds();
    if (!peer)
        peer = rank ? side_connect(side, HOME, port, 0) : side_accept(side);
    side_exchange(side, peer, 8);
    assert_true(now_seconds() - start < 1);
    /* Nobody has waited for the unauthenticated to be timed out. */
    assert_int_equal(poll(&(struct pollfd){.fd = silent, .events = POLLIN}, 1, 0), 0);
    assert_true(rank || open_descriptors() <= before + 256 + 2);
    assert_int_equal(side->requests, rank == 0 && !by_address);
    side_meet(side);
    weft_peer_release(peer);
    side_close(side);
}

static const char *const ports[] = {"listener", "context"};

TEST_EACH(http_silence_and_another_job_on_the_port_delay_nobody, ports) {
    ranks_run(2, serve_among_strangers, NULL);
}

TEST(silent_client_is_dropped_in_time) {
    struct side *server = side_open("WEFT_CONNECT_TIMEOUT=50ms");
    assert_int_equal(plain_drain(plain_connect(listen_at_home(server, 0))), HANDSHAKE_HEAD + 1);
    side_close(server);
}

static void run_out_of_descriptors(int rank, void *unused) {
    (void)unused;
    struct side *side = side_open(variant_setting());
    uint16_t port = side_serve(side, rank, 0);
    weft_peer *peer = NULL;
    weft_op op = {0};
    if (rank == 0) {
        capture_errors();
        hog_descriptors();
    }
    ranks_meet();
    if (rank == 1) {
        assert_status(weft_connect(side->worker, HOME, port, &peer, &op), WEFT_PENDING);
        struct side *hasty = side_open("WEFT_CONNECT_TIMEOUT=400ms");
        assert_contains(side_connect_fails(hasty, HOME, port, 0, WEFT_ERR_UNREACHABLE),
                        "it is out of file descriptors");
        side_close(hasty);
    }
    ranks_meet();
    if (rank == 0) {
        hog_release();
        assert_contains(captured_errors(), "out of file descriptors");
        peer = side_accept(side);
    } else {
        assert_ok(weft_wait(&op));
    }
    side_exchange(side, peer, 8);
    assert_transport(peer, test_variant());
    side_meet(side);
    weft_peer_release(peer);
    side_close(side);
}

TEST_EACH(server_out_of_descriptors_says_so_and_recovers, transports) {
    ranks_run(2, run_out_of_descriptors, NULL);
}
