"""CUDA tensors through DLPack: on the stand-in for the driver, or with TEST_GPU set on a GPU."""

import ctypes
import os
import pathlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import weft

BUILD = pathlib.Path(os.environ.get("BUILD") or pathlib.Path(__file__).parents[2] / "build")
DRIVER = "libcuda.so.1" if os.environ.get("TEST_GPU") else BUILD / "tests/gpu/standin/libcuda.so.1"
LEGACY = 1

pytestmark = pytest.mark.skipif(
    isinstance(DRIVER, pathlib.Path) and not DRIVER.exists(), reason="the stand-in is not built"
)


class Gpu:
    """Start it inside a rank: it does not survive a fork."""

    def __init__(self):
        self.driver = ctypes.CDLL(str(DRIVER))
        self.call("cuInit", 0)
        device = self.make("cuDeviceGet", 0) or 0
        self.call("cuCtxSetCurrent", self.make("cuDevicePrimaryCtxRetain", device))
        self.own = self.stream()

    def call(self, name, *args):
        args = [ctypes.c_void_p(arg) if isinstance(arg, int) else arg for arg in args]
        assert getattr(self.driver, name)(*args) == 0, name

    def make(self, name, *args):
        made = ctypes.c_void_p()
        self.call(name, ctypes.byref(made), *args)
        return made.value

    def stream(self):
        return self.make("cuStreamCreateWithPriority", 1, 0)

    def copy(self, to, source, size):
        self.call("cuMemcpyAsync", to, source, size, self.own)
        self.call("cuStreamSynchronize", self.own)


class Tensor:
    """A NumPy view's shape and strides, over a copy of its base on the device."""

    def __init__(self, gpu, array, view=lambda whole: whole):
        self.gpu, self.array, self.view = gpu, array, view(array)
        self.address = gpu.make("cuMemAlloc_v2", array.nbytes)
        self.streams = []
        gpu.copy(self.address, array.ctypes.data, array.nbytes)

    def read(self):
        self.gpu.copy(self.array.ctypes.data, self.address, self.array.nbytes)
        return self.view.tolist()

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        capsule = self.view.__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_uint64.from_address(tensor).value += self.address - self.array.ctypes.data
        ctypes.c_int32.from_address(tensor + 8).value = 2
        return capsule


def test_collectives_and_messages_take_device_tensors(ranks, transport):
    @ranks(2)
    def _(world):
        gpu, other = Gpu(), world.peer(1 - world.rank)
        for _ in range(2):
            x = Tensor(gpu, np.arange(6, dtype=np.float32) + world.rank)
            world.allreduce(x)
            assert x.read() == [1, 3, 5, 7, 9, 11]
            assert x.streams[-1] == LEGACY
        gathered = np.zeros(12, dtype=np.float32)
        world.allgather(x, gathered)
        assert gathered.tolist() == 2 * x.read()

        columns = Tensor(gpu, np.zeros(12, dtype=np.float32), lambda whole: whole[1::2])
        receive = other.irecv(weft.OnStream(columns, None))
        other.send(x)
        receive.wait()
        assert columns.read() == x.read()
        assert columns.streams[-1] == -1
        assert not columns.array[::2].any()

        grid = np.zeros(20, dtype=np.float32)
        inside = Tensor(gpu, grid, lambda whole: whole.reshape(4, 5)[1:3, ::2])
        receive = other.irecv(weft.OnStream(inside, None))
        other.send(x)
        receive.wait()
        assert inside.read() == [[1, 3, 5], [7, 9, 11]]
        assert np.count_nonzero(grid) == 6


def test_a_call_synchronizes_the_tensors_stream_and_holds_nothing_back(ranks):
    @ranks(1)
    def _(world):
        gpu, me = Gpu(), world.peer(0)
        ones = Tensor(gpu, np.ones(4, dtype=np.int32))
        word = ctypes.c_uint32.from_address(gpu.make("cuMemHostAlloc", 4, 1))
        for stream in LEGACY, gpu.stream():
            x, y = (Tensor(gpu, np.zeros(4, dtype=np.int32)) for _ in range(2))
            given = [t if stream == LEGACY else weft.OnStream(t, stream) for t in (x, y)]
            receive = me.irecv(given[1])
            gpu.call("cuStreamSynchronize", stream)  # a held stream would hang here
            word.value = 0
            gpu.call("cuStreamWaitValue32_v2", stream, ctypes.addressof(word), 1, 0)
            gpu.call("cuMemcpyAsync", x.address, ones.address, 16, stream)
            threading.Timer(0.05, setattr, (word, "value", 1)).start()
            with ThreadPoolExecutor() as threads:  # whose threads have no current context
                threads.submit(me.send, given[0]).result()
            receive.wait()
            assert y.read() == [1] * 4


def test_a_call_that_holds_a_stream_runs_between_its_earlier_and_later_work(ranks):
    @ranks(2)
    def _(world):
        gpu = Gpu()
        x, source = (
            Tensor(gpu, np.zeros(4, dtype=np.int32)),
            Tensor(gpu, np.ones(4, dtype=np.int32)),
        )
        word = ctypes.c_uint32.from_address(gpu.make("cuMemHostAlloc", 4, 1))
        world.allreduce(x)
        for stream in LEGACY, gpu.stream():
            word.value = 0
            gpu.call("cuStreamWaitValue32_v2", stream, ctypes.addressof(word), 1, 0)
            gpu.call("cuMemcpyAsync", x.address, source.address, 16, stream)
            op = world.iallreduce(weft.OnStream(x, stream, hold=True))
            gpu.call("cuMemcpyAsync", source.address, x.address, 16, stream)
            assert x.streams[-1] == stream
            assert not op.done(0.02)
            word.value = 1
            time.sleep(0.01)
            op.wait()
            gpu.call("cuStreamSynchronize", stream)
        assert source.read() == [4, 4, 4, 4]


def test_other_threads_run_while_a_call_waits_for_the_device(ranks):
    @ranks(2)
    def _(world):
        gpu = Gpu()
        x = Tensor(gpu, np.ones(4, dtype=np.int32))
        word = ctypes.c_uint32.from_address(gpu.make("cuMemHostAlloc", 4, 1))
        for call in (
            world.allreduce,
            lambda x: world.allreduce(weft.OnStream(x, LEGACY, hold=True)),
            lambda x: world.worker.expose(x).close(),
        ):
            word.value = 0
            gpu.call("cuStreamWaitValue32_v2", LEGACY, ctypes.addressof(word), 1, 0)
            threading.Timer(0.05, setattr, (word, "value", 1)).start()
            call(x)
            gpu.call("cuStreamSynchronize", LEGACY)
        assert x.read() == [4] * 4


def test_what_only_the_host_could_pack_is_refused(ranks):
    @ranks(1)
    def _(world):
        gpu = Gpu()
        with pytest.raises(ValueError, match="contiguous"):
            world.allreduce(Tensor(gpu, np.zeros(8), lambda whole: whole[::2]))
