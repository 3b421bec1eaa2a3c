"""Working out what to do with each of a model's tensors, before anything is changed."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import nn

from .. import _native
from .._cache import CheckpointError
from .._errors import ResourceError
from ._pending import Pending, describe, some, wrong_shape
from ._weight import Weight

_SMALL_SHARE = 50
"""Norms and biases stay in place while they take no more than this share of the budget."""
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.RNNBase, nn.RNNCellBase)
"""Modules that give all of their weights to one operator."""
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_experts", "n_routed_experts")


@dataclass(eq=False)
class Entry:
    """A parameter or a buffer, under every name that it is tied to."""

    tensor: torch.Tensor
    values: torch.Tensor
    """The tensor itself, or its counterpart in the checkpoint."""
    is_buffer: bool
    places: list[tuple[nn.Module, str]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    stays: bool = False
    """Whether it remains an ordinary tensor on the device."""
    experts: int = 1
    is_ordered: bool = True
    twin: "Entry | None" = None
    """An earlier parameter on the very same memory."""

    def slot_bytes(self, device: torch.device) -> int:
        """What one of its blocks takes of the budget."""
        return _native.slot_bytes(
            device, self.tensor.numel() * self.tensor.itemsize // self.experts
        )


def _refuse_module(name: str, module: nn.Module, device: torch.device) -> None:
    why = None
    if isinstance(module, torch.jit.ScriptModule):
        why = "is TorchScript; offload the module that it was made from"
    elif hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None):
        why = "is compiled; offload it without torch.compile"
    elif hasattr(module, "_hf_hook"):
        why = "is dispatched by accelerate; load it without a device_map"
    elif isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        why = "is replicated; offload the module inside it"
    elif hasattr(module, "_packed_params"):
        why = "is quantized, and its packed weights are no tensors"
    elif isinstance(module, nn.RNNBase) and device.type != "cpu":
        why = "is recurrent, and cuDNN needs its weights at fixed addresses"
    if why:
        raise ValueError(f"cannot offload {repr(name) if name else 'the model'}: it {why}")


def _refuse_parameter(name: str, tensor: torch.Tensor) -> None:
    why = None
    if isinstance(tensor, Weight):
        why = "is offloaded already; close that first"
    elif nn.parameter.is_lazy(tensor):
        why = "is not initialized yet; run the model once"
    elif type(tensor) not in (nn.Parameter, torch.Tensor, Pending):
        why = f"is a {type(tensor).__name__}, not a plain tensor"
    elif tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        why = "is sparse, quantized or nested"
    if why:
        raise ValueError(f"cannot offload {name!r}: it {why}")


def survey(model: nn.Module, device: torch.device) -> list[Entry]:
    """Every tensor of a model. Refuses what cannot be offloaded correctly."""
    entries: dict[int, Entry] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        _refuse_module(prefix, module, device)
        for own, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None:
                continue
            name, is_buffer = f"{prefix}.{own}".lstrip("."), own in module._buffers
            entry = entries.setdefault(
                id(tensor), Entry(tensor, tensor, is_buffer, stays=is_buffer)
            )
            entry.places.append((module, own))
            entry.names.append(name)
            if is_buffer:
                continue
            _refuse_parameter(name, tensor)
            if _is_fused_experts(name, module, tensor):
                entry.experts = len(tensor)
            entry.is_ordered = entry.experts == 1 and not re.search(r"experts?\.\d+\.", name)
    _find_twins(entries.values())
    return list(entries.values())


def _find_twins(entries: Iterable[Entry]) -> None:
    """Weights are also tied by sharing their data, perhaps transposed."""
    firsts: dict[tuple[object, ...], Entry] = {}
    for entry in entries:
        tensor = entry.tensor
        if entry.is_buffer or isinstance(tensor, Pending) or tensor.is_meta or entry.experts > 1:
            continue
        if tensor.numel() and torch.empty_like(tensor, device="meta").stride() == tensor.stride():
            first = firsts.setdefault((tensor.data_ptr(), tensor.nbytes, tensor.dtype), entry)
            entry.twin = None if first is entry else first


def _is_fused_experts(name: str, module: nn.Module, tensor: torch.Tensor) -> bool:
    if tensor.dim() != 3 or not tensor.is_contiguous() or not tensor.numel():
        return False
    is_named = "expert" in f"{name} {type(module).__name__}".lower()
    is_counted = any(getattr(module, it, None) == len(tensor) for it in _EXPERT_COUNTS)
    return (is_named or is_counted) and not isinstance(module, nn.Conv1d)


def _adapters(entries: list[Entry]) -> list[Entry]:
    """The parameters that are trained, if most of the model is frozen."""
    parameters = [entry for entry in entries if not entry.is_buffer]
    trained = [entry for entry in parameters if entry.tensor.requires_grad]
    total, own = (sum(it.tensor.numel() for it in some) for some in (parameters, trained))
    return trained if 2 * own < total else []


def match(entries: list[Entry], stored: dict[str, _native.StoredTensor], strict: bool) -> None:
    """Gives each entry its values in a checkpoint, as `load_state_dict` would."""
    unused, missing, adapters = set(stored), [], set(_adapters(entries))
    for entry in entries:
        tensor = entry.tensor
        # peft wraps the model, and each layer that it adapts.
        bare = (re.sub(r"^base_model\.model\.|\bbase_layer\.", "", it) for it in entry.names)
        found = [name for name in (*entry.names, *bare) if name in stored]
        unused.difference_update(found)
        is_saved = any(own not in its._non_persistent_buffers_set for its, own in entry.places)
        if found and (is_saved or tensor.is_meta):
            if stored[found[0]].shape != tensor.shape:
                raise wrong_shape(stored[found[0]], tensor.shape)
            entry.values = Pending.of(stored[found[0]]).to(tensor.dtype)
        elif is_saved and (tensor.is_meta or (strict and entry not in adapters)):
            missing.append(entry.names[0])
    if missing:
        others = f"; it has {some(unused)} instead" if unused else ""
        raise CheckpointError(f"{describe(stored)} lacks {some(missing)}{others}")
    if unused and strict:
        own = {name: stored[name] for name in unused}
        raise CheckpointError(
            f"{describe(own)} has {some(unused)}, which the model lacks; pass strict=False to "
            "ignore that"
        )


def check_values(entries: list[Entry]) -> None:
    for entry in entries:
        if entry.values.is_meta:
            remedy = "make it on a real device" if entry.is_buffer else "give a checkpoint"
            raise ValueError(
                f"{entry.names[0]!r} is on the meta device and has no values; {remedy}"
            )


def divide(model: nn.Module, entries: list[Entry], budget: int, device: torch.device) -> int:
    """Chooses the parameters that stay in place, and returns what they leave of the budget."""
    parameters = [entry for entry in entries if not entry.is_buffer]
    slots = {id(entry.tensor): entry.slot_bytes(device) for entry in parameters}
    least, largest = 0, ""
    for name, module in model.named_modules():
        is_fused = isinstance(module, _FUSED)
        own = [(slots.get(id(it), 0), it.dim()) for it in module.parameters(recurse=is_fused)]
        # One operator takes a matrix and its bias, or a norm's two vectors.
        vectors = sorted(size for size, axes in own if axes < 2)[-2:]
        need = max((size for size, axes in own if axes >= 2), default=0) + sum(vectors)
        need = sum(size for size, _ in own) if is_fused else need
        least, largest = max((least, largest), (need, name))
    if budget < least:
        raise ResourceError(
            f"a budget of {budget} bytes cannot hold the weights of "
            f"{repr(largest) if largest else 'the model'} at once; the smallest budget that would "
            f"do is {least} bytes"
        )

    def keep(some: list[Entry], most: int) -> int:
        size = sum(slots[id(entry.tensor)] * entry.experts for entry in some)
        for entry in some if size <= most else ():
            entry.stays = True
        return size if size <= most else 0

    budget -= keep(_adapters(entries), (budget - least) // 2)
    small = [entry for entry in parameters if entry.tensor.dim() < 2 and not entry.stays]
    return budget - keep(small, min(budget // _SMALL_SHARE, budget - least))
