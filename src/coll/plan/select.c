/* Reads selection tables, and looks calls up in them. A table does not change once it is loaded. */
#include "coll/plan/select.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/setting_value.h"
#include "base/text_file.h"

#define FILE_MAX MIB
#define FRAGMENT_MAX (1024 * MIB)

enum { FORMAT_VERSION = 1, WORD_SHOWN = 40 };

enum where { WHERE_ANY, WHERE_ONE_HOST, WHERE_HOSTS, WHERE_SPREAD, WHERE_COUNT };

static const char *const where_names[WHERE_COUNT] = {"any", "one_host", "hosts", "spread"};

struct range {
    uint64_t least, most;
};

struct row {
    enum coll_kind kind;
    struct range bytes, ranks;
    enum where where;
    struct plan_choice choice;
};

struct selection {
    struct row *rows;
    size_t count, room;
    size_t own_count; /* the first rows, which are not built in */
};

/* ---- Looking up ---- */

static enum where call_where(const struct plan_spec *spec) {
    if (!spec->placement)
        return WHERE_ANY;
    int hosts = spec->placement->hosts.count;
    if (hosts == 1)
        return WHERE_ONE_HOST;
    return hosts == spec->ranks.size ? WHERE_SPREAD : WHERE_HOSTS;
}

static bool range_has(struct range range, uint64_t value) {
    return value >= range.least && value <= range.most;
}

static void pass_over(struct notes *notes, const struct plan_spec *spec, const char *why) {
    char path[64];
    (void)snprintf(path, sizeof path, "%s for %s", algorithm_name(spec->choice.algorithm),
                   coll_kind_name(spec->call.kind));
    notes_skip(notes, path, "%s", why);
}

/* Notes the rows that it passes over, if there are notes. */
static bool find_row(const struct selection *selection, struct plan_spec *spec,
                     struct notes *notes) {
    uint64_t bytes = plan_call_bytes(spec);
    enum where where = call_where(spec);
    for (size_t i = 0; i < selection->count; i++) {
        const struct row *row = &selection->rows[i];
        if (row->kind != spec->call.kind || !range_has(row->bytes, bytes) ||
            !range_has(row->ranks, (uint64_t)spec->ranks.size) ||
            (row->where != WHERE_ANY && row->where != where))
            continue;
        spec->choice = row->choice;
        if (algorithm_fits(spec))
            return i < selection->own_count;
        if (notes)
            pass_over(notes, spec, algorithm_objection(spec));
    }
    return false;
}

bool select_plan(const struct selection *selection, struct plan_spec *spec) {
    return find_row(selection, spec, NULL);
}

void select_explain(const struct selection *selection, const struct plan_spec *spec,
                    struct notes *notes) {
    struct plan_spec copy = *spec;
    find_row(selection, &copy, notes);
    if (copy.choice.algorithm != spec->choice.algorithm)
        pass_over(notes, &copy, "on one host, floats are reduced in the order of the ranks");
}

uint64_t selection_hash(const struct selection *selection) {
    uint64_t hash = FORMAT_VERSION;
    for (size_t i = 0; i < selection->count; i++) {
        const struct row *row = &selection->rows[i];
        uint64_t fields[] = {row->kind,
                             row->bytes.least,
                             row->bytes.most,
                             row->ranks.least,
                             row->ranks.most,
                             row->where,
                             row->choice.algorithm,
                             (uint64_t)row->choice.radix,
                             row->choice.fragment,
                             (uint64_t)row->choice.slices};
        for (size_t field = 0; field < COUNT_OF(fields); field++)
            hash = hash_u64(hash + 1) ^ fields[field];
    }
    return hash_u64(hash);
}

/* ---- Reading a line. A function that returns false has set the error string. ---- */

struct line {
    const char *at, *end; /* without its comment */
};

static bool is_blank(char c) {
    return c == ' ' || c == '\t';
}

/* Whether anything is left. */
static bool skip_blanks(struct line *line) {
    while (line->at < line->end && is_blank(*line->at))
        line->at++;
    return line->at < line->end;
}

static bool is_letter(char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static bool take_sign(struct line *line, char sign) {
    bool there = skip_blanks(line) && *line->at == sign;
    line->at += there;
    return there;
}

/* Takes the whole word, in either case, and with '-' and '_' alike. */
static bool take_word(struct line *line, const char *word) {
    skip_blanks(line);
    const char *at = line->at;
    for (; *word; word++, at++) {
        if (at == line->end)
            return false;
        if (*word == '_' ? *at != '_' && *at != '-' : !is_letter(*at) || (*at | 0x20) != *word)
            return false;
    }
    const char *next = at + (at + 1 < line->end && *at == '-'); /* "reduce-scatter", but "4K-8K" */
    if (next < line->end && (is_letter(*next) || *at == '_' || is_digit(*at)))
        return false;
    line->at = at;
    return true;
}

static bool expected(struct line *line, const char *what) {
    if (!skip_blanks(line))
        return error_set(false, "the line ends where it should have %s", what);
    char word[WORD_SHOWN + 1] = "";
    for (size_t i = 0; i < WORD_SHOWN && line->at + i < line->end && !is_blank(line->at[i]); i++)
        word[i] = (char)(line->at[i] >= ' ' && line->at[i] <= '~' ? line->at[i] : '?');
    return error_set(false, "\"%s\" is not %s", word, what);
}

/* `names` may have gaps. */
static bool take_name(struct line *line, const char *what, const char *const *names, int count,
                      int *found) {
    for (*found = 0; *found < count; ++*found)
        if (names[*found] && take_word(line, names[*found]))
            return true;
    expected(line, what);
    const char *before = "; use one of: ";
    for (int i = 0; i < count; i++) {
        if (names[i]) {
            error_write("%s%s%s", weft_last_error(), before, names[i]);
            before = ", ";
        }
    }
    return false;
}

/* A word that is no unit is left, and counts as bytes. */
static uint64_t take_unit(struct line *line) {
    struct line word = *line;
    skip_blanks(&word);
    const char *end = word.at;
    while (end < line->end && is_letter(*end))
        end++;
    uint64_t unit;
    if (end == word.at ||
        !word_parse(size_units, (struct slice){word.at, (size_t)(end - word.at)}, &unit))
        return 1;
    line->at = end;
    return unit;
}

/* Sets no error string. Fifteen digits keep clear of overflow. */
static bool take_number(struct line *line, uint64_t *value) {
    skip_blanks(line);
    const char *start = line->at;
    for (*value = 0; line->at < line->end && is_digit(*line->at) && line->at - start < 15;
         line->at++)
        *value = *value * 10 + (uint64_t)(*line->at - '0');
    return line->at != start && !__builtin_mul_overflow(*value, take_unit(line), value) &&
           (line->at == line->end || is_blank(*line->at) || *line->at == '-');
}

static bool take_bounds(struct line *line, struct range *range) {
    if (take_word(line, "any") || take_sign(line, '*'))
        return true;
    bool below = take_sign(line, '<');
    bool above = !below && take_sign(line, '>');
    bool strict = (below || above) && !take_sign(line, '=');
    uint64_t value;
    if (!take_number(line, &value) || (below && strict && value == 0))
        return false;
    if (!below)
        range->least = value + strict;
    if (!above)
        range->most = value - strict;
    return below || above || !take_sign(line, '-') || take_number(line, &range->most);
}

static bool take_range(struct line *line, const char *what, struct range *range) {
    struct line start = *line;
    *range = (struct range){0, UINT64_MAX};
    return (take_bounds(line, range) && range->least <= range->most) || expected(&start, what);
}

static bool take_options(struct line *line, struct plan_choice *choice) {
    while (skip_blanks(line)) {
        struct line start = *line;
        uint64_t value;
        if (take_word(line, "radix")) {
            if (!take_sign(line, '=') || !take_number(line, &value) || value < 2 ||
                value > PLAN_RADIX_MAX)
                return expected(&start, "a radix from 2 to 64, such as radix=4");
            choice->radix = (int)value;
        } else if (take_word(line, "fragment")) {
            if (!take_sign(line, '=') || !take_number(line, &value) || value < 1 ||
                value > FRAGMENT_MAX)
                return expected(&start, "a fragment of 1 byte to 1G, such as fragment=256K");
            choice->fragment = value;
        } else if (choice->algorithm == ALGO_LEVELS && take_word(line, "slices")) {
            if (!take_sign(line, '=') || !take_number(line, &value) || value < 1 ||
                value > PLAN_SLICES_MAX)
                return expected(&start, "a number of slices from 1 to 1024, such as slices=8");
            choice->slices = (int)value;
        } else {
            return expected(line,
                            "an option; there are radix=N, fragment=SIZE, and for levels slices=N");
        }
    }
    return true;
}

static bool take_choice(struct line *line, enum coll_kind kind, struct plan_choice *choice) {
    const char *names[ALGO_COUNT];
    for (int i = 0; i < ALGO_COUNT; i++)
        names[i] = algorithm_serves(i, kind) ? algorithm_name(i) : NULL;
    int algorithm;
    if (!take_name(line, "an algorithm for this collective", names, ALGO_COUNT, &algorithm))
        return false;
    *choice = (struct plan_choice){.algorithm = algorithm};
    return take_options(line, choice);
}

static bool take_row(struct line *line, struct row *row) {
    const char *names[COLL_KINDS];
    int kind;
    int where;
    for (int i = 0; i < COLL_KINDS; i++)
        names[i] = coll_kind_name(i);
    if (!take_name(line, "a collective", names, COLL_KINDS, &kind) ||
        !take_range(line, "a size, such as any, 64, <=4K, >1M or 4K-64K", &row->bytes) ||
        !take_range(line, "a number of ranks, such as any, 2, <=8, >64 or 2-16", &row->ranks) ||
        !take_name(line, "a placement", where_names, WHERE_COUNT, &where))
        return false;
    row->kind = kind;
    row->where = where;
    return take_choice(line, row->kind, &row->choice);
}

static weft_status take_version(struct line *line) {
    uint64_t version;
    if (!take_word(line, "weft_tuning") || !take_number(line, &version) || skip_blanks(line))
        return error_set(WEFT_ERR_INVALID, "a table begins with the line \"weft-tuning %d\"",
                         FORMAT_VERSION);
    if (version != FORMAT_VERSION)
        return error_set(WEFT_ERR_VERSION,
                         "the table has version %llu, and this Weft reads version %d; write a new "
                         "one with `weft tune`",
                         (unsigned long long)version, FORMAT_VERSION);
    return WEFT_OK;
}

weft_status choice_parse(const char *text, enum coll_kind kind, struct plan_choice *choice) {
    struct line line = {text, text + strlen(text)};
    return take_choice(&line, kind, choice) ? WEFT_OK : WEFT_ERR_INVALID;
}

/* ---- Reading a table ---- */

static weft_status add_row(struct selection *selection, struct line *line) {
    if (selection->count == selection->room) {
        size_t room = selection->room ? 2 * selection->room : 128;
        struct row *rows = realloc(selection->rows, room * sizeof *rows);
        if (!rows)
            return error_no_memory("the table");
        selection->rows = rows;
        selection->room = room;
    }
    return take_row(line, &selection->rows[selection->count++]) ? WEFT_OK : WEFT_ERR_INVALID;
}

static weft_status add_text(struct selection *selection, const char *text, const char *origin) {
    bool versioned = false;
    for (int number = 1; *text; number++) {
        struct line line = {text, text + strcspn(text, "#\n")};
        text += strcspn(text, "\n");
        text += *text == '\n';
        if (!skip_blanks(&line))
            continue;
        weft_status status = versioned ? add_row(selection, &line) : take_version(&line);
        if (status != WEFT_OK)
            return error_set(status, "%s, line %d: %s", origin, number, weft_last_error());
        versioned = true;
    }
    if (!versioned)
        return error_set(WEFT_ERR_INVALID,
                         "%s is empty; a table begins with the line \"weft-tuning %d\"", origin,
                         FORMAT_VERSION);
    return WEFT_OK;
}

weft_status selection_parse(const char *text, const char *origin, struct selection **selection) {
    *selection = calloc(1, sizeof **selection);
    if (!*selection)
        return error_no_memory("the selection table");
    weft_status status = text ? add_text(*selection, text, origin) : WEFT_OK;
    (*selection)->own_count = (*selection)->count;
    if (status == WEFT_OK)
        status = add_text(*selection, selection_builtin, "the built-in table");
    if (status != WEFT_OK) {
        selection_free(*selection);
        *selection = NULL;
    }
    return status;
}

weft_status selection_load(const char *path, struct selection **selection) {
    if (!path)
        return selection_parse(NULL, NULL, selection);
    *selection = NULL;
    char *text;
    weft_status status = text_file_read(path, "tuning file", FILE_MAX, &text);
    if (status != WEFT_OK)
        return error_set(status, "%s; correct WEFT_TUNING or unset it", weft_last_error());
    status = selection_parse(text, path, selection);
    text_free(text);
    return status;
}

void selection_free(struct selection *selection) {
    if (selection)
        free(selection->rows);
    free(selection);
}
