"""The chunked LM head by itself."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from steelyard.model.head import lm_head
from steelyard.model.head.lm_head import LogitTransform, checkpointed_head, linear_head


class OperationCounter(TorchDispatchMode):
    """Counts the multiplications in matmuls, and notes the largest tensor made."""

    multiplications = largest = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.multiplications += result.numel() * args[-1].shape[0]
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


def problem(unique, hidden_size, vocabulary):
    torch.manual_seed(0)
    hidden = torch.randn(unique, hidden_size, requires_grad=True)
    weight = (0.1 * torch.randn(vocabulary, hidden_size)).requires_grad_()
    return hidden, weight, torch.randint(vocabulary, (unique,))


def cross_entropy(weights):
    return lambda log_odds, unique: -(weights[unique] * F.logsigmoid(log_odds)).sum()


@pytest.mark.parametrize("transform", [LogitTransform(50), LogitTransform(45, 0.5), LogitTransform(50, 3.0, 2.0)])
def test_gradients_of_hidden_states_weight_and_bias(transform):
    hidden, weight, targets = problem(4, 8, 50)
    targets = targets % 45
    bias = torch.randn(50, requires_grad=True)
    weights = torch.tensor([0, 2, 0.5, 1])
    logits = (F.linear(hidden, weight, bias) * transform.scale)[:, : transform.vocab_size]
    logits = transform.cap * torch.tanh(logits / transform.cap) if transform.cap else logits
    expected = (F.cross_entropy(logits, targets, reduction="none") * weights).sum()
    output = linear_head(hidden, weight, bias, targets, transform, cross_entropy(weights))
    torch.testing.assert_close(output.loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(3 * x, (hidden, weight, bias)) for x in (output.loss, expected)))
    assert torch.equal(output.is_argmax, logits.argmax(dim=1) == targets)


@pytest.mark.parametrize(("trained", "matmuls"), [(True, 3), (False, 2)])
def test_three_matmuls_or_two_and_never_tokens_by_vocabulary(trained, matmuls, monkeypatch):
    monkeypatch.setattr(lm_head, "_CPU_CHUNK_BYTES", 20 * 1000 * 4)
    hidden, weight, targets = problem(200, 8, 1000)
    weight.requires_grad_(trained)
    with OperationCounter() as counter:
        output = linear_head(hidden, weight, None, targets, LogitTransform(1000), cross_entropy(torch.ones(200)))
        output.loss.backward()
    assert counter.multiplications == matmuls * 200 * 8 * 1000
    assert counter.largest == 20 * 1000


def test_any_head_keeps_no_logits_for_the_backward_pass(monkeypatch):
    monkeypatch.setattr(lm_head, "_CPU_CHUNK_BYTES", 80 * 1000 * 4)
    hidden, weight, targets = problem(200, 8, 1000)
    kept = []
    with (
        OperationCounter() as counter,
        torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x),
    ):
        checkpointed_head(lambda x: x @ weight.T, hidden, targets, 1000, cross_entropy(torch.ones(200))).loss.backward()
    assert counter.largest == 20 * 1000
    assert sum(tensor.numel() for tensor in kept) < 10 * 1000


def test_fp16_gradients_do_not_underflow_with_a_large_vocabulary():
    hidden, weight, targets = problem(16, 8, 128_256)
    weights = torch.full((16,), 1e-5)  # a step of 100,000 tokens
    loss = linear_head(hidden.half(), weight, None, targets, LogitTransform(128_256), cross_entropy(weights)).loss
    expected = (F.cross_entropy(hidden @ weight.T, targets, reduction="none") * weights).sum()
    actual, expected = (torch.autograd.grad(2**16 * x, (hidden, weight)) for x in (loss, expected))
    others = torch.ones(128_256, dtype=torch.bool).index_fill(0, targets, False)
    for got, wanted in [*zip(actual, expected, strict=True), (actual[1][others], expected[1][others])]:
        assert (got - wanted).norm() < 3e-3 * wanted.norm()
