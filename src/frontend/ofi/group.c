/* Sets of addresses, and the groups that endpoints join for collectives. A group is a team. */
#include "endpoint.h"

/* Members are addresses, kept as the pointers of a bag. */
struct address_set {
    struct fid_av_set fid;
    struct av *av;
    struct bag members;
};

static struct bag *members_of(const struct fid_av_set *fid) {
    return &((struct address_set *)fid)->members;
}

static bool contains(const struct bag *members, const void *member) {
    return bag_find(members, member) < members->count;
}

static int set_insert(struct fid_av_set *fid, fi_addr_t address) {
    if (!av_get(((struct address_set *)fid)->av, address).serial ||
        contains(members_of(fid), (void *)address))
        return refuse(FI_EINVAL, "the address is not in the address vector, or is in the set");
    return bag_add(members_of(fid), (void *)address) ? 0 : -FI_ENOMEM;
}

static int set_remove(struct fid_av_set *fid, fi_addr_t address) {
    return bag_remove(members_of(fid), (void *)address)
               ? 0
               : refuse(FI_EINVAL, "the address is not in the set");
}

static int set_unite(struct fid_av_set *fid, const struct fid_av_set *other) {
    const struct bag *more = members_of(other);
    for (size_t i = 0; i < more->count; i++)
        if (!contains(members_of(fid), more->items[i]) && !bag_add(members_of(fid), more->items[i]))
            return -FI_ENOMEM;
    return 0;
}

static int filter(struct bag *members, const struct bag *other, bool keep_common) {
    for (size_t i = members->count; i--;)
        if (contains(other, members->items[i]) != keep_common)
            bag_remove(members, members->items[i]);
    return 0;
}

static int set_intersect(struct fid_av_set *fid, const struct fid_av_set *other) {
    return filter(members_of(fid), members_of(other), true);
}

static int set_subtract(struct fid_av_set *fid, const struct fid_av_set *other) {
    return filter(members_of(fid), members_of(other), false);
}

static int set_address(struct fid_av_set *fid, fi_addr_t *address) {
    *address = (uintptr_t)fid;
    return 0;
}

static int set_close(struct fid *fid) {
    struct address_set *set = (struct address_set *)fid;
    av_release(set->av);
    free(set->members.items);
    free(set);
    return 0;
}

static int fill(struct address_set *set, const struct fi_av_set_attr *attr) {
    bool all = attr->flags & FI_UNIVERSE;
    if (!all && (attr->start_addr == FI_ADDR_NOTAVAIL || attr->end_addr == FI_ADDR_NOTAVAIL))
        return 0;
    uint64_t count = av_count(set->av), stride = all || !attr->stride ? 1 : attr->stride;
    if (!all && attr->end_addr >= count)
        return refuse(FI_EINVAL, "the set's end_addr is not in the address vector");
    for (fi_addr_t at = all ? 0 : attr->start_addr; at < (all ? count : attr->end_addr + 1);
         at += stride < count ? stride : count)
        if (av_get(set->av, at).serial && !bag_add(&set->members, (void *)at))
            return -FI_ENOMEM;
    return 0;
}

int group_set_open(struct fid_av *av, struct fi_av_set_attr *attr, struct fid_av_set **opened,
                   void *context) {
    static struct fi_ops fid_ops = FID_OPS(set_close, no_bind, no_control);
    static struct fi_ops_av_set ops = {sizeof ops, set_unite,  set_intersect, set_subtract,
                                       set_insert, set_remove, set_address};
    struct address_set *set = malloc(sizeof *set);
    if (!set)
        return -FI_ENOMEM;
    *set =
        (struct address_set){{{FI_CLASS_AV_SET, context, &fid_ops}, &ops}, .av = (struct av *)av};
    set->av->references++;
    int error = fill(set, attr);
    if (error)
        set_close(&set->fid.fid);
    else
        *opened = &set->fid;
    return error;
}

/* ---- Groups ---- */

static void group_free(struct group *group) {
    free(group->members.items);
    free(group);
}

static void leave(struct endpoint *ep, struct group *group) {
    weft_team *team = group->team;
    chain_remove(&group->link);
    eq_forget(ep->eq, &group->fid.fid);
    group->team = NULL;
    group->ep = NULL;
    weft_team_close(team);
}

/* Closing the team ends a join that is under way, and on_joined() comes here again. */
static void finish_closing(struct group *group) {
    if (!group->closed || group->pending)
        return;
    bool joining = group->joining;
    if (group->ep)
        leave(group->ep, group);
    if (!joining)
        group_free(group);
}

void group_collective_ended(struct group *group) {
    group->pending--;
    finish_closing(group);
}

static void on_joined(weft_op *op) {
    struct group *group = OWNER(op, struct group, op);
    struct fi_eq_entry entry = {&group->fid.fid, group->fid.fid.context, 0};
    const char *error_string = weft_op_error(op);
    group->joining = false;
    if (group->closed)
        finish_closing(group);
    else if (group->ep && op->status == WEFT_OK)
        eq_add(group->ep->eq, FI_JOIN_COMPLETE, entry);
    else if (group->ep)
        eq_add_error(group->ep->eq, entry, error_of(op->status), op->status, error_string,
                     strlen(error_string) + 1);
}

void groups_close(struct endpoint *ep) {
    while (ep->groups.next != &ep->groups)
        leave(ep, OWNER(ep->groups.next, struct group, link));
}

static int group_close(struct fid *fid) {
    struct group *group = (struct group *)fid;
    struct endpoint *ep = group->ep;
    if (!ep) {
        group_free(group);
        return 0;
    }
    guard_enter(ep->guard);
    eq_forget(ep->eq, fid);
    group->closed = true;
    weft_team_seal(group->team);
    finish_closing(group);
    guard_leave(ep->guard);
    return 0;
}

static int open_team(struct group *group, const struct bag *members) {
    struct endpoint *ep = group->ep;
    weft_address own;
    weft_address *addresses = calloc(members->count + 1, sizeof *addresses);
    weft_status status = weft_worker_address(ep->worker, &own);
    int error = !addresses ? -FI_ENOMEM : status != WEFT_OK ? refuse_as_weft(status) : 0;
    bool member = false;
    for (size_t i = 0; i < members->count && !error; i++) {
        struct av_entry entry = av_get(ep->av, (fi_addr_t)members->items[i]);
        addresses[i] = entry.name.worker;
        member |= !memcmp(&addresses[i], &own, sizeof own);
        if (!entry.serial || name_is_socket(&entry.name))
            error = refuse(FI_EINVAL, "the members of a group need the names that fi_getname() "
                                      "gives when no addr_format is asked for");
        else if (!bag_add(&group->members, members->items[i]))
            error = -FI_ENOMEM;
    }
    weft_team_args args = {sizeof args, .members = (int)members->count, .addresses = addresses};
    if (!error && member && (status = weft_team_open(ep->worker, &args, &group->team, NULL)))
        error = refuse_as_weft(status);
    free(addresses);
    return error;
}

int group_join(struct fid_ep *fid, const void *address, uint64_t flags, struct fid_mc **joined,
               void *context) {
    static struct fi_ops fid_ops = FID_OPS(group_close, no_bind, no_control);
    const struct fi_collective_addr *where = address;
    struct endpoint *ep = endpoint_of(fid);
    if (!(flags & FI_COLLECTIVE))
        return refuse(FI_ENOSYS, "there is no multicast, only groups for collectives");
    if (!ep->enabled || !ep->eq)
        return refuse(ep->eq ? FI_EOPBADSTATE : FI_ENOEQ,
                      "only an enabled endpoint with an event queue can join a group");
    if (!where->set || ((const struct address_set *)where->set)->av != ep->av)
        return refuse(FI_EINVAL, "the set is not of the endpoint's address vector");
    struct group *group = malloc(sizeof *group);
    if (!group)
        return -FI_ENOMEM;
    *group = (struct group){.fid = {{FI_CLASS_MC, context, &fid_ops}, (uintptr_t)group},
                            .ep = ep,
                            .set_address = (uintptr_t)where->set,
                            .op.callback = on_joined};
    guard_enter(ep->guard);
    int error = open_team(group, members_of(where->set));
    if (error) {
        group_free(group);
    } else {

        chain_append(&ep->groups, &group->link);
        *joined = &group->fid;
        /* With no address to join through, the program says that all members are there. */
        group->joining = group->team && where->coll_addr != FI_ADDR_NOTAVAIL &&
                         weft_barrier(group->team, &group->op) == WEFT_PENDING;
        if (!group->joining)
            on_joined(&group->op);
    }
    guard_leave(ep->guard);
    return error;
}
