"""A small Qwen3-MoE under transformers and DeepSpeed, beside the same model in one process."""

import copy
import gc

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from transformers import Qwen3MoeForCausalLM
from transformers.distributed import DistributedConfig

import tensorweir.integrations.deepspeed
import tensorweir.integrations.transformers
from harness import ledger

transformers.logging.disable_progress_bar()


def new_model(layers=3, top_k=2):
    config = transformers.Qwen3MoeConfig(
        vocab_size=64,
        hidden_size=32,
        moe_intermediate_size=16,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_experts=8,
        num_experts_per_tok=top_k,
        initializer_range=0.1,
        use_cache=False,
    )
    torch.manual_seed(0)
    return Qwen3MoeForCausalLM(config).train()


def batch(number, shape=(3, 7)):
    return torch.randint(64, shape, generator=torch.Generator().manual_seed(number))


def buffers():
    gc.collect()
    return ledger("exchange_buffers").used


def sharded(model, folder, **sizes):
    model.save_pretrained(folder)
    dist.barrier()
    layout = DistributedConfig(ep_implementation="tensorweir", **sizes)
    return Qwen3MoeForCausalLM.from_pretrained(folder, distributed_config=layout).train()


def compare_with_transformers(folder, sizes, shape, top_k, is_reentrant):
    whole = new_model(top_k=top_k)
    model = sharded(whole, folder, **sizes)
    if is_reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    sharing = sizes.get("tp_size", 1)
    batches = [batch(number, shape) for number in range(dist.get_world_size() // sharing)]
    own = batches[dist.get_rank() // sharing]

    logits = model(input_ids=own).logits
    torch.testing.assert_close(logits, whole(input_ids=own).logits, rtol=1e-4, atol=1e-5)
    logits.square().mean().backward()
    whole(input_ids=torch.cat(batches)).logits.square().mean().backward()
    for name, parameter in model.named_parameters():
        found, expected = parameter.grad, whole.get_parameter(name).grad
        found = found.full_tensor() if isinstance(found, DTensor) else found
        torch.testing.assert_close({name: found}, {name: expected}, rtol=1e-3, atol=1e-6)
    assert model.model.layers[0].mlp.gate.weight.grad is not None
    assert buffers() == 1


def relative_error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def deepspeed_engine(model):
    import deepspeed

    # Skips a long compilation.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    tensorweir.integrations.deepspeed.install()
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "bf16": {"enabled": True},
        "optimizer": {"type": "Adam", "params": {"lr": 2e-3, "torch_adam": True}},
        "expert_parallel": {
            "enabled": True,
            "autoep_size": dist.get_world_size(),
            "preset_model": "qwen3_moe",
            "comm_backend": "deepep",
            "comm_max_tokens_per_rank": 64,
        },
    }
    return deepspeed.initialize(model=copy.deepcopy(model), config=config)[0]


def as_one_model(engine, part):
    """`part` of each of DeepSpeed's parameters, joined and named as in transformers."""
    found = {}
    for name, parameter in engine.module.named_parameters():
        value = part(parameter).detach().contiguous()
        if ".experts." in name:
            shares = [torch.empty_like(value) for _ in range(dist.get_world_size())]
            dist.all_gather(shares, value)
            value = torch.cat(shares)
        found[name.replace("router.gate", "gate").replace("experts.w2", "experts.down_proj")] = (
            value
        )
    for stem in [name.removesuffix("w1") for name in found if name.endswith("w1")]:
        found[f"{stem}gate_up_proj"] = torch.cat(
            [found.pop(f"{stem}w1"), found.pop(f"{stem}w3")], 1
        )
    return found


def compare_with_deepspeed(is_reentrant):
    """At each step, the one process takes the weights that DeepSpeed has reached."""
    whole = new_model().bfloat16()
    engine = deepspeed_engine(whole)
    if is_reentrant is not None:
        engine.module.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    batches = [batch(number) for number in range(dist.get_world_size())]
    own, joined, losses, errors = batches[dist.get_rank()], torch.cat(batches), [], []
    for _ in range(4):
        whole.load_state_dict(as_one_model(engine, lambda parameter: parameter))
        whole.zero_grad()
        whole(input_ids=joined, labels=joined).loss.backward()
        output = engine(input_ids=own, labels=own)
        engine.backward(output.loss)
        errors.append({"logits": relative_error(output.logits, whole(input_ids=own).logits)})
        for name, found in as_one_model(engine, lambda parameter: parameter.grad).items():
            errors[-1][name] = relative_error(found, whole.get_parameter(name).grad)
        engine.step()
        losses.append(output.loss.item())
        del output
    assert buffers() == 1
    engine.destroy()
    assert buffers() == 0
    return losses, errors
