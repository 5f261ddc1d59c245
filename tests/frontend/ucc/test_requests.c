/* Requests: matching by tag and active set, callbacks, events, threads, and how they fail. */
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/ucc/member.h"

static const char *const transports[] = {"shm", "tcp"};

/* ---- Matching ---- */

/* PyTorch's send and receive. */
static ucc_coll_args_t message(int from, int to, int tag, int64_t *value) {
    return (ucc_coll_args_t){.mask = UCC_COLL_ARGS_FIELD_ACTIVE_SET | UCC_COLL_ARGS_FIELD_TAG,
                             .coll_type = UCC_COLL_TYPE_BCAST,
                             .src.info = info_of(value, 1, UCC_DT_INT64),
                             .root = from,
                             .tag = tag,
                             .active_set = {from, to - from, 2}};
}

static void use_active_sets(struct member *member) {
    int64_t values[2] = {0};
    if (member->rank == 2) {
        values[0] = 70;
        values[1] = 80;
        ucc_coll_req_h first = start(member, message(2, 0, 7, &values[0]));
        run(member, message(2, 0, 8, &values[1]));
        assert_ucc(finish(member, first));
    } else if (member->rank == 0) {
        run(member, message(2, 0, 8, &values[1]));
        run(member, message(2, 0, 7, &values[0]));
        assert_true(values[0] == 70 && values[1] == 80);
    }
    if (member->rank > 0) {
        values[0] = member->rank;
        ucc_coll_args_t args = sum_args(values);
        args.mask |= UCC_COLL_ARGS_FIELD_ACTIVE_SET;
        args.active_set.start = args.active_set.stride = 1;
        args.active_set.size = 2;
        run(member, args);
        assert_int_equal(values[0], 3);
    }
    assert_int_equal(sum_over(member, 1), 3);
}

TEST_EACH(active_sets_match_by_tag_outside_the_sequence, transports) {
    members_run(3, UCC_THREAD_SINGLE, use_active_sets);
}

static void post_in_any_order(const struct member *member, uint64_t mask) {
    int64_t values[3];
    ucc_coll_req_h requests[3];
    for (int at = 0; at < 3; at++) {
        values[at] = at + 1;
        ucc_coll_args_t args = sum_args(&values[at]);
        args.mask |= mask;
        args.tag = at;
        assert_ucc(ucc_collective_init(&args, &requests[at], member->team));
        assert_int_equal(ucc_collective_test(requests[at]), UCC_OPERATION_INITIALIZED);
    }
    for (int at = 0; at < 3; at++)
        assert_ucc(ucc_collective_post(requests[(at + member->rank) % 3]));
    for (int at = 0; at < 3; at++) {
        assert_ucc(finish(member, requests[at]));
        assert_int_equal(values[at], 3 * (at + 1));
    }
}

static void post_unordered(struct member *member) {
    post_in_any_order(member, UCC_COLL_ARGS_FIELD_TAG);
    struct member unordered = *member;
    unordered.team = team_open(
        member->context,
        (ucc_team_params_t){.mask = UCC_TEAM_PARAM_FIELD_EP_MAP | UCC_TEAM_PARAM_FIELD_ORDERING,
                            .ordering = UCC_COLLECTIVE_INIT_ORDERED,
                            .ep_map = {.type = UCC_EP_MAP_FULL, .ep_num = 3}});
    post_in_any_order(&unordered, 0);
    assert_ucc(ucc_team_destroy(unordered.team));
}

TEST(unordered_posts_match_by_tag_or_by_init) {
    members_run(3, UCC_THREAD_SINGLE, post_unordered);
}

/* ---- Callbacks, events and threads ---- */

struct call {
    ucc_coll_req_h request;
    int64_t value;
    atomic_int ended;
    ucc_status_t status;
};

/* As Open MPI does. */
static void finalize_inside(void *data, ucc_status_t status) {
    struct call *call = data;
    call->status = status;
    assert_ucc(ucc_collective_finalize(call->request));
    call->ended++;
}

static void call_start(const struct member *member, struct call *call, uint64_t count) {
    ucc_coll_args_t args = sum_args(&call->value);
    args.dst.info.count = count;
    args.mask |= UCC_COLL_ARGS_FIELD_CB;
    args.cb = (ucc_coll_callback_t){finalize_inside, call};
    assert_ucc(ucc_collective_init(&args, &call->request, member->team));
    assert_ucc(ucc_collective_post(call->request));
}

struct poller {
    ucc_context_h context;
    atomic_bool stop;
};

static void *poll_on(void *argument) {
    struct poller *poller = argument;
    while (!poller->stop) {
        assert_ucc(ucc_context_progress(poller->context));
        sched_yield();
    }
    return NULL;
}

static void post_beside_pollers(struct member *member) {
    enum { CALLS = 200 };
    struct poller poller = {.context = member->context};
    pthread_t threads[2];
    for (int at = 0; at < 2; at++)
        assert_int_equal(pthread_create(&threads[at], NULL, poll_on, &poller), 0);
    struct call *calls = test_alloc(CALLS * sizeof *calls);
    for (int at = 0; at < CALLS; at++) {
        calls[at].value = at;
        call_start(member, &calls[at], at % 10 != 0);
    }
    for (int at = 0; at < CALLS; at++)
        while (!calls[at].ended)
            sleep_ms(1);
    poller.stop = true;
    for (int at = 0; at < 2; at++)
        pthread_join(threads[at], NULL);
    for (int at = 0; at < CALLS; at++) {
        assert_int_equal(calls[at].ended, 1);
        assert_ucc(calls[at].status);
        assert_int_equal(calls[at].value, at % 10 ? 2 * at : at);
    }
}

TEST_EACH(callbacks_finalize_while_another_thread_posts, transports) {
    members_run(2, UCC_THREAD_MULTIPLE, post_beside_pollers);
}

static void *set_event_soon(void *ee) {
    sleep_ms(5);
    assert_ucc(ucc_ee_set_event(ee, &(ucc_ev_t){.ev_type = UCC_EVENT_COMPUTE_COMPLETE}));
    return NULL;
}

static void trigger(struct member *member) {
    ucc_ee_h ee;
    assert_ucc(ucc_ee_create(member->team, &(ucc_ee_params_t){.ee_type = UCC_EE_CPU_THREAD}, &ee));
    int64_t value = 4;
    ucc_coll_args_t args = sum_args(&value);
    ucc_ev_t event = {.ev_type = UCC_EVENT_COMPUTE_COMPLETE};
    assert_ucc(ucc_collective_init(&args, &event.req, member->team));
    ucc_ev_t *posted;
    assert_int_equal(ucc_ee_get_event(ee, &posted), UCC_ERR_NOT_FOUND);
    assert_ucc(ucc_collective_triggered_post(ee, &event));
    assert_ucc(ucc_ee_get_event(ee, &posted));
    assert_int_equal(posted->ev_type, UCC_EVENT_COLLECTIVE_POST);
    assert_ptr_equal(posted->req, event.req);
    assert_ucc(ucc_ee_ack_event(ee, posted));
    assert_ucc(finish(member, event.req));
    assert_int_equal(value, 8);

    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, set_event_soon, ee), 0);
    ucc_ev_t got = {0};
    assert_ucc(ucc_ee_wait(ee, &got));
    assert_int_equal(got.ev_type, UCC_EVENT_COMPUTE_COMPLETE);
    pthread_join(thread, NULL);
    assert_ucc(ucc_ee_destroy(ee));
}

TEST(a_triggered_post_gives_its_event_at_once) {
    members_run(2, UCC_THREAD_MULTIPLE, trigger);
}

/* ---- Failure ---- */

/* The status that a new sum ends with, whether at its post or later. */
static ucc_status_t try_sum(const struct member *member, uint64_t count, double timeout) {
    int64_t values[2] = {0};
    ucc_coll_args_t args = sum_args(values);
    args.dst.info.count = count;
    args.flags |= UCC_COLL_ARGS_FLAG_TIMEOUT;
    args.timeout = timeout;
    ucc_coll_req_h request;
    assert_ucc(ucc_collective_init(&args, &request, member->team));
    ucc_status_t posted = ucc_collective_post(request);
    ucc_status_t status = finish(member, request);
    assert_true(posted == UCC_OK || posted == status);
    return status;
}

static void progress(void *context) {
    assert_ucc(ucc_context_progress(context));
}

static void lose_a_member(struct member *member) {
    assert_int_equal(sum_over(member, 1), 3);
    ranks_meet_while(progress, member->context);
    while (member->rank == 2)
        sleep_ms(1000);
    warnings_capture();
    struct call call = {0};
    if (member->rank == 0) {
        call_start(member, &call, 1);
        ranks_kill(2);
        while (!call.ended)
            progress(member->context);
        assert_int_equal(call.status, UCC_ERR_IO_ERROR);
    }
    assert_int_equal(try_sum(member, 1, 1e30), UCC_ERR_IO_ERROR);
    assert_contains(warnings(), "rank 2 is lost");
    ranks_meet_while(progress, member->context);
}

TEST_EACH(a_death_ends_the_requests_of_all, transports) {
    members_run(3, UCC_THREAD_SINGLE, lose_a_member);
}

static void time_out(struct member *member) {
    warnings_capture();
    assert_ucc(try_sum(member, 1, 60));
    if (member->rank == 0) {
        double before = now_seconds();
        assert_int_equal(try_sum(member, 1, 0.03), UCC_ERR_TIMED_OUT);
        assert_true(now_seconds() - before >= 0.03);
        assert_contains(warnings(), "waited for rank 1");
    }
    ranks_meet_while(progress, member->context);
}

TEST_EACH(a_timeout_names_the_late_member, transports) {
    members_run(2, UCC_THREAD_SINGLE, time_out);
}

static void disagree(struct member *member) {
    warnings_capture();
    assert_int_equal(try_sum(member, 1 + member->rank, 60), UCC_ERR_INVALID_PARAM);
    assert_contains(warnings(), "disagree on the count");
    ranks_meet_while(progress, member->context);
}

TEST(members_that_disagree_are_told) {
    members_run(2, UCC_THREAD_SINGLE, disagree);
}

/* Open MPI's blocking calls, which skip the preparation and repeat on the node. */
static void repeat_for_latency(struct member *member) {
    const uint64_t hint = UCC_COLL_ARGS_HINT_OPTIMIZE_LATENCY;
    for (int64_t turn = 0; turn < 200; turn++) {
        if (random_below(50) == 0)
            sleep_ms(1);
        int64_t values[2] = {turn + member->rank, turn - member->rank};
        int64_t all[3];
        ucc_coll_args_t args = sum_args(&values[turn % 2]);
        args.flags |= hint;
        run(member, args);
        assert_int_equal(values[turn % 2], 3 * turn + (turn % 2 ? -3 : 3));
        values[0] = turn + member->rank;
        args.flags = hint;
        args.coll_type = UCC_COLL_TYPE_ALLGATHER;
        args.src.info = info_of(values, 1, UCC_DT_INT64);
        args.dst.info = info_of(all, 3, UCC_DT_INT64);
        run(member, args);
        assert_true(all[0] == turn && all[1] == turn + 1 && all[2] == turn + 2);
        args.coll_type = UCC_COLL_TYPE_BCAST;
        args.root = turn % 3;
        run(member, args);
        assert_int_equal(values[0], turn + turn % 3);
    }
    warnings_capture();
    ucc_coll_req_h request;
    ucc_coll_args_t args = sum_args(NULL);
    args.flags |= hint;
    if (member->rank == 1) {
        assert_ucc(ucc_collective_init(&args, &request, member->team));
        assert_int_equal(ucc_collective_post(request), UCC_ERR_INVALID_PARAM);
        assert_ucc(ucc_collective_finalize(request));
    }
    assert_int_equal(try_sum(member, 1, 60), UCC_ERR_INVALID_PARAM);
    assert_contains(warnings(), "rank 1 could not begin a call");
}

TEST_EACH(calls_that_ask_for_latency_see_new_data_and_are_checked_at_the_post, transports) {
    members_run(3, UCC_THREAD_SINGLE, repeat_for_latency);
}

static void refused(const struct member *member, ucc_coll_args_t args, ucc_status_t status,
                    const char *words) {
    ucc_coll_req_h request;
    assert_int_equal(ucc_collective_init(&args, &request, member->team), status);
    assert_contains(warnings(), words);
}

static void misuse(struct member *member) {
    warnings_capture();
    int64_t values[4] = {0};
    if (member->rank == 1)
        ranks_meet();
    ucc_coll_req_h request = start(member, sum_args(values));
    if (member->rank == 0) {
        assert_int_equal(ucc_collective_finalize(request), UCC_ERR_INVALID_PARAM);
        assert_int_equal(ucc_collective_post(request), UCC_ERR_INVALID_PARAM);
        ranks_meet();
    }
    assert_ucc(await(member, request));
    assert_int_equal(ucc_collective_post(request), UCC_ERR_INVALID_PARAM);
    assert_ucc(ucc_collective_finalize(request));

    ucc_coll_args_t args = sum_args(NULL);
    refused(member, args, UCC_ERR_INVALID_PARAM, "buffer");
    args = sum_args(values);
    args.dst.info.mem_type = UCC_MEMORY_TYPE_CUDA;
    refused(member, args, UCC_ERR_NOT_SUPPORTED, "has not loaded libcuda");
    args = sum_args(values);
    args.coll_type = UCC_COLL_TYPE_ALLGATHER;
    refused(member, args, UCC_ERR_INVALID_PARAM, "2 equal blocks");
    args.flags = 0;
    args.dst.info.count = 4;
    args.src.info = info_of(values, 1, UCC_DT_INT64);
    refused(member, args, UCC_ERR_INVALID_PARAM, "8 bytes in src and 16 in dst");
    args.src.info.datatype = UCC_PREDEFINED_DT(UCC_DT_PREDEFINED_LAST);
    refused(member, args, UCC_ERR_INVALID_PARAM, "is not a datatype");
    args.coll_type = UCC_COLL_TYPE_LAST;
    refused(member, args, UCC_ERR_INVALID_PARAM, "not a type of collective");
    refused(member, (ucc_coll_args_t){.coll_type = UCC_COLL_TYPE_FANIN, .root = 1ULL << 32},
            UCC_ERR_INVALID_PARAM, "root");
    refused(member, message(1, 1, 0, values), UCC_ERR_INVALID_PARAM, "active set does not fit");
    args = sum_args(values);
    args.flags |= UCC_COLL_ARGS_FLAG_TIMEOUT;
    args.timeout = -1;
    refused(member, args, UCC_ERR_INVALID_PARAM, "give seconds");
}

TEST(bad_requests_get_a_sentence) {
    members_run(2, UCC_THREAD_SINGLE, misuse);
}

static void refuse_at_one(struct member *member) {
    int64_t value = 1;
    ucc_coll_args_t args = sum_args(&value);
    args.dst.info.mem_type = UCC_MEMORY_TYPE_ROCM;
    warnings_capture();
    refused(member, args, UCC_ERR_NOT_SUPPORTED, "memory type");
    assert_int_equal(sum_over(member, 1), 3);
    if (member->rank == 1 && getenv("UNSUPPORTED"))
        refused(member, args, UCC_ERR_NOT_SUPPORTED, "memory type");
    else if (member->rank == 1)
        refused(member, sum_args(NULL), UCC_ERR_INVALID_PARAM, "buffer");
    assert_int_equal(try_sum(member, 1, 60), UCC_ERR_INVALID_PARAM);
    assert_contains(warnings(), "rank 1 ");
}

TEST(a_refusal_fails_the_team_unless_no_member_supports_the_call) {
    members_run(3, UCC_THREAD_SINGLE, refuse_at_one);
    setenv("UNSUPPORTED", "1", 1);
    members_run(3, UCC_THREAD_SINGLE, refuse_at_one);
}

/* ---- Destroying ---- */

static const char *const clients[] = {"OMPI", "TORCH"};

static struct member member_of(const char *client, struct board *board, int rank) {
    struct member member = {rank, 2, .lib = lib_open(client, UCC_THREAD_SINGLE)};
    ucc_oob_coll_t oob = board_oob(board, rank, 2);
    member.context = context_open(member.lib, &oob);
    return member;
}

static ucc_team_h team_of(const struct member *member, struct board *board, uint64_t turn) {
    return team_open(member->context,
                     (ucc_team_params_t){.mask = UCC_TEAM_PARAM_FIELD_ID |
                                                 (turn % 2 ? UCC_TEAM_PARAM_FIELD_OOB
                                                           : UCC_TEAM_PARAM_FIELD_EP_MAP),
                                         .oob = board_oob(board, member->rank, 2),
                                         .id = turn,
                                         .ep_map = {.type = UCC_EP_MAP_FULL, .ep_num = 2}});
}

static void destroy_with_sums_pending(int rank, void *board) {
    for (size_t client = 0; client < COUNT_OF(clients); client++) {
        struct member member = member_of(clients[client], board, rank);
        for (int last = 0; last < 2; last++) {
            int64_t value = 1 + rank;
            member.team = team_of(&member, board, 0);
            sleep_ms(rank ? 150 : 0);
            ucc_coll_req_h request = start(&member, sum_args(&value));
            assert_ucc(last ? ucc_context_destroy(member.context) : ucc_team_destroy(member.team));
            /* Open MPI goes on making progress. */
            assert_ucc(last || client ? ucc_collective_test(request) : await(&member, request));
            assert_int_equal(value, 3);
            assert_ucc(ucc_collective_finalize(request));
        }
        assert_ucc(ucc_team_destroy(member.team));
        assert_ucc(ucc_finalize(member.lib));
    }
}

TEST_EACH(a_team_or_context_that_is_destroyed_finishes_its_requests, transports) {
    ranks_run(2, destroy_with_sums_pending, board_new());
}

static void make_many_teams(int rank, void *board) {
    struct member member = member_of("OMPI", board, rank);
    size_t before = 0;
    for (uint64_t turn = 0; turn < 1200; turn++) {
        before = turn == 200 ? mallinfo2().uordblks : before;
        member.team = team_of(&member, board, turn);
        int64_t value = 1;
        run(&member, message(0, 1, (int)turn, &value));
        assert_int_equal(sum_over(&member, value), 2);
        assert_ucc(ucc_team_destroy(member.team));
    }
    assert_true(SANITIZED || mallinfo2().uordblks < before + 48000);
    assert_ucc(ucc_context_destroy(member.context));
    assert_ucc(ucc_finalize(member.lib));
}

TEST(nothing_is_kept_for_teams_that_are_destroyed) {
    ranks_run(2, make_many_teams, board_new());
}
