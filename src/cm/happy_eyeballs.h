/* The search for a socket that leads to the other side. Routes start one after another, each a
 * moment after the last or as soon as that fails, and run until one has an authentic welcome.
 * Under the loop's lock. */
#pragma once

#include "cm/state.h"

#define RACE_STAGGER (25 * MILLISECOND)

enum { RACE_ROUTES = ADDRESS_IPS + 3, CAUSE_MAX = 120 };

struct race;

enum route_state {
    ROUTE_UNTRIED,
    ROUTE_CONNECTING,
    ROUTE_OPENED,  /* our opening is out */
    ROUTE_WON,     /* the welcome is in, and the owner's hello is out */
    ROUTE_RESTING, /* before another try */
    ROUTE_FAILED
};

struct route {
    struct race *race;
    enum route_state state;
    bool local;
    union ip ip;
    uint64_t head_start; /* over the next route */
    unsigned rests, hang_ups;
    bool refused; /* nothing listens there, or another context does */
    struct watch watch;
    struct timer rest;
    struct handshake *handshake; /* while it has a socket */
    weft_status status;
    char cause[CAUSE_MAX]; /* of its last failure */
};

/* Each of these may free the race. */
struct race_ops {
    /* The other routes are closed. Send the hello, or call route_fail() or route_rest(). */
    void (*welcome)(struct route *route, const struct greeting *welcome);
    void (*verdict)(struct route *route, struct greeting *verdict);
    void (*lost)(struct race *race, weft_status status, const char *why);
};

struct race {
    /* The owner's to fill in. */
    const struct race_ops *ops;
    struct cm *cm;
    enum way way; /* for TCP routes, unless it is WAY_FETCH */
    bool may_go_keyless;
    bool here; /* the other side is in our network namespace */
    uint64_t target;
    uint8_t key[NOISE_KEY], secret[ADDRESS_SECRET];
    const char *advice; /* ends the sentence if no route works */

    struct route routes[RACE_ROUTES];
    size_t route_count;
    bool encryption_differs;
    struct timer next, deadline;
};

/* `ip` is NULL for the Unix socket. */
void race_add(struct race *race, const union ip *ip, uint64_t head_start);
/* The first route starts on the async thread, so no op is called from here. */
void race_start(struct race *race);
void race_stop(struct race *race);
/* The route that has won, or NULL. */
const struct route *race_winner(const struct race *race);
/* The other side is known to be there, so WEFT_CONNECT_TIMEOUT counts anew. */
void race_extend(struct race *race);

/* Each closes the route's socket. A failure may end the race. */
void route_fail(struct route *route, weft_status status, const char *cause);
void route_rest(struct route *route, const char *cause);
/* One of the two, as the error number deserves. */
void route_error(struct route *route, int error);
/* Descriptors did not get through: on to TCP if there is such a route, or else another try. */
void route_no_shm(struct route *route, const char *cause);
