/* A worker's nic on one device, and its registered buffers. The receives are posted once, for all
 * peers. Buffers for sending are added as more packets are in flight. */
#include <stdlib.h>
#include <sys/mman.h>

#include "base/error.h"
#include "transport/rdma/link.h"

enum { RECEIVES = 128, RECEIVES_LEAST = 8, SENDS_PER_SLAB = 8 };

struct nic_slab {
    struct nic_slab *next;
    struct nic_memory *memory;
    char *bytes;
    size_t size;
    struct nic_packet packets[];
};

void nic_packet_free(struct nic_packet *packet) {
    struct nic_port *port = packet->port;
    if (!port) {
        free(packet);
    } else if (packet->work.verb == NIC_SEND) {
        packet->work.next = port->spare;
        port->spare = &packet->work;
    } else {
        packet->work.next = port->spent;
        port->spent = &packet->work;
        port->spent_count++;
    }
}

static weft_status add_slab(struct nic_port *port, enum nic_verb verb, size_t count) {
    struct nic_range range = {.nic = port->nic,
                              .size = count * NIC_PACKET,
                              .access = verb == NIC_RECEIVE ? NIC_LOCAL_WRITE : 0};
    struct nic_slab *slab = malloc(sizeof *slab + count * sizeof slab->packets[0]);
    range.start =
        slab ? mmap(NULL, range.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
             : MAP_FAILED;
    if (range.start == MAP_FAILED) {
        free(slab);
        return error_no_memory("a NIC's buffers");
    }
    /* On older kernels a fork could otherwise leave the NIC with the child's pages. */
    (void)madvise(range.start, range.size, MADV_DONTFORK);
    *slab = (struct nic_slab){.next = port->slabs, .bytes = range.start, .size = range.size};
    weft_status status = port->driver->register_mr(port->nic->device, &range, &slab->memory);
    if (status != WEFT_OK) {
        munmap(range.start, range.size);
        free(slab);
        return status;
    }
    port->slabs = slab;
    for (size_t i = 0; i < count; i++) {
        slab->packets[i] = (struct nic_packet){.work = {.verb = verb,
                                                        .bytes = slab->bytes + i * NIC_PACKET,
                                                        .size = NIC_PACKET,
                                                        .memory = slab->memory},
                                               .port = port};
        nic_packet_free(&slab->packets[i]);
    }
    return WEFT_OK;
}

bool nic_port_grow(struct nic_port *port) {
    port->starved = port->starved || add_slab(port, NIC_SEND, SENDS_PER_SLAB) != WEFT_OK;
    return !port->starved;
}

void nic_port_refill(struct nic_port *port) {
    port->spent = port->spent ? port->driver->receive(port->nic, port->spent) : NULL;
    port->spent_count = 0;
}

/* Under a low limit on locked memory there are fewer receives, and senders wait more often. */
static weft_status add_receives(struct nic_port *port) {
    port->receives = (unsigned)min_u64(RECEIVES, port->nic->receive_max);
    weft_status status = add_slab(port, NIC_RECEIVE, port->receives);
    while (status != WEFT_OK && port->receives > RECEIVES_LEAST) {
        port->receives = (unsigned)max_u64(port->receives / 4, RECEIVES_LEAST);
        status = add_slab(port, NIC_RECEIVE, port->receives);
    }
    nic_port_refill(port);
    return status == WEFT_OK && port->spent
               ? error_set(WEFT_ERR_SYSTEM, "the device takes no shared receives")
               : status;
}

weft_status nic_port_get(struct nic_links *links, struct nic_device *device,
                         struct nic_port **found) {
    for (unsigned i = 0; i < links->port_count; i++) {
        *found = links->ports[i];
        if ((*found)->nic->device == device)
            return WEFT_OK;
    }
    struct nic *nic;
    weft_status status = device->driver->nic_open(device, &nic);
    if (status != WEFT_OK)
        return status;
    struct nic_port *port = malloc(sizeof *port);
    if (!port) {
        device->driver->nic_close(nic);
        return error_no_memory("a NIC's queues");
    }
    *port = (struct nic_port){.nic = nic, .driver = device->driver};
    status = add_slab(port, NIC_SEND, SENDS_PER_SLAB);
    if (status == WEFT_OK)
        status = add_receives(port);
    if (status == WEFT_OK && nic->fd >= 0 &&
        !links->iface.poll_set->transports.ops->watch(&links->iface.poll_set->transports, nic->fd,
                                                      true))
        status = error_errno("cannot watch the NIC's descriptor");
    if (status != WEFT_OK) {
        nic_port_close(port);
        return status;
    }
    *found = links->ports[links->port_count] = port;
    links->port_count++;
    links->manual |= device->manual;
    return WEFT_OK;
}

void nic_port_close(struct nic_port *port) {
    if (port->driver->halt)
        port->driver->halt(port->nic);
    for (struct nic_slab *slab = port->slabs; slab; slab = slab->next)
        port->driver->release(slab->memory);
    port->driver->nic_close(port->nic);
    while (port->slabs) {
        struct nic_slab *slab = port->slabs;
        port->slabs = slab->next;
        munmap(slab->bytes, slab->size);
        free(slab);
    }
    free(port);
}
