/* Simulated links. What is sent waits at the receiving end as a packet with a time of arrival.
 * A worker's link to itself is a single end that is its own other end. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/wire.h"
#include "sim/world.h"
#include "support/test.h"

enum { PACKET_OVERHEAD = 16 };

struct packet {
    struct list node;
    uint64_t due, id, offset;
    size_t size;
    bool is_body;
    _Alignas(8) uint8_t bytes[];
};

struct cma_controls {
    struct cma_control each[2];
    bool barred[2]; /* the writer of that board */
    unsigned users;
};

struct end {
    struct link link;
    struct node *node;
    struct end *other; /* NULL once either end has closed or died */
    struct cma_controls *cma_controls;
    struct list packets, in_arrivals;
    struct packet *reserved;
    struct timer timer;
    uint64_t held;     /* the bytes in `packets` */
    uint64_t last_due; /* of the last packet, or of the ending */
    weft_status ending;
    bool announced, finished, refused;
    char where[24];
};

static struct end *end_of(struct link *link) {
    return CONTAINER_OF(link, struct end, link);
}

static struct packet *first_packet(struct end *end) {
    return list_empty(&end->packets) ? NULL : CONTAINER_OF(end->packets.next, struct packet, node);
}

static uint64_t next_due(struct end *end) {
    if (!end->announced)
        return 0;
    if (!list_empty(&end->packets))
        return first_packet(end)->due;
    return end->ending != WEFT_OK && !end->finished ? end->last_due : NEVER;
}

static void arrive(struct timer *timer) {
    struct end *end = CONTAINER_OF(timer, struct end, timer);
    list_append(&end->node->arrivals, &end->in_arrivals);
    node_alert(end->node);
}

static void schedule(struct end *end) {
    struct sim *sim = end->node->sim;
    uint64_t due = next_due(end);
    if (due == NEVER || timer_running(&end->timer) || !list_empty(&end->in_arrivals))
        return;
    if (due <= sim->now)
        arrive(&end->timer);
    else
        timer_start(&sim->timers, &end->timer, due, arrive);
}

static uint64_t arrival_time(struct end *from, size_t size) {
    struct node *node = from->node;
    struct sim *sim = node->sim;
    if (from->other == from)
        return sim->now;
    if (sim->options.travel)
        return max_u64(from->other->last_due,
                       sim->options.travel(&node->transports, &from->other->node->transports,
                                           size + PACKET_OVERHEAD, sim_clock(&node->transports)));
    node->busy_until = max_u64(node->busy_until, sim->now) +
                       (size + PACKET_OVERHEAD) * MICROSECOND / sim->options.bytes_per_us;
    uint64_t delay = sim->options.latency_ns + sim_draw(sim, sim->options.jitter_ns);
    return max_u64(from->other->last_due, node->busy_until + delay);
}

/* How much of `size` fits, if at least `least` does. A link that leads nowhere takes all. */
static size_t room_for(struct end *end, size_t least, size_t size) {
    if (!end->other)
        return size;
    struct sim *sim = end->node->sim;
    uint64_t taken = end->other->held + PACKET_OVERHEAD;
    if (taken + least <= sim->options.capacity)
        return min_u64(size, sim->options.capacity - taken);
    end->refused = true;
    sim->counts.refusals++;
    return 0;
}

static struct packet *packet_new(size_t size) {
    sim_spared++;
    struct packet *packet = malloc(sizeof *packet + size);
    sim_spared--;
    assert_non_null(packet);
    *packet = (struct packet){.size = size};
    return packet;
}

/* A rank with a core of its own spins on a flag, but a simulated one sleeps at once. So its wake-up
 * takes no time, and machine.c charges for the flag. */
static bool stands_for_spinning(const struct end *from, const struct packet *packet) {
    uint64_t wake = wire_head(FRAME_WAKE, 0, 0, 0);
    return from->node->core && !packet->is_body && packet->size >= sizeof wake &&
           memcmp(packet->bytes, &wake, sizeof wake) == 0;
}

static void packet_send(struct end *from, struct packet *packet) {
    struct end *to = from->other;
    if (!to) {
        free(packet);
        return;
    }
    to->last_due = packet->due = stands_for_spinning(from, packet)
                                     ? max_u64(to->last_due, from->node->sim->now)
                                     : arrival_time(from, packet->size);
    to->held += packet->size + PACKET_OVERHEAD;
    list_append(&to->packets, &packet->node);
    schedule(to);
}

static void *reserve_ahead(struct link *link, size_t size) {
    struct end *end = end_of(link);
    assert_in_range(size, 1, link->max_frame);
    assert_null(end->reserved);
    if (!room_for(end, size, size))
        return NULL;
    end->reserved = packet_new(size);
    return end->reserved->bytes;
}

static void commit(struct link *link, size_t size) {
    struct end *end = end_of(link);
    assert_non_null(end->reserved);
    assert_int_equal(size, end->reserved->size);
    end->node->sim->counts.frames++;
    end->node->sim->counts.frame_bytes += size;
    packet_send(end, end->reserved);
    end->reserved = NULL;
}

/* The async thread's part is played by the reader, whenever it has made room. */
static uint64_t flush(struct link *link) {
    struct backlog *backlog = &link->backlog;
    for (void *room; backlog->first && (room = reserve_ahead(link, backlog->first->size));
         backlog_pop(backlog)) {
        memcpy(room, backlog->first->bytes, backlog->first->size);
        commit(link, backlog->first->size);
    }
    return link->committed;
}

static void *reserve(struct link *link, size_t size) {
    flush(link);
    return link->backlog.first ? NULL : reserve_ahead(link, size);
}

static bool defer(struct link *link, const void *bytes, size_t size, bool owed) {
    return backlog_add(&link->backlog, bytes, size, owed);
}

static size_t send_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                        size_t size) {
    struct end *end = end_of(link);
    struct sim *sim = end->node->sim;
    flush(link);
    size = link->backlog.first ? 0 : room_for(end, 1, size);
    for (size_t at = 0, piece; at < size; at += piece) {
        piece = size - at;
        if (sim->options.piece)
            piece = min_u64(piece, 1 + sim_draw(sim, sim->options.piece));
        struct packet *packet = packet_new(piece);
        packet->is_body = true;
        packet->id = id;
        packet->offset = offset + at;
        memcpy(packet->bytes, (const uint8_t *)bytes + at, piece);
        packet_send(end, packet);
    }
    sim->counts.body_bytes += size;
    return size;
}

static bool *bar_of(struct end *end, const struct cma_control *cma_control) {
    return &end->cma_controls->barred[cma_control - end->cma_controls->each];
}

/* As with real processes, a hang-up stops no write that has begun. Only revoke() does. */
static bool copy_directly(struct end *end, void *to, const void *from, size_t size, bool writes) {
    struct sim *sim = end->node->sim;
    assert_non_null(end->cma_controls);
    if (!end->other)
        return false;
    if (sim->options.before_copy)
        sim->options.before_copy(end->other->node->worker, writes ? to : from);
    if ((writes ? *bar_of(end, end->link.cma_out) : !end->other) ||
        sim_draw(sim, 100) < sim->options.refused_percent)
        return false;
    memmove(to, from, size);
    sim->counts.direct_bytes += size;
    if (sim->options.copy_ns)
        node_occupy(end->node, sim_draw(sim, sim->options.copy_ns));
    return true;
}

static bool read_directly(struct link *link, void *to, uint64_t from, size_t size) {
    return copy_directly(end_of(link), to, (const void *)(uintptr_t)from, size, false);
}

static bool write_directly(struct link *link, uint64_t to, const void *from, size_t size) {
    return copy_directly(end_of(link), (void *)(uintptr_t)to, from, size, true);
}

static bool revoke_writes(struct link *link) {
    return *bar_of(end_of(link), link->cma_in) = true;
}

static void end_at(struct end *end, weft_status status, uint64_t time) {
    end->other = NULL;
    end->ending = status;
    end->last_due = max_u64(end->last_due, time);
    schedule(end);
}

static void close_link(struct link *link, bool goodbye) {
    struct end *end = end_of(link);
    /* A real link lingers until these have had room. */
    for (struct backlog *backlog = &link->backlog; backlog->first; backlog_pop(backlog)) {
        struct packet *packet = packet_new(backlog->first->size);
        memcpy(packet->bytes, backlog->first->bytes, packet->size);
        packet_send(end, packet);
    }
    if (end->other && end->other != end)
        end_at(end->other, goodbye ? WEFT_ERR_PEER_CLOSED : WEFT_ERR_PEER_LOST,
               arrival_time(end, 0));
    LIST_EACH (node, &end->packets)
        free(CONTAINER_OF(node, struct packet, node));
    timer_stop(&end->node->sim->timers, &end->timer);
    list_remove(&end->in_arrivals);
    map_remove(&end->node->links, link->identity);
    if (end->cma_controls && --end->cma_controls->users == 0)
        free(end->cma_controls);
    free(end);
}

static const struct link_ops link_ops = {.name = "sim",
                                         .reserve = reserve,
                                         .commit = commit,
                                         .send = link_send_plainly,
                                         .send_body = send_body,
                                         .defer = defer,
                                         .flush = flush,
                                         .read = read_directly,
                                         .write = write_directly,
                                         .revoke = revoke_writes,
                                         .close = close_link};

static struct end *end_new(struct node *node, const struct node *peer) {
    struct end *end = sim_alloc(sizeof *end);
    snprintf(end->where, sizeof end->where, "sim host %" PRIu32, peer->host);
    end->link = (struct link){.ops = &link_ops,
                              .max_frame = node->sim->options.max_frame,
                              .trusted = true,
                              .identity = peer->identity,
                              .where = end->where};
    if (node != peer && !node->sim->options.cma_controls && node->sim->options.nics) {
        end->link.capabilities = LINK_RDMA;
        end->link.devices = node->sim->devices;
        end->link.device_count = node->sim->options.nics;
    }
    end->node = node;
    list_init(&end->packets);
    list_init(&end->in_arrivals);
    sim_put(&node->links, peer->identity, end);
    schedule(end);
    return end;
}

void links_connect(struct node *a, struct node *b) {
    struct end *ends[2] = {end_new(a, b)};
    ends[1] = a == b ? ends[0] : end_new(b, a);
    ends[0]->other = ends[1];
    ends[1]->other = ends[0];
    a->sim->counts.links++;
    for (int i = 0; i < (a == b ? 1 : 2); i++)
        ends[i]->link.ticket_given = ends[1 - i]->link.ticket_taken =
            ends[i]->node->credit_tickets++;
    if (!a->sim->options.cma_controls || a->host != b->host || a == b)
        return;
    sim_spared++;
    struct cma_controls *cma_controls =
        aligned_alloc(_Alignof(struct cma_controls), sizeof *cma_controls);
    sim_spared--;
    assert_non_null(cma_controls);
    *cma_controls = (struct cma_controls){.users = 2};
    for (int i = 0; i < 2; i++) {
        ends[i]->cma_controls = cma_controls;
        ends[i]->link.capabilities = LINK_CMA;
        ends[i]->link.cma_out = &cma_controls->each[i];
        ends[i]->link.cma_in = &cma_controls->each[1 - i];
    }
}

static void hand_over(struct end *end, struct packet *packet) {
    const struct transport_sink *sink = end->node->transports.sink;
    end->held -= packet->size + PACKET_OVERHEAD;
    if (end->other && end->other->refused) {
        end->other->refused = false;
        node_alert(end->other->node);
        flush(&end->other->link);
    }
    if (!packet->is_body) {
        sink->frame(&end->link, packet->bytes, packet->size);
        return;
    }
    /* A real transport uses the place for some pieces and not for others. */
    void *place = NULL;
    if (sim_draw(end->node->sim, 2))
        place = sink->place(&end->link, packet->id, packet->offset, packet->size);
    if (place)
        memcpy(place, packet->bytes, packet->size);
    sink->body(&end->link, packet->id, packet->offset, place ? place : packet->bytes, packet->size);
}

static unsigned end_poll(struct end *end) {
    struct transport_set *transports = &end->node->transports;
    unsigned work = !end->announced;
    if (!end->announced && !transports->sink->linked(transports->owner, &end->link)) {
        close_link(&end->link, false);
        return work;
    }
    end->announced = true;
    const struct sim *sim = end->node->sim;
    for (; work < sim->options.packets_per_poll && next_due(end) <= sim->now; work++) {
        struct list *node = list_pop(&end->packets);
        if (node) {
            hand_over(end, CONTAINER_OF(node, struct packet, node));
            free(CONTAINER_OF(node, struct packet, node));
        } else {
            end->finished = true;
            transports->sink->ended(&end->link, end->ending,
                                    end->ending == WEFT_ERR_PEER_CLOSED ? "it said goodbye"
                                                                        : "it died");
        }
    }
    schedule(end);
    return work;
}

unsigned links_poll(struct node *node) {
    struct list turn;
    list_init(&turn);
    list_move_all(&turn, &node->arrivals);
    unsigned work = 0;
    for (struct list *next; (next = list_pop(&turn));)
        work += end_poll(CONTAINER_OF(next, struct end, in_arrivals));
    return work;
}

void links_cut(struct node *node, uint64_t notice_ns) {
    struct sim *sim = node->sim;
    for (size_t i = 0; i < node->links.capacity; i++) {
        struct end *end = node->links.slots[i].value;
        if (!end || !end->other)
            continue;
        end_at(end->other, WEFT_ERR_PEER_LOST, sim->now + sim->options.latency_ns + notice_ns);
        end_at(end, WEFT_ERR_PEER_LOST, sim->now);
    }
}

static void lose_what_travels(struct end *to) {
    LIST_EACH (entry, &to->packets) {
        struct packet *packet = CONTAINER_OF(entry, struct packet, node);
        if (packet->due > to->node->sim->now) {
            list_remove(entry);
            free(packet);
        }
    }
}

void sim_sever(struct transport_set *a, struct transport_set *b, uint64_t notice_ns) {
    struct node *node = CONTAINER_OF(a, struct node, transports);
    struct end *end = map_get(&node->links, CONTAINER_OF(b, struct node, transports)->identity);
    struct end *ends[] = {end, end ? end->other : NULL};
    for (int at = 0; at < 2 && ends[1]; at++) {
        lose_what_travels(ends[at]);
        end_at(ends[at], LINK_SILENT, node->sim->now + sim_draw(node->sim, notice_ns));
    }
}

void sim_lose_last_words(struct transport_set *transports) {
    struct node *node = CONTAINER_OF(transports, struct node, transports);
    for (size_t i = 0; i < node->links.capacity; i++) {
        struct end *end = node->links.slots[i].value;
        if (end && end->other && !sim_draw(node->sim, 2))
            lose_what_travels(end->other);
    }
}

void links_close_rest(struct node *node) {
    LIST_EACH (entry, &node->arrivals) {
        struct end *end = CONTAINER_OF(entry, struct end, in_arrivals);
        assert_false(end->announced);
        close_link(&end->link, true);
    }
    assert_int_equal(node->links.count, 0);
    map_free(&node->links);
}
