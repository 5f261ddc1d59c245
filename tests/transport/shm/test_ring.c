/* The ring alone, where a link cannot steer it: counts that wrap, and bytes that look like flags.
 */
#include <stdlib.h>
#include <string.h>

#include "support/test.h"
#include "transport/shm/ring.h"

static struct ring ring;
static struct ring_end writer = {.ring = &ring}, reader = {.ring = &ring};

static void start_at(uint32_t slots, uint32_t bytes) {
    writer.at = reader.at = (struct ring_place){slots, bytes};
    ring_report(&reader);
    ring_refresh(&writer);
    for (uint32_t i = 0; i < RING_SLOTS; i++)
        ring.slots[(slots + i) % RING_SLOTS].word = slots + i + 1 - RING_SLOTS;
}

static bool put(uint32_t size, bool share, uint64_t seed) {
    uint32_t beside = size > ring_inline_room(&writer) ? size : 0;
    ring_refresh(&writer);
    if (!ring_has_room(&writer, beside))
        return false;
    pattern_fill(beside ? ring_bytes(&writer, size) : ring_inline(ring_slot(&writer)), size, seed);
    if (beside)
        ring_pass_bytes(&writer, size);
    ring_publish(&writer, size, share && size <= RING_SLOT_ROOM);
    return true;
}

static bool take(uint64_t seed) {
    uint32_t word;
    if (!ring_peek(&reader, &word))
        return false;
    uint32_t size = word & ~(uint32_t)RING_SHARED;
    bool beside = size > ring_inline_room(&reader);
    assert_pattern(beside ? ring_bytes(&reader, size) : ring_inline(ring_slot(&reader)), size,
                   seed);
    if (beside)
        ring_pass_bytes(&reader, size);
    ring_pass_slot(&reader, word);
    if (ring_report_due(&reader))
        ring_report(&reader);
    return true;
}

TEST(frames_stay_whole_while_the_counts_wrap) {
    start_at(UINT32_MAX - 3 * RING_SLOTS + 1, UINT32_MAX - 5 * RING_BYTES + 1);
    uint64_t sent = 0, taken = 0;
    for (int round = 0; round < 40; round++) {
        for (uint64_t n = random_below(3000); n; n--) {
            uint64_t most = random_below(100) ? 70 : RING_FRAME_MAX;
            sent += put(1 + (uint32_t)random_below(most), random_below(2), sent);
        }
        while (take(taken))
            taken++;
        assert_int_equal(taken, sent);
        assert_true(put(RING_FRAME_MAX, false, sent++));
    }
    assert_true(writer.at.slots < UINT32_MAX / 2 && writer.at.bytes < UINT32_MAX / 2);
}

TEST(old_bytes_in_a_shared_line_do_not_pass_for_a_frame) {
    uint32_t size;
    start_at(0, 0);
    atomic_store(&ring.slots[1].word, (uint64_t)8 << 32 | 2);
    assert_true(put(8, true, 0) && take(0));
    assert_int_equal(reader.at.slots, 1);
    assert_false(ring_peek(&reader, &size));
}
