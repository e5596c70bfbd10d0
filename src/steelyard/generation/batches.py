"""Generates for any number of prompts, in batches of bounded memory."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from torch import nn

from steelyard.batching.layouts import LONG_ROW_SLACK, prefix_key, shared_length
from steelyard.device_memory import trim_cache
from steelyard.devices import has_cpu_kernels, input_device, mixed_precision, wider_than_fp16
from steelyard.distributed import fsdp
from steelyard.errors import SteelyardError
from steelyard.example import Source
from steelyard.generation.decoders import (
    Decoder,
    DecoderChoice,
    DraftDecoder,
    Seq2SeqDecoder,
    SharedSourceDecoder,
    decoder_for,
)
from steelyard.generation.draft_search import search_with_drafts
from steelyard.generation.drafts import Acceptance, Guesser
from steelyard.generation.options import GenerationOptions
from steelyard.generation.search import Output, RowSearch, search
from steelyard.generation.seq2seq_drafts import Seq2SeqDraftDecoder, can_check_seq2seq_drafts
from steelyard.generation.tree_decoder import TreeDecoder, can_decode_on_tree
from steelyard.logging import warn_once
from steelyard.model import introspect
from steelyard.model.forward.encoder import start_token
from steelyard.model.forward.fast_paths import faster_ops
from steelyard.model.memory import kv_cache_tokens, micro_batch_tokens, retry_out_of_memory
from steelyard.settings.evaluation import ComputeSettings
from steelyard.settings.fast_paths import is_on

_MAX_SEQUENCES = 256  # past this, a step is no cheaper for each of them, and their logits grow large
_FREE_PADDING, _PADDING_PER_STEP = 64, 4  # tokens, for a row
_NOTABLE_PADDING = 512  # tokens, for a batch
_MIN_TREE_SAVING = 0.25  # of a batch's prompt tokens, for it to run as a tree


@dataclass(frozen=True)
class Listener:
    """The callbacks through which a `Generator` reports."""

    output: Callable[[int, Output], None]  # gets `prompt * samples + sample`, once all of a prompt's are complete
    step: Callable[[int], None]  # how many tokens the current batch has generated
    place: Callable[[int], str]  # names a prompt in a message
    unfinished: Callable[[int, Output], None] | None = None  # a prompt's output so far, unless beams may change it


class _OutOfTime(Exception):
    pass


class Generator:
    """Batches prompts and generates for them. Call it in eval mode and without gradients.

    Args:
        previous: The tokens that some prompts got at an earlier call, from which drafts are taken.
    """

    def __init__(
        self,
        model: nn.Module,
        options: GenerationOptions,
        settings: ComputeSettings,
        listener: Listener,
        previous: Mapping[int, Sequence[int]] | None = None,
    ) -> None:
        self.previous = previous or {}
        self.acceptance = Acceptance()
        self.wants_drafts = is_on("drafts") and options["num_beams"] == 1 and not options["do_sample"]
        self.model, self.options, self.settings, self.listener = model, options, settings, listener
        self.device = input_device(model)
        if fsdp.is_sharded(model):  # every rank takes part in the check, also one without prompts
            decoder_for(model, settings.precision)
        self.max_tokens = settings.micro_batch_tokens or micro_batch_tokens(model, training=False)
        self.cache_tokens = kv_cache_tokens(model, self.max_tokens)
        self.sequences: int = options["num_beams"] * options.samples  # for each prompt
        self.stable_length = introspect.stable_length(model)
        self.start = np.array([start_token(model)]) if options.seq2seq else None
        self._batch: list[int] = []  # the one that is running

    @cached_property
    def choice(self) -> DecoderChoice:
        """The decoder for padded batches. It is verified only if there is such a batch."""
        return decoder_for(self.model, self.settings.precision)

    def __call__(self, prompts: Mapping[int, Source], time_budget: float | None = None) -> None:
        """Gives the listener each prompt's output, except those that are unfinished after `time_budget` seconds."""
        deadline, pending = time.perf_counter() + (time_budget or math.inf), dict(prompts)
        generate = partial(self._run_pending, pending, deadline)
        if fsdp.is_sharded(self.model):  # the other ranks are inside a collective, so there is no retry
            generate()
        else:
            retry_out_of_memory(generate, partial(self._halve_batches, prompts), self.device)

    def _run_pending(self, pending: dict[int, Source], deadline: float) -> None:
        # The batch that holds the earliest row goes first, so that output in input order can start early.
        for batch, decoder in sorted(self._batches(pending), key=lambda item: min(item[0])):
            if time.perf_counter() >= deadline:
                return
            self._batch = batch
            try:
                self._run(batch, decoder, pending, deadline)
            except FloatingPointError:
                raise SteelyardError(
                    f"The model's logits are not finite in the batch of {self.listener.place(batch[0])}. "
                    f"Check its weights, or use {wider_than_fp16(self.device)}."
                ) from None

    def _halve_batches(self, prompts: Mapping[int, Source]) -> None:
        longest, *others = sorted(self._batch, key=lambda index: -len(prompts[index].tokens))
        if not others:
            raise SteelyardError(
                f"{self.listener.place(longest)} does not fit in memory by itself. Lower num_beams, samples, "
                "max_new_tokens or the length of prompts, or set quantize."
            )
        warn_once("Memory ran out while generating, so the batches are halved.")
        failed_tokens = len(self._batch) * self._cached_tokens(len(prompts[longest].tokens))
        self.cache_tokens = min(self.cache_tokens, failed_tokens) // 2
        self.max_tokens = max(self.max_tokens // 2, 1)

    def _run(self, batch: list[int], kind: type[Decoder], pending: dict[int, Source], deadline: float) -> None:
        """Generates for one batch, and takes each row out of `pending` once it has its output."""
        sources = [pending[index] for index in batch]
        samples = self.options.samples
        searches: dict[int, list[RowSearch]] = {}
        for index, source in zip(batch, sources, strict=True):
            prompt = source.tokens if self.start is None else self.start
            stops = self.options.stops(index)
            seeds: list[tuple[int, ...]] = [(self.settings.seed, index, number) for number in range(1, samples)]
            seeds.insert(0, (self.settings.seed, index))
            searches[index] = [RowSearch(prompt, self.options, stops, seed) for seed in seeds]
        rows = [row for of_prompt in searches.values() for row in of_prompt]

        def after_step(step: int = 0) -> None:
            for index in filter(pending.__contains__, batch):
                outputs = [row.output for row in searches[index] if row.output is not None]
                if len(outputs) == samples:
                    del pending[index]
                    for number, output in enumerate(outputs):
                        self.listener.output(index * samples + number, output)
                elif self.listener.unfinished and step and self.sequences == 1:
                    self.listener.unfinished(index, searches[index][0].output_so_far())
            self.listener.step(step)
            trim_cache(self.device)
            if time.perf_counter() >= deadline:
                raise _OutOfTime

        precision, decoder = self.settings.precision, kind(self.model, sources, self.max_tokens, after_step)
        with mixed_precision(precision, self.device), suppress(_OutOfTime):
            with faster_ops(self.model, precision):
                logits = decoder.start()
            with faster_ops(self.model, precision, decoding=True):
                if self.wants_drafts and isinstance(decoder, DraftDecoder):
                    guessers = [self._guesser(index, source) for index, source in zip(batch, sources, strict=True)]
                    search_with_drafts(decoder, logits, rows, guessers, self.acceptance, after_step)
                else:
                    search(decoder, logits, rows, after_step)

    def _guesser(self, index: int, prompt: Source) -> Guesser:
        return Guesser(prompt.tokens, self.previous.get(index, ()), continues_prompt=not self.options.seq2seq)

    def _batches(self, prompts: Mapping[int, Source]) -> Iterator[tuple[list[int], type[Decoder]]]:
        """Yields prompts as prefix trees where that saves enough, and the rest by length."""
        rest = dict(prompts)
        # Under FSDP a rank must not verify a decoder that the others have no use for.
        if not self.options.seq2seq and is_on("kv_cache") and not fsdp.is_sharded(self.model):
            for batch, nodes in self._trees(prompts):
                lengths = [len(prompts[index].tokens) for index in batch]
                if self._is_worth_a_tree(lengths, nodes) and can_decode_on_tree(self.model, self.settings.precision):
                    yield batch, TreeDecoder
                    for index in batch:
                        del rest[index]
        for batch in self._by_length(rest):
            yield batch, Seq2SeqDraftDecoder if self._checks_seq2seq_drafts else self.choice.decoder

    @cached_property
    def _checks_seq2seq_drafts(self) -> bool:
        is_possible = self.wants_drafts and self.choice.can_pad and issubclass(self.choice.decoder, Seq2SeqDecoder)
        return is_possible and can_check_seq2seq_drafts(self.model, self.settings.precision)

    def _is_worth_a_tree(self, lengths: list[int], nodes: int) -> bool:
        """Tells whether prompts share enough. On a CPU, the padding that a tree saves is a reason too."""
        if self.wants_drafts:  # only a tree takes a different number of tokens for each row
            return True
        tokens = sum(lengths)
        # Outside a tree, each sample reads its own copy of the prompt's keys and values for every token.
        if self.options.samples > 1 and tokens >= len(lengths) * self.options.max_new_tokens(max(lengths)):
            return True
        if has_cpu_kernels(self.device) and len(lengths) * max(lengths) - tokens >= _NOTABLE_PADDING:
            tokens = len(lengths) * max(lengths)
        return nodes <= (1 - _MIN_TREE_SAVING) * tokens

    def _trees(self, prompts: Mapping[int, Source]) -> Iterator[tuple[list[int], int]]:
        """Yields batches of prompt indices in prefix order, each with the number of nodes in its tree."""
        batch: list[int] = []
        nodes = generated = 0
        for index in sorted(prompts, key=lambda index: prefix_key(prompts[index].tokens)):
            tokens, beams = prompts[index].tokens, self.sequences
            new_tokens = self.options.max_new_tokens(len(tokens))
            if len(tokens) + new_tokens > self.stable_length:
                continue
            new_nodes = len(tokens) - (shared_length(prompts[batch[-1]].tokens, tokens) if batch else 0)
            has_room = (
                (len(batch) + 1) * beams <= _MAX_SEQUENCES
                and nodes + new_nodes <= max(4 * self.max_tokens, LONG_ROW_SLACK * len(tokens))
                and nodes + new_nodes + generated + beams * new_tokens <= self.cache_tokens
            )
            if batch and not has_room:
                yield batch, nodes
                batch, nodes, generated, new_nodes = [], 0, 0, len(tokens)
            batch.append(index)
            nodes, generated = nodes + new_nodes, generated + beams * new_tokens
        if batch:
            yield batch, nodes

    def _by_length(self, prompts: Mapping[int, Source]) -> Iterator[list[int]]:
        """Yields batches of prompt indices, each with its longest prompt first."""
        batch: list[int] = []
        lengths = {index: len(prompt.tokens) for index, prompt in prompts.items()}
        for index in sorted(prompts, key=lambda index: -lengths[index]):
            if batch and not self._has_room(len(batch) + 1, lengths[batch[0]], lengths[index]):
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    def _has_room(self, rows: int, longest: int, shortest: int) -> bool:
        """Tells whether `rows` prompts, of lengths from `shortest` to `longest`, may share a padded batch."""
        if self.options.seq2seq:  # the encoder runs with little padding, so only cross-attention pays for it
            max_padding = max(0.8 * longest, _FREE_PADDING)
        else:
            new_tokens = self.options.max_new_tokens(longest)
            # All the prompts run in one forward pass.
            if rows * longest > 4 * self.max_tokens or longest + new_tokens > self.stable_length:
                return False
            # A shorter prompt that may go on for longer would take the padded batch past the model's positions.
            if self.options.max_new_tokens(shortest) != new_tokens:
                return False
            # Another batch would read all the weights again for each new token.
            max_padding = max(0.5 * longest, _FREE_PADDING, _PADDING_PER_STEP * new_tokens)
        return (
            longest - shortest <= (max_padding if self.choice.can_pad else 0)
            and rows * self.sequences <= _MAX_SEQUENCES
            and rows * self._cached_tokens(longest) <= self.cache_tokens
        )

    def _cached_tokens(self, length: int) -> int:
        """Returns the most tokens that a row with a prompt of this length can hold in the KV cache."""
        prompt_copies = self.options.samples if self.choice.decoder is SharedSourceDecoder else self.sequences
        return prompt_copies * length + self.sequences * self.options.max_new_tokens(
            1 if self.options.seq2seq else length
        )
