"""Timeouts, Ctrl-C, the GIL, asyncio, and transfers that nobody waits for.

A transfer to a stopped owner, through a handle that was not opened before, stalls on every way.
"""

import asyncio
import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorweir as tw
from harness import BULK, MIB, PATIENCE_S, eventually, filled, here, noise, promptly, read, warnings


@pytest.fixture
def stalled(owner):
    """A handle to 1 MiB of ones, whose owner is stopped."""
    handle = owner.share(filled(MIB, 1))
    owner.stop()
    return handle


def assert_untouched_after_resuming(engine, owner, handle, local):
    owner.resume()
    assert read(engine, handle).all()
    assert not local.any()
    assert owner.payloads() == []


def test_a_timeout_cancels_the_transfer(engine, owner, stalled):
    local = filled(MIB)
    transfer, start = engine.read(stalled, local, notify=b"never"), time.monotonic()
    assert (transfer.done(), transfer.path) == (False, None)
    with promptly(), pytest.raises(TimeoutError, match="timed out") as raised:
        transfer.wait(timeout=0.2)
    assert time.monotonic() - start >= 0.2
    assert isinstance(raised.value, tw.TimeoutError)
    assert transfer.done()
    assert_untouched_after_resuming(engine, owner, stalled, local)


def test_cancel_ends_a_stalled_transfer_for_good(engine, owner, stalled):
    local = filled(MIB)
    transfer = engine.read(stalled, local, notify=b"never")
    with promptly():
        transfer.cancel()
    assert transfer.done()
    assert_untouched_after_resuming(engine, owner, stalled, local)
    with pytest.raises(tw.CancelledError):
        transfer.wait()


def test_cancelling_a_transfer_that_has_finished_leaves_it_a_success(engine, owner):
    local = filled(MIB)
    transfer = engine.read(owner.share(filled(MIB, 1)), local)
    eventually(transfer.done)
    transfer.cancel()
    transfer.wait()
    assert local.all()


def test_ctrl_c_interrupts_every_wait_and_cancels_the_transfer(caller, stalled):
    def interrupt_each_wait():
        engine = here.engine
        transfer = here.transfer = engine.read(stalled, filled(MIB))
        waits = transfer.wait, engine.notifications, engine.lost_peers
        interrupted = 0
        for wait in (*waits, lambda: engine.connect(stalled)):
            try:
                # The timer's thread runs only if the wait releases the GIL.
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                wait()
            except KeyboardInterrupt:
                interrupted += 1
        return interrupted, transfer.done()

    with promptly():
        assert caller(interrupt_each_wait) == (4, True)
    with pytest.raises(tw.CancelledError):
        caller(lambda: here.transfer.wait())


def test_other_threads_run_while_one_waits(engine, owner, stalled):
    local = filled(MIB)
    transfer = engine.read(stalled, local)
    threading.Timer(0.1, owner.resume).start()
    transfer.wait(PATIENCE_S)
    assert local.all()


def test_closing_an_engine_wakes_its_waiters(engine, stalled):
    transfer = engine.read(stalled, filled(MIB))
    with ThreadPoolExecutor() as threads, promptly():
        waits = [threads.submit(wait, 10) for wait in (transfer.wait, engine.notifications)]
        time.sleep(0.1)
        engine.close()
        assert [type(wait.exception()) for wait in waits] == [tw.CancelledError, tw.AccessError]


def test_a_dropped_transfer_runs_on(engine, owner, stalled):
    engine.write(stalled, filled(MIB, 2), notify=b"landed")
    owner.resume()
    assert owner.payloads(1) == [b"landed"]
    assert (owner.contents() == 2).all()


def test_only_a_failure_that_nobody_saw_is_logged(owner, caller, stalled):
    def start():
        here.engine.read(stalled, filled(MIB)).cancel()
        here.engine.read(stalled, filled(MIB))
        here.seen = here.engine.read(stalled, filled(MIB))

    caller(start)
    owner.kill()
    with pytest.raises(tw.PeerLostError):
        caller(lambda: here.seen.wait())
    caller(lambda: delattr(here, "seen"))
    (warning,) = eventually(lambda: caller(warnings))
    assert "nobody waited for" in warning
    assert f"pid {owner.pid}" in warning


def test_many_transfers_can_be_awaited_together_in_one_loop_after_another(engine, owner):
    data = [noise(size, size) for size in (1, 1000, BULK, 4 * BULK) * 8]
    handle = owner.share(data)

    async def fetch():
        local = [np.zeros_like(tensor) for tensor in data]
        await asyncio.gather(*map(engine.read, handle, local))
        return local

    for _ in range(2):
        np.testing.assert_equal(asyncio.run(fetch()), data)


def test_await_leaves_the_loop_running_and_raises_a_failure(engine, owner, stalled):
    async def main():
        asyncio.get_running_loop().call_later(0.05, owner.kill)
        await engine.read(stalled, filled(MIB))

    with promptly(), pytest.raises(tw.PeerLostError):
        asyncio.run(main())


def test_cancelling_a_task_cancels_its_transfer(engine, owner, stalled):
    local = filled(MIB)
    transfer = engine.read(stalled, local, notify=b"never")
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(transfer, 0.05))
    assert transfer.done()
    with pytest.raises(tw.CancelledError):
        transfer.wait()
    assert_untouched_after_resuming(engine, owner, stalled, local)


def test_notifications_can_be_awaited_and_none_is_lost_to_a_timeout(engine, caller):
    handle, payloads = engine.register(filled(1)).handle, [bytes([n]) for n in range(200)]

    def send():
        for payload in payloads:
            here.engine.notify(handle, payload).wait()
            time.sleep(0.001)

    async def receive():
        assert await engine.notifications_async(timeout=0.01) == []
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.notifications_async(), 0.01)
        caller.start(send)
        notes = await engine.notifications_async()
        while len(notes) < len(payloads):
            notes += await engine.notifications_async(timeout=0.001)
        return [note.payload for note in notes]

    assert asyncio.run(asyncio.wait_for(receive(), PATIENCE_S)) == payloads
    caller.result()


@pytest.mark.parametrize(("timeout", "error"), [(-0.1, ValueError), ("soon", TypeError)])
def test_a_wait_that_refuses_its_timeout_still_ends_the_transfer(
    engine, owner, stalled, timeout, error
):
    local = filled(MIB)
    transfer = engine.read(stalled, local)
    with pytest.raises(error):
        transfer.wait(timeout)
    assert transfer.done()
    assert_untouched_after_resuming(engine, owner, stalled, local)


def test_event_loops_that_gave_up_on_notifications_leave_no_descriptors(child):
    def growth():
        engine = tw.Engine()
        counts = []
        for _ in range(3):
            for _ in range(50):
                assert asyncio.run(engine.notifications_async(0)) == []
            gc.collect()
            counts.append(len(os.listdir("/proc/self/fd")))
        return counts[-1] - counts[0]

    assert child(growth) == 0
