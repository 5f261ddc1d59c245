/* Hierarchies, which compose the other algorithms over packages and hosts.
 *
 * With leaders, one rank of each package acts for it on its host, and one of each host acts for
 * that among the hosts. In the multi-leader algorithms ("rails" in tuning files), the nth ranks of
 * all hosts form a group that carries its own part of the vector, so that every rank's link to the
 * network is used. */
#include "coll/plan/algo.h"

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

bool levels_fit(const struct plan_spec *spec) {
    return spec->placement && divides(&spec->placement->hosts, spec->ranks.size);
}

bool multi_leader_fits(const struct plan_spec *spec) {
    return levels_fit(spec) && spec->placement->hosts.even;
}

/* ---- Leaders ---- */

/* The groups that this rank is in, from the lowest. It leads all but the last. */
struct levels {
    int count;
    bool top; /* the last is that of the hosts' leaders */
    struct subgroup groups[3];
    int heads[3];
};

/* A group's leader is the root if it has that, and otherwise its lowest rank. */
static int leader_of(const struct grouping *grouping, int group, int root) {
    return grouping->of[root] == group ? root : grouping->members[grouping->start[group]];
}

/* The leaders of those groups that have a rank among `within`, in the order of the groups. */
static struct subgroup leaders_among(struct builder *b, const struct grouping *grouping,
                                     const struct subgroup *within, int root) {
    int32_t *map = build_map(b, within->size);
    struct subgroup leaders = {.stride = 1, .map = map};
    for (int i = 0; i < within->size; i++) {
        int rank = subgroup_rank(within, i);
        if (rank == grouping->members[grouping->start[grouping->of[rank]]])
            map[leaders.size++] = leader_of(grouping, grouping->of[rank], root);
    }
    leaders.me = subgroup_index(&leaders, b->all->me);
    return leaders;
}

/* Returns whether this rank goes on to the next level. */
static bool add_level(struct levels *levels, struct subgroup group, int leader) {
    levels->groups[levels->count] = group;
    levels->heads[levels->count] = subgroup_index(&group, leader);
    return levels->heads[levels->count++] == group.me;
}

static struct levels find_levels(struct builder *b, int root, bool with_packages) {
    const struct grouping *hosts = &b->spec->placement->hosts;
    const struct grouping *packages = &b->spec->placement->packages;
    int me = b->all->me;
    struct levels levels = {0};
    struct subgroup host = subgroup_around(hosts, me);
    if (with_packages) {
        if (!add_level(&levels, subgroup_around(packages, me),
                       leader_of(packages, packages->of[me], root)))
            return levels;
        host = leaders_among(b, packages, &host, root);
    }
    levels.top = add_level(&levels, host, leader_of(hosts, hosts->of[me], root));
    if (levels.top) {
        levels.groups[levels.count] = subgroup_across(b, 0, 1, root);
        levels.heads[levels.count++] = hosts->of[root];
    }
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
    struct layout places = layout_listed(b, out.base, b->size, size);
    for (int i = 0; i < size; i++)
        places.blocks[i] = layout_block(&out, hosts->members[i]);
    struct layout staged = layout_scratch(b, &places, size, 0, b->size);

    struct levels levels = find_levels(b, 0, false);
    const struct subgroup *host = &levels.groups[0];
    int own = host->first + host->me;
    struct layout local = staged;
    local.blocks += host->first;
    struct tree tree;
    tree_knomial(&tree, host, 0, b->radix);
    layout_copy(b, &staged, &places, own, 1);
    tree_gather(b, &tree, &local);
    if (levels.top) {
        struct layout by_host = layout_listed(b, staged.base, b->size, hosts->count);
        for (int i = 0; i < hosts->count; i++)
            by_host.blocks[i] = layout_run(&staged, hosts->start[i], hosts->start[i + 1] - 1);
        bruck_allgather(b, &levels.groups[1], &by_host);
    }
    tree_broadcast(b, &tree, staged.base, layout_run(&staged, 0, size - 1).count * b->size);
    layout_copy(b, &places, &staged, 0, own);
    layout_copy(b, &places, &staged, own + 1, size - own - 1);
}

/* ---- Multi-leader ---- */

void allreduce_multi_leader(struct builder *b) {
    struct subgroup host = subgroup_around(&b->spec->placement->hosts, b->all->me);
    struct subgroup counterparts = subgroup_across(b, host.me, host.size, -1);
    struct layout out = layout_split(b->out, b->size, b->count, host.size);
    struct layout wide = layout_moved(&out, build_wide(b, b->in, b->count), b->wide_size);
    struct plan_ref sum = direct_reduce_scatter(b, &host, &wide, NULL);
    allreduce_across(b, &counterparts, sum, layout_at(&out, host.me), layout_count(&out, host.me));
    direct_allgather(b, &host, &out);
}

void broadcast_multi_leader(struct builder *b) {
    const struct grouping *hosts = &b->spec->placement->hosts;
    int root = b->call->root;
    struct subgroup host = subgroup_around(hosts, b->all->me);
    struct subgroup counterparts = subgroup_across(b, host.me, host.size, -1);
    struct layout parts = layout_split(b->out, b->size, b->count, host.size);
    int source = subgroup_index(&host, root); /* -1 on the other hosts */

    /* The root hands out the parts and lacks none, so nobody sends it any. */
    for (int i = 1; host.me == source && i < host.size; i++)
        layout_send(b, &host, subgroup_ahead(&host, i), &parts, subgroup_ahead(&host, i));
    if (source >= 0 && host.me != source)
        layout_receive(b, &host, source, &parts, host.me);
    struct tree tree;
    tree_knomial(&tree, &counterparts, hosts->of[root], b->radix);
    tree_broadcast(b, &tree, layout_at(&parts, host.me), layout_bytes(&parts, host.me));
    for (int i = 1; i < host.size; i++)
        if (subgroup_ahead(&host, i) != source)
            layout_send(b, &host, subgroup_ahead(&host, i), &parts, host.me);
    for (int i = 1; host.me != source && i < host.size; i++)
        layout_receive(b, &host, subgroup_ahead(&host, -i), &parts, subgroup_ahead(&host, -i));
}
