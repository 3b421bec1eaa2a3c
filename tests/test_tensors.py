"""What counts as a tensor, and how long its memory lives."""

import array
import mmap
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorweir as tw
from harness import KIB, MIB, eventually, filled, held, here, noise, read


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class OldDLPack:
    def __init__(self, tensor):
        self.__dlpack__ = lambda stream=None: tensor.__dlpack__()


def test_buffers_are_plain_bytes_that_match_any_dtype(engine, owner):
    data = np.arange(KIB, dtype="float32")
    for buffer in bytearray(4 * KIB), mmap.mmap(-1, 4 * KIB), memoryview(bytearray(4 * KIB)):
        engine.read(owner.share(data), buffer).wait()
        assert bytes(buffer) == data.tobytes()
        engine.write(owner.share(np.zeros_like(data)), buffer).wait()
        assert_array_equal(owner.contents(), data)
        with engine.register(buffer) as region:
            assert read(engine, region.handle).tobytes() == data.tobytes()


def test_a_typed_buffer_keeps_its_dtype(engine):
    handle = engine.register(array.array("i", [1, 2, 3])).handle
    assert_array_equal(read(engine, handle), np.array([1, 2, 3], "int32"), strict=True)


def test_any_numpy_dtype_without_objects_moves(engine, owner):
    for dtype in ["bool", "float16", "complex128", "datetime64[s]", "U3", "i1,f8"]:
        data = np.arange(6).astype(dtype)
        local = np.zeros_like(data)
        engine.read(owner.share(data), local).wait()
        assert_array_equal(local, data)


def test_read_only_memory_can_be_a_source(engine, owner, tmp_path):
    data, path = noise(MIB), tmp_path / "weights"
    data.tofile(path)
    for source in data.tobytes(), np.memmap(path, mode="r"):
        engine.write(owner.share(filled(MIB)), source).wait()
        assert np.array_equal(owner.contents(), data)
        assert np.array_equal(read(engine, engine.register(source).handle), data)


@pytest.mark.parametrize("wrap", [OnlyDLPack, OldDLPack])
def test_an_object_with_only_dlpack_is_a_tensor(engine, owner, way, wrap):
    data = np.arange(12, dtype="int16").reshape(3, 4)
    local = way.place(np.zeros_like(data))
    engine.read(owner.share(data), wrap(local)).wait()
    assert_array_equal(local, data)
    with pytest.raises(ValueError, match="not contiguous"):
        engine.register(wrap(local.T))

    region, alive = engine.register(wrap(local)), weakref.ref(local)
    del local
    assert_array_equal(read(engine, region.handle), data, strict=True)
    assert alive() is not None
    region.close()
    eventually(lambda: alive() is None)


def test_registered_memory_cannot_be_resized_or_unmapped_until_the_region_closes(engine):
    growing, mapped, numbers = bytearray(8), mmap.mmap(-1, 8), np.zeros(8)
    with engine.register([growing, mapped, numbers]):
        with pytest.raises(BufferError):
            growing.extend(bytes(MIB))
        with pytest.raises(BufferError):
            mapped.close()
        with pytest.raises(ValueError, match="cannot resize"):
            numbers.resize(MIB)
    growing.extend(bytes(MIB))
    mapped.close()


@pytest.mark.parametrize("verb", ["read", "write"])
def test_a_tensor_dropped_in_mid_transfer_lives_until_the_transfer_ends(engine, owner, verb):
    handle, local = owner.share(filled(8 * MIB, 1)), tw.empty(8 * MIB, "uint8", name="dropped")
    local[:] = 2
    owner.stop()
    transfer = getattr(engine, verb)(handle, local)
    del local
    assert held("dropped") == 8 * MIB
    successor = tw.zeros(8 * MIB, "uint8")
    owner.resume()
    transfer.wait()
    assert not successor.any()
    assert (owner.contents() == (2 if verb == "write" else 1)).all()
    eventually(lambda: held("dropped") == 0)


def test_a_region_holds_its_tensor_until_it_closes(engine, owner):
    def drop():
        here.alive = weakref.ref(here.tensor)
        del here.tensor
        here.successor = here.way.place(filled(8 * MIB, 2))

    handle = owner.share(filled(8 * MIB, 1))
    owner(drop)
    assert (read(engine, handle) == 1).all()
    owner(lambda: here.region.close())
    eventually(lambda: owner(lambda: here.alive() is None))


def test_an_old_handle_does_not_reach_a_new_tensor_at_the_same_address(engine, owner):
    def replace():
        here.region.close()
        here.tensor[:] = 2
        return here.engine.register(here.tensor[:], writable=True).handle

    old = owner.share(filled(MIB, 1))
    assert (read(engine, old) == 1).all()
    new = owner(replace)
    assert (read(engine, new) == 2).all()
    for start in engine.read, engine.write:
        local = filled(MIB, 3)
        with pytest.raises(tw.AccessError, match="closed"):
            start(old, local).wait()
        assert (local == 3).all()
    assert (owner.contents() == 2).all()


def test_an_own_handle_whose_address_is_reused_is_called_closed(engine, way):
    memory = way.place(filled(KIB))
    with engine.register(memory) as region:
        stale = region.handle
    with pytest.raises(tw.AccessError, match="closed"):
        engine.read(stale, memory[:]).wait()


def test_tensors_that_reuse_freed_addresses_move_their_own_bytes(engine, owner):
    def replace(value):
        here.region.close()
        del here.tensor
        tw.trim()
        here.tensor = here.way.place(filled(4 * MIB, value))
        here.region = here.engine.register(here.tensor)
        return here.region.handle, here.tensor.ctypes.data

    owner.share(filled(4 * MIB))
    addresses = set()
    for value in range(1, 31):
        handle, address = owner(replace, value)
        assert (read(engine, handle) == value).all()
        addresses.add(address)
    assert len(addresses) < 30
