/* A as the origin and B as the target, with regions of both kinds, on the parties of tests/proto.
 */
#pragma once

#include "proto/parties.h"

/* Each transport. Those marked "allocated" use Weft's memory, which shm maps. */
extern const char *const ways[9];
/* Those of them on which an access needs the target's progress. */
extern const char *const framed_ways[4];

struct target {
    weft_region *region;
    uint8_t *bytes;
    uint64_t length, key;
};

/* A zeroed region of that party, of the variant's kind unless the flags ask for WEFT_ALLOCATE. It
 * is closed after the test, unless target_close() has done so. */
struct target *target_open(const struct party *owner, uint64_t length, uint64_t flags);
void target_close(struct target *target);

/* A fresh op that lasts to the end of the test. */
weft_op *fresh_op(void);
/* The op that fresh_op() gave last. */
weft_op *last_op(void);
/* How a call that was given fresh_op() ends, with all parties making progress. */
weft_status outcome(weft_status posted);
#define assert_done(call) assert_ok(outcome(call))
#define assert_refused(call, reason)                                                               \
    (assert_status(outcome(call), WEFT_ERR_DENIED),                                                \
     assert_contains(weft_op_error(last_op()), reason))

/* From A to B. */
weft_status put_delivered(const void *bytes, uint64_t length, uint64_t key, uint64_t offset);
weft_status flush(void);

uint8_t *patterned(uint64_t size, uint64_t seed);
bool all_zero(const void *bytes, uint64_t size);
/* Makes progress at A alone, until it has been idle for a while. */
void run_origin(void);
