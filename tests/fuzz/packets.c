/* The packets of an open link over a NIC: their order, their window and their records.
 *
 * An input is a byte of options, and then pieces, each of which is a packet without its token. */
#include <stdlib.h>

#include "fuzz/fake_nic.h"

enum { ONE_BY_ONE = 1, OWNER_AWAY = 2, LAST_FAILS = 4, TOKEN = 77 };

static unsigned options;

static void on_frame(struct link *link, const void *bytes, size_t size) {
    assert_true(!nic_link_of(link)->reported && size && size <= NIC_FRAME_MAX);
    assert_true((uintptr_t)bytes % 8 == 0);
    touch(bytes, size);
    link->enough = options & ONE_BY_ONE;
}

static void on_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                    size_t size) {
    (void)id, (void)offset;
    on_frame(link, bytes, size);
}

static void on_ended(struct link *link, weft_status status, const char *why) {
    (void)link;
    assert_true(status < WEFT_OK && *why);
}

static size_t packets_held(const struct nic_link *link) {
    size_t count = 0;
    LIST_EACH (node, &link->inbox)
        count++;
    LIST_EACH (node, &link->early)
        count++;
    return count;
}

static void run(const uint8_t *bytes, size_t size) {
    static const struct transport_sink sink = {
        .frame = on_frame, .body = on_body, .ended = on_ended};
    struct nic_device device = {.driver = &fake_driver, .name = "fake"};
    struct nic_devices none = {0};
    struct poll_set poll_set = {.transports.sink = &sink, .wake_fd = -1};
    struct nic_links links = {.iface.poll_set = &poll_set};
    struct cursor input = cursor_over(bytes, size);
    struct nic_link *link = malloc(sizeof *link);
    assert_non_null(link);
    *link = (struct nic_link){.poll_set = &poll_set,
                              .links = &links,
                              .state = NIC_OPEN,
                              .token = TOKEN,
                              .due = NEVER,
                              .pairs = {&device}};
    struct list *lists[] = {&link->busy, &link->ready, &link->watched, &link->inbox, &link->early};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    assert_ok(rdma_transport.open(&links.iface, &none, NULL));
    links.pause = 0; /* as if a tick were due: there is no async thread to ask for one */
    list_append(&links.all, &link->node);
    assert_ok(nic_port_get(&links, &device, &link->port));
    assert_ok(fake_driver.path_open(link->port->nic, &link->path));
    link->path->owner = link;
    assert_true(map_put(&links.by_token, TOKEN, link));
    options = (unsigned)cursor_get(&input, 1);
    while (input.left) {
        struct cursor packet = piece_get(&input);
        bool packet_fails = options & LAST_FAILS && !input.left;
        fake_nic_deliver(link, packet, packet_fails, options & OWNER_AWAY);
        assert_in_range(packets_held(link), 0, NIC_WINDOW);
        assert_true(!packet_fails || link->status != WEFT_OK);
    }
    while (nic_poll(&links.iface))
        continue;
    rdma_transport.close(&links.iface);
}

static void samples(sample_taker take) {
    for (unsigned sample = 0; sample < 6; sample++) {
        uint8_t input[INPUT_MAX] = {sample == 2 ? OWNER_AWAY | LAST_FAILS : sample % 3};
        struct cursor out = cursor_over(input + 1, sizeof input - 1);
        /* The first three swap neighbours. The others repeat one that is ahead of its turn. */
        for (uint64_t at = 0; at < (sample < 3 ? 40 : NIC_WINDOW + 2); at++) {
            uint64_t packet[] = {
                sample < 3 ? at ^ 1 : 5, RECORD(NIC_FRAME, 5), 1, RECORD(NIC_BODY, 8), 7, 0, 2};
            piece_put(&out, packet, sizeof packet);
        }
        take(input, sizeof input - out.left);
    }
}

const struct target target_packets = {run, samples};
