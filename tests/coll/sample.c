/* Elements are 32-bit hashes of who sends them, in which block and where, and reductions sum them.
 * Listed blocks lie in reverse order with gaps between them. */
#include "coll/sample.h"

#include <stdlib.h>
#include <string.h>

#define UNTOUCHED 0xa5a5a5a5U

enum { EVERYONE = -1, THOSE_BEFORE = -2, BLOCK_RANK = -3 };

static bool listed(weft_collective_kind kind) {
    return kind == WEFT_GATHERV || kind == WEFT_SCATTERV || kind == WEFT_ALLGATHERV ||
           kind == WEFT_ALLTOALLV || kind == WEFT_REDUCE_SCATTERV;
}

static uint64_t block_count(const struct sample *sample, int from, int to) {
    const struct recipe *recipe = &sample->recipe;
    if (!listed(recipe->kind))
        return recipe->count;
    bool swap = recipe->in_place && recipe->kind == WEFT_ALLTOALLV && from > to;
    uint64_t pair =
        swap ? (uint64_t)to << 16 | (uint64_t)from : (uint64_t)from << 16 | (uint64_t)to;
    uint64_t draw = hash_u64(recipe->seed * 77 + pair + 1);
    return draw % 5 == 0 ? 0 : (draw >> 8) % (recipe->count + 1);
}

/* What `from` puts into its block `block`; or, for EVERYONE and THOSE_BEFORE, a sum of that. */
static void write_block(const struct sample *sample, uint32_t *to, uint64_t count, int from,
                        int block) {
    int first = from < 0 ? 0 : from;
    int last = from == EVERYONE ? sample->size - 1 : from == THOSE_BEFORE ? sample->me : from;
    uint32_t start = 0;
    uint32_t step = 0;
    for (int rank = first; rank <= last; rank++) {
        uint64_t hash =
            hash_u64(sample->recipe.seed + ((uint64_t)rank << 40) + ((uint64_t)block << 20) + 1);
        start += (uint32_t)hash;
        step += (uint32_t)(hash >> 32);
    }
    for (uint64_t at = 0; at < count; at++)
        to[at] = start + step * (uint32_t)at;
}

static void side_allocate(struct side *side, uint64_t length) {
    side->length = length + 1;
    side->data = malloc(side->length * sizeof(uint32_t));
    side->expected = malloc(side->length * sizeof(uint32_t));
    assert_true(side->data && side->expected);
    for (uint64_t at = 0; at < side->length; at++)
        side->data[at] = side->expected[at] = UNTOUCHED;
}

/* A block for each rank, whose count is that from `from` to `to`; one of them is BLOCK_RANK. */
static weft_blocks side_lay_out(const struct sample *sample, struct side *side, int from, int to) {
    weft_collective_kind kind = sample->recipe.kind;
    bool gaps = listed(kind) && kind != WEFT_REDUCE_SCATTERV;
    side->counts = calloc((size_t)sample->size, sizeof *side->counts);
    side->offsets = calloc((size_t)sample->size, sizeof *side->offsets);
    assert_true(side->counts && side->offsets);
    uint64_t length = 0;
    for (int at = 0; at < sample->size; at++) {
        int rank = gaps ? sample->size - 1 - at : at;
        side->counts[rank] =
            block_count(sample, from == BLOCK_RANK ? rank : from, to == BLOCK_RANK ? rank : to);
        side->offsets[rank] = (int64_t)length;
        length += side->counts[rank] + gaps;
    }
    side_allocate(side, length);
    return (weft_blocks){listed(kind) ? side->counts : NULL, gaps ? side->offsets : NULL};
}

static void make_whole(struct sample *sample, int result_from) {
    uint64_t count = sample->recipe.count;
    side_allocate(&sample->in, count);
    side_allocate(&sample->out, count);
    write_block(sample, sample->in.data, count, sample->me, 0);
    if (sample->recipe.kind == WEFT_BROADCAST ? sample->me == result_from : sample->recipe.in_place)
        write_block(sample, sample->out.data, count, sample->me, 0);
    if (sample->recipe.kind == WEFT_REDUCE && sample->me != sample->recipe.root)
        memcpy(sample->out.expected, sample->out.data, count * sizeof(uint32_t));
    else
        write_block(sample, sample->out.expected, count, result_from, 0);
}

static void make_gather(struct sample *sample, bool receives) {
    struct side *out = &sample->out;
    uint64_t count = sample->args.count = block_count(sample, sample->me, 0);
    side_allocate(&sample->in, count);
    write_block(sample, sample->in.data, count, sample->me, 0);
    if (!receives)
        return;
    sample->args.out_blocks = side_lay_out(sample, out, BLOCK_RANK, 0);
    for (int rank = 0; rank < sample->size; rank++)
        write_block(sample, out->expected + out->offsets[rank], out->counts[rank], rank, 0);
    if (sample->recipe.in_place)
        write_block(sample, out->data + out->offsets[sample->me], count, sample->me, 0);
}

static void write_own_blocks(const struct sample *sample, const struct side *side) {
    for (int rank = 0; rank < sample->size; rank++)
        write_block(sample, side->data + side->offsets[rank], side->counts[rank], sample->me, rank);
}

static void make_scatter(struct sample *sample, int from) {
    uint64_t count = sample->args.count = block_count(sample, 0, sample->me);
    bool sends = from == EVERYONE || from == sample->me;
    if (sends) {
        sample->args.in_blocks = side_lay_out(sample, &sample->in, 0, BLOCK_RANK);
        write_own_blocks(sample, &sample->in);
    }
    if (!sends || !sample->recipe.in_place) {
        side_allocate(&sample->out, count);
        write_block(sample, sample->out.expected, count, from, sample->me);
    } else if (from == EVERYONE) {
        struct side *out = &sample->out;
        side_lay_out(sample, out, 0, BLOCK_RANK);
        write_own_blocks(sample, out);
        write_block(sample, out->expected + out->offsets[sample->me], count, from, sample->me);
    }
}

static void make_alltoall(struct sample *sample) {
    struct side *out = &sample->out;
    sample->args.out_blocks = side_lay_out(sample, out, BLOCK_RANK, sample->me);
    for (int rank = 0; rank < sample->size; rank++)
        write_block(sample, out->expected + out->offsets[rank], out->counts[rank], rank,
                    sample->me);
    if (!sample->recipe.in_place)
        sample->args.in_blocks = side_lay_out(sample, &sample->in, sample->me, BLOCK_RANK);
    write_own_blocks(sample, sample->recipe.in_place ? out : &sample->in);
}

void sample_make(struct sample *sample, struct recipe recipe, int me, int size) {
    weft_collective_kind kind = recipe.kind;
    *sample = (struct sample){.recipe = recipe, .me = me, .size = size};
    sample->args =
        *WEFT_ARGS(weft_collective_args, .flags = recipe.in_place ? WEFT_IN_PLACE : 0, .kind = kind,
                   .root = recipe.root, .count = recipe.count, .type = WEFT_U32,
                   .reduction = WEFT_SUM, .algorithm = recipe.algorithm);
    if (kind == WEFT_BROADCAST)
        make_whole(sample, recipe.root);
    else if (kind == WEFT_REDUCE || kind == WEFT_ALLREDUCE || kind == WEFT_SCAN)
        make_whole(sample, kind == WEFT_SCAN ? THOSE_BEFORE : EVERYONE);
    else if (kind == WEFT_GATHER || kind == WEFT_GATHERV)
        make_gather(sample, me == recipe.root);
    else if (kind == WEFT_ALLGATHER || kind == WEFT_ALLGATHERV)
        make_gather(sample, true);
    else if (kind == WEFT_SCATTER || kind == WEFT_SCATTERV)
        make_scatter(sample, recipe.root);
    else if (kind == WEFT_REDUCE_SCATTER || kind == WEFT_REDUCE_SCATTERV)
        make_scatter(sample, EVERYONE);
    else if (kind == WEFT_ALLTOALL || kind == WEFT_ALLTOALLV)
        make_alltoall(sample);
    if (sample->in.data)
        memcpy(sample->in.expected, sample->in.data, sample->in.length * sizeof(uint32_t));
    sample->args.in = sample->in.data;
    sample->args.out = sample->out.data;
}

static void side_check(const struct sample *sample, const struct side *side, uint64_t first,
                       uint64_t end) {
    const struct recipe *recipe = &sample->recipe;
    for (uint64_t at = first; at < end; at++)
        if (side->data[at] != side->expected[at])
            test_fail("kind %d by %s, count %lu, root %d%s: member %d of %d has %#x, not %#x, at "
                      "%lu of its %s",
                      recipe->kind, recipe->algorithm ? recipe->algorithm : "the table",
                      recipe->count, recipe->root, recipe->in_place ? ", in place" : "", sample->me,
                      sample->size, side->data[at], side->expected[at], at,
                      side == &sample->in ? "input" : "output");
}

void sample_check(struct sample *sample) {
    const struct side *out = &sample->out;
    weft_collective_kind kind = sample->recipe.kind;
    side_check(sample, &sample->in, 0, sample->in.length);
    if (sample->recipe.in_place && (kind == WEFT_REDUCE_SCATTER || kind == WEFT_REDUCE_SCATTERV)) {
        uint64_t first = (uint64_t)out->offsets[sample->me];
        side_check(sample, out, first, first + out->counts[sample->me]);
    } else {
        side_check(sample, out, 0, out->length);
    }
    sample_free(sample);
}

static void side_free(struct side *side) {
    free(side->data);
    free(side->expected);
    free(side->counts);
    free(side->offsets);
}

void sample_free(struct sample *sample) {
    side_free(&sample->in);
    side_free(&sample->out);
}

void sample_run(weft_team *team, struct recipe recipe) {
    struct sample sample;
    sample_make(&sample, recipe, weft_rank(team), weft_size(team));
    assert_ok(weft_collective_with(team, &sample.args, NULL));
    sample_check(&sample);
}

struct recipe recipe_from(uint64_t seed, int size, uint64_t most) {
    uint64_t draw = hash_u64(seed + 1);
    return (struct recipe){.kind = (weft_collective_kind)(WEFT_BARRIER + draw % WEFT_SCAN),
                           .count = (hash_u64(draw) % (most + 1)) >> (draw >> 8) % 12,
                           .root = (int)((draw >> 16) % (uint64_t)size),
                           .in_place = draw >> 40 & 1,
                           .seed = seed};
}
