/* Asking a live process what it does. The async thread takes the question from a process of the
 * same user, and hands it to each worker as an event, so that only a worker's owner reads its
 * state. The same event, with no descriptor, has each worker look at its waits now and then. */
#pragma once

#include "cm/async_thread.h"

/* A wait that gets nowhere has lasted WEFT_WARN_AFTER when this many more checkups have seen it. */
enum { CHECKUPS_TO_WARN = 4 };

struct cm;

struct debug_socket {
    int socket; /* or -1 */
    struct watch watch;
    struct timer checkup, pause, expiry;
    uint64_t count;
};

/* With the loop's lock held. A context works without the socket, so this cannot fail. */
void debug_socket_open(struct cm *cm);
void debug_socket_close(struct cm *cm);

/* Sends one fact about that worker to the descriptor of an EVENT_DEBUG_QUERY. It waits for a slow
 * reader only briefly, and then closes the descriptor. */
void debug_query_answer(int *fd, uint64_t worker, const weft_fact *fact);
/* The fact that heads a worker's. Its strings are in `text`. */
struct heading_text {
    char subject[64], rank[16];
};
weft_fact debug_query_heading(uint64_t worker, int rank, struct heading_text *text);
