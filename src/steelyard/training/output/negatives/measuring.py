"""Runs the model on the sample in the run's precision, without side effects. Under FSDP, every rank must take part."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from steelyard.data.store.builder import examples_from
from steelyard.data.tokens.limits import stack_positions
from steelyard.devices import input_device, mixed_precision, to_host
from steelyard.distributed import fsdp
from steelyard.distributed.process_group import Ranks
from steelyard.evals.runner import evaluation_mode
from steelyard.example import Floats, Source
from steelyard.generation.batches import Generator, Listener
from steelyard.generation.decoders import UncachedDecoder, decoder_for, plain_inputs
from steelyard.generation.options import GenerationOptions
from steelyard.generation.search import Output
from steelyard.logging import without_warnings
from steelyard.model import introspect, patches
from steelyard.model.forward.fast_paths import faster_ops
from steelyard.model.forward.outputs import logits_of
from steelyard.model.forward.padding import known_padding
from steelyard.settings.evaluation import EvalSetSettings
from steelyard.settings.fast_paths import switched
from steelyard.settings.training import TrainSettings
from steelyard.training.data.reference import score_examples
from steelyard.training.output.negatives.sample import Context, Position, PositiveExample

_NEW_TOKENS = 32
_LONGEST_PROMPT = 16_384
# Without a KV cache, each new token computes its whole prompt again.
_UNCACHED_PROMPTS = 2
_LONGEST_UNCACHED_PROMPT = 256
# These override the model's own generation config, where a penalty could hide the habit that is being measured.
_GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_new_tokens": 0}


class Measurer:
    """Scores and generates with the model as it is now. `ranks` are the ranks that take part."""

    def __init__(self, model: nn.Module, tokenizer: Any, settings: TrainSettings, ranks: Ranks) -> None:
        self.model = introspect.unwrap(model)
        self.tokenizer = tokenizer
        self.settings = settings.for_scoring()
        self.ranks = ranks

    def logprobs(self, positives: Sequence[PositiveExample]) -> Floats:
        """Returns the log-probabilities of all positive tokens, one example after another."""
        if not positives:
            return np.zeros(0)
        examples = examples_from((example.arrays() for example in positives), "A positive example")
        return np.concatenate(score_examples(self.model, examples, self.settings, self.ranks))

    def probabilities(self, positions: Sequence[Position]) -> NDArray[np.float32]:
        """Returns the distribution of the next token at each position, `[positions, vocabulary]`."""
        precision = self.settings.precision
        device = input_device(self.model)
        with self._evaluating(), faster_ops(self.model, precision), mixed_precision(precision, device):
            logits = torch.stack([_next_logits(self.model, position.context) for position in positions])
        return to_host([logits.float().softmax(-1)])[0]

    def generate(self, prompts: Sequence[Context]) -> dict[int, Output]:
        """Returns greedy outputs by the index of their prompt. Prompts that would take too long are left out."""
        outputs: dict[int, Output] = {}
        listener = Listener(outputs.__setitem__, lambda _: None, lambda _: "a prompt")
        # A decoder with a KV cache calls the encoder directly, and FSDP would then not gather the encoder's weights.
        is_sharded_encoder = fsdp.is_sharded(self.model) and introspect.has_encoder(self.model)
        overrides = {"kv_cache": False} if is_sharded_encoder else {}
        with self._evaluating(), switched(overrides):
            options = self._greedy_options()
            longest = _LONGEST_PROMPT if options.seq2seq else min(_LONGEST_PROMPT, options.positions)
            count = len(prompts)
            if decoder_for(self.model, self.settings.precision).decoder is UncachedDecoder:
                longest = min(longest, _LONGEST_UNCACHED_PROMPT)
                count = _UNCACHED_PROMPTS
            inputs = {
                index: prompt.encoder_input() or Source.of(prompt.tokens)
                for index, prompt in enumerate(prompts[:count])
                if prompt.length <= longest
            }
            Generator(self.model, options, self.settings, listener)(inputs)
        return outputs

    def _greedy_options(self) -> GenerationOptions:
        chat = {name: getattr(self.settings, name) for name in ("chat_template", "chat_template_kwargs", "chat_date")}
        new_tokens = min(_NEW_TOKENS, stack_positions(introspect.text_config(self.model), "target") or _NEW_TOKENS)
        settings = EvalSetSettings().model_copy(update=_GREEDY | chat | {"max_new_tokens": new_tokens})
        with without_warnings():  # they would be about a generation config that the user has not asked to use
            return GenerationOptions(self.model, self.tokenizer, settings)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        model = self.model
        with evaluation_mode(model), patches.without_accelerate_autocast(model), fsdp.in_lockstep(model, self.ranks):
            yield


def _next_logits(model: nn.Module, context: Context) -> Tensor:
    """Returns `[vocabulary]`. The LM head sees the last position alone, so a long context makes no large logits."""
    if source := context.encoder_input():
        inputs = plain_inputs(model, source, context.tokens)
    else:
        inputs = plain_inputs(model, Source.of(context.tokens), [])
    with ExitStack() as stack:
        stack.enter_context(known_padding(input_device(model), has_padding=False))
        head = introspect.lm_head_of(model)
        if head is not None:
            stack.enter_context(head.register_forward_pre_hook(_last_position, prepend=True))
        output = model(**inputs, use_cache=False, return_dict=True)
    return logits_of(model, output)[0, -1].clone()


def _last_position(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (args[0][:, -1:], *args[1:])
