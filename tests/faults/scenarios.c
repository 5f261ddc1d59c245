/* Two contexts in one process, driven by one thread, so that a fault can strike either side. No op
 * has a deadline: a scenario hangs unless all its ops succeed, or one of them fails. */
#include "faults/scenarios.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>
#include <weft/weft.h>

#include "cm/ip.h"

enum { LARGE = 100000, SMALL = 64 };

static struct side {
    weft_context *context;
    weft_worker *worker;
    weft_peer *peer;
    weft_team *teams[3];
    uint8_t out[LARGE], in[LARGE];
} sides[2];

static weft_address addresses[2];
static weft_op ops[4];
static size_t op_count;

static void put_file(const char *path, const char *text) {
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
}

/* A side that waits in vain for the other is to give up soon, but a rehearsal must not. */
static void prepare(void) {
    setenv("WEFT_LOG", "off", 0);
    if (faults_planned(FAULT_LASTING))
        setenv("WEFT_CONNECT_TIMEOUT", "50ms", 1);
    if (faults_planned(FAULT_ONCE)) {
        setenv("WEFT_KEEPALIVE", "1s", 1);
        setenv("WEFT_JOIN_TIMEOUT", "200ms", 1);
    }
}

static void open_sides(void) {
    char transports[32];
    prepare();
    snprintf(transports, sizeof transports, "WEFT_TRANSPORTS=%s", test_variant());
    const char *const settings[] = {transports, NULL};
    for (int i = 0; i < 2; i++) {
        struct side *side = &sides[i];
        *side = (struct side){0};
        pattern_fill(side->out, LARGE, (uint64_t)i);
        assert_ok(
            weft_context_open(WEFT_ARGS(weft_context_args, .settings = settings), &side->context));
        assert_ok(weft_worker_open(side->context, NULL, &side->worker));
        assert_ok(weft_worker_address(side->worker, &addresses[i]));
    }
}

static void close_sides(void) {
    for (struct side *side = sides; side < sides + 2; side++) {
        for (size_t i = 0; i < COUNT_OF(side->teams); i++)
            weft_team_close(side->teams[i]);
        weft_peer_release(side->peer);
        weft_worker_close(side->worker);
        weft_context_close(side->context);
    }
    while (op_count)
        assert_int_not_equal(weft_test(&ops[--op_count]), WEFT_PENDING);
}

static weft_op *next_op(void) {
    ops[op_count] = (weft_op){0};
    return &ops[op_count++];
}

static bool ops_worked(void) {
    for (;;) {
        size_t pending = 0;
        for (size_t i = 0; i < op_count; i++) {
            weft_status status = weft_test(&ops[i]);
            if (!check_worked(status, weft_op_error(&ops[i]), "an op"))
                return false;
            pending += status == WEFT_PENDING;
        }
        if (!pending)
            break;
        int work = weft_progress(sides[0].worker);
        if (!(work + weft_progress(sides[1].worker)))
            usleep(50);
    }
    op_count = 0;
    return true;
}

static bool peers_opened(void) {
    return worked(weft_peer_open(sides[0].worker, &addresses[1], 64, &sides[0].peer)) &&
           worked(weft_peer_open(sides[1].worker, &addresses[0], 64, &sides[1].peer));
}

static bool exchanged(uint64_t size) {
    for (struct side *side = sides; side < sides + 2; side++)
        if (!worked(weft_send(side->peer, side->out, size, 0, next_op())) ||
            !worked(weft_recv(side->worker, side->peer, side->in, size, 0, next_op())))
            return false;
    if (!ops_worked())
        return false;
    assert_pattern(sides[0].in, size, 1);
    assert_pattern(sides[1].in, size, 0);
    return true;
}

/* ---- Contexts, workers and peers ---- */

void live_context_and_workers(void) {
    weft_context *context = NULL;
    weft_worker *workers[2] = {NULL};
    prepare();
    put_file("weft.ini", "interfaces = lo\nadvertise = 127.0.0.1\n");
    faults_begin();
    if (worked(weft_context_open(WEFT_ARGS(weft_context_args, .settings_file = "weft.ini"),
                                 &context)) &&
        worked(weft_worker_open(context, NULL, &workers[0])))
        worked(weft_worker_open(context, WEFT_ARGS(weft_worker_args, .flags = WEFT_PROGRESS_THREAD),
                                &workers[1]));
    weft_worker_close(workers[0]);
    weft_context_close(context);
    weft_worker_close(workers[1]);
}

void live_peers(void) {
    open_sides();
    faults_begin();
    if (peers_opened() && exchanged(SMALL))
        exchanged(LARGE);
    close_sides();
}

/* ---- Listeners ---- */

static void accept_client(void *user, weft_request *request, const weft_request_info *info) {
    (void)user, (void)info;
    weft_peer_release(sides[0].peer);
    sides[0].peer = NULL;
    worked(weft_accept(sides[0].worker, request, "yes", 3, &sides[0].peer));
}

void live_listener(void) {
    weft_listener *listener = NULL;
    open_sides();
    unlink("weft/key");
    faults_begin();
    if (worked(
            weft_listen(sides[0].worker,
                        WEFT_ARGS(weft_listen_args, .host = "127.0.0.1", .handler = accept_client),
                        &listener)) &&
        worked(weft_connect(sides[1].worker, "localhost", (uint16_t)weft_listener_port(listener),
                            &sides[1].peer, next_op())) &&
        ops_worked())
        exchanged(SMALL);
    weft_listener_close(listener);
    close_sides();
}

/* ---- Regions ---- */

static bool accessed(const weft_region *region) {
    struct side *side = &sides[1];
    uint64_t key = weft_region_key(region);
    if (!worked(weft_put(side->peer, side->out, LARGE, key, 0, next_op())) ||
        !worked(weft_flush(side->worker, NULL, next_op())) || !ops_worked() ||
        !worked(weft_get(side->peer, side->in, LARGE, key, 0, next_op())) || !ops_worked())
        return false;
    assert_pattern(weft_region_base(region), LARGE, 1);
    assert_pattern(side->in, LARGE, 1);
    return true;
}

void live_regions(void) {
    const weft_region_args *args[] = {
        WEFT_ARGS(weft_region_args, .flags = WEFT_ALLOCATE, .length = LARGE),
        WEFT_ARGS(weft_region_args, .base = sides[0].in, .length = LARGE)};
    weft_region *regions[2] = {NULL};
    open_sides();
    if (peers_opened() && exchanged(SMALL)) {
        faults_begin();
        for (int i = 0; i < 2; i++)
            if (!worked(weft_region_open(sides[0].context, args[i], &regions[i])) ||
                !accessed(regions[i]))
                break;
    }
    weft_region_close(regions[0]);
    close_sides();
    weft_region_close(regions[1]);
}

/* ---- Teams ---- */

static bool summed(size_t team) {
    static const int32_t terms[2] = {20, 22};
    static int32_t sums[2];
    for (int i = 0; i < 2; i++) {
        sums[i] = 0;
        if (!worked(weft_allreduce(sides[i].teams[team], &terms[i], &sums[i], 1, WEFT_I32, WEFT_SUM,
                                   next_op())))
            return false;
    }
    if (!ops_worked())
        return false;
    assert_true(sums[0] == 42 && sums[1] == 42);
    return true;
}

/* The first from addresses, the second by a split, and the third by a shrink. */
static bool teams_made(size_t team) {
    const weft_team_args *args = WEFT_ARGS(weft_team_args, .members = 2, .addresses = addresses);
    for (struct side *side = sides; side < sides + 2; side++) {
        weft_team **made = &side->teams[team];
        if (!worked(team == 0   ? weft_team_open(side->worker, args, made, next_op())
                    : team == 1 ? weft_team_split(side->teams[0], 0, 0, made, next_op())
                                : weft_team_shrink(side->teams[1], made, next_op())))
            return false;
    }
    return ops_worked();
}

void live_teams(void) {
    open_sides();
    if (peers_opened() && exchanged(SMALL)) {
        faults_begin();
        for (size_t team = 0; team < COUNT_OF(sides->teams); team++)
            if (!teams_made(team) || !summed(team))
                break;
    }
    close_sides();
}

/* ---- Joining ---- */

static void *join_and_leave(void *settings) {
    weft_team *world = NULL;
    if (worked(weft_join(WEFT_ARGS(weft_join_args,
                                   .context = WEFT_ARGS(weft_context_args, .settings = settings)),
                         &world)))
        assert_true(weft_rank(world) < weft_size(world));
    weft_leave(world);
    return NULL;
}

static void prepare_join(void) {
    prepare();
    put_file("tuning", "weft-tuning 1\nscan any any any ring\n");
    setenv("WEFT_TUNING", "tuning", 1);
    setenv("WEFT_TRANSPORTS", "shm,tcp", 1);
}

void live_alone(void) {
    prepare_join();
    faults_begin();
    join_and_leave(NULL);
}

static pthread_barrier_t start;

static void *join_as_guest(void *unused) {
    (void)unused;
    pthread_barrier_wait(&start);
    return join_and_leave((const char *[]){"WEFT_RANK=1", NULL});
}

void live_meeting(void) {
    char place[IP_TEXT_MAX];
    pthread_t guest;
    union ip ip = ip_loopback(AF_INET, 0);
    int holder = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_int_equal(setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)), 0);
    assert_int_equal(bind(holder, &ip.any, sizeof ip.v4), 0);
    assert_int_equal(getsockname(holder, &ip.any, &(socklen_t){sizeof ip}), 0);
    prepare_join();
    setenv("WEFT_MEET", ip_text(&ip, place), 1);
    setenv("WEFT_KEY", "the key of the test's job", 1);
    setenv("WEFT_SIZE", "2", 1);
    pthread_barrier_init(&start, NULL, 2);
    assert_int_equal(pthread_create(&guest, NULL, join_as_guest, NULL), 0);
    faults_begin();
    pthread_barrier_wait(&start);
    join_and_leave((const char *[]){"WEFT_RANK=0", NULL});
    pthread_join(guest, NULL);
    close(holder);
}
