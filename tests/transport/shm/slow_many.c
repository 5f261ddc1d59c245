/* Hundreds of real ranks on one host, of which every pair talks. */
#include "support/test.h"
#include "transport/shm/all_pairs.h"

TEST(costs_of_64_ranks) {
    assert_all_pairs_are_cheap(64, 80, 4096);
    assert_all_pairs_are_cheap(64, 400, 4096);
}

TEST(costs_of_256_ranks) {
    test_allow_seconds(600);
    assert_all_pairs_are_cheap(256, 80, 4096);
}

TEST(costs_of_1000_ranks) {
    test_allow_seconds(900);
    assert_all_pairs_are_cheap(1000, 1, 8);
}
