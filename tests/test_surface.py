"""The public names, and that the manual's code and the examples run."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import steelyard as sy
from steelyard.model import loading

ROOT = Path(__file__).parents[1]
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


def test_the_example_configs_run(command, model_folder, jsonl, tmp_path):
    pairs = jsonl([{"prem": "one", "hyp": "two", "label": label} for label in ("neutral", "entailment")])
    for name, flags in (("tickets", []), ("mnli", ["--data", pairs, "--eval", f"val={pairs}"])):
        shortened = ["--model", model_folder, "--max-steps", 1, "--out", tmp_path / name, *flags]
        assert command("train", ROOT / "examples" / name / "run.yaml", *shortened)[0] == 0
    assert "val/macro_f1" in (tmp_path / "mnli" / "metrics.jsonl").read_text()
