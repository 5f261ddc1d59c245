#include "coll/cluster.h"

#include "coll/team/call.h"
#include "transport/tcp/tcp.h"

enum { SENDING, RECEIVING, DIRECTIONS };

/* When each is free again. */
static struct station {
    uint64_t busy[DIRECTIONS];
    struct station *port;
} ranks[CLUSTER_MOST], ports[CLUSTER_MOST];

static struct map stations; /* by net */

static uint64_t occupy(struct station *station, int direction, uint64_t now, uint64_t duration) {
    return station->busy[direction] = max_u64(station->busy[direction], now) + duration;
}

/* A message queues at all of its stations at once, and is through when the last has served it. */
static uint64_t travel(const struct transport_set *from, const struct transport_set *to,
                       size_t size, uint64_t now) {
    struct station *ends[] = {map_get(&stations, (uintptr_t)from),
                              map_get(&stations, (uintptr_t)to)};
    if (!ends[SENDING] || !ends[RECEIVING])
        return now;
    bool local = ends[SENDING]->port == ends[RECEIVING]->port;
    uint64_t through = now;
    for (int side = 0; side < DIRECTIONS; side++) {
        through = max_u64(through, occupy(ends[side], side, now, local ? 50 + size / 10 : 250));
        if (!local)
            through = max_u64(through, occupy(ends[side]->port, side, now, size * 8 / 100));
    }
    return through + (local ? 300 : 2000);
}

struct troupe *cluster_open(int size, int per_host) {
    assert_true(size <= CLUSTER_MOST);
    struct troupe *troupe = troupe_open(
        size, per_host, &(struct sim_options){.max_frame = TCP_FRAME_MAX, .travel = travel});
    for (int rank = 0; rank < size; rank++) {
        ranks[rank].port = &ports[rank / per_host];
        assert_true(map_put(&stations, (uintptr_t)troupe->actors[rank].transports, &ranks[rank]));
    }
    return troupe;
}

uint64_t cluster_await(struct troupe *troupe, uint64_t start) {
    for (int rank = 0; rank < troupe->size; rank++)
        if (troupe_await(troupe, &troupe->actors[rank].op, 10 * SECOND) != WEFT_OK)
            test_fail("rank %d: %s", rank, weft_op_error(&troupe->actors[rank].op));
    uint64_t took = sim_now(troupe->sim) - start;
    sim_run(troupe->sim, 100 * MICROSECOND); /* credits are still on their way */
    return took;
}

void cluster_forget_calls(struct troupe *troupe) {
    for (int rank = 0; rank < troupe->size; rank++)
        spare_calls_inherit(troupe->actors[rank].team);
}
