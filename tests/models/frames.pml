/* publish() of src/transport/shm/send.c, and shm_arm() of recv.c. A reader that has hot rings, cools
 * them and sleeps at any moment is woken for every frame. */
#define THREADS (1 + WRITERS)
#define PLACES (1 + 2 * WRITERS)
#define HISTORY 8
#include "memory.pml"

#define ASLEEP 0
#define WORD(link) (1 + 2 * (link))
#define POLLED(link) (2 + 2 * (link))
#define FRAMES (2 / WRITERS) /* of each writer */
#define ARMS 3               /* after so many, the reader only polls */
#include "bell.pml"

active [WRITERS] proctype writer() {
    byte sent, polled, seen, nap;
    do
    :: sent == FRAMES -> break
    :: else ->
        sent++;
        store(_pid + 1, WORD(_pid), sent, SYNC);
        fence_light(_pid + 1);
        load(_pid + 1, POLLED(_pid), polled, RELAXED);
        if
        :: !polled ->
#ifndef NO_COLD_FENCE
            fence_full(_pid + 1);
#endif
            wake(_pid + 1)
        :: else -> polled = 0
        fi
    od
}

active proctype reader() {
    byte taken[WRITERS], total, hot, arms, link, word;
    bool work;
    /* Any links may have been hot for some time. */
    atomic {
        for (link : 0 .. WRITERS - 1) {
            if
            :: hot = hot | 1 << link;
                store(0, POLLED(link), 1, RELAXED);
                view[link + 1].at[POLLED(link)] = 1
            :: skip
            fi
        }
    }
    do
    :: total == WRITERS * FRAMES || arms == ARMS -> break
    :: else ->
        /* A poll, which may come too early for everything. */
        for (link : 0 .. WRITERS - 1) {
            load(0, WORD(link), word, SYNC);
            if :: word > taken[link] -> taken[link]++; total++ :: else fi
        }
        if :: total == WRITERS * FRAMES -> break :: else fi;

        arms++;
#ifndef HUSH_LAST
        hush();
#endif
        for (link : 0 .. WRITERS - 1) {
            if :: hot & 1 << link -> store(0, POLLED(link), 0, RELAXED) :: else fi
        }
        store(0, ASLEEP, arms, SEQ_CST);
        if :: hot -> fence_heavy(0) :: else -> fence_full(0) fi;
        work = false;
        for (link : 0 .. WRITERS - 1) {
            load(0, WORD(link), word, SYNC);
            work = work || word > taken[link]
        }
#ifdef HUSH_LAST
        hush();
#endif
        word = 0;
#ifdef SECOND_LOOK
        if :: hot -> short_sleep(); work = true :: else fi;
#endif
        hot = 0;
        if :: !work -> sleep() :: else fi
    od
}
