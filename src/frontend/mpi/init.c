/* The front end's start in MPI_Init, and its end in MPI_Finalize. */
#include <dlfcn.h>
#include <glob.h>

#include "frontend/gpu.h"
#include "frontend/mpi/missing.h"
#include "frontend/mpi/request.h"
#include "frontend/ucx_settings.h"
#include "frontend/used.h"

enum {
    VOTE_ACTIVE = 1 << 0,
    VOTE_NONBLOCKING = 1 << 1,
    VOTE_NETWORK = 1 << 2, /* Weft is as good between hosts as what the MPI uses */
    VOTE_REDUCERS = 1 << 3,
    HOST_BITS = 30,
};

void *next_functions[FUNCTION_COUNT];
struct job job;

static atomic_bool had_session;

void weft_mpi_bind(void *const functions[FUNCTION_COUNT]) {
    for (size_t i = 0; i < FUNCTION_COUNT; i++)
        next_functions[i] = functions[i] ? functions[i] : (void *)missing_function;
}

/* ---- Jobs that are left to the MPI ---- */

static bool is_on(const char *name) {
    const char *value = variable(name);
    return value && !is_word_of(value, strlen(value), "0 no off false");
}

/* After a death, the MPI's own collectives know how to be revoked. */
static bool is_fault_tolerant(void) {
    const bool *open_mpi = dlsym(RTLD_DEFAULT, "ompi_ftmpi_enabled");
    return (open_mpi && *open_mpi) || is_on("MPIR_CVAR_ENABLE_FT");
}

static bool exists(const char *pattern) {
    glob_t paths;
    bool found = !glob(pattern, GLOB_NOSORT | GLOB_BRACE, NULL, &paths);
    globfree(&paths);
    return found;
}

static bool mpi_supports(const char *query) {
    int (*ask)(void) = dlsym(RTLD_DEFAULT, query);
    return ask && ask();
}

/* One member's buffer may be there while another's is not, so this is settled for the whole job. */
static bool may_have_foreign_gpu_buffers(void) {
    return is_on("I_MPI_OFFLOAD") ||
           (exists("/dev/dri") && mpi_supports("MPIX_Query_ze_support")) || exists("/dev/kfd");
}

/* Slingshot, Omni-Path or EFA, on which Weft would use TCP. */
static bool has_foreign_network(void) {
    return exists("/sys/class/{cxi/*,infiniband/hfi*}") || exists("/sys/bus/pci/drivers/efa/0*");
}

uint64_t host_hash(void) {
    char name[256] = "";
    uint64_t hash = 0;
    gethostname(name, sizeof name - 1);
    for (const char *at = name; *at; at++)
        hash = (hash + (uint8_t)*at) * 0x9e3779b97f4a7c15;
    return hash;
}

/* A hash of the host's name beside its complement. Where all ranks have the same, every bit of the
 * one or the other outlasts the roll call. */
static uint64_t host_votes(void) {
    uint64_t hash = host_hash() >> (64 - HOST_BITS);
    return hash << (64 - HOST_BITS) | (hash ^ ((1 << HOST_BITS) - 1)) << (64 - 2 * HOST_BITS);
}

static bool is_one_host(uint64_t votes) {
    return __builtin_popcountll(votes >> (64 - 2 * HOST_BITS)) == HOST_BITS;
}

/* ---- Start and end ---- */

static weft_status allgather(void *user, const void *mine, void *all, size_t size) {
    (void)user;
    if (!mine)
        return WEFT_OK;
    unlock();
    int code = PMPI_Allgather(mine, (int)size, MPI_BYTE, all, (int)size, MPI_BYTE, MPI_COMM_WORLD);
    lock();
    return code == MPI_SUCCESS ? WEFT_OK : WEFT_ERR_SYSTEM;
}

/* MPI_Finalize first deletes the attributes of MPI_COMM_SELF, ours last. So the program's own
 * callbacks may still make collective calls. */
static int finalize(MPI_Comm comm, int key, void *value, void *state) {
    (void)comm;
    (void)value;
    (void)state;
    job.active = false;
    communicators_close();
    requests_close();
    datatypes_close();
    staging_close();
    progress_close();
    PMPI_Comm_free(&job.self);
    return PMPI_Comm_free_keyval(&key);
}

static int activate(int rank, int size) {
    weft_team *world;
    weft_op op = {0};
    lock();
    weft_status status = weft_team_open(
        progress.worker.weft,
        WEFT_ARGS(weft_team_args, .members = size, .rank = rank, .allgather = allgather), &world,
        &op);
    unlock();
    if (status != WEFT_OK)
        return error_raise(MPI_COMM_WORLD, error_code_for(status, weft_op_error(&op)));
    int key;
    PMPI_Comm_dup(MPI_COMM_SELF, &job.self);
    PMPI_Comm_set_errhandler(job.self, MPI_ERRORS_RETURN);
    PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, finalize, &key, NULL);
    PMPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    job.may_have_gpu = gpu_possible();
    datatypes_open();
    int code = communicators_open(world);
    job.active = code == MPI_SUCCESS;
    names_learn(code, &(MPI_Comm){MPI_COMM_WORLD});
    used_report("mpi");
    return code;
}

static int stay_out(int rank, const char *why) {
    if (rank == 0)
        tell_user(WEFT_LOG_INFO, "the MPI keeps its own collectives, because %s", why);
    return MPI_SUCCESS;
}

static int start(void) {
    int rank;
    int size;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &size);
    if (!roll_call_includes_us() || size == 1)
        return stay_out(rank, size == 1 ? "there is one rank"
                                        : "its launcher cannot say whether every rank has Weft; "
                                          "WEFT_MPI_COLLECTIVES=on says so");
    if (is_fault_tolerant())
        return stay_out(rank, "the job is fault-tolerant");
    uint64_t votes = host_votes();
    if (progress_open() && !may_have_foreign_gpu_buffers())
        votes |= VOTE_ACTIVE | (progress_hook_into_mpi() ? VOTE_NONBLOCKING : 0);
    if (progress.borrowed || !has_foreign_network())
        votes |= VOTE_NETWORK;
    /* With threads a reducer would run on any of them, inside locks that it may need itself. */
    int level;
    if (PMPI_Query_thread(&level) == MPI_SUCCESS && level != MPI_THREAD_MULTIPLE)
        votes |= VOTE_REDUCERS;
    votes = roll_call(votes);
    if (!(votes & VOTE_ACTIVE) || !((votes & VOTE_NETWORK) || is_one_host(votes))) {
        progress_close();
        return stay_out(rank, votes & VOTE_ACTIVE
                                  ? "Weft does not drive its network"
                                  : "a rank lacks Weft, or has a GPU that Weft does not serve");
    }
    job.reducers = votes & VOTE_REDUCERS;
    job.nonblocking = votes & VOTE_NONBLOCKING;
    if (rank == 0)
        tell_user(WEFT_LOG_INFO, "Weft takes %s collectives, on %s worker",
                  job.nonblocking ? "all" : "the blocking",
                  progress.borrowed ? "libucp's" : "its own");
    return activate(rank, size);
}

/* After a session has begun, MPI_Init exchanges nothing, so the roll call has no key to go by. */
static bool prepare(int level) {
    int initialized;
    const char *mode = variable("WEFT_MPI_COLLECTIVES");
    if (mode && !strcasecmp(mode, "off"))
        return false;
    if (had_session || PMPI_Initialized(&initialized) != MPI_SUCCESS || initialized)
        return false;
    progress_prepare(level == MPI_THREAD_MULTIPLE);
    roll_call_announce();
    return true;
}

EXPORTED int weft_mpi_Init(int *argc, char ***argv) {
    bool prepared = prepare(MPI_THREAD_SINGLE);
    int code = NEXT(Init)(argc, argv);
    return code == MPI_SUCCESS && prepared ? start() : code;
}

EXPORTED int weft_mpi_Init_thread(int *argc, char ***argv, int required, int *provided) {
    bool prepared = prepare(required);
    int code = NEXT(Init_thread)(argc, argv, required, provided);
    return code == MPI_SUCCESS && prepared ? start() : code;
}

EXPORTED int weft_mpi_Session_init(MPI_Info info, MPI_Errhandler handler, void *session) {
    had_session = true;
    return NEXT(Session_init)(info, handler, session);
}
