import ctypes
import os
import signal
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal as same

import weft


def values(rank, count, dtype=np.float64):
    return np.random.default_rng(rank).integers(1, 4, count).astype(dtype)


@pytest.mark.parametrize("count", [0, 1, 7, 100_003])
def test_collectives_match_numpy(ranks, transport, count):
    @ranks(3)
    def _(world):
        me = world.rank
        each = np.array([values(rank, count) for rank in range(3)])
        blocks = np.array([values(rank, (3, count)) for rank in range(3)])
        mine = each[me].copy()
        assert world.allreduce(mine) is mine
        same(mine, each.sum(0))
        same(world.allreduce(each[me], "max", out=np.zeros(count)), each.max(0))
        same(world.reduce(each[me].copy(), "min", 1), each.min(0) if me == 1 else each[me])
        got = world.reduce(each[me], root=2, out=np.zeros(count))
        same(got, each.sum(0) if me == 2 else None)
        same(world.scan(each[me].copy()), each.cumsum(0)[me])
        same(world.broadcast(each[me].copy(), 2), each[2])
        got = world.gather(each[me], np.zeros((3, count)) if me == 1 else None, 1)
        same(got, each if me == 1 else None)
        same(world.scatter(each if me == 2 else None, np.zeros(count), 2), each[me])
        same(world.allgather(each[me], np.zeros((3, count))), each)
        whole = np.zeros((3, count))
        whole[me] = each[me]
        same(world.allgather(whole[me], whole), each)
        same(world.alltoall(blocks[me], np.zeros((3, count))), blocks[:, me])
        same(world.alltoall(blocks[me].copy()), blocks[:, me])
        same(world.reduce_scatter(blocks[me], np.zeros(count)), blocks.sum(0)[me])


@pytest.mark.parametrize("dtype", ["i4", "S3"])
def test_blocks_of_their_own_counts(ranks, dtype):
    @ranks(3)
    def _(world):
        me, counts = world.rank, [2, 0, 5]
        whole = np.arange(7).astype(dtype)
        mine = np.split(whole, [2, 2])[me]
        same(world.allgather(mine, np.zeros_like(whole), counts=counts), whole)
        got = world.gather(mine, np.zeros_like(whole), 1, counts=counts)
        same(got, whole if me == 1 else None)
        same(world.scatter(whole, np.zeros_like(mine), counts=counts), mine)
        out = np.zeros(3 * len(mine), dtype)
        world.alltoall(whole, out, counts=counts, out_counts=[len(mine)] * 3)
        same(out, np.tile(mine, 3))
        if dtype == "i4":
            same(world.reduce_scatter(whole, np.zeros_like(mine), counts=counts), 3 * mine)


def test_types_and_reductions(ranks):
    arithmetic = {"sum": np.add, "product": np.multiply}
    order = {"min": np.minimum, "max": np.maximum}
    logic = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
    bits = {"bit_and": np.bitwise_and, "bit_or": np.bitwise_or, "bit_xor": np.bitwise_xor}
    cases = dict.fromkeys("bBhHiIlLqQ", arithmetic | order | logic | bits)
    cases |= dict.fromkeys("efdg", arithmetic | order) | dict.fromkeys("FDG", arithmetic)
    cases["?"] = order | logic

    @ranks(3)
    def _(world):
        for code, reductions in cases.items():
            each = np.array([values(rank, 33, int) - 2 for rank in range(3)]).astype(code)
            for name, function in reductions.items():
                got = world.allreduce(each[world.rank].copy(), name)
                same(got, function.reduce(each).astype(code), f"{name} of {code}")
        assert world.allreduce(np.array(float(world.rank)), "mean") == 1


def test_strided_buffers_leave_their_gaps_alone(ranks):
    @ranks(2)
    def _(world):
        for cut in np.s_[::2], np.s_[::-1, 1:3], np.s_[1:, ::2, ::-3]:
            whole = np.arange(120.0).reshape(4, 5, 6)
            expected = whole.copy()
            expected[cut] *= 2
            world.allreduce(whole[cut])
            same(whole, expected)
        whole = np.full(100_000, world.rank, "i4")
        world.broadcast(whole[::2], 1)
        world.reduce(whole[1::2], root=0)
        same(whole, 1)
        columns = np.zeros((3, 2))
        world.allgather(np.broadcast_to(world.rank + 1.0, 3), columns.T)
        same(columns, [[1, 2]] * 3)


@pytest.mark.parametrize("count", [3, 200_000])
def test_buffers_may_overlap_in_any_way(ranks, transport, count):
    @ranks(3)
    def _(world):
        me, each = world.rank, np.array([values(rank, 3 * count) for rank in range(3)])
        x = each[me].copy()
        same(world.allreduce(x[:-1], out=x[1:]), each.sum(0)[:-1])
        x = each[me].copy()
        same(world.allgather(x[:count], x), each[:, :count].ravel())
        x = each[me].copy()
        same(world.reduce_scatter(x, x[1 : count + 1]), each.sum(0).reshape(3, -1)[me])
        x = each[me].copy()
        same(world.alltoall(x, x, counts=[count] * 3), each.reshape(3, 3, -1)[:, me].ravel())
        ours, theirs = ([3 * count * (r == (me + by) % 3) for r in range(3)] for by in (1, -1))
        same(world.alltoall(each[me].copy(), counts=ours, out_counts=theirs), each[me - 1])


def test_arrays_that_are_unaligned_or_have_no_buffer_format(ranks, transport):
    @ranks(2)
    def _(world):
        for code in "fdgD":
            x = np.frombuffer(bytearray(1 + 9999 * np.dtype(code).itemsize), code, offset=1)
            x[:] = values(0, 9999)
            same(world.allreduce(x), 2 * values(0, 9999))
        days = np.arange(6).astype("M8[D]")
        same(
            world.allgather(days[world.rank :: 2], np.zeros_like(days).reshape(3, 2).T).T.flat, days
        )
        with pytest.raises(TypeError, match="only numbers"):
            world.allreduce(days)
        with pytest.raises(ValueError, match="buffer"):
            world.broadcast(np.zeros(1, "M8[D],O"))


def test_many_in_flight_end_in_any_order(ranks, transport):
    @ranks(3)
    def _(world):
        ops = [world.iallreduce(np.full(50 * n, n)) for n in range(40)]
        for n, op in reversed(list(enumerate(ops))):
            same(op.wait(), np.full(50 * n, 3 * n))


def test_barrier_and_fans_wait_for_the_late(ranks):
    @ranks(3)
    def _(world):
        for call, late, waits in (world.barrier, 1, 2), (world.fan_in, 1, 0), (world.fan_out, 0, 2):
            time.sleep(0.05 * (world.rank == late))
            called = time.monotonic()
            call()
            times = world.allgather_object((called, time.monotonic()))
            assert times[waits][1] >= times[late][0]


def test_objects(ranks):
    @ranks(3)
    def _(world):
        me = world.rank
        got = world.broadcast_object({"odd": b"x" * 3, "array": np.arange(5.0 + me)}, 2)
        same(got["array"], np.arange(7.0))
        assert got["array"].flags.aligned
        assert got["array"].flags.writeable
        assert world.allgather_object("x" * me) == ["", "x", "xx"]
        assert world.gather_object([me], 1) == ([[0], [1], [2]] if me == 1 else None)
        assert world.scatter_object([None, 1, "two"] if me == 0 else None) == [None, 1, "two"][me]
        assert world.alltoall_object([(me, r) for r in range(3)]) == [(r, me) for r in range(3)]


def test_teams_from_teams(ranks):
    @ranks(4)
    def _(world):
        me = world.rank
        half = world.split(me % 2, -me)
        assert half.allgather_object(me) == [me % 2 + 2, me % 2]
        assert half.rank_of(world.peer(me ^ 1)) is None
        assert half.rank_of(world.peer(me)) == half.rank
        assert (world.split(0 if me else None) is None) == (me == 0)
        if me != 2:
            assert world.select([3, 0, 1]).allgather_object(me) == [3, 0, 1]
        with world.duplicate() as twin:
            twin.barrier()
        with weft.Worker() as worker:
            team = weft.Team(worker, world.allgather_object(worker.address)[::-1])
            assert team.allgather_object(me) == [3, 2, 1, 0]


def test_survivors_name_the_dead_and_go_on(ranks, transport):
    @ranks(3, dying=[1])
    def _(world):
        world.allgather_object(None)
        if world.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(weft.PeerLostError, match="rank 1"):
            [world.barrier() for _ in range(2)]
        assert world.shrink().allgather_object(world.rank) == [0, 2]


def test_disagreement_raises_at_all(ranks):
    @ranks(3)
    def _(world):
        with pytest.raises(weft.MismatchError, match="rank 2"):
            world.allreduce(np.zeros(5 if world.rank == 2 else 4))


def test_timeout_names_the_absent(ranks):
    @ranks(2)
    def _(world):
        other = world.duplicate()
        if world.rank == 0:
            with pytest.raises(TimeoutError, match="rank 1"):
                other.barrier(timeout=0.05)
        world.barrier()


def test_bad_arguments_say_why(ranks):
    @ranks(2)
    def _(world):
        x = np.zeros(4)
        for error, words, call in [
            (ValueError, "no reduction", lambda: world.allreduce(x, "total")),
            (ValueError, "read-only", lambda: world.allreduce(b"abcd")),
            (ValueError, "out has 3 elements", lambda: world.allreduce(x, out=np.zeros(3))),
            (ValueError, "out has 4 elements.*needs 8", lambda: world.allgather(x, x.copy())),
            (ValueError, "has 3 elements", lambda: world.alltoall(np.zeros(3))),
            (ValueError, "root, 2", lambda: world.broadcast(x, 2)),
            (ValueError, "root, -1", lambda: world.fan_in(-1)),
            (ValueError, "each of the 2", lambda: world.allgather(x, x, counts=[4])),
            (ValueError, "-1 is not", lambda: world.allgather(x, x, counts=[-1, 5])),
            (ValueError, "elements", lambda: world.alltoall(x, counts=[2**64 - 1, 5])),
            (ValueError, "each of the 2", lambda: world.alltoall_object([1])),
            (ValueError, "timeout", lambda: world.barrier(timeout=-1)),
            (ValueError, "no rank 2", lambda: world.peer(2)),
            (ValueError, "64 bytes", lambda: weft.Team(world.worker, [b"short"])),
            (TypeError, "different types", lambda: world.allreduce(x, out=np.zeros(4, int))),
            (TypeError, "byte order", lambda: world.allreduce(np.zeros(4, ">f8"))),
            (TypeError, "Python objects", lambda: world.broadcast(np.array([{}]))),
            (TypeError, "neither a buffer", lambda: world.allreduce([1, 2])),
            (weft.Error, "allreduce", lambda: world.allreduce(x, "bit_or")),
        ]:
            with pytest.raises(error, match=words):
                call()


def test_a_call_that_raises_at_one_member_fails_the_team(ranks, transport):
    @ranks(3)
    def _(world):
        x = np.zeros(4)
        for call in [
            lambda team: team.allreduce([1, 2]),
            lambda team: team.iallreduce(x, "bit_or"),
            lambda team: team.barrier(timeout=-1),
            lambda team: team.split("red"),
            lambda team: team.allgather_object(x for x in "no pickle"),
        ]:
            with world.duplicate() as team:
                if world.rank == 1:
                    with pytest.raises((TypeError, ValueError, weft.Error)):
                        call(team)
                with pytest.raises(weft.MismatchError, match="rank 1 could not begin a call"):
                    team.allreduce(x)
        same(world.allreduce(x + 1), x + 3)


def test_nothing_is_kept_for_closed_teams(ranks):
    class Heap(ctypes.Structure):
        _fields_ = [(f"field{at}", ctypes.c_size_t) for at in range(10)]

    @ranks(2)
    def _(world):
        mallinfo2 = ctypes.CDLL(None).mallinfo2
        mallinfo2.restype = Heap
        used = []
        for turn in range(700):
            with world.duplicate() as copy, copy.split(0) as part:
                part.select([0, 1], turn).barrier()
            if turn in (199, 699):
                used.append(mallinfo2().field7 + mallinfo2().field4)
        assert used[1] < used[0] + 64_000


def test_a_shrink_revokes_the_teams_space_and_says_where_to_go_on(ranks):
    @ranks(2)
    def _(world):
        team = world.duplicate()
        team.barrier()
        if team.rank == 1:
            with pytest.raises(weft.RevokedError, match="shrinking"):
                team.recv(bytearray(1), 0, space=team.space)
        survivors = team.shrink()
        assert survivors.next_call == 1
        assert survivors.space != team.space


@pytest.mark.parametrize("by_address", [True, False])
def test_a_team_grows(ranks, by_address):
    @ranks(3)
    def _(world):
        addresses = world.allgather_object(world.worker.address)
        if world.rank == 0:
            team = weft.enter(world.worker, world.peer(1))
        else:
            newcomer = addresses[0] if by_address else world.peer(0)
            team = world.select([1, 2]).grow([newcomer] if world.rank == 1 else [])
        assert team.allgather_object(world.rank) == [1, 2, 0]


def test_waiting_for_any_and_for_all(ranks):
    @ranks(2)
    def _(world):
        if world.rank == 1:
            world.send(b"b", 0, 2)
            world.barrier()
            world.send(b"a", 0, 1)
            return
        ops = [world.irecv(bytearray(1), 1, tag) for tag in (1, 2)]
        assert weft.wait_any(ops) is ops[1]
        with pytest.raises(weft.DeadlineError):
            weft.wait_all(ops, timeout=0.05)
        world.barrier()
        assert [envelope.tag for envelope in weft.wait_all(ops)] == [1, 2]
