/* weft_team_grow() and weft_team_enter(). test_healing.c adds failures at random. */
#include <stdlib.h>

#include "coll/crew.h"

static struct actor newcomer;
static weft_team *grown[4];

static struct troupe *open_with_newcomer(int size) {
    struct troupe *troupe = troupe_open(size, 1, NULL);
    newcomer = (struct actor){.worker = sim_worker(troupe->sim, 9)};
    newcomer.transports = sim_net_of(troupe->sim, newcomer.worker);
    return troupe;
}

static void post_grow(struct troupe *troupe, int rank, const struct actor *named) {
    struct actor *actor = &troupe->actors[rank];
    const weft_grow_args *args = WEFT_ARGS(weft_grow_args, .count = named != NULL,
                                           .addresses = named ? &named->transports->address : NULL);
    assert_true(weft_team_grow(actor->team, args, &grown[rank], &actor->op) >= WEFT_OK);
}

static void take_team(struct troupe *troupe, int rank, weft_team *const *made) {
    assert_ok(troupe_await(troupe, &troupe->actors[rank].op, SECOND));
    weft_team_close(troupe->actors[rank].team);
    troupe->actors[rank].team = *made;
}

static void assert_sums(struct troupe *troupe, weft_team *const *teams, int count) {
    weft_op ops[5] = {0};
    int32_t values[5];
    for (int rank = 0; rank < count; rank++) {
        assert_int_equal(weft_rank(teams[rank]), rank);
        assert_int_equal(weft_size(teams[rank]), count);
        values[rank] = 1 << rank;
        weft_allreduce(teams[rank], &values[rank], &values[rank], 1, WEFT_I32, WEFT_SUM,
                       &ops[rank]);
    }
    for (int rank = 0; rank < count; rank++) {
        assert_ok(troupe_await(troupe, &ops[rank], SECOND));
        assert_int_equal(values[rank], (1 << count) - 1);
    }
}

TEST(a_newcomer_takes_the_place_of_the_dead_whenever_it_enters) {
    for (int early = 0; early < 2; early++) {
        struct troupe *troupe = open_with_newcomer(3);
        troupe_run(troupe, (struct recipe){.kind = WEFT_BARRIER});
        sim_kill(troupe->actors[0].transports, MILLISECOND);
        if (early)
            assert_status(weft_team_enter(newcomer.worker, NULL, &newcomer.team, &newcomer.op),
                          WEFT_PENDING);
        for (int rank = 1; rank < 3; rank++)
            post_grow(troupe, rank, &newcomer);
        for (int rank = 1; rank < 3; rank++)
            take_team(troupe, rank, &grown[rank]);
        sim_run(troupe->sim, SECOND);
        assert_ok(early ? weft_test(&newcomer.op)
                        : weft_team_enter(newcomer.worker, NULL, &newcomer.team, NULL));
        assert_int_equal(weft_team_next_call(newcomer.team), 1);
        assert_sums(troupe, (weft_team *[]){grown[1], grown[2], newcomer.team}, 3);
        weft_team *again;
        newcomer.op.timeout_ns = SECOND;
        assert_status(weft_team_enter(newcomer.worker, NULL, &again, &newcomer.op), WEFT_PENDING);
        assert_status(weft_wait(&newcomer.op), WEFT_ERR_TIMEOUT);
        weft_team_close(newcomer.team);
        troupe_close(troupe);
    }
}

TEST(a_newcomer_asks_for_its_team_if_those_who_would_tell_it_cannot) {
    struct troupe *troupe = open_with_newcomer(4);
    assert_status(weft_team_enter(newcomer.worker, NULL, &newcomer.team, &newcomer.op),
                  WEFT_PENDING);
    sim_partition(newcomer.transports, 1, MILLISECOND);
    for (int rank = 0; rank < 4; rank++)
        post_grow(troupe, rank, rank ? NULL : &newcomer);
    for (int rank = 0; rank < 4; rank++)
        take_team(troupe, rank, &grown[rank]);
    sim_partition(newcomer.transports, 0, MILLISECOND);
    weft_team_fail(grown[3], "for the test");
    assert_ok(troupe_await(troupe, &newcomer.op, SECOND));
    assert_int_equal(weft_rank(newcomer.team), 4);
    assert_status(weft_barrier(newcomer.team, NULL), WEFT_ERR_MISMATCH);
    weft_team_close(newcomer.team);
    troupe_close(troupe);
}

TEST(one_that_was_left_out_can_be_admitted_again) {
    struct troupe *troupe = troupe_open(3, 1, NULL);
    struct actor *outcast = &troupe->actors[2];
    troupe_run(troupe, (struct recipe){.kind = WEFT_ALLTOALL, .count = 1});
    for (unsigned side = 2; side--;) {
        sim_partition(outcast->transports, side, MILLISECOND);
        sim_run(troupe->sim, SECOND);
        for (int rank = 0; rank < 2; rank++)
            post_grow(troupe, rank, side ? NULL : outcast);
        for (int rank = 0; rank < 2; rank++)
            take_team(troupe, rank, &grown[rank]);
    }
    assert_ok(weft_team_enter(outcast->worker, NULL, &grown[2], NULL));
    assert_sums(troupe, grown, 3);
    weft_team_close(grown[2]);
    troupe_close(troupe);
}

TEST(entering_ends_with_its_sponsor_or_its_worker) {
    struct troupe *troupe = open_with_newcomer(1);
    weft_peer *sponsor;
    assert_ok(weft_peer_open(newcomer.worker, &troupe->actors[0].transports->address,
                             sizeof(weft_address), &sponsor));
    sim_kill(troupe->actors[0].transports, 0);
    for (int turn = 0; turn < 2; turn++)
        assert_status(weft_team_enter(newcomer.worker, sponsor, &newcomer.team, NULL),
                      WEFT_ERR_UNREACHABLE);
    weft_peer_release(sponsor);
    assert_status(weft_team_enter(newcomer.worker, NULL, &newcomer.team, &newcomer.op),
                  WEFT_PENDING);
    weft_worker_close(newcomer.worker);
    assert_status(weft_test(&newcomer.op), WEFT_ERR_CLOSED);
    troupe_close(troupe);
}

TEST(bad_newcomers_are_refused_and_leave_the_team_as_it_was) {
    struct troupe *troupe = troupe_open(2, 1, NULL);
    weft_team *team = troupe->actors[0].team, *made;
    const weft_address zeros = {0};
    weft_peer *const none = NULL;
    const struct {
        weft_grow_args args;
        const char *words;
    } cases[] = {
        {{.count = -1}, "`count` is -1"},
        {{.count = 1}, "either addresses or peers"},
        {{.count = 1, .addresses = &zeros}, "newcomer 0: the address is foreign"},
        {{.count = 1, .peers = &none}, "no peer of the team's worker"},
        {{.count = 1, .addresses = &troupe->actors[1].transports->address}, "is rank 1 already"},
    };
    for (size_t at = 0; at < COUNT_OF(cases); at++) {
        weft_grow_args args = cases[at].args;
        args.size = sizeof args;
        assert_status(weft_team_grow(team, &args, &made, NULL), WEFT_ERR_INVALID);
        assert_contains(weft_last_error(), cases[at].words);
    }
    assert_true(troupe_run(troupe, (struct recipe){.kind = WEFT_BARRIER}));
    troupe_close(troupe);
}

struct door {
    weft_worker *worker;
    weft_peer *peers[2];
    int count;
};

static void admit(void *user, weft_request *request, const weft_request_info *info) {
    struct door *door = user;
    (void)info;
    assert_ok(weft_accept(door->worker, request, NULL, 0, &door->peers[door->count++]));
}

/* Ranks 0 and 1 are a team, and the two others come to the listener of rank 1. */
static void grow_through_a_listener(weft_team *world) {
    int rank = weft_rank(world), ports[4], port = 0;
    struct door door = {.worker = weft_team_worker(world)};
    weft_listener *listener = NULL;
    weft_team *pair = NULL, *team;
    if (rank == 1) {
        assert_ok(weft_listen(
            door.worker,
            WEFT_ARGS(weft_listen_args, .host = "127.0.0.1", .handler = admit, .user = &door),
            &listener));
        port = weft_listener_port(listener);
    }
    ranks_share(&port, sizeof port, ports);
    if (rank < 2) {
        assert_ok(weft_team_select(world, (int[]){0, 1}, 2, 0, &pair));
        while (rank == 1 && door.count < 2)
            assert_ok(weft_worker_wait(door.worker, WEFT_FOREVER));
        assert_ok(weft_team_grow(
            pair, WEFT_ARGS(weft_grow_args, .count = door.count, .peers = door.peers), &team,
            NULL));
    } else {
        assert_ok(weft_connect(door.worker, "127.0.0.1", (uint16_t)ports[1], door.peers, NULL));
        assert_ok(weft_team_enter(door.worker, door.peers[0], &team, NULL));
    }
    assert_int_equal(weft_size(team), 4);
    assert_true(rank < 2 ? weft_rank(team) == rank : weft_rank(team) >= 2);
    for (int turn = 0; turn < 12; turn++)
        sample_run(team, (struct recipe){.kind = WEFT_ALLREDUCE, .count = 5000});
    weft_peer_release(door.peers[0]);
    weft_peer_release(door.peers[1]);
    weft_listener_close(listener);
    weft_team_close(team);
    weft_team_close(pair);
}

TEST_EACH(processes_are_admitted_through_a_listener, crew_transports) {
    assert_int_equal(setenv("WEFT_KEY", "the key of this one test", 1), 0);
    crew_run(4, grow_through_a_listener);
}
