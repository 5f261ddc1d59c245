/* Revoked spaces: tagged traffic with one peer in one space fails. The fast paths do not look for
 * that, so a peer that has such a space stays off them. */
#include "proto/msg/revoke.h"

#include "core/internal.h"
#include "proto/msg/match.h"
#include "proto/msg/send.h"

struct revocation {
    struct revocation *next;
    uint32_t space;
};

static struct revocation **find(struct revocation **list, uint32_t space) {
    while (*list && (*list)->space != space)
        list = &(*list)->next;
    return list;
}

bool revocations_have(weft_peer *peer, uint32_t space) {
    return *find(&peer->revocations, space);
}

static bool is_send_in(struct op *op, uint32_t space) {
    uint64_t tag;
    return op && send_tag(op, &tag) && op->channel == CHANNEL_TAG && op->space == space;
}

static void withdraw_sends(weft_peer *peer, uint32_t space) {
    LIST_EACH (node, &peer->out[CHANNEL_TAG].queue)
        if (is_send_in(op_of(node), space))
            op_of(node)->class->withdraw(op_of(node), WEFT_ERR_REVOKED);
    /* A removal moves other entries of the map. */
    for (bool found = true; found;) {
        found = false;
        for (size_t at = 0; at < peer->ops.capacity; at++) {
            struct op *op = peer->ops.slots[at].value;
            if (is_send_in(op, space)) {
                op->class->withdraw(op, WEFT_ERR_REVOKED);
                found = true;
            }
        }
    }
}

void space_withdraw_receives(weft_worker *worker, const weft_peer *source, uint32_t space,
                             weft_status status) {
    struct list ops;
    list_init(&ops);
    match_extract_receives(&worker->matchers[CHANNEL_TAG], source, &space, &ops);
    ops_withdraw(&ops, status);
}

void space_drop_messages(weft_worker *worker, uint32_t space) {
    struct matcher *matcher = &worker->matchers[CHANNEL_TAG];
    LIST_EACH (node, &matcher->unmatched) {
        weft_message *message = message_of(node);
        if (message->space == space) {
            match_remove_message(matcher, message);
            message_answer(message, false);
            message_free(message);
        }
    }
}

bool space_revoke(weft_peer *peer, uint32_t space) {
    struct revocation *revocation = malloc(sizeof *revocation);
    if (!revocation)
        return false;
    *revocation = (struct revocation){peer->revocations, space};
    peer->revocations = revocation;
    peer_set_fast_paths(peer);
    withdraw_sends(peer, space);
    space_withdraw_receives(peer->worker, peer, space, WEFT_ERR_REVOKED);
    return true;
}

void space_restore(weft_peer *peer, uint32_t space) {
    struct revocation **place = find(&peer->revocations, space);
    struct revocation *revocation = *place;
    if (!revocation)
        return;
    *place = revocation->next;
    free(revocation);
    peer_set_fast_paths(peer);
}
