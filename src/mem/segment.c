/* Segments, made and mapped. */
#include "mem/segment.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"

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
