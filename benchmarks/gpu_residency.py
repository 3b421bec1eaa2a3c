"""Residency on a GPU: decoding beside accelerate's device_map, and in-place sweeps beside LRU.

python benchmarks/gpu_residency.py [--only decode|sweep]
"""

import argparse
import time
from typing import Any

import accelerate
import torch
import transformers

import tensorweir as tw
from residency_decode import alternate, decode, verdict

GB, MIB = 10**9, 1 << 20


def link_speed() -> float:
    """Bytes a second from pinned memory to the GPU."""
    source = torch.empty(256 * MIB, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device="cuda")

    def copy() -> None:
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()

    return source.nbytes / alternate({"copy": copy}, 9)["copy"]


def random_llama() -> Any:
    """The shape of Llama 3 8B, with the same weights each time."""
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def decoding(tokens: int, rounds: int) -> None:
    budget, speed = 12 * GB, link_speed()
    resident, ours, peer = random_llama(), random_llama(), random_llama()
    spilled = sum(parameter.nbytes for parameter in resident.parameters()) - budget
    start = time.perf_counter()
    offloaded = tw.torch.offload(ours, budget, "cuda")
    print(f"offload() took {time.perf_counter() - start:.1f} s")
    places = accelerate.infer_auto_device_map(
        peer,
        max_memory={0: budget, "cpu": 64 * GB},
        no_split_module_classes=list(peer._no_split_modules),
    )
    for name, place in places.items():
        peer.get_submodule(name).to(place)
    peer = accelerate.dispatch_model(peer, places, skip_keys=peer._skip_keys_device_placement)
    is_same = torch.equal(decode(ours, tokens, "cuda"), decode(resident, tokens, "cuda"))
    models = {"resident": resident, "accelerate": peer, "tensorweir": ours}
    before = offloaded.stats().bytes_in
    runs = {name: lambda it=it: decode(it, tokens, "cuda") for name, it in models.items()}
    seconds = {name: each / tokens for name, each in alternate(runs, rounds).items()}
    moved = (offloaded.stats().bytes_in - before) / (1 + rounds) / tokens
    print(f"decoding {(budget + spilled) / GB:.2f} GB in 12 GB, link {speed / GB:.1f} GB/s")
    for name, each in seconds.items():
        print(f"  {name:12}{each * 1e3:7.1f} ms a token")
    ratio, slack = (
        seconds["accelerate"] / seconds["tensorweir"],
        seconds["tensorweir"] * speed / spilled,
    )
    print(f"  {ratio:.2f}x accelerate (target 2.5x: {verdict(ratio >= 2.5)})")
    print(f"  {slack:.3f}x spilled bytes / link speed (target 1.15x: {verdict(slack <= 1.15)})")
    print(f"  {moved / GB:.2f} GB loaded a token; bit-identical: {is_same}; {offloaded.stats()}")


def sweeps(block_bytes: int, count: int, passes: int, rounds: int) -> None:
    def add_one(block: torch.Tensor) -> None:
        block.add_(1)

    def contender(**options: Any) -> Any:
        cache = tw.Cache(block_bytes * count * 3 // 4, "cuda", **options)
        blocks = [cache.zeros(block_bytes // 4, "float32") for _ in range(count)]

        def run() -> None:
            cache.run(tw.Task(add_one, write=[block]) for block in blocks * passes)
            torch.cuda.synchronize()

        return run, cache, blocks

    both = {"tensorweir": contender(), "lru": contender(lookahead=False, watermarks=(100, 100))}
    seconds = alternate({name: run for name, (run, _, _) in both.items()}, rounds)
    print(
        f"in-place sweeps over {count} blocks of {block_bytes // MIB} MiB, three quarters resident"
    )
    for name, (_, cache, blocks) in both.items():
        assert all(cache.get(it).eq(passes * (1 + rounds)).all() for it in blocks)
        print(f"  {name:12}{seconds[name] / passes * 1e3:7.1f} ms a pass  {cache.stats()}")
        cache.close()
    ratio = seconds["lru"] / seconds["tensorweir"]
    print(f"  {ratio:.2f}x reactive LRU (target 2x: {verdict(ratio >= 2)})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["decode", "sweep"])
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    if options.only != "decode":
        sweeps(16 * MIB, 256, passes=4, rounds=3)
        sweeps(MIB, 1024, passes=4, rounds=3)
    if options.only != "sweep":
        decoding(tokens=8, rounds=2)


if __name__ == "__main__":
    main()
