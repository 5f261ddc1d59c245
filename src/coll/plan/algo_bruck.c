/* Bruck's algorithms, which reach any number of ranks in a logarithm of rounds, and the hybrid
 * alltoallv that sends its small blocks by them. In a round, a rank sends to those at 1 to
 * radix - 1 times the round's distance. */
#include "coll/plan/algo.h"

static int round_peers(const struct builder *b, const struct subgroup *group, int64_t distance) {
    int64_t peers = (group->size - 1) / distance;
    return peers < b->radix - 1 ? (int)peers : b->radix - 1;
}

void barrier_bruck(struct builder *b) {
    struct plan_ref nothing = {0, PLAN_SCRATCH};
    for (int64_t distance = 1; distance < b->all->size; distance *= b->radix) {
        int peers = round_peers(b, b->all, distance);
        for (int i = 1; i <= peers; i++)
            build_send(b, b->all, subgroup_ahead(b->all, -i * distance), nothing, 0);
        for (int i = 1; i <= peers; i++)
            build_receive(b, b->all, subgroup_ahead(b->all, i * distance), nothing, 0);
    }
}

/* ---- Allgather ---- */

/* The bytes of the blocks that a rank `apart` places on still lacks, from `first` places on. */
static uint64_t lacking(const struct subgroup *group, const struct layout *turned, int64_t first,
                        int64_t apart, int64_t distance) {
    int64_t count = group->size - apart < distance ? group->size - apart : distance;
    return turned->size * layout_run(turned, subgroup_ahead(group, first),
                                     subgroup_ahead(group, first + count - 1))
                              .count;
}

void bruck_allgather(struct builder *b, const struct subgroup *group, const struct layout *layout) {
    int me = group->me;
    struct layout turned = layout_scratch(b, layout, group->size, me, layout->size);
    layout_copy(b, &turned, layout, me, 1);
    for (int64_t distance = 1; distance < group->size; distance *= b->radix) {
        int64_t farthest = round_peers(b, group, distance) * distance;
        for (int64_t apart = distance; apart <= farthest; apart += distance)
            build_send(b, group, subgroup_ahead(group, -apart), turned.base,
                       lacking(group, &turned, 0, apart, distance));
        for (int64_t apart = distance; apart <= farthest; apart += distance)
            build_receive(b, group, subgroup_ahead(group, apart),
                          layout_at(&turned, subgroup_ahead(group, apart)),
                          lacking(group, &turned, apart, apart, distance));
    }
    layout_copy(b, layout, &turned, 0, me);
    layout_copy(b, layout, &turned, me + 1, group->size - me - 1);
}

void subgroup_allgather(struct builder *b, const struct subgroup *group,
                        const struct layout *layout) {
    (group->size > b->radix ? bruck_allgather : direct_allgather)(b, group, layout);
}

void allgather_bruck(struct builder *b) {
    struct layout out = allgather_begin(b);
    bruck_allgather(b, b->all, &out);
}

/* ---- Alltoall ----
 *
 * Slot i starts with the block for the rank i places on, and ends with the block from the rank i
 * places back. It moves once for each digit of i that is not zero. */

struct slots {
    const struct subgroup *group;
    struct plan_ref base;
    uint64_t bytes;
};

static struct plan_ref slot_at(const struct slots *slots, int64_t index) {
    return ref_at(slots->base, (uint64_t)index * slots->bytes);
}

static struct slots make_slots(struct builder *b, const struct subgroup *group, uint64_t bytes) {
    return (struct slots){group, build_scratch(b, (uint64_t)group->size * bytes), bytes};
}

/* The slots with one value of one digit: whole runs of `distance`, then perhaps a short one. */
struct digit {
    int64_t first, distance, period, runs, rest;
};

static struct digit digit_slots(const struct builder *b, const struct slots *slots,
                                int64_t distance, int value) {
    struct digit digit = {value * distance, distance, distance * b->radix, 0, 0};
    int64_t after = slots->group->size - digit.first;
    digit.runs = after / digit.period + (after % digit.period >= distance);
    digit.rest = after % digit.period < distance ? after % digit.period : 0;
    return digit;
}

static uint64_t digit_bytes(const struct digit *digit, const struct slots *slots) {
    return (uint64_t)(digit->runs * digit->distance + digit->rest) * slots->bytes;
}

static void move_digit(struct builder *b, const struct digit *digit, const struct slots *slots,
                       struct plan_ref message, bool packing) {
    int64_t run = digit->distance * (int64_t)slots->bytes;
    int64_t strides[2] = {digit->period * (int64_t)slots->bytes, run};
    struct plan_ref runs[2] = {slot_at(slots, digit->first), message};
    struct plan_ref rest[2] = {slot_at(slots, digit->first + digit->runs * digit->period),
                               ref_at(message, (uint64_t)(digit->runs * run))};
    build_strided(b, runs[packing], strides[packing], runs[!packing], strides[!packing],
                  (uint64_t)run, (uint64_t)digit->runs);
    build_copy(b, rest[packing], rest[!packing], (uint64_t)digit->rest * slots->bytes);
}

static void route_slots(struct builder *b, const struct slots *slots) {
    const struct subgroup *all = slots->group;
    struct plan_ref leaving = make_slots(b, all, slots->bytes).base;
    struct plan_ref arriving = make_slots(b, all, slots->bytes).base;
    for (int64_t distance = 1; distance < all->size; distance *= b->radix) {
        int peers = round_peers(b, all, distance);
        struct plan_ref at = leaving;
        for (int i = 1; i <= peers; i++) {
            struct digit digit = digit_slots(b, slots, distance, i);
            move_digit(b, &digit, slots, at, true);
            build_send(b, all, subgroup_ahead(all, digit.first), at, digit_bytes(&digit, slots));
            at = ref_at(at, digit_bytes(&digit, slots));
        }
        at = arriving;
        for (int i = 1; i <= peers; i++) {
            struct digit digit = digit_slots(b, slots, distance, i);
            build_receive(b, all, subgroup_ahead(all, -digit.first), at,
                          digit_bytes(&digit, slots));
            move_digit(b, &digit, slots, at, false);
            at = ref_at(at, digit_bytes(&digit, slots));
        }
    }
}

void bruck_alltoall(struct builder *b, const struct subgroup *group, struct plan_ref in,
                    struct plan_ref out, uint64_t bytes, uint64_t stride) {
    uint64_t me = (uint64_t)group->me;
    uint64_t size = (uint64_t)group->size;
    struct slots slots = make_slots(b, group, bytes);
    int64_t near = (int64_t)bytes;
    int64_t far = (int64_t)stride;
    build_strided(b, slots.base, near, ref_at(in, me * stride), far, bytes, size - me);
    build_strided(b, slot_at(&slots, (int64_t)(size - me)), near, in, far, bytes, me);
    route_slots(b, &slots);
    build_strided(b, ref_at(out, me * stride), -far, slots.base, near, bytes, me + 1);
    build_strided(b, ref_at(out, (size - 1) * stride), -far, slot_at(&slots, (int64_t)me + 1), near,
                  bytes, size - me - 1);
}

void alltoall_bruck(struct builder *b) {
    bruck_alltoall(b, b->all, b->in, b->out, b->count * b->size, b->call->count * b->size);
}

/* ---- Hybrid alltoallv ----
 *
 * Every block has a slot, which holds its length and, if it is small, its data. So only large
 * blocks need a message, and a connection, of their own. */

static void route_small(struct builder *b, const struct layout *in, const struct layout *out) {
    const struct subgroup *all = b->all;
    struct slots slots = make_slots(b, all, sizeof(uint64_t) + HYBRID_SMALL);
    for (int i = 1; i < all->size; i++) {
        int peer = subgroup_ahead(all, i);
        uint64_t bytes = block_set_count(&b->map.sends, peer) * b->size;
        build_step(b, (struct plan_step){.kind = PLAN_STAMP,
                                         .to = slot_at(&slots, i),
                                         .length = slots.bytes,
                                         .value = bytes});
        if (bytes <= HYBRID_SMALL)
            build_copy(b, ref_at(slot_at(&slots, i), sizeof bytes), layout_at(in, peer), bytes);
    }
    route_slots(b, &slots);
    for (int i = 1; i < all->size; i++) {
        int peer = subgroup_ahead(all, -i);
        uint64_t bytes = block_set_count(&b->map.receives, peer) * b->size;
        build_step(b, (struct plan_step){.kind = PLAN_EXPECT,
                                         .peer = subgroup_rank(all, peer),
                                         .a = slot_at(&slots, i),
                                         .length = sizeof bytes,
                                         .value = bytes});
        if (bytes <= HYBRID_SMALL)
            build_copy(b, layout_at(out, peer), ref_at(slot_at(&slots, i), sizeof bytes), bytes);
    }
}

void alltoall_hybrid(struct builder *b) {
    struct layout in = layout_of_set(b, &b->map.sends);
    struct layout out = layout_of_set(b, &b->map.receives);
    if (b->fragment == 0)
        route_small(b, &in, &out);
    build_forget_receives(b);
    direct_alltoall(b, &in, &out, HYBRID_SMALL + 1);
}
