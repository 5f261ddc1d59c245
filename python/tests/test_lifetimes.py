"""Buffers, signals, threads, and closing in any order."""

import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import weft


def test_a_buffer_lives_as_long_as_its_op_and_no_longer(me):
    data = np.arange(100_000)
    alive = weakref.ref(data)
    me.isend(data)
    del data
    gc.collect()
    assert alive() is not None
    me.recv(got := np.zeros(100_000, int))
    assert (got == np.arange(100_000)).all()
    while me.worker.progress():
        pass
    assert alive() is None


def test_a_pending_buffer_cannot_be_resized(me):
    op = me.irecv(data := bytearray(4))
    with pytest.raises(BufferError):
        data.clear()
    assert not op.done(0.01)
    op.cancel()
    for _ in range(2):
        with pytest.raises(weft.CancelledError):
            op.wait()
    data.clear()


def test_calls_leak_no_references(world, me):
    data = np.zeros(8)
    spoilt = world.duplicate()

    def calls():
        world.allreduce(data)
        world.allgather(data[::2], data[1::2])
        me.isend([data])
        world.recv(data)
        me.irecv(data, 5).cancel()
        with pytest.raises(ValueError, match="elements"):
            spoilt.allgather(data, data[1:])

    calls()
    gc.collect()
    references, blocks = sys.getrefcount(data), sys.getallocatedblocks()
    for _ in range(3000):
        calls()
    gc.collect()
    assert sys.getrefcount(data) == references
    assert sys.getallocatedblocks() < blocks + 500


def interrupted(call):
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        call()


def test_ctrl_c_cancels_a_call_but_not_an_op(ranks):
    @ranks(1)
    def _(world):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        op = world.irecv(second := bytearray(1), tag=2)
        interrupted(lambda: world.recv(bytearray(1)))
        interrupted(op.wait)
        world.send(b"1", 0)
        world.send(b"2", 0, 2)
        assert world.recv(bytearray(1), timeout=5).length == op.wait().length == 1
        assert second == b"2"


def test_ctrl_c_just_before_the_end_does_not_spoil_the_result(ranks):
    @ranks(1)
    def _(world):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        op = world.irecv(bytearray(1))

        def interrupt_and_send():
            os.kill(os.getpid(), signal.SIGINT)
            world.send(b"x", 0)

        threading.Timer(0.11, interrupt_and_send).start()
        with pytest.raises(KeyboardInterrupt):
            op.wait()
        assert op.wait().length == 1


def test_ctrl_c_interrupts_joining(ranks, port):
    @ranks(1)
    def _(world):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        settings = {"WEFT_RANK": 0, "WEFT_SIZE": 2, "WEFT_MEET": f"127.0.0.1:{port}"}
        interrupted(lambda: weft.join(settings))


@pytest.mark.parametrize("progress_thread", [False, True])
def test_threads_share_a_worker(ranks, transport, progress_thread):
    @ranks(2, progress_thread=progress_thread)
    def _(world):
        def talk(tag, team):
            for turn in range(60):
                count = 30_000 if turn % 10 == 0 else 3
                send = world.isend(np.full(count, turn), 1 - world.rank, tag)
                world.recv(got := np.zeros(count, int), tag=tag)
                send.wait()
                assert (team.allreduce(got) == 2 * turn).all()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(talk, range(4), [world.duplicate() for _ in range(4)]))


def test_closing_ends_the_waits_of_other_threads(world):
    op = world.irecv(bytearray(1))
    with ThreadPoolExecutor(3) as pool:
        waits = [pool.submit(op.wait) for _ in range(3)]
        time.sleep(0.05)
        world.close()
        assert all(isinstance(wait.exception(), weft.ClosedError) for wait in waits)


def test_objects_close_in_any_order():
    for order in itertools.permutations(range(5)):
        world = weft.join()
        worker, team, peer = world.worker, world.duplicate(), world.peer(0)
        listener = worker.listen("127.0.0.1")
        ended, pending = worker.irecv(bytearray(1)), peer.irecv(bytearray(1), 1)
        peer.send(b"x")
        for index in order * 2:
            [world, worker, team, peer, listener][index].close()
        for call in world.barrier, team.barrier, peer.flush, listener.request, pending.wait:
            with pytest.raises(weft.ClosedError):
                call()
        assert ended.done()


def test_a_source_outlives_the_closing_of_its_peer():
    with weft.Worker(progress_thread=True) as a, weft.Worker(progress_thread=True) as b:
        op = b.irecv(bytearray(1))
        a.peer(b.address).send(b"x", until="matched")
        while not op.ended:
            time.sleep(0.001)
        b.peer(a.address).close()
        with pytest.raises(weft.ClosedError):
            op.wait().source.send(b"y")


def test_exit_needs_no_closing():
    program = """if True:
        import threading, time, weft
        world = weft.join()
        op = world.irecv(bytearray(1))
        view = world.worker.allocate(8).memory
        threading.Thread(target=world.recv, args=[bytearray(1)], daemon=True).start()
        time.sleep(0.05)"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=20)
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_forked_child_cannot_use_or_harm_what_it_inherits(ranks, transport):
    @ranks(2)
    def _(world):
        world.allreduce(np.ones(1))
        op, region = world.irecv(got := bytearray(1), 1 - world.rank), world.worker.allocate(8)
        send = world.isend(np.ones(1_000_000), 1 - world.rank, 1)
        if not (child := os.fork()):
            signal.alarm(5)
            for call in world.ibarrier, op.done, world.worker.progress, lambda: region.memory:
                with pytest.raises(weft.ClosedError, match="forked"):
                    call()
            op.cancel()
            send.cancel()
            world.close()
            with weft.Worker() as own:
                own.peer(own.address).send_object(7)
                os._exit(own.recv_object())
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        world.barrier()
        world.send(b"x", 1 - world.rank)
        assert (op.wait().length, got) == (1, b"x")
        world.recv(large := np.zeros(1_000_000), tag=1, timeout=20)
        send.wait()
        assert large.all()
