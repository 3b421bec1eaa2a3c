"""Pulls of odd state dicts, beside gloo's broadcast of each tensor."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from surveys import Finding, Wanted, as_ranks, growth, peak_mib
from surveys.pieces import equal, mixed
from workloads import MIB

CASES = {
    "1 byte": equal(1, 1),
    "3,000 tiny tensors": mixed(3000, 4, 400),
    "30,000 tiny tensors": mixed(30_000, 4, 400),
    "300 tensors to 8 MiB": mixed(300, 1, 8 * MIB),
    "4.3 GB": equal(1, 4_300_000_003),
}
TENTHS = {"30,000 tiny tensors": "3,000 tiny tensors"}


def _race(side: Any, case: str, path: str) -> tuple[dict[str, float], float]:
    import torch
    import torch.distributed as dist

    import moe_layers
    import tensorweir as tw

    peak_mib(side)
    is_trainer, lengths = side.rank == 0, CASES[case](np.random.default_rng(0)).tolist()
    state = {
        f"layer.{index}": torch.full([length], is_trainer * (1 + index % 255), dtype=torch.uint8)
        for index, length in enumerate(lengths)
    }
    engine = tw.Engine(transports=[path])
    manifests = [tw.torch.publish(engine, state).manifest if is_trainer else None]
    dist.broadcast_object_list(manifests)
    runs = {
        "ours": lambda: is_trainer or tw.torch.pull(engine, manifests, state).wait(),
        "gloo": lambda: [dist.broadcast(tensor, 0) for tensor in state.values()],
    }
    runs["ours"]()
    assert all(it.min() == it.max() == 1 + n % 255 for n, it in enumerate(state.values()))
    peak = peak_mib(side)
    return moe_layers.race(runs, 3), peak


def survey(is_wanted: Wanted) -> Iterator[Finding]:
    for path in "shm", "tcp":
        found = {}
        for case in CASES:
            if is_wanted(name := f"weights, {path}: {case}"):
                times, peaks = zip(*as_ranks(2, _race, case, path), strict=True)
                ours, gloo = times[0].values()
                found[case] = Finding(name, "Python", ours, "gloo", gloo, peak_mib=sum(peaks))
                yield found[case]
                if small := found.get(TENTHS.get(case, "")):
                    yield from growth(small, found[case])
