"""Logs a run: its metrics and evaluated rows, its report and model card, trackers, and the hub.

Only a failure to write metrics or rows ends the run.
"""

import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from steelyard.errors import first_line
from steelyard.evals.results import write_rows
from steelyard.evals.running import EvalResult
from steelyard.example import Floats
from steelyard.fileio import json_line, write_atomic
from steelyard.logging import warning_on_failure
from steelyard.report.page import page
from steelyard.report.runs import read_run
from steelyard.report.summary import summary_facts
from steelyard.runs.fingerprint import fingerprint_of
from steelyard.runs.records import read_overview
from steelyard.runs.run_dir import RunDir
from steelyard.settings.training import TrainSettings
from steelyard.training.data.train_data import TrainData
from steelyard.training.hub import push_to_hub
from steelyard.training.trackers import Trackers

_MAX_WARNINGS = 100


class RunLogger:
    """Logs a run, on the main rank alone. `warnings` is a list that grows as they are given."""

    def __init__(
        self,
        run_dir: RunDir | None,
        settings: TrainSettings,
        train_data: TrainData,
        total_steps: int,
        runtime: dict[str, Any],
        warnings: list[str],
    ) -> None:
        out = run_dir.path if run_dir else None
        self.run_dir, self.out, self.settings, self.warnings = run_dir, out, settings, warnings
        data = {name: summary_facts(summary) for name, summary in train_data.summaries.items()} if out else {}
        self._overview: dict[str, Any] = {
            "id": uuid.uuid4().hex[:12],
            "total_steps": total_steps,
            "runtime": runtime,
            "data": data,
            "samples": {},
        }
        if out and settings.holdout:  # by which `steelyard eval` knows that it has found the same holdout
            self._overview["fingerprints"] = {name: fingerprint_of(each) for name, each in train_data.sets.items()}
        self._trackers: Trackers | None = None
        self._begun = False

    def begin(self, config: dict[str, Any], first_step: int) -> None:
        """Starts logging. Call it once the folder is this run's."""
        if first_step and self.out:
            earlier = read_overview(self.out)
            self._overview |= {key: earlier[key] for key in ("id", "samples") if key in earlier}
            self.warnings[:0] = earlier.get("notices", [])
        self._begun = True
        self._write_overview()
        if self.settings.trackers:
            self._trackers = Trackers(self.settings, self.out, config, self._overview["id"], first_step)

    def log(self, line: Mapping[str, Any], results: Mapping[str, EvalResult]) -> None:
        evaluations = {name: result.evaluation for name, result in results.items() if result.evaluation}
        if self.run_dir:
            self.run_dir.log(line)
            for name, evaluation in evaluations.items():
                write_rows(evaluation.rows(), self.run_dir.path / "evals" / name / f"step-{line['step']:06d}.jsonl")
        if self._trackers:
            self._trackers.log(line)
        if samples := {name: evaluation.samples for name, evaluation in evaluations.items() if evaluation.samples}:
            with warning_on_failure("keep the report's token maps"):
                self._keep_samples(samples, line["step"])
        if results:
            self._write_overview()

    def end(self, error: BaseException | None, peak_memory_gb: float) -> None:
        """Writes the report, then finishes the uploads, which may take long and be given up on."""
        if not self._begun:
            return
        if self.out:
            self._write_overview(ended=_ending(error), peak_memory_gb=peak_memory_gb)
            with warning_on_failure("write report.html"):
                write_atomic(self.out / "report.html", page([read_run(self.out, self.settings.run_name)]))
        if self._trackers:
            self._trackers.finish(failed=error is not None)
        if error is None:
            self.push()

    def push(self) -> None:
        if self.out and self.settings.push_to_hub:
            push_to_hub(self.out / "model", self.settings.push_to_hub)

    def _keep_samples(self, samples: Mapping[str, list[dict[str, Any]]], step: int) -> None:
        """Puts each loss set's worst rows into the overview, with their probabilities now and at step 0."""
        if not self.run_dir:
            return
        for name, rows in samples.items():
            now, first = rows[0]["log_odds"], self.run_dir.first_scores(name)
            kept = {"last": [row | {"step": step, "logprobs": _logprobs(row, now)} for row in rows]}
            for row in kept["last"]:
                del row["log_odds"], row["offset"]
            if first is not None and first.shape == now.shape:
                kept["first"] = [{"logprobs": _logprobs(row, first)} for row in rows]
            self._overview["samples"][name] = kept
        if step == 0:  # any row may turn out worst, so all are kept: on disk, where a resumed run finds them
            self.run_dir.write_first_scores({name: rows[0]["log_odds"] for name, rows in samples.items()})

    def _write_overview(self, **more: Any) -> None:
        if self.out:
            warnings = list(dict.fromkeys(self.warnings))[:_MAX_WARNINGS]
            with warning_on_failure("write overview.json"):
                write_atomic(self.out / "overview.json", json_line(self._overview | {"notices": warnings} | more))


def _logprobs(sample: Mapping[str, Any], log_odds: Floats) -> list[float | None]:
    """Looks a sample's tokens up in the log-odds of its set. Those without a weight get None."""
    scores = iter(log_odds[sample["offset"] :])
    return [-float(np.logaddexp(0, -float(next(scores)))) if weight else None for weight in sample["weights"]]


def _ending(error: BaseException | None) -> str:
    if error is None:
        return "finished"
    return f"failed: {first_line(error)}" if isinstance(error, Exception) else "stopped"
