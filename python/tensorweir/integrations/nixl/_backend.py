"""The one back end, which answers to the name UCX, and the address that it listens on."""

import os
from collections.abc import Mapping
from typing import Any, NoReturn

from ..._native import NixlAgent
from ._errors import nixlBackendError, nixlNotFoundError, nixlNotSupportedError

NAME = "UCX"
MEMORY_TYPES = ("DRAM_SEG", "VRAM_SEG")
PARAMETERS = ("host", "transports", "nics", "timeout")
STORAGE = {"AZURE_BLOB", "GDS", "GDS_MT", "GUSLI", "HF3FS", "INFINIA", "OBJ", "POSIX"}
# Ours, then those by which vLLM and SGLang are told where their peers will find them.
HOST_VARIABLES = ("TENSORWEIR_HOST", "VLLM_NIXL_SIDE_CHANNEL_HOST", "SGLANG_HOST_IP")

defaults: dict[str, Any] = {}
"""The options that `install` was given."""


def refuse(backend: str) -> NoReturn:
    if backend in STORAGE:
        raise nixlNotSupportedError(
            f"{backend} is a storage back end, and Tensorweir moves only DRAM and VRAM; "
            f"use NIXL itself for storage"
        )
    raise nixlNotFoundError(f"there is no back end {backend!r}; {NAME!r} stands for every path")


def start(name: str, parameters: Mapping[str, str]) -> tuple[NixlAgent, str | None]:
    """The agent's engine, and its host. Parameters that are meant for UCX itself are ignored."""
    given: dict[str, Any] = {key: parameters[key] for key in PARAMETERS if parameters.get(key)}
    for key in given.keys() & {"transports", "nics"}:
        given[key] = given[key].split(",")
    host, transports, nics, timeout = map((defaults | given).get, PARAMETERS)
    secret = os.environb.get(b"TENSORWEIR_SECRET", b"")
    source = next(filter(os.environ.get, HOST_VARIABLES), None) if host is None else None
    if host is None and (transports is None or {"tcp", "rdma"} & set(transports)):
        # Only a job that spans hosts has a use for a secret.
        host = os.environ[source] if source else "0.0.0.0" if secret else None
    try:
        seconds = None if timeout is None else float(timeout)
        return NixlAgent(name, secret, host, transports, nics, seconds), host
    except Exception as error:
        if source:
            error.add_note(f"The host is from {source}.")
        raise


class Absent:
    """Stands for the engine of an agent that has no back end yet."""

    def __getattr__(self, name: str) -> Any:
        if name == "knows":
            return lambda *_: False
        error = nixlNotFoundError if name in ("register", "deregister") else nixlBackendError
        if name.startswith("_"):
            raise AttributeError(name)
        raise error(f"the agent has no back end; call create_backend({NAME!r})")
