/* Runs each 8-byte fast path 1,000 times, between two workers of one thread over shared memory, so
 * that no call ever waits. Under callgrind, count inside counted(), which the argument picks one
 * for. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#include <weft/weft.h>

enum { CALLS = 1000, WARM_UP = 3000, OPENING_CALLS = 16, TAG = 5, KEY = 1 };

static weft_worker *workers[2];
static weft_team *teams[2];
static weft_peer *others[2];
static uint64_t out = 7, in[2];

static _Atomic bool counting;

/* A poll just before a timer reads a second clock, and how many are just before one depends on the
 * machine. So the first clock stands at 0 during the count. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
int clock_gettime(clockid_t clock, struct timespec *now) {
    if (!counting || clock != CLOCK_MONOTONIC_COARSE)
        return (int)syscall(SYS_clock_gettime, clock, now);
    *now = (struct timespec){0};
    return 0;
}

static void check(weft_status status) {
    if (status >= WEFT_OK)
        return;
    fprintf(stderr, "%s\n", weft_last_error());
    exit(1);
}

static void finish(weft_op *op) {
    while (weft_test(op) == WEFT_PENDING)
        check(weft_progress(workers[0]) | weft_progress(workers[1]));
    check(weft_test(op));
}

static void open_pair(void) {
    weft_address addresses[2];
    weft_op ops[2] = {0};
    for (int side = 0; side < 2; side++) {
        weft_context *context;
        check(weft_context_open(NULL, &context));
        check(weft_worker_open(context, NULL, &workers[side]));
        check(weft_worker_address(workers[side], &addresses[side]));
    }
    for (int side = 0; side < 2; side++) {
        check(weft_team_open(workers[side],
                             WEFT_ARGS(weft_team_args, .members = 2, .addresses = addresses),
                             &teams[side], NULL));
        others[side] = weft_team_peer(teams[side], !side);
    }
    for (int call = 0; call < OPENING_CALLS; call++) {
        for (int side = 0; side < 2; side++)
            check(weft_allreduce(teams[side], &out, &in[side], 1, WEFT_U64, WEFT_SUM, &ops[side]));
        finish(&ops[0]);
        finish(&ops[1]);
    }
}

static weft_status send_one(void) {
    return weft_send(others[0], &out, sizeof out, TAG, NULL);
}

static weft_status receive_one(void) {
    return weft_recv(workers[1], others[1], in, sizeof *in, TAG, NULL);
}

static weft_status poll_once(void) {
    return weft_progress(workers[1]);
}

static void handle(void *user, weft_message *message, const weft_envelope *envelope) {
    memcpy(user, envelope->body, sizeof *in);
    weft_message_release(message);
}

static weft_status reduce_one(void) {
    return weft_allreduce(teams[0], &out, in, 1, WEFT_U64, WEFT_SUM, NULL);
}

static weft_status put_one(void) {
    return weft_put(others[0], &out, sizeof out, KEY, 0, NULL);
}

static weft_status get_one(void) {
    return weft_get(others[0], in, sizeof *in, KEY, 0, NULL);
}

static weft_status fetch_add_one(void) {
    return weft_atomic(others[0], WEFT_ATOMIC_ADD, 1, in, KEY, 0, NULL);
}

static __attribute__((noinline)) weft_status counted(weft_status (*call)(void)) {
    weft_status status = call();
    __asm__ volatile(""); /* no tail call, after which callgrind would stop counting */
    return status;
}

static void run(weft_status (*call)(void), const char *name, const char *wanted) {
    check(wanted && strcmp(name, wanted) == 0 ? counted(call) : call());
}

int main(int argc, char **argv) {
    open_pair();
    check(weft_am_handle(workers[1], TAG, handle, in));
    for (int turn = 0; turn < WARM_UP + CALLS; turn++) {
        const char *wanted = turn >= WARM_UP && argc > 1 ? argv[1] : NULL;
        counting = wanted != NULL;
        run(send_one, "send", wanted);
        run(receive_one, "receive", wanted);
        run(poll_once, "poll", wanted);
        check(weft_am_send(others[0], TAG, &out, sizeof out, NULL));
        run(poll_once, "handler", wanted);
        weft_op op = {0};
        check(weft_allreduce(teams[1], &out, &in[1], 1, WEFT_U64, WEFT_SUM, &op));
        run(reduce_one, "allreduce", wanted);
        finish(&op);
        weft_progress(workers[0]);
    }
    if (in[0] != 2 * out)
        return 1;
    weft_region *region;
    check(weft_region_open(weft_worker_context(workers[1]),
                           WEFT_ARGS(weft_region_args, WEFT_ALLOCATE | WEFT_CHOSEN_KEY,
                                     .length = sizeof out, .key = KEY),
                           &region));
    for (int turn = 0; turn < WARM_UP + CALLS; turn++) {
        const char *wanted = turn >= WARM_UP && argc > 1 ? argv[1] : NULL;
        counting = wanted != NULL;
        run(put_one, "put", wanted);
        run(fetch_add_one, "fetch-add", wanted);
        run(get_one, "get", wanted);
        weft_progress(workers[0]);
    }
    return in[0] != out + 1;
}
