"""Runs a model one token at a time with a KV cache. A prompt may branch into beams, and leaves the batch when done."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from steelyard.batching.layouts import collate_sources, padded
from steelyard.devices import input_device, to_device
from steelyard.example import Ints, Source
from steelyard.logging import warn_once
from steelyard.model import introspect, unsloth
from steelyard.model.forward.encoder import encoder_inputs, start_token
from steelyard.model.forward.first_use import verified_once
from steelyard.model.forward.outputs import check_length, logits_of
from steelyard.model.forward.padding import known_padding
from steelyard.model.forward.verify import Mismatch, assert_same_logprobs, assert_unaffected, find_model_mismatch
from steelyard.model.head.lm_head import score_dtype
from steelyard.model.kernels import cpu_packed_t5, hub_kernels
from steelyard.settings.fast_paths import is_on

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # it varies with the model and transformers' version
_CHECK_MAX_TOKENS = 1024  # the micro-batch size while a decoder is verified


class Decoder(ABC):
    """Gives next-token logits, `[sequences, vocabulary]`. Each prompt has equally many sequences, side by side."""

    pad_token = 0  # any token will do, since verification checks that padding has no effect

    def __init__(
        self, model: nn.Module, prompts: Sequence[Source], max_tokens: int, on_layer: Callable[[], None] = lambda: None
    ) -> None:
        """`max_tokens` bounds an encoder's micro-batch, and `on_layer` is called after each of its layers."""
        self.model = model
        self.prompts = prompts
        self.max_tokens = max_tokens
        self.on_layer = on_layer
        self.device = input_device(model)
        self.transformer = introspect.transformer_of(model)
        self.arguments = inspect.signature(type(self.transformer).forward).parameters
        self.cache: Any = None
        self.has_padding = len({len(prompt.tokens) for prompt in prompts}) > 1

    @abstractmethod
    def start(self) -> Tensor:
        """Runs the prompts, and returns the logits of the first new token, with one sequence for each prompt."""

    @abstractmethod
    def advance(self, kept: Ints, parents: Ints, tokens: Ints) -> Tensor:
        """Appends a token, and drops all prompts but `kept`. New sequence `i` is `parents[i]` and then `tokens[i]`."""

    @property
    def cache_name(self) -> str:
        """The argument by which the model takes its cache."""
        for name in _CACHE_NAMES:
            if name in self.arguments:
                return name
        raise Mismatch("it keeps no KV cache")

    def _forward(self, **inputs: Any) -> Tensor:
        if "logits_to_keep" in self.arguments:
            inputs["logits_to_keep"] = 1
        with known_padding(self.device, self.has_padding):
            output = self.model(**inputs, **{self.cache_name: self.cache}, use_cache=True, return_dict=True)
        self.cache = next(output[name] for name in _CACHE_NAMES if name in output)
        return logits_of(self.model, output)[:, -1]

    def _on_device(self, array: Ints) -> Tensor:
        return to_device(array, self.device, torch.long)


class DraftDecoder(Decoder):
    """Can append a chain of several tokens for each prompt at once, and take back those that were wrong guesses."""

    # What saving a forward pass is worth, in tokens. That is less than a pass costs, since only the slowest prompt
    # of a batch can save one.
    cpu_pass_cost = 8
    padding_cost = 0.0  # the share of a token's cost that a shorter chain pays for each token of padding

    @abstractmethod
    def verify(self, kept: Ints, accepted: Ints, chains: Sequence[Sequence[int]]) -> Tensor:
        """Appends a chain for each prompt in `kept`, and returns the logits after each token, `[tokens, vocabulary]`.

        Of its previous chain, a prompt keeps the first token and `accepted` more. All other prompts leave the batch.
        """

    def _logits_only_at(self, positions: Ints) -> AbstractContextManager[Any]:
        """Temporarily makes the model return `[1, positions, vocabulary]`. `positions` index the flattened batch."""
        head = introspect.lm_head_of(self.model)
        assert head is not None
        index = self._on_device(positions)

        def select(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return args[0].flatten(0, 1)[index.to(args[0].device)][None], *args[1:]

        return head.register_forward_pre_hook(select)


class CausalDecoder(Decoder):
    """Decodes with a causal model. Prompts are padded on the left, and positions skip the padding."""

    def start(self) -> Tensor:
        tokens, self.mask = padded([prompt.tokens for prompt in self.prompts], on_left=True)

        # The logits cover only the last position, so they cannot show whether the model has cut its input.
        def check_uncut(_: nn.Module, __: Any, output: Any) -> None:
            states = getattr(output, "last_hidden_state", None)
            if states is not None:
                check_length(states.shape[1], tokens.shape[1])

        with self.transformer.get_decoder().register_forward_hook(check_uncut):
            return self._step(np.where(self.mask, tokens, self.pad_token))

    def advance(self, kept: Ints, parents: Ints, tokens: Ints) -> Tensor:
        if not _is_unchanged(parents, len(self.mask)):
            self._reorder_cache(self._on_device(parents))
        self.mask = np.pad(self.mask[parents], ((0, 0), (0, 1)), constant_values=1)
        return self._step(tokens[:, None])

    def _reorder_cache(self, index: Tensor) -> None:
        if isinstance(self.cache, list | tuple):  # each layer's keys and values, as under Unsloth
            self.cache = [_select_sequences(layer, index) for layer in self.cache]
            unsloth.drop_decoding_buffers(self.transformer)
        else:
            self.cache.reorder_cache(index)

    def _step(self, tokens: Ints) -> Tensor:
        inputs = {"input_ids": tokens, "attention_mask": self.mask}
        if self.cache is not None and not hasattr(introspect.text_config(self.model), "num_attention_heads"):
            del inputs["attention_mask"]  # a purely recurrent model multiplies its one new token by it
        if "position_ids" in self.arguments:
            inputs["position_ids"] = np.maximum(self.mask.cumsum(axis=1) - 1, 0)[:, -tokens.shape[1] :]
        return self._forward(**{name: self._on_device(array) for name, array in inputs.items()})


class Seq2SeqDecoder(Decoder):
    """Decodes with an encoder-decoder. Each beam has a copy of the source's keys and values."""

    def start(self) -> Tensor:
        _, mask = padded([prompt.tokens for prompt in self.prompts])
        self.mask = self._on_device(mask)
        self.states = nn.utils.rnn.pad_sequence(self._encode(), batch_first=True)
        self.prompt_of_sequence = np.arange(len(self.prompts))
        return self._step(np.full(len(self.prompts), start_token(self.model)))

    def advance(self, kept: Ints, parents: Ints, tokens: Ints) -> Tensor:
        if not _is_unchanged(parents, len(self.prompt_of_sequence)):
            self.cache.self_attention_cache.reorder_cache(self._on_device(parents))
        if not np.array_equal(self.prompt_of_sequence[parents], self.prompt_of_sequence):
            sources = self._kept_sources(kept, parents)
            if not _is_unchanged(sources, len(self.states)):
                index = self._on_device(sources)
                self.cache.cross_attention_cache.reorder_cache(index)
                self.states = self.states[index]
                self.mask = self.mask[index]
        self.prompt_of_sequence = self.prompt_of_sequence[parents]
        return self._step(tokens)

    def _kept_sources(self, kept: Ints, parents: Ints) -> Ints:
        """Returns the indices of the cross-attention entries that the new sequences need."""
        return parents

    def _step(self, tokens: Ints) -> Tensor:
        return self._forward(
            encoder_outputs=BaseModelOutput(last_hidden_state=self.states),
            attention_mask=self.mask,
            decoder_input_ids=self._on_device(tokens[:, None]),
        )

    def _encode(self) -> list[Tensor]:
        """Encodes each prompt to `[length, hidden size]`, in micro-batches with only the padding that they need."""
        size = max(self.max_tokens // max(len(prompt.tokens) for prompt in self.prompts), 1)
        states: list[Tensor] = []
        with ExitStack() as stack:
            for layer in introspect.layers_of(self.transformer.get_encoder()):
                stack.enter_context(layer.register_forward_hook(lambda *_: self.on_layer()))
            stack.enter_context(known_padding(self.device, self.has_padding))
            for start in range(0, len(self.prompts), size):
                states += self._encode_together(self.prompts[start : start + size])
        return states

    def _encode_together(self, prompts: Sequence[Source]) -> Sequence[Tensor]:
        # Prompts of one length are the fallback if verification fails, so they run the model's own code.
        if self.has_padding and cpu_packed_t5.can_pack(self.model):
            return cpu_packed_t5.encode(self.model, [prompt.tokens for prompt in prompts])
        sources = collate_sources(prompts)
        sources.tokens[sources.mask == 0] = self.pad_token
        inputs = {name: self._on_device(array) for name, array in encoder_inputs(self.model, sources).items()}
        states = self.transformer.get_encoder()(**inputs, return_dict=True).last_hidden_state
        return [states[index, : len(prompt.tokens)] for index, prompt in zip(sources.of_sequence, prompts, strict=True)]


class SharedSourceDecoder(Seq2SeqDecoder):
    """Lets a prompt's beams share the source's keys and values. Cross-attention sees them as one sequence's queries."""

    def _kept_sources(self, kept: Ints, parents: Ints) -> Ints:
        return kept

    def start(self) -> Tensor:
        takes_source = [module for module in self.transformer.get_decoder().modules() if _takes_source(module)]
        self._attentions = [module for module in takes_source if not any(map(_takes_source, module.children()))]
        return super().start()

    def _step(self, tokens: Ints) -> Tensor:
        beams = len(tokens) // len(self.states)
        if beams <= 1:
            return super()._step(tokens)
        with self._beams_as_queries(beams):
            return super()._step(tokens)

    @contextmanager
    def _beams_as_queries(self, beams: int) -> Iterator[None]:
        def folded(value: Any) -> Any:
            if isinstance(value, Tensor) and value.ndim == 4:  # a mask: [prompts, 1, 1, length]
                return value.expand(-1, -1, beams, -1)
            if isinstance(value, Tensor) and len(value) == beams * len(self.states):  # [sequences, 1, hidden size]
                return value.reshape(len(self.states), beams, -1)
            return value

        def fold(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
            if kwargs.get("key_value_states") is None:  # the same class serves as self-attention
                return None
            return tuple(map(folded, args)), {name: folded(value) for name, value in kwargs.items()}

        def unfold(_: nn.Module, __: Any, output: tuple[Any, ...]) -> tuple[Any, ...]:
            return (output[0].flatten(0, 1)[:, None], *output[1:])

        with ExitStack() as stack:
            for module in self._attentions:
                stack.enter_context(module.register_forward_pre_hook(fold, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(unfold))
            yield


class UncachedDecoder(Decoder):
    """Runs each whole sequence at every step. That is slow, but it is right for any model."""

    def start(self) -> Tensor:
        self.sequences: list[tuple[Source, list[int]]] = [(prompt, []) for prompt in self.prompts]
        return torch.stack([plain_logits(self.model, *sequence) for sequence in self.sequences])

    def advance(self, kept: Ints, parents: Ints, tokens: Ints) -> Tensor:
        extended = []
        for parent, token in zip(parents, tokens.tolist(), strict=True):
            prompt, generated = self.sequences[parent]
            extended.append((prompt, [*generated, token]))
        self.sequences = extended
        return torch.stack([plain_logits(self.model, *sequence) for sequence in self.sequences])


def plain_inputs(model: nn.Module, prompt: Source, generated: Sequence[int]) -> dict[str, Tensor]:
    """Returns the model's inputs for one prompt and the tokens after it, without a KV cache."""
    if introspect.has_encoder(model):
        inputs = encoder_inputs(model, collate_sources([prompt]))
        inputs["decoder_input_ids"] = np.array([[start_token(model), *generated]])
    else:
        tokens = np.array([[*prompt.tokens, *generated]])
        inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    return {name: to_device(array, input_device(model), torch.long) for name, array in inputs.items()}


def plain_logits(model: nn.Module, prompt: Source, generated: list[int]) -> Tensor:
    """Returns the next token's logits, `[vocabulary]`, from one forward pass without a KV cache."""
    inputs = plain_inputs(model, prompt, generated)
    logits = logits_of(model, model(**inputs, use_cache=False, return_dict=True))
    check_length(logits.shape[1], inputs.get("decoder_input_ids", inputs["input_ids"]).shape[1])
    return logits[0, -1].clone()


def _select_sequences(tensors: Sequence[Tensor], index: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor[index.to(tensor.device)] for tensor in tensors)


def _is_unchanged(chosen: Ints, count: int) -> bool:
    return np.array_equal(chosen, np.arange(count))


def _takes_source(module: nn.Module) -> bool:
    return "key_value_states" in inspect.signature(type(module).forward).parameters


class DecoderChoice(NamedTuple):
    decoder: type[Decoder]
    can_pad: bool  # whether prompts of different lengths may share a batch


@verified_once
def decoder_for(model: nn.Module) -> DecoderChoice:
    """Returns the fastest decoder that gives the model's logits."""
    name = type(introspect.transformer_of(model)).__name__
    if not is_on("kv_cache"):
        return DecoderChoice(UncachedDecoder, True)
    fastest, *fallbacks = _cached_decoders(model)
    mismatch = find_model_mismatch(model, partial(check_decoder, model, *fastest))
    if not mismatch:
        return fastest
    if hub_kernels.in_use(model):  # some kernels run only in decoding, so nothing has verified them yet
        with hub_kernels.suspended(model):
            mismatch_without_kernels = find_model_mismatch(model, partial(check_decoder, model, *fastest))
        if not mismatch_without_kernels:
            hub_kernels.give_up(model, f"in generation, {mismatch}")
            return fastest
    for choice in fallbacks:
        if not find_model_mismatch(model, partial(check_decoder, model, *choice)):
            cost = "each beam copies its source" if choice.can_pad else "only prompts of one length share a batch"
            warn_once(f"{name}: {mismatch}, so {cost}.")
            return choice
    warn_once(f"{name}: {mismatch}, so it generates without a cache, which is much slower.")
    return DecoderChoice(UncachedDecoder, True)


def _cached_decoders(model: nn.Module) -> list[DecoderChoice]:
    """Lists the ways to decode with a KV cache that the settings allow, the fastest first."""
    decoders: list[type[Decoder]]
    if not introspect.has_encoder(model):
        decoders = [CausalDecoder]
    elif is_on("shared_source"):
        decoders = [SharedSourceDecoder, Seq2SeqDecoder]
    else:
        decoders = [Seq2SeqDecoder]
    unpadded = [DecoderChoice(decoder, can_pad=False) for decoder in decoders]
    if not is_on("padded_batches"):
        return unpadded
    return [DecoderChoice(decoder, can_pad=True) for decoder in decoders] + unpadded


def _random_tokens(model: nn.Module, length: int) -> Ints:
    """Returns `[3, length]` fixed tokens for a check. It leaves out the lowest ids, which are often special tokens."""
    vocabulary = min(introspect.text_config(model).vocab_size, 1000)
    return np.random.RandomState(0).randint(vocabulary // 4, vocabulary, size=(3, length))


def check_decoder(model: nn.Module, kind: type[Decoder], can_pad: bool, shared: int = 0) -> None:
    """Raises `Mismatch` unless a decoder gives the model's logits, for prompts whose first `shared` tokens agree."""
    tokens = _random_tokens(model, 40)
    lengths = (40, 24, 33) if introspect.has_encoder(model) else (9, 3, 6)
    tokens[:, :shared] = tokens[0, :shared]
    if not can_pad:
        lengths = (lengths[0],) * 3
    prompts = [Source.of(each[:length]) for each, length in zip(tokens, lengths, strict=True)]
    # In the first step, each of the three prompts branches into two beams. In the second, prompt 0 leaves, the beams
    # of prompt 1 change places, and one beam of prompt 2 replaces the other.
    first = tokens[0, -6:]
    second = tokens[1, -4:]
    parents = [3, 2, 4, 4]
    dtype = score_dtype(next(model.parameters()).dtype)

    def decode(prompts: list[Source], pad_token: int = 0) -> Tensor:
        decoder = kind(model, prompts, _CHECK_MAX_TOKENS)
        decoder.pad_token = pad_token
        decoder.start()
        decoder.advance(np.arange(3), np.arange(3).repeat(2), first)
        return decoder.advance(np.array([1, 2]), np.array(parents), second).to(dtype).log_softmax(-1)

    actual = decode(prompts)
    sequences = [(prompts[parent // 2], [first[parent], token]) for parent, token in zip(parents, second, strict=True)]
    logits = torch.stack([plain_logits(model, *sequence) for sequence in sequences]).to(actual)
    message = "its KV cache changes its results in a batch"
    assert_same_logprobs(model, actual, logits.log_softmax(-1), logits.abs().amax(), message)
    if shared:  # only a prefix tree shares tokens, and its own check has looked for leaks between prompts
        return

    for changed in (1, 2):
        others = list(prompts)
        others[changed] = Source.of(prompts[changed].tokens // 2)
        change = decode(others) - actual
        is_changed = torch.as_tensor(np.array(parents) // 2 == changed, device=actual.device)
        assert_unaffected(model, change[~is_changed], change[is_changed], "the sequences of a batch affect each other")
    if can_pad:
        with_other_padding = decode(prompts, pad_token=int(first[0]))
        assert_unaffected(model, with_other_padding - actual, change[is_changed], "it attends to padding")


def check_drafts(model: nn.Module, kind: type[DraftDecoder]) -> None:
    """Raises `Mismatch` unless chains of unequal lengths, some of them cut back, give the model's logits."""
    tokens = _random_tokens(model, 20).tolist()
    prompts = [Source.of(each[:length]) for each, length in zip(tokens, (9, 3, 6), strict=True)]
    decoder = kind(model, prompts, _CHECK_MAX_TOKENS)
    decoder.start()
    decoder.verify(np.arange(3), np.zeros(3, dtype=int), [tokens[0][10:11], tokens[1][10:15], tokens[2][10:13]])
    # Prompt 0 leaves. Prompt 1 accepts three of its four guesses, and prompt 2 accepts neither of its two.
    actual = decoder.verify(np.array([1, 2]), np.array([3, 0]), [tokens[1][15:16], tokens[2][15:17]])
    sequences = [
        (prompts[1], tokens[1][10:14] + tokens[1][15:16]),
        (prompts[2], tokens[2][10:11] + tokens[2][15:16]),
        (prompts[2], tokens[2][10:11] + tokens[2][15:17]),
    ]
    logits = torch.stack([plain_logits(model, *sequence) for sequence in sequences])
    dtype = score_dtype(logits.dtype)
    expected = logits.to(dtype).log_softmax(-1)
    message = "its results change when it takes several tokens at once"
    assert_same_logprobs(model, actual.to(dtype).log_softmax(-1), expected, logits.abs().amax(), message)
