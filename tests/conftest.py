import os

import pytest

from harness import WAYS, Child, ip


@pytest.fixture(scope="session")
def bytecode_cache(tmp_path_factory):
    """Spares each child compiling numpy, where that was installed without bytecode."""
    directory = tmp_path_factory.mktemp("bytecode")
    return {"PYTHONPYCACHEPREFIX": str(directory), "PYTHONDONTWRITEBYTECODE": ""}


@pytest.fixture
def spawn(bytecode_cache):
    """Starts children that end with the test."""
    children = []

    def start(env=(), **options):
        children.append(Child(env=bytecode_cache | dict(env), **options))
        return children[-1]

    yield start
    for child in children:
        child.dispose()


@pytest.fixture
def spawn_host(spawn):
    """Starts children in new network namespaces with only loopback, or in that of `beside`."""
    hosts = []

    def start(beside=None):
        # One user namespace owns them all, so that a link can be laid between any two.
        user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        if beside:
            return spawn(prefix=["nsenter", f"--target={beside.pid}", "--net", *user])
        if user and hosts:
            prefix = ["nsenter", f"--target={hosts[0].pid}", *user, "unshare", "-n"]
        else:
            prefix = ["unshare", "-rn" if user else "-n"]
        hosts.append(spawn(prefix=prefix))
        hosts[-1](ip, "link set lo up")
        return hosts[-1]

    return start


@pytest.fixture
def child(spawn):
    return spawn()


@pytest.fixture(params=WAYS, ids=lambda way: way.name)
def way(request):
    return request.param


@pytest.fixture
def engine(way):
    """An engine in the test's own process."""
    with way.engine() as engine:
        yield engine


@pytest.fixture
def owner(spawn, way):
    """A child with an engine, to share tensors from."""
    return spawn().open_engine(way)


@pytest.fixture
def caller(spawn, way):
    """A child with an engine, to start transfers from."""
    return spawn().open_engine(way)
