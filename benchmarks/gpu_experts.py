"""Dispatch + combine on one GPU: one rank beside torch's operators, and two processes beside gloo.

Run it in a network namespace with only loopback, as scripts/test-gpu does.
"""

import tempfile
from collections.abc import Callable

import torch
import torch.distributed as dist

import tensorweir as tw
from moe_layers import (
    Layer,
    Shape,
    inverse,
    passes,
    race,
    through_all_to_all,
    through_tensorweir,
    verdict,
    weighted_sum,
)

DEVICE = "cuda"
TARGETED, DECODING = Shape(4096, 7168, 256, 8), Shape(128, 7168, 256, 8)


def batched_product(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return torch.bmm(weights[:, None], rows.view(*weights.shape, -1))[:, 0]


def through_torch(finish: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Layer:
    def layer(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        order = ids.flatten().argsort()
        tokens = x.index_select(0, order // ids.shape[1])
        return finish(tokens.index_select(0, inverse(order)), weights)

    return layer


def compare(shape: Shape, peers: dict[str, Layer], target: float, rounds: int) -> None:
    scope = tw.torch.ExpertScope()
    layers = {"tensorweir": through_tensorweir(scope, shape)} | peers
    for has_backward in False, True:
        runs = passes(layers, shape.batch(scope.rank, DEVICE), has_backward)
        times = race(runs, rounds, torch.cuda.synchronize)
        ratio = min(times[name] for name in peers) / times["tensorweir"]
        outcome = (
            verdict(ratio, target) if shape == TARGETED and not has_backward else f"{ratio:.2f}x"
        )
        figures = ", ".join(f"{name} {seconds * 1e3:.3f} ms" for name, seconds in times.items())
        if scope.rank == 0:
            kind = "with backward" if has_backward else "forward"
            print(f"{scope.ranks} rank(s), {shape}, {kind}: {figures}: {outcome}", flush=True)


def as_one_of_two(rank: int, store: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for shape in TARGETED, DECODING:
        compare(shape, {"gloo": through_all_to_all(dist.all_to_all_single, shape)}, 10, 3)
    dist.destroy_process_group()


def main() -> None:
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    peers = {"torch": through_torch(weighted_sum), "torch with bmm": through_torch(batched_product)}
    for shape in TARGETED, DECODING:
        compare(shape, peers, 2, 5)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(as_one_of_two, (f"{folder}/store",), nprocs=2)


if __name__ == "__main__":
    main()
