/* Loads the kernels, once for each device, and cuts work into launches. */
#include "gpu/kernels.h"

#include "base/log.h"

#ifdef KERNEL_PTX
__asm__(".pushsection .rodata\n.globl kernel_image\n.hidden kernel_image\nkernel_image:\n"
        ".incbin \"" KERNEL_PTX "\"\n.byte 0\n.popsection");
#else
const char kernel_image[] = "";
#endif

/* Several times what a multiprocessor holds at once, so that the last blocks end close together. */
enum { BLOCKS_PER_PROCESSOR = 64 };

void kernels_load(struct device *device) {
    const struct device_ops *ops = device->ops;
    void *module = NULL;
    if (!kernel_image[0] ||
        (ops->load(device, kernel_image, &module) == WEFT_OK &&
         ops->kernel(device, module, "reduce_kernel", &device->reduce_kernel) == WEFT_OK &&
         ops->kernel(device, module, "copy_kernel", &device->copy_kernel) == WEFT_OK))
        return;
    device->reduce_kernel = device->copy_kernel = NULL;
    log_line(LOG_WARN,
             "device %d reduces and packs through the host (%s); its kernels need sm_80 or later",
             device->ordinal, weft_last_error());
}

const char *kernels_note(void) {
    return kernel_image[0] ? "kernels for sm_80 and later"
                           : "built without nvcc, so it reduces and packs through the host";
}

static unsigned blocks_for(const struct device *device, uint64_t vectors) {
    return (unsigned)min_u64((vectors + KERNEL_THREADS - 1) / KERNEL_THREADS,
                             (uint64_t)device->processors * BLOCKS_PER_PROCESSOR);
}

static uint64_t vectors_in(uint64_t bytes) {
    return (bytes + KERNEL_VECTOR - 1) / KERNEL_VECTOR;
}

static weft_status launch(struct device *device, void *stream, void *kernel, unsigned blocks,
                          void *args) {
    struct device_launch how = {blocks, KERNEL_THREADS, &args};
    return blocks ? device->ops->launch(device, stream, kernel, &how) : WEFT_OK;
}

weft_status kernels_copy(struct device *device, void *stream, const struct copy_runs *list,
                         size_t count) {
    weft_status status = WEFT_OK;
    for (size_t at = 0; at < count && status == WEFT_OK;) {
        struct copy_args args = {0};
        uint64_t most = 0;
        for (; at < count && args.count < COPY_LIST; at++) {
            uint64_t vectors = vectors_in(list[at].size) * list[at].count;
            most = max_u64(most, vectors);
            if (vectors)
                args.list[args.count++] = list[at];
        }
        status = launch(device, stream, device->copy_kernel, args.count * blocks_for(device, most),
                        &args);
    }
    return status;
}

bool kernels_can_reduce(weft_type type, weft_reduction reduction) {
    return type != WEFT_I128 && type != WEFT_U128 && type != WEFT_LONG_DOUBLE &&
           type != WEFT_COMPLEX_LONG_DOUBLE &&
           (type != WEFT_COMPLEX_F64 || reduction != WEFT_PRODUCT);
}

weft_status kernels_reduce(struct device *device, struct reduce_args args) {
    bool needs_sign = args.reduction >= WEFT_MINLOC ||
                      (args.reduction >= WEFT_MIN && args.reduction <= WEFT_AVERAGE);
    if (args.type == WEFT_BOOL) {
        args.type = WEFT_U8;
    } else if (args.type < WEFT_U8 && !needs_sign) {
        args.type += WEFT_U8 - WEFT_I8;
    } else if (args.type >= WEFT_COMPLEX_F32 && args.reduction != WEFT_PRODUCT) {
        args.type = args.type == WEFT_COMPLEX_F32 ? WEFT_F32 : WEFT_F64;
        args.size /= 2;
        args.count *= 2;
    }
    return launch(device, device->stream, device->reduce_kernel,
                  blocks_for(device, vectors_in(args.count * args.size)), &args);
}
