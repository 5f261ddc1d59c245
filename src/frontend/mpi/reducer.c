/* Reductions that only the MPI can apply: the user's own, in whatever language, and a few on
 * Fortran's types. MPI_Reduce_local calls them as the MPI's own collectives would. */
#include <limits.h>

#include "frontend/mpi/datatype.h"

enum { ALIGNMENT = 16, SMALL_SCRATCH = 1024 };

/* right = left op right, on elements in the program's layout. */
static int reduce_local(const struct reducer *reducer, const char *left, char *right,
                        size_t count) {
    int code = MPI_SUCCESS;
    while (count && code == MPI_SUCCESS) {
        int piece = count < INT_MAX ? (int)count : INT_MAX;
        code = PMPI_Reduce_local(left, right, piece, reducer->type.handle, reducer->op);
        left = displaced(left, piece * reducer->type.extent);
        right = displaced(right, piece * reducer->type.extent);
        count -= (size_t)piece;
    }
    return code;
}

static int load(const struct datatype *type, void *elements, size_t count, const void *packed) {
    if (!is_contiguous(type, (MPI_Count)count))
        return datatype_unpack(type, elements, (MPI_Count)count, packed);
    memcpy(displaced(elements, type->start), packed, count * (size_t)type->size);
    return MPI_SUCCESS;
}

static int store(const struct datatype *type, const void *elements, size_t count, void *packed) {
    if (!is_contiguous(type, (MPI_Count)count))
        return datatype_pack(type, elements, (MPI_Count)count, packed);
    memcpy(packed, displaced(elements, type->start), count * (size_t)type->size);
    return MPI_SUCCESS;
}

/* Lays both operands out as the program would have them. Its function may copy whole structs, so
 * each element has room for its padding too. */
static int reduce_in_scratch(const struct reducer *reducer, void *out, const void *left,
                             const void *right, size_t count) {
    const struct datatype *type = &reducer->type;
    MPI_Count start;
    MPI_Count true_extent;
    PMPI_Type_get_true_extent_x(type->handle, &start, &true_extent);
    MPI_Count step = llabs(type->extent);
    MPI_Count below = (start > 0 && start < step ? start : 0) - start +
                      (type->extent < 0 ? step * (MPI_Count)(count - 1) : 0);
    size_t room = ((size_t)step * (count + 1) + (size_t)true_extent + 2 * ALIGNMENT) & -ALIGNMENT;
    _Alignas(ALIGNMENT) char small[SMALL_SCRATCH];
    char *scratch = 2 * room <= sizeof small ? small : malloc(2 * room);
    if (!scratch)
        return MPI_ERR_NO_MEM;
    char *first = displaced(scratch, (below + ALIGNMENT - 1) & -ALIGNMENT);
    char *second = displaced(first, (MPI_Count)room);
    int code = load(type, first, count, left);
    code = code ? code : load(type, second, count, right);
    code = code ? code : reduce_local(reducer, first, second, count);
    code = code ? code : store(type, second, count, out);
    if (scratch != small)
        free(scratch);
    return code;
}

void reducer_apply(void *out, const void *left, const void *right, size_t count, void *user) {
    struct reducer *reducer = user;
    const struct datatype *type = &reducer->type;
    uintptr_t alignment = (uintptr_t)((type->size | ALIGNMENT) & -(type->size | ALIGNMENT));
    int code;
    if (type->dense && type->extent == type->size && !type->start && out != left &&
        ((uintptr_t)out | (uintptr_t)left) % alignment == 0) {
        if (out != right)
            memcpy(out, right, count * (size_t)type->size);
        code = reduce_local(reducer, left, out, count);
    } else {
        code = reduce_in_scratch(reducer, out, left, right, count);
    }
    if (code != MPI_SUCCESS)
        reducer->code = code;
}
