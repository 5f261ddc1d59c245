/* The async thread's loop: descriptors to watch, timers, and the one lock over all that they
 * touch. Handlers run on the thread with the lock held, and never block. Other threads take the
 * lock to start or stop watches and timers, and may free them at once. */
#pragma once

#include <linux/futex.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <weft/core.h>

#include "base/list.h"
#include "base/timer.h"
#include "cm/cm.h"

/* All zeros is a stopped watch. */
struct watch {
    void (*ready)(struct watch *watch);
    int fd;
};

/* The loop's note of an exit_mark, whose own link lies in memory that peers can write. */
struct exit_hold {
    struct list node;
    struct exit_mark *mark;
};

struct loop {
    pthread_mutex_t lock;
    pthread_t thread;
    sem_t started;
    bool running;
    int epoll_fd, timer_fd, poke_fd;
    struct watch timer_watch, poke_watch;
    struct timers timers;
    uint64_t alarm; /* what `timer_fd` is set to */
    uint64_t stops; /* of watches, so far */
    void (*poked)(struct loop *loop);
    /* For loop_mark_on_exit(). */
    struct robust_list_head robust;
    struct list exit_holds;
    pid_t thread_id; /* 0 where the kernel has no robust futexes */
};

/* After an error too, end with loop_close(). */
weft_status loop_open(struct loop *loop, void (*poked)(struct loop *loop));
/* Ends the thread. Watches and timers can still be stopped afterwards. */
void loop_halt(struct loop *loop);
void loop_close(struct loop *loop);
void loop_lock(struct loop *loop);
void loop_unlock(struct loop *loop);
/* Has the kernel set FUTEX_OWNER_DIED in the mark's word when the thread ends, as it does before
 * its process can be reaped. The hold and the mark last until then, or until loop_unmark(). */
void loop_mark_on_exit(struct loop *loop, struct exit_hold *hold, struct exit_mark *mark);
void loop_unmark(struct loop *loop, struct exit_hold *hold);
/* Has `poked` run soon. It needs no lock. */
void loop_poke(struct loop *loop);

/* Starts the watch, or changes its events. False, with errno, if the kernel refuses. */
bool loop_watch(struct loop *loop, struct watch *watch, int fd, uint32_t events,
                void (*ready)(struct watch *watch));
/* Before the descriptor is closed. The watch need not be running. */
void loop_unwatch(struct loop *loop, struct watch *watch);
/* Starts the timer, or moves it. */
void loop_after(struct loop *loop, struct timer *timer, uint64_t delay,
                void (*fire)(struct timer *timer));
/* For a rare wait on something that gives no sign: the longer it has lasted, the later. */
void loop_recheck(struct loop *loop, struct timer *timer, uint64_t since,
                  void (*fire)(struct timer *timer));
void loop_cancel(struct loop *loop, struct timer *timer);
