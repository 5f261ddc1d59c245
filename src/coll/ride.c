/* The driver of rides. A ride takes its call's number when it is posted, and then waits for its
 * stream. Calls of the sequence reach their own drivers in the order posted, so while a ride has
 * not, later calls become rides too and wait behind it. */
#include <sched.h>
#include <stdlib.h>

#include "coll/ride_state.h"
#include "proto/worker.h"

/* Neither a stream nor a device can wake a sleeping worker. */
#define NAP (500 * MICROSECOND)
#define CHECK_EVERY (10 * MILLISECOND)
/* In the signature's field for the algorithm, so that a member that does not use NCCL is told. */
#define SIGNED_FOR_NCCL ((uint64_t)1 << 63)

static struct ride *ride_at(struct list *node) {
    return CONTAINER_OF(node, struct ride, node);
}

enum ride_outcome ride_fail(struct ride *ride, weft_status status) {
    weft_team *team = ride->call->team;
    call_fail(ride->call, status, "at %s: %s", team_name(team, team->rank).text, weft_last_error());
    return RIDE_FAILED;
}

static bool holds_back(const struct ride *ride) {
    return ride->call->whole && ride->phase < RIDE_DRIVEN && !list_empty(&ride->node);
}

static void enter_phase(struct ride *ride, enum ride_phase phase) {
    ride->call->team->riding -= holds_back(ride) && phase >= RIDE_DRIVEN;
    ride->phase = phase;
    ride->member = 0;
    ride->copied = 0;
}

static void set_waiting(struct ride *ride, bool waits) {
    if (ride->waits != waits)
        device_count_waiters(waits ? 1 : -1);
    ride->waits = waits;
}

/* ---- Ending ---- */

bool ride_end(struct call *call) {
    struct ride *ride = call->ride;
    struct line *line = call->team->line;
    if (call->stage == CALL_RUNNING && ride->phase == RIDE_DRIVEN && ride->staged) {
        enter_phase(ride, RIDE_STORING);
        call->team->worker->stirred = true;
        return false;
    }
    call->team->riding -= holds_back(ride);
    ride_leave_room(ride);
    set_waiting(ride, false);
    if (ride->gate.device)
        device_gate_open(&ride->gate);
    if (ride->event)
        device_discard(ride->device, ride->event, ride->device->ops->forget);
    list_remove(&ride->node);
    if (list_empty(&line->rides)) {
        list_remove(&line->poller.node);
        worker_stop_timer(call->team->worker, &line->nap);
    }
    call->driver = ride->driver;
    call->signature.fields = ride->signature;
    call->ride = NULL;
    free(ride);
    return true;
}

/* Its worker may poll no more, so this waits, unless that would keep a gate closed. */
void line_shut(struct line *line) {
    weft_worker *worker = line->team->worker;
    uint64_t deadline = clock_after(clock_now(), context_settings(worker->context)->linger_ns);
    LIST_EACH (node, &line->rides) {
        struct ride *ride = ride_at(node);
        if (ride->phase != RIDE_LEAVING_NCCL)
            continue;
        while (nccl_test_device(ride) == WEFT_PENDING && !device_gated() && clock_now() < deadline)
            sched_yield();
        call_end(ride->call);
    }
}

static void stop(struct call *call) {
    struct ride *ride = call->ride;
    if (ride->phase == RIDE_SHARING)
        share_stop(ride);
    if (ride->phase == RIDE_DRIVEN) {
        ride->driver->stop(call);
    } else if (ride->phase == RIDE_ON_NCCL) {
        ride->phase = RIDE_LEAVING_NCCL;
        nccl_close(call->team->line);
    } else {
        call_end(call);
    }
}

static int awaited(struct call *call, int *ranks, int room) {
    struct ride *ride = call->ride;
    if (ride->phase == RIDE_DRIVEN)
        return ride->driver->awaited(call, ranks, room);
    return ride->phase == RIDE_SHARING ? share_awaited(ride, ranks, room) : 0;
}

/* ---- Running ---- */

static enum ride_outcome outcome_of(struct ride *ride, weft_status status,
                                    enum ride_outcome pending) {
    if (status < WEFT_OK)
        return ride_fail(ride, status);
    return status == WEFT_OK ? RIDE_DONE : pending;
}

/* One that has failed reaches no gate. */
static enum ride_outcome check_device(struct ride *ride) {
    struct device *device = ride->gate.device;
    uint64_t now = worker_now(ride->call->team->worker);
    if (now - ride->checked_at < CHECK_EVERY)
        return RIDE_STUCK;
    ride->checked_at = now;
    weft_status status = device->ops->finish(device, device->copies);
    return status == WEFT_OK ? RIDE_STUCK : ride_fail(ride, status);
}

static enum ride_outcome step(struct ride *ride) {
    switch (ride->phase) {
    case RIDE_WAITING:
        if (ride->gate.device && !device_gate_reached(&ride->gate))
            return check_device(ride);
        return share_suits(ride) ? share_begin(ride) : RIDE_DECLINED;
    case RIDE_SHARING:
        return share_advance(ride);
    case RIDE_DRIVEN:
        return RIDE_STUCK;
    case RIDE_ON_NCCL:
        return outcome_of(ride, nccl_test(ride), RIDE_STUCK);
    case RIDE_LEAVING_NCCL:
        return nccl_test_device(ride) == WEFT_PENDING ? RIDE_STUCK : RIDE_DONE;
    default:
        return outcome_of(ride, ride_copy(ride), RIDE_MOVED);
    }
}

/* False if nothing happened. Otherwise any of the team's rides may be gone. */
static bool advance(struct ride *ride) {
    struct call *call = ride->call;
    enum ride_outcome outcome = step(ride);
    if (outcome == RIDE_STUCK || outcome == RIDE_FAILED)
        return outcome == RIDE_FAILED;
    call->moved = true;
    if (outcome == RIDE_DECLINED && ride->staged) {
        weft_status status = ride_take_room(ride);
        enter_phase(ride, RIDE_LOADING);
        if (status != WEFT_OK)
            ride_fail(ride, status);
    } else if (outcome == RIDE_DECLINED || (outcome == RIDE_DONE && ride->phase == RIDE_LOADING)) {
        enter_phase(ride, RIDE_DRIVEN);
        ride->driver->start(call);
    } else if (outcome == RIDE_DONE) {
        call_end(call);
    }
    return true;
}

static unsigned poll_line(struct poller *poller) {
    bool held = false;
    LIST_EACH (node, &CONTAINER_OF(poller, struct line, poller)->rides) {
        struct ride *ride = ride_at(node);
        if (!(held && holds_back(ride)) && advance(ride))
            return 1;
        held |= holds_back(ride);
    }
    return 0;
}

static void wake_up(struct timer *timer) {
    (void)timer;
}

static bool arm_line(struct poller *poller) {
    struct line *line = CONTAINER_OF(poller, struct line, poller);
    LIST_EACH (node, &line->rides) {
        if (ride_at(node)->phase != RIDE_DRIVEN && !timer_running(&line->nap))
            worker_start_timer(line->team->worker, &line->nap, NAP, wake_up);
    }
    return true;
}

/* ---- Starting ---- */

static void start(struct call *call) {
    struct ride *ride = call->ride;
    struct line *line = call->team->line;
    if (list_empty(&line->rides))
        worker_add_poller(call->team->worker, &line->poller);
    list_append(&line->rides, &ride->node);
    call->team->riding += holds_back(ride);
    set_waiting(ride, ride->phase == RIDE_ON_NCCL);
    weft_status status = ride->phase == RIDE_ON_NCCL ? nccl_start(ride) : WEFT_OK;
    if (status != WEFT_OK)
        ride_fail(ride, status);
}

static const struct driver ride_driver = {.start = start, .stop = stop, .awaited = awaited};

static struct ride *ride_new(struct call *call) {
    weft_team *team = call->team;
    if (!team->line && (team->line = malloc(sizeof *team->line))) {
        *team->line = (struct line){.team = team, .poller = {.poll = poll_line, .arm = arm_line}};
        list_init(&team->line->rides);
        list_init(&team->line->poller.node);
    }
    size_t size = (size_t)call->spec.ranks.size;
    struct ride *ride =
        team->line ? calloc(1, sizeof *ride + 2 * size * sizeof(struct parcel)) : NULL;
    if (!ride)
        return NULL;
    list_init(&ride->node);
    ride->call = call;
    ride->buffers[PLAN_IN] = call->in;
    ride->buffers[PLAN_OUT] = call->out;
    ride->takes = ride->sends + size;
    return ride;
}

static void board(struct ride *ride) {
    struct call *call = ride->call;
    ride->driver = call->driver;
    ride->signature = call->signature.fields;
    call->signature.fields ^= ride->phase == RIDE_ON_NCCL ? SIGNED_FOR_NCCL : 0;
    call->driver = &ride_driver;
    call->ride = ride;
}

void ride_behind(struct call *call) {
    if (!call->ride && call->whole) {
        struct ride *ride = ride_new(call);
        if (!ride) {
            call->stage = CALL_STOPPING;
            call_fail(call, WEFT_ERR_NO_MEMORY, "%s ran out of memory",
                      team_name(call->team, call->team->rank).text);
            call_end(call);
            return;
        }
        board(ride);
    }
    call->driver->start(call);
}

/* All that may wait for the device. Another thread may have to open a gate first, so the worker is
 * not held; and our own gate comes last. */
static weft_status equip(struct ride *ride, uint64_t timeout_ns) {
    struct call *call = ride->call;
    struct line *line = call->team->line;
    weft_worker *worker = call->team->worker;
    bool for_nccl = nccl_suits(ride);
    if (for_nccl && line->nccl == NCCL_UNTRIED) {
        worker_leave(worker);
        nccl_open(line, ride->device, timeout_ns);
        worker_enter(worker);
    }
    if (for_nccl && line->nccl == NCCL_READY && line->nccl_device == ride->device) {
        ride->phase = RIDE_ON_NCCL;
        return WEFT_OK;
    }
    bool wants_share = !line->share && share_suits(ride);
    worker_leave(worker);
    struct share *share = wants_share ? share_take(ride->device) : NULL;
    weft_status status =
        call->stream ? device_gate_close(&ride->gate, ride->streams, call->stream) : WEFT_OK;
    worker_enter(worker);
    if (line->share)
        share_give_back(share);
    else
        line->share = share;
    if (status != WEFT_OK)
        ride->gate.device = NULL;
    return status;
}

weft_status ride_post(struct call *call, weft_op *op) {
    weft_team *team = call->team;
    struct ride *ride = ride_new(call);
    weft_status status = ride ? ride_survey(ride) : error_no_memory("a collective");
    if (status == WEFT_OK && !ride->device) {
        free(ride);
        return call_start(call, op, 0);
    }
    if (status == WEFT_OK)
        status = equip(ride, op->timeout_ns);
    if (status == WEFT_OK)
        status = team_check_open(team);
    if (ride)
        board(ride);
    if (status == WEFT_OK)
        return call_start(call, op, 0);
    return call_refuse(
        call, op,
        error_set(status, "%s: %s", coll_kind_name(call->spec.call.kind), weft_last_error()));
}

void line_free(struct line *line) {
    if (!line)
        return;
    /* A sound communicator stays: destroying it would wait for the other members, and aborting it
     * could fail a call that they have yet to finish. */
    if (line->team->failed_from != TEAM_HEALTHY)
        nccl_close(line);
    share_give_back(line->share);
    room_free(line->spare);
    free(line);
}
