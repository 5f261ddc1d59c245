/* The one suite that every transport passes: the contract of transport/link.h. A connects to B.
 * On "self" they are the same side. */
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "cm/address.h"
#include "cm/cm.h"
#include "sim/sim.h"
#include "support/paths.h"
#include "support/ranks.h"
#include "transport/adapters.h"
#include "transport/poll_set.h"
#include "transport/tcp/tcp.h"

static const char *const all[] = {"self", "shm",         "tcp",      "tcp-encrypted",
                                  "sim",  "verbs-model", "verbs-odd"};
static const char *const between_two[] = {"shm", "tcp",         "tcp-encrypted",
                                          "sim", "verbs-model", "verbs-odd"};
static const char *const between_processes[] = {"shm", "tcp", "tcp-encrypted"};
static const char *const with_cma[] = {"shm", "sim"};
/* Such a test has "socket" in its name, so that TEST_NETWORK leaves it out. */
static const char *const only_tcp[] = {"tcp"};

enum { BODY_ID = 77, MOST_ITEMS = 1 << 22 };

/* Frames hold the pattern of their number, and have the size that frame_size() gives for it. */
struct side {
    struct settings settings;
    struct cm *cm;
    struct transport_set *transports;
    struct link *link;
    unsigned links_made;
    uint64_t frames_sent, frames;
    uint8_t *body;
    uint64_t body_bytes, body_bytes_at_last_frame, body_bytes_copied;
    bool places_bodies, refuses_links, echoes;
    weft_status ending, unreachable;
};

static struct sim *sim;
static uint64_t unknown_identity;
static struct side sides[2], *a = &sides[0], *b = &sides[1];
static size_t (*frame_size)(const struct link *link, uint64_t number);

static size_t mixed_size(const struct link *link, uint64_t number) {
    uint64_t random = hash_u64(number + test_seed());
    if (random % 16 == 0)
        return link->max_frame - random / 16 % 3;
    return 1 + random / 16 % (random % 16 == 1 ? link->max_frame : 200);
}

static size_t rising_size(const struct link *link, uint64_t number) {
    return 1 + number % link->max_frame;
}

/* From any place in a page, and most often from near its ends. The bytes are spoilt afterwards. */
static bool try_send_in_one(struct side *side, size_t size) {
    static _Alignas(4096) uint8_t pages[2 * 4096 + TCP_FRAME_MAX];
    uint64_t random = hash_u64(~side->frames_sent), words[2];
    uint8_t *frame = pages + (random % 4 ? 4096 - 128 + random / 4 % 256 : random / 4 % 4096);
    pattern_fill(frame, size, side->frames_sent);
    memcpy(words, frame, 16);
    bool sent = side->link->ops->send(side->link, words[0], words[1], frame + 16, size - 16);
    memset(frame, 0, size);
    side->frames_sent += sent;
    return sent;
}

static bool try_send(struct side *side) {
    size_t size = frame_size(side->link, side->frames_sent);
    if (size >= 16 && side->frames_sent % 2)
        return try_send_in_one(side, size);
    void *room = side->link->ops->reserve(side->link, size);
    if (!room)
        return false;
    assert_int_equal((uintptr_t)room % 8, 0);
    pattern_fill(room, size, side->frames_sent++);
    side->link->ops->commit(side->link, size);
    return true;
}

/* ---- The sink ---- */

static bool on_linked(void *owner, struct link *link) {
    struct side *side = owner;
    assert_null(side->link);
    side->links_made++;
    if (side->refuses_links)
        return false;
    side->link = link;
    link->owner = side;
    return true;
}

static void on_unreachable(void *owner, uint64_t identity, weft_status status, const char *why) {
    assert_int_equal(identity, unknown_identity);
    assert_true(status < 0 && why[0]);
    ((struct side *)owner)->unreachable = status;
}

static void on_ticket(struct link *link) {
    assert_int_equal(((struct side *)link->owner)->frames, 0);
}

static void on_frame(struct link *link, const void *bytes, size_t size) {
    struct side *side = link->owner;
    assert_ok(side->ending);
    assert_int_equal((uintptr_t)bytes % 8, 0);
    if (side->echoes && side->frames % 2 == 0)
        assert_true(try_send(side));
    assert_int_equal(size, frame_size(link, side->frames));
    assert_pattern(bytes, size, side->frames++);
    side->body_bytes_at_last_frame = side->body_bytes;
}

static void *on_place(struct link *link, uint64_t id, uint64_t offset, size_t size) {
    struct side *side = link->owner;
    assert_true(id == BODY_ID && size > 0);
    return side->places_bodies ? side->body + (uint32_t)offset : NULL;
}

/* Offsets start above 4 GiB, to show that all 64 bits travel. */
static void on_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                    size_t size) {
    struct side *side = link->owner;
    assert_int_equal(id, BODY_ID);
    assert_int_equal(offset, 4096 * MIB + side->body_bytes);
    side->body_bytes_copied += bytes == side->body + side->body_bytes ? 0 : size;
    memmove(side->body + side->body_bytes, bytes, size);
    side->body_bytes += size;
}

static void on_ended(struct link *link, weft_status status, const char *why) {
    struct side *side = link->owner;
    assert_ok(side->ending);
    assert_true(status < 0 && why);
    side->ending = status;
}

static void on_event(void *owner, struct event *event) {
    (void)owner;
    bool checkup = event->kind == EVENT_DEBUG_QUERY && event->fd < 0; /* a long test gets those */
    if (!checkup)
        test_fail("an event of kind %d that nobody asked for", event->kind);
}

static const struct transport_sink sink = {.linked = on_linked,
                                           .unreachable = on_unreachable,
                                           .ticket = on_ticket,
                                           .frame = on_frame,
                                           .place = on_place,
                                           .body = on_body,
                                           .ended = on_ended,
                                           .event = on_event};

/* ---- Sides ---- */

static bool variant_is(const char *name) {
    return strcmp(test_variant(), name) == 0;
}

static void side_open(struct side *side) {
    frame_size = mixed_size;
    if (sim) {
        side->transports = sim_net(sim, 0);
        sim_pause(side->transports, true);
    } else {
        const char *given[] = {test_format("WEFT_TRANSPORTS=%s", path_transport()),
                               variant_is("tcp-encrypted") ? "WEFT_ENCRYPT=on" : NULL, NULL};
        assert_ok(settings_load(&side->settings, variant_is("self") ? NULL : given, NULL));
        assert_ok(cm_open(&side->settings, &side->cm));
        assert_ok(poll_set_open(side->cm, &side->settings, &side->transports));
    }
    side->transports->sink = &sink;
    side->transports->owner = side;
}

static void link_close(struct side *side, bool goodbye) {
    if (side->link)
        side->link->ops->close(side->link, goodbye);
    side->link = NULL;
}

static void side_close(struct side *side) {
    link_close(side, true);
    if (!side->transports)
        return;
    side->transports->ops->close(side->transports);
    side->transports = NULL;
    if (!sim) {
        cm_close(side->cm);
        settings_free(&side->settings);
    }
}

static void pass_time(void) {
    if (sim)
        sim_run(sim, 10 * MICROSECOND);
    else
        usleep(20);
}

static void side_poll(struct side *side) {
    if (!side->transports->ops->poll(side->transports))
        pass_time();
}

static void poll_both(void) {
    if (!a->transports->ops->poll(a->transports))
        side_poll(b);
}

/* Polls as a waiting worker does, so that a missed wake-up hangs the test. */
static void side_wait(struct side *side) {
    if (!side->transports->ops->poll(side->transports) &&
        side->transports->ops->arm(side->transports, NEVER))
        side->transports->ops->sleep(side->transports);
}

static void connect_to(struct side *from, const weft_address *address) {
    assert_ok(from->transports->ops->connect(from->transports, address));
}

static void open_both(void) {
    static struct adapter plain, odd = {.ethernet = true, .inline_max = 1, .completions = 512};
    if (variant_is("verbs-model"))
        adapters_install(&plain, 1);
    if (variant_is("verbs-odd")) { /* little of everything, and packets out of order */
        adapters_install(&odd, 1);
        adapters_locked_limit = 1200 * KIB;
        adapters_swap_packets = true;
    }
    if (variant_is("sim"))
        sim = sim_open(&(struct sim_options){
            .seed = test_seed(), .jitter_ns = 5000, .piece = 9000, .cma_controls = true});
    side_open(a);
    if (variant_is("self"))
        b = a;
    else
        side_open(b);
}

static void connect_both(void) {
    open_both();
    connect_to(a, &b->transports->address);
    while (!a->link || !b->link)
        poll_both();
}

static void close_both(void) {
    link_close(b, true);
    side_close(a);
    side_close(b);
    if (sim)
        sim_close(sim);
}

static void fill_link(struct side *side) {
    while (try_send(side))
        assert_true(side->frames_sent < MOST_ITEMS);
}

/* ---- Connecting ---- */

TEST_EACH(both_ends_describe_the_same_link, all) {
    connect_both();
    assert_string_equal(a->link->ops->name, path_transport());
    assert_string_equal(b->link->ops->name, path_transport());
    assert_int_equal(a->link->identity, address_identity(&b->transports->address));
    assert_int_equal(b->link->identity, address_identity(&a->transports->address));
    assert_true(a->link->max_frame >= LINK_MIN_FRAME);
    assert_int_equal(a->link->max_frame, b->link->max_frame);
    assert_true(a->link->trusted && b->link->trusted);
    assert_true(a->link->where[0] && b->link->where[0]);
    close_both();
}

TEST_EACH(connects_from_both_sides_make_one_link, between_two) {
    open_both();
    connect_to(a, &b->transports->address);
    connect_to(b, &a->transports->address);
    while (!a->link || !b->link)
        poll_both();
    assert_true(try_send(a) && try_send(b));
    while (!a->frames || !b->frames)
        poll_both();
    assert_int_equal(a->links_made + b->links_made, 2);
    close_both();
}

TEST_EACH(connect_to_an_unknown_identity_fails_with_a_cause, between_two) {
    open_both();
    weft_address address = b->transports->address;
    address.bytes[ADDRESS_SERIAL_AT] ^= 1;
    unknown_identity = address_identity(&address);
    connect_to(a, &address);
    while (!a->unreachable)
        side_wait(a);
    assert_null(a->link);
    close_both();
}

TEST_EACH(refused_link_ends_at_the_other_side, between_two) {
    open_both();
    b->refuses_links = true;
    connect_to(a, &b->transports->address);
    while (!a->ending)
        poll_both();
    assert_int_equal(b->links_made, 1);
    close_both();
}

/* ---- Frames and bodies ---- */

static void exchange_frames(uint64_t count) {
    while (a->frames < count || b->frames < count) {
        struct side *side = random_below(2) ? a : b;
        for (uint64_t n = random_below(40); n > 0 && side->frames_sent < count; n--)
            try_send(side);
        poll_both();
    }
}

TEST_EACH(frames_of_every_small_size_arrive_whole, all) {
    connect_both();
    frame_size = rising_size;
    exchange_frames(1100);
    close_both();
}

TEST_EACH(mixed_frames_keep_their_order_in_both_directions, all) {
    connect_both();
    exchange_frames(4000);
    close_both();
}

TEST_EACH(sink_may_send_while_it_holds_a_frame, all) {
    connect_both();
    frame_size = rising_size;
    b->echoes = true;
    for (int i = 0; i < 20; i++)
        assert_true(try_send(a));
    while (a->frames < b->frames_sent || b->frames < a->frames_sent)
        poll_both();
    assert_true(b->frames_sent >= 10);
    close_both();
}

TEST_EACH(full_link_refuses_and_what_it_took_needs_no_further_call, all) {
    connect_both();
    fill_link(a);
    while (b->frames < a->frames_sent)
        side_wait(b);
    while (!try_send(a))
        side_wait(a);
    close_both();
}

static void send_body_between_frames(uint64_t size) {
    uint8_t *bytes = test_alloc(size);
    pattern_fill(bytes, size, size);
    b->body = test_alloc(size);
    b->body_bytes = 0;
    while (!try_send(a))
        poll_both();
    for (uint64_t at = 0; at < size; poll_both()) {
        size_t taken =
            a->link->ops->send_body(a->link, BODY_ID, 4096 * MIB + at, bytes + at, size - at);
        assert_true(taken <= size - at);
        memset(bytes + at, 0, taken);
        at += taken;
    }
    while (!try_send(a))
        poll_both();
    while (b->frames < a->frames_sent)
        poll_both();
    assert_int_equal(b->body_bytes_at_last_frame, size);
    assert_pattern(b->body, size, size);
}

TEST_EACH(bodies_arrive_in_order_with_frames_placed_or_not, all) {
    connect_both();
    const uint64_t sizes[] = {1, 7, 4096, a->link->max_frame + 1, 300001, 5 * MIB + 3};
    for (size_t i = 0; i < 2 * COUNT_OF(sizes); i++) {
        b->places_bodies = i % 2;
        send_body_between_frames(sizes[i / 2]);
    }
    close_both();
}

TEST_EACH(body_that_follows_another_on_a_socket_lands_in_place_but_for_its_start, only_tcp) {
    connect_both();
    frame_size = rising_size;
    b->places_bodies = true;
    send_body_between_frames(256 * KIB);
    b->body_bytes_copied = 0;
    send_body_between_frames(256 * KIB);
    assert_in_range(b->body_bytes_copied, 0, 8 * KIB);
    close_both();
}

TEST_EACH(cma_reaches_the_peers_memory_and_control_blocks, with_cma) {
    if (strcmp(test_variant(), "shm") == 0)
        test_skip_under_qemu_user("has no process_vm_readv");
    connect_both();
    if (!link_has(a->link, LINK_CMA))
        test_skip("this system denies CMA between processes");
    while (a->link->ticket_due)
        poll_both();
    a->link->cma_out->slots[CMA_SLOTS - 1].pushed = 5;
    b->link->cma_out->generation = 6;
    assert_int_equal(b->link->cma_in->slots[CMA_SLOTS - 1].pushed, 5);
    assert_int_equal(a->link->cma_in->generation, 6);
    assert_int_equal(a->link->cma_out->generation, 0);

    uint8_t *theirs = test_alloc(MIB), *ours = test_alloc(MIB);
    pattern_fill(theirs, MIB, 1);
    assert_true(a->link->ops->read(a->link, ours, (uintptr_t)theirs, MIB));
    assert_pattern(ours, MIB, 1);
    pattern_fill(ours, MIB, 2);
    assert_true(a->link->ops->write(a->link, (uintptr_t)theirs, ours, MIB));
    assert_pattern(theirs, MIB, 2);
    (void)b->link->ops->revoke(b->link);
    pattern_fill(ours, MIB, 3);
    assert_false(a != b && a->link->ops->write(a->link, (uintptr_t)theirs, ours, MIB));
    assert_pattern(theirs, MIB, 2);
    close_both();
}

/* ---- Sleeping ---- */

static void arm_when_idle(struct side *side, uint64_t deadline) {
    while (!side->transports->ops->arm(side->transports, deadline))
        side_poll(side);
}

static void assert_wakes(struct side *side) {
    if (!sim)
        assert_int_equal(poll(&(struct pollfd){side->transports->fd, POLLIN, 0}, 1, 30000), 1);
    side->transports->ops->sleep(side->transports);
}

TEST_EACH(arm_says_no_while_a_frame_waits, all) {
    connect_both();
    assert_true(try_send(a));
    if (b->transports->ops->arm(b->transports, NEVER))
        assert_wakes(b);
    while (!b->frames)
        side_wait(b);
    close_both();
}

TEST_EACH(frame_wakes_a_sleeper, between_two) {
    connect_both();
    for (uint64_t round = 1; round <= 50; round++) {
        arm_when_idle(b, NEVER);
        assert_true(try_send(a));
        assert_wakes(b);
        while (b->frames < round)
            side_wait(b);
    }
    close_both();
}

TEST_EACH(room_wakes_a_sender_that_was_refused, between_two) {
    connect_both();
    do {
        side_poll(a);
        fill_link(a);
    } while (!a->transports->ops->arm(a->transports, NEVER));
    while (b->frames < a->frames_sent)
        side_poll(b);
    assert_wakes(a);
    close_both();
}

/* The test writes to the socket itself, so that it fills with nothing left in the link's buffer. */
TEST_EACH(sender_sleeps_when_its_socket_fills_between_two_records, only_tcp) {
    connect_both();
    const int socket = tcp_of(a->link)->socket;
    char *bytes = test_alloc(MIB);
    for (int turns = 0; turns < 2; turns++, sleep_ms(100))
        while (send(socket, bytes, MIB, MSG_DONTWAIT) > 0)
            turns = 0;
    assert_int_equal(a->link->ops->send_body(a->link, BODY_ID, 0, bytes, MIB), 0);
    a->transports->ops->poll(a->transports);
    assert_true(a->transports->ops->arm(a->transports, NEVER));

    while (poll(&(struct pollfd){socket, POLLOUT, 0}, 1, 0) == 0)
        (void)!recv(tcp_of(b->link)->socket, bytes, MIB, MSG_DONTWAIT);
    assert_wakes(a);
    /* With nothing more to send, the room is no reason to stay awake. */
    arm_when_idle(a, NEVER);
    assert_int_equal(poll(&(struct pollfd){a->transports->fd, POLLIN, 0}, 1, 5), 0);
    close_both();
}

static void drop_input(struct side *side) {
    static char unused[TCP_PIECE];
    while (recv(tcp_of(side->link)->socket, unused, sizeof unused, MSG_DONTWAIT | MSG_TRUNC) > 0)
        continue;
}

/* More than a word would cost the next frame a write of its own. */
TEST_EACH(write_to_a_socket_inside_a_burst_leaves_one_word_behind, only_tcp) {
    connect_both();
    struct tcp_link *tcp = tcp_of(a->link);
    const char *bytes = test_alloc(TCP_FRAME_MAX);
    for (size_t turn = 0; turn < 64; turn++) {
        (void)tcp_send(a->link, 1, 2, bytes, 8);
        (void)tcp_send(a->link, 1, 2, bytes, TCP_BATCH + turn % 8);
        pthread_mutex_lock(&tcp->links->lock);
        size_t left = tcp->blocked ? 0 : tcp->out.end - tcp->out.start;
        pthread_mutex_unlock(&tcp->links->lock);
        assert_in_range(left, 0, 8);
        drop_input(b);
    }
    close_both();
}

/* Async progress slows down while the socket is full, and the owner finds the room first. */
TEST_EACH(what_a_socket_was_not_given_does_not_wait_for_slow_async_progress, only_tcp) {
    connect_both();
    struct tcp_link *tcp = tcp_of(a->link);
    struct tcp_links *links = tcp->links;
    for (bool slow = false; !slow; sleep_ms(1)) {
        fill_link(a);
        pthread_mutex_lock(&links->lock);
        slow = links->pause == ASYNC_PAUSE_MAX;
        pthread_mutex_unlock(&links->lock);
    }
    for (bool blocked = true; blocked;) {
        drop_input(b);
        (void)try_send(a);
        pthread_mutex_lock(&links->lock);
        blocked = tcp->blocked;
        bool soon = !tcp->out.end || links->pause == ASYNC_PAUSE;
        pthread_mutex_unlock(&links->lock);
        assert_true(blocked || soon);
    }
    close_both();
}

TEST_EACH(deadline_and_wake_each_end_a_sleep, all) {
    connect_both();
    struct transport_set *transports = a->transports;
    uint64_t deadline = transports->ops->now(transports) + 20 * MILLISECOND;
    unsigned sleeps = 0;
    for (; transports->ops->now(transports) < deadline; sleeps++)
        if (!transports->ops->poll(transports) && transports->ops->arm(transports, deadline))
            assert_wakes(a);
    assert_true(sleeps < 100);
    arm_when_idle(a, NEVER);
    transports->ops->wake(transports);
    assert_wakes(a);
    close_both();
}

/* ---- Ending ---- */

static void close_a_full_link(bool goodbye) {
    connect_both();
    fill_link(a);
    link_close(a, goodbye);
    while (!b->ending)
        side_wait(b);
    assert_int_equal(b->frames, a->frames_sent);
}

TEST_EACH(goodbye_comes_after_all_that_was_committed, between_two) {
    close_a_full_link(true);
    assert_status(b->ending, WEFT_ERR_PEER_CLOSED);
    close_both();
}

/* The peer is alive and answers, so this is neither a death nor silence. */
TEST_EACH(bad_pointer_given_to_a_socket_breaks_the_link, only_tcp) {
    connect_both();
    void *unreadable = mmap(NULL, MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(unreadable != MAP_FAILED);
    assert_int_equal(a->link->ops->send_body(a->link, BODY_ID, 0, unreadable, MIB), 0);
    while (!a->ending)
        side_poll(a);
    assert_int_equal(a->ending, LINK_BROKEN);
    munmap(unreadable, MIB);
    close_both();
}

TEST_EACH(close_without_goodbye_is_a_loss_after_all_that_was_committed, between_two) {
    close_a_full_link(false);
    assert_status(b->ending, WEFT_ERR_PEER_LOST);
    close_both();
}

TEST_EACH(unread_frames_at_the_closing_side_cost_the_other_nothing, between_two) {
    connect_both();
    fill_link(b);
    fill_link(a);
    link_close(a, true);
    while (!b->ending) {
        try_send(b);
        side_poll(b);
    }
    assert_int_equal(b->frames, a->frames_sent);
    assert_status(b->ending, WEFT_ERR_PEER_CLOSED);
    close_both();
}

TEST_EACH(new_link_can_follow_one_that_both_sides_closed, between_two) {
    connect_both();
    link_close(a, true);
    while (!b->ending)
        side_wait(b);
    link_close(b, true);
    b->ending = WEFT_OK;
    connect_to(a, &b->transports->address);
    while (!a->link || !b->link)
        poll_both();
    exchange_frames(10);
    close_both();
}

/* Rank 1 sends and then ends, by SIGKILL or in good order. */
static void send_and_end(int rank, void *killed) {
    weft_address addresses[2];
    side_open(a);
    ranks_share(&a->transports->address, sizeof addresses[0], addresses);
    connect_to(a, &addresses[1 - rank]);
    while (!a->link)
        side_wait(a);
    uint64_t count = killed ? 1 : 5000;
    if (rank == 1) {
        while (a->frames_sent < count)
            if (!try_send(a))
                side_wait(a);
        if (killed) {
            sleep_ms(100);
            ranks_expect_kill(rank);
            raise(SIGKILL);
        }
    } else {
        while (!a->ending)
            side_wait(a);
        assert_int_equal(a->frames, count);
        assert_status(a->ending, killed ? WEFT_ERR_PEER_LOST : WEFT_ERR_PEER_CLOSED);
    }
    side_close(a);
}

TEST_EACH(process_that_closes_and_exits_loses_nothing, between_processes) {
    ranks_run(2, send_and_end, NULL);
}

TEST_EACH(death_of_a_process_wakes_its_peer_after_its_last_frame, between_processes) {
    ranks_run(2, send_and_end, &(bool){true});
}
