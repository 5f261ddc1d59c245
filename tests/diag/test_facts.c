/* Explanations and counters: through the API, the log's callback, and the log of a real job. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <weft/weft.h>

#include "stage.h"
#include "support/isolate.h"
#include "support/paths.h"

static const char *const paths[] = {"shm-direct", "shm-pipeline", "shm-no-cma", "tcp"};

struct side {
    weft_worker *worker;
    weft_peer *peer;
};

static struct side sides[2];

static void open_sides(const char *const *settings) {
    weft_address addresses[2];
    for (int i = 0; i < 2; i++) {
        weft_context *context;
        assert_ok(weft_context_open(WEFT_ARGS(weft_context_args, .settings = settings), &context));
        assert_ok(weft_worker_open(context, NULL, &sides[i].worker));
        assert_ok(weft_worker_address(sides[i].worker, &addresses[i]));
        weft_context_close(context);
    }
    for (int i = 0; i < 2; i++)
        assert_ok(
            weft_peer_open(sides[i].worker, &addresses[!i], sizeof *addresses, &sides[i].peer));
}

static void close_sides(void) {
    for (int i = 0; i < 2; i++) {
        weft_peer_release(sides[i].peer);
        weft_worker_close(sides[i].worker);
    }
}

static void progress(void) {
    weft_progress(sides[0].worker);
    weft_progress(sides[1].worker);
}

static void finish(weft_op *op) {
    while (weft_test(op) == WEFT_PENDING)
        progress();
    assert_ok(weft_test(op));
}

static void exchange(uint64_t length, uint64_t flags) {
    static char buffer[2][1 << 20];
    weft_op send = {0};
    weft_op receive = {0};
    bool early = random_below(2);
    assert_true(!early || weft_recv(sides[1].worker, NULL, buffer[1], length, 1, &receive) >= 0);
    assert_true(weft_send_with(sides[0].peer,
                               WEFT_ARGS(weft_send_args, .flags = flags, .tag = 1,
                                         .buffer = {.base = buffer[0], .length = length}),
                               &send) >= 0);
    progress();
    assert_true(early || weft_recv(sides[1].worker, NULL, buffer[1], length, 1, &receive) >= 0);
    finish(&receive);
    finish(&send);
}

static void add_fact(void *user, const weft_fact *fact) {
    const char **text = user;
    if (fact->kind == WEFT_FACT_COUNTER)
        *text = test_format("%s%s, %s: %llu\n", *text, fact->value, fact->name,
                            (unsigned long long)fact->count);
    else
        *text =
            test_format("%s%c%s: %s\n", *text, fact->active ? '+' : '-', fact->name, fact->note);
}

static const char *facts_of(int side) {
    const char *text = "";
    assert_ok(weft_worker_describe(sides[side].worker, add_fact, (void *)&text));
    return text;
}

static void assert_traffic(int messages, uint64_t bytes) {
    for (int side = 0; side < 2; side++) {
        const char *way = side ? "received" : "sent";
        assert_contains(facts_of(side),
                        test_format("%s, messages %s: %d\n%s, bytes %s: %llu\n", path_transport(),
                                    way, messages, path_transport(), way,
                                    (unsigned long long)bytes));
    }
}

TEST_EACH(messages_and_bytes_are_counted_exactly, paths) {
    static const uint64_t longest[] = {9, 17, 3000, 70000};
    static const uint64_t flags[] = {0, 0, WEFT_HAS_DATA, WEFT_MATCHED, WEFT_DELIVERED};
    uint64_t bytes = 0;
    open_sides(path_settings(NULL));
    for (int i = 0; i < 600; i++) {
        uint64_t length = random_below(longest[random_below(COUNT_OF(longest))]);
        exchange(length, flags[random_below(COUNT_OF(flags))]);
        bytes += length;
    }
    assert_traffic(600, bytes);
    weft_peer_close(sides[0].peer);
    assert_traffic(600, bytes);
    close_sides();
}

TEST_EACH(a_flood_shows_as_depth_and_stalls, paths) {
    enum { COUNT = 200, SIZE = 16000 };
    static char buffer[2][SIZE];
    weft_op *sends = test_alloc(COUNT * sizeof *sends);
    weft_op receive = {0};
    open_sides(path_settings("WEFT_BUDGET=1M"));
    for (uint64_t i = 0; i < COUNT; i++)
        assert_true(weft_send(sides[0].peer, buffer[0], i % 8 ? SIZE : 8, i, &sends[i]) >= 0);
    while (!strstr(facts_of(0), "waits for credit"))
        for (int i = 0; i < 100; i++)
            progress();
    assert_null(strstr(facts_of(0), "credit stalls: 0\n"));
    for (uint64_t i = COUNT; i--;) { /* so that the last ones go as headers alone */
        assert_true(weft_recv(sides[1].worker, NULL, buffer[1], SIZE, i, &receive) >= 0);
        finish(&receive);
    }
    for (int i = 0; i < COUNT; i++)
        finish(&sends[i]);
    assert_traffic(COUNT, COUNT / 8 * (7 * SIZE + 8));
    assert_contains(facts_of(1), test_format("unexpected depth: %d\n", COUNT - 1));
    close_sides();
}

TEST_EACH(the_path_of_a_large_message_is_explained, paths) {
    if (strcmp(test_variant(), "shm-direct") == 0)
        test_skip_under_qemu_user("has no process_vm_readv");
    static const char *const expected[][2] = {
        {"direct copies, bytes: 1000000\n", "+eager messages: up to 32"},
        {"pipelined copies, transfers: 1\n", "-direct copies: WEFT_SHM_COPY is pipeline"},
        {"pipelined copies, transfers: 1\n", "-direct copies: WEFT_CMA is off here"},
        {"streamed bodies, bytes: 1000000\n",
         "-shm: not in WEFT_TRANSPORTS\n-verbs: not in WEFT_TRANSPORTS\n-fabric: not in"}};
    open_sides(path_settings(NULL));
    exchange(1000000, 0);
    for (size_t i = 0; i < COUNT_OF(paths); i++)
        for (int part = 0; part < 2 && !strcmp(paths[i], test_variant()); part++)
            assert_contains(facts_of(1), expected[i][part]);
    close_sides();
}

static void hold_request(void *user, weft_request *request, const weft_request_info *info) {
    (void)info;
    *(weft_request **)user = request;
}

static weft_status never_gather(void *user, const void *mine, void *all, size_t size) {
    (void)user, (void)mine, (void)all, (void)size;
    return WEFT_PENDING;
}

static void await_fact(int side, const char *part) {
    for (double end = now_seconds() + 15; !strstr(facts_of(side), part) && now_seconds() < end;)
        weft_progress(sides[side].worker);
    assert_contains(facts_of(side), part);
}

/* Once they are connected, side 1 makes no progress until the end. */
TEST(every_kind_of_op_that_is_stuck_says_what_it_waits_for) {
    static char buffer[100000];
    weft_op ops[6] = {0};
    weft_request *request = NULL;
    weft_listener *listener;
    weft_peer *server;
    weft_team *team;
    open_sides((const char *const[]){"WEFT_TRANSPORTS=tcp", NULL});
    weft_worker *worker = sides[0].worker;
    weft_peer *peer = sides[0].peer;
    exchange(8, 0);
    assert_ok(weft_listen(sides[1].worker,
                          WEFT_ARGS(weft_listen_args, .host = "127.0.0.1", .handler = hold_request,
                                    .user = (void *)&request),
                          &listener));
    uint16_t port = (uint16_t)weft_listener_port(listener);
    assert_status(weft_connect(worker, "127.0.0.1", port, &server, &ops[0]), WEFT_PENDING);
    await_fact(0, "a connection waits for the listener");
    assert_status(weft_team_open(worker,
                                 WEFT_ARGS(weft_team_args, .members = 2, .allgather = never_gather),
                                 &team, &ops[1]),
                  WEFT_PENDING);
    await_fact(0, "it waits for the caller's allgather");
    assert_status(weft_send(peer, buffer, sizeof buffer, 7, &ops[2]), WEFT_PENDING);
    await_fact(0, "a send of 100000 bytes with tag 0x7 waits for a receive");
    assert_status(weft_stream_recv(peer, buffer, 5, &ops[3]), WEFT_PENDING);
    await_fact(0, "a stream receive of 5 bytes waits for data");
    assert_status(weft_get(peer, buffer, 9, 1, 0, &ops[4]), WEFT_PENDING);
    await_fact(0, "of 9 bytes waits for the peer's progress");
    assert_true(weft_am_send(peer, 42, NULL, 0, &ops[5]) >= 0);
    weft_progress(worker);
    await_fact(1, "its active message with id 42 has no handler");
    while (!request)
        progress();
    assert_ok(weft_reject(request, NULL, 0));
    weft_listener_close(listener);
    close_sides();
}

static void keep_line(void *user, weft_log_level level, const char *line) {
    char *log = user;
    (void)snprintf(log + strlen(log), 8192 - strlen(log), "%d %s\n", (int)level, line);
}

TEST(a_refused_path_is_logged_once_and_counted_each_time) {
    char *log = test_alloc(8192);
    deny_system_call(SYS_process_vm_readv, EPERM);
    weft_log_to(keep_line, log);
    open_sides((const char *const[]){"WEFT_LOG=info", "WEFT_SHM_COPY=direct", NULL});
    for (int i = 0; i < 3; i++)
        exchange(40000 + 25000 * !!i, 0);
    assert_contains(facts_of(1), "-direct copies: Operation not permitted");
    assert_contains(facts_of(1), "direct copies, fallbacks: 3\n");
    close_sides();
    weft_log_to(NULL, NULL);
    assert_int_equal(count_of(log, "does not use direct copies: Operation not permitted"), 1);
    assert_contains(log, "2 peer ");
    assert_contains(log, "totals of shm: messages received 3, bytes received 170000");
    assert_contains(log, "totals of direct copies: fallbacks 3\n");
}

TEST(a_long_wait_of_any_other_kind_warns_too) {
    char *log = test_alloc(8192);
    weft_op op = {0};
    open_sides((const char *const[]){"WEFT_LOG=warn", "WEFT_WARN_AFTER=40ms", NULL});
    exchange(8, 0);
    weft_log_to(keep_line, log);
    assert_status(weft_peer_watch(sides[0].peer, &op), WEFT_PENDING);
    while (!*log)
        assert_status(weft_wait_at_most(&op, 20000000), WEFT_PENDING);
    assert_status(weft_wait_at_most(&op, 100000000), WEFT_PENDING);
    weft_log_to(NULL, NULL);
    assert_int_equal(count_of(log, "the program waits for an op such as a watch"), 1);
    close_sides();
}

TEST(a_job_explains_each_peer_and_team_once) {
    struct command job = command_run(
        "WEFT_LOG=info " WEFT " run -n 3 sh -c 'exec \"$0\" traffic 2>log$WEFT_RANK' " ACTOR);
    assert_int_equal(job.status, 0);
    const char *log = command_ok("cat log0");
    assert_int_equal(count_of(log, "rank 1: uses eager messages: up to "), 1);
    assert_int_equal(count_of(log, "the world: uses shared memory"), 1);
    assert_contains(log,
                    "the world: uses ring for allreduce: first for 16384 bytes on 3 ranks; not "
                    "in shared memory, since the caller or WEFT_TUNING named the algorithm");
    assert_contains(log, "the world: totals: collectives 9\n");
    assert_contains(log, "rank 1: totals of shm: messages sent ");

    job = command_run("WEFT_LOG=info WEFT_TRANSPORTS=tcp " WEFT " run -n 3 " ACTOR " traffic");
    assert_int_equal(count_of(job.err, "the world: does not use shared memory: a member has no"),
                     3);
    assert_int_equal(count_of(job.err, "does not use leaders for allreduce: it needs several"), 3);
    assert_int_equal(count_of(job.err, "does not use recursive for allreduce: on one host"), 3);
    assert_int_equal(count_of(job.err, "the world: uses knomial for allreduce"), 3);
    assert_string_equal(command_run("WEFT_LOG=warn " WEFT " run -n 3 " ACTOR " traffic").err, "");
}

TEST(bad_questions_are_refused) {
    assert_status(weft_worker_describe(NULL, add_fact, NULL), WEFT_ERR_INVALID);
    assert_status(weft_process_describe(getpid(), NULL, NULL), WEFT_ERR_INVALID);
    assert_status(weft_process_describe(0, add_fact, NULL), WEFT_ERR_INVALID);
    assert_status(weft_process_describe(getpid(), add_fact, NULL), WEFT_ERR_UNREACHABLE);
    assert_contains(weft_last_error(), "has no Weft context");
    assert_int_equal(command_run(WEFT " info --pid 12x").status, 2);
    assert_contains(command_run(WEFT " info --pid 2147483647").err, "there is no process");
}
