"""Generates text with only part of a model's weights in memory; the rest stream from its files.

python examples/generate.py --budget 128MiB "Why is the sky blue?"
"""

import argparse
import sys
import time
from typing import Any

import transformers

import tensorweir as tw
from tensorweir.integrations.transformers import load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget", default="128MiB", help="for the weights")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=48)
    options = parser.parse_args()

    try:
        model = load(options.model, budget=options.budget, device=options.device)
    except (tw.Error, ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": options.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(options.prompt, return_tensors="pt")

    start = time.perf_counter()
    output = model.generate(**inputs.to(model.device), max_new_tokens=options.tokens)
    seconds = time.perf_counter() - start

    answer = output[0, inputs["input_ids"].shape[1] :]
    text = tokenizer.decode(answer, skip_special_tokens=True)
    # A model can write anything, terminal controls included.
    print("".join(it for it in text if it.isprintable() or it in "\n\t"))
    print(f"\n{len(answer)} tokens in {seconds:.2f} s; {model.offloaded.stats()}")


if __name__ == "__main__":
    main()
