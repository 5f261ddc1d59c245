/* Jobs of three ranks of programs/member. */
#include "boot/launch.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/map.h"
#include "boot/allgather.h"
#include "support/isolate.h"

/* Slurm and PMIx want an address beside loopback, and all want a host name that resolves. */
void become_a_host(void) {
    netns_make_hosts(2, NETNS_IPV4);
    netns_enter(0);
    isolate(CLONE_NEWUTS);
    assert_int_equal(sethostname("localhost", strlen("localhost")), 0);
}

void assert_all_joined(const char *launch) {
    const char *out = command_ok("%s " MEMBER, launch);
    for (int round = 0; round < 2; round++)
        for (int rank = 0; rank < 3; rank++)
            assert_contains(out, test_format("round %d: rank %d of 3 has 6\n", round, rank));
}

/* A launcher may leave the absent rank running, so this does not wait for the job's end. */
void assert_absent_rank_named(const char *launch, const char *rank_variable) {
    setenv("WEFT_JOIN_TIMEOUT", "4", 1);
    struct command job = command_start("exec %s " MEMBER " absent %s 2>&1", launch, rank_variable);
    command_await_output(&job, "did not join");
    assert_contains(test_format("\n%s", job.out), "\nrank 2 did not join this job of 3");
}

void assert_joined_cheaply(const char *out, int size, int hosts) {
    enum { RANK, REQUESTS, MESSAGES, BYTES, DESCRIPTORS, TABLE, FIELDS };
    static const char *const names[FIELDS] = {"rank ",   " requests ",    " messages ",
                                              " bytes ", " descriptors ", " table "};
    uint64_t most[FIELDS] = {0};
    bool *seen = test_alloc((size_t)size);
    struct map tables = {0};
    for (int line = 0; line < size; line++) {
        uint64_t values[FIELDS];
        for (int field = 0; field < FIELDS; field++) {
            assert_contains(out, names[field]);
            values[field] =
                strtoull(strstr(out, names[field]) + strlen(names[field]), (char **)&out, 10);
            most[field] = max_u64(most[field], values[field]);
        }
        assert_in_range(values[RANK], 0, size - 1);
        assert_false(seen[values[RANK]]);
        seen[values[RANK]] = true;
        assert_true(values[TABLE] && map_put(&tables, values[TABLE], seen));
    }
    print_message("%d ranks: at most %d requests, %d messages, %d bytes\n", size,
                  (int)most[REQUESTS], (int)most[MESSAGES], (int)most[BYTES]);
    assert_in_range(most[REQUESTS], 1, 10);
    assert_in_range(most[MESSAGES], 1, 7 * (TREE_FANOUT + 1));
    assert_in_range(most[BYTES], 1, (TREE_FANOUT + 3) * sizeof(struct rank_record) * (size_t)size);
    assert_in_range(most[DESCRIPTORS], 1, 64);
    assert_int_equal(tables.count, hosts);
    map_free(&tables);
}
