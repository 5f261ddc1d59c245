/* The acceptor's side of a handshake, from accept() to the verdict. An arrival costs one descriptor
 * and a few kilobytes, for a bounded time, and there is a bounded number of them. */
#include "cm/accept.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "base/fd.h"
#include "base/log.h"

#define PATIENCE (10 * SECOND)
#define TIME_TO_SPEAK (100 * MILLISECOND)

enum { STRANGERS_MAX = 256, GUESTS_MAX = 4096 };

static struct loop *loop_of(const struct arrival *arrival) {
    return &arrival->listen_socket->cm->loop;
}

static struct arrival *oldest(const struct accept_queue *accept_queue) {
    return CONTAINER_OF(accept_queue->arrivals.next, struct arrival, node);
}

static void leave_accept_queue(struct arrival *arrival) {
    if (!arrival->accept_queue)
        return;
    list_remove(&arrival->node);
    arrival->accept_queue->count--;
    arrival->accept_queue = NULL;
}

static void drop(struct arrival *arrival) {
    if (arrival->request)
        gate_forget_request(arrival);
    leave_accept_queue(arrival);
    loop_unwatch(loop_of(arrival), &arrival->watch);
    loop_cancel(loop_of(arrival), &arrival->timer);
    handshake_end(&arrival->handshake);
    free(arrival);
}

void arrival_refuse(struct arrival *arrival, enum answer answer) {
    handshake_send_refusal(arrival->handshake.socket, answer);
    drop(arrival);
}

void arrival_answer(struct arrival *arrival, const struct greeting *verdict) {
    (void)handshake_send_greeting(&arrival->handshake, verdict, NULL, 0);
    drop(arrival);
}

static void decline(struct arrival *arrival, enum answer answer) {
    arrival_answer(arrival, &(struct greeting){.answer = answer});
}

void arrival_enter(struct arrival *arrival, struct accept_queue *accept_queue) {
    leave_accept_queue(arrival);
    if (accept_queue->count >= accept_queue->limit)
        arrival_refuse(oldest(accept_queue), ANSWER_BUSY);
    list_append(&accept_queue->arrivals, &arrival->node);
    accept_queue->count++;
    arrival->accept_queue = accept_queue;
}

static struct cm_worker *open_target(const struct arrival *arrival) {
    struct cm_worker *cm_worker = map_get(&arrival->listen_socket->cm->cm_workers, arrival->target);
    return cm_worker && !cm_worker->stopped ? cm_worker : NULL;
}

bool arrival_admit(struct arrival *arrival, struct cm_worker *cm_worker,
                   const struct greeting *verdict) {
    struct handshake *handshake = &arrival->handshake;
    loop_unwatch(loop_of(arrival), &arrival->watch);
    cm_worker_offer_credit(cm_worker, handshake);
    int socket =
        cm_worker_admit(cm_worker, &(struct admission){.handshake = handshake,
                                                       .pair_fd = &handshake->fds[1],
                                                       .peer = &arrival->hello,
                                                       .ip = &arrival->from,
                                                       .main = arrival->main,
                                                       .trusted = arrival->way != WAY_KEYLESS});
    if (socket < 0) {
        cm_short_of(cm_worker->cm, errno);
        arrival_refuse(arrival, ANSWER_NO_FDS);
        return false;
    }
    if (!arrival->main)
        dial_abandon(cm_worker, address_identity(&arrival->hello.address));
    /* The event is queued, but the worker needs our lock to take it: no frame can go first. */
    handshake->socket = socket;
    if (!handshake_send_greeting(handshake, verdict, NULL, 0))
        shutdown(socket, SHUT_RDWR);
    handshake->socket = -1;
    drop(arrival);
    return true;
}

static void judge(struct timer *timer) {
    struct arrival *arrival = CONTAINER_OF(timer, struct arrival, timer);
    struct cm_worker *cm_worker = open_target(arrival);
    uint64_t identity = address_identity(&arrival->hello.address);
    if (!cm_worker) {
        decline(arrival, ANSWER_CLOSED);
        return;
    }
    bool crossed = dial_committed(cm_worker, identity);
    if (handshake_hung_up(&arrival->handshake)) {
        drop(arrival);
    } else if (map_get(&cm_worker->connected, identity) ||
               (crossed && cm_worker->identity <= identity)) {
        decline(arrival, ANSWER_DUPLICATE);
    } else if (crossed) {
        /* Theirs wins, but only their verdict on ours proves that no frame is on its way there. */
        loop_recheck(loop_of(arrival), timer, arrival->since, judge);
    } else {
        struct greeting verdict = {.answer = ANSWER_YES};
        cm_worker_introduce(cm_worker, &verdict);
        arrival_admit(arrival, cm_worker, &verdict);
    }
}

/* The verdict of the main connection may still be on its way to us, so the dialler tries again. */
static void judge_rail(struct arrival *arrival) {
    struct cm_worker *cm_worker = open_target(arrival);
    uint64_t identity = address_identity(&arrival->hello.address);
    if (!cm_worker)
        decline(arrival, ANSWER_CLOSED);
    else if (!(arrival->main = cm_worker_session(cm_worker, identity, arrival->hello.token)))
        arrival_refuse(arrival, ANSWER_BUSY);
    else
        arrival_admit(
            arrival, cm_worker,
            &(struct greeting){.answer = ANSWER_YES, .boot = cm_worker->cm->machine.boot});
}

static void serve_fetch(struct arrival *arrival) {
    int fd = cm_offered(arrival->listen_socket->cm, arrival->hello.token);
    if (fd < 0)
        decline(arrival, ANSWER_NO_TOKEN);
    else if (handshake_send_greeting(&arrival->handshake, &(struct greeting){.answer = ANSWER_YES},
                                     &fd, 1))
        drop(arrival);
    else
        arrival_refuse(arrival, ANSWER_NO_SHM);
}

static void on_hang_up(struct watch *watch) {
    drop(CONTAINER_OF(watch, struct arrival, watch));
}

static void on_hello(struct arrival *arrival) {
    struct handshake *handshake = &arrival->handshake;
    bool authentic = handshake_parse_greeting(handshake, &arrival->hello);
    if (arrival->way == WAY_KEYLESS)
        greeting_make_anonymous(&arrival->hello);
    loop_cancel(loop_of(arrival), &arrival->timer);
    if (!authentic || address_check(&arrival->hello.address, sizeof(weft_address)) != WEFT_OK ||
        !loop_watch(loop_of(arrival), &arrival->watch, handshake->socket, EPOLLRDHUP, on_hang_up)) {
        drop(arrival);
    } else if (arrival->way == WAY_FETCH) {
        serve_fetch(arrival);
    } else if (arrival->way == WAY_RAIL) {
        judge_rail(arrival);
    } else if (handshake->local && (handshake->fds[0] < 0 || handshake->fds[1] < 0)) {
        if (handshake->fds_lost)
            cm_short_of(arrival->listen_socket->cm, EMFILE);
        arrival_refuse(arrival, ANSWER_NO_SHM);
    } else if (arrival->listen_socket->of_gate) {
        gate_on_hello(&arrival->timer);
    } else {
        judge(&arrival->timer);
    }
}

static bool way_fits_socket(enum way way, const struct listen_socket *listen_socket) {
    if (listen_socket->of_gate)
        return way == WAY_KEYED || way == WAY_KEYLESS;
    return listen_socket->local ? way == WAY_LOCAL || way == WAY_FETCH
                                : way == WAY_TCP || way == WAY_RAIL;
}

bool arrival_agrees(struct arrival *arrival) {
    if (arrival->handshake.encrypted == arrival->listen_socket->cm->settings->encrypt)
        return true;
    log_line(LOG_INFO, "refused a connection whose WEFT_ENCRYPT differs");
    arrival_refuse(arrival, ANSWER_ENCRYPTION);
    return false;
}

static void on_opening(struct arrival *arrival) {
    struct cm *cm = arrival->listen_socket->cm;
    struct handshake *handshake = &arrival->handshake;
    if (!handshake_parse_opening(handshake, &arrival->way, &arrival->target) ||
        !way_fits_socket(arrival->way, arrival->listen_socket)) {
        arrival_refuse(arrival, ANSWER_ELSEWHERE);
        return;
    }
    if (arrival->listen_socket->of_gate) {
        gate_on_opening(arrival);
        return;
    }
    if (!handshake_verify_opening(handshake, cm->key)) {
        bool here = map_get(&cm->cm_workers, arrival->target);
        log_line(LOG_INFO, "refused a connection that does not know the address's secret");
        arrival_refuse(arrival, here ? ANSWER_DENIED : ANSWER_ELSEWHERE);
        return;
    }
    if (!arrival_agrees(arrival))
        return;
    const struct cm_worker *cm_worker = open_target(arrival);
    if (!cm_worker) {
        decline(arrival, ANSWER_CLOSED);
        return;
    }
    /* The doorbell goes now, so that a dialler that cannot take it falls back before we count on
     * it. This is no replay: an opening of this way never crosses a network. */
    if (handshake_send_greeting(handshake, &(struct greeting){.answer = ANSWER_YES},
                                &cm_worker->args.doorbell_fd, arrival->way == WAY_LOCAL))
        arrival_enter(arrival, &cm->guests);
    else
        arrival_refuse(arrival, handshake->local ? ANSWER_NO_SHM : ANSWER_BUSY);
}

static void on_readable(struct watch *watch) {
    struct arrival *arrival = CONTAINER_OF(watch, struct arrival, watch);
    switch (handshake_read(&arrival->handshake)) {
    case READ_PARTIAL:
        break;
    case READ_WHOLE:
        if (arrival->way)
            on_hello(arrival);
        else
            on_opening(arrival);
        break;
    case READ_VERSION:
        log_line(LOG_INFO, "refused a connection with handshake version %u; ours is %u",
                 arrival->handshake.version, HANDSHAKE_VERSION);
        arrival_refuse(arrival, ANSWER_ELSEWHERE); /* its head has our version */
        break;
    case READ_FOREIGN:
    case READ_ENDED:
        drop(arrival);
        break;
    }
}

static void on_timeout(struct timer *timer) {
    arrival_refuse(CONTAINER_OF(timer, struct arrival, timer), ANSWER_BUSY);
}

static bool came_by_allowed_interface(const struct arrival *arrival) {
    const struct cm *cm = arrival->listen_socket->cm;
    if (!arrival->listen_socket->everywhere || !cm->settings->interfaces)
        return true;
    union ip to = {.v6 = {0}};
    socklen_t size = sizeof to;
    if (getsockname(arrival->handshake.socket, &to.any, &size) != 0)
        return false;
    to = ip_from_socket(&to.any);
    return machine_allows(&cm->machine, &to);
}

void arrival_begin(struct listen_socket *listen_socket, int socket, const union ip *from) {
    struct cm *cm = listen_socket->cm;
    struct arrival *arrival = calloc(1, sizeof *arrival);
    if (!arrival) {
        handshake_send_refusal(socket, ANSWER_NO_FDS);
        fd_close(&socket);
        return;
    }
    arrival->listen_socket = listen_socket;
    arrival->from = *from;
    arrival->since = clock_now();
    handshake_begin(&arrival->handshake, socket, listen_socket->local);
    handshake_guard(&arrival->handshake, cm->settings->keepalive_ns);
    if (!came_by_allowed_interface(arrival)) {
        arrival_refuse(arrival, ANSWER_INTERFACE);
    } else if (!loop_watch(&cm->loop, &arrival->watch, socket, EPOLLIN, on_readable)) {
        arrival_refuse(arrival, ANSWER_NO_FDS);
    } else {
        arrival_enter(arrival, &cm->strangers);
        loop_after(&cm->loop, &arrival->timer, min_u64(PATIENCE, cm->settings->connect_ns),
                   on_timeout);
        on_readable(&arrival->watch);
    }
}

bool arrival_evict_stranger(struct cm *cm) {
    if (!cm->strangers.count || clock_now() - oldest(&cm->strangers)->since < TIME_TO_SPEAK)
        return false;
    arrival_refuse(oldest(&cm->strangers), ANSWER_NO_FDS);
    return true;
}

static void drop_from(struct accept_queue *accept_queue,
                      const struct listen_socket *listen_socket) {
    LIST_EACH (node, &accept_queue->arrivals) {
        struct arrival *arrival = CONTAINER_OF(node, struct arrival, node);
        if (arrival->listen_socket == listen_socket)
            drop(arrival);
    }
}

void arrivals_drop(struct listen_socket *listen_socket) {
    drop_from(&listen_socket->cm->strangers, listen_socket);
    drop_from(&listen_socket->cm->guests, listen_socket);
}

void accept_queues_init(struct cm *cm) {
    /* Most of the process's descriptors stay its own. */
    struct rlimit files = {.rlim_cur = 1024};
    (void)getrlimit(RLIMIT_NOFILE, &files);
    list_init(&cm->strangers.arrivals);
    list_init(&cm->guests.arrivals);
    cm->strangers.limit = min_u64(files.rlim_cur / 8 + 1, STRANGERS_MAX);
    cm->guests.limit = min_u64(files.rlim_cur / 2 + 1, GUESTS_MAX);
}
