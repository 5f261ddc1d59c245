/* The table of transports. A new one needs its folder and a row here. */
#include "transport/transport.h"

extern const struct transport shm_transport, rdma_transport, tcp_transport;

const struct transport_row transport_table[] = {
    {&shm_transport, {{"shm", TRANSPORT_SHM}}},
    {&rdma_transport, {{"verbs", TRANSPORT_VERBS}, {"fabric", TRANSPORT_FABRIC}}},
    {&tcp_transport, {{"tcp", TRANSPORT_TCP}}},
};
const size_t transport_count = COUNT_OF(transport_table);

_Static_assert(COUNT_OF(transport_table) <= TRANSPORTS_MAX, "raise TRANSPORTS_MAX");
