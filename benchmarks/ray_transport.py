"""Times one tensor from actor to actor, through Tensorweir and through Ray's object store.

    python benchmarks/ray_transport.py [--mib 256] [--rounds 9]

The driver's clock runs from submitting the producer's task until the consumer has looked at one
number in every page. Ray runs in a network with only loopback, and is kept from asking cloud
metadata addresses where it is.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moe_layers import verdict
from processes import isolate
from workloads import MIB

# Ray reads these as it is imported.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

TARGET = 2.0
PAGE_BYTES = 4096


@contextmanager
def cluster(store_bytes: int) -> Iterator[None]:
    import ray

    import tensorweir.integrations.ray

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(HOME=home, RAY_TMPDIR=home)
        tensorweir.integrations.ray.install()
        options = {"include_dashboard": False, "num_gpus": 0, "object_store_memory": store_bytes}
        with ray.init(_node_ip_address="127.0.0.1", **options):
            yield


def race(lengths: list[int], rounds: int) -> dict[str, float]:
    """Each contender's median seconds for a list of tensors with these numbers of bytes."""
    import ray
    import torch

    import tensorweir as tw

    @ray.remote(num_cpus=0)
    class Producer:
        def __init__(self) -> None:
            self.plain = [torch.empty(it, dtype=torch.uint8) for it in lengths]
            self.pool = [tw.torch.empty(it, torch.uint8) for it in lengths]

        def stamp(self, value: int) -> None:
            for tensor in self.plain + self.pool:
                tensor.fill_(value)

        @ray.method(tensor_transport="tensorweir")
        def direct(self, from_pool: bool) -> list[torch.Tensor]:
            return self.pool if from_pool else self.plain

        def stored(self, as_numpy: bool) -> list[Any]:
            return [it.numpy() for it in self.plain] if as_numpy else self.plain

    @ray.remote(num_cpus=0, enable_tensor_transport=True)
    class Consumer:
        def look(self, tensors: list[Any]) -> int:
            return sum(int(it[::PAGE_BYTES].sum()) for it in tensors)

    producer, consumer = Producer.remote(), Consumer.remote()
    contenders = {
        "object store, torch tensor": lambda: producer.stored.remote(False),
        "object store, numpy array": lambda: producer.stored.remote(True),
        "tensorweir, ordinary memory": lambda: producer.direct.remote(False),
        "tensorweir, pool memory": lambda: producer.direct.remote(True),
    }
    pages = sum(-(-it // PAGE_BYTES) for it in lengths)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds + 2):
        for name, produce in contenders.items():
            ray.get(producer.stamp.remote(stamp := 1 + turn % 255))
            start = time.perf_counter()
            total = ray.get(consumer.look.remote(produce()))
            times[name].append(time.perf_counter() - start)
            if total != stamp * pages:
                raise AssertionError(f"{name} delivered wrong bytes")
    return {name: statistics.median(seconds[2:]) for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    isolate()
    with cluster(max(4 * options.mib, 100) * MIB):
        medians = race([options.mib * MIB], options.rounds)
    as_tensor, as_array, *_ = medians.values()
    for name, seconds in medians.items():
        ratios = f"{verdict(as_tensor / seconds, TARGET)}, {as_array / seconds:.2f}x numpy's"
        print(f"{name:28} {seconds * 1e3:7.1f} ms {ratios if 'tensorweir' in name else ''}")


if __name__ == "__main__":
    main()
