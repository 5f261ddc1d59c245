/* The receiver lets the flood fill its budget, measures, and only then receives. */
#include "promises/flood.h"

enum { RECEIVER, FLOODER, NEIGHBOUR, CHATS = 200 };

struct flood {
    uint64_t count, budget;
    const char *setting;
    _Atomic uint64_t sent;
};

static void send_all(struct flood *flood) {
    for (uint64_t i = 0; i < flood->count; i++) {
        assert_ok(weft_send(self.peers[RECEIVER], &i, sizeof i, i, NULL));
        atomic_store_explicit(&flood->sent, i + 1, memory_order_relaxed);
    }
}

static void chat(int rank) {
    weft_peer *peer = self.peers[rank == RECEIVER ? NEIGHBOUR : RECEIVER];
    uint8_t *bytes = test_alloc(4000);
    for (int i = 0; i < CHATS; i++) {
        if ((i % 2 == 0) == (rank == RECEIVER))
            assert_ok(weft_send(peer, bytes, 4000, UINT64_MAX, NULL));
        else
            assert_ok(weft_recv(self.worker, peer, bytes, 4000, UINT64_MAX, NULL));
    }
}

static void receive_all(struct flood *flood, uint64_t before) {
    while (flood->sent < flood->budget / 128)
        progress_for(MILLISECOND);
    for (uint64_t seen = 0; seen != flood->sent;) {
        seen = flood->sent;
        progress_for(50 * MILLISECOND);
    }
    chat(RECEIVER);
    assert_true(flood->sent < flood->count / 2);
    if (!SANITIZED) {
        uint64_t used = read_size("/proc/self/status", "RssAnon") - before;
        /* Each peer also has its link's buffers and its smallest window. */
        assert_in_range(used, 0, flood->budget + MIB);
        assert_in_range(used / flood->sent, 0, 127);
    }
    uint64_t word;
    weft_recv_args args = {sizeof args, .buffer = {&word, .length = sizeof word},
                           .ignore = WEFT_ANY_TAG};
    for (uint64_t i = 0; i < flood->count; i++) {
        assert_ok(weft_recv_with(self.worker, &args, NULL));
        if (word != i)
            test_fail("message %llu came in place of %llu", (unsigned long long)word,
                      (unsigned long long)i);
    }
    if (!SANITIZED)
        assert_in_range(read_size("/proc/self/status", "VmHWM") - before, 0,
                        flood->budget + 8 * MIB);
}

static void play(int rank, void *argument) {
    struct flood *flood = argument;
    self_join(rank, 0, flood->setting);
    uint64_t before = read_size("/proc/self/status", "RssAnon");
    ranks_meet();
    if (rank == FLOODER)
        send_all(flood);
    else if (rank == NEIGHBOUR)
        chat(rank);
    else
        receive_all(flood, before);
    self_close();
}

void flood(uint64_t count, uint64_t budget, const char *setting) {
    struct flood *shared = test_alloc_shared(sizeof *shared);
    *shared = (struct flood){count, budget, .setting = setting};
    ranks_run(3, play, shared);
}
