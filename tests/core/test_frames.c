/* Frames that no correct peer sends, written straight into a simulated link. They cost their sender
 * the connection at worst, and harm no one else. */
#include <string.h>

#include "core/peer.h"
#include "proto/parties.h"
#include "sim/sim.h"

static const char *const simulated[] = {"sim"};

/* From A to B. It is dropped if A's link has ended. */
static void inject(const uint64_t *words, size_t size) {
    for (struct link *link; (link = a.b->link); turn()) {
        void *room = link->ops->reserve(link, size);
        if (room) {
            memcpy(room, words, size);
            link->ops->commit(link, size);
            return;
        }
    }
}

static void reconnect(void) {
    weft_peer **peers[] = {&a.b, &b.a};
    for (size_t i = 0; i < COUNT_OF(peers); i++) {
        weft_peer_close(*peers[i]);
        weft_peer_release(*peers[i]);
    }
    settle();
    assert_ok(weft_peer_open(a.worker, &b.address, sizeof b.address, &a.b));
    assert_ok(weft_peer_open(b.worker, &a.address, sizeof a.address, &b.a));
    greet();
}

TEST_EACH(peer_that_breaks_the_protocol_is_lost_with_the_reason, simulated) {
    parties_open(2, "WEFT_BUDGET=1M");
    const uint64_t message = wire_head(FRAME_MESSAGE, 0, 0, 0);
    const struct {
        uint64_t words[8];
        size_t size, times;
        const char *reason;
    } cases[] = {
        {{FRAME_TYPES}, 56, 1, "no known kind"},
        {{FRAME_ACK}, 55, 1, "cut short"},
        {{FRAME_BODY}, 23, 1, "cut short"},
        {{message}, 15, 1, "cut short"},
        {{FRAME_BRIEF}, 15, 1, "cut short"},
        {{wire_head(FRAME_MESSAGE, WIRE_DATA, 0, 0)}, 23, 1, "cut short"},
        {{wire_head(FRAME_MESSAGE, CHANNEL_AM, 9, 0)}, 24, 1, "cut short"},
        {{wire_head(FRAME_MESSAGE, WIRE_ACK_MATCH, 0, 0), 0, 77}, 24, 2, "one id"},
        {{wire_head(FRAME_MESSAGE, WIRE_HEADER_CREDIT, 0, 0)},
         16,
         1,
         "more headers than its credit"},
        {{message}, 64, 10000, "more than its credit"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        reconnect();
        struct post *send = start_send(b.a, LARGE, 1, 0);
        for (size_t time = 0; time < cases[i].times; time++)
            inject(cases[i].words, cases[i].size);
        assert_ends(send, WEFT_ERR_PEER_LOST);
        assert_contains(weft_op_error(&send->op), "broke the protocol");
        assert_contains(weft_op_error(&send->op), cases[i].reason);
    }
}

/* Each message is taken at once and calls for an answer, and A reads none. */
TEST_EACH(stranger_that_never_reads_cannot_grow_the_backlog_without_limit, simulated) {
    parties_open(2, "WEFT_BUDGET=1M");
    reconnect();
    b.a->link->trusted = false;
    sim_pause(a.worker->transports, true);
    struct link *link = a.b->link;
    for (uint64_t id = 1; b.a->status == WEFT_OK; id++) {
        weft_op op = {0};
        assert_true(backlog_memory(&b.a->link->backlog) < 10 * MIB);
        assert_status(weft_recv(b.worker, b.a, NULL, 0, 0, &op), WEFT_PENDING);
        assert_true(link->ops->send(link, wire_head(FRAME_MESSAGE, WIRE_ACK_MATCH, 0, 0), 0, &id,
                                    sizeof id));
        assert_true(weft_wait(&op) != WEFT_PENDING);
    }
    assert_contains(b.a->why, "reads none of the answers");
    sim_pause(a.worker->transports, false);
}

/* Mostly what could be the id of an op, a tag, a channel or a length. */
static uint64_t plausible_word(void) {
    const uint64_t words[] = {0,
                              random_below(4),
                              b.worker->next_id - random_below(4),
                              random_below(200000),
                              random_u64(),
                              -random_below(100)};
    return words[random_below(COUNT_OF(words))];
}

TEST_EACH(random_frames_write_outside_no_buffer_and_disturb_no_other_peer, simulated) {
    enum { SIZE = 20000 };
    parties_open(3, NULL);
    for (uint64_t round = 0; round < 500; round++) {
        reconnect();
        struct post *stream = post_for_recv(SIZE);
        assert_status(weft_stream_recv(b.a, stream->bytes, SIZE, &stream->op), WEFT_PENDING);
        struct post *posts[] = {stream, start_recv(&b, b.a, SIZE, 0), start_recv(&b, b.a, SIZE, 1),
                                start_send(b.a, SIZE, 2, 0)};
        for (int count = 0; count < 10; count++) {
            uint64_t words[12], type = random_below(2) ? FRAME_MESSAGE : random_below(FRAME_TYPES);
            for (size_t i = 0; i < COUNT_OF(words); i++)
                words[i] = plausible_word();
            words[0] = wire_head(type, (unsigned)random_below(WIRE_HEADER_CREDIT), 0, 0);
            inject(words, random_below(8) ? sizeof words : 1 + random_below(sizeof words));
            sim_run(sim, random_below(10 * MICROSECOND));
        }
        weft_peer_close(b.a);
        for (size_t i = 0; i < COUNT_OF(posts); i++)
            assert_int_not_equal(weft_test(&posts[i]->op), WEFT_PENDING);
        for (size_t i = 0; i < 3; i++)
            assert_int_equal(posts[i]->bytes[SIZE], post_for_recv(0)->bytes[0]);
        start_send(c.b, SMALL, 9, 0);
        assert_received(start_recv(&b, b.c, SMALL, 9), b.c, 9, SMALL);
    }
}
