/* The table that chooses an algorithm from the collective, its size, the number of ranks and their
 * placement. The first row that matches, and whose algorithm can do the call, wins. Members with
 * equal tables and equal calls choose alike. */
#pragma once

#include "base/notes.h"
#include "coll/plan/plan.h"

struct selection;

/* The built-in rows, in the format of a tuning file. */
extern const char selection_builtin[];

/* The built-in rows, behind those of the file at `path` unless that is NULL. An error names the
 * line. */
weft_status selection_load(const char *path, struct selection **selection);
/* The same from the text of such a file, normalised. `origin` is what errors call it. */
weft_status selection_parse(const char *text, const char *origin, struct selection **selection);
void selection_free(struct selection *selection);
/* Of the rows' meaning, not their spelling. Members compare it. */
uint64_t selection_hash(const struct selection *selection);

/* Sets spec->choice from the rest of the spec. Every call has a row. Returns whether the row is
 * the user's, and not built in. */
bool select_plan(const struct selection *selection, struct plan_spec *spec);
/* Notes why each row for this call that goes before the chosen one cannot do it. */
void select_explain(const struct selection *selection, const struct plan_spec *spec,
                    struct notes *notes);

/* Reads the end of a row, such as "knomial radix=4 fragment=64K". */
weft_status choice_parse(const char *text, enum coll_kind kind, struct plan_choice *choice);

/* Such as "double_tree". */
const char *algorithm_name(enum algorithm algorithm);
/* Whether there is such an algorithm for this kind, and whether spec->choice can do this call. */
bool algorithm_serves(enum algorithm algorithm, enum coll_kind kind);
/* Why it cannot, or NULL. */
const char *algorithm_objection(const struct plan_spec *spec);

static inline bool algorithm_fits(const struct plan_spec *spec) {
    return !algorithm_objection(spec);
}
