/* The messages of the handshake, as they come off a socket.
 *
 * An input is pieces: a byte for how it is sent, and the bytes. Those that are sealed, under the
 * keys of a finished handshake, reach the parser behind the encryption. */
#include <unistd.h>

#include "cm/handshake.h"
#include "fuzz/targets.h"

enum { SEALED = 1 };

static const uint8_t key[NOISE_KEY] = {1};

static void shake_hands(struct noise *initiator, struct noise *responder) {
    static struct noise done[2];
    uint8_t message[NOISE_OVERHEAD_MAX], payload[NOISE_OVERHEAD_MAX];
    size_t size;
    if (!done[0].messages) {
        assert_ok(noise_setup());
        for (int i = 0; i < 2; i++)
            noise_start(&done[i], !i, key, "", 0);
        for (int i = 0; i < 2; i++)
            assert_true(noise_read(&done[!i], message, noise_write(&done[i], "", 0, message),
                                   payload, &size));
    }
    *initiator = done[0];
    *responder = done[1];
}

/* Returns whether the connection goes on. */
static bool read_handshake(struct handshake *handshake) {
    enum reading reading;
    while ((reading = handshake_read(handshake)) == READ_WHOLE) {
        struct handshake copy = *handshake;
        struct conn_message message;
        enum conn_kind kind;
        uint64_t target;
        enum answer answer;
        assert_true(handshake->length <= HANDSHAKE_BODY_MAX);
        int meanings = handshake_parse_refusal(handshake, &answer);
        if (handshake_parse_auth_req(&copy, &kind, &target)) {
            assert_false(handshake_verify_auth_req(&copy, key));
            meanings++;
        }
        if (handshake_parse_sealed(handshake, &message)) {
            assert_true(message.private.length <= WEFT_MAX_PRIVATE);
            if (address_check(&message.address, sizeof message.address) == WEFT_OK)
                assert_true(address_unpack(&message.address).ip_count <= ADDRESS_IPS);
            meanings++;
        }
        assert_true(meanings <= 1);
    }
    return reading == READ_PARTIAL;
}

static void send_piece(int socket, struct noise *noise, struct cursor piece) {
    uint8_t bytes[HANDSHAKE_HEAD + INPUT_MAX + NOISE_OVERHEAD_MAX];
    if (cursor_get(&piece, 1) & SEALED) {
        size_t length = noise_write(noise, piece.at, piece.left, bytes + HANDSHAKE_HEAD);
        struct cursor head = cursor_over(bytes, HANDSHAKE_HEAD);
        cursor_write(&head, "WEFT", 4);
        cursor_put(&head, HANDSHAKE_VERSION, 1);
        cursor_put(&head, MESSAGE_SEALED, 1);
        cursor_put(&head, length, 2);
        piece = cursor_over(bytes, HANDSHAKE_HEAD + length);
    }
    assert_int_equal(write(socket, piece.at, piece.left), piece.left);
}

static void run(const uint8_t *bytes, size_t size) {
    struct cursor input = cursor_over(bytes, size);
    struct handshake handshake;
    struct noise sender;
    int ends[2];
    sockets_open(ends);
    handshake_begin(&handshake, ends[0], true);
    shake_hands(&sender, &handshake.noise);
    for (bool open = true; open && input.left;) {
        send_piece(ends[1], &sender, piece_get(&input));
        open = read_handshake(&handshake);
    }
    close(ends[1]);
    handshake_end(&handshake);
}

static void samples(sample_taker take) {
    _Static_assert(HANDSHAKE_VERSION == 3, "these samples have this version");
    static const uint8_t auth_req[66] = "\0WEFT\3\1\x39\0\1", refusal[] = "\0WEFT\3\2\1\0\5";
    uint8_t message[244] = {SEALED, [23] = ADDRESS_MAGIC, ADDRESS_VERSION, 7};
    uint8_t input[INPUT_MAX];
    struct cursor out = cursor_over(input, sizeof input);
    piece_put(&out, message, sizeof message);
    piece_put(&out, auth_req, sizeof auth_req);
    piece_put(&out, refusal, sizeof refusal - 1);
    take(input, sizeof input - out.left);
}

const struct target target_handshake = {run, samples};
