"""The program that drives NIXL, on Tensorweir's layer."""

from typing import Any

from tensorweir.integrations.nixl import install

install()

from contenders.nixl import Nixl  # noqa: E402
from contenders.tensorweir import Tensorweir  # noqa: E402


class Layer(Nixl, Tensorweir):
    """Its calls are NIXL's. Its tensors and the check of its path are Tensorweir's."""

    def start(self) -> Any:
        install(transports=["tcp"] if self.setting == "tcp" else None)
        return super().start()
