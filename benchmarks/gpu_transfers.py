"""Times transfers with GPU memory between two processes, in alternation with CUDA's own copies."""

import ctypes
import multiprocessing
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tensorweir as tw

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
LAYERS, BLOCKS = 160, 100_000
Run = Callable[[], object]

# In C, so that the peer does not pay for Python.
EACH_BLOCK = """
typedef unsigned long long u64;
void each_block(int (*copy)(u64, u64, u64, void*), u64* to, u64* from, u64 count, u64 size) {
  for (u64 i = 0; i < count; i++) copy(to[i], from[i], size, 0);
}
"""


def tensors() -> dict[str, Any]:
    def on_gpu(nbytes: int) -> torch.Tensor:
        return torch.randint(256, (nbytes,), dtype=torch.uint8, device="cuda")

    gpu = on_gpu(GIB)
    return {
        "gpu": gpu,
        "layers": [on_gpu(8 * MIB) for _ in range(LAYERS)],
        "pool": tw.torch.empty(GIB, torch.uint8).copy_(gpu),
        "plain": gpu.cpu(),
    }


def own(pipe: Connection) -> None:
    with tw.Engine() as engine:
        pipe.send({k: engine.register(v, writable=True).handle for k, v in tensors().items()})
        pipe.recv()


def medians(rounds: int, *runs: Run) -> list[float]:
    """Each run's median time, in alternation and after one round of warming up."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds + 1):
        for run, taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times]


def show(
    work: str, nbytes: int, ours: float, peer: str, theirs: float, target: float | None
) -> None:
    ratio = theirs / ours
    verdict = (
        "" if target is None else f"  target {target}x: {'met' if ratio >= target else 'MISSED'}"
    )
    speed = f"{ours * 1e3:9.3f} ms {nbytes / ours / 1e9:8.1f} GB/s"
    print(f"{work:<50} {speed} {ratio:8.2f}x {peer} ({theirs * 1e3:.3f} ms){verdict}")


def cuda_copy(to: torch.Tensor, source: torch.Tensor) -> Run:
    return lambda: (to.copy_(source, non_blocking=True), torch.cuda.synchronize())


def chosen(count: int, among: int) -> list[np.ndarray]:
    return [np.random.default_rng().permutation(among)[:count] for _ in range(2)]


class Bench:
    def __init__(self, engine: tw.Engine, handles: dict[str, tw.Handle]) -> None:
        self.engine, self.handles, self.tensors = engine, handles, tensors()
        self.regions = {name: engine.register(value) for name, value in self.tensors.items()}
        self.pinned = torch.empty(GIB, dtype=torch.uint8, pin_memory=True)

    def move(self, verb: str, remote: str, local: str, select: Callable[[], Any]) -> Run:
        start, handle, region = (
            getattr(self.engine, verb),
            self.handles[remote],
            self.regions[local],
        )
        return lambda: start(handle, region, select()).wait()

    def over_the_bus(self) -> None:
        indices, gpu = chosen(32_768, GIB // (16 * KIB)), self.tensors["gpu"]
        shapes = [("bulk", GIB, lambda: None, 0.95)]
        shapes.append(("16 KiB blocks", 512 * MIB, lambda: tw.Blocks(16 * KIB, *indices), 0.8))
        for remote, local in [("pool", "gpu"), ("gpu", "pool")]:
            for verb in ("read", "write"):
                to_gpu = (verb == "read") == (local == "gpu")
                for shape, nbytes, select, target in shapes:
                    ends = gpu[:nbytes], self.pinned[:nbytes]
                    peer = cuda_copy(*(ends if to_gpu else ends[::-1]))
                    ours, theirs = medians(7, self.move(verb, remote, local, select), peer)
                    work = f"{'to' if to_gpu else 'from'} GPU, {shape}, {verb} of a peer's {remote}"
                    show(work, nbytes, ours, "pinned cudaMemcpyAsync", theirs, target)

    def each_block(self) -> Run:
        with tempfile.TemporaryDirectory() as folder:
            library = str(Path(folder, "each.so"))
            command = ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", library]
            subprocess.run(command, input=EACH_BLOCK, text=True, check=True)
            loop = ctypes.CDLL(library).each_block
        loop.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_uint64] * 2
        copy = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuMemcpyDtoDAsync_v2, ctypes.c_void_p)
        ends = self.tensors["gpu"], self.tensors["gpu"].clone()
        indices = chosen(BLOCKS, GIB // (4 * KIB))

        def run() -> None:
            to, source = (
                end.data_ptr() + at * 4 * KIB for end, at in zip(ends, indices, strict=True)
            )
            loop(copy, to.ctypes.data, source.ctypes.data, BLOCKS, 4 * KIB)
            torch.cuda.synchronize()

        return run

    def between_gpus(self) -> None:
        nbytes, gpu = BLOCKS * 4 * KIB, self.tensors["gpu"]
        whole, each = cuda_copy(gpu[:nbytes], gpu[-nbytes:]), self.each_block()
        flat, layered = chosen(BLOCKS, GIB // (4 * KIB)), chosen(BLOCKS // LAYERS, 2048)
        ready = tw.Blocks(4 * KIB, *flat)
        shapes = [
            ("160 x 625 x 4 KiB", "layers", lambda: tw.Blocks(4 * KIB, *layered)),
            ("100,000 x 4 KiB", "gpu", lambda: tw.Blocks(4 * KIB, *flat)),
            ("100,000 x 4 KiB, Blocks made before", "gpu", lambda: ready),
        ]
        for shape, name, select in shapes:
            for verb in ("read", "write"):
                ours, theirs = medians(31, self.move(verb, name, name, select), whole)
                show(f"cuda-ipc, {shape}, {verb}", nbytes, ours, "a device copy", theirs, 0.5)
            ours, theirs = medians(2, self.move("read", name, name, select), each)
            show(f"cuda-ipc, {shape}, read", nbytes, ours, "a call for each block", theirs, 10)
        other = gpu.clone()
        for shape, nbytes in [("4 KiB", 4 * KIB), ("1 MiB", MIB), ("1 GiB", GIB)]:
            one = tw.Blocks(nbytes, [0])
            run = self.move("read", "gpu", "gpu", lambda one=one: one)
            ours, theirs = medians(101, run, cuda_copy(other[:nbytes], gpu[:nbytes]))
            show(f"cuda-ipc, 1 x {shape}, read", nbytes, ours, "a device copy", theirs, None)

    def staged(self, path: str) -> None:
        """Beside the same path with plain host memory at both ends."""
        indices = chosen(16_384, GIB // (16 * KIB))
        shapes = [("4 KiB", tw.Blocks(4 * KIB, [0]), 4 * KIB, 101)]
        shapes.append(("bulk", tw.Blocks(256 * MIB, [0]), 256 * MIB, 5))
        shapes.append(("16 KiB blocks", tw.Blocks(16 * KIB, *indices), 256 * MIB, 5))
        with tw.Engine(transports=[path]) as engine:
            for shape, blocks, nbytes, rounds in shapes:
                for verb in (engine.read, engine.write):
                    runs = [
                        lambda n=name, v=verb, b=blocks: v(
                            self.handles[n], self.tensors[n], b
                        ).wait()
                        for name in ("gpu", "plain")
                    ]
                    ours, theirs = medians(rounds, *runs)
                    work = f"GPU to GPU staged over {path}, {shape}, {verb.__name__}"
                    show(work, nbytes, ours, "host to host", theirs, None)


def pinning() -> None:
    times: list[list[float]] = [[], []]
    for _ in range(3):
        for empty, taken in zip((tw.torch.empty, torch.empty), times, strict=True):
            start = time.perf_counter()
            tensor = empty(4 * GIB, dtype=torch.uint8, pin_memory=True)
            taken.append(time.perf_counter() - start)
            del tensor
            tw.trim()
            torch._C._host_emptyCache()
    ours, theirs = map(statistics.median, times)
    show("pinning 4 GiB", 4 * GIB, ours, "torch.empty(pin_memory=True)", theirs, 2)


def main() -> None:
    pipe, theirs = multiprocessing.Pipe()
    owner = multiprocessing.get_context("spawn").Process(target=own, args=(theirs,), daemon=True)
    owner.start()
    theirs.close()
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    with tw.Engine() as engine:
        bench = Bench(engine, pipe.recv())
        bench.over_the_bus()
        bench.between_gpus()
        bench.staged("shm")
        bench.staged("tcp")
    pipe.send(None)
    owner.join()
    pinning()


if __name__ == "__main__":
    main()
