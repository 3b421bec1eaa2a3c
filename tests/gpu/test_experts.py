"""Expert exchanges on CUDA tensors, alone and between real processes."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import moe
import tensorweir as tw
from harness import Child, here, promptly
from moe import CASES, Case
from ranks import ENV, Ranks

DEVICE = "cuda"
LARGE = Case(tokens=(700, 513), hidden=1024, experts=16, top_k=4)


def busy(seconds):
    """Queues a kernel that takes about this long."""
    torch.cuda._sleep(int(seconds * 2e9))


@pytest.mark.parametrize("name", CASES)
def test_kernels_spread_and_sum_rows_as_the_host_does(name):
    with tw.torch.ExpertScope() as scope:
        moe.check_case(scope, CASES[name], DEVICE)


def test_kernels_take_rows_at_any_address():
    x, ids, weights = LARGE.batch(0, DEVICE)
    shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    y = moe.layer(LARGE.exchange(tw.torch.ExpertScope()), shifted, ids.cpu(), weights)
    assert torch.equal(y.cpu(), moe.expected_output(LARGE, 0, 1))


def test_weights_on_the_host_get_their_gradient_there():
    x, ids, weights = LARGE.batch(0)
    x = x.to(DEVICE).requires_grad_()
    y = moe.layer(LARGE.exchange(tw.torch.ExpertScope()), x, ids, weights.requires_grad_())
    y.backward(LARGE.gradient(0).to(DEVICE))
    moe.assert_gradients(LARGE, 0, x.grad, weights.grad)


def test_the_offsets_drive_a_grouped_gemm():
    routed = LARGE.exchange(tw.torch.ExpertScope()).dispatch(*LARGE.batch(0, DEVICE))
    matrices = torch.randn(16, 64, 1024, dtype=LARGE.dtype, device=DEVICE).transpose(1, 2)
    each = [rows @ it for rows, it in zip(routed.tokens.split(routed.sizes), matrices, strict=True)]
    grouped = torch._grouped_mm(routed.tokens, matrices, routed.offsets)
    torch.testing.assert_close(grouped, torch.cat(each), rtol=0.02, atol=0.5)


def test_a_result_that_does_not_fit_is_an_error_and_no_more():
    case = Case(tokens=(1024,), hidden=1 << 20, top_k=256)
    exchange = case.exchange(tw.torch.ExpertScope())
    x = torch.zeros(1024, 1 << 20, dtype=case.dtype, device=DEVICE)
    ids = torch.zeros(1024, 256, dtype=torch.int64, device=DEVICE)
    with pytest.raises(torch.OutOfMemoryError):
        exchange.dispatch(x, ids, ids.float())
    assert exchange.dispatch(x[:1], ids[:1], ids[:1].float()).sizes[0] == 256


def test_capture_into_a_graph_is_refused():
    exchange, batch = LARGE.exchange(tw.torch.ExpertScope()), LARGE.batch(0, DEVICE)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        batch[0].neg_()
        with pytest.raises(ValueError, match="graph"):
            exchange.dispatch(*batch)


@pytest.fixture(scope="module")
def group():
    with Ranks([Child(env=ENV) for _ in range(3)]) as ranks:
        ranks(lambda: torch.ones(1, device=DEVICE).item())
        yield ranks


@pytest.fixture
def ranks(group):
    """Each has new `here.scopes`, so that a test that fails leaves no other out of step."""

    def open_scopes():
        old = getattr(here, "scopes", {})
        here.scopes = {"cuda-ipc": tw.torch.ExpertScope(timeout=10)}
        for path in "shm", "tcp":
            here.scopes[path] = tw.torch.ExpertScope(timeout=10, transports=[path])
        for scope in old.values():
            scope.close()

    group(open_scopes)
    return group


@pytest.mark.parametrize("name", CASES)
def test_every_path_gives_the_same_bits(ranks, name):
    def run(case):
        results = {path: moe.check_case(it, case, DEVICE) for path, it in here.scopes.items()}
        assert len({digest for digest, _ in results.values()}) == 1
        assert all(set(paths) <= {None, path} for path, (_, paths) in results.items()), results

    ranks(run, CASES[name])


WIDE = Case(tokens=(700, 513), hidden=1024, experts=18, top_k=4)


@pytest.mark.parametrize("path", ["cuda-ipc", "tcp"])
def test_calls_are_ordered_with_slow_work_on_changing_streams(ranks, path):
    def run():
        scope, outputs = here.scopes[path], []
        exchange = WIDE.exchange(scope)
        cases = [Case(**vars(WIDE) | {"seed": seed}) for seed in range(4)]
        for step, case in enumerate(cases):
            with torch.cuda.stream(torch.cuda.Stream()):
                late, ids, weights = case.batch(scope.rank, DEVICE)
                x = torch.zeros_like(late)
                busy(0.01 * ((scope.rank + step) % 3))
                routed = exchange.dispatch(x.copy_(late), ids, weights)
                output = moe.run_experts(exchange, routed)
                busy(0.01 * (scope.rank == 1))
                outputs.append(exchange.combine(output.clone(), routed))
        torch.cuda.synchronize()
        for case, y in zip(cases, outputs, strict=True):
            assert torch.equal(y.cpu(), moe.expected_output(case, scope.rank, scope.ranks))

    ranks(run)


def test_rows_stay_on_the_gpu_and_torch_is_never_made_to_wait(ranks):
    def run():
        exchange = WIDE.exchange(here.scopes["cuda-ipc"])
        batch = WIDE.batch(dist.get_rank(), DEVICE)
        torch.cuda.set_sync_debug_mode("error")
        try:
            routed = exchange.dispatch(*batch)
            exchange.combine(routed.tokens, routed)
            assert routed.counts.is_cuda
            assert routed.offsets.is_cuda
        finally:
            torch.cuda.set_sync_debug_mode("default")
        held = {row.resource: row.holders for row in tw.usage() if row.device == "cuda:0"}
        assert "expert exchange" in held["device_bytes"]
        return routed.paths

    assert ranks(run)[0] == [None, "cuda-ipc", "cuda-ipc"]


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_gradients_pass_through_a_checkpoint(ranks, is_reentrant):
    def run():
        exchange, rank = WIDE.exchange(here.scopes["cuda-ipc"]), dist.get_rank()
        x, ids, weights = WIDE.batch(rank, DEVICE)
        inputs = exchange, x.requires_grad_(), ids, weights.requires_grad_()
        y = checkpoint(moe.layer, *inputs, use_reentrant=is_reentrant)
        y.backward(WIDE.gradient(rank).to(DEVICE))
        moe.assert_gradients(WIDE, rank, x.grad, weights.grad)

    ranks(run)


def test_a_rank_may_keep_its_rows_on_the_host(ranks):
    ranks(
        lambda: moe.check_case(here.scopes["cuda-ipc"], WIDE, [DEVICE, "cpu"][dist.get_rank() % 2])
    )


def test_one_rank_without_device_memory_fails_the_call_on_all(ranks):
    def run():
        tw.set_limit("device_bytes", 1 if dist.get_rank() == 1 else None)
        case = Case(hidden=99, tokens=(9,))
        try:
            with pytest.raises(tw.ResourceError, match=r"rank 1.*device_bytes"):
                moe.check_case(here.scopes["cuda-ipc"], case, DEVICE)
        finally:
            tw.set_limit("device_bytes", None)
        moe.check_case(here.scopes["cuda-ipc"], case, DEVICE)

    ranks(run)


def test_killing_a_rank_whose_memory_is_mapped_is_an_error_and_no_crash(ranks):
    def warm_up():
        here.exchange = WIDE.exchange(here.scopes["cuda-ipc"])
        moe.check(here.exchange, WIDE, DEVICE)

    ranks(warm_up)
    *others, victim = ranks.children
    victim.kill()
    for child in others:
        with promptly(), pytest.raises(tw.PeerLostError, match="rank 2"):
            child(lambda: moe.check(here.exchange, WIDE, DEVICE))
        assert child(lambda: torch.ones(3, device=DEVICE).sum().item()) == 3
    assert [child.exit() for child in others] == [0, 0]
