"""What a hit costs in Python, from making its task to dropping its tensor.

python benchmarks/residency_hits.py
"""

import random
import statistics
import time

import torch

import tensorweir as tw

HITS = 100_000


def nothing(_: object) -> None:
    pass


def microseconds(cache: tw.Cache, blocks: list[tw.Block], is_one_run: bool) -> float:
    chosen, start = random.choices(blocks, k=HITS), time.perf_counter()
    if is_one_run:
        cache.run(tw.Task(nothing, read=[block]) for block in chosen)
    else:
        for block in chosen:
            cache.run([tw.Task(nothing, read=[block])])
    return (time.perf_counter() - start) / HITS * 1e6


def main() -> None:
    print("microseconds for each hit, at random in a full budget; the target is 10")
    print("   blocks  tensor  one run  a run each")
    for count in (1_000, 1_000_000):
        for kind, dtype in [("numpy", "float32"), ("torch", torch.float32)]:
            with tw.Cache(count * 256) as cache:
                blocks = [cache.zeros(64, dtype) for _ in range(count)]
                cache.run(tw.Task(nothing, read=[block]) for block in blocks)
                one, each = (
                    statistics.median(microseconds(cache, blocks, it) for _ in range(3))
                    for it in (True, False)
                )
                assert cache.stats().misses == count, "only the first uses may miss"
            print(f"{count:9}{kind:>8}{one:9.2f}{each:12.2f}")


if __name__ == "__main__":
    main()
