"""What `train` returns, and how it shows itself in a terminal or a notebook."""

import sys
from dataclasses import dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

from steelyard.colours import printable, printable_lines
from steelyard.errors import SteelyardError, counted
from steelyard.model.introspect import transformer_of
from steelyard.progress import show
from steelyard.report.metrics import main_metrics, with_parts, with_stderr
from steelyard.report.next_steps import next_commands
from steelyard.report.terminal import as_text, table
from steelyard.report.verdict import Verdict, judge
from steelyard.runs.saved_models import SavedModel
from steelyard.settings.base import parse
from steelyard.settings.hints import current_syntax
from steelyard.settings.model import ModelSettings

_SHOWN_IN_CELL = "_shown_in_cell"


@dataclass(frozen=True, repr=False)
class TrainResult:
    """The trained model and its metrics, as `train` returns them.

    Printing it shows what changed from step 0, any problem, where the files are, and a command to try next.

    Attributes:
        model: The model after the last step: the one given, or the PEFT model around it if `lora` was set.
        best_model: The model after `best_step`, which is loaded on first use. It needs `keep_best`.
        history: The lines of `metrics.jsonl`: a dict for each step, with that step's evaluations as `NAME/METRIC`.
        metrics: The last of them, which holds the final evaluations.
        best_step: The step with the best `best_metric`, if the run tracks one.
        out: The run's folder, if it has one.
        peak_memory_gb: This rank's peak memory in GB: that of its tensors on a GPU, or else of the whole process.
    """

    model: Any
    history: list[dict[str, Any]]
    metrics: dict[str, Any]
    best_step: int | None
    out: Path | None
    peak_memory_gb: float = 0.0

    @cached_property
    def best_model(self) -> Any:
        """The model after `best_step`. Unless that is the last step, it is loaded from `best/`, beside `model`."""
        if self.model is not None and self.best_step is not None and self.best_step == self.metrics.get("step"):
            return self.model
        if self.out is None:
            raise SteelyardError("The best model was not kept. Train with keep_best and out.")
        saved = SavedModel(self.out, best=True)
        settings = {"precision": saved.origin.config.get("precision")}
        # The model's remote code is trusted only if it has already run in this process.
        is_trusted = self.model is not None and "transformers_modules" in type(transformer_of(self.model)).__module__
        return saved.weights(parse(ModelSettings, settings | {"trust_remote_code": is_trusted})).eval()

    def __repr__(self) -> str:
        return ClosingSummary(self).text()

    def _repr_html_(self) -> str:
        return ClosingSummary(self).html()

    def _ipython_display_(self) -> None:
        """Shows the result, unless `train` has just shown it in this cell."""
        if vars(self).pop(_SHOWN_IN_CELL, -1) != _running_cell():
            ClosingSummary(self).display()


class ClosingSummary:
    """The closing summary of a run. It names only files that exist."""

    def __init__(self, result: TrainResult, *, with_divergence: bool = True) -> None:
        """With `with_divergence=False`, the problems of a diverged run are left out, since the caller warns of them."""
        self._result = result
        self.verdict: Verdict = judge(result.history)
        is_left_to_caller = self.verdict.divergence and not with_divergence
        self._problems = [] if is_left_to_caller else self.verdict.problems()

    def text(self) -> str:
        lines = [self._opening()]
        header, rows = self._evaluations()
        if rows:
            lines.append(as_text([table(header, rows)]))
        lines += [f"Warning: {problem}" for problem in self._problems]
        lines += self._whereabouts()
        if commands := self._commands():
            lines += ["Next, try:", *(f"  {command}" for command in commands)]
        return printable_lines("\n".join(lines))

    def html(self) -> str:
        parts = [_element("p", self._opening())]
        header, rows = self._evaluations()
        if rows:
            lines = ["".join(_element("th", cell) for cell in header)]
            lines += ["".join(_element("td", cell) for cell in row) for row in rows]
            parts.append("<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>")
        parts += [f"<p>{_element('strong', f'Warning: {problem}')}</p>" for problem in self._problems]
        parts.append(_element("p", " ".join(self._whereabouts())))
        if commands := self._commands():
            parts += [_element("p", "Next, try:"), *(_element("pre", command) for command in commands)]
        return "".join(parts)

    def announce(self) -> None:
        """Shows the summary on stderr, or in IPython's output, where the result then does not show it a second time."""
        cell = _running_cell()
        if cell is None:
            show(self.text())
        else:
            self.display()
            vars(self._result)[_SHOWN_IN_CELL] = cell

    def display(self) -> None:
        sys.modules["IPython"].display.display({"text/plain": self.text(), "text/html": self.html()}, raw=True)

    def _opening(self) -> str:
        last = self._result.metrics
        memory = f"Peak memory was {self._result.peak_memory_gb:,.1f} GB."
        if "loss" not in last:
            return f"Stopped before the first step. {memory}"
        loss = f"was {last['loss']:.4f}"
        if change := self.verdict.training:
            loss = f"went from {change.before:.4f} to {change.after:.4f}"
        return f"Trained {counted(last['step'], 'step')} in {last['elapsed']:,.0f} s; the loss {loss}. {memory}"

    def _evaluations(self) -> tuple[list[str], list[list[str]]]:
        """Tabulates each set's main metrics and named parts at step 0, at the best step and at the end."""
        best_step = self._result.best_step
        steps = {0, best_step, self._result.metrics.get("step")}
        lines = {line["step"]: line for line in self._result.history if line["step"] in steps}
        header = [""]
        for step in lines:
            header.append(f"step {step:,} (best)" if step == best_step else f"step {step:,}")
        rows = []
        for name in with_parts(main_metrics(list(lines.values())), self._result.metrics):
            rows.append([name, *(with_stderr(line, name) for line in lines.values())])
        return header, rows

    def _whereabouts(self) -> list[str]:
        """Says where the models and the report are."""
        out = self._result.out
        if out is None:
            sentences = ["The model is result.model. Nothing was saved; to keep a run, set out."]
        else:
            found = [f"The {what} is {place}." for what, place in self._files(out)]
            sentences = [" ".join(found)] if found else []
            if not (out / "model").is_dir():
                sentences.append("The last step's model was not saved.")
        if self._result.best_step is not None:
            sentences.append(self._best_sentence())
        return sentences

    def _best_sentence(self) -> str:
        in_python = current_syntax() == "python"
        last = "result.model" if in_python else "the run's model"
        if not self._has_earlier_best():
            return f"The last step was the best, and {last} is that step's."
        best = f"The best model was that of step {self._result.best_step:,}, and {last} is the last step's."
        if not self._kept_best():
            return f"{best} To keep the best, set keep_best."
        advice = "use result.best_model" if in_python else "add --best to a command"
        return f"{best} For the best, {advice}."

    def _files(self, out: Path) -> list[tuple[str, str]]:
        files = []
        if (out / "model").is_dir():
            files.append(("model", f"in {out / 'model'}"))
        if self._kept_best():
            files.append(("best model", f"in {out / 'best'}"))
        if (out / "report.html").is_file():
            files.append(("report", str(out / "report.html")))
        elif (out / "metrics.jsonl").is_file():
            files.append(("log", str(out / "metrics.jsonl")))
        return files

    def _has_earlier_best(self) -> bool:
        return self._result.best_step not in (None, self._result.metrics.get("step"))

    def _kept_best(self) -> bool:
        out = self._result.out
        return out is not None and self._result.best_step is not None and (out / "best").is_dir()

    def _commands(self) -> list[str]:
        out = self._result.out
        if out is None:
            return []
        use_best = self._kept_best() and (self._has_earlier_best() or not (out / "model").is_dir())
        return next_commands(out, self.verdict, use_best=use_best)


def _running_cell() -> int | None:
    """Returns the number of the cell that IPython is running, or None outside IPython."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell.execution_count if shell else None


def _element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(printable(text))}</{tag}>"
