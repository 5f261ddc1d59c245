/* What the suites of device buffers share: two parties on a started GPU, and shaped buffers. */
#pragma once

#include "base/notes.h"
#include "gpu/gpu.h"
#include "proto/parties.h"

/* Several times a stage, and no multiple of anything. */
enum { HUGE = 1600003 };

extern const char *const gpu_paths[3];

/* A and B, connected. Weft has opened the device, which may synchronize it. */
void pair_open(void);
/* What a peer's notes say of copies from device to device. */
const struct note *device_copies(const weft_peer *peer);

enum shape { WHOLE, STRIDED, BACKWARDS, NESTED, LISTED, SHAPES };

/* A buffer, and the memory around it. */
struct shaped {
    weft_buffer buffer;
    char *memory;
    uint64_t size;
};

/* Its bytes are those of the pattern, and its gaps are marked. */
struct shaped shaped_make(enum gpu_kind kind, enum shape shape, uint64_t length, uint64_t seed);
/* It starts with `length` bytes of the pattern, and its gaps are as they were. */
void assert_shaped(const struct shaped *shaped, uint64_t length, uint64_t seed);

weft_op *new_op(void);
/* How the call that was given new_op() last ends. */
weft_status end_of(weft_status posted);
