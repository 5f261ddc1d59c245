/* Candidate addresses, from connect() to the CONN_REP, and the error string that lists them when
 * none works.
 *
 * A worker that is known by its address is tried again after any error of the network, and for a
 * few seconds after refusals, which a firewall may send. So is a listener, until it is refused.
 *
 * A bootstrap listener may not be open yet. So there a candidate that gets no answer is retried
 * until the deadline, and any other failure ends the whole search. */
#include "cm/happy_eyeballs.h"

#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "base/fd.h"
#include "base/log.h"
#include "cm/congestion.h"
#include "cm/listener.h"

#define BACKOFF_MIN (2 * MILLISECOND)
#define BOOTSTRAP_BACKOFF_MIN (100 * MICROSECOND)
/* The kernel's own SYN retries grow too far apart for a host that is still starting. */
#define BOOTSTRAP_SYN_TIMEOUT (4 * SECOND)
#define NO_ANSWER "no answer within WEFT_CONNECT_TIMEOUT"
#define SYN_TIMEOUT (2 * SECOND)
#define REFUSALS_LAST (3500 * MILLISECOND)

enum { BACKOFF_DOUBLINGS = 6, HANG_UPS_MAX = 2 };

static void candidate_start(struct candidate *candidate);

static struct loop *loop_of(const struct eyeballs *eyeballs) {
    return &eyeballs->cm->loop;
}

static bool is_bootstrap(const struct eyeballs *eyeballs) {
    return eyeballs->kind == CONN_BOOTSTRAP;
}

static void free_handshake(struct handshake **handshake) {
    if (*handshake)
        handshake_end(*handshake);
    free(*handshake);
    *handshake = NULL;
}

static void candidate_close(struct candidate *candidate, enum candidate_state state) {
    loop_unwatch(loop_of(candidate->eyeballs), &candidate->watch);
    loop_cancel(loop_of(candidate->eyeballs), &candidate->timer);
    free_handshake(&candidate->handshake);
    candidate->state = state;
}

static const char *candidate_name(const struct candidate *candidate, char text[IP_TEXT_MAX]) {
    return candidate->local ? "Unix socket" : ip_text(&candidate->ip, text);
}

static void append(char why[WHY_MAX], const char *first, const char *second) {
    size_t used = strlen(why);
    (void)snprintf(why + used, WHY_MAX - used, "%s%s", first, second);
}

/* Candidates with one cause share its words, so that all of them fit in the error string of an op.
 */
static void list_candidates(const struct eyeballs *eyeballs, char why[WHY_MAX]) {
    bool listed[CANDIDATES_MAX] = {0};
    for (size_t first = 0; first < eyeballs->candidate_count; first++) {
        const char *cause = eyeballs->candidates[first].cause;
        if (listed[first] || !*cause)
            continue;
        for (size_t i = first; i < eyeballs->candidate_count; i++) {
            char text[IP_TEXT_MAX];
            if (strcmp(eyeballs->candidates[i].cause, cause) != 0)
                continue;
            append(why, *why ? ", " : "tried ", candidate_name(&eyeballs->candidates[i], text));
            listed[i] = true;
        }
        append(why, " (", cause);
        append(why, ")", "");
    }
}

static void give_up(struct eyeballs *eyeballs) {
    char why[WHY_MAX] = "";
    weft_status status = WEFT_ERR_UNREACHABLE;
    list_candidates(eyeballs, why);
    for (const struct candidate *candidate = eyeballs->candidates;
         candidate < eyeballs->candidates + eyeballs->candidate_count; candidate++)
        if (candidate->cause[0] && candidate->status != WEFT_ERR_UNREACHABLE)
            status = candidate->status;
    const char *advice = eyeballs->advice;
    if (status == WEFT_ERR_VERSION)
        advice = "use the same Weft on both sides";
    else if (status == WEFT_ERR_DENIED && eyeballs->encryption_differs)
        advice = "give both sides the same WEFT_ENCRYPT";
    else if (status == WEFT_ERR_DENIED)
        advice = conn_to_listener(eyeballs->kind) ? "give both sides the same WEFT_KEY"
                                                  : "pass the address on unchanged";
    if (eyeballs->advice)
        append(why, *why ? "; " : "", advice);
    eyeballs->ops->failed(eyeballs, status, why);
}

/* Where the address that had worked has refused for long, those that never answer do not count. */
static bool is_refused_where_proven(const struct eyeballs *eyeballs) {
    for (size_t i = 0; eyeballs->kind == CONN_RESUME && i < eyeballs->candidate_count; i++) {
        const struct candidate *candidate = &eyeballs->candidates[i];
        if (candidate->state == CANDIDATE_FAILED && candidate->refused_since &&
            ip_equal(&candidate->ip, &eyeballs->proven))
            return !eyeballs_accepted(eyeballs);
    }
    return false;
}

/* Starts the next candidate, or ends the search if all have failed. */
static void advance(struct timer *timer) {
    struct eyeballs *eyeballs = CONTAINER_OF(timer, struct eyeballs, next);
    bool running = false;
    for (struct candidate *candidate = eyeballs->candidates;
         candidate < eyeballs->candidates + eyeballs->candidate_count; candidate++) {
        if (candidate->state == CANDIDATE_UNTRIED) {
            loop_after(loop_of(eyeballs), &eyeballs->next, candidate->head_start, advance);
            candidate_start(candidate);
            return;
        }
        running |= candidate->state != CANDIDATE_FAILED;
    }
    if (running && !is_refused_where_proven(eyeballs))
        return;
    /* A peer that cannot be dialled at all gets as long to dial us. */
    uint64_t spent = clock_now() - eyeballs->started;
    if (eyeballs->kind == CONN_RESUME && spent < REFUSALS_LAST)
        loop_after(loop_of(eyeballs), &eyeballs->next, REFUSALS_LAST - spent, advance);
    else
        give_up(eyeballs);
}

static void note_cause(struct candidate *candidate, weft_status status, const char *cause) {
    candidate->status = status;
    (void)snprintf(candidate->cause, sizeof candidate->cause, "%s", cause);
}

void candidate_fail(struct candidate *candidate, weft_status status, const char *cause) {
    char text[IP_TEXT_MAX];
    log_line(LOG_DEBUG, "no connection by %s: %s", candidate_name(candidate, text), cause);
    bool bootstrap = is_bootstrap(candidate->eyeballs);
    if (bootstrap && candidate->state == CANDIDATE_WON)
        status = WEFT_ERR_PEER_LOST;
    note_cause(candidate, status, cause);
    candidate_close(candidate, CANDIDATE_FAILED);
    /* Only the worker's own context says "denied", so the other candidates would say no more. */
    if (bootstrap || (status == WEFT_ERR_DENIED && !conn_to_listener(candidate->eyeballs->kind)))
        give_up(candidate->eyeballs);
    else
        loop_after(loop_of(candidate->eyeballs), &candidate->eyeballs->next, 0, advance);
}

static void on_backoff_end(struct timer *timer) {
    candidate_start(CONTAINER_OF(timer, struct candidate, timer));
}

static uint64_t next_backoff(struct candidate *candidate) {
    const struct eyeballs *eyeballs = candidate->eyeballs;
    /* A fraction of the wait so far, so that ranks that start together meet at once. */
    if (is_bootstrap(eyeballs))
        return min_u64(BOOTSTRAP_BACKOFF_MIN + (clock_now() - eyeballs->started) / 8,
                       BOOTSTRAP_BACKOFF_MAX);
    /* Peers that were turned away together should not come back together. */
    uint32_t backoff = (uint32_t)(BACKOFF_MIN << min_u64(candidate->retries++, BACKOFF_DOUBLINGS));
    return backoff + randombytes_uniform(backoff);
}

void candidate_retry(struct candidate *candidate, const char *cause) {
    note_cause(candidate, WEFT_ERR_UNREACHABLE, cause);
    candidate_close(candidate, CANDIDATE_BACKOFF);
    loop_after(loop_of(candidate->eyeballs), &candidate->timer, next_backoff(candidate),
               on_backoff_end);
}

/* Inside a host there is no outage to wait out at first, but a link that was reset may meet one. */
static bool outlasts_outages(const struct candidate *candidate) {
    const struct eyeballs *eyeballs = candidate->eyeballs;
    return eyeballs->kind == CONN_RESUME ||
           ((eyeballs->kind == CONN_TCP || eyeballs->kind == CONN_LIVENESS) && !eyeballs->here &&
            !candidate->local && !ip_is_loopback(&candidate->ip));
}

/* A host that has refused us is up, and has no listener there. */
static bool listener_may_be_cut_off(const struct candidate *candidate) {
    const struct eyeballs *eyeballs = candidate->eyeballs;
    for (size_t i = 0; i < eyeballs->candidate_count; i++)
        if (eyeballs->candidates[i].state == CANDIDATE_FAILED && eyeballs->candidates[i].refused)
            return false;
    return conn_to_listener(eyeballs->kind) && !ip_is_loopback(&candidate->ip);
}

static bool is_worth_another_try(struct candidate *candidate, int error) {
    const struct machine *machine = &candidate->eyeballs->cm->machine;
    if ((error == ENETUNREACH || error == EHOSTUNREACH) && listener_may_be_cut_off(candidate))
        return machine_has_family(machine, &candidate->ip);
    if (!outlasts_outages(candidate) || error == EAFNOSUPPORT)
        return false;
    if (error != ECONNREFUSED && error != ECONNRESET && error != EPIPE) {
        candidate->refused_since = 0;
        return machine_has_family(machine, &candidate->ip);
    }
    if (!candidate->refused_since)
        candidate->refused_since = clock_now();
    return clock_now() - candidate->refused_since < REFUSALS_LAST;
}

static void retry_beside_others(struct candidate *candidate, const char *cause) {
    candidate_retry(candidate, cause);
    loop_after(loop_of(candidate->eyeballs), &candidate->eyeballs->next, 0, advance);
}

void candidate_error(struct candidate *candidate, int error) {
    char room[CAUSE_MAX];
    const char *cause = strerror_r(error, room, sizeof room);
    bool bootstrap = is_bootstrap(candidate->eyeballs);
    candidate->refused = error == ECONNREFUSED;
    if (bootstrap && (error == EMFILE || error == ENFILE))
        candidate_fail(candidate, WEFT_ERR_SYSTEM, cause);
    else if (bootstrap ? candidate->state != CANDIDATE_WON
                       : cm_short_of(candidate->eyeballs->cm, error))
        candidate_retry(candidate, cause);
    else if (!is_worth_another_try(candidate, error))
        candidate_fail(candidate, WEFT_ERR_UNREACHABLE, cause);
    else
        retry_beside_others(candidate, error == ETIMEDOUT ? NO_ANSWER : cause);
}

void candidate_no_shm(struct candidate *candidate, const char *cause) {
    if (candidate->eyeballs->candidate_count == 1) {
        candidate_retry(candidate, cause);
        return;
    }
    log_line(LOG_INFO, "using tcp for a local peer: %s", cause);
    candidate_fail(candidate, WEFT_ERR_UNREACHABLE, cause);
}

static const char *denial(const struct eyeballs *eyeballs, enum answer answer) {
    if (answer == ANSWER_KEYLESS)
        return "the key is wrong; it takes clients without one, if they ask with WEFT_KEYLESS";
    return conn_to_listener(eyeballs->kind) ? "the key is wrong" : "the address's secret is wrong";
}

static void on_refusal(struct candidate *candidate, enum answer answer) {
    struct eyeballs *eyeballs = candidate->eyeballs;
    if (answer == ANSWER_KEYLESS && eyeballs->may_go_keyless &&
        !sodium_is_zero(eyeballs->key, sizeof eyeballs->key)) {
        eyeballs->kind = CONN_KEYLESS;
        sodium_memzero(eyeballs->key, sizeof eyeballs->key);
        eyeballs_stop(eyeballs);
        eyeballs_start(eyeballs);
    } else if (answer == ANSWER_DENIED || answer == ANSWER_KEYLESS) {
        candidate_fail(candidate, WEFT_ERR_DENIED, denial(eyeballs, answer));
    } else if (answer == ANSWER_ENCRYPTION) {
        eyeballs->encryption_differs = true;
        candidate_fail(candidate, WEFT_ERR_DENIED,
                       candidate->handshake->encrypted ? "it does not encrypt"
                                                       : "it requires encryption");
    } else if (answer == ANSWER_BUSY) {
        candidate_retry(candidate, "it is busy with other handshakes");
    } else if (answer == ANSWER_NO_FDS) {
        candidate_retry(candidate, "it is out of file descriptors");
    } else if (answer == ANSWER_NO_SHM) {
        candidate_no_shm(candidate, "it is out of file descriptors, or may not pass them");
    } else if (answer == ANSWER_INTERFACE) {
        candidate_fail(candidate, WEFT_ERR_UNREACHABLE,
                       "its WEFT_INTERFACES rules this address out");
    } else {
        candidate->refused = answer == ANSWER_ELSEWHERE;
        candidate_fail(candidate, WEFT_ERR_UNREACHABLE,
                       conn_to_listener(eyeballs->kind) ? "that port is not a listener"
                                                        : "another job answers");
    }
}

/* A connect() to a local port that has no listener can be given that port as its own, and then
 * reaches itself. */
static bool connected_to_itself(const struct candidate *candidate) {
    int socket = candidate->handshake->socket;
    union ip ours = {.v6 = {0}};
    union ip theirs = ours;
    return !candidate->local && getsockname(socket, &ours.any, &(socklen_t){sizeof ours}) == 0 &&
           getpeername(socket, &theirs.any, &(socklen_t){sizeof theirs}) == 0 &&
           ip_equal(&ours, &theirs) && ip_port(&ours) == ip_port(&theirs);
}

static void on_message(struct candidate *candidate) {
    struct eyeballs *eyeballs = candidate->eyeballs;
    struct conn_message message;
    enum answer answer;
    if (handshake_parse_refusal(candidate->handshake, &answer)) {
        on_refusal(candidate, answer);
    } else if (candidate->handshake->kind == MESSAGE_AUTH_REQ && connected_to_itself(candidate)) {
        /* Closed by a reset, it leaves nothing in TIME_WAIT on the port. */
        (void)setsockopt(candidate->handshake->socket, SOL_SOCKET, SO_LINGER,
                         &(struct linger){1, 0}, sizeof(struct linger));
        candidate_error(candidate, ECONNREFUSED);
    } else if (!handshake_parse_sealed(candidate->handshake, &message)) {
        candidate_fail(candidate, WEFT_ERR_UNREACHABLE, "its answer is not authentic");
    } else if (candidate->state == CANDIDATE_WON) {
        eyeballs->ops->conn_rep(candidate, &message);
    } else {
        /* A CONN_REQ goes out on one socket only, so that the other side never has to choose. */
        loop_cancel(loop_of(eyeballs), &eyeballs->next);
        for (struct candidate *other = eyeballs->candidates;
             other < eyeballs->candidates + eyeballs->candidate_count; other++)
            if (other != candidate && other->state != CANDIDATE_FAILED)
                candidate_close(other, CANDIDATE_UNTRIED);
        candidate->state = CANDIDATE_WON;
        candidate->refused_since = 0;
        eyeballs->ops->auth_rep(candidate, &message);
    }
}

/* It takes the handshake from the candidate, and leaves errno alone. */
static void keep_cut(struct candidate *candidate) {
    struct eyeballs *eyeballs = candidate->eyeballs;
    struct handshake **place = &eyeballs->cut[eyeballs->cut_count++ % CUT_HANDSHAKES_MAX];
    free_handshake(place);
    *place = candidate->handshake;
    candidate->handshake = NULL;
}

static void on_readable(struct watch *watch) {
    struct candidate *candidate = CONTAINER_OF(watch, struct candidate, watch);
    char cause[CAUSE_MAX];
    switch (handshake_read(candidate->handshake)) {
    case READ_PARTIAL:
        break;
    case READ_WHOLE:
        on_message(candidate);
        break;
    case READ_ENDED:
        if (candidate->state == CANDIDATE_WON && candidate->eyeballs->kind == CONN_TCP &&
            !candidate->local)
            keep_cut(candidate);
        if (errno != ECONNRESET || is_bootstrap(candidate->eyeballs) || outlasts_outages(candidate))
            candidate_error(candidate, errno);
        else if (candidate->hang_ups++ < HANG_UPS_MAX)
            candidate_retry(candidate, "it hung up");
        else
            candidate_fail(candidate, WEFT_ERR_UNREACHABLE, "it hung up");
        break;
    case READ_FOREIGN:
        candidate_fail(candidate, WEFT_ERR_UNREACHABLE, "what answers is not Weft");
        break;
    case READ_VERSION:
        candidate_fail(candidate, WEFT_ERR_VERSION,
                       handshake_versions(candidate->handshake, cause));
        break;
    }
}

static void send_auth_req(struct candidate *candidate) {
    struct eyeballs *eyeballs = candidate->eyeballs;
    enum conn_kind kind =
        candidate->local && eyeballs->kind == CONN_TCP ? CONN_LOCAL : eyeballs->kind;
    candidate->state = CANDIDATE_AUTH_SENT;
    loop_cancel(loop_of(eyeballs), &candidate->timer);
    candidate->handshake->encrypted = conn_encrypts(kind, eyeballs->cm->settings);
    handshake_guard(candidate->handshake, eyeballs->cm->settings->keepalive_ns);
    if (!loop_watch(loop_of(eyeballs), &candidate->watch, candidate->handshake->socket, EPOLLIN,
                    on_readable) ||
        !handshake_send_auth_req(candidate->handshake, kind, eyeballs->target, eyeballs->key))
        candidate_error(candidate, errno);
}

static void on_connected(struct watch *watch) {
    struct candidate *candidate = CONTAINER_OF(watch, struct candidate, watch);
    int error = 0;
    socklen_t size = sizeof error;
    (void)getsockopt(watch->fd, SOL_SOCKET, SO_ERROR, &error, &size);
    /* After a reset, a refusal may still be there to read. */
    if (error && error != ECONNRESET && error != EPIPE)
        candidate_error(candidate, error);
    else
        send_auth_req(candidate);
}

static void on_syn_timeout(struct timer *timer) {
    candidate_error(CONTAINER_OF(timer, struct candidate, timer), ETIMEDOUT);
}

static void candidate_start(struct candidate *candidate) {
    struct eyeballs *eyeballs = candidate->eyeballs;
    struct sockaddr_un name;
    const struct sockaddr *to = candidate->local ? (struct sockaddr *)&name : &candidate->ip.any;
    socklen_t size = candidate->local ? secret_to_socket_name(eyeballs->secret, &name)
                                      : ip_socket_size(&candidate->ip);
    candidate->handshake = malloc(sizeof *candidate->handshake);
    if (!candidate->handshake) {
        candidate_error(candidate, ENOMEM);
        return;
    }
    fd_begin();
    int fd = fd_end(socket(to->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (fd >= 0)
        congestion_defer(fd);
    handshake_begin(candidate->handshake, fd, candidate->local);
    candidate->state = CANDIDATE_CONNECTING;
    if (fd >= 0 && is_bootstrap(eyeballs)) {
        /* The socket may be given the very port that the listener is about to bind. */
        (void)setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
        loop_after(loop_of(eyeballs), &candidate->timer, BOOTSTRAP_SYN_TIMEOUT, on_syn_timeout);
    } else if (fd >= 0 && outlasts_outages(candidate)) {
        loop_after(loop_of(eyeballs), &candidate->timer, SYN_TIMEOUT, on_syn_timeout);
    }
    if (fd >= 0 && connect(fd, to, size) == 0) {
        send_auth_req(candidate);
    } else if (errno == EAGAIN && candidate->local) {
        eyeballs_extend(eyeballs);
        candidate_retry(candidate, "its backlog is full");
    } else if (errno != EINPROGRESS ||
               !loop_watch(loop_of(eyeballs), &candidate->watch, fd, EPOLLOUT, on_connected)) {
        candidate_error(candidate, errno);
    }
}

static void on_deadline(struct timer *timer) {
    struct eyeballs *eyeballs = CONTAINER_OF(timer, struct eyeballs, deadline);
    /* A kernel that has accepted us may have a stopped process behind it, which is no failure.
     * But a port that a user has named may be any server's, until it has answered. So may that
     * of a local worker whose Unix socket is gone. */
    const struct candidate *first = &eyeballs->candidates[0];
    if (eyeballs->kind == CONN_RESUME) /* its link has the deadline */
        return;
    bool unix_socket_gone = eyeballs->here && first->local && first->refused;
    bool patient = !conn_to_listener(eyeballs->kind) && !unix_socket_gone;
    for (size_t i = 0; i < eyeballs->candidate_count; i++) {
        enum candidate_state state = eyeballs->candidates[i].state;
        if (state == CANDIDATE_WON || (state == CANDIDATE_AUTH_SENT && patient)) {
            eyeballs_extend(eyeballs);
            return;
        }
    }
    for (struct candidate *candidate = eyeballs->candidates;
         candidate < eyeballs->candidates + eyeballs->candidate_count; candidate++)
        if (candidate->state != CANDIDATE_UNTRIED && !candidate->cause[0])
            note_cause(candidate, WEFT_ERR_UNREACHABLE,
                       candidate->state == CANDIDATE_AUTH_SENT
                           ? "it accepts, but says nothing within "
                             "WEFT_CONNECT_TIMEOUT"
                           : NO_ANSWER);
    give_up(eyeballs);
}

static void on_bootstrap_deadline(struct timer *timer) {
    struct eyeballs *eyeballs = CONTAINER_OF(timer, struct eyeballs, deadline);
    if (eyeballs_winner(eyeballs))
        return;
    for (size_t i = 0; i < eyeballs->candidate_count; i++) {
        struct candidate *candidate = &eyeballs->candidates[i];
        if (candidate->cause[0])
            candidate->status = WEFT_ERR_TIMEOUT;
        else
            note_cause(candidate, WEFT_ERR_TIMEOUT, "no answer");
    }
    give_up(eyeballs);
}

void eyeballs_extend(struct eyeballs *eyeballs) {
    loop_after(loop_of(eyeballs), &eyeballs->deadline, eyeballs->cm->settings->connect_ns,
               on_deadline);
}

void eyeballs_add(struct eyeballs *eyeballs, const union ip *ip, uint64_t head_start) {
    struct candidate *candidate = &eyeballs->candidates[eyeballs->candidate_count++];
    *candidate = (struct candidate){.eyeballs = eyeballs, .local = !ip, .head_start = head_start};
    if (ip)
        candidate->ip = *ip;
}

uint64_t eyeballs_time_left(const struct eyeballs *eyeballs) {
    return eyeballs->retry_until - min_u64(eyeballs->retry_until, clock_now());
}

void eyeballs_start(struct eyeballs *eyeballs) {
    eyeballs->started = clock_now();
    loop_after(loop_of(eyeballs), &eyeballs->next, 0, advance);
    if (is_bootstrap(eyeballs))
        loop_after(loop_of(eyeballs), &eyeballs->deadline, eyeballs_time_left(eyeballs),
                   on_bootstrap_deadline);
    else
        eyeballs_extend(eyeballs);
}

void eyeballs_stop(struct eyeballs *eyeballs) {
    for (size_t i = 0; i < eyeballs->candidate_count; i++)
        candidate_close(&eyeballs->candidates[i], CANDIDATE_UNTRIED);
    for (size_t i = 0; i < CUT_HANDSHAKES_MAX; i++)
        free_handshake(&eyeballs->cut[i]);
    loop_cancel(loop_of(eyeballs), &eyeballs->next);
    loop_cancel(loop_of(eyeballs), &eyeballs->deadline);
}

bool eyeballs_accepted(const struct eyeballs *eyeballs) {
    for (size_t i = 0; i < eyeballs->candidate_count; i++)
        if (eyeballs->candidates[i].state == CANDIDATE_AUTH_SENT)
            return true;
    return eyeballs_winner(eyeballs);
}

struct handshake *eyeballs_cut(const struct eyeballs *eyeballs, uint64_t session) {
    for (size_t i = 0; i < CUT_HANDSHAKES_MAX; i++)
        if (eyeballs->cut[i] && handshake_session(eyeballs->cut[i]) == session)
            return eyeballs->cut[i];
    return NULL;
}

const struct candidate *eyeballs_winner(const struct eyeballs *eyeballs) {
    for (size_t i = 0; i < eyeballs->candidate_count; i++)
        if (eyeballs->candidates[i].state == CANDIDATE_WON)
            return &eyeballs->candidates[i];
    return NULL;
}
