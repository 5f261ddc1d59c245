/* The TCP meeting point. Rank 0, the root, opens a bootstrap listener of the CM (cm/listener.h),
 * and each other rank, a member, connects to it under the job's key:
 *
 *     member -> root   CONN_REQ with its rank (4 bytes), the job's size (4) and its modex entry
 *     root -> member   once all are in, a CONN_REP that accepts, and then on the connection all
 *                      modex entries and a tag, sealed as one piece;
 *                      or a CONN_REP that rejects, with a negated status (1 byte) and an error
 *                      string
 *
 * Above JOB_DIRECT_MAX ranks, the request has a struct rank_record for the entry. The root ends it
 * at once by a CONN_REP that rejects with status 0 and a struct tree_place, so it keeps no
 * connection. The member waits in the tree, and the entries come by that: see allgather.h.
 *
 * HANDSHAKE_VERSION covers these formats too. Only the root knows who is missing, so it ends the
 * meeting at the earliest deadline of all. */
#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "boot/allgather.h"
#include "cm/listener.h"

enum { MEET_IPS_MAX = 8, MEET_REQUEST_SIZE = 8 + sizeof(struct modex_entry) };

_Static_assert(JOB_DIRECT_MAX - 1 + BOOTSTRAP_CLIENTS_MAX / 3 < BOOTSTRAP_CLIENTS_MAX,
               "the root of a small job can keep all members beside silent clients");

#define SET_ONE_KEY                                                                                \
    "set WEFT_KEY to the same secret of 16 or more characters for every rank, or give every "      \
    "host the same ~/.config/weft/key"

struct meeting {
    struct job *job;
    struct credentials credentials;
    char place[IP_HOST_MAX + 16]; /* "host:port", for error strings */
    bool named; /* by a host name, which may stand for other addresses at the other ranks */
    union ip ips[MEET_IPS_MAX];
    size_t ip_count;
    /* The meeting's own, so that the rank's worker sees none of its events and connections. */
    struct cm_worker *cm_worker;
    _Atomic bool attention;
    int wake_fd;
    struct allgather *allgather; /* NULL in a small job */
};

/* In a large job, these two leave the rest to allgather_end(). The root lowers the job's deadline
 * to the earliest. */
weft_status meet_as_root(const struct meeting *meeting);
weft_status meet_as_member(const struct meeting *meeting);

/* The caller frees it. NULL at the deadline, or before it, with errno, if poll() fails. */
static inline struct event *meeting_await_event(const struct meeting *meeting, uint64_t deadline) {
    struct event *event;
    eventfd_t count;
    while (!(event = cm_worker_next_event(meeting->cm_worker)) &&
           await_fd(meeting->wake_fd, POLLIN, deadline))
        (void)eventfd_read(meeting->wake_fd, &count);
    return event;
}
