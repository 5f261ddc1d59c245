/* The ring of replay.h. It starts small, and is used from its start again whenever it is empty. */
#include "transport/tcp/replay.h"

#include <stdlib.h>
#include <string.h>

enum {
    CAPACITY_MIN = 1 << 10,
    CAPACITY_BUSY = 64 << 10, /* a ring that fills grows to this, to make trims rare */
    LARGE_WRITE = 32 << 10,   /* a trim costs less than copying this much */
};

bool replay_wants_trim(const struct replay *replay, size_t size) {
    return size >= LARGE_WRITE || replay->end - replay->start + size > replay->capacity;
}

void replay_trim(struct replay *replay, uint64_t acknowledged) {
    replay->start = max_u64(replay->start, min_u64(acknowledged, replay->end));
    if (replay->start == replay->end)
        replay->origin = replay->end;
}

/* The bytes from `position` to the end of what is kept, or of the ring. */
static struct iovec kept_from(const struct replay *replay, uint64_t position) {
    size_t index = (position - replay->origin) & (replay->capacity - 1);
    return (struct iovec){replay->bytes + index,
                          min_u64(replay->end - position, replay->capacity - index)};
}

struct iovec replay_next(const struct replay *replay) {
    return kept_from(replay, replay->resent);
}

static bool grow(struct replay *replay, size_t needed) {
    size_t capacity = max_u64(2 * replay->capacity, CAPACITY_MIN);
    while (capacity < needed)
        capacity *= 2;
    char *bytes = malloc(capacity);
    if (!bytes)
        return false;
    for (uint64_t at = replay->start; at < replay->end;) {
        struct iovec part = kept_from(replay, at);
        memcpy(bytes + (at - replay->start), part.iov_base, part.iov_len);
        at += part.iov_len;
    }
    free(replay->bytes);
    replay->bytes = bytes;
    replay->capacity = capacity;
    replay->origin = replay->start;
    return true;
}

static void append(struct replay *replay, const char *bytes, size_t size) {
    size_t index = (replay->end - replay->origin) & (replay->capacity - 1);
    size_t first = min_u64(size, replay->capacity - index);
    memcpy(replay->bytes + index, bytes, first);
    if (first < size)
        memcpy(replay->bytes, bytes + first, size - first);
    replay->end += size;
}

void replay_add(struct replay *replay, const struct iovec *parts, size_t size,
                uint64_t acknowledged) {
    uint64_t end = replay->resent = replay->end + size;
    bool filled = end - replay->start > replay->capacity;
    size_t skipped = max_u64(acknowledged, replay->end) - replay->end;
    replay->end += skipped;
    replay_trim(replay, acknowledged);
    size_t needed = end - replay->start;
    bool short_of_room = needed > replay->capacity;
    if (needed && (short_of_room || (filled && replay->capacity < CAPACITY_BUSY)) &&
        !grow(replay, needed) && short_of_room)
        replay->start = replay->end = replay->origin = end;
    for (; replay->end < end; parts++) {
        size_t from = min_u64(skipped, parts->iov_len);
        skipped -= from;
        append(replay, (const char *)parts->iov_base + from,
               min_u64(parts->iov_len - from, end - replay->end));
    }
}

void replay_clear(struct replay *replay) {
    free(replay->bytes);
    *replay = (struct replay){
        .start = replay->end, .end = replay->end, .resent = replay->end, .origin = replay->end};
}
