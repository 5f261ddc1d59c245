/* Algorithms whose data moves by gets. */
#include "coll/plan/algo.h"

/* Ranks read rather than write, so that no peer can change a buffer after its call has failed. The
 * barrier keeps every input exposed until all have read it. */
void alltoall_one_sided(struct builder *b) {
    const struct subgroup *all = b->all;
    uint64_t size = (uint64_t)all->size;
    uint64_t bytes = b->count * b->size;
    struct layout keys =
        layout_split(build_scratch(b, size * sizeof(uint64_t)), sizeof(uint64_t), size, all->size);
    if (bytes > 0) {
        build_step(b, (struct plan_step){.kind = PLAN_EXPOSE,
                                         .to = layout_at(&keys, all->me),
                                         .a = b->in,
                                         .length = size * bytes});
        bruck_allgather(b, all, &keys);
        for (int i = 1; i < all->size; i++) {
            int peer = subgroup_ahead(all, i);
            build_step(b, (struct plan_step){.kind = PLAN_GET,
                                             .peer = subgroup_rank(all, peer),
                                             .to = ref_at(b->out, (uint64_t)peer * bytes),
                                             .a = layout_at(&keys, peer),
                                             .length = bytes,
                                             .value = (uint64_t)all->me * bytes});
        }
    }
    uint64_t own = (uint64_t)all->me * bytes;
    build_copy(b, ref_at(b->out, own), ref_at(b->in, own), bytes);
    barrier_bruck(b);
}
