/* The doorbell of src/transport/shm, of a worker that is thread 0. The datagram goes through the
 * kernel, which orders it. */
bool byte_waits;
View by_kernel;

/* shm_wake_peer() */
inline wake(me) {
    load(me, ASLEEP, nap, SEQ_CST);
    if
    :: nap ->
        d_step { byte_waits = true; join(by_kernel, view[me]); skip };
        update(me, ASLEEP, seen, (seen == nap -> 0 : seen))
    :: else
    fi;
    seen = 0;
    nap = 0
}

inline hush() {
    d_step { byte_waits = false; join(view[0], by_kernel); skip }
}

/* If nobody ever sends the datagram, spin reports an invalid end state. */
inline sleep() {
    d_step { byte_waits; join(view[0], by_kernel); skip }
}

/* fence_writers() without membarrier: the sleep is short, and afterwards every store that was made
 * before it is seen. That is assumed of the hardware, not proved. */
inline short_sleep() {
    d_step {
        for (each : 0 .. PLACES - 1) { view[0].at[each] = place[each].newest }
        for (other : 1 .. THREADS - 1) { join(view[other], view[0]) }
        skip
    }
}
