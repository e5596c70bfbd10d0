"""The LM head on several weighted targets, against dense logits."""

import pytest
import torch
from tiny import assert_same_gradients, dense_logprobs, gradients, random_examples, tiny_model

import steelyard as sy
from steelyard.example import Entries, as_arrays
from steelyard.losses.step import StepLoss
from steelyard.model.head import lm_head
from steelyard.settings.fast_paths import switched
from steelyard.settings.training import ObjectiveSettings


@pytest.mark.parametrize("entries", [4, 300])
@pytest.mark.parametrize(
    ("family", "fast_paths"), [("gemma2", {}), ("phi", {}), ("cohere", {}), ("llama", {"chunked_head": False})]
)
def test_loss_and_gradients_in_many_chunks(family, fast_paths, entries, monkeypatch):
    monkeypatch.setattr(lm_head, "_CPU_CHUNK_BYTES", 300 * 8 * 12)
    monkeypatch.setattr(lm_head, "_CPU_PART_BYTES", 300 * 8 * 5)
    model = tiny_model(family)
    examples = random_examples(0, weights=(0, 1, 0.5))
    generator = torch.Generator().manual_seed(0)
    expected = 0
    arrays = []
    for example in examples:
        tokens = torch.tensor(example.tokens[1:])
        weights = torch.tensor(example.weights[1:]).double()
        theirs = (3 * torch.randn(len(tokens), 300, generator=generator)).log_softmax(1)
        top = theirs.topk(entries)
        own = theirs[range(len(tokens)), tokens]
        of_teacher = Entries.of_top(range(1, len(tokens) + 1), tokens, own.numpy(), top[1].numpy(), top[0].numpy())
        arrays.append(as_arrays(example)._replace(entries={"teacher": of_teacher}))
        is_kept = theirs >= top.values[:, -1:]
        is_kept[range(len(tokens)), tokens] = True
        p = dense_logprobs(model, example).exp()
        q = theirs.double().exp()
        terms = (q * (q / p).log() * is_kept).sum(1)
        if entries < 300:
            terms = terms + (q * ~is_kept).sum(1) * ((q * ~is_kept).sum(1) / (p * ~is_kept).sum(1)).log()
        expected = expected + weights @ terms / sum(sum(each.weights) for each in examples)
    with switched(fast_paths):
        step = StepLoss(model, arrays, ObjectiveSettings(objective="distill"))
        actual = sum(step(micro_batch, step.denominators).loss for micro_batch in step.micro_batches(60))
        assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
        assert_same_gradients(gradients(model, actual), gradients(model, expected), 1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_half_precision_a_step_is_near_that_in_fp32(precision, tokenizer):
    rows = [{"prompt": "the cat", "completion": " is good one two"}]
    teacher = tiny_model("phi", torch.float32)
    exact, mixed = (
        sy.train(tiny_model(dtype=torch.float32), tokenizer, rows, objective="distill", teacher=teacher, precision=each)
        for each in ("fp32", precision)
    )
    for name in ("loss", "grad_norm"):
        assert mixed.metrics[name] == pytest.approx(exact.metrics[name], rel=0.05)
