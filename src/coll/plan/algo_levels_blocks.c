/* Collectives with a block for each member, in the two levels of algo_levels.c.
 *
 * Each member belongs to one slice of its host, and a slice is the blocks of its members on all
 * hosts. Short blocks are packed in slice order: by slice, then by host, then by rank. So what one
 * owner has for another is one message, and the host's work is one stage. Long blocks stay in the
 * caller's buffer, and take a stage for each host. */
#include "coll/plan/algo.h"

/* From this length, a block is not packed. */
#define LONG_BLOCK (8 * KIB)
/* One leader takes in an alltoall of up to so many blocks, for up to so many hosts. */
enum { LEADER_BLOCKS = 16384, LEADER_HOSTS = 64 };
/* By default that is only for few hosts, since it sends straight to each. */
enum { FEW_HOSTS = 16 };
/* The owner of a slice sends straight to at most so many hosts. */
enum { DIRECT_HOSTS = 32 };

/* ---- Slice order ---- */

/* A buffer's blocks in slice order, and where they lie packed. */
struct packing {
    const struct slicing *slicing;
    struct layout places, packed;
    bool copied;     /* otherwise the buffer is packed as it is */
    int32_t *firsts; /* by slice, and one more: the place of its first block */
};

/* The members of a host that belong to a slice are those from this index up to the next slice's. */
static int first_member(const struct slicing *slicing, int host, int slice) {
    return slice_owner(grouping_size(slicing->hosts, host), slice, slicing->count);
}

static int members_of(const struct slicing *slicing, int host, int slice) {
    return first_member(slicing, host, slice + 1) - first_member(slicing, host, slice);
}

/* It neither fills nor empties the packed blocks. */
static struct packing packing_of(struct builder *b, const struct slicing *slicing,
                                 const struct layout *buffer) {
    const struct grouping *hosts = slicing->hosts;
    struct packing packing = {.slicing = slicing,
                              .places = layout_listed(b, buffer->base, b->size, b->all->size),
                              .firsts = build_map(b, slicing->count + 1)};
    int place = 0;
    uint64_t next = layout_block(buffer, 0).first;
    for (int slice = 0; slice < slicing->count; slice++) {
        packing.firsts[slice] = place;
        for (int host = 0; host < hosts->count; host++) {
            int first = hosts->start[host] + first_member(slicing, host, slice);
            for (int at = first; at < first + members_of(slicing, host, slice); at++) {
                struct block block = layout_block(buffer, hosts->members[at]);
                packing.places.blocks[place++] = block;
                packing.copied = packing.copied || block.first != next;
                next = block.first + block.count;
            }
        }
    }
    packing.firsts[slicing->count] = place;
    packing.packed =
        packing.copied ? layout_scratch(b, &packing.places, place, 0, b->size) : packing.places;
    return packing;
}

static void pack(struct builder *b, const struct packing *packing) {
    if (packing->copied)
        layout_copy(b, &packing->packed, &packing->places, 0, b->all->size);
}

static void unpack(struct builder *b, const struct packing *packing) {
    if (packing->copied)
        layout_copy(b, &packing->places, &packing->packed, 0, b->all->size);
}

/* The packed blocks from `first` up to `end`, as one. There may be none. */
static struct block packed_run(const struct packing *packing, int first, int end) {
    return first < end ? layout_run(&packing->packed, first, end - 1) : (struct block){0};
}

/* The largest host has a member in every slice, so none is without blocks. */
static struct layout packed_slices(struct builder *b, const struct packing *packing) {
    int count = packing->slicing->count;
    struct layout slices = layout_listed(b, packing->packed.base, b->size, count);
    for (int slice = 0; slice < count; slice++)
        slices.blocks[slice] =
            packed_run(packing, packing->firsts[slice], packing->firsts[slice + 1]);
    return slices;
}

/* One slice, with a block for each host. */
static struct layout packed_hosts(struct builder *b, const struct packing *packing, int slice) {
    const struct slicing *slicing = packing->slicing;
    struct layout parts = layout_listed(b, packing->packed.base, b->size, slicing->hosts->count);
    for (int host = 0, place = packing->firsts[slice]; host < slicing->hosts->count; host++) {
        int end = place + members_of(slicing, host, slice);
        parts.blocks[host] = packed_run(packing, place, end);
        place = end;
    }
    return parts;
}

/* The packed blocks of this host's members. */
static struct layout packed_members(struct builder *b, const struct packing *packing) {
    const struct slicing *slicing = packing->slicing;
    int own_host = slicing->hosts->of[b->all->me];
    struct layout members = layout_listed(b, packing->packed.base, b->size, slicing->host.size);
    for (int slice = 0, member = 0; slice < slicing->count; slice++) {
        int place = packing->firsts[slice];
        for (int host = 0; host < own_host; host++)
            place += members_of(slicing, host, slice);
        for (int left = members_of(slicing, own_host, slice); left > 0; left--)
            members.blocks[member++] = packing->packed.blocks[place++];
    }
    return members;
}

/* ---- Long blocks ---- */

/* Whether every rank is a slice's only member on its host, and its blocks are worth a stage. */
static bool has_long_blocks(const struct plan_spec *spec) {
    const struct grouping *hosts = &spec->placement->hosts;
    const struct coll_call *call = &spec->call;
    if (call->reducer
            ? call->reducer->widen || hosts->count > DIRECT_HOSTS || hosts->largest > SHM_GROUP_MAX
            : call->kind != COLL_ALLGATHER && call->kind != COLL_ALLGATHERV)
        return false;
    return hosts->even && levels_slices(spec) == hosts->largest &&
           plan_call_bytes(spec) >= LONG_BLOCK;
}

/* The blocks of some ranks, in a layout that has those of all. */
static struct layout blocks_of(struct builder *b, const struct layout *all,
                               const struct subgroup *group) {
    struct layout some = layout_listed(b, all->base, all->size, group->size);
    for (int i = 0; i < group->size; i++)
        some.blocks[i] = layout_block(all, subgroup_rank(group, i));
    return some;
}

static struct layout blocks_of_host(struct builder *b, const struct layout *all,
                                    const struct grouping *hosts, int host) {
    struct subgroup members = subgroup_around(hosts, hosts->members[hosts->start[host]]);
    return blocks_of(b, all, &members);
}

/* The hosts form a ring, and each hands out a host's blocks as they arrive. */
static void allgather_long(struct builder *b, const struct slicing *slicing) {
    struct layout out = allgather_begin(b);
    struct subgroup across = subgroup_across(b, slicing->first, slicing->count, -1);
    struct layout slice = blocks_of(b, &out, &across);
    ring_allgather(b, &across, &slice);
    build_forget_receives(b);
    for (int round = 0; round < across.size; round++) {
        size_t arena_used = b->arena_used;
        struct layout blocks =
            blocks_of_host(b, &out, slicing->hosts, subgroup_ahead(&across, -round));
        host_allgather(b, &slicing->host, &blocks);
        b->arena_used = arena_used;
    }
}

/* A host's blocks leave for it as soon as they are reduced here. Our own come last. */
static void reduce_scatter_long(struct builder *b, const struct slicing *slicing) {
    struct layout in = layout_of_set(b, &b->map.sends);
    struct subgroup across = subgroup_across(b, slicing->first, slicing->count, -1);
    struct plan_ref sum = {0};
    for (int round = 1; round <= across.size; round++) {
        size_t arena_used = b->arena_used;
        int host = subgroup_ahead(&across, round);
        struct layout blocks = blocks_of_host(b, &in, slicing->hosts, host);
        sum = host_reduce_scatter(b, &slicing->host, &blocks);
        if (host != across.me)
            build_send(b, &across, host, sum, layout_bytes(&blocks, slicing->host.me));
        b->arena_used = arena_used;
    }
    uint64_t count = layout_count(&in, b->all->me);
    struct plan_ref out = reduce_scatter_out(b, &in);
    for (int round = 1; round < across.size; round++) {
        struct plan_ref theirs = build_scratch(b, count * b->size);
        build_receive(b, &across, subgroup_ahead(&across, -round), theirs, count * b->size);
        build_reduce(b, out, sum, theirs, count);
        sum = out;
    }
    build_finish(b, out, sum, count);
}

/* ---- Allgather and reduce-scatter ---- */

/* Whether a host's blocks can go to or from its leader by a plain gather or scatter. */
static bool has_leader_of_equals(const struct builder *b, const struct slicing *slicing) {
    return slicing->count == 1 && !b->map.sends.list.counts && !b->map.receives.list.counts;
}

void allgather_levels(struct builder *b) {
    struct slicing slicing = slicing_of(b, levels_slices(b->spec), -1);
    if (has_long_blocks(b->spec)) {
        allgather_long(b, &slicing);
        return;
    }
    const struct subgroup *host = &slicing.host;
    struct layout out = layout_of_set(b, &b->map.receives);
    struct packing packing = packing_of(b, &slicing, &out);
    struct layout members = packed_members(b, &packing);
    uint64_t bytes = layout_bytes(&members, host->me);
    struct plan_ref own = b->call->in_place ? layout_at(&out, b->all->me)
                                            : (struct plan_ref){b->window.first * b->size, PLAN_IN};
    if (has_leader_of_equals(b, &slicing)) {
        if (b->call->in_place && !packing.copied) { /* a stage's buffers do not overlap */
            struct plan_ref aside = build_scratch(b, bytes);
            build_copy(b, aside, own, bytes);
            own = aside;
        }
        host_gather(b, host, 0, own, layout_at(&members, 0), bytes);
    } else {
        build_copy(b, layout_at(&members, host->me), own, bytes);
        if (slicing.count < host->size)
            host_allgather(b, host, &members);
    }
    for (struct strands each = {.slicing = &slicing}; strands_next(b, &each);) {
        struct layout parts = packed_hosts(b, &packing, each.slice);
        subgroup_allgather(b, &each.across, &parts);
    }
    struct layout slices = packed_slices(b, &packing);
    slicing_spread(b, &slicing, &slices);
    unpack(b, &packing);
}

static void reduce_scatter_across(struct builder *b, const struct subgroup *across,
                                  const struct layout *wide, struct plan_ref out) {
    if (across->size > b->radix) {
        halving_reduce_scatter(b, across, wide, true, out);
        return;
    }
    build_finish(b, out, direct_reduce_scatter(b, across, wide, NULL),
                 layout_count(wide, across->me));
}

/* Gives each member its result, from the owner of its slice. `results` has a block for each. */
static void hand_out(struct builder *b, const struct slicing *slicing, const struct layout *results,
                     struct plan_ref out) {
    const struct subgroup *host = &slicing->host;
    uint64_t bytes = layout_bytes(results, host->me);
    if (has_leader_of_equals(b, slicing)) {
        host_scatter(b, host, 0, results->base, out, bytes);
        return;
    }
    if (slicing->count < host->size) {
        struct layout owned = layout_listed(b, results->base, b->size, host->size);
        for (int slice = 0; slice < slicing->count; slice++) {
            int owner = slice_owner(host->size, slice, slicing->count);
            owned.blocks[owner] =
                layout_run(results, owner, slice_owner(host->size, slice + 1, slicing->count) - 1);
        }
        host_allgather(b, host, &owned);
    }
    build_copy(b, out, layout_at(results, host->me), bytes);
}

void reduce_scatter_levels(struct builder *b) {
    struct slicing slicing = slicing_of(b, levels_slices(b->spec), -1);
    if (has_long_blocks(b->spec)) {
        reduce_scatter_long(b, &slicing);
        return;
    }
    struct layout in = layout_of_set(b, &b->map.sends);
    struct packing packing = packing_of(b, &slicing, &in);
    struct layout slices = packed_slices(b, &packing);
    struct block all = layout_run(&slices, 0, slicing.count - 1);
    pack(b, &packing);
    struct plan_ref wide = build_wide(b, layout_at(&slices, 0), all.count);
    slices = layout_moved(&slices, ref_at(wide, -(all.first * b->wide_size)), b->wide_size);
    struct plan_ref sums = slicing_reduce(b, &slicing, &slices);
    struct layout members = packed_members(b, &packing);
    struct layout results = layout_scratch(b, &members, slicing.host.size, 0, b->size);
    for (struct strands each = {.slicing = &slicing}; strands_next(b, &each);) {
        struct layout parts = packed_hosts(b, &packing, each.slice);
        parts = layout_moved(&parts, sums, b->wide_size);
        reduce_scatter_across(b, &each.across, &parts, layout_at(&results, slicing.host.me));
    }
    hand_out(b, &slicing, &results, reduce_scatter_out(b, &in));
}

/* ---- Gather and scatter, always by a leader, since all data passes the root's port anyway ---- */

struct rooted {
    struct slicing slicing;
    struct subgroup leaders;
    struct tree tree;
    struct packing packing; /* at the root */
    struct layout hosts;    /* a block for each host of a leader's subtree */
    struct plan_ref own_host;
};

static void rooted_init(struct builder *b, struct rooted *rooted, const struct block_set *set) {
    int root = b->call->root;
    uint64_t bytes = b->count * b->size;
    rooted->slicing = slicing_of(b, 1, root);
    rooted->own_host = (struct plan_ref){0, PLAN_SCRATCH};
    if (rooted->slicing.host.me != rooted->slicing.leader)
        return;
    const struct grouping *hosts = rooted->slicing.hosts;
    rooted->leaders = subgroup_across(b, 0, 1, root);
    tree_knomial(&rooted->tree, &rooted->leaders, hosts->of[root], b->radix);
    struct plan_ref base;
    if (b->all->me == root) {
        struct layout buffer = layout_of_set(b, set);
        rooted->packing = packing_of(b, &rooted->slicing, &buffer);
        base = layout_at(&rooted->packing.packed, 0);
    } else {
        uint64_t first = (uint64_t)hosts->start[rooted->tree.first];
        uint64_t end = (uint64_t)hosts->start[rooted->tree.end];
        base = ref_at(build_scratch(b, (end - first) * bytes), -(first * bytes));
    }
    rooted->hosts = layout_even(base, b->size, b->count, b->count);
    rooted->hosts.starts = hosts->start;
    rooted->own_host = layout_at(&rooted->hosts, rooted->leaders.me);
}

void gather_levels(struct builder *b) {
    struct rooted rooted;
    rooted_init(b, &rooted, &b->map.receives);
    const struct slicing *slicing = &rooted.slicing;
    bool root = b->all->me == b->call->root;
    uint64_t bytes = b->count * b->size;
    struct plan_ref own = {b->in.offset, PLAN_IN};
    if (root && b->call->in_place) { /* a stage's buffers do not overlap */
        struct layout out = layout_of_set(b, &b->map.receives);
        own = build_scratch(b, bytes);
        build_copy(b, own, layout_at(&out, b->all->me), bytes);
    }
    host_gather(b, &slicing->host, slicing->leader, own, rooted.own_host, bytes);
    if (slicing->host.me == slicing->leader)
        tree_gather(b, &rooted.tree, &rooted.hosts);
    if (root)
        unpack(b, &rooted.packing);
}

void scatter_levels(struct builder *b) {
    struct rooted rooted;
    rooted_init(b, &rooted, &b->map.sends);
    const struct slicing *slicing = &rooted.slicing;
    bool root = b->all->me == b->call->root;
    uint64_t bytes = b->count * b->size;
    if (root)
        pack(b, &rooted.packing);
    if (slicing->host.me == slicing->leader)
        tree_scatter(b, &rooted.tree, &rooted.hosts);
    host_scatter(b, &slicing->host, slicing->leader, rooted.own_host,
                 root && b->call->in_place ? build_scratch(b, bytes) : b->out, bytes);
}

/* ---- Alltoall: the blocks from one host for a slice of another travel as one message ---- */

static bool alltoall_is_sliced(const struct plan_spec *spec) {
    const struct grouping *hosts = &spec->placement->hosts;
    return hosts->even &&
           (levels_slices(spec) > 1 || (!spec->choice.slices && hosts->count > FEW_HOSTS));
}

const char *alltoall_levels_objection(const struct plan_spec *spec) {
    const struct grouping *hosts = &spec->placement->hosts;
    if (alltoall_is_sliced(spec) || (hosts->count <= LEADER_HOSTS &&
                                     (int64_t)hosts->largest * spec->ranks.size <= LEADER_BLOCKS))
        return NULL;
    return "that is too much for one leader, and slices need hosts with equally many members";
}

/* A matrix of `rows` by `columns` blocks, in new scratch, with its rows and columns swapped. */
static struct plan_ref transpose(struct builder *b, struct plan_ref from, uint64_t rows,
                                 uint64_t columns) {
    uint64_t bytes = b->count * b->size;
    struct plan_ref to = build_scratch(b, rows * columns * bytes);
    for (uint64_t row = 0; rows <= columns && row < rows; row++)
        build_strided(b, ref_at(to, row * bytes), (int64_t)(rows * bytes),
                      ref_at(from, row * columns * bytes), (int64_t)bytes, bytes, columns);
    for (uint64_t column = 0; rows > columns && column < columns; column++)
        build_strided(b, ref_at(to, column * rows * bytes), (int64_t)bytes,
                      ref_at(from, column * bytes), (int64_t)(columns * bytes), bytes, rows);
    return to;
}

/* Sends each of the group its block of `from`, and takes its block of `to` from each. */
static void swap_blocks(struct builder *b, const struct subgroup *group, const struct layout *from,
                        const struct layout *to) {
    for (int i = 1; i < group->size; i++)
        layout_send(b, group, subgroup_ahead(group, i), from, subgroup_ahead(group, i));
    for (int i = 1; i < group->size; i++)
        layout_receive(b, group, subgroup_ahead(group, -i), to, subgroup_ahead(group, -i));
    layout_copy(b, to, from, group->me, 1);
}

/* Each member takes from its host the blocks for its counterparts on all hosts, and sends those. */
static void alltoall_sliced(struct builder *b, struct plan_ref in, struct plan_ref out,
                            const struct slicing *slicing) {
    struct subgroup across = subgroup_across(b, slicing->first, slicing->count, -1);
    uint64_t members = (uint64_t)slicing->host.size;
    uint64_t hosts = (uint64_t)across.size;
    uint64_t bytes = b->count * b->size;
    struct plan_ref taken = build_scratch(b, members * hosts * bytes);
    host_alltoall(b, &slicing->host, in, taken, hosts * bytes);
    struct layout from =
        layout_even(transpose(b, taken, members, hosts), 1, members * bytes, members * bytes);
    struct layout to = layout_moved(&from, out, 1);
    if (across.size > (members * bytes < KIB ? b->radix : DIRECT_HOSTS))
        bruck_alltoall(b, &across, from.base, out, members * bytes, members * bytes);
    else
        swap_blocks(b, &across, &from, &to);
}

static void alltoall_by_leader(struct builder *b, struct plan_ref in, struct plan_ref out,
                               const struct slicing *slicing) {
    uint64_t members = (uint64_t)slicing->host.size;
    uint64_t all = (uint64_t)b->all->size;
    uint64_t bytes = b->count * b->size;
    bool leads = slicing->host.me == 0;
    struct plan_ref matrix = build_scratch(b, leads ? members * all * bytes : 0);
    host_gather(b, &slicing->host, 0, in, matrix, all * bytes);
    if (leads) {
        /* What leaves for a host has a row for each of our members, and what arrives has one for
         * each of its members. */
        struct subgroup leaders = subgroup_across(b, 0, 1, -1);
        struct layout from = layout_even(build_scratch(b, members * all * bytes), 1,
                                         members * bytes, members * bytes);
        from.starts = slicing->hosts->start;
        for (int host = 0; host < leaders.size; host++) {
            uint64_t row = (uint64_t)grouping_size(slicing->hosts, host) * bytes;
            build_strided(b, layout_at(&from, host), (int64_t)row,
                          ref_at(matrix, (uint64_t)from.starts[host] * bytes),
                          (int64_t)(all * bytes), row, members);
        }
        struct layout to = layout_moved(&from, matrix, 1);
        swap_blocks(b, &leaders, &from, &to);
        matrix = transpose(b, matrix, all, members);
    }
    host_scatter(b, &slicing->host, 0, matrix, out, all * bytes);
}

void alltoall_levels(struct builder *b) {
    bool sliced = alltoall_is_sliced(b->spec);
    struct slicing whole = slicing_of(b, 1, -1);
    struct slicing slicing = sliced ? slicing_of(b, whole.hosts->largest, -1) : whole;
    struct layout in = layout_of_set(b, &b->map.sends);
    struct layout out = layout_of_set(b, &b->map.receives);
    struct packing leaving = packing_of(b, &slicing, &in);
    struct packing arriving = packing_of(b, &whole, &out);
    pack(b, &leaving);
    (sliced ? alltoall_sliced : alltoall_by_leader)(b, layout_at(&leaving.packed, 0),
                                                    layout_at(&arriving.packed, 0), &slicing);
    unpack(b, &arriving);
}

uint64_t levels_blocks_in_fragment(const struct plan_spec *spec) {
    const struct grouping *hosts = &spec->placement->hosts;
    uint64_t all = (uint64_t)spec->ranks.size;
    if (spec->call.kind == COLL_ALLTOALL && !alltoall_is_sliced(spec))
        return all *
               ((uint64_t)(hosts->largest + 3) / 4); /* a leader has those of its whole host */
    if (!has_long_blocks(spec))
        return all;
    return max_u64((uint64_t)hosts->largest, spec->call.reducer ? (uint64_t)hosts->count : 1);
}
