/* The sender's buffer is zeros but for a mark in each MiB, so only the receiver's takes memory. */
#include "promises/lengths.h"

#include <string.h>
#include <sys/mman.h>

enum verb { TAGGED, CLAIMED, STANDING, ACTIVE, STREAM, IN_PIECES, VERBS };

static uint8_t mark_at(uint64_t offset, enum verb verb) {
    return (uint8_t)(1 + (offset / MIB + verb) % 251);
}

static void keep(void *user, weft_message *message, const weft_envelope *envelope) {
    (void)envelope;
    *(weft_message **)user = message;
}

static void send_by(enum verb verb, weft_buffer buffer) {
    weft_peer *to = self.peers[1];
    for (uint64_t at = 0; at < buffer.length; at += MIB)
        ((uint8_t *)buffer.base)[at] = mark_at(at, verb);
    if (verb == ACTIVE)
        assert_ok(weft_am_send(to, verb, buffer.base, buffer.length, NULL));
    else if (verb == STREAM)
        assert_ok(weft_stream_send(to, buffer.base, buffer.length, NULL));
    else if (verb == TAGGED)
        assert_ok(weft_send(to, buffer.base, buffer.length, verb, NULL));
    else
        assert_ok(weft_send_with(to,
                                 WEFT_ARGS(weft_send_args,
                                           .flags = verb == CLAIMED ? WEFT_MATCHED : WEFT_DELIVERED,
                                           .buffer = buffer, .tag = verb),
                                 NULL));
}

static weft_message *await_hold(enum verb verb, uint64_t length) {
    weft_message *message = NULL;
    weft_op multishot = {.user = (void *)&message};
    weft_recv_args args = {
        .size = sizeof args, .tag = verb, .handler = verb == STANDING ? keep : NULL};
    if (verb == STANDING)
        assert_status(weft_recv_with(self.worker, &args, &multishot), WEFT_PENDING);
    if (verb == ACTIVE)
        assert_ok(weft_am_handle(self.worker, verb, keep, (void *)&message));
    while (!message) {
        weft_envelope envelope;
        progress_for(100 * MICROSECOND);
        if (verb == CLAIMED && weft_probe(self.worker, &args, &envelope, &message) == WEFT_OK)
            assert_int_equal(envelope.length, length);
    }
    weft_cancel(&multishot);
    assert_ok(weft_am_handle(self.worker, verb, NULL, NULL));
    return message;
}

static void receive_by(enum verb verb, weft_buffer buffer) {
    static const uint8_t zeros[MIB];
    uint8_t *bytes = buffer.base;
    const uint64_t length = buffer.length;
    for (uint64_t at = 1; at < length; at += 4 * KIB)
        bytes[at] = 0xff;
    weft_op op = {.length = 1};
    if (verb == TAGGED || verb == IN_PIECES)
        assert_true(weft_recv_with(self.worker,
                                   WEFT_ARGS(weft_recv_args, .buffer = buffer, .tag = verb),
                                   &op) >= WEFT_OK);
    else if (verb == STREAM)
        assert_true(weft_stream_recv(self.peers[0], bytes, length, &op) >= WEFT_OK);
    else
        assert_true(weft_message_recv(await_hold(verb, length), &buffer, &op) >= WEFT_OK);
    assert_ok(weft_wait(&op));
    assert_int_equal(op.length, length);
    for (uint64_t at = 0; at < length; at += MIB) {
        assert_int_equal(bytes[at], mark_at(at, verb));
        assert_true(memcmp(bytes + at + 1, zeros, min_u64(MIB, length - at) - 1) == 0);
    }
}

static void play(int rank, void *argument) {
    uint64_t length = *(uint64_t *)argument;
    uint8_t *bytes = NULL;
    if (length) {
        bytes = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        assert_true(bytes != MAP_FAILED);
        madvise(bytes, length, rank ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    }
    uint64_t cut = rank ? length / 3 : length - length / 5;
    weft_iovec pieces[] = {{bytes, cut}, {bytes ? bytes + cut : NULL, length - cut}};
    weft_layout layout = {sizeof layout, WEFT_LAYOUT_IOVEC, pieces, .piece_count = 2};
    self_join(rank, 0, NULL);
    for (enum verb verb = 0; verb < VERBS; verb++) {
        weft_buffer buffer = {bytes, length, .layout = verb == IN_PIECES ? &layout : NULL};
        (rank ? receive_by : send_by)(verb, buffer);
    }
    self_close();
}

void send_by_every_verb(uint64_t length) {
    ranks_run(2, play, &length);
}
