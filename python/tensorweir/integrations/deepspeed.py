"""DeepSpeed: after `install()`, AutoEP's `comm_backend: "deepep"` runs on Tensorweir.

AutoEP has no plug-in point, so this stands in for the part of DeepEP that it calls. AutoEP shares
one buffer between a model's layers and brings its own autograd, so a buffer here is one scope with
one exchange.
"""

import functools
import importlib
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from .. import _native
from ..torch import Exchange, ExpertScope

__all__ = ["install"]


@dataclass(frozen=True)
class _Handle:
    route: _native.Route
    topk_idx: torch.Tensor
    num_expanded_tokens: int
    psum_num_recv_tokens_per_expert: torch.Tensor
    do_expand: bool = True


class _Event:
    def current_stream_wait(self) -> None:
        """Every call is on the current stream already."""


class _Buffer:
    """DeepEP's `ElasticBuffer`. Its arguments for SMs and queue pairs have no meaning here."""

    def __init__(
        self, group: Any, *, num_max_tokens_per_rank: int, hidden: int, num_topk: int, **_: Any
    ) -> None:
        self._scope = ExpertScope(group)
        self._form = num_topk, hidden, torch.bfloat16, num_max_tokens_per_rank
        self._exchange: Exchange | None = None

    def _calls(self, experts: int | None = None) -> _native.Exchange:
        if self._exchange is None:
            if experts is None:
                raise ValueError("a buffer's first call must be a dispatch with num_experts")
            self._exchange = self._scope.exchange(experts, *self._form)
        return self._exchange._exchange

    def dispatch(
        self,
        x: torch.Tensor,
        *,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        num_experts: int | None = None,
        handle: _Handle | None = None,
        do_expand: bool = False,
        expert_alignment: int = 1,
        num_sms: int = 0,
    ) -> tuple[torch.Tensor, None, torch.Tensor | None, _Handle, _Event]:
        if not do_expand or expert_alignment != 1:
            raise ValueError("Tensorweir dispatches only with do_expand and an alignment of 1")
        calls = self._calls(num_experts)
        if handle is not None and topk_weights is None:
            rows, _ = calls.combine_backward(x, handle.route, False, None)
            return rows, None, None, handle, _Event()
        # The same ids always give the same layout, so a replay with weights is a new dispatch.
        ids: Any = topk_idx if handle is None else handle.topk_idx
        rows, route = calls.dispatch(x, ids, topk_weights, (False, False))
        handle = handle or _Handle(route, ids.clone(), len(rows), route.offsets())
        return rows, None, route.weights(), handle, _Event()

    def combine(
        self,
        x: torch.Tensor,
        *,
        handle: _Handle,
        topk_weights: torch.Tensor | None = None,
        num_sms: int = 0,
        async_with_compute_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, _Event]:
        """An unweighted sum. A value for each row goes back to its slot beside it."""
        if topk_weights is None:
            return self._calls().combine(x, handle.route, False, False)[0], None, _Event()
        return *self._calls().dispatch_backward(x, handle.route, topk_weights), _Event()

    def destroy(self) -> None:
        self._scope.close()


def _deep_ep() -> SimpleNamespace:
    return SimpleNamespace(ElasticBuffer=_Buffer, topk_idx_t=torch.int64)


def install() -> None:
    """Has AutoEP use Tensorweir wherever it would use DeepEP. Calling it again changes nothing."""
    deepspeed: Any = importlib.import_module("deepspeed")
    comm = deepspeed.comm
    try:
        auto_ep_comm: Any = importlib.import_module("deepspeed.module_inject.auto_ep_comm")
        is_installed = auto_ep_comm._import_deep_ep is _deep_ep
    except (ImportError, AttributeError) as cause:
        raise ImportError(
            f"DeepSpeed {deepspeed.__version__} has no DeepEP back end that Tensorweir knows; "
            "version 0.20 has"
        ) from cause
    if is_installed:
        return
    auto_ep_comm._import_deep_ep = _deep_ep
    barrier = comm.barrier

    # AutoEP names its tensors' device by an index, which torch refuses for the CPU's None.
    @functools.wraps(barrier)
    def barrier_on_any_device(*args: Any, **options: Any) -> Any:
        if options.get("device_ids") == [None]:
            del options["device_ids"]
        return barrier(*args, **options)

    comm.barrier = barrier_on_any_device
