/* One side of a collective: as the program gave it, and as Weft gets it. */
#pragma once

#include "frontend/mpi/datatype.h"

#pragma GCC visibility push(hidden)

/* An array of ints or of 64-bit numbers. */
struct numbers {
    const void *values;
    bool wide;
};

static inline int64_t number_at(struct numbers numbers, int index) {
    return numbers.wide ? ((const int64_t *)numbers.values)[index]
                        : ((const int *)numbers.values)[index];
}

/* The program's arguments. */
struct side {
    const void *base;
    MPI_Count count; /* of each block, unless there are `counts` */
    MPI_Datatype type;
    bool listed;
    struct numbers counts, displacements;
    const MPI_Datatype *types; /* in the w forms, whose displacements are in bytes */
};

struct block {
    char *address;
    MPI_Count count;
    struct datatype type;
};

/* Weft works in the program's memory if all blocks are contiguous, and otherwise in `staging`,
 * where their packed forms follow each other. All zeros is a side that the call does not have. */
struct buffer {
    char *data; /* what Weft gets */
    int block_count;
    struct block *blocks;
    /* Of listed blocks, in bytes from `data`. */
    uint64_t *lengths;
    int64_t *offsets;
    char *staging;
    size_t staging_size;
    bool padded;      /* the staging has the program's layout, which for pairs is Weft's too */
    bool holds_types; /* the blocks' handles are our own */
    struct block only;
};

/* What a function gives for a call that is to go to the MPI. No MPI has such an error code. */
enum { DECLINED = -1 };

/* These return an MPI error code, or DECLINED for arguments that the MPI is sure to refuse. */

/* A single block of `count` elements. */
int buffer_describe(struct buffer *buffer, const void *base, MPI_Count count, MPI_Datatype type);
/* A block for each of `count` peers. With `peers`, that of MPI_PROC_NULL is empty. */
int buffer_describe_list(struct buffer *buffer, const struct side *side, int count,
                         const int *peers);
bool buffer_is_contiguous(const struct buffer *buffer);
int buffer_stage(struct buffer *buffer);
/* For a call that outlasts its function, after which the program may free its types. */
int buffer_hold_types(struct buffer *buffer);
/* Copy between the program's memory and the staging, if there is any. They leave out a listed
 * block whose length is 0. */
int buffer_pack(const struct buffer *buffer);
int buffer_unpack(const struct buffer *buffer);
/* The same for the first `length` bytes of one listed block. */
int buffer_unpack_block(const struct buffer *buffer, int index, uint64_t length);
/* Copies a listed block of the same size on both sides, in host memory, once unless both have gaps.
 */
int buffer_copy_block(const struct buffer *to, const struct buffer *from, int index);
void buffer_free(struct buffer *buffer);
void staging_close(void);

static inline uint64_t block_bytes(const struct block *block) {
    return (uint64_t)(block->count * block->type.size);
}

#pragma GCC visibility pop
