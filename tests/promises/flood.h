/* One rank floods another with tiny messages that nothing matches, while a third talks to it. */
#pragma once

#include "promises/self.h"

/* Checks the receiver's memory against the budget, which `setting` gives unless it is NULL, and
 * then the order of all the messages. */
void flood(uint64_t count, uint64_t budget, const char *setting);
