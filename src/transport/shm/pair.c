/* What one end of a link in shared memory does to the other besides writing its ring: waking it,
 * asking it for room, and hanging up. */
#include <stdlib.h>
#include <sys/socket.h>

#include "mem/segment.h"
#include "transport/shm/link.h"

/* The store to `rung` and the load of `asleep` pair with their opposites in arm() of link.c.
 * `asleep` is cleared, which spares other writers the system call, only once our byte has gone: the
 * sleeper may have closed this link, or we may die first. */
void shm_ring_doorbell(struct shm_link *shm) {
    atomic_fetch_or(&shm->doorbell->rung, shm->our_bit);
    uint64_t sleep = atomic_load(&shm->doorbell->asleep);
    if (!sleep)
        return;
    if (!shm->connection)
        poll_set_wake(shm->poll_set);
    else if (send(shm->connection->socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) != 1)
        return;
    atomic_compare_exchange_strong(&shm->doorbell->asleep, &sleep, 0);
}

void shm_await_room(struct shm_link *shm) {
    if (list_empty(&shm->refused))
        list_append(&shm->links->refused, &shm->refused);
}

void shm_link_free(struct shm_link *shm) {
    segment_unmap(shm->pair, shm->pair_size);
    if (shm->connection)
        segment_unmap(shm->doorbell, shm->doorbell_size);
    free(shm);
}

void shm_hang_up(struct shm_link *shm) {
    if (shm->connection) {
        shutdown(shm->connection->socket, SHUT_RDWR); /* a child may hold the socket too */
        cm_worker_hang_up(shm->poll_set->transports.cm_worker, shm->connection);
    }
    shm_link_free(shm);
}
