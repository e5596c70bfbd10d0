"""Sampling and grading answers, in `sample` and in an evaluation."""

import json
import re
from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from tiny import tiny_model
from tiny_tokenizers import CHATML, tiny_tokenizer

import steelyard as sy
from steelyard.data.chat.output.parsing import Reply
from steelyard.evals.sampling.editing import without_phrases
from steelyard.evals.sampling.grading import Grade, Grader, good_samples
from steelyard.evals.sampling.loops import loop_span
from steelyard.settings.evaluation import SampleSettings

PROMPTS = ["the cat is", "one two three one two", "football"]
SHORT = {"max_new_tokens": 6, "seed": 0, "progress": False}


def tokens_with_sign(example, sign):
    """Returns the tokens whose weights are positive if `sign` is 1, or negative if it is -1."""
    return [token for token, weight in zip(example.tokens, example.weights, strict=True) if weight * sign > 0]


def is_long(row, text):
    return len(text) > 8


@pytest.mark.parametrize("family", ["llama", "t5", "mamba"])
@pytest.mark.parametrize("new_tokens", [2, 9])
@pytest.mark.partly_slow(quick=3)
def test_samples_equal_those_of_the_plain_model_and_each_prompt_is_computed_once(family, new_tokens):
    model = tiny_model(family, torch.float32)
    tokenizer = tiny_tokenizer("metaspace")
    model.generation_config.eos_token_id = list(range(40))  # so that the samples end at different steps
    settings = SHORT | {"samples": 5, "max_new_tokens": new_tokens}
    expected = sy.sample(model, tokenizer, PROMPTS, fast_paths={"kv_cache": False}, **settings)
    assert sy.sample(model, tokenizer, PROMPTS, **settings) == expected
    assert len({row["completion"] for row in expected}) > len(PROMPTS)

    def computed(samples):
        counts = []
        prompt_reader = model.get_encoder() if family == "t5" else model
        embedding = prompt_reader.get_input_embeddings()
        with embedding.register_forward_hook(lambda _, args, __: counts.append(args[0].numel())):
            sy.sample(model, tokenizer, PROMPTS[1:2], **settings | {"samples": samples})
        return counts[0]

    computed(1)  # The first call verifies the fast paths.
    assert computed(5) == computed(1)


def test_first_tokens_follow_the_models_distribution(model, tokenizer):
    model.lm_head.weight.data *= 30
    probabilities = model(torch.tensor([tokenizer.encode("the cat")])).logits[0, -1].softmax(-1)
    rows = sy.sample(model, tokenizer, ["the cat"], **SHORT | {"samples": 1000, "max_new_tokens": 1, "top_k": 0})
    counts = Counter(row["completion"] for row in rows)
    expected = Counter()
    for token, probability in enumerate(probabilities.tolist()):
        expected[tokenizer.decode(token, skip_special_tokens=True)] += probability
    for text, probability in expected.most_common(4):
        standard_error = (probability * (1 - probability) / 1000) ** 0.5
        assert abs(counts[text] / 1000 - probability) < 4 * standard_error


@pytest.mark.parametrize("kind", ["bos", "metaspace"])
@pytest.mark.parametrize(
    ("prompt", "settings"),
    [
        ({"prompt": "the cat is "}, {}),
        ({"q": "the cat", "label": 0, "completion": "gold"}, {"prompt": "{q} is"}),
        ({"q": "the cat"}, {"prompt": "{q}", "chat": True}),
        (
            {"messages": [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}], "system": "is"},
            {},
        ),
    ],
)
@pytest.mark.partly_slow(quick=4)
def test_the_rows_train_as_they_are_after_the_prompt_that_was_sampled_from(kind, prompt, settings, model, warned):
    tokenizer = tiny_tokenizer(kind, CHATML)
    words = tokenizer.convert_tokens_to_ids(["q", "j", "z"])
    model.lm_head.weight.data *= 0.1  # so that each of them comes up
    allowed = {*words, tokenizer.eos_token_id}
    model.generation_config.suppress_tokens = sorted(set(range(model.config.vocab_size)) - allowed)
    seen = []
    with model.get_input_embeddings().register_forward_hook(lambda _, args, __: seen.append(args[0][0].tolist())):
        sy.generate(model, tokenizer, [prompt], **settings, max_new_tokens=1)
    given = seen[-1]
    rows = sy.sample(model, tokenizer, [prompt], avoid="j", samples=200, **SHORT | settings | {"max_new_tokens": 3})
    distinct = {(row["completion"], row["hit_cap"]): row for row in rows if row["completion"]}
    rows = list(distinct.values())
    assert {(row["negative"], row["hit_cap"]) for row in rows} == set(product((True, False), repeat=2))
    warned.clear()
    for row in json.loads(json.dumps(rows)):
        (example,) = sy.encode([row], tokenizer, model=model)
        assert example.tokens[: len(given)] == given
        trained = tokenizer.decode(tokens_with_sign(example, 1))
        penalised = tokenizer.decode(tokens_with_sign(example, -1))
        assert penalised.strip() == "j" * row["completion"].count("j")
        if row["negative"]:
            assert not trained
        else:
            assert trained.strip().startswith(row["completion"].strip())
            assert (trained.strip() == row["completion"].strip()) == row["hit_cap"]
    assert warned == []


def test_a_prediction_that_was_cut_off_gets_no_trained_eos(model, tokenizer):
    (row,) = sy.predict(model, tokenizer, [{"q": "one", "a": " two"}], prompt="{q}", max_new_tokens=2)
    assert row["hit_cap"]
    (predicted,) = sy.encode([row], tokenizer, prompt="{q}", completion="{prediction}")
    (gold,) = sy.encode([row], tokenizer, prompt="{q}", completion="{a}")
    assert predicted.weights[-1] == 0
    assert gold.weights[-1] == 1
    inspection = str(sy.inspect([row], tokenizer, prompt="{q}", completion="{prediction}"))
    assert "not in 1 row with hit_cap" in " ".join(inspection.split())


def test_the_rewards_may_become_advantages_instead(model, tokenizer):
    rows = sy.sample(model, tokenizer, PROMPTS[:1], reward=lambda row, text: len(text), **SHORT)
    rewards = np.array([row["reward"] for row in rows])
    assert [row["negative"] for row in rows] == (rewards < rewards[rewards > 0].mean()).tolist()
    weights = [max(example.weights, key=abs) for example in sy.encode(rows, tokenizer, reward_column="reward")]
    assert weights == pytest.approx(np.where(rewards, (rewards - rewards.mean()) / rewards.std(), 0))


@pytest.mark.parametrize(
    ("rewards", "avoided", "good"),
    [
        ([1, 0, 1], [], [0, 2]),
        ([0, 0], [], []),
        ([1, 1], [1], [0]),
        ([-3, -1, -8], [], [0, 1]),
        ([0, 0, 1], [2], []),
        ([0.5, 0.5, 1], [2], [0, 1]),
    ],
)
def test_which_samples_are_good(rewards, avoided, good):
    grades = [Grade(reward, [n in avoided], False, [], False) for n, reward in enumerate(rewards)]
    assert np.flatnonzero(good_samples(grades)).tolist() == good


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ("Fine. " + "I am a big fan of it. " * 4 + "Bye", "Fine. I am a big fan of it. <>Bye"),
        ("We sailed. The ferry leaves at dawn from pier nine. The ferry leaves at dawn from pier nine.", "nine. <>"),
        ("it is " + "very " * 9, "it is very <>"),
        ("Done" + "\n" * 40, "Done\n<>"),
        ("好。" + "我喜欢猫。" * 9, "好。我喜欢猫<>"),
        ("It is very, very, very good.", None),
        ("| a |\n|" + "-" * 60 + "|\n| 1 |", None),
        ("".join(f"{n}. Stir the soup.\n" for n in range(9)), None),
        ("", None),
    ],
)
def test_the_span_of_a_loop(text, start):
    span = loop_span(text)
    assert (span is None) == (start is None)
    if span:
        assert f"{text[: span[0]]}<>{text[span[1] :]}".endswith(start)


def test_a_pattern_sees_the_start_of_an_answer_after_its_space():
    grader = Grader(SampleSettings(avoid=re.compile("^of course", re.IGNORECASE)))
    assert grader({}, "", Reply(" Of course, of course")).spans == [(1, 10)]


def test_a_prompt_without_a_good_sample_is_counted(model, tokenizer, warned):
    sy.sample(model, tokenizer, PROMPTS, reward=lambda row, text: row["prompt"] == "football", **SHORT)
    assert warned == [
        "2 of 3 prompts had no good sample (the first: row 0). To find some, raise samples or temperature."
    ]


@pytest.mark.parametrize("result", ["1 / 0", "None", "'yes'", "float('nan')"])
def test_a_failing_grader_is_named_and_the_samples_are_kept(result, command, model_folder, jsonl, tmp_path):
    (tmp_path / "mine.py").write_text(f"def grade(row, text): return {result} if row['prompt'] == 'football' else 1")
    flags = [model_folder, "--data", jsonl([{"prompt": text} for text in PROMPTS]), "--max-new-tokens", 3]
    expected = [json.loads(line)["completion"] for line in command("sample", *flags)[1].split("\n")[:-1]]
    status, _, error = command("sample", *flags, "--reward", f"{tmp_path / 'mine.py'}:grade", "--out", tmp_path / "a")
    assert status == 2
    assert f"line 3 with the text {expected[16]!r}" in error
    assert "a.so-far" in error
    kept = [json.loads(line)["completion"] for line in (tmp_path / "a.so-far").read_text().split("\n")[:-1]]
    assert sorted(kept) == sorted(expected)


def test_an_evaluation_counts_what_sample_gives(model, tokenizer):
    settings = SHORT | {"samples": 4, "reward": is_long, "avoid": ["e", "[a-d]"], "avoid_repeats": True}
    settings["temperature"] = 1
    rows = sy.sample(model, tokenizer, PROMPTS, **settings)
    metrics = sy.evaluate(model, tokenizer, {"v": PROMPTS, "documents": [{"text": "one two"}]}, **settings)
    passes = np.reshape([row["reward"] and not row["spans"] for row in rows], (3, 4))
    expected = {
        "reward": np.mean([row["reward"] for row in rows]),
        "pass@1": passes.mean(),
        "pass@1_stderr": passes.mean(axis=1).std(ddof=1) / 3**0.5,
        "pass@4": passes.any(axis=1).mean(),
        "avoid_rate": np.mean([bool(row["spans"]) for row in rows]),
        "avoid_rate/pattern=e": np.mean(["e" in row["completion"] for row in rows]),
        "repeat_rate": 0,
        "hit_cap": np.mean([row["hit_cap"] for row in rows]),
    }
    assert 0 < expected["avoid_rate"] < 1
    assert {name: metrics[f"v/{name}"] for name in expected} == pytest.approx(expected)
    assert "documents/loss" in metrics


def test_without_samples_an_evaluation_grades_the_usual_output(model, tokenizer):
    texts = sy.generate(model, tokenizer, PROMPTS, **SHORT)
    rows = [
        {"prompt": prompt, "completion": text, "part": n % 2}
        for n, (prompt, text) in enumerate(zip(PROMPTS, texts, strict=True))
    ]
    settings = {"reward": lambda row, text: text == row["completion"], "metrics": "loss,chrf", "group_by": "part"}
    metrics = sy.evaluate(model, tokenizer, {"v": rows}, **SHORT, **settings)
    assert (metrics["v/reward"], metrics["v/reward/part=1"]) == (1, 1)
    assert "v/loss" in metrics


@pytest.mark.parametrize(
    ("text", "edited"),
    [
        ("Of course, here it is.", "Here it is."),
        (" Of course!\n\nHere. Of course: two.", " Here. Two."),
        ("It is, of course, here.", None),
        ("Of course it is.", None),
        ("Of course!", None),
        ("Of course! It is of course here.", None),
    ],
)
def test_only_a_phrase_that_stands_by_itself_is_cut_out(text, edited):
    for pattern in ("of course", r"\s*of course[,!:]?"):
        assert without_phrases(text, [match.span() for match in re.finditer(pattern, text, re.IGNORECASE)]) == edited


def test_loops_at_a_low_temperature_replace_some_samples(model, tokenizer):
    model.generation_config.sequence_bias = [[[tokenizer.convert_tokens_to_ids("q")], 6.0]]
    settings = SHORT | {"max_new_tokens": 40}
    rows = sy.sample(model, tokenizer, PROMPTS[1:2], avoid_repeats=True, **settings)

    def completions(samples, temperature):
        sampled = sy.sample(model, tokenizer, PROMPTS[1:2], samples=samples, temperature=temperature, **settings)
        return [row["completion"] for row in sampled]

    usual = completions(samples=8, temperature=1)
    cold = completions(samples=4, temperature=0.3)
    loops = list(filter(loop_span, cold))
    assert loops
    assert [row["completion"] for row in rows] == usual[: -len(loops)] + loops


def test_matches_that_overlap_are_one_phrase():
    text = " Of course, here it is"
    grader = Grader(SampleSettings(avoid=[r"(?i)^\W*of course", "course"]))
    assert without_phrases(text, grader({}, "", Reply(text)).spans) == " Here it is"


def test_reasoning_without_a_reply_does_not_pass():
    grader = Grader(SampleSettings(avoid="a"))
    replies = [Reply("", "hm"), Reply(" "), Reply("yes", "hm"), Reply("", "hm", [{"name": "f"}])]
    grades = [grader({}, "", reply) for reply in replies]
    assert good_samples(grades) == [grade.reward > 0 for grade in grades] == [False, False, True, True]


@pytest.mark.parametrize(
    ("columns", "template", "weight"),
    [({"weight": -2}, "{q}", 2), ({"weight": 70}, "{q} {weight}", 1), ({"reward": 0, "negative": True}, "{q}", 1)],
)
def test_a_prompts_own_marks_do_not_judge_its_samples(columns, template, weight, model, tokenizer):
    rows = sy.sample(model, tokenizer, [{"q": "one", **columns}], prompt=template, samples=2, **SHORT)
    assert {value for example in sy.encode(rows, tokenizer) for value in example.weights} == {0, weight}


@pytest.mark.parametrize("prompt", ["one", [{"role": "user", "content": "one"}]], ids=["text", "chat"])
def test_only_the_start_of_an_avoided_word_is_penalised(prompt, model, tokenizer):
    """Otherwise the model learns to begin the word and then break it off."""
    tokens = [*tokenizer.encode("qjz, zjq qq", add_special_tokens=False), tokenizer.eos_token_id]
    model.generation_config.sequence_bias = [[tokens[: index + 1], 100.0 * (index + 1)] for index in range(len(tokens))]
    (row,) = sy.sample(model, tokenizer, [{"prompt": prompt}], samples=1, avoid="qjz, zjq", max_new_tokens=len(tokens))
    (example,) = sy.encode([row], tokenizer)
    penalised = [token for token, weight in zip(example.tokens, example.weights, strict=True) if weight]
    assert row["completion"] == "qjz, zjq qq"
    assert tokenizer.decode(penalised).replace(" ", "") == "q,z"
    assert max(example.weights) == 0
