/* Peers: identity, handles, the lazy connection, goodbye and loss. */
#include <dirent.h>
#include <string.h>

#include "core/peer.h"
#include "proto/parties.h"

static const char *const real_transports[] = {"shm", "tcp"};
static const char *const simulated[] = {"sim", "sim-direct"};

static int count_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    assert_non_null(folder);
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static struct post *start_watch(weft_peer *peer) {
    struct post *post = post_for_recv(0);
    post->posted = weft_peer_watch(peer, &post->op);
    return post;
}

TEST_EACH(connection_is_made_at_first_use, transports) {
    parties_open(2, NULL);
    settle();
    assert_status(query(a.b).status, WEFT_PENDING);
    assert_string_equal(query(a.b).transport, "");
    greet();
    assert_ok(query(a.b).status);
    assert_string_equal(query(a.b).transport, test_variant());
    assert_int_equal(query(a.b).identity, query(b.b).identity);
}

TEST_EACH(unused_peers_cost_no_descriptor, real_transports) {
    parties_open(2, NULL);
    int before = count_descriptors();
    weft_peer *peers[200];
    for (size_t i = 0; i < COUNT_OF(peers); i++) {
        weft_address address = b.address;
        address.bytes[8] ^= (uint8_t)(i + 1);
        assert_ok(weft_peer_open(a.worker, &address, sizeof address, &peers[i]));
    }
    settle();
    assert_int_equal(count_descriptors(), before);
    for (size_t i = 0; i < COUNT_OF(peers); i++)
        weft_peer_release(peers[i]);
}

TEST_EACH(contact_and_a_later_look_up_give_the_same_peer, remote_transports) {
    parties_open(2, NULL);
    weft_peer_release(b.a);
    b.a = NULL;
    start_send(a.b, SMALL, 1, 0);
    struct post *recv = start_recv(&b, NULL, SMALL, 1);
    assert_ends(recv, WEFT_OK);
    start_send(recv->op.source, SMALL, 2, 0);
    assert_received(start_recv(&a, a.b, SMALL, 2), a.b, 2, SMALL);
    assert_ok(weft_peer_open(b.worker, &a.address, sizeof a.address, &b.a));
    assert_ptr_equal(b.a, recv->op.source);
    assert_null(weft_peer_user(b.a));
    weft_peer_set_user(b.a, &b);
    assert_ptr_equal(weft_peer_user(recv->op.source), &b);
    assert_ptr_equal(weft_peer_retain(b.a), b.a);
    weft_peer_release(b.a);
    greet();
}

TEST_EACH(releasing_the_last_handle_keeps_the_connection, remote_transports) {
    parties_open(2, NULL);
    struct post *send = start_send(a.b, LARGE, 1, 0);
    weft_peer_release(a.b);
    a.b = NULL;
    assert_received(start_recv(&b, b.a, LARGE, 1), b.a, 1, LARGE);
    assert_ends(send, WEFT_OK);
    assert_ends(start_send(b.a, SMALL, 2, WEFT_DELIVERED), WEFT_OK);
}

TEST_EACH(first_sends_that_cross_both_arrive, remote_transports) {
    parties_open(2, NULL);
    start_send(a.b, LARGE, 1, 0);
    start_send(b.a, LARGE, 2, 0);
    assert_received(start_recv(&b, b.a, LARGE, 1), b.a, 1, LARGE);
    assert_received(start_recv(&a, a.b, LARGE, 2), a.b, 2, LARGE);
}

TEST_EACH(worker_outlives_its_context, real_transports) {
    parties_open(2, NULL);
    assert_ptr_equal(weft_worker_context(a.worker), a.context);
    weft_context_close(a.context);
    a.context = NULL;
    greet();
}

/* ---- Goodbye ---- */

TEST_EACH(closing_a_peer_ends_its_ops_on_both_sides, remote_transports) {
    parties_open(2, NULL);
    greet();
    struct post *ours[] = {start_send(a.b, LARGE, 1, 0), start_recv(&a, a.b, 1, 2),
                           start_watch(a.b)};
    struct post *theirs[] = {start_send(b.a, LARGE, 3, 0), start_recv(&b, b.a, 1, 4),
                             start_watch(b.a)};
    struct post *from_anyone = start_recv(&b, NULL, 1, 4);
    await_message(&a, 3);
    weft_peer_close(a.b);
    for (size_t i = 0; i < COUNT_OF(ours); i++) {
        assert_ends(ours[i], WEFT_ERR_CLOSED);
        assert_ends(theirs[i], WEFT_ERR_PEER_CLOSED);
        assert_contains(weft_op_error(&theirs[i]->op), "has closed");
    }
    assert_pending(from_anyone);
    assert_status(start_recv_with(&a, LARGE, (weft_recv_args){.flags = WEFT_NOW, .tag = 3})->posted,
                  WEFT_AGAIN);
    assert_status(start_send(a.b, 1, 1, 0)->posted, WEFT_ERR_CLOSED);
    assert_status(start_send(b.a, 1, 1, 0)->posted, WEFT_ERR_PEER_CLOSED);
    assert_status(start_watch(b.a)->posted, WEFT_ERR_PEER_CLOSED);
    assert_status(query(b.a).status, WEFT_ERR_PEER_CLOSED);
}

TEST_EACH(completed_sends_can_be_received_after_the_goodbye, remote_transports) {
    parties_open(2, NULL);
    greet();
    for (uint64_t tag = 0; tag < 20; tag++)
        assert_ok(weft_send(a.b, post_for_send(SMALL, tag)->bytes, SMALL, tag, NULL));
    party_close(&a);
    assert_ends(start_watch(b.a), WEFT_ERR_PEER_CLOSED);
    for (uint64_t tag = 20; tag-- > 0;)
        assert_received(start_recv(&b, b.a, SMALL, tag), b.a, tag, SMALL);
    assert_status(start_recv(&b, b.a, SMALL, 0)->posted, WEFT_ERR_PEER_CLOSED);
    weft_envelope envelope;
    assert_status(weft_probe(b.worker, WEFT_ARGS(weft_recv_args, .source = b.a), &envelope, NULL),
                  WEFT_ERR_PEER_CLOSED);
}

TEST_EACH(send_that_was_received_succeeds_though_the_receiver_closes_at_once, body_paths) {
    parties_open(2, NULL);
    struct post *sends[] = {start_send(a.b, LARGE, 1, 0), start_send(a.b, SMALL, 2, WEFT_MATCHED)};
    assert_received(start_recv(&b, b.a, LARGE, 1), b.a, 1, LARGE);
    assert_received(start_recv(&b, b.a, SMALL, 2), b.a, 2, SMALL);
    if (b.worker != a.worker)
        party_close(&b);
    assert_ends(sends[0], WEFT_OK);
    assert_ends(sends[1], WEFT_OK);
}

TEST_EACH(closing_a_worker_ends_all_its_ops_and_handles_stay_valid, transports) {
    parties_open(2, NULL);
    struct post *posts[] = {start_send(a.b, LARGE, 1, 0), start_recv(&a, NULL, 1, 2),
                            start_recv(&a, a.b, 1, 2), start_watch(a.b)};
    party_close(&a);
    for (size_t i = 0; i < COUNT_OF(posts); i++)
        assert_status(weft_test(&posts[i]->op), WEFT_ERR_CLOSED);
    assert_status(start_send(a.b, 1, 1, 0)->posted, WEFT_ERR_CLOSED);
    assert_status(query(a.b).status, WEFT_ERR_CLOSED);
}

TEST_EACH(first_send_to_a_closed_worker_fails, remote_transports) {
    parties_open(2, NULL);
    party_close(&b);
    struct post *send = start_send(a.b, SMALL, 1, 0);
    weft_status status = await_op(&send->op);
    assert_true(status == WEFT_ERR_UNREACHABLE || status == WEFT_ERR_PEER_CLOSED);
    assert_contains(weft_op_error(&send->op), "peer ");
}

TEST_EACH(closed_peer_can_be_opened_anew, remote_transports) {
    parties_open(2, NULL);
    greet();
    struct post *watch = start_watch(b.a);
    weft_peer_close(a.b);
    weft_peer_release(a.b);
    assert_ok(weft_peer_open(a.worker, &b.address, sizeof b.address, &a.b));
    start_send(a.b, SMALL, 1, 0);
    assert_ends(watch, WEFT_ERR_PEER_CLOSED);
    struct post *recv = start_recv(&b, NULL, SMALL, 1);
    assert_ends(recv, WEFT_OK);
    assert_ends(start_send(recv->op.source, SMALL, 2, WEFT_DELIVERED), WEFT_OK);
}

static bool is_in_memory(const weft_worker *worker, const weft_peer *peer) {
    LIST_EACH (node, &worker->all_peers)
        if (CONTAINER_OF(node, weft_peer, all) == peer)
            return true;
    return false;
}

/* A's peer at B, which has no handle on it. */
static weft_peer *lent_client(void) {
    parties_open(2, NULL);
    weft_peer_release(b.a);
    b.a = NULL;
    start_send(a.b, SMALL, 1, 0);
    struct post *hello = start_recv(&b, NULL, SMALL, 1);
    assert_ends(hello, WEFT_OK);
    return hello->op.source;
}

static void close_source(weft_op *op) {
    weft_progress(b.worker); /* as another thread might */
    assert_true(is_in_memory(b.worker, op->source));
    weft_peer_close(op->source);
}

TEST_EACH(lent_peer_that_is_closed_lasts_until_the_callback_of_its_watch, remote_transports) {
    weft_peer *client = lent_client();
    weft_op watch = {.callback = close_source};
    assert_status(weft_peer_watch(client, &watch), WEFT_PENDING);
    weft_peer_close(client);
    assert_status(await_op(&watch), WEFT_ERR_CLOSED);
    settle();
    assert_false(is_in_memory(b.worker, client));
}

TEST_EACH(callback_may_close_the_source_of_another_that_is_due, simulated) {
    weft_peer *client = lent_client();
    weft_op ops[2] = {{.callback = close_source}, {.callback = close_source}};
    for (size_t i = 0; i < COUNT_OF(ops); i++) {
        assert_status(weft_recv(b.worker, NULL, NULL, 0, 2, &ops[i]), WEFT_PENDING);
        assert_ok(weft_send(a.b, NULL, 0, 2, NULL));
    }
    assert_ok(await_op(&ops[1]));
    settle();
    assert_false(is_in_memory(b.worker, client));
}

static weft_team *team_of_both(void) {
    const weft_address both[] = {a.address, b.address};
    weft_team *team;
    assert_ok(weft_team_open(b.worker, WEFT_ARGS(weft_team_args, .members = 2, .addresses = both),
                             &team, NULL));
    return team;
}

static void close_team_and_client(weft_team *team, weft_peer *client) {
    weft_team_close(team);
    settle();
    weft_peer_close(a.b);
    while (is_in_memory(b.worker, client) && query(client).status == WEFT_OK)
        turn();
    settle();
}

TEST_EACH(lent_peer_outlasts_a_team_that_it_was_in, remote_transports) {
    weft_peer *client = lent_client();
    weft_team *team = team_of_both();
    assert_ptr_equal(weft_team_peer(team, 0), client);
    close_team_and_client(team, client);
    assert_true(is_in_memory(b.worker, client));
    weft_peer_release(weft_peer_retain(client));
    assert_false(is_in_memory(b.worker, client));
}

TEST_EACH(released_peer_goes_with_the_team_that_held_it_last, remote_transports) {
    weft_peer *client = lent_client();
    weft_team *team = team_of_both();
    weft_peer_release(weft_peer_retain(weft_team_peer(team, 0)));
    close_team_and_client(team, client);
    assert_false(is_in_memory(b.worker, client));
}

TEST_EACH(what_a_team_receives_lends_no_peer, remote_transports) {
    weft_peer *client = lent_client();
    weft_team *team = team_of_both(), *other;
    weft_op barriers[2] = {{0}};
    weft_peer_release(weft_peer_retain(weft_team_peer(team, 0)));
    const weft_address both[] = {a.address, b.address};
    assert_ok(weft_team_open(a.worker, WEFT_ARGS(weft_team_args, .members = 2, .addresses = both),
                             &other, NULL));
    assert_true(weft_barrier(team, &barriers[0]) >= WEFT_OK);
    assert_true(weft_barrier(other, &barriers[1]) >= WEFT_OK);
    assert_ok(await_op(&barriers[0]));
    assert_ok(await_op(&barriers[1]));
    weft_team_close(other);
    close_team_and_client(team, client);
    assert_false(is_in_memory(b.worker, client));
}

/* ---- Loss. tests/promises kills real processes. ---- */

TEST_EACH(loss_is_reported_after_what_was_sent_and_only_to_those_who_need_the_peer, simulated) {
    parties_open(3, NULL);
    greet();
    struct post *needy[] = {start_recv(&b, b.a, 1, 9), start_send(b.a, LARGE, 9, 0),
                            start_watch(b.a)};
    struct post *from_anyone = start_recv(&b, NULL, SMALL, 9);
    start_send(a.b, SMALL, 1, 0);
    start_send(a.b, LARGE, 2, 0);
    sim_kill(sim_net_of(sim, a.worker), MILLISECOND);
    for (size_t i = 0; i < COUNT_OF(needy); i++) {
        assert_ends(needy[i], WEFT_ERR_PEER_LOST);
        assert_contains(weft_op_error(&needy[i]->op), "was lost: it died");
    }
    assert_received(start_recv(&b, b.a, SMALL, 1), b.a, 1, SMALL);
    assert_ends(start_recv(&b, b.a, LARGE, 2), WEFT_ERR_PEER_LOST);
    start_send(c.b, SMALL, 9, 0);
    assert_received(from_anyone, b.c, 9, SMALL);
}
