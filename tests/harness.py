"""Child processes that run a test's functions, and what tests in any process share.

`child(function, *args)` runs the function in the child and returns its result or raises its
exception. Lambdas and closures travel too, with copies of the values that they name. What must stay
in the child between calls is kept on `here`.
"""

import contextlib
import dis
import importlib
import io
import logging
import marshal
import os
import pickle
import resource
import signal
import subprocess
import sys
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType

import numpy as np

import tensorweir as tw

ON_RDMA = os.environ.get("TEST_PATH") == "rdma"
"""Whether the transfer tests run over RDMA, as scripts/test has them do a second time."""
KIB, MIB = 1 << 10, 1 << 20
BULK = MIB // 8 if ON_RDMA else MIB
"""The unit of sizes that must take a while. An emulated NIC is hundreds of times slower."""
PATIENCE_S = 30
"""How long anything that should happen may take on a busy machine."""
PROMPT_S = 15 if ON_RDMA else 5
"""The bound on what should happen at once: far below an engine's default timeout."""


class _Here:
    def __reduce__(self):
        return "here"


here = _Here()
logged = []
"""In a child, the warnings of the logger `tensorweir`."""


def _global_names(code):
    inner = (_global_names(item) for item in code.co_consts if isinstance(item, CodeType))
    own = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    return own.union(*inner)


def _rebuild(code, scope, defaults, cells):
    scope["__builtins__"] = __builtins__
    return FunctionType(marshal.loads(code), scope, None, defaults, tuple(map(CellType, cells)))


class _Pickler(pickle.Pickler):
    """Sends functions by value, so that a child imports neither a test's file nor its torch."""

    def reducer_override(self, value):
        if isinstance(value, ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, FunctionType) and (
            value.__module__.startswith("test_") or "<locals>" in value.__qualname__
        ):
            names = _global_names(value.__code__) & value.__globals__.keys()
            scope = {name: value.__globals__[name] for name in names}
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return _rebuild, (marshal.dumps(value.__code__), scope, value.__defaults__, cells)
        return NotImplemented


def warnings():
    """What this child has logged."""
    tw.usage()  # Any call delivers the warnings of background threads.
    return logged


def serve(fd):
    """A child's main loop."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    handler = logging.Handler()
    handler.emit = lambda record: logged.append(record.getMessage())
    logging.getLogger("tensorweir").addHandler(handler)
    pipe = Connection(fd)
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return
        try:
            reply = function(*args), None
        except Exception as error:
            error.add_note(f"In child {os.getpid()}:\n{traceback.format_exc()}")
            reply = None, error.with_traceback(None)
        pipe.send(reply)


class _Fork:
    """A child that is forked, since under emulation a new interpreter takes seconds."""

    def __init__(self, pipe, ours):
        self.pid, self.returncode = os.fork(), None
        if self.pid == 0:
            try:
                os.setpgid(0, 0)
                ours.close()
                serve(pipe.fileno())
            finally:
                os._exit(0)
        os.setpgid(self.pid, self.pid)

    def wait(self, timeout=None):
        self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.returncode


class Child:
    def __init__(self, prefix=(), env=(), cwd=None, forks=False):
        self._pipe, theirs = Pipe()
        if forks:
            with theirs:
                self._process = _Fork(theirs, self._pipe)
            self.pid = self._process.pid
            return
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TENSORWEIR_")}
        main = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import harness; "
        with theirs:
            self._process = subprocess.Popen(
                [*prefix, sys.executable, "-c", f"{main}harness.serve({theirs.fileno()})"],
                env={**inherited, "OPENBLAS_NUM_THREADS": "1", **dict(env)},
                cwd=cwd,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self.pid = self._process.pid

    def __call__(self, function, *args):
        self.start(function, *args)
        return self.result()

    def start(self, function, *args):
        message = io.BytesIO()
        _Pickler(message).dump((function, args))
        self._pipe.send_bytes(message.getbuffer())

    def result(self, timeout=PATIENCE_S):
        assert self._pipe.poll(timeout), f"child {self.pid} did not answer"
        value, error = self._pipe.recv()
        if error is not None:
            raise error
        return value

    def stop(self):
        """Returns once every thread has stopped."""
        os.kill(self.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        """Kills it and leaves its own children alive."""
        os.kill(self.pid, signal.SIGKILL)
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)

    def exit(self):
        """Has its interpreter exit as usual, and returns the status."""
        self._pipe.close()
        return self._process.wait(PATIENCE_S)

    def dispose(self):
        """Kills it with all that it has forked."""
        if self._process.returncode is None:
            os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
        self._pipe.close()

    def open_engine(self, way, **options):
        """Makes `here.engine`."""

        def run():
            here.way, here.engine = way, way.engine(**options)

        self(run)
        return self

    def share(self, data, writable=True):
        """Registers a copy of an array or list as `here.tensor` and `here.region`."""

        def run():
            place = here.way.place
            here.tensor = [*map(place, data)] if isinstance(data, list) else place(data)
            here.region = here.engine.register(here.tensor, writable=writable, name="shared")
            return here.region.handle

        return self(run)

    def grant(self, writable=False):
        """Makes `here.grant`, and returns its handle."""

        def run():
            here.grant = here.region.grant(writable=writable)
            return here.grant.handle

        return self(run)

    def contents(self):
        return self(lambda: here.tensor)

    def payloads(self, least=0):
        return self(lambda: [note.payload for note in receive(here.engine, least)])


@dataclass(frozen=True)
class Way:
    """How bytes travel, which follows from the engines' options and the owner's memory."""

    name: str
    path: str

    def engine(self, **options):
        only = {} if self.path == "shm" else {"transports": [self.path]}
        if self == RDMA_STAGED:
            # Enough for staging memory on huge pages, and for no tensor of 256 KiB on small ones.
            tw.set_limit("nic_entries", 48)
        return tw.Engine(**only | options)

    def place(self, data):
        tensor = (tw.empty if self in (MAPPED, RDMA_POOL) else np.empty)(data.shape, data.dtype)
        tensor[...] = data
        return tensor


MAPPED, RING, TCP = Way("mapped", "shm"), Way("ring", "shm"), Way("tcp", "tcp")
RDMA, RDMA_POOL, RDMA_STAGED = (Way(name, "rdma") for name in ("plain", "pool", "staged"))
WAYS = (RDMA, RDMA_POOL, RDMA_STAGED) if ON_RDMA else (MAPPED, RING, TCP)


def noise(nbytes, seed=0):
    """Bytes that show any misplacement."""
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), np.uint8)[:nbytes].copy()


def filled(nbytes, value=0):
    return np.full(nbytes, value, np.uint8)


def read(engine, handle):
    """The handle's tensor, in a new array."""
    result = np.zeros(handle.shape, handle.dtype)
    engine.read(handle, result).wait(PATIENCE_S)
    return result


def receive(engine, least):
    """Waits for this many notifications, and returns all that have arrived."""
    notes = engine.notifications(0)
    while len(notes) < least:
        more = engine.notifications(PATIENCE_S)
        assert more, f"only {len(notes)} of {least} notifications arrived"
        notes += more
    return notes


BACKLOG_BYTES = 16 * BULK


def backlog(start, handle, local):
    """Many transfers of BACKLOG_BYTES. They take turns, so they end together, much later."""
    return [start(handle, local) for _ in range(256 if ON_RDMA else 4096)]


def failure(transfer):
    """Waits, and returns the error if there is one."""
    try:
        transfer.wait(PATIENCE_S)
    except tw.Error as error:
        return error
    return None


def failures(transfers):
    """Waits for all, and returns the classes of their errors."""
    return {type(error) for error in map(failure, transfers) if error is not None}


def eventually(condition):
    """Waits until the condition's result is true, and returns that."""
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


@contextlib.contextmanager
def promptly():
    start = time.monotonic()
    yield
    assert time.monotonic() - start < PROMPT_S


def ledger(resource):
    (row,) = (row for row in tw.usage() if row.resource == resource)
    return row


def used(resource):
    """What this process holds of a resource, on all devices."""
    return sum(row.used for row in tw.usage() if row.resource == resource)


def held(holder):
    """The pool bytes that this process's ledger counts under a name."""
    return ledger("pool_bytes").holders.get(holder, 0)


def proc_bytes(text, key):
    """A field that /proc gives in kB."""
    return int(text.split(f"{key}:")[1].split()[0]) * KIB


def status_bytes(key):
    return proc_bytes(Path("/proc/self/status").read_text(), key)


def footprint():
    """What this process holds that a leak would show in. The board for `top` stays for good."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "shared mappings": sum("memfd:tensorweir" in it and "-status" not in it for it in maps),
        "ledger": {row.resource: used(row.resource) for row in tw.usage()},
    }


@contextlib.contextmanager
def rlimit(kind, soft):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (soft, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def spare_descriptors(count):
    """Leaves room to open at most this many."""
    lowest_free = os.dup(0)
    os.close(lowest_free)
    return rlimit(resource.RLIMIT_NOFILE, lowest_free + count)


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def sent_bytes(nic):
    """What a Soft-RoCE device has put on its link."""
    return int(Path(f"/sys/class/net/eth{nic}/statistics/tx_bytes").read_text())


def mend(nic):
    """Brings a Soft-RoCE device's link up, unless it is."""
    state = Path(f"/sys/class/infiniband/rxe{nic}/ports/1/state")
    if "ACTIVE" not in state.read_text():
        ip(f"link set eth{nic} up")
        eventually(lambda: "ACTIVE" in state.read_text())


def verbs_objects(pid):
    """What the kernel counts for a process."""

    def count(kind):
        listing = subprocess.check_output(["rdma", "resource", "show", kind], text=True)
        return sum(listing.count(f" pid {thread} ") for thread in os.listdir(f"/proc/{pid}/task"))

    return {kind: count(kind) for kind in ("qp", "cq", "mr")}
