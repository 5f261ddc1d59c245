/* Bad arguments, and frames that no Weft would send. */
#include <string.h>

#include "proto/rma/fixture.h"
#include "proto/rma/state.h"

static const char *const self_only[] = {"self"};
static const char *const sim_only[] = {"sim"};

#define assert_invalid(call, part)                                                                 \
    (assert_status(call, WEFT_ERR_INVALID), assert_contains(weft_last_error(), part))

static weft_status open_region(weft_region_args args) {
    weft_region *region;
    args.size = sizeof args;
    weft_status status = weft_region_open(a.context, &args, &region);
    assert_true((status == WEFT_OK) == (region != NULL));
    if (region && args.base)
        assert_ptr_equal(weft_region_base(region), args.base);
    weft_region_close(region);
    return status;
}

TEST_EACH(bad_regions_are_refused, self_only) {
    typedef weft_region_args args;
    parties_open(1, NULL);
    struct target *taken = target_open(&a, 1, WEFT_CHOSEN_KEY | WEFT_ALLOCATE);
    weft_region *region;
    assert_invalid(weft_region_open(NULL, &(args){0}, &region), "context is NULL");
    assert_invalid(weft_region_open(a.context, NULL, &region), "struct is NULL");
    assert_invalid(weft_region_open(a.context, &(args){0}, NULL), "place for the region");
    assert_invalid(open_region((args){.length = 1}), "the base is NULL");
    assert_invalid(open_region((args){.base = &region, .length = UINT64_MAX}), "end of memory");
    assert_invalid(open_region((args){.key = 1}), "WEFT_CHOSEN_KEY");
    assert_invalid(open_region((args){.flags = WEFT_CHOSEN_KEY | WEFT_ALLOCATE}), "has the key");
    assert_invalid(open_region((args){.flags = WEFT_NOW}), "flag");
    assert_invalid(open_region((args){.flags = WEFT_ALLOCATE, .base = taken->bytes}), "in use");
    assert_status(open_region((args){.memory = WEFT_MEMORY_CUDA}), WEFT_ERR_UNSUPPORTED);
    for (int shift = 60; shift < 64; shift += 3)
        assert_status(open_region((args){.flags = WEFT_ALLOCATE, .length = 1ULL << shift}),
                      WEFT_ERR_NO_MEMORY);
    void *free_address = taken->bytes;
    target_close(taken);
    assert_ok(open_region((args){.flags = WEFT_ALLOCATE, .base = free_address, .length = 1}));
}

TEST_EACH(bad_accesses_are_refused, self_only) {
    parties_open(1, NULL);
    uint64_t key = target_open(&a, 8, 0)->key;
    uint64_t word = 0;
    weft_op op = {0};
    void *base;
    assert_invalid(weft_put(NULL, &word, 8, key, 0, &op), "weft_put: the peer is NULL");
    assert_contains(weft_op_error(&op), "peer is NULL");
    assert_invalid(weft_get(a.a, NULL, 8, key, 0, NULL), "weft_get: the buffer is NULL");
    assert_invalid(weft_put_with(a.a, NULL, NULL), "struct is NULL");
    assert_invalid(weft_get_with(a.a, WEFT_ARGS(weft_rma_args, WEFT_MATCHED), NULL), "flag");
    assert_invalid(weft_put_with(a.a, WEFT_ARGS(weft_rma_args, WEFT_NOW | WEFT_DELIVERED), NULL),
                   "cannot wait");
    assert_invalid(weft_notify(a.a, &(weft_notice){1, &word, WEFT_MAX_HEADER + 1}, NULL), "8192");
    assert_invalid(weft_notify(a.a, &(weft_notice){1, NULL, 1}, NULL), "is NULL");
    assert_invalid(weft_notify(a.a, NULL, NULL), "notice is NULL");
    assert_invalid(weft_atomic(a.a, 0, 1, &word, key, 0, NULL), "unknown kind");
    assert_invalid(weft_atomic(a.a, WEFT_ATOMIC_READ, 0, NULL, key, 0, NULL), "is NULL");
    assert_invalid(weft_atomic(a.a, WEFT_ATOMIC_COMPARE_SWAP, 0, NULL, key, 0, NULL), "compare");
    const weft_atomic_args bad[] = {
        {.kind = WEFT_ATOMIC_XOR, .type = WEFT_F32},
        {.kind = WEFT_ATOMIC_ADD, .type = WEFT_I16},
        {.kind = WEFT_ATOMIC_ADD, .type = WEFT_U64, .count = 1},
        {.kind = WEFT_ATOMIC_ADD, .type = WEFT_U64, .count = 1ULL << 61}};
    const char *const reasons[] = {"bitwise", "32 or 64", "operand is NULL", "overflow"};
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        weft_atomic_args args = bad[i];
        args.size = sizeof args;
        assert_invalid(weft_atomic_with(a.a, &args, NULL), reasons[i]);
    }
    assert_invalid(weft_map(NULL, key, &base, NULL, NULL), "peer is NULL");
    assert_invalid(weft_flush(NULL, a.a, NULL), "worker is NULL");
    weft_worker *other;
    assert_ok(weft_worker_open(a.context, NULL, &other));
    assert_invalid(weft_fence(other, a.a), "another worker");
    weft_worker_close(other);
    party_close(&a);
    assert_status(weft_put(a.a, &word, 8, key, 0, NULL), WEFT_ERR_CLOSED);
}

TEST_EACH(bad_batches_are_refused_before_anything_moves, self_only) {
    parties_open(1, NULL);
    struct target *target = target_open(&a, 8, 0);
    char local[] = "abc";
    weft_batch *batch;
    weft_batch *remote;
    assert_invalid(weft_batch_open(NULL, 1, &batch), "list is NULL");
    const weft_pieces wild[] = {{local, 1, 4, 1, 6, 0, -1},
                                {local, 1, UINT64_MAX, 1, 2, 0, 1},
                                {local, 1, 0, 1, 3, INT64_MIN, 0},
                                {local, 1, 0, 1ULL << 40, 1ULL << 40, 0, 0}};
    for (size_t i = 0; i < COUNT_OF(wild); i++)
        assert_invalid(weft_batch_open(&wild[i], 1, &batch), "entry 0");
    assert_ok(weft_batch_open(
        (weft_pieces[]){{local, target->key, 0, 1, 0, 0, 0}, {local, target->key, 1, 2, 0, 0, 0}},
        2, &batch));
    assert_ok(weft_batch_open(&(weft_pieces){NULL, target->key, 0, 1, 0, 0, 0}, 1, &remote));
    const uint64_t picks[] = {0, 2};
    const uint64_t zeros[] = {0, 0};
    assert_invalid(weft_batch_put(a.a, batch, WEFT_ARGS(weft_batch_args, 0, picks, 2), NULL),
                   "pick 1 is piece 2, but the batch has 2");
    assert_invalid(weft_batch_put(a.a, batch, WEFT_ARGS(weft_batch_args, 0, NULL, 2, zeros), NULL),
                   "different lengths");
    assert_invalid(
        weft_batch_put(a.a, batch, WEFT_ARGS(weft_batch_args, .remote_batch = remote), NULL),
        "the remote batch has 1");
    assert_invalid(weft_batch_put(a.a, batch, WEFT_ARGS(weft_batch_args, .pick_count = 1), NULL),
                   "picks is NULL");
    assert_invalid(weft_batch_get(a.a, remote, NULL, NULL), "local side");
    assert_invalid(weft_batch_get(a.a, NULL, NULL, NULL), "batch is NULL");
    assert_true(all_zero(target->bytes, 8));
    weft_batch_close(batch);
    weft_batch_close(remote);
}

/* Frames of the four kinds, with fields drawn from values near the edges. The region is a window
 * into a larger buffer, and one get is under way, so that answers have something to aim at. */
TEST_EACH(wild_frames_stay_inside_regions_and_buffers, sim_only) {
    enum { GUARD = 4096, LENGTH = 64 };
    parties_open(2, NULL);
    uint8_t *memory = test_alloc(2 * GUARD + LENGTH);
    uint8_t *got = test_alloc(2 * GUARD + 8);
    weft_region *region;
    assert_ok(weft_region_open(
        weft_worker_context(b.worker),
        WEFT_ARGS(weft_region_args, WEFT_CHOSEN_KEY, memory + GUARD, LENGTH, 8), &region));
    int broken = 0;
    for (int round = 0; round < 2000; round++) {
        weft_worker *worker = sim_worker(sim, 0);
        weft_address address;
        weft_peer *to;
        weft_peer *back;
        assert_ok(weft_worker_address(worker, &address));
        assert_ok(weft_peer_open(worker, &b.address, sizeof b.address, &to));
        assert_ok(weft_get(to, NULL, 0, 8, 0, NULL));
        assert_ok(weft_peer_open(b.worker, &address, sizeof address, &back));
        weft_op get = {0};
        assert_status(weft_get(back, got + GUARD, 8, 8, 0, &get), WEFT_PENDING);
        const uint64_t edges[] = {0,  8,  8,  8,          8,     56,
                                  60, 64, 65, UINT64_MAX, -8ULL, b.worker->next_id};
        for (int frame = 0; frame < 3; frame++) {
            uint64_t words[10];
            for (size_t i = 0; i < COUNT_OF(words); i++)
                words[i] = edges[random_below(COUNT_OF(edges))];
            uint64_t kind = random_below(2) ? random_below(11) | WEFT_U64 << 8 : 0;
            words[0] = wire_head(FRAME_PUT + random_below(4), random_below(16), kind,
                                 edges[random_below(9)]);
            size_t size = 8 + 8 * random_below(9) + !random_below(4);
            memcpy(to->link->ops->reserve(to->link, size), words, size);
            to->link->ops->commit(to->link, size);
            if (!random_below(4))
                to->link->ops->send_body(to->link, random_below(2) ? RMA_BODY : words[1], words[2],
                                         words + 1, 1 + random_below(70));
        }
        sim_run(sim, MILLISECOND);
        broken += query(back).status == WEFT_ERR_PEER_LOST;
        weft_worker_close(worker);
        weft_peer_release(to);
        weft_peer_close(back);
        weft_peer_release(back);
        assert_true(weft_test(&get) != WEFT_PENDING);
    }
    assert_true(broken > 0 && !all_zero(memory + GUARD, LENGTH));
    assert_true(all_zero(memory, GUARD) && all_zero(memory + GUARD + LENGTH, GUARD));
    assert_true(all_zero(got, GUARD) && all_zero(got + GUARD + 8, GUARD));
    assert_done(put_delivered("ok", 2, 8, 0));
    weft_region_close(region);
}
