/* Which path a body takes: by what the link and the buffer allow, by size, and by measurement. */
#include <stdio.h>

#include "core/context.h"
#include "proto/xfer/xfer.h"

enum { CMA_ACCESS_MIN = 64 << 10 };
enum { TRIAL_PERIOD = 2048 }; /* bodies from one trial to the next, since cores move about */

/* The least size for a NIC. A batch's is that of its first piece. */
static const uint64_t nic_min[XFER_USES] = {
    [XFER_MESSAGE] = 64 * KIB,   /* below it, copies cost less than registration */
    [XFER_PUT] = LINK_MIN_FRAME, /* one frame ends at once, and a word in it stays one store */
    [XFER_GET] = 1,
    [XFER_BATCH] = 512, /* smaller pieces are better packed into frames */
};

static bool nic_reaches(const struct span *span) {
    return !span->layout || (span_device(span) && span_device(span)->direct && !span->shape);
}

bool xfer_cma_allowed(const weft_peer *peer, const struct span *local) {
    return link_has(peer->link, LINK_CMA) && !peer->paths.cannot_read && !span_device(local) &&
           peer->worker->context->settings.shm_copy != SHM_COPY_PIPELINE;
}

/* A message is here because it is large. A smaller access is quicker through the ring than by a
 * system call, in which the kernel pins the pages of each piece anew. */
static bool cma_may_pay(const weft_peer *peer, enum xfer_use use, const struct span *local,
                        uint64_t size, uint64_t pieces) {
    return use == XFER_MESSAGE || (size >= XFER_CMA_PIECE_MIN && size >= CMA_ACCESS_MIN / pieces &&
                                   xfer_cma_allowed(peer, local));
}

enum xfer_path xfer_choose(const weft_peer *peer, enum xfer_use use, const struct span *local,
                           uint64_t size, uint64_t pieces, unsigned offered) {
    if (link_has(peer->link, LINK_CMA)) {
        if ((offered & XFER_GPU_IPC) && span_device(local))
            return XFER_GPU_IPC;
        if ((offered & XFER_CMA) && !local->layout && !peer->paths.cannot_read &&
            cma_may_pay(peer, use, local, size, pieces))
            return XFER_CMA;
    }
    if ((offered & XFER_NIC) && link_has(peer->link, LINK_RDMA) && size >= nic_min[use] &&
        nic_reaches(local))
        return XFER_NIC;
    return XFER_FRAMES;
}

/* ---- Trials of CMA against the ring ---- */

static unsigned size_class(uint64_t size) {
    unsigned index = 0;
    for (uint64_t limit = 128 * KIB; size >= limit && index < SIZE_CLASSES - 1; limit *= 4)
        index++;
    return index;
}

/* Of each path. A ring is at its speed only after some laps, which takes more runs of less. */
static unsigned trial_runs(uint64_t size) {
    return (unsigned)max_u64(4, 24 >> size_class(size));
}

static void forget_times(struct trials *trials) {
    for (int path = 0; path < PATHS; path++)
        trials->best[path] = UINT32_MAX;
}

bool xfer_trial_begin(weft_peer *peer, uint64_t size, struct xfer_trial *trial) {
    struct paths *paths = &peer->paths;
    struct trials *trials = &paths->classes[size_class(size)];
    unsigned turn = trials->transfers % TRIAL_PERIOD;
    bool timed = turn < PATHS * trial_runs(size);
    if (paths->in_trial || (timed && paths->running) || !list_empty(&paths->parked))
        return false;
    trials->transfers++;
    trial->path = timed ? (enum path)(turn / trial_runs(size)) : trials->chosen;
    if (!turn)
        forget_times(trials);
    if (timed) {
        paths->in_trial = true;
        trial->start = max_u64(worker_now(peer->worker), 1);
    }
    return true;
}

static void record(weft_peer *peer, struct trials *trials, uint64_t size,
                   const struct xfer_trial *trial) {
    uint64_t took = worker_now(peer->worker) - trial->start;
    uint32_t *best = &trials->best[trial->path];
    *best = (uint32_t)min_u64(*best, took * 64 / (size / KIB + 1));
    trials->chosen = PATH_DIRECT;
    for (enum path path = PATH_STREAMED; path < PATHS; path++)
        if (trials->best[path] < trials->best[trials->chosen])
            trials->chosen = path;
}

void xfer_trial_record(weft_peer *peer, uint64_t size, const struct xfer_trial *trial) {
    struct trials *trials = &peer->paths.classes[size_class(size)];
    record(peer, trials, size, trial);
    if (trials->transfers != PATHS * trial_runs(size))
        return;
    char path[48];
    (void)snprintf(path, sizeof path, "%s copies near %llu KiB",
                   trials->chosen == PATH_DIRECT ? "direct" : "pipelined",
                   (unsigned long long)(size / KIB));
    notes_use(&peer->notes, path,
              "at first, direct ones reach %.1f GB/s and pipelined %.1f, or %.1f past the caches",
              65536.0 / (trials->best[PATH_DIRECT] + 1.0),
              65536.0 / (trials->best[PATH_STREAMED] + 1.0),
              65536.0 / (trials->best[PATH_UNCACHED] + 1.0));
}

/* The ring goes first, and serves until it has been timed. A timed turn counts only once it has its
 * time, so a target that is away for a while does not decide the trial. */
struct xfer_trial xfer_access_trial_begin(weft_peer *peer, struct trials classes[SIZE_CLASSES],
                                          uint64_t size, bool alone) {
    struct trials *trials = &classes[size_class(size)];
    unsigned turn = trials->transfers % TRIAL_PERIOD;
    bool due = turn < ACCESS_PATHS * trial_runs(size);
    if (peer->worker->context->settings.shm_copy == SHM_COPY_DIRECT)
        return (struct xfer_trial){.path = PATH_DIRECT};
    if (due && alone)
        return (struct xfer_trial){max_u64(worker_now(peer->worker), 1),
                                   turn < trial_runs(size) ? PATH_STREAMED : PATH_DIRECT};
    trials->transfers += !due;
    return (struct xfer_trial){.path = trials->transfers ? trials->chosen : PATH_STREAMED};
}

void xfer_access_trial_record(weft_peer *peer, struct trials classes[SIZE_CLASSES], uint64_t size,
                              const struct xfer_trial *trial) {
    struct trials *trials = &classes[size_class(size)];
    if (trials->transfers++ % TRIAL_PERIOD == 0)
        forget_times(trials);
    record(peer, trials, size, trial);
}
