"""transformers and DeepSpeed on Tensorweir, beside the same model in one process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ranks import ENV, Ranks, children_on_one_host


@pytest.fixture(scope="module")
def ranks():
    def set_up():
        import torch.distributed as dist

        rank = str(dist.get_rank())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")

    with Ranks(
        children_on_one_host(2, {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""})
    ) as ranks:
        ranks(set_up)
        yield ranks


def run(name, *args):
    import moe_models

    return getattr(moe_models, name)(*args)


@pytest.mark.parametrize("parallelism", ["fsdp_size", "tp_size"])
@pytest.mark.parametrize(
    ("shape", "top_k", "is_reentrant"),
    [
        ((3, 7), 2, None),
        ((3, 7), 2, True),
        ((3, 7), 2, False),
        ((1, 1), 1, None),
        ((1, 1), 1, False),
    ],
    ids=["plain", "reentrant", "checkpoint", "idle experts", "idle experts and checkpoint"],
)
def test_transformers_matches_one_process(ranks, tmp_path, parallelism, shape, top_k, is_reentrant):
    sizes = {"ep_size": 2, parallelism: 2}
    ranks(run, "compare_with_transformers", tmp_path, sizes, shape, top_k, is_reentrant)


def test_each_transformers_model_holds_one_buffer_until_it_is_closed_or_dropped(ranks, tmp_path):
    def two_models():
        import copy

        import torch

        import tensorweir as tw
        from moe_models import batch, buffers, new_model, sharded
        from tensorweir.integrations.transformers import close_experts

        tw.set_limit("exchange_buffers", 27)
        whole = new_model(layers=48)
        trained, frozen = (sharded(whole, tmp_path, ep_size=2, tp_size=2) for _ in range(2))
        with pytest.raises(TypeError, match="from_pretrained"):
            copy.deepcopy(trained)
        with torch.no_grad():
            expected = trained(input_ids=batch(0)).logits
            assert buffers() == 1
            assert torch.equal(frozen(input_ids=batch(0)).logits, expected)
            assert buffers() == 2
            close_experts(trained)
            assert buffers() == 1
            assert torch.equal(frozen(input_ids=batch(0)).logits, expected)
        assert "qwen3_moe" in frozen.config.to_json_string()
        del frozen
        assert buffers() == 0

    ranks(two_models)


@pytest.mark.parametrize("is_reentrant", [None, True, False])
def test_deepspeed_matches_one_process_over_several_steps(ranks, is_reentrant):
    for losses, errors in ranks(run, "compare_with_deepspeed", is_reentrant):
        assert losses == sorted(losses, reverse=True)
        assert "model.layers.0.mlp.gate.weight" in errors[0]
        # Both round to bfloat16, in different orders, which now and then sends a token elsewhere.
        for name in errors[0]:
            its = sorted(step[name] for step in errors)
            assert its[1] < 0.04, (name, its)
            assert its[-1] < 0.3, (name, its)


def test_the_example_learns_under_torchrun():
    isolate = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    example = Path(__file__).parents[1] / "examples" / "train_moe.py"
    command = [*isolate, *torchrun, "--master-addr", "127.0.0.1", example, "--steps", "15"]
    env = os.environ | ENV | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 2
    assert "4 layers hold 1 exchange buffer" in output
