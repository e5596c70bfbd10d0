"""Generates for any number of prompts, in batches of bounded memory."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from torch import nn

from steelyard.devices import input_device, is_out_of_memory, mixed_precision
from steelyard.distributed import fsdp
from steelyard.errors import SteelyardError
from steelyard.example import Source
from steelyard.generation.decoders import SharingPairDecoder, decoder_for
from steelyard.generation.rules import Rules
from steelyard.generation.search import Output, Row, search
from steelyard.logging import warn_once
from steelyard.model import introspect
from steelyard.model.encoder import start_token
from steelyard.model.fast_paths import fast_forwards
from steelyard.model.memory import cache_tokens, micro_batch_tokens
from steelyard.settings.evaluation import ComputeSettings

_MOST_SEQUENCES = 256  # past this, a step is no cheaper for each of them, and their logits grow large
_FREE_PADDING = 64


@dataclass(frozen=True)
class Listener:
    output: Callable[[int, Output], None]  # a prompt's number and its output, as soon as that is complete
    step: Callable[[int], None]  # how many tokens the present batch has written
    place: Callable[[int], str]  # names a prompt in a message


class _OutOfTime(Exception):
    pass


class Generator:
    """Call it in eval mode and without gradients."""

    def __init__(self, model: nn.Module, rules: Rules, settings: ComputeSettings, listener: Listener) -> None:
        self.model, self.rules, self.settings, self.listener = model, rules, settings, listener
        self.paths, self.device = decoder_for(model), input_device(model)
        self.tokens_per_pass = settings.micro_batch_tokens or micro_batch_tokens(model, training=False)
        self.cache_tokens = cache_tokens(model, self.tokens_per_pass)
        self.stable_length = introspect.stable_length(model)
        self.start = [start_token(model)] if rules.seq2seq else None

    def __call__(self, prompts: Mapping[int, Source], time_budget: float | None = None) -> None:
        """Rows that are unfinished when the budget of seconds ends get no output."""
        deadline, pending = time.perf_counter() + (time_budget or math.inf), dict(prompts)
        # The batch that holds the earliest row goes first, so that output in input order can start early.
        queue = deque(sorted(self._batches(pending), key=min))
        while queue and time.perf_counter() < deadline:
            batch = queue.popleft()
            try:
                self._run(batch, pending, deadline)
                continue
            except FloatingPointError:
                raise SteelyardError(
                    f"The model's logits are not finite in the batch of {self.listener.place(batch[0])}. "
                    "Check its weights, or use bf16 or fp32."
                ) from None
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or fsdp.is_sharded(self.model):
                    raise
            if len(batch) == 1:
                raise SteelyardError(
                    f"{self.listener.place(batch[0])} does not fit in memory by itself. Lower num_beams, "
                    "max_new_tokens or the length of prompts, or set quantize."
                )
            warn_once("Memory ran out while generating, so the batches are halved.")
            self.cache_tokens = min(self.cache_tokens, self._cost(len(prompts[batch[0]].tokens)) * len(batch)) // 2
            self.tokens_per_pass = max(self.tokens_per_pass // 2, 1)
            queue = deque(sorted(self._batches(pending), key=min))

    def _run(self, batch: list[int], pending: dict[int, Source], deadline: float) -> None:
        """Takes each row out of `pending` once it has its output."""
        sources = [pending[number] for number in batch]
        rows = [
            Row(self.start or source.tokens.tolist(), self.rules, (self.settings.seed, number))
            for number, source in zip(batch, sources, strict=True)
        ]

        def after_step(step: int = 0) -> None:
            for number, row in zip(batch, rows, strict=True):
                if row.output is not None and number in pending:
                    del pending[number]
                    self.listener.output(number, row.output)
            self.listener.step(step)
            if time.perf_counter() >= deadline:
                raise _OutOfTime

        precision = self.settings.precision
        with (
            fast_forwards(self.model, precision, decoding=True),
            mixed_precision(precision, self.device),
            suppress(_OutOfTime),
        ):
            search(self.paths.decoder(self.model, sources, self.tokens_per_pass, after_step), rows, after_step)

    def _batches(self, prompts: Mapping[int, Source]) -> Iterator[list[int]]:
        batch: list[int] = []
        longest = 0
        for number in sorted(prompts, key=lambda number: -len(prompts[number].tokens)):
            length = len(prompts[number].tokens)
            if batch and not self._has_room(len(batch) + 1, longest, length):
                yield batch
                batch = []
            longest = longest if batch else length
            batch.append(number)
        if batch:
            yield batch

    def _has_room(self, rows: int, longest: int, shortest: int) -> bool:
        # An encoder's padding is spared whatever the batch, so only cross-attention pays for it.
        padding = max(longest * (0.8 if self.rules.seq2seq else 0.5), _FREE_PADDING) if self.paths.pads else 0
        return (
            longest - shortest <= padding
            and rows * self.rules["num_beams"] <= _MOST_SEQUENCES
            and rows * self._cost(longest) <= self.cache_tokens
            # A causal model reads all of a batch's prompts in one pass.
            and (self.rules.seq2seq or rows * longest <= 4 * self.tokens_per_pass)
            and (self.rules.seq2seq or longest + self.rules.cap(longest) <= self.stable_length)
        )

    def _cost(self, length: int) -> int:
        """The tokens that one row may come to hold in the cache."""
        beams, cap = self.rules["num_beams"], self.rules.cap(1 if self.rules.seq2seq else length)
        return length * (1 if self.paths.decoder is SharingPairDecoder else beams) + beams * cap
