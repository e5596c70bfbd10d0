"""Logs a run: its metrics and evaluated rows, its report and model card, trackers, and the hub.

A failure to write the metrics or the rows ends the run. Any other failure gives only a warning.
"""

import json
import os
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from steelyard.device_memory import peak_memory_gb
from steelyard.errors import first_line
from steelyard.evals.names import step_rows_path
from steelyard.evals.running import EvalResult
from steelyard.example import Floats
from steelyard.fileio import json_line
from steelyard.logging import warning_on_failure
from steelyard.losses.terms import host_logprobs
from steelyard.report.page import page
from steelyard.report.runs import read_run
from steelyard.report.summary import summary_facts
from steelyard.runs.fingerprint import fingerprint_of
from steelyard.runs.records import NegativesEffect, negatives_effect, read_overview
from steelyard.runs.run_dir import RunDir
from steelyard.settings.training import TrainSettings
from steelyard.training.data.train_data import TrainData
from steelyard.training.output.hub import push_to_hub
from steelyard.training.output.trackers import Trackers
from steelyard.training.resuming.start import Start
from steelyard.version import __version__

_MAX_WARNINGS = 100


class RunLogger:
    """Logs a run. It exists only on the main rank. `warnings` is a live list, which grows during the run."""

    def __init__(
        self,
        run_dir: RunDir | None,
        settings: TrainSettings,
        train_data: TrainData,
        start: Start,
        runtime: dict[str, Any],
        warnings: list[str],
        device: torch.device,
    ) -> None:
        self.run_dir = run_dir
        self.settings = settings
        self.warnings = warnings
        self.device = device
        summaries = train_data.summaries if run_dir else {}
        data = {name: summary_facts(summary) for name, summary in summaries.items()}
        self._overview: dict[str, Any] = {
            "id": uuid.uuid4().hex[:12],
            "total_steps": start.total_steps,
            "identity": {"steelyard": __version__, **start.identity},
            "runtime": runtime,
            "data": data,
            "chat_systems": train_data.chat_systems,
            "has_only_chats": train_data.has_only_chats,
            "samples": {},  # the token maps, under the key that stored runs have
        }
        if run_dir and settings.holdout:  # `steelyard eval` uses these to check that it has found the same holdout
            self._overview["fingerprints"] = {
                name: fingerprint_of(each, with_scores=False) for name, each in train_data.sets.items()
            }
        self._trackers: Trackers | None = None
        self._config: dict[str, Any] | None = None  # None until `begin`

    def begin(self, config: dict[str, Any], first_step: int) -> None:
        """Starts logging. Call it once the folder is this run's."""
        if first_step and self.run_dir:
            earlier = read_overview(self.run_dir.path)
            self._overview |= {key: earlier[key] for key in ("id", "samples") if key in earlier}
            # The warning about the negative weights is dropped, because the end of this run judges them again.
            effect = negatives_effect(earlier)
            outdated = effect.warning if effect else None
            self.warnings[:0] = [notice for notice in earlier.get("notices", []) if notice != outdated]
        self._config = config
        self.write_overview()

    def start_trackers(self, first_step: int, unsent: list[dict[str, Any]]) -> None:
        """Starts the trackers, once the run is in its own folder. `unsent` holds the lines that were logged earlier."""
        assert self._config is not None
        if self.settings.trackers:
            out = self.run_dir.path if self.run_dir else None
            self._trackers = Trackers(self.settings, out, self._config, self._overview["id"], first_step)
            for line in unsent:
                self._trackers.log(line)

    def set_best_step(self, step: int | None) -> None:
        self._overview["best_step"] = step

    def set_negatives_effect(self, effect: NegativesEffect | None) -> None:
        if effect:
            self._overview["negatives"] = effect.model_dump()

    def log(self, line: Mapping[str, Any], results: Mapping[str, EvalResult]) -> None:
        evaluations = {name: result.evaluation for name, result in results.items() if result.evaluation}
        if self.run_dir:
            self.run_dir.log(line)
            for name, evaluation in evaluations.items():
                path = step_rows_path(self.run_dir.path / "evals", name, line["step"])
                self.run_dir.manifest.write(path, map(json_line, evaluation.rows()))
        if self._trackers:
            self._trackers.log(line)
        token_maps = {name: evaluation.token_maps for name, evaluation in evaluations.items() if evaluation.token_maps}
        if token_maps:
            with warning_on_failure("keep the report's token maps"):
                self._keep_token_maps(token_maps, line["step"])
        if results:
            self.write_overview()

    def end(self, error: BaseException | None) -> None:
        """Writes the report first, because the uploads that follow may take long, and the user may interrupt them."""
        if self._config is None:
            return
        if self.run_dir:
            _end_records(self.run_dir, self.settings, self._current_overview() | {"ended": _ending(error)})
        if self._trackers:
            self._trackers.finish(failed=error is not None)
        if error is None and self.run_dir:
            _push(self.run_dir, self.settings)

    def _keep_token_maps(self, token_maps: Mapping[str, list[dict[str, Any]]], step: int) -> None:
        """Puts the worst rows of each set with a loss into the overview, with their scores now and at step 0."""
        if not self.run_dir:
            return
        for name, rows in token_maps.items():
            now = rows[0]["log_odds"]
            first = self.run_dir.first_scores(name)
            kept = {"last": [row | {"step": step, "logprobs": _logprobs(row, now)} for row in rows]}
            for row in kept["last"]:
                del row["log_odds"], row["offset"]
            if first is not None and first.shape == now.shape:
                kept["first"] = [{"logprobs": _logprobs(row, first)} for row in rows]
            self._overview["samples"][name] = kept
        # Any row may turn out to be the worst, so the first scores of all rows are saved. A resumed run needs them too.
        if step == 0:
            self.run_dir.write_first_scores({name: rows[0]["log_odds"] for name, rows in token_maps.items()})

    def write_overview(self) -> None:
        if self.run_dir:
            _write_overview(self.run_dir, self._current_overview())

    def _current_overview(self) -> dict[str, Any]:
        notices = list(dict.fromkeys(self.warnings))[:_MAX_WARNINGS]
        return self._overview | {"notices": notices, "peak_memory_gb": peak_memory_gb(self.device)}


def complete_records(run_dir: RunDir, settings: TrainSettings) -> None:
    """Finishes the records of a run that was killed after its last step. It does not change a complete folder."""
    overview = read_overview(run_dir.path)
    has_ended = not overview or overview.get("ended") == "finished"
    if not has_ended or not os.path.lexists(run_dir.path / "report.html"):
        _end_records(run_dir, settings, overview | {"ended": "finished"})
    elif not run_dir.is_closed:
        run_dir.close()
    _push(run_dir, settings)


def _end_records(run_dir: RunDir, settings: TrainSettings, overview: dict[str, Any]) -> None:
    # The overview comes second, so that a run which is recorded as finished has its report.
    with warning_on_failure("write report.html"):
        files = replace(read_run(run_dir.path, settings.run_name), overview=json.loads(json_line(overview)))
        run_dir.write_report(page([files]))
    _write_overview(run_dir, overview)
    with warning_on_failure("update the list of the run's files"):
        run_dir.close()


def _write_overview(run_dir: RunDir, overview: dict[str, Any]) -> None:
    with warning_on_failure("write overview.json"):
        run_dir.manifest.write(run_dir.path / "overview.json", json_line(overview))


def _push(run_dir: RunDir, settings: TrainSettings) -> None:
    if settings.push_to_hub:
        push_to_hub(run_dir.path / "model", settings.push_to_hub)


def _logprobs(token_map: Mapping[str, Any], log_odds: Floats) -> list[float | None]:
    """Looks up a map's tokens in the log-odds of its set, as log-probabilities. A token without weight gets None."""
    start = token_map["offset"]
    shown = log_odds[start : start + len(token_map["weights"])]
    scores = iter(host_logprobs(shown.astype(float)).tolist())
    return [next(scores) if weight else None for weight in token_map["weights"]]


def _ending(error: BaseException | None) -> str:
    if error is None:
        return "finished"
    return f"failed: {first_line(error)}" if isinstance(error, Exception) else "stopped"
