/* Checks, data and small services for the running test. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "support/runner.h"

struct verdict *test_verdict;
const char *test_current_variant;
const char *test_current_folder;

const char *test_variant(void) {
    return test_current_variant;
}

const char *test_folder(void) {
    return test_current_folder;
}

void test_allow_seconds(unsigned seconds) {
    test_verdict->deadline =
        now_seconds() + seconds * (SANITIZED || getenv("TEST_EMULATED") ? 3 : 1);
}

bool test_under_qemu_user(void) {
    const char *kind = getenv("TEST_EMULATED");
    return kind && strcmp(kind, "user") == 0;
}

void test_skip_under_qemu_user(const char *shortcoming) {
    if (test_under_qemu_user())
        test_skip("qemu-user %s", shortcoming);
}

void test_skip(const char *reason, ...) {
    va_list args;
    va_start(args, reason);
    vsnprintf(test_verdict->skip_reason, sizeof test_verdict->skip_reason, reason, args);
    va_end(args);
    _exit(EXIT_SKIPPED);
}

void test_fail_at(const char *file, int line, const char *format, ...) {
    char *text;
    va_list args;
    va_start(args, format);
    int size = vasprintf(&text, format, args);
    va_end(args);
    fprintf(stderr, "%s:%d: %s\n", file, line, size < 0 ? format : text);
    abort();
}

const char *describe_wait_status(int status) {
    static char text[80];
    if (WIFEXITED(status))
        snprintf(text, sizeof text, "exited with %d", WEXITSTATUS(status));
    else if (WTERMSIG(status) == SIGABRT)
        return "failed a check";
    else
        snprintf(text, sizeof text, "was killed by signal %d (%s)", WTERMSIG(status),
                 strsignal(WTERMSIG(status)));
    return text;
}

void check_status(int got, int expected, const char *call, const char *file, int line) {
    if (got != expected)
        test_fail_at(file, line, "%s gave \"%s\", not \"%s\". The last error: %s", call,
                     weft_status_name(got), weft_status_name(expected), weft_last_error());
}

void check_contains(const char *text, const char *part, const char *file, int line) {
    if (!text || !strstr(text, part))
        test_fail_at(file, line, "\"%s\" is not in: %s", part, text ? text : "NULL");
}

uint64_t test_seed(void) {
    const char *text = getenv("TEST_SEED");
    return text ? strtoull(text, NULL, 0) : 1;
}

static _Thread_local uint64_t random_state;

void random_seed(uint64_t seed) {
    random_state = hash_u64(seed) | 1;
}

uint64_t random_u64(void) {
    if (random_state == 0)
        random_seed(test_seed());
    random_state += 2;
    return hash_u64(random_state);
}

uint64_t random_below(uint64_t bound) {
    return bound ? random_u64() % bound : 0;
}

static uint64_t pattern_word(uint64_t seed, size_t offset) {
    return hash_u64(seed * 0x100000001b3U + offset + 1);
}

void pattern_fill(void *buffer, size_t size, uint64_t seed) {
    size_t at = 0;
    for (; at + 8 <= size; at += 8)
        memcpy((char *)buffer + at, &(uint64_t){pattern_word(seed, at)}, 8);
    if (at < size)
        memcpy((char *)buffer + at, &(uint64_t){pattern_word(seed, at)}, size - at);
}

size_t pattern_mismatch(const void *buffer, size_t size, uint64_t seed) {
    const uint8_t *bytes = buffer;
    size_t at = 0;
    for (uint64_t word; at + 8 <= size; at += 8) {
        memcpy(&word, bytes + at, 8);
        if (word != pattern_word(seed, at))
            break;
    }
    uint8_t expected[8];
    memcpy(expected, &(uint64_t){pattern_word(seed, at)}, 8);
    for (size_t i = 0; i < 8 && at < size && bytes[at] == expected[i]; i++)
        at++;
    return at;
}

void check_pattern(const void *buffer, size_t size, uint64_t seed, const char *file, int line) {
    size_t at = pattern_mismatch(buffer, size, seed);
    if (at != size)
        test_fail_at(file, line, "byte %zu of %zu is not the pattern's", at, size);
}

void *test_lonely_address(void) {
    const size_t size = KIB * MIB;
    char *gap = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (gap == MAP_FAILED || munmap(gap, size))
        test_fail("no free addresses: %s", strerror(errno));
    return gap + size / 2;
}

void *test_alloc(size_t size) {
    /* A list keeps the blocks reachable, so that they are not reported as leaks. */
    static _Atomic(void *) blocks;
    void **link = malloc(2 * sizeof *link);
    void *block = calloc(1, size ? size : 1);
    if (!link || !block)
        test_fail("no memory for %zu bytes", size);
    link[0] = block;
    link[1] = atomic_exchange(&blocks, link);
    return block;
}

void *test_alloc_shared(size_t size) {
    void *block = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED)
        test_fail("cannot map %zu bytes: %s", size, strerror(errno));
    return block;
}

char *test_format(const char *format, ...) {
    va_list args;
    va_start(args, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, args) + 1;
    va_end(args);
    char *text = test_alloc(size);
    va_start(args, format);
    vsnprintf(text, size, format, args);
    va_end(args);
    return text;
}

void sleep_ms(unsigned milliseconds) {
    struct timespec left = {milliseconds / 1000, milliseconds % 1000 * 1000000L};
    while (nanosleep(&left, &left) != 0 && errno == EINTR) {
    }
}

double now_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}
