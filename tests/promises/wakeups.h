/* Two ranks take turns, with random gaps, and each waits in one of the ways that can sleep. */
#pragma once

#include "promises/self.h"

/* A missed wake-up makes the test run out of time. */
void exchange_with_gaps(uint64_t exchanges);
