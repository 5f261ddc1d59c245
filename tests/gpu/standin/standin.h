/* A stand-in for the CUDA driver, for tests on machines with no GPU. It is no emulator: it has the
 * calls that Weft and its tests make, and is as strict as the real one wherever that is known.
 *
 * - Device memory faults when the host touches it, and freed addresses are used again.
 * - Streams run late, on a thread of their own, unless someone waits for that very stream.
 * - Calls that may wait for the whole device do, and keep other threads from streams and events.
 * - A copy of pageable memory waits for the one before it, on whatever stream.
 * - A kernel reaches only the memory of its own context, and what that has mapped.
 * - IPC works between processes, and refuses what the real driver refuses.
 * - After a fault it says nothing of pointers either. A stream's handle that is stale aborts.
 *
 * It has two devices. With STANDIN_NO_PEER_ACCESS set, neither reaches the other. It is as old as
 * the oldest driver that Weft takes. STANDIN_SAVES_PTX names a file for the PTX that it accepts. */
#pragma once

#include "base/common.h"
#include "gpu/cuda_driver.h"

/* What only the tests call. */
#define CUDA_TEST_FUNCTIONS(X)                                                                     \
    X(cuCtxSetCurrent, CUcontext)                                                                  \
    X(cuCtxGetCurrent, CUcontext *)                                                                \
    X(cuDeviceCanAccessPeer, int *, CUdevice, CUdevice)                                            \
    X(cuDevicePrimaryCtxRelease_v2, CUdevice)                                                      \
    X(cuDevicePrimaryCtxReset_v2, CUdevice)                                                        \
    X(cuMemAllocManaged, CUdeviceptr *, size_t, unsigned)                                          \
    X(cuMemAllocAsync, CUdeviceptr *, size_t, CUstream)                                            \
    X(cuStreamQuery, CUstream)                                                                     \
    X(cuStreamBeginCapture_v2, CUstream, CUstreamCaptureMode)                                      \
    X(cuStreamEndCapture, CUstream, struct CUgraph_st **)

struct CUgraph_st;

#define CUDA_PROTOTYPE(name, ...) CUresult name(__VA_ARGS__);
CUDA_FUNCTIONS(CUDA_PROTOTYPE)
CUDA_TEST_FUNCTIONS(CUDA_PROTOTYPE)

/* After this many more copies and kernels, the devices fail for good, as after a kernel's fault. */
void standin_fail_after(unsigned count);
/* How many allocations of other processes are mapped, and how often one has been. */
unsigned standin_mapped(void);
unsigned standin_maps(void);
/* How many bytes copies have been asked to move. */
uint64_t standin_copied(void);

/* ---- Kernels ---- */

typedef void (*standin_kernel)(unsigned blocks, unsigned threads, void **arguments);

standin_kernel standin_find_kernel(const char *name);
/* Inside a kernel: where the host may touch that memory. It aborts if the device could not. */
void *standin_reach(const void *pointer);
