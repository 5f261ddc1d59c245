/* Algorithms in which a rank talks only to its two neighbours: rings, chains and neighbour
 * exchange. They send the fewest bytes, in the most rounds. */
#include "coll/plan/algo.h"

/* One block arrives while the one before is reduced and the one before that leaves. */
enum { RING_SLOTS = 3 };

void ring_allgather(struct builder *b, const struct subgroup *group, const struct layout *layout) {
    for (int round = 0; round < group->size - 1; round++) {
        layout_send(b, group, subgroup_ahead(group, 1), layout, subgroup_ahead(group, -round));
        layout_receive(b, group, subgroup_ahead(group, -1), layout,
                       subgroup_ahead(group, -round - 1));
    }
}

/* A block starts to the right of its owner, and takes up a contribution at each rank. Blocks are
 * widened one at a time, so scratch does not grow with the ring. */
static void ring_reduce_scatter(struct builder *b, const struct layout *in, struct plan_ref out) {
    const struct subgroup *all = b->all;
    uint64_t slot = 0;
    for (int i = 0; i < all->size; i++)
        slot = max_u64(slot, layout_count(in, i) * b->wide_size);
    struct plan_ref arriving = build_scratch(b, min_u64(RING_SLOTS, all->size - 1) * slot);
    struct plan_ref widened = build_scratch(b, build_widens(b) ? 2 * slot : 0);

    for (int round = 0; round < all->size; round++) {
        int index = subgroup_ahead(all, -round - 1);
        uint64_t count = layout_count(in, index);
        struct plan_ref sum = layout_at(in, index);
        if (build_widens(b)) {
            sum = ref_at(widened, (uint64_t)round % 2 * slot);
            build_widen(b, sum, layout_at(in, index), count);
        }
        if (round > 0) {
            struct plan_ref theirs = ref_at(arriving, (uint64_t)(round - 1) % RING_SLOTS * slot);
            struct plan_ref result = index == all->me && !build_widens(b) ? out : theirs;
            build_receive(b, all, subgroup_ahead(all, -1), theirs, count * b->wide_size);
            build_reduce(b, result, theirs, sum, count);
            sum = result;
        }
        if (index == all->me)
            build_finish(b, out, sum, count);
        else
            build_send(b, all, subgroup_ahead(all, 1), sum, count * b->wide_size);
    }
}

void allreduce_ring(struct builder *b) {
    struct layout out = layout_split(b->out, b->size, b->count, b->all->size);
    struct layout in = layout_moved(&out, b->in, b->size);
    ring_reduce_scatter(b, &in, layout_at(&out, b->all->me));
    ring_allgather(b, b->all, &out);
}

void allgather_ring(struct builder *b) {
    struct layout out = allgather_begin(b);
    ring_allgather(b, b->all, &out);
}

void reduce_scatter_ring(struct builder *b) {
    struct layout in = layout_of_set(b, &b->map.sends);
    ring_reduce_scatter(b, &in, reduce_scatter_out(b, &in));
}

/* ---- Chains, which rely on fragments to keep every link busy ---- */

void broadcast_ring(struct builder *b) {
    if (b->all->me != b->call->root)
        build_receive(b, b->all, subgroup_ahead(b->all, -1), b->out, b->count * b->size);
    if (subgroup_ahead(b->all, 1) != b->call->root)
        build_send(b, b->all, subgroup_ahead(b->all, 1), b->out, b->count * b->size);
}

void scan_ring(struct builder *b) {
    const struct subgroup *all = b->all;
    uint64_t bytes = b->count * b->wide_size;
    struct plan_ref sum = build_wide(b, b->in, b->count);
    if (all->me > 0) {
        struct plan_ref theirs = build_scratch(b, bytes);
        struct plan_ref result = b->call->reducer->finish ? theirs : b->out;
        build_receive(b, all, all->me - 1, theirs, bytes);
        build_reduce(b, result, theirs, sum, b->count);
        sum = result;
    }
    if (all->me + 1 < all->size)
        build_send(b, all, all->me + 1, sum, bytes);
    build_finish(b, b->out, sum, b->count);
}

/* ---- Neighbour exchange: half the rounds of a ring, for an even number of ranks ---- */

static void exchange_pairs(struct builder *b, int peer, const struct layout *out, int leaving,
                           int arriving) {
    int together = out->packed ? 2 : 1;
    for (int i = leaving; i < leaving + 2; i += together)
        build_send(b, b->all, peer, layout_at(out, i), (uint64_t)together * layout_bytes(out, i));
    for (int i = arriving; i < arriving + 2; i += together)
        build_receive(b, b->all, peer, layout_at(out, i),
                      (uint64_t)together * layout_bytes(out, i));
}

/* Ranks first swap blocks in pairs. Then each turns to its neighbours in turn, and passes on the
 * two blocks that it got last. */
void allgather_neighbour(struct builder *b) {
    const struct subgroup *all = b->all;
    struct layout out = allgather_begin(b);
    int odd = all->me % 2;
    int side = odd ? -1 : 1;
    layout_send(b, all, all->me + side, &out, all->me);
    layout_receive(b, all, all->me + side, &out, all->me + side);
    int leaving = all->me - odd;
    for (int round = 1; round < all->size / 2; round++) {
        side = -side;
        int arriving = subgroup_ahead(all, (int64_t)side * (round + round % 2) - odd);
        exchange_pairs(b, subgroup_ahead(all, side), &out, leaving, arriving);
        leaving = arriving;
    }
}
