"""Dispatch + combine on odd shapes, beside gloo with a tuned allocator."""

import ctypes
from collections.abc import Iterator
from typing import Any

from surveys import Finding, Wanted, as_ranks, growth
from workloads import MIB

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


def _race(side: Any, sizes: tuple[int, ...], path: str) -> tuple[dict[str, float], float]:
    import torch.distributed as dist

    import moe_layers
    import tensorweir as tw

    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)

    shape = moe_layers.Shape(*sizes)
    layers = {
        "ours": moe_layers.through_tensorweir(tw.torch.ExpertScope(transports=[path]), shape),
        "gloo": moe_layers.through_all_to_all(dist.all_to_all_single, shape),
    }
    times = moe_layers.race(moe_layers.passes(layers, shape.batch(side.rank), False), 3)
    return times, sum(row.peak for row in tw.usage() if row.resource == "pool_bytes") / MIB


def survey(is_wanted: Wanted) -> Iterator[Finding]:
    for path in "shm", "tcp":
        found = {}
        for ranks, (tokens, *rest) in CASES:
            name = "experts, {}: {} ranks, {:,} x {:,}, {} experts, top-{}"
            name = name.format(path, ranks, tokens, *rest)
            if not is_wanted(name):
                continue
            times, peak = as_ranks(ranks, _race, (tokens, *rest), path)[0]
            ours, gloo = times.values()
            found[tokens] = Finding(name, "Python", ours, "gloo", gloo, peak_mib=peak)
            yield found[tokens]
            if small := found.get(tokens / 10):
                yield from growth(small, found[tokens])
