"""Dispatch + combine on the CPU, beside the same torch operations around gloo and around Open MPI.

    python benchmarks/experts.py [--ranks 2 4 8] [--paths shm tcp] [--only TEXT] [--rounds N]

It needs Debian's openmpi-bin, mpi4py and transformers. The ranks have a thread each and run in a
network namespace with only loopback. The contenders take turns in the same processes, and each
figure is the median time of the slowest rank. `--only` picks the rows whose names contain the text.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

import tensorweir as tw
from moe_layers import Shape, passes, race, through_all_to_all, through_tensorweir, verdict
from processes import isolate

SHAPES = [
    Shape(1, 2048, 128, 8),
    Shape(128, 7168, 256, 8),
    Shape(4096, 2048, 128, 8),
    Shape(1024, 4096, 8, 2),
    Shape(1024, 2048, 128, 8, is_skewed=True),
]
LARGE_TOKENS = 1024
TARGETS = {"shm": {"gloo": 5, "mpi": 2}, "tcp": {"gloo": 2}}
# glibc then keeps what is freed, which makes the peers up to four times as fast.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def show(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def mpi_all_to_all(into: torch.Tensor, rows: torch.Tensor, ins: list[int], outs: list[int]) -> None:
    from mpi4py import MPI

    size = rows.shape[1] * rows.element_size()

    def message(tensor: torch.Tensor, counts: list[int]) -> list[object]:
        memory = MPI.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes)
        return [memory, [count * size for count in counts], MPI.BYTE]

    MPI.COMM_WORLD.Alltoallv(message(rows, outs), message(into, ins))


def copies(shape: Shape) -> dict[str, Callable[[], object]]:
    """Plain copies that read and write as much as a forward pass must: its inputs and outputs."""
    from mpi4py import MPI

    nbytes = shape.tokens * (1 + shape.top_k) * shape.hidden * 2
    source, target = tw.zeros(nbytes, "uint8"), tw.zeros(nbytes, "uint8")
    # Some processors move lines of zeros faster than any data.
    source[...] = np.frombuffer(np.random.default_rng().bytes(nbytes), np.uint8)
    engine = tw.Engine()
    region = engine.register(source)

    # The ranks keep in step as in an exchange, or those that share a core would each repeat theirs
    # from the cache.
    return {
        "memcpy": lambda: (np.copyto(target, source), MPI.COMM_WORLD.Barrier()),
        "streaming": lambda: (engine.read(region.handle, target).wait(), MPI.COMM_WORLD.Barrier()),
    }


def compare(shape: Shape, path: str, has_backward: bool, rounds: int) -> str:
    with tw.torch.ExpertScope(transports=[path]) as scope:
        ways = {"gloo": dist.all_to_all_single, "mpi": mpi_all_to_all}
        layers = {name: through_all_to_all(ways[name], shape) for name in TARGETS[path]}
        layers["tensorweir"] = through_tensorweir(scope, shape)
        runs = passes(layers, shape.batch(scope.rank), has_backward)
        is_large = shape.tokens >= LARGE_TOKENS and path == "shm" and not has_backward
        limits = copies(shape) if is_large else {}
        times = race(runs | limits, rounds)
    own = times["tensorweir"]
    cells = [f"{own * 1e3:8.3f} ms"]
    for name, target in TARGETS[path].items():
        cells.append(f"{name} {times[name] * 1e3:8.2f} ms {verdict(times[name] / own, target)}")
    if limits:
        cells.append(f"copy limit {verdict(min(times[name] for name in limits) / own, 0.5)}")
    return " | ".join(cells)


def set_up(path: str, rounds: int) -> str:
    """A buffer's cost is the time of its first dispatch + combine, which also do their work."""
    shape, times = Shape(128, 2048, 128, 8), []
    batch = shape.batch(dist.get_rank())
    for _ in range(rounds):
        tw.trim()
        dist.barrier()
        marks = [time.perf_counter()]
        with tw.torch.ExpertScope(transports=[path]) as scope:
            marks.append(time.perf_counter())
            first = through_tensorweir(scope, shape)
            first(*batch)
            marks.append(time.perf_counter())
            through_tensorweir(scope, shape)
            marks.append(time.perf_counter())
        spans = torch.tensor(np.diff(marks) * 1e3)
        dist.all_reduce(spans, dist.ReduceOp.MAX)
        times.append(spans.tolist())
    scope_ms, buffer_ms, layer_ms = map(statistics.median, zip(*times, strict=True))
    return (
        f"scope {scope_ms:.1f} ms | buffer {buffer_ms:.1f} ms (target under 50) | "
        f"further layer {layer_ms:.3f} ms (target under 1)"
    )


def training_step(rounds: int) -> str:
    """Forward, backward and AdamW of a small Qwen3-MoE, with FSDP on its dense weights."""
    import transformers
    from transformers.distributed import DistributedConfig

    import tensorweir.integrations.transformers  # noqa: F401

    transformers.logging.disable_progress_bar()
    config = transformers.Qwen3MoeConfig(
        vocab_size=1024,
        hidden_size=512,
        moe_intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_experts=32,
        num_experts_per_tok=8,
    )
    folder, ranks = f"{os.environ['BENCHMARK_FOLDER']}/model", dist.get_world_size()
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)
    dist.barrier()
    torch.manual_seed(dist.get_rank())
    batch = torch.randint(config.vocab_size, (4, 128))

    def step_with(name: str) -> Callable[[], object]:
        layout = DistributedConfig(ep_size=ranks, fsdp_size=ranks, ep_implementation=name)
        model = transformers.Qwen3MoeForCausalLM.from_pretrained(folder, distributed_config=layout)
        optimizer = torch.optim.AdamW(model.train().parameters(), foreach=False)

        def step() -> None:
            model(input_ids=batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    own, theirs = race({it: step_with(it) for it in ("tensorweir", "all_to_all")}, rounds).values()
    return f"{own * 1e3:.0f} ms | all_to_all {theirs * 1e3:.0f} ms {theirs / own:.2f}x"


def as_rank(options: argparse.Namespace) -> None:
    from mpi4py import MPI

    rank, ranks = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
    store = f"file://{os.environ['BENCHMARK_FOLDER']}/store{ranks}"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)

    def row(name: str, measure: Callable[..., str], *arguments: object) -> None:
        if any(text in name for text in options.only):
            show(f"{ranks} ranks, {name:<46} {measure(*arguments, options.rounds)}")

    for path in options.paths:
        row(f"{path}, set-up", set_up, path)
        for shape in SHAPES:
            row(f"{path}, {shape}, forward", compare, shape, path, False)
            row(f"{path}, {shape}, with backward", compare, shape, path, True)
    row("training step", training_step)
    dist.destroy_process_group()


def launch(ranks: int, folder: str) -> None:
    # One slot for each core, so that Open MPI yields only when there are more ranks than that.
    slots = f"localhost:{len(os.sched_getaffinity(0))}"
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    mpirun += f"--host {slots} -n {ranks} --mca btl self,vader --mca pml ob1".split()
    env = os.environ | TUNED_ALLOCATOR | {"BENCHMARK_FOLDER": folder}
    subprocess.run([*mpirun, sys.executable, *sys.argv], env=env, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--paths", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--only", nargs="+", default=[""])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if "BENCHMARK_FOLDER" in os.environ:
        return as_rank(options)
    isolate()
    with tempfile.TemporaryDirectory() as folder:
        for ranks in options.ranks:
            launch(ranks, folder)


if __name__ == "__main__":
    main()
