/* What the suites that run others on a NIC share: the guest of scripts/rdma-guest, which has two
 * Soft-RoCE devices, and the list of those other suites. `make test-all` has built them. */
#pragma once

/* Each is one test's share. */
static const char *const nic_suites[] = {
    "transport/test_links proto/msg/test_tagged proto/xfer/test_bodies proto/msg/test_credits "
    "core/test_peers",
    "proto/msg/test_handlers core/test_ops proto/msg/test_streams core/test_threads",
    "proto/rma/test_access proto/rma/test_atomics proto/rma/test_batch proto/rma/test_order "
    "proto/rma/test_ranks",
    "coll/team/test_results coll/team/test_failure coll/team/test_shrink coll/team/test_teams",
    "promises/test_death promises/test_closing promises/test_sent"};

/* Skips the test where the guest cannot run. */
void guest_require(void);
/* Boots it for one bash script, which must succeed. Returns the output and the errors. */
const char *guest_run(const char *script);
