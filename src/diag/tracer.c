/* Slices, flows, and the alignment of clocks. Both ends of a message know it by its number in its
 * channel, so flows add nothing to the wire.
 *
 * Processes follow the wall clock of the one that began first, along a tree that forms from the
 * links in use. A FRAME_CLOCK and its echo bound the sender's clock from both sides. A follower
 * moves only when it lies outside those bounds, so a slow answer does no harm. */
#include "core/tracer.h"

#include <stdio.h>

#include "base/trace.h"
#include "core/context.h"
#include "core/report.h"
#include "proto/msg/message.h"

#define COMPARE_EVERY (200 * MILLISECOND)

enum { EXCHANGES = 16 };
/* The words of a FRAME_CLOCK. The last holds the hops above, and the exchanges still to come. */
enum { CLOCK_ORIGIN, CLOCK_VIA, CLOCK_WALL, CLOCK_CORRECTION, CLOCK_ECHO, CLOCK_COUNTS };

struct slice {
    struct trace_event event;
    const weft_peer *unnamed; /* its peer, if that may get its rank with its link */
};

struct tracer {
    struct transport_sink sink;
    struct map slices; /* by op */
    struct map flows;  /* by message */
};

/* Where a clock comes from in the tree. The least by precedes() is the best. */
struct clock_source {
    uint64_t origin; /* when the root began, by its wall clock */
    uint64_t hops;   /* from host to host */
    uint64_t via;    /* the process of this host that made the last hop, by its `began` */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    uint64_t began; /* 0 until the first tracer opens */
    uint64_t leader;
    struct clock_source source;
    int64_t correction;
} own;

/* ---- Slices and flows ---- */

/* Leaves out where a peer is, which follows its name in parentheses. */
static void set_with(struct trace_event *event, const char *name) {
    const char *place = strstr(name, " (");
    size_t length = place ? (size_t)(place - name) : strlen(name);
    *(char *)mempcpy(event->with, name, min_u64(length, sizeof event->with - 1)) = 0;
}

/* `meaning` is filled in if it returns true. */
static bool read_tag(struct trace_event *event, const weft_worker *worker, uint32_t space,
                     uint64_t ignore, weft_tag_meaning *meaning) {
    if (!report_read_tag(worker, space, event->tag, ignore, meaning) ||
        !(event->communicator = trace_intern(meaning->communicator)))
        return false;
    event->call = trace_intern(meaning->call);
    event->tag = (uint64_t)meaning->tag;
    return true;
}

static struct trace_event event_with(const char *name, const char *with, uint64_t tag,
                                     uint64_t bytes) {
    struct trace_event event = {.name = name, .tag = tag, .bytes = bytes};
    set_with(&event, with);
    event.start = event.end = clock_now();
    return event;
}

void tracer_begin(struct op *op, const char *name, const char *with, uint64_t tag, uint64_t bytes) {
    struct map *slices = &op->worker->tracer->slices;
    /* One that gave WEFT_AGAIN has left its slice behind. */
    struct slice *slice = map_get(slices, (uintptr_t)op);
    if (!slice && (!(slice = malloc(sizeof *slice)) || !map_put(slices, (uintptr_t)op, slice))) {
        free(slice);
        return;
    }
    *slice = (struct slice){.event = event_with(name, with, tag, bytes)};
    op->bits |= OP_TRACED;
}

void tracer_read_tag(struct op *op, const weft_peer *peer, uint32_t space, uint64_t ignore) {
    struct slice *slice = map_get(&op->worker->tracer->slices, (uintptr_t)op);
    weft_tag_meaning meaning;
    if (!slice)
        return;
    struct trace_event *event = &slice->event;
    slice->unnamed = peer && peer->status == WEFT_PENDING ? peer : NULL;
    if (!read_tag(event, op->worker, space, ignore, &meaning) || peer)
        return;
    if (meaning.sender_in_job >= 0)
        (void)snprintf(event->with, sizeof event->with, "rank %d", meaning.sender_in_job);
    else if (meaning.sender >= 0)
        (void)snprintf(event->with, sizeof event->with, "its rank %d", meaning.sender);
    else
        set_with(event, "any rank");
}

void tracer_end(struct op *op, weft_status status) {
    struct tracer *tracer = op->worker->tracer;
    struct slice *slice = tracer ? map_remove(&tracer->slices, (uintptr_t)op) : NULL;
    op->bits &= (uint16_t)~OP_TRACED;
    if (!slice)
        return;
    if (slice->unnamed)
        set_with(&slice->event, slice->unnamed->name);
    slice->event.end = clock_now();
    slice->event.status = status;
    trace_record(&slice->event);
    free(slice);
}

void tracer_work(const char *name, const char *with, uint64_t bytes, uint64_t start) {
    struct trace_event event = event_with(name, with, 0, bytes);
    event.start = start;
    event.shape = TRACE_WORK;
    trace_record(&event);
}

static uint64_t flow_of(uint64_t from, uint64_t to, enum channel channel, uint64_t number) {
    return hash_u64(hash_u64(from + hash_u64(to + channel)) + number) | 1;
}

static void mark(struct trace_event event, enum trace_shape shape, const weft_worker *worker,
                 enum channel channel, uint32_t space, uint64_t flow) {
    if (channel == CHANNEL_TAG)
        read_tag(&event, worker, space, 0, &(weft_tag_meaning){0});
    event.shape = shape;
    event.flow = flow;
    trace_record(&event);
}

void tracer_sent(struct op *op, uint64_t tag) {
    const weft_peer *to = op->peer;
    mark(event_with("sent", to->name, tag, op->span.length), TRACE_DEPARTURE, op->worker,
         op->channel, op->space,
         flow_of(op->worker->identity, to->identity, op->channel,
                 to->out[op->channel].sent.messages));
}

void tracer_arrived(weft_message *message) {
    const weft_peer *from = message->source;
    enum channel channel = message->bits & WIRE_CHANNEL;
    uintptr_t flow = flow_of(from->identity, from->worker->identity, channel,
                             from->in[channel].received.messages);
    (void)map_put(&from->worker->tracer->flows, (uintptr_t)message, (void *)flow);
}

void tracer_taken(weft_message *message) {
    const weft_peer *from = message->source;
    void *flow = map_remove(&from->worker->tracer->flows, (uintptr_t)message);
    if (flow && !from->worker->closed)
        mark(event_with("received", from->name, message->tag, message->length), TRACE_ARRIVAL,
             from->worker, message->bits & WIRE_CHANNEL, message->space, (uintptr_t)flow);
}

/* ---- Clocks ---- */

static uint64_t wall_now(void) {
    return clock_now() + (uint64_t)trace_wall_offset();
}

/* A local peer has our wall clock, so one frame tells it all. */
static void compare_clocks(weft_peer *peer, uint64_t echo, uint64_t exchanges) {
    if (peer->status != WEFT_OK || !peer->link->trusted)
        return;
    pthread_mutex_lock(&lock);
    struct control frame = {
        {own.source.origin, own.source.via, wall_now(), (uint64_t)own.correction, echo,
         own.source.hops << 8 | (link_has(peer->link, LINK_SHARED_MEMORY) ? 0 : exchanges)}};
    pthread_mutex_unlock(&lock);
    peer->clocks_compared = clock_now();
    peer_control(peer, FRAME_CLOCK, &frame);
    worker_flush(peer->worker);
}

static bool precedes(struct clock_source a, struct clock_source b) {
    return a.origin != b.origin ? a.origin < b.origin
           : a.hops != b.hops   ? a.hops < b.hops
                                : a.via < b.via;
}

/* With the lock held. Returns whether our clock or its place has changed. */
static bool follow(const weft_peer *peer, const uint64_t *words, uint64_t now) {
    bool local = link_has(peer->link, LINK_SHARED_MEMORY);
    struct clock_source offer = {words[CLOCK_ORIGIN], (words[CLOCK_COUNTS] >> 8) + !local,
                                 local ? words[CLOCK_VIA] : own.began};
    bool better = precedes(offer, own.source);
    if (!better && peer->identity != own.leader)
        return false;
    int64_t correction = own.correction;
    int64_t least = (int64_t)(words[CLOCK_WALL] + words[CLOCK_CORRECTION] - now);
    uint64_t trip = words[CLOCK_ECHO] ? now - words[CLOCK_ECHO] : 0;
    if (local)
        correction = (int64_t)words[CLOCK_CORRECTION];
    else if (correction < least || (trip && (uint64_t)correction - (uint64_t)least > trip))
        correction = (int64_t)((uint64_t)least + trip / 2);
    if (!better && correction == own.correction)
        return false;
    own.source = offer;
    own.leader = peer->identity;
    own.correction = correction;
    trace_align(offer.origin, correction);
    return true;
}

static void on_clock(weft_peer *peer, const uint64_t *words) {
    uint64_t now = wall_now();
    uint64_t exchanges = min_u64((uint8_t)words[CLOCK_COUNTS], EXCHANGES);
    pthread_mutex_lock(&lock);
    bool changed = follow(peer, words, now);
    pthread_mutex_unlock(&lock);
    if (exchanges)
        compare_clocks(peer, words[CLOCK_WALL], exchanges - 1);
    if (changed)
        LIST_EACH (node, &peer->worker->all_peers)
            if (node != &peer->all)
                compare_clocks(CONTAINER_OF(node, weft_peer, all), 0, EXCHANGES);
}

/* ---- In place of the worker's sink ---- */

static bool on_linked(void *owner, struct link *link) {
    if (!worker_sink.linked(owner, link))
        return false;
    compare_clocks(link->owner, 0, EXCHANGES);
    return true;
}

/* Every message goes by way of a weft_message, which has the hooks. */
static void on_frame(struct link *link, const void *bytes, size_t size) {
    weft_peer *peer = link->owner;
    struct cursor frame = cursor_over(bytes, size);
    uint64_t head = cursor_get(&frame, 8);
    struct control control;
    if (peer->status != WEFT_OK)
        return;
    if ((uint8_t)head == FRAME_MESSAGE) {
        message_arrive(peer, head, frame.at, frame.left);
        if (clock_now() - peer->clocks_compared > COMPARE_EVERY)
            compare_clocks(peer, 0, EXCHANGES);
    } else if ((uint8_t)head == FRAME_CLOCK && link->trusted && frame.left == sizeof control) {
        cursor_read(&frame, &control, sizeof control);
        on_clock(peer, control.words);
    } else {
        worker_sink.frame(link, bytes, size);
    }
}

static void forget_parent(void) {
    pthread_mutex_init(&lock, NULL);
    own.began = 0;
}

static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_parent);
}

weft_status tracer_open(weft_worker *worker) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const struct settings *settings = &worker->context->settings;
    if (!settings->trace)
        return WEFT_OK;
    struct tracer *tracer = calloc(1, sizeof *tracer);
    weft_status status =
        tracer ? trace_join(settings->trace, settings->label) : error_no_memory("a trace");
    if (status != WEFT_OK) {
        free(tracer);
        return status;
    }
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&lock);
    if (!own.began) {
        uint64_t now = wall_now();
        own = (__typeof__(own)){.began = now, .source = {now, 0, now}};
        trace_align(now, 0);
    }
    pthread_mutex_unlock(&lock);
    tracer->sink = worker_sink;
    tracer->sink.linked = on_linked;
    tracer->sink.frame = on_frame;
    worker->transports->sink = &tracer->sink;
    worker->tracer = tracer;
    worker->guarded = true;
    return WEFT_OK;
}

void tracer_close(weft_worker *worker) {
    struct tracer *tracer = worker->tracer;
    if (!tracer)
        return;
    for (size_t at = 0; at < tracer->slices.capacity; at++)
        free(tracer->slices.slots[at].value);
    map_free(&tracer->slices);
    map_free(&tracer->flows);
    free(tracer);
    worker->tracer = NULL;
    trace_leave();
}
