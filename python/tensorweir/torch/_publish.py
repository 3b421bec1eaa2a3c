"""A trainer's side of weight sync."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Self

import torch

from .. import _native
from ._memory import empty
from ._state import Part, State, natural, parts
from ._storage import identity, is_freed, is_plain, resized_by_fsdp


class Published:
    """Weights that workers can pull, until this or its engine is closed. Made by `publish`."""

    def __init__(
        self,
        engine: _native.Engine,
        state: State,
        version: int,
        dtype: torch.dtype | None,
        copy: bool,
    ) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point torch dtype, not {dtype!r}")
        version, is_resized = natural("version", version), resized_by_fsdp()
        copies: dict[Hashable, torch.Tensor] = {}

        def serve(part: Part) -> tuple[Part, bool]:
            tensor = part.tensor
            served = dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype
            if not (copy or served != tensor.dtype or not is_plain(tensor) or is_resized(tensor)):
                return part._replace(tensor=tensor.detach()), False
            if (key := identity(tensor)) not in copies:
                copies[key] = empty(tensor.shape, served, tensor.device, name="published weights")
            return part._replace(tensor=copies[key]), True

        sources = list(parts(state))
        self._state = state
        self._served = [serve(part) for part in sources]
        self._refresh(sources)
        self._native = _native.Published(engine, [part for part, _ in self._served], version)

    @property
    def manifest(self) -> _native.Manifest:
        """What workers need from this rank, once. It pickles, and is as secret as a handle."""
        return self._native.manifest

    @property
    def version(self) -> int:
        """The version of the last update that began."""
        return self._native.version

    @contextlib.contextmanager
    def updating(self, version: int | None = None) -> Iterator[None]:
        """Encloses every change of the weights, on every rank. By default the version grows by one.

        It never waits for workers: their pulls wait for it. If the body raises, pulls fail until a
        later update has ended. On a GPU, the new version is served once the work that is then on
        the current stream has run.
        """
        self._native.begin(natural("version", self.version + 1 if version is None else version))
        try:
            yield
            if self._served:
                self._refresh(list(parts(self._state)))
            self._native.finish()
        finally:
            self._native.fail()

    def _refresh(self, sources: list[Part]) -> None:
        """Renews the copies, and refuses tensors that are no longer those served in place."""
        if [part.name for part in sources] != [part.name for part, _ in self._served]:
            raise ValueError("the names of the weights have changed; publish them again")
        copied: dict[int, Hashable] = {}
        for (name, source, place), (part, is_copy) in zip(sources, self._served, strict=True):
            served = part.tensor
            if source.shape != served.shape or place != part.placement:
                raise ValueError(
                    f"the shape or placement of {name!r} has changed; publish the weights again"
                )
            is_cast = source.is_floating_point() and served.is_floating_point()
            if source.dtype != served.dtype and not is_cast:
                raise ValueError(f"the dtype of {name!r} has changed; publish the weights again")
            if is_freed(source):
                raise ValueError(
                    f"the storage of {name!r} has been freed; of a model under FSDP, publish the "
                    "model or its state_dict()"
                )
            if source.numel() == 0:
                continue
            key = identity(source)
            if not is_copy:
                if key != identity(served):
                    raise ValueError(
                        f"{name!r} has moved to other memory, so workers would not see its "
                        "changes; publish with copy=True"
                    )
            elif id(served) not in copied:
                copied[id(served)] = key
                with torch.inference_mode():
                    served.copy_(source)
            elif copied[id(served)] != key:
                raise ValueError(f"{name!r} is no longer tied; publish the weights again")

    def close(self) -> None:
        """Fails every pull from this rank, and lets go of the weights."""
        self._state, self._served = {}, []
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Published({self.manifest!r}, version {self.version})"


def publish(
    engine: _native.Engine,
    state: State,
    *,
    version: int = 0,
    dtype: torch.dtype | None = None,
    copy: bool = False,
) -> Published:
    """Opens this rank's part of a state dict, or of a module's, to `pull`. It is no collective.

    Tensors are served in place. Those that cannot be, those that `dtype` casts (the floating-point
    ones), and with `copy` all, are served from copies that each update renews.
    """
    return Published(engine, state, version, dtype, copy)
