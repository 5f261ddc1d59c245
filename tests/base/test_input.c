/* What reads other people's bytes, and what words the complaints: cursors, argument structs, error
 * sentences and the log. */
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/cursor.h"
#include "base/error.h"
#include "base/log.h"
#include "support/command.h"

TEST(cursor_writes_little_endian_and_reads_it_back) {
    uint8_t bytes[11];
    struct cursor cursor = cursor_over(bytes, sizeof bytes);
    cursor_put(&cursor, 0xaa030201, 3);
    cursor_put(&cursor, UINT64_MAX - 1, 8);
    assert_false(cursor.bad);
    assert_memory_equal(bytes, "\1\2\3\xfe", 4);
    cursor = cursor_over(bytes, sizeof bytes);
    assert_int_equal(cursor_get(&cursor, 3), 0x030201);
    assert_int_equal(cursor_get(&cursor, 8), UINT64_MAX - 1);
    assert_false(cursor.bad);
}

TEST(cursor_past_the_end_yields_zeros_and_writes_nothing) {
    uint8_t bytes[8] = {1, 1, 1, 1, 1, 1, 1, 1};
    struct cursor cursor = cursor_over(bytes, 3);
    assert_int_equal(cursor_get(&cursor, 4), 0);
    assert_int_equal(cursor_get(&cursor, 1), 0);
    assert_true(cursor.bad);
    cursor = cursor_over(bytes, 3);
    cursor_put(&cursor, 0, 4);
    assert_true(cursor.bad);
    assert_null(memchr(bytes, 0, sizeof bytes));
    cursor = cursor_over(bytes, 3);
    assert_null(cursor_skip(&cursor, SIZE_MAX));
}

struct args {
    size_t size;
    uint64_t flags, old_field, new_field;
};

TEST(fields_that_an_older_caller_lacks_are_zero) {
    struct args given = {offsetof(struct args, new_field), 1, 2, 3}, got = {9, 9, 9, 9};
    assert_ok(args_read("call", &got, sizeof got, &given, 1));
    assert_int_equal(got.old_field, 2);
    assert_int_equal(got.new_field, 0);
    assert_ok(args_read("call", &got, sizeof got, NULL, 1));
    assert_int_equal(got.old_field, 0);
}

TEST(fields_of_a_newer_caller_must_be_zero) {
    struct args given = {sizeof given, 0, 2, 0}, got;
    assert_ok(args_read("weft_call", &got, offsetof(struct args, new_field), &given, 0));
    given.new_field = 1;
    assert_true(args_read("weft_call", &got, offsetof(struct args, new_field), &given, 0) < 0);
    assert_contains(weft_last_error(), "weft_call");
}

TEST(unset_size_and_unknown_flags_are_named) {
    struct args got;
    assert_status(args_read("call", &got, sizeof got, &(struct args){0}, 0), WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), "size");
    struct args given = {.size = sizeof given, .flags = 0x41};
    assert_status(args_read("call", &got, sizeof got, &given, 1), WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), "0x40");
}

TEST(every_status_has_a_name_of_its_own) {
    for (int a = WEFT_ERR_REVOKED - 1; a <= WEFT_PENDING; a++)
        for (int b = a + 1; b <= WEFT_PENDING; b++)
            assert_string_not_equal(weft_status_name(a), weft_status_name(b));
}

TEST(sentence_can_be_added_to_and_is_cut_when_long) {
    errno = ENOENT;
    assert_status(error_errno("cannot open %s", "it"), WEFT_ERR_SYSTEM);
    error_write("no key: %s", weft_last_error());
    assert_string_equal(weft_last_error(), "no key: cannot open it: No such file or directory");
    error_write_errno("%*d", 3 * ERROR_MAX, 1);
    assert_int_equal(strlen(weft_last_error()), ERROR_MAX - 1);
}

static void *fail_in_a_thread(void *unused) {
    assert_string_not_equal(weft_last_error(), "mine");
    error_write("theirs");
    return unused;
}

TEST(each_thread_has_its_own_sentence) {
    error_write("mine");
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, fail_in_a_thread, NULL), 0);
    pthread_join(thread, NULL);
    assert_string_equal(weft_last_error(), "mine");
}

TEST(log_prints_only_warnings_at_first_and_keeps_errno) {
    int saved = dup(STDERR_FILENO);
    assert_non_null(freopen("log", "w", stderr));
    errno = EDOM;
    log_line(LOG_INFO, "hidden");
    log_line(LOG_WARN, "shown %d", 7);
    int error = errno;
    log_set_level(LOG_OFF);
    log_line(LOG_WARN, "hidden");
    fflush(stderr);
    dup2(saved, STDERR_FILENO);
    assert_int_equal(error, EDOM);
    assert_contains(command_ok("cat log"), "shown 7\n");
    assert_string_equal(command_ok("wc -l < log"), "1\n");
}
