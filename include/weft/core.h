/* Statuses, operations, contexts, workers and peers: what every other part builds on.
 *
 * A call that starts an operation takes a `weft_op *` last:
 *   NULL       The call blocks, and returns WEFT_OK or an error.
 *   otherwise  WEFT_PENDING says that the op will end later, exactly once. Any other result says
 *              that it has ended already: the op holds the results, and no callback follows.
 *
 * A verb has a short form, and a general form, `_with`, which takes a struct of arguments. Such a
 * struct begins with its own size, so that it can grow. Zero is the default of every field. The
 * struct itself is read only during the call; what it points to is used until the op ends.
 *
 * These hold unless a function says otherwise.
 *
 * Ownership: an object that a call gives through a pointer is the caller's, to close once; after an
 * error that pointer is NULL. Objects may be closed in any order, and closing NULL does nothing.
 * What is lent, and any string that Weft gives, is never freed by the caller. A buffer is Weft's
 * until its op ends. A forked child opens objects of its own: inherited ones it may only close.
 *
 * Threads: a worker, with its peers, ops, messages, listeners and teams, is used by one thread at a
 * time, or by any number under WEFT_LOCKED. Other calls may come from any thread.
 *
 * Errors: any call may give WEFT_ERR_INVALID, WEFT_ERR_NO_MEMORY or WEFT_ERR_SYSTEM, and
 * WEFT_ERR_UNSUPPORTED for a field from a later version. Any op may also end with
 * WEFT_ERR_CANCELLED, WEFT_ERR_TIMEOUT or WEFT_ERR_CLOSED, and one that needs a peer with that
 * peer's end: WEFT_ERR_PEER_CLOSED, WEFT_ERR_PEER_LOST, or if it never connected
 * WEFT_ERR_UNREACHABLE, WEFT_ERR_DENIED or WEFT_ERR_VERSION. Later versions may add errors. */
#ifndef WEFT_CORE_H
#define WEFT_CORE_H

#include <stddef.h>
#include <stdint.h>

#define WEFT_VERSION_MAJOR 0
#define WEFT_VERSION_MINOR 1
#define WEFT_VERSION_PATCH 0

#ifdef __cplusplus
#define WEFT_API extern "C" __attribute__((visibility("default")))
#else
#define WEFT_API extern __attribute__((visibility("default")))
#endif
#define WEFT_CHECKED __attribute__((warn_unused_result))

/* In C, a pointer to a filled-in argument struct: WEFT_ARGS(weft_send_args, .tag = 7). */
#define WEFT_ARGS(type, ...) (&(type){.size = sizeof(type), __VA_ARGS__})

typedef struct weft_context weft_context;
typedef struct weft_worker weft_worker;
typedef struct weft_peer weft_peer;
typedef struct weft_op weft_op;

typedef enum weft_status {
    WEFT_OK = 0,
    WEFT_PENDING = 1,
    WEFT_AGAIN = -1,            /* nothing was done; make progress and ask again */
    WEFT_ERR_INVALID = -2,      /* a bad argument or setting */
    WEFT_ERR_NO_MEMORY = -3,    /* an allocation failed */
    WEFT_ERR_SYSTEM = -4,       /* the system refused something else */
    WEFT_ERR_UNSUPPORTED = -5,  /* valid, but not possible here */
    WEFT_ERR_TRUNCATED = -6,    /* the buffer holds the start of a longer message */
    WEFT_ERR_CANCELLED = -7,    /* by weft_cancel(), here or at the other side */
    WEFT_ERR_TIMEOUT = -8,      /* a deadline passed */
    WEFT_ERR_CLOSED = -9,       /* this side closed the worker, peer, listener or team */
    WEFT_ERR_PEER_CLOSED = -10, /* the peer said goodbye */
    WEFT_ERR_PEER_LOST = -11,   /* the peer died, fell silent or broke the protocol */
    WEFT_ERR_UNREACHABLE = -12, /* no connection could be made */
    WEFT_ERR_DENIED = -13,      /* a wrong key or secret, or access that a region does not give */
    WEFT_ERR_REJECTED = -14,    /* a listener's owner said no */
    WEFT_ERR_VERSION = -15,     /* the other side speaks another version of a format */
    WEFT_ERR_LIMIT = -16,       /* the receiver is full of messages that nothing matches */
    WEFT_ERR_MISMATCH = -17,    /* the members of a team disagree */
    WEFT_ERR_REVOKED = -18      /* the peer has entered weft_team_shrink(), and waits for us */
} weft_status;

/* The library's version, as "major.minor.patch". */
WEFT_API const char *weft_version(void);
/* A few words for a status, such as "peer lost". */
WEFT_API const char *weft_status_name(weft_status status);
/* The sentence for the last error that a call returned to this thread, until the thread's next
 * call. Never NULL. */
WEFT_API const char *weft_last_error(void);

typedef enum weft_log_level { WEFT_LOG_WARN = 1, WEFT_LOG_INFO, WEFT_LOG_DEBUG } weft_log_level;

/* Gives the process's log lines to `write`, or to standard error again for NULL. WEFT_LOG still
 * says which there are. Calls come one at a time, from any thread, and must not call Weft. */
WEFT_API void weft_log_to(void (*write)(void *user, weft_log_level level, const char *line),
                          void *user);

/* ---- Operations ---- */

/* Runs inside a progress or wait call, with no lock held. It may post operations, and free or
 * reuse the op. It should not block. A worker's callbacks and handlers run in the order in which
 * their ops ended and their messages arrived. */
typedef void (*weft_callback)(weft_op *op);

/* The caller owns the op, and keeps it in place from the post until it ends. The first three
 * fields are the caller's and keep their values, so an op can be posted again as it is. */
struct weft_op {
    weft_callback callback; /* or NULL, to use weft_test() or weft_wait() */
    void *user;
    uint64_t timeout_ns; /* the deadline, counted from each post; 0 for none */

    weft_status status;
    /* What a receive got, on WEFT_OK and on WEFT_ERR_TRUNCATED. */
    uint32_t flags;    /* WEFT_HAS_DATA */
    weft_peer *source; /* lent: see weft_peer_retain() */
    uint64_t tag;
    uint64_t length; /* as sent, even when truncated */
    uint64_t data;   /* the immediate data, or 0 */

    uint64_t internal[48];
};

/* Flags of operations. Each flag has a bit of its own, and only the structs that list it take it.
 */
enum {
    WEFT_NOW = 1 << 0,       /* finish inside the call or return WEFT_AGAIN; needs no op */
    WEFT_HAS_DATA = 1 << 1,  /* 64 bits of immediate data go along */
    WEFT_DELIVERED = 1 << 2, /* end only when the peer's worker has it */
    WEFT_MATCHED = 1 << 3,   /* end only when a receive has taken it */
    WEFT_PARTIAL = 1 << 4,   /* a stream receive ends as soon as it has any bytes */
    WEFT_ONE_SEND = 1 << 12  /* with WEFT_PARTIAL: it takes bytes of one send only */
};

/* The op's status, without making progress. Any thread may ask. */
WEFT_API WEFT_CHECKED weft_status weft_test(const weft_op *op);
/* Makes progress until the op has ended, and returns its status: spins, then yields, then sleeps.
 * A pending op with a callback is WEFT_ERR_INVALID. */
WEFT_API WEFT_CHECKED weft_status weft_wait(weft_op *op);
/* The same, but it returns WEFT_PENDING once the time is over; given 0, once the worker is idle. */
WEFT_API WEFT_CHECKED weft_status weft_wait_at_most(weft_op *op, uint64_t timeout_ns);
/* These wait for several ops of one worker, and skip entries that are NULL. Each returns
 * WEFT_PENDING once the time is over, which for WEFT_FOREVER it never is.
 * The first gives the status and the index of the first op in the list that has ended. Take that
 * one out of the list before the next call. A list with no op is WEFT_ERR_INVALID. */
WEFT_API WEFT_CHECKED weft_status weft_wait_any(weft_op *const *ops, size_t count,
                                                uint64_t timeout_ns, size_t *index);
/* Returns when all have ended, failed ones too, with the first error in the list or WEFT_OK. */
WEFT_API WEFT_CHECKED weft_status weft_wait_all(weft_op *const *ops, size_t count,
                                                uint64_t timeout_ns);
/* Asks a pending op to end with WEFT_ERR_CANCELLED. It still ends exactly once, and may succeed: a
 * matched receive runs on unless it has a deadline. A cancelled send may have been received. */
WEFT_API void weft_cancel(weft_op *op);
/* The sentence of an op that failed, kept in the op until it is posted again. Otherwise "". */
WEFT_API const char *weft_op_error(const weft_op *op);

/* ---- Contexts: settings, devices and one async thread. Any thread may use a context. ---- */

typedef struct weft_context_args {
    size_t size;
    uint64_t flags; /* none yet */
    /* "NAME=value" strings ending with NULL, such as "WEFT_TRANSPORTS=tcp". They go before the
     * environment, which goes before the file. */
    const char *const *settings;
    const char *settings_file; /* an ini file; by default the one that WEFT_CONFIG names, if any */
} weft_context_args;

/* `args` may be NULL. WEFT_ERR_INVALID: a bad setting. WEFT_ERR_UNSUPPORTED: a transport that the
 * settings name cannot work here. */
WEFT_API WEFT_CHECKED weft_status weft_context_open(const weft_context_args *args,
                                                    weft_context **context);
/* Workers and regions that are still open keep working. */
WEFT_API void weft_context_close(weft_context *context);

typedef enum weft_fact_kind {
    /* Of a context. */
    WEFT_FACT_TRANSPORT, /* active if it is usable; otherwise the note says why not */
    WEFT_FACT_MEMORY,    /* a kind of device memory, likewise */
    WEFT_FACT_INTERFACE, /* active if its address is advertised */
    WEFT_FACT_SETTING,   /* active if it is not its default; the note says what it does */
    /* Of a worker. */
    /* It heads the others, and is active unless that worker gave no answer. The value is its rank
     * in the job, if it has one. */
    WEFT_FACT_WORKER,
    /* Something unfinished, active if the program is known to wait for it. The value lists the
     * ranks of the job that hold it up, as far as they are known: "1, 4-7". */
    WEFT_FACT_WAIT,
    WEFT_FACT_PATH,   /* a path or an algorithm; the note says how it is used, or why it is not */
    WEFT_FACT_COUNTER /* the name says what is counted, and the value on which path */
} weft_fact_kind;

/* No string is NULL, and none holds a secret. Later versions may add kinds. */
typedef struct weft_fact {
    weft_fact_kind kind;
    int active;
    const char *name, *value, *note;
    /* These are empty or 0 in the facts of a context. */
    const char *subject; /* such as "rank 2" or "the world" */
    uint64_t identity;   /* of that worker, peer or team; 0 for any peer */
    uint64_t count;      /* a counter's; or a number that stays while a wait gets nowhere */
    uint64_t reserved[2];
} weft_fact;

/* Calls `visit` for each transport, interface, setting and kind of memory. The fact lasts for
 * that call. */
WEFT_API WEFT_CHECKED weft_status weft_context_describe(
    weft_context *context, void (*visit)(void *user, const weft_fact *fact), void *user);

/* ---- Workers: an identity, and the progress of its operations. Workers share no lock. ---- */

enum {
    WEFT_LOCKED = 1 << 16,          /* any thread may use it; otherwise one at a time */
    WEFT_PROGRESS_THREAD = 1 << 17, /* locked, and a thread of its own makes progress */
    /* While a send is pending and the worker gets no call for 50 ms, a thread moves its data. Ops
     * may end meanwhile, but callbacks wait for the caller's progress. */
    WEFT_BACKGROUND_SENDS = 1 << 18
};

typedef struct weft_worker_args {
    size_t size;
    uint64_t flags; /* any of the above */
} weft_worker_args;

/* All that is needed to reach a worker. It holds a secret: share it only with its peers. */
typedef struct weft_address {
    uint8_t bytes[64];
} weft_address;

/* As a timeout. An op that has it never expires, but can be cancelled as one with a deadline. */
#define WEFT_FOREVER UINT64_MAX

/* `args` may be NULL. */
WEFT_API WEFT_CHECKED weft_status weft_worker_open(weft_context *context,
                                                   const weft_worker_args *args,
                                                   weft_worker **worker);
/* Ends pending ops with WEFT_ERR_CLOSED and runs their callbacks, says goodbye to every peer, and
 * waits until the data of completed sends is safe, as exit() does: for as long as the receiver
 * lives, or for WEFT_LINGER if that is set, or if the receiver is keyless or in this process. Its
 * handles on peers, held messages, listeners and teams are still to be released or closed. */
WEFT_API void weft_worker_close(weft_worker *worker);
/* The same for the worker's whole life. */
WEFT_API WEFT_CHECKED weft_status weft_worker_address(const weft_worker *worker,
                                                      weft_address *address);
/* Says, as weft_peer_open() would, whether these bytes have the form of an address: WEFT_OK,
 * WEFT_ERR_INVALID or WEFT_ERR_VERSION. */
WEFT_API WEFT_CHECKED weft_status weft_address_check(const void *address, size_t size);
/* The context that the worker was opened on, lent for as long as the worker is open. */
WEFT_API weft_context *weft_worker_context(const weft_worker *worker);

/* Calls `visit`, which must not use the worker, for its waits and for the paths and counters of its
 * teams and peers. */
WEFT_API WEFT_CHECKED weft_status weft_worker_describe(
    weft_worker *worker, void (*visit)(void *user, const weft_fact *fact), void *user);
/* The same for each worker of a process of this user on this host, after their teams have asked who
 * has entered their collectives. It blocks for up to 2 s for each context there.
 * WEFT_ERR_UNREACHABLE: it has none. WEFT_ERR_DENIED: it is another user's. WEFT_ERR_TIMEOUT: it is
 * stopped. WEFT_ERR_VERSION: it has another Weft. */
WEFT_API WEFT_CHECKED weft_status
weft_process_describe(int pid, void (*visit)(void *user, const weft_fact *fact), void *user);

/* What a tag says, where a library such as an MPI packs several fields into it. Each number is -1
 * if the tag does not give it, or if a receive takes any. */
typedef struct weft_tag_meaning {
    int64_t tag;           /* as the library's user gave it */
    int sender;            /* its rank in the communicator */
    int sender_in_job;     /* and in the job */
    char communicator[64]; /* such as "MPI_COMM_WORLD" */
    char call[64]; /* such as "MPI_Allreduce" if the library made the message for that, or "" */
} weft_tag_meaning;

/* Fills in the meaning of a tag, or returns 0 if it has none. `ignore` is a receive's, or 0. It
 * must not call Weft. */
typedef int (*weft_tag_reader)(void *user, uint32_t space, uint64_t tag, uint64_t ignore,
                               weft_tag_meaning *meaning);

/* Reports, warnings and traces then show the meanings of its messages' tags. NULL ends that. */
WEFT_API void weft_worker_set_tag_reader(weft_worker *worker, weft_tag_reader read, void *user);

/* Does what can be done now and runs callbacks. It never sleeps, and callbacks may call it.
 * Returns 0 if nothing happened, more if something did, and WEFT_ERR_INVALID for NULL. */
WEFT_API int weft_progress(weft_worker *worker);
/* Makes progress until something happens or weft_worker_wake() is called (WEFT_OK), or until the
 * time is over (WEFT_ERR_TIMEOUT). */
WEFT_API WEFT_CHECKED weft_status weft_worker_wait(weft_worker *worker, uint64_t timeout_ns);

/* For event loops: a descriptor to poll for reading, which the worker owns; or an error. */
WEFT_API int weft_worker_fd(const weft_worker *worker);
/* Call it last before each sleep on the descriptor. WEFT_OK: the descriptor becomes readable when
 * there is work, deadlines included. WEFT_AGAIN: there is work now, so make progress first. */
WEFT_API WEFT_CHECKED weft_status weft_worker_arm(weft_worker *worker);
/* Ends the current or the next weft_worker_wait() or sleep on the descriptor. From any thread.
 * The one that it wakes may close the worker at once. */
WEFT_API void weft_worker_wake(weft_worker *worker);

/* ---- Peers: another worker, as one worker sees it. Used under that worker's rules. ---- */

/* A counted handle on the worker at this address, which may be the worker's own. The same address,
 * and contact from it, give the same peer. The connection is made at first use, so a failure to
 * connect is that op's error. */
WEFT_API WEFT_CHECKED weft_status weft_peer_open(weft_worker *worker, const void *address,
                                                 size_t size, weft_peer **peer);
/* Takes one more handle, and returns `peer`. The source of a message is only lent: it is valid
 * until its worker closes, weft_peer_close() is called on it, or its last handle is released.
 * A lent peer that has ended and has no messages waiting is forgotten once 256 more have: calls
 * on it then give WEFT_ERR_PEER_CLOSED, and its identity reads as 0. A handle prevents that. */
WEFT_API weft_peer *weft_peer_retain(weft_peer *peer);
/* Gives a handle back. The connection stays, since the other side may still need it. */
WEFT_API void weft_peer_release(weft_peer *peer);
/* Says goodbye, ends the peer's pending ops with WEFT_ERR_CLOSED and drops its unmatched messages.
 * Completed sends still arrive. Handles stay valid until they are released. */
WEFT_API void weft_peer_close(weft_peer *peer);
/* The same, but the tagged and active messages that have come stay, as after the peer's goodbye. */
WEFT_API void weft_peer_disconnect(weft_peer *peer);
/* Connects, and ends when the peer does, with the cause as its status: the close callback. */
WEFT_API WEFT_CHECKED weft_status weft_peer_watch(weft_peer *peer, weft_op *op);

/* A pointer of the caller's that goes with the peer, to find its own state for a message's source.
 * It starts as NULL and lasts while the caller has a handle. Weft takes no lock for it. */
WEFT_API void weft_peer_set_user(weft_peer *peer, void *user);
WEFT_API void *weft_peer_user(const weft_peer *peer);

typedef struct weft_peer_info {
    size_t size;
    weft_status status;    /* WEFT_OK, WEFT_PENDING until connected, or why it ended */
    uint64_t identity;     /* the same in every process that knows this worker */
    const char *transport; /* "self", or as in WEFT_TRANSPORTS; "" until connected */
    /* How long closing would wait for it to take completed sends: WEFT_LINGER, or WEFT_FOREVER. */
    uint64_t linger_ns;
    /* It has no room for tagged messages, yet waits for one. WEFT_NOW is then refused, but a send
     * with an op is announced at once, and keeps its body until it is matched. */
    uint32_t full;
    uint32_t reserved;
} weft_peer_info;

/* Set `info->size` first. Fields from a later version are left as they are. */
WEFT_API WEFT_CHECKED weft_status weft_peer_query(weft_peer *peer, weft_peer_info *info);

#endif
