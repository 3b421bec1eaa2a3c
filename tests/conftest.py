import os

import pytest

import tensorweir as tw
from harness import ON_RDMA, RDMA, WAYS, Child, ip


def pytest_collection_modifyitems(config, items):
    """Over RDMA, runs the tests that can take any way, and its own."""

    def is_wanted(item):
        way = getattr(getattr(item, "callspec", None), "params", {}).get("way")
        if item.path.parent.name == "rdma":
            return True
        if item.get_closest_marker("not_on_rdma"):
            return False
        return way == RDMA or (way in WAYS and item.get_closest_marker("every_rdma_way"))

    if ON_RDMA:
        config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
        items[:] = filter(is_wanted, items)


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
        forks = ON_RDMA and not (env or options)
        children.append(Child(env=bytecode_cache | dict(env), forks=forks, **options))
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
        living = [host for host in hosts if os.path.exists(f"/proc/{host.pid}/ns/net")]
        if user and living:
            prefix = ["nsenter", f"--target={living[0].pid}", *user, "unshare", "-n"]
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
    yield request.param
    tw.set_limit("nic_entries", None)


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
