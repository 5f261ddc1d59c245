/* Bodies and accesses that simulated NICs move in place: which way each goes, their order beside
 * frames, and that an op which has ended leaves its buffer alone. */
#include <errno.h>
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
#include "transport/rdma/lane_state.h"
#include "transport/rdma/unmap_watch.h"

/* As verbs, where a path can be stopped, and as libfabric, where only an endpoint can. */
static const char *const kinds[] = {"sim", "sim-shared"};
static const char *const simulated[] = {"sim"};

enum { BIG = 3 * MIB + 77, BLOCK = 100000 };

static uint64_t flown(void) {
    return sim_counts(sim).nic_bytes[0] + sim_counts(sim).nic_bytes[1];
}

static void pass(weft_peer *to, const struct party *at, weft_peer *from, uint64_t size) {
    uint64_t tag = random_u64();
    struct post *send = start_send(to, size, tag, 0);
    assert_received(start_recv(at, from, size, tag), from, tag, size);
    assert_ends(send, WEFT_OK);
}

/* The first body is streamed, while the lanes are wired up. */
static void open_with(struct sim_options options) {
    static const char *const opt_in[] = {"WEFT_ZERO_COPY=on", NULL};
    options.nics += !options.nics;
    options.nics_shared = strstr(test_variant(), "-shared");
    if (options.nics_shared) {
        assert_null(options.settings);
        options.settings = opt_in;
    }
    parties_open_simulated(3, options);
    pass(a.b, &b, b.a, BLOCK);
    settle();
}

static void open_plainly(void) {
    open_with((struct sim_options){0});
}

static struct target *known_target(uint64_t size, uint64_t flags) {
    struct target *target = target_open(&b, size, flags);
    uint8_t byte;
    outcome(weft_get(a.b, &byte, 1, target->key, 0, fresh_op()));
    settle();
    return target;
}

static void until_a_request_is_posted(void) {
    for (uint64_t before = sim_counts(sim).nic_requests; sim_counts(sim).nic_requests == before;) {
        weft_progress(a.worker);
        weft_progress(b.worker);
        if (sim_counts(sim).nic_requests == before)
            sim_run(sim, 100);
    }
}

/* ---- Bodies ---- */

TEST_EACH(large_bodies_are_read_in_place_in_both_directions, kinds) {
    open_plainly();
    uint64_t streamed = sim_counts(sim).body_bytes;
    pass(a.b, &b, b.a, 64 * KIB);
    pass(b.a, &a, a.b, BIG);
    pass(a.b, &b, b.a, 9 * MIB);
    assert_int_equal(flown(), 64 * KIB + BIG + 9 * MIB);
    assert_int_equal(sim_counts(sim).body_bytes, streamed);
    start_send(a.b, BIG, 5, 0);
    assert_received(start_recv(&b, b.a, BLOCK, 5), b.a, 5, BIG);
}

TEST_EACH(a_nic_that_cannot_stop_a_write_moves_nothing_in_place_by_default, simulated) {
    parties_open_simulated(3, (struct sim_options){.nics = 1, .nics_shared = true});
    struct target *target = known_target(BIG, 0);
    for (uint64_t round = 0; round < 3; round++) {
        pass(a.b, &b, b.a, BIG);
        assert_done(put_delivered(patterned(BIG, round), BIG, target->key, 0));
        assert_pattern(target->bytes, BIG, round);
        sim_run(sim, SECOND);
    }
    assert_int_equal(sim_counts(sim).nic_requests, 0);
}

TEST_EACH(a_body_of_one_piece_takes_two_frames_and_one_read, simulated) {
    open_plainly();
    struct sim_counts before = sim_counts(sim);
    pass(a.b, &b, b.a, MIB);
    assert_int_equal(sim_counts(sim).frames - before.frames, 2);
    assert_int_equal(sim_counts(sim).nic_requests - before.nic_requests, 1);
}

TEST_EACH(a_sender_that_stays_away_delays_no_receive, kinds) {
    open_with((struct sim_options){.nics = 2});
    struct post *early = start_recv(&b, b.a, BIG, 1);
    struct post *sends[] = {start_send(a.b, BIG, 1, 0), start_send(a.b, 9 * MIB, 2, 0)};
    sim_pause(sim_net_of(sim, a.worker), true);
    sim_run(sim, SECOND);
    assert_status(weft_test(&early->op), WEFT_OK);
    struct post *late = start_recv(&b, b.a, 9 * MIB, 2);
    sim_run(sim, SECOND);
    assert_status(weft_test(&late->op), WEFT_OK);
    sim_pause(sim_net_of(sim, a.worker), false);
    assert_received(early, b.a, 1, BIG);
    assert_received(late, b.a, 2, 9 * MIB);
    for (size_t i = 0; i < COUNT_OF(sends); i++)
        assert_ends(sends[i], WEFT_OK);
}

/* Its registration is cached, so only the lane's end keeps the receiver from reading. */
TEST_EACH(a_send_that_was_cancelled_unmatched_is_not_taken_for_good, kinds) {
    open_with((struct sim_options){.nics_on_demand = true, .latency_ns = 50 * MICROSECOND});
    struct post *send = start_send(a.b, BLOCK, 1, 0);
    await_message(&b, 1);
    weft_cancel(&send->op);
    assert_status(weft_test(&send->op), WEFT_ERR_CANCELLED);
    memset(send->bytes, 0, BLOCK);
    struct post *receive = start_recv(&b, b.a, BLOCK, 1);
    sim_pause(sim_net_of(sim, b.worker), true);
    sim_run(sim, SECOND);
    assert_int_equal(flown(), 0);
    sim_pause(sim_net_of(sim, b.worker), false);
    assert_ends(receive, WEFT_ERR_CANCELLED);
}

TEST_EACH(an_offer_that_has_gone_stale_is_asked_for_again, kinds) {
    open_plainly();
    struct post *kept = start_send(a.b, BIG, 1, 0);
    weft_cancel(&start_send(a.b, BIG, 2, 0)->op);
    sim_run(sim, SECOND);
    pass(a.b, &b, b.a, BLOCK); /* which wires the lane up again */
    settle();
    uint64_t before = flown();
    assert_received(start_recv(&b, b.a, BIG, 1), b.a, 1, BIG);
    assert_ends(kept, WEFT_OK);
    assert_int_equal(flown() - before, BIG);
}

TEST_EACH(a_body_beyond_the_limit_on_locked_memory_is_read_in_parts, simulated) {
    open_plainly();
    sim_limit_registered(sim, 5 * MIB);
    pass(a.b, &b, b.a, 12 * MIB);
    assert_int_equal(flown(), 12 * MIB);
}

TEST_EACH(lanes_share_a_body_by_their_speed, simulated) {
    open_with((struct sim_options){.nics = 2, .nic_bytes_per_us = {3000, 1000}});
    pass(a.b, &b, b.a, 8 * MIB);
    struct sim_counts before = sim_counts(sim);
    uint64_t start = sim_now(sim);
    pass(a.b, &b, b.a, 16 * MIB);
    assert_in_range((sim_counts(sim).nic_bytes[1] - before.nic_bytes[1]) / MIB, 3, 5);
    assert_in_range(16 * MIB * MICROSECOND / (sim_now(sim) - start), 3600, 4000);
}

TEST_EACH(pieces_of_a_failed_lane_go_on_the_other_and_it_comes_back, kinds) {
    open_with((struct sim_options){.nics = 2});
    struct target *target = known_target(BIG, 0);
    uint64_t streamed = sim_counts(sim).body_bytes;
    sim_cut_nic(sim, 1, true);
    pass(a.b, &b, b.a, BIG);
    assert_true(sim_counts(sim).nic_failures);
    sim_cut_nic(sim, 1, false);
    for (int round = 0; round < 3; round++) {
        sim_run(sim, SECOND);
        assert_done(weft_put(a.b, patterned(BIG, 1), BIG, target->key, 0, fresh_op()));
    }
    assert_true(sim_counts(sim).nic_bytes[1] > BIG / 4);
    sim_cut_nic(sim, 0, true);
    assert_done(weft_put(a.b, patterned(BIG, 2), BIG, target->key, 0, fresh_op()));
    assert_pattern(target->bytes, BIG, 2);
    assert_int_equal(sim_counts(sim).body_bytes, streamed);
    sim_cut_nic(sim, 1, true);
    pass(a.b, &b, b.a, BIG);
}

TEST_EACH(a_lane_that_leads_nowhere_gets_no_piece, simulated) {
    parties_open_simulated(2, (struct sim_options){.nics = 2});
    sim_cut_nic(sim, 1, true);
    for (int round = 0; round < 4; round++) {
        uint64_t start = sim_now(sim);
        pass(a.b, &b, b.a, BIG);
        assert_true(!round || sim_now(sim) - start < MILLISECOND); /* which a failure takes */
        sim_run(sim, SECOND);
    }
    assert_true(sim_counts(sim).nic_failures);
    assert_int_equal(flown(), 3 * BIG);
}

/* A write that the lane still holds could otherwise land after a later one. */
TEST_EACH(a_put_goes_again_only_once_its_target_has_closed_the_failed_lane, simulated) {
    open_with((struct sim_options){.nics = 2});
    struct target *target = known_target(BIG, 0);
    sim_pause(sim_net_of(sim, b.worker), true);
    sim_cut_nic(sim, 1, true);
    weft_op *put = fresh_op();
    assert_status(weft_put(a.b, patterned(BIG, 1), BIG, target->key, 0, put), WEFT_PENDING);
    sim_run(sim, SECOND);
    assert_status(weft_test(put), WEFT_PENDING);
    sim_pause(sim_net_of(sim, b.worker), false);
    assert_ok(await_op(put));
    assert_pattern(target->bytes, BIG, 1);
}

TEST_EACH(a_cancelled_send_is_not_read_again, kinds) {
    open_plainly();
    struct post *send = start_send(a.b, BIG, 1, 0), *receive = start_recv(&b, b.a, BIG, 1);
    until_a_request_is_posted();
    weft_cancel(&send->op);
    assert_status(weft_test(&send->op), WEFT_ERR_CANCELLED);
    uint64_t before = flown();
    assert_ends(receive, WEFT_ERR_CANCELLED);
    settle();
    assert_int_equal(flown(), before);
    pass(a.b, &b, b.a, BIG);
}

TEST_EACH(a_receive_that_expires_or_loses_its_peer_is_not_written_again, kinds) {
    open_with((struct sim_options){.nic_bytes_per_us = {100}});
    for (int closing = 0; closing < 2; closing++) {
        struct post *send = start_send(a.b, BIG, 1, 0), *receive = post_for_recv(BIG);
        receive->op.timeout_ns = closing ? 0 : MILLISECOND;
        assert_status(weft_recv(b.worker, b.a, receive->bytes, BIG, 1, &receive->op), WEFT_PENDING);
        until_a_request_is_posted();
        sim_pause(sim_net_of(sim, a.worker), true);
        if (closing)
            weft_peer_close(b.a);
        assert_status(weft_wait(&receive->op), closing ? WEFT_ERR_CLOSED : WEFT_ERR_TIMEOUT);
        memset(receive->bytes, 0, BIG);
        sim_run(sim, SECOND);
        assert_true(all_zero(receive->bytes, BIG));
        sim_pause(sim_net_of(sim, a.worker), false);
        assert_ends(send, closing ? WEFT_ERR_PEER_CLOSED : WEFT_ERR_CANCELLED);
        sim_run(sim, SECOND);
        if (!closing)
            pass(a.b, &b, b.a, BLOCK);
        settle();
    }
}

TEST_EACH(a_stream_goes_on_in_place_after_a_receive_of_frames_has_expired, kinds) {
    open_with((struct sim_options){.capacity = 1}); /* so that the sender stays at that part */
    struct post *send = post_for_send(BIG, 1), *whole = post_for_recv(BIG);
    struct post *part = post_for_recv(60000);
    assert_status(weft_stream_send(a.b, send->bytes, BIG, &send->op), WEFT_PENDING);
    settle();
    part->op.timeout_ns = 1;
    assert_status(weft_stream_recv(b.a, part->bytes, part->size, &part->op), WEFT_PENDING);
    assert_status(weft_stream_recv(b.a, whole->bytes, BIG, &whole->op), WEFT_PENDING);
    assert_ends(part, WEFT_ERR_TIMEOUT);
    assert_ends(whole, WEFT_OK);
    assert_ends(send, WEFT_OK);
    assert_memory_equal(whole->bytes, send->bytes, BIG);
    assert_int_equal(flown(), BIG);
}

TEST_EACH(the_death_of_one_peer_spoils_no_body_of_another, kinds) {
    open_plainly();
    pass(c.b, &b, b.c, BLOCK);
    settle();
    start_send(a.b, BIG, 1, 0);
    start_send(c.b, 3 * BIG, 2, 0);
    struct post *lost = start_recv(&b, b.a, BIG, 1), *kept = start_recv(&b, b.c, 3 * BIG, 2);
    sim_run(sim, 20 * MICROSECOND);
    sim_kill(sim_net_of(sim, a.worker), 0);
    assert_ends(lost, WEFT_ERR_PEER_LOST);
    assert_received(kept, b.c, 2, 3 * BIG);
}

/* ---- Registration ---- */

static uint64_t registrations_to_send(const void *bytes, uint64_t seed) {
    static uint8_t *landing;
    if (!landing) {
        landing = target_open(&b, BLOCK, 0)->bytes;
        weft_op *op = fresh_op();
        start_send(a.b, BLOCK, 1, 0);
        assert_status(weft_recv(b.worker, b.a, landing, BLOCK, 1, op), WEFT_PENDING);
        assert_ok(await_op(op));
    }
    uint64_t before = sim_counts(sim).registrations;
    weft_op *receive = fresh_op();
    assert_status(weft_recv(b.worker, b.a, landing, BLOCK, 1, receive), WEFT_PENDING);
    assert_done(weft_send(a.b, bytes, BLOCK, 1, fresh_op()));
    assert_ok(await_op(receive));
    assert_pattern(landing, BLOCK, seed);
    return sim_counts(sim).registrations - before;
}

static uint8_t *map_pattern(void *at, int flags, uint64_t seed) {
    uint8_t *bytes = mmap(at, BLOCK, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);
    assert_true(bytes != MAP_FAILED);
    pattern_fill(bytes, BLOCK, seed);
    return bytes;
}

TEST_EACH(a_registration_is_kept_until_its_pages_go_in_any_way, simulated) {
    uint8_t *bytes = map_pattern(test_lonely_address(), MAP_PRIVATE | MAP_FIXED_NOREPLACE, 1);
    if (!unmaps_start() ||
        !unmaps_watch((uintptr_t)bytes, (uintptr_t)bytes + (size_t)getpagesize()))
        test_skip("userfaultfd is not allowed here, so nothing is kept");
    unmaps_stop();
    open_plainly();
    assert_int_equal(registrations_to_send(bytes, 1), 1);
    assert_int_equal(registrations_to_send(bytes, 1), 0);
    for (uint64_t way = 0; way < 4; way++) {
        if (way == 0)
            assert_int_equal(syscall(SYS_munmap, bytes, BLOCK), 0);
        if (way == 1)
            assert_int_equal(syscall(SYS_madvise, bytes + 65536, 4096, MADV_DONTNEED), 0);
        if (way == 2)
            assert_true(syscall(SYS_mremap, bytes, BLOCK, BLOCK, MREMAP_MAYMOVE | MREMAP_FIXED,
                                map_pattern(NULL, MAP_PRIVATE, 0)) != -1);
        if (way != 1)
            map_pattern(bytes, MAP_PRIVATE | (way == 3 ? MAP_FIXED : MAP_FIXED_NOREPLACE), 0);
        pattern_fill(bytes, BLOCK, way);
        assert_int_equal(registrations_to_send(bytes, way), 1);
        assert_int_equal(registrations_to_send(bytes, way), 0);
    }
    bytes = map_pattern(NULL, MAP_SHARED, 9);
    assert_int_equal(registrations_to_send(bytes, 9), 1);
    assert_int_equal(registrations_to_send(bytes, 9), 1);
}

static unsigned count_mappings(void) {
    return (unsigned)strtoul(command_ok("wc -l </proc/%d/maps", getpid()), NULL, 10);
}

TEST(watching_parts_of_a_mapping_leaves_it_whole) {
    const size_t page = (size_t)getpagesize(), size = 400 * page;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    char *bytes = mmap(test_lonely_address(), size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (!unmaps_start() || !unmaps_watch((uintptr_t)bytes, (uintptr_t)bytes + page))
        test_skip("userfaultfd is not allowed here, so nothing is kept");
    for (int round = 0; round < 2; round++) {
        unsigned before = count_mappings();
        for (size_t at = 0; at < size; at += 2 * page)
            assert_true(unmaps_watch((uintptr_t)bytes + at, (uintptr_t)bytes + at + page));
        assert_in_range(count_mappings(), 0, before + 50);
        assert_true(mremap(bytes, size, 2 * size, MREMAP_MAYMOVE | MREMAP_FIXED,
                           test_lonely_address()) != MAP_FAILED);
        assert_ptr_equal(mmap(bytes, size, PROT_READ | PROT_WRITE, flags, -1, 0), bytes);
    }
    unmaps_stop();
}

TEST_EACH(without_userfaultfd_only_regions_are_kept, simulated) {
    deny_system_call(SYS_userfaultfd, EPERM);
    open_plainly();
    uint8_t *bytes = patterned(BLOCK, 1);
    assert_int_equal(registrations_to_send(bytes, 1), 1);
    assert_int_equal(registrations_to_send(bytes, 1), 1);
    struct target *own = target_open(&a, 2 * BLOCK, 0);
    pattern_fill(own->bytes, BLOCK, 2);
    pattern_fill(own->bytes + BLOCK, BLOCK, 3);
    assert_int_equal(registrations_to_send(own->bytes, 2), 1);
    assert_int_equal(registrations_to_send(own->bytes + BLOCK, 3), 0);
    target_close(own);
    assert_int_equal(registrations_to_send(own->bytes, 2), 1);
}

TEST_EACH(memory_that_is_paged_on_demand_is_registered_once, simulated) {
    deny_system_call(SYS_userfaultfd, EPERM);
    open_with((struct sim_options){.nics_on_demand = true});
    uint8_t *bytes = map_pattern(NULL, MAP_PRIVATE, 1);
    assert_int_equal(registrations_to_send(bytes, 1), 1);
    assert_int_equal(registrations_to_send(map_pattern(bytes, MAP_PRIVATE | MAP_FIXED, 2), 2), 0);
}

TEST_EACH(everything_arrives_under_any_limit_on_locked_memory, simulated) {
    open_plainly();
    for (uint64_t limit = 0; limit < 12 * MIB; limit = 2 * limit + 400 * KIB) {
        sim_limit_registered(sim, limit);
        struct target *target = known_target(BIG, 0);
        uint8_t *back = test_alloc(BIG);
        pass(a.b, &b, b.a, BIG);
        assert_done(put_delivered(patterned(BIG, limit), BIG, target->key, 0));
        assert_done(weft_get(a.b, back, BIG, target->key, 0, fresh_op()));
        assert_pattern(back, BIG, limit);
        target_close(target);
    }
    assert_true(flown());
}

/* ---- Accesses ---- */

TEST_EACH(puts_gets_and_batches_need_no_progress_at_the_target, kinds) {
    enum { COUNT = 300, PIECE = 2048 };
    open_plainly();
    struct target *target = known_target(BIG, 0);
    uint8_t *back = test_alloc(BIG);
    sim_pause(sim_net_of(sim, b.worker), true);
    uint64_t frames = sim_counts(sim).frames;
    assert_ok(weft_put(a.b, patterned(BIG, 1), BIG, target->key, 0, NULL));
    assert_pattern(target->bytes, BIG, 1);
    for (uint64_t size = 1; size < BIG; size = size * 7 + 1) {
        assert_ok(weft_get(a.b, back, size, target->key, 0, NULL));
        assert_pattern(back, size, 1);
    }
    /* Through bounce buffers, and then from a region of our own. */
    for (int in_region = 0; in_region < 2; in_region++) {
        uint8_t *local = in_region ? target_open(&a, BIG, 0)->bytes : test_alloc(BIG);
        weft_pieces pieces = {local, target->key, 5, PIECE, COUNT, PIECE, 2 * PIECE};
        weft_batch *batch;
        assert_ok(weft_batch_open(&pieces, 1, &batch));
        pattern_fill(local, BIG, 2 + in_region);
        assert_ok(weft_batch_put(a.b, batch, NULL, NULL));
        assert_memory_equal(target->bytes + 5 + 14 * PIECE, local + 7 * PIECE, PIECE);
        memset(local, 0, BIG);
        assert_ok(weft_batch_get(a.b, batch, NULL, NULL));
        assert_pattern(local, COUNT * PIECE, 2 + in_region);
        weft_batch_close(batch);
    }
    assert_ok(weft_flush(a.worker, NULL, NULL));
    assert_int_equal(sim_counts(sim).frames, frames);
}

static struct target *watched;
static unsigned notices;

static void on_notice(void *user, weft_message *message, const weft_envelope *envelope) {
    (void)user, (void)envelope;
    assert_pattern(watched->bytes, BIG, 7 + notices++);
    weft_message_release(message);
}

TEST_EACH(fences_flushes_and_notices_hold_across_nics_and_frames, kinds) {
    open_with((struct sim_options){.nics = 2, .nic_bytes_per_us = {10000, 500}});
    struct target *target = watched = known_target(BIG + 8, 0);
    uint64_t one = 1, word = 0;

    assert_status(weft_put(a.b, patterned(BIG, 1), BIG, target->key, 0, fresh_op()), WEFT_PENDING);
    assert_ok(weft_fence(a.worker, NULL));
    assert_status(weft_put(a.b, &one, 8, target->key, BIG, fresh_op()), WEFT_PENDING);
    while (!target->bytes[BIG])
        turn();
    assert_pattern(target->bytes, BIG, 1);

    /* The frame waits at a target that is away, so the NIC must wait too. */
    sim_pause(sim_net_of(sim, b.worker), true);
    assert_ok(weft_put(a.b, &one, 8, target->key, 0, fresh_op()));
    assert_ok(weft_fence(a.worker, a.b));
    assert_status(weft_get(a.b, &word, 8, target->key, 0, fresh_op()), WEFT_PENDING);
    sim_run(sim, MILLISECOND);
    sim_pause(sim_net_of(sim, b.worker), false);
    assert_ok(await_op(last_op()));
    assert_int_equal(word, 1);

    assert_status(weft_put(a.b, patterned(BIG, 2), BIG, target->key, 0, fresh_op()), WEFT_PENDING);
    assert_done(weft_flush(a.worker, NULL, fresh_op()));
    assert_pattern(target->bytes, BIG, 2);

    weft_notice notice = {.id = 3};
    assert_ok(weft_am_handle(b.worker, 3, on_notice, NULL));
    assert_done(
        weft_put_with(a.b,
                      WEFT_ARGS(weft_rma_args, .buffer = {.base = patterned(BIG, 7), .length = BIG},
                                .key = target->key, .notice = &notice),
                      fresh_op()));
    settle();
    assert_status(weft_put(a.b, patterned(BIG, 8), BIG, target->key, 0, fresh_op()), WEFT_PENDING);
    assert_done(weft_notify(a.b, &notice, fresh_op()));
    settle();
    assert_int_equal(notices, 2);
    assert_int_equal(flown(), 4 * BIG + 8);
}

TEST_EACH(what_an_rkey_does_not_allow_is_refused_as_ever, simulated) {
    open_plainly();
    uint8_t *bytes = patterned(BLOCK, 1);
    struct target *fixed = known_target(BLOCK, WEFT_DENY_WRITE);
    struct target *hidden = known_target(BLOCK, WEFT_DENY_READ);
    assert_refused(put_delivered(bytes, BLOCK, fixed->key, 0), "WEFT_DENY_WRITE");
    assert_refused(put_delivered(bytes, BLOCK, hidden->key, 1), "inside the region");
    assert_refused(weft_get(a.b, bytes, 8, hidden->key, 0, fresh_op()), "WEFT_DENY_READ");
    assert_refused(weft_get(a.b, bytes, 8, 12345, 0, fresh_op()), "no region");
    assert_int_equal(flown(), 0);
    assert_int_equal(sim_counts(sim).nic_failures, 0);
}

TEST_EACH(closing_a_region_stops_a_put_and_leaves_the_peer_usable, kinds) {
    open_plainly();
    struct target *target = known_target(BIG, 0), *other = known_target(BLOCK, 0);
    target_close(other);
    settle();
    assert_refused(put_delivered(patterned(BLOCK, 1), BLOCK, other->key, 0), "no region");
    assert_int_equal(sim_counts(sim).nic_failures, 0);

    weft_status posted = put_delivered(patterned(BIG, 1), BIG, target->key, 0);
    sim_run(sim, 150 * MICROSECOND);
    assert_in_range(flown(), 1, BIG - 1);
    target_close(target);
    memset(target->bytes, 0, BIG);
    assert_refused(posted, "no region");
    assert_true(all_zero(target->bytes, BIG));
    pass(a.b, &b, b.a, BIG);
}

TEST_EACH(a_cancelled_get_leaves_its_buffer_and_other_accesses_alone, kinds) {
    open_plainly();
    struct target *target = known_target(BIG, 0);
    uint8_t *dropped = test_alloc(BIG), *kept = test_alloc(BIG);
    pattern_fill(target->bytes, BIG, 1);
    weft_op *first = fresh_op();
    assert_status(weft_get(a.b, dropped, BIG, target->key, 0, first), WEFT_PENDING);
    assert_status(weft_get(a.b, kept, BIG, target->key, 0, fresh_op()), WEFT_PENDING);
    weft_cancel(first);
    assert_status(weft_test(first), WEFT_ERR_CANCELLED);
    assert_ok(await_op(last_op()));
    settle();
    assert_true(all_zero(dropped, BIG));
    assert_pattern(kept, BIG, 1);
}

static weft_status nic_atomic(weft_peer *to, weft_atomic_kind kind, const uint64_t *operand,
                              uint64_t *old, uint64_t key, uint64_t offset) {
    return weft_atomic_with(to,
                            WEFT_ARGS(weft_atomic_args, WEFT_NIC_ATOMICS, kind, WEFT_U64, 1,
                                      operand, old, old, key, offset),
                            fresh_op());
}

TEST_EACH(a_region_has_atomics_of_a_nic_or_of_processors_and_never_both, simulated) {
    enum { COUNT = 200 };
    open_plainly();
    struct target *target = target_open(&b, 64, WEFT_NIC_ATOMICS), *plain = target_open(&b, 64, 0);
    uint64_t one = 1, olds[COUNT], old = COUNT;
    for (size_t i = 0; i < COUNT; i++)
        assert_status(nic_atomic(c.b, WEFT_ATOMIC_ADD, &one, &olds[i], target->key, 8),
                      WEFT_PENDING);
    assert_done(weft_flush(c.worker, c.b, fresh_op()));
    for (size_t i = 0; i < COUNT; i++)
        assert_int_equal(olds[i], i);
    assert_done(nic_atomic(a.b, WEFT_ATOMIC_COMPARE_SWAP, &one, &old, target->key, 8));
    assert_done(nic_atomic(a.b, WEFT_ATOMIC_READ, NULL, &old, target->key, 8));
    assert_int_equal(old, 1);
    assert_int_equal(flown(), 8 * (COUNT + 2));

    assert_refused(weft_atomic(a.b, WEFT_ATOMIC_ADD, 1, &old, target->key, 8, fresh_op()),
                   "WEFT_NIC_ATOMICS");
    assert_refused(weft_atomic(b.b, WEFT_ATOMIC_ADD, 1, &old, target->key, 8, fresh_op()),
                   "WEFT_NIC_ATOMICS");
    assert_refused(nic_atomic(a.b, WEFT_ATOMIC_ADD, &one, &old, target->key, 4), "aligned");
    assert_refused(nic_atomic(a.b, WEFT_ATOMIC_ADD, &one, &old, target->key, 64), "inside");
    assert_refused(nic_atomic(a.b, WEFT_ATOMIC_ADD, &one, &old, 12345, 0), "no region");
    assert_status(outcome(nic_atomic(a.b, WEFT_ATOMIC_ADD, &one, &old, plain->key, 0)),
                  WEFT_ERR_UNSUPPORTED);
    assert_status(outcome(nic_atomic(b.b, WEFT_ATOMIC_ADD, &one, &old, target->key, 0)),
                  WEFT_ERR_UNSUPPORTED);
    assert_status(nic_atomic(a.b, WEFT_ATOMIC_MAX, &one, &old, target->key, 0), WEFT_ERR_INVALID);
    sim_cut_nic(sim, 0, true);
    assert_status(outcome(nic_atomic(a.b, WEFT_ATOMIC_ADD, &one, &old, target->key, 0)),
                  WEFT_ERR_SYSTEM);
    assert_contains(weft_op_error(last_op()), "may have taken effect");
}

TEST_EACH(a_lane_that_one_side_gives_up_as_the_other_takes_it_down_is_not_waited_for, simulated) {
    open_plainly();
    struct target *target = target_open(&b, 8, WEFT_NIC_ATOMICS);
    b.a->rdma_lanes->each[0].broken = true;
    lane_take_down(&b.a->rdma_lanes->each[0]);
    lane_take_down(&a.b->rdma_lanes->each[0]);
    uint64_t old;
    assert_status(outcome(nic_atomic(a.b, WEFT_ATOMIC_READ, NULL, &old, target->key, 0)),
                  WEFT_ERR_UNSUPPORTED);
}

/* Any mixture, with lanes that fail and ops that are cancelled: what reports success is right. */
TEST_EACH(random_traffic_survives_failing_lanes, kinds) {
    enum { SLOTS = 6, SLOT = 600000 };
    open_with((struct sim_options){.nics = 2, .jitter_ns = 20000, .capacity = 1});
    struct target *target = known_target(SLOTS * SLOT, 0);
    uint8_t *out = test_alloc(SLOTS * SLOT), *in = test_alloc(SLOTS * SLOT);
    for (uint64_t round = 0; round < 40; round++) {
        weft_op sends[SLOTS] = {0}, receives[SLOTS] = {0}, puts[SLOTS] = {0};
        uint64_t size = 70000 + random_below(SLOT - 70000);
        for (size_t i = 0; i < SLOTS; i++) {
            uint64_t tag = round * SLOTS + i;
            pattern_fill(out + i * SLOT, size, tag);
            receives[i].timeout_ns = random_below(8) ? SECOND : 1 + random_below(MILLISECOND);
            assert_true(weft_recv(b.worker, b.a, in + i * SLOT, size, tag, &receives[i]) >= 0);
            sends[i].timeout_ns = SECOND;
            assert_true(weft_send(a.b, out + i * SLOT, size, tag, &sends[i]) >= 0);
            assert_true(weft_put(a.b, out + i * SLOT, size, target->key, i * SLOT, &puts[i]) >= 0);
        }
        sim_run(sim, random_below(300 * MICROSECOND));
        sim_cut_nic(sim, random_below(2), !random_below(4));
        if (!random_below(4))
            weft_cancel(&(random_below(2) ? sends : puts)[random_below(SLOTS)]);
        assert_done(flush());
        for (size_t i = 0; i < SLOTS; i++) {
            await_op(&sends[i]);
            if (await_op(&receives[i]) == WEFT_OK)
                assert_pattern(in + i * SLOT, size, round * SLOTS + i);
            if (await_op(&puts[i]) == WEFT_OK)
                assert_pattern(target->bytes + i * SLOT, size, round * SLOTS + i);
        }
        sim_run(sim, 200 * SECOND);
    }
    assert_status(query(a.b).status, WEFT_OK);
    assert_true(flown() > 20 * MIB);
}
