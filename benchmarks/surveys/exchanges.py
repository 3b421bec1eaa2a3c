"""Dispatch + combine on odd shapes, beside gloo with a tuned allocator."""

import ctypes
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from processes import Process
from surveys import Finding, Wanted, growth, together

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
# Ranks, and tokens, hidden size, experts and top-k.
CASES = [
    (2, (7, 1001, 6, 3)),
    (3, (333, 1001, 24, 3)),
    (2, (4097, 33, 1024, 16)),
    (2, (3001, 1531, 64, 6)),
    (2, (30010, 1531, 64, 6)),
    (12, (7, 1001, 24, 3)),
    (12, (333, 1001, 24, 3)),
]


def _rank(side: Any, rank: int) -> None:
    side.rank = rank


def _race(side: Any, store: str, ranks: int, sizes: tuple[int, ...], path: str) -> dict[str, float]:
    import torch.distributed as dist

    import moe_layers
    import tensorweir as tw

    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)
    dist.init_process_group("gloo", f"file://{store}", rank=side.rank, world_size=ranks)
    shape = moe_layers.Shape(*sizes)
    layers = {
        "ours": moe_layers.through_tensorweir(tw.torch.ExpertScope(transports=[path]), shape),
        "gloo": moe_layers.through_all_to_all(dist.all_to_all_single, shape),
    }
    return moe_layers.race(moe_layers.passes(layers, shape.batch(side.rank), False), 3)


def survey(is_wanted: Wanted) -> Iterator[Finding]:
    for path in "shm", "tcp":
        found = {}
        for ranks, (tokens, *rest) in CASES:
            name = "experts, {}: {} ranks, {:,} x {:,}, {} experts, top-{}"
            name = name.format(path, ranks, tokens, *rest)
            if not is_wanted(name):
                continue
            with ExitStack() as stack:
                store = f"{stack.enter_context(tempfile.TemporaryDirectory())}/store"
                processes = [Process(f"rank {rank}") for rank in range(ranks)]
                for rank, process in enumerate(processes):
                    stack.callback(process.close)
                    process.call(_rank, rank)
                times = together(processes, _race, store, ranks, (tokens, *rest), path)[0]
            found[tokens] = Finding(name, "Python", times["ours"], "gloo", times["gloo"])
            yield found[tokens]
            if small := found.get(tokens / 10):
                yield from growth(small, found[tokens], 10)
