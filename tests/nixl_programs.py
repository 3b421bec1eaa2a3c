"""What programs for NIXL's API do, whichever package `import nixl` gives them."""

import importlib
import os
import time

from harness import PATIENCE_S, eventually, here


def load(is_ours=True, options=None):
    """Sets `here.nixl`, and says whether that is our package."""
    os.environ.update(UCX_MODULES="^cuda,gda,ib", NIXL_LOG_LEVEL="FATAL")
    if is_ours:
        importlib.import_module("tensorweir.integrations.nixl").install(**options or {})
    here.nixl = importlib.import_module("nixl")
    return here.nixl.__name__.startswith("tensorweir")


def start(name, **options):
    return here.nixl.nixl_agent(name, here.nixl.nixl_agent_config(**options))


def finish(agent, handle, message=b""):
    """Starts a transfer and polls it to its end."""
    state, deadline = agent.transfer(handle, message), time.monotonic() + PATIENCE_S
    while state == "PROC" and time.monotonic() < deadline:
        state = agent.check_xfer_state(handle)
    assert state == "DONE"


def await_notifs(agent, count):
    """Waits for this many messages, and returns all that have arrived."""
    notifs = {}

    def have_arrived():
        for name, messages in agent.get_new_notifs().items():
            notifs.setdefault(name, []).extend(messages)
        return sum(map(len, notifs.values())) >= count

    eventually(have_arrived)
    return notifs


def enrol(name, tensor, **options):
    """Makes `here.agent` with one registered array or tensor, and returns what a peer needs."""
    here.agent, here.tensor = start(name, **options), tensor
    is_array = hasattr(tensor, "ctypes")
    descs = [(tensor.ctypes.data, tensor.nbytes, 0, "")] if is_array else tensor
    here.descs = here.agent.register_memory(descs, "DRAM")
    return here.agent.get_agent_metadata(), here.descs.trim()


def whole(operation, card, message=b""):
    """A transfer between `here.tensor` and all of a peer's."""
    name = here.agent.add_remote_agent(card[0])
    return here.agent.initialize_xfer(operation, here.descs.trim(), card[1], name, message)
