/* From a caller's arguments to a call: the checks, the plans' view of it, and the choice of an
 * algorithm. A call's shape is its arguments without the buffers and without what its kind ignores;
 * all that is decided here follows from the shape, so a later call that fits needs none of it. */
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "coll/plan/select.h"
#include "coll/team/call.h"
#include "coll/team/diagnostics.h"
#include "coll/team/engines.h"
#include "coll/team/overlap.h"
#include "coll/team/signature.h"
#include "coll/team/subset.h"

#define MOST_BYTES ((uint64_t)1 << 62)

_Static_assert(WEFT_BARRIER - 1 == COLL_BARRIER && WEFT_SCAN - 1 == COLL_SCAN,
               "public kinds are those of the plans, counted from 1");

static const struct coll_traits *traits_of(const struct call *call) {
    return &coll_traits[call->spec.call.kind];
}

static const char *name_of(const struct call *call) {
    return coll_kind_name(call->spec.call.kind);
}

static bool is_root(const struct call *call) {
    return call->spec.call.root == call->spec.ranks.me;
}

static bool has_lists(const struct coll_traits *traits) {
    return traits->in == HOLDS_LIST || traits->out == HOLDS_LIST;
}

static enum coll_holds in_holds(const struct call *call) {
    return traits_of(call)->flow == FLOW_FROM_ROOT && !is_root(call) ? HOLDS_NOTHING
                                                                     : traits_of(call)->in;
}

static enum coll_holds out_holds(const struct call *call) {
    return traits_of(call)->flow == FLOW_TO_ROOT && !is_root(call) ? HOLDS_NOTHING
                                                                   : traits_of(call)->out;
}

/* ---- Members and elements ---- */

/* The place of a rank in the subset, or -1. */
static int index_in(const struct ranks *ranks, int rank) {
    int64_t distance = (int64_t)rank - ranks->first;
    int64_t index = distance / ranks->stride;
    return distance % ranks->stride == 0 && index >= 0 && index < ranks->size ? (int)index : -1;
}

static weft_status read_subset(struct call *call, weft_subset subset) {
    const weft_team *team = call->team;
    int64_t last = subset.first + ((int64_t)subset.count - 1) * subset.stride;
    if (subset.count < 0 || (subset.stride == 0 && subset.count > 1) || subset.first < 0 ||
        subset.first >= team->size || last < 0 || last >= team->size)
        return error_set(
            WEFT_ERR_INVALID,
            "%s: a subset of %d ranks from %d in steps of %d does not fit a team of %d",
            name_of(call), subset.count, subset.first, subset.stride, team->size);
    struct ranks *ranks = &call->spec.ranks;
    *ranks = (struct ranks){
        .size = subset.count, .first = subset.first, .stride = subset.stride ? subset.stride : 1};
    ranks->me = index_in(ranks, team->rank);
    if (ranks->me < 0)
        return error_set(WEFT_ERR_INVALID,
                         "%s: rank %d is not in the subset; only its members call", name_of(call),
                         team->rank);
    call->shape.subset = subset;
    call->driver = &subset_driver;
    /* The tag's low half is added last, so that tags near each other never share a hash. */
    uint64_t hash = team->identity;
    const uint64_t parts[] = {(uint64_t)subset.first, (uint64_t)subset.stride,
                              (uint64_t)subset.count, subset.tag >> 32};
    for (size_t at = 0; at < COUNT_OF(parts); at++)
        hash = hash_u64(hash + parts[at]);
    call->tag = (hash + (uint32_t)subset.tag) << PLAN_TAG_BITS | TAG_SUBSET;
    return WEFT_OK;
}

static weft_status read_members(struct call *call, const weft_collective_args *args) {
    weft_team *team = call->team;
    call->whole = args->subset.count == 0;
    if (call->whole) {
        call->spec.ranks = (struct ranks){.size = team->size, .me = team->rank, .stride = 1};
        call->reaches_all = team->size > SMALL_TEAM &&
                            (args->kind == WEFT_ALLTOALL || args->kind == WEFT_ALLTOALLV);
        call->spec.placement = &team->group->placement;
    } else if (read_subset(call, args->subset) != WEFT_OK) {
        return WEFT_ERR_INVALID;
    }
    if (!coll_is_rooted(call->spec.call.kind))
        return WEFT_OK;
    call->shape.root = args->root;
    call->spec.call.root = index_in(&call->spec.ranks, args->root);
    if (call->spec.call.root < 0)
        return error_set(WEFT_ERR_INVALID, "%s: the root, %d, is not a rank of this %s of %d",
                         name_of(call), args->root, call->whole ? "team" : "subset",
                         call->spec.ranks.size);
    return WEFT_OK;
}

static weft_status read_reducer(struct call *call, const weft_collective_args *args) {
    call->spec.call.reducer = &call->reducer;
    if (!args->reducer.reduce) {
        call->shape.type = args->type;
        call->shape.reduction = args->reduction;
        weft_status status = reducer_init(&call->reducer, args->type, args->reduction);
        return status == WEFT_OK ? status
                                 : error_set(status, "%s: %s", name_of(call), weft_last_error());
    }
    if (args->reducer.element_size == 0 || args->reducer.element_size > INT32_MAX)
        return error_set(WEFT_ERR_INVALID,
                         "%s: the reducer's element size is %" PRIu64 "; give 1 byte to 2 GiB",
                         name_of(call), args->reducer.element_size);
    call->shape.reducer = args->reducer;
    reducer_init_user(&call->reducer, (uint32_t)args->reducer.element_size, args->reducer.reduce,
                      args->reducer.user);
    return WEFT_OK;
}

static weft_status read_elements(struct call *call, const weft_collective_args *args) {
    const struct coll_traits *traits = traits_of(call);
    struct coll_call *coll = &call->spec.call;
    if (traits->out == HOLDS_NOTHING)
        return WEFT_OK;
    if (traits->reduces) {
        weft_status status = read_reducer(call, args);
        if (status != WEFT_OK)
            return status;
        call->element = call->reducer.size;
    } else {
        call->shape.type = args->type;
        call->element = type_size(args->type);
        if (!call->element)
            return error_set(WEFT_ERR_INVALID, "%s: %d is not a type; use one such as WEFT_U8",
                             name_of(call), (int)args->type);
    }
    /* Members may give their offsets in different units, so lists of plain data are in bytes. */
    coll->size = has_lists(traits) && !traits->reduces ? 1 : (uint32_t)call->element;
    call->shape.count = args->count;
    if (in_holds(call) == HOLDS_LIST || out_holds(call) == HOLDS_LIST)
        return WEFT_OK;
    if (args->count > MOST_BYTES / call->element / (uint64_t)call->spec.ranks.size)
        return error_set(WEFT_ERR_INVALID, "%s: the count, %" PRIu64 ", is more than memory holds",
                         name_of(call), args->count);
    coll->count = args->count * (call->element / coll->size);
    return WEFT_OK;
}

/* ---- Lists ---- */

static uint64_t count_unit(const struct call *call) {
    return call->element / call->spec.call.size;
}

static uint64_t offset_unit(const struct call *call) {
    return call->shape.flags & WEFT_BYTE_OFFSETS ? 1 : count_unit(call);
}

/* `storage` has two words for each member. */
static weft_status read_list(struct call *call, const char *which, const weft_blocks *given,
                             uint64_t *storage, struct coll_blocks *list) {
    int size = call->spec.ranks.size;
    if (!given->counts)
        return error_set(WEFT_ERR_INVALID, "%s: %s.counts is NULL; give a count for each member",
                         name_of(call), which);
    if (given->offsets && traits_of(call)->reduces)
        return error_set(WEFT_ERR_INVALID, "%s: its blocks follow each other; give no offsets",
                         name_of(call));
    *list = (struct coll_blocks){storage, given->offsets ? storage + size : NULL};
    uint64_t bytes = 0;
    for (int index = 0; index < size; index++) {
        // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a kind with lists has elements
        if (given->counts[index] > (MOST_BYTES - bytes) / call->element)
            return error_set(WEFT_ERR_INVALID, "%s: %s.counts[%d] is more than memory holds",
                             name_of(call), which, index);
        storage[index] = given->counts[index] * count_unit(call);
        if (given->offsets)
            storage[size + index] = (uint64_t)given->offsets[index] * offset_unit(call);
        bytes += given->counts[index] * call->element;
    }
    return WEFT_OK;
}

static weft_status read_lists(struct call *call, const weft_collective_args *args) {
    struct coll_call *coll = &call->spec.call;
    bool out = out_holds(call) == HOLDS_LIST;
    bool in = in_holds(call) == HOLDS_LIST && !(out && (args->flags & WEFT_IN_PLACE));
    if (!in && !out)
        return WEFT_OK;
    size_t words = 2 * (size_t)call->spec.ranks.size;
    call->list_bytes = words * (in + out) * sizeof *call->lists;
    call->lists = malloc(call->list_bytes);
    if (!call->lists)
        return error_no_memory("the lists of a collective");
    weft_status status = WEFT_OK;
    if (in)
        status = read_list(call, "in_blocks", &args->in_blocks, call->lists, &coll->in_blocks);
    if (out && status == WEFT_OK)
        status = read_list(call, "out_blocks", &args->out_blocks, call->lists + words * in,
                           &coll->out_blocks);
    if (status != WEFT_OK)
        return status;
    int me = call->spec.ranks.me;
    if (in && out && coll->in_blocks.counts[me] != coll->out_blocks.counts[me])
        return error_set(
            WEFT_ERR_INVALID,
            "%s: the count that rank %d sends to itself is not the one that it expects",
            name_of(call), call->team->rank);
    return WEFT_OK;
}

static bool list_fits(const struct call *call, const struct coll_blocks *list,
                      const weft_blocks *given) {
    if (!list->counts)
        return true;
    if (!given->counts || !given->offsets != !list->displacements)
        return false;
    uint64_t counts = count_unit(call);
    uint64_t offsets = offset_unit(call);
    for (int index = 0; index < call->spec.ranks.size; index++)
        if (given->counts[index] > MOST_BYTES / counts ||
            given->counts[index] * counts != list->counts[index] ||
            (given->offsets &&
             (uint64_t)given->offsets[index] * offsets != list->displacements[index]))
            return false;
    return true;
}

/* ---- Buffers ---- */

static bool in_place(const struct call *call, const weft_collective_args *args) {
    if (!call->may_be_in_place)
        return false;
    if (args->flags & WEFT_IN_PLACE)
        return true;
    const struct coll_traits *traits = traits_of(call);
    uintptr_t in = (uintptr_t)args->in;
    uintptr_t out = (uintptr_t)args->out;
    if (in == out && !has_lists(traits))
        return in != 0;
    if (traits->in == traits->out)
        return false;
    return traits->in == HOLDS_ONE_BLOCK ? in && in == out + call->own_offset
                                         : out && out == in + call->own_offset;
}

/* Whether the buffer of these blocks must have an address. Byte offsets may be addresses. */
static bool needs_address(const struct call *call, const struct block_set *set) {
    if (!set || !set->list.counts)
        return set && set->block.count;
    bool absolute = set->list.displacements && (call->shape.flags & WEFT_BYTE_OFFSETS);
    for (int index = 0; index < set->members; index++)
        if (set->list.counts[index] && !(absolute && set->list.displacements[index]))
            return true;
    return false;
}

static weft_status read_buffers(struct call *call, const weft_collective_args *args) {
    struct coll_call *coll = &call->spec.call;
    call->may_be_in_place = (in_holds(call) != HOLDS_NOTHING && out_holds(call) != HOLDS_NOTHING) ||
                            coll->kind == COLL_REDUCE;
    call->own_offset = coll_own_block(&call->spec).first * coll->size;
    coll->in_place = in_place(call, args);
    block_map_init(&call->map, &call->spec);
    call->needs_in = needs_address(call, block_map_buffer(&call->map, PLAN_IN));
    call->needs_out = needs_address(call, block_map_buffer(&call->map, PLAN_OUT));
    return overlap_prepare(call);
}

/* Beside a list, `count` may be left out. If it is given, it tells how much the buffer holds. */
static weft_status check_own_count(const struct call *call) {
    if (!call->lists || !call->shape.count || call->spec.call.in_place ||
        traits_of(call)->in == traits_of(call)->out)
        return WEFT_OK;
    uint64_t listed = coll_own_block(&call->spec).count / count_unit(call);
    if (listed == call->shape.count)
        return WEFT_OK;
    return error_set(WEFT_ERR_INVALID,
                     "%s: the count of rank %d is %" PRIu64 ", but its list gives it %" PRIu64,
                     name_of(call), call->team->rank, call->shape.count, listed);
}

weft_status call_bind(struct call *call, const weft_collective_args *args) {
    call->in = (void *)args->in;
    call->out = args->out;
    call->memory = args->memory;
    call->stream = args->stream;
    /* A reduce-scatter whose `out` is a block of `in` is in place in `in`. */
    if (call->spec.call.in_place && !(args->flags & WEFT_IN_PLACE) && traits_of(call)->reduces)
        call->out = call->in;
    if (UNLIKELY(call->needs_in && !call->in))
        return error_null(name_of(call), "input buffer");
    if (UNLIKELY(call->needs_out && !call->out))
        return error_null(name_of(call), "output buffer");
    if (UNLIKELY(overlap_possible(call, (uintptr_t)call->in, (uintptr_t)call->out)))
        return overlap_check(call);
    return WEFT_OK;
}

/* ---- The algorithm ---- */

static weft_status force_algorithm(struct call *call, const char *text) {
    struct plan_choice *choice = &call->spec.choice;
    if (choice_parse(text, call->spec.call.kind, choice) != WEFT_OK)
        return error_set(WEFT_ERR_INVALID, "%s: the algorithm \"%.60s\": %s", name_of(call), text,
                         weft_last_error());
    if (!algorithm_fits(&call->spec))
        return error_set(WEFT_ERR_UNSUPPORTED,
                         "%s: the algorithm \"%.60s\" cannot do this call on these %d members; "
                         "choose another, or none",
                         name_of(call), text, call->spec.ranks.size);
    call->forced = true;
    call->shape.algorithm = strdup(text);
    return call->shape.algorithm ? WEFT_OK : error_no_memory("a collective");
}

/* ---- Calls ---- */

static weft_status call_read(struct call *call, const weft_collective_args *args) {
    call->shape.kind = args->kind;
    call->shape.flags = args->flags;
    call->spec.call.kind = (enum coll_kind)(args->kind - 1);
    weft_status status = read_members(call, args);
    if (status == WEFT_OK)
        status = read_elements(call, args);
    if (status == WEFT_OK)
        status = read_lists(call, args);
    if (status == WEFT_OK)
        status = read_buffers(call, args);
    if (status == WEFT_OK)
        status = check_own_count(call);
    if (status == WEFT_OK)
        status = call_bind(call, args);
    if (status != WEFT_OK)
        return status;
    if (args->algorithm)
        return force_algorithm(call, args->algorithm);
    call->forced = select_plan(call->team->module->selection, &call->spec);
    return WEFT_OK;
}

weft_status call_choose_driver(struct call *call) {
    bool has_stages = call->spec.choice.algorithm == ALGO_LEVELS;
    weft_status status =
        has_stages ? shm_engine_adopt_staged(call, run_start_staged) : shm_engine_adopt(call);
    if (status != WEFT_OK)
        call_free(call);
    else if (call->driver == &plan_driver || !call->whole || has_stages)
        team_report_choice(call);
    return status;
}

weft_status call_make(weft_team *team, const weft_collective_args *args, struct call **made) {
    if (args->kind < WEFT_BARRIER || args->kind > WEFT_SCAN)
        return error_set(WEFT_ERR_INVALID,
                         "%d is not a kind of collective; set `kind` to one such as WEFT_ALLREDUCE",
                         (int)args->kind);
    struct call *call = calloc(1, sizeof *call);
    if (!call)
        return error_no_memory("a collective");
    call->team = team;
    call->group = team->group;
    list_init(&call->node);
    call->driver = &plan_driver;
    weft_status status = call_read(call, args);
    if (status != WEFT_OK) {
        call_free(call);
        return status;
    }
    status = call_choose_driver(call);
    if (status != WEFT_OK)
        return status;
    signature_make(call);
    *made = call;
    return WEFT_OK;
}

static bool subset_fits(const weft_subset *ours, const weft_subset *given) {
    return ours->count == given->count &&
           (!ours->count || (ours->first == given->first && ours->stride == given->stride &&
                             ours->tag == given->tag));
}

static bool elements_fit(const struct call *call, const weft_collective_args *args) {
    const weft_collective_args *shape = &call->shape;
    const struct coll_traits *traits = traits_of(call);
    if (traits->out == HOLDS_NOTHING)
        return true;
    if (shape->count != args->count)
        return false;
    if (!traits->reduces)
        return shape->type == args->type;
    if (shape->reducer.reduce || args->reducer.reduce)
        return shape->reducer.reduce == args->reducer.reduce &&
               shape->reducer.user == args->reducer.user &&
               shape->reducer.element_size == args->reducer.element_size;
    return shape->type == args->type && shape->reduction == args->reduction;
}

bool call_fits(const struct call *call, const weft_collective_args *args) {
    const weft_collective_args *shape = &call->shape;
    const struct coll_call *coll = &call->spec.call;
    if (shape->kind != args->kind || !elements_fit(call, args) || shape->flags != args->flags ||
        (coll_is_rooted(call->spec.call.kind) && shape->root != args->root) ||
        !subset_fits(&shape->subset, &args->subset) || coll->in_place != in_place(call, args))
        return false;
    if (UNLIKELY(shape->algorithm || args->algorithm) &&
        (!shape->algorithm || !args->algorithm || strcmp(shape->algorithm, args->algorithm) != 0))
        return false;
    return !call->lists || (list_fits(call, &coll->in_blocks, &args->in_blocks) &&
                            list_fits(call, &coll->out_blocks, &args->out_blocks));
}

void call_free(struct call *call) {
    if (call->driver->forget)
        call->driver->forget(call);
    run_free(&call->run);
    free(call->lists);
    free((void *)call->shape.algorithm);
    free(call);
}
