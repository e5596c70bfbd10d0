"""`sy.loss` and `sy.logprobs` against the model's own forward pass, one example at a time."""

import copy
import random

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import (
    FAMILIES,
    assert_matches_dense,
    assert_same_gradients,
    dense_loss,
    dense_weighted_logprobs,
    gradients,
    random_examples,
    tiny_model,
)

import steelyard as sy
from steelyard.batching.micro_batches import Packing, micro_batches
from steelyard.batching.targets import shift
from steelyard.losses.base import Objective
from steelyard.losses.terms import fused_token_loss
from steelyard.model.forward import tree_attention
from steelyard.model.forward.fast_paths import fast_paths_for
from steelyard.model.forward.passes import FastPaths, forward_batch
from steelyard.model.head import lm_head
from steelyard.model.head.running import HeadRequest


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_equal_those_of_the_dense_model(family):
    assert_matches_dense(tiny_model(family), random_examples(1))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "gemma2"])
def test_examples_that_span_many_attention_blocks(family):
    assert_matches_dense(tiny_model(family), random_examples(2, count=8, longest=400))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("grad", [True, False])
def test_logprobs_equal_the_models_own(family, grad):
    model = tiny_model(family)
    examples = random_examples(3)
    with torch.set_grad_enabled(grad):
        results = sy.logprobs(model, examples)
    for result, example in zip(results, examples, strict=True):
        expected = dense_weighted_logprobs(model, example)
        torch.testing.assert_close(result.double(), expected, atol=1e-5, rtol=0)


def test_logprobs_are_differentiable():
    model = tiny_model("gemma2")
    examples = random_examples(4)
    actual = gradients(model, sum(values.sum().exp() + values.mean() for values in sy.logprobs(model, examples)))
    dense = [dense_weighted_logprobs(model, example) for example in examples]
    expected = gradients(model, sum(values.sum().exp() + values.mean() for values in dense))
    assert_same_gradients(actual, expected, 1e-5)


@pytest.mark.parametrize("seed", range(24))
def test_any_layout_and_any_sizes_give_one_gradient(seed, monkeypatch):
    rng = random.Random(seed)
    model = tiny_model(rng.choice(["llama", "gpt2", "mistral", "gemma2", "phi"]))
    examples = random_examples(seed, count=rng.randint(1, 10))
    monkeypatch.setattr(tree_attention, "_CPU_BLOCK", rng.choice([2, 5, 16, 128]))
    monkeypatch.setattr(lm_head, "_CPU_CHUNK_BYTES", rng.choice([1, 20_000, 10**8]))
    monkeypatch.setattr(lm_head, "_CPU_PART_BYTES", rng.choice([1, 8_000, 10**8]))
    packing = Packing(["tree", "tree", "padded", "single"][seed % 4], keep_tail=rng.random() < 0.5)
    kind = ["linear", "module", "dense"][seed % 3]
    paths = FastPaths(packing, kind, None if kind == "dense" else fast_paths_for(model).transform)

    shifted = [shift(example, i, keep_tail=packing.keep_tail) for i, example in enumerate(examples)]
    batches = micro_batches(shifted, packing, rng.choice([1, 30, 80, 1000]))
    total = sum(abs(example.weight).sum() for example in shifted)
    actual = 0
    for batch in batches:
        target_loss = fused_token_loss(batch.targets, batch.targets.weight / total, Objective.positive_loss)
        actual = actual + forward_batch(model, batch, paths, HeadRequest(target_loss)).loss

    expected = dense_loss(model, examples)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-6)
    assert_same_gradients(gradients(model, actual), gradients(model, expected), 1e-5)


def test_accumulating_with_total_weight_is_no_mean_of_means():
    model = tiny_model()
    rng = random.Random(0)
    examples = [sy.Example(rng.choices(range(300), k=n + 1), [0] + [1] * n) for n in (1, 3, 20, 100)]
    weightless = sy.Example([4, 5], [0, 0])
    parts = sum(sy.loss(model, [example], total_weight=124) for example in [*examples, weightless])
    assert_same_gradients(gradients(model, parts), gradients(model, dense_loss(model, examples)), 1e-5)


def test_a_five_token_example_has_four_targets(caplog):
    model = tiny_model()
    example = sy.Example([5, 6, 7, 8, 9], [1] * 5)
    tokens = torch.tensor([example.tokens])
    assert len(sy.logprobs(model, [example])[0]) == 4
    assert sy.loss(model, [example]).item() == pytest.approx(model(tokens, labels=tokens).loss.item(), rel=1e-6)
    assert "first token" in caplog.text


def test_an_example_without_weight_has_no_logprobs():
    examples = [sy.Example([1, 2], [0, 0]), sy.Example([], []), sy.Example([1, 2, 3], [0, 0, -1])]
    assert [len(values) for values in sy.logprobs(tiny_model(), examples)] == [0, 0, 1]


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_only_the_ratios_of_weights_matter(scale):
    model = tiny_model(dtype=torch.float32)
    examples = random_examples(5)
    scaled = [sy.Example(e.tokens, [scale * weight for weight in e.weights]) for e in examples]
    assert sy.loss(model, scaled).item() == pytest.approx(sy.loss(model, examples).item(), rel=1e-6)


def test_a_negative_token_that_the_model_is_sure_of_still_has_a_gradient():
    model = tiny_model("phi", torch.float32)
    with torch.no_grad():
        model.lm_head.bias[7] = 200
    examples = [sy.Example([3, 4, 7], [0, 0, -1])]
    assert_matches_dense(model, examples, tolerance=1e-4)
    assert model.lm_head.bias.grad[7].item() == pytest.approx(1)


def test_the_auxiliary_loss_is_the_models_own_on_a_single_example():
    model = tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    tokens = torch.tensor([[5, 9, 200, 31, 77, 8, 120]])
    labels = tokens.masked_fill(torch.tensor([1, 1, 0, 0, 0, 1, 1]).bool(), -100)
    example = sy.Example(tokens[0], (labels[0] >= 0).float())
    actual = sy.loss(model, [example])
    expected = model(tokens, labels=labels).loss
    assert actual.item() == pytest.approx(expected.item(), rel=1e-6)
    assert actual.item() > dense_loss(model, [example]).item() + 0.5
    assert_same_gradients(gradients(model, actual), gradients(model, expected), 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_activation_checkpointing(family, reentrant):
    model = tiny_model(family).train()
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
    assert_matches_dense(model, random_examples(6))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(("targets", "path"), [(["q_proj", "v_proj"], "linear"), (["q_proj", "lm_head"], "module")])
def test_lora_also_on_the_head(targets, path):
    model = get_peft_model(tiny_model(), LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    assert fast_paths_for(model).head == path
    assert_matches_dense(model, random_examples(7))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.05), (torch.float16, 0.005)])
@pytest.mark.parametrize("family", ["llama", "phi"])
def test_mixed_precision_is_as_close_as_its_rounding(family, dtype, tolerance):
    model = tiny_model(family, torch.float32)
    examples = random_examples(8)
    exact_model = copy.deepcopy(model).double()
    with torch.autocast("cpu", dtype):
        actual = sy.loss(model, examples)
    expected = dense_loss(exact_model, examples)
    assert actual.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    actual_gradient = torch.nn.utils.parameters_to_vector(gradients(model, actual).values())
    expected_gradient = torch.nn.utils.parameters_to_vector(gradients(exact_model, expected).values())
    assert (actual_gradient - expected_gradient).norm() <= tolerance * expected_gradient.norm()


@pytest.mark.parametrize("family", ["llama", "bloom", "mamba", "lfm2"])
def test_changing_one_example_does_not_move_another(family):
    model = tiny_model(family)
    other = sy.Example([200, 5, 6, 7, 8], [0, 1, 1, 1, 1])
    _, first = sy.logprobs(model, [sy.Example([1, 2, 3, 4], [0, 1, 1, 1]), other])
    _, second = sy.logprobs(model, [sy.Example([9, 8, 7, 6], [0, 1, 1, 1]), other])
    assert torch.equal(first, second)


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([sy.Example([1, 2], [0, 0])], "No example has a weighted token"),
        ([], "No example has a weighted token"),
        ([sy.Example([1, 2], [0, 1]), sy.Example([1, 300], [0, 1])], "Example 1 holds token 300"),
        ([sy.Example([1] * 600, [0] * 599 + [1])], "600 tokens, but the model has 512 positions"),
        ([{"text": "a"}], "sy.encode"),
        (sy.Example([1, 2], [0, 1]), "a list of examples"),
    ],
)
def test_bad_examples_are_named(examples, message):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.loss(tiny_model("gpt2"), examples)
