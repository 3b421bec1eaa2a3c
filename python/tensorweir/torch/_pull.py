"""A worker's side of weight sync."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Generator, Hashable, Iterable
from typing import Any

import torch

from .. import _native
from .._errors import Error
from ._memory import empty
from ._state import Part, State, natural, parts
from ._storage import identity, is_freed, is_plain


class _Staging:
    """Contiguous stand-ins for tensors that are not, which are filled when a pull has succeeded."""

    def __init__(self) -> None:
        self.pairs: dict[Hashable, tuple[str, torch.Tensor, torch.Tensor]] = {}
        self.is_attended = False
        """Once the caller has waited or cancelled, only its own calls may write the target."""
        self._lock = threading.Lock()

    def stand_in(self, part: Part) -> Part:
        name, tensor, _ = part
        if is_plain(tensor):
            return part
        if is_freed(tensor):
            raise ValueError(f"{name!r}: the tensor's storage has been freed")
        if any(n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
            raise ValueError(f"{name!r}: an expanded tensor cannot be written")
        if (key := identity(tensor)) not in self.pairs:
            if tensor.is_cpu:
                staged = empty(tensor.shape, tensor.dtype, name="pulled weights")
            else:
                staged = tensor.new_empty(tensor.shape)
            self.pairs[key] = name, tensor, staged
        return part._replace(tensor=self.pairs[key][2])

    def settle(self, pull: _native.Pull) -> None:
        """For a pull that is over."""
        with self._lock, torch.inference_mode():
            pairs = self.pairs.values() if pull.version is not None else ()
            for name, tensor, staged in pairs:
                if is_freed(tensor):
                    raise ValueError(
                        f"the storage of {name!r} was freed during the pull; the target is partly "
                        "overwritten, and must be pulled again before it is used"
                    )
                tensor.copy_(staged)
            for device in {tensor.device for _, tensor, _ in pairs if tensor.is_cuda}:
                torch.cuda.current_stream(device).synchronize()
            self.pairs.clear()

    def settle_unattended(self, pull: _native.Pull) -> None:
        def settle() -> None:
            with contextlib.suppress(Error):
                pull.wait(None)
            self.settle(pull)

        if self.pairs and not self.is_attended:
            threading.Thread(target=settle, name="tw-settle", daemon=True).start()


class Pull:
    """A pull that has started. It is waited for or awaited, and runs on if it is dropped."""

    def __init__(self, native: _native.Pull, staging: _Staging) -> None:
        self._native, self._staging = native, staging
        if staging.pairs:
            weakref.finalize(self, staging.settle_unattended, native).atexit = False

    def wait(self, timeout: float | None = None) -> int:
        """Returns the version that the whole target has, or raises. A timeout or Ctrl-C cancels."""
        self._staging.is_attended = True
        try:
            return self._native.wait(timeout)
        finally:
            # However this raises, the caller may then reuse its memory.
            self.cancel()

    def done(self) -> bool:
        """Whether it is over, well or badly; `wait` then tells which."""
        if is_done := self._native.done():
            self._staging.is_attended = True
            self._staging.settle(self._native)
        return is_done

    def cancel(self) -> None:
        """Stops it, and returns once it no longer touches the target."""
        self._staging.is_attended = True
        self._native.cancel()
        self._staging.settle(self._native)

    def __await__(self) -> Generator[Any, None, int]:
        from .._asyncio import finish

        return finish(self).__await__()

    def _poll(self, bell: _native.Bell, token: int) -> bool:
        return self._native.poll(bell, token)

    @property
    def partly_overwritten(self) -> bool:
        """Whether it has begun to write the target, and has not succeeded."""
        is_unsettled = self._native.version is not None and bool(self._staging.pairs)
        return self._native.partly_overwritten or is_unsettled

    @property
    def paths(self) -> list[str]:
        """Every path that the weights have taken."""
        return self._native.paths

    @property
    def path(self) -> str | None:
        """The slowest of them."""
        return paths[-1] if (paths := self.paths) else None

    @property
    def nbytes(self) -> int:
        return self._native.nbytes

    def __repr__(self) -> str:
        return repr(self._native)


@functools.lru_cache(maxsize=8)
def _puller(*manifests: _native.Manifest) -> _native.Puller:
    """Keeps a plan from step to step. It holds no tensor."""
    return _native.Puller(manifests)


def pull(
    engine: _native.Engine,
    manifests: _native.Manifest | Iterable[_native.Manifest],
    state: State,
    *,
    min_version: int = 0,
    timeout: float | None = None,
) -> Pull:
    """Starts to fill this rank's part of a state dict, or of a module's, in place.

    `manifests` are those of all the trainer's ranks. While they are updating, disagree or are below
    `min_version`, the pull waits, and it starts again if an update overtakes it. It gives up after
    `timeout` seconds of that; by default, the engine's.
    """
    given = list(manifests) if isinstance(manifests, Iterable) else [manifests]
    if not all(isinstance(manifest, _native.Manifest) for manifest in given):
        raise TypeError("manifests must be a Published's manifest, or a list of them")
    staging = _Staging()
    target = [staging.stand_in(part) for part in parts(state)]
    native = _puller(*given).pull(engine, target, natural("min_version", min_version), timeout)
    return Pull(native, staging)
