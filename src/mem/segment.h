/* Shared memory that has no name: a sealed memfd. It leaves no file, needs no /dev/shm, cannot be
 * shrunk under those who map it, and is not inherited by a forked child. */
#pragma once

#include <stdbool.h>
#include <weft/core.h>

/* The size of the largest segment that RLIMIT_FSIZE allows. Only pages in use take memory. */
uint64_t segment_size_max(void);
/* A recorded descriptor (see base/fd.h) of `size` zero bytes. */
weft_status segment_create(const char *name, uint64_t size, int *fd);
/* Maps all of a segment, which may be a peer's. It must have at least `*size` bytes; on return
 * `*size` is what was mapped. The descriptor is not needed afterwards. */
weft_status segment_map(int fd, void **base, uint64_t *size);
/* Maps a part, whose offset is that of a page. */
weft_status segment_map_range(int fd, uint64_t offset, uint64_t size, bool writable, void **base);
void segment_unmap(void *base, uint64_t size);
/* Frees these pages, which then read as zeros in every shared mapping. */
void segment_discard(int fd, uint64_t offset, uint64_t size);
/* The same, by a mapping of them. */
void segment_discard_mapped(void *base, uint64_t size);
/* Turns our mapping of these pages into private memory with the same contents. Other threads may
 * use it meanwhile. */
void segment_make_private(int fd, uint64_t offset, void *base, uint64_t size);
/* Frees that memory, and maps the segment's pages there again. */
void segment_make_shared(int fd, uint64_t offset, void *base, uint64_t size);
