/* Zero copy on real drivers. Without a device the verbs variants skip: tests/transport/rdma runs
 * them in the guest, whose Soft-RoCE pins pages as hardware does. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/peer.h"
#include "proto/rma/fixture.h"
#include "proto/xfer/xfer.h"
#include "support/command.h"
#include "support/isolate.h"
#include "support/ranks.h"
#include "transport/rdma/lane_state.h"

static const char *const drivers[] = {"fabric", "verbs"};
static const char *const verbs[] = {"verbs"};

enum { SIZE = 300000 };

static uint64_t in_place(const weft_peer *peer) {
    for (const struct note *note = peer->notes.first; note; note = note->next)
        if (!strcmp(note->path, "zero copy"))
            return note->bytes;
    return 0;
}

static void require_driver(void) {
    if (!strcmp(test_variant(), "fabric") && !getenv("TEST_PROVIDER"))
        isolate_network();
    weft_context *context;
    if (weft_context_open(WEFT_ARGS(weft_context_args, .settings = path_settings(NULL)), &context))
        test_skip("%s", weft_last_error());
    weft_context_close(context);
}

static void open_with(const char *setting) {
    require_driver();
    parties_open(2, setting);
    greet();
}

static void open_with_lanes(void) {
    open_with("WEFT_ZERO_COPY=on");
    unsigned all = (1U << a.b->link->device_count) - 1;
    assert_true(all);
    while (xfer_lanes_ready(a.b) != all || xfer_lanes_ready(b.a) != all)
        turn();
}

static void move(const uint8_t *from, uint8_t *to, uint64_t size, uint64_t seed) {
    weft_op *receive = fresh_op();
    assert_status(weft_recv(b.worker, b.a, to, size, 1, receive), WEFT_PENDING);
    assert_done(weft_send(a.b, from, size, 1, fresh_op()));
    assert_ok(await_op(receive));
    assert_pattern(to, size, seed);
}

static struct target *known_target(uint64_t size) {
    struct target *target = target_open(&b, size, 0);
    uint8_t byte;
    for (uint64_t before = in_place(a.b); in_place(a.b) == before;)
        assert_done(weft_get(a.b, &byte, 1, target->key, 0, fresh_op()));
    return target;
}

TEST_EACH(by_default_only_verbs_moves_bodies_in_place, drivers) {
    bool expected = !strcmp(test_variant(), "verbs");
    open_with(NULL);
    for (uint64_t seed = 0; seed < 10 || (expected && !in_place(b.a)); seed++)
        move(patterned(SIZE, seed), test_alloc(SIZE), SIZE, seed);
    assert_int_equal(in_place(b.a) != 0, expected);
}

TEST_EACH(memory_that_is_mapped_anew_sends_and_receives_its_new_bytes, drivers) {
    open_with_lanes();
    uint8_t *buffers[2] = {NULL};
    for (uint64_t round = 0; round < 4; round++) {
        for (int i = 0; i < 2; i++) {
            if (buffers[i])
                assert_int_equal(syscall(SYS_munmap, buffers[i], SIZE), 0);
            else
                buffers[i] = test_lonely_address();
            assert_ptr_equal(mmap(buffers[i], SIZE, PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0),
                             buffers[i]);
        }
        for (uint64_t seed = 2 * round; seed < 2 * round + 2; seed++) {
            pattern_fill(buffers[0], SIZE, seed);
            move(buffers[0], buffers[1], SIZE, seed);
        }
    }
    assert_int_equal(in_place(b.a), 8 * SIZE);
}

TEST_EACH(accesses_go_in_place_and_a_closed_region_is_refused, drivers) {
    open_with_lanes();
    struct target *target = known_target(SIZE);
    uint8_t *back = test_alloc(SIZE);
    uint64_t before = in_place(a.b);
    weft_batch *batch;
    assert_ok(
        weft_batch_open(&(weft_pieces){back, target->key, 0, 3000, 100, 3000, 3000}, 1, &batch));
    assert_status(weft_put(a.b, patterned(SIZE, 1), SIZE, target->key, 0, fresh_op()),
                  WEFT_PENDING);
    assert_ok(weft_fence(a.worker, a.b));
    assert_done(weft_batch_get(a.b, batch, NULL, fresh_op()));
    weft_batch_close(batch);
    assert_pattern(back, SIZE, 1);
    assert_int_equal(in_place(a.b) - before, 2 * SIZE);
    target_close(target);
    assert_refused(put_delivered(patterned(SIZE, 2), SIZE, target->key, 0), "no region");
    assert_pattern(target->bytes, SIZE, 1);
    move(patterned(SIZE, 3), back, SIZE, 3);
}

TEST_EACH(a_cancelled_get_is_not_written_afterwards, drivers) {
    open_with_lanes();
    struct target *target = known_target(10 * SIZE);
    uint8_t *bytes = test_alloc(target->length);
    pattern_fill(target->bytes, target->length, 1);
    assert_status(weft_get(a.b, bytes, target->length, target->key, 0, fresh_op()), WEFT_PENDING);
    weft_cancel(last_op());
    assert_status(weft_test(last_op()), WEFT_ERR_CANCELLED);
    memset(bytes, 0, target->length);
    for (uint64_t before = in_place(b.a); in_place(b.a) == before;)
        move(patterned(SIZE, 2), target->bytes, SIZE, 2);
    assert_true(all_zero(bytes, target->length));
}

TEST_EACH(the_nic_carries_out_atomics_while_the_target_is_away, verbs) {
    open_with_lanes();
    struct target *target = target_open(&b, 8, WEFT_NIC_ATOMICS);
    uint64_t operand = 5, compare = 50, old;
    weft_atomic_args args = {sizeof args,
                             WEFT_NIC_ATOMICS,
                             WEFT_ATOMIC_ADD,
                             WEFT_U64,
                             1,
                             &operand,
                             &compare,
                             &old,
                             target->key,
                             0};
    assert_done(weft_atomic_with(a.b, &args, fresh_op()));
    for (uint64_t i = 1; i <= 10; i++) {
        args.kind = i < 10 ? WEFT_ATOMIC_ADD : WEFT_ATOMIC_COMPARE_SWAP;
        assert_ok(weft_atomic_with(a.b, &args, NULL));
        assert_int_equal(old, 5 * i);
    }
    assert_int_equal(*(uint64_t *)target->bytes, 5);
}

static void serve(void *worker) {
    (void)!weft_worker_wait(worker, MILLISECOND);
}

static void receive_from_a_stopped_sender(int me, void *unused) {
    (void)unused;
    weft_context *context;
    weft_worker *worker;
    weft_address mine, all[2];
    weft_peer *peer;
    assert_ok(
        weft_context_open(WEFT_ARGS(weft_context_args, .settings = path_settings(NULL)), &context));
    assert_ok(weft_worker_open(context, NULL, &worker));
    assert_ok(weft_worker_address(worker, &mine));
    ranks_share(&mine, sizeof mine, all);
    assert_ok(weft_peer_open(worker, &all[!me], sizeof mine, &peer));
    uint8_t *bytes = me ? patterned(10 * SIZE, 1) : test_alloc(10 * SIZE);
    assert_ok(me ? weft_send(peer, bytes, SIZE, 1, NULL)
                 : weft_recv(worker, peer, bytes, SIZE, 1, NULL));
    while (!xfer_lanes_ready(peer))
        serve(worker);
    ranks_meet_while(serve, worker);
    if (me) {
        weft_op send = {0};
        assert_status(weft_send(peer, bytes, 10 * SIZE, 2, &send), WEFT_PENDING);
        assert_int_equal(raise(SIGSTOP), 0);
        assert_ok(weft_wait(&send));
    } else {
        ranks_await_stop(1);
        uint64_t before = in_place(peer);
        assert_ok(weft_recv(worker, peer, bytes, 10 * SIZE, 2, NULL));
        assert_pattern(bytes, 10 * SIZE, 1);
        assert_int_equal(in_place(peer) - before, 10 * SIZE);
        assert_int_equal(kill(ranks_pid(1), SIGCONT), 0);
    }
    ranks_meet_while(serve, worker);
    weft_peer_release(peer);
    weft_worker_close(worker);
    weft_context_close(context);
}

TEST_EACH(a_body_is_read_while_its_sender_is_stopped, verbs) {
    require_driver();
    ranks_run(2, receive_from_a_stopped_sender, NULL);
}

/* Only where the devices are the guest's own. */
TEST_EACH(both_lanes_carry_a_body_and_one_may_go_down, verbs) {
    if (!getenv("TEST_GUEST"))
        test_skip("it takes a port down, so it runs only in the guest");
    open_with_lanes();
    assert_int_equal(a.b->rdma_lanes->count, 2);
    uint8_t *from = patterned(2 * MIB, 1);
    move(from, test_alloc(2 * MIB), 2 * MIB, 1);
    for (int i = 0; i < 2; i++)
        assert_true(b.a->rdma_lanes->each[i].stripe.bytes >= 256 * KIB);
    char number = b.a->rdma_lanes->each[1].port->device->name[3];
    command_ok("ip link set rail%c down", number);
    move(from, test_alloc(2 * MIB), 2 * MIB, 1);
    /* All from the first failed piece on goes again. */
    assert_in_range(in_place(b.a), 4 * MIB, 6 * MIB);
    command_ok("ip link set rail%c up", number);
}
