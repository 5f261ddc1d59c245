/* The answers that weft_process_describe() reads. This process asks itself, and answers from the
 * signal that the question raises, so that all of the answer is there before any is read.
 *
 * An input is pieces, each of which is a packet. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>
#include <weft/weft.h>

#include "cm/debug_socket.h"
#include "fuzz/targets.h"

static int listener;
static struct cursor answer;
static size_t fact_count;

/* The socket has room for more packets than an input has sound ones. */
static void on_question(int number) {
    (void)number;
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    while (answer.left) {
        struct cursor packet = piece_get(&answer);
        (void)send(fd, packet.at, packet.left, MSG_NOSIGNAL);
    }
    close(fd);
}

static void listen_as_a_context(void) {
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    int length = snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "weft-info-%d-0", getpid());
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
    struct f_owner_ex thread = {F_OWNER_TID, (pid_t)syscall(SYS_gettid)};
    listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    assert_int_equal(bind(listener, (struct sockaddr *)&name, size), 0);
    assert_int_equal(listen(listener, 1), 0);
    assert_int_equal(fcntl(listener, F_SETOWN_EX, &thread), 0);
    assert_int_equal(fcntl(listener, F_SETFL, O_NONBLOCK | O_ASYNC), 0);
}

static void check_fact(void *user, const weft_fact *fact) {
    const size_t *input_size = user;
    assert_true(strlen(fact->subject) + strlen(fact->name) + strlen(fact->value) +
                    strlen(fact->note) <
                *input_size);
    fact_count++;
}

static void run(const uint8_t *bytes, size_t size) {
    struct sigaction before;
    answer = cursor_over(bytes, size);
    fact_count = 0;
    sigaction(SIGIO, &(struct sigaction){.sa_handler = on_question}, &before);
    listen_as_a_context();
    weft_status status = weft_process_describe(getpid(), check_fact, &size);
    assert_true(status == WEFT_OK || (status == WEFT_ERR_VERSION && !fact_count));
    close(listener);
    sigaction(SIGIO, &before, NULL);
}

static void put_fact(struct cursor *out, uint64_t worker, weft_fact fact) {
    char packet[INPUT_MAX];
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), 0);
    debug_query_answer(&ends[0], worker, &fact);
    ssize_t size = recv(ends[1], packet, sizeof packet, MSG_DONTWAIT);
    assert_true(size > 0);
    piece_put(out, packet, (size_t)size);
    close(ends[0]);
    close(ends[1]);
}

/* Of two workers, one answers. */
static void samples(sample_taker take) {
    uint8_t input[INPUT_MAX];
    struct cursor out = cursor_over(input, sizeof input);
    struct heading_text text;
    weft_fact silent = debug_query_heading(1, 0, &text);
    silent.active = 0;
    put_fact(&out, 1, silent);
    put_fact(&out, 2, silent);
    put_fact(&out, 1, debug_query_heading(1, 0, &text));
    put_fact(&out, 1, (weft_fact){WEFT_FACT_WAIT, 1, "receive", "", "tag 7", "rank 1", .count = 3});
    run(input, sizeof input - out.left);
    assert_int_equal(fact_count, 3);
    take(input, sizeof input - out.left);

    struct cursor whole = cursor_over(input, sizeof input);
    struct cursor first = piece_get(&whole);
    uint8_t cut[INPUT_MAX];
    out = cursor_over(cut, sizeof cut);
    piece_put(&out, first.at, first.left / 2);
    run(cut, sizeof cut - out.left);
    assert_int_equal(fact_count, 0);
    assert_contains(weft_last_error(), "cut short");
}

const struct target target_answers = {run, samples};
