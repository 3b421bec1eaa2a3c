"""Running models within a budget, on the CPU."""

import copy
import ctypes
import io
import re
import threading

import pytest
import torch
from torch import nn

import tensorweir as tw
from offload_cases import LAYER_BYTES, MODES, WIDTH, OnAnyDevice, Recurrent, Stack, weight_bytes


class TestOnTheCpu(OnAnyDevice):
    @pytest.mark.parametrize("mode", MODES)
    def test_a_recurrent_model_is_right(self, mode):
        model = nn.Sequential(*(Recurrent(WIDTH, WIDTH) for _ in range(4)))
        resident, offloaded, _ = self.pair(model)
        x = torch.randn(5, 3, WIDTH)
        with offloaded, mode():
            assert torch.equal(model(x), resident(x))
        assert torch.equal(model(x), resident(x))

    @pytest.mark.parametrize("mode", MODES)
    def test_autocast_is_right(self, mode):
        model = Stack()
        resident, offloaded, _ = self.pair(model)
        x = torch.randn(2, 3, WIDTH)
        with offloaded, mode(), torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(model(x), resident(x))
            assert offloaded.stats().pinned_bytes == 0

    def test_threads_share_a_model_in_the_smallest_budget(self):
        model = Stack().requires_grad_(False)
        resident, x, results = copy.deepcopy(model), torch.randn(4, WIDTH), []
        with tw.torch.offload(model, LAYER_BYTES):
            threads = [
                threading.Thread(target=lambda: results.extend(model(x) for _ in range(10)))
                for _ in range(3)
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        assert [torch.equal(result, resident(x)) for result in results] == [True] * 30

    @pytest.mark.parametrize("mode", MODES)
    def test_an_error_that_is_kept_holds_no_pin(self, mode):
        model, x = Stack(), torch.randn(4, WIDTH)
        expected = model(x)
        with tw.torch.offload(model, LAYER_BYTES) as offloaded, mode():
            with pytest.raises(RuntimeError, match="shapes") as kept:
                model(x[:, 1:])
            assert offloaded.stats().pinned_bytes == 0, kept
            assert torch.equal(model(x), expected)

    def test_weights_can_be_copied_saved_and_loaded(self):
        model, other, x = Stack(), Stack(), torch.randn(4, WIDTH)
        resident, offloaded, _ = self.pair(model, 0.2)
        with offloaded:
            saved = io.BytesIO()
            torch.save(model.state_dict(), saved)
            saved.seek(0)
            torch.testing.assert_close(torch.load(saved), resident.state_dict(), rtol=0, atol=0)
            twin = copy.deepcopy(model)
            assert model.layers[0].weight.tolist() == resident.layers[0].weight.tolist()
            model.load_state_dict(other.state_dict())
            for each in (model, other):
                each.layers[1].weight.data *= 2
                each.layers[2].weight.data = torch.ones(WIDTH, WIDTH)
            assert torch.equal(model.to("cpu")(x), other(x))
            address = model.layers[2].weight.data_ptr()
            assert address not in {model.layers[index].weight.data_ptr() for index in (0, 1)}
            assert ctypes.c_float.from_address(address).value == 1
        assert torch.equal(twin(x), resident(x))

    def test_experts_are_right_when_all_are_used_or_changed_at_once(self):
        model, x = nn.Module(), torch.randn(8, 3, WIDTH)
        model.experts = nn.Parameter(torch.randn(8, WIDTH, WIDTH))
        resident, offloaded, _ = self.pair(model, 0.3)
        with offloaded, torch.no_grad():
            for each in (model, resident):
                each.experts.mul_(2)[1:4, 5].zero_()
            assert torch.equal(x @ model.experts, x @ resident.experts)
            chosen = torch.tensor([[7, -1], [0, 2]])
            assert torch.equal(model.experts[chosen], resident.experts[chosen])

    def test_an_operator_may_take_more_weights_than_fit(self):
        model = Stack()
        resident, offloaded, _ = self.pair(model, 0.2)
        with offloaded:
            joined = [torch.cat([it.weight for it in each.layers]) for each in (model, resident)]
        assert torch.equal(*joined)


def held_bytes():
    return sum(row.holders.get("offload", 0) for row in tw.usage())


def test_close_undoes_it():
    model, x = Stack(), torch.randn(4, WIDTH)
    model.layers[1].weight = model.layers[0].weight
    model.layers[5].requires_grad_(False)
    before, expected = list(model.parameters()), model(x).detach()
    offloaded = tw.torch.offload(model, "40 kb")
    assert 0 < held_bytes() <= 40_000
    with pytest.raises(ValueError, match="offloaded already"):
        tw.torch.offload(model, "1MiB")
    with pytest.raises(RuntimeError):
        model(torch.randn(4, WIDTH + 1))
    offloaded.close()
    offloaded.close()
    assert list(map(id, model.parameters())) == list(map(id, before))
    assert {type(it) for it in model.parameters()} == {nn.Parameter}
    assert [it.bias.requires_grad for it in model.layers[4:6]] == [True, False]
    assert not any("forward" in vars(module) for module in model.modules())
    assert torch.equal(model(x), expected)


def test_weights_that_share_their_data_are_one_block():
    model, x = Stack(), torch.randn(4, WIDTH)
    model.layers[7].weight.data = model.layers[2].weight.data.t()
    expected = model(x)
    with tw.torch.offload(model, "40 kb"), torch.no_grad():
        assert torch.equal(model(x), expected)
        model.layers[2].weight[0] = 5
        assert model.layers[7].weight[:, 0].tolist() == [5] * WIDTH
    assert model.layers[7].weight.data_ptr() == model.layers[2].weight.data_ptr()


def test_close_gives_the_memory_back():
    with tw.torch.offload(model := Stack(), "40 kb"):
        model(torch.randn(4, WIDTH)).sum().backward()
    assert held_bytes() == 0


def test_a_small_budget_is_refused_at_the_start_with_one_that_would_do():
    model = nn.Sequential(Stack(), nn.Linear(WIDTH, 1000))
    with pytest.raises(tw.ResourceError, match="'1' at once") as refusal:
        tw.torch.offload(model, 1000)
    least = int(re.search(r"would do is (\d+) bytes", str(refusal.value))[1])
    with pytest.raises(tw.ResourceError):
        tw.torch.offload(model, least - 1)
    x = torch.randn(2, WIDTH)
    expected = model(x)
    with tw.torch.offload(model, least) as offloaded:
        assert torch.equal(model(x), expected)
        assert offloaded.stats().peak_bytes <= least


def on_meta(make):
    with torch.device("meta"):
        return make()


def with_parameter(tensor):
    model = Stack()
    model.odd = nn.Parameter(tensor)
    return model


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: on_meta(Stack), "'layers.0.weight' is on the meta device.*give a checkpoint"),
        (lambda: nn.Sequential(nn.LazyLinear(3)), "'0.weight': it is not initialized"),
        (lambda: with_parameter(torch.eye(3).to_sparse()), "'odd': it is sparse"),
        (lambda: with_parameter(torch.eye(3).as_subclass(Subclass)), "'odd': it is a Subclass"),
        (lambda: nn.DataParallel(Stack()), "the model: it is replicated"),
    ],
)
def test_what_cannot_be_offloaded_is_refused_with_nothing_changed(make, message):
    model = make()
    before = [type(it) for it in model.parameters()]
    with pytest.raises(ValueError, match=message):
        tw.torch.offload(model, "1MiB")
    assert [type(it) for it in model.parameters()] == before


def test_a_model_that_fits_moves_nothing():
    model = Stack()
    with tw.torch.offload(model, weight_bytes(model)) as offloaded:
        model(torch.randn(2, WIDTH))
        stats = offloaded.stats()
    assert (stats.bytes_in, stats.bytes_out, stats.misses) == (0, 0, 0)
