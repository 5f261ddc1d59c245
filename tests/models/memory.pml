/* Weak memory, after C11. A location keeps every value that was ever stored in it, and a thread has a
 * view: for each location, the oldest value that it may still load. So a load can be stale, and
 * stores can be seen out of order, unless release and acquire or a fence carry a view across.
 * Define THREADS, PLACES and HISTORY first. */
#define RELAXED 0
#define SYNC 1    /* acquire for a load, release for a store */
#define SEQ_CST 2

typedef View { byte at[PLACES] }
typedef Place { byte newest; byte value[HISTORY]; View carried[HISTORY] }

Place place[PLACES];
View view[THREADS];
View agreed; /* what sequentially consistent accesses and fences have settled */
hidden byte each, other;

inline join(into, from) {
    for (each : 0 .. PLACES - 1) {
        into.at[each] = (from.at[each] > into.at[each] -> from.at[each] : into.at[each])
    }
}

inline append(me, where, what, order) {
    place[where].newest++;
    place[where].value[place[where].newest] = what;
    view[me].at[where] = place[where].newest;
    if :: order != RELAXED -> join(place[where].carried[place[where].newest], view[me]) :: else fi;
    if :: order == SEQ_CST -> agreed.at[where] = place[where].newest :: else fi
}

inline take(me, where, result, order) {
    result = place[where].value[view[me].at[where]];
    other = view[me].at[where];
    if :: order != RELAXED -> join(view[me], place[where].carried[other]) :: else fi
}

inline store(me, where, what, order) {
    d_step { append(me, where, what, order); skip }
}

inline load(me, where, result, order) {
    atomic {
        do
        :: view[me].at[where] < place[where].newest -> view[me].at[where]++
        :: order != SEQ_CST || view[me].at[where] >= agreed.at[where] -> break
        od;
        skip;
        d_step { take(me, where, result, order); skip }
    }
}

/* A sequentially consistent read-modify-write. `what` may use `old`. */
inline update(me, where, old, what) {
    d_step {
        view[me].at[where] = place[where].newest;
        take(me, where, old, SEQ_CST);
        append(me, where, what, SEQ_CST);
        skip
    }
}

inline fence_in(thread) {
    join(agreed, view[thread]);
    join(view[thread], agreed)
}

inline fence_full(me) {
    d_step { fence_in(me); skip }
}

/* The pair of src/base/fence.h. With membarrier, the heavy one fences inside every thread, wherever
 * that is at the moment, and the light one is nothing. */
inline fence_light(me) {
#if MEMBARRIER || defined(NO_LIGHT_FENCE)
    skip
#else
    d_step { fence_in(me); skip }
#endif
}

inline fence_heavy(me) {
#ifdef NO_HEAVY_FENCE
    skip
#else
    d_step {
        fence_in(me);
#if MEMBARRIER
        for (other : 0 .. THREADS - 1) { fence_in(other) }
        fence_in(me);
#endif
        skip
    }
#endif
}

/* An access to plain memory. It races unless every earlier one is in this thread's view. */
inline touch(me, where) {
    d_step {
        assert(view[me].at[where] == place[where].newest);
        append(me, where, 0, RELAXED);
        skip
    }
}
