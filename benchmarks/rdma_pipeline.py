"""Compares RDMA transfers with ib_write_bw and ib_read_bw, in alternation.

    scripts/softroce python benchmarks/rdma_pipeline.py [CALLER_NIC OWNER_NIC]

Under emulation this shows only whether our pipeline stalls. It needs Debian's perftest.
"""

import multiprocessing
import statistics
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from subprocess import DEVNULL

import numpy as np

import tensorweir as tw

TOTAL_BYTES, ROUNDS = 16 << 20, 3
SIZES = [4 << 10, 64 << 10, 1 << 20]


def own(pipe: Connection, nic: str) -> None:
    with tw.Engine(transports=["rdma"], nics=[nic]) as engine:
        pipe.send(engine.register(tw.zeros(2 * TOTAL_BYTES, "uint8"), writable=True).handle)
        pipe.recv()


def perftest(verb: str, size: int, nics: list[str]) -> float:
    """MB/s, with its own default depth unless there are fewer messages."""
    command = [f"ib_{verb}_bw", "-F", "-N", "-s", str(size), "-n", str(TOTAL_BYTES // size)]
    command += ["--report_gbits", "--output=bandwidth"]
    with subprocess.Popen([*command, "-d", nics[1]], stdout=DEVNULL, stderr=DEVNULL) as server:
        for _ in range(50):
            time.sleep(0.2)
            client = [*command, "-d", nics[0], "127.0.0.1"]
            if (result := subprocess.run(client, capture_output=True, text=True)).returncode == 0:
                return float(result.stdout.split()[-1]) * 1000 / 8
        server.kill()
    raise RuntimeError(result.stderr)


def main() -> None:
    nics = sys.argv[1:] or ["rxe0", "rxe2"]
    pipe, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=own, args=(theirs, nics[1]), daemon=True).start()
    handle, local = pipe.recv(), tw.zeros(TOTAL_BYTES, "uint8")
    with tw.Engine(transports=["rdma"], nics=nics[:1]) as engine:
        engine.read(handle, local, tw.Blocks(1, [0])).wait()
        for verb in "write", "read":
            for size in SIZES:
                # Every other block, so that no two are joined into one request.
                blocks, ours, peers = tw.Blocks(size, np.arange(TOTAL_BYTES // size) * 2), [], []
                for _ in range(ROUNDS):
                    start = time.perf_counter()
                    getattr(engine, verb)(handle, local, blocks).wait()
                    ours.append(TOTAL_BYTES / (time.perf_counter() - start) / 1e6)
                    peers.append(perftest(verb, size, nics))
                speed, peer = statistics.median(ours), statistics.median(peers)
                ratio = f"{speed / peer:5.2f}x ib_{verb}_bw"
                print(f"{verb:<5} {size >> 10:4} KiB {speed:8.1f} MB/s {ratio}")
    pipe.send(None)


if __name__ == "__main__":
    main()
