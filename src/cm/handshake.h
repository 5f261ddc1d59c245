/* The messages of the handshake, on one nonblocking socket. See docs/design/connections.md.
 *
 *     active side                                      passive side
 *     AUTH_REQ: kind, target, Noise message 1     ->
 *                                                 <-   AUTH_REP: Noise message 2 [its segment]
 *     CONN_REQ [its segment]                      ->
 *                                                 <-   CONN_REP [a fetched segment]
 *
 * A refusal in the clear can take the place of either reply. Nothing past a message is ever read,
 * because frames follow the CONN_REP directly. */
#pragma once

#include <sched.h>
#include <sys/un.h>
#include <weft/listen.h>

#include "base/settings.h"
#include "cm/address.h"
#include "cm/noise.h"

enum { HANDSHAKE_VERSION = 3, HANDSHAKE_HEAD = 8, HANDSHAKE_BODY_MAX = 1536, HANDSHAKE_FDS = 1 };

enum { CAUSE_MAX = 120 }; /* of the words for why one handshake failed */

enum message_kind { MESSAGE_AUTH_REQ = 1, MESSAGE_REFUSAL, MESSAGE_SEALED };

/* What the active side wants. It also settles the credential and the type of socket. */
enum conn_kind {
    /* The credential is the secret of the address. */
    CONN_TCP = 1,  /* a worker, by its address */
    CONN_LOCAL,    /* the same, with shared memory */
    CONN_FETCH,    /* a segment that a local worker offers */
    CONN_RAIL,     /* a further TCP connection to a worker */
    CONN_RESUME,   /* a socket to replace that of a connection: see resume.h */
    CONN_LIVENESS, /* its liveness socket */
    /* It is the job's key, or none. */
    CONN_KEYED,    /* a listener, with the job's key */
    CONN_KEYLESS,  /* a listener that is open to all */
    CONN_BOOTSTRAP /* a bootstrap listener, with the job's key */
};

static inline bool conn_to_listener(enum conn_kind kind) {
    return kind >= CONN_KEYED;
}

/* Whether it makes a further socket for a connection, which it names by its session. */
static inline bool conn_is_further(enum conn_kind kind) {
    return kind == CONN_RESUME || kind == CONN_LIVENESS;
}

/* Whether the two workers tell each other who they are, and are believed. */
static inline bool conn_trusted(enum conn_kind kind) {
    return kind != CONN_KEYLESS && kind != CONN_BOOTSTRAP;
}

/* Whether what follows the handshake is sealed. A bootstrap carries the secrets of addresses. */
static inline bool conn_encrypts(enum conn_kind kind, const struct settings *settings) {
    return kind == CONN_BOOTSTRAP || settings->encrypt;
}

enum { CONN_ENCRYPTED = 0x80 }; /* added to the kind in an AUTH_REQ, if conn_encrypts() */

enum answer {
    ANSWER_YES,
    ANSWER_DUPLICATE,  /* these two workers have a connection, or are about to */
    ANSWER_CLOSED,     /* the worker or the listener is */
    ANSWER_NO_SHM,     /* descriptors did not get through */
    ANSWER_NO_TOKEN,   /* nothing is offered under it, or no connection has that session */
    ANSWER_DENIED,     /* the right place, but the wrong secret or key */
    ANSWER_ELSEWHERE,  /* the wrong place */
    ANSWER_BUSY,       /* too many handshakes, or this one took too long */
    ANSWER_NO_FDS,     /* out of descriptors or memory */
    ANSWER_INTERFACE,  /* WEFT_INTERFACES rules this address out */
    ANSWER_KEYLESS,    /* the wrong key, but the listener is open to all */
    ANSWER_REJECTED,   /* by the listener's owner */
    ANSWER_BY_ADDRESS, /* accepted by the listener's owner; connect again by address */
    ANSWER_NO_TCP,     /* WEFT_TRANSPORTS rules out the only path to this client */
    ANSWER_ENCRYPTION  /* WEFT_ENCRYPT differs */
};

/* An AUTH_REP, a CONN_REQ or a CONN_REP. Each uses some fields and leaves the rest zero. */
struct conn_message {
    enum answer answer;
    bool has_connection;    /* the sender has a connection to the other side, or one on the way */
    bool in_the_clear;      /* the sender's WEFT_ENCRYPT is off */
    bool has_aes;           /* as read; whoever sends says what its own processor has */
    uint32_t credit_ticket; /* as read; whoever sends says what its handshake has */
    uint32_t rank_plus_one; /* the sender's, as in struct link */
    uint64_t transports;    /* that work at the sender, as bits of WEFT_TRANSPORTS */
    /* What to fetch, a rail's session, the identity of a listener's worker, or the nanoseconds that
     * a bootstrap client will wait. */
    uint64_t token;
    uint64_t boot;
    weft_address address;
    cpu_set_t cpus;
    weft_reply private;
};

struct handshake {
    int socket;
    bool local;
    bool encrypted;         /* as the AUTH_REQ says */
    uint32_t credit_ticket; /* that this side gives the other: see struct transport_set */
    bool fds_lost;          /* the kernel dropped descriptors that were sent to us */
    int fds[HANDSHAKE_FDS]; /* received; -1 if not, or once taken */
    struct noise noise;
    /* Of the message that handshake_read() has. */
    unsigned version, kind;
    size_t have, length;
    uint8_t bytes[HANDSHAKE_HEAD + HANDSHAKE_BODY_MAX];
};

enum reading {
    READ_PARTIAL,
    READ_WHOLE,
    READ_ENDED,   /* errno says why; ECONNRESET for a plain end too */
    READ_FOREIGN, /* not Weft */
    READ_VERSION  /* another version of it */
};

/* How an AUTH_REQ names a worker. It does not depend on the secret, so that a wrong secret can be
 * told from a wrong place. */
static inline uint64_t handshake_target(uint64_t host, uint32_t serial) {
    return host << ADDRESS_SERIAL_BITS | serial;
}

/* What both sides derive from an address's secret. */
void secret_to_key(const uint8_t secret[ADDRESS_SECRET], uint8_t key[NOISE_KEY]);
socklen_t secret_to_socket_name(const uint8_t secret[ADDRESS_SECRET], struct sockaddr_un *name);

/* Takes the socket over. */
void handshake_begin(struct handshake *handshake, int socket, bool local);
/* Closes the descriptors that are still there, and wipes the keys. */
void handshake_end(struct handshake *handshake);
/* Readies a TCP socket, and has it fail once the other host has been silent for that long. */
void handshake_guard(const struct handshake *handshake, uint64_t keepalive_ns);
/* Gives the socket up, for frames. */
int handshake_take_socket(struct handshake *handshake);
/* What both sides call its connection, from the AUTH_REP on. */
uint64_t handshake_session(const struct handshake *handshake);
bool handshake_hung_up(const struct handshake *handshake);

/* Reads on. After READ_WHOLE, the next call starts on the next message. */
enum reading handshake_read(struct handshake *handshake);
/* After READ_VERSION: names both versions. Returns `text`. */
const char *handshake_versions(const struct handshake *handshake, char text[CAUSE_MAX]);
/* Each examines a whole message, and is false if that is not what it is. */
bool handshake_parse_auth_req(struct handshake *handshake, enum conn_kind *kind, uint64_t *target);
bool handshake_verify_auth_req(struct handshake *handshake, const uint8_t key[NOISE_KEY]);
bool handshake_parse_refusal(const struct handshake *handshake, enum answer *answer);
bool handshake_parse_sealed(struct handshake *handshake, struct conn_message *message);

/* Each is false, with errno, on failure. If the other side has hung up they succeed, so that what
 * it said first is still read. */
bool handshake_send_auth_req(struct handshake *handshake, enum conn_kind kind, uint64_t target,
                             const uint8_t key[NOISE_KEY]);
bool handshake_send_sealed(struct handshake *handshake, const struct conn_message *message,
                           const int *fds, size_t fd_count);
void handshake_send_refusal(int socket, enum answer answer);
