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
    CLAIMED_AHEAD = 1024, /* more would hold up the reading */
    SPINS = 64,           /* a few exchanges between cores */
    YIELDS = 8,           /* other traffic waits meanwhile */
    PREFETCHED = 16384    /* up to so many bytes of a step are asked for all at once */
};

static struct step_flag *flag_of(struct member_slot *slot, uint64_t step) {
    return &slot->flags[step % SLOT_FLAGS];
}

/* Pairs with the store of `sequence` in write_step(). */
static bool flag_is_set(struct member_slot *slot, uint64_t step) {
    return atomic_load_explicit(&flag_of(slot, step)->sequence, memory_order_acquire) == step + 1;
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

static ALWAYS_INLINE void deliver(const struct shm_engine *engine, struct byte_range piece,
                                  const char *from) {
    if (LIKELY(engine->phase->stores == STORES_PLAIN))
        copy(address(engine->to, piece), from, piece.bytes);
    else if (engine->phase->stores == STORES_UNPACKED)
        hierarchy_unpack(engine->hierarchy, piece, from);
    else if (piece.bytes)
        copy_nontemporal(address(engine->to, piece), from, piece.bytes);
}

/* Where we reduce into: the output, or private scratch if we have none or it is not to be cached.
 */
static ALWAYS_INLINE char *result_of(const struct shm_engine *engine, const struct shm_phase *phase,
                                     uint64_t index) {
    if (UNLIKELY(phase->stores == STORES_NONTEMPORAL) || (phase->lag && !phase->gathers))
        return engine->ring + RING_SIZE + (phase->lag ? index % SLICE_LAG * phase->stride : 0);
    return address(engine->to, piece_of(phase, phase->receives[phase->group->shape.me], index));
}

/* ---- Waking ---- */

static void wake(weft_team *team, int rank) {
    weft_peer *peer = team_opened_peer(team, rank);
    if (peer && peer->status == WEFT_OK)
        peer_wake(peer);
    else
        team_control_send(team, rank, (struct team_control){.kind = CONTROL_HELLO});
}

static COLD void wake_watchers(struct shm_engine *engine) {
    atomic_exchange(&engine->own->watched, false);
    for (int number = 0; number < engine->group_count; number++) {
        const struct shm_group *group = &engine->groups[number];
        unsigned watchers = atomic_exchange(&engine->own->watchers[number], 0);
        for (int member = 0; member < group->shape.size; member++)
            if (watchers >> member & 1 && member != group->shape.me)
                wake(engine->team, rank_in(engine, group, member));
    }
}

static ALWAYS_INLINE void publish(struct shm_engine *engine, _Atomic uint64_t *word,
                                  uint64_t value) {
    atomic_store_explicit(word, value, memory_order_release);
    fence_light(engine->fenced); /* pairs with the fence in steps_arm() */
    if (UNLIKELY(atomic_load_explicit(&engine->own->watched, memory_order_relaxed)))
        wake_watchers(engine);
}

/* ---- Writing ---- */

/* Where the next step's data goes, counted as `head` is. It never wraps around. */
static uint64_t ring_place(const struct shm_engine *engine) {
    uint64_t at = engine->head % RING_SIZE;
    bool fits = at + engine->phase->ring_bytes <= engine->phase->ring_end;
    return fits ? engine->head : engine->head - at + RING_SIZE;
}

static ALWAYS_INLINE bool has_space(const struct shm_engine *engine) {
    uint64_t held = engine->written - engine->released;
    if (held >= SLOT_FLAGS)
        return false;
    uint64_t bytes = engine->phase->ring_bytes;
    return !bytes || !held ||
           ring_place(engine) + bytes - engine->starts[engine->released % SLOT_FLAGS] <= RING_SIZE;
}

/* The group that may still read our oldest step. */
static struct shm_group *oldest_readers(const struct shm_engine *engine) {
    return &engine->groups[engine->readers[engine->released % SLOT_FLAGS]];
}

static void read_counters(struct shm_engine *engine, struct shm_group *group) {
    group->through = engine->written;
    for (int member = 0; member < group->shape.size; member++) {
        /* Pairs with the store in read_step(). */
        uint64_t read = atomic_load_explicit(&group->slots[member]->read, memory_order_acquire);
        if (member != group->shape.me && read < group->through) {
            group->through = read;
            engine->slowest = member;
        }
    }
}

static NOINLINE bool reclaim_space(struct shm_engine *engine) {
    do {
        struct shm_group *group = oldest_readers(engine);
        read_counters(engine, group);
        if (group->through <= engine->released)
            return false;
        if (!engine->hierarchy)
            engine->released = group->through;
        while (engine->released < engine->written &&
               engine->released < oldest_readers(engine)->through)
            engine->released++;
    } while (!has_space(engine));
    return true;
}

static bool wants_to_write(const struct shm_engine *engine) {
    uint64_t lag = engine->phase->lag;
    return engine->written < engine->end && (!lag || engine->written - engine->read < lag);
}

static ALWAYS_INLINE bool can_write(struct shm_engine *engine) {
    return wants_to_write(engine) && (LIKELY(has_space(engine)) || reclaim_space(engine));
}

static ALWAYS_INLINE void write_pieces(const struct shm_engine *engine, char *data,
                                       uint64_t index) {
    const struct shm_phase *phase = engine->phase;
    for (int member = 0; member < phase->group->shape.size; member++, data += phase->stride) {
        if (member != phase->group->shape.me) {
            struct byte_range piece = piece_of(phase, phase->sends[member], index);
            if (!is_only(index) && phase->stores == STORES_UNPACKED)
                hierarchy_pack(engine->hierarchy, data, piece);
            else
                copy(data, address(engine->from, piece), piece.bytes);
        } else if (!is_only(index) && phase->lag && index >= phase->lag) {
            copy(data, result_of(engine, phase, index - phase->lag),
                 piece_of(phase, phase->receives[member], index - phase->lag).bytes);
        }
    }
}

static NOINLINE void after_writing(const struct shm_engine *engine, uint64_t index) {
    const struct shm_phase *phase = engine->phase;
    /* The next step is likely to be as long, so take ownership of its cache lines while the others
     * read this one. */
    if (phase->claims && phase->ring_bytes <= CLAIMED_AHEAD && has_space(engine))
        lines_claim(engine->ring + ring_place(engine) % RING_SIZE, phase->ring_bytes);
    if (!engine->system->observe)
        return;
    uint64_t bytes = 0;
    for (int member = 0; phase->sends_what && member < phase->group->shape.size; member++)
        if ((member != phase->group->shape.me) == (phase->sends_what == SENDS_EACH))
            bytes += piece_of(phase, phase->sends[member], index).bytes;
    engine->system->observe(engine->system, flag_of(engine->own, engine->written - 1), -1, bytes,
                            false);
}

static ALWAYS_INLINE void write_step(struct shm_engine *engine, uint64_t index) {
    const struct shm_phase *phase = engine->phase;
    int me = phase->group->shape.me;
    uint64_t step = engine->written++;
    struct step_flag *flag = flag_of(engine->own, step);
    char *data = flag->data;
    engine->starts[step % SLOT_FLAGS] = engine->head;
    engine->readers[step % SLOT_FLAGS] = phase->group->number;
    if (phase->ring_bytes) {
        uint64_t place = ring_place(engine);
        engine->head = place + phase->ring_bytes;
        data = engine->ring + place % RING_SIZE;
    }
    struct byte_range own = piece_of(phase, phase->sends[me], index);
    if (phase->sends_what == SENDS_ONE)
        copy(data, address(engine->from, own), own.bytes);
    else if (phase->sends_what == SENDS_EACH)
        write_pieces(engine, data, index);
    else if (!is_only(index) && phase->sends_what == SENDS_PACKED)
        hierarchy_pack(engine->hierarchy, data, own);
    flag->signature = engine->call->signature.sent;
    flag->longest = phase->longest;
    flag->phase_id = engine->phase_id;
    flag->offset = (uint32_t)(data - (char *)engine->own);
    publish(engine, &flag->sequence, step + 1);

    if (phase->extras)
        after_writing(engine, index);
    /* Our piece for ourselves is copied after the flag is set, so that the others need not wait for
     * it. */
    if (!phase->reducer && !phase->keeps_own && me >= phase->first && me < phase->end) {
        struct byte_range place = piece_of(phase, phase->receives[me], index);
        deliver(engine, (struct byte_range){place.offset, own.bytes}, address(engine->from, own));
    }
}

/* ---- Reading ---- */

/* Fails the call for a flag that does not match it. A member that only sends in a call does not
 * wait, so its flag may be of a later call. */
static COLD void disagree(struct shm_engine *engine) {
    struct call *call = engine->call;
    const struct shm_group *group = engine->phase->group;
    const struct step_flag *theirs = flag_of(group->slots[engine->awaited], engine->read);
    int rank = rank_in(engine, group, engine->awaited);
    if (theirs->phase_id >> PHASE_BITS == engine->phase_id >> PHASE_BITS &&
        theirs->signature != call->signature.sent)
        call_disagrees(call, rank, theirs->signature);
    else if (theirs->phase_id == engine->phase_id)
        call_miscounted(call, rank, theirs->longest, engine->phase->longest);
    else
        call_fail(call, WEFT_ERR_MISMATCH,
                  "%s and %s disagree on the collective, count or root of an earlier call; all "
                  "members must call the same collectives in the same order",
                  team_name(engine->team, rank).text,
                  team_name(engine->team, engine->team->rank).text);
}

enum flags_state { FLAGS_MISSING, FLAGS_SET, FLAGS_WRONG };

/* Stops at the first member whose flag is missing or wrong. */
static ALWAYS_INLINE enum flags_state check_flags(struct shm_engine *engine) {
    const struct shm_phase *phase = engine->phase;
    if (engine->read == engine->written)
        return FLAGS_MISSING;
    for (; engine->awaited < phase->end; engine->awaited++) {
        int member = engine->awaited;
        if (member == phase->group->shape.me)
            continue;
        struct member_slot *slot = phase->group->slots[member];
        if (!flag_is_set(slot, engine->read))
            return FLAGS_MISSING;
        const struct step_flag *flag = flag_of(slot, engine->read);
        if (UNLIKELY(flag->signature != engine->call->signature.sent ||
                     flag->longest != phase->longest || flag->phase_id != engine->phase_id))
            return FLAGS_WRONG;
        engine->inputs[member] = (const char *)slot + flag->offset + phase->skipped;
        if (!phase->inlined && phase->stride * (uint64_t)phase->group->shape.size <= PREFETCHED)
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
    int me = phase->group->shape.me;
    for (int member = count > 1 ? me : phase->first; count--; member++) {
        member = member == phase->end ? 0 : member;
        if (member != me)
            deliver(engine, piece_of(phase, phase->receives[member], index),
                    (const char *)engine->inputs[member] + (member - me) * spacing);
    }
}

static ALWAYS_INLINE void reduce_pieces(struct shm_engine *engine, uint64_t index) {
    const struct shm_phase *phase = engine->phase;
    const struct reducer *reducer = phase->reducer;
    int me = phase->group->shape.me;
    struct byte_range own = piece_of(phase, phase->sends[me], index);
    if (!own.bytes)
        return;
    size_t count = (uint32_t)own.bytes / reducer->size;
    char *to = result_of(engine, phase, index);
    engine->inputs[me] = address(engine->from, own);
    if (phase->end == 2 && !reducer->finish)
        reducer->combine(to, engine->inputs[0], engine->inputs[1], count, reducer->user);
    else /* it cannot fail for elements of up to SHM_ELEMENT_MAX bytes */
        (void)!reduce_many(reducer, to, engine->inputs, (size_t)phase->end, count);
    if (UNLIKELY(phase->stores == STORES_NONTEMPORAL))
        copy_nontemporal(address(engine->to, piece_of(phase, phase->receives[me], index)), to,
                         own.bytes);
}

/* Takes ownership of the cache lines of the pieces that only we read. */
static NOINLINE void after_reading(const struct shm_engine *engine, uint64_t index) {
    const struct shm_phase *phase = engine->phase;
    const struct shm_group *group = phase->group;
    for (int member = phase->first; member < phase->end; member++) {
        if (member == group->shape.me)
            continue;
        struct byte_range whole =
            phase->reducer ? phase->sends[group->shape.me] : phase->receives[member];
        uint64_t bytes = piece_of(phase, whole, index).bytes;
        if (phase->claims)
            lines_claim(engine->inputs[member], bytes);
        if (LIKELY(!engine->system->observe))
            continue;
        if (!is_only(index) && phase->gathers && index >= phase->lag)
            bytes += piece_of(phase, phase->receives[member], index - phase->lag).bytes;
        engine->system->observe(engine->system, flag_of(group->slots[member], engine->read),
                                rank_in(engine, group, member), bytes, phase->reducer != NULL);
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
    if (phase->extras)
        after_reading(engine, index);
    /* Every member has set a flag in this phase, so all have read the earlier phases. That saves a
     * look at their `read` counters. */
    if (phase->hears_all)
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

static ALWAYS_INLINE void begin(struct shm_engine *engine, struct shm_phase *phase,
                                const void *from, void *to) {
    engine->phase = phase;
    engine->phase_id = (uint32_t)engine->call->number << PHASE_BITS | phase->number;
    engine->from = from;
    engine->to = to;
    engine->begin = engine->read;
    engine->end = engine->read + phase->steps;
    engine->awaited = phase->first;
    if (!phase->inlined && UNLIKELY(!engine->ring))
        shm_pool_take_ring(engine);
}

void steps_begin(struct shm_engine *engine, struct shm_phase *phase, const void *from, void *to) {
    begin(engine, phase, from, to);
}

void steps_begin_own(struct shm_engine *engine, struct shm_phase *phase) {
    begin(engine, phase, base_of(engine->call, phase->from), base_of(engine->call, phase->to));
}

void steps_write_first(struct shm_engine *engine) {
    if (can_write(engine))
        write_step(engine, 0);
}

enum steps_outcome steps_advance(struct shm_engine *engine) {
    for (int turn = 0; turn < TURNS_PER_POLL; turn++) {
        bool wrote = can_write(engine);
        if (wrote)
            write_step(engine, engine->written - engine->begin);
        enum flags_state flags = check_flags(engine);
        if (UNLIKELY(flags == FLAGS_WRONG)) {
            disagree(engine);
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
 * none, a yield would only pass the core around among members that wait too. This is only a hint.
 */
static NOINLINE bool core_is_wanted(const struct shm_engine *engine) {
    int core = sched_getcpu();
    if (atomic_load_explicit(&engine->own->core, memory_order_relaxed) != core)
        atomic_store_explicit(&engine->own->core, core, memory_order_relaxed);
    const struct shm_group *group = engine->phase->group;
    for (int member = 0; member < group->shape.size; member++) {
        struct member_slot *slot = group->slots[member];
        if (atomic_load_explicit(&slot->core, memory_order_relaxed) == core &&
            !flag_is_set(slot, engine->read))
            return true;
    }
    return false;
}

/* Whether all flags came in a short while. */
static ALWAYS_INLINE bool spin(struct shm_engine *engine) {
    for (int spins = SPINS; check_flags(engine) != FLAGS_SET; spins--) {
        if (!spins)
            return false;
        spin_pause();
    }
    return true;
}

/* The same on an oversubscribed host. A turn is shorter here than in the worker's wait. */
static NOINLINE bool take_turns(struct shm_engine *engine) {
    for (int yields = YIELDS; check_flags(engine) != FLAGS_SET; yields--) {
        if (!core_is_wanted(engine) && spin(engine))
            break;
        if (!yields || !worker_yield(engine->team->worker))
            return check_flags(engine) == FLAGS_SET;
    }
    return true;
}

bool steps_at_once(struct shm_engine *engine, struct shm_phase *phase) {
    begin(engine, phase, base_of(engine->call, phase->from), base_of(engine->call, phase->to));
    if (UNLIKELY(!has_space(engine)) && !reclaim_space(engine))
        return false;
    write_step(engine, ONLY_STEP);
    if (!(UNLIKELY(engine->oversubscribed) ? take_turns(engine) : spin(engine)))
        return false;
    read_step(engine, ONLY_STEP);
    return true;
}

/* A member that we wait for, or none if `group` is NULL. */
struct blocker {
    const struct shm_group *group;
    int member;
};

/* Finds the member whose flag we wait for, and the one that must read before we can write. False if
 * there is work to do instead. */
static bool find_blockers(struct shm_engine *engine, struct blocker blockers[2]) {
    if (can_write(engine) || check_flags(engine) != FLAGS_MISSING)
        return false;
    blockers[0] = blockers[1] = (struct blocker){0};
    if (engine->read < engine->written)
        blockers[0] = (struct blocker){engine->phase->group, engine->awaited};
    if (wants_to_write(engine))
        blockers[1] = (struct blocker){oldest_readers(engine), engine->slowest};
    return true;
}

static bool is_same(struct blocker a, struct blocker b) {
    return a.group == b.group && a.member == b.member;
}

static void watch(struct shm_engine *engine, struct blocker blocker) {
    if (!blocker.group)
        return;
    struct member_slot *slot = blocker.group->slots[blocker.member];
    atomic_fetch_or(&slot->watchers[blocker.group->number], 1U << blocker.group->shape.me);
    atomic_store(&slot->watched, true);
    weft_peer *peer = team_peer(engine->team, rank_in(engine, blocker.group, blocker.member));
    if (peer)
        peer_connect(peer);
}

bool steps_arm(struct shm_engine *engine) {
    struct blocker blockers[2];
    struct blocker again[2];
    if (!find_blockers(engine, blockers))
        return false;
    watch(engine, blockers[0]);
    watch(engine, blockers[1]);
    /* If membarrier is forbidden later on, the team's stall timer still ends the sleep. */
    if (engine->fenced)
        (void)fence_heavy();
    else
        fence_full();
    return find_blockers(engine, again) && is_same(again[0], blockers[0]) &&
           is_same(again[1], blockers[1]);
}

int steps_awaited(struct shm_engine *engine, int *ranks, int capacity) {
    struct blocker blockers[2];
    if (!find_blockers(engine, blockers))
        return 0;
    const struct shm_group *group = blockers[0].group;
    int slowest = blockers[1].group ? rank_in(engine, blockers[1].group, blockers[1].member) : -1;
    int count = 0;
    for (int member = blockers[0].member; group && member < engine->phase->end; member++)
        if (count < capacity && member != group->shape.me &&
            !flag_is_set(group->slots[member], engine->read) &&
            rank_in(engine, group, member) != slowest)
            ranks[count++] = rank_in(engine, group, member);
    if (count < capacity && slowest >= 0)
        ranks[count++] = slowest;
    return count;
}
