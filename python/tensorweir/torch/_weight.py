"""Weights that live in a cache, and are pinned for one operation at a time.

So a weight is right wherever it is used, in whatever order, and on whichever stream is current.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import _native
from ._blocks import form
from ._wrapper import Kind, Wrapper, aten, map_tensors

_EXPERTS_AHEAD = 8


@dataclass(eq=False)
class Home:
    """The bytes of one weight: a block, or one for each of its experts."""

    cache: _native.BlockCache
    device: torch.device
    blocks: list[_native.Block]
    is_ordered: bool
    """False for an expert, whose use depends on the data."""
    was_written: bool = False
    snapshot: weakref.ref[torch.UntypedStorage] | None = None


snapshots: dict[int, dict[int, torch.UntypedStorage]] = {}
"""For each thread, the copies whose addresses it has been given."""


class Weight(Wrapper):
    """An offloaded weight, or a view of one."""

    _source: Home

    @functools.cached_property
    def _block(self) -> _native.Block | None:
        """Its block, in its own form, unless it reaches over several."""
        blocks, meta = self._source.blocks, self._meta
        index, offset = 0, int(meta.storage_offset())
        if len(blocks) > 1 and meta.numel():
            each, rest = divmod(blocks[0].nbytes, meta.itemsize)
            reach = sum((n - 1) * step for n, step in zip(meta.shape, meta.stride(), strict=True))
            if rest or offset % each + reach >= each:
                return None
            index, offset = divmod(offset, each)
        return blocks[index]._view(form(tuple(meta.shape), meta.dtype, meta.stride(), offset))

    def _copy(self, device: torch.device | None = None, is_use: bool = False) -> torch.Tensor:
        """Has the storage of the whole weight. Unless it `is_use`, the cache is left as it is."""
        home = self._source
        shape = len(home.blocks), home.blocks[0].nbytes
        rows = torch.empty(shape, dtype=torch.uint8, device=device or home.device)
        for at, (block, row) in enumerate(zip(home.blocks, rows, strict=True)):
            if is_use:
                home.cache.prefetch(home.blocks[at : at + _EXPERTS_AHEAD])
                row.copy_(home.cache.lend(_as_bytes(block), None, False)[0])
            else:
                home.cache.get(block, row)
        view = torch.empty(0, dtype=self.dtype, device=rows.device)
        return view.set_(rows.untyped_storage(), self.storage_offset(), self.shape, self.stride())

    def _write_back(self, copy: torch.Tensor) -> None:
        home = self._source
        raw = torch.empty(0, dtype=torch.uint8, device=home.device).set_(copy.untyped_storage())
        for block, row in zip(home.blocks, raw.view(len(home.blocks), -1), strict=True):
            home.cache.lend((), _as_bytes(block), False)[0].copy_(row)

    @classmethod
    def _compute(cls, op: Any, kind: Kind, args: Any, kwargs: Any) -> Any:
        if op in _BY_EXPERT or op.name() in _GROUPED:
            result = _BY_EXPERT.get(op, _grouped_mm)(op, *args, **kwargs)  # type: ignore[no-untyped-call]
            if result is not None:
                return result
        weights: dict[int, Weight] = {}
        written: dict[int, Weight] = {}
        map_tensors(
            lambda it: isinstance(it, cls) and weights.setdefault(id(it), it), (args, kwargs)
        )
        for at, name in kind.written:
            value = args[at] if at < len(args) else kwargs.get(name)
            map_tensors(lambda it: isinstance(it, cls) and written.setdefault(id(it), it), value)
        if written and torch.Tag.inplace_view in op.tags:
            raise RuntimeError(f"{op} would reshape an offloaded weight in place")
        real = _fetch(list(weights.values()), written)
        args, kwargs = map_tensors(lambda it: real.get(id(it), it), (args, kwargs))
        result = op(*args, **kwargs)
        for key, weight in written.items():
            if real[key].shape != weight.shape:
                raise RuntimeError(f"{op} would resize an offloaded weight")
            if weight._block is None:
                weight._write_back(real[key])
        wrappers = {id(real[key]): weight for key, weight in written.items()}
        return map_tensors(lambda it: wrappers.get(id(it), it), result) if written else result

    def untyped_storage(self) -> torch.UntypedStorage:
        """A copy, for code that reads weights by address, or tells tied ones by it.

        It lasts until this thread next computes with a weight, and as long as a view that asked.
        """
        home = self._source
        storage = home.snapshot() if home.snapshot else None
        if storage is None:
            storage = self._copy().untyped_storage()
            home.snapshot = weakref.ref(storage)
        snapshots.setdefault(threading.get_ident(), {})[id(storage)] = storage
        if not isinstance(self, torch.nn.Parameter):
            self._snapshot = storage
        return storage

    def data_ptr(self) -> int:
        return self.untyped_storage().data_ptr() + int(self.storage_offset()) * self.itemsize

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(
                "an offloaded weight keeps its shape, dtype and device; close the offload first"
            )
        is_itself = isinstance(value, Weight) and value._source is self._source
        if not (is_itself and value.stride() == self.stride()):
            super().data.copy_(value.detach())


def _as_bytes(block: _native.Block) -> _native.Block:
    return block._view(form((block.nbytes,), torch.uint8))


def _fetch(weights: list[Weight], written: dict[int, Weight]) -> dict[int, torch.Tensor]:
    """An ordinary tensor for each weight, by its id. What cannot be pinned is copied."""
    snapshots.pop(threading.get_ident(), None)
    home = next(iter(written.values()), weights[0])._source
    room, is_ordered, real = home.cache.budget, True, {}
    pinned: tuple[list[Any], list[Any]] = [], []
    for weight in sorted(weights, key=lambda it: id(it) not in written) if written else weights:
        block, its, is_written = weight._block, weight._source, id(weight) in written
        if is_written:
            its.was_written, its.snapshot = True, None
        # Padding is at most this much.
        need = block.nbytes + -block.nbytes % 256 if block else 0
        is_first = not (pinned[0] or pinned[1])
        if block is None or not (is_written or is_first or need <= room):
            real[id(weight)] = weight._copy(is_use=True)
        elif its.cache is not home.cache:
            (real[id(weight)],) = its.cache.lend((), block) if is_written else its.cache.lend(block)
        else:
            pinned[is_written].append(weight)
            room, is_ordered = room - need, is_ordered and its.is_ordered
    read, write = ([weight._block for weight in some] for some in pinned)
    if read or write:
        tensors = home.cache.lend(read, write, is_ordered)
        real.update(zip(map(id, itertools.chain(*pinned)), tensors, strict=True))
    return real


def _is_bank(tensor: Any) -> bool:
    """Whether it is a weight whose first axis runs over several experts' blocks."""
    return (
        isinstance(tensor, Weight)
        and tensor._block is None
        and tensor.stride(0) * tensor.itemsize == tensor._source.blocks[0].nbytes
    )


def _each_expert(bank: Weight, chosen: Sequence[int], use: Callable[[int, Any], object]) -> None:
    """Calls `use` with each chosen expert, keeping its first axis, while the next ones load."""
    home = bank._source
    experts = [Weight(home, bank._meta[index : index + 1]) for index in chosen]
    for at, (index, expert) in enumerate(zip(chosen, experts, strict=True)):
        home.cache.prefetch([it._block for it in experts[at : at + _EXPERTS_AHEAD] if it._block])
        use(index, _fetch([expert], {})[id(expert)])


def _select(bank: Any, ids: Any) -> torch.Tensor | None:
    if not _is_bank(bank) or type(ids) is not torch.Tensor:
        return None
    if ids.dtype not in (torch.int32, torch.int64) or not bank._meta[0].is_contiguous():
        return None
    places: dict[int, list[int]] = {}
    for place, index in enumerate(ids.flatten().tolist()):
        if not -len(bank) <= index < len(bank):
            raise IndexError(f"index {index} is out of bounds for {len(bank)} experts")
        places.setdefault(index % len(bank), []).append(place)
    result = torch.empty((ids.numel(), *bank.shape[1:]), dtype=bank.dtype, device=bank.device)

    def spread(index: int, expert: torch.Tensor) -> None:
        for place in places[index]:
            result[place : place + 1] = expert

    _each_expert(bank, sorted(places), spread)
    return result.view(*ids.shape, *bank.shape[1:])


def _grouped_mm(op: Any, rows: Any, bank: Any, offs: Any = None, *more: Any, **named: Any) -> Any:
    if not _is_bank(bank) or isinstance(rows, Weight) or rows.dim() != 2 or offs is None:
        return None
    if any(it is not None for it in (*more, *named.values())) or len(offs) != len(bank):
        return None
    ends = [0, *offs.tolist()]
    counts = torch.diff(offs, prepend=offs.new_zeros(1))
    # The operator pads its rows to 16 bytes, and its backward pass needs that.
    width = bank.shape[2]
    padded = width + -width % (16 // rows.itemsize)
    result = rows.new_zeros((len(rows), padded))[:, :width]

    def multiply(index: int, expert: torch.Tensor) -> None:
        own = slice(ends[index], ends[index + 1])
        result[own] = op(rows[own], expert, counts[index : index + 1].clone())

    _each_expert(bank, [at for at in range(len(bank)) if ends[at] < ends[at + 1]], multiply)
    return result


_GROUPED = {"aten::_grouped_mm", "transformers::grouped_mm_fallback"}
_BY_EXPERT: dict[Any, Callable[..., Any]] = {
    aten.index.Tensor: lambda _, bank, ids: _select(bank, ids[0]) if len(ids) == 1 else None,
    aten.index_select.default: (
        lambda _, bank, dim, ids: _select(bank, ids) if dim == 0 and ids.dim() == 1 else None
    ),
}
"""Operators that need only some experts. Each gives `None` if it cannot tell which."""


def linear_forward(module: torch.nn.Linear, input: torch.Tensor) -> torch.Tensor:
    """`Linear.forward` with one call into the cache, where that computes the very same."""
    parameters: dict[str, Any] = module._parameters
    weight, bias = parameters.get("weight"), parameters.get("bias", module)
    if (
        type(weight) is not Weight
        or type(input) is not torch.Tensor
        or bias is module
        or (type(bias) is Weight and bias.requires_grad and torch.is_grad_enabled())
        or (torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad))
        # For such an input matmul chooses its kernel by whether the weight requires a gradient.
        or (weight.requires_grad and not _folds(input))
    ):
        return type(module).forward(module, input)
    home: Home = weight._source
    try:
        if type(bias) is not Weight and not snapshots:
            (weight,) = home.cache.lend(weight._block, None, home.is_ordered)  # type: ignore[arg-type]
        else:
            real = _fetch([it for it in (weight, bias) if type(it) is Weight], {})
            weight, bias = real[id(weight)], real.get(id(bias), bias)
        return torch.nn.functional.linear(input, weight, bias)
    finally:
        # A traceback would keep these, and so their pins.
        weight, bias, real = None, None, {}


def _folds(input: torch.Tensor) -> bool:
    strides = input.stride()
    return len(strides) < 3 or (len(strides) == 3 and strides[0] == strides[1] * input.size(1))
