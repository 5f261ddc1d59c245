/* Both sides of bodies that are written in place. */
#include "proto/xfer/nic_write.h"

#include "core/peer.h"

enum outcome { WRITTEN, WRITE_FAILED, WRITE_REFUSED };

struct grant {
    struct list node;
    struct rail *rail;
    struct pin *pin;
    uint64_t word; /* of the rail, as it was */
    uint64_t offset, size;
};

void grants_start(struct grants *grants, uint64_t from, uint64_t size) {
    *grants = (struct grants){.next = from, .end = from + size, .again = from + size};
    list_init(&grants->open);
}

static bool grant_piece(struct op *op, struct grants *grants, uint64_t id, struct rail *rail,
                        uintptr_t start, uint64_t size) {
    struct pin *pin =
        pin_take(&rail->port->pins, (void *)start, size, NIC_LOCAL_WRITE | NIC_REMOTE_WRITE);
    struct grant *grant = pin ? malloc(sizeof *grant) : NULL;
    if (!grant) {
        notes_fall_back(&op->peer->notes, "zero copy", "%s",
                        pin ? "out of memory" : weft_last_error());
        if (pin)
            pin_drop(pin);
        return false;
    }
    *grant = (struct grant){
        .rail = rail, .pin = pin, .word = rail_word(rail), .offset = grants->next, .size = size};
    list_append(&grants->open, &grant->node);
    rail_load(rail, FLOW_GRANTS, size);
    peer_control(op->peer, FRAME_GRANT,
                 &(struct control){{id, op->id, grant->offset, grant->word | size << 32,
                                    pin->memory->address + start - pin->start, pin->memory->key}});
    grants->next += size;
    op->worker->work++;
    op->worker->needs_wakeup = true; /* a sleeper may have the port to arm */
    return true;
}

enum granting grants_advance(struct op *op, struct grants *grants, uint64_t id, uintptr_t origin) {
    if (list_empty(&grants->open)) {
        grants->next = min_u64(grants->next, grants->again);
        grants->again = grants->end;
    }
    while (!grants->refused && grants->again == grants->end && grants->next < grants->end) {
        unsigned ready = rails_ready(op->peer);
        uint64_t size = grants->end - grants->next;
        struct rail *rail = rails_choose(op->peer, ready, FLOW_GRANTS, &size);
        if (ready && !rail)
            return GRANTING_WAITS;
        grants->refused = !rail || !grant_piece(op, grants, id, rail, origin + grants->next, size);
    }
    return !list_empty(&grants->open) ? GRANTING_OUT
           : grants->refused          ? GRANTING_REFUSED
                                      : GRANTING_DONE;
}

static bool is_current(const struct grant *grant) {
    return grant->word == rail_word(grant->rail);
}

static void grant_free(struct grant *grant) {
    pin_drop(grant->pin);
    list_remove(&grant->node);
    free(grant);
}

void grants_on_written(struct op *op, struct grants *grants, const struct control *frame) {
    LIST_EACH (node, &grants->open) {
        struct grant *grant = CONTAINER_OF(node, struct grant, node);
        if (grant->offset != frame->words[1])
            continue;
        enum outcome outcome = (uint8_t)frame->words[2];
        if (outcome == WRITTEN)
            notes_count(&op->peer->notes, "zero copy", grant->size);
        else
            grants->again = min_u64(grants->again, grant->offset);
        /* A failure takes the rail down first, so no piece is granted again for ever. */
        grants->refused |= outcome == WRITE_REFUSED || (outcome != WRITTEN && is_current(grant));
        if (is_current(grant))
            rail_unload(grant->rail, FLOW_GRANTS, grant->size, outcome == WRITTEN);
        grant_free(grant);
        return;
    }
    peer_break(op->peer, "it wrote a piece that was not granted");
}

void grants_recall(struct grants *grants) {
    LIST_EACH (node, &grants->open) {
        struct grant *grant = CONTAINER_OF(node, struct grant, node);
        if (is_current(grant))
            rail_down(grant->rail);
        grant_free(grant);
    }
}

/* ---- The sender ---- */

static void on_write_done(struct job *job) {
    if (!job->failed)
        notes_count(&job->op->peer->notes, "zero copy", job->work.size);
    peer_control(
        job->op->peer, FRAME_WRITTEN,
        &(struct control){{job->notes[0], job->notes[1], job->failed ? WRITE_FAILED : WRITTEN}});
}

void grant_serve(struct op *op, unsigned *writes, const struct control *frame) {
    weft_peer *peer = op->peer;
    uint64_t offset = frame->words[2];
    uint64_t size = frame->words[3] >> 32;
    struct rail *rail = rail_named(peer, frame->words[3]);
    if (!rdma_suits(&op->span) || offset > op->span.length || size > op->span.length - offset ||
        !size || size > PIN_MAX) {
        peer_break(peer, "it asked for bytes that the message does not have");
        return;
    }
    /* The receiver has tried the rail, though our own probe may still be out. */
    bool usable = rail && rail->connected && size <= rail->port->device->max_access;
    struct job *job =
        usable ? job_new(rail, NIC_WRITE, op->span.base + offset, size, NULL, false) : NULL;
    if (!job) {
        if (usable)
            notes_fall_back(&peer->notes, "zero copy", "%s", weft_last_error());
        peer_control(
            peer, FRAME_WRITTEN,
            &(struct control){{frame->words[1], offset, usable ? WRITE_REFUSED : WRITE_FAILED}});
        return;
    }
    job->op = op;
    job->count = writes;
    job->done = on_write_done;
    job->notes[0] = frame->words[1];
    job->notes[1] = offset;
    job->work.address = frame->words[4];
    job->work.key = frame->words[5];
    job_queue(job);
    rails_post(peer);
}
