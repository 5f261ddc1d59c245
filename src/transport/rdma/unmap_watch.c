/* Memory is registered for write protection, which is never applied, so no fault comes here. */
#include "transport/rdma/unmap_watch.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/fd.h"

/* From Linux 5.11, which also copies pinned pages at a fork and so keeps them the parent's. */
#ifndef UFFD_USER_MODE_ONLY
#define UFFD_USER_MODE_ONLY 1
#endif
#define WRITE_PROTECT _IOWR(UFFDIO, 6, uint64_t[3])
#define PAGE_IS_SHARED ((uint64_t)1 << 61)

static struct watcher {
    pthread_mutex_t life; /* for `users` */
    /* For the list. Nothing is freed under it, since that may wait for the thread. */
    pthread_mutex_t lock;
    unsigned users;
    int fd, stop_fd, pages_fd;
    pthread_t thread;
    uint64_t count;
    struct unmap latest[UNMAPS_KEPT];
    struct unmap whole[UNMAPS_KEPT]; /* mappings that are watched from end to end */
    unsigned whole_count;
} watcher;

static void reset(void) {
    watcher =
        (struct watcher){.life = PTHREAD_MUTEX_INITIALIZER, .lock = PTHREAD_MUTEX_INITIALIZER};
}

static void set_up(void) {
    reset();
    pthread_atfork(NULL, NULL, reset);
}

static void note(const struct uffd_msg *event) {
    struct unmap gone = {event->arg.remove.start, event->arg.remove.end};
    if (event->event == UFFD_EVENT_REMAP)
        gone = (struct unmap){event->arg.remap.from, event->arg.remap.from + event->arg.remap.len};
    watcher.latest[watcher.count++ % UNMAPS_KEPT] = gone;
    for (struct unmap *whole = watcher.whole; whole < watcher.whole + UNMAPS_KEPT; whole++)
        if (event->event != UFFD_EVENT_REMOVE && whole->start < gone.end && gone.start < whole->end)
            whole->end = whole->start;
}

static void *run(void *unused) {
    struct pollfd fds[] = {{watcher.fd, POLLIN, 0}, {watcher.stop_fd, POLLIN, 0}};
    while (poll(fds, 2, -1) < 0 || !fds[1].revents) {
        struct uffd_msg event;
        /* Reading lets the unmapper go on, so the lock comes first. */
        pthread_mutex_lock(&watcher.lock);
        if (read(fds[0].fd, &event, sizeof event) == sizeof event)
            note(&event);
        pthread_mutex_unlock(&watcher.lock);
    }
    /* Pairs with the write in unmaps_stop(), in a way that ThreadSanitizer sees. */
    eventfd_read(fds[1].fd, &(eventfd_t){0});
    fd_close(&watcher.fd); /* at once, since the end of a thread may unmap memory */
    return unused;
}

static void close_descriptors(void) {
    fd_close(&watcher.fd);
    fd_close(&watcher.stop_fd);
    fd_close(&watcher.pages_fd);
}

static bool begin(void) {
    struct uffdio_api api = {.api = UFFD_API,
                             .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE |
                                         UFFD_FEATURE_EVENT_REMAP};
    fd_begin();
    watcher.fd =
        fd_end((int)syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY));
    fd_begin();
    watcher.stop_fd = fd_end(eventfd(0, EFD_CLOEXEC));
    fd_begin();
    watcher.pages_fd = fd_end(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
    if (watcher.fd >= 0 && watcher.stop_fd >= 0 && watcher.pages_fd >= 0 &&
        !ioctl(watcher.fd, UFFDIO_API, &api) &&
        !thread_start(&watcher.thread, "weft-unmaps", run, NULL))
        return true;
    close_descriptors();
    return false;
}

bool unmaps_start(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    pthread_mutex_lock(&watcher.life);
    bool running = watcher.users || begin();
    watcher.users += running;
    pthread_mutex_unlock(&watcher.life);
    return running;
}

void unmaps_stop(void) {
    pthread_mutex_lock(&watcher.life);
    if (!--watcher.users) {
        eventfd_write(watcher.stop_fd, 1);
        pthread_join(watcher.thread, NULL);
        close_descriptors();
        memset(watcher.whole, 0, sizeof watcher.whole);
    }
    pthread_mutex_unlock(&watcher.life);
}

static bool watch(uintptr_t start, uintptr_t end) {
    struct uffdio_register range = {.range = {start, end - start}, .mode = UFFDIO_REGISTER_MODE_WP};
    return !ioctl(watcher.fd, UFFDIO_REGISTER, &range);
}

/* Watching a part would split the mapping. Then mremap() refuses it, and enough parts use up the
 * process's share of mappings. */
static bool watch_mapping(uintptr_t inside) {
    bool known = false;
    pthread_mutex_lock(&watcher.lock);
    for (struct unmap *whole = watcher.whole; whole < watcher.whole + UNMAPS_KEPT; whole++)
        known |= whole->start <= inside && inside < whole->end;
    pthread_mutex_unlock(&watcher.lock);
    FILE *maps = known ? NULL : fopen("/proc/self/maps", "re");
    if (!maps)
        return known;
    struct unmap mapping = {0};
    char *line = NULL;
    for (size_t room = 0; mapping.end <= inside && getline(&line, &room, maps) > 0;) {
        char *dash;
        mapping.start = strtoull(line, &dash, 16);
        mapping.end = strtoull(dash + 1, NULL, 16);
    }
    free(line);
    (void)fclose(maps);
    if (inside < mapping.start || inside >= mapping.end || !watch(mapping.start, mapping.end))
        return false;
    pthread_mutex_lock(&watcher.lock);
    watcher.whole[watcher.whole_count++ % UNMAPS_KEPT] = mapping;
    pthread_mutex_unlock(&watcher.lock);
    return true;
}

bool unmaps_watch(uintptr_t start, uintptr_t end) {
    uint64_t entries[512];
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    for (uintptr_t at = start / page; at < end / page; at += COUNT_OF(entries)) {
        size_t count = min_u64(end / page - at, COUNT_OF(entries));
        if (pread(watcher.pages_fd, entries, count * 8, (off_t)(at * 8)) != (ssize_t)(count * 8))
            return false;
        for (size_t i = 0; i < count; i++)
            if (entries[i] & PAGE_IS_SHARED)
                return false;
    }
    /* What is known of mappings may be a moment old, so only the last call is relied on. */
    return watch_mapping(start) && watch_mapping(end - 1) && watch(start, end);
}

unsigned unmaps_since(uint64_t *seen, struct unmap unmaps[UNMAPS_KEPT]) {
    /* An unmap is reported after the fact, when another thread may have mapped the address again.
     * Meanwhile this call says EAGAIN, before it looks at its empty range. */
    bool lost = ioctl(watcher.fd, WRITE_PROTECT, (uint64_t[3]){0}) && errno == EAGAIN;
    unsigned count = 0;
    pthread_mutex_lock(&watcher.lock);
    if (lost || watcher.count - *seen > UNMAPS_KEPT) {
        unmaps[count++] = (struct unmap){0, UINTPTR_MAX};
        *seen = watcher.count;
    }
    while (*seen < watcher.count)
        unmaps[count++] = watcher.latest[(*seen)++ % UNMAPS_KEPT];
    pthread_mutex_unlock(&watcher.lock);
    return count;
}
