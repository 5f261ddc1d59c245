/* Which team is which. Members make a team with no message, so each works out the same identity
 * from its origin. A worker keeps records only of open teams and of the last few others; whether
 * an older one has been closed follows from its origin too. */
#pragma once

#include <weft/team.h>

#include "base/bytes.h"
#include "base/map.h"
#include "coll/team/tally.h"

struct cause;

enum origin_kind {
    ORIGIN_NAMED,
    ORIGIN_GROWN,
    ORIGIN_UNIQUE,
    ORIGIN_DUPLICATE,
    ORIGIN_SPLIT,
    ORIGIN_SHRINK
};

struct origin {
    enum origin_kind kind;
    uint64_t source; /* the parent's identity; in the first three kinds, a hash of the members */
    uint64_t id;     /* the caller's, or 0 */
    uint64_t number; /* among such teams, from 1; of a split, that of its call */
};

enum { LINEAGE_MOST = 4 };

/* A team's origin, then its parent's, and so on. */
struct lineage {
    unsigned count;
    struct origin origins[LINEAGE_MOST];
};

struct record {
    weft_team *team;       /* while it is open */
    bool closed;           /* with neither, a notice of failure came before the team */
    struct cause *cause;   /* of a team that is not open */
    struct bytes decision; /* of a shrink: see successor.h */
    bool has_space;        /* weft_team_space() was called */
};

enum { RECORDS_KEPT = 64 };

/* The identities of the last records whose teams are not open. */
struct recent {
    uint64_t count;
    uint64_t identities[RECORDS_KEPT];
};

/* A part of the team module. All zeros is an empty one. */
struct registry {
    struct map records;           /* by identity */
    struct recent failed, closed; /* apart, so that healthy teams push out no cause */
    struct map id_runs;           /* by members: the ids that were used once, in even steps */
    struct tally id_counts;       /* by members and id: how many teams had it, if not in a run */
    uint64_t teams_made;
    bool forgot_decision;
};

void registry_free(struct registry *registry);
/* Sets the team's lineage, identity and record. `parent` is NULL for a team that has an id.
 * Fails only for lack of memory, and then counts nothing. */
weft_status registry_admit(weft_team *team, weft_team *parent, enum origin_kind kind, uint64_t id);
/* As the team closes. */
void registry_retire(weft_team *team);
/* The record for a notice that comes before its team. NULL if out of memory. */
struct record *registry_expect(struct registry *registry, uint64_t identity);
/* For a team that is not open here: true if it never will be, false if it may yet be made. */
bool registry_is_past(const struct registry *registry, uint64_t identity,
                      const struct lineage *lineage);
