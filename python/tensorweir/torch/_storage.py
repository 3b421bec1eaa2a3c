"""Whether a tensor's memory can move as it is, and which tensors are one."""

import sys
from collections.abc import Callable, Hashable

import torch


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors."""
    view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg(), tensor.is_conj()
    return tensor.device, tensor.data_ptr(), view


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether its values are in one storage and nowhere else."""
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its bytes are its values, in order."""
    return tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj())


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether its storage was resized to nothing. torch crashes if that is copied."""
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def resized_by_fsdp() -> Callable[[torch.Tensor], bool]:
    """Tells the gathered parameters, whose storage FSDP frees after each use."""
    gathered = set()
    registry = sys.modules.get("torch.distributed._composable_state")
    for state in list(getattr(registry, "_module_state_mapping", {}).values()):
        state = state() if callable(state) else state
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in [getattr(state, "_fsdp_param_group", None)] if groups is None else groups:
            for param in getattr(group, "fsdp_params", ()):
                gathered |= {it.untyped_storage().data_ptr() for it in param.all_gather_outputs}

    def is_resized(tensor: torch.Tensor) -> bool:
        # The first FSDP marks its parameters.
        return hasattr(tensor, "_fsdp_flattened") or tensor.untyped_storage().data_ptr() in gathered

    return is_resized
