"""Process-wide settings, sizes and an engine's options."""

import sys

import pytest

import tensorweir as tw
from harness import MIB, TCP, filled, footprint, here, ledger, spare_descriptors


def limit(resource):
    return ledger(resource).limit


@pytest.fixture
def restore_limit():
    yield
    tw.set_limit("device_bytes", None)


def test_importing_the_package_starts_no_thread_and_needs_no_torch(child):
    assert child(footprint)["threads"] == 1
    child(lambda: tw.Engine().register(tw.empty(1)).close())
    assert not child(lambda: "torch" in sys.modules)


@pytest.mark.usefixtures("restore_limit")
@pytest.mark.parametrize(
    ("size", "nbytes"),
    [(4096, 4096), ("4096", 4096), ("6GiB", 6 << 30), ("500 mb", 500_000_000), ("1.5 KiB", 1536)],
)
def test_a_size_is_an_int_or_a_string(size, nbytes):
    tw.set_limit("device_bytes", size)
    assert limit("device_bytes") == nbytes


@pytest.mark.parametrize("size", ["", "lots", "-1", "1 parsec", -1, 1 << 64, 1.5, True])
def test_a_wrong_size_is_refused(size):
    with pytest.raises((ValueError, TypeError), match=r"size|negative|must be an int"):
        tw.set_limit("device_bytes", size)
    assert limit("device_bytes") is None


def test_a_call_wins_over_the_environment(spawn):
    child = spawn(env={"TENSORWEIR_LIMIT_NIC_ENTRIES": "1048576"})
    assert child(limit, "nic_entries") == 1_048_576
    child(lambda: tw.configure(limit_nic_entries=7))
    assert child(limit, "nic_entries") == 7
    child(lambda: tw.configure(limit_nic_entries=None))
    assert child(limit, "nic_entries") is None


def test_copy_threads_sets_the_workers_that_all_engines_share(spawn):
    def threads_with_engines():
        here.engines = [tw.Engine() for _ in range(8)]
        return footprint()["threads"]

    one, five = (spawn(env={"TENSORWEIR_COPY_THREADS": count}) for count in "15")
    assert five(threads_with_engines) - one(threads_with_engines) == 4
    assert one(threads_with_engines) <= 4


@pytest.mark.parametrize("call", [lambda: tw.empty(1), lambda: tw.Engine()], ids=["pool", "engine"])
def test_a_malformed_variable_is_named(spawn, call):
    with pytest.raises(ValueError, match=r"TENSORWEIR_TCP_STREAMS must be .* 1 to 16.*many"):
        spawn(env={"TENSORWEIR_TCP_STREAMS": "many"})(call)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"hug_pages": True}, "no setting .*hug_pages.*huge_pages"),
        ({"huge_pages": "maybe"}, "huge_pages must be true or false"),
        ({"tcp_streams": 0}, "tcp_streams must be .* 1 to 16"),
    ],
)
def test_if_one_setting_is_wrong_none_changes(wrong, message):
    with pytest.raises(ValueError, match=message):
        tw.configure(limit_device_bytes=MIB, **wrong)
    assert limit("device_bytes") is None


def test_an_unknown_resource_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"no resource .*pool_bytes"):
        tw.set_limit("pool", 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transports": ["pigeon"]}, "no transport .*pigeon.*shm, rdma, tcp"),
        ({"transports": []}, "at least one"),
        ({"transports": ["shm"], "port": 5000}, 'need "tcp"'),
        ({"port": 65536}, "0 to 65535"),
        ({"timeout": 0}, "more than zero"),
        ({"timeout": -1}, "not negative"),
        ({"timeout": float("nan")}, "not negative"),
    ],
)
def test_wrong_engine_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tw.Engine(**options)


def test_a_port_that_is_taken_is_named():
    with tw.Engine() as first, pytest.raises(tw.Error, match=f"{first.port}.*in use"):
        tw.Engine(port=first.port)


def test_an_engine_that_fails_half_way_leaks_nothing(child):
    def start_engine(descriptors):
        with spare_descriptors(descriptors):
            tw.Engine().close()

    child(start_engine, 100)
    before = child(footprint)
    for descriptors in (0, 1):
        with pytest.raises(tw.ResourceError, match="ulimit -n"):
            child(start_engine, descriptors)
    assert child(footprint) == before


def test_a_limit_on_peers_refuses_a_connection_until_it_is_lifted(spawn):
    owner, caller = spawn().open_engine(TCP), spawn().open_engine(TCP)
    handle = owner.share(filled(8))
    caller(lambda: tw.set_limit("peer_bytes", 1))
    with pytest.raises(tw.ResourceError, match="peer_bytes"):
        caller(lambda: here.engine.connect(handle).pid)
    caller(lambda: tw.set_limit("peer_bytes", None))
    assert caller(lambda: here.engine.connect(handle).pid) == owner.pid
