/* Happy Eyeballs (RFC 8305): the search for an address that leads to the other side. Candidates
 * start one after another, each a moment after the last or as soon as that fails, and run until one
 * has an authentic AUTH_REP. Under the loop's lock. */
#pragma once

#include "cm/state.h"

#define ATTEMPT_DELAY (25 * MILLISECOND)

enum { CANDIDATES_MAX = ADDRESS_IPS + 3, CUT_HANDSHAKES_MAX = 4 };

struct eyeballs;

enum candidate_state {
    CANDIDATE_UNTRIED,
    CANDIDATE_CONNECTING,
    CANDIDATE_AUTH_SENT, /* our AUTH_REQ is out */
    CANDIDATE_WON,       /* the AUTH_REP is in, and the owner's CONN_REQ is out */
    CANDIDATE_BACKOFF,   /* before another try */
    CANDIDATE_FAILED
};

struct candidate {
    struct eyeballs *eyeballs;
    enum candidate_state state;
    bool local;
    union ip ip;
    uint64_t head_start; /* over the next candidate */
    unsigned retries, hang_ups;
    bool refused;           /* nothing listens there, or another context does */
    uint64_t refused_since; /* while it is tried again all the same; otherwise 0 */
    struct watch watch;
    struct timer timer;
    struct handshake *handshake; /* while it has a socket */
    weft_status status;
    char cause[CAUSE_MAX]; /* of its last failure */
};

/* Each of these may free the owner. */
struct eyeballs_ops {
    /* The other candidates are closed. Send the CONN_REQ, or call candidate_fail() or
     * candidate_retry(). */
    void (*auth_rep)(struct candidate *candidate, const struct conn_message *auth_rep);
    void (*conn_rep)(struct candidate *candidate, const struct conn_message *conn_rep);
    void (*failed)(struct eyeballs *eyeballs, weft_status status, const char *why);
};

struct eyeballs {
    /* The owner's to fill in. */
    const struct eyeballs_ops *ops;
    struct cm *cm;
    enum conn_kind kind; /* for TCP candidates, unless it is CONN_FETCH */
    bool may_go_keyless;
    bool here; /* the other side is in our network namespace */
    uint64_t target;
    uint8_t key[NOISE_KEY], secret[ADDRESS_SECRET];
    const char *advice;   /* ends the error string if no candidate works; may be NULL */
    uint64_t retry_until; /* of CONN_BOOTSTRAP, in place of WEFT_CONNECT_TIMEOUT */
    union ip proven;      /* of CONN_RESUME: where the other side is known to have been */

    struct candidate candidates[CANDIDATES_MAX];
    size_t candidate_count;
    uint64_t started;
    bool encryption_differs;
    /* The latest that failed between CONN_REQ and CONN_REP. The other side may have admitted one.
     */
    struct handshake *cut[CUT_HANDSHAKES_MAX];
    unsigned cut_count;
    struct timer next, deadline;
};

/* `ip` is NULL for the Unix socket. */
void eyeballs_add(struct eyeballs *eyeballs, const union ip *ip, uint64_t head_start);
/* The first candidate starts on the async thread, so no op is called from here. */
void eyeballs_start(struct eyeballs *eyeballs);
void eyeballs_stop(struct eyeballs *eyeballs);
/* The candidate that has won, or NULL. */
const struct candidate *eyeballs_winner(const struct eyeballs *eyeballs);
/* Whether the other kernel has accepted one of the sockets. */
bool eyeballs_accepted(const struct eyeballs *eyeballs);
/* The handshake of this session, if it was cut before its CONN_REP; or NULL. */
struct handshake *eyeballs_cut(const struct eyeballs *eyeballs, uint64_t session);
/* Until `retry_until`. */
uint64_t eyeballs_time_left(const struct eyeballs *eyeballs);
/* The other side is known to be there, so WEFT_CONNECT_TIMEOUT counts anew. */
void eyeballs_extend(struct eyeballs *eyeballs);

/* Each closes the candidate's socket. A failure may end the search. */
void candidate_fail(struct candidate *candidate, weft_status status, const char *cause);
void candidate_retry(struct candidate *candidate, const char *cause);
/* One of the two, as the error number deserves. */
void candidate_error(struct candidate *candidate, int error);
/* Descriptors did not get through: on to TCP if there is such a candidate, or else another try. */
void candidate_no_shm(struct candidate *candidate, const char *cause);
