"""The report."""

import base64
import json
import math
import re
import shutil
import subprocess
from html import unescape
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from paths import STORED
from tiny import tiny_model
from tiny_tokenizers import tiny_tokenizer

import steelyard as sy
from steelyard.evals.runner import TokenScores
from steelyard.evals.sets import prepare_eval_sets
from steelyard.fileio import json_line
from steelyard.report.page import page
from steelyard.report.runs import read_run
from steelyard.settings.evaluation import EvaluateSettings

pytestmark = pytest.mark.draws

NASTY = '<script>document.title="broken"</script><img src=x onerror=alert(1)>\x1b[31m'
ROWS = [
    {"pieces": [["the cat is", 0], [" good", 4], [" football", 1]], "note": NASTY},
    {"prompt": "the cat is", "completion": " bad", "negative": True},
    {"prompt": "one two", "completion": f" three {NASTY[:8]}"},
]
CLASSES = {"data": [{"text": "the cat is", "topic": "good"}], "prompt": "{text}", "label_column": "topic"}
EVALS = {
    "val": ROWS,
    "quiz": [{"query": "the cat is", "choices": [word, "good football"], "answer": 1} for word in ("bad", "one")],
    "topic": CLASSES | {"labels": ["good", "<b>_"]},
    "text": {"data": ROWS[2:], "metrics": "chrf", "max_new_tokens": 12},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "a"
    model = tiny_model(dtype=torch.float32)
    tokenizer = tiny_tokenizer("bos")
    examples = sy.encode(ROWS[:1], tokenizer)
    before = sy.logprobs(model, examples)[0][0].item()
    settings = {"epochs": 30, "lr": 0.01, "eval_every": 10, "precision": "fp32"}
    sy.train(model, tokenizer, [*ROWS, {"text": "one", "weight": 0}], evals=EVALS, out=out, **settings)
    moved = math.exp(before), math.exp(sy.logprobs(model, examples)[0][0].item())
    return SimpleNamespace(out=out, moved=moved, page=(out / "report.html").read_text(encoding="utf-8"))


def test_the_report_shows_each_kind_of_set(run):
    text = unescape(run.page)
    for title in ("loss", "lr", "acc", "macro_f1", "chrf", "negative_loss"):
        assert f"<figcaption>{title}</figcaption>" in text
    assert "weight 4; p {:.3g} → {:.3g}".format(*run.moved) in text
    for part in ("worst loss", "Choices that became right", "Confusion", "evaluating quiz", "EOS", "lr: 0.01"):
        assert part in text
    assert "Left out 1 row with no weight" in text
    assert re.search(r"<td>three <script></td><td[^>]*>.*\n.*</td><td>three <script>\n\(chrf 1.00", text)
    assert "30 of 30 steps · finished" in text


def test_users_text_stays_text_and_nothing_is_fetched(run):
    assert "&lt;script&gt;" in run.page
    assert not re.search("<script|<b>|<img src=x|\x1b", run.page)
    assert {address[:19] for address in re.findall(r'(?:src|href)="([^"]*)', run.page)} == {"data:image/svg+xml;"}


def test_data_cannot_drive_the_terminal(command, model_folder, jsonl):
    data = jsonl([{"text": NASTY + "[bold]", "Weigth\x1b[31m": 2}], "a\x1b[31m.jsonl")
    status, out, error = command("inspect", "--model", model_folder, "--data", data)
    assert (status, "[bold]" in out) == (0, True)
    assert "\x1b" not in out + error + command("inspect", "--model", model_folder, "--data", data + "x")[2]


@pytest.mark.skipif(not shutil.which("chromium"), reason="there is no Chromium")
@pytest.mark.parametrize("width", [360, 1400])
def test_the_page_in_a_browser(width, run, tmp_path):
    """The page forbids scripts of its own, so a page around it takes the measurements."""
    (tmp_path / "frame.html").write_text(
        f"""<iframe src="{(run.out / "report.html").as_uri()}" width={width} onload="
        const page = this.contentDocument, root = page.documentElement;
        document.body.textContent = JSON.stringify([page.title, root.scrollWidth <= root.clientWidth,
            [...page.images].every(image => image.naturalWidth > 0), page.images.length > 10])"></iframe>"""
    )
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --allow-file-access-from-files"
    call = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}/profile", "--dump-dom", tmp_path / "frame.html"]
    assert (
        '["a",true,true,true]' in subprocess.run(call, capture_output=True, text=True, timeout=200, check=True).stdout
    )


@pytest.mark.slow
def test_a_long_broken_run_beside_another(run, command, tmp_path):
    long = tmp_path / "long"
    long.mkdir()
    lines = ({"step": n, "loss": 50.0 if n == 777 else 1 / n, "lr": 1e-4, "elapsed": n} for n in range(1, 100_001))
    (long / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 1000')
    (long / "config.yaml").write_text("lr: 0.5")
    assert command("report", long, run.out, "--out", tmp_path / "both.html")[0] == 0
    both = (tmp_path / "both.html").read_text(encoding="utf-8")
    assert len(both) < 1e6
    assert "100,000 steps · running, or killed" in both
    assert "<td>lr</td><td>0.5</td><td>0.01</td>" in both
    loss = base64.b64decode(re.search(r'alt="loss by step" src="[^,]*,([^"]*)', both)[1]).decode()
    assert re.search(r">4\d</text>", loss)  # the spike sets the scale
    assert "holds no run" in command("report", tmp_path)[2]


def test_a_run_that_fails_has_a_report(model, tokenizer, tmp_path):
    scores = iter([1.0, "none"])
    with pytest.raises(sy.SteelyardError):
        sy.train(model, tokenizer, ROWS, evals={"own": lambda *_: next(scores)}, out=tmp_path / "a")
    assert "failed: The evaluator own gave" in (tmp_path / "a" / "report.html").read_text(encoding="utf-8")


def page_of(folder, lines, evals=(), **overview):
    """The page of a made-up run. `evals` maps files under `evals/` to their rows."""
    for name, rows in {"metrics": lines, **{f"evals/{name}": rows for name, rows in dict(evals).items()}}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.jsonl").write_text("".join(map(json_line, rows)))
    (folder / "overview.json").write_text(json.dumps(overview))
    return unescape(page([read_run(folder)]))


@pytest.mark.parametrize("column", [{"correct": "B"}, {"total_weight": 2}], ids=str)
def test_a_column_with_the_name_of_a_result_is_no_score(column, tmp_path):
    row = {"query": "q", "choices": ["a", "b"], "choice_logliks": [-1, -1], "probabilities": [0.5, 0.5]} | column
    evals = {f"quiz/step-{step}": [row | {"prediction": step}] for step in (0, 1)}
    assert "Choices that changed: 1" in page_of(tmp_path, [{"step": 0}, {"step": 1}], evals)


def test_a_result_that_is_not_finite_or_partial_says_so(tmp_path):
    lines = [{"step": step, "val/loss": loss} for step, loss in enumerate((3.0, 1.0, math.nan))]
    lines[0] |= {"text/rougeL": 0.2, "text/partial": False, "text/rows": 500}
    lines[2] |= {"text/rougeL": 0.6, "text/partial": True, "text/rows": 3}
    rows = [{"text": name, "loss": loss, "total_weight": 1} for name, loss in (("fine", 9.0), ("broken", math.nan))]
    text = page_of(tmp_path, lines, {"val/step-2": rows})
    assert "3.0000 → not finite" in text
    assert "0.2000 → 0.6000 (partial: 3 rows)" in text
    assert "<th>Step 2</th></tr>\n<tr><td>2</td><td>broken</td><td>not finite</td></tr>" in text


def test_rows_are_shown_by_what_tells_them_apart(tmp_path):
    turns = [("system", "Be kind. " * 99), ("user", "Why?"), ("assistant", "Because.")]
    chat = {"messages": [{"role": role, "content": text} for role, text in turns], "loss": 1.0, "total_weight": 1}
    asked = {
        "choices": {"text": ["Oslo", "Rome"], "label": ["A", "B"]},
        "choice_logliks": [],
        "probabilities": [0.4, 0.6],
    }
    evals = {f"{name}/step-{step}": [asked | {"prediction": step}] for name, step in (("a", 0), ("a", 1), ("b", 0))}
    text = page_of(tmp_path, [{"step": 0}], evals | {"chats/step-0": [chat]})
    assert "Why? | Because." in text
    assert "<td>Oslo (40%)</td><td>Rome (60%)</td>" in text
    assert "got worse" not in text


def test_a_set_that_generates_and_has_a_loss_shows_both(tmp_path):
    rows = [
        {"prompt": "unanswered", "prediction": "said", "output_tokens": 1, "hit_cap": False},
        {"prompt": "negative", "loss": 2.0, "total_weight": 1, "preference_acc": 1.0},
    ]
    text = page_of(tmp_path, [{"step": 0, "val/loss": 2.0}], {"val/step-0": rows})
    assert re.findall(r"<td>\d</td><td>(.*)</td></tr>", text) == ["unanswered</td><td>said", "negative</td><td>2.0000"]


def test_many_sets_keep_the_page_small(tmp_path):
    row = {"place": "row 0", "texts": [" word"] * 240, "weights": [1.5] * 240, "logprobs": [-1.234] * 240}
    samples = {f"set{n}": {"first": [row] * 4, "last": [row] * 4} for n in range(40)}
    text = page_of(tmp_path, [{"step": 0}], {f"{name}/step-0": [] for name in samples}, samples=samples)
    assert text.count("Did the weights do their job?") == 40
    assert len(text.encode()) < 2.5e6


def token_maps_of(rows, log_odds, tokenizer, order=1):
    """The token maps of a loss set, given each row's weights and the log-odds of its weighted tokens."""
    examples = [sy.Example([20 + n] * len(weights), weights) for n, weights in enumerate(rows)]
    (val,) = prepare_eval_sets({"val": examples}, tokenizer, None, EvaluateSettings(max_length=2000))
    scores = [TokenScores(np.array(values, float), np.zeros(len(values), bool)) for values in log_odds]
    return val.evaluator(SimpleNamespace(score=lambda _: list(enumerate(scores))[::order])).token_maps


@pytest.mark.parametrize("order", [1, -1])  # which depends on the number of ranks
@pytest.mark.filterwarnings("ignore:invalid value")
def test_token_maps_take_the_worst_rows_and_the_worst_negative_ones(order, tokenizer):
    rows = [[0, 1], [0, 1, 1, 1], [0, 1], [0, 1], [0, 1], [0, -1], [0, -1], [0, 1, -1]]
    log_odds = [[-1], [-4, -4, -4], [-6], [-6], [math.nan], [-9], [-3], [5, -2]]
    maps = token_maps_of(rows, log_odds, tokenizer, order)
    assert [shown["place"].split()[-1] for shown in maps] == ["4", "2", "7", "6"]
    assert maps[2]["metrics"] == {"negative_loss": pytest.approx(math.log(1 + math.exp(-2)))}
    assert [shown["place"].split()[-1] for shown in token_maps_of(rows[:4], log_odds[:4], tokenizer)] == [*"2310"]


def test_a_long_row_is_shown_where_it_is_worst(tokenizer):
    weights = np.array([0] * 100 + [1] * 900)
    log_odds = np.full(1000, 9.0)
    log_odds[150] = -20  # one bad token
    log_odds[700:720] = -3  # a passage that is worse in total
    log_odds[710] = -4
    (shown,) = token_maps_of([weights.tolist()], [log_odds[100:]], tokenizer)
    assert (shown["start"] + shown["worst"], len(shown["texts"])) == (710, 240)
    assert shown["log_odds"][shown["offset"] + shown["worst"]] == -4
    weights[400] = -1
    (shown,) = token_maps_of([weights.tolist()], [log_odds[100:]], tokenizer)
    assert shown["start"] + shown["worst"] == 400


def test_a_resumed_run_compares_its_worst_rows_with_step_0(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("steelyard.report.plots._picture", lambda *_: "")
    val = [{"prompt": "one", "completion": word} for word in (" two", " three", " good", " bad", " cat", " football")]
    examples = sy.encode(val, tokenizer)
    model = tiny_model(dtype=torch.float32)
    before = sy.logprobs(model, examples)
    worst_first = sorted(range(6), key=lambda row: before[row].mean())

    def train(out, **more):  # on the rows that begin worst, so that others end worst
        model = tiny_model(dtype=torch.float32)
        rows = [val[row] for row in worst_first[:4]]
        settings = {"max_steps": 4, "lr": 0.02, "eval_every": 2, "save_every": 2, "precision": "fp32"}
        sy.train(model, tokenizer, rows, evals={"val": val}, out=tmp_path / out, **settings, **more)
        return sy.logprobs(model, examples), unescape((tmp_path / out / "report.html").read_text(encoding="utf-8"))

    train("a", callbacks=[lambda event: event.step == 2], save_model=False)
    shutil.copytree(tmp_path / "a", tmp_path / "lost", ignore=shutil.ignore_patterns(".first_scores"))
    after, text = train("a", resume=True, save_model=False)
    worst = sorted(range(6), key=lambda row: after[row].mean())[:4]
    assert set(worst) != set(worst_first[:4])
    assert re.findall(r"row (\d) · loss", text) == [str(row) for row in worst]
    for row in worst:
        assert f'p {before[row][0].exp():.3g} → {after[row][0].exp():.3g}"' in text
    assert "from step 0 to 4" in text

    _, text = train("lost", resume=True, save_model=False)
    assert (f'; p {after[worst[0]][0].exp():.3g}"' in text, "from step" in text) == (True, False)


def test_a_run_of_the_first_release_keeps_its_token_maps(monkeypatch):
    monkeypatch.setattr("steelyard.report.plots._picture", lambda *_: "")
    text = page([read_run(STORED / "format_1" / "run")])
    assert f"weight 1; p {math.exp(-5.986123):.3g} → " in text
    assert ("from step 0 to 4" in text, "The worst rows at" in text) == (True, False)


def confusion_page(folder, counts):
    return page_of(folder, [{"step": 0, "topic/confusion": counts}], {"topic/step-0": []})


def test_confusions_are_listed_and_mapped(tmp_path):
    counts = {"a": {"a": 7, "b": 1, "c": 2}, "b": {"a": 2.5, "b": 1.5, "c": 0}, "c": {"a": 0, "b": 0, "c": 0}}
    text = confusion_page(tmp_path, counts)
    listed = re.findall(r"<tr><td>(\w)</td><td>(\w)</td><td>(.*?)</td>", text)
    assert listed == [("b", "a", "2.5 of 4"), ("a", "c", "2 of 10"), ("a", "b", "1 of 10")]
    cells = re.findall(r'<td(?: title="(. → .)[^"]*" style="background:(#\w+)")?>[\d.]*</td>', text)
    assert [pair for pair, _ in cells] == ["a → a", "a → b", "a → c", "b → a", "b → b", "", "", "", ""]
    colours = dict(cells)
    assert colours["a → a"] < colours["b → b"] < "#ff" < colours["b → a"] < colours["a → c"] < colours["a → b"]


def test_of_a_thousand_classes_the_most_confused_are_mapped(tmp_path):
    name = ("long name " * 30 + "{}").format
    counts = {name(n): {name(n): 5, name((n + 500) % 1000): n + 1} for n in range(1000)}
    text = confusion_page(tmp_path, counts)
    assert "30 most confused of 1,000 classes" in text
    assert re.findall(r'scope="col"><div>[^<]* (\d+)<', text)[:4] == ["999", "499", "998", "498"]
    assert len(text.encode()) < 50_000
    assert "No class is confused" in confusion_page(tmp_path, {label: {label: 1} for label in counts})
