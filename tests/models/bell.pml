/* The bell of src/transport/shm/link.c, of a worker that is thread 0. The byte on the socket goes through
 * the kernel, which orders it. */
bool byte_waits;
View by_kernel;

inline ring_bell(me, mask) {
    update(me, RUNG, seen, seen | mask);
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

/* If nobody ever sends the byte, spin reports an invalid end state. */
inline sleep() {
    d_step { byte_waits; join(view[0], by_kernel); skip }
}
