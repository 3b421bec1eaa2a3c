"""Children that form a torch.distributed group on gloo, and run a function together."""

import tempfile
from pathlib import Path

from harness import PATIENCE_S, Child, ip

ENV = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}


def join(store, rank, size):
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)


def children_on_one_host(count, env=()):
    """They share a new network namespace with only loopback, since frameworks pick addresses."""
    env = ENV | dict(env)
    first = Child(prefix=["unshare", "-rn"], env=env)
    first(ip, "link set lo up")
    beside = ["nsenter", f"--target={first.pid}", "--net", "--user", "--preserve-credentials"]
    return [first, *(Child(prefix=beside, env=env) for _ in range(count - 1))]


class Ranks:
    """As a context manager, it ends its children."""

    def __init__(self, children):
        self.children = children
        self._folder = tempfile.TemporaryDirectory()
        for rank, child in enumerate(children):
            child.start(join, Path(self._folder.name, "store"), rank, len(children))
        self.results()

    def __call__(self, function, *args):
        """Every rank's result."""
        self.start(function, *args)
        return self.results()

    def start(self, function, *args):
        for child in self.children:
            child.start(function, *args)

    def outcomes(self):
        """Every rank's result or exception."""
        outcomes = []
        for child in self.children:
            try:
                outcomes.append(child.result(4 * PATIENCE_S))
            except Exception as error:
                outcomes.append(error)
        return outcomes

    def results(self):
        outcomes = self.outcomes()
        if errors := [outcome for outcome in outcomes if isinstance(outcome, Exception)]:
            raise errors[0] if len(errors) == 1 else ExceptionGroup("on several ranks", errors)
        return outcomes

    def errors(self, function, *args):
        """The exception that every rank must raise."""
        self.start(function, *args)
        outcomes = self.outcomes()
        assert all(isinstance(outcome, Exception) for outcome in outcomes), outcomes
        return outcomes

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for child in self.children:
            child.dispose()
        self._folder.cleanup()
