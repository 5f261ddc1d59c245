/* The side of a meeting of every rank but 0. It calls all of the host's addresses at once, again
 * and again, and goes on with the first call that shakes hands. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>

#include "base/error.h"
#include "boot/meet.h"

#define PAUSE_MIN (100 * MICROSECOND)
/* The kernel's own retries grow too far apart for a host that is still starting. */
#define CONNECT_PATIENCE (4 * SECOND)

struct call {
    struct channel channel; /* its descriptor is -1 during a pause */
    const union ip *ip;
    bool connected;
    uint64_t due; /* the end of the pause, or of the patience to connect */
};

struct caller {
    const struct meeting *meeting;
    uint64_t began;
    int trouble; /* the error number of the last call that failed */
    struct call calls[MEET_IPS_MAX];
};

/* ---- Reaching the host ---- */

/* The pause is a fraction of the wait so far, so ranks that start together meet at once. */
static void call_pause(struct caller *caller, struct call *call, int trouble) {
    uint64_t now = clock_now();
    channel_close(&call->channel);
    call->connected = false;
    call->due = now + min_u64(PAUSE_MIN + (now - caller->began) / 8, MEET_PAUSE_MAX);
    caller->trouble = trouble;
}

static weft_status call_start(struct caller *caller, struct call *call) {
    int fd = meet_socket(call->ip->any.sa_family);
    if (fd < 0 && errno != EAFNOSUPPORT)
        return error_errno("cannot make a socket to meet rank 0");
    call->channel.fd = fd;
    call->due = clock_now() + CONNECT_PATIENCE;
    if (fd < 0 || (connect(fd, &call->ip->any, ip_socket_size(call->ip)) != 0 &&
                   errno != EINPROGRESS && errno != EINTR))
        call_pause(caller, call, errno);
    return WEFT_OK;
}

/* 0, or why not. A call to a local port that has no listener yet can be dealt that port as its own,
 * and then connects to itself. It is reset, so that nothing lingers on the port. */
static int call_outcome(const struct call *call) {
    int fd = call->channel.fd;
    int error = 0;
    union ip ours = {.v6 = {0}};
    union ip theirs = ours;
    if (getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}) != 0 || error ||
        getsockname(fd, &ours.any, &(socklen_t){sizeof ours}) != 0 ||
        getpeername(fd, &theirs.any, &(socklen_t){sizeof theirs}) != 0)
        return error ? error : errno;
    if (!ip_equal(&ours, &theirs) || ip_port(&ours) != ip_port(&theirs))
        return 0;
    (void)setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    return ECONNREFUSED;
}

static void call_greet(struct caller *caller, struct call *call) {
    int error = call_outcome(call);
    if (error) {
        call_pause(caller, call, error);
        return;
    }
    call->connected = true;
    call->due = NEVER;
    channel_open(&call->channel, call->channel.fd, true, caller->meeting->key);
    if (!channel_write(&call->channel, NULL, 0, 0))
        call_pause(caller, call, ECONNRESET);
}

/* WEFT_OK once hands are shaken. */
static weft_status call_listen(struct caller *caller, struct call *call) {
    const char *place = caller->meeting->place;
    uint8_t room[FRAME_BODY_MAX];
    struct cursor payload;
    switch (channel_read(&call->channel, room, &payload)) {
    case HEARD_MESSAGE:
        return WEFT_OK;
    case HEARD_NOTHING:
        break;
    case HEARD_END: /* a oversubscribed host, or a forwarder with nobody behind it yet */
        call_pause(caller, call, ECONNRESET);
        break;
    case HEARD_FOREIGN:
        return error_set(WEFT_ERR_UNREACHABLE,
                         "what listens at %s is not rank 0 of a Weft job; name a free port in "
                         "WEFT_MEET",
                         place);
    case HEARD_OTHER_VERSION:
        return error_set(WEFT_ERR_VERSION,
                         "rank 0 at %s meets by version %u, and this rank by version %d; use the "
                         "same Weft for every rank",
                         place, channel_version(&call->channel), MEET_VERSION);
    case HEARD_OTHER_KEY:
        return error_set(WEFT_ERR_DENIED, "rank 0 at %s has another key; " SET_ONE_KEY, place);
    }
    return WEFT_PENDING;
}

/* Starts the calls that are due, and sleeps until one has news or another is due. */
static weft_status calls_wait(struct caller *caller, struct pollfd *watches) {
    const struct meeting *meeting = caller->meeting;
    uint64_t until = meeting->job->deadline;
    for (size_t i = 0; i < meeting->ip_count; i++) {
        struct call *call = &caller->calls[i];
        if (call->due <= clock_now() && call->channel.fd >= 0)
            call_pause(caller, call, ETIMEDOUT);
        else if (call->due <= clock_now() && call_start(caller, call) != WEFT_OK)
            return WEFT_ERR_SYSTEM;
        watches[i] = (struct pollfd){call->channel.fd, call->connected ? POLLIN : POLLOUT, 0};
        until = min_u64(until, call->due);
    }
    uint64_t left = min_u64(until - min_u64(until, clock_now()), SECOND);
    struct timespec timeout = {(time_t)(left / SECOND), (long)(left % SECOND)};
    if (ppoll(watches, meeting->ip_count, &timeout, NULL) < 0 && errno != EINTR)
        return error_errno("cannot wait for rank 0");
    return WEFT_PENDING;
}

static weft_status host_missing(const struct caller *caller) {
    const struct meeting *meeting = caller->meeting;
    errno = caller->trouble;
    error_write_errno("rank 0 did not join in time: no answer from %s", meeting->place);
    return error_set(WEFT_ERR_TIMEOUT,
                     "%s; check that it runs on that host and that no firewall is in the way, or "
                     "raise WEFT_JOIN_TIMEOUT",
                     weft_last_error());
}

static weft_status host_reach(struct caller *caller, struct channel **channel) {
    const struct meeting *meeting = caller->meeting;
    while (clock_now() < meeting->job->deadline) {
        struct pollfd watches[MEET_IPS_MAX] = {{0}};
        weft_status status = calls_wait(caller, watches);
        for (size_t i = 0; i < meeting->ip_count && status == WEFT_PENDING; i++) {
            struct call *call = &caller->calls[i];
            *channel = &call->channel;
            if (watches[i].revents && call->connected)
                status = call_listen(caller, call);
            else if (watches[i].revents)
                call_greet(caller, call);
        }
        if (status != WEFT_PENDING)
            return status;
    }
    return host_missing(caller);
}

/* ---- Meeting ---- */

static weft_status host_lost(const struct meeting *meeting) {
    return error_set(WEFT_ERR_PEER_LOST,
                     "rank 0 (%s) died or hung up while the ranks were meeting; see its output for "
                     "the cause, and check that no other process is rank %d",
                     meeting->place, meeting->job->rank);
}

static weft_status take_answer(const struct meeting *meeting, struct cursor *answer, int *count) {
    struct job *job = meeting->job;
    uint64_t kind = cursor_get(answer, 1);
    if (kind == ANSWER_FAILURE) {
        int code = (int)cursor_get(answer, 1);
        if (-code > WEFT_ERR_INVALID)
            return host_lost(meeting);
        return error_set((weft_status)-code, "%.*s", (int)answer->left, (const char *)answer->at);
    }
    while (answer->left && *count < job->size)
        cursor_read(answer, &job->modex_entries[(*count)++], sizeof(struct modex_entry));
    return kind != ANSWER_MODEX || answer->left || answer->bad ? host_lost(meeting) : WEFT_OK;
}

static weft_status exchange(const struct meeting *meeting, struct channel *channel) {
    const struct job *job = meeting->job;
    uint8_t room[FRAME_BODY_MAX];
    struct cursor hello = cursor_over(room, HELLO_SIZE);
    cursor_put(&hello, (uint64_t)job->rank, 4);
    cursor_put(&hello, (uint64_t)job->size, 4);
    cursor_put(&hello, job->deadline - min_u64(job->deadline, clock_now()), 8);
    cursor_write(&hello, &job->mine, sizeof job->mine);
    /* If the host has hung up, what it said before that is still there to read. */
    (void)channel_write(channel, room, HELLO_SIZE, 0);

    weft_status status = WEFT_OK;
    for (int count = 0; count < job->size && status == WEFT_OK;) {
        if (!await_fd(channel->fd, POLLIN, clock_after(job->deadline, MEET_GRACE)))
            return error_set(WEFT_ERR_TIMEOUT,
                             "rank 0 (%s) fell silent while the ranks were meeting; check that it "
                             "is not stopped and that its host is up",
                             meeting->place);
        struct cursor answer;
        enum heard heard = channel_read(channel, room, &answer);
        if (heard == HEARD_MESSAGE)
            status = take_answer(meeting, &answer, &count);
        else if (heard != HEARD_NOTHING)
            status = host_lost(meeting);
    }
    return status;
}

weft_status meet_as_guest(const struct meeting *meeting) {
    struct caller *caller = calloc(1, sizeof *caller);
    if (!caller)
        return error_no_memory("a meeting");
    caller->meeting = meeting;
    caller->began = clock_now();
    caller->trouble = ETIMEDOUT;
    for (size_t i = 0; i < meeting->ip_count; i++) {
        caller->calls[i].channel.fd = -1;
        caller->calls[i].ip = &meeting->ips[i];
    }
    struct channel *channel = NULL;
    weft_status status = host_reach(caller, &channel);
    for (size_t i = 0; i < meeting->ip_count; i++)
        if (&caller->calls[i].channel != channel)
            channel_close(&caller->calls[i].channel);
    if (status == WEFT_OK)
        status = exchange(meeting, channel);
    if (channel)
        channel_close(channel);
    free(caller);
    return status;
}
