/* Rank 0's side of a meeting. In a small job it leaves each member's request unanswered until all
 * are in. Only a member that has proved the key can make the meeting fail. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/cursor.h"
#include "base/error.h"
#include "base/log.h"
#include "boot/meet.h"
#include "core/context.h"

/* After a failure the listener stays open this long, to tell the ranks that are retrying. */
#define FAILURE_LINGER (5 * BOOTSTRAP_BACKOFF_MAX)

struct member {
    uint64_t request; /* 0 until it is in */
    union ip from;
};

struct root {
    const struct meeting *meeting;
    struct job *job;
    struct allgather *allgather; /* the meeting's */
    struct cm_listener *listener;
    struct member *members; /* by rank */
    int arrived;            /* ranks, this one included */
    uint64_t deadline;
    weft_status failure;
    weft_reply rejection; /* the failure, as members get it */
    char refused[400];    /* the first client that the CM turned away, and why */
};

/* ---- Failing ---- */

static void reject(const struct root *root, uint64_t request) {
    cm_reject(root->job->context->cm, request, root->rejection.data, root->rejection.length);
}

/* The first failure stands, with the thread's last error string. All members that are in get it. */
static void fail(struct root *root, weft_status status) {
    if (root->failure != WEFT_OK)
        return;
    root->failure = root->allgather ? tree_fail(&root->allgather->tree, status) : status;
    root->deadline = clock_now() + FAILURE_LINGER;
    size_t length = strnlen(weft_last_error(), sizeof root->rejection.data - 1);
    root->rejection.data[0] = (uint8_t)-root->failure;
    memcpy(root->rejection.data + 1, weft_last_error(), length);
    root->rejection.length = 1 + length;
    for (int rank = 1; rank < root->job->size; rank++)
        if (root->members[rank].request)
            reject(root, root->members[rank].request);
}

/* ---- The listener's events ---- */

static weft_status check_request(const struct job *job, const union ip *from, uint64_t rank,
                                 uint64_t size) {
    char where[IP_TEXT_MAX];
    if (size != (uint64_t)job->size)
        return error_set(WEFT_ERR_MISMATCH,
                         "the job's size is %d at rank 0 but %u at rank %u (%s); give every rank "
                         "the same WEFT_SIZE, and every job its own WEFT_MEET",
                         job->size, (unsigned)size, (unsigned)rank, ip_text(from, where));
    if (rank >= size || job_has(job, (int)rank))
        return error_set(WEFT_ERR_MISMATCH,
                         "two processes claim to be rank %u, the second from %s; give every "
                         "process its own WEFT_RANK, and every job its own WEFT_MEET",
                         (unsigned)rank, ip_text(from, where));
    return WEFT_OK;
}

static void send_to_tree(struct root *root, uint64_t request, int rank,
                         const struct rank_record *record) {
    struct tree_place place = allgather_admit(root->allgather, rank, record);
    uint8_t reply[1 + sizeof place] = {0};
    memcpy(reply + 1, &place, sizeof place);
    cm_reject(root->job->context->cm, request, reply, sizeof reply);
}

static void on_request(struct root *root, uint64_t request, const struct conn_info *client) {
    struct cursor in = cursor_over(client->private.data, client->private.length);
    struct rank_record record = {0};
    uint64_t rank = cursor_get(&in, 4);
    uint64_t size = cursor_get(&in, 4);
    cursor_read(&in, &record.entry, sizeof record.entry);
    if (size > JOB_DIRECT_MAX)
        cursor_read(&in, &record.seat, sizeof record.seat);
    if (in.bad) {
        reject(root, request);
        return;
    }
    weft_status status = check_request(root->job, &client->from, rank, size);
    if (status == WEFT_OK) {
        root->members[rank] = (struct member){request, client->from};
        root->job->modex_entries[rank] = record.entry;
        root->arrived++;
    } else {
        fail(root, status);
    }
    if (root->failure == WEFT_OK) {
        root->deadline = min_u64(root->deadline, client->deadline);
        if (root->allgather)
            send_to_tree(root, request, (int)rank, &record);
        return;
    }
    reject(root, request);
    if (status == WEFT_OK) /* ranks are still coming */
        root->deadline = clock_now() + FAILURE_LINGER;
}

static void on_withdrawn(struct root *root, uint64_t request) {
    char where[IP_TEXT_MAX];
    for (int rank = 1; rank < root->job->size && root->failure == WEFT_OK; rank++)
        if (root->members[rank].request == request)
            fail(root, error_set(WEFT_ERR_PEER_LOST,
                                 "rank %d (%s) died or hung up while the ranks were meeting; see "
                                 "its output for the cause",
                                 rank, ip_text(&root->members[rank].from, where)));
}

/* It need not be a rank, so the meeting goes on. If it was one, the timeout will explain. */
static void on_refused(struct root *root, const struct event *event) {
    char where[IP_TEXT_MAX];
    ip_text(&event->info->from, where);
    if (event->status == WEFT_ERR_DENIED)
        (void)snprintf(root->refused, sizeof root->refused,
                       "a caller from %s had another key; if it is a rank, " SET_ONE_KEY, where);
    else
        (void)snprintf(root->refused, sizeof root->refused,
                       "a caller from %s meets by another version: %s; use the same Weft for every "
                       "rank",
                       where, event->why);
    log_line(LOG_WARN, "%s", root->refused);
}

static void on_event(struct root *root, const struct event *event) {
    if (event->kind == EVENT_CONN_REQ)
        on_request(root, event->id, event->info);
    else if (event->kind == EVENT_WITHDRAWN)
        on_withdrawn(root, event->id);
    else if (event->kind == EVENT_REFUSED)
        on_refused(root, event);
    else if (event->kind == EVENT_EXHAUSTED)
        fail(root,
             error_set(WEFT_ERR_SYSTEM,
                       "rank 0 has no descriptor left to meet the other ranks with: %s; raise its "
                       "limit with ulimit -n",
                       event->why));
}

/* ---- The meeting ---- */

/* A host often knows its own name as loopback, and an address that is not its own may be forwarded
 * to it. In both cases it listens on all its addresses. */
static weft_status open_listener(struct root *root) {
    const struct meeting *meeting = root->meeting;
    uint16_t port = ip_port(&meeting->ips[0]);
    union ip choices[MEET_IPS_MAX + 2];
    size_t count = meeting->named ? 0 : meeting->ip_count;
    memcpy(choices, meeting->ips, count * sizeof *choices);
    if (meeting->named || !ip_is_loopback(&meeting->ips[0])) {
        choices[count++] = ip_from_bytes(AF_INET6, &in6addr_any, port);
        choices[count++] = ip_from_bytes(AF_INET, &in6addr_any, port);
    }
    weft_status status = cm_listener_open(meeting->cm_worker, &meeting->credentials, choices, count,
                                          port, NULL, &root->listener);
    if (status != WEFT_ERR_SYSTEM)
        return status;
    if (errno == EADDRINUSE)
        return error_set(WEFT_ERR_SYSTEM,
                         "rank 0 cannot listen at %s: the port is in use; check that no other "
                         "process is rank 0, or name a free port in WEFT_MEET",
                         meeting->place);
    error_write_errno("rank 0 cannot listen at %s", meeting->place);
    return error_set(WEFT_ERR_SYSTEM, "%s; name another place in WEFT_MEET", weft_last_error());
}

/* The tree tells of members that die after their answer. */
static void await_event_or_tree(struct root *root) {
    const struct meeting *meeting = root->meeting;
    eventfd_t count;
    (void)eventfd_read(meeting->wake_fd, &count);
    struct event *event = cm_worker_next_event(meeting->cm_worker);
    if (event)
        on_event(root, event);
    weft_status status =
        tree_wait(&root->allgather->tree, meeting->wake_fd, event ? 0 : root->deadline);
    if (status != WEFT_OK)
        fail(root, status);
    event_free(event);
}

static void await_event(struct root *root) {
    struct event *event = meeting_await_event(root->meeting, root->deadline);
    if (event)
        on_event(root, event);
    else if (clock_now() < root->deadline)
        fail(root, error_errno("rank 0 cannot wait for the other ranks"));
    event_free(event);
}

static void await_members(struct root *root) {
    while (root->arrived < root->job->size && clock_now() < root->deadline) {
        if (root->allgather)
            await_event_or_tree(root);
        else
            await_event(root);
    }
    if (root->arrived == root->job->size)
        return;
    weft_status status = job_name_missing(root->job);
    if (root->refused[0])
        error_write("%s; %s", weft_last_error(), root->refused);
    fail(root, status);
}

/* `sealed` has room for the entries and a tag. */
static void send_modex(const struct root *root, struct connection *connection, uint8_t *sealed) {
    size_t size = (size_t)root->job->size * sizeof(struct modex_entry);
    root->job->counts.messages++;
    root->job->counts.bytes += size + NOISE_TAG;
    memcpy(sealed, root->job->modex_entries, size);
    noise_seal(&connection->ciphers->out, sealed, sealed, size, sealed + size);
    (void)send_all(connection->socket, sealed, size + NOISE_TAG,
                   clock_after(root->deadline, JOB_GRACE));
    cm_worker_hang_up(root->meeting->cm_worker, connection);
}

/* A member that is gone by now is a lost member of the team, and is noticed as one. */
static void accept_members(struct root *root) {
    struct cm_worker *cm_worker = root->meeting->cm_worker;
    uint8_t *sealed = malloc((size_t)root->job->size * sizeof(struct modex_entry) + NOISE_TAG);
    if (!sealed) {
        fail(root, error_no_memory("the ranks' addresses"));
        return;
    }
    for (int rank = 1; rank < root->job->size && root->failure == WEFT_OK; rank++) {
        weft_address anonymous;
        weft_status status = cm_accept(cm_worker, root->members[rank].request, NULL, 0, &anonymous);
        if (status != WEFT_OK && status != WEFT_ERR_PEER_CLOSED)
            fail(root, status);
        for (struct event *event; (event = cm_worker_next_event(cm_worker)); event_free(event))
            if (event->kind == EVENT_CONNECTED)
                send_modex(root, event->connection, sealed);
    }
    free(sealed);
}

static weft_status run(struct root *root) {
    weft_status status = open_listener(root);
    if (status != WEFT_OK)
        return status;
    await_members(root);
    /* The port closes first: a member that has its answer may connect for the next meeting. */
    cm_listener_stop(root->listener, root->failure == WEFT_OK ? NULL : &root->rejection);
    if (root->failure == WEFT_OK && !root->allgather)
        accept_members(root);
    root->job->deadline = root->deadline;
    cm_listener_close(root->listener);
    if (root->failure == WEFT_OK)
        return WEFT_OK;
    return error_set(root->failure, "%.*s", (int)root->rejection.length - 1,
                     (const char *)root->rejection.data + 1);
}

weft_status meet_as_root(const struct meeting *meeting) {
    struct job *job = meeting->job;
    struct root root = {.meeting = meeting,
                        .job = job,
                        .allgather = meeting->allgather,
                        .members = calloc((size_t)job->size, sizeof(struct member)),
                        .arrived = 1,
                        .deadline = job->deadline};
    weft_status status = root.members ? run(&root) : error_no_memory("a meeting");
    free(root.members);
    return status;
}
