/* Instruction counts of the fast paths, which do not depend on the machine's load as times do.
 * A limit is about 5% above the count. Raise one only for a change that is worth its cost. */
#include <stdlib.h>
#include <string.h>

#include "support/command.h"

enum { CALLS = 1000 };

static const char *const paths[] = {"send",      "receive", "poll", "handler",
                                    "allreduce", "put",     "get",  "fetch-add"};
static const long limits[] = {141, 413, 162, 773, 474, 91, 89, 126};

TEST_EACH(a_fast_path_has_not_grown, paths) {
#if !defined(__x86_64__) || defined(__clang__) || __GNUC__ != 12 || !defined(__OPTIMIZE__)
    test_skip("the limits are for gcc 12 on x86-64, with optimisation");
#endif
    if (*BUILD_SANITIZE)
        test_skip("a sanitizer adds instructions");
    command_require("valgrind");
    const char *total = command_ok("valgrind -q --tool=callgrind --toggle-collect='counted*' "
                                   "--callgrind-out-file=counts " BUILD_DIR
                                   "/tests/speed/programs/fast_paths %s && "
                                   "sed -n 's/^totals: //p' counts",
                                   test_variant());
    long count = strtol(total, NULL, 10) / CALLS;
    size_t path = 0;
    while (strcmp(paths[path], test_variant()) != 0)
        path++;
    print_message("%s: %ld instructions\n", test_variant(), count);
    assert_in_range(count, 10, limits[path]);
}
