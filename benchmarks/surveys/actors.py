"""Odd lists of tensors from one Ray actor to another, beside Ray's object store."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from processes import Process
from surveys import ROUNDS, Finding, Wanted
from surveys.pieces import equal, mixed
from workloads import MIB

CASES = {
    "1 byte": equal(1, 1),
    "3,000,017 bytes": equal(1, 3_000_017),
    "3,000 tiny tensors": mixed(3000, 4, 400),
    "100 tensors to 8 MiB": mixed(100, 1, 8 * MIB),
}


def _race(_: Any, cases: list[str]) -> list[dict[str, float]]:
    import ray_transport

    with ray_transport.cluster(512 * MIB):
        lengths = (CASES[case](np.random.default_rng(0)).tolist() for case in cases)
        return [ray_transport.race(it, ROUNDS) for it in lengths]


def survey(is_wanted: Wanted) -> Iterator[Finding]:
    if cases := [case for case in CASES if is_wanted(f"Ray: {case}")]:
        with closing(Process("Ray")) as process:
            results = process.call(_race, cases)
        for case, times in zip(cases, results, strict=True):
            store, _, ours, _ = times.values()
            yield Finding(f"Ray: {case}", "Ray", ours, "its object store", store)
