"""Descriptor lists, and making them from what programs have."""

import sys
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from ..._native import NixlDescs
from ._values import nixl_mem_t

__all__ = ["nixlRegDList", "nixlRemoteDList", "nixlXferDList"]

MEMORY_TYPES = {
    "DRAM": nixl_mem_t.DRAM_SEG,
    "VRAM": nixl_mem_t.VRAM_SEG,
    "FILE": nixl_mem_t.FILE_SEG,
    "BLOCK": nixl_mem_t.BLK_SEG,
    "OBJ": nixl_mem_t.OBJ_SEG,
    "cpu": nixl_mem_t.DRAM_SEG,
    "cuda": nixl_mem_t.VRAM_SEG,
}


class _List(NixlDescs):
    __slots__ = ()
    _FORM: ClassVar[int]

    def getType(self) -> nixl_mem_t:
        return nixl_mem_t(self._kind)

    def isEmpty(self) -> bool:
        return self.descCount() == 0

    def addDesc(self, desc: tuple[Any, ...]) -> None:
        self.append(desc)

    def print(self) -> None:
        print(self, *(self[index] for index in range(self.descCount())), sep="\n  ")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.getType().name}, {self.descCount()} descriptors)"

    def __reduce__(self) -> tuple[Any, ...]:
        return from_bytes, (self._to_bytes(),)


class nixlXferDList(_List):
    """(address, length, device) for each range to move."""

    __slots__ = ()
    _FORM = 0


class nixlRegDList(_List):
    """(address, length, device, bytes of the program's own) for each range to register."""

    __slots__ = ()
    _FORM = 1

    def trim(self) -> nixlXferDList:
        """The same ranges, to move."""
        return nixlXferDList(self._kind, self)


class nixlRemoteDList(_List):
    """(address, length, device, agent's name) for each range."""

    __slots__ = ()
    _FORM = 2


List = TypeVar("List", bound=_List)


def from_bytes(serialized: bytes) -> Any:
    plain = NixlDescs._from_bytes(serialized)
    return (nixlXferDList, nixlRegDList, nixlRemoteDList)[plain._form](plain._kind, plain)


class Unfit(TypeError):
    """Descriptors in no form that NIXL takes."""


def make(cls: type[List], descs: Any, mem_type: str | None) -> List:
    """A list of this class from tuples, an N x 3 array, a torch tensor or a list of tensors."""
    if isinstance(descs, list):
        if not descs:
            raise IndexError("the list of descriptors is empty")
        if not isinstance(descs[0], tuple):
            return _of_tensors(cls, descs)
        if len(descs[0]) != (width := 3 if cls is nixlXferDList else 4):
            raise Unfit(f"a {cls.__name__} takes tuples of {width}, not of {len(descs[0])}")
    elif isinstance(descs, NixlDescs):
        return expect(cls, descs)
    elif not isinstance(descs, np.ndarray):
        return make(cls, list(descs) if isinstance(descs, Sequence) else [descs], mem_type)
    elif descs.shape[1:] != (3,):
        raise Unfit(f"an array of descriptors must be N x 3, not {descs.shape}")
    if mem_type is None:
        raise Unfit('descriptors that are not tensors need a mem_type, such as "DRAM"')
    return cls(MEMORY_TYPES[mem_type], descs)


def expect(cls: type[List], descs: object) -> List:
    if not isinstance(descs, cls):
        raise Unfit(f"this call takes a {cls.__name__}, not {type(descs).__name__}")
    return descs


def _of_tensors(cls: type[List], tensors: Any) -> List:
    # Nothing is a tensor unless the program has imported torch.
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", ())
    if not all(isinstance(item, tensor_class) for item in tensors):
        raise Unfit("descriptors must be tuples, the rows of an array, or torch tensors")
    device = tensors[0].device
    if device.type not in ("cpu", "cuda") or any(it.device != device for it in tensors):
        raise Unfit("the tensors of one list must all be on the CPU, or on one GPU")
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise Unfit("tensors must be contiguous")
    rows = [(tensor.data_ptr(), tensor.nbytes, device.index or 0) for tensor in tensors]
    return cls(MEMORY_TYPES[device.type], np.array(rows, np.uint64))
