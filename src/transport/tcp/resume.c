/* Moving a link to a new socket after a reset or a stall, and giving up on it. Async progress does
 * it all, so it needs neither owner. Everything here is under the lock.
 *
 * Either side may dial. On the new socket the dialler sends an offer, and the other side its own as
 * the answer. Each says where its replay starts, and from then on keeps all of that. Only after it
 * has the other's offer does a side empty its old socket, so what it has and what is replayed meet.
 */
#include "cm/resume.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/log.h"
#include "transport/tcp/tcp.h"

#define OFTEN (125 * MILLISECOND)
#define OFFER_TIMEOUT (2 * SECOND)
#define REDIAL_PAUSE SECOND
#define RETURN_PAUSE (2 * SECOND)
/* The kernel tries a path once a second at the least, so an outage is seen to be over this late. */
#define NOTICE_DELAY (1250 * MILLISECOND)
#define STOPPED_AFTER SECOND /* between two looks at a link in trouble */

enum { CHECKS_PER_KEEPALIVE = 16, STATE_CLOSED = 7 };
enum { PROBES_PER_KEEPALIVE = 15, PROBE_SECONDS_MAX = 120 };

struct offer {
    uint64_t number; /* of the offers that this side has made, on sockets that it dialled */
    uint64_t replay_start;
};

static uint64_t keepalive_of(const struct tcp_link *tcp) {
    return tcp->poll_set->settings->keepalive_ns;
}

unsigned tcp_probe_seconds(const struct tcp_link *tcp) {
    return (unsigned)min_u64(max_u64(keepalive_of(tcp) / SECOND / PROBES_PER_KEEPALIVE, 1),
                             PROBE_SECONDS_MAX);
}

static void attend(struct tcp_link *tcp) {
    if (list_empty(&tcp->resume.attended))
        list_append(&tcp->links->attended, &tcp->resume.attended);
}

/* The owner reads what is left of the old socket, and watches the new one. */
static void tell_owner(struct tcp_link *tcp) {
    if (tcp->closed)
        return;
    if (list_empty(&tcp->resume.changed))
        list_append(&tcp->links->changed, &tcp->resume.changed);
    tcp->links->any_changed = true;
    poll_set_wake(tcp->poll_set);
}

static void drop_candidates(struct tcp_resume *resume) {
    for (size_t i = 0; i < COUNT_OF(resume->candidates); i++)
        socket_abort(&resume->candidates[i].socket);
}

/* ---- Trouble ---- */

/* A silence that is found late, as after a stop, still leaves time for a dial. */
static void begin_trouble(struct tcp_link *tcp, uint64_t since) {
    if (!tcp->resume.troubled_since) {
        uint64_t now = tcp->resume.handled_at = clock_now();
        tcp->resume.troubled_since = max_u64(since, now - min_u64(keepalive_of(tcp), now));
    }
    attend(tcp);
}

/* Nothing more is written to this socket, and nothing more of the replay is dropped. */
static void freeze(struct tcp_link *tcp) {
    (void)tcp_unacknowledged(tcp);
    tcp->resume.broken = tcp->blocked = true;
    begin_trouble(tcp, clock_now());
}

void tcp_break(struct tcp_link *tcp) {
    if (tcp->resume.broken)
        return;
    log_line(LOG_INFO, "the connection to %s has failed; connecting anew", tcp->connection->where);
    freeze(tcp);
    tcp_request_async(tcp->links);
}

/* The owner reads what has come, and then the end. The peer gets no hang-up in order, which it
 * would take for our death. */
static void give_up(struct tcp_link *tcp, int error) {
    tcp->error = error;
    tcp->blocked = false;
    tcp->resume.possible = false;
    drop_candidates(&tcp->resume);
    list_remove(&tcp->resume.attended);
    cm_abort(tcp->connection);
    shutdown(tcp->socket, SHUT_RD);
    tell_owner(tcp);
}

/* ---- Changing the socket ---- */

static bool send_whole(int socket, const void *bytes, size_t size) {
    return send(socket, bytes, size, MSG_DONTWAIT | MSG_NOSIGNAL) == (ssize_t)size;
}

static bool send_offer(struct tcp_link *tcp, int socket) {
    freeze(tcp);
    struct offer offer = {tcp->resume.offers_made, tcp->resume.replay.start};
    return send_whole(socket, &offer, sizeof offer);
}

/* Each side's stream on a new socket starts with one byte that only confirms it. The descriptor
 * keeps its number, which the owner uses without the lock. Returns 0 or an error number. */
static int swap_socket(struct tcp_link *tcp, int socket, uint64_t their_start, bool dialled) {
    struct tcp_resume *resume = &tcp->resume;
    if (!tcp_save_input(tcp))
        return ENOMEM;
    if (their_start > resume->received)
        return ENODATA;
    (void)poll_set_watch(tcp->poll_set, EPOLL_CTL_DEL, tcp->socket, 0, NULL);
    socket_reset_on_close(tcp->socket);
    if (dup3(socket, tcp->socket, O_CLOEXEC) < 0)
        return errno;
    resume->to_skip = resume->received - their_start + 1;
    resume->socket_number++;
    resume->path_failed = false;
    resume->unconfirmed = !dialled;
    return 0;
}

static void adopt(struct tcp_link *tcp, bool dialled, uint64_t their_start) {
    struct tcp_resume *resume = &tcp->resume;
    struct tcp_candidate *candidate = &resume->candidates[dialled];
    pthread_mutex_lock(&resume->reading);
    int error = swap_socket(tcp, candidate->socket, their_start, dialled);
    pthread_mutex_unlock(&resume->reading);
    if (error) {
        give_up(tcp, error);
        return;
    }
    fd_close(&candidate->socket);
    drop_candidates(resume);
    cm_stop_redial(tcp->connection);
    log_line(LOG_INFO, "the link to %s goes on over a new connection", tcp->connection->where);
    tcp_tune_socket(tcp);
    resume->broken = resume->patient = false;
    resume->troubled_since = resume->unanswered_since = 0;
    resume->detoured = tcp->connection->active && !candidate->on_first_path;
    resume->next_dial = resume->detoured ? clock_now() + RETURN_PAUSE : 0;
    resume->replay.resent = resume->replay.start;
    tcp->room = 0;
    if (!send_whole(tcp->socket, "", 1))
        tcp_note_error(tcp, ECONNRESET);
    if (list_empty(&tcp->unsent))
        list_append(&tcp->links->unsent, &tcp->unsent);
    tcp_write(tcp);
    tell_owner(tcp);
}

/* If offers cross, that of the side which first connected wins. An offer that its maker has given
 * up on is stale: the maker may have trimmed its replay since. */
static bool accepts(const struct tcp_link *tcp, const struct offer *offer) {
    const struct tcp_resume *resume = &tcp->resume;
    return offer->number > resume->offers_stale &&
           !(resume->candidates[true].socket >= 0 && tcp->connection->active);
}

static void advance_candidate(struct tcp_link *tcp, bool dialled, uint64_t now) {
    struct tcp_resume *resume = &tcp->resume;
    struct tcp_candidate *candidate = &resume->candidates[dialled];
    struct offer offer;
    if (candidate->socket < 0)
        return;
    ssize_t got = recv(candidate->socket, &offer, sizeof offer, MSG_DONTWAIT | MSG_PEEK);
    if ((got > 0 ? got < (ssize_t)sizeof offer : got < 0 && errno == EAGAIN) &&
        now < candidate->deadline)
        return;
    if (got != sizeof offer || recv(candidate->socket, &offer, sizeof offer, MSG_DONTWAIT) != got ||
        (!dialled && (!accepts(tcp, &offer) || !send_offer(tcp, candidate->socket)))) {
        socket_abort(&candidate->socket);
        return;
    }
    resume->offers_stale = max_u64(resume->offers_stale, offer.number);
    adopt(tcp, dialled, offer.replay_start);
}

static void take_socket(struct tcp_link *tcp, struct resume_news *news, bool dialled,
                        uint64_t now) {
    struct tcp_resume *resume = &tcp->resume;
    struct tcp_candidate *candidate = &resume->candidates[dialled];
    bool wanted =
        !dialled || resume->troubled_since || (resume->detoured && news->on_first_path[dialled]);
    if (news->sockets[dialled] < 0 || !wanted) {
        socket_abort(&news->sockets[dialled]);
        return;
    }
    socket_abort(&candidate->socket);
    *candidate = (struct tcp_candidate){news->sockets[dialled], news->on_first_path[dialled],
                                        now + OFFER_TIMEOUT};
    if (resume->troubled_since)
        resume->troubled_since = now; /* the peer has just answered */
    resume->offers_made += dialled;
    if (dialled && !send_offer(tcp, candidate->socket))
        socket_abort(&candidate->socket);
}

static void take_news(struct tcp_link *tcp, uint64_t now) {
    struct tcp_resume *resume = &tcp->resume;
    struct resume_news news = cm_take_news(tcp->connection);
    take_socket(tcp, &news, false, now);
    take_socket(tcp, &news, true, now);
    resume->peer_hung_up = news.peer_hung_up;
    if (news.refused)
        resume->next_dial = now + REDIAL_PAUSE;
    bool no_candidate = resume->candidates[false].socket < 0 && resume->candidates[true].socket < 0;
    if (resume->troubled_since && !resume->peer_hung_up && news.disowned)
        give_up(tcp, ECONNABORTED);
    else if (resume->broken && !resume->peer_hung_up && news.refused && no_candidate)
        give_up(tcp, ECONNREFUSED);
}

/* ---- Silence ---- */

static bool read_state(struct tcp_link *tcp, struct tcp_info *info) {
    int error = 0;
    if (getsockopt(tcp->socket, IPPROTO_TCP, TCP_INFO, info, &(socklen_t){sizeof *info}) != 0)
        return false;
    if (info->tcpi_state != STATE_CLOSED)
        return true;
    (void)getsockopt(tcp->socket, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    tcp_note_error(tcp, error ? error : EPIPE);
    return false;
}

void tcp_check_socket(struct tcp_link *tcp) {
    (void)read_state(tcp, &(struct tcp_info){0});
}

/* When an idle socket's probes began at the latest. NEVER for one that has something to send. */
static uint64_t latest_first_probe(const struct tcp_link *tcp, const struct tcp_info *info,
                                   uint64_t now) {
    uint64_t quiet = min_u64(info->tcpi_last_ack_recv, info->tcpi_last_data_recv) * MILLISECOND;
    if (info->tcpi_unacked || info->tcpi_notsent_bytes || quiet >= now)
        return NEVER;
    return now - quiet + tcp_probe_seconds(tcp) * SECOND;
}

/* Frequent retransmissions use up the kernel's count of them before WEFT_KEEPALIVE is over. A time
 * replaces that count, but only while they last, since it would also end a full window. */
static void set_patient(struct tcp_link *tcp, bool patient) {
    uint64_t keepalive_ms = keepalive_of(tcp) / MILLISECOND + NOTICE_DELAY / MILLISECOND;
    int limit_ms = patient ? (int)min_u64(2 * keepalive_ms, INT32_MAX) : 0;
    if (patient != tcp->resume.patient)
        (void)setsockopt(tcp->socket, IPPROTO_TCP, TCP_USER_TIMEOUT, &limit_ms, sizeof limit_ms);
    tcp->resume.patient = patient;
}

/* A host is silent while nothing comes from it though the kernel is asking. A full window gets
 * answers. It counts from the first question, so a shorter outage is never enough. */
static void check_silence(struct tcp_link *tcp, uint64_t now) {
    struct tcp_resume *resume = &tcp->resume;
    struct tcp_info info = {0};
    if (tcp->error || resume->broken || !read_state(tcp, &info))
        return;
    bool unanswered = info.tcpi_probes || info.tcpi_retransmits;
    if (!unanswered || info.tcpi_segs_in != resume->segments) {
        if (resume->troubled_since && resume->possible)
            cm_stop_redial(tcp->connection);
        resume->troubled_since = resume->unanswered_since = 0;
    }
    resume->segments = info.tcpi_segs_in;
    set_patient(tcp, info.tcpi_retransmits);
    if (resume->unanswered_since && now > resume->checked_at)
        begin_trouble(tcp, resume->unanswered_since);
    else if (unanswered)
        resume->unanswered_since = min_u64(now, latest_first_probe(tcp, &info, now));
    resume->checked_at = now;
}

void tcp_check_often(struct tcp_link *tcp) {
    struct tcp_links *links = tcp->links;
    if (list_empty(&links->attended))
        tcp_request_async(links);
    tcp->resume.wants_checks = false;
    attend(tcp);
}

static void check_all(struct list *links, uint64_t now) {
    LIST_EACH (node, links) {
        struct tcp_link *tcp = CONTAINER_OF(node, struct tcp_link, node);
        check_silence(tcp, now);
        if (tcp->resume.replay.bytes && !tcp_is_behind(tcp) && !tcp_unacknowledged(tcp))
            replay_clear(&tcp->resume.replay);
    }
}

/* ---- Async progress ---- */

static void handle_trouble(struct tcp_link *tcp, uint64_t now) {
    struct tcp_resume *resume = &tcp->resume;
    /* A process that was stopped has not been dialling, nor answering the peer's dials. */
    if (now > resume->handled_at + STOPPED_AFTER)
        resume->troubled_since = min_u64(resume->troubled_since + (now - resume->handled_at), now);
    resume->handled_at = now;
    if (resume->possible && cm_redial_is_accepted(tcp->connection))
        resume->accepted_at = now;
    uint64_t since = max_u64(resume->troubled_since, resume->accepted_at);
    if (resume->broken && resume->peer_hung_up)
        give_up(tcp, EPIPE);
    else if (now >= clock_after(since + NOTICE_DELAY, keepalive_of(tcp)))
        give_up(tcp, ETIMEDOUT);
    else if (resume->possible && resume->candidates[true].socket < 0 &&
             (now >= resume->next_dial || resume->detoured))
        cm_redial(tcp->connection, false);
}

/* Returns when it needs the next call. */
static uint64_t advance(struct tcp_link *tcp, uint64_t now, bool check) {
    struct tcp_resume *resume = &tcp->resume;
    if (tcp->connection->has_news && resume->possible && !tcp->error)
        take_news(tcp, now);
    for (int dialled = 1; dialled >= 0 && !tcp->error; dialled--)
        advance_candidate(tcp, dialled, now);
    if (check)
        check_silence(tcp, now);
    if (resume->troubled_since && !tcp->error)
        handle_trouble(tcp, now);
    if (resume->detoured && !resume->troubled_since && !tcp->error && now >= resume->next_dial) {
        resume->next_dial = now + RETURN_PAUSE;
        cm_redial(tcp->connection, true);
    }
    if (!tcp->error &&
        (resume->candidates[false].socket >= 0 || resume->candidates[true].socket >= 0))
        return now + ASYNC_PAUSE;
    if (tcp->error ||
        (check && !resume->troubled_since && !resume->detoured && !tcp_unacknowledged(tcp))) {
        list_remove(&resume->attended);
        resume->wants_checks = tcp->connection->has_other_paths;
        return NEVER;
    }
    return tcp->links->next_often;
}

static void attend_news(struct list *links) {
    LIST_EACH (node, links) {
        struct tcp_link *tcp = CONTAINER_OF(node, struct tcp_link, node);
        if (tcp->connection->has_news && !tcp->error)
            attend(tcp);
    }
}

uint64_t tcp_resume_progress(struct tcp_links *links, uint64_t now) {
    uint64_t keepalive = links->iface.poll_set->settings->keepalive_ns;
    if (cm_worker_take_has_news(links->iface.poll_set->transports.cm_worker) ||
        now >= links->next_check) {
        attend_news(&links->open);
        attend_news(&links->closing);
    }
    if (now >= links->next_check) {
        links->next_check = now + keepalive / CHECKS_PER_KEEPALIVE;
        check_all(&links->open, now);
        check_all(&links->closing, now);
    }
    bool check = now >= links->next_often;
    if (check)
        links->next_often = now + OFTEN;
    uint64_t next = list_empty(&links->open) ? NEVER : links->next_check;
    LIST_EACH (node, &links->attended)
        next = min_u64(next,
                       advance(CONTAINER_OF(node, struct tcp_link, resume.attended), now, check));
    return next;
}

void tcp_resume_init(struct tcp_link *tcp) {
    struct tcp_resume *resume = &tcp->resume;
    *resume = (struct tcp_resume){.possible = tcp->connection->resumable,
                                  .wants_checks = tcp->connection->has_other_paths,
                                  .path_failed = tcp->connection->starts_cut,
                                  .candidates = {{.socket = -1}, {.socket = -1}},
                                  .reading = PTHREAD_MUTEX_INITIALIZER};
    list_init(&resume->attended);
    list_init(&resume->changed);
}

void tcp_resume_free(struct tcp_link *tcp) {
    struct tcp_resume *resume = &tcp->resume;
    list_remove(&resume->attended);
    drop_candidates(resume);
    replay_clear(&resume->replay);
    free(resume->saved.bytes);
    pthread_mutex_destroy(&resume->reading);
}
