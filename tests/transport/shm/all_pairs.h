/* What a job takes once every pair of its ranks has talked, under `ulimit -n 1024`. */
#pragma once

/* Asserts at most 2 MiB of shared memory and 64 descriptors for each rank, and prints both. */
void assert_all_pairs_are_cheap(int ranks, int messages, int bytes);
