"""A cache of torch tensors, on the CPU."""

import pytest
import torch

import tensorweir as tw


@pytest.fixture
def cache(tmp_path):
    with tw.Cache("64KiB", spill_dir=tmp_path) as cache:
        yield cache


def churn(cache):
    cache.put(bytes(cache.budget))


@pytest.mark.parametrize(
    "tensor",
    [
        torch.randn(30, 40).to(torch.bfloat16).t(),
        torch.randn(7).to(torch.float8_e4m3fn),
        torch.randn(5, dtype=torch.complex64).conj(),
        torch.randn(3, requires_grad=True),
        torch.tensor(True),
        torch.empty(2, 0, dtype=torch.uint16),
    ],
    ids=lambda tensor: str(tensor.dtype),
)
def test_a_torch_tensor_comes_back_as_one(cache, tensor):
    block = cache.put(tensor)
    churn(cache)
    for found in (cache.get(block), *cache.run([tw.Task(torch.clone, read=[block])])):
        assert (found.dtype, found.shape, found.tolist()) == (
            tensor.dtype,
            tensor.shape,
            tensor.tolist(),
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, "bfloat16"])
def test_a_view_that_escapes_keeps_its_block(cache, dtype):
    block = cache.zeros((4, 8), dtype)
    (row,) = cache.run([tw.Task(lambda x: x[1], write=[block])])
    row += 3
    assert cache.stats().pinned_bytes == 64
    del row
    churn(cache)
    assert cache.get(block).sum(1).tolist() == [0, 24, 0, 0]


def test_writing_a_tensor_that_was_given_for_reading_is_reported(cache):
    block = cache.zeros(4, torch.int32)
    with pytest.raises(ValueError, match="name it in `write`"):
        cache.run([tw.Task(lambda x: x.add_(1).numel(), read=[block])])
    churn(cache)
    assert cache.get(block).tolist() == [1] * 4


def test_every_such_write_is_kept_even_if_the_task_fails(cache):
    blocks = [cache.zeros(4, torch.int32) for _ in range(2)]

    def fail(x, y):
        x.add_(1), y.add_(1)
        raise KeyError

    with pytest.raises(KeyError):
        cache.run([tw.Task(fail, read=blocks)])
    churn(cache)
    assert [cache.get(it).tolist() for it in blocks] == [[1] * 4] * 2
