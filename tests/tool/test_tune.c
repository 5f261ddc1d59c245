/* `weft tune`. Which algorithm wins depends on the machine, so these check the form of the rows,
 * and that the library takes every one, those in comments too. */
#include <stdlib.h>
#include <weft/weft.h>

#include "support/isolate.h"
#include "support/ranks.h"
#include "tool.h"

#define ALL_ROWS "sed -E 's/^#(.* # at )/ \\1/' "

/* The first four columns of each row. */
static const char *rows_of(const char *path) {
    return command_ok(ALL_ROWS "%s | awk '/^ / { print $1, $2, $3, $4 }'", path);
}

TEST(tune_writes_a_table_that_jobs_can_use) {
    const char *out = command_ok("WEFT_TUNING=weft.tuning " WEFT " tune --sizes 8 --quick");
    assert_contains(out, "WEFT_TUNING=weft.tuning");
    assert_string_equal(command_ok("head -n 1 weft.tuning"), "weft-tuning 1\n");
    const char *rows = rows_of("weft.tuning");
    assert_int_equal(count_lines(rows), 10);
    assert_contains(rows, "barrier any 2 one_host\nbroadcast 0-32 2 one_host\n");
    command_ok("awk '/^ / && $(NF - 3) > 0.9 * $NF + 0.01 { exit 1 }' weft.tuning");
    command_ok("WEFT_TUNING=weft.tuning " WEFT " run -n 2 " EXAMPLE("hello"));

    command_ok(ALL_ROWS "weft.tuning >all");
    command_ok("WEFT_TUNING=all " WEFT " bench barrier bcast reduce allreduce gather scatter "
               "allgather alltoall reduce_scatter scan --sizes 8 --quick");
    assert_fails(command_run(WEFT " run -n 2 sh -c '[ $WEFT_RANK = 0 ] && export WEFT_TUNING=all; "
                                  "exec \"$0\"' " EXAMPLE("hello")),
                 1, "table");
}

TEST(rows_reach_a_factor_of_four_and_do_not_overlap) {
    command_ok(WEFT " tune scatter --sizes 128K,1K,255,256,0 -o table --quick");
    assert_string_equal(rows_of("table"),
                        "scatter 0-0 2 one_host\nscatter 64-512 2 one_host\n"
                        "scatter 513-4096 2 one_host\nscatter 32768-524288 2 one_host\n");
}

/* Added in rank order, each 1 is lost beside 2^24. In pairs, two of them make a 2, which is not. */
static void add_under_a_row(int rank, void *arg) {
    (void)arg;
    weft_team *world;
    float mine[2] = {rank ? 1 : 0x1p24F, 0};
    float sum[2];
    setenv("WEFT_RANK", test_format("%d", rank), 1);
    assert_ok(weft_join(NULL, &world));
    assert_ok(weft_allreduce(world, mine, sum, 1, WEFT_F32, WEFT_SUM, NULL));
    assert_true(sum[0] == 0x1p24F + 2);
    assert_ok(weft_allreduce(world, mine, sum, 2, WEFT_F32, WEFT_SUM, NULL));
    assert_true(sum[0] == 0x1p24F);
    weft_leave(world);
}

TEST(a_row_goes_before_the_on_node_collectives) {
    isolate_network();
    command_ok("printf 'weft-tuning 1\\nallreduce 0-4 4 one_host recursive radix=2' >table");
    setenv("WEFT_TUNING", "table", 1);
    setenv("WEFT_MEET", "127.0.0.1:7000", 1);
    setenv("WEFT_SIZE", "4", 1);
    ranks_run(4, add_under_a_row, NULL);
}

static const char *tune_on_two_hosts(int ranks) {
    struct command jobs[3];
    for (int rank = 0; rank < ranks; rank++) {
        netns_enter(rank % 2);
        jobs[rank] = command_start("WEFT_MEET=10.99.0.1:7000 WEFT_RANK=%d WEFT_SIZE=%d " WEFT
                                   " tune barrier -o table --quick",
                                   rank, ranks);
    }
    for (int rank = 0; rank < ranks; rank++) {
        command_finish(&jobs[rank]);
        assert_fails(jobs[rank], 0, "");
    }
    return rows_of("table");
}

TEST(rows_name_the_placement_that_was_measured) {
    netns_make_hosts(2, NETNS_IPV4);
    assert_string_equal(tune_on_two_hosts(2), "barrier any 2 spread\n");
    assert_string_equal(tune_on_two_hosts(3), "barrier any 3 hosts\n");
}

TEST(tune_explains_what_it_cannot_do_and_keeps_the_old_file) {
    command_ok("echo weft-tuning 1 >weft.tuning; echo tuning=weft.tuning >ini");
    assert_fails(command_run(WEFT " tune latency"), 2, "no collective \"latency\"");
    assert_fails(command_run(WEFT " tune -n 1"), 2, "on 1 rank");
    assert_fails(command_run(WEFT " tune --sizes big"), 2, "such as 8,4K,1M");
    assert_fails(command_run(WEFT " tune -o missing/table"), 1, "cannot write missing/table");
    assert_fails(command_run("WEFT_CONFIG=ini " WEFT " tune"), 1, "unset WEFT_CONFIG");
    assert_string_equal(command_ok("cat weft.tuning"), "weft-tuning 1\n");
}
