"""The transport for Ray, with real actors on two nodes."""

import contextlib
import io
import os
import re
import runpy
import signal
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

import tensorweir as tw
import weight_cases
from harness import MIB, PATIENCE_S, eventually, held, here
from ranks import children_on_one_host

SECOND_NODE = "127.0.0.2"
STORE_BYTES = 100 * MIB
TESTS = Path(__file__).parent


def start_cluster():
    import ray

    import tensorweir.integrations.ray

    tensorweir.integrations.ray.install(transports=("SHM", "TCP"), timeout=45)
    tensorweir.integrations.ray.install(transports=["shm", "tcp"], timeout=45.0)
    tensorweir.integrations.ray.install()
    head = ray.init(
        _node_ip_address="127.0.0.1",
        include_dashboard=False,
        num_cpus=1,
        num_gpus=0,
        object_store_memory=STORE_BYTES,
    )
    # As Ray's own test clusters add a node.
    options = ray._private.parameter.RayParams(
        gcs_address=head.address_info["gcs_address"],
        node_ip_address=SECOND_NODE,
        num_cpus=0,
        num_gpus=0,
        object_store_memory=STORE_BYTES,
        include_log_monitor=False,
        node_manager_port=0,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
    )
    here.node = ray._private.node.Node(options, head=False, spawn_reaper=False)

    @ray.remote(num_cpus=0, max_concurrency=2)
    class Actor:
        def __init__(self, needs_engine):
            from tensorweir.integrations import ray as integration

            integration.Engine = mock.Mock(wraps=tw.Engine)
            if needs_engine:
                integration.engine()

        @ray.method(tensor_transport="tensorweir")
        def make(self, function, *args):
            return function(*args)

        def run(self, function, *args):
            return function(*args)

    here.near, here.far = (
        Actor.options(resources={f"node:{address}": 0.01}).remote(address == SECOND_NODE)
        for address in ("127.0.0.1", SECOND_NODE)
    )
    # Both import torch at the same time.
    get([actor.run.remote(weight_cases.odd_state, "cpu") for actor in (here.near, here.far)])


def stop_cluster():
    import ray

    here.node.kill_all_processes(check_alive=False)
    ray.shutdown()


@pytest.fixture(scope="module")
def driver():
    """Without these precautions, Ray asks cloud metadata addresses where it is running."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # Its exporter's getenv can crash a worker that is importing torch, which calls setenv.
            "RAY_enable_metrics_collection": "0",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.getenv("PYTHONPATH")])),
        }
        (child,) = children_on_one_host(1, env)

        def run(function):
            child.start(function)
            return child.result(4 * PATIENCE_S)

        try:
            run(start_cluster)
            yield run
            run(stop_cluster)
        finally:
            child.dispose()


def get(ref):
    import ray

    return ray.get(ref, timeout=2 * PATIENCE_S)


def test_every_kind_of_tensor_reaches_an_actor_and_the_driver(driver):
    def check(state):
        weight_cases.assert_same(state, weight_cases.odd_state("cpu", 1))
        assert state["head"].data_ptr() == state["embedding"].data_ptr()
        assert state["parameter"].requires_grad
        return held("ray objects") > 0

    def run():
        state = here.near.make.remote(weight_cases.odd_state, "cpu", 1)
        nothing = here.near.make.remote(lambda: {"no": "tensors"})
        found = get(here.far.run.remote(check, state)), check(get(state))
        return *found, get(here.far.run.remote(list, nothing))

    assert driver(run) == (True, True, ["no"])


def test_a_put_is_read_by_an_actor_and_a_get_fills_given_buffers(driver):
    def run():
        import ray

        put = ray.put(torch.arange(5), _tensor_transport="tensorweir")
        ref, buffer = (
            here.far.make.remote(lambda it: it * 2, put),
            torch.zeros(5, dtype=torch.int64),
        )
        ray.experimental.set_target_for_ref(ref, [buffer])
        return get(ref).data_ptr() == buffer.data_ptr(), buffer.tolist()

    assert driver(run) == (True, [0, 2, 4, 6, 8])


def test_an_actor_listens_on_its_nodes_address(driver):
    def publish():
        from tensorweir.integrations.ray import engine

        return engine().addresses, tw.torch.publish(engine(), {"w": torch.ones(3)}).manifest

    def run():
        addresses, manifest = get(here.far.run.remote(publish))
        target = torch.zeros(3)
        tw.torch.pull(tw.Engine(transports=["tcp"]), manifest, {"w": target}).wait(PATIENCE_S)
        return [host for host, _ in addresses], target.tolist()

    assert driver(run) == ([SECOND_NODE], [1, 1, 1])


def test_the_options_reach_every_engine_even_one_made_in_a_constructor(driver):
    def options():
        from tensorweir.integrations import ray as integration

        integration.engine()
        return integration.Engine.call_args.kwargs

    assert driver(lambda: get([it.run.remote(options) for it in (here.near, here.far)])) == [
        {"host": host, "transports": ["shm", "tcp"], "timeout": 45}
        for host in ("127.0.0.1", SECOND_NODE)
    ]


def test_wrong_options_and_tensors_are_refused_where_they_are_given(driver):
    def run():
        import ray

        from tensorweir.integrations.ray import install

        nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
        for call, cause in [
            (lambda: install(transports="tcp"), "a list of names"),
            (lambda: install(transports=["nccl"]), "must be some of"),
            (lambda: install(timeout="30"), "a number of seconds"),
            (lambda: install(timeout=0), "more than zero"),
            (lambda: install(timeout=1), "with other options"),
            (lambda: ray.put(nested, _tensor_transport="tensorweir"), "nested or quantized"),
        ]:
            with pytest.raises((TypeError, ValueError), match=cause):
                call()

    driver(run)


def test_memory_is_released_with_the_last_reference(driver):
    def holds(actor, name):
        return get(actor.run.remote(held, name))

    def run():
        ref = here.near.make.remote(lambda: tw.torch.zeros(MIB, torch.uint8, name="result"))
        assert get(here.far.run.remote(len, ref)) == MIB
        eventually(lambda: holds(here.far, "ray objects") < MIB)
        before = holds(here.near, "result")
        del ref
        eventually(lambda: holds(here.near, "result") == 0)
        return before

    assert driver(run) == MIB


def test_the_example_learns(driver):
    def run():
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(str(TESTS.parent / "examples" / "ray_rollouts.py"))["main"]()
        return printed.getvalue()

    first, *_, last = map(float, re.findall(r"reward (\S+)", driver(run)))
    assert first < 0.25 < 0.35 < last


def test_a_source_that_dies_in_mid_transfer_fails_the_task_and_spares_its_actor(driver):
    """It ends an actor, so it comes last."""

    def run():
        import ray

        pid = get(here.near.run.remote(os.getpid))
        ref = here.near.make.remote(lambda: torch.ones(8 * MIB, dtype=torch.uint8))
        assert get(here.far.run.remote(len, ref)) == 8 * MIB
        is_receiving = lambda: get(here.far.run.remote(held, "ray objects")) >= 8 * MIB  # noqa: E731
        eventually(lambda: not is_receiving())
        # Ordinary memory moves only while its owner runs.
        os.kill(pid, signal.SIGSTOP)
        task = here.far.run.remote(len, ref)
        eventually(is_receiving)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(ray.exceptions.RayError) as raised:
            get(task)
        eventually(lambda: not is_receiving())
        return str(raised.value), get(here.far.make.remote(lambda: torch.ones(2))).tolist()

    message, afterwards = driver(run)
    assert "PeerLostError" in message
    assert afterwards == [1, 1]
