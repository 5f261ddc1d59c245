/* What Weft needs to know of a datatype, and packing. */
#include "frontend/mpi/datatype.h"

#include <limits.h>

struct basic_type basic_types[1 << BASIC_TYPE_BITS];
struct basic_op basic_ops[1 << BASIC_OP_BITS];

/* On a derived type, the attribute says whether it is dense. */
static int dense_key;

/* ---- Predefined types and operations ---- */

enum {
    ARITHMETIC = 1 << WEFT_SUM | 1 << WEFT_PRODUCT,
    ORDERED = ARITHMETIC | 1 << WEFT_MIN | 1 << WEFT_MAX,
    LOGICAL = 1 << WEFT_LOGICAL_AND | 1 << WEFT_LOGICAL_OR | 1 << WEFT_LOGICAL_XOR,
    BITWISE = 1 << WEFT_BIT_AND | 1 << WEFT_BIT_OR | 1 << WEFT_BIT_XOR,
    LOCATED = 1 << WEFT_MINLOC | 1 << WEFT_MAXLOC,
    C_INTEGER = ORDERED | LOGICAL | BITWISE,
};

/* How a weft_type follows from a size, which for Fortran's types only the running MPI knows. */
enum family { OPAQUE, SIGNED, UNSIGNED, FLOATING, COMPLEX, C_LONG_DOUBLE, C_LONG_COMPLEX };

static weft_type type_in(enum family family, MPI_Count size) {
    switch (family) {
    case SIGNED:
        return WEFT_I8 + __builtin_ctzll((uint64_t)size);
    case UNSIGNED:
        return WEFT_U8 + __builtin_ctzll((uint64_t)size);
    case FLOATING:
        return size == 4 ? WEFT_F32 : size == 8 ? WEFT_F64 : 0;
    case COMPLEX:
        return size == 8 ? WEFT_COMPLEX_F32 : size == 16 ? WEFT_COMPLEX_F64 : 0;
    case C_LONG_DOUBLE:
        return WEFT_LONG_DOUBLE;
    case C_LONG_COMPLEX:
        return WEFT_COMPLEX_LONG_DOUBLE;
    default:
        return 0;
    }
}

/* Returns the true extent. */
static MPI_Count measure(MPI_Datatype handle, struct datatype *type) {
    MPI_Count lower;
    MPI_Count true_extent = 0;
    *type = (struct datatype){.handle = handle};
    PMPI_Type_size_x(handle, &type->size);
    PMPI_Type_get_extent_x(handle, &lower, &type->extent);
    PMPI_Type_get_true_extent_x(handle, &type->start, &true_extent);
    return true_extent;
}

/* This call's errors go to our own communicator. Those of most calls on types go to the program's
 * handlers, which we must not set even for a moment: MPICH tells unset ones from fatal ones. */
static bool is_available(MPI_Datatype handle) {
    int size;
    return handle != MPI_DATATYPE_NULL && PMPI_Pack_size(1, handle, job.self, &size) == MPI_SUCCESS;
}

static void add_types(enum family family, uint32_t reductions, const MPI_Datatype *handles) {
    for (; *handles; handles++) {
        struct datatype layout;
        if (!is_available(*handles))
            continue;
        MPI_Count true_extent = measure(*handles, &layout);
        layout.dense = true_extent == layout.size;
        MPI_Count value_size = layout.size - (reductions == LOCATED ? (int)sizeof(int) : 0);
        if (layout.size)
            *basic_type_of(*handles) =
                (struct basic_type){layout, type_in(family, value_size), reductions};
    }
}

#define TYPES(...) ((const MPI_Datatype[]){__VA_ARGS__, 0})

/* An MPI that was built without Fortran lacks these. */
static void add_fortran_types(void) {
    add_types(SIGNED, ORDERED | BITWISE,
              TYPES(MPI_INTEGER, MPI_INTEGER1, MPI_INTEGER2, MPI_INTEGER4, MPI_INTEGER8));
    add_types(FLOATING, ORDERED, TYPES(MPI_REAL, MPI_DOUBLE_PRECISION, MPI_REAL4, MPI_REAL8));
    add_types(COMPLEX, ARITHMETIC,
              TYPES(MPI_COMPLEX, MPI_DOUBLE_COMPLEX, MPI_COMPLEX8, MPI_COMPLEX16));
    add_types(OPAQUE, LOGICAL, TYPES(MPI_LOGICAL));
    add_types(OPAQUE, LOCATED, TYPES(MPI_2INTEGER, MPI_2REAL, MPI_2DOUBLE_PRECISION));
    add_types(OPAQUE, 0, TYPES(MPI_CHARACTER));
    add_types(UNSIGNED, LOGICAL, TYPES(MPI_CXX_BOOL));
    add_types(COMPLEX, ARITHMETIC, TYPES(MPI_CXX_FLOAT_COMPLEX, MPI_CXX_DOUBLE_COMPLEX));
}

void datatypes_open(void) {
    const struct basic_op ops[] = {{MPI_SUM, WEFT_SUM},
                                   {MPI_PROD, WEFT_PRODUCT},
                                   {MPI_MIN, WEFT_MIN},
                                   {MPI_MAX, WEFT_MAX},
                                   {MPI_LAND, WEFT_LOGICAL_AND},
                                   {MPI_LOR, WEFT_LOGICAL_OR},
                                   {MPI_LXOR, WEFT_LOGICAL_XOR},
                                   {MPI_BAND, WEFT_BIT_AND},
                                   {MPI_BOR, WEFT_BIT_OR},
                                   {MPI_BXOR, WEFT_BIT_XOR},
                                   {MPI_MINLOC, WEFT_MINLOC},
                                   {MPI_MAXLOC, WEFT_MAXLOC},
                                   {MPI_REPLACE, 0},
                                   {MPI_NO_OP, 0},
                                   {MPI_OP_NULL, 0}};
    for (size_t i = 0; i < COUNT_OF(ops); i++)
        *basic_op_of(ops[i].handle) = ops[i];
    add_types(SIGNED, C_INTEGER,
              TYPES(MPI_INT, MPI_LONG, MPI_LONG_LONG, MPI_SHORT, MPI_SIGNED_CHAR, MPI_INT8_T,
                    MPI_INT16_T, MPI_INT32_T, MPI_INT64_T));
    add_types(FLOATING, ORDERED, TYPES(MPI_DOUBLE, MPI_FLOAT));
    add_types(UNSIGNED, BITWISE, TYPES(MPI_BYTE));
    add_types(OPAQUE, 0, TYPES(MPI_CHAR, MPI_PACKED, MPI_WCHAR));
    add_types(UNSIGNED, C_INTEGER,
              TYPES(MPI_UNSIGNED, MPI_UNSIGNED_LONG, MPI_UNSIGNED_LONG_LONG, MPI_UNSIGNED_SHORT,
                    MPI_UNSIGNED_CHAR, MPI_UINT8_T, MPI_UINT16_T, MPI_UINT32_T, MPI_UINT64_T));
    add_types(SIGNED, ORDERED | BITWISE, TYPES(MPI_AINT, MPI_OFFSET, MPI_COUNT));
    add_types(UNSIGNED, LOGICAL, TYPES(MPI_C_BOOL));
    add_types(COMPLEX, ARITHMETIC, TYPES(MPI_C_FLOAT_COMPLEX, MPI_C_DOUBLE_COMPLEX));
    add_types(SIGNED, LOCATED, TYPES(MPI_2INT, MPI_LONG_INT, MPI_SHORT_INT));
    add_types(FLOATING, LOCATED, TYPES(MPI_FLOAT_INT, MPI_DOUBLE_INT));
    add_types(C_LONG_DOUBLE, ORDERED, TYPES(MPI_LONG_DOUBLE));
    add_types(C_LONG_DOUBLE, LOCATED, TYPES(MPI_LONG_DOUBLE_INT));
    add_types(C_LONG_COMPLEX, ARITHMETIC, TYPES(MPI_C_LONG_DOUBLE_COMPLEX));
    add_fortran_types();
    PMPI_Type_create_keyval(MPI_TYPE_NULL_COPY_FN, MPI_TYPE_NULL_DELETE_FN, &dense_key, NULL);
}

void datatypes_close(void) {
    PMPI_Type_free_keyval(&dense_key);
}

/* ---- Derived types ---- */

enum { LARGEST_PROBED = 1 << 16 };

/* A type with no gap may still list its bytes in another order. Packing their offsets shows that,
 * whatever constructors it was made with. */
static bool packs_in_order(const struct datatype *type) {
    size_t size = (size_t)type->size;
    uint8_t *bytes = malloc(2 * size);
    bool in_order = bytes;
    for (unsigned shift = 0; in_order && (!shift || (size - 1) >> shift); shift += 8) {
        for (size_t at = 0; at < size; at++)
            bytes[at] = (uint8_t)(at >> shift);
        in_order = !datatype_pack(type, displaced(bytes, -type->start), 1, bytes + size) &&
                   !memcmp(bytes, bytes + size, size);
    }
    free(bytes);
    return in_order;
}

/* MPICH's, and the only ones that may be asked of a type from a large-count constructor. */
#if defined(OPEN_MPI) || MPI_VERSION < 4
int PMPI_Type_get_envelope_c(MPI_Datatype, MPI_Count *, MPI_Count *, MPI_Count *, MPI_Count *,
                             int *);
int PMPI_Type_get_contents_c(MPI_Datatype, MPI_Count, MPI_Count, MPI_Count, MPI_Count, int *,
                             MPI_Aint *, MPI_Count *, MPI_Datatype *);
#endif
#pragma weak PMPI_Type_get_envelope_c
#pragma weak PMPI_Type_get_contents_c

/* The lengths of a constructor's arguments. */
struct envelope {
    int combiner;
    MPI_Count ints, addresses, large_counts, types;
};

static struct envelope envelope_of(MPI_Datatype handle) {
    struct envelope found = {.combiner = MPI_COMBINER_NAMED};
    int small[3] = {0};
    if (PMPI_Type_get_envelope_c) {
        PMPI_Type_get_envelope_c(handle, &found.ints, &found.addresses, &found.large_counts,
                                 &found.types, &found.combiner);
        return found;
    }
    PMPI_Type_get_envelope(handle, &small[0], &small[1], &small[2], &found.combiner);
    return (struct envelope){found.combiner, small[0], small[1], 0, small[2]};
}

/* The type of the elements, if the constructor lists them in ascending order, or else a null one.
 */
static MPI_Datatype ascending_element_of(MPI_Datatype outer) {
    enum { MOST_ARGUMENTS = 64 };
    struct envelope made = envelope_of(outer);
    int ints[MOST_ARGUMENTS];
    MPI_Aint addresses[2];
    MPI_Count large_counts[MOST_ARGUMENTS];
    MPI_Datatype handle = MPI_DATATYPE_NULL;
    if ((made.combiner != MPI_COMBINER_CONTIGUOUS && made.combiner != MPI_COMBINER_DUP &&
         made.combiner != MPI_COMBINER_RESIZED && made.combiner != MPI_COMBINER_SUBARRAY) ||
        made.ints > MOST_ARGUMENTS || made.large_counts > MOST_ARGUMENTS)
        return handle;
    if (PMPI_Type_get_contents_c)
        PMPI_Type_get_contents_c(outer, made.ints, made.addresses, made.large_counts, 1, ints,
                                 addresses, large_counts, &handle);
    else
        PMPI_Type_get_contents(outer, (int)made.ints, (int)made.addresses, 1, ints, addresses,
                               &handle);
    return handle;
}

/* Whether a type with no gap is a row of dense elements. */
static bool repeats_dense_type(const struct datatype *type) {
    MPI_Datatype handle = ascending_element_of(type->handle);
    struct datatype inner;
    if (handle == MPI_DATATYPE_NULL)
        return false;
    int inner_combiner = envelope_of(handle).combiner;
    bool derived =
        inner_combiner != MPI_COMBINER_NAMED && inner_combiner != MPI_COMBINER_F90_INTEGER &&
        inner_combiner != MPI_COMBINER_F90_REAL && inner_combiner != MPI_COMBINER_F90_COMPLEX;
    if (derived)
        PMPI_Type_commit(&handle);
    bool dense = datatype_read(handle, &inner) && inner.dense &&
                 (inner.size == type->size || inner.extent == inner.size);
    if (derived)
        PMPI_Type_free(&handle);
    return dense;
}

bool datatype_read(MPI_Datatype handle, struct datatype *type) {
    if (!handle || handle == MPI_DATATYPE_NULL)
        return false;
    const struct basic_type *basic = basic_type_of(handle);
    if (basic->layout.handle) {
        *type = basic->layout;
        return true;
    }
    MPI_Count true_extent = measure(handle, type);
    if (true_extent != type->size || !type->size)
        return true;
    void *dense = NULL;
    int known = false;
    PMPI_Type_get_attr(handle, dense_key, &dense, &known);
    if (!known) {
        bool found =
            repeats_dense_type(type) || (type->size <= LARGEST_PROBED && packs_in_order(type));
        dense = found ? &dense_key : NULL;
        PMPI_Type_set_attr(handle, dense_key, dense);
    }
    type->dense = dense;
    return true;
}

/* ---- Packing ---- */

/* MPI_Pack counts bytes in an int, so a larger element goes as a message to this process. */
static int convert_huge(const struct datatype *type, void *element, void *packed, bool packing) {
    enum { PIECE = 1 << 30 };
    static atomic_uint tags;
    int tag = (int)(tags++ % 32768);
    MPI_Datatype parts[2] = {MPI_DATATYPE_NULL, MPI_BYTE};
    MPI_Datatype bytes;
    const int counts[2] = {(int)(type->size / PIECE), (int)(type->size % PIECE)};
    const MPI_Aint offsets[2] = {0, (MPI_Aint)counts[0] * PIECE};
    PMPI_Type_contiguous(PIECE, MPI_BYTE, &parts[0]);
    PMPI_Type_create_struct(2, counts, offsets, parts, &bytes);
    PMPI_Type_commit(&bytes);
    int code = PMPI_Sendrecv(packing ? element : packed, 1, packing ? type->handle : bytes, 0, tag,
                             packing ? packed : element, 1, packing ? bytes : type->handle, 0, tag,
                             job.self, MPI_STATUS_IGNORE);
    PMPI_Type_free(&bytes);
    PMPI_Type_free(&parts[0]);
    return code;
}

static int convert(const struct datatype *type, char *elements, MPI_Count count, char *packed,
                   bool packing) {
    int code = MPI_SUCCESS;
    while (count > 0 && type->size && code == MPI_SUCCESS) {
        MPI_Count most = INT_MAX / type->size;
        int piece = !most ? 1 : (int)(count < most ? count : most);
        int bytes = (int)(piece * type->size);
        int position = 0;
        if (!most)
            code = convert_huge(type, elements, packed, packing);
        else if (packing)
            code = PMPI_Pack(elements, piece, type->handle, packed, bytes, &position, job.self);
        else
            code = PMPI_Unpack(packed, bytes, &position, elements, piece, type->handle, job.self);
        elements = displaced(elements, piece * type->extent);
        packed += piece * type->size;
        count -= piece;
    }
    return code;
}

/* Some versions of MPICH refuse to pack at MPI_BOTTOM, so the type is moved to another base. */
static int convert_at_bottom(const struct datatype *type, MPI_Count count, char *packed,
                             bool packing) {
    struct datatype moved = *type;
    const MPI_Aint offset = -(MPI_Aint)type->start;
    PMPI_Type_create_hindexed_block(1, 1, &offset, type->handle, &moved.handle);
    PMPI_Type_commit(&moved.handle);
    int code = convert(&moved, displaced(NULL, type->start), count, packed, packing);
    PMPI_Type_free(&moved.handle);
    return code;
}

int datatype_pack(const struct datatype *type, const void *from, MPI_Count count, void *packed) {
    return from || !count ? convert(type, (char *)from, count, packed, true)
                          : convert_at_bottom(type, count, packed, true);
}

int datatype_unpack(const struct datatype *type, void *to, MPI_Count count, const void *packed) {
    return to || !count ? convert(type, to, count, (char *)packed, false)
                        : convert_at_bottom(type, count, (char *)packed, false);
}
