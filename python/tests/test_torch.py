"""The backend. Results are held against plain arithmetic, or a process that trains alone."""

import copy
import ctypes
import os
import signal
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch", reason="this Python has no PyTorch")

import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import test_cuda
import weft.torch

Op = dist.ReduceOp
close = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def same(got, expected):
    close(got, expected, rtol=0, atol=0)


def values(rank, *shape, dtype=torch.float32):
    return torch.randint(0, 4, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


@pytest.fixture
def group(processes, tmp_path):
    """`@group(3)` runs `function(rank)` on three ranks."""

    def member(function, rank, size):
        torch.set_num_threads(1)
        torch.manual_seed(1)
        dist.init_process_group("weft", f"file://{tmp_path}/store", rank=rank, world_size=size)
        function(rank)
        dist.destroy_process_group()

    return lambda size, dying=(): lambda f: processes(lambda r: member(f, r, size), size, dying)


def blocking(call, *args, **keywords):
    call(*args, **keywords)


def waited(call, *args, **keywords):
    assert call(*args, **keywords, async_op=True).wait()


def polled(call, *args, **keywords):
    work = call(*args, **keywords, async_op=True)
    while not work.is_completed():
        time.sleep(0.0001)


def by_future(call, *args, **keywords):
    assert isinstance(call(*args, **keywords, async_op=True).get_future().wait(), list)


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


FORMS = [
    ((5,), torch.clone),
    ((0,), torch.clone),
    ((), torch.clone),
    ((70_001,), torch.clone),
    ((3, 4), strided),
    ((2, 3), lambda tensor: nn.Parameter(strided(tensor))),
    ((4,), lambda tensor: tensor.clone().requires_grad_()),
]


def check_collectives(run, me, shape, make):
    each = [values(rank, *shape) for rank in range(3)]
    blocks = [values(rank, 3, *shape) for rank in range(3)]
    total, column = sum(each), [block[me] for block in blocks]

    def empty(*lead):
        return make(torch.zeros((*lead, *shape)))

    def empties():
        return [empty() for _ in range(3)]

    def own_blocks():
        return [make(block) for block in blocks[me]]

    run(dist.all_reduce, x := make(each[me]))
    same(x, total)
    dist.all_reduce_coalesced(xs := [make(each[me]), make(blocks[me])])
    same(xs, [total, sum(blocks)])
    run(dist.broadcast, x := make(each[me]), 1)
    same(x, each[1])
    run(dist.reduce, x := make(each[me]), 2)
    same(x, total if me == 2 else each[me])
    run(dist.all_gather, xs := empties(), make(each[me]))
    same(xs, each)
    run(dist.all_gather_into_tensor, x := empty(3), make(each[me]))
    same(x, torch.stack(each))
    run(dist.gather, make(each[me]), xs := empties() if me == 1 else None, 1)
    same(xs, each if me == 1 else None)
    if hasattr(dist, "gather_single"):
        run(dist.gather_single, make(each[me]), x := empty(3) if me == 1 else None, 1)
        same(x, torch.stack(each) if me == 1 else None)
    run(dist.scatter, x := empty(), own_blocks() if me == 2 else None, 2)
    same(x, blocks[2][me])
    run(dist.reduce_scatter, x := empty(), own_blocks())
    same(x, sum(column))
    run(dist.reduce_scatter_tensor, x := empty(), make(blocks[me]))
    same(x, sum(column))
    run(dist.all_to_all, xs := empties(), own_blocks())
    same(xs, column)
    run(dist.all_to_all_single, x := empty(3), make(blocks[me]))
    same(x, torch.stack(column))
    run(dist.barrier)


@pytest.mark.parametrize("run", [blocking, waited, polled, by_future])
def test_every_collective_on_odd_tensors(group, transport, run):
    @group(3)
    def _(me):
        for shape, make in FORMS:
            check_collectives(run, me, shape, make)
        with torch.inference_mode():
            check_collectives(run, me, (2, 2), strided)


def test_uneven_blocks_and_working_in_place(group):
    @group(3)
    def _(me):
        rows = [1, 0, 2]
        x = torch.zeros(3 * rows[me], 2)
        dist.all_to_all_single(x, values(me, 3, 2), [rows[me]] * 3, rows)
        same(x, torch.cat([values(rank, 3, 2).split(rows)[me] for rank in range(3)]))
        dist.all_gather(xs := [torch.zeros(n) for n in rows], values(me, rows[me]))
        same(xs, [values(rank, rows[rank]) for rank in range(3)])
        dist.reduce_scatter(x := torch.zeros(rows[me]), [torch.ones(n) for n in rows])
        same(x, torch.full((rows[me],), 3.0))
        whole = torch.full((6,), me)
        dist.all_gather_into_tensor(whole, whole[2 * me : 2 * me + 2])
        same(whole, torch.tensor([0, 0, 1, 1, 2, 2]))
        dist.reduce_scatter_tensor(x := whole[2 * me : 2 * me + 2], whole)
        same(x, torch.tensor([3 * me] * 2))


def test_types_and_reductions(group):
    some = {Op.SUM: torch.add, Op.PRODUCT: torch.mul, Op.MIN: torch.minimum, Op.MAX: torch.maximum}
    bits = {Op.BAND: torch.bitwise_and, Op.BOR: torch.bitwise_or, Op.BXOR: torch.bitwise_xor}
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    exact = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    cases = dict.fromkeys(floats, some | {Op.AVG: lambda a, b: (a + b) / 2})
    cases |= dict.fromkeys(exact, some | bits) | {torch.complex64: {Op.SUM: torch.add}}

    @group(2)
    def _(me):
        for dtype, reductions in cases.items():
            each = [values(rank, 40, dtype=dtype) for rank in range(2)]
            for op, function in reductions.items():
                dist.all_reduce(x := each[me].clone(), op)
                same(x, function(*each))
        dist.broadcast(x := values(me, 4, dtype=torch.float8_e4m3fn), 1)
        same(x.float(), values(1, 4))
        with pytest.raises(ValueError, match="cannot reduce"):
            dist.all_reduce(x)
        with pytest.raises(TypeError, match="dense"):
            dist.all_reduce(torch.eye(2).to_sparse())
        with pytest.raises(ValueError, match="elements"):
            dist.all_gather_into_tensor(torch.zeros(3), torch.zeros(2))


def test_tensors_reach_the_native_calls_by_dlpack(ranks):
    @ranks(2)
    def _(world):
        x = values(0, 4, 6, dtype=torch.bfloat16)
        world.allreduce(x.T[1::2])
        same(x, values(0, 4, 6, dtype=torch.bfloat16) * torch.tensor([1, 2] * 3))


def test_messages_and_objects(group, transport):
    @group(3)
    def _(me):
        after, before = (me + 1) % 3, (me - 1) % 3
        for count in 0, 3, 300_000:
            x = strided(torch.zeros(count))
            ops = [
                dist.P2POp(dist.isend, values(me, count), after),
                dist.P2POp(dist.irecv, x, before),
            ]
            for work in dist.batch_isend_irecv(ops):
                work.wait()
            same(x, values(before, count))
        if me == 0:
            x = torch.zeros(1)
            assert dist.recv(x, tag=2) == x == 2
            assert dist.recv(x, 1, tag=1) == x == 1
        else:
            dist.send(torch.tensor([float(me)]), 0, tag=me)
        dist.all_gather_object(got := [None] * 3, "x" * me)
        assert got == ["", "x", "xx"]
        dist.broadcast_object_list(got := [{me: me}], 2)
        assert got == [{2: 2}]
        dist.gather_object(me, got := [None] * 3 if me == 0 else None)
        assert got == ([0, 1, 2] if me == 0 else None)
        dist.scatter_object_list(got := [None], ["a", "b", "c"])
        assert got == ["abc"[me]]


def test_subgroups_are_independent(group):
    @group(3)
    def _(me):
        pair, twin = dist.new_group([0, 2]), dist.new_group([0, 2])
        assert dist.get_backend() == "weft"
        if me != 1:
            order = [pair, twin] if me else [twin, pair]
            xs = {pair: torch.full((99_999,), 1), twin: torch.full((99_999,), 10)}
            for work in [dist.all_reduce(xs[each], group=each, async_op=True) for each in order]:
                work.wait()
            assert (xs[pair][-1], xs[twin][-1]) == (2, 20)
            for each in order:
                if me == 0:
                    dist.send(xs[each][:1], 2, each)
                else:
                    x = torch.tensor([0])
                    assert dist.recv(x, None, each) == 0
                    assert x == xs[each][0]
            dist.destroy_process_group(pair)
        dist.barrier()


def test_a_group_is_made_again_over_a_stale_store(processes, tmp_path):
    def member(rank):
        store = dist.FileStore(f"{tmp_path}/store", -1)
        for turn in range(6):
            time.sleep(0.03 * (turn % 3 == rank))
            dist.init_process_group("weft", store=store, rank=rank, world_size=3)
            dist.all_reduce(x := torch.ones(1))
            assert x == 3
            dist.destroy_process_group()

    processes(member, 3)


def test_work_advances_while_its_owner_does_something_else(group, transport):
    @group(2)
    def _(me):
        forgotten = dist.irecv(torch.zeros(1), 1 - me)
        dist.all_reduce(x := torch.ones(4_000_000), async_op=True)
        while not (x == 2).all():
            time.sleep(0.01)
        assert not forgotten.is_completed()
        dist.barrier()


def network():
    return nn.Sequential(
        nn.Linear(5, 31), nn.Tanh(), nn.Linear(31, 31), nn.Tanh(), nn.Linear(31, 1)
    )


def train(model, rows):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(4):
        optimizer.zero_grad()
        (model(values(step, 12, 5)[rows]) - 1).square().mean().backward()
        optimizer.step()


def test_ddp_trains_as_one_process_does(group, transport):
    @group(3)
    def _(me):
        for options in {}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}:
            model = network()
            alone = copy.deepcopy(model)
            if me:
                nn.init.zeros_(model[0].weight)
            train(
                DistributedDataParallel(model, bucket_cap_mb=0.001, **options), slice(me, None, 3)
            )
            train(alone, slice(None))
            close(model.state_dict(), alone.state_dict())


def test_a_bucket_is_reduced_during_the_backward_pass(group, transport):
    """The first layer's gradient is computed, with no call to the backend and with the GIL
    contended, until the last layer's bucket has arrived."""

    @group(2)
    def _(me):
        model = DistributedDataParallel(
            nn.Sequential(nn.Linear(5, 1000), nn.Linear(1000, 1000)), bucket_cap_mb=1
        )
        futures, seen = [], []

        def reduce_bucket(_, bucket):
            futures.append(default_hooks.allreduce_hook(None, bucket))
            return futures[-1]

        def compute(_):
            while not futures[0].done():
                torch.ones(64, 64) @ torch.ones(64, 64)
            seen.append(len(futures))

        model.register_comm_hook(None, reduce_bucket)
        for _ in range(2):  # until then, DDP has one bucket
            model(values(me, 2, 5)).sum().backward()
        futures.clear()
        model.module[0].weight.register_hook(compute)
        model(values(me, 2, 5)).sum().backward()
        assert (seen, len(futures)) == ([1], 2)


def test_a_callback_may_block_on_another_future(group, transport):
    @group(2)
    def _(me):
        def summed(x):
            time.sleep(0.02 * me)  # so that rank 0's is pending
            return dist.all_reduce(x, async_op=True).get_future()

        nested = summed(torch.ones(1)).then(lambda f: summed(f.value()[0]).wait()[0])
        assert nested.wait() == 4
        later = dist.irecv(torch.zeros(1), 1 - me).get_future()
        chained = summed(torch.ones(1)).then(lambda _: later.wait()[0]) if me == 0 else None
        if me == 1:
            summed(torch.ones(1)).wait()
            time.sleep(0.02)
        dist.send(torch.tensor([5.0]), 1 - me)
        assert (chained.wait() if chained else later.wait()[0]) == 5

        model = DistributedDataParallel(network())
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        train(model, slice(me, None, 2))
        dist.all_gather_object(each := [None] * 2, model.state_dict())
        same(*each)


def test_destroying_a_group_finishes_what_others_need(group, transport):
    @group(2)
    def _(me):
        x, y = torch.ones(2_000_000), torch.full((2_000_000,), 5.0 * me)
        if me == 1:
            dist.all_reduce(x, async_op=True)
            dist.isend(y, 0)
            dist.irecv(torch.zeros(1), 0)
            return
        time.sleep(0.2)
        dist.all_reduce(x)
        dist.recv(y, 1)
        assert (x[-1], y[-1]) == (2, 5)


def test_destroying_a_subgroup_ends_its_receives(group):
    @group(2)
    def _(me):
        pair = dist.new_group()
        work = dist.irecv(torch.zeros(1), 1 - me, pair)
        dist.destroy_process_group(pair)
        with pytest.raises(dist.DistBackendError, match="cancel"):
            work.wait(timedelta(seconds=20))
        dist.barrier()


@test_cuda.pytestmark
def test_device_tensors_follow_the_current_stream(group, monkeypatch):
    """A CPU build of PyTorch has no CUDA tensors or streams, so these play their parts."""

    class Tensor(test_cuda.Tensor):
        dtype, layout, device, is_cpu, is_cuda = torch.float32, torch.strided, 0, False, True
        is_neg = is_conj = staticmethod(lambda: False)
        is_contiguous = staticmethod(lambda: True)

        def data_ptr(self):
            return self.address

        def numel(self):
            return self.array.size

    @group(2)
    def _(me):
        gpu = test_cuda.Gpu()
        word = ctypes.c_uint32.from_address(gpu.make("cuMemHostAlloc", 4, 1))
        stream = gpu.stream()
        current = SimpleNamespace(synchronize=lambda: gpu.call("cuStreamSynchronize", stream))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: current)
        weft.torch.PLAIN_CLASSES.add(Tensor)
        groups = [dist.new_group(), dist.new_group()]
        x, y, ones = (Tensor(gpu, torch.full((4,), n).numpy()) for n in (0.0, 0.0, 1.0))

        def fill_late(*tensors):
            word.value = 0
            gpu.call("cuStreamWaitValue32_v2", stream, ctypes.addressof(word), 1, 0)
            for tensor in tensors:
                gpu.call("cuMemcpyAsync", tensor.address, ones.address, 16, stream)
            threading.Timer(0.05, setattr, (word, "value", 1)).start()

        for _ in range(2):  # a group's first call waits for the whole device anyway
            fill_late(x, y)
            for work in [groups[at].allreduce([(x, y)[at]]) for at in (me, 1 - me)]:
                work.wait()
            assert x.read() == y.read() == [2] * 4
        fill_late(x)
        for work in groups[0].send([x], 1 - me, 0), groups[0].recv([y], 1 - me, 0):
            work.wait()
        assert y.read() == [1] * 4


def test_a_forked_child_exits_and_leaves_pending_work_alone(group, transport):
    @group(2)
    def _(me):
        work = dist.irecv(x := torch.zeros(1), 1 - me)
        if not (child := os.fork()):
            signal.alarm(5)
            with pytest.raises(weft.ClosedError, match="forked"):
                dist.barrier()
            weft.torch.shut_all_down()
            dist.destroy_process_group()
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        dist.barrier()
        dist.send(torch.ones(1), 1 - me)
        assert work.wait()
        assert x == 1


def test_fsdp2_trains_and_its_checkpoint_loads(group, tmp_path):
    def sharded(model, mesh):
        for layer in model[::2]:
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    @group(3)
    def _(me):
        mesh = init_device_mesh("cpu", (3,))
        alone = network()
        model = sharded(copy.deepcopy(alone), mesh)
        train(model, slice(me, None, 3))
        train(alone, slice(None))
        checkpoint.save(model.state_dict(), checkpoint_id=tmp_path / "saved")
        for fresh in sharded(network(), mesh).state_dict(), network().state_dict():
            checkpoint.load(fresh, checkpoint_id=tmp_path / "saved")
            whole = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in fresh.items()}
            close(whole, alone.state_dict())


def test_dtensor_and_functional_collectives(group):
    @group(4)
    def _(me):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
        a, b = values(1, 6, 8), values(2, 8, 5)
        product = distribute_tensor(a, mesh, [Shard(0), Shard(1)]) @ distribute_tensor(
            b, mesh, [Replicate(), Shard(0)]
        )
        same(product.full_tensor(), a @ b)
        same(product.redistribute(mesh, [Shard(1), Shard(0)]).full_tensor(), a @ b)
        partial = DTensor.from_local(a, mesh["rows"], [Partial()])
        same(partial.redistribute(placements=[Shard(0)]).full_tensor(), 2 * a)
        world = dist.group.WORLD
        same([x + 0 for x in functional.all_reduce_coalesced([a, b], "sum", world)], [4 * a, 4 * b])
        x = functional.all_to_all_single(torch.full((4,), me), None, None, world)
        dist.all_reduce(x)
        same(x + 0, 4 * torch.arange(4))


@pytest.mark.parametrize("run", [blocking, waited, by_future, "ddp", "recv"])
def test_a_dead_rank_is_named_within_a_second(group, transport, run, tmp_path):
    @group(3, dying=[2])
    def _(me):
        model = DistributedDataParallel(network())
        train(model, slice(None))
        dist.barrier()
        if me == 2:
            time.sleep(0.2)
            (tmp_path / "death").write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
        calls = {
            "ddp": lambda: train(model, slice(None)),
            "recv": lambda: dist.recv(torch.ones(1), 2),
        }
        with pytest.raises(RuntimeError, match="rank 2"):
            calls[run]() if run in calls else run(dist.all_reduce, torch.ones(9))
        assert time.monotonic() - float((tmp_path / "death").read_text()) < 1


@pytest.mark.parametrize("count", [5, 500_000])
def test_a_mismatched_shape_is_named_within_a_second(group, transport, count):
    @group(3)
    def _(me):
        dist.barrier()
        start = time.monotonic()
        with pytest.raises(dist.DistBackendError, match=r"rank 1.*disagree on the count"):
            dist.all_reduce(torch.ones(count if me == 1 else 4))
        assert time.monotonic() - start < 1


def test_a_call_that_raises_at_one_rank_fails_the_group(group):
    @group(2)
    def _(me):
        for call in [
            lambda pair: dist.all_reduce(torch.eye(2).to_sparse(), group=pair),
            lambda pair: dist.all_gather([torch.ones(1)], torch.ones(1), group=pair),
            lambda pair: dist.all_gather_into_tensor(torch.ones(3), torch.ones(2), group=pair),
        ]:
            pair = dist.new_group()
            if me == 1:
                with pytest.raises((TypeError, ValueError)):
                    call(pair)
            with pytest.raises(dist.DistBackendError, match="rank 1 could not begin a call"):
                dist.all_reduce(torch.ones(2), group=pair)
        dist.barrier()


def test_timeouts(group):
    @group(2)
    def _(me):
        hasty = dist.new_group(timeout=timedelta(seconds=2))
        if me == 0:
            work = dist.irecv(x := torch.zeros(1), 1)
            with pytest.raises(dist.DistBackendError, match="from rank 1"):
                work.wait(timedelta(milliseconds=20))
            with pytest.raises(dist.DistBackendError, match="waited for rank 1") as caught:
                dist.barrier(hasty)
            assert isinstance(caught.value.__cause__, weft.DeadlineError)
        dist.barrier()
        if me == 0:
            assert work.wait()
            assert x == 1
        else:
            dist.send(torch.ones(1), 0)
        dist.barrier()
