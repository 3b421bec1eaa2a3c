"""Expert exchanges on four ranks, which all tests here share: results, gradients and bad input."""

import copy
import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import moe
import tensorweir as tw
from harness import PATIENCE_S, eventually, footprint, held, here, ledger, promptly, warnings
from moe import CASES, Case
from ranks import Ranks, children_on_one_host

SMALL = Case()
LARGE = Case(tokens=(900, 700), hidden=256)


@pytest.fixture(scope="module")
def group():
    with Ranks(children_on_one_host(4)) as ranks:
        ranks(lambda: setattr(here, "rank", dist.get_rank()))
        yield ranks


@pytest.fixture(params=["shm", "tcp"])
def ranks(group, request):
    """Each has a new `here.scope`, and `here.exchange` for SMALL."""

    def set_up(path):
        here.scope = tw.torch.ExpertScope(timeout=PATIENCE_S, transports=[path])
        here.exchange = SMALL.exchange(here.scope)

    group(set_up, request.param)
    yield group
    assert group(lambda: here.scope.close() or warnings()) == [[]] * 4


def still_works():
    moe.check(here.exchange, SMALL)


@pytest.mark.parametrize("name", CASES)
def test_every_path_gives_the_bits_that_one_process_computes(group, name):
    def run(case):
        results = []
        for transports in None, ["tcp"], ["tcp"] if here.rank == 1 else None:
            with tw.torch.ExpertScope(transports=transports) as scope:
                results.append(moe.check_case(scope, case))
        warnings().clear()  # The mixed group's other ranks say that they fall back.
        (near, near_paths), (far, far_paths), (mixed, mixed_paths) = results
        assert near == far == mixed
        assert far_paths == [path and "tcp" for path in near_paths]
        pairs = enumerate(near_paths)
        assert mixed_paths == [
            it and ("tcp" if 1 in (rank, here.rank) else "shm") for rank, it in pairs
        ]
        return near_paths

    paths = group(run, CASES[name])
    if name == "4095 tokens":
        assert paths[0][:2] == [None, "shm"]


def test_subgroups_of_any_size_work_side_by_side(group):
    def run():
        for members in [[0], [1, 2, 3]], [[0, 3], [1, 2]]:
            own, _ = dist.new_subgroups_by_enumeration(members)
            with tw.torch.ExpertScope(own) as scope:
                moe.check_case(scope, LARGE)
                x, ids, weights = SMALL.batch(0)
                with pytest.raises(ValueError, match=r"rank 1 \(global rank [23]\)|rank 0: "):
                    SMALL.exchange(scope).dispatch(
                        x, ids + 99 * (scope.rank == scope.ranks // 2), weights
                    )
        if (others := dist.new_group([0])) == dist.GroupMember.NON_GROUP_MEMBER:
            with pytest.raises(ValueError, match="not a member"):
                tw.torch.ExpertScope(others)

    group(run)


def test_a_process_without_torch_distributed_is_a_group_of_one():
    with tw.torch.ExpertScope() as scope:
        assert (scope.rank, scope.ranks) == (0, 1)
        assert moe.check_case(scope, SMALL)[1] == [None]


def test_a_buffer_grows_with_whichever_rank_needs_it(ranks):
    def run():
        exchange = LARGE.exchange(here.scope)
        for tokens in (1,), (1, 900), (3000, 0, 1), (2,), (0, 0, 0, 9000):
            moe.check(exchange, Case(tokens=tokens, hidden=LARGE.hidden))

    ranks(run)


def test_arguments_may_be_strided_and_of_other_dtypes():
    x, ids, weights = SMALL.batch(1)
    weights = weights.bfloat16().float()
    exchange = SMALL.exchange(tw.torch.ExpertScope())
    expected = moe.layer(exchange, x, ids, weights)
    for dtype in torch.bfloat16, torch.float64:
        narrow = weights.to(dtype).requires_grad_()
        y = moe.layer(exchange, x.T.contiguous().T, ids.int().repeat(1, 2)[:, :3], narrow)
        assert torch.equal(y, expected)
        y.sum().backward()  # Its gradient is an expanded scalar.
        assert narrow.grad.dtype == dtype
    with torch.inference_mode():
        assert torch.equal(moe.layer(exchange, x, ids, weights), expected)


def test_a_compiled_layer_gives_the_same_result():
    exchange, batch = SMALL.exchange(tw.torch.ExpertScope()), SMALL.batch(0)
    compiled = torch.compile(lambda *batch: moe.layer(exchange, *batch), backend="eager")
    y = compiled(batch[0].requires_grad_(), *batch[1:])
    assert torch.equal(y, moe.expected_output(SMALL, 0, 1))
    y.backward(SMALL.gradient(0))
    moe.assert_gradients(SMALL, 0, batch[0].grad, None)


def test_results_are_their_own_and_can_be_replayed_in_any_order(ranks):
    def run():
        cases = [Case(**vars(LARGE) | {"seed": seed}) for seed in range(5)]
        exchanges = [case.exchange(here.scope) for case in cases]
        batches = [case.batch(here.rank) for case in cases]
        routed = [
            exchange.dispatch(x.requires_grad_(), ids, weights.requires_grad_())
            for exchange, (x, ids, weights) in zip(exchanges, batches, strict=True)
        ]
        outputs = {
            index: exchanges[index].combine(
                moe.run_experts(exchanges[0], routed[index]), routed[index]
            )
            for index in (3, 0, 4, 1, 2)
        }
        for index in 1, 4, 2, 0, 3:
            case, (x, _, weights) = cases[index], batches[index]
            assert torch.equal(outputs[index], moe.expected_output(case, here.rank, 4))
            outputs[index].add_(1).backward(case.gradient(here.rank))
            moe.assert_gradients(case, here.rank, x.grad, weights.grad)

    ranks(run)


@pytest.mark.parametrize("is_reentrant", [True, False])
@pytest.mark.parametrize("weights_learn", [True, False])
def test_gradients_pass_through_checkpoints_though_some_ranks_get_no_rows(
    ranks, is_reentrant, weights_learn
):
    def layer(x, ids, weights):
        routed = here.exchange.dispatch(x, ids, weights)
        rows = moe.run_experts(here.exchange, routed) if len(routed.tokens) else x.new_empty(0, 40)
        return here.exchange.combine(rows, routed)

    def run():
        for case in SMALL, Case(routing="one expert"):
            x, ids, weights = case.batch(here.rank)
            inputs = x.requires_grad_(), ids, weights.requires_grad_(weights_learn)
            checkpoint(layer, *inputs, use_reentrant=is_reentrant).backward(
                case.gradient(here.rank)
            )
            assert (weights.grad is not None) == weights_learn
            moe.assert_gradients(case, here.rank, x.grad, weights.grad)

    ranks(run)


@pytest.mark.parametrize("learner", ["x", "weights", "experts"])
def test_all_ranks_join_a_backward_pass_that_one_of_them_needs(ranks, learner):
    def run():
        x, ids, weights = SMALL.batch(here.rank)
        scale = torch.ones(())
        learning = {"x": x, "weights": weights, "experts": scale}[learner]
        learning.requires_grad_(here.rank == 1)
        routed = here.exchange.dispatch(x, ids, weights)
        y = here.exchange.combine(moe.run_experts(here.exchange, routed) * scale, routed)
        y.backward(SMALL.gradient(here.rank))
        assert (learning.grad is not None) == (here.rank == 1)
        moe.assert_gradients(SMALL, here.rank, x.grad, weights.grad)
        still_works()

    ranks(run)


def test_experts_may_apply_the_weights_themselves(ranks):
    def run():
        case = Case(dtype=torch.float32)
        exchange, (x, ids, weights) = case.exchange(here.scope), case.batch(here.rank)
        routed = exchange.dispatch(x.requires_grad_(), ids, weights.requires_grad_())
        rows = moe.run_experts(exchange, routed) * routed.weights[:, None]
        y = exchange.combine(rows, routed, weighted=False)
        assert torch.equal(y, moe.expected_output(case, here.rank, 4))
        y.backward(case.gradient(here.rank))
        moe.assert_gradients(case, here.rank, x.grad, weights.grad)

    ranks(run)


def test_a_second_derivative_is_refused():
    x, ids, weights = SMALL.batch(0)
    y = moe.layer(SMALL.exchange(tw.torch.ExpertScope()), x.requires_grad_(), ids, weights)
    (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        slope.sum().backward()


def buffers():
    return ledger("exchange_buffers").used


def test_48_layers_hold_one_buffer_and_48_scopes_fail_at_the_28th(group):
    def run():
        tw.set_limit("exchange_buffers", 27)
        first, second = moe.Model(48), moe.Model(48)
        assert buffers() == 0
        first.check()
        assert buffers() == 1
        second.check()
        assert buffers() == 2
        with LARGE.exchange(first.scope) as other_geometry:
            moe.check(other_geometry, LARGE)
            assert buffers() == 3
        for exchange in first.exchanges:
            assert buffers() == 2
            exchange.close()
            exchange.close()
        assert buffers() == 1
        with pytest.raises(tw.AccessError, match="exchange is closed"):
            first.check()
        second.check()
        second.scope.close()
        with pytest.raises(tw.AccessError, match="scope is closed"):
            second.check()

        apart = [moe.Model(1) for _ in range(48)]
        for model in apart[:27]:
            model.check()
        with pytest.raises(tw.ResourceError, match=r"(?s)exchange_buffers.*27.*share one scope"):
            apart[27].check()
        del apart[0]
        apart[26].check()
        tw.set_limit("exchange_buffers", None)

    group(run)


def test_one_ranks_limit_fails_the_call_on_all(ranks):
    ranks(lambda: tw.set_limit("exchange_buffers", 0 if here.rank == 2 else None))
    for error in ranks.errors(still_works):
        assert isinstance(error, tw.ResourceError)
        assert "on rank 2: cannot take 1 of exchange_buffers" in str(error)
    ranks(lambda: tw.set_limit("exchange_buffers", None))
    ranks(still_works)


def test_nics_are_a_list_of_names(group):
    for error in group.errors(lambda: tw.torch.ExpertScope(nics="mlx5_0")):
        assert isinstance(error, TypeError)
        assert "nics" in str(error)
    group(lambda: moe.Model(1, nics=[]).check())


def test_100_models_leave_nothing_behind(group):
    def settled():
        gc.collect()
        tw.trim()
        return footprint()

    def run():
        moe.Model(1).check()
        dist.barrier()
        before = eventually(lambda: (now := settled())["shared mappings"] <= 1 and now)
        assert not any(before["ledger"].values())
        for number in range(100):
            model = moe.Model(2, transports=["tcp"] if number % 10 == 9 else None)
            model.check()
            if number % 2:
                model.scope.close()
        del model
        eventually(lambda: settled() == before)

    group(run)


def test_a_deep_copy_has_a_scope_of_its_own_and_can_run_beside_it_in_any_order(group):
    def run():
        trained = moe.Model(3)
        frozen = copy.deepcopy(trained)
        assert {id(exchange.scope) for exchange in frozen.exchanges} == {id(frozen.scope)}
        models = [trained, frozen, copy.deepcopy(frozen), copy.deepcopy(trained)]

        def drive(index):
            time.sleep(0.05 * ((index + here.rank) % 4))
            for step in range(10):
                models[index].check(Case(seed=10 * index + step))

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(drive, range(4)))
        assert buffers() == 4
        trained.scope.close()
        frozen.check()

    group(run)


def test_only_making_the_scope_uses_the_process_group(group):
    def run():
        own = dist.new_group()
        model = moe.Model(2, group=own)
        dist.destroy_process_group(own)
        model.check()
        copy.deepcopy(model).check()

    group(run)


def test_results_come_from_recycled_pool_memory(ranks):
    def run():
        exchange, batch = LARGE.exchange(here.scope), LARGE.batch(here.rank)
        routed = exchange.dispatch(*batch)
        assert held("expert rows") >= routed.tokens.nbytes
        del routed
        assert held("expert rows") == 0
        sizes = [moe.layer(exchange, *batch).sum() and ledger("pool_bytes").used for _ in range(30)]
        assert max(sizes[10:]) <= max(sizes[:10])

    ranks(run)


WRONG_ARGUMENTS = {
    "id too large": (lambda x, ids, w: (x, ids.fill_(12), w), r"expert_ids\[0, 0\] is 12"),
    "id too small": (lambda x, ids, w: (x, ids.fill_(-2), w), r"expert_ids\[0, 0\] is -2"),
    "id beyond 32 bits": (lambda x, ids, w: (x, ids.fill_(1 << 32), w), "is 4294967296"),
    "float ids": (lambda x, ids, w: (x, ids.float(), w), "expert_ids has dtype float32"),
    "integer weights": (lambda x, ids, w: (x, ids, ids), "weights has dtype int64"),
    "hidden": (lambda x, ids, w: (x[:, 1:], ids, w), r"x has shape \[9, 39\].*hidden = 40"),
    "dimensions": (lambda x, ids, w: (x[None], ids, w), r"x has shape \[1, 9, 40\]"),
    "top_k": (lambda x, ids, w: (x, ids[:, 1:], w), r"expert_ids has shape.*top_k = 3"),
    "tokens": (lambda x, ids, w: (x, ids, w[1:]), r"weights has shape \[8, 3\]"),
    "dtype": (lambda x, ids, w: (x.half(), ids, w), "x has dtype float16"),
    "device": (lambda x, ids, w: (x.to("meta"), ids, w), "x: .*meta"),
    "no tensor": (lambda x, ids, w: (x, None, w), "expert_ids: .*NoneType"),
}


def test_a_wrong_argument_raises_on_every_rank_and_leaves_the_exchange_usable(ranks):
    def run(spoil, message):
        batch = SMALL.batch(here.rank)
        kind = TypeError if here.rank == 1 and "NoneType" in message else ValueError
        with pytest.raises(kind, match=f"on rank 1: .*{message}"):
            here.exchange.dispatch(*(spoil(*batch) if here.rank == 1 else batch))
        still_works()

    for spoil, message in WRONG_ARGUMENTS.values():
        ranks(run, spoil, message)


def test_a_wrong_combine_can_be_made_again(ranks):
    def run():
        routed = here.exchange.dispatch(*SMALL.batch(here.rank))
        rows = moe.run_experts(here.exchange, routed)
        foreign = SMALL.exchange(copy.deepcopy(here.scope)).dispatch(*SMALL.batch(here.rank))
        for message, wrong in [
            ("expert_output has shape", (rows[1:], routed)),
            ("another scope", (rows, foreign)),
            ("what dispatch returned", (rows, rows)),
        ]:
            with pytest.raises((ValueError, TypeError), match=f"on rank 3: .*{message}"):
                here.exchange.combine(*(wrong if here.rank == 3 else (rows, routed)))
        assert torch.equal(
            here.exchange.combine(rows, routed), moe.expected_output(SMALL, here.rank, 4)
        )

    ranks(run)


def test_a_fixed_capacity_is_kept_to(ranks):
    def run():
        exchange = SMALL.exchange(here.scope, capacity=9)
        with pytest.raises(ValueError, match=r"on rank 2: x has 10 tokens.*capacity is 9"):
            moe.check(exchange, Case(tokens=(9, 9, 10, 9)))
        moe.check(exchange, Case(tokens=(9,)))

    ranks(run)


def test_a_geometry_that_differs_is_named_on_every_rank(ranks):
    def run():
        others = {"experts": 24, "top_k": 2, "hidden": 8, "dtype": torch.float16}
        for field, value in [*others.items(), ("capacity", 99)]:
            case, exchange = SMALL, here.exchange
            if here.rank == 0:
                case = Case(**{field: value}) if field in others else SMALL
                exchange = case.exchange(here.scope, **{field: value})
            with pytest.raises(tw.MismatchError, match=f"rank 0 has {field}=.*rank 1 has {field}="):
                moe.check(exchange, case)
            still_works()
        moe.check_case(here.scope, SMALL)

    ranks(run)


def test_ranks_in_different_calls_get_no_rows(ranks):
    def run():
        first, second = here.exchange, SMALL.exchange(here.scope)
        x, ids, weights = SMALL.batch(here.rank)
        one, other = (first.dispatch(x.requires_grad_(), ids, weights) for _ in range(2))
        y = first.combine(one.tokens, one)
        calls = [
            lambda: first.dispatch(x, ids, weights),
            lambda: second.dispatch(x, ids, weights),
            lambda: first.combine(one.tokens, one),
            lambda: first.combine(other.tokens, other),
            lambda: y.sum().backward(retain_graph=True),
        ]
        for usual, odd in [(it, its) for it in calls for its in calls if it is not its]:
            with pytest.raises(tw.MismatchError, match=r"different (calls|layers): rank 2 is in"):
                (odd if here.rank == 2 else usual)()
        still_works()

    ranks(run)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"experts": 0}, ValueError, "experts must be from 1"),
        ({"top_k": 257}, ValueError, "top_k must be from 1 to 256"),
        ({"hidden": -1}, ValueError, "hidden cannot be -1"),
        ({"hidden": 1 << 70}, ValueError, "hidden cannot be"),
        ({"hidden": 2.0}, TypeError, "hidden must be an int"),
        ({"capacity": 0}, ValueError, "capacity must be from 1"),
        ({"dtype": torch.float64}, ValueError, "bfloat16, float16 or float32, not float64"),
        ({"dtype": "float32"}, TypeError, "torch dtype"),
    ],
)
def test_an_impossible_geometry_is_refused_at_once(change, error, message):
    with pytest.raises(error, match=message):
        SMALL.exchange(tw.torch.ExpertScope(), **change)


def test_a_scope_or_geometry_that_the_group_cannot_have_is_refused(group):
    def run():
        with pytest.raises(ValueError, match="10 experts cannot be shared equally by 4 ranks"):
            SMALL.exchange(tw.torch.ExpertScope(), experts=10)
        with pytest.raises(tw.Error, match=r"on rank 3: cannot listen on 192\.0\.2\.9"):
            tw.torch.ExpertScope(host="192.0.2.9" if here.rank == 3 else None)

    group(run)


def test_a_late_rank_is_waited_for_and_ctrl_c_ends_the_wait(ranks):
    def interrupted():
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with promptly(), pytest.raises(KeyboardInterrupt):
            here.exchange.dispatch(*SMALL.batch(here.rank))

    first, *others = ranks.children
    for child in others:
        child.start(still_works)
    time.sleep(1.5)
    first.start(still_works)
    ranks.results()

    first(interrupted)
    for child in others:
        child.start(lambda: here.exchange.dispatch(*SMALL.batch(here.rank)) and None)
    for child in others:
        child.result()
    for error in ranks.errors(still_works):
        assert isinstance(error, tw.MismatchError)
        assert "failed on rank 0" in str(error)
    ranks(still_works)


def test_a_forked_child_cannot_use_its_parents_scope_or_harm_it(ranks):
    def run():
        still_works()
        if (pid := os.fork()) == 0:
            try:
                here.exchange.dispatch(*SMALL.batch(here.rank))
            except tw.Error as error:
                here.scope.close()
                os._exit("fork" not in str(error))
            os._exit(2)
        assert os.waitpid(pid, 0)[1] == 0
        still_works()

    ranks(run)
