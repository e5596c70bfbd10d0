"""Generates for any number of prompts, in batches of bounded memory."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

import numpy as np
from torch import nn

from steelyard.batching.layouts import LONG_EXAMPLE_SLACK, prefix_key
from steelyard.device_memory import trim_cache
from steelyard.devices import has_cpu_kernels, input_device, mixed_precision, wider_than_fp16
from steelyard.distributed import fsdp
from steelyard.errors import SteelyardError
from steelyard.example import Source, shared_length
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
from steelyard.generation.packed_t5_decoder import PackedT5Decoder, can_decode_packed
from steelyard.generation.search import Output, Search, search
from steelyard.generation.seq2seq_drafts import Seq2SeqDraftDecoder, can_check_seq2seq_drafts
from steelyard.generation.tree_decoder import TreeDecoder, can_decode_on_tree
from steelyard.logging import warn_once
from steelyard.model import introspect
from steelyard.model.forward.encoder import start_token
from steelyard.model.forward.fast_paths import faster_ops
from steelyard.model.memory import kv_cache_tokens, micro_batch_tokens, retry_out_of_memory
from steelyard.settings.evaluation import ComputeSettings
from steelyard.settings.fast_paths import is_on

_MAX_SEQUENCES = 256  # a larger batch is no cheaper for each sequence, and its logits grow large
_PREFILL_MICRO_BATCHES = 4  # the prompts of a batch may have as many tokens as this many micro-batches
# A prompt may be padded by the largest of these amounts.
_FREE_PADDING = 64  # tokens
_PADDING_PER_STEP = 4  # tokens for each token that will be generated
_CAUSAL_PADDING_SHARE = 0.5  # of the longest prompt
_SEQ2SEQ_PADDING_SHARE = 0.8  # of the longest prompt
_NOTABLE_PADDING = 512  # tokens in a whole batch
_MIN_PACKING_SAVING = 32  # tokens of padding for each source, on average
_MIN_TREE_SAVING = 0.25  # the share of its prompt tokens that a batch must save to run as a prefix tree


@dataclass(frozen=True)
class Listener:
    """The callbacks through which a `Generator` reports."""

    output: Callable[[int, Output], None]  # gets `prompt * samples + sample` once all of a prompt's samples are done
    step: Callable[[int], None]  # gets the number of tokens that the current batch has generated
    place: Callable[[int], str]  # names a prompt in a message
    unfinished: Callable[[int, Output], None] | None = None  # gets the output so far, if a prompt has one sequence


class _OutOfTime(Exception):
    pass


class Generator:
    """Batches prompts and generates for them. Call it in eval mode and without gradients.

    Args:
        previous: The tokens that an earlier call generated for some of the prompts. Drafts are taken from them.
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
        self.model = model
        self.options = options
        self.settings = settings
        self.listener = listener
        self.device = input_device(model)
        if fsdp.is_sharded(model):  # every rank must take part in the verification, even a rank without prompts
            decoder_for(model, settings.precision)
        self.max_tokens = settings.micro_batch_tokens or micro_batch_tokens(model, training=False)
        self.cache_tokens = kv_cache_tokens(model, self.max_tokens)
        self.sequences_per_prompt: int = options["num_beams"] * options.samples
        self.stable_length = introspect.stable_length(model)
        self.start = np.array([start_token(model)]) if options.seq2seq else None
        self._batch: list[int] = []  # the batch that is running

    @cached_property
    def choice(self) -> DecoderChoice:
        """The decoder for padded batches. It is verified only if there is such a batch."""
        return decoder_for(self.model, self.settings.precision)

    def __call__(self, prompts: Mapping[int, Source], time_budget: float | None = None) -> None:
        """Gives the listener each prompt's output, except those that are unfinished after `time_budget` seconds."""
        deadline = time.perf_counter() + (time_budget or math.inf)
        pending = dict(prompts)
        generate = partial(self._run_pending, pending, deadline)
        if fsdp.is_sharded(self.model):  # the other ranks are inside a collective, so there is no retry
            generate()
        else:
            retry_out_of_memory(generate, partial(self._halve_batches, prompts), self.device)

    def _run_pending(self, pending: dict[int, Source], deadline: float) -> None:
        # The batch with the earliest prompt goes first, so that outputs can soon be written in the input's order.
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
        """Generates for one batch, and takes each prompt out of `pending` once it has its outputs."""
        prompts = [pending[index] for index in batch]
        samples = self.options.samples
        searches_of = {index: self._searches(index, pending[index]) for index in batch}
        searches = list(chain.from_iterable(searches_of.values()))

        def after_step(step: int = 0) -> None:
            for index in batch:
                if index not in pending:
                    continue
                outputs = [each.output for each in searches_of[index] if each.output is not None]
                if len(outputs) == samples:
                    del pending[index]
                    for number, output in enumerate(outputs):
                        self.listener.output(index * samples + number, output)
                elif self.listener.unfinished and step and self.sequences_per_prompt == 1:
                    self.listener.unfinished(index, searches_of[index][0].output_so_far())
            self.listener.step(step)
            trim_cache(self.device)
            if time.perf_counter() >= deadline:
                raise _OutOfTime

        precision = self.settings.precision
        decoder = kind(self.model, prompts, self.max_tokens, after_step)
        with mixed_precision(precision, self.device), suppress(_OutOfTime):
            with faster_ops(self.model, precision):
                logits = decoder.start()
            with faster_ops(self.model, precision, decoding=True):
                if self.wants_drafts and isinstance(decoder, DraftDecoder):
                    guessers = [self._guesser(index, prompt) for index, prompt in zip(batch, prompts, strict=True)]
                    search_with_drafts(decoder, logits, searches, guessers, self.acceptance, after_step)
                else:
                    search(decoder, logits, searches, after_step)

    def _searches(self, index: int, prompt: Source) -> list[Search]:
        """Makes a search for each sample of a prompt, each with its own seed."""
        decoder_prompt = prompt.tokens if self.start is None else self.start
        stops = self.options.stops(index)
        seeds: list[tuple[int, ...]] = [(self.settings.seed, index)]
        seeds += [(self.settings.seed, index, number) for number in range(1, self.options.samples)]
        return [Search(decoder_prompt, self.options, stops, seed) for seed in seeds]

    def _guesser(self, index: int, prompt: Source) -> Guesser:
        return Guesser(prompt.tokens, self.previous.get(index, ()), continues_prompt=not self.options.seq2seq)

    def _batches(self, prompts: Mapping[int, Source]) -> Iterator[tuple[list[int], type[Decoder]]]:
        """Yields each batch with its decoder: prefix trees where they save enough, then the other prompts by length."""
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
            if self._is_worth_packing([len(prompts[index].tokens) for index in batch]):
                yield batch, PackedT5Decoder
            elif self._checks_seq2seq_drafts:
                yield batch, Seq2SeqDraftDecoder
            else:
                yield batch, self.choice.decoder

    def _is_worth_packing(self, lengths: list[int]) -> bool:
        """Tells whether T5's sources have enough padding to pay for a call of attention for each."""
        has_padding = max(lengths) - np.mean(lengths) >= _MIN_PACKING_SAVING
        is_possible = issubclass(self.choice.decoder, Seq2SeqDecoder) and not fsdp.is_sharded(self.model)
        return has_padding and is_possible and can_decode_packed(self.model, self.settings.precision)

    @cached_property
    def _checks_seq2seq_drafts(self) -> bool:
        is_possible = self.wants_drafts and self.choice.can_pad and issubclass(self.choice.decoder, Seq2SeqDecoder)
        return is_possible and can_check_seq2seq_drafts(self.model, self.settings.precision)

    def _is_worth_a_tree(self, lengths: list[int], nodes: int) -> bool:
        """Tells whether a prefix tree saves enough tokens. On a CPU, the padding that it saves counts too."""
        if self.wants_drafts:  # only a tree can take a different number of tokens for each prompt
            return True
        tokens = sum(lengths)
        # Outside a tree, each sample reads its own copy of the prompt's keys and values for every token.
        if self.options.samples > 1 and tokens >= len(lengths) * self.options.max_new_tokens(max(lengths)):
            return True
        padded_tokens = len(lengths) * max(lengths)
        if has_cpu_kernels(self.device) and padded_tokens - tokens >= _NOTABLE_PADDING:
            tokens = padded_tokens
        return nodes <= (1 - _MIN_TREE_SAVING) * tokens

    def _trees(self, prompts: Mapping[int, Source]) -> Iterator[tuple[list[int], int]]:
        """Yields batches of prompt indices in prefix order, each with the number of nodes in its tree."""
        batch: list[int] = []
        nodes = 0
        generated = 0
        for index in sorted(prompts, key=lambda index: prefix_key(prompts[index].tokens)):
            tokens = prompts[index].tokens
            new_tokens = self.options.max_new_tokens(len(tokens))
            if len(tokens) + new_tokens > self.stable_length:
                continue
            shared = shared_length(prompts[batch[-1]].tokens, tokens) if batch else 0
            new_nodes = len(tokens) - shared
            new_generated = self.sequences_per_prompt * new_tokens
            max_nodes = max(_PREFILL_MICRO_BATCHES * self.max_tokens, LONG_EXAMPLE_SLACK * len(tokens))
            has_room = (
                (len(batch) + 1) * self.sequences_per_prompt <= _MAX_SEQUENCES
                and nodes + new_nodes <= max_nodes
                and nodes + new_nodes + generated + new_generated <= self.cache_tokens
            )
            if batch and not has_room:
                yield batch, nodes
                batch = []
                nodes = 0
                generated = 0
                new_nodes = len(tokens)
            batch.append(index)
            nodes += new_nodes
            generated += new_generated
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

    def _has_room(self, count: int, longest: int, shortest: int) -> bool:
        """Tells whether `count` prompts, of lengths from `shortest` to `longest`, may share a padded batch."""
        if self.options.seq2seq:  # the encoder runs with little padding, so only cross-attention pays for it
            max_padding = max(_SEQ2SEQ_PADDING_SHARE * longest, _FREE_PADDING)
        else:
            new_tokens = self.options.max_new_tokens(longest)
            # All the prompts run in one forward pass.
            if count * longest > _PREFILL_MICRO_BATCHES * self.max_tokens or longest + new_tokens > self.stable_length:
                return False
            # A shorter prompt that may go on for longer would take the padded batch past the model's positions.
            if self.options.max_new_tokens(shortest) != new_tokens:
                return False
            # Another batch would read all the weights again for each new token.
            max_padding = max(_CAUSAL_PADDING_SHARE * longest, _FREE_PADDING, _PADDING_PER_STEP * new_tokens)
        if not self.choice.can_pad:
            max_padding = 0
        return (
            longest - shortest <= max_padding
            and count * self.sequences_per_prompt <= _MAX_SEQUENCES
            and count * self._cached_tokens(longest) <= self.cache_tokens
        )

    def _cached_tokens(self, length: int) -> int:
        """Returns the most tokens that a prompt of this length and its outputs can hold in the KV cache."""
        prompt_copies = self.sequences_per_prompt
        if self.choice.decoder is SharedSourceDecoder:
            prompt_copies = self.options.samples
        decoder_length = 1 if self.options.seq2seq else length
        return prompt_copies * length + self.sequences_per_prompt * self.options.max_new_tokens(decoder_length)
