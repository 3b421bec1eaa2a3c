"""Running a model within a budget for its weights."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterable
from typing import Self

import torch
from torch import nn

from .. import _native
from .._cache import Cache, CacheStats, Size
from . import _survey
from ._blocks import form, plain
from ._pending import PathLike, Pending, cut, dtype_name, open_checkpoint
from ._survey import Entry
from ._weight import Home, Weight, linear_forward, snapshots

__all__ = ["Offloaded", "offload"]

_META = torch.device("meta")


def offload(
    model: nn.Module,
    budget: Size,
    device: torch.device | str = "cpu",
    *,
    checkpoint: PathLike | Iterable[PathLike] | None = None,
    strict: bool = True,
    host_budget: Size | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
    watermarks: tuple[int, int] | None = None,
    lookahead: bool = True,
    direct_io: bool | None = None,
) -> "Offloaded":
    """Has `model` run on `device` with at most `budget` of its parameters there at a time.

    With a `checkpoint` (safetensors files, their index or their folder) the weights stream from
    there, and the model may be on the meta device. `strict` is as for `load_state_dict`. The other
    options are those of `tensorweir.Cache`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    budget = _native.size_bytes("budget", budget)
    _native.available_bytes(device)
    place = torch.empty(0, device=str(device).strip().lower()).device
    entries = _survey.survey(model, place)
    if checkpoint is not None:
        _survey.match(entries, open_checkpoint(checkpoint), strict)
    _survey.check_values(entries)
    room = _survey.divide(model, entries, budget, place)
    total = sum(entry.slot_bytes(place) * entry.experts for entry in entries if not entry.stays)
    if place.type != "cpu" and host_budget is None:
        available = _native.available_bytes("cpu")
        is_streamed = any(isinstance(entry.values, Pending) for entry in entries)
        host_budget = available // 2 if is_streamed and total > available * 3 // 4 else None
    if host_budget is not None:
        host_budget = min(_native.size_bytes("host_budget", host_budget), max(total, 256))
    cache = Cache(
        max(min(room, total), 256) if room >= 256 or not total else room,
        place,
        spill_dir,
        host_budget=host_budget,
        watermarks=(100, 100) if total <= room else watermarks,
        lookahead=lookahead,
        direct_io=direct_io,
        name="offload",
    )
    offloaded = Offloaded(model, cache, place)
    try:
        with torch.inference_mode(False), torch.no_grad():
            offloaded._take(entries)
        if total > room:
            cache.flush()
    except BaseException:
        offloaded.close()
        raise
    return offloaded


class Offloaded:
    """A model whose weights are offloaded. They stay so until `close`, even if this is dropped."""

    def __init__(self, model: nn.Module, cache: Cache, device: torch.device) -> None:
        self.model = model
        self._cache, self._device = cache, device
        self._moved: list[tuple[Entry, torch.device]] = []
        self._linears: list[nn.Module] = []
        self._restored: dict[Home, torch.UntypedStorage] = {}

    def _take(self, entries: list[Entry]) -> None:
        # One at a time, so that each original is freed before the next is copied.
        for entry in entries:
            origin = _META if isinstance(entry.tensor, Pending) else entry.tensor.device
            values, entry.values = entry.values, torch.empty(0, device=_META)
            if not entry.stays:
                twin = entry.twin.tensor if entry.twin and values is entry.tensor else None
                if isinstance(twin, Weight):
                    _replace(entry, Weight(twin._source, _meta_like(values)))
                else:
                    _replace(entry, self._weight(entry, values))
            elif isinstance(values, Pending):
                _replace(entry, values._copy().to(self._device))
            elif values.device != self._device:
                _replace(entry, values.detach().to(self._device))
            else:
                continue
            self._moved.append((entry, origin))
        for module in self.model.modules():
            if type(module).forward is nn.Linear.forward and "forward" not in vars(module):
                module.forward = functools.partial(linear_forward, module)  # type: ignore[arg-type]
                self._linears.append(module)

    def _weight(self, entry: Entry, values: torch.Tensor) -> Weight:
        cache, meta = self._cache._native, _meta_like(entry.tensor)
        each = meta.numel() // entry.experts
        ranges = [(index * each, (index + 1) * each) for index in range(entry.experts)]
        runs = values.runs() if isinstance(values, Pending) and meta.is_contiguous() else None
        if runs is not None:
            dtype, flat = dtype_name(meta.dtype), form((each,), meta.dtype)
            blocks = [cache.stream(list(cut(runs, *span)), dtype, flat) for span in ranges]
        else:
            values = values._copy() if isinstance(values, Pending) else values.detach()
            if values.stride() != meta.stride():
                values = torch.empty_like(meta, device=values.device).copy_(values)
            elements = values.as_strided((meta.numel(),), (1,))
            blocks = [cache.put(*plain(elements[start:end])) for start, end in ranges]
        return Weight(Home(cache, self._device, blocks, entry.is_ordered), meta)

    def stats(self) -> CacheStats:
        """What its cache has done so far."""
        return self._cache.stats()

    def close(self) -> None:
        """Gives the model ordinary tensors again, each on the device that it was on.

        A weight that was on the meta device goes back there, unless it has been changed.
        """
        while self._linears:
            module = self._linears.pop()
            if getattr(vars(module).get("forward"), "func", None) is linear_forward:
                del module.forward
        with torch.inference_mode(False), torch.no_grad():
            while self._moved:
                self._restore(*self._moved[-1])
                self._moved.pop()
        self._restored.clear()
        snapshots.pop(threading.get_ident(), None)
        self._cache.close()

    def _restore(self, entry: Entry, origin: torch.device) -> None:
        device = torch.device("cpu") if origin == _META else origin
        if entry.is_buffer:
            # A module may have replaced its buffer since.
            for module, name in entry.places:
                if (buffer := module._buffers.get(name)) is not None:
                    module._buffers[name] = buffer.to(device)
        elif not isinstance(entry.tensor, Weight):
            _replace(entry, entry.tensor.detach().to(device))
        elif origin == _META and not entry.tensor._source.was_written:
            _replace(entry, torch.empty_like(entry.tensor._meta))
        else:
            weight, home = entry.tensor, entry.tensor._source
            if home not in self._restored:
                self._restored[home] = weight._copy(device).untyped_storage()
            values = torch.empty(0, dtype=weight.dtype, device=device)
            _replace(entry, values.set_(self._restored[home], 0, weight.shape, weight.stride()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _meta_like(tensor: torch.Tensor) -> torch.Tensor:
    """Kernels are chosen by strides too, so a layout such as channels_last is kept."""
    return torch.empty_like(tensor._meta if isinstance(tensor, Pending) else tensor, device=_META)


def _replace(entry: Entry, values: torch.Tensor) -> None:
    """Gives a tensor other contents. It stays the same object if torch allows, for optimizers."""
    old, new = entry.tensor, values
    if not entry.is_buffer:
        new = nn.Parameter(values, old.requires_grad)
        own = ("_source", "_meta", "_block", "_is_param")
        vars(new).update({name: it for name, it in vars(old).items() if name not in own})
        if old.grad is not None and not new.is_meta:
            new.grad = old.grad.to(new.device)
        with contextlib.suppress(RuntimeError):
            torch.utils.swap_tensors(old, new)  # type: ignore[no-untyped-call]
            return
    for module, name in entry.places:
        if getattr(module, name, None) is old:
            setattr(module, name, new)
    entry.tensor = new
