"""Workers, their peers, and listeners."""

from __future__ import annotations

import itertools
import struct
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from . import _core, _pickled
from ._base import Closing, Data, blocking
from ._core import Handle, Op
from ._errors import CancelledError, ClosedError, DeadlineError, Error, InvalidError
from ._memory import Batch, Region, integers

Settings: TypeAlias = Mapping[str, object] | None
Until: TypeAlias = Literal["reusable", "delivered", "matched"]
Atomic: TypeAlias = Literal[
    "add", "bit_and", "bit_or", "bit_xor", "min", "max", "swap", "compare_swap", "read"
]

ALL_BITS = 2**64 - 1
UNTIL = {"reusable": 0, "delivered": _core.DELIVERED, "matched": _core.MATCHED}
# Spaces of the package's own. An object is a label, which has the caller's tag, then a body, and
# then an empty message with the body's tag, which a receive gets if the body was withdrawn.
LABELS, BODIES, CLIENTS = range(2**32 - 3, 2**32)
LABEL = struct.Struct("<QQ")  # the body's tag and length

serials = itertools.count()


def open_handles(settings: Settings, progress_thread: bool, join: bool) -> tuple[Handle, Any]:
    pairs = tuple(
        f"{name}={value}" for name, value in (settings or {}).items() if value is not None
    )
    return _core.open(pairs, _core.PROGRESS_THREAD if progress_thread else _core.LOCKED, join)


class Envelope(NamedTuple):
    """Who sent a message, with what tag, and its length in bytes."""

    source: Peer
    tag: int
    length: int


class Connection(NamedTuple):
    """The server, and the data that it gave to `Request.accept`."""

    peer: Peer
    data: bytes


class ObjectReceive(Closing):
    """The receive of an object. If its caller gives up after the label, the next one goes on."""

    def __init__(self, receiver: Receiver, tag: int | None, timeout: float | None) -> None:
        self._begun = receiver._worker()._begun
        self._order = next(serials)
        self._label = bytearray(LABEL.size)
        self.label = receiver.irecv(self._label, tag, space=LABELS, timeout=timeout)
        self._body: Op[Envelope] | None = None
        self._taken = False

    @staticmethod
    def next_for(receiver: Receiver, tag: int | None, timeout: float | None) -> ObjectReceive:
        worker = receiver._worker()
        for order, receive in sorted(worker._begun.copy().items()):
            source, its_tag, _ = receive.label.wait()
            suits = receiver in (worker, source) and tag in (None, its_tag)
            if suits and worker._begun.pop(order, None) is receive:
                return receive
        return ObjectReceive(receiver, tag, timeout)

    def _receive(self, data: bytearray) -> Op[Envelope]:
        return self.label.wait().source.irecv(data, LABEL.unpack(self._label)[0], space=BODIES)

    def body(self) -> Op[Envelope]:
        if self._body is None:
            self._taken = True  # if this fails, so would each later try
            self._data = bytearray(LABEL.unpack(self._label)[1])
            self._body = self._receive(self._data)
            self._taken = False
        return self._body

    def load(self) -> Any:
        if not self.body().ended:
            raise DeadlineError("the object has begun to arrive; receive again to get it")
        self._taken = True
        length = None
        with suppress(CancelledError):
            length = self.body().wait().length
        if length != 0:
            with suppress(ClosedError):
                self._receive(bytearray())
        if not length:
            raise CancelledError("the sender cancelled the object, or let its timeout pass")
        return _pickled.load(self._data)

    def close(self) -> None:
        if not self._taken:
            self.label.cancel()
            with suppress(Error):
                self.label.wait()
                self._begun[self._order] = self


class Receiver(Closing):
    """A peer receives what that peer sent, and a worker what any peer sent."""

    _handle: Handle

    def _worker(self) -> Worker:
        raise NotImplementedError

    def _envelope(self, source: Handle | None, tag: int, length: int) -> Envelope:
        raise NotImplementedError

    def irecv(
        self,
        data: Data,
        tag: int | None = 0,
        *,
        ignore: int = 0,
        space: int = 0,
        timeout: float | None = None,
    ) -> Op[Envelope]:
        """Receive into `data` a message with this tag, less the bits in `ignore`. None is any."""
        if tag is None:
            tag, ignore = 0, ALL_BITS
        return _core.recv(self._handle, data, tag, ignore, space, timeout, self._envelope)

    recv = blocking(irecv)

    def probe(self, tag: int | None = 0, *, ignore: int = 0, space: int = 0) -> Envelope | None:
        """Describe the message that `recv` would get now, if there is one."""
        self._worker().progress()
        found = _core.probe(self._handle, tag or 0, ALL_BITS if tag is None else ignore, space)
        return self._envelope(*found) if found else None

    def recv_object(self, tag: int | None = 0, *, timeout: float | None = None) -> Any:
        """Receive what `send_object` sent. Unpickling runs code, so trust the sender."""
        with ObjectReceive.next_for(self, tag, timeout) as receive:
            receive.label.wait()
            receive.body().done(timeout)
            return receive.load()

    async def irecv_object(self, tag: int | None = 0, *, timeout: float | None = None) -> Any:
        """`recv_object` as a coroutine."""
        from . import _aio  # asyncio is slow to import

        with ObjectReceive.next_for(self, tag, timeout) as receive:
            await receive.label
            await _aio.done(receive.body(), self._worker()._handle, timeout)
            return receive.load()


class Worker(Receiver):
    """An identity with an address. Any thread may use it.

    `settings` are such as {"WEFT_TRANSPORTS": "tcp"}. With `progress_thread`, its ops and the
    accesses to its regions advance while the program does something else.
    """

    def __init__(self, settings: Settings = None, *, progress_thread: bool = False) -> None:
        self._adopt(open_handles(settings, progress_thread, False)[0])

    def _adopt(self, handle: Handle) -> None:
        self._handle = handle
        # Weak, so that nothing is kept for a peer that has gone and that the program does not hold.
        self._peers: WeakValueDictionary[int, Peer] = WeakValueDictionary()
        self._adding_peer = threading.RLock()
        self._begun: dict[int, ObjectReceive] = {}

    def _worker(self) -> Worker:
        return self

    def _peer(self, handle: Handle) -> Peer:
        known = self._peers.get(handle.pointer)
        if known:
            return known
        with self._adding_peer:
            return self._peers.setdefault(handle.pointer, Peer(self, handle))

    def _envelope(self, source: Handle | None, tag: int, length: int) -> Envelope:
        if source is None:
            raise ClosedError("the worker was closed before the receive's source was asked for")
        return Envelope(self._peer(source), tag, length)

    @property
    def address(self) -> bytes:
        """All that is needed to reach this worker. It holds a secret."""
        return _core.address(self._handle)

    def peer(self, address: bytes) -> Peer:
        """The worker at this address. The connection is made at first use."""
        return self._peer(_core.peer_open(self._handle, address))

    def progress(self) -> bool:
        """Do what can be done now, and say whether anything happened."""
        return _core.progress(self._handle)

    def expose(
        self, memory: Data, *, key: int | None = None, read: bool = True, write: bool = True
    ) -> Region:
        """Let peers reach contiguous memory, whenever this worker makes progress."""
        if memory is None:
            raise TypeError("there is no memory to expose; give a buffer, or use allocate")
        return self._region(memory, 0, key, read, write)

    def allocate(
        self, length: int, *, key: int | None = None, read: bool = True, write: bool = True
    ) -> Region:
        """A region of zeroed bytes. Local peers map it, and then need no progress from here."""
        return self._region(None, length, key, read, write)

    def _region(
        self, memory: Data, length: int, key: int | None, read: bool, write: bool
    ) -> Region:
        flags = 0 if key is None else _core.CHOSEN_KEY
        flags |= (0 if read else _core.DENY_READ) | (0 if write else _core.DENY_WRITE)
        return Region(*_core.region_open(self._handle, memory, length, flags, key or 0), memory)

    def listen(self, host: str | None = None, port: int = 0, *, keyless: bool = False) -> Listener:
        """Take clients that know the job's key; with `keyless`, also those that do not."""
        return Listener(self, host, port, keyless)

    def iconnect(
        self,
        host: str,
        port: int,
        data: bytes = b"",
        *,
        keyless: bool = False,
        timeout: float | None = None,
    ) -> Op[Connection]:
        """Call a listener, whose owner sees `data` (up to 1 KiB) before it answers."""

        def connection(peer: Handle, reply: bytes) -> Connection:
            return Connection(self._peer(peer), reply)

        flags = _core.KEYLESS if keyless else 0
        return _core.connect(self._handle, host, port, data, flags, timeout, connection)

    connect = blocking(iconnect)

    def close(self) -> None:
        """End pending ops with ClosedError, and say goodbye to every peer."""
        self._handle.close()
        self._peers.clear()
        self._begun.clear()


class Peer(Receiver):
    """Another worker. There is one such object for it at a time, while the program holds it."""

    def __init__(self, worker: Worker, handle: Handle) -> None:
        self.worker = worker
        self._handle = handle

    def _worker(self) -> Worker:
        return self.worker

    def _envelope(self, source: Handle | None, tag: int, length: int) -> Envelope:
        return Envelope(self, tag, length)

    @property
    def transport(self) -> str:
        """Such as "self", "shm" or "tcp"; or "" until it is connected."""
        return _core.peer_transport(self._handle)

    def isend(
        self,
        data: Data,
        tag: int = 0,
        *,
        space: int = 0,
        until: Until = "reusable",
        timeout: float | None = None,
    ) -> Op[None]:
        """Send the bytes of a buffer, or of a list of contiguous ones, as one message."""
        if until not in UNTIL:
            raise InvalidError(f"until is {until!r}; use one of {list(UNTIL)}")
        return _core.send(self._handle, data, tag, space, UNTIL[until], timeout)

    send = blocking(isend)

    def isend_object(
        self, value: object, tag: int = 0, *, timeout: float | None = None
    ) -> Op[None]:
        """Send a pickle. Contiguous arrays inside the value are not copied."""
        frames, length = _pickled.frames_of(value)
        serial = next(serials)
        self.isend(LABEL.pack(serial, length), tag, space=LABELS)
        try:
            return self.isend(frames, serial, space=BODIES, timeout=timeout)
        finally:
            self.isend(b"", serial, space=BODIES)

    send_object = blocking(isend_object)

    def iput(
        self,
        data: Data,
        key: int,
        offset: int = 0,
        *,
        delivered: bool = False,
        timeout: float | None = None,
    ) -> Op[None]:
        """Write to a region. Unless `delivered`, it ends when `data` can be reused."""
        flags = _core.DELIVERED if delivered else 0
        return _core.access(self._handle, False, data, key, offset, flags, timeout)

    put = blocking(iput)

    def iget(
        self, data: Data, key: int, offset: int = 0, *, timeout: float | None = None
    ) -> Op[Data]:
        """Fill `data` from a region, and return it."""
        return _core.access(self._handle, True, data, key, offset, 0, timeout)

    get = blocking(iget)

    def iatomic(
        self,
        kind: Atomic,
        operand: Data,
        key: int,
        offset: int = 0,
        *,
        old: Data = None,
        compare: Data = None,
        timeout: float | None = None,
    ) -> Op[Data]:
        """Change elements of 32 or 64 bits, each atomically. Fill `old`, and return it."""
        return _core.atomic(self._handle, kind, operand, compare, old, key, offset, timeout)

    atomic = blocking(iatomic)

    def iput_batch(
        self,
        batch: Batch,
        picks: Iterable[int] | None = None,
        remote_picks: Iterable[int] | None = None,
        *,
        delivered: bool = False,
        timeout: float | None = None,
    ) -> Op[None]:
        """Write the picked pieces, or all. The nth goes where piece `remote_picks[n]` would."""
        flags = _core.DELIVERED if delivered else 0
        ours, theirs = integers(picks), integers(remote_picks)
        return _core.batch_post(self._handle, False, batch._handle, ours, theirs, flags, timeout)

    put_batch = blocking(iput_batch)

    def iget_batch(
        self,
        batch: Batch,
        picks: Iterable[int] | None = None,
        remote_picks: Iterable[int] | None = None,
        *,
        timeout: float | None = None,
    ) -> Op[None]:
        """Read the picked pieces, or all. The nth comes from where `remote_picks[n]` would."""
        ours, theirs = integers(picks), integers(remote_picks)
        return _core.batch_post(self._handle, True, batch._handle, ours, theirs, 0, timeout)

    get_batch = blocking(iget_batch)

    def fence(self) -> None:
        """Make the accesses so far take effect before later ones. It never waits."""
        _core.fence(self._handle)

    def iflush(self, *, timeout: float | None = None) -> Op[None]:
        """End when the accesses so far are visible at the peer."""
        return _core.flush(self._handle, timeout)

    flush = blocking(iflush)

    def iwatch(self, *, timeout: float | None = None) -> Op[None]:
        """Raise the cause when the peer ends."""
        return _core.peer_watch(self._handle, timeout)

    watch = blocking(iwatch)

    def close(self) -> None:
        """Say goodbye, end the peer's ops and drop its unmatched messages."""
        if self.worker._peers.pop(self._handle.pointer, None):
            _core.peer_close(self._handle)


class Request:
    """A client that waits for an answer. Dropping the request rejects it."""

    def __init__(
        self, worker: Worker, handle: Handle, host: str, port: int, keyed: bool, data: bytes
    ) -> None:
        self._worker = worker
        self._handle = handle
        self.host = host
        self.port = port
        self.keyed = keyed
        self.data = data

    def accept(self, data: bytes = b"") -> Peer:
        handle = _core.answer(self._handle, True, data)
        assert handle
        return self._worker._peer(handle)

    def reject(self, data: bytes = b"") -> None:
        _core.answer(self._handle, False, data)


class Listener(Closing):
    """From `Worker.listen`."""

    def __init__(self, worker: Worker, host: str | None, port: int, keyless: bool) -> None:
        self._worker = worker
        self._own = worker.peer(worker.address)._handle
        self._tag = next(serials)
        self._waiting: set[Op[Request]] = set()
        flags = _core.KEYLESS if keyless else 0
        self._handle, self.port = _core.listen(self._own, host, port, flags, self._tag, CLIENTS)

    def _forget_ended(self) -> None:
        self._waiting.difference_update([op for op in list(self._waiting) if op.ended])

    def _take(self, *_: object) -> Request:
        self._forget_ended()
        return Request(self._worker, *_core.take_request(self._handle))

    def irequest(self, *, timeout: float | None = None) -> Op[Request]:
        """The next client."""
        self._forget_ended()
        op = _core.recv(self._own, bytearray(), self._tag, 0, CLIENTS, timeout, self._take)
        self._waiting.add(op)
        if not self._handle.pointer:
            self.close()
            raise ClosedError("the listener is closed")
        return op

    request = blocking(irequest)

    def close(self) -> None:
        """Turn away the clients that wait, and cancel the waits for one. Peers stay."""
        self._handle.close()
        for op in list(self._waiting):
            op.cancel()
        self._forget_ended()
