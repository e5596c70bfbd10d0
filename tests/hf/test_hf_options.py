"""What people switch on in a Trainer: NEFTune, compiling, Liger, streams, `predict`, FSDP2, and their own loss."""

import itertools
import json
import math

import pytest
import torch
from accelerate.utils import merge_fsdp_weights
from datasets import Dataset
from hf_ranks import (
    QUIZ,
    TEXTS,
    arguments,
    assert_steps,
    contests,
    in_steps,
    model_and_tokenizer,
    sharded_round_trip,
    sharded_steps,
    steps_on_ranks,
    steps_with_liger,
    steps_without_updates,
)
from processes import Child, on_ranks
from safetensors.torch import load_file
from tiny import assert_same_gradients, dense_loss, random_examples
from torch.utils.data import IterableDataset

import steelyard as sy
from steelyard.hf import WeightedTrainer, streaming

PAIRS = [{"prompt": "the cat" + " is" * n, "completion": " good" * n} for n in (1, 2, 3)]


@pytest.mark.parametrize("micro_batch_tokens", [8, 1000])
def test_neftunes_noise_is_as_large_as_in_a_padded_batch(micro_batch_tokens, model, tokenizer, tmp_path):
    examples = random_examples(1, 6)
    clean = []
    noises = []
    model.model.embed_tokens.register_forward_hook(lambda _, __, output: clean.append(output.detach()))
    model.model.layers[0].input_layernorm.register_forward_pre_hook(
        lambda module, args: noises.append((module.training, (args[0] - clean[-1]).abs().max().item()))
    )
    changes = {"neftune_noise_alpha": 5.0, "per_device_train_batch_size": 6}
    steps_without_updates(tmp_path, model, tokenizer, examples, changes, {"micro_batch_tokens": micro_batch_tokens})
    model.train()(torch.tensor([[5, 6]]))
    bound = 5 / math.sqrt(max(len(example.tokens) for example in examples) * model.config.hidden_size)
    *in_training, afterwards = [noise for training, noise in noises if training]
    assert in_training
    assert all(0.9 * bound < noise <= 1.001 * bound for noise in in_training)
    assert afterwards == max(noise for training, noise in noises if not training) == 0


def test_torch_compile_is_for_the_layers(model, tokenizer, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("The whole model is compiled"))
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")  # so that what the arguments set is undone
    examples = random_examples(1, 4)
    assert_steps(
        steps_without_updates(tmp_path, model, tokenizer, examples, {"torch_compile": True}, {}),
        model,
        in_steps(examples, 2),
    )
    assert "so the layers run uncompiled" in caplog.text


def test_liger_is_asked_for_its_layers_alone(model, tokenizer, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("transformers.trainer.apply_liger_kernel", lambda _, config: asked.append(config))
    changes = {"use_liger_kernel": True, "liger_kernel_config": {"rope": False}}
    steps_without_updates(tmp_path, model, tokenizer, TEXTS[:1], changes, {})
    assert asked == [{"rope": False, "fused_linear_cross_entropy": False, "cross_entropy": False}]


@pytest.mark.slow
def test_ligers_own_layers_give_the_dense_gradients(tmp_path):
    """On a CPU its kernels run in Triton's interpreter. It patches transformers for good, so it gets a process."""
    pytest.importorskip("liger_kernel")
    examples = random_examples(1, 2)
    actual, layers = Child(steps_with_liger, tmp_path, examples).result
    assert layers >= {"LigerRMSNorm", "LigerSwiGLUMLP"}
    assert_steps(actual, model_and_tokenizer("llama")[0], [examples])


class Endless(IterableDataset):
    read = 0

    def __iter__(self):
        for self.read in itertools.count():
            yield {"text": "the cat sat " * (1 + self.read % 5), "token_mask": 2}


def test_an_endless_stream_is_read_a_buffer_at_a_time(model, tokenizer, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(streaming, "_BUFFER_ROWS", 3)
    stream = Endless()
    examples = sy.encode(list(itertools.islice(Endless(), 12)), tokenizer)
    caplog.clear()
    actual = steps_without_updates(
        tmp_path, model, tokenizer, stream, {"max_steps": 3, "gradient_accumulation_steps": 2}, {}
    )
    assert_steps(actual, model, in_steps(examples, 4))
    assert stream.read < 18
    assert caplog.text.count("token_mask") == 1


@pytest.mark.parametrize("unusable", [{"text": "one", "weight": 0}, {"text": None}])
def test_a_buffer_with_no_usable_row_is_skipped_and_counted(unusable, model, tokenizer, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(streaming, "_BUFFER_ROWS", 2)
    usable = [{"text": "the cat" + " is" * n, "weight": 1} for n in range(1, 9)]
    stream = Dataset.from_list(usable[:2] + [unusable] * 3 + usable[2:]).to_iterable_dataset()
    actual = steps_without_updates(tmp_path, model, tokenizer, stream, {"max_steps": 3}, {"skip_bad_rows": True})
    assert_steps(actual, model, in_steps(sy.encode(usable[:6], tokenizer), 2))
    assert "the stream train_dataset has left out 2 rows" in caplog.text


def test_a_stream_starts_again_resumes_and_is_split_among_ranks(tmp_path):
    stream = Dataset.from_list(TEXTS).to_iterable_dataset()
    model, tokenizer = model_and_tokenizer("llama")
    saving = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "save_only_model": True}
    cases = [
        ("llama", stream, saving, {}, None),
        ("llama", stream, {"max_steps": 4}, {}, str(tmp_path / "checkpoint-2")),
    ]
    steps = in_steps((list(sy.encode(TEXTS, tokenizer)) * 3)[:16], 4)
    for whole, resumed in on_ranks(2, steps_on_ranks, tmp_path, cases):
        assert_steps(whole, model, steps)
        assert_steps((resumed[0][2:], resumed[1]), model, steps[2:])


def test_a_streamed_contrast_keeps_a_prompts_answers_together(model, tokenizer, tmp_path):
    rows = [{"prompt": "the cat" + " is" * n, "chosen": " good", "rejected": " bad"} for n in (1, 2, 3, 4)]
    changes = {"max_steps": 2}
    stream = Dataset.from_list(rows).to_iterable_dataset()
    actual = steps_without_updates(tmp_path, model, tokenizer, stream, changes, {"negatives": "contrast"})
    steps = in_steps(sy.encode(rows, tokenizer), 4)
    assert_steps(actual, model, steps, lambda *both: sy.loss(*both, negatives="contrast"))


def test_predict_gives_rows_and_the_loss(model, tokenizer, tmp_path):
    rows = [{"q": row["prompt"], "a": row["completion"]} for row in PAIRS]
    templates = {"prompt": "{q}", "completion": "{a}"}
    trainer = WeightedTrainer(model, arguments(tmp_path), processing_class=tokenizer, **templates)
    output = trainer.predict(Dataset.from_list(rows), max_new_tokens=3)
    texts = sy.generate(model, tokenizer, [row["q"] for row in rows], max_new_tokens=3)
    assert [row["prediction"] for row in output.predictions] == texts
    assert output.metrics["test_loss"] == pytest.approx(dense_loss(model, sy.encode(PAIRS, tokenizer)).item(), rel=1e-5)
    assert "test_rougeL" in output.metrics

    unanswered = trainer.predict(iter([{"q": "the cat is"}]), max_new_tokens=3, out=tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text()) == unanswered.predictions[0]
    assert (unanswered.predictions[0]["prediction"], "test_loss" in unanswered.metrics) == (texts[0], False)
    assert trainer.predict(QUIZ).metrics["test_acc"] == sy.evaluate(model, tokenizer, {"a": QUIZ})["a/acc"]


def penalty(model):
    return model.model.norm.weight.square().mean()


@pytest.mark.parametrize(("batch", "accumulation", "tokens"), [(4, 1, 1000), (1, 4, 1000), (4, 1, 8)])
def test_a_term_times_the_share_counts_once_in_a_step(batch, accumulation, tokens, model, tokenizer, tmp_path, caplog):
    class Mine(WeightedTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            return super().compute_loss(model, inputs, **kwargs) + inputs["share"] * penalty(model)

    examples = random_examples(1, 6)
    changes = {"per_device_train_batch_size": batch}
    changes["gradient_accumulation_steps"] = accumulation
    actual = steps_without_updates(tmp_path, model, tokenizer, examples, changes, {"micro_batch_tokens": tokens}, Mine)
    assert_steps(actual, model, in_steps(examples, 4), lambda model, step: dense_loss(model, step) + penalty(model))
    assert "adds a term" not in caplog.text


@pytest.mark.parametrize("settings", [{"negatives": "contrast"}, {}, {"objective": "dpo"}, {"objective": "kto"}])
@pytest.mark.partly_slow(quick=1)
def test_the_shares_of_a_step_add_up_to_one_under_every_objective(settings, model, tokenizer, tmp_path):
    shares = []

    class Mine(WeightedTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            shares.append(inputs["share"])
            return super().compute_loss(model, inputs, **kwargs)

    rows = [{"prompt": prompt, "chosen": " good", "rejected": " one two"} for prompt in ("the cat is", "football")]
    changes = {"per_device_train_batch_size": 4, "max_steps": 1}
    steps_without_updates(tmp_path, model, tokenizer, rows, changes, settings | {"micro_batch_tokens": 4}, Mine)
    assert len(shares) > 1
    assert sum(shares) == pytest.approx(1)


@pytest.mark.parametrize(
    ("change", "changes", "settings", "warns"),
    [
        (lambda loss, model: loss + penalty(model), {"gradient_accumulation_steps": 2}, {}, True),
        (lambda loss, model: loss + 1e-3 * penalty(model), {}, {"micro_batch_tokens": 4}, True),
        (lambda loss, model: loss + penalty(model), {}, {}, False),
        (lambda loss, _: loss.add_(1), {"gradient_accumulation_steps": 2}, {}, True),
        (lambda loss, _: loss / 3, {"gradient_accumulation_steps": 2}, {}, False),
    ],
)
@pytest.mark.partly_slow(quick=2)
def test_a_term_that_grows_with_accumulation_is_noticed(
    change, changes, settings, warns, model, tokenizer, tmp_path, caplog
):
    class Mine(WeightedTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            return change(super().compute_loss(model, inputs, **kwargs), model)

    steps_without_updates(tmp_path, model, tokenizer, random_examples(1, 4), changes, settings, Mine)
    assert caplog.text.count("Mine.compute_loss adds a term") == warns


@pytest.mark.parametrize("old", [lambda _, inputs: inputs.pop("labels"), lambda model, inputs: model(**inputs).loss])
def test_an_old_compute_loss_is_told_what_to_do(old, model, tokenizer, tmp_path):
    class Mine(WeightedTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            return old(model, inputs)

    with pytest.raises(sy.SteelyardError, match=r"Mine\.compute_loss fails before.*Delete that method"):
        steps_without_updates(tmp_path, model, tokenizer, TEXTS, {}, {}, Mine)


@pytest.mark.slow
def test_fsdp2_takes_the_steps_of_one_process(tmp_path):
    nine = random_examples(1, 9)
    twice = {"gradient_accumulation_steps": 2}
    cases = [
        ("untied", nine, twice, {"micro_batch_tokens": 30}),
        ("tied", nine, {}, {}),
        ("lora", nine, {}, {}),
        ("untied", nine[:4], {"bf16": True}, {}),
        ("untied", contests(3), {"per_device_train_batch_size": 4}, {"objective": "kto"}),
    ]
    alone = sharded_steps(tmp_path / "alone", cases)
    for results in on_ranks(2, sharded_steps, tmp_path, cases):
        for (_, _, changes, _), actual, expected in zip(cases, results, alone, strict=True):
            tolerance = 0.1 if changes.get("bf16") else 1e-4
            assert (actual["sharded"], actual["warnings"]) == (True, [])
            assert actual["losses"] == pytest.approx(expected["losses"], rel=tolerance / 10)
            assert actual["metrics"] == pytest.approx(expected["metrics"], rel=tolerance / 10)
            for ours, theirs in zip(actual["gradients"], expected["gradients"], strict=True):
                assert_same_gradients(ours, theirs, tolerance)


@pytest.mark.slow
def test_a_run_under_fsdp2_resumes_and_its_checkpoint_merges(tmp_path):
    (unbroken, resumed), _ = on_ranks(2, sharded_round_trip, tmp_path)
    merge_fsdp_weights(str(tmp_path / "checkpoint-2" / "pytorch_model_fsdp_0"), str(tmp_path / "merged"))
    model, tokenizer = model_and_tokenizer("llama")
    model.load_state_dict(load_file(tmp_path / "merged" / "model.safetensors"))
    saved = sy.evaluate(model, tokenizer, {"a": TEXTS})["a/loss"]
    assert [resumed, saved] == pytest.approx([unbroken] * 2, rel=1e-5)
    assert unbroken < sy.evaluate(*model_and_tokenizer("llama"), {"a": TEXTS})["a/loss"] - 0.1
