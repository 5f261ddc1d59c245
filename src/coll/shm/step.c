/* The rounds of one stage: writing our posts, reading the others', and sleeping in between. Writing
 * runs ahead of reading for as long as the desk has room. */
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "base/fence.h"
#include "base/lines.h"
#include "coll/shm/state.h"
#include "coll/team/control.h"
#include "core/peer.h"

enum {
    TURNS_PER_POLL = 16,
    CLAIMED_AHEAD = 1024,       /* more would hold up the reading */
    SPINS = 64,                 /* a few exchanges between cores */
    OVERSUBSCRIBED_SPINS = 512, /* a few turns of members on another core */
    PREFETCHED = 16384          /* up to so many bytes of a round are asked for all at once */
};

static struct post *post_of(struct desk *desk, uint64_t round) {
    return &desk->posts[round % NODE_POSTS];
}

/* Pairs with the store of the stamp in write_round(). */
static bool is_posted(const struct node *node, int member, uint64_t round) {
    return atomic_load_explicit(&post_of(node_desk(node, member), round)->stamp,
                                memory_order_acquire) == round + 1;
}

/* As an index, this stands for the round of a stage that has just one. */
#define ONLY_ROUND UINT64_MAX

static ALWAYS_INLINE bool is_only(uint64_t index) {
    return index == ONLY_ROUND;
}

/* The part of an extent that the stage's round `index` moves. */
static ALWAYS_INLINE struct byte_range piece_of(const struct stage *stage, struct byte_range whole,
                                                uint64_t index) {
    if (is_only(index))
        return whole;
    uint64_t before = min_u64(index * stage->stride, whole.bytes);
    return (struct byte_range){whole.offset + before, min_u64(whole.bytes - before, stage->stride)};
}

/* A base may be NULL, with addresses as offsets. */
static char *address(const char *base, struct byte_range piece) {
    return (char *)((uintptr_t)base + piece.offset);
}

static ALWAYS_INLINE void copy(char *to, const char *from, uint64_t bytes) {
    if (bytes == 8)
        memcpy(to, from, 8);
    else
        copy_bytes(to, from, bytes);
}

/* Such stores do not first read the lines that they replace. */
static NOINLINE void copy_past_cache(char *to, const char *from, uint64_t bytes) {
#ifdef __SSE2__
    uint64_t at = min_u64(-(uintptr_t)to % 64, bytes);
    memcpy(to, from, at);
    for (; bytes - at >= 64; at += 64)
#pragma GCC unroll 4
        for (uint64_t part = at; part < at + 64; part += 16)
            _mm_stream_si128((__m128i *)(to + part),
                             _mm_loadu_si128((const __m128i *)(from + part)));
    memcpy(to + at, from + at, bytes - at);
    _mm_sfence();
#else
    memcpy(to, from, bytes);
#endif
}

static ALWAYS_INLINE void deliver(const struct stage *stage, char *to, const char *from,
                                  uint64_t bytes) {
    if (UNLIKELY(stage->streams) && bytes)
        copy_past_cache(to, from, bytes);
    else
        copy(to, from, bytes);
}

/* Where we reduce into: the output, or private room if we have none or it is not to be cached. */
static ALWAYS_INLINE char *result_of(const struct node *node, const struct stage *stage,
                                     uint64_t index) {
    if (UNLIKELY(stage->streams) || (stage->lag && !stage->gathers))
        return node->own->ring + node->ring_size +
               (stage->lag ? index % NODE_LAG * stage->stride : 0);
    return address(node->to, piece_of(stage, stage->takes[node->me], index));
}

/* ---- Waking ---- */

static COLD void wake_watchers(struct node *node) {
    atomic_exchange(&node->own->watched, false);
    for (int member = 0; member < node->size; member++) {
        struct desk *desk = node_desk(node, member);
        if (atomic_load(&desk->awaits[0]) != node->me + 1 &&
            atomic_load(&desk->awaits[1]) != node->me + 1)
            continue;
        weft_peer *peer = node->team->members[member].peer;
        if (peer && peer->status == WEFT_OK)
            peer_nudge(peer);
        else
            team_control_send(node->team, member, (struct team_control){.kind = CONTROL_HELLO});
    }
}

static ALWAYS_INLINE void publish(struct node *node, _Atomic uint64_t *word, uint64_t value) {
    atomic_store_explicit(word, value, memory_order_release);
    fence_light(node->fenced); /* pairs with the heavy fence in rounds_arm() */
    if (UNLIKELY(atomic_load_explicit(&node->own->watched, memory_order_relaxed)))
        wake_watchers(node);
}

/* ---- Writing ---- */

static uint64_t ring_bytes(const struct node *node, const struct stage *stage) {
    if (stage->inlined || stage->sends_what == SENDS_NOTHING)
        return 0;
    uint64_t pieces = stage->sends_what == SENDS_EACH ? (uint64_t)node->size : 1;
    return round_up(stage->stride * pieces, 128);
}

/* Data never wraps around the ring's end. */
static uint64_t ring_place(const struct node *node, uint64_t bytes) {
    uint64_t left = node->ring_size - (node->head & (node->ring_size - 1));
    return bytes > left ? node->head + left : node->head;
}

static bool has_room(const struct node *node, uint64_t bytes) {
    uint64_t held = node->written - node->released;
    if (held >= NODE_POSTS)
        return false;
    return !bytes || !held ||
           ring_place(node, bytes) + bytes - node->starts[node->released % NODE_POSTS] <=
               node->ring_size;
}

static NOINLINE bool find_room(struct node *node, uint64_t bytes) {
    node->released = node->written;
    for (int member = 0; member < node->size; member++) {
        /* Pairs with the store in read_round(). */
        uint64_t read = atomic_load_explicit(&node_desk(node, member)->read, memory_order_acquire);
        if (member != node->me && read < node->released) {
            node->released = read;
            node->slowest = member;
        }
    }
    return has_room(node, bytes);
}

static bool wants_to_write(const struct node *node) {
    uint64_t lag = node->stage->lag;
    return node->written < node->end && (!lag || node->written - node->read < lag);
}

static ALWAYS_INLINE bool can_write(struct node *node) {
    if (!wants_to_write(node))
        return false;
    uint64_t bytes = ring_bytes(node, node->stage);
    return LIKELY(has_room(node, bytes)) || find_room(node, bytes);
}

static ALWAYS_INLINE void write_pieces(const struct node *node, char *data, uint64_t index) {
    const struct stage *stage = node->stage;
    for (int member = 0; member < node->size; member++, data += stage->stride) {
        if (member != node->me) {
            struct byte_range piece = piece_of(stage, stage->sends[member], index);
            copy(data, address(node->from, piece), piece.bytes);
        } else if (!is_only(index) && stage->lag && index >= stage->lag) {
            copy(data, result_of(node, stage, index - stage->lag),
                 piece_of(stage, stage->takes[member], index - stage->lag).bytes);
        }
    }
}

/* The next round is likely to be as long, and its lines can come while this one travels. */
static NOINLINE void claim_ahead(const struct node *node) {
    uint64_t bytes = ring_bytes(node, node->stage);
    if (bytes <= CLAIMED_AHEAD && has_room(node, bytes))
        lines_claim(node->own->ring + (ring_place(node, bytes) & (node->ring_size - 1)), bytes);
}

static ALWAYS_INLINE void write_round(struct node *node, uint64_t index) {
    const struct stage *stage = node->stage;
    uint64_t round = node->written++;
    struct post *post = post_of(node->own, round);
    char *data = post->data;
    uint64_t offset = 0;
    node->starts[round % NODE_POSTS] = node->head;
    if (!stage->inlined) {
        uint64_t bytes = ring_bytes(node, stage);
        uint64_t place = ring_place(node, bytes);
        node->head = place + bytes;
        offset = place & (node->ring_size - 1);
        data = node->own->ring + offset;
    }
    struct byte_range own = piece_of(stage, stage->sends[node->me], index);
    if (stage->sends_what == SENDS_ONE)
        copy(data, address(node->from, own), own.bytes);
    else if (stage->sends_what == SENDS_EACH)
        write_pieces(node, data, index);
    post->signature = node->call->signature.sent;
    post->longest = stage->longest;
    post->mark = node->mark;
    post->offset = (uint32_t)offset;
    publish(node, &post->stamp, round + 1);

    if (stage->claims)
        claim_ahead(node);
    /* Our piece for ourselves is copied while the post travels. */
    if (!stage->reducer && !stage->keeps_own && node->me >= stage->first && node->me < stage->end)
        deliver(stage, address(node->to, piece_of(stage, stage->takes[node->me], index)),
                address(node->from, own), own.bytes);
}

/* ---- Reading ---- */

/* A member that only sent may have gone on from a call about which we disagree. */
static COLD void disagree(struct node *node, int member, const struct post *theirs) {
    struct call *call = node->call;
    if (theirs->mark / NODE_STAGES == node->mark / NODE_STAGES &&
        theirs->signature != call->signature.sent)
        call_disagrees(call, member, theirs->signature);
    else if (theirs->mark == node->mark)
        call_miscounted(call, member, theirs->longest, node->stage->longest);
    else
        call_fail(call, WEFT_ERR_MISMATCH,
                  "%s and %s disagree on the collective, count or root of an earlier call; all "
                  "members must call the same collectives in the same order",
                  team_name(node->team, member).text, team_name(node->team, node->me).text);
}

enum arrival { POSTS_MISSING, POSTS_HERE, POSTS_WRONG };

/* Stops at the first member whose post is missing or wrong. */
static ALWAYS_INLINE enum arrival look(struct node *node) {
    const struct stage *stage = node->stage;
    if (node->read == node->written)
        return POSTS_MISSING;
    for (; node->awaited < stage->end; node->awaited++) {
        int member = node->awaited;
        if (member == node->me)
            continue;
        if (!is_posted(node, member, node->read))
            return POSTS_MISSING;
        struct desk *desk = node_desk(node, member);
        const struct post *post = post_of(desk, node->read);
        if (UNLIKELY(post->signature != node->call->signature.sent ||
                     post->longest != stage->longest || post->mark != node->mark))
            return POSTS_WRONG;
        node->inputs[member] = (stage->inlined ? post->data : desk->ring + post->offset) +
                               (stage->addressed ? (uint64_t)node->me * stage->stride : 0);
        if (!stage->inlined && stage->stride * (uint64_t)node->size <= PREFETCHED)
            for (uint64_t at = 0; at < stage->stride; at += 64)
                __builtin_prefetch((const char *)node->inputs[member] + at);
    }
    return POSTS_HERE;
}

/* `spacing` leads from a member's piece for us to its piece for itself. Each reader starts with
 * another member, so that they do not all pull from one cache. */
static ALWAYS_INLINE void take_pieces(const struct node *node, uint64_t index, int64_t spacing) {
    const struct stage *stage = node->stage;
    int count = stage->end - stage->first;
    for (int member = count > 1 ? node->me : stage->first; count--; member++) {
        member = member == node->size ? 0 : member;
        struct byte_range piece = piece_of(stage, stage->takes[member], index);
        if (member != node->me)
            deliver(stage, address(node->to, piece),
                    (const char *)node->inputs[member] + (member - node->me) * spacing,
                    piece.bytes);
    }
}

static ALWAYS_INLINE void reduce_pieces(const struct node *node, uint64_t index) {
    const struct stage *stage = node->stage;
    const struct reducer *reducer = stage->reducer;
    struct byte_range own = piece_of(stage, stage->sends[node->me], index);
    if (!own.bytes)
        return;
    size_t count = (uint32_t)own.bytes / reducer->size;
    char *to = result_of(node, stage, index);
    node->inputs[node->me] = address(node->from, own);
    if (stage->end == 2 && !reducer->finish)
        reducer->combine(to, node->inputs[0], node->inputs[1], count, reducer->user);
    else /* it cannot fail for elements of up to NODE_LEAST bytes */
        (void)!reduce_many(reducer, to, node->inputs, (size_t)stage->end, count);
    if (UNLIKELY(stage->streams))
        copy_past_cache(address(node->to, piece_of(stage, stage->takes[node->me], index)), to,
                        own.bytes);
}

/* Of the pieces that nobody else reads. */
static NOINLINE void claim_pieces(const struct node *node, uint64_t index) {
    const struct stage *stage = node->stage;
    for (int member = stage->first; member < stage->end; member++) {
        struct byte_range whole = stage->reducer ? stage->sends[node->me] : stage->takes[member];
        if (member != node->me)
            lines_claim(node->inputs[member], piece_of(stage, whole, index).bytes);
    }
}

static ALWAYS_INLINE void read_round(struct node *node, uint64_t index) {
    const struct stage *stage = node->stage;
    if (!stage->reducer)
        take_pieces(node, index, 0);
    else if (stage->end)
        reduce_pieces(node, index);
    if (!is_only(index) && stage->gathers && index >= stage->lag)
        take_pieces(node, index - stage->lag, (int64_t)stage->stride);
    if (stage->claims)
        claim_pieces(node, index);
    /* Whoever posts in this stage is through with the one before, which spares us their counters.
     */
    if (stage->end - stage->first == node->size)
        node->released = max_u64(node->released, node->begin);
    node->awaited = stage->first;
    publish(node, &node->own->read, ++node->read);
}

/* ---- Going on, or waiting ---- */

static char *base_of(const struct call *call, enum plan_space space) {
    if (space == PLAN_SCRATCH)
        return ((struct job *)call->driver_state)->scratch;
    return space == PLAN_IN ? call->in : call->out;
}

void rounds_begin(struct node *node, struct stage *stage) {
    node->stage = stage;
    node->mark = (uint32_t)node->call->number * NODE_STAGES + stage->number;
    node->from = base_of(node->call, stage->from);
    node->to = base_of(node->call, stage->to);
    node->begin = node->read;
    node->end = node->read + stage->rounds;
    node->awaited = stage->first;
}

enum round_outcome rounds_advance(struct node *node) {
    for (int turn = 0; turn < TURNS_PER_POLL; turn++) {
        bool wrote = can_write(node);
        if (wrote)
            write_round(node, node->written - node->begin);
        enum arrival arrival = look(node);
        if (UNLIKELY(arrival == POSTS_WRONG)) {
            disagree(node, node->awaited, post_of(node_desk(node, node->awaited), node->read));
            return ROUNDS_FAILED;
        }
        if (arrival == POSTS_HERE)
            read_round(node, node->read - node->begin);
        else if (!wrote)
            return turn ? ROUNDS_MOVED : ROUNDS_STUCK;
        if (node->read == node->end)
            return ROUNDS_DONE;
    }
    return ROUNDS_MOVED;
}

/* Whether a member that last ran on our core has yet to post in this round. If none has, a yield
 * would only pass the core around among members that wait too. It is a hint, so nothing is ordered.
 */
static NOINLINE bool core_is_wanted(const struct node *node) {
    int core = sched_getcpu();
    if (atomic_load_explicit(&node->own->core, memory_order_relaxed) != core)
        atomic_store_explicit(&node->own->core, core, memory_order_relaxed);
    for (int member = 0; member < node->size; member++) {
        const struct desk *desk = node_desk(node, member);
        if (atomic_load_explicit(&desk->core, memory_order_relaxed) == core &&
            atomic_load_explicit(&desk->posts[node->read % NODE_POSTS].stamp,
                                 memory_order_relaxed) <= node->read)
            return true;
    }
    return false;
}

bool rounds_at_once(struct node *node, struct stage *stage) {
    rounds_begin(node, stage);
    uint64_t bytes = ring_bytes(node, stage);
    if (UNLIKELY(!has_room(node, bytes)) && !find_room(node, bytes))
        return false;
    write_round(node, ONLY_ROUND);
    int spins = !node->oversubscribed ? SPINS : core_is_wanted(node) ? 0 : OVERSUBSCRIBED_SPINS;
    for (; look(node) != POSTS_HERE; spins--) {
        if (!spins)
            return false;
        spin_pause();
    }
    read_round(node, ONLY_ROUND);
    return true;
}

/* The members whose post and whose reading we wait for, or -1. False if there is work. */
static bool find_blockers(struct node *node, int blockers[2]) {
    if (can_write(node) || look(node) != POSTS_MISSING)
        return false;
    blockers[0] = node->read < node->written ? node->awaited : -1;
    blockers[1] = wants_to_write(node) ? node->slowest : -1;
    return true;
}

bool rounds_arm(struct node *node) {
    int blockers[2];
    int again[2];
    if (!find_blockers(node, blockers))
        return false;
    for (int which = 0; which < 2; which++) {
        atomic_store(&node->own->awaits[which], blockers[which] + 1);
        if (blockers[which] < 0)
            continue;
        atomic_store(&node_desk(node, blockers[which])->watched, true);
        weft_peer *peer = team_peer(node->team, blockers[which]);
        if (peer)
            peer_connect(peer);
    }
    /* Should membarrier be forbidden later on, the team's tick still ends the sleep. */
    (void)fence_heavy();
    return find_blockers(node, again) && again[0] == blockers[0] && again[1] == blockers[1];
}

int rounds_awaited(struct node *node, int *ranks, int room) {
    int blockers[2];
    int count = 0;
    if (!find_blockers(node, blockers))
        return 0;
    for (int member = 0; member < node->size && count < room; member++)
        if (member == blockers[1] ||
            (blockers[0] >= 0 && member >= blockers[0] && member < node->stage->end &&
             member != node->me && !is_posted(node, member, node->read)))
            ranks[count++] = member;
    return count;
}
