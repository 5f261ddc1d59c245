/* A halo exchange: heat spreads over a square plate whose top edge is hot. Each rank holds a strip
 * of rows, and before each step it swaps its outer rows with its neighbours. At the end, rank 0
 * computes the whole plate alone, and checks that every bit is the same.
 *
 *     weft run -n 4 build/examples/heat [SIDE [STEPS]] */
#include <stdbool.h>
#include <string.h>

#include "example.h"

enum { HALO = 1, RESULT = 2 };
static const double HOT = 100;

/* Rows 1 to `rows` are ours. Rows 0 and `rows + 1` are the halo: a neighbour's row, or the plate's
 * edge. The first and last columns are edges too. */
struct strip {
    size_t rows, width;
    double *now, *next;
};

static struct strip strip_make(size_t rows, size_t side, bool at_top) {
    struct strip strip = {.rows = rows, .width = side + 2};
    strip.now = allocate((rows + 2) * strip.width, sizeof(double));
    strip.next = allocate((rows + 2) * strip.width, sizeof(double));
    for (size_t x = 0; at_top && x < strip.width; x++)
        strip.now[x] = strip.next[x] = HOT;
    return strip;
}

static void strip_free(struct strip *strip) {
    free(strip->now);
    free(strip->next);
}

static double *row(const struct strip *strip, size_t y) {
    return &strip->now[y * strip->width];
}

/* Each cell of rows `first` to `last` becomes the mean of its four neighbours. */
static void relax(struct strip *strip, size_t first, size_t last) {
    const double *now = strip->now;
    size_t width = strip->width;
    for (size_t y = first; y <= last; y++)
        for (size_t at = y * width + 1; at < (y + 1) * width - 1; at++)
            strip->next[at] = (now[at - width] + now[at + width] + now[at - 1] + now[at + 1]) / 4;
}

static void flip(struct strip *strip) {
    double *old = strip->now;
    strip->now = strip->next;
    strip->next = old;
}

/* `above` and `below` are NULL at the plate's edges. */
static void step(struct strip *strip, weft_worker *worker, weft_peer *above, weft_peer *below) {
    size_t bytes = strip->width * sizeof(double);
    weft_op ops[4] = {0};
    weft_op *op = ops;

    /* Start all four transfers. None blocks, so neighbours cannot wait for each other for ever. */
    if (above) {
        check(weft_recv(worker, above, row(strip, 0), bytes, HALO, op++));
        check(weft_send(above, row(strip, 1), bytes, HALO, op++));
    }
    if (below) {
        check(weft_recv(worker, below, row(strip, strip->rows + 1), bytes, HALO, op++));
        check(weft_send(below, row(strip, strip->rows), bytes, HALO, op++));
    }

    /* The inner rows need no halo, so they are computed while it travels. */
    relax(strip, 2, strip->rows - 1);
    while (op > ops)
        check(weft_wait(--op));
    relax(strip, 1, 1);
    relax(strip, strip->rows, strip->rows);
    flip(strip);
}

/* Ranks from `busy` on get no rows: there may be more ranks than rows. */
static size_t first_row(int rank, int busy, size_t side) {
    return (size_t)(rank < busy ? rank : busy) * side / (size_t)busy;
}

/* On rank 0: fetches the others' strips, and compares all with a plate computed here. */
static void compare(weft_team *world, const struct strip *mine, int busy, size_t side, long steps) {
    struct strip whole = strip_make(side, side, true);
    struct strip serial = strip_make(side, side, true);
    size_t row_bytes = whole.width * sizeof(double);
    memcpy(row(&whole, 1), row(mine, 1), mine->rows * row_bytes);
    for (int rank = 1; rank < busy; rank++) {
        size_t first = first_row(rank, busy, side);
        size_t rows = first_row(rank + 1, busy, side) - first;
        check(weft_recv(weft_team_worker(world), weft_team_peer(world, rank),
                        row(&whole, first + 1), rows * row_bytes, RESULT, NULL));
    }
    for (long i = 0; i < steps; i++) {
        relax(&serial, 1, side);
        flip(&serial);
    }

    double sum = 0;
    for (size_t at = whole.width; at < (side + 1) * whole.width; at++) {
        if (whole.now[at] != serial.now[at])
            fail("row %zu differs from the serial result", at / whole.width);
        sum += whole.now[at];
    }
    printf("%zu x %zu cells, %ld steps, %d ranks: mean temperature %.6f, equal to the serial "
           "result\n",
           side, side, steps, weft_size(world), sum / (double)(side * side));
    strip_free(&whole);
    strip_free(&serial);
}

int main(int argc, char **argv) {
    size_t side = (size_t)number_argument(argc, argv, 1, 256, 1, 1 << 20);
    long steps = number_argument(argc, argv, 2, 1000, 0, 1L << 40);

    weft_team *world;
    check(weft_join(NULL, &world));
    int rank = weft_rank(world);
    int busy = (size_t)weft_size(world) < side ? weft_size(world) : (int)side;

    if (rank < busy) {
        size_t rows = first_row(rank + 1, busy, side) - first_row(rank, busy, side);
        struct strip strip = strip_make(rows, side, rank == 0);
        weft_peer *above = rank > 0 ? weft_team_peer(world, rank - 1) : NULL;
        weft_peer *below = rank < busy - 1 ? weft_team_peer(world, rank + 1) : NULL;
        for (long i = 0; i < steps; i++)
            step(&strip, weft_team_worker(world), above, below);

        if (rank == 0)
            compare(world, &strip, busy, side, steps);
        else
            check(weft_send(weft_team_peer(world, 0), row(&strip, 1),
                            rows * strip.width * sizeof(double), RESULT, NULL));
        strip_free(&strip);
    }
    weft_leave(world);
    return 0;
}
