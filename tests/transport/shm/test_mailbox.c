/* The pool, the queue and the tables of a mailbox, with senders that stop at any step. */
#include <pthread.h>

#include "support/test.h"
#include "transport/shm/mailbox.h"

static struct mailbox *mailbox_new(void) {
    return test_alloc_shared(MAILBOX_SEGMENT_SIZE);
}

static unsigned claim_all(struct mailbox *mailbox, unsigned sender, uint32_t size) {
    unsigned count = 0;
    while (mailbox_claim_cell(mailbox, sender, size))
        count++;
    return count;
}

TEST(cells_of_every_size_hold_their_frame_and_do_not_overlap) {
    struct mailbox *mailbox = mailbox_new();
    const char *end = mailbox->pool;
    for (cell_ref ref = 1; ref <= POOL_CELLS; ref++) {
        assert_ptr_equal(mailbox_cell(mailbox, ref), end);
        end = (char *)cell_bytes(mailbox_cell(mailbox, ref)) + cell_room(ref);
    }
    assert_ptr_equal(end, mailbox->pool + POOL_BYTES);
    for (uint32_t size = 0; size <= RING_FRAME_MAX; size++) {
        cell_ref ref = mailbox_claim_cell(mailbox, 0, size);
        assert_true(ref && cell_room(ref) >= size);
        mailbox_free_cell(mailbox, ref);
    }
    assert_null(mailbox_cell(mailbox, 0));
    assert_null(mailbox_cell(mailbox, POOL_CELLS + 2 * MAILBOX_SENDERS + 1));
}

TEST(one_sender_gets_half_the_cells_and_leaves_the_rest_to_others) {
    struct mailbox *mailbox = mailbox_new();
    assert_int_equal(claim_all(mailbox, 0, RING_FRAME_MAX), POOL_LARGE / 2);
    assert_false(mailbox_has_cell(mailbox, 0, RING_FRAME_MAX));
    assert_true(mailbox_has_cell(mailbox, 1, RING_FRAME_MAX));
    assert_int_equal(claim_all(mailbox, 0, 8), POOL_TINY / 2);
}

TEST(all_that_a_dead_sender_had_is_found_again) {
    struct mailbox *mailbox = mailbox_new();
    unsigned dead = (unsigned)mailbox_claim_record(mailbox),
             other = (unsigned)mailbox_claim_record(mailbox);
    cell_ref kept = mailbox_claim_cell(mailbox, other, 4096);
    claim_all(mailbox, dead, 4096);
    int ring = mailbox_claim_ring(mailbox, dead);
    mailbox_ring(mailbox, (unsigned)ring)->slots[3].word = 4;
    mailbox->cma_controls[dead].generation = 9;
    mailbox_free_sender(mailbox, dead);

    assert_int_equal(mailbox_claim_record(mailbox), dead);
    assert_int_equal(mailbox->cma_controls[dead].generation, 0);
    assert_int_equal(mailbox_claim_ring(mailbox, other), ring);
    assert_int_equal(mailbox_ring(mailbox, (unsigned)ring)->slots[3].word, 0);
    assert_int_equal(mailbox_claim_cell(mailbox, other, 4096), kept + 1);
    assert_int_equal(mailbox->sender_count, 2);
}

TEST(records_and_rings_run_out_cleanly) {
    struct mailbox *mailbox = mailbox_new();
    for (int sender = 0; sender < MAILBOX_SENDERS; sender++) {
        assert_int_equal(mailbox_claim_record(mailbox), sender);
        assert_int_equal(mailbox_claim_ring(mailbox, (unsigned)sender),
                         sender < MAILBOX_RINGS ? sender : NO_RING);
    }
    assert_int_equal(mailbox_claim_record(mailbox), -1);
}

enum { WRITERS = 3, CELLS_EACH = 20000 };

static void *write_cells(void *shared) {
    struct mailbox *mailbox = shared;
    unsigned me = (unsigned)mailbox_claim_record(mailbox);
    for (uint32_t number = 0; number < CELLS_EACH; number++) {
        cell_ref ref;
        while (!(ref = mailbox_claim_cell(mailbox, me, number % 5000)))
            sched_yield();
        *mailbox_cell(mailbox, ref) = (struct cell){.sender = (uint16_t)me, .number = number};
        mailbox_push(mailbox, ref);
    }
    return NULL;
}

TEST(writers_keep_their_order_while_another_holds_a_cell_of_each_size_for_ever) {
    struct mailbox *mailbox = mailbox_new();
    const uint32_t sizes[] = {8, 1024, 4096, RING_FRAME_MAX};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        assert_true(mailbox_claim_cell(mailbox, WRITERS, sizes[i]));
    pthread_t threads[WRITERS];
    uint32_t expected[WRITERS] = {0};
    for (int i = 0; i < WRITERS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, write_cells, mailbox), 0);
    for (int seen = 0; seen < WRITERS * CELLS_EACH; sched_yield()) {
        for (cell_ref ref = mailbox_take(mailbox), next; ref; ref = next, seen++) {
            const struct cell *cell = mailbox_cell(mailbox, ref);
            assert_int_equal(cell->number, expected[cell->sender]++);
            next = cell->next;
            mailbox_free_cell(mailbox, ref);
        }
    }
    for (int i = 0; i < WRITERS; i++)
        pthread_join(threads[i], NULL);
}
