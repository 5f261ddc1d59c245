/* Passes what many pipes carry on to our standard output and error, by whole lines. */
#pragma once

/* `pipes` holds one for standard output and one for standard error in turn, and then the keeper's,
 * whose end is the job's end. Closes them all. Returns 0, or the error number of a lost write.
 * When a signal interrupts a write and `give_up` says so, the rest is dropped. */
int relay(const int *pipes, int count, int (*give_up)(void));
