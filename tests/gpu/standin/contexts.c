/* The stand-in's devices and contexts. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "gpu/standin/state.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic pid_t started_by; /* a forked child cannot use the driver */
static struct CUctx_st contexts[GPUS] = {{.device = 0}, {.device = 1}};
static _Thread_local CUcontext stack[8];
static _Thread_local unsigned depth;
static _Thread_local CUstreamCaptureMode capture_mode;
static _Thread_local bool locked;
CUresult fault;
bool capturing_globally, capture_ruined;

CUcontext current(void) {
    return depth ? stack[depth - 1] : NULL;
}

CUresult call_begin(enum needs needs) {
    if (!(locked = started_by == getpid()))
        return CUDA_ERROR_NOT_INITIALIZED;
    pthread_mutex_lock(&lock);
    if (needs == NEEDS_START)
        return CUDA_SUCCESS;
    if (!current())
        return INVALID_CONTEXT;
    if (needs == NEEDS_NO_CAPTURE && capturing_globally &&
        capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) {
        capture_ruined = true;
        return CAPTURE_UNSUPPORTED;
    }
    return fault;
}

CUresult call_end(CUresult result) {
    if (locked)
        pthread_mutex_unlock(&lock);
    return result;
}

void nap(void) {
    pthread_mutex_unlock(&lock);
    usleep(100);
    pthread_mutex_lock(&lock);
}

bool has_peer_access(int device, int other) {
    return device == other || !getenv("STANDIN_NO_PEER_ACCESS");
}

CUresult cuInit(unsigned flags) {
    pid_t seen = 0;
    if (flags)
        return INVALID_VALUE;
    __atomic_compare_exchange_n((pid_t *)&started_by, &seen, getpid(), false, __ATOMIC_SEQ_CST,
                                __ATOMIC_SEQ_CST);
    return started_by == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuGetErrorString(CUresult result, const char **text) {
    *text = result == ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
                                      : "refused by the stand-in";
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = 11070;
    return CUDA_SUCCESS;
}

/* Handles are not ordinals, which nothing promises. */
enum { FIRST_HANDLE = 40 };

static CUresult check_handle(CUdevice handle) {
    return handle >= FIRST_HANDLE && handle < FIRST_HANDLE + GPUS ? CUDA_SUCCESS : INVALID_DEVICE;
}

DEFINE(cuDeviceGetCount, NEEDS_START, (int *count), (count)) {
    *count = GPUS;
    return CUDA_SUCCESS;
}

DEFINE(cuDeviceGet, NEEDS_START, (CUdevice * handle, int ordinal), (handle, ordinal)) {
    *handle = FIRST_HANDLE + ordinal;
    return check_handle(*handle);
}

DEFINE(cuDeviceGetName, NEEDS_START, (char *name, int size, CUdevice handle),
       (name, size, handle)) {
    (void)snprintf(name, (size_t)size, "stand-in %d", handle - FIRST_HANDLE);
    return check_handle(handle);
}

DEFINE(cuDeviceGetAttribute, NEEDS_START, (int *value, CUdevice_attribute name, CUdevice handle),
       (value, name, handle)) {
    *value = name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9
             : name == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT   ? 1
             : name == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED ||
                     name == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED
                 ? 1
             : name == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING
                 ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER
             : name == CU_DEVICE_ATTRIBUTE_MAX_PITCH ? INT32_MAX
                                                     : 0;
    return check_handle(handle);
}

DEFINE(cuDeviceCanAccessPeer, NEEDS_START, (int *can, CUdevice handle, CUdevice other),
       (can, handle, other)) {
    *can = handle != other && has_peer_access(handle, other);
    return check_handle(handle) | check_handle(other);
}

DEFINE(cuDevicePrimaryCtxRetain, NEEDS_START, (CUcontext * context, CUdevice handle),
       (context, handle)) {
    if (check_handle(handle))
        return INVALID_DEVICE;
    *context = &contexts[handle - FIRST_HANDLE];
    return CUDA_SUCCESS;
}

/* Primary contexts last until they are reset. */
DEFINE(cuDevicePrimaryCtxRelease_v2, NEEDS_START, (CUdevice handle), (handle)) {
    return check_handle(handle);
}

DEFINE(cuCtxPushCurrent_v2, NEEDS_START, (CUcontext context), (context)) {
    if (!context || depth == COUNT_OF(stack))
        return INVALID_VALUE;
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

DEFINE(cuCtxPopCurrent_v2, NEEDS_START, (CUcontext * context), (context)) {
    if (!depth)
        return INVALID_CONTEXT;
    *context = stack[--depth];
    return CUDA_SUCCESS;
}

DEFINE(cuDevicePrimaryCtxReset_v2, NEEDS_START, (CUdevice handle), (handle)) {
    if (check_handle(handle))
        return INVALID_DEVICE;
    stall();
    drop_streams(&contexts[handle - FIRST_HANDLE]);
    drop_memory(&contexts[handle - FIRST_HANDLE]);
    return CUDA_SUCCESS;
}

/* Every driver has it, though newer headers do not declare it. One context is enough. */
CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice handle);

DEFINE(cuCtxCreate_v2, NEEDS_START, (CUcontext * context, unsigned flags, CUdevice handle),
       (context, flags, handle)) {
    static struct CUctx_st other;
    other.device = handle - FIRST_HANDLE;
    return flags || check_handle(handle) ? INVALID_VALUE
                                         : do_cuCtxPushCurrent_v2(*context = &other);
}

DEFINE(cuModuleGetLoadingMode, NEEDS_START, (CUmoduleLoadingMode * mode), (mode)) {
    const char *setting = getenv("CUDA_MODULE_LOADING");
    *mode = setting && strcmp(setting, "EAGER") == 0 ? 1 : CU_MODULE_LAZY_LOADING;
    return CUDA_SUCCESS;
}

DEFINE(cuCtxSetCurrent, NEEDS_START, (CUcontext context), (context)) {
    depth -= depth > 0;
    return context ? do_cuCtxPushCurrent_v2(context) : CUDA_SUCCESS;
}

DEFINE(cuCtxGetCurrent, NEEDS_START, (CUcontext * context), (context)) {
    *context = current();
    return CUDA_SUCCESS;
}

DEFINE(cuCtxGetDevice, NEEDS_CONTEXT, (CUdevice * handle), (handle)) {
    *handle = FIRST_HANDLE + current()->device;
    return CUDA_SUCCESS;
}

DEFINE(cuCtxGetStreamPriorityRange, NEEDS_CONTEXT, (int *least, int *greatest), (least, greatest)) {
    *least = 0;
    *greatest = -5;
    return CUDA_SUCCESS;
}

DEFINE(cuThreadExchangeStreamCaptureMode, NEEDS_START, (CUstreamCaptureMode * mode), (mode)) {
    CUstreamCaptureMode old = capture_mode;
    capture_mode = *mode;
    *mode = old;
    return CUDA_SUCCESS;
}
