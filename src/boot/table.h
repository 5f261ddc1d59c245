/* The table of a large job, of which each host has one in shared memory:
 *
 *     a modex entry for each rank | a seat for each rank | room for a seal | whether it is filled
 *
 * Every rank makes an empty segment of that size, which takes no memory. The ranks of a host open
 * that of the lowest among them through /proc, and whoever locks it first fills it. A rank that
 * cannot do so uses a table of its own. */
#pragma once

#include <stdatomic.h>

#include "boot/job.h"
#include "boot/tree.h"

/* Where a rank's segment is to be found on its host. */
struct table_file {
    int32_t pid, fd;
    uint32_t inode;
};

/* What only joining needs to know of a rank. */
struct seat {
    weft_address contact; /* of its worker in the tree */
    int32_t parent;
    struct table_file file;
};

struct table {
    int ranks;
    int own_fd;                  /* or -1 */
    int host_fd;                 /* what is mapped; -1 for private memory */
    struct modex_entry *entries; /* NULL until it is mapped */
    struct seat *seats;
    _Atomic uint32_t *filled;
    uint64_t size; /* of the entries and the seats */
};

/* With `shared`, it makes the segment. Without one, `file->fd` is -1. */
void table_open(struct table *table, int ranks, bool shared, struct table_file *file);
/* Maps that segment, or else private memory. */
weft_status table_map(struct table *table, const struct table_file *file);
/* WEFT_OK if it is filled, or else is now ours to fill. WEFT_AGAIN while another rank does that. */
weft_status table_claim(struct table *table);
/* The segment of the lowest rank on the host of `rank`. */
struct table_file table_file_for(const struct table *table, int rank);
/* Once no rank needs the seats: frees them, and gives the job its entries, to be read only. */
void table_hand_over(struct table *table, struct job *job);
void table_close(struct table *table);
