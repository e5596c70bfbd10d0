"""Rows that are easily misread, and data that cannot mean what was asked for."""

import re

import numpy as np
import pytest
import torch
from hf_ranks import arguments
from objective_formulas import QUIET, perturbed_copy
from random_rows import policy_gradient
from sample_chats import needs_trl_templates, reply, tokenizer_under, user
from tiny_tokenizers import KINDS, tiny_tokenizer, weighted_runs
from transformers import ByT5Tokenizer

import steelyard as sy
from steelyard.data.tokens import long_text, tokenize
from steelyard.evals.sets import prepare_eval_sets
from steelyard.hf import WeightedTrainer
from steelyard.settings.training import TrainSettings
from steelyard.training.data.encoding import encode_sets

PAIR = {"prompt": "the cat", "chosen": " is good", "rejected": " is bad"}


def encoded(rows, tokenizer, **settings):
    return encode_sets(rows, tokenizer, None, TrainSettings(**settings))["train"]


def evaluated(rows, tokenizer, **settings):
    return prepare_eval_sets({"val": rows}, tokenizer, None, TrainSettings(**settings))[0].evaluator


def error_of(function, *args, **settings):
    with pytest.raises(sy.SteelyardError) as raised:
        function(*args, **settings)
    return str(raised.value)


def test_a_custom_loss_is_told_what_unlikelihood_skips(model, tokenizer):
    seen = []

    def look(targets):
        seen.extend(zip(targets.weights.tolist(), targets.shared.tolist(), targets.syntax.tolist(), strict=True))
        return -targets.weights * targets.logprobs

    sy.train(model, tokenizer, [PAIR], objective=look, **QUIET)
    assert [each for each in seen if each[0] < 0] == [(-1, True, False), (-1, False, False), (-1, False, True)]
    assert [each for each in seen if each[0] > 0] == [(1, False, False)] * 3


@pytest.mark.parametrize("objective", ["kto", "dpo"])
@pytest.mark.parametrize(("column", "values"), [("thumbs_up", (True, False)), ("label", ("fine", "poor")), ("y", "AB")])
def test_data_without_a_bad_answer_is_refused(objective, column, values, model, tokenizer):
    rows = [
        {"prompt": "one", "completion": f" {n}", "id": n % 2, "note": f"{n}", column: values[n % 2]} for n in range(6)
    ]
    message = error_of(sy.train, model, tokenizer, rows, objective=objective)
    assert f"The column {column!r} seems to hold the verdict" in message
    rows = [row | {"label": n % 2 == 0} for n, row in enumerate(rows)]
    assert "rejected_reward" in sy.train(model, tokenizer, rows, objective=objective, **QUIET).metrics


@pytest.mark.parametrize("objective", ["kto", "dpo"])
def test_a_chats_label_of_0_is_its_sign_where_answers_are_judged(objective, model, tokenizer):
    rows = [{"messages": [user("one"), reply(text)], "label": label} for text, label in (("two", 1), ("no", 0))]
    assert [min(each.weights) for each in encoded(rows, tokenizer, objective=objective).examples] == [0, -1]
    assert "val/reward_acc" in sy.train(model, tokenizer, rows, objective=objective, evals={"val": rows}).metrics


@needs_trl_templates
def test_kto_scores_a_bad_answer_whole_after_a_prompt_of_its_own():
    tokenizer = tokenizer_under("qwen3")
    rows = [{"messages": [user(name), reply("A", "R")], "label": good} for name, good in (("p", True), ("q", False))]
    good, bad = (weighted_runs(each, tokenizer) for each in encoded(rows, tokenizer, objective="kto").examples)
    assert bad == [(good[0][0], -1)]
    assert bad[0][0].startswith("<think>")


@needs_trl_templates
def test_the_preference_margin_of_two_chats_is_that_of_their_pair(model):
    start = [user("q"), reply("earlier", "R"), user("r")]
    pair = [{"prompt": start, "chosen": [reply("yes")], "rejected": [reply("no")]}]
    chats = [{"messages": [*start, reply(text)], "label": text == "yes"} for text in ("yes", "no")]
    metrics = sy.evaluate(model, tokenizer_under("qwen3"), {"pair": pair, "chats": chats})
    assert metrics["chats/preference_margin"] == pytest.approx(metrics["pair/preference_margin"], rel=1e-4)


def test_neftune_is_off_beside_a_reference_model(model, tokenizer, tmp_path, caplog):
    args = arguments(tmp_path, neftune_noise_alpha=50)
    trainer = WeightedTrainer(model, args, train_dataset=[PAIR], processing_class=tokenizer, objective="dpo")
    assert trainer.train().training_loss == pytest.approx(np.log(2), abs=1e-5)
    assert "neftune_noise_alpha has no effect" in caplog.text


def test_a_bad_answer_whose_better_one_was_dropped_is_left_out(model, tokenizer, caplog):
    long = [{"prompt": "one", "completion": " two" * 30}, {"prompt": "one", "completion": " no", "negative": True}]
    sy.train(model, tokenizer, [PAIR, *long], objective="dpo", max_length=20, long_rows="drop", **QUIET)
    assert "whose better answers are empty or too long" in caplog.text


def test_rewards_that_differ_by_float32_rounding_are_equal(tokenizer, caplog):
    rewards = {"a": (0.3, float(np.float32(0.3))), "b": (0.3, 0.30001), "c": (-1e6 / 3, float(np.float32(-1e6 / 3)))}
    rows = [{"prompt": name, "completion": f" {n}", "r": each[n]} for name, each in rewards.items() for n in (0, 1)]
    weights = [sum(np.unique(each.weights)) for each in sy.encode(rows, tokenizer, reward_column="r")]
    assert weights == pytest.approx([0, 0, -1, 1, 0, 0])
    assert "2 of 3 groups" in caplog.text


def test_a_holdout_keeps_a_chat_with_the_rows_that_are_its_beginning(tokenizer, caplog):
    greeting = [user("Hi"), reply("Hello")]
    chats = [[*greeting, user(f"q{n}"), reply("a"), user("more"), reply("b")] for n in range(40)]
    rows = [{"messages": chat[:stop], "n": n} for n, chat in enumerate(chats) for stop in (4, 6)]
    split = encoded([*rows, {"messages": greeting, "n": -1}], tokenizer, holdout=0.2)
    held = {example.meta["n"] for example in split.holdout.examples}
    assert 5 < len(held) < 12
    assert held.isdisjoint(example.meta["n"] for example in split.examples)
    assert "both sides" not in caplog.text


def test_held_out_rollouts_keep_their_advantages_under_max_rows(tokenizer):
    rows = [{"prompt": f"q{n}", "completions": [" a", " b", " c"], "rewards": [1, 0, 0]} for n in range(20)]
    split = encoded(iter(rows), tokenizer, holdout=0.2, max_rows=10, reward_column="rewards")
    assert (len(split.examples), len(split.holdout.examples)) == (24, 6)
    assert max(split.holdout.examples[0].weights) == pytest.approx(2**0.5)


@pytest.mark.parametrize("column", ["input", "query", "problem", "context"])
def test_other_names_for_a_pairs_prompt(column, tokenizer):
    row = {column: PAIR["prompt"], "chosen": PAIR["chosen"], "rejected": PAIR["rejected"]}
    assert sy.encode([row], tokenizer) == sy.encode([PAIR], tokenizer)


def test_a_pair_without_a_prompt_names_the_text_that_it_leaves_out(tokenizer, caplog):
    sy.encode([{"situation": "the cat", "source": "web", "chosen": "It is good", "rejected": "It is bad"}], tokenizer)
    assert "set prompt='{situation}'" in caplog.text


def test_a_pair_of_objects_that_hold_messages(tokenizer):
    good = [user("one"), reply("two")]
    bad = [user("one"), reply("no")]
    row = {"chosen": {"messages": good, "system": "S"}, "rejected": {"messages": bad, "system": "S"}}
    assert sy.encode([row], tokenizer) == sy.encode([{"chosen": good, "rejected": bad, "system": "S"}], tokenizer)
    row["rejected"]["system"] = "T"
    assert "differ in 'system'" in error_of(sy.encode, [row], tokenizer)


@pytest.mark.parametrize("kind", KINDS)
def test_a_quoted_eos_stays_text_in_training_and_in_generation(kind, caplog):
    tokenizer = tiny_tokenizer(kind)
    row = {"prompt": "Is </s> good?", "completion": " No, `</s>` is bad.", "spans": [[6, 8, 2]]}
    (example,) = sy.encode([row], tokenizer)
    assert example.tokens.count(tokenizer.eos_token_id) == 1
    assert tokenizer.decode(example.tokens, skip_special_tokens=True) == row["prompt"] + row["completion"]
    assert "quotes the EOS" in caplog.text
    (prompt,) = evaluated([row], tokenizer, eval_kind="generate").examples
    assert prompt.tokens == example.tokens[: example.weights.index(1)]
    assert sy.encode([row], tokenizer, allow_turn_markers=True)[0].tokens.count(tokenizer.eos_token_id) == 3


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q: one A: two</s>Q: three A:", "completion": " yes"},
        {"prompt": "<s>[INST] one [/INST] two </s>\n<s>[INST] three [/INST]", "completion": " yes"},
        {"prompt": "one</s>", "completion": "two"},
        {"pieces": [["one", 0], "two", "</s>", "three"]},
        {"text": "one </s> two"},
    ],
)
def test_an_eos_that_ends_a_turn_or_a_document_is_the_token(row, tokenizer, caplog):
    assert sy.encode([row], tokenizer)[0].tokens.count(tokenizer.eos_token_id) == 2
    assert not caplog.text


@pytest.mark.parametrize(
    "borders",
    [
        {"seq_lengths": [4, 3]},
        {"position_ids": [0, 1, 2, 3, 0, 1, 2]},
        {"position_ids": torch.tensor([[2, 3, 4, 5, 2, 3, 4]]), "seq_lengths": "[4, 3]"},
    ],
)
def test_a_packed_row_is_split(borders, model, tokenizer, tmp_path):
    tokens = [50, 51, 52, 53, 60, 61, 62]
    mask = [0, 0, 1, 1, 1, 1, 1]
    apart = [{"input_ids": tokens[part], "completion_mask": mask[part]} for part in (slice(4), slice(4, 7))]
    packed = [{"input_ids": tokens, "completion_mask": mask, **borders}]
    assert sy.encode(packed, tokenizer) == sy.encode(apart, tokenizer)
    expected = sy.loss(model, sy.encode(apart, tokenizer)).item()
    trainer = WeightedTrainer(model, arguments(tmp_path), train_dataset=packed, processing_class=tokenizer)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)


def test_padding_in_a_packed_row_and_lengths_that_do_not_fit(tokenizer):
    row = {"input_ids": [2, 2, 50, 51, 60, 61], "attention_mask": [0, 0, 1, 1, 1, 1]}
    for borders in ({"position_ids": [1, 1, 0, 1, 0, 1]}, {"seq_lengths": [2, 2]}):
        assert [each.tokens for each in sy.encode([row | borders], tokenizer)] == [[50, 51], [60, 61]]
    assert "seq_lengths does not divide" in error_of(sy.encode, [row | {"seq_lengths": [5, 5]}], tokenizer)


def test_the_summary_lists_every_column_that_has_no_effect(model, tokenizer, capsys, caplog):
    scores = ["teacher_top_k", "oldLogProbs", "ref_logps", "logits"]
    rows = [{"q": "one", "a": " two", "weight": 2, "id": 1, "topic": "x", **dict.fromkeys(scores, (0.1, 0.2))}]
    sy.train(model, tokenizer, rows, prompt="{q}", completion="{a}")
    assert f"columns with no effect on training: id, topic, {', '.join(scores)}\n" in capsys.readouterr().err
    assert re.findall(r"'(\w+)' has no effect on the loss", caplog.text) == scores


def test_the_summary_counts_the_eos_inside_texts(tokenizer):
    assert "2 more inside texts" in str(sy.inspect([{"text": "a</s>b</s>c</s>"}], tokenizer, progress=False))


def test_a_lightly_weighted_question_is_still_the_prompt(tokenizer):
    pieces = {"pieces": [["the cat", 0.1], [" is good", 1]]}
    plain = {"prompt": "the cat", "completion": " is good"}
    for rows in ([pieces], sy.encode([plain], tokenizer, prompt_weight=0.1)):
        evaluator = evaluated(rows, tokenizer, metrics="exact_match")
        assert (tokenizer.decode(evaluator.examples[0].tokens), evaluator.answers) == ("<s>the cat", [["is good"]])
    negative = {"negative": True}
    assert sy.encode([pieces | negative], tokenizer) == sy.encode([plain | negative], tokenizer, prompt_weight=0.1)
    assert "Give the prompt's pieces weight 0" in error_of(
        evaluated, [{"pieces": ["a", "b"]}], tokenizer, metrics="bleu"
    )


def test_a_bad_row_whose_start_has_no_weight_finds_its_good_one(model, tokenizer):
    rows = [{"pieces": [["the cat", 0], " is good"]}, {"pieces": [["the cat is", 0], [" bad", -1]]}]
    as_tokens = {"input_ids": sy.encode(rows, tokenizer)[0].tokens, "weights": sy.encode(rows, tokenizer)[0].weights}
    settings = {"objective": "dpo", "reference_model": perturbed_copy(model), "lr": 1e-12, **QUIET}
    ways = ([PAIR], rows, [as_tokens, rows[1]], list(sy.encode([PAIR], tokenizer)))
    losses = [sy.train(model, tokenizer, each, **settings).metrics["loss"] for each in ways]
    assert losses == pytest.approx([losses[0]] * len(ways), rel=1e-5)


@pytest.mark.parametrize("begun", ["It is", "It is "])
def test_choices_continue_the_assistants_open_turn(begun, tokenizer, jsonl):
    rows = [{"query": [user(f"q{n}"), reply(begun)], "choices": ["good", "bad"], "answer": 0} for n in (1, 2)]
    example = evaluated(rows[1:], tokenizer, shots=1, shots_data=jsonl(rows[:1])).examples[1]
    chat = [user("q1"), reply("It is good"), user("q2"), reply("It is bad")]
    assert tokenizer.decode(example.tokens) + "<|im_end|>\n" == tokenizer.apply_chat_template(chat, tokenize=False)
    assert weighted_runs(example, tokenizer) == [(" bad", 1)]


def test_the_choices_of_a_long_question_keep_the_same_query(tokenizer):
    rows = [{"query": "one two three " * 9 + "the cat", "choices": ["is", "is good is good"], "answer": 0}]
    short, long = evaluated(rows, tokenizer, max_length=12).examples
    assert (len(long.tokens), short.tokens) == (12, long.tokens[: len(short.tokens)])


@pytest.mark.parametrize(
    ("row", "hint"),
    [
        (
            {"origin": "quiz", "prompt": [user("2+2?")], "skill": "sums", "grader": {"ground_truth": "4", "by": "x"}},
            "Name its answer: completion='{grader.ground_truth}'.",
        ),
        ({"request": {"input": [user("2+2?")]}, "expected_answer": "4"}, "request.input holds messages."),
        ({"question": "2+2?", "day": "1", "answer_a": "4", "answer_b": "5"}, "If answer_a and answer_b are a good"),
        ({"starts": ["a", "b"], "ending": "c", "gold": 0}, "Rename its columns, or name them"),
        ({"expected_answer": "4", "origin": "quiz", "skill": "sums"}, "Rename its columns, or name them"),
        ({"id": 3, "english": "one", "german": "eins"}, "prompt='{english}', completion=' {german}'."),
        (
            {"source": "quiz", "task_text": "What is 2+2?", "solution": "4"},
            "prompt='{task_text}', completion=' {solution}'",
        ),
        ({"question": "Is it?", "context": "It is.", "answer": "4"}, "Add ['context'] to the prompt if"),
        ({"question": "2+2?", "options": ["4", "5"], "label": 0}, "set objective to choices"),
        ({"id": 3, "body": "one"}, "Name its text: completion='{body}'."),
    ],
)
def test_a_hint_offers_only_templates_that_read_the_row_sensibly(row, hint, tokenizer):
    message = error_of(sy.encode, [row], tokenizer)
    assert hint in message
    offered = dict(re.findall(r"(prompt|completion)='(.*?)'", message))
    assert bool(offered) == ("=" in hint or "Add" in hint)
    if offered:
        assert weighted_runs(sy.encode([row], tokenizer, **offered)[0], tokenizer)[0][0].strip()[0] in "4eo"


def test_a_rows_only_chat_may_be_its_history_and_contexts_may_be_context_options(tokenizer):
    chat = [user("one"), reply("two")]
    (example,) = sy.encode([{"place": "main", "history": chat}], tokenizer)
    assert example == sy.encode([{"place": "main", "messages": chat}], tokenizer)[0]
    rows = [{name: ["one", "two"], "continuation": "is good", "gold": 1} for name in ("contexts", "context_options")]
    first, second = ([each.tokens for each in evaluated([row], tokenizer).examples] for row in rows)
    assert first == second


def test_tokenised_rows_without_an_eos_get_a_remedy_that_works(model, tokenizer, caplog):
    sy.train(model, tokenizer, [dict(tokenizer("the cat", padding="max_length", max_length=8))], **QUIET)
    assert "The tokenised rows hold none. Append the EOS" in caplog.text
    caplog.clear()
    sy.train(model, tokenizer, [dict(tokenizer("the cat</s>", padding="max_length", max_length=8))], **QUIET)
    assert "EOS" not in caplog.text


def test_a_warning_names_its_training_set(model, tokenizer, caplog):
    sets = {"first": [{"text": "one"}], "second": [{"text": "two"}]}
    sy.train(model, tokenizer, sets, weight_rules={"one": 2}, **QUIET)
    assert re.findall(r"Training set (\w+): The weight rule", caplog.text) == ["second"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_row_is_tokenised_in_parts_as_it_is_whole(kind, monkeypatch):
    rng = np.random.RandomState(0)
    words = ["the", " cat", " football", " is", "\n\n", "   ", "é", "語", " three" * 90, "a" * 700, "Answer:", " </s> "]
    texts = ["".join(rng.choice(words, 150)) for _ in range(3)]
    rows = [{"pieces": [[texts[0], 0], [texts[1], -1], [texts[2], -2]]}, {"text": "".join(texts)}]
    tokenizer = tiny_tokenizer(kind)
    settings = {"objective": "kto"}
    whole = encoded(rows, tokenizer, **settings).examples
    lengths = []
    encode = tokenize.ExampleTokenizer._encode
    monkeypatch.setattr(long_text, "PART_CHARACTERS", 4000)
    monkeypatch.setattr(tokenize, "PART_CHARACTERS", 4000)

    def measured(self, text, **options):
        lengths.append(max(map(len, text)))
        return encode(self, text, **options)

    monkeypatch.setattr(tokenize.ExampleTokenizer, "_encode", measured)
    assert encoded(rows, tokenizer, **settings).examples == whole
    assert max(lengths) == 4000


def test_a_holdout_of_a_loader_that_shuffles(tokenizer):
    rows = [{"prompt": f"q{n}", "completion": " a", "n": n} for n in range(40)]
    split = encoded(torch.utils.data.DataLoader(rows, batch_size=None, shuffle=True), tokenizer, holdout=0.25)
    assert sorted(each.meta["n"] for each in split.examples + split.holdout.examples) == list(range(40))


@pytest.mark.parametrize("settings", [{"long_rows": "drop"}, {"long_rows": "cut_end"}])
def test_a_holdout_whose_rows_are_all_too_long_is_drawn_again(settings, tokenizer):
    rows = [{"prompt": f"q{n}" + " one" * 40 * (n % 4 > 0), "completion": " a", "n": n} for n in range(20)]
    for seed in range(4):
        (held,) = encoded(rows, tokenizer, holdout=0.05, max_length=20, seed=seed, **settings).holdout.examples
        assert held.meta["n"] % 4 == 0


@pytest.mark.parametrize("column", [{"query": "Why?"}, {"context": "pets"}])
def test_a_pair_of_transcripts_takes_no_prompt_from_a_column(column, tokenizer):
    pair = {side: f"Human: Why?\nAssistant: {text}" for side, text in (("chosen", "yes"), ("rejected", "no"))}
    assert [each.tokens for each in sy.encode([pair | column], tokenizer)] == [
        each.tokens for each in sy.encode([pair], tokenizer)
    ]


def test_an_untrained_last_reply_is_not_the_answer(model, tokenizer):
    end = [user("thanks"), reply("fine", weight=0)]
    rows = [{"messages": [user("q"), reply(text, weight=weight), *end]} for text, weight in (("yes", 1), ("no", -1))]
    assert sy.train(model, tokenizer, rows, objective="dpo", **QUIET).metrics["loss"] == pytest.approx(np.log(2))


@needs_trl_templates
@pytest.mark.parametrize("objective", ["dpo", "kto", "weighted", policy_gradient])
def test_a_list_of_encoded_examples_keeps_their_meaning_until_one_is_edited(objective, model):
    tokenizer = tokenizer_under("qwen3")
    answers = [[reply(text, "R"), user("again"), reply(text, "S")] for text in ("the cat", "the dog")]
    examples = sy.encode([{"prompt": [user("q")], "chosen": answers[0], "rejected": answers[1]}], tokenizer)
    settings = {"objective": objective, "lr": 1e-12, "max_grad_norm": 0, **QUIET}
    whole = sy.train(model, tokenizer, examples, **settings).metrics
    listed = sy.train(model, tokenizer, list(examples), **settings).metrics
    assert (listed["loss"], listed["grad_norm"]) == pytest.approx((whole["loss"], whole["grad_norm"]), rel=1e-4)
    edited = list(examples)
    edited[-1].weights = [2 * weight for weight in edited[-1].weights]
    assert min(encoded(edited, tokenizer, objective=objective).examples[-1].weights) == -2


def test_an_answer_with_label_0_is_not_a_reference_text_where_labels_are_signs(tokenizer):
    rows = [{"messages": [user("q"), reply(text)], "label": label} for text, label in (("yes", 1), ("no", 0))]
    assert evaluated(rows, tokenizer, objective="kto", metrics="exact_match").answers == [["yes"], []]


def test_a_prompt_is_cut_for_another_answer_with_a_warning_and_across_sets_only_to_compare(tokenizer, caplog):
    good = {"prompt": "one two three " * 3, "completion": " yes"}
    bad = good | {"completion": " no" * 8, "negative": True}
    length = len(sy.encode([good], tokenizer)[0].tokens)
    assert len(sy.encode([good, bad], tokenizer, max_length=length)[0].tokens) < length
    assert "The prompt of 1 answer is cut to match that of a longer answer" in caplog.text
    sets = {"train": [good], "bad": {"data": [bad], "max_length": length}}
    assert len(encoded(sets, tokenizer).examples[0].tokens) == length
    assert len(encoded(sets, tokenizer, objective="dpo").examples[0].tokens) < length


def test_a_quoted_eos_beside_markup_under_rules_and_with_a_slow_tokenizer(tokenizer):
    row = {"prompt": "q", "completion": " <del>old</s> <b>new</b>"}
    for rules in ({}, {" <b>": 0}, {"old": 0}):
        assert sy.encode([row], tokenizer, weight_rules=rules)[0].tokens.count(tokenizer.eos_token_id) == 1
    assert "set allow_turn_markers" in error_of(sy.encode, [row], ByT5Tokenizer())
