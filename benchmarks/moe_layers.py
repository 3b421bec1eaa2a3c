"""Dispatch + combine as Tensorweir does it, and as transformers and DeepSpeed do, and their timing.

The experts themselves are left out: combine is given the rows that dispatch returned.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

import tensorweir as tw

Layer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
AllToAll = Callable[[torch.Tensor, torch.Tensor, list[int], list[int]], object]
"""Fills its first tensor from every rank's second, with the rows to receive and to send."""


@dataclass(frozen=True)
class Shape:
    tokens: int
    hidden: int
    experts: int
    top_k: int
    is_skewed: bool = False

    def __str__(self) -> str:
        skew = " skewed" if self.is_skewed else ""
        return f"{self.tokens}x{self.hidden} {self.top_k} of {self.experts}{skew}"

    def batch(self, rank: int, device: str = "cpu") -> list[torch.Tensor]:
        """With skew, expert e is 1/e as popular as the first, so rank 0 gets most of the rows."""
        torch.manual_seed(rank)
        popularity = torch.arange(1.0, self.experts + 1) ** -float(self.is_skewed)
        ids = torch.multinomial(popularity.expand(self.tokens, -1), self.top_k)
        x = torch.randn(self.tokens, self.hidden, device=device, dtype=torch.bfloat16)
        return [x, ids.to(device), torch.rand(ids.shape).softmax(1).to(x)]


def through_tensorweir(scope: tw.torch.ExpertScope, shape: Shape) -> Layer:
    exchange = scope.exchange(shape.experts, shape.top_k, shape.hidden, torch.bfloat16)

    def layer(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        routed = exchange.dispatch(x, ids, weights)
        return exchange.combine(routed.tokens, routed)

    return layer


class _Swap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, how: AllToAll, ins: list[int], outs: list[int]
    ) -> Any:
        ctx.way_back = how, outs, ins
        received = rows.new_empty(sum(ins), rows.shape[1])
        how(received, rows.contiguous(), ins, outs)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _Swap.apply(gradient, *ctx.way_back), None, None, None


def inverse(order: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def weighted_sum(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (rows.view(*weights.shape, -1) * weights[..., None]).sum(1)


def through_all_to_all(how: AllToAll, shape: Shape) -> Layer:
    """Sorts by expert, swaps counts and rows, regroups by expert, and undoes all of that."""
    ranks = dist.get_world_size()
    share = shape.experts // ranks

    def layer(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        order = ids.flatten().argsort()
        sent = torch.bincount(ids.flatten(), minlength=shape.experts).view(ranks, share)
        counts = torch.empty_like(sent)
        how(counts, sent, [1] * ranks, [1] * ranks)
        outs, ins = torch.stack([sent.sum(1), counts.sum(1)]).tolist()
        rows = _Swap.apply(x.index_select(0, order // shape.top_k), how, ins, outs)
        experts = torch.arange(share, device=x.device).repeat(ranks)
        by_expert = experts.repeat_interleave(counts.flatten(), output_size=len(rows)).argsort()
        tokens = rows.index_select(0, by_expert)

        rows = _Swap.apply(tokens.index_select(0, inverse(by_expert)), how, outs, ins)
        return weighted_sum(rows.index_select(0, inverse(order)), weights)

    return layer


def passes(
    layers: dict[str, Layer], batch: list[torch.Tensor], has_backward: bool
) -> dict[str, Callable[[], object]]:
    """One pass of each layer, after checking that they all compute the same."""
    x, ids, weights = batch
    x, weights = (part.detach().requires_grad_(has_backward) for part in (x, weights))

    def one_pass(layer: Layer) -> Callable[[], Any]:
        if not has_backward:
            return lambda: [layer(x, ids, weights)]
        return lambda: torch.autograd.grad(layer(x, ids, weights), [x, weights], batch[0])

    runs = {name: one_pass(layer) for name, layer in layers.items()}
    expected, *others = (run() for run in runs.values())
    for results in others:
        torch.testing.assert_close(results, expected, rtol=0.05, atol=0.05)
    return runs


def race(
    runs: dict[str, Callable[[], object]], rounds: int, settle: Callable[[], object] = lambda: None
) -> dict[str, float]:
    """The median seconds of each run on the slowest rank. They take turns, in spells of 50 ms."""

    def spell(run: Callable[[], object], repeats: int) -> float:
        settle()
        if dist.is_initialized():
            dist.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        settle()
        seconds = torch.tensor((time.perf_counter() - start) / repeats)
        if dist.is_initialized():
            dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()

    def repeats_of(run: Callable[[], object]) -> int:
        repeats = 1
        while (seconds := spell(run, repeats)) * repeats < 0.01:
            repeats *= 4
        return max(1, round(0.05 / seconds))

    repeats = {name: repeats_of(run) for name, run in runs.items()}
    times = [{name: spell(run, repeats[name]) for name, run in runs.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in times) for name in runs}


def verdict(ratio: float, target: float) -> str:
    return f"{ratio:6.2f}x (target {target:g}{'' if ratio >= target else ', MISSED'})"
