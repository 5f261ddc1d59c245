/* A call is known by the place that makes it and by how often that place has called before, which
 * does not depend on how threads interleave. cmake/tests.cmake reads the wrapped names from here.
 */
#include "faults/inject.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/timerfd.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/runner.h"

enum { PLACES_MAX = 512, BLOCKS_MAX = 4096, POLLS_FAILED = 4, RUN_SECONDS = 20 };

enum kind { MEMORY, DESCRIPTOR, POLLING, OTHER };

struct place {
    const char *code, *name;
    enum kind kind;
    unsigned calls;
    bool covered;
};

struct block {
    const char *start, *code;
    size_t size; /* of a mapping; otherwise 0 */
};

/* Filled in by runs without a fault, in memory that they share with the sweep. */
static struct rehearsal {
    struct place places[PLACES_MAX];
    const char *keepers[PLACES_MAX]; /* places whose memory lasts as long as the process */
    size_t place_count, keeper_count;
} * rehearsal;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct place fault; /* `calls` counts down to the one that fails */
static enum fault_span fault_span;
static _Atomic bool tracking, armed, struck;
static struct block blocks[BLOCKS_MAX];
static size_t block_count;

/* ---- The calls ---- */

static void count_call(const struct place *call) {
    struct place *place = rehearsal->places;
    while (place->code && place->code != call->code)
        place++;
    if (!place->code) {
        assert_true(++rehearsal->place_count < PLACES_MAX);
        *place = *call;
    }
    place->calls++;
}

static bool fails(const char *code, const char *name, enum kind kind, int error) {
    if (!armed)
        return false;
    pthread_mutex_lock(&lock);
    if (!fault.code)
        count_call(&(struct place){.code = code, .name = name, .kind = kind});
    bool failing = struck ? fault_span == FAULT_LASTING && kind == fault.kind
                          : code == fault.code && !--fault.calls;
    if (failing)
        struck = true;
    pthread_mutex_unlock(&lock);
    if (failing)
        errno = error;
    return failing;
}

static void *track(void *start, size_t size, const char *code) {
    if (!tracking || !start || start == MAP_FAILED)
        return start;
    pthread_mutex_lock(&lock);
    assert_true(block_count < BLOCKS_MAX);
    blocks[block_count++] = (struct block){start, code, size};
    pthread_mutex_unlock(&lock);
    return start;
}

static void untrack(const void *start, size_t size) {
    if (!tracking)
        return;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < block_count; i++)
        if (blocks[i].start == start && blocks[i].size <= round_up(size, (size_t)getpagesize()))
            blocks[i] = blocks[--block_count];
    pthread_mutex_unlock(&lock);
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define CALLER __builtin_return_address(0)
#define WRAP(name, type, ...)                                                                      \
    __typeof__(name) __real_##name;                                                                \
    type __wrap_##name(__VA_ARGS__)
#define WRAP_CALL(name, kind, error, type, failed, parameters, arguments)                          \
    __typeof__(name) __real_##name;                                                                \
    type __wrap_##name parameters {                                                                \
        return fails(CALLER, #name, kind, error) ? failed : __real_##name arguments;               \
    }
#define WRAP_ALLOCATION(name, parameters, arguments)                                               \
    __typeof__(name) __real_##name;                                                                \
    void *__wrap_##name parameters {                                                               \
        return fails(CALLER, #name, MEMORY, ENOMEM) ? NULL                                         \
                                                    : track(__real_##name arguments, 0, CALLER);   \
    }
// NOLINTEND(bugprone-macro-parentheses)

WRAP(free, void, void *block) {
    untrack(block, 0);
    __real_free(block);
}

WRAP(realloc, void *, void *block, size_t size) {
    if (fails(CALLER, "realloc", MEMORY, ENOMEM))
        return NULL;
    untrack(block, 0);
    return track(__real_realloc(block, size), 0, CALLER);
}

WRAP(mmap, void *, void *at, size_t size, int rights, int flags, int fd, off_t offset) {
    if (fails(CALLER, "mmap", MEMORY, ENOMEM))
        return MAP_FAILED;
    return track(__real_mmap(at, size, rights, flags, fd, offset), size, CALLER);
}

WRAP(munmap, int, void *start, size_t size) {
    untrack(start, size);
    return __real_munmap(start, size);
}

/* A door that is out of descriptors closes a spare one, to tell its callers so. */
static _Thread_local bool has_closed;

WRAP(close, int, int fd) {
    has_closed = struck;
    return __real_close(fd);
}

WRAP(accept4, int, int listen_socket, struct sockaddr *from, socklen_t *size, int flags) {
    bool has_room = has_closed;
    has_closed = false;
    if (!has_room && fails(CALLER, "accept4", DESCRIPTOR, EMFILE))
        return -1;
    return __real_accept4(listen_socket, from, size, flags);
}

WRAP(epoll_ctl, int, int set, int operation, int fd, struct epoll_event *event) {
    if (operation != EPOLL_CTL_DEL && fails(CALLER, "epoll_ctl", OTHER, ENOSPC))
        return -1;
    return __real_epoll_ctl(set, operation, fd, event);
}

/* The rest are the calls that can fail although their arguments are right. */
// clang-format off
WRAP_ALLOCATION(malloc, (size_t a), (a))
WRAP_ALLOCATION(calloc, (size_t a, size_t b), (a, b))
WRAP_ALLOCATION(aligned_alloc, (size_t a, size_t b), (a, b))
WRAP_ALLOCATION(strdup, (const char *a), (a))
WRAP_ALLOCATION(strndup, (const char *a, size_t b), (a, b))
WRAP_CALL(epoll_create1, DESCRIPTOR, EMFILE, int, -1, (int a), (a))
WRAP_CALL(eventfd, DESCRIPTOR, EMFILE, int, -1, (unsigned a, int b), (a, b))
WRAP_CALL(fopen, DESCRIPTOR, EMFILE, FILE *, NULL, (const char *a, const char *b), (a, b))
WRAP_CALL(getaddrinfo, DESCRIPTOR, EMFILE, int, EAI_SYSTEM, (const char *a, const char *b, const struct addrinfo *c, struct addrinfo **d), (a, b, c, d))
WRAP_CALL(getifaddrs, DESCRIPTOR, EMFILE, int, -1, (struct ifaddrs **a), (a))
WRAP_CALL(memfd_create, DESCRIPTOR, EMFILE, int, -1, (const char *a, unsigned b), (a, b))
WRAP_CALL(mkostemp, DESCRIPTOR, EMFILE, int, -1, (char *a, int b), (a, b))
WRAP_CALL(open, DESCRIPTOR, EMFILE, int, -1, (const char *a, int b, mode_t c), (a, b, c))
WRAP_CALL(socket, DESCRIPTOR, EMFILE, int, -1, (int a, int b, int c), (a, b, c))
WRAP_CALL(timerfd_create, DESCRIPTOR, EMFILE, int, -1, (int a, int b), (a, b))
WRAP_CALL(epoll_wait, POLLING, EINTR, int, -1, (int a, struct epoll_event *b, int c, int d), (a, b, c, d))
WRAP_CALL(ioctl, POLLING, EPERM, int, -1, (int a, unsigned long b, void *c), (a, b, c))
WRAP_CALL(poll, POLLING, ENOMEM, int, -1, (struct pollfd *a, nfds_t b, int c), (a, b, c))
WRAP_CALL(ppoll, POLLING, ENOMEM, int, -1, (struct pollfd *a, nfds_t b, const struct timespec *c, const sigset_t *d), (a, b, c, d))
WRAP_CALL(recv, POLLING, ENOMEM, ssize_t, -1, (int a, void *b, size_t c, int d), (a, b, c, d))
WRAP_CALL(syscall, POLLING, ENOMEM, long, -1, (long a, long b, long c, long d, long e), (a, b, c, d, e))
WRAP_CALL(bind, OTHER, EADDRINUSE, int, -1, (int a, const struct sockaddr *b, socklen_t c), (a, b, c))
WRAP_CALL(connect, OTHER, EADDRNOTAVAIL, int, -1, (int a, const struct sockaddr *b, socklen_t c), (a, b, c))
WRAP_CALL(fcntl, OTHER, EPERM, int, -1, (int a, int b, long c), (a, b, c))
WRAP_CALL(fstat, OTHER, ENOMEM, int, -1, (int a, struct stat *b), (a, b))
WRAP_CALL(fsync, OTHER, EIO, int, -1, (int a), (a))
WRAP_CALL(ftruncate, OTHER, EFBIG, int, -1, (int a, off_t b), (a, b))
WRAP_CALL(getpeername, OTHER, ENOBUFS, int, -1, (int a, struct sockaddr *b, socklen_t *c), (a, b, c))
WRAP_CALL(getsockname, OTHER, ENOBUFS, int, -1, (int a, struct sockaddr *b, socklen_t *c), (a, b, c))
WRAP_CALL(getsockopt, OTHER, ENOPROTOOPT, int, -1, (int a, int b, int c, void *d, socklen_t *e), (a, b, c, d, e))
WRAP_CALL(link, OTHER, EPERM, int, -1, (const char *a, const char *b), (a, b))
WRAP_CALL(listen, OTHER, EADDRINUSE, int, -1, (int a, int b), (a, b))
WRAP_CALL(madvise, OTHER, ENOMEM, int, -1, (void *a, size_t b, int c), (a, b, c))
WRAP_CALL(mkdir, OTHER, ENOSPC, int, -1, (const char *a, mode_t b), (a, b))
WRAP_CALL(mprotect, OTHER, ENOMEM, int, -1, (void *a, size_t b, int c), (a, b, c))
WRAP_CALL(prctl, OTHER, EINVAL, int, -1, (int a, long b, long c, long d, long e), (a, b, c, d, e))
WRAP_CALL(process_vm_readv, OTHER, EPERM, ssize_t, -1, (pid_t a, const struct iovec *b, unsigned long c, const struct iovec *d, unsigned long e, unsigned long f), (a, b, c, d, e, f))
WRAP_CALL(process_vm_writev, OTHER, EPERM, ssize_t, -1, (pid_t a, const struct iovec *b, unsigned long c, const struct iovec *d, unsigned long e, unsigned long f), (a, b, c, d, e, f))
WRAP_CALL(pthread_create, OTHER, EAGAIN, int, EAGAIN, (pthread_t *a, const pthread_attr_t *b, void *(*c)(void *), void *d), (a, b, c, d))
WRAP_CALL(read, OTHER, EIO, ssize_t, -1, (int a, void *b, size_t c), (a, b, c))
WRAP_CALL(recvmsg, OTHER, ENOMEM, ssize_t, -1, (int a, struct msghdr *b, int c), (a, b, c))
WRAP_CALL(sched_getaffinity, OTHER, EINVAL, int, -1, (pid_t a, size_t b, cpu_set_t *c), (a, b, c))
WRAP_CALL(send, OTHER, ENOBUFS, ssize_t, -1, (int a, const void *b, size_t c, int d), (a, b, c, d))
WRAP_CALL(sendmsg, OTHER, ENOBUFS, ssize_t, -1, (int a, const struct msghdr *b, int c), (a, b, c))
WRAP_CALL(setsockopt, OTHER, ENOPROTOOPT, int, -1, (int a, int b, int c, const void *d, socklen_t e), (a, b, c, d, e))
WRAP_CALL(shutdown, OTHER, ENOTCONN, int, -1, (int a, int b), (a, b))
WRAP_CALL(stat, OTHER, EACCES, int, -1, (const char *a, struct stat *b), (a, b))
WRAP_CALL(write, OTHER, ENOSPC, ssize_t, -1, (int a, const void *b, size_t c), (a, b, c))
// clang-format on

/* ---- One run ---- */

void faults_begin(void) {
    armed = true;
}

void faults_end(void) {
    armed = false;
}

bool faults_planned(enum fault_span span) {
    return fault.code && fault_span >= span;
}

bool check_worked(weft_status status, const char *sentence, const char *call) {
    if (status < WEFT_OK && (!fault.code || !*sentence))
        test_fail("%s gave \"%s\" with no %s: %s", call, weft_status_name(status),
                  fault.code ? "sentence" : "fault", sentence);
    return status >= WEFT_OK;
}

/* As addr2line takes it. */
static size_t offset_of(const char *code) {
    extern const char __executable_start[];
    return (size_t)(code - __executable_start) - 1;
}

static int count_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    assert_non_null(folder);
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

/* The one that registers for membarrier is detached, and ends by itself. */
static bool has_weft_threads(void) {
    DIR *folder = opendir("/proc/self/task");
    assert_non_null(folder);
    bool found = false;
    for (struct dirent *entry; !found && (entry = readdir(folder));) {
        char path[300], name[16] = "";
        snprintf(path, sizeof path, "/proc/self/task/%s/comm", entry->d_name);
        int fd = open(path, O_RDONLY | O_CLOEXEC);
        found = fd >= 0 && read(fd, name, sizeof name - 1) > 0 && !strncmp(name, "weft-", 5) &&
                strcmp(name, "weft-register\n") != 0;
        if (fd >= 0)
            close(fd);
    }
    closedir(folder);
    return found;
}

/* The place that allocated a block that is left, other than what the process keeps; or NULL. */
static const char *find_leak(void) {
    const char *leak = NULL;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < block_count; i++) {
        bool kept = false;
        for (size_t k = 0; k < rehearsal->keeper_count; k++)
            kept |= rehearsal->keepers[k] == blocks[i].code;
        leak = kept ? leak : blocks[i].code;
    }
    pthread_mutex_unlock(&lock);
    return leak;
}

static void play(void (*scenario)(void)) {
    int descriptors = count_descriptors();
    tracking = true;
    scenario();
    faults_end();
    for (double limit = now_seconds() + RUN_SECONDS / 2.0; has_weft_threads(); sleep_ms(1))
        if (now_seconds() > limit)
            test_fail("a thread is left");
    if (count_descriptors() != descriptors)
        test_fail("%d descriptors are left", count_descriptors() - descriptors);
}

/* What a first run leaves is the process's to keep, provided that a second run leaves nothing. */
static void rehearse(void (*scenario)(void)) {
    play(scenario);
    while (block_count) {
        assert_true(rehearsal->keeper_count < PLACES_MAX);
        rehearsal->keepers[rehearsal->keeper_count++] = blocks[--block_count].code;
    }
    static struct rehearsal second;
    rehearsal = &second;
    play(scenario);
}

static bool run_apart(void (*run)(void (*scenario)(void)), void (*scenario)(void)) {
    int status;
    test_allow_seconds(3 * RUN_SECONDS);
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0) {
        alarm(RUN_SECONDS * (SANITIZED ? 3 : 1));
        run(scenario);
        const char *leak = find_leak();
        if (leak)
            test_fail("memory from %#zx is left", offset_of(leak));
        _exit(0);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    if (status)
        fprintf(stderr, "the run %s\n",
                WTERMSIG(status) == SIGALRM ? "hung" : describe_wait_status(status));
    return !status;
}

void faults_sweep(void (*scenario)(void), void (*covered)(void), enum fault_span span) {
    rehearsal = test_alloc_shared(sizeof *rehearsal);
    assert_true(!covered || run_apart(rehearse, covered));
    for (size_t i = 0; i < rehearsal->place_count; i++)
        rehearsal->places[i].covered = true;
    assert_true(run_apart(rehearse, scenario));
    unsigned runs = 0, bad = 0;
    fault_span = span;
    for (const struct place *place = rehearsal->places; place->code; place++) {
        if (place->covered || (span == FAULT_LASTING && place->kind > DESCRIPTOR))
            continue;
        unsigned last = place->kind == POLLING ? min_u64(place->calls, POLLS_FAILED) : place->calls;
        for (unsigned call = 1; call <= last; call++, runs++) {
            fault = *place;
            fault.calls = call;
            if (run_apart(play, scenario))
                continue;
            fprintf(stderr, "  when call %u of %s() from %#zx failed (see addr2line -fie)\n", call,
                    place->name, offset_of(place->code));
            bad++;
        }
    }
    printf("%u calls failed in turn\n", runs);
    assert_true(runs > 0);
    assert_int_equal(bad, 0);
}
