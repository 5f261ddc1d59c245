/* Which congestion control a socket has, where the system's default is BBR. */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>
#include <weft/weft.h>

#include "cm/congestion.h"
#include "support/test.h"

/* Empty if it is no TCP socket. */
static const char *congestion_of(int fd) {
    static char name[17];
    socklen_t size = sizeof name - 1;
    return getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &size) == 0 ? name : "";
}

static int socket_with_bbr(void) {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_true(fd >= 0);
    if (strcmp(congestion_of(fd), "bbr") != 0)
        test_skip("the default congestion control is not BBR");
    return fd;
}

TEST(a_link_between_hosts_gets_the_default_back) {
    int fd = socket_with_bbr();
    congestion_defer(fd);
    assert_string_equal(congestion_of(fd), "reno");
    congestion_choose(fd, false);
    assert_string_equal(congestion_of(fd), "bbr");
    close(fd);
}

/* An accepted socket begins with what its listener has. */
TEST(a_workers_listening_socket_begins_with_reno) {
    weft_context *context;
    weft_worker *worker;
    weft_address address;
    close(socket_with_bbr());
    assert_ok(weft_context_open(NULL, &context));
    assert_ok(weft_worker_open(context, NULL, &worker));
    assert_ok(weft_worker_address(worker, &address));
    int with_reno = 0;
    for (int fd = STDERR_FILENO + 1; fd < 256; fd++) {
        assert_string_not_equal(congestion_of(fd), "bbr");
        with_reno += strcmp(congestion_of(fd), "reno") == 0;
    }
    assert_true(with_reno > 0);
    weft_worker_close(worker);
    weft_context_close(context);
}
