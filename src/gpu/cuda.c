/* CUDA as a memory kind, on the driver's interface alone. Weft works in each device's primary
 * context, which is the one that the CUDA runtime uses, and keeps it to the end. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/log.h"
#include "gpu/cuda_driver.h"
#include "gpu/device.h"

static struct { CUDA_FUNCTIONS(CUDA_POINTER) } cu;
static const char *lacking; /* a function that the driver does not have */

static struct {
    CUdevice handle;
    int max_pitch;
} gpus[DEVICES_MAX];

static void *look_up(void *library, const char *name) {
    void *function = dlsym(library, name);
    lacking = function ? lacking : name;
    return function;
}

static bool bind(void *library) {
#define BIND(name, ...) cu.name = (__typeof__(cu.name))look_up(library, #name);
    CUDA_FUNCTIONS(BIND)
    return cu.cuPointerGetAttributes;
}

static weft_status check(const char *function, CUresult result) {
    const char *text = NULL;
    if (result == CUDA_SUCCESS || result == CUDA_ERROR_NOT_READY)
        return result ? WEFT_PENDING : WEFT_OK;
    cu.cuGetErrorString(result, &text);
    return error_set(result == CUDA_ERROR_OUT_OF_MEMORY ? WEFT_ERR_NO_MEMORY : WEFT_ERR_SYSTEM,
                     "CUDA's %s failed with error %u: %s", function, result, text ? text : "?");
}

static _Thread_local struct {
    bool pushed;
    CUstreamCaptureMode mode;
} saved;

/* In the default mode, a wait of ours would ruin a graph that any thread is capturing. */
static void enter(CUcontext context) {
    saved.pushed = cu.cuCtxPushCurrent_v2(context) == CUDA_SUCCESS;
    saved.mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cu.cuThreadExchangeStreamCaptureMode(&saved.mode);
}

static CUresult leave(CUresult result) {
    CUcontext context;
    cu.cuThreadExchangeStreamCaptureMode(&saved.mode);
    if (saved.pushed)
        cu.cuCtxPopCurrent_v2(&context);
    return result;
}

#define CALL(name, ...) check(#name, cu.name(__VA_ARGS__))
#define CALL_IN(context, name, ...) (enter(context), check(#name, leave(cu.name(__VA_ARGS__))))
#define CALL_ON(device, ...) CALL_IN((device)->context, __VA_ARGS__)

/* ---- Devices ---- */

static bool locate(const void *address, struct pointer_info *where) {
    enum { ESSENTIAL = 3 };
    CUpointer_attribute names[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,     CU_POINTER_ATTRIBUTE_BUFFER_ID,
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,    CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        CU_POINTER_ATTRIBUTE_CONTEXT};
    /* The width of the driver's booleans is not documented, so each gets a word of zeros. */
    uint64_t type = 0;
    uint64_t managed = 0;
    uint64_t synchronous = 0;
    uint64_t capable = 0;
    *where = (struct pointer_info){0};
    void *values[] = {&type,        &managed,     &where->ordinal,
                      &where->base, &where->size, &where->id,
                      &synchronous, &capable,     (void *)&where->context};
    CUresult result = cu.cuPointerGetAttributes(COUNT_OF(names), names, values, (uintptr_t)address);
    if (result == CUDA_ERROR_NOT_INITIALIZED)
        return true;
    /* Memory that lacks one of the other attributes must not pass for the host's. */
    if (result && cu.cuPointerGetAttributes(ESSENTIAL, names, values, (uintptr_t)address))
        return false;
    where->place = managed                        ? POINTER_MANAGED
                   : type == CU_MEMORYTYPE_DEVICE ? POINTER_DEVICE
                   : type == CU_MEMORYTYPE_HOST   ? POINTER_PINNED
                                                  : POINTER_HOST;
    where->ordinal = where->ordinal < 0 ? 0 : where->ordinal;
    where->exportable = where->place == POINTER_DEVICE && capable && !result;
    where->copies_lag = where->exportable && !synchronous;
    return true;
}

static void make_copies_synchronous(struct device *device, void *base) {
    (void)CALL_ON(device, cuPointerSetAttribute, &(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                  (uintptr_t)base);
}

static int attribute(CUdevice handle, CUdevice_attribute name) {
    int value = 0;
    return cu.cuDeviceGetAttribute(&value, name, handle) ? 0 : value;
}

static int generation(CUdevice handle) {
    return 10 * attribute(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
           attribute(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

static weft_status check_complete(void) {
    return lacking
               ? error_set(WEFT_ERR_UNSUPPORTED,
                           "the CUDA driver has no %s; install one for CUDA 11.7 or later", lacking)
               : WEFT_OK;
}

static weft_status describe(char *text, size_t size) {
    int version = 0;
    int count = 0;
    if (check_complete() != WEFT_OK)
        return WEFT_ERR_UNSUPPORTED;
    cu.cuDriverGetVersion(&version);
    size_t at = (size_t)snprintf(text, size, "driver %d.%d", version / 1000, version % 1000 / 10);
    CUresult result = cu.cuDeviceGetCount(&count);
    CUdevice handle;
    for (int i = 0; i < count && at < size && !cu.cuDeviceGet(&handle, i); i++) {
        char name[96] = "";
        cu.cuDeviceGetName(name, sizeof name - 1, handle);
        at += (size_t)snprintf(text + at, size - at, ", %s (sm_%d)", name, generation(handle));
    }
    return result == CUDA_ERROR_NOT_INITIALIZED ? WEFT_OK : check("cuDeviceGetCount", result);
}

static weft_status open_device(struct device *device) {
    __auto_type gpu = &gpus[device->ordinal];
    int least;
    int greatest;
    weft_status status = check_complete();
    if (status != WEFT_OK || (status = CALL(cuDeviceGet, &gpu->handle, device->ordinal)) ||
        (!device->context &&
         (status = CALL(cuDevicePrimaryCtxRetain, (CUcontext *)&device->context, gpu->handle))) ||
        (status = CALL_ON(device, cuCtxGetStreamPriorityRange, &least, &greatest)))
        return status;
    device->processors = attribute(gpu->handle, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    device->direct = attribute(gpu->handle, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) &&
                     attribute(gpu->handle, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >=
                         CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
    gpu->max_pitch = attribute(gpu->handle, CU_DEVICE_ATTRIBUTE_MAX_PITCH);
    /* The highest priority, so as not to queue behind the callers' streams, which may be held. */
    void **streams[] = {&device->stream, &device->copies};
    for (size_t i = 0; i < COUNT_OF(streams) && status == WEFT_OK; i++)
        if (!*streams[i])
            status = CALL_ON(device, cuStreamCreateWithPriority, (CUstream *)streams[i],
                             CU_STREAM_NON_BLOCKING, greatest);
    return status;
}

/* The handles up to 2 name a default stream of the thread's context, and it may have none yet. */
static weft_status context_of(void *stream, CUcontext *context) {
    CUresult result = cu.cuStreamGetCtx(stream, context);
    if (result)
        *context = NULL;
    return (uintptr_t)stream <= 2 ? WEFT_OK : check("cuStreamGetCtx", result);
}

static weft_status ordinal_of(void *stream, int *ordinal) {
    CUcontext context;
    CUdevice wanted;
    CUdevice handle;
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    *ordinal = 0;
    if (check_complete() != WEFT_OK || CALL(cuInit, 0) != WEFT_OK)
        return WEFT_ERR_UNSUPPORTED;
    weft_status status = context_of(stream, &context);
    if (status != WEFT_OK || !context || (status = CALL_IN(context, cuCtxGetDevice, &wanted)) ||
        (stream && (status = CALL_IN(context, cuStreamIsCapturing, stream, &capture))))
        return status;
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE)
        return error_set(WEFT_ERR_UNSUPPORTED,
                         "the stream is capturing a graph, which cannot hold an operation of Weft");
    while ((status = CALL(cuDeviceGet, &handle, *ordinal)) == WEFT_OK && handle != wanted)
        ++*ordinal;
    return status;
}

/* ---- Memory and streams ---- */

static weft_status allocate(struct device *device, uint64_t size, bool pinned, void **base) {
    return pinned ? CALL_ON(device, cuMemHostAlloc, base, size,
                            CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP)
                  : CALL_ON(device, cuMemAlloc_v2, (CUdeviceptr *)base, size);
}

static void release(struct device *device, void *base) {
    (void)CALL_ON(device, cuMemFree_v2, (uintptr_t)base);
}

static bool is_pitch(const struct device *device, int64_t stride, uint64_t size) {
    return stride > 0 && (uint64_t)stride >= size && stride <= gpus[device->ordinal].max_pitch;
}

/* Within a device the driver may refuse pitches that it did not choose. Then it copies row by
 * row. */
static weft_status copy(struct device *device, void *stream, void *to, int64_t to_stride,
                        const void *from, int64_t from_stride, uint64_t size, uint64_t count) {
    CUDA_MEMCPY2D rows = {.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                          .srcDevice = (uintptr_t)from,
                          .srcPitch = (size_t)from_stride,
                          .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                          .dstDevice = (uintptr_t)to,
                          .dstPitch = (size_t)to_stride,
                          .WidthInBytes = size,
                          .Height = count};
    CUresult result = CUDA_SUCCESS;
    if (!size)
        return WEFT_OK;
    enter(device->context);
    if (count < 2 || !is_pitch(device, to_stride, size) || !is_pitch(device, from_stride, size) ||
        cu.cuMemcpy2DAsync_v2(&rows, stream))
        for (uint64_t i = 0; i < count && !result; i++)
            result = cu.cuMemcpyAsync(rows.dstDevice + i * rows.dstPitch,
                                      rows.srcDevice + i * rows.srcPitch, size, stream);
    return check("cuMemcpyAsync", leave(result));
}

static weft_status zero(struct device *device, void *stream, void *base, uint64_t size) {
    return CALL_ON(device, cuMemsetD8Async, (uintptr_t)base, 0, size, stream);
}

static weft_status record(struct device *device, void *stream, void **event) {
    weft_status status =
        *event ? WEFT_OK
               : CALL_ON(device, cuEventCreate, (CUevent *)event, CU_EVENT_DISABLE_TIMING);
    return status == WEFT_OK ? CALL_ON(device, cuEventRecord, *event, stream) : status;
}

static weft_status test(struct device *device, void *event) {
    return CALL_ON(device, cuEventQuery, event);
}

static void forget(struct device *device, void *event) {
    if (event)
        (void)CALL_ON(device, cuEventDestroy_v2, event);
}

static weft_status finish(struct device *device, void *stream) {
    return CALL_ON(device, cuStreamSynchronize, stream);
}

/* A lazy load waits for the whole device, and meanwhile keeps all other threads out of the driver.
 * Nothing can end that deadlock, so the program is told before. */
static void warn_of_lazy_loading(void) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    CUmoduleLoadingMode mode;
    if (!atomic_flag_test_and_set(&warned) && !cu.cuModuleGetLoadingMode(&mode) &&
        mode == CU_MODULE_LAZY_LOADING)
        log_line(LOG_WARN,
                 "CUDA loads kernels lazily, so a kernel's first launch hangs if a stream "
                 "is waiting for Weft just then; set CUDA_MODULE_LOADING=EAGER");
}

/* Not a host function that blocks: the driver may run those of all streams on one thread. */
static weft_status queue_wait(struct device *device, void *stream, void *words, uint32_t value) {
    CUcontext context;
    warn_of_lazy_loading();
    weft_status status = context_of(stream, &context);
    context = context ? context : device->context;
    if (status == WEFT_OK)
        status = CALL_IN(context, cuStreamWriteValue32_v2, stream, (uintptr_t)words, value,
                         CU_STREAM_WRITE_VALUE_DEFAULT);
    return status != WEFT_OK ? status
                             : CALL_IN(context, cuStreamWaitValue32_v2, stream,
                                       (uintptr_t)words + 4, value, CU_STREAM_WAIT_VALUE_GEQ);
}

/* ---- Other processes, and NICs ---- */

static weft_status export_handle(struct device *device, void *base, uint8_t handle[64]) {
    return CALL_ON(device, cuIpcGetMemHandle, (CUipcMemHandle *)handle, (uintptr_t)base);
}

static weft_status map(struct device *device, const uint8_t handle[64], void **base) {
    return CALL_ON(device, cuIpcOpenMemHandle_v2, (CUdeviceptr *)base,
                   *(const CUipcMemHandle *)handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
}

static void unmap(struct device *device, void *base) {
    (void)CALL_ON(device, cuIpcCloseMemHandle, (uintptr_t)base);
}

static weft_status dmabuf(struct device *device, void *base, uint64_t size, int *fd) {
    if (!attribute(gpus[device->ordinal].handle, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED))
        return error_set(WEFT_ERR_UNSUPPORTED, "this GPU and its driver export no dma-buf");
    return CALL_ON(device, cuMemGetHandleForAddressRange, fd, (uintptr_t)base, size,
                   CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
}

/* ---- Kernels ---- */

/* Puts `with`, and spaces, in place of what each line has from `start` on. */
static void overwrite_lines(char *text, const char *start, const char *with) {
    for (char *at = text; (at = strstr(at, start));)
        for (const char *from = with; *at && *at != '\n'; at++)
            *at = (char)(*from ? *from++ : ' ');
}

/* A driver refuses PTX that names a newer version than its own, and nvcc names its newest. But for
 * one hint, the kernels need only that of CUDA 11.7, which the driver checks. */
static weft_status load(struct device *device, const void *image, void **module) {
    weft_status status = CALL_ON(device, cuModuleLoadData, (CUmodule *)module, image);
    char *text = status == WEFT_OK ? NULL : strdup(image);
    if (text) {
        overwrite_lines(text, ".version ", ".version 7.7");
        overwrite_lines(text, ".pragma \"used_bytes_mask", "");
        status = CALL_ON(device, cuModuleLoadData, (CUmodule *)module, text);
    }
    free(text);
    return status;
}

/* Asking for an attribute ends a lazy load, which would otherwise block the first launch. */
static weft_status find_kernel(struct device *device, void *module, const char *name,
                               void **kernel) {
    int registers;
    weft_status status = CALL_ON(device, cuModuleGetFunction, (CUfunction *)kernel, module, name);
    return status != WEFT_OK ? status
                             : CALL_ON(device, cuFuncGetAttribute, &registers,
                                       CU_FUNC_ATTRIBUTE_NUM_REGS, *kernel);
}

static weft_status launch(struct device *device, void *stream, void *kernel,
                          const struct device_launch *how) {
    return CALL_ON(device, cuLaunchKernel, kernel, how->blocks, 1, 1, how->threads, 1, 1, 0, stream,
                   how->arguments, NULL);
}

const struct device_ops cuda_ops = {
    .memory = WEFT_MEMORY_CUDA,
    .name = "cuda",
    .library = CUDA_LIBRARY,
    .device_file = "/dev/nvidiactl",
    .bind = bind,
    .locate = locate,
    .make_copies_synchronous = make_copies_synchronous,
    .describe = describe,
    .open = open_device,
    .ordinal_of = ordinal_of,
    .allocate = allocate,
    .release = release,
    .copy = copy,
    .zero = zero,
    .record = record,
    .test = test,
    .forget = forget,
    .finish = finish,
    .queue_wait = queue_wait,
    .export_handle = export_handle,
    .map = map,
    .unmap = unmap,
    .dmabuf = dmabuf,
    .load = load,
    .kernel = find_kernel,
    .launch = launch,
};
