/* Datatypes and operations. Data travels in its packed form, so members may pass any types with the
 * same signature. The MPI itself packs what is not in that form already. */
#pragma once

#include "frontend/mpi/front.h"

#pragma GCC visibility push(hidden)

struct datatype {
    MPI_Datatype handle;
    MPI_Count size, extent;
    MPI_Count start; /* the true lower bound */
    bool dense;      /* an element's packed form is the `size` bytes from `start` */
};

/* A predefined type. */
struct basic_type {
    struct datatype layout;
    weft_type type;      /* 0 if only the MPI can reduce it */
    uint32_t reductions; /* a bit for each weft_reduction that MPI defines on it */
};

struct basic_op {
    MPI_Op handle;
    weft_reduction reduction; /* 0 for those of one-sided calls */
};

/* Hash tables with linear probing, which do not change after MPI_Init. */
enum { BASIC_TYPE_BITS = 8, BASIC_OP_BITS = 6 };
extern struct basic_type basic_types[1 << BASIC_TYPE_BITS];
extern struct basic_op basic_ops[1 << BASIC_OP_BITS];

/* The entry of a handle, or else an empty one. */
static ALWAYS_INLINE struct basic_type *basic_type_of(MPI_Datatype handle) {
    size_t at = HASH_OF(handle, BASIC_TYPE_BITS);
    while (UNLIKELY(basic_types[at].layout.handle != handle) && basic_types[at].layout.handle)
        at = (at + 1) % COUNT_OF(basic_types);
    return &basic_types[at];
}

static ALWAYS_INLINE struct basic_op *basic_op_of(MPI_Op handle) {
    size_t at = HASH_OF(handle, BASIC_OP_BITS);
    while (UNLIKELY(basic_ops[at].handle != handle) && basic_ops[at].handle)
        at = (at + 1) % COUNT_OF(basic_ops);
    return &basic_ops[at];
}

/* Whether `count` elements are their own packed form. */
static inline bool is_contiguous(const struct datatype *type, MPI_Count count) {
    return type->dense && (count <= 1 || type->extent == type->size);
}

/* An address may be relative to MPI_BOTTOM, which is NULL. */
static inline char *displaced(const void *base, MPI_Count bytes) {
    return (char *)((uintptr_t)base + (uintptr_t)bytes);
}

/* ---- datatype.c ---- */

void datatypes_open(void);
void datatypes_close(void);
/* False for a null handle. */
bool datatype_read(MPI_Datatype handle, struct datatype *type);
/* These two return an MPI error code. */
int datatype_pack(const struct datatype *type, const void *from, MPI_Count count, void *packed);
int datatype_unpack(const struct datatype *type, void *to, MPI_Count count, const void *packed);

/* ---- reducer.c ---- */

/* A reduction that the MPI applies, on packed elements. */
struct reducer {
    struct datatype type;
    MPI_Op op;
    int code; /* of its first error */
};

/* A weft_reducer's function, whose `user` is a struct reducer. */
void reducer_apply(void *out, const void *left, const void *right, size_t count, void *user);

#pragma GCC visibility pop
