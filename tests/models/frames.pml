/* publish(), poll_links() and arm() of src/transport/shm/link.c. A reader that polls rings, stops polling
 * them and sleeps at any moment is woken for every frame. */
#define THREADS (1 + WRITERS)
#define PLACES (2 + 2 * WRITERS)
#define HISTORY 8
#include "memory.pml"

#define RUNG 0
#define ASLEEP 1
#define WORD(link) (2 + 2 * (link))
#define POLLED(link) (3 + 2 * (link))
#define FRAMES (2 / WRITERS) /* of each writer */
#define ARMS 2               /* after so many, the reader only polls */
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
        if :: !polled -> ring_bell(_pid + 1, 1 << _pid) :: else -> polled = 0 fi
    od
}

active proctype reader() {
    byte taken[WRITERS], total, due, hot, arms, link, word, rung;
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
        load(0, RUNG, rung, RELAXED);
        if :: rung -> update(0, RUNG, rung, 0) :: else fi;
        due = due | rung;
        for (link : 0 .. WRITERS - 1) {
            if
            :: (due | hot) & 1 << link ->
                load(0, WORD(link), word, SYNC);
                if
                :: word > taken[link] -> taken[link]++; total++; due = due | 1 << link
                :: else -> due = due & ~(1 << link)
                fi
            :: else
            fi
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
        if :: hot -> fence_heavy(0) :: else fi;
        update(0, RUNG, rung, 0);
        due = due | rung | hot;
        hot = 0;
        for (link : 0 .. WRITERS - 1) {
            if
            :: due & 1 << link ->
                load(0, WORD(link), word, SYNC);
                if :: word > taken[link] :: else -> due = due & ~(1 << link) fi
            :: else
            fi
        }
#ifdef HUSH_LAST
        hush();
#endif
        word = 0;
        rung = 0;
        if :: !due -> sleep() :: else fi
    od
}
