/* The thread of a lookup. Whichever of it and the asker lets go last frees the lookup. */
#include "cm/resolve.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/error.h"
#include "base/fd.h"

static void lookup_free(struct lookup *lookup) {
    fd_close(&lookup->fd);
    free(lookup);
}

void lookup_release(struct lookup *lookup) {
    if (lookup && atomic_fetch_sub(&lookup->holders, 1) == 1)
        lookup_free(lookup);
}

static void *resolve(void *argument) {
    struct lookup *lookup = argument;
    lookup->count = LOOKUP_IPS;
    if (ip_resolve(lookup->host, lookup->port, false, lookup->ips, &lookup->count) != WEFT_OK)
        (void)snprintf(lookup->why, sizeof lookup->why, "%s", weft_last_error());
    atomic_store(&lookup->done, true);
    eventfd_write(lookup->fd, 1);
    lookup_release(lookup);
    return NULL;
}

weft_status lookup_start(const char *host, uint16_t port, struct lookup **started) {
    struct lookup *lookup = calloc(1, sizeof *lookup);
    if (!lookup)
        return error_no_memory("resolving a name");
    atomic_init(&lookup->holders, 2);
    (void)snprintf(lookup->host, sizeof lookup->host, "%s", host);
    lookup->port = port;
    fd_begin();
    lookup->fd = fd_end(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    pthread_t thread;
    int error = lookup->fd < 0 ? errno : thread_start(&thread, "weft-lookup", resolve, lookup);
    if (lookup->fd < 0 || error) {
        lookup_free(lookup);
        errno = error;
        return error_errno("cannot start to resolve \"%s\"", host);
    }
    pthread_detach(thread);
    *started = lookup;
    return WEFT_OK;
}
