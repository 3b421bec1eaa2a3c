"""Trains a small Qwen3-MoE to count, with its experts spread over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/train_moe.py

It needs transformers 5.27 or later, and downloads nothing.
"""

import argparse
import tempfile

import torch
import torch.distributed as dist
import transformers
from transformers.distributed.configuration_utils import DistributedConfig

import tensorweir as tw
import tensorweir.integrations.transformers  # Registers ep_implementation="tensorweir".

VOCABULARY = 64


def load_model() -> torch.nn.Module:
    """transformers shards a model as it loads it, so each rank first saves the same new one."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        moe_intermediate_size=32,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_experts=24,
        num_experts_per_tok=2,
    )
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)
        dist.init_process_group()
        ranks = dist.get_world_size()
        layout = DistributedConfig(ep_size=ranks, fsdp_size=ranks, ep_implementation="tensorweir")
        return transformers.Qwen3MoeForCausalLM.from_pretrained(folder, distributed_config=layout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps

    model = load_model().train()
    device = next(model.parameters()).device
    # The experts and the dense weights are on different meshes, which fused updates cannot mix.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
    torch.manual_seed(dist.get_rank())
    for step in range(1, steps + 1):
        batch = ((torch.randint(VOCABULARY, (8, 1)) + torch.arange(16)) % VOCABULARY).to(device)
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and (step == 1 or step % 5 == 0):
            print(f"step {step}: loss {loss.item():.3f}")

    if dist.get_rank() == 0:
        (row,) = (row for row in tw.usage() if row.resource == "exchange_buffers")
        print(f"4 layers hold {row.used} exchange buffer")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
