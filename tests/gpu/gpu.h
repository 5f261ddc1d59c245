/* The tests' own use of a GPU, straight through the driver. That is the stand-in, or with TEST_GPU
 * set the real one. A process that has started it cannot use it after a fork, so start it inside
 * the ranks. Whatever is made here lasts to the end of the test. */
#pragma once

#include "gpu/standin/standin.h"
#include "support/test.h"

extern struct gpu_driver {
    CUDA_FUNCTIONS(CUDA_POINTER)
    CUDA_TEST_FUNCTIONS(CUDA_POINTER)
    /* NULL on a real device. */
    void (*fail_after)(unsigned count);
    unsigned (*mapped)(void), (*maps)(void);
    uint64_t (*copied)(void);
    void *(*reach)(const void *address);
} gpu;

#define assert_cuda(call) assert_int_equal(call, CUDA_SUCCESS)

/* Starts the driver on device 0, or skips the test. */
void gpu_start(void);
/* Makes that device the thread's, or skips the test. */
void gpu_select(int ordinal);
/* Gives the thread a context on device 0 that is not the primary one. Once in a test. */
void gpu_select_new_context(void);
bool gpu_is_real(void);
/* Skips the test on a real device, saying what only the stand-in can do. */
void gpu_require_standin(const char *what);
/* Lets commands find the driver, or skips the test. It does not start it in this process. */
void gpu_offer_to_commands(void);

enum gpu_kind { ON_HOST, ON_PINNED, ON_DEVICE, ON_MANAGED, ON_POOL, GPU_KINDS };

void *gpu_alloc_kind(enum gpu_kind kind, size_t size);
void *gpu_alloc(size_t size);
void gpu_free(void *base);

/* These take any kind of memory, wait for no other stream, and have ended when they return. */
void gpu_write(void *to, const void *from, size_t size);
void gpu_read(void *to, const void *from, size_t size);
void gpu_fill(void *to, size_t size, uint64_t seed);
/* A copy in host memory. */
void *gpu_fetch(const void *from, size_t size);
#define assert_gpu_pattern(buffer, size, seed) assert_pattern(gpu_fetch(buffer, size), size, seed)

/* One that does not wait for the default stream. */
void *gpu_stream(void);
/* Queues a copy. Host memory must be pinned. */
void gpu_queue_copy(void *stream, void *to, const void *from, size_t size);
void gpu_sync(void *stream);
bool gpu_is_idle(void *stream);
/* Queues work that lasts until gpu_unblock() is called with what this returns. */
unsigned gpu_block(void *stream);
void gpu_unblock(unsigned block);
