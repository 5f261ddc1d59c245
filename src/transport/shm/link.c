/* The life of a link in shared memory, as link.h tells it, and the transport's entry in the table.
 */
#include "transport/shm/link.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/fence.h"
#include "base/log.h"
#include "cm/address.h"
#include "mem/segment.h"
#include "transport/linger.h"
#include "transport/shm/ptracer.h"

/* ---- CMA ---- */

static bool read_peer(struct link *link, void *to, uint64_t from, size_t size) {
    return cma_read(&shm_of(link)->cma, to, from, size);
}

static bool write_peer(struct link *link, uint64_t to, const void *from, size_t size) {
    return cma_write(&shm_of(link)->cma, to, from, size);
}

static weft_status copy_peer(struct link *link, bool write, const struct iovec *local,
                             const struct iovec *remote, size_t count) {
    return cma_copy(&shm_of(link)->cma, write, local, remote, count);
}

static bool revoke_peer(struct link *link) {
    return cma_revoke(&shm_of(link)->cma, shm_of(link)->poll_set->settings->linger_ns);
}

static bool read_self(struct link *link, void *to, uint64_t from, size_t size) {
    (void)link;
    memmove(to, (const void *)(uintptr_t)from, size);
    return true;
}

static bool write_self(struct link *link, uint64_t to, const void *from, size_t size) {
    return read_self(link, (void *)(uintptr_t)to, (uintptr_t)from, size);
}

static bool revoke_self(struct link *link) {
    (void)link;
    return true;
}

/* ---- Ending ---- */

static struct cm_worker *cm_worker_of(const struct shm_link *shm) {
    return shm->poll_set->transports.cm_worker;
}

/* The peer's last cells are sorted first, since its record is freed afterwards. */
void shm_note_if_gone(struct shm_link *shm) {
    if (shm->peer_done || !shm->connection || !shm->connection->gone)
        return;
    shm_sort_queue(shm->links);
    shm->peer_done |= !shm->links->unsorted;
    if (!shm->peer_done)
        shm_mark_due(shm);
}

static void peer_gone(struct link *link) {
    shm_mark_due(shm_of(link));
}

void shm_end(struct shm_link *shm) {
    uint32_t closed = shm->their_record ? shm->their_record->sender_closed : 0;
    weft_status status = WEFT_ERR_PEER_LOST;
    const char *why = "its process ended or hung up without a goodbye";
    if (closed == CLOSED_WITH_GOODBYE || (!closed && shm->peer->header.state == LOCAL_CLOSED)) {
        status = WEFT_ERR_PEER_CLOSED;
        why = "it said goodbye";
    } else if (!closed && (!shm->peer_done || shm->our_record->answer.refused)) {
        status = LINK_BROKEN;
        why = "one side cannot map the other's shared memory; check ulimit -n and -v";
    }
    if (!shm->ended)
        shm->poll_set->transports.sink->ended(&shm->link, status, why);
    shm->ended = true;
}

static void link_free(struct shm_link *shm) {
    list_remove(&shm->due);
    if (shm->unmapped)
        segment_unmap(shm->peer, MAILBOX_SEGMENT_SIZE);
    free(shm);
}

/* For a closed link. Once the peer is done too, its successor gets its turn. */
static void free_when_done(struct shm_link *shm) {
    struct shm_links *links = shm->links;
    shm_discard_input(shm);
    if (!shm->peer_done)
        return;
    if (shm->peer)
        shm_close_after_backlog(shm);
    if (shm->their_record) {
        links->by_sender[shm->their_number] = NULL;
        mailbox_free_sender(links->mailbox, shm->their_number);
    }
    if (shm->successor) {
        (void)map_put(&links->by_identity, shm->link.identity, shm->successor);
        shm_mark_due(shm->successor);
    } else {
        map_remove(&links->by_identity, shm->link.identity);
    }
    if (shm->connection)
        cm_worker_hang_up(cm_worker_of(shm), shm->connection);
    link_free(shm);
}

/* The peer reads this before it polls: see `goodbye` in struct link, and cma.h. */
static void mark_receiver_closed(struct shm_link *shm) {
    if (!shm->their_record)
        return;
    shm->their_record->goodbye = shm->closed == CLOSED_WITH_GOODBYE;
    shm->their_record->answer.closed = shm->closed;
}

static void close_link(struct link *link, bool goodbye) {
    struct shm_link *shm = shm_of(link);
    struct shm_links *links = shm->links;
    links->iface.link_count--;
    list_remove(&shm->refused);
    list_remove(&shm->ring_holder);
    shm->closed = goodbye ? CLOSED_WITH_GOODBYE : CLOSED_WITHOUT;
    shm->our_record->sender_closed = shm->closed;
    mark_receiver_closed(shm);
    if (shm->connection)
        poll_set_forget(shm->poll_set, shm->connection);
    shm_close_after_backlog(shm);
    shm_sort_queue(links);
    shm_note_if_gone(shm);
    free_when_done(shm);
    shm_wake_waiters(links);
}

/* ---- Starting ---- */

#define SENDING_OPS                                                                                \
    .reserve = shm_reserve, .commit = shm_commit, .send = shm_send, .send_body = shm_send_body,    \
    .defer = shm_defer, .flush = shm_flush, .close = close_link
static const struct link_ops shm_ops = {.name = "shm",
                                        .read = read_peer,
                                        .write = write_peer,
                                        .copy = copy_peer,
                                        .each_unread = shm_each_unread,
                                        .revoke = revoke_peer,
                                        SENDING_OPS};
static const struct link_ops self_ops = {
    .name = "self", .read = read_self, .write = write_self, .revoke = revoke_self, SENDING_OPS};

static weft_status map_private_mailbox(struct mailbox **mailbox) {
    void *mapped = mmap(NULL, MAILBOX_SEGMENT_SIZE, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED)
        return error_no_memory("a worker's queue");
    *mailbox = mapped;
    return WEFT_OK;
}

static bool lacks_hello(const struct shm_link *shm) {
    return !shm->their_record && !shm->peer_done;
}

static bool lacks_connection(const struct shm_link *shm) {
    return !shm->connection && !shm->peer && !shm->closed;
}

/* The oldest link to that identity that lacks this, or else a new last one. NULL without memory. */
static struct shm_link *find_or_add(struct shm_links *links, uint64_t identity,
                                    bool (*lacks)(const struct shm_link *shm)) {
    struct poll_set *poll_set = links->iface.poll_set;
    struct shm_link *last = NULL, *shm = map_get(&links->by_identity, identity);
    for (; shm; last = shm, shm = shm->successor)
        if (lacks(shm))
            return shm;
    if (!(shm = malloc(sizeof *shm)) || (!last && !map_put(&links->by_identity, identity, shm))) {
        free(shm);
        return NULL;
    }
    bool to_self = identity == address_identity(&poll_set->transports.address);
    *shm = (struct shm_link){.link = {.ops = to_self ? &self_ops : &shm_ops,
                                      .max_frame = RING_FRAME_MAX,
                                      .capabilities = LINK_SHARED_MEMORY,
                                      .trusted = true,
                                      .identity = identity,
                                      .where = "this worker"},
                             .claims = !to_self && lines_want_claims(),
                             .poll_set = poll_set,
                             .links = links,
                             .to_self = to_self};
    struct list *lists[] = {&shm->refused, &shm->ring_holder, &shm->due, &shm->backlogged};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    if (last)
        last->successor = shm;
    return shm;
}

/* A peer that could not start its half has sent no hello for ours. If it has freed our record
 * since, and the link of this hello never had ours, then that link is a later one. */
static void end_if_unanswered(struct shm_link *shm, const struct sender_record *hello) {
    if (shm && lacks_hello(shm) && shm->connection && local_answer_is_over(shm->connection) &&
        !hello->paired) {
        shm->peer_done = true;
        shm_mark_due(shm);
    }
}

struct shm_link *shm_pair(struct shm_links *links, unsigned sender) {
    struct sender_record *record = &links->mailbox->records[sender];
    uint64_t identity = address_identity(&record->address);
    end_if_unanswered(map_get(&links->by_identity, identity), record);
    struct shm_link *shm = find_or_add(links, identity, lacks_hello);
    if (!shm)
        return NULL;
    if (shm->peer)
        shm->our_record->paired = true;
    links->by_sender[sender] = shm;
    shm->their_number = sender;
    shm->their_record = record;
    shm->link.cma_in = &links->mailbox->cma_controls[sender];
    shm->cma.closed[1] = &record->sender_closed;
    if (shm->closed)
        mark_receiver_closed(shm);
    return shm;
}

static void settle_cma(struct shm_link *shm) {
    const struct settings *settings = shm->poll_set->settings;
    struct connection *connection = shm->connection;
    bool there = shm->their_record ? shm->their_record->cma : shm->peer->cookie.address;
    shm->our_record->cma = settings->cma;
    shm->link.cma_out = &shm->peer->cma_controls[shm->our_number];
    shm->cma.connection = connection;
    shm->cma.cookie = shm->peer->cookie;
    shm->cma.closed[0] = &shm->our_record->answer.closed;
    if (shm->to_self || (settings->cma && there))
        shm->link.capabilities |= LINK_CMA;
    if (shm->to_self)
        return;
    if (!link_has(&shm->link, LINK_CMA)) {
        notes_skip(&connection->notes, "direct copies", "WEFT_CMA is off %s",
                   settings->cma ? "there" : "here");
        return;
    }
    ptracer_allow_job();
    if (settings->shm_copy == SHM_COPY_PIPELINE)
        notes_skip(&connection->notes, "direct copies", "WEFT_SHM_COPY is pipeline");
}

/* A peer whose segment cannot be had gets a stand-in, so that what it sent is still delivered. */
static weft_status claim_record(struct shm_link *shm) {
    struct mailbox *peer =
        shm->to_self ? shm->links->mailbox : (struct mailbox *)shm->connection->segment;
    if (!peer && !shm->their_record)
        return error_set(WEFT_ERR_UNREACHABLE, "its shared memory cannot be mapped");
    if (!peer) {
        shm->their_record->answer.refused = true;
        weft_status status = map_private_mailbox(&peer);
        if (status != WEFT_OK)
            return status;
    }
    int number = mailbox_claim_record(peer);
    if (number < 0)
        return error_set(WEFT_ERR_LIMIT, "it has %d local peers already, which is the most",
                         MAILBOX_SENDERS);
    shm->peer = peer;
    shm->our_number = (unsigned)number;
    shm->our_record = &peer->records[number];
    return WEFT_OK;
}

/* For a link that cannot start. If its peer has started, that learns of it by `refused`. */
static void give_up(struct shm_link *shm, weft_status status) {
    struct transport_set *transports = &shm->poll_set->transports;
    uint64_t identity = shm->link.identity;
    if (shm->connection)
        cm_worker_forget(transports->cm_worker, shm->connection);
    shm->closed = CLOSED_WITHOUT;
    if (shm->their_record)
        shm->their_record->answer.refused = true;
    else
        shm->peer_done = true;
    shm_mark_due(shm);
    transports->sink->unreachable(transports->owner, identity, status, weft_last_error());
}

/* Opens our half. The sink may close the link, and so free it. */
static void start(struct shm_link *shm) {
    struct shm_links *links = shm->links;
    struct link *link = &shm->link;
    weft_status status = claim_record(shm);
    if (status != WEFT_OK) {
        give_up(shm, status);
        return;
    }
    shm->our_record->address = shm->poll_set->transports.address;
    link->ticket_taken = shm->our_record->credit_ticket = shm->peer->credit_tickets++;
    shm->our_record->paired = shm->their_record;
    link->ticket_due = !shm->their_record;
    link->ticket_given = shm->their_record ? shm->their_record->credit_ticket : 0;
    link->rank_plus_one = shm->peer->rank_plus_one;
    link->goodbye = &shm->our_record->goodbye;
    settle_cma(shm);
    if (shm->connection) {
        link->linger = linger_for(shm->poll_set, shm->connection);
        if (!shm->unmapped)
            local_watch_answer(shm->connection, &shm->our_record->answer);
    }
    shm_say_hello(shm);
    shm_mark_due(shm);
    fence_note_local_ranks(++links->iface.link_count);
    poll_set_announce(shm->poll_set, link, shm->connection);
}

static void give_connection(struct shm_link *shm, struct connection *connection) {
    shm->connection = connection;
    shm->attaching = false;
    shm->unmapped = !connection->segment;
    connection->link = &shm->link;
}

/* For a link that the peer has started. */
static void attach(struct shm_link *shm) {
    struct connection *connection;
    weft_status status = local_attach(cm_worker_of(shm), &shm->their_record->address, &connection);
    shm->attaching = status != WEFT_ERR_NO_MEMORY;
    if (connection)
        give_connection(shm, connection);
    else if (!shm->attaching)
        shm_mark_due(shm);
}

unsigned shm_advance(struct shm_link *shm) {
    if (map_get(&shm->links->by_identity, shm->link.identity) != shm)
        return 0;
    if (shm->closed) {
        free_when_done(shm);
        return 0;
    }
    if (!shm->connection && !shm->to_self && !shm->attaching)
        attach(shm);
    if (!shm->connection && !shm->to_self)
        return 0;
    start(shm);
    return 1;
}

static weft_status open_link(struct iface *iface, struct connection *connection) {
    struct shm_links *links = shm_links_of(iface);
    uint64_t identity =
        connection ? connection->identity : address_identity(&iface->poll_set->transports.address);
    shm_sort_queue(links);
    struct shm_link *shm = find_or_add(links, identity, lacks_connection);
    if (!shm)
        return error_no_memory("a link");
    if (connection)
        give_connection(shm, connection);
    (void)shm_advance(shm);
    return WEFT_OK;
}

static bool awaits_link(struct iface *iface, uint64_t identity) {
    struct shm_links *links = shm_links_of(iface);
    shm_sort_queue(links);
    struct shm_link *shm = map_get(&links->by_identity, identity);
    while (shm && shm->closed)
        shm = shm->successor;
    if (shm && !shm->peer) {
        shm->attaching = false;
        shm_mark_due(shm);
    }
    return shm;
}

/* ---- The iface ---- */

static void clear_source(struct source *source) {
    local_clear_doorbell(&CONTAINER_OF(source, struct shm_links, source)->endpoint);
}

/* Without shared memory the mailbox is private, and only "self" works. */
static weft_status open_mailbox(struct shm_links *links) {
    struct poll_set *poll_set = links->iface.poll_set;
    if (!(poll_set->settings->transports & TRANSPORT_SHM))
        return map_private_mailbox(&links->mailbox);
    weft_status status = local_open(&links->endpoint, MAILBOX_SEGMENT_SIZE);
    if (status != WEFT_OK && poll_set->settings->transports_named)
        return status;
    if (status != WEFT_OK) {
        log_line(LOG_INFO, "local peers will be reached by TCP: %s", weft_last_error());
        return map_private_mailbox(&links->mailbox);
    }
    links->mailbox = (struct mailbox *)links->endpoint.header;
    if (!poll_set_watch(poll_set, EPOLL_CTL_ADD, links->endpoint.doorbell, EPOLLIN, &links->source))
        return error_errno("cannot watch a worker's doorbell");
    return WEFT_OK;
}

static weft_status open_iface(struct iface *iface, const void *context,
                              struct cm_worker_args *args) {
    (void)context;
    struct shm_links *links = shm_links_of(iface);
    struct list *lists[] = {&links->due, &links->refused, &links->ring_holders, &links->backlogged};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    pthread_mutex_init(&links->lock, NULL);
    iface->lock = &links->lock;
    links->source.iface = iface;
    weft_status status = open_mailbox(links);
    if (status != WEFT_OK)
        return status;
    if (iface->poll_set->settings->cma)
        links->mailbox->cookie = cma_cookie(&links->cookie);
    links->mailbox->rank_plus_one = (uint32_t)iface->poll_set->settings->label + 1;
    args->local = links->endpoint;
    args->credit_tickets = &links->mailbox->credit_tickets;
    return WEFT_OK;
}

/* The CM has freed the connections. */
static void close_iface(struct iface *iface) {
    struct shm_links *links = shm_links_of(iface);
    for (size_t i = 0; i < links->by_identity.capacity; i++) {
        for (struct shm_link *shm = links->by_identity.slots[i].value, *next; shm; shm = next) {
            next = shm->successor;
            link_free(shm);
        }
    }
    map_free(&links->by_identity);
    if (!links->endpoint.header)
        segment_unmap(links->mailbox, MAILBOX_SEGMENT_SIZE);
    local_close(&links->endpoint);
    pthread_mutex_destroy(&links->lock);
}

const struct transport shm_transport = {
    .capabilities = TRANSPORT_LOCAL | TRANSPORT_ENCRYPTS, /* nothing leaves the host */
    .detail = "memfd segments",
    .iface_size = sizeof(struct shm_links),
    .open = open_iface,
    .open_link = open_link,
    .arm = shm_arm,
    .clear_source = clear_source,
    .async_progress = shm_async_progress,
    .linger = shm_linger,
    .close = close_iface,
    .safe_at_exit = shm_safe_at_exit,
    .poll_local = shm_poll,
    .sweep = shm_sweep,
    .peer_gone = peer_gone,
    .awaits_link = awaits_link,
};
