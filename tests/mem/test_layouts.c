/* Strided and nested layouts, against a walk of one byte at a time. */
#include <string.h>
#include <weft/data.h>

#include "support/test.h"

enum { DIMENSIONS = 4, ROOM = 4 << 20, GAP_BYTE = 0xee };

static int64_t place_of(const weft_layout *layout, uint64_t offset) {
    int64_t place = (int64_t)(offset % layout->block);
    uint64_t index = offset / layout->block;
    for (size_t at = layout->dimension_count; at--; index /= layout->dimensions[at].count)
        place += (int64_t)(index % layout->dimensions[at].count) * layout->dimensions[at].stride;
    return place;
}

/* In any order and direction, with gaps or without. Returns the extent. */
static uint64_t draw_dimensions(weft_dimension *dimensions, size_t count, uint64_t block) {
    uint64_t extent = block;
    for (size_t at = count; at--;) {
        extent += random_below(2) * random_below(20);
        dimensions[at] = (weft_dimension){1 + random_below(count == 1 ? 70 : 6),
                                          (int64_t)extent * (random_below(4) ? 1 : -1)};
        extent *= dimensions[at].count;
    }
    size_t other = random_below(count);
    weft_dimension first = dimensions[0];
    dimensions[0] = dimensions[other];
    dimensions[other] = first;
    return extent;
}

static void copy_in_pieces(const weft_buffer *buffer, uint8_t *packed, bool packing) {
    for (uint64_t at = 0, size; at < buffer->length; at += size) {
        size = 1 + random_below(buffer->length - at);
        assert_ok(packing ? weft_pack(buffer, at, packed + at, size)
                          : weft_unpack(buffer, at, packed + at, size));
    }
}

TEST(every_size_of_block_is_copied_from_any_offset) {
    uint8_t *room = test_alloc(ROOM), *wanted = test_alloc(ROOM), *packed = test_alloc(ROOM);
    for (uint64_t round = 0; round < 1400; round++) {
        weft_dimension dimensions[DIMENSIONS];
        weft_layout layout = {.size = sizeof layout,
                              .kind = WEFT_LAYOUT_NESTED,
                              .block = round % 2 ? 1U << random_below(8) : 1 + round / 2,
                              .dimensions = dimensions,
                              .dimension_count = 1 + random_below(DIMENSIONS)};
        uint64_t extent = draw_dimensions(dimensions, layout.dimension_count, layout.block);
        weft_buffer buffer = {.base = room + extent, .length = layout.block, .layout = &layout};
        for (size_t at = 0; at < layout.dimension_count; at++)
            buffer.length *= dimensions[at].count;
        buffer.length -= random_below(2) * random_below(buffer.length);
        layout.stride = dimensions[0].stride;
        if (layout.dimension_count == 1 && random_below(2))
            layout.kind = WEFT_LAYOUT_STRIDED;

        memset(room, GAP_BYTE, 2 * extent);
        memset(wanted, GAP_BYTE, 2 * extent);
        pattern_fill(packed, buffer.length, round);
        for (uint64_t at = 0; at < buffer.length; at++)
            (wanted + extent)[place_of(&layout, at)] = packed[at];
        copy_in_pieces(&buffer, packed, false);
        assert_true(memcmp(room, wanted, 2 * extent) == 0);

        memset(packed, 0, buffer.length + 1);
        copy_in_pieces(&buffer, packed, true);
        assert_pattern(packed, buffer.length, round);
        assert_int_equal(packed[buffer.length], 0);
    }
}

static void assert_refused(weft_layout layout, uint64_t offset, const char *reason) {
    char bytes[64] = {0};
    layout.kind = WEFT_LAYOUT_NESTED;
    weft_buffer buffer = {.base = bytes, .length = 8, .layout = &layout};
    assert_status(weft_pack(&buffer, offset, bytes + 32, 8), WEFT_ERR_INVALID);
    assert_contains(weft_last_error(), reason);
}

TEST(bad_dimensions_are_refused) {
    const weft_dimension two = {2, 8}, huge[] = {{1ULL << 40, 8}, {1ULL << 40, 8}};
    const size_t size = sizeof(weft_layout);
    assert_refused((weft_layout){size, .block = 4, .dimension_count = 1}, 0, "list of dimensions");
    assert_refused((weft_layout){size, .block = 3, .dimensions = &two, .dimension_count = 1}, 0,
                   "hold 6");
    assert_refused((weft_layout){size, .dimensions = &two, .dimension_count = 1}, 0, "hold 0");
    assert_refused((weft_layout){size, .block = 4, .dimensions = huge, .dimension_count = 2}, 0,
                   "overflow");
    assert_refused((weft_layout){size, .block = 4, .dimensions = &two, .dimension_count = 1}, 1,
                   "do not lie in");
    assert_refused((weft_layout){offsetof(weft_layout, dimensions), .block = 8}, 0, "size");
}
