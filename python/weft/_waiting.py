"""Waiting for several ops."""

from __future__ import annotations

from collections.abc import Iterable
from time import monotonic
from typing import Any, TypeVar

from . import _core
from ._core import Op
from ._errors import DeadlineError, InvalidError

T = TypeVar("T")


def wait_any(ops: Iterable[Op[T]], timeout: float | None = None) -> Op[T]:
    """The first of these ops of one worker that has ended. Its `wait` gives the result at once.

    After `timeout` seconds it raises DeadlineError, and the ops stay pending.
    """
    ops = list(ops)
    if not ops:
        raise InvalidError("wait_any needs at least one op")
    deadline = None if timeout is None else monotonic() + timeout
    while True:
        _core.wait_one_of(None if deadline is None else max(0, deadline - monotonic()), *ops)
        for op in ops:
            if op.ended:
                return op
        if deadline is not None and monotonic() >= deadline:
            raise DeadlineError(f"none of the {len(ops)} ops ended in the time given")


def wait_all(ops: Iterable[Op[Any]], timeout: float | None = None) -> list[Any]:
    """The results of these ops of one worker. The first error is raised once all have ended.

    After `timeout` seconds it raises DeadlineError, and the ops stay pending.
    """
    ops = list(ops)
    deadline = None if timeout is None else monotonic() + timeout
    for op in ops:
        wait_any([op], None if deadline is None else max(0, deadline - monotonic()))
    return [op.wait() for op in ops]
