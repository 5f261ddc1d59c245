/* What the files of tests/support share. Suites do not include it. */
#pragma once

#include <stdatomic.h>

#include "support/test.h"

enum { EXIT_SKIPPED = 77 };

/* In memory that the runner shares with every process of the running test. */
struct verdict {
    _Atomic double deadline;
    char skip_reason[256];
};

extern struct verdict *test_verdict;
extern const char *test_current_variant;
extern const char *test_current_folder;

/* "exited with 3" or "was killed by signal 9 (Killed)", until the next call. */
const char *describe_wait_status(int status);
