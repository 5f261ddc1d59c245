/* An entry leaves its chain, then the bucket changes, and only then may the entry change. So a
 * reader that finds the bucket unchanged has read one region's entry, whole. */
#include "proto/rma/directory.h"

#include <stddef.h>

#include "base/fd.h"
#include "cm/cm.h"
#include "core/context.h"
#include "mem/segment.h"
#include "proto/rma/region.h"

#define FIRST_SIZE (128 * KIB)
#define SIZE_LIMIT ((uint64_t)sizeof(struct directory_entry) << 32)
enum { GROWTH = 4 };

static uint64_t entries_in(uint64_t size) {
    return (size - offsetof(struct directory, entries)) / sizeof(struct directory_entry);
}

static void bucket_set(_Atomic uint64_t *bucket, uint32_t first) {
    *bucket = ((*bucket >> 32) + 1) << 32 | first;
}

/* ---- The owner ---- */

void directory_free(struct regions *regions) {
    if (regions->entries.mapped)
        segment_unmap(regions->entries.mapped, regions->directory->size);
    segment_unmap(regions->directory, sizeof *regions->directory);
    regions->directory = regions->entries.mapped = NULL;
    fd_close(&regions->directory_fd);
}

weft_status directory_open(weft_context *context) {
    struct regions *regions = &context->regions;
    if (regions->directory)
        return WEFT_OK;
    regions->entries.size_max = max_u64(min_u64(segment_size_max(), SIZE_LIMIT), FIRST_SIZE);
    weft_status status =
        segment_create("weft-directory", regions->entries.size_max, &regions->directory_fd);
    if (status == WEFT_OK)
        status = segment_map_range(regions->directory_fd, 0, sizeof *regions->directory, true,
                                   (void **)&regions->directory);
    if (status == WEFT_OK && regions_are_offered(context))
        status = context_offer(context, DIRECTORY_TOKEN, regions->directory_fd);
    if (status != WEFT_OK)
        directory_free(regions);
    else if (regions_are_offered(context))
        cm_mark_on_exit(context->cm, &regions->directory->owner);
    return status;
}

/* The robust futex must not move, so the entries are reached through a second mapping. */
static weft_status grow(struct regions *regions) {
    uint64_t before = regions->directory->size;
    uint64_t size = min_u64(max_u64(before * GROWTH, FIRST_SIZE), regions->entries.size_max);
    if (regions->entries.used + (uint64_t)1 >= entries_in(size))
        return error_set(WEFT_ERR_NO_MEMORY, "no room for more allocated regions; see ulimit -f");
    void *mapped;
    weft_status status = segment_map_range(regions->directory_fd, 0, size, true, &mapped);
    if (status != WEFT_OK)
        return status;
    segment_unmap(regions->entries.mapped, before);
    regions->entries.mapped = mapped;
    regions->directory->size = size;
    return WEFT_OK;
}

static weft_status take_entry(struct regions *regions, uint32_t *index) {
    if ((*index = regions->entries.first_free)) {
        regions->entries.first_free = regions->entries.mapped->entries[*index].next;
        return WEFT_OK;
    }
    bool full = !regions->entries.mapped ||
                regions->entries.used + (uint64_t)1 == entries_in(regions->directory->size);
    weft_status status = full ? grow(regions) : WEFT_OK;
    if (status == WEFT_OK)
        *index = ++regions->entries.used;
    return status;
}

weft_status directory_add(struct regions *regions, struct listing *listing) {
    weft_status status = take_entry(regions, &listing->index);
    if (status != WEFT_OK)
        return status;
    _Atomic uint64_t *bucket = &regions->directory->buckets[directory_bucket(listing->key)];
    struct directory_entry *entry = &regions->entries.mapped->entries[listing->index];
    entry->key = listing->key;
    entry->length = listing->length;
    entry->denied = (uint32_t)listing->denied;
    entry->file = listing->place.file;
    entry->read_only = listing->place.read_only;
    entry->chunk_offset = listing->place.chunk_offset;
    entry->chunk_size = listing->place.chunk_size;
    entry->offset = listing->place.offset;
    entry->next = (uint32_t)*bucket;
    entry->serial = regions->entries.serials += 2;
    bucket_set(bucket, listing->index);
    return WEFT_OK;
}

void directory_remove(struct regions *regions, uint32_t index) {
    struct directory_entry *entries = regions->entries.mapped->entries;
    _Atomic uint64_t *bucket = &regions->directory->buckets[directory_bucket(entries[index].key)];
    uint32_t first = (uint32_t)*bucket;
    if (first == index) {
        first = entries[index].next;
    } else {
        uint32_t before = first;
        while (entries[before].next != index)
            before = entries[before].next;
        entries[before].next = entries[index].next;
    }
    bucket_set(bucket, first);
    entries[index].serial++; /* pairs with mapping_closed() */
}

void directory_release(struct regions *regions, uint32_t index) {
    struct directory_entry *entry = &regions->entries.mapped->entries[index];
    entry->serial = 0;
    entry->next = regions->entries.first_free;
    regions->entries.first_free = index;
}

/* ---- Peers ---- */

weft_status directory_map(int fd, const struct directory **directory, uint64_t *size) {
    for (*size = FIRST_SIZE;;) {
        void *mapped;
        weft_status status = segment_map_range(fd, 0, *size, false, &mapped);
        if (status != WEFT_OK)
            return status;
        uint64_t in_use = ((const struct directory *)mapped)->size;
        if (in_use <= *size) {
            *directory = mapped;
            return WEFT_OK;
        }
        segment_unmap(mapped, *size);
        *size = in_use;
    }
}

static struct listing read_entry(const struct directory *directory, uint32_t index) {
    const struct directory_entry *entry = &directory->entries[index];
    return (struct listing){.index = index,
                            .serial = entry->serial,
                            .key = entry->key,
                            .length = entry->length,
                            .denied = entry->denied,
                            .place = {entry->file, entry->read_only, entry->chunk_offset,
                                      entry->chunk_size, entry->offset}};
}

enum lookup directory_find(const struct directory *directory, uint64_t size, uint64_t key,
                           struct listing *listing, uint64_t *bucket) {
    const _Atomic uint64_t *now = &directory->buckets[directory_bucket(key)];
    uint64_t count = entries_in(size);
    enum lookup result;
    do {
        *bucket = *now;
        uint32_t index = (uint32_t)*bucket;
        while (index && index < count && directory->entries[index].key != key && *now == *bucket)
            index = directory->entries[index].next;
        result = !index ? LOOKUP_ABSENT : index < count ? LOOKUP_FOUND : LOOKUP_NOT_MAPPED;
        if (result == LOOKUP_FOUND)
            *listing = read_entry(directory, index);
    } while (*now != *bucket);
    return result;
}
