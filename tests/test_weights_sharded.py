"""FSDP trainers that feed tensor-parallel workers on another host, and DTensor's placements."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

import tensorweir as tw
from harness import MIB, PATIENCE_S, Child, eventually, here, ip, promptly
from ranks import ENV, Ranks, children_on_one_host

TRAINERS_IP, WORKERS_IP = "192.0.2.1", "192.0.2.2"
SLOW_ROWS = 48 * MIB


@pytest.fixture(scope="module")
def hosts():
    """Two trainers and two workers, in two network namespaces that one link joins."""
    trainers = children_on_one_host(2)
    enter = ["nsenter", "--user", "--preserve-credentials", "--target"]
    first = Child(prefix=[*enter, str(trainers[0].pid), "unshare", "-n"], env=ENV)
    first(ip, "link set lo up")
    workers = [first, Child(prefix=[*enter, str(first.pid), "--net"], env=ENV)]
    trainers[0](ip, f"link add wire type veth peer name wire netns {first.pid}")
    for host, address in (trainers[0], TRAINERS_IP), (first, WORKERS_IP):
        host(ip, f"address add {address}/24 dev wire")
        host(ip, "link set wire up")
    with Ranks(trainers) as training, Ranks(workers) as working:
        training.start(lambda: setattr(here, "engine", tw.Engine(host=TRAINERS_IP)))
        working(lambda: setattr(here, "engine", tw.Engine()))
        training.results()
        yield training, working


def mlp(seed):
    """No size divides by two, and one rank holds nothing of the last layer."""
    torch.manual_seed(seed)
    nn = torch.nn
    return nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 5), nn.Linear(5, 1))


def start_trainer(dtype):
    from torch.distributed.fsdp import fully_shard

    mesh, here.model = dist.init_device_mesh("cpu", (2,)), mlp(0)
    for module in here.model[0], here.model[2], here.model:
        fully_shard(module, mesh=mesh)
    here.optimizer = torch.optim.SGD(here.model.parameters(), 0.1)
    here.published = tw.torch.publish(here.engine, here.model.state_dict(), dtype=dtype)
    return here.published.manifest


def train(step):
    here.model(torch.randn(4, 7)).square().sum().backward()
    with here.published.updating(version=step):
        here.optimizer.step()
    here.optimizer.zero_grad()
    return whole()


def whole():
    state = here.model.state_dict().items()
    full = {name: it.full_tensor() if hasattr(it, "full_tensor") else it for name, it in state}
    return {name: tensor.tolist() for name, tensor in full.items()}


def start_worker(dtype):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    mesh = dist.init_device_mesh("cpu", (2,))
    here.model = parallel.parallelize_module(mlp(1).to(dtype), mesh, plan)


def refresh(manifests):
    pull = tw.torch.pull(here.engine, manifests, here.model.state_dict())
    version = pull.wait(PATIENCE_S)
    local = [getattr(it, "_local_tensor", it) for it in here.model.parameters()]
    assert pull.nbytes == sum(tensor.nbytes for tensor in local)
    return version, pull.path, whole()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fsdp_trainers_feed_tensor_parallel_workers_step_after_step(hosts, dtype):
    trainers, workers = hosts
    workers.start(start_worker, dtype)
    manifests = trainers(start_trainer, dtype)
    workers.results()
    seen = []
    for step in range(3):
        trained, _ = trainers(train, step)
        expected = {name: torch.tensor(it).to(dtype).tolist() for name, it in trained.items()}
        assert workers(refresh, manifests) == [(step, "tcp", expected)] * 2
        assert expected not in seen
        seen.append(expected)
    for error in workers.errors(refresh, manifests[:1]):
        assert "is a rank's manifest missing" in str(error)


def test_storage_that_fsdp_resizes_is_copied_and_not_locked(hosts):
    def run():
        start_trainer(None)
        here.model[0].unshard()
        published = tw.torch.publish(here.engine, {"w": here.model[0].weight})
        train(1)
        target = torch.zeros(13, 7)
        tw.torch.pull(here.engine, published.manifest, {"w": target}).wait()
        return torch.equal(target, mlp(0)[0].weight)

    assert hosts[0](run) == [True, True]


def test_partial_is_refused(hosts):
    def run():
        from torch.distributed.tensor import DTensor, Partial

        mesh = dist.init_device_mesh("cpu", (2,))
        tw.torch.publish(here.engine, {"w": DTensor.from_local(torch.ones(2), mesh, [Partial()])})

    for error in hosts[0].errors(run):
        assert "'w': its placement Partial" in str(error)


def on_a_mesh_of_four():
    """Plays each rank in turn, in a group that moves no data, so torch lays out the parts."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def state_of(rank, seed):
        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=4)
        # torch's caches would take equal meshes for one, whatever their rank.
        dp, tp = f"dp {rank}", f"tp {rank}"
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=(dp, tp))
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        model = parallel.parallelize_module(mlp(seed), mesh[tp], plan, src_data_rank=None)
        fully_shard(model[:3], mesh=mesh[dp])
        state = model.state_dict()
        assert "_StridedShard" in repr(state["0.weight"].placements)
        for name, placements in layouts.items():
            state[name] = distribute_tensor(cube + seed, mesh, placements, src_data_rank=None)
        return state

    def local(state):
        return {name: getattr(tensor, "_local_tensor", tensor) for name, tensor in state.items()}

    cube = torch.arange(105.0).view(3, 5, 7)
    choices = [Replicate(), Shard(0), Shard(2)]
    layouts = {f"{one}, {other}": [one, other] for one in choices for other in choices}
    expected = mlp(0).state_dict() | dict.fromkeys(layouts, cube)
    states = [state_of(rank, 0) for rank in range(4)]
    manifests = [tw.torch.publish(here.engine, state).manifest for state in states]
    gathered = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    tw.torch.pull(here.engine, manifests, gathered).wait()
    torch.testing.assert_close(gathered, expected, rtol=0, atol=0)

    manifest = tw.torch.publish(here.engine, gathered).manifest
    for rank, state in enumerate(states):
        target = state_of(rank, 1)
        tw.torch.pull(here.engine, manifest, target).wait()
        torch.testing.assert_close(local(target), local(state), rtol=0, atol=0)


# These two end the groups, so they come last.


def test_two_dimensional_meshes_and_strided_shards(hosts):
    hosts[0].children[0](on_a_mesh_of_four)


def test_a_trainer_that_dies_in_the_middle_fails_the_pull_and_says_so(hosts):
    trainer, worker = hosts[0].children[1], hosts[1].children[0]

    def publish():
        state = {"w": torch.ones(SLOW_ROWS, 2, dtype=torch.uint8)}
        return tw.torch.publish(here.engine, state).manifest

    def pull_and_kill(manifest, pid):
        # Its bytes move one by one, which leaves ample time to kill.
        column = torch.zeros(SLOW_ROWS, 1, dtype=torch.uint8)
        here.pull = tw.torch.pull(here.engine, manifest, {"w": tw.torch.Slice(column, (0, 1))})
        eventually(lambda: column[:: MIB // 2].any())
        os.kill(pid, signal.SIGKILL)
        here.pull.wait()

    with promptly(), pytest.raises(tw.PeerLostError, match="the target is partly overwritten"):
        worker(pull_and_kill, trainer(publish), trainer.pid)
    assert worker(lambda: here.pull.partly_overwritten)
