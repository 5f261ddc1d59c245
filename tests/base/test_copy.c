/* Copies, at the distances that get a way of their own and around them. */
#include "base/copy.h"
#include "proto/rma/state.h"
#include "support/test.h"

enum { ROOM = 8 * COPY_PAGE };

static const size_t sizes[] = {0, 7, 16, COPY_PART, COPY_PART + 1, 2 * COPY_PART, 9001};

TEST(only_long_copies_to_just_past_the_sources_place_in_a_page_are_slow) {
    static _Alignas(COPY_PAGE) char pages[ROOM];
    for (size_t distance = 0; distance < COPY_PAGE; distance++) {
        bool slow = distance >= 1 && distance <= 31;
        assert_int_equal(copy_is_slow(pages + distance, pages + 4 * COPY_PAGE, 4096), slow);
        assert_int_equal(copy_is_slow(pages + 4 * COPY_PAGE + distance, pages, 4096), slow);
        assert_false(copy_is_slow(pages + distance, pages + 4 * COPY_PAGE, COPY_PART));
    }
}

/* The source lies in the middle, so that near destinations overlap it from either side. */
static void check_copy(void (*copy)(void *, const void *, size_t), int pages) {
    static uint8_t bytes[ROOM], expected[ROOM];
    size_t from = 3 * COPY_PAGE + 100;
    for (int distance = -40; distance <= 40; distance++) {
        for (size_t i = 0; i < COUNT_OF(sizes); i++) {
            size_t to = from + (size_t)(ptrdiff_t)(pages * COPY_PAGE + distance);
            pattern_fill(bytes, ROOM, i);
            memcpy(expected, bytes, ROOM);
            memmove(expected + to, expected + from, sizes[i]);
            copy(bytes + to, bytes + from, sizes[i]);
            assert_memory_equal(bytes, expected, ROOM);
        }
    }
}

static void copy_apart(void *to, const void *from, size_t size) {
    copy_bytes(to, from, size);
}

static void copy_in_a_region(void *to, const void *from, size_t size) {
    move_bytes(to, from, size);
}

TEST(a_copy_changes_its_bytes_and_no_others) {
    check_copy(copy_apart, -3);
}

TEST(a_put_may_overlap_its_source) {
    for (int pages = -3; pages <= 1; pages++)
        check_copy(copy_in_a_region, pages);
}
