/* The owner's side of accesses by CMA: its table of regions, and how it shuts origins out. */
#include <sched.h>
#include <sodium.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/fence.h"
#include "base/process.h"
#include "core/context.h"
#include "mem/segment.h"
#include "proto/rma/claim.h"
#include "proto/rma/cma.h"

void cma_table_free(struct regions *regions) {
    segment_unmap(regions->cma.table, sizeof *regions->cma.table);
    regions->cma.table = NULL;
    fd_close(&regions->cma.fd);
}

static bool make_table(weft_context *context) {
    struct regions *regions = &context->regions;
    uint64_t size = sizeof *regions->cma.table;
    randombytes_buf(&regions->cma.token, sizeof regions->cma.token);
    if (segment_create("weft-cma-table", size, &regions->cma.fd) != WEFT_OK ||
        segment_map(regions->cma.fd, (void **)&regions->cma.table, &size) != WEFT_OK ||
        context_offer(context, regions->cma.token, regions->cma.fd) != WEFT_OK) {
        cma_table_free(regions);
        return false;
    }
    regions->cma.table->address = (uintptr_t)regions->cma.table;
    regions->directory->cma_token_address = (uintptr_t)&regions->cma.token;
    return true;
}

void cma_list_region(weft_region *region) {
    struct regions *regions = &region->context->regions;
    if (!region->context->settings.cma || (!regions->cma.table && !make_table(region->context)))
        return;
    for (uint64_t probe = 0; probe < CMA_PROBES; probe++) {
        struct cma_entry *entry =
            &regions->cma.table->entries[(hash_u64(region->key) + probe) % CMA_ENTRIES];
        if (entry->serial)
            continue;
        entry->key = region->key;
        entry->base = region->extent.base;
        entry->length = region->extent.length;
        entry->denied = region->extent.denied;
        entry->first = region->extent.first;
        region->cma_entry = entry;
        region->cma_serial = ++regions->cma.serials;
        entry->serial = region->cma_serial;
        return;
    }
}

void cma_unlist_region(weft_region *region) {
    if (region->cma_entry)
        region->cma_entry->serial = 0;
}

/* A thread that is stopped is outside the system call, and its next one will fail. One that we
 * cannot see gets as long as a CMA write of a message does. The copy is over once `sign` no longer
 * has this value. */
static void await_slot(struct cma_origin_slot *slot, const _Atomic uint64_t *sign, uint64_t value,
                       uint64_t deadline) {
    slot->iovecs[0].iov_len = SIZE_MAX;
    fence_full();
    for (uint64_t thread; (thread = slot->thread) && *sign == value; sched_yield()) {
        enum thread_state state = thread_look(thread);
        if (state == THREAD_GONE)
            atomic_compare_exchange_strong(&slot->thread, &thread, 0);
        if (state != THREAD_MAY_RUN || clock_now() >= deadline)
            return;
    }
}

static uint64_t await_deadline(const weft_context *context) {
    return clock_after(clock_now(), max_u64(context->settings.linger_ns, SECOND));
}

bool cma_await_claim(weft_context *context, const _Atomic uint64_t *claim, uint64_t word) {
    _Static_assert(CMA_ORIGINS == UINT8_MAX + 1, "any byte names a slot");
    pthread_mutex_lock(&context->regions.lock);
    struct cma_table *table = context->regions.cma.table;
    pthread_mutex_unlock(&context->regions.lock);
    if (!table)
        return false;
    struct cma_origin_slot *slot = &table->slots[(uint8_t)(word >> CLAIM_SLOT_SHIFT)];
    await_slot(slot, claim, word, await_deadline(context));
    return slot->landed;
}

/* The store in cma_unlist_region() and these loads pair with their opposites in enter(): either the
 * origin sees that the region has gone, or we see its slot. */
void cma_await_origins(const weft_region *region) {
    if (!region->cma_entry || !region->cma_entry->users)
        return;
    struct cma_table *table = region->context->regions.cma.table;
    uint64_t deadline = await_deadline(region->context);
    for (struct cma_origin_slot *slot = table->slots; slot < table->slots + CMA_ORIGINS; slot++)
        if (slot->serial == region->cma_serial)
            await_slot(slot, &slot->serial, region->cma_serial, deadline);
}
