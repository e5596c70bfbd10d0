"""Input past a stated limit is refused, what is within it grows linearly, and the command never ends in a traceback."""

import gzip
import io
import json
import sys
import zipfile

import pytest
import torch
from tiny import assert_matches_dense, tiny_model
from trials import ROWS

import steelyard as sy
from steelyard.cli import main
from steelyard.model.forward import tree_attention

BOMB = "".join(f"  - &a{n} [{', '.join([f'*a{n - 1}' if n else 'x'] * 9)}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data:\n  chat: a.jsonl\n  chat: b.jsonl\n", "line 3: chat is set twice"),
        ("evals:\n  val: {data: a, shots: 1, shots: 2}\n", "line 2: shots is set twice"),
        (f"lr:\n{BOMB}", "over 200,000 values"),
        ("lr: &a [*a]\n", "used inside itself"),
        ("lr: 2026-13-01\n", "lr is '2026-13-01'"),
        ("lr: !!int x\n", "this is not YAML"),
        ("#" * 5_000_000, "over 4,194,304 bytes"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_of_settings(text, message, command, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    status, _, error = command("train", tmp_path / "run.yaml")
    assert status == 2
    assert message in error


@pytest.mark.parametrize("labels", [["yes", "no"], ["true", "false"], ["0", "1"], ["on", "2026-01-02"]])
def test_labels_in_yaml_stay_text(labels, command, model_folder, jsonl, tmp_path):
    (tmp_path / "run.yaml").write_text(f"labels: [{', '.join(labels)}]\nprogress: no\n")
    status, output, _ = command(
        "predict", tmp_path / "run.yaml", "--model", model_folder, "--data", jsonl([{"text": "Q"}])
    )
    assert (status, list(json.loads(output)["probabilities"])) == (0, labels)


@pytest.mark.parametrize("value", ["true", "yes", "1"])
def test_remote_code_that_a_file_allows_is_announced(value, command, tmp_path):
    (tmp_path / "run.yaml").write_text(f"trust_remote_code: {value}\nmodel: {tmp_path}\ndata: a\n")
    assert command("inspect", tmp_path / "run.yaml")[2].startswith(
        f"warning: {tmp_path / 'run.yaml'}, line 1 sets trust_remote"
    )
    assert "sets trust" not in command("inspect", tmp_path / "run.yaml", "--no-trust-remote-code")[2]


@pytest.mark.parametrize("name", ["a.json.gz", "a.jsonl.gz", "a.txt.gz", "a.xlsx"])
def test_a_file_that_unpacks_to_far_more_than_data_does(name, read):
    content = gzip.compress(b'{"text": "a"}\n' * 2**17) * 40
    if name == "a.xlsx":
        with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("xl/workbook.xml", bytes(2**26))
        content = file.getvalue()
    with pytest.raises(sy.SteelyardError, match="unpacks to over 200 times its size"):
        read(name, content)


def test_a_json_document_is_read_through_a_buffer(read, tokenizer, monkeypatch):
    json_rows = sys.modules["steelyard.data.readers.json_files"]
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARACTERS", 200)
    monkeypatch.setattr(json_rows, "_MAX_CONTAINERS", 500)
    rows = [{"text": "one " * (n % 20), "n": n} for n in range(100)]
    for text in (json.dumps(rows), json.dumps(rows, indent=1), json.dumps({"data": rows})):
        assert read("a.json", text) == sy.encode(rows, tokenizer)
    for text, message in [
        (json.dumps(rows, indent=1).replace('"n": 70', '"n": seventy'), "line 284: this is not JSON"),
        (json.dumps([{"text": "a", "x": [[]] * 1000}]), "the row has over"),
        (json.dumps({"text": "a", "x": [[]] * 1000}), "500 lists and objects, the limit"),
        (json.dumps([[]] * 20_000, indent=0), "10,000 rows one after another cannot be read"),
    ]:
        with pytest.raises(sy.SteelyardError, match=message):
            read("a.json", text, skip_bad_rows=True)


@pytest.mark.parametrize(
    "flags",
    [
        ("--num-beams", 10**6),
        ("--lr", 1e38),
        ("--epochs", 1e308),
        ("--warmup", 1e308),
        ("--max-rows", 10**30),
        ("--lora", 10**9),
        ("--lora", 2, "--lora-alpha", 1e300),
        ("--weight-decay", 1e300),
        ("--negative-strength", 1e308),
        ("--prompt-weight", 1e308),
    ],
    ids=str,
)
def test_absurd_numbers(flags, command, model_folder, jsonl, tmp_path):
    data = jsonl([*ROWS, {"prompt": "Q", "completion": "Z"}, {"text": "Y", "negative": True}])
    status, _, error = command(
        "train", "--model", model_folder, "--data", data, "--out", tmp_path / "a", "--batch-size", 99, *flags
    )
    assert status == 2
    assert "error: " in error
    assert not (tmp_path / "a/model").exists()


def test_many_classes_and_tokenised_rows_take_linear_space(model, tokenizer, tmp_path):
    labels = [f"c{n}" for n in range(300)]
    evals = {
        "classes": {"data": [{"text": "Q", "label": "c7"}], "labels": labels},
        "tokens": [{"input_ids": torch.arange(5, 300), "attention_mask": [1] * 295, "id": 3}],
    }
    metrics = sy.evaluate(model, tokenizer, evals, out=tmp_path)
    confusion = metrics["classes/confusion"]
    assert len(json.dumps(confusion)) < 20 * len(labels)
    assert sum(confusion["c7"].values()) == 1
    assert confusion["c1"]["c2"] == 0
    row = json.loads((tmp_path / "tokens.results.jsonl").read_text())
    assert (row["input_ids"], row["attention_mask"], row["id"]) == ("(295 numbers)", "(295 numbers)", 3)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_long_examples_with_a_shared_start_equal_the_dense_loss(family, monkeypatch):
    monkeypatch.setattr(tree_attention, "_LARGEST_DENSE_MASK", 0)
    tokens = torch.randint(300, (3, 300), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [tokens[0], tokens[0][:1] + tokens[1], tokens[0][:150] + tokens[2], tokens[0][:150] + tokens[1][:9]]
    assert_matches_dense(tiny_model(family), [sy.Example(row, [0] + [1] * (len(row) - 1)) for row in rows])


def test_long_examples_with_a_shared_start_keep_no_square_mask():
    def saved_bytes(length):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss = sy.loss(model, [sy.Example([1] + [token] * length, [0] * length + [1]) for token in (5, 6)])
        assert loss.requires_grad
        return sum(storages.values())

    model = tiny_model(dtype=torch.float32, num_hidden_layers=1)
    assert saved_bytes(8000) < 2.1 * saved_bytes(4000)


def test_stdout_is_utf_8_and_a_full_one_gets_a_message(model_folder, jsonl, monkeypatch, capsys):
    class Full(io.BytesIO):
        def write(self, _):
            raise OSError(28, "No space left on device")

    arguments = ["inspect", "--model", model_folder, "--data", jsonl([{"text": "a", "id": "河"}]), "--json"]
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", pipe)
    assert main(arguments) == 0
    assert json.loads(pipe.buffer.getvalue())["meta"] == {"id": "河"}
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(Full()))
    assert main(arguments) == 2
    assert "stdout: No space left" in capsys.readouterr().err


def test_help_and_a_log_file_are_plain(command, model_folder, jsonl, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    assert "Undefined" not in capsys.readouterr().out
    data = jsonl(ROWS)
    error = command(
        "train", "--model", model_folder, "--data", data, "--eval", data, "--max-steps", 2, "--out", tmp_path / "a"
    )[2]
    ours = [line for line in error.split("\n") if "Loading weights" not in line and "Writing model" not in line]
    assert "a: 2/2" in error
    assert not any("\r" in line for line in ours)
