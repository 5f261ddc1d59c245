/* Failure detection between hosts, with the shortest keepalive. */
#include "cm/outage.h"
#include "support/test.h"

TEST(black_hole_is_reported_by_the_keepalive_deadline) {
    outage_of_network(1);
}

TEST(stopped_peer_is_not_reported) {
    outage_of_processes(1);
}
