"""Addresses, paths, several streams, and two hosts made of network namespaces."""

import socket
from pathlib import Path

import numpy as np
import pytest

import tensorweir as tw
from harness import (
    BACKLOG_BYTES,
    KIB,
    MAPPED,
    MIB,
    PATIENCE_S,
    TCP,
    backlog,
    eventually,
    failure,
    failures,
    filled,
    footprint,
    here,
    ip,
    noise,
    promptly,
    read,
    spare_descriptors,
    warnings,
)

OWNER_IP, CALLER_IP = "192.0.2.1", "192.0.2.2"


@pytest.fixture
def hosts(spawn_host):
    """An owner and a caller without engines, joined by one link."""
    owner, caller = spawn_host(), spawn_host()
    owner(ip, f"link add wire type veth peer name wire netns {caller.pid}")
    for host, address in (owner, OWNER_IP), (caller, CALLER_IP):
        host(ip, f"address add {address}/24 dev wire")
        host(ip, "link set wire up")
    return owner, caller


def partition(owner):
    """Packets for the owner vanish, and nobody is told."""
    owner(ip, f"address delete {OWNER_IP}/24 dev wire")


def heal(owner):
    owner(ip, f"address add {OWNER_IP}/24 dev wire")


def has_unacknowledged_bytes(host):
    sockets = Path(f"/proc/{host.pid}/net/tcp").read_text().splitlines()[1:]
    return any(int(line.split()[4].split(":")[0], 16) for line in sockets)


def fetch(handle):
    """The path and the bytes of a read."""
    local = filled(handle.nbytes)
    transfer = here.engine.read(handle, local)
    transfer.wait(PATIENCE_S)
    return transfer.path, local.tobytes()


def test_an_engine_listens_on_loopback_unless_told_an_address(hosts):
    owner, caller = hosts
    owner.open_engine(MAPPED)
    port = owner(lambda: here.engine.port)
    assert owner(lambda: here.engine.addresses) == [("127.0.0.1", port)]
    with pytest.raises(ConnectionRefusedError):
        caller(lambda: socket.create_connection((OWNER_IP, port)).close())


def test_a_loopback_only_handle_used_on_another_host_names_the_remedy(hosts):
    owner, caller = hosts
    handle = owner.open_engine(MAPPED).share(filled(KIB))
    caller.open_engine(MAPPED, port=owner(lambda: here.engine.port))
    with promptly(), pytest.raises(tw.PeerLostError, match=r"loopback only.*host="):
        caller(lambda: here.engine.write(handle, filled(KIB, 1)).wait())
    assert not owner.contents().any()
    reachable = owner.open_engine(MAPPED, host=OWNER_IP).share(noise(KIB))
    assert caller(fetch, reachable) == ("tcp", noise(KIB).tobytes())


@pytest.mark.parametrize("host", [OWNER_IP, "0.0.0.0", "::"])
def test_one_handle_takes_tcp_from_afar_and_shared_memory_nearby(hosts, spawn_host, host):
    owner, caller = hosts
    data = noise(MIB)
    handle = owner.open_engine(MAPPED, host=host).share(data)
    assert owner(lambda: here.engine.addresses[0][0]) == OWNER_IP
    assert caller.open_engine(MAPPED)(fetch, handle) == ("tcp", data.tobytes())
    assert caller(warnings) == []
    neighbour = spawn_host(beside=owner).open_engine(MAPPED)
    assert neighbour(fetch, handle) == ("shm", data.tobytes())


def test_an_address_that_does_not_answer_is_passed_over(hosts):
    owner, caller = hosts
    silent = "192.0.2.3"
    owner(ip, f"address add {silent}/32 dev lo")
    handle = owner.open_engine(TCP, host="0.0.0.0").share(noise(KIB))
    assert owner(lambda: here.engine.addresses[0][0]) == silent
    caller(ip, f"neighbour add {silent} lladdr 02:00:00:00:00:01 dev wire")
    with promptly():
        assert caller.open_engine(TCP)(fetch, handle) == ("tcp", noise(KIB).tobytes())


def test_tcp_runs_over_ipv6(spawn_host):
    owner = spawn_host().open_engine(TCP, host="::1")
    handle = owner.share(noise(MIB))
    assert owner(lambda: [host for host, _ in here.engine.addresses]) == ["::1"]
    assert spawn_host(beside=owner).open_engine(TCP)(fetch, handle) == ("tcp", noise(MIB).tobytes())


def test_either_end_can_forbid_a_path():
    both, shm, tcp = (tw.Engine(transports=names) for names in (None, ["shm"], ["tcp"]))
    with both, shm, tcp:
        assert (shm.port, shm.addresses) == (None, [])
        for caller, owner, path in (both, tcp, "tcp"), (tcp, both, "tcp"), (shm, both, "shm"):
            transfer = caller.read(owner.register(tw.empty(1)).handle, np.empty(1))
            transfer.wait()
            assert transfer.path == path
        for caller, owner in (shm, tcp), (tcp, shm):
            with pytest.raises(tw.PeerLostError, match="no transport in common"):
                caller.connect(owner.register(tw.empty(1)).handle)


def test_pool_memory_that_cannot_be_mapped_takes_the_ring_and_warns_once(spawn):
    def fetch_without_descriptors(handle):
        with spare_descriptors(0):
            return fetch(handle)

    owner, caller = spawn().open_engine(MAPPED), spawn().open_engine(MAPPED)
    caller(fetch, owner.share(filled(1)))
    for seed in range(2):
        data = noise(4 * MIB, seed)
        assert caller(fetch_without_descriptors, owner.share(data)) == ("shm", data.tobytes())
    (warning,) = caller(warnings)
    assert "out of descriptors" in warning
    assert "copied twice" in warning


def test_a_large_transfer_is_shared_by_several_streams_that_are_one_peer(spawn):
    def round_trip(seed):
        data = noise(handle.nbytes, seed)
        here.engine.write(handle, data, notify=b"once").wait()
        return np.array_equal(read(here.engine, handle), data)

    owner, caller = spawn().open_engine(TCP), spawn().open_engine(TCP)
    handle = owner.share(filled(48 * MIB + 1))
    caller(lambda: tw.configure(tcp_streams=4))
    before = caller(footprint)["descriptors"]
    for seed in range(3):
        assert caller(round_trip, seed)
        assert owner.payloads(1) == [b"once"]
    assert caller(footprint)["descriptors"] == before + 4
    caller.kill()
    assert owner(lambda: [peer.pid for peer in here.engine.lost_peers()]) == [caller.pid]
    assert owner(lambda: here.engine.lost_peers(0.2)) == []


@pytest.mark.parametrize("streams", [1, 4])
@pytest.mark.parametrize("verb", ["read", "write"])
def test_a_partition_fails_its_transfers_and_no_others_until_it_heals(
    hosts, spawn_host, verb, streams
):
    def start():
        tw.configure(tcp_streams=streams)
        getattr(here.engine, verb)(handle, filled(BACKLOG_BYTES, 1)).wait()
        here.transfers = backlog(getattr(here.engine, verb), handle, filled(BACKLOG_BYTES, 1))

    owner, caller = hosts
    handle = owner.open_engine(TCP, host=OWNER_IP).share(filled(BACKLOG_BYTES, 1))
    nearby = spawn_host(beside=caller).open_engine(TCP).share(noise(MIB))
    caller.open_engine(TCP, timeout=1)(start)
    partition(owner)
    with promptly():
        assert caller(fetch, nearby) == ("tcp", noise(MIB).tobytes())
        assert caller(lambda: failures(here.transfers)) == {tw.PeerSilentError}
    unconfirmed = caller(lambda: any(e and e.may_still_land for e in map(failure, here.transfers)))
    assert unconfirmed == (verb == "write")
    heal(owner)
    assert caller(lambda: read(here.engine, handle).all())


def test_a_first_connection_into_a_partition_does_not_poison_later_ones(hosts):
    owner, caller = hosts
    handle = owner.open_engine(TCP, host=OWNER_IP).share(noise(KIB))
    caller.open_engine(TCP, timeout=1)
    partition(owner)
    with promptly(), pytest.raises(tw.PeerLostError, match=f"cannot reach peer {OWNER_IP}"):
        caller(fetch, handle)
    heal(owner)
    caller(ip, "neighbour flush dev wire")
    assert caller(fetch, handle) == ("tcp", noise(KIB).tobytes())


@pytest.mark.parametrize("unanswered", [False, True], ids=["idle", "with bytes unanswered"])
def test_an_owner_learns_that_a_peer_is_cut_off(hosts, unanswered):
    owner, caller = hosts
    handle = owner.open_engine(TCP, host=OWNER_IP, timeout=1).share(filled(KIB))
    caller.open_engine(TCP)(fetch, handle)
    eventually(lambda: not has_unacknowledged_bytes(owner))
    caller(ip, f"address delete {CALLER_IP}/24 dev wire")
    if unanswered:
        owner(lambda: here.region.close())  # Sends the caller a recall.
    assert owner(lambda: [peer.pid for peer in here.engine.lost_peers()]) == [caller.pid]


def test_a_write_left_in_a_partition_never_lands_over_a_later_one(hosts):
    def write(value):
        return failure(here.engine.write(handle, filled(KIB, value)))

    owner, caller = hosts
    handle = owner.open_engine(TCP, host=OWNER_IP).share(filled(KIB))
    assert caller.open_engine(TCP, timeout=1)(write, 1) is None
    partition(owner)
    assert caller(write, 2).may_still_land
    heal(owner)
    assert caller(write, 3) is None
    eventually(lambda: not has_unacknowledged_bytes(caller))
    assert (owner.contents() == 3).all()
