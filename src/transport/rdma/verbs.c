/* The verbs driver's queues. A nic is one completion queue and one shared receive queue, and a path
 * is a reliable connection. Only some requests are signalled: a completion stands for all before
 * it on its path. No queue can overflow, even when errors make every request complete. */
#include "transport/rdma/verbs.h"

#include "base/error.h"

#ifdef HAVE_VERBS
#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/cursor.h"
#include "base/list.h"

#define LAST_RECEIVE_WAIT (10 * MILLISECOND)

enum {
    DEPTH = 128, /* of a send queue */
    SIGNAL_EVERY = 16,
    POST_MAX = 16,
    RECEIVES_MAX = 128,
    COMPLETIONS = 8192,
    INLINE_WANTED = 220,
    READS_MAX = 16,
    ACK_TIMEOUT = 18, /* about 1 s */
    RETRIES = 6,      /* Soft-RoCE takes 7 to mean for ever */
    RNR_FOR_EVER = 7,
    RNR_PAUSE = 12, /* 0.64 ms */
    HOPS = 64,
};

struct verbs_nic {
    struct nic nic;
    struct verbs_device *device;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_srq *srq; /* made with the first receive */
    /* Requests in send queues. Above `quiet_max` all are signalled, or idle paths would hold all.
     */
    unsigned posted, posted_max, quiet_max;
    struct nic_work *done, **done_end; /* to report; scratch[0] is the error */
    struct list closed;
};

/* A request's id is its path's address, plus twice its place in the ring, plus 1. */
struct verbs_path {
    _Alignas(2 * DEPTH) struct nic_path path;
    struct verbs_nic *nic;
    struct ibv_qp *qp; /* NULL once it is destroyed */
    struct list node;
    uint64_t due;                        /* when it is to be destroyed */
    uint32_t psn, head, tail, signalled; /* the last is `head` after the latest signalled request */
    bool closed;
    const char *error;
    struct nic_work *ring[DEPTH]; /* NULL for what was injected */
};

static struct verbs_nic *nic_of(struct nic *nic) {
    return CONTAINER_OF(nic, struct verbs_nic, nic);
}

static struct verbs_path *path_of(struct nic_path *path) {
    return CONTAINER_OF(path, struct verbs_path, path);
}

/* ---- Nics ---- */

static void finish(struct verbs_nic *nic, struct nic_work *work, const char *error) {
    work->scratch[0] = (void *)error;
    work->next = NULL;
    *(nic->done ? nic->done_end : &nic->done) = work;
    nic->done_end = &work->next;
}

/* The work fails here, since a device that has died would never flush it. Its places stay taken,
 * for the completions that are in the queue already. */
static COLD void destroy(struct verbs_path *path, const char *why) {
    if (path->qp)
        ibv.destroy_qp(path->qp);
    path->qp = NULL;
    path->error = path->error ? path->error : why;
    for (uint32_t at = path->tail; at != path->head; at++) {
        if (path->ring[at % DEPTH])
            finish(path->nic, path->ring[at % DEPTH], path->error);
        path->ring[at % DEPTH] = NULL;
    }
}

static void path_free(struct verbs_path *path) {
    path->nic->posted -= path->head - path->tail;
    list_remove(&path->node);
    free(path);
}

/* For when the completion queue was found empty. */
static COLD void bury(struct verbs_nic *nic) {
    LIST_EACH (node, &nic->closed) {
        struct verbs_path *path = CONTAINER_OF(node, struct verbs_path, node);
        if (!path->qp)
            path_free(path);
        else if (clock_now() >= path->due)
            destroy(path, "the connection is closed");
    }
}

static void nic_close(struct nic *base) {
    struct verbs_nic *nic = nic_of(base);
    LIST_EACH (node, &nic->closed) {
        struct verbs_path *path = CONTAINER_OF(node, struct verbs_path, node);
        if (path->qp)
            ibv.destroy_qp(path->qp);
        path_free(path);
    }
    if (nic->srq)
        ibv.destroy_srq(nic->srq);
    if (nic->cq)
        ibv.destroy_cq(nic->cq);
    if (nic->channel)
        ibv.destroy_comp_channel(nic->channel);
    free(nic);
}

static struct ibv_qp *make_qp(struct verbs_nic *nic) {
    struct ibv_qp_init_attr wanted = {.send_cq = nic->cq,
                                      .recv_cq = nic->cq,
                                      .srq = nic->srq,
                                      .cap = {.max_send_wr = DEPTH,
                                              .max_recv_wr = !nic->srq,
                                              .max_send_sge = 1,
                                              .max_recv_sge = !nic->srq,
                                              .max_inline_data = nic->nic.inject_max},
                                      .qp_type = IBV_QPT_RC};
    return ibv.create_qp(nic->device->pd, &wanted);
}

static weft_status nic_open(struct nic_device *base, struct nic **opened) {
    struct verbs_device *device = verbs_device_of(base);
    struct verbs_nic *nic = calloc(1, sizeof *nic);
    if (!nic)
        return error_no_memory("a NIC's queues");
    nic->device = device;
    list_init(&nic->closed);
    nic->channel = ibv.create_comp_channel(device->context);
    int size = (int)min_u64(COMPLETIONS, (uint64_t)device->limits.max_cqe);
    for (; nic->channel && !nic->cq && size >= 4 * RECEIVES_MAX; size /= 4)
        nic->cq = ibv.create_cq(device->context, size - 1, NULL, nic->channel, 0);
    if (!nic->cq || fcntl(nic->channel->fd, F_SETFL, O_NONBLOCK) != 0) {
        weft_status status = verbs_error(device, "make a completion queue");
        nic_close(&nic->nic);
        return status;
    }
    nic->quiet_max = (unsigned)nic->cq->cqe / 4;
    nic->posted_max = (unsigned)nic->cq->cqe - RECEIVES_MAX;
    nic->nic = (struct nic){
        .device = base,
        .fd = nic->channel->fd,
        .inject_max = INLINE_WANTED,
        .receive_max = (uint32_t)min_u64(RECEIVES_MAX, (uint64_t)device->limits.max_srq_wr)};
    /* No call tells the limit on inline data, so it is found by trying. */
    struct ibv_qp *trial;
    while (!(trial = make_qp(nic)) && nic->nic.inject_max)
        nic->nic.inject_max -= (uint32_t)min_u64(nic->nic.inject_max, 32);
    if (trial)
        ibv.destroy_qp(trial);
    *opened = &nic->nic;
    return WEFT_OK;
}

static struct ibv_sge piece_of(const struct nic_work *work) {
    return (struct ibv_sge){(uintptr_t)work->bytes, (uint32_t)work->size,
                            CONTAINER_OF(work->memory, struct verbs_memory, memory)->mr->lkey};
}

static struct nic_work *receive(struct nic *base, struct nic_work *list) {
    struct verbs_nic *nic = nic_of(base);
    if (UNLIKELY(!nic->srq))
        nic->srq = ibv.create_srq(
            nic->device->pd,
            &(struct ibv_srq_init_attr){.attr = {.max_wr = base->receive_max, .max_sge = 1}});
    while (list && nic->srq) {
        struct ibv_recv_wr requests[POST_MAX], *refused;
        struct ibv_sge pieces[POST_MAX];
        size_t count = 0;
        for (; list && count < POST_MAX; list = list->next, count++) {
            pieces[count] = piece_of(list);
            requests[count] =
                (struct ibv_recv_wr){(uintptr_t)list, &requests[count + 1], &pieces[count], 1};
        }
        requests[count - 1].next = NULL;
        if (ibv_post_srq_recv(nic->srq, requests, &refused) != 0)
            return (struct nic_work *)(uintptr_t)refused->wr_id;
    }
    return list;
}

/* ---- Paths ---- */

static weft_status path_open(struct nic *base, struct nic_path **opened) {
    struct verbs_nic *nic = nic_of(base);
    struct verbs_device *device = nic->device;
    struct verbs_path *path = aligned_alloc(_Alignof(struct verbs_path), sizeof *path);
    if (!path)
        return error_no_memory("a connection");
    *path = (struct verbs_path){
        .path.nic = base, .nic = nic, .qp = make_qp(nic), .psn = randombytes_random() >> 8};
    struct ibv_qp_attr state = {.qp_state = IBV_QPS_INIT,
                                .pkey_index = device->pkey_index,
                                .port_num = device->port_number,
                                .qp_access_flags =
                                    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
                                    (device->device.atomics ? IBV_ACCESS_REMOTE_ATOMIC : 0)};
    if (!path->qp || (errno = ibv.modify_qp(path->qp, &state,
                                            IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                                                IBV_QP_ACCESS_FLAGS))) {
        weft_status status = verbs_error(device, "make a queue pair");
        if (path->qp)
            ibv.destroy_qp(path->qp);
        free(path);
        return status;
    }
    struct cursor out = cursor_over(path->path.name, NIC_NAME_MAX);
    cursor_write(&out, &device->gid, sizeof device->gid);
    cursor_put(&out, device->port.lid, 2);
    cursor_put(&out, path->qp->qp_num, 4);
    cursor_put(&out, path->psn, 4);
    cursor_put(&out, device->port.active_mtu, 1);
    cursor_put(&out, min_u64(READS_MAX, (uint64_t)device->limits.max_qp_rd_atom), 1);
    path->path.name_size = (uint32_t)(NIC_NAME_MAX - out.left);
    *opened = &path->path;
    return WEFT_OK;
}

static weft_status connect_path(struct nic_path *base, const uint8_t *name, size_t size) {
    struct verbs_path *path = path_of(base);
    const struct verbs_device *device = path->nic->device;
    struct ibv_qp_attr state = {
        .qp_state = IBV_QPS_RTR,
        .sq_psn = path->psn,
        .max_dest_rd_atomic = (uint8_t)min_u64(READS_MAX, (uint64_t)device->limits.max_qp_rd_atom),
        .min_rnr_timer = RNR_PAUSE,
        .timeout = ACK_TIMEOUT,
        .retry_cnt = RETRIES,
        .rnr_retry = RNR_FOR_EVER,
        .ah_attr = {.grh = {.sgid_index = device->gid_index,
                            .hop_limit = HOPS,
                            .traffic_class = (uint8_t)device->settings->verbs_class},
                    .sl = (uint8_t)device->settings->verbs_level,
                    .port_num = device->port_number}};
    struct ibv_ah_attr *route = &state.ah_attr;
    struct cursor in = cursor_over(name, size);
    cursor_read(&in, &route->grh.dgid, sizeof route->grh.dgid);
    route->dlid = (uint16_t)cursor_get(&in, 2);
    state.dest_qp_num = (uint32_t)cursor_get(&in, 4);
    state.rq_psn = (uint32_t)cursor_get(&in, 4);
    uint64_t mtu = cursor_get(&in, 1), reads = cursor_get(&in, 1);
    if (in.bad)
        return error_set(WEFT_ERR_INVALID, "the other side's name for its connection is too short");
    state.path_mtu = (enum ibv_mtu)min_u64(mtu, device->port.active_mtu);
    state.max_rd_atomic = (uint8_t)min_u64(reads, (uint64_t)device->limits.max_qp_init_rd_atom);
    /* Bit 0 of the port's flags, which old headers lack, asks for a global header too. */
    bool required = ((const uint8_t *)&device->port.link_layer)[1] & 1;
    route->is_global = device->port.link_layer == IBV_LINK_LAYER_ETHERNET || required ||
                       device->settings->verbs_gid >= 0 ||
                       route->grh.dgid.global.subnet_prefix != device->gid.global.subnet_prefix;
    errno = ibv.modify_qp(path->qp, &state,
                          IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                              IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    state.qp_state = IBV_QPS_RTS;
    if (!errno)
        errno = ibv.modify_qp(path->qp, &state,
                              IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                  IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
    return errno ? verbs_error(device, "reach the other side's address") : WEFT_OK;
}

/* ---- Posting ---- */

static unsigned room_in(const struct verbs_path *path) {
    const struct verbs_nic *nic = path->nic;
    return (unsigned)min_u64(DEPTH - (path->head - path->tail),
                             nic->posted < nic->posted_max ? nic->posted_max - nic->posted : 0);
}

static uint64_t take_place(struct verbs_path *path, struct nic_work *work) {
    uint64_t place = path->head++ % DEPTH;
    path->ring[place] = work;
    path->nic->posted++;
    return (uintptr_t)path + 2 * place + 1;
}

/* A connection with shared receives is stopped, and destroyed only later: a receive that it had
 * begun to fill would otherwise never be reported, and be lost to all the others. */
static void path_close(struct nic_path *base) {
    struct verbs_path *path = path_of(base);
    path->closed = true;
    path->due = clock_now() + LAST_RECEIVE_WAIT;
    list_append(&path->nic->closed, &path->node);
    if (!path->qp || !path->nic->srq ||
        ibv.modify_qp(path->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE))
        destroy(path, "the connection is closed");
    if (!path->qp && path->head == path->tail)
        path_free(path);
}

static bool inject(struct nic_path *base, const void *bytes, size_t size) {
    struct verbs_path *path = path_of(base);
    if (UNLIKELY(!room_in(path) || path->error))
        return false;
    struct ibv_sge piece = {.addr = (uintptr_t)bytes, .length = (uint32_t)size};
    struct ibv_send_wr request, *refused; /* a send needs only these of its fields */
    request.wr_id = take_place(path, NULL);
    request.next = NULL;
    request.sg_list = &piece;
    request.num_sge = 1;
    request.opcode = IBV_WR_SEND;
    request.send_flags = IBV_SEND_INLINE;
    request.imm_data = 0;
    if (path->head - path->signalled >= SIGNAL_EVERY || path->nic->posted > path->nic->quiet_max) {
        request.send_flags |= IBV_SEND_SIGNALED;
        path->signalled = path->head;
    }
    if (LIKELY(ibv_post_send(path->qp, &request, &refused) == 0))
        return true;
    destroy(path, "the device refuses work");
    return false;
}

static void describe(struct ibv_send_wr *request, const struct nic_work *work) {
    static const enum ibv_wr_opcode opcodes[] = {[NIC_SEND] = IBV_WR_SEND,
                                                 [NIC_READ] = IBV_WR_RDMA_READ,
                                                 [NIC_WRITE] = IBV_WR_RDMA_WRITE,
                                                 [NIC_FETCH_ADD] = IBV_WR_ATOMIC_FETCH_AND_ADD,
                                                 [NIC_COMPARE_SWAP] = IBV_WR_ATOMIC_CMP_AND_SWP};
    request->opcode = opcodes[work->verb];
    request->num_sge = work->size > 0; /* some devices take a length of 0 for 2 GiB */
    if (work->verb == NIC_READ || work->verb == NIC_WRITE) {
        request->wr.rdma.remote_addr = work->address;
        request->wr.rdma.rkey = (uint32_t)work->key;
    } else if (work->verb != NIC_SEND) {
        request->wr.atomic.remote_addr = work->address;
        request->wr.atomic.rkey = (uint32_t)work->key;
        request->wr.atomic.compare_add =
            work->verb == NIC_FETCH_ADD ? work->operand : work->compare;
        request->wr.atomic.swap = work->operand;
    }
}

static struct nic_work *post(struct nic_path *base, struct nic_work *list) {
    struct verbs_path *path = path_of(base);
    for (size_t room; list && !path->error && (room = min_u64(room_in(path), POST_MAX));) {
        struct ibv_send_wr requests[POST_MAX], *refused;
        struct ibv_sge pieces[POST_MAX];
        size_t count = 0;
        for (; list && count < room; list = list->next, count++) {
            if (list->size)
                pieces[count] = piece_of(list);
            requests[count] = (struct ibv_send_wr){.wr_id = take_place(path, list),
                                                   .next = &requests[count + 1],
                                                   .sg_list = &pieces[count]};
            describe(&requests[count], list);
        }
        requests[count - 1].next = NULL;
        requests[count - 1].send_flags = IBV_SEND_SIGNALED;
        path->signalled = path->head;
        if (UNLIKELY(ibv_post_send(path->qp, requests, &refused) != 0))
            destroy(path, "the device refuses work");
    }
    while (UNLIKELY(path->error) && list) {
        struct nic_work *work = list;
        list = list->next;
        finish(path->nic, work, path->error);
    }
    return list;
}

/* ---- Completions ---- */

static COLD const char *cause_of(enum ibv_wc_status status) {
    return status == IBV_WC_RETRY_EXC_ERR
               ? "the other side's device does not answer; check the network"
               : ibv.wc_status_str(status);
}

/* Returns the path if it has just failed. All requests before a failed one have succeeded, or have
 * had completions of their own. */
static struct verbs_path *take_completion(struct verbs_nic *nic, const struct ibv_wc *completion) {
    struct verbs_path *path =
        (struct verbs_path *)(uintptr_t)(completion->wr_id & -(uint64_t)(2 * DEPTH));
    bool failed = completion->status != IBV_WC_SUCCESS, news = failed && !path->error;
    if (UNLIKELY(news))
        path->error = cause_of(completion->status);
    for (bool last = false; !last; nic->posted--) {
        uint32_t place = path->tail++ % DEPTH;
        last = place == completion->wr_id / 2 % DEPTH;
        if (path->ring[place])
            finish(nic, path->ring[place], last && failed ? path->error : NULL);
    }
    return news && !path->closed ? path : NULL;
}

static unsigned poll_nic(struct nic *base, struct nic_event *events, unsigned most) {
    struct verbs_nic *nic = nic_of(base);
    struct ibv_wc completions[POST_MAX];
    unsigned count = 0;
    int wanted = (int)min_u64(most, POST_MAX);
    /* Completions of injected packets give no event, and must not hide those behind them. */
    for (int found = wanted; !nic->done && !count && found == wanted;) {
        found = ibv_poll_cq(nic->cq, wanted, completions);
        for (const struct ibv_wc *each = completions; each < completions + found; each++) {
            struct verbs_path *failed = each->wr_id & 1 ? take_completion(nic, each) : NULL;
            if (UNLIKELY(failed))
                events[count++] = (struct nic_event){.path = &failed->path, .error = failed->error};
            else if (!(each->wr_id & 1))
                events[count++] = (struct nic_event){
                    .work = (struct nic_work *)(uintptr_t)each->wr_id,
                    .size = each->byte_len,
                    .error = each->status == IBV_WC_SUCCESS ? NULL : cause_of(each->status)};
        }
        if (found < wanted && UNLIKELY(!list_empty(&nic->closed)))
            bury(nic);
    }
    for (; nic->done && count < most; nic->done = nic->done->next)
        events[count++] = (struct nic_event){.work = nic->done, .error = nic->done->scratch[0]};
    return count;
}

static bool arm(struct nic *base) {
    struct verbs_nic *nic = nic_of(base);
    struct ibv_cq *cq;
    void *user;
    while (ibv.get_cq_event(nic->channel, &cq, &user) == 0)
        ibv.ack_cq_events(cq, 1);
    return !nic->done && ibv_req_notify_cq(nic->cq, 0) == 0;
}

const struct nic_driver verbs_driver = {.name = "verbs",
                                        .bit = TRANSPORT_VERBS,
                                        .open = verbs_open,
                                        .close = verbs_close,
                                        .register_mr = verbs_register,
                                        .release = verbs_release,
                                        .nic_open = nic_open,
                                        .nic_close = nic_close,
                                        .path_open = path_open,
                                        .connect = connect_path,
                                        .path_close = path_close,
                                        .receive = receive,
                                        .post = post,
                                        .inject = inject,
                                        .poll = poll_nic,
                                        .arm = arm};
#else
static weft_status open_none(const struct settings *settings,
                             struct nic_device *devices[NIC_DEVICES_MAX], unsigned *count) {
    (void)settings, (void)devices;
    *count = 0;
    return error_set(WEFT_ERR_UNSUPPORTED, "Weft was built without rdma-core's headers");
}

const struct nic_driver verbs_driver = {.name = "verbs", .bit = TRANSPORT_VERBS, .open = open_none};
#endif
