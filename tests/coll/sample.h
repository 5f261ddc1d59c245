/* One member's side of one collective, with its result worked out serially. */
#pragma once

#include <weft/weft.h>

#include "support/test.h"

/* The same at every member. */
struct recipe {
    weft_collective_kind kind;
    uint64_t count; /* in the kinds with lists, the most that a block has */
    int root;
    bool in_place;
    const char *algorithm;
    uint64_t seed;
};

struct sample {
    weft_collective_args args;
    struct recipe recipe;
    int me, size;
    struct side {
        uint32_t *data, *expected;
        uint64_t *counts;
        int64_t *offsets;
        uint64_t length;
    } in, out;
};

void sample_make(struct sample *sample, struct recipe recipe, int me, int size);
/* Fails the test unless both buffers hold what they should, gaps included. Frees the sample. */
void sample_check(struct sample *sample);
void sample_free(struct sample *sample);
/* Makes one, calls it without an op, and checks it. */
void sample_run(weft_team *team, struct recipe recipe);

/* A recipe that depends only on these. */
struct recipe recipe_from(uint64_t seed, int size, uint64_t most);
