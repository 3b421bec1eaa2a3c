"""Times one tensor from actor to actor, through Tensorweir and through Ray's object store.

    python benchmarks/ray_transport.py [--mib 256] [--rounds 9]

The driver's clock runs from submitting the producer's task until the consumer has looked at one
number in every page. Ray runs in a network with only loopback, and is kept from asking cloud
metadata addresses where it is.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import ray
import torch

import tensorweir as tw
import tensorweir.integrations.ray
from moe_layers import verdict

TARGET = 2.0
PAGE = 1024
"""In elements."""

tensorweir.integrations.ray.install()


@ray.remote(num_cpus=0)
class Producer:
    def __init__(self, count: int) -> None:
        self.tensors = {
            "plain": torch.zeros(count, dtype=torch.int32),
            "pool": tw.torch.zeros(count, torch.int32),
        }

    def stamp(self, value: int) -> None:
        for tensor in self.tensors.values():
            tensor.fill_(value)

    @ray.method(tensor_transport="tensorweir")
    def direct(self, memory: str) -> torch.Tensor:
        return self.tensors[memory]

    def stored(self, as_numpy: bool) -> Any:
        return self.tensors["plain"].numpy() if as_numpy else self.tensors["plain"]


@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Consumer:
    def look(self, tensor: Any) -> int:
        return int(tensor[::PAGE].sum())


def measure(mib: int, rounds: int) -> None:
    ray.init(
        _node_ip_address="127.0.0.1",
        include_dashboard=False,
        num_gpus=0,
        object_store_memory=max(4 * mib, 100) << 20,
    )
    count = mib << 18
    producer, consumer = Producer.remote(count), Consumer.remote()
    contenders = {
        "object store, torch tensor": lambda: producer.stored.remote(False),
        "object store, numpy array": lambda: producer.stored.remote(True),
        "tensorweir, ordinary memory": lambda: producer.direct.remote("plain"),
        "tensorweir, pool memory": lambda: producer.direct.remote("pool"),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(1, rounds + 3):
        for name, produce in contenders.items():
            ray.get(producer.stamp.remote(turn))
            start = time.perf_counter()
            total = ray.get(consumer.look.remote(produce()))
            times[name].append(time.perf_counter() - start)
            if total != turn * count // PAGE:
                raise AssertionError(f"{name} delivered wrong bytes")
    ray.shutdown()
    medians = {name: statistics.median(seconds[2:]) for name, seconds in times.items()}
    as_tensor, as_array, *_ = medians.values()
    for name, seconds in medians.items():
        ratios = f"{verdict(as_tensor / seconds, TARGET)}, {as_array / seconds:.2f}x numpy's"
        print(f"{name:28} {seconds * 1e3:7.1f} ms {ratios if 'tensorweir' in name else ''}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        return measure(options.mib, options.rounds)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        isolate = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        command = [*isolate, sys.executable, *sys.argv, "--inside"]
        sys.exit(subprocess.run(command, env=env).returncode)


if __name__ == "__main__":
    main()
