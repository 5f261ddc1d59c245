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


def test_allocated_memory_closes_with_its_last_view(me):
    with me.worker.allocate(64) as region:
        view = np.frombuffer(region.memory)
    view[:] = 1
    del view
    with pytest.raises(weft.DeniedError):
        me.get(bytearray(1), region.key)
