"""Which NICs and queue pairs are used, and what they cost."""

import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import tensorweir as tw
from harness import (
    KIB,
    MIB,
    PATIENCE_S,
    RDMA,
    RDMA_POOL,
    eventually,
    filled,
    here,
    ip,
    mend,
    noise,
    read,
    sent_bytes,
    used,
    verbs_objects,
    warnings,
)

ONLY = {"transports": ["rdma"]}


@pytest.fixture
def owner(spawn):
    return spawn().open_engine(RDMA_POOL, transports=["rdma", "tcp"], nics=["rxe2", "rxe3"])


def test_rdma_is_preferred_to_tcp_and_shared_memory_to_both(spawn):
    handle = spawn().open_engine(RDMA, transports=None).share(noise(KIB))
    for transports, path in [(None, "shm"), (["tcp", "rdma"], "rdma"), (["tcp"], "tcp")]:
        with tw.Engine(transports=transports) as engine:
            transfer = engine.read(handle, filled(KIB), notify=b"x")
            transfer.wait()
            assert transfer.paths == [path]


def test_wrong_nics_are_refused_with_those_that_exist():
    with pytest.raises(ValueError, match='no NIC "mlx5_0"; there are: rxe0, rxe1, rxe2, rxe3'):
        tw.Engine(nics=["mlx5_0"])
    with pytest.raises(ValueError, match="no port"):
        tw.Engine(nics=["rxe0:2"])
    tw.Engine(nics=[" rxe0:1 ", "rxe0"]).close()


def test_an_engine_that_forbids_tcp_is_not_reached_by_it(spawn):
    handle = spawn().open_engine(RDMA).share(noise(KIB))
    with tw.Engine(transports=["tcp"]) as engine, pytest.raises(tw.AccessError, match="transports"):
        read(engine, handle)


def test_nothing_is_made_or_registered_before_a_transfer_needs_it(owner):
    handle = owner.share(noise(MIB))
    assert verbs_objects(owner.pid) == {"qp": 0, "cq": 0, "mr": 0}
    with tw.Engine(nics=["rxe0", "rxe1"], **ONLY) as engine:
        for _ in range(3):
            grant = owner.grant()
            for one in handle, grant:
                engine.read(one, tw.empty(MIB, "uint8")).wait()
        assert verbs_objects(owner.pid) == {"qp": 1, "cq": 1, "mr": 1}


def test_a_large_transfer_is_striped_over_every_nic(owner):
    data, local = noise(16 * MIB), tw.empty(16 * MIB, "uint8")
    handle = owner.share(data)
    with tw.Engine(nics=["rxe0", "rxe1"], **ONLY) as engine:
        engine.read(handle, local).wait()
        eventually(lambda: engine.read(handle, local).wait() or owner(used, "memory_regions") == 4)
        before = [sent_bytes(nic) for nic in (0, 1)]
        engine.write(handle, local).wait()
    assert all(sent_bytes(nic) - before[nic] >= 4 * MIB for nic in (0, 1))
    assert np.array_equal(owner.contents(), data)


def test_ends_with_different_mtus_use_the_smaller(owner):
    ip("link set eth0 mtu 1500")
    try:
        with tw.Engine(nics=["rxe0"], **ONLY) as engine:
            assert np.array_equal(read(engine, owner.share(noise(MIB))), noise(MIB))
    finally:
        ip("link set eth0 mtu 4200")


def test_ipv6_is_used_where_it_is_all_that_both_ends_have(spawn):
    # One guest routes IPv6 between two of its own links past them, so both ends take one NIC.
    ip("address delete 198.51.100.1/24 dev eth0")
    ip("address add 2001:db8::1/64 dev eth0 nodad")
    try:
        handle = spawn().open_engine(RDMA, nics=["rxe0"]).share(noise(MIB))
        with tw.Engine(nics=["rxe0"], **ONLY) as engine:
            assert np.array_equal(read(engine, handle), noise(MIB))
    finally:
        ip("address add 198.51.100.1/24 dev eth0")
        ip("address delete 2001:db8::1/64 dev eth0")


def read_once(handle, **settings):
    tw.configure(**settings)
    with tw.Engine(transports=["rdma", "tcp"], nics=["rxe0"]) as engine:
        local = filled(KIB)
        transfers = [engine.read(handle, local) for _ in range(3)]
        for transfer in transfers:
            transfer.wait()
        return {transfer.path for transfer in transfers}, local, warnings()


def test_packets_carry_the_traffic_class_that_was_set(owner, child):
    def tc(command):
        return subprocess.run(["tc", *command.split()], capture_output=True, text=True, check=True)

    handle = owner.share(noise(KIB))
    tc("qdisc add dev eth0 root handle 1: prio bands 4")
    try:
        tc("filter add dev eth0 parent 1: protocol ip u32 match ip dsfield 104 0xfc flowid 1:4")
        assert child(lambda: read_once(handle, traffic_class=104, service_level=3))[0] == {"rdma"}
        assert "Sent 0 bytes" not in tc("-s class show dev eth0 classid 1:4").stdout
    finally:
        tc("qdisc delete dev eth0 root")


@pytest.mark.parametrize(
    ("ours", "theirs", "cause"),
    [
        ({"limit_queue_pairs": 0}, {}, "queue_pairs on rxe0"),
        (
            {},
            {"limit_completion_queues": 0},
            "at the other end, cannot take 1 of completion",
        ),
        ({"gid_index": 200}, {}, "rxe0 has no GID"),
    ],
)
def test_a_nic_that_cannot_make_a_queue_pair_means_tcp_and_one_warning(
    owner, child, ours, theirs, cause
):
    handle = owner.share(noise(KIB))
    owner(lambda: tw.configure(**theirs))
    paths, local, logged = child(lambda: read_once(handle, **ours))
    assert paths == {"tcp"}
    assert np.array_equal(local, noise(KIB))
    (warning,) = logged
    assert "tcp, not rdma" in warning
    assert cause in warning


def test_a_port_that_is_down_at_first_is_used_once_it_is_up(owner):
    handle = owner.share(noise(KIB))
    ip("link set eth0 down")

    def path():
        transfer = engine.read(handle, filled(KIB))
        transfer.wait(PATIENCE_S)
        return transfer.path

    with tw.Engine(transports=["rdma", "tcp"], nics=["rxe0"]) as engine:
        assert path() == "tcp"
        mend(0)
        eventually(lambda: path() == "rdma")


def pollers():
    """The context switches and processor time of each poller thread."""
    tasks = Path("/proc/self/task").iterdir()
    return [(t / "schedstat").read_text() for t in tasks if "tw-poller" in (t / "comm").read_text()]


def test_256_queue_pairs_share_4_completion_queues_and_one_idle_poller(spawn, child):
    owner = spawn().open_engine(RDMA_POOL, nics=["rxe2"])
    handle = owner.share(noise(KIB))

    def connect(count):
        for _ in range(count):
            here.engines.append(tw.Engine(nics=["rxe0"], **ONLY))
            assert np.array_equal(read(here.engines[-1], handle), noise(KIB))

    def stays_asleep():
        before = pollers()
        time.sleep(0.5)
        return len(before) == 1 and pollers() == before

    child(lambda: setattr(here, "engines", []))
    for _ in range(8):
        child(connect, 32)
    # The caller's two registrations are staging and scratch, for all 256 engines.
    for process, regions in (child, 2), (owner, 1):
        assert verbs_objects(process.pid) == {"qp": 256, "cq": 4, "mr": regions}
        assert (process(used, "queue_pairs"), process(used, "completion_queues")) == (256, 4)
        eventually(lambda process=process: process(stays_asleep))

    child(lambda: [engine.close() for engine in here.engines])
    owner(lambda: (here.region.close(), delattr(here, "tensor")))
    resources = [
        "queue_pairs",
        "completion_queues",
        "memory_regions",
        "nic_entries",
        "locked_bytes",
    ]
    for process in child, owner:
        eventually(
            lambda process=process: process(lambda: tw.trim() or not any(map(used, resources)))
        )
        assert verbs_objects(process.pid) == {"qp": 0, "cq": 0, "mr": 0}


@pytest.mark.parametrize(
    ("settings", "threads", "queues"),
    [
        ({}, 2, 2),
        ({"pollers": "per_process"}, 1, 2),
        ({"pollers": 3, "queue_pairs_per_cq": 1}, 3, 6),
        ({"pollers": "per_nic", "queue_pairs_per_cq": 2}, 2, 4),
    ],
)
def test_queues_and_pollers_follow_their_policies(owner, child, settings, threads, queues):
    handle = owner.share(noise(KIB))

    def run():
        tw.configure(**settings)
        here.engines = [tw.Engine(nics=[nic], **ONLY) for nic in ["rxe0", "rxe1"] * 3]
        assert all(np.array_equal(read(engine, handle), noise(KIB)) for engine in here.engines)
        return len(pollers()), used("completion_queues")

    assert child(run) == (threads, queues)
    assert verbs_objects(child.pid)["cq"] == queues
