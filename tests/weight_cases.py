"""Cases of weight sync that are the same on every device."""

import torch

import tensorweir as tw
from harness import PATIENCE_S


def odd_state(device, seed=None):
    """Every kind of tensor. Without a seed, its values are zero."""
    generator = torch.Generator().manual_seed(seed or 0)

    def make(*shape, dtype=torch.float32):
        values = torch.randint(1, 100, shape, generator=generator) * (seed is not None)
        return values.to(dtype).to(device)

    tied = make(9, 4)
    return {
        "embedding": tied,
        "head": tied.detach(),
        "parameter": torch.nn.Parameter(make(3, 5)),
        "scalar": make(dtype=torch.int64),
        "empty": make(3, 0),
        "transposed": make(6, 7).t(),
        "strided": make(4, 10)[:, 1::2],
        "conjugated": (make(5, dtype=torch.complex64) * 1j).conj(),
        "mask": make(5, dtype=torch.bool),
        "half": make(2, 3, 4, dtype=torch.bfloat16),
    }


def assert_same(found, expected):
    """Of two dicts. torch.testing would take each process seconds to import."""
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        assert tensor.dtype == expected[name].dtype, name
        assert torch.equal(tensor.cpu(), expected[name].cpu()), name


def step(state, seed):
    with torch.no_grad():
        for name, values in odd_state("cpu", seed).items():
            state[name].copy_(values)


def check_odd_tensors(trainer, worker, source_device, target_device, **options):
    source, target = odd_state(source_device, 1), odd_state(target_device)
    dtype = options.get("dtype")

    def cast(state):
        is_cast = lambda it: dtype and it.is_floating_point()  # noqa: E731
        return {name: it.detach().to(dtype) if is_cast(it) else it for name, it in state.items()}

    target = cast(target)
    target["head"] = target["embedding"]
    with tw.torch.publish(trainer, source, version=4, **options) as published:
        for version in 4, 5:
            pull = tw.torch.pull(worker, published.manifest, target)
            assert pull.wait(PATIENCE_S) == version
            assert_same(target, cast(source))
            with published.updating():
                step(source, version)
        distinct = sum(tensor.nbytes for name, tensor in target.items() if name != "head")
        assert pull.nbytes == published.manifest.nbytes == distinct


def check_fused_slices(trainer, worker, device):
    """The second of two workers wants its heads of Q, K and V, and its columns of O."""
    qkv, out = torch.randn(3, 8, 6, device=device), torch.randn(6, 8, device=device)
    apart = dict(zip("qkv", qkv, strict=True))
    source = {"qkv": qkv.view(24, 6), "out": out, **apart}
    fused, again = torch.zeros(2, 3, 4, 6, device=device)
    columns = torch.zeros(6, 4, device=device)
    target = {
        **{name: tw.torch.Slice(fused[i], (4, 0)) for i, name in enumerate("qkv")},
        "qkv": [tw.torch.Slice(again[i], (8 * i + 4, 0), (24, 6)) for i in range(3)],
        "out": tw.torch.Slice(columns, (0, 4)),
    }
    with tw.torch.publish(trainer, source) as published:
        tw.torch.pull(worker, [published.manifest], target).wait(PATIENCE_S)
    assert all(map(torch.equal, [fused, again, columns], [qkv[:, 4:], qkv[:, 4:], out[:, 4:]]))
