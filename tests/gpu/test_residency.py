"""The cache and offloaded models on a GPU."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch

import tensorweir as tw
from offload_cases import WIDTH, OnAnyDevice, Stack, weight_bytes

MIB = 1 << 20
COUNT = MIB // 4
SLOW_CYCLES = 20_000_000
"""About 10 ms, which is hundreds of times a block's copy."""


class TestOnTheGpu(OnAnyDevice):
    device = "cuda"

    @pytest.mark.parametrize("direct_io", [False, True])
    def test_a_short_host_budget_streams_from_the_checkpoint(self, tmp_path, direct_io):
        resident = Stack(64)
        safetensors.torch.save_file(resident.state_dict(), tmp_path / "model.safetensors")
        with torch.device("meta"):
            model = Stack(64)
        quarter, x = weight_bytes(resident) // 4, torch.randn(4, WIDTH, device="cuda")
        options = {"checkpoint": tmp_path, "host_budget": quarter, "direct_io": direct_io}
        with tw.torch.offload(model, quarter, "cuda", **options) as offloaded, torch.no_grad():
            for _ in range(5):
                assert torch.equal(model(x), resident.cuda()(x))
            host = offloaded.stats().host
        assert host.peak_bytes <= quarter
        assert host.bytes_in > 4 * quarter
        assert host.bytes_out == 0

    def test_a_model_is_right_behind_slow_kernels_on_two_streams(self):
        model = Stack().requires_grad_(False)
        resident, x = copy.deepcopy(model).cuda(), torch.randn(4, WIDTH, device="cuda")
        expected, results = resident(x), []
        torch.cuda.synchronize()
        with tw.torch.offload(model, weight_bytes(model) // 4, "cuda"):
            for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 3:
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(SLOW_CYCLES)
                    results.append(model(x))
            torch.cuda.synchronize()
        assert all(torch.equal(result, expected) for result in results)


@pytest.fixture(params=[None, "6MiB"], ids=["over_host", "over_files"])
def cache(request, tmp_path):
    with tw.Cache("4MiB", "cuda", tmp_path, host_budget=request.param) as cache:
        yield cache


def numbered(cache, count=16):
    return [cache.put(np.full(COUNT, index, np.float32)) for index in range(count)]


def test_kernels_sweep_in_place_over_more_than_fits(cache):
    blocks = [*numbered(cache), cache.zeros(COUNT, "float32")]
    cache.run(tw.Task(lambda x: x.add_(2).numel(), write=[it]) for it in blocks * 3)
    for index, block in zip([*range(16), 0], blocks, strict=True):
        assert torch.equal(cache.get(block), torch.full((COUNT,), index + 6.0, device="cuda"))
    stats = cache.stats()
    assert stats.peak_bytes <= 4 * MIB
    assert stats.bytes_out >= 12 * MIB


@pytest.mark.parametrize("where", ["around the run", "inside the task"])
def test_no_block_is_reused_under_a_slow_kernel_on_a_side_stream(cache, where):
    blocks, side = numbered(cache), torch.cuda.Stream()

    def slow(source, target):
        with torch.cuda.stream(side if where == "inside the task" else None):
            torch.cuda._sleep(SLOW_CYCLES)
            target.add_(source)

    def churn():
        return cache.run(tw.Task(torch.max, read=[it]) for it in blocks[2:])

    for _ in range(3):
        with torch.cuda.stream(side if where == "around the run" else None):
            cache.run([tw.Task(slow, read=[blocks[1]], write=[blocks[0]])])
        assert [it.item() for it in churn()] == list(range(2, 16))
    assert cache.get(blocks[0]).unique().tolist() == [3]


@pytest.mark.parametrize("escapes", [False, True])
def test_tasks_on_different_streams_stay_in_order(cache, escapes):
    block, streams = cache.zeros(COUNT, torch.float32), [torch.cuda.Stream() for _ in range(3)]

    def step(x, cycles):
        torch.cuda._sleep(cycles)
        x.mul_(2).add_(cycles // SLOW_CYCLES)
        return x if escapes else None

    results = []
    for stream, slowness in zip(streams, (3, 2, 1), strict=True):
        with torch.cuda.stream(stream):
            results += cache.run([tw.Task(step, write=[block], args=(slowness * SLOW_CYCLES,))])
    assert cache.get(block).unique().tolist() == [(3 * 2 + 2) * 2 + 1]


def test_put_waits_for_a_tensor_that_is_still_being_computed(cache):
    with torch.cuda.stream(torch.cuda.Stream()):
        source = torch.zeros(COUNT, dtype=torch.bfloat16, device="cuda")
        torch.cuda._sleep(SLOW_CYCLES)
        block = cache.put(source.add_(5))
        source.zero_()
    numbered(cache)
    assert cache.get(block).float().unique().tolist() == [5]


def test_kernels_get_a_block_that_pins_leave_no_range_for(cache):
    blocks = numbered(cache, 4)
    kept = cache.run(tw.Task(lambda x: x, read=[it]) for it in blocks)
    kept = sorted(kept, key=torch.Tensor.data_ptr)[::2]
    values, large = [it.max().item() for it in kept], cache.zeros(2 * COUNT, "float32")
    cache.run([tw.Task(lambda x: x.fill_(9).numel(), write=[large])])
    numbered(cache, 4)
    assert cache.get(large).unique().tolist() == [9]
    assert [it.unique().item() for it in kept] == values


def test_running_out_of_memory_is_a_typed_error_and_closing_frees_all():
    with pytest.raises(tw.ResourceError, match="device_bytes"):
        tw.Cache("4TiB", "cuda")
    with tw.Cache("4MiB", "cuda", name="counted") as cache:
        blocks = numbered(cache)
        held = {row.resource: row.holders.get("counted", 0) for row in tw.usage()}
        assert held["device_bytes"] == 4 * MIB
    assert not any("counted" in row.holders for row in tw.usage())
    assert len(blocks) == 16
