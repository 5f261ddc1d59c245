/* What the CM asks of the table of transports. transport/context.c defines these functions.
 * A set of transports is a word of their bits in WEFT_TRANSPORTS. */
#pragma once

#include "cm/cm.h"

/* The CM's two listening sockets. A note says why there is none, and is empty if it is open. */
struct cm_sockets {
    const char *local_note, *tcp_note;
    unsigned tcp_port;
};

/* Opens the transports' devices. After an error too, end with transport_context_close(). */
weft_status transport_context_open(const struct settings *settings,
                                   struct transport_context **opened);
void transport_context_close(struct transport_context *context);
/* The name of a usable transport that needs local, or else TCP, connections. NULL if none does. */
const char *transport_context_needs(const struct transport_context *context, bool local);
/* The transports to offer to peers. */
uint64_t transport_context_offer(const struct transport_context *context);
/* Sets the connection's `transports` and `wireup`. Both sides come to the same choice. */
void transport_context_choose(const struct transport_context *context, uint64_t peer_offer,
                              struct connection *connection);
/* The facts of WEFT_FACT_TRANSPORT. */
void transport_context_describe(const struct transport_context *context,
                                const struct cm_sockets *sockets,
                                void (*visit)(void *user, const weft_fact *fact), void *user);
