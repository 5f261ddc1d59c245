"""What the classes share."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeAlias, TypeVar

from ._core import Op

P = ParamSpec("P")
T = TypeVar("T")

# An object with the buffer protocol or `__dlpack__`. Python 3.11 has no type for the former.
Data: TypeAlias = Any


def blocking(start: Callable[P, Op[T]]) -> Callable[P, T]:
    """The twin of `start` that waits."""

    @functools.wraps(start, assigned=("__module__", "__doc__"))
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        return start(*args, **keywords).finish()

    call.__name__ = start.__name__[1:]
    call.__qualname__ = start.__qualname__.replace(start.__name__, call.__name__)
    return call


class Closing:
    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
