/* Makes, shares and frees groups and address tables. */
#include "coll/team/group.h"

#include <stdlib.h>
#include <string.h>

#include "cm/address.h"
#include "core/peer.h"
#include "mem/segment.h"

struct address_table *address_table_new(int size) {
    struct address_table *table = malloc(sizeof *table);
    if (!table)
        return NULL;
    *table =
        (struct address_table){.holds = 1,
                               .size = size,
                               .entries = calloc((size_t)size, sizeof *table->entries),
                               .peers = (weft_peer **)calloc((size_t)size, sizeof(weft_peer *))};
    if (table->entries && table->peers)
        return table;
    address_table_release(table);
    return NULL;
}

void address_table_release(struct address_table *table) {
    if (!table || --table->holds)
        return;
    for (int entry = 0; table->peers && entry < table->size; entry++)
        if (table->peers[entry])
            peer_release(table->peers[entry]);
    free((void *)table->peers);
    if (table->mapped)
        segment_unmap(table->entries, table->mapped);
    else
        free(table->entries);
    free(table);
}

bool address_table_renew(struct address_table *table, weft_worker *worker, int first) {
    for (int entry = first; worker->peers.count && entry < table->size; entry++) {
        const weft_address *address = &table->entries[entry].address;
        const weft_peer *old = map_get(&worker->peers, address_identity(address));
        if (old && old->status < WEFT_OK &&
            peer_open_anew(worker, address, &table->peers[entry]) != WEFT_OK)
            return false;
    }
    return true;
}

/* Whether a known group with the same hash can stand for the wanted one. One from another table
 * must give the same placement and names, and pass on no connection that has ended. */
static bool can_share(const struct group *found, const struct group *wanted) {
    if (found->table == wanted->table)
        return true;
    if (found->table->world || wanted->table->world)
        return false;
    for (int rank = 0; rank < found->size; rank++) {
        const weft_peer *peer = *group_peer(found, rank);
        if ((peer && peer->status < WEFT_OK) ||
            memcmp(&found->table->entries[group_entry(found, rank)],
                   &wanted->table->entries[group_entry(wanted, rank)],
                   sizeof(struct address_entry)) != 0)
            return false;
    }
    return true;
}

/* Takes over the list of `wanted`. */
static struct group *group_get(struct group *wanted) {
    wanted->hash = 1;
    for (int rank = 0; rank < wanted->size; rank++)
        wanted->hash = hash_u64(wanted->hash + address_identity(group_address(wanted, rank)));
    struct group *group = map_get(wanted->known, wanted->hash);
    if (group && can_share(group, wanted)) {
        free(wanted->list);
        return group_retain(group);
    }
    group = malloc(sizeof *group);
    if (!group || !map_put(wanted->known, wanted->hash, group)) {
        free(wanted->list);
        free(group);
        return NULL;
    }
    *group = *wanted;
    group->table->holds++;
    return group_retain(group);
}

struct group *group_of_table(struct map *known, struct address_table *table, int rank) {
    return group_get(&(struct group){
        .stride = 1, .table = table, .rank = rank, .size = table->size, .known = known});
}

struct group *group_of_ranks(const struct group *parent, const int *ranks, int size) {
    struct group wanted = {.first = group_entry(parent, ranks[0]),
                           .table = parent->table,
                           .size = size,
                           .known = parent->known};
    wanted.stride = size > 1 ? group_entry(parent, ranks[1]) - wanted.first : 1;
    bool regular = true;
    for (int at = 0; at < size; at++) {
        regular &= group_entry(parent, ranks[at]) == wanted.first + (int64_t)at * wanted.stride;
        if (ranks[at] == parent->rank)
            wanted.rank = at;
    }
    if (!regular && !(wanted.list = calloc((size_t)size, sizeof *wanted.list)))
        return NULL;
    for (int at = 0; !regular && at < size; at++)
        wanted.list[at] = group_entry(parent, ranks[at]);
    return group_get(&wanted);
}

void group_release(struct group *group) {
    if (--group->holds)
        return;
    if (map_get(group->known, group->hash) == group)
        map_remove(group->known, group->hash);
    notes_free(&group->notes);
    placement_free(&group->placement);
    address_table_release(group->table);
    free(group->list);
    free(group);
}

weft_status group_place(struct group *group) {
    if (group->placement.hosts.count)
        return WEFT_OK;
    uint64_t *hosts = malloc((size_t)group->size * (sizeof(uint64_t) + sizeof(int32_t)));
    if (!hosts)
        return error_no_memory("a team");
    int32_t *packages = (int32_t *)(hosts + group->size);
    for (int rank = 0; rank < group->size; rank++) {
        const struct address_entry *entry = &group->table->entries[group_entry(group, rank)];
        hosts[rank] = address_host(&entry->address);
        packages[rank] = entry->package;
    }
    weft_status status = placement_init(&group->placement, group->size, hosts, packages);
    free(hosts);
    return status;
}
