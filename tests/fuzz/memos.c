/* The out-of-band messages that a link over a NIC reads from its socket, in its set-up and once it
 * is open. The service has no thread here: the target runs its watches and its ticks, and says when
 * time is up.
 *
 * An input is a byte of options, and then steps: a byte for the kind, and a piece. */
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "cm/state.h"
#include "fuzz/fake_nic.h"

enum { RDMA = TRANSPORT_VERBS | TRANSPORT_FABRIC };
enum { ACTIVE_SIDE = 1, NO_TCP = 2, FIRST_IS_DOWN = 4, OWNER_AWAY = 8 };
/* A out-of-band message's piece is filled up with zeros, and other bytes go as they are. */
enum step { STEP_MEMO, STEP_BYTES, STEP_PACKET, STEP_TIME_UP, STEP_SEND, STEP_CLOSE, STEPS };

static unsigned options;
static struct cm cm;
static struct poll_set poll_set;
static struct nic_devices devices;
static struct nic_links links;
static int far_end;
static struct link *owned;
static bool announced, opened, ended;

static bool on_linked(void *owner, struct link *link) {
    (void)owner;
    assert_in_range(link->device_count, 1, devices.count);
    owned = link;
    return opened = true;
}

static void on_frame(struct link *link, const void *bytes, size_t size) {
    assert_true(link == owned && !ended);
    touch(bytes, size);
}

static void on_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                    size_t size) {
    (void)id, (void)offset;
    on_frame(link, bytes, size);
}

static void on_ended(struct link *link, weft_status status, const char *why) {
    assert_true(link == owned && !ended && status < WEFT_OK);
    assert_in_range(strlen(why), 1, NIC_WHY_MAX - 1);
    ended = true;
}

/* NULL once it is freed. */
static struct nic_link *the_link(void) {
    return list_empty(&links.all) ? NULL : CONTAINER_OF(links.all.next, struct nic_link, node);
}

static void async_progress(bool time_is_up) {
    struct nic_link *link = the_link();
    struct epoll_event event;
    if (link && link->due != NEVER)
        link->due = time_is_up ? 0 : NEVER - 1;
    if (epoll_wait(cm.loop.epoll_fd, &event, 1, 0) == 1)
        ((struct watch *)event.data.ptr)->ready(event.data.ptr);
    rdma_transport.async_progress(&links.iface, clock_now());
    struct oob_message oob_message;
    for (ssize_t got; (got = recv(far_end, &oob_message, sizeof oob_message, 0)) > 0;) {
        assert_true(got == sizeof oob_message && oob_message.size <= NIC_NAME_MAX);
        assert_in_range(oob_message.kind, OOB_DEVICES, OOB_LEAVING);
    }
}

static void close_owned(bool goodbye) {
    if (owned)
        owned->ops->close(owned, goodbye);
    owned = NULL;
}

static void attend(void) {
    for (struct event *event; (event = cm_worker_next_event(poll_set.transports.cm_worker));
         event_free(event)) {
        assert_true(event->kind == EVENT_CONNECTED && !announced);
        announced = true;
        if (rdma_transport.open_link(&links.iface, event->connection) != WEFT_OK) {
            assert_true(*weft_last_error());
            cm_worker_hang_up(poll_set.transports.cm_worker, event->connection);
        }
    }
    while (nic_poll(&links.iface))
        continue;
    if (ended)
        close_owned(false);
}

static void take_step(enum step step, struct cursor piece) {
    struct nic_link *link = the_link();
    if (step == STEP_MEMO) {
        struct oob_message oob_message = {0};
        cursor_read(&piece, &oob_message, min_u64(piece.left, sizeof oob_message));
        (void)send(far_end, &oob_message, sizeof oob_message, MSG_NOSIGNAL);
    } else if (step == STEP_BYTES) {
        (void)send(far_end, piece.at, piece.left, MSG_NOSIGNAL);
    } else if (step == STEP_PACKET && link && link->path) {
        fake_nic_deliver(link, piece, false, true);
    } else if (step == STEP_SEND && owned) {
        owned->ops->send(owned, 1, 2, piece.at, piece.left);
    } else if (step == STEP_CLOSE) {
        close_owned(piece.left);
    }
    async_progress(step == STEP_TIME_UP);
    if (!(options & OWNER_AWAY))
        attend();
}

static void open_world(void) {
    static const struct transport_sink sink = {
        .linked = on_linked, .frame = on_frame, .body = on_body, .ended = on_ended};
    static const struct settings settings = {.connect_ns = 3600 * SECOND,
                                             .linger_ns = 3600 * SECOND};
    static struct nic_device down = {.driver = &fake_driver};
    static struct nic_device up[] = {{&fake_driver, .name = "first"},
                                     {&fake_driver, .name = "next", .subnet = 1}};
    static struct transport_context transports = {.usable = RDMA | TRANSPORT_TCP};
    struct handshake handshake;
    int ends[2];
    assert_ok(noise_setup());
    cm = (struct cm){.loop = {.lock = PTHREAD_MUTEX_INITIALIZER,
                              .epoll_fd = epoll_create1(EPOLL_CLOEXEC),
                              .poke_fd = -1},
                     .settings = &settings,
                     .transports = &transports};
    devices = (struct nic_devices){2, .all = {options & FIRST_IS_DOWN ? &down : &up[0], &up[1]}};
    poll_set = (struct poll_set){.transports.sink = &sink, .settings = &settings, .wake_fd = -1};
    announced = opened = ended = false;
    struct cm_worker_args args = {.attention = &poll_set.attention, .wake_fd = -1};
    assert_ok(
        cm_worker_open(&cm, &args, &poll_set.transports.cm_worker, &poll_set.transports.address));
    links = (struct nic_links){.iface = {.poll_set = &poll_set, .bits = RDMA}};
    assert_ok(rdma_transport.open(&links.iface, &devices, NULL));
    sockets_open(ends);
    far_end = ends[1];
    handshake_begin(&handshake, ends[0], false);
    struct conn_message peer = {.address = address_simulated(5, 0),
                                .transports = options & NO_TCP ? RDMA : RDMA | TRANSPORT_TCP};
    union ip ip = ip_loopback(AF_INET, 1);
    struct admission admission = {&handshake, .peer = &peer, .ip = &ip,
                                  .active = options & ACTIVE_SIDE, .trusted = true};
    assert_int_equal(cm_worker_admit(poll_set.transports.cm_worker, &admission), ends[0]);
    handshake_end(&handshake);
    async_progress(false);
}

/* Whatever came before, the end of the socket ends the link, and the owner hears of it. */
static void close_world(void) {
    shutdown(far_end, SHUT_WR);
    for (int turn = 0; turn < 3; turn++) {
        async_progress(turn > 0);
        attend();
    }
    assert_true(announced && !owned && !the_link());
    cm_worker_close(poll_set.transports.cm_worker);
    rdma_transport.close(&links.iface);
    map_free(&cm.cm_workers);
    map_free(&cm.sessions);
    close(cm.loop.epoll_fd);
    close(far_end);
}

static void run(const uint8_t *bytes, size_t size) {
    struct cursor input = cursor_over(bytes, size);
    options = (unsigned)cursor_get(&input, 1);
    open_world();
    while (input.left) {
        enum step step = cursor_get(&input, 1) % STEPS;
        take_step(step, piece_get(&input));
    }
    close_world();
}

/* ---- Samples ---- */

static void put_step(struct cursor *out, enum step step, const void *bytes, size_t size) {
    cursor_put(out, step, 1);
    piece_put(out, bytes, size);
}

static void put_memo(struct cursor *out, struct oob_message oob_message) {
    put_step(out, STEP_MEMO, &oob_message, offsetof(struct oob_message, bytes) + 24);
}

/* `wait` is the step that ends the wait for the probe. */
static void put_attempt(struct cursor *out, enum step wait, bool fails) {
    put_memo(out, (struct oob_message){OOB_NAME, .size = 6, .value = 9, .bytes = "theirs"});
    put_memo(out, (struct oob_message){.kind = OOB_CONNECTED});
    put_step(out, wait, &(uint64_t){0}, 8);
    put_memo(out, (struct oob_message){OOB_PROBE_RESULT, fails, .bytes = "no packet gets through"});
}

static void put_ending(struct cursor *out, unsigned sample) {
    if (sample % 4 == 0) {
        put_memo(out, (struct oob_message){OOB_END, .value = 1});
    } else if (sample % 4 == 1) {
        put_step(out, STEP_CLOSE, "", 1);
        put_memo(out, (struct oob_message){OOB_CONFIRM, .value = 1});
    } else if (sample % 4 == 2) {
        put_memo(out, (struct oob_message){OOB_BROKEN, true, .bytes = "its cable is out"});
    } else { /* the socket ends inside an out-of-band message, whose kind must not count */
        put_step(out, STEP_BYTES, &(uint16_t){OOB_BROKEN}, 2);
    }
}

static void samples(sample_taker take) {
    static const uint8_t all[] = {0,          ACTIVE_SIDE,          FIRST_IS_DOWN, NO_TCP,
                                  OWNER_AWAY, NO_TCP | ACTIVE_SIDE, OWNER_AWAY,    FIRST_IS_DOWN};
    for (unsigned sample = 0; sample < COUNT_OF(all); sample++) {
        uint8_t input[INPUT_MAX] = {all[sample]};
        struct cursor out = cursor_over(input + 1, sizeof input - 1);
        put_memo(&out, (struct oob_message){OOB_DEVICES, .size = 32, .value = 2, .bytes[20] = 1});
        if (all[sample] & (FIRST_IS_DOWN | NO_TCP))
            put_attempt(&out, all[sample] & NO_TCP ? STEP_TIME_UP : STEP_PACKET, true);
        put_attempt(&out, STEP_PACKET, false);
        put_step(&out, STEP_SEND, "", 1);
        put_memo(&out, (struct oob_message){OOB_ASK, .value = 1});
        put_step(&out, STEP_PACKET, (uint64_t[]){0, RECORD(NIC_FRAME, 8), 1}, 24);
        put_ending(&out, sample);
        run(input, sizeof input - out.left);
        assert_true(opened);
        take(input, sizeof input - out.left);
    }
}

const struct target target_memos = {run, samples};
