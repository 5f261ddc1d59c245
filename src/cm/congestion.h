/* Congestion control. Inside one kernel nothing congests, and pacing only stalls a link, so such
 * links use Reno. Links between hosts use the system's default. */
#pragma once

#include <stdbool.h>

/* Before a socket connects or listens. A socket that has once run BBR is paced for ever, and under
 * Reno at a small part of the rate. So if BBR is the default, sockets begin with Reno. */
void congestion_defer(int socket);
/* Once it is known where the peer is. */
void congestion_choose(int socket, bool same_host);
