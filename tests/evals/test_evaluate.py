"""Loss sets, choices and classes, against the model's own forward pass."""

import json
import math
import statistics

import pytest
import torch
from sklearn.metrics import confusion_matrix, f1_score
from tiny import dense_logprobs, dense_loss, dense_weighted_logprobs, random_examples, tiny_model
from tiny_tokenizers import tiny_tokenizer

import steelyard as sy

QUIET = {"progress": False}
QUESTIONS = [
    {"query": "the cat is", "choices": ["good", "bad", "good one two"], "answer": 0},
    {"query": "Answer:", "choices": ["yes", "no"], "answer": 1},
    {"query": "the cat", "choices": ["is good", "is bad", "one", "three"], "answer": 2},
    {"query": "one two", "choices": ["three", "the football"], "answer": 1},
]


def loglik(model, tokenizer, context, continuation, **options):
    start = tokenizer.encode(context, **options)
    tokens = tokenizer.encode(context + continuation, **options)
    weights = [0] * len(start) + [1] * (len(tokens) - len(start))
    return dense_weighted_logprobs(model, sy.Example(tokens, weights)).sum().item()


def written(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("size", [1, 50, 1000])
def test_the_loss_is_total_over_total_whatever_the_batching(size, tokenizer):
    model = tiny_model()
    examples = random_examples(0, count=7)
    metrics = sy.evaluate(model, tokenizer, {"val": examples}, micro_batch_tokens=size, **QUIET)
    assert metrics["val/loss"] == pytest.approx(dense_loss(model, examples).item())
    for name, keep in (("positive", max), ("negative", min)):
        side = [sy.Example(example.tokens, [keep(weight, 0) for weight in example.weights]) for example in examples]
        assert metrics[f"val/{name}_loss"] == pytest.approx(dense_loss(model, side).item())


@pytest.mark.parametrize("kind", ["bos", "metaspace"])
def test_perplexity_accuracy_and_bits_per_byte(kind, model):
    tokenizer = tiny_tokenizer(kind)
    rows = [{"prompt": "the cat", "completion": " is good one", "weight": 3}]
    sy.train(model, tokenizer, rows, max_steps=2, lr=3e-3, precision="fp32", **QUIET)
    (example,) = sy.encode(rows, tokenizer)
    logprobs = dense_weighted_logprobs(model, example)
    weighted = torch.tensor(example.weights[1:]) > 0
    hits = dense_logprobs(model, example).argmax(dim=1) == torch.tensor(example.tokens[1:])
    metrics = sy.evaluate(model, tokenizer, {"val": rows}, **QUIET)
    assert metrics["val/perplexity"] == pytest.approx(math.exp(-logprobs.mean().item()), rel=1e-4)
    assert metrics["val/token_accuracy"] == pytest.approx(hits[weighted].float().mean().item())
    bits = -logprobs[:-1].sum().item() / math.log(2)
    assert metrics["val/bits_per_byte"] == pytest.approx(bits / len(" is good one"), rel=1e-4)


def test_rows_on_disk_and_a_breakdown_by_column(model, tokenizer, tmp_path):
    rows = [{"text": text, "genre": genre, "loss": "mine"} for text, genre in (("one", "a"), ("two", "b"), ("no", "a"))]
    metrics = sy.evaluate(model, tokenizer, {"val": rows}, group_by="genre", out=tmp_path, **QUIET)
    examples = sy.encode(rows, tokenizer)
    assert metrics["val/loss/genre=a"] == pytest.approx(dense_loss(model, examples[::2]).item())
    for line, row, example in zip(written(tmp_path / "val.results.jsonl"), rows, examples, strict=True):
        assert (line["text"], line["genre"], line["input_loss"]) == tuple(row.values())
        assert line["loss"] == pytest.approx(dense_loss(model, [example]).item())


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mamba"])
@pytest.mark.parametrize("size", [1, 12, 1000])
@pytest.mark.partly_slow(quick=6)
def test_choice_logliks_equal_one_forward_pass_each(family, size, tokenizer):
    model = tiny_model(family)
    rows = [row | {"query": "one two three " * 6 + row["query"]} for row in QUESTIONS] + QUESTIONS
    for scores, row in zip(sy.score_choices(model, tokenizer, rows, micro_batch_tokens=size), rows, strict=True):
        expected = [loglik(model, tokenizer, row["query"], f" {choice}") for choice in row["choices"]]
        assert scores == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_a_cached_prefix_changes_nothing(seed, tokenizer, monkeypatch):
    model = tiny_model("mistral" if seed % 2 else "llama")
    examples = random_examples(seed, 12, weights=[0] * 9 + [1])
    monkeypatch.setattr("steelyard.api.losses.micro_batch_tokens", lambda *_, **__: 1 + 5 * seed)
    with torch.no_grad():
        for actual, example in zip(sy.logprobs(model, examples), examples, strict=True):
            torch.testing.assert_close(actual, dense_weighted_logprobs(model, example), atol=1e-5, rtol=0)


def test_a_passage_is_computed_once_across_many_small_batches(model, tokenizer):
    passage = "one two three " * 100
    rows = [{"query": f"{passage}{n}:", "choices": ["yes one", "no two"]} for n in range(40)]
    sy.score_choices(model, tokenizer, rows[:1])
    sizes = []
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, output: sizes.append(inputs[0].numel()))
    sy.score_choices(model, tokenizer, rows, micro_batch_tokens=16)
    length = len(tokenizer.encode(passage))
    assert len(sizes) > 5
    assert sum(sizes) < length + 40 * 6
    assert sorted(sizes)[-2] <= 16


def test_accuracies_with_their_errors_and_token_details(model, tokenizer, tmp_path):
    metrics = sy.evaluate(model, tokenizer, {"quiz": QUESTIONS}, out=tmp_path, token_details=True, **QUIET)
    lines = written(tmp_path / "quiz.results.jsonl")
    for name, length in (("acc", lambda _: 1), ("acc_norm", len)):
        right = []
        for line, row in zip(lines, QUESTIONS, strict=True):
            scored_choices = zip(line["choice_logliks"], line["choices"], strict=True)
            scores = [score / length(choice) for score, choice in scored_choices]
            right.append(scores.index(max(scores)) == row["answer"])
        assert metrics[f"quiz/{name}"] == statistics.mean(right)
        assert metrics[f"quiz/{name}_stderr"] == pytest.approx(statistics.stdev(right) / 2)
    details = lines[0]["token_details"][2]
    assert "".join(token["text"] for token in details) == " good one two"
    assert sum(token["logprob"] for token in details) == pytest.approx(lines[0]["choice_logliks"][2])


def test_ties_give_chance(model, tokenizer):
    torch.nn.init.zeros_(model.lm_head.weight)
    rows = [{"query": "Answer:", "choices": ["yes", "no", "two", "cat"], "answer": 0}] * 3
    assert sy.evaluate(model, tokenizer, {"quiz": rows}, **QUIET)["quiz/acc"] == 0.25


@pytest.mark.parametrize("kind", ["plain", "bos"])
@pytest.mark.parametrize("query", ["the foot", "foot", ""])
def test_a_token_across_the_join_is_scored(kind, query, model):
    ((score,),) = sy.score_choices(model, tiny_tokenizer(kind), [{"query": query, "choices": ["ball"]}], separator="")
    assert -math.inf < score < 0


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"query": "one", "choices": ["yes", "no"], "answer": 1}, {}),
        ({"query": "one", "choices": ["yes", "no"], "answer": "b"}, {}),
        ({"query": "one", "choices": '["yes", "no"]', "answer": "1"}, {}),
        ({"query": "one", "choices": ["yes", "no"], "answer": "no"}, {}),
        ({"question": "one", "choices": {"text": ["yes", "no"], "label": ["A", "B"]}, "answerKey": "B"}, {}),
        ({"question": "one", "choices": {"text": ["yes", "no"], "label": ["1", "2"]}, "answerKey": "2"}, {}),
        ({"question": "one", "mc1_targets": {"yes": 0, "no": 1}}, {}),
        ({"question": "one", "mc1_targets": {"choices": ["yes", "no"], "labels": [0, 1]}}, {}),
        ({"question": "one", "options": ["yes", "no"], "label": "B", "answer": None}, {}),
        ({"q": "n", "c": ["yes", "no"], "a": 1}, {"prompt": "o{q}e", "choices_column": "c", "answer_column": "a"}),
    ],
)
def test_formats_of_questions(row, settings, model, tokenizer):
    yes = loglik(model, tokenizer, "one", " yes")
    no = loglik(model, tokenizer, "one", " no")
    assert sy.score_choices(model, tokenizer, [row], **settings) == [pytest.approx([yes, no])]
    assert sy.evaluate(model, tokenizer, {"q": [row]}, **settings, **QUIET)["q/acc"] == (no > yes)


def test_a_number_that_is_an_index_and_a_text_must_be_explained(model, tokenizer):
    rows = [{"query": "one", "choices": [1, 2], "answer": 1}]
    with pytest.raises(sy.SteelyardError, match="ambiguous: '2' as index but '1' as text"):
        sy.evaluate(model, tokenizer, {"q": rows})
    both = [sy.evaluate(model, tokenizer, {"q": rows}, answer_as=way, **QUIET)["q/acc"] for way in ("index", "text")]
    assert sorted(both) == [0, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"choices": ["yes", ""]}, r"row 1: choices\[1\] is empty"),
        ({"choices": []}, "row 1: choices is empty"),
        ({"answer": 3}, "names none of the 2 choices"),
        ({"query": None}, "no query"),
        ({"choices": ["yes", "one " * 600]}, "with choice 1 it has"),
    ],
)
def test_a_bad_question_is_refused_before_the_model_runs(change, message, model, tokenizer):
    model.forward = None
    with pytest.raises(sy.SteelyardError, match=message):
        sy.evaluate(model, tokenizer, {"quiz": [QUESTIONS[1], QUESTIONS[1] | change]})


def test_shots_and_chat_templates(model, tokenizer, jsonl):
    prefix = "the cat is good\n\nAnswer: no\n\n"
    last = QUESTIONS[3]
    expected = [loglik(model, tokenizer, prefix + last["query"], f" {choice}") for choice in last["choices"]]
    assert sy.score_choices(model, tokenizer, QUESTIONS, shots=2)[1:] == [pytest.approx(expected)]
    assert sy.score_choices(model, tokenizer, [last], shots=2, shots_data=jsonl(QUESTIONS)) == [pytest.approx(expected)]
    turns = [("user", "the cat is"), ("assistant", "good"), ("user", last["query"])]
    messages = [{"role": role, "content": content} for role, content in turns]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    expected = [loglik(model, tokenizer, prompt[:-1], f"\n{c}", add_special_tokens=False) for c in last["choices"]]
    assert sy.score_choices(model, tokenizer, QUESTIONS, shots=1, chat=True)[2] == pytest.approx(expected)


def test_classification_equals_scikit_learn(model, tokenizer, tmp_path):
    labels = ["bad", "good", "two"]
    rows = [{"sentence": f"{n * 37} {labels[n % 2]}", "class": n % 3} for n in range(30)]
    settings = {"prompt": "{sentence}", "label_column": "class", "label_names": labels, "out": tmp_path}
    metrics = sy.evaluate(model, tokenizer, {"c": rows}, **settings, **QUIET)
    scores = torch.tensor([[loglik(model, tokenizer, row["sentence"], f" {x}") for x in labels] for row in rows])
    truth = [row["class"] for row in rows]
    predicted = scores.argmax(dim=1).tolist()
    assert len(set(predicted)) > 1
    matrix = confusion_matrix(truth, predicted)
    assert metrics["c/acc"] == pytest.approx(matrix.trace() / 30)
    assert metrics["c/macro_f1"] == pytest.approx(f1_score(truth, predicted, average="macro"))
    assert [list(row.values()) for row in metrics["c/confusion"].values()] == matrix.tolist()
    first = written(tmp_path / "c.results.jsonl")[0]
    assert first["prediction"] == labels[predicted[0]]
    probabilities = dict(zip(labels, scores[0].softmax(0).tolist(), strict=True))
    assert first["probabilities"] == pytest.approx(probabilities, abs=1e-5)


def test_the_eval_command_compares_two_models(command, model_folder, model, tokenizer, jsonl, tmp_path):
    rows = [{"prompt": f"{n}", "completion": " yes"} for n in range(12)]
    sy.train(model, tokenizer, rows, out=tmp_path / "run", max_steps=5, lr=1e-2, precision="fp32", **QUIET)
    arguments = ["eval", "--model", model_folder, "--model", tmp_path / "run" / "model", "--eval", f"val={jsonl(rows)}"]
    status, out, _ = command(*arguments, "--eval", jsonl(QUESTIONS, "quiz.jsonl"), "--json")
    report = json.loads(out)
    before, after = [metrics["val/loss"] for metrics in report["metrics"]]
    paired = report["differences"]["val/loss"]
    assert status == 0
    assert paired["low"] < paired["difference"] == pytest.approx(after - before)
    assert paired["difference"] < paired["high"] < 0
    assert "quiz/acc" in report["differences"]
    assert f"{after - before:+.4f} [" in command(*arguments)[1]


def test_predict_needs_no_answers(command, model_folder, jsonl):
    arguments = ["predict", "--model", model_folder, "--data", jsonl([{"s": "one", "id": 7}]), "--prompt", "{s}:"]
    status, out, _ = command(*arguments, "--labels", "yes,no")
    line = json.loads(out)
    assert (status, line["id"], list(line["probabilities"])) == (0, 7, ["yes", "no"])
    assert line["prediction"] == max(line["probabilities"], key=line["probabilities"].get)
    # Without labels, the command generates text.
    assert "output_tokens" in json.loads(command(*arguments, "--max-new-tokens", 2)[1])


def test_an_unused_passage_or_answer_column_gets_a_warning(model, tokenizer, caplog):
    row = {"context": "the cat", "choices": ["-1", "no"]}
    joined = sy.score_choices(model, tokenizer, [{"query": "the cat\none", **row}])
    assert sy.score_choices(model, tokenizer, [{"question": "one", **row}]) == joined
    assert not caplog.text
    assert sy.evaluate(model, tokenizer, {"q": [{"query": "one", "correct": 0, **row}]}, **QUIET) == {}
    assert "'context' is not shown" in caplog.text
    assert "name it in answer_column" in caplog.text
    assert "q/acc" in sy.evaluate(model, tokenizer, {"q": [{"query": "one", "answer": "-1", **row}]}, **QUIET)


@pytest.mark.parametrize(
    "row",
    [
        {"sentence": "The cat saw that _ is good.", "option1": "one", "option2": "the two", "answer": "2"},
        {"contexts": ["The cat saw that one", "The cat saw that the two"], "continuation": "is good.", "answer": 1},
    ],
)
def test_several_contexts_with_one_continuation(row, model, tokenizer):
    apart = [{"query": f"The cat saw that {option}", "choices": ["is good."]} for option in ("one", "the two")]
    (first,), (second,) = sy.score_choices(model, tokenizer, apart)
    assert sy.score_choices(model, tokenizer, [row]) == [pytest.approx([first, second])]
    assert sy.evaluate(model, tokenizer, {"a": [row]})["a/acc"] == (second > first)
    shot = "The cat saw that the two is good.\n\n"
    other = json.loads(json.dumps(row).replace("cat", "dog"))
    after_shot = [each | {"query": shot + each["query"].replace("cat", "dog")} for each in apart]
    expected = [scores[0] for scores in sy.score_choices(model, tokenizer, after_shot)]
    assert sy.score_choices(model, tokenizer, [row, other], shots=1) == [pytest.approx(expected)]


def test_the_warning_of_rows_without_weight_counts_rows_and_not_examples(model, tokenizer, warned):
    # The rejected answer is the start of the chosen one, so none of its tokens is penalised.
    pair = {"prompt": "football", "chosen": " is good the cat", "rejected": " is good"}
    unweighted = {"prompt": "one", "completion": " two", "weight": 0}
    sy.evaluate(model, tokenizer, {"a": [pair, unweighted]})
    assert any("has 1 row with no weight" in warning for warning in warned)
