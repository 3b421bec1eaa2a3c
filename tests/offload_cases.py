"""Models, and the checks of offloading that hold on every device."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

import tensorweir as tw
from tensorweir.integrations.transformers import load

WIDTH = 64
LAYER_BYTES = WIDTH * (WIDTH + 1) * 4
MODES = [torch.no_grad, torch.inference_mode, torch.enable_grad]


class Stack(nn.Module):
    def __init__(self, layers=12):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(layers))

    def forward(self, x, order=None):
        for index in order or range(len(self.layers)):
            x = x + self.layers[index](x).tanh()
        return x


class Borrower(nn.Module):
    """Uses its children's weights without calling them."""

    def __init__(self):
        super().__init__()
        self.embed, self.stack = nn.Embedding(WIDTH, WIDTH), Stack()
        self.places = nn.Parameter(torch.randn(1, 16, WIDTH))

    def forward(self, x):
        first, last = self.stack.layers[0], self.stack.layers[-1]
        kept = self.places[:, : x.shape[1]].expand_as(x), last.weight.t()[::2]
        x = self.stack(x + first.weight.sum(0)) + kept[0]
        return nn.functional.linear(x[..., ::2] @ kept[1], self.embed.weight, first.bias)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def convolutions():
    layers = [
        part
        for _ in range(6)
        for part in (nn.Conv2d(8, 8, 5, padding=2), nn.BatchNorm2d(8), nn.ReLU())
    ]
    return nn.Sequential(nn.Unflatten(2, (8, 8)), *layers).to(memory_format=torch.channels_last)


def encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 128, batch_first=True)
    return nn.TransformerEncoder(layer, 4)


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def llama():
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config).eval()


def mixtral(dtype):
    """Its checkpoint has other names than the model, and a tensor for each expert."""
    config = transformers.MixtralConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=16,
        num_experts_per_tok=2,
    )
    return transformers.MixtralForCausalLM(config).to(dtype).eval()


def logits_of_generating(model, device, tokens=6):
    ids = torch.arange(3, 17, device=device).view(2, 7)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        do_sample=False,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits)


class OnAnyDevice:
    device = "cpu"

    @pytest.fixture(autouse=True)
    def _seed(self):
        torch.manual_seed(0)

    def pair(self, model, share=0.5, **options):
        resident = copy.deepcopy(model).to(self.device)
        budget = int(weight_bytes(model) * share)
        return resident, tw.torch.offload(model, budget, self.device, **options), budget

    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.parametrize("make", [Stack, Borrower, convolutions, encoder])
    def test_results_are_those_of_the_resident_model(self, make, mode):
        model = make().eval()
        resident, offloaded, budget = self.pair(model)
        x = torch.randn(3, 16, WIDTH, device=self.device)
        with offloaded, mode():
            for inputs in (x[:, :8].contiguous(), x[:, :8], x[:1, 4:12]) * 2:
                assert torch.equal(model(inputs), resident(inputs))
            stats = offloaded.stats()
        assert 0 < stats.peak_bytes <= budget
        assert stats.bytes_in > 0
        assert stats.pinned_bytes == 0

    @pytest.mark.parametrize("mode", MODES)
    def test_matmul_chooses_the_kernel_that_it_would_for_a_resident_weight(self, mode):
        model = Stack()
        resident, offloaded, _ = self.pair(model)
        x, products = torch.randn(3, 16, WIDTH, device=self.device)[:, :8], []
        for each in (model, resident):
            with mode(), torch.autograd.profiler.profile() as profile:
                each(x)
            products.append({it.name for it in profile.function_events if it.name.endswith("mm")})
        offloaded.close()
        assert products[0] == products[1] != set()

    def test_layers_may_be_skipped_repeated_and_reordered(self):
        model = Stack()
        resident, offloaded, _ = self.pair(model, 0.3)
        x, forward = torch.randn(4, WIDTH, device=self.device), list(range(12))
        orders = [forward] * 3 + [forward[::2], forward[::-1], [3] * 9, forward, forward[4:] * 2]
        orders += [torch.randint(12, (20,)).tolist() for _ in range(10)]
        with offloaded, torch.no_grad():
            for order in orders:
                assert torch.equal(model(x, order), resident(x, order))

    def test_a_repeating_order_is_learnt(self):
        model = Stack(48).requires_grad_(False)
        _, offloaded, budget = self.pair(model, 0.75)
        x = torch.randn(4, WIDTH, device=self.device)
        with offloaded:
            for _ in range(3):
                model(x)
            before = offloaded.stats()
            for _ in range(10):
                model(x)
            after = offloaded.stats()
        assert after.bytes_in - before.bytes_in < 10 * 1.3 * (weight_bytes(model) - budget)
        assert after.prefetches - before.prefetches > 0.9 * (after.misses - before.misses)

    @pytest.mark.parametrize("checkpointing", [False, True])
    def test_lora_trains_as_on_the_resident_model(self, checkpointing):
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(llama(), config).train()
        resident, offloaded, budget = self.pair(model, 0.3)
        ids = torch.randint(256, (2, 9), device=self.device)

        def train(model):
            if checkpointing:
                model.gradient_checkpointing_enable({"use_reentrant": False})
            trained = [it for it in model.parameters() if it.requires_grad]
            optimizer = torch.optim.AdamW(trained, lr=0.01)
            for _ in range(4):
                model(ids, labels=ids, use_cache=False).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            return torch.cat([it.flatten() for it in trained])

        with offloaded:
            assert torch.equal(train(model), train(resident))
            assert offloaded.stats().peak_bytes <= budget

    def test_offloaded_weights_can_be_trained_by_an_earlier_optimizer(self):
        model = Stack()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        resident, offloaded, _ = self.pair(model, 0.3)
        theirs = torch.optim.SGD(resident.parameters(), lr=0.1, foreach=False)
        x = torch.randn(4, WIDTH, device=self.device)
        for each, its in [(model, optimizer), (resident, theirs)] * 3:
            each(x).square().mean().backward()
            its.step()
            its.zero_grad()
        offloaded.close()
        for ours, expected in zip(model.parameters(), resident.parameters(), strict=True):
            assert (type(ours), ours.device.type) == (nn.Parameter, "cpu")
            assert torch.equal(ours, expected.cpu())

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
    def test_load_streams_shards_and_keeps_tied_weights_one_block(self, tmp_path, dtype):
        llama().to(torch.bfloat16).save_pretrained(tmp_path, max_shard_size="60KB")
        resident = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
        expected = logits_of_generating(copy.deepcopy(resident).to(self.device), self.device)
        for share in (0.3, 1.05):
            model = load(tmp_path, int(weight_bytes(resident) * share), self.device, dtype=dtype)
            with model.offloaded as offloaded:
                assert torch.equal(logits_of_generating(model, self.device), expected)
                assert model.lm_head.weight is model.model.embed_tokens.weight
                assert offloaded.stats().bytes_out == 0
        assert offloaded.stats().bytes_in <= weight_bytes(resident)

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
    @pytest.mark.parametrize("method", ["eager", "grouped_mm", "batched_mm"])
    def test_fused_experts_load_only_as_they_are_chosen(self, tmp_path, method, dtype):
        mixtral(dtype).save_pretrained(tmp_path)
        options = {"experts_implementation": method}
        resident = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
        resident = copy.deepcopy(resident).to(self.device)
        layer_bytes = weight_bytes(resident.model.layers[0].mlp.experts)
        model = load(tmp_path, layer_bytes // 4, self.device, **options)
        with model.offloaded as offloaded:
            with torch.no_grad():
                model(torch.tensor([[5]], device=self.device))
            dense_bytes = weight_bytes(resident) - 2 * layer_bytes
            assert offloaded.stats().bytes_in <= dense_bytes + 2 * layer_bytes * 2 // 16
            expected = logits_of_generating(resident, self.device)
            assert torch.equal(logits_of_generating(model, self.device), expected)
            assert offloaded.stats().bytes_out == 0

            def gradient(model):
                x = torch.ones(1, 5, 64, device=self.device).cumsum(1).cumsum(2).sin().to(dtype)
                model.requires_grad_(False)(
                    inputs_embeds=x.requires_grad_()
                ).logits.sum().backward()
                return x.grad

            assert torch.equal(gradient(model), gradient(resident))
