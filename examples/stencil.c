/* A stencil that loses ranks, takes new ones, and still ends with the exact checksum. Cells on a
 * ring each become a hash of themselves and their neighbours. Now and then all ranks save the whole
 * ring, and after a loss they go back to the latest copy that any of them has.
 *
 *     weft run --restart 3 -n 4 build/examples/stencil 2
 *
 * The ranks that are named kill themselves once on the way. Any may also be killed from outside. */
#include <inttypes.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>

#include "example.h"

enum { CELLS = 1000 /* of each rank */, STEPS = 2000, SAVE_EVERY = 100 };
enum { RIGHTWARD, LEFTWARD };

struct state {
    uint64_t cells[CELLS + 2]; /* the first and the last are the neighbours' */
    uint64_t *saved, *saving;  /* the whole ring */
    int32_t saved_step;
    int dies_at; /* a step, or -1 */
};

/* Cells 1 to `count` take one step. */
static void advance(uint64_t *cells, size_t count) {
    uint64_t left = cells[0];
    for (size_t at = 1; at <= count; at++) {
        uint64_t own = cells[at];
        uint64_t mixed = (left + 3 * own + 5 * cells[at + 1]) * 0x9e3779b97f4a7c15U;
        cells[at] = mixed ^ mixed >> 29;
        left = own;
    }
}

/* In the team's own space, a message from before a loss can never match a receive after it. A call
 * that fails at once leaves its error in the op. */
static weft_status swap_halos(weft_team *world, uint32_t space, struct state *state) {
    int rank = weft_rank(world);
    int size = weft_size(world);
    weft_peer *sides[] = {weft_team_peer(world, (rank + size - 1) % size),
                          weft_team_peer(world, (rank + 1) % size)};
    weft_op ops[4] = {0};
    for (int way = RIGHTWARD; way <= LEFTWARD; way++) {
        weft_buffer in = {.base = &state->cells[way == RIGHTWARD ? 0 : CELLS + 1], .length = 8};
        weft_buffer out = {.base = &state->cells[way == RIGHTWARD ? CELLS : 1], .length = 8};
        (void)!weft_recv_with(weft_team_worker(world),
                              WEFT_ARGS(weft_recv_args, .buffer = in, .source = sides[way],
                                        .tag = (uint64_t)way, .space = space),
                              &ops[way]);
        (void)!weft_send_with(
            sides[!way],
            WEFT_ARGS(weft_send_args, .buffer = out, .tag = (uint64_t)way, .space = space),
            &ops[2 + way]);
    }
    return weft_wait_all((weft_op *[]){&ops[0], &ops[1], &ops[2], &ops[3]}, 4, WEFT_FOREVER);
}

/* A collective that fails may have written to its buffer, so that is never the saved copy. */
static void keep_copy(struct state *state, int32_t step) {
    uint64_t *old = state->saved;
    state->saved = state->saving;
    state->saving = old;
    state->saved_step = step;
}

/* A restarted rank has only the copy of step 0. */
static weft_status restore(weft_team *world, struct state *state) {
    struct {
        int32_t step, rank;
    } latest = {state->saved_step, weft_rank(world)};
    size_t count = (size_t)weft_size(world) * CELLS;
    memcpy(state->saving, state->saved, count * sizeof(uint64_t));
    weft_status status = weft_allreduce(world, &latest, &latest, 1, WEFT_I32, WEFT_MAXLOC, NULL);
    if (status == WEFT_OK)
        status = weft_broadcast(world, state->saving, count, WEFT_U64, latest.rank, NULL);
    if (status != WEFT_OK)
        return status;
    keep_copy(state, latest.step);
    memcpy(&state->cells[1], &state->saved[(size_t)weft_rank(world) * CELLS],
           CELLS * sizeof(uint64_t));
    return WEFT_OK;
}

static weft_status compute(weft_team *world, struct state *state) {
    uint32_t space;
    check(weft_team_space(world, &space));
    weft_status status = restore(world, state);
    for (int32_t step = state->saved_step; step < STEPS && status == WEFT_OK;) {
        if (step == state->dies_at)
            (void)raise(SIGKILL);
        if ((status = swap_halos(world, space, state)) != WEFT_OK)
            break;
        advance(state->cells, CELLS);
        if (++step % SAVE_EVERY)
            continue;
        status = weft_allgather(world, &state->cells[1], state->saving, CELLS, WEFT_U64, NULL);
        if (status == WEFT_OK)
            keep_copy(state, step);
    }
    return status;
}

/* One rank's last call may succeed while another's fails. A shrink gives all the same answer. */
static bool all_have_finished(weft_team *world) {
    weft_team *survivors;
    check(weft_team_shrink(world, &survivors, NULL));
    bool finished = weft_team_next_call(survivors) == weft_team_next_call(world);
    weft_team_close(survivors);
    return finished;
}

static uint64_t checksum(const uint64_t *cells, size_t count) {
    uint64_t sum = 0;
    for (size_t at = 0; at < count; at++)
        sum = 31 * sum + cells[at];
    return sum;
}

static uint64_t serial_checksum(size_t count) {
    uint64_t *cells = allocate(count + 2, sizeof *cells);
    for (size_t at = 0; at < count; at++)
        cells[at + 1] = at;
    for (int step = 0; step < STEPS; step++) {
        cells[0] = cells[count];
        cells[count + 1] = cells[1];
        advance(cells, count);
    }
    uint64_t sum = checksum(cells + 1, count);
    free(cells);
    return sum;
}

int main(int argc, char **argv) {
    weft_team *world;
    check(weft_join(NULL, &world));
    int rank = weft_rank(world);
    size_t count = (size_t)weft_size(world) * CELLS;
    struct state state = {.saved = allocate(count, sizeof(uint64_t)),
                          .saving = allocate(count, sizeof(uint64_t)),
                          .dies_at = -1};
    for (size_t at = 0; at < count; at++)
        state.saved[at] = at;
    const char *restarts = getenv("WEFT_RESTARTS");
    for (int i = 1; i < argc; i++)
        if (number_argument(argc, argv, i, 0, 0, weft_size(world) - 1) == rank &&
            (!restarts || strcmp(restarts, "0") == 0))
            state.dies_at = 550 * i % STEPS;

    for (;;) {
        if (compute(world, &state) != WEFT_OK)
            printf("rank %d, after step %" PRId32 ": %s\n", rank, state.saved_step,
                   weft_last_error());
        else if (all_have_finished(world))
            break;
        /* This also calls the others out of their halo exchange. */
        weft_team *whole;
        check(weft_rejoin(world, &whole));
        weft_team_close(world);
        world = whole;
    }

    uint64_t sum = checksum(state.saved, count);
    if (rank == 0 && sum != serial_checksum(count))
        fail("the checksum differs from the serial result");
    if (rank == 0)
        printf("%zu cells, %d steps: checksum %016" PRIx64 ", equal to the serial result\n", count,
               STEPS, sum);
    free(state.saved);
    free(state.saving);
    weft_leave(world);
    return 0;
}
