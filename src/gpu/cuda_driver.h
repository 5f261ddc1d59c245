/* The part of the CUDA driver's interface that Weft uses, so that it builds with no toolkit. Names
 * are those of the symbols, with their versions. A test holds it against cuda.h. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define CUDA_LIBRARY "libcuda.so.1"

#define CUDA_CONSTANTS(X)                                                                          \
    X(CUDA_SUCCESS, 0)                                                                             \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                                                 \
    X(CUDA_ERROR_NOT_INITIALIZED, 3)                                                               \
    X(CUDA_ERROR_NOT_READY, 600)                                                                   \
    X(CU_DEVICE_ATTRIBUTE_MAX_PITCH, 11)                                                           \
    X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                                                \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                                            \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                                            \
    X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED, 116)                                          \
    X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, 118)                                    \
    X(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 124)                                                  \
    X(CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER, 100)                                               \
    X(CU_POINTER_ATTRIBUTE_CONTEXT, 1)                                                             \
    X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                                                         \
    X(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, 6)                                                         \
    X(CU_POINTER_ATTRIBUTE_BUFFER_ID, 7)                                                           \
    X(CU_POINTER_ATTRIBUTE_IS_MANAGED, 8)                                                          \
    X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                                                      \
    X(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, 10)                                         \
    X(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11)                                                   \
    X(CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12)                                                         \
    X(CU_MEMORYTYPE_HOST, 1)                                                                       \
    X(CU_MEMORYTYPE_DEVICE, 2)                                                                     \
    X(CU_MEMORYTYPE_UNIFIED, 4)                                                                    \
    X(CU_MEMHOSTALLOC_PORTABLE, 1)                                                                 \
    X(CU_MEMHOSTALLOC_DEVICEMAP, 2)                                                                \
    X(CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 1)                                                      \
    X(CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, 1)                                                       \
    X(CU_EVENT_DISABLE_TIMING, 2)                                                                  \
    X(CU_STREAM_NON_BLOCKING, 1)                                                                   \
    X(CU_STREAM_CAPTURE_STATUS_NONE, 0)                                                            \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                                           \
    X(CU_STREAM_WAIT_VALUE_GEQ, 0)                                                                 \
    X(CU_STREAM_WRITE_VALUE_DEFAULT, 0)                                                            \
    X(CU_MODULE_LAZY_LOADING, 2)                                                                   \
    X(CU_FUNC_ATTRIBUTE_NUM_REGS, 4)

#define CUDA_COPY_FIELDS(X, side, host)                                                            \
    X(size_t, side##XInBytes)                                                                      \
    X(size_t, side##Y)                                                                             \
    X(CUmemorytype, side##MemoryType)                                                              \
    X(host, side##Host)                                                                            \
    X(CUdeviceptr, side##Device)                                                                   \
    X(void *, side##Array)                                                                         \
    X(size_t, side##Pitch)

/* Each returns a CUresult. All are in the drivers of CUDA 11.7 and later. */
#define CUDA_FUNCTIONS(X)                                                                          \
    X(cuInit, unsigned)                                                                            \
    X(cuGetErrorString, CUresult, const char **)                                                   \
    X(cuDriverGetVersion, int *)                                                                   \
    X(cuDeviceGetCount, int *)                                                                     \
    X(cuDeviceGet, CUdevice *, int)                                                                \
    X(cuDeviceGetName, char *, int, CUdevice)                                                      \
    X(cuDeviceGetAttribute, int *, CUdevice_attribute, CUdevice)                                   \
    X(cuDevicePrimaryCtxRetain, CUcontext *, CUdevice)                                             \
    X(cuCtxPushCurrent_v2, CUcontext)                                                              \
    X(cuCtxPopCurrent_v2, CUcontext *)                                                             \
    X(cuCtxGetDevice, CUdevice *)                                                                  \
    X(cuCtxGetStreamPriorityRange, int *, int *)                                                   \
    X(cuThreadExchangeStreamCaptureMode, CUstreamCaptureMode *)                                    \
    X(cuPointerGetAttributes, unsigned, CUpointer_attribute *, void **, CUdeviceptr)               \
    X(cuPointerSetAttribute, const void *, CUpointer_attribute, CUdeviceptr)                       \
    X(cuMemAlloc_v2, CUdeviceptr *, size_t)                                                        \
    X(cuMemFree_v2, CUdeviceptr)                                                                   \
    X(cuMemHostAlloc, void **, size_t, unsigned)                                                   \
    X(cuMemFreeHost, void *)                                                                       \
    X(cuMemcpyAsync, CUdeviceptr, CUdeviceptr, size_t, CUstream)                                   \
    X(cuMemcpy2DAsync_v2, const CUDA_MEMCPY2D *, CUstream)                                         \
    X(cuMemsetD8Async, CUdeviceptr, unsigned char, size_t, CUstream)                               \
    X(cuMemGetHandleForAddressRange, void *, CUdeviceptr, size_t, CUmemRangeHandleType,            \
      unsigned long long)                                                                          \
    X(cuStreamCreateWithPriority, CUstream *, unsigned, int)                                       \
    X(cuStreamGetCtx, CUstream, CUcontext *)                                                       \
    X(cuStreamIsCapturing, CUstream, CUstreamCaptureStatus *)                                      \
    X(cuStreamSynchronize, CUstream)                                                               \
    X(cuStreamWriteValue32_v2, CUstream, CUdeviceptr, uint32_t, unsigned)                          \
    X(cuStreamWaitValue32_v2, CUstream, CUdeviceptr, uint32_t, unsigned)                           \
    X(cuEventCreate, CUevent *, unsigned)                                                          \
    X(cuEventRecord, CUevent, CUstream)                                                            \
    X(cuEventQuery, CUevent)                                                                       \
    X(cuEventDestroy_v2, CUevent)                                                                  \
    X(cuIpcGetMemHandle, CUipcMemHandle *, CUdeviceptr)                                            \
    X(cuIpcOpenMemHandle_v2, CUdeviceptr *, CUipcMemHandle, unsigned)                              \
    X(cuIpcCloseMemHandle, CUdeviceptr)                                                            \
    X(cuModuleGetLoadingMode, CUmoduleLoadingMode *)                                               \
    X(cuModuleLoadData, CUmodule *, const void *)                                                  \
    X(cuModuleGetFunction, CUfunction *, CUmodule, const char *)                                   \
    X(cuFuncGetAttribute, int *, CUfunction_attribute, CUfunction)                                 \
    X(cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,      \
      unsigned, CUstream, void **, void **)

/* NOLINTBEGIN(bugprone-macro-parentheses): they declare */
#define CUDA_ENUMERATOR(name, value) name = value,
#define CUDA_FIELD(type, name) type name;
#define CUDA_POINTER(name, ...) CUresult (*name)(__VA_ARGS__);
/* NOLINTEND(bugprone-macro-parentheses) */

#ifndef CUDA_VERSION
enum { CUDA_CONSTANTS(CUDA_ENUMERATOR) };

typedef unsigned CUresult, CUdevice_attribute, CUpointer_attribute, CUfunction_attribute,
    CUmemorytype, CUmoduleLoadingMode, CUmemRangeHandleType, CUstreamCaptureMode,
    CUstreamCaptureStatus;
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;

typedef struct {
    char reserved[64];
} CUipcMemHandle;

typedef struct {
    CUDA_COPY_FIELDS(CUDA_FIELD, src, const void *)
    CUDA_COPY_FIELDS(CUDA_FIELD, dst, void *)
    size_t WidthInBytes, Height;
} CUDA_MEMCPY2D;
#endif
