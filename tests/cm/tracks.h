/* Two made-up hosts joined twice: by eth0, which has the main link, and by eth1. */
#pragma once

#include "cm/side.h"

/* Rates are in Mbit/s, each way; 0 is not shaped. */
void tracks_lay(unsigned first_rate, unsigned second_rate);
void tracks_shape(const char *interface, unsigned rate);
/* Of the calling thread's host. */
uint64_t tracks_sent(const char *interface);

/* Both ranks call it. Rank 0 sends so many messages, several at a time, and rank 1 checks them.
 * Returns the seconds until the last has arrived. */
double tracks_stream(struct side *side, weft_peer *peer, int rank, size_t size, unsigned count);
/* Both ranks call it. Streams until rank 0 has measured all its rails. */
void tracks_warm(struct side *side, weft_peer *peer, int rank);
