/* `weft run`, with shell scripts as its ranks, and the tool's own command line. */
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "support/isolate.h"
#include "tool.h"

/* Every descendant inherits this lock, so it comes free when the last of them is gone. */
#define WITH_LOCK "exec 9>lock; flock 9; "
/* A child and a grandchild in a session of its own. Rank 0 speaks when both ranks have theirs. */
#define SPAWN_FAMILY                                                                               \
    "sleep 100 & (setsid sh -c \"touch up$WEFT_RANK; sleep 100\" &); "                             \
    "until [ -e up0 -a -e up1 ]; do sleep 0.01; done; echo ready; "

static bool all_are_gone(bool wait) {
    test_skip_under_qemu_user("has no PR_SET_CHILD_SUBREAPER");
    int fd = open("lock", O_RDONLY | O_CLOEXEC);
    bool gone = !flock(fd, LOCK_EX | (wait ? 0 : LOCK_NB));
    close(fd);
    return gone;
}

TEST(the_tool_explains_itself) {
    assert_string_equal(command_ok(WEFT " --version"), test_format("weft %s\n", weft_version()));
    assert_contains(command_ok(WEFT " --help"), "bench");
    assert_contains(command_ok(WEFT " run --help"), "--keep-going");
    assert_fails(command_run(WEFT), 2, "Usage");
    assert_fails(command_run(WEFT " walk"), 2, "no command \"walk\"");
    assert_fails(command_run(WEFT " --version >/dev/full"), 1, "cannot write");
    assert_fails(command_run(WEFT " run true"), 2, "number of ranks");
    assert_fails(command_run(WEFT " run -n 2"), 2, "give a program");
    assert_fails(command_run(WEFT " run -n"), 2, "-n needs a value");
    assert_fails(command_run(WEFT " run -n 1 --restart true"), 2, "number of times");
    assert_fails(command_run(WEFT " run -n 0 true"), 2, "not \"0\"");
    assert_fails(command_run(WEFT " run -n 2x true"), 2, "not \"2x\"");
    assert_fails(command_run(WEFT " run --fast -n 2 true"), 2, "no option --fast");
}

TEST(ranks_get_their_place_and_their_arguments) {
    assert_string_equal(
        command_ok(WEFT " run -n 3 sh -c 'echo $WEFT_RANK/$WEFT_SIZE ${WEFT_MEET%%:*} \"$@\"' sh "
                        "-n 'a  b' --help | sort"),
        "0/3 127.0.0.1 -n a  b --help\n1/3 127.0.0.1 -n a  b --help\n"
        "2/3 127.0.0.1 -n a  b --help\n");
}

TEST(each_job_has_a_fresh_key_unless_one_is_set) {
    const char *print = WEFT " run -n 2 sh -c 'echo $WEFT_KEY' | uniq";
    const char *first = command_ok("%s", print);
    assert_int_equal(count_lines(first), 1);
    assert_true(strlen(first) > 32);
    assert_string_not_equal(first, command_ok("%s", print));
    assert_string_equal(command_ok("WEFT_KEY=0123456789abcdef %s", print), "0123456789abcdef\n");
    assert_string_equal(command_ok("echo key=0123456789abcdef >ini; WEFT_CONFIG=ini %s", print),
                        "\n");
}

TEST(ranks_meet_over_ipv6_where_there_is_no_ipv4) {
    command_require("ip");
    isolate_network();
    if (!*command_ok("ip -6 address show dev lo"))
        test_skip("this kernel has no IPv6");
    command_ok("ip address del 127.0.0.1/8 dev lo");
    assert_contains(command_ok(WEFT " run -n 1 sh -c 'echo $WEFT_MEET'"), "[::1]:");
    assert_int_equal(count_lines(command_ok(WEFT " run -n 2 " EXAMPLE("hello"))), 2);
}

TEST(input_goes_to_rank_0) {
    assert_string_equal(command_ok("echo in | " WEFT " run -n 3 sh -c 'sed s/^/$WEFT_RANK/'"),
                        "0in\n");
    assert_string_equal(command_ok(WEFT " run -n 2 cat <&-"), "");
}

TEST(the_trace_does_not_take_the_place_of_a_closed_stream) {
    assert_string_equal(command_ok(WEFT
                                   " run -n 1 --trace trace sh -c 'cat && echo words' <&- && " WEFT
                                   " run -n 1 --trace trace echo stray >&- && cat trace"),
                        "words\n");
}

TEST(lines_of_different_ranks_do_not_mix) {
    struct command job = command_run(
        WEFT " run -n 4 sh -c 'for i in 1 2 3; do printf a$WEFT_RANK; printf E >&2; sleep 0.01; "
             "printf \"%%0200000d\" 0; echo b$WEFT_RANK; echo R >&2; done; printf last' >out");
    assert_int_equal(job.status, 0);
    assert_string_equal(job.err, "ER\nER\nER\nER\nER\nER\nER\nER\nER\nER\nER\nER\n");
    assert_string_equal(command_ok("awk 'length == 200004' out | tr -s 0 | sort | uniq -c | xargs"),
                        "3 a0b0 3 a10b1 3 a20b2 3 a30b3\n");
    assert_string_equal(command_ok("grep -cx last out"), "4\n");
}

TEST(the_output_of_one_rank_passes_unchanged) {
    enum { SIZE = 3 << 20 };
    char *data = test_alloc(SIZE);
    pattern_fill(data, SIZE, 1);
    write_file("data", data, SIZE);
    command_ok(WEFT " run -n 1 cat data | cmp - data");
}

TEST(ranks_end_when_their_reader_does) {
    assert_string_equal(command_ok(WITH_LOCK WEFT " run -n 2 yes | head -n 1"), "y\n");
    assert_true(all_are_gone(false));
    assert_fails(command_run(WEFT " run -n 2 echo lost >/dev/full"), 1, "No space left");
}

TEST(a_program_that_cannot_start_is_named_once) {
    struct command job = command_run(WEFT " run -n 4 ./missing");
    assert_fails(job, 127, "cannot run ./missing: No such file");
    assert_int_equal(count_lines(job.err), 1);
    assert_fails(command_run("touch plain; " WEFT " run -n 4 ./plain"), 126, "Permission denied");
}

TEST(a_failure_is_reported_and_ends_the_others) {
    struct command job = command_run(WITH_LOCK WEFT " run -n 3 sh -c '[ $WEFT_RANK = 1 ] && "
                                                    "{ echo oops >&2; exit 7; }; sleep 100'");
    assert_fails(job, 7, "oops\nweft run: rank 1 exited with status 7\n");
    assert_lacks(job.err, "rank 0");
    assert_true(all_are_gone(false));
}

TEST(a_rank_that_ignores_sigterm_is_killed) {
    struct command job = command_run(WITH_LOCK WEFT " run -n 2 sh -c 'trap \"\" TERM; " SPAWN_FAMILY
                                                    "[ $WEFT_RANK = 1 ] && kill -KILL $$; wait'");
    assert_fails(job, 128 + SIGKILL, "rank 1 was killed by signal 9");
    assert_true(all_are_gone(false));
}

TEST(keep_going_lets_the_others_finish) {
    struct command job = command_run(
        WEFT " run -n 2 --keep-going sh -c '[ $WEFT_RANK = 0 ] && exit 3; sleep 0.5; echo done'");
    assert_fails(job, 3, "rank 0 exited with status 3");
    assert_string_equal(job.out, "done\n");
}

TEST(no_descendant_outlives_a_job_that_succeeds) {
    command_ok(WITH_LOCK WEFT " run -n 2 sh -c '" SPAWN_FAMILY "'");
    assert_true(all_are_gone(false));
}

static const char *const victims[] = {"launcher", "group"};

TEST_EACH(no_descendant_outlives_a_sigkill, victims) {
    struct command job =
        command_start(WITH_LOCK "exec setsid " WEFT " run -n 2 sh -c '" SPAWN_FAMILY "wait'");
    command_await_output(&job, "ready\nready\n");
    assert_false(all_are_gone(false));
    assert_int_equal(kill(strcmp(test_variant(), "group") ? job.pid : -job.pid, SIGKILL), 0);
    command_finish(&job);
    assert_true(all_are_gone(true));
}

TEST(signals_reach_every_rank_and_a_second_one_kills) {
    struct command job = command_start(
        WITH_LOCK "exec " WEFT " run -n 2 sh -c 'trap \"echo usr\" USR1; trap \"echo term\" TERM; "
                  "echo ready; sleep 100 & while :; do wait; done'");
    command_await_output(&job, "ready\nready\n");
    kill(job.pid, SIGUSR1);
    command_await_output(&job, "usr\nusr\n");
    kill(job.pid, SIGTERM);
    command_await_output(&job, "term\nterm\n");
    sleep_ms(400);
    kill(job.pid, SIGTERM);
    command_finish(&job);
    assert_fails(job, 128 + SIGTERM, "second signal");
    assert_true(all_are_gone(false));
}

TEST(a_stalled_reader_does_not_keep_the_job_from_ending) {
    struct command job =
        command_start(WITH_LOCK "mkfifo full; exec " WEFT
                                " run -n 2 sh -c 'touch up$WEFT_RANK; exec yes' 1<>full");
    command_ok("until [ -e up0 -a -e up1 ]; do sleep 0.01; done; sleep 0.05");
    kill(job.pid, SIGTERM);
    command_finish(&job);
    assert_fails(job, 128 + SIGTERM, "signal 15");
    assert_true(all_are_gone(false));
}

TEST(ranks_get_processors_of_their_own_if_there_are_enough) {
    const char *list = "grep Cpus_allowed_list /proc/self/status";
    cpu_set_t set;
    assert_int_equal(sched_getaffinity(0, sizeof set, &set), 0);
    if (CPU_COUNT(&set) < 2)
        test_skip("there is only one processor");
    const char *all = command_ok("%s", list);
    const char *bound = command_ok(WEFT " run -n 2 %s | uniq", list);
    assert_int_equal(count_lines(bound), 2);
    assert_lacks(bound, all);
    assert_string_equal(command_ok(WEFT " run -n 2 --no-bind %s | uniq", list), all);
    assert_string_equal(command_ok(WEFT " run -n %d %s | uniq", CPU_COUNT(&set) + 1, list), all);
}

TEST(many_ranks_start_under_a_low_limit_of_descriptors) {
    assert_string_equal(
        command_ok("ulimit -Sn 64; " WEFT " run -n 100 sh -c 'ulimit -n' | uniq -c | xargs"),
        "100 64\n");
    assert_fails(command_run("ulimit -n 64; " WEFT " run -n 100 true"), 1, "ulimit -n");
}

/* With this hard limit, ranks from the 26th on have their output passed on by relays. */
#define WITH_RELAYS "ulimit -n 256; " WEFT " run -n 100 "

TEST(more_ranks_than_descriptors_keep_whole_lines_on_their_own_streams) {
    struct command job =
        command_run(WITH_RELAYS "sh -c 'printf \"out \"; printf \"err \" >&2; sleep 0.1; "
                                "echo $WEFT_RANK >&2; printf $WEFT_RANK'");
    assert_int_equal(job.status, 0);
    assert_int_equal(count_lines(job.err), 100);
    for (int rank = 0; rank < 100; rank++) {
        assert_contains(test_format("\n%s\n", job.out), test_format("\nout %d\n", rank));
        assert_contains(test_format("\n%s", job.err), test_format("\nerr %d\n", rank));
    }
}

TEST(a_relayed_rank_has_its_last_words_before_the_news_of_its_end) {
    struct command job =
        command_run(WITH_LOCK WITH_RELAYS
                    "sh -c '[ $WEFT_RANK != 77 ] && exec sleep 100; echo last words >&2; exit 3'");
    assert_fails(job, 3, "rank 77 exited with status 3");
    assert_contains(strstr(job.err, "last words\n") ? strstr(job.err, "last words\n") : "",
                    "rank 77 exited");
    assert_true(all_are_gone(true));
}

TEST(relayed_ranks_end_when_nobody_reads) {
    assert_string_equal(command_ok("(" WITH_RELAYS "-k yes 2>/dev/null) | head -1"), "y\n");
}
