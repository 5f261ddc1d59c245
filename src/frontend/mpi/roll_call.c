/* Finds out whether every rank has the front end. One that lacks it, such as a static program, runs
 * none of this and must see none of it. So each rank leaves a key with the launcher before the
 * exchange of addresses in MPI_Init, and afterwards sends messages only to ranks whose key it
 * finds.
 */
#include <dlfcn.h>
#include <errno.h>
#include <sys/socket.h>

#include "frontend/mpi/front.h"
#include "frontend/ucx_settings.h"

#define KEY "weft.mpi.1" /* the number is the version of all that the front end sends */

enum { ROLL_CALL_TAG = 0x5746, LINE_MAX_BYTES = 1024 };

static bool announcing;

static long number_in(const char *name) {
    return variable(name) ? strtol(variable(name), NULL, 10) : -1;
}

/* ---- PMIx: the library that the MPI itself uses, by its stable ABI ---- */

enum { PMIX_BOOL = 1, PMIX_INT = 6, PMIX_GLOBAL = 3 };

struct pmix_process {
    char namespace[256];
    uint32_t rank;
};

struct pmix_value {
    uint16_t type;
    union {
        bool flag;
        int number;
        uint64_t room[3];
    } data;
};

struct pmix_info {
    char key[512];
    uint32_t flags;
    struct pmix_value value;
};

static int (*pmix_get)(const struct pmix_process *, const char *key, const struct pmix_info *,
                       size_t count, struct pmix_value **);

/* Open MPI can be told not to wait for the others, and then a late key looks like a missing one. */
static bool mpi_waits_for_all(void) {
    const bool *async = dlsym(RTLD_DEFAULT, "opal_pmix_base_async_modex");
    return async && !*async;
}

void weft_mpi_before_commit(void *pmix) {
    int (*put)(uint8_t scope, const char *key, struct pmix_value *) = dlsym(pmix, "PMIx_Put");
    if (announcing && !pmix_get && put && variable("PMIX_NAMESPACE") && mpi_waits_for_all() &&
        put(PMIX_GLOBAL, KEY, &(struct pmix_value){PMIX_BOOL, {.flag = true}}) == 0)
        pmix_get = dlsym(pmix, "PMIx_Get");
}

/* All keys have been committed, but those of another host may have to be fetched. PMIx would wait
 * for a missing one for ever. */
static bool pmix_has_key(int rank) {
    int size;
    PMPI_Comm_size(MPI_COMM_WORLD, &size);
    int seconds = 5 + size / 100;
    struct pmix_process process = {.rank = (uint32_t)rank};
    struct pmix_value *value = NULL;
    (void)snprintf(process.namespace, sizeof process.namespace, "%s", variable("PMIX_NAMESPACE"));
    const struct pmix_info timeout = {"pmix.timeout", 0, {PMIX_INT, {.number = seconds}}};
    bool found = pmix_get(&process, KEY, &timeout, 1, &value) == 0;
    free(value);
    return found;
}

/* ---- Hydra: PMI-1 on the MPI's own socket, which is idle just before and after MPI_Init ---- */

static int hydra = -1;
static char hydra_space[257];

/* `line` holds the request, and then the reply. */
static bool hydra_ask(char line[LINE_MAX_BYTES]) {
    size_t length = strlen(line);
    if (send(hydra, line, length, MSG_NOSIGNAL) != (ssize_t)length)
        return false;
    for (length = 0; !length || line[length - 1] != '\n';) {
        ssize_t got = recv(hydra, line + length, LINE_MAX_BYTES - 1 - length, 0);
        if (got == 0 || (got < 0 && errno != EINTR))
            return false;
        length += got > 0 ? (size_t)got : 0;
    }
    line[length] = 0;
    return true;
}

/* Hydra takes the MPI's "init" after ours. Without ours, version 4 would drop the key. */
static bool hydra_put_key(void) {
    char line[LINE_MAX_BYTES] = "cmd=init pmi_version=1 pmi_subversion=1\n";
    if (!hydra_ask(line))
        return false;
    (void)snprintf(line, sizeof line, "cmd=get_my_kvsname\n");
    const char *name = hydra_ask(line) ? strstr(line, " kvsname=") : NULL;
    if (!name || sscanf(name, " kvsname=%256s", hydra_space) != 1)
        return false;
    (void)snprintf(line, sizeof line, "cmd=put kvsname=%s key=" KEY ".%ld value=1\n", hydra_space,
                   number_in("PMI_RANK"));
    return hydra_ask(line) && strstr(line, " rc=0");
}

static bool hydra_has_key(int rank) {
    char line[LINE_MAX_BYTES];
    (void)snprintf(line, sizeof line, "cmd=get kvsname=%s key=" KEY ".%d\n", hydra_space, rank);
    return hydra_ask(line) && strstr(line, " rc=0") && strstr(line, " value=1");
}

/* Slurm sets PMI_FD too, but takes no request before the MPI's own first one. */
static bool mpi_talks_to_hydra(void) {
#ifdef OPEN_MPI
    return false;
#else
    const char *version = variable("MPIR_CVAR_PMI_VERSION");
    return variable("PMI_FD") && variable("MPI_LOCALRANKID") && number_in("PMI_SIZE") > 1 &&
           (!version || !strcmp(version, "1"));
#endif
}

/* ---- The roll call ---- */

static bool user_vouches(void) {
    const char *mode = variable("WEFT_MPI_COLLECTIVES");
    return mode && !strcasecmp(mode, "on");
}

void roll_call_announce(void) {
    announcing = true;
    hydra = mpi_talks_to_hydra() ? (int)number_in("PMI_FD") : -1;
    if (hydra >= 0 && !hydra_put_key())
        hydra = -1;
}

bool roll_call_includes_us(void) {
    announcing = false;
    return pmix_get || hydra >= 0 || user_vouches();
}

static bool is_present(int rank) {
    return user_vouches() || (pmix_get ? pmix_has_key(rank) : hydra_has_key(rank));
}

/* Up and down a binary tree. A missing rank cuts it, and every part then comes to 0. No message of
 * the program's can be taken for one of these, which are the first between their two ranks. */
uint64_t roll_call(uint64_t votes) {
    int rank;
    int size;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &size);
    int children[2];
    int child_count = 0;
    for (long child = 2L * rank + 1; child <= 2L * rank + 2 && child < size; child++) {
        uint64_t theirs = 0;
        if (is_present((int)child)) {
            children[child_count++] = (int)child;
            PMPI_Recv(&theirs, 1, MPI_UINT64_T, (int)child, ROLL_CALL_TAG, MPI_COMM_WORLD,
                      MPI_STATUS_IGNORE);
        }
        votes &= theirs;
    }
    int parent = (rank - 1) / 2;
    if (rank > 0 && is_present(parent))
        PMPI_Sendrecv_replace(&votes, 1, MPI_UINT64_T, parent, ROLL_CALL_TAG, parent, ROLL_CALL_TAG,
                              MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    else if (rank > 0)
        votes = 0;
    for (int i = 0; i < child_count; i++)
        PMPI_Send(&votes, 1, MPI_UINT64_T, children[i], ROLL_CALL_TAG, MPI_COMM_WORLD);
    return votes;
}
