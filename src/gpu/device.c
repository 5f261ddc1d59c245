/* The process's memory kinds and devices: noticing a driver, telling addresses apart, and stream
 * waits.
 *
 * No address is a device's until the program has loaded that driver. With no hooks, Weft learns of
 * that from the dynamic linker's list of libraries: `device_hint` points to the `next` of its last
 * entry, which stays 0 until anything more is loaded. */
#include "gpu/device.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "base/settings.h"
#include "gpu/kernels.h"

enum { STREAM_WAITS_MAX = 8192, SLOTS = 2 * DEVICES_MAX };

/* Of one stream wait, in pinned memory. They are free while all three are equal. */
struct wait_words {
    _Atomic uint32_t reached, released; /* by the device, and by the host */
    _Atomic uint32_t issued;
};

/* One entry for each kind of memory. */
static const struct device_ops *const all_ops[] = {&cuda_ops};

static struct kind {
    const struct device_ops *ops;
    _Atomic bool bound;
    char failure[256];                  /* of the last try to start it */
    struct device *_Atomic open[SLOTS]; /* by ordinal, and then again for other contexts */
    struct device devices[SLOTS];
} kinds[COUNT_OF(all_ops)];

static const uintptr_t never = 0, always = 1;
const volatile uintptr_t *_Atomic device_hint = &always;
static _Atomic bool any_bound;
static _Atomic unsigned waits_inserted, waiters;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* for binding and opening */
/* SYNCHRONIZING calls hold it for reading, and the insertion of a stream wait for writing. */
static pthread_rwlock_t sync_lock = PTHREAD_RWLOCK_INITIALIZER;

/* ---- Noticing a driver ---- */

/* Returns whether the library is installed. For one that is only not loaded, there is no error. */
static bool bind_kind(struct kind *kind, int flags) {
    if (kind->bound)
        return true;
    const struct device_ops *ops = all_ops[kind - kinds];
    void *library = dlopen(ops->library, RTLD_NOW | flags);
    if (!library)
        return !dlerror() || !access(ops->device_file, F_OK);
    pthread_mutex_lock(&lock);
    if (!kind->bound && ops->bind(library)) {
        kind->ops = ops;
        kind->bound = any_bound = true;
        device_hint = &always;
    }
    pthread_mutex_unlock(&lock);
    return true;
}

static int note_name(struct dl_phdr_info *info, size_t size, void *name) {
    (void)size;
    (void)snprintf(name, PATH_MAX, "%s", info->dlpi_name);
    return 0;
}

/* The last library gets a reference that is never given back, since any thread may read its entry
 * at any time. */
static const volatile uintptr_t *end_of_libraries(void) {
    char name[PATH_MAX];
    struct link_map *last;
    dl_iterate_phdr(note_name, name);
    void *library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    return library && !dlinfo(library, RTLD_DI_LINKMAP, &last) ? (uintptr_t *)&last->l_next
                                                               : &always;
}

static bool bind_loaded(void) {
    bool installed = false;
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        installed |= bind_kind(&kinds[i], RTLD_NOLOAD);
    return installed;
}

static COLD void detect_drivers(void) {
    const volatile uintptr_t *hint = &never;
    if (bind_loaded() && !any_bound) {
        hint = end_of_libraries();
        bind_loaded(); /* it may have come just before that end */
    }
    pthread_mutex_lock(&lock);
    device_hint = any_bound ? &always : hint;
    pthread_mutex_unlock(&lock);
}

/* ---- Devices ---- */

static weft_status open_locked(struct kind *kind, int slot) {
    struct device *device = &kind->devices[slot];
    struct pointer_info where;
    device->ops = kind->ops;
    device->ordinal = slot % DEVICES_MAX;
    uint64_t buffers = (uint64_t)DEVICE_BUFFERS * DEVICE_BUFFER_SIZE;
    weft_status status = kind->ops->open(device);
    if (status != WEFT_OK || (status = kind->ops->allocate(
                                  device, buffers + STREAM_WAITS_MAX * sizeof *device->wait_words,
                                  true, (void **)&device->buffers)) != WEFT_OK)
        return status;
    device->wait_words = (struct wait_words *)(device->buffers + buffers);
    for (size_t i = 0; i < STREAM_WAITS_MAX; i++)
        device->wait_words[i] = (struct wait_words){0};
    kind->ops->locate(device->buffers, &where);
    device->buffers_id = where.id;
    if (slot == device->ordinal)
        kernels_load(device);
    kind->open[slot] = device;
    return WEFT_OK;
}

/* A reset frees all that Weft has on a device, and the driver does not check a stream's handle.
 * `otherwise` is the answer if the driver has none. */
static bool is_intact(const struct device *device, bool otherwise) {
    struct pointer_info where;
    return device->ops->locate(device->buffers, &where)
               ? where.place == POINTER_PINNED && where.id == device->buffers_id
               : otherwise;
}

static weft_status open_slot(struct kind *kind, int slot, struct device **device) {
    weft_status status = WEFT_OK;
    if (UNLIKELY(!kind->open[slot])) {
        pthread_mutex_lock(&lock);
        status = kind->open[slot] ? WEFT_OK : open_locked(kind, slot);
        pthread_mutex_unlock(&lock);
    } else if (!is_intact(kind->open[slot], true)) {
        status = error_set(WEFT_ERR_SYSTEM, "device %d has been reset since Weft first used it",
                           slot % DEVICES_MAX);
    }
    *device = status == WEFT_OK ? kind->open[slot] : NULL;
    return status;
}

static weft_status open_device(struct kind *kind, int ordinal, const void *context,
                               struct device **device) {
    if (ordinal >= DEVICES_MAX)
        return error_set(WEFT_ERR_UNSUPPORTED, "Weft takes %d devices of a kind", DEVICES_MAX);
    weft_status status = open_slot(kind, ordinal, device);
    return status == WEFT_OK && context && context != (*device)->context
               ? open_slot(kind, ordinal + DEVICES_MAX, device)
               : status;
}

static void each_intact_device(void (*visit)(struct device *device)) {
    for (size_t i = 0; i < COUNT_OF(kinds) * SLOTS; i++) {
        struct device *device = kinds[i / SLOTS].open[i % SLOTS];
        if (device && is_intact(device, false))
            visit(device);
    }
}

static struct kind *kind_named(weft_memory memory) {
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (all_ops[i]->memory == memory)
            return &kinds[i];
    return NULL;
}

/* Probes an address with a futex call, which reads the word and wakes nobody. No sandbox forbids
 * it. */
static bool host_can_read(const void *address) {
    return syscall(SYS_futex, (uintptr_t)address & ~(uintptr_t)3, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0,
                   &(uint32_t){0}, 0) == 0 ||
           errno != EFAULT;
}

/* The kind that knows the address, or NULL. */
static struct kind *locate(const void *address, struct pointer_info *where) {
    where->place = POINTER_HOST;
    if (!any_bound && device_suspected())
        detect_drivers();
    for (struct kind *kind = kinds; address && kind < kinds + COUNT_OF(kinds); kind++) {
        /* If the driver has failed, treat what the host cannot read as the device's. A copy then
         * gives the driver's error instead of a fault. */
        if (kind->bound && !kind->ops->locate(address, where) && !host_can_read(address))
            where->place = POINTER_DEVICE;
        if (where->place != POINTER_HOST)
            return kind;
    }
    return NULL;
}

weft_status device_find_for(const void *address, weft_memory stated, const void *stream,
                            struct device **device) {
    struct pointer_info where;
    struct kind *named = kind_named(stated);
    *device = NULL;
    if (stated == WEFT_MEMORY_HOST)
        return WEFT_OK;
    if (named && !(bind_kind(named, RTLD_NOLOAD) && named->bound))
        return error_set(WEFT_ERR_UNSUPPORTED,
                         "the memory is said to be %s's, but this process has not loaded %s; is it "
                         "host memory?",
                         all_ops[named - kinds]->name, all_ops[named - kinds]->library);
    struct kind *kind = locate(address, &where);
    if (named && address && kind != named)
        return error_set(WEFT_ERR_INVALID, "%p is said to be %s's, but the driver does not know it",
                         address, named->ops->name);
    if (!kind || where.place == POINTER_PINNED)
        return WEFT_OK;
    weft_status status = open_device(kind, where.ordinal, where.context, device);
    if (status == WEFT_OK && where.copies_lag && !stream && device_sync_begin(false)) {
        kind->ops->make_copies_synchronous(*device, where.base);
        device_sync_end();
    }
    return status;
}

struct device *device_locate(const void *address, struct pointer_info *where) {
    struct kind *kind = device_suspected() ? locate(address, where) : NULL;
    struct device *device = NULL;
    if (kind && where->place != POINTER_PINNED)
        (void)open_device(kind, where->ordinal, where->context, &device);
    return device;
}

weft_status device_refuse(const char *call, const char *what, const void *address) {
    struct pointer_info where;
    if (!device_suspected() || !locate(address, &where) || where.place != POINTER_DEVICE)
        return WEFT_OK;
    return error_set(WEFT_ERR_UNSUPPORTED, "%s: the %s is in device memory; put it in host memory",
                     call, what);
}

weft_status device_of_stream(weft_memory memory, void *stream, struct device **device) {
    struct kind *kind = kind_named(memory);
    int ordinal;
    if (kind)
        bind_kind(kind, 0);
    else if (!any_bound)
        detect_drivers();
    for (size_t i = 0; !kind && i < COUNT_OF(kinds); i++)
        kind = kinds[i].bound ? &kinds[i] : NULL;
    if (!kind)
        return error_set(WEFT_ERR_UNSUPPORTED,
                         "a stream is given, but this process has loaded no device's driver");
    if (!kind->bound)
        return error_set(WEFT_ERR_UNSUPPORTED,
                         "%s cannot be loaded; is the GPU's driver installed?",
                         all_ops[kind - kinds]->library);
    weft_status status = kind->ops->ordinal_of(stream, &ordinal);
    if (status == WEFT_OK)
        status = open_device(kind, ordinal, NULL, device);
    if (!stream) {
        pthread_mutex_lock(&lock);
        (void)snprintf(kind->failure, sizeof kind->failure, "%.255s",
                       status == WEFT_OK ? "" : weft_last_error());
        pthread_mutex_unlock(&lock);
    }
    return status;
}

static void drain(struct device *device) {
    (void)device->ops->finish(device, device->copies);
}

void devices_drain(void) {
    each_intact_device(drain);
}

void devices_describe(void (*visit)(void *user, const weft_fact *fact), void *user) {
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        char value[512] = "";
        char note[ERROR_MAX] = "";
        if (!bind_kind(&kinds[i], RTLD_NOLOAD))
            (void)snprintf(note, sizeof note, "%s is not installed", all_ops[i]->library);
        else if (kinds[i].bound && all_ops[i]->describe(value, sizeof value) != WEFT_OK)
            (void)snprintf(note, sizeof note, "%s", weft_last_error());
        pthread_mutex_lock(&lock);
        if (*kinds[i].failure)
            (void)snprintf(note, sizeof note, "%.255s", kinds[i].failure);
        pthread_mutex_unlock(&lock);
        visit(user, CONTEXT_FACT(WEFT_FACT_MEMORY, !*note, all_ops[i]->name, value,
                                 *note ? note : kernels_note()));
    }
}

/* ---- SYNCHRONIZING calls ---- */

static struct deferred_drop {
    struct deferred_drop *next;
    struct device *device;
    void *object;
    void (*drop)(struct device *, void *);
} * _Atomic deferred_drops;

bool device_sync_begin(bool despite_waiters) {
    pthread_rwlock_rdlock(&sync_lock);
    if (!waits_inserted && (despite_waiters || !waiters))
        return true;
    device_sync_end();
    return false;
}

void device_sync_end(void) {
    pthread_rwlock_unlock(&sync_lock);
}

static void run_deferred_drops(void) {
    if (!deferred_drops || !device_sync_begin(false))
        return;
    for (struct deferred_drop *each = atomic_exchange(&deferred_drops, NULL), *next; each;
         each = next) {
        if (is_intact(each->device, false))
            each->drop(each->device, each->object);
        next = each->next;
        free(each);
    }
    device_sync_end();
}

void device_discard(struct device *device, void *object, void (*drop)(struct device *, void *)) {
    struct deferred_drop *new = malloc(sizeof *new);
    if (!new)
        return;
    *new = (struct deferred_drop){deferred_drops, device, object, drop};
    while (!atomic_compare_exchange_weak(&deferred_drops, &new->next, new))
        continue;
    run_deferred_drops();
}

void device_count_waiters(int change) {
    waiters += (unsigned)change;
    run_deferred_drops();
}

/* ---- Stream waits ---- */

static void release_waits(struct device *device) {
    for (size_t i = 0; i < STREAM_WAITS_MAX; i++)
        device->wait_words[i].released = device->wait_words[i].issued;
}

/* Runs at exit. The program's own handlers, and the CUDA runtime's, come after this one and may
 * wait for the streams. */
static void release_all_waits(void) {
    if (waits_inserted)
        each_intact_device(release_waits);
}

/* The words of a wait that was released early stay taken until the device has written to them. */
static bool take_words(struct stream_wait *wait) {
    struct device *device = wait->device;
    for (size_t tries = 0; tries < STREAM_WAITS_MAX; tries++) {
        wait->words = &device->wait_words[device->next_wait++ % STREAM_WAITS_MAX];
        if (wait->words->reached == wait->words->issued &&
            wait->words->released == wait->words->issued) {
            wait->value = ++wait->words->issued;
            waits_inserted++;
            return true;
        }
    }
    return false;
}

weft_status stream_wait_insert(struct stream_wait *wait, struct device *device, void *stream) {
    static bool exit_handler_set;
    wait->device = device;
    pthread_rwlock_wrlock(&sync_lock);
    exit_handler_set = exit_handler_set || atexit(release_all_waits) == 0;
    bool taken = take_words(wait);
    pthread_rwlock_unlock(&sync_lock);
    if (!taken) {
        wait->device = NULL;
        return error_set(WEFT_ERR_NO_MEMORY,
                         "%d operations wait on this device's streams; let some end first",
                         STREAM_WAITS_MAX);
    }
    weft_status status = device->ops->queue_wait(device, stream, wait->words, wait->value);
    if (status != WEFT_OK) {
        wait->words->reached = wait->value;
        stream_wait_release(wait);
    }
    return status;
}

bool stream_wait_reached(const struct stream_wait *wait) {
    return !wait->device || wait->words->reached == wait->value;
}

void stream_wait_release(struct stream_wait *wait) {
    if (!wait->device)
        return;
    wait->device = NULL;
    wait->words->released = wait->value;
    waits_inserted--;
    run_deferred_drops();
}

bool stream_waits_exist(void) {
    return waits_inserted;
}
