"""Loading a model to run within a budget.

transformers loads it as usual, from tensors that are still in their files. So it renames, fuses and
ties them and makes the buffers, and no weight is read before it is used.
"""

import contextlib
import json
import os
from typing import Any

import torch
import transformers
from transformers.utils import hub

from ..._cache import CheckpointError, Size
from ...torch._offload import offload
from ...torch._pending import Pending, describe, open_checkpoint, some, wrong_shape

__all__ = ["load"]

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_OFFLOAD_OPTIONS = ("host_budget", "spill_dir", "watermarks", "lookahead", "direct_io")


def load(
    name_or_folder: str | os.PathLike[str],
    budget: Size,
    device: torch.device | str = "cpu",
    *,
    model_class: Any = None,
    strict: bool = True,
    **options: Any,
) -> Any:
    """A model whose weights stream from its safetensors files, within `budget` on `device`.

    `model_class` is a model's class or an `Auto` class; by default it is the one that the
    configuration names. Unless `strict`, weights that the checkpoint lacks, such as a new head, are
    initialized. Other options go to `tensorweir.torch.offload` or to `from_pretrained`. The
    model's `offloaded` has `stats()` and `close()`.
    """
    name = os.path.expanduser(os.fspath(name_or_folder))
    where = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    ours = {key: options.pop(key) for key in _OFFLOAD_OPTIONS if key in options}
    for key in {"device_map", "quantization_config", "state_dict", "gguf_file"} & options.keys():
        raise ValueError(f"{key} cannot be combined with a budget")
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None) or "auto"
    config = options.pop("config", None)
    if config is None:
        config, options = transformers.AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, **where, **options
        )
        options = {
            key: it for key, it in options.items() if key not in ("name_or_path", "_from_auto")
        }
    if getattr(config, "quantization_config", None):
        raise ValueError(f"cannot offload {name!r}: it is quantized")
    stored = open_checkpoint(_find_weights(name, options.pop("variant", None), where))
    model, report = _choose_class(name, config, model_class).from_pretrained(
        None,
        config=config,
        state_dict={key: Pending.of(tensor) for key, tensor in stored.items()},
        dtype=dtype,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **options,
    )
    for key, found, needed in sorted(report["mismatched_keys"]):
        if key in stored:
            raise wrong_shape(stored[key], needed)
        raise CheckpointError(
            f"{describe(stored)} gives {key!r} the shape {tuple(found)}, but the model needs "
            f"{tuple(needed)}"
        )
    if strict and (missing := report["missing_keys"]):
        raise CheckpointError(
            f"{describe(stored)} lacks {some(missing)}; pass strict=False to initialize them"
        )
    model.config.name_or_path = model.name_or_path = name
    if model.can_generate():
        with contextlib.suppress(OSError):  # It is optional.
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **where)
    model.offloaded = offload(model, budget, device, **ours)
    return model


def _find_weights(name: str, variant: str | None, where: dict[str, Any]) -> str:
    """The file of the weights or of their index, downloaded with its shards if need be."""
    infix = f".{variant}" if variant else ""
    for file in (f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"):
        path = hub.cached_file(name, file, _raise_exceptions_for_missing_entries=False, **where)
        if path is None:
            continue
        if file.endswith(".json") and not os.path.isdir(name):
            with open(path, "rb") as index:
                hub.cached_files(
                    name, sorted(set(json.load(index)["weight_map"].values())), **where
                )
        return str(path)
    raise CheckpointError(
        f"{name!r} has no model{infix}.safetensors and no index of shards; other formats cannot be "
        "streamed, so load it once and call save_pretrained"
    )


def _choose_class(name: str, config: Any, given: Any) -> Any:
    if hasattr(given, "_model_mapping"):
        found = given._model_mapping.get(type(config), None)
    else:
        named = (getattr(transformers, it, None) for it in config.architectures or ())
        found = given or next(filter(None, named), None)
    if not isinstance(found, type):
        raise ValueError(
            f"cannot tell which class {name!r} is a model of (its architectures are "
            f"{config.architectures}); pass model_class"
        )
    return found
