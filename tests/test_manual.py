"""The manual's code and the examples run."""

import json
import re
import runpy
import shlex
from pathlib import Path

import jsonschema
import nbclient
import nbformat
import pytest
import torch
import yaml
from datasets import ClassLabel, Dataset, DatasetDict

import steelyard as sy
from steelyard.cli import commands
from steelyard.cli.options import TrainCommand
from steelyard.data.mixture import data_set, named_sets
from steelyard.model import loading
from steelyard.settings.base import parse
from steelyard.settings.evaluation import EvalSetSettings

ROOT = Path(__file__).parents[1]
SCHEMA = json.loads((ROOT / "docs" / "config.schema.json").read_text())
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("name", BLOCKS)
def test_the_manuals_code_runs_on_a_tiny_model(name, model_folder, t5_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_folder = t5_folder if re.search(r'load\("[^"]*(t5|led)', BLOCKS[name]) else model_folder
    variables, loaded_with = {}, {}

    def load(_, **settings):
        loaded_with.update(settings)
        return loading.load(model_folder, **settings)

    monkeypatch.setattr(sy, "load", load, raising=False)
    exec(BLOCKS[name], variables)
    assert variables["model"].config.name_or_path == model_folder
    if name.startswith("migration"):  # each of them trains
        logprobs = [
            sy.logprobs(model.eval(), [sy.Example([5, 6], [0, 1], [7] if model_folder == t5_folder else None)])[0]
            for model in (variables["model"], loading.load(model_folder, **loaded_with)[0])
        ]
        assert not torch.equal(*logprobs)


def test_each_job_is_migrated_in_both_ways():
    jobs = (ROOT / "docs" / "migration.md").read_text(encoding="utf-8").split("\n## ")[1:6]
    for before, ours, theirs in (re.findall(r"```py(?:thon)?\n(.*?)```", job, re.DOTALL) for job in jobs):
        assert ("sy." in before, "sy.train(" in ours, "steelyard.hf" in theirs) == (False, True, True)


def manual_blocks(kind):
    blocks = (re.findall(r"```(\w*)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL) for page in PAGES)
    return [text for own in blocks for language, text in own if language == kind]


@pytest.mark.parametrize("text", manual_blocks("yaml"), ids=lambda text: text.partition(":")[0])
def test_the_manuals_configs_are_valid(text):
    values = yaml.safe_load(text)
    settings = parse(TrainCommand, {"model": "m", "data": "d"} | values)
    sets = {**named_sets(settings.data), **settings.evals}
    assert all(data_set(name, given, settings, EvalSetSettings).data for name, given in sets.items())


def test_the_manuals_commands_are_valid(command, tmp_path, monkeypatch):
    """Each one gets as far as loading its model."""

    def stop(*_):
        raise sy.SteelyardError("accepted")

    monkeypatch.setattr(commands, "prepare_process", stop)
    monkeypatch.chdir(tmp_path)
    for folder in ("runs/a/model", "runs/a/best", "runs/b/model"):
        Path(folder).mkdir(parents=True)
    for config in ("run.yaml", "runs/a/config.yaml", "runs/b/config.yaml"):
        Path(config).write_text("{model: m, data: d}")
    text = "".join(manual_blocks("")).replace("\\\n", " ").replace("[--json]", "--json")
    lines = [
        line
        for line in re.findall(r"(?m)\bsteelyard ((?:train|inspect|eval|predict) [^>\n]*)", text)
        if "[" not in line
    ]
    assert len(lines) >= 8
    assert {line: command(*shlex.split(line))[2].splitlines()[-1] for line in lines} == dict.fromkeys(
        lines, "error: accepted"
    )


def test_the_page_of_settings_is_current():
    written = runpy.run_path(str(ROOT / "docs" / "write_settings.py"))
    assert written["PAGE"].read_text(encoding="utf-8") == written["page"]()
    assert written["MIGRATION"].read_text(encoding="utf-8") == written["migration"]()
    assert json.loads(written["schema"]()) == SCHEMA


@pytest.mark.parametrize("config", sorted(ROOT.glob("examples/*/run.yaml")), ids=lambda path: path.parent.name)
def test_each_example_runs_in_short(config, command, model_folder, t5_folder, tmp_path):
    model = t5_folder if "t5" in config.read_text() else model_folder
    shortened = ["--model", model, "--max-steps", 1, "--max-length", 300, "--out", tmp_path / "a"]
    assert command("train", config, *shortened)[0] == 0
    assert any("/" in name for name in json.loads((tmp_path / "a" / "metrics.jsonl").read_text().splitlines()[-1]))
    jsonschema.validate(yaml.safe_load((tmp_path / "a" / "config.yaml").read_text()), SCHEMA)


def public_sets():
    """Made-up rows with the columns, types and splits of the public sets that the examples name."""

    def splits(row, *names, **classes):
        rows = Dataset.from_list([row] * 3)
        for column, labels in classes.items():
            rows = rows.cast_column(column, ClassLabel(names=labels))
        return DatasetDict(dict.fromkeys(("train", *names), rows))

    pair, talk = {"premise": "the cat is good", "hypothesis": "one", "label": 2}, "\n\nHuman: one\n\nAssistant:"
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
def test_each_examples_lines_for_public_data(config, command, model_folder, t5_folder, tmp_path, monkeypatch):
    text, sets, asked = config.read_text(), public_sets(), []
    monkeypatch.setattr("datasets.load_dataset", lambda *name: asked.append(name) or sets[name])
    monkeypatch.chdir(config.parent)
    values = yaml.safe_load(text) | (yaml.safe_load("\n".join(re.findall(r"(?m)^#   (.*)", text))) or {})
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
        jsonschema.validate(values := yaml.safe_load(path.read_text()), SCHEMA)
        parse(TrainCommand, values)
    with pytest.raises(jsonschema.ValidationError, match="epocs"):
        jsonschema.validate({"epocs": 2, "lr": "2e-4"}, SCHEMA)


def test_the_notebook_runs_on_a_tiny_model(model_folder, tmp_path):
    text = (ROOT / "examples" / "colab.ipynb").read_text(encoding="utf-8")
    notebook = nbformat.reads(text.replace("HuggingFaceTB/SmolLM2-135M", Path(model_folder).as_posix()), 4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=400)
    assert "Did the weights do their job?" in notebook.cells[-1].outputs[0]["data"]["text/html"]
