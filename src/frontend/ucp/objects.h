/* UCP's objects, as this library has them. A worker for many threads has one recursive lock, which
 * is held through callbacks as UCX holds its own. Functions here expect it to be held. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <time.h>
#include <weft/weft.h>

#include "frontend/gpu.h"

/* Whatever UCP's headers declare is exported, and nothing else. */
#pragma GCC visibility push(default)
#include <ucp/api/device/ucp_host.h>
#include <ucp/api/ucp.h>
#pragma GCC visibility pop

#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* A field of a UCP struct, or `otherwise` if its bit is not in the struct's mask. */
#define FIELD(params, bit, name, otherwise)                                                        \
    ((params)->field_mask & (bit) ? (params)->name : (otherwise))

static inline uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

struct request;
struct descriptor;
struct am_handler;
TAILQ_HEAD(requests, request);
TAILQ_HEAD(descriptors, descriptor);

struct ucp_context {
    bool gpu; /* a buffer may be on a device */
    weft_context *weft;
    uint64_t features;
    size_t request_size; /* the client's part */
    ucp_request_init_callback_t request_init;
    ucp_request_cleanup_callback_t request_cleanup;
    bool shared;
    const struct mpi_layout *mpi_layout; /* NULL unless an MPI has opened it for its messages */
    char name[UCP_ENTITY_NAME_MAX];
};

struct ucp_worker {
    weft_worker *weft;
    struct request *spare;    /* a stack */
    struct requests deferred; /* ended inside their call; the next progress says so */
    bool locked;
    bool closing; /* no callback of the client's runs any more */
    bool closed;  /* and nothing more is started */
    bool sleeps;  /* the client asked for wake-ups */
    atomic_uint contenders;
    pthread_mutex_t lock;

    /* See rma.c. */
    unsigned polls, idle_turns;
    uint64_t deferred_at;

    uint64_t sequence;       /* numbers the requests that had to wait */
    size_t short_sends;      /* pending, of the kind that a flush waits for */
    struct requests flushes; /* those that wait for such sends */
    struct slab *slabs;
    weft_recv_args wanted; /* kept, since clearing it would take longer than a probe */
    LIST_HEAD(, ucp_ep) eps;
    LIST_HEAD(, ucp_ep) busy_eps; /* those with requests that a fence concerns */
    struct arena *arena;          /* see reply.c */
    uint64_t discarded;           /* messages that came while it was closing */
    LIST_HEAD(, ucp_listener) listeners;
    LIST_HEAD(, ucp_conn_request) conn_requests;
    struct am_handler *handlers; /* by id */
    size_t handler_count, am_alignment;
    struct descriptors held; /* active messages that the client keeps */
    struct copier copier;

    struct ucp_context context; /* a copy, since clients clean the context up first at times */
    ucs_thread_mode_t thread_mode;
    int event_fd; /* the client's, or -1 */
    uint64_t client_id;
    unsigned references; /* the client's, and one for each key that holds a mapping */
    char name[UCP_ENTITY_NAME_MAX];
};

/* What the endpoints to one peer share. It is the peer's user pointer, and holds its handle. */
struct contact {
    weft_peer *peer;
    unsigned references;
    LIST_HEAD(, ucp_ep) eps;    /* those that are open */
    struct descriptors waiting; /* active messages behind one whose body is being fetched */
};

struct stream {
    struct requests receives; /* the first is being served */
    weft_op *op;              /* made at first use */
    bool busy;                /* it is pending */
    struct request *target;   /* where it reads to, or NULL for `bytes` */
    ucs_status_t failure;
    char *bytes; /* read ahead of any receive: those from `start` to `end` */
    size_t start, end;
};

/* What a request is to the order of its endpoint. */
enum role { ROLE_NONE, ROLE_SHORT_SEND, ROLE_LONG_SEND, ROLE_READ, ROLE_WRITE, ROLES };

struct order {
    unsigned started[ROLES]; /* requests in the endpoint's `pending` */
    bool fence;              /* the next request follows a fence */
    bool reads_are_fenced;   /* one of those gets may be from before a fence */
    bool busy;               /* it is in the worker's `busy_eps` */
    LIST_ENTRY(ucp_ep) link;
};

struct ucp_ep {
    weft_peer *quick; /* the peer, while any request may start at once and with no lock */
    weft_peer *peer;
    ucp_worker_h worker; /* NULL in a reply endpoint that has gone */
    struct contact *contact;
    struct requests pending; /* posted to Weft */
    struct requests unsent;  /* see order.c */
    struct order order;
    size_t short_sends;
    struct stream stream;

    unsigned references;  /* the client's, and one for each op of Weft's and each request */
    ucs_status_t failure; /* of a connection that was never made, or was closed by force */
    bool closed, complained;
    bool for_replies; /* we made it, and close it when its peer ends */
    bool by_socket;   /* the peer is this endpoint's alone */
    enum { REACH_UNKNOWN, REACH_MEMORY, REACH_NETWORK } reach;
    struct request *closer; /* of a forced close, which ends when the endpoint is gone */
    weft_op *watch, *connect;
    ucp_err_handler_t on_error;
    ucp_err_handling_mode_t error_mode;
    void *user_data;
    struct sockaddr_storage *addresses; /* the local and the remote one, if `by_socket` */
    LIST_ENTRY(ucp_ep) in_worker, in_contact;
    char name[UCP_ENTITY_NAME_MAX];
};

struct ucp_rkey {
    uint64_t key, base, length;
    bool mappable;
    ucp_ep_h ep;
    /* Once ucp_rkey_ptr() has mapped it: */
    ucp_worker_h worker;
    weft_peer *peer;
    void *mapping;
};

/* ---- context.c ---- */

ucs_status_t status_for(weft_status status);
/* One line on standard error, unless the log is off. */
__attribute__((cold, format(printf, 1, 2))) void warn_user(const char *format, ...);
/* For a call of Weft's that has just failed: says why, and translates. */
__attribute__((cold)) ucs_status_t status_explained(weft_status status);
/* False for a type that Weft lacks. "Host" is also what a type that was left out reads as. */
static inline bool memory_for(ucs_memory_type_t type, weft_memory *memory) {
    bool cuda = type == UCS_MEMORY_TYPE_CUDA || type == UCS_MEMORY_TYPE_CUDA_MANAGED;
    *memory = cuda ? WEFT_MEMORY_CUDA : WEFT_MEMORY_DETECT;
    return cuda || type == UCS_MEMORY_TYPE_HOST || type == UCS_MEMORY_TYPE_UNKNOWN;
}
/* `given` may be NULL. */
void name_object(char *name, const char *given, const void *object);

/* ---- open_mpi.c ---- */

/* Whether the pml at this address is to have a context. */
bool open_mpi_admit(const void *caller);

/* ---- config.c ---- */

/* `config` may be NULL, for that of the environment. */
ucs_status_t config_open_context(const ucp_config_t *config, weft_context **context);

/* ---- worker.c ---- */

void worker_lock_slowly(ucp_worker_h worker);

static inline void worker_lock(ucp_worker_h worker) {
    if (UNLIKELY(worker->locked))
        worker_lock_slowly(worker);
}

static inline void worker_unlock(ucp_worker_h worker) {
    if (UNLIKELY(worker->locked))
        pthread_mutex_unlock(&worker->lock);
}

/* Unlocks, and frees the worker if this was its last reference. */
void worker_let_go(ucp_worker_h worker);

/* ---- endpoint.c ---- */

/* What a call gives for an endpoint that ep_lock() refuses. */
#define EP_GONE UCS_ERR_CONNECTION_RESET

/* Locks the endpoint's worker and returns it. NULL for a reply endpoint that has gone. */
static inline ucp_worker_h ep_lock(ucp_ep_h ep) {
    ucp_worker_h worker = __atomic_load_n(&ep->worker, __ATOMIC_RELAXED);
    if (LIKELY(!worker || !worker->locked))
        return worker;
    worker_lock_slowly(worker);
    if (ep->worker)
        return worker;
    worker_unlock(worker);
    return NULL;
}

/* An open endpoint to the source of a message, or NULL without memory. */
ucp_ep_h ep_for_reply(ucp_worker_h worker, weft_peer *source);
/* Takes a handle of its own on the peer, and starts what waited for one. */
ucs_status_t ep_attach(ucp_ep_h ep, weft_peer *peer);
/* For an endpoint that will never have a peer. */
void ep_fail(ucp_ep_h ep, ucs_status_t status);
void ep_release(ucp_ep_h ep);
/* Frees it whatever refers to it, once the worker of Weft's is closed. */
void ep_free(ucp_ep_h ep);
/* For the end of each of its requests: a closed endpoint may have waited for that. */
void ep_hang_up_if_idle(ucp_ep_h ep);
/* With a reference, or NULL without memory. */
struct contact *contact_get(weft_peer *peer);
void contact_release(struct contact *contact);

/* ---- rma.c ---- */

/* For a progress call while there are `idle_turns`: whether it is to do nothing. */
bool worker_idles(ucp_worker_h worker);

/* ---- reply.c ---- */

/* Zeroed, or NULL. */
ucp_ep_h reply_ep_allocate(ucp_worker_h worker);
void reply_ep_free(ucp_ep_h ep);
void reply_eps_close(ucp_worker_h worker);

/* ---- share.c ---- */

void share_note_created(ucp_worker_h worker);
void share_note_destroyed(ucp_worker_h worker);

/* ---- linger.c ---- */

/* For a worker that is closing. */
void linger(ucp_worker_h worker);

/* ---- listener.c, am.c and stream.c ---- */

ucs_status_t socket_connect(ucp_ep_h ep, const ucp_ep_params_t *params);
ucs_status_t socket_accept(ucp_ep_h ep, ucp_conn_request_h request);
void sockets_close(ucp_worker_h worker);
void am_close(ucp_worker_h worker);
/* Serves the receives that wait, as far as it can. */
void stream_serve(ucp_ep_h ep);
void stream_cancel(ucp_ep_h ep);
/* Whether bytes have come that no receive waits for. */
bool stream_has_unread(ucp_ep_h ep);
