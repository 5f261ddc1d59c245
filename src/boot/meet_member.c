/* The side of a meeting of every rank but 0. The CM retries until the root answers. */
#include <errno.h>
#include <unistd.h>

#include "base/cursor.h"
#include "base/error.h"
#include "boot/meet.h"

static weft_status root_lost(const struct meeting *meeting) {
    return error_set(WEFT_ERR_PEER_LOST,
                     "rank 0 (%s) died or hung up while the ranks were meeting; see its output for "
                     "the cause, and check that no other process is rank %d",
                     meeting->place, meeting->job->rank);
}

static weft_status root_silent(const struct meeting *meeting) {
    return error_set(WEFT_ERR_TIMEOUT,
                     "rank 0 (%s) fell silent while the ranks were meeting; check that it is not "
                     "stopped and that its host is up",
                     meeting->place);
}

static weft_status read_rejection(const struct meeting *meeting, const weft_reply *rejection) {
    struct cursor in = cursor_over(rejection->data, rejection->length);
    int status = -(int)cursor_get(&in, 1);
    struct tree_place place;
    if (status == WEFT_OK && meeting->allgather && in.left == sizeof place) {
        cursor_read(&in, &place, sizeof place);
        allgather_take_place(meeting->allgather, &place);
        return WEFT_OK;
    }
    if (status > WEFT_ERR_INVALID)
        return root_lost(meeting);
    return error_set((weft_status)status, "%.*s", (int)in.left, (const char *)in.at);
}

static weft_status explain_failure(const struct meeting *meeting, const struct event *event) {
    const char *place = meeting->place;
    switch (event->status) {
    case WEFT_ERR_REJECTED:
        return read_rejection(meeting, &event->info->private);
    case WEFT_ERR_PEER_LOST:
    case WEFT_ERR_PEER_CLOSED:
        return root_lost(meeting);
    case WEFT_ERR_TIMEOUT:
        return error_set(WEFT_ERR_TIMEOUT,
                         "rank 0 did not join in time: no answer from %s: %s; check that it runs "
                         "on that host and that no firewall is in the way, or raise "
                         "WEFT_JOIN_TIMEOUT",
                         place, event->why);
    case WEFT_ERR_UNREACHABLE:
        return error_set(WEFT_ERR_UNREACHABLE,
                         "what listens at %s is not rank 0 of a Weft job; name a free port in "
                         "WEFT_MEET",
                         place);
    case WEFT_ERR_VERSION:
        return error_set(WEFT_ERR_VERSION,
                         "rank 0 at %s meets by another version: %s; use the same Weft for every "
                         "rank",
                         place, event->why);
    case WEFT_ERR_DENIED:
        return error_set(WEFT_ERR_DENIED, "rank 0 at %s has another key; " SET_ONE_KEY, place);
    default:
        return error_set(event->status, "cannot meet rank 0 at %s: %s", place, event->why);
    }
}

static weft_status receive_all(const struct meeting *meeting, int socket, void *bytes, size_t size,
                               uint64_t deadline) {
    for (size_t done = 0; done < size;) {
        ssize_t got = TEMP_FAILURE_RETRY(recv(socket, (char *)bytes + done, size - done, 0));
        if (got > 0)
            done += (size_t)got;
        else if (got == 0 || errno != EAGAIN)
            return root_lost(meeting);
        else if (!await_fd(socket, POLLIN, deadline))
            return root_silent(meeting);
    }
    return WEFT_OK;
}

static weft_status receive_modex(const struct meeting *meeting, const struct connection *connection,
                                 uint64_t deadline) {
    struct modex_entry *entries = meeting->job->modex_entries;
    size_t size = (size_t)meeting->job->size * sizeof *entries;
    uint8_t tag[NOISE_TAG];
    meeting->job->counts.messages++;
    meeting->job->counts.bytes += size + sizeof tag;
    weft_status status = receive_all(meeting, connection->socket, entries, size, deadline);
    if (status == WEFT_OK)
        status = receive_all(meeting, connection->socket, tag, sizeof tag, deadline);
    if (status == WEFT_OK && !noise_unseal(&connection->ciphers->in, entries, entries, size, tag))
        status = root_lost(meeting);
    return status;
}

weft_status meet_as_member(const struct meeting *meeting) {
    struct job *job = meeting->job;
    uint8_t request[MEET_REQUEST_SIZE + sizeof(struct seat)];
    struct cursor out = cursor_over(request, sizeof request);
    cursor_put(&out, (uint64_t)job->rank, 4);
    cursor_put(&out, (uint64_t)job->size, 4);
    cursor_write(&out, &job->mine, sizeof job->mine);
    if (meeting->allgather)
        cursor_write(&out, &meeting->allgather->own.seat, sizeof(struct seat));
    job->counts.requests++;
    weft_status status =
        cm_connect_bootstrap(meeting->cm_worker, &meeting->credentials, meeting->ips,
                             meeting->ip_count, request, sizeof request - out.left, job->deadline);
    if (status != WEFT_OK)
        return status;

    uint64_t deadline = clock_after(job->deadline, JOB_GRACE);
    do {
        struct event *event = meeting_await_event(meeting, deadline);
        if (!event)
            return clock_now() < deadline ? error_errno("cannot wait for rank 0")
                                          : root_silent(meeting);
        if (event->status != WEFT_OK)
            status = explain_failure(meeting, event);
        else if (event->kind == EVENT_CONNECTED)
            status = receive_modex(meeting, event->connection, deadline);
        else
            status = WEFT_PENDING; /* accepted; the connection's event is next */
        event_free(event);
    } while (status == WEFT_PENDING);
    return status;
}
