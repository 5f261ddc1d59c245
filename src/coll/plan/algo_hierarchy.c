/* Hierarchies, which compose the other algorithms over packages and hosts.
 *
 * With leaders, one rank of each package acts for it on its host, and one of each host acts for
 * that among the hosts. In the multi-leader algorithms ("rails" in tuning files), the nth ranks of
 * all hosts form a group that carries its own part of the vector, so that every rank's link to the
 * network is used. */
#include "coll/plan/algo.h"

/* From this many bytes through a host's port, the ranks at the top reduce a part each rather than
 * all of it. */
#define HALVING_FROM (16 * KIB)

static bool divides(const struct grouping *grouping, int size) {
    return grouping->count > 1 && grouping->count < size;
}

static bool uses_packages(const struct plan_spec *spec) {
    const struct placement *placement = spec->placement;
    return placement->packages.count > placement->hosts.count &&
           divides(&placement->packages, spec->ranks.size) &&
           (!spec->call.reducer || spec->call.reducer->exact);
}

bool leaders_fit(const struct plan_spec *spec) {
    return spec->placement &&
           (divides(&spec->placement->hosts, spec->ranks.size) || uses_packages(spec));
}

bool multi_leader_fits(const struct plan_spec *spec) {
    return spec->placement && divides(&spec->placement->hosts, spec->ranks.size) &&
           spec->placement->hosts.even;
}

static int index_in(const struct ranks *group, int rank) {
    for (int i = 0; i < group->size; i++)
        if (ranks_at(group, i) == rank)
            return i;
    return -1;
}

/* The group of `rank`, as that rank sees it. */
static struct ranks group_of(const struct grouping *grouping, int rank) {
    const int32_t *start = &grouping->start[grouping->of[rank]];
    struct ranks group = {start[1] - start[0], 0, start[0], 1, grouping->members};
    group.me = index_in(&group, rank);
    return group;
}

static void allreduce_across(struct builder *b, const struct ranks *group, struct plan_ref wide,
                             struct plan_ref out, uint64_t count) {
    if (b->count * b->wide_size < HALVING_FROM)
        recursive_allreduce(b, group, wide, out, count);
    else
        halving_allreduce(b, group, wide, out, count);
}

/* ---- Leaders ---- */

/* The groups that this rank is in, from the lowest. It leads all but the last. */
struct levels {
    int count;
    bool top; /* the last is that of the hosts' leaders */
    struct ranks groups[3];
    int heads[3];
};

/* A group's leader is the root if it has that, and otherwise its lowest rank. */
static int leader_of(const struct grouping *grouping, int group, int root) {
    return grouping->of[root] == group ? root : grouping->members[grouping->start[group]];
}

/* The leaders of those groups that have a rank among `within`, in the order of the groups. */
static struct ranks leaders_among(struct builder *b, const struct grouping *grouping,
                                  const struct ranks *within, int root) {
    int32_t *map = build_map(b, grouping->count);
    struct ranks leaders = {0, 0, 0, 1, map};
    for (int i = 0; i < within->size; i++) {
        int rank = ranks_at(within, i);
        if (rank == grouping->members[grouping->start[grouping->of[rank]]])
            map[leaders.size++] = leader_of(grouping, grouping->of[rank], root);
    }
    leaders.me = index_in(&leaders, b->all->me);
    return leaders;
}

/* Returns whether this rank goes on to the next level. */
static bool add_level(struct levels *levels, struct ranks group, int leader) {
    levels->groups[levels->count] = group;
    levels->heads[levels->count] = index_in(&group, leader);
    return levels->heads[levels->count++] == group.me;
}

static struct levels find_levels(struct builder *b, int root, bool with_packages) {
    const struct grouping *hosts = &b->spec->placement->hosts;
    const struct grouping *packages = &b->spec->placement->packages;
    int me = b->all->me;
    struct levels levels = {0};
    struct ranks host = group_of(hosts, me);
    if (with_packages) {
        if (!add_level(&levels, group_of(packages, me),
                       leader_of(packages, packages->of[me], root)))
            return levels;
        host = leaders_among(b, packages, &host, root);
    }
    levels.top = add_level(&levels, host, leader_of(hosts, hosts->of[me], root));
    if (levels.top)
        add_level(&levels, leaders_among(b, hosts, b->all, root), root);
    return levels;
}

static struct plan_ref reduce_up(struct builder *b, const struct levels *levels) {
    struct plan_ref sum = build_wide(b, b->in, b->count);
    for (int i = 0; i < levels->count - levels->top; i++) {
        struct tree tree;
        tree_knomial(&tree, &levels->groups[i], levels->heads[i], b->radix);
        sum = tree_reduce(b, &tree, sum, NULL, b->count);
    }
    return sum;
}

static void broadcast_down(struct builder *b, const struct levels *levels, int count,
                           struct plan_ref at, uint64_t bytes) {
    for (int i = count - 1; i >= 0; i--) {
        struct tree tree;
        tree_knomial(&tree, &levels->groups[i], levels->heads[i], b->radix);
        tree_broadcast(b, &tree, at, bytes);
    }
}

void broadcast_leaders(struct builder *b) {
    struct levels levels = find_levels(b, b->call->root, uses_packages(b->spec));
    broadcast_down(b, &levels, levels.count, b->out, b->count * b->size);
}

void reduce_leaders(struct builder *b) {
    struct levels levels = find_levels(b, b->call->root, uses_packages(b->spec));
    struct plan_ref sum = reduce_up(b, &levels);
    if (levels.top) {
        struct tree tree;
        int top = levels.count - 1;
        tree_knomial(&tree, &levels.groups[top], levels.heads[top], b->radix);
        tree_reduce_out(b, &tree, sum, b->out, b->count);
    }
}

void allreduce_leaders(struct builder *b) {
    struct levels levels = find_levels(b, 0, uses_packages(b->spec));
    struct plan_ref sum = reduce_up(b, &levels);
    if (levels.top)
        allreduce_across(b, &levels.groups[levels.count - 1], sum, b->out, b->count);
    broadcast_down(b, &levels, levels.count - levels.top, b->out, b->count * b->size);
}

/* The blocks are gathered in scratch, host after host, so that each host's are one message. */
void allgather_leaders(struct builder *b) {
    const struct grouping *hosts = &b->spec->placement->hosts;
    int size = b->all->size;
    struct layout out = allgather_begin(b);
    struct layout places = layout_moved(&out, out.base, b->size);
    places.blocks = build_blocks(b, size);
    for (int i = 0; i < size; i++)
        places.blocks[i] = out.blocks[hosts->members[i]];
    struct layout staged = layout_scratch(b, &places, size, 0, b->size);

    struct levels levels = find_levels(b, 0, false);
    const struct ranks *host = &levels.groups[0];
    int own = host->first + host->me;
    struct layout local = staged;
    local.blocks += host->first;
    struct tree tree;
    tree_knomial(&tree, host, 0, b->radix);
    layout_copy(b, &staged, &places, own, 1);
    tree_gather(b, &tree, &local);
    if (levels.top) {
        struct layout by_host = {staged.base, b->size, build_blocks(b, hosts->count), true};
        for (int i = 0; i < hosts->count; i++)
            by_host.blocks[i] = layout_run(&staged, hosts->start[i], hosts->start[i + 1] - 1);
        bruck_allgather(b, &levels.groups[1], &by_host);
    }
    tree_broadcast(b, &tree, staged.base, layout_run(&staged, 0, size - 1).count * b->size);
    layout_copy(b, &places, &staged, 0, own);
    layout_copy(b, &places, &staged, own + 1, size - own - 1);
}

/* ---- Multi-leader ---- */

/* The ranks that have our index on their hosts. */
static struct ranks counterparts_of(const struct builder *b, const struct ranks *host) {
    const struct grouping *hosts = &b->spec->placement->hosts;
    return (struct ranks){hosts->count, hosts->of[b->all->me], host->me, host->size,
                          hosts->members};
}

void allreduce_multi_leader(struct builder *b) {
    struct ranks host = group_of(&b->spec->placement->hosts, b->all->me);
    struct ranks counterparts = counterparts_of(b, &host);
    struct layout out = layout_split(b, b->out, b->size, b->count, host.size);
    struct layout wide = layout_moved(&out, build_wide(b, b->in, b->count), b->wide_size);
    struct plan_ref sum = direct_reduce_scatter(b, &host, &wide, NULL);
    allreduce_across(b, &counterparts, sum, layout_at(&out, host.me), out.blocks[host.me].count);
    direct_allgather(b, &host, &out);
}

void broadcast_multi_leader(struct builder *b) {
    const struct grouping *hosts = &b->spec->placement->hosts;
    int root = b->call->root;
    struct ranks host = group_of(hosts, b->all->me);
    struct ranks counterparts = counterparts_of(b, &host);
    struct layout parts = layout_split(b, b->out, b->size, b->count, host.size);
    int source = index_in(&host, root); /* -1 on the other hosts */

    /* The root hands out the parts and lacks none, so nobody sends it any. */
    for (int i = 1; host.me == source && i < host.size; i++)
        layout_send(b, &host, ranks_ahead(&host, i), &parts, ranks_ahead(&host, i));
    if (source >= 0 && host.me != source)
        layout_receive(b, &host, source, &parts, host.me);
    struct tree tree;
    tree_knomial(&tree, &counterparts, hosts->of[root], b->radix);
    tree_broadcast(b, &tree, layout_at(&parts, host.me), layout_bytes(&parts, host.me));
    for (int i = 1; i < host.size; i++)
        if (ranks_ahead(&host, i) != source)
            layout_send(b, &host, ranks_ahead(&host, i), &parts, host.me);
    for (int i = 1; host.me != source && i < host.size; i++)
        layout_receive(b, &host, ranks_ahead(&host, -i), &parts, ranks_ahead(&host, -i));
}
