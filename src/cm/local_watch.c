/* Noticing that a local peer is gone, with a bounded number of descriptors. The first few peers of
 * a process are watched by a pidfd. For all of them, a periodic sweep reads the header of their
 * segment, in which the kernel marks the end of the process, and which also shows an exec. */
#include <errno.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/fd.h"
#include "cm/state.h"

#ifndef SO_PEERPIDFD
#define SO_PEERPIDFD 77 /* since Linux 6.5 */
#endif
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434 /* since Linux 5.3, on every architecture */
#endif

#define SWEEP_WITH_PIDFDS (500 * MILLISECOND)
#define SWEEP_MIN (40 * MILLISECOND)
#define SWEEP_FOR_EACH (500 * MICROSECOND) /* so that sweeping takes a fixed share of a core */
#define SWEEP_AGAIN (2 * MILLISECOND)
/* The marked thread may end before the others. They have ended once the doorbell is closed, but a
 * child made by a bare clone() can keep that open. */
#define ENDING_MAX SECOND

enum { PIDFDS_MAX = 16 };

static _Atomic unsigned pidfd_count; /* in this process */

static struct cm *cm_of(const struct held_connection *held) {
    return held->cm_worker->cm;
}

bool local_exit_is_marked(const struct connection *connection) {
    return connection->segment && connection->segment->exit_mark.word;
}

bool local_is_ending(const struct connection *connection) {
    const struct local_header *header = connection->segment;
    return connection->gone || !header || header->state == LOCAL_CLOSED ||
           (header->exit_mark.word & FUTEX_OWNER_DIED);
}

void local_watch_answer(struct connection *connection, const struct local_answer *answer) {
    held_of(connection)->local.generation = answer->generation;
    held_of(connection)->local.answer = answer;
}

bool local_answer_is_over(struct connection *connection) {
    const struct local_watch *watch = &held_of(connection)->local;
    const struct local_answer *answer = watch->answer;
    return answer && answer->generation != watch->generation;
}

bool local_peer_has_closed(const struct held_connection *held) {
    const struct local_answer *answer = held->local.answer;
    return answer && answer->closed;
}

void local_unwatch(struct held_connection *held) {
    struct local_watch *watch = &held->local;
    struct cm *cm = cm_of(held);
    if (list_empty(&watch->node))
        return;
    list_remove(&watch->node);
    loop_unwatch(&cm->loop, &watch->process);
    pidfd_count -= watch->pidfd >= 0;
    cm->swept_only -= watch->pidfd < 0;
    fd_close(&watch->pidfd);
    if (list_empty(&cm->local_peers))
        loop_cancel(&cm->loop, &cm->sweep);
}

static void report_gone(struct held_connection *held) {
    struct event *event = held->local.gone;
    local_unwatch(held);
    held->local.gone = NULL;
    held->connection.gone = true;
    event->connection = &held->connection;
    event->identity = held->connection.identity;
    cm_worker_post(held->cm_worker, event);
}

static void on_process_end(struct watch *watch) {
    report_gone(CONTAINER_OF(watch, struct held_connection, local.process));
}

/* ---- The sweep ---- */

static bool doorbell_is_closed(uint64_t identity) {
    struct sockaddr_un name;
    socklen_t size = doorbell_name(identity, &name);
    int probe = doorbell_socket();
    bool refused =
        probe >= 0 && connect(probe, (struct sockaddr *)&name, size) != 0 && errno == ECONNREFUSED;
    fd_close(&probe);
    return refused;
}

static bool is_gone(struct held_connection *held, uint64_t now) {
    struct local_watch *watch = &held->local;
    struct connection *connection = &held->connection;
    const struct local_answer *answer = watch->answer;
    if (connection->segment->state == LOCAL_CLOSED || (answer && answer->refused) ||
        local_answer_is_over(connection))
        return true;
    if (!local_exit_is_marked(connection))
        return doorbell_is_closed(connection->identity);
    if (!local_is_ending(connection))
        return false;
    if (!watch->ending_since)
        watch->ending_since = now;
    return now - watch->ending_since >= ENDING_MAX || doorbell_is_closed(connection->identity);
}

/* If even a fresh socket is full, it is the peer's that is, and so readable. */
static bool ring_anew(struct held_connection *held) {
    struct cm *cm = cm_of(held);
    fd_close(&cm->spare_fd);
    int socket = doorbell_socket();
    bool rung = socket >= 0 && (doorbell_send(socket, held->connection.identity) ||
                                (errno != ENOMEM && errno != ENOBUFS));
    fd_close(&socket);
    listen_socket_keep_spare(cm);
    held->local.ring_due = !rung;
    return rung;
}

static uint64_t sweep_period(const struct cm *cm) {
    return cm->swept_only ? max_u64(SWEEP_MIN, cm->swept_only * SWEEP_FOR_EACH) : SWEEP_WITH_PIDFDS;
}

static void sweep(struct timer *timer) {
    struct cm *cm = CONTAINER_OF(timer, struct cm, sweep);
    uint64_t now = clock_now();
    bool again = false;
    LIST_EACH (node, &cm->local_peers) {
        struct held_connection *held = CONTAINER_OF(node, struct held_connection, local.node);
        if (is_gone(held, now))
            report_gone(held);
        else
            again |= (held->local.ring_due && !ring_anew(held)) || held->local.ending_since == now;
    }
    if (!list_empty(&cm->local_peers))
        loop_after(&cm->loop, timer, again ? SWEEP_AGAIN : sweep_period(cm), sweep);
}

bool local_ring_anew(struct held_connection *held) {
    struct cm *cm = cm_of(held);
    loop_lock(&cm->loop);
    bool rung = ring_anew(held);
    if (!rung)
        loop_after(&cm->loop, &cm->sweep, 0, sweep);
    loop_unlock(&cm->loop);
    return rung;
}

/* ---- Starting ---- */

/* A PID is not reused before the exit is marked, so the mark is read after the pidfd is made. */
static int open_pidfd(const struct connection *connection, int socket) {
    int pidfd = -1;
    fd_begin();
    bool of_socket = socket >= 0 && getsockopt(socket, SOL_SOCKET, SO_PEERPIDFD, &pidfd,
                                               &(socklen_t){sizeof pidfd}) == 0;
    if (!of_socket)
        pidfd = connection->pid ? (int)syscall(SYS_pidfd_open, connection->pid, 0) : -1;
    fd_end(pidfd);
    if (local_is_ending(connection))
        fd_close(&pidfd);
    return pidfd;
}

bool local_watch(struct held_connection *held, int socket) {
    struct local_watch *watch = &held->local;
    struct cm *cm = cm_of(held);
    if (!(watch->gone = event_new(EVENT_GONE, 0)))
        return false;
    watch->pidfd = pidfd_count < PIDFDS_MAX ? open_pidfd(&held->connection, socket) : -1;
    if (watch->pidfd >= 0 &&
        !loop_watch(&cm->loop, &watch->process, watch->pidfd, EPOLLIN, on_process_end))
        fd_close(&watch->pidfd);
    pidfd_count += watch->pidfd >= 0;
    cm->swept_only += watch->pidfd < 0;
    list_append(&cm->local_peers, &watch->node);
    if (!timer_running(&cm->sweep) || (watch->pidfd < 0 && cm->swept_only == 1))
        loop_after(&cm->loop, &cm->sweep, sweep_period(cm), sweep);
    return true;
}
