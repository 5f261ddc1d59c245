/* The backlog of a link in memory. Its sending side has no lock, so while there is a backlog
 * the link gets other ops, which take the lock first. Then async progress can send
 * too. */
#include "base/fence.h"
#include "transport/linger.h"
#include "transport/shm/link.h"

/* An owner that polls sends its backlog itself, and mostly before async progress first runs. */
#define FIRST_PAUSE (4 * MILLISECOND)

/* With the lock held. Returns whether any frame went. */
static bool write_backlog(struct shm_link *shm) {
    struct backlog *backlog = &shm->link.backlog;
    bool moved = false;
    for (; backlog->first && shm_write(shm, backlog->first->bytes, backlog->first->size);
         moved = true)
        backlog_pop(backlog);
    if (moved) {
        fence_full();
        shm_wake_peer(shm);
    }
    return moved;
}

bool shm_resume(struct shm_link *shm) {
    struct shm_links *links = shm->links;
    pthread_mutex_lock(&links->lock);
    write_backlog(shm);
    bool empty = !shm->link.backlog.first;
    if (empty)
        list_remove(&shm->backlogged);
    pthread_mutex_unlock(&links->lock);
    if (!empty) {
        shm_await_room(shm);
        return false;
    }
    shm->link.ops = shm->plain_ops;
    shm->plain_ops = NULL;
    return true;
}

static void *reserve_behind(struct link *link, size_t size) {
    return shm_resume(shm_of(link)) ? link->ops->reserve(link, size) : NULL;
}

static size_t send_body_behind(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                               size_t size) {
    return shm_resume(shm_of(link)) ? link->ops->send_body(link, id, offset, bytes, size) : 0;
}

bool shm_defer(struct link *link, const void *bytes, size_t size, bool owed) {
    struct shm_link *shm = shm_of(link);
    struct shm_links *links = shm->links;
    if (!shm->plain_ops) {
        shm->plain_ops = link->ops;
        shm->backlog_ops = *link->ops;
        shm->backlog_ops.reserve = reserve_behind;
        shm->backlog_ops.send = link_send_plainly;
        shm->backlog_ops.send_body = send_body_behind;
        link->ops = &shm->backlog_ops;
    }
    pthread_mutex_lock(&links->lock);
    bool added = backlog_add(&link->backlog, bytes, size, owed);
    if (list_empty(&shm->backlogged))
        list_append(&links->backlogged, &shm->backlogged);
    if (!links->pause)
        cm_worker_request_async(shm->poll_set->transports.cm_worker);
    links->pause = FIRST_PAUSE / 2;
    pthread_mutex_unlock(&links->lock);
    return added;
}

uint64_t shm_flush(struct link *link) {
    if (shm_of(link)->plain_ops)
        shm_resume(shm_of(link));
    return 0;
}

/* ---- Closing ---- */

static bool peer_reads_no_more(const struct shm_link *shm) {
    return shm->to_self || shm->peer->exiting || cma_peer_is_ending(&shm->cma);
}

/* Completed sends are in the peer's mailbox. Only answers are waited for, without which the peer
 * would take operations for failed that have succeeded. */
static bool has_lingered(struct shm_link *shm, uint64_t now) {
    return !shm->link.backlog.owed || peer_reads_no_more(shm) ||
           linger_expired(&shm->link.linger, now);
}

static void hang_up(struct shm_link *shm) {
    list_remove(&shm->backlogged);
    backlog_clear(&shm->link.backlog);
    shm->bye_due = false;
    shm_say_bye(shm);
}

/* With the lock held. Returns whether any frame went. */
static bool advance(struct shm_link *shm, uint64_t now) {
    bool moved = write_backlog(shm);
    if (shm->bye_due && has_lingered(shm, now))
        hang_up(shm);
    else if (!shm->link.backlog.first)
        list_remove(&shm->backlogged);
    return moved;
}

void shm_close_after_backlog(struct shm_link *shm) {
    struct shm_links *links = shm->links;
    pthread_mutex_lock(&links->lock);
    shm->bye_due = !shm->said_bye;
    if (shm->bye_due && shm->peer_done)
        hang_up(shm);
    else if (shm->bye_due)
        advance(shm, clock_now());
    pthread_mutex_unlock(&links->lock);
}

static bool advance_all(struct shm_links *links, uint64_t now) {
    bool moved = false;
    LIST_EACH (node, &links->backlogged)
        moved |= advance(CONTAINER_OF(node, struct shm_link, backlogged), now);
    return moved;
}

uint64_t shm_async_progress(struct iface *iface, uint64_t now) {
    struct shm_links *links = shm_links_of(iface);
    pthread_mutex_lock(&links->lock);
    uint64_t pause =
        advance_all(links, now) ? ASYNC_PAUSE : min_u64(2 * links->pause, ASYNC_PAUSE_MAX);
    /* One more round follows the last backlog, so that the next backlog need not ask for one. */
    bool needed = !list_empty(&links->backlogged) || pause == FIRST_PAUSE;
    links->pause = needed ? pause : 0;
    pthread_mutex_unlock(&links->lock);
    return needed ? now + pause : NEVER;
}

void shm_linger(struct iface *iface) {
    struct shm_links *links = shm_links_of(iface);
    for (uint64_t idle_since = clock_now();; linger_pause(idle_since)) {
        pthread_mutex_lock(&links->lock);
        if (advance_all(links, clock_now()))
            idle_since = clock_now();
        bool done = list_empty(&links->backlogged);
        pthread_mutex_unlock(&links->lock);
        if (done)
            return;
    }
}

bool shm_safe_at_exit(struct iface *iface, uint64_t waited) {
    struct shm_links *links = shm_links_of(iface);
    (void)waited;
    bool all = true;
    links->mailbox->exiting = true;
    LIST_EACH (node, &links->backlogged)
        all &= has_lingered(CONTAINER_OF(node, struct shm_link, backlogged), clock_now());
    return all;
}
