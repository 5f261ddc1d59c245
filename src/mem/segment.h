/* Shared memory that has no name: a sealed memfd. It leaves no file, needs no /dev/shm, cannot be
 * shrunk under those who map it, and is not inherited by a forked child. */
#pragma once

#include <weft/core.h>

/* A recorded descriptor (see base/fd.h) of `size` zero bytes. */
weft_status segment_create(const char *name, uint64_t size, int *fd);
/* Maps all of a segment, which may be a peer's. It must have at least `*size` bytes; on return
 * `*size` is what was mapped. The descriptor is not needed afterwards. */
weft_status segment_map(int fd, void **base, uint64_t *size);
void segment_unmap(void *base, uint64_t size);
/* Frees these pages, which then read as zeros in every shared mapping. */
void segment_discard(int fd, uint64_t offset, uint64_t size);
/* Turns our mapping of the segment's first `size` bytes into private memory with the same contents.
 * Other threads may use it meanwhile. */
void segment_make_private(int fd, void *base, uint64_t size);
