"""The torch calls that the extension makes for an exchange's arguments and results."""

from typing import Any

import torch

from .. import _native


def plain(value: Any) -> Any:
    """A contiguous tensor whose bytes are its values, if this is a strided one."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return value
    # A pending collective has no memory until it is waited for.
    value = value.wait() if hasattr(value, "trigger_wait") else value  # type: ignore[attr-defined]
    return value.detach().resolve_neg().contiguous()


def on_pool(buffer: _native.PoolBuffer, shape: list[int], dtype: str) -> torch.Tensor:
    if 0 in shape:
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    # Not a view, which autograd would not let the caller change in place.
    return torch.frombuffer(buffer, dtype=getattr(torch, dtype)).resize_(shape)


def on_gpu(shape: list[int], dtype: str, ordinal: int) -> torch.Tensor:
    return torch.empty(shape, dtype=getattr(torch, dtype), device=torch.device("cuda", ordinal))
