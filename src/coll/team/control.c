/* Writes and reads control messages, and hands each to the code that it concerns. Control messages
 * from one sender are read in the order sent, and after the messages of calls that it sent before.
 */
#include "coll/team/control.h"

#include <stdlib.h>

#include "base/cursor.h"
#include "base/log.h"
#include "coll/team/diagnostics.h"
#include "coll/team/failure.h"
#include "coll/team/shrink.h"
#include "core/peer.h"

enum { CONTROL_VERSION = 2, CONTROL_HEAD = 43, ORIGIN_SIZE = 25, CONTROL_MAX = 1 << 24 };

/* A control message on its way out or in. */
struct parcel {
    weft_op op;
    struct hub *hub;
    weft_team *telling; /* held, for a notice of failure */
    weft_peer *from;    /* held */
    size_t size;
    uint8_t bytes[];
};

static struct parcel *parcel_new(size_t size, weft_callback callback) {
    struct parcel *parcel = calloc(1, sizeof *parcel + size);
    if (parcel) {
        parcel->op.callback = callback;
        parcel->size = size;
    }
    return parcel;
}

static void parcel_sent(weft_op *op) {
    struct parcel *parcel = CONTAINER_OF(op, struct parcel, op);
    weft_team *team = parcel->telling;
    free(parcel);
    if (team) {
        failure_told(team);
        team_release(team);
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

static void parcel_send(weft_peer *to, const struct team_control *team_control,
                        weft_team *telling) {
    struct parcel *parcel = parcel_new(
        CONTROL_HEAD + (size_t)team_control->lineage.count * ORIGIN_SIZE + team_control->size,
        parcel_sent);
    if (!parcel)
        return;
    struct cursor out = cursor_over(parcel->bytes, parcel->size);
    cursor_put(&out, CONTROL_VERSION, 1);
    cursor_put(&out, team_control->kind, 1);
    cursor_put(&out, (uint64_t)team_control->rank, 4);
    cursor_put(&out, team_control->identity, 8);
    cursor_put(&out, team_control->number, 8);
    cursor_put(&out, team_control->tag, 8);
    cursor_put(&out, team_control->value, 8);
    cursor_put(&out, (uint64_t)team_control->to, 4);
    write_lineage(&out, &team_control->lineage);
    cursor_write(&out, team_control->bytes, team_control->size);
    const weft_send_args *args =
        WEFT_ARGS(weft_send_args, .buffer = {.base = parcel->bytes, .length = parcel->size});
    if (team_lane_send(to, args, &parcel->op) != WEFT_PENDING) {
        free(parcel);
    } else if (telling) {
        parcel->telling = telling;
        telling->telling++;
        team_retain(telling);
    }
}

void team_control_send(weft_team *team, int to, struct team_control team_control) {
    weft_peer *peer = team_peer(team, to);
    team_control.identity = team->identity;
    team_control.lineage = team->lineage;
    team_control.rank = team->rank;
    team_control.to = to;
    if (peer && peer->status >= WEFT_OK)
        parcel_send(peer, &team_control, team_control.kind == CONTROL_FAILED ? team : NULL);
}

void team_control_reply(weft_peer *to, const struct team_control *team_control) {
    parcel_send(to, team_control, NULL);
}

/* For a team that is not open here. */
static void answer_from_record(struct hub *hub, weft_peer *from,
                               const struct team_control *team_control) {
    const struct registry *registry = &hub->registry;
    const struct record *record = map_get(&registry->records, team_control->identity);
    if (!registry_is_past(registry, team_control->identity, &team_control->lineage)) {
        if (team_control->kind == CONTROL_FAILED)
            failure_keep(hub, team_control);
        return;
    }
    team_drop_messages(hub->worker, team_control->identity);
    struct team_control answer = {.identity = team_control->identity, .rank = team_control->to};
    bool shrinking = team_control->kind == CONTROL_INVITE || team_control->kind == CONTROL_JOIN ||
                     team_control->kind == CONTROL_PROPOSE;
    if (!shrinking && team_control->kind != CONTROL_ASK)
        return;
    if (shrinking && record && record->survivors) {
        shrink_write_decision(&answer, record);
        team_control_reply(from, &answer);
        return;
    }
    if (record && record->cause) {
        failure_write(&answer, record->cause);
        team_control_reply(from, &answer);
    }
    team_control_reply(from,
                       &(struct team_control){.kind = CONTROL_CLOSED,
                                              .identity = team_control->identity,
                                              .rank = team_control->to,
                                              .tag = team_control->tag,
                                              .value = !record && registry->forgot_survivors});
}

static void team_control_read(struct hub *hub, weft_peer *from, const void *bytes, size_t size) {
    struct cursor in = cursor_over(bytes, size);
    uint64_t version = cursor_get(&in, 1);
    struct team_control team_control = {.kind = (enum team_control_kind)cursor_get(&in, 1)};
    team_control.rank = (int)(cursor_get(&in, 4) & INT32_MAX);
    team_control.identity = cursor_get(&in, 8);
    team_control.number = cursor_get(&in, 8);
    team_control.tag = cursor_get(&in, 8);
    team_control.value = cursor_get(&in, 8);
    team_control.to = (int)(cursor_get(&in, 4) & INT32_MAX);
    read_lineage(&in, &team_control.lineage);
    team_control.bytes = in.at;
    team_control.size = in.left;
    if (in.bad || version != CONTROL_VERSION) {
        log_line(LOG_WARN,
                 "%s sent a team's notice that is not of version %d; use one Weft in a job",
                 from->name, CONTROL_VERSION);
        return;
    }
    const struct record *record = map_get(&hub->registry.records, team_control.identity);
    weft_team *team = record ? record->team : NULL;
    if (team_control.kind == CONTROL_ROLL) {
        survey_answer(team, from, &team_control);
        return;
    }
    if (!team) {
        answer_from_record(hub, from, &team_control);
        return;
    }
    weft_peer *member = team_control.rank < team->size && team_control.rank != team->rank
                            ? team_peer(team, team_control.rank)
                            : NULL;
    if (member != from) {
        if (member && member->identity == from->identity && team_control.kind == CONTROL_ASK)
            failure_turn_away(team, from, &team_control);
        return;
    }
    team->members[team_control.rank].heard = true;
    if (team_control.kind == CONTROL_PRESENT)
        survey_hear(team, &team_control);
    if (team_control.kind <= CONTROL_FAILED)
        failure_read(team, &team_control);
    if (team_control.kind >= CONTROL_INVITE || team_control.kind == CONTROL_CLOSED)
        shrink_read(team, &team_control);
}

static void parcel_fetched(weft_op *op) {
    struct parcel *parcel = CONTAINER_OF(op, struct parcel, op);
    if (op->status == WEFT_OK && !parcel->hub->closed)
        team_control_read(parcel->hub, parcel->from, parcel->bytes, parcel->size);
    peer_release(parcel->from);
    free(parcel);
}

static void team_control_arrived(void *user, weft_message *message, const weft_envelope *envelope) {
    struct hub *hub = user;
    struct parcel *parcel = NULL;
    if (hub->closed || envelope->source->keyless || envelope->length > CONTROL_MAX) {
        message_release(message);
        return;
    }
    if (envelope->body)
        team_control_read(hub, envelope->source, envelope->body, envelope->length);
    else
        parcel = parcel_new(envelope->length, parcel_fetched);
    if (!parcel) {
        message_release(message);
        return;
    }
    parcel->hub = hub;
    parcel->from = envelope->source;
    peer_retain(parcel->from);
    weft_buffer buffer = {.base = parcel->bytes, .length = parcel->size};
    if (message_recv(message, &buffer, &parcel->op) != WEFT_PENDING)
        parcel_fetched(&parcel->op);
}

weft_status team_control_open(struct hub *hub) {
    hub->control_receive.user = hub;
    weft_status status =
        team_lane_recv(hub->worker, WEFT_ARGS(weft_recv_args, .handler = team_control_arrived),
                       &hub->control_receive);
    return status == WEFT_PENDING ? WEFT_OK : status;
}

void team_control_close(struct hub *hub) {
    op_cancel(&hub->control_receive);
}
