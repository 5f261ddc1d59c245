"""An exception for each of Weft's statuses. Its text is Weft's error string."""

import re


class Error(RuntimeError):
    """The base of all, and what a refusal by the system raises."""


class InvalidError(Error, ValueError):
    """A bad argument or setting."""


class UnsupportedError(Error):
    """Valid, but not possible here."""


class TruncatedError(Error):
    """The buffer holds the start of a longer message."""


class CancelledError(Error):
    """The op was cancelled, or a member cancelled its part in a collective."""


class DeadlineError(Error, TimeoutError):
    """The timeout passed."""


class ClosedError(Error):
    """This side closed the worker, peer, listener or team."""


class PeerError(Error, ConnectionError):
    """The base of the errors that say that another worker cannot be talked to."""


class PeerClosedError(PeerError):
    """The peer said goodbye."""


class PeerLostError(PeerError):
    """The peer died, fell silent or broke the protocol."""


class UnreachableError(PeerError):
    """No connection could be made."""


class RejectedError(PeerError):
    """A listener's owner said no, and sent `data`; or a team shrank without this member."""

    data = b""


class DeniedError(Error):
    """A wrong key or secret, or access that a region does not give."""


class VersionError(Error):
    """The other side speaks another version of a format."""


class LimitError(Error):
    """The receiver is full of messages that nothing matches."""


class MismatchError(Error):
    """The members of a team disagree."""


class RevokedError(PeerError):
    """The peer has entered `Team.shrink`, and waits for this member to do so."""


_BY_STATUS: dict[int, type[Exception]] = {
    -2: InvalidError,
    -3: MemoryError,
    -5: UnsupportedError,
    -6: TruncatedError,
    -7: CancelledError,
    -8: DeadlineError,
    -9: ClosedError,
    -10: PeerClosedError,
    -11: PeerLostError,
    -12: UnreachableError,
    -13: DeniedError,
    -14: RejectedError,
    -15: VersionError,
    -16: LimitError,
    -17: MismatchError,
    -18: RevokedError,
}


# An error string may begin with the C function that failed. The traceback says more than that.
_C_CALLS = re.compile(r"\bweft_[a-z_]+: ")


def of_status(status: int, error_string: str) -> Exception:
    return _BY_STATUS.get(status, Error)(_C_CALLS.sub("", error_string))
