/* `weft bench`: that every test runs and reports in the fixed form. No figure is judged. */
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "tool.h"

static const char *const transports[] = {"shm", "tcp"};

/* Checks each line of JSON, and sums it up as "test.bytes unit;". */
static const char *rows_of(const char *out) {
    const char *rows = "";
    for (const char *end; (end = strchr(out, '\n')); out = end + 1) {
        const char *test = NULL;
        const char *unit = NULL;
        json_int_t bytes = 0;
        double value = 0;
        json_t *row = json_loadb(out, (size_t)(end - out), 0, NULL);
        if (!row || json_unpack(row, "{s:s, s:I, s:f, s:s}", "test", &test, "bytes", &bytes,
                                "value", &value, "unit", &unit))
            test_fail("this is no result: %s", out);
        assert_true(value > 0 || (!bytes && !strcmp(unit, "GB/s")));
        rows = test_format("%s%s.%lld %s;", rows, test, bytes, unit);
        json_decref(row);
    }
    return rows;
}

TEST(results_come_as_json_lines_in_the_order_asked) {
    const char *out = command_ok(WEFT " bench rate barrier --sizes '8, 4KiB' latency bandwidth "
                                      "-n 2 --json --quick");
    assert_string_equal(rows_of(out), "rate.8 Mmsg/s;rate.4096 Mmsg/s;barrier.0 us;latency.8 us;"
                                      "latency.4096 us;bandwidth.8 GB/s;bandwidth.4096 GB/s;");
    assert_contains(out, "{\"test\": \"latency\", \"bytes\": 8, \"value\": ");
}

TEST_EACH(every_test_gives_a_result, transports) {
    setenv("WEFT_TRANSPORTS", test_variant(), 1);
    test_allow_seconds(180);
    const char *rows = rows_of(command_ok(WEFT " bench all --sizes 8 --json --quick"));
    char *names =
        test_format("%s", command_ok(WEFT " bench --help | sed '1,/^Tests/d' | cut -c3-"));
    assert_true(count_lines(names) >= 20);
    for (char *line; (line = strsep(&names, "\n")) && *line;)
        assert_contains(rows, test_format("%s.", strsep(&line, " ")));
}

TEST(odd_sizes_and_ranks_work) {
    assert_string_equal(
        rows_of(command_ok(WEFT " bench latency am-bandwidth bcast alltoall -n 3 --sizes 0,70001 "
                                "--json --quick")),
        "latency.0 us;latency.70001 us;am-bandwidth.0 GB/s;am-bandwidth.70001 GB/s;bcast.0 us;"
        "bcast.70004 us;alltoall.0 us;alltoall.70004 us;");
    assert_string_equal(rows_of(command_ok(WEFT " bench -n 1 --sizes 8 --json --quick")),
                        "barrier.0 us;allreduce.8 us;bcast.8 us;");
}

TEST(bench_uses_the_ranks_of_a_launcher) {
    const char *out = command_ok("WEFT_TRANSPORTS=tcp " WEFT " run -n 3 " WEFT
                                 " bench allreduce --sizes 4k --quick");
    assert_contains(out, "3 ranks over tcp");
    assert_contains(out, " 4K ");
    assert_int_equal(count_lines(out), 3);
    assert_fails(command_run(WEFT " run -n 2 " WEFT " bench -n 3"), 2, "launcher started 2");
}

TEST(bad_requests_are_refused) {
    static const char *const sizes[] = {"''", "8,", "8x", "-1", "1.5K", "99999999999999999999G"};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        assert_fails(command_run(WEFT " bench --sizes %s", sizes[i]), 2, "such as 8,4K,1M");
    assert_fails(command_run(WEFT " bench speed"), 2, "no test \"speed\"");
    assert_fails(command_run(WEFT " bench latency -n 1"), 2, "needs 2 ranks");
    assert_fails(command_run("WEFT_CMA=2 " WEFT " bench"), 1, "on or off");
}
