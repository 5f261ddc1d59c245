#include "coll/cluster.h"

#include "coll/team/call.h"
#include "transport/tcp/tcp.h"

/* Latency, time for a message at a rank and a port, their rates; then near, far, copying and
 * reducing. */
const struct cluster_model cluster_models[CLUSTER_MODELS] = {
    {"rdma100", 2000, 250, 20, 12500, 12500, {{60, 12000}, {180, 6000}, 15000, 10000}},
    {"tcp25", 15000, 2000, 500, 3000, 2000, {{80, 10000}, {250, 4000}, 12000, 8000}},
    {"rdma400", 1200, 150, 8, 50000, 22000, {{40, 20000}, {130, 9000}, 25000, 18000}},
    {"cloud100", 8000, 700, 100, 12500, 4000, {{100, 8000}, {400, 3000}, 10000, 6000}},
};

enum { OPENING_CALLS = 10 };
enum { SENDING, RECEIVING, DIRECTIONS };
enum { LOCAL_MESSAGE_NS = 50 };

/* When each is free again. */
static struct station {
    uint64_t busy[DIRECTIONS];
    uint64_t copying; /* a rank's core, with messages within its host */
    struct station *port;
    int socket;
} ranks[CLUSTER_MOST], ports[CLUSTER_MOST];

static struct map stations; /* by net */
static const struct cluster_model *current;

static uint64_t occupy(struct station *station, int direction, uint64_t now, uint64_t duration) {
    return station->busy[direction] = max_u64(station->busy[direction], now) + duration;
}

/* The sender copies it into shared memory, and the receiver out again. */
static uint64_t travel_locally(struct station *from, struct station *to, size_t size,
                               uint64_t now) {
    const struct sim_machine *machine = &current->machine;
    const struct sim_distance *distance =
        from->socket == to->socket ? &machine->near : &machine->far;
    from->copying = max_u64(from->copying, now) + LOCAL_MESSAGE_NS +
                    size * MICROSECOND / machine->copy_bytes_per_us;
    to->copying =
        max_u64(to->copying, now) + LOCAL_MESSAGE_NS + size * MICROSECOND / distance->bytes_per_us;
    return max_u64(from->copying, to->copying) + 2 * distance->ns;
}

/* A message queues at all of its stations at once, and is through when the last has served it. */
static uint64_t travel(const struct transport_set *from, const struct transport_set *to,
                       size_t size, uint64_t now) {
    struct station *ends[] = {map_get(&stations, (uintptr_t)from),
                              map_get(&stations, (uintptr_t)to)};
    if (!ends[SENDING] || !ends[RECEIVING])
        return now;
    if (ends[SENDING]->port == ends[RECEIVING]->port)
        return travel_locally(ends[SENDING], ends[RECEIVING], size, now);
    uint64_t at_rank =
        max_u64(current->message_ns, size * MICROSECOND / current->rank_bytes_per_us);
    uint64_t at_port =
        max_u64(current->port_message_ns, size * MICROSECOND / current->port_bytes_per_us);
    uint64_t through = now;
    for (int side = 0; side < DIRECTIONS; side++) {
        through = max_u64(through, occupy(ends[side], side, now, at_rank));
        through = max_u64(through, occupy(ends[side]->port, side, now, at_port));
    }
    return through + current->latency_ns;
}

struct troupe *cluster_open(int size, int per_host, const struct cluster_model *model) {
    assert_true(size <= CLUSTER_MOST);
    current = model;
    map_free(&stations);
    struct troupe *troupe = troupe_open(
        size, per_host, &(struct sim_options){.max_frame = TCP_FRAME_MAX, .travel = travel});
    for (int rank = 0; rank < size; rank++) {
        struct transport_set *transports = troupe->actors[rank].transports;
        ports[rank] = (struct station){0};
        ranks[rank] = (struct station){.port = &ports[rank / per_host],
                                       .socket = rank % per_host * 2 / per_host};
        sim_place(transports, &model->machine, ranks[rank].socket);
        assert_true(map_put(&stations, (uintptr_t)transports, &ranks[rank]));
    }
    return troupe;
}

void cluster_open_engines(struct troupe *troupe) {
    for (int call = 0; call < OPENING_CALLS; call++)
        assert_true(troupe_run(troupe, (struct recipe){.kind = WEFT_BARRIER}));
    sim_run(troupe->sim, MILLISECOND);
    cluster_forget_calls(troupe);
}

uint64_t cluster_await(struct troupe *troupe, uint64_t start) {
    for (int rank = 0; rank < troupe->size; rank++)
        if (troupe_await(troupe, &troupe->actors[rank].op, 10 * SECOND) != WEFT_OK)
            test_fail("rank %d: %s", rank, weft_op_error(&troupe->actors[rank].op));
    uint64_t end = 0;
    for (int rank = 0; rank < troupe->size; rank++)
        end = max_u64(end, sim_clock(troupe->actors[rank].transports));
    /* Credits are still on their way. */
    sim_run(troupe->sim, end - sim_now(troupe->sim) + 100 * MICROSECOND);
    return end - start;
}

void cluster_forget_calls(struct troupe *troupe) {
    for (int rank = 0; rank < troupe->size; rank++)
        spare_calls_inherit(troupe->actors[rank].team);
}
