"""Weights that stream from safetensors files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import tensorweir as tw
from offload_cases import WIDTH, Stack, convolutions, llama, logits_of_generating, weight_bytes
from tensorweir.integrations.transformers import load

X = torch.linspace(-1, 1, 2 * 8 * WIDTH).view(2, 8, WIDTH)
INDEX = "model.safetensors.index.json"


@pytest.fixture
def saved(tmp_path):
    """A resident model, and its file."""
    model = Stack()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    return model, tmp_path / "model.safetensors"


def empty(make=Stack):
    with torch.device("meta"):
        return make()


def shard(model, folder):
    places = {
        name: f"part {int(name.split('.')[1]) % 3}.safetensors" for name in model.state_dict()
    }
    for file in set(places.values()):
        save_file({k: v for k, v in model.state_dict().items() if places[k] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}), encoding="utf-8-sig")


@pytest.mark.parametrize("given", ["folder", "index", "files", "folder with no index"])
def test_shards_are_found_however_they_are_named(tmp_path, given):
    resident, model = Stack(), empty()
    shard(resident, tmp_path)
    files = list(tmp_path.glob("*.safetensors"))
    (tmp_path / "._part 0.safetensors").write_bytes(b"left by macOS")
    if given == "folder with no index":
        (tmp_path / INDEX).unlink()
    checkpoint = {"index": str(tmp_path / INDEX), "files": files}.get(given, tmp_path)
    with tw.torch.offload(model, "40KiB", checkpoint=checkpoint) as offloaded:
        assert torch.equal(model(X), resident(X))
        assert offloaded.stats().bytes_out == 0
    assert model.layers[0].weight.is_meta


@pytest.mark.parametrize("direct_io", [False, True])
@pytest.mark.parametrize("wanted", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
def test_weights_are_cast_as_torch_casts_them(tmp_path, stored, wanted, direct_io):
    values = (torch.randn(1201, 1001) * torch.logspace(-9, 6, 1001)).to(stored)
    save_file({"weight": values, "bias": values[:, 0].clone()}, tmp_path / "model.safetensors")
    model = empty(lambda: nn.Linear(1001, 1201, dtype=wanted))
    with tw.torch.offload(model, "10MB", checkpoint=tmp_path, direct_io=direct_io):
        assert torch.equal(model.weight, values.to(wanted))


def test_buffers_and_layouts_are_as_after_load_state_dict(tmp_path):
    resident, model = convolutions(), empty(convolutions).eval()
    resident(X)
    state = {name: it.contiguous() for name, it in resident.eval().state_dict().items()}
    save_file(state, tmp_path / "model.safetensors")
    with tw.torch.offload(model, "16KiB", checkpoint=tmp_path):
        assert torch.equal(model(X), resident(X))


def test_a_changed_weight_is_spilled_and_kept_and_the_file_is_never_written(saved):
    (resident, path), model = saved, empty()
    before = path.read_bytes()
    with tw.torch.offload(model, "40KiB", checkpoint=path), torch.no_grad():
        for each in (model, resident):
            each.layers[0].weight[3].mul_(5)
        for _ in range(2):
            assert torch.equal(model(X), resident(X))
    assert torch.equal(model.layers[0].weight, resident.layers[0].weight)
    assert path.read_bytes() == before


def test_adapters_need_not_be_in_the_checkpoint(saved):
    resident, path = saved
    model = peft.get_peft_model(Stack(), peft.LoraConfig(r=2, target_modules=["3"]))
    with tw.torch.offload(model, "40KiB", checkpoint=path):
        assert torch.equal(model(X), resident(X))


def rewritten(change):
    def damage(path):
        tensors = {name: it.clone() for name, it in load_file(path).items()}
        change(tensors)
        save_file(tensors, path)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 1), "truncated.*layers.9.weight"),
        (lambda path: os.truncate(path, 100), "truncated within its header"),
        (lambda path: path.write_bytes(b""), "truncated within its header"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"64", b"65", 1)), "damaged"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda path: torch.save({}, path), "torch.save"),
        (lambda path: path.unlink(), "No such file"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "not a file"),
        (rewritten(lambda it: it.pop("layers.3.bias")), "lacks 'layers.3.bias'"),
        (rewritten(lambda it: it.update(extra=torch.ones(1))), "'extra', which the model lacks"),
        (
            rewritten(lambda it: it.update({"layers.2.weight": torch.ones(32, 128)})),
            r"'layers.2.weight' with shape \(32, 128\), but the model needs \(64, 64\)",
        ),
    ],
)
def test_a_bad_checkpoint_is_refused_by_file_and_tensor(saved, damage, message):
    model, path = saved
    expected = model(X)
    damage(path)
    with pytest.raises(tw.CheckpointError, match=f"{path}.*{message}"):
        tw.torch.offload(model, "40KiB", checkpoint=path)
    assert torch.equal(model(X), expected)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("part 7.safetensors", "not in its folder"),
        ("../part 0.safetensors", "not in its folder"),
        ("part 1.safetensors", "which lacks it"),
    ],
)
def test_a_bad_index_is_refused_by_file_and_tensor(tmp_path, place, message):
    shard(Stack(), tmp_path)
    index = json.loads((tmp_path / INDEX).read_bytes())
    index["weight_map"]["layers.0.bias"] = place
    (tmp_path / INDEX).write_text(json.dumps(index))
    with pytest.raises(tw.CheckpointError, match=f"layers.0.bias.*{place}.*{message}"):
        tw.torch.offload(empty(), "40KiB", checkpoint=tmp_path)


def test_a_file_that_is_truncated_while_it_streams_is_an_error(saved):
    model, path = empty(), saved[1]
    with tw.torch.offload(model, "40KiB", checkpoint=path):
        model(X)
        os.truncate(path, 5000)
        with pytest.raises(tw.Error, match=rf"{path}.*truncated while .layers\.\d+\."):
            model(X)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (rewritten(lambda it: it.pop("model.norm.weight")), "lacks 'model.norm.weight'"),
        (rewritten(lambda it: it.update({"model.norm.weight": torch.ones(3)})), "norm.*shape"),
        (lambda path: os.truncate(path, 50_000), "truncated.*embed_tokens"),
        (lambda path: path.rename(path.with_name("pytorch_model.bin")), "has no model.safetensors"),
    ],
)
def test_load_refuses_a_checkpoint_that_does_not_match(tmp_path, damage, message):
    llama().save_pretrained(tmp_path)
    damage(tmp_path / "model.safetensors")
    with pytest.raises(tw.CheckpointError, match=f"{tmp_path}.*{message}"):
        load(tmp_path, "200KiB")


def test_load_initializes_a_new_head_only_if_told_to(tmp_path):
    (resident := llama()).save_pretrained(tmp_path)
    options = {"model_class": transformers.AutoModelForSequenceClassification, "num_labels": 3}
    with pytest.raises(tw.CheckpointError, match=r"lacks 'score\.weight'"):
        load(tmp_path, "200KiB", **options)
    model, ids = load(tmp_path, "200KiB", strict=False, **options), torch.tensor([[4, 5]])
    assert model(ids).logits.shape == (1, 3)
    assert torch.equal(model.model(ids)[0], resident.model(ids)[0])


def test_a_loaded_model_can_be_adapted_merged_and_saved(tmp_path):
    resident = llama()
    resident.save_pretrained(tmp_path / "base")
    model = load(tmp_path / "base", "200KiB")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    for each in (model, resident):
        torch.manual_seed(1)
        peft.get_peft_model(each, config).merge_and_unload()
    expected = logits_of_generating(resident, "cpu")
    assert torch.equal(logits_of_generating(model, "cpu"), expected)
    model.save_pretrained(tmp_path / "merged")
    again = load(tmp_path / "merged", "200KiB")
    assert torch.equal(logits_of_generating(again, "cpu"), expected)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_published_models_generate_as_they_do_resident(name):
    resident = transformers.AutoModelForCausalLM.from_pretrained(name)
    budget = weight_bytes(resident) // 2
    model = load(name, budget)
    with model.offloaded as offloaded:
        expected = logits_of_generating(resident, "cpu", 4)
        assert torch.equal(logits_of_generating(model, "cpu", 4), expected)
        stats = offloaded.stats()
    assert (stats.peak_bytes <= budget, stats.bytes_out) == (True, 0)
    assert model.generation_config == resident.generation_config


def test_the_example_generates_text():
    example = Path(__file__).parents[1] / "examples/generate.py"
    command = [sys.executable, example, "--tokens=12", "What is the capital of France?"]
    assert "Paris" in subprocess.check_output(command, text=True)
