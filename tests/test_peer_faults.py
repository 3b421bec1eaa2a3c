"""Peers that die, stop or restart."""

import os
import time

import pytest

import tensorweir as tw
from harness import (
    BACKLOG_BYTES,
    KIB,
    MIB,
    PATIENCE_S,
    RING,
    TCP,
    backlog,
    eventually,
    failure,
    failures,
    filled,
    here,
    ledger,
    promptly,
    read,
    spare_descriptors,
)

each_verb = pytest.mark.parametrize("verb", ["read", "write"])
with_and_without_children = pytest.mark.parametrize("forks", [False, True], ids=["alone", "forked"])
served_ways = pytest.mark.parametrize("way", [RING, TCP], ids=["ring", "tcp"])


def fork_a_sleeper():
    if os.fork() == 0:
        time.sleep(2 * PATIENCE_S)
        os._exit(0)


def start_backlog(verb, handle):
    here.engine.connect(handle)
    here.transfers = backlog(getattr(here.engine, verb), handle, filled(BACKLOG_BYTES, 1))


@each_verb
@with_and_without_children
@pytest.mark.every_rdma_way
def test_a_killed_owner_fails_its_transfers_and_no_others(engine, owner, spawn, way, verb, forks):
    other = spawn().open_engine(way).share(filled(BACKLOG_BYTES, 1))
    handle, local = owner.share(filled(BACKLOG_BYTES)), filled(BACKLOG_BYTES)
    engine.connect(handle)
    if forks:
        owner(fork_a_sleeper)
    doomed = backlog(getattr(engine, verb), handle, filled(BACKLOG_BYTES))
    bystander = engine.read(other, local)
    owner.kill()
    with promptly():
        assert failures(doomed) == {tw.PeerLostError}
        with pytest.raises(tw.PeerLostError, match=f"pid {owner.pid}"):
            read(engine, handle)
    bystander.wait()
    assert local.all()


@each_verb
@with_and_without_children
def test_a_killed_caller_is_forgotten_and_others_are_served(owner, caller, engine, verb, forks):
    handle = owner.share(filled(BACKLOG_BYTES, 1))
    caller(start_backlog, verb, handle)
    if forks:
        caller(fork_a_sleeper)
    caller.kill()
    with promptly():
        assert owner(lambda: [peer.pid for peer in here.engine.lost_peers()]) == [caller.pid]
        assert owner(lambda: ledger("peer_bytes").used) == 0
        assert read(engine, handle).all()
        owner(lambda: here.region.close())


@each_verb
def test_a_stopped_caller_holds_up_nobody_and_goes_on_later(owner, caller, engine, verb):
    handle = owner.share(filled(BACKLOG_BYTES, 1))
    caller(start_backlog, verb, handle)
    caller.stop()
    with promptly():
        assert read(engine, handle).all()
    caller.resume()
    caller(lambda: [transfer.cancel() for transfer in here.transfers])
    assert caller(lambda: failures(here.transfers)) == {tw.CancelledError}
    assert caller(lambda: read(here.engine, handle).all())


@served_ways
@each_verb
def test_a_stopped_owner_holds_up_no_other_and_goes_on_later(engine, owner, spawn, way, verb):
    other = spawn().open_engine(way).share(filled(32 * MIB, 1))
    handle, local = owner.share(filled(32 * MIB, 2)), filled(32 * MIB, 3)
    engine.connect(handle)
    owner.stop()
    transfer = getattr(engine, verb)(handle, local)
    with promptly():
        assert read(engine, other).all()
    assert not transfer.done()
    owner.resume()
    transfer.wait()
    assert (owner.contents() == local).all()


@served_ways
@each_verb
@with_and_without_children
def test_a_silent_owner_fails_transfers_and_is_reconnected_to(owner, way, verb, forks):
    handle = owner.share(filled(BACKLOG_BYTES, 1))
    with way.engine(timeout=1) as engine:
        engine.connect(handle)
        if forks:
            owner(fork_a_sleeper)
        transfers = backlog(getattr(engine, verb), handle, filled(BACKLOG_BYTES, 1))
        owner.stop()
        with promptly():
            assert failures(transfers) == {tw.PeerSilentError}
        error = failure(transfers[-1])
        assert isinstance(error, tw.PeerLostError)
        assert isinstance(error, TimeoutError)
        assert f"pid {owner.pid}): it made no progress for 1s" in str(error)
        owner.resume()
        assert read(engine, handle).all()


@served_ways
def test_an_owner_that_is_slow_but_makes_progress_is_not_given_up(owner, way):
    handle = owner.share(filled(BACKLOG_BYTES))
    with way.engine(timeout=1.5) as engine:
        transfers = backlog(engine.read, handle, filled(BACKLOG_BYTES))
        for _ in range(6):
            owner.stop()
            time.sleep(0.3)
            owner.resume()
            time.sleep(0.05)
        engine.close()
        assert failures(transfers) == {tw.CancelledError}


@served_ways
@pytest.mark.parametrize(
    ("engine_s", "wait_s"), [(1, None), (None, 0.1)], ids=["engine's timeout", "wait's timeout"]
)
def test_only_an_unanswered_write_may_still_land(owner, way, engine_s, wait_s):
    handle = owner.share(filled(4 * MIB, 1))
    source, destination = filled(4 * MIB, 2), filled(4 * MIB)
    with way.engine(timeout=engine_s) as engine:
        engine.connect(handle)
        owner.stop()
        reading, writing = engine.read(handle, destination), engine.write(handle, source)
        with promptly(), pytest.raises(tw.TimeoutError, match="may still be applied") as raised:
            writing.wait(wait_s)
        assert raised.value.may_still_land
        with pytest.raises(tw.TimeoutError) as raised:
            reading.wait(wait_s)
        assert not raised.value.may_still_land

        source[:] = 3
        owner.resume()
        assert read(engine, handle).max() <= 2
    assert not destination.any()


@served_ways
@pytest.mark.parametrize("nbytes", [4 * KIB, 4 * MIB])
def test_an_abandoned_write_never_lands_over_a_later_one(owner, way, nbytes):
    handle = owner.share(filled(nbytes))
    with way.engine(timeout=1) as engine:
        engine.connect(handle)
        owner.stop()
        assert failure(engine.write(handle, filled(nbytes, 1))).may_still_land
        later = engine.write(handle, filled(nbytes, 2))
        owner.resume()
        later.wait()
    eventually(lambda: owner(lambda: ledger("peer_bytes").used == 0))
    assert (owner.contents() == 2).all()


def test_after_a_restart_on_the_same_port_only_new_handles_work(engine, owner, spawn, way):
    old, port = owner.share(filled(KIB, 1)), owner(lambda: here.engine.port)
    assert read(engine, old).all()
    owner.kill()
    assert len(engine.lost_peers(PATIENCE_S)) == 1
    successor = spawn().open_engine(way, port=port)
    new = successor.share(filled(KIB, 2))
    for _ in range(2):
        with pytest.raises(tw.AccessError, match="restarted; get a new handle"):
            engine.write(old, filled(KIB, 3)).wait()
        assert (read(engine, new) == 2).all()


def test_a_first_connection_that_times_out_does_not_poison_later_ones(owner, way):
    handle = owner.share(filled(KIB, 1))
    owner.stop()
    with way.engine(timeout=1) as engine:
        with promptly(), pytest.raises(tw.PeerSilentError, match="cannot reach"):
            engine.connect(handle)
        owner.resume()
        assert read(engine, handle).all()


def test_a_first_connection_without_descriptors_does_not_poison_later_ones(owner, caller, way):
    def connect():
        with spare_descriptors(0):
            here.engine.connect(handle)

    def path():
        transfer = here.engine.read(handle, filled(KIB))
        transfer.wait()
        return transfer.path

    handle = owner.share(filled(KIB))
    with pytest.raises(tw.ResourceError, match="ulimit -n"):
        caller(connect)
    assert caller(path) == way.path
