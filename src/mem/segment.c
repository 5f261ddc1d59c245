/* Segments, made and mapped. */
#include "mem/segment.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"

enum { PRIVATE_STEP = 2 * MIB }; /* that much is held twice meanwhile */

uint64_t segment_size_max(void) {
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(RLIMIT_FSIZE, &limit);
    return min_u64(limit.rlim_cur, INT64_MAX);
}

weft_status segment_create(const char *name, uint64_t size, int *fd) {
    if (size > segment_size_max()) { /* ftruncate() would raise SIGXFSZ */
        *fd = -1;
        errno = EFBIG;
        return error_errno("cannot make %" PRIu64 " bytes of shared memory under ulimit -f", size);
    }
    fd_begin();
    *fd = fd_end(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (*fd >= 0 && ftruncate(*fd, (off_t)size) == 0 &&
        fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        return WEFT_OK;
    fd_close(fd);
    return error_errno("cannot make %" PRIu64 " bytes of shared memory with memfd_create", size);
}

/* Sees to it that the segment has these bytes and keeps them, and gives its whole size. */
static weft_status examine(int fd, uint64_t offset, uint64_t size, uint64_t *whole) {
    struct stat file;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || fstat(fd, &file) != 0)
        return error_errno("cannot examine a segment of shared memory");
    *whole = (uint64_t)file.st_size;
    if (!(seals & F_SEAL_SHRINK) || offset > *whole || size > *whole - offset)
        return error_set(WEFT_ERR_INVALID, "a segment of shared memory is too small or not sealed");
    return WEFT_OK;
}

static weft_status map(int fd, uint64_t offset, uint64_t size, bool writable, void **base) {
    void *mapped =
        mmap(NULL, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, (off_t)offset);
    if (mapped == MAP_FAILED)
        return error_errno("cannot map %" PRIu64 " bytes of shared memory", size);
    (void)madvise(mapped, size, MADV_DONTFORK);
    *base = mapped;
    return WEFT_OK;
}

weft_status segment_map(int fd, void **base, uint64_t *size) {
    uint64_t whole = 0;
    weft_status status = examine(fd, 0, *size, &whole);
    if (status == WEFT_OK && (status = map(fd, 0, whole, true, base)) == WEFT_OK)
        *size = whole;
    return status;
}

weft_status segment_map_range(int fd, uint64_t offset, uint64_t size, bool writable, void **base) {
    uint64_t whole;
    weft_status status = examine(fd, offset, size, &whole);
    return status == WEFT_OK ? map(fd, offset, size, writable, base) : status;
}

void segment_unmap(void *base, uint64_t size) {
    if (base)
        munmap(base, size);
}

void segment_discard(int fd, uint64_t offset, uint64_t size) {
    if (size)
        (void)fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)size);
}

void segment_discard_mapped(void *base, uint64_t size) {
    (void)madvise(base, size, MADV_REMOVE);
}

static bool map_over(int fd, uint64_t offset, void *base, uint64_t size, int flags) {
    if (mmap(base, size, PROT_READ | PROT_WRITE, flags | MAP_FIXED, fd, (off_t)offset) ==
        MAP_FAILED)
        return false;
    (void)madvise(base, size, MADV_DONTFORK);
    return true;
}

/* Not by adding or or-ing 0, which a compiler may turn into a load. */
static void write_unchanged(_Atomic char *byte) {
    char seen = atomic_load(byte);
    while (!atomic_compare_exchange_weak(byte, &seen, seen))
        continue;
}

/* A private mapping follows the segment until a page is written, so each page that holds data is
 * written, with no change. Discarding spares such copies. */
void segment_make_private(int fd, uint64_t offset, void *base, uint64_t size) {
    const uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    if (!map_over(fd, offset, base, size, MAP_PRIVATE | MAP_NORESERVE))
        return;
    for (off_t data = (off_t)offset;
         (data = lseek(fd, data, SEEK_DATA)) >= 0 && (uint64_t)data - offset < size;) {
        uint64_t start = ((uint64_t)data - offset) / PRIVATE_STEP * PRIVATE_STEP;
        uint64_t end = min_u64(start + PRIVATE_STEP, size);
        for (uint64_t at = start; at < end; at += page)
            write_unchanged((_Atomic char *)base + at);
        segment_discard(fd, offset + start, end - start);
        data = (off_t)(offset + end);
    }
}

void segment_make_shared(int fd, uint64_t offset, void *base, uint64_t size) {
    if (!map_over(fd, offset, base, size, MAP_SHARED))
        (void)madvise(base, size, MADV_DONTNEED);
}
