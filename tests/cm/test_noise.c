/* The handshake against a published vector, and against messages that are not authentic. */
#include <sodium.h>
#include <string.h>

#include "cm/noise.h"
#include "support/test.h"

enum { ROOM = 128 };

struct bytes {
    uint8_t at[ROOM];
    size_t size;
};

/* From vectors/cacophony.txt of Cacophony, the Haskell implementation of Noise (public domain). */
static const char prologue[] = "John Galt";
static const char psk[] = "54686973206973206d7920417573747269616e20706572737065637469766521";
static const char *const ephemerals[] = {
    "893e28b9dc6ca8d611ab664754b8ceb7bac5117349a4439a6b0569da977c464a",
    "bbdb4cdbd309f1a1f2e1456967fe288cadd6f712d65dc7b7793d5e63da6b375b"};
static const char final_hash[] = "f4d03dc34495c95729ea6de9e1b59004b59733102488b3e24bc441e0be208eaf";
static const struct {
    const char *payload, *message;
} vector[] = {
    {"4c756477696720766f6e204d69736573",
     "ca35def5ae56cec33dc2036731ab14896bc4c75dbb07a61f879f8e3afa4c7944"
     "79b962b8aff8485742ac32f905ba45369e2465fb59e138a93d67a0d1266b6a54"},
    {"4d757272617920526f746862617264",
     "95ebc60d2b1fa672c1f46a8aa265ef51bfe38e7ccb39ec5be34069f144808843"
     "d6062704d5a9c422a8e834423f8c1feada7e8d0d910a1a2cd030fb584221e3"},
    {"462e20412e20486179656b", "e632c3763d7669067383433197a3baddf146e9e70ad4b4e9e59e0f"},
    {"4361726c204d656e676572", "64c6bee32ea91c8474bb4c21d7a700109ad45af77b29764ba5eb1e"},
    {"4a65616e2d426170746973746520536179",
     "e2fa0bed0603b62d3ccac2ecabbf3fe33f3e86514909b323361626266cb2471cc8"},
    {"457567656e2042f6686d20766f6e2042617765726b",
     "0c01dc9cec1fe4ddd692e8dd32188aa351088dc91183639a53b57aa4692b5ebdef8b8ca111"},
};

static struct bytes from_hex(const char *hex) {
    struct bytes bytes;
    assert_int_equal(sodium_hex2bin(bytes.at, ROOM, hex, strlen(hex), NULL, &bytes.size, NULL), 0);
    return bytes;
}

static void start_both(struct noise side[2]) {
    assert_int_equal(noise_setup(), WEFT_OK);
    for (int i = 0; i < 2; i++)
        noise_start(&side[i], i == 0, from_hex(psk).at, prologue, strlen(prologue));
}

static struct bytes say(struct noise *noise) {
    struct bytes message;
    message.size = noise_write(noise, "word", 4, message.at);
    assert_int_not_equal(message.size, 0);
    return message;
}

static bool hears(struct noise *noise, struct bytes message) {
    struct bytes payload;
    return noise_read(noise, message.at, message.size, payload.at, &payload.size);
}

TEST(messages_equal_the_published_vector) {
    struct noise side[2];
    start_both(side);
    for (int i = 0; i < 2; i++)
        memcpy(side[i].secret, from_hex(ephemerals[i]).at, NOISE_KEY);
    for (size_t i = 0; i < COUNT_OF(vector); i++) {
        struct bytes payload = from_hex(vector[i].payload);
        struct bytes message = from_hex(vector[i].message);
        struct bytes got;
        assert_int_equal(noise_write(&side[i % 2], payload.at, payload.size, got.at), message.size);
        assert_memory_equal(got.at, message.at, message.size);
        assert_true(noise_read(&side[1 - i % 2], message.at, message.size, got.at, &got.size));
        assert_int_equal(got.size, payload.size);
        assert_memory_equal(got.at, payload.at, payload.size);
    }
    for (int i = 0; i < 2; i++)
        assert_memory_equal(side[i].hash, from_hex(final_hash).at, NOISE_KEY);
}

TEST(another_key_or_prologue_is_refused) {
    struct noise side[2];
    start_both(side);
    struct bytes first = say(&side[0]);
    noise_start(&side[1], false, from_hex(final_hash).at, prologue, strlen(prologue));
    assert_false(hears(&side[1], first));
    noise_start(&side[1], false, from_hex(psk).at, NULL, 0);
    assert_false(hears(&side[1], first));
}

TEST(changed_short_and_repeated_messages_are_refused) {
    struct noise side[2];
    start_both(side);
    for (int turn = 0; turn < 4; turn++) {
        struct noise *reader = &side[1 - turn % 2];
        struct bytes message = say(&side[turn % 2]);
        for (size_t at = 0; at < message.size; at++) {
            struct bytes bad = message;
            bad.at[at] ^= 1;
            assert_false(hears(reader, bad));
            bad = message;
            bad.size = at;
            assert_false(hears(reader, bad));
        }
        assert_true(hears(reader, message));
        assert_false(hears(reader, message));
    }
}

TEST(nothing_is_written_out_of_turn_or_with_the_last_nonce) {
    struct noise side[2];
    uint8_t message[ROOM];
    start_both(side);
    assert_int_equal(noise_write(&side[1], NULL, 0, message), 0);
    assert_true(hears(&side[1], say(&side[0])));
    assert_int_equal(noise_write(&side[0], NULL, 0, message), 0);
    assert_true(hears(&side[0], say(&side[1])));
    assert_int_equal(noise_write(&side[0], NULL, 0, message), NOISE_TAG);
    side[0].out.nonce = UINT64_MAX;
    assert_int_equal(noise_write(&side[0], NULL, 0, message), 0);
}
