/* A member that enters a shrink tells only the members that it is connected to. Any other that
 * sends to it or posts a receive from it connects, and is told then. So a large team needs no
 * message between each two members. */
#include "coll/team/space.h"

#include "cm/address.h"
#include "core/peer.h"

enum { TOLD = 1 << 0, HAS_ENTERED = 1 << 1, REVOKED = 1 << 2 };

/* NULL if out of memory. What is lost then is sent again. */
static uint8_t *marks_of(weft_team *team) {
    if (!team->space.marks)
        team->space.marks = calloc((size_t)team->size, 1);
    return team->space.marks;
}

/* ---- Telling ---- */

static void open_connected_members(weft_team *team) {
    weft_worker *worker = team->worker;
    team->space.links_seen = worker->links_made;
    for (int rank = 0; rank < team->size; rank++)
        if (!team_opened_peer(team, rank) &&
            map_get(&worker->peers, address_identity(team_address(team, rank))))
            (void)team_peer(team, rank);
}

void space_announce(weft_team *team, bool again) {
    uint8_t *marks = marks_of(team);
    if (!marks)
        return;
    if (again || team->space.links_seen != team->worker->links_made)
        open_connected_members(team);
    for (int rank = 0; rank < team->size; rank++) {
        const weft_peer *peer = team_opened_peer(team, rank);
        bool due = !(marks[rank] & TOLD) || (again && !(marks[rank] & HAS_ENTERED));
        if (due && rank != team->rank && peer && peer->status == WEFT_OK) {
            marks[rank] |= TOLD;
            team_control_send(team, rank, (struct team_control){.kind = CONTROL_ENTERED});
        }
    }
}

/* ---- Revoking ---- */

static bool revoke_member(weft_team *team, weft_peer *peer) {
    if (!space_revoke(peer, team_own_space(team->identity)))
        return false;
    if (!team->is_world || space_revoke(peer, 0))
        return true;
    space_restore(peer, team_own_space(team->identity));
    return false;
}

void space_read(weft_team *team, const struct team_control *control) {
    uint8_t *marks = marks_of(team);
    if (!marks || (marks[control->rank] & HAS_ENTERED))
        return;
    if (team->space.entered)
        marks[control->rank] |= HAS_ENTERED;
    else if (revoke_member(team, team_opened_peer(team, control->rank)))
        marks[control->rank] |= HAS_ENTERED | REVOKED;
}

void space_enter(weft_team *team) {
    uint8_t *marks = team->space.marks;
    team->space.entered = true;
    for (int rank = 0; marks && rank < team->size; rank++) {
        if (!(marks[rank] & REVOKED))
            continue;
        marks[rank] &= (uint8_t)~REVOKED;
        space_restore(team_opened_peer(team, rank), team_own_space(team->identity));
        if (team->is_world)
            space_restore(team_opened_peer(team, rank), 0);
    }
}

/* ---- The space ---- */

void space_close(weft_team *team) {
    uint32_t space = team_own_space(team->identity);
    space_enter(team);
    free(team->space.marks);
    team->space.marks = NULL;
    if (!team->record->has_space)
        return;
    map_remove(&team->module->spaces, space);
    space_withdraw_receives(team->worker, NULL, space, WEFT_ERR_CLOSED);
    space_drop_messages(team->worker, space);
}

static weft_status take_space(weft_team *team, uint32_t space) {
    const weft_team *other = map_get(&team->module->spaces, space);
    if (other)
        return error_set(WEFT_ERR_UNSUPPORTED,
                         "weft_team_space: %s has by chance the space of %s; use a duplicate of it",
                         team->name, other->name);
    if (!map_put(&team->module->spaces, space, team))
        return error_no_memory("a team's space");
    team->record->has_space = true;
    return WEFT_OK;
}

weft_status weft_team_space(weft_team *team, uint32_t *space) {
    if (!team || !space)
        return error_null(__func__, team ? "place for the space" : "team");
    *space = team_own_space(team->identity);
    worker_enter(team->worker);
    weft_status status = team_check_open(team);
    if (status == WEFT_OK && !team->record->has_space)
        status = take_space(team, *space);
    worker_leave(team->worker);
    return status;
}
