/* Routes, from connect() to the verdict, and the sentence that lists them when none works. */
#include "cm/happy_eyeballs.h"

#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "base/fd.h"
#include "base/log.h"

#define REST_MIN (2 * MILLISECOND)

enum { REST_DOUBLINGS = 7, HANG_UPS_MAX = 2 };

static void route_start(struct route *route);

static struct loop *loop_of(const struct race *race) {
    return &race->cm->loop;
}

static void route_close(struct route *route, enum route_state state) {
    loop_unwatch(loop_of(route->race), &route->watch);
    loop_cancel(loop_of(route->race), &route->rest);
    if (route->handshake)
        handshake_end(route->handshake);
    free(route->handshake);
    route->handshake = NULL;
    route->state = state;
}

static const char *route_name(const struct route *route, char text[IP_TEXT_MAX]) {
    return route->local ? "Unix socket" : ip_text(&route->ip, text);
}

static void append(char why[WHY_MAX], const char *first, const char *second) {
    size_t used = strlen(why);
    (void)snprintf(why + used, WHY_MAX - used, "%s%s", first, second);
}

/* Routes with one cause share its words, so that all of them fit in the sentence of an op. */
static void list_routes(const struct race *race, char why[WHY_MAX]) {
    bool listed[RACE_ROUTES] = {0};
    for (size_t first = 0; first < race->route_count; first++) {
        const char *cause = race->routes[first].cause;
        if (listed[first] || !*cause)
            continue;
        for (size_t i = first; i < race->route_count; i++) {
            char text[IP_TEXT_MAX];
            if (strcmp(race->routes[i].cause, cause) != 0)
                continue;
            append(why, *why ? ", " : "tried ", route_name(&race->routes[i], text));
            listed[i] = true;
        }
        append(why, " (", cause);
        append(why, ")", "");
    }
}

static void lose(struct race *race) {
    char why[WHY_MAX] = "";
    weft_status status = WEFT_ERR_UNREACHABLE;
    list_routes(race, why);
    for (const struct route *route = race->routes; route < race->routes + race->route_count;
         route++)
        if (route->cause[0] && route->status != WEFT_ERR_UNREACHABLE)
            status = route->status;
    const char *advice = race->advice;
    if (status == WEFT_ERR_VERSION)
        advice = "use the same Weft on both sides";
    else if (status == WEFT_ERR_DENIED && race->encryption_differs)
        advice = "give both sides the same WEFT_ENCRYPT";
    else if (status == WEFT_ERR_DENIED)
        advice = race->way < WAY_KEYED ? "pass the address on unchanged"
                                       : "give both sides the same WEFT_KEY";
    append(why, *why ? "; " : "", advice);
    race->ops->lost(race, status, why);
}

/* Starts the next route, or ends the race if all have failed. */
static void advance(struct timer *timer) {
    struct race *race = CONTAINER_OF(timer, struct race, next);
    bool hope = false;
    for (struct route *route = race->routes; route < race->routes + race->route_count; route++) {
        if (route->state == ROUTE_UNTRIED) {
            loop_after(loop_of(race), &race->next, route->head_start, advance);
            route_start(route);
            return;
        }
        hope |= route->state != ROUTE_FAILED;
    }
    if (!hope)
        lose(race);
}

static void note_cause(struct route *route, weft_status status, const char *cause) {
    route->status = status;
    (void)snprintf(route->cause, sizeof route->cause, "%s", cause);
}

void route_fail(struct route *route, weft_status status, const char *cause) {
    char text[IP_TEXT_MAX];
    log_line(LOG_DEBUG, "no connection by %s: %s", route_name(route, text), cause);
    note_cause(route, status, cause);
    route_close(route, ROUTE_FAILED);
    /* Only the worker's own context says "denied", so the other routes would say no more. */
    if (status == WEFT_ERR_DENIED && route->race->way < WAY_KEYED)
        lose(route->race);
    else
        loop_after(loop_of(route->race), &route->race->next, 0, advance);
}

static void on_rested(struct timer *timer) {
    route_start(CONTAINER_OF(timer, struct route, rest));
}

void route_rest(struct route *route, const char *cause) {
    uint32_t rest = (uint32_t)(REST_MIN << min_u64(route->rests++, REST_DOUBLINGS));
    note_cause(route, WEFT_ERR_UNREACHABLE, cause);
    route_close(route, ROUTE_RESTING);
    /* Diallers that were turned away together should not come back together. */
    loop_after(loop_of(route->race), &route->rest, rest + randombytes_uniform(rest), on_rested);
}

void route_error(struct route *route, int error) {
    char room[CAUSE_MAX];
    const char *cause = strerror_r(error, room, sizeof room);
    route->refused = error == ECONNREFUSED;
    if (cm_short_of(route->race->cm, error))
        route_rest(route, cause);
    else
        route_fail(route, WEFT_ERR_UNREACHABLE, cause);
}

void route_no_shm(struct route *route, const char *cause) {
    if (route->race->route_count == 1) {
        route_rest(route, cause);
        return;
    }
    log_line(LOG_INFO, "using tcp for a local peer: %s", cause);
    route_fail(route, WEFT_ERR_UNREACHABLE, cause);
}

static const char *denial(const struct race *race, enum answer answer) {
    if (answer == ANSWER_KEYLESS)
        return "the key is wrong; it takes clients without one, if they ask with WEFT_KEYLESS";
    return race->way < WAY_KEYED ? "the address's secret is wrong" : "the key is wrong";
}

static void on_refusal(struct route *route, enum answer answer) {
    struct race *race = route->race;
    if (answer == ANSWER_KEYLESS && race->may_go_keyless &&
        !sodium_is_zero(race->key, sizeof race->key)) {
        race->way = WAY_KEYLESS;
        sodium_memzero(race->key, sizeof race->key);
        race_stop(race);
        race_start(race);
    } else if (answer == ANSWER_DENIED || answer == ANSWER_KEYLESS) {
        route_fail(route, WEFT_ERR_DENIED, denial(race, answer));
    } else if (answer == ANSWER_ENCRYPTION) {
        race->encryption_differs = true;
        route_fail(route, WEFT_ERR_DENIED,
                   route->handshake->encrypted ? "it does not encrypt" : "it requires encryption");
    } else if (answer == ANSWER_BUSY) {
        route_rest(route, "it is busy with other handshakes");
    } else if (answer == ANSWER_NO_FDS) {
        route_rest(route, "it is out of file descriptors");
    } else if (answer == ANSWER_NO_SHM) {
        route_no_shm(route, "it is out of file descriptors, or may not pass them");
    } else if (answer == ANSWER_INTERFACE) {
        route_fail(route, WEFT_ERR_UNREACHABLE, "its WEFT_INTERFACES rules this address out");
    } else {
        route->refused = answer == ANSWER_ELSEWHERE;
        route_fail(route, WEFT_ERR_UNREACHABLE,
                   race->way < WAY_KEYED ? "another job answers" : "that port is not a listener");
    }
}

static void on_message(struct route *route) {
    struct race *race = route->race;
    struct greeting greeting;
    enum answer answer;
    if (handshake_parse_refusal(route->handshake, &answer)) {
        on_refusal(route, answer);
    } else if (!handshake_parse_greeting(route->handshake, &greeting)) {
        route_fail(route, WEFT_ERR_UNREACHABLE, "its answer is not authentic");
    } else if (route->state == ROUTE_WON) {
        race->ops->verdict(route, &greeting);
    } else {
        /* A hello goes out on one socket only, so that the other side never has to choose. */
        loop_cancel(loop_of(race), &race->next);
        for (struct route *other = race->routes; other < race->routes + race->route_count; other++)
            if (other != route && other->state != ROUTE_FAILED)
                route_close(other, ROUTE_UNTRIED);
        route->state = ROUTE_WON;
        race->ops->welcome(route, &greeting);
    }
}

static void on_readable(struct watch *watch) {
    struct route *route = CONTAINER_OF(watch, struct route, watch);
    char cause[CAUSE_MAX];
    switch (handshake_read(route->handshake)) {
    case READ_PARTIAL:
        break;
    case READ_WHOLE:
        on_message(route);
        break;
    case READ_ENDED:
        if (errno != ECONNRESET)
            route_error(route, errno);
        else if (route->hang_ups++ < HANG_UPS_MAX)
            route_rest(route, "it hung up");
        else
            route_fail(route, WEFT_ERR_UNREACHABLE, "it hung up");
        break;
    case READ_FOREIGN:
        route_fail(route, WEFT_ERR_UNREACHABLE, "what answers is not Weft");
        break;
    case READ_VERSION:
        (void)snprintf(cause, sizeof cause, "its handshake has version %u, and ours version %u",
                       route->handshake->version, HANDSHAKE_VERSION);
        route_fail(route, WEFT_ERR_VERSION, cause);
        break;
    }
}

static void send_opening(struct route *route) {
    struct race *race = route->race;
    enum way way = route->local && race->way == WAY_TCP ? WAY_LOCAL : race->way;
    route->state = ROUTE_OPENED;
    route->handshake->encrypted = race->cm->settings->encrypt;
    handshake_guard(route->handshake, race->cm->settings->keepalive_ns);
    if (!loop_watch(loop_of(race), &route->watch, route->handshake->socket, EPOLLIN, on_readable) ||
        !handshake_send_opening(route->handshake, way, race->target, race->key))
        route_error(route, errno);
}

static void on_connected(struct watch *watch) {
    struct route *route = CONTAINER_OF(watch, struct route, watch);
    int error = 0;
    socklen_t size = sizeof error;
    (void)getsockopt(watch->fd, SOL_SOCKET, SO_ERROR, &error, &size);
    /* After a reset, a refusal may still be there to read. */
    if (error && error != ECONNRESET && error != EPIPE)
        route_error(route, error);
    else
        send_opening(route);
}

static void route_start(struct route *route) {
    struct race *race = route->race;
    struct sockaddr_un name;
    const struct sockaddr *to = route->local ? (struct sockaddr *)&name : &route->ip.any;
    socklen_t size =
        route->local ? secret_to_socket_name(race->secret, &name) : ip_socket_size(&route->ip);
    route->handshake = malloc(sizeof *route->handshake);
    if (!route->handshake) {
        route_error(route, ENOMEM);
        return;
    }
    fd_begin();
    int fd = fd_end(socket(to->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    handshake_begin(route->handshake, fd, route->local);
    route->state = ROUTE_CONNECTING;
    if (fd >= 0 && connect(fd, to, size) == 0) {
        send_opening(route);
    } else if (errno == EAGAIN && route->local) {
        race_extend(race);
        route_rest(route, "its backlog is full");
    } else if (errno != EINPROGRESS ||
               !loop_watch(loop_of(race), &route->watch, fd, EPOLLOUT, on_connected)) {
        route_error(route, errno);
    }
}

static void on_deadline(struct timer *timer) {
    struct race *race = CONTAINER_OF(timer, struct race, deadline);
    /* A kernel that has accepted us may have a stopped process behind it, which is no failure.
     * But a port that a user has named may be any server's, until it has answered. So may that
     * of a local worker whose Unix socket is gone. */
    bool patient =
        race->way < WAY_KEYED && !(race->here && race->routes[0].local && race->routes[0].refused);
    for (size_t i = 0; i < race->route_count; i++) {
        enum route_state state = race->routes[i].state;
        if (state == ROUTE_WON || (state == ROUTE_OPENED && patient)) {
            race_extend(race);
            return;
        }
    }
    for (struct route *route = race->routes; route < race->routes + race->route_count; route++)
        if (route->state != ROUTE_UNTRIED && !route->cause[0])
            note_cause(route, WEFT_ERR_UNREACHABLE,
                       route->state == ROUTE_OPENED ? "it accepts, but says nothing within "
                                                      "WEFT_CONNECT_TIMEOUT"
                                                    : "no answer within WEFT_CONNECT_TIMEOUT");
    lose(race);
}

void race_extend(struct race *race) {
    loop_after(loop_of(race), &race->deadline, race->cm->settings->connect_ns, on_deadline);
}

void race_add(struct race *race, const union ip *ip, uint64_t head_start) {
    struct route *route = &race->routes[race->route_count++];
    *route = (struct route){.race = race, .local = !ip, .head_start = head_start};
    if (ip)
        route->ip = *ip;
}

void race_start(struct race *race) {
    loop_after(loop_of(race), &race->next, 0, advance);
    race_extend(race);
}

void race_stop(struct race *race) {
    for (size_t i = 0; i < race->route_count; i++)
        route_close(&race->routes[i], ROUTE_UNTRIED);
    loop_cancel(loop_of(race), &race->next);
    loop_cancel(loop_of(race), &race->deadline);
}

const struct route *race_winner(const struct race *race) {
    for (size_t i = 0; i < race->route_count; i++)
        if (race->routes[i].state == ROUTE_WON)
            return &race->routes[i];
    return NULL;
}
