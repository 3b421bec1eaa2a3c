"""Importing, a first engine and a first connection in a fresh interpreter, beside NIXL."""

import statistics
import subprocess
import sys
from collections.abc import Iterator

from surveys import ROUNDS, Finding, Wanted

# Each program prints the clock between its steps.
OURS = """
import tensorweir as tw; mark()
engine = tw.Engine(); mark()
other = tw.Engine(); handle = other.register(source).handle; mark()
engine.read(handle, target).wait(); mark()
"""
NIXL = """
from nixl._api import nixl_agent, nixl_agent_config; mark()
agent = nixl_agent("caller", nixl_agent_config(enable_prog_thread=False)); mark()
other = nixl_agent("owner")
local, remote = ([(it.ctypes.data, it.nbytes, 0)] for it in (target, source))
other.register_memory([(*remote[0], "")], "DRAM"); card = other.get_agent_metadata(); mark()
agent.register_memory([(*local[0], "")], "DRAM")
lists = (agent.get_xfer_descs(it, "DRAM") for it in (local, remote))
request = agent.initialize_xfer("READ", *lists, agent.add_remote_agent(card))
state = agent.transfer(request)
while state == "PROC": state = agent.check_xfer_state(request)
mark()
"""
AROUND = """
import os, time, numpy
source, target, marks = numpy.arange(512), numpy.zeros(512, int), []
mark = lambda: marks.append(time.perf_counter())
mark()
{}
assert (source == target).all()
print(*numpy.diff(marks), flush=True)
os._exit(0)
"""
LAYER = "import tensorweir.integrations.nixl as layer; layer.install()" + NIXL
STEPS = {"import": 0, "first engine": 1, "first connection and read": 3}


def steps(program: str) -> list[float]:
    output = subprocess.check_output([sys.executable, "-c", AROUND.format(program)], text=True)
    return [float(word) for word in output.splitlines()[-1].split()]


def survey(is_wanted: Wanted) -> Iterator[Finding]:
    if not is_wanted("start-up"):
        return
    programs = {"Python": OURS, "NIXL layer": LAYER, "NIXL": NIXL}
    turns = [{name: steps(it) for name, it in programs.items()} for _ in range(ROUNDS)]
    for step, index in STEPS.items():
        times = {name: statistics.median(turn[name][index] for turn in turns) for name in programs}
        for name in "Python", "NIXL layer":
            yield Finding(f"start-up: {step}", name, times[name], "NIXL", times["NIXL"])
