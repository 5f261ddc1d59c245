/* Collectives of one vector in two levels: stages inside each host, and messages between hosts.
 *
 * A fragment is cut into slices. Each host shares them out among its members, and the owners of a
 * slice, one on every host, carry it across the network. A small call has one slice, whose owner is
 * the host's leader. On a host with fewer members than slices, each owns several. */
#include "coll/plan/algo.h"

/* By default, a call has a slice for each SHORT_SLICE that crosses a host's port, up to FEW_SLICES.
 * Beyond that a port's rate of messages begins to count, so there is one for each LONG_SLICE. */
#define SHORT_SLICE KIB
#define LONG_SLICE (8 * KIB)
enum { FEW_SLICES = 8 };
/* And a vector has this many fragments, if they are no shorter than that. */
enum { FRAGMENTS = 8 };
#define LEAST_FRAGMENT (16 * KIB)
/* A round between hosts takes about as long as a rank needs for ROUND_COST messages. */
enum { ROUND_COST = 5, DEFAULT_RADIX_MAX = 12 };
/* Above this, a port is the bottleneck of a tree, so it carries no more than two copies. */
#define BINARY_TREES_ABOVE (8 * KIB)

/* ---- Slices ---- */

static uint64_t slices_for(uint64_t bytes) {
    return max_u64(min_u64(bytes / SHORT_SLICE, FEW_SLICES), bytes / LONG_SLICE);
}

/* Roughly, in each direction. */
static uint64_t bytes_through_port(const struct plan_spec *spec) {
    const struct coll_traits *traits = &coll_traits[spec->call.kind];
    uint64_t bytes = min_u64(plan_call_bytes(spec), 64 * MIB); /* that is enough for any host */
    if (traits->in >= HOLDS_BLOCKS || traits->out >= HOLDS_BLOCKS)
        bytes *= (uint64_t)spec->ranks.size;
    return spec->call.kind == COLL_ALLTOALL
               ? min_u64(bytes, 64 * MIB) * (uint64_t)spec->placement->hosts.largest
               : bytes;
}

int levels_slices(const struct plan_spec *spec) {
    uint64_t slices =
        spec->choice.slices ? (uint64_t)spec->choice.slices : slices_for(bytes_through_port(spec));
    return (int)max_u64(1, min_u64(slices, (uint64_t)spec->placement->hosts.largest));
}

uint64_t levels_fragment(const struct plan_spec *spec, uint64_t most) {
    if (coll_traits[spec->call.kind].out != HOLDS_ONE_BLOCK ||
        coll_traits[spec->call.kind].in > HOLDS_ONE_BLOCK)
        return most;
    uint64_t bytes = plan_call_bytes(spec) / FRAGMENTS;
    /* Each fragment of an allreduce crosses the network in several rounds. The others pass down or
     * up a tree, whose every level waits for a whole one. */
    if (spec->call.kind == COLL_ALLREDUCE)
        return min_u64(max_u64(bytes, 8 * LEAST_FRAGMENT), most);
    uint64_t depth = 32 - (uint64_t)__builtin_clz((unsigned)spec->placement->hosts.count);
    return min_u64(max_u64(bytes / depth, LEAST_FRAGMENT), most);
}

/* In the time of one message. Folding hosts in and out takes two more rounds. */
static int recursive_cost(int hosts, int radix) {
    int core = recursive_core_size(hosts, radix);
    int cost = core < hosts ? 2 * ROUND_COST : 0;
    for (; core > 1; core /= radix)
        cost += ROUND_COST + (core < radix ? core : radix) - 1;
    return cost;
}

int levels_recursive_radix(const struct plan_spec *spec) {
    int hosts = spec->placement->hosts.count;
    int best = 2;
    for (int radix = 3; radix <= DEFAULT_RADIX_MAX; radix++)
        if (recursive_cost(hosts, radix) < recursive_cost(hosts, best))
            best = radix;
    return best;
}

int slicing_first(const struct slicing *slicing, int member) {
    int size = slicing->host.size;
    if (slicing->count == 1)
        return member > slicing->leader;
    return (int)(((int64_t)member * slicing->count + size - 1) / size);
}

struct slicing slicing_of(const struct builder *b, int count, int root) {
    const struct grouping *hosts = &b->spec->placement->hosts;
    struct slicing slicing = {.hosts = hosts,
                              .host = subgroup_around(hosts, b->all->me),
                              .count = count,
                              .stand_in = count == 1 ? root : -1};
    if (slicing.stand_in >= 0 && hosts->of[root] == hosts->of[b->all->me])
        slicing.leader = subgroup_index(&slicing.host, root);
    slicing.first = slicing_first(&slicing, slicing.host.me);
    slicing.end = slicing_first(&slicing, slicing.host.me + 1);
    return slicing;
}

struct layout slicing_shares(struct builder *b, const struct slicing *slicing,
                             const struct layout *slices) {
    struct layout shares = layout_listed(b, slices->base, slices->size, slicing->host.size);
    for (int member = 0; member < slicing->host.size; member++) {
        int first = slicing_first(slicing, member);
        int end = slicing_first(slicing, member + 1);
        if (first < end)
            shares.blocks[member] = layout_run(slices, first, end - 1);
    }
    return shares;
}

struct plan_ref slicing_reduce(struct builder *b, const struct slicing *slicing,
                               const struct layout *wide) {
    struct plan_ref sum;
    if (slicing->count == 1) {
        sum = host_reduce(b, &slicing->host, slicing->leader, layout_at(wide, 0),
                          layout_count(wide, 0));
    } else {
        struct layout shares = slicing_shares(b, slicing, wide);
        sum = host_reduce_scatter(b, &slicing->host, &shares);
    }
    if (slicing->first == slicing->end)
        return sum;
    return ref_at(sum, -(layout_block(wide, slicing->first).first * wide->size));
}

void slicing_spread(struct builder *b, const struct slicing *slicing, const struct layout *slices) {
    if (slicing->count == 1) {
        host_broadcast(b, &slicing->host, slicing->leader, layout_at(slices, 0),
                       layout_bytes(slices, 0));
        return;
    }
    struct layout shares = slicing_shares(b, slicing, slices);
    host_allgather(b, &slicing->host, &shares);
}

bool strands_next(struct builder *b, struct strands *strands) {
    const struct slicing *slicing = strands->slicing;
    if (!strands->begun) {
        strands->begun = true;
        strands->slice = slicing->first - 1;
        strands->fork = build_fork(b);
        strands->arena_used = b->arena_used;
    }
    b->arena_used = strands->arena_used;
    if (++strands->slice == slicing->end) {
        build_join(b, strands->fork);
        return false;
    }
    build_branch(b, strands->fork);
    strands->across = subgroup_across(b, strands->slice, slicing->count, slicing->stand_in);
    return true;
}

/* ---- The collectives ---- */

/* No slice is empty, unless the call is, and by default none is short. */
static struct slicing slice_vector(const struct builder *b, int root) {
    uint64_t most = b->spec->choice.slices ? b->count : b->count * b->size / SHORT_SLICE;
    return slicing_of(b, (int)max_u64(1, min_u64((uint64_t)levels_slices(b->spec), most)), root);
}

/* Slices and fragments take the two binary trees in turn. */
static void tree_across(const struct builder *b, const struct strands *strands, struct tree *tree) {
    int root = strands->slicing->hosts->of[b->call->root];
    if (b->call->count * b->size > BINARY_TREES_ABOVE)
        tree_binary(tree, &strands->across, root, (int)((b->fragment + strands->slice) % 2));
    else
        tree_knomial(tree, &strands->across, root, b->radix);
}

static bool on_host_of_root(const struct builder *b, const struct slicing *slicing) {
    return slicing->hosts->of[b->call->root] == slicing->hosts->of[b->all->me];
}

/* The slices of the host's sum, of which this rank has those that it owns. */
static struct layout reduce_on_host(struct builder *b, const struct slicing *slicing) {
    struct layout wide =
        layout_split(build_wide(b, b->in, b->count), b->wide_size, b->count, slicing->count);
    return layout_moved(&wide, slicing_reduce(b, slicing, &wide), b->wide_size);
}

void allreduce_levels(struct builder *b) {
    struct slicing slicing = slice_vector(b, -1);
    struct layout sums = reduce_on_host(b, &slicing);
    struct layout out = layout_moved(&sums, b->out, b->size);
    for (struct strands each = {.slicing = &slicing}; strands_next(b, &each);) {
        /* Between two hosts, halving sends as many bytes in twice as many rounds. */
        (each.across.size == 2 ? recursive_allreduce : allreduce_across)(
            b, &each.across, layout_at(&sums, each.slice), layout_at(&out, each.slice),
            layout_count(&out, each.slice));
    }
    slicing_spread(b, &slicing, &out);
}

void broadcast_levels(struct builder *b) {
    struct slicing slicing = slice_vector(b, b->call->root);
    struct layout slices = layout_split(b->out, b->size, b->count, slicing.count);
    /* A root that is the leader sends to other hosts first, since they have further to go. */
    bool host_first = slicing.count > 1 && on_host_of_root(b, &slicing);
    if (host_first)
        host_broadcast(b, &slicing.host, subgroup_index(&slicing.host, b->call->root), b->out,
                       b->count * b->size);
    for (struct strands each = {.slicing = &slicing}; strands_next(b, &each);) {
        struct tree tree;
        tree_across(b, &each, &tree);
        tree_broadcast(b, &tree, layout_at(&slices, each.slice), layout_bytes(&slices, each.slice));
    }
    if (!host_first)
        slicing_spread(b, &slicing, &slices);
}

/* On the root's host, the owners send it the finished slices. */
void reduce_levels(struct builder *b) {
    struct slicing slicing = slice_vector(b, b->call->root);
    const struct subgroup *host = &slicing.host;
    int root = on_host_of_root(b, &slicing) ? subgroup_index(host, b->call->root) : -1;
    struct layout sums = reduce_on_host(b, &slicing);
    struct layout out = layout_moved(&sums, b->out, b->size);
    for (struct strands each = {.slicing = &slicing}; strands_next(b, &each);) {
        struct tree tree;
        uint64_t bytes = layout_bytes(&out, each.slice);
        bool passes_on = root >= 0 && root != host->me;
        struct plan_ref to = passes_on ? build_scratch(b, bytes) : layout_at(&out, each.slice);
        tree_across(b, &each, &tree);
        tree_reduce_out(b, &tree, layout_at(&sums, each.slice), to, layout_count(&out, each.slice));
        if (passes_on)
            build_send(b, host, root, to, bytes);
    }
    for (int slice = 0; root == host->me && slice < slicing.count; slice++)
        if (slice < slicing.first || slice >= slicing.end)
            layout_receive(b, host, slice_owner(host->size, slice, slicing.count), &out, slice);
}
