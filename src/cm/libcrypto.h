/* AES-256-GCM from OpenSSL's libcrypto, which is several times faster than libsodium's on all but
 * short blocks. It is loaded only when a link encrypts: a program may need its own version of it.
 */
#pragma once

#include "base/common.h"

void libcrypto_load(void);
/* The other calls need this. It turns false as the process exits. */
bool libcrypto_is_loaded(void);

struct gcm;

/* For one direction. NULL on failure. */
struct gcm *libcrypto_open(const uint8_t key[32], bool encrypts);
/* It may be NULL. */
void libcrypto_close(struct gcm *gcm);
/* `to` is `from`, or does not overlap it. */
bool libcrypto_seal(struct gcm *gcm, const uint8_t nonce[12], void *to, const void *from,
                    size_t size, void *tag);
/* False if it is not authentic. */
bool libcrypto_unseal(struct gcm *gcm, const uint8_t nonce[12], void *to, const void *from,
                      size_t size, const void *tag);
