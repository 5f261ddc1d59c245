/* Making teams: from a map onto the context's members, through the team's own allgather, or from a
 * parent. The client's allgather runs only inside ucc_team_create_test(), on the client's thread.
 */
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <time.h>

#include "frontend/ucc/request.h"

enum { DESTROY_PATIENCE_S = 5 };

/* Threads may finish making teams of the same members in different orders, so such a team takes its
 * id from rank 0. */
struct team_modex {
    weft_address address;
    uint64_t id;
};

static ucc_status_t settle(struct ucc_team *team, weft_status status) {
    if (status != WEFT_OK)
        return complain_of(status, weft_last_error());
    if (team->team) {
        team->rank = weft_rank(team->team);
        team->size = weft_size(team->team);
    }
    return UCC_OK;
}

/* ---- From a map ---- */

/* UINT64_MAX if the map is of no known kind. */
static uint64_t map_entry(const ucc_ep_map_t *map, uint64_t rank) {
    switch (map->type) {
    case UCC_EP_MAP_FULL:
        return rank;
    case UCC_EP_MAP_STRIDED:
        return map->strided.start + rank * (uint64_t)map->strided.stride;
    case UCC_EP_MAP_ARRAY:
        if (map->array.map && map->array.elem_size == sizeof(uint32_t))
            return ((const uint32_t *)map->array.map)[rank];
        if (map->array.map && map->array.elem_size == sizeof(uint64_t))
            return ((const uint64_t *)map->array.map)[rank];
        return UINT64_MAX;
    case UCC_EP_MAP_CB:
        return map->cb.cb ? map->cb.cb(rank, map->cb.cb_ctx) : UINT64_MAX;
    default:
        return UINT64_MAX;
    }
}

static ucc_status_t select_members(struct ucc_team *team, const ucc_ep_map_t *map, uint64_t id) {
    weft_team *world = team->context->world;
    uint64_t members = (uint64_t)weft_size(world);
    if (map->ep_num < 1 || map->ep_num > members)
        return complain(UCC_ERR_INVALID_PARAM,
                        "ucc_team_create_post: a team of %" PRIu64
                        " does not fit a context of %" PRIu64,
                        map->ep_num, members);
    int *ranks = malloc(map->ep_num * sizeof *ranks);
    if (!ranks)
        return complain_of_memory();
    ucc_status_t status = UCC_OK;
    for (uint64_t rank = 0; rank < map->ep_num && status == UCC_OK; rank++) {
        uint64_t entry = map_entry(map, rank);
        ranks[rank] = (int)entry;
        if (entry >= members)
            status = complain(UCC_ERR_INVALID_PARAM,
                              "ucc_team_create_post: the map takes rank %" PRIu64
                              " to none of the context's %" PRIu64 " endpoints",
                              rank, members);
    }
    if (status == UCC_OK)
        status = settle(team, weft_team_select(world, ranks, (int)map->ep_num, id, &team->team));
    free(ranks);
    return status;
}

/* Open MPI maps a communicator that spans jobs by each member's rank in its own job. If that team
 * were refused, it would also stop the progress of all others. */
static bool spans_jobs(const struct ucc_context *context, const ucc_ep_map_t *map) {
    uint64_t members = (uint64_t)weft_size(context->world);
    bool *seen = context->open_mpi ? calloc(members, sizeof *seen) : NULL;
    bool spans = false;
    for (uint64_t rank = 0; seen && !spans && rank < map->ep_num; rank++) {
        uint64_t entry = map_entry(map, rank);
        if (!(spans = entry >= members || seen[entry]))
            seen[entry] = true;
    }
    free(seen);
    return spans;
}

/* ---- Through an allgather ---- */

static ucc_status_t open_addresses(struct ucc_team *team, const weft_address *addresses, int count,
                                   uint64_t id, uint64_t flags) {
    const weft_team_args *args = WEFT_ARGS(weft_team_args, .flags = flags, .id = id,
                                           .members = count, .addresses = addresses);
    return settle(team, weft_team_open(team->context->worker, args, &team->team, NULL));
}

static ucc_status_t write_modex(struct ucc_team *team, const ucc_oob_coll_t *oob) {
    if (oob_check(oob, "ucc_team_create_post") != UCC_OK)
        return UCC_ERR_INVALID_PARAM;
    team->oob = *oob;
    team->rank = (int)oob->oob_ep;
    team->size = (int)oob->n_oob_eps;
    team->modex = calloc((size_t)team->size + 1, sizeof *team->modex);
    if (!team->modex)
        return complain_of_memory();
    team->modex->address = team->context->address;
    team->modex->id = (uint64_t)atomic_fetch_add(&team->context->teams_made, 1) + 1;
    return UCC_INPROGRESS;
}

static ucc_status_t open_modex(struct ucc_team *team) {
    const struct team_modex *modex = team->modex + 1;
    weft_address *addresses = malloc((size_t)team->size * sizeof *addresses);
    if (!addresses)
        return complain_of_memory();
    for (int rank = 0; rank < team->size; rank++)
        addresses[rank] = modex[rank].address;
    ucc_status_t status = open_addresses(team, addresses, team->size, modex[0].id, WEFT_UNIQUE_ID);
    free(addresses);
    return status;
}

static ucc_status_t test_allgather(struct ucc_team *team) {
    const ucc_oob_coll_t *oob = &team->oob;
    ucc_status_t status = UCC_OK;
    if (!team->gathering)
        status = oob->allgather(team->modex, team->modex + 1, sizeof *team->modex, oob->coll_info,
                                &team->oob_request);
    if (status >= UCC_OK) {
        team->gathering = true;
        status = oob->req_test(team->oob_request);
        if (status > UCC_OK)
            return UCC_INPROGRESS;
        oob->req_free(team->oob_request);
    }
    if (status != UCC_OK)
        return complain(status, "ucc_team_create_test: the client's allgather failed: %s",
                        ucc_status_string(status));
    return open_modex(team);
}

/* ---- Creating ---- */

static struct ucc_team *team_new(struct ucc_context *context) {
    struct ucc_team *team = calloc(1, sizeof *team);
    if (team) {
        team->context = context;
        team->references = team->users = 1;
        atomic_fetch_add(&context->references, 1);
        pthread_mutex_lock(&context->lock);
        LIST_INSERT_HEAD(&context->teams, team, link);
        pthread_mutex_unlock(&context->lock);
    }
    return team;
}

void front_team_release(struct ucc_team *team) {
    if (atomic_fetch_sub(&team->references, 1) != 1)
        return;
    front_context_release(team->context);
    free(team->modex);
    free(team);
}

/* The client's reference lasts as long as the team is open. */
void front_team_stop_using(struct ucc_team *team) {
    if (atomic_fetch_sub(&team->users, 1) != 1 || team->closed)
        return;
    pthread_mutex_lock(&team->context->lock);
    LIST_REMOVE(team, link);
    pthread_mutex_unlock(&team->context->lock);
    weft_team *open = team->team;
    team->team = NULL;
    team->closed = true;
    weft_team_close(open);
    front_team_release(team);
}

static ucc_status_t hand_over(struct ucc_team *team, ucc_team_h *new_team) {
    ucc_status_t status = team->status;
    if (status < UCC_OK) {
        front_team_stop_using(team);
        return status;
    }
    *new_team = team;
    return UCC_OK;
}

static ucc_status_t find_members(struct ucc_team *team, const ucc_team_params_t *params) {
    uint64_t size = MASKED(params, UCC_TEAM_PARAM_FIELD_TEAM_SIZE, team_size, 0);
    uint64_t id = MASKED(params, UCC_TEAM_PARAM_FIELD_ID, id, 0);
    ucc_ep_map_t map = {0};
    if (params->mask & UCC_TEAM_PARAM_FIELD_EP_MAP)
        map = params->ep_map;
    else if (params->mask & UCC_TEAM_PARAM_FIELD_EP_LIST)
        map = (ucc_ep_map_t){UCC_EP_MAP_ARRAY, size, .array = {params->ep_list, sizeof(uint64_t)}};
    if (params->mask & UCC_TEAM_PARAM_FIELD_OOB)
        return write_modex(team, &params->oob);
    if (map.type && team->context->world) {
        team->foreign = spans_jobs(team->context, &map);
        return team->foreign ? UCC_OK : select_members(team, &map, id);
    }
    if (size == 1 || map.ep_num == 1)
        return open_addresses(team, &team->context->address, 1, id, 0);
    return complain(UCC_ERR_INVALID_PARAM, "ucc_team_create_post: give the team an oob, or give "
                                           "it an ep_map and its context an oob");
}

/* The size and the rank can each be given in several fields. */
static bool params_agree(const struct ucc_team *team, const ucc_team_params_t *params) {
    uint64_t size = (uint64_t)team->size;
    uint64_t rank = (uint64_t)team->rank;
    bool ep_is_rank = (params->mask & UCC_TEAM_PARAM_FIELD_EP_RANGE) &&
                      params->ep_range == UCC_COLLECTIVE_EP_RANGE_CONTIG;
    return MASKED(params, UCC_TEAM_PARAM_FIELD_TEAM_SIZE, team_size, size) == size &&
           MASKED(params, UCC_TEAM_PARAM_FIELD_EP_MAP, ep_map.ep_num, size) == size &&
           (!ep_is_rank || MASKED(params, UCC_TEAM_PARAM_FIELD_EP, ep, rank) == rank);
}

ucc_status_t ucc_team_create_post(ucc_context_h *contexts, uint32_t num_contexts,
                                  const ucc_team_params_t *team_params, ucc_team_h *new_team) {
    if (!contexts || !num_contexts || !*contexts || !team_params || !new_team)
        return complain_of_null(__func__);
    *new_team = NULL;
    if (num_contexts > 1)
        return complain(UCC_ERR_NOT_SUPPORTED, "ucc_team_create_post: give one context");
    struct ucc_team *team = team_new(*contexts);
    if (!team)
        return complain_of_memory();
    team->ordering =
        MASKED(team_params, UCC_TEAM_PARAM_FIELD_ORDERING, ordering, UCC_COLLECTIVE_POST_ORDERED);
    team->outstanding =
        MASKED(team_params, UCC_TEAM_PARAM_FIELD_OUTSTANDING_COLLS, outstanding_colls, UINT64_MAX);
    team->sync_type =
        MASKED(team_params, UCC_TEAM_PARAM_FIELD_SYNC_TYPE, sync_type, team->context->sync_type);
    team->status = find_members(team, team_params);
    if (team->status >= UCC_OK && !team->foreign && !params_agree(team, team_params))
        team->status = complain(UCC_ERR_INVALID_PARAM,
                                "ucc_team_create_post: the oob or the map makes this member rank "
                                "%d of %d, and ep, team_size or ep_num says otherwise",
                                team->rank, team->size);
    return hand_over(team, new_team);
}

ucc_status_t ucc_team_create_from_parent(uint64_t my_ep, uint32_t included, ucc_team_h parent_team,
                                         ucc_team_h *new_team) {
    if (!parent_team || !new_team)
        return request_refuse(parent_team, complain_of_null(__func__));
    *new_team = NULL;
    if (!parent_team->team || (included && my_ep > INT_MAX))
        return request_refuse(parent_team,
                              complain(UCC_ERR_INVALID_PARAM,
                                       "%s: give a parent that is ready, and an ep below 2^31",
                                       __func__));
    struct ucc_team *team = team_new(parent_team->context);
    if (!team)
        return request_refuse(parent_team, complain_of_memory());
    team->ordering = parent_team->ordering;
    team->outstanding = parent_team->outstanding;
    team->sync_type = parent_team->sync_type;
    weft_status status = weft_team_split(parent_team->team, included ? 0 : -1, (int)my_ep,
                                         &team->team, &team->split);
    team->status = status == WEFT_PENDING ? UCC_INPROGRESS : settle(team, status);
    return hand_over(team, new_team);
}

ucc_status_t ucc_team_create_test(ucc_team_h team) {
    if (!team)
        return complain_of_null(__func__);
    if (team->status != UCC_INPROGRESS)
        return team->status;
    if (team->context->worker)
        weft_progress(team->context->worker);
    if (team->modex)
        return team->status = test_allgather(team);
    weft_status status = weft_test(&team->split);
    return team->status = status == WEFT_PENDING ? UCC_INPROGRESS : settle(team, status);
}

/* Some clients call ucc_team_destroy() only once, and some have other members to drive between
 * calls. So a call waits, but not for ever. False if requests are still pending. */
static bool await_requests(struct ucc_team *team) {
    for (time_t began = time(NULL); team->users > 1;) {
        if (time(NULL) - began > DESTROY_PATIENCE_S)
            return false;
        (void)!weft_worker_wait(team->context->worker, WAIT_SLICE_NS);
    }
    return true;
}

ucc_status_t ucc_team_destroy(ucc_team_h team) {
    if (!team)
        return complain_of_null(__func__);
    bool begun = team->modex ? team->gathering : weft_test(&team->split) == WEFT_PENDING;
    if (team->status == UCC_INPROGRESS && begun)
        return complain(UCC_ERR_INVALID_PARAM, "ucc_team_destroy: the team is still being made; "
                                               "call ucc_team_create_test until it ends");
    weft_team_seal(team->team);
    /* Open MPI would call again and again without its own progress, which the other members may
     * need to get to their posts. So there the team stays open for its requests after this ends. */
    if (!team->context->open_mpi && !await_requests(team))
        return UCC_INPROGRESS;
    front_team_stop_using(team);
    return UCC_OK;
}

ucc_status_t ucc_team_get_attr(ucc_team_h team, ucc_team_attr_t *team_attr) {
    if (!team || !team_attr)
        return complain_of_null(__func__);
    uint64_t mask = team_attr->mask;
    if (mask & UCC_TEAM_ATTR_FIELD_EPS)
        return complain(UCC_ERR_NOT_IMPLEMENTED,
                        "ucc_team_get_attr: there is no list of eps; they run from 0 to size - 1");
    if (mask & UCC_TEAM_ATTR_FIELD_POST_ORDERING)
        team_attr->ordering = team->ordering;
    if (mask & UCC_TEAM_ATTR_FIELD_OUTSTANDING_CALLS)
        team_attr->outstanding_colls = team->outstanding;
    if (mask & UCC_TEAM_ATTR_FIELD_EP)
        team_attr->ep = (uint64_t)team->rank;
    if (mask & UCC_TEAM_ATTR_FIELD_EP_RANGE)
        team_attr->ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG;
    if (mask & UCC_TEAM_ATTR_FIELD_SYNC_TYPE)
        team_attr->sync_type = team->sync_type;
    if (mask & UCC_TEAM_ATTR_FIELD_MEM_PARAMS)
        team_attr->mem_params = (ucc_mem_map_params_t){0};
    if (mask & UCC_TEAM_ATTR_FIELD_SIZE)
        team_attr->size = (uint32_t)team->size;
    return UCC_OK;
}
