/* A collective request, and the parts that fill it in. */
#pragma once

#include "frontend/ucc/objects.h"

struct ucc_dt_generic {
    ucc_generic_dt_ops_t ops;
    void *context;
};

/* The packed copy of a buffer whose type is not contiguous. */
struct stage {
    ucc_dt_generic_t *type;
    void *buffer;
    uint64_t count;
    size_t size;
    bool read, written;
    uint8_t bytes[];
};

struct request {
    ucc_coll_req_t public; /* clients read its status with no call, from any thread */
    bool persistent;
    bool returns; /* to its context, which has one thread */
    bool awaited; /* it has no callback, and the client asks for latency */
    bool direct;  /* awaited, once, without lists or stages: `call` is posted as it is */
    struct ucc_context *context;
    weft_collective *collective; /* NULL if it is direct, or there is nothing to move */
    struct ucc_team *team;       /* it has a reference */
    weft_collective_args call;
    void *lists[2]; /* that `call` points to, or NULL */
    ucc_coll_callback_t callback;
    struct stage *stages[2];
    ucc_dt_generic_t *reduced; /* the type whose own reduction is used */
    ucc_status_t reduce_status;
    weft_op op;
};

/* Checks and translates the arguments, and sets `collective` or `direct`, `stages` and `reduced`.
 */
ucc_status_t request_prepare(struct request *request, struct ucc_team *team,
                             const ucc_coll_args_t *args);

/* The other members may make the call that this one was refused, and would take our next for it.
 * So this fails the team. It returns the status. */
__attribute__((cold)) ucc_status_t request_refuse(struct ucc_team *team, ucc_status_t status);

/* ucc_collective_post(), on a device stream unless that is NULL. */
ucc_status_t request_post(ucc_coll_req_h request, void *stream);

/* NULL for a predefined type. */
static inline ucc_dt_generic_t *datatype_generic(ucc_datatype_t type) {
    if ((type & UCC_DATATYPE_CLASS_MASK) != UCC_DATATYPE_GENERIC)
        return NULL;
    return (ucc_dt_generic_t *)(uintptr_t)(type - UCC_DATATYPE_GENERIC);
}

/* The bytes of an element, or 0 if the type is unknown or not contiguous. */
size_t datatype_size(ucc_datatype_t type);
/* Sets the type and the reduction of `call`, or its reducer. */
ucc_status_t datatype_reduction(struct request *request, ucc_datatype_t type, ucc_reduction_op_t op,
                                weft_collective_args *call);

/* NULL if memory is short. */
struct stage *stage_new(const ucc_coll_buffer_info_t *info, bool read, bool written);
ucc_status_t stage_pack(struct stage *stage);
ucc_status_t stage_unpack(const struct stage *stage);
