/* Repeats meetings until all ranks are there. */
#include "boot/restart.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "core/internal.h"

#define RETRY_PAUSE (100 * MILLISECOND)

static bool is_worth_repeating(weft_status status) {
    return status == WEFT_ERR_PEER_LOST || status == WEFT_ERR_TIMEOUT;
}

/* ---- A process that has just started ---- */

/* The format is in tools/weft/restarts.h. False if there is no `weft run` to tell. */
static bool tell_keeper(int rank, bool waiting) {
    const char *name = variable("_WEFT_KEEPER");
    struct sockaddr_un to = {.sun_family = AF_UNIX};
    if (!name || strlen(name) >= sizeof to.sun_path - 1)
        return false;
    memcpy(to.sun_path + 1, name, strlen(name));
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name));
    const int32_t notice[] = {rank, waiting};
    fd_begin();
    int fd = fd_end(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    bool told = TEMP_FAILURE_RETRY(sendto(fd, notice, sizeof notice, MSG_NOSIGNAL,
                                          (struct sockaddr *)&to, size)) == sizeof notice;
    fd_close(&fd);
    return told;
}

/* The survivors may compute for any time before they notice the loss. So a restarted rank has no
 * deadline, if `weft run` is there to end it once they cannot come. */
weft_status job_find_first(weft_context *context, const struct modex_entry *mine, struct job *job) {
    const struct settings *settings = context_settings(context);
    bool kept = settings->restarts > 0 && tell_keeper(settings->rank, true);
    uint64_t deadline = kept ? NEVER : clock_after(clock_now(), settings->join_ns);
    weft_status status;
    while (is_worth_repeating(status = job_find(context, mine, job)) && settings->restarts >= 0 &&
           settings->meet && clock_now() < deadline)
        await_fd(-1, 0, clock_now() + RETRY_PAUSE);
    if (kept)
        tell_keeper(settings->rank, false);
    return status;
}

/* ---- A survivor ---- */

/* A meeting blocks, so it gets a thread while the caller serves the worker. */
struct attempt {
    weft_worker *worker;
    weft_context *context;
    const struct modex_entry *mine;
    struct job *job;
    weft_status status;
    char error[ERROR_MAX];
    atomic_bool ended;
};

static void *run_attempt(void *argument) {
    struct attempt *attempt = argument;
    attempt->status = job_find(attempt->context, attempt->mine, attempt->job);
    (void)snprintf(attempt->error, sizeof attempt->error, "%s", weft_last_error());
    if (attempt->status == WEFT_ERR_PEER_LOST)
        await_fd(-1, 0, clock_now() + RETRY_PAUSE);
    attempt->ended = true;
    weft_worker_wake(attempt->worker);
    return NULL;
}

/* Notes in `*awaited_at` when the shrink was last seen waiting for a survivor. */
static weft_status meet_once(struct attempt *attempt, const weft_op *shrink, uint64_t *awaited_at) {
    pthread_t thread;
    attempt->ended = false;
    int error = thread_start(&thread, "weft-rejoin", run_attempt, attempt);
    if (error)
        return error_set(WEFT_ERR_SYSTEM, "cannot start a thread to rejoin: %s", strerror(error));
    weft_status waited = WEFT_OK;
    while (!attempt->ended && waited != WEFT_ERR_CLOSED) {
        if (weft_test(shrink) == WEFT_PENDING)
            *awaited_at = clock_now();
        waited = weft_worker_wait(attempt->worker, RETRY_PAUSE);
    }
    pthread_join(thread, NULL);
    return attempt->status == WEFT_OK ? WEFT_OK : error_set(attempt->status, "%s", attempt->error);
}

weft_status job_find_again(weft_team *old, const struct modex_entry *mine, struct job *job) {
    weft_worker *worker = weft_team_worker(old);
    struct attempt attempt = {
        .worker = worker, .context = weft_worker_context(worker), .mine = mine, .job = job};
    const struct settings *settings = context_settings(attempt.context);
    if (weft_size(old) > 1 &&
        (!settings->meet || settings->rank != weft_rank(old) || settings->size != weft_size(old)))
        return error_set(
            WEFT_ERR_UNSUPPORTED,
            "weft_rejoin: this job did not meet by WEFT_RANK, WEFT_SIZE and WEFT_MEET; "
            "grow the team instead");
    weft_op shrink = {0};
    weft_team *survivors;
    weft_status status = weft_team_shrink(old, &survivors, &shrink);
    if (status < WEFT_OK && status != WEFT_ERR_REJECTED && status != WEFT_ERR_PEER_LOST)
        return status;
    uint64_t awaited_at = clock_now();
    do
        status = meet_once(&attempt, &shrink, &awaited_at);
    while (is_worth_repeating(status) && clock_now() < clock_after(awaited_at, settings->join_ns));
    weft_cancel(&shrink);
    weft_team_close(survivors);
    return status == WEFT_OK || attempt.status == WEFT_OK ? status
                                                          : error_set(status, "%s", attempt.error);
}
