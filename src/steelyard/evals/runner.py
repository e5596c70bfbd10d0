"""A model at the service of one evaluation set."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from steelyard.batching.reads import Source, shift
from steelyard.data.store import Examples, place_of, view_of
from steelyard.evals.files import Sink
from steelyard.evals.protocol import TokenScores
from steelyard.evals.scoring import check_precision, scores
from steelyard.generation.batches import Generator, Listener
from steelyard.generation.rules import Rules
from steelyard.generation.search import Output
from steelyard.model import anatomy
from steelyard.model.limits import check_rows
from steelyard.notices import notice, notice_once
from steelyard.progress import progress_bar
from steelyard.settings.groups import ComputeSettings, EvalSetSettings


@dataclass(frozen=True)
class ModelRunner:
    """Use it inside `without_trace`."""

    model: Any
    tokenizer: Any
    name: str
    settings: ComputeSettings
    sink: Sink | None = None  # takes generated rows as they come

    def scores(self, examples: Examples) -> Iterator[tuple[int, TokenScores]]:
        with progress_bar(len(examples), self.name, "example", shown=self.settings.progress, leave=False) as bar:
            yield from scores(self.model, examples, self.settings, bar.update)

    def outputs(
        self, prompts: Examples, settings: EvalSetSettings, as_row: Callable[[int, Output], dict[str, Any]]
    ) -> dict[int, Output]:
        model, outputs = anatomy.unwrap(self.model), {}
        check_precision(model, self.settings)
        views = [view_of(prompts, index) for index in range(len(prompts))]
        check_rows(model, [shift(view, index, keep_tail=True) for index, view in enumerate(views)])
        sources = [Source.of(v.tokens if v.source is None else v.source, v.global_attention_mask) for v in views]
        rules = Rules(model, self.tokenizer, settings)
        with progress_bar(len(prompts), self.name, "row", shown=self.settings.progress, leave=False, brisk=True) as bar:

            def take(index: int, output: Output) -> None:
                outputs[index] = output
                if self.sink:
                    self.sink(index, as_row(index, output))
                bar.update()

            def show_step(step: int) -> None:
                bar.set_postfix_str(f"token {step}", refresh=False)
                bar.update(0)

            listener = Listener(take, show_step, lambda index: place_of(prompts, index))
            Generator(model, rules, self.settings, listener)(dict(enumerate(sources)), settings.time_budget)
        if len(outputs) < len(prompts):
            notice(f"time_budget ended {self.name} after {len(outputs):,} of {len(prompts):,} rows: it is partial.")
        if not settings.max_new_tokens and any(output.hit_cap for output in outputs.values()):
            cap = max(output.length for output in outputs.values())
            notice_once(f"Some outputs were cut off after {cap:,} tokens. To allow more, set max_new_tokens.")
        return outputs
