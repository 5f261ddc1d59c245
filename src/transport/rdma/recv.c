/* Receiving over a NIC. Packets are put in order in their link's inbox, from where the owner's poll
 * gives their records to the sink. Those that must wait are copied, so that the shared receives
 * keep turning; the window bounds the copies. */
#include <sched.h>
#include <stdlib.h>

#include "base/cursor.h"
#include "transport/rdma/link.h"

#define NAP (500 * MICROSECOND)
#define BROKEN "it broke the protocol: a packet is out of place or of no known form"

enum { EVENTS_MAX = 16 };

static struct nic_packet *packet_of(struct list *node) {
    return CONTAINER_OF(node, struct nic_packet, node);
}

/* Puts a copy in the packet's place in its list. Without memory, the packet stays. */
static void spill_packet(struct nic_packet *packet) {
    struct nic_packet *copy = packet->port ? malloc(sizeof *copy + packet->size) : NULL;
    if (!copy)
        return;
    *copy = (struct nic_packet){.work.bytes = copy + 1, .size = packet->size, .at = packet->at};
    memcpy(copy + 1, packet->work.bytes, packet->size);
    list_append(&packet->node, &copy->node);
    list_remove(&packet->node);
    nic_packet_free(packet);
}

void nic_drop_inbox(struct nic_link *link) {
    list_move_all(&link->inbox, &link->early);
    for (struct list *node; (node = list_pop(&link->inbox));)
        nic_packet_free(packet_of(node));
    list_remove(&link->ready);
}

static COLD void take_early(struct nic_link *link) {
    for (bool found = true; found;) {
        found = false;
        LIST_EACH (node, &link->early) {
            if (nic_head_of(packet_of(node))->number == link->received) {
                list_remove(node);
                list_append(&link->inbox, node);
                link->received += nic_packet_units(packet_of(node)->size);
                found = true;
            }
        }
    }
}

static COLD bool overlaps_early(const struct nic_link *link, const struct nic_packet *packet) {
    uint32_t number = nic_head_of(packet)->number;
    LIST_EACH (node, &link->early) {
        uint32_t other = nic_head_of(packet_of(node))->number;
        if (other - number < nic_packet_units(packet->size) ||
            number - other < nic_packet_units(packet_of(node)->size))
            return true;
    }
    return false;
}

/* Returns whether the link keeps the packet. */
static bool accept_packet(struct nic_link *link, struct nic_packet *packet, bool spill) {
    struct nic_links *links = link->links;
    const struct nic_head *head = nic_head_of(packet);
    if (head->ack - link->acked - 1 < link->sent - link->acked) {
        link->acked = head->ack;
        links->relieved |= link->refused;
        link->refused = false;
    }
    if (UNLIKELY(link->state == NIC_SETTING_UP)) {
        link->probed = true;
        cm_worker_request_async(link->poll_set->transports.cm_worker);
    }
    if (packet->size == sizeof *head || packet->size == NIC_PROBE || link->state == NIC_CLOSING)
        return false;
    bool in_turn = head->number == link->received;
    if (UNLIKELY(head->number - link->received >= NIC_WINDOW ||
                 head->number - link->consumed >= NIC_WINDOW ||
                 (!list_empty(&link->early) && overlaps_early(link, packet)))) {
        nic_fail(link, BROKEN);
        return false;
    }
    packet->at = sizeof *head;
    list_append(in_turn ? &link->inbox : &link->early, &packet->node);
    link->received += in_turn ? nic_packet_units(packet->size) : 0;
    if (UNLIKELY(spill || !in_turn || link->state != NIC_OPEN))
        spill_packet(packet);
    if (UNLIKELY(in_turn && !list_empty(&link->early)))
        take_early(link);
    if (in_turn && link->state == NIC_OPEN)
        list_include(&links->ready, &link->ready);
    return true;
}

static void take_event(struct nic_links *links, const struct nic_event *event, bool spill) {
    if (UNLIKELY(!event->work)) {
        nic_fail(event->path->owner, event->error);
        return;
    }
    struct nic_packet *packet = CONTAINER_OF(event->work, struct nic_packet, work);
    if (packet->work.verb == NIC_SEND) {
        struct nic_link *link = event->error ? map_get(&links->by_token, packet->token) : NULL;
        if (link)
            nic_fail(link, event->error);
        links->relieved |= packet->port->starved;
        packet->port->starved = false;
    } else {
        /* A packet that came only in part is not sent again, so its link would wait for ever. The
         * token is wiped, lest a later receive that fails be blamed on the same link. */
        struct nic_link *link = map_get(&links->by_token, nic_head_of(packet)->token);
        nic_head_of(packet)->token = 0;
        packet->size = (uint32_t)event->size;
        if (UNLIKELY(link && event->error))
            nic_fail(link, event->error);
        else if (link && event->size >= sizeof(struct nic_head) &&
                 accept_packet(link, packet, spill))
            return;
    }
    nic_packet_free(packet);
}

unsigned nic_poll_drivers(struct nic_links *links, bool spill) {
    unsigned total = 0;
    if (UNLIKELY(spill && links->holding))
        LIST_EACH (ready, &links->ready)
            LIST_EACH (node, &CONTAINER_OF(ready, struct nic_link, ready)->inbox)
                spill_packet(packet_of(node));
    links->holding = !spill;
    for (unsigned i = 0, ports = links->port_count; i < ports; i++) {
        struct nic_port *port = links->ports[i];
        struct nic_event events[EVENTS_MAX];
        unsigned count = port->driver->poll(port->nic, events, EVENTS_MAX);
        for (unsigned at = 0; at < count; at++)
            take_event(links, &events[at], spill);
        /* In batches, or when there is nothing better to do. */
        if (port->spent && (!count || port->spent_count >= port->receives / 8))
            nic_port_refill(port);
        total += count;
    }
    return total;
}

/* Without the lock. False if the packet makes no sense. */
static bool deliver_records(struct nic_link *link, struct nic_packet *packet) {
    const struct transport_sink *sink = link->poll_set->transports.sink;
    struct cursor in =
        cursor_over((char *)packet->work.bytes + packet->at, packet->size - packet->at);
    while (in.left && !link->link.enough) {
        uint64_t size = cursor_get(&in, 4), kind = cursor_get(&in, 4);
        uint64_t id = kind == NIC_BODY ? cursor_get(&in, 8) : 0;
        uint64_t offset = kind == NIC_BODY ? cursor_get(&in, 8) : 0;
        const void *bytes = cursor_skip(&in, round_up(size, 8));
        if (UNLIKELY(in.bad || size - 1 >= NIC_FRAME_MAX || kind - NIC_FRAME > 1))
            return false;
        if (kind == NIC_FRAME)
            sink->frame(&link->link, bytes, size);
        else
            sink->body(&link->link, id, offset, bytes, size);
    }
    packet->at = packet->size - (uint32_t)in.left;
    return true;
}

static unsigned deliver(struct nic_link *link) {
    struct nic_links *links = link->links;
    unsigned work = 0;
    link->link.enough = false;
    for (; work < EVENTS_MAX && !link->link.enough && !list_empty(&link->inbox); work++) {
        struct nic_packet *packet = packet_of(list_pop(&link->inbox));
        pthread_mutex_unlock(&links->lock);
        bool good = deliver_records(link, packet);
        pthread_mutex_lock(&links->lock);
        if (UNLIKELY(!good)) {
            nic_drop_inbox(link);
            nic_end(link, WEFT_ERR_PEER_LOST, BROKEN);
        } else if (packet->at < packet->size) {
            list_append(link->inbox.next, &packet->node);
            links->holding = true;
            continue;
        }
        link->consumed += nic_packet_units(packet->size);
        nic_packet_free(packet);
        if (++link->unacked >= NIC_ACK_EVERY)
            nic_push(link);
    }
    list_remove(&link->ready);
    if (!list_empty(&link->inbox)) {
        list_append(&links->ready, &link->ready);
    } else if (UNLIKELY(link->over && !link->reported)) {
        link->reported = true;
        pthread_mutex_unlock(&links->lock);
        link->poll_set->transports.sink->ended(&link->link, link->status, link->why);
        pthread_mutex_lock(&links->lock);
        work++;
    }
    return work;
}

unsigned nic_poll(struct iface *iface) {
    struct nic_links *links = nic_links_of(iface);
    /* A spinning owner would otherwise take the lock back before async progress has woken. */
    while (UNLIKELY(atomic_load_explicit(&links->async_waits, memory_order_relaxed)))
        sched_yield();
    pthread_mutex_lock(&links->lock);
    links->round++;
    nic_resume(links);
    if (UNLIKELY(!list_empty(&links->busy)))
        nic_push_all(links);
    unsigned work = list_empty(&links->ready) ? nic_poll_drivers(links, false) : 0;
    /* Those that are left over, or that async progress adds meanwhile, go behind the last of these.
     */
    for (struct list *last = links->ready.prev, *node = &links->ready; node != last;) {
        node = links->ready.next;
        work += deliver(CONTAINER_OF(node, struct nic_link, ready));
    }
    pthread_mutex_unlock(&links->lock);
    return work;
}

bool nic_arm(struct iface *iface, uint64_t *deadline) {
    struct nic_links *links = nic_links_of(iface);
    if (!links->port_count)
        return true;
    bool idle = true;
    pthread_mutex_lock(&links->lock);
    nic_push_all(links);
    for (unsigned i = 0; i < links->port_count; i++) {
        struct nic_port *port = links->ports[i];
        nic_port_refill(port);
        if (port->nic->fd >= 0)
            idle &= port->driver->arm(port->nic);
        else if (links->iface.link_count)
            *deadline = min_u64(*deadline, clock_now() + NAP);
    }
    idle &= !nic_poll_drivers(links, false) && list_empty(&links->ready) && !links->relieved;
    links->relieved = false;
    pthread_mutex_unlock(&links->lock);
    return idle;
}
