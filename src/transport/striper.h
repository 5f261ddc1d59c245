/* The striper spreads a body over several paths to one peer: TCP rails, or RDMA lanes. It estimates
 * each path's bandwidth, gives each piece to the path that will finish it first, and says when an
 * unused path is to be probed. The transport moves the bytes, and sends again what a path loses.
 *
 * It reads no clock. A set of paths is an array, and a mask with a bit for each that counts. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* It starts as zeros. */
struct stripe_path {
    uint64_t in_flight; /* bytes */
    double speed;       /* in bytes a nanosecond; 0 until it is measured, and after a failure */
    double bytes, time; /* lately delivered, and how long it was busy with them */
    uint64_t since;     /* its last timed delivery, or the end of its last idle time */
    bool stale;         /* what is in flight was sent before a failure */
    uint64_t passed_over, probe_after; /* in bytes that went elsewhere */
};

/* The index of the path that will finish a piece first. While the speed of any is unknown, they
 * count as equal. `*share`, unless NULL, is how much it can take before another would be faster.
 * `among` is not 0. */
unsigned stripe_choose(struct stripe_path *const *paths, unsigned among, uint64_t piece,
                       uint64_t *share);
/* After `size` bytes have been given to `chosen`: an idle path that is due for a probe, or else
 * `chosen`. The caller sends a piece on it. A path that stays unused is probed ever more rarely. */
unsigned stripe_next_probe(struct stripe_path *const *paths, unsigned among, unsigned chosen,
                           uint64_t size);

/* Before bytes are added to a path with none in flight. */
static inline void stripe_start_timing(struct stripe_path *path, uint64_t now) {
    path->since = now;
}

static inline void stripe_add(struct stripe_path *path, uint64_t size) {
    path->in_flight += size;
}

/* For bytes that have failed, or that say nothing of the path's speed. */
static inline void stripe_remove(struct stripe_path *path, uint64_t size) {
    path->in_flight -= size;
    path->stale &= path->in_flight != 0;
}

/* For all the bytes that are found to have arrived at one time. */
void stripe_delivered(struct stripe_path *path, uint64_t size, uint64_t now);
/* Forgets its speed. It is due for a probe once nothing is in flight. */
void stripe_fail(struct stripe_path *path);
