"""Stand-ins for Unsloth's models on a GPU give the losses, gradients and texts of the plain model."""

from functools import partial

import pytest
import torch
from hf_ranks import QUIZ, TEXTS, Gradients, arguments, assert_steps, logged, step_with_evaluation
from stand_ins.unsloth import UnslothSFTTrainer, as_loaded, cut_inputs, model_pair, patch_torch
from tiny import assert_same_gradients, dense_loss, gradients, random_examples, tiny_model
from trl import SFTConfig

import steelyard as sy
from steelyard.generation.decoders import CausalDecoder, decoder_for
from steelyard.hf import EvalCallback, WeightedLossMixin, WeightedTrainer
from steelyard.model.forward.fast_paths import fast_paths_for

TOLERANCE = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.1}
LAYOUTS = {"patched": "padded", "sinks": "padded", "cutting": "tree"}
PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16"}
PROMPTS = ["one two three the cat is", "one two three the football is good", "one two three", "no"]
LONG = {"prompt": " the cat is bad" * 20, "completion": " yes"}
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # Unsloth's versions have no `cache`
dtypes = pytest.mark.parametrize("dtype", PRECISIONS, ids=str)


@pytest.fixture(autouse=True)
def unsloths_checkpoint(monkeypatch):
    patch_torch(monkeypatch)


def assert_same_loss(model, plain, examples, dtype=torch.float32):
    actual = sy.loss(model, examples)
    expected = dense_loss(plain, examples)
    assert actual.item() == pytest.approx(expected.item(), rel=TOLERANCE[dtype] / 10)
    assert_same_gradients(gradients(model, actual), gradients(plain, expected), TOLERANCE[dtype])


@dtypes
@pytest.mark.parametrize("kind", LAYOUTS)
def test_loss_and_gradients_of_more_tokens_than_max_seq_length(kind, dtype):
    model, plain = model_pair(kind, dtype)
    assert_same_loss(model, plain, random_examples(0), dtype)
    paths = fast_paths_for(model)
    assert (paths.packing.layout, paths.head) == (LAYOUTS[kind], "linear")
    assert {module.max_seq_length for module in model.modules()} == {48}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("family", "scale", "cap"), [("gemma2", 1, 3), ("cohere", 0.3, None)])
def test_a_scale_or_cap_is_fitted_through_a_cast_of_the_logits(family, scale, cap, dtype):
    model = tiny_model(family, dtype)
    model.config.dtype = dtype
    transform = fast_paths_for(as_loaded(model, "cutting", 48)).transform
    assert (transform.scale, transform.cap) == (pytest.approx(scale, rel=1e-9), cap)


@dtypes
def test_one_token_that_bypasses_the_head(dtype):
    model, plain = model_pair(dtype=dtype, target_modules=["v_proj", "down_proj"])  # queries and keys have no effect
    assert_same_loss(model, plain, [sy.Example([5, 6], [0, 1])], dtype)


def test_a_trained_head_keeps_torchs_own_checkpointing():
    """A reentrant checkpoint gives nothing to `autograd.grad`."""
    model, plain = model_pair(modules_to_save=["lm_head"])
    examples = random_examples(0)
    heads = [[each.get_output_embeddings().modules_to_save["default"].weight] for each in (model, plain)]
    actual = torch.autograd.grad(sy.loss(model.for_inference(), examples), heads[0])
    torch.testing.assert_close(actual, torch.autograd.grad(dense_loss(plain, examples), heads[1]))


@pytest.mark.parametrize(
    ("kind", "dtype", "objective"),
    [
        ("patched", torch.float32, "weighted"),
        ("patched", torch.float16, "weighted"),
        ("patched", torch.float32, "dpo"),
        ("cutting", torch.float32, "dpo"),
    ],
    ids=str,
)
def test_train(kind, dtype, objective, tokenizer):
    model, plain = model_pair(kind, dtype)
    pairs = [{"prompt": prompt, "chosen": " yes" * 8, "rejected": " a dog" * 5} for prompt in PROMPTS]
    data = pairs if objective == "dpo" else random_examples(0, count=4)
    settings = {"objective": objective, "batch_size": 2, "lr": 1e-3, "warmup": 0, "progress": False}
    actual = sy.train(model, tokenizer, data, precision=PRECISIONS[dtype], **settings).history
    expected = sy.train(plain, tokenizer, data, precision="fp32", **settings).history
    for name in ("loss", "grad_norm"):
        values = [[line[name] for line in history if name in line] for history in (actual, expected)]
        assert values[0]
        assert values[0] == pytest.approx(values[1], rel=TOLERANCE[dtype])


def test_our_checkpointing_after_for_inference_leaves_unsloths_working(tokenizer):
    model, plain = model_pair()
    examples = random_examples(0, count=2)
    sy.train(model.for_inference(), tokenizer, examples, activation_checkpointing=True, progress=False)
    plain.load_state_dict(model.state_dict())
    assert_same_loss(model.for_training(), plain, examples)


@dtypes
@pytest.mark.parametrize("kind", ["patched", "cutting"])
def test_evaluate(kind, dtype, tokenizer):
    model, plain = model_pair(kind, dtype)
    evals = {"text": TEXTS[:3], "quiz": QUIZ, "rows": random_examples(0)}
    actual, expected = (sy.evaluate(each, tokenizer, evals, progress=False) for each in (model, plain))
    for name in ("text/loss", "rows/loss", "quiz/acc"):
        assert actual[name] == pytest.approx(expected[name], rel=TOLERANCE[dtype] / 10)
    assert model.training


@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize(
    ("kind", "dtype"), [("patched", torch.float32), ("patched", torch.float16), ("cutting", torch.float32)], ids=str
)
@pytest.mark.partly_slow(quick=2)
def test_generate_with_a_kv_cache(kind, dtype, num_beams, tokenizer):
    model, plain = model_pair(kind, dtype, max_seq_length=20)
    prompts = [*PROMPTS, "one two three Answer: yes no yes", "one two three two one two one"]
    settings = {"max_new_tokens": 6, "num_beams": num_beams, "progress": False}
    assert sy.generate(model, tokenizer, prompts, **settings) == sy.generate(plain, tokenizer, prompts, **settings)
    assert decoder_for(model) == (CausalDecoder, True)


def test_generation_ends_at_max_seq_length(tokenizer):
    model, plain = model_pair(max_seq_length=12)
    prompts = [sy.Example([5, 6, 7, 8, 9], [0] * 5)]
    expected = sy.generate(plain, tokenizer, prompts, max_new_tokens=8)  # the last one is never an input
    for state in ("on", "off"):
        assert sy.generate(model, tokenizer, prompts, fast_paths=f"kv_cache={state}") == expected


@dtypes
def test_the_trainer_and_its_callback(dtype, tokenizer, tmp_path):
    model, plain = model_pair(dtype=dtype)
    examples = random_examples(0, count=4)
    step, evaluated_loss = step_with_evaluation(tmp_path, model, tokenizer, examples)
    assert_steps(step, plain, [examples], tolerance=TOLERANCE[dtype])
    loss = sy.evaluate(plain, tokenizer, {"rows": examples}, progress=False)["rows/loss"]
    assert evaluated_loss == pytest.approx(loss, rel=TOLERANCE[dtype] / 10)


def test_a_longer_example_is_refused_and_the_remedy_works(tokenizer):
    model, plain = model_pair()
    examples = sy.encode([LONG], tokenizer)
    for call in (sy.loss, sy.logprobs):
        with pytest.raises(sy.SteelyardError, match=r"Example 0 has .* Encode it with max_length=48"):
            call(model, examples)
    assert_same_loss(model, plain, sy.encode([LONG], tokenizer, max_length=48))


def test_encoding_truncates_at_max_seq_length(tokenizer):
    model = model_pair()[0]
    assert list(sy.encode([LONG], tokenizer, model=model)) == list(sy.encode([LONG], tokenizer, max_length=48))
    with pytest.raises(sy.SteelyardError, match="max_length is 49, but the model's max_seq_length is 48"):
        sy.encode([LONG], tokenizer, model=model, max_length=49)
    assert "max_seq_length" not in model.config.to_json_string()


def test_every_call_truncates_at_max_seq_length(tokenizer, tmp_path):
    model, plain = model_pair()
    rows = [LONG]
    expected = sy.evaluate(plain, tokenizer, {"a": rows}, max_length=48)["a/loss"]
    trainer = WeightedTrainer(model, arguments(tmp_path, learning_rate=0.0), None, rows, rows, tokenizer)
    trainer.add_callback(EvalCallback(trainer, {"a": rows}))
    metrics = trainer.evaluate()
    losses = [metrics["eval_loss"], metrics["eval_a/loss"], trainer.train().training_loss]
    losses.append(sy.evaluate(model, tokenizer, {"a": rows})["a/loss"])
    texts = sy.generate(plain, tokenizer, rows, max_new_tokens=4, max_length=44)
    assert sy.generate(model, tokenizer, rows, max_new_tokens=4) == texts
    losses.append(sy.train(model, tokenizer, rows, max_steps=1, precision="fp32").metrics["loss"])
    assert losses == pytest.approx([expected] * 5, rel=1e-5)


@pytest.mark.parametrize("fast_paths", ["prefix_tree=on", "prefix_tree=off", "chunked_head=off,kv_cache=off"])
@pytest.mark.partly_slow(quick=1)
def test_a_cut_that_nothing_announces_is_refused_and_the_remedy_works(fast_paths, tokenizer):
    model, plain = (tiny_model(dtype=torch.float32) for _ in range(2))
    model.model.register_forward_pre_hook(partial(cut_inputs, length=24), with_kwargs=True)
    rows = [LONG, LONG | {"prompt": LONG["prompt"] + " no"}]
    calls = (
        lambda model, **settings: sy.evaluate(model, tokenizer, {"a": rows}, **settings)["a/loss"],
        lambda model, **settings: sy.generate(model, tokenizer, rows, max_new_tokens=4, **settings),
    )
    for call in calls:
        with pytest.raises(sy.SteelyardError, match=r"returned 24 positions.* within 24"):
            call(model, fast_paths=fast_paths)
        actual = call(model, max_length=20, fast_paths=f"{fast_paths},prefix_tree=off")
        assert actual == pytest.approx(call(plain, max_length=20))


def test_hidden_states_are_not_read_as_logits(tokenizer, monkeypatch):
    model = model_pair()[0]
    examples = [sy.Example([5, 6, 7], [0, 1, 1])]
    calls = partial(sy.loss, model, examples), partial(sy.generate, model, tokenizer, ["no"], max_new_tokens=2)
    for call in calls:
        call()
    monkeypatch.setenv("UNSLOTH_RETURN_HIDDEN_STATES", "1")  # as Unsloth's GRPO does
    for call in calls:
        with pytest.raises(sy.SteelyardError, match="Remove UNSLOTH_RETURN_HIDDEN_STATES"):
            call()


def test_the_mixin_on_unsloths_sft_trainer(tokenizer, tmp_path, caplog):
    model, plain = model_pair()
    seen = Gradients()
    rows = [{"body": "the cat is good " * 9, "weight": 3}, {"body": "one two"}]
    args = arguments(tmp_path, SFTConfig, learning_rate=0.0, max_grad_norm=0.0)
    keywords = {"tokenizer": tokenizer, "dataset_text_field": "body", "max_seq_length": 16, "callbacks": [seen]}
    trainer = type("Mine", (WeightedLossMixin, UnslothSFTTrainer), {})(model, args, train_dataset=rows, **keywords)
    trainer.train()
    examples = sy.encode(rows, tokenizer, completion="{body}", max_length=16, long_rows="cut_end")
    assert_steps((list(logged(trainer).values()), seen.steps), plain, [examples])
    assert "will not be called" not in caplog.text


def test_the_limit_that_unsloth_fills_in_removes_no_answer(tokenizer, tmp_path):
    kind = type("Mine", (WeightedLossMixin, UnslothSFTTrainer), {})
    trainer = kind(model_pair()[0], arguments(tmp_path, SFTConfig), train_dataset=[LONG], tokenizer=tokenizer)
    assert trainer.train_dataset[0]["examples"] == list(sy.encode([LONG], tokenizer, max_length=48))
