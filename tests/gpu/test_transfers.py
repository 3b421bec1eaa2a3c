"""Transfers with CUDA tensors at either end, between real processes."""

import asyncio
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorweir as tw
from harness import (
    MIB,
    PATIENCE_S,
    Child,
    eventually,
    failure,
    failures,
    here,
    noise,
    promptly,
    warnings,
)

LEN = 3 * MIB
PATHS = ["cuda-ipc", "shm", "tcp"]


def place(where, data):
    """A copy of an array, in one kind of memory."""
    source = torch.from_numpy(data)
    if where == "cuda":
        # Cut from a larger block, at an odd address.
        return torch.empty(len(data) + 77, dtype=torch.uint8, device="cuda")[13:-64].copy_(source)
    if where == "pool":
        return tw.torch.empty(len(data), torch.uint8).copy_(source)
    return source.pin_memory() if where == "pinned" else source.clone()


def busy(seconds):
    """Queues a kernel that takes about this long."""
    torch.cuda._sleep(int(seconds * 2e9))


def start_owner(child):
    def run():
        here.engine = tw.Engine()
        torch.zeros(1, device="cuda")

    child.start(run)
    return child


def share(owner, where, data):
    def run():
        here.tensors = [place(one, data) for one in where]
        here.region = here.engine.register(here.tensors, writable=True)
        return here.region.handle

    return owner(run)


def contents(owner):
    return owner(lambda: [tensor.cpu().numpy() for tensor in here.tensors])


@pytest.fixture(scope="module")
def children():
    """Started side by side, since each takes seconds to import torch."""
    expandable = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    names = ["owner", "doomed", "exiting", "limited", "expandable"]
    made = {
        name: start_owner(Child(env=expandable if name == "expandable" else ())) for name in names
    }
    for child in made.values():
        child.result(120)
    yield made
    for child in made.values():
        child.dispose()


@pytest.fixture
def owner(children):
    yield children["owner"]
    children["owner"](lambda: hasattr(here, "region") and here.region.close())


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


@pytest.fixture
def engine(path):
    with tw.Engine(transports=[path]) as engine:
        yield engine


def selections():
    """Each with the remote and the local bytes that it pairs."""
    yield None, slice(None), slice(None)
    for size, count, offset in [(4096, 500, 0), (100, 9000, 2), (40_001, 50, 1), (MIB + 4, 2, 4)]:
        remote, local = (np.random.default_rng(seed).permutation(count) for seed in (1, 2))
        spread = lambda indices, size=size: (indices[:, None] * size + np.arange(size)).ravel()  # noqa: E731
        yield (
            tw.Blocks(size, remote, local, local_offset=offset),
            spread(remote),
            spread(local) + offset,
        )
    spans = [1, 9, 2_500_000, 1_200_000], [2_000_000, 9, 5, 64], [1_100_001, 0, 17, 40_000]
    yield (
        tw.Spans(*spans),
        *(
            np.concatenate([np.arange(at, at + n) for at, n in zip(side, spans[2], strict=True)])
            for side in spans[:2]
        ),
    )


@pytest.mark.parametrize(
    ("transports", "remote", "local", "expected"),
    [
        (None, "cuda cuda", "cuda cuda", "cuda-ipc"),
        (None, "cuda", "pool", "cuda-ipc"),
        (None, "cuda", "pinned", "cuda-ipc"),
        (None, "cuda pool", "pool cuda", "cuda-ipc"),
        (None, "cuda", "plain", "shm"),
        (None, "pool", "cuda", "shm"),
        (None, "plain", "cuda", "shm"),
        (None, "cuda plain cuda", "plain cuda cuda", "shm"),
        (["shm"], "cuda", "cuda", "shm"),
        (["tcp"], "cuda cuda", "cuda cuda", "tcp"),
        (["tcp"], "cuda", "plain", "tcp"),
        (["tcp"], "pool", "cuda", "tcp"),
    ],
)
def test_bytes_arrive_between_any_two_kinds_of_memory(owner, transports, remote, local, expected):
    theirs, ours = noise(LEN, 1), noise(LEN, 2)
    with tw.Engine(transports=transports) as engine:
        for selection, at_remote, at_local in selections():
            handle = share(owner, remote.split(), theirs)
            tensors, wanted = [place(where, ours) for where in local.split()], ours.copy()
            wanted[at_local] = theirs[at_remote]
            transfer = engine.read(handle, tensors, selection)
            transfer.wait(PATIENCE_S)
            assert transfer.path == expected
            assert all(np.array_equal(tensor.cpu().numpy(), wanted) for tensor in tensors)

            tensors, wanted = [place(where, ours) for where in local.split()], theirs.copy()
            wanted[at_remote] = ours[at_local]
            engine.write(handle, tensors, selection).wait(PATIENCE_S)
            assert all(np.array_equal(found, wanted) for found in contents(owner))
            owner(lambda: here.region.close())


@pytest.mark.parametrize("other", ["cuda", "pool"])
def test_kernels_copy_every_alignment_and_length_and_nothing_beside(other):
    rng, source = np.random.default_rng(0), noise(LEN, 1)
    lengths = rng.choice([1, 2, 15, 16, 17, 31, 511, 4096, 4097, 16384, 16385, 40_000], 70)
    remote, local = (np.arange(70) * 41_000 + rng.integers(0, 32, 70) for _ in range(2))
    with tw.Engine() as engine, engine.register(place(other, source)) as region:
        target, wanted = place("cuda", np.zeros(LEN, np.uint8)), np.zeros(LEN, np.uint8)
        engine.read(region.handle, target, tw.Spans(remote, local, lengths)).wait()
        for start, to, length in zip(remote, local, lengths, strict=True):
            wanted[to : to + length] = source[start : start + length]
        assert np.array_equal(target.cpu().numpy(), wanted)
        for size in (1, 6, 48, 4096, 20_000):
            order = rng.permutation(LEN // size)[:50_000]
            engine.read(region.handle, target, tw.Blocks(size, order, order)).wait()
            at = (order[:, None] * size + np.arange(size)).ravel()
            wanted[at] = source[at]
            assert np.array_equal(target.cpu().numpy(), wanted)


def test_a_tensor_above_4_gib_arrives(owner):
    def run():
        here.region = here.engine.register(torch.arange(5 << 27, device="cuda"))
        return here.region.handle

    target = torch.zeros(5 << 27, dtype=torch.int64, device="cuda")
    with tw.Engine() as engine:
        engine.read(owner(run), target).wait(PATIENCE_S)
    assert torch.equal(target, torch.arange(5 << 27, device="cuda"))


class Foreign:
    """A tensor of a framework that offers only DLPack."""

    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Foreign], ids=["torch", "dlpack"])
@pytest.mark.parametrize("registered", [False, True])
def test_a_write_waits_for_a_source_that_is_still_being_computed(owner, engine, wrap, registered):
    handle, source = share(owner, ["cuda"], noise(LEN)), place("cuda", noise(LEN))
    local = engine.register([wrap(source)]) if registered else [wrap(source)]
    engine.write(handle, local).wait(PATIENCE_S)
    source.fill_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        busy(0.1)
        source.fill_(7)
        transfer = engine.write(handle, local)
    transfer.wait(PATIENCE_S)
    assert (contents(owner)[0] == 7).all()


@pytest.mark.parametrize("empty", [torch.empty, tw.torch.empty], ids=["torch", "pool"])
def test_a_write_waits_for_a_copy_into_its_pinned_source(owner, engine, empty):
    handle, source = (
        share(owner, ["cuda"], noise(LEN)),
        empty(LEN, dtype=torch.uint8, pin_memory=True),
    )
    sevens = place("cuda", np.full(LEN, 7, np.uint8))
    engine.write(handle, [source.fill_(1)]).wait(PATIENCE_S)
    busy(0.1)
    engine.write(handle, [source.copy_(sevens, non_blocking=True)]).wait(PATIENCE_S)
    assert (contents(owner)[0] == 7).all()


def test_a_read_waits_for_kernels_that_still_use_its_destination(owner, engine):
    handle, target = share(owner, ["cuda"], noise(LEN)), place("cuda", noise(LEN, 1))
    engine.read(handle, [target]).wait(PATIENCE_S)
    target.fill_(1)
    busy(0.1)
    before = target.clone()
    asyncio.run(asyncio.wait_for(engine.read(handle, [target]), PATIENCE_S))
    assert (before == 1).all()
    assert np.array_equal(target.cpu().numpy(), noise(LEN))


@pytest.mark.parametrize("by_grant", [False, True])
def test_peers_wait_for_the_kernels_before_a_register_or_grant(owner, engine, by_grant):
    def run():
        tensor = torch.zeros(LEN, dtype=torch.uint8, device="cuda").fill_(1)
        here.region = here.engine.register(tensor) if by_grant else None
        busy(0.2)
        tensor.fill_(7)
        here.region = here.region or here.engine.register(tensor)
        return here.region.grant().handle if by_grant else here.region.handle

    target = torch.zeros(LEN, dtype=torch.uint8, device="cuda")
    engine.read(owner(run), target).wait(PATIENCE_S)
    assert (target == 7).all()


def test_a_slow_kernel_holds_up_only_the_transfers_of_its_own_stream(owner, engine):
    handle, target = share(owner, ["cuda"], noise(LEN)), place("cuda", noise(LEN, 1))
    engine.read(handle, [target]).wait(PATIENCE_S)
    slow = torch.cuda.Stream()
    with torch.cuda.stream(slow):
        busy(0.5)
        waiting = engine.read(handle, [target])
    engine.read(handle, [target]).wait(PATIENCE_S)
    waiting.cancel()
    assert not slow.query()
    assert isinstance(failure(waiting), tw.CancelledError)
    slow.synchronize()


def test_no_write_lands_after_close(owner, engine):
    def close_and_wipe():
        here.region.close()
        here.tensors[0].fill_(7)
        torch.cuda.synchronize()

    handle = share(owner, ["cuda"], noise(16 * MIB))
    source = [place("cuda", noise(16 * MIB))]
    engine.write(handle, source).wait(PATIENCE_S)
    owner.start(lambda: (time.sleep(0.02), close_and_wipe()))
    while not (errors := failures([engine.write(handle, source) for _ in range(64)])):
        pass
    owner.result()
    assert errors == {tw.AccessError}
    assert (contents(owner)[0] == 7).all()


def test_an_owner_gets_its_memory_back_from_peers_when_its_region_closes(owner):
    def run():
        here.region = here.engine.register(torch.ones(3 << 30, dtype=torch.uint8, device="cuda"))
        return here.region.handle

    owner(lambda: (vars(here).pop("tensors", None), torch.cuda.empty_cache()))
    with tw.Engine() as engine:
        target = torch.zeros(16, dtype=torch.uint8, device="cuda")
        engine.read(owner(run), target, tw.Blocks(16, [5])).wait(PATIENCE_S)
        before = torch.cuda.mem_get_info()[0]
        owner(lambda: (here.region.close(), torch.cuda.empty_cache()))
        eventually(lambda: torch.cuda.mem_get_info()[0] > before + (2 << 30))


def test_an_owner_that_frees_and_registers_again_is_mapped_again(owner):
    def again(value):
        hasattr(here, "region") and here.region.close()
        torch.cuda.empty_cache()
        here.region = here.engine.register(torch.full((64 * MIB,), value, device="cuda"))
        return here.region.handle

    target = torch.zeros(64 * MIB, dtype=torch.int64, device="cuda")
    with tw.Engine(transports=["cuda-ipc"]) as engine:
        for value in range(20):
            engine.read(owner(again, value), target).wait(PATIENCE_S)
            assert (target == value).all()


def test_unmapping_a_peer_behind_a_slow_kernel_holds_up_no_transfer(owner):
    target, source = place("cuda", noise(LEN)), place("cuda", noise(LEN))
    with tw.Engine() as engine, engine.register([source]) as own:
        for handle in own.handle, share(owner, ["cuda"], noise(LEN)):
            engine.read(handle, [target]).wait(PATIENCE_S)
        side = torch.cuda.Stream()
        busy(1)
        owner(lambda: here.region.close())
        time.sleep(0.1)
        with torch.cuda.stream(side):
            engine.read(own.handle, [target]).wait(PATIENCE_S)
        assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_expandable_segments_are_staged_with_a_warning(children):
    handle, data = share(children["expandable"], ["cuda"], noise(LEN)), noise(LEN)

    def run():
        target = place("cuda", data * 0)
        transfer = here.engine.read(handle, [target])
        transfer.wait(PATIENCE_S)
        return transfer.path, np.array_equal(target.cpu().numpy(), data), warnings()

    path, is_equal, logged = children["owner"](run)
    assert (path, is_equal) == ("shm", True)
    assert sum("expandable_segments" in line for line in logged) == 1


def test_an_expandable_tensor_is_still_a_full_speed_local_side(children, owner):
    handle = share(owner, ["cuda"], noise(48 * MIB))

    def run():
        target = place("cuda", np.zeros(48 * MIB, np.uint8))
        transfer = here.engine.read(handle, [target])
        transfer.wait(PATIENCE_S)
        return transfer.path, np.array_equal(target.cpu().numpy(), noise(48 * MIB))

    assert children["expandable"](run) == ("cuda-ipc", True)


def test_killing_the_exporter_fails_its_transfers_and_leaves_the_gpu_usable(children):
    doomed, target = children["doomed"], place("cuda", noise(64 * MIB))
    handle = share(doomed, ["cuda"], noise(64 * MIB))
    with tw.Engine() as engine:
        engine.read(handle, [target]).wait(PATIENCE_S)
        threading.Timer(0.02, doomed.kill).start()
        calls = [engine.read, engine.write] * 50
        with promptly():
            while not (errors := failures([call(handle, [target]) for call in calls])):
                pass
    assert errors == {tw.PeerLostError}
    assert target.fill_(3).sum().item() == 3 * 64 * MIB


def test_a_process_exits_cleanly_with_transfers_in_flight(children, owner):
    handle = share(owner, ["cuda"], noise(64 * MIB))

    def run():
        targets = [[place(where, noise(64 * MIB))] for where in ("cuda", "pool")]
        here.tcp = tw.Engine(transports=["tcp"])
        here.engine.read(handle, targets[1]).wait()
        here.kept = [
            engine.read(handle, targets[n % 2])
            for n in range(500)
            for engine in (here.engine, here.tcp)
        ]

    children["exiting"](run)
    assert children["exiting"].exit() == 0


def test_a_process_without_a_gpu_context_reads_gpu_memory_and_gets_none(owner, spawn):
    handle = share(owner, ["cuda"], noise(LEN))

    def run():
        target = tw.zeros(LEN, "uint8")
        with tw.Engine() as engine:
            engine.read(handle, [target]).wait(PATIENCE_S)
        return np.array_equal(target, noise(LEN)), "libcuda" in Path("/proc/self/maps").read_text()

    assert spawn()(run) == (True, False)


def held(resource, name):
    return sum(row.holders.get(name, 0) for row in tw.usage() if row.resource == resource)


def test_device_memory_is_counted_exactly_until_its_last_reference():
    tensor = tw.torch.zeros((3, 1000), torch.bfloat16, "cuda", name="counted")
    view = tensor[1].add_(2)
    del tensor
    assert (held("device_bytes", "counted"), view.is_cuda, view.sum().item()) == (6000, True, 2000)
    del view
    assert held("device_bytes", "counted") == 0


def test_running_out_of_gpu_memory_is_an_error_that_leaves_the_gpu_usable():
    with pytest.raises(tw.ResourceError, match=r"cuda:0.*is free"):
        tw.torch.empty(1 << 42, torch.uint8, "cuda", name="too much")
    with pytest.raises(tw.DeviceError, match="there is no cuda:99"):
        tw.torch.empty(1, device="cuda:99")
    assert held("device_bytes", "too much") == 0
    assert torch.ones(3, device="cuda").sum().item() == 3


def test_pinned_memory_is_not_rounded_to_a_power_of_two_and_is_given_back():
    def locked():
        return sum(row.used for row in tw.usage() if row.resource == "locked_bytes")

    tw.trim()
    before, tensor = locked(), tw.torch.empty(1100 * MIB, torch.uint8, pin_memory=True)
    assert tensor.is_pinned()
    assert locked() - before == 1100 * MIB
    del tensor
    tw.trim()
    assert locked() <= before


def test_a_pool_that_cannot_be_pinned_is_staged_with_a_warning(children, owner):
    handle = share(owner, ["cuda"], noise(256 * MIB))

    def run():
        tw.set_limit("locked_bytes", "128MiB")
        target = tw.zeros(256 * MIB, "uint8")
        transfer = here.engine.read(handle, [target])
        transfer.wait(PATIENCE_S)
        return transfer.path, np.array_equal(target, noise(256 * MIB)), warnings()

    path, is_equal, logged = children["limited"](run)
    assert (path, is_equal) == ("shm", True)
    assert sum("cannot be pinned" in line for line in logged) == 1


def test_the_drivers_own_memory_stands_in_when_it_refuses_a_slab():
    tw.trim()
    taken = tw.torch.empty(200 * MIB, torch.uint8)
    # A range that is registered already cannot be registered again.
    runtime, address = torch.cuda.cudart(), taken.data_ptr() + 199 * MIB
    torch.cuda.check_error(runtime.cudaHostRegister(address, MIB, 0))
    del taken
    tensor = tw.torch.empty(200 * MIB, torch.uint8, pin_memory=True, name="stand-in")
    runtime.cudaHostUnregister(address)
    assert tensor.is_pinned()
    assert (held("pool_bytes", "stand-in"), held("locked_bytes", "stand-in")) == (0, 200 * MIB)
    assert tensor.fill_(1).cuda().sum().item() == 200 * MIB


def test_pinning_and_transfers_do_not_break_another_threads_graph_capture(owner):
    handle, counter = share(owner, ["cuda"], noise(LEN)), torch.zeros(1, device="cuda")
    results = []

    def meanwhile():
        target = tw.torch.empty(300 * MIB, torch.uint8, pin_memory=True)[:LEN]
        with tw.Engine() as engine:
            engine.read(handle, [target]).wait(PATIENCE_S)
        results.append(np.array_equal(target.numpy(), noise(LEN)))
        del target
        tw.trim()

    graph, thread = torch.cuda.CUDAGraph(), threading.Thread(target=meanwhile)
    with tw.Engine() as engine, torch.cuda.graph(graph):
        counter += 1
        thread.start()
        thread.join()
        with pytest.raises(ValueError, match="captured"):
            engine.register(counter)
        counter += 1
    graph.replay()
    assert (results, counter.item()) == ([True], 2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_its_own_copy_of_pinned_memory_and_no_gpu():
    array = tw.torch.zeros(MIB, torch.uint8, pin_memory=True).numpy()
    if (pid := os.fork()) == 0:
        try:
            array += 1
            tw._native.PoolBuffer(1, "forked", "cuda:0")
        except tw.DeviceError as error:
            os._exit(0 if array.all() and "fork" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert not array.any()


def test_nothing_polls_once_the_gpu_is_idle(owner, engine):
    def switches():
        texts = [path.read_text() for path in Path("/proc/self/task").glob("*/status")]
        return [text.split("voluntary", 1)[1] for text in texts if "\ttw-" in text]

    engine.read(share(owner, ["cuda"], noise(LEN)), [place("cuda", noise(LEN))]).wait(PATIENCE_S)

    def is_still():
        before = switches()
        time.sleep(0.2)
        return before == switches()

    eventually(is_still)
