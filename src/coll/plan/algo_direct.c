/* Algorithms in which data goes straight to where it is needed: linear and pairwise. */
#include "coll/plan/algo.h"

/* The most scratch that an alltoall in place spends on blocks that are on their way out. */
#define OUTGOING_SCRATCH (2 * MIB)

/* ---- Linear ---- */

struct layout allgather_begin(struct builder *b) {
    struct layout out = layout_of_set(b, &b->map.receives);
    int me = b->all->me;
    struct plan_ref own = {b->window.first * b->size, PLAN_IN};
    if (!b->call->in_place)
        build_copy(b, layout_at(&out, me), own, layout_bytes(&out, me));
    return out;
}

void gather_linear(struct builder *b) {
    if (b->all->me != b->call->root) {
        build_send(b, b->all, b->call->root, (struct plan_ref){0, PLAN_IN}, b->count * b->size);
        return;
    }
    struct layout out = allgather_begin(b);
    for (int i = 1; i < b->all->size; i++)
        layout_receive(b, b->all, subgroup_ahead(b->all, i), &out, subgroup_ahead(b->all, i));
}

void scatter_linear(struct builder *b) {
    int me = b->all->me;
    if (me != b->call->root) {
        build_receive(b, b->all, b->call->root, b->out, b->count * b->size);
        return;
    }
    struct layout in = layout_of_set(b, &b->map.sends);
    for (int i = 1; i < b->all->size; i++)
        layout_send(b, b->all, subgroup_ahead(b->all, i), &in, subgroup_ahead(b->all, i));
    if (!b->call->in_place)
        build_copy(b, b->out, layout_at(&in, me), layout_bytes(&in, me));
}

/* ---- Pairwise allgather and reduce-scatter ---- */

static void exchange_own(struct builder *b, const struct subgroup *group,
                         const struct layout *layout, struct plan_ref own) {
    for (int i = 1; i < group->size; i++)
        build_send(b, group, subgroup_ahead(group, i), own, layout_bytes(layout, group->me));
    for (int i = 1; i < group->size; i++)
        layout_receive(b, group, subgroup_ahead(group, -i), layout, subgroup_ahead(group, -i));
}

void direct_allgather(struct builder *b, const struct subgroup *group,
                      const struct layout *layout) {
    exchange_own(b, group, layout, layout_at(layout, group->me));
}

/* The rank's own block is copied last, while the messages travel. */
void allgather_pairwise(struct builder *b) {
    struct layout out = layout_of_set(b, &b->map.receives);
    struct plan_ref place = layout_at(&out, b->all->me);
    struct plan_ref own =
        b->call->in_place ? place : (struct plan_ref){b->window.first * b->size, PLAN_IN};
    exchange_own(b, b->all, &out, own);
    build_copy(b, place, own, layout_bytes(&out, b->all->me));
}

struct plan_ref direct_reduce_scatter(struct builder *b, const struct subgroup *group,
                                      const struct layout *wide, const struct plan_ref *to) {
    int me = group->me;
    uint64_t bytes = layout_bytes(wide, me);
    struct plan_ref slots = build_scratch(b, (uint64_t)(group->size - 1) * bytes);
    for (int i = 1; i < group->size; i++)
        layout_send(b, group, subgroup_ahead(group, i), wide, subgroup_ahead(group, i));
    for (int i = 0; i < group->size - 1; i++)
        build_receive(b, group, i < me ? i : i + 1, ref_at(slots, (uint64_t)i * bytes), bytes);

    /* The first slot is one of the first two operands, and then holds the running result. */
    struct plan_ref own = layout_at(wide, me);
    struct plan_ref sum = me == 0 ? own : slots;
    for (int i = 1; i < group->size; i++) {
        struct plan_ref next = i == me ? own : ref_at(slots, (uint64_t)(i - (i > me)) * bytes);
        struct plan_ref result = to && i == group->size - 1 ? *to : slots;
        build_reduce(b, result, sum, next, layout_count(wide, me));
        sum = result;
    }
    return sum;
}

struct plan_ref reduce_scatter_out(const struct builder *b, const struct layout *in) {
    return b->call->in_place ? layout_at(in, b->all->me)
                             : (struct plan_ref){b->window.first * b->size, PLAN_OUT};
}

void reduce_scatter_pairwise(struct builder *b) {
    struct layout in = layout_of_set(b, &b->map.sends);
    struct layout wide = in;
    if (build_widens(b)) {
        wide = layout_scratch(b, &in, b->all->size, 0, b->wide_size);
        for (int i = 0; i < b->all->size; i++)
            build_widen(b, layout_at(&wide, i), layout_at(&in, i), layout_count(&in, i));
    }
    uint64_t count = layout_count(&in, b->all->me);
    struct plan_ref out = reduce_scatter_out(b, &in);
    struct plan_ref partial = build_partial(b, out, count);
    build_finish(b, out, direct_reduce_scatter(b, b->all, &wide, &partial), count);
}

/* ---- Linear reductions: in the order of the ranks, as in the shared-memory engine ---- */

/* Each rank reduces one slice of the vector, and finishes it at `own`. */
static void reduce_slice(struct builder *b, const struct layout *slices, struct plan_ref own) {
    struct layout wide = layout_moved(slices, build_wide(b, b->in, b->count), b->wide_size);
    uint64_t count = layout_count(slices, b->all->me);
    struct plan_ref partial = build_partial(b, own, count);
    build_finish(b, own, direct_reduce_scatter(b, b->all, &wide, &partial), count);
}

void allreduce_linear(struct builder *b) {
    struct layout out = layout_split(b->out, b->size, b->count, b->all->size);
    reduce_slice(b, &out, layout_at(&out, b->all->me));
    direct_allgather(b, b->all, &out);
}

void reduce_linear(struct builder *b) {
    struct layout out = layout_split(b->out, b->size, b->count, b->all->size);
    uint64_t bytes = layout_bytes(&out, b->all->me);
    bool root = b->all->me == b->call->root;
    struct plan_ref own = root ? layout_at(&out, b->all->me) : build_scratch(b, bytes);
    reduce_slice(b, &out, own);
    if (!root)
        build_send(b, b->all, b->call->root, own, bytes);
    for (int i = 1; root && i < b->all->size; i++)
        layout_receive(b, b->all, subgroup_ahead(b->all, i), &out, subgroup_ahead(b->all, i));
}

/* ---- Pairwise alltoall ---- */

/* Whether this fragment has a message for the block. In alltoallv a block ends with a short
 * message, empty if need be, so that two ranks that disagree on its count always find out. */
static bool travels(const struct builder *b, const struct block_set *set, int peer,
                    uint64_t least) {
    uint64_t count = block_set_count(set, peer);
    return peer != b->all->me && count * b->size >= least && count >= b->window.first;
}

/* In round r, the ranks whose indices add up to r meet. */
static int partner(const struct subgroup *all, int round) {
    return subgroup_ahead(all, (int64_t)round - 2 * (int64_t)all->me);
}

/* `radix` rounds are under way at once. */
void direct_alltoall(struct builder *b, const struct layout *in, const struct layout *out,
                     uint64_t least) {
    const struct subgroup *all = b->all;
    uint64_t slot = 0;
    for (int i = 0; b->call->in_place && i < all->size; i++)
        slot = max_u64(slot, layout_bytes(in, i));
    uint64_t slots = min_u64((uint64_t)all->size, max_u64(2, OUTGOING_SCRATCH / max_u64(slot, 1)));
    struct plan_ref scratch = build_scratch(b, slots * slot);

    for (int first = 0; first < all->size; first += b->radix) {
        int end = first + b->radix < all->size ? first + b->radix : all->size;
        for (int round = first; round < end; round++) {
            int peer = partner(all, round);
            if (!travels(b, &b->map.sends, peer, least))
                continue;
            struct plan_ref from = layout_at(in, peer);
            if (b->call->in_place) {
                from = ref_at(scratch, (uint64_t)round % slots * slot);
                build_copy(b, from, layout_at(in, peer), layout_bytes(in, peer));
            }
            build_send(b, all, peer, from, layout_bytes(in, peer));
        }
        for (int round = first; round < end; round++)
            if (travels(b, &b->map.receives, partner(all, round), least))
                layout_receive(b, all, partner(all, round), out, partner(all, round));
    }
    build_copy(b, layout_at(out, all->me), layout_at(in, all->me),
               min_u64(layout_bytes(in, all->me), layout_bytes(out, all->me)));
}

void alltoall_pairwise(struct builder *b) {
    struct layout in = layout_of_set(b, &b->map.sends);
    struct layout out = layout_of_set(b, &b->map.receives);
    direct_alltoall(b, &in, &out, 0);
}
