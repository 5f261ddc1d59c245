/* One epoll set and one timerfd, since epoll's own timeout counts whole milliseconds. */
#include "cm/async_thread.h"

#include <errno.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"

/* The kernel's struct sched_attr, which older C libraries lack. */
struct scheduling {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime, deadline, period;
};

/* Since Linux 6.12, a thread with a short slice gets the core from a spinning one as it wakes. */
static void ask_for_short_slice(void) {
    struct scheduling scheduling = {0};
    if (syscall(SYS_sched_getattr, 0, &scheduling, sizeof scheduling, 0) != 0 ||
        scheduling.policy != SCHED_OTHER)
        return;
    scheduling.runtime = 100 * MICROSECOND;
    (void)syscall(SYS_sched_setattr, 0, &scheduling, 0);
}

void loop_lock(struct loop *loop) {
    pthread_mutex_lock(&loop->lock);
}

void loop_unlock(struct loop *loop) {
    uint64_t due = max_u64(timers_next(&loop->timers), 1);
    if (due < loop->alarm) {
        struct itimerspec when = {.it_value = {(time_t)(due / SECOND), (long)(due % SECOND)}};
        timerfd_settime(loop->timer_fd, TFD_TIMER_ABSTIME, &when, NULL);
        loop->alarm = due;
    }
    pthread_mutex_unlock(&loop->lock);
}

void loop_poke(struct loop *loop) {
    eventfd_write(loop->poke_fd, 1);
}

static void on_alarm(struct watch *watch) {
    eventfd_t expirations;
    if (eventfd_read(watch->fd, &expirations) == 0)
        CONTAINER_OF(watch, struct loop, timer_watch)->alarm = NEVER;
}

static void on_poke(struct watch *watch) {
    struct loop *loop = CONTAINER_OF(watch, struct loop, poke_watch);
    eventfd_t count;
    eventfd_read(watch->fd, &count);
    loop->poked(loop);
}

/* ---- Exit marks: robust futexes that the thread holds ---- */

static struct robust_list *robust_entry(struct loop *loop, struct list *node) {
    return node == &loop->exit_holds ? &loop->robust.list
                                     : &CONTAINER_OF(node, struct exit_hold, node)->mark->entry;
}

/* The kernel may walk the list at any moment, so an entry is whole before it is linked. */
void loop_mark_on_exit(struct loop *loop, struct exit_hold *hold, struct exit_mark *mark) {
    hold->mark = mark;
    mark->entry.next = &loop->robust.list;
    mark->word = (uint32_t)loop->thread_id;
    robust_entry(loop, loop->exit_holds.prev)->next = &mark->entry;
    list_append(&loop->exit_holds, &hold->node);
}

void loop_unmark(struct loop *loop, struct exit_hold *hold) {
    robust_entry(loop, hold->node.prev)->next = robust_entry(loop, hold->node.next);
    list_remove(&hold->node);
}

/* This replaces the C library's list, which is empty: the thread takes no robust mutex. */
static void hold_exit_marks(struct loop *loop) {
    if (syscall(SYS_set_robust_list, &loop->robust, sizeof loop->robust) == 0)
        loop->thread_id = (pid_t)syscall(SYS_gettid);
}

/* ---- The thread ---- */

static void *run(void *argument) {
    struct loop *loop = argument;
    hold_exit_marks(loop);
    sem_post(&loop->started);
    ask_for_short_slice();
    loop_lock(loop);
    while (loop->running) {
        struct epoll_event event;
        uint64_t stops = loop->stops;
        loop_unlock(loop);
        /* One event at a time: epoll then serves the descriptors in turn. */
        int count = epoll_wait(loop->epoll_fd, &event, 1, -1);
        loop_lock(loop);
        /* A watch that was stopped meanwhile may be freed. Any other is reported again. */
        if (count == 1 && stops == loop->stops) {
            struct watch *watch = event.data.ptr;
            watch->ready(watch);
        }
        timers_fire(&loop->timers, clock_now());
    }
    loop_unlock(loop);
    return NULL;
}

weft_status loop_open(struct loop *loop, void (*poked)(struct loop *loop)) {
    *loop = (struct loop){.lock = PTHREAD_MUTEX_INITIALIZER, .alarm = NEVER, .poked = poked};
    loop->robust.list.next = &loop->robust.list;
    loop->robust.futex_offset = offsetof(struct exit_mark, word);
    list_init(&loop->exit_holds);
    sem_init(&loop->started, 0, 0);
    fd_begin();
    loop->epoll_fd = fd_end(epoll_create1(EPOLL_CLOEXEC));
    fd_begin();
    loop->timer_fd = fd_end(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    fd_begin();
    loop->poke_fd = fd_end(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (loop->epoll_fd < 0 || loop->timer_fd < 0 || loop->poke_fd < 0 ||
        !loop_watch(loop, &loop->timer_watch, loop->timer_fd, EPOLLIN, on_alarm) ||
        !loop_watch(loop, &loop->poke_watch, loop->poke_fd, EPOLLIN, on_poke))
        return error_errno("cannot make the async thread's descriptors (see ulimit -n)");
    loop->running = true;
    int error = thread_start(&loop->thread, "weft-service", run, loop);
    if (!error) {
        /* Peers need nothing of the thread to connect, so its marks must work from the start. */
        while (sem_wait(&loop->started) != 0)
            continue;
        return WEFT_OK;
    }
    loop->running = false;
    errno = error;
    return error_errno("cannot start the async thread (see ulimit -u)");
}

void loop_halt(struct loop *loop) {
    loop_lock(loop);
    bool running = loop->running;
    loop->running = false;
    loop_unlock(loop);
    if (running) {
        loop_poke(loop);
        pthread_join(loop->thread, NULL);
    }
}

void loop_close(struct loop *loop) {
    loop_halt(loop);
    fd_close(&loop->epoll_fd);
    fd_close(&loop->timer_fd);
    fd_close(&loop->poke_fd);
    sem_destroy(&loop->started);
    pthread_mutex_destroy(&loop->lock);
}

bool loop_watch(struct loop *loop, struct watch *watch, int fd, uint32_t events,
                void (*ready)(struct watch *watch)) {
    struct epoll_event event = {.events = events, .data.ptr = watch};
    if (epoll_ctl(loop->epoll_fd, watch->ready ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, fd, &event) != 0)
        return false;
    *watch = (struct watch){ready, fd};
    return true;
}

void loop_unwatch(struct loop *loop, struct watch *watch) {
    if (!watch->ready)
        return;
    epoll_ctl(loop->epoll_fd, EPOLL_CTL_DEL, watch->fd, NULL);
    watch->ready = NULL;
    loop->stops++;
}

void loop_after(struct loop *loop, struct timer *timer, uint64_t delay,
                void (*fire)(struct timer *timer)) {
    timer_stop(&loop->timers, timer);
    timer_start(&loop->timers, timer, clock_after(clock_now(), delay), fire);
}

void loop_recheck(struct loop *loop, struct timer *timer, uint64_t since,
                  void (*fire)(struct timer *timer)) {
    uint64_t delay = 200 * MICROSECOND + (clock_now() - since) / 8;
    loop_after(loop, timer, min_u64(delay, 100 * MILLISECOND), fire);
}

void loop_cancel(struct loop *loop, struct timer *timer) {
    timer_stop(&loop->timers, timer);
}
