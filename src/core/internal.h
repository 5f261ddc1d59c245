/* What the layers above the protocols, teams above all, may ask of a worker. The functions here
 * need the worker held, by worker_enter() of core/worker.h, unless they say otherwise. */
#pragma once

#include <weft/rma.h>

#include "base/settings.h"
#include "core/op.h"

struct transport_set;
struct report;

/* Messages of teams have a channel of their own, with its own matching and budget. These are the
 * public calls of the same names on that channel, with these differences: the arguments are
 * trusted, the op is required unless the flag is WEFT_NOW, and callbacks and handlers run with the
 * worker held. They too run only in progress, never inside a post or a cancel. Memory is the
 * host's. */
weft_status team_channel_send(weft_peer *to, const weft_send_args *args, weft_op *op);
weft_status team_channel_recv(weft_worker *worker, const weft_recv_args *args, weft_op *op);
/* a receive's flag: skip the pipeline where that can be */
#define TEAM_CHANNEL_DIRECT (1ULL << 63)
weft_status team_channel_probe(weft_worker *worker, const weft_recv_args *args,
                               weft_envelope *envelope, weft_message **claim);

/* The public calls of these names, for a held worker, and with callbacks as above. */
weft_status message_recv(weft_message *message, const weft_buffer *buffer, weft_op *public);
void message_release(weft_message *message);
void op_cancel(weft_op *public);
weft_status peer_open(weft_worker *worker, const weft_address *address, weft_peer **peer);
/* The same, but it passes over a peer that has ended. */
weft_status peer_open_anew(weft_worker *worker, const weft_address *address, weft_peer **peer);
void peer_release(weft_peer *peer);
weft_status peer_watch(weft_peer *peer, weft_op *public);
weft_status rma_get(weft_peer *from, void *buffer, uint64_t length, uint64_t key, uint64_t offset,
                    weft_op *op);
void rma_close_region(weft_worker *worker, weft_region *region);

/* From now on tagged sends to the peer in this space fail with WEFT_ERR_REVOKED, and so do receives
 * from it that have not been matched. False, with nothing done, if out of memory. Each success
 * needs a space_restore() before the peer's last handle goes. Not from inside a poll. */
bool space_revoke(weft_peer *peer, uint32_t space);
void space_restore(weft_peer *peer, uint32_t space);
/* Ends the posted tagged receives of a space: those from `source`, or all for NULL. */
void space_withdraw_receives(weft_worker *worker, const weft_peer *source, uint32_t space,
                             weft_status status);
/* Drops its unmatched messages, whose sends then succeed. */
void space_drop_messages(weft_worker *worker, uint32_t space);

/* From now on error strings call the peer "rank N". */
void peer_set_rank(weft_peer *peer, int rank);
/* Wakes a connected peer's worker if it sleeps. */
void peer_wake(weft_peer *peer);
/* Gets the descriptor that a local peer gave to context_offer() under this token, with no progress
 * needed there. Connects first if need be. On WEFT_OK the caller owns `*fd`. */
weft_status peer_fetch(weft_peer *peer, uint64_t token, int *fd, weft_op *public);
/* These need no worker. The descriptor stays the caller's. WEFT_ERR_UNSUPPORTED in a simulation. */
weft_status context_offer(weft_context *context, uint64_t token, int fd);
void context_withdraw(weft_context *context, uint64_t token);
const struct settings *context_settings(const weft_context *context);

/* Work that no frame announces, such as flags in shared memory. While it is in the list, each
 * progress polls it. It may remove any poller. */
struct poller {
    struct list node;
    unsigned (*poll)(struct poller *poller); /* 0 if nothing happened */
    /* Before a sleep. False if there is work; otherwise someone must peer_wake() us for it. */
    bool (*arm)(struct poller *poller);
};

void worker_add_poller(weft_worker *worker, struct poller *poller);

/* State of an upper layer that lives as long as the worker. */
struct extension {
    /* Once, as the worker closes, before its peers end. Every pending op must end. May be NULL. */
    void (*close)(struct extension *extension);
    /* Last, when the worker's memory goes. */
    void (*free)(struct extension *extension);
    /* Its waits, and any other facts. May be NULL. */
    void (*describe)(struct extension *extension, struct report *report);
    /* The teams': asks who has entered the collectives in flight. True if answers are due. */
    bool (*query_arrivals)(struct extension *extension, bool however_large);
    /* The teams': visits the peers that a collective in flight may be waiting for. */
    void (*each_awaited)(struct extension *extension, void (*visit)(weft_peer *peer));
};

enum extension_kind {
    EXTENSION_TEAMS,
    EXTENSION_SHM_ENGINE,
    EXTENSION_LISTENERS,
    EXTENSION_RMA,
    EXTENSION_HANDLERS,
    EXTENSION_ORDERED,
    EXTENSION_WATCHDOG,
    EXTENSION_KINDS
};

/* An object that outlives weft_worker_close() keeps the worker's memory by these. */
void worker_retain(weft_worker *worker);
void worker_release(weft_worker *worker); /* takes effect in worker_leave() */

/* Yields the core with no progress, and keeps the worker held. False if the caller should wait in
 * the usual way instead: other threads may want the worker, or yields have been taking long. */
bool worker_yield(weft_worker *worker);

uint64_t worker_now(weft_worker *worker);
/* The timer fires in progress. It must not be running. */
void worker_start_timer(weft_worker *worker, struct timer *timer, uint64_t delay,
                        void (*fire)(struct timer *timer));
void worker_stop_timer(weft_worker *worker, struct timer *timer);

/* For simulations: a context with settings and no async thread, and a worker on a given transport
 * set, which it will close. These need no worker held. */
weft_status context_open_simulated(const char *const *settings, weft_context **context);
weft_status worker_open_on(weft_context *context, struct transport_set *transports, uint64_t flags,
                           weft_worker **opened);
