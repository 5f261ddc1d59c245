/* The flood and the wake-ups of test_guest.c, at full length. */
#include "promises/flood.h"
#include "promises/wakeups.h"

TEST_EACH(ten_million_unmatched_messages_keep_to_the_default_budget, transports) {
    test_allow_seconds(200);
    flood(10000000, 64 * MIB, NULL);
}

TEST_EACH(hundred_thousand_exchanges_with_random_gaps_miss_no_wake_up, transports) {
    test_allow_seconds(200);
    exchange_with_gaps(100000);
}
