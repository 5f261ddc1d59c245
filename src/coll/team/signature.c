/* Packs signatures, and says in words how two of them differ. */
#include "coll/team/signature.h"

#include <float.h>
#include <inttypes.h>
#include <stdio.h>

#include "coll/plan/select.h"
#include "coll/team/failure.h"

/* In the order of blame: another count may lead to another algorithm, but not the reverse. The last
 * is the algorithm and its radix, plus a hash that catches what the folding of the others hides. */
enum field { KIND, TYPE, REDUCTION, ROOT, COUNT, TABLE, ALGORITHM, FIELDS };

static const struct {
    const char *name;
    unsigned shift, bits;
    const char *advice;
} fields[FIELDS] = {
    [KIND] = {"collective", 0, 5, "call the same collectives in the same order"},
    [TYPE] = {"type", 5, 5, "pass the same type"},
    [REDUCTION] = {"operation", 10, 4, "pass the same reduction"},
    [ROOT] = {"root", 14, 9, "name the same root"},
    [COUNT] = {"count", 23, 18, "pass the same count"},
    [TABLE] = {"selection table", 41, 9, "have the same WEFT_TUNING and version of Weft"},
    [ALGORITHM] = {"algorithm", 50, 14,
                   "force the same one or none, and agree on working in place"},
};

static uint64_t field_mask(enum field field) {
    return ((uint64_t)1 << fields[field].bits) - 1;
}

static uint64_t field_put(enum field field, uint64_t value) {
    return (value & field_mask(field)) << fields[field].shift;
}

static uint64_t field_get(enum field field, uint64_t signature) {
    return signature >> fields[field].shift & field_mask(field);
}

/* In a root or a count, this bit says that the others are only a part of the number. */
static uint64_t inexact_bit(enum field field) {
    return (uint64_t)1 << (fields[field].bits - 1);
}

/* Numbers that are near each other never fold to the same bits. */
static uint64_t field_fold(enum field field, uint64_t value) {
    uint64_t inexact = inexact_bit(field);
    if (value >= inexact)
        value = (value % (inexact - 1)) | inexact;
    return field_put(field, value);
}

/* Where only two members know a count, the length of their message is the check. */
static uint64_t shared_count(const struct call *call) {
    const struct coll_call *coll = &call->spec.call;
    const uint64_t *counts = NULL;
    switch (coll->kind) {
    case COLL_GATHERV:
    case COLL_SCATTERV:
    case COLL_ALLTOALLV:
        return 0;
    case COLL_ALLGATHERV:
        counts = coll->out_blocks.counts;
        break;
    case COLL_REDUCE_SCATTERV:
        counts = coll->in_blocks.counts;
        break;
    default:
        return coll->count;
    }
    uint64_t hash = 1;
    for (int index = 0; index < call->spec.ranks.size; index++)
        hash = hash_u64(hash + counts[index]);
    return hash;
}

/* The user's elements have no type, so their size stands for it, above all real types. Last comes
 * a long double that is not x86's. */
static uint64_t type_of(const weft_collective_args *shape) {
    if (shape->reducer.reduce)
        return WEFT_COMPLEX_LONG_DOUBLE + 1 + shape->reducer.element_size % 11;
    bool is_long = shape->type == WEFT_LONG_DOUBLE || shape->type == WEFT_COMPLEX_LONG_DOUBLE;
    return is_long && LDBL_MANT_DIG != 64 ? field_mask(TYPE) : shape->type;
}

_Static_assert(ALGO_COUNT <= 16 && PLAN_RADIX_MAX < 128, "a choice fits the algorithm's field");

void signature_make(struct call *call) {
    const struct plan_choice *choice = &call->spec.choice;
    const weft_collective_args *shape = &call->shape;
    uint64_t type = type_of(shape);
    uint64_t count = shared_count(call);
    uint64_t table = selection_hash(call->team->module->selection);
    uint64_t exact = (uint64_t)choice->radix << 5 | choice->algorithm << 1 | call->forced;
    const uint64_t parts[] = {shape->algorithm ? 0 : choice->fragment, (uint64_t)shape->root, count,
                              call->element, (uint64_t)choice->slices};
    uint64_t rest = table;
    for (size_t at = 0; at < COUNT_OF(parts); at++)
        rest = hash_u64(rest + parts[at]);
    call->signature.fields = field_put(KIND, call->spec.call.kind) | field_put(TYPE, type) |
                             field_put(REDUCTION, shape->reduction) |
                             field_fold(ROOT, (uint64_t)shape->root) | field_fold(COUNT, count) |
                             field_put(TABLE, table) | field_put(ALGORITHM, rest + exact);
    call->options = shape->algorithm ? hash_u64(hash_u64(choice->fragment)) : 0;
    call->digest = hash_u64(hash_u64(call->signature.fields) + rest) ^ call->options;
}

enum coll_kind signature_kind(struct signature signature) {
    return (enum coll_kind)field_get(KIND, signature.fields);
}

struct word {
    char text[32];
};

/* Empty if the signature holds only a hash of it. */
static struct word field_word(enum field field, uint64_t signature) {
    uint64_t value = field_get(field, signature);
    struct word word = {""};
    const char *name = "";
    if ((field == ROOT || field == COUNT) && value < inexact_bit(field)) {
        (void)snprintf(word.text, sizeof word.text, "%" PRIu64, value);
        return word;
    }
    if (field == KIND && value < COLL_KINDS)
        name = coll_kind_name((enum coll_kind)value);
    else if (field == TYPE && value == field_mask(TYPE))
        name = "a 128-bit long double";
    else if (field == TYPE)
        name = value > WEFT_COMPLEX_LONG_DOUBLE ? "the user's own" : type_name((weft_type)value);
    else if (field == REDUCTION)
        name = value ? reduction_name((weft_reduction)value) : "the user's own";
    (void)snprintf(word.text, sizeof word.text, "%s", name);
    return word;
}

/* With another chain or other options, their fields come out as noise. This tells that from a
 * difference in the call itself, for the sake of the message alone. */
static bool is_noise(const weft_team *team, enum field first_wrong, uint64_t ours,
                     uint64_t theirs) {
    uint64_t root = field_get(ROOT, theirs);
    if (field_get(TABLE, ours) != field_get(TABLE, theirs))
        return first_wrong != TABLE;
    return field_get(KIND, theirs) >= COLL_KINDS ||
           (root >= (uint64_t)team->size && (uint64_t)team->size <= inexact_bit(ROOT));
}

void signature_explain(char text[CAUSE_MAX], const weft_team *team, struct signature signature,
                       int rank, uint64_t sent) {
    uint64_t ours = signature.fields;
    uint64_t theirs = sent ^ signature.sent ^ ours;
    enum field field = KIND;
    while (field < ALGORITHM && field_get(field, ours) == field_get(field, theirs))
        field++;
    if (is_noise(team, field, ours, theirs)) {
        cause_write(text,
                    "%s and %s disagree on the collective, root, count, type or operation of an "
                    "earlier call, or on the algorithm; all members must make the same calls in "
                    "the same order",
                    team_name(team, rank).text, team_name(team, team->rank).text);
        return;
    }
    struct word our_word = field_word(field, ours);
    struct word their_word = field_word(field, theirs);
    char values[sizeof(struct word) * 2 + 16] = "";
    if (our_word.text[0] && their_word.text[0])
        (void)snprintf(values, sizeof values, " (%s against %s)", their_word.text, our_word.text);
    cause_write(text, "%s and %s disagree on the %s%s; all members must %s",
                team_name(team, rank).text, team_name(team, team->rank).text, fields[field].name,
                values, fields[field].advice);
}
