/* One length, sent from one rank to another by every two-sided verb. */
#pragma once

#include "promises/self.h"

/* With no length, both buffers are NULL. */
void send_by_every_verb(uint64_t length);
