/* The long searches of matching, and the hashes behind them. A hash only speeds a search up: when
 * there is no memory for it, or no slot for its shape, the list is searched instead. */
#include "proto/msg/match.h"

#include <stdlib.h>

#include "core/peer.h"

enum {
    SCAN_MAX = 16,
    BUCKETS_MIN = 64,
    BLOCK_ENTRIES = 512,
};

/* A message's place in one hash. */
struct index_entry {
    struct list node;
    weft_message *message;
    struct index_entry *next; /* of the same message, or spare */
};

struct index_block {
    struct index_block *next;
    struct index_entry entries[BLOCK_ENTRIES];
};

static ALWAYS_INLINE struct list *bucket_for(const struct match_hash *hash, const weft_peer *source,
                                             uint64_t tag, uint32_t space) {
    /* Tags that count up get neighbouring buckets, which the cache likes, and rarely share one. */
    uint64_t key = tag & hash->mask;
    key = key >> hash->turn | key << (-hash->turn & 63);
    uint64_t rest = ((hash->directed ? source->identity : 0) + space) * 0x9e3779b97f4a7c15U;
    return &hash->buckets[(hash_u64((key & -hash->capacity) ^ rest) + key) & (hash->capacity - 1)];
}

static struct list *receive_bucket(const struct match_hash *hash, struct list *node) {
    const struct op *op = op_of(node);
    return bucket_for(hash, op->source, op->tag, op->space);
}

static struct list *entry_bucket(const struct match_hash *hash, struct list *node) {
    const weft_message *message = CONTAINER_OF(node, struct index_entry, node)->message;
    return bucket_for(hash, message->source, message->tag, message->space);
}

typedef struct list *bucket_of(const struct match_hash *hash, struct list *node);

static void hash_grow(struct match_hash *hash, bucket_of *bucket) {
    struct match_hash grown = *hash;
    grown.capacity = max_u64(BUCKETS_MIN, 2 * hash->capacity);
    grown.buckets = malloc(grown.capacity * sizeof *grown.buckets);
    if (!grown.buckets)
        return;
    for (size_t i = 0; i < grown.capacity; i++)
        list_init(&grown.buckets[i]);
    for (size_t i = 0; i < hash->capacity; i++)
        for (struct list *node; (node = list_pop(&hash->buckets[i]));)
            list_append(bucket(&grown, node), node);
    free(hash->buckets);
    *hash = grown;
}

/* False if there are no buckets at all. */
static ALWAYS_INLINE bool hash_make_room(struct match_hash *hash, bucket_of *bucket) {
    if (hash->count >= hash->capacity * (hash->capacity < MATCH_BUCKETS_KEPT ? 1 : 4))
        hash_grow(hash, bucket);
    return hash->buckets != NULL;
}

void match_free_hash(struct match_hash *hash) {
    free(hash->buckets);
    *hash = (struct match_hash){0};
}

static bool hash_has_shape(const struct match_hash *hash, const struct pattern *pattern) {
    return hash->mask == pattern->mask && hash->directed == (pattern->source != NULL);
}

/* For an empty hash. `change` has the bits in which two neighbours' tags differ. */
static void hash_set_shape(struct match_hash *hash, const struct pattern *pattern,
                           uint64_t change) {
    change &= pattern->mask;
    hash->turn = change ? (uint8_t)__builtin_ctzll(change) : 0;
    hash->mask = pattern->mask;
    hash->directed = pattern->source != NULL;
}

void match_init(struct matcher *matcher) {
    list_init(&matcher->posted);
    list_init(&matcher->unmatched);
}

/* ---- Receives ---- */

/* The hash that holds receives of this shape, or else an empty one, or NULL. */
static struct match_hash *receive_hash(struct matcher *matcher, const struct op *op) {
    struct pattern pattern = op_pattern(op);
    struct match_hash *empty = NULL;
    for (struct match_hash *hash = matcher->by_receive; hash < matcher->by_receive + MATCH_SHAPES;
         hash++) {
        if (hash->count && hash_has_shape(hash, &pattern))
            return hash;
        if (!hash->count && !empty)
            empty = hash;
    }
    const struct op *next = op->node.next == &matcher->posted ? op : op_of(op->node.next);
    if (empty)
        hash_set_shape(empty, &pattern, op->tag ^ next->tag);
    return empty;
}

static void hash_receives(struct matcher *matcher) {
    LIST_EACH (node, &matcher->posted) {
        struct op *op = op_of(node);
        struct match_hash *hash = receive_hash(matcher, op);
        if (!hash || !hash_make_room(hash, receive_bucket))
            return;
        list_remove(node);
        list_append(receive_bucket(hash, node), node);
        op->bits |= OP_HASHED;
        op->order =
            matcher->next_order++ << MATCH_SHAPE_BITS | (size_t)(hash - matcher->by_receive);
        hash->count++;
        matcher->hashed++;
    }
}

/* Looks at `*steps` receives at most, and leaves 0 there if it gave up. */
static ALWAYS_INLINE struct op *scan_receives(struct list *list, size_t *steps, weft_peer *source,
                                              uint64_t tag, uint32_t space) {
    for (struct list *node = list->next; node != list && --*steps; node = node->next)
        if (pattern_fits(op_pattern(op_of(node)), source, tag, space))
            return op_of(node);
    return NULL;
}

static ALWAYS_INLINE struct op *look_up_receive(struct matcher *matcher, weft_peer *source,
                                                uint64_t tag, uint32_t space) {
    struct op *oldest = NULL;
    size_t steps = SIZE_MAX;
    size_t left = matcher->hashed;
    for (struct match_hash *hash = matcher->by_receive; left; left -= hash++->count) {
        if (!hash->count)
            continue;
        struct op *op =
            scan_receives(bucket_for(hash, source, tag, space), &steps, source, tag, space);
        if (op && (!oldest || op->order < oldest->order))
            oldest = op;
    }
    return oldest;
}

/* Among those that are in no hash yet. A long search puts them there. */
static NOINLINE struct op *search_posted(struct matcher *matcher, weft_peer *source, uint64_t tag,
                                         uint32_t space) {
    size_t steps = SCAN_MAX;
    struct op *op = scan_receives(&matcher->posted, &steps, source, tag, space);
    if (op || steps)
        return op;
    hash_receives(matcher);
    steps = SIZE_MAX;
    op = look_up_receive(matcher, source, tag, space);
    return op ? op : scan_receives(&matcher->posted, &steps, source, tag, space);
}

struct op *match_search_receives(struct matcher *matcher, weft_peer *source, uint64_t tag,
                                 uint32_t space) {
    struct op *op = look_up_receive(matcher, source, tag, space);
    return op ? op : search_posted(matcher, source, tag, space);
}

static void extract_from(struct list *list, const weft_peer *source, const uint32_t *space,
                         struct list *to) {
    LIST_EACH (node, list) {
        if ((!source || op_of(node)->source == source) &&
            (!space || op_of(node)->space == *space)) {
            list_remove(node);
            list_append(to, node);
        }
    }
}

void match_extract_receives(struct matcher *matcher, const weft_peer *source, const uint32_t *space,
                            struct list *to) {
    struct list found;
    list_init(&found);
    for (size_t shape = 0; shape < MATCH_SHAPES; shape++) {
        struct match_hash *hash = &matcher->by_receive[shape];
        for (size_t i = 0; hash->count && (hash->directed || !source) && i < hash->capacity; i++)
            extract_from(&hash->buckets[i], source, space, &found);
    }
    extract_from(&matcher->posted, source, space, &found);
    for (struct list *node; (node = list_pop(&found)); list_append(to, node))
        match_remove_receive(matcher, op_of(node));
}

static bool any_takes(struct list *list, const weft_peer *source) {
    LIST_EACH (node, list)
        if (!op_of(node)->source || op_of(node)->source == source)
            return true;
    return false;
}

bool match_awaits(struct matcher *matcher, const weft_peer *source) {
    for (size_t shape = 0; shape < MATCH_SHAPES; shape++) {
        struct match_hash *hash = &matcher->by_receive[shape];
        for (size_t i = 0; hash->count && i < hash->capacity; i++)
            if (any_takes(&hash->buckets[i], source))
                return true;
    }
    return matcher->probe_failed || any_takes(&matcher->posted, source);
}

/* ---- Messages ---- */

static struct index_entry *take_entry(struct matcher *matcher) {
    if (!matcher->spare_entries) {
        struct index_block *block = malloc(sizeof *block);
        if (!block)
            return NULL;
        block->next = matcher->blocks;
        matcher->blocks = block;
        for (size_t i = 0; i < BLOCK_ENTRIES; i++)
            block->entries[i].next = i + 1 < BLOCK_ENTRIES ? &block->entries[i + 1] : NULL;
        matcher->spare_entries = block->entries;
    }
    struct index_entry *entry = matcher->spare_entries;
    matcher->spare_entries = entry->next;
    return entry;
}

static bool index_message(struct matcher *matcher, struct match_hash *hash, weft_message *message) {
    struct index_entry *entry = hash_make_room(hash, entry_bucket) ? take_entry(matcher) : NULL;
    if (!entry)
        return false;
    entry->message = message;
    entry->next = message->entries;
    message->entries = entry;
    list_append(entry_bucket(hash, &entry->node), &entry->node);
    hash->count++;
    return true;
}

static COLD void drop_indexes(struct matcher *matcher) {
    LIST_EACH (node, &matcher->unmatched)
        message_of(node)->entries = NULL;
    for (size_t shape = 0; shape < MATCH_SHAPES; shape++)
        match_free_hash(&matcher->by_message[shape]);
    for (struct index_block *block; (block = matcher->blocks); free(block))
        matcher->blocks = block->next;
    matcher->spare_entries = NULL;
    matcher->indexes = 0;
}

void match_add_message(struct matcher *matcher, weft_message *message) {
    list_append(&matcher->unmatched, &message->node);
    message->entries = NULL;
    message->state = MESSAGE_UNMATCHED;
    for (size_t shape = 0; shape < matcher->indexes; shape++)
        if (!index_message(matcher, &matcher->by_message[shape], message))
            drop_indexes(matcher);
}

void match_replace_message(weft_message *old, weft_message *new) {
    list_append(&old->node, &new->node);
    list_remove(&old->node);
    new->state = MESSAGE_UNMATCHED;
    old->state = MESSAGE_HELD;
    new->entries = old->entries;
    for (struct index_entry *entry = new->entries; entry; entry = entry->next)
        entry->message = new;
}

void match_remove_message(struct matcher *matcher, weft_message *message) {
    list_remove(&message->node);
    message->state = MESSAGE_HELD;
    if (LIKELY(!matcher->indexes))
        return;
    for (struct index_entry *entry; (entry = message->entries);) {
        message->entries = entry->next;
        list_remove(&entry->node);
        entry->next = matcher->spare_entries;
        matcher->spare_entries = entry;
    }
    for (size_t shape = 0; shape < matcher->indexes; shape++)
        matcher->by_message[shape].count--;
    if (!list_empty(&matcher->unmatched))
        return;
    matcher->indexes = 0;
    if (matcher->by_message[0].capacity > MATCH_BUCKETS_KEPT)
        drop_indexes(matcher);
}

static ALWAYS_INLINE bool message_fits(const weft_message *message, const struct pattern *pattern) {
    return pattern_fits(*pattern, message->source, message->tag, message->space);
}

static weft_message *look_up_message(const struct match_hash *hash, const struct pattern *pattern) {
    struct list *bucket = bucket_for(hash, pattern->source, pattern->tag, pattern->space);
    LIST_EACH (node, bucket) {
        weft_message *message = CONTAINER_OF(node, struct index_entry, node)->message;
        if (message_fits(message, pattern))
            return message;
    }
    return NULL;
}

static struct match_hash *build_index(struct matcher *matcher, const struct pattern *pattern) {
    if (matcher->indexes == MATCH_SHAPES)
        return NULL;
    struct match_hash *hash = &matcher->by_message[matcher->indexes++];
    struct list *oldest = matcher->unmatched.next; /* of SCAN_MAX or more */
    hash_set_shape(hash, pattern, message_of(oldest)->tag ^ message_of(oldest->next)->tag);
    LIST_EACH (node, &matcher->unmatched) {
        if (!index_message(matcher, hash, message_of(node))) {
            drop_indexes(matcher);
            return NULL;
        }
    }
    return hash;
}

weft_message *match_find_message(struct matcher *matcher, const struct pattern *pattern) {
    for (size_t shape = 0; shape < matcher->indexes; shape++)
        if (hash_has_shape(&matcher->by_message[shape], pattern))
            return look_up_message(&matcher->by_message[shape], pattern);
    size_t steps = 0;
    LIST_EACH (node, &matcher->unmatched) {
        if (message_fits(message_of(node), pattern))
            return message_of(node);
        struct match_hash *hash = ++steps == SCAN_MAX ? build_index(matcher, pattern) : NULL;
        if (hash)
            return look_up_message(hash, pattern);
    }
    return NULL;
}

void match_free(struct matcher *matcher) {
    drop_indexes(matcher);
    for (size_t shape = 0; shape < MATCH_SHAPES; shape++)
        match_free_hash(&matcher->by_receive[shape]);
}
