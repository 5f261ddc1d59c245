/* What Open MPI 5's pml/ucx lacks: fault tolerance, and sessions, since it cannot number a
 * communicator that has no parent.
 *
 * A process that is fault-tolerant or starts with MPI_Session_init() is refused a context, so Open
 * MPI takes another pml. In one that has started with MPI_Init(), the members agree on the number
 * over MPI_COMM_WORLD, as for MPI_Comm_create_group(). For that this library, being preloaded,
 * stands in for three functions of libmpi's own, through which every language and profiler comes.
 * Handles are pointers there. */
#include "frontend/mpi_tags.h"
#include "frontend/ucp/objects.h"

/* From ompi_mpi_state_t, communicator.h and mpi.h. */
enum { INIT_STARTED = 1, CID_BRIDGE = 0x80, CID_GROUP = 0x200, LIBRARY_VERSION_MAX = 256 };
/* Negative tags match no receive of the program's. Its nonblocking collectives count down from -33.
 */
enum { FIRST_TAG = -(1 << 23), TAGS = 1 << 22 };

#pragma GCC visibility push(default)
/* For libweft-ofi-first.so: Open MPI is sure to take pml/ucx, or must take ob1. */
bool weft_ucp_rules_out_mtl;

int ompi_comm_create_from_group(void *group, const char *tag, void *info, void *handler,
                                void **made);
int ompi_intercomm_create_from_groups(void *group, int leader, void *remote_group,
                                      int remote_leader, const char *tag, void *info, void *handler,
                                      void **made);
int ompi_comm_nextcid(void *made, void *parent, void *bridge, const void *first, const void *second,
                      bool send_first, int mode);
#pragma GCC visibility pop

/* RTLD_NEXT would miss a libmpi that only a plug-in has loaded. */
static void *in_libmpi(const char *name, const void *caller) {
    Dl_info info;
    void *symbol = dlsym(RTLD_NEXT, name);
    void *library = symbol ? NULL : dlopen("libmpi.so.40", RTLD_LAZY | RTLD_NOLOAD);
    if (!symbol && !library && dladdr(caller, &info))
        library = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    if (library) {
        symbol = dlsym(library, name);
        dlclose(library);
    }
    return symbol;
}

#define LIBMPI(name) in_libmpi(name, __builtin_return_address(0))

/* A program that names the variable has its own copy, which is the one in use. */
static void *variable_of_libmpi(const char *name) {
    void *copy = dlsym(RTLD_DEFAULT, name);
    return copy ? copy : in_libmpi(name, NULL);
}

/* ---- The start ---- */

static bool lacks_sessions; /* and has our context */

static bool is_version_5(const void *caller) {
    char text[LIBRARY_VERSION_MAX] = "";
    int (*get_version)(char *, int *) = in_libmpi("PMPI_Get_library_version", caller);
    return get_version && !get_version(text, &(int){0}) && strstr(text, "Open MPI v5.");
}

static bool is_any(const char *name) {
    const char *value = getenv(name);
    return value && !strcmp(value, "any");
}

bool open_mpi_admit(const void *caller) {
    const int32_t *state = in_libmpi("ompi_mpi_state", caller);
    bool limited = is_version_5(caller);
    const char *choice = getenv("OMPI_MCA_pml");
    bool demanded = choice && !strcmp(choice, "ucx");
    const bool *tolerates_faults = variable_of_libmpi("ompi_ftmpi_enabled");
    if (tolerates_faults && *tolerates_faults && !demanded) {
        weft_ucp_rules_out_mtl = true;
        return false;
    }
    bool admitted = !limited || !state || *state == INIT_STARTED || demanded;
    lacks_sessions = limited && admitted;
    weft_ucp_rules_out_mtl = admitted && is_any("OMPI_MCA_pml_ucx_tls") &&
                             is_any("OMPI_MCA_pml_ucx_devices") &&
                             !getenv("OMPI_MCA_pml_ucx_priority");
    return admitted;
}

/* ---- Communicators from groups ---- */

/* The calls under way in this thread. */
static _Thread_local struct {
    bool in_world; /* an intracommunicator is being made, of members of MPI_COMM_WORLD */
    struct intercomm {
        int leader;
        int count;      /* of the intracommunicators that it has made so far: */
        void *comms[2]; /* that of the local group, and at its leader that of both leaders */
    } * intercomm;
} making;

static bool is_part_of_world(void *group) {
    int (*initialized)(int *) = LIBMPI("PMPI_Initialized");
    int (*finalized)(int *) = LIBMPI("PMPI_Finalized");
    int (*comm_group)(void *, void **) = LIBMPI("PMPI_Comm_group");
    int (*difference)(void *, void *, void **) = LIBMPI("PMPI_Group_difference");
    int (*group_size)(void *, int *) = LIBMPI("PMPI_Group_size");
    int (*group_free)(void **) = LIBMPI("PMPI_Group_free");
    void *world;
    void *others;
    int begun = 0, ended = 0, strangers = -1;
    if (initialized(&begun) || finalized(&ended) || !begun || ended ||
        comm_group(variable_of_libmpi("ompi_mpi_comm_world"), &world))
        return false;
    if (!difference(group, world, &others)) {
        group_size(others, &strangers);
        group_free(&others);
    }
    group_free(&world);
    return !strangers;
}

int ompi_comm_create_from_group(void *group, const char *tag, void *info, void *handler,
                                void **made) {
    __typeof__(&ompi_comm_create_from_group) next = LIBMPI(__func__);
    making.in_world = lacks_sessions && is_part_of_world(group);
    int error = next(group, tag, info, handler, made);
    struct intercomm *intercomm = making.intercomm;
    if (!error && making.in_world && intercomm && intercomm->count < 2)
        intercomm->comms[intercomm->count++] = *made;
    making.in_world = false;
    return error;
}

int ompi_intercomm_create_from_groups(void *group, int leader, void *remote_group,
                                      int remote_leader, const char *tag, void *info, void *handler,
                                      void **made) {
    __typeof__(&ompi_intercomm_create_from_groups) next = LIBMPI(__func__);
    struct intercomm intercomm = {leader, .comms[1] = variable_of_libmpi("ompi_mpi_comm_null")};
    making.intercomm = &intercomm;
    int error = next(group, leader, remote_group, remote_leader, tag, info, handler, made);
    making.intercomm = NULL;
    return error;
}

/* Calls that run at once are told apart by the program's strings. */
static int tag_for(const char *string) {
    uint32_t hash = 0x811c9dc5; /* FNV-1a */
    for (; *string; string++)
        hash = (hash ^ (uint8_t)*string) * 0x1000193;
    return FIRST_TAG + (int)(hash % TAGS);
}

int ompi_comm_nextcid(void *made, void *parent, void *bridge, const void *first, const void *second,
                      bool send_first, int mode) {
    __typeof__(&ompi_comm_nextcid) next = LIBMPI(__func__);
    const struct intercomm *intercomm = making.intercomm;
    if (!parent && making.in_world)
        return next(made, variable_of_libmpi("ompi_mpi_comm_world"), NULL, &(int){tag_for(first)},
                    NULL, false, CID_GROUP);
    if (parent || !intercomm || !intercomm->count)
        return next(made, parent, bridge, first, second, send_first, mode);
    int (*comm_rank)(void *, int *) = LIBMPI("PMPI_Comm_rank");
    int among_leaders = 0;
    if (intercomm->count == 2)
        comm_rank(intercomm->comms[1], &among_leaders);
    return next(made, intercomm->comms[0], intercomm->comms[1], &intercomm->leader,
                &(int){!among_leaders}, false, CID_BRIDGE);
}
