/* Matching for one channel: receives that wait for a message, and messages that wait for a receive.
 * Both are plain lists until a search gets long. Then there is a hash for each shape of receive in
 * use, a shape being a mask and whether the source is given. */
#pragma once

#include "core/protocol_state.h"
#include "proto/msg/message.h"

enum {
    MATCH_SHAPE_BITS = 3, /* the low bits of a hashed receive's `order` name its hash */
    MATCH_BUCKETS_KEPT =
        16 << 10, /* an empty hash keeps this many; a larger one is filled denser */
};

struct pattern {
    weft_peer *source; /* NULL for any */
    uint64_t tag, mask;
    uint32_t space;
};

static inline bool pattern_fits(struct pattern pattern, const weft_peer *source, uint64_t tag,
                                uint32_t space) {
    return !((pattern.tag ^ tag) & pattern.mask) && pattern.space == space &&
           (pattern.source == source || !pattern.source);
}

/* A posted receive keeps its pattern in the fields that its result will overwrite. */
static inline struct pattern op_pattern(const struct op *op) {
    return (struct pattern){op->source, op->tag, op->mask, op->space};
}

void match_init(struct matcher *matcher);
/* Both queues must be empty. */
void match_free(struct matcher *matcher);

struct op *match_search_receives(struct matcher *matcher, weft_peer *source, uint64_t tag,
                                 uint32_t space);
COLD void match_free_hash(struct match_hash *hash);
/* Moves the posted receives from `source` in `*space` to a list. NULL for either stands for all. */
void match_extract_receives(struct matcher *matcher, const weft_peer *source, const uint32_t *space,
                            struct list *to);
/* Whether a posted receive or a failed probe may be waiting for this source. */
bool match_awaits(struct matcher *matcher, const weft_peer *source);

/* The oldest receive that takes such a message, or NULL. It stays posted. */
static ALWAYS_INLINE struct op *match_find_receive(struct matcher *matcher, weft_peer *source,
                                                   uint64_t tag, uint32_t space) {
    if (LIKELY(!matcher->hashed)) {
        if (list_empty(&matcher->posted))
            return NULL;
        struct op *first = op_of(matcher->posted.next);
        if (LIKELY(pattern_fits(op_pattern(first), source, tag, space)))
            return first;
    }
    return match_search_receives(matcher, source, tag, space);
}

static ALWAYS_INLINE void match_remove_receive(struct matcher *matcher, struct op *op) {
    list_remove(&op->node);
    if (LIKELY(!(op->bits & OP_HASHED)))
        return;
    struct match_hash *hash = &matcher->by_receive[op->order % (1 << MATCH_SHAPE_BITS)];
    op->bits &= (uint16_t)~OP_HASHED;
    matcher->hashed--;
    if (!--hash->count && hash->capacity > MATCH_BUCKETS_KEPT)
        match_free_hash(hash);
}

void match_add_message(struct matcher *matcher, weft_message *message);
/* The oldest message that fits, or NULL. It stays in the queue. */
weft_message *match_find_message(struct matcher *matcher, const struct pattern *pattern);
/* Puts `new`, which has the same envelope, in the place of `old`. */
void match_replace_message(weft_message *old, weft_message *new);
void match_remove_message(struct matcher *matcher, weft_message *message);
