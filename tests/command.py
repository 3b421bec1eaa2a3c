"""Running the command `tensorweir` as a process, on pipes or on a pseudo-terminal."""

import contextlib
import fcntl
import json
import os
import pty
import select
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path
from subprocess import PIPE

from harness import PATIENCE_S

COMMAND = [sys.executable, "-m", "tensorweir"]


@contextlib.contextmanager
def started(*words, prefix=(), env=(), command=COMMAND, **streams):
    """The running command, which is killed at the end."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("TENSORWEIR_")}
    if "bench" in words:
        # Where huge pages are denied it would rightly warn, among the complaints that tests read.
        inherited["TENSORWEIR_HUGE_PAGES"] = "0"
    with subprocess.Popen(
        [*prefix, *command, *map(str, words)],
        env={**inherited, "OPENBLAS_NUM_THREADS": "1", "TERM": "xterm", **dict(env)},
        text=True,
        **{"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, **streams},
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def run(*words, typed="", **options):
    """Its status, output and complaints."""
    with started(*words, **options) as process:
        out, complaints = process.communicate(typed, timeout=2 * PATIENCE_S)
        return process.returncode, out, complaints


def report(*words, status=0, **options):
    """Its JSON. It must end with this status, and say nothing else."""
    found, out, complaints = run(*words, "--json", **options)
    assert (found, complaints) == (status, ""), out
    return json.loads(out)


def inside(host):
    """The prefix that starts a command in the network namespace of a child from `spawn_host`."""
    user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
    return ["nsenter", f"--target={host.pid}", "--net", *user]


def descriptor(pid, label):
    """The link in /proc to a process's one memfd of this kind."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if f"memfd:tensorweir-{label}" in os.readlink(link):
                return link
    raise AssertionError(f"pid {pid} has no {label}")


class Screen:
    """What a command has written to its terminal."""

    def __init__(self, fd):
        self.fd = fd

    def until(self, wanted):
        """Reads until this text appears, and returns what has come since the last call."""
        deadline, seen = time.monotonic() + PATIENCE_S, b""
        while wanted.encode() not in seen:
            assert select.select([self.fd], [], [], max(0, deadline - time.monotonic()))[0], seen
            seen += os.read(self.fd, 65536)
        return seen.decode(errors="replace")

    def press(self, keys):
        os.write(self.fd, keys.encode())


@contextlib.contextmanager
def on_terminal(*words, rows=50, columns=160):
    """The command in the foreground of a terminal, and that terminal's screen."""
    ours, its = pty.openpty()
    fcntl.ioctl(its, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], its)
    prefix = ["setsid", "--ctty", "env", "--default-signal=INT"]
    try:
        with started(*words, prefix=prefix, **streams) as process:
            yield process, Screen(ours)
    finally:
        os.close(ours)
        os.close(its)
