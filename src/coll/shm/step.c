/* The steps of one phase: writing our data and flags, reading those of the others, and sleeping in
 * between. Writing runs ahead of reading for as long as our slot has space. */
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
    PREFETCHED = 16384          /* up to so many bytes of a step are asked for all at once */
};

static struct step_flag *flag_of(struct member_slot *slot, uint64_t step) {
    return &slot->flags[step % SLOT_FLAGS];
}

/* Pairs with the store of `sequence` in write_step(). */
static bool flag_is_set(const struct shm_engine *engine, int member, uint64_t step) {
    return atomic_load_explicit(&flag_of(slot_of(engine, member), step)->sequence,
                                memory_order_acquire) == step + 1;
}

/* As an index, this stands for the step of a phase that has just one. */
#define ONLY_STEP UINT64_MAX

static ALWAYS_INLINE bool is_only(uint64_t index) {
    return index == ONLY_STEP;
}

/* The part of a range that step `index` of the phase moves. */
static ALWAYS_INLINE struct byte_range piece_of(const struct shm_phase *phase,
                                                struct byte_range whole, uint64_t index) {
    if (is_only(index))
        return whole;
    uint64_t before = min_u64(index * phase->stride, whole.bytes);
    return (struct byte_range){whole.offset + before, min_u64(whole.bytes - before, phase->stride)};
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

/* Non-temporal stores do not first read the cache lines that they replace. */
static NOINLINE void copy_nontemporal(char *to, const char *from, uint64_t bytes) {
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

static ALWAYS_INLINE void deliver(const struct shm_phase *phase, char *to, const char *from,
                                  uint64_t bytes) {
    if (UNLIKELY(phase->nontemporal) && bytes)
        copy_nontemporal(to, from, bytes);
    else
        copy(to, from, bytes);
}

/* Where we reduce into: the output, or private scratch if we have none or it is not to be cached.
 */
static ALWAYS_INLINE char *result_of(const struct shm_engine *engine, const struct shm_phase *phase,
                                     uint64_t index) {
    if (UNLIKELY(phase->nontemporal) || (phase->lag && !phase->gathers))
        return engine->own->ring + engine->ring_size +
               (phase->lag ? index % SLICE_LAG * phase->stride : 0);
    return address(engine->to, piece_of(phase, phase->receives[engine->me], index));
}

/* ---- Waking ---- */

static COLD void wake_watchers(struct shm_engine *engine) {
    atomic_exchange(&engine->own->watched, false);
    for (int member = 0; member < engine->size; member++) {
        struct member_slot *slot = slot_of(engine, member);
        if (atomic_load(&slot->awaits[0]) != engine->me + 1 &&
            atomic_load(&slot->awaits[1]) != engine->me + 1)
            continue;
        weft_peer *peer = team_opened_peer(engine->team, member);
        if (peer && peer->status == WEFT_OK)
            peer_wake(peer);
        else
            team_control_send(engine->team, member, (struct team_control){.kind = CONTROL_HELLO});
    }
}

static ALWAYS_INLINE void publish(struct shm_engine *engine, _Atomic uint64_t *word,
                                  uint64_t value) {
    atomic_store_explicit(word, value, memory_order_release);
    fence_light(engine->fenced); /* pairs with the heavy fence in steps_arm() */
    if (UNLIKELY(atomic_load_explicit(&engine->own->watched, memory_order_relaxed)))
        wake_watchers(engine);
}

/* ---- Writing ---- */

static uint64_t ring_bytes(const struct shm_engine *engine, const struct shm_phase *phase) {
    if (phase->inlined || phase->sends_what == SENDS_NOTHING)
        return 0;
    uint64_t pieces = phase->sends_what == SENDS_EACH ? (uint64_t)engine->size : 1;
    return round_up(phase->stride * pieces, 128);
}

/* Data never wraps around the ring's end. */
static uint64_t ring_place(const struct shm_engine *engine, uint64_t bytes) {
    uint64_t left = engine->ring_size - (engine->head & (engine->ring_size - 1));
    return bytes > left ? engine->head + left : engine->head;
}

static bool has_space(const struct shm_engine *engine, uint64_t bytes) {
    uint64_t held = engine->written - engine->released;
    if (held >= SLOT_FLAGS)
        return false;
    return !bytes || !held ||
           ring_place(engine, bytes) + bytes - engine->starts[engine->released % SLOT_FLAGS] <=
               engine->ring_size;
}

static NOINLINE bool reclaim_space(struct shm_engine *engine, uint64_t bytes) {
    engine->released = engine->written;
    for (int member = 0; member < engine->size; member++) {
        /* Pairs with the store in read_step(). */
        uint64_t read = atomic_load_explicit(&slot_of(engine, member)->read, memory_order_acquire);
        if (member != engine->me && read < engine->released) {
            engine->released = read;
            engine->slowest = member;
        }
    }
    return has_space(engine, bytes);
}

static bool wants_to_write(const struct shm_engine *engine) {
    uint64_t lag = engine->phase->lag;
    return engine->written < engine->end && (!lag || engine->written - engine->read < lag);
}

static ALWAYS_INLINE bool can_write(struct shm_engine *engine) {
    if (!wants_to_write(engine))
        return false;
    uint64_t bytes = ring_bytes(engine, engine->phase);
    return LIKELY(has_space(engine, bytes)) || reclaim_space(engine, bytes);
}

static ALWAYS_INLINE void write_pieces(const struct shm_engine *engine, char *data,
                                       uint64_t index) {
    const struct shm_phase *phase = engine->phase;
    for (int member = 0; member < engine->size; member++, data += phase->stride) {
        if (member != engine->me) {
            struct byte_range piece = piece_of(phase, phase->sends[member], index);
            copy(data, address(engine->from, piece), piece.bytes);
        } else if (!is_only(index) && phase->lag && index >= phase->lag) {
            copy(data, result_of(engine, phase, index - phase->lag),
                 piece_of(phase, phase->receives[member], index - phase->lag).bytes);
        }
    }
}

/* The next step is likely to be as long, so take ownership of its cache lines while the others read
 * this one. */
static NOINLINE void claim_ahead(const struct shm_engine *engine) {
    uint64_t bytes = ring_bytes(engine, engine->phase);
    if (bytes <= CLAIMED_AHEAD && has_space(engine, bytes))
        lines_claim(engine->own->ring + (ring_place(engine, bytes) & (engine->ring_size - 1)),
                    bytes);
}

static ALWAYS_INLINE void write_step(struct shm_engine *engine, uint64_t index) {
    const struct shm_phase *phase = engine->phase;
    uint64_t step = engine->written++;
    struct step_flag *flag = flag_of(engine->own, step);
    char *data = flag->data;
    uint64_t offset = 0;
    engine->starts[step % SLOT_FLAGS] = engine->head;
    if (!phase->inlined) {
        uint64_t bytes = ring_bytes(engine, phase);
        uint64_t place = ring_place(engine, bytes);
        engine->head = place + bytes;
        offset = place & (engine->ring_size - 1);
        data = engine->own->ring + offset;
    }
    struct byte_range own = piece_of(phase, phase->sends[engine->me], index);
    if (phase->sends_what == SENDS_ONE)
        copy(data, address(engine->from, own), own.bytes);
    else if (phase->sends_what == SENDS_EACH)
        write_pieces(engine, data, index);
    flag->signature = engine->call->signature.sent;
    flag->longest = phase->longest;
    flag->phase_id = engine->phase_id;
    flag->offset = (uint32_t)offset;
    publish(engine, &flag->sequence, step + 1);

    if (phase->claims)
        claim_ahead(engine);
    /* Our piece for ourselves is copied after the flag is set, so that the others need not wait for
     * it. */
    if (!phase->reducer && !phase->keeps_own && engine->me >= phase->first &&
        engine->me < phase->end)
        deliver(phase, address(engine->to, piece_of(phase, phase->receives[engine->me], index)),
                address(engine->from, own), own.bytes);
}

/* ---- Reading ---- */

/* Fails the call for a flag that does not match it. A member that only sends in a call does not
 * wait, so its flag may be of a later call. */
static COLD void disagree(struct shm_engine *engine, int member, const struct step_flag *theirs) {
    struct call *call = engine->call;
    if (theirs->phase_id / SHM_PHASES == engine->phase_id / SHM_PHASES &&
        theirs->signature != call->signature.sent)
        call_disagrees(call, member, theirs->signature);
    else if (theirs->phase_id == engine->phase_id)
        call_miscounted(call, member, theirs->longest, engine->phase->longest);
    else
        call_fail(call, WEFT_ERR_MISMATCH,
                  "%s and %s disagree on the collective, count or root of an earlier call; all "
                  "members must call the same collectives in the same order",
                  team_name(engine->team, member).text, team_name(engine->team, engine->me).text);
}

enum flags_state { FLAGS_MISSING, FLAGS_SET, FLAGS_WRONG };

/* Stops at the first member whose flag is missing or wrong. */
static ALWAYS_INLINE enum flags_state check_flags(struct shm_engine *engine) {
    const struct shm_phase *phase = engine->phase;
    if (engine->read == engine->written)
        return FLAGS_MISSING;
    for (; engine->awaited < phase->end; engine->awaited++) {
        int member = engine->awaited;
        if (member == engine->me)
            continue;
        if (!flag_is_set(engine, member, engine->read))
            return FLAGS_MISSING;
        struct member_slot *slot = slot_of(engine, member);
        const struct step_flag *flag = flag_of(slot, engine->read);
        if (UNLIKELY(flag->signature != engine->call->signature.sent ||
                     flag->longest != phase->longest || flag->phase_id != engine->phase_id))
            return FLAGS_WRONG;
        engine->inputs[member] = (phase->inlined ? flag->data : slot->ring + flag->offset) +
                                 (phase->per_member ? (uint64_t)engine->me * phase->stride : 0);
        if (!phase->inlined && phase->stride * (uint64_t)engine->size <= PREFETCHED)
            for (uint64_t at = 0; at < phase->stride; at += 64)
                __builtin_prefetch((const char *)engine->inputs[member] + at);
    }
    return FLAGS_SET;
}

/* `spacing` leads from a member's piece for us to its piece for itself. Each reader starts with
 * another member, so that they do not all pull from one cache. */
static ALWAYS_INLINE void receive_pieces(const struct shm_engine *engine, uint64_t index,
                                         int64_t spacing) {
    const struct shm_phase *phase = engine->phase;
    int count = phase->end - phase->first;
    for (int member = count > 1 ? engine->me : phase->first; count--; member++) {
        member = member == engine->size ? 0 : member;
        struct byte_range piece = piece_of(phase, phase->receives[member], index);
        if (member != engine->me)
            deliver(phase, address(engine->to, piece),
                    (const char *)engine->inputs[member] + (member - engine->me) * spacing,
                    piece.bytes);
    }
}

static ALWAYS_INLINE void reduce_pieces(const struct shm_engine *engine, uint64_t index) {
    const struct shm_phase *phase = engine->phase;
    const struct reducer *reducer = phase->reducer;
    struct byte_range own = piece_of(phase, phase->sends[engine->me], index);
    if (!own.bytes)
        return;
    size_t count = (uint32_t)own.bytes / reducer->size;
    char *to = result_of(engine, phase, index);
    engine->inputs[engine->me] = address(engine->from, own);
    if (phase->end == 2 && !reducer->finish)
        reducer->combine(to, engine->inputs[0], engine->inputs[1], count, reducer->user);
    else /* it cannot fail for elements of up to SHM_ELEMENT_MAX bytes */
        (void)!reduce_many(reducer, to, engine->inputs, (size_t)phase->end, count);
    if (UNLIKELY(phase->nontemporal))
        copy_nontemporal(address(engine->to, piece_of(phase, phase->receives[engine->me], index)),
                         to, own.bytes);
}

/* Takes ownership of the cache lines of the pieces that only we read. */
static NOINLINE void claim_pieces(const struct shm_engine *engine, uint64_t index) {
    const struct shm_phase *phase = engine->phase;
    for (int member = phase->first; member < phase->end; member++) {
        struct byte_range whole =
            phase->reducer ? phase->sends[engine->me] : phase->receives[member];
        if (member != engine->me)
            lines_claim(engine->inputs[member], piece_of(phase, whole, index).bytes);
    }
}

static ALWAYS_INLINE void read_step(struct shm_engine *engine, uint64_t index) {
    const struct shm_phase *phase = engine->phase;
    if (!phase->reducer)
        receive_pieces(engine, index, 0);
    else if (phase->end)
        reduce_pieces(engine, index);
    if (!is_only(index) && phase->gathers && index >= phase->lag)
        receive_pieces(engine, index - phase->lag, (int64_t)phase->stride);
    if (phase->claims)
        claim_pieces(engine, index);
    /* Every member has set a flag in this phase, so all have read the earlier phases. That saves a
     * look at their `read` counters. */
    if (phase->end - phase->first == engine->size)
        engine->released = max_u64(engine->released, engine->begin);
    engine->awaited = phase->first;
    publish(engine, &engine->own->read, ++engine->read);
}

/* ---- Going on, or waiting ---- */

static char *base_of(const struct call *call, enum plan_space space) {
    if (space == PLAN_SCRATCH)
        return ((struct shm_task *)call->driver_state)->scratch;
    return space == PLAN_IN ? call->in : call->out;
}

void steps_begin(struct shm_engine *engine, struct shm_phase *phase) {
    engine->phase = phase;
    engine->phase_id = (uint32_t)engine->call->number * SHM_PHASES + phase->number;
    engine->from = base_of(engine->call, phase->from);
    engine->to = base_of(engine->call, phase->to);
    engine->begin = engine->read;
    engine->end = engine->read + phase->steps;
    engine->awaited = phase->first;
}

enum steps_outcome steps_advance(struct shm_engine *engine) {
    for (int turn = 0; turn < TURNS_PER_POLL; turn++) {
        bool wrote = can_write(engine);
        if (wrote)
            write_step(engine, engine->written - engine->begin);
        enum flags_state flags = check_flags(engine);
        if (UNLIKELY(flags == FLAGS_WRONG)) {
            disagree(engine, engine->awaited,
                     flag_of(slot_of(engine, engine->awaited), engine->read));
            return STEPS_FAILED;
        }
        if (flags == FLAGS_SET)
            read_step(engine, engine->read - engine->begin);
        else if (!wrote)
            return turn ? STEPS_MOVED : STEPS_STUCK;
        if (engine->read == engine->end)
            return STEPS_DONE;
    }
    return STEPS_MOVED;
}

/* Whether a member that last ran on our core has yet to set its flag of this step. If there is
 * none, a yield would only pass the core around among members that wait too. This is a hint, so the
 * accesses are relaxed. */
static NOINLINE bool core_is_wanted(const struct shm_engine *engine) {
    int core = sched_getcpu();
    if (atomic_load_explicit(&engine->own->core, memory_order_relaxed) != core)
        atomic_store_explicit(&engine->own->core, core, memory_order_relaxed);
    for (int member = 0; member < engine->size; member++) {
        const struct member_slot *slot = slot_of(engine, member);
        if (atomic_load_explicit(&slot->core, memory_order_relaxed) == core &&
            atomic_load_explicit(&slot->flags[engine->read % SLOT_FLAGS].sequence,
                                 memory_order_relaxed) <= engine->read)
            return true;
    }
    return false;
}

bool steps_at_once(struct shm_engine *engine, struct shm_phase *phase) {
    steps_begin(engine, phase);
    uint64_t bytes = ring_bytes(engine, phase);
    if (UNLIKELY(!has_space(engine, bytes)) && !reclaim_space(engine, bytes))
        return false;
    write_step(engine, ONLY_STEP);
    int spins = !engine->oversubscribed ? SPINS : core_is_wanted(engine) ? 0 : OVERSUBSCRIBED_SPINS;
    for (; check_flags(engine) != FLAGS_SET; spins--) {
        if (!spins)
            return false;
        spin_pause();
    }
    read_step(engine, ONLY_STEP);
    return true;
}

/* Finds the member whose flag we wait for, and the one that must read before we can write; each may
 * be -1. False if there is work to do instead. */
static bool find_blockers(struct shm_engine *engine, int blockers[2]) {
    if (can_write(engine) || check_flags(engine) != FLAGS_MISSING)
        return false;
    blockers[0] = engine->read < engine->written ? engine->awaited : -1;
    blockers[1] = wants_to_write(engine) ? engine->slowest : -1;
    return true;
}

bool steps_arm(struct shm_engine *engine) {
    int blockers[2];
    int again[2];
    if (!find_blockers(engine, blockers))
        return false;
    for (int which = 0; which < 2; which++) {
        atomic_store(&engine->own->awaits[which], blockers[which] + 1);
        if (blockers[which] < 0)
            continue;
        atomic_store(&slot_of(engine, blockers[which])->watched, true);
        weft_peer *peer = team_peer(engine->team, blockers[which]);
        if (peer)
            peer_connect(peer);
    }
    /* If membarrier is forbidden later on, the team's stall timer still ends the sleep. */
    (void)fence_heavy();
    return find_blockers(engine, again) && again[0] == blockers[0] && again[1] == blockers[1];
}

int steps_awaited(struct shm_engine *engine, int *ranks, int capacity) {
    int blockers[2];
    int count = 0;
    if (!find_blockers(engine, blockers))
        return 0;
    for (int member = 0; member < engine->size && count < capacity; member++)
        if (member == blockers[1] ||
            (blockers[0] >= 0 && member >= blockers[0] && member < engine->phase->end &&
             member != engine->me && !flag_is_set(engine, member, engine->read)))
            ranks[count++] = member;
    return count;
}
