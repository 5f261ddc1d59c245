/* Failure detection between hosts, with keepalives long enough for the kernel's probes to back off.
 */
#include "cm/outage.h"
#include "support/test.h"

TEST(black_hole_is_reported_by_the_default_keepalive_deadline) {
    outage_of_network(30);
}

TEST(stopped_peer_is_not_reported) {
    outage_of_processes(10);
}
