/* A request's life. Checks are made at init, since a client that falls back to another library on a
 * refusal needs it before anything is sent; those of a direct request end at its post. Once its
 * status is published, a request is the client's: another thread, or its own callback, may finalize
 * it. */
#include <stdlib.h>

#include "frontend/ucc/request.h"

enum { BRIEF_POLLS = 64 };

static ucc_status_t request_status(const struct request *request) {
    return __atomic_load_n(&request->public.status, __ATOMIC_ACQUIRE);
}

/* Pairs with the client's read in ucc_collective_test(). */
static void request_publish(struct request *request, ucc_status_t status) {
    __atomic_store_n(&request->public.status, status, __ATOMIC_RELEASE);
}

static void add_alone(atomic_uint *count, unsigned change) {
    atomic_store_explicit(count, atomic_load_explicit(count, memory_order_relaxed) + change,
                          memory_order_relaxed);
}

static void count(const struct ucc_context *context, atomic_uint *counter, unsigned change) {
    if (context->threaded)
        atomic_fetch_add(counter, change);
    else
        add_alone(counter, change);
}

/* A request may outlive the client's team and context. Most of it is the op's inside, which needs
 * no clearing. */
static struct request *request_new(struct ucc_team *team) {
    struct ucc_context *context = team->context;
    struct request *request = context->spare ? context->spare : malloc(sizeof *request);
    if (!request)
        return NULL;
    request->context = context;
    request->team = team;
    request->returns = !context->threaded;
    if (request->returns)
        context->spare = NULL;
    count(context, &team->references, 1);
    return request;
}

static inline void request_give_back(struct request *request) {
    struct ucc_team *team = request->team;
    if (request->returns && !request->context->spare && team->team) {
        request->context->spare = request;
        add_alone(&team->references, -1U);
        return;
    }
    free(request);
    front_team_release(team);
}

static void count_in(struct ucc_team *team) {
    count(team->context, &team->context->pending, 1);
    count(team->context, &team->users, 1);
}

/* The team, and with it the context, may be gone afterwards. */
static void count_out(struct ucc_team *team) {
    count(team->context, &team->context->pending, -1U);
    front_team_stop_using(team);
}

/* ---- Refusing ---- */

ucc_status_t request_refuse(struct ucc_team *team, ucc_status_t status) {
    if (team)
        weft_team_fail(team->team, ucc_status_string(status));
    return status;
}

static void placeholder_ended(weft_op *op) {
    struct ucc_team *team = op->user;
    free(op);
    count_out(team);
}

/* For a refusal after which the client takes another library, as it may at every member. An empty
 * allreduce, which no request ever posts, takes the call's place: it fails the team unless all
 * members post one. */
static __attribute__((cold)) void post_placeholder(struct ucc_team *team, weft_subset subset) {
    weft_op *op = calloc(1, sizeof *op);
    if (!op) {
        (void)request_refuse(team, UCC_ERR_NO_MEMORY);
        return;
    }
    op->callback = placeholder_ended;
    op->user = team;
    count_in(team);
    weft_status status = weft_collective_with(
        team->team,
        WEFT_ARGS(weft_collective_args, .kind = WEFT_ALLREDUCE, .type = WEFT_U8,
                  .reduction = WEFT_SUM, .subset = subset, .memory = WEFT_MEMORY_HOST),
        op);
    if (status == WEFT_ERR_INVALID)
        (void)request_refuse(team, UCC_ERR_INVALID_PARAM);
    if (status != WEFT_PENDING)
        placeholder_ended(op);
}

/* ---- Ending ---- */

static inline ucc_status_t request_outcome(struct request *request) {
    if (request->op.status != WEFT_OK)
        return complain_of(request->op.status, weft_op_error(&request->op));
    ucc_status_t status = request->reduce_status;
    for (int at = 0; at < 2 && status == UCC_OK; at++)
        if (request->stages[at] && request->stages[at]->written)
            status = stage_unpack(request->stages[at]);
    return status;
}

/* The status comes first: whoever destroys the team waits for the count, and then looks at it. */
static void request_end(struct request *request, ucc_status_t status, bool counted) {
    ucc_coll_callback_t callback = request->callback;
    struct ucc_team *team = request->team;
    request_publish(request, status);
    if (counted)
        count_out(team);
    if (callback.cb)
        callback.cb(callback.data, status);
}

static void collective_ended(weft_op *op) {
    struct request *request = op->user;
    request_end(request, request_outcome(request), true);
}

static __attribute__((noinline)) void request_free(struct request *request) {
    if (request->collective)
        weft_collective_free(request->collective);
    if (request->stages[0] || request->stages[1] || request->lists[0] || request->lists[1]) {
        free(request->lists[0]);
        free(request->lists[1]);
        free(request->stages[0]);
        free(request->stages[1]);
    }
    request_give_back(request);
}

ucc_status_t ucc_collective_finalize(ucc_coll_req_h request) {
    if (!request)
        return complain_of_null(__func__);
    if (request_status((struct request *)request) == UCC_INPROGRESS)
        return complain(UCC_ERR_INVALID_PARAM, "ucc_collective_finalize: the request is in "
                                               "progress; make progress until it has ended");
    if (((struct request *)request)->direct)
        request_give_back((struct request *)request);
    else
        request_free((struct request *)request);
    return UCC_OK;
}

/* ---- Beginning ---- */

/* Weft takes 0 for no deadline, and that also serves for one that is centuries away. */
static uint64_t nanoseconds(double seconds) {
    return seconds < 1e10 ? (uint64_t)(seconds * 1e9) + 1 : 0;
}

ucc_status_t ucc_collective_init(ucc_coll_args_t *coll_args, ucc_coll_req_h *request,
                                 ucc_team_h team) {
    if (!coll_args || !request || !team)
        return request_refuse(team, complain_of_null(__func__));
    if (team->status != UCC_OK || !team->team)
        return team->foreign ? UCC_ERR_NOT_SUPPORTED
                             : complain(UCC_ERR_INVALID_PARAM,
                                        "ucc_collective_init: the team has not been made; "
                                        "call ucc_team_create_test until it succeeds");
    uint64_t flags = MASKED(coll_args, UCC_COLL_ARGS_FIELD_FLAGS, flags, 0);
    bool timed = flags & UCC_COLL_ARGS_FLAG_TIMEOUT;
    if (timed && !(coll_args->timeout >= 0))
        return request_refuse(
            team, complain(UCC_ERR_INVALID_PARAM,
                           "ucc_collective_init: the timeout is %g; give seconds, 0 or more",
                           coll_args->timeout));
    struct request *made = request_new(team);
    if (!made)
        return request_refuse(team, complain_of_memory());
    made->public.status = UCC_OPERATION_INITIALIZED;
    made->persistent = flags & UCC_COLL_ARGS_FLAG_PERSISTENT;
    made->awaited = (flags & UCC_COLL_ARGS_HINT_OPTIMIZE_LATENCY) &&
                    !(coll_args->mask & UCC_COLL_ARGS_FIELD_CB);
    made->collective = NULL;
    made->direct = false;
    made->callback = MASKED(coll_args, UCC_COLL_ARGS_FIELD_CB, cb, (ucc_coll_callback_t){0});
    made->stages[0] = made->stages[1] = NULL;
    made->lists[0] = made->lists[1] = NULL;
    made->reduce_status = UCC_OK;
    made->op.callback = collective_ended;
    made->op.user = made;
    made->op.timeout_ns = timed ? nanoseconds(coll_args->timeout) : 0;
    ucc_status_t status = request_prepare(made, team, coll_args);
    if (status == UCC_OK) {
        *request = &made->public;
        return UCC_OK;
    }
    if (status == UCC_ERR_NOT_SUPPORTED)
        post_placeholder(team, made->call.subset);
    else
        (void)request_refuse(team, status);
    request_free(made);
    return status;
}

/* A blocking MPI call would poll all of MPI's other sources between our polls, and when cores are
 * short each of them yields. The bound is for members that wait for those sources to move. */
static void poll_briefly(struct ucc_context *context) {
    for (int polls = 0; polls < BRIEF_POLLS; polls++) {
        weft_progress(context->worker);
        if (!atomic_load_explicit(&context->pending, memory_order_relaxed))
            return;
    }
}

/* An error that is returned ends the request with no callback: clients finalize it themselves. */
static ucc_status_t request_end_in_post(struct request *request, ucc_status_t status) {
    if (status == UCC_OK)
        request_end(request, status, false);
    else
        request_publish(request, status);
    return status;
}

static void request_count_in(struct request *request) {
    request_publish(request, UCC_INPROGRESS);
    count_in(request->team);
}

/* For one that has been counted in. */
static ucc_status_t request_posted(struct request *request, weft_status posted, bool awaited) {
    if (posted != WEFT_PENDING) {
        if (posted != WEFT_OK)
            weft_team_fail(request->team->team, weft_op_error(&request->op));
        count_out(request->team);
        return request_end_in_post(request, request_outcome(request));
    }
    /* Only alone, so that no callback of the client's runs inside its post. */
    if (awaited && request->context->pending == 1)
        poll_briefly(request->context);
    return UCC_OK;
}

static ucc_status_t request_start(struct request *request) {
    ucc_status_t status = UCC_OK;
    for (int at = 0; at < 2 && status == UCC_OK; at++)
        if (request->stages[at] && request->stages[at]->read)
            status = stage_pack(request->stages[at]);
    if (status != UCC_OK)
        return request_end_in_post(request, request_refuse(request->team, status));
    if (!request->direct && !request->collective)
        return request_end_in_post(request, status);
    bool awaited = request->awaited && !request->context->threaded;
    request_count_in(request);
    weft_status posted =
        request->direct || request->call.stream
            ? weft_collective_with(request->team->team, &request->call, &request->op)
            : weft_collective_start(request->collective, &request->op);
    return request_posted(request, posted, awaited);
}

__attribute__((noinline)) ucc_status_t request_post(ucc_coll_req_h request, void *stream) {
    if (!request)
        return complain_of_null("ucc_collective_post");
    struct request *ours = (struct request *)request;
    ucc_status_t status = request_status(ours);
    if (status != UCC_OPERATION_INITIALIZED && !(status == UCC_OK && ours->persistent))
        return request_refuse(
            ours->team,
            complain(UCC_ERR_INVALID_PARAM,
                     "ucc_collective_post: only a persistent request that has succeeded can be "
                     "posted again"));
    if (stream && (ours->stages[0] || ours->stages[1]))
        return request_refuse(ours->team,
                              complain(UCC_ERR_NOT_SUPPORTED,
                                       "a datatype that is packed by callbacks cannot wait "
                                       "for a stream; use ucc_collective_post"));
    ours->call.stream = stream;
    return request_start(ours);
}

/* Most of MPI's blocking calls end inside the post, so with one thread they are counted later. */
ucc_status_t ucc_collective_post(ucc_coll_req_h request) {
    struct request *ours = (struct request *)request;
    if (!ours || !ours->direct || !ours->returns ||
        request_status(ours) != UCC_OPERATION_INITIALIZED)
        return request_post(request, NULL);
    weft_status posted = weft_collective_with(ours->team->team, &ours->call, &ours->op);
    if (posted == WEFT_OK && ours->reduce_status == UCC_OK) {
        request_publish(ours, UCC_OK);
        return UCC_OK;
    }
    request_count_in(ours);
    return request_posted(ours, posted, true);
}

ucc_status_t ucc_collective_init_and_post(ucc_coll_args_t *coll_args, ucc_coll_req_h *request,
                                          ucc_team_h team) {
    ucc_status_t status = ucc_collective_init(coll_args, request, team);
    if (status != UCC_OK)
        return status;
    status = ucc_collective_post(*request);
    if (status != UCC_OK) {
        ucc_collective_finalize(*request);
        *request = NULL;
    }
    return status;
}
