/* Files, the chunks in them and the blocks in those. The regions' lock guards all three. */
#include "proto/rma/heap.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/log.h"
#include "core/context.h"
#include "mem/segment.h"
#include "proto/rma/region.h"

#define FILE_SIZE_MAX ((uint64_t)1 << 56)
#define CHUNK_MIN (2 * MIB) /* chunks are aligned to it in their file, for huge pages */

struct heap_file {
    uint32_t number;
    int fd;
    uint64_t size, used;
    struct list chunks; /* by offset */
};

/* Chunks for blocks of one kind. */
struct chunk_pool {
    struct chunk *open; /* the one that new blocks come from, or NULL */
    uint64_t size;      /* of them all */
};

struct chunk {
    struct heap_file *file;
    struct chunk_pool *pool;
    uint64_t offset, size, used;
    char *base; /* or NULL: then each block has a mapping of its own */
    bool read_only;
    struct list blocks; /* by offset */
    struct list node;   /* in the file */
};

/* Small blocks stay out of the chunks of large ones, whose address space they would hold on to. */
enum { BLOCK_CLASSES = 4, CLASS_RATIO = 64 };
#define FIRST_CLASS_MAX (256 * KIB)

/* Discarding a page interrupts each core that has it mapped. So neighbouring blocks of one page
 * are only zeroed as they are freed, and then discarded together. */
struct zeroed_run {
    const struct chunk *chunk; /* or NULL */
    uint64_t start, end;
};

struct heap {
    struct heap_file *file; /* the one that new chunks come from, or NULL */
    uint32_t files_made;
    struct zeroed_run zeroed;
    struct chunk_pool pools[2][2][BLOCK_CLASSES]; /* by a given base, read-only, and size */
    struct map files;                             /* by number */
};

static struct chunk *chunk_of(struct list *node) {
    return CONTAINER_OF(node, struct chunk, node);
}

/* ---- Files ---- */

static void file_close(struct heap_file *file) {
    fd_close(&file->fd);
    free(file);
}

static void file_drop_if_spent(weft_context *context, struct heap_file *file) {
    struct heap *heap = context->regions.heap;
    if (!file || file == heap->file || !list_empty(&file->chunks))
        return;
    context_withdraw(context, heap_token(file->number));
    map_remove(&heap->files, file->number);
    file_close(file);
}

/* Sees to it that the heap's file has room. WEFT_ERR_UNSUPPORTED if no segment can have. */
static weft_status file_make_room(weft_context *context, uint64_t size) {
    struct heap *heap = context->regions.heap;
    struct heap_file *spent = heap->file;
    if (spent && size <= spent->size - spent->used)
        return WEFT_OK;
    uint64_t file_size = min_u64(segment_size_max(), FILE_SIZE_MAX) / CHUNK_MIN * CHUNK_MIN;
    if (size > file_size) {
        log_line(LOG_INFO, "local peers cannot map a region of %" PRIu64 " bytes; see ulimit -f",
                 size);
        return WEFT_ERR_UNSUPPORTED;
    }
    struct heap_file *file = malloc(sizeof *file);
    if (!file)
        return error_no_memory("a region");
    *file = (struct heap_file){.number = heap->files_made++, .size = file_size};
    list_init(&file->chunks);
    weft_status status = segment_create("weft-regions", file_size, &file->fd);
    /* Where segments are forbidden, no peer is connected over shared memory either. */
    if (status != WEFT_OK && (errno == EPERM || errno == EACCES || errno == ENOSYS))
        status = WEFT_ERR_UNSUPPORTED;
    if (status == WEFT_OK && !map_put(&heap->files, file->number, file))
        status = error_no_memory("a region");
    if (status == WEFT_OK && regions_are_offered(context))
        status = context_offer(context, heap_token(file->number), file->fd);
    if (status != WEFT_OK) {
        map_remove(&heap->files, file->number);
        file_close(file);
        return status;
    }
    heap->file = file;
    file_drop_if_spent(context, spent);
    return WEFT_OK;
}

/* ---- Mappings ---- */

/* Private memory if `fd` is negative. */
static weft_status map_memory(int fd, uint64_t offset, uint64_t size, void *at, char **base) {
    int flags =
        (fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED) | (at ? MAP_FIXED_NOREPLACE : 0);
    void *mapped = mmap(at, size, PROT_READ | PROT_WRITE, flags, fd, (off_t)offset);
    if (mapped == MAP_FAILED && errno == ENOMEM)
        return error_set(WEFT_ERR_NO_MEMORY, "out of memory for a region of %" PRIu64 " bytes",
                         size);
    if (mapped == MAP_FAILED && !at)
        return error_errno("cannot map a region of %" PRIu64 " bytes", size);
    if (at && mapped != at) {
        if (mapped != MAP_FAILED) /* before Linux 4.17, the address is only a hint */
            munmap(mapped, size);
        return error_set(WEFT_ERR_INVALID,
                         "weft_region_open: the base %p is in use or not aligned to a page", at);
    }
    (void)madvise(mapped, size, MADV_DONTFORK);
    *base = mapped;
    return WEFT_OK;
}

/* Leaves only its blocks mapped, and no room for more. */
static void chunk_unmap_gaps(struct chunk *chunk) {
    char *gap = chunk->base;
    LIST_EACH (node, &chunk->blocks) {
        const struct block *block = CONTAINER_OF(node, struct block, node);
        if (block->base > gap)
            munmap(gap, (size_t)(block->base - gap));
        gap = block->base + block->size;
    }
    if (chunk->base + chunk->size > gap)
        munmap(gap, (size_t)(chunk->base + chunk->size - gap));
    chunk->base = NULL;
    chunk->used = chunk->size;
}

/* ---- Chunks ---- */

/* Chunks grow with their pool, so that their number is the logarithm of its size. */
static uint64_t chunk_size_for(uint64_t pool_size) {
    return round_up(max_u64(pool_size / 4, 1), CHUNK_MIN);
}

/* Adds a chunk that has room for `size` bytes. */
static weft_status chunk_add(weft_context *context, struct chunk_pool *pool, uint64_t size,
                             bool mapped, struct chunk **added) {
    weft_status status = file_make_room(context, size);
    if (status != WEFT_OK)
        return status;
    struct heap_file *file = context->regions.heap->file;
    struct chunk *chunk = malloc(sizeof *chunk);
    if (!chunk)
        return error_no_memory("a region");
    uint64_t roomy = min_u64(chunk_size_for(pool->size), file->size - file->used);
    *chunk = (struct chunk){
        .file = file, .pool = pool, .offset = file->used, .size = size <= roomy / 2 ? roomy : size};
    while (mapped &&
           (status = map_memory(file->fd, chunk->offset, chunk->size, NULL, &chunk->base)) &&
           chunk->size > size)
        chunk->size = size; /* address space is short */
    if (status != WEFT_OK) {
        free(chunk);
        return status;
    }
    list_init(&chunk->blocks);
    list_append(&file->chunks, &chunk->node);
    file->used += round_up(chunk->size, CHUNK_MIN);
    pool->size += chunk->size;
    *added = chunk;
    return WEFT_OK;
}

/* A peer's late copy may have brought pages of freed blocks back. So this discards everything
 * between the chunk's neighbours. */
static void chunk_drop(weft_context *context, struct chunk *chunk) {
    struct heap_file *file = chunk->file;
    struct list *before = chunk->node.prev;
    struct list *after = chunk->node.next;
    uint64_t start =
        before == &file->chunks ? 0 : chunk_of(before)->offset + chunk_of(before)->size;
    uint64_t end = after == &file->chunks ? file->used : chunk_of(after)->offset;
    segment_unmap(chunk->base, chunk->size);
    segment_discard(file->fd, start, end - start);
    if (context->regions.heap->zeroed.chunk == chunk)
        context->regions.heap->zeroed.chunk = NULL;
    chunk->pool->size -= chunk->size;
    list_remove(&chunk->node);
    free(chunk);
    file_drop_if_spent(context, file);
}

/* Makes `chunk`, which may be NULL, the one that new blocks come from. */
static void pool_set_open(weft_context *context, struct chunk_pool *pool, struct chunk *chunk) {
    struct chunk *former = pool->open;
    pool->open = chunk;
    if (former && list_empty(&former->blocks))
        chunk_drop(context, former);
}

/* An empty chunk stays for the next blocks, unless it is larger than a new one would be. */
static void chunk_drop_if_empty(weft_context *context, struct chunk *chunk) {
    struct chunk_pool *pool = chunk->pool;
    if (chunk != pool->open && list_empty(&chunk->blocks))
        chunk_drop(context, chunk);
    const struct chunk *open = pool->open;
    if (open && list_empty(&open->blocks) && open->size > chunk_size_for(pool->size - open->size))
        pool_set_open(context, pool, NULL);
}

/* The address of a closed region is free to its caller, although a chunk may still cover it. */
static void vacate(weft_context *context, uintptr_t at, uint64_t size) {
    const struct map *files = &context->regions.heap->files;
    for (size_t i = 0; i < files->capacity; i++) {
        struct heap_file *file = files->slots[i].value;
        if (!file)
            continue;
        LIST_EACH (node, &file->chunks) {
            struct chunk *chunk = chunk_of(node);
            uintptr_t base = (uintptr_t)chunk->base;
            if (base && (at - base < chunk->size || base - at < size))
                chunk_unmap_gaps(chunk);
        }
    }
}

/* ---- Blocks ---- */

static unsigned size_class(uint64_t size) {
    unsigned index = 0;
    for (uint64_t max = FIRST_CLASS_MAX; size > max && index < BLOCK_CLASSES - 1; index++)
        max *= CLASS_RATIO;
    return index;
}

static weft_status carve(weft_context *context, void *at, bool read_only, struct block *block) {
    struct regions *regions = &context->regions;
    if (!regions->heap && !(regions->heap = calloc(1, sizeof *regions->heap)))
        return error_no_memory("a region");
    if (at)
        vacate(context, (uintptr_t)at, block->size);
    struct chunk_pool *pool = &regions->heap->pools[at != NULL][read_only][size_class(block->size)];
    struct chunk *chunk = pool->open;
    weft_status status = WEFT_OK;
    if (!chunk || block->size > chunk->size - chunk->used) {
        if ((status = chunk_add(context, pool, block->size, !at, &chunk)) != WEFT_OK)
            return status;
        chunk->read_only = read_only;
        if (chunk->size > block->size)
            pool_set_open(context, pool, chunk);
    }
    block->offset = chunk->offset + chunk->used;
    if (chunk->base)
        block->base = chunk->base + chunk->used;
    else
        status = map_memory(chunk->file->fd, block->offset, block->size, at, &block->base);
    if (status != WEFT_OK) {
        chunk_drop_if_empty(context, chunk);
        return status;
    }
    block->chunk = chunk;
    chunk->used += block->size;
    list_append(&chunk->blocks, &block->node);
    return WEFT_OK;
}

weft_status heap_allocate(weft_context *context, uint64_t length, void *at, bool read_only,
                          struct block *block) {
    if (length > FILE_SIZE_MAX)
        return error_no_memory("a region of that length");
    *block = (struct block){.size = round_up(max_u64(length, 1), (uint64_t)getpagesize())};
    pthread_mutex_lock(&context->regions.lock);
    weft_status status = carve(context, at, read_only, block);
    pthread_mutex_unlock(&context->regions.lock);
    return status == WEFT_ERR_UNSUPPORTED ? map_memory(-1, 0, block->size, at, &block->base)
                                          : status;
}

static bool is_one_resident_page(const struct block *block) {
    unsigned char state;
    return block->size == (uint64_t)getpagesize() && mincore(block->base, 1, &state) == 0 &&
           (state & 1);
}

static void discard_later(struct zeroed_run *run, const struct block *block) {
    uint64_t end = block->offset + block->size;
    if (run->chunk == block->chunk && run->end - run->start < HEAP_ZEROED_MAX &&
        (block->offset == run->end || end == run->start)) {
        run->start = min_u64(run->start, block->offset);
        run->end = max_u64(run->end, end);
        return;
    }
    if (run->chunk)
        segment_discard(run->chunk->file->fd, run->start, run->end - run->start);
    *run = (struct zeroed_run){block->chunk, block->offset, end};
}

void heap_release(weft_context *context, struct block *block) {
    struct chunk *chunk = block->chunk;
    if (!chunk) {
        segment_unmap(block->base, block->size);
        return;
    }
    /* The pages go, however long peers keep their mappings. That may take long, so no lock. */
    if (block->made_private)
        segment_make_shared(chunk->file->fd, block->offset, block->base, block->size);
    bool zeroed = !block->made_private && is_one_resident_page(block);
    if (zeroed)
        memset(block->base, 0, block->size);
    else
        segment_discard(chunk->file->fd, block->offset, block->size);
    pthread_mutex_lock(&context->regions.lock);
    if (zeroed)
        discard_later(&context->regions.heap->zeroed, block);
    if (!chunk->base)
        segment_unmap(block->base, block->size);
    list_remove(&block->node);
    chunk_drop_if_empty(context, chunk);
    pthread_mutex_unlock(&context->regions.lock);
}

void heap_free(struct regions *regions) {
    struct heap *heap = regions->heap;
    if (!heap)
        return;
    for (size_t i = 0; i < heap->files.capacity; i++) {
        struct heap_file *file = heap->files.slots[i].value;
        if (!file)
            continue;
        LIST_EACH (node, &file->chunks) {
            segment_unmap(chunk_of(node)->base, chunk_of(node)->size);
            free(chunk_of(node));
        }
        file_close(file);
    }
    map_free(&heap->files);
    free(heap);
}

struct place block_place(const struct block *block) {
    const struct chunk *chunk = block->chunk;
    return (struct place){chunk->file->number, chunk->read_only, chunk->offset, chunk->size,
                          block->offset};
}

int block_fd(const struct block *block) {
    return block->chunk->file->fd;
}

void block_make_private(struct block *block) {
    segment_make_private(block_fd(block), block->offset, block->base, block->size);
    block->made_private = true;
}
