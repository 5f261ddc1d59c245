#include "transport/adapters.h"

#include <pthread.h>

#include "transport/rdma/verbs.h"

uint64_t adapters_locked_limit = UINT64_MAX;
bool adapters_swap_packets;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct adapter_counts counts;
static bool dead, refuses;

struct adapter_counts adapters_counts(void) {
    pthread_mutex_lock(&lock);
    struct adapter_counts now = counts;
    pthread_mutex_unlock(&lock);
    return now;
}

void adapters_deafen(struct adapter *adapter) {
    pthread_mutex_lock(&lock);
    adapter->deaf = true;
    pthread_mutex_unlock(&lock);
}

void adapters_kill(bool refusing) {
    pthread_mutex_lock(&lock);
    dead = true;
    refuses = refusing;
    pthread_mutex_unlock(&lock);
}

#ifndef HAVE_VERBS
void adapters_install(struct adapter *adapters, size_t count) {
    (void)adapters, (void)count;
    test_skip("there are no headers of rdma-core");
}
#else
#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "support/command.h"

enum { MOST = 4096, INLINE_MOST = 256 };

struct model_device {
    struct ibv_device device;
    struct adapter *adapter;
    uint16_t lid;
};

struct model_cq {
    struct ibv_cq cq;
    bool armed;
    unsigned head, tail, unacknowledged;
    struct entry {
        struct ibv_wc completion;
        struct model_qp *sender;
        unsigned frees; /* its send queue up to here */
    } entries[];
};

struct model_srq {
    struct ibv_srq srq;
    unsigned head, tail, depth;
    struct receive {
        uint64_t id;
        struct ibv_sge piece;
    } receives[];
};

struct model_qp {
    struct ibv_qp qp;
    struct ibv_qp_cap cap;
    struct ibv_qp_attr state;
    unsigned posted, done, freed;
    struct request {
        struct ibv_send_wr wr;
        struct ibv_sge piece;
        char bytes[INLINE_MOST];
    } requests[];
};

struct model_mr {
    struct ibv_mr mr;
    int access;
};

static struct ibv_device *devices[16];
static struct model_qp *qps[MOST];
static struct model_mr *mrs[MOST];
static unsigned qp_count, mr_count;

static struct model_device *device_of(struct ibv_context *context) {
    return (struct model_device *)context->device;
}

static void *fail_with(int error) {
    errno = error;
    return NULL;
}

static union ibv_gid gid_at(const struct adapter *adapter, size_t index) {
    union ibv_gid gid = {0};
    if (adapter->gids[index])
        assert_int_equal(inet_pton(AF_INET6, adapter->gids[index] + 3, &gid), 1);
    return gid;
}

/* ---- Moving data, with the lock held ---- */

static bool registered(const struct ibv_pd *pd, uint32_t key, uint64_t address, size_t size,
                       int access) {
    const struct model_mr *mr = key < MOST ? mrs[key] : NULL;
    return mr && mr->mr.pd == pd && (mr->access & access) == access &&
           address >= (uintptr_t)mr->mr.addr &&
           address + size <= (uintptr_t)mr->mr.addr + mr->mr.length;
}

static void complete(struct ibv_cq *base, struct entry entry) {
    struct model_cq *cq = (struct model_cq *)base;
    unsigned size = (unsigned)base->cqe;
    if (cq->head - cq->tail == size)
        test_fail("a completion queue of %u entries has overflowed", size);
    struct entry *place = &cq->entries[cq->head++ % size];
    struct entry *before = &cq->entries[(cq->head - 2) % size];
    *place = entry;
    if (adapters_swap_packets && cq->head - cq->tail > 1 && !entry.sender && random_below(2)) {
        *place = *before;
        *before = entry;
    }
    if (cq->armed)
        eventfd_write(base->channel->fd, 1);
    cq->armed = false;
}

static struct model_qp *other_end(const struct model_qp *qp) {
    struct model_qp *peer = qps[qp->state.dest_qp_num % MOST];
    if (!peer || peer->qp.state < IBV_QPS_RTR || peer->qp.state == IBV_QPS_ERR)
        return NULL;
    const struct model_device *here = device_of(qp->qp.context),
                              *there = device_of(peer->qp.context);
    const struct ibv_ah_attr *route = &qp->state.ah_attr;
    union ibv_gid gid = gid_at(there->adapter, peer->state.ah_attr.grh.sgid_index);
    assert_int_equal(here->adapter->ethernet, there->adapter->ethernet);
    assert_true(here->adapter->ethernet ? route->is_global : route->dlid == there->lid);
    assert_true(!route->is_global || !memcmp(&route->grh.dgid, &gid, sizeof gid));
    assert_int_equal(peer->state.dest_qp_num, qp->qp.qp_num);
    assert_int_equal(peer->state.rq_psn, qp->state.sq_psn);
    assert_int_equal(peer->state.path_mtu, qp->state.path_mtu);
    assert_true(qp->state.max_rd_atomic <= peer->state.max_dest_rd_atomic);
    unsigned ours = here->adapter->pkeys[qp->state.pkey_index];
    unsigned theirs = there->adapter->pkeys[peer->state.pkey_index];
    assert_true(!((ours ^ theirs) & 0x7fff) && (ours | theirs) & 0x8000);
    return here->adapter->deaf || there->adapter->deaf ? NULL : peer;
}

static enum ibv_wc_status access_memory(const struct model_qp *peer,
                                        const struct request *request) {
    const struct ibv_send_wr *wr = &request->wr;
    void *local = (void *)(uintptr_t)request->piece.addr;
    if (wr->opcode == IBV_WR_RDMA_READ || wr->opcode == IBV_WR_RDMA_WRITE) {
        bool read = wr->opcode == IBV_WR_RDMA_READ;
        void *remote = (void *)(uintptr_t)wr->wr.rdma.remote_addr;
        if (!registered(peer->qp.pd, wr->wr.rdma.rkey, (uintptr_t)remote, request->piece.length,
                        read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE))
            return IBV_WC_REM_ACCESS_ERR;
        memmove(read ? local : remote, read ? remote : local, request->piece.length);
        return IBV_WC_SUCCESS;
    }
    uint64_t *word = (uint64_t *)(uintptr_t)wr->wr.atomic.remote_addr;
    assert_true((uintptr_t)word % 8 == 0 && request->piece.length == 8);
    if (!registered(peer->qp.pd, wr->wr.atomic.rkey, (uintptr_t)word, 8, IBV_ACCESS_REMOTE_ATOMIC))
        return IBV_WC_REM_ACCESS_ERR;
    memcpy(local, word, 8);
    if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        *word += wr->wr.atomic.compare_add;
    else if (*word == wr->wr.atomic.compare_add)
        *word = wr->wr.atomic.swap;
    return IBV_WC_SUCCESS;
}

/* IBV_WC_RNR_RETRY_EXC_ERR means that it waits for a receive. */
static enum ibv_wc_status execute(struct model_qp *qp, const struct request *request) {
    if (qp->qp.state == IBV_QPS_ERR)
        return IBV_WC_WR_FLUSH_ERR;
    struct model_qp *peer = other_end(qp);
    const struct ibv_sge *piece = &request->piece;
    unsigned longest = device_of(qp->qp.context)->adapter->longest;
    if (!peer || (longest && piece->length > longest))
        return IBV_WC_RETRY_EXC_ERR;
    bool reads = request->wr.opcode != IBV_WR_SEND && request->wr.opcode != IBV_WR_RDMA_WRITE;
    assert_true(request->wr.send_flags & IBV_SEND_INLINE || !piece->length ||
                registered(qp->qp.pd, piece->lkey, piece->addr, piece->length,
                           reads ? IBV_ACCESS_LOCAL_WRITE : 0));
    if (request->wr.opcode != IBV_WR_SEND) /* an empty one has no key to check */
        return piece->length ? access_memory(peer, request) : IBV_WC_SUCCESS;
    struct model_srq *srq = (struct model_srq *)peer->qp.srq;
    assert_true(srq && qp->state.rnr_retry == 7);
    if (srq->head == srq->tail)
        return IBV_WC_RNR_RETRY_EXC_ERR;
    struct receive *receive = &srq->receives[srq->tail++ % srq->depth];
    assert_true(piece->length <= receive->piece.length &&
                registered(srq->srq.pd, receive->piece.lkey, receive->piece.addr,
                           receive->piece.length, IBV_ACCESS_LOCAL_WRITE));
    memcpy((void *)(uintptr_t)receive->piece.addr, (void *)(uintptr_t)piece->addr, piece->length);
    counts.receive_completions++;
    complete(peer->qp.recv_cq,
             (struct entry){.completion = {.wr_id = receive->id, .byte_len = piece->length}});
    return IBV_WC_SUCCESS;
}

static void advance(struct model_qp *qp) {
    while (qp && !dead && qp->done != qp->posted) {
        struct request *request = &qp->requests[qp->done % qp->cap.max_send_wr];
        enum ibv_wc_status status = execute(qp, request);
        if (status == IBV_WC_RNR_RETRY_EXC_ERR)
            return;
        qp->done++;
        if (status != IBV_WC_SUCCESS)
            qp->qp.state = IBV_QPS_ERR;
        else if (!(request->wr.send_flags & IBV_SEND_SIGNALED))
            continue;
        counts.send_completions++;
        /* After an error only these fields count. */
        struct ibv_wc completion = {
            .wr_id = request->wr.wr_id, .status = status, .opcode = IBV_WC_RECV};
        complete(qp->qp.send_cq, (struct entry){completion, qp, qp->done});
    }
}

static void advance_all(void) {
    for (unsigned i = 1; i <= qp_count; i++)
        advance(qps[i]);
}

/* ---- The calls ---- */

static int model_post_send(struct ibv_qp *base, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    struct model_qp *qp = (struct model_qp *)base;
    pthread_mutex_lock(&lock);
    assert_true(base->state == IBV_QPS_RTS || base->state == IBV_QPS_ERR);
    for (counts.posts++; wr && !refuses; wr = wr->next, counts.requests++) {
        if (qp->posted - qp->freed == qp->cap.max_send_wr)
            test_fail("a send queue has overflowed");
        struct request *request = &qp->requests[qp->posted++ % qp->cap.max_send_wr];
        assert_true(wr->num_sge == 0 || (wr->num_sge == 1 && wr->sg_list->length));
        request->wr = *wr;
        request->piece = wr->num_sge ? *wr->sg_list : (struct ibv_sge){.addr = (uintptr_t)request};
        if (wr->send_flags & IBV_SEND_INLINE) {
            assert_true(request->piece.length <= qp->cap.max_inline_data);
            memcpy(request->bytes, (void *)(uintptr_t)request->piece.addr, request->piece.length);
            request->piece.addr = (uintptr_t)request->bytes;
            counts.inlined++;
        }
    }
    advance(qp);
    pthread_mutex_unlock(&lock);
    *bad = wr;
    return wr ? EIO : 0;
}

static int model_post_srq_recv(struct ibv_srq *base, struct ibv_recv_wr *wr,
                               struct ibv_recv_wr **bad) {
    struct model_srq *srq = (struct model_srq *)base;
    (void)bad;
    pthread_mutex_lock(&lock);
    for (counts.receive_posts++; wr; wr = wr->next) {
        assert_true(srq->head - srq->tail < srq->depth);
        srq->receives[srq->head++ % srq->depth] = (struct receive){wr->wr_id, *wr->sg_list};
    }
    advance_all();
    pthread_mutex_unlock(&lock);
    return 0;
}

static int model_poll_cq(struct ibv_cq *base, int most, struct ibv_wc *completions) {
    struct model_cq *cq = (struct model_cq *)base;
    int count = 0;
    pthread_mutex_lock(&lock);
    for (; count < most && cq->tail != cq->head; count++) {
        struct entry *entry = &cq->entries[cq->tail++ % (unsigned)base->cqe];
        completions[count] = entry->completion;
        if (entry->sender)
            entry->sender->freed = entry->frees;
    }
    pthread_mutex_unlock(&lock);
    return count;
}

static int model_req_notify_cq(struct ibv_cq *cq, int solicited) {
    pthread_mutex_lock(&lock);
    ((struct model_cq *)cq)->armed = !solicited;
    pthread_mutex_unlock(&lock);
    return 0;
}

static struct ibv_device **model_get_device_list(int *count) {
    assert_null(count);
    return devices;
}

static void model_free_device_list(struct ibv_device **list) {
    assert_ptr_equal(list, devices);
}

static struct ibv_context *model_open_device(struct ibv_device *device) {
    struct ibv_context *context = calloc(1, sizeof *context);
    assert_non_null(context);
    context->device = device;
    context->ops.post_send = model_post_send;
    context->ops.post_srq_recv = model_post_srq_recv;
    context->ops.poll_cq = model_poll_cq;
    context->ops.req_notify_cq = model_req_notify_cq;
    return context;
}

static int model_close_device(struct ibv_context *context) {
    free(context);
    return 0;
}

static int model_query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
    const struct adapter *adapter = device_of(context)->adapter;
    *limits = (struct ibv_device_attr){.max_cqe = (int)adapter->completions,
                                       .max_qp_wr = 1024,
                                       .max_srq = 64,
                                       .max_srq_wr = 1024,
                                       .max_qp_rd_atom = (int)adapter->reads,
                                       .max_qp_init_rd_atom = (int)adapter->reads,
                                       .atomic_cap = IBV_ATOMIC_HCA,
                                       .phys_port_cnt = 1};
    return 0;
}

static int model_query_port(struct ibv_context *context, uint8_t port, void *attributes) {
    const struct adapter *adapter = device_of(context)->adapter;
    *(struct ibv_port_attr *)attributes = (struct ibv_port_attr){
        .state = adapter->down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
        .active_mtu = adapter->mtu_code,
        .gid_tbl_len = COUNT_OF(adapter->gids),
        .pkey_tbl_len = COUNT_OF(adapter->pkeys),
        .max_msg_sz = 1 << 30,
        .lid = adapter->ethernet ? 0 : device_of(context)->lid,
        .link_layer = adapter->ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND};
    return port != 1;
}

static int model_query_gid(struct ibv_context *context, uint8_t port, int index,
                           union ibv_gid *gid) {
    *gid = gid_at(device_of(context)->adapter, (size_t)index);
    return port != 1;
}

static int model_query_pkey(struct ibv_context *context, uint8_t port, int index, uint16_t *key) {
    *key = htons(device_of(context)->adapter->pkeys[index]);
    return port != 1;
}

static struct ibv_pd *model_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *pd = test_alloc(sizeof *pd);
    pd->context = context;
    return pd;
}

static int model_dealloc_pd(struct ibv_pd *pd) {
    pthread_mutex_lock(&lock);
    for (unsigned i = 0; i < MOST; i++)
        assert_true((!mrs[i] || mrs[i]->mr.pd != pd) && (!qps[i] || qps[i]->qp.pd != pd));
    pthread_mutex_unlock(&lock);
    return 0;
}

static struct ibv_mr *model_reg_mr(struct ibv_pd *pd, void *start, size_t size, int access) {
    struct model_mr *mr = NULL;
    assert_true(access & IBV_ACCESS_LOCAL_WRITE ||
                !(access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)));
    pthread_mutex_lock(&lock);
    if (counts.locked + size <= adapters_locked_limit) {
        assert_true(++mr_count < MOST);
        mr = mrs[mr_count] = test_alloc(sizeof *mr);
        *mr = (struct model_mr){{pd->context, pd, start, size, 0, mr_count, mr_count}, access};
        counts.locked += size;
    }
    pthread_mutex_unlock(&lock);
    return mr ? &mr->mr : fail_with(ENOMEM);
}

static int model_dereg_mr(struct ibv_mr *mr) {
    pthread_mutex_lock(&lock);
    mrs[mr->lkey] = NULL;
    counts.locked -= mr->length;
    pthread_mutex_unlock(&lock);
    return 0;
}

/* Its context field leads to the one queue that uses it. */
static struct ibv_comp_channel *model_create_comp_channel(struct ibv_context *context) {
    struct ibv_comp_channel *channel = test_alloc(sizeof *channel);
    *channel = (struct ibv_comp_channel){context, eventfd(0, EFD_SEMAPHORE), 0};
    return channel;
}

static int model_destroy_comp_channel(struct ibv_comp_channel *channel) {
    return close(channel->fd);
}

static int model_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user) {
    *cq = *user = channel->context;
    if (eventfd_read(channel->fd, &(eventfd_t){0}) != 0)
        return -1;
    ((struct model_cq *)*cq)->unacknowledged++;
    return 0;
}

static void model_ack_cq_events(struct ibv_cq *cq, unsigned count) {
    ((struct model_cq *)cq)->unacknowledged -= count;
}

static struct ibv_cq *model_create_cq(struct ibv_context *context, int size, void *user,
                                      struct ibv_comp_channel *channel, int vector) {
    assert_true(size <= (int)device_of(context)->adapter->completions && !user && !vector);
    struct model_cq *cq = test_alloc(sizeof *cq + (size_t)size * sizeof cq->entries[0]);
    cq->cq = (struct ibv_cq){.context = context, .channel = channel, .cqe = size};
    channel->context = (void *)cq;
    return &cq->cq;
}

static int model_destroy_cq(struct ibv_cq *cq) {
    assert_int_equal(((struct model_cq *)cq)->unacknowledged, 0);
    return 0;
}

static struct ibv_srq *model_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *wanted) {
    struct model_srq *srq = test_alloc(sizeof *srq + wanted->attr.max_wr * sizeof srq->receives[0]);
    srq->srq = (struct ibv_srq){.context = pd->context, .pd = pd};
    srq->depth = wanted->attr.max_wr;
    return &srq->srq;
}

static int model_destroy_srq(struct ibv_srq *srq) {
    pthread_mutex_lock(&lock);
    for (unsigned i = 1; i <= qp_count; i++)
        assert_true(!qps[i] || qps[i]->qp.srq != srq);
    pthread_mutex_unlock(&lock);
    return 0;
}

static struct ibv_qp *model_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
    if (wanted->cap.max_inline_data > device_of(pd->context)->adapter->inline_max)
        return fail_with(EINVAL);
    struct model_qp *qp = test_alloc(sizeof *qp + wanted->cap.max_send_wr * sizeof qp->requests[0]);
    pthread_mutex_lock(&lock);
    assert_true(++qp_count < MOST);
    qp->qp = (struct ibv_qp){.context = pd->context,
                             .pd = pd,
                             .send_cq = wanted->send_cq,
                             .recv_cq = wanted->recv_cq,
                             .srq = wanted->srq,
                             .qp_num = qp_count};
    qp->cap = wanted->cap;
    qps[qp_count] = qp;
    counts.connections++;
    pthread_mutex_unlock(&lock);
    return &qp->qp;
}

static int model_modify_qp(struct ibv_qp *base, struct ibv_qp_attr *state, int mask) {
    static const int required[IBV_QPS_ERR + 1] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT |
                        IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT};
    struct model_qp *qp = (struct model_qp *)base;
    const struct adapter *adapter = device_of(base->context)->adapter;
    pthread_mutex_lock(&lock);
    assert_int_equal(mask, IBV_QP_STATE | required[state->qp_state]);
    assert_true(state->qp_state == IBV_QPS_ERR || state->qp_state == base->state + 1);
    assert_true(state->path_mtu <= adapter->mtu_code && state->rq_psn < 1 << 24);
    assert_true(state->max_rd_atomic <= adapter->reads &&
                state->max_dest_rd_atomic <= adapter->reads);
    base->state = state->qp_state;
    uint16_t pkey_index = mask & IBV_QP_PKEY_INDEX ? state->pkey_index : qp->state.pkey_index;
    if (base->state != IBV_QPS_ERR)
        qp->state = *state;
    qp->state.pkey_index = pkey_index;
    if (base->state == IBV_QPS_RTR) {
        counts.level = state->ah_attr.sl;
        counts.traffic_class = state->ah_attr.grh.traffic_class;
        counts.global = state->ah_attr.is_global;
        counts.pkey = adapter->pkeys[pkey_index];
        counts.mtu_code = state->path_mtu;
    }
    advance_all();
    pthread_mutex_unlock(&lock);
    return 0;
}

static int model_destroy_qp(struct ibv_qp *qp) {
    pthread_mutex_lock(&lock);
    qps[qp->qp_num] = NULL;
    counts.connections--;
    advance_all();
    pthread_mutex_unlock(&lock);
    return 0;
}

static const char *model_wc_status_str(enum ibv_wc_status status) {
    return status == IBV_WC_REM_ACCESS_ERR ? "remote access error" : "flushed";
}

static void fill_in(struct adapter *adapter, size_t index) {
    adapter->name = adapter->name ? adapter->name : test_format("model_%zu", index);
    adapter->gigabits = adapter->gigabits ? adapter->gigabits : 100;
    adapter->inline_max = adapter->inline_max ? adapter->inline_max : INLINE_MOST;
    adapter->reads = adapter->reads ? adapter->reads : 16;
    adapter->mtu_code = adapter->mtu_code ? adapter->mtu_code : IBV_MTU_4096;
    adapter->completions = adapter->completions ? adapter->completions : 65536;
    adapter->pkeys[0] = adapter->pkeys[0] ? adapter->pkeys[0] : 0xffff;
    if (!adapter->gids[0])
        adapter->gids[0] = test_format("v1 fe80::2:%zx", index + 1);
}

void adapters_install(struct adapter *adapters, size_t count) {
    const char *script = "mkdir -p class/infiniband_verbs/uverbs0";
    for (size_t i = 0; i < count; i++) {
        struct adapter *adapter = &adapters[i];
        struct model_device *device = test_alloc(sizeof *device);
        fill_in(adapter, i);
        *device = (struct model_device){.device.transport_type = IBV_TRANSPORT_IB,
                                        .adapter = adapter,
                                        .lid = (uint16_t)(i + 7)};
        (void)snprintf(device->device.name, IBV_SYSFS_NAME_MAX, "%s", adapter->name);
        (void)snprintf(device->device.ibdev_path, IBV_SYSFS_PATH_MAX, "%s/%s", test_folder(),
                       adapter->name);
        devices[i] = &device->device;
        script = test_format("%s; a=%s p=%s/ports/1; mkdir -p $a/device $p/gid_attrs/types; "
                             "echo %d >$a/device/numa_node; echo '%u Gb/sec' >$p/rate",
                             script, adapter->name, adapter->name, adapter->numa_node,
                             adapter->gigabits);
        for (size_t at = 0; at < COUNT_OF(adapter->gids) && adapter->gids[at]; at++)
            script = test_format("%s; echo RoCE %.2s >$p/gid_attrs/types/%zu", script,
                                 adapter->gids[at], at);
    }
    command_ok("%s", script);
    setenv("SYSFS_PATH", test_folder(), 1);
#define X(name) ibv.name = (__typeof__(ibv.name))model_##name;
    VERBS_CALLS(X)
#undef X
}
#endif
