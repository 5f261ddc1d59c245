/* Writes and reads control messages, and hands each to the code that it concerns. Those of one
 * sender are read in the order sent, and after the messages of calls that it sent before. */
#include "coll/team/control.h"

#include <stdlib.h>

#include "base/cursor.h"
#include "base/log.h"
#include "coll/team/diagnostics.h"
#include "coll/team/failure.h"
#include "coll/team/grow.h"
#include "coll/team/notice.h"
#include "coll/team/shrink.h"
#include "coll/team/space.h"
#include "core/peer.h"

enum { CONTROL_VERSION = 4, CONTROL_HEAD = 43, ORIGIN_SIZE = 25, CONTROL_MAX = 1 << 24 };

/* A control message on its way out or in. */
struct control_buffer {
    weft_op op;
    struct team_module *module;
    weft_team *failed_team; /* held, for a notice of failure */
    weft_team *counted_in;  /* held */
    weft_peer *from;        /* held */
    size_t size;
    uint8_t bytes[];
};

static struct control_buffer *control_buffer_new(size_t size, weft_callback callback) {
    struct control_buffer *packed = calloc(1, sizeof *packed + size);
    if (packed) {
        packed->op.callback = callback;
        packed->size = size;
    }
    return packed;
}

static void control_sent(weft_op *op) {
    struct control_buffer *packed = CONTAINER_OF(op, struct control_buffer, op);
    weft_team *team = packed->failed_team;
    weft_team *counted_in = packed->counted_in;
    free(packed);
    if (team) {
        notice_sent(team);
        team_release(team);
    }
    if (counted_in) {
        shrink_told(counted_in);
        team_release(counted_in);
    }
}

static void write_lineage(struct cursor *out, const struct lineage *lineage) {
    cursor_put(out, lineage->count, 1);
    for (unsigned at = 0; at < lineage->count; at++) {
        const struct origin *origin = &lineage->origins[at];
        cursor_put(out, origin->kind, 1);
        cursor_put(out, origin->source, 8);
        cursor_put(out, origin->id, 8);
        cursor_put(out, origin->number, 8);
    }
}

static void read_lineage(struct cursor *in, struct lineage *lineage) {
    lineage->count = (unsigned)min_u64(cursor_get(in, 1), LINEAGE_MOST);
    for (unsigned at = 0; at < lineage->count; at++) {
        struct origin *origin = &lineage->origins[at];
        origin->kind = (enum origin_kind)cursor_get(in, 1);
        origin->source = cursor_get(in, 8);
        origin->id = cursor_get(in, 8);
        origin->number = cursor_get(in, 8);
    }
}

static void send_control(weft_peer *to, const struct team_control *control,
                         weft_team *failed_team) {
    struct control_buffer *packed = control_buffer_new(
        CONTROL_HEAD + (size_t)control->lineage.count * ORIGIN_SIZE + control->size, control_sent);
    if (!packed)
        return;
    struct cursor out = cursor_over(packed->bytes, packed->size);
    cursor_put(&out, CONTROL_VERSION, 1);
    cursor_put(&out, control->kind, 1);
    cursor_put(&out, (uint64_t)control->rank, 4);
    cursor_put(&out, control->identity, 8);
    cursor_put(&out, control->number, 8);
    cursor_put(&out, control->tag, 8);
    cursor_put(&out, control->value, 8);
    cursor_put(&out, (uint64_t)control->to, 4);
    write_lineage(&out, &control->lineage);
    cursor_write(&out, control->bytes, control->size);
    const weft_send_args *args =
        WEFT_ARGS(weft_send_args, .buffer = {.base = packed->bytes, .length = packed->size});
    if (team_channel_send(to, args, &packed->op) != WEFT_PENDING) {
        free(packed);
    } else if (failed_team) {
        packed->failed_team = failed_team;
        failed_team->notices.unsent++;
        team_retain(failed_team);
    } else if (control->counted_in) {
        packed->counted_in = control->counted_in;
        control->counted_in->untold++;
        team_retain(control->counted_in);
    }
}

void team_control_send(weft_team *team, int to, struct team_control control) {
    team_control_send_by(team, to, team_peer(team, to), control);
}

void team_control_send_by(weft_team *team, int to, weft_peer *peer, struct team_control control) {
    control.identity = team->identity;
    control.lineage = team->lineage;
    control.rank = team->rank;
    control.to = to;
    if (peer && peer->status >= WEFT_OK)
        send_control(peer, &control, control.kind == CONTROL_FAILED ? team : NULL);
}

void team_control_reply(weft_peer *to, const struct team_control *control) {
    send_control(to, control, NULL);
}

static void read_early(struct team_module *module, weft_peer *from,
                       const struct team_control *control) {
    if (control->kind == CONTROL_FAILED)
        failure_keep(module, control);
    struct record *record = control->kind == CONTROL_DECIDE
                                ? registry_expect(&module->registry, control->identity)
                                : NULL;
    if (record)
        (void)bytes_copy(&record->decision, control_bytes(control));
    grow_read_unknown(module, from, control);
}

/* For a team that is not open here. */
static void answer_from_record(struct team_module *module, weft_peer *from,
                               const struct team_control *control) {
    const struct registry *registry = &module->registry;
    const struct record *record = map_get(&registry->records, control->identity);
    if (!registry_is_past(registry, control->identity, &control->lineage)) {
        read_early(module, from, control);
        return;
    }
    team_drop_messages(module->worker, control->identity);
    struct team_control answer = {.identity = control->identity, .rank = control->to};
    bool shrinking = control_awaits_decision(control);
    /* It may have closed the team in the middle of a call, before our messages came. */
    if (control->kind == CONTROL_FAILED && control->lineage.count)
        team_control_reply(from, &(struct team_control){.kind = CONTROL_LEFT,
                                                        .identity = control->identity,
                                                        .rank = control->to,
                                                        .lineage = control->lineage});
    bool tells_watcher = control->kind == CONTROL_WATCH && record && record->cause;
    if (shrink_answer(record, from, control) ||
        (!shrinking && control->kind != CONTROL_ASK && !tells_watcher))
        return;
    if (record && record->cause) {
        notice_write(&answer, record->cause);
        team_control_reply(from, &answer);
    }
    team_control_reply(from, &(struct team_control){.kind = CONTROL_CLOSED,
                                                    .identity = control->identity,
                                                    .rank = control->to,
                                                    .tag = control->tag,
                                                    .value = !record && registry->forgot_decision});
}

static void team_control_read(struct team_module *module, weft_peer *from, const void *bytes,
                              size_t size) {
    struct cursor in = cursor_over(bytes, size);
    uint64_t version = cursor_get(&in, 1);
    struct team_control control = {.kind = (enum team_control_kind)cursor_get(&in, 1)};
    control.rank = (int)(cursor_get(&in, 4) & INT32_MAX);
    control.identity = cursor_get(&in, 8);
    control.number = cursor_get(&in, 8);
    control.tag = cursor_get(&in, 8);
    control.value = cursor_get(&in, 8);
    control.to = (int)(cursor_get(&in, 4) & INT32_MAX);
    read_lineage(&in, &control.lineage);
    control.bytes = in.at;
    control.size = in.left;
    if (in.bad || version != CONTROL_VERSION) {
        log_line(LOG_WARN,
                 "%s sent a team's notice that is not of version %d; use one Weft in a job",
                 from->name, CONTROL_VERSION);
        return;
    }
    const struct record *record = map_get(&module->registry.records, control.identity);
    weft_team *team = record ? record->team : NULL;
    if (control.kind == CONTROL_ARRIVAL_QUERY) {
        team_report_answer_query(team, from, &control);
        return;
    }
    if (!team) {
        answer_from_record(module, from, &control);
        weft_team *closed = relay_find(module, control.identity);
        if (closed && control.kind >= CONTROL_RELAYING && control.kind <= CONTROL_FAILED &&
            control.rank < closed->size && team_opened_peer(closed, control.rank) == from)
            relay_read(closed, &control);
        return;
    }
    weft_peer *member = control.rank < team->size && control.rank != team->rank
                            ? team_peer(team, control.rank)
                            : NULL;
    if (member != from) {
        if (!member || member->identity != from->identity)
            return;
        if (control.kind == CONTROL_ASK)
            failure_reject_reconnect(team, from, &control);
        shrink_read_reconnected(team, from, &control);
        return;
    }
    if (control.kind == CONTROL_ARRIVAL_REPLY)
        team_report_record_reply(team, &control);
    if (control.kind <= CONTROL_FAILED)
        failure_read(team, &control);
    if (control.kind == CONTROL_ENTERED)
        space_read(team, &control);
    if (control.kind == CONTROL_UNKNOWN)
        grow_read(team, &control);
    if (control.kind >= CONTROL_INVITE || control.kind == CONTROL_CLOSED)
        shrink_read(team, &control);
    else
        (void)shrink_answer(record, from, &control);
}

static void control_fetched(weft_op *op) {
    struct control_buffer *packed = CONTAINER_OF(op, struct control_buffer, op);
    if (op->status == WEFT_OK && !packed->module->closed)
        team_control_read(packed->module, packed->from, packed->bytes, packed->size);
    peer_release(packed->from);
    free(packed);
}

static void team_control_arrived(void *user, weft_message *message, const weft_envelope *envelope) {
    struct team_module *module = user;
    struct control_buffer *packed = NULL;
    if (module->closed || envelope->source->keyless || envelope->length > CONTROL_MAX) {
        message_release(message);
        return;
    }
    if (envelope->body)
        team_control_read(module, envelope->source, envelope->body, envelope->length);
    else
        packed = control_buffer_new(envelope->length, control_fetched);
    if (!packed) {
        message_release(message);
        return;
    }
    packed->module = module;
    packed->from = envelope->source;
    peer_retain(packed->from);
    weft_buffer buffer = {.base = packed->bytes, .length = packed->size};
    if (message_recv(message, &buffer, &packed->op) != WEFT_PENDING)
        control_fetched(&packed->op);
}

weft_status team_control_open(struct team_module *module) {
    module->control_receive.user = module;
    weft_status status = team_channel_recv(
        module->worker, WEFT_ARGS(weft_recv_args, .handler = team_control_arrived),
        &module->control_receive);
    return status == WEFT_PENDING ? WEFT_OK : status;
}

void team_control_close(struct team_module *module) {
    op_cancel(&module->control_receive);
}
