"""What the NIXL layer promises beyond NIXL's own behaviour."""

import contextlib
import ctypes
import gc
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorweir as tw
from harness import (
    KIB,
    MIB,
    PATIENCE_S,
    eventually,
    filled,
    footprint,
    here,
    ip,
    noise,
    promptly,
    warnings,
)
from nixl_programs import await_notifs, enrol, finish, load, start, whole
from tensorweir.integrations import nixl

SECRET = "correct horse battery staple"


@pytest.fixture(autouse=True)
def _package(monkeypatch):
    """This process uses the layer by its own name, and so leaves `import nixl` alone."""
    for name in "TENSORWEIR_SECRET", *nixl._backend.HOST_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    here.nixl = nixl
    yield
    vars(here).clear()


@pytest.fixture
def peer(spawn, way):
    child = spawn()
    child(load, True, {"transports": [way.path]})
    return child


def share(child, way, data):
    return child(lambda: enrol("owner", way.place(data)))


def register(agent, *arrays):
    return agent.register_memory([(it.ctypes.data, it.nbytes, 0, "") for it in arrays], "DRAM")


def test_any_pairs_of_descriptors_move_their_bytes_and_no_others(peer, way):
    """Lists in every form, over several registrations, of equal and unequal lengths."""
    rng, size, data = np.random.default_rng(1), 96 * KIB, [noise(96 * KIB, it) for it in range(3)]

    def open_three():
        here.agent, here.tensors = start("owner"), [way.place(it) for it in data]
        return register(here.agent, *here.tensors).trim(), here.agent.get_agent_metadata()

    descs, metadata = peer(open_three)
    agent, own = start("caller"), [filled(size) for _ in range(3)]
    register(agent, *own)
    agent.add_remote_agent(metadata)
    bases = np.array([[it.ctypes.data for it in own], [it[0] for it in descs]])
    for slot, is_equal, is_sorted in np.ndindex(4, 2, 2):
        slot = (1, 48, 1000, 4096)[slot]
        count, each = min(300, size // slot), size // slot
        lens = np.full(count, slot) if is_equal else rng.integers(0, slot + 1, count)
        picks = [rng.choice(3 * each, count, replace=False) for _ in range(2)]
        picks = np.sort(picks) if is_sorted else np.array(picks)
        tensors, offsets = picks // each, picks % each * slot
        starts = np.take_along_axis(bases, tensors, 1) + offsets
        lists = [np.stack([side, lens, 0 * lens], 1) for side in starts]
        order = rng.permutation(count)
        prepared = [
            agent.prep_xfer_dlist(*it, "DRAM") for it in zip(("", "owner"), lists, strict=True)
        ]
        handles = [
            agent.initialize_xfer(
                "READ", *(agent.get_xfer_descs(it, "DRAM") for it in lists), "owner"
            ),
            agent.make_prepped_xfer("READ", prepared[0], order, prepared[1], order),
        ]
        if is_equal:
            runs = [np.array([(it, slot, 0, slot, each) for it in side]) for side in bases]
            local, remote = (
                agent.prep_xfer_dlist(*it, "DRAM") for it in zip(("", "owner"), runs, strict=True)
            )
            handles.append(agent.make_prepped_xfer("READ", local, picks[0], remote, picks[1]))
        expected = np.zeros((3, size), np.uint8)
        for (to, source), (at, since), length in zip(tensors.T, offsets.T, lens, strict=True):
            expected[to, at : at + length] = data[source][since : since + length]
        for handle in handles:
            for array in own:
                array[:] = 0
            finish(agent, handle)
            assert np.array_equal(own, expected)
            assert handle.path == way.path


@pytest.mark.parametrize("registrations", [1, 3, 6])
def test_layers_that_repeat_each_others_blocks_or_nearly(registrations):
    agent, cache = start("a"), noise(2 * 6 * 100 * 24).reshape(2, 6, 100, 24)
    register(agent, *cache.reshape(2 * registrations, -1))
    runs = [np.array([(it.ctypes.data, 24, 0, 24, 100) for it in side]) for side in cache]
    local, remote = (agent.prep_xfer_dlist(*it, "DRAM") for it in zip(("", "a"), runs, strict=True))
    rng = np.random.default_rng(0)
    own, theirs = (np.arange(6)[:, None] * 100 + rng.permutation(99)[:70] for _ in range(2))
    theirs[2, 69] = 299
    own, theirs = np.insert(own, 350, 499)[:-1], np.insert(theirs, 350, 499)[:-1]
    expected = cache.reshape(2, 600, 24).copy()
    expected[0, own] = expected[1, theirs]
    finish(agent, agent.make_prepped_xfer("READ", local, own, remote, theirs))
    assert np.array_equal(cache.ravel(), expected.ravel())


def test_sources_in_any_order_may_repeat_and_overlap(peer, way):
    """Lists whose runs go backwards, stand still, or are narrower than their blocks."""
    data, rng = noise(4 * KIB), np.random.default_rng(2)
    metadata, descs = share(peer, way, data)
    enrol("caller", filled(4 * KIB))
    agent, own = here.agent, here.tensor.reshape(-1, 64)
    agent.add_remote_agent(metadata)
    local = agent.prep_xfer_dlist("", np.array([(own.ctypes.data, 64, 0, 64, 64)]), "DRAM")
    offsets = np.concatenate([2000 + np.arange(4) * it for it in (0, 1, -1, 24, -64, 500)] + [[9]])
    remote = agent.prep_xfer_dlist("owner", [(descs[0][0] + it, 64, 0) for it in offsets], "DRAM")
    choices = [[it] * 3 for it in range(len(offsets))]
    for theirs in choices + [np.sort(rng.integers(0, len(offsets), 64)) for _ in range(20)]:
        own[:], count = 0, len(theirs)
        finish(agent, agent.make_prepped_xfer("READ", local, range(count), remote, theirs))
        assert np.array_equal(own[:count], data[offsets[theirs, None] + np.arange(64)])
        assert not own[count:].any()


def test_pool_memory_by_address_needs_nothing_of_its_owner(child):
    child(load)
    card = child(
        lambda: enrol("owner", np.add(tw.zeros(MIB, "uint8"), 7, out=tw.empty(MIB, "uint8")))
    )
    enrol("caller", filled(MIB))
    finish(here.agent, handle := whole("READ", card))
    here.tensor[:] = 0
    child.stop()
    finish(here.agent, handle)
    assert (here.tensor == 7).all()


def test_deregistering_revokes_that_range_alone(peer, way):
    def open_two():
        here.tensor, here.other = way.place(filled(4 * MIB)), way.place(noise(KIB))
        here.agent = start("owner")
        return register(here.agent, here.tensor, here.other), here.agent.get_agent_metadata()

    def revoke():
        eventually(here.tensor.any)
        here.agent.deregister_memory(here.agent.get_reg_descs([descs[0]], "DRAM"))
        here.tensor[:] = 0

    descs, metadata = peer(open_two)
    enrol("caller", filled(4 * MIB, 1))
    agent, deadline = here.agent, time.monotonic() + PATIENCE_S
    write = whole("WRITE", (metadata, agent.get_xfer_descs([descs[0][:3]], "DRAM")))
    peer.start(revoke)
    with pytest.raises(nixl.nixlNotFoundError, match="closed"):  # noqa: PT012
        while time.monotonic() < deadline:
            finish(agent, write)
    peer.result()
    start_of_own = agent.get_xfer_descs([(here.descs[0][0], KIB, 0)], "DRAM")
    other = agent.get_xfer_descs([descs[1][:3]], "DRAM")
    finish(agent, agent.initialize_xfer("READ", start_of_own, other, "owner"))
    assert np.array_equal(here.tensor[:KIB], noise(KIB))
    assert not peer(lambda: here.tensor.any())


def test_a_stopped_writer_holds_up_only_the_deregistration_of_its_target(child):
    def write(card):
        here.handles = [whole("WRITE", card) for _ in range(200)]
        for handle in here.handles:
            here.agent.transfer(handle)

    def deregister_under_a_stopped_writer():
        """Gives the list, or None if the writer happened to stop between two chunks."""
        target[:], descs = 0, register(agent, target)
        child(write, (agent.get_agent_metadata(), descs.trim()))
        eventually(target.any)
        child.stop()
        try:
            agent.deregister_memory(descs)
        except nixl.nixlBackendError:
            return descs
        child.resume()

    child(load)
    child(lambda: enrol("writer", filled(16 * MIB, 1)))
    agent, target, other = start("owner", backends=[]), tw.zeros(16 * MIB, "uint8"), noise(KIB)
    agent.create_backend("UCX", {"timeout": "1"})
    descs = eventually(deregister_under_a_stopped_writer)

    # A signal handler may call the agent while a deregistration waits.
    handled = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: handled.append(register(agent, other)))
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(nixl.nixlBackendError, match="is stopped"):
        agent.deregister_memory(descs)
    eventually(lambda: handled)
    signal.signal(signal.SIGUSR1, previous)

    # The range can be opened anew, but is not said to be quiet while the writer is in it.
    register(agent, target)
    start_of_target = agent.get_xfer_descs([(target.ctypes.data, KIB, 0)], "DRAM")
    finish(agent, agent.initialize_xfer("READ", handled[0].trim(), start_of_target, "owner"))
    with pytest.raises(nixl.nixlBackendError, match="is stopped"):
        agent.deregister_memory(descs)
    child.kill()
    agent.deregister_memory(descs)
    with pytest.raises(nixl.nixlNotFoundError):
        agent.deregister_memory(descs)


@pytest.mark.parametrize("ending", ["release", "deregister"])
def test_a_running_read_can_be_ended(peer, way, ending):
    card = share(peer, way, noise(MIB))
    enrol("caller", filled(MIB))
    agent, handle = here.agent, whole("READ", card)
    peer.stop()
    assert agent.transfer(handle) == agent.check_xfer_state(handle) == "PROC"
    with pytest.raises(nixl.nixlRepostActiveError):
        agent.transfer(handle)
    with promptly():
        handle.release() if ending == "release" else agent.deregister_memory(here.descs)
    peer.resume()
    agent.send_notif("owner", b"later")
    peer(lambda: await_notifs(here.agent, 1))
    assert not here.tensor.any()
    error = nixl.nixlInvalidParamError if ending == "release" else nixl.nixlNotFoundError
    for call in agent.check_xfer_state, agent.transfer:
        with pytest.raises(error, match=r"released|closed"):
            call(handle)


def test_later_metadata_adds_and_retires_registrations():
    owner, first, second = start("owner"), noise(KIB, 1), noise(KIB, 2)
    old = register(owner, first)
    stale = owner.get_agent_metadata()
    enrol("caller", filled(KIB))
    agent, early = here.agent, whole("READ", (stale, old.trim()))
    new = register(owner, second)
    assert not agent.check_remote_metadata("owner", new.trim())
    finish(agent, whole("READ", (owner.get_partial_agent_metadata(new), new.trim())))
    assert np.array_equal(here.tensor, second)
    finish(agent, early)
    assert np.array_equal(here.tensor, first)

    # The same address, registered again, has a new key, which old metadata does not displace.
    owner.deregister_memory(old)
    agent.add_remote_agent(owner.get_partial_agent_metadata(new))
    assert not agent.check_remote_metadata("owner", old.trim())
    register(owner, first)
    with pytest.raises(nixl.nixlNotFoundError):
        finish(agent, early)
    agent.add_remote_agent(owner.get_agent_metadata())
    first[:] = 9
    finish(agent, whole("READ", (stale, old.trim())))
    assert (here.tensor == 9).all()


def test_a_dead_agent_fails_at_once_and_its_successor_takes_its_name(peer, way, spawn):
    card = share(peer, way, noise(MIB))
    enrol("caller", filled(MIB))
    agent, handle = here.agent, whole("READ", card)
    peer.stop()
    agent.transfer(handle)
    peer.kill()
    with promptly(), pytest.raises(nixl.nixlRemoteDisconnectError, match=r'DISCONNECT.*"owner"'):
        eventually(lambda: agent.check_xfer_state(handle) != "PROC")
    with pytest.raises(nixl.nixlRemoteDisconnectError, match="not delivered"):
        eventually(lambda: agent.send_notif("owner", b"anyone?"))
    successor, data = start("owner"), noise(MIB, 5)
    descs = register(successor, data).trim()
    finish(agent, whole("READ", (successor.get_agent_metadata(), descs)))
    assert np.array_equal(here.tensor, data)


def test_an_agent_that_answers_again_keeps_its_name(child):
    child(load)
    card = child(enrol, "owner", noise(KIB))
    agent = start("caller", backends=[])
    agent.create_backend("UCX", {"timeout": "1"})
    agent.add_remote_agent(card[0])
    child.stop()
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        agent.make_connection("owner")
    child.resume()

    def connects():
        with contextlib.suppress(nixl.nixlRemoteDisconnectError):
            return agent.make_connection("owner") is None

    eventually(connects)
    with pytest.raises(nixl.nixlNotAllowedError, match="another agent has that name"):
        agent.add_remote_agent(start("owner").get_agent_metadata())


def test_threads_that_wait_for_their_own_tags_take_no_other():
    agent, interval, tags = start("a"), sys.getswitchinterval(), range(1000)
    for tag in tags:
        agent.send_notif("a", b"%d;" % tag)
    eventually(lambda: len(agent.update_notifs().get("a", ())) == len(tags))
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            order = np.random.default_rng(0).permutation(tags)
            assert all(pool.map(lambda it: agent.check_remote_xfer_done("a", b"%d;" % it), order))
    finally:
        sys.setswitchinterval(interval)
    assert agent.notifs == {"a": []}


def test_an_agent_closes_as_soon_as_it_is_let_go():
    owner, data = start("owner"), noise(KIB)
    descs = register(owner, data).trim()
    enrol("caller", filled(KIB))
    gc.disable()
    try:
        finish(here.agent, handle := whole("READ", (owner.agent.getLocalMD(), descs)))
        del owner
        with pytest.raises(nixl.nixlRemoteDisconnectError):
            finish(here.agent, handle)
    finally:
        gc.enable()


def test_notifications_survive_removal_and_exit(child):
    def send(metadata):
        here.agent = start("sender")
        for count in range(2):
            here.agent.add_remote_agent(metadata)
            for number in range(500):
                here.agent.send_notif("receiver", str(count * 500 + number))
            if count == 0:
                here.agent.remove_remote_agent("receiver")

    agent = start("receiver")
    child(load)
    child(send, agent.get_agent_metadata())
    assert child.exit() == 0
    assert agent.get_new_notifs() == {"sender": [b"%d" % it for it in range(1000)]}


def test_agents_leave_nothing_behind(child):
    def meet():
        owner = start("owner", enable_listen_thread=True, listen_port=0)
        data, _ = noise(MIB), enrol("caller", filled(MIB))
        descs = register(owner, data).trim()
        here.agent.fetch_remote_metadata("owner", "localhost", owner.listen_port)
        eventually(lambda: here.agent.check_remote_metadata("owner"))
        finish(here.agent, whole("READ", (owner.get_agent_metadata(), descs)))
        here.agent.remove_remote_agent("owner")
        eventually(lambda: footprint()["ledger"]["peer_bytes"] == 0)
        del here.agent

    def count():
        tw.trim()
        return footprint()

    child(load)
    child(meet)
    before = child(lambda: (time.sleep(0.1), count())[1])
    for _ in range(5):
        child(meet)
    eventually(lambda: all(child(count)[key] <= before[key] for key in ("descriptors", "threads")))


def test_a_forked_child_is_refused_and_harms_nothing(child):
    def run():
        descs = enrol("a", noise(KIB), enable_listen_thread=True, listen_port=0)[1]
        if (pid := os.fork()) == 0:
            try:
                here.agent.get_agent_metadata()
            except here.nixl.nixlBackendError as error:
                del here.agent
                os._exit(0 if "fork" in str(error) else 2)
            os._exit(1)
        return os.waitpid(pid, 0)[1], here.agent.check_remote_metadata("a", descs)

    child(load)
    assert child(run) == (0, True)


def test_a_child_forked_while_a_transfer_starts_can_release_it(child):
    def run():
        agent, data, count = start("a"), noise(8 * MIB), 200_000
        at = register(agent, data)[0][0]
        runs = np.array([(at, 8, 0, 16, 2 * count)])
        local, remote = (agent.prep_xfer_dlist(it, runs, "DRAM") for it in ("", "a"))
        own, theirs = np.random.default_rng(0).permutation(2 * count).reshape(2, -1)
        handle = agent.make_prepped_xfer("READ", local, own, remote, theirs)
        poster = threading.Thread(target=finish, args=(agent, handle))
        poster.start()
        time.sleep(0.002)
        if (pid := os.fork()) == 0:
            signal.alarm(5)
            os._exit(int(handle.release() is not None or handle.path is not None))
        poster.join()
        return os.waitpid(pid, 0)[1]

    child(load)
    assert child(run) == 0


def test_addresses_that_would_crash_are_refused():
    agent, page = start("a"), mmap.PAGESIZE
    hidden, readable = (mmap.mmap(-1, page, prot=it) for it in (0, mmap.PROT_READ))
    address_of = lambda it: np.frombuffer(it, np.uint8).ctypes.data  # noqa: E731
    good = filled(page, 3)
    for bad in (page, page), (address_of(hidden), page), (2**63 - 8, 16):
        with pytest.raises(nixl.nixlBackendError, match="cannot register"):
            agent.register_memory([(good.ctypes.data, page, 0, ""), (*bad, 0, "")], "DRAM")
    own = agent.get_xfer_descs([(good.ctypes.data, page, 0)], "DRAM")
    assert not agent.check_remote_metadata("a", own)
    register(agent, good)
    fixed = agent.register_memory([(address_of(readable), page, 0, "")], "DRAM").trim()
    with pytest.raises(nixl.nixlNotFoundError, match="read-only"):
        agent.transfer(agent.initialize_xfer("WRITE", own, fixed, "a"))
    finish(agent, agent.initialize_xfer("READ", own, fixed, "a"))
    assert ctypes.string_at(good.ctypes.data, page) == bytes(page)


def test_destinations_may_repeat_but_not_overlap():
    agent, data = start("a"), noise(KIB)
    at, original = register(agent, data)[0][0], data.copy()

    def read(*pairs):
        lists = ([(at + it, 8, 0) for it in side] for side in zip(*pairs, strict=True))
        lists = [agent.get_xfer_descs(it, "DRAM") for it in lists]
        finish(agent, agent.initialize_xfer("READ", *lists, "a"))

    with pytest.raises(nixl.nixlInvalidParamError, match="overlap"):
        read((0, 100), (4, 200))
    assert np.array_equal(data, original)
    read((0, 100), (8, 300), (0, 200))
    assert np.array_equal(data[:16], np.r_[original[200:208], original[300:308]])


def test_storage_and_wrong_lists_are_refused_with_the_cause():
    agent = start("a")
    with pytest.raises(nixl.nixlNotSupportedError, match="POSIX is a storage back end"):
        start("b", backends=["UCX", "POSIX"])
    with pytest.raises(nixl.nixlNotSupportedError, match="GDS is a storage back end"):
        agent.create_backend("GDS")
    with pytest.raises(nixl.nixlNotFoundError, match="no storage"):
        agent.register_memory([(0, 8, 3, "")], "FILE")
    for wrong in (-1, 8, 0), (1.5, 8, 0), (2**64, 8, 0), (1, 8), None:
        with pytest.raises(TypeError, match="a descriptor must be"):
            agent.get_xfer_descs([(1, 8, 0), wrong], "DRAM")
    mixed = [(2**63 - 1, 8, 0), (8, 8, 1), (np.int64(5), True, 1), (7, 8, 0)]
    assert list(agent.get_xfer_descs(mixed, "DRAM")) == mixed
    data = noise(KIB)
    at = register(agent, data)[0][0]
    for row in (at, 8, 0, 2**63, 3), (at, 8, 0, 8, 2**64 - 1), (2**64 - 1, 8, 0, 8, 1):
        with pytest.raises(nixl.nixlNotFoundError, match="not within one registration"):
            agent.prep_xfer_dlist("", np.array([row], np.uint64), "DRAM")
    with pytest.raises(nixl.nixlMismatchError):
        agent.deserialize_descs(pickle.dumps(agent.get_xfer_descs([(1, 8, 0)], "DRAM")))


def test_the_runner_gives_subprocesses_the_layer():
    inner = "from nixl._api import nixl_agent; import nixl._utils; print(nixl_agent.__module__)"
    command = [sys.executable, "-m", nixl.__name__, "sh", "-c", f'{sys.executable} -c "{inner}"']
    assert subprocess.check_output(command, text=True).startswith("tensorweir.")


def test_the_runner_leaves_a_broken_pipe_to_end_its_command():
    command = [sys.executable, "-m", nixl.__name__, "sh", "-c", "kill -PIPE $$"]
    assert subprocess.run(command, check=False).returncode == -signal.SIGPIPE


def test_asking_in_a_loop_before_the_listener_starts(spawn_host):
    def run():
        caller = start("caller")
        for _ in range(2000):
            caller.fetch_remote_metadata("target", "127.0.0.1")
            caller.send_local_metadata("127.0.0.1")
        caller.invalidate_local_metadata("127.0.0.1")
        data = noise(KIB)
        descs = register(caller, data).trim()
        caller.send_local_metadata("127.0.0.1")
        target = start("target", enable_listen_thread=True)
        eventually(lambda: target.check_remote_metadata("caller", descs))
        return caller.check_remote_metadata("target")

    host = spawn_host()
    host(load)
    assert host(run)


def test_strangers_at_the_listener_get_nothing_and_stop_nobody(monkeypatch):
    monkeypatch.setenv("TENSORWEIR_SECRET", SECRET)
    monkeypatch.setenv("TENSORWEIR_HOST", "127.0.0.1")
    target, caller = start("target", enable_listen_thread=True, listen_port=0), start("caller")
    address = "127.0.0.1", target.listen_port
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address)) for _ in range(80)]
        for junk in b"", noise(KIB).tobytes(), b"TWNXLSN1" + noise(52).tobytes():
            with (
                socket.create_connection(address) as stranger,
                contextlib.suppress(ConnectionError),
            ):
                stranger.sendall(junk)
                stranger.shutdown(socket.SHUT_WR)
                assert len(stranger.makefile("rb").read()) <= 60
        caller.fetch_remote_metadata("target", *address)
        eventually(lambda: caller.check_remote_metadata("target"))
        assert len(idle[0].makefile("rb").read()) == 40


def test_neither_the_secret_nor_a_key_crosses_the_wire(monkeypatch):
    monkeypatch.setenv("TENSORWEIR_SECRET", SECRET)
    monkeypatch.setenv("TENSORWEIR_HOST", "127.0.0.1")
    target, caller = start("target", enable_listen_thread=True, listen_port=0), start("caller")
    seen = {"up": bytearray(), "down": bytearray()}

    def relay(source, sink, record):
        while data := source.recv(MIB):
            record += data
            sink.sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as tap:
        caller.send_local_metadata(*tap.getsockname())
        with (
            tap.accept()[0] as near,
            socket.create_connection(("127.0.0.1", target.listen_port)) as far,
        ):
            down = threading.Thread(target=relay, args=(far, near, seen["down"]))
            down.start()
            relay(near, far, seen["up"])
            down.join()
    assert target.check_remote_metadata("caller")
    known, wire = caller.get_agent_metadata() + SECRET.encode(), seen["up"] + seen["down"]
    assert not any(known[at : at + 8] in wire for at in range(len(known) - 7))

    target.remove_remote_agent("caller")
    with socket.create_connection(("127.0.0.1", target.listen_port)) as replay:
        replay.sendall(seen["up"])
        with contextlib.suppress(ConnectionError):
            replay.makefile("rb").read()
    assert not target.check_remote_metadata("caller")


def test_reaching_an_agent_on_another_host(spawn_host):
    owner, caller, address = spawn_host(), spawn_host(), "192.0.2.1"
    owner(ip, f"link add wire type veth peer name wire netns {caller.pid}")
    for host, own in (owner, address), (caller, "192.0.2.2"):
        host(ip, f"address add {own}/24 dev wire")
        host(ip, "link set wire up")
        host(load)

    def restart(host, name, listens=False, **variables):
        def run():
            vars(here).pop("agent", None)
            for key in "TENSORWEIR_SECRET", *here.nixl._backend.HOST_VARIABLES:
                os.environ.pop(key, None)
            os.environ.update(variables)
            return enrol(name, noise(KIB, len(name)), enable_listen_thread=listens)

        return host(run)

    def read(card):
        here.agent.remove_remote_agent("owner")
        here.tensor[:] = 0
        finish(here.agent, handle := whole("READ", card))
        assert (handle.path, here.tensor.tobytes()) == ("tcp", noise(KIB, 5).tobytes())

    def fetch():
        here.agent.fetch_remote_metadata("owner", address)

    restart(caller, "caller")
    with pytest.raises(nixl.nixlRemoteDisconnectError, match="TENSORWEIR_HOST"):
        caller(read, restart(owner, "owner", listens=True))
    for variable in nixl._backend.HOST_VARIABLES:
        caller(read, restart(owner, "owner", **{variable: address}))
    with pytest.raises(nixl.nixlNotAllowedError, match="TENSORWEIR_SECRET"):
        restart(owner, "owner", listens=True, TENSORWEIR_HOST=address)
    with pytest.raises(nixl.nixlNotAllowedError, match="TENSORWEIR_SECRET"):
        caller(fetch)

    card = restart(owner, "owner", listens=True, TENSORWEIR_SECRET=SECRET)
    restart(caller, "caller", TENSORWEIR_SECRET="a guess")
    caller(fetch)
    eventually(lambda: "same TENSORWEIR_SECRET" in str(caller(warnings)))
    assert not caller(lambda: here.agent.check_remote_metadata("owner"))
    restart(caller, "caller", TENSORWEIR_SECRET=SECRET)
    caller(fetch)
    eventually(lambda: caller(lambda: here.agent.check_remote_metadata("owner", card[1])))
    caller(read, card)
