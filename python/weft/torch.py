"""The PyTorch backend "weft": a process group in Python, so nothing is compiled against PyTorch.

An installed package registers it at `import torch`. Importing this module does so too.
"""

from __future__ import annotations

import atexit
import hashlib
import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeAlias
from weakref import WeakSet

import torch
import torch.distributed as dist

from . import _core, _meeting
from ._autoload import register
from ._core import Op, Raw, collective
from ._errors import Error
from ._team import Team, fails_team
from ._work import Copies, Engine, Tensor, Work, backend_error, copy_back

Options: TypeAlias = Any
Tensors: TypeAlias = list[Tensor]

TYPES = {
    torch.int8: _core.I8,
    torch.int16: _core.I16,
    torch.int32: _core.I32,
    torch.int64: _core.I64,
    torch.uint8: _core.U8,
    torch.uint16: _core.U16,
    torch.uint32: _core.U32,
    torch.uint64: _core.U64,
    torch.bool: _core.BOOL,
    torch.float16: _core.F16,
    torch.bfloat16: _core.BF16,
    torch.float32: _core.F32,
    torch.float64: _core.F64,
}
COMPLEX_TYPES = {torch.complex64: _core.COMPLEX_F32, torch.complex128: _core.COMPLEX_F64}
OPAQUE_TYPES = {1: _core.U8, 2: _core.U16, 4: _core.U32, 8: _core.U64}  # by size; float8 and such
PLAIN_CLASSES = {torch.Tensor, torch.nn.Parameter}
HOST = _core.MEMORY_HOST

REDUCTIONS = {
    int(dist.ReduceOp.SUM): "sum",
    int(dist.ReduceOp.AVG): "mean",
    int(dist.ReduceOp.PRODUCT): "product",
    int(dist.ReduceOp.MIN): "min",
    int(dist.ReduceOp.MAX): "max",
    int(dist.ReduceOp.BAND): "bit_and",
    int(dist.ReduceOp.BOR): "bit_or",
    int(dist.ReduceOp.BXOR): "bit_xor",
}
ON_BOOL = {"sum": "or", "product": "and"}
NO_TIME = timedelta()
LINGER = 10  # seconds

# C++ sees a bare ProcessGroup once the Python object has been collected.
groups: list[ProcessGroup] = []
# A forked child has none of the engine's threads, and must not wait for them.
os.register_at_fork(after_in_child=groups.clear)


def raw(tensor: Tensor, copies: Copies | None = None) -> Raw:
    """The tensor's elements in C order. An output gives `copies`, in case it has to be staged."""
    kind = TYPES.get(tensor.dtype)
    plain = type(tensor) in PLAIN_CLASSES and tensor.layout is torch.strided
    if kind and plain and tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg():
        return Raw((tensor.data_ptr(), tensor.numel(), kind, tensor, HOST, 0))
    if tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(
            f"weft takes dense tensors in memory, not {tensor.layout} on {tensor.device}"
        )
    if not plain or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        copy_back([(staged, tensor)])
        if copies is not None:
            copies.append((tensor, staged))
        tensor = staged
    kind = kind or COMPLEX_TYPES.get(tensor.dtype) or OPAQUE_TYPES[tensor.element_size()]
    if tensor.is_cpu:
        return Raw((tensor.data_ptr(), tensor.numel(), kind, tensor, HOST, 0))
    # Not on a stream: while Weft held one back, a kernel's first launch or a flush of PyTorch's
    # allocator would wait for it, and keep Weft's thread out of the driver.
    torch.cuda.current_stream(tensor.device).synchronize()
    return Raw((tensor.data_ptr(), tensor.numel(), kind, tensor, _core.MEMORY_CUDA, 0))


def only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise ValueError(f"weft takes one tensor in each process, not {len(tensors)}")
    return tensors[0]


def reduction(opts: Options, tensor: Tensor) -> str:
    name = "sum" if opts is None else REDUCTIONS.get(int(opts.reduceOp.op))
    dtype = tensor.dtype
    if name is None or (dtype not in TYPES and dtype not in COMPLEX_TYPES):
        raise ValueError(f"weft cannot reduce {dtype} by {name or opts.reduceOp.op.name}")
    return ON_BOOL.get(name, name) if dtype is torch.bool else name


def sizes(tensors: Tensors) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def uneven(tensors: Tensors) -> list[int] | None:
    counts = sizes(tensors)
    return counts if len(set(counts)) > 1 else None


def row_counts(tensor: Tensor, splits: Sequence[int], size: int) -> list[int]:
    if not splits and (tensor.dim() == 0 or tensor.shape[0] % size):
        raise ValueError(f"the rows of a tensor of {list(tensor.shape)} do not divide by {size}")
    row = math.prod(tensor.shape[1:])
    return [rows * row for rows in splits or [tensor.shape[0] // size] * size]


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, options: Options) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)
        self._name = str(options.group_id)
        self._description = "undefined"
        self._timeout = options.timeout.total_seconds()
        members = list(options.global_ranks_in_group)
        self._place = (
            f"in the group whose ranks are {members} of the job" if members else "in the world"
        )
        digest = int.from_bytes(hashlib.blake2b(self._name.encode(), digest_size=8).digest())
        # Messages of two groups differ in their space, or else in the upper half of their tag.
        self._space, self._tags = digest % 2**31, digest >> 32 << 32
        self._messages: WeakSet[Work] = WeakSet()
        self._engine: Engine = groups[0]._engine if groups else Engine()
        groups.append(self)
        try:
            worker = self._engine.worker
            addresses, id = _meeting.exchange(
                options.store, rank, size, worker.address, self._timeout
            )
            handle = _core.team_open(worker._handle, b"".join(addresses), id, True)
            self._team = Team.__new__(Team)._adopt(worker, handle)
            # The process that serves the store must not leave before all have read it.
            self._team.barrier(timeout=self._timeout)
        except BaseException as error:
            self.abort()
            if isinstance(error, Error):
                raise backend_error(self._place, error) from error
            raise

    # ---- What PyTorch asks of a group ----

    def getBackendName(self) -> str:
        return "weft"

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupName(self, name: str) -> None:
        self._name = name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
    _set_group_name = setGroupName
    _set_group_desc = setGroupDesc

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("cpu")]

    def _get_backend(self, device: object) -> ProcessGroup:
        return self

    supports_splitting = supports_coalescing = supports_time_estimate = False

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        """A collective or a send that nobody here waited for still serves the others."""
        deadline = time.monotonic() + LINGER
        for work in self._engine.pending() if self in groups else []:
            if work.owed_to is self and (left := deadline - time.monotonic()) > 0.001:
                with suppress(dist.DistBackendError):
                    work.wait(timedelta(seconds=left))
        self.abort()

    def abort(self) -> None:
        if self not in groups:
            return
        groups.remove(self)
        for work in list(self._messages):
            work.cancel()
        if hasattr(self, "_team"):
            self._team.close()
        if not groups:
            self._engine.close()

    # ---- Posting ----

    def _fail(self, why: str) -> None:
        self._team._fail(why)

    def _start(
        self,
        kind: int,
        data: Raw | None,
        out: Raw | None,
        opts: Options,
        op: str | None = None,
        root: int = 0,
        counts: list[int] | None = None,
        out_counts: list[int] | None = None,
    ) -> Op[Any]:
        given = NO_TIME if opts is None else opts.timeout
        timeout = given.total_seconds() if given > NO_TIME else self._timeout
        return collective(
            self._team._handle, kind, data, out, op, root, counts, out_counts, timeout
        )

    def _work(self, ops: list[Op[Any]], outputs: Tensors, copies: Copies, opts: Options) -> Work:
        if not getattr(opts, "asyncOp", True):
            for op in ops:
                with suppress(Error):  # the Work raises it
                    op.finish()
        return Work(self, self._place, ops, outputs, copies)

    def _check_blocks(self, tensors: Tensors) -> None:
        if len(tensors) != self._team.size or len({tensor.dtype for tensor in tensors}) != 1:
            raise ValueError(f"give {self._team.size} tensors of one type, one for each rank")

    def _joined(self, tensors: Tensors) -> Raw:
        self._check_blocks(tensors)
        return raw(torch.cat([tensor.detach().reshape(-1) for tensor in tensors]))

    def _to_split(self, tensors: Tensors, copies: Copies) -> Raw:
        self._check_blocks(tensors)
        counts = sizes(tensors)
        whole = torch.empty(sum(counts), dtype=tensors[0].dtype, device=tensors[0].device)
        for tensor, block in zip(tensors, whole.split(counts), strict=True):
            copies.append((tensor, block.view(tensor.shape)))
        return raw(whole)

    # ---- Collectives ----

    @fails_team
    def allreduce(self, tensors: Tensors | Tensor, opts: Options = None) -> Work | None:
        tensors = tensors if isinstance(tensors, list) else [tensors]
        if opts is None or opts.asyncOp:
            return self.allreduce_coalesced([only(tensors)], opts)
        # The commonest small call needs no Work, which would double its time.
        tensor = only(tensors)
        copies: Copies = []
        op = self._start(_core.ALLREDUCE, raw(tensor, copies), None, opts, reduction(opts, tensor))
        try:
            op.finish()
        except Error as error:
            raise backend_error(self._place, error) from error
        if copies:
            copy_back(copies)
        return None

    @fails_team
    def allreduce_coalesced(self, tensors: Tensors, opts: Options = None) -> Work:
        copies: Copies = []
        ops = [
            self._start(_core.ALLREDUCE, raw(tensor, copies), None, opts, reduction(opts, tensor))
            for tensor in tensors
        ]
        return self._work(ops, tensors, copies, opts)

    @fails_team
    def barrier(self, opts: Options = None) -> Work:
        return self._work([self._start(_core.BARRIER, None, None, opts)], [], [], opts)

    @fails_team
    def broadcast(self, tensors: Tensors, opts: Options = None) -> Work:
        copies: Copies = []
        root = opts.rootRank if opts else 0
        out = raw(only(tensors), None if root == self._team.rank else copies)
        op = self._start(_core.BROADCAST, None, out, opts, root=root)
        return self._work([op], tensors, copies, opts)

    @fails_team
    def reduce(self, tensors: Tensors, opts: Options = None) -> Work:
        copies: Copies = []
        root = opts.rootRank if opts else 0
        data = raw(only(tensors), copies if root == self._team.rank else None)
        op = self._start(_core.REDUCE, data, None, opts, reduction(opts, tensors[0]), root)
        return self._work([op], tensors, copies, opts)

    @fails_team
    def allgather(self, outs: list[Tensors], ins: Tensors, opts: Options = None) -> Work:
        copies: Copies = []
        out = self._to_split(only(outs), copies)
        op = self._start(_core.ALLGATHER, raw(only(ins)), out, opts, counts=uneven(outs[0]))
        return self._work([op], outs[0], copies, opts)

    @fails_team
    def allgather_coalesced(self, outs: list[Tensors], ins: Tensors, opts: Options = None) -> Work:
        copies: Copies = []
        ops = [
            self._start(_core.ALLGATHER, raw(data), self._to_split(list(out), copies), opts)
            for data, out in zip(ins, zip(*outs, strict=True), strict=True)
        ]
        return self._work(ops, [tensor for out in outs for tensor in out], copies, opts)

    def all_gather_single(self, out: Tensor, data: Tensor, opts: Options = None) -> Work:
        return self.all_gather_single_coalesced([out], [data], opts)

    @fails_team
    def all_gather_single_coalesced(
        self, outs: Tensors, ins: Tensors, opts: Options = None
    ) -> Work:
        copies: Copies = []
        ops = [
            self._start(_core.ALLGATHER, raw(data), raw(out, copies), opts)
            for out, data in zip(outs, ins, strict=True)
        ]
        return self._work(ops, outs, copies, opts)

    @fails_team
    def gather(self, outs: list[Tensors], ins: Tensors, opts: Options = None) -> Work:
        copies: Copies = []
        root = opts.rootRank if opts else 0
        out = self._to_split(only(outs), copies) if root == self._team.rank else None
        op = self._start(_core.GATHER, raw(only(ins)), out, opts, root=root)
        return self._work([op], outs[0] if out else [], copies, opts)

    @fails_team
    def gather_single(self, out: Tensor, data: Tensor, opts: Options = None) -> Work:
        copies: Copies = []
        root = opts.rootRank if opts else 0
        whole = raw(out, copies) if root == self._team.rank else None
        op = self._start(_core.GATHER, raw(data), whole, opts, root=root)
        return self._work([op], [out] if whole else [], copies, opts)

    @fails_team
    def scatter(self, outs: Tensors, ins: list[Tensors], opts: Options = None) -> Work:
        copies: Copies = []
        root = opts.rootRank if opts else 0
        data = self._joined(only(ins)) if root == self._team.rank else None
        op = self._start(_core.SCATTER, data, raw(only(outs), copies), opts, root=root)
        return self._work([op], outs, copies, opts)

    @fails_team
    def reduce_scatter(self, outs: Tensors, ins: list[Tensors], opts: Options = None) -> Work:
        copies: Copies = []
        data, out = self._joined(only(ins)), raw(only(outs), copies)
        name = reduction(opts, outs[0])
        op = self._start(_core.REDUCE_SCATTER, data, out, opts, name, counts=uneven(ins[0]))
        return self._work([op], outs, copies, opts)

    def reduce_scatter_single(self, out: Tensor, data: Tensor, opts: Options = None) -> Work:
        return self.reduce_scatter_single_coalesced([out], [data], opts)

    @fails_team
    def reduce_scatter_single_coalesced(
        self, outs: Tensors, ins: Tensors, opts: Options = None
    ) -> Work:
        copies: Copies = []
        kind = _core.REDUCE_SCATTER
        ops = [
            self._start(kind, raw(data), raw(out, copies), opts, reduction(opts, out))
            for out, data in zip(outs, ins, strict=True)
        ]
        return self._work(ops, outs, copies, opts)

    # Both forms always give counts: one rank's blocks may be even while another's are not.
    @fails_team
    def alltoall(self, outs: Tensors, ins: Tensors, opts: Options = None) -> Work:
        copies: Copies = []
        data, out = self._joined(ins), self._to_split(outs, copies)
        op = self._start(_core.ALLTOALL, data, out, opts, counts=sizes(ins), out_counts=sizes(outs))
        return self._work([op], outs, copies, opts)

    @fails_team
    def all_to_all_single(
        self,
        out: Tensor,
        data: Tensor,
        out_splits: Sequence[int],
        splits: Sequence[int],
        opts: Options = None,
    ) -> Work:
        copies: Copies = []
        ours = row_counts(data, splits, self._team.size)
        theirs = row_counts(out, out_splits, self._team.size)
        source = raw(data.clone() if data is out else data)
        op = self._start(_core.ALLTOALL, source, raw(out, copies), opts, None, 0, ours, theirs)
        return self._work([op], [out], copies, opts)

    # The same, under the names of PyTorch 2.10.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    # ---- Messages ----

    def send(self, tensors: Tensors, rank: int, tag: int) -> Work:
        peer, tag = self._team.peer(rank), self._tags | tag % 2**32
        data = raw(only(tensors))
        op = peer.isend(data, tag, space=self._space, timeout=self._timeout)
        work = Work(self, f"sending to rank {rank} {self._place}", [op], tensors, [])
        self._messages.add(work)
        return work

    def recv(self, tensors: Tensors, rank: int | None, tag: int) -> Work:
        copies: Copies = []
        source, tag = self._team._source(rank), self._tags | tag % 2**32
        data = raw(only(tensors), copies)
        op = source.irecv(data, tag, space=self._space, timeout=self._timeout)

        def source_rank() -> int:
            found = self._team.rank_of(op.wait().source)
            assert found is not None
            return found

        place = f"receiving from {'any rank' if rank is None else f'rank {rank}'} {self._place}"
        work = Work(self, place, [op], tensors, copies, source_rank)
        self._messages.add(work)
        return work

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)


@atexit.register
def shut_all_down() -> None:
    for group in list(groups):
        group.abort()


register()
