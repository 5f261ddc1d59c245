/* The keeper's state for `weft run --restart`.
 *
 * A restarted rank tells the keeper when it begins and ends its wait in weft_join(): by a datagram
 * of two int32_t, its rank and 1 or 0, to the abstract socket that _WEFT_KEEPER names. Joining
 * needs every rank, so once one has ended for good, the keeper ends those that wait. */
#pragma once

#include "tool.h"

enum { RESTARTS_CHECK_MS = 100 }; /* how often to look for those, from then on */

struct restarts {
    int left;
    double stopped_at; /* when the first rank ended for good, or 0 */
    int socket;
    char name[48];
    int count;
    struct restarted_rank {
        int outputs[2]; /* kept open for its next process */
        int times;
        int last_failure; /* as wait() gave it */
        bool waiting, abandoned;
    } ranks[];
};

/* Ends the process if it cannot. */
struct restarts *restarts_open(int ranks, int times);
/* In a rank's process, before its program. False, with errno, if it fails. */
bool restarts_set_variables(const struct restarts *restarts, int rank);
/* In a relay: closes the outputs of the first `ranks`. Takes NULL. */
void restarts_close_outputs(const struct restarts *restarts, int ranks);
/* Whether a rank that has failed so is to be started again. It counts that. */
bool restarts_take(struct restarts *restarts, int rank, int how);
/* A rank has ended for good. */
void restarts_stop(struct restarts *restarts);
/* Reads what the ranks have said. */
void restarts_read(struct restarts *restarts);
/* True, once, for a rank that waits for what cannot come. */
bool restarts_abandon(struct restarts *restarts, int rank);
