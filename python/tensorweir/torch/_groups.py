"""Forming a scope through torch.distributed."""

import os
from collections.abc import Iterable
from functools import partial

import torch
import torch.distributed as dist

from .. import _native


def _all_gather(group: "dist.ProcessGroup | None", own: bytes) -> list[bytes]:
    """Plain tensors, since all_gather_object would unpickle what other ranks send."""
    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    device = "cpu" if "cpu" in devices else devices[0]

    def gather(values: list[int], dtype: torch.dtype) -> list[list[int]]:
        tensor = torch.tensor(values, dtype=dtype, device=device)
        parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, tensor, group)
        return [part.tolist() for part in parts]

    lengths = [length for (length,) in gather([len(own)], torch.int64)]
    padded = gather([*own.ljust(max(lengths), b"\0")], torch.uint8)
    return [bytes(values[:length]) for values, length in zip(padded, lengths, strict=True)]


def _interface() -> str | None:
    """The first that the job has named for its collectives, unless it names only exclusions."""
    names = os.environ.get("GLOO_SOCKET_IFNAME") or os.environ.get("NCCL_SOCKET_IFNAME")
    return names.lstrip("=").partition(",")[0] if names and not names.startswith("^") else None


def form(
    group: "dist.ProcessGroup | None",
    timeout: float | None,
    host: str | None,
    transports: Iterable[str] | None,
    nics: Iterable[str] | None,
) -> _native.Scope:
    is_alone = group is None and not (dist.is_available() and dist.is_initialized())
    if group is not None and not isinstance(group, dist.ProcessGroup):
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError("this rank is not a member of the group")
        raise TypeError(f"group must be a ProcessGroup or None, not {type(group).__name__}")
    return _native.Scope(
        (lambda own: [own]) if is_alone else partial(_all_gather, group),
        timeout=timeout,
        host=host,
        transports=transports,
        nics=nics,
        interface=_interface(),
        landmark=os.environ.get("MASTER_ADDR"),
        job_rank=None if is_alone else dist.get_rank(),
    )
