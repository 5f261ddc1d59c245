/* src/transport/shm/ring.h: five frames through two slots. The reader sees whole frames in order, and the
 * writer never overwrites one that is being read. */
#define THREADS 2
#define PLACES 5
#define HISTORY 7
#include "memory.pml"

#define FRAMES 5
#define WORD(frame) ((frame) % 2)
#define BYTES(frame) (2 + (frame) % 2)
#define READ 4

#ifndef PUBLISH
#define PUBLISH SYNC
#endif
#ifndef PEEK
#define PEEK SYNC
#endif
#ifndef REPORT
#define REPORT SYNC
#endif
#ifndef REFRESH
#define REFRESH SYNC
#endif

active proctype writer() {
    byte at, read;
    do
    :: at == FRAMES -> break
    :: at < FRAMES && at - read == 2 -> load(0, READ, read, REFRESH)
    :: else -> touch(0, BYTES(at)); store(0, WORD(at), at + 1, PUBLISH); at++
    od
}

active proctype reader() {
    byte at, word, reported;
    do
    :: at == FRAMES -> break
    :: at > reported -> store(1, READ, at, REPORT); reported = at
    :: at < FRAMES ->
        load(1, WORD(at), word, PEEK);
        assert(word <= at + 1);
        if :: word == at + 1 -> touch(1, BYTES(at)); at++ :: else fi
    od
}
