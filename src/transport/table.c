/* The table of transports. A new one needs its folder and a row here. */
#include "transport/transport.h"

extern const struct transport shm_transport, rdma_transport, tcp_transport;

const struct transport_row transport_table[] = {
    {&shm_transport, {{"shm", TRANSPORT_SHM}}},
    {&rdma_transport, {{"verbs", TRANSPORT_VERBS}, {"fabric", TRANSPORT_FABRIC}}},
    {&tcp_transport, {{"tcp", TRANSPORT_TCP}}},
};
const size_t transport_count = COUNT_OF(transport_table);

_Static_assert(COUNT_OF(transport_table) <= TRANSPORTS_MAX, "each name needs a bit");

struct transport_names transport_table_names(void) {
    struct transport_names names = {0};
    for (const struct transport_row *row = transport_table; row < transport_table + transport_count;
         row++) {
        for (size_t i = 0; i < TRANSPORT_NAMES_MAX && row->names[i].name; i++)
            names.words[names.count++] = row->names[i];
        if (row->transport->capabilities & TRANSPORT_ENCRYPTS)
            names.encrypting |= transport_bits(row);
    }
    return names;
}
