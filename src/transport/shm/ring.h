/* One direction of a link in memory: a ring of slots, and a ring of bytes for what does not fit in
 * a slot. One side fills both; the other only says now and then how far it has read.
 *
 * A frame has a cache line of two slots to itself, so that a reader who keeps up never takes a line
 * from its writer twice. In a burst, where moving lines is the cost, two short frames share one. */
#pragma once

#include <stdatomic.h>

#include "base/lines.h"

enum {
    RING_SLOTS = 2048,
    RING_SLOT_ROOM = 24,
    RING_LINE_ROOM = 56,
    RING_BYTES = 256 << 10,
    RING_PIECE = 32 << 10,
    RING_FRAME_MAX = RING_PIECE + 64,
    /* Flags in a slot's size. */
    RING_UNCACHED = 1 << 28, /* the bytes were written past the caches, so none is claimed */
    RING_BODY = 1 << 29,     /* the slot has an id and an offset, for the bytes */
    RING_SHARED = 1 << 30,   /* the next slot is in use, be it in this line or the next */
    RING_FLAGS = RING_UNCACHED | RING_BODY | RING_SHARED,
};

struct ring_slot {
    /* The slot's number plus one in the low half, and the size in the high half. */
    _Alignas(32) _Atomic uint64_t word;
    uint64_t bytes[RING_SLOT_ROOM / 8];
};

/* Counts since the start. They wrap. */
struct ring_place {
    uint32_t slots, bytes;
};

struct ring {
    APART _Atomic uint64_t read;   /* a ring_place */
    APART _Atomic uint32_t polled; /* the reader fences for both before it sleeps */
    _Atomic uint32_t wants_room;   /* the writer sleeps until `read` moves */
    APART struct ring_slot slots[RING_SLOTS];
    APART char bytes[RING_BYTES];
};

/* What one side keeps to itself. `read` is the place last published. */
struct ring_end {
    struct ring *ring;
    struct ring_place at, read;
};

/* Where `size` bytes go: on a line of their own, and never round the end. */
static inline uint32_t ring_start(uint32_t at, uint32_t size) {
    return at % RING_BYTES + size > RING_BYTES ? (uint32_t)round_up(at, RING_BYTES) : at;
}

static inline struct ring_slot *ring_slot(const struct ring_end *end) {
    return &end->ring->slots[end->at.slots % RING_SLOTS];
}

/* Where a short frame lies, and how long it may be there. */
static inline char *ring_inline(struct ring_slot *slot) {
    return (char *)slot + sizeof slot->word;
}

static inline uint32_t ring_inline_room(const struct ring_end *end) {
    return end->at.slots % 2 ? RING_SLOT_ROOM : RING_LINE_ROOM;
}

static inline void ring_pass_slot(struct ring_end *end, uint32_t size) {
    end->at.slots += size & RING_SHARED ? 1 : 2;
}

static inline char *ring_bytes(const struct ring_end *end, uint32_t size) {
    return end->ring->bytes + ring_start(end->at.bytes, size) % RING_BYTES;
}

static inline void ring_pass_bytes(struct ring_end *end, uint32_t size) {
    end->at.bytes = ring_start(end->at.bytes, size) + (uint32_t)round_up(size, 64);
}

/* ---- The writer ---- */

/* For a slot and `size` bytes beside it, as far as the writer knows. */
static inline bool ring_has_room(const struct ring_end *end, uint32_t size) {
    return end->at.slots - end->read.slots < RING_SLOTS - 2 &&
           (!size || ring_start(end->at.bytes, size) + size - end->read.bytes <= RING_BYTES);
}

/* Learns how far the reader is. Returns whether it has moved. */
static inline bool ring_refresh(struct ring_end *end) {
    /* Pairs with the store in ring_report(). */
    uint64_t read = atomic_load_explicit(&end->ring->read, memory_order_acquire);
    bool moved = (uint32_t)read != end->read.slots;
    end->read = (struct ring_place){(uint32_t)read, (uint32_t)(read >> 32)};
    return moved;
}

/* Asks for a line that a burst will soon reach, unless the reader may still need it. */
static inline void ring_fetch_ahead(const struct ring_end *end) {
    enum { AHEAD = 32 };
    const void *line = &end->ring->slots[(end->at.slots + AHEAD) % RING_SLOTS];
    if (end->at.slots - end->read.slots >= RING_SLOTS - AHEAD - 2)
        return;
#ifdef __x86_64__
    __asm__ volatile("prefetchw (%0)" : : "r"(line));
#else
    __builtin_prefetch(line, 1);
#endif
}

/* `share` offers the rest of the line to the next frame; this one must fit in its slot. */
static ALWAYS_INLINE void ring_publish(struct ring_end *end, uint32_t size, bool share) {
    struct ring_slot *slot = ring_slot(end);
    uint32_t number = end->at.slots;
    if (number % 2) {
        size |= RING_SHARED;
    } else if (share) {
        size |= RING_SHARED;
        /* Old bytes there could pass for the next number. */
        atomic_store_explicit(&slot[1].word, number, memory_order_relaxed);
    }
    /* Pairs with the load in ring_peek(). */
    atomic_store_explicit(&slot->word, (uint64_t)size << 32 | (number + 1), memory_order_release);
    ring_pass_slot(end, size);
}

/* ---- The reader ---- */

/* Whether the next slot is full, and its size if so. */
static inline bool ring_peek(const struct ring_end *end, uint32_t *size) {
    uint64_t word = atomic_load_explicit(&ring_slot(end)->word, memory_order_acquire);
    *size = (uint32_t)(word >> 32);
    return (uint32_t)word == end->at.slots + 1;
}

/* Only for a reader that is behind: one that keeps up would take the line from its writer. */
static inline void ring_read_ahead(const struct ring_end *end) {
    enum { AHEAD = 10 };
    __builtin_prefetch(&end->ring->slots[(end->at.slots + AHEAD) % RING_SLOTS]);
}

/* Claims the line that has just been passed, by a byte that is not of a slot's word. */
static inline void ring_claim_behind(const struct ring_end *end) {
    if (end->at.slots % 2 == 0)
        lines_claim(end->ring->slots[(end->at.slots - 1) % RING_SLOTS].bytes, 1);
}

/* What stays unreported is so little that any frame fits in a ring that has been read empty. */
static inline bool ring_report_due(const struct ring_end *end) {
    return end->at.slots - end->read.slots >= RING_SLOTS / 4 ||
           end->at.bytes - end->read.bytes >= RING_PIECE;
}

static inline void ring_report(struct ring_end *end) {
    end->read = end->at;
    atomic_store_explicit(&end->ring->read, (uint64_t)end->at.bytes << 32 | end->at.slots,
                          memory_order_release);
}
