/* The stream of a TCP link: records, seals, and the signals and pieces of rails.
 *
 * An input is a byte of options, and then pieces, each of which is one write to the socket. */
#include <stdlib.h>
#include <unistd.h>

#include "fuzz/targets.h"
#include "transport/tcp/multirail_state.h"
#include "transport/tcp/tcp.h"

/* A padded piece has zeros after it, up to the length in its first two bytes, times 4. */
enum { ENCRYPTED = 1, SEALED = 2, RAILS = 4, PLACES = 8, ONE_BY_ONE = 16, PADDED = 32 };

static unsigned options;
static bool ended;
static void *place;

static void on_frame(struct link *link, const void *bytes, size_t size) {
    assert_true(!ended && size && size <= TCP_FRAME_MAX && (uintptr_t)bytes % 8 == 0);
    touch(bytes, size);
    link->enough = options & ONE_BY_ONE;
}

static void *on_place(struct link *link, uint64_t id, uint64_t offset, size_t size) {
    (void)link, (void)id, (void)offset;
    free(place);
    return place = options & PLACES && size <= TCP_PIECE ? calloc(1, size) : NULL;
}

static void on_body(struct link *link, uint64_t id, uint64_t offset, const void *bytes,
                    size_t size) {
    (void)link, (void)id, (void)offset;
    assert_true(!ended && size);
    touch(bytes, size);
}

static void on_ended(struct link *link, weft_status status, const char *why) {
    (void)link;
    assert_true(!ended && status < WEFT_OK && *why);
    ended = true;
}

static void *stay_full(struct link *link, size_t size) {
    (void)link, (void)size;
    return NULL;
}

static void close_nothing(struct link *link, bool goodbye) {
    (void)link, (void)goodbye;
}

static void write_piece(const struct tcp_link *tcp, int socket, struct noise_cipher *cipher,
                        struct cursor piece) {
    static uint8_t seal[TCP_SEAL_HEAD + 4 * UINT16_MAX];
    uint8_t *bytes = seal + TCP_SEAL_HEAD;
    size_t size = options & PADDED ? 4 * cursor_get(&piece, 2) : 0;
    size = max_u64(size, piece.left);
    memset(bytes, 0, size);
    memcpy(bytes, piece.at, piece.left);
    if (options & SEALED) {
        memcpy(seal, (uint32_t[]){size, ~size}, 8);
        noise_seal(cipher, bytes, bytes, size, seal + 8);
        bytes = seal;
        size += TCP_SEAL_HEAD;
    }
    while (size && !ended && !tcp->ended) {
        ssize_t sent = write(socket, bytes, size);
        assert_true(sent > 0);
        bytes += sent;
        size -= (size_t)sent;
        while (!ended && tcp_poll(&tcp->links->iface))
            continue;
    }
}

static void run(const uint8_t *bytes, size_t size) {
    static const struct transport_sink sink = {
        .frame = on_frame, .place = on_place, .body = on_body, .ended = on_ended};
    static const struct link_ops ops = {.reserve = stay_full, .close = close_nothing};
    static _Alignas(8) char in[TCP_IN_SIZE];
    struct cursor input = cursor_over(bytes, size);
    struct noise_ciphers ciphers = {0};
    struct notes notes = {0};
    int ends[2];
    options = (unsigned)cursor_get(&input, 1);
    ended = false;
    assert_ok(noise_setup());
    sockets_open(ends);
    struct {
        struct poll_set poll_set;
        struct iface local; /* see poll_set_local() */
    } worker = {.poll_set = {.transports.fd = -1, .settings = &(struct settings){0}}};
    struct tcp_links links = {
        .iface = {.poll_set = &worker.poll_set, .link_count = 1, .hot_count = 1}};
    struct tcp_link rail = {.link.ops = &ops};
    struct tcp_link tcp = {.link = {.ops = &ops, .notes = &notes},
                           .sink = &sink,
                           .poll_set = &worker.poll_set,
                           .links = &links,
                           .socket = ends[0],
                           .ciphers = options & ENCRYPTED ? &ciphers : NULL,
                           .in.bytes = in,
                           .hot = true};
    assert_ok(tcp_transport.open(&links.iface, NULL, NULL));
    list_append(&links.reading, &tcp.reading);
    if (options & RAILS)
        multirail_add_rail(&links.multirail, &tcp.link, &rail.link, NULL, NULL);
    while (input.left)
        write_piece(&tcp, ends[1], &ciphers.out, piece_get(&input));
    close(ends[1]);
    while (tcp_poll(&links.iface))
        continue;
    assert_true(ended || tcp.ended);
    tcp.link.ops->close(&tcp.link, false);
    multirail_stop(&links.multirail);
    notes_free(&notes);
    close(ends[0]);
}

#define RECORD(kind, size) ((uint64_t)(kind) << 32 | (size))

static void samples(sample_taker take) {
    // clang-format off
    static const uint64_t stream[] = {
        RECORD(RECORD_FRAME, 13), 1, 2,
        RECORD(RECORD_FRAME, 40), RAIL_WORD | RAIL_MARKER << 8, 5, 0, 16, 1,
        RECORD(RECORD_PADDING, 8), 0,
        RECORD(RECORD_BODY, 7), 5, 16, 3,
        RECORD(RECORD_BODY, 8), RAIL_WORD | 1, 0, 3,
        RECORD(RECORD_BODY, 16), RAIL_WORD, 0, 3, 4,
        RECORD(RECORD_FRAME, 24), RAIL_WORD | RAIL_ACK << 8, 0, 0,
        RECORD(RECORD_BODY, 9000), 5, 0};
    // clang-format on
    static const uint8_t all[] = {0, ENCRYPTED | SEALED, RAILS, PADDED | PLACES,
                                  PADDED | PLACES | RAILS | ONE_BY_ONE};
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        uint8_t input[INPUT_MAX] = {all[i]};
        struct cursor out = cursor_over(input + 1, sizeof input - 1);
        size_t padded = all[i] & PADDED ? 2 : 0;
        cursor_put(&out, padded + sizeof stream, 2);
        cursor_put(&out, 0, padded);
        cursor_write(&out, stream, sizeof stream);
        piece_put(&out, &(uint16_t){9000 / 4}, 2);
        take(input, sizeof input - out.left);
    }
}

const struct target target_records = {run, samples};
