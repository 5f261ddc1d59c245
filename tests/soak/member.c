/* A member keeps a few exchanges going with whoever sits in the other seats, and serves theirs. No
 * op has a deadline, and every byte that arrives is checked. */
#include "soak/member.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

enum { EXCHANGES = 4, OPS = 4, SIZE_BITS = 20, SLICE = 128 << 10, LIVES_APART = 2, KEY = 1 };
enum { SUMS_MAX = 40000 };

#define PAUSE 0.02 /* seconds from the start of one exchange to that of the next */

struct exchange {
    enum kind kind;
    weft_peer *peer;
    weft_op ops[OPS];
    int op_count; /* 0 while it is free */
    bool connecting, must_work;
    uint64_t seed, size, old;
    double began;
    uint8_t out[1 << SIZE_BITS], in[1 << SIZE_BITS];
};

/* Another's request, which is answered with the next seed's pattern. */
struct request {
    weft_op op;
    weft_peer *peer;
    enum kind kind;
    uint64_t seed, size;
    uint8_t bytes[];
};

static struct table *table;
static int me;
static weft_worker *worker;
static uint64_t first_slice;
static struct exchange exchanges[EXCHANGES];

static struct {
    weft_team *team;
    weft_op op;
    uint64_t epoch, round, count;
    bool running, failed;
    double began;
    int32_t in[SUMS_MAX], out[SUMS_MAX];
} sums;

/* Whether it succeeded. What is no effect of a death or a goodbye fails the test. */
static bool succeeded(const weft_op *op, bool must_work) {
    weft_status status = weft_test(op);
    bool by_an_end = status == WEFT_ERR_PEER_LOST || status == WEFT_ERR_PEER_CLOSED ||
                     status == WEFT_ERR_UNREACHABLE || status == WEFT_ERR_CLOSED ||
                     status == WEFT_ERR_CANCELLED;
    if (status != WEFT_OK && ((must_work && !table->ending) || !by_an_end))
        test_fail("seat %d: %s: %s", me, weft_status_name(status), weft_op_error(op));
    return status == WEFT_OK;
}

static void check_age(double began, enum kind kind) {
    if (now_seconds() - began > HANG_SECONDS)
        test_fail("seat %d: an exchange of kind %d hangs", me, kind);
}

/* ---- Serving ---- */

static void end_request(weft_op *op) {
    struct request *request = op->user;
    succeeded(op, false);
    weft_peer_release(request->peer);
    free(request);
}

static void answer(struct request *request) {
    weft_op *op = &request->op;
    op->callback = end_request;
    pattern_fill(request->bytes, request->size, request->seed + 1);
    if ((request->kind == KIND_STREAM
             ? weft_stream_send(request->peer, request->bytes, request->size, op)
             : weft_send(request->peer, request->bytes, request->size, request->seed, op)) !=
        WEFT_PENDING)
        end_request(op);
}

static void on_body(weft_op *op) {
    struct request *request = op->user;
    if (!succeeded(op, false)) {
        end_request(op);
        return;
    }
    assert_pattern(request->bytes, request->size, request->seed);
    answer(request);
}

/* A request for a stream has no body, so that those are answered in order. */
static void on_request(void *user, weft_message *message, const weft_envelope *envelope) {
    (void)user;
    uint64_t size;
    assert_int_equal(envelope->header_length, sizeof size);
    memcpy(&size, envelope->header, sizeof size);
    struct request *request = malloc(sizeof *request + size);
    assert_non_null(request);
    *request = (struct request){.op = {.callback = on_body, .user = request},
                                .peer = weft_peer_retain(envelope->source),
                                .kind = (enum kind)envelope->tag,
                                .seed = envelope->data,
                                .size = size};
    if (request->kind == KIND_STREAM) {
        weft_message_release(message);
        answer(request);
    } else if (weft_message_recv(message, &(weft_buffer){.base = request->bytes, .length = size},
                                 &request->op) != WEFT_PENDING) {
        on_body(&request->op);
    }
}

static void on_visitor_gone(weft_op *op) {
    weft_peer_release(op->user);
    free(op);
}

static void on_visitor(void *user, weft_request *request, const weft_request_info *info) {
    (void)user, (void)info;
    weft_peer *peer;
    if (weft_accept(worker, request, NULL, 0, &peer) != WEFT_OK)
        return;
    weft_op *op = malloc(sizeof *op);
    assert_non_null(op);
    *op = (weft_op){.callback = on_visitor_gone, .user = peer};
    if (weft_peer_watch(peer, op) != WEFT_PENDING)
        on_visitor_gone(op);
}

/* ---- Asking ---- */

/* The op holds the result, whatever the call returns. */
static void post(weft_status status) {
    assert_int_not_equal(status, WEFT_ERR_INVALID);
}

static weft_op *next_op(struct exchange *exchange) {
    return &exchange->ops[exchange->op_count++];
}

static void ask(struct exchange *it) {
    bool stream = it->kind == KIND_STREAM;
    post(stream ? weft_stream_recv(it->peer, it->in, it->size, next_op(it))
                : weft_recv(worker, it->peer, it->in, it->size, it->seed, next_op(it)));
    post(weft_am_send_with(it->peer,
                           WEFT_ARGS(weft_send_args, .flags = WEFT_HAS_DATA, .data = it->seed,
                                     .tag = stream ? KIND_STREAM : KIND_TAGGED, .header = &it->size,
                                     .header_length = sizeof it->size,
                                     .buffer = {.base = it->out, .length = stream ? 0 : it->size}),
                           next_op(it)));
}

static void access_slice(struct exchange *it) {
    uint64_t offset = (first_slice + (uint64_t)(it - exchanges)) * SLICE;
    post(weft_put(it->peer, it->out, it->size, KEY, offset, next_op(it)));
    post(weft_fence(worker, it->peer));
    post(weft_atomic(it->peer, WEFT_ATOMIC_OR, 0, &it->old, KEY, offset, next_op(it)));
    post(weft_flush(worker, it->peer, next_op(it)));
}

static void begin(struct exchange *it, uint64_t epoch) {
    int seat = (me + 1 + (int)random_below(SEATS - 1)) % SEATS;
    it->kind = random_below(20) ? random_below(KIND_VISIT) : KIND_VISIT;
    it->seed = random_u64();
    it->size = 8 + random_below(((uint64_t)16 << random_below(SIZE_BITS - 3)) - 8);
    it->size = it->kind == KIND_ACCESS ? min_u64(it->size, SLICE) : it->size;
    it->began = now_seconds();
    it->connecting = it->kind == KIND_VISIT;
    it->must_work = it->connecting || (me < STEADY && seat < STEADY);
    pattern_fill(it->out, it->size, it->seed);
    if (it->connecting) {
        post(weft_connect_with(worker,
                               WEFT_ARGS(weft_connect_args, .flags = WEFT_KEYLESS | WEFT_ANONYMOUS,
                                         .host = "127.0.0.1",
                                         .port = (uint16_t)table->seats[!me].port),
                               &it->peer, next_op(it)));
        return;
    }
    assert_ok(weft_peer_open(worker, &table->addresses[epoch % EPOCHS_KEPT][seat],
                             sizeof(weft_address), &it->peer));
    if (it->kind == KIND_ACCESS)
        access_slice(it);
    else
        ask(it);
    if (!it->must_work && !random_below(400))
        weft_peer_close(it->peer);
}

static void advance(struct exchange *it) {
    bool worked = true;
    int op_count = it->op_count;
    check_age(it->began, it->kind);
    for (int i = 0; i < op_count; i++)
        if (weft_test(&it->ops[i]) == WEFT_PENDING)
            return;
    while (it->op_count)
        worked &= succeeded(&it->ops[--it->op_count], it->must_work);
    if (worked && it->connecting) {
        it->connecting = false;
        ask(it);
        return;
    }
    if (worked && it->kind == KIND_ACCESS && op_count > 1) {
        assert_pattern(&it->old, sizeof it->old, it->seed);
        post(weft_get(it->peer, it->in, it->size, KEY,
                      (first_slice + (uint64_t)(it - exchanges)) * SLICE, next_op(it)));
        return;
    }
    if (worked) {
        assert_pattern(it->in, it->size, it->seed + (it->kind != KIND_ACCESS));
        table->bytes += it->kind == KIND_STREAM ? it->size : 2 * it->size;
    }
    ++*(worked ? &table->done[it->kind] : &table->failed);
    if (it->kind == KIND_VISIT)
        weft_peer_close(it->peer);
    weft_peer_release(it->peer);
    it->peer = NULL;
}

/* ---- A team for each epoch ---- */

static void advance_sums(uint64_t epoch, bool may_begin) {
    if (epoch != sums.epoch) {
        weft_team_close(sums.team);
        sums.team = NULL;
    }
    if (sums.running && weft_test(&sums.op) == WEFT_PENDING) {
        check_age(sums.began, KIND_ALLREDUCE);
        return;
    }
    if (sums.running && !(sums.failed = !succeeded(&sums.op, false))) {
        for (uint64_t i = 0; i < sums.count; i++)
            if (sums.out[i] != (int32_t)((i + sums.round) * SEATS * (SEATS - 1) / 2))
                test_fail("seat %d: element %d of a sum is wrong", me, (int)i);
        table->done[KIND_ALLREDUCE]++;
    }
    sums.running = false;
    if (!sums.team) {
        sums.epoch = epoch;
        sums.round = sums.failed = 0;
        assert_ok(weft_team_open(worker,
                                 WEFT_ARGS(weft_team_args, .flags = WEFT_UNIQUE_ID, .id = epoch,
                                           .members = SEATS,
                                           .addresses = table->addresses[epoch % EPOCHS_KEPT]),
                                 &sums.team, NULL));
    }
    if (sums.failed || !may_begin)
        return;
    uint64_t draw = hash_u64(epoch << 32 | ++sums.round);
    sums.count = 1 + (draw % SUMS_MAX >> (draw >> 60));
    for (uint64_t i = 0; i < sums.count; i++)
        sums.in[i] = (int32_t)(i + sums.round) * me;
    sums.running = true;
    sums.began = now_seconds();
    post(weft_allreduce(sums.team, sums.in, sums.out, sums.count, WEFT_I32, WEFT_SUM, &sums.op));
}

/* ---- A life ---- */

static void note_usage(struct seat *seat) {
    int64_t *least = seat->least[table->period];
    for (int what = 0; what < USAGES; what++) {
        int64_t usage = usage_of(what);
        if (!least[what] || usage < least[what])
            least[what] = usage;
    }
}

/* It sleeps as an event loop does, since a wait would spin first. */
static void rest(double seconds) {
    if (!weft_progress(worker) && weft_worker_arm(worker) == WEFT_OK)
        poll(&(struct pollfd){weft_worker_fd(worker), POLLIN, 0}, 1, (int)(seconds * 1000) + 1);
}

static void live(struct seat *seat) {
    uint64_t born = table->epoch;
    seat->ready = true;
    for (double due = 0, noted = 0; !seat->asked_to_leave; seat->turns++) {
        uint64_t epoch = table->epoch;
        double now = now_seconds();
        bool may_begin = epoch > born && now >= due;
        if (now >= due)
            due = now + PAUSE;
        if (epoch > born)
            advance_sums(epoch, may_begin && !random_below(3));
        for (struct exchange *it = exchanges; it < exchanges + EXCHANGES; it++) {
            if (it->op_count) {
                advance(it);
            } else if (may_begin) {
                begin(it, epoch);
                may_begin = false;
            }
        }
        if (me < STEADY && now > noted + 0.25) {
            note_usage(seat);
            noted = now;
        }
        rest(due - now);
    }
}

void member_run(struct table *shared, int seat, uint64_t life) {
    static const char *const choices[][3] = {{"WEFT_TRANSPORTS=shm,tcp"},
                                             {"WEFT_TRANSPORTS=shm,tcp", "WEFT_SHM_COPY=pipeline"},
                                             {"WEFT_TRANSPORTS=shm,tcp", "WEFT_CMA=off"},
                                             {"WEFT_TRANSPORTS=tcp"}};
    weft_context *context;
    weft_region *region;
    weft_listener *listener = NULL;
    table = shared;
    me = seat;
    random_seed(test_seed() << 32 | (life * SEATS + (uint64_t)me));
    /* What a killed process had put may land after its successor has begun. */
    first_slice = ((uint64_t)me * LIVES_APART + life % LIVES_APART) * EXCHANGES;
    const char *const *settings = choices[me < STEADY ? 0 : random_below(COUNT_OF(choices))];
    assert_ok(weft_context_open(WEFT_ARGS(weft_context_args, .settings = settings), &context));
    assert_ok(weft_worker_open(context, NULL, &worker));
    assert_ok(
        weft_region_open(context,
                         WEFT_ARGS(weft_region_args, .flags = WEFT_ALLOCATE | WEFT_CHOSEN_KEY,
                                   .key = KEY, .length = SEATS * LIVES_APART * EXCHANGES * SLICE),
                         &region));
    assert_ok(weft_am_handle(worker, KIND_TAGGED, on_request, NULL));
    assert_ok(weft_am_handle(worker, KIND_STREAM, on_request, NULL));
    if (me < STEADY) {
        memset(exchanges, 0, sizeof exchanges); /* resident from the start */
        assert_ok(weft_listen(worker,
                              WEFT_ARGS(weft_listen_args, .flags = WEFT_KEYLESS,
                                        .host = "127.0.0.1", .handler = on_visitor),
                              &listener));
        table->seats[me].port = weft_listener_port(listener);
    }
    assert_ok(weft_worker_address(worker, &table->seats[me].address));
    live(&table->seats[me]);
    weft_listener_close(listener);
    weft_team_close(sums.team);
    weft_worker_close(worker);
    for (struct exchange *it = exchanges; it < exchanges + EXCHANGES; it++) {
        while (it->op_count)
            assert_int_not_equal(weft_test(&it->ops[--it->op_count]), WEFT_PENDING);
        weft_peer_release(it->peer);
    }
    weft_region_close(region);
    weft_context_close(context);
}
