/* Ports, rails and their jobs. To make a rail, each side sends its path's name, connects once it
 * has the other's, and says so. Either side may begin, and either may take it down. */
#include "proto/xfer/nic_lanes.h"

#include "core/context.h"
#include "core/peer.h"

#define RETRY_MIN (10 * MILLISECOND)

enum {
    WINDOW_BYTES = 4 << 20,
    WINDOW_PIECES = 128,
    STRIPE_MAX = 256 << 10, /* of a piece, where there are several rails */
    TIMED_MIN = 32 << 10,
    EVENTS_MAX = 32,
    NAME_PART = 40,
};

/* In a FRAME_PATH's first word, after the rail. Then comes the size of the name. */
enum step {
    STEP_NAME,
    STEP_CONNECTED,
    STEP_DOWN,
    STEP_BROKEN,
    STEP_CUT, /* as STEP_DOWN, and answered in any epoch by the next */
    STEP_STOPPED
};

struct ports {
    struct poller poller;
    struct list all;
    struct list ended;   /* jobs that are yet to be handed back */
    struct list stalled; /* rails whose driver had no room */
    struct list failed;  /* rails that are to be taken down */
};

static struct job *job_of(struct list *node) {
    return CONTAINER_OF(node, struct job, node);
}

static void say(struct rail *rail, enum step step) {
    peer_control(rail->peer, FRAME_PATH, &(struct control){{rail_word(rail) | step << 24}});
}

/* ---- Speed ---- */

void rail_load(struct rail *rail, enum flow flow, uint64_t size) {
    struct gauge *gauge = &rail->gauges[flow];
    if (!gauge->count++ && rail->peer->rails->count > 1)
        gauge->since = worker_now(rail->peer->worker);
    gauge->bytes += size;
    rail->port->pieces++;
}

void rail_unload(struct rail *rail, enum flow flow, uint64_t size, bool arrived) {
    struct gauge *gauge = &rail->gauges[flow];
    gauge->count--;
    gauge->bytes -= size;
    rail->port->pieces--;
    rail->failures = arrived ? 0 : rail->failures;
    if (arrived && size >= TIMED_MIN && rail->peer->rails->count > 1) {
        uint64_t now = worker_now(rail->peer->worker);
        gauge->timed_bytes += size - gauge->timed_bytes / 16;
        gauge->timed_ns += now - gauge->since - gauge->timed_ns / 16;
        gauge->since = now;
    }
}

struct rail *rails_choose(weft_peer *peer, unsigned among, enum flow flow, uint64_t *size) {
    struct rail *best = NULL;
    double soonest = 0;
    bool all_timed = true;
    *size = min_u64(*size, among & (among - 1) ? STRIPE_MAX : PIN_MAX);
    for (unsigned rest = among; rest; rest &= rest - 1)
        all_timed &= peer->rails->each[__builtin_ctz(rest)].gauges[flow].timed_bytes != 0;
    for (unsigned rest = among; rest; rest &= rest - 1) {
        struct rail *rail = &peer->rails->each[__builtin_ctz(rest)];
        struct gauge *gauge = &rail->gauges[flow];
        double time = (double)(gauge->bytes + *size);
        if (all_timed)
            time *= (double)gauge->timed_ns / (double)gauge->timed_bytes;
        if (!best || time < soonest) {
            best = rail;
            soonest = time;
        }
    }
    if (!best || best->gauges[flow].bytes >= WINDOW_BYTES ||
        best->gauges[flow].count >= WINDOW_PIECES)
        return NULL;
    /* One that stands idle looks ever better, so that a bad measurement does not last. */
    for (unsigned rest = among & ~(1U << best->index); rest; rest &= rest - 1) {
        struct gauge *gauge = &peer->rails->each[__builtin_ctz(rest)].gauges[flow];
        gauge->timed_ns -= gauge->count ? 0 : gauge->timed_ns / 64;
    }
    *size = min_u64(*size, best->port->device->max_access);
    return best;
}

/* ---- Jobs ---- */

weft_status rail_can_bounce(struct rail *rail) {
    struct port *port = rail->port;
    const size_t size = (size_t)BOUNCE_SLOTS * BOUNCE_SIZE;
    if (!port->bounce && !(port->bounce = aligned_alloc(BOUNCE_SIZE, size)))
        return error_no_memory("bounce buffers");
    if (!port->bounce_pin &&
        !(port->bounce_pin = pin_take(&port->pins, port->bounce, size, NIC_LOCAL_WRITE)))
        return WEFT_ERR_SYSTEM;
    return ~port->bounce_taken ? WEFT_OK : WEFT_AGAIN;
}

struct job *job_new(struct rail *rail, enum nic_verb verb, char *bytes, size_t size,
                    struct pin *pin, bool bounce) {
    struct port *port = rail->port;
    if (!bounce && !pin &&
        !(pin = pin_take(&port->pins, bytes, size, verb == NIC_WRITE ? 0 : NIC_LOCAL_WRITE)))
        return NULL;
    struct job *job = pool_get(&port->worker->pool, sizeof *job);
    if (!job) {
        if (pin)
            pin_drop(pin);
        (void)error_no_memory("a NIC's work");
        return NULL;
    }
    *job = (struct job){.work = {.verb = verb, .bytes = bytes, .size = size},
                        .rail = rail,
                        .pin = pin,
                        .bounced = bytes};
    job->work.memory = (bounce ? port->bounce_pin : pin)->memory;
    if (bounce) {
        size_t slot = (size_t)__builtin_ctzll(~port->bounce_taken);
        port->bounce_taken |= (uint64_t)1 << slot;
        job->work.bytes = port->bounce + slot * BOUNCE_SIZE;
        if (verb == NIC_WRITE)
            memcpy(job->work.bytes, bytes, size);
    }
    return job;
}

void job_queue(struct job *job) {
    struct rail *rail = job->rail;
    if (job->op)
        ++*job->count;
    list_append(&rail->jobs, &job->node);
    rail_load(rail, FLOW_JOBS, job->work.size);
    *(rail->unposted ? rail->unposted_end : &rail->unposted) = &job->work;
    rail->unposted_end = &job->work.next;
    rail->peer->worker->work++;
    rail->peer->worker->needs_wakeup = true;
}

static void post(struct rail *rail) {
    rail->unposted = rail->port->device->driver->post(rail->path, rail->unposted);
    list_remove(&rail->in_stalled);
    if (rail->unposted)
        list_append(&rail->peer->worker->ports->stalled, &rail->in_stalled);
}

void rails_post(weft_peer *peer) {
    for (unsigned i = 0; i < peer->rails->count; i++)
        if (peer->rails->each[i].unposted && peer->rails->each[i].connected)
            post(&peer->rails->each[i]);
}

/* The NIC is done with it. */
static void job_end(struct job *job, bool failed) {
    struct port *port = job->rail->port;
    job->failed = failed;
    rail_unload(job->rail, FLOW_JOBS, job->work.size, !failed && job->op);
    list_remove(&job->node);
    if (!job->op) {
        job->rail->ready = job->rail->connected && !failed;
        pool_put(&port->worker->pool, job, sizeof *job);
        return;
    }
    if (job->pin) {
        pin_drop(job->pin);
    } else {
        if (!failed && job->work.verb != NIC_WRITE && job->bounced)
            memcpy(job->bounced, job->work.bytes, job->work.size);
        port->bounce_taken &=
            ~((uint64_t)1 << ((char *)job->work.bytes - port->bounce) / BOUNCE_SIZE);
    }
    list_append(&port->worker->ports->ended, &job->node);
    port->worker->needs_wakeup = true;
}

/* Returns how many events there were. It takes no rail down, since that polls. */
static unsigned collect(struct port *port) {
    struct nic_event events[EVENTS_MAX];
    unsigned count = port->device->driver->poll(port->nic, events, EVENTS_MAX);
    for (struct nic_event *event = events; event < events + count; event++) {
        struct job *job = (struct job *)event->work;
        struct rail *rail = job ? job->rail : event->path->owner;
        if (job)
            job_end(job, event->error);
        if (event->error && rail->path && rail->connected) {
            notes_fall_back(&rail->peer->notes, "zero copy", "a path on %s has failed: %s",
                            port->device->name, event->error);
            rail->connected = rail->ready = false;
            list_remove(&rail->in_stalled);
            list_append(&port->worker->ports->failed, &rail->in_stalled);
        }
    }
    return count;
}

void jobs_recall_slowly(weft_peer *peer, const unsigned *count) {
    for (unsigned i = 0; i < peer->rails->count; i++) {
        bool has_one = false;
        LIST_EACH (node, &peer->rails->each[i].jobs)
            has_one |= job_of(node)->count == count;
        if (has_one)
            rail_down(&peer->rails->each[i]);
    }
    LIST_EACH (node, &peer->worker->ports->ended) {
        if (job_of(node)->count == count) {
            --*job_of(node)->count;
            list_remove(node);
            pool_put(&peer->worker->pool, job_of(node), sizeof(struct job));
        }
    }
}

/* ---- Going down ---- */

static void watch(struct port *port, bool on) {
    struct transport_set *transports = port->worker->transports;
    if (port->watched != on && port->nic->fd >= 0)
        port->watched = transports->ops->watch(transports, port->nic->fd, on) && on;
}

static void port_reset(struct port *port) {
    watch(port, false);
    if (port->device->driver->halt)
        port->device->driver->halt(port->nic);
    if (port->bounce_pin)
        pin_drop(port->bounce_pin);
    port->bounce_pin = NULL;
    pins_close(&port->pins);
    port->device->driver->nic_close(port->nic);
    port->nic = NULL;
}

/* All but the work that the driver has. */
static void close_path(struct rail *rail, bool tell) {
    bool cut = tell && rail->leases.count && (!rail->connected || !list_empty(&rail->jobs));
    rail->peer->rails->cuts += cut;
    if (tell)
        say(rail, cut ? STEP_CUT : rail->broken ? STEP_BROKEN : STEP_DOWN);
    if (rail->path)
        rail->port->device->driver->path_close(rail->path);
    for (struct nic_work *work; (work = rail->unposted);) {
        rail->unposted = work->next;
        job_end((struct job *)work, true);
    }
    rail->path = NULL;
    rail->connected = rail->ready = false;
    rail->name_size = 0;
    rail->epoch++;
    rail->retry_at =
        worker_now(rail->peer->worker) + (RETRY_MIN << 2 * min_u64(rail->failures++, 7));
    rail->port->pieces -= (unsigned)rail->gauges[FLOW_GRANTS].count;
    rail->gauges[FLOW_GRANTS] = (struct gauge){0};
    leases_drop(rail);
    list_remove(&rail->in_port);
    list_remove(&rail->in_stalled);
}

static void take_down(struct rail *rail, bool tell) {
    struct port *port = rail->port;
    bool exposed = rail->gauges[FLOW_GRANTS].count;
    close_path(rail, tell);
    if (port->device->severs) {
        while (!list_empty(&rail->jobs))
            collect(port);
    } else if (exposed || !list_empty(&rail->jobs)) {
        /* Only the end of the whole endpoint stops them, and that takes the other rails along. */
        struct list lost;
        list_init(&lost);
        list_move_all(&lost, &rail->jobs);
        LIST_EACH (node, &port->rails) {
            struct rail *other = CONTAINER_OF(node, struct rail, in_port);
            close_path(other, true);
            list_move_all(&lost, &other->jobs);
        }
        port_reset(port);
        LIST_EACH (node, &lost)
            job_end(job_of(node), true);
    }
}

void rail_down(struct rail *rail) {
    take_down(rail, true);
}

/* ---- Progress ---- */

static bool is_busy(const struct port *port) {
    return port->nic && (port->pieces || (port->device->manual && port->pins.loans));
}

static unsigned poll_ports(struct poller *poller) {
    struct ports *ports = CONTAINER_OF(poller, struct ports, poller);
    unsigned work = 0;
    LIST_EACH (node, &ports->all) {
        struct port *port = CONTAINER_OF(node, struct port, node);
        if (port->nic)
            pins_sweep(&port->pins);
        if (is_busy(port))
            work += collect(port);
    }
    for (struct list *node; (node = list_pop(&ports->failed));)
        rail_down(CONTAINER_OF(node, struct rail, in_stalled));
    struct list turn;
    list_init(&turn);
    list_move_all(&turn, &ports->stalled);
    for (struct list *node; (node = list_pop(&turn));)
        post(CONTAINER_OF(node, struct rail, in_stalled));
    for (struct list *node; (node = list_pop(&ports->ended)); work++) {
        struct job *job = job_of(node);
        weft_worker *worker = job->op->worker;
        --*job->count;
        job->done(job);
        pool_put(&worker->pool, job, sizeof *job);
    }
    return work;
}

static bool arm_ports(struct poller *poller) {
    struct ports *ports = CONTAINER_OF(poller, struct ports, poller);
    LIST_EACH (node, &ports->all) {
        struct port *port = CONTAINER_OF(node, struct port, node);
        if (port->nic)
            watch(port, is_busy(port));
        /* What was completed before the arming wakes nobody. */
        if (is_busy(port) && (!port->device->driver->arm(port->nic) || collect(port) ||
                              (port->nic->fd >= 0 && !port->watched)))
            return false;
    }
    return list_empty(&ports->ended) && list_empty(&ports->failed);
}

/* ---- Opening and closing ---- */

static struct port *port_of(weft_worker *worker, struct nic_device *device) {
    if (!worker->ports) {
        struct ports *ports = worker->ports = malloc(sizeof *ports);
        if (!ports)
            return NULL;
        ports->poller = (struct poller){.poll = poll_ports, .arm = arm_ports};
        list_init(&ports->all);
        list_init(&ports->ended);
        list_init(&ports->stalled);
        list_init(&ports->failed);
        worker_add_poller(worker, &ports->poller);
    }
    LIST_EACH (node, &worker->ports->all)
        if (CONTAINER_OF(node, struct port, node)->device == device)
            return CONTAINER_OF(node, struct port, node);
    struct port *port = malloc(sizeof *port);
    if (port) {
        *port = (struct port){.worker = worker, .device = device};
        list_init(&port->rails);
        list_append(&worker->ports->all, &port->node);
    }
    return port;
}

struct rails *rails_of(weft_peer *peer) {
    const struct link *link = peer->link;
    if (peer->rails || peer->status != WEFT_OK || !link_has(link, LINK_RDMA) || !link->trusted)
        return peer->rails;
    struct rails *rails = calloc(1, sizeof *rails + link->device_count * sizeof(struct rail));
    for (unsigned i = 0; rails && i < link->device_count; i++) {
        struct rail *rail = &rails->each[rails->count++];
        *rail = (struct rail){.peer = peer, .port = port_of(peer->worker, link->devices[i])};
        rail->index = (uint8_t)i;
        list_init(&rail->in_port);
        list_init(&rail->in_stalled);
        list_init(&rail->jobs);
        if (!rail->port) {
            free(rails);
            return NULL;
        }
    }
    return peer->rails = rails;
}

static void give_up(struct rail *rail) {
    notes_skip(&rail->peer->notes, "zero copy", "%s", weft_last_error());
    rail->broken = true;
    rail_down(rail);
}

static weft_status open_path(struct rail *rail) {
    struct port *port = rail->port;
    const struct nic_driver *driver = port->device->driver;
    weft_context *context = port->worker->context;
    if (context->settings.zero_copy == ZERO_COPY_OFF)
        return error_set(WEFT_ERR_UNSUPPORTED, "WEFT_ZERO_COPY is off");
    if (!port->device->severs && context->settings.zero_copy != ZERO_COPY_ON)
        return error_set(WEFT_ERR_UNSUPPORTED,
                         "%s cannot stop a write under way, so it needs WEFT_ZERO_COPY=on",
                         port->device->name);
    if (!port->device->max_access)
        return error_set(WEFT_ERR_UNSUPPORTED, "%s has no RMA", port->device->name);
    struct nic *nic = port->nic;
    struct nic_path *path;
    weft_status status = nic ? WEFT_OK : driver->nic_open(port->device, &nic);
    if (status != WEFT_OK)
        return status;
    if (!port->nic)
        pins_open(&port->pins, port->nic = nic, port->worker, leases_recall);
    if ((status = driver->path_open(nic, &path)) != WEFT_OK)
        return status;
    rail->path = path;
    path->owner = rail;
    list_append(&port->rails, &rail->in_port);
    for (uint32_t at = 0; at < path->name_size; at += NAME_PART) {
        struct control frame = {
            {rail_word(rail) | STEP_NAME << 24 | (uint64_t)path->name_size << 32}};
        memcpy(&frame.words[1], path->name + at, min_u64(path->name_size - at, NAME_PART));
        peer_control(rail->peer, FRAME_PATH, &frame);
    }
    return WEFT_OK;
}

bool rail_want(struct rail *rail, bool however_lately) {
    if (!rail->path && !rail->broken &&
        (however_lately || worker_now(rail->peer->worker) >= rail->retry_at) &&
        open_path(rail) != WEFT_OK)
        give_up(rail);
    return rail->ready;
}

unsigned rails_ready(weft_peer *peer) {
    struct rails *rails = rails_of(peer);
    unsigned ready = 0;
    for (unsigned i = 0; rails && i < rails->count; i++)
        ready |= (unsigned)rail_want(&rails->each[i], false) << i;
    return ready;
}

struct rail *rail_named(weft_peer *peer, uint64_t word) {
    struct rails *rails = rails_of(peer);
    if (!rails || (uint8_t)word >= rails->count) {
        peer_break(peer, "it named a rail that there is not");
        return NULL;
    }
    struct rail *rail = &rails->each[(uint8_t)word];
    return rail->epoch == (uint16_t)(word >> 8) ? rail : NULL;
}

static void take_name(struct rail *rail, const struct control *frame) {
    uint64_t size = frame->words[0] >> 32;
    if (size > NIC_NAME_MAX || rail->name_size >= size) {
        peer_break(rail->peer, "the name of a path is too long, or came twice");
        return;
    }
    if (rail->broken) /* the word of that has crossed a step of theirs */
        rail_down(rail);
    rail_want(rail, true);
    if (!rail->path)
        return;
    memcpy(rail->name + rail->name_size, &frame->words[1], NAME_PART);
    if ((rail->name_size += NAME_PART) < size)
        return;
    rail->name_size = NIC_NAME_MAX; /* no more is taken */
    rail->connected = rail->port->device->driver->connect(rail->path, rail->name, size) == WEFT_OK;
    if (rail->connected)
        say(rail, STEP_CONNECTED);
    else
        give_up(rail);
}

/* Only the link's own pair of devices is known to work. On one that leads nowhere, each piece would
 * hold its op up until the NIC's retries run out. So an empty write has to get through first. */
static void try_rail(struct rail *rail) {
    struct job *job = rail->index && rail->port->device->severs
                          ? pool_get(&rail->peer->worker->pool, sizeof *job)
                          : NULL;
    rail->ready = !job;
    if (job) {
        *job = (struct job){.work.verb = NIC_WRITE, .rail = rail};
        job_queue(job);
        post(rail);
    }
}

void rdma_on_path(weft_peer *peer, const struct control *frame) {
    enum step step = (uint8_t)(frame->words[0] >> 24);
    if (step == STEP_STOPPED && peer->rails && peer->rails->cuts) {
        peer->rails->cuts--;
        return;
    }
    struct rail *rail = rail_named(peer, frame->words[0]);
    if (rail && step == STEP_NAME) {
        take_name(rail, frame);
    } else if (rail && step == STEP_CONNECTED) {
        if (rail->connected)
            try_rail(rail);
        notes_use(&peer->notes, "zero copy", "reads and writes on %s", rail->port->device->name);
    } else if (rail) {
        if ((rail->broken |= step == STEP_BROKEN))
            notes_skip(&peer->notes, "zero copy", "the peer cannot, and its log says why");
        take_down(rail, false);
    }
    if (step == STEP_CUT && peer->status == WEFT_OK)
        peer_control(peer, FRAME_PATH, &(struct control){{STEP_STOPPED << 24}});
}

void rails_close(weft_peer *peer) {
    for (unsigned i = 0; i < peer->rails->count; i++)
        take_down(&peer->rails->each[i], false);
    free(peer->rails);
    peer->rails = NULL;
}

void ports_close(weft_worker *worker) {
    for (struct list *node; (node = list_pop(&worker->ports->all));) {
        struct port *port = CONTAINER_OF(node, struct port, node);
        if (port->nic)
            port_reset(port);
        free(port->bounce);
        free(port);
    }
    list_remove(&worker->ports->poller.node);
    free(worker->ports);
    worker->ports = NULL;
}
