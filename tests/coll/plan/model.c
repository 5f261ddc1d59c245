/* What each kind of collective means, said once more without plans. Listed blocks lie in reverse
 * order with gaps between them. */
#include "coll/plan/model.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { UNTOUCHED = 0xff };

/* ---- Symbols ---- */

enum stage { RAW = 1, WIDE, FINISHED };

/* An element of a reduction. Up to 64 members, a weight is a bit of its own, so the right sum of
 * the right number of weights has each exactly once. In larger teams weights are hashes. */
struct term {
    uint64_t weights;
    uint32_t place; /* its block, and its index there */
    uint32_t shape; /* a hash of the order in which it was combined */
    uint16_t first, members;
    uint8_t stage;
    bool in_order;
};

/* Of another size, so that a plan that mixes the two up goes wrong. */
enum { WIDE_SIZE = sizeof(struct term) + 8 };

static struct term term_at(const void *base, size_t at) {
    struct term term;
    memcpy(&term, (const char *)base + at, sizeof term);
    return term;
}

static void term_put(void *base, size_t at, struct term term) {
    memcpy((char *)base + at, &term, sizeof term);
}

static void combine(void *to, const void *a, const void *b, size_t count, void *user) {
    const struct reducer *reducer = user;
    enum stage stage = reducer->widen ? WIDE : RAW;
    for (size_t at = 0; at < count * reducer->wide_size; at += reducer->wide_size) {
        struct term x = term_at(a, at);
        struct term y = term_at(b, at);
        bool alike = x.stage == stage && y.stage == stage && x.place == y.place;
        struct term z = {0};
        if (alike)
            z = (struct term){x.weights + y.weights,
                              x.place,
                              (uint32_t)hash_u64((uint64_t)x.shape << 32 | y.shape),
                              x.first,
                              (uint16_t)(x.members + y.members),
                              stage,
                              x.in_order && y.in_order && x.first + x.members == y.first};
        term_put(to, at, z);
    }
}

static void widen(void *wide, const void *from, size_t count) {
    for (size_t at = 0; at < count; at++) {
        struct term term = term_at(from, at * sizeof term);
        term.stage = term.stage == RAW && term.members == 1 ? WIDE : 0;
        term_put(wide, at * WIDE_SIZE, term);
    }
}

static void finish_from(enum stage stage, void *to, const void *from, size_t count,
                        uint64_t members) {
    for (size_t at = 0; at < count; at++) {
        struct term term = term_at(from, at * (stage == WIDE ? WIDE_SIZE : sizeof term));
        term.stage = term.stage == stage && term.members == members ? FINISHED : 0;
        term_put(to, at * sizeof term, term);
    }
}

static void finish_raw(void *to, const void *from, size_t count, uint64_t members) {
    finish_from(RAW, to, from, count, members);
}

static void finish_wide(void *to, const void *from, size_t count, uint64_t members) {
    finish_from(WIDE, to, from, count, members);
}

static uint32_t place_of(int block, uint64_t index) {
    return (uint32_t)block << 20 | (uint32_t)index;
}

/* An element of the other kinds. Its last byte is never UNTOUCHED. */
static uint32_t token_of(int member, int block, uint64_t index) {
    /* Past TRIAL_COUNT_MOST, the index goes on in bits that a small team leaves free. */
    return (uint32_t)(index % TRIAL_COUNT_MOST) << 24 | (uint32_t)(index / TRIAL_COUNT_MOST) << 4 |
           (uint32_t)member << 12 | (uint32_t)block;
}

/* ---- Kinds ---- */

enum holds { NOTHING, ONE_BLOCK, BLOCKS };

static const struct kind {
    enum holds holds[2];
    bool at_root[2]; /* only the root has that buffer */
    bool listed, reduces;
} kinds[COLL_KINDS] = {
    [COLL_BROADCAST] = {.holds = {ONE_BLOCK, ONE_BLOCK}, .at_root = {true, false}},
    [COLL_REDUCE] = {.holds = {ONE_BLOCK, ONE_BLOCK}, .at_root = {false, true}, .reduces = true},
    [COLL_ALLREDUCE] = {.holds = {ONE_BLOCK, ONE_BLOCK}, .reduces = true},
    [COLL_GATHER] = {.holds = {ONE_BLOCK, BLOCKS}, .at_root = {false, true}},
    [COLL_GATHERV] = {.holds = {ONE_BLOCK, BLOCKS}, .at_root = {false, true}, .listed = true},
    [COLL_SCATTER] = {.holds = {BLOCKS, ONE_BLOCK}, .at_root = {true, false}},
    [COLL_SCATTERV] = {.holds = {BLOCKS, ONE_BLOCK}, .at_root = {true, false}, .listed = true},
    [COLL_ALLGATHER] = {.holds = {ONE_BLOCK, BLOCKS}},
    [COLL_ALLGATHERV] = {.holds = {ONE_BLOCK, BLOCKS}, .listed = true},
    [COLL_ALLTOALL] = {.holds = {BLOCKS, BLOCKS}},
    [COLL_ALLTOALLV] = {.holds = {BLOCKS, BLOCKS}, .listed = true},
    [COLL_REDUCE_SCATTER] = {.holds = {BLOCKS, ONE_BLOCK}, .reduces = true},
    [COLL_REDUCE_SCATTERV] = {.holds = {BLOCKS, ONE_BLOCK}, .listed = true, .reduces = true},
    [COLL_SCAN] = {.holds = {ONE_BLOCK, ONE_BLOCK}, .reduces = true},
};

static enum holds holds(const struct trial *trial, int member, enum plan_space side) {
    const struct kind *kind = &kinds[trial->kind];
    return kind->at_root[side] && member != trial->root ? NOTHING : kind->holds[side];
}

static int blocks_in(const struct trial *trial, int member, enum plan_space side) {
    enum holds held = holds(trial, member, side);
    return held == BLOCKS ? trial->size : held == ONE_BLOCK;
}

static uint64_t block_count(const struct trial *trial, int member, enum plan_space side,
                            int block) {
    const struct kind *kind = &kinds[trial->kind];
    if (!kind->listed)
        return trial->count;
    uint64_t from = kind->holds[PLAN_OUT] == BLOCKS ? (side == PLAN_IN ? member : block) : 0;
    uint64_t to = kind->holds[PLAN_IN] == BLOCKS ? (side == PLAN_IN ? block : member) : 0;
    uint64_t pair = trial->in_place && from > to ? to << 16 | from : from << 16 | to;
    uint64_t draw = hash_u64(trial->seed + pair);
    return draw % 5 == 0 ? 0 : (draw >> 8) % (trial->count + 1);
}

/* Gives the lists, where there are any, and returns the buffer's bytes. */
static uint64_t lay_out(const struct trial *trial, struct model_member *self, enum plan_space side,
                        struct coll_blocks *list) {
    const struct kind *kind = &kinds[trial->kind];
    int member = self->spec.ranks.me;
    int blocks = blocks_in(trial, member, side);
    if (!kind->listed || holds(trial, member, side) != BLOCKS)
        return (uint64_t)blocks * block_count(trial, member, side, 0) * self->spec.call.size;
    uint64_t *counts = self->counts[side] = calloc(2 * (size_t)trial->size, sizeof *counts);
    assert_non_null(counts);
    self->offsets[side] = counts + blocks;
    bool gaps = !kind->reduces && trial->seed % 4;
    uint64_t length = 0;
    for (int at = 0; at < blocks; at++) {
        int block = gaps ? blocks - 1 - at : at;
        counts[block] = block_count(trial, member, side, block);
        self->offsets[side][block] = length;
        length += counts[block] + gaps;
    }
    *list = (struct coll_blocks){counts, gaps ? self->offsets[side] : NULL};
    return length * self->spec.call.size;
}

static bool in_place_at(const struct trial *trial, int member) {
    if (trial->kind == COLL_BROADCAST)
        return true;
    return trial->in_place && (trial->kind == COLL_REDUCE ||
                               (holds(trial, member, PLAN_IN) && holds(trial, member, PLAN_OUT)));
}

static bool scatters(const struct trial *trial) {
    return trial->kind == COLL_SCATTER || trial->kind == COLL_SCATTERV;
}

/* Where a block of the input or the output lies. */
static char *block_at(const struct model *model, int member, enum plan_space side, int block) {
    const struct trial *trial = model->trial;
    const struct model_member *self = &model->members[member];
    const enum holds *held = kinds[trial->kind].holds;
    enum plan_space space = side;
    if (in_place_at(trial, member)) {
        space = scatters(trial) ? PLAN_IN : PLAN_OUT;
        block = held[side] == BLOCKS || held[!side] != BLOCKS ? block : member;
        side = held[PLAN_IN] > held[PLAN_OUT] ? PLAN_IN : PLAN_OUT;
    }
    uint64_t first =
        self->offsets[side] ? self->offsets[side][block] : (uint64_t)block * trial->count;
    return (char *)self->bases[space] + first * self->spec.call.size;
}

/* Writes the member's input; or with `checking`, finds whether it is still there. */
static bool visit_input(const struct model *model, int member, bool checking) {
    const struct trial *trial = model->trial;
    size_t size = model->members[member].spec.call.size;
    for (int block = 0; block < blocks_in(trial, member, PLAN_IN); block++) {
        char *at = block_at(model, member, PLAN_IN, block);
        uint64_t count = block_count(trial, member, PLAN_IN, block);
        for (uint64_t index = 0; index < count; index++, at += size) {
            union {
                struct term term;
                uint32_t token;
            } symbol;
            memset(&symbol, 0, sizeof symbol);
            if (kinds[trial->kind].reduces) {
                symbol.term.weights = model->weights[member + 1] - model->weights[member];
                symbol.term.place = place_of(block, index);
                symbol.term.shape = symbol.term.first = (uint16_t)member;
                symbol.term.members = 1;
                symbol.term.stage = RAW;
                symbol.term.in_order = true;
            } else {
                symbol.token = token_of(member, block, index);
            }
            if (!checking)
                memcpy(at, &symbol, size);
            else if (memcmp(at, &symbol, size) != 0)
                return flaw("member %d has changed its input", member);
        }
    }
    return true;
}

/* ---- Making ---- */

static void place(struct model *model) {
    const struct trial *trial = model->trial;
    uint64_t *hosts = calloc((size_t)trial->size, sizeof *hosts);
    int32_t *packages = calloc((size_t)trial->size, sizeof *packages);
    assert_true(hosts && packages);
    uint64_t count = (uint64_t)(trial->size + trial->per_host - 1) / (uint64_t)trial->per_host;
    for (int member = 0; member < trial->size; member++) {
        uint64_t draw = hash_u64(trial->seed + (uint64_t)member);
        hosts[member] = trial->spread == SPREAD_BLOCKS   ? (uint64_t)(member / trial->per_host)
                        : trial->spread == SPREAD_CYCLIC ? (uint64_t)member % count
                                                         : draw % count;
        packages[member] = (int32_t)((draw >> 32) % (trial->seed % 3 + 1));
    }
    assert_ok(placement_init(&model->placement, trial->size, hosts, packages));
    free(hosts);
    free(packages);
}

void model_open(struct model *model, const struct trial *trial) {
    bool wide = trial->flavour == FLAVOUR_WIDE;
    assert_true(trial->size <= TRIAL_SIZE_MOST);
    assert_true(kinds[trial->kind].reduces || trial->count <= TRIAL_COUNT_MOST ||
                trial->size <= 16);
    *model = (struct model){
        .trial = trial,
        .reducer = {.size = sizeof(struct term),
                    .wide_size = wide ? WIDE_SIZE : sizeof(struct term),
                    .combine = combine,
                    .user = &model->reducer,
                    .widen = wide ? widen : NULL,
                    .finish = wide                                ? finish_wide
                              : trial->flavour == FLAVOUR_DIVIDED ? finish_raw
                                                                  : NULL,
                    .exact = trial->flavour == FLAVOUR_EXACT,
                    .ordered = trial->flavour == FLAVOUR_ORDERED},
        .weights = calloc((size_t)trial->size + 1, sizeof *model->weights),
        .members = calloc((size_t)trial->size, sizeof *model->members),
    };
    assert_true(model->weights && model->members);
    for (uint64_t member = 0; member < (uint64_t)trial->size; member++)
        model->weights[member + 1] =
            model->weights[member] + (trial->size <= 64 ? 1ULL << member : hash_u64(member + 1));
    place(model);
}

void model_make(struct model *model, int member) {
    const struct trial *trial = model->trial;
    const struct kind *kind = &kinds[trial->kind];
    struct model_member *self = &model->members[member];
    struct coll_call *call = &self->spec.call;
    bool subset = trial->spread == SPREAD_SUBSET;
    bool in_place = in_place_at(trial, member);
    self->spec = (struct plan_spec){
        .call = {.kind = trial->kind,
                 .in_place = in_place && trial->kind != COLL_BROADCAST,
                 .root = trial->root,
                 .size = kind->reduces          ? sizeof(struct term)
                         : kind->holds[PLAN_IN] ? sizeof(uint32_t)
                                                : 0,
                 .reducer = kind->reduces ? &model->reducer : NULL},
        .ranks = {trial->size, member, subset ? 2 * trial->size : 0, subset ? -2 : 1, NULL},
        .placement = subset ? NULL : &model->placement,
        .choice = trial->choice,
        .staged = trial->engines == ENGINES_ALL ||
                  (trial->engines == ENGINES_SOME &&
                   hash_u64(trial->seed + (uint64_t)model->placement.hosts.of[member]) % 2),
    };
    uint64_t in = lay_out(trial, self, PLAN_IN, &call->in_blocks);
    uint64_t out = lay_out(trial, self, PLAN_OUT, &call->out_blocks);
    if (call->size && !call->in_blocks.counts && !call->out_blocks.counts)
        call->count = block_count(trial, member, scatters(trial) ? PLAN_OUT : PLAN_IN, 0);
    self->bytes[PLAN_IN] = in_place && !scatters(trial) ? 0 : in;
    self->bytes[PLAN_OUT] = !in_place ? out : scatters(trial) ? 0 : max_u64(in, out);
    for (enum plan_space side = PLAN_IN; side <= PLAN_OUT; side++) {
        self->bases[side] = malloc(self->bytes[side] + 1);
        assert_non_null(self->bases[side]);
        memset(self->bases[side], UNTOUCHED, self->bytes[side]);
    }
    visit_input(model, member, false);
}

void model_close(struct model *model) {
    for (int member = 0; member < model->trial->size; member++) {
        struct model_member *self = &model->members[member];
        for (int space = 0; space < PLAN_SPACES; space++)
            free(self->bases[space]);
        free(self->counts[PLAN_IN]);
        free(self->counts[PLAN_OUT]);
    }
    placement_free(&model->placement);
    free(model->members);
    free(model->weights);
}

int model_member_of(const struct model *model, int rank) {
    const struct ranks *ranks = &model->members[0].spec.ranks;
    int member = (rank - ranks->first) / ranks->stride;
    return member >= 0 && member < ranks->size && ranks_at(ranks, member) == rank ? member : -1;
}

/* ---- Results ---- */

static bool term_holds(const struct model *model, int member, int source_block, uint64_t index) {
    const struct trial *trial = model->trial;
    struct term term = term_at(block_at(model, member, PLAN_OUT, 0), index * sizeof term);
    int members = trial->kind == COLL_SCAN ? member + 1 : trial->size;
    if (term.stage != (model->reducer.finish ? FINISHED : RAW) || term.members != members ||
        term.place != place_of(source_block, index) || term.weights != model->weights[members])
        return flaw("element %" PRIu64 " of member %d is not the reduction of its inputs", index,
                    member);
    if (model->reducer.ordered && !term.in_order)
        return flaw("member %d has operands out of rank order", member);
    if (trial->kind == COLL_ALLREDUCE &&
        term.shape != term_at(block_at(model, 0, PLAN_OUT, 0), index * sizeof term).shape)
        return flaw("member %d and member 0 have combined in different orders", member);
    return true;
}

static bool output_holds(const struct model *model, int member) {
    const struct trial *trial = model->trial;
    const struct kind *kind = &kinds[trial->kind];
    int source_block = kind->holds[PLAN_IN] == BLOCKS ? member : 0;
    for (int block = 0; block < blocks_in(trial, member, PLAN_OUT); block++) {
        const uint32_t *tokens = (const void *)block_at(model, member, PLAN_OUT, block);
        int source = kind->holds[PLAN_OUT] == BLOCKS ? block : trial->root;
        uint64_t count = block_count(trial, member, PLAN_OUT, block);
        for (uint64_t index = 0; index < count; index++) {
            if (kind->reduces && !term_holds(model, member, source_block, index))
                return false;
            if (!kind->reduces && tokens[index] != token_of(source, source_block, index))
                return flaw("element %" PRIu64 " of block %d of member %d is wrong", index, block,
                            member);
        }
        if (model->members[member].spec.call.out_blocks.displacements &&
            tokens[count] != UINT32_MAX)
            return flaw("member %d has written between its blocks", member);
    }
    return true;
}

bool model_holds(const struct model *model) {
    const struct trial *trial = model->trial;
    for (int member = 0; member < trial->size; member++) {
        bool replaced = model->members[member].spec.call.in_place && !scatters(trial) &&
                        holds(trial, member, PLAN_OUT);
        if (!output_holds(model, member) || (!replaced && !visit_input(model, member, true)))
            return false;
    }
    return true;
}

uint64_t model_orders(const struct model *model) {
    const struct trial *trial = model->trial;
    uint64_t hash = 0;
    for (int member = 0; kinds[trial->kind].reduces && member < trial->size; member++) {
        uint64_t count =
            holds(trial, member, PLAN_OUT) ? block_count(trial, member, PLAN_OUT, 0) : 0;
        for (uint64_t index = 0; index < count; index++)
            hash = hash_u64(
                hash +
                term_at(block_at(model, member, PLAN_OUT, 0), index * sizeof(struct term)).shape);
    }
    return hash;
}
