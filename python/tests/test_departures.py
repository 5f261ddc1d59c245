"""Processes that end: what they had sent, what they owned, and what a server keeps of them."""

import ctypes
import gc
import itertools
import multiprocessing
import os
import signal
import time
import weakref
from contextlib import suppress

import numpy as np
import pytest

import weft

FORK = multiprocessing.get_context("fork")


def heap():
    """The bytes that malloc has handed out: `hblkhd` and `uordblks` of mallinfo2."""

    class Info(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    counts = mallinfo().counts
    return counts[4] + counts[7]


@pytest.mark.parametrize("end", [os._exit, lambda _: None], ids=["_exit", "multiprocessing"])
@pytest.mark.parametrize("size", [8, 30000, 1 << 20])
def test_what_a_child_sent_before_it_ended_arrives(transport, end, size):
    def child(address):
        child.parent = parent = weft.Worker().peer(address)  # nothing closes it
        for number in range(50):
            parent.send(bytes([number]) * size)
        parent.send_object("last")
        end(0)

    with weft.Worker() as worker:
        process = FORK.Process(target=child, args=[worker.address])
        process.start()
        for number in range(50):
            worker.recv(got := bytearray(size), timeout=20)
            assert got == bytes([number]) * size
            if size == 8 and number == 0:
                process.join(20)
        process.join(0.2)
        assert worker.recv_object(timeout=20) == "last"
        process.join(20)
        assert process.exitcode == 0


@pytest.mark.parametrize("access", ["put", "flush", "get", "atomic", "batch"])
def test_accesses_to_the_allocated_region_of_a_dead_process_fail(ranks, transport, access):
    @ranks(2, dying=[1])
    def _(world):
        region = world.worker.allocate(4096)
        key, pid = world.broadcast_object((region.key, os.getpid()), 1)
        if world.rank == 1:
            world.recv(bytearray(1))
        owner, word = world.peer(1), np.ones(1, np.uint64)
        batch = weft.Batch(word, key, [(0, 0, 8)])
        call = {
            "put": lambda: owner.put(word, key),
            "flush": lambda: (owner.put(word, key, delivered=True), owner.flush()),
            "get": lambda: owner.get(word, key),
            "atomic": lambda: owner.atomic("add", word, key),
            "batch": lambda: owner.get_batch(batch),
        }[access]
        call()
        owner.flush()
        os.kill(pid, signal.SIGKILL)
        deadline = time.monotonic() + 5
        with suppress(weft.PeerLostError):
            while time.monotonic() < deadline:
                call()
        with pytest.raises(weft.PeerLostError):
            call()


def visit(port, keyless):
    for number in itertools.count():
        with weft.Worker({"WEFT_KEY": "not the server's key"} if keyless else None) as client:
            server, _ = client.connect("127.0.0.1", port, keyless=keyless)
            server.send_object(number)
            server.recv_object()


@pytest.mark.parametrize("keyless", [False, True], ids=["keyed", "keyless"])
@pytest.mark.parametrize("watch", [False, True], ids=["unwatched", "watched"])
def test_a_server_keeps_nothing_for_clients_that_have_gone(transport, watch, keyless):
    if keyless and transport == "shm":
        pytest.skip("a client without the key always uses TCP")
    with weft.Worker() as worker, worker.listen("127.0.0.1", keyless=keyless) as listener:
        clients = FORK.Process(target=visit, args=[listener.port, keyless], daemon=True)
        clients.start()

        def serve(count):
            for _ in range(count):
                client = listener.request(timeout=20).accept()
                if watch:
                    client.iwatch()
                client.send_object(worker.recv_object(timeout=20))
            return weakref.ref(client)

        try:
            first = serve(100)
            before = heap(), len(gc.get_objects()), len(os.listdir("/proc/self/fd"))
            serve(600)
            after = heap(), len(gc.get_objects()), len(os.listdir("/proc/self/fd"))
        finally:
            clients.kill()
            clients.join()
        assert first() is None
        assert (np.subtract(after, before) < [100 << 10, 100, 10]).all(), (before, after)


def test_the_source_of_a_receive_can_be_asked_for_long_after_it_has_gone(transport):
    with weft.Worker(progress_thread=True) as server:
        receives = [server.irecv(bytearray(1), tag) for tag in range(20)]
        for tag in range(20):
            with weft.Worker() as client:
                client.peer(server.address).send(b"x", tag, until="matched")
        time.sleep(0.1)
        sources = [receive.wait().source for receive in receives]
        assert len(set(sources)) == 20
        for source in sources:
            with pytest.raises(weft.PeerClosedError):
                source.watch(timeout=20)


def test_a_peer_that_is_dropped_keeps_its_connection_and_its_sends(transport):
    with weft.Worker(progress_thread=True) as a, weft.Worker() as b:
        for size in 1 << 20, 1:
            a.peer(b.address).isend(b"x" * size)
        assert [b.recv(bytearray(1 << 20), timeout=20).length for _ in range(2)] == [1 << 20, 1]
        assert a.peer(b.address).transport == transport
