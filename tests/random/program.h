/* A random program on simulated workers, of which a seed decides everything. Each op is a job,
 * which is checked as it ends. Once nothing more can happen, all jobs are judged by rules that hold
 * for any timing. program.c has the steps and the faults, and each kind of traffic has a file. */
#pragma once

#include <weft/weft.h>

#include "coll/sample.h"
#include "sim/sim.h"

enum { WORKERS_MOST = 32, JOBS_MOST = 8192, BUFFER_MOST = 200000, TEXT_SIZE = 2 * BUFFER_MOST };
enum { ANY = -1, SPOILT = 0xdd };

enum kind {
    SEND,
    AM_SEND,
    STREAM_SEND,
    RECV,
    STANDING,
    HELD, /* by a handler or a probe */
    STREAM_RECV,
    WATCH,
    PUT,
    GET,
    ADD,
    FLUSH,
    COLLECTIVE,
    SHRINK
};

/* Jobs lie in the order of their posts. */
struct job {
    enum kind kind;
    int at, other;
    uint64_t flags, size;
    void (*check)(struct job *job); /* as it ends, while the op and the buffer are whole */
    weft_status status;
    bool running;   /* its op is Weft's */
    bool disturbed; /* it has a deadline, or was cancelled */
    uint8_t *bytes;
    uint8_t *kept; /* what it got, for later rules */
    weft_layout layout;
    weft_iovec pieces[2];
    union {
        struct {
            uint64_t tag, ignore, length;
            uint32_t space, header_length;
            weft_message *held;
            bool withdrawn;       /* a message, and its receiver has heard so */
            struct job *partner;  /* the receive of a message, and the message of a receive */
            struct job *matcher;  /* of a receive: itself, or the multishot one that it came from */
            struct job *foretold; /* of a receive: the message that a probe has described */
        };
        struct {
            uint64_t offset, index;
            uint8_t serial;
            bool forbidden, notifies, noticed, flushed;
        };
        struct {
            struct script *script;
            unsigned call;
            bool doomed;
            struct sample *sample;
            weft_team *made;
        };
    };
    weft_op op;
};

struct player {
    weft_worker *worker;
    struct transport_set *transports;
    uint64_t identity;
    weft_address address;
    weft_peer *peers[WORKERS_MOST]; /* opened at first use */
    bool closed_on[WORKERS_MOST];   /* by weft_peer_close() */
    enum { ALIVE, KILLED, CLOSED } fate;
};

/* What a seed lets go wrong. */
enum fault { CANCELS, DEADLINES, PAUSES, KILLS, GOODBYES, HANG_UPS, NO_MEMORY, FAULTS };

extern struct program {
    uint64_t seed;
    uint64_t digest; /* of how, when and in which order the jobs ended */
    struct sim *sim;
    int size;
    bool faults[FAULTS];
    bool draining; /* the steps are over */
    bool copying;  /* a worker is inside a direct copy, and must not be called */
    bool hung_up;  /* a peer has been closed */
    bool verbose;  /* each job is printed as it ends */
    struct player players[WORKERS_MOST];
    struct job *end;
} program;

extern struct job jobs[JOBS_MOST]; /* the first is not used */
extern uint8_t text[TEXT_SIZE];    /* random bytes below 128 */

/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares `each` */
#define EACH_JOB(each) for (struct job *each = jobs + 1; each < program.end; each++)
#define require(job, rule) ((rule) ? (void)0 : broken(job, #rule, __FILE__, __LINE__))
_Noreturn void broken(const struct job *job, const char *rule, const char *file, int line);

/* Runs and judges the program of that seed, and returns its digest. */
uint64_t program_run(uint64_t seed);

static inline bool one_in(uint64_t count) {
    return random_below(count) == 0;
}

static inline bool alive(int at) {
    return program.players[at].fate == ALIVE;
}

static inline weft_worker *worker_at(int at) {
    return program.players[at].worker;
}

/* NULL for ANY. */
weft_peer *peer_at(int at, int other);
int player_of(weft_peer *peer);
int random_other(int at);
uint64_t random_size(void);
/* Whether the two have lost each other, or one is gone. */
bool severed(int a, int b);
/* Whether `at` may have dropped what `from` sent. */
bool deaf(int at, int from);
int count_alive(void);
/* Unless it is the last. */
void kill_player(int at);
/* Until nothing more can happen. */
void come_to_rest(void);

/* Memory that lasts for the run, with anything in it. */
void *scratch(size_t size);
struct job *job_add(enum kind kind, int at, int other, void (*check)(struct job *job));
/* Makes the op, and a buffer of that size. Both are spoilt when it ends, and must stay so. */
weft_buffer job_equip(struct job *job, uint64_t size);
/* Takes the result of the posting call. */
void job_posted(struct job *job, weft_status status);
/* The job of that index, which came over the wire. */
struct job *job_at(uint64_t index);
/* Whether it failed for a reason that any op may have. */
bool job_excused(const struct job *job);
bool has_entered_shrink(int at);

/* A kind of traffic. The steps need a worker that is alive. */
struct traffic_kind {
    void (*open)(void);
    void (*step)(int at);
    void (*finish)(void); /* posts what lets all jobs end, and judges them */
    void (*close)(void);  /* may be NULL */
};

extern const struct traffic_kind messages, streams, accesses, collectives;

/* One step of a flood from `at` to `to`, which receives little. */
void messages_flood(int at, int to);
void messages_end_hold(struct job *job);
