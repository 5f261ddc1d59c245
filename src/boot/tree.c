#include "boot/tree.h"

#include <poll.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "core/internal.h"

enum { TAG_NOTICE, TAG_BODY };

/* After a failure: how long a child has to come and hear of it. */
#define LATE_CHILD_WAIT SECOND
#define LAST_NOTICE_WAIT (10 * SECOND)

_Static_assert(TREE_SEAL == crypto_secretbox_NONCEBYTES + crypto_secretbox_MACBYTES, "a seal");

weft_status tree_open(struct tree *tree, struct job *job) {
    tree->job = job;
    weft_status status = weft_worker_open(job->context, NULL, &tree->worker);
    return status == WEFT_OK ? weft_worker_address(tree->worker, &tree->contact) : status;
}

/* ---- Notices ---- */

static void count(struct tree *tree, uint64_t bytes) {
    tree->job->counts.messages++;
    tree->job->counts.bytes += bytes;
}

/* If a post fails, its peer has ended, and the watch will tell. */
static void ignore(weft_status status) {
    (void)status;
}

static void send_notice(struct tree *tree, struct neighbour *to, const struct notice *notice,
                        size_t data_size) {
    if (!to->peer || to->told[notice->kind])
        return;
    size_t size = offsetof(struct notice, data) + data_size;
    struct notice *outgoing = memcpy(&to->outgoing[notice->kind], notice, size);
    outgoing->rank = tree->job->rank;
    to->told[notice->kind] = true;
    count(tree, size);
    ignore(weft_send(to->peer, outgoing, size, TAG_NOTICE, &to->sends[notice->kind]));
}

void tree_tell(struct tree *tree, struct neighbour *to, enum notice_kind kind, const void *data,
               size_t size) {
    struct notice notice = {.kind = (int32_t)kind};
    if (size)
        memcpy(notice.data, data, size);
    send_notice(tree, to, &notice, size);
}

static void pass_failure(struct tree *tree) {
    size_t size = strlen(tree->failure.data);
    send_notice(tree, &tree->parent, &tree->failure, size);
    for (int at = 0; at < tree->child_count; at++)
        send_notice(tree, &tree->children[at], &tree->failure, size);
}

weft_status tree_fail(struct tree *tree, weft_status status) {
    if (tree->failure.status == WEFT_OK) {
        tree->failure = (struct notice){.kind = NOTICE_FAILED, .status = status};
        (void)snprintf(tree->failure.data, sizeof tree->failure.data, "%s", weft_last_error());
    }
    pass_failure(tree);
    return error_set((weft_status)tree->failure.status, "%s", tree->failure.data);
}

/* ---- Neighbours ---- */

/* Takes a handle on the peer over. */
static void begin(struct neighbour *neighbour, int rank, weft_peer *peer) {
    neighbour->rank = rank;
    neighbour->peer = peer;
    peer_set_rank(peer, rank);
    ignore(weft_peer_watch(peer, &neighbour->watch));
}

static weft_peer *open_peer(struct tree *tree, const weft_address *contact) {
    weft_peer *peer;
    weft_status status = weft_peer_open(tree->worker, contact, sizeof *contact, &peer);
    if (status != WEFT_OK)
        (void)tree_fail(tree, status);
    return peer;
}

void tree_set_parent(struct tree *tree, int rank, const weft_address *contact) {
    weft_peer *peer = open_peer(tree, contact);
    tree->parents_contact = *contact;
    if (peer)
        begin(&tree->parent, rank, peer);
    tree_tell(tree, &tree->parent, NOTICE_HELLO, NULL, 0);
}

static struct neighbour *find(struct tree *tree, int rank) {
    for (int at = 0; at < tree->child_count; at++)
        if (tree->children[at].rank == rank)
            return &tree->children[at];
    return tree->parent.peer && tree->parent.rank == rank ? &tree->parent : NULL;
}

static bool is_new_child(struct tree *tree, int rank) {
    return !find(tree, rank) && tree->child_count < TREE_FANOUT;
}

void tree_add_child(struct tree *tree, int rank, const weft_address *contact) {
    weft_peer *peer = is_new_child(tree, rank) ? open_peer(tree, contact) : NULL;
    if (peer)
        begin(&tree->children[tree->child_count++], rank, peer);
}

/* ---- Waiting ---- */

static void on_notice(struct tree *tree, const struct notice *notice, weft_peer *source) {
    if (notice->kind == NOTICE_HELLO && is_new_child(tree, notice->rank))
        begin(&tree->children[tree->child_count++], notice->rank, weft_peer_retain(source));
    struct neighbour *from = find(tree, notice->rank);
    if (!from || notice->kind < 0 || notice->kind >= NOTICE_KINDS)
        return;
    from->heard[notice->kind] = true;
    if (notice->kind == NOTICE_READY)
        tree->ready = *notice;
    if (notice->kind != NOTICE_FAILED || notice->status >= WEFT_OK)
        return;
    from->told[NOTICE_FAILED] = true;
    error_write("%.*s", NOTICE_DATA_MAX - 1, notice->data);
    (void)tree_fail(tree, (weft_status)notice->status);
}

static bool take_notice(struct tree *tree) {
    struct notice notice = {0};
    weft_op op = {0};
    const weft_recv_args *args = WEFT_ARGS(weft_recv_args, WEFT_NOW, .tag = TAG_NOTICE,
                                           .buffer = {&notice, .length = sizeof notice});
    if (weft_recv_with(tree->worker, args, &op) != WEFT_OK)
        return false;
    count(tree, op.length);
    on_notice(tree, &notice, op.source);
    return true;
}

static bool has_ended(const struct neighbour *neighbour) {
    return neighbour->peer && weft_test(&neighbour->watch) != WEFT_PENDING;
}

static const struct neighbour *first_ended(const struct tree *tree) {
    for (int at = 0; at < tree->child_count; at++)
        if (has_ended(&tree->children[at]))
            return &tree->children[at];
    return has_ended(&tree->parent) ? &tree->parent : NULL;
}

static void fail_for_end(struct tree *tree, const struct neighbour *neighbour) {
    weft_status status = weft_test(&neighbour->watch);
    const char *why = weft_op_error(&neighbour->watch);
    if (status == WEFT_ERR_PEER_LOST || status == WEFT_ERR_PEER_CLOSED)
        status = error_set(WEFT_ERR_PEER_LOST,
                           "rank %d died or hung up while the ranks were meeting; see its output "
                           "for the cause",
                           neighbour->rank);
    else
        error_write("rank %d cannot meet rank %d, which may have died: %s", tree->job->rank,
                    neighbour->rank, why);
    (void)tree_fail(tree, status);
}

/* Returns whether anything happened. A neighbour's last notice counts before its end. */
static bool make_progress(struct tree *tree) {
    bool happened = weft_progress(tree->worker) > 0;
    const struct neighbour *ended = first_ended(tree);
    while (take_notice(tree))
        happened = true;
    bool released = tree->parent.heard[NOTICE_GO] || tree->children[0].told[NOTICE_GO];
    if (ended && !released && tree->failure.status == WEFT_OK) {
        fail_for_end(tree, ended);
        happened = true;
    }
    return happened;
}

weft_status tree_wait(struct tree *tree, int fd, uint64_t until) {
    if (!make_progress(tree) && weft_worker_arm(tree->worker) == WEFT_OK) {
        struct pollfd fds[] = {{weft_worker_fd(tree->worker), POLLIN, 0}, {fd, POLLIN, 0}};
        (void)poll(fds, COUNT_OF(fds), milliseconds_until(until));
    }
    return tree->failure.status == WEFT_OK ? WEFT_OK : tree_fail(tree, WEFT_OK);
}

weft_status tree_wait_for(struct tree *tree, const struct neighbour *awaited, uint64_t deadline) {
    if (tree->failure.status != WEFT_OK)
        return tree_fail(tree, WEFT_OK);
    if (clock_now() < deadline)
        return tree_wait(tree, -1, deadline);
    return tree_fail(tree, error_set(WEFT_ERR_TIMEOUT,
                                     "rank %d, or a rank that it waits for, fell silent while the "
                                     "ranks were meeting; check that none is stopped and that "
                                     "their hosts are up, or raise WEFT_JOIN_TIMEOUT",
                                     awaited->rank));
}

/* ---- Bodies ---- */

static void derive_key(const struct tree *tree, const struct neighbour *neighbour,
                       uint8_t key[crypto_secretbox_KEYBYTES]) {
    static const uint8_t purpose[] = "weft: the tree of a job";
    const weft_address *contact =
        neighbour == &tree->parent ? &tree->parents_contact : &tree->contact;
    crypto_generichash(key, crypto_secretbox_KEYBYTES, contact->bytes, sizeof *contact, purpose,
                       sizeof purpose);
}

void tree_seal(const struct tree *tree, const struct neighbour *to, void *body, uint64_t size) {
    uint8_t key[crypto_secretbox_KEYBYTES];
    uint8_t *nonce = (uint8_t *)body + size;
    derive_key(tree, to, key);
    randombytes_buf(nonce, crypto_secretbox_NONCEBYTES);
    crypto_secretbox_detached(body, nonce + crypto_secretbox_NONCEBYTES, body, size, nonce, key);
    sodium_memzero(key, sizeof key);
}

static bool unseal(const struct tree *tree, const struct neighbour *from, void *body,
                   uint64_t size) {
    uint8_t key[crypto_secretbox_KEYBYTES];
    const uint8_t *nonce = (uint8_t *)body + size;
    derive_key(tree, from, key);
    int result = crypto_secretbox_open_detached(body, body, nonce + crypto_secretbox_NONCEBYTES,
                                                size, nonce, key);
    sodium_memzero(key, sizeof key);
    return result == 0;
}

void tree_send_body(struct tree *tree, struct neighbour *to, const void *body, uint64_t size) {
    count(tree, size + TREE_SEAL);
    ignore(weft_send(to->peer, body, size + TREE_SEAL, TAG_BODY, &to->body_send));
}

weft_status tree_receive_body(struct tree *tree, struct neighbour *from, void *body, uint64_t size,
                              uint64_t deadline) {
    weft_op *op = &from->body_receive;
    weft_status status = WEFT_OK;
    count(tree, size + TREE_SEAL);
    ignore(weft_recv(tree->worker, from->peer, body, size + TREE_SEAL, TAG_BODY, op));
    /* If the peer has ended or given up, its last notice or its watch will say why. */
    while (status == WEFT_OK && weft_test(op) != WEFT_OK && weft_test(op) != WEFT_ERR_TRUNCATED)
        status = tree_wait_for(tree, from, deadline);
    if (status != WEFT_OK || (op->length == size + TREE_SEAL && unseal(tree, from, body, size)))
        return status;
    return tree_fail(tree, error_set(WEFT_ERR_MISMATCH,
                                     "the addresses that rank %d sent to rank %d arrived damaged; "
                                     "check that both have the same Weft",
                                     from->rank, tree->job->rank));
}

/* ---- Closing ---- */

static bool is_sending(const struct neighbour *neighbour) {
    for (int kind = 0; kind < NOTICE_KINDS; kind++)
        if (neighbour->told[kind] && weft_test(&neighbour->sends[kind]) == WEFT_PENDING)
            return true;
    return false;
}

static bool has_notices_to_send(const struct tree *tree) {
    for (int at = 0; at < tree->child_count; at++)
        if (is_sending(&tree->children[at]))
            return true;
    return is_sending(&tree->parent);
}

void tree_close(struct tree *tree) {
    if (!tree->worker)
        return;
    uint64_t began = clock_now();
    while (tree->failure.status != WEFT_OK && tree->child_count < tree->most_children &&
           clock_now() < began + LATE_CHILD_WAIT)
        (void)tree_wait(tree, -1, began + LATE_CHILD_WAIT);
    while (has_notices_to_send(tree) && clock_now() < began + LAST_NOTICE_WAIT)
        (void)tree_wait(tree, -1, began + LAST_NOTICE_WAIT);
    weft_worker_close(tree->worker);
    weft_peer_release(tree->parent.peer);
    for (int at = 0; at < tree->child_count; at++)
        weft_peer_release(tree->children[at].peer);
}
