"""`objective=choices` beside plain label training, `objective=weighted`.

mnli: the settings of examples/mnli/run.yaml, for two epochs.
banking77: a few rows of each of its 77 classes.
"""

import csv
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import steelyard as sy
from benchmarks.harness import json_lines
from benchmarks.quality.experiments import QUIET, run

Rows = list[dict[str, Any]]


def mnli(name: str, data: Path, seed: int, split: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The split `tune` is the last tenth of the training file, whose rows are in the order of their premises."""
    train = _rows(data / "mnli" / "train.tsv", "\t")
    if split == "tune":
        held = train[3600:]
        train = train[:3600]
    else:
        held = _rows(data / "mnli" / "validation.tsv", "\t")
    reading = {"prompt": "mnli premise: {prem} hypothesis: {hyp} target:", "label_column": "label"}
    reading["max_length"] = settings.pop("max_length", 48)
    return _trained(name, train, held, reading, {"lora": 16, "lr": 1e-3, "epochs": 2, "seed": seed} | settings)


def banking77(name: str, data: Path, seed: int, split: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Trains on `per_class` rows of each class, drawn by the seed. `tune` has one more of each, and `test` 154 rows."""
    by_class: dict[str, Rows] = {}
    for row in _rows(data / "banking77" / "train.csv"):
        by_class.setdefault(row["category"], []).append(row)
    rng = random.Random(seed)
    per_class = settings.pop("per_class", 3)
    train = []
    for rows in by_class.values():
        train += rng.sample(rows[1:], per_class)  # the first row is kept for `tune`
    if split == "tune":
        held = [rows[0] for rows in by_class.values()]
    else:
        test = _rows(data / "banking77" / "test.csv")
        held = test[::10]
    reading = {"prompt": "Query: {text}\nIntent:", "label_column": "category", "labels": sorted(by_class)}
    return _trained(name, train, held, reading, {"lora": 16, "lr": 1e-3, "batch_size": 8, "seed": seed} | settings)


def _rows(path: Path, delimiter: str = ",") -> Rows:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def _trained(name: str, train: Rows, held: Rows, reading: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    model, tokenizer = sy.load(name)
    start = time.perf_counter()
    model = sy.train(model, tokenizer, train, **reading, **settings, **QUIET).model
    seconds = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as out:
        metrics = sy.evaluate(model, tokenizer, {"held": held}, out=out, **reading, **QUIET)
        score = [row["correct"] for row in json_lines(Path(out) / "held.results.jsonl")]
    return {"score": score, "ece": metrics["held/ece"], "seconds": seconds}


if __name__ == "__main__":
    run(__doc__, {"mnli": mnli, "banking77": banking77})
