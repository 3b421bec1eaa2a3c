"""Reads and writes that succeed, over each way."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorweir as tw
from harness import (
    BULK,
    KIB,
    MAPPED,
    MIB,
    ON_RDMA,
    RING,
    TCP,
    eventually,
    filled,
    footprint,
    here,
    ledger,
    noise,
    read,
    status_bytes,
)


@pytest.mark.every_rdma_way
def test_reads_and_writes_of_any_size_move_every_byte_and_no_other(engine, owner, way):
    for nbytes in [1, 63, 4 * KIB, 256 * KIB + 1, MIB - 1, 3 * MIB + 5, 40 * BULK + 7]:
        theirs, ours = noise(nbytes, 1), noise(nbytes, 2)
        handle, padded = owner.share(theirs), filled(nbytes + 6)
        transfer = engine.read(handle, padded[3:-3])
        transfer.wait()
        assert np.array_equal(padded, np.pad(theirs, 3))
        assert transfer.done()
        assert (transfer.path, transfer.paths, transfer.nbytes) == (way.path, [way.path], nbytes)
        engine.write(handle, ours).wait()
        assert np.array_equal(owner.contents(), ours)


def test_a_handle_describes_its_tensor_and_travels_as_bytes_or_pickle(engine, owner):
    data = np.arange(24, dtype="float32").reshape(2, 3, 4)
    handle = owner.share(data, writable=False)
    assert (handle.shape, handle.dtype, handle.nbytes) == ((2, 3, 4), "float32", 96)
    assert not handle.writable
    for copy in tw.Handle.from_bytes(bytes(handle)), pickle.loads(pickle.dumps(handle)):
        assert {copy} == {handle}
        assert_array_equal(read(engine, copy), data)


@pytest.mark.every_rdma_way
def test_a_list_moves_whole_or_one_tensor_at_a_time(engine, owner):
    layers = [np.arange(6.0).reshape(2, 3), noise(2 * MIB), filled(0), np.array(7, "int16")]
    handle, local = owner.share(layers), [np.zeros_like(layer) for layer in layers]
    assert (len(handle), handle.nbytes) == (4, sum(layer.nbytes for layer in layers))
    with pytest.raises(ValueError, match=r"handle\[i\].shape"):
        _ = handle.shape
    with pytest.raises(IndexError):
        handle[4]

    engine.read(handle, local).wait()
    for part, ours, theirs in zip(handle, local, layers, strict=True):
        assert_array_equal(ours, theirs, strict=True)
        assert_array_equal(read(engine, part), theirs, strict=True)
    engine.write(handle[-1], np.array(9, "int16")).wait()
    np.testing.assert_equal(owner.contents(), [*layers[:3], 9])


@pytest.mark.every_rdma_way
def test_a_region_can_be_the_local_side(engine, owner, way):
    data = [noise(KIB, 1), noise(MIB, 2)]
    source, target = owner.share(data), owner.share([filled(KIB), filled(MIB)])
    with engine.register([way.place(filled(KIB)), way.place(filled(MIB))]) as region:
        engine.read(source, region).wait()
        engine.write(target, region).wait()
    np.testing.assert_equal(owner.contents(), data)
    with pytest.raises(tw.AccessError, match="closed"):
        engine.read(source, region)


def test_a_grant_has_its_own_rights_and_lifetime(engine, owner):
    handle = owner.share(filled(KIB, 1))
    reader, writer = owner.grant(), owner.grant(writable=True)
    with pytest.raises(tw.AccessError, match="read-only"):
        engine.write(reader, filled(KIB, 2))
    engine.write(writer, filled(KIB, 3)).wait()

    owner(lambda: here.grant.close())
    with pytest.raises(tw.AccessError, match="closed"):
        engine.write(writer, filled(KIB, 4)).wait()
    assert (read(engine, reader) == 3).all()
    assert (read(engine, handle) == 3).all()

    owner(lambda: here.region.close())
    for closed in handle, reader:
        with pytest.raises(tw.AccessError, match="closed"):
            read(engine, closed)


def test_regions_and_grants_stay_open_until_closed(engine, way):
    handle = engine.register(way.place(filled(8, 1))).grant().handle
    assert (read(engine, handle) == 1).all()
    with engine.register(way.place(filled(8, 2))) as region:
        with region.grant() as grant:
            assert (read(engine, grant.handle) == 2).all()
        with pytest.raises(tw.AccessError, match="closed"):
            read(engine, grant.handle)
    region.close()
    with pytest.raises(tw.AccessError, match="closed"):
        region.grant()


def test_an_engine_reads_and_writes_its_own_handles(engine, way):
    tensor = way.place(noise(4 * MIB))
    handle = engine.register(tensor, writable=True).handle
    assert np.array_equal(read(engine, handle), tensor)
    engine.write(handle, filled(4 * MIB, 5), notify=b"to myself").wait()
    assert (tensor == 5).all()
    assert [(n.peer.id, n.payload) for n in engine.notifications(10)] == [(engine.id, b"to myself")]


def test_connect_returns_the_owner_and_checks_the_handle(engine, owner):
    handle = owner.share(filled(8))
    peer = engine.connect(handle)
    assert (peer.id, peer.pid) == (owner(lambda: here.engine.id), owner.pid)
    assert {engine.connect(handle)} == {peer}
    closed = owner.grant()
    owner(lambda: here.grant.close())
    with pytest.raises(tw.AccessError, match="closed"):
        engine.connect(closed)


def test_a_batch_spans_owners_and_paths_and_notifies_each_owner_once(spawn):
    mapped, ring, tcp = owners = [spawn().open_engine(way) for way in (MAPPED, RING, TCP)]
    data = [noise(2 * MIB, seed) for seed in range(4)]
    local = filled(2 * MIB), filled(2 * MIB), filled(KIB)
    operations = [
        tw.Read(mapped.share(data[0]), local[0]),
        tw.Read(mapped.share(data[1]), local[1]),
        tw.Read(ring.share(data[2]), local[2], tw.Blocks(KIB, remote=[5], local=[0])),
        tw.Write(tcp.share(filled(2 * MIB)), data[3]),
    ]
    with tw.Engine() as engine:
        transfer = engine.submit(iter(operations), notify=b"step 9")
        transfer.wait()
    assert (transfer.path, transfer.paths) == ("tcp", ["shm", "tcp"])
    assert transfer.nbytes == 6 * MIB + KIB
    np.testing.assert_equal(local, [data[0], data[1], data[2][5 * KIB : 6 * KIB]])
    assert np.array_equal(tcp.contents(), data[3])
    assert [owner.payloads(1) for owner in owners] == [[b"step 9"]] * 3


def test_a_batch_of_which_one_part_fails_notifies_nobody(engine, owner):
    handle, closed = owner.share(filled(8)), owner.grant()
    owner(lambda: here.grant.close())
    with pytest.raises(tw.AccessError, match="closed"):
        engine.submit([tw.Read(handle, filled(8)), tw.Read(closed, filled(8))], notify=b"no").wait()
    engine.notify(handle, b"yes").wait()
    assert owner.payloads(1) == [b"yes"]


@pytest.mark.parametrize("way", [MAPPED], ids=["mapped"])
def test_pool_memory_is_copied_without_its_owner(engine, owner):
    handle = owner.share(filled(4 * MIB))
    engine.connect(handle)
    owner.stop()
    engine.write(handle, noise(4 * MIB)).wait(10)
    assert np.array_equal(read(engine, handle), noise(4 * MIB))


def test_a_transfer_progresses_with_nobody_waiting(engine, owner):
    local = filled(32 * BULK)
    transfer = engine.read(owner.share(filled(32 * BULK, 1)), local)
    eventually(local.all)
    eventually(transfer.done)
    transfer.wait(0)


def test_many_threads_share_one_engine(engine, owner):
    handle = owner.share([filled(size) for size in (1, 100, 4 * KIB, 300 * KIB, 2 * BULK) * 3])

    rounds = 5 if ON_RDMA else 30

    def round_trips(index):
        part = handle[index]
        for seed in range(rounds):
            data = noise(part.nbytes, seed * 100 + index)
            engine.write(part, data, notify=bytes([index, seed])).wait()
            assert np.array_equal(read(engine, part), data)

    with ThreadPoolExecutor(len(handle)) as threads:
        list(threads.map(round_trips, range(len(handle))))
    sent = [bytes([index, seed]) for index in range(len(handle)) for seed in range(rounds)]
    assert sorted(owner.payloads(len(sent))) == sent


@pytest.mark.not_on_rdma(reason="rdma/test_connections.py counts what peers cost")
def test_a_peer_costs_at_most_4_mib_and_a_transfer_holds_no_copy(owner, caller, way):
    handle = owner.share(filled(64 * MIB, 1))

    def growth_bytes():
        local, before = filled(64 * MIB, 2), status_bytes("VmHWM")
        here.engine.read(handle, local).wait()
        here.engine.write(handle, local).wait()
        return status_bytes("VmHWM") - before

    caller(lambda: tw.configure(tcp_streams=1))
    mapped_bytes = handle.nbytes if way == MAPPED else 0
    assert caller(growth_bytes) < mapped_bytes + 16 * MIB
    for end in owner, caller:
        assert 0 < end(lambda: ledger("peer_bytes").used) <= 4 * MIB


@pytest.mark.parametrize("way", [MAPPED], ids=["mapped"])
def test_a_peer_unmaps_a_slab_that_its_owner_has_returned(owner, caller):
    def mappings():
        return caller(footprint)["shared mappings"]

    def release():
        here.region.close()
        del here.tensor
        tw.trim()

    handle = owner.share(filled(8 * MIB, 1))
    assert caller(lambda: read(here.engine, handle).all())
    before = mappings()
    owner(release)
    eventually(lambda: mappings() == before - 1)


def test_idle_engines_make_no_context_switches(owner, caller):
    def activity():
        files = [
            f for end in (owner, caller) for f in Path(f"/proc/{end.pid}/task").glob("*/status")
        ]
        lines = [line for file in files for line in file.read_text().splitlines()]
        return [line for line in lines if "ctxt_switches" in line or line.startswith("State")]

    def is_asleep_for_a_second():
        before = activity()
        time.sleep(1)
        return activity() == before and not any("running" in line for line in before)

    handle = owner.share(filled(16 * BULK))
    caller(lambda: here.engine.write(handle, filled(16 * BULK), notify=b"done").wait())
    eventually(is_asleep_for_a_second)


def test_a_closed_engine_refuses_every_call(engine, owner):
    handle = owner.share(filled(8))
    engine.connect(handle)
    engine.close()
    engine.close()
    for call in [
        lambda: engine.register(filled(8)),
        lambda: engine.connect(handle),
        lambda: engine.read(handle, filled(8)),
        lambda: engine.notify(handle, b""),
        lambda: engine.notifications(0),
    ]:
        with pytest.raises(tw.AccessError, match="engine is closed"):
            call()
