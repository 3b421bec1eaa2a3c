"""Each interface's two ends for a read of pieces. Selections and requests are made beforehand."""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from surveys.pieces import Work
from workloads import MIB, Bytes

RUST_READER = "SURVEY_RUST_READER"
"""The variable that has the path of crates/tensorweir/benches/reader.rs, once it is built."""


class Reader:
    def __init__(self, work: Work, setting: str) -> None:
        self.work, self.setting = work, setting
        self.buffers: list[Bytes] = []
        self.reads: list[Callable[[], object]] = []

    @staticmethod
    def can_do(work: Work) -> bool:
        return True

    def allocate(self) -> Bytes:
        return np.empty(self.work.buffer_bytes, np.uint8)

    def own(self) -> tuple[Any, int | None]:
        """What a caller needs to connect, and the digest that it must find."""
        buffer, noise = self.allocate(), np.frombuffer(os.urandom(MIB + 1), np.uint8)
        for start in range(0, len(buffer), len(noise)):
            buffer[start : start + len(noise)] = noise[: len(buffer) - start]
        self.buffers.append(buffer)
        return self.publish(buffer), self.work.digest(buffer, True)

    def connect(self, card: Any) -> None:
        for _ in range(self.work.threads):
            self.buffers.append(self.allocate())
            self.buffers[-1].fill(0)
            self.reads.append(self.prepare(card, self.buffers[-1]))

    def publish(self, buffer: Bytes) -> Any:
        raise NotImplementedError

    def prepare(self, card: Any, buffer: Bytes) -> Callable[[], object]:
        raise NotImplementedError

    def repeat(self, read: Callable[[], Any]) -> None:
        for _ in range(self.work.repeats):
            read()

    def run(self) -> tuple[float, float]:
        """When it started and ended, on a clock that all processes share."""
        start = time.monotonic()
        if len(self.reads) == 1:
            self.repeat(self.reads[0])
        else:
            with ThreadPoolExecutor(len(self.reads)) as pool:
                list(pool.map(self.repeat, self.reads))
        return start, time.monotonic()

    def digests(self) -> set[int]:
        return {self.work.digest(buffer, False) for buffer in self.buffers}


class Python(Reader):
    def __init__(self, work: Work, setting: str) -> None:
        import tensorweir as tw

        super().__init__(work, setting)
        self.tw, self.engine = tw, tw.Engine(transports=["tcp"] if setting == "tcp" else None)

    def allocate(self) -> Bytes:
        if self.setting == "pool":
            return self.tw.empty(self.work.buffer_bytes, np.uint8)
        return Reader.allocate(self)

    def register(self, buffer: Bytes, is_owner: bool) -> Any:
        is_list = self.work.form == "tensors"
        return self.engine.register(self.work.pieces(buffer, is_owner) if is_list else buffer)

    def publish(self, buffer: Bytes) -> Any:
        return self.register(buffer, True).handle

    def starter(self, card: Any, buffer: Bytes) -> Callable[[], Any]:
        work, selection, size = self.work, None, int(self.work.lengths[0])
        remote, local = work.offsets(True), work.offsets(False)
        if work.form == "blocks":
            selection = self.tw.Blocks(size, remote // size, local // size)
        elif work.form == "spans":
            selection = self.tw.Spans(remote, local, work.lengths)
        read, region = self.engine.read, self.register(buffer, False)
        return lambda: read(card, region, selection)

    def prepare(self, card: Any, buffer: Bytes) -> Callable[[], object]:
        start = self.starter(card, buffer)
        return lambda: start().wait()


class Asyncio(Python):
    """Has a task where the others have a thread."""

    prepare = Python.starter

    def run(self) -> tuple[float, float]:
        async def repeat(start: Callable[[], Any]) -> None:
            for _ in range(self.work.repeats):
                await start()

        async def main() -> tuple[float, float]:
            start = time.monotonic()
            await asyncio.gather(*map(repeat, self.reads))
            return start, time.monotonic()

        return asyncio.run(main())


class Rust(Python):
    def connect(self, card: Any) -> None:
        work = self.work
        self.child = subprocess.Popen(
            [os.environ[RUST_READER], "--serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        job = {
            "handle": list(bytes(card)),
            "remote": work.offsets(True).tolist(),
            "local": work.offsets(False).tolist(),
            "lengths": work.lengths.tolist(),
            "setting": self.setting,
        }
        job |= {
            name: getattr(work, name) for name in ("form", "buffer_bytes", "threads", "repeats")
        }
        self.ask(json.dumps(job))

    def ask(self, line: str) -> Any:
        assert self.child.stdin
        assert self.child.stdout
        print(line, file=self.child.stdin, flush=True)
        return json.loads(self.child.stdout.readline())

    def run(self) -> tuple[float, float]:
        start, end = self.ask("run")
        return start, end

    def digests(self) -> set[int]:
        return set(self.ask("digests"))


class Command(Reader):
    """`tensorweir bench`, which has its own owner and checks its own bytes."""

    @staticmethod
    def can_do(work: Work) -> bool:
        is_even = work.form == "blocks" or len(work.lengths) == 1
        return is_even and work.threads == work.peers == 1 and not work.tenth

    def own(self) -> tuple[None, None]:
        return None, None

    def connect(self, card: Any) -> None:
        pass

    def run(self) -> tuple[float, float]:
        work, way = self.work, {"pool": "", "plain": "-m plain", "tcp": "-m plain -t tcp"}
        options = f"-s {work.lengths[0]} -b {len(work.lengths)} -n {work.repeats} --depth 1"
        command = f"-m tensorweir bench --json -o read {options} {way[self.setting]}".split()
        [result] = json.loads(subprocess.check_output([sys.executable, *command]))["results"]
        return 0, result["seconds"]


class Nixl(Reader):
    """With UCX's defaults. It registers the buffer whole, and reposts one request."""

    is_tuned = False
    agent: Any = None

    def start(self, buffer: Bytes, is_owner: bool) -> None:
        from contenders.nixl import make_agent

        name = "owner" if is_owner else f"caller {os.getpid()}"
        options = self.setting, is_owner, self.is_tuned, self.work.threads
        self.agent = self.agent or make_agent(name, *options)
        self.agent.register_memory([(buffer.ctypes.data, len(buffer), 0, "")], "DRAM")

    def describe(self, address: int, is_owner: bool) -> Any:
        columns = address + self.work.offsets(is_owner), self.work.lengths, 0 * self.work.lengths
        return self.agent.get_xfer_descs(np.stack(columns, 1).astype(np.uint64), "DRAM")

    def publish(self, buffer: Bytes) -> Any:
        self.start(buffer, True)
        return self.agent.get_agent_metadata(), buffer.ctypes.data

    def prepare(self, card: Any, buffer: Bytes) -> Callable[[], object]:
        self.start(buffer, False)
        agent, (metadata, address) = self.agent, card
        lists = self.describe(buffer.ctypes.data, False), self.describe(address, True)
        request = agent.initialize_xfer("READ", *lists, agent.add_remote_agent(metadata))
        is_crowded = self.work.threads * self.work.peers > 1

        def read() -> None:
            state = agent.transfer(request)
            while state == "PROC":
                if is_crowded:
                    os.sched_yield()
                state = agent.check_xfer_state(request)

        return read


class TunedNixl(Nixl):
    is_tuned = True


class Layer(Nixl):
    """The same program on Tensorweir."""

    def __init__(self, work: Work, setting: str) -> None:
        import tensorweir as tw
        from tensorweir.integrations import nixl

        super().__init__(work, setting)
        self.tw = tw
        nixl.install(transports=["tcp"] if setting == "tcp" else None)

    allocate = Python.allocate


class Copy(Reader):
    """One thread's `memcpy` of as many bytes, in one piece."""

    own = Command.own

    def prepare(self, card: Any, buffer: Bytes) -> Callable[[], object]:
        target, source = buffer[: self.work.nbytes], np.ones(self.work.nbytes, np.uint8)
        return lambda: np.copyto(target, source)
