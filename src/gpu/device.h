/* Memory kinds. A kind is one `struct device_ops`, over a driver that is loaded at run time.
 *
 * Any thread may make any of these calls: each makes the device's context current, and puts the
 * thread's own back. A failure sets weft_last_error(). A device lives as long as the process.
 *
 * Calls marked SYNCHRONIZING may wait for all work on the device. That includes a stream that is
 * held by a stream wait, so the thread that is to release the wait must not make them. Nor may any
 * other, since the driver keeps all threads out meanwhile: see device_sync_begin(). */
#pragma once

#include <stdatomic.h>
#include <weft/data.h>

#include "base/common.h"
#include "mem/memory_kind.h"

enum { DEVICES_MAX = 64, DEVICE_BUFFERS = 16, DEVICE_BUFFER_SIZE = 1 << 20 };

/* One accelerator, as this process uses it. Memory of a context that is not Weft's counts as that
 * of a second one with no kernels, since only copies reach it. */
struct device {
    weft_layout mark; /* the layout of a span that lies here: see span_device() */
    const struct device_ops *ops;
    int ordinal;
    void *context;
    int processors; /* multiprocessors */
    bool direct;    /* a NIC may use its memory, and work that starts later sees what that wrote */
    void *stream;   /* Weft's own; it waits for no other, and has no stream waits */
    void *copies;   /* another such, for bounded copies that the host waits for */
    void *reduce_kernel, *copy_kernel; /* both or neither */
    /* Pinned, and allocated at the start, since allocating is SYNCHRONIZING. */
    struct wait_words *wait_words;
    char *buffers;
    uint64_t buffers_id; /* their id; it changes if the program resets the device */
    _Atomic uint32_t buffers_taken;
    unsigned next_wait;
};

_Static_assert(offsetof(struct device, mark) == 0, "mem/span.h casts between the two");

/* What the driver knows of an address. */
struct pointer_info {
    enum { POINTER_HOST, POINTER_PINNED, POINTER_MANAGED, POINTER_DEVICE } place;
    int ordinal;
    void *context; /* NULL if all of that device reach it */
    /* The allocation around it. No later allocation of this process has the same id. */
    char *base;
    uint64_t size, id;
    bool exportable;
    bool copies_lag; /* the driver's blocking copies may return before they have landed here */
};

/* An allocation, as another process of this host can map it. Plain bytes, to be sent as such. */
struct device_allocation {
    uint64_t process;        /* random, and the same for all allocations of one process */
    uint64_t base, size, id; /* there; `id` is 0 for memory that only that process can use */
    uint8_t handle[64];
};

struct device_launch {
    unsigned blocks, threads;
    void **arguments; /* a pointer to each, read during the call */
};

struct device_ops {
    weft_memory memory;
    const char *name;        /* as in `weft info` */
    const char *library;     /* while the process has not loaded it, no address is of this kind */
    const char *device_file; /* if this exists, a program may load the library from anywhere */
    /* Binds the library, which starts nothing. False if it cannot even locate. */
    bool (*bind)(void *library);
    /* Reports host memory if the program has not started the driver. False if the driver has failed
     * and cannot tell. */
    bool (*locate)(const void *address, struct pointer_info *where);
    /* Ends `copies_lag` for an allocation, since neither Weft's streams nor a NIC would wait for
     * those copies. */
    void (*make_copies_synchronous)(struct device *device, void *base);
    /* Names each device in `text`, if the driver has been started. */
    weft_status (*describe)(char *text, size_t size);
    /* Fills in all from `context` to `copies`. */
    weft_status (*open)(struct device *device);
    /* Starts the driver. The device is that of a caller's stream; for NULL, the thread's. It
     * refuses a stream that cannot be held. */
    weft_status (*ordinal_of)(void *stream, int *ordinal);

    /* SYNCHRONIZING, both. Pinned memory is host memory that all devices reach at the same address.
     */
    weft_status (*allocate)(struct device *device, uint64_t size, bool pinned, void **base);
    void (*release)(struct device *device, void *base);

    /* Queues a copy of `count` runs of `size` bytes, between any kinds of memory. With memory that
     * is neither the device's nor pinned, it may wait for the stream. */
    weft_status (*copy)(struct device *device, void *stream, void *to, int64_t to_stride,
                        const void *from, int64_t from_stride, uint64_t size, uint64_t count);
    weft_status (*zero)(struct device *device, void *stream, void *base, uint64_t size);
    /* Marks the work queued so far. It makes the event if `*event` is NULL. */
    weft_status (*record)(struct device *device, void *stream, void **event);
    /* WEFT_OK once the marked work is done, WEFT_PENDING before, or how the device failed. */
    weft_status (*test)(struct device *device, void *event);
    void (*forget)(struct device *device, void *event);
    /* Waits for all that the stream has. */
    weft_status (*finish)(struct device *device, void *stream);
    /* Queues a store of `value` to words[0], then a wait for words[1] to reach it. Both pinned. */
    weft_status (*queue_wait)(struct device *device, void *stream, void *words, uint32_t value);

    weft_status (*export_handle)(struct device *device, void *base, uint8_t handle[64]);
    weft_status (*map)(struct device *device, const uint8_t handle[64], void **base);
    void (*unmap)(struct device *device, void *base); /* SYNCHRONIZING */
    /* A dma-buf of whole pages of one allocation, for a NIC. The caller closes it. */
    weft_status (*dmabuf)(struct device *device, void *base, uint64_t size, int *fd);

    /* SYNCHRONIZING, both. `image` is PTX that ends with a 0. A kernel that was found is fully
     * loaded. */
    weft_status (*load)(struct device *device, const void *image, void **module);
    weft_status (*kernel)(struct device *device, void *module, const char *name, void **kernel);
    weft_status (*launch)(struct device *device, void *stream, void *kernel,
                          const struct device_launch *launch);
};

extern const struct device_ops cuda_ops;

/* ---- Finding devices ---- */

/* With no stream to order the data, the first use of an allocation is SYNCHRONIZING too. */
static inline weft_status device_find(const void *address, weft_memory stated,
                                      struct device **device) {
    return device_find_for(address, stated, NULL, device);
}

/* The device of a caller's stream; for NULL, the calling thread's current one, or else the first.
 * With a `memory` that names a kind, it loads and starts the driver if the program has not. */
weft_status device_of_stream(weft_memory memory, void *stream, struct device **device);
/* What a driver knows of an address, and its device. NULL for host memory. */
struct device *device_locate(const void *address, struct pointer_info *where);
/* For an argument that only the host can read: an error if it lies on a device. */
weft_status device_refuse(const char *call, const char *what, const void *address);
/* Waits for the `copies` of each device in use. */
void devices_drain(void);
/* One fact for each kind. It loads and starts nothing. */
void devices_describe(void (*visit)(void *user, const weft_fact *fact), void *user);

/* Calls `drop`, which is the kind's release, unmap or forget, as soon as a SYNCHRONIZING call is
 * safe. */
void device_discard(struct device *device, void *object, void (*drop)(struct device *, void *));

/* ---- Stream waits: places in a caller's stream where its later work waits for the host ---- */

struct stream_wait {
    struct device *device; /* NULL unless it is inserted; it then counts as reached and released */
    struct wait_words *words;
    uint32_t value;
};

/* It blocks while the stream's queue is full, so hold no worker. */
weft_status stream_wait_insert(struct stream_wait *wait, struct device *device, void *stream);
/* Whether the stream's earlier work is done. One load, with no call to the driver. */
bool stream_wait_reached(const struct stream_wait *wait);
/* Lets the stream go on, whether it has reached the wait or not. Work on the device's own stream
 * must have ended. */
void stream_wait_release(struct stream_wait *wait);
/* Counts work on a device that waits for other processes, which may in turn wait for this one. */
void device_count_waiters(int change);
/* Whether any stream wait of this process is inserted and not yet released. */
bool stream_waits_exist(void);
/* Precedes a SYNCHRONIZING call. False while a stream wait exists, or if there are waiters and the
 * call is not one to end them. Otherwise no thread can insert a stream wait until
 * device_sync_end(). */
bool device_sync_begin(bool despite_waiters);
void device_sync_end(void);

/* ---- Memory of other processes of this host ---- */

/* Describes the allocation around an address. False, and `id` 0, if it cannot be shared. */
bool device_export(struct device *device, const void *address,
                   struct device_allocation *allocation);

struct device_import;

/* Where `size` bytes at the owner's `address` are in this process, for use by `device`; or NULL,
 * with an error message, and then the data has to travel some other way. Mappings are cached, and
 * one of an allocation that its owner has replaced is never given. It makes no SYNCHRONIZING call
 * while a stream wait exists. */
void *device_import(struct device *device, const struct device_allocation *allocation,
                    uint64_t address, uint64_t size, struct device_import **import);
/* Closes the mappings of that process's memory, each once it is not in use, so that it is freed. */
void device_imports_drop(uint64_t process);
/* Once the work that uses the mapping has ended. `import` may be NULL. */
void device_import_release(struct device_import *import);
