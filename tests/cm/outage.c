/* The links run side by side, so that their waits overlap. Even ranks send from host 0, each to the
 * next rank on host 1, and the last rank causes the outage. */
#include "cm/outage.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "cm/rig.h"
#include "cm/side.h"
#include "core/peer.h"
#include "support/isolate.h"
#include "support/ranks.h"
#include "transport/tcp/tcp.h"

enum load { IDLE, IN_FLIGHT, FULL_WINDOW, LOADS };
enum { CAUSER = 2 * LOADS, SIZE = 16 << 20 };

struct outage {
    unsigned keepalive;
    bool of_network;
    _Atomic double began;
};

static bool window_is_full(weft_peer *peer) {
    struct tcp_info info = {0};
    socklen_t size = sizeof info;
    assert_int_equal(getsockopt(tcp_of(peer->link)->socket, IPPROTO_TCP, TCP_INFO, &info, &size),
                     0);
    return info.tcpi_notsent_bytes && !info.tcpi_unacked;
}

/* The receiver asks for the body of a large message, and then reads nothing. */
static void fill_window(struct side *side, weft_peer *peer, bool sender, char *data, weft_op *op) {
    if (sender) {
        assert_status(weft_send(peer, data, SIZE, 1, op), WEFT_PENDING);
        while (!window_is_full(peer))
            weft_progress(side->worker);
        return;
    }
    weft_envelope envelope;
    while (weft_probe(side->worker, WEFT_ARGS(weft_recv_args, .tag = 1), &envelope, NULL) !=
           WEFT_OK)
        assert_ok(weft_worker_wait(side->worker, WEFT_FOREVER));
    assert_status(weft_recv(side->worker, peer, data, SIZE, 1, op), WEFT_PENDING);
}

static void cause(struct outage *outage) {
    weft_address all[RANKS_MOST];
    ranks_share(&(weft_address){{0}}, sizeof *all, all);
    ranks_meet();
    if (outage->of_network) {
        firewall(1, "chain input { type filter hook input priority 0; policy drop; }; "
                    "chain output { type filter hook output priority 0; policy drop; }");
        outage->began = now_seconds();
        return;
    }
    for (int rank = 1; rank < CAUSER; rank += 2)
        stop_process(ranks_pid(rank));
    outage->began = now_seconds();
    sleep_ms(2000 * outage->keepalive + 300);
    for (int rank = 1; rank < CAUSER; rank += 2)
        kill(ranks_pid(rank), SIGCONT);
}

static void expect_loss(const struct outage *outage, weft_peer *peer, int rank) {
    assert_contains(peer_ends(peer, WEFT_ERR_PEER_LOST), "WEFT_KEEPALIVE");
    double took = now_seconds() - outage->began;
    assert_true(peer->may_be_alive);
    if (getenv("WEFT_LOG"))
        printf("rank %d noticed after %.2f s\n", rank, took);
    /* An outage may begin a probe's interval before it shows, and its end shows 1.25 s late. The
     * half second is for a loaded machine. */
    if (took < outage->keepalive ||
        took > outage->keepalive + max_u64(outage->keepalive / 15, 1) + 1.25 + 0.5)
        test_fail("rank %d noticed after %.2f s", rank, took);
}

static void suffer(int rank, void *arg) {
    struct outage *outage = arg;
    if (rank == CAUSER) {
        cause(outage);
        return;
    }
    enum load load = (enum load)(rank / 2);
    bool sender = rank % 2 == 0;
    netns_enter(rank % 2);
    struct side *side = side_open(test_format("WEFT_KEEPALIVE=%us", outage->keepalive));
    weft_peer *peer = side_pair(side, rank ^ 1);
    size_t size = load == FULL_WINDOW ? SIZE : 1000;
    char *data = test_alloc(size);
    weft_op op = {0};
    if (sender)
        pattern_fill(data, size, 5);
    side_exchange(side, peer, 8);
    if (load == FULL_WINDOW)
        fill_window(side, peer, sender, data, &op);
    ranks_meet();
    while (outage->began == 0)
        sleep_ms(1);
    if (load == IN_FLIGHT)
        assert_true((sender ? weft_send_with(peer,
                                             WEFT_ARGS(weft_send_args, .flags = WEFT_DELIVERED,
                                                       .buffer = {.base = data, .length = size}),
                                             &op)
                            : weft_recv(side->worker, peer, data, size, 0, &op)) >= WEFT_OK);
    if (outage->of_network)
        expect_loss(outage, peer, rank);
    if (load != IDLE)
        assert_status(weft_wait(&op), outage->of_network ? WEFT_ERR_PEER_LOST : WEFT_OK);
    if (!outage->of_network) {
        assert_pattern(data, load == IDLE ? 0 : size, 5);
        side_exchange(side, peer, 8);
    }
    weft_peer_release(peer);
    side_close(side);
}

static void run(unsigned keepalive, bool of_network) {
    test_skip_under_qemu_user("cuts TCP_INFO to four bytes");
    struct outage *outage = test_alloc_shared(sizeof *outage);
    outage->keepalive = keepalive;
    outage->of_network = of_network;
    test_allow_seconds(30 + 3 * keepalive);
    netns_make_hosts(2, NETNS_IPV4);
    netns_run(0, "echo 4096 16384 1048576 > /proc/sys/net/ipv4/tcp_wmem");
    netns_run(1, "echo 4096 131072 1048576 > /proc/sys/net/ipv4/tcp_rmem");
    ranks_run(CAUSER + 1, suffer, outage);
}

void outage_of_network(unsigned keepalive_seconds) {
    run(keepalive_seconds, true);
}

void outage_of_processes(unsigned keepalive_seconds) {
    run(keepalive_seconds, false);
}
