"""torch tensors: their dtypes, autograd, and the ways in which their memory can move."""

import numpy as np
import pytest
import torch

import tensorweir as tw
from harness import MAPPED, MIB, eventually, filled, held, here, noise, read


@pytest.fixture
def place(way):
    """Copies a tensor to this way's memory."""
    empty = tw.torch.empty if way == MAPPED else torch.empty
    return lambda tensor: empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def test_empty_and_zeros_make_tensors_on_pool_memory():
    tensor = tw.torch.empty((8, 4096), dtype=torch.bfloat16, device="cpu", name="activations")
    assert (tensor.shape, tensor.dtype) == ((8, 4096), torch.bfloat16)
    assert tensor.is_contiguous()
    view = tensor[3]
    del tensor
    assert held("activations") == 8 * 4096 * 2
    del view
    assert held("activations") == 0
    for shape in (), (0, 3), 5:
        torch.testing.assert_close(tw.torch.zeros(shape), torch.zeros(shape))
    with pytest.raises(TypeError, match="not a torch dtype"):
        tw.torch.empty(1, dtype="float7")
    with pytest.raises(ValueError, match="device meta"):
        tw.torch.empty(1, device="meta")


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"])
def test_a_dtype_keeps_its_name_and_its_bits(engine, caller, place, dtype):
    data = noise(4096).reshape(4, -1)
    tensor = place(torch.from_numpy(data).view(getattr(torch, dtype)))
    handle = engine.register(tensor).handle
    assert (handle.dtype, handle.shape) == (dtype, tensor.shape)

    local = tw.torch.zeros(handle.shape, handle.dtype)
    engine.read(handle, local).wait()
    assert np.array_equal(local.view(torch.uint8), data)
    engine.write(caller.share(np.zeros_like(data)), local).wait()
    assert np.array_equal(caller.contents(), data)
    with pytest.raises(ValueError, match=f"dtype .*{dtype}.*float16"):
        engine.read(handle, torch.empty(2048, dtype=torch.float16))


def test_a_contiguous_view_moves_only_its_own_elements(engine, owner):
    tensor = torch.zeros(3, 2)
    engine.read(owner.share(np.ones(2, "float32")), tensor[1]).wait()
    assert tensor.tolist() == [[0, 0], [1, 1], [0, 0]]


def test_indices_may_be_a_tensor(engine, owner):
    local, indices = torch.zeros(2, dtype=torch.float64), torch.tensor([3, 1], dtype=torch.int32)
    engine.read(owner.share(np.arange(4.0)), local, tw.Blocks(8, remote=indices)).wait()
    assert local.tolist() == [3, 1]


def test_parameters_and_inference_tensors_are_sources_and_destinations(engine, place):
    source = torch.nn.Parameter(place(torch.arange(4.0)))
    with torch.inference_mode():
        inference = torch.zeros(4)
    for destination in torch.nn.Parameter(torch.zeros(4)), inference:
        engine.read(engine.register(source).handle, destination).wait()
        assert destination.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("as_region", [False, True], ids=["tensor", "region"])
def test_autograd_notices_a_tensor_that_was_read_into(engine, owner, as_region):
    handle, weight = owner.share(np.ones(4, "float32")), torch.ones(4, requires_grad=True)
    local, loss = engine.register(weight) if as_region else weight, (weight * weight).sum()
    engine.write(handle, local).wait()
    loss.backward(retain_graph=True)
    engine.read(handle, local).wait()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def with_storage_of(nbytes):
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(nbytes)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(2, 2).T, "not contiguous"),
        (lambda: torch.ones(1).expand(4), "not contiguous"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "conjugated"),
        (lambda: torch.ones(1, dtype=torch.complex64).conj().imag, "negated"),
        (lambda: with_storage_of(0), "freed"),
        (lambda: with_storage_of(8), "shrunk"),
        (lambda: torch.ones(4, device="meta"), "device meta"),
        (lambda: torch.ones(4).to_sparse(), "sparse"),
    ],
)
def test_a_tensor_whose_bytes_are_not_its_values_is_refused(make, message):
    with tw.Engine() as engine:
        handle = engine.register(filled(16), writable=True).handle
        with pytest.raises(ValueError, match=message):
            engine.register(make())
        for start in engine.read, engine.write:
            with pytest.raises(ValueError, match=message):
                start(handle, make())


def test_a_registered_storage_cannot_be_resized(engine, place):
    tensor = place(torch.ones(MIB))
    handle = engine.register(tensor).handle
    for resize in lambda: tensor.untyped_storage().resize_(0), lambda: tensor.resize_(4 * MIB):
        with pytest.raises(RuntimeError, match="not resizable"):
            resize()
    assert (read(engine, handle) == 1).all()


@pytest.mark.parametrize(
    "move",
    [lambda tensor, new: tensor.set_(new), lambda tensor, new: setattr(tensor, "data", new)],
    ids=["set_", "data"],
)
def test_a_registered_tensor_that_moves_is_noticed_and_its_old_memory_kept(
    engine, owner, place, move
):
    tensor = place(torch.ones(4 * MIB))
    region = engine.register(tensor)
    move(tensor, torch.zeros(4 * MIB))
    successor = place(torch.zeros(4 * MIB))
    assert (read(engine, region.handle) == 1).all()
    with pytest.raises(ValueError, match="has moved"):
        region.grant()
    with pytest.raises(ValueError, match="has moved"):
        engine.read(owner.share(filled(16 * MIB, 1)), region)
    assert not successor.any()


def test_share_memory_on_a_registered_tensor_is_noticed(engine, place):
    tensor = place(torch.ones(4))
    region = engine.register(tensor)
    tensor.share_memory_()
    with pytest.raises(ValueError, match="has moved"):
        region.grant()


def test_a_transfer_holds_the_storage_that_its_tensor_has_let_go_of(engine, owner):
    handle = owner.share(filled(8 * MIB))
    tensor = tw.torch.empty(8 * MIB, torch.uint8, name="let go").fill_(1)
    owner.stop()
    transfer = engine.write(handle, tensor)
    tensor.set_()
    del tensor
    assert held("let go") == 8 * MIB
    owner.resume()
    transfer.wait()
    assert owner.contents().all()
    eventually(lambda: held("let go") == 0)


@pytest.mark.parametrize("verb", ["read", "write"])
def test_a_storage_cannot_be_resized_until_its_last_transfer_is_over(engine, owner, spawn, verb):
    other = spawn().open_engine(MAPPED)
    handles = owner.share(filled(MIB, 1)), other.share(filled(MIB, 1))
    tensor = torch.ones(2, MIB, dtype=torch.uint8)
    owner.stop()
    other.stop()
    transfers = [getattr(engine, verb)(*pair) for pair in zip(handles, tensor, strict=True)]
    for stopped, transfer in zip((owner, other), transfers, strict=True):
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(0)
        stopped.resume()
        transfer.wait()
    assert tensor.all()
    tensor.untyped_storage().resize_(0)


def test_a_peer_never_writes_to_memory_that_share_memory_has_let_go_of(engine, caller, place):
    tensor = place(torch.zeros(8 * MIB, dtype=torch.uint8))
    handle = engine.register(tensor, writable=True).handle
    tensor.share_memory_()
    successor = place(torch.zeros(8 * MIB, dtype=torch.uint8))
    caller(lambda: here.engine.write(handle, filled(8 * MIB, 1)).wait())
    assert not successor.any()
    assert not tensor.any()


def test_a_batch_borrows_nothing_until_its_generator_has_finished(engine, owner):
    handle, tensor = owner.share(filled(MIB)), torch.ones(MIB, dtype=torch.uint8)

    def operations():
        yield tw.Write(handle, tensor)
        tensor.untyped_storage().resize_(0)

    with pytest.raises(ValueError, match="freed"):
        engine.submit(operations())
    assert not owner.contents().any()
