/* What the suites that run others on a NIC share: the guest of scripts/rdma-guest, which has two
 * Soft-RoCE devices, and the list of those other suites. `make test-all` has built them. */
#pragma once

/* Each is one test's share. */
static const char *const nic_suites[] = {
    "transport/test_links proto/test_tagged proto/test_bodies proto/test_credits proto/test_peers",
    "proto/test_handlers proto/test_ops proto/test_streams proto/test_threads",
    "rma/test_access rma/test_atomics rma/test_batch rma/test_order rma/test_ranks",
    "coll/test_results coll/test_failure coll/test_shrink coll/test_teams",
    "promises/test_death promises/test_closing promises/test_sent"};

/* Skips the test where the guest cannot run. */
void guest_require(void);
/* Boots it for one bash script, which must succeed. Returns the output and the errors. */
const char *guest_run(const char *script);
