/* The life of RDMA lanes. To wire one up, each side sends its path's name, connects once it has the
 * other's, and says so. Either side may begin, and either may take it down. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "transport/rdma/lane_state.h"

#define RETRY_MIN (10 * MILLISECOND)

void lane_send(struct rdma_lane *lane, enum lane_control kind, uint32_t value,
               const uint64_t *words) {
    uint64_t message[RDMA_CONTROL_WORDS] = {lane->index | (uint64_t)lane->epoch << 8 |
                                            (uint64_t)kind << 24 | (uint64_t)value << 32};
    if (words)
        memcpy(message + 1, words, sizeof message - sizeof message[0]);
    lane->lanes->worker->args.hooks->send(lane->lanes->owner, message);
}

static void protocol_error(const struct rdma_lanes *lanes, const char *how) {
    lanes->worker->args.hooks->protocol_error(lanes->owner, how);
}

/* ---- Ports ---- */

/* NULL without memory. */
static struct lane_port *port_get(struct rdma_worker *worker, struct nic_device *device) {
    LIST_EACH (node, &worker->ports)
        if (CONTAINER_OF(node, struct lane_port, node)->device == device)
            return CONTAINER_OF(node, struct lane_port, node);
    struct lane_port *port = malloc(sizeof *port);
    if (port) {
        *port = (struct lane_port){.worker = worker, .device = device};
        list_init(&port->lanes);
        list_append(&worker->ports, &port->node);
    }
    return port;
}

static weft_status port_start(struct lane_port *port) {
    const struct nic_device *device = port->device;
    const struct settings *settings = port->worker->args.settings;
    if (settings->zero_copy == ZERO_COPY_OFF)
        return error_set(WEFT_ERR_UNSUPPORTED, "WEFT_ZERO_COPY is off");
    if (!device->severs && settings->zero_copy != ZERO_COPY_ON)
        return error_set(WEFT_ERR_UNSUPPORTED,
                         "%s cannot stop a write under way, so it needs WEFT_ZERO_COPY=on",
                         device->name);
    if (!device->max_access)
        return error_set(WEFT_ERR_UNSUPPORTED, "%s has no RMA", device->name);
    struct nic *nic;
    weft_status status = device->driver->nic_open(port->device, &nic);
    if (status != WEFT_OK)
        return status;
    port->nic = nic;
    mr_cache_open(&port->mr_cache, nic, port->worker->args.regions, rkey_on_region_removed);
    return WEFT_OK;
}

void lane_port_watch(struct lane_port *port, bool on) {
    struct transport_set *transports = port->worker->args.transports;
    if (port->watched != on && port->nic->fd >= 0)
        port->watched = transports->ops->watch(transports, port->nic->fd, on) && on;
}

static void port_reset(struct lane_port *port) {
    lane_port_watch(port, false);
    if (port->device->driver->halt)
        port->device->driver->halt(port->nic);
    if (port->bounce_mr)
        mr_release(port->bounce_mr);
    port->bounce_mr = NULL;
    mr_cache_close(&port->mr_cache);
    port->device->driver->nic_close(port->nic);
    port->nic = NULL;
}

/* ---- Going down ---- */

/* Ends all but the work that the driver has. */
static void close_path(struct rdma_lane *lane, bool tell) {
    bool cut = tell && lane->rkeys.count && (!lane->connected || !list_empty(&lane->requests));
    lane->lanes->cuts += cut;
    if (tell)
        lane_send(lane, cut ? CONTROL_CUT : lane->broken ? CONTROL_BROKEN : CONTROL_DOWN, 0, NULL);
    if (lane->path)
        lane->port->device->driver->path_close(lane->path);
    lane_fail_unposted(lane);
    stripe_fail(&lane->stripe);
    lane->path = NULL;
    lane->connected = lane->ready = false;
    lane->name_size = 0;
    lane->epoch++;
    lane->retry_at = lanes_now(lane->lanes) + (RETRY_MIN << 2 * min_u64(lane->failures++, 7));
    lane->port->exposures -= lane->exposures;
    lane->exposures = 0;
    rkeys_drop(lane);
    list_remove(&lane->in_port);
    list_remove(&lane->in_worker);
}

static void take_down(struct rdma_lane *lane, bool tell) {
    struct lane_port *port = lane->port;
    bool exposed = lane->exposures;
    close_path(lane, tell);
    if (port->device->severs) {
        while (!list_empty(&lane->requests))
            lane_port_poll(port);
    } else if (exposed || !list_empty(&lane->requests)) {
        /* Only the end of the whole endpoint stops them, and that takes the other lanes along. */
        struct list lost;
        list_init(&lost);
        list_move_all(&lost, &lane->requests);
        LIST_EACH (node, &port->lanes) {
            struct rdma_lane *other = CONTAINER_OF(node, struct rdma_lane, in_port);
            close_path(other, true);
            list_move_all(&lost, &other->requests);
        }
        port_reset(port);
        lane_fail_requests(&lost);
    }
}

void lane_take_down(struct rdma_lane *lane) {
    take_down(lane, true);
}

bool rdma_may_write(const struct rdma_lanes *lanes) {
    return !lanes->cuts;
}

/* ---- Wireup ---- */

static void give_up(struct rdma_lane *lane) {
    notes_skip(lane->lanes->notes, "zero copy", "%s", weft_last_error());
    lane->broken = true;
    lane_take_down(lane);
}

static weft_status open_path(struct rdma_lane *lane) {
    struct lane_port *port = lane->port;
    struct nic_path *path;
    weft_status status = port->nic ? WEFT_OK : port_start(port);
    if (status != WEFT_OK ||
        (status = port->device->driver->path_open(port->nic, &path)) != WEFT_OK)
        return status;
    lane->path = path;
    path->owner = lane;
    list_append(&port->lanes, &lane->in_port);
    for (uint32_t at = 0; at < path->name_size; at += PATH_NAME_PART) {
        uint64_t part[RDMA_CONTROL_WORDS - 1] = {0};
        memcpy(part, path->name + at, min_u64(path->name_size - at, PATH_NAME_PART));
        lane_send(lane, CONTROL_NAME, path->name_size, part);
    }
    return WEFT_OK;
}

bool lane_want(struct rdma_lane *lane, bool however_lately) {
    if (!lane->path && !lane->broken &&
        (however_lately || lanes_now(lane->lanes) >= lane->retry_at) && open_path(lane) != WEFT_OK)
        give_up(lane);
    return lane->ready;
}

unsigned rdma_lanes_ready(struct rdma_lanes *lanes) {
    unsigned ready = 0;
    for (unsigned i = 0; i < lanes->count; i++)
        ready |= (unsigned)lane_want(&lanes->each[i], false) << i;
    return ready;
}

static void on_name(struct rdma_lane *lane, const uint64_t *words) {
    uint64_t size = words[0] >> 32;
    if (size > NIC_NAME_MAX || lane->name_size >= size) {
        protocol_error(lane->lanes, "the name of a path is too long, or came twice");
        return;
    }
    if (lane->broken) /* our CONTROL_BROKEN has crossed a message that began a new epoch */
        lane_take_down(lane);
    lane_want(lane, true);
    if (!lane->path)
        return;
    memcpy(lane->name + lane->name_size, &words[1], PATH_NAME_PART);
    lane->name_size += PATH_NAME_PART;
    if (lane->name_size < size)
        return;
    lane->name_size = NIC_NAME_MAX; /* no more is taken */
    lane->connected = lane->port->device->driver->connect(lane->path, lane->name, size) == WEFT_OK;
    if (lane->connected)
        lane_send(lane, CONTROL_CONNECTED, 0, NULL);
    else
        give_up(lane);
}

/* Only the link's own pair of devices is known to work. On one that leads nowhere, each request
 * would hold its op up until the NIC's retries run out. So a probe has to get through first. */
static void on_connected(struct rdma_lane *lane) {
    bool needs_probe = lane->index && lane->port->device->severs;
    if (lane->connected)
        lane->ready = !needs_probe || !lane_probe(lane);
    notes_use(lane->lanes->notes, "zero copy", "reads and writes on %s", lane->port->device->name);
}

static void on_down(struct rdma_lane *lane, bool broken) {
    lane->broken |= broken;
    if (lane->broken)
        notes_skip(lane->lanes->notes, "zero copy", "the peer cannot, and its log says why");
    take_down(lane, false);
}

void rdma_on_control(struct rdma_lanes *lanes, const uint64_t *words) {
    uint8_t index = (uint8_t)words[0];
    enum lane_control kind = (uint8_t)(words[0] >> 24);
    if (kind == CONTROL_STOPPED && lanes->cuts) {
        lanes->cuts--;
        return;
    }
    if (index >= lanes->count) {
        protocol_error(lanes, "it named an RDMA lane that does not exist");
        return;
    }
    struct rdma_lane *lane = &lanes->each[index];
    if (lane->epoch == (uint16_t)(words[0] >> 8)) {
        if (kind == CONTROL_NAME)
            on_name(lane, words);
        else if (kind == CONTROL_CONNECTED)
            on_connected(lane);
        else if (kind >= CONTROL_RKEY_REQUEST)
            rkey_on_control(lane, kind, words);
        else
            on_down(lane, kind == CONTROL_BROKEN);
    }
    if (kind == CONTROL_CUT)
        lane_send(lane, CONTROL_STOPPED, 0, NULL);
}

/* ---- Opening and closing ---- */

struct rdma_lanes *rdma_lanes_open(struct rdma_worker *worker, const struct link *link,
                                   struct notes *notes, void *owner) {
    struct rdma_lanes *lanes = malloc(sizeof *lanes + link->device_count * sizeof lanes->each[0]);
    if (!lanes)
        return NULL;
    *lanes = (struct rdma_lanes){
        .worker = worker, .notes = notes, .owner = owner, .count = link->device_count};
    for (unsigned i = 0; i < lanes->count; i++) {
        struct rdma_lane *lane = &lanes->each[i];
        *lane = (struct rdma_lane){
            .lanes = lanes, .port = port_get(worker, link->devices[i]), .index = (uint8_t)i};
        lanes->stripes[i] = &lane->stripe;
        list_init(&lane->in_port);
        list_init(&lane->in_worker);
        list_init(&lane->requests);
        if (!lane->port) {
            free(lanes);
            return NULL;
        }
    }
    return lanes;
}

void rdma_lanes_close(struct rdma_lanes *lanes) {
    for (unsigned i = 0; i < lanes->count; i++)
        take_down(&lanes->each[i], false);
    free(lanes);
}

struct rdma_worker *rdma_worker_open(const struct rdma_worker_args *args) {
    struct rdma_worker *worker = malloc(sizeof *worker);
    if (!worker)
        return NULL;
    worker->args = *args;
    list_init(&worker->ports);
    list_init(&worker->ended);
    list_init(&worker->stalled);
    list_init(&worker->failed);
    return worker;
}

void rdma_worker_close(struct rdma_worker *worker) {
    for (struct list *node; (node = list_pop(&worker->ports));) {
        struct lane_port *port = CONTAINER_OF(node, struct lane_port, node);
        if (port->nic)
            port_reset(port);
        free(port->bounce);
        free(port);
    }
    free(worker);
}
