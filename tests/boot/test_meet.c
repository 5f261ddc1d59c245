/* Meetings between real processes, and all that can go wrong in them. */
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "boot/meet.h"
#include "boot/meeting.h"
#include "support/command.h"
#include "support/isolate.h"
#include "support/ranks.h"

static uint16_t port;

static void meet_well(int rank, void *arg) {
    (void)arg;
    meeting_seat(rank, ranks_count());
    assert_ok(find_as(rank, ranks_count()));
}

/* ---- Stand-ins for the other side ---- */

static int call_host(void) {
    union ip ip = ip_loopback(AF_INET, port);
    for (;; sleep_ms(1)) {
        int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (connect(fd, &ip.any, sizeof ip.v4) == 0)
            return fd;
        assert_int_equal(errno, ECONNREFUSED);
        close(fd);
    }
}

static int listen_as_host(void) {
    union ip ip = ip_loopback(AF_INET, port);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_int_equal(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)), 0);
    assert_int_equal(bind(fd, &ip.any, sizeof ip.v4), 0);
    assert_int_equal(listen(fd, 8), 0);
    return fd;
}

/* The socket blocks, so a read waits for its whole frame. */
static struct cursor hear(struct channel *channel) {
    struct cursor payload;
    assert_int_equal(channel_read(channel, test_alloc(FRAME_BODY_MAX), &payload), HEARD_MESSAGE);
    return payload;
}

static struct channel *shake_hands(int fd, bool as_guest) {
    struct channel *channel = test_alloc(sizeof *channel);
    uint8_t key[NOISE_KEY];
    assert_ok(job_key_load(getenv("WEFT_KEY"), key));
    channel_open(channel, fd, as_guest, key);
    if (!as_guest)
        hear(channel);
    assert_true(channel_write(channel, NULL, 0, NEVER));
    if (as_guest)
        hear(channel);
    return channel;
}

static void say_hello(struct channel *channel, int rank, int size) {
    uint8_t hello[HELLO_SIZE];
    struct cursor out = cursor_over(hello, sizeof hello);
    cursor_put(&out, (uint64_t)rank, 4);
    cursor_put(&out, (uint64_t)size, 4);
    cursor_put(&out, NEVER, 8);
    pattern_fill(out.at, out.left, (uint64_t)rank);
    assert_true(channel_write(channel, hello, sizeof hello, NEVER));
}

static void assert_told(struct channel *channel, weft_status status, const char *part) {
    struct cursor answer = hear(channel);
    assert_int_equal(cursor_get(&answer, 1), ANSWER_FAILURE);
    assert_int_equal(cursor_get(&answer, 1), -status);
    assert_contains(test_format("%.*s", (int)answer.left, (char *)answer.at), part);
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

TEST(cards_that_fill_several_frames_arrive) {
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

static void meet_after_guest_has_called_itself(int rank, void *arg) {
    if (rank == 0) {
        sleep_ms(100);
        command_ok("echo 7001 7999 >/proc/sys/net/ipv4/ip_local_port_range");
    }
    meet_well(rank, arg);
}

TEST(a_guest_that_reaches_itself_calls_again) {
    isolate_network();
    if (command_run("echo 7000 7000 >/proc/sys/net/ipv4/ip_local_port_range").status != 0)
        test_skip("cannot set the range of local ports");
    setenv("WEFT_MEET", "127.0.0.1:7000", 1);
    ranks_run(2, meet_after_guest_has_called_itself, NULL);
}

static void meet_by_name(int rank, void *arg) {
    netns_enter(rank);
    isolate(CLONE_NEWNS);
    /* The guest's first address for the name leads nowhere. */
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

static void limit_descriptors(int spare) {
    rlim_t most = (rlim_t)count_descriptors() + (rlim_t)spare;
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){most, most}), 0);
}

static void meet_among_strangers(int rank, void *arg) {
    if (rank == 0 && strcmp(test_variant(), "few_descriptors") == 0)
        limit_descriptors(16);
    for (int i = 0; rank == 1 && i < 300; i++) {
        static const char *const words[] = {"", "Wf", "GET / HTTP/1.1\r\n\r\n", "WftM\1\1\377\377",
                                            "WftM\1\1\1\1"};
        const char *word = words[i % (int)COUNT_OF(words)];
        (void)send(call_host(), word, strlen(word), MSG_NOSIGNAL);
        (void)call_host();
    }
    if (rank == 1)
        shake_hands(call_host(), true);
    meet_well(rank, arg);
}

static const char *const limits[] = {"many_descriptors", "few_descriptors"};

TEST_EACH(strangers_and_silent_callers_stop_nobody, limits) {
    port = meeting_reserve();
    ranks_run(2, meet_among_strangers, NULL);
}

/* ---- Meetings that fail ---- */

static void miss_ranks(int rank, void *arg) {
    (void)arg;
    meeting_seat(rank, 13);
    /* Only the guest is impatient, and only the host knows the names. */
    if (rank == 1) {
        close(call_host());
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

/* The stand-in's patience ends the meeting once the real guest has been turned away. */
static void differ_in_key_file(int rank, void *arg) {
    (void)arg;
    meeting_seat(rank, 3);
    setenv("WEFT_LOG", "off", 1);
    if (rank == 0) {
        assert_not_found(0, 3, WEFT_ERR_TIMEOUT, "rank 1 did not join");
        assert_contains(weft_last_error(), "had another key; if it is a rank, set WEFT_KEY");
        return;
    }
    struct channel *impatient = shake_hands(call_host(), true);
    unsetenv("WEFT_KEY");
    assert_not_found(1, 3, WEFT_ERR_DENIED, "has another key; set WEFT_KEY");
    uint8_t hello[HELLO_SIZE] = {[0] = 2, [4] = 3, [16] = 1};
    assert_true(channel_write(impatient, hello, sizeof hello, NEVER));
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

static void lose_a_guest(int rank, void *arg) {
    (void)arg;
    struct channel *channel = rank ? shake_hands(call_host(), true) : NULL;
    if (rank == 0) {
        meeting_seat(0, 4);
        assert_not_found(0, 4, WEFT_ERR_PEER_LOST, "rank 2 (127.0.0.1:");
    } else if (rank == 1) {
        say_hello(channel, 1, 4);
        while (!*(_Atomic bool *)arg)
            sleep_ms(1);
        ranks_kill(2);
        assert_told(channel, WEFT_ERR_PEER_LOST, "rank 2");
    } else {
        say_hello(channel, 2, 4);
        *(_Atomic bool *)arg = true;
        pause();
    }
}

TEST(a_guest_that_dies_fails_the_others_at_once) {
    port = meeting_reserve();
    ranks_run(3, lose_a_guest, test_alloc_shared(sizeof(_Atomic bool)));
}

static void lose_the_host(int rank, void *arg) {
    (void)arg;
    if (rank == 0) {
        hear(shake_hands(accept4(listen_as_host(), NULL, NULL, SOCK_CLOEXEC), false));
        ranks_kill(0);
    }
    meeting_seat(1, 3);
    assert_not_found(1, 3, WEFT_ERR_PEER_LOST, "rank 0 (127.0.0.1:");
}

TEST(a_host_that_dies_fails_its_guests_at_once) {
    port = meeting_reserve();
    ranks_run(2, lose_the_host, NULL);
}

static void exceed_the_limit(int rank, void *arg) {
    (void)arg;
    enum { SIZE = 40 };
    if (rank == 0) {
        limit_descriptors(8);
        meeting_seat(0, SIZE);
        assert_not_found(0, SIZE, WEFT_ERR_SYSTEM, "ulimit -n");
        return;
    }
    /* One guest after the other, until the host has a word for the first. */
    struct channel *first = shake_hands(call_host(), true);
    say_hello(first, 1, SIZE);
    for (int guest = 2; !await_fd(first->fd, POLLIN, 0); guest++)
        say_hello(shake_hands(call_host(), true), guest, SIZE);
    assert_told(first, WEFT_ERR_SYSTEM, "a descriptor for each of 39 ranks");
}

TEST(more_ranks_than_descriptors_is_explained) {
    port = meeting_reserve();
    ranks_run(2, exceed_the_limit, NULL);
}

TEST(a_port_in_use_is_explained) {
    port = meeting_reserve();
    listen_as_host();
    meeting_seat(0, 2);
    assert_not_found(0, 2, WEFT_ERR_SYSTEM, "the port is in use");
}

static void answer_strangely(int rank, void *arg) {
    (void)arg;
    static const char *const answers[] = {"SSH-2.0-other\r\n", "WftM\11\2\1\1"};
    if (rank == 1) {
        meeting_seat(1, 2);
        assert_not_found(1, 2, WEFT_ERR_UNREACHABLE, "is not rank 0 of a Weft job");
        assert_not_found(1, 2, WEFT_ERR_VERSION, "version 9, and this rank by version 1");
    }
    int listener = rank == 0 ? listen_as_host() : -1;
    for (size_t i = 0; rank == 0 && i < COUNT_OF(answers); i++)
        assert_true(send_all(accept4(listener, NULL, NULL, SOCK_CLOEXEC), answers[i],
                             strlen(answers[i]), NEVER));
    ranks_meet();
}

TEST(a_foreign_or_newer_host_is_explained) {
    port = meeting_reserve();
    ranks_run(2, answer_strangely, NULL);
}

static void call_as_newer_guest(int rank, void *arg) {
    setenv("WEFT_LOG", "off", 1);
    if (rank == 1) {
        char answer[FRAME_HEADER];
        int fd = call_host();
        assert_true(send_all(fd, "WftM\11\1\0\0", FRAME_HEADER, NEVER));
        assert_int_equal(recv(fd, answer, sizeof answer, MSG_WAITALL), sizeof answer);
        assert_memory_equal(answer, "WftM\1\2\0\0", sizeof answer);
    }
    meet_well(rank, arg);
}

TEST(a_newer_guest_is_told_our_version) {
    port = meeting_reserve();
    ranks_run(2, call_as_newer_guest, NULL);
}

TEST(a_name_that_does_not_resolve_is_explained) {
    isolate_network();
    meeting_seat(1, 2);
    setenv("WEFT_MEET", "nowhere.invalid:7000", 1);
    setenv("WEFT_JOIN_TIMEOUT", "0.1", 1);
    assert_not_found(1, 2, WEFT_ERR_UNREACHABLE, "cannot resolve \"nowhere.invalid\"");
}
