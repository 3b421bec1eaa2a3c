"""The nodes that put a finished dispatch or combine into autograd's graph.

Each backward is a call that every rank must make. So the call itself runs first and tells all ranks
whether any needs a gradient, and then all record the same nodes, whatever their own tensors need.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from .. import _native

# Each node saves at least this. A checkpoint then repeats its call on every rank, even on one whose
# experts got no rows and saved nothing.
with torch.inference_mode(False):
    _NOTHING = torch.empty(0, device="cpu")


def anchor(is_needed: bool) -> torch.Tensor | None:
    """An input that has autograd record a node whose other inputs need no gradient."""
    return torch.empty(0, device="cpu", requires_grad=True) if is_needed else None


def _once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """torch's decorator, but only under create_graph, since it costs as much as a small call."""
    guarded = once_differentiable(backward)
    return lambda *arguments: (guarded if torch.is_grad_enabled() else backward)(*arguments)


class Dispatch(torch.autograd.Function):
    """Its second output has the rows' weights, or nothing. Either way it ties combine to it."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weights: torch.Tensor,
        anchor: torch.Tensor | None,
        done: tuple[_native.Exchange, _native.Route, torch.Tensor],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.exchange, ctx.route, tokens = done
        needs_tokens, ctx.needs_weights = ctx.route.needs
        ctx.weights_device = weights.device if ctx.needs_input_grad[1] else None
        if not needs_tokens:
            ctx.mark_non_differentiable(tokens)
        ctx.save_for_backward(_NOTHING)
        return tokens, ctx.route.weights() if ctx.needs_weights else tokens.new_empty(0)

    @staticmethod
    @_once_differentiable
    def backward(ctx: Any, of_tokens: torch.Tensor, of_weights: torch.Tensor) -> tuple[Any, ...]:
        _ = ctx.saved_tensors
        of_x, of_slots = ctx.exchange.dispatch_backward(
            of_tokens, ctx.route, of_weights if ctx.needs_weights else None
        )
        needs = ctx.needs_input_grad
        of_slots = of_slots.to(ctx.weights_device) if needs[1] else None
        return of_x if needs[0] else None, of_slots, None, None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        expert_output: torch.Tensor,
        tie: torch.Tensor | None,
        anchor: torch.Tensor | None,
        done: tuple[_native.Exchange, _native.Route, bool, torch.Tensor],
    ) -> torch.Tensor:
        ctx.exchange, ctx.route, ctx.weighted, y = done
        ctx.needs_weights = ctx.weighted and tie is not None and ctx.route.needs[1]
        ctx.save_for_backward(expert_output if ctx.needs_weights else _NOTHING)
        return y

    @staticmethod
    @_once_differentiable
    def backward(ctx: Any, of_y: torch.Tensor) -> tuple[Any, ...]:
        (saved,) = ctx.saved_tensors
        of_output, of_weights = ctx.exchange.combine_backward(
            of_y, ctx.route, ctx.weighted, saved if ctx.needs_weights else None
        )
        return of_output if ctx.needs_input_grad[0] else None, of_weights, None, None


# Function.apply adds only what functorch needs, whose tensors an exchange refuses.
record_dispatch: Callable[..., Any] = super(torch.autograd.Function, Dispatch).apply
record_combine: Callable[..., Any] = super(torch.autograd.Function, Combine).apply
