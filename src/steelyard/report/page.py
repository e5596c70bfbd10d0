"""Renders `report.html`, a self-contained page with no scripts. The same run files always give the same bytes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from itertools import groupby
from typing import Any

import jinja2
import yaml

from steelyard.colours import printable
from steelyard.report import tables
from steelyard.report.comparison import Ranking, differences, ranking_table
from steelyard.report.confusion import confusion_map
from steelyard.report.paths import PathHider
from steelyard.report.plots import COLOURS, colour_of, plots
from steelyard.report.rows import RowTables
from steelyard.report.runs import RunFiles, SetFiles
from steelyard.report.token_maps import token_maps
from steelyard.runs.records import negatives_effect

_TOKEN_MAP_TOKENS = 10_000  # the limit for the whole page; each token takes about 190 bytes


def page(runs: Sequence[RunFiles], *, ranking: Ranking | None = None, columns: Sequence[str] | None = None) -> str:
    """Returns the HTML of a report on one run, or of a comparison of several.

    Args:
        ranking: Makes this the page of a sweep. It then lists every trial, compares the best few, and shows evaluated
            rows for the best one. `runs` are the trials that have files, with the same names as in the ranking.
        columns: The columns of the evaluated rows to quote. They replace each run's `report_columns`.
    """
    hide_paths = PathHider(run.config for run in runs)
    trials = None
    if ranking:
        trials = ranking_table(ranking, runs, hide_paths)
        runs = _best_few(runs, ranking)
    runs = [replace(run, name=hide_paths(run.name)) for run in runs]
    detailed = runs[:1] if ranking else runs
    drawn, left_out = plots(runs)
    sets_with_maps = sum(len(run.overview.get("samples", ())) for run in detailed)
    tokens = _TOKEN_MAP_TOKENS // max(sets_with_maps, 1)

    return _template().render(
        title="Sweep" if ranking else ", ".join(run.name for run in runs),
        trials=trials,
        runs=[_heading(run, colour_of(number), hide_paths) for number, run in enumerate(runs)],
        sections=[_section(run, colour_of(number), tokens, columns, hide_paths) for number, run in enumerate(detailed)],
        results=tables.results(runs),
        differences=None if ranking else differences(runs, hide_paths),
        plots=[(group, list(members)) for group, members in groupby(drawn, key=lambda plot: plot.group)],
        left_out=left_out,
    )


def _best_few(runs: Sequence[RunFiles], ranking: Ranking) -> list[RunFiles]:
    """Picks as many of the best trials as there are colours. A diverged trial would flatten the others' curves."""
    by_name = {run.name: run for run in runs}
    ranked = [by_name[trial.name] for trial in ranking.trials() if trial.name in by_name]
    sound = [run for run in ranked if run.name == ranking.best or not run.verdict.divergence]
    return (sound or ranked)[: len(COLOURS)]


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def _heading(run: RunFiles, colour: str, hide_paths: PathHider) -> dict[str, Any]:
    total = run.overview.get("total_steps")
    ended = run.overview.get("ended")
    if not ended:
        ended = "finished" if (run.path / "model").is_dir() else "running, or killed"
    progress = f"{run.last_step:,} of {total:,}" if total else f"{run.last_step:,}"
    verdict = run.verdict
    if ended != "finished":  # more steps may still come, or `ended` already explains why there are so few
        verdict = replace(verdict, too_few_steps=False)
    problems = verdict.problems()
    effect = negatives_effect(run.overview)
    if effect and effect.warning:
        problems.append(effect.warning)
    return {
        "name": run.name,
        "colour": colour,
        "model": hide_paths(run.config.get("model") or ""),
        "progress": f"{progress} steps",
        "ended": hide_paths(ended),
        "runtime": _runtime(run),
        "problems": problems,
    }


def _section(
    run: RunFiles, colour: str, tokens_per_set: int, columns: Sequence[str] | None, hide_paths: PathHider
) -> dict[str, Any]:
    spent = tables.time_spent(run)
    total_seconds = sum(seconds for _, seconds in spent) or 1
    if columns is None:
        columns = run.config.get("report_columns") or []
    return {
        "name": run.name,
        "colour": colour,
        "spent": [(what, seconds, seconds / total_seconds) for what, seconds in spent],
        "sets": [_set_section(run, set_files, tokens_per_set, columns) for set_files in run.sets],
        "negatives": negatives_effect(run.overview),
        "data": run.overview.get("data", {}),
        "warnings": hide_paths(run.overview.get("notices", [])),
        "settings": run.config and yaml.safe_dump(hide_paths(run.config), sort_keys=False, allow_unicode=True),
    }


def _set_section(run: RunFiles, set_files: SetFiles, max_tokens: int, columns: Sequence[str]) -> dict[str, Any]:
    counts = run.latest(f"{set_files.name}/confusion")
    return {
        "name": set_files.name,
        "first_step": set_files.steps[0],
        "token_maps": token_maps(run, set_files, max_tokens),
        "confusion": confusion_map(counts) if isinstance(counts, dict) else None,
        "tables": list(RowTables(run, set_files, columns)),
    }


def _runtime(run: RunFiles) -> str:
    runtime = run.overview.get("runtime", {})
    facts = [runtime.get(name) for name in ("trained", "device", "parallel", "precision", "layout")]
    if tokens := runtime.get("micro_batch_tokens"):
        facts.append(f"up to {tokens:,} tokens a micro-batch")
    if runtime.get("activation_checkpointing"):
        facts.append("activation checkpointing")
    if fast_paths := runtime.get("fast_paths"):
        facts.append(f"fast paths: {', '.join(fast_paths)}")
    if peak := run.overview.get("peak_memory_gb"):
        facts.append(f"peak memory {peak:,.1f} GB")
    return " · ".join(filter(None, facts))


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"printable": lambda value: printable(str(value)), "duration": _duration}
    environment.filters["probability"] = "{:.3g}".format
    return environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
