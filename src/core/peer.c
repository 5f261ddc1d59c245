/* The life of a peer: handles, the lazy connection, and its end by goodbye or loss. */
#include "core/peer.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/fd.h"
#include "base/log.h"
#include "cm/address.h"
#include "core/background.h"
#include "core/context.h"
#include "core/protocols.h"
#include "core/report.h"

/* So many ended peers that are only lent stay whole, with their names and the causes of their ends.
 */
enum { DEPARTED_KEPT = 256 };

weft_peer *peer_get(weft_worker *worker, uint64_t identity) {
    weft_peer *peer = map_get(&worker->peers, identity);
    if (peer && peer->status >= WEFT_OK)
        return peer;
    peer = peer_store_take(&worker->peer_store);
    if (!peer)
        return NULL;
    if (!map_put(&worker->peers, identity, peer)) {
        peer_store_reuse(&worker->peer_store, peer);
        return NULL;
    }
    peer->worker = worker;
    peer->identity = identity;
    peer->status = WEFT_PENDING;
    peer->rank = -1;
    peer->notes.subject = peer->name;
    (void)snprintf(peer->name, sizeof peer->name, "peer %016" PRIx64, identity);
    for (int channel = 0; channel < CHANNELS; channel++)
        list_init(&peer->out[channel].queue);
    for (int queue = 0; queue < QUEUES; queue++)
        list_init(&peer->queues[queue]);
    struct list *lists[] = {
        &peer->watches,         &peer->busy,         &peer->starved,  &peer->stream_messages,
        &peer->stream_receives, &peer->paths.parked, &peer->departed, &peer->holder};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    list_append(&worker->all_peers, &peer->all);
    return peer;
}

static void forget_identity(weft_peer *peer) {
    if (map_get(&peer->worker->peers, peer->identity) == peer)
        map_remove(&peer->worker->peers, peer->identity);
}

static void leave_departed(weft_peer *peer) {
    peer->worker->departed_count -= !list_empty(&peer->departed);
    list_remove(&peer->departed);
}

/* The oldest one is freed in progress, since the caller may be going through the peers. */
static void join_departed(weft_peer *peer) {
    weft_worker *worker = peer->worker;
    if (!list_empty(&peer->departed) || worker->closed)
        return;
    list_append(&worker->departed, &peer->departed);
    if (++worker->departed_count <= DEPARTED_KEPT)
        return;
    weft_peer *oldest = CONTAINER_OF(worker->departed.next, weft_peer, departed);
    leave_departed(oldest);
    oldest->retires |= oldest->lent;
    oldest->lent = false;
    peer_mark_busy(oldest);
}

void peer_free(weft_peer *peer) {
    leave_departed(peer);
    protocols_free_peer(peer);
    forget_identity(peer);
    list_remove(&peer->all);
    list_remove(&peer->busy);
    map_free(&peer->ops);
    map_free(&peer->send_refs);
    notes_free(&peer->notes);
    free(peer->why);
    if (peer->retires)
        peer_store_retire(&peer->worker->peer_store, peer);
    else
        peer_store_reuse(&peer->worker->peer_store, peer);
}

/* Whether a callback that runs or is due may find the peer as its op's source. */
static bool awaits_callback(const weft_peer *peer) {
    LIST_EACH (node, &peer->worker->ended)
        if (op_of(node)->source == peer)
            return true;
    return peer->worker->callbacks_running;
}

/* A stream is read only through its peer. No address leads to a keyless one, so nothing does once
 * it is neither held nor lent, and is the source of no other message. */
static bool has_orphaned_stream(const weft_peer *peer) {
    return peer->torn_down && peer->keyless && !list_empty(&peer->stream_messages) &&
           !peer->handles && !peer->lent && !peer->ordered && !peer->in[CHANNEL_TAG].held &&
           !peer->in[CHANNEL_AM].held;
}

void peer_drop_orphaned_stream(weft_peer *peer) {
    if (!has_orphaned_stream(peer) || awaits_callback(peer))
        return;
    peer->messages++;
    protocols_drop_stream(peer);
    peer->messages--;
}

void peer_collect(weft_peer *peer) {
    bool unused = peer->status == WEFT_PENDING && !peer->connect_started;
    if (has_orphaned_stream(peer))
        peer_mark_busy(peer); /* the caller may be going through its messages */
    if (!(peer->torn_down || unused) || peer->link || peer->handles || peer->messages ||
        peer->ordered)
        return;
    if (peer->lent) {
        if (!protocols_peer_is_mapped(peer))
            join_departed(peer);
    } else if (peer->torn_down && awaits_callback(peer)) {
        forget_identity(peer);
        peer_mark_busy(peer); /* peer_advance() asks again */
    } else {
        peer_free(peer);
    }
}

void peer_retain(weft_peer *peer) {
    peer->handles++;
    worker_retain(peer->worker);
}

void peer_release(weft_peer *peer) {
    worker_release(peer->worker);
    if (!--peer->handles)
        peer_collect(peer);
}

weft_status peer_open(weft_worker *worker, const weft_address *address, weft_peer **peer) {
    if (worker->closed)
        return worker_closed_error("weft_peer_open");
    uint64_t identity = address_identity(address);
    /* One that has ended still counts: its messages may be waiting. */
    *peer = map_get(&worker->peers, identity);
    if (!*peer && !(*peer = peer_get(worker, identity)))
        return error_no_memory("a peer");
    if (!(*peer)->connect_started)
        (*peer)->address = *address;
    peer_retain(*peer);
    return WEFT_OK;
}

weft_status peer_open_anew(weft_worker *worker, const weft_address *address, weft_peer **peer) {
    if (!worker->closed && !peer_get(worker, address_identity(address)))
        return error_no_memory("a peer");
    return peer_open(worker, address, peer);
}

void peer_set_rank(weft_peer *peer, int rank) {
    (void)snprintf(peer->name, sizeof peer->name, "rank %d", rank);
    peer->rank = rank;
}

void peer_start_connect(weft_peer *peer) {
    if (peer->connect_started)
        return;
    peer->connect_started = true;
    map_remove(&peer->worker->abandoned, peer->identity);
    struct transport_set *transports = peer->worker->transports;
    weft_status status = transports->ops->connect(transports, &peer->address);
    if (status != WEFT_OK)
        peer_end(peer, status, weft_last_error());
}

/* It may be of another job, so its rank alone would not identify it. */
static void name_by_link(weft_peer *peer, const struct link *link) {
    if (link->trusted && link->rank_plus_one - 1 <= INT32_MAX) {
        peer->rank = (int)(link->rank_plus_one - 1);
        (void)snprintf(peer->name, sizeof peer->name, "rank %d (%s)", peer->rank, link->where);
    } else {
        (void)snprintf(peer->name, sizeof peer->name, "peer %016" PRIx64 " (%s)", peer->identity,
                       link->where);
    }
}

void peer_set_fast_paths(weft_peer *peer) {
    bool plain = peer->status == WEFT_OK && !peer->revocations;
    bool buffered = plain && link_has(peer->link, LINK_BUFFERED);
    peer->receives_plainly = plain;
    peer->instant_limit = plain && !buffered ? peer->eager_max + 1 : 0;
    peer->buffered_limit = buffered ? peer->eager_max + 1 : 0;
}

void peer_linked(weft_peer *peer, struct link *link) {
    if (peer->link_awaited)
        background_remove_peer(peer);
    link->owner = peer;
    peer->link = link;
    peer->transport = link->ops->name;
    peer->keyless = !link->trusted;
    peer->status = WEFT_OK;
    peer->eager_max = (uint32_t)min_u64(link->max_frame - WIRE_FIELDS_MAX, WIRE_EAGER_MAX);
    peer->worker->links++;
    peer->worker->links_made++;
    peer_set_fast_paths(peer);
    if (peer->rank < 0 && link->where)
        name_by_link(peer, link);
    protocols_start_peer(peer);
    peer_mark_busy(peer);
    log_line(LOG_INFO, "%s is connected over %s", peer->name, link->ops->name);
    notes_take(&peer->notes, link->notes);
    link->notes = &peer->notes;
    notes_use(&peer->notes, "eager messages",
              "up to %" PRIu32 " bytes; a longer one stays with its sender until it is matched",
              peer->eager_max);
}

void peer_end(weft_peer *peer, weft_status status, const char *why) {
    if (peer->status < WEFT_OK)
        return;
    if (peer->link_awaited)
        background_remove_peer(peer);
    peer->status = status;
    peer_set_fast_paths(peer);
    peer->why = why ? strdup(why) : NULL;
    peer->worker->has_lost_peer |= status == WEFT_ERR_PEER_LOST;
    for (int channel = 0; channel < CHANNELS; channel++) {
        peer->out[channel].sent.granted -= (uint64_t)peer->out[channel].credit;
        peer->out[channel].credit = 0;
    }
    peer_mark_busy(peer);
}

void peer_break(weft_peer *peer, const char *how) {
    char why[160];
    (void)snprintf(why, sizeof why, "it broke the protocol: %s", how);
    peer_end(peer, WEFT_ERR_PEER_LOST, why);
}

void peer_explain(const weft_peer *peer, char *text, size_t size) {
    const char *what = peer->status == WEFT_ERR_CLOSED        ? "was closed by this side"
                       : peer->status == WEFT_ERR_PEER_CLOSED ? "has closed"
                       : peer->status == WEFT_ERR_PEER_LOST   ? "was lost"
                       : peer->eager_max                      ? "was given up"
                                                              : "cannot be reached";
    (void)snprintf(text, size, "%s %s%s%s", peer->name, what, peer->why ? ": " : "",
                   peer->why ? peer->why : "");
}

void peer_tear_down(weft_peer *peer) {
    peer->messages++; /* not to be collected on the way */
    for (size_t at = 0; peer->ops.count; at = (at + 1) % peer->ops.capacity) {
        for (struct op *op; (op = peer->ops.slots[at].value);)
            op->class->withdraw(op, peer->status);
    }
    for (int channel = 0; channel < CHANNELS; channel++)
        ops_withdraw(&peer->out[channel].queue, peer->status);
    for (int queue = 0; queue < QUEUES; queue++)
        ops_withdraw(&peer->queues[queue], peer->status);
    protocols_end_peer(peer);
    ops_withdraw(&peer->watches, peer->status);
    peer->torn_down = true;
    peer->messages--;
    if (log_enabled(LOG_INFO)) {
        char text[ERROR_MAX];
        peer_explain(peer, text, sizeof text);
        log_line(LOG_INFO, "%s", text);
        report_summarise(report_peer, peer);
    }
}

void peer_unlink(weft_peer *peer) {
    weft_worker *worker = peer->worker;
    peer->link->notes = NULL;
    peer->link->ops->close(peer->link, peer->status == WEFT_ERR_CLOSED);
    peer->link = NULL;
    worker->links--;
    /* A successor's connect did nothing while this link stood. */
    weft_peer *next = map_get(&worker->peers, peer->identity);
    if (next && next->status == WEFT_PENDING && next->connect_started) {
        next->connect_started = false;
        peer_start_connect(next);
    }
}

static void say_goodbye(weft_peer *peer, bool keep_messages) {
    if (peer->status == WEFT_PENDING && peer->connect_started)
        (void)map_put(&peer->worker->abandoned, peer->identity, peer->worker);
    /* A shrink there must not take this goodbye for our end. */
    if (!peer->worker->closed && peer->worker->extensions[EXTENSION_TEAMS])
        peer_control(peer, FRAME_STAYING, &(struct control){{0}});
    peer->messages++;
    peer_end(peer, WEFT_ERR_CLOSED, peer->worker->closed ? "its worker was closed" : NULL);
    if (!peer->torn_down)
        peer_tear_down(peer);
    if (peer->messages > 1 && !keep_messages)
        protocols_drop_unmatched(peer);
    protocols_drop_stream(peer);
    forget_identity(peer);
    peer->messages--;
    peer_advance(peer);
}

void peer_close(weft_peer *peer) {
    say_goodbye(peer, false);
}

static void withdraw_watch(struct op *op, weft_status status) {
    op_fail_early(op, status, "the watch on", op->peer);
}

weft_status peer_watch(weft_peer *peer, weft_op *public) {
    static const struct op_class watch_class = {.withdraw = withdraw_watch};
    struct op *op = op_begin(public, peer->worker, &watch_class, OP_INTERNAL);
    op->peer = op->source = peer;
    list_append(&peer->watches, &op->node);
    peer_connect(peer);
    if (peer->torn_down)
        withdraw_watch(op, peer->status);
    return op_posted(op);
}

/* ---- The public calls ---- */

weft_status worker_enter_with(const char *call, weft_worker *worker, const weft_peer *peer) {
    if (!worker)
        return error_null(call, "worker");
    worker_enter(worker);
    if (LIKELY(!peer || peer->worker == worker))
        return WEFT_OK;
    worker_leave(worker);
    return peer->worker
               ? error_set(WEFT_ERR_INVALID, "%s: the peer belongs to another worker", call)
               : peer_retired_error();
}

weft_status weft_address_check(const void *address, size_t size) {
    return address_check(address, size);
}

weft_status weft_peer_open(weft_worker *worker, const void *address, size_t size,
                           weft_peer **peer) {
    if (peer)
        *peer = NULL;
    if (!worker || !peer)
        return error_null(__func__, worker ? "place for the peer" : "worker");
    weft_status status = address_check(address, size);
    if (status != WEFT_OK)
        return status;
    worker_enter(worker);
    status = peer_open(worker, address, peer);
    worker_leave(worker);
    return status;
}

weft_worker *peer_enter_own(const weft_peer *peer) {
    const weft_worker *worker = peer ? peer->worker : NULL;
    return worker && worker->fork_generation == fork_generation() ? peer_enter(peer) : NULL;
}

static void with_worker(weft_peer *peer, void (*action)(weft_peer *peer)) {
    weft_worker *worker = peer_enter_own(peer);
    if (!worker)
        return;
    action(peer);
    worker_leave(worker);
}

weft_peer *weft_peer_retain(weft_peer *peer) {
    with_worker(peer, peer_retain);
    return peer;
}

static void release_if_held(weft_peer *peer) {
    /* The loan ends also if a team has the last handle. Not on a locked worker, where another
     * thread may just have made the peer the source of a receive. */
    if (peer->handles && !peer->worker->locked)
        peer->lent = false;
    if (peer->handles)
        peer_release(peer);
    else
        log_line(LOG_WARN, "weft_peer_release: %s is only lent, and has no handle", peer->name);
}

void weft_peer_release(weft_peer *peer) {
    with_worker(peer, release_if_held);
}

static void close_for_user(weft_peer *peer) {
    peer->lent = false;
    peer_close(peer);
}

void weft_peer_close(weft_peer *peer) {
    with_worker(peer, close_for_user);
}

static void disconnect(weft_peer *peer) {
    say_goodbye(peer, true);
}

void weft_peer_disconnect(weft_peer *peer) {
    with_worker(peer, disconnect);
}

weft_status weft_peer_watch(weft_peer *peer, weft_op *op) {
    if (!peer)
        return op_settle(op, error_null(__func__, "peer"));
    weft_worker *worker = peer_enter(peer);
    if (!worker)
        return op_settle(op, peer_retired_error());
    weft_op own;
    op = op_or(op, &own);
    weft_status status = op_for_user(op, peer_watch(peer, op));
    worker_leave(worker);
    return op_await(status, op, &own);
}

void weft_peer_set_user(weft_peer *peer, void *user) {
    if (peer && peer->worker)
        peer->user = user;
}

void *weft_peer_user(const weft_peer *peer) {
    return peer ? peer->user : NULL;
}

/* Until there is a link, the time that connecting may take is a limit. */
static uint64_t linger_of(const weft_peer *peer) {
    const struct settings *settings = &peer->worker->context->settings;
    if (peer->link && peer->identity != peer->worker->identity)
        return peer->link->linger.limit_ns;
    return peer->link || settings->linger_named ? settings->linger_ns : WEFT_FOREVER;
}

static bool wants_headers_only(const weft_peer *peer) {
    const struct outbox *out = &peer->out[CHANNEL_TAG];
    return out->headers_only && out->header_credit > 0 && out->credit < CREDIT_FLOOR / 2 &&
           list_empty(&out->queue);
}

weft_status weft_peer_query(weft_peer *peer, weft_peer_info *info) {
    if (!peer || !info)
        return error_null(__func__, peer ? "place for the answer" : "peer");
    if (info->size < offsetof(weft_peer_info, linger_ns))
        return error_set(WEFT_ERR_INVALID, "%s: set the size to sizeof(weft_peer_info)", __func__);
    weft_worker *worker = peer_enter(peer);
    weft_peer_info known = {.size = info->size,
                            .status = worker ? peer->status : WEFT_ERR_PEER_CLOSED,
                            .identity = peer->identity,
                            .transport = peer->transport ? peer->transport : ""};
    if (worker && peer->status >= WEFT_OK) {
        known.linger_ns = linger_of(peer);
        known.full = wants_headers_only(peer);
    }
    if (worker)
        worker_leave(worker);
    memcpy(info, &known, min_u64(info->size, sizeof known));
    return WEFT_OK;
}
