"""The same programs on NIXL itself and on our layer must give the same results and errors."""

import importlib
import inspect
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import KIB, PATIENCE_S, eventually, here, noise
from nixl_programs import await_notifs, enrol, finish, load, start

BLOCK, BLOCKS, LAYERS = 4 * KIB, 64, 6


@pytest.fixture
def compare(spawn_host):
    """Runs a program with new processes for each package, and returns the result that both give."""

    def run(program, processes):
        results = []
        for is_ours in False, True:
            children = [spawn_host()]
            children += [spawn_host(beside=children[0]) for _ in range(1, processes)]
            for child in children:
                child.start(load, is_ours)
            assert {child.result() for child in children} == {is_ours}
            results.append(program(*children))
            for child in children:
                child.dispose()
        assert results[1] == results[0]
        return results[1]

    return run


def attempt(call):
    """What it returns, or the class of what it raises. Handles differ, so they are only named."""
    try:
        result = call()
    except Exception as error:
        return "TypeError" if isinstance(error, TypeError) else type(error).__name__
    return type(result).__name__ if type(result).__name__.startswith("nixl") else result


def outcomes(*calls):
    """By line number, so that a difference shows where it is."""
    return {call.__code__.co_firstlineno: attempt(call) for call in calls}


def test_names_and_signatures(compare):
    def survey():
        api, bindings = here.nixl._api, here.nixl._bindings
        classes = {name: it for name, it in vars(bindings).items() if name.startswith("nixl")}
        functions = inspect.getmembers(api.nixl_agent, inspect.isfunction)
        functions = [item for item in functions if item[0] == "__init__" or item[0][0] != "_"]
        functions.append(("config", api.nixl_agent_config))
        helpers = "ba_buf", "malloc_passthru", "get_logger", "nixlAgent", "nixl_xfer_handle"
        return {
            "classes": {name for name, it in classes.items() if isinstance(it, type)},
            "constants": {
                name: it if isinstance(it, str) else int(it)
                for name, it in vars(bindings).items()
                if name.isupper() and name != "HAVE_UCX_GPU_DEVICE_API"
            },
            "helpers": [hasattr(here.nixl, name) for name in helpers],
            "logger": importlib.import_module("nixl.logging").get_logger("_test").name,
            **{name: list(inspect.signature(it).parameters) for name, it in functions},
        }

    assert len(compare(lambda child: child(survey), 1)) > 40


def test_descriptor_lists(compare):
    def program():
        nixl, agent = here.nixl, start("a")
        rows = [(4096, 16, 0), (8192, 32, 1)]
        moved = agent.get_xfer_descs(rows, "DRAM")
        registered = agent.get_reg_descs([(*row, "tag") for row in rows], "VRAM")

        def items(descs):
            return [descs[index] for index in range(descs.descCount())], int(descs.getType())

        def edit(descs, item):
            descs.append(item)
            descs[0] = item
            descs.remDesc(1)
            return items(descs), descs.index(item), descs.clear(), descs.isEmpty(), bool(descs)

        return outcomes(
            lambda: (items(moved), items(registered), items(registered.trim())),
            lambda: moved == agent.get_xfer_descs(np.array(rows), "cpu"),
            lambda: moved == agent.get_xfer_descs(rows, "VRAM"),
            lambda: moved == nixl.nixlXferDList(nixl.DRAM_SEG, np.array(rows, np.uint64)),
            lambda: items(agent.get_reg_descs(np.array(rows), "DRAM")),
            lambda: items(agent.get_remote_descs([(1, 2, 3, "b")], "VRAM")),
            lambda: items(agent.get_xfer_descs([tuple(np.array(rows[0]))], "DRAM")),
            lambda: items(agent.deserialize_descs(agent.get_serialized_descs(moved))),
            lambda: pickle.loads(pickle.dumps(registered)) == registered,
            lambda: nixl.nixlXferDList(nixl.DRAM_SEG, 3).descCount(),
            lambda: agent.get_xfer_descs(moved) is moved,
            lambda: agent.get_xfer_descs(registered),
            lambda: agent.get_reg_descs(moved),
            lambda: agent.get_xfer_descs(rows),
            lambda: agent.get_reg_descs(rows, "DRAM"),
            lambda: agent.get_xfer_descs([list(rows[0])], "DRAM"),
            lambda: agent.get_xfer_descs(np.zeros((2, 4), np.int64), "DRAM"),
            lambda: agent.get_xfer_descs(np.zeros((2, 3)), "DRAM"),
            lambda: agent.get_xfer_descs(np.array(rows * 2)[::2], "DRAM"),
            lambda: agent.get_xfer_descs([], "DRAM"),
            lambda: agent.get_xfer_descs(rows, "dram"),
            lambda: moved.index((1, 2, 3)),
            lambda: moved.remDesc(2),
            lambda: edit(moved, (1, 2, 3)),
            lambda: edit(registered, (1, 2, 3, "longer tag")),
        )

    assert len(compare(lambda child: child(program), 1)) == 25


def test_calls_that_are_wrong_or_unusual(compare):
    def program():
        nixl, a, b = here.nixl, start("a", capture_telemetry=True), start("b")
        bare, late = start("bare", backends=[]), start("late")
        own, theirs, other = (noise(8192, seed) for seed in range(3))
        x, y, z = own.ctypes.data, theirs.ctypes.data, other.ctypes.data
        empty = nixl.nixlRegDList(nixl.DRAM_SEG)

        def reg(*ranges):
            return a.get_reg_descs([(*it, 0, "") for it in ranges], "DRAM")

        def descs(*ranges):
            return a.get_xfer_descs([(*it, 0) for it in ranges], "DRAM")

        def read(local, remote, agent="b", message=b""):
            return a.initialize_xfer("READ", descs(*local), descs(*remote), agent, message)

        def strided(*row):
            return a.prep_xfer_dlist("b", np.array([row]), "DRAM")

        def select(own, theirs, **options):
            return a.make_prepped_xfer("READ", local, own, remote, theirs, **options)

        def figures(handle):
            finish(a, handle)
            telemetry = a.get_xfer_telemetry(handle)
            is_recent = 0 <= time.monotonic() - telemetry.startTime / 1e6 < 60
            is_ordered = telemetry.postDuration <= telemetry.xferDuration
            return telemetry.totalBytes, telemetry.descCount, is_recent, is_ordered

        a.register_memory(reg((x, 8192)))
        b.register_memory(reg((y, 4096), (y + 4096, 4096)))
        name = a.add_remote_agent(b.get_agent_metadata())
        local = a.prep_xfer_dlist("", descs(*[(x + 8 * i, 8) for i in range(8)], (x + 100, 4)))
        remote = a.prep_xfer_dlist(
            name, np.array([[y, 8, 0, 8, 4], [y + 4096, 8, 0, 16, 4]]), "DRAM"
        )
        again = read([(x, 8)], [(y, 8)], message="one")
        return outcomes(
            lambda: name,
            lambda: nixl.nixl_agent(""),
            lambda: nixl.nixl_agent_config(sync_mode=1),
            lambda: (a.get_backend_mem_types("UCX"), a.get_plugin_mem_types("UCX")),
            lambda: (a.get_backend_params("UCX"), a.get_plugin_params("NONE"), a.name),
            lambda: a.create_backend("UCX"),
            lambda: a.create_backend("NONE"),
            lambda: bare.register_memory(reg((z, 8))),
            lambda: bare.get_new_notifs(),
            lambda: bare.add_remote_agent(b.get_agent_metadata()),
            lambda: a.register_memory(reg((0, 8192))),
            lambda: a.register_memory([(z, 8, 0)], "DRAM"),
            lambda: a.register_memory([(z, 8, 0, "")], "FILE"),
            lambda: a.register_memory([(z, 8, 0, "")], "VRAM"),
            lambda: a.register_memory(reg((z, 8)), backends=["NONE"]),
            lambda: a.register_memory(empty),
            lambda: a.deregister_memory(empty),
            lambda: a.deregister_memory(reg((x, 100))),
            lambda: a.query_memory(reg((x, 8192)), "UCX"),
            lambda: a.query_memory(reg((x, 8192)), "NONE"),
            lambda: a.add_remote_agent(b"junk"),
            lambda: a.add_remote_agent(a.get_agent_metadata()),
            lambda: a.add_remote_agent(b.get_agent_metadata()),
            lambda: [a.check_remote_metadata(it) for it in ("a", "b", "nobody")],
            lambda: [a.check_remote_metadata("b", descs((it, 8))) for it in (y, z)],
            lambda: a.make_connection("b"),
            lambda: a.make_connection("nobody"),
            lambda: read([(x, 8192)], [(y, 8192)]),
            lambda: read([(x, 8)], [(y, 9)]),
            lambda: read([(x, 8), (x + 8, 8)], [(y, 8)]),
            lambda: read([(z, 8)], [(y, 8)]),
            lambda: read([(x, 8)], [(y, 8)], "nobody"),
            lambda: a.initialize_xfer("read", descs((x, 8)), descs((y, 8)), "b"),
            lambda: (finish(a, read([(x, 0)], [(y, 0)], message=b"none")), await_notifs(b, 1)),
            lambda: (finish(a, read([(x, 8)] * 3, [(y + 64, 8)] * 3)), own[:16].tobytes()),
            lambda: a.check_xfer_state(again),
            lambda: a.get_xfer_telemetry(again),
            lambda: (a.estimate_xfer_cost(again), a.query_xfer_backend(again)),
            lambda: ([finish(a, again, it) for it in (b"", b"two", b"")], await_notifs(b, 3)),
            lambda: figures(read([(x, 8), (x + 8, 8), (x + 32, 5)], [(y, 8), (y + 8, 8), (y, 5)])),
            lambda: (figures(select([0, 1, 2], [0, 1, 5])), own[:40].tobytes()),
            lambda: (finish(a, select(range(2), (7, 2))), own[:40].tobytes()),
            lambda: select([], []),
            lambda: select([0], [0, 1]),
            lambda: select([0], [8]),
            lambda: select([-1], [0]),
            lambda: select([8], [0]),
            lambda: select(np.zeros((1, 1), np.int32), [0]),
            lambda: a.make_prepped_xfer("READ", remote, [0], local, [0]),
            lambda: a.make_prepped_xfer("READ", local, [0], local, [1]),
            lambda: strided(y, 8, 0, 8, 1024),
            lambda: strided(y, 8, 0, 4, 4),
            lambda: strided(y, 8, 0, 8, 0),
            lambda: strided(y, 0, 0, 8, 1),
            lambda: strided(y, 8, 1, 8, 1),
            lambda: strided(y, 8.0, 0, 8, 1),
            lambda: a.prep_xfer_dlist("b", np.array([[y, 8, 0, 8, 1]])),
            lambda: a.prep_xfer_dlist("b", nixl.nixlXferDList(nixl.DRAM_SEG)),
            lambda: a.prep_xfer_dlist("b", [[y, 8, 0]], "DRAM"),
            lambda: a.prep_xfer_dlist("nobody", descs((y, 8))),
            lambda: (finish(a, read([(x, 8)], [(x + 64, 8)], "a", b"own")), await_notifs(a, 1)),
            lambda: (own[:80].tobytes(), a.send_notif("a", "self"), await_notifs(a, 1)),
            lambda: (a.send_notif("b", b""), a.send_notif(b"b", "text"), await_notifs(b, 2)),
            lambda: b.send_notif("a", b"unknown there"),
            lambda: b.get_partial_agent_metadata(reg((y, 8))),
            lambda: late.add_remote_agent(b.get_partial_agent_metadata(reg((y, 4096)))),
            lambda: late.add_remote_agent(b.get_partial_agent_metadata(empty)),
            lambda: late.add_remote_agent(b.get_partial_agent_metadata(reg((y, 4096)))),
            lambda: [late.check_remote_metadata("b", descs((it, 8))) for it in (y, y + 4096)],
            lambda: late.add_remote_agent(start("b").get_agent_metadata()),
            lambda: b.get_xfer_telemetry(again),
            lambda: a.send_local_metadata(),
            lambda: a.fetch_remote_metadata("b"),
            lambda: (a.remove_remote_agent("nobody"), a.remove_remote_agent("b")),
            lambda: (a.check_xfer_state(again), a.check_remote_metadata("b")),
            lambda: a.transfer(again),
            lambda: a.add_remote_agent(b.get_agent_metadata()),
            lambda: select([0], [0]),
            lambda: (again.release(), again.release(), a.release_dlist_handle(remote)),
            lambda: a.deregister_memory(a.register_memory(reg((x, 8192)))),
        )

    results = compare(lambda child: child(program), 1)
    assert list(results.values()).count("nixlNotFoundError") > 15


def open_cache(name, **options):
    """Registers layers by their addresses, and returns what a peer needs."""
    here.agent = start(name, **options)
    here.cache = [noise(BLOCKS * BLOCK, [len(name), layer]) for layer in range(LAYERS)]
    addresses = [layer.ctypes.data for layer in here.cache]
    here.agent.register_memory([(it, BLOCKS * BLOCK, 0, "") for it in addresses], "DRAM", ["UCX"])
    return here.agent.get_agent_metadata(), addresses


def every_layer(blocks):
    return (np.arange(LAYERS)[:, None] * BLOCKS + blocks).ravel()


def blocks_of(child):
    return np.array(child(lambda: here.cache)).reshape(LAYERS, BLOCKS, BLOCK)


def test_reading_blocks_as_vllm_does_until_the_owner_dies(compare):
    theirs, own = [5, 6, 7, 63, 0], [1, 2, 3, 9, 40]

    def prepare(metadata, remote, local):
        def handle(name, addresses):
            rows = [(it + block * BLOCK, BLOCK, 0) for it in addresses for block in range(BLOCKS)]
            return here.agent.prep_xfer_dlist(name, here.agent.get_xfer_descs(rows, "DRAM"))

        name = here.agent.add_remote_agent(metadata)
        here.lists = handle("NIXL_INIT_AGENT", local), handle(name, remote)

    def read():
        sides = here.lists[0], every_layer(own), here.lists[1], every_layer(theirs)
        handle = here.agent.make_prepped_xfer("READ", *sides, notif_msg=b"request:1")
        finish(here.agent, handle)
        telemetry = here.agent.get_xfer_telemetry(handle)
        here.agent.release_xfer_handle(handle)
        return telemetry.totalBytes, telemetry.descCount

    def program(prefill, decode):
        card = prefill(open_cache, "prefill")
        decode(prepare, *card, decode(lambda: open_cache("d", capture_telemetry=True))[1])
        expected = blocks_of(decode)
        expected[:, own] = blocks_of(prefill)[:, theirs]
        figures = decode(read)
        assert np.array_equal(blocks_of(decode), expected)
        notifs = prefill(lambda: await_notifs(here.agent, 1))
        prefill.kill()
        return figures, notifs, decode(attempt, read)

    assert compare(program, 2) == (
        (LAYERS * len(own) * BLOCK, LAYERS * 3),
        {"d": [b"request:1"]},
        "nixlRemoteDisconnectError",
    )


def test_writing_slices_from_threads_as_sglang_does(compare):
    def write(metadata, remote, local):
        agent = here.agent
        agent.add_remote_agent(metadata)

        def half(name, addresses, offset):
            runs = [(it + offset, BLOCK // 2, 0, BLOCK, BLOCKS) for it in addresses]
            return agent.prep_xfer_dlist(name, np.array(runs, np.uint64), "DRAM")

        source, target = half("", local, 0), half("decode", remote, BLOCK // 2)

        def send(block):
            own, theirs = (every_layer([it]).astype(np.int32) for it in (block, BLOCKS - 1 - block))
            finish(agent, agent.make_prepped_xfer("WRITE", source, own, target, theirs, str(block)))

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(send, range(BLOCKS)))

    def open_sender():
        strict = here.nixl._api.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT
        return open_cache("p", sync_mode=strict)[1]

    def program(prefill, decode):
        card, local = decode(open_cache, "decode"), prefill(open_sender)
        expected = blocks_of(decode)
        expected[:, :, BLOCK // 2 :] = blocks_of(prefill)[:, ::-1, : BLOCK // 2]
        prefill(write, *card, local)
        notifs = decode(lambda: await_notifs(here.agent, BLOCKS))
        assert np.array_equal(blocks_of(decode), expected)
        return sorted(map(int, notifs["p"]))

    assert compare(program, 2) == list(range(BLOCKS))


def test_torch_tensors(spawn_host):
    def import_torch():
        sys.pycache_prefix = None  # Its installed bytecode saves many seconds.
        importlib.import_module("torch")

    def program(package):
        import torch

        here.nixl = importlib.import_module(package)
        agent, tensors = start("a"), [torch.full((10, 3), it) for it in range(4)]
        descs = agent.register_memory(tensors)
        lists = agent.get_xfer_descs(tensors[:2]), agent.get_xfer_descs(tensors[2:])
        finish(agent, agent.initialize_xfer("READ", *lists, "a"))
        return outcomes(
            lambda: [tensor.unique().tolist() for tensor in tensors],
            lambda: descs[1] == (tensors[1].data_ptr(), 240, 0, b""),
            lambda: agent.get_xfer_descs(tensors[0][2:])[0][1:],
            lambda: agent.prep_xfer_dlist("a", list(tensors[0])),
            lambda: agent.get_xfer_descs(tensors[0].T),
            lambda: agent.get_reg_descs([tensors[0], tensors[1].to("meta")]),
            lambda: agent.register_memory([tensors[0].T]),
        )

    child = spawn_host()
    child.start(import_torch)
    child.result(4 * PATIENCE_S)
    child(load, False)
    results = child(program, "tensorweir.integrations.nixl")
    assert results == child(program, "nixl")
    assert next(iter(results.values())) == [[2], [3], [2], [3]]
    with pytest.raises(RuntimeError, match="imported already"):
        child(load, True)


def test_meeting_by_listener(compare):
    def listen(name, port):
        descs = enrol(name, noise(KIB, port), enable_listen_thread=True, listen_port=port)[1]
        here.serialized = here.agent.get_serialized_descs(descs)

    def serve():
        eventually(lambda: here.agent.check_remote_metadata("caller"))
        here.agent.send_notif("caller", here.serialized)
        eventually(
            lambda: here.agent.check_remote_xfer_done("caller", b"done", tag_is_prefix=False)
        )
        eventually(lambda: not here.agent.check_remote_metadata("caller"))
        return here.agent.update_notifs()

    def call():
        agent = here.agent
        agent.fetch_remote_metadata("target", "127.0.0.1", 5555)
        agent.send_local_metadata("127.0.0.1", 5555)
        remote = agent.deserialize_descs(await_notifs(agent, 1)["target"][0])
        eventually(lambda: agent.check_remote_metadata("target", remote))
        local = here.descs.trim()
        finish(agent, agent.initialize_xfer("READ", local, remote, "target", b"all done"))
        agent.invalidate_local_metadata("127.0.0.1", 5555)
        return here.tensor.tobytes()

    def program(target, caller):
        target.start(listen, "target", 5555)
        caller(listen, "caller", 6000)
        target.result()
        target.start(serve)
        return caller(call), target.result()

    assert compare(program, 2) == (noise(KIB, 5555).tobytes(), {"caller": []})


def test_the_lower_layer_and_its_helpers(compare):
    def program():
        nixl, agents, lists = here.nixl, [], []
        for name in "ab":
            agent = nixl.nixlAgent(name, nixl.nixlAgentConfig(True))
            backend, address = agent.createBackend("UCX", {}), nixl.malloc_passthru(256)
            descs = nixl.nixlRegDList(nixl.DRAM_SEG)
            descs.addDesc((address, 256, 0, name))
            assert agent.registerMem(descs, [backend]) == nixl.NIXL_SUCCESS
            agents.append(agent)
            lists.append(descs)
        (a, b), (source, target) = agents, (descs[0][0] for descs in lists)
        nixl.ba_buf(source, 256)
        name = a.loadRemoteMD(b.getLocalMD())
        sides = a.prepXferDlist(lists[0].trim()), [0], a.prepXferDlist(name, lists[1].trim()), [0]
        handle = a.makeXferReq(nixl.NIXL_WRITE, *sides, "sent")
        a.postXferReq(handle)
        eventually(lambda: a.getXferStatus(handle) == nixl.NIXL_SUCCESS)
        notifs = eventually(lambda: b.getNotifs({}))
        nixl.verify_transfer(source, target, 256)
        ends = a.releaseXferReq(handle), a.invalidateRemoteMD(name), b.deregisterMem(lists[1])
        nixl.free_passthru(target)
        return name, notifs, [int(status) for status in ends]

    assert compare(lambda child: child(program), 1) == (b"b", {"a": [b"sent"]}, [0, 0, 0])
