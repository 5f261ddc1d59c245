/* A soak of connections that are cut. */
#include "support/test.h"
#include "transport/tcp/cuts.h"

TEST(a_thousand_cuts_lose_and_repeat_nothing) {
    traffic_survives_cuts(1000, CUT_RESET | CUT_LINK_DOWN, NULL);
}
