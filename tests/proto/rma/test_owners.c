/* Accesses that need nothing of their target: when it has gone, and while others need the origin.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <stdatomic.h>
#include <weft/weft.h>

#include "base/clock.h"
#include "support/ranks.h"

enum { SIZE = 4096, KEY = 7 };

struct rank {
    weft_worker *worker;
    weft_region *region;
    weft_peer *peers[3];
    weft_batch *batch;
    uint64_t word;
};

static struct rank *rank_open(bool allocated) {
    struct rank *rank = test_alloc(sizeof *rank);
    weft_context *context;
    weft_address mine, all[3];
    assert_ok(weft_context_open(NULL, &context));
    assert_ok(weft_worker_open(context, NULL, &rank->worker));
    assert_ok(weft_region_open(context,
                               WEFT_ARGS(weft_region_args,
                                         WEFT_CHOSEN_KEY | (allocated ? WEFT_ALLOCATE : 0),
                                         allocated ? NULL : test_alloc(SIZE), SIZE, KEY),
                               &rank->region));
    weft_context_close(context);
    assert_ok(weft_batch_open(&(weft_pieces){&rank->word, KEY, 0, 8, .count = 1}, 1, &rank->batch));
    assert_ok(weft_worker_address(rank->worker, &mine));
    ranks_share(&mine, sizeof mine, all);
    for (int i = 0; i < ranks_count(); i++)
        assert_ok(weft_peer_open(rank->worker, &all[i], sizeof mine, &rank->peers[i]));
    return rank;
}

static void rank_close(struct rank *rank) {
    weft_batch_close(rank->batch);
    weft_worker_close(rank->worker);
    weft_region_close(rank->region);
    for (int i = 0; i < ranks_count(); i++)
        weft_peer_release(rank->peers[i]);
}

static void serve(void *worker) {
    (void)!weft_worker_wait(worker, MILLISECOND);
}

enum kind { PUT, DELIVERED_PUT, GET, ADD, FETCH, BATCH_PUT, BATCH_GET, FLUSH, FLUSH_ALL, KINDS };

static weft_status post(struct rank *rank, weft_peer *peer, enum kind kind, weft_op *op) {
    switch (kind) {
    case PUT:
        return weft_put(peer, &rank->word, 8, KEY, 0, op);
    case DELIVERED_PUT:
        return weft_put_with(peer,
                             WEFT_ARGS(weft_rma_args, WEFT_DELIVERED,
                                       {.base = &rank->word, .length = 8}, .key = KEY),
                             op);
    case GET:
        return weft_get(peer, &rank->word, 8, KEY, 0, op);
    case ADD:
    case FETCH:
        return weft_atomic(peer, WEFT_ATOMIC_ADD, 0, kind == ADD ? NULL : &rank->word, KEY, 0, op);
    case BATCH_PUT:
        return weft_batch_put(peer, rank->batch, NULL, op);
    case BATCH_GET:
        return weft_batch_get(peer, rank->batch, NULL, op);
    default:
        return weft_flush(rank->worker, kind == FLUSH ? peer : NULL, op);
    }
}

struct trial {
    enum kind kind;
    bool with_op;
};

static weft_status try_access(struct rank *rank, int target, const struct trial *trial) {
    weft_op op = {0};
    weft_status status = post(rank, rank->peers[target], trial->kind, trial->with_op ? &op : NULL);
    return status == WEFT_PENDING ? weft_wait(&op) : status;
}

static void for_each_trial(int ranks, void (*body)(int me, void *trial), enum kind end) {
    for (enum kind kind = PUT; kind < end; kind++)
        for (int with_op = 0; with_op < 2; with_op++)
            ranks_run(ranks, body, &(struct trial){kind, with_op});
}

/* ---- An owner that has gone ---- */

/* Rank 0 has written to the region of rank 1, which is ready for the short cut. */
static struct rank *open_and_write(int me) {
    struct rank *rank = rank_open(true);
    for (int i = 0; me == 0 && i < 3; i++)
        assert_ok(post(rank, rank->peers[1], PUT, NULL));
    ranks_meet();
    return rank;
}

static void access_after_a_kill(int me, void *trial) {
    struct rank *rank = open_and_write(me);
    if (me == 1)
        pause(); /* until it is killed */
    ranks_kill(1);
    assert_status(try_access(rank, 1, trial), WEFT_ERR_PEER_LOST);
    assert_status(post(rank, rank->peers[1], FLUSH, NULL), WEFT_ERR_PEER_LOST);
    assert_ok(post(rank, NULL, FLUSH_ALL, NULL)); /* it has been reported */
    rank_close(rank);
}

TEST(the_first_access_after_the_owners_death_fails) {
    test_skip_under_qemu_user("has no robust futexes");
    for_each_trial(2, access_after_a_kill, KINDS);
}

static void post_without_progress(int me, void *unused) {
    (void)unused;
    struct rank *rank = open_and_write(me);
    if (me == 1)
        pause(); /* until it is killed */
    ranks_kill(1);
    weft_status status;
    while ((status = post(rank, rank->peers[1], PUT, test_alloc(sizeof(weft_op)))) == WEFT_PENDING)
        sleep_ms(5);
    assert_status(status, WEFT_ERR_PEER_LOST);
    assert_status(post(rank, NULL, FLUSH_ALL, NULL), WEFT_ERR_PEER_LOST);
    assert_ok(post(rank, NULL, FLUSH_ALL, NULL));
    rank_close(rank);
}

TEST(a_caller_that_never_makes_progress_learns_of_the_death) {
    test_skip_under_qemu_user("has no robust futexes");
    ranks_run(2, post_without_progress, NULL);
}

static void access_after_a_goodbye(int me, void *trial) {
    struct rank *rank = open_and_write(me);
    if (me == 1) {
        serve(rank->worker);
        weft_worker_close(rank->worker);
        rank->worker = NULL;
    }
    ranks_meet();
    if (me == 0) {
        assert_status(try_access(rank, 1, trial), WEFT_ERR_PEER_CLOSED);
        assert_status(post(rank, rank->peers[1], FLUSH, NULL), WEFT_ERR_PEER_CLOSED);
        assert_ok(post(rank, NULL, FLUSH_ALL, NULL));
    }
    ranks_meet();
    rank_close(rank);
}

TEST(the_first_access_after_the_owner_closed_its_worker_fails) {
    for_each_trial(2, access_after_a_goodbye, FLUSH_ALL);
}

static void access_a_closed_region(int me, void *trial) {
    struct rank *rank = open_and_write(me);
    if (me == 1)
        weft_region_close(rank->region);
    ranks_meet();
    for (int i = 0; me == 0 && i < 3; i++)
        assert_status(try_access(rank, 1, trial), WEFT_ERR_DENIED);
    ranks_meet_while(serve, rank->worker);
    if (me == 1)
        assert_ok(weft_region_open(
            weft_worker_context(rank->worker),
            WEFT_ARGS(weft_region_args, WEFT_CHOSEN_KEY, test_alloc(SIZE), SIZE, KEY),
            &rank->region));
    ranks_meet();
    if (me == 0)
        assert_ok(try_access(rank, 1, trial));
    ranks_meet_while(serve, rank->worker);
    if (me == 0) /* it waits for no answer any more */
        assert_ok(post(rank, rank->peers[1], PUT, NULL));
    ranks_meet();
    rank_close(rank);
}

TEST(accesses_to_a_closed_region_fail_until_its_key_is_used_again) {
    for_each_trial(2, access_a_closed_region, FLUSH);
}

/* ---- An origin that only polls ---- */

static const char *const polled[] = {"own", "mapped"};

/* Rank 2's atomic needs the progress of rank 0, which makes nothing but accesses that end at once.
 */
static void poll_until_set(int me, void *trial) {
    int target = strcmp(test_variant(), "own") != 0;
    struct rank *rank = rank_open(me == 1);
    _Atomic uint64_t *flag = (_Atomic uint64_t *)weft_region_base(rank->region) + 1;
    if (me == 0)
        assert_ok(post(rank, rank->peers[target], GET, NULL));
    ranks_meet();
    if (me == 2)
        assert_ok(weft_atomic(rank->peers[0], WEFT_ATOMIC_ADD, 1, &rank->word, KEY, 8, NULL));
    while (me == 0 && !*flag)
        assert_ok(try_access(rank, target, trial));
    ranks_meet_while(serve, rank->worker);
    rank_close(rank);
}

TEST_EACH(a_loop_of_accesses_that_end_at_once_serves_other_peers, polled) {
    for_each_trial(3, poll_until_set, KINDS);
}
