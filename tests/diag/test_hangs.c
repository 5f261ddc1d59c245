/* `weft info --pid` and the warning of a long wait, on jobs that hang until they are let go. */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
#include <weft/weft.h>

#include "stage.h"
#include "support/ranks.h"

static const char *const transports[] = {"shm", "tcp"};

static void let_go(struct command *job) {
    command_ok("touch go");
    command_finish(job);
    assert_int_equal(job->status, 0);
}

TEST_EACH(a_hung_job_says_who_has_not_entered, transports) {
    struct command job =
        command_start("WEFT_LOG=warn WEFT_WARN_AFTER=100ms WEFT_TRANSPORTS=%s " WEFT
                      " run -n 4 " ACTOR " absent 2>&1",
                      test_variant());
    /* Only shared memory shows where a member is that makes no progress. */
    const char *who =
        strcmp(test_variant(), "shm") == 0
            ? "(collective 10): ranks 1, 3 have not entered it"
            : "(collective 10): rank 1 has not entered it; rank 3 has not entered it, or";
    const char *answer = ask_until(
        pid_of_rank(&job, 0), test_format("the world: rank 0 of 4 waits in the allreduce %s", who));
    assert_contains(answer, "rank 0, worker ");
    assert_contains(answer, "uses eager messages");
    assert_contains(answer, test_format(", %s: messages sent ", test_variant()));
    answer =
        ask_until(pid_of_rank(&job, 1),
                  "rank 3: its message of 4 bytes with tag 0x66 in space 0 matches no receive");
    assert_contains(answer, "rank 3: a receive with tag 0x77 in space 0 waits for a message");

    command_await_output(&job, "rank 0 of 4 waits in the allreduce (collective 10): rank");
    command_await_output(&job, "rank 2 of 4 waits in the allreduce (collective 10): rank");
    command_await_output(&job, "a receive with tag 0x77");
    sleep_ms(300);
    let_go(&job);
    assert_int_equal(count_of(job.out, "warning: still waiting after 0.1 s"),
                     count_of(job.out, "\n") - 4);
    assert_int_equal(count_of(job.out, "rank 0 of 4 waits in the allreduce"), 1);
    assert_int_equal(count_of(job.out, "a receive with tag 0x77"), 1);
}

TEST(a_launcher_gives_one_summary_of_its_ranks) {
    struct command job = command_start("exec " WEFT " run -n 4 " ACTOR " absent");
    ask_until(pid_of_rank(&job, 1), "a receive with tag 0x77");
    const char *summary = ask_until(job.pid, "waits for ranks 1, 3\n");
    assert_contains(summary, "has 4 ranks on this host");
    assert_contains(summary,
                    test_format("rank 1 (pid %d) waits for rank 3\n", pid_of_rank(&job, 1)));
    assert_contains(summary, "Held up by rank 3\n");
    assert_null(strstr(summary, "circle"));
    let_go(&job);
}

TEST(a_summary_shows_a_circle_of_waits) {
    struct command job = command_start("exec " WEFT " run -n 3 " ACTOR " circle");
    pid_of_rank(&job, 0);
    const char *summary = ask_until(job.pid, "is a deadlock if it stays: rank 0 -> 1 -> 2 -> 0\n");
    assert_null(strstr(summary, "Held up"));
    let_go(&job);
}

TEST(a_program_that_spins_on_progress_answers_and_warns) {
    struct command job =
        command_start("WEFT_LOG=warn WEFT_WARN_AFTER=50ms " WEFT " run -n 2 " ACTOR " spin 2>&1");
    ask_until(pid_of_rank(&job, 0), "any peer: a receive with tag 0x5 in space 0 waits");
    command_await_output(&job, "any peer: a receive with tag 0x5");
    sleep_ms(150);
    let_go(&job);
    assert_int_equal(count_of(job.out, "a receive with tag 0x5"), 1);
}

TEST(an_idle_server_does_not_warn) {
    struct command job =
        command_start("WEFT_LOG=warn WEFT_WARN_AFTER=40ms " WEFT " run -n 2 " ACTOR " serve 2>&1");
    ask_until(pid_of_rank(&job, 0), "a receive with tag 0x5");
    sleep_ms(200);
    let_go(&job);
    assert_int_equal(count_of(job.out, "a receive with tag 0x5"), 0);
}

static void count_fact(void *user, const weft_fact *fact) {
    *(int *)user += fact->kind == WEFT_FACT_WORKER && fact->active;
}

/* ThreadSanitizer is the judge of this one. */
static void ask_or_work(int rank, void *arg) {
    _Atomic bool *enough = arg;
    weft_team *world = NULL;
    assert_ok(rank ? WEFT_OK : weft_join(NULL, &world));
    ranks_meet();
    for (int answers = 0; rank && answers < 30;)
        assert_ok(weft_process_describe(ranks_pid(0), count_fact, &answers));
    if (rank)
        *enough = true;
    for (uint64_t word = 0, got = 0; !*enough; word++) {
        assert_ok(weft_send(weft_team_peer(world, 0), &word, sizeof word, word, NULL));
        assert_ok(weft_recv(weft_team_worker(world), NULL, &got, sizeof got, word, NULL));
        assert_int_equal(got, word);
    }
    weft_leave(world);
}

TEST(asking_does_not_disturb_a_busy_worker) {
    ranks_run(2, ask_or_work, test_alloc_shared(1));
}

static void ask_as_another_user(int rank, void *arg) {
    weft_team *world = NULL;
    const weft_join_args *args = WEFT_ARGS(weft_join_args, .flags = WEFT_PROGRESS_THREAD);
    assert_ok(rank ? WEFT_OK : weft_join(args, &world));
    ranks_meet();
    if (rank) {
        /* The process must refuse by itself, whatever the asking side checks. */
        struct sockaddr_un name = {.sun_family = AF_UNIX};
        const char *text = test_format("weft-info-%d-0", ranks_pid(0));
        int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
        memcpy(name.sun_path + 1, text, strlen(text));
        assert_int_equal(seteuid(65534), 0);
        assert_status(weft_process_describe(ranks_pid(0), count_fact, arg), WEFT_ERR_DENIED);
        assert_int_equal(connect(fd, (struct sockaddr *)&name, (socklen_t)(3 + strlen(text))), 0);
        assert_int_equal(recv(fd, &name, sizeof name, 0), 0);
        assert_int_equal(seteuid(0), 0);
        assert_ok(weft_process_describe(ranks_pid(0), count_fact, arg));
        assert_int_equal(*(int *)arg, 1);
    }
    ranks_meet();
    weft_leave(world);
}

TEST(another_user_gets_no_answer) {
    if (seteuid(65534) || seteuid(0))
        test_skip("only root can become another user");
    ranks_run(2, ask_as_another_user, &(int){0});
}
