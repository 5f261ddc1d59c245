/* What reports, warnings and traces call a communicator and its ranks. They read it from inside any
 * worker of the process, so it has a lock of its own, under which nothing else is called. */
#include <pthread.h>
#include <stdio.h>

#include "frontend/mpi/front.h"
#include "frontend/mpi_names.h"

enum { BUCKETS = 256 };

static pthread_mutex_t names_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, names) by_number[BUCKETS]; /* any without a number are in the first */
static _Thread_local int64_t *probed_number;

/* ---- Ranks ---- */

static int world_rank(const struct names *names, int rank) {
    return names->list ? names->list[rank] : names->first + rank * names->stride;
}

/* Without memory, the ranks stay unknown. */
static void copy_ranks(struct names *names, const struct names *parent, const int *ranks,
                       int size) {
    if (!parent->size)
        return;
    if (!ranks && !parent->list) {
        *names = (struct names){.size = size, .first = parent->first, .stride = parent->stride};
        return;
    }
    int *list = calloc((size_t)size, sizeof *list);
    if (!list)
        return;
    bool regular = true;
    for (int rank = 0; rank < size; rank++) {
        list[rank] = world_rank(parent, ranks ? ranks[rank] : rank);
        regular &= rank < 2 || list[rank] - list[rank - 1] == list[1] - list[0];
    }
    *names =
        (struct names){.size = size, .first = list[0], .stride = size > 1 ? list[1] - list[0] : 0};
    if (regular)
        free(list);
    else
        names->list = list;
}

/* ---- Answering ---- */

static void note_probe(uint32_t number) {
    if (probed_number)
        *probed_number = number;
}

static void name_communicator(uint32_t number, weft_tag_meaning *meaning) {
    const struct names *names;
    pthread_mutex_lock(&names_lock);
    LIST_FOREACH(names, &by_number[number % BUCKETS], link)
    if (names->number == number)
        break;
    if (names && *names->name)
        memcpy(meaning->communicator, names->name, sizeof names->name);
    if (names && meaning->sender >= 0 && meaning->sender < names->size)
        meaning->sender_in_job = world_rank(names, meaning->sender);
    pthread_mutex_unlock(&names_lock);
}

/* The tags of a sequence count up from its team's identity. */
static int read_own_tag(void *user, uint32_t space, uint64_t tag, uint64_t ignore,
                        weft_tag_meaning *meaning) {
    const struct names *names;
    (void)user;
    (void)ignore;
    if (space != MESSAGE_SPACE)
        return false;
    strcpy(meaning->call, "a collective");
    strcpy(meaning->communicator, "a communicator");
    pthread_mutex_lock(&names_lock);
    for (size_t i = 0; i < BUCKETS; i++)
        LIST_FOREACH(names, &by_number[i], link)
    if (*names->name && tag - names->identity < 1ULL << 40)
        memcpy(meaning->communicator, names->name, sizeof names->name);
    pthread_mutex_unlock(&names_lock);
    return true;
}

/* ---- Life ---- */

void names_open(void) {
    weft_mpi_names.probed = note_probe;
    weft_mpi_names.name_communicator = name_communicator;
    weft_mpi_names.read_tag = read_own_tag;
    if (!progress.borrowed)
        weft_worker_set_tag_reader(progress.worker.weft, read_own_tag, NULL);
}

void names_begin(struct communicator *comm, const struct communicator *parent, const int *ranks) {
    struct names *names = &comm->names;
    *names = (struct names){.size = parent ? 0 : comm->size, .stride = 1};
    if (parent)
        copy_ranks(names, &parent->names, ranks, comm->size);
    names->number = -1;
    names->identity = weft_team_identity(comm->sequence.team);
    pthread_mutex_lock(&names_lock);
    LIST_INSERT_HEAD(&by_number[0], names, link);
    pthread_mutex_unlock(&names_lock);
}

void names_end(struct communicator *comm) {
    pthread_mutex_lock(&names_lock);
    LIST_REMOVE(&comm->names, link);
    pthread_mutex_unlock(&names_lock);
    free(comm->names.list);
}

/* -1 if the MPI's messages do not go through Weft. */
static int64_t number_of(MPI_Comm handle) {
    int64_t number = -1;
    int found;
    probed_number = &number;
    weft_mpi_names.probing++;
    PMPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, handle, &found, MPI_STATUS_IGNORE);
    weft_mpi_names.probing--;
    probed_number = NULL;
    return number;
}

static void set_name(struct communicator *comm, MPI_Comm handle, const char *given) {
    struct names *names = &comm->names;
    int64_t number = names->number < 0 ? number_of(handle) : names->number;
    char name[sizeof names->name];
    if (*given)
        (void)snprintf(name, sizeof name, "%s", given);
    else if (number >= 0)
        (void)snprintf(name, sizeof name, "communicator %u", (uint32_t)number);
    else
        (void)snprintf(name, sizeof name, "communicator %08x", (uint32_t)names->identity);
    pthread_mutex_lock(&names_lock);
    memcpy(names->name, name, sizeof name);
    names->number = number;
    LIST_REMOVE(names, link);
    LIST_INSERT_HEAD(&by_number[number < 0 ? 0 : number % BUCKETS], names, link);
    pthread_mutex_unlock(&names_lock);
    lock();
    weft_team_set_name(comm->sequence.team, name);
    unlock();
}

int names_learn(int code, const MPI_Comm *handle) {
    struct communicator *comm = code == MPI_SUCCESS ? communicator_of(*handle) : NULL;
    if (comm)
        set_name(comm, *handle, *handle == MPI_COMM_WORLD ? "MPI_COMM_WORLD" : "");
    return code;
}

EXPORTED int weft_mpi_Comm_dup(MPI_Comm handle, MPI_Comm *child) {
    return names_learn(NEXT(Comm_dup)(handle, child), child);
}

EXPORTED int weft_mpi_Comm_dup_with_info(MPI_Comm handle, MPI_Info info, MPI_Comm *child) {
    return names_learn(NEXT(Comm_dup_with_info)(handle, info, child), child);
}

EXPORTED int weft_mpi_Comm_set_name(MPI_Comm handle, const char *name) {
    int code = NEXT(Comm_set_name)(handle, name);
    struct communicator *comm = code == MPI_SUCCESS ? communicator_of(handle) : NULL;
    if (comm)
        set_name(comm, handle, name);
    return code;
}
