/* See cuts.h. */
#include "transport/tcp/cuts.h"

#include <weft/rma.h>

#include "cm/rig.h"
#include "cm/side.h"
#include "core/peer.h"
#include "support/isolate.h"
#include "support/ranks.h"
#include "transport/tcp/tcp.h"

enum { KEY = 7, SIZE_MOST = 1 << 20, AT_ONCE = 4 };

struct plan {
    unsigned cuts, kinds;
    const char *setting;
    _Atomic uint64_t rounds;
    _Atomic bool done;
};

void resets_begin(void) {
    firewall(1, "chain input { type filter hook input priority 0; iifname eth0 meta l4proto tcp "
                "tcp flags & rst == 0 reject with tcp reset; }");
}

void resets_end(void) {
    netns_run(1, "nft delete table ip weft");
}

/* Most cuts meet flowing traffic, and some meet the recovery from the last. */
static void cut_repeatedly(struct plan *plan) {
    for (unsigned cut = 0; cut < plan->cuts; cut++) {
        for (uint64_t before = plan->rounds; cut % 4 != 3 && plan->rounds < before + 2;)
            sleep_ms(1);
        int host = (int)random_below(2);
        if (plan->kinds & CUT_LINK_DOWN && (plan->kinds == CUT_LINK_DOWN || !random_below(8))) {
            netns_run(host, "ip link set eth0 down && sleep 0.0%d && ip link set eth0 up",
                      (int)random_below(10));
        } else {
            resets_begin();
            sleep_ms((unsigned)random_below(10));
            resets_end();
        }
    }
    plan->done = true;
}

static size_t size_of(uint64_t number) {
    static const size_t limits[] = {64, 64, 9000, 70000, SIZE_MOST};
    uint64_t random = hash_u64(number + test_seed());
    return 1 + random / 8 % limits[random % COUNT_OF(limits)];
}

static void swap_messages(struct side *side, weft_peer *peer, uint64_t round, char *buffers) {
    weft_op ops[2 * AT_ONCE] = {0};
    for (uint64_t i = 0, number = round * AT_ONCE; i < AT_ONCE; i++, number++) {
        char *out = buffers + 2 * i * SIZE_MOST;
        pattern_fill(out, size_of(number), number);
        assert_true(weft_recv(side->worker, peer, out + SIZE_MOST, SIZE_MOST, 1, &ops[2 * i]) >=
                    WEFT_OK);
        assert_true(weft_send(peer, out, size_of(number), 1, &ops[2 * i + 1]) >= WEFT_OK);
    }
    for (uint64_t i = 0, number = round * AT_ONCE; i < AT_ONCE; i++, number++) {
        assert_ok(weft_wait(&ops[2 * i + 1]));
        memset(buffers + 2 * i * SIZE_MOST, 0, size_of(number));
        assert_ok(weft_wait(&ops[2 * i]));
        assert_int_equal(ops[2 * i].length, size_of(number));
        assert_pattern(buffers + (2 * i + 1) * SIZE_MOST, size_of(number), number);
    }
}

static void access_peer(weft_peer *peer, uint64_t round, char *buffer) {
    uint64_t before = UINT64_MAX;
    size_t size = size_of(~round);
    pattern_fill(buffer, size, round);
    assert_ok(weft_put(peer, buffer, size, KEY, 8, NULL));
    assert_ok(weft_atomic(peer, WEFT_ATOMIC_ADD, 1, &before, KEY, 0, NULL));
    assert_int_equal(before, round);
    assert_ok(weft_flush(peer->worker, peer, NULL));
    memset(buffer, 0, size);
    assert_ok(weft_get(peer, buffer, size, KEY, 8, NULL));
    assert_pattern(buffer, size, round);
}

static void take_part(int rank, void *arg) {
    struct plan *plan = arg;
    if (rank == 2) {
        ranks_share(&(weft_address){{0}}, sizeof(weft_address), (weft_address[3]){0});
        cut_repeatedly(plan);
        return;
    }
    netns_enter(rank);
    struct side *side = side_open(plan->setting);
    weft_region *region;
    assert_ok(weft_region_open(
        side->context,
        WEFT_ARGS(weft_region_args, WEFT_CHOSEN_KEY, test_alloc(8 + SIZE_MOST), 8 + SIZE_MOST, KEY),
        &region));
    weft_peer *peer = side_pair(side, !rank);
    char *buffers = test_alloc((size_t)2 * AT_ONCE * SIZE_MOST);
    bool done = false;
    for (uint64_t round = 0; !done; round++) {
        swap_messages(side, peer, round, buffers);
        access_peer(peer, round, buffers);
        bool mine = plan->done;
        assert_ok(weft_send(peer, &mine, sizeof mine, 2, NULL));
        assert_ok(weft_recv(side->worker, peer, &done, sizeof done, 2, NULL));
        done |= mine;
        plan->rounds += rank == 0;
    }
    struct tcp_link *tcp = tcp_of(peer->link);
    pthread_mutex_lock(&tcp->links->lock);
    unsigned sockets = tcp->resume.socket_number;
    pthread_mutex_unlock(&tcp->links->lock);
    if (rank == 0)
        print_message("%u cuts, %u new sockets, %d rounds\n", plan->cuts, sockets,
                      (int)plan->rounds);
    assert_true(!(plan->kinds & CUT_RESET) || sockets >= plan->cuts / 4);
    weft_peer_release(peer);
    weft_region_close(region);
    side_close(side);
}

void traffic_survives_cuts(unsigned cuts, unsigned kinds, const char *setting) {
    struct plan *plan = test_alloc_shared(sizeof *plan);
    *plan = (struct plan){.cuts = cuts, .kinds = kinds, .setting = setting};
    test_skip_under_qemu_user("cuts TCP_INFO to four bytes");
    test_allow_seconds(60 + cuts);
    netns_make_hosts(2, NETNS_IPV4);
    ranks_run(3, take_part, plan);
}
