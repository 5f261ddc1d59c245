from collections.abc import Callable, Generator, Sequence
from typing import Any, Generic, TypeAlias, TypeVar, final, overload

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)
_Time: TypeAlias = float | None
_Counts: TypeAlias = Sequence[int] | None

VERSION: str
LOCKED: int
PROGRESS_THREAD: int
DELIVERED: int
MATCHED: int
CHOSEN_KEY: int
DENY_READ: int
DENY_WRITE: int
KEYLESS: int
BARRIER: int
FAN_IN: int
FAN_OUT: int
BROADCAST: int
REDUCE: int
ALLREDUCE: int
GATHER: int
SCATTER: int
ALLGATHER: int
ALLTOALL: int
SCAN: int
REDUCE_SCATTER: int
I8: int
I16: int
I32: int
I64: int
U8: int
U16: int
U32: int
U64: int
BOOL: int
F16: int
BF16: int
F32: int
F64: int
COMPLEX_F32: int
COMPLEX_F64: int
MEMORY_HOST: int
MEMORY_CUDA: int

class Raw(tuple[int, int, int, object, int, int]): ...

@final
class Handle:
    @property
    def pointer(self) -> int: ...
    def close(self) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Op(Generic[_T_co]):
    @property
    def ended(self) -> bool: ...
    def wait(self) -> _T_co: ...
    def finish(self) -> _T_co: ...
    def done(self, within: _Time = 0) -> bool: ...
    def cancel(self) -> None: ...
    def __await__(self) -> Generator[Any, None, _T_co]: ...

def open(settings: tuple[str, ...], flags: int, join: bool, /) -> tuple[Handle, Handle | None]: ...
def address(worker: Handle, /) -> bytes: ...
def progress(worker: Handle, /) -> bool: ...
def arm(worker: Handle, /) -> bool: ...
def watch(worker: Handle, change: int, /) -> int: ...
def wait_one_of(timeout: _Time, /, *ops: Op[Any]) -> None: ...
def wait_any(worker: Handle, /, *ops: Op[Any]) -> None: ...
def interrupt(worker: Handle, /) -> None: ...
def peer_open(worker: Handle, address: bytes, /) -> Handle: ...
def peer_close(peer: Handle, /) -> None: ...
def peer_transport(peer: Handle, /) -> str: ...
def peer_watch(peer: Handle, timeout: _Time, /) -> Op[None]: ...
def send(
    peer: Handle, data: object, tag: int, space: int, flags: int, timeout: _Time, /
) -> Op[None]: ...
def recv(
    on: Handle,
    data: object,
    tag: int,
    ignore: int,
    space: int,
    timeout: _Time,
    make_result: Callable[[Handle | None, int, int], _T],
    /,
) -> Op[_T]: ...
def probe(on: Handle, tag: int, ignore: int, space: int, /) -> tuple[Handle, int, int] | None: ...
def collective(
    team: Handle,
    kind: int,
    data: object,
    out: object,
    reduction: str | None,
    root: int,
    counts: _Counts,
    out_counts: _Counts,
    timeout: _Time,
    /,
) -> Op[Any]: ...
def team_fail(team: Handle, why: str, /) -> None: ...
def team_open(worker: Handle, addresses: bytes, id: int, unique: bool, /) -> Handle: ...
def team_select(parent: Handle, ranks: bytes | None, id: int, /) -> Handle: ...
@overload
def team_divide(
    parent: Handle, timeout: _Time, make_result: Callable[[Handle], _T], /
) -> Op[_T]: ...
@overload
def team_divide(
    parent: Handle,
    timeout: _Time,
    make_result: Callable[[Handle | None], _T],
    colour: int,
    key: int,
    /,
) -> Op[_T]: ...
def team_grow(
    parent: Handle,
    timeout: _Time,
    make_result: Callable[[Handle], _T],
    addresses: bytes,
    peers: tuple[Handle, ...],
    /,
) -> Op[_T]: ...
def team_enter(
    worker: Handle, timeout: _Time, make_result: Callable[[Handle], _T], sponsor: Handle | None, /
) -> Op[_T]: ...
def team_rejoin(world: Handle, /) -> Handle: ...
def team_space(team: Handle, /) -> int: ...
def team_next_call(team: Handle, /) -> int: ...
def team_place(team: Handle, /) -> tuple[int, int]: ...
def team_peer(team: Handle, rank: int, /) -> Handle: ...
def team_rank_of(team: Handle, peer: Handle, /) -> int: ...
def region_open(
    worker: Handle, memory: object, length: int, flags: int, key: int, /
) -> tuple[Handle, int]: ...
def access(
    peer: Handle, get: bool, data: object, key: int, offset: int, flags: int, timeout: _Time, /
) -> Op[Any]: ...
def atomic(
    peer: Handle,
    kind: str,
    operand: object,
    compare: object,
    old: object,
    key: int,
    offset: int,
    timeout: _Time,
    /,
) -> Op[Any]: ...
def fence(peer: Handle, /) -> None: ...
def flush(peer: Handle, timeout: _Time, /) -> Op[None]: ...
def batch_open(memory: object, key: int, rows: object, strided: bool, /) -> Handle: ...
def batch_post(
    peer: Handle,
    get: bool,
    batch: Handle,
    picks: object,
    remote_picks: object,
    flags: int,
    timeout: _Time,
    /,
) -> Op[None]: ...
def listen(
    own: Handle, host: str | None, port: int, flags: int, tag: int, space: int, /
) -> tuple[Handle, int]: ...
def take_request(listener: Handle, /) -> tuple[Handle, str, int, bool, bytes]: ...
def answer(request: Handle, accept: bool, data: bytes, /) -> Handle | None: ...
def connect(
    worker: Handle,
    host: str,
    port: int,
    data: bytes,
    flags: int,
    timeout: _Time,
    make_result: Callable[[Handle, bytes], _T],
    /,
) -> Op[_T]: ...
