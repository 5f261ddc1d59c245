#include "boot/allgather.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"

#define CLAIM_PAUSE (2 * MILLISECOND)

static void table_put(struct table *table, int rank, const struct rank_record *record) {
    table->entries[rank] = record->entry;
    table->seats[rank] = record->seat;
}

static weft_status open_root(struct allgather *allgather) {
    allgather->arrivals = calloc((size_t)allgather->table.ranks, sizeof *allgather->arrivals);
    if (!allgather->arrivals)
        return error_no_memory("the ranks' addresses");
    allgather->arrived = 1;
    weft_status status = table_map(&allgather->table, &allgather->own.seat.file);
    if (status == WEFT_OK)
        table_put(&allgather->table, 0, &allgather->own);
    return status;
}

weft_status allgather_open(struct job *job, struct allgather **opened) {
    struct allgather *allgather = calloc(1, sizeof *allgather);
    if (!allgather)
        return error_no_memory("joining a job");
    struct rank_record *own = &allgather->own;
    table_open(&allgather->table, job->size, job->settings->transports & TRANSPORT_SHM,
               &own->seat.file);
    weft_status status = tree_open(&allgather->tree, job);
    own->entry = job->mine;
    own->seat.contact = allgather->tree.contact;
    own->seat.parent = -1;
    if (status == WEFT_OK && job->rank == 0)
        status = open_root(allgather);
    if (status == WEFT_OK)
        *opened = allgather;
    else
        (void)allgather_end(allgather, status, 0);
    return status;
}

/* ---- Down the tree ---- */

static weft_status await_notice(struct tree *tree, struct neighbour *from, enum notice_kind kind,
                                uint64_t deadline) {
    weft_status status = WEFT_OK;
    while (status == WEFT_OK && !from->heard[kind])
        status = tree_wait_for(tree, from, deadline);
    return status;
}

/* Whoever claims the table has a parent that has it already, so nobody waits in a circle. */
static weft_status obtain_table(struct allgather *allgather, uint64_t deadline) {
    struct tree *tree = &allgather->tree;
    struct table *table = &allgather->table;
    struct table_file file;
    weft_status status = await_notice(tree, &tree->parent, NOTICE_READY, deadline);
    memcpy(&file, tree->ready.data, sizeof file);
    if (status == WEFT_OK)
        status = table_map(table, &file);
    while (status == WEFT_OK && (status = table_claim(table)) == WEFT_AGAIN)
        status = clock_now() < deadline ? tree_wait(tree, -1, clock_now() + CLAIM_PAUSE)
                                        : tree_wait_for(tree, &tree->parent, deadline);
    if (status != WEFT_OK || atomic_load(table->filled))
        return status;
    tree_tell(tree, &tree->parent, NOTICE_WANT, NULL, 0);
    return tree_receive_body(tree, &tree->parent, table->entries, table->size, deadline);
}

static weft_status send_table(struct allgather *allgather, struct neighbour *child) {
    const struct table *table = &allgather->table;
    if (!allgather->for_children) {
        if (!(allgather->for_children = malloc(table->size + TREE_SEAL)))
            return error_no_memory("the ranks' addresses");
        memcpy(allgather->for_children, table->entries, table->size);
        tree_seal(&allgather->tree, child, allgather->for_children, table->size);
    }
    child->heard[NOTICE_WANT] = false;
    tree_send_body(&allgather->tree, child, allgather->for_children, table->size);
    return WEFT_OK;
}

static weft_status serve_children(struct allgather *allgather, uint64_t deadline) {
    struct tree *tree = &allgather->tree;
    const struct table *table = &allgather->table;
    for (int rank = 0; rank < table->ranks; rank++)
        if (table->seats[rank].parent == tree->job->rank)
            tree_add_child(tree, rank, &table->seats[rank].contact);
    struct neighbour *end = tree->children + tree->child_count;
    for (struct neighbour *child = tree->children; child < end; child++) {
        struct table_file file = table_file_for(table, child->rank);
        tree_tell(tree, child, NOTICE_READY, &file, sizeof file);
    }
    weft_status status = (weft_status)tree->failure.status;
    for (struct neighbour *awaited = tree->children; status == WEFT_OK && awaited < end;) {
        for (struct neighbour *child = awaited; status == WEFT_OK && child < end; child++)
            if (child->heard[NOTICE_WANT])
                status = send_table(allgather, child);
        if (awaited->heard[NOTICE_DONE])
            awaited++;
        else if (status == WEFT_OK)
            status = tree_wait_for(tree, awaited, deadline);
    }
    return status;
}

static weft_status spread(struct allgather *allgather, uint64_t deadline) {
    struct tree *tree = &allgather->tree;
    bool root = tree->job->rank == 0;
    weft_status status = root ? WEFT_OK : obtain_table(allgather, deadline);
    if (status != WEFT_OK)
        return status;
    atomic_store(allgather->table.filled, 1);
    status = serve_children(allgather, deadline);
    if (status == WEFT_OK && !root) {
        tree_tell(tree, &tree->parent, NOTICE_DONE, NULL, 0);
        status = await_notice(tree, &tree->parent, NOTICE_GO, deadline);
    }
    for (int at = 0; status == WEFT_OK && at < tree->child_count; at++)
        tree_tell(tree, &tree->children[at], NOTICE_GO, NULL, 0);
    return status;
}

weft_status allgather_end(struct allgather *allgather, weft_status status, uint64_t deadline) {
    struct tree *tree = &allgather->tree;
    if (status == WEFT_OK)
        status = spread(allgather, deadline);
    if (status != WEFT_OK)
        status = tree_fail(tree, status);
    tree_close(tree);
    if (status == WEFT_OK)
        table_hand_over(&allgather->table, tree->job);
    table_close(&allgather->table);
    if (status != WEFT_OK)
        error_write("%s", tree->failure.data);
    free(allgather->arrivals);
    free(allgather->subtree);
    free(allgather->for_children);
    free(allgather);
    return status;
}

/* ---- A tree in the order of arrival ---- */

static int children_at_most(int size, int arrival) {
    int64_t later = size - 1 - (int64_t)arrival * TREE_FANOUT;
    return later < 0 ? 0 : later < TREE_FANOUT ? (int)later : TREE_FANOUT;
}

struct tree_place allgather_admit(struct allgather *allgather, int rank,
                                  const struct rank_record *record) {
    struct table *table = &allgather->table;
    int arrival = allgather->arrived++;
    int32_t parent = allgather->arrivals[(arrival - 1) / TREE_FANOUT];
    allgather->arrivals[arrival] = rank;
    allgather->tree.most_children += parent == 0;
    table_put(table, rank, record);
    table->seats[rank].parent = parent;
    return (struct tree_place){table->seats[parent].contact, parent,
                               children_at_most(table->ranks, arrival)};
}

void allgather_take_place(struct allgather *allgather, const struct tree_place *place) {
    allgather->tree.most_children = place->most_children;
    tree_set_parent(&allgather->tree, place->parent, &place->parents_contact);
}

/* ---- A tree by the ranks' numbers ---- */

/* A subtree has the ranks from its head up to `end`. Its children share the rest evenly. */
struct subtree {
    int head, end;
};

/* It may be empty. */
static struct subtree child_of(struct subtree parent, int index) {
    int64_t rest = parent.end - parent.head - 1;
    return (struct subtree){parent.head + 1 + (int)(rest * index / TREE_FANOUT),
                            parent.head + 1 + (int)(rest * (index + 1) / TREE_FANOUT)};
}

static struct subtree subtree_of(const struct job *job, int32_t *parent) {
    struct subtree subtree = {0, job->size};
    while (subtree.head != job->rank) {
        int index = 0;
        while (child_of(subtree, index).end <= job->rank)
            index++;
        *parent = subtree.head;
        subtree = child_of(subtree, index);
    }
    return subtree;
}

static weft_status find_neighbours(struct allgather *allgather, const struct modex_store *store,
                                   struct subtree own) {
    struct tree *tree = &allgather->tree;
    int parent = allgather->own.seat.parent;
    struct modex_entry entry;
    weft_status status = parent < 0 ? WEFT_OK : store->get(tree->job, parent, &entry);
    if (status == WEFT_OK && parent >= 0)
        tree_set_parent(tree, parent, &entry.address);
    for (int index = 0; index < TREE_FANOUT && status == WEFT_OK; index++) {
        struct subtree child = child_of(own, index);
        if (child.head < child.end &&
            (status = store->get(tree->job, child.head, &entry)) == WEFT_OK)
            tree_add_child(tree, child.head, &entry.address);
    }
    return status == WEFT_OK ? (weft_status)tree->failure.status : status;
}

static uint64_t records_size(struct subtree subtree) {
    return (uint64_t)(subtree.end - subtree.head) * sizeof(struct rank_record);
}

/* The children are in the order of their subtrees. */
static weft_status gather(struct allgather *allgather, struct subtree own, uint64_t deadline) {
    struct tree *tree = &allgather->tree;
    struct rank_record *records = allgather->subtree = malloc(records_size(own) + TREE_SEAL);
    if (!records)
        return error_no_memory("the ranks' addresses");
    records[0] = allgather->own;
    for (int at = 0; at < tree->child_count; at++) {
        struct neighbour *child = &tree->children[at];
        struct subtree part = {child->rank, at + 1 < tree->child_count ? child[1].rank : own.end};
        /* Its seal lies where the next one's records will. */
        weft_status status = tree_receive_body(tree, child, &records[part.head - own.head],
                                               records_size(part), deadline);
        if (status != WEFT_OK)
            return status;
    }
    if (own.head == 0) {
        for (int rank = 0; rank < own.end; rank++)
            table_put(&allgather->table, rank, &records[rank]);
    } else {
        tree_seal(tree, &tree->parent, records, records_size(own));
        tree_send_body(tree, &tree->parent, records, records_size(own));
    }
    return WEFT_OK;
}

static weft_status get_all(struct job *job, const struct modex_store *store) {
    weft_status status = store->share(job, &job->mine);
    for (int rank = 0; rank < job->size && status == WEFT_OK; rank++)
        if (rank != job->rank)
            status = store->get(job, rank, &job->modex_entries[rank]);
    return status;
}

weft_status allgather_by_store(struct job *job, const struct modex_store *store) {
    if (job->size <= JOB_DIRECT_MAX)
        return get_all(job, store);
    struct allgather *allgather;
    weft_status status = allgather_open(job, &allgather);
    if (status != WEFT_OK)
        return status;
    struct subtree own = subtree_of(job, &allgather->own.seat.parent);
    uint64_t deadline = clock_after(job->deadline, JOB_GRACE);
    status = store->share(job, &(struct modex_entry){.address = allgather->tree.contact});
    if (status == WEFT_OK)
        status = find_neighbours(allgather, store, own);
    if (status == WEFT_OK)
        status = gather(allgather, own, deadline);
    return allgather_end(allgather, status, deadline);
}
