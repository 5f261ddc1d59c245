/* Meetings between real processes, and all that can go wrong in them. */
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/cursor.h"
#include "boot/meet.h"
#include "boot/meeting.h"
#include "cm/handshake.h"
#include "support/command.h"
#include "support/isolate.h"
#include "support/ranks.h"

_Static_assert(HANDSHAKE_VERSION == 3, "the messages that are spelled out below have this version");

static uint16_t port;

static void meet_well(int rank, void *arg) {
    (void)arg;
    meeting_seat(rank, ranks_count());
    assert_ok(find_as(rank, ranks_count()));
}

/* ---- Stand-ins for the other side ---- */

static int connect_to_root(void) {
    union ip ip = ip_loopback(AF_INET, port);
    for (;; sleep_ms(1)) {
        int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (connect(fd, &ip.any, sizeof ip.v4) == 0)
            return fd;
        assert_int_equal(errno, ECONNREFUSED);
        close(fd);
    }
}

static int listen_as_root(void) {
    union ip ip = ip_loopback(AF_INET, port);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_int_equal(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)), 0);
    assert_int_equal(bind(fd, &ip.any, sizeof ip.v4), 0);
    assert_int_equal(listen(fd, 8), 0);
    return fd;
}

static void read_message(struct handshake *handshake) {
    assert_true(await_fd(handshake->socket, POLLIN, NEVER));
    assert_int_equal(handshake_read(handshake), READ_WHOLE);
}

static struct handshake *new_handshake(int fd, uint8_t key[NOISE_KEY]) {
    struct handshake *handshake = test_alloc(sizeof *handshake);
    assert_ok(job_key_load(getenv("WEFT_KEY"), key));
    handshake_begin(handshake, fd, false);
    handshake->encrypted = true;
    return handshake;
}

/* As a member, up to its CONN_REQ. It tries again if the root has no descriptor for it. */
static struct handshake *authenticate(void) {
    for (;; sleep_ms(1)) {
        uint8_t key[NOISE_KEY];
        struct conn_message auth_rep;
        enum answer answer;
        struct handshake *handshake = new_handshake(connect_to_root(), key);
        assert_true(handshake_send_auth_req(handshake, CONN_BOOTSTRAP, 0, key));
        read_message(handshake);
        if (handshake_parse_sealed(handshake, &auth_rep))
            return handshake;
        assert_true(handshake_parse_refusal(handshake, &answer));
        assert_int_equal(answer, ANSWER_NO_FDS);
        close(handshake->socket);
    }
}

/* As the root, until a member's CONN_REQ is in. */
static struct handshake *take_request(int listener) {
    uint8_t key[NOISE_KEY];
    enum conn_kind kind;
    uint64_t target;
    struct conn_message conn_req;
    struct handshake *handshake = new_handshake(accept4(listener, NULL, NULL, SOCK_CLOEXEC), key);
    read_message(handshake);
    assert_true(handshake_parse_auth_req(handshake, &kind, &target));
    assert_true(handshake_verify_auth_req(handshake, key));
    assert_true(
        handshake_send_sealed(handshake, &(struct conn_message){.answer = ANSWER_YES}, NULL, 0));
    read_message(handshake);
    assert_true(handshake_parse_sealed(handshake, &conn_req));
    return handshake;
}

static void send_request(struct handshake *handshake, int rank, int size, uint64_t timeout) {
    struct conn_message conn_req = {.token = timeout, .private.length = MEET_REQUEST_SIZE};
    struct cursor out = cursor_over(conn_req.private.data, MEET_REQUEST_SIZE);
    cursor_put(&out, (uint64_t)rank, 4);
    cursor_put(&out, (uint64_t)size, 4);
    pattern_fill(out.at, out.left, (uint64_t)rank);
    assert_true(handshake_send_sealed(handshake, &conn_req, NULL, 0));
}

static void assert_told(struct handshake *handshake, weft_status status, const char *part) {
    struct conn_message conn_rep;
    read_message(handshake);
    assert_true(handshake_parse_sealed(handshake, &conn_rep));
    assert_int_equal(conn_rep.answer, ANSWER_REJECTED);
    const weft_reply *rejection = &conn_rep.private;
    assert_int_equal(rejection->data[0], -status);
    assert_contains(test_format("%.*s", (int)rejection->length - 1, (char *)rejection->data + 1),
                    part);
}

/* ---- Meetings that succeed ---- */

static void meet_often_in_any_order(int rank, void *arg) {
    for (int round = 0; round < 20; round++) {
        if (round % 2)
            sleep_ms((unsigned)random_below(10));
        meet_well(rank, arg);
    }
}

TEST(ranks_meet_in_any_order_and_again_at_once) {
    meeting_reserve();
    ranks_run(4, meet_often_in_any_order, NULL);
}

TEST(the_modex_entries_of_many_ranks_arrive) {
    meeting_reserve();
    ranks_run(RANKS_MOST, meet_well, NULL);
}

TEST(the_key_file_serves_without_weft_key) {
    meeting_reserve();
    unsetenv("WEFT_KEY");
    ranks_run(3, meet_well, NULL);
    command_ok("test -f \"$XDG_CONFIG_HOME/weft/key\"");
}

static const char *const places[] = {"localhost:7000", "[::1]:7000", "0.0.0.0:7000"};

TEST_EACH(ranks_meet_at, places) {
    isolate_network();
    if (test_variant()[0] == '[' && command_run("grep -q lo /proc/net/if_inet6").status != 0)
        test_skip("this kernel has no IPv6");
    setenv("WEFT_MEET", test_variant(), 1);
    ranks_run(3, meet_well, NULL);
}

static void meet_after_member_has_reached_itself(int rank, void *arg) {
    if (rank == 0) {
        sleep_ms(100);
        command_ok("echo 7001 7999 >/proc/sys/net/ipv4/ip_local_port_range");
    }
    meet_well(rank, arg);
}

TEST(a_member_that_reaches_itself_tries_again) {
    isolate_network();
    if (command_run("echo 7000 7000 >/proc/sys/net/ipv4/ip_local_port_range").status != 0)
        test_skip("cannot set the range of local ports");
    setenv("WEFT_MEET", "127.0.0.1:7000", 1);
    ranks_run(2, meet_after_member_has_reached_itself, NULL);
}

static void meet_by_name(int rank, void *arg) {
    netns_enter(rank);
    isolate(CLONE_NEWNS);
    /* The member's first address for the name leads nowhere. */
    command_ok("printf '%s' >hosts%d && mount --bind hosts%d /etc/hosts",
               rank == 0 ? "127.0.1.1 first\\n" : "10.99.0.77 first\\n10.99.0.1 first\\n", rank,
               rank);
    meet_well(rank, arg);
}

TEST(a_name_that_is_loopback_at_rank_0_serves_other_hosts) {
    netns_make_hosts(2, NETNS_IPV4);
    setenv("RESOLV_MULTI", "on", 1);
    setenv("WEFT_MEET", "first:7000", 1);
    ranks_run(2, meet_by_name, NULL);
}

enum { CM_DESCRIPTORS = 6 }; /* of the CM that find_as() opens */

static void limit_descriptors(int spare) {
    rlim_t most = (rlim_t)count_descriptors() + (rlim_t)spare;
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){most, most}), 0);
}

static void meet_among_unauthenticated(int rank, void *arg) {
    if (rank == 0 && strcmp(test_variant(), "few_descriptors") == 0)
        limit_descriptors(CM_DESCRIPTORS + 16);
    for (int i = 0; rank == 1 && i < 300; i++) {
        static const char *const words[] = {"", "WE", "GET / HTTP/1.1\r\n\r\n", "WEFT\3\1\377\377",
                                            "WEFT\3\1\1\1"};
        const char *word = words[i % (int)COUNT_OF(words)];
        (void)send(connect_to_root(), word, strlen(word), MSG_NOSIGNAL);
        (void)connect_to_root();
    }
    if (rank == 1)
        authenticate();
    meet_well(rank, arg);
}

static const char *const limits[] = {"many_descriptors", "few_descriptors"};

TEST_EACH(foreign_and_silent_clients_stop_nobody, limits) {
    port = meeting_reserve();
    ranks_run(2, meet_among_unauthenticated, NULL);
}

static void differ_in_settings(int rank, void *arg) {
    setenv("WEFT_ENCRYPT", rank ? "on" : "off", 1);
    meet_well(rank, arg);
}

TEST(ranks_meet_whatever_their_weft_encrypt) {
    meeting_reserve();
    ranks_run(2, differ_in_settings, NULL);
}

/* Each of these clients stops before its CONN_REQ, as a slow one would. */
static void crowd_the_root(int rank, void *arg) {
    if (rank == 1) {
        struct pollfd clients[200];
        for (size_t i = 0; i < COUNT_OF(clients); i++) {
            uint8_t key[NOISE_KEY];
            struct handshake *handshake = new_handshake(connect_to_root(), key);
            assert_true(handshake_send_auth_req(handshake, CONN_BOOTSTRAP, 0, key));
            clients[i] = (struct pollfd){handshake->socket, POLLIN, 0};
        }
        while (poll(clients, COUNT_OF(clients), 0) < BOOTSTRAP_CLIENTS_MAX)
            sleep_ms(1);
        sleep_ms(100);
        const char *count = command_ok("ls /proc/%d/fd | wc -l", ranks_pid(0));
        assert_in_range(strtol(count, NULL, 10), BOOTSTRAP_CLIENTS_MAX, 64);
        for (size_t i = BOOTSTRAP_CLIENTS_MAX; i < COUNT_OF(clients); i++)
            close(clients[i].fd);
    }
    meet_well(rank, arg);
}

TEST(the_root_takes_a_few_clients_at_a_time_and_drops_those_that_stall) {
    port = meeting_reserve();
    ranks_run(2, crowd_the_root, NULL);
}

/* ---- Meetings that fail ---- */

static void miss_ranks(int rank, void *arg) {
    (void)arg;
    meeting_seat(rank, 13);
    /* Only the member is impatient, and only the root knows the names. */
    if (rank == 1) {
        close(connect_to_root());
        setenv("WEFT_JOIN_TIMEOUT", "1", 1);
    }
    assert_not_found(rank, 13, WEFT_ERR_TIMEOUT, "rank 2, rank 3, ");
    assert_contains(weft_last_error(), "rank 9 and 3 more did not join");
    assert_contains(weft_last_error(), "WEFT_JOIN_TIMEOUT");
}

TEST(missing_ranks_are_named_to_all_at_the_first_deadline) {
    port = meeting_reserve();
    ranks_run(2, miss_ranks, NULL);
}

TEST(a_missing_rank_0_is_named) {
    meeting_reserve();
    meeting_seat(1, 2);
    setenv("WEFT_JOIN_TIMEOUT", "0.1", 1);
    assert_not_found(1, 2, WEFT_ERR_TIMEOUT, "rank 0 did not join");
    assert_contains(weft_last_error(), getenv("WEFT_MEET"));
}

/* The stand-in's timeout ends the meeting once the real member has been turned away. */
static void differ_in_key_file(int rank, void *arg) {
    (void)arg;
    meeting_seat(rank, 3);
    setenv("WEFT_LOG", "off", 1);
    if (rank == 0) {
        assert_not_found(0, 3, WEFT_ERR_TIMEOUT, "rank 1 did not join");
        assert_contains(weft_last_error(), "had another key; if it is a rank, set WEFT_KEY");
        return;
    }
    struct handshake *impatient = authenticate();
    unsetenv("WEFT_KEY");
    assert_not_found(1, 3, WEFT_ERR_DENIED, "has another key; set WEFT_KEY");
    send_request(impatient, 2, 3, 0);
    assert_told(impatient, WEFT_ERR_TIMEOUT, "rank 1 did not join");
}

TEST(a_wrong_key_is_explained_on_both_sides) {
    port = meeting_reserve();
    ranks_run(2, differ_in_key_file, NULL);
}

static void differ_in_size(int rank, void *arg) {
    (void)arg;
    meeting_seat(rank, 2 + rank);
    assert_not_found(rank, 2 + rank, WEFT_ERR_MISMATCH, "size is 2 at rank 0 but 3 at rank 1");
}

TEST(differing_sizes_fail_both) {
    meeting_reserve();
    ranks_run(2, differ_in_size, NULL);
}

static void share_a_rank(int process, void *arg) {
    (void)arg;
    meeting_seat(process > 0, 3);
    assert_not_found(process > 0, 3, WEFT_ERR_MISMATCH, "two processes claim to be rank 1");
}

TEST(a_duplicate_rank_fails_all) {
    meeting_reserve();
    ranks_run(3, share_a_rank, NULL);
}

static void lose_a_member(int rank, void *arg) {
    (void)arg;
    struct handshake *handshake = rank ? authenticate() : NULL;
    if (rank == 0) {
        meeting_seat(0, 4);
        assert_not_found(0, 4, WEFT_ERR_PEER_LOST, "rank 2 (127.0.0.1:");
    } else if (rank == 1) {
        send_request(handshake, 1, 4, NEVER);
        while (!*(_Atomic bool *)arg)
            sleep_ms(1);
        ranks_kill(2);
        assert_told(handshake, WEFT_ERR_PEER_LOST, "rank 2");
    } else {
        send_request(handshake, 2, 4, NEVER);
        *(_Atomic bool *)arg = true;
        pause();
    }
}

TEST(a_member_that_dies_fails_the_others_at_once) {
    port = meeting_reserve();
    ranks_run(3, lose_a_member, test_alloc_shared(sizeof(_Atomic bool)));
}

static void lose_the_root(int rank, void *arg) {
    (void)arg;
    if (rank == 0) {
        take_request(listen_as_root());
        ranks_kill(0);
    }
    meeting_seat(1, 3);
    assert_not_found(1, 3, WEFT_ERR_PEER_LOST, "rank 0 (127.0.0.1:");
}

TEST(a_root_that_dies_fails_its_members_at_once) {
    port = meeting_reserve();
    ranks_run(2, lose_the_root, NULL);
}

static void answer_badly(int rank, void *arg) {
    (void)arg;
    static const uint8_t zeros[2 * sizeof(struct modex_entry) + NOISE_TAG];
    if (rank == 1) {
        meeting_seat(1, 2);
        assert_not_found(1, 2, WEFT_ERR_PEER_LOST, "rank 0 (127.0.0.1:");
        return;
    }
    struct handshake *handshake = take_request(listen_as_root());
    assert_true(
        handshake_send_sealed(handshake, &(struct conn_message){.answer = ANSWER_YES}, NULL, 0));
    size_t size = strcmp(test_variant(), "cut_short") == 0 ? sizeof zeros / 2 : sizeof zeros;
    assert_true(send_all(handshake->socket, zeros, size, NEVER));
}

static const char *const defects[] = {"cut_short", "not_authentic"};

TEST_EACH(damaged_modex_entries_are_not_taken, defects) {
    port = meeting_reserve();
    ranks_run(2, answer_badly, NULL);
}

static void exceed_the_limit(int rank, void *arg) {
    (void)arg;
    enum { SIZE = JOB_DIRECT_MAX };
    if (rank == 0) {
        limit_descriptors(CM_DESCRIPTORS + 8);
        meeting_seat(0, SIZE);
        assert_not_found(0, SIZE, WEFT_ERR_SYSTEM, "ulimit -n");
        return;
    }
    /* One member after the other, until the root has a word for the first. */
    struct handshake *first = authenticate();
    send_request(first, 1, SIZE, NEVER);
    for (int member = 2; !await_fd(first->socket, POLLIN, 0); member++)
        send_request(authenticate(), member, SIZE, NEVER);
    assert_told(first, WEFT_ERR_SYSTEM, "rank 0 has no descriptor left");
}

TEST(more_ranks_than_descriptors_is_explained) {
    port = meeting_reserve();
    ranks_run(2, exceed_the_limit, NULL);
}

TEST(a_port_in_use_is_explained) {
    port = meeting_reserve();
    listen_as_root();
    meeting_seat(0, 2);
    assert_not_found(0, 2, WEFT_ERR_SYSTEM, "the port is in use");
}

static void answer_strangely(int rank, void *arg) {
    (void)arg;
    static const char *const answers[] = {"SSH-2.0-other\r\n", "WEFT\11\2\1\1"};
    if (rank == 1) {
        meeting_seat(1, 2);
        assert_not_found(1, 2, WEFT_ERR_UNREACHABLE, "is not rank 0 of a Weft job");
        assert_not_found(1, 2, WEFT_ERR_VERSION, "version 9, and ours version 3");
    }
    int listener = rank == 0 ? listen_as_root() : -1;
    for (size_t i = 0; rank == 0 && i < COUNT_OF(answers); i++)
        assert_true(send_all(accept4(listener, NULL, NULL, SOCK_CLOEXEC), answers[i],
                             strlen(answers[i]), NEVER));
    ranks_meet();
}

TEST(a_foreign_or_newer_root_is_explained) {
    port = meeting_reserve();
    ranks_run(2, answer_strangely, NULL);
}

static void connect_as_newer_member(int rank, void *arg) {
    setenv("WEFT_LOG", "off", 1);
    if (rank == 1) {
        char answer[HANDSHAKE_HEAD];
        int fd = connect_to_root();
        assert_true(send_all(fd, "WEFT\11\1\0\0", HANDSHAKE_HEAD, NEVER));
        assert_int_equal(recv(fd, answer, sizeof answer, MSG_WAITALL), sizeof answer);
        assert_memory_equal(answer, "WEFT\3\2\1\0", sizeof answer);
    }
    meet_well(rank, arg);
}

TEST(a_newer_member_is_told_our_version) {
    port = meeting_reserve();
    ranks_run(2, connect_as_newer_member, NULL);
}

TEST(a_name_that_does_not_resolve_is_explained) {
    isolate_network();
    meeting_seat(1, 2);
    setenv("WEFT_MEET", "nowhere.invalid:7000", 1);
    setenv("WEFT_JOIN_TIMEOUT", "0.1", 1);
    assert_not_found(1, 2, WEFT_ERR_UNREACHABLE, "cannot resolve \"nowhere.invalid\"");
}
