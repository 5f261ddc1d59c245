/* See rig.h. */
#include "rig.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/fd.h"
#include "support/command.h"
#include "support/isolate.h"
#include "support/ranks.h"

enum { LONG_WAIT_MS = 30000, HOG_LIMIT = 256, CAPTURE_MAX = 1 << 16 };

struct rig *rig_new(uint64_t transports) {
    struct rig *rig = test_alloc(sizeof *rig);
    rig->settings = (struct settings){.transports = transports,
                                      .keepalive_ns = 30 * SECOND,
                                      .connect_ns = 30 * SECOND,
                                      .linger_ns = 10 * SECOND};
    return rig;
}

static uint64_t no_async_work(void *user, uint64_t now) {
    (void)user, (void)now;
    return NEVER;
}

struct rig *rig_start(struct rig *rig) {
    if (!rig->args.async_progress)
        rig->args.async_progress = no_async_work;
    if (!rig->cm)
        assert_ok(cm_open(&rig->settings, &rig->cm));
    rig->args.attention = &rig->attention;
    rig->args.wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (local_open(&rig->args.local, sizeof(struct local_header)) != WEFT_OK)
        assert_null(rig->args.local.header);
    assert_ok(cm_worker_open(rig->cm, &rig->args, &rig->cm_worker, &rig->direct_address));
    rig->address = address_without_place(&rig->direct_address);
    return rig;
}

struct rig *rig_open(uint64_t transports) {
    return rig_start(rig_new(transports));
}

void rig_close(struct rig *rig) {
    cm_worker_close(rig->cm_worker);
    if (rig->settings.transports)
        cm_close(rig->cm);
    close(rig->args.wake_fd);
    local_close(&rig->args.local);
}

uint64_t variant_transport(void) {
    return strcmp(test_variant(), "shm") == 0 ? TRANSPORT_SHM : TRANSPORT_TCP;
}

static bool readable(int fd, int milliseconds) {
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds) == 1;
}

struct event *rig_poll(struct rig *rig, int milliseconds) {
    for (;;) {
        struct event *event = cm_worker_next_event(rig->cm_worker);
        if (event || !readable(rig->args.wake_fd, milliseconds))
            return event;
        eventfd_t count;
        eventfd_read(rig->args.wake_fd, &count);
        assert_true(atomic_load(&rig->attention));
    }
}

struct event *rig_expect(struct rig *rig, enum event_kind kind) {
    struct event *event = rig_poll(rig, LONG_WAIT_MS);
    if (!event)
        test_fail("no event came; expected one of kind %d", kind);
    if (event->kind != kind)
        test_fail("an event of kind %d came, not %d: %s", event->kind, kind, event->why);
    return event;
}

struct connection *rig_connected(struct rig *rig) {
    struct event *event = rig_expect(rig, EVENT_CONNECTED);
    struct connection *connection = event->connection;
    event_free(event);
    return connection;
}

struct connection *rig_connect(struct rig *rig, const weft_address *address) {
    assert_ok(cm_worker_connect(rig->cm_worker, address));
    return rig_connected(rig);
}

const char *rig_connect_fails(struct rig *rig, const weft_address *address, weft_status status) {
    assert_ok(cm_worker_connect(rig->cm_worker, address));
    struct event *event = rig_expect(rig, EVENT_UNREACHABLE);
    const char *why = test_format("%s", event->why);
    if (event->status != status)
        test_fail("the connect ended as \"%s\": %s", weft_status_name(event->status), why);
    assert_int_equal(event->identity, address_identity(address));
    event_free(event);
    return why;
}

weft_address *rig_share(const struct rig *rig) {
    weft_address *all = test_alloc((size_t)ranks_count() * sizeof *all);
    ranks_share(&rig->address, sizeof *all, all);
    return all;
}

int plain_connect(uint16_t port) {
    union ip ip = ip_loopback(AF_INET, port);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_true(fd >= 0);
    assert_int_equal(connect(fd, &ip.any, sizeof ip.v4), 0);
    return fd;
}

int plain_listen(uint16_t *port) {
    union ip ip = ip_loopback(AF_INET, *port);
    socklen_t size = sizeof ip.v4;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_true(fd >= 0);
    assert_int_equal(bind(fd, &ip.any, size), 0);
    assert_int_equal(listen(fd, 16), 0);
    assert_int_equal(getsockname(fd, &ip.any, &size), 0);
    *port = ip_port(&ip);
    return fd;
}

size_t plain_drain(int socket) {
    char bytes[512];
    size_t total = 0;
    for (ssize_t got; (got = read(socket, bytes, sizeof bytes)) > 0;)
        total += (size_t)got;
    return total;
}

void assert_joined(int from, int to) {
    char got[2];
    assert_int_equal(write(from, "x", 1), 1);
    assert_true(readable(to, LONG_WAIT_MS));
    assert_int_equal(read(to, got, sizeof got), 1);
    assert_int_equal(got[0], 'x');
}

void assert_reaches(struct connection *from, const struct rig *to, const struct connection *at) {
    if (!from->local) {
        assert_joined(from->socket, at->socket);
        return;
    }
    assert_memory_equal(&from->segment->address, &to->direct_address, sizeof(weft_address));
    assert_true(local_ring(from) && readable(to->args.local.doorbell, LONG_WAIT_MS));
    local_clear_doorbell(&to->args.local);
    assert_false(readable(to->args.local.doorbell, 0));
}

void stop_process(pid_t pid) {
    assert_int_equal(kill(pid, SIGSTOP), 0);
    while (command_run("grep -h ^State /proc/%d/task/*/status | grep -qv stopped", pid).status == 0)
        sleep_ms(1);
}

size_t open_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    assert_non_null(folder);
    size_t count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static int hogged[HOG_LIMIT];
static size_t hogged_count;

void hog_descriptors(void) {
    struct rlimit limit;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
    limit.rlim_cur = HOG_LIMIT;
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);
    for (int fd; (fd = eventfd(0, EFD_CLOEXEC)) >= 0;)
        hogged[hogged_count++] = fd;
}

void hog_release(void) {
    while (hogged_count)
        close(hogged[--hogged_count]);
}

static int real_errors;

void capture_errors(void) {
    int file = memfd_create("errors", MFD_CLOEXEC);
    real_errors = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0);
    assert_true(file >= 0 && dup2(file, STDERR_FILENO) == STDERR_FILENO);
    close(file);
}

const char *captured_errors(void) {
    char *text = test_alloc(CAPTURE_MAX);
    ssize_t size = pread(STDERR_FILENO, text, CAPTURE_MAX - 1, 0);
    dup2(real_errors, STDERR_FILENO);
    close(real_errors);
    assert_true(size >= 0);
    return text;
}

void firewall(int host, const char *rules) {
    command_require("nft");
    netns_enter(host);
    struct command nft = command_run("nft 'table ip weft { %s; }'", rules);
    netns_enter(NETNS_SWITCH);
    if (nft.status != 0 && strstr(nft.err, "syntax error"))
        test_fail("%s", nft.err);
    if (nft.status != 0)
        test_skip("nftables does not take the rules: %s", nft.err);
}
