import asyncio
import ctypes
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal as same

import weft


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


class OldDLPack:
    def __init__(self, array):
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


def random_view(random, shape):
    """A view with this shape, of permuted, stepped and reversed axes, and the array under it."""
    order = random.permutation(len(shape))
    steps = random.choice([1, 1, 2, -1, -3], len(shape))
    whole = random.integers(0, 2**30, [shape[axis] * abs(steps[axis]) for axis in order], "i4")
    return whole, lambda a: a.transpose(np.argsort(order))[tuple(np.s_[::s] for s in steps)]


def test_any_strides_on_either_side(ranks, transport):
    @ranks(2)
    def _(world):
        random = np.random.default_rng(1)
        for turn in range(90):
            shape = random.integers(
                1, 40 if turn % 10 == 0 else 6, random.integers(1, 5 - (turn % 10 == 0))
            )
            (source, from_cut), (target, to_cut) = (random_view(random, shape) for _ in range(2))
            wrap = [np.asarray, OnlyDLPack, OldDLPack][turn % 3]
            if world.rank == 0:
                world.send(wrap(from_cut(source)), 1, turn)
            else:
                expected = target.copy()
                to_cut(expected)[...] = from_cut(source)
                assert world.recv(wrap(to_cut(target)), 0, turn).length == 4 * shape.prod()
                same(target, expected)
        assert world.peer(1 - world.rank).transport == transport


def test_large_strided_and_listed_messages(ranks, transport):
    @ranks(2)
    def _(world):
        data = np.arange(1_200_000, dtype="i4").reshape(100, 120, 100)
        if world.rank == 0:
            world.send(data.T, 1)
            world.send([b"head", bytearray(), data], 1)
        else:
            same(world.recv(out := np.zeros_like(data).T, 0).length, data.nbytes)
            same(out, data.T)
            world.recv([head := bytearray(4), out := np.zeros_like(data)], 0)
            assert head == b"head"
            same(out, data)


def test_dlpack_keeps_types_and_rights(ranks):
    @ranks(2)
    def _(world):
        for code in "bHiQefdFD":
            world.allreduce(OnlyDLPack(x := np.arange(5).astype(code)))
            same(x, 2 * np.arange(5))
        x.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            world.allreduce(OnlyDLPack(x))


def test_device_memory_gets_the_librarys_refusal(world, me):
    class SaysCuda:
        def __dlpack__(self, max_version, stream=None):
            capsule = np.zeros(4).__dlpack__()
            pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            tensor = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            ctypes.c_int32.from_address(tensor + 8).value = 2
            return capsule

    for call in world.allreduce, me.send, me.recv, world.worker.expose:
        with pytest.raises(weft.UnsupportedError, match=r"has not loaded|has loaded no"):
            call(SaysCuda())


def test_matching(ranks):
    @ranks(3)
    def _(world):
        got = bytearray(8)
        if world.rank:
            world.peer(0).send(b"space", 0x10, space=world.rank)
            world.peer(0).send(b"x" * world.rank, 0x10 + world.rank, until="matched")
            return
        assert world.recv(got, 2, None) == (world.peer(2), 0x12, 2)
        while not (found := world.worker.probe(None)):
            time.sleep(0.001)
        assert found == (world.peer(1), 0x11, 1)
        assert world.worker.probe(0x20) is None
        assert world.worker.recv(got, 0x10, ignore=0xF) == found
        assert world.rank_of(world.worker.recv(got, 0x10, space=2).source) == 2
        with pytest.raises(weft.TruncatedError):
            world.peer(1).recv(short := bytearray(2), 0x10, space=1)
        assert short == b"sp"


def test_objects_keep_their_order_and_stay_apart_from_bytes(ranks, transport):
    big = {"a": np.arange(300_000.0), "f": np.ones((3, 4), order="F"), "s": np.arange(9)[::2]}

    @ranks(2)
    def _(world):
        if world.rank == 0:
            world.send(b"raw", 1)
            for value in None, big, "last":
                world.send_object(value, 1)
            return
        assert world.recv_object() is None
        np.testing.assert_equal(world.recv_object(0), big)
        assert world.recv_object(0, None) == "last"
        assert world.recv(bytearray(9)).length == 3


def test_a_withdrawn_object_does_not_hold_up_the_next(ranks, transport):
    @ranks(2)
    def _(world):
        if world.rank == 0:
            with pytest.raises(weft.DeadlineError):
                world.send_object(np.zeros(1_000_000), 1, timeout=0.02)
            world.send_object("next", 1)
        world.barrier()
        if world.rank == 1:
            with pytest.raises(weft.CancelledError, match="sender"):
                world.recv_object(timeout=5)
            assert world.recv_object(timeout=5) == "next"
            assert world.worker.probe(None, space=weft._worker.BODIES) is None
        world.barrier()


def test_an_object_survives_receives_that_give_up(monkeypatch):
    monkeypatch.setenv("WEFT_TRANSPORTS", "tcp")  # a body then moves only with its sender
    with weft.Worker(progress_thread=True) as taker, weft.Worker() as giver:
        peer = giver.peer(taker.address)
        peer.send(b"", until="delivered")
        send = peer.isend_object(np.arange(4_000_000), 1)
        peer.isend_object("other", 2)
        assert taker.recv_object(2, timeout=5) == "other"
        with pytest.raises(weft.DeadlineError, match="begun"):
            taker.recv_object(None, timeout=0.01)
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(taker.irecv_object(1), 0.01))
        with pytest.raises(weft.DeadlineError, match="begun"):
            asyncio.run(taker.irecv_object(1, timeout=0.01))
        send.wait()
        peer.send_object("later", 1)
        with pytest.raises(weft.DeadlineError):
            taker.recv_object(2, timeout=0.01)
        same(taker.peer(giver.address).recv_object(1, timeout=5), np.arange(4_000_000))
        assert taker.recv_object(1, timeout=5) == "later"


def test_a_setting_of_none_is_not_given():
    weft.Worker({"WEFT_PORT": None, "WEFT_CMA": False}).close()


def test_goodbye_ends_a_watch_and_a_receive(ranks, transport):
    @ranks(2)
    def _(world):
        world.allgather_object(None)
        if world.rank == 0:
            for call in world.peer(1).watch, lambda: world.recv(bytearray(1), 1):
                with pytest.raises(weft.PeerClosedError, match="rank 1"):
                    call()


def test_bad_arguments_say_why(me):
    for error, words, call in [
        (ValueError, "-1 is not", lambda: me.send(b"", -1)),
        (ValueError, "space", lambda: me.send(b"", space=2**32)),
        (ValueError, "until", lambda: me.send(b"", until="later")),
        (ValueError, "read-only", lambda: me.recv(b"abc")),
        (ValueError, "read-only", lambda: me.recv([bytearray(1), b"abc"])),
        (ValueError, "contiguous", lambda: me.send([np.zeros(4)[::2]])),
        (ValueError, "address", lambda: me.worker.peer(b"nonsense")),
        (ValueError, "WEFT_CMA", lambda: weft.Worker({"WEFT_CMA": "perhaps"})),
        (ValueError, "WEFT_CMA", lambda: weft.join({"WEFT_CMA": "perhaps"})),
        (TypeError, "_object", lambda: me.send("text")),
        (TypeError, "Python objects", lambda: me.send(np.zeros(1, [("a", "i4"), ("b", "O")]))),
    ]:
        with pytest.raises(error, match=words):
            call()
    me.send(np.zeros(1, [("Odd", "i4")]))


def test_an_error_names_no_c_function() -> None:
    with weft.Worker() as worker, pytest.raises(weft.InvalidError) as caught:
        worker.iconnect("localhost", 0).wait()
    assert "there can be no listener" in str(caught.value)
    assert "weft_" not in str(caught.value)
