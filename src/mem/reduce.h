/* Reduce kernels. Every instruction set gives the same bits, and buffers need no alignment.
 *
 * A reduction is widen, then combine as often as needed, then finish. Partial results are "wide":
 * the same as the caller's elements, except for sums, products and averages of 16-bit floats, and
 * averages of integers, which must not round or overflow on the way. */
#pragma once

#include <weft/data.h>

#include "base/common.h"

/* to[i] = a[i] op b[i]. `to` may equal `a` or `b`; otherwise they do not overlap. */
typedef void (*reduce_fn)(void *to, const void *a, const void *b, size_t count, void *user);

/* A plain value, which may be copied. */
struct reducer {
    uint32_t size, wide_size; /* of one element, in bytes */
    reduce_fn combine;        /* of wide elements */
    void *user;
    /* NULL when wide elements are the caller's own. */
    void (*widen)(void *wide, const void *from, size_t count);
    /* Rounds, after dividing an average by `members`. NULL when there is nothing to do. Without
     * `widen`, `to` may equal `wide`. */
    void (*finish)(void *to, const void *wide, size_t count, uint64_t members);
    bool exact;   /* any order gives the same bits */
    bool ordered; /* the user's own, which need not commute: operands stay in rank order */
};

enum reduce_isa { REDUCE_BASE /* SSE2 or NEON */, REDUCE_AVX2, REDUCE_AVX512 };

/* 0 for what is no type. */
size_t type_size(weft_type type);
/* Such as "f32" and "sum"; "unknown" for other values. */
const char *type_name(weft_type type);
const char *reduction_name(weft_reduction reduction);

/* WEFT_ERR_INVALID, with a message, for a pair that has no meaning. It costs a table look-up. For
 * WEFT_MINLOC and WEFT_MAXLOC, `size` is that of the struct. */
weft_status reducer_init(struct reducer *reducer, weft_type type, weft_reduction reduction);
void reducer_init_user(struct reducer *reducer, uint32_t size, reduce_fn combine, void *user);

/* The best instruction set here, and a reducer for a given one that is no better than that. */
enum reduce_isa reduce_best_isa(void);
weft_status reducer_init_isa(struct reducer *reducer, weft_type type, weft_reduction reduction,
                             enum reduce_isa isa);

/* to = finish(((from[0] op from[1]) op from[2]) ...), on the caller's elements, for 1 or more
 * inputs. `to` may equal any of them. It works in pieces that stay in the first cache, and
 * allocates only for elements of the user's above 4 KiB, which is the one way to fail. */
weft_status reduce_many(const struct reducer *reducer, void *to, const void *const *from,
                        size_t inputs, size_t count);
