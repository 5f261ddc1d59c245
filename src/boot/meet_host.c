/* Rank 0's side of a meeting. It waits for no one connection, and only a guest that has proved the
 * key can make the meeting fail. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/list.h"
#include "base/log.h"
#include "boot/meet.h"

enum { STRANGERS_MAX = 256, EVENTS_MAX = 64 };

/* After a failure, the door stays open this long for ranks that are already calling. */
#define LAST_CALL (5 * MEET_PAUSE_MAX)

struct guest {
    struct list node;
    struct channel channel;
    int rank; /* 0 until its hello */
    char where[IP_TEXT_MAX];
};

struct host {
    const struct meeting *meeting;
    struct job *job;
    int listener, epoll;
    /* By how far they are: connected, past the first message, past the hello. Oldest first. */
    struct list silent, shaking, members;
    int connections;
    int arrived; /* ranks that have said hello, and the host */
    uint64_t deadline;
    weft_status failure;
    char sentence[ERROR_MAX]; /* of the failure */
    char refused[320];        /* the first caller that was turned away, and why */
};

static void guest_drop(struct host *host, struct guest *guest) {
    /* A child between fork and exec shares the socket, and would keep it in the set. */
    (void)epoll_ctl(host->epoll, EPOLL_CTL_DEL, guest->channel.fd, NULL);
    list_remove(&guest->node);
    channel_close(&guest->channel);
    free(guest);
    host->connections--;
}

static struct guest *guest_first(struct list *list) {
    return list_empty(list) ? NULL : CONTAINER_OF(list->next, struct guest, node);
}

static void guest_move(struct guest *guest, struct list *list) {
    list_remove(&guest->node);
    list_append(list, &guest->node);
}

/* ---- Answers ---- */

/* The first failure stands. Its sentence is the thread's last. */
static void host_fail(struct host *host, weft_status status) {
    if (host->failure != WEFT_OK)
        return;
    host->failure = status;
    host->deadline = clock_now() + LAST_CALL;
    (void)snprintf(host->sentence, sizeof host->sentence, "%s", weft_last_error());
}

static void send_failure(struct host *host, struct guest *guest) {
    uint8_t payload[2 + ERROR_MAX];
    struct cursor out = cursor_over(payload, sizeof payload);
    cursor_put(&out, ANSWER_FAILURE, 1);
    cursor_put(&out, (uint64_t)-host->failure, 1);
    cursor_write(&out, host->sentence, strlen(host->sentence));
    (void)channel_write(&guest->channel, payload, sizeof payload - out.left, 0);
}

/* A guest that is gone by now is a lost member of the team, and is noticed as one. */
static void send_modex(struct host *host, struct guest *guest) {
    const struct job *job = host->job;
    uint64_t deadline = clock_after(host->deadline, MEET_GRACE);
    for (int rank = 0; rank < job->size;) {
        uint8_t payload[PAYLOAD_MAX];
        struct cursor out = cursor_over(payload, sizeof payload);
        cursor_put(&out, ANSWER_MODEX, 1);
        while (rank < job->size && out.left >= sizeof(struct modex_entry))
            cursor_write(&out, &job->modex_entries[rank++], sizeof(struct modex_entry));
        if (!channel_write(&guest->channel, payload, sizeof payload - out.left, deadline))
            return;
    }
}

/* Hangs up on a list of guests, after an answer unless that is NULL. */
static void dismiss(struct host *host, struct list *list,
                    void (*answer)(struct host *host, struct guest *guest)) {
    LIST_EACH (node, list) {
        struct guest *guest = CONTAINER_OF(node, struct guest, node);
        if (answer)
            answer(host, guest);
        guest_drop(host, guest);
    }
}

/* ---- Guests ---- */

static weft_status check_hello(const struct host *host, const struct guest *guest, uint64_t rank,
                               uint64_t size) {
    const struct job *job = host->job;
    if (size != (uint64_t)job->size)
        return error_set(WEFT_ERR_MISMATCH,
                         "the job's size is %d at rank 0 but %u at rank %u (%s); give every rank "
                         "the same WEFT_SIZE, and every job its own WEFT_MEET",
                         job->size, (unsigned)size, (unsigned)rank, guest->where);
    if (rank >= size || job_has(job, (int)rank))
        return error_set(WEFT_ERR_MISMATCH,
                         "two processes claim to be rank %u, the second from %s; give every "
                         "process its own WEFT_RANK, and every job its own WEFT_MEET",
                         (unsigned)rank, guest->where);
    return WEFT_OK;
}

static void take_hello(struct host *host, struct guest *guest, struct cursor *hello) {
    struct modex_entry modex_entry;
    uint64_t rank = cursor_get(hello, 4);
    uint64_t size = cursor_get(hello, 4);
    uint64_t patience = cursor_get(hello, 8);
    cursor_read(hello, &modex_entry, sizeof modex_entry);
    if (hello->bad) {
        guest_drop(host, guest);
        return;
    }
    guest_move(guest, &host->members);
    weft_status status = check_hello(host, guest, rank, size);
    if (status == WEFT_OK) {
        guest->rank = (int)rank;
        host->job->modex_entries[rank] = modex_entry;
        host->arrived++;
    } else {
        host_fail(host, status);
    }
    if (host->failure == WEFT_OK)
        host->deadline = min_u64(host->deadline, clock_after(clock_now(), patience));
    else if (status == WEFT_OK)
        host->deadline = clock_now() + LAST_CALL;
}

/* It may be a stranger, so the meeting goes on. If it was a rank, the timeout will explain. */
static void turn_away(struct host *host, struct guest *guest, enum heard heard) {
    channel_refuse(&guest->channel);
    if (host->refused[0])
        return;
    if (heard == HEARD_OTHER_KEY)
        (void)snprintf(host->refused, sizeof host->refused,
                       "a caller from %s had another key; if it is a rank, " SET_ONE_KEY,
                       guest->where);
    else
        (void)snprintf(host->refused, sizeof host->refused,
                       "a caller from %s meets by version %u, and rank 0 by version %d; use the "
                       "same Weft for every rank",
                       guest->where, channel_version(&guest->channel), MEET_VERSION);
    log_line(LOG_WARN, "%s", host->refused);
}

static void guest_serve(struct host *host, struct guest *guest) {
    uint8_t room[FRAME_BODY_MAX];
    struct cursor payload;
    bool first = guest->channel.noise.messages == 0;
    enum heard heard = channel_read(&guest->channel, room, &payload);
    if (heard == HEARD_NOTHING)
        return;
    if (guest->rank) {
        host_fail(host, error_set(WEFT_ERR_PEER_LOST,
                                  "rank %d (%s) died or hung up while the ranks were meeting; see "
                                  "its output for the cause",
                                  guest->rank, guest->where));
    } else if (heard == HEARD_MESSAGE && !first) {
        take_hello(host, guest, &payload);
        return;
    } else if (heard == HEARD_MESSAGE && channel_write(&guest->channel, NULL, 0, 0)) {
        guest_move(guest, &host->shaking);
        return;
    } else if (first && (heard == HEARD_OTHER_KEY || heard == HEARD_OTHER_VERSION)) {
        turn_away(host, guest, heard);
    }
    guest_drop(host, guest);
}

static weft_status guest_add(struct host *host, int fd, const union ip *from) {
    struct guest *guest = calloc(1, sizeof *guest);
    if (!guest) {
        fd_close(&fd);
        return error_no_memory("a guest of the meeting");
    }
    channel_open(&guest->channel, fd, false, host->meeting->key);
    ip_text(from, guest->where);
    list_append(&host->silent, &guest->node);
    host->connections++;
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = guest};
    if (epoll_ctl(host->epoll, EPOLL_CTL_ADD, fd, &event) != 0)
        return error_errno("rank 0 cannot watch a guest of the meeting");
    return WEFT_OK;
}

/* Room is made at the cost of the caller that has been silent longest. A rank would call again. */
static weft_status admit(struct host *host) {
    struct guest *oldest = guest_first(&host->silent);
    if (host->connections >= host->job->size + STRANGERS_MAX) {
        guest_drop(host, oldest ? oldest : guest_first(&host->shaking));
        return WEFT_OK;
    }
    union ip from = {.v6 = {0}};
    socklen_t size = sizeof from;
    fd_begin();
    int fd = fd_end(accept4(host->listener, &from.any, &size, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (fd >= 0) {
        from = ip_from_socket(&from.any);
        return guest_add(host, fd, &from);
    }
    if (errno != EMFILE && errno != ENFILE && errno != ENOBUFS && errno != ENOMEM)
        return WEFT_OK; /* that one connection's trouble */
    if (oldest) {
        guest_drop(host, oldest);
        return WEFT_OK;
    }
    error_write_errno("rank 0 needs a descriptor for each of %d ranks, and could take only %d",
                      host->job->size - 1, host->connections);
    return error_set(WEFT_ERR_SYSTEM, "%s; raise its limit with ulimit -n", weft_last_error());
}

/* ---- The meeting ---- */

static bool listen_at(struct host *host, const union ip *ip) {
    host->listener = meet_socket(ip->any.sa_family);
    if (host->listener < 0)
        return false;
    if (ip->any.sa_family == AF_INET6)
        (void)setsockopt(host->listener, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    if (bind(host->listener, &ip->any, ip_socket_size(ip)) == 0 &&
        listen(host->listener, INT32_MAX) == 0)
        return true;
    fd_close(&host->listener);
    return false;
}

/* A host often knows its own name as loopback, and an address that is not its own may be forwarded
 * to it. In both cases it listens on all its addresses. */
static weft_status host_listen(struct host *host) {
    const struct meeting *meeting = host->meeting;
    union ip choices[MEET_IPS_MAX + 2];
    size_t count = meeting->named ? 0 : meeting->ip_count;
    memcpy(choices, meeting->ips, count * sizeof *choices);
    if (meeting->named || !ip_is_loopback(&meeting->ips[0])) {
        choices[count++] = ip_from_bytes(AF_INET6, &in6addr_any, ip_port(&meeting->ips[0]));
        choices[count++] = ip_from_bytes(AF_INET, &in6addr_any, ip_port(&meeting->ips[0]));
    }
    for (size_t i = 0; i < count; i++) {
        if (listen_at(host, &choices[i]))
            return WEFT_OK;
        if (errno == EADDRINUSE)
            return error_set(WEFT_ERR_SYSTEM,
                             "rank 0 cannot listen at %s: the port is in use; check that no other "
                             "process is rank 0, or name a free port in WEFT_MEET",
                             meeting->place);
    }
    error_write_errno("rank 0 cannot listen at %s", meeting->place);
    return error_set(WEFT_ERR_SYSTEM, "%s; name another place in WEFT_MEET", weft_last_error());
}

static weft_status poll_set_open(struct host *host) {
    weft_status status = host_listen(host);
    if (status != WEFT_OK)
        return status;
    fd_begin();
    host->epoll = fd_end(epoll_create1(EPOLL_CLOEXEC));
    struct epoll_event event = {.events = EPOLLIN};
    if (host->epoll < 0 || epoll_ctl(host->epoll, EPOLL_CTL_ADD, host->listener, &event) != 0)
        return error_errno("rank 0 cannot watch the meeting's port");
    return WEFT_OK;
}

/* A new caller comes last, since making room for it may free a guest that has an event. */
static void host_step(struct host *host) {
    struct epoll_event events[EVENTS_MAX];
    int count = epoll_wait(host->epoll, events, EVENTS_MAX, milliseconds_until(host->deadline));
    if (count < 0 && errno != EINTR)
        host_fail(host, error_errno("rank 0 cannot wait for the other ranks"));
    bool knocked = false;
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr)
            guest_serve(host, events[i].data.ptr);
        else
            knocked = true;
    }
    weft_status status = knocked && host->arrived < host->job->size ? admit(host) : WEFT_OK;
    if (status != WEFT_OK)
        host_fail(host, status);
}

static void host_run(struct host *host) {
    while (host->arrived < host->job->size && clock_now() < host->deadline) {
        host_step(host);
        if (host->failure != WEFT_OK)
            dismiss(host, &host->members, send_failure);
    }
    if (host->arrived == host->job->size)
        return;
    weft_status status = job_name_missing(host->job);
    if (host->refused[0])
        error_write("%s; %s", weft_last_error(), host->refused);
    host_fail(host, status);
}

weft_status meet_as_host(const struct meeting *meeting) {
    struct host host = {.meeting = meeting,
                        .job = meeting->job,
                        .listener = -1,
                        .epoll = -1,
                        .arrived = 1,
                        .deadline = meeting->job->deadline};
    list_init(&host.silent);
    list_init(&host.shaking);
    list_init(&host.members);
    weft_status status = poll_set_open(&host);
    if (status == WEFT_OK)
        host_run(&host);
    else
        host_fail(&host, status);
    /* The port closes first: a guest that has its answer may call for the next meeting at once. */
    if (host.listener >= 0)
        (void)shutdown(host.listener, SHUT_RDWR);
    fd_close(&host.listener);
    bool met = host.failure == WEFT_OK;
    dismiss(&host, &host.members, met ? send_modex : send_failure);
    dismiss(&host, &host.shaking, met ? NULL : send_failure);
    dismiss(&host, &host.silent, NULL);
    fd_close(&host.epoll);
    return met ? WEFT_OK : error_set(host.failure, "%s", host.sentence);
}
