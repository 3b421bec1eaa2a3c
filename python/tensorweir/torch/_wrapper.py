"""Tensors with a shape and no bytes, whose every operation comes to Python.

They sit below autograd, so what it saves for the backward pass is such a tensor too. They have no
`__torch_function__`, since torch would then leave its fused paths and round differently.
"""

import functools
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch._C import DispatchKey

aten = torch.ops.aten


class Kind(NamedTuple):
    """What an operator does with its arguments."""

    is_composite: bool
    """It is made of other operators. These arrive whole only in inference mode."""
    is_view: bool
    written: tuple[tuple[int, str], ...]
    """The place and the name of each argument that it writes."""


@functools.cache
def kind_of(op: Any) -> Kind:
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    own = (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd)
    arguments = enumerate(op._schema.arguments)
    written = tuple(
        (at, it.name) for at, it in arguments if it.alias_info and it.alias_info.is_write
    )
    return Kind(
        is_composite=has(DispatchKey.CompositeImplicitAutograd) and not any(map(has, own)),
        # A negated or conjugated view is more than a shape.
        is_view=op.is_view and op not in (aten._conj.default, aten._neg_view.default),
        written=written,
    )


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies a function to each tensor in an operator's arguments or results."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {name: map_tensors(function, item) for name, item in value.items()}
    return value


class Wrapper(torch.Tensor):
    """A view, described by a meta tensor, of some source of bytes."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _source: Any
    _meta: torch.Tensor

    def __new__(cls, source: Any, meta: torch.Tensor) -> Self:
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            meta.shape,
            strides=meta.stride(),
            storage_offset=meta.storage_offset(),
            dtype=meta.dtype,
            device=source.device,
        )
        self._source, self._meta = source, meta
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kind, kwargs = kind_of(op), kwargs or {}
        if kind.is_composite:
            # Its views must inherit `requires_grad`, by which matmul chooses its kernel.
            with torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False):
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if kind.is_view and isinstance(args[0], cls):
            return args[0]._view(op(args[0]._meta, *args[1:], **kwargs))
        try:
            return cls._compute(op, kind, args, kwargs)
        except BaseException as error:
            # A traceback keeps the variables of its frames, and so their pins.
            traceback.clear_frames(error.__traceback__)
            raise

    def _view(self, metas: Any) -> Any:
        wrap = functools.partial(type(self), self._source)
        if torch.is_inference_mode_enabled() and not self.is_inference():
            # A view of a normal tensor is normal in any mode.
            with torch.inference_mode(False):
                return map_tensors(wrap, metas)
        return map_tensors(wrap, metas)

    @classmethod
    def _compute(cls, op: Any, kind: Kind, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def _copy(self) -> torch.Tensor:
        """An ordinary tensor with its values."""
        raise NotImplementedError

    def _like_itself(self) -> torch.Tensor:
        copy = self._copy()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(copy, self.requires_grad)
        return copy

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._like_itself()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._like_itself().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def numpy(self, *, force: bool = False) -> Any:
        array = self._copy().numpy(force=force)
        array.flags.writeable = False  # A write would change only this copy.
        return array

    def tolist(self) -> Any:
        return self._copy().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        shape = tuple(self.shape)
        return f"{type(self).__name__}(shape={shape}, dtype={self.dtype}, device={self.device})"
