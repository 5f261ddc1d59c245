/* A refused dial to another host proves no death, since a firewall refuses too. If a host loses all
 * its ranks, only a connection that was there before can show that they died. So the ranks of a
 * world connect to a few on other hosts as they join. Both ends do, since a peer that nobody holds
 * is forgotten when it ends. */
#include "coll/team/members.h"
#include "coll/team/team.h"
#include "core/peer.h"

#define WITNESS_TIMEOUT (100 * MILLISECOND) /* the longest that joining waits for them */

enum { ALL_WITNESS_ALL = 8 }; /* up to this size */

struct witness {
    weft_op watch;
    weft_peer *peer;             /* held */
    struct address_table *table; /* held */
    int rank;
};

/* A dial that has failed is forgotten, so that the first use of that member makes another. */
static void witness_ended(weft_op *watch) {
    struct witness *witness = CONTAINER_OF(watch, struct witness, watch);
    weft_peer **kept = &witness->table->peers[witness->rank];
    if (witness->peer->transport && !*kept)
        *kept = witness->peer;
    else
        peer_release(witness->peer);
    address_table_release(witness->table);
    free(witness);
}

/* The peer with a handle of the caller's, or NULL. */
static weft_peer *witness_start(weft_team *world, int rank) {
    struct witness *witness = malloc(sizeof *witness);
    weft_peer *peer;
    if (!witness || peer_open(world->worker, team_address(world, rank), &peer) != WEFT_OK) {
        free(witness);
        return NULL;
    }
    *witness = (struct witness){{.callback = witness_ended}, peer, world->group->table, rank};
    witness->table->holds++;
    peer_set_rank(peer, rank);
    peer_retain(peer);
    if (peer_watch(peer, &witness->watch) != WEFT_PENDING)
        witness_ended(&witness->watch);
    return peer;
}

/* Half the ring away is another host if ranks are placed in blocks, and that or the next if they
 * are dealt in turns. */
static bool is_witness(int distance, int size) {
    int shortest = distance < size - distance ? distance : size - distance;
    return size <= ALL_WITNESS_ALL || shortest >= size - size / 2 - 1;
}

static bool any_connects(weft_peer *const *peers, int count) {
    for (int at = 0; at < count; at++)
        if (peers[at]->status == WEFT_PENDING)
            return true;
    return false;
}

void team_connect_witnesses(weft_team *world) {
    weft_worker *worker = world->worker;
    weft_peer *peers[ALL_WITNESS_ALL];
    int count = 0;
    worker_enter(worker);
    for (int distance = 1; distance < world->size; distance++) {
        int rank = (world->rank + distance) % world->size;
        if (is_witness(distance, world->size) && !team_shares_host(world, rank) &&
            (peers[count] = witness_start(world, rank)))
            count++;
    }
    uint64_t now = worker_now(worker);
    for (uint64_t end = now + WITNESS_TIMEOUT; now < end && any_connects(peers, count);) {
        worker_leave(worker);
        (void)!weft_worker_wait(worker, end - now);
        worker_enter(worker);
        now = worker_now(worker);
    }
    while (count)
        peer_release(peers[--count]);
    worker_leave(worker);
}
