"""`ep_implementation="tensorweir"`, which importing this registers."""

import importlib.util
import weakref
from typing import Any, NoReturn

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ...torch import Exchange, ExpertScope

__all__ = ["close_experts"]

# By the identities of a model's config, which is one object for all its layers, and of its group.
# The layers hold the scope, the config and the group, so an entry never outlives its key.
_scopes: weakref.WeakValueDictionary[tuple[int, int], ExpertScope] = weakref.WeakValueDictionary()


def close_experts(model: torch.nn.Module) -> None:
    """Frees a model's exchange buffers now, and not when the model is collected."""
    owners = {id(getattr(module, "config", module)) for module in model.modules()}
    for key in [key for key in _scopes if key[0] in owners]:
        _scopes.pop(key).close()


class _Uncopyable:
    """transformers binds `forward` to the module, so a copy would run the original's experts."""

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise TypeError(
            "a deep copy of an expert-parallel transformers model would run the original's experts;"
            " load a second model with from_pretrained"
        )


class _Layer:
    """What the implementation adds to transformers' `EPImplementation`."""

    experts_forward: Any
    num_local_experts: Any

    def __init__(self, experts: torch.nn.Module, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)  # type: ignore[call-arg]
        self._owner, self._group = getattr(experts, "config", experts), ep_mesh.get_group()
        key = id(self._owner), id(self._group)
        self._scope = _scopes[key] = _scopes.get(key) or ExpertScope(self._group)
        self._batch_mesh = tp_mesh if tp_mesh.size() > 1 else None
        self._exchange: Exchange | None = None
        vars(experts)["_tensorweir_uncopyable"] = _Uncopyable()

    def __call__(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        if (mesh := self._batch_mesh) is None:
            return self._run(hidden_states, top_k_index, top_k_weights)
        # These ranks hold the same batch. Each sends a slice, or every token would count twice.
        slices = (
            DTensor.from_local(whole, mesh, [Replicate()], run_check=False)
            .redistribute(mesh, [Shard(0)])
            .to_local()
            for whole in (hidden_states, top_k_index, top_k_weights)
        )
        shape, stride = hidden_states.shape, (hidden_states.shape[1], 1)
        own = DTensor.from_local(self._run(*slices), mesh, [Shard(0)], shape=shape, stride=stride)
        return own.full_tensor()

    def _run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        experts = self.num_local_experts * self._scope.ranks
        exchange, form = self._exchange, (ids.shape[1], x.shape[1], x.dtype)
        if exchange is None or (exchange.top_k, exchange.hidden, exchange.dtype) != form:
            exchange = self._exchange = self._scope.exchange(experts, *form)
        # transformers masks a slot with the number of experts.
        routed = exchange.dispatch(x, ids.masked_fill(ids == experts, -1), weights)

        tokens, rows = routed.tokens, len(routed.tokens)
        if rows:
            local_ids = torch.repeat_interleave(routed.counts, output_size=rows)
        else:
            # The experts still run, so that their gradients exist for FSDP to reduce.
            tokens, local_ids = tokens.sum(0, keepdim=True), routed.counts[:1]
        output = self.experts_forward(tokens, local_ids[:, None], tokens.new_ones(len(tokens), 1))
        return exchange.combine((output if rows else output[:0]).to(x.dtype), routed)


# Older releases have no such plug-in point, and can still be used with `load`.
if importlib.util.find_spec("transformers.distributed.expert_parallel"):
    from transformers.distributed import expert_parallel

    class TensorweirEP(_Layer, expert_parallel.EPImplementation):
        """Brings each rank's experts their tokens through one buffer for the whole model."""

    expert_parallel.EPImplementationInterface.register("tensorweir", TensorweirEP)
