/* The memory of a context's allocated regions. It lies in one sparse segment, the heap's file. The
 * owner and its peers map a chunk of that at a time, and a region gets a block of a chunk.
 *
 * No offset of a file is ever used twice. So a peer that is late with its copy, or keeps a pointer,
 * cannot reach a later region. A freed block's pages go back to the kernel. */
#pragma once

#include <weft/core.h>

#include "base/list.h"

struct regions;

#define HEAP_ZEROED_MAX (256 * KIB) /* what a heap may keep of its freed blocks */

/* Where a peer finds a block. Only a limit on the size of files makes a heap need several. */
struct place {
    uint32_t file;
    bool read_only; /* the whole chunk, for peers */
    uint64_t chunk_offset, chunk_size;
    uint64_t offset; /* in the file */
};

struct block {
    char *base; /* NULL if there is no block */
    uint64_t size;
    struct chunk *chunk; /* NULL if no segment could be had: then peers cannot map it */
    uint64_t offset;     /* in the chunk's file */
    bool made_private;
    struct list node; /* in the chunk */
};

/* What fetches the descriptor of a file. */
static inline uint64_t heap_token(uint32_t file) {
    return 0xc6a1d2e900000000U | file;
}

/* These take the regions' lock. The memory is zeroed whole pages, at `at` unless that is NULL. */
weft_status heap_allocate(weft_context *context, uint64_t length, void *at, bool read_only,
                          struct block *block);
void heap_release(weft_context *context, struct block *block);
/* Once it has no blocks, and the async thread has stopped. */
void heap_free(struct regions *regions);

/* These need no lock, and are for a block that has a chunk. */
struct place block_place(const struct block *block);
int block_fd(const struct block *block);
/* Keeps its address and contents, but takes it out of the peers' reach. */
void block_make_private(struct block *block);
