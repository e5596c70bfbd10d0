"""A model at the service of one evaluation set."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from steelyard.batching.targets import shift
from steelyard.data.dataset import Examples, arrays_of, columns_of, lengths_of, place_of, select
from steelyard.distributed import fsdp
from steelyard.distributed.balance import balanced
from steelyard.distributed.process_group import ALONE, Ranks
from steelyard.evals.files import Sink
from steelyard.evals.results import TokenScores
from steelyard.evals.scoring import check_precision, scores
from steelyard.example import Source
from steelyard.generation.batches import Generator, Listener
from steelyard.generation.rules import Rules
from steelyard.generation.search import Output
from steelyard.logging import warn, warn_once
from steelyard.model import introspect
from steelyard.model.memory import check_rows
from steelyard.progress import progress_bar
from steelyard.settings.evaluation import ComputeSettings, EvalSetSettings


@dataclass(frozen=True)
class ModelRunner:
    """Use it inside `evaluation_mode`."""

    model: Any
    tokenizer: Any
    name: str
    settings: ComputeSettings
    sink: Sink | None = None  # takes generated rows as they come
    ranks: Ranks = ALONE

    def scores(self, examples: Examples) -> Iterator[tuple[int, TokenScores]]:
        own, model = self._share(examples), introspect.unwrap(self.model)
        with self._bar(len(own), "example") as bar, fsdp.in_lockstep(model, self.ranks):
            scored = ((own[i], values) for i, values in scores(model, select(examples, own), self.settings, bar.update))
            if self.ranks.size == 1:
                yield from scored
                return
            share = list(scored)
        yield from chain.from_iterable(self.ranks.all_gather(share))

    def outputs(
        self, prompts: Examples, settings: EvalSetSettings, as_row: Callable[[int, Output], dict[str, Any]]
    ) -> dict[int, Output]:
        model, outputs = introspect.unwrap(self.model), {}
        check_precision(model, self.settings)
        views = [arrays_of(prompts, index) for index in range(len(prompts))]
        check_rows(model, [shift(view, index, keep_tail=True) for index, view in enumerate(views)])
        sources = [
            Source.of(v.tokens if v.source is None else v.source, global_attention_mask=v.global_attention_mask)
            for v in views
        ]
        rules, own = Rules(model, self.tokenizer, settings), self._share(prompts)

        def take(index: int, output: Output) -> None:
            outputs[index] = output
            if self.sink:
                self.sink(index, as_row(index, output))

        with self._bar(len(own), "row", brisk=True) as bar, fsdp.in_lockstep(model, self.ranks):

            def show_step(step: int) -> None:
                bar.set_postfix_str(f"token {step}", refresh=False)
                bar.update(len(outputs) - bar.n)

            generator = Generator(model, rules, self.settings, Listener(take, show_step, partial(place_of, prompts)))
            generator({index: sources[index] for index in own}, settings.time_budget)
        for share in self.ranks.all_gather(outputs):
            for index in sorted(share.keys() - outputs.keys()):
                take(index, share[index])
        if len(outputs) < len(prompts):
            warn(f"time_budget ended {self.name} after {len(outputs):,} of {len(prompts):,} rows: it is partial.")
        if not settings.max_new_tokens and any(output.hit_cap for output in outputs.values()):
            cap = max(output.length for output in outputs.values())
            warn_once(f"Some outputs were cut off after {cap:,} tokens. To allow more, set max_new_tokens.")
        return outputs

    def _share(self, examples: Examples) -> list[int]:
        """This process's examples. Those of one row stay together, since they share its start."""
        if self.ranks.size == 1:
            return list(range(len(examples)))
        row_of = np.unique(columns_of(examples)["row"], return_inverse=True)[1]
        rows = balanced(np.bincount(row_of, lengths_of(examples)).tolist(), self.ranks.size)[self.ranks.rank]
        return np.flatnonzero(np.isin(row_of, rows)).tolist()

    def _bar(self, total: int, unit: str, *, brisk: bool = False) -> Any:
        shown = self.settings.progress and self.ranks.is_main
        return progress_bar(total, self.name, unit, shown=shown, leave=False, brisk=brisk)
