/* Lingering: a link that is closed, or whose process exits, waits until its data is safe. */
#pragma once

#include "transport/poll_set_state.h"

/* Between these two calls, the exit of the process waits for the poll set's links. */
void linger_add_poll_set(struct poll_set *poll_set);
void linger_remove_poll_set(struct poll_set *poll_set);
/* Makes that wait come before libraries that are loaded by now are taken apart. */
void linger_before_libraries(void);

/* For a new link. Not with a transport's lock held. */
struct link_linger linger_for(const struct poll_set *poll_set, const struct connection *connection);
/* For a link whose data is not yet safe: whether to wait no longer. The first call starts the
 * clock. It warns of a long wait, and when it gives up. */
bool linger_expired(struct link_linger *linger, uint64_t now);
/* Warns that the link's data may not arrive. `why` follows "gave up waiting for 10.0.0.2:41". */
void linger_give_up(struct link_linger *linger, const char *why);
/* Sleeps between two looks of a wait that began at `since`. */
void linger_pause(uint64_t since);
