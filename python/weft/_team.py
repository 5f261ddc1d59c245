"""Teams and their collectives."""

from __future__ import annotations

import functools
import threading
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from queue import SimpleQueue
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeAlias, TypeVar

from . import _core, _pickled
from ._base import Closing, Data, blocking
from ._core import ALLREDUCE, Handle, Op, collective
from ._errors import InvalidError
from ._worker import Envelope, Peer, Receiver, Settings, Worker, open_handles

T = TypeVar("T")
P = ParamSpec("P")
Counts: TypeAlias = Sequence[int] | None
Time: TypeAlias = float | None
Reduction: TypeAlias = Literal[
    "sum", "product", "min", "max", "mean", "and", "or", "xor", "bit_and", "bit_or", "bit_xor"
]

ADDRESS_SIZE = 64


class Failing(Protocol):
    def _fail(self, why: str) -> None: ...


F = TypeVar("F", bound=Failing)


def fails_team(method: Callable[Concatenate[F, P], T]) -> Callable[Concatenate[F, P], T]:
    """For a method that may raise before it has made all its collectives.

    A program may catch that at one member, whose next collective the others would take for this.
    """

    @functools.wraps(method)
    def call(self: F, /, *args: P.args, **keywords: P.kwargs) -> T:
        try:
            return method(self, *args, **keywords)
        except BaseException as error:
            self._fail(ascii(error))
            raise

    return call


def in_thread(call: Callable[[], T]) -> T:
    """Joining is one call that may take minutes, and Ctrl-C must not wait for it."""
    outcome: SimpleQueue[T | Exception] = SimpleQueue()

    def run() -> None:
        try:
            outcome.put(call())
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=run, name="weft-join", daemon=True).start()
    result = outcome.get()
    if isinstance(result, Exception):
        raise result
    return result


def join(settings: Settings = None, *, progress_thread: bool = False) -> Team:
    """The team of all ranks of the job, on a worker of its own, which closes with it."""
    handles = in_thread(lambda: open_handles(settings, progress_thread, True))
    worker = Worker.__new__(Worker)
    worker._adopt(handles[0])
    return Team.__new__(Team)._adopt(worker, handles[1], owns_worker=True)


def ienter(worker: Worker, sponsor: Peer | None = None, *, timeout: Time = None) -> Op[Team]:
    """The next team that admits this worker by `Team.grow`. It fails if `sponsor` ends first."""

    def adopt(handle: Handle) -> Team:
        return Team.__new__(Team)._adopt(worker, handle)

    return _core.team_enter(worker._handle, timeout, adopt, sponsor._handle if sponsor else None)


def enter(worker: Worker, sponsor: Peer | None = None, *, timeout: Time = None) -> Team:
    """The next team that admits this worker by `Team.grow`. It fails if `sponsor` ends first."""
    return ienter(worker, sponsor, timeout=timeout).finish()


def join_addresses(addresses: Iterable[bytes]) -> bytes:
    addresses = list(addresses)
    if any(len(address) != ADDRESS_SIZE for address in addresses):
        raise InvalidError(f"an address has {ADDRESS_SIZE} bytes; use Worker.address")
    return b"".join(addresses)


class Team(Closing):
    """Ordered workers that call the same collectives in the same order.

    `join` gives the team of a whole job. The constructor makes one from every member's address,
    and sends nothing; `id` tells apart teams of the same members.

    A collective returns its output, or None where this member has none. Without `out` it works in
    place. Buffers hold their elements in C order, and their shapes do not matter. `counts` gives
    each member's block a number of elements of its own.

    A collective that raises at one member fails the team at all, even for a wrong argument.
    """

    def __init__(self, worker: Worker, addresses: Iterable[bytes], id: int = 0) -> None:
        self._adopt(worker, _core.team_open(worker._handle, join_addresses(addresses), id, False))

    def _adopt(self, worker: Worker, handle: Handle, owns_worker: bool = False) -> Team:
        self.worker = worker
        self.rank, self.size = _core.team_place(handle)
        self._handle = handle
        self._owns_worker = owns_worker
        self._peers: dict[int, Peer] = {}
        return self

    def __repr__(self) -> str:
        return f"<weft.Team, rank {self.rank} of {self.size}>"

    def close(self) -> None:
        """End the pending collectives with ClosedError. It is no barrier."""
        self._handle.close()
        self._peers.clear()
        if self._owns_worker:
            self.worker.close()

    def _fail(self, why: str) -> None:
        _core.team_fail(self._handle, why)

    # ---- Members and messages ----

    def peer(self, rank: int) -> Peer:
        # The worker does not keep its Peers, and making one costs more than a short message.
        peer = self._peers[rank] = self.worker._peer(_core.team_peer(self._handle, rank))
        return peer

    def rank_of(self, peer: Peer) -> int | None:
        rank = _core.team_rank_of(self._handle, peer._handle)
        return None if rank < 0 else rank

    def _source(self, rank: int | None) -> Receiver:
        return self.worker if rank is None else self.peer(rank)

    @functools.cached_property
    def space(self) -> int:
        """A `space` for messages that is this team's alone, and that its shrink revokes."""
        return _core.team_space(self._handle)

    @property
    def next_call(self) -> int:
        """The next collective's number. A shrink goes on at the first that not all finished."""
        return _core.team_next_call(self._handle)

    def isend(
        self, data: Data, to: int, tag: int = 0, *, space: int = 0, timeout: Time = None
    ) -> Op[None]:
        """Short for `peer(to).isend`. A worker's teams share the tags of space 0."""
        return self.peer(to).isend(data, tag, space=space, timeout=timeout)

    send = blocking(isend)

    def irecv(
        self,
        data: Data,
        source: int | None = None,
        tag: int | None = 0,
        *,
        space: int = 0,
        timeout: Time = None,
    ) -> Op[Envelope]:
        """Short for `peer(source).irecv`, or with None for `worker.irecv`."""
        return self._source(source).irecv(data, tag, space=space, timeout=timeout)

    recv = blocking(irecv)

    def send_object(self, value: object, to: int, tag: int = 0, *, timeout: Time = None) -> None:
        self.peer(to).send_object(value, tag, timeout=timeout)

    def recv_object(
        self, source: int | None = None, tag: int | None = 0, *, timeout: Time = None
    ) -> Any:
        return self._source(source).recv_object(tag, timeout=timeout)

    # ---- Other teams ----

    def _child(self, handle: Handle) -> Team:
        return Team.__new__(Team)._adopt(self.worker, handle)

    def select(self, ranks: Iterable[int], id: int = 0) -> Team:
        """The team of these ranks, in this order. Only they call it, and it sends nothing."""
        return self._child(_core.team_select(self._handle, array("i", ranks).tobytes(), id))

    def duplicate(self) -> Team:
        """The same members, with a sequence of collectives of their own."""
        return self._child(_core.team_select(self._handle, None, 0))

    @fails_team
    def isplit(self, colour: int | None, key: int = 0, *, timeout: Time = None) -> Op[Team | None]:
        """A team for each colour, ordered by key and then by rank. No colour gives None."""

        def child(handle: Handle | None) -> Team | None:
            return self._child(handle) if handle else None

        return _core.team_divide(
            self._handle, timeout, child, -1 if colour is None else colour, key
        )

    split = blocking(isplit)

    def ishrink(self, *, timeout: Time = None) -> Op[Team]:
        """After a failure, the team of the survivors. Each of them calls it."""
        return _core.team_divide(self._handle, timeout, self._child)

    shrink = blocking(ishrink)

    def igrow(
        self, newcomers: Iterable[bytes] | Iterable[Peer] = (), *, timeout: Time = None
    ) -> Op[Team]:
        """A shrink that also admits those that any member names, by addresses or as peers."""
        named: list[bytes | Peer] = list(newcomers)
        peers = tuple(one._handle for one in named if isinstance(one, Peer))
        addresses = join_addresses(one for one in named if not isinstance(one, Peer))
        return _core.team_grow(self._handle, timeout, self._child, addresses, peers)

    grow = blocking(igrow)

    def rejoin(self) -> Team:
        """For the world under `weft run --restart`: a new one, once lost ranks are back.

        This one is closed, and the new one closes the worker in its place.
        """
        # After Ctrl-C the call still has the worker, and closing that would wait for it.
        owned, self._owns_worker = self._owns_worker, False
        try:
            handle = in_thread(lambda: _core.team_rejoin(self._handle))
        except Exception:
            self._owns_worker = owned
            raise
        self.close()
        return Team.__new__(Team)._adopt(self.worker, handle, owns_worker=True)

    # ---- Collectives ----

    def ibarrier(self, *, timeout: Time = None) -> Op[None]:
        """End after all have called."""
        return collective(self._handle, _core.BARRIER, None, None, None, 0, None, None, timeout)

    barrier = blocking(ibarrier)

    def ifan_in(self, root: int = 0, *, timeout: Time = None) -> Op[None]:
        """The root ends after all have called."""
        return collective(self._handle, _core.FAN_IN, None, None, None, root, None, None, timeout)

    fan_in = blocking(ifan_in)

    def ifan_out(self, root: int = 0, *, timeout: Time = None) -> Op[None]:
        """All end after the root has called."""
        return collective(self._handle, _core.FAN_OUT, None, None, None, root, None, None, timeout)

    fan_out = blocking(ifan_out)

    def ibroadcast(self, data: Data, root: int = 0, *, timeout: Time = None) -> Op[Data]:
        """Copy the root's `data` to the others'."""
        return collective(
            self._handle, _core.BROADCAST, None, data, None, root, None, None, timeout
        )

    broadcast = blocking(ibroadcast)

    def ireduce(
        self,
        data: Data,
        op: Reduction = "sum",
        root: int = 0,
        *,
        out: Data = None,
        timeout: Time = None,
    ) -> Op[Data]:
        """Reduce to the root. The others' buffers stay as they are."""
        return collective(self._handle, _core.REDUCE, data, out, op, root, None, None, timeout)

    reduce = blocking(ireduce)

    def iallreduce(
        self, data: Data, op: Reduction = "sum", *, out: Data = None, timeout: Time = None
    ) -> Op[Data]:
        """Reduce, with the same bits at every member."""
        return collective(self._handle, ALLREDUCE, data, out, op, 0, None, None, timeout)

    # Spelled out, because `blocking` would add a fifth to the time of a small one.
    def allreduce(
        self, data: Data, op: Reduction = "sum", *, out: Data = None, timeout: Time = None
    ) -> Data:
        """Reduce, with the same bits at every member."""
        return collective(self._handle, ALLREDUCE, data, out, op, 0, None, None, timeout).finish()

    def iscan(
        self, data: Data, op: Reduction = "sum", *, out: Data = None, timeout: Time = None
    ) -> Op[Data]:
        """Rank r gets the reduction over ranks 0 to r."""
        return collective(self._handle, _core.SCAN, data, out, op, 0, None, None, timeout)

    scan = blocking(iscan)

    def igather(
        self, data: Data, out: Data, root: int = 0, *, counts: Counts = None, timeout: Time = None
    ) -> Op[Data]:
        """The root's `out` gets a block from each member. The others' is not used."""
        return collective(self._handle, _core.GATHER, data, out, None, root, counts, None, timeout)

    gather = blocking(igather)

    def iscatter(
        self, data: Data, out: Data, root: int = 0, *, counts: Counts = None, timeout: Time = None
    ) -> Op[Data]:
        """Each member gets its block of the root's `data`. The others' is not used."""
        return collective(self._handle, _core.SCATTER, data, out, None, root, counts, None, timeout)

    scatter = blocking(iscatter)

    def iallgather(
        self, data: Data, out: Data, *, counts: Counts = None, timeout: Time = None
    ) -> Op[Data]:
        """`out` gets a block from each member. `data` may be this member's block of it."""
        return collective(self._handle, _core.ALLGATHER, data, out, None, 0, counts, None, timeout)

    allgather = blocking(iallgather)

    def ialltoall(
        self,
        data: Data,
        out: Data = None,
        *,
        counts: Counts = None,
        out_counts: Counts = None,
        timeout: Time = None,
    ) -> Op[Data]:
        """Block r of `data` goes to rank r, and block r of `out` comes from it."""
        ours, theirs = counts, counts if out_counts is None else out_counts
        if out is None and out_counts is not None:
            out = data  # in place, one list would serve for both
        return collective(self._handle, _core.ALLTOALL, data, out, None, 0, ours, theirs, timeout)

    alltoall = blocking(ialltoall)

    def ireduce_scatter(
        self,
        data: Data,
        out: Data,
        op: Reduction = "sum",
        *,
        counts: Counts = None,
        timeout: Time = None,
    ) -> Op[Data]:
        """Rank r gets the reduction of block r."""
        kind = _core.REDUCE_SCATTER
        return collective(self._handle, kind, data, out, op, 0, counts, None, timeout)

    reduce_scatter = blocking(ireduce_scatter)

    # ---- Collectives of pickles: the lengths, then the bytes ----

    @fails_team
    def broadcast_object(self, value: object = None, root: int = 0, *, timeout: Time = None) -> Any:
        """The root's value. The root gets its own back, not a copy."""
        data = _pickled.flat(value) if self.rank == root else b""
        (length,) = self.broadcast(array("Q", [len(data)]), root, timeout=timeout)
        got = self.broadcast(data or bytearray(length), root, timeout=timeout)
        return value if self.rank == root else _pickled.load(got)

    def _lengths(self, data: bytes, timeout: Time) -> Sequence[int]:
        lengths = array("Q", [len(data)]) * self.size
        self.allgather(lengths[:1], lengths, timeout=timeout)
        return lengths

    @fails_team
    def allgather_object(self, value: T, *, timeout: Time = None) -> list[T]:
        """Every member's value, by rank."""
        data = _pickled.flat(value)
        counts = self._lengths(data, timeout)
        got = self.allgather(data, bytearray(sum(counts)), counts=counts, timeout=timeout)
        return load_each(got, counts)

    @fails_team
    def gather_object(self, value: T, root: int = 0, *, timeout: Time = None) -> list[T] | None:
        """At the root, every member's value."""
        data = _pickled.flat(value)
        counts = self._lengths(data, timeout)
        out = bytearray(sum(counts)) if self.rank == root else None
        self.gather(data, out, root, counts=counts, timeout=timeout)
        return None if out is None else load_each(out, counts)

    @fails_team
    def scatter_object(
        self, values: Sequence[object] | None = None, root: int = 0, *, timeout: Time = None
    ) -> Any:
        """This member's item of the root's values."""
        parts = self._pickle_each(values) if self.rank == root else [b""] * self.size
        counts = self.broadcast(array("Q", map(len, parts)), root, timeout=timeout)
        out = bytearray(counts[self.rank])
        return _pickled.load(
            self.scatter(b"".join(parts), out, root, counts=counts, timeout=timeout)
        )

    @fails_team
    def alltoall_object(self, values: Sequence[T], *, timeout: Time = None) -> list[T]:
        """Item r goes to rank r, and item r of the result comes from it."""
        parts = self._pickle_each(values)
        ours = array("Q", map(len, parts))
        theirs = self.alltoall(ours[:], timeout=timeout)
        out = bytearray(sum(theirs))
        self.alltoall(b"".join(parts), out, counts=ours, out_counts=theirs, timeout=timeout)
        return load_each(out, theirs)

    def _pickle_each(self, values: Sequence[object] | None) -> list[bytes]:
        if values is None or len(values) != self.size:
            raise InvalidError(f"give a value for each of the {self.size} members")
        return [_pickled.flat(value) for value in values]


def load_each(data: bytearray, lengths: Sequence[int]) -> list[Any]:
    ends = zip(accumulate(lengths), lengths, strict=True)
    return [_pickled.load(memoryview(data)[end - length : end]) for end, length in ends]
