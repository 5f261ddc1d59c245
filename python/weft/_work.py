"""PyTorch's Work, and the threads that finish those that nobody waits for.

DDP blocks on a future in C++ and never calls `wait`, so a thread must make the progress. It also
gives the overlap with the backward pass, and sleeps while nothing is pending. A future's callback
may block on another future, as PowerSGD's does, so a further thread takes over meanwhile.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from . import _core
from ._core import Op
from ._errors import ClosedError
from ._worker import Worker

Tensor: TypeAlias = Any
Copies: TypeAlias = list[tuple[Tensor, Tensor]]  # to, from


def copy_back(copies: Copies) -> None:
    # The one mode that may write both to leaves that need gradients and to inference tensors.
    with torch.inference_mode():
        for to, source in copies:
            to.copy_(source)


def backend_error(place: str, error: Exception) -> Exception:
    failure: Exception = dist.DistBackendError(f"weft, {place}: {error}")
    failure.__cause__ = error
    return failure


class Engine:
    """The worker of all groups of a process, so that waiting in one group advances the others."""

    def __init__(self) -> None:
        self.worker = Worker()
        self._pending: dict[Work, None] = {}
        self._changed = threading.Condition()
        self._closing = self._polling = False
        self._threads: list[threading.Thread] = []
        self._concluding = 0
        with self._changed:
            self._rouse()

    def _rouse(self) -> None:
        if self._closing:
            return
        if self._polling:
            _core.interrupt(self.worker._handle)
        elif self._concluding < len(self._threads):
            self._changed.notify()
        else:
            thread = threading.Thread(target=self._run, name="weft-work", daemon=True)
            thread.start()
            self._threads.append(thread)

    def add(self, work: Work) -> None:
        with self._changed:
            self._pending[work] = None
            self._rouse()

    def take(self, work: Work) -> None:
        """The caller waits itself, and two threads that spin would be slower than one."""
        with self._changed:
            if self._pending.pop(work, False) is None and self._polling:
                self._rouse()

    def pending(self) -> list[Work]:
        with self._changed:
            return list(self._pending)

    def _run(self) -> None:
        while self._turn():
            pass

    def _turn(self) -> bool:
        awaited = []
        with self._changed:
            self._changed.wait_for(lambda: self._closing or (self._pending and not self._polling))
            if self._closing:
                return False
            for work in self._pending:
                if (op := work.first_pending()) is None:
                    break
                awaited.append(op)
            polls = self._polling = op is not None
            if not polls:
                del self._pending[work]
                self._concluding += 1
                if self._pending:
                    self._rouse()
        if polls:
            with suppress(ClosedError):
                _core.wait_any(self.worker._handle, *awaited)
        else:
            work.conclude()
        with self._changed:
            if polls:
                self._polling = False
            else:
                self._concluding -= 1
        return True

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
            _core.interrupt(self.worker._handle)
        self.worker.close()
        for work in self.pending():
            work.conclude()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()


class Work(dist.Work):  # type: ignore[misc]
    def __init__(
        self,
        group: Any,
        place: str,
        ops: Sequence[Op[Any]],
        outputs: list[Tensor],
        copies: Copies,
        source_rank: Callable[[], int] | None = None,
    ) -> None:
        super().__init__()
        self._engine: Engine = group._engine
        # The group whose other members may need it.
        self.owed_to = None if source_rank else group
        self._place = place
        self._ops = ops
        self._outputs = outputs
        self._copies = copies
        self._find_source = source_rank
        self._lock = threading.Lock()
        self._ended = False
        self._error: Exception | None = None
        self._promise: Any = None
        self._future: Any = None
        if self.first_pending():
            self._engine.add(self)
        else:
            self.conclude()

    def first_pending(self) -> Op[Any] | None:
        for op in self._ops:
            if not op.ended:
                return op
        return None

    def cancel(self) -> None:
        for op in self._ops:
            op.cancel()

    def conclude(self) -> None:
        """After all ops have ended. Any thread may call it, and more than once."""
        with self._lock:
            if self._ended:
                return
            try:
                for op in self._ops:
                    op.wait()
                if self._copies:
                    copy_back(self._copies)
                    # This thread's stream need not be that of whoever waits.
                    if self._copies[0][0].is_cuda:
                        torch.cuda.current_stream(self._copies[0][0].device).synchronize()
            except Exception as error:
                self._error = backend_error(self._place, error)
            self._ended = True
            promise = self._promise
        if promise is not None:
            promise.set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._ended:
            deadline = time.monotonic() + timeout.total_seconds() if timeout else None
            self._engine.take(self)
            try:
                for op in self._ops:
                    if not op.done(deadline and max(0, deadline - time.monotonic())):
                        raise dist.DistBackendError(f"weft, {self._place}: no end within {timeout}")
            except BaseException:
                self._engine.add(self)
                raise
            self.conclude()
        if self._error:
            raise self._error
        return True

    def get_future(self) -> Any:
        with self._lock:
            if self._future is not None:
                return self._future
            # Knowing the devices, PyTorch orders a callback's kernels before those of who waits.
            devices = {tensor.device for tensor in self._outputs if tensor.is_cuda}
            promise = torch.futures.Future(devices=list(devices))
            # C++ sees an exception only if a callback raises it; one that is set crashes DDP.
            self._future = promise.then(lambda _: self.result())
            if not self._ended:
                self._promise = promise
                return self._future
        promise.set_result(None)
        return self._future

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def is_completed(self) -> bool:
        if not self._ended and all(op.done() for op in self._ops):
            self.conclude()
        return self._ended

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def _source_rank(self) -> int:
        if self._find_source is None:
            raise ValueError("only a receive has a source")
        self.wait()
        return self._find_source()

    source_rank = _source_rank
