/* Uses Weft first and CUDA later, as an MPI program does, and says what Weft made of that. */
#include <dlfcn.h>
#include <stdio.h>
#include <weft/weft.h>

#include "gpu/device.h"
#include "gpu/gpu.h"

static weft_worker *worker;
static weft_peer *self;

static void ignore(void *user, const weft_fact *fact) {
    (void)user, (void)fact;
}

static void step(const char *name, const void *from) {
    uint64_t word = 0;
    bool noticed = device_suspected();
    assert_ok(weft_send(self, from, 8, 0, NULL));
    assert_ok(weft_recv(worker, self, &word, 8, 0, NULL));
    assert_pattern(&word, 8, 1);
    printf("%s: noticed %d, suspected %d, loaded %d\n", name, noticed, device_suspected(),
           dlopen(CUDA_LIBRARY, RTLD_NOW | RTLD_NOLOAD) != NULL);
}

int main(void) {
    weft_context *context;
    weft_address address;
    uint64_t word;
    pattern_fill(&word, 8, 1);
    assert_ok(weft_context_open(NULL, &context));
    assert_ok(weft_context_describe(context, ignore, NULL));
    assert_ok(weft_worker_open(context, NULL, &worker));
    assert_ok(weft_worker_address(worker, &address));
    assert_ok(weft_peer_open(worker, &address, sizeof address, &self));
    step("first", &word);
    step("again", &word);
    void *library = dlopen("libanl.so.1", RTLD_NOW);
    assert_non_null(library);
    step("another library", &word);
    dlclose(library);
    step("without it", &word);
    gpu_start();
    void *memory = gpu_alloc(8);
    gpu_fill(memory, 8, 1);
    step("device", memory);
    weft_peer_release(self);
    weft_worker_close(worker);
    weft_context_close(context);
    return 0;
}
