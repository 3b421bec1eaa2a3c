"""Notifications, and the news that a peer is lost."""

import numpy as np
import pytest

import tensorweir as tw
from harness import BULK, MIB, PATIENCE_S, failure, failures, filled, here, promptly, read

MAX_NOTIFICATION_BYTES, MAX_QUEUED, MAX_QUEUED_BYTES = MIB, 262_144, 64 * MIB


def test_a_write_is_notified_once_and_only_after_its_bytes(engine, owner):
    def look():
        (note,) = here.engine.notifications(PATIENCE_S)
        return note.payload, set(here.tensor[::-4093].tolist())

    handle = owner.share(filled(16 * BULK))
    for value in range(1, 21):
        owner.start(look)
        engine.write(handle, filled(16 * BULK, value), notify=bytes([value])).wait()
        assert owner.result() == (bytes([value]), {value})
    assert owner(lambda: here.engine.notifications(0.1)) == []


def test_an_owner_may_refill_its_tensor_once_a_read_is_notified(engine, owner):
    def refill():
        (note,) = here.engine.notifications(PATIENCE_S)
        here.tensor[::-4093] = 0
        here.tensor[:] = note.payload[0] + 1

    handle, local = owner.share(filled(16 * BULK, 1)), filled(16 * BULK)
    for value in range(1, 21):
        owner.start(refill)
        engine.read(handle, local, notify=bytes([value])).wait()
        owner.result()
        assert (local == value).all()


def test_notifications_arrive_once_and_in_order(engine, owner):
    handle = owner.share(filled(1))
    payloads = [str(number).encode() * (number % 50) for number in range(5000)]
    for transfer in [engine.notify(handle, payload) for payload in payloads]:
        transfer.wait()
    assert owner.payloads(len(payloads)) == payloads
    assert owner.payloads() == []


def test_an_owner_can_answer_whoever_notified_it(engine, owner):
    def answer():
        (note,) = here.engine.notifications(PATIENCE_S)
        here.engine.notify(note.peer, note.payload.upper()).wait()
        return note.peer.id

    peer = engine.connect(owner.share(filled(1)))
    engine.notify(peer, bytearray(b"hello")).wait()
    assert owner(answer) == engine.id
    assert [(note.peer, note.payload) for note in engine.notifications()] == [(peer, b"HELLO")]


def test_a_closed_handle_cannot_be_notified_through(engine, owner):
    owner.share(filled(1))
    closed = owner.grant()
    owner(lambda: here.grant.close())
    with pytest.raises(tw.AccessError, match="closed"):
        engine.notify(closed, b"never").wait()
    assert owner.payloads() == []


def test_waiting_for_nothing_gives_an_empty_list():
    with tw.Engine() as engine, promptly():
        assert engine.notifications(timeout=0) == engine.notifications(timeout=0.05) == []
        assert engine.lost_peers(timeout=0) == engine.lost_peers(timeout=0.05) == []


def test_a_notification_beyond_the_size_limit_is_refused_before_any_byte_moves(engine, owner):
    handle, largest = owner.share(filled(8)), bytes(MAX_NOTIFICATION_BYTES)
    for payload in largest + b"!", np.zeros(MAX_NOTIFICATION_BYTES + 1, "uint8"):
        with pytest.raises(ValueError, match="limit of 1,048,576"):
            engine.write(handle, filled(8, 1), notify=payload)
    engine.notify(handle, largest).wait()
    assert owner.payloads(1) == [largest]
    assert not owner.contents().any()


@pytest.mark.parametrize(
    ("count", "nbytes"),
    [(MAX_QUEUED, 1), (MAX_QUEUED_BYTES // MIB, MIB)],
    ids=["by count", "by bytes"],
)
@pytest.mark.not_on_rdma(reason="notifications take the same connection as over tcp")
def test_a_full_queue_refuses_notifications_until_it_is_emptied(engine, owner, count, nbytes):
    handle, payload = owner.share(filled(8, 1)), bytes(nbytes)
    for _ in range(64):
        assert not any(map(failure, [engine.notify(handle, payload) for _ in range(count // 64)]))
    with pytest.raises(tw.ResourceError, match="queue of notifications is full"):
        engine.notify(handle, payload).wait()
    assert read(engine, handle).all()
    assert owner(lambda: len(here.engine.notifications(0))) == count
    engine.notify(handle, b"room again").wait()
    assert owner.payloads(1) == [b"room again"]


@pytest.mark.parametrize("ending", ["closes", "exits", "is killed"])
def test_an_owner_learns_once_that_a_peer_is_lost(engine, caller, ending):
    handle = engine.register(filled(8)).handle
    caller(lambda: here.engine.notify(handle, b"hello").wait())
    (note,) = engine.notifications(PATIENCE_S)
    assert note.peer.pid == caller.pid
    assert engine.lost_peers(0) == []

    endings = {"exits": caller.exit, "is killed": caller.kill}
    endings.get(ending, lambda: caller(lambda: here.engine.close()))()
    with promptly():
        assert engine.lost_peers() == [note.peer]
    with pytest.raises(tw.PeerLostError, match=f"pid {caller.pid}"):
        engine.notify(note.peer, b"too late").wait()
    assert engine.lost_peers(0) == []


def test_a_caller_learns_that_an_owner_is_lost(engine, owner):
    peer = engine.connect(owner.share(filled(8)))
    owner.kill()
    with promptly():
        assert engine.lost_peers() == [peer]


def test_a_notification_that_was_waited_for_is_in_the_next_poll(engine, way):
    with way.engine() as other:
        handle = other.register(filled(1)).handle
        for _ in range(2000):
            transfer = engine.notify(handle, b"now")
            transfer.wait()
            assert len(other.notifications(0)) == 1
        assert transfer.path == ("shm" if way.path == "shm" else "tcp")


def test_notifications_stay_in_order_when_their_target_connects_back(engine, way):
    with way.engine() as other:
        peer = engine.connect(other.register(filled(1)).handle)
        sent = [engine.notify(peer, bytes([number]) * MIB) for number in range(40)]
        other.connect(engine.register(filled(1)).handle)
        sent.append(engine.notify(peer, bytes([40])))
        assert failures(sent) == set()
        assert [note.payload[0] for note in other.notifications(0)] == list(range(41))
