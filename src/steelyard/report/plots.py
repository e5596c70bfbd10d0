"""Plots metrics with matplotlib. Titles and legends are in the page, so that no user text goes into an image."""

import base64
import colorsys
import io
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from steelyard.report.metrics import is_number, is_redundant, stderr_name
from steelyard.report.runs import RunFiles

COLOURS = ("#1f6fb5", "#d9730d", "#2e8b57", "#b03a7a", "#6f54c9", "#7a6a53", "#168f9c", "#c23b32")
_MAX_POINTS = 300  # a longer curve is averaged
_MAX_MARKED_POINTS = 40  # a longer curve has no markers or error bars
_MAX_PLOTS = 60
_TICK_STEPS = (1, 2, 5, 10)
_NOT_DRAWN = ("step", "elapsed", "tokens", "positive_tokens", "negative_tokens")


class Plot(NamedTuple):
    group: str  # the evaluation set's name, or empty for a training metric
    title: str
    picture: str  # a data URL


def plots(runs: Sequence[RunFiles]) -> tuple[list[Plot], int]:
    """Plots each metric, with a curve for each run. Also returns how many metrics were left out."""
    names = list(dict.fromkeys(name for run in runs for name in _metrics(run)))
    chosen = sorted(names, key=lambda name: name.count("/"))[:_MAX_PLOTS]  # `group_by`'s metrics come last
    drawn = []
    for name in chosen:
        group, slash, title = name.partition("/")
        if not slash:
            group = ""
            title = name
        drawn.append(Plot(group, title, _picture(runs, name)))
    return sorted(drawn, key=lambda plot: plot.group), len(names) - len(chosen)


def colour_of(number: int) -> str:
    """Picks the colour of a run. Once `COLOURS` is used up, the golden ratio spreads further hues evenly."""
    if number < len(COLOURS):
        return COLOURS[number]
    rgb = colorsys.hls_to_rgb(number * 0.618 % 1, 0.55, 0.7)
    return "#" + bytes(round(255 * part) for part in rgb).hex()


def _metrics(run: RunFiles) -> Iterator[str]:
    names = dict.fromkeys(name for line in run.lines for name, value in line.items() if is_number(value))
    return (name for name in names if name not in _NOT_DRAWN and not is_redundant(name, names))


def _picture(runs: Sequence[RunFiles], metric: str) -> str:
    # pyplot is avoided, since its figures and its back end belong to the user's program.
    from matplotlib import style
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    # These settings keep the bytes reproducible, whatever the user's own style is. So does leaving out the date.
    with style.context(["default", {"svg.fonttype": "none", "svg.hashsalt": "steelyard", "font.size": 9}]):
        figure = Figure(figsize=(3.6, 2.1))
        axes = figure.add_axes((0.16, 0.13, 0.81, 0.79))
        for number, run in enumerate(runs):
            _draw(axes, run, metric, colour_of(number))
        axes.set_xlim(left=-0.02 * max(axes.get_xlim()[1], 1))
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=_TICK_STEPS, integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=_TICK_STEPS))
        axes.ticklabel_format(axis="y", scilimits=(-3, 4), useOffset=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e8e8e8")
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _draw(axes: Any, run: RunFiles, metric: str, colour: str) -> None:
    error = stderr_name(metric)
    points = [(line["step"], line[metric], line.get(error) or 0) for line in run.lines if is_number(line.get(metric))]
    if not points:
        return
    steps, values, errors = np.array(points, dtype=float).T
    if len(points) <= _MAX_MARKED_POINTS:
        bars = errors if errors.any() else None
        axes.errorbar(steps, values, bars, color=colour, marker="o", ms=3, lw=1.3, capsize=2)
        return
    # Neighbouring points are averaged. The band shows their extremes, so that a spike is still visible.
    starts = np.arange(0, len(points), math.ceil(len(points) / _MAX_POINTS))
    counts = np.diff(starts, append=len(points))
    centres = np.add.reduceat(steps, starts) / counts
    low = np.minimum.reduceat(values - errors, starts)
    high = np.maximum.reduceat(values + errors, starts)
    axes.fill_between(centres, low, high, color=colour, alpha=0.2, lw=0)
    axes.plot(centres, np.add.reduceat(values, starts) / counts, color=colour, lw=1.3)
