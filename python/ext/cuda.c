/* Synchronizing a CUDA stream, through the driver that the tensor's producer has loaded. */
#include "core.h"

#include <dlfcn.h>

/* Each returns a CUresult, which is 0 for success. */
static struct driver {
    int (*cuDeviceGet)(int *device, int ordinal);
    int (*cuCtxGetDevice)(int *device);
    int (*cuDevicePrimaryCtxRetain)(void **context, int device);
    int (*cuDevicePrimaryCtxRelease_v2)(int device);
    int (*cuCtxPushCurrent_v2)(void *context);
    int (*cuCtxPopCurrent_v2)(void **context);
    int (*cuStreamSynchronize)(void *stream);
    int (*cuGetErrorString)(int result, const char **text);
} driver;

static bool driver_find(void) {
    static bool found;
    void *library = found ? NULL : dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
#define FIND(name) (driver.name = (__typeof__(driver.name))dlsym(library, #name))
    if (library)
        found = FIND(cuDeviceGet) && FIND(cuCtxGetDevice) && FIND(cuDevicePrimaryCtxRetain) &&
                FIND(cuDevicePrimaryCtxRelease_v2) && FIND(cuCtxPushCurrent_v2) &&
                FIND(cuCtxPopCurrent_v2) && FIND(cuStreamSynchronize) && FIND(cuGetErrorString);
    return found;
}

static int synchronize_in_primary_context(int device, void *stream) {
    void *context;
    int result = driver.cuDevicePrimaryCtxRetain(&context, device);
    if (result)
        return result;
    if (!(result = driver.cuCtxPushCurrent_v2(context))) {
        result = driver.cuStreamSynchronize(stream);
        driver.cuCtxPopCurrent_v2(&context);
    }
    driver.cuDevicePrimaryCtxRelease_v2(device);
    return result;
}

/* A default stream's handle means that of the current context, and this thread may have none, or
 * one of another device. */
static int synchronize(int ordinal, void *stream) {
    int device, current;
    int result = driver.cuDeviceGet(&device, ordinal);
    if (result)
        return result;
    return driver.cuCtxGetDevice(&current) == 0 && current == device
               ? driver.cuStreamSynchronize(stream)
               : synchronize_in_primary_context(device, stream);
}

bool cuda_synchronize(int ordinal, void *stream) {
    if (!driver_find())
        return true; /* no work is pending, and the library refuses the tensor */
    PyThreadState *thread = PyEval_SaveThread();
    int result = synchronize(ordinal, stream);
    PyEval_RestoreThread(thread);
    if (!result)
        return true;
    const char *cause = NULL;
    char error_string[256];
    driver.cuGetErrorString(result, &cause);
    (void)snprintf(error_string, sizeof error_string,
                   "cannot synchronize the tensor's CUDA stream: %s",
                   cause ? cause : "an unknown error");
    return raise_status(WEFT_ERR_SYSTEM, error_string);
}
