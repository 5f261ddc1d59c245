/* Clients and servers: connections by host and port, for workers that have swapped no addresses.
 *
 * Both sides must know the job's key: WEFT_KEY, or else the user's key file. The result on each is
 * an ordinary peer, and weft_peer_watch() tells of its end. */
#ifndef WEFT_LISTEN_H
#define WEFT_LISTEN_H

#include <weft/core.h>

typedef struct weft_listener weft_listener;
/* A client that waits for an answer. Its holder ends it with weft_accept() or weft_reject(), at any
 * time and from any thread. */
typedef struct weft_request weft_request;

#define WEFT_MAX_PRIVATE 1024 /* bytes of private data, in each direction */

enum {
    /* Also deal with those who lack the key; the listener and the client must both say so. Such a
     * peer is not authenticated, has a new identity for each connection, and always uses TCP. */
    WEFT_KEYLESS = 1 << 24,
    /* For a client: act as one that lacks the key, so that each connection is a peer of its own. */
    WEFT_ANONYMOUS = 1 << 27,
    /* With either of those, where WEFT_KEY is set: a listener demands that key of every client, and
     * an anonymous client offers it. Such a peer is still anonymous. */
    WEFT_KEY_IF_SET = 1 << 28
};

/* Valid until its request ends. */
typedef struct weft_request_info {
    const char *host; /* the client's IP address, as it is seen from here */
    uint16_t port;
    int keyed; /* it proved that it knows the job's key */
    const void *data;
    size_t length;
    uint64_t reserved[2];
} weft_request_info;

/* Runs as a callback does, and becomes the request's holder. */
typedef void (*weft_request_handler)(void *user, weft_request *request,
                                     const weft_request_info *info);

typedef struct weft_listen_args {
    size_t size;
    uint64_t flags;   /* WEFT_KEYLESS, WEFT_KEY_IF_SET */
    const char *host; /* a name or IP address of this host; NULL for all that it has */
    uint16_t port;    /* 0 for any that is free, within WEFT_PORT if that is a range */
    weft_request_handler handler;
    void *user;
} weft_listen_args;

/* Blocks only to resolve a name. WEFT_ERR_SYSTEM: the port is taken. WEFT_ERR_DENIED: the key file
 * is not private. */
WEFT_API WEFT_CHECKED weft_status weft_listen(weft_worker *worker, const weft_listen_args *args,
                                              weft_listener **listener);
/* The port, or WEFT_ERR_INVALID for NULL. */
WEFT_API int weft_listener_port(const weft_listener *listener);
/* Turns away the clients that wait; accepted peers are not affected. Requests that are held must
 * still be ended. */
WEFT_API void weft_listener_close(weft_listener *listener);

/* Gives a handle on the client as a peer of `worker`, which may be any worker of the listener's
 * context. WEFT_ERR_PEER_CLOSED says that the client has given up, or that the listener is closed.
 * The request ends, unless the result is WEFT_ERR_INVALID. */
WEFT_API WEFT_CHECKED weft_status weft_accept(weft_worker *worker, weft_request *request,
                                              const void *data, size_t length, weft_peer **peer);
/* The client gets WEFT_ERR_REJECTED and the data. The request ends, unless the result is
 * WEFT_ERR_INVALID. */
WEFT_API weft_status weft_reject(weft_request *request, const void *data, size_t length);

typedef struct weft_reply {
    size_t length;
    uint8_t data[WEFT_MAX_PRIVATE];
} weft_reply;

typedef struct weft_connect_args {
    size_t size;
    uint64_t flags;   /* WEFT_KEYLESS, WEFT_ANONYMOUS, WEFT_KEY_IF_SET */
    const char *host; /* a name or an IP address */
    uint16_t port;
    const void *data; /* private data, for the listener's handler */
    size_t length;
    weft_reply *reply; /* or NULL; filled in on WEFT_OK and on WEFT_ERR_REJECTED */
} weft_connect_args;

/* Ends when the listener's owner has answered. On WEFT_OK, `*peer` is then a handle, so that place
 * must last until then. Besides a peer's errors, there is WEFT_ERR_REJECTED. */
WEFT_API WEFT_CHECKED weft_status weft_connect(weft_worker *worker, const char *host, uint16_t port,
                                               weft_peer **peer, weft_op *op);
WEFT_API WEFT_CHECKED weft_status weft_connect_with(weft_worker *worker,
                                                    const weft_connect_args *args, weft_peer **peer,
                                                    weft_op *op);

#endif
