"""Forking, exiting, starting together, and leaks over many cycles."""

import os
import sys
import threading
import time
from pathlib import Path

import pytest

import tensorweir as tw
from harness import (
    BACKLOG_BYTES,
    KIB,
    MIB,
    ON_RDMA,
    backlog,
    eventually,
    failures,
    filled,
    footprint,
    here,
    promptly,
    read,
    receive,
)

CYCLES = 60 if ON_RDMA else 10_000


def in_fork(function):
    """Runs a function in a forked process, which then exits as usual. Returns its status."""
    if (pid := os.fork()) == 0:
        try:
            function()
        except Exception as error:
            sys.exit(f"the forked process failed: {error!r}")
        sys.exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_a_forked_child_that_writes_allocates_and_exits_leaves_its_parent_alone(engine, owner):
    def work():
        assert (here.tensor == 1).all()
        here.tensor *= 2
        fresh = [tw.empty(size, "uint8") for size in (KIB, MIB, 8 * MIB)]
        for array in fresh:
            array[:] = 9
        assert (here.tensor == 2).all()
        del here.tensor, here.region, here.engine
        tw.trim()

    handle = owner.share(filled(MIB, 1))
    engine.connect(handle)
    assert owner(in_fork, work) == 0
    assert (read(engine, handle) == 1).all()
    assert not owner(lambda: tw.empty(KIB, "uint8").any())
    engine.write(handle, filled(MIB, 3)).wait()
    assert (owner.contents() == 3).all()
    assert engine.lost_peers(0) == []


def test_an_engine_used_after_fork_says_so_and_closing_it_does_nothing(owner, caller):
    theirs = owner.share(filled(KIB, 1))
    ours, _ = caller.share(filled(KIB, 2)), caller.grant()

    def misuse():
        for name, call in {
            "read": lambda: here.engine.read(theirs, filled(KIB)),
            "write": lambda: here.engine.write(theirs, here.region),
            "connect": lambda: here.engine.connect(theirs),
            "register": lambda: here.engine.register(filled(1)),
            "notify": lambda: here.engine.notify(theirs, b""),
            "notifications": lambda: here.engine.notifications(),
            "lost_peers": lambda: here.engine.lost_peers(),
            "grant": lambda: here.region.grant(),
            "wait": lambda: here.transfer.wait(),
        }.items():
            with pytest.raises(tw.Error) as raised:
                call()
            assert "fork" in str(raised.value), name
        for closable in here.grant, here.region, here.engine:
            closable.close()

    caller(lambda: setattr(here, "transfer", here.engine.read(theirs, filled(KIB))))
    assert caller(in_fork, misuse) == 0
    assert caller(lambda: (read(here.engine, theirs) == 1).all())
    assert owner(lambda: (read(here.engine, ours) == 2).all())


@pytest.mark.not_on_rdma(reason="every child there is forked from a process with NICs open")
def test_a_child_forked_under_load_can_use_an_engine_of_its_own(owner, caller):
    def use_new_engine():
        with here.way.engine() as engine:
            assert read(engine, handle).all()
            assert read(engine, engine.register(here.way.place(filled(KIB, 1))).handle).all()

    def start():
        here.transfers = backlog(here.engine.read, handle, tw.empty(BACKLOG_BYTES, "uint8"))

    handle = owner.share(filled(BACKLOG_BYTES, 1))
    for _ in range(3):
        caller(start)
        assert caller(in_fork, use_new_engine) == 0
    caller(lambda: here.engine.close())
    assert caller(lambda: failures(here.transfers)) == {tw.CancelledError}


def start_traffic(handle):
    here.engine.connect(handle)
    verbs = here.engine.read, here.engine.write
    here.transfers = [t for verb in verbs for t in backlog(verb, handle, filled(BACKLOG_BYTES))]


def wait_in_daemon_threads():
    def quietly(wait):
        try:
            wait()
        except tw.Error:
            return

    for wait in here.transfers[-1].wait, here.engine.notifications:
        threading.Thread(target=quietly, args=[wait], daemon=True).start()


@pytest.mark.parametrize("ending", ["exit", "close", "exit with waiting threads"])
def test_two_peers_with_work_in_flight_end_at_once(spawn, way, ending, capfd):
    peers = [spawn().open_engine(way) for _ in range(2)]
    handles = [peer.share(filled(BACKLOG_BYTES)) for peer in peers]
    for peer, handle in zip(peers, reversed(handles), strict=True):
        peer(start_traffic, handle)
        if ending == "exit with waiting threads":
            peer(wait_in_daemon_threads)
    with promptly():
        if ending == "close":
            for peer in peers:
                peer.start(lambda: here.engine.close())
            assert [peer.result() for peer in peers] == [None, None]
        for peer in peers:
            peer.start(sys.exit)
        assert [peer.exit() for peer in peers] == [0, 0]
    assert capfd.readouterr().err == ""


def test_exit_does_not_wait_for_a_stopped_peer(owner, caller):
    caller(start_traffic, owner.share(filled(BACKLOG_BYTES)))
    owner.stop()
    with promptly():
        assert caller.exit() == 0


@pytest.mark.not_on_rdma(reason="rdma/test_connections.py starts 256")
def test_64_engines_start_together_and_leave_no_files(spawn, engine, way, tmp_path):
    def start_64():
        gate, opener = os.pipe()
        pids = []
        for rank in range(64):
            if (pid := os.fork()) == 0:
                os.close(opener)
                os.read(gate, 1)
                own = way.engine()
                own.register(way.place(filled(KIB)))
                blocks = tw.Blocks(1, remote=[rank])
                own.write(handle, filled(1, rank + 1), blocks, notify=b"").wait()
                sys.exit(0)
            pids.append(pid)
        os.close(opener)
        return [os.waitpid(pid, 0)[1] for pid in pids]

    tensor = way.place(filled(64))
    handle = engine.register(tensor, writable=True).handle
    directories = dict.fromkeys(["HOME", "TMPDIR", "XDG_RUNTIME_DIR"], str(tmp_path))
    assert spawn(env=directories, cwd=tmp_path)(start_64) == [0] * 64
    assert tensor.tolist() == list(range(1, 65))
    ids = {note.peer.id for note in receive(engine, 64)}
    assert len(ids) == 64
    assert list(tmp_path.iterdir()) == []
    names = Path("/proc/net/unix").read_text() + " ".join(os.listdir("/dev/shm"))
    assert not any(id in names for id in ids)


@pytest.mark.not_on_rdma(reason="it opens the NICs, and a file that counts its claims on them")
def test_an_engine_opens_no_file_that_could_outlive_it(owner, caller):
    def named_files(child):
        opened = [os.readlink(link) for link in Path(f"/proc/{child.pid}/fd").iterdir()]
        maps = [line.split() for line in Path(f"/proc/{child.pid}/maps").read_text().splitlines()]
        shared = [fields[5] for fields in maps if fields[1] == "rw-s"]
        return {name for name in opened + shared if name.startswith("/") and "memfd:" not in name}

    handle = owner.share(filled(MIB))
    caller(lambda: here.engine.read(handle, filled(MIB)).wait())
    standard_streams = {os.readlink(f"/proc/{owner.pid}/fd/{fd}") for fd in range(3)}
    assert named_files(owner) | named_files(caller) <= standard_streams


def settled_footprint():
    """Once it has stopped changing, with the number of all mappings."""
    last = None
    while last != (tw.trim(), footprint()):
        last = None, footprint()
        time.sleep(0.2)
    return last[1], len(Path("/proc/self/maps").read_text().splitlines())


def assert_no_leak(children, run):
    run(min(100, CYCLES // 4))
    before = [child(settled_footprint) for child in children]
    run(CYCLES)
    for child, (held, mappings) in zip(children, before, strict=True):
        held_now, mappings_now = child(settled_footprint)
        assert held_now == held
        assert mappings_now <= mappings + 16  # The allocators' arenas come and go.


def test_10000_engines_that_register_connect_and_close_leak_nothing(spawn, spawn_host, way):
    # Closed TCP connections keep their ports for a minute, so these get a network to themselves.
    owner = (spawn if ON_RDMA else spawn_host)().open_engine(way)
    caller = spawn() if ON_RDMA else spawn_host(beside=owner)
    large = owner.share(filled(8 * MIB, 1))
    handle = owner.share(filled(KIB, 1))

    def use_every_nic():
        """A NIC's poller starts on first use and stays, and a small transfer takes any one NIC."""
        with way.engine() as engine:
            engine.read(large, way.place(filled(8 * MIB))).wait()

    caller(use_every_nic)

    def cycle(count):
        for _ in range(count):
            with way.engine() as engine, engine.register(way.place(filled(KIB))) as region:
                engine.connect(handle)
                engine.read(handle, region).wait()

    def run(count):
        caller.start(cycle, count)
        caller.result(timeout=150)

    assert_no_leak([owner, caller], run)


def test_10000_regions_that_a_peer_opens_leak_nothing(owner, caller):
    def register_and_close(count):
        for _ in range(count):
            with here.engine.register(here.way.place(filled(KIB, 1))) as region:
                here.engine.notify(inbox, bytes(region.grant().handle)).wait()
                here.engine.notifications()

    def open_each(count):
        for _ in range(count):
            (note,) = here.engine.notifications()
            handle = tw.Handle.from_bytes(note.payload)
            here.engine.connect(handle)
            here.engine.read(handle, filled(KIB)).wait()
            here.engine.notify(note.peer, b"done").wait()

    def run(count):
        owner.start(register_and_close, count)
        caller.start(open_each, count)
        caller.result(timeout=150)
        owner.result()
        owner(tw.trim)

    inbox = caller(lambda: here.engine.register(b"").handle)
    assert_no_leak([owner, caller], run)


def test_an_engine_that_is_dropped_closes(engine, owner):
    peer = engine.connect(owner.share(filled(KIB)))
    owner(lambda: vars(here).clear())
    assert eventually(lambda: engine.lost_peers(0)) == [peer]
