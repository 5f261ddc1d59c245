/* The examples kmeans, survive and stencil, started by `weft run`. */
#include <stdio.h>
#include <string.h>

#include "support/command.h"

#define RUN BUILD_DIR "/bin/weft run "
#define KMEANS BUILD_DIR "/examples/kmeans"
#define STENCIL BUILD_DIR "/examples/stencil"
#define SURVIVE BUILD_DIR "/examples/survive"

static void save(const char *text) {
    FILE *file = fopen("data.csv", "we");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

/* Its output, with single spaces. */
static struct command kmeans(int ranks, int k) {
    struct command run = command_run(RUN "-n %d " KMEANS " data.csv %d >out", ranks, k);
    run.out = command_ok("tr -s ' ' <out");
    return run;
}

TEST(kmeans_finds_planted_clusters_on_any_number_of_ranks) {
    static const int centres[3][2] = {{0, 0}, {100, 40}, {-30, 200}};
    FILE *file = fopen("data.csv", "we");
    assert_non_null(file);
    for (int pair = 0; pair < 600; pair++) {
        const int *centre = centres[pair % 6 / 2 * (pair % 2)];
        int x = (int)random_below(10);
        int y = (int)random_below(10);
        fprintf(file, "%d,%d\n%d,%d\n", centre[0] + x, centre[1] + y, centre[0] - x, centre[1] - y);
    }
    assert_int_equal(fclose(file), 0);
    const char *alone = kmeans(1, 3).out;
    assert_contains(alone, " rows column 1 column 2\n 800 0 0\n 200 -30 200\n 200 100 40\nsettled");
    assert_string_equal(kmeans(3, 3).out, alone);
}

TEST(kmeans_reads_a_spreadsheets_file_and_names_its_bad_rows) {
    save("\xef\xbb\xbf\"\",name,\"width, cm\",height\r\n"
         "0,\"Smith, \"\"Al\"\"\",1,\"2\"\r\n"
         "\r\n"
         "1,\"two\r\nlines\", 3 ,4\r\n"
         "2,short,5\r\n"
         "3,word,n/a,5\r\n"
         ",,,\r\n"
         "4,far,1e2,-7.5\r\n"
         "5,endless,1,inf\r\n"
         "6,5\" last,102,-8.5");
    struct command run = kmeans(3, 2);
    assert_int_equal(run.status, 0);
    assert_contains(run.out, " rows width, cm height\n 2 2 3\n 2 101 -8\n");
    assert_contains(run.err, "data.csv:6: left out: 3 fields, not 4");
    assert_contains(run.err, "data.csv:7: left out: \"n/a\" in column 3");
    assert_contains(run.err, "data.csv:10: left out: \"inf\" in column 4");
    assert_null(strstr(run.err, "data.csv:8"));
}

TEST(kmeans_takes_semicolons_tabs_and_fewer_rows_than_ranks) {
    save("a;b\r1,5;2\r2,5;4\r");
    assert_contains(kmeans(3, 1).out, " rows a b\n 2 2 3\n");
    save("1\t2\n");
    assert_contains(kmeans(2, 1).out, " 1 1 2\n");
}

TEST(kmeans_finds_the_table_under_titles_and_names_what_it_leaves_out) {
    save("sep=;\nSales, by shop\n;Sizes;;\nshop;x;y;price\n"
         "a;1;\u22122;1.234,50\nb;3;\u22124;2.345,00\nc;2;\u22123;3.456,00\nTotal;6;-9;\n");
    struct command run = kmeans(2, 1);
    assert_contains(run.out, " rows x y\n 3 2 -3\n");
    assert_contains(run.err, "left out: price, as \"3.456,00\" is no plain number");
    assert_contains(run.err, "data.csv:8: left out: a row of totals");
}

TEST(kmeans_explains_what_it_cannot_cluster) {
    static const char *const cases[][2] = {
        {"", "is empty"},
        {"a,b\n", "no column of numbers"},
        {"1,2\n1,2\n1,2\n", "only 1 different points"},
        {"1,2\n3,4\n5,6\n\"7,8\n9,9\n", "data.csv:4: a quote is never closed"},
    };
    assert_contains(kmeans(1, 2).err, "cannot read data.csv");
    assert_contains(kmeans(1, 0).err, "not a number from 1");
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        save(cases[i][0]);
        struct command run = kmeans(1, 2);
        assert_int_equal(run.status, 1);
        assert_contains(run.err, cases[i][1]);
    }
}

static void assert_counted(const char *out, int rank, int left, int size) {
    assert_contains(out, test_format("rank %d: 148933 primes below 2000000, with %d of %d ranks",
                                     rank, left, size));
}

static const char *const transports[] = {"shm", "tcp"};

TEST_EACH(survive_gets_the_right_count_after_two_deaths, transports) {
    const char *out =
        command_run("WEFT_TRANSPORTS=%s " RUN "--keep-going -n 4 " SURVIVE " 2 0", test_variant())
            .out;
    assert_contains(out, ", in block ");
    assert_counted(out, 1, 2, 4);
    assert_counted(out, 3, 2, 4);
}

TEST_EACH(stencil_takes_new_ranks_and_ends_with_the_exact_checksum, transports) {
    const char *unharmed = command_ok(RUN "-n 4 " STENCIL);
    assert_contains(unharmed, "equal to the serial result");
    struct command run =
        command_run("WEFT_TRANSPORTS=%s " RUN "--restart 2 -n 4 " STENCIL " 2 0", test_variant());
    assert_int_equal(run.status, 0);
    assert_contains(run.err, "rank 0 was killed by signal 9 (Killed); starting it again");
    assert_contains(run.out, ", after step 500: ");
    assert_contains(run.out, unharmed);
}

TEST(a_job_fails_once_its_restarts_are_used_up) {
    assert_int_equal(command_run(RUN "--restart 1 -n 3 " STENCIL " 2 0").status, 137);
}

TEST(a_rank_that_dies_before_it_has_joined_is_restarted) {
    assert_contains(command_ok(RUN "--restart 1 -n 3 sh -c '[ $WEFT_RANK$WEFT_RESTARTS = 10 ] && "
                                   "exit 4; exec " STENCIL "' 2>errors"),
                    "equal to the serial result");
}

TEST(a_restarted_rank_that_nobody_admits_is_ended) {
    struct command run = command_run(RUN "--restart 5 -n 3 " SURVIVE " 1");
    assert_int_equal(run.status, 137);
    assert_contains(run.err, "rank 1 cannot join again");
    assert_counted(run.out, 0, 2, 3);
}

/* With so few descriptors, relays pass the output on; and more than 16 ranks meet in a tree. */
TEST(a_larger_job_restarts_a_rank_of_a_relays_group) {
    struct command run = command_run("ulimit -n 120; " RUN "--restart 1 -n 20 " STENCIL " 19");
    assert_int_equal(run.status, 0);
    assert_contains(run.err, "rank 19 was killed");
    assert_contains(run.out, "equal to the serial result");
}
