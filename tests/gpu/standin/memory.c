/* The stand-in's memory. A device's addresses lie in an arena that is never mapped. The bytes are
 * in a memfd, which is mapped elsewhere, and which other processes open through /proc. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "gpu/standin/state.h"

#define ARENA_SIZE ((uint64_t)8 << 30)

struct handle {
    pid_t pid;
    int fd, device;
    uint64_t inode, base, size;
};

struct block {
    struct block *next; /* by address */
    CUdeviceptr base;
    uint64_t size, id;
    char *bytes;
    enum kind kind;
    CUcontext context;
    int fd;
    bool prompt;
    struct handle origin; /* of an import */
    unsigned opens;
};

static struct block *blocks;
static CUdeviceptr arena;
static uint64_t ids;
static _Atomic unsigned mapped, maps;

static struct block *block_at(CUdeviceptr address) {
    struct block *block = blocks;
    while (block && address - block->base >= block->size)
        block = block->next;
    return block;
}

struct resolved resolve(CUdeviceptr address, size_t size) {
    const struct block *block = block_at(address);
    if (!block)
        return (struct resolved){arena && address - arena < ARENA_SIZE ? NULL : (char *)address,
                                 PAGEABLE, NULL};
    uint64_t offset = address - block->base;
    return (struct resolved){size <= block->size - offset ? block->bytes + offset : NULL,
                             block->kind, block->kind >= DEVICE ? block->context : NULL};
}

static CUdeviceptr lowest_gap(uint64_t size) {
    if (!arena)
        arena = (uintptr_t)mmap(NULL, ARENA_SIZE, PROT_NONE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CUdeviceptr at = arena;
    for (const struct block *block = blocks; block; block = block->next)
        if (block->kind >= DEVICE && block->base - at < size)
            at = round_up(block->base + block->size, 512);
    return at + size <= arena + ARENA_SIZE ? at : 0;
}

/* It takes the descriptor, or for -1 makes memory, which is not zeroed. */
static CUresult add(CUdeviceptr *base, uint64_t size, enum kind kind, int fd) {
    if (!size)
        return INVALID_VALUE;
    CUdeviceptr gap = size > ARENA_SIZE ? 0 : lowest_gap(size);
    if (!gap)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (fd < 0 && ((fd = memfd_create("standin", MFD_CLOEXEC)) < 0 || ftruncate(fd, (off_t)size)))
        abort();
    char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    struct block *block = malloc(sizeof *block);
    if (bytes == MAP_FAILED || !block)
        abort();
    if (kind != IMPORTED)
        memset(bytes, 0xdb, min_u64(size, 64 * KIB));
    *base = kind >= DEVICE ? gap : (uintptr_t)bytes;
    struct block **place = &blocks;
    while (*place && (*place)->base < *base)
        place = &(*place)->next;
    *block = (struct block){*place, *base, size, ++ids, bytes, kind, current(), .fd = fd};
    *place = block;
    return CUDA_SUCCESS;
}

static CUresult drop(CUdeviceptr base, enum kind first, enum kind last) {
    stall();
    struct block **place = &blocks;
    while (*place && (*place)->base != base)
        place = &(*place)->next;
    struct block *block = *place;
    if (!block || block->kind < first || block->kind > last)
        return INVALID_VALUE;
    if (block->opens && --block->opens)
        return CUDA_SUCCESS;
    mapped -= block->kind == IMPORTED;
    *place = block->next;
    munmap(block->bytes, block->size);
    close(block->fd);
    free(block);
    return CUDA_SUCCESS;
}

void drop_memory(CUcontext context) {
    for (struct block *block = blocks, *next; block; block = next) {
        next = block->next;
        block->opens = 0;
        if (block->context == context)
            drop(block->base, PINNED, IMPORTED);
    }
}

DEFINE(cuMemAlloc_v2, NEEDS_NO_CAPTURE, (CUdeviceptr * base, size_t size), (base, size)) {
    stall();
    return add(base, size, DEVICE, -1);
}

DEFINE(cuMemAllocManaged, NEEDS_NO_CAPTURE, (CUdeviceptr * base, size_t size, unsigned flags),
       (base, size, flags)) {
    return flags ? add(base, size, MANAGED, -1) : INVALID_VALUE;
}

DEFINE(cuMemAllocAsync, NEEDS_CONTEXT, (CUdeviceptr * base, size_t size, CUstream stream),
       (base, size, stream)) {
    (void)stream;
    return add(base, size, POOLED, -1);
}

DEFINE(cuMemHostAlloc, NEEDS_NO_CAPTURE, (void **base, size_t size, unsigned flags),
       (base, size, flags)) {
    stall();
    return flags < 8 ? add((CUdeviceptr *)base, size, PINNED, -1) : INVALID_VALUE;
}

DEFINE(cuMemFree_v2, NEEDS_NO_CAPTURE, (CUdeviceptr base), (base)) {
    return drop(base, MANAGED, POOLED);
}

DEFINE(cuMemFreeHost, NEEDS_NO_CAPTURE, (void *base), (base)) {
    return drop((uintptr_t)base, PINNED, PINNED);
}

static CUresult attribute(const struct block *block, CUpointer_attribute name, void *value) {
    enum kind kind = block ? block->kind : PAGEABLE;
    if (name == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
        *(unsigned *)value = kind >= MANAGED ? CU_MEMORYTYPE_DEVICE : kind == PINNED;
    else if (name == CU_POINTER_ATTRIBUTE_IS_MANAGED)
        *(unsigned *)value = kind == MANAGED;
    else if (name == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
        *(bool *)value = block && block->prompt;
    else if (name == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)
        *(bool *)value = kind == DEVICE;
    else if (name == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        *(int *)value = block ? block->context->device : -2;
    else if (name == CU_POINTER_ATTRIBUTE_CONTEXT)
        *(CUcontext *)value = block && kind != POOLED ? block->context : NULL;
    else if (name == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
        *(CUdeviceptr *)value = block ? block->base : 0;
    else if (name == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
        *(size_t *)value = block ? block->size : 0;
    else if (name == CU_POINTER_ATTRIBUTE_BUFFER_ID)
        *(unsigned long long *)value = block ? block->id : 0;
    else
        return INVALID_VALUE;
    return CUDA_SUCCESS;
}

DEFINE(cuPointerGetAttributes, NEEDS_START,
       (unsigned count, CUpointer_attribute *names, void **values, CUdeviceptr address),
       (count, names, values, address)) {
    CUresult result = fault;
    for (unsigned i = 0; i < count && !result; i++)
        result = attribute(block_at(address), names[i], values[i]);
    return result;
}

DEFINE(cuPointerSetAttribute, NEEDS_CONTEXT,
       (const void *value, CUpointer_attribute name, CUdeviceptr address), (value, name, address)) {
    stall();
    struct block *block = block_at(address);
    if (!block || name != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
        return INVALID_VALUE;
    block->prompt = *(const bool *)value;
    return CUDA_SUCCESS;
}

DEFINE(cuMemGetHandleForAddressRange, NEEDS_CONTEXT,
       (void *fd, CUdeviceptr base, size_t size, CUmemRangeHandleType type,
        unsigned long long flags),
       (fd, base, size, type, flags)) {
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    if (type != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD || flags || !size || (base | size) % page ||
        base - arena >= ARENA_SIZE)
        return INVALID_VALUE;
    /* No kernel takes it for a dma-buf. It names its range, for a simulated NIC. */
    *(int *)fd = memfd_create("standin", MFD_CLOEXEC);
    return write(*(int *)fd, &base, sizeof base) == sizeof base ? CUDA_SUCCESS : NOT_SUPPORTED;
}

/* ---- IPC ---- */

static uint64_t inode_of(int fd) {
    struct stat about;
    return fstat(fd, &about) ? 0 : about.st_ino;
}

DEFINE(cuIpcGetMemHandle, NEEDS_CONTEXT, (CUipcMemHandle * out, CUdeviceptr base), (out, base)) {
    const struct block *block = block_at(base);
    if (!block || block->kind != DEVICE || block->base != base)
        return INVALID_VALUE;
    if (block->context != current())
        return INVALID_CONTEXT;
    struct handle handle = {getpid(), block->fd,  current()->device, inode_of(block->fd),
                            base,     block->size};
    memset(out, 0, sizeof *out);
    memcpy(out, &handle, sizeof handle);
    return CUDA_SUCCESS;
}

DEFINE(cuIpcOpenMemHandle_v2, NEEDS_NO_CAPTURE,
       (CUdeviceptr * base, CUipcMemHandle given, unsigned flags), (base, given, flags)) {
    struct handle handle;
    memcpy(&handle, &given, sizeof handle);
    if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        return INVALID_VALUE;
    if (handle.pid == getpid())
        return INVALID_CONTEXT;
    if (!has_peer_access(current()->device, handle.device))
        return NO_PEER_ACCESS;
    for (struct block *old = blocks; old; old = old->next) {
        if (old->origin.pid != handle.pid || old->context != current() ||
            old->origin.base >= handle.base + handle.size ||
            handle.base >= old->origin.base + old->size)
            continue;
        if (old->origin.inode != handle.inode)
            return ALREADY_MAPPED;
        old->opens++;
        *base = old->base;
        return CUDA_SUCCESS;
    }
    char path[64];
    (void)snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0 || inode_of(fd) != handle.inode || add(base, handle.size, IMPORTED, fd)) {
        close(fd);
        return INVALID_HANDLE;
    }
    block_at(*base)->origin = handle;
    block_at(*base)->opens = 1;
    mapped++;
    maps++;
    return CUDA_SUCCESS;
}

DEFINE(cuIpcCloseMemHandle, NEEDS_NO_CAPTURE, (CUdeviceptr base), (base)) {
    return drop(base, IMPORTED, IMPORTED);
}

unsigned standin_mapped(void) {
    return mapped;
}

unsigned standin_maps(void) {
    return maps;
}
