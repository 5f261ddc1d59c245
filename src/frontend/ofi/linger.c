/* What an endpoint waits for before it closes or shuts down: sends that are still in this process.
 * An inject is done as far as the program knows, so it gets the time that Weft gives a completed
 * send. So does any send of an MPI, whose programs may free a request and then finalize. libfabric
 * lets us drop other sends, and they get a short time. */
#include <link.h>
#include <stdio.h>

#include "endpoint.h"
#include "frontend/ucx_settings.h"

enum { SHORT_LINGER_NS = 2000 * 1000 * 1000, IDLE_NS = 10 * 1000 * 1000 };

static int is_mpi(struct dl_phdr_info *library, size_t size, void *user) {
    return strncmp(basename(library->dlpi_name), "libmpi", strlen("libmpi")) == 0;
}

bool process_has_mpi(void) {
    return dl_iterate_phdr(is_mpi, NULL);
}

static weft_peer_info query(weft_peer *peer) {
    weft_peer_info info = {.size = sizeof info};
    (void)!weft_peer_query(peer, &info);
    return info;
}

static bool is_owed(const struct request *request, bool in_mpi) {
    return request->injected || (in_mpi && (request->flags & FI_SEND));
}

static bool must_wait(const struct endpoint *ep, uint64_t waited, bool in_mpi) {
    bool brief = waited < SHORT_LINGER_NS;
    if (brief && ep->peer && query(ep->peer).status == WEFT_PENDING)
        return true; /* the program takes the connection that it has accepted for made */
    for (struct chain *link = ep->transmits.next; link != &ep->transmits; link = link->next) {
        const struct request *request = OWNER(link, struct request, link);
        if ((is_owed(request, in_mpi) || (brief && (request->flags & FI_SEND))) &&
            waited < query(request->peer).linger_ns)
            return true;
    }
    return false;
}

/* Their senders may be closing too, and waiting for us to take them. */
static void discard_unmatched(struct endpoint *ep) {
    for (uint32_t space = SPACE_TAGGED; space <= SPACE_UNTAGGED; space++) {
        weft_recv_args any = {.size = sizeof any, .ignore = WEFT_ANY_TAG, .space = space};
        for (weft_message *message; weft_probe(ep->worker, &any, NULL, &message) == WEFT_OK;)
            weft_message_release(message);
    }
}

static void report_losses(const struct endpoint *ep, bool in_mpi) {
    size_t count = 0;
    for (struct chain *link = ep->transmits.next; link != &ep->transmits; link = link->next)
        count += is_owed(OWNER(link, struct request, link), in_mpi);
    if (count && !log_is_off())
        (void)fprintf(stderr,
                      "weft (libfabric): an endpoint closes after WEFT_LINGER with %zu sends or "
                      "writes that its peers have not taken\n",
                      count);
}

void endpoint_linger(struct endpoint *ep) {
    bool in_mpi = !chain_empty(&ep->transmits) && process_has_mpi();
    for (int64_t start = now_ns(); must_wait(ep, (uint64_t)(now_ns() - start), in_mpi);)
        if (weft_worker_wait(ep->worker, IDLE_NS) != WEFT_OK)
            discard_unmatched(ep);
    report_losses(ep, in_mpi);
}
