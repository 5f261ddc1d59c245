/* The objects of the libfabric provider. An endpoint is a worker, an address is a peer of each
 * endpoint that uses it, and a domain has a context.
 *
 * Weft's callbacks run only inside our own calls, so they find the domain's guard held. Locks are
 * taken in this order: a set of queues, an event queue's guard, a domain's guard, any other. */
#pragma once

#include <netinet/in.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include <rdma/fi_collective.h>
#include <rdma/fi_tagged.h>
#include <rdma/providers/fi_log.h>
#include <weft/weft.h>

#include "frontend/gpu.h"

#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define COLD __attribute__((cold, noinline))
/* The object that holds this member. Unlike container_of(), it takes any expression. */
#define OWNER(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/* FI_TAGGED_DIRECTED_RECV and FI_EXACT_DIRECTED_RECV, whose bits meant other things before. */
#define DIRECTED_IN_VERSION_2 (1ULL << 45 | 1ULL << 48)
#define LENGTH_MAX ((size_t)INT64_MAX)
#define LEVELS                                                                                     \
    (FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE)

enum { INJECT_MAX = 4096, PIECES_MAX = 8 };
enum { CALLS_PER_PROGRESS = 16 }; /* of those that need none themselves */
enum { SPACE_TAGGED, SPACE_UNTAGGED, SPACE_UNUSED };

/* ---- Small containers and locks ---- */

struct chain {
    struct chain *next, *previous;
};

static inline void chain_init(struct chain *chain) {
    chain->next = chain->previous = chain;
}

static inline bool chain_empty(const struct chain *chain) {
    return chain->next == chain;
}

static inline void chain_append(struct chain *chain, struct chain *link) {
    *link = (struct chain){chain, chain->previous};
    chain->previous = chain->previous->next = link;
}

static inline void chain_remove(struct chain *link) {
    link->next->previous = link->previous;
    link->previous->next = link->next;
}

/* Pointers in the order added. */
struct bag {
    void **items;
    size_t count;
};

/* The index, or the count if it is not there. */
size_t bag_find(const struct bag *bag, const void *item);
/* False without memory. */
bool bag_add(struct bag *bag, void *item);
/* False if it was not there. */
bool bag_remove(struct bag *bag, const void *item);

/* A lock that is off where the program has promised to use one thread at a time. */
struct guard {
    bool on;
    pthread_mutex_t mutex;
};

static inline void guard_enter(struct guard *guard) {
    if (guard->on)
        pthread_mutex_lock(&guard->mutex);
}

static inline void guard_leave(struct guard *guard) {
    if (guard->on)
        pthread_mutex_unlock(&guard->mutex);
}

/* ---- provider.c ---- */

extern struct fi_provider provider;

/* The positive libfabric error for a status. */
int error_of(weft_status status);
/* Both log an error string as a warning and return a negative error. The second takes Weft's last.
 */
COLD int refuse(int error, const char *format, ...) FI_FORMAT_PRINTF(2, 3);
COLD int refuse_as_weft(weft_status status);
/* Hands an error string to the reader of an error entry. */
void error_data_give(uint32_t version, char *error_string, void **data, size_t *size);
const char *error_text(int status, const void *error_string, char *buffer, size_t size);
/* For the tables of objects that lack these calls. */
int no_bind(struct fid *fid, struct fid *other, uint64_t flags);
int no_control(struct fid *fid, int command, void *argument);
int no_ops_open(struct fid *fid, const char *name, uint64_t flags, void **ops, void *context);

#define FID_OPS(close_, bind_, control_)                                                           \
    {                                                                                              \
        .size = sizeof(struct fi_ops), .close = (close_), .bind = (bind_), .control = (control_),  \
        .ops_open = no_ops_open                                                                    \
    }

/* ---- name.c: a worker's address, or the host and port of a listener ---- */

union name {
    weft_address worker;
    struct sockaddr any;
    struct sockaddr_in in;
    struct sockaddr_in6 in6;
};

static inline bool name_is_socket(const union name *name) {
    return name->any.sa_family == AF_INET || name->any.sa_family == AF_INET6;
}

static inline uint16_t name_port(const union name *name) {
    return ntohs(name->in.sin_port); /* it lies in the same place in both families */
}

/* How many bytes the name at `bytes` takes in this format. */
size_t name_size(uint32_t format, const void *bytes);
/* Reads no more than the name's own kind has. False if `size` is less, or the format another. */
bool name_read(union name *name, uint32_t format, const void *bytes, size_t size);
/* As fi_getname() does. */
int name_write(const union name *name, uint32_t format, void *bytes, size_t *size);
/* Without a node it is the wildcard, or for a destination loopback. */
int name_resolve(union name *name, uint32_t format, const char *node, const char *service,
                 uint64_t flags);
/* The IP address as text, or NULL for the wildcard. */
const char *name_host(const union name *name, char text[static INET6_ADDRSTRLEN]);
/* Replaces a wildcard with the best address that the context advertises. */
void name_make_reachable(union name *name, weft_context *context);

/* ---- waiter.c: what queues, counters and the progress thread share ---- */

struct endpoint;

struct waiter {
    struct guard *guard;  /* covers `endpoints`, and what `ready` looks at */
    struct bag endpoints; /* those that make progress on its behalf */
    _Atomic bool armed;   /* the next event has to ring */
    bool (*ready)(struct waiter *waiter);
    enum fi_wait_obj kind;
    struct set *set;
    _Atomic unsigned users;
    int epoll, bell; /* -1 if nobody may sleep */
    pthread_mutex_t bell_lock;
    bool rung;
    unsigned sleepers, waits;
};

int64_t now_ns(void);
int waiter_open(struct waiter *waiter, struct guard *guard, enum fi_wait_obj kind,
                struct fid_wait *set, bool (*ready)(struct waiter *waiter));
void waiter_close(struct waiter *waiter);
/* These two take the guard. The endpoint has its worker. */
int waiter_add(struct waiter *waiter, struct endpoint *ep);
void waiter_remove(struct waiter *waiter, struct endpoint *ep);
void waiter_ring(struct waiter *waiter);

/* After an event, with the lock held under which a sleeper would look for it. */
static inline void waiter_notify(struct waiter *waiter) {
    if (UNLIKELY(atomic_load_explicit(&waiter->armed, memory_order_relaxed)))
        waiter_ring(waiter);
}

/* With the guard held. Says whether anything happened. */
bool waiter_progress(struct waiter *waiter);
/* Makes progress until `done`, which runs with the guard held: 0, or -FI_ETIMEDOUT. */
int waiter_wait(struct waiter *waiter, int timeout_ms, bool (*done)(void *goal), void *goal);
/* 0 if it is safe to sleep on its descriptor, or -FI_EAGAIN. */
int waiter_try(struct waiter *waiter);
int waiter_control(struct waiter *waiter, int command, void *argument);

/* ---- set.c: wait sets and poll sets ---- */

int set_join(struct fid_wait *fid, struct waiter *waiter);
void set_leave(struct waiter *waiter);
int set_open_wait(struct fid_fabric *fabric, struct fi_wait_attr *attr, struct fid_wait **opened);
int set_open_poll(struct fid_domain *domain, struct fi_poll_attr *attr, struct fid_poll **opened);
int set_trywait(struct fid_fabric *fabric, struct fid **fids, int count);

/* ---- info.c, domain.c and region.c ---- */

struct fabric {
    struct fid_fabric fid;
    pthread_mutex_t lock;
    weft_context *context; /* that of its listeners, opened at first need */
    bool context_taken;    /* by a domain */
    _Atomic unsigned users;
};

struct domain {
    struct fid_domain fid;
    struct guard guard;
    struct fabric *fabric;
    weft_context *context;
    uint32_t format;
    int mr_mode;
    struct eq *eq;
    bool reports_regions;
    bool devices; /* FI_HMEM, without which a region's `iface` means nothing */
    _Atomic unsigned users;
    /* Automatic progress. */
    bool has_thread, stopping;
    pthread_t thread;
    struct waiter everything;
};

int info_get(uint32_t version, const char *node, const char *service, uint64_t flags,
             const struct fi_info *hints, struct fi_info **info);
int fabric_open(struct fi_fabric_attr *attr, struct fid_fabric **opened, void *context);
int fabric_context(struct fabric *fabric, weft_context **context);
extern struct fi_ops_mr region_ops;

/* ---- cq.c, counter.c and eq.c ---- */

struct failure {
    int error;
    weft_status status;
    size_t overflow;
    char error_string[];
};

struct completion {
    struct fi_cq_tagged_entry entry; /* every other format is a prefix of it */
    fi_addr_t source;
    struct failure *failure; /* or NULL */
};

struct cq {
    struct fid_cq fid;
    struct completion *ring;
    size_t head, tail, mask;
    size_t entry_size;
    unsigned reads;
    bool overrun, has_threshold;
    _Atomic bool signalled;
    struct failure *last_failure; /* kept until the next is read */
    struct domain *domain;
    struct waiter waiter;
};

int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **opened,
            void *context);
COLD bool cq_grow(struct cq *cq);

static inline bool cq_is_full(const struct cq *cq) {
    return cq->tail - cq->head > cq->mask;
}

/* For a queue that is not full. It goes field by field: a whole copy would be built on the stack,
 * and stall on reading what was just stored there. */
static ALWAYS_INLINE void cq_append(struct cq *cq, struct completion completion) {
    struct completion *to = &cq->ring[cq->tail++ & cq->mask];
    to->entry.op_context = completion.entry.op_context;
    to->entry.flags = completion.entry.flags;
    to->entry.len = completion.entry.len;
    to->entry.buf = completion.entry.buf;
    to->entry.data = completion.entry.data;
    to->entry.tag = completion.entry.tag;
    to->source = completion.source;
    to->failure = completion.failure;
    waiter_notify(&cq->waiter);
}

/* These two run with the guard held, and take a NULL queue. */
static ALWAYS_INLINE void cq_add(struct cq *cq, struct completion completion) {
    if (cq && (!UNLIKELY(cq_is_full(cq)) || cq_grow(cq)))
        cq_append(cq, completion);
}

COLD void cq_add_error(struct cq *cq, struct completion completion, int error, weft_status status,
                       size_t overflow, const char *error_string);

struct counter {
    struct fid_cntr fid;
    uint64_t successes, failures;
    bool changed; /* since a wait or poll call last reported it */
    struct domain *domain;
    struct waiter waiter;
};

int counter_open(struct fid_domain *domain, struct fi_cntr_attr *attr, struct fid_cntr **opened,
                 void *context);

/* With the guard held. The counter may be NULL. */
static ALWAYS_INLINE void counter_count(struct counter *counter, bool success) {
    if (!counter)
        return;
    ++*(success ? &counter->successes : &counter->failures);
    counter->changed = true;
    waiter_notify(&counter->waiter);
}

struct eq {
    struct fid_eq fid;
    struct fabric *fabric;
    struct guard guard;
    pthread_mutex_t lock; /* covers the rest */
    struct chain events, errors;
    struct event *last_error;
    bool writable, overrun;
    struct waiter waiter;
};

int eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **opened,
            void *context);
void eq_add(struct eq *eq, uint32_t kind, struct fi_eq_entry entry);
/* An event of a connection. The queue takes `info`, which may be NULL. False without memory. */
bool eq_add_connection(struct eq *eq, uint32_t kind, struct fid *fid, struct fi_info *info,
                       const void *data, size_t size);
void eq_add_error(struct eq *eq, struct fi_eq_entry entry, int error, weft_status status,
                  const void *data, size_t size);
/* Drops the unread events of an object that is being closed. */
void eq_forget(struct eq *eq, const struct fid *fid);

/* ---- av.c ---- */

struct av_entry {
    union name name;
    uint64_t serial; /* 0 while the entry is free */
};

struct av {
    struct fid_av fid;
    struct domain *domain;
    pthread_mutex_t lock; /* a control call may run beside transfers, whatever the threading */
    struct av_entry *entries;
    size_t count, capacity, first_free;
    _Atomic uint64_t removals, version; /* the second counts insertions too */
    struct eq *eq;
    bool asynchronous;
    _Atomic unsigned users;
    _Atomic unsigned references; /* its own, and one for each set, which may outlast it */
};

int av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **opened,
            void *context);
void av_release(struct av *av);
/* A copy, with a serial of 0 if there is no such entry. */
struct av_entry av_get(struct av *av, fi_addr_t address);
/* One more than the highest address ever given out. */
size_t av_count(struct av *av);
