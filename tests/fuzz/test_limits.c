/* What peers claim on the wire, and what failed teams leave behind, is held to its limit. */
#include <weft/weft.h>

#include "coll/team/control.h"
#include "coll/team/failure.h"
#include "core/peer.h"
#include "fuzz/targets.h"
#include "proto/xfer/xfer.h"
#include "sim/sim.h"
#include "transport/rdma/lane_state.h"

static struct sim *sim;
static weft_worker *server, *client;
static weft_peer *to_server, *to_client;
static weft_address address;

static struct sim_options options;

static void connect_client(void) {
    static weft_op watch;
    weft_address clients;
    sim = sim_open(&options);
    server = sim_worker(sim, 0);
    client = sim_worker(sim, 1);
    assert_ok(weft_worker_address(server, &address));
    assert_ok(weft_worker_address(client, &clients));
    assert_ok(weft_peer_open(client, &address, sizeof address, &to_server));
    assert_ok(weft_peer_open(server, &clients, sizeof clients, &to_client));
    assert_status(weft_peer_watch(to_server, &watch), WEFT_PENDING);
    sim_run(sim, MILLISECOND);
}

static void close_all(void) {
    weft_peer_release(to_server);
    weft_peer_release(to_client);
    sim_close(sim);
}

static void send_frame(uint64_t head, const void *bytes, size_t size) {
    assert_true(to_server->link->ops->send(to_server->link, head, 0, bytes, size));
    sim_run(sim, MILLISECOND);
}

static void note_header(void *user, weft_message *message, const weft_envelope *envelope) {
    *(uint32_t *)user = envelope->header_length;
    weft_message_release(message);
}

TEST(a_handler_gets_no_header_beyond_the_limit) {
    uint32_t seen = 0;
    connect_client();
    assert_ok(weft_am_handle(server, 0, note_header, &seen));
    for (size_t size = WEFT_MAX_HEADER; size <= WEFT_MAX_HEADER + 1; size++) {
        send_frame(wire_head(FRAME_MESSAGE, CHANNEL_AM, size, 0), test_alloc(size), size);
        assert_int_equal(seen, WEFT_MAX_HEADER);
    }
    assert_contains(to_client->why, "header is too long");
    close_all();
}

/* The three parts of a simulated path's name, whose id lies in the last. */
static void name_path(uint64_t id) {
    for (int part = 0; part < 3; part++)
        peer_control(to_server, FRAME_RDMA_LANE,
                     &(struct control){{(uint64_t)100 << 32, 0, id << 32}});
    sim_run(sim, MILLISECOND);
}

TEST(a_path_with_a_name_that_the_device_refuses_is_given_up) {
    options.nics = 1;
    connect_client();
    sim_pause(sim_net_of(sim, client), true);
    name_path(0);
    assert_true(to_client->rdma_lanes->each[0].broken);
    assert_ok(to_client->status);
    close_all();
}

TEST(a_path_is_connected_once) {
    options.nics = 1;
    connect_client();
    sim_pause(sim_net_of(sim, client), true);
    name_path(7);
    assert_true(to_client->rdma_lanes->each[0].connected);
    peer_control(to_server, FRAME_RDMA_LANE, &(struct control){{(uint64_t)NIC_NAME_MAX << 32}});
    sim_run(sim, MILLISECOND);
    assert_contains(to_client->why, "name of a path");
    close_all();
}

TEST(a_worker_keeps_the_causes_of_its_last_failed_teams_only) {
    connect_client();
    struct team_module *module;
    assert_ok(team_module_of(server, &module));
    for (int i = 0; i < 3 * RECORDS_KEPT; i++) {
        weft_team *team;
        assert_ok(weft_team_open(
            server, WEFT_ARGS(weft_team_args, .members = 1, .addresses = &address), &team, NULL));
        team_fail(team, &(struct cause){.status = WEFT_ERR_CANCELLED});
        weft_team_close(team);
    }
    size_t kept = 0;
    for (size_t i = 0; i < module->registry.records.capacity; i++) {
        const struct record *record = module->registry.records.slots[i].value;
        kept += record && record->cause;
    }
    assert_int_equal(kept, RECORDS_KEPT);
    close_all();
}

/* The news of a team that is not made yet is kept, and a long letter gets its room at once. */
TEST(letters_from_a_client_without_the_key_cost_nothing) {
    weft_team *team;
    connect_client();
    assert_ok(weft_team_open(server, WEFT_ARGS(weft_team_args, .members = 1, .addresses = &address),
                             &team, NULL));
    for (uint8_t keyless = 0; keyless < 2; keyless++) {
        size_t records = team->module->registry.records.count, fetches = to_client->ops.count;
        uint8_t news[43] = {4, CONTROL_FAILED, [6] = keyless};
        uint64_t envelope[] = {1 + keyless, 10 * MIB, 0};
        to_client->keyless = keyless;
        send_frame(wire_head(FRAME_MESSAGE, CHANNEL_TEAM, 0, 0), news, sizeof news);
        send_frame(wire_head(FRAME_MESSAGE, CHANNEL_TEAM | WIRE_REMOTE, 0, 0), envelope,
                   sizeof envelope);
        assert_int_equal(team->module->registry.records.count, records + !keyless);
        assert_int_equal(to_client->ops.count, fetches + !keyless);
    }
    weft_team_close(team);
    close_all();
}
