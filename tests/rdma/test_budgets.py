"""A NIC's page table and the limit on locked memory, when they run out."""

import ctypes
import mmap
import resource

import numpy as np
import pytest

import tensorweir as tw
from harness import KIB, MIB, RDMA, RDMA_POOL, eventually, here, noise, read, used, warnings

LIMIT = 16_384
"""Entries: 64 MiB on small pages."""
HOLDERS = 3


@pytest.fixture
def engine():
    with tw.Engine(transports=["rdma"], nics=["rxe0"]) as engine:
        yield engine


def rank(spawn, huge_pages):
    """A process on the one NIC that all of them share."""
    child = spawn()
    child(lambda: tw.configure(huge_pages=huge_pages, limit_nic_entries=LIMIT))
    return child.open_engine(RDMA_POOL, nics=["rxe2"])


def share(child, nbytes, name):
    def run():
        tensor = tw.empty(nbytes, "uint8")
        tensor[-KIB:] = noise(KIB)
        here.regions = [*vars(here).get("regions", []), here.engine.register(tensor, True, name)]
        return here.regions[-1].handle

    return child(run)


def touch(engine, handle):
    """Reads the last bytes, and writes them back."""
    local, last = np.zeros(KIB, np.uint8), tw.Blocks(KIB, [handle.nbytes // KIB - 1])
    for transfer in engine.read, engine.write, engine.read:
        transfer = transfer(handle, local, last)
        transfer.wait()
        assert transfer.paths == ["rdma"]
        assert np.array_equal(local, noise(KIB))


def entries(child, holder, kind="nic_entries"):
    return child(lambda: sum(r.holders.get(holder, 0) for r in tw.usage() if r.resource == kind))


@pytest.fixture
def holders(spawn, engine):
    """Processes whose pools, on small pages, fill 15/16 of the NIC's page table."""
    children = [rank(spawn, huge_pages=False) for _ in range(HOLDERS)]
    for child in children:
        touch(engine, share(child, 20 * MIB, "kv_cache"))
    assert sum(child(used, "nic_entries") for child in children) == LIMIT * 15 // 16
    return children


def test_on_huge_pages_a_second_pool_and_a_hundredth_fit(spawn, engine, holders):
    late = rank(spawn, huge_pages=True)
    touch(engine, share(late, 256 * MIB, "second"))
    assert entries(late, "second") == 128
    for _ in range(98):
        engine.connect(hundredth := share(late, 2 * MIB, "more"))
    touch(engine, hundredth)
    assert late(used, "nic_entries") <= LIMIT // 16
    assert late(warnings) == []


def test_on_small_pages_it_is_staged_until_the_holder_that_was_named_dies(spawn, engine, holders):
    late = rank(spawn, huge_pages=False)
    handle = share(late, 16 * MIB, "second")
    for _ in range(2):
        touch(engine, handle)
    assert entries(late, "second") == 0
    (warning,) = late(warnings)
    for part in ["staged", "4 KiB pages", "4,096 of nic_entries", "1,024 of the limit of 16,384"]:
        assert part in warning
    assert f'"kv_cache" of pid {holders[0].pid}: 5,120' in warning

    holders[0].kill()
    touch(engine, share(late, 16 * MIB, "third"))
    assert entries(late, "third") == 4096


def limit_locked_memory():
    """Becomes an ordinary process with Docker's default limit."""
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, sets) == 0
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (8 * MIB, 8 * MIB))


def test_pool_tensors_in_no_region_share_their_slabs_registration(spawn, child):
    handle = spawn().open_engine(RDMA, nics=["rxe2"]).share(noise(KIB))
    child.open_engine(RDMA, nics=["rxe0"])

    def run():
        here.tensors = [tw.empty(KIB, "uint8") for _ in range(20)]
        for tensor in here.tensors:
            here.engine.read(handle, tensor).wait()
        return all(np.array_equal(tensor, noise(KIB)) for tensor in here.tensors)

    assert child(run)
    assert (entries(child, "pool"), entries(child, "pool", "memory_regions")) == (1, 1)
    child(lambda: (delattr(here, "tensors"), tw.trim()))
    assert entries(child, "pool") == 0


def test_with_8_mib_of_locked_memory_both_ends_stage_and_warn_once(spawn):
    owner, caller = spawn(), spawn()
    for child, nic in (owner, "rxe2"), (caller, "rxe0"):
        child(limit_locked_memory)
        child.open_engine(RDMA_POOL, nics=[nic])
    handle = owner.share(noise(10 * MIB))

    def run():
        local = tw.zeros(10 * MIB, "uint8")
        here.engine.read(handle, local).wait()
        local += 1
        transfer = here.engine.write(handle, local)
        transfer.wait()
        return transfer.paths

    assert caller(run) == ["rdma"]
    assert np.array_equal(owner.contents(), noise(10 * MIB) + 1)
    for child in owner, caller:
        (warning,) = child(warnings)
        assert all(part in warning for part in ["staged", "locked_bytes", "8 MiB", "ulimit -l"])


def test_a_drivers_bare_refusal_is_explained_with_the_ledger(child, engine):
    child(limit_locked_memory)
    child(lambda: tw.set_limit("locked_bytes", "1GiB"))
    child.open_engine(RDMA_POOL, nics=["rxe2"])
    touch(engine, share(child, 2 * MIB, "fits"))
    touch(engine, share(child, 10 * MIB, "does not"))
    (warning,) = child(warnings)
    for part in ["Cannot allocate memory", "nic_entries on rxe2", "locked_bytes", '"fits": 2 MiB']:
        assert part in warning


def test_when_not_even_staging_fits_tcp_is_used_or_the_cause_is_raised(spawn, engine):
    owner = spawn().open_engine(RDMA, transports=["rdma", "tcp"], nics=["rxe2"])
    owner(lambda: tw.set_limit("memory_regions", 0))
    handle = owner.share(noise(KIB))
    with pytest.raises(tw.ResourceError, match="memory_regions on rxe2"):
        read(engine, handle)
    with tw.Engine(transports=["rdma", "tcp"], nics=["rxe0"]) as tolerant:
        assert np.array_equal(read(tolerant, handle), noise(KIB))


def test_plain_memory_is_counted_by_its_pages_and_given_back_on_close(spawn, engine):
    owner = spawn().open_engine(RDMA, nics=["rxe2"])

    def run():
        here.region = here.engine.register(mmap.mmap(-1, MIB), name="plain")
        return here.region.handle

    engine.connect(owner(run))
    assert (entries(owner, "plain"), entries(owner, "plain", "locked_bytes")) == (256, MIB)
    owner(lambda: here.region.close())
    for kind in "nic_entries", "memory_regions", "locked_bytes":
        assert entries(owner, "plain", kind) == 0


def test_without_windows_peers_share_one_registration_for_each_grant(spawn, engine):
    owner = spawn().open_engine(RDMA_POOL, nics=["rxe2"])
    owner(lambda: tw.configure(memory_windows=False))
    handle = share(owner, MIB, "shared")
    with tw.Engine(transports=["rdma"], nics=["rxe1"]) as other:
        for one in engine, other:
            touch(one, handle)
        assert owner(used, "memory_regions") == 1
        owner(lambda: here.regions[0].close())
        eventually(lambda: owner(used, "memory_regions") == 0)
