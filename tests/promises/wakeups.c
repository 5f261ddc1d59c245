/* The gaps gather around the moment at which the other side goes to sleep. */
#include "promises/wakeups.h"

#include <poll.h>

/* Sleeps at once, with no spin before it. */
static void wait_in_event_loop(const weft_op *op) {
    while (weft_test(op) == WEFT_PENDING) {
        if (weft_worker_arm(self.worker) == WEFT_OK && weft_test(op) == WEFT_PENDING)
            poll(&(struct pollfd){weft_worker_fd(self.worker), POLLIN, 0}, 1, -1);
        weft_progress(self.worker);
    }
}

static void spin_for(uint64_t duration) {
    for (uint64_t end = clock_now() + duration; clock_now() < end;)
        continue;
}

static void take_turns(int rank, void *argument) {
    self_join(rank, 0, NULL);
    weft_peer *peer = self.peers[1 - rank];
    for (uint64_t turn = 0, got; turn < 2 * *(uint64_t *)argument; turn++) {
        /* Runs of waits that spin make a link hot, and the next sleep must cool it. */
        bool spins = turn / 16 % 2;
        if (turn % 2 == (uint64_t)rank) {
            if (spins && random_below(64) == 0)
                spin_for(950 * MICROSECOND + random_below(150 * MICROSECOND));
            else
                spin_for(random_below((20 * MICROSECOND) >> random_below(6)));
            assert_ok(weft_send(peer, &turn, sizeof turn, 1, NULL));
            continue;
        }
        weft_op op = {0};
        assert_true(weft_recv(self.worker, peer, &got, sizeof got, 1, &op) >= WEFT_OK);
        if (!spins)
            wait_in_event_loop(&op);
        assert_ok(weft_wait(&op));
        assert_int_equal(got, turn);
    }
    self_close();
}

void exchange_with_gaps(uint64_t exchanges) {
    ranks_run(2, take_turns, &exchanges);
}
