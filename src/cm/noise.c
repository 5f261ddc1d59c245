/* The Noise Protocol Framework, revision 34, for the one pattern that noise.h names. The static
 * functions carry the names that the specification gives them in section 5. */
#include "cm/noise.h"

#include <sodium.h>
#include <string.h>

#include "base/error.h"
#include "cm/libcrypto.h"

static const char protocol[] = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
_Static_assert(sizeof protocol - 1 > NOISE_KEY, "a shorter name is padded instead of hashed");

enum { NONCE_SIZE = crypto_aead_chacha20poly1305_ietf_NPUBBYTES, HANDSHAKE_MESSAGES = 2 };

weft_status noise_setup(void) {
    if (sodium_init() < 0)
        return error_set(WEFT_ERR_SYSTEM, "libsodium cannot start; allow the getrandom system "
                                          "call or provide /dev/urandom");
    return WEFT_OK;
}

/* ---- Ciphers ---- */

/* False once the nonces are used up: the last one is reserved. */
static bool nonce_encode(const struct noise_cipher *cipher, uint8_t nonce[NONCE_SIZE]) {
    memset(nonce, 0, NONCE_SIZE);
    memcpy(nonce + NONCE_SIZE - sizeof cipher->nonce, &cipher->nonce, sizeof cipher->nonce);
    return cipher->nonce != UINT64_MAX;
}

/* `hash` is the associated data, or NULL. */
static bool encrypt_with_ad(struct noise_cipher *cipher, const uint8_t *hash, const void *plain,
                            size_t size, uint8_t *sealed) {
    uint8_t nonce[NONCE_SIZE];
    if (!nonce_encode(cipher, nonce))
        return false;
    crypto_aead_chacha20poly1305_ietf_encrypt(sealed, NULL, size ? plain : sealed, size, hash,
                                              hash ? NOISE_KEY : 0, NULL, nonce, cipher->key);
    cipher->nonce++;
    return true;
}

static bool decrypt_with_ad(struct noise_cipher *cipher, const uint8_t *hash, const uint8_t *sealed,
                            size_t size, void *plain) {
    uint8_t nonce[NONCE_SIZE];
    if (!nonce_encode(cipher, nonce) ||
        crypto_aead_chacha20poly1305_ietf_decrypt(plain, NULL, NULL, sealed, size, hash,
                                                  hash ? NOISE_KEY : 0, nonce, cipher->key) != 0)
        return false;
    cipher->nonce++;
    return true;
}

/* ---- The symmetric state ---- */

static void hkdf(const uint8_t chain[NOISE_KEY], const uint8_t *input, size_t size,
                 uint8_t *const *outputs, uint8_t count) {
    uint8_t key[NOISE_KEY];
    crypto_auth_hmacsha256_state state;
    crypto_auth_hmacsha256(key, input, size, chain);
    for (uint8_t number = 1; number <= count; number++) {
        crypto_auth_hmacsha256_init(&state, key, sizeof key);
        if (number > 1)
            crypto_auth_hmacsha256_update(&state, outputs[number - 2], NOISE_KEY);
        crypto_auth_hmacsha256_update(&state, &number, 1);
        crypto_auth_hmacsha256_final(&state, outputs[number - 1]);
    }
    sodium_memzero(key, sizeof key);
    sodium_memzero(&state, sizeof state);
}

static void mix_hash(struct noise *noise, const void *data, size_t size) {
    crypto_hash_sha256_state state;
    crypto_hash_sha256_init(&state);
    crypto_hash_sha256_update(&state, noise->hash, NOISE_KEY);
    crypto_hash_sha256_update(&state, data, size);
    crypto_hash_sha256_final(&state, noise->hash);
}

static void mix_key(struct noise *noise, const uint8_t input[NOISE_KEY]) {
    hkdf(noise->chain, input, NOISE_KEY, (uint8_t *const[]){noise->chain, noise->mix.key}, 2);
    noise->mix.nonce = 0;
}

static void mix_key_and_hash(struct noise *noise, const uint8_t input[NOISE_KEY]) {
    uint8_t hash[NOISE_KEY];
    hkdf(noise->chain, input, NOISE_KEY, (uint8_t *const[]){noise->chain, hash, noise->mix.key}, 3);
    noise->mix.nonce = 0;
    mix_hash(noise, hash, sizeof hash);
    sodium_memzero(hash, sizeof hash);
}

static void split(struct noise *noise) {
    uint8_t *const first = noise->initiator ? noise->out.key : noise->in.key;
    uint8_t *const second = noise->initiator ? noise->in.key : noise->out.key;
    hkdf(noise->chain, noise->chain, 0, (uint8_t *const[]){first, second}, 2);
    sodium_memzero(noise->chain, NOISE_KEY);
    sodium_memzero(noise->secret, NOISE_KEY);
    sodium_memzero(&noise->mix, sizeof noise->mix);
}

/* ---- The handshake ---- */

/* The tokens of the next message: "e", which a pattern with a PSK also mixes into the key, and in
 * the second message "ee". False for a point of low order. */
static bool mix_tokens(struct noise *noise, const uint8_t ephemeral[NOISE_KEY]) {
    mix_hash(noise, ephemeral, NOISE_KEY);
    mix_key(noise, ephemeral);
    if (noise->messages == 0)
        return true;
    uint8_t shared[NOISE_KEY];
    if (crypto_scalarmult(shared, noise->secret, noise->remote) != 0)
        return false;
    mix_key(noise, shared);
    sodium_memzero(shared, sizeof shared);
    return true;
}

static void end_message(struct noise *noise, const uint8_t *sealed, size_t size) {
    mix_hash(noise, sealed, size);
    if (++noise->messages == HANDSHAKE_MESSAGES)
        split(noise);
}

static bool our_turn(const struct noise *noise) {
    return noise->initiator == (noise->messages == 0);
}

void noise_start(struct noise *noise, bool initiator, const uint8_t psk[NOISE_KEY],
                 const void *prologue, size_t prologue_size) {
    *noise = (struct noise){.initiator = initiator};
    randombytes_buf(noise->secret, NOISE_KEY);
    crypto_hash_sha256(noise->hash, (const uint8_t *)protocol, sizeof protocol - 1);
    memcpy(noise->chain, noise->hash, NOISE_KEY);
    mix_hash(noise, prologue, prologue_size);
    mix_key_and_hash(noise, psk); /* the first token, so the PSK need not be kept */
}

size_t noise_write(struct noise *noise, const void *payload, size_t size, uint8_t *message) {
    if (noise->messages == HANDSHAKE_MESSAGES) {
        bool done = size <= NOISE_MESSAGE_MAX - NOISE_TAG &&
                    encrypt_with_ad(&noise->out, NULL, payload, size, message);
        return done ? size + NOISE_TAG : 0;
    }
    if (!our_turn(noise) || size > NOISE_MESSAGE_MAX - NOISE_OVERHEAD_MAX ||
        crypto_scalarmult_base(message, noise->secret) != 0 || !mix_tokens(noise, message) ||
        !encrypt_with_ad(&noise->mix, noise->hash, payload, size, message + NOISE_KEY))
        return 0;
    end_message(noise, message + NOISE_KEY, size + NOISE_TAG);
    return size + NOISE_OVERHEAD_MAX;
}

/* Works on a copy, so that a forged message changes nothing. */
static bool read_handshake(struct noise *noise, const uint8_t *message, size_t size,
                           void *payload) {
    struct noise next = *noise;
    memcpy(next.remote, message, NOISE_KEY);
    bool authentic =
        mix_tokens(&next, message) &&
        decrypt_with_ad(&next.mix, next.hash, message + NOISE_KEY, size - NOISE_KEY, payload);
    if (authentic) {
        end_message(&next, message + NOISE_KEY, size - NOISE_KEY);
        *noise = next;
    }
    noise_wipe(&next);
    return authentic;
}

bool noise_read(struct noise *noise, const uint8_t *message, size_t size, void *payload,
                size_t *payload_size) {
    bool shaking = noise->messages < HANDSHAKE_MESSAGES;
    size_t overhead = shaking ? NOISE_OVERHEAD_MAX : NOISE_TAG;
    *payload_size = 0;
    if (size < overhead || size > NOISE_MESSAGE_MAX)
        return false;
    bool authentic = shaking ? !our_turn(noise) && read_handshake(noise, message, size, payload)
                             : decrypt_with_ad(&noise->in, NULL, message, size, payload);
    if (authentic)
        *payload_size = size - overhead;
    return authentic;
}

void noise_wipe(struct noise *noise) {
    sodium_memzero(noise, sizeof *noise);
}

/* ---- After the handshake ---- */

bool noise_has_aes(void) {
    return crypto_aead_aes256gcm_is_available();
}

struct noise_ciphers noise_ciphers(const struct noise *noise, bool aes) {
    struct noise_ciphers ciphers = {noise->out, noise->in};
    ciphers.out.nonce = ciphers.in.nonce = 0;
    ciphers.out.aes = ciphers.in.aes = aes;
    return ciphers;
}

void noise_expect_bulk(const struct noise_ciphers *ciphers) {
    if (ciphers->out.aes)
        libcrypto_load();
}

void noise_ciphers_wipe(struct noise_ciphers *ciphers) {
    libcrypto_close(ciphers->out.gcm);
    libcrypto_close(ciphers->in.gcm);
    sodium_memzero(ciphers, sizeof *ciphers);
}

static COLD void rekey(struct noise_cipher *cipher) {
    static const uint8_t zeros[NOISE_KEY];
    uint8_t nonce[NONCE_SIZE];
    uint8_t next[NOISE_KEY + NOISE_TAG];
    nonce_encode(&(struct noise_cipher){.nonce = UINT64_MAX}, nonce);
    crypto_aead_chacha20poly1305_ietf_encrypt(next, NULL, zeros, NOISE_KEY, NULL, 0, NULL, nonce,
                                              cipher->key);
    memcpy(cipher->key, next, NOISE_KEY);
    sodium_memzero(next, sizeof next);
    libcrypto_close(cipher->gcm);
    cipher->gcm = NULL;
}

/* At one for each nanosecond, the nonces last for centuries. */
static void begin_seal(struct noise_cipher *cipher, uint8_t nonce[NONCE_SIZE]) {
    if (cipher->nonce % NOISE_SEALS_PER_KEY == 0)
        rekey(cipher);
    nonce_encode(cipher, nonce);
    cipher->nonce++;
}

/* NULL where libsodium is to do it. Both give the same bytes. */
static struct gcm *gcm_for(struct noise_cipher *cipher, size_t size, bool encrypts) {
    enum { LONG_SEAL = 256 };
    if (size < LONG_SEAL || !cipher->aes || !libcrypto_is_loaded())
        return NULL;
    if (!cipher->gcm)
        cipher->gcm = libcrypto_open(cipher->key, encrypts);
    return cipher->gcm;
}

void noise_seal(struct noise_cipher *cipher, void *to, const void *from, size_t size, void *tag) {
    uint8_t nonce[NONCE_SIZE];
    begin_seal(cipher, nonce);
    struct gcm *gcm = gcm_for(cipher, size, true);
    if (!gcm)
        (cipher->aes ? crypto_aead_aes256gcm_encrypt_detached
                     : crypto_aead_chacha20poly1305_ietf_encrypt_detached)(
            to, tag, NULL, from, size, NULL, 0, NULL, nonce, cipher->key);
    else if (!libcrypto_seal(gcm, nonce, to, from, size, tag))
        memset(to, 0, size); /* nothing leaves in the clear, and the peer ends the link */
}

bool noise_unseal(struct noise_cipher *cipher, void *to, const void *from, size_t size,
                  const void *tag) {
    uint8_t nonce[NONCE_SIZE];
    begin_seal(cipher, nonce);
    struct gcm *gcm = gcm_for(cipher, size, false);
    if (gcm)
        return libcrypto_unseal(gcm, nonce, to, from, size, tag);
    return (cipher->aes ? crypto_aead_aes256gcm_decrypt_detached
                        : crypto_aead_chacha20poly1305_ietf_decrypt_detached)(
               to, NULL, from, size, tag, NULL, 0, nonce, cipher->key) == 0;
}
