"""Over means over: closing and cancelling under running transfers, with the memory refilled."""

import time
from collections import deque

import pytest

import tensorweir as tw
from harness import (
    BACKLOG_BYTES,
    BULK,
    MAPPED,
    PATIENCE_S,
    RING,
    TCP,
    backlog,
    eventually,
    failure,
    failures,
    filled,
    held,
    here,
    promptly,
    read,
    receive,
)

OLD, NEW = 1, 2
each_closable = pytest.mark.parametrize("closed", ["region", "grant"])


def start_writes(handle):
    here.engine.connect(handle)
    here.transfers = backlog(here.engine.write, handle, filled(BACKLOG_BYTES, OLD))


def read_until_refused(handle):
    """Keeps reads running. Returns the errors, and the values that successful reads gave."""

    def start(local):
        return here.engine.read(handle, local), local

    running = deque(start(filled(handle.nbytes)) for _ in range(4))
    here.engine.notify(handle, b"running").wait()
    errors, values = set(), set()
    while running:
        transfer, local = running.popleft()
        if error := failure(transfer):
            errors.add(type(error))
        else:
            values.update(local[::-4093].tolist())
            running.append(start(local))
    return errors, values


@each_closable
@pytest.mark.every_rdma_way
def test_no_write_lands_after_close(engine, caller, way, closed):
    for _ in range(3):
        tensor = way.place(filled(BACKLOG_BYTES))
        region = engine.register(tensor, writable=True)
        access = region if closed == "region" else region.grant(writable=True)
        caller(start_writes, access.handle)
        eventually(tensor.any)
        access.close()
        tensor[:] = NEW
        assert caller(lambda: failures(here.transfers)) == {tw.AccessError}
        assert (tensor == NEW).all()


@pytest.mark.every_rdma_way
def test_no_write_lands_after_the_engine_closes(engine, caller, way):
    tensor = way.place(filled(BACKLOG_BYTES))
    caller(start_writes, engine.register(tensor, writable=True).handle)
    eventually(tensor.any)
    engine.close()
    tensor[:] = NEW
    assert caller(lambda: failures(here.transfers)) == {tw.PeerLostError}
    assert (tensor == NEW).all()


@each_closable
@pytest.mark.parametrize("stopped", [False, True], ids=["running", "stopped"])
def test_no_read_succeeds_with_bytes_from_after_close(engine, caller, way, closed, stopped):
    for delay_ms in range(12):
        tensor = way.place(filled(4 * BULK, OLD))
        region = engine.register(tensor)
        access = region if closed == "region" else region.grant()
        caller.start(read_until_refused, access.handle)
        assert engine.notifications(PATIENCE_S)
        time.sleep(delay_ms / 1000)
        if stopped:
            caller.stop()
        with promptly():
            access.close()
        tensor[:] = NEW
        caller.resume()
        errors, values = caller.result()
        assert errors == {tw.AccessError}
        assert values <= {OLD}


@pytest.mark.parametrize("verb", ["read", "write"])
@pytest.mark.every_rdma_way
def test_closing_a_grant_aborts_its_transfers_and_no_others(engine, owner, verb):
    owner.share(filled(BACKLOG_BYTES, OLD))
    other, handle, local = owner.grant(), owner.grant(writable=True), filled(BACKLOG_BYTES)
    engine.connect(handle)
    aborted = backlog(getattr(engine, verb), handle, filled(BACKLOG_BYTES, OLD))
    bystander = engine.read(other, local)
    owner(lambda: here.grant.close())
    assert failures(aborted) == {tw.AccessError}
    bystander.wait()
    assert (local == OLD).all()


def test_closing_a_local_region_ends_the_reads_into_it(engine, owner):
    handle, local = owner.share(filled(BACKLOG_BYTES, OLD)), filled(BACKLOG_BYTES)
    region = engine.register(local)
    transfers = backlog(engine.read, handle, region)
    eventually(local.any)
    region.close()
    local[:] = NEW
    assert all(transfer.done() for transfer in transfers)
    assert failures(transfers) == {tw.AccessError}
    assert (read(engine, handle) == OLD).all()
    assert (local == NEW).all()


def assert_cancelled_half_way_thrice(attempt):
    """A transfer may finish before it is cancelled, so this tries until it has not."""
    for _ in range(3):
        assert any(isinstance(attempt(), tw.CancelledError) for _ in range(50))


@pytest.mark.every_rdma_way
def test_a_cancelled_read_touches_its_destination_no_more(engine, owner):
    handle, local = owner.share(filled(64 * BULK, OLD)), filled(64 * BULK, NEW)

    def attempt():
        transfer = engine.read(handle, local)
        while local[0] == NEW and not transfer.done():
            pass
        transfer.cancel()
        local[:] = NEW
        engine.notify(handle, b"answered after every request before it").wait()
        assert local.min() == NEW
        return failure(transfer)

    assert_cancelled_half_way_thrice(attempt)


@pytest.mark.every_rdma_way
def test_a_cancelled_write_neither_reads_its_source_nor_lands_any_more(engine, caller, way):
    tensor = way.place(filled(64 * BULK))
    handle = engine.register(tensor, writable=True).handle

    def start():
        here.source = filled(64 * BULK, OLD)
        here.transfer = here.engine.write(handle, here.source, notify=b"done")

    def attempt():
        caller(start)
        while tensor[0] != OLD:
            pass
        caller(lambda: here.transfer.cancel())
        tensor[:] = NEW
        caller(lambda: here.source.fill(0))
        caller(lambda: here.engine.notify(handle, b"last").wait())
        error = caller(lambda: failure(here.transfer))
        assert error is None or not error.may_still_land
        assert tensor.min() == NEW
        expected = [b"last"] if error else [b"done", b"last"]
        assert [note.payload for note in receive(engine, len(expected))] == expected
        return error

    assert_cancelled_half_way_thrice(attempt)


@pytest.mark.parametrize("way", [RING, TCP], ids=["ring", "tcp"])
def test_a_stopped_writer_that_has_no_mapping_cannot_hold_up_close(engine, caller):
    tensor = filled(BACKLOG_BYTES)
    region = engine.register(tensor, writable=True)
    caller(start_writes, region.handle)
    eventually(tensor.any)
    caller.stop()
    with promptly():
        region.close()
    tensor[:] = NEW
    caller.resume()
    assert caller(lambda: failures(here.transfers)) == {tw.AccessError}
    assert (tensor == NEW).all()


def close_under_a_stopped_writer(engine, caller, name):
    """Returns close's error, or None if the writer happened to stop between two chunks."""
    tensor = tw.zeros(BACKLOG_BYTES, "uint8", name=name)
    region = engine.register(tensor, writable=True, name=name)
    caller(start_writes, region.handle)
    eventually(tensor.any)
    caller.stop()
    try:
        region.close()
    except tw.Error as error:
        return error.with_traceback(None)
    caller.resume()
    return None


@pytest.mark.parametrize("way", [MAPPED], ids=["mapped"])
@pytest.mark.parametrize("ending", ["resume", "kill"])
def test_a_writer_stopped_in_a_mapping_is_named_and_its_target_not_reused(caller, ending):
    name = f"target until {ending}"
    with tw.Engine(timeout=1) as engine:
        error = eventually(lambda: close_under_a_stopped_writer(engine, caller, name))
        assert isinstance(error, tw.PeerSilentError)
        assert error.may_still_land
        assert f'"{name}"' in str(error)
        assert f"pid {caller.pid}) is stopped" in str(error)

        for _ in range(2):
            with pytest.raises(tw.PeerSilentError):
                engine.close()
        tw.trim()
        assert held(name) == BACKLOG_BYTES
        successor = tw.zeros(BACKLOG_BYTES, "uint8")
        getattr(caller, ending)()
        eventually(lambda: held(name) == 0)
        assert not successor.any()
