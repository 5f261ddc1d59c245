/* The whole demo, whose benchmark takes some seconds. */
#include "tool.h"

TEST(the_demo_counts_any_files_and_ends_with_a_table) {
    enum { SIZE = 200000 };
    char *data = test_alloc(SIZE);
    pattern_fill(data, SIZE, test_seed());
    command_ok("mkdir folder; printf 'no newline' >'folder/a b.txt'; >-empty; echo x >one.md");
    write_file("folder/binary", data, SIZE);
    test_allow_seconds(180);
    const char *out = command_ok("FILES='folder -empty *.md' " DEMO);
    assert_contains(out, "4 file(s)");
    assert_contains(out, "over shared memory   agrees");
    assert_contains(out, "over TCP             agrees");
    assert_contains(out, "Mmsg/s");
}
