"""Expert exchanges on torch tensors."""

import copy
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Self

import torch

from .. import _native
from ._autograd import anchor, record_combine, record_dispatch
from ._groups import form

__all__ = ["Exchange", "ExpertScope", "Routed"]


def _needs_gradient(tensor: object) -> bool:
    return getattr(tensor, "requires_grad", False) is True


class Routed:
    """What a dispatch brought to this rank's experts, and all that combine and backward need."""

    def __init__(
        self, tokens: torch.Tensor, route: _native.Route, tie: torch.Tensor | None = None
    ) -> None:
        self.tokens = tokens
        """[rows, hidden], ordered by local expert, source rank, token and slot."""
        self._route, self._tie = route, tie

    @cached_property
    def counts(self) -> torch.Tensor:
        """Each local expert's number of rows, in int64."""
        counts: torch.Tensor = self._route.counts()
        return counts

    @cached_property
    def offsets(self) -> torch.Tensor:
        """Where each local expert's rows end, in int32, as a grouped GEMM takes them."""
        offsets: torch.Tensor = self._route.offsets()
        return offsets

    @property
    def sizes(self) -> list[int]:
        """The counts as a list, for `tokens.split`, with no wait for a GPU."""
        return self._route.sizes

    @cached_property
    def weights(self) -> torch.Tensor:
        """Each row's routing weight in float32, for experts that apply it themselves."""
        if self._tie is not None and self._route.needs[1]:
            return self._tie
        weights: torch.Tensor = self._route.weights()
        return weights

    @property
    def paths(self) -> list[str | None]:
        """How each rank's tokens came; None for this rank, and for one that sent none."""
        return self._route.paths

    def __repr__(self) -> str:
        return f"Routed(tokens={list(self.tokens.shape)}, sizes={self.sizes})"


class Exchange:
    """One layer's dispatch and combine. `ExpertScope.exchange` makes it.

    Every rank must make each call. If an argument is wrong on any rank, all of them raise, and the
    exchange can be used again.
    """

    def __init__(
        self,
        scope: "ExpertScope",
        experts: int,
        top_k: int,
        hidden: int,
        dtype: torch.dtype,
        capacity: int | None,
    ) -> None:
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch dtype, not {dtype!r}")
        self._exchange = scope._scope.exchange(experts, top_k, hidden, dtype, capacity)
        self.scope, self.experts, self.top_k, self.hidden = scope, experts, top_k, hidden
        self.dtype, self.capacity = dtype, capacity

    @property
    def local_experts(self) -> range:
        """The experts that this rank holds."""
        share = self.experts // self.scope.ranks
        return range(self.scope.rank * share, (self.scope.rank + 1) * share)

    def dispatch(self, x: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor) -> Routed:
        """Sends each token of `x`, [tokens, hidden], to its experts.

        `expert_ids` and `weights` are [tokens, top_k]. An id of -1 leaves its slot unused.
        """
        if not torch.is_grad_enabled():
            return Routed(*self._exchange.dispatch(x, expert_ids, weights, (False, False)))
        needs = _needs_gradient(x), _needs_gradient(weights)
        tokens, route = self._exchange.dispatch(x, expert_ids, weights, needs)
        if True not in route.needs:
            return Routed(tokens, route)
        done = self._exchange, route, tokens
        tokens, tie = record_dispatch(x, weights, anchor(True not in needs), done)
        return Routed(tokens, route, tie)

    def combine(
        self, expert_output: torch.Tensor, routed: Routed, *, weighted: bool = True
    ) -> torch.Tensor:
        """Each token's sum of its rows of `expert_output`, which is laid out as `routed.tokens`.

        The rows are multiplied by their routing weights, unless `weighted` is false.
        """
        route: Any = getattr(routed, "_route", routed)
        is_recording = torch.is_grad_enabled()
        needs = is_recording and _needs_gradient(expert_output)
        sums, any_needs = self._exchange.combine(expert_output, route, weighted, needs)
        y: torch.Tensor = sums
        tie = routed._tie
        if is_recording and (any_needs or tie is not None):
            done = self._exchange, route, weighted, y
            y = record_combine(expert_output, tie, anchor(tie is None and not needs), done)
        return y

    def close(self) -> None:
        """Gives up this layer's claim. The buffer goes with the last one."""
        self._exchange.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Exchange":
        scope = copy.deepcopy(self.scope, memo)
        return Exchange(scope, self.experts, self.top_k, self.hidden, self.dtype, self.capacity)

    def __repr__(self) -> str:
        fields = "experts", "top_k", "hidden", "dtype", "capacity"
        return f"Exchange({', '.join(f'{name}={getattr(self, name)}' for name in fields)})"


class ExpertScope:
    """One model's place among the ranks of a group. Every rank of the group must make it.

    Its calls must come in the same order on every rank, and have no order with those of any other
    scope. A deep copy is a new scope, which works with the same copy on the other ranks.

    Args:
        group: By default all ranks, or this process alone if torch.distributed is not in use.
        timeout: Seconds that a call waits for ranks that are alive but late; None for no limit.
        host: The address to listen on, if not the one that leads to the other ranks.
        transports: The paths that rows may take, as for an engine.
        nics: The NICs that RDMA may use, as for an engine.
    """

    def __init__(
        self,
        group: "torch.distributed.ProcessGroup | None" = None,
        *,
        timeout: float | None = 600.0,
        host: str | None = None,
        transports: Iterable[str] | None = None,
        nics: Iterable[str] | None = None,
    ) -> None:
        self._scope = form(group, timeout, host, transports, nics)

    @property
    def rank(self) -> int:
        """This rank's number in the group."""
        return self._scope.rank

    @property
    def ranks(self) -> int:
        """The size of the group."""
        return self._scope.ranks

    def exchange(
        self,
        experts: int,
        top_k: int,
        hidden: int,
        dtype: torch.dtype,
        capacity: int | None = None,
    ) -> Exchange:
        """A layer's claim on the buffer of this geometry, which its first call builds.

        `capacity` is the most tokens that a rank may dispatch at once. Without it there is no limit
        to choose, and the buffer grows as needed.
        """
        return Exchange(self, experts, top_k, hidden, dtype, capacity)

    def close(self) -> None:
        """Closes it with all its exchanges. The other ranks need not."""
        self._scope.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExpertScope":
        twin = copy.copy(self)
        twin._scope = self._scope.copy()
        return twin

    def __repr__(self) -> str:
        return f"ExpertScope(rank {self.rank} of {self.ranks})"
