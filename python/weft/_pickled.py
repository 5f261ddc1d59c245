"""Objects as frames: the sizes, the pickle, and each buffer that it keeps out of band.

Frames are padded, so that the arrays which come out of one received buffer are aligned.
"""

import pickle
import struct
from typing import Any

ALIGNMENT = 16


def frames_of(value: object) -> tuple[list[Any], int]:
    """The frames, which share the value's large buffers, and their total length."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    parts = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
    sizes = struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts))
    frames = []
    for part in memoryview(sizes), *parts:
        frames += [part, memoryview(bytes(-len(part) % ALIGNMENT))]
    return frames, sum(map(len, frames))


def flat(value: object) -> bytes:
    return b"".join(frames_of(value)[0])


def load(data: bytearray | memoryview) -> Any:
    """The value, whose large buffers lie in `data`."""
    (count,) = struct.unpack_from("<Q", data)
    parts, at = [], 0
    for size in 8 * (count + 1), *struct.unpack_from(f"<{count}Q", data, 8):
        parts.append(memoryview(data)[at : at + size])
        at += size + -size % ALIGNMENT
    return pickle.loads(parts[1], buffers=parts[2:])
