"""The NIXL layer with VRAM, registered by address, between two processes."""

import os

import numpy as np
import pytest
import torch

from harness import Child, here, noise
from nixl_programs import await_notifs, finish, load, start

# TEST_DEVICE=cpu rehearses these on a machine with no GPU.
DEVICE = os.environ.get("TEST_DEVICE", "cuda")
KIND, PATH = ("VRAM", "cuda-ipc") if DEVICE == "cuda" else ("DRAM", "shm")
LAYERS, BLOCKS, BLOCK = 4, 64, 4608


def values(seed):
    return noise(LAYERS * BLOCKS * BLOCK, seed).reshape(LAYERS, BLOCKS, BLOCK)


def open_cache(name, seed):
    load()
    here.agent = start(name)
    here.cache = [torch.from_numpy(layer).to(DEVICE) for layer in values(seed)]
    assert np.array_equal(contents(), values(seed))  # Which also waits for the copies.
    rows = [(layer.data_ptr(), layer.nbytes, 0, "") for layer in here.cache]
    here.descs = here.agent.register_memory(rows, KIND)
    return here.agent.get_agent_metadata(), [row[0] for row in rows]


def contents():
    return np.array([layer.cpu().numpy() for layer in here.cache])


def test_blocks_move_by_index_until_deregistered():
    owner = Child()
    try:
        owner.start(open_cache, "owner", 1)
        own, (metadata, theirs) = open_cache("caller", 2)[1], owner.result()
        agent, firsts = here.agent, np.arange(LAYERS)[:, None] * BLOCKS
        agent.add_remote_agent(metadata)

        def move(operation, local, name, remote):
            sides = []
            for at, bases, blocks in (
                ("", own, local),
                (name, own if name == "caller" else theirs, remote),
            ):
                runs = np.array([(base, BLOCK, 0, BLOCK, BLOCKS) for base in bases])
                sides += [agent.prep_xfer_dlist(at, runs, KIND), (firsts + blocks).ravel()]
            finish(agent, handle := agent.make_prepped_xfer(operation, *sides, operation))
            assert handle.path == PATH

        expected, written = values(2), values(1)
        move("READ", [3, 9], "owner", [63, 0])
        expected[:, [3, 9]] = written[:, [63, 0]]
        move("WRITE", [1], "owner", [7])
        written[:, 7] = expected[:, 1]
        move("READ", [20], "caller", [3])
        expected[:, 20] = expected[:, 3]
        assert np.array_equal(contents(), expected)
        assert owner(lambda: await_notifs(here.agent, 2)) == {"caller": [b"READ", b"WRITE"]}

        owner(lambda: here.agent.deregister_memory(here.descs))
        with pytest.raises(here.nixl.nixlNotFoundError, match="closed"):
            move("WRITE", [2], "owner", [8])
        assert np.array_equal(owner(contents), written)
    finally:
        owner.dispose()


def test_host_memory_is_no_vram():
    load()
    data = noise(BLOCK)
    with pytest.raises(here.nixl.nixlBackendError, match="cannot register"):
        start("a").register_memory([(data.ctypes.data, BLOCK, 0, "")], "VRAM")
