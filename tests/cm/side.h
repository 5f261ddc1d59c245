/* One side of a conversation, through the public API: a context, its worker, perhaps a listener. */
#pragma once

#include <weft/listen.h>
#include <weft/message.h>

#include "support/test.h"

struct side {
    weft_context *context;
    weft_worker *worker;
    weft_listener *listener;
    unsigned requests;     /* so far */
    weft_request *request; /* the latest, until side_await_request() takes it */
    const weft_request_info *info;
};

/* Takes settings such as "WEFT_TRANSPORTS=tcp". */
#define side_open(...) side_open_with((const char *const[]){"WEFT_CONFIG=", ##__VA_ARGS__, NULL})
struct side *side_open_with(const char *const *settings);
void side_close(struct side *side);
/* The setting under which local peers use the test's variant, "shm" or "tcp". */
const char *variant_setting(void);

/* ---- Between ranks. Each makes progress while it waits. ---- */

void side_meet(struct side *side);
/* All ranks call it. Gives a handle on the worker of rank `other`. */
weft_peer *side_pair(struct side *side, int other);
/* All ranks call it. Rank 0 listens on all addresses, and each gets the port. */
uint16_t side_serve(struct side *side, int rank, uint64_t flags);

/* ---- Listeners ---- */

weft_status side_listen(struct side *side, const char *host, uint16_t port, uint64_t flags);
weft_request *side_await_request(struct side *side);
weft_peer *side_accept(struct side *side);
weft_peer *side_connect(struct side *side, const char *host, uint16_t port, uint64_t flags);
/* The connection must fail with this status. Returns the sentence. */
const char *side_connect_fails(struct side *side, const char *host, uint16_t port, uint64_t flags,
                               weft_status status);

/* ---- Peers ---- */

/* Both sides call it. Each sends `size` bytes and checks those that it gets. */
void side_exchange(struct side *side, weft_peer *peer, size_t size);
weft_peer_info peer_info(weft_peer *peer);
#define assert_transport(peer, name) assert_string_equal(peer_info(peer).transport, name)
/* Waits for its end, which must have this status. Returns the sentence. */
const char *peer_ends(weft_peer *peer, weft_status status);
