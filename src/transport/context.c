/* The transports of one context: which of them work here, and which a connection may use. */
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "cm/transports.h"
#include "transport/transport.h"

static bool has(const struct transport_row *row, enum transport_capability capability) {
    return row->transport->capabilities & capability;
}

static weft_status open_row(struct transport_context *context, const struct settings *settings,
                            size_t index) {
    const struct transport *transport = transport_table[index].transport;
    uint64_t bits = transport_bits(&transport_table[index]);
    bool usable = settings->transports & bits;
    weft_status status = WEFT_OK;
    if (transport->open_context) {
        context->states[index] = calloc(1, transport->context_size);
        if (!context->states[index])
            return error_no_memory("a context's transports");
        status = transport->open_context(context->states[index], settings, &usable);
    }
    if (usable)
        context->usable |= bits;
    return status;
}

weft_status transport_context_open(const struct settings *settings,
                                   struct transport_context **opened) {
    *opened = calloc(1, sizeof **opened);
    if (!*opened)
        return error_no_memory("a context's transports");
    weft_status status = WEFT_OK;
    for (size_t i = 0; i < transport_count && status == WEFT_OK; i++)
        status = open_row(*opened, settings, i);
    return status;
}

void transport_context_close(struct transport_context *context) {
    for (size_t i = 0; context && i < transport_count; i++) {
        if (context->states[i] && transport_table[i].transport->close_context)
            transport_table[i].transport->close_context(context->states[i]);
        free(context->states[i]);
    }
    free(context);
}

const char *transport_context_needs(const struct transport_context *context, bool local) {
    for (size_t i = transport_count; i--;) {
        const struct transport_row *row = &transport_table[i];
        if (has(row, TRANSPORT_LOCAL) == local && context->usable & transport_bits(row))
            return row->names[0].name;
    }
    return NULL;
}

uint64_t transport_context_offer(const struct transport_context *context) {
    return context->usable;
}

static bool suits(const struct transport_row *row, uint64_t peer_offer,
                  const struct connection *connection) {
    if (connection->main)
        return has(row, TRANSPORT_RAILS);
    if (!connection->trusted) /* such a peer makes no offer */
        return has(row, TRANSPORT_KEYLESS);
    if (has(row, TRANSPORT_WIREUP) && connection->transports)
        return false;
    return peer_offer & transport_bits(row);
}

void transport_context_choose(const struct transport_context *context, uint64_t peer_offer,
                              struct connection *connection) {
    if (connection->local) {
        connection->transports = transport_bits(&transport_table[0]);
        return;
    }
    for (size_t i = 1; i < transport_count; i++) {
        const struct transport_row *row = &transport_table[i];
        uint64_t bits = transport_bits(row);
        if (context->usable & bits && suits(row, peer_offer, connection)) {
            connection->transports |= bits;
            if (has(row, TRANSPORT_WIREUP))
                connection->wireup = bits;
        } else if (row->transport->explain && !connection->main) {
            row->transport->explain(context->states[i], connection);
        }
    }
}

static void describe_plainly(const struct transport_context *context,
                             const struct transport_row *row, const struct cm_sockets *sockets,
                             void (*visit)(void *user, const weft_fact *fact), void *user) {
    const char *note = has(row, TRANSPORT_LOCAL) ? sockets->local_note : sockets->tcp_note;
    if (!(context->usable & transport_bits(row)))
        note = "not in WEFT_TRANSPORTS";
    char port[16];
    (void)snprintf(port, sizeof port, "port %u", sockets->tcp_port);
    const char *detail = row->transport->detail ? row->transport->detail : port;
    bool active = !*note;
    visit(user, CONTEXT_FACT(WEFT_FACT_TRANSPORT, active, row->names[0].name, active ? detail : "",
                             note));
}

/* Transports with devices come last. */
void transport_context_describe(const struct transport_context *context,
                                const struct cm_sockets *sockets,
                                void (*visit)(void *user, const weft_fact *fact), void *user) {
    visit(user, CONTEXT_FACT(WEFT_FACT_TRANSPORT, 1, "self", "within a worker", ""));
    for (size_t i = 0; i < transport_count; i++)
        if (!transport_table[i].transport->describe)
            describe_plainly(context, &transport_table[i], sockets, visit, user);
    for (size_t i = 0; i < transport_count; i++)
        if (transport_table[i].transport->describe)
            transport_table[i].transport->describe(context->states[i], visit, user);
}
