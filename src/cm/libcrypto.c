/* The few calls of libcrypto's EVP interface that Weft needs. They are the same in 1.1 and 3. */
#include "cm/libcrypto.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { CONTROL_GET_TAG = 0x10, CONTROL_SET_TAG = 0x11, TAG_SIZE = 16, SAME_DIRECTION = -1 };

static struct {
    const void *(*aes_256_gcm)(void);
    struct gcm *(*open)(void);
    void (*close)(struct gcm *gcm);
    int (*init)(struct gcm *gcm, const void *cipher, void *engine, const uint8_t *key,
                const uint8_t *nonce, int encrypts);
    int (*update)(struct gcm *gcm, void *to, int *written, const void *from, int size);
    int (*final)(struct gcm *gcm, void *to, int *written);
    int (*control)(struct gcm *gcm, int request, int size, void *bytes);
    /* Setting a cipher up leaves state for the thread, which libcrypto frees only for threads that
     * end before its exit handler. Ours may not. */
    void (*free_thread_state)(void);
} evp;
static _Atomic bool loaded;

/* Links may linger for longer than libcrypto lasts. */
static void stop_using(void) {
    loaded = false;
}

static void load(void) {
    const struct {
        void *place;
        const char *name;
    } symbols[] = {
        {&evp.aes_256_gcm, "EVP_aes_256_gcm"}, {&evp.open, "EVP_CIPHER_CTX_new"},
        {&evp.close, "EVP_CIPHER_CTX_free"},   {&evp.init, "EVP_CipherInit_ex"},
        {&evp.update, "EVP_CipherUpdate"},     {&evp.final, "EVP_CipherFinal_ex"},
        {&evp.control, "EVP_CIPHER_CTX_ctrl"}, {&evp.free_thread_state, "OPENSSL_thread_stop"}};
    void *library = dlopen("libcrypto.so.3", RTLD_NOW | RTLD_LOCAL);
    if (!library && !(library = dlopen("libcrypto.so.1.1", RTLD_NOW | RTLD_LOCAL)))
        return;
    for (size_t i = 0; i < COUNT_OF(symbols); i++)
        if (!(*(void **)symbols[i].place = dlsym(library, symbols[i].name)))
            return;
    /* It sets itself up at first use, and so registers its exit handler before ours. */
    struct gcm *first = evp.open();
    loaded = first && evp.init(first, evp.aes_256_gcm(), NULL, NULL, NULL, 1) == 1 &&
             atexit(stop_using) == 0;
    evp.close(first);
    evp.free_thread_state();
}

void libcrypto_load(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
}

bool libcrypto_is_loaded(void) {
    return atomic_load_explicit(&loaded, memory_order_acquire);
}

struct gcm *libcrypto_open(const uint8_t key[32], bool encrypts) {
    struct gcm *gcm = evp.open();
    bool ready = gcm && evp.init(gcm, evp.aes_256_gcm(), NULL, key, NULL, encrypts) == 1;
    evp.free_thread_state();
    if (ready)
        return gcm;
    libcrypto_close(gcm);
    return NULL;
}

/* libcrypto can free nothing after its own exit handler, so this stays until the process ends. */
static void keep_to_the_end(struct gcm *gcm) {
    static _Atomic(struct kept *) all;
    struct kept {
        struct kept *next;
        struct gcm *gcm;
    } *kept = malloc(sizeof *kept);
    if (!kept)
        return;
    kept->gcm = gcm;
    kept->next = atomic_exchange(&all, kept);
}

void libcrypto_close(struct gcm *gcm) {
    if (gcm && loaded)
        evp.close(gcm);
    else if (gcm)
        keep_to_the_end(gcm);
}

static bool run(struct gcm *gcm, const uint8_t nonce[12], void *to, const void *from, size_t size) {
    int written;
    return evp.init(gcm, NULL, NULL, NULL, nonce, SAME_DIRECTION) == 1 &&
           evp.update(gcm, to, &written, from, (int)size) == 1;
}

bool libcrypto_seal(struct gcm *gcm, const uint8_t nonce[12], void *to, const void *from,
                    size_t size, void *tag) {
    return run(gcm, nonce, to, from, size) && evp.final(gcm, to, &(int){0}) == 1 &&
           evp.control(gcm, CONTROL_GET_TAG, TAG_SIZE, tag) == 1;
}

bool libcrypto_unseal(struct gcm *gcm, const uint8_t nonce[12], void *to, const void *from,
                      size_t size, const void *tag) {
    return run(gcm, nonce, to, from, size) &&
           evp.control(gcm, CONTROL_SET_TAG, TAG_SIZE, (void *)tag) == 1 &&
           evp.final(gcm, to, &(int){0}) == 1;
}
