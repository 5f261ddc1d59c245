/* report() and shm_arm() of src/transport/shm/recv.c. A writer that sleeps for room in a ring of one frame
 * is woken each time that the reader has made some. */
#define THREADS 2
#define PLACES 4
#define HISTORY 8
#include "memory.pml"

#define WORD 0
#define ASLEEP 1
#define READ 2
#define WANTS_ROOM 3
#define FRAMES 3
#define ARMS 3
#include "bell.pml"

active proctype writer() {
    byte at, read, arms;
    do
    :: at == FRAMES || arms == ARMS -> break
    :: at < FRAMES && arms < ARMS && at == read -> at++; store(0, WORD, at, SYNC)
    :: else ->
        arms++;
        hush();
        store(0, ASLEEP, arms, SEQ_CST);
        store(0, WANTS_ROOM, 1, SEQ_CST);
        fence_heavy(0);
        load(0, READ, read, SYNC);
#ifdef SECOND_LOOK
        if :: at != read -> short_sleep(); load(0, READ, read, SYNC) :: else fi;
#endif
        if :: at != read -> sleep() :: else fi
    od
}

active proctype reader() {
    byte at, word, wanted, seen, nap;
end:
    do
    :: place[WORD].newest > at ->
        load(1, WORD, word, SYNC);
        if
        :: word > at ->
            at++;
            store(1, READ, at, SYNC);
            fence_light(1);
            load(1, WANTS_ROOM, wanted, RELAXED);
            if :: wanted -> update(1, WANTS_ROOM, wanted, 0) :: else fi;
            if :: wanted -> wake(1) :: else fi
        :: else
        fi
    od
}
