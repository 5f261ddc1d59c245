/* A stand-in for NCCL, for tests on machines with no GPU. It moves data through files in the
 * current folder, and waits inside each call. It reduces 32-bit unsigned integers only. Like the
 * real one, it refuses two ranks on one device. With STANDIN_NCCL_WAITS set, an allreduce
 * returns at once and holds its stream until the abort, as if a member never came. */
#include "gpu/standin/standin.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "coll/gpu/nccl_library.h"

enum { INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6, UINT8 = 1, UINT32 = 3, MOST = 8 };

#define DECLARE(name, result, ...) result nccl##name(__VA_ARGS__); /* NOLINT(*-parentheses) */
NCCL_FUNCTIONS(DECLARE)

struct communicator {
    int size, rank;
    struct nccl_id id;
    _Atomic uint32_t *aborted; /* pinned */
    unsigned sent[MOST], taken[MOST];
};

static struct communicator communicators[MOST];
static unsigned communicator_count;

static struct receive {
    struct communicator *communicator;
    void *to, *stream;
    size_t size;
    int from;
} receives[MOST];
static int receive_count;
static bool grouped;

static void copy(void *to, const void *from, size_t size, void *stream) {
    if (cuMemcpyAsync((uintptr_t)to, (uintptr_t)from, size, stream) || cuStreamSynchronize(stream))
        abort();
}

static void put(struct communicator *own, const void *from, size_t size, int to, void *stream) {
    char draft[200];
    char name[200];
    char *bytes = malloc(size);
    copy(bytes, from, size, stream);
    snprintf(draft, sizeof draft, "%s-%d", own->id.bytes, own->rank);
    snprintf(name, sizeof name, "%s-%d-%d-%u", own->id.bytes, own->rank, to, own->sent[to]++);
    FILE *file = fopen(draft, "w");
    if (!file || fwrite(bytes, size, 1, file) != 1 || fclose(file) || rename(draft, name))
        abort();
    free(bytes);
}

static void take(struct communicator *own, void *to, size_t size, int from, void *stream) {
    char name[200];
    char *bytes = malloc(size);
    FILE *file;
    snprintf(name, sizeof name, "%s-%d-%d-%u", own->id.bytes, from, own->rank, own->taken[from]++);
    while (!(file = fopen(name, "r")))
        usleep(200);
    if (fread(bytes, size, 1, file) != 1 || fgetc(file) != EOF || fclose(file))
        abort();
    copy(to, bytes, size, stream);
    free(bytes);
}

const char *ncclGetErrorString(int result) {
    return result == REMOTE_ERROR ? "remote process exited" : "invalid usage";
}

int ncclGetUniqueId(struct nccl_id *id) {
    static int count;
    memset(id, 0xee, sizeof *id);
    snprintf(id->bytes, sizeof id->bytes, "nccl-%d-%d", getpid(), count++);
    return NCCL_SUCCESS;
}

int ncclCommInitRank(void **made, int size, struct nccl_id id, int rank) {
    CUdevice devices[MOST];
    struct communicator own = {size, rank, .id = id};
    if (size > MOST || cuCtxGetDevice(&devices[rank]) || id.bytes[127] != (char)0xee)
        return INVALID_ARGUMENT;
    ncclAllGather(&devices[rank], devices, sizeof *devices, UINT8, &own, NULL);
    for (int at = 0; at < size * size; at++)
        if (at / size != at % size && devices[at / size] == devices[at % size])
            return INVALID_USAGE;
    if (cuMemHostAlloc((void **)&own.aborted, 4, 0))
        return INVALID_USAGE;
    *own.aborted = 0;
    *made = memcpy(&communicators[communicator_count++ % MOST], &own, sizeof own);
    return NCCL_SUCCESS;
}

/* Freeing waits for the whole device, and needs a context. */
int ncclCommAbort(void *communicator) {
    struct communicator *own = communicator;
    CUcontext context;
    CUdevice device;
    *own->aborted = 1;
    if (!cuDeviceGet(&device, 0) && !cuDevicePrimaryCtxRetain(&context, device) &&
        !cuCtxPushCurrent_v2(context)) {
        cuMemFreeHost((void *)own->aborted);
        cuCtxPopCurrent_v2(&context);
    }
    own->aborted = NULL;
    return NCCL_SUCCESS;
}

int ncclCommGetAsyncError(void *communicator, int *result) {
    *result = getenv("STANDIN_NCCL_FAILS") ? REMOTE_ERROR : NCCL_SUCCESS;
    return ((struct communicator *)communicator)->aborted ? NCCL_SUCCESS : INVALID_ARGUMENT;
}

int ncclGroupStart(void) {
    grouped = true;
    return NCCL_SUCCESS;
}

int ncclGroupEnd(void) {
    for (struct receive *each = receives; each < receives + receive_count; each++)
        take(each->communicator, each->to, each->size, each->from, each->stream);
    receive_count = 0;
    grouped = false;
    return NCCL_SUCCESS;
}

int ncclSend(const void *in, size_t count, int type, int to, void *own, void *stream) {
    put(own, in, count, to, stream);
    return type == UINT8 && grouped ? NCCL_SUCCESS : INVALID_USAGE;
}

int ncclRecv(void *out, size_t count, int type, int from, void *own, void *stream) {
    receives[receive_count++] = (struct receive){own, out, stream, count, from};
    return type == UINT8 && grouped ? NCCL_SUCCESS : INVALID_USAGE;
}

int ncclBroadcast(const void *in, void *out, size_t count, int type, int root, void *communicator,
                  void *stream) {
    struct communicator *own = communicator;
    for (int rank = 0; own->rank == root && rank < own->size; rank++)
        put(own, in, count, rank, stream);
    take(own, out, count, root, stream);
    return type == UINT8 ? NCCL_SUCCESS : INVALID_ARGUMENT;
}

int ncclAllGather(const void *in, void *out, size_t count, int type, void *communicator,
                  void *stream) {
    int result = NCCL_SUCCESS;
    for (int rank = 0; rank < ((struct communicator *)communicator)->size; rank++)
        result |=
            ncclBroadcast(in, (char *)out + rank * count, count, type, rank, communicator, stream);
    return result;
}

int ncclReduce(const void *in, void *out, size_t count, int type, int reduction, int root,
               void *communicator, void *stream) {
    struct communicator *own = communicator;
    if (type != UINT32 || reduction > 3)
        return INVALID_ARGUMENT;
    put(own, in, 4 * count, root, stream);
    uint32_t *sums = malloc(8 * count);
    uint32_t *next = sums + count;
    for (int rank = 0; own->rank == root && rank < own->size; rank++) {
        take(own, rank ? next : sums, 4 * count, rank, stream);
        for (size_t at = 0; rank && at < count; at++)
            sums[at] =
                (uint32_t[]){sums[at] + next[at], sums[at] * next[at], max_u64(sums[at], next[at]),
                             min_u64(sums[at], next[at])}[reduction];
    }
    if (own->rank == root)
        copy(out, sums, 4 * count, stream);
    free(sums);
    return NCCL_SUCCESS;
}

int ncclAllReduce(const void *in, void *out, size_t count, int type, int reduction, void *own,
                  void *stream) {
    if (getenv("STANDIN_NCCL_WAITS"))
        return (int)cuStreamWaitValue32_v2(stream, (uintptr_t)((struct communicator *)own)->aborted,
                                           1, 0);
    int result = ncclReduce(in, out, count, type, reduction, 0, own, stream);
    return result ? result : ncclBroadcast(out, out, 4 * count, UINT8, 0, own, stream);
}

int ncclReduceScatter(const void *in, void *out, size_t count, int type, int reduction,
                      void *communicator, void *stream) {
    int result = NCCL_SUCCESS;
    for (int rank = 0; rank < ((struct communicator *)communicator)->size; rank++)
        result |= ncclReduce((const uint32_t *)in + rank * count, out, count, type, reduction, rank,
                             communicator, stream);
    return result;
}
