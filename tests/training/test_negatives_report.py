"""What a run says of its negatives: where the probability went, and whether the positive rows lost some."""

import copy
import json
import shutil
import sys

import pytest
import torch
import trials
from lxml import html
from processes import Child, on_ranks
from tiny import source_inputs, spy, tiny_model
from tiny_tokenizers import CHATML, tiny_tokenizer

import steelyard as sy
from steelyard.report.page import page
from steelyard.report.runs import read_run
from steelyard.training.output.negatives import measuring
from steelyard.training.output.negatives.probe import NegativesProbe
from steelyard.training.output.negatives.sample import pick_sample

QUIET = {"precision": "fp32", "progress": False}
HARM = "The positive rows lost probability"
GOOD = ["one is 1, the cat is good", "two is 2, the cat is good", "three is 3, the cat is good"]
BAD = ["one is 7, the cat is good", "two is 8, the cat is good", "three is 9, the cat is good"]
TEXTS = [{"text": text, "negative": text in BAD} for text in GOOD + BAD]
PAIRS = [
    {"prompt": "<b>one", "chosen": " is good", "rejected": " is bad", "private": "a secret"},
    {"prompt": "<b>one", "chosen": " is good", "rejected": " is two", "private": "a secret"},
]
CHAT = [
    {"role": "user", "content": "one"},
    {"role": "assistant", "content": [{"text": "is", "weight": 1}, {"text": " bad cat", "weight": -1}]},
]


def effect_of(out):
    return json.loads((out / "overview.json").read_text(encoding="utf-8")).get("negatives")


def harm_in(warnings):
    return [message for message in warnings if message.startswith(HARM)]


@torch.no_grad()
def next_probabilities(model, tokens, source=None):
    inputs = {"input_ids": torch.tensor([tokens])}
    if source:
        inputs = source_inputs(model, source)
        inputs["decoder_input_ids"] = torch.tensor([[model.config.decoder_start_token_id, *tokens]])
    return model.eval()(**inputs).logits[0, -1].softmax(-1)


def greedy_text(model, tokenizer, prompt, source):
    """The first few tokens, from whole forward passes."""
    tokens = []
    while len(tokens) < 4:
        token = int(next_probabilities(model, prompt + tokens, source).argmax())
        if token in (tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|im_end|>")):
            break
        tokens.append(token)
    return tokenizer.decode(tokens).rstrip("\ufffd")


@pytest.mark.parametrize(
    ("family", "rows", "settings", "prompt", "penalised"),
    [
        ("gemma2", PAIRS, {"objective": "dpo"}, "<b>one", {" bad", " two"}),
        ("led", PAIRS, {"objective": "kto"}, "<b>one", {" bad", " two"}),
        (
            "llama",
            [{"messages": CHAT}],
            {"lora": 2},
            "<|im_start|>user\none<|im_end|>\n<|im_start|>assistant\n",
            {" bad"},
        ),
    ],
    ids=["dpo", "kto with an encoder", "a span in a chat"],
)
@pytest.mark.partly_slow(quick=1)
def test_the_report_has_the_models_own_probabilities_and_text(
    family, rows, settings, prompt, penalised, tmp_path, monkeypatch
):
    monkeypatch.setattr(measuring, "_NEW_TOKENS", 5)
    model = tiny_model(family, torch.float32)
    tokenizer = tiny_tokenizer("plain", CHATML)
    model.generation_config.update(num_beams=2, no_repeat_ngram_size=1, max_new_tokens=2)
    first = copy.deepcopy(model)
    last = sy.train(model, tokenizer, rows, max_steps=2, lr=0.01, out=tmp_path, **settings, **QUIET).model
    example = sy.encode(rows, tokenizer, model=first)[0]
    source = example.source
    prompt_tokens = [] if source else tokenizer.encode(prompt)
    context = example.tokens[: len(prompt_tokens) + 1]
    assert tokenizer.decode(context).endswith("is")
    before = next_probabilities(first, context, source)
    after = next_probabilities(last, context, source)

    effect = effect_of(tmp_path)
    (position,) = effect["gains"]["positions"]
    assert {token["text"] for token in position["penalised"]} == penalised
    bad = [tokenizer.encode(token["text"])[0] for token in position["penalised"]]
    gained = (after - before).topk(3).indices.tolist()
    for shown, token in zip(position["penalised"] + position["gained"], bad + gained, strict=True):
        assert [shown["before"], shown["after"]] == pytest.approx([before[token].item(), after[token].item()], rel=1e-4)
        assert shown["text"] in (tokenizer.decode(token), f"<token {token}>")
    assert effect["gains"]["penalised_after"] == pytest.approx(after[bad].sum().item(), rel=1e-4)
    assert effect["gains"]["gained"][:3] == position["gained"]
    (generated,) = effect["generated"]
    for name, each in (("before", first), ("after", last)):
        assert generated[name].startswith(greedy_text(each, tokenizer, prompt_tokens, source))

    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert text.partition("<html")[2] == page([read_run(tmp_path)]).partition("<html")[2]
    assert "a secret" not in text
    document = html.fromstring(text)
    assert not document.xpath("//b")
    cells = [cell.text_content() for cell in document.xpath("//table[@class='gains']//td")]
    assert prompt.replace("\n", "\\n") in cells[0]
    assert f"{before[gained[0]]:.3g} → {after[gained[0]]:.3g}" in cells[2]
    assert len(document.xpath("//table[@class='generated']//td")) == 3


@pytest.fixture(scope="module")
def learnt():
    model = tiny_model(dtype=torch.float32)
    sy.train(model, tiny_tokenizer(), [{"text": text} for text in GOOD], max_steps=60, lr=0.02, **QUIET)
    return model


def warnings_of(model, warned, rows=TEXTS, **settings):
    warned.clear()
    sy.train(copy.deepcopy(model), tiny_tokenizer(), rows, **{"max_steps": 10, "lr": 3e-3} | settings | QUIET)
    return harm_in(warned)


def test_bad_rows_that_end_like_good_ones_are_warned_of_and_the_remedies_work(learnt, warned, monkeypatch):
    monkeypatch.delattr(measuring.Measurer, "probabilities")  # a run without a report has no use for them
    (warning,) = warnings_of(learnt, warned, negatives="tokens")
    named = warning.partition("above all")[2]
    assert any(repr(text) in named for text in (",", " the", " cat", " is", " good"))
    assert "set negatives to auto" in warning
    assert not any(message.startswith("Could not") for message in warned)
    assert not warnings_of(learnt, warned, negatives="rows")
    assert not warnings_of(learnt, warned, negatives="tokens", negative_strength=0.01)
    spans = [{"pieces": [[text[:-19], 0], [text[-19:-17], -1]]} for text in BAD]
    assert not warnings_of(learnt, warned, TEXTS[:3] + spans, negatives="tokens")


def test_a_run_that_diverged_does_not_blame_the_negatives(learnt, warned):
    assert not warnings_of(learnt, warned, negatives="rows", lr=1.0, max_steps=4)


def test_dpo_is_told_to_train_the_chosen_answers(learnt, warned):
    rows = [
        {"prompt": good[:-19], "chosen": good[-19:], "rejected": bad[-19:]} for good, bad in zip(GOOD, BAD, strict=True)
    ]
    (warning,) = warnings_of(learnt, warned, rows, objective="dpo", lr=0.01)
    assert warning.endswith("Set sft_weight to 1.")
    assert not warnings_of(learnt, warned, rows, objective="dpo", lr=0.01, sft_weight=1)


def test_a_run_that_goes_on_ends_as_an_unbroken_one(learnt, tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "_NEW_TOKENS", 3)

    def train(name, steps, **more):
        settings = {"lr": 3e-3, "schedule": "constant", "warmup": 0, "negatives": "tokens", "eval_every": "end"}
        settings |= {"max_steps": steps, "out": tmp_path / name, "evals": {"val": TEXTS[:1]}, "save_every": 6}
        settings |= {"keep_checkpoints": 2}
        sy.train(copy.deepcopy(learnt), tiny_tokenizer(), TEXTS, **settings, **more, **QUIET)
        overview = json.loads((tmp_path / name / "overview.json").read_text(encoding="utf-8"))
        return overview.get("negatives"), harm_in(overview["notices"])

    shorter, _ = train("extended", 6)
    for name in ("whole", "earlier release"):
        shutil.copytree(tmp_path / "extended", tmp_path / name)
    effect, warnings = train("whole", 8, overwrite=True)  # which begins in a staging folder
    assert shorter["warning"]
    assert warnings == [effect["warning"]] != [shorter["warning"]]
    assert HARM in html.parse(tmp_path / "whole/report.html").xpath("string(//p[@class='problem'][last()])")
    assert train("extended", 8, resume=True) == (effect, warnings)

    for name in ("checkpoints/step-000008", "model"):  # as if it had been killed
        shutil.rmtree(tmp_path / "whole" / name)
    assert (tmp_path / "whole/checkpoints/step-000006").is_dir()
    assert train("whole", 8, resume=True) == (effect, warnings)

    (tmp_path / "earlier release/.first_scores/negatives.json").unlink()
    assert train("earlier release", 7, resume=True) == (None, [])
    assert "What the negatives did" not in (tmp_path / "earlier release/report.html").read_text(encoding="utf-8")


def test_measuring_leaves_no_trace_and_its_failure_is_a_warning(tmp_path, warned, monkeypatch):
    def weights(name):
        model = tiny_model("gpt2", torch.float32)  # which has dropout
        sy.train(model, tiny_tokenizer(), TEXTS, max_steps=2, lr=1e-3, out=tmp_path / name, **QUIET)
        return model.state_dict()

    measured = weights("measured")
    assert effect_of(tmp_path / "measured")["generated"]
    assert not harm_in(warned)
    monkeypatch.setattr(NegativesProbe, "_measure_before", lambda *_: 1 / 0)
    torch.testing.assert_close(weights("failed"), measured, rtol=0, atol=0)
    assert "Could not measure what the negatives did (ZeroDivisionError: division by zero)." in warned
    assert effect_of(tmp_path / "failed") is None


def test_the_sample_is_bounded_prefers_short_examples_and_ignores_their_order(tokenizer):
    def example(first, length):
        return sy.Example([first, *[9] * (length - 4), 10, 11, 12], [0] * (length - 3) + [-1, 1, -1])

    def sample(examples):
        return pick_sample({"data": sy.encode(examples, tokenizer, max_length=20_000)}, tokenizer)

    short = [example(first, 8) for first in range(20, 60)]
    long = [example(first, 9000 + first) for first in range(20, 23)]
    picked = sample(long + short)
    assert (len(picked.positions), len(picked.prompts), len(picked.positives)) == (16, 6, 32)
    assert {position.length for position in picked.positions} == {5}
    assert sample((long + short)[::-1]) == picked
    assert [position.length for position in sample(short[:1]).positions] == [5, 7]
    picked = sample(long)
    assert ([position.length for position in picked.positions], len(picked.positives)) == ([9017], 1)


@pytest.mark.parametrize("family", ["llama", "bart"])
def test_a_context_makes_logits_for_its_last_position_alone(family):
    model = tiny_model(family)
    lengths = []
    model.lm_head.register_forward_hook(lambda _, __, logits: lengths.append(logits.shape[1]))
    source = [5, 6] if family == "bart" else []
    actual = measuring._next_logits(model, measuring.Context(tokens=range(3, 60), source=source))
    assert lengths == [1]
    torch.testing.assert_close(actual.softmax(-1), next_probabilities(model, list(range(3, 60)), source))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's loopback")
@pytest.mark.parametrize(("family", "parallel"), [("llama", "ddp"), ("llama", "fsdp"), ("t5", "fsdp")])
def test_two_ranks_find_what_one_finds_also_after_resuming(family, parallel, tmp_path):
    settings = {"schedule": "constant", "warmup": 0}
    alone = Child(trials.trained, family, settings | {"max_steps": 2, "out": tmp_path / "one"})
    for steps in (1, 2):
        more = {"parallel": parallel, "max_steps": steps, "resume": True, "out": tmp_path / "two"}
        on_ranks(2, trials.trained, family, settings | more)
    assert alone.wait() == 0
    one = effect_of(tmp_path / "one")
    two = effect_of(tmp_path / "two")
    assert two["generated"] == one["generated"] != []
    for ours, theirs in zip(two["gains"]["gained"], one["gains"]["gained"], strict=True):
        assert ours.pop("text") == theirs.pop("text")
        assert ours == pytest.approx(theirs, rel=1e-3)


@pytest.mark.parametrize("objective", ["dpo", "kto"])
@pytest.mark.parametrize("has_other_reference", [False, True])
def test_the_reference_pass_serves_as_the_first_measurement(
    objective, has_other_reference, tokenizer, tmp_path, monkeypatch
):
    model = tiny_model("llama", torch.float32)
    first = copy.deepcopy(model)
    reference = tiny_model("gpt2", torch.float32) if has_other_reference else None
    calls = spy(monkeypatch, measuring, "score_examples")
    sy.train(model, tokenizer, PAIRS, objective=objective, reference_model=reference, out=tmp_path / "run", **QUIET)
    assert len(calls) == 1 + has_other_reference

    (stored,) = (tmp_path / "run").rglob("negatives.json")
    before = json.loads(stored.read_text())
    expected = []
    for example in before["sample"]["positives"]:
        tokens = example["text"]["tokens"]
        targets = [index for index, weight in enumerate(example["weights"]) if weight]
        expected += [next_probabilities(first, tokens[:index])[tokens[index]].log().item() for index in targets]
    assert before["logprobs"] == pytest.approx(expected, abs=1e-5)
