"""Other libraries' names get the right answer, in the user's own syntax, and the answer works."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import steelyard as sy
from steelyard.cli.flags import read_settings
from steelyard.cli.options import TrainCommand
from steelyard.settings.aliases import ALIASES, BY_NAME
from steelyard.settings.base import parse
from steelyard.settings.hints import hints_in
from steelyard.settings.training import TrainSettings

ROWS = [{"question": "the cat is", "answer": "good"}]
NEEDED = ["--model", "m", "--data", "d"]


def error_of(function, *args, **kwargs):
    with pytest.raises(sy.SteelyardError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def test_the_table_names_each_of_theirs_once_and_only_real_settings():
    theirs = [name for aliases in ALIASES.values() for alias in aliases for name in alias.theirs.split()]
    assert len(theirs) == len(set(theirs))
    assert not set(theirs) & set(TrainCommand.model_fields)
    for name in theirs:
        message = error_of(parse, TrainCommand, {name: 1, "model": "m", "data": "d"})
        ours = BY_NAME[name].ours
        assert (f"Use {ours.split()[0].partition('=')[0]}" if ours else "Leave it out") in message


@pytest.mark.parametrize("name", [name for name, alias in BY_NAME.items() if "=" in alias.ours])
def test_a_hint_with_a_value_works_in_python_in_yaml_and_as_a_flag(name, tmp_path):
    def hint(*args):
        return re.search(r"Use (.*?)\.( |$)", error_of(*args))[1]

    in_python = parse(TrainSettings, eval(f"dict({hint(parse, TrainSettings, {name: True})})"))
    setting = BY_NAME[name].ours.partition("=")[0]
    assert getattr(in_python, setting) != getattr(TrainSettings(), setting)
    file = tmp_path / "run.yaml"
    file.write_text(f"{name}: true")
    with hints_in("flags"):
        flags = shlex.split(hint(read_settings, TrainCommand, [*NEEDED, f"--{name}"], "train", ""))
        in_yaml = yaml.safe_load(hint(read_settings, TrainCommand, [str(file), *NEEDED], "train", ""))
    assert getattr(read_settings(TrainCommand, NEEDED + flags, "train", ""), setting) == getattr(in_python, setting)
    assert getattr(parse(TrainSettings, in_yaml), setting) == getattr(in_python, setting)


@pytest.mark.parametrize(
    ("function", "name", "expected"),
    [
        ("train", "eval_steps", "Use eval_every."),
        ("train", "block_size", "Use max_length."),
        ("train", "learning_rate", "Use lr."),
        ("train", "lerning_rate", "Use lr."),
        ("train", "eval_dataset", "as the argument evals"),
        ("train", "xyzzy", "listed in docs/reference/settings.md"),
        ("evaluate", "batch_size", "Use micro_batch_tokens."),
        ("evaluate", "learning_rate", "only of a training run"),
        ("evaluate", "epochs", "only of a training run"),
        ("train", "desirable_weight", "The settings are"),
        ("train", "local_rank", "The settings are"),
    ],
)
def test_the_answer_fits_the_function(function, name, expected, model, tokenizer):
    message = error_of(getattr(sy, function), model, tokenizer, {"a": ROWS}, **{name: 1})
    assert expected in message
    assert len(message) < 200


def test_templates_are_offered_in_the_users_syntax(tokenizer, command, model_folder, jsonl):
    message = error_of(sy.encode, ROWS, tokenizer)
    settings = eval(f"dict({re.search(r'in templates: (.*)[.]', message)[1]})")
    assert tokenizer.decode(sy.encode(ROWS, tokenizer, **settings)[0].tokens) == "<s>the cat is good</s>"
    given = ["inspect", "--model", model_folder, "--data", jsonl(ROWS)]
    flags = shlex.split(re.search(r"in templates: (.*)[.]", command(*given)[2])[1])
    assert "the cat is«1» good" in command(*given, *flags)[1]


def test_only_the_commands_code_speaks_of_flags():
    package = Path(sy.__file__).parent
    # A file of settings is read by the command alone.
    # The others suggest commands, or ask which syntax is in use.
    exempt = ("yaml_file.py", "next_steps.py", "result.py", "run_sets.py")
    files = [path for path in package.rglob("*.py") if "cli" not in path.parts and path.name not in exempt]
    lines = [line for path in files for line in path.read_text(encoding="utf-8").splitlines()]
    assert [line for line in lines if re.search(r'"[^"]*[ (]--[a-z]', line)] == []


def test_a_mistyped_path_fails_before_torch_is_imported(model_folder, jsonl, tmp_path):
    data = jsonl(ROWS)
    cases = [
        ["train", "--model", model_folder, "--data", data + "l", "--out", "a"],
        ["train", "--model", model_folder, "--data", data, "--eval", "val=./val.csv", "--out", "a"],
        ["train", "--model", model_folder, "--data", data, "--chat-template", "chat.jinja", "--out", "a"],
        ["train", "--model", model_folder, "--data", data, "--objective", "mien.py:dft", "--out", "a"],
        ["train", "--model", model_folder, "--data", data, "--callbacks", "mine.py:stop", "--out", "a"],
        ["inspect", "--model", model_folder + "x", "--data", data],
        ["plan", "--model", "./base", "--data", data],
        ["eval", "--model", model_folder, "--eval", "a=data.jsnol.csv"],
        ["eval", "runs/a"],
        ["predict", "--model", model_folder, "--data", "dat.jsonl"],
        ["export", "--model", "./runs/a", "--out", "b"],
    ]
    code = f"import sys; from steelyard.cli import main; print(set(map(main, {cases!r})), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "{2} False\n"
    assert "objective: there is no file mien.py" in done.stderr
    assert f"Did you mean {data!r}" in done.stderr
    assert f"Did you mean {model_folder!r}" in done.stderr
