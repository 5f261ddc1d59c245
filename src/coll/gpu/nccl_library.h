/* The little of NCCL 2.10's interface that Weft calls, so that building needs no header of NCCL's.
 * A test holds it against the real header where that is installed. */
#pragma once

#include <weft/data.h>

enum { NCCL_SUCCESS = 0 };

struct nccl_id {
    char bytes[128];
};

/* The name after "nccl", the result, and the parameters. Most end with a communicator and a stream.
 */
#define NCCL_FUNCTIONS(F)                                                                          \
    F(GetErrorString, const char *, int)                                                           \
    F(GetUniqueId, int, struct nccl_id *)                                                          \
    F(CommInitRank, int, void **, int, struct nccl_id, int)                                        \
    F(CommAbort, int, void *)                                                                      \
    F(CommGetAsyncError, int, void *, int *)                                                       \
    F(GroupStart, int, void)                                                                       \
    F(GroupEnd, int, void)                                                                         \
    F(Send, int, const void *, size_t, int, int, void *, void *)                                   \
    F(Recv, int, void *, size_t, int, int, void *, void *)                                         \
    F(Broadcast, int, const void *, void *, size_t, int, int, void *, void *)                      \
    F(Reduce, int, const void *, void *, size_t, int, int, int, void *, void *)                    \
    F(AllReduce, int, const void *, void *, size_t, int, int, void *, void *)                      \
    F(AllGather, int, const void *, void *, size_t, int, void *, void *)                           \
    F(ReduceScatter, int, const void *, void *, size_t, int, int, void *, void *)

#define NCCL_POINTER(name, result, ...) result (*name)(__VA_ARGS__); /* NOLINT(*-parentheses) */

struct nccl {
    NCCL_FUNCTIONS(NCCL_POINTER)
};

/* The ncclDataType_t, or -1. */
static inline int nccl_type(weft_type type) {
    static const weft_type types[] = {WEFT_I8,  WEFT_U8,  WEFT_I32, WEFT_U32, WEFT_I64,
                                      WEFT_U64, WEFT_F16, WEFT_F32, WEFT_F64, WEFT_BF16};
    int at = sizeof types / sizeof *types;
    while (at-- && types[at] != type)
        continue;
    return at;
}

/* The ncclRedOp_t of a reduction up to WEFT_AVERAGE. NCCL has max before min. */
static inline int nccl_reduction(weft_reduction reduction) {
    return reduction == WEFT_MIN ? 3 : reduction == WEFT_MAX ? 2 : (int)reduction - WEFT_SUM;
}
