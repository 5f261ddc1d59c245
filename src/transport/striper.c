/* The estimate of a path's bandwidth, and the choice of a path for each piece. */
#include "transport/striper.h"

#include <math.h>

#include "base/common.h"

enum {
    HISTORY = 2 << 20, /* the bytes over which a speed is taken */
    BURST = 256 << 10, /* so much may pass an idle path faster than its speed */
    SAMPLE_SLACK = 128 << 10,
    SLOWDOWN_MAX = 8, /* of one sample against the estimate */
    SHARE_MAX = 8 << 20,
    PROBE_AFTER_STEP = 512 << 10,
    PROBE_AFTER_MAX = 128 << 20,
};

static void decay(struct stripe_path *path, double factor) {
    path->bytes *= factor;
    path->time *= factor;
}

unsigned stripe_choose(struct stripe_path *const *paths, unsigned among, uint64_t piece,
                       uint64_t *share) {
    bool measured = true;
    for (unsigned rest = among; rest; rest &= rest - 1)
        measured &= paths[__builtin_ctz(rest)]->speed > 0;
    double first = INFINITY;
    double second = INFINITY;
    unsigned best = 0;
    for (unsigned rest = among; rest; rest &= rest - 1) {
        unsigned i = (unsigned)__builtin_ctz(rest);
        double takes = (double)(paths[i]->in_flight + piece) / (measured ? paths[i]->speed : 1);
        if (takes < first) {
            second = first;
            first = takes;
            best = i;
        } else if (takes < second) {
            second = takes;
        }
    }
    if (share) {
        double more = (second - first) * (measured ? paths[best]->speed : 1);
        *share = piece + (more < SHARE_MAX ? (uint64_t)more : SHARE_MAX);
    }
    return best;
}

unsigned stripe_next_probe(struct stripe_path *const *paths, unsigned among, unsigned chosen,
                           uint64_t size) {
    unsigned due = chosen;
    paths[chosen]->passed_over = 0;
    for (unsigned rest = among & ~(1U << chosen); rest; rest &= rest - 1) {
        unsigned i = (unsigned)__builtin_ctz(rest);
        struct stripe_path *path = paths[i];
        if (path->in_flight)
            continue;
        path->passed_over += size;
        if (path->passed_over <= path->probe_after || due != chosen)
            continue;
        due = i;
        path->passed_over = 0;
        path->probe_after = min_u64(2 * path->probe_after + PROBE_AFTER_STEP, PROBE_AFTER_MAX);
        decay(path, 0.25); /* so that the probe outweighs old samples */
    }
    return due;
}

void stripe_delivered(struct stripe_path *path, uint64_t size, uint64_t now) {
    bool stale = path->stale;
    double time = (double)(now - path->since + 1);
    stripe_remove(path, size);
    path->since = now;
    /* What a path brings late, after an outage, says nothing of its speed. */
    if (stale)
        return;
    /* A long wait is more likely a worker that was away, at either end, than the path. */
    double most = SLOWDOWN_MAX * (double)(size + SAMPLE_SLACK) * path->time / (path->bytes + 1);
    path->time += path->speed > 0 && time > most ? most : time;
    path->bytes += (double)size;
    if (path->bytes > HISTORY)
        decay(path, HISTORY / path->bytes);
    if (path->in_flight && path->bytes <= BURST)
        return;
    double before = path->speed;
    path->speed = path->bytes / path->time;
    if (before > 0 && path->speed > 1.5 * before)
        path->probe_after = 0; /* it may be faster still */
}

void stripe_fail(struct stripe_path *path) {
    *path = (struct stripe_path){
        .in_flight = path->in_flight, .since = path->since, .stale = path->in_flight != 0};
}
