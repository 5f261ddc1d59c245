/* UCC's handles, as the files of this front end see them. A context is a Weft worker, a team is a
 * Weft team, and a request is a persistent collective. Only UCC's own functions are exported. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/queue.h>
#include <weft/weft.h>

#pragma GCC visibility push(default)
#include <ucc/api/ucc.h>
#pragma GCC visibility pop

/* A field of a UCC struct, which holds garbage unless its bit is in the mask. */
#define MASKED(params, bit, field, otherwise)                                                      \
    ((params)->mask & (bit) ? (params)->field : (otherwise))

#define WAIT_SLICE_NS 1000000

/* The names and values that the client has set, as "NAME=value". */
struct options {
    char **entries;
    size_t count;
};

struct ucc_lib_config {
    struct options options;
    bool open_mpi;
};

struct ucc_context_config {
    struct options options;
};

/* Nothing points to it, so it may be finalized before its contexts. */
struct ucc_lib_info {
    struct options options;
    ucc_thread_mode_t thread_mode;
    ucc_coll_sync_type_t sync_type;
    bool open_mpi;
};

struct ucc_context {
    weft_worker *worker; /* NULL once it is destroyed */
    bool threaded;
    bool open_mpi;
    atomic_uint pending;    /* collectives that wait for their callback */
    atomic_uint idle_calls; /* of progress, with none pending */
    atomic_uint references; /* the client's, and each team's and engine's */
    atomic_uint teams_made;
    struct request *spare; /* saves a malloc() for each call; only where there is one thread */
    weft_team *world;      /* the members of its out-of-band allgather, if it has one */
    pthread_mutex_t lock;
    LIST_HEAD(, ucc_team) teams; /* those that are open; under the lock */
    weft_address address;
    ucc_context_type_t type;
    ucc_coll_sync_type_t sync_type;
};

struct ucc_team {
    weft_team *team; /* NULL until it is made, once it is closed, and for a member left out */
    struct ucc_context *context;
    atomic_uint references; /* the client's and each request's */
    atomic_uint users;      /* the client and each pending request; the last closes `team` */
    ucc_status_t status;
    LIST_ENTRY(ucc_team) link;
    bool closed;
    bool foreign; /* it has members of another job, and refuses all collectives */
    int rank, size;
    ucc_post_ordering_t ordering;
    uint64_t outstanding;
    ucc_coll_sync_type_t sync_type;
    atomic_uint inits; /* numbers the collectives where they are posted in any order */

    /* While it is being made: by an allgather if there is a modex, and otherwise by a split. */
    ucc_oob_coll_t oob;
    struct team_modex *modex; /* ours, then everyone's */
    bool gathering;
    void *oob_request;
    weft_op split;
};

/* UCC has no room for an error string, so these write it to standard error. They return the status.
 */
__attribute__((cold, format(printf, 2, 3))) ucc_status_t complain(ucc_status_t status,
                                                                  const char *format, ...);
__attribute__((cold)) ucc_status_t complain_of(weft_status status, const char *error_string);
__attribute__((cold)) ucc_status_t complain_of_null(const char *function);
__attribute__((cold)) ucc_status_t complain_of_memory(void);

ucc_status_t options_copy(struct options *to, const struct options *from);
void options_free(struct options *options);
/* Opens a context with those of the options that are Weft's settings. */
ucc_status_t options_open_context(const struct options *options, weft_context **context);

/* Each gives up one of that count. */
void front_team_release(struct ucc_team *team);
void front_team_stop_using(struct ucc_team *team);
void front_context_release(struct ucc_context *context);
ucc_status_t oob_check(const ucc_oob_coll_t *oob, const char *function);
