/* Wait sets and poll sets: several queues and counters, looked at together. */
#include <sys/epoll.h>
#include <time.h>

#include "provider.h"

struct set {
    union {
        struct fid_wait wait;
        struct fid_poll poll;
    };
    _Atomic unsigned *owner_users;
    pthread_mutex_t lock;
    struct bag members;   /* of a wait set, waiters; of a poll set, fids */
    struct waiter waiter; /* only for its descriptor */
};

static struct waiter *waiter_of(struct fid *fid) {
    return fid->fclass == FI_CLASS_CQ     ? &((struct cq *)fid)->waiter
           : fid->fclass == FI_CLASS_CNTR ? &((struct counter *)fid)->waiter
           : fid->fclass == FI_CLASS_EQ   ? &((struct eq *)fid)->waiter
                                          : NULL;
}

static int set_close(struct fid *fid) {
    struct set *set = (struct set *)fid;
    if (set->members.count)
        return refuse(FI_EBUSY, "the set still has %zu members", set->members.count);
    waiter_close(&set->waiter);
    --*set->owner_users;
    free(set->members.items);
    free(set);
    return 0;
}

static int set_control(struct fid *fid, int command, void *argument) {
    return waiter_control(&((struct set *)fid)->waiter, command, argument);
}

static int set_open(size_t class, enum fi_wait_obj kind, _Atomic unsigned *owner_users,
                    struct set **opened) {
    static struct fi_ops fid_ops = FID_OPS(set_close, no_bind, set_control);
    struct set *set = malloc(sizeof *set);
    if (!set)
        return -FI_ENOMEM;
    *set = (struct set){.wait.fid = {class, NULL, &fid_ops},
                        .owner_users = owner_users,
                        .lock = PTHREAD_MUTEX_INITIALIZER};
    int error = waiter_open(&set->waiter, NULL, kind, NULL, NULL);
    if (error) {
        free(set);
        return error;
    }
    ++*owner_users;
    *opened = set;
    return 0;
}

/* ---- Wait sets ---- */

int set_join(struct fid_wait *fid, struct waiter *waiter) {
    struct set *set = (struct set *)fid;
    if (!fid || fid->fid.fclass != FI_CLASS_WAIT)
        return refuse(FI_EINVAL, "FI_WAIT_SET needs a wait set among the attributes");
    pthread_mutex_lock(&set->lock);
    bool joined = !epoll_ctl(set->waiter.epoll, EPOLL_CTL_ADD, waiter->epoll,
                             &(struct epoll_event){.events = EPOLLIN}) &&
                  bag_add(&set->members, waiter);
    pthread_mutex_unlock(&set->lock);
    waiter->set = set;
    return joined ? 0 : -FI_ENOMEM;
}

void set_leave(struct waiter *waiter) {
    struct set *set = waiter->set;
    pthread_mutex_lock(&set->lock);
    epoll_ctl(set->waiter.epoll, EPOLL_CTL_DEL, waiter->epoll, NULL);
    bag_remove(&set->members, waiter);
    pthread_mutex_unlock(&set->lock);
}

static int set_try(struct set *set) {
    int error = 0;
    pthread_mutex_lock(&set->lock);
    for (size_t i = 0; i < set->members.count && !error; i++)
        error = waiter_try(set->members.items[i]);
    pthread_mutex_unlock(&set->lock);
    return error;
}

int set_trywait(struct fid_fabric *fabric, struct fid **fids, int count) {
    int error = 0;
    for (int i = 0; i < count && !error; i++)
        error = fids[i]->fclass == FI_CLASS_WAIT ? set_try((struct set *)fids[i])
                : waiter_of(fids[i])             ? waiter_try(waiter_of(fids[i]))
                                     : refuse(FI_EINVAL, "fi_trywait() takes only queues and sets");
    return error;
}

static int64_t now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* As fi_wait() may, it also returns for work that brings no event. */
static int set_wait(struct fid_wait *fid, int timeout_ms) {
    struct set *set = (struct set *)fid;
    for (int64_t deadline = now_ms() + timeout_ms + (timeout_ms > 0); !set_try(set);) {
        int64_t left = deadline - now_ms();
        if (timeout_ms >= 0 && left <= 0)
            return -FI_ETIMEDOUT;
        (void)poll(&(struct pollfd){.fd = set->waiter.epoll, .events = POLLIN}, 1,
                   timeout_ms < 0 ? -1 : (int)left);
    }
    return 0;
}

int set_open_wait(struct fid_fabric *fabric, struct fi_wait_attr *attr, struct fid_wait **opened) {
    static struct fi_ops_wait ops = {sizeof ops, set_wait};
    if (attr->flags || attr->wait_obj == FI_WAIT_NONE || attr->wait_obj == FI_WAIT_SET)
        return refuse(FI_EINVAL, "a wait set takes no flags, and needs a wait object of its own");
    struct set *set;
    int error =
        set_open(FI_CLASS_WAIT, attr->wait_obj == FI_WAIT_YIELD ? FI_WAIT_FD : attr->wait_obj,
                 &((struct fabric *)fabric)->users, &set);
    if (!error) {
        set->wait.ops = &ops;
        *opened = &set->wait;
    }
    return error;
}

/* ---- Poll sets ---- */

static int set_poll(struct fid_poll *fid, void **contexts, int most) {
    struct set *set = (struct set *)fid;
    int count = 0;
    pthread_mutex_lock(&set->lock);
    for (size_t i = 0; i < set->members.count; i++) {
        struct fid *member = set->members.items[i];
        struct waiter *waiter = waiter_of(member);
        guard_enter(waiter->guard);
        waiter_progress(waiter);
        if (count < most && waiter->ready(waiter))
            contexts[count++] = member->context;
        guard_leave(waiter->guard);
    }
    pthread_mutex_unlock(&set->lock);
    return count;
}

static int set_change(struct fid_poll *fid, struct fid *member, bool add) {
    struct set *set = (struct set *)fid;
    if (!waiter_of(member))
        return refuse(FI_EINVAL, "a poll set holds only queues and counters");
    pthread_mutex_lock(&set->lock);
    bool changed = add ? bag_add(&set->members, member) : bag_remove(&set->members, member);
    pthread_mutex_unlock(&set->lock);
    if (!changed)
        return add ? -FI_ENOMEM : -FI_ENOENT;
    waiter_of(member)->users += add ? 1 : -1U;
    return 0;
}

static int set_add(struct fid_poll *fid, struct fid *member, uint64_t flags) {
    return set_change(fid, member, true);
}

static int set_remove(struct fid_poll *fid, struct fid *member, uint64_t flags) {
    return set_change(fid, member, false);
}

int set_open_poll(struct fid_domain *domain, struct fi_poll_attr *attr, struct fid_poll **opened) {
    static struct fi_ops_poll ops = {sizeof ops, set_poll, set_add, set_remove};
    struct set *set;
    int error = set_open(FI_CLASS_POLL, FI_WAIT_NONE, &((struct domain *)domain)->users, &set);
    if (!error) {
        set->poll.ops = &ops;
        *opened = &set->poll;
    }
    return error;
}
