"""Batches that any rank can make for all ranks, and what one process computes of them."""

import hashlib
from dataclasses import dataclass

import torch

import tensorweir as tw


@dataclass(frozen=True)
class Case:
    """`tokens` has each rank's count, and repeats if there are more ranks."""

    tokens: tuple = (5, 9, 0, 7)
    hidden: int = 40
    experts: int = 12
    top_k: int = 3
    dtype: torch.dtype = torch.bfloat16
    routing: str = "random"
    seed: int = 0

    def exchange(self, scope, **options):
        geometry = {name: getattr(self, name) for name in ("experts", "top_k", "hidden", "dtype")}
        return scope.exchange(**geometry | options)

    def batch(self, rank, device="cpu"):
        """x, expert_ids and weights. Random ids repeat within a token, and some are -1."""
        random = torch.Generator().manual_seed(1000 * self.seed + rank)
        slots = self.tokens[rank % len(self.tokens)], self.top_k
        x = torch.randn(slots[0], self.hidden, generator=random).to(self.dtype)
        ids = torch.randint(-1, self.experts, slots, generator=random)
        if self.routing == "one expert":
            ids.fill_(self.experts - 1)
        elif self.routing == "same twice":
            ids[:, -1] = ids[:, 0]
        elif self.routing == "nowhere":
            ids.fill_(-1)
        return [part.to(device) for part in (x, ids, torch.rand(slots, generator=random))]

    def gradient(self, rank):
        return Case(**vars(self) | {"seed": self.seed + 7777}).batch(rank)[0]


def scales(experts, dtype):
    """Each expert multiplies its rows by one of these, which every device rounds alike."""
    return (1 + torch.arange(experts) % 7 / 8).to(dtype)


def run_experts(exchange, routed):
    own = scales(exchange.experts, exchange.dtype)[exchange.local_experts]
    factors = own.repeat_interleave(torch.tensor(routed.sizes))
    return routed.tokens * factors.to(routed.tokens.device)[:, None]


def layer(exchange, x, ids, weights):
    routed = exchange.dispatch(x, ids, weights)
    return exchange.combine(run_experts(exchange, routed), routed)


def expected_tokens(case, rank, ranks):
    """The rows for each of a rank's experts."""
    batches, share = [case.batch(source) for source in range(ranks)], case.experts // ranks
    return [
        torch.cat([x[(ids == expert).nonzero()[:, 0]] for x, ids, _ in batches])
        for expert in range(rank * share, (rank + 1) * share)
    ]


def expected_output(case, rank, ranks):
    """Each rank sums its slots in fp32 and rounds; those sums are added in order of rank."""
    x, ids, weights = case.batch(rank)
    factors, total = scales(case.experts, case.dtype)[ids], torch.zeros(x.shape)
    for holder in range(ranks):
        part = torch.zeros(x.shape)
        for slot in range(case.top_k):
            held = ids[:, slot] // (case.experts // ranks) == holder
            rows = x[held] * factors[held, slot, None]
            part[held] += rows.float() * weights[held, slot, None]
        total += part.to(case.dtype)
    return total.to(case.dtype)


def assert_gradients(case, rank, of_x, of_weights):
    x, ids, weights = case.batch(rank)
    gradient, factors = case.gradient(rank).double(), scales(case.experts, torch.double)[ids]
    factors *= ids >= 0
    error = 4 * torch.finfo(case.dtype).eps
    if of_x is not None:
        expected = gradient * (factors * weights).sum(1, keepdim=True)
        torch.testing.assert_close(of_x.cpu().double(), expected, rtol=error, atol=1e-4)
    if of_weights is not None:
        expected = factors * (gradient * x).sum(1, keepdim=True)
        spread = 4 * error * case.hidden**0.5
        torch.testing.assert_close(of_weights.cpu().double(), expected, rtol=error, atol=spread)


def digest(*tensors):
    parts = (tensor.detach().cpu().flatten().view(torch.uint8).numpy() for tensor in tensors)
    return hashlib.sha256(b"".join(map(bytes, parts))).hexdigest()


def check(exchange, case, device="cpu"):
    """Checks a forward and a backward pass. Returns a digest of all their bits, and the paths."""
    rank, ranks = exchange.scope.rank, exchange.scope.ranks
    x, ids, weights = case.batch(rank, device)
    routed = exchange.dispatch(x.requires_grad_(), ids, weights.requires_grad_())
    y = exchange.combine(run_experts(exchange, routed), routed)
    y.backward(case.gradient(rank).to(device))

    rows = expected_tokens(case, rank, ranks)
    assert {it.device for it in (routed.tokens, routed.counts, routed.offsets, y)} == {x.device}
    assert torch.equal(routed.tokens.cpu(), torch.cat(rows))
    assert routed.counts.tolist() == routed.sizes == [len(its) for its in rows]
    assert routed.offsets.tolist() == routed.counts.cumsum(0).tolist()
    assert torch.equal(y.cpu(), expected_output(case, rank, ranks))
    assert_gradients(case, rank, x.grad, weights.grad)
    return digest(y, x.grad, weights.grad), routed.paths


def check_case(scope, case, device="cpu"):
    with case.exchange(scope) as exchange:
        return check(exchange, case, device)


class Model(torch.nn.Module):
    """Layers of one geometry in one scope."""

    def __init__(self, layers, **options):
        super().__init__()
        self.scope = tw.torch.ExpertScope(**options)
        self.exchanges = [Case().exchange(self.scope) for _ in range(layers)]

    def check(self, case=None):
        case, rank = case or Case(), self.scope.rank
        expected = expected_output(case, rank, self.scope.ranks)
        for exchange in self.exchanges:
            assert torch.equal(layer(exchange, *case.batch(rank)), expected)


CASES = {
    "bfloat16": Case(),
    "float16": Case(dtype=torch.float16, hidden=67),
    "float32": Case(dtype=torch.float32, hidden=33),
    "one element": Case(hidden=1, top_k=1),
    "no tokens": Case(tokens=(0,)),
    "every token to one expert": Case(routing="one expert", tokens=(300, 1, 40)),
    "the same expert twice": Case(routing="same twice"),
    "all slots unused": Case(routing="nowhere"),
    "4095 tokens": Case(tokens=(4095, 4095, 1), hidden=264, experts=48, top_k=8),
    "letters too long to enclose": Case(tokens=(30_000, 3), hidden=3, top_k=5),
    "the widest top_k": Case(top_k=256, hidden=8, dtype=torch.float32),
}
