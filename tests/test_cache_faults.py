"""A cache whose disk, memory or process is in trouble."""

import os
import resource
import signal
import stat
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tensorweir as tw
from harness import KIB, MIB, here

COUNT = 32 * KIB
BLOCK = 8 * COUNT


def spill_files(pid, folder):
    links = Path(f"/proc/{pid}/fd").iterdir()
    return [it for it in links if os.path.realpath(it).startswith(f"{folder}/")]


def start(folder, direct_io=None):
    here.cache, here.blocks = tw.Cache(8 * BLOCK, spill_dir=folder, direct_io=direct_io), []


def put_until(count):
    while len(here.blocks) < count:
        here.blocks.append(here.cache.put(np.full(COUNT, float(len(here.blocks)))))


def is_intact(by_tasks):
    cache = here.cache
    if by_tasks:
        found = cache.run(tw.Task(np.unique, read=[it]) for it in here.blocks)
    else:
        found = [np.unique(cache.get(it)) for it in here.blocks]
    return [it.tolist() for it in found] == [[index] for index in range(len(found))]


@pytest.fixture
def mount(spawn, tmp_path):
    """Starts a child that has a file system of its own at `tmp_path`."""

    def start(*arguments):
        child = spawn(prefix=["unshare", "-m" if os.geteuid() == 0 else "-rm"])
        child(subprocess.check_call, ["mount", *arguments, "none", tmp_path])
        return child

    return start


def test_a_full_disk_loses_no_block_and_the_cache_works_once_there_is_room(mount, tmp_path):
    child, filler = mount("-t", "tmpfs", "-o", "size=16m"), tmp_path / "filler"
    child(filler.write_bytes, bytes(14 * MIB))
    child(start, tmp_path)
    for _ in range(2):
        with pytest.raises(
            tw.ResourceError, match=f"spill a block of 256 KiB in .*{tmp_path.name}.*No space"
        ):
            child(put_until, 40)
        assert child(lambda: len(here.blocks)) >= 14
        assert child(is_intact, False)
    child(filler.unlink)
    child(put_until, 40)
    assert child(is_intact, True)


@pytest.mark.parametrize("direct_io", [False, True])
def test_failed_write_backs_of_changed_blocks_lose_no_change(child, tmp_path, direct_io):
    def limit_files(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def add_one_to_the_rest():
        def add(x):
            x += 1
            here.changed += 1

        here.cache.run(tw.Task(add, write=[it]) for it in here.blocks[here.changed :])

    child(start, tmp_path, direct_io)
    child(put_until, 30)
    child(lambda: (here.cache.flush(), setattr(here, "changed", 0)))
    child(limit_files, BLOCK // 2)
    with pytest.raises(tw.Error, match="File too large"):
        child(add_one_to_the_rest)
    child(limit_files, resource.RLIM_INFINITY)
    child(add_one_to_the_rest)
    child(lambda: here.blocks.insert(0, here.cache.zeros(1)))
    assert child(is_intact, True)


@pytest.mark.parametrize("direct_io", [False, True])
def test_a_failed_read_is_an_error_after_which_the_cache_works(child, tmp_path, direct_io):
    child(start, tmp_path, direct_io)
    child(put_until, 30)
    child(lambda: here.cache.flush())
    file = max(spill_files(child.pid, tmp_path), key=lambda it: it.stat().st_size)
    contents = file.read_bytes()
    os.truncate(file, 0)
    for by_tasks in (True, False):
        with pytest.raises(tw.Error, match="cannot read back a block"):
            child(is_intact, by_tasks)
    file.write_bytes(contents)
    assert child(is_intact, True)
    assert child(lambda: here.cache.stats().pinned_bytes) == 0


def test_a_file_system_without_direct_io_works(mount, tmp_path):
    child = mount("-t", "ramfs")
    with pytest.raises(OSError, match="Invalid argument"):
        child(os.open, tmp_path / "probe", os.O_CREAT | os.O_RDWR | os.O_DIRECT)
    child(start, tmp_path, True)
    child(put_until, 30)
    assert child(is_intact, True)


def test_direct_io_is_used_once_the_data_exceeds_free_memory(child, tmp_path):
    def is_direct():
        infos = (it.parent.with_name("fdinfo") / it.name for it in spill_files(child.pid, tmp_path))
        return any(int(it.read_text().split()[3], 8) & os.O_DIRECT for it in infos)

    def outgrow_memory():
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        here.more = [here.cache.zeros(8 * COUNT) for _ in range(total // (8 * BLOCK) + 1)]

    child(start, tmp_path)
    child(put_until, 20)
    assert not is_direct()
    child(outgrow_memory)
    child(put_until, 40)
    assert child(is_intact, True)
    assert is_direct()


def test_spill_files_are_private_and_have_no_name_to_outlive_a_kill(child, tmp_path):
    folder = tmp_path / "made for it"
    child(start, folder)
    child(put_until, 20)
    found = [it.stat() for it in spill_files(child.pid, folder)]
    assert {(stat.S_IMODE(it.st_mode), it.st_nlink) for it in found} == {(0o600, 0)}
    child.kill()
    assert list(folder.iterdir()) == []


def test_closing_closes_the_files_and_the_ranges_of_freed_blocks_are_reused(child, tmp_path):
    child(start, tmp_path)
    for _ in range(5):
        child(put_until, 30)
        child(lambda: (here.cache.flush(), here.blocks.clear()))
    assert sum(it.stat().st_size for it in spill_files(child.pid, tmp_path)) == 30 * BLOCK
    child(lambda: here.cache.close())
    assert spill_files(child.pid, tmp_path) == []


def test_ctrl_c_ends_a_wait_for_room_and_leaves_no_pin(child, tmp_path):
    def interrupted():
        cache, entered, leave = here.cache, threading.Event(), threading.Event()
        hog = tw.Task(lambda *_: (entered.set(), leave.wait()), read=here.blocks[:8])
        thread = threading.Thread(target=cache.run, args=([hog],))
        thread.start()
        entered.wait()
        try:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            cache.run([tw.Task(time.time, read=here.blocks[8:10])])
        except KeyboardInterrupt:
            leave.set()
            thread.join()
            return cache.stats().pinned_bytes

    child(start, tmp_path)
    child(put_until, 20)
    assert child(interrupted) == 0
    assert child(is_intact, True)


def test_a_forked_child_is_refused_and_leaves_the_cache_alone(child, tmp_path):
    def fork():
        (kept,) = here.cache.run([tw.Task(lambda x: x, write=here.blocks[:1])])
        if (pid := os.fork()) == 0:
            try:
                kept += 1
                here.cache.get(here.blocks[1])
            except tw.Error as error:
                here.blocks.clear()
                here.cache.close()
                os._exit(0 if "fork" in str(error) else 1)
            os._exit(2)
        return os.waitpid(pid, 0)[1]

    child(start, tmp_path)
    child(put_until, 20)
    assert child(fork) == 0
    assert child(is_intact, True)


def test_peak_memory_is_the_budget_even_when_pins_fragment_it(child, tmp_path):
    def growth():
        def peak():
            status = Path("/proc/self/status").read_text()
            return int(status.split("VmHWM:")[1].split()[0]) * KIB

        def fill(x):
            x[...] = 1

        before, cache = peak(), tw.Cache(256 * MIB, spill_dir=tmp_path)
        blocks = [cache.zeros(8 * MIB, "uint8") for _ in range(48)]
        cache.run(tw.Task(fill, write=[it]) for it in blocks * 2)
        kept = cache.run(tw.Task(lambda x: x, read=[it]) for it in blocks[:32])
        kept = sorted(kept, key=lambda it: it.ctypes.data)[::4]
        cache.run([tw.Task(fill, write=[cache.zeros(192 * MIB, "uint8")])])
        return peak() - before, all(it.all() for it in kept)

    grown, is_whole = child(growth)
    assert 256 * MIB <= grown <= 256 * MIB * 1.05 + 32 * MIB
    assert is_whole
