/* The simulation's clock, its scheduler, and its nets. A node is run until it can be armed, as an
 * event loop would run it, and then rests until something alerts it. So a wake-up that the
 * protocols miss shows as a deadlock. */
#include <inttypes.h>
#include <stdlib.h>

#include "cm/address.h"
#include "core/internal.h"
#include "sim/world.h"
#include "support/test.h"

enum { TURNS_PER_RUN = 256 };

struct attempt {
    struct list in_node;
    struct timer timer;
    struct node *from;
    uint64_t identity;
    weft_status status;
    const char *why;
};

static struct node *node_of(struct transport_set *transports) {
    return CONTAINER_OF(transports, struct node, transports);
}

uint64_t sim_draw(struct sim *sim, uint64_t bound) {
    return bound ? hash_u64(hash_u64(sim->options.seed) + ++sim->draws) % bound : 0;
}

volatile unsigned sim_spared;

void *sim_alloc(size_t size) {
    sim_spared++;
    void *block = calloc(1, size);
    sim_spared--;
    assert_non_null(block);
    return block;
}

void sim_put(struct map *map, uint64_t key, void *value) {
    sim_spared++;
    assert_true(map_put(map, key, value));
    sim_spared--;
}

/* ---- The scheduler ---- */

void node_enqueue(struct node *node) {
    if (list_empty(&node->in_runnable))
        list_append(&node->sim->runnable, &node->in_runnable);
}

void node_alert(struct node *node) {
    node->alerted = true;
    node_enqueue(node);
}

static void ring_alarm(struct timer *timer) {
    node_alert(CONTAINER_OF(timer, struct node, alarm));
}

static void end_occupation(struct timer *timer) {
    node_enqueue(CONTAINER_OF(timer, struct node, occupied));
}

void node_occupy(struct node *node, uint64_t duration) {
    timer_stop(&node->sim->timers, &node->occupied);
    timer_start(&node->sim->timers, &node->occupied, node->sim->now + duration, end_occupation);
}

static bool node_is_away(const struct node *node) {
    return node->paused || timer_running(&node->occupied);
}

/* Returns whether the node may rest. */
static bool node_take_turn(struct node *node) {
    struct transport_set *transports = &node->transports;
    if (!node->worker)
        return !transports->sink ||
               (!transports->ops->poll(transports) && transports->ops->arm(transports, NEVER));
    return !weft_progress(node->worker) && weft_worker_arm(node->worker) == WEFT_OK;
}

static void node_run(struct node *node) {
    if (node->active || node_is_away(node))
        return;
    node->active = true;
    bool rests = false;
    for (int turn = 0; turn < TURNS_PER_RUN && !rests && !node_is_away(node); turn++)
        rests = node->closed || node_take_turn(node);
    node->active = false;
    if (rests)
        list_remove(&node->in_runnable);
    else
        node_enqueue(node);
}

/* The test may have cancelled or posted something in a way that the net did not see. */
static void enqueue_all(struct sim *sim) {
    LIST_EACH (entry, &sim->nodes)
        node_enqueue(CONTAINER_OF(entry, struct node, in_sim));
}

static bool step_until(struct sim *sim, uint64_t limit) {
    struct list *next = list_pop(&sim->runnable);
    if (next) {
        node_run(CONTAINER_OF(next, struct node, in_runnable));
        return true;
    }
    uint64_t due = timers_next(&sim->timers);
    if (due == NEVER || due > limit)
        return false;
    sim->now = max_u64(sim->now, due);
    timers_fire(&sim->timers, sim->now);
    return true;
}

bool sim_step(struct sim *sim) {
    return step_until(sim, NEVER);
}

void sim_run(struct sim *sim, uint64_t duration) {
    uint64_t limit = clock_after(sim->now, duration);
    while (step_until(sim, limit)) {
    }
    if (limit != NEVER)
        sim->now = max_u64(sim->now, limit);
}

/* ---- Connection attempts ---- */

static void attempt_free(struct attempt *attempt) {
    timer_stop(&attempt->from->sim->timers, &attempt->timer);
    list_remove(&attempt->in_node);
    free(attempt);
}

static void attempt_fail(struct attempt *attempt, weft_status status, const char *why) {
    attempt->status = status;
    attempt->why = why;
    list_remove(&attempt->in_node);
    list_append(&attempt->from->failures, &attempt->in_node);
    node_alert(attempt->from);
}

static void attempt_expire(struct timer *timer) {
    attempt_fail(CONTAINER_OF(timer, struct attempt, timer), LINK_SILENT, "it does not answer");
}

static void attempt_arrive(struct timer *timer) {
    struct attempt *attempt = CONTAINER_OF(timer, struct attempt, timer);
    struct node *from = attempt->from, *to = map_get(&from->sim->by_identity, attempt->identity);
    if (map_get(&from->links, attempt->identity)) {
        attempt_free(attempt);
    } else if (to && (to->side != from->side ||
                      (to->dead && to->host != from->host && from->sim->options.firewalls))) {
        uint64_t delay = sim_draw(from->sim, from->sim->partition_notice_ns);
        timer_start(&from->sim->timers, timer, from->sim->now + delay, attempt_expire);
    } else if (!to || to->dead || from->dead) {
        attempt_fail(attempt, WEFT_ERR_UNREACHABLE, "nothing answers at its address");
    } else if (to->closed) {
        attempt_fail(attempt, WEFT_ERR_PEER_CLOSED, "its worker is closed");
    } else if (map_get(&to->links, from->identity)) {
        /* It has yet to close its end of our last link. */
        timer_start(&from->sim->timers, timer, from->sim->now + 100 * MICROSECOND, attempt_arrive);
    } else {
        links_connect(from, to);
        attempt_free(attempt);
    }
}

static weft_status net_connect(struct transport_set *transports, const weft_address *address) {
    struct node *node = node_of(transports);
    struct sim *sim = node->sim;
    struct attempt *attempt = sim_alloc(sizeof *attempt);
    attempt->from = node;
    attempt->identity = address_identity(address);
    list_append(&node->attempts, &attempt->in_node);
    uint64_t delay = 2 * sim->options.latency_ns + sim_draw(sim, sim->options.jitter_ns);
    if (attempt->identity == node->identity)
        attempt_arrive(&attempt->timer);
    else
        timer_start(&sim->timers, &attempt->timer, sim->now + delay, attempt_arrive);
    return WEFT_OK;
}

/* ---- The rest of a net ---- */

static unsigned net_poll(struct transport_set *transports) {
    struct node *node = node_of(transports);
    node_enqueue(node);
    unsigned work = links_poll(node);
    for (struct list *next; (next = list_pop(&node->failures)); work++) {
        struct attempt *attempt = CONTAINER_OF(next, struct attempt, in_node);
        transports->sink->unreachable(transports->owner, attempt->identity, attempt->status,
                                      attempt->why);
        attempt_free(attempt);
    }
    return work;
}

/* Whoever asks the time may be starting a timer, and must then be armed anew. */
static uint64_t net_now(struct transport_set *transports) {
    node_enqueue(node_of(transports));
    return node_of(transports)->sim->now;
}

static bool net_arm(struct transport_set *transports, uint64_t deadline) {
    struct node *node = node_of(transports);
    struct sim *sim = node->sim;
    if (!list_empty(&node->arrivals) || !list_empty(&node->failures) || deadline <= sim->now)
        return false;
    node->alerted = false;
    timer_stop(&sim->timers, &node->alarm);
    if (deadline != NEVER)
        timer_start(&sim->timers, &node->alarm, deadline, ring_alarm);
    return true;
}

static void net_sleep(struct transport_set *transports) {
    struct node *node = node_of(transports);
    bool was_active = node->active;
    node->active = true;
    for (bool looked_at_all = false; !node->alerted && !node->woken;) {
        if (sim_step(node->sim))
            continue;
        if (looked_at_all)
            test_fail("deadlock: a worker on host %" PRIu32 " sleeps at %" PRIu64
                      " ns, and nothing can wake it (simulation seed %" PRIu64 ")",
                      node->host, node->sim->now, node->sim->options.seed);
        enqueue_all(node->sim);
        looked_at_all = true;
    }
    timer_stop(&node->sim->timers, &node->alarm);
    node->woken = false;
    node->active = was_active;
    node_enqueue(node);
}

static void net_wake(struct transport_set *transports) {
    node_of(transports)->woken = true;
    node_enqueue(node_of(transports));
}

/* What was sent is already at the other end, so there is nothing to wait for. */
static void net_close(struct transport_set *transports) {
    struct node *node = node_of(transports);
    node->closed = true;
    links_close_rest(node);
    list_move_all(&node->attempts, &node->failures);
    LIST_EACH (entry, &node->attempts)
        attempt_free(CONTAINER_OF(entry, struct attempt, in_node));
    timer_stop(&node->sim->timers, &node->occupied);
    timer_stop(&node->sim->timers, &node->alarm);
}

static const struct transport_set_ops transport_set_ops = {.connect = net_connect,
                                                           .poll = net_poll,
                                                           .now = net_now,
                                                           .arm = net_arm,
                                                           .sleep = net_sleep,
                                                           .wake = net_wake,
                                                           .charge = machine_charge,
                                                           .close = net_close};

/* ---- For tests ---- */

static uint64_t or_else(uint64_t value, uint64_t fallback) {
    return value ? value : fallback;
}

struct sim *sim_open(const struct sim_options *options) {
    struct sim *sim = sim_alloc(sizeof *sim);
    struct sim_options *own = &sim->options;
    if (options)
        *own = *options;
    own->latency_ns = or_else(own->latency_ns, MICROSECOND);
    own->bytes_per_us = or_else(own->bytes_per_us, 10000);
    own->packets_per_poll = (unsigned)or_else(own->packets_per_poll, 64);
    own->max_frame = (uint32_t)or_else(own->max_frame, LINK_MIN_FRAME);
    own->capacity = max_u64(or_else(own->capacity, 256 * KIB), own->max_frame + KIB);
    nics_open(sim);
    list_init(&sim->nodes);
    list_init(&sim->runnable);
    assert_ok(context_open_simulated(own->settings, &sim->context));
    return sim;
}

void sim_close(struct sim *sim) {
    LIST_EACH (entry, &sim->nodes) {
        struct node *node = CONTAINER_OF(entry, struct node, in_sim);
        if (!node->closed)
            weft_worker_close(node->worker);
        assert_true(node->closed);
    }
    LIST_EACH (entry, &sim->nodes) {
        machine_close(CONTAINER_OF(entry, struct node, in_sim));
        free(CONTAINER_OF(entry, struct node, in_sim));
    }
    weft_context_close(sim->context);
    nics_close(sim);
    map_free(&sim->by_identity);
    map_free(&sim->by_worker);
    map_free(&sim->flags);
    free(sim);
}

struct transport_set *sim_net(struct sim *sim, uint32_t host) {
    struct node *node = sim_alloc(sizeof *node);
    node->sim = sim;
    node->host = host;
    node->identity = 1 + sim_draw(sim, UINT64_MAX);
    node->transports = (struct transport_set){.ops = &transport_set_ops,
                                              .address = address_simulated(node->identity, host),
                                              .credit_tickets = &node->credit_tickets,
                                              .fd = -1,
                                              .simulated = true};
    list_init(&node->in_runnable);
    list_init(&node->arrivals);
    list_init(&node->attempts);
    list_init(&node->failures);
    list_append(&sim->nodes, &node->in_sim);
    sim_put(&sim->by_identity, node->identity, node);
    return &node->transports;
}

weft_worker *sim_worker(struct sim *sim, uint32_t host) {
    struct node *node = node_of(sim_net(sim, host));
    assert_ok(worker_open_on(sim->context, &node->transports, 0, &node->worker));
    sim_put(&sim->by_worker, (uintptr_t)node->worker, node);
    node_enqueue(node);
    return node->worker;
}

struct transport_set *sim_net_of(struct sim *sim, const weft_worker *worker) {
    struct node *node = map_get(&sim->by_worker, (uintptr_t)worker);
    assert_non_null(node);
    return &node->transports;
}

uint64_t sim_now(const struct sim *sim) {
    return sim->now;
}

struct sim_counts sim_counts(const struct sim *sim) {
    return sim->counts;
}

void sim_pause(struct transport_set *transports, bool paused) {
    struct node *node = node_of(transports);
    node->paused = paused || node->dead;
    node_enqueue(node);
}

void sim_progress(struct transport_set *transports) {
    struct node *node = node_of(transports);
    bool was_active = node->active;
    node->active = true;
    (void)weft_progress(node->worker);
    node->active = was_active;
    node_enqueue(node);
}

void sim_kill(struct transport_set *transports, uint64_t notice_ns) {
    struct node *node = node_of(transports);
    node->dead = node->paused = true;
    links_cut(node, notice_ns);
}

void sim_partition(struct transport_set *transports, unsigned side, uint64_t notice_ns) {
    struct node *node = node_of(transports);
    node->side = side;
    node->sim->partition_notice_ns = notice_ns;
    LIST_EACH (entry, &node->sim->nodes) {
        struct node *other = CONTAINER_OF(entry, struct node, in_sim);
        if (other->side != side && !other->closed)
            sim_sever(transports, &other->transports, notice_ns);
    }
}

weft_context *sim_context(const struct sim *sim) {
    return sim->context;
}
