import gc
import json
import os

import numpy as np
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported, which transformers does

from accelerate.state import AcceleratorState
from hypothesis import settings
from tiny import tiny_model
from tiny_tokenizers import CHATML, tiny_tokenizer

import steelyard as sy
from steelyard.cli import commands, main
from steelyard.logging import given_outside_runs, recording_warnings
from steelyard.report import plots
from steelyard.training.output.negatives import measuring

# Tiny models are faster on one thread.
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the cases of a `partly_slow` test as slow, except for a few that are spread evenly over its parameters."""
    by_test = {}
    for item in items:
        if item.get_closest_marker("partly_slow") and not item.get_closest_marker("slow"):
            by_test.setdefault(item.function, []).append(item)
    for cases in by_test.values():
        count = cases[0].get_closest_marker("partly_slow").kwargs["quick"]
        quick = np.linspace(0, len(cases) - 1, count).round().astype(int)
        for index, item in enumerate(cases):
            if index not in quick:
                item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full garbage collection would go through all of torch and transformers.


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def no_drawing(request, monkeypatch):
    """Drawing the report's curves takes longer than training a tiny model."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr(plots, "_picture", lambda *_: "data:,")


@pytest.fixture(autouse=True)
def isolation(tmp_path, monkeypatch):
    """Keeps one test's global state from reaching the next."""
    given_outside_runs.clear()
    AcceleratorState._reset_state(reset_partial_state=True)  # a Trainer leaves it set
    monkeypatch.setenv("STEELYARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(commands, "prepare_process", lambda: None)
    # Generating the usual number of tokens would take a third of the time of a tiny run with negatives.
    monkeypatch.setattr(measuring, "_NEW_TOKENS", 4)


@pytest.fixture
def warned():
    """A list that receives Steelyard's warnings."""
    warnings = []
    with recording_warnings(warnings):
        yield warnings


@pytest.fixture
def tokenizer():
    return tiny_tokenizer("bos", CHATML)


@pytest.fixture
def model():
    return tiny_model(dtype=torch.float32)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model(dtype=torch.float32).save_pretrained(folder)
    tiny_tokenizer("bos", CHATML).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def t5_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    tiny_model("t5", torch.float32).save_pretrained(folder)
    tiny_tokenizer("metaspace").save_pretrained(folder)
    return str(folder)


@pytest.fixture
def jsonl(tmp_path):
    """Writes rows to a file and returns its path."""

    def write(rows, name="data.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return str(tmp_path / name)

    return write


@pytest.fixture
def read(tmp_path, tokenizer):
    """Writes a file and encodes it."""

    def encode(name, content, **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return sy.encode(tmp_path / name, tokenizer, **settings)

    return encode


@pytest.fixture
def command(capsys):
    """Runs the command in this process and returns its status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
