/* Sending over a NIC. A frame is posted at once, unless it is part of a long burst: those share a
 * packet, which goes when it is full, with the next poll, or with async progress. */
#include "transport/rdma/link.h"

#define BURST_GAP (2 * MICROSECOND)

enum { BURST_POSTS = 4, SHARED_MAX = NIC_PACKET / 4, PIECES_PER_POST = 4 };

/* Where no more memory may be locked, completions may have freed some. */
static COLD bool find_buffer(struct nic_link *link) {
    if (!nic_port_grow(link->port) && nic_poll_drivers(link->links, true))
        poll_set_wake(link->poll_set);
    return link->port->spare;
}

static bool begin_packet(struct nic_link *link) {
    struct nic_port *port = link->port;
    if (UNLIKELY(!port->spare) && !find_buffer(link))
        return false;
    link->filling = CONTAINER_OF(port->spare, struct nic_packet, work);
    port->spare = port->spare->next;
    link->filling->work.size = sizeof(struct nic_head);
    return true;
}

static ALWAYS_INLINE void seal(struct nic_link *link) {
    struct nic_packet *packet = link->filling;
    struct nic_work *work = &packet->work;
    link->filling = NULL;
    link->unacked = 0;
    *nic_head_of(packet) = (struct nic_head){link->peer_token, link->sent, link->consumed};
    link->sealed += nic_packet_units(work->size);
    link->sent = (uint32_t)link->sealed;
    if (work->size <= link->port->nic->inject_max && !link->queue &&
        link->port->driver->inject(link->path, work->bytes, work->size)) {
        work->next = link->port->spare;
        link->port->spare = work;
        return;
    }
    packet->token = link->token;
    work->next = NULL;
    *(link->queue ? link->queue_end : &link->queue) = work;
    link->queue_end = &work->next;
}

static void post(struct nic_link *link) {
    if (link->queue)
        link->queue = link->port->driver->post(link->path, link->queue);
    if (UNLIKELY(!link->path))
        return; /* what it held was dropped */
    uint64_t posted = link->sealed;
    if (UNLIKELY(link->queue))
        posted -= link->sent - ((const struct nic_head *)link->queue->bytes)->number;
    if (UNLIKELY(link->awaited) && (posted != link->posted || !link->queue)) {
        link->awaited = false;
        poll_set_wake(link->poll_set);
    }
    link->posted = posted;
}

static ALWAYS_INLINE void see_to_the_rest(struct nic_link *link) {
    struct nic_links *links = link->links;
    if (UNLIKELY(link->queue || link->filling || link->link.backlog.first))
        list_include(&links->busy, &link->busy);
    else if (LIKELY(!links->manual))
        return;
    nic_request_async(link->links);
}

/* libfabric's rxm cuts a message of more than 16 KiB into segments, and peers that die among them
 * can stop the endpoint's receiving for good. So there only a single large frame exceeds that. */
static ALWAYS_INLINE size_t packet_limit(const struct nic_link *link) {
    return link->links->manual ? 16 * KIB : NIC_PACKET;
}

/* Where a record of this size can go, or NULL. */
static ALWAYS_INLINE uint64_t *find_room(struct nic_link *link, size_t size) {
    if (link->filling && link->filling->work.size + size > packet_limit(link))
        seal(link);
    if (LIKELY(link->filling ||
               (link->path && link->sent - link->acked < NIC_WINDOW && begin_packet(link))))
        return (uint64_t *)((char *)link->filling->work.bytes + link->filling->work.size);
    link->refused = true;
    return NULL;
}

static ALWAYS_INLINE void *begin_frame(uint64_t *record, size_t size) {
    record[0] = (uint64_t)NIC_FRAME << 32 | size;
    record[(size + 7) / 8] = 0; /* the padding would show another peer's bytes */
    return record + 1;
}

static size_t frame_record_size(size_t size) {
    return NIC_RECORD_HEAD + round_up(size, 8);
}

/* Moves what fits of the backlog into packets. Returns whether that was all. */
static NOINLINE bool refill(struct nic_link *link) {
    struct backlog *backlog = &link->link.backlog;
    for (; backlog->first; backlog_pop(backlog)) {
        size_t size = backlog->first->size;
        uint64_t *record = find_room(link, NIC_RECORD_HEAD + size);
        if (!record)
            return false;
        memcpy(begin_frame(record, size), backlog->first->bytes, size);
        link->filling->work.size += frame_record_size(size);
    }
    return true;
}

/* As find_room(), behind the backlog. */
static ALWAYS_INLINE uint64_t *make_room(struct nic_link *link, size_t size) {
    return LIKELY(!link->link.backlog.first) || refill(link) ? find_room(link, size) : NULL;
}

void nic_push(struct nic_link *link) {
    if (UNLIKELY(link->link.backlog.first))
        refill(link);
    bool owes_ack = link->path && link->unacked >= NIC_ACK_EVERY;
    if (link->filling || (owes_ack && begin_packet(link))) {
        seal(link);
        owes_ack = false;
    }
    post(link);
    list_remove(&link->busy);
    if (owes_ack)
        list_append(&link->links->busy, &link->busy);
    see_to_the_rest(link);
}

void nic_send_probe(struct nic_link *link) {
    if (begin_packet(link)) {
        memset(link->filling->work.bytes, 0, link->filling->work.size = NIC_PROBE);
        nic_push(link);
    }
}

void nic_push_all(struct nic_links *links) {
    struct list busy;
    list_init(&busy);
    list_move_all(&busy, &links->busy);
    while (!list_empty(&busy))
        nic_push(CONTAINER_OF(busy.next, struct nic_link, busy));
}

void nic_flush(struct iface *iface) {
    struct nic_links *links = nic_links_of(iface);
    pthread_mutex_lock(&links->lock);
    nic_push_all(links);
    links->round++;
    pthread_mutex_unlock(&links->lock);
}

static bool in_burst(struct nic_link *link) {
    if (link->round != link->links->round) {
        link->round = link->links->round;
        link->burst = 0;
    }
    /* Behind a full send queue or a slow receiver, the frame would not arrive any sooner. */
    return link->queue || link->sent - link->acked >= NIC_WINDOW / 2 ||
           (++link->burst > BURST_POSTS && clock_now() - link->posted_at < BURST_GAP);
}

/* After records were added; `first` if they began the packet. */
static ALWAYS_INLINE void send_or_hold(struct nic_link *link, bool first, size_t size) {
    if (link->filling && size < SHARED_MAX && !link->link.urgent && (!first || in_burst(link))) {
        link->poll_set->transports.batching = true;
        post(link);
    } else {
        if (link->filling)
            seal(link);
        post(link);
        if (link->burst >= BURST_POSTS)
            link->posted_at = clock_now();
    }
    link->link.committed = link->sealed + (link->filling != NULL);
    link->link.holding = link->link.committed != link->posted;
    see_to_the_rest(link);
}

/* The lock is held from here to the commit. */
void *nic_reserve(struct link *base, size_t size) {
    struct nic_link *link = nic_link_of(base);
    pthread_mutex_lock(&link->links->lock);
    uint64_t *record = make_room(link, NIC_RECORD_HEAD + size);
    if (UNLIKELY(!record)) {
        nic_push(link);
        pthread_mutex_unlock(&link->links->lock);
        return NULL;
    }
    return begin_frame(record, size);
}

void nic_commit(struct link *base, size_t size) {
    struct nic_link *link = nic_link_of(base);
    bool first = link->filling->work.size == sizeof(struct nic_head);
    link->filling->work.size += frame_record_size(size);
    send_or_hold(link, first, size);
    pthread_mutex_unlock(&link->links->lock);
}

/* Takes the last frame out of a packet that the driver has refused, the last in the queue. */
static COLD void take_back(struct nic_link *link, struct nic_packet *packet, size_t size) {
    link->sealed -= nic_packet_units(packet->work.size);
    packet->work.size -= frame_record_size(size);
    link->sealed += nic_packet_units(packet->work.size);
    link->sent = (uint32_t)link->sealed;
    link->awaited = true;
}

bool nic_commit_now(struct link *base, size_t size) {
    struct nic_link *link = nic_link_of(base);
    struct nic_packet *packet = link->filling;
    packet->work.size += frame_record_size(size);
    seal(link);
    post(link);
    bool gone = !link->queue;
    if (UNLIKELY(!gone))
        take_back(link, packet, size);
    base->committed = link->sealed;
    base->holding = !gone;
    see_to_the_rest(link);
    pthread_mutex_unlock(&link->links->lock);
    return gone;
}

bool nic_defer(struct link *base, const void *bytes, size_t size, bool owed) {
    struct nic_link *link = nic_link_of(base);
    pthread_mutex_lock(&link->links->lock);
    bool added = !link->path || backlog_add(&base->backlog, bytes, size, owed);
    see_to_the_rest(link);
    pthread_mutex_unlock(&link->links->lock);
    return added;
}

uint64_t nic_flush_link(struct link *base) {
    struct nic_link *link = nic_link_of(base);
    pthread_mutex_lock(&link->links->lock);
    link->awaited = false;
    nic_push(link);
    link->awaited = link->queue != NULL;
    uint64_t posted = link->posted;
    pthread_mutex_unlock(&link->links->lock);
    return posted;
}

size_t nic_send_body(struct link *base, uint64_t id, uint64_t offset, const void *bytes,
                     size_t size) {
    struct nic_link *link = nic_link_of(base);
    size_t taken = 0;
    size_t most =
        min_u64(LINK_MIN_FRAME, packet_limit(link) - sizeof(struct nic_head) - NIC_BODY_HEAD);
    pthread_mutex_lock(&link->links->lock);
    bool first = !link->filling;
    for (unsigned i = 0; i < PIECES_PER_POST && taken < size; i++) {
        size_t piece = min_u64(size - taken, most);
        uint64_t *record = make_room(link, NIC_BODY_HEAD + piece);
        if (!record)
            break;
        record[0] = (uint64_t)NIC_BODY << 32 | piece;
        record[1] = id;
        record[2] = offset + taken;
        record[2 + (piece + 7) / 8] = 0;
        copy_bytes(record + 3, (const char *)bytes + taken, piece);
        link->filling->work.size += NIC_BODY_HEAD + round_up(piece, 8);
        taken += piece;
    }
    send_or_hold(link, first, taken);
    pthread_mutex_unlock(&link->links->lock);
    return taken;
}
