"""DPO, KTO, choices, anchor and a user's loss: against their formulas, and against TRL."""

import copy

import pytest
from datasets import Dataset
from hf_ranks import arguments
from objective_formulas import (
    CASES,
    PAIRS,
    QUESTIONS,
    QUIET,
    UNPAIRED,
    expected_step,
    first_gradients,
    first_step,
    first_steps,
    model_for,
    perturbed_copy,
)
from processes import on_ranks
from tiny import assert_same_gradients, tiny_model
from tiny_tokenizers import tiny_tokenizer

import steelyard as sy
from steelyard.hf import WeightedTrainer


def assert_same_step(actual, expected):
    assert actual[0] == pytest.approx(expected[0], rel=1e-4)
    assert_same_gradients(actual[1], expected[1], 2e-4)


@pytest.mark.parametrize("family", ["llama", "lora", "t5", "one-by-one"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.partly_slow(quick=9)
def test_a_step_follows_its_formula_whatever_the_micro_batches(case, family, tmp_path):
    expected = expected_step(case, family)
    assert_same_step(first_step(case, family), expected)
    assert_same_step(first_step(case, family, micro_batch_tokens=1, eval_micro_batch_tokens=1), expected)
    assert_same_step(first_step(case, family, tmp_path), expected)


@pytest.mark.parametrize(
    "cases", [["dpo", "distill", "keep_tokens"], pytest.param(list(CASES), marks=pytest.mark.slow)]
)
def test_two_ranks_take_the_same_steps(cases, tmp_path):
    expected = {case: expected_step(case, "llama") for case in cases}
    for results in on_ranks(2, first_steps, tmp_path, cases):
        assert len(results) == 3 * len(cases)
        for (case, _), actual in results.items():
            assert_same_step(actual, expected[case])


def by_trl(kind, model, reference_model, tokenizer, rows, folder, **settings):
    import trl

    model = copy.deepcopy(model)
    tokenizer.pad_token = tokenizer.eos_token
    settings |= {"per_device_train_batch_size": len(rows), "max_grad_norm": 0, "beta": 0.3}
    args = arguments(folder, getattr(trl, f"{kind}Config"), **settings)
    trainer_class = getattr(trl, f"{kind}Trainer")
    data = Dataset.from_list(rows)
    trainer = trainer_class(model, copy.deepcopy(reference_model), args, train_dataset=data, processing_class=tokenizer)
    with first_gradients(model) as found:
        return trainer.train().training_loss, found, trainer.state.log_history[0]


def by_steelyard(model, reference_model, tokenizer, rows, **settings):
    model = copy.deepcopy(model)
    with first_gradients(model) as found:
        result = sy.train(
            model, tokenizer, rows, reference_model=reference_model, beta=0.3, max_grad_norm=0, **settings, **QUIET
        )
    return result.metrics["loss"], found, result.metrics


def without_weights(rows):
    return [{name: value for name, value in row.items() if name != "weight"} for row in rows]


@pytest.mark.parametrize("sft_weight", [0, 0.5])
def test_dpo_equals_trl_on_a_model_with_dropout(sft_weight, tokenizer, tmp_path):
    model = tiny_model("gpt2").float()
    rows = without_weights(PAIRS)
    rows.append({"prompt": "one", "chosen": " two", "rejected": " two"})
    with_sft = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, sft_weight]} if sft_weight else {}
    expected = by_trl("DPO", model, perturbed_copy(model), tokenizer, rows, tmp_path, **with_sft)
    for data in (rows, sy.encode(rows, tokenizer)):
        actual = by_steelyard(model, perturbed_copy(model), tokenizer, data, objective="dpo", sft_weight=sft_weight)
        assert_same_step(actual, expected)
    for ours, theirs in {"reward_margin": "margins", "chosen_reward": "chosen", "rejected_reward": "rejected"}.items():
        assert actual[2][ours] == pytest.approx(expected[2][f"rewards/{theirs}"], abs=1e-4)


def test_dpo_equals_trl_on_chats_with_tool_calls(model, tmp_path):
    tokenizer = tiny_tokenizer("bos", (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}{% for c in m.tool_calls or [] %}"
        "[call {{ c.function.name }} with {{ c.function.arguments | tojson }}]{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ))  # fmt: skip

    def reply(text, name):
        call = {"type": "function", "function": {"name": name, "arguments": {"a": text}}}
        return [{"role": "assistant", "content": text, "tool_calls": [call]}]

    asked = [{"role": "user", "content": "the cat"}]
    rows = [{"prompt": asked, "chosen": reply("one", "two"), "rejected": reply(bad, "three")} for bad in ("one", "is")]
    expected = by_trl("DPO", model, perturbed_copy(model), tokenizer, rows, tmp_path)
    assert_same_step(by_steelyard(model, perturbed_copy(model), tokenizer, rows, objective="dpo"), expected)


def test_kto_equals_trl_where_both_baselines_are_0(model, tokenizer, tmp_path):
    reference_model = model
    model = perturbed_copy(model)
    rows = without_weights(UNPAIRED)
    expected = by_trl("KTO", model, reference_model, tokenizer, rows, tmp_path, undesirable_weight=0.7)
    actual = by_steelyard(model, reference_model, tokenizer, rows, objective="kto", negative_strength=0.7)
    assert actual[2]["kto_baseline"] == expected[2]["kl"] == 0
    assert_same_step(actual, expected)


def test_dpo_pairs_answers_from_separate_rows_sets_and_plain_examples():
    model, reference_model, tokenizer = model_for("llama")
    good = [{"prompt": "the cat", "completion": text} for text in (" is good", " one")]
    bad = [{"prompt": "the cat", "completion": text, "label": False} for text in (" is football", " two", " three")]
    pairs = [{"prompt": "the cat", "chosen": a["completion"], "rejected": b["completion"]} for a in good for b in bad]
    expected = by_steelyard(model, reference_model, tokenizer, pairs, objective="dpo")
    for data in (bad + good, {"good": good, "bad": bad}):
        assert_same_step(by_steelyard(model, reference_model, tokenizer, data, objective="dpo"), expected)
    expected = by_steelyard(model, reference_model, tokenizer, PAIRS[:2], objective="dpo")
    assert_same_step(
        by_steelyard(model, reference_model, tokenizer, list(sy.encode(PAIRS[:2], tokenizer)), objective="dpo"),
        expected,
    )


@pytest.mark.parametrize("objective", ["dpo", "kto", "choices"])
def test_a_row_that_is_drawn_twice_in_a_step_counts_twice(objective):
    model, reference_model, tokenizer = model_for("llama")
    rows = QUESTIONS if objective == "choices" else [PAIRS[0], PAIRS[1], PAIRS[4]]
    expected = by_steelyard(
        model,
        reference_model,
        tokenizer,
        {"a": rows[:1], "b": rows[:1], "c": rows[:1], "d": rows[1:2]},
        objective=objective,
    )
    sets = {"a": rows[:1], "b": rows[1:2] * 3}
    assert_same_step(
        by_steelyard(model, reference_model, tokenizer, sets, objective=objective, shares={"a": 3, "b": 1}), expected
    )


@pytest.mark.parametrize("objective", ["dpo", "kto", "choices"])
def test_batch_size_counts_rows_and_training_helps(objective, model, tokenizer):
    rows = QUESTIONS if objective == "choices" else [PAIRS[0], PAIRS[1], PAIRS[4]]
    result = sy.train(
        model, tokenizer, rows, objective=objective, batch_size=2, epochs=12, lr=1e-2, eval_train=True, **QUIET
    )
    metric = "train/acc" if objective == "choices" else "train/reward_acc"
    assert (result.metrics["step"], result.metrics[metric]) == (24, 1)
    assert result.history[0][metric] < 0.7


def test_an_anchor_holds_the_tokens_near_the_reference_model(model, tokenizer):
    def drift(anchor):
        settings = {"anchor": anchor, "max_steps": 20, "lr": 3e-3, **QUIET}
        return sy.train(copy.deepcopy(model), tokenizer, UNPAIRED, **settings).metrics["anchor_kl"]

    assert drift(5) < 0.1 < 0.5 < drift(0.01)


def test_kto_keeps_a_shared_start_masked(model, tokenizer):
    history = sy.train(model, tokenizer, PAIRS[1:2], objective="kto", **QUIET).history
    assert history[0]["negative_tokens"] == 1 + sum(
        weight < 0 for weight in sy.encode(PAIRS[1:2], tokenizer)[1].weights
    )


def test_choices_are_trained_as_they_are_scored(model, tokenizer):
    rows = [{"text": text, "kind": kind} for text, kind in [("the cat", 0), ("one two", 2), ("football", 1)]]
    reading = {"label_column": "kind", "label_names": "good,one two,three", "prompt": "{text} is", "chat": True}
    history = sy.train(model, tokenizer, rows, objective="choices", eval_train=True, **reading, **QUIET).history
    assert history[1]["loss"] == pytest.approx(history[0]["train/nll"], rel=1e-5)
    assert history[1]["acc"] == pytest.approx(history[0]["train/acc"])


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (UNPAIRED, {"objective": "dpo"}, r"none for 2 rows \(the first: row 1\)\. Set objective to kto"),
        (UNPAIRED[:1], {"objective": "dpo"}, "needs pairs"),
        ({"a": PAIRS, "b": UNPAIRED[4:]}, {"objective": "dpo"}, "no pair in b. Set sft_weight"),
        (PAIRS, {"objective": "DPO"}, "Did you mean 'dpo'"),
        (PAIRS, {"objective": "contrast"}, "Set negatives to contrast"),
        (PAIRS, {"objective": "kto", "prompt_weight": 1}, "prompt_weight cannot apply"),
        (QUESTIONS, {"objective": "choices", "reasoning_weight": 0}, "reasoning_weight cannot apply"),
        (PAIRS, {"objective": "choices"}, "Set choices_column or label_column"),
        ([{"query": "a", "choices": ["b", "c"]}], {"objective": "choices"}, "has an answer"),
        ([QUESTIONS[0] | {"negative": True}], {"objective": "choices"}, "row 0: a row with choices cannot be negative"),
        (UNPAIRED, {"objective": lambda targets: -targets.logprobs.mean()}, r"shape \[\].*no sum or mean"),
        (UNPAIRED, {"objective": lambda targets: targets.weights}, "no gradient"),
        (UNPAIRED, {"objective": lambda logits, labels: 0}, r"must be a function of \(targets\)"),
        (UNPAIRED, {"objective": lambda t: getattr(t, "reference" + "_logprobs"[:])}, "Set reference_model"),
    ],
)
def test_what_an_objective_cannot_take_is_refused(rows, settings, message, model, tokenizer):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.train(model, tokenizer, rows, **settings, **QUIET)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([QUESTIONS[0] | {"wieght": 2}], {"objective": "choices"}, "'wieght' is not 'weight'"),
        (QUESTIONS, {"objective": "choices", "long_rows": "drop"}, "long_rows drop does not apply"),
        (
            [
                {"prompt": prompt, "completion": text, "r": text != " two"}
                for prompt, best in [("a", " one"), ("b", "")]
                for text in (best, " two")
            ],
            {"objective": "dpo", "reward_column": "r"},
            "Left out 1 row (the first: row 3) whose better answers",
        ),
        (
            {"good": UNPAIRED[:1], "bad": [UNPAIRED[0] | {"completion": " two", "label": False}]},
            {"objective": "dpo", "eval_train": True},
            "pairs from two sets count in no reward_acc",
        ),
        (PAIRS, {"beta": 0.5}, "beta has no effect with the objective weighted"),
        (PAIRS, {"reference_model": "nowhere"}, "reference_model has no effect"),
        (PAIRS, {"objective": "dpo", "negatives": "rows"}, "negatives has no effect with the objective dpo"),
        (
            PAIRS + UNPAIRED[4:],
            {"objective": "dpo"},
            "no rejected answer for 1 row (the first: row 5), so they are left out",
        ),
        (
            [*PAIRS, PAIRS[0] | {"rejected": ""}],
            {"objective": "dpo"},
            "Left out 1 row with no weight (the first: row 5)",
        ),
    ],
)
def test_what_an_objective_passes_over_is_named(rows, settings, message, model, tokenizer, caplog):
    sy.train(model, tokenizer, rows, **settings, **QUIET)
    assert message in caplog.text


def test_a_trainer_evaluates_classes_as_train_does(model, tokenizer, tmp_path):
    rows = [{"text": text, "label": label} for text, label in [("the cat", "one"), ("is", "two"), ("good", "three")]]
    given = {"train_dataset": rows, "eval_dataset": rows[:2], "processing_class": tokenizer, "objective": "choices"}
    actual = WeightedTrainer(model, arguments(tmp_path), **given).evaluate()["eval_nll"]
    history = sy.train(model, tokenizer, rows, objective="choices", evals={"a": rows[:2]}, **QUIET).history
    assert actual == pytest.approx(history[0]["a/nll"])
    with pytest.raises(sy.SteelyardError, match="Set metric_for_best_model to acc"):
        WeightedTrainer(model, arguments(tmp_path, metric_for_best_model="loss"), **given)


def test_a_loss_gets_the_reference_scores_wherever_its_code_names_them(model, tokenizer):
    def nested(targets):
        return sum((1 + targets.logprobs - targets.reference_logprobs) ** power for power in (1, 2))

    result = sy.train(model, tokenizer, UNPAIRED, objective=lambda t: nested(t) / 2, divide_by="tokens", **QUIET)
    assert result.metrics["loss"] == pytest.approx(1, abs=1e-4)


def test_a_trainer_refuses_what_its_objective_would_get_wrong(model, tokenizer, tmp_path):
    given = {"args": arguments(tmp_path), "train_dataset": PAIRS, "processing_class": tokenizer, "objective": "dpo"}
    weighted = WeightedTrainer(model, **given | {"objective": "weighted"})
    for changes, message in [
        ({"train_dataset": weighted.train_dataset}, "another trainer's objective"),
        ({"model": None, "model_init": lambda: model}, "Set reference_model"),
        ({"labels": "a,b"}, "labels is for objective='choices'"),
        ({"callbacks": [lambda event: True]}, "takes a TrainerCallback"),
    ]:
        with pytest.raises(sy.SteelyardError, match=message):
            WeightedTrainer(**{"model": model} | given | changes)
