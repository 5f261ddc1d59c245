/* The process's record of Weft's descriptors: a bitmap under one mutex, held across a fork. */
#include "base/fd.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static uint8_t *ours;
static size_t ours_size;
static unsigned generation;

static void take_lock(void) {
    pthread_mutex_lock(&lock);
}

static void drop_lock(void) {
    pthread_mutex_unlock(&lock);
}

static void forget_parent(void) {
    for (size_t fd = 0; fd < ours_size * 8; fd++)
        if (ours[fd / 8] >> fd % 8 & 1)
            close((int)fd);
    if (ours)
        memset(ours, 0, ours_size);
    generation++;
    drop_lock();
}

static void watch_forks(void) {
    pthread_atfork(take_lock, drop_lock, forget_parent);
}

void fd_begin(void) {
    pthread_once(&once, watch_forks);
    take_lock();
}

void fd_record(int fd) {
    size_t byte = (size_t)fd / 8;
    if (byte >= ours_size) {
        size_t size = 2 * byte + 128;
        uint8_t *grown = realloc(ours, size);
        if (!grown)
            return; /* it still works, and still closes on exec */
        memset(grown + ours_size, 0, size - ours_size);
        ours = grown;
        ours_size = size;
    }
    ours[byte] |= (uint8_t)(1U << fd % 8);
}

int fd_end(int fd) {
    int saved = errno;
    if (fd >= 0)
        fd_record(fd);
    drop_lock();
    errno = saved;
    return fd;
}

void fd_close(int *fd) {
    if (*fd < 0)
        return;
    int saved = errno;
    take_lock();
    if ((size_t)*fd / 8 < ours_size)
        ours[*fd / 8] &= (uint8_t) ~(1U << *fd % 8);
    close(*fd);
    drop_lock();
    *fd = -1;
    errno = saved;
}

unsigned fork_generation(void) {
    pthread_once(&once, watch_forks);
    return generation;
}

int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error)
        pthread_setname_np(*thread, name);
    return error;
}

/* The kernel gives out the lowest free number, so the one in the middle shows how many are used. */
int fd_spare(void) {
    struct rlimit files = {0};
    (void)getrlimit(RLIMIT_NOFILE, &files);
    int limit = (int)min_u64(files.rlim_cur, INT32_MAX);
    return fcntl(limit / 2, F_GETFD) < 0 ? limit / 8 : 0;
}
