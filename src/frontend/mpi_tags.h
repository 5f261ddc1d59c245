/* How the MPIs pack a rank, a tag and a communicator into the 64 bits of UCP's and libfabric's
 * tags. Only reports and traces read them, so a build with another layout is merely misreported. */
#pragma once

#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <weft/core.h>

#include "frontend/mpi_names.h"

/* Intel MPI, MVAPICH and Cray's MPI descend from MPICH. */
enum mpi_family { NO_MPI, OPEN_MPI, MPICH, INTEL_MPI };

/* The library that holds this code: an MPI itself, or a component of Open MPI's. */
static inline enum mpi_family mpi_family_of(const void *code) {
    Dl_info info;
    if (!dladdr(code, &info) || !info.dli_fname)
        return NO_MPI;
    const char *slash = strrchr(info.dli_fname, '/');
    const char *file = slash ? slash + 1 : info.dli_fname;
    if (strncmp(file, "libmpi", 6) != 0 && strncmp(file, "mca_pml_", 8) != 0 &&
        strncmp(file, "mca_mtl_", 8) != 0)
        return NO_MPI;
    void *library = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    if (!library)
        return NO_MPI;
    enum mpi_family family = dlsym(library, "ompi_mpi_comm_world")        ? OPEN_MPI
                             : dlsym(library, "I_MPI_Check_image_status") ? INTEL_MPI
                             : dlsym(library, "MPIR_Dup_fn")              ? MPICH
                                                                          : NO_MPI;
    dlclose(library);
    return family;
}

struct bit_field {
    unsigned shift, width;
};

struct mpi_layout {
    bool open_mpi;
    struct bit_field tag, rank, context; /* a rank of no bits travels beside the tag */
    uint64_t protocol;                   /* these bits mark the MPI's acknowledgements and such */
};

/* By Open MPI's pml_ucx_request.h and MPICH's ucx_types.h. */
static inline const struct mpi_layout *mpi_layout_on_ucp(enum mpi_family family) {
    static const struct mpi_layout open_mpi = {true, {40, 24}, {20, 20}, {0, 20}, 0};
    static const struct mpi_layout mpich = {false, {0, 30}, {32, 16}, {48, 16}, 3ULL << 30};
    return family == OPEN_MPI ? &open_mpi : family == MPICH ? &mpich : NULL;
}

/* By mtl_ofi_types.h and ofi_types.h, for a provider that has remote CQ data. Intel MPI's is as
 * version 2021.17 was seen to send. */
static inline const struct mpi_layout *mpi_layout_on_ofi(enum mpi_family family) {
    static const struct mpi_layout open_mpi = {true, {0, 32}, {0, 0}, {34, 29}, 2ULL << 32};
    static const struct mpi_layout mpich = {false, {0, 31}, {0, 0}, {31, 20}, 0x25ULL << 51};
    static const struct mpi_layout intel = {false, {0, 20}, {40, 20}, {20, 20}, 1ULL << 60};
    const struct mpi_layout *const layouts[] = {
        [OPEN_MPI] = &open_mpi, [MPICH] = &mpich, [INTEL_MPI] = &intel};
    return layouts[family];
}

static inline uint64_t bits_of(uint64_t word, struct bit_field field) {
    return word >> field.shift & ((1ULL << field.width) - 1);
}

/* The low bits of MPICH's context say for what, and for which part of the communicator, it is. */
enum { MPICH_COLLECTIVE = 1, MPICH_PART = 0xe, MPICH_CONTEXT_SHIFT = 4 };
enum { COMMUNICATOR_WORLD, COMMUNICATOR_SELF };

static inline uint32_t mpi_communicator_of(const struct mpi_layout *layout, uint64_t tag) {
    return (uint32_t)bits_of(tag, layout->context) >> (layout->open_mpi ? 0 : MPICH_CONTEXT_SHIFT);
}

/* By coll_tags.h, whose tags are negative. */
static inline const char *open_mpi_call(uint64_t negated_tag) {
    static const char *const calls[] = {[10] = "MPI_Allgather",
                                        "MPI_Allgatherv",
                                        "MPI_Allreduce",
                                        "MPI_Alltoall",
                                        "MPI_Alltoallv",
                                        "MPI_Alltoallw",
                                        "MPI_Barrier",
                                        "MPI_Bcast",
                                        "MPI_Exscan",
                                        "MPI_Gather",
                                        "MPI_Gatherv",
                                        "MPI_Reduce",
                                        "MPI_Reduce_scatter",
                                        "MPI_Reduce_scatter_block",
                                        "MPI_Scan",
                                        "MPI_Scatter",
                                        "MPI_Scatterv"};
    return negated_tag < sizeof calls / sizeof *calls ? calls[negated_tag] : NULL;
}

/* By mpir_tags.h. */
static inline const char *mpich_call(uint64_t tag) {
    static const char *const calls[] = {[1] = "MPI_Barrier",
                                        "MPI_Bcast",
                                        "MPI_Gather",
                                        "MPI_Gatherv",
                                        "MPI_Scatter",
                                        "MPI_Scatterv",
                                        "MPI_Allgather",
                                        "MPI_Allgatherv",
                                        "MPI_Alltoall",
                                        "MPI_Alltoallv",
                                        "MPI_Reduce",
                                        [14] = "MPI_Allreduce",
                                        [17] = "MPI_Reduce_scatter",
                                        [20] = "MPI_Scan",
                                        [24] = "MPI_Exscan",
                                        "MPI_Alltoallw",
                                        [28] = "MPI_Reduce_scatter_block"};
    return tag < sizeof calls / sizeof *calls ? calls[tag] : NULL;
}

/* A weft_tag_reader, for a struct mpi_layout. */
static inline int mpi_read_tag(void *user, uint32_t space, uint64_t bits, uint64_t ignore,
                               weft_tag_meaning *meaning) {
    const struct mpi_layout *layout = user;
    const struct mpi_names *names = &weft_mpi_names;
    if (space)
        return names && names->read_tag && names->read_tag(NULL, space, bits, ignore, meaning);
    bits &= ~ignore;
    uint64_t tag = bits_of(bits, layout->tag);
    uint64_t context = bits_of(bits, layout->context);
    uint32_t communicator = mpi_communicator_of(layout, bits);
    bool collective =
        layout->open_mpi ? tag >> (layout->tag.width - 1) : context & MPICH_COLLECTIVE;
    const char *call =
        layout->open_mpi ? open_mpi_call((1ULL << layout->tag.width) - tag) : mpich_call(tag);
    if (bits & layout->protocol)
        strcpy(meaning->call, "the MPI's own protocol");
    else if (collective)
        (void)snprintf(meaning->call, sizeof meaning->call, "%s", call ? call : "a collective");
    else if (!(bits_of(ignore, layout->tag) & 1))
        meaning->tag = (int64_t)tag;
    bool whole = layout->open_mpi || !(context & MPICH_PART);
    if (layout->rank.width && !bits_of(ignore, layout->rank))
        meaning->sender = (int)bits_of(bits, layout->rank);
    if (whole && communicator == COMMUNICATOR_WORLD)
        meaning->sender_in_job = meaning->sender;
    char number[32];
    (void)snprintf(number, sizeof number, "communicator %u", communicator);
    (void)snprintf(meaning->communicator, sizeof meaning->communicator, "%s%s",
                   whole ? "" : "a part of ",
                   communicator == COMMUNICATOR_WORLD  ? "MPI_COMM_WORLD"
                   : communicator == COMMUNICATOR_SELF ? "MPI_COMM_SELF"
                                                       : number);
    if (whole && names && names->name_communicator)
        names->name_communicator(communicator, meaning);
    return true;
}

/* For each probe. `layout` may be NULL. */
static inline void mpi_note_probe(const struct mpi_layout *layout, uint64_t tag) {
    if (&weft_mpi_names && __builtin_expect(weft_mpi_names.probing, 0) && layout)
        weft_mpi_names.probed(mpi_communicator_of(layout, tag));
}
