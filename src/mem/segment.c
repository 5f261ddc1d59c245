/* Segments, made and mapped. */
#include "mem/segment.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"

enum { PRIVATE_STEP = 2 * MIB }; /* that much is held twice meanwhile */

weft_status segment_create(const char *name, uint64_t size, int *fd) {
    fd_begin();
    *fd = fd_end(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (*fd >= 0 && ftruncate(*fd, (off_t)size) == 0 &&
        fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        return WEFT_OK;
    fd_close(fd);
    return error_errno("cannot make %" PRIu64 " bytes of shared memory with memfd_create", size);
}

weft_status segment_map(int fd, void **base, uint64_t *size) {
    struct stat file;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || fstat(fd, &file) != 0)
        return error_errno("cannot examine a segment of shared memory");
    if (!(seals & F_SEAL_SHRINK) || (uint64_t)file.st_size < *size)
        return error_set(WEFT_ERR_INVALID, "a segment of shared memory is too small or not sealed");
    void *mapped = mmap(NULL, (size_t)file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED)
        return error_errno("cannot map %jd bytes of shared memory", (intmax_t)file.st_size);
    (void)madvise(mapped, (size_t)file.st_size, MADV_DONTFORK);
    *base = mapped;
    *size = (uint64_t)file.st_size;
    return WEFT_OK;
}

void segment_unmap(void *base, uint64_t size) {
    if (base)
        munmap(base, size);
}

void segment_discard(int fd, uint64_t offset, uint64_t size) {
    if (size)
        (void)fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)size);
}

/* Not by adding or or-ing 0, which a compiler may turn into a load. */
static void write_unchanged(_Atomic char *byte) {
    char seen = atomic_load(byte);
    while (!atomic_compare_exchange_weak(byte, &seen, seen))
        continue;
}

/* A private mapping follows the segment until a page is written, so each page that holds data is
 * written, with no change. Discarding spares such copies. */
void segment_make_private(int fd, void *base, uint64_t size) {
    const uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    const int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    if (mmap(base, size, PROT_READ | PROT_WRITE, flags, fd, 0) == MAP_FAILED)
        return;
    (void)madvise(base, size, MADV_DONTFORK);
    for (off_t data = 0; (data = lseek(fd, data, SEEK_DATA)) >= 0 && (uint64_t)data < size;) {
        uint64_t start = (uint64_t)data / PRIVATE_STEP * PRIVATE_STEP;
        uint64_t end = min_u64(start + PRIVATE_STEP, size);
        for (uint64_t at = start; at < end; at += page)
            write_unchanged((_Atomic char *)base + at);
        segment_discard(fd, start, end - start);
        data = (off_t)end;
    }
}
