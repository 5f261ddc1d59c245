/* Links in shared memory. A writer rings the reader's doorbell after each frame, unless the reader
 * polls this ring, which is then "hot". Only cooling a ring needs a fence, which the reader pays.
 */
#include "transport/shm/link.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/fence.h"
#include "base/lines.h"
#include "base/log.h"
#include "cm/address.h"
#include "mem/segment.h"
#include "transport/linger.h"
#include "transport/shm/ptracer.h"

enum {
    FRAMES_PER_POLL = 64,
    FRAMES_OF_BACKLOG = 3,
    PREFETCHED_MAX = 2048,
    HITS_TO_HEAT = 4, /* with no sleep between, so that an event loop pays for no fences */
    HOT_UNSWEPT = 2,  /* so few hot links cost too little to be worth a fence */
};

static uint64_t bit_of(uint64_t identity) {
    return (uint64_t)1 << identity % DOORBELL_BITS;
}

/* ---- Sending ---- */

static ALWAYS_INLINE void publish(struct shm_link *shm, uint32_t size) {
    bool share = shm->sent_in == shm->poll_set->polls && size <= RING_SLOT_ROOM;
    ring_publish(&shm->out, size, share);
    if (share && !shm->claims)
        ring_fetch_ahead(&shm->out);
    shm->sent_in = shm->poll_set->polls;
    fence_light(shm->fenced); /* pairs with fence_peers() */
    if (UNLIKELY(!atomic_load_explicit(&shm->out.ring->polled, memory_order_relaxed)))
        shm_ring_doorbell(shm);
}

static NOINLINE bool find_room(struct shm_link *shm, uint32_t size) {
    if (ring_refresh(&shm->out) && ring_has_room(&shm->out, size))
        return true;
    shm_await_room(shm);
    return false;
}

static void *reserve(struct link *link, size_t size) {
    struct shm_link *shm = shm_of(link);
    uint32_t beside = size > ring_inline_room(&shm->out) ? (uint32_t)size : 0;
    if (UNLIKELY(!ring_has_room(&shm->out, beside)) && !find_room(shm, beside))
        return NULL;
    return beside ? ring_bytes(&shm->out, beside) : ring_inline(ring_slot(&shm->out));
}

static void commit(struct link *link, size_t size) {
    struct shm_link *shm = shm_of(link);
    bool beside = size > ring_inline_room(&shm->out);
    if (beside)
        ring_pass_bytes(&shm->out, (uint32_t)size);
    publish(shm, (uint32_t)size);
    /* The next frame is likely to be as long, and its lines can come while this one travels. */
    if (beside && shm->claims && size <= PREFETCHED_MAX && ring_has_room(&shm->out, (uint32_t)size))
        lines_claim(ring_bytes(&shm->out, (uint32_t)size), size);
}

static NOINLINE bool send_any(struct link *link, uint64_t first, uint64_t second, const void *bytes,
                              size_t size) {
    return link_send_plainly(link, first, second, bytes, size);
}

/* A frame of whole words that fits its line is written with no call. */
static bool send_frame(struct link *link, uint64_t first, uint64_t second, const void *bytes,
                       size_t size) {
    struct shm_link *shm = shm_of(link);
    if (UNLIKELY(size % 8 || 16 + size > ring_inline_room(&shm->out) ||
                 !ring_has_room(&shm->out, 0)))
        return send_any(link, first, second, bytes, size);
    char *room = ring_inline(ring_slot(&shm->out));
    for (size_t at = 0; at < size; at += 8) {
        memcpy(room + 16 + at, (const char *)bytes + at, 8);
        atomic_signal_fence(memory_order_seq_cst); /* or the compiler makes it a call */
    }
    memcpy(room, &first, 8);
    memcpy(room + 8, &second, 8);
    publish(shm, 16 + (uint32_t)size);
    return true;
}

static size_t send_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                        size_t size) {
    struct shm_link *shm = shm_of(link);
    /* A piece that is to be claimed should still be in the first cache by then. */
    uint32_t piece = (uint32_t)min_u64(size, shm->claims ? RING_PIECE / 2 : RING_PIECE);
    if (!ring_has_room(&shm->out, piece) && !find_room(shm, piece))
        return 0;
    copy_bytes(ring_bytes(&shm->out, piece), bytes, piece);
    ring_pass_bytes(&shm->out, piece);
    ring_slot(&shm->out)->bytes[0] = id;
    ring_slot(&shm->out)->bytes[1] = offset;
    publish(shm, piece | RING_BODY);
    return piece;
}

/* ---- Receiving ---- */

static COLD void end(struct shm_link *shm, weft_status status, const char *why) {
    shm->ended = true;
    shm->poll_set->transports.sink->ended(&shm->link, status, why);
}

static NOINLINE void deliver_beside(struct shm_link *shm, uint32_t word) {
    const struct transport_sink *sink = shm->poll_set->transports.sink;
    const struct ring_slot *slot = ring_slot(&shm->in);
    uint32_t size = word & ~(uint32_t)(RING_BODY | RING_SHARED);
    if (size - 1 >= RING_FRAME_MAX) {
        end(shm, WEFT_ERR_PEER_LOST, "it broke the protocol: a frame has an impossible size");
        return;
    }
    const char *bytes = ring_bytes(&shm->in, size);
    /* Otherwise the later lines would be fetched only after the sink has read the frame's head. */
    for (uint32_t at = 0; at < size && at < PREFETCHED_MAX; at += 64)
        __builtin_prefetch(bytes + at);
    ring_pass_bytes(&shm->in, size);
    if (word & RING_BODY)
        sink->body(&shm->link, slot->bytes[0], slot->bytes[1], bytes, size);
    else
        sink->frame(&shm->link, bytes, size);
    if (shm->claims)
        lines_claim(bytes, size);
}

static NOINLINE void report(struct shm_link *shm) {
    struct ring *ring = shm->in.ring;
    ring_report(&shm->in);
    fence_light(shm->fenced); /* pairs with fence_peers() */
    if (atomic_load_explicit(&ring->wants_room, memory_order_relaxed) &&
        atomic_exchange(&ring->wants_room, 0))
        shm_ring_doorbell(shm);
}

static ALWAYS_INLINE bool has_frame(const struct shm_link *shm, uint32_t *size) {
    return ring_peek(&shm->in, size) && LIKELY(!shm->ended);
}

/* Delivers frames, starting with the one of this size that has_frame() has found. */
static ALWAYS_INLINE unsigned drain(struct shm_link *shm, uint32_t size) {
    void (*frame)(struct link *, const void *, size_t) = shm->poll_set->transports.sink->frame;
    unsigned count = 0;
    shm->link.enough = false;
    do {
        uint32_t length = size & ~(uint32_t)RING_SHARED;
        if (LIKELY(length - 1 < ring_inline_room(&shm->in)))
            frame(&shm->link, ring_inline(ring_slot(&shm->in)), length);
        else
            deliver_beside(shm, size);
        ring_pass_slot(&shm->in, size);
        if (shm->claims)
            ring_claim_behind(&shm->in);
        else if (count >= FRAMES_OF_BACKLOG)
            ring_read_ahead(&shm->in);
        if (UNLIKELY(ring_report_due(&shm->in)))
            report(shm);
    } while (++count < FRAMES_PER_POLL && !shm->link.enough && has_frame(shm, &size));
    return count;
}

/* Makes the link hot, if it has had frames often enough. */
static void heat(struct shm_link *shm) {
    struct shm_links *links = shm->links;
    shm->hits = shm->hits_since == shm->poll_set->arms ? shm->hits + 1 : 1;
    shm->hits_since = shm->poll_set->arms;
    if (shm->hits < HITS_TO_HEAT || links->iface.hot_count == SHM_HOT_MAX)
        return;
    shm->hot = true;
    links->hot[links->iface.hot_count++] = shm;
    atomic_store_explicit(&shm->in.ring->polled, 1, memory_order_relaxed);
}

static NOINLINE unsigned poll_doorbell(struct shm_links *links) {
    uint64_t bits = links->due;
    unsigned work = 0;
    links->due = 0;
    if (atomic_load_explicit(&links->doorbell->rung, memory_order_relaxed))
        bits |= atomic_exchange(&links->doorbell->rung, 0);
    for (; bits; bits &= bits - 1) {
        LIST_EACH (node, &links->by_bit[__builtin_ctzll(bits)]) {
            struct shm_link *shm = CONTAINER_OF(node, struct shm_link, by_bit);
            uint32_t size;
            if (shm->hot || !has_frame(shm, &size))
                continue;
            work += drain(shm, size);
            links->due |= bit_of(shm->link.identity);
            heat(shm);
        }
    }
    return work;
}

static unsigned poll_links(struct poll_set *poll_set) {
    struct shm_links *links = shm_links_of(poll_set_local(poll_set));
    unsigned work = 0;
    for (unsigned i = 0; i < links->iface.hot_count; i++) {
        uint32_t size;
        if (has_frame(links->hot[i], &size))
            work += drain(links->hot[i], size);
    }
    if (UNLIKELY(links->due | atomic_load_explicit(&links->doorbell->rung, memory_order_relaxed)))
        work += poll_doorbell(links);
    return work;
}

static void peer_gone(struct link *link) {
    struct shm_link *shm = shm_of(link);
    bool goodbye = atomic_load(&shm->in.ring->goodbye);
    uint32_t size;
    for (unsigned count = 0; count < RING_SLOTS && has_frame(shm, &size);)
        count += drain(shm, size);
    if (!shm->ended)
        end(shm, goodbye ? WEFT_ERR_PEER_CLOSED : WEFT_ERR_PEER_LOST,
            goodbye ? "it said goodbye" : "its process ended or hung up without a goodbye");
}

/* ---- Cooling and sleeping ---- */

static void fence_peers(void) {
    /* Should membarrier be forbidden later on, a pause outlasts any store that is under way. */
    if (!fence_heavy())
        nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL);
}

/* Stops polling a hot link. Its ring gets one more look, which must come after fence_peers(). */
static void cool(struct shm_links *links, unsigned index) {
    struct shm_link *shm = links->hot[index];
    links->hot[index] = links->hot[--links->iface.hot_count];
    links->due |= bit_of(shm->link.identity);
    shm->hot = false;
    shm->hits = 0;
    atomic_store_explicit(&shm->in.ring->polled, 0, memory_order_relaxed);
}

static void sweep(struct iface *iface) {
    struct shm_links *links = shm_links_of(iface);
    unsigned before = links->iface.hot_count;
    for (unsigned i = before; before > HOT_UNSWEPT && i--;) {
        struct shm_link *shm = links->hot[i];
        if (shm->slots_at_sweep == shm->in.at.slots)
            cool(links, i);
        shm->slots_at_sweep = shm->in.at.slots;
    }
    if (links->iface.hot_count != before)
        fence_peers();
}

static bool any_frame_due(struct shm_links *links) {
    links->due |= atomic_exchange(&links->doorbell->rung, 0);
    for (; links->due; links->due &= links->due - 1) {
        uint32_t size;
        LIST_EACH (node, &links->by_bit[__builtin_ctzll(links->due)])
            if (has_frame(CONTAINER_OF(node, struct shm_link, by_bit), &size))
                return true;
    }
    return false;
}

// NOLINTNEXTLINE(readability-non-const-parameter): struct transport sets the type
static bool arm(struct iface *iface, uint64_t *deadline) {
    struct shm_links *links = shm_links_of(iface);
    (void)deadline;
    bool needs_fence = links->iface.hot_count || !list_empty(&links->refused);
    while (links->iface.hot_count)
        cool(links, 0);
    LIST_EACH (node, &links->refused)
        atomic_store(&CONTAINER_OF(node, struct shm_link, refused)->out.ring->wants_room, 1);
    atomic_store(&links->doorbell->asleep, iface->poll_set->arms);
    if (needs_fence)
        fence_peers();
    bool work = any_frame_due(links);
    LIST_EACH (node, &links->refused) {
        struct shm_link *shm = CONTAINER_OF(node, struct shm_link, refused);
        if (shm->plain_ops ? shm_resume(shm) : ring_refresh(&shm->out)) {
            list_remove(node);
            work = true;
        }
    }
    return !work;
}

/* Takes the bytes that woke the worker. */
static void clear_source(struct source *source) {
    struct shm_link *shm = CONTAINER_OF(source, struct shm_link, source);
    char bytes[64];
    ssize_t got = recv(shm->connection->socket, bytes, sizeof bytes, MSG_DONTWAIT);
    /* The async thread reports a hang-up. */
    if (got == 0 || (got < 0 && errno != EAGAIN))
        poll_set_watch(shm->poll_set, EPOLL_CTL_DEL, shm->connection->socket, 0, NULL);
}

/* ---- CMA ---- */

static bool read_peer(struct link *link, void *to, uint64_t from, size_t size) {
    return cma_read(&shm_of(link)->cma, to, from, size);
}

static bool write_peer(struct link *link, uint64_t to, const void *from, size_t size) {
    return cma_write(&shm_of(link)->cma, to, from, size);
}

static weft_status copy_peer(struct link *link, bool write, const struct iovec *local,
                             const struct iovec *remote, size_t count) {
    return cma_copy(&shm_of(link)->cma, write, local, remote, count);
}

/* The lock keeps async progress from writing a backlog over them. */
static void each_unread(struct link *link, void (*visit)(void *user, struct link_item item),
                        void *user) {
    struct shm_link *shm = shm_of(link);
    _Static_assert((int)RING_SLOTS <= LINK_UNREAD_MAX, "each item has a slot");
    pthread_mutex_lock(&shm->links->lock);
    struct ring_end reader = {.ring = shm->out.ring, .at = shm->out.read};
    for (uint32_t word; reader.at.slots != shm->out.at.slots && ring_peek(&reader, &word);
         ring_pass_slot(&reader, word)) {
        struct ring_slot *slot = ring_slot(&reader);
        uint32_t size = word & ~(uint32_t)(RING_BODY | RING_SHARED);
        struct link_item item = {ring_inline(slot), size, word & RING_BODY, 0, 0};
        if (item.is_body || size > ring_inline_room(&reader)) {
            item.bytes = ring_bytes(&reader, size);
            ring_pass_bytes(&reader, size);
        }
        if (item.is_body) {
            item.id = slot->bytes[0];
            item.offset = slot->bytes[1];
        }
        visit(user, item);
    }
    pthread_mutex_unlock(&shm->links->lock);
}

static bool revoke_peer(struct link *link) {
    return cma_revoke(&shm_of(link)->cma, shm_of(link)->poll_set->settings->linger_ns);
}

static bool read_self(struct link *link, void *to, uint64_t from, size_t size) {
    (void)link;
    memmove(to, (const void *)(uintptr_t)from, size);
    return true;
}

static bool write_self(struct link *link, uint64_t to, const void *from, size_t size) {
    return read_self(link, (void *)(uintptr_t)to, (uintptr_t)from, size);
}

static bool revoke_self(struct link *link) {
    (void)link;
    return true;
}

/* ---- Opening and closing ---- */

static void close_link(struct link *link, bool goodbye) {
    struct shm_link *shm = shm_of(link);
    struct poll_set *poll_set = shm->poll_set;
    struct shm_links *links = shm->links;
    links->iface.link_count--;
    for (unsigned i = 0; i < links->iface.hot_count; i++)
        if (links->hot[i] == shm)
            cool(links, i);
    list_remove(&shm->by_bit);
    list_remove(&shm->refused);
    atomic_store(&shm->out.ring->goodbye, goodbye);
    atomic_store(&shm->in.ring->abandoned, true);
    if (shm->connection) {
        poll_set_watch(poll_set, EPOLL_CTL_DEL, shm->connection->socket, 0, NULL);
        poll_set_forget(poll_set, shm->connection);
    }
    shm_close_after_backlog(shm);
}

#define SENDING_OPS                                                                                \
    .reserve = reserve, .commit = commit, .send = send_frame, .send_body = send_body,              \
    .defer = shm_defer, .flush = shm_flush, .close = close_link
static const struct link_ops shm_ops = {.name = "shm",
                                        .read = read_peer,
                                        .write = write_peer,
                                        .copy = copy_peer,
                                        .each_unread = each_unread,
                                        .revoke = revoke_peer,
                                        SENDING_OPS};
static const struct link_ops self_ops = {
    .name = "self", .read = read_self, .write = write_self, .revoke = revoke_self, SENDING_OPS};

static weft_status map_private(void **base, uint64_t size) {
    void *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return error_no_memory("a worker's rings");
    *base = mapped;
    return WEFT_OK;
}

static weft_status attach(struct shm_link *shm, struct connection *connection) {
    weft_status status = segment_map(connection->pair_fd, (void **)&shm->pair, &shm->pair_size);
    if (status == WEFT_OK)
        status = segment_map(connection->doorbell_fd, (void **)&shm->doorbell, &shm->doorbell_size);
    if (status != WEFT_OK)
        return status;
    if (!poll_set_watch(shm->poll_set, EPOLL_CTL_ADD, connection->socket, EPOLLIN, &shm->source))
        return error_errno("cannot watch its socket");
    fd_close(&connection->pair_fd);
    fd_close(&connection->doorbell_fd);
    connection->link = &shm->link;
    shm->cma = (struct cma_peer){.connection = connection, .cookie = shm->doorbell->cookie};
    return WEFT_OK;
}

static weft_status open_link(struct iface *iface, struct connection *connection) {
    struct shm_links *links = shm_links_of(iface);
    struct poll_set *poll_set = iface->poll_set;
    struct shm_link *shm = malloc(sizeof *shm);
    if (!shm)
        return error_no_memory("a link");
    uint64_t ours = address_identity(&poll_set->transports.address);
    *shm = (struct shm_link){.link = {.ops = connection ? &shm_ops : &self_ops,
                                      .max_frame = RING_FRAME_MAX,
                                      .capabilities = LINK_SHARED_MEMORY,
                                      .trusted = true,
                                      .identity = connection ? connection->identity : ours,
                                      .where = "this worker"},
                             .poll_set = poll_set,
                             .doorbell = connection ? NULL : links->doorbell,
                             .our_bit = bit_of(ours),
                             .links = links,
                             .source = {iface},
                             .connection = connection,
                             .pair_size = sizeof(struct pair),
                             .doorbell_size = sizeof(struct doorbell)};
    weft_status status =
        connection ? attach(shm, connection) : map_private((void **)&shm->pair, shm->pair_size);
    if (status != WEFT_OK) {
        shm_link_free(shm);
        return status;
    }
    int out = connection && !connection->active;
    int in = connection && connection->active;
    shm->out.ring = &shm->pair->rings[out];
    shm->in.ring = &shm->pair->rings[in];
    shm->link.goodbye = &shm->in.ring->goodbye;
    shm->fenced = shm->doorbell->fences;
    shm->claims = connection && lines_want_claims();
    if (!connection ||
        (connection->trusted && poll_set->settings->cma && shm->cma.cookie.address)) {
        shm->link.capabilities |= LINK_CMA;
        shm->link.cma_out = &shm->pair->cma_controls[out];
        shm->link.cma_in = &shm->pair->cma_controls[in];
        if (connection)
            ptracer_allow_job();
    } else {
        notes_skip(&connection->notes, "direct copies", "WEFT_CMA is off %s",
                   poll_set->settings->cma ? "there" : "here");
    }
    if (connection && link_has(&shm->link, LINK_CMA) &&
        poll_set->settings->shm_copy == SHM_COPY_PIPELINE)
        notes_skip(&connection->notes, "direct copies", "WEFT_SHM_COPY is pipeline");
    if (connection)
        shm->link.linger = linger_for(poll_set, connection);
    list_init(&shm->refused);
    list_init(&shm->backlogged);
    list_append(&links->by_bit[shm->link.identity % DOORBELL_BITS], &shm->by_bit);
    links->due |= bit_of(shm->link.identity);
    iface->link_count++;
    poll_set_announce(poll_set, &shm->link, connection);
    return WEFT_OK;
}

static void init_links(struct shm_links *links) {
    for (int bit = 0; bit < DOORBELL_BITS; bit++)
        list_init(&links->by_bit[bit]);
    list_init(&links->refused);
    list_init(&links->backlogged);
    pthread_mutex_init(&links->lock, NULL);
    links->iface.lock = &links->lock;
    links->doorbell_fd = -1;
}

/* `doorbell_fd` stays -1 if there is no shared memory; then only "self" works. */
static weft_status open_doorbell(struct shm_links *links, const struct settings *settings) {
    uint64_t size = sizeof(struct doorbell);
    weft_status status = WEFT_OK;
    if ((settings->transports & TRANSPORT_SHM) &&
        ((status = segment_create("weft-bell", size, &links->doorbell_fd)) != WEFT_OK ||
         (status = segment_map(links->doorbell_fd, (void **)&links->doorbell, &size)) != WEFT_OK)) {
        fd_close(&links->doorbell_fd);
        if (settings->transports_named)
            return status;
        log_line(LOG_INFO, "local peers will be reached by TCP: %s", weft_last_error());
    }
    if (!links->doorbell && (status = map_private((void **)&links->doorbell, size)) != WEFT_OK)
        return status;
    links->doorbell->fences = fence_reaches_others();
    if (settings->cma)
        links->doorbell->cookie = cma_cookie(&links->cookie);
    return WEFT_OK;
}

static weft_status open_iface(struct iface *iface, const void *context,
                              struct cm_worker_args *args) {
    (void)context;
    struct shm_links *links = shm_links_of(iface);
    init_links(links);
    weft_status status = open_doorbell(links, iface->poll_set->settings);
    args->doorbell_fd = links->doorbell_fd;
    args->pair_size = sizeof(struct pair);
    return status;
}

static void close_iface(struct iface *iface) {
    struct shm_links *links = shm_links_of(iface);
    segment_unmap(links->doorbell, sizeof(struct doorbell));
    fd_close(&links->doorbell_fd);
    pthread_mutex_destroy(&links->lock);
}

const struct transport shm_transport = {
    .capabilities = TRANSPORT_LOCAL | TRANSPORT_ENCRYPTS, /* nothing leaves the host */
    .detail = "memfd segments",
    .iface_size = sizeof(struct shm_links),
    .open = open_iface,
    .open_link = open_link,
    .arm = arm,
    .clear_source = clear_source,
    .async_progress = shm_async_progress,
    .linger = shm_linger,
    .close = close_iface,
    .safe_at_exit = shm_safe_at_exit,
    .poll_local = poll_links,
    .sweep = sweep,
    .peer_gone = peer_gone,
};
