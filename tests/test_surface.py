"""The public names, and that the manual's code and the examples run."""

import inspect
import json
import re
import runpy
from pathlib import Path

import jsonschema
import nbclient
import nbformat
import pytest
import yaml

import steelyard as sy
from steelyard.cli.options import TrainCommand
from steelyard.model import loading
from steelyard.settings.base import parse

ROOT = Path(__file__).parents[1]
SCHEMA = json.loads((ROOT / "docs" / "config.schema.json").read_text())
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


def test_public_names_and_their_parameters():
    functions = {name: getattr(sy, name) for name in sy.__all__ if name != "SteelyardError"}
    assert {name: list(inspect.signature(function).parameters) for name, function in functions.items()} == {
        "Example": ["tokens", "weights", "source", "meta", "global_attention_mask"],
        "encode": ["data", "tokenizer", "model", "settings"],
        "evaluate": ["model", "tokenizer", "evals", "settings"],
        "generate": ["model", "tokenizer", "prompts", "settings"],
        "rouge": ["predictions", "references"],
        "load": ["name", "settings"],
        "logprobs": ["model", "examples"],
        "loss": ["model", "examples", "total_weight", "negatives", "negative_strength"],
        "score_choices": ["model", "tokenizer", "rows", "settings"],
        "train": ["model", "tokenizer", "data", "evals", "settings"],
    }


@pytest.mark.parametrize("name", BLOCKS)
def test_the_manuals_code_runs_on_a_tiny_model(name, model_folder, t5_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_folder = t5_folder if re.search(r'load\("[^"]*(t5|led)', BLOCKS[name]) else model_folder
    monkeypatch.setattr(sy, "load", lambda _, **settings: loading.load(model_folder, **settings), raising=False)
    variables = {}
    exec(BLOCKS[name], variables)
    assert variables["model"].config.name_or_path == model_folder


def test_the_page_of_settings_is_current():
    written = runpy.run_path(str(ROOT / "docs" / "write_settings.py"))
    assert written["PAGE"].read_text(encoding="utf-8") == written["page"]()
    assert json.loads(written["schema"]()) == SCHEMA


@pytest.mark.parametrize("config", sorted(ROOT.glob("examples/*/run.yaml")), ids=lambda path: path.parent.name)
def test_each_example_runs_in_short(config, command, model_folder, t5_folder, tmp_path):
    model = t5_folder if "t5" in config.read_text() else model_folder
    shortened = ["--model", model, "--max-steps", 1, "--max-length", 300, "--out", tmp_path / "a"]
    assert command("train", config, *shortened)[0] == 0
    assert any("/" in name for name in json.loads((tmp_path / "a" / "metrics.jsonl").read_text().splitlines()[-1]))
    jsonschema.validate(yaml.safe_load((tmp_path / "a" / "config.yaml").read_text()), SCHEMA)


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
