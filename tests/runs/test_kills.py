"""A kill at any moment, and then the same command with --resume, gives the folder of an unbroken run."""

import json
import os
import re
import shutil

import pytest
from safetensors.numpy import load
from trials import ROWS, lines_of

import steelyard as sy
from steelyard import fileio
from steelyard.runs.run_dir import RunDir

MEASUREMENTS = re.compile(r"checksum \d+|width:[\d.]+px|[\d.,]+ (s|GB|tokens/s|tokens a second)\b")


@pytest.fixture
def train(command, model_folder, jsonl, tmp_path):
    data = jsonl(ROWS[2:6])
    given = ["--model", model_folder, "--data", data, "--eval", f"val={data}", "--eval-every", 1, "--max-steps", 2]
    return lambda *more: command("train", *given, "--lr", 0.01, "--keep-best", "--out", tmp_path / "run", *more)


def moments_of(run, out, monkeypatch):
    """Copies the folder before each rename, deletion and line of metrics: what a kill at that moment would leave."""
    copies = []

    def copying(function):
        def wrapped(*args, **kwargs):
            if out.exists():
                copies.append(shutil.copytree(out, out.parent / "moments" / str(len(copies))))
            return function(*args, **kwargs)

        return wrapped

    def remove_half(path, **options):
        file = next((file for file in path.rglob("*") if file.is_file()), None)
        if file:
            file.unlink()
            return copying(rmtree)(path, **options)
        return rmtree(path, **options)

    rmtree = shutil.rmtree
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying(os.replace))
        patch.setattr(shutil, "rmtree", remove_half)
        patch.setattr(RunDir, "log", copying(RunDir.log))
        assert run()[0] == 0
    return copies


def contents(out):
    """Each file, less the clock's readings, the memory and the id for trackers."""
    files = {}
    for path in sorted(path for path in out.rglob("*") if path.is_file() and path.name != ".lock"):
        content = path.read_bytes()
        if path.name == "metrics.jsonl":
            content = lines_of(out)
        elif path.name == "overview.json":
            content = json.loads(content) | {"id": "", "peak_memory_gb": 0}
        elif path.name == ".files.jsonl":
            content = [line["path"] for line in fileio.read_lines(path)]
        elif path.name == "state.json":
            content = json.loads(content) | {"files": {}, "checksum": 0}
        elif path.suffix == ".safetensors":  # whose header has no fixed order
            content = {name: tensor.tobytes() for name, tensor in load(content).items()}
        elif path.suffix in (".html", ".md"):
            content = MEASUREMENTS.sub("", content.decode())
        files[path.relative_to(out).as_posix()] = content
    return files


SCENARIOS = {
    "checkpoints": ([], ["--save-every", 1, "--keep-checkpoints", 1]),
    "no checkpoints": ([], ["--save-every", "never"]),
    "an adapter": ([], ["--lora", 2]),
    "replacing a run": (["--lr", 0.02], ["--overwrite"]),
    "extending a run": (["--max-steps", 1], ["--resume"]),
}


@pytest.mark.parametrize("every", [9, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.partly_slow(quick=2)
def test_a_kill_at_any_moment_changes_nothing(scenario, every, train, tmp_path, monkeypatch):
    earlier, flags = SCENARIOS[scenario]
    out = tmp_path / "run"
    if earlier:
        assert train(*earlier)[0] == 0
    moments = moments_of(lambda: train(*flags), out, monkeypatch)
    expected = contents(out)
    assert len(moments) > 12
    assert "report.html" in expected
    chosen = moments[-3::-every]
    if every == 1:
        chosen += moments[-2:]
    for moment in chosen:
        shutil.rmtree(out)
        shutil.copytree(moment, out)
        status, _, error = train(*flags, "--resume")
        assert status == 0, (moment.name, error)
        assert contents(out) == expected, moment.name


def test_the_best_model_can_be_loaded_at_any_moment_of_its_replacement(train, tmp_path, monkeypatch):
    moments = moments_of(lambda: train("--precision", "fp32"), tmp_path / "run", monkeypatch)
    being_removed = [path for path in moments if (path / "best.being-removed").exists()]
    between_renames = [path for path in being_removed if not (path / "best").exists()]
    assert between_renames
    for moment in between_renames:
        model, tokenizer = sy.load(moment, best=True)
        loss = sy.evaluate(model, tokenizer, {"val": ROWS[2:6]})["val/loss"]
        assert loss == pytest.approx(lines_of(moment)[-1]["val/loss"], rel=1e-5)


def test_a_missing_report_is_written_again(train, tmp_path):
    train()
    report = tmp_path / "run/report.html"
    before = report.read_bytes()
    report.unlink()
    assert train("--resume")[0] == 0
    assert report.read_bytes() == before
