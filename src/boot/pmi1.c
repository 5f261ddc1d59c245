/* PMI-1, as Hydra and `srun --mpi=pmi2` serve it: lines of "name=value" words on the socket PMI_FD.
 *
 * The socket is the process's, not ours. A launcher takes a hang-up without "finalize" for a crash,
 * and serves nothing after "finalize". So the session lasts until the process exits. */
#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <sodium.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "boot/allgather.h"

enum { PMI_LINE_MAX = 1024, PMI_SPACE_MAX = 256 };

/* For what is still asked after the deadline, or at exit. */
#define PMI_GRACE (2 * SECOND)

static struct {
    pthread_mutex_t lock;
    pid_t owner; /* 0 until the session is open */
    int fd;
    ino_t inode;
    bool spoilt; /* an answer is outstanding */
    unsigned joins;
    uint64_t requests;
    uint64_t deadline;
    char space[PMI_SPACE_MAX];
    char input[2 * PMI_LINE_MAX];
    size_t filled;
    char line[2 * PMI_LINE_MAX + 1]; /* the last answer, after a space */
} pmi = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* ---- Lines ---- */

static weft_status launcher_lost(void) {
    return error_set(WEFT_ERR_PEER_LOST, "the launcher hung up on PMI_FD; see its output");
}

static weft_status line_read(void) {
    const char *end;
    while (!(end = memchr(pmi.input, '\n', pmi.filled))) {
        if (pmi.filled == sizeof pmi.input)
            return error_set(WEFT_ERR_UNSUPPORTED, "what answers on PMI_FD does not speak PMI-1");
        if (!await_fd(pmi.fd, POLLIN, pmi.deadline))
            return error_set(WEFT_ERR_TIMEOUT, "the launcher did not answer on PMI_FD in time; see "
                                               "its output, or raise WEFT_JOIN_TIMEOUT");
        ssize_t got =
            recv(pmi.fd, pmi.input + pmi.filled, sizeof pmi.input - pmi.filled, MSG_DONTWAIT);
        if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR))
            return launcher_lost();
        pmi.filled += got > 0 ? (size_t)got : 0;
    }
    size_t length = (size_t)(end - pmi.input);
    (void)snprintf(pmi.line, sizeof pmi.line, " %.*s", (int)length, pmi.input);
    pmi.filled -= length + 1;
    memmove(pmi.input, end + 1, pmi.filled);
    return WEFT_OK;
}

/* The value of a word of the last answer, such as " rc=". It is "" if there is none that fits. */
static const char *word(const char *name, char *value, size_t room) {
    const char *at = strstr(pmi.line, name);
    const char *start = at ? at + strlen(name) : "";
    size_t length = strcspn(start, " ");
    (void)snprintf(value, room, "%.*s", length < room ? (int)length : 0, start);
    return value;
}

static bool word_is(const char *name, const char *expected) {
    char value[32];
    return strcmp(word(name, value, sizeof value), expected) == 0;
}

/* Sends a line and reads up to the answer of that name. WEFT_ERR_REJECTED if it says no. */
static PRINTF_LIKE(2, 3) weft_status ask(const char *answer, const char *format, ...) {
    char request[PMI_LINE_MAX];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(request, sizeof request, format, args);
    va_end(args);
    pmi.requests++;
    if (!send_all(pmi.fd, request, strlen(request), pmi.deadline))
        return launcher_lost();
    do {
        weft_status status = line_read();
        if (status != WEFT_OK)
            return status;
    } while (!word_is(" cmd=", answer));
    if (word_is(" rc=", "") || word_is(" rc=", "0"))
        return WEFT_OK;
    /* Only its first word is shown, since a request may hold the address's secret. */
    return error_set(WEFT_ERR_REJECTED, "the launcher refused the PMI request %.*s; see its output",
                     (int)strcspn(request, " \n"), request);
}

/* ---- The session ---- */

/* 0 unless the descriptor is a socket. */
static ino_t socket_inode(int fd) {
    struct stat about;
    return fstat(fd, &about) == 0 && S_ISSOCK(about.st_mode) ? about.st_ino : 0;
}

/* Not in a forked child, nor after an MPI library in this process has closed the socket. */
static bool session_usable(void) {
    return pmi.owner == getpid() && !pmi.spoilt && socket_inode(pmi.fd) == pmi.inode;
}

static void session_close(void) {
    if (pthread_mutex_trylock(&pmi.lock) != 0)
        return;
    pmi.deadline = clock_now() + PMI_GRACE;
    if (session_usable())
        (void)ask("finalize_ack", "cmd=finalize\n");
    pthread_mutex_unlock(&pmi.lock);
}

static weft_status session_open(void) {
    if (pmi.owner)
        return session_usable()
                   ? WEFT_OK
                   : error_set(WEFT_ERR_CLOSED, "PMI_FD cannot serve another join after a failed "
                                                "one, a fork or MPI_Finalize; start the job again");
    long fd;
    weft_status status = variable_number("PMI_FD", INT_MAX, &fd);
    if (status != WEFT_OK)
        return status;
    pmi.fd = (int)fd;
    pmi.inode = socket_inode(pmi.fd);
    if (!pmi.inode)
        return error_set(WEFT_ERR_INVALID,
                         "PMI_FD is %ld, which is no open socket; a wrapper between the launcher "
                         "and the program must pass that descriptor on",
                         fd);
    pmi.owner = getpid();
    (void)atexit(session_close);
    /* Slurm reads this line by a fixed pattern. */
    status = ask("response_to_init", "cmd=init pmi_version=1 pmi_subversion=1\n");
    if (status == WEFT_OK)
        status = ask("my_kvsname", "cmd=get_my_kvsname\n");
    word(" kvsname=", pmi.space, sizeof pmi.space);
    return status;
}

/* ---- Joining ---- */

/* A value that is put cannot be read before the barrier ends, but a published name can. So each
 * rank publishes one, for nothing else than to be found here. */
static weft_status name_missing(struct job *job, bool published) {
    pmi.deadline = clock_now() + PMI_GRACE;
    weft_status status = published ? WEFT_OK : WEFT_ERR_UNSUPPORTED;
    for (int rank = 0; rank < job->size; rank++) {
        bool absent = false;
        if (status == WEFT_OK || status == WEFT_ERR_REJECTED) {
            status = ask("lookup_result", "cmd=lookup_name service=weft-%s-%u-%d\n", pmi.space,
                         pmi.joins, rank);
            absent = status == WEFT_ERR_REJECTED || (status == WEFT_OK && word_is(" port=", ""));
        }
        if (!absent)
            job->modex_entries[rank] = job->mine;
    }
    return job_name_missing(job);
}

static weft_status modex_share(struct job *job, const struct modex_entry *entry) {
    char hex[2 * sizeof job->mine + 1];
    sodium_bin2hex(hex, sizeof hex, (const uint8_t *)entry, sizeof *entry);
    weft_status status = ask("put_result", "cmd=put kvsname=%s key=weft%d-%u-%d value=%s\n",
                             pmi.space, MODEX_VERSION, pmi.joins, job->rank, hex);
    if (status != WEFT_OK)
        return status;
    status = ask("publish_result", "cmd=publish_name service=weft-%s-%u-%d port=here\n", pmi.space,
                 pmi.joins, job->rank);
    if (status != WEFT_OK && status != WEFT_ERR_REJECTED)
        return status;
    bool published = status == WEFT_OK && !word_is(" info=", "fail");
    status = ask("barrier_out", "cmd=barrier_in\n");
    return status == WEFT_ERR_TIMEOUT ? name_missing(job, published) : status;
}

static weft_status modex_get(struct job *job, int rank, struct modex_entry *entry) {
    char hex[2 * sizeof job->mine + 1];
    size_t size = 0;
    weft_status status = ask("get_result", "cmd=get kvsname=%s key=weft%d-%u-%d\n", pmi.space,
                             MODEX_VERSION, pmi.joins, rank);
    if (status != WEFT_OK && status != WEFT_ERR_REJECTED)
        return status;
    word(" value=", hex, sizeof hex);
    if (sodium_hex2bin((uint8_t *)entry, sizeof job->mine, hex, strlen(hex), NULL, &size, NULL) !=
            0 ||
        size != sizeof job->mine)
        return job_no_modex_entry(rank);
    return WEFT_OK;
}

static weft_status exchange(struct job *job) {
    static const struct modex_store store = {modex_share, modex_get};
    pmi.deadline = job->deadline;
    pmi.requests = 0;
    weft_status status = session_open();
    if (status == WEFT_OK)
        status = allgather_by_store(job, &store);
    job->counts.requests = pmi.requests;
    pmi.joins++;
    pmi.spoilt |= pmi.owner && status != WEFT_OK;
    return status;
}

static weft_status pmi_gather(struct job *job) {
    if (!variable("PMI_FD"))
        return error_set(WEFT_ERR_UNSUPPORTED,
                         "the launcher offers PMI through PMI_PORT, and Weft needs PMI_FD; run "
                         "mpiexec without -pmi-port");
    weft_status status = job_place_by(job, "PMI_RANK", "PMI_SIZE");
    if (status != WEFT_OK)
        return status;
    pthread_mutex_lock(&pmi.lock);
    status = exchange(job);
    pthread_mutex_unlock(&pmi.lock);
    return status;
}

const struct boot_method boot_by_pmi = {"PMI-1", pmi_gather};
