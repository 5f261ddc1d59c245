/* Each context listens on an abstract socket named by its PID and a number. An answer is a packet
 * for each fact. The CM first says that each worker is silent; the worker's own facts follow
 * if it makes progress, and replace that. */
#include "cm/debug_socket.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/cursor.h"
#include "base/error.h"
#include "base/fd.h"
#include "cm/state.h"

#define PATIENCE (2 * SECOND) /* for a context's whole answer */

enum {
    DEBUG_QUERY_VERSION = 1,
    CONTEXTS_MAX = 64,
    QUEUED_MAX = 8, /* debug_socket for a worker that makes no progress, each with a descriptor */
    PACKET_MAX = 2048,
    READER_PATIENCE_MS = 250
};

static int new_socket(void) {
    fd_begin();
    return fd_end(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

static socklen_t socket_name(struct sockaddr_un *name, int pid, int number) {
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length =
        snprintf(name->sun_path + 1, sizeof name->sun_path - 1, "weft-info-%d-%d", pid, number);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

static struct ucred other_end(int fd) {
    struct ucred other = {.uid = (uid_t)-1};
    (void)getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &other, &(socklen_t){sizeof other});
    return other;
}

/* ---- Answering ---- */

weft_fact debug_query_heading(uint64_t worker, int rank, struct heading_text *text) {
    size_t length = 0;
    *text->rank = 0;
    if (rank >= 0) {
        (void)snprintf(text->rank, sizeof text->rank, "%d", rank);
        length = (size_t)snprintf(text->subject, sizeof text->subject, "rank %d, ", rank);
    }
    (void)snprintf(text->subject + length, sizeof text->subject - length, "worker %016" PRIx64,
                   worker);
    return (weft_fact){WEFT_FACT_WORKER,  1, "worker", text->rank, "", text->subject,
                       .identity = worker};
}

static bool send_fact(int fd, uint64_t worker, const weft_fact *fact, int patience_ms) {
    char packet[PACKET_MAX];
    struct cursor out = cursor_over(packet, sizeof packet);
    cursor_put(&out, DEBUG_QUERY_VERSION, 1);
    cursor_put(&out, worker, 8);
    cursor_put(&out, fact->kind, 1);
    cursor_put(&out, fact->active != 0, 1);
    cursor_put(&out, fact->identity, 8);
    cursor_put(&out, fact->count, 8);
    const char *const texts[] = {fact->subject, fact->name, fact->value, fact->note};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        cursor_write(&out, texts[i], strlen(texts[i]) + 1);
    while (!out.bad && send(fd, packet, sizeof packet - out.left, MSG_NOSIGNAL) < 0)
        if (errno != EAGAIN || !poll(&(struct pollfd){fd, POLLOUT, 0}, 1, patience_ms))
            return false;
    return true;
}

void debug_query_answer(int *fd, uint64_t worker, const weft_fact *fact) {
    if (*fd >= 0 && !send_fact(*fd, worker, fact, READER_PATIENCE_MS))
        fd_close(fd);
}

/* `fd` is the asker's socket, or -1 for the periodic check for stalled waits. */
static void ask_workers(struct cm *cm, int fd) {
    uint64_t id = fd < 0 ? QUEUED_MAX : cm->debug_socket.count++ % QUEUED_MAX;
    for (size_t i = 0; i < cm->cm_workers.capacity; i++) {
        struct cm_worker *cm_worker = cm->cm_workers.slots[i].value;
        if (!cm_worker || cm_worker->args.bootstrap)
            continue;
        struct event *event = event_new(EVENT_DEBUG_QUERY, 0);
        if (!event)
            continue;
        if (fd >= 0) {
            struct heading_text text;
            weft_fact silent = debug_query_heading(cm_worker->identity, cm->settings->label, &text);
            silent.active = 0;
            silent.note = "it makes no progress, so its thread computes, waits outside Weft, or is "
                          "still joining its job";
            send_fact(fd, cm_worker->identity, &silent, 0);
            fd_begin();
            event->fd = fd_end(fcntl(fd, F_DUPFD_CLOEXEC, 0));
        }
        event->id = id;
        cm_worker_retract(cm_worker, EVENT_DEBUG_QUERY, id);
        cm_worker_post(cm_worker, event);
    }
}

/* Drops the debug_socket whose askers have timed out. Each holds a descriptor, and would still make
 * teams query their members. */
static void retract_queries(struct timer *timer) {
    struct cm *cm = CONTAINER_OF(timer, struct cm, debug_socket.expiry);
    for (size_t i = 0; i < cm->cm_workers.capacity; i++)
        for (uint64_t id = 0; cm->cm_workers.slots[i].value && id < QUEUED_MAX; id++)
            cm_worker_retract(cm->cm_workers.slots[i].value, EVENT_DEBUG_QUERY, id);
}

static void on_acceptable(struct watch *watch);

static void watch_socket(struct timer *timer) {
    struct cm *cm = CONTAINER_OF(timer, struct cm, debug_socket.pause);
    struct debug_socket *debug_socket = &cm->debug_socket;
    (void)loop_watch(&cm->loop, &debug_socket->watch, debug_socket->socket, EPOLLIN, on_acceptable);
}

static void on_acceptable(struct watch *watch) {
    struct cm *cm = CONTAINER_OF(watch, struct cm, debug_socket.watch);
    fd_begin();
    int fd = fd_end(accept4(watch->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (fd < 0) { /* without a descriptor to spare, the socket would stay readable */
        loop_unwatch(&cm->loop, watch);
        loop_after(&cm->loop, &cm->debug_socket.pause, PATIENCE / 4, watch_socket);
    } else if (other_end(fd).uid == geteuid()) {
        ask_workers(cm, fd);
        loop_after(&cm->loop, &cm->debug_socket.expiry, PATIENCE, retract_queries);
    }
    fd_close(&fd);
}

static void check_up(struct timer *timer) {
    struct cm *cm = CONTAINER_OF(timer, struct cm, debug_socket.checkup);
    uint64_t period = max_u64(cm->settings->warn_ns / CHECKUPS_TO_WARN, 10 * MILLISECOND);
    ask_workers(cm, -1);
    loop_after(&cm->loop, timer, period, check_up);
}

void debug_socket_open(struct cm *cm) {
    struct debug_socket *debug_socket = &cm->debug_socket;
    struct sockaddr_un name;
    if (cm->settings->warn_ns)
        check_up(&debug_socket->checkup);
    debug_socket->socket = new_socket();
    for (int number = 0; debug_socket->socket >= 0 && number < CONTEXTS_MAX; number++) {
        socklen_t size = socket_name(&name, getpid(), number);
        if (!bind(debug_socket->socket, (struct sockaddr *)&name, size) &&
            !listen(debug_socket->socket, QUEUED_MAX)) {
            watch_socket(&debug_socket->pause);
            return;
        }
    }
    fd_close(&debug_socket->socket);
}

void debug_socket_close(struct cm *cm) {
    loop_unwatch(&cm->loop, &cm->debug_socket.watch);
    fd_close(&cm->debug_socket.socket);
}

/* ---- Asking ---- */

struct packet {
    struct packet *next;
    uint64_t worker;
    weft_fact fact;
    char bytes[];
};

static weft_status read_packet(const char *bytes, size_t size, struct packet **read) {
    struct packet *packet = *read = calloc(1, sizeof *packet + size + 1);
    if (!packet)
        return error_no_memory("the answer");
    weft_fact *fact = &packet->fact;
    struct cursor in = cursor_over(memcpy(packet->bytes, bytes, size), size);
    uint64_t version = cursor_get(&in, 1);
    packet->worker = cursor_get(&in, 8);
    fact->kind = (weft_fact_kind)cursor_get(&in, 1);
    fact->active = (int)cursor_get(&in, 1);
    fact->identity = cursor_get(&in, 8);
    fact->count = cursor_get(&in, 8);
    const char **texts[] = {&fact->subject, &fact->name, &fact->value, &fact->note};
    for (size_t i = 0; i < COUNT_OF(texts) && !in.bad; i++)
        *texts[i] = cursor_skip(&in, strlen((const char *)in.at) + 1);
    if (in.bad && version == DEBUG_QUERY_VERSION)
        return error_set(WEFT_ERR_VERSION, "the answer is cut short; ask with the job's own Weft");
    if (version != DEBUG_QUERY_VERSION)
        return error_set(WEFT_ERR_VERSION,
                         "the answer is of version %d, and ours is %d; ask with the job's own Weft",
                         (int)version, DEBUG_QUERY_VERSION);
    return WEFT_OK;
}

/* All of it is read before any is shown, since the workers wait for a slow reader. */
static weft_status read_answer(int fd, int pid, struct packet **first) {
    char bytes[PACKET_MAX];
    weft_status status = WEFT_OK;
    uint64_t deadline = clock_now() + PATIENCE;
    for (struct packet **last = first; status == WEFT_OK;) {
        ssize_t size = recv(fd, bytes, sizeof bytes, 0);
        if (size > 0 && (status = read_packet(bytes, (size_t)size, last)) == WEFT_OK)
            last = &(*last)->next;
        else if (size >= 0 || errno != EAGAIN || (*first && clock_now() >= deadline))
            break;
        else if (clock_now() < deadline)
            (void)poll(&(struct pollfd){fd, POLLIN, 0}, 1, 50);
        else
            status = error_set(WEFT_ERR_TIMEOUT, "process %d does not answer; is it stopped?", pid);
    }
    return status;
}

static weft_status relay_answer(int fd, int pid, void (*visit)(void *user, const weft_fact *fact),
                                void *user) {
    struct packet *first = NULL;
    weft_status status = read_answer(fd, pid, &first);
    for (const struct packet *head = first; head && status == WEFT_OK; head = head->next) {
        if (head->fact.kind != WEFT_FACT_WORKER || head->fact.active)
            continue;
        bool answered = false;
        for (const struct packet *packet = head->next; packet; packet = packet->next) {
            if (packet->worker == head->worker)
                visit(user, &packet->fact);
            answered |= packet->worker == head->worker;
        }
        if (!answered)
            visit(user, &head->fact);
    }
    for (struct packet *packet; (packet = first); free(packet))
        first = packet->next;
    return status;
}

weft_status weft_process_describe(int pid, void (*visit)(void *user, const weft_fact *fact),
                                  void *user) {
    if (!visit)
        return error_null(__func__, "function to call");
    if (pid <= 0 || (kill(pid, 0) && errno == ESRCH))
        return error_set(WEFT_ERR_INVALID, "there is no process %d", pid);
    weft_status status = WEFT_OK;
    bool found = false;
    for (int number = 0; number < CONTEXTS_MAX && status == WEFT_OK; number++) {
        struct sockaddr_un name;
        socklen_t size = socket_name(&name, pid, number);
        int fd = new_socket();
        if (fd < 0)
            return error_errno("cannot make a socket to ask process %d", pid);
        if (connect(fd, (struct sockaddr *)&name, size)) {
            if (errno == EAGAIN)
                status = error_set(WEFT_ERR_TIMEOUT,
                                   "process %d has earlier questions to answer; "
                                   "is it stopped?",
                                   pid);
        } else if (other_end(fd).pid == pid) {
            found = true;
            status = other_end(fd).uid == geteuid()
                         ? relay_answer(fd, pid, visit, user)
                         : error_set(WEFT_ERR_DENIED, "process %d answers only user %u", pid,
                                     other_end(fd).uid);
        }
        fd_close(&fd);
    }
    if (status == WEFT_OK && !found)
        return error_set(
            WEFT_ERR_UNREACHABLE,
            "process %d has no Weft context; name a rank, and ask from inside its container", pid);
    return status;
}
