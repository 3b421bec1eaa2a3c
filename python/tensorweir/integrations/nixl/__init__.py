"""NIXL's Python agent API on Tensorweir. After `install()`, `import nixl` gives this package.

Both ends of a transfer must use it. To have a whole job and its subprocesses do so unchanged, start
it as `python -m tensorweir.integrations.nixl COMMAND...`.
"""

import sys
from collections.abc import Sequence

from . import _api, _backend, _bindings, _utils, logging
from ._api import *  # noqa: F403
from ._bindings import *  # noqa: F403
from ._utils import *  # noqa: F403
from .logging import *  # noqa: F403


def install(
    *,
    host: str | None = None,
    transports: Sequence[str] | None = None,
    nics: Sequence[str] | None = None,
    timeout: float | None = None,
) -> None:
    """Makes `import nixl` resolve to this package, in this process.

    The options are those of `tensorweir.Engine`, for the agents that are made from now on.
    """
    package = sys.modules[__name__]
    if sys.modules.get("nixl") not in (None, package):
        raise RuntimeError("NIXL itself has been imported already; call install() before that")
    given = {"host": host, "transports": transports, "nics": nics, "timeout": timeout}
    _backend.defaults.update({key: value for key, value in given.items() if value is not None})
    sys.modules["nixl"] = package
    for module in _api, _bindings, _utils, logging:
        sys.modules[module.__name__.replace(__name__, "nixl")] = module
