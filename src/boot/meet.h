/* A meeting: rank 0 is the host and listens, and the other ranks are its guests.
 *
 *     guest -> host   the handshake's first message, under the job's key
 *     host -> guest   its second, or a refusal
 *     guest -> host   hello: rank (4 bytes), size (4), nanoseconds of patience (8), modex entry
 *     host -> guest   ANSWER_MODEX and some of them, again until all are sent,
 *                     or ANSWER_FAILURE, a negated status (1) and a sentence
 *
 * Only the host knows who is missing, so it ends the meeting at the earliest deadline of all. */
#pragma once

#include "base/clock.h"
#include "boot/channel.h"
#include "boot/job.h"
#include "cm/ip.h"

enum answer { ANSWER_MODEX = 1, ANSWER_FAILURE };
enum { MEET_IPS_MAX = 8, HELLO_SIZE = 16 + sizeof(struct modex_entry) };

/* The longest pause between a guest's calls, and how long after its deadline it still listens. */
#define MEET_PAUSE_MAX (50 * MILLISECOND)
#define MEET_GRACE (2 * SECOND)

#define SET_ONE_KEY                                                                                \
    "set WEFT_KEY to the same secret of 16 or more characters for every rank, or give every "      \
    "host the same ~/.config/weft/key"

struct meeting {
    struct job *job;
    uint8_t key[NOISE_KEY];
    char place[IP_HOST_MAX + 16]; /* "host:port", for sentences */
    bool named; /* by a host name, which may stand for other addresses at the other ranks */
    union ip ips[MEET_IPS_MAX];
    size_t ip_count;
};

weft_status meet_as_host(const struct meeting *meeting);
weft_status meet_as_guest(const struct meeting *meeting);
/* A nonblocking TCP socket with SO_REUSEADDR, or -1. */
int meet_socket(int family);
