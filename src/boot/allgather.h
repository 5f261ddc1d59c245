/* The allgather of a job with more than JOB_DIRECT_MAX ranks, over a tree (tree.h).
 *
 * First every rank's record gets to rank 0: through the meeting point, which gives each rank a
 * parent as it comes, or up a tree that is fixed by the ranks' numbers. Then the table (table.h)
 * goes down, once to each host. No rank returns before all have it. */
#pragma once

#include "boot/table.h"

/* What a rank adds to the table. It travels as it is. */
struct rank_record {
    struct modex_entry entry;
    struct seat seat;
};

/* What the meeting point tells a rank. It travels as it is. */
struct tree_place {
    weft_address parents_contact;
    int32_t parent;
    int32_t most_children;
};

struct allgather {
    struct tree tree;
    struct table table;
    struct rank_record own;
    /* Of rank 0 at a meeting point: the ranks in the order in which they came. */
    int32_t *arrivals;
    int arrived;
    /* The sealed bodies. */
    struct rank_record *subtree;
    void *for_children;
};

weft_status allgather_open(struct job *job, struct allgather **opened);
/* Finishes it if `status` is WEFT_OK, and otherwise passes that failure on. Frees it either way. */
weft_status allgather_end(struct allgather *allgather, weft_status status, uint64_t deadline);

/* At a meeting point. Rank 0 calls the first for each other rank, which then calls the second. */
struct tree_place allgather_admit(struct allgather *allgather, int rank,
                                  const struct rank_record *record);
void allgather_take_place(struct allgather *allgather, const struct tree_place *place);

/* A launcher's store of one modex entry for each rank. */
struct modex_store {
    /* Leaves ours, and waits until all ranks have left theirs. */
    weft_status (*share)(struct job *job, const struct modex_entry *entry);
    weft_status (*get)(struct job *job, int rank, struct modex_entry *entry);
};

/* Fills in the modex entries of a job of any size. A large one leaves only contacts in the store,
 * and each rank gets those of its neighbours. */
weft_status allgather_by_store(struct job *job, const struct modex_store *store);
