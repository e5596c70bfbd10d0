"""The manual's code and the examples run."""

import json
import re
import runpy
import shlex
import shutil
from itertools import combinations
from pathlib import Path

import jsonschema
import nbclient
import nbformat
import pytest
import yaml
from datasets import ClassLabel, Dataset, DatasetDict
from manual import GUIDES, PAGES, README, REFERENCE, ROOT, blocks, follow

from steelyard.cli.options import TrainCommand
from steelyard.settings.base import parse

SCHEMA = json.loads((ROOT / "docs" / "config.schema.json").read_text())


@pytest.mark.parametrize(
    "pages", [GUIDES, pytest.param(REFERENCE, marks=pytest.mark.slow)], ids=["guides", "reference"]
)
def test_a_reader_can_follow_the_manual(pages, command, model_folder, t5_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def tiny(name):
        return t5_folder if re.search("t5|led", name) else model_folder

    written = follow(pages, command, tiny, one_epoch=pages is GUIDES)
    pages_that_write_one_file = [(a, b) for a, b in combinations(written, 2) if written[a] & written[b]]
    assert pages_that_write_one_file == []
    # Each page makes what it reads, so a reader may start anywhere.
    for page in pages:
        code = "".join(text for language, text in blocks(page) if language in ("bash", "python"))
        made = {path.as_posix() for file in written[page.name] for path in (file, *file.parents)}
        assert set(re.findall(r"runs/[\w-]+|(?<= )\w+\.yaml", code)) <= made, page.name


def test_every_page_is_listed_and_has_blocks_of_known_kinds():
    for index, pages in ((README, GUIDES), (ROOT / "docs/reference/README.md", REFERENCE)):
        names = re.findall(r"\]\(([\w./]+\.md)\)", index.read_text(encoding="utf-8"))
        linked = {index.parent / name for name in names}
        assert set(pages) - linked == {index}
    kinds = {language for page in PAGES for language, _ in blocks(page)}
    assert kinds <= {"python", "bash", "yaml", "py", "sh", "text", "console"}


def test_the_commands_for_several_gpus_run_on_one(command, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    scale = blocks(ROOT / "docs/reference/scale.md")
    Path("long.yaml").write_text(next(text for language, text in scale if language == "yaml"))
    code = "".join(text for _, text in scale).replace("$SCRATCH", "scratch")
    launched = re.findall(r"-m steelyard (.*)", code)
    assert [command(*shlex.split(line), "--model", model_folder)[0] for line in launched] == [0, 0]


def test_every_link_has_its_target():
    def heading_ids(path):
        prose = re.sub(r"(?ms)^```.*?^```", "", path.read_text(encoding="utf-8"))
        headings = re.findall(r"(?m)^#+ (.*)", prose)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in (*PAGES, ROOT / "CONTRIBUTING.md"):
        for name, fragment in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / name if name else page
            if not target.exists() or (fragment and fragment not in heading_ids(target)):
                broken.append(f"{page.name}: {name}#{fragment}")
    assert broken == []


def test_the_api_page_is_current_and_describes_every_field():
    written = runpy.run_path(str(ROOT / "docs" / "write_api.py"))
    assert written["PAGE"].read_text(encoding="utf-8") == written["page"]()
    for entry in written["page"]().split("\n### ")[1:]:
        fields = re.findall(r"(?m)^    (\w+): ", entry)
        assert [name for name in fields if f"| `{name}` |" not in entry] == [], entry.partition("\n")[0]


def test_each_job_is_migrated_in_both_ways():
    jobs = (ROOT / "docs" / "migration.md").read_text(encoding="utf-8").split("\n## ")[1:6]
    assert len(jobs) == 5
    for job in jobs:
        before, with_train, with_trainer = re.findall(r"```py(?:thon)?\n(.*?)```", job, re.DOTALL)
        assert "sy." not in before
        assert "sy.train(" in with_train
        assert "steelyard.hf" in with_trainer


def test_the_page_of_settings_is_current():
    written = runpy.run_path(str(ROOT / "docs" / "write_settings.py"))
    assert written["PAGE"].read_text(encoding="utf-8") == written["page"]()
    assert written["NAMES"].read_text(encoding="utf-8") == written["names"]()
    assert json.loads(written["schema"]()) == SCHEMA


@pytest.mark.parametrize("config", sorted(ROOT.glob("examples/*/run.yaml")), ids=lambda path: path.parent.name)
@pytest.mark.partly_slow(quick=2)
def test_each_example_runs_in_short(config, command, model_folder, t5_folder, tmp_path):
    model = t5_folder if "t5" in config.read_text() else model_folder
    shortened = ["--model", model, "--max-steps", 1, "--max-length", 300, "--out", tmp_path / "a"]
    assert command("train", config, *shortened)[0] == 0
    last = json.loads((tmp_path / "a" / "metrics.jsonl").read_text().splitlines()[-1])
    assert any("/" in name for name in last)
    jsonschema.validate(yaml.safe_load((tmp_path / "a" / "config.yaml").read_text()), SCHEMA)


def public_sets():
    """Made-up rows with the columns, types and splits of the public sets that the examples name."""

    def splits(row, *names, **classes):
        rows = Dataset.from_list([row] * 3)
        for column, labels in classes.items():
            rows = rows.cast_column(column, ClassLabel(names=labels))
        return DatasetDict(dict.fromkeys(("train", *names), rows))

    pair = {"premise": "the cat is good", "hypothesis": "one", "label": 2}
    talk = "\n\nHuman: one\n\nAssistant:"
    question = {"question": "one", "choices": {"text": ["two", "three"], "label": ["A", "B"]}, "answerKey": "B"}
    turns = [{"from": "human", "value": "one"}, {"from": "function_call", "value": '{"name": "add", "arguments": {}}'}]
    return {
        ("llamafactory/glaive_toolcall_en", None): splits({"conversations": turns, "tools": '[{"name": "add"}]'}),
        ("openai/gsm8k", "main"): splits({"question": "one two", "answer": "three\n#### 3"}, "test"),
        ("nyu-mll/multi_nli", None): splits(
            pair, "validation_matched", label=["entailment", "neutral", "contradiction"]
        ),
        ("allenai/ai2_arc", "ARC-Easy"): splits(question, "validation", "test"),
        ("Anthropic/hh-rlhf", None): splits({"chosen": f"{talk} good", "rejected": f"{talk} bad"}, "test"),
        ("FiscalNote/billsum", None): splits({"text": "the cat is good", "summary": "good", "title": "cat"}, "test"),
        ("ccdv/arxiv-summarization", "document"): splits({"article": "the cat", "abstract": "cat"}, "validation"),
    }


@pytest.mark.parametrize(
    "config", sorted(ROOT.glob("examples/*/*.yaml")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
@pytest.mark.partly_slow(quick=2)
def test_each_examples_lines_for_public_data(config, command, model_folder, t5_folder, tmp_path, monkeypatch):
    text = config.read_text()
    sets = public_sets()
    asked = []

    def load_dataset(*name):
        asked.append(name)
        return sets[name]

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    monkeypatch.chdir(config.parent)
    commented_out = "\n".join(re.findall(r"(?m)^#   (.*)", text))
    values = yaml.safe_load(text) | (yaml.safe_load(commented_out) or {})
    values |= {"trackers": [], "max_steps": 1, "max_length": 300, "out": str(tmp_path / "a")}
    if config.parent.name == "summaries":
        values |= {"model": t5_folder, "max_new_tokens": 4}
    else:
        values |= {"model": model_folder}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(values))
    assert command("train", tmp_path / "run.yaml")[0] == 0
    last = json.loads((tmp_path / "a" / "metrics.jsonl").read_text().splitlines()[-1])
    assert asked
    assert any(name.endswith(("/loss", "/acc", "/rougeL", "/tool_call_acc")) for name in last)


def test_the_schema_takes_the_examples_and_refuses_a_misspelt_key():
    for path in ROOT.glob("examples/*/*.yaml"):
        values = yaml.safe_load(path.read_text())
        jsonschema.validate(values, SCHEMA)
        parse(TrainCommand, values)
    with pytest.raises(jsonschema.ValidationError, match="epocs"):
        jsonschema.validate({"epocs": 2, "lr": "2e-4"}, SCHEMA)


@pytest.mark.slow
def test_the_notebook_runs_on_a_tiny_model(model_folder, tmp_path):
    text = (ROOT / "examples" / "colab.ipynb").read_text(encoding="utf-8")
    notebook = nbformat.reads(text.replace("HuggingFaceTB/SmolLM2-135M", Path(model_folder).as_posix()), 4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=400)
    assert "Did the weights do their job?" in notebook.cells[-1].outputs[0]["data"]["text/html"]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}-{page.stem}")
def test_a_page_runs_on_the_real_models(page, command, tmp_path, monkeypatch):
    """LED is too large for a CPU, so flan-t5-small stands in."""
    monkeypatch.chdir(tmp_path)

    def small_enough(name):
        return "google/flan-t5-small" if "led" in name else name

    written = follow([page], command, small_enough)[page.name]
    assert all(path.stat().st_size for path in written if path.suffix in (".safetensors", ".html"))
    for path in written:  # The models of all pages together would take about 20 GB.
        if path.suffix == ".safetensors":
            path.unlink()


GAINS = {
    "tickets": ("test/token_accuracy", 0.3),
    "mnli": ("val/acc", 0.3),
    "quiz": ("capitals/acc", 0.3),
    "manners": ("test/preference_margin", 5),
    "tools": ("test/tool_call_acc", 0.5),
    "summaries": ("val/rougeL", 0.2),
}


@pytest.mark.slow
@pytest.mark.parametrize("config", sorted(ROOT.glob("examples/*/run.yaml")), ids=lambda path: path.parent.name)
def test_each_example_gains(config, command, tmp_path):
    assert command("train", config, "--out", tmp_path / "a", "--no-save-model")[0] == 0
    first, *_, last = map(json.loads, (tmp_path / "a" / "metrics.jsonl").read_text().splitlines())
    print({name: (round(first[name], 2), round(last[name], 2)) for name in first if isinstance(first[name], float)})
    metric, least = GAINS[config.parent.name]
    assert last[metric] - first[metric] >= least
