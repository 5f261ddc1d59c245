/* Device memory across the processes of a host. Mapping is slow, so mappings are kept, for the
 * whole process, since a driver maps an allocation only once. Each names its allocation by an id
 * that is never reused. One that is kept holds the memory even after its owner has freed it, so
 * they are also closed when they have been idle for a while. */
#include <pthread.h>
#include <sodium.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/list.h"
#include "gpu/device.h"

enum { IMPORTS_MAX = 1024 };
#define IDLE_MAX (10 * SECOND)
#define REFUSED_FOR SECOND /* asking is slow, but the cause may pass */

struct device_import {
    struct list node; /* the one used last comes first */
    struct device *device;
    struct device_allocation allocation;
    char *base; /* NULL if the driver refused it */
    unsigned users;
    uint64_t used_at;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list imports = {&imports, &imports};

/* A child of a process that has started a driver cannot use it, so no fork copies this. */
static uint64_t this_process(void) {
    static _Atomic uint64_t token;
    uint64_t none = 0;
    uint64_t fresh;
    if (!token) {
        randombytes_buf(&fresh, sizeof fresh);
        atomic_compare_exchange_strong(&token, &none, fresh | 1);
    }
    return token;
}

bool device_export(struct device *device, const void *address,
                   struct device_allocation *allocation) {
    struct pointer_info where;
    device->ops->locate(address, &where);
    *allocation = (struct device_allocation){
        .process = this_process(), .base = (uintptr_t)where.base, .size = where.size};
    if (where.exportable &&
        device->ops->export_handle(device, where.base, allocation->handle) == WEFT_OK)
        allocation->id = where.id + 1;
    return allocation->id;
}

static struct device_import *import_of(struct list *node) {
    return CONTAINER_OF(node, struct device_import, node);
}

static bool close_import(struct device_import *import) {
    if (import->users || (import->base && !device_sync_begin(false)))
        return false;
    if (import->base) {
        import->device->ops->unmap(import->device, import->base);
        device_sync_end();
    }
    list_remove(&import->node);
    free(import);
    return true;
}

static void close_all_of(uint64_t process) {
    LIST_EACH (node, &imports)
        if (import_of(node)->allocation.process == process)
            close_import(import_of(node));
}

/* The driver refuses an allocation while one that was at its place is mapped. False if that stays.
 */
static bool evict_for(const struct device_allocation *allocation, uint64_t now) {
    bool clear = true;
    size_t count = 0;
    LIST_EACH (node, &imports) {
        const struct device_allocation *old = &import_of(node)->allocation;
        if (old->process == allocation->process && old->id != allocation->id &&
            old->base < allocation->base + allocation->size &&
            allocation->base < old->base + old->size)
            clear &= close_import(import_of(node));
        else if (++count >= IMPORTS_MAX || now - import_of(node)->used_at > IDLE_MAX)
            close_import(import_of(node));
    }
    return clear;
}

/* Small allocations share pages, so a neighbour that was freed may be in the way as well. */
static struct device_import *map(struct device_import *import, uint64_t now) {
    struct device *device = import->device;
    import->used_at = now;
    if (device->ops->map(device, import->allocation.handle, (void **)&import->base) != WEFT_OK) {
        close_all_of(import->allocation.process);
        if (device->ops->map(device, import->allocation.handle, (void **)&import->base) != WEFT_OK)
            import->base = NULL;
    }
    return import;
}

static struct device_import *find(struct device *device,
                                  const struct device_allocation *allocation) {
    uint64_t now = clock_now();
    LIST_EACH (node, &imports) {
        struct device_import *import = import_of(node);
        if (import->allocation.id == allocation->id &&
            import->allocation.process == allocation->process && import->device == device) {
            list_remove(node);
            if (!import->base && now - import->used_at > REFUSED_FOR)
                return map(import, now);
            if (!import->base)
                error_write("the driver has refused to map that allocation");
            import->used_at = import->base ? now : import->used_at;
            return import;
        }
    }
    struct device_import *import = evict_for(allocation, now) ? malloc(sizeof *import) : NULL;
    if (!import) {
        error_write("the mapping of an earlier allocation at that place cannot be closed yet");
        return NULL;
    }
    *import = (struct device_import){.device = device, .allocation = *allocation};
    return map(import, now);
}

void *device_import(struct device *device, const struct device_allocation *allocation,
                    uint64_t address, uint64_t size, struct device_import **import) {
    uint64_t offset = address - allocation->base;
    *import = NULL;
    if (allocation->process == this_process())
        return (void *)address;
    if (!allocation->id || offset > allocation->size || size > allocation->size - offset) {
        error_write("the memory is managed, pooled or mapped by hand, so it cannot be exported");
        return NULL;
    }
    pthread_mutex_lock(&lock);
    struct device_import *found = find(device, allocation);
    if (found)
        list_append(imports.next, &found->node);
    if (found && found->base) {
        found->users++;
        *import = found;
    }
    pthread_mutex_unlock(&lock);
    return *import ? (*import)->base + offset : NULL;
}

/* One that is in no list goes with its last user. */
static void discard_if_due(struct device_import *import) {
    if (import->users || !list_empty(&import->node))
        return;
    if (import->base)
        device_discard(import->device, import->base, import->device->ops->unmap);
    free(import);
}

void device_imports_drop(uint64_t process) {
    pthread_mutex_lock(&lock);
    LIST_EACH (node, &imports) {
        if (import_of(node)->allocation.process == process) {
            list_remove(node);
            discard_if_due(import_of(node));
        }
    }
    pthread_mutex_unlock(&lock);
}

void device_import_release(struct device_import *import) {
    if (!import)
        return;
    pthread_mutex_lock(&lock);
    import->users--;
    discard_if_due(import);
    pthread_mutex_unlock(&lock);
}
