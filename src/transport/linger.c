/* How long links linger, what is said when they give up, and the wait at the exit of the process.
 */
#include "transport/linger.h"

#include <stdlib.h>

#include "base/fd.h"
#include "base/log.h"
#include "cm/address.h"

#define PAUSE_MAX (8 * MILLISECOND)
#define LOCK_PATIENCE SECOND

static pthread_mutex_t poll_sets_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list poll_sets = {&poll_sets, &poll_sets};
static unsigned poll_sets_generation; /* a forked child starts a list of its own */

void linger_add_poll_set(struct poll_set *poll_set) {
    fd_begin();
    if (poll_sets_generation != fork_generation()) {
        pthread_mutex_init(&poll_sets_lock, NULL);
        list_init(&poll_sets);
        poll_sets_generation = fork_generation();
    }
    fd_end(-1);
    pthread_mutex_lock(&poll_sets_lock);
    list_append(&poll_sets, &poll_set->node);
    pthread_mutex_unlock(&poll_sets_lock);
}

void linger_remove_poll_set(struct poll_set *poll_set) {
    pthread_mutex_lock(&poll_sets_lock);
    list_remove(&poll_set->node);
    pthread_mutex_unlock(&poll_sets_lock);
}

static bool in_this_process(uint64_t identity) {
    bool found = false;
    pthread_mutex_lock(&poll_sets_lock);
    LIST_EACH (node, &poll_sets)
        found |= address_identity(&CONTAINER_OF(node, struct poll_set, node)->transports.address) ==
                 identity;
    pthread_mutex_unlock(&poll_sets_lock);
    return found;
}

/* A keyless peer could keep us for ever, and a worker of this process may belong to the very thread
 * that waits. */
struct link_linger linger_for(const struct poll_set *poll_set,
                              const struct connection *connection) {
    bool bounded = poll_set->settings->linger_named || !connection->trusted ||
                   in_this_process(connection->identity);
    return (struct link_linger){.limit_ns = bounded ? poll_set->settings->linger_ns : NEVER,
                                .warn_ns = poll_set->settings->warn_ns,
                                .where = connection->where};
}

void linger_give_up(struct link_linger *linger, const char *why) {
    if (!linger->given_up)
        log_line(LOG_WARN, "gave up waiting for %s %s, so the last data sent to it may be lost",
                 linger->where, why);
    linger->given_up = true;
}

bool linger_expired(struct link_linger *linger, uint64_t now) {
    if (!linger->since)
        linger->since = now;
    uint64_t waited = max_u64(now, linger->since) - linger->since;
    if (linger->given_up || waited >= linger->limit_ns) {
        linger_give_up(linger, "after WEFT_LINGER");
        return true;
    }
    if (linger->warn_ns && waited >= linger->warn_ns) {
        linger->warn_ns = 0;
        log_line(LOG_WARN,
                 "closing has waited %.0f s for %s to read what was sent to it; WEFT_LINGER sets "
                 "a limit",
                 (double)waited / (double)SECOND, linger->where);
    }
    return false;
}

void linger_pause(uint64_t since) {
    uint64_t pause = min_u64(max_u64((clock_now() - since) / 16, SHORT_PAUSE), PAUSE_MAX);
    nanosleep(&(struct timespec){.tv_nsec = (long)pause}, NULL);
}

/* ---- The exit of the process ---- */

/* A lock that stays taken belongs to a call that this exit has interrupted. */
static bool try_lock(pthread_mutex_t *lock) {
    for (uint64_t since = clock_now(); pthread_mutex_trylock(lock) != 0; pause_briefly())
        if (clock_now() - since >= LOCK_PATIENCE)
            return false;
    return true;
}

/* All links are served in each round, since a peer may be waiting for us on one while we wait for
 * it on another. */
static bool all_safe(uint64_t waited) {
    bool all = true;
    LIST_EACH (node, &poll_sets) {
        struct poll_set *poll_set = CONTAINER_OF(node, struct poll_set, node);
        for (unsigned i = 0; i < poll_set->iface_count; i++) {
            struct iface *iface = poll_set->ifaces[i];
            if (iface->transport->safe_at_exit && try_lock(iface->lock)) {
                all &= iface->transport->safe_at_exit(iface, waited);
                pthread_mutex_unlock(iface->lock);
            }
        }
    }
    return all;
}

/* Completed sends arrive even if the program exits without closing its workers. */
__attribute__((destructor)) static void linger_at_exit(void) {
    if (poll_sets_generation != fork_generation())
        return;
    uint64_t start = clock_now();
    pthread_mutex_lock(&poll_sets_lock);
    while (!all_safe(clock_now() - start))
        linger_pause(start);
    LIST_EACH (node, &poll_sets) {
        struct poll_set *poll_set = CONTAINER_OF(node, struct poll_set, node);
        for (unsigned i = 0; i < poll_set->iface_count; i++) {
            struct iface *iface = poll_set->ifaces[i];
            if (iface->transport->halt_at_exit && try_lock(iface->lock)) {
                iface->transport->halt_at_exit(iface);
                pthread_mutex_unlock(iface->lock);
            }
        }
    }
    pthread_mutex_unlock(&poll_sets_lock);
}

void linger_before_libraries(void) {
    static atomic_bool hooked;
    if (!atomic_exchange(&hooked, true) && atexit(linger_at_exit) != 0)
        atomic_store(&hooked, false);
}
