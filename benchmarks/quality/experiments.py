"""Runs an experiment for several settings and seeds. Each run appends its results to a file, for a joint report."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from benchmarks.harness import json_lines, parser_for, print_table

QUIET: dict[str, Any] = {"progress": False}
BOOTSTRAP_SAMPLES = 4000
# Takes the model's name, the data's folder, a seed, a split and settings. Returns `seconds`, a `score` for each
# held-out row, and optionally each held-out answer's `nats` and `tokens`, or `ece`.
Experiment = Callable[[str, Path, int, str, dict[str, Any]], dict[str, Any]]


def run(description: str | None, experiments: Mapping[str, Experiment]) -> None:
    parser = parser_for(description)
    parser.set_defaults(model="distilbert/distilgpt2")
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("runs", nargs="*", help="each as objective=dpo,beta=0.5; the first is the baseline")
    parser.add_argument("--split", choices=("tune", "test"), default="test")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--results", type=Path, required=True, help="the file of lines")
    parser.add_argument("--plot", type=Path, help="an SVG file for the score against the loss")
    args = parser.parse_intermixed_args()
    for seed in map(int, args.seeds.split(",")):
        for name in args.runs:
            result = experiments[args.experiment](args.model, args.data, seed, args.split, _parse_settings(name))
            with args.results.open("a", encoding="utf-8") as file:
                print(json.dumps({"settings": name, "seed": seed, **result}), file=file)
    by_settings: dict[str, list[dict[str, Any]]] = {}
    for line in json_lines(args.results):
        by_settings.setdefault(line["settings"], []).append(line)
    report(by_settings)
    if args.plot:
        plot(by_settings, args.plot)


def _parse_settings(text: str) -> dict[str, Any]:
    """Parses text such as `objective=dpo,beta=0.5`."""
    settings = {}
    for pair in text.split(","):
        key, value = pair.split("=")
        settings[key] = yaml.safe_load(value)
    return settings


def report(by_settings: Mapping[str, list[dict[str, Any]]]) -> None:
    """Prints means over seeds. The intervals resample the held-out rows, the same ones for both sides and all seeds."""
    base = next(iter(by_settings.values()))
    table = []
    for name, runs in by_settings.items():
        by_seed = ", ".join(f"{np.mean(run['score']):.1%}" for run in runs)
        row = {"Settings": name, "Score (by seed)": f"{_mean(runs, 'score').mean():.1%} ({by_seed})"}
        row["Against the first"] = _interval(_resampled(runs, "score") - _resampled(base, "score"))
        if "nats" in runs[0]:
            row["Loss"] = f"{_loss(runs)[0]:.3f}"
            row["Loss against the first"] = _interval(_resampled(runs, "nats") / _resampled(base, "nats") - 1)
        if "ece" in runs[0]:
            row["ECE"] = f"{_mean(runs, 'ece'):.3f}"
        table.append(row | {"Seconds": f"{_mean(runs, 'seconds'):.0f}"})
    print_table(list(table[0]), [list(row.values()) for row in table])


def plot(by_settings: Mapping[str, list[dict[str, Any]]], path: Path) -> None:
    """Draws each run's gain over the first, with its interval, against its loss. The target is shaded."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    base = next(iter(by_settings.values()))
    figure = Figure((7.5, 4), layout="constrained")
    axes = figure.subplots()
    for name, runs in by_settings.items():
        gain = 100 * (_resampled(runs, "score") - _resampled(base, "score"))
        errors = np.abs(np.percentile(gain[1:], [[2.5], [97.5]]) - gain[0])
        label = name.removeprefix("objective=").replace(",", ", ")
        marker = "s" if "trl" in name else "o"
        axes.errorbar(_loss(runs)[0], gain[0], errors, fmt=marker, label=label)
    axes.set(xlabel="Loss on held-out right answers", ylabel="Accuracy over the first, points")
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())  # the shading must not widen them
    # The target is a gain of at least 5 points, with a loss at most 10% above that of the first run.
    axes.fill_between([0, 1.1 * _loss(base)[0]], 5, 100, color="0.92", zorder=0, label="target")
    figure.legend(loc="outside right upper", fontsize=8)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _mean(runs: list[dict[str, Any]], key: str) -> np.ndarray:
    return np.mean([run[key] for run in runs], axis=0)


def _resampled(runs: list[dict[str, Any]], key: str) -> np.ndarray:
    """Returns the mean over the rows, and after it those of the bootstrap samples, which are always the same."""
    values = _mean(runs, key)
    draws = np.random.RandomState(0).randint(len(values), size=(BOOTSTRAP_SAMPLES, len(values)))
    return np.append(values.mean(), values[draws].mean(axis=1))


def _loss(runs: list[dict[str, Any]]) -> np.ndarray:
    return _resampled(runs, "nats") / _resampled(runs, "tokens")


def _interval(values: np.ndarray) -> str:
    """Formats the first value, with the 95% interval of the bootstrap samples that follow it."""
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return f"{values[0]:+.1%} [{low:+.1%}, {high:+.1%}]"
