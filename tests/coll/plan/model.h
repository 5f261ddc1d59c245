/* A trial's calls and buffers at every member. Elements are symbols that say where they came from,
 * and the reducer keeps track of what it combines. */
#pragma once

#include "coll/plan/checker.h"

/* Every access is a whole number of these bytes. */
enum { MODEL_GRAIN = 4 };

struct model_member {
    struct plan_spec spec;
    void *bases[PLAN_SPACES];
    uint64_t bytes[PLAN_SPACES];
    uint64_t *counts[2], *offsets[2]; /* of the input's and the output's blocks, if listed */
};

struct model {
    const struct trial *trial;
    struct placement placement;
    struct reducer reducer;
    uint64_t *weights; /* by member, and one more: the sum of those before it */
    struct model_member *members;
};

/* Leaves the members unmade. */
void model_open(struct model *model, const struct trial *trial);
/* Makes a member's call, and fills its buffers. */
void model_make(struct model *model, int member);
void model_close(struct model *model);

/* The member with that rank in the team, or -1. */
int model_member_of(const struct model *model, int rank);
/* Checks every member's buffers once the plans have run. */
bool model_holds(const struct model *model);
/* A hash of the order in which each element of each output was combined. */
uint64_t model_orders(const struct model *model);

/* Keeps the first message for trial_flaw(). Returns false. */
PRINTF_LIKE(1, 2) bool flaw(const char *format, ...);
