/* The queue and the pool of src/transport/shm/mailbox.c, with the sleeps on both sides. Sender 0 may
 * stall for ever, or die, between any two of its steps. Still all frames of the others arrive, whole
 * and in order, and after a death no cell stays taken. These steps are sequentially consistent in
 * the C, or have a full fence between them, so plain variables do here. Each step has one access
 * to shared memory, beside private ones. Define SENDERS, and the FRAMES of each. */
#define RECEIVER SENDERS
#define UNLINKED 255

byte owner[3], next[3], frame[3]; /* of two cells; 0 is none */
byte queue, waiters;
bool any_waiter;
bool asleep[SENDERS + 1]; /* until the doorbell is rung */
bool halted, dead;
byte taken[SENDERS];

inline find_free_cell() {
    cell = (owner[1] -> 0 : 1);
    cell = (cell -> cell : (owner[2] -> 0 : 2))
}

active [SENDERS] proctype sender() provided (_pid != 0 || !halted) {
    byte sent, cell;
    do
    :: sent == FRAMES -> break
    :: sent < FRAMES ->
        find_free_cell();
        if
        :: d_step { cell && owner[cell]; cell = 0 }
        :: d_step { cell && !owner[cell]; owner[cell] = _pid + 1 };
            d_step { sent++; frame[cell] = 10 * _pid + sent };
#ifdef LINK_LATE /* the usual queue, which swaps first and links afterwards */
            byte before;
            d_step { next[cell] = UNLINKED; before = queue; queue = cell };
            d_step { next[cell] = before; before = 0; cell = 0 };
#else /* a compare-and-swap that fails changes nothing */
            d_step { next[cell] = queue; queue = cell; cell = 0 };
#endif
            asleep[RECEIVER] = false
        :: d_step { !cell; asleep[_pid] = true };
            waiters = waiters | 1 << _pid;
            any_waiter = true;
#ifndef NO_SECOND_SEARCH
            find_free_cell();
#endif
            d_step { cell || !asleep[_pid]; asleep[_pid] = false; cell = 0 }
        fi
    od
}

active proctype receiver() {
    byte cell, oldest, before, bits;
    bool gone, freed;
    do
    :: gone = dead && !freed; /* before the queue is taken */
        d_step { cell = queue; queue = 0 };
        do
        :: d_step {
                cell && next[cell] != UNLINKED;
                before = next[cell]; next[cell] = oldest; oldest = cell; cell = before; before = 0
            }
        :: !cell -> break
        od;
        do
        :: d_step {
                oldest;
                cell = oldest;
                oldest = next[cell];
                taken[owner[cell] - 1]++;
                assert(frame[cell] == 10 * (owner[cell] - 1) + taken[owner[cell] - 1]);
                frame[cell] = 0; next[cell] = 0; owner[cell] = 0; cell = 0
            }
        :: !oldest -> break
        od;
        atomic {
#ifndef NO_RECLAIM
            owner[1] = (gone && owner[1] == 1 -> 0 : owner[1]);
            owner[2] = (gone && owner[2] == 1 -> 0 : owner[2]);
#endif
            freed = freed || gone;
            gone = false
        };
        if
        :: d_step { any_waiter; any_waiter = false };
            d_step { bits = waiters; waiters = 0 };
            do
            :: d_step { bits & 1; asleep[0] = false; bits-- }
            :: d_step { (bits & 3) == 2; asleep[1] = false; bits = bits - 2 }
            :: d_step { bits == 4; asleep[2] = false; bits = 0 }
            :: !bits -> break
            od
        :: !any_waiter
        fi;
        asleep[RECEIVER] = true;
        if :: queue :: !queue -> (!asleep[RECEIVER] || (dead && !freed)) fi;
        asleep[RECEIVER] = false
    od
}

/* Once nothing can move, it checks the outcome. */
active proctype fate() {
    if
    :: halted = true
    :: d_step { halted = true; dead = true }
    :: skip
    fi;
    timeout;
    assert(taken[1] == FRAMES && taken[SENDERS - 1] == FRAMES);
    assert(halted || taken[0] == FRAMES);
    assert((halted && !dead) || (!owner[1] && !owner[2]))
}
