/* The idle calls that a worker keeps for all its teams: those that are too large or too many for
 * their team's own list, and those of teams that have closed. Any team of the same group may take
 * one, with its plans and its scratch. So an idle team keeps little, and a new one plans nothing
 * that an earlier one has planned. */
#include "coll/team/call.h"

enum { SPARE_CALLS = 256 };
#define SPARE_BYTES (16 * MIB)

static struct call *call_at(struct list *node) {
    return CONTAINER_OF(node, struct call, node);
}

static void take_out(struct spare_calls *spares, struct call *call) {
    list_remove(&call->node);
    spares->count--;
    spares->bytes -= call->kept_bytes;
}

static void drop(struct spare_calls *spares, struct call *call) {
    take_out(spares, call);
    call_free(call);
}

/* Leaves only what follows from the call's shape and group. */
static void detach(struct call *call) {
    if (call->driver->forget)
        call->driver->forget(call);
    call->driver = &plan_driver;
    call->driver_state = NULL;
    call->team = NULL;
}

/* The call that was just used stays, however large: it is the likeliest to come again. */
void spare_calls_add(struct spare_calls *spares, struct call *call) {
    list_append(spares->calls.next, &call->node);
    spares->count++;
    spares->bytes += call->kept_bytes;
    while (spares->count > SPARE_CALLS || (spares->bytes > SPARE_BYTES && spares->count > 1))
        drop(spares, call_at(spares->calls.prev));
}

weft_status spare_calls_take(weft_team *team, const weft_collective_args *args,
                             struct call **found) {
    struct spare_calls *spares = &team->module->spare_calls;
    LIST_EACH (node, &spares->calls) {
        struct call *call = call_at(node);
        /* The tag of a call on a subset is that team's own. */
        if (call->group != team->group || (call->team != team && !call->whole) ||
            !call_fits(call, args))
            continue;
        weft_status status = call_bind(call, args);
        if (status != WEFT_OK)
            return status;
        take_out(spares, call);
        *found = call;
        if (call->team == team)
            return WEFT_OK;
        detach(call);
        call->team = team;
        return call_choose_driver(call);
    }
    return WEFT_AGAIN;
}

void spare_calls_inherit(weft_team *team) {
    struct spare_calls *spares = &team->module->spare_calls;
    bool last = team->group->holds == 1;
    while (team->idle_count) {
        struct call *call = call_at(team->idle.prev);
        call_take_idle(call);
        spare_calls_add(spares, call);
    }
    LIST_EACH (node, &spares->calls) {
        struct call *call = call_at(node);
        if (last ? call->group == team->group : call->team == team && !call->whole)
            drop(spares, call);
        else if (call->team == team)
            detach(call);
    }
}
