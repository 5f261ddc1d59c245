/* Libraries, contexts and teams: the ways to make them, and the orders in which they go. */
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "frontend/ucc/member.h"
#include "support/command.h"

/* ---- The library ---- */

/* The functions that UCC's headers declare: the lines that start with a type and a ucc_ name. */
TEST(the_library_exports_ucc_and_nothing_else) {
    command_require("nm");
    const char *exported = command_ok("nm -D --defined-only " BUILD_DIR "/lib/weft/libucc.so.1 | "
                                      "awk '$2 == \"T\" && $3 !~ /^_/ {print $3}' | sort");
    const char *declared = command_ok(
        "folder=$(sed -n 's|.*-isystem \\([^ ]*\\) .*frontend/ucc/team.c\",*$|\\1|p' " BUILD_DIR
        "/compile_commands.json); cat ${folder:-/usr/include}/ucc/api/*.h | grep -v '^static' | "
        "sed -n 's/^[a-z][a-z_ ]*[ *]\\(ucc_[a-z_]*\\)(.*/\\1/p' | sort");
    assert_contains(declared, "ucc_team_create_from_parent");
    assert_string_equal(exported, declared);
}

TEST(attributes_and_options_can_be_read_back) {
    ucc_lib_h lib = lib_open(NULL, UCC_THREAD_MULTIPLE);
    ucc_lib_attr_t attributes = {.mask = UCC_LIB_ATTR_FIELD_THREAD_MODE |
                                         UCC_LIB_ATTR_FIELD_COLL_TYPES};
    assert_ucc(ucc_lib_get_attr(lib, &attributes));
    assert_int_equal(attributes.thread_mode, UCC_THREAD_MULTIPLE);
    assert_int_equal(attributes.coll_types, 0xffff);
    unsigned version[3];
    ucc_get_version(&version[0], &version[1], &version[2]);
    assert_string_equal(ucc_get_version_string(),
                        test_format("%u.%u.%u", version[0], version[1], version[2]));

    ucc_context_config_h config;
    assert_ucc(ucc_context_config_read(lib, NULL, &config));
    assert_ucc(ucc_context_config_modify(config, NULL, "NODE_LOCAL_ID", "1"));
    assert_ucc(ucc_context_config_modify(config, NULL, "NODE_LOCAL_ID", "2"));
    assert_ucc(ucc_context_config_modify(config, NULL, "WEFT_KEY", "sixteen characters"));
    assert_ucc(ucc_context_config_modify(config, NULL, "WEFT_TRANSPORTS", "pigeon"));
    char text[100] = "";
    FILE *stream = fmemopen(text, sizeof text, "w");
    ucc_context_config_print(config, stream, "Title",
                             UCC_CONFIG_PRINT_CONFIG | UCC_CONFIG_PRINT_HEADER);
    fclose(stream);
    assert_string_equal(
        text, "# Title\nWEFT_INTERFACES=lo\nUCC_NODE_LOCAL_ID=2\nWEFT_TRANSPORTS=pigeon\n");
    warnings_capture();
    ucc_context_h context;
    assert_int_equal(ucc_context_create(lib, &(ucc_context_params_t){0}, config, &context),
                     UCC_ERR_INVALID_PARAM);
    assert_contains(warnings(), "WEFT_TRANSPORTS");
    ucc_context_config_release(config);
    assert_ucc(ucc_finalize(lib));
}

static void connect_as_told(int rank, void *board) {
    ucc_lib_h lib = lib_open(NULL, UCC_THREAD_SINGLE);
    ucc_oob_coll_t oob = board_oob(board, rank, 2);
    struct member member = {.context = context_open(lib, NULL)};
    member.team = team_open(member.context,
                            (ucc_team_params_t){.mask = UCC_TEAM_PARAM_FIELD_OOB, .oob = oob});
    int log = open("log", O_WRONLY | O_CREAT | O_APPEND, 0600);
    int saved = dup(STDERR_FILENO);
    dup2(log, STDERR_FILENO);
    int64_t sum = sum_over(&member, 1);
    dup2(saved, STDERR_FILENO);
    assert_int_equal(sum, 2);
    assert_ucc(ucc_team_destroy(member.team));
    assert_ucc(ucc_context_destroy(member.context));
    assert_ucc(ucc_finalize(lib));
}

TEST(the_variables_of_ucx_choose_the_path) {
    unsetenv("WEFT_LOG");
    setenv("UCX_TLS", "tcp,self", 1);
    setenv("UCX_NET_DEVICES", "lo,mlx5_0:1", 1);
    setenv("UCX_LOG_LEVEL", "info", 1);
    ranks_run(2, connect_as_told, board_new());
    assert_contains(command_ok("cat log"), "is connected over tcp");
}

TEST(a_fatal_log_level_of_ucx_silences_warnings) {
    warnings_capture();
    setenv("UCX_LOG_LEVEL", "fatal", 1);
    assert_int_equal(ucc_finalize(NULL), UCC_ERR_INVALID_PARAM);
    assert_string_equal(warnings(), "");
    setenv("WEFT_LOG", "warn", 1);
    assert_int_equal(ucc_context_destroy(NULL), UCC_ERR_INVALID_PARAM);
    assert_contains(warnings(), "NULL");
}

/* The best of several, each in a new process, since the machine may be busy. */
TEST(a_library_a_context_and_a_team_take_under_10_ms) {
    if (SANITIZED)
        test_skip("a sanitizer slows the start");
    double *seconds = test_alloc_shared(sizeof *seconds);
    *seconds = 1;
    for (int tries = 0; tries < 200 && *seconds >= 0.01; tries++) {
        ucc_oob_coll_t oob = board_oob(board_new(), 0, 1);
        pid_t child = fork();
        if (!child) {
            double start = now_seconds();
            team_open(context_open(lib_open(NULL, UCC_THREAD_SINGLE), NULL),
                      (ucc_team_params_t){.mask = UCC_TEAM_PARAM_FIELD_OOB, .oob = oob});
            *seconds = now_seconds() - start;
            _exit(0);
        }
        waitpid(child, NULL, 0);
    }
    if (*seconds >= 0.01)
        test_fail("it took %.1f ms", *seconds * 1e3);
}

static void map_memory(struct member *member) {
    int64_t value = 1;
    ucc_mem_map_params_t params = {&(ucc_mem_map_t){&value, sizeof value}, 1};
    size_t size;
    ucc_mem_map_mem_h own;
    assert_ucc(ucc_mem_map(member->context, UCC_MEM_MAP_MODE_EXPORT, &params, &size, &own));
    ucc_mem_map_mem_h copy = malloc(size);
    assert_non_null(copy);
    memcpy(copy, own, size);
    assert_ucc(ucc_mem_map(member->context, UCC_MEM_MAP_MODE_IMPORT, &params, &size, &copy));
    ucc_coll_args_t args = sum_args(&value);
    args.mask |= UCC_COLL_ARGS_FIELD_MEM_MAP_DST_MEMH;
    args.dst_memh.local_memh = own;
    run(member, args);
    assert_int_equal(value, 2);
    assert_ucc(ucc_mem_unmap(&own));
    assert_ucc(ucc_mem_unmap(&copy));
    assert_true(!own && !copy);
}

TEST(memory_handles_are_exported_and_imported) {
    members_run(2, UCC_THREAD_SINGLE, map_memory);
}

/* ---- Teams ---- */

/* Checks a team of ranks 3 and 1, or 2 and 0, in that order, and destroys it. */
static void check_half(const struct member *member, ucc_team_h team) {
    ucc_team_attr_t attributes = {.mask = UCC_TEAM_ATTR_FIELD_EP | UCC_TEAM_ATTR_FIELD_SIZE};
    assert_ucc(ucc_team_get_attr(team, &attributes));
    assert_int_equal(attributes.size, 2);
    assert_int_equal(attributes.ep, member->rank < 2);
    struct member half = {.context = member->context, .team = team};
    assert_int_equal(sum_over(&half, member->rank), member->rank % 2 ? 4 : 2);
    assert_ucc(ucc_team_destroy(team));
}

static uint64_t look_up(uint64_t rank, void *list) {
    return ((uint64_t *)list)[rank];
}

static struct board *boards[8];

static void make_halves(struct member *member) {
    int odd = member->rank % 2;
    uint64_t wide[2] = {2 + odd, odd};
    uint32_t narrow[2] = {2 + odd, odd};
    const ucc_ep_map_t maps[] = {{UCC_EP_MAP_STRIDED, 2, .strided = {2 + odd, -2}},
                                 {UCC_EP_MAP_ARRAY, 2, .array = {wide, 8}},
                                 {UCC_EP_MAP_ARRAY, 2, .array = {narrow, 4}},
                                 {UCC_EP_MAP_CB, 2, .cb = {look_up, wide}}};
    ucc_team_params_t params = {.mask = UCC_TEAM_PARAM_FIELD_EP_MAP | UCC_TEAM_PARAM_FIELD_ID,
                                .id = 5};
    for (size_t at = 0; at < COUNT_OF(maps); at++) {
        params.ep_map = maps[at];
        check_half(member, team_open(member->context, params));
    }
    params =
        (ucc_team_params_t){.mask = UCC_TEAM_PARAM_FIELD_EP_LIST | UCC_TEAM_PARAM_FIELD_TEAM_SIZE,
                            .ep_list = wide,
                            .team_size = 2};
    check_half(member, team_open(member->context, params));
    params = (ucc_team_params_t){.mask = UCC_TEAM_PARAM_FIELD_OOB,
                                 .oob = board_oob(boards[odd], member->rank < 2, 2)};
    check_half(member, team_open(member->context, params));
    for (int colour = 0; colour < 2; colour++) {
        ucc_team_h team;
        assert_ucc(
            ucc_team_create_from_parent(member->rank < 2, odd == colour, member->team, &team));
        team_await(team);
        if (odd == colour)
            check_half(member, team);
        else
            assert_ucc(ucc_team_destroy(team));
    }
}

static void make_boards(void) {
    for (size_t at = 0; at < COUNT_OF(boards); at++)
        boards[at] = board_new();
}

TEST(teams_are_made_in_every_way) {
    make_boards();
    members_run(4, UCC_THREAD_SINGLE, make_halves);
}

/* Both members end the making of their own rank's team first. */
static void cross_two_teams(struct member *member) {
    struct member twins[2] = {*member, *member};
    ucc_oob_coll_t oobs[2];
    for (int at = 0; at < 2; at++) {
        int which = at ^ member->rank;
        oobs[which] = board_oob(boards[which], member->rank, 2);
        ucc_team_params_t params = {.mask = UCC_TEAM_PARAM_FIELD_OOB, .oob = oobs[which]};
        assert_ucc(ucc_team_create_post(&member->context, 1, &params, &twins[which].team));
    }
    assert_int_equal(ucc_team_create_test(twins[!member->rank].team), UCC_INPROGRESS);
    ranks_meet();
    team_await(twins[member->rank].team);
    team_await(twins[!member->rank].team);
    int64_t values[2] = {1, 10};
    ucc_coll_req_h requests[2];
    for (int at = 0; at < 2; at++)
        requests[at] = start(&twins[at], sum_args(&values[at]));
    for (int at = 0; at < 2; at++) {
        assert_ucc(finish(member, requests[at]));
        assert_ucc(ucc_team_destroy(twins[at].team));
    }
    assert_true(values[0] == 2 && values[1] == 20);
}

TEST(teams_of_the_same_members_may_be_finished_in_any_order) {
    make_boards();
    members_run(2, UCC_THREAD_SINGLE, cross_two_teams);
}

static ucc_status_t fail_to_gather(void *request) {
    (void)request;
    return UCC_ERR_NO_RESOURCE;
}

TEST(open_mpi_gets_a_team_that_spans_jobs_and_no_collective_on_it) {
    ucc_lib_h lib = lib_open("OMPI", UCC_THREAD_SINGLE);
    ucc_oob_coll_t oob = board_oob(board_new(), 0, 1);
    ucc_context_h context = context_open(lib, &oob);
    for (int64_t stride = 0; stride < 2; stride++) {
        ucc_team_h team = team_open(
            context,
            (ucc_team_params_t){.mask = UCC_TEAM_PARAM_FIELD_EP_MAP,
                                .ep_map = {UCC_EP_MAP_STRIDED, 2, .strided = {0, stride}}});
        assert_int_equal(ucc_collective_init(&(ucc_coll_args_t){.coll_type = UCC_COLL_TYPE_BARRIER},
                                             &(ucc_coll_req_h){0}, team),
                         UCC_ERR_NOT_SUPPORTED);
        assert_ucc(ucc_team_destroy(team));
    }
    assert_ucc(ucc_context_destroy(context));
    assert_ucc(ucc_finalize(lib));
}

static void make_bad_teams(struct member *member) {
    const struct {
        ucc_team_params_t params;
        const char *words;
    } cases[] = {
        {{0}, "give the team an oob"},
        {{.mask = UCC_TEAM_PARAM_FIELD_OOB}, "all three"},
        {{.mask = UCC_TEAM_PARAM_FIELD_EP_MAP, .ep_map = {.type = UCC_EP_MAP_FULL, .ep_num = 2}},
         "does not fit"},
        {{.mask = UCC_TEAM_PARAM_FIELD_EP_MAP,
          .ep_map = {UCC_EP_MAP_STRIDED, 1, .strided = {4, 1}}},
         "to none of"},
        {{.mask = UCC_TEAM_PARAM_FIELD_EP_MAP | UCC_TEAM_PARAM_FIELD_TEAM_SIZE,
          .team_size = 3,
          .ep_map = {.type = UCC_EP_MAP_FULL, .ep_num = 1}},
         "says otherwise"},
    };
    warnings_capture();
    ucc_team_h team;
    ucc_lib_h lib = lib_open(NULL, UCC_THREAD_SINGLE);
    ucc_oob_coll_t alone = board_oob(board_new(), 0, 1);
    ucc_context_h plain = context_open(lib, &alone);
    for (size_t at = 0; at < COUNT_OF(cases); at++) {
        assert_int_equal(ucc_team_create_post(&plain, 1, &cases[at].params, &team),
                         UCC_ERR_INVALID_PARAM);
        assert_contains(warnings(), cases[at].words);
    }
    assert_ucc(ucc_context_destroy(plain));
    assert_ucc(ucc_finalize(lib));
    ucc_team_params_t params = {.mask = UCC_TEAM_PARAM_FIELD_OOB,
                                .oob = board_oob(board_new(), 0, 2)};
    params.oob.req_test = fail_to_gather;
    assert_ucc(ucc_team_create_post(&member->context, 1, &params, &team));
    assert_int_equal(ucc_team_create_test(team), UCC_ERR_NO_RESOURCE);
    assert_ucc(ucc_team_destroy(team));
    ucc_context_params_t failing = {.mask = UCC_CONTEXT_PARAM_FIELD_OOB, .oob = params.oob};
    ucc_context_h context;
    assert_int_equal(ucc_context_create(member->lib, &failing, NULL, &context),
                     UCC_ERR_NO_RESOURCE);
}

TEST(bad_teams_get_a_sentence) {
    members_run(1, UCC_THREAD_SINGLE, make_bad_teams);
}

/* ---- Many contexts ---- */

enum { THREADS = 4, ROUNDS = 6 };

struct maker {
    pthread_t thread;
    ucc_lib_h shared_lib;
    int rank, index;
};

/* Odd threads have a library of their own, and their contexts no oob. Some rounds leave a request
 * pending that the other member never joins. */
static void make_and_destroy(const struct maker *maker) {
    bool own = maker->index % 2;
    struct member member = {.lib = own ? lib_open(NULL, UCC_THREAD_SINGLE) : maker->shared_lib};
    ucc_oob_coll_t oob = board_oob(boards[maker->index], maker->rank, 2);
    member.context = context_open(member.lib, own ? NULL : &oob);
    member.team = team_open(member.context,
                            (ucc_team_params_t){.mask = UCC_TEAM_PARAM_FIELD_OOB, .oob = oob});
    assert_int_equal(sum_over(&member, maker->index), 2 * maker->index);

    int64_t value = 0;
    ucc_coll_args_t args = sum_args(&value);
    args.mask |= UCC_COLL_ARGS_FIELD_TAG;
    args.tag = maker->rank;
    ucc_coll_req_h request;
    assert_ucc(ucc_collective_init(&args, &request, member.team));
    bool posted = random_below(2);
    if (posted)
        ucc_collective_post(request);
    uint64_t first = random_below(3);
    uint64_t step = 1 + random_below(2);
    for (uint64_t at = 0; at < 3; at++) {
        uint64_t which = (first + at * step) % 3;
        if (which == 0)
            assert_ucc(ucc_team_destroy(member.team));
        else if (which == 1)
            assert_ucc(ucc_context_destroy(member.context));
        else if (own)
            assert_ucc(ucc_finalize(member.lib));
    }
    assert_true(!posted || ucc_collective_test(request) < UCC_OK);
    assert_ucc(ucc_collective_finalize(request));
}

static void *make_many(void *argument) {
    const struct maker *maker = argument;
    random_seed(test_seed() * 100 + maker->rank * THREADS + maker->index);
    for (int round = 0; round < ROUNDS; round++)
        make_and_destroy(maker);
    return NULL;
}

static void run_makers(int rank, void *unused) {
    (void)unused;
    setenv("WEFT_LOG", "off", 1);
    ucc_lib_h lib = lib_open(NULL, UCC_THREAD_MULTIPLE);
    struct maker makers[THREADS];
    for (int at = 0; at < THREADS; at++) {
        makers[at] = (struct maker){.shared_lib = lib, .rank = rank, .index = at};
        assert_int_equal(pthread_create(&makers[at].thread, NULL, make_many, &makers[at]), 0);
    }
    for (int at = 0; at < THREADS; at++)
        pthread_join(makers[at].thread, NULL);
    assert_ucc(ucc_finalize(lib));
}

static const char *const transports[] = {"shm", "tcp"};

TEST_EACH(threads_make_and_destroy_contexts_in_any_order, transports) {
    make_boards();
    ranks_run(2, run_makers, NULL);
}

/* ---- The tool ---- */

TEST(weft_exec_chooses_it_for_open_mpi) {
    if (access(BUILD_DIR "/lib/weft/libucp.so.0", R_OK))
        test_skip("weft exec needs libucp, which was left out of this build");
    const char *variables =
        command_ok("OMPI_MCA_coll_ucc_cts=^ " BUILD_DIR "/bin/weft exec --print");
    assert_contains(variables, "/lib/weft/libucc.so.1");
    assert_contains(variables, "OMPI_MCA_coll_ucc_enable='1'");
    assert_null(strstr(variables, "coll_ucc_cts"));
}
