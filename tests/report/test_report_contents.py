"""Which rows a report shows, what it keeps private, and its pages for a Trainer and for a sweep."""

import json
import re
import shutil
from argparse import Namespace
from html import unescape

import matplotlib
import pytest
import torch
from lxml import html
from paths import STORED
from tiny import dense_weighted_logprobs, tiny_model
from tiny_tokenizers import CHATML, tiny_tokenizer
from transformers import TrainingArguments

import steelyard as sy
from steelyard.cli.report import report
from steelyard.evals.excerpts import EXCERPT
from steelyard.fileio import json_line
from steelyard.hf import EvalCallback, WeightedTrainer
from steelyard.logging import recording_warnings
from steelyard.report import plots
from steelyard.report.comparison import Ranking
from steelyard.report.page import page
from steelyard.report.paths import PathHider
from steelyard.report.runs import read_run

WORDS = [" one", " two", " three", " good", " bad", " cat"]
ROWS = [
    {"user": {"asks": f"Q{n}:", "mail": "SECRET"}, "says": WORDS[n % 6], "email": f"SECRET{n}", "text": "SECRET"}
    for n in range(12)
]
TEMPLATES = {"prompt": "{user.asks}", "completion": "{says}"}
PRIVATE = {"email": "SECRET", "place": "SECRET", "tool_calls": [{"name": "SECRET"}], "hit_cap": "SECRET"}


def tables_of(text, set_name):
    """The tables of rows in a set's section, by their titles."""
    (heading,) = html.fromstring(text).xpath(f"//section/h2[text()='{set_name}']")
    tables = {}
    for element in heading.itersiblings():
        if element.tag == "h2":
            break
        if element.tag == "h4":
            rows = tables[element.text] = []
        for row in element.xpath(".//tr[td]"):
            rows.append([cell.text_content() for cell in row])
    return tables


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "client (new), 2"
    tokenizer = tiny_tokenizer("bos", CHATML)
    tiny_model(dtype=torch.float32).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    (folder / "rows.jsonl").write_text("".join(map(json_line, [*ROWS, ROWS[0] | {"weight": 0}])))
    model, _ = sy.load(folder / "base")
    # What is never trained grows less likely.
    val = [*ROWS[:9], *(row | {"says": "xyzzyxyzzy"} for row in ROWS[9:])]
    examples = sy.encode(val, tokenizer, **TEMPLATES)
    before = [-dense_weighted_logprobs(model, example).mean().item() for example in examples]
    asked = [{"role": "user", "content": "Why?", "metadata": {"by": "SECRET"}}]
    evals = {
        "val": val,
        "chats": [{"prompt": asked, "chosen": "good", "rejected": "bad", **PRIVATE}],
        "quiz": [{"query": f"Q{n}:", "choices": ["cat", "xyzzy"], "answer": 1, **PRIVATE} for n in range(3)],
        "blank": [{"sentence": "the _ is good", "option1": "cat", "option2": "football", "answer": 2}],
        "classes": {"data": [row | {"label": "one"} for row in ROWS[:2]], "labels": "one,x", "completion": " {label}"},
        "own": {"data": [ROWS[0] | PRIVATE], "metrics": [lambda predictions, references: 0], "max_new_tokens": 2},
    }
    settings = {"max_steps": 10, "lr": 0.01, "holdout": 0.2, "eval_every": "end", "precision": "fp32", **TEMPLATES}
    warnings = []
    with pytest.MonkeyPatch.context() as patch, recording_warnings(warnings):
        patch.setattr(plots, "_picture", lambda *_: "data:,")
        names = {"out": folder / "a", "run_name": "first", "report_columns": "says,typo"}
        sy.train(model, tokenizer, folder / "rows.jsonl", evals=evals, **names, **settings)
    after = [-dense_weighted_logprobs(model, example).mean().item() for example in examples]
    text = (folder / "a" / "report.html").read_text(encoding="utf-8")
    return Namespace(out=folder / "a", text=text, before=before, after=after, warnings=warnings)


def test_a_loss_set_shows_its_worst_rows_and_those_that_got_worse(run):
    worst, worse, *_ = tables_of(run.text, "val").items()
    expected = sorted(range(12), key=lambda n: -run.after[n])[:8]
    assert [row[2] for row in worst[1]] == [f"Q{n}:" for n in expected]
    assert [float(row[-1]) for row in worst[1]] == pytest.approx([run.after[n] for n in expected], abs=1e-4)
    risen = sorted((n for n in range(12) if run.after[n] > run.before[n]), key=lambda n: run.before[n] - run.after[n])
    assert 0 < len(risen) < 8
    assert worse[0] == f"The rows that got worse in loss: {len(risen)} of 12"
    assert [row[0] for row in worse[1]] == [str(n + 1) for n in risen]


def test_every_kind_of_set_shows_what_the_model_saw_and_the_gold_answer(run):
    def first_row(name):
        return next(iter(tables_of(run.text, name).values()))[0]

    assert [row[2] for row in tables_of(run.text, "quiz")["The rows with the worst accuracy"]] == ["xyzzy"] * 3
    assert re.fullmatch(r"cat \(\d+%\)\nwrong", first_row("quiz")[-1])
    assert first_row("blank")[1:3] == ["the", "football is good"]
    assert first_row("classes")[3] == "one"
    assert first_row("own")[2:4] == ["Q0:", "one"]
    assert ["Why?" in first_row("chats")[1], *first_row("chats")[2:4]] == [True, "good<|im_end|>", "bad<|im_end|>"]
    place, says, prompt, answer, *_ = first_row("holdout")
    assert (place, says.strip()) == (f"rows.jsonl, line {int(prompt[1:-1]) + 1}", answer)


def test_no_unused_column_and_no_folder_is_in_the_page(run):
    text = unescape(run.text)
    assert "(the first: rows.jsonl, line 13)" in text
    assert ("model: base\n" in text, "data: rows.jsonl\n" in text) == (True, True)
    assert not re.search(f"SECRET|client|{re.escape(run.out.parts[1])}/", text)


def test_columns_are_quoted_on_request(run, tmp_path):
    assert [message.split(",")[0] for message in run.warnings if "columns" in message] == ["report_columns has 'typo'"]
    report(Namespace(runs=[run.out], out=tmp_path / "a.html", columns="email"))
    tables = tables_of((tmp_path / "a.html").read_text(encoding="utf-8"), "quiz")
    assert tables["The rows with the worst accuracy"][0][1] == "SECRET"
    with pytest.raises(sy.SteelyardError, match="Did you mean 'email'"):
        report(Namespace(runs=[run.out], out=tmp_path / "a.html", columns="emial"))


def test_a_moved_run_gives_the_same_bytes_and_runs_of_one_name_are_told_apart(run, command, tmp_path):
    copies = [shutil.copytree(run.out, tmp_path / parent / "b") for parent in "xy"]
    assert command("report", copies[0])[0] == 0
    assert (copies[0] / "report.html").read_text(encoding="utf-8") == run.text
    config = copies[1] / "config.yaml"
    config.write_text(config.read_text().replace("client (new), 2/rows", "other/rows"))
    assert command("report", *copies, "--out", tmp_path / "both.html")[0] == 0
    both = (tmp_path / "both.html").read_text(encoding="utf-8")
    assert "<title>x/b, y/b</title>" in both
    assert "<td>data</td><td>rows.jsonl (variant 1)</td><td>rows.jsonl (variant 2)</td>" in both
    assert tmp_path.name not in both


def test_rows_of_the_last_release_keep_their_unused_columns_private_too(run, tmp_path):
    old = shutil.copytree(run.out, tmp_path / "old")
    for path in old.glob("evals/*/*.jsonl"):
        rows = map(json.loads, path.read_text(encoding="utf-8").split("\n")[:-1])
        path.write_text("".join(json_line({k: v for k, v in row.items() if k != EXCERPT}) for row in rows), "utf-8")
    text = page([read_run(old)])
    assert "SECRET" not in text
    for name in ("val", "holdout", "own"):
        assert tables_of(text, name) == tables_of(run.text, name)


def test_predict_adds_no_excerpt(model, tokenizer):
    assert EXCERPT not in sy.predict(model, tokenizer, ["one"], max_new_tokens=1)[0]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("(the first: /home/ann/My Data/a.jsonl, line 3).", "(the first: a.jsonl, line 3)."),
        ("no longer at /a/b/base, so /c/d/base is taken", "no longer at base, so base is taken"),
        (r"C:\Users\Ann Lee\a.csv and \\host\share\b.csv or 'D:\\x\\y'", "a.csv and b.csv or 'y'"),
        ("/home/ann/loss.py:focal", "loss.py:focal"),
        ("/home/ann/run/", "run"),
        ("see file:///home/ann/a.txt", "see a.txt"),
        ("/model is gone", "model is gone"),
        *((text, text) for text in ("https://hf.co/a/b/c", "val/loss/x=1", "</a/b>", "../a/b/c", "/no_think {q}")),
    ],
)
def test_paths_lose_their_folders(given, expected):
    assert PathHider([{"model": "/model"}])(given) == expected


def made_up_run(folder, lines, evals=()):
    for name, rows in {"metrics": lines, **{f"evals/{name}": rows for name, rows in dict(evals).items()}}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.jsonl").write_text("".join(map(json_line, rows)))
    return read_run(folder)


def test_generated_failures_come_before_the_rows_that_are_right(tmp_path):
    def rows(wrong):
        excerpts = [{"prompt": f"Q{n}", "answer": "yes", "output": "no" if n in wrong else "yes"} for n in range(15)]
        return [{EXCERPT: each, "exact_match": float(each["output"] == "yes")} for each in excerpts]

    evals = {"v/step-0": rows({0, 12}), "v/step-1": rows({12, 13, 14})}
    tables = tables_of(page([made_up_run(tmp_path, [{"step": 1, "v/exact_match": 0.8}], evals)]), "v")
    assert [row[1] for row in tables["The rows with the worst exact_match"][:4]] == ["Q12", "Q13", "Q14", "Q0"]
    assert [row[1] for row in tables["The rows that got worse in exact_match: 2 of 15"]] == ["Q13", "Q14"]


@pytest.mark.draws
def test_the_curves_do_not_follow_the_users_style(tmp_path):
    run = made_up_run(tmp_path, [{"step": 1, "loss": 2.0}])
    with matplotlib.rc_context({"axes.facecolor": "black", "svg.hashsalt": None}):
        styled = page([run])
    assert ("image/svg" in styled, styled) == (True, page([run]))


def test_a_trainers_folder_has_curves_and_rows_and_stands_beside_a_run(run, model, tokenizer, command, tmp_path):
    out = tmp_path / "trainer"
    schedule = {"max_steps": 2, "logging_steps": 1, "eval_strategy": "steps", "save_steps": 2, "use_cpu": True}
    arguments = TrainingArguments(str(out), report_to=[], disable_tqdm=True, **schedule)
    data = {"train_dataset": ROWS, "eval_dataset": ROWS[:2], "processing_class": tokenizer}
    trainer = WeightedTrainer(model, arguments, **data, **TEMPLATES)
    trainer.add_callback(EvalCallback(trainer, {"val": ROWS[:3]}, out=out / "_evals"))
    trainer.train()
    (out / "config.yaml").write_text("token: SECRET")
    assert command("report", out)[0] == 0
    text = (out / "report.html").read_text(encoding="utf-8")
    first, *_, last = (entry["eval_val/loss"] for entry in trainer.state.log_history if "eval_val/loss" in entry)
    assert f"<td>val/loss</td><td>{first:.4f} → {last:.4f}</td>" in text
    assert {row[1] for row in tables_of(text, "val")["The rows with the worst loss"]} == {"Q0:", "Q1:", "Q2:"}
    for part in ("2 of 2 steps · finished", "<td>eval/loss</td>", "<figcaption>lr<", 'alt="loss by step"'):
        assert part in text
    assert "SECRET" not in text
    both = page([read_run(out), read_run(run.out)])
    assert re.search(r"<td>val/loss</td><td>[\d.]+ → [\d.]+</td><td>[\d.]+ → [\d.]+</td>", both)
    assert "Settings that differ" not in both


@pytest.mark.parametrize("furthest", ["", "_evals", "checkpoint-10"])
def test_the_furthest_state_of_a_trainer_is_read(furthest, tmp_path):
    logs = {"loss": 1.0, "rewards/chosen": 2, "eval_rewards/chosen": 3, "eval_a_b_loss": 4.0, "eval_a_b_runtime": 5.0}
    for folder in ("", "_evals", "checkpoint-9", "checkpoint-10"):
        step = 10 if folder == furthest else 9
        history = [{"step": step, "epoch": 1.0, "eval_v/acc": float("nan"), **logs}, {"step": step, "eval_v/acc": 1}]
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": history}))
    (tmp_path / "checkpoint-11").mkdir()
    (tmp_path / "checkpoint-11" / "trainer_state.json").write_text('{"global_step": 11')
    (tmp_path / "evals" / "v").mkdir(parents=True)
    for step in (0, 10, 50):
        (tmp_path / "evals" / "v" / f"step-{step:06}.jsonl").touch()
    found = read_run(tmp_path)
    names = {"loss": 1, "rewards_chosen": 2, "eval/rewards_chosen": 3, "a_b/loss": 4, "a_b/seconds": 5}
    assert (found.lines, found.sets[0].steps) == ([{"step": 10, "v/acc": None, **names}], (0, 10))


def test_a_sweep_ranks_every_trial_and_draws_the_best(tmp_path):
    runs = []
    rows = [("failed", {"lr": 9, "data": "/home/ann/a.jsonl"}, None, "<b>/home/ann/a.jsonl is gone")]
    for n in range(63):
        lines = [{"step": 0, "v/loss": 2.0}, {"step": 20, "v/loss": 1 - n / 100 if n else 50.0}]
        runs.append(made_up_run(tmp_path / f"t{n}", lines, {"v/step-20": []}))
        rows.append((f"t{n}", {"lr": n}, lines[-1]["v/loss"], ""))
    text = page(runs, ranking=Ranking("v/loss", True, rows, best="t62"))
    table = [[cell.text_content() for cell in row] for row in html.fromstring(text).xpath("(//table)[1]//tr")]
    assert table[:2] == [["Trial", "lr", "data", "v/loss", ""], ["t62", "62", "", "0.3800", "best"]]
    assert table[-2:] == [["t0", "0", "", "50.0000", "diverged"], ["failed", "9", "a.jsonl", "", "<b>a.jsonl is gone"]]
    assert re.findall(r'class="chip"[^>]*></span>(\w+)', text) == [f"t{n}" for n in range(62, 54, -1)]
    assert re.findall(r"<h2>(\w+): v</h2>", text) == ["t62"]
    assert page(runs, ranking=Ranking("v/loss", False, rows)).count("<td>t0</td>") == 1
    assert "is gone" in page([], ranking=Ranking("v/loss", False, rows[:1]))


@pytest.mark.parametrize("name", ["chat", "dpo", "dpo_on_chats", "weighted"])
def test_stored_runs_still_show_their_rows(name):
    run = read_run(STORED / "format_2" / name)
    rows = tables_of(page([run]), run.sets[0].name)["The rows with the worst loss"]
    assert re.search(r"one|Answer|jsonl, line \d", " ".join(rows[0]))
