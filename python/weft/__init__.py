"""Messages, one-sided access and collectives.

    with weft.join() as world:
        world.allreduce(x)

Each call that blocks has a twin whose name begins with `i`. That one returns an `Op` at once, to
wait for or to await.
"""

from ._core import VERSION as __version__
from ._core import Op
from ._errors import (
    CancelledError,
    ClosedError,
    DeadlineError,
    DeniedError,
    Error,
    InvalidError,
    LimitError,
    MismatchError,
    PeerClosedError,
    PeerError,
    PeerLostError,
    RejectedError,
    RevokedError,
    TruncatedError,
    UnreachableError,
    UnsupportedError,
    VersionError,
)
from ._memory import Batch, OnStream, Region
from ._team import Reduction, Team, enter, ienter, join
from ._waiting import wait_all, wait_any
from ._worker import Connection, Envelope, Listener, Peer, Request, Worker

__all__ = [
    "Batch",
    "CancelledError",
    "ClosedError",
    "Connection",
    "DeadlineError",
    "DeniedError",
    "Envelope",
    "Error",
    "InvalidError",
    "LimitError",
    "Listener",
    "MismatchError",
    "OnStream",
    "Op",
    "Peer",
    "PeerClosedError",
    "PeerError",
    "PeerLostError",
    "Reduction",
    "Region",
    "RejectedError",
    "Request",
    "RevokedError",
    "Team",
    "TruncatedError",
    "UnreachableError",
    "UnsupportedError",
    "VersionError",
    "Worker",
    "__version__",
    "enter",
    "ienter",
    "join",
    "wait_all",
    "wait_any",
]
