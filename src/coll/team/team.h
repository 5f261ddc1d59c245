/* What the layer above may ask of teams. None of it needs the worker held. */
#pragma once

#include <weft/team.h>

/* The team of a whole job. It sends nothing, copies the addresses, and makes error messages call
 * its members "rank N". `packages` is NULL, or holds each rank's topology_own_package(). Close it
 * with weft_team_close(). */
weft_status team_open_world(weft_worker *worker, int rank, int size, const weft_address *addresses,
                            const int32_t *packages, weft_team **world);

/* The same for a large job, whose addresses were made for it and need no check. It takes over a
 * mapping of `mapped` bytes, also if it fails, which has each rank's address and then its package.
 */
weft_status team_open_mapped_world(weft_worker *worker, int rank, int size, void *entries,
                                   uint64_t mapped, weft_team **world);

/* Connects a new world to a few ranks on other hosts, who can then prove each other's deaths. It
 * waits a moment for that, and never fails. */
void team_connect_witnesses(weft_team *world);

/* One pointer of the maker's, NULL at first. Teams made from this one do not inherit it. */
void team_set_owner(weft_team *team, void *owner);
void *team_owner(const weft_team *team);
