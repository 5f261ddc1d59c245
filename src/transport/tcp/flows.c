/* Further flows on one interface. Clouds cap each flow, and a long path limits it by its buffers.
 * A link that the network holds back gets rails along its own path, and keeps them if they prove
 * faster. Only the owner calls these. */
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "transport/tcp/multirail_state.h"

#define LOOK_PAUSE (20 * MILLISECOND)
#define RETRY_PAUSE (60 * SECOND)
#define SPEED_MAX 1.6 /* in bytes a nanosecond; the processor is the limit of a faster flow */
#define GAIN_MIN 1.25

enum { FLOWS_ADDED = 7, LOOKS_IN_A_ROW = 3 };

/* Bytes wait in the kernel, and not for the receiver's window. */
static bool is_held_by_network(struct tcp_flows *flows, int socket) {
    struct tcp_info info = {0};
    socklen_t size = sizeof info;
    if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) != 0)
        return false;
    uint64_t busy = info.tcpi_busy_time - flows->busy_us;
    uint64_t for_receiver = info.tcpi_rwnd_limited - flows->for_receiver_us;
    flows->speed =
        (double)(info.tcpi_bytes_acked - flows->acknowledged) / (double)(busy * MICROSECOND + 1);
    flows->busy_us = info.tcpi_busy_time;
    flows->for_receiver_us = info.tcpi_rwnd_limited;
    flows->acknowledged = info.tcpi_bytes_acked;
    return info.tcpi_notsent_bytes && busy * MICROSECOND >= LOOK_PAUSE / 2 &&
           for_receiver < busy / 4 && flows->speed < SPEED_MAX;
}

void tcp_consider_flows(struct tcp_link *tcp) {
    struct tcp_flows *flows = &tcp->flows;
    uint64_t now = clock_now();
    if (now < flows->next_look || flows->on_trial || (tcp->rails && multirail_stripes(tcp->rails)))
        return;
    flows->next_look = now + LOOK_PAUSE;
    flows->looks_held = is_held_by_network(flows, tcp->socket) ? flows->looks_held + 1 : 0;
    if (flows->looks_held < LOOKS_IN_A_ROW)
        return;
    flows->looks_held = 0;
    flows->next_look = now + RETRY_PAUSE;
    flows->on_trial =
        cm_worker_seek_flows(tcp->poll_set->transports.cm_worker, tcp->connection, FLOWS_ADDED);
}

bool tcp_flows_pay(struct tcp_link *tcp, double speed) {
    struct tcp_flows *flows = &tcp->flows;
    bool pay = !flows->on_trial || speed > GAIN_MIN * flows->speed;
    if (!pay)
        notes_fall_back(tcp->link.notes, "more flows", "one reaches %.2f GB/s, and several %.2f",
                        flows->speed, speed);
    flows->on_trial = false;
    flows->possible &= pay;
    return pay;
}
