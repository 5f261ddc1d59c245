/* Loads one driver or the other. */
#include "gpu/gpu.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "support/ranks.h"

#define STANDIN_DIR BUILD_DIR "/tests/gpu/standin"

enum { BLOCKS_MAX = 256 };

struct gpu_driver gpu;
static _Thread_local CUstream own;
static _Atomic uint32_t *blocks;
static unsigned block_count;

bool gpu_is_real(void) {
    return getenv("TEST_GPU");
}

void gpu_require_standin(const char *what) {
    if (gpu_is_real())
        test_skip("only the stand-in can %s", what);
}

void gpu_start(void) {
    /* As the manual asks of a program that has many streams wait. */
    setenv("CUDA_MODULE_LOADING", "EAGER", 0);
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    void *library = dlopen(gpu_is_real() ? CUDA_LIBRARY : STANDIN_DIR "/" CUDA_LIBRARY, RTLD_NOW);
    if (!library && gpu_is_real())
        test_skip("no GPU: %s", dlerror());
    if (!library)
        test_fail("%s", dlerror());
#define BIND(name, ...) assert_non_null(gpu.name = (__typeof__(gpu.name))dlsym(library, #name));
    CUDA_FUNCTIONS(BIND)
    CUDA_TEST_FUNCTIONS(BIND)
    gpu.fail_after = (__typeof__(gpu.fail_after))dlsym(library, "standin_fail_after");
    gpu.mapped = (__typeof__(gpu.mapped))dlsym(library, "standin_mapped");
    gpu.maps = (__typeof__(gpu.maps))dlsym(library, "standin_maps");
    gpu.copied = (__typeof__(gpu.copied))dlsym(library, "standin_copied");
    gpu.reach = (__typeof__(gpu.reach))dlsym(library, "standin_reach");
    CUresult result = gpu.cuInit(0);
    if (result && gpu_is_real())
        test_skip("no GPU: cuInit gave error %u", result);
    assert_cuda(result);
    gpu_select(0);
    blocks = gpu_alloc_kind(ON_PINNED, BLOCKS_MAX * sizeof *blocks);
}

void gpu_select(int ordinal) {
    CUdevice handle;
    CUcontext context;
    if (gpu.cuDeviceGet(&handle, ordinal))
        test_skip("there is no GPU %d", ordinal);
    assert_cuda(gpu.cuDevicePrimaryCtxRetain(&context, handle));
    assert_cuda(gpu.cuCtxSetCurrent(context));
    own = gpu_stream();
}

void gpu_select_new_context(void) {
    CUresult (*create)(CUcontext *, unsigned, CUdevice) =
        (__typeof__(create))dlsym(dlopen(CUDA_LIBRARY, RTLD_NOW | RTLD_NOLOAD), "cuCtxCreate_v2");
    CUdevice handle;
    CUcontext context;
    assert_cuda(gpu.cuDeviceGet(&handle, 0));
    assert_cuda(create(&context, 0, handle));
    own = gpu_stream();
}

static void start_in_rank(int rank, void *unused) {
    (void)rank, (void)unused;
    gpu_start();
}

void gpu_offer_to_commands(void) {
    if (gpu_is_real())
        ranks_run(1, start_in_rank, NULL);
    else
        setenv("LD_LIBRARY_PATH", STANDIN_DIR, 1);
}

void *gpu_alloc_kind(enum gpu_kind kind, size_t size) {
    void *base = NULL;
    size = max_u64(size, 1);
    if (kind == ON_HOST)
        return test_alloc(size);
    assert_cuda(kind == ON_PINNED    ? gpu.cuMemHostAlloc(&base, size, CU_MEMHOSTALLOC_PORTABLE)
                : kind == ON_DEVICE  ? gpu.cuMemAlloc_v2((CUdeviceptr *)&base, size)
                : kind == ON_MANAGED ? gpu.cuMemAllocManaged((CUdeviceptr *)&base, size, 1)
                                     : gpu.cuMemAllocAsync((CUdeviceptr *)&base, size, own));
    gpu_sync(own);
    return base;
}

void *gpu_alloc(size_t size) {
    return gpu_alloc_kind(ON_DEVICE, size);
}

void gpu_free(void *base) {
    assert_cuda(gpu.cuMemFree_v2((uintptr_t)base));
}

void gpu_write(void *to, const void *from, size_t size) {
    gpu_queue_copy(own, to, from, size);
    gpu_sync(own);
}

void gpu_read(void *to, const void *from, size_t size) {
    gpu_write(to, from, size);
}

void gpu_fill(void *to, size_t size, uint64_t seed) {
    void *bytes = malloc(size + 1);
    pattern_fill(bytes, size, seed);
    gpu_write(to, bytes, size);
    free(bytes);
}

void *gpu_fetch(const void *from, size_t size) {
    void *bytes = test_alloc(size + 1);
    gpu_read(bytes, from, size);
    return bytes;
}

void *gpu_stream(void) {
    CUstream stream;
    assert_cuda(gpu.cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0));
    return stream;
}

void gpu_queue_copy(void *stream, void *to, const void *from, size_t size) {
    if (size)
        assert_cuda(gpu.cuMemcpyAsync((uintptr_t)to, (uintptr_t)from, size, stream));
}

void gpu_sync(void *stream) {
    assert_cuda(gpu.cuStreamSynchronize(stream));
}

bool gpu_is_idle(void *stream) {
    CUresult result = gpu.cuStreamQuery(stream);
    assert_true(result == CUDA_SUCCESS || result == CUDA_ERROR_NOT_READY);
    return !result;
}

unsigned gpu_block(void *stream) {
    assert_true(block_count < BLOCKS_MAX);
    blocks[block_count] = 0;
    assert_cuda(gpu.cuStreamWaitValue32_v2(stream, (uintptr_t)&blocks[block_count], 1, 0));
    return block_count++;
}

void gpu_unblock(unsigned block) {
    blocks[block] = 1;
}
