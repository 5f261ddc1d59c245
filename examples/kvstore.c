/* A listener and active messages: a key-value server in an epoll loop, and its client.
 *
 *     build/examples/kvstore serve [PORT]             until it gets SIGINT or SIGTERM
 *     build/examples/kvstore HOST PORT put KEY VALUE
 *     build/examples/kvstore HOST PORT get KEY
 *
 * Clients of the same user share a key file with the server. For others, set WEFT_KEY on both. */
#include <search.h>
#include <signal.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "example.h"

/* A request has the key as its header, and a put has the value as its body. */
enum { PUT = 1, GET = 2 };
/* The tags of replies. */
enum { DONE = 1, MISSING = 2 };
enum { VALUE_MAX = 1 << 20 };

struct item {
    char *key;
    char *value;
    size_t length;
};

struct server {
    weft_worker *worker;
    void *items; /* a tree of search.h */
    int clients;
};

/* What must last until an op ends: a put on its way in, or a reply on its way out. */
struct transfer {
    weft_op op;
    struct server *server;
    weft_peer *client;
    struct item item;
};

static int compare_keys(const void *a, const void *b) {
    return strcmp(((const struct item *)a)->key, ((const struct item *)b)->key);
}

static void free_item(void *pointer) {
    struct item *item = pointer;
    free(item->key);
    free(item->value);
    free(item);
}

static struct transfer *transfer_new(struct server *server, const weft_envelope *request) {
    struct transfer *transfer = allocate(1, sizeof *transfer);
    transfer->op.user = transfer;
    transfer->server = server;
    transfer->client = weft_peer_retain(request->source);
    transfer->item.key = allocate(request->header_length + 1, 1);
    if (request->header_length)
        memcpy(transfer->item.key, request->header, request->header_length);
    return transfer;
}

static void transfer_end(weft_op *op) {
    struct transfer *transfer = op->user;
    weft_peer_release(transfer->client);
    free(transfer->item.key);
    free(transfer->item.value);
    free(transfer);
}

/* A reply that fails is the client's loss alone. */
static void reply(struct transfer *transfer, uint64_t tag) {
    transfer->op.callback = transfer_end;
    if (weft_send(transfer->client, transfer->item.value, transfer->item.length, tag,
                  &transfer->op) != WEFT_PENDING)
        transfer_end(&transfer->op);
}

static void store(weft_op *op) {
    struct transfer *transfer = op->user;
    if (op->status != WEFT_OK) {
        transfer_end(op);
        return;
    }
    struct item *item = allocate(1, sizeof *item);
    *item = transfer->item;
    transfer->item = (struct item){0};
    struct item **slot = tsearch(item, &transfer->server->items, compare_keys);
    if (!slot)
        fail("out of memory");
    if (*slot != item)
        free_item(*slot);
    *slot = item;
    reply(transfer, DONE);
}

static void on_put(void *server, weft_message *message, const weft_envelope *request) {
    struct transfer *transfer = transfer_new(server, request);
    transfer->item.length = request->length < VALUE_MAX ? request->length : VALUE_MAX;
    transfer->item.value = allocate(transfer->item.length + 1, 1);
    transfer->op.callback = store;
    weft_buffer buffer = {.base = transfer->item.value, .length = transfer->item.length};
    if (weft_message_recv(message, &buffer, &transfer->op) != WEFT_PENDING)
        store(&transfer->op);
}

static void on_get(void *server, weft_message *message, const weft_envelope *request) {
    struct transfer *transfer = transfer_new(server, request);
    weft_message_release(message);
    struct item **found = tfind(&transfer->item, &transfer->server->items, compare_keys);
    if (found) {
        /* A copy, since another client may replace the value while this one still reads it. */
        transfer->item.length = (*found)->length;
        transfer->item.value = allocate((*found)->length + 1, 1);
        memcpy(transfer->item.value, (*found)->value, (*found)->length);
    }
    reply(transfer, found ? DONE : MISSING);
}

/* The close callback: the watch ends as the peer does, by goodbye or by death. */
static void on_client_gone(weft_op *watch) {
    struct server *server = watch->user;
    printf("%s; %d left\n", weft_op_error(watch), --server->clients);
    weft_peer_release(watch->source);
    free(watch);
}

static void on_request(void *user, weft_request *request, const weft_request_info *info) {
    struct server *server = user;
    weft_peer *client;
    printf("a client comes from %s\n", info->host);
    if (weft_accept(server->worker, request, NULL, 0, &client) != WEFT_OK)
        return; /* it has given up already */
    server->clients++;
    weft_op *watch = allocate(1, sizeof *watch);
    *watch = (weft_op){.callback = on_client_gone, .user = server};
    if (weft_peer_watch(client, watch) != WEFT_PENDING)
        on_client_gone(watch);
}

static void watch_fd(int epoll, int fd) {
    if (epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}}) != 0)
        fail("cannot add a descriptor to epoll");
}

static void serve(weft_worker *worker, uint16_t port) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    int stop = signalfd(-1, &signals, SFD_CLOEXEC);
    int epoll = epoll_create1(EPOLL_CLOEXEC);
    watch_fd(epoll, stop);
    watch_fd(epoll, weft_worker_fd(worker));

    struct server server = {.worker = worker};
    weft_listener *listener;
    check(weft_am_handle(worker, PUT, on_put, &server));
    check(weft_am_handle(worker, GET, on_get, &server));
    check(weft_listen(
        worker, WEFT_ARGS(weft_listen_args, .port = port, .handler = on_request, .user = &server),
        &listener));
    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("listening on port %d\n", weft_listener_port(listener));

    /* Make progress, arm, and sleep only if arming found no more work. */
    for (struct epoll_event event = {.data.fd = -1}; event.data.fd != stop;) {
        weft_progress(worker);
        epoll_wait(epoll, &event, 1, weft_worker_arm(worker) == WEFT_OK ? -1 : 0);
    }
    weft_listener_close(listener);
    weft_worker_close(worker); /* which runs the callbacks that are left */
    tdestroy(server.items, free_item);
    close(epoll);
    close(stop);
}

/* A put if there is a value. Returns whether the key exists. */
static int ask(weft_worker *worker, const char *host, uint16_t port, const char *key, char *value) {
    weft_peer *server;
    weft_op op = {.timeout_ns = 30000000000};
    check(weft_connect(worker, host, port, &server, &op));
    check(weft_wait(&op));
    check(
        weft_am_send_with(server,
                          WEFT_ARGS(weft_send_args, .tag = value ? PUT : GET, .header = key,
                                    .header_length = (uint32_t)strlen(key),
                                    .buffer = {.base = value, .length = value ? strlen(value) : 0}),
                          NULL));
    char *answer = allocate(VALUE_MAX, 1);
    check(weft_recv_with(worker,
                         WEFT_ARGS(weft_recv_args, .source = server, .ignore = WEFT_ANY_TAG,
                                   .buffer = {.base = answer, .length = VALUE_MAX}),
                         &op));
    check(weft_wait(&op));
    if (!value && op.tag == DONE)
        printf("%.*s\n", (int)op.length, answer);
    free(answer);
    weft_peer_release(server);
    weft_worker_close(worker);
    return op.tag == DONE;
}

int main(int argc, char **argv) {
    int serving = (argc == 2 || argc == 3) && strcmp(argv[1], "serve") == 0;
    int putting = argc == 6 && strcmp(argv[3], "put") == 0;
    if (!serving && !putting && !(argc == 5 && strcmp(argv[3], "get") == 0))
        fail("use: %s serve [PORT] | HOST PORT put KEY VALUE | HOST PORT get KEY", argv[0]);
    uint16_t port = (uint16_t)number_argument(argc, argv, 2, 0, 0, UINT16_MAX);

    weft_context *context;
    weft_worker *worker;
    check(weft_context_open(NULL, &context));
    check(weft_worker_open(context, NULL, &worker));
    weft_context_close(context); /* the worker keeps what it needs */
    if (serving)
        serve(worker, port);
    else if (!ask(worker, argv[1], port, argv[4], putting ? argv[5] : NULL))
        fail("there is no key \"%s\"", argv[4]);
    return 0;
}
