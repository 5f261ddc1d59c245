/* See all_pairs.h. */
#include "transport/shm/all_pairs.h"

#include <stdlib.h>
#include <string.h>

#include "support/command.h"

void assert_all_pairs_are_cheap(int ranks, int messages, int bytes) {
    const char *out = command_ok("ulimit -n 1024 && '" BUILD_DIR "/bin/weft' run -n %d '" BUILD_DIR
                                 "/tests/transport/shm/programs/all_pairs' %d %d",
                                 ranks, messages, bytes);
    print_message("%d ranks, %d messages of %d bytes: %s", ranks, messages, bytes, out);
    assert_contains(out, " MiB ");
    assert_in_range(strtol(out, NULL, 10), 1, 2 * ranks);
    assert_in_range(strtol(strstr(out, " MiB ") + 5, NULL, 10), 1, 64);
}
