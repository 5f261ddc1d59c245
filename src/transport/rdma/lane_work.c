/* Work requests on RDMA lanes: their windows, bounce buffers, posting and polling. */
#include <stdlib.h>

#include "base/error.h"
#include "base/pool.h"
#include "transport/rdma/lane_state.h"

enum {
    WINDOW_BYTES = 4 << 20,
    WINDOW_REQUESTS = 128,
    STRIPE_MAX = 256 << 10, /* of a request, where there are several lanes */
    TIMED_MIN = 32 << 10,
    EVENTS_MAX = 32,
};

/* One read, write or atomic. */
struct work_request {
    struct nic_work work;
    struct list node;
    struct rdma_lane *lane;
    struct rdma_request request; /* a probe has no `copy` */
    struct mr *mr;               /* NULL if the work has a bounce slot in place of `local` */
    bool failed;
};

static struct work_request *request_of(struct list *node) {
    return CONTAINER_OF(node, struct work_request, node);
}

/* ---- Striping ---- */

static void load_add(struct rdma_lane *lane, uint64_t size) {
    if (!lane->stripe.in_flight && lane->lanes->count > 1)
        stripe_start_timing(&lane->stripe, lanes_now(lane->lanes));
    stripe_add(&lane->stripe, size);
    lane->request_count++;
    lane->port->requests++;
}

static void load_remove(struct rdma_lane *lane, uint64_t size, bool arrived) {
    lane->request_count--;
    lane->port->requests--;
    if (arrived)
        lane->failures = 0;
    if (arrived && size >= TIMED_MIN && lane->lanes->count > 1)
        lane->arrived += size;
    else
        stripe_remove(&lane->stripe, size);
}

/* The completions of one poll make one sample, since the times between them mean nothing. */
static void report_arrived(struct rdma_lane *lane) {
    if (lane->arrived)
        stripe_delivered(&lane->stripe, lane->arrived, lanes_now(lane->lanes));
    lane->arrived = 0;
}

/* Of these lanes, the one for the next request; NULL if that one has no room yet. `*size` is cut to
 * what one request takes. An idle lane is probed with the request itself. */
static struct rdma_lane *choose_lane(struct rdma_lanes *lanes, unsigned among, uint64_t *size) {
    if (!among)
        return NULL;
    bool several = among & (among - 1);
    *size = min_u64(*size, several ? STRIPE_MAX : MR_BLOCK);
    struct rdma_lane *lane =
        &lanes->each[several ? stripe_choose(lanes->stripes, among, *size, NULL)
                             : (unsigned)__builtin_ctz(among)];
    if (lane->stripe.in_flight >= WINDOW_BYTES || lane->request_count >= WINDOW_REQUESTS)
        return NULL;
    if (several && *size >= TIMED_MIN)
        lane = &lanes->each[stripe_next_probe(lanes->stripes, among, lane->index, *size)];
    *size = min_u64(*size, lane->port->device->max_access);
    return lane;
}

/* ---- Bounce buffers ---- */

/* WEFT_AGAIN while all slots are taken. */
static weft_status bounce_room(struct lane_port *port) {
    const size_t size = (size_t)BOUNCE_SLOTS * BOUNCE_SIZE;
    if (!port->bounce && !(port->bounce = aligned_alloc(BOUNCE_SIZE, size)))
        return error_no_memory("bounce buffers");
    if (!port->bounce_mr &&
        !(port->bounce_mr = mr_acquire(&port->mr_cache, port->bounce, size, NIC_LOCAL_WRITE)))
        return WEFT_ERR_SYSTEM;
    return ~port->bounce_taken ? WEFT_OK : WEFT_AGAIN;
}

static void bounce_begin(struct lane_port *port, struct work_request *wr) {
    size_t slot = (size_t)__builtin_ctzll(~port->bounce_taken);
    port->bounce_taken |= (uint64_t)1 << slot;
    wr->work.bytes = port->bounce + slot * BOUNCE_SIZE;
    wr->work.memory = port->bounce_mr->memory;
    if (wr->work.verb == NIC_WRITE)
        memcpy(wr->work.bytes, wr->request.local, wr->work.size);
}

static void bounce_end(struct lane_port *port, const struct work_request *wr) {
    size_t slot = (size_t)((char *)wr->work.bytes - port->bounce) / BOUNCE_SIZE;
    if (!wr->failed && wr->work.verb != NIC_WRITE && wr->request.local)
        memcpy(wr->request.local, wr->work.bytes, wr->work.size);
    port->bounce_taken &= ~((uint64_t)1 << slot);
}

/* ---- Posting ---- */

/* A request with no `copy` is a probe. Any other takes over `mr`, or without one a bounce slot.
 * NULL without memory. */
static struct work_request *enqueue(struct rdma_lane *lane, const struct rdma_request *request,
                                    enum nic_verb verb, size_t size, struct mr *mr,
                                    struct rdma_rkey rkey) {
    struct work_request *wr = pool_get(lane->port->worker->args.pool, sizeof *wr);
    if (!wr)
        return NULL;
    *wr = (struct work_request){.work = {.verb = verb,
                                         .bytes = request->local,
                                         .size = size,
                                         .memory = mr ? mr->memory : NULL,
                                         .address = rkey.address,
                                         .key = rkey.key},
                                .lane = lane,
                                .request = *request,
                                .mr = mr};
    if (request->copy) {
        request->copy->pending++;
        if (!mr)
            bounce_begin(lane->port, wr);
    }
    list_append(&lane->requests, &wr->node);
    load_add(lane, size);
    *(lane->unposted ? lane->unposted_end : &lane->unposted) = &wr->work;
    lane->unposted_end = &wr->work.next;
    lanes_note_activity(lane->lanes);
    return wr;
}

/* Finds the registration for a request's local bytes, or with `*mr` NULL room to bounce them. */
static weft_status register_local(struct lane_port *port, const struct rdma_request *request,
                                  size_t size, struct mr **mr) {
    unsigned access = request->write ? 0 : NIC_LOCAL_WRITE;
    *mr = NULL;
    if (size <= BOUNCE_SIZE && request->in_batch && !request->copy->bounces) {
        if ((*mr = mr_acquire_in_region(&port->mr_cache, request->local, size, access)))
            return WEFT_OK;
        request->copy->bounces = true;
    }
    if (size <= BOUNCE_SIZE && !request->on_gpu)
        return bounce_room(port);
    *mr = mr_acquire(&port->mr_cache, request->local, size, access);
    return *mr ? WEFT_OK : WEFT_ERR_SYSTEM;
}

weft_status rdma_queue_copy(struct rdma_lanes *lanes, const struct rdma_request *request,
                            const struct rdma_target *target, uint64_t *size) {
    struct rdma_lane *lane = choose_lane(lanes, target->lanes, size);
    struct mr *mr = NULL;
    weft_status status = lane ? register_local(lane->port, request, *size, &mr) : WEFT_AGAIN;
    if (status != WEFT_OK || enqueue(lane, request, request->write ? NIC_WRITE : NIC_READ, *size,
                                     mr, target->rkeys[lane->index]))
        return status;
    if (mr)
        mr_release(mr);
    return error_no_memory("a work request");
}

weft_status rdma_atomics_ready(struct rdma_lanes *lanes) {
    struct rdma_lane *lane = &lanes->each[0];
    if (!lane->port->device->atomics)
        return WEFT_ERR_UNSUPPORTED;
    return lane_want(lane, true) ? WEFT_OK : lane->broken ? WEFT_ERR_UNSUPPORTED : WEFT_AGAIN;
}

weft_status rdma_atomics_room(struct rdma_lanes *lanes) {
    return bounce_room(lanes->each[0].port);
}

bool rdma_queue_atomic(struct rdma_lanes *lanes, const struct rdma_request *request,
                       struct rdma_rkey rkey, uint64_t operand, const void *compare) {
    struct work_request *wr = enqueue(&lanes->each[0], request,
                                      compare ? NIC_COMPARE_SWAP : NIC_FETCH_ADD, 8, NULL, rkey);
    if (!wr)
        return false;
    wr->work.operand = operand;
    if (compare)
        memcpy(&wr->work.compare, compare, 8);
    return true;
}

static void post(struct rdma_lane *lane) {
    lane->unposted = lane->port->device->driver->post(lane->path, lane->unposted);
    list_remove(&lane->in_worker);
    if (lane->unposted)
        list_append(&lane->port->worker->stalled, &lane->in_worker);
}

void rdma_post(struct rdma_lanes *lanes) {
    for (unsigned i = 0; i < lanes->count; i++)
        if (lanes->each[i].unposted && lanes->each[i].connected)
            post(&lanes->each[i]);
}

bool lane_probe(struct rdma_lane *lane) {
    if (!enqueue(lane, &(struct rdma_request){0}, NIC_WRITE, 0, NULL, (struct rdma_rkey){0}))
        return false;
    post(lane);
    return true;
}

/* ---- Completion ---- */

/* The NIC is done with it. */
static void request_end(struct work_request *wr, bool failed) {
    struct rdma_lane *lane = wr->lane;
    struct rdma_worker *worker = lane->port->worker;
    wr->failed = failed;
    load_remove(lane, wr->work.size, !failed && wr->request.copy);
    list_remove(&wr->node);
    if (!wr->request.copy) {
        lane->ready = lane->connected && !failed;
        pool_put(worker->args.pool, wr, sizeof *wr);
        return;
    }
    if (wr->mr)
        mr_release(wr->mr);
    else
        bounce_end(lane->port, wr);
    list_append(&worker->ended, &wr->node);
    lanes_note_activity(lane->lanes);
}

void lane_fail_unposted(struct rdma_lane *lane) {
    for (struct nic_work *work; (work = lane->unposted);) {
        lane->unposted = work->next;
        request_end(CONTAINER_OF(work, struct work_request, work), true);
    }
}

void lane_fail_requests(struct list *requests) {
    LIST_EACH (node, requests)
        request_end(request_of(node), true);
}

unsigned lane_port_poll(struct lane_port *port) {
    struct nic_event events[EVENTS_MAX];
    struct rdma_lane *lanes[EVENTS_MAX];
    unsigned count = port->device->driver->poll(port->nic, events, EVENTS_MAX);
    for (struct nic_event *event = events; event < events + count; event++) {
        struct work_request *wr = (struct work_request *)event->work;
        struct rdma_lane *lane = wr ? wr->lane : event->path->owner;
        lanes[event - events] = lane;
        if (wr)
            request_end(wr, event->error);
        if (event->error && lane->path && lane->connected) {
            notes_fall_back(lane->lanes->notes, "zero copy", "a path on %s has failed: %s",
                            port->device->name, event->error);
            lane->connected = lane->ready = false;
            list_remove(&lane->in_worker);
            list_append(&port->worker->failed, &lane->in_worker);
        }
    }
    for (unsigned i = 0; i < count; i++)
        report_arrived(lanes[i]);
    return count;
}

static bool carries(struct rdma_lane *lane, const struct rdma_copy *copy) {
    LIST_EACH (node, &lane->requests)
        if (request_of(node)->request.copy == copy)
            return true;
    return false;
}

void rdma_copy_abort(struct rdma_lanes *lanes, struct rdma_copy *copy) {
    for (unsigned i = 0; i < lanes->count; i++)
        if (carries(&lanes->each[i], copy))
            lane_take_down(&lanes->each[i]);
    LIST_EACH (node, &lanes->worker->ended) {
        if (request_of(node)->request.copy == copy) {
            copy->pending--;
            list_remove(node);
            pool_put(lanes->worker->args.pool, request_of(node), sizeof(struct work_request));
        }
    }
}

static bool comes_before(struct rdma_position a, struct rdma_position b) {
    return a.piece < b.piece || (a.piece == b.piece && a.offset < b.offset);
}

static void report(const struct work_request *wr) {
    struct rdma_copy *copy = wr->request.copy;
    if (!wr->failed) {
        copy->bytes += wr->work.size;
    } else if (!copy->failed || comes_before(wr->request.position, copy->retry)) {
        copy->failed = true;
        copy->retry = wr->request.position;
    }
    if (!--copy->pending)
        wr->request.resume(wr->request.user);
}

/* ---- Progress ---- */

/* A manual device serves the peers' reads and writes only while it is polled. */
static bool is_busy(const struct lane_port *port) {
    return port->nic && (port->requests ||
                         (port->device->manual && (port->exposures || port->mr_cache.exports)));
}

unsigned rdma_worker_poll(struct rdma_worker *worker) {
    unsigned work = 0;
    LIST_EACH (node, &worker->ports) {
        struct lane_port *port = CONTAINER_OF(node, struct lane_port, node);
        if (port->nic)
            mr_cache_sweep(&port->mr_cache);
        if (is_busy(port))
            work += lane_port_poll(port);
    }
    for (struct list *node; (node = list_pop(&worker->failed));)
        lane_take_down(CONTAINER_OF(node, struct rdma_lane, in_worker));
    struct list stalled;
    list_init(&stalled);
    list_move_all(&stalled, &worker->stalled);
    for (struct list *node; (node = list_pop(&stalled));)
        post(CONTAINER_OF(node, struct rdma_lane, in_worker));
    for (struct list *node; (node = list_pop(&worker->ended)); work++) {
        report(request_of(node));
        pool_put(worker->args.pool, request_of(node), sizeof(struct work_request));
    }
    return work;
}

bool rdma_worker_arm(struct rdma_worker *worker) {
    LIST_EACH (node, &worker->ports) {
        struct lane_port *port = CONTAINER_OF(node, struct lane_port, node);
        if (port->nic)
            lane_port_watch(port, is_busy(port));
        /* What was completed before the arming wakes nobody. */
        if (is_busy(port) && (!port->device->driver->arm(port->nic) || lane_port_poll(port) ||
                              (port->nic->fd >= 0 && !port->watched)))
            return false;
    }
    return list_empty(&worker->ended) && list_empty(&worker->failed);
}
