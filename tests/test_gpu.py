"""The core equivalences on a GPU. They are skipped where there is none."""

import copy

import pytest
import torch
from tiny import assert_matches_dense, dense_loss, random_examples, tiny_model

import steelyard as sy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "gemma2", "bloom"])
def test_loss_and_gradients_equal_the_dense_reference(family):
    assert_matches_dense(tiny_model(family, torch.float32).cuda(), random_examples(2, count=12, longest=400), 1e-4)


def test_a_micro_batch_never_waits_for_the_gpu(model):
    model, examples = model.cuda(), random_examples(0)
    expected = sy.loss(model, examples)  # the self-check does wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        (loss := sy.loss(model, examples)).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.item() == pytest.approx(expected.item())


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3), ("auto", 1e-2)])
def test_training_and_evaluation(precision, tolerance, model, tokenizer):
    examples = random_examples(0)
    expected = dense_loss(copy.deepcopy(model), examples).item()
    settings = {"precision": precision, "max_steps": 5, "lr": 1e-3, "micro_batch_tokens": 40, "progress": False}
    before, first, *_, last = sy.train(model, tokenizer, examples, evals={"val": examples}, **settings).history
    assert model.device.type == "cuda"
    assert [before["val/loss"], first["loss"]] == pytest.approx([expected] * 2, rel=tolerance)
    assert last["val/loss"] < before["val/loss"]
