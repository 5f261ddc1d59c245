/* Shaped buffers are laid out in a copy on the host, by the host's own walk through the layout. */
#include "gpu/pair.h"

#include "core/peer.h"
#include "proto/xfer/gpu_ipc.h"

enum { GAP_BYTE = 0x5a, MARGIN = 24, BLOCK = 1000, STRIDE = 1013, PIECES = 7 };

const char *const gpu_paths[] = {"self", "shm", "tcp"};
static weft_op *latest;

void pair_open(void) {
    struct device *device;
    gpu_start();
    parties_open(2, NULL);
    greet();
    assert_ok(device_of_stream(WEFT_MEMORY_CUDA, NULL, &device));
}

const struct note *device_copies(const weft_peer *peer) {
    for (const struct note *note = peer->notes.first; note; note = note->next)
        if (strcmp(note->path, PATH_DEVICE_COPIES) == 0)
            return note;
    return test_alloc(sizeof(struct note));
}

/* The same buffer, `by` bytes further on. */
static struct span moved(const weft_buffer *buffer, uintptr_t by) {
    struct span span = {.base = (char *)((uintptr_t)buffer->base + by), .length = buffer->length};
    if (!buffer->layout)
        return span;
    weft_layout *layout = memcpy(test_alloc(sizeof *layout), buffer->layout, sizeof *layout);
    weft_iovec *pieces = test_alloc(PIECES * sizeof *pieces);
    for (size_t i = 0; i < layout->piece_count; i++)
        pieces[i] = (weft_iovec){(char *)((uintptr_t)layout->pieces[i].base + by),
                                 layout->pieces[i].length};
    layout->pieces = pieces;
    span.layout = layout;
    return span;
}

static const weft_layout *lay_out(enum shape shape, char **base, uint64_t length) {
    weft_layout *layout = test_alloc(sizeof *layout);
    weft_iovec *pieces = test_alloc(PIECES * sizeof *pieces);
    *layout = (weft_layout){sizeof *layout, WEFT_LAYOUT_STRIDED, .block = BLOCK, .stride = STRIDE};
    if (shape == BACKWARDS) {
        *base += length / BLOCK * STRIDE;
        layout->stride = -STRIDE;
    } else if (shape == NESTED) {
        weft_dimension *dimensions = test_alloc(2 * sizeof *dimensions);
        dimensions[0] = (weft_dimension){length / BLOCK / 100 + 1, 100L * STRIDE};
        dimensions[1] = (weft_dimension){100, BLOCK + 1};
        layout->kind = WEFT_LAYOUT_NESTED;
        layout->dimensions = dimensions;
        layout->dimension_count = 2;
    } else if (shape == LISTED) {
        *layout = (weft_layout){sizeof *layout, WEFT_LAYOUT_IOVEC, pieces, .piece_count = PIECES};
        for (uint64_t i = 0, at = 0; i < PIECES; at += pieces[i++].length)
            pieces[i] = (weft_iovec){*base + at + 3 * i, i == PIECES - 1 ? length - at
                                                         : i == 2        ? 0
                                                                         : length / PIECES};
    }
    return shape == WHOLE ? NULL : layout;
}

struct shaped shaped_make(enum gpu_kind kind, enum shape shape, uint64_t length, uint64_t seed) {
    struct shaped shaped = {.size = (length / BLOCK + 1) * STRIDE + 2 * MARGIN};
    char *base = (shaped.memory = gpu_alloc_kind(kind, shaped.size)) + MARGIN + 1;
    shaped.buffer.layout = lay_out(shape, &base, length);
    shaped.buffer.base = base;
    shaped.buffer.length = length;
    char *image = memset(malloc(shaped.size), GAP_BYTE, shaped.size);
    char *bytes = malloc(length + 1);
    struct span span = moved(&shaped.buffer, (uintptr_t)image - (uintptr_t)shaped.memory);
    pattern_fill(bytes, length, seed);
    span_unpack(&span, 0, bytes, length);
    gpu_write(shaped.memory, image, shaped.size);
    free(image);
    free(bytes);
    return shaped;
}

void assert_shaped(const struct shaped *shaped, uint64_t length, uint64_t seed) {
    char *image = malloc(shaped->size);
    char *bytes = malloc(shaped->size);
    struct span span = moved(&shaped->buffer, (uintptr_t)image - (uintptr_t)shaped->memory);
    gpu_read(image, shaped->memory, shaped->size);
    span_pack(&span, 0, bytes, length);
    assert_pattern(bytes, length, seed);
    span_unpack(&span, 0, memset(bytes, GAP_BYTE, shaped->size), span.length);
    assert_true(memcmp(image, bytes, shaped->size) == 0);
    free(image);
    free(bytes);
}

weft_op *new_op(void) {
    return latest = test_alloc(sizeof *latest);
}

weft_status end_of(weft_status posted) {
    return posted == WEFT_PENDING ? await_op(latest) : posted;
}
