"""The `train` command: flags, YAML, and the errors for bad input."""

import json
import subprocess
import sys

import pytest
import yaml

ROWS = [{"prompt": f"{n} Answer:", "completion": " yes"} for n in range(6)]


def losses(folder):
    return [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_imports_no_heavy_library(arguments):
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "steelyard", *arguments], capture_output=True)
    imported = {line.rpartition(b"|")[2].strip() for line in run.stderr.splitlines()}
    assert run.returncode == 0
    assert b"usage: steelyard" in run.stdout
    assert not imported & {b"torch", b"transformers", b"numpy"}


def test_help_lists_each_objectives_module():
    run = subprocess.run([sys.executable, "-m", "steelyard", "train", "--help"], capture_output=True, text=True)
    assert "one of: weighted, choices, dft, distill, dpo, kto." in " ".join(run.stdout.split())


def test_flags_override_yaml_and_the_saved_config_runs_again(command, model_folder, jsonl, tmp_path):
    jsonl(ROWS)
    (tmp_path / "run.yaml").write_text(f"model: {model_folder}\ndata: data.jsonl\nlr: 1e-3\nbatch_size: 6\nlora: 2\n")
    status, out, err = command(
        "train", tmp_path / "run.yaml", "--out", tmp_path / "a", "--batch_size=2", "--no-shuffle", "--precision=fp32"
    )
    assert status == 0
    assert "Trained 3 steps" in out
    assert "tokens/s" in err
    config = yaml.safe_load((tmp_path / "a" / "config.yaml").read_text())
    assert (config["lr"], config["batch_size"], config["shuffle"]) == (1e-3, 2, False)
    assert command("train", tmp_path / "a" / "config.yaml")[0] == 2
    assert command("train", tmp_path / "a" / "config.yaml", "--out", tmp_path / "b")[0] == 0
    assert losses(tmp_path / "a") == losses(tmp_path / "b")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--epoch", "2"], "Did you mean '--epochs'?"),
        (["--lr", "fast"], "lr is 'fast'"),
        (["--lr", "nan"], "finite"),
        (["--batch-size", "0"], "batch_size is '0'"),
        (["--precision", "int4"], "'bf16'"),
        (["--lora-alpha", "8"], "no effect without lora"),
        (["--lora", "2", "--lora-targets", "q_proj,v_porj"], "Did you mean 'v_proj'?"),
        (["--model", "/no/such/model"], "'/no/such/model' is not a folder"),
    ],
)
def test_a_bad_setting_is_named_and_nothing_is_written(flags, message, command, model_folder, jsonl, tmp_path):
    status, out, err = command("train", "--model", model_folder, "--data", jsonl(ROWS), "--out", tmp_path / "a", *flags)
    assert (status, out) == (2, "")
    assert message in err
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nbatchsize: 2\n", "line 2: 'batchsize' is not a setting. Did you mean 'batch_size'?"),
        ("lr: 1\nlr: 2\n", "line 2: lr is set twice"),
        ("lr: 1\nepochs: [\n", "line 3: this is not YAML"),
        ("epochs: yes\n", "line 1: epochs is 'yes'"),
        ("format_version: 99\n", "Upgrade"),
        ("- a\n", "name: value"),
    ],
)
def test_a_bad_yaml_file_is_named_by_line(text, message, command, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    status, _, err = command("train", tmp_path / "run.yaml", "--model", "m", "--data", "d", "--out", tmp_path / "a")
    assert status == 2
    assert message in err


def test_bad_rows_are_named_together_by_file_line_and_field(command, model_folder, jsonl, tmp_path):
    rows = [ROWS[0], {"pieces": [{"text": "a", "weight": "heavy"}]}, ROWS[1], {"prompt": "a", "completion": None}]
    arguments = ["train", "--model", model_folder, "--data", jsonl(rows), "--out", tmp_path / "a"]
    status, _, err = command(*arguments)
    assert status == 2
    assert "data.jsonl, line 2: pieces[0].weight is 'heavy'. Give a finite number" in err
    assert "data.jsonl, line 4: completion is missing" in err
    status, _, err = command(*arguments, "--skip-bad-rows")
    assert status == 0
    assert "Skipped 2 bad rows" in err
