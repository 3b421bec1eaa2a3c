"""The pool and the ledger. A test that needs a fresh pool runs in a child."""

import ctypes
import mmap
import os
import re
import resource
import time
from pathlib import Path

import numpy as np
import pytest

import tensorweir as tw
from harness import (
    MIB,
    eventually,
    footprint,
    held,
    here,
    ledger,
    proc_bytes,
    rlimit,
    spare_descriptors,
    status_bytes,
    warnings,
)

HUGE_PAGE_SIZE = Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")
HUGE_BYTES = int(HUGE_PAGE_SIZE.read_text()) if HUGE_PAGE_SIZE.exists() else 2 * MIB
MADV_COLLAPSE = 25
MAP_FIXED = 0x10
PR_SET_THP_DISABLE = 41


def huge_bytes_at(address):
    """The kernel's count of bytes on huge pages, in the mapping that starts at this address."""
    entry = Path("/proc/self/smaps").read_text().split(f"\n{address:x}-")[1]
    return sum(
        proc_bytes(entry, key) for key in ("ShmemPmdMapped", "Shared_Hugetlb", "Private_Hugetlb")
    )


def has_reserved_huge_pages():
    return proc_bytes(Path("/proc/meminfo").read_text(), "HugePages_Free") > 0


def kernel_offers_huge_pages():
    """Asks for one in shared memory, without the library."""
    libc = ctypes.CDLL(None)
    with open(os.memfd_create("probe"), "r+b") as file, mmap.mmap(-1, 2 * HUGE_BYTES) as room:
        file.write(bytes(HUGE_BYTES))
        file.flush()
        # Only a mapping that starts on a huge page's boundary can get one.
        start = ctypes.addressof(ctypes.c_char.from_buffer(room))
        page = ctypes.c_void_p(start + -start % HUGE_BYTES), ctypes.c_size_t(HUGE_BYTES)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | MAP_FIXED
        libc.mmap(*page, access, flags, file.fileno(), ctypes.c_long(0))
        # The kernel gives up on a page that is briefly busy.
        collapsed = any(libc.madvise(*page, MADV_COLLAPSE) == 0 for _ in range(10))
    return collapsed or has_reserved_huge_pages()


def allocate_twice():
    """Returns the bytes of two slabs on huge pages by the kernel, and on small by the ledger."""
    here.arrays = [tw.empty(8 * HUGE_BYTES, "uint8") for _ in range(2)]
    huge = sum(huge_bytes_at(array.ctypes.data) for array in here.arrays)
    return huge, ledger("small_page_bytes").used


@pytest.mark.parametrize("shape", [(), 5, (3, 4), [2, 0, 3], np.int64(7)])
@pytest.mark.parametrize("dtype", ["float32", np.int8, "complex128", "i4,f8"])
def test_empty_and_zeros_take_shapes_and_dtypes_as_numpy_does(shape, dtype):
    expected = np.zeros(shape, dtype)
    array = tw.empty(shape, dtype)
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    assert array.flags.writeable
    assert array.flags.c_contiguous
    array[...] = np.ones((), dtype)
    del array
    np.testing.assert_array_equal(tw.zeros(shape, dtype), expected)


def test_a_wrong_shape_or_dtype_is_refused():
    with pytest.raises(ValueError, match="negative"):
        tw.empty((-2, -2))
    with pytest.raises(TypeError, match="integer"):
        tw.empty(2.5)
    with pytest.raises(TypeError, match="Python objects"):
        tw.empty(2, object)


def test_arrays_are_aligned_and_disjoint():
    arrays = [tw.empty(size, "uint8") for size in (1, 3, 255, 257, 4097, MIB + 1) * 4]
    for index, array in enumerate(arrays):
        array[:] = index
    assert all(array.ctypes.data % 256 == 0 for array in arrays)
    assert all((array == index).all() for index, array in enumerate(arrays))


def test_a_new_slab_is_zeroed_and_aligned_to_a_huge_page(child):
    def allocate():
        array = tw.empty(4 * HUGE_BYTES, "uint8")
        return array.ctypes.data % HUGE_BYTES, array.any()

    assert child(allocate) == (0, False)


def test_slabs_are_on_huge_pages_where_the_kernel_has_any(child):
    offered = kernel_offers_huge_pages()
    huge, small = child(allocate_twice)
    expected = (16 * HUGE_BYTES, 0, 0) if offered else (0, 16 * HUGE_BYTES, 1)
    assert (huge, small, len(child(warnings))) == expected


def test_falling_back_to_small_pages_warns_once_with_the_cause(child):
    assert child(lambda: ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)) == 0
    huge, small = child(allocate_twice)
    assert huge + small == 16 * HUGE_BYTES
    assert huge == 0 or has_reserved_huge_pages()
    logged = child(warnings)
    assert len(logged) == (1 if small else 0)
    assert all(re.search("small pages.*disabled.*TENSORWEIR_HUGE_PAGES=0", line) for line in logged)


def test_huge_pages_can_be_turned_off_without_a_warning(spawn):
    child = spawn(env={"TENSORWEIR_HUGE_PAGES": "0"})
    assert child(allocate_twice) == (0, 16 * HUGE_BYTES)
    assert child(warnings) == []


def test_a_small_first_allocation_commits_a_few_mib_that_later_ones_share(child):
    def allocate(count):
        here.arrays = [tw.empty(100) for _ in range(count)]
        return ledger("pool_bytes").used, status_bytes("RssShmem")

    first = child(allocate, 1)
    assert 0 < first[0] <= 4 * MIB
    assert first[1] <= 4 * MIB
    assert child(allocate, 1000) == first


def test_freed_memory_is_recycled(child):
    def churn():
        tw.configure(pool_keep_ms=60_000)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # Stays on one NUMA node.
        addresses = {tw.empty(8 * MIB, "uint8").ctypes.data for _ in range(1000)}
        return len(addresses), ledger("pool_bytes").peak

    assert child(churn) == (1, 8 * MIB)


def test_memory_is_held_until_its_last_view_is_dropped():
    view = tw.empty(MIB, "uint8", name="viewed")[10:20]
    assert held("viewed") == MIB
    del view
    assert held("viewed") == 0


def test_memory_that_stays_free_goes_back_to_the_system(child):
    child(lambda: tw.configure(pool_keep_ms=50))
    assert child(lambda: tw.empty(64 * MIB, "uint8").nbytes) == 64 * MIB
    eventually(lambda: child(lambda: ledger("pool_bytes").used == 0))
    # What stays is the few pages that `tensorweir top` reads.
    assert child(status_bytes, "RssShmem") <= 4 * resource.getpagesize()
    assert child(footprint)["shared mappings"] == 0


def test_a_pool_that_has_had_to_grow_back_outlasts_that_pause(child):
    def step():
        """How long the memory of a step stays after it."""
        tw.empty(8 * MIB, "uint8")
        start = time.monotonic()
        eventually(lambda: ledger("pool_bytes").used == 0)
        return time.monotonic() - start

    child(lambda: tw.configure(pool_keep_ms=250))
    child(step)
    time.sleep(0.25)
    assert child(step) > 0.75


def test_trim_returns_free_slabs_at_once_and_leaves_the_others(child):
    def trim():
        tw.configure(pool_keep_ms=60_000)
        kept = tw.empty(8 * MIB, "uint8")
        kept[:] = 7
        tw.empty(64 * MIB, "uint8")
        before = ledger("pool_bytes").used
        tw.trim()
        return before, ledger("pool_bytes").used, (kept == 7).all()

    assert child(trim) == (72 * MIB, 8 * MIB, True)


def test_usage_has_a_row_for_each_resource_and_prints_as_a_table():
    array = tw.empty(32 * MIB, "uint8", name="weights")
    assert {row.resource for row in tw.usage()} >= {
        *("pool_bytes", "small_page_bytes", "locked_bytes", "device_bytes", "exchange_buffers"),
        *("nic_entries", "memory_regions", "queue_pairs", "completion_queues"),
    }
    row = ledger("pool_bytes")
    assert (row.device, row.limit, row.holders["weights"]) == ("cpu", None, array.nbytes)
    assert sum(row.holders.values()) == row.used <= row.peak
    assert re.match(r"resource +device +used +peak +limit", str(tw.usage()))
    assert re.search(r'pool_bytes +cpu .*"weights" 32 MiB', str(tw.usage()))


def test_a_refusal_names_the_resource_limit_request_holder_and_remedy(child):
    def fill():
        tw.set_limit("pool_bytes", "16MiB")
        here.cache = tw.empty(12 * MIB, "uint8", name="kv_cache")

    def allocate():
        return tw.empty(8 * MIB, "uint8").nbytes

    child(fill)
    with pytest.raises(tw.ResourceError) as refusal:
        child(allocate)
    for part in ["pool_bytes", "16 MiB", "8 MiB", '"kv_cache": 12 MiB', "set_limit"]:
        assert part in str(refusal.value)
    child(lambda: tw.set_limit("pool_bytes", None))
    assert child(allocate) == 8 * MIB


def test_free_slabs_make_way_under_a_limit(child):
    child(lambda: tw.configure(limit_pool_bytes="16MiB", pool_keep_ms=60_000))
    sizes = [size * MIB for size in (6, 12, 16, 2, 14)]
    assert child(lambda: [tw.empty(size, "uint8").nbytes for size in sizes]) == sizes


def without_descriptors():
    with spare_descriptors(0):
        tw.empty(32 * MIB, "uint8")


def without_address_space():
    with rlimit(resource.RLIMIT_AS, status_bytes("VmSize") + 16 * MIB):
        tw.empty(32 * MIB, "uint8")


def without_small_pages():
    tw.configure(huge_pages=False, limit_small_page_bytes="16MiB")
    tw.empty(32 * MIB, "uint8")


@pytest.mark.parametrize(
    ("allocate", "cause"),
    [
        (without_descriptors, "ulimit -n"),
        (without_address_space, "Cannot allocate memory"),
        (without_small_pages, "small_page_bytes"),
        (lambda: tw.empty(1 << 46, "uint8"), "64 TiB.*available"),
        (lambda: tw.empty(1 << 62, "uint8"), "4 EiB"),
    ],
    ids=["descriptors", "address space", "small pages", "beyond the machine", "beyond any machine"],
)
def test_an_allocation_that_fails_names_the_cause_and_leaks_nothing(child, allocate, cause):
    child(lambda: setattr(here, "first", tw.empty(1)))
    before = child(footprint)
    for _ in range(3):
        with pytest.raises(tw.ResourceError, match=cause):
            child(allocate)
    assert child(footprint) == before
    assert child(lambda: tw.zeros(MIB).sum()) == 0


def test_a_refused_allocation_leaves_no_mark_on_the_peak(child):
    def peak():
        tw.empty(1, "uint8")
        with pytest.raises(tw.ResourceError):
            tw.empty(1 << 45, "uint8")
        return ledger("pool_bytes").peak

    assert 0 < child(peak) <= 4 * MIB
