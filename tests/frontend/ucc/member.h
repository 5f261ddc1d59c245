/* A client of UCC in each of several processes, with an allgather that needs no Weft. */
#pragma once

#include <ucc/api/ucc.h>

#include "support/ranks.h"

enum { MEMBERS_MOST = 8 };

#define assert_ucc(call) assert_int_equal(call, UCC_OK)

/* The shared memory of a series of allgathers. Make it before the ranks are forked. */
struct board;
struct board *board_new(void);
ucc_oob_coll_t board_oob(struct board *board, int rank, int size);

struct member {
    int rank, size;
    ucc_lib_h lib;
    ucc_context_h context;
    ucc_team_h team;
};

/* Runs `body` in each member of a team of all, made as Open MPI makes its own. A variant of the
 * test names the transport. */
void members_run(int count, ucc_thread_mode_t mode, void (*body)(struct member *member));

/* `prefix` is the one of ucc_lib_config_read(). */
ucc_lib_h lib_open(const char *prefix, ucc_thread_mode_t mode);
/* `oob` may be NULL. */
ucc_context_h context_open(ucc_lib_h lib, const ucc_oob_coll_t *oob);
ucc_team_h team_open(ucc_context_h context, ucc_team_params_t params);
ucc_team_h team_await(ucc_team_h team);

ucc_coll_buffer_info_t info_of(void *buffer, uint64_t count, ucc_datatype_t type);
ucc_coll_args_t sum_args(int64_t *value);
ucc_coll_req_h start(const struct member *member, ucc_coll_args_t args);
ucc_status_t await(const struct member *member, ucc_coll_req_h request);
/* Awaits and finalizes. */
ucc_status_t finish(const struct member *member, ucc_coll_req_h request);
void run(const struct member *member, ucc_coll_args_t args);
int64_t sum_over(const struct member *member, int64_t value);

/* Keeps the front end's warnings from now on; and gives all of them so far. */
void warnings_capture(void);
const char *warnings(void);
