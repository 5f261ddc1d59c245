/* Collectives on a group. */
#include <limits.h>

#include "endpoint.h"

static const struct {
    weft_collective_kind kind;
    bool rooted, reduces;
    bool divided; /* its count is that of the whole input, and Weft's that of one block */
} kinds[] = {[FI_BARRIER] = {WEFT_BARRIER, false, false, false},
             [FI_BROADCAST] = {WEFT_BROADCAST, true, false, false},
             [FI_ALLTOALL] = {WEFT_ALLTOALL, false, false, true},
             [FI_ALLREDUCE] = {WEFT_ALLREDUCE, false, true, false},
             [FI_ALLGATHER] = {WEFT_ALLGATHER, false, false, false},
             [FI_REDUCE_SCATTER] = {WEFT_REDUCE_SCATTER, false, true, true},
             [FI_REDUCE] = {WEFT_REDUCE, true, true, false},
             [FI_SCATTER] = {WEFT_SCATTER, true, false, false},
             [FI_GATHER] = {WEFT_GATHER, true, false, false}};

/* 0 if the type has no such reduction. */
static weft_reduction reduction_of(enum fi_datatype datatype, enum fi_op op) {
    static const weft_reduction reductions[] = {
        [FI_MIN] = WEFT_MIN,      [FI_MAX] = WEFT_MAX,        [FI_SUM] = WEFT_SUM,
        [FI_PROD] = WEFT_PRODUCT, [FI_LOR] = WEFT_LOGICAL_OR, [FI_LAND] = WEFT_LOGICAL_AND,
        [FI_BOR] = WEFT_BIT_OR,   [FI_BAND] = WEFT_BIT_AND,   [FI_LXOR] = WEFT_LOGICAL_XOR,
        [FI_BXOR] = WEFT_BIT_XOR};
    size_t size;
    weft_type type = type_of(datatype, &size);
    if (op >= count_of(reductions) || (op > FI_PROD && type > WEFT_U128) ||
        (op < FI_SUM && type >= WEFT_COMPLEX_F32))
        return 0;
    return reductions[op];
}

int collective_query(struct fid_domain *domain, enum fi_collective_op kind,
                     struct fi_collective_attr *attr, uint64_t flags) {
    if (!attr || attr->mode)
        return refuse(FI_EINVAL, "fi_query_collective() needs attributes, with a mode of 0");
    size_t size = 0;
    if (kind >= count_of(kinds) || (kind != FI_BARRIER && !type_of(attr->datatype, &size)) ||
        (kinds[kind].reduces && !reduction_of(attr->datatype, attr->op)))
        return -FI_EOPNOTSUPP;
    attr->datatype_attr = (struct fi_atomic_attr){size ? LENGTH_MAX / size : 0, size};
    attr->max_members = INT_MAX;
    return 0;
}

static struct group *find_group(struct endpoint *ep, fi_addr_t address) {
    for (struct chain *link = ep->groups.previous; link != &ep->groups; link = link->previous) {
        struct group *group = OWNER(link, struct group, link);
        if (group->team && !group->closed &&
            (address == group->fid.fi_addr || address == group->set_address))
            return group;
    }
    return NULL;
}

static int describe(const struct group *group, const struct fi_msg_collective *m, void *result,
                    weft_collective_args *args) {
    struct fi_collective_attr attr = {.op = m->op, .datatype = m->datatype};
    size_t size, members = group->members.count;
    if (collective_query(NULL, m->coll, &attr, 0))
        return refuse(FI_EOPNOTSUPP, "there is no such collective; ask fi_query_collective()");
    args->kind = kinds[m->coll].kind;
    if (m->coll == FI_BARRIER)
        return 0;
    if (m->iov_count != 1 || (kinds[m->coll].divided && m->msg_iov->count % members))
        return refuse(FI_EINVAL, "a collective's buffer is one piece, which in an all-to-all and a "
                                 "reduce-scatter divides evenly among the members");
    args->root = kinds[m->coll].rooted ? (int)bag_find(&group->members, (void *)m->root_addr) : 0;
    if (args->root == (int)members)
        return refuse(FI_EINVAL, "the root is no member of the group");
    args->in = m->coll == FI_BROADCAST ? NULL : m->msg_iov->addr;
    args->out = m->coll == FI_BROADCAST ? m->msg_iov->addr : result;
    args->count = m->msg_iov->count / (kinds[m->coll].divided ? members : 1);
    args->type = type_of(m->datatype, &size);
    args->reduction = kinds[m->coll].reduces ? reduction_of(m->datatype, m->op) : 0;
    return 0;
}

static void collective_ended(weft_op *op) {
    struct group *group = ((struct request *)op)->group;
    request_on_end(op);
    group_collective_ended(group);
}

static int start(struct group *group, const struct fi_msg_collective *m,
                 const struct fi_ioc *results, size_t result_count, uint64_t flags) {
    weft_collective_args args = {.size = sizeof args};
    if (result_count > 1)
        return refuse(FI_EINVAL, "a collective's result is one piece");
    if (flags & FI_INJECT)
        return refuse(FI_EBADFLAGS, "a collective cannot be injected");
    int error = describe(group, m, result_count ? results->addr : NULL, &args);
    if (error)
        return error;
    struct request *request =
        request_new(group->ep, SENT, FI_COLLECTIVE, flags & FI_COMPLETION, m->context);
    if (!request)
        return -FI_ENOMEM;
    request->peer = NULL;
    request->group = group;
    request->op.callback = collective_ended;
    weft_status status = weft_collective_with(group->team, &args, &request->op);
    group->pending += status == WEFT_PENDING;
    if (status == WEFT_ERR_UNSUPPORTED)
        weft_team_fail(group->team, weft_op_error(&request->op));
    return request_posted(request, status);
}

/* The others may make a call that is refused here, and would take our next one for it. */
static ssize_t collective_with(struct fid_ep *fid, const struct fi_msg_collective *m,
                               struct fi_ioc *results, void **result_desc, size_t result_count,
                               uint64_t flags) {
    struct endpoint *ep = endpoint_of(fid);
    guard_enter(ep->guard);
    struct group *group = find_group(ep, m->coll_addr);
    int error = group ? start(group, m, results, result_count, tx_flags(fid, flags))
                      : refuse(FI_EINVAL, "the endpoint is no member of a group with that address");
    if (error && group)
        weft_team_fail(group->team,
                       "the libfabric provider refused its arguments, or had no memory");
    guard_leave(ep->guard);
    return error;
}

/* ---- libfabric's forms ---- */

#define CALL(kind, result, root, op)                                                               \
    collective_with(fid,                                                                           \
                    &(struct fi_msg_collective){&(struct fi_ioc){(void *)buffer, count}, NULL, 1,  \
                                                group, root, kind, datatype, op, context},         \
                    &(struct fi_ioc){result, 0}, NULL, 1,                                          \
                    flags | (handle_of(fid)->tx_flags & FI_COMPLETION))

static ssize_t barrier_with(struct fid_ep *fid, fi_addr_t group, uint64_t flags, void *context) {
    struct fi_msg_collective m = {.coll_addr = group, .coll = FI_BARRIER, .context = context};
    return collective_with(fid, &m, NULL, NULL, 0, flags);
}

static ssize_t barrier(struct fid_ep *fid, fi_addr_t group, void *context) {
    return barrier_with(fid, group, handle_of(fid)->tx_flags & FI_COMPLETION, context);
}

static ssize_t broadcast(struct fid_ep *fid, void *buffer, size_t count, void *desc,
                         fi_addr_t group, fi_addr_t root, enum fi_datatype datatype, uint64_t flags,
                         void *context) {
    return CALL(FI_BROADCAST, NULL, root, FI_NOOP);
}

static ssize_t alltoall(struct fid_ep *fid, const void *buffer, size_t count, void *desc,
                        void *result, void *result_desc, fi_addr_t group, enum fi_datatype datatype,
                        uint64_t flags, void *context) {
    return CALL(FI_ALLTOALL, result, 0, FI_NOOP);
}

static ssize_t allreduce(struct fid_ep *fid, const void *buffer, size_t count, void *desc,
                         void *result, void *result_desc, fi_addr_t group,
                         enum fi_datatype datatype, enum fi_op op, uint64_t flags, void *context) {
    return CALL(FI_ALLREDUCE, result, 0, op);
}

static ssize_t allgather(struct fid_ep *fid, const void *buffer, size_t count, void *desc,
                         void *result, void *result_desc, fi_addr_t group,
                         enum fi_datatype datatype, uint64_t flags, void *context) {
    return CALL(FI_ALLGATHER, result, 0, FI_NOOP);
}

static ssize_t reduce_scatter(struct fid_ep *fid, const void *buffer, size_t count, void *desc,
                              void *result, void *result_desc, fi_addr_t group,
                              enum fi_datatype datatype, enum fi_op op, uint64_t flags,
                              void *context) {
    return CALL(FI_REDUCE_SCATTER, result, 0, op);
}

static ssize_t reduce(struct fid_ep *fid, const void *buffer, size_t count, void *desc,
                      void *result, void *result_desc, fi_addr_t group, fi_addr_t root,
                      enum fi_datatype datatype, enum fi_op op, uint64_t flags, void *context) {
    return CALL(FI_REDUCE, result, root, op);
}

static ssize_t scatter(struct fid_ep *fid, const void *buffer, size_t count, void *desc,
                       void *result, void *result_desc, fi_addr_t group, fi_addr_t root,
                       enum fi_datatype datatype, uint64_t flags, void *context) {
    return CALL(FI_SCATTER, result, root, FI_NOOP);
}

static ssize_t gather(struct fid_ep *fid, const void *buffer, size_t count, void *desc,
                      void *result, void *result_desc, fi_addr_t group, fi_addr_t root,
                      enum fi_datatype datatype, uint64_t flags, void *context) {
    return CALL(FI_GATHER, result, root, FI_NOOP);
}

struct fi_ops_collective collective_ops = {
    sizeof collective_ops, barrier, broadcast, alltoall, allreduce,       allgather,
    reduce_scatter,        reduce,  scatter,   gather,   collective_with, barrier_with};
