"""Weight sync with CUDA tensors, and its order with their streams."""

import pytest
import torch

import tensorweir as tw
import weight_cases
from harness import PATIENCE_S

DEVICE = "cuda"


@pytest.fixture
def engines():
    with tw.Engine() as trainer, tw.Engine() as worker:
        yield trainer, worker


def busy(seconds):
    """Queues a kernel that takes about this long."""
    torch.cuda._sleep(int(seconds * 2e9))


@pytest.mark.parametrize("devices", [(DEVICE, DEVICE), (DEVICE, "cpu"), ("cpu", DEVICE)], ids=str)
@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}], ids=str)
def test_every_kind_of_tensor(engines, devices, options):
    weight_cases.check_odd_tensors(*engines, *devices, **options)


def test_slices_of_fused_weights(engines):
    weight_cases.check_fused_slices(*engines, DEVICE)


@pytest.mark.parametrize("late", ["trainer", "worker"])
def test_a_pull_waits_for_the_work_that_either_side_has_queued(engines, late):
    source, target = (torch.zeros(1 << 20, device=DEVICE) for _ in range(2))
    published = tw.torch.publish(engines[0], {"w": source})
    tw.torch.pull(engines[1], published.manifest, {"w": target}).wait(PATIENCE_S)
    with torch.cuda.stream(torch.cuda.Stream()), published.updating(1):
        busy(0.2 * (late == "trainer"))
        source.fill_(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        busy(0.2 * (late == "worker"))
        target.fill_(-1)
        pull = tw.torch.pull(engines[1], published.manifest, {"w": target})
    assert pull.wait(PATIENCE_S) == 1
    assert (target == 1).all()
    torch.cuda.synchronize()
    assert (target == 1).all()
