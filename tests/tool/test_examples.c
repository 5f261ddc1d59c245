/* The examples of the engine, and the demo, run as a user runs them. */
#include <stdlib.h>
#include <string.h>

#include "tool.h"

#define WORDCOUNT EXAMPLE("wordcount")

static const char *const transports[] = {"shm", "tcp"};

TEST(hello_runs_alone_and_on_ranks) {
    assert_string_equal(command_ok(EXAMPLE("hello")),
                        "hello from rank 0 of 1; the ranks add up to 0\n");
    const char *out = command_ok(WEFT " run -n 4 " EXAMPLE("hello"));
    for (int rank = 0; rank < 4; rank++)
        assert_contains(out, test_format("rank %d of 4; the ranks add up to 6\n", rank));
    assert_fails(command_run("WEFT_LOG=loud " EXAMPLE("hello")), 1, "WEFT_LOG");
}

TEST_EACH(pingpong_bounces_small_and_large_messages, transports) {
    setenv("WEFT_TRANSPORTS", test_variant(), 1);
    assert_contains(command_ok(WEFT " run -n 3 " EXAMPLE("pingpong") " 0 20"),
                    test_format("20 round trips of 0 bytes over %s", test_variant()));
    assert_contains(command_ok(WEFT " run -n 2 " EXAMPLE("pingpong") " 3000001 3"), "3000001");
    assert_fails(command_run(EXAMPLE("pingpong")), 1, "two ranks");
    assert_fails(command_run(EXAMPLE("pingpong") " many"), 1, "not a number");
}

TEST_EACH(heat_equals_the_serial_result, transports) {
    setenv("WEFT_TRANSPORTS", test_variant(), 1);
    /* After one step, only the top row is warm: a quarter of 100, in one of two rows. */
    assert_contains(command_ok(WEFT " run -n 3 " EXAMPLE("heat") " 2 1"), "temperature 12.500000");
    const char *alone = strstr(command_ok(EXAMPLE("heat") " 23 40"), "mean");
    assert_contains(command_ok(WEFT " run -n 4 " EXAMPLE("heat") " 23 40"), alone);
}

TEST(wordcount_counts_each_word_once_wherever_the_shares_end) {
    command_ok(
        "printf 'to be\\tor\\r\\nnot  to\\vbe\\fto' >'-a b'; printf 'be t' >\"c\nd\"; >empty");
    for (int ranks = 1; ranks <= 7; ranks += 2)
        assert_string_equal(
            command_ok(WEFT " run -n %d " WORDCOUNT " empty '-a b' empty 'c\nd' empty", ranks),
            "3 be\n3 to\n1 not\n1 or\n1 t\n");
}

TEST(wordcount_takes_more_ranks_than_bytes) {
    command_ok("printf ab >two; >empty");
    assert_string_equal(command_ok(WEFT " run -n 5 " WORDCOUNT " two two"), "2 ab\n");
    assert_string_equal(command_ok(WEFT " run -n 3 " WORDCOUNT " empty"), "");
}

TEST(wordcount_names_a_file_that_it_cannot_read) {
    struct command job = command_run("echo a >a; " WEFT " run -n 3 " WORDCOUNT " a missing .");
    assert_fails(job, 1, "cannot read missing: No such file");
    assert_contains(job.err, "cannot read .: it is a folder");
    assert_string_equal(job.out, "");
    assert_fails(command_run("mkfifo pipe; " WORDCOUNT " pipe"), 1, "not a regular file");
    assert_fails(command_run(WORDCOUNT), 1, "give the files");
}

TEST_EACH(wordcount_takes_binary_files_and_huge_words, transports) {
    enum { SIZE = 1 << 20 };
    char *data = test_alloc(SIZE);
    pattern_fill(data, SIZE, test_seed());
    write_file("binary", data, SIZE);
    memset(data, 'w', SIZE);
    write_file("word", data, SIZE);
    command_ok("export LC_ALL=C; { cat word; echo; cat binary; echo; cat word; } | "
               "tr -s ' \\t\\v\\f\\r' '\\n' | grep -a . | sort | uniq -c | sed 's/^ *//' | sort "
               ">serial; WEFT_TRANSPORTS=%s " WEFT " run -n 4 " WORDCOUNT " word binary word | "
               "sort | cmp - serial",
               test_variant());
}

TEST(the_demo_names_files_that_it_cannot_read) {
    assert_fails(command_run("FILES='missing*' " DEMO), 1, "cannot read missing*");
    assert_fails(command_run("mkdir bare; FILES=bare " DEMO), 1, "no file in bare");
}
