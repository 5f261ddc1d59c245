/* Which way a process takes by its environment, and what it says when that is incomplete. */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "boot/meeting.h"
#include "support/isolate.h"
#include "support/ranks.h"

/* Leaves only these "NAME=value" words, and the test's home. */
static void set_environment(const char *words) {
    clearenv();
    setenv("HOME", test_folder(), 1);
    char *rest = test_format("%s", words);
    for (char *word; (word = strtok_r(rest, " ", &rest));)
        putenv(word);
}

TEST(a_lone_process_is_a_job_of_one_and_makes_no_key_file) {
    static const char *const lone[] = {
        "",
        "WEFT_RANK=0 WEFT_SIZE=1",
        "WEFT_RANK=0 WEFT_SIZE=1 WEFT_MEET=127.0.0.1:1",
        "RANK=3",
        "SLURM_PROCID=0 SLURM_NTASKS=4", /* a batch script */
        "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
        "RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT=29500",
    };
    for (size_t i = 0; i < COUNT_OF(lone); i++) {
        set_environment(lone[i]);
        assert_ok(find_as(0, 1));
    }
    assert_int_not_equal(access(".config/weft", F_OK), 0);
}

TEST(incomplete_and_bad_settings_are_explained) {
    static const char *const cases[][2] = {
        {"WEFT_RANK=1", "WEFT_SIZE is not set"},
        {"WEFT_SIZE=2 WEFT_MEET=localhost:1", "WEFT_RANK is not set"},
        {"WEFT_MEET=localhost:1", "WEFT_RANK and WEFT_SIZE are not"},
        {"WEFT_RANK=1 WEFT_SIZE=2", "set WEFT_MEET=host:port"},
        {"WEFT_RANK=1 WEFT_SIZE=2 WEFT_MEET=localhost", "names no port"},
        {"WEFT_RANK=1 WEFT_SIZE=2 WEFT_MEET=localhost:0", "names no port"},
        {"WEFT_RANK=1 WEFT_SIZE=2 WEFT_MEET=localhost:70000", "up to 65535"},
        {"RANK=2 WORLD_SIZE=2", "ranks count from 0 to 1"},
        {"RANK=0 WORLD_SIZE=0", "WORLD_SIZE is 0"},
        {"RANK=x WORLD_SIZE=2", "RANK is \"x\""},
        {"RANK=1 WORLD_SIZE=2", "MASTER_ADDR"},
        {"RANK=1 WORLD_SIZE=2 MASTER_ADDR=localhost", "MASTER_PORT is not"},
        {"SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", "--mpi=pmi2"},
        {"OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", "PMIX_"},
        {"PMI_RANK=1 PMI_SIZE=2", "PMI_FD"},
        {"PMI_RANK=1 PMI_SIZE=2 PMI_FD=999", "no open socket"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        set_environment(cases[i][0]);
        assert_not_found(0, 1, WEFT_ERR_INVALID, cases[i][1]);
    }
    set_environment("PMI_PORT=localhost:1 PMI_ID=0");
    assert_not_found(0, 1, WEFT_ERR_UNSUPPORTED, "-pmi-port");
}

static void find_by_variable(int rank, void *name) {
    set_number(name, rank);
    assert_ok(find_as(rank, ranks_count()));
}

TEST(torchruns_variables_come_before_those_of_a_launcher_around_it) {
    isolate_network();
    set_environment("TORCHELASTIC_RUN_ID=none WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT=29500 "
                    "PMIX_NAMESPACE=outer PMI_FD=999 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1");
    ranks_run(3, find_by_variable, "RANK");
}

TEST(the_meetings_port_is_never_pytorchs) {
    static const char *const ports[][2] = {{"29500", "127.0.0.1:19500"},
                                           {"12355", "127.0.0.1:22355"}};
    isolate_network();
    for (size_t i = 0; i < COUNT_OF(ports); i++) {
        set_environment(test_format(
            "RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=%s WEFT_JOIN_TIMEOUT=0.01",
            ports[i][0]));
        assert_not_found(1, 2, WEFT_ERR_TIMEOUT, ports[i][1]);
    }
}

TEST(weft_meet_completes_a_plain_srun) {
    set_environment("SLURM_STEP_NUM_TASKS=3");
    meeting_reserve();
    ranks_run(3, find_by_variable, "SLURM_PROCID");
}

/* ---- A stand-in for a PMI launcher, whose answers are all written beforehand ---- */

#define GREETING "cmd=response_to_init rc=0\ncmd=my_kvsname kvsname=space\n"
#define PUT GREETING "cmd=put_result rc=0\n"
#define PUBLISHED PUT "cmd=publish_result info=ok\n"

static int launcher_answers(const char *answers) {
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), 0);
    assert_int_equal(write(ends[0], answers, strlen(answers)), strlen(answers));
    set_environment(test_format("PMI_FD=%d PMI_RANK=0 PMI_SIZE=2", ends[1]));
    return ends[0];
}

TEST(a_pmi_launcher_that_hangs_up_is_noticed) {
    shutdown(launcher_answers(PUBLISHED), SHUT_WR);
    assert_not_found(0, 2, WEFT_ERR_PEER_LOST, "the launcher hung up");
    assert_not_found(0, 2, WEFT_ERR_CLOSED, "after a failed one");
}

TEST(a_refused_put_does_not_show_the_address) {
    launcher_answers(GREETING "cmd=put_result rc=-1\n");
    assert_not_found(0, 2, WEFT_ERR_REJECTED, "request cmd=put;");
}

TEST(a_value_that_is_no_card_is_refused) {
    launcher_answers(PUBLISHED "cmd=barrier_out\ncmd=get_result rc=0 value=00ff\n");
    assert_not_found(0, 2, WEFT_ERR_MISMATCH, "rank 1 left no address");
}

TEST(a_launcher_without_names_blames_no_rank) {
    launcher_answers(PUT "cmd=publish_result rc=-1\n");
    setenv("WEFT_JOIN_TIMEOUT", "0.1", 1);
    assert_not_found(0, 2, WEFT_ERR_TIMEOUT, "some rank did not join");
}
