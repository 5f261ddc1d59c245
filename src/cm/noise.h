/* Noise_NNpsk0_25519_ChaChaPoly_SHA256, on bytes alone: no socket and no clock.
 *
 *     -> psk, e        noise_write() at the initiator, noise_read() at the responder
 *     <- e, ee         the other way round
 *
 * Later messages go through the same two calls. The first message can be replayed, so a responder
 * trusts the initiator only after it has read a later one. */
#pragma once

#include <weft/core.h>

#include "base/common.h"

enum { NOISE_KEY = 32, NOISE_TAG = 16, NOISE_OVERHEAD_MAX = NOISE_KEY + NOISE_TAG };
enum { NOISE_SEALS_PER_KEY = 1 << 16 }; /* 4 GiB at most, far below what wears out GCM */
enum { NOISE_MESSAGE_MAX = 65535 };     /* the specification's limit, overhead included */

struct noise_cipher {
    uint8_t key[NOISE_KEY];
    uint64_t nonce;
    bool aes;        /* of seals: AES-256-GCM in place of ChaCha20-Poly1305 */
    struct gcm *gcm; /* libcrypto's state for `key`, from the first long seal on */
};

struct noise {
    bool initiator;
    unsigned messages; /* of the handshake, so far: 0, 1 or 2 */
    uint8_t chain[NOISE_KEY], hash[NOISE_KEY];
    uint8_t secret[NOISE_KEY], remote[NOISE_KEY]; /* the ephemeral keys */
    struct noise_cipher mix, out, in;
};

/* For what follows a handshake on its socket. */
struct noise_ciphers {
    struct noise_cipher out, in;
};

/* Sets libsodium up. Call it before the rest, as often as is convenient. */
weft_status noise_setup(void);
void noise_start(struct noise *noise, bool initiator, const uint8_t psk[NOISE_KEY],
                 const void *prologue, size_t prologue_size);
/* `message` has room for `size` + NOISE_OVERHEAD_MAX. Returns its length, or 0 on failure.
 * Here and in noise_read(), the two buffers do not overlap. */
size_t noise_write(struct noise *noise, const void *payload, size_t size, uint8_t *message);
/* `payload` has room for `size`. False, with the state unchanged, if it is not authentic. */
bool noise_read(struct noise *noise, const uint8_t *message, size_t size, void *payload,
                size_t *payload_size);
void noise_wipe(struct noise *noise);

/* Whether this processor and libsodium have AES-256-GCM. */
bool noise_has_aes(void);
/* The keys of a finished handshake, for seals. The first seal replaces them, so that no key serves
 * both the handshake's later messages and seals, or two algorithms. */
struct noise_ciphers noise_ciphers(const struct noise *noise, bool aes);
/* For ciphers that will carry much: makes long seals faster, where that can be done. */
void noise_expect_bulk(const struct noise_ciphers *ciphers);
void noise_ciphers_wipe(struct noise_ciphers *ciphers);
/* Each takes the next nonce. `to` is `from`, or does not overlap it. The second is false if the
 * bytes are not authentic, and may then have written anything to `to`. */
void noise_seal(struct noise_cipher *cipher, void *to, const void *from, size_t size, void *tag);
bool noise_unseal(struct noise_cipher *cipher, void *to, const void *from, size_t size,
                  const void *tag);

/* The job's key, hashed: `text` if it is not NULL, or else the user's key file, which is made on
 * first use. */
weft_status job_key_load(const char *text, uint8_t key[NOISE_KEY]);
