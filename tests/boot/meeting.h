/* What the suites of joining share. */
#pragma once

#include "support/test.h"

/* Holds a loopback port as `weft run` does, and sets WEFT_MEET to it, and WEFT_KEY. */
uint16_t meeting_reserve(void);
/* Sets WEFT_RANK and WEFT_SIZE. */
void meeting_seat(int rank, int size);
void set_number(const char *name, int number);

/* Runs job_find() by the environment, with no worker: each rank's modex entry is a pattern. On
 * WEFT_OK it checks the rank, the size and every modex entry. No descriptor may stay open either
 * way. */
weft_status find_as(int rank, int size);
/* The same, which must fail with a sentence that holds `part`. */
void assert_not_found(int rank, int size, weft_status status, const char *part);

int count_descriptors(void);
