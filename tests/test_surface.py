"""What has been released stays. New names are added to `released.json`; nothing in it is ever changed."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import pytest

import steelyard as sy
from steelyard import hf
from steelyard.cli import main
from steelyard.hf.arguments import TrainerSettings
from steelyard.settings.data import DataSettings
from steelyard.settings.evaluation import EvaluateSettings, GenerateCall
from steelyard.settings.model import ModelSettings
from steelyard.settings.training import TrainSettings
from steelyard.training.output.result import TrainResult

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
SETTINGS_OF = {
    "encode": DataSettings,
    "load": ModelSettings,
    "generate": GenerateCall,
    "evaluate": EvaluateSettings,
    "train": TrainSettings,
    "WeightedTrainer": TrainerSettings,
}


def test_public_names_and_their_parameters():
    functions = {name: getattr(sy, name) for name in sy.__all__ if name not in ("SteelyardError", "TrainResult")}
    assert {name: list(inspect.signature(function).parameters) for name, function in functions.items()} == {
        "Example": ["tokens", "weights", "source", "meta", "global_attention_mask"],
        "encode": ["data", "tokenizer", "model", "settings"],
        "evaluate": ["model", "tokenizer", "evals", "settings"],
        "generate": ["model", "tokenizer", "prompts", "settings"],
        "inspect": ["data", "tokenizer", "model", "evals", "settings"],
        "predict": ["model", "tokenizer", "rows", "settings"],
        "rouge": ["predictions", "references"],
        "load": ["name", "settings"],
        "logprobs": ["model", "examples"],
        "loss": ["model", "examples", "total_weight", "negatives", "negative_strength"],
        "sample": ["model", "tokenizer", "prompts", "settings"],
        "score": ["model", "tokenizer", "data", "settings"],
        "score_choices": ["model", "tokenizer", "rows", "settings"],
        "train": ["model", "tokenizer", "data", "evals", "settings"],
    }


def test_the_bridge_and_the_result_of_training():
    assert hf.__all__ == ["EvalCallback", "WeightedLossMixin", "WeightedTrainer"]
    assert list(inspect.signature(hf.EvalCallback).parameters) == ["trainer", "evals", "settings"]
    fields = [field.name for field in dataclasses.fields(TrainResult)]
    assert fields == ["model", "history", "metrics", "best_step", "out", "peak_memory_gb"]


@pytest.mark.parametrize("name", SETTINGS_OF)
def test_each_function_keeps_its_settings_and_their_defaults(name):
    expected = {key: RELEASED["defaults"][key] for key in RELEASED["settings"][name].split()}
    assert SETTINGS_OF[name]().model_dump(mode="json") == expected


@pytest.mark.parametrize("name", RELEASED["flags"])
def test_each_command_keeps_its_flags(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    options = re.findall(r"(?m)^  (--\S.*?)(?:  |$)", capsys.readouterr().out)
    assert set(re.findall(r"--([\w-]+)", " ".join(options))) == set(RELEASED["flags"][name].split())
