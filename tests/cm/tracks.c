/* See tracks.h. */
#include "cm/tracks.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/peer.h"
#include "support/command.h"
#include "support/isolate.h"
#include "support/ranks.h"
#include "transport/tcp/multirail_state.h"

enum { DEPTH = 4 };

void tracks_shape(const char *interface, unsigned rate) {
    int before = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
    for (int host = 0; host < 2 && rate; host++) {
        netns_enter(host);
        struct command tc = command_run(
            "tc qdisc replace dev %s root tbf rate %umbit burst 80k limit 8m", interface, rate);
        if (tc.status != 0)
            test_skip("cannot shape a link: %s", tc.err);
    }
    assert_int_equal(setns(before, CLONE_NEWNET), 0);
    close(before);
}

void tracks_lay(unsigned first_rate, unsigned second_rate) {
    netns_make_hosts(2, NETNS_IPV4);
    netns_enter(1);
    int far = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
    netns_enter(NETNS_SWITCH);
    netns_run(0, "ip link add eth1 type veth peer name eth1 netns /proc/%d/fd/%d", getpid(), far);
    for (int host = 0; host < 2; host++)
        netns_run(host, "ip address add 10.98.0.%d/24 dev eth1 && ip link set eth1 up", host + 1);
    for (int host = 0; host < 2; host++)
        netns_run(host, "until ip link show eth1 | grep -q 'state UP'; do sleep 0.01; done");
    tracks_shape("eth0", first_rate);
    tracks_shape("eth1", second_rate);
}

uint64_t tracks_sent(const char *interface) {
    return strtoull(command_ok("awk '$1 == \"%s:\" { print $10 }' /proc/self/net/dev", interface),
                    NULL, 10);
}

double tracks_stream(struct side *side, weft_peer *peer, int rank, size_t size, unsigned count) {
    weft_op ops[DEPTH] = {0};
    char *buffers = malloc(DEPTH * size);
    side_meet(side);
    double start = now_seconds();
    for (unsigned i = 0; i < count + DEPTH; i++) {
        char *buffer = buffers + i % DEPTH * size;
        weft_op *op = &ops[i % DEPTH];
        if (i >= DEPTH)
            assert_ok(weft_wait(op));
        if (i >= DEPTH && rank)
            assert_pattern(buffer, size, i - DEPTH);
        if (i < count && !rank)
            pattern_fill(buffer, size, i);
        if (i < count)
            assert_true((rank ? weft_recv(side->worker, peer, buffer, size, 1, op)
                              : weft_send(peer, buffer, size, 1, op)) >= WEFT_OK);
    }
    assert_ok(rank ? weft_send(peer, NULL, 0, 2, NULL)
                   : weft_recv(side->worker, peer, NULL, 0, 2, NULL));
    free(buffers);
    return now_seconds() - start;
}

void tracks_warm(struct side *side, weft_peer *peer, int rank) {
    for (bool ready[2] = {false}; !ready[0];) {
        tracks_stream(side, peer, rank, 256 << 10, 2);
        const struct multirail *rails = multirail_of(peer->link);
        bool measured = rails;
        for (unsigned i = 0; rails && i < rails->count; i++)
            measured &= !rails->all[i].sends || rails->all[i].stripe.speed > 0;
        ranks_share(&measured, sizeof measured, ready);
    }
}
