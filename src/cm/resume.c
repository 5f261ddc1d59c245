/* Further sockets of a TCP connection: see resume.h. They name it by its session. */
#include "cm/resume.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "base/fd.h"
#include "cm/state.h"

#define LIVENESS_RETRY_PAUSE SECOND

enum { LIVENESS_DIALLED_MAX = 16, LIVENESS_MAX = 32 };

static _Atomic unsigned liveness_count; /* in this process: open or being dialled */

static struct loop *loop_of(const struct held_connection *held) {
    return &held->cm_worker->cm->loop;
}

void socket_reset_on_close(int socket) {
    (void)setsockopt(socket, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
}

void socket_abort(int *socket) {
    if (*socket >= 0)
        socket_reset_on_close(*socket);
    fd_close(socket);
}

static void tell(struct held_connection *held) {
    held->connection.has_news = true;
    held->cm_worker->has_news = true;
    cm_worker_request_async(held->cm_worker);
}

/* ---- The liveness socket ---- */

static void dial_liveness(struct timer *timer) {
    struct held_connection *held =
        CONTAINER_OF(timer, struct held_connection, resume.liveness_pause);
    held->resume.liveness_dial = connector_start_further(held, CONN_LIVENESS, false);
}

static void on_liveness_end(struct watch *watch) {
    struct held_connection *held =
        CONTAINER_OF(watch, struct held_connection, resume.liveness_watch);
    struct resume_state *resume = &held->resume;
    ssize_t got = recv(resume->liveness_socket, &(char){0}, 1, MSG_DONTWAIT);
    if (got < 0 && errno == EAGAIN)
        return;
    loop_unwatch(loop_of(held), watch);
    socket_abort(&resume->liveness_socket);
    if (got == 0) {
        resume->news.peer_hung_up = true;
        tell(held);
    } else if (held->connection.active) {
        loop_after(loop_of(held), &resume->liveness_pause, LIVENESS_RETRY_PAUSE, dial_liveness);
    }
}

static bool count_liveness(struct resume_state *resume, unsigned most) {
    if (!resume->liveness_counted && liveness_count < most) {
        resume->liveness_counted = true;
        liveness_count++;
    }
    return resume->liveness_counted;
}

static void keep_liveness(struct held_connection *held, int socket) {
    struct resume_state *resume = &held->resume;
    loop_unwatch(loop_of(held), &resume->liveness_watch);
    socket_abort(&resume->liveness_socket);
    resume->liveness_socket = socket;
    if (!loop_watch(loop_of(held), &resume->liveness_watch, socket, EPOLLIN, on_liveness_end))
        socket_abort(&resume->liveness_socket);
}

/* ---- For the other files of the CM ---- */

void resume_init(struct held_connection *held) {
    held->resume = (struct resume_state){.news.sockets = {-1, -1}, .liveness_socket = -1};
}

bool resume_start(struct held_connection *held) {
    struct connection *connection = &held->connection;
    if (!map_put(&held->cm_worker->cm->sessions, held->session, held))
        return false;
    connection->resumable = true;
    connection->may_add_flows = address_host(&held->address) != held->cm_worker->cm->machine.host;
    connection->has_other_paths =
        connection->may_add_flows && address_unpack(&held->address).ip_count > 1;
    if (connection->active && !connection->wireup &&
        count_liveness(&held->resume, LIVENESS_DIALLED_MAX))
        dial_liveness(&held->resume.liveness_pause);
    return true;
}

void resume_stop(struct held_connection *held) {
    struct resume_state *resume = &held->resume;
    if (!held->connection.resumable)
        return;
    map_remove(&held->cm_worker->cm->sessions, held->session);
    connector_drop(resume->redial);
    connector_drop(resume->liveness_dial);
    resume->redial = resume->liveness_dial = NULL;
    loop_cancel(loop_of(held), &resume->liveness_pause);
    loop_unwatch(loop_of(held), &resume->liveness_watch);
    fd_close(&resume->liveness_socket);
    liveness_count -= resume->liveness_counted;
    for (size_t i = 0; i < COUNT_OF(resume->news.sockets); i++)
        socket_abort(&resume->news.sockets[i]);
}

struct held_connection *resume_find(struct cm *cm, const struct conn_message *conn_req,
                                    enum conn_kind kind, enum answer *answer) {
    struct held_connection *held = map_get(&cm->sessions, conn_req->token);
    if (!held || held->connection.identity != address_identity(&conn_req->address))
        *answer = ANSWER_NO_TOKEN;
    else if (kind == CONN_LIVENESS && !count_liveness(&held->resume, LIVENESS_MAX))
        *answer = ANSWER_REJECTED;
    else
        return held;
    return NULL;
}

void resume_add_socket(struct held_connection *held, enum conn_kind kind, int socket,
                       const union ip *ip, bool active) {
    struct resume_news *news = &held->resume.news;
    if (kind == CONN_LIVENESS) {
        keep_liveness(held, socket);
        return;
    }
    socket_abort(&news->sockets[active]);
    news->sockets[active] = socket;
    news->on_first_path[active] = ip_equal(ip, &held->ip);
    tell(held);
}

void resume_dial_ended(struct held_connection *held, enum conn_kind kind, weft_status status) {
    struct resume_state *resume = &held->resume;
    if (kind == CONN_LIVENESS) {
        resume->liveness_dial = NULL;
        return;
    }
    resume->redial = NULL;
    if (status == WEFT_OK || (resume->first_path_only && status == WEFT_ERR_UNREACHABLE))
        return;
    resume->news.refused = status == WEFT_ERR_UNREACHABLE;
    resume->news.disowned = !resume->news.refused;
    tell(held);
}

/* ---- For the transport ---- */

void cm_redial(struct connection *connection, bool first_path_only) {
    struct held_connection *held = held_of(connection);
    struct resume_state *resume = &held->resume;
    loop_lock(loop_of(held));
    if (!resume->redial || resume->first_path_only != first_path_only) {
        connector_drop(resume->redial);
        resume->first_path_only = first_path_only;
        resume->redial = connector_start_further(held, CONN_RESUME, first_path_only);
    }
    loop_unlock(loop_of(held));
}

void cm_stop_redial(struct connection *connection) {
    struct held_connection *held = held_of(connection);
    loop_lock(loop_of(held));
    connector_drop(held->resume.redial);
    held->resume.redial = NULL;
    held->resume.news.refused = false;
    loop_unlock(loop_of(held));
}

bool cm_redial_is_accepted(struct connection *connection) {
    struct held_connection *held = held_of(connection);
    loop_lock(loop_of(held));
    bool accepted = held->resume.redial && connector_is_accepted(held->resume.redial);
    loop_unlock(loop_of(held));
    return accepted;
}

bool cm_worker_take_has_news(struct cm_worker *cm_worker) {
    return atomic_exchange(&cm_worker->has_news, false);
}

struct resume_news cm_take_news(struct connection *connection) {
    struct held_connection *held = held_of(connection);
    loop_lock(loop_of(held));
    struct resume_news news = held->resume.news;
    held->resume.news =
        (struct resume_news){.sockets = {-1, -1}, .peer_hung_up = news.peer_hung_up};
    connection->has_news = false;
    loop_unlock(loop_of(held));
    return news;
}

void cm_abort(struct connection *connection) {
    struct held_connection *held = held_of(connection);
    loop_lock(loop_of(held));
    socket_reset_on_close(connection->socket);
    if (held->resume.liveness_socket >= 0)
        socket_reset_on_close(held->resume.liveness_socket);
    resume_stop(held);
    connection->resumable = false;
    loop_unlock(loop_of(held));
}
