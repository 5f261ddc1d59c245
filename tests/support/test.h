/* What every suite includes: cmocka's checks, and a way to define tests.
 *
 *     TEST(send_to_dead_peer_fails) { ... }
 *
 * A suite needs no main() and no list. `SUITE [PATTERN]` runs the tests whose names match.
 *
 * Each test runs in a process of its own, under a watchdog, so it may change its environment, its
 * namespaces or its limits without undoing that. A check may fail in any thread or child of it.
 * It starts with no WEFT_ variable but WEFT_LOG, in an empty folder that is also its HOME, TMPDIR
 * and XDG folders. That folder, and every process still running, is removed after the test.
 *
 * With TEST_NETWORK=verbs or fabric, a suite has only its variants that begin with "tcp", and they
 * take that transport in its place. Tests with "socket" or "kernel" in their names are left out, as
 * are encrypted variants. TEST_PROVIDER becomes WEFT_FABRIC_PROVIDER, and TEST_ZERO_COPY sets
 * WEFT_ZERO_COPY=on.
 *
 * BUILD_DIR and SOURCE_DIR are string literals: BUILD_DIR "/bin/weft". */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <weft/core.h>

#include "base/common.h"

/* Built with a sanitizer: slower, and with more memory and threads. */
#if defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define SANITIZED 1
#endif
#endif
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZED 1
#endif
#ifndef SANITIZED
#define SANITIZED 0
#endif

#define TEST(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) {                                    \
        test_add(#name, name, NULL);                                                               \
    }                                                                                              \
    static void name(void)

/* One test for each string of the array `variants`, named "name/string": see test_variant(). */
#define TEST_EACH(name, variants)                                                                  \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) {                                    \
        for (size_t i = 0; i < COUNT_OF(variants); i++)                                            \
            test_add(#name, name, (variants)[i]);                                                  \
    }                                                                                              \
    static void name(void)

void test_add(const char *name, void (*body)(void), const char *variant);
const char *test_variant(void);
/* The test's own folder. */
const char *test_folder(void);
/* Restarts the watchdog, which begins at 60 s. Sanitizers and emulators get three times as long. */
void test_allow_seconds(unsigned seconds);
/* Under scripts/test-aarch64, which sets TEST_EMULATED=user. */
bool test_under_qemu_user(void);
/* Skips there and nowhere else. The reason reads "qemu-user `shortcoming`". */
void test_skip_under_qemu_user(const char *shortcoming);
/* Both end the test, from any of its ranks. */
_Noreturn void test_skip(const char *reason, ...) PRINTF_LIKE(1, 2);
_Noreturn void test_fail_at(const char *file, int line, const char *format, ...) PRINTF_LIKE(3, 4);
#define test_fail(...) test_fail_at(__FILE__, __LINE__, __VA_ARGS__)

/* These show the status's name and weft_last_error(), or the whole text, when they fail. */
#define assert_status(call, expected) check_status(call, expected, #call, __FILE__, __LINE__)
#define assert_ok(call) check_status(call, WEFT_OK, #call, __FILE__, __LINE__)
#define assert_contains(text, part) check_contains(text, part, __FILE__, __LINE__)
void check_status(int got, int expected, const char *call, const char *file, int line);
void check_contains(const char *text, const char *part, const char *file, int line);

#ifdef __clang_analyzer__
/* cmocka does not declare that a failed check ends the test. */
#undef assert_true
#undef assert_false
#undef assert_non_null
#undef assert_int_equal
#undef assert_status
#undef assert_ok
#define assert_true(value) ((value) ? (void)0 : __builtin_abort())
#define assert_false(value) assert_true(!(value))
#define assert_non_null(pointer) assert_true((pointer) != NULL)
#define assert_int_equal(a, b) assert_true((uint64_t)(a) == (uint64_t)(b))
#define assert_status(call, expected) assert_int_equal(call, expected)
#define assert_ok(call) assert_int_equal(call, WEFT_OK)
#endif

/* ---- Data ---- */

/* Random numbers, one sequence for each thread. It starts from test_seed(), and a failed test
 * prints that. Ranks get different sequences. */
uint64_t random_u64(void);
uint64_t random_below(uint64_t bound);
void random_seed(uint64_t seed);
/* TEST_SEED from the environment, or else 1. */
uint64_t test_seed(void);

/* Bytes that depend on the seed and on their offset. A prefix of a pattern is that pattern. */
void pattern_fill(void *buffer, size_t size, uint64_t seed);
/* The offset of the first byte that is not the pattern's, or `size`. */
size_t pattern_mismatch(const void *buffer, size_t size, uint64_t seed);
#define assert_pattern(buffer, size, seed) check_pattern(buffer, size, seed, __FILE__, __LINE__)
void check_pattern(const void *buffer, size_t size, uint64_t seed, const char *file, int line);

/* Zeroed memory that lasts to the end of the test. The second kind is shared with later forks. */
void *test_alloc(size_t size) __attribute__((returns_nonnull));
void *test_alloc_shared(size_t size) __attribute__((returns_nonnull));
/* An address amid a gigabyte of free ones, for memory that is unmapped and mapped again. Other
 * threads' mappings go to the edges of a gap, so they would take a small hole but not this. */
void *test_lonely_address(void);
/* A string that lasts to the end of the test. */
char *test_format(const char *format, ...) PRINTF_LIKE(1, 2) __attribute__((returns_nonnull));

void sleep_ms(unsigned milliseconds);
/* From a monotonic clock. */
double now_seconds(void);
