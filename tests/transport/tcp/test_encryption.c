/* WEFT_ENCRYPT, seen from a relay that stands between a listener and its client. The relay records
 * all that passes, and can spoil one of the client's seals. */
#include <dlfcn.h>
#include <poll.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>
#include <weft/rma.h>
#include <weft/weft.h>

#include "cm/handshake.h"
#include "cm/libcrypto.h"
#include "cm/rig.h"
#include "cm/side.h"
#include "support/ranks.h"
#include "transport/tcp/tcp.h"

#define KEY "WEFT_KEY=a key for the tests of encryption"
#define ON "WEFT_ENCRYPT=on"
#define TCP "WEFT_TRANSPORTS=tcp"
#define HOME "127.0.0.1"

enum { SERVER, CLIENT, RELAY, CAPTURE_MAX = 8 << 20, SOUND_SEALS = 3, MESSAGES = 6 };

static const char secret[] = "attack at dawn!";

struct scene {
    const char *setting;
    size_t captured;
    char capture[CAPTURE_MAX];
};

static bool variant_is(const char *name) {
    return strcmp(test_variant(), name) == 0;
}

static bool lacks_aes;

/* In place of libsodium's, so that a rank can pose as a processor without it. */
int crypto_aead_aes256gcm_is_available(void) {
    return !lacks_aes && ((int (*)(void))dlsym(RTLD_NEXT, __func__))();
}

/* All ranks call it. The relay gets its two sockets, and the others the port to connect to. */
static uint16_t place_relay(int rank, uint16_t server_port, int sockets[2]) {
    uint16_t port = 0, ports[RANKS_MOST];
    int listen_socket = rank == RELAY ? plain_listen(&port) : -1;
    ranks_share(&port, sizeof port, ports);
    if (rank == RELAY) {
        sockets[CLIENT] = accept4(listen_socket, NULL, NULL, SOCK_CLOEXEC);
        sockets[SERVER] = plain_connect(server_port);
    }
    return ports[RELAY];
}

static void pass(int to, const void *bytes, size_t size) {
    (void)!send(to, bytes, size, MSG_NOSIGNAL);
}

static void record(struct scene *scene, const int sockets[2]) {
    struct pollfd ends[] = {{sockets[0], POLLIN, 0}, {sockets[1], POLLIN, 0}};
    while ((ends[0].fd >= 0 || ends[1].fd >= 0) && poll(ends, 2, -1) > 0) {
        int from = !ends[0].revents;
        char *room = scene->capture + scene->captured;
        assert_true(scene->captured + (64 << 10) < CAPTURE_MAX);
        ssize_t got = read(sockets[from], room, 64 << 10);
        if (got > 0) {
            pass(sockets[!from], room, (size_t)got);
            scene->captured += (size_t)got;
        } else {
            shutdown(sockets[!from], SHUT_WR);
            ends[from].fd = -1;
        }
    }
}

static void find_cipher(void *cipher, const weft_fact *fact) {
    if (strcmp(fact->name, "encryption") == 0)
        *(const char **)cipher = test_format("%s", fact->note);
}

static void tell_secrets(int rank, void *arg) {
    struct scene *scene = arg;
    lacks_aes = variant_is(rank == SERVER ? "server lacks AES" : "client lacks AES");
    struct side *side =
        rank == RELAY
            ? NULL
            : side_open(KEY, TCP,
                        variant_is("client alone says off") && rank == SERVER ? NULL
                                                                              : scene->setting);
    int sockets[2] = {-1, -1};
    uint16_t port = place_relay(rank, side_serve(side, rank, 0), sockets);
    if (rank == RELAY) {
        record(scene, sockets);
        return;
    }
    weft_peer *peer = rank == SERVER ? side_accept(side) : side_connect(side, HOME, port, 0);
    const size_t sizes[] = {sizeof secret, 1000, 60000, 1000003};
    char *told = test_alloc(MIB), *heard = test_alloc(MIB);
    for (size_t at = 0; at < MIB; at += sizeof secret)
        memcpy(told + at, secret, sizeof secret);
    for (size_t i = 0; i < 2 * COUNT_OF(sizes); i++) {
        if (i % 2 == (size_t)rank) {
            assert_ok(weft_send(peer, told, sizes[i / 2], i, NULL));
        } else {
            assert_ok(weft_recv(side->worker, peer, heard, sizes[i / 2], i, NULL));
            assert_memory_equal(heard, told, sizes[i / 2]);
        }
    }
    const char *cipher = "none";
    assert_ok(weft_worker_describe(side->worker, find_cipher, (void *)&cipher));
    assert_contains(cipher, variant_is("off")                                     ? "none"
                            : !strstr(test_variant(), "lacks") && noise_has_aes() ? "GCM"
                                                                                  : "ChaCha20");
    weft_peer_release(peer);
    side_close(side);
}

static const char *const switches[] = {"WEFT_ENCRYPT=off", ON};
static const char *const casts[] = {
    "off", "on", "unset", "client alone says off", "server lacks AES", "client lacks AES"};

TEST_EACH(capture_shows_plaintext_only_without_encryption, casts) {
    struct scene *scene = test_alloc_shared(sizeof *scene);
    scene->setting = variant_is("unset") ? NULL : switches[!strstr(test_variant(), "off")];
    ranks_run(3, tell_secrets, scene);
    assert_true(scene->captured > 2000000);
    assert_int_equal(memmem(scene->capture, scene->captured, secret, 8) == NULL,
                     !variant_is("off"));
}

static const char *const ciphers[] = {"ChaCha20-Poly1305", "AES-256-GCM"};

TEST_EACH(keys_change_in_step_and_none_is_the_handshakes, ciphers) {
    bool aes = variant_is("AES-256-GCM");
    assert_ok(noise_setup());
    if (aes && !noise_has_aes())
        test_skip("this processor has no AES");
    struct noise_ciphers ends = noise_ciphers(&(struct noise){.out.key = {7}, .in.key = {7}}, aes);
    for (uint64_t seal = 0; seal <= NOISE_SEALS_PER_KEY; seal++) {
        struct noise_cipher before = ends.out;
        uint8_t tag[NOISE_TAG];
        uint64_t word = seal;
        noise_seal(&ends.out, &word, &word, sizeof word, tag);
        assert_true(word != seal);
        assert_int_equal(memcmp(before.key, ends.out.key, NOISE_KEY) != 0,
                         seal % NOISE_SEALS_PER_KEY == 0);
        assert_true(noise_unseal(&ends.in, &word, &word, sizeof word, tag) && word == seal);
    }
}

static void join_through_relay(int rank, void *arg) {
    struct scene *scene = arg;
    uint16_t port = 0, ports[RANKS_MOST];
    if (rank == SERVER)
        close(plain_listen(&port));
    ranks_share(&port, sizeof port, ports);
    port = 0;
    int listen_socket = rank == RELAY ? plain_listen(&port) : -1;
    uint16_t meeting = ports[SERVER];
    ranks_share(&port, sizeof port, ports);
    weft_address mine = {{0}}, all[RANKS_MOST];
    weft_team *world = NULL;
    if (rank == RELAY) {
        /* The member tries again after a hang-up, and the root may not be listening yet. */
        union ip root = ip_loopback(AF_INET, meeting);
        int sockets[] = {-1, accept4(listen_socket, NULL, NULL, SOCK_CLOEXEC)};
        for (; sockets[0] < 0 || connect(sockets[0], &root.any, sizeof root.v4) != 0; sleep_ms(1)) {
            close(sockets[0]);
            sockets[0] = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        }
        record(scene, sockets);
    } else {
        setenv("WEFT_KEY", "a key for the tests of encryption", 1);
        setenv("WEFT_SIZE", "2", 1);
        setenv("WEFT_RANK", test_format("%d", rank), 1);
        setenv("WEFT_MEET", test_format(HOME ":%u", rank ? ports[RELAY] : meeting), 1);
        assert_ok(weft_join(NULL, &world));
        assert_ok(weft_worker_address(weft_team_worker(world), &mine));
        weft_leave(world);
    }
    ranks_share(&mine, sizeof mine, all);
    assert_true(scene->captured > 3 * sizeof mine);
    for (size_t at = 8; rank != RELAY && at < 32; at += 8) /* the identity and the secret */
        assert_null(memmem(scene->capture, scene->captured, mine.bytes + at, 8));
}

TEST(capture_of_a_meeting_shows_no_address_even_without_the_setting) {
    ranks_run(3, join_through_relay, test_alloc_shared(sizeof(struct scene)));
}

TEST(libcrypto_and_libsodium_open_each_others_seals) {
    enum { SIZE = 5003 };
    assert_ok(noise_setup());
    if (!noise_has_aes())
        test_skip("this processor has no AES");
    const struct noise noise = {.out.key = {7}, .in.key = {7}};
    struct noise_ciphers slow = noise_ciphers(&noise, true), fast = slow;
    uint8_t *plain = test_alloc(SIZE), *sealed = test_alloc(SIZE), *again = test_alloc(SIZE);
    uint8_t tags[2][NOISE_TAG];
    pattern_fill(plain, SIZE, 1);
    noise_seal(&slow.out, sealed, plain, SIZE, tags[0]);
    noise_expect_bulk(&fast);
    if (!libcrypto_is_loaded())
        test_skip("libcrypto is not installed");
    noise_seal(&fast.out, again, plain, SIZE, tags[1]);
    assert_true(fast.out.gcm && !slow.out.gcm);
    assert_memory_equal(sealed, again, SIZE);
    assert_memory_equal(tags[0], tags[1], NOISE_TAG);
    assert_true(noise_unseal(&fast.in, again, sealed, SIZE, tags[0]));
    assert_pattern(again, SIZE, 1);
    assert_false(noise_unseal(&fast.in, again, sealed, SIZE, tags[0]));
    noise_ciphers_wipe(&fast);
}

/* ---- Tampering ---- */

struct packet {
    size_t size;
    uint8_t bytes[2048];
};

static struct packet take(int from, size_t head, size_t length_at) {
    struct packet packet = {head, {0}};
    assert_int_equal(recv(from, packet.bytes, head, MSG_WAITALL), head);
    size_t length = packet.bytes[length_at] | (size_t)packet.bytes[length_at + 1] << 8;
    assert_in_range(length, 1, sizeof packet.bytes - head);
    assert_int_equal(recv(from, packet.bytes + head, length, MSG_WAITALL), length);
    packet.size += length;
    return packet;
}

static void tamper(const int sockets[2]) {
    struct packet packet, seals[SOUND_SEALS + 2];
    for (int i = 0; i < 4; i++) {
        packet = take(sockets[i % 2 ? SERVER : CLIENT], HANDSHAKE_HEAD, HANDSHAKE_HEAD - 2);
        pass(sockets[i % 2 ? CLIENT : SERVER], packet.bytes, packet.size);
    }
    for (size_t i = 0; i < COUNT_OF(seals); i++) {
        seals[i] = take(sockets[CLIENT], TCP_SEAL_HEAD, 0);
        if (i < SOUND_SEALS)
            pass(sockets[SERVER], seals[i].bytes, seals[i].size);
    }
    packet = seals[SOUND_SEALS];
    if (variant_is("changed size"))
        packet.bytes[1] ^= 16;
    else if (variant_is("changed tag"))
        packet.bytes[8 + random_below(NOISE_TAG)] ^= 1;
    else if (variant_is("changed data"))
        packet.bytes[TCP_SEAL_HEAD + random_below(packet.size - TCP_SEAL_HEAD)] ^= 1;
    else if (variant_is("reflected"))
        packet = take(sockets[SERVER], TCP_SEAL_HEAD, 0);
    else
        packet = seals[variant_is("replayed") ? SOUND_SEALS - 1 : SOUND_SEALS + 1];
    pass(sockets[SERVER], packet.bytes, packet.size);
    if (variant_is("reordered"))
        pass(sockets[SERVER], seals[SOUND_SEALS].bytes, seals[SOUND_SEALS].size);
    plain_drain(sockets[SERVER]);
    close(sockets[CLIENT]);
}

/* A poll between two sends gives each a seal of its own. */
static void send_apart(struct side *side, weft_peer *peer) {
    for (uint64_t i = 0; i < MESSAGES && weft_send(peer, &i, sizeof i, 0, NULL) == WEFT_OK; i++)
        weft_progress(side->worker);
}

static void suffer_tampering(int rank, void *arg) {
    lacks_aes = arg;
    struct side *side = rank == RELAY ? NULL : side_open(KEY, TCP, ON);
    int sockets[2] = {-1, -1};
    uint16_t port = place_relay(rank, side_serve(side, rank, 0), sockets);
    if (rank == RELAY) {
        tamper(sockets);
        return;
    }
    weft_peer *peer = rank == SERVER ? side_accept(side) : side_connect(side, HOME, port, 0);
    send_apart(side, peer);
    const char *why = peer_ends(peer, WEFT_ERR_PEER_LOST);
    if (rank == SERVER) {
        uint64_t count = 0;
        for (uint64_t got; weft_recv(side->worker, peer, &got, 8, 0, NULL) == WEFT_OK; count++)
            assert_int_equal(got, count);
        assert_int_equal(count, SOUND_SEALS);
        assert_contains(why, "not authentic");
    }
    weft_peer_release(peer);
    side_close(side);
}

static const char *const attacks[] = {"changed size", "changed tag", "changed data",
                                      "replayed",     "reordered",   "reflected"};

TEST_EACH(spoiled_seal_ends_the_connection_and_delivers_nothing_more, attacks) {
    ranks_run(3, suffer_tampering, NULL);
    ranks_run(3, suffer_tampering, &lacks_aes);
}

enum { LARGE = 300000, SPOILED_AT = 100000, REGION_KEY = 5 };

/* Passes all on, but changes one byte in the middle of what the client sends. */
static void spoil_a_body(const int sockets[2]) {
    struct pollfd ends[] = {{sockets[0], POLLIN, 0}, {sockets[1], POLLIN, 0}};
    char bytes[4096];
    for (size_t passed = 0; poll(ends, 2, -1) > 0;) {
        int from = !ends[0].revents;
        ssize_t got = read(sockets[from], bytes, sizeof bytes);
        if (got <= 0)
            break;
        if (from == CLIENT && SPOILED_AT - passed < (size_t)got)
            bytes[SPOILED_AT - passed] ^= 1;
        passed += from == CLIENT ? (size_t)got : 0;
        pass(sockets[!from], bytes, (size_t)got);
    }
    shutdown(sockets[CLIENT], SHUT_WR);
    plain_drain(sockets[CLIENT]);
}

static void suffer_a_spoiled_body(int rank, void *unused) {
    (void)unused;
    struct side *side = rank == RELAY ? NULL : side_open(KEY, TCP);
    int sockets[2] = {-1, -1};
    uint8_t *bytes = test_alloc(LARGE);
    weft_region *region = NULL;
    if (rank == SERVER)
        assert_ok(weft_region_open(
            side->context, WEFT_ARGS(weft_region_args, WEFT_CHOSEN_KEY, bytes, LARGE, REGION_KEY),
            &region));
    uint16_t port = place_relay(rank, side_serve(side, rank, 0), sockets);
    if (rank == RELAY) {
        spoil_a_body(sockets);
        return;
    }
    weft_peer *peer = rank == SERVER ? side_accept(side) : side_connect(side, HOME, port, 0);
    if (rank == CLIENT) {
        memset(bytes, 0xf0, LARGE);
        (void)!(variant_is("put") ? weft_put(peer, bytes, LARGE, REGION_KEY, 0, NULL)
                                  : weft_send(peer, bytes, LARGE, 1, NULL));
        peer_ends(peer, WEFT_ERR_PEER_LOST);
    } else {
        assert_status(weft_recv(side->worker, peer, test_alloc(LARGE), LARGE, 1, NULL),
                      WEFT_ERR_PEER_LOST);
        assert_contains(weft_last_error(), "not authentic");
        for (size_t at = 0; at < LARGE; at++)
            assert_true(!bytes[at] || (bytes[at] == 0xf0 && at < SPOILED_AT));
    }
    weft_region_close(region);
    weft_peer_release(peer);
    side_close(side);
}

static const char *const bodies[] = {"message", "put"};

TEST_EACH(spoiled_body_fails_its_receive_and_touches_no_region, bodies) {
    ranks_run(3, suffer_a_spoiled_body, NULL);
}

/* ---- Who is let in ---- */

static void disagree(int rank, void *arg) {
    (void)arg;
    bool server_encrypts = variant_is("server encrypts");
    struct side *side = side_open(KEY, switches[(rank == SERVER) == server_encrypts]);
    uint16_t port = side_serve(side, rank, WEFT_KEYLESS);
    weft_peer *peer = side_pair(side, !rank);
    if (rank == CLIENT) {
        const char *whys[] = {
            peer_ends(peer, WEFT_ERR_DENIED),
            side_connect_fails(side, HOME, port, 0, WEFT_ERR_DENIED),
            side_connect_fails(side, HOME, port, WEFT_KEYLESS, WEFT_ERR_DENIED),
            side_connect_fails(side, HOME, port, WEFT_ANONYMOUS, WEFT_ERR_DENIED)};
        for (size_t i = 0; i < COUNT_OF(whys); i++) {
            assert_contains(whys[i], server_encrypts ? "requires encryption" : "does not encrypt");
            assert_contains(whys[i], "WEFT_ENCRYPT");
        }
    }
    side_meet(side);
    assert_int_equal(side->requests, 0);
    weft_peer_release(peer);
    side_close(side);
}

static const char *const disagreements[] = {"server encrypts", "client encrypts"};

TEST_EACH(sides_that_disagree_refuse_each_other, disagreements) {
    ranks_run(2, disagree, NULL);
}

static void visit_open_listener(int rank, void *arg) {
    (void)arg;
    struct side *side = side_open(rank == 2 ? "WEFT_KEY=some stranger's own key" : KEY, ON);
    uint16_t port = side_serve(side, rank, WEFT_KEYLESS);
    if (rank == 2) {
        side_connect_fails(side, HOME, port, WEFT_KEYLESS, WEFT_ERR_DENIED);
        side_connect_fails(side, HOME, port, WEFT_ANONYMOUS, WEFT_ERR_DENIED);
    } else {
        weft_peer *peer = rank ? side_connect(side, HOME, port, WEFT_ANONYMOUS) : side_accept(side);
        side_exchange(side, peer, 300000);
        weft_peer_release(peer);
    }
    side_meet(side);
    assert_int_equal(side->requests, rank == SERVER);
    side_close(side);
}

TEST(open_listener_that_encrypts_needs_the_key_even_of_anonymous_clients) {
    ranks_run(3, visit_open_listener, NULL);
}

TEST(transports_that_cannot_encrypt_are_off_and_cannot_be_named) {
    struct settings settings;
    assert_ok(settings_load(&settings, (const char *[]){ON, NULL}, NULL));
    assert_int_equal(settings.transports, TRANSPORT_SHM | TRANSPORT_TCP);
    settings_free(&settings);
    const char *named[] = {"WEFT_TRANSPORTS=verbs,tcp", "WEFT_TRANSPORTS=fabric", "WEFT_NCCL=on"};
    for (size_t i = 0; i < COUNT_OF(named); i++) {
        assert_status(settings_load(&settings, (const char *[]){ON, named[i], NULL}, NULL),
                      WEFT_ERR_INVALID);
        assert_contains(weft_last_error(), "cannot encrypt");
    }
}
