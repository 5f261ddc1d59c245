/* Describes the blocks of a buffer, and stages those that are not contiguous. */
#include "frontend/mpi/buffer.h"

/* ---- Staging memory. Fresh pages would cost more than the packing, so two areas are kept. ---- */

enum { SMALLEST_KEPT = 64 << 10, LARGEST_KEPT = 64 << 20 };

static struct spare {
    char *memory;
    size_t size;
} spares[2];

static struct spare staging_take(size_t size) {
    struct spare taken = {0};
    if (size >= SMALLEST_KEPT) {
        lock();
        for (size_t i = 0; i < COUNT_OF(spares) && !taken.memory; i++) {
            if (spares[i].size >= size) {
                taken = spares[i];
                spares[i] = (struct spare){0};
            }
        }
        unlock();
    }
    return taken.memory ? taken : (struct spare){malloc(size ? size : 1), size};
}

static void staging_give_back(struct spare given) {
    if (given.size >= SMALLEST_KEPT && given.size <= LARGEST_KEPT) {
        lock();
        struct spare *smaller = &spares[spares[1].size < spares[0].size];
        if (smaller->size < given.size) {
            struct spare displaced_spare = *smaller;
            *smaller = given;
            given = displaced_spare;
        }
        unlock();
    }
    free(given.memory);
}

void staging_close(void) {
    for (size_t i = 0; i < COUNT_OF(spares); i++) {
        free(spares[i].memory);
        spares[i] = (struct spare){0};
    }
}

/* ---- Describing ---- */

static bool is_valid(const struct block *block) {
    return block->count >= 0 && block->address != MPI_IN_PLACE &&
           (block->address || block->type.start || !block_bytes(block));
}

int buffer_describe(struct buffer *buffer, const void *base, MPI_Count count, MPI_Datatype type) {
    struct block *block = buffer->blocks = &buffer->only;
    buffer->block_count = 1;
    *block = (struct block){.address = (char *)base, .count = count};
    /* MPICH lets a block of no elements have no type. */
    if (count && (!datatype_read(type, &block->type) || !is_valid(block)))
        return DECLINED;
    buffer->data = displaced(base, block->type.start);
    return MPI_SUCCESS;
}

int buffer_describe_list(struct buffer *buffer, const struct side *side, int count,
                         const int *peers) {
    if (!count)
        return MPI_SUCCESS;
    if (side->base == MPI_IN_PLACE || (side->listed && !side->counts.values))
        return DECLINED;
    buffer->blocks = malloc((size_t)count * (sizeof(struct block) + 2 * sizeof(uint64_t)));
    if (!buffer->blocks)
        return MPI_ERR_NO_MEM;
    buffer->block_count = count;
    buffer->lengths = (uint64_t *)(buffer->blocks + count);
    buffer->offsets = (int64_t *)(buffer->lengths + count);
    buffer->data = (char *)side->base;
    struct datatype type = {0};
    for (int i = 0; i < count; i++) {
        struct block *block = &buffer->blocks[i];
        *block = (struct block){.count = side->listed ? number_at(side->counts, i) : side->count};
        buffer->lengths[i] = 0;
        buffer->offsets[i] = 0;
        if (peers && peers[i] == MPI_PROC_NULL)
            block->count = 0;
        if (!block->count)
            continue;
        MPI_Datatype handle = side->types ? side->types[i] : side->type;
        if (((!handle || handle != type.handle) && !datatype_read(handle, &type)) ||
            (side->listed && !side->displacements.values))
            return DECLINED;
        int64_t offset = side->listed ? number_at(side->displacements, i) : i * side->count;
        offset *= side->types ? 1 : type.extent;
        block->type = type;
        block->address = displaced(side->base, offset);
        if (!is_valid(block))
            return DECLINED;
        buffer->lengths[i] = block_bytes(block);
        buffer->offsets[i] = offset + type.start;
    }
    return MPI_SUCCESS;
}

bool buffer_is_contiguous(const struct buffer *buffer) {
    for (int i = 0; i < buffer->block_count; i++) {
        const struct block *block = &buffer->blocks[i];
        if (block_bytes(block) && !is_contiguous(&block->type, block->count))
            return false;
    }
    return true;
}

int buffer_stage(struct buffer *buffer) {
    if (buffer->staging || !buffer->block_count)
        return MPI_SUCCESS;
    uint64_t size = 0;
    for (int i = 0; i < buffer->block_count; i++) {
        const struct block *block = &buffer->blocks[i];
        if (buffer->offsets)
            buffer->offsets[i] = (int64_t)size;
        size += buffer->padded ? (uint64_t)(block->count * block->type.extent) : block_bytes(block);
    }
    struct spare taken = staging_take(size);
    if (!taken.memory)
        return MPI_ERR_NO_MEM;
    buffer->data = buffer->staging = taken.memory;
    buffer->staging_size = taken.size;
    return MPI_SUCCESS;
}

static bool is_derived(const struct block *block) {
    return block->count && !basic_type_of(block->type.handle)->layout.handle;
}

/* MPI_Type_dup would call the program's attribute callbacks. */
int buffer_hold_types(struct buffer *buffer) {
    if (!buffer->staging || buffer->holds_types)
        return MPI_SUCCESS;
    buffer->holds_types = true;
    int code = MPI_SUCCESS;
    for (int i = 0; i < buffer->block_count; i++) {
        struct block *block = &buffer->blocks[i];
        if (!is_derived(block))
            continue;
        code = code ? code : PMPI_Type_contiguous(1, block->type.handle, &block->type.handle);
        code = code ? code : PMPI_Type_commit(&block->type.handle);
        if (code != MPI_SUCCESS)
            block->count = 0;
    }
    return code;
}

void buffer_free(struct buffer *buffer) {
    for (int i = 0; buffer->holds_types && i < buffer->block_count; i++)
        if (is_derived(&buffer->blocks[i]))
            PMPI_Type_free(&buffer->blocks[i].type.handle);
    if (buffer->staging)
        staging_give_back((struct spare){buffer->staging, buffer->staging_size});
    if (buffer->lengths)
        free(buffer->blocks);
}

/* ---- Copying. The MPI does it, since the program's memory may be a GPU's. ---- */

static char *staged_block(const struct buffer *buffer, int index) {
    return buffer->staging + (buffer->offsets ? buffer->offsets[index] : 0);
}

static uint64_t staged_bytes(const struct buffer *buffer, int index) {
    return buffer->lengths ? buffer->lengths[index] : block_bytes(&buffer->blocks[index]);
}

int buffer_pack(const struct buffer *buffer) {
    int code = MPI_SUCCESS;
    for (int i = 0; buffer->staging && i < buffer->block_count && code == MPI_SUCCESS; i++) {
        const struct block *block = &buffer->blocks[i];
        if (staged_bytes(buffer, i))
            code =
                datatype_pack(&block->type, block->address, block->count, staged_block(buffer, i));
    }
    return code;
}

/* Leaves the padding of the program's pairs as it is. */
static int unpack_padded(const struct block *block, const char *staging) {
    char packed[1024];
    MPI_Count most = (MPI_Count)sizeof packed / block->type.size;
    int code = MPI_SUCCESS;
    for (MPI_Count done = 0; done < block->count && code == MPI_SUCCESS; done += most) {
        MPI_Count count = block->count - done < most ? block->count - done : most;
        MPI_Count offset = done * block->type.extent;
        code = datatype_pack(&block->type, staging + offset, count, packed);
        code = code ? code : datatype_unpack(&block->type, block->address + offset, count, packed);
    }
    return code;
}

int buffer_unpack_block(const struct buffer *buffer, int index, uint64_t length) {
    const struct block *block = &buffer->blocks[index];
    if (!buffer->staging || !length)
        return MPI_SUCCESS;
    if (buffer->padded)
        return unpack_padded(block, buffer->staging);
    return datatype_unpack(&block->type, block->address, (MPI_Count)length / block->type.size,
                           staged_block(buffer, index));
}

int buffer_unpack(const struct buffer *buffer) {
    int code = MPI_SUCCESS;
    for (int i = 0; buffer->staging && i < buffer->block_count && code == MPI_SUCCESS; i++)
        code = buffer_unpack_block(buffer, i, staged_bytes(buffer, i));
    return code;
}

int buffer_copy_block(const struct buffer *to, const struct buffer *from, int index) {
    const struct block *target = &to->blocks[index];
    const struct block *source = &from->blocks[index];
    bool into_target = is_contiguous(&target->type, target->count);
    bool from_source = is_contiguous(&source->type, source->count);
    char *packed = from_source   ? displaced(source->address, source->type.start)
                   : into_target ? displaced(target->address, target->type.start)
                                 : staged_block(from, index);
    if (from_source && into_target) {
        memmove(displaced(target->address, target->type.start), packed, block_bytes(source));
        return MPI_SUCCESS;
    }
    int code = from_source ? MPI_SUCCESS
                           : datatype_pack(&source->type, source->address, source->count, packed);
    return code || into_target
               ? code
               : datatype_unpack(&target->type, target->address, target->count, packed);
}
