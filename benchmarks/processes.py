"""The two processes of a contender, and the calls that the driver makes in them."""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any, Concatenate, ParamSpec, TypeVar

import contenders
from workloads import Contents, Indices, Selection, Shape

P = ParamSpec("P")
T = TypeVar("T")

ISOLATED = "BENCHMARK_ISOLATED"
CALL_TIMEOUT_S = 120
PR_SET_PDEATHSIG = 1


class AbsentError(Exception):
    """The contender cannot be imported."""


class ContenderError(Exception):
    """A contender failed, hung or delivered wrong bytes."""


def isolate() -> None:
    """Starts again in a network namespace with only loopback, since peers pick interfaces."""
    if ISOLATED in os.environ:
        return
    os.environ.update({ISOLATED: "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"})
    os.environ.update(GLOO_SOCKET_IFNAME="lo", UCX_MODULES="^cuda,gda,ib")
    os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
    flags = "-n" if os.geteuid() == 0 else "-rn"
    shell = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    os.execvp("unshare", ["unshare", flags, *shell, sys.executable, *sys.orig_argv[1:]])


class Side:
    """The state in one of a contender's processes."""

    def load(self, contender: str) -> str | None:
        """Imports the contender, or returns why it cannot."""
        try:
            self.kind = contenders.load(contender)
        except ImportError as error:
            return str(error)
        return None

    def start(self, setting: str, shape: Shape, owner: bool) -> Any:
        self.endpoint = self.kind(setting, shape, owner)
        self.contents = Contents(self.endpoint.arrays(), owner)
        return self.endpoint.start()

    def connect(self, card: Any) -> None:
        self.endpoint.connect(card)

    def transfer(self, shape: Shape, direction: str, selection: Selection) -> float:
        """Returns the seconds from the index arrays to completion, for one transfer."""
        move = self.endpoint.prepare(shape, direction)
        calls = len(selection.local) if shape.one_by_one else 1
        indices = list(zip(*(side.reshape(calls, -1) for side in selection), strict=True))
        start = time.perf_counter()
        for remote, local in indices:
            result = move(remote, local)
        seconds = time.perf_counter() - start
        self.endpoint.confirm(result)
        return seconds / calls

    def check(self, shape: Shape, here: Indices, there: Indices) -> None:
        self.contents.check_and_restore(shape.block_bytes, here, there)

    def check_untouched(self) -> None:
        self.contents.check_untouched()


class Process:
    """A forked process that runs functions on its `Side`. An exception is printed, and ends it."""

    def __init__(self, name: str) -> None:
        self._name = name
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()

    def call(self, fn: Callable[Concatenate[Side, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            self._pipe.send((fn, args, kwargs))
            if not self._pipe.poll(CALL_TIMEOUT_S):
                raise ContenderError(f"{self._name} gave no answer in {CALL_TIMEOUT_S} s")
            result: T = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise ContenderError(f"{self._name} failed in {fn.__name__}") from None
        return result

    def send_signal(self, number: signal.Signals) -> None:
        assert self._process.pid is not None
        os.kill(self._process.pid, number)

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(pipe: Connection) -> None:
    # A stopped or spinning process would otherwise outlive a driver that was killed.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # Keeps the peers' logs out of the report.
    gc.disable()
    side = Side()
    while True:
        fn, args, kwargs = pipe.recv()
        pipe.send(fn(side, *args, **kwargs))


class Pair:
    """An owner and a caller with tensors that fit `shape`, which live as long as `stack`."""

    def __init__(self, stack: ExitStack, contender: str, setting: str, shape: Shape) -> None:
        self.owner = Process(f"{contender}'s owner ({setting})")
        stack.callback(self.owner.close)
        self.caller = Process(f"{contender}'s caller ({setting})")
        stack.callback(self.caller.close)
        self.processes = (self.owner, self.caller)
        # Tensorweir is idle by itself, so it is never stopped.
        self._stoppable = () if contender in ("tensorweir", "unregistered") else self.processes
        for process in self.processes:
            if reason := process.call(Side.load, contender):
                raise AbsentError(reason)
        self.caller.call(Side.start, setting, shape, False)
        self._card = self.owner.call(Side.start, setting, shape, True)

    def connect(self) -> None:
        self.caller.call(Side.connect, self._card)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Lets the pair run, and stops it afterwards, since some owners spin while idle."""
        for process in self._stoppable:
            process.send_signal(signal.SIGCONT)
        yield
        for process in self._stoppable:
            process.send_signal(signal.SIGSTOP)

    def transfer(self, shape: Shape, direction: str, selection: Selection) -> float:
        """Times one transfer, then checks its bytes."""
        seconds = self.caller.call(Side.transfer, shape, direction, selection)
        if direction == "read":
            self.caller.call(Side.check, shape, selection.local, selection.remote)
        else:
            self.owner.call(Side.check, shape, selection.remote, selection.local)
        return seconds
