/* The checker of plans. It builds the plan of every member, and shows that together they are:
 *
 *   free of races     steps on the same bytes are ordered, and pipelines share no written byte
 *   free of deadlock  all steps end, even if a send ends only when it is matched
 *   complete          every output holds exactly the inputs that it should, each once
 *   reproducible      stages combine in one order, whether they run in the engine or by messages
 *
 * Without races, every order of the steps gives the same result, so one run covers them all. */
#pragma once

#include "coll/plan/select.h"
#include "support/test.h"

/* The ways in which a reducer shapes a plan. */
enum flavour {
    FLAVOUR_PLAIN,
    FLAVOUR_EXACT,   /* packages may be used */
    FLAVOUR_DIVIDED, /* finished, and not widened */
    FLAVOUR_WIDE,
    FLAVOUR_ORDERED,
    FLAVOURS
};

enum spread {
    SPREAD_SUBSET, /* every second rank of a larger team, downwards, with no placement */
    SPREAD_BLOCKS, /* `per_host` ranks in a row share a host */
    SPREAD_CYCLIC,
    SPREAD_RANDOM,
    SPREADS
};

/* Which hosts run their stages in the shared-memory engine. */
enum engines { ENGINES_NONE, ENGINES_SOME, ENGINES_ALL, ENGINES_KINDS };

enum {
    TRIAL_COUNT_MOST = 255 /* in the kinds that do not reduce, above 16 members */,
    TRIAL_SIZE_MOST = 4096
};

struct trial {
    enum coll_kind kind;
    struct plan_choice choice;
    int size, root;
    uint64_t count; /* in the kinds with lists, the most that a block has */
    bool in_place;
    enum flavour flavour;
    enum spread spread;
    int per_host;
    enum engines engines;
    uint64_t seed;
    /* Changes a plan before it is checked, to test the checker. May be NULL. */
    void (*spoil)(struct plan *plan, int member);
};

enum verdict { PROVED, UNFIT /* the algorithm cannot do this call */, TOO_LARGE, REFUTED };

/* A trial that would take more memory than `most_bytes` is TOO_LARGE. */
enum verdict trial_check(const struct trial *trial, uint64_t most_bytes);
/* Why the last trial was refuted. */
const char *trial_flaw(void);
/* Fails the test, naming the trial, if it is refuted. */
enum verdict trial_prove(const struct trial *trial, uint64_t most_bytes);

/* A trial with all but these drawn by random_u64(). */
struct trial trial_draw(enum coll_kind kind, enum algorithm algorithm, int size, uint64_t count);
/* Proves every algorithm of every kind on this many members, `rounds` times for each count. */
void prove_team(int size, int rounds);
