/* Writes and reads letters, and hands each to the code that it concerns. Letters from one sender
 * are read in the order sent, and after the messages of calls that it sent before. */
#include "coll/letter.h"

#include <stdlib.h>

#include "base/cursor.h"
#include "base/log.h"
#include "coll/failure.h"
#include "coll/shrink.h"
#include "coll/survey.h"
#include "proto/peer.h"

enum { LETTER_VERSION = 2, LETTER_HEAD = 43, ORIGIN_SIZE = 25, LETTER_MAX = 1 << 24 };

/* A letter on its way out or in. */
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

static void parcel_send(weft_peer *to, const struct letter *letter, weft_team *telling) {
    struct parcel *parcel = parcel_new(
        LETTER_HEAD + (size_t)letter->lineage.count * ORIGIN_SIZE + letter->size, parcel_sent);
    if (!parcel)
        return;
    struct cursor out = cursor_over(parcel->bytes, parcel->size);
    cursor_put(&out, LETTER_VERSION, 1);
    cursor_put(&out, letter->kind, 1);
    cursor_put(&out, (uint64_t)letter->rank, 4);
    cursor_put(&out, letter->identity, 8);
    cursor_put(&out, letter->number, 8);
    cursor_put(&out, letter->tag, 8);
    cursor_put(&out, letter->value, 8);
    cursor_put(&out, (uint64_t)letter->to, 4);
    write_lineage(&out, &letter->lineage);
    cursor_write(&out, letter->bytes, letter->size);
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

void letter_send(weft_team *team, int to, struct letter letter) {
    weft_peer *peer = team_peer(team, to);
    letter.identity = team->identity;
    letter.lineage = team->lineage;
    letter.rank = team->rank;
    letter.to = to;
    if (peer && peer->status >= WEFT_OK)
        parcel_send(peer, &letter, letter.kind == LETTER_FAILED ? team : NULL);
}

void letter_reply(weft_peer *to, const struct letter *letter) {
    parcel_send(to, letter, NULL);
}

/* For a team that is not open here. */
static void answer_from_record(struct hub *hub, weft_peer *from, const struct letter *letter) {
    const struct registry *registry = &hub->registry;
    const struct record *record = map_get(&registry->records, letter->identity);
    if (!registry_is_past(registry, letter->identity, &letter->lineage)) {
        if (letter->kind == LETTER_FAILED)
            failure_keep(hub, letter);
        return;
    }
    team_drop_messages(hub->worker, letter->identity);
    struct letter answer = {.identity = letter->identity, .rank = letter->to};
    bool shrinking = letter->kind == LETTER_INVITE || letter->kind == LETTER_JOIN ||
                     letter->kind == LETTER_PROPOSE;
    if (!shrinking && letter->kind != LETTER_ASK)
        return;
    if (shrinking && record && record->survivors) {
        shrink_write_decision(&answer, record);
        letter_reply(from, &answer);
        return;
    }
    if (record && record->cause) {
        failure_write(&answer, record->cause);
        letter_reply(from, &answer);
    }
    letter_reply(from, &(struct letter){.kind = LETTER_CLOSED,
                                        .identity = letter->identity,
                                        .rank = letter->to,
                                        .tag = letter->tag,
                                        .value = !record && registry->forgot_survivors});
}

static void letter_read(struct hub *hub, weft_peer *from, const void *bytes, size_t size) {
    struct cursor in = cursor_over(bytes, size);
    uint64_t version = cursor_get(&in, 1);
    struct letter letter = {.kind = (enum letter_kind)cursor_get(&in, 1)};
    letter.rank = (int)(cursor_get(&in, 4) & INT32_MAX);
    letter.identity = cursor_get(&in, 8);
    letter.number = cursor_get(&in, 8);
    letter.tag = cursor_get(&in, 8);
    letter.value = cursor_get(&in, 8);
    letter.to = (int)(cursor_get(&in, 4) & INT32_MAX);
    read_lineage(&in, &letter.lineage);
    letter.bytes = in.at;
    letter.size = in.left;
    if (in.bad || version != LETTER_VERSION) {
        log_line(LOG_WARN,
                 "%s sent a team's notice that is not of version %d; use one Weft in a job",
                 from->name, LETTER_VERSION);
        return;
    }
    const struct record *record = map_get(&hub->registry.records, letter.identity);
    weft_team *team = record ? record->team : NULL;
    if (letter.kind == LETTER_ROLL) {
        survey_answer(team, from, &letter);
        return;
    }
    if (!team) {
        answer_from_record(hub, from, &letter);
        return;
    }
    weft_peer *member =
        letter.rank < team->size && letter.rank != team->rank ? team_peer(team, letter.rank) : NULL;
    if (member != from) {
        if (member && member->identity == from->identity && letter.kind == LETTER_ASK)
            failure_turn_away(team, from, &letter);
        return;
    }
    team->members[letter.rank].heard = true;
    if (letter.kind == LETTER_PRESENT)
        survey_hear(team, &letter);
    if (letter.kind <= LETTER_FAILED)
        failure_read(team, &letter);
    if (letter.kind >= LETTER_INVITE || letter.kind == LETTER_CLOSED)
        shrink_read(team, &letter);
}

static void parcel_fetched(weft_op *op) {
    struct parcel *parcel = CONTAINER_OF(op, struct parcel, op);
    if (op->status == WEFT_OK && !parcel->hub->closed)
        letter_read(parcel->hub, parcel->from, parcel->bytes, parcel->size);
    peer_release(parcel->from);
    free(parcel);
}

static void letter_arrived(void *user, weft_message *message, const weft_envelope *envelope) {
    struct hub *hub = user;
    struct parcel *parcel = NULL;
    if (hub->closed || envelope->source->keyless || envelope->length > LETTER_MAX) {
        message_release(message);
        return;
    }
    if (envelope->body)
        letter_read(hub, envelope->source, envelope->body, envelope->length);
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

weft_status letterbox_open(struct hub *hub) {
    hub->letterbox.user = hub;
    weft_status status = team_lane_recv(
        hub->worker, WEFT_ARGS(weft_recv_args, .handler = letter_arrived), &hub->letterbox);
    return status == WEFT_PENDING ? WEFT_OK : status;
}

void letterbox_close(struct hub *hub) {
    op_cancel(&hub->letterbox);
}
