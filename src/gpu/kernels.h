/* The device's kernels: reductions with the bits of mem/reduce.h, and strided and batched copies.
 * They are queued on a stream of the device's own, and none waits for anything. */
#pragma once

#include "gpu/device.h"
#include "gpu/kernel_args.h"

/* PTX that ends with a 0. It is empty in a build without nvcc. */
extern const char kernel_image[];

/* SYNCHRONIZING. A failure is a warning. */
void kernels_load(struct device *device);
/* Without its kernels, a device's work goes through the host. */
static inline bool kernels_ready(const struct device *device) {
    return device->copy_kernel;
}

/* For `weft info`. */
const char *kernels_note(void);

/* The rest needs kernels_ready(). Addresses need no alignment. */

/* The runs are copied in no order, so none may overlap the destination of another. */
weft_status kernels_copy(struct device *device, void *stream, const struct copy_runs *list,
                         size_t count);

/* Of a pair that reducer_init() accepts. */
bool kernels_can_reduce(weft_type type, weft_reduction reduction);
/* As reduce_many(). */
weft_status kernels_reduce(struct device *device, struct reduce_args args);
