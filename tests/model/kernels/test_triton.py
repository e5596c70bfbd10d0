"""The Triton softmax under Triton's interpreter, which runs a kernel's code on a CPU."""

import pytest
import torch

from steelyard.model.head import lm_head
from steelyard.model.head.lm_head import LogitTransform, linear_head

kernel = pytest.importorskip("steelyard.model.kernels.triton_softmax", reason="Triton is for Linux alone")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py runs the compiled kernel")


def verify(dtype):
    lm_head._verify_fused_softmax.cache_clear()
    return lm_head._verify_fused_softmax(torch.device("cpu"), dtype, True, True)


@pytest.mark.parametrize(("biased", "cap"), [(False, None), (True, 4.0)])
def test_loss_and_gradients_equal_cross_entropy(biased, cap, monkeypatch):
    monkeypatch.setattr(lm_head, "uses_triton", lambda *_: True)
    torch.manual_seed(0)
    hidden = torch.randn(5, 8, requires_grad=True)
    weight = torch.randn(20_001, 8, requires_grad=True)
    bias = torch.randn(20_001, requires_grad=True) if biased else None
    inputs = [tensor for tensor in (hidden, weight, bias) if tensor is not None]
    targets = torch.tensor([0, 1, 8191, 8192, 20_000])
    transform = LogitTransform(len(weight), 1.5, cap)

    def target_loss(log_odds, _):
        return -torch.nn.functional.logsigmoid(log_odds).sum()

    actual = linear_head(hidden, weight, bias, targets, transform, target_loss).loss
    logits = transform(torch.nn.functional.linear(hidden, weight, bias))
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, inputs), torch.autograd.grad(expected, inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_verification_accepts_the_kernel_and_rejects_it_without_its_gradient(dtype, monkeypatch):
    assert verify(dtype)
    softmax = kernel.softmax_in_place
    monkeypatch.setattr(kernel, "softmax_in_place", lambda *arguments: softmax(*arguments[:-1], None))
    assert not verify(dtype)
