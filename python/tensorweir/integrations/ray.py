"""A tensor transport for Ray Direct Transport.

After `install()`, the tensors that a method with `tensor_transport="tensorweir"` returns stay where
they are, and whoever needs them reads them from there.
"""

import json
import numbers
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import ray
import torch
from ray._private import worker
from ray.experimental import internal_kv
from ray.experimental.rdt import util
from ray.experimental.rdt.tensor_transport_manager import (
    CommunicatorMetadata,
    FetchRequest,
    TensorTransportManager,
    TensorTransportMetadata,
)

from .._native import Engine, Handle, Read, Region, Transfer
from ..torch._memory import empty
from ..torch._storage import has_memory, identity, is_freed, is_plain, resized_by_fsdp

__all__ = ["engine", "install"]

_NAME = "TENSORWEIR"
_PATHS = {"cuda-ipc", "shm", "rdma", "tcp"}


@dataclass(kw_only=True)
class _Metadata(TensorTransportMetadata):
    handle: Handle
    slots: list[int]
    """For each tensor, which of the handle's it is. Tied tensors have the same."""
    devices: list[str]
    """Only their types: a receiver takes its own current GPU."""
    require_grad: list[bool]


@dataclass
class _Fetch(FetchRequest):
    transfer: Transfer
    require_grad: list[bool] = field(default_factory=list)

    def __del__(self) -> None:
        """Ray drops the rest of a `get` when one object fails, and its buffers may be reused."""
        self.transfer.cancel()


class _Transport(TensorTransportManager):
    """One for each process, which Ray calls from several threads."""

    options: ClassVar[dict[str, Any]] = {}

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._engines: dict[str, Engine] = {}
        self._offers: dict[str, tuple[Region, _Metadata]] = {}
        self._receiving: dict[Transfer, str] = {}

    def engine(self) -> Engine:
        # A driver may leave one cluster and join another.
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        with self._lock:
            if host not in self._engines:
                options = self.options or _job_options()
                is_listening = {"tcp", "rdma"} & {*options.get("transports", ["tcp"])}
                self._engines[host] = Engine(host=host if is_listening else None, **options)
            return self._engines[host]

    def tensor_transport_backend(self) -> str:
        return _NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> CommunicatorMetadata:
        return CommunicatorMetadata()

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> _Metadata:
        # A task that is retried offers its first result again.
        if (offer := self._offers.get(obj_id)) is not None:
            return offer[1]
        is_resized = resized_by_fsdp()
        slot_of: dict[Hashable, int] = {}
        served: list[torch.Tensor] = []
        slots = []
        for tensor in rdt_object:
            if not has_memory(tensor) or is_freed(tensor):
                raise ValueError(
                    "Tensorweir cannot send a sparse, nested or quantized tensor, or one that was "
                    "freed"
                )
            slots.append(slot_of.setdefault(identity(tensor), len(served)))
            if slots[-1] == len(served):
                source = tensor.detach()
                if is_resized(tensor) or not is_plain(tensor):
                    source = _allocate(source.shape, source.dtype, source.device).copy_(source)
                served.append(source)
        region = self.engine().register(served, name=f"ray object {obj_id}")
        metadata = _Metadata(
            tensor_meta=[(tensor.shape, tensor.dtype) for tensor in rdt_object],
            tensor_device="cuda" if any(tensor.is_cuda for tensor in served) else "cpu",
            handle=region.handle,
            slots=slots,
            devices=[tensor.device.type for tensor in rdt_object],
            require_grad=[tensor.requires_grad for tensor in rdt_object],
        )
        self._offers[obj_id] = region, metadata
        return metadata

    def garbage_collect(
        self, obj_id: str, tensor_transport_meta: TensorTransportMetadata, tensors: list[Any]
    ) -> None:
        if (offer := self._offers.pop(obj_id, None)) is not None:
            offer[0].close()

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> _Fetch:
        meta = tensor_transport_metadata
        assert isinstance(meta, _Metadata)
        if target_buffers is not None:
            pairs = zip(meta.slots, target_buffers, strict=True)
            distinct = {(slot, identity(buffer)): buffer for slot, buffer in pairs}
            reads = [Read(meta.handle[slot], buffer) for (slot, _), buffer in distinct.items()]
            return _Fetch(obj_id, target_buffers, self.engine().submit(reads))
        places = zip(meta.slots, meta.tensor_meta, meta.devices, strict=True)
        forms = {slot: (shape, dtype, device) for slot, (shape, dtype), device in places}
        local = [_allocate(*form) for form in forms.values()]
        # Ray tells tensors apart by their ids, so tied ones must be separate objects.
        tensors = [local[slot].detach() for slot in meta.slots]
        return _Fetch(obj_id, tensors, self.engine().read(meta.handle, local), meta.require_grad)

    def wait_fetch_complete(self, fetch_request: FetchRequest, timeout: float = -1) -> list[Any]:
        assert isinstance(fetch_request, _Fetch)
        fetch_request.transfer.wait(None if timeout < 0 else timeout)
        for tensor, flag in zip(fetch_request.tensors, fetch_request.require_grad, strict=False):
            tensor.requires_grad_(flag)
        return fetch_request.tensors

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        fetch = self.fetch_multiple_tensors(
            obj_id, tensor_transport_metadata, communicator_metadata, target_buffers
        )
        self._receiving[fetch.transfer] = obj_id
        try:
            return self.wait_fetch_complete(fetch)
        except Exception as error:
            # Ray keeps the error until a task asks for it, and its traceback would keep tensors.
            fetch.tensors = []
            raise error.with_traceback(None) from None
        finally:
            del self._receiving[fetch.transfer]

    def abort_transport(self, obj_id: str, communicator_metadata: CommunicatorMetadata) -> None:
        for transfer, its_id in self._receiving.copy().items():
            if its_id == obj_id:
                transfer.cancel()

    def send_multiple_tensors(
        self,
        tensors: list[Any],
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
    ) -> None:
        raise RuntimeError("Tensorweir is one-sided: the receiver reads, and nobody sends")


def _allocate(shape: Sequence[int], dtype: Any, device: torch.device | str) -> torch.Tensor:
    """On the CPU, pool memory: it is recycled, so its pages are not faulted in at each transfer."""
    if str(device) == "cpu":
        return empty(shape, dtype, name="ray objects")
    return torch.empty(shape, dtype=dtype, device=device)


def _job_key() -> str:
    return f"tensorweir options of job {ray.get_runtime_context().get_job_id()}"


def _job_options() -> dict[str, Any]:
    """The driver's. Ray sends an actor the transport only after its constructor, or never."""
    stored = internal_kv._internal_kv_get(_job_key()) if ray.is_initialized() else None
    return json.loads(stored) if stored else {}


def _checked_options(
    transports: Sequence[str] | None, nics: Sequence[str] | None, timeout: float | None
) -> dict[str, Any]:
    """Refuses here what would otherwise fail in every actor. Only those know their NICs."""
    for what, names in ("transports", transports), ("nics", nics):
        if isinstance(names, str):
            raise TypeError(f"{what} must be a list of names such as [{names!r}], not str")
    options: dict[str, Any] = {}
    if transports is not None:
        options["transports"] = [str(name).strip().lower() for name in transports]
        if not options["transports"] or not _PATHS.issuperset(options["transports"]):
            known = ", ".join(sorted(_PATHS))
            raise ValueError(f"transports must be some of {known}, not {options['transports']}")
    if nics is not None:
        options["nics"] = [str(name) for name in nics]
    if timeout is not None:
        if not isinstance(timeout, numbers.Real):
            raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
        if not float(timeout) > 0:
            raise ValueError(f"timeout must be more than zero, not {timeout}")
        options["timeout"] = float(timeout)
    return options


def install(
    *,
    transports: Sequence[str] | None = None,
    nics: Sequence[str] | None = None,
    timeout: float | None = None,
) -> None:
    """Makes `tensor_transport="tensorweir"` known to Ray. The options are those of every engine.

    Call it before defining the actors' classes, in the process that will create them.
    """
    options = _checked_options(transports, nics, timeout)
    if (known := util.transport_manager_info.get(_NAME)) is not None:
        installed = getattr(known.transport_manager_class, "options", None)
        if options and options != (installed or _job_options()):
            raise ValueError("Tensorweir is installed in Ray already, with other options")
        return
    # Ray sends the class to each actor: this one by value, with its options.
    transport = type("TensorweirTransport", (_Transport,), {"options": options})
    util.register_tensor_transport(_NAME, ["cpu", "cuda"], transport, torch.Tensor)

    def tell_job() -> None:
        if options and worker.global_worker.mode == worker.SCRIPT_MODE:
            internal_kv._internal_kv_put(_job_key(), json.dumps(options))

    worker._post_init_hooks.append(tell_job)
    tell_job()


def engine() -> Engine:
    """This process's engine, which listens on the address that Ray gives its node.

    It serves for `publish`, `pull` and any other transfer between actors.
    """
    install()
    transport = util.get_tensor_transport_manager(_NAME)
    assert isinstance(transport, _Transport)
    return transport.engine()
