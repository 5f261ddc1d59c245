/* Groups: ordered lists of members, with all that follows from the list alone. A worker's teams of
 * the same members share one group, and groups made from each other share one address table and so
 * their peers. Everything here needs the worker held, except for a table that has no group yet. */
#pragma once

#include <weft/team.h>

#include "base/map.h"
#include "base/notes.h"
#include "coll/plan/plan.h"

struct address_entry {
    weft_address address;
    int32_t package; /* see topology_own_package() */
};

struct address_table {
    size_t holds;
    int size;
    bool world;    /* an index is a rank of the job */
    bool has_team; /* its first one is then the world */
    struct address_entry *entries;
    uint64_t mapped;   /* the size of their mapping, or 0 if they are allocated */
    weft_peer **peers; /* held; NULL until first used */
};

struct group {
    /* Rank r has entry `first + r * stride` of the table, unless there is a `list`. */
    int32_t *list;
    int first, stride;
    struct address_table *table;
    int rank, size;
    uint64_t hash; /* of the members' identities: the same at every member */
    size_t holds;
    struct map *known;          /* the worker's groups, by hash */
    struct placement placement; /* all zeros until group_place() */
    bool greeted;               /* see failure.c */
    /* The algorithms that its teams have chosen, and a bit for each that has its note. */
    struct notes notes;
    uint32_t explained[COLL_KINDS];
};

/* With one hold, which the caller gives up by address_table_release(). NULL if out of memory. */
struct address_table *address_table_new(int size);
void address_table_release(struct address_table *table);
/* From entry `first` on, gives the table new peers in place of those of the worker that have ended:
 * a process that was left out may come back. False if out of memory. */
bool address_table_renew(struct address_table *table, weft_worker *worker, int first);

/* These give the group of a whole table, and that of some ranks of a parent, ours among them. They
 * find it in `known` or add it there. It comes with a hold, or is NULL if out of memory. */
struct group *group_of_table(struct map *known, struct address_table *table, int rank);
struct group *group_of_ranks(const struct group *parent, const int *ranks, int size);
void group_release(struct group *group);

static inline struct group *group_retain(struct group *group) {
    group->holds++;
    return group;
}

/* Works out the placement, unless that has been done. Fails only for lack of memory. */
weft_status group_place(struct group *group);

/* A member's index in the address table. */
static inline int group_entry(const struct group *group, int rank) {
    return UNLIKELY(group->list) ? group->list[rank] : group->first + rank * group->stride;
}

static inline const weft_address *group_address(const struct group *group, int rank) {
    return &group->table->entries[group_entry(group, rank)].address;
}

static inline weft_peer **group_peer(const struct group *group, int rank) {
    return &group->table->peers[group_entry(group, rank)];
}
