"""publish and pull of plain tensors: what moves, what is refused, versions and faults."""

import asyncio
import gc
import pickle
import time

import pytest
import torch

import tensorweir as tw
import weight_cases
from harness import PATIENCE_S, eventually, filled, held, here, promptly
from tensorweir.torch import Slice, publish, pull
from weight_cases import assert_same

A_WHILE_S = 0.05


@pytest.fixture
def trainer():
    with tw.Engine() as engine:
        yield engine


@pytest.fixture
def worker():
    with tw.Engine() as engine:
        yield engine


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return NotImplemented


class Halves:
    """Two ranks with half of a weight each, and a worker's copy of all of it."""

    def __init__(self, trainer, worker):
        self.worker, self.source, self.target = worker, torch.zeros(2, 6), torch.full((2, 6), -1.0)
        states = [{"w": Slice(self.source[rank : rank + 1], (rank, 0))} for rank in range(2)]
        self.ranks = [publish(trainer, state) for state in states]

    def step(self, version, ranks=(0, 1)):
        for rank in ranks:
            with self.ranks[rank].updating(version=version):
                self.source[rank] = version

    def pull(self, **options):
        manifests = [rank.manifest for rank in self.ranks]
        return pull(self.worker, manifests, {"w": self.target}, **options)

    def has(self, value):
        return bool((self.target == value).all())


@pytest.fixture
def job(trainer, worker):
    return Halves(trainer, worker)


@pytest.mark.parametrize("options", [{}, {"copy": True}, {"dtype": torch.bfloat16}], ids=str)
def test_every_kind_of_tensor_moves_and_tied_ones_once(trainer, engine, options):
    weight_cases.check_odd_tensors(trainer, engine, "cpu", "cpu", **options)


def test_slices_of_fused_weights(trainer, engine):
    weight_cases.check_fused_slices(trainer, engine, "cpu")


def test_modules_serve_as_their_state_dicts_and_manifests_pickle(trainer, worker):
    source, target = (torch.nn.BatchNorm1d(4) for _ in range(2))
    published = publish(trainer, source)
    with published.updating(7):
        source(torch.randn(5, 4))
    manifest = pickle.loads(pickle.dumps(published.manifest))
    assert manifest == tw.torch.Manifest.from_bytes(bytes(published.manifest))
    assert manifest.weights["num_batches_tracked"] == ((), "int64")
    del published
    saved = (target.weight * target.weight).sum()
    started = pull(worker, manifest, target)
    assert (started.wait(), started.done(), started.path) == (7, True, "shm")
    assert_same(target.state_dict(), source.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()


def test_all_mismatches_are_listed_before_anything_moves(trainer, worker):
    source = {name: torch.ones(4, 2) for name in ("good", "shape", "dtype", "outside", "a", "b")}
    source["half"] = Slice(torch.ones(2, 2), (0, 0), (4, 2))
    tied = torch.zeros(4, 2)
    target = {
        "good": torch.zeros(4, 2),
        "absent": torch.zeros(1),
        "shape": torch.zeros(2, 4),
        "dtype": torch.zeros(4, 2, dtype=torch.int32),
        "outside": Slice(torch.zeros(2, 2), (3, 0)),
        "half": torch.zeros(4, 2),
        "a": tied,
        "b": tied,
    }
    with pytest.raises(ValueError, match="does not match") as raised:
        pull(worker, publish(trainer, source).manifest, target)
    assert str(raised.value).split("\n  ")[1:] == [
        '"absent": it is missing: no trainer has published that name',
        '"shape": its shape is [2, 4] here and [4, 2] on trainer 0',
        '"dtype": its dtype is int32 here and float32 on trainer 0',
        '"outside": its shape is [4, 2] on trainer 0, and its part [3..5, 0..2] here is outside',
        '"half": no trainer holds its part [2..4, 0..2]; is a rank\'s manifest missing?',
        '"b": it is tied to "a" here, but they are published apart; leave one of them out',
    ]
    assert not target["good"].any()


def test_a_tie_on_one_side_only(trainer, worker):
    tied, target = torch.randn(3), {"a": torch.zeros(3), "b": torch.zeros(3)}
    manifest = publish(trainer, {"a": tied, "b": tied, "unwanted": torch.ones(1)}).manifest
    pull(worker, manifest, target).wait()
    assert_same(target, {"a": tied, "b": tied})
    own = torch.zeros(3)
    pull(worker, manifest, {"unpublished alias": own, "a": own}).wait()
    assert torch.equal(own, tied)


def test_bad_input_is_refused_with_its_cause(trainer, worker):
    published, row = publish(trainer, {"w": torch.ones(4)}), torch.zeros(8)
    manifest, freed = published.manifest, torch.ones(4)
    freed.untyped_storage().resize_(0)
    for call, cause in [
        (lambda: publish(trainer, [row]), "a state dict or a module"),
        (lambda: publish(trainer, {"w": "text"}), "'w' must be a torch tensor"),
        (lambda: publish(trainer, {"w": row}, dtype=torch.int8), "floating-point"),
        (lambda: publish(trainer, {"w": row}, version=-1), "version must not be negative"),
        (lambda: publish(trainer, {"w": row.to_sparse()}), "'w': a sparse"),
        (
            lambda: publish(trainer, {"w": Wrapper._make_wrapper_subclass(Wrapper, (8,))}),
            "'w': a Wrapper only wraps",
        ),
        (lambda: publish(trainer, {"w": row.to("meta")}), '"w": .* device meta'),
        (lambda: publish(trainer, {"w": freed}, copy=True), "'w' has been freed"),
        (lambda: publish(trainer, {"w": Slice(row, (0, 0))}), "one index for each dimension"),
        (lambda: publish(trainer, {"w": Slice(row, (1,), (8,))}), "outside its whole shape"),
        (lambda: Slice(row, (-1,)), "offset must not be negative"),
        (lambda: published.updating(1.5).__enter__(), "version must be an int"),
        (lambda: pull(worker, [], {}), "at least one manifest"),
        (lambda: pull(worker, published, {}), "manifests must be"),
        (lambda: pull(worker, manifest, {"w": row[:1].expand(4)}), "expanded"),
        (lambda: pull(worker, manifest, {"w": row[:4], "v": row[2:6]}), '"v": it overlaps "w"'),
        (lambda: pull(worker, manifest, {}, timeout=-1), "timeout"),
        (lambda: tw.torch.Manifest.from_bytes(bytes(manifest)[:-1]), "checksum"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            call()


def test_a_pull_waits_for_updates_and_for_ranks_that_lag(job):
    with job.ranks[0].updating(1):
        job.source[0] = 1
        started = job.pull()
        time.sleep(A_WHILE_S)
    time.sleep(A_WHILE_S)
    assert not started.done()
    assert job.has(-1)
    job.step(1, ranks=[1])
    assert started.wait(PATIENCE_S) == 1
    assert job.has(1)


def test_a_pull_that_gives_up_says_what_was_in_its_way(job):
    with pytest.raises(tw.TimeoutError, match="have version 0, and 3 is wanted; the target is as"):
        job.pull(min_version=3, timeout=0).wait()
    with job.ranks[1].updating(1):
        with pytest.raises(tw.TimeoutError, match="trainer 1 is in the middle of its update"):
            job.pull(timeout=A_WHILE_S).wait()
        with pytest.raises(tw.TimeoutError, match="the pull timed out"):
            job.pull().wait(A_WHILE_S)
        with pytest.raises(ValueError, match="has not ended"), job.ranks[1].updating(2):
            pass
    with pytest.raises(
        tw.MismatchError, match="trainer 0 has version 0 and trainer 1 has version 1"
    ):
        job.pull(timeout=0).wait()
    assert job.has(-1)


def test_an_update_that_raises_fails_pulls_until_the_next(job):
    with pytest.raises(ZeroDivisionError), job.ranks[0].updating(1):
        job.source[0, 0] = 1 / 0
    with promptly(), pytest.raises(tw.MismatchError, match="trainer 0 failed in its update"):
        job.pull().wait()
    job.step(2)
    assert job.pull().wait() == 2


def test_a_pull_is_awaited_and_cancelled(job):
    async def main():
        wanted, unwanted = job.pull(min_version=1), job.pull(min_version=9)
        asyncio.get_running_loop().call_later(A_WHILE_S, job.step, 1)
        assert await wanted == 1
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(unwanted, A_WHILE_S)
        with pytest.raises(tw.CancelledError):
            unwanted.wait()

    asyncio.run(main())
    assert job.has(1)


def test_a_dropped_pull_runs_on_or_logs_its_failure(job, caplog):
    job.target = torch.zeros(6, 2).t()
    job.pull(min_version=1)
    job.step(1)
    eventually(lambda: job.has(1))
    job.target = torch.zeros(2, 6)
    job.pull(min_version=2, timeout=0)
    eventually(lambda: tw.usage() and "a pull that nobody waited for failed" in caplog.text)


def test_closing_either_side_ends_a_pull_that_waits(job):
    started = job.pull(min_version=1)
    job.ranks[1].close()
    with promptly(), pytest.raises(tw.AccessError, match="closed"):
        started.wait()
    with pytest.raises(tw.AccessError, match="closed"):
        job.step(1, ranks=[1])
    started = pull(job.worker, job.ranks[0].manifest, {}, min_version=1)
    job.worker.close()
    with promptly(), pytest.raises(tw.Error, match=r"engine .* closed"):
        started.wait()


def test_a_trainer_that_dies_in_its_update_fails_the_pull_that_waits(owner, engine):
    def begin():
        # The core's own class, which spares the child importing torch.
        here.published = tw._native.Published(here.engine, [("w", filled(8), None)], 0)
        here.published.begin(1)
        return here.published.manifest

    started = pull(engine, owner(begin), {"w": torch.zeros(8, dtype=torch.uint8)})
    time.sleep(A_WHILE_S)
    assert not started.done()
    owner.kill()
    with promptly(), pytest.raises(tw.PeerLostError, match="the target is as it was"):
        started.wait()
    assert not started.partly_overwritten


def test_a_weight_that_moves_fails_its_update_unless_it_is_copied(trainer, worker):
    model, target = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    copied = publish(trainer, model, copy=True)
    assert model.weight.untyped_storage().resizable()
    in_place = publish(trainer, model)
    with (
        copied.updating(),
        pytest.raises(ValueError, match="'bias' has moved"),
        in_place.updating(),
    ):
        model.bias.data = torch.ones(2)
    with pytest.raises(tw.MismatchError):
        pull(worker, in_place.manifest, target).wait()
    assert pull(worker, copied.manifest, target).wait() == 1
    assert_same(target.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        (Slice(torch.ones(2, dtype=torch.int64), (2,)), "placement of 'w' has changed"),
        (Slice(torch.full((2,), 0.5), (0,)), "dtype of 'w' has changed"),
    ],
    ids=["placement", "dtype"],
)
def test_a_copied_weight_that_the_manifest_no_longer_describes_fails_its_update(
    trainer, changed, cause
):
    state = {"w": Slice(torch.ones(2, dtype=torch.int64), (0,))}
    published = publish(trainer, state, copy=True)
    with pytest.raises(ValueError, match=cause), published.updating():
        state["w"] = changed


def test_a_strided_target_is_left_alone_after_an_interrupted_wait(job):
    class Interrupted(torch.Tensor):
        def copy_(self, _):
            copies.append(self)
            raise KeyboardInterrupt

    copies, job.target = [], torch.zeros(6, 2).t().as_subclass(Interrupted)
    started = job.pull()
    with pytest.raises(KeyboardInterrupt):
        started.wait()
    assert started.partly_overwritten
    del started
    gc.collect()
    time.sleep(A_WHILE_S)
    assert len(copies) == 1


def test_a_strided_target_that_is_freed_meanwhile_fails_the_pull(job):
    job.target = torch.zeros(6, 2).t()
    started = job.pull()
    job.target.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="'w' was freed during the pull"):
        started.wait()
    assert started.partly_overwritten


def test_nothing_is_held_afterwards(trainer, worker):
    gc.collect()
    before = held("published weights"), held("pulled weights")
    target = {"plain": torch.zeros(3, 2), "staged": torch.zeros(2, 3).t()}
    with publish(trainer, {name: torch.ones(3, 2) for name in target}, copy=True) as published:
        assert held("published weights") > before[0]
        started = pull(worker, published.manifest, target)
        started.wait()
    target["plain"].untyped_storage().resize_(0)
    del published
    eventually(lambda: held("published weights") <= before[0])
    assert held("pulled weights") <= before[1]
