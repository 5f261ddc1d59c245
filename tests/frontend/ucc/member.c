#include "frontend/ucc/member.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* ---- The allgather ---- */

/* A member is at most one round ahead of another, so two slots are enough. */
struct seat {
    struct board *board;
    int size;
    atomic_uint round;
    void *all;
    size_t length;
    uint8_t slots[2][128];
};

struct board {
    struct seat seats[MEMBERS_MOST];
};

struct board *board_new(void) {
    return test_alloc_shared(sizeof(struct board));
}

static ucc_status_t gather_start(void *mine, void *all, size_t length, void *info, void **request) {
    struct seat *seat = *request = info;
    assert_null(seat->all);
    assert_true(length <= sizeof seat->slots[0]);
    seat->all = all;
    seat->length = length;
    memcpy(seat->slots[(seat->round + 1) % 2], mine, length);
    seat->round++;
    return UCC_OK;
}

static ucc_status_t gather_test(void *request) {
    struct seat *seat = request;
    for (int rank = 0; rank < seat->size; rank++) {
        const struct seat *other = &seat->board->seats[rank];
        if (other->round < seat->round)
            return UCC_INPROGRESS;
        memcpy((char *)seat->all + rank * seat->length, other->slots[seat->round % 2],
               seat->length);
    }
    return UCC_OK;
}

static ucc_status_t gather_free(void *request) {
    ((struct seat *)request)->all = NULL;
    return UCC_OK;
}

ucc_oob_coll_t board_oob(struct board *board, int rank, int size) {
    struct seat *seat = &board->seats[rank];
    seat->board = board;
    seat->size = size;
    return (ucc_oob_coll_t){gather_start, gather_test, gather_free, seat, size, rank};
}

/* ---- Objects. Fields outside the masks hold garbage, as they do in PyTorch. ---- */

ucc_lib_h lib_open(const char *prefix, ucc_thread_mode_t mode) {
    ucc_lib_params_t params;
    memset(&params, 0xa5, sizeof params);
    params.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE;
    params.thread_mode = mode;
    ucc_lib_config_h config;
    ucc_lib_h lib;
    assert_ucc(ucc_lib_config_read(prefix, NULL, &config));
    if (!getenv("UCX_NET_DEVICES"))
        assert_ucc(ucc_lib_config_modify(config, "WEFT_INTERFACES", "lo"));
    if (test_variant())
        assert_ucc(ucc_lib_config_modify(config, "WEFT_TRANSPORTS", test_variant()));
    assert_ucc(ucc_init(&params, config, &lib));
    ucc_lib_config_release(config);
    return lib;
}

ucc_context_h context_open(ucc_lib_h lib, const ucc_oob_coll_t *oob) {
    ucc_context_params_t params;
    memset(&params, 0xa5, sizeof params);
    params.mask = oob ? UCC_CONTEXT_PARAM_FIELD_OOB : 0;
    if (oob)
        params.oob = *oob;
    ucc_context_config_h config;
    ucc_context_h context;
    assert_ucc(ucc_context_config_read(lib, NULL, &config));
    assert_ucc(ucc_context_config_modify(config, NULL, "ESTIMATED_NUM_EPS", "4"));
    assert_ucc(ucc_context_create(lib, &params, config, &context));
    ucc_context_config_release(config);
    return context;
}

ucc_team_h team_await(ucc_team_h team) {
    ucc_status_t status;
    while ((status = ucc_team_create_test(team)) == UCC_INPROGRESS)
        sched_yield();
    assert_ucc(status);
    return team;
}

ucc_team_h team_open(ucc_context_h context, ucc_team_params_t params) {
    ucc_team_h team;
    assert_ucc(ucc_team_create_post(&context, 1, &params, &team));
    return team_await(team);
}

struct job {
    struct board *board;
    ucc_thread_mode_t mode;
    void (*body)(struct member *member);
};

static void be_member(int rank, void *arg) {
    const struct job *job = arg;
    struct member member = {rank, ranks_count(), .lib = lib_open("OMPI", job->mode)};
    ucc_oob_coll_t oob = board_oob(job->board, rank, member.size);
    member.context = context_open(member.lib, &oob);
    member.team = team_open(
        member.context,
        (ucc_team_params_t){.mask = UCC_TEAM_PARAM_FIELD_EP_MAP | UCC_TEAM_PARAM_FIELD_EP |
                                    UCC_TEAM_PARAM_FIELD_EP_RANGE | UCC_TEAM_PARAM_FIELD_ID,
                            .ep = rank,
                            .ep_map = {.type = UCC_EP_MAP_FULL, .ep_num = member.size}});
    job->body(&member);
    assert_ucc(ucc_team_destroy(member.team));
    assert_ucc(ucc_context_destroy(member.context));
    assert_ucc(ucc_finalize(member.lib));
}

void members_run(int count, ucc_thread_mode_t mode, void (*body)(struct member *member)) {
    ranks_run(count, be_member, &(struct job){board_new(), mode, body});
}

/* ---- Requests ---- */

ucc_coll_buffer_info_t info_of(void *buffer, uint64_t count, ucc_datatype_t type) {
    return (ucc_coll_buffer_info_t){buffer, count, type, UCC_MEMORY_TYPE_UNKNOWN};
}

ucc_coll_args_t sum_args(int64_t *value) {
    return (ucc_coll_args_t){.mask = UCC_COLL_ARGS_FIELD_FLAGS,
                             .flags = UCC_COLL_ARGS_FLAG_IN_PLACE,
                             .coll_type = UCC_COLL_TYPE_ALLREDUCE,
                             .dst.info = info_of(value, 1, UCC_DT_INT64),
                             .op = UCC_OP_SUM};
}

ucc_coll_req_h start(const struct member *member, ucc_coll_args_t args) {
    ucc_coll_req_h request;
    assert_ucc(ucc_collective_init_and_post(&args, &request, member->team));
    return request;
}

/* ucc_collective_test() is a plain read, which the thread sanitizer would take for a race. */
ucc_status_t await(const struct member *member, ucc_coll_req_h request) {
    ucc_status_t status;
    while ((status = __atomic_load_n(&request->status, __ATOMIC_ACQUIRE)) == UCC_INPROGRESS) {
        assert_ucc(ucc_context_progress(member->context));
        sched_yield();
    }
    return status;
}

ucc_status_t finish(const struct member *member, ucc_coll_req_h request) {
    ucc_status_t status = await(member, request);
    assert_ucc(ucc_collective_finalize(request));
    return status;
}

void run(const struct member *member, ucc_coll_args_t args) {
    assert_ucc(finish(member, start(member, args)));
}

int64_t sum_over(const struct member *member, int64_t value) {
    run(member, sum_args(&value));
    return value;
}

/* ---- Warnings ---- */

static char captured[16384];

/* Failed checks use the stream too, and must still be seen. */
static ssize_t capture(void *cookie, const char *text, size_t size) {
    (void)cookie;
    if (size < 5 || memcmp(text, "weft[", 5) != 0)
        return write(STDERR_FILENO, text, size);
    strncat(captured, text, min_u64(size, sizeof captured - 1 - strlen(captured)));
    return (ssize_t)size;
}

void warnings_capture(void) {
    unsetenv("WEFT_LOG");
    stderr = fopencookie(NULL, "w", (cookie_io_functions_t){.write = capture});
    assert_non_null(stderr);
    setvbuf(stderr, NULL, _IOLBF, 0);
}

const char *warnings(void) {
    return captured;
}
