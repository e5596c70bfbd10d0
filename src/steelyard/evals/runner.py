"""Runs a model for an evaluator: scores examples or generates text, on one rank or several."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from steelyard.batching.micro_batches import micro_batches
from steelyard.batching.targets import shift
from steelyard.data.store.table import Examples, arrays_of, columns_of, lengths_of, place_of, select, token_offsets
from steelyard.device_memory import without_spilling
from steelyard.devices import HALF_DTYPES, fork_rng, input_device, mixed_precision, to_host
from steelyard.distributed import fsdp
from steelyard.distributed.process_group import ALONE, Ranks, split_by_cost
from steelyard.errors import SteelyardError
from steelyard.evals.results import Sink
from steelyard.example import Floats, Source
from steelyard.generation.batches import Generator, Listener
from steelyard.generation.options import GenerationOptions
from steelyard.generation.search import Output
from steelyard.logging import warn, warn_once
from steelyard.losses.terms import host_logprobs
from steelyard.model import introspect, patches
from steelyard.model.forward.fast_paths import fast_paths_for, faster_ops
from steelyard.model.forward.passes import forward_examples
from steelyard.model.head.readouts import Readout
from steelyard.model.head.running import HeadRequest
from steelyard.model.memory import check_examples, micro_batch_tokens, retry_out_of_memory
from steelyard.model.structure import fixed_structure
from steelyard.progress import progress_bar
from steelyard.settings.evaluation import ComputeSettings, EvalSetSettings


class TokenScores(NamedTuple):
    """The model's scores for the weighted tokens of one example."""

    log_odds: Floats  # log(p / (1 - p))
    is_argmax: NDArray[np.bool_]
    extras: Mapping[str, NDArray[Any]] = {}  # what a readout has given

    def at(self, chosen: NDArray[np.bool_] | slice) -> "TokenScores":
        extras = {name: values[chosen] for name, values in self.extras.items()}
        return TokenScores(self.log_odds[chosen], self.is_argmax[chosen], extras)

    @property
    def logprobs(self) -> Floats:
        return host_logprobs(self.log_odds)

    def details(self, tokens: NDArray[Any], tokenizer: Any) -> list[dict[str, Any]]:
        """Lists each of the scored `tokens` with its text and log-probability."""
        pairs = zip(tokens.tolist(), self.logprobs.tolist(), strict=True)
        return [{"id": token, "text": tokenizer.decode(token), "logprob": logprob} for token, logprob in pairs]


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Enters eval mode without gradients, then restores the modules' modes, `use_cache` and the random states."""
    config = introspect.text_config(model)
    device = input_device(model)
    use_cache = getattr(config, "use_cache", None)
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with (
            torch.no_grad(),
            fork_rng(device),
            without_spilling(device),
            patches.in_mode(model, training=False),
            fixed_structure(),
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if use_cache is not None:
            config.use_cache = use_cache


@dataclass(frozen=True)
class Runner:
    """Scores and generates for an evaluator. Use it inside `evaluation_mode`.

    The ranks split the rows between them, and every rank gets all results.
    """

    model: Any
    tokenizer: Any
    name: str
    settings: ComputeSettings
    sink: Sink | None = None  # takes generated rows as they finish
    ranks: Ranks = ALONE

    def score(self, examples: Examples, readout: Readout | None = None) -> Iterator[tuple[int, TokenScores]]:
        """Yields the index and the scores of each example that has a weighted token, in any order."""
        model = introspect.unwrap(self.model)
        local = self._local_indices(examples)
        local_scores = []
        with self._bar(len(local), "example") as bar, fsdp.in_lockstep(model, self.ranks):
            for position, scores in _score_examples(model, select(examples, local), self.settings, readout):
                bar.update(1)
                if self.ranks.size == 1:
                    yield local[position], scores
                else:
                    local_scores.append((local[position], scores))
        self.ranks.barrier()
        yield from chain.from_iterable(self.ranks.all_gather(local_scores))

    def logprobs(self, examples: Examples) -> list[Floats]:
        """Returns the log-probabilities of each example's weighted tokens, in the order of the examples."""
        results = [np.zeros(0)] * len(examples)
        for index, scores in self.score(examples):
            results[index] = scores.logprobs
        return results

    def read(self, examples: Examples, readout: Readout) -> dict[str, NDArray[Any]]:
        """Returns a readout's results for all weighted tokens, in the order of the examples."""
        offsets = token_offsets(examples)
        results: dict[str, NDArray[Any]] = {}
        for index, scores in self.score(examples, readout):
            for name, values in scores.extras.items():
                if name not in results:
                    results[name] = np.empty((offsets[-1], *values.shape[1:]), values.dtype)
                results[name][offsets[index] : offsets[index + 1]] = values
        return results

    def generate(
        self,
        prompts: Examples,
        settings: EvalSetSettings,
        as_row: Callable[[int, Output], dict[str, Any]] | None = None,
        unfinished: Callable[[int, Output], None] | None = None,
        previous: Mapping[int, Output] | None = None,
    ) -> dict[int, Output]:
        """Generates for each prompt until `time_budget` runs out. An output's key is `prompt * samples + sample`.

        Args:
            as_row: Makes the row that `sink` gets for a finished output.
            unfinished: Is called after each forward pass with a prompt's index and its output so far.
            previous: The outputs of an earlier call for these prompts, which make good drafts.
        """
        model = introspect.unwrap(self.model)
        _check_precision(model, self.settings)
        shifted = [shift(arrays_of(prompts, index), index, keep_tail=True) for index in range(len(prompts))]
        check_examples(model, shifted)
        options = GenerationOptions(model, self.tokenizer, settings)
        local = {}
        for index in self._local_indices(prompts):
            local[index] = shifted[index].source or Source.of(shifted[index].inputs)
        outputs: dict[int, Output] = {}

        def on_output(index: int, output: Output) -> None:
            outputs[index] = output
            if self.sink and as_row:
                self.sink(index, as_row(index, output))

        def on_step(step: int) -> None:
            bar.set_postfix_str(f"token {step}", refresh=False)
            bar.update(len(outputs) // options.samples - bar.n)

        with self._bar(len(local), "row", log_interval=3) as bar, fsdp.in_lockstep(model, self.ranks):
            listener = Listener(on_output, on_step, partial(place_of, prompts), unfinished)
            drafts = {index: output.tokens for index, output in (previous or {}).items()}
            generator = Generator(model, options, self.settings, listener, drafts)
            generator(local, settings.time_budget)
        self.ranks.barrier()
        for rank_outputs in self.ranks.all_gather(outputs):
            for index in sorted(rank_outputs.keys() - outputs.keys()):
                on_output(index, rank_outputs[index])
        done = len(outputs) // options.samples
        if done < len(prompts):
            warn(f"time_budget ran out after {done:,} of {len(prompts):,} rows, so the result is partial.")
        any_hit_cap = any(output.hit_cap for output in outputs.values())
        if any_hit_cap and not settings.max_new_tokens and not settings.is_sampled:
            cap = max(output.length for output in outputs.values())
            warn_once(f"Some outputs were cut off after {cap:,} tokens. To allow more, set max_new_tokens.")
        return dict(sorted(outputs.items()))

    def _local_indices(self, examples: Examples) -> list[int]:
        """Picks this rank's examples. Those of one row stay together, since they share a prefix."""
        if self.ranks.size == 1:
            return list(range(len(examples)))
        _, row_of = np.unique(columns_of(examples)["row"], return_inverse=True)
        tokens_of_row = np.bincount(row_of, weights=lengths_of(examples)).tolist()
        rows = split_by_cost(tokens_of_row, self.ranks.size)[self.ranks.rank]
        return np.flatnonzero(np.isin(row_of, rows)).tolist()

    def _bar(self, total: int, unit: str, **options: Any) -> Any:
        shown = self.settings.progress and self.ranks.is_main
        return progress_bar(total, self.name, unit, shown=shown, leave=False, **options)


def _score_examples(
    model: nn.Module, examples: Examples, settings: ComputeSettings, readout: Readout | None
) -> Iterator[tuple[int, TokenScores]]:
    """Scores one micro-batch at a time, and halves the micro-batches when memory runs out."""
    _check_precision(model, settings)
    paths = fast_paths_for(model, settings.precision)
    shifted = [paths.packing.shift(arrays_of(examples, index), index) for index in range(len(examples))]
    check_examples(model, shifted)
    pending = {example.example_index: example for example in shifted if len(example.target)}
    max_tokens = settings.micro_batch_tokens or micro_batch_tokens(model, training=False)
    device = input_device(model)
    sharded = fsdp.is_sharded(model)
    request = HeadRequest(readout=readout)
    forwards = forward_examples(model, list(pending.values()), paths, max_tokens, request)

    def score_next() -> dict[int, TokenScores]:
        # Autocast and the patches must cover only the forward pass, not the caller's code between two passes.
        with faster_ops(model, settings.precision), mixed_precision(settings.precision, device):
            batch, output = next(forwards)
        log_odds, is_argmax, *extras = to_host([output.log_odds, output.is_argmax, *output.extras.values()])
        scores = TokenScores(log_odds.astype(np.float64), is_argmax, dict(zip(output.extras, extras, strict=True)))
        return {index: scores.at(span) for index, span in batch.targets.by_example()}

    def halve() -> None:
        nonlocal forwards, max_tokens
        remaining = list(pending.values())
        if max_tokens == 1:
            failed = next(micro_batches(remaining, paths.packing, 1)).targets.example_index[0]
            raise SteelyardError(
                f"{place_of(examples, failed)} does not fit in memory by itself. Lower max_length, or set quantize."
            )
        warn_once("Memory ran out while scoring, so the micro-batches are halved.")
        max_tokens //= 2
        forwards = forward_examples(model, remaining, paths, max_tokens, request)

    while pending:
        # Under FSDP, a rank that retried alone would fall out of step with the others' all-gathers.
        scored = score_next() if sharded else retry_out_of_memory(score_next, halve, device)
        for index, scores in scored.items():
            del pending[index]
            yield index, scores


def _check_precision(model: nn.Module, settings: ComputeSettings) -> None:
    if settings.precision == "fp32" and next(model.parameters()).dtype in HALF_DTYPES.values():
        raise SteelyardError("precision is fp32, but the model's weights are in half precision. Call model.float().")
