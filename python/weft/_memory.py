"""Memory: tensors on a stream, regions at the target of an access, and batches at its origin."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import chain

from . import _core
from ._base import Closing, Data


class OnStream:
    """A CUDA tensor whose work is on `stream`, in place of the default one.

    `stream` is a handle, such as `torch.cuda.current_stream().cuda_stream` or CuPy's `stream.ptr`.
    A call first waits for it on the host. With None the tensor counts as ready.

    With `hold`, the call is queued on the stream instead, whose later work waits until the op has
    ended. Meanwhile a kernel's first launch, or a cudaFree, can hang the process.
    """

    def __init__(self, tensor: Data, stream: int | None, *, hold: bool = False) -> None:
        self.tensor = tensor
        self._weft_stream = -1 if stream is None else stream or 1
        self._weft_hold = hold

    def __dlpack__(self, **options: object) -> object:
        return self.tensor.__dlpack__(**options)


class Region(Closing):
    """Memory that peers reach by `key`, from `Worker.expose` or `Worker.allocate`."""

    def __init__(self, handle: _core.Handle, key: int, memory: Data) -> None:
        self._handle = handle
        self._memory = memory
        self.key = key

    @property
    def memory(self) -> Data:
        """The object that was exposed, or a memoryview of what was allocated."""
        return memoryview(self._handle) if self._memory is None else self._memory

    def close(self) -> None:
        """Refuse the key from now on. Views of allocated memory stay valid, as private memory."""
        self._handle.close()


class Batch:
    """Pieces of local `memory`, paired with pieces of the region `key`, prepared once.

    A row of `pieces` is (local offset, remote offset, length) in bytes, or that and
    (count, local stride, remote stride). An array of 64-bit integers is read as it is.
    """

    def __init__(self, memory: Data, key: int, pieces: Iterable[Sequence[int]] | Data) -> None:
        if hasattr(pieces, "shape"):
            widths = {pieces.shape[1] if len(pieces.shape) == 2 else 0}
        else:
            rows = list(pieces)
            widths = set(map(len, rows))
            pieces = array("q", chain.from_iterable(rows))
        if widths not in ({3}, {6}, set()):
            raise ValueError("the pieces must be rows of 3 integers, or rows of 6")
        self._handle = _core.batch_open(memory, key, pieces, widths == {6})


def integers(values: Iterable[int] | Data | None) -> Data:
    return values if values is None or hasattr(values, "shape") else array("q", values)
