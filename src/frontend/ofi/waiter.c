/* Progress and sleep on behalf of a queue. Its descriptor is an epoll set of its endpoints' workers
 * and of a bell, which rings for events that another thread brought about. */
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#include "endpoint.h"

enum { SPIN_NS = 50 * 1000, MILLISECOND = 1000 * 1000 };

static int watch(int epoll, int fd) {
    return epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN});
}

int waiter_open(struct waiter *waiter, struct guard *guard, enum fi_wait_obj kind,
                struct fid_wait *set, bool (*ready)(struct waiter *waiter)) {
    *waiter = (struct waiter){.guard = guard,
                              .ready = ready,
                              .kind = kind,
                              .epoll = -1,
                              .bell = -1,
                              .bell_lock = PTHREAD_MUTEX_INITIALIZER};
    if (kind == FI_WAIT_MUTEX_COND || kind > FI_WAIT_POLLFD)
        return refuse(FI_ENOSYS, "a wait object is a descriptor or a wait set, not a condition");
    if (kind == FI_WAIT_NONE || kind == FI_WAIT_YIELD)
        return 0;
    waiter->armed = true;
    int error = 0;
    if ((waiter->epoll = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (waiter->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 ||
        watch(waiter->epoll, waiter->bell))
        error = refuse(errno, "cannot make a wait object: %s", strerror(errno));
    else if (kind == FI_WAIT_SET)
        error = set_join(set, waiter);
    if (error)
        waiter_close(waiter);
    return error;
}

void waiter_close(struct waiter *waiter) {
    if (waiter->set)
        set_leave(waiter);
    if (waiter->epoll >= 0)
        close(waiter->epoll);
    if (waiter->bell >= 0)
        close(waiter->bell);
    free(waiter->endpoints.items);
}

int waiter_add(struct waiter *waiter, struct endpoint *ep) {
    int error = 0;
    guard_enter(waiter->guard);
    if (bag_find(&waiter->endpoints, ep) == waiter->endpoints.count) {
        if (!bag_add(&waiter->endpoints, ep))
            error = -FI_ENOMEM;
        else if (waiter->epoll >= 0 && watch(waiter->epoll, weft_worker_fd(ep->worker)))
            error = refuse(errno, "cannot wait on the endpoint: %s", strerror(errno));
        if (error)
            bag_remove(&waiter->endpoints, ep);
        else if (waiter->epoll >= 0)
            waiter_ring(waiter); /* a sleeper has not armed this worker */
    }
    guard_leave(waiter->guard);
    return error;
}

void waiter_remove(struct waiter *waiter, struct endpoint *ep) {
    guard_enter(waiter->guard);
    if (bag_remove(&waiter->endpoints, ep) && waiter->epoll >= 0)
        epoll_ctl(waiter->epoll, EPOLL_CTL_DEL, weft_worker_fd(ep->worker), NULL);
    guard_leave(waiter->guard);
}

void waiter_ring(struct waiter *waiter) {
    pthread_mutex_lock(&waiter->bell_lock);
    if (!waiter->rung && waiter->bell >= 0)
        waiter->rung = !eventfd_write(waiter->bell, 1);
    waiter->armed = false;
    pthread_mutex_unlock(&waiter->bell_lock);
}

/* An event queue serves endpoints of many domains, each under its own guard. */
static ALWAYS_INLINE bool for_endpoints(struct waiter *waiter, bool (*act)(struct endpoint *ep)) {
    bool any = false;
    for (size_t i = 0; i < waiter->endpoints.count; i++) {
        struct endpoint *ep = waiter->endpoints.items[i];
        bool foreign = ep->guard != waiter->guard;
        if (foreign)
            guard_enter(ep->guard);
        any |= act(ep);
        if (foreign)
            guard_leave(ep->guard);
    }
    return any;
}

bool waiter_progress(struct waiter *waiter) {
    return for_endpoints(waiter, endpoint_progress);
}

static bool has_work(struct endpoint *ep) {
    return weft_worker_arm(ep->worker) != WEFT_OK;
}

/* The bell stays rung until all who sleep on it have heard it. Says whether it is armed. */
static bool arm_bell(struct waiter *waiter, unsigned sleepers) {
    eventfd_t count;
    pthread_mutex_lock(&waiter->bell_lock);
    bool armed = !waiter->rung || !waiter->sleepers;
    if (armed) {
        if (waiter->rung)
            (void)eventfd_read(waiter->bell, &count);
        waiter->rung = false;
        waiter->armed = true;
        waiter->sleepers += sleepers;
    }
    pthread_mutex_unlock(&waiter->bell_lock);
    return armed;
}

int waiter_try(struct waiter *waiter) {
    if (waiter->epoll < 0)
        return refuse(FI_EINVAL, "fi_trywait() needs queues that have a wait object");
    guard_enter(waiter->guard);
    waiter_progress(waiter);
    bool busy = !arm_bell(waiter, 0) || waiter->ready(waiter) || for_endpoints(waiter, has_work);
    guard_leave(waiter->guard);
    return busy ? -FI_EAGAIN : 0;
}

int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 * MILLISECOND + now.tv_nsec;
}

/* With the guard held, which it lets go of meanwhile. */
static void doze(struct waiter *waiter, int timeout_ms, bool (*done)(void *goal), void *goal) {
    bool armed = waiter->epoll >= 0 && arm_bell(waiter, 1);
    bool sleep = armed && !done(goal) && !for_endpoints(waiter, has_work);
    guard_leave(waiter->guard);
    if (sleep)
        (void)poll(&(struct pollfd){.fd = waiter->epoll, .events = POLLIN}, 1, timeout_ms);
    else if (!armed)
        sched_yield();
    if (armed) {
        pthread_mutex_lock(&waiter->bell_lock);
        waiter->sleepers--;
        pthread_mutex_unlock(&waiter->bell_lock);
    }
    guard_enter(waiter->guard);
}

int waiter_wait(struct waiter *waiter, int timeout_ms, bool (*done)(void *goal), void *goal) {
    int64_t active = now_ns();
    int64_t deadline = timeout_ms < 0 ? INT64_MAX : active + (int64_t)timeout_ms * MILLISECOND;
    /* The progress thread, which waits for no queue, would spin against the program's own. */
    int64_t spin = waiter->ready ? SPIN_NS : 0;
    int error = 0;
    guard_enter(waiter->guard);
    /* A program whose waits are always over at once, as when it polls its own memory through us,
     * must not starve its peers. */
    if (++waiter->waits % CALLS_PER_PROGRESS == 0)
        waiter_progress(waiter);
    while (!done(goal)) {
        bool worked = waiter_progress(waiter);
        if (done(goal))
            break;
        int64_t now = now_ns();
        if (now >= deadline) {
            error = -FI_ETIMEDOUT;
            break;
        }
        active = worked ? now : active;
        if (!worked && now - active >= spin) {
            doze(waiter, timeout_ms < 0 ? -1 : (int)((deadline - now - 1) / MILLISECOND + 1), done,
                 goal);
        } else {
            guard_leave(waiter->guard);
            guard_enter(waiter->guard);
        }
    }
    guard_leave(waiter->guard);
    return error;
}

int waiter_control(struct waiter *waiter, int command, void *argument) {
    if (command == FI_GETWAITOBJ) {
        *(enum fi_wait_obj *)argument = waiter->kind == FI_WAIT_UNSPEC ? FI_WAIT_FD : waiter->kind;
        return 0;
    }
    if (command != FI_GETWAIT)
        return -FI_ENOSYS;
    if (waiter->epoll < 0)
        return -FI_ENODATA;
    if (waiter->kind != FI_WAIT_POLLFD) {
        *(int *)argument = waiter->epoll;
        return 0;
    }
    struct fi_wait_pollfd *list = argument;
    bool fits = list->nfds;
    if (fits)
        list->fd[0] = (struct pollfd){.fd = waiter->epoll, .events = POLLIN};
    list->change_index = list->nfds = 1;
    return fits ? 0 : -FI_ETOOSMALL;
}
