/* The selection table, and the placements that it looks at. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "coll/plan/model.h"

static weft_status load_table(const char *text, struct selection **selection) {
    FILE *file = fopen("table", "we");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
    return selection_load("table", selection);
}

static struct selection *table_of(const char *rows) {
    struct selection *selection;
    assert_ok(load_table(test_format("weft-tuning 1\n%s", rows), &selection));
    return selection;
}

static struct plan_choice choose(const struct selection *selection, uint64_t bytes, int size,
                                 int per_host) {
    uint64_t hosts[64];
    for (int rank = 0; rank < size; rank++)
        hosts[rank] = (uint64_t)(rank / per_host);
    struct placement placement;
    assert_ok(placement_init(&placement, size, hosts, NULL));
    struct plan_spec spec = {.call = {.kind = COLL_ALLGATHER, .size = 4, .count = bytes / 4},
                             .ranks = {.size = size, .stride = 1},
                             .placement = &placement};
    select_plan(selection, &spec);
    placement_free(&placement);
    return spec.choice;
}

TEST(the_first_row_that_matches_and_can_do_the_call_wins) {
    struct selection *table = table_of("allgather <1K    any  one_host bruck radix=3 # a note\n"
                                       "allgather 1K-2K  >=4  any      neighbour\n"
                                       "ALLGATHER *      2-8  spread   ring fragment=64KiB\r\n"
                                       "allgather any    any  hosts    pairwise\n");
    assert_int_equal(choose(table, 1020, 4, 4).radix, 3);
    assert_int_equal(choose(table, 1024, 4, 4).algorithm, ALGO_NEIGHBOUR);
    assert_int_equal(choose(table, 2048, 5, 1).fragment, 64 * KIB);
    assert_int_equal(choose(table, 2052, 6, 2).algorithm, ALGO_PAIRWISE);
    struct selection *builtin = table_of("");
    assert_int_equal(choose(table, 8, 9, 1).algorithm, choose(builtin, 8, 9, 1).algorithm);
    selection_free(table);
    selection_free(builtin);
}

TEST(the_built_in_table_has_a_row_for_every_call) {
    struct selection *table = table_of("");
    for (int round = 0; round < 20000; round++) {
        struct trial trial = trial_draw(round % COLL_KINDS, 0, 1 + (int)random_below(40), 1);
        struct model model;
        model_open(&model, &trial);
        model_make(&model, 0);
        struct plan_spec *spec = &model.members[0].spec;
        spec->call.count <<= random_below(30);
        spec->choice.algorithm = ALGO_COUNT;
        select_plan(table, spec);
        assert_true(algorithm_fits(spec));
        model_close(&model);
    }
    selection_free(table);
}

TEST(tables_are_compared_by_meaning) {
    struct selection *tables[] = {table_of("reduce_scatter <=4K any any ring"),
                                  table_of("\n Reduce-Scatter 0-4096 * any ring # the same"),
                                  table_of("reduce_scatter <4K any any ring")};
    assert_int_equal(selection_hash(tables[0]), selection_hash(tables[1]));
    assert_int_not_equal(selection_hash(tables[0]), selection_hash(tables[2]));
    for (size_t at = 0; at < COUNT_OF(tables); at++)
        selection_free(tables[at]);
}

TEST(a_table_means_the_same_however_it_was_saved) {
    static const char *const texts[] = {
        "\xef\xbb\xbfWEFT-TUNING 1\r\n# mine\r\nScan <=4k ANY Any Ring Radix=4\r\n",
        "weft-tuning 1\r# mine\rscan <=4096 any any ring radix=4\r",
        "\n  weft-tuning\t1 \n\tscan  <= 4 KiB  any\tany ring radix = 4 ",
        "weft-tuning\xc2\xa0 1\nscan\xc2\xa0<=4\xc2\xa0KB any any ring radix=4\xc2\xa0",
    };
    struct selection *plain = table_of("scan <=4K any any ring radix=4");
    for (size_t at = 0; at < COUNT_OF(texts); at++) {
        struct selection *selection;
        assert_ok(load_table(texts[at], &selection));
        assert_int_equal(selection_hash(selection), selection_hash(plain));
        selection_free(selection);
    }
    selection_free(plain);
}

TEST(a_wrong_table_is_refused_with_its_line) {
    static const char *const cases[][2] = {
        {"weft-tuning 1\r\n\r\n\rscan 1.5M any any ring", "line 4: \"1.5M\" is not a size"},
        {"", "table is empty"},
        {"scan any any any ring", "line 1: a table begins with"},
        {"weft-tuning 2", "version 2"},
        {"weft-tuning 1\n\nsum any any any ring", "line 3: \"sum\" is not a collective; use one"},
        {"weft-tuning 1\nscan 4Q any any ring", "\"4Q\" is not a size"},
        {"weft-tuning 1\nscan 8-4 any any ring", "is not a size"},
        {"weft-tuning 1\nscan 999999999999999G any any ring", "is not a size"},
        {"weft-tuning 1\nscan any <0 any ring", "is not a number of ranks"},
        {"weft-tuning 1\nscan any any moon ring", "is not a placement"},
        {"weft-tuning 1\nscan any any any", "the line ends where"},
        {"weft-tuning 1\nscan any any any bruck", "use one of: recursive, ring"},
        {"weft-tuning 1\nscan any any any ring radix=1", "a radix from 2 to 64"},
        {"weft-tuning 1\nscan any any any ring fragment=0", "a fragment of 1 byte"},
        {"weft-tuning 1\nscan any any any ring fast", "is not an option"},
    };
    for (size_t at = 0; at < COUNT_OF(cases); at++) {
        struct selection *selection;
        assert_true(load_table(cases[at][0], &selection) < WEFT_OK);
        assert_contains(weft_last_error(), cases[at][1]);
        assert_null(selection);
    }
}

TEST(a_damaged_table_is_read_or_refused) {
    size_t length = strlen(selection_builtin);
    for (int round = 0; round < 500; round++) {
        char *text = strndup(selection_builtin, 1 + random_below(length));
        assert_non_null(text);
        text[random_below(strlen(text))] = (char)random_u64();
        struct selection *selection;
        if (selection_parse(text, "table", &selection) != WEFT_OK)
            assert_contains(weft_last_error(), "table");
        selection_free(selection);
        free(text);
    }
}

TEST(a_file_that_is_no_table_is_named) {
    struct selection *selection;
    assert_status(selection_load("absent", &selection), WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), "cannot read the tuning file absent");
    assert_status(selection_load(".", &selection), WEFT_ERR_INVALID);
    assert_status(selection_load("/dev/zero", &selection), WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), "is not a tuning file");
}

TEST(ranks_are_grouped_by_host_and_by_package_within_it) {
    struct placement placement;
    assert_ok(
        placement_init(&placement, 5, (uint64_t[]){9, 4, 9, 4, 9}, (int32_t[]){0, 0, 1, 0, 0}));
    assert_int_equal(placement.hosts.count, 2);
    assert_false(placement.hosts.even);
    assert_memory_equal(placement.hosts.members, ((int32_t[]){0, 2, 4, 1, 3}), 5 * sizeof(int32_t));
    assert_memory_equal(placement.packages.of, ((int32_t[]){0, 1, 2, 1, 0}), 5 * sizeof(int32_t));
    placement_free(&placement);
}
