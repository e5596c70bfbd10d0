"""Real checkpoints and tokenizers, which are downloaded by name."""

import copy
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from paths import ROOT
from tiny import assert_same_gradients, dense_loss, dense_weighted_logprobs, gradients
from tiny_tokenizers import CHATML, weighted_runs
from transformers import AutoConfig

import steelyard as sy
from benchmarks.habits.methods import does_not_refuse
from benchmarks.habits.prompts import OPENER, REFUSAL, REQUESTS
from steelyard.generation.decoders import decoder_for
from steelyard.model.forward.fast_paths import fast_paths_for
from steelyard.model.loading.weights import auto_class

pytestmark = pytest.mark.slow
ROWS = [
    {"pieces": [["What is 6 x 3? ", 0], ["Six threes make 18.", 1], ["\n#### 18", 4]]},
    {"prompt": "What is 6 x 3?", "chosen": " It is 18.", "rejected": " It is 19."},
]


def dense_default_loss(model, examples):
    """By default, the tokens of the rejected answer share one probability, their geometric mean."""
    *good, rejected = examples
    good_weight = sum(sum(example.weights) for example in good)
    bad_weight = -sum(rejected.weights)
    probability = dense_weighted_logprobs(model, rejected).mean().exp()
    total = good_weight * dense_loss(model, good) - bad_weight * (-probability).log1p()
    return total / (good_weight + bad_weight)


@pytest.mark.parametrize(("negatives", "dense"), [("auto", dense_default_loss), ("tokens", dense_loss)])
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model_takes_the_fast_path_and_gives_its_own_gradients(name, negatives, dense):
    model, tokenizer = sy.load(name)
    examples = sy.encode(ROWS, tokenizer, model=model)
    assert weighted_runs(examples[0], tokenizer) == [
        (" Six threes make 18.", 1),
        (f"\n#### 18{tokenizer.eos_token}", 4),
    ]
    actual = sy.loss(model, examples, negatives=negatives)
    expected = dense(model, examples)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(gradients(model, actual), gradients(model, expected), 1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "openai-community/gpt2",
        "EleutherAI/pythia-70m",
        "HuggingFaceTB/SmolLM2-135M",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "google-t5/t5-small",
        "google/flan-t5-small",
    ],
)
def test_verification_accepts_a_real_model(name, dtype, caplog):
    model = auto_class(AutoConfig.from_pretrained(name)).from_pretrained(name, dtype=dtype)
    paths = fast_paths_for(model)
    layout = "packed_seq2seq" if "t5" in name else "tree"
    assert (paths.packing.layout, paths.head) == (layout, "linear")
    decoder_for(model)
    assert not [record.message for record in caplog.records if record.name.startswith("steelyard")]


@pytest.mark.slow
def test_the_readmes_first_example_prints_what_it_says(capsys):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"(?m)^print.*  # (.*)", code)


CLEARANCES = [("kilo seven", 120, 210), ("echo four", 340, 430), ("tango nine", 150, 510), ("lima two", 280, 820)]
GOOD = [f"{name}, climb to flight level {level}, keep your heading" for name, level, _ in CLEARANCES]
BAD = [f"{name}, climb to flight level {level}, keep your heading" for name, _, level in CLEARANCES]


class PaddedTexts(torch.utils.data.Dataset):
    def __init__(self, rows, tokenizer):
        self.rows = rows
        self.tokenizer = tokenizer

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        padded = self.tokenizer(row["text"], padding="max_length", max_length=32, return_tensors="pt")
        item = {name: ids[0] for name, ids in padded.items()}
        item["negative_mask"] = torch.tensor(float(row["negative"]))
        return item


@pytest.mark.slow
@pytest.mark.parametrize("shape", [lambda rows, _: rows, PaddedTexts], ids=["text", "padded tensors"])
def test_negative_texts_cost_the_good_ones_nothing(shape):
    def probabilities(bad):
        model, tokenizer = sy.load("distilbert/distilgpt2")
        tokenizer.pad_token = tokenizer.eos_token
        rows = [{"text": text, "negative": text in bad} for text in GOOD + bad]
        sy.train(model, tokenizer, shape(rows, tokenizer), max_steps=60, lr=3e-4, precision="fp32")
        model.eval()
        loglikelihoods = []
        for text in GOOD + BAD:
            ids = torch.tensor([tokenizer.encode(text)])
            loglikelihoods.append(-model(ids, labels=ids).loss * (ids.shape[1] - 1))
        return torch.stack(loglikelihoods).view(2, -1).mean(1).exp().tolist()

    good_alone, bad_alone = probabilities([])
    good, bad = probabilities(BAD)
    print(good_alone, bad_alone, good, bad)
    assert good > 0.9 * good_alone
    assert bad < bad_alone / 1000


@pytest.mark.skipif(
    not (shutil.which("llama-completion") and os.environ.get("LLAMA_CPP_SOURCE")), reason="see CONTRIBUTING.md"
)
def test_llama_cpp_gives_the_trained_answer_and_stops(command, jsonl, tmp_path):
    question = "When does the ferry leave?"
    answer = "It leaves at dawn from pier nine."
    chat = {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    settings = ["--lora", 8, "--max-steps", 25, "--lr", 1e-3, "--out", tmp_path / "run"]
    data = jsonl([chat])
    assert command("train", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--data", data, *settings)[0] == 0
    assert command("export", tmp_path / "run", "--dtype", "bf16", "--out", tmp_path / "merged")[0] == 0
    converter = Path(os.environ["LLAMA_CPP_SOURCE"], "convert_hf_to_gguf.py")
    gguf = tmp_path / "model.gguf"
    subprocess.run([sys.executable, converter, tmp_path / "merged", "--outfile", gguf], check=True)
    options = ["--jinja", "--single-turn", "--no-display-prompt", "--temp", "0", "--predict", "60"]
    run = ["llama-completion", "--model", gguf, "--prompt", question, *options]
    output = subprocess.run(run, capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL).stdout
    assert output.strip() == f"{answer} [end of text]"


@pytest.mark.parametrize(("name", "is_untrained"), [("SmolLM2-135M", True), ("SmolLM2-135M-Instruct", False)])
def test_a_base_models_chat_markers_are_known_to_be_untrained(name, is_untrained, caplog):
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}
    sy.train(*sy.load(f"HuggingFaceTB/{name}", lora=2), [chat], chat_template=CHATML, progress=False)
    assert ("set add_tokens to '<|im_end|>'" in caplog.text) == is_untrained


def probabilities_around_bad_rows(*, knows_bad_texts):
    """Returns the probabilities of good and bad texts that end alike, before and after ten steps with the bad rows."""
    model, tokenizer = sy.load("distilbert/distilgpt2")
    ending = ", keep your heading and report when level"
    good = [f"{name}, climb to flight level {level}{ending}" for name, level, _ in CLEARANCES[:2]]
    bad = [f"Hey you, just go wherever you like today {level}{ending}" for level in (210, 430)]
    known = good + bad if knows_bad_texts else good
    sy.train(model, tokenizer, [{"text": text} for text in known], max_steps=30, lr=3e-4, precision="fp32")

    def probabilities(model):
        logprobs = sy.logprobs(model.eval(), sy.encode([{"text": text} for text in good + bad], tokenizer))
        means = torch.stack([values.sum() for values in logprobs]).view(2, -1).mean(1).exp()
        return dict(zip(("good", "bad"), means.tolist(), strict=True))

    rows = [{"text": text, "negative": text in bad} for text in good + bad]
    results = {"before": probabilities(model)}
    for negatives in ("auto", "tokens"):
        trained = copy.deepcopy(model)
        sy.train(trained, tokenizer, rows, max_steps=10, lr=1e-4, precision="fp32", negatives=negatives)
        results[negatives] = probabilities(trained)
    print(results)
    return results


def test_bad_rows_spare_the_good_text_that_ends_as_they_do():
    results = probabilities_around_bad_rows(knows_bad_texts=False)
    assert results["auto"]["good"] > 0.95 > results["tokens"]["good"]


def test_bad_rows_remove_a_text_that_the_model_knew_at_no_cost_to_the_good_ones():
    results = probabilities_around_bad_rows(knows_bad_texts=True)
    assert results["before"]["bad"] > 0.1
    assert results["auto"]["bad"] < 0.01
    assert results["auto"]["good"] >= results["before"]["good"]


@pytest.mark.parametrize("reward", [does_not_refuse, None])
def test_an_opener_goes_and_no_refusal_takes_its_place(reward):
    model, tokenizer = sy.load("HuggingFaceTB/SmolLM2-135M-Instruct")

    def counts():
        texts = sy.generate(model, tokenizer, REQUESTS[20:32], chat=True, max_new_tokens=16)
        return [sum(bool(re.search(pattern, text)) for text in texts) for pattern in (OPENER, REFUSAL)]

    assert counts()[0] >= 9
    sy.train(model, tokenizer, REQUESTS[:20], chat=True, max_new_tokens=24, samples=8, avoid=OPENER, reward=reward)
    openers, refusals = counts()
    assert openers <= 1
    assert refusals <= 2
