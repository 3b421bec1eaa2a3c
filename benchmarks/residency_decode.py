"""Decoding with half of the weights resident, beside accelerate's disk offload, on the CPU.

python benchmarks/residency_decode.py [--model NAME] [--dtype float32] [--rounds 7]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from tensorweir.integrations.transformers import load


def alternate(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median seconds of each, from turns taken after one to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[1:]) for name, each in seconds.items()}


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def decode(model: Any, tokens: int, device: str = "cpu") -> torch.Tensor:
    """The logits of each step of greedy decoding."""
    ids = torch.arange(100, 108, device=device)[None]
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        do_sample=False,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    def pretrained(**more: Any) -> Any:
        auto = transformers.AutoModelForCausalLM
        return auto.from_pretrained(options.model, dtype=options.dtype, **more)

    resident = pretrained()
    budget = sum(parameter.nbytes for parameter in resident.parameters()) // 2
    with tempfile.TemporaryDirectory() as folder:
        peer = pretrained(device_map="auto", max_memory={"cpu": budget}, offload_folder=folder)
        ours = load(options.model, budget, dtype=options.dtype)
        models = {"resident": resident, "accelerate": peer, "tensorweir": ours}
        is_same = torch.equal(decode(ours, options.tokens), decode(resident, options.tokens))
        runs = {name: lambda it=it: decode(it, options.tokens) for name, it in models.items()}
        seconds = alternate(runs, options.rounds)
    print(f"{options.tokens} tokens, {resident.dtype}, budget {budget / 1e6:.0f} MB")
    for name, each in seconds.items():
        print(f"  {name:12}{each:7.3f} s")
    ratio = seconds["accelerate"] / seconds["tensorweir"]
    print(f"  {ratio:.2f}x accelerate (target 2x: {verdict(ratio >= 2)}); bit-identical: {is_same}")
    print(f"  {ours.offloaded.stats()}")


if __name__ == "__main__":
    main()
