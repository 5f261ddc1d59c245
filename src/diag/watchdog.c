/* Answers `weft info --pid`, and warns of waits that get nowhere. The async thread posts an event
 * for each question and for each periodic checkup. A wait is the same as at the last checkup if its
 * op and the traffic that could end it are. */
#include <stdio.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/log.h"
#include "cm/cm.h"
#include "cm/debug_socket.h"
#include "core/context.h"
#include "core/report.h"

#define QUERY_TIME (500 * MILLISECOND) /* for the members of teams to say where they are */

enum { CLIENTS_MAX = 8 };

struct watchdog {
    struct extension extension;
    weft_worker *worker;
    struct timer timer; /* runs while the teams ask which members have entered their collectives */
    int clients[CLIENTS_MAX]; /* the sockets of `weft info --pid` that wait for the answer */
    unsigned client_count;
    bool warning_due;
    struct map ages, earlier_ages; /* by a wait's state: how many checkups in a row have seen it */
};

static void tell_clients(void *user, const weft_fact *fact) {
    struct watchdog *watchdog = user;
    for (unsigned i = 0; i < watchdog->client_count; i++)
        debug_query_answer(&watchdog->clients[i], watchdog->worker->identity, fact);
}

static void watchdog_stop(struct extension *extension) {
    struct watchdog *watchdog = CONTAINER_OF(extension, struct watchdog, extension);
    worker_stop_timer(watchdog->worker, &watchdog->timer);
    while (watchdog->client_count)
        fd_close(&watchdog->clients[--watchdog->client_count]);
    watchdog->warning_due = false;
}

static void watchdog_free(struct extension *extension) {
    map_free(&CONTAINER_OF(extension, struct watchdog, extension)->ages);
    free(CONTAINER_OF(extension, struct watchdog, extension));
}

struct warning {
    struct watchdog *watchdog;
    bool still_due; /* a wait that called for it is still there */
    char text[REPORT_TEXT_MAX];
};

/* Each wait that the warning names is aged past the limit, so that it gets none of its own. */
static void add_to_warning(void *user, const weft_fact *fact) {
    struct warning *warning = user;
    if (fact->kind != WEFT_FACT_WAIT)
        return;
    uintptr_t age = (uintptr_t)map_get(&warning->watchdog->ages, fact->count);
    warning->still_due |= age > CHECKUPS_TO_WARN;
    if (age)
        (void)map_put(&warning->watchdog->ages, fact->count, (void *)(age + CHECKUPS_TO_WARN + 1));
    size_t length = strlen(warning->text);
    (void)snprintf(warning->text + length, sizeof warning->text - length, "%s%s: %s",
                   length ? ". " : "", fact->subject, fact->note);
}

static void answer_and_warn(struct timer *timer) {
    struct watchdog *watchdog = CONTAINER_OF(timer, struct watchdog, timer);
    weft_worker *worker = watchdog->worker;
    struct warning warning = {.watchdog = watchdog};
    if (watchdog->client_count)
        report_worker(&(struct report){.visit = tell_clients, .user = watchdog}, worker);
    if (watchdog->warning_due)
        report_worker(&(struct report){add_to_warning, &warning, .waits_only = true}, worker);
    if (warning.still_due)
        log_line(LOG_WARN, "still waiting after %g s (see `weft info --pid %d`). %s",
                 (double)worker->context->settings.warn_ns / (double)SECOND, getpid(),
                 warning.text);
    watchdog_stop(&watchdog->extension);
}

static void age_wait(void *user, const weft_fact *fact) {
    struct watchdog *watchdog = user;
    if (fact->kind != WEFT_FACT_WAIT)
        return;
    uintptr_t age = (uintptr_t)map_get(&watchdog->earlier_ages, fact->count) + (fact->active != 0);
    if (age)
        (void)map_put(&watchdog->ages, fact->count, (void *)age);
    watchdog->warning_due |= fact->active && age == CHECKUPS_TO_WARN + 1;
}

void report_on_event(weft_worker *worker, struct event *event) {
    struct extension **slot = &worker->extensions[EXTENSION_WATCHDOG];
    struct watchdog *watchdog = *slot ? CONTAINER_OF(*slot, struct watchdog, extension) : NULL;
    if (worker->closed || (!watchdog && !(watchdog = calloc(1, sizeof *watchdog))))
        return;
    watchdog->extension = (struct extension){.close = watchdog_stop, .free = watchdog_free};
    watchdog->worker = worker;
    *slot = &watchdog->extension;
    if (event->fd < 0) {
        watchdog->earlier_ages = watchdog->ages;
        watchdog->ages = (struct map){0};
        report_worker(&(struct report){age_wait, watchdog, .waits_only = true}, worker);
        map_free(&watchdog->earlier_ages);
    } else if (watchdog->client_count < CLIENTS_MAX) {
        watchdog->clients[watchdog->client_count++] = event->fd;
        event->fd = -1;
    }
    if (timer_running(&watchdog->timer) || !(watchdog->client_count || watchdog->warning_due))
        return;
    struct extension *teams = worker->extensions[EXTENSION_TEAMS];
    if (teams && teams->query_arrivals(teams, watchdog->client_count > 0))
        worker_start_timer(worker, &watchdog->timer, QUERY_TIME, answer_and_warn);
    else
        answer_and_warn(&watchdog->timer);
}
