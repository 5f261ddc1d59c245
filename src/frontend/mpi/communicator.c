/* A team for each intracommunicator whose members are all of this job. It is made with the
 * communicator, from its parent's team, and with no message. The MPI itself tells us of duplicates
 * and of the end, through the attribute's callbacks. */
#include "frontend/mpi/front.h"

struct communicator *_Atomic communicator_cache[1 << COMMUNICATOR_CACHE_BITS];

static int key;
static struct communicator *made, *unused;
/* Open MPI copies attributes in MPI_Comm_create_group too, which makes no duplicate. */
static _Thread_local bool creating_group;

/* ---- Life ---- */

/* With the lock held. Without memory, it closes the team. The others are for names_begin(). */
static struct communicator *communicator_new(weft_team *team, const struct communicator *parent,
                                             const int *ranks) {
    struct communicator *comm = unused;
    if (comm) {
        unused = comm->next_unused;
    } else if ((comm = malloc(sizeof *comm))) {
        comm->handle = MPI_COMM_NULL;
        comm->next_made = made;
        made = comm;
    } else {
        weft_team_close(team);
        return NULL;
    }
    comm->sequence = (struct sequence){.team = team};
    comm->rank = weft_rank(team);
    comm->size = weft_size(team);
    comm->references = 1;
    comm->neighbors = NULL;
    names_begin(comm, parent, ranks);
    return comm;
}

static void close_team(struct communicator *comm) {
    comm->handle = MPI_COMM_NULL;
    if (comm->sequence.team)
        names_end(comm);
    weft_team_close(comm->sequence.team);
    comm->sequence.team = NULL;
    free(comm->neighbors);
    comm->neighbors = NULL;
}

void communicator_release(struct communicator *comm) {
    if (--comm->references)
        return;
    close_team(comm);
    comm->next_unused = unused;
    unused = comm;
}

static int copy_attribute(MPI_Comm old, int keyval, void *state, void *value, void *copy,
                          int *copied) {
    const struct communicator *parent = value;
    weft_team *team;
    (void)old;
    (void)keyval;
    (void)state;
    *copied = false;
    if (!job.active || creating_group)
        return MPI_SUCCESS;
    lock();
    if (weft_team_duplicate(parent->sequence.team, &team) == WEFT_OK)
        *copied = (*(struct communicator **)copy = communicator_new(team, parent, NULL)) != NULL;
    unlock();
    return *copied ? MPI_SUCCESS : MPI_ERR_NO_MEM;
}

static int delete_attribute(MPI_Comm handle, int keyval, void *value, void *state) {
    struct communicator *comm = value;
    (void)handle;
    (void)keyval;
    (void)state;
    if (!job.active)
        return MPI_SUCCESS;
    lock();
    comm->handle = MPI_COMM_NULL;
    communicator_release(comm);
    unlock();
    return MPI_SUCCESS;
}

static int attach(MPI_Comm handle, weft_team *team, const struct communicator *parent,
                  const int *ranks) {
    lock();
    struct communicator *comm = communicator_new(team, parent, ranks);
    unlock();
    return comm ? names_learn(PMPI_Comm_set_attr(handle, key, comm), &handle)
                : error_raise(handle, MPI_ERR_NO_MEM);
}

int communicators_open(weft_team *world) {
    PMPI_Comm_create_keyval(copy_attribute, delete_attribute, &key, NULL);
    names_open();
    return attach(MPI_COMM_WORLD, world, NULL, NULL);
}

void communicators_close(void) {
    lock();
    for (struct communicator *comm = made; comm; comm = comm->next_made)
        close_team(comm);
    unlock();
    PMPI_Comm_delete_attr(MPI_COMM_WORLD, key);
    PMPI_Comm_free_keyval(&key);
}

struct communicator *communicator_look_up(MPI_Comm handle) {
    struct communicator *comm;
    int found;
    if (!job.active || !handle || handle == MPI_COMM_NULL ||
        PMPI_Comm_get_attr(handle, key, &comm, &found) != MPI_SUCCESS || !found)
        return NULL;
    comm->handle = handle;
    communicator_cache[HASH_OF(handle, COMMUNICATOR_CACHE_BITS)] = comm;
    return comm;
}

/* ---- Constructors other than duplication ---- */

/* The parent's rank of each member, for free(). NULL without memory. */
static int *ranks_in(MPI_Comm parent, MPI_Comm child, int size) {
    int *ranks = calloc(2 * (size_t)size, sizeof *ranks);
    if (!ranks)
        return NULL;
    MPI_Group from;
    MPI_Group to;
    for (int rank = 0; rank < size; rank++)
        ranks[size + rank] = rank;
    PMPI_Comm_group(child, &from);
    PMPI_Comm_group(parent, &to);
    PMPI_Group_translate_ranks(from, size, ranks + size, to, ranks);
    PMPI_Group_free(&from);
    PMPI_Group_free(&to);
    return ranks;
}

static int select_team(const struct communicator *parent, const int *ranks, int size, uint64_t id,
                       MPI_Comm child) {
    weft_team *team;
    lock();
    weft_status status = weft_team_select(parent->sequence.team, ranks, size, id, &team);
    unlock();
    return status == WEFT_OK ? attach(child, team, parent, ranks)
                             : error_raise(child, error_code_for(status, weft_last_error()));
}

/* After a constructor that gave `code`. Constructors of one parent and `id` come in the same order
 * at all members of the child. */
static int derive(int code, MPI_Comm parent_handle, uint64_t id, const MPI_Comm *child) {
    if (code != MPI_SUCCESS || *child == MPI_COMM_NULL)
        return code;
    const struct communicator *parent = communicator_of(parent_handle);
    int size;
    if (!parent || PMPI_Comm_size(*child, &size) != MPI_SUCCESS || size == 1)
        return MPI_SUCCESS;
    int *ranks = ranks_in(parent_handle, *child, size);
    code = ranks ? select_team(parent, ranks, size, id, *child)
                 : error_raise(parent_handle, MPI_ERR_NO_MEM);
    free(ranks);
    return code;
}

EXPORTED int weft_mpi_Comm_split(MPI_Comm comm, int color, int order, MPI_Comm *child) {
    return derive(NEXT(Comm_split)(comm, color, order, child), comm, 0, child);
}

EXPORTED int weft_mpi_Comm_split_type(MPI_Comm comm, int type, int order, MPI_Info info,
                                      MPI_Comm *child) {
    return derive(NEXT(Comm_split_type)(comm, type, order, info, child), comm, 0, child);
}

EXPORTED int weft_mpi_Comm_create(MPI_Comm comm, MPI_Group group, MPI_Comm *child) {
    return derive(NEXT(Comm_create)(comm, group, child), comm, 0, child);
}

/* Threads may make these at the same time, with different tags. */
EXPORTED int weft_mpi_Comm_create_group(MPI_Comm comm, MPI_Group group, int tag, MPI_Comm *child) {
    creating_group = true;
    int code = NEXT(Comm_create_group)(comm, group, tag, child);
    creating_group = false;
    return derive(code, comm, 1 + (uint64_t)tag, child);
}

EXPORTED int weft_mpi_Cart_create(MPI_Comm comm, int count, const int *sizes, const int *periods,
                                  int reorder, MPI_Comm *child) {
    return derive(NEXT(Cart_create)(comm, count, sizes, periods, reorder, child), comm, 0, child);
}

EXPORTED int weft_mpi_Cart_sub(MPI_Comm comm, const int *remain, MPI_Comm *child) {
    return derive(NEXT(Cart_sub)(comm, remain, child), comm, 0, child);
}

EXPORTED int weft_mpi_Graph_create(MPI_Comm comm, int count, const int *index, const int *edges,
                                   int reorder, MPI_Comm *child) {
    return derive(NEXT(Graph_create)(comm, count, index, edges, reorder, child), comm, 0, child);
}

EXPORTED int weft_mpi_Dist_graph_create(MPI_Comm comm, int count, const int *sources,
                                        const int *degrees, const int *destinations,
                                        const int *weights, MPI_Info info, int reorder,
                                        MPI_Comm *child) {
    int code = NEXT(Dist_graph_create)(comm, count, sources, degrees, destinations, weights, info,
                                       reorder, child);
    return derive(code, comm, 0, child);
}

EXPORTED int weft_mpi_Dist_graph_create_adjacent(MPI_Comm comm, int in_degree, const int *sources,
                                                 const int *source_weights, int out_degree,
                                                 const int *destinations,
                                                 const int *destination_weights, MPI_Info info,
                                                 int reorder, MPI_Comm *child) {
    int code =
        NEXT(Dist_graph_create_adjacent)(comm, in_degree, sources, source_weights, out_degree,
                                         destinations, destination_weights, info, reorder, child);
    return derive(code, comm, 0, child);
}

/* An intercommunicator has no team, so the members take an id from their rank 0. If they are of
 * several jobs, each sees that, and none can know whether the other job has the front end. */
EXPORTED int weft_mpi_Intercomm_merge(MPI_Comm inter, int high, MPI_Comm *child) {
    static _Atomic uint64_t merges;
    int code = NEXT(Intercomm_merge)(inter, high, child);
    const struct communicator *world = communicator_of(MPI_COMM_WORLD);
    int size;
    if (code != MPI_SUCCESS || !world || PMPI_Comm_size(*child, &size) != MPI_SUCCESS)
        return code;
    int *ranks = ranks_in(MPI_COMM_WORLD, *child, size);
    if (!ranks)
        return error_raise(inter, MPI_ERR_NO_MEM);
    bool one_job = true;
    for (int rank = 0; rank < size; rank++)
        one_job &= ranks[rank] != MPI_UNDEFINED;
    uint64_t id = (1ULL << 32) + merges++; /* above those of MPI_Comm_create_group */
    if (one_job && (code = PMPI_Bcast(&id, 1, MPI_UINT64_T, 0, *child)) == MPI_SUCCESS)
        code = select_team(world, ranks, size, id, *child);
    free(ranks);
    return code;
}

/* ---- Topologies ---- */

static struct neighbors *neighbors_new(int sources, int destinations) {
    struct neighbors *neighbors =
        malloc(sizeof *neighbors + ((size_t)sources + (size_t)destinations) * sizeof(int));
    if (neighbors)
        *neighbors = (struct neighbors){false, sources, destinations, neighbors->sources + sources};
    return neighbors;
}

static struct neighbors *cartesian_neighbors(MPI_Comm handle) {
    int dimensions;
    PMPI_Cartdim_get(handle, &dimensions);
    struct neighbors *neighbors = neighbors_new(2 * dimensions, 2 * dimensions);
    if (!neighbors)
        return NULL;
    neighbors->cartesian = true;
    neighbors->destinations = neighbors->sources;
    for (int i = 0; i < dimensions; i++)
        PMPI_Cart_shift(handle, i, 1, &neighbors->sources[2 * i], &neighbors->sources[2 * i + 1]);
    return neighbors;
}

static struct neighbors *graph_neighbors(MPI_Comm handle, int rank) {
    int count;
    PMPI_Graph_neighbors_count(handle, rank, &count);
    struct neighbors *neighbors = neighbors_new(count, count);
    if (!neighbors)
        return NULL;
    neighbors->destinations = neighbors->sources;
    PMPI_Graph_neighbors(handle, rank, count, neighbors->sources);
    return neighbors;
}

static struct neighbors *distributed_graph_neighbors(MPI_Comm handle) {
    int in;
    int out;
    int weighted;
    PMPI_Dist_graph_neighbors_count(handle, &in, &out, &weighted);
    int *weights = malloc(((size_t)in + (size_t)out + 1) * sizeof *weights);
    struct neighbors *neighbors = weights ? neighbors_new(in, out) : NULL;
    if (neighbors)
        PMPI_Dist_graph_neighbors(handle, in, neighbors->sources, weights, out,
                                  neighbors->destinations, weights + in);
    free(weights);
    return neighbors;
}

const struct neighbors *communicator_neighbors(struct communicator *comm, MPI_Comm handle) {
    int topology;
    if (comm->neighbors || PMPI_Topo_test(handle, &topology) != MPI_SUCCESS)
        return comm->neighbors;
    if (topology == MPI_CART)
        comm->neighbors = cartesian_neighbors(handle);
    else if (topology == MPI_GRAPH)
        comm->neighbors = graph_neighbors(handle, comm->rank);
    else if (topology == MPI_DIST_GRAPH)
        comm->neighbors = distributed_graph_neighbors(handle);
    return comm->neighbors;
}
