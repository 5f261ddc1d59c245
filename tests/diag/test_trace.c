/* Traces of real jobs, read as JSON. slow_perfetto.c gives one to Perfetto itself. */
#include <fcntl.h>
#include <jansson.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>
#include <weft/weft.h>

#include "base/trace.h"
#include "stage.h"
#include "support/isolate.h"

static const char *const transports[] = {"shm", "tcp"};

static json_t *load(void) {
    json_error_t error;
    json_t *events = json_load_file("trace.json", 0, &error);
    if (!events)
        test_fail("the trace is no JSON: %s in line %d", error.text, error.line);
    return events;
}

static const char *text_of(const json_t *event, const char *key) {
    const char *text = json_string_value(json_object_get(event, key));
    return text ? text : "";
}

static int count_events(const json_t *events, const char *phase, const char *name) {
    int count = 0;
    for (size_t i = 0; i < json_array_size(events); i++)
        count += !strcmp(text_of(json_array_get(events, i), "ph"), phase) &&
                 !strcmp(text_of(json_array_get(events, i), "name"), name);
    return count;
}

/* Each must come from a like send in another process, and none may go back by more than `slack`
 * microseconds or take seconds. Returns how many there are. */
static int check_arrows(const json_t *events, double slack) {
    json_t *sends = json_object();
    size_t index;
    json_t *event;
    int count = 0;
    json_array_foreach(events, index, event) {
        if (json_object_get(event, "flow_out")) {
            assert_null(json_object_get(sends, text_of(event, "bind_id")));
            json_object_set(sends, text_of(event, "bind_id"), event);
        }
    }
    json_array_foreach(events, index, event) {
        if (!json_object_get(event, "flow_in"))
            continue;
        const json_t *send = json_object_get(sends, text_of(event, "bind_id"));
        assert_non_null(send);
        assert_false(json_equal(json_object_get(send, "pid"), json_object_get(event, "pid")));
        for (const char *const *key = (const char *const[]){"tag", "bytes", NULL}; *key; key++)
            assert_true(json_equal(json_object_get(json_object_get(send, "args"), *key),
                                   json_object_get(json_object_get(event, "args"), *key)));
        double took = json_number_value(json_object_get(event, "ts")) -
                      json_number_value(json_object_get(send, "ts"));
        if (took < -slack || took > 5e6)
            test_fail("a message took %f us", took);
        count++;
    }
    json_decref(sends);
    return count;
}

TEST_EACH(one_file_has_every_rank_and_kind_of_operation, transports) {
    setenv("WEFT_TRANSPORTS", test_variant(), 1);
    command_ok("echo stale >trace.json; " WEFT " run -n 3 --trace trace.json sh -c "
               "'cd /; exec \"$0\" traffic' " ACTOR);
    json_t *events = load();
    assert_int_equal(count_events(events, "M", "process_name"), 3);
    for (const char *const *phase = (const char *const[]){"b", "e", NULL}; *phase; phase++) {
        assert_int_equal(count_events(events, *phase, "send"), 80);
        assert_int_equal(count_events(events, *phase, "receive"), 80);
        assert_int_equal(count_events(events, *phase, "put"), 6);
        assert_int_equal(count_events(events, *phase, "allreduce"), 12);
        assert_true(count_events(events, *phase, "step: receive") >= 12);
    }
    assert_true(count_events(events, "X", "step: reduce") >= 6);
    assert_true(check_arrows(events, 1) >= 80 + 12);
    json_decref(events);
}

TEST(the_setting_replaces_an_earlier_trace_and_needs_no_leaving) {
    for (int ranks = 3; ranks >= 2; ranks--) {
        command_ok("WEFT_TRACE=trace.json " WEFT " run -n %d " ACTOR " unclosed", ranks);
        json_t *events = load();
        assert_int_equal(count_events(events, "M", "process_name"), ranks);
        assert_int_equal(count_events(events, "b", "send"), 40 * (ranks - 1));
        json_decref(events);
    }
}

TEST(programs_that_a_rank_runs_in_turn_share_the_trace) {
    command_ok(WEFT " run -n 1 --trace trace.json sh -c '\"$0\" traffic; \"$0\" traffic' " ACTOR);
    json_t *events = load();
    assert_int_equal(count_events(events, "b", "allreduce"), 8);
    json_decref(events);
}

TEST(a_rank_without_a_trace_works_with_those_that_have_one) {
    command_ok("WEFT_TRANSPORTS=tcp " WEFT " run -n 3 --trace trace.json sh -c "
               "'[ $WEFT_RANK != 1 ] || unset WEFT_TRACE; exec \"$0\" traffic' " ACTOR);
    assert_string_equal(command_ok("grep -c process_name trace.json"), "2\n");
}

TEST(clocks_that_are_seconds_apart_are_aligned) {
    struct command ranks[3];
    netns_make_hosts(3, NETNS_IPV4);
    for (int rank = 0; rank < 3; rank++) {
        netns_enter(rank);
        ranks[rank] = command_start("WEFT_TRACE=trace.json WEFT_KEY=sixteen-letters! WEFT_SIZE=3 "
                                    "WEFT_RANK=%d WEFT_MEET=10.99.0.1:7000 " ACTOR " skew",
                                    rank);
    }
    for (int rank = 0; rank < 3; rank++) {
        command_finish(&ranks[rank]);
        assert_int_equal(ranks[rank].status, 0);
    }
    json_t *events = load();
    /* The error is at most a round trip, which on a loaded machine holds a time slice or two. */
    assert_true(check_arrows(events, 20000) >= 80);
    json_decref(events);
}

static void *talk_to_self(void *rounds) {
    weft_team *world;
    assert_ok(weft_join(NULL, &world));
    for (uintptr_t round = 0; round < (uintptr_t)rounds; round++) {
        assert_ok(weft_send(weft_team_peer(world, 0), NULL, 0, round, NULL));
        assert_ok(weft_recv(weft_team_worker(world), NULL, NULL, 0, round, NULL));
    }
    weft_leave(world);
    return NULL;
}

TEST(threads_and_later_workers_add_to_the_trace) {
    pthread_t threads[3];
    setenv("WEFT_TRACE", "trace.json", 1);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, talk_to_self, (void *)100), 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
    talk_to_self((void *)5);
    json_t *events = load();
    assert_int_equal(count_events(events, "X", "received"), 305);
    json_decref(events);
}

TEST(a_full_ring_keeps_the_latest_events) {
    setenv("WEFT_TRACE", "trace.json", 1);
    talk_to_self((void *)((1 << 15) + 1));
    assert_contains(command_ok("head -8 trace.json"), "less 4 older events");
    assert_contains(command_ok("tail -3 trace.json"), "\"tag\":\"0x8000\"");
}

static void record(const char *name, int count) {
    while (count--)
        trace_record(&(struct trace_event){.name = name, .shape = TRACE_WORK});
}

static void assert_recorded(const char *name, int count) {
    json_t *events = load();
    assert_int_equal(count_events(events, "X", name), count);
    json_decref(events);
}

static void await_success(pid_t child) {
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

TEST(a_write_that_finds_no_room_leaves_the_earlier_events) {
    (void)signal(SIGXFSZ, SIG_IGN);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){1 << 20, 1 << 20}), 0);
    for (int count = 3; count <= 30000; count *= 100) {
        assert_ok(trace_join("trace.json", 0));
        record("work", count);
        trace_leave();
    }
    assert_recorded("work", 303);
}

static void exit_at_once(int signal) {
    (void)signal;
    exit(0); /* NOLINT(*-signal-handler, cert-*): unsafe, but programs do it */
}

/* The fault is a signal that is sure to come while the ring is locked. */
TEST(an_exit_from_a_signal_handler_writes_the_trace) {
    if (SANITIZED)
        test_skip("sanitizers object to exit() in a handler");
    pid_t child = fork();
    if (!child) {
        (void)signal(SIGSEGV, exit_at_once);
        assert_ok(trace_join("trace.json", 0));
        record("work", 2);
        trace_record(mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        _exit(1);
    }
    await_success(child);
    assert_recorded("work", 2);
}

static void *leave_trace(void *unused) {
    trace_leave();
    return unused;
}

TEST(a_child_forked_while_the_trace_is_written_has_its_own_events) {
    pthread_t thread;
    assert_ok(trace_join("trace.json", 0));
    record("parent", 2);
    int fd = open("trace.json", O_RDWR | O_CLOEXEC);
    struct flock writing = {.l_type = F_WRLCK, .l_start = 1, .l_len = 1};
    assert_int_equal(fcntl(fd, F_OFD_SETLK, &writing), 0);
    assert_int_equal(pthread_create(&thread, NULL, leave_trace, NULL), 0);
    sleep_ms(50); /* until it waits for the file */
    pid_t child = fork();
    close(fd);
    if (!child) {
        assert_ok(trace_join("trace.json", 1));
        record("child", 3);
        trace_leave();
        _exit(0);
    }
    pthread_join(thread, NULL);
    await_success(child);
    assert_recorded("parent", 2);
    assert_recorded("child", 3);
}

TEST(a_trace_that_cannot_be_written_is_refused) {
    struct command job = command_run(WEFT " run -n 1 --trace no/such/file true");
    assert_int_equal(job.status, 1);
    assert_contains(job.err, "cannot write the trace no/such/file: No such file");
    assert_contains(command_run("WEFT_TRACE=. " ACTOR).err, "WEFT_TRACE needs a plain file");
}
