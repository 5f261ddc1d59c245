/* The calls of weft/listen.h. The async thread does the handshakes (see cm/listener.h); here
 * its events become handlers' calls, peers and the ends of ops.
 * A listener keeps its worker's memory, and a request keeps only its context. */
#include "core/listener.h"

#include <stdio.h>

#include "base/fd.h"
#include "base/log.h"
#include "cm/address.h"
#include "cm/listener.h"
#include "core/context.h"
#include "core/report.h"

enum { BIND_CHOICES = 8, PLACE_MAX = 96 };

struct listening {
    struct extension extension;
    struct list listeners; /* that are open */
    struct list connects;  /* ops that wait for an answer */
};

struct weft_listener {
    weft_worker *worker;
    struct cm_listener *cm_listener; /* NULL once the worker has closed */
    struct list node;
    struct list unheard; /* requests whose handler is still to run */
    uint16_t port;
    weft_request_handler handler;
    void *user;
};

struct weft_request {
    weft_op turn;            /* its callback runs the handler, in order with all other callbacks */
    weft_listener *listener; /* until the handler runs, or the listener closes */
    struct list node;
    weft_context *context;
    uint64_t id;
    weft_request_info info;
    char host[IP_TEXT_MAX];
    weft_reply private;
};

/* An op of weft_connect() waits for the answer, and then in its peer's queue for the link. */
struct connect {
    weft_peer **peer;
    weft_reply *reply;
    bool new_peer;
    weft_status ending; /* it was withdrawn while the answer was on its way */
    struct timer end;
    char place[PLACE_MAX];
};

_Static_assert(sizeof(struct connect) <= OP_STATE_SIZE, "it fits in an op");

static struct connect *connect_of(struct op *op) {
    return (struct connect *)op->state;
}

static void stop_listening(weft_listener *listener) {
    if (listener->cm_listener)
        cm_listener_close(listener->cm_listener);
    listener->cm_listener = NULL;
    list_remove(&listener->node);
    for (struct list *node; (node = list_pop(&listener->unheard));)
        CONTAINER_OF(node, weft_request, node)->listener = NULL;
}

static void fail_connect(struct op *op, weft_status status) {
    char what[PLACE_MAX + 32];
    const char *place = connect_of(op)->place;
    if (status == WEFT_ERR_TIMEOUT)
        (void)snprintf(what, sizeof what, "did not end within its %g s; allow it more time",
                       (double)op->timeout_ns / (double)SECOND);
    else
        (void)snprintf(what, sizeof what, "%s",
                       status == WEFT_ERR_CANCELLED ? "was cancelled" : "was closed by this side");
    op_fail(op, status, "the connection to %s %s", place, what);
}

static void close_listening(struct extension *extension) {
    struct listening *listening = CONTAINER_OF(extension, struct listening, extension);
    for (struct list *node; (node = list_pop(&listening->listeners));)
        stop_listening(CONTAINER_OF(node, weft_listener, node));
    for (struct list *node; (node = list_pop(&listening->connects));)
        fail_connect(op_of(node), WEFT_ERR_CLOSED);
}

static void describe_connects(struct extension *extension, struct report *report) {
    LIST_EACH (node, &CONTAINER_OF(extension, struct listening, extension)->connects) {
        report->subject = connect_of(op_of(node))->place;
        report->identity = 0;
        report_wait(report, "connect", true, hash_u64(op_of(node)->id),
                    "a connection waits for the listener, or for its owner's answer");
    }
}

static void free_listening(struct extension *extension) {
    free(CONTAINER_OF(extension, struct listening, extension));
}

static weft_status listening_get(const char *call, weft_worker *worker,
                                 struct listening **listening) {
    struct extension **slot = &worker->extensions[EXTENSION_LISTENERS];
    if (worker->closed)
        return worker_closed_error(call);
    if (!worker->transports->cm_worker)
        return error_set(WEFT_ERR_UNSUPPORTED, "%s: a simulated worker has no sockets", call);
    if (!*slot) {
        struct listening *made = malloc(sizeof *made);
        if (!made)
            return error_no_memory("listeners");
        made->extension = (struct extension){
            .close = close_listening, .free = free_listening, .describe = describe_connects};
        list_init(&made->listeners);
        list_init(&made->connects);
        *slot = &made->extension;
    }
    *listening = CONTAINER_OF(*slot, struct listening, extension);
    return WEFT_OK;
}

static weft_status check_private(const char *call, const void *data, size_t length) {
    if (length > WEFT_MAX_PRIVATE)
        return error_set(WEFT_ERR_INVALID,
                         "%s: %zu bytes of private data are more than %d; send the rest later",
                         call, length, WEFT_MAX_PRIVATE);
    return length && !data ? error_null(call, "private data") : WEFT_OK;
}

static weft_status load_credentials(const char *call, const weft_worker *worker, uint64_t flags,
                                    struct credentials *credentials) {
    weft_status status = context_check_owner(call, worker->context);
    if (status != WEFT_OK)
        return status;
    const struct settings *settings = &worker->context->settings;
    bool anonymous = flags & WEFT_ANONYMOUS;
    *credentials = (struct credentials){.keyless = anonymous || flags & WEFT_KEYLESS};
    /* Encryption is worth nothing without authentication, so there an anonymous client needs the
     * key. */
    credentials->always_keyed = settings->encrypt || ((flags & WEFT_KEY_IF_SET) && settings->key);
    if (anonymous && !credentials->always_keyed)
        return WEFT_OK;
    status = job_key_load(settings->key, credentials->key);
    credentials->has_key = status == WEFT_OK && !anonymous;
    if (status != WEFT_OK)
        explicit_bzero(credentials->key, sizeof credentials->key);
    if (status == WEFT_OK || !credentials->keyless || credentials->always_keyed)
        return status;
    log_line(LOG_INFO, "going on without the job's key: %s", weft_last_error());
    return WEFT_OK;
}

/* A handle on the living peer at this address, which starts to connect. */
static weft_peer *peer_at(weft_worker *worker, const weft_address *address) {
    weft_peer *peer = peer_get(worker, address_identity(address));
    if (!peer)
        return NULL;
    if (!peer->connect_started)
        peer->address = *address;
    peer_retain(peer);
    peer_connect(peer);
    return peer;
}

/* ---- Listening ---- */

static weft_status resolve_own_host(const char *host, union ip ips[BIND_CHOICES], size_t *count) {
    *count = host ? BIND_CHOICES : 0;
    if (!host)
        return WEFT_OK;
    if (ip_resolve(host, 0, false, ips, count) != WEFT_OK)
        return error_set(WEFT_ERR_INVALID, "weft_listen: %s", weft_last_error());
    /* Of a name's two families, IPv4 is the one that more clients have. */
    for (size_t i = 1; i < *count && ips[0].any.sa_family != AF_INET; i++) {
        union ip first = ips[0];
        ips[0] = ips[i];
        ips[i] = first;
    }
    char text[IP_TEXT_MAX];
    if (ip_is_loopback(ips) && !strstr(host, "localhost") && strcmp(host, ip_text(ips, text)) != 0)
        log_line(LOG_WARN,
                 "%s resolves to %s, so other hosts cannot reach this listener; give it no host "
                 "to listen on all addresses",
                 host, text);
    return WEFT_OK;
}

static weft_status listener_open(weft_worker *worker, const weft_listen_args *args,
                                 const struct credentials *credentials, const union ip *ips,
                                 size_t ip_count, weft_listener **opened) {
    struct listening *listening = NULL;
    weft_status status = listening_get("weft_listen", worker, &listening);
    if (!listening)
        return status;
    weft_listener *listener = malloc(sizeof *listener);
    if (!listener)
        return error_no_memory("a listener");
    *listener = (weft_listener){.worker = worker, .handler = args->handler, .user = args->user};
    list_init(&listener->unheard);
    status = cm_listener_open(worker->transports->cm_worker, credentials, ips, ip_count, args->port,
                              listener, &listener->cm_listener);
    if (status != WEFT_OK) {
        free(listener);
        return error_set(status, "%s; check the host (%s) and %s", weft_last_error(),
                         args->host ? args->host : "any",
                         args->port ? "the port, or pass port 0" : "WEFT_PORT");
    }
    listener->port = cm_listener_port(listener->cm_listener);
    list_append(&listening->listeners, &listener->node);
    worker_retain(worker);
    *opened = listener;
    return WEFT_OK;
}

weft_status weft_listen(weft_worker *worker, const weft_listen_args *args,
                        weft_listener **listener) {
    if (listener)
        *listener = NULL;
    if (!worker || !listener)
        return error_null(__func__, worker ? "place for the listener" : "worker");
    weft_listen_args known;
    struct credentials credentials;
    union ip ips[BIND_CHOICES];
    size_t ip_count;
    weft_status status =
        args_read(__func__, &known, sizeof known, args, WEFT_KEYLESS | WEFT_KEY_IF_SET);
    if (status == WEFT_OK && !known.handler)
        status = error_null(__func__, "handler");
    if (status == WEFT_OK)
        status = resolve_own_host(known.host, ips, &ip_count);
    if (status == WEFT_OK)
        status = load_credentials(__func__, worker, known.flags, &credentials);
    if (status == WEFT_OK) {
        worker_enter(worker);
        status = listener_open(worker, &known, &credentials, ips, ip_count, listener);
        worker_leave(worker);
    }
    explicit_bzero(&credentials, sizeof credentials);
    return status;
}

int weft_listener_port(const weft_listener *listener) {
    return listener ? listener->port : error_null(__func__, "listener");
}

void weft_listener_close(weft_listener *listener) {
    if (!listener || listener->worker->fork_generation != fork_generation())
        return;
    weft_worker *worker = listener->worker;
    worker_enter(worker);
    stop_listening(listener);
    free(listener);
    worker_release(worker);
    worker_leave(worker);
}

/* ---- Requests ---- */

static void request_free(weft_request *request) {
    context_release(request->context);
    free(request);
}

static void run_handler(weft_op *turn) {
    weft_request *request = CONTAINER_OF(turn, weft_request, turn);
    if (!request->listener) {
        request_free(request);
        return;
    }
    weft_listener listener = *request->listener; /* it may be closed once we let go */
    list_remove(&request->node);
    worker_leave(listener.worker);
    listener.handler(listener.user, request, &request->info);
    worker_enter(listener.worker);
}

static void on_request(weft_worker *worker, const struct event *event) {
    const struct conn_info *client = event->info;
    weft_request *request = malloc(sizeof *request);
    if (!request) {
        cm_reject(worker->context->cm, event->id, NULL, 0);
        return;
    }
    *request = (weft_request){.turn = {.callback = run_handler},
                              .listener = client->owner,
                              .context = worker->context,
                              .id = event->id,
                              .info = {.host = request->host,
                                       .port = ip_port(&client->from),
                                       .keyed = client->keyed,
                                       .data = request->private.data,
                                       .length = client->private.length},
                              .private = client->private};
    union ip bare = ip_from_bytes(client->from.any.sa_family, ip_bytes(&client->from), 0);
    ip_text(&bare, request->host);
    context_retain(request->context);
    list_append(&request->listener->unheard, &request->node);
    struct op *turn = op_begin(&request->turn, worker, NULL, OP_INTERNAL);
    op_posted(turn);
    op_finish(turn);
}

static weft_status check_answer(const char *call, const weft_request *request, const void *data,
                                size_t length) {
    if (!request)
        return error_null(call, "request");
    weft_status status = context_check_owner(call, request->context);
    return status == WEFT_OK ? check_private(call, data, length) : status;
}

weft_status weft_accept(weft_worker *worker, weft_request *request, const void *data, size_t length,
                        weft_peer **peer) {
    if (peer)
        *peer = NULL;
    if (!worker || !peer)
        return error_null(__func__, worker ? "place for the peer" : "worker");
    weft_status status = check_answer(__func__, request, data, length);
    if (status != WEFT_OK)
        return status;
    if (worker->context != request->context)
        return error_set(WEFT_ERR_INVALID, "%s: the worker is not of the listener's context",
                         __func__);
    weft_address address;
    worker_enter(worker);
    if (worker->closed) {
        cm_reject(request->context->cm, request->id, NULL, 0);
        status = worker_closed_error(__func__);
    } else {
        status = cm_accept(worker->transports->cm_worker, request->id, data, length, &address);
        if (status == WEFT_OK && !(*peer = peer_at(worker, &address)))
            status = error_no_memory("a peer");
    }
    worker_leave(worker);
    request_free(request);
    return status;
}

weft_status weft_reject(weft_request *request, const void *data, size_t length) {
    weft_status status = check_answer(__func__, request, data, length);
    if (status != WEFT_OK)
        return status;
    cm_reject(request->context->cm, request->id, data, length);
    request_free(request);
    return WEFT_OK;
}

/* ---- Connecting ---- */

static bool hand_over(struct op *op) {
    worker_stop_timer(op->worker, &connect_of(op)->end);
    *connect_of(op)->peer = op->peer;
    op_finish(op);
    return true;
}

static void withdraw(struct op *op, weft_status status) {
    struct connect *connect = connect_of(op);
    weft_peer *peer = op->peer;
    if (!peer) {
        connect->ending = status;
        if (cm_connect_cancel(op->worker->transports->cm_worker, op->id))
            fail_connect(op, status);
        return;
    }
    /* A server may answer, send and close before we look. What it sent is the caller's. */
    if (peer->eager_max && status != WEFT_ERR_CLOSED) {
        hand_over(op);
        return;
    }
    bool unwanted = connect->new_peer && peer->handles == 1 && peer->status == WEFT_PENDING;
    worker_stop_timer(op->worker, &connect->end);
    if (status == peer->status)
        op_fail_early(op, status, "the connection to", peer);
    else
        fail_connect(op, status);
    if (unwanted)
        peer_close(peer);
    peer_release(peer);
}

static void end_late(struct timer *timer) {
    struct connect *connect = CONTAINER_OF(timer, struct connect, end);
    withdraw(CONTAINER_OF(connect, struct op, state), connect->ending);
}

static void on_reply(struct op *op, const struct event *event) {
    struct connect *connect = connect_of(op);
    const struct conn_info *server = event->info;
    if (connect->reply)
        *connect->reply = server->private;
    if (event->status != WEFT_OK) {
        op_fail(op, event->status, "cannot connect to %s: %s", connect->place, event->why);
        return;
    }
    op->peer = peer_at(op->worker, &server->address);
    if (!op->peer) {
        op_fail(op, WEFT_ERR_NO_MEMORY, "out of memory for a peer");
        return;
    }
    connect->new_peer = op->peer->handles == 1;
    list_remove(&op->node);
    list_append(&op->peer->queues[QUEUE_FETCHES], &op->node);
    peer_mark_busy(op->peer);
    if (connect->ending != WEFT_OK)
        worker_start_timer(op->worker, &connect->end, 0, end_late);
}

void listener_on_event(weft_worker *worker, struct event *event) {
    if (event->kind == EVENT_CONN_REQ) {
        on_request(worker, event);
        return;
    }
    struct listening *listening =
        CONTAINER_OF(worker->extensions[EXTENSION_LISTENERS], struct listening, extension);
    LIST_EACH (node, &listening->connects) {
        if (op_of(node)->id == event->id) {
            on_reply(op_of(node), event);
            return;
        }
    }
}

static weft_status connect_post(weft_worker *worker, const weft_connect_args *args,
                                const struct credentials *credentials, weft_peer **peer,
                                weft_op *public) {
    static const struct op_class connect_class = {.withdraw = withdraw, .push = hand_over};
    struct listening *listening = NULL;
    weft_status status = listening_get("weft_connect", worker, &listening);
    if (!listening)
        return op_settle(public, status);
    status = cm_connect(worker->transports->cm_worker, credentials, args, ++worker->next_id);
    if (status != WEFT_OK)
        return op_settle(public, status);
    struct op *op = op_begin(public, worker, &connect_class, 0);
    op->peer = NULL;
    op->id = worker->next_id;
    *connect_of(op) = (struct connect){.peer = peer, .reply = args->reply};
    (void)snprintf(connect_of(op)->place, PLACE_MAX, "port %u of %.80s", args->port, args->host);
    list_append(&listening->connects, &op->node);
    return op_posted(op);
}

static weft_status check_connect(const weft_worker *worker, const weft_connect_args *args) {
    if (!worker || !args->host)
        return error_null("weft_connect", worker ? "host" : "worker");
    if (!*args->host || strlen(args->host) >= IP_HOST_MAX || !args->port)
        return error_set(WEFT_ERR_INVALID,
                         "weft_connect: there can be no listener on port %u of \"%.300s\"; give a "
                         "host, and the port of its listener",
                         args->port, args->host);
    return check_private("weft_connect", args->data, args->length);
}

weft_status weft_connect_with(weft_worker *worker, const weft_connect_args *args, weft_peer **peer,
                              weft_op *op) {
    if (!peer)
        return op_settle(op, error_null("weft_connect", "place for the peer"));
    *peer = NULL;
    weft_connect_args known;
    struct credentials credentials;
    weft_status status = args_read("weft_connect", &known, sizeof known, args,
                                   WEFT_KEYLESS | WEFT_ANONYMOUS | WEFT_KEY_IF_SET);
    if (status == WEFT_OK)
        status = check_connect(worker, &known);
    if (status == WEFT_OK)
        status = load_credentials("weft_connect", worker, known.flags, &credentials);
    if (status != WEFT_OK)
        return op_settle(op, status);
    weft_op own;
    op = op_or(op, &own);
    worker_enter(worker);
    status = connect_post(worker, &known, &credentials, peer, op);
    worker_leave(worker);
    explicit_bzero(&credentials, sizeof credentials);
    return op_await(status, op, &own);
}

weft_status weft_connect(weft_worker *worker, const char *host, uint16_t port, weft_peer **peer,
                         weft_op *op) {
    return weft_connect_with(worker, WEFT_ARGS(weft_connect_args, .host = host, .port = port), peer,
                             op);
}
