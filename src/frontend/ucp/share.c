/* Lends a worker to the MPI front end. Its state changes only inside MPI_Init. */
#include "frontend/shared_worker.h"
#include "frontend/ucp/objects.h"

static atomic_bool reserving, for_threads;
static ucp_worker_h _Atomic reserved;

static void reserve(bool threads) {
    for_threads = threads;
    reserving = true;
}

void share_note_created(ucp_worker_h worker) {
    if (!reserving || reserved)
        return;
    reserved = worker;
    worker->locked |= for_threads;
}

void share_note_destroyed(ucp_worker_h worker) {
    if (reserved == worker)
        reserved = NULL;
}

static void lock(void *worker) {
    worker_lock(worker);
}

static void unlock(void *worker) {
    worker_unlock(worker);
}

static struct shared_worker borrow(void) {
    ucp_worker_h worker = reserved;
    reserving = false;
    if (!worker)
        return (struct shared_worker){0};
    if (!worker->locked)
        return (struct shared_worker){.weft = worker->weft};
    return (struct shared_worker){worker->weft, lock, unlock, worker};
}

const struct worker_lender weft_ucp_lender = {reserve, borrow};
