/* Requests. The client's handle points just past a `struct request`, at its own part of the same
 * block, or at the end of a block that it provided.
 *
 * A call takes a request, fills in what is to be done, and hands it to request_submit(), or posts
 * it itself and calls request_posted(). Both give what the call returns. */
#pragma once

#include "frontend/ucp/objects.h"

enum request_kind { REQUEST_SEND, REQUEST_TAG_RECV, REQUEST_STREAM_RECV, REQUEST_AM_RECV };

enum {
    REQUEST_FOREIGN = 1 << 0,  /* the client provided the block */
    REQUEST_RELEASED = 1 << 1, /* it is in the pool, or goes there when it ends */
    REQUEST_POLLED = 1 << 2,   /* the op has no callback, and holds the status */
    REQUEST_STAGED = 1 << 3,   /* `staging` is in use */
    REQUEST_SHORT = 1 << 4,    /* a flush waits for it before it begins */
    REQUEST_ON_EP = 1 << 5,    /* it has a reference to `ep`, and is in `list` */
    /* A receive whose callback must not run inside its call: MPICH 5 ties one from any source to
     * its shared-memory twin afterwards. */
    REQUEST_WILDCARD = 1 << 6,
};

/* How far a client's generic datatype has been packed or unpacked: see generic.c. */
struct convertor {
    ucp_generic_dt_ops_t ops; /* `finish` is NULL while it is not in use */
    void *state;
    size_t length;
    size_t edge; /* where the client's next element begins, in the packed form */
    char *spill;
    size_t held, capacity;
    bool whole_elements; /* the client has refused part of one */
    ucs_status_t status;
};

/* A copy of the data as one run of bytes, and whatever else has to be freed at the end. */
struct staging {
    void *bytes;
    const ucp_dt_iov_t *pieces; /* to scatter those to at the end */
    struct convertor convertor; /* or to unpack them with; or without them, the buffer's base */
    void *header;
    weft_batch *batch;
};

struct request {
    /* What fast paths do not touch comes first, and the rest lies beside the client's part. */
    weft_status (*start)(struct request *request);
    weft_buffer buffer;
    weft_layout layout;
    struct staging staging;
    uint64_t flags; /* Weft's */
    union {
        struct {
            uint64_t tag, data;
            const void *header;
            uint32_t header_length;
        } send;
        struct {
            uint64_t key, offset;
            weft_atomic_kind kind;
            uint64_t operand, compare;
        } access;
        struct {
            size_t unit, filled; /* it ends with a multiple of `unit` bytes */
        } stream;
        size_t sends_before;  /* of a flush */
        ucs_status_t outcome; /* while it is deferred */
    };
    ucp_ep_h ep;
    uint64_t sequence;
    struct requests *list;
    TAILQ_ENTRY(request) link;

    weft_op op;

    ucp_worker_h worker;
    /* Of any of UCP's types. The older ones only lack the last argument. */
    void (*callback)(void);
    union {
        void *user_data;
        struct request *next_spare;
    };
    _Atomic int8_t status; /* a ucs_status_t */
    uint8_t kind, bits;    /* progress leaves them alone: other threads read them with no lock */
    uint8_t role;
    bool fenced, started; /* see order.c */
};

/* What lies before the client's part, which is then aligned as by malloc(). A block of the client's
 * need only be aligned for a pointer. */
enum { REQUEST_ROOM = (sizeof(struct request) + 15) / 16 * 16 };

/* Sends up to this length go whole on every transport, so they end without a receive. */
enum { SHORT_SEND_MAX = 8 << 10 };

#define PARAM(param, bit, name, otherwise)                                                         \
    ((param)->op_attr_mask & (bit) ? (param)->name : (otherwise))

static inline struct request *request_of(void *handle) {
    return (struct request *)handle - 1;
}

bool requests_grow(ucp_worker_h worker);
void requests_free(ucp_worker_h worker);
/* Cancels the tagged receives that are in the pool's blocks. */
void requests_cancel_receives(ucp_worker_h worker);
/* The callback of every request's op. */
void request_on_end(weft_op *op);

static inline void request_recycle(struct request *request) {
    request->bits = REQUEST_RELEASED; /* MPICH releases some requests twice */
    request->next_spare = request->worker->spare;
    request->worker->spare = request;
}

/* The request that request_take() will give, with its op ready to be posted. NULL without memory.
 */
static ALWAYS_INLINE struct request *request_peek(ucp_worker_h worker,
                                                  const ucp_request_param_t *param) {
    if (param->op_attr_mask & UCP_OP_ATTR_FIELD_REQUEST) {
        struct request *request = request_of(param->request);
        request->op.callback = request_on_end;
        request->op.timeout_ns = 0;
        return request;
    }
    return LIKELY(worker->spare) || requests_grow(worker) ? worker->spare : NULL;
}

static ALWAYS_INLINE void request_take(struct request *request, ucp_worker_h worker,
                                       const ucp_request_param_t *param, enum request_kind kind) {
    bool foreign = param->op_attr_mask & UCP_OP_ATTR_FIELD_REQUEST;
    if (!foreign)
        worker->spare = request->next_spare;
    request->worker = worker;
    request->callback = (void (*)(void))PARAM(param, UCP_OP_ATTR_FIELD_CALLBACK, cb.send, NULL);
    request->user_data = PARAM(param, UCP_OP_ATTR_FIELD_USER_DATA, user_data, NULL);
    atomic_store_explicit(&request->status, UCS_INPROGRESS, memory_order_relaxed);
    request->kind = (uint8_t)kind;
    request->bits = foreign ? REQUEST_FOREIGN : 0;
}

/* Peeks, takes, and sets `flags`, and `role` to none. */
struct request *request_new(ucp_worker_h worker, const ucp_request_param_t *param,
                            enum request_kind kind);
/* For a request that has ended inside its call. */
ucs_status_ptr_t request_returned(struct request *request, ucs_status_t status,
                                  const ucp_request_param_t *param);
/* For one whose op was posted with this result. `ep` is NULL for a receive. */
ucs_status_ptr_t request_posted(struct request *request, ucp_ep_h ep, weft_status status,
                                const ucp_request_param_t *param);
/* Runs `start`, now or when the order of the endpoint allows. */
ucs_status_ptr_t request_submit(struct request *request, ucp_ep_h ep,
                                weft_status (*start)(struct request *request),
                                const ucp_request_param_t *param);
/* For a flush of the endpoint, or of the worker for NULL. */
ucs_status_ptr_t request_submit_flush(struct request *request, ucp_ep_h ep,
                                      const ucp_request_param_t *param);
/* Ends a request that has waited, if it can no longer be started. */
bool request_give_up_waiting(struct request *request, ucp_ep_h ep);
/* Puts it in a list of the endpoint's or the worker's, until it ends. */
void request_enlist(struct request *request, ucp_ep_h ep, struct requests *list);
/* From its list to another, or to none. */
void request_move(struct request *request, struct requests *list);
/* Publishes the status and runs the callback. */
void request_complete(struct request *request, ucs_status_t status);
/* Completes those in the worker's `deferred`, and counts them. */
unsigned requests_run_deferred(ucp_worker_h worker);
/* Cancels a pending op. If that ends it, its callback runs at once, as UCP's clients expect. */
void cancel_op_now(weft_op *op);
/* Makes progress until what a call returned has ended, and frees it. Call it unlocked. */
ucs_status_t request_await(ucp_worker_h worker, ucs_status_ptr_t returned);

/* ---- order.c. A request has `ep` and `role`. ---- */

/* Whether a new request may start now. */
bool order_allows(const struct request *request);
/* Runs its `start`, or has it wait. Gives what the call returns. */
ucs_status_ptr_t order_submit(struct request *request, const ucp_request_param_t *param);
/* For one whose op is pending, and for the end of that op. */
void order_note_started(struct request *request);
void order_note_ended(struct request *request);
/* Starts what it can of the endpoint's `unsent`, or ends them if it has failed. */
void order_resume(ucp_ep_h ep);
/* Brings `quick` and `order` up to date. */
void order_update(ucp_ep_h ep);

/* ---- datatype.c ---- */

enum data_use { DATA_OUT, DATA_IN, DATA_IN_ONE_RUN };

/* Sets the request's `buffer`. */
ucs_status_t data_describe(struct request *request, const void *buffer, size_t count,
                           const ucp_request_param_t *param, enum data_use use);
struct staging *data_stage(struct request *request);
/* memmove(), where either side is the client's and so may be on a device. */
weft_status data_copy(ucp_worker_h worker, void *to, const void *from, size_t length);
/* Once, for a staged request: hands over `received` bytes, and frees what was staged. */
ucs_status_t data_finish(struct request *request, uint64_t received);

/* Whether the data is one run of bytes in host memory, and the call asks for nothing unusual. */
static ALWAYS_INLINE bool data_is_plain(const ucp_request_param_t *param, size_t count,
                                        size_t *length) {
    ucp_datatype_t type = PARAM(param, UCP_OP_ATTR_FIELD_DATATYPE, datatype, ucp_dt_make_contig(1));
    return !__builtin_mul_overflow(count, type >> UCP_DATATYPE_SHIFT, length) &&
           (type & UCP_DATATYPE_CLASS_MASK) == UCP_DATATYPE_CONTIG &&
           !(param->op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) &&
           PARAM(param, UCP_OP_ATTR_FIELD_MEMORY_TYPE, memory_type, 0) == UCS_MEMORY_TYPE_HOST;
}

/* ---- generic.c ---- */

/* Starts the request's convertor, and sets `buffer`. */
void generic_describe(struct request *request, ucp_datatype_t type, const void *buffer,
                      size_t count, bool sending);
/* Ends it, and gives its first failure. */
ucs_status_t generic_finish(struct request *request);
size_t generic_packed_size(ucp_datatype_t type, const void *buffer, size_t count);

/* ---- tag.c ---- */

/* What Weft is to send for a request with `buffer`, `flags` and `send`. */
weft_send_args request_send_args(const struct request *request);
/* Takes a request for a send, with `buffer` and `send.tag` set. Otherwise NULL, and `*failed` is
 * what the call returns. */
struct request *request_for_send(ucp_ep_h ep, const void *buffer, size_t count, uint64_t tag,
                                 const ucp_request_param_t *param, ucs_status_ptr_t *failed);
