import itertools
import pathlib
import time
from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_array_equal as same

import weft


@pytest.fixture(params=["expose", "allocate"])
def pair(request, ranks, transport):
    """Runs `function(peer, key)` on rank 0, against 4,096 numbered int64 of rank 1."""

    def run(function):
        @ranks(2)
        def _(world):
            worker = world.worker
            allocate = request.param == "allocate"
            with worker.allocate(8 * 4096) if allocate else worker.expose(bytearray(8 * 4096)) as r:
                np.frombuffer(r.memory, int)[:] = range(4096)
                key = world.broadcast_object(r.key, 1)
                if world.rank == 0:
                    function(world.peer(1), key)
                world.barrier()

    return run


def test_put_and_get(pair):
    @pair
    def _(peer, key):
        same(peer.get(np.zeros((2, 3), int).T, key, 80), [[10, 11], [12, 13], [14, 15]])
        peer.put(np.full(4, 7), key, 8)
        peer.fence()
        peer.put(np.arange(-4, 0)[::2], key, 16)
        peer.flush()
        same(peer.get(np.zeros(6, int), key), [0, 7, -4, -2, 7, 5])
        for bad_key, offset in (key ^ 1, 0), (key, 8 * 4096):
            with pytest.raises(weft.DeniedError):
                peer.get(bytearray(1), bad_key, offset)


def test_atomics(pair):
    @pair
    def _(peer, key):
        old = np.zeros(2, int)
        same(peer.atomic("add", np.array([10, 20]), key, 8, old=old), [1, 2])
        peer.atomic("compare_swap", np.array([5, 5]), key, 8, compare=np.array([11, 0]), old=old)
        same(peer.atomic("read", None, key, 8, old=old), [5, 22])
        with pytest.raises(TypeError, match="one type and count"):
            peer.atomic("add", np.ones(3, int), key, old=old)
        with pytest.raises(ValueError, match="no atomic"):
            peer.atomic("divide", old, key)


def test_batches(pair):
    @pair
    def _(peer, key):
        local = np.zeros(1000, int)
        index = np.arange(1000)
        listed = weft.Batch(local, key, np.stack([8 * index, 24 * index, 8 + 0 * index], 1))
        peer.get_batch(listed, [])
        assert not local.any()
        peer.get_batch(listed)
        same(local, 3 * index)
        peer.get_batch(listed, [0, 1], np.array([9, 8]))
        same(local[:3], [27, 24, 6])
        strided = weft.Batch(local, key, [(16, 0, 8, 3, -8, 16)])
        peer.put_batch(strided, delivered=True)
        same(peer.get(np.zeros(5, int), key), [6, 1, 24, 3, 27])
        with pytest.raises(ValueError, match="1000"):
            peer.get_batch(listed, [1000])
        with pytest.raises(ValueError, match="same length"):
            peer.get_batch(listed, [1], [1, 2])


@pytest.mark.parametrize(
    "row",
    [
        (9, 0, 8),
        (-1, 0, 1),
        (0, 0, -1),
        (0, 0, 8, 3, 8, 8),
        (0, 0, 8, 2, -8, 8),
        (0, 0, 8, 0, 8, 8),
        (0, 0, 1, 2**32 + 1, 2**32, 0),
        (0, 0),
    ],
)
def test_a_batch_stays_inside_its_memory(row):
    with pytest.raises(ValueError, match="row"):
        weft.Batch(bytearray(16), 1, [row])


def test_rights_and_closing(me):
    with pytest.raises(ValueError, match="read-only"):
        me.worker.expose(b"constant")
    with pytest.raises(ValueError, match="read-only"):
        me.get_batch(weft.Batch(b"constant", 7, [(0, 0, 1)]))
    with me.worker.expose(data := bytearray(b"abc"), key=7, write=False):
        assert me.get(bytearray(3), 7) == b"abc"
        with pytest.raises(weft.DeniedError):
            me.put(b"x", 7, delivered=True)
    data.clear()
    with pytest.raises(weft.DeniedError):
        me.get(bytearray(1), 7)


def test_a_closed_region_is_refused_while_a_view_of_it_lives(ranks, transport):
    @ranks(2)
    def _(world):
        with world.worker.allocate(3 << 20) as region:
            view = np.frombuffer(region.memory, np.uint8)
            peer = world.peer(1 - world.rank)
            key = world.allgather_object(region.key)[1 - world.rank]
            peer.put(b"kept", key, 1 << 20, delivered=True)
            world.barrier()
        world.barrier()
        batch = weft.Batch(bytearray(b"late"), key, [(0, 0, 4)])
        for access in (
            lambda: peer.put(b"late", key, delivered=True),
            lambda: peer.put(b"\1" * len(view), key, delivered=True),
            lambda: peer.get(bytearray(4), key),
            lambda: peer.atomic("add", np.ones(1, int), key, old=np.zeros(1, int)),
            lambda: peer.put_batch(batch, delivered=True),
            lambda: world.peer(world.rank).get(bytearray(4), region.key),
        ):
            with pytest.raises(weft.DeniedError):
                access()
        world.barrier()
        assert view[view != 0].tobytes() == b"kept"
        view[:] = 1
        assert view.all()


def test_a_view_stops_changing_when_its_region_closes_under_a_stream_of_puts(ranks, transport):
    @ranks(2, progress_thread=True)
    def _(world):
        for _ in range(5):
            region = world.worker.allocate(4 << 20)
            view = np.frombuffer(region.memory, np.int64)
            key = world.broadcast_object(region.key)
            if world.rank == 0:
                while view.min() == 0:
                    time.sleep(0.001)
                region.close()
            else:
                with suppress(weft.DeniedError):
                    for number in itertools.count(1):
                        world.peer(0).put(np.full_like(view, number), key, delivered=True)
            last = view.copy()
            world.barrier()
            same(view, last)


def test_allocated_memory_is_freed_with_its_last_view(world):
    def mapped():
        return pathlib.Path("/proc/self/maps").read_text().count("weft-region")

    with world.worker.allocate(64):  # the chunk that it is carved from stays
        pass
    before = mapped()
    with world.worker.allocate(64, key=7) as region:
        view = region.memory
    with world.worker.allocate(64, key=7) as heir:
        del view
        world.peer(0).put(b"x", 7, delivered=True)
        assert heir.memory[0] == ord("x")
    assert mapped() == before
