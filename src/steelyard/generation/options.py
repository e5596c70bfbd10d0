"""Resolves the generation settings: the user's, over the model's generation config, over the defaults."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from torch import nn

from steelyard import compat
from steelyard.data.chat.replies import ChatTurn
from steelyard.data.prompts import DEFAULT_NEW_TOKENS
from steelyard.data.tokens.limits import causal_positions, max_seq_length, stack_positions
from steelyard.errors import SteelyardError
from steelyard.generation.processors import Processors
from steelyard.generation.stops import ReplyStops, Stops
from steelyard.generation.turn_syntax import TurnSyntax
from steelyard.logging import about_no_set, temporarily, warn_once
from steelyard.model import introspect
from steelyard.model.loading.preparation import as_token_list
from steelyard.settings.evaluation import EvalSetSettings, GenerateSettings

_DEFAULTS: dict[str, Any] = {
    "max_new_tokens": None,
    "max_length": None,
    "stop_strings": None,
    "sequence_bias": None,
    "bad_words_ids": None,
    "min_p": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "length_penalty": 1.0,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_p": 1.0,
    "typical_p": 1.0,
    "min_new_tokens": 0,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "do_sample": False,
    "early_stopping": False,
    "renormalize_logits": False,
    "num_beams": 1,
    "top_k": 50,
}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
# The settings that Steelyard does not follow, each with the value at which it has no effect.
_UNSUPPORTED = {
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "penalty_alpha": None,
    "top_h": None,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "encoder_no_repeat_ngram_size": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "force_words_ids": None,
    "dola_layers": None,
    "max_time": None,
}
_OLD_DEFAULT_MAX_LENGTH = 20  # many configs have this value only because it was transformers' default
_turns: ContextVar[Sequence[ChatTurn | None]] = ContextVar("turns", default=())


def writing_turns(turns: Sequence[ChatTurn | None]) -> AbstractContextManager[None]:
    """Tells generation inside the block which turn of a chat each prompt asks for. A plain prompt has None."""
    return temporarily(_turns, turns)


class GenerationOptions:
    """The resolved settings and their logits processors. `options[name]` takes transformers' name for one."""

    def __init__(self, model: nn.Module, tokenizer: Any, settings: EvalSetSettings) -> None:
        transformer = introspect.transformer_of(model)
        self.tokenizer = tokenizer
        self.seq2seq = introspect.has_encoder(model)
        config = transformer.generation_config.to_dict() if transformer.generation_config else {}
        config |= compat.legacy_generation_settings(transformer.config)
        given = settings.model_dump(include=set(GenerateSettings.model_fields), exclude_none=True)
        self.samples = settings.samples or 1
        if self.samples > 1:
            given.setdefault("do_sample", True)
        is_greedy = given.get("temperature", config.get("temperature")) == 0
        if is_greedy:
            given = _as_greedy(given, config)
        with about_no_set():
            self._values = _DEFAULTS | _from_config(config, given, self.seq2seq) | given
        self._turns = _turns.get()
        self._syntax = TurnSyntax(tokenizer, settings)
        ends = as_token_list(config.get("eos_token_id")) + as_token_list(tokenizer.eos_token_id)
        self.eos_tokens = list(dict.fromkeys(ends + self._syntax.end_tokens))
        stops = self["stop_strings"] or []
        self._stop_strings: list[str] = [stops] if isinstance(stops, str) else list(stops)
        text_config = introspect.text_config(model)
        positions = stack_positions(text_config, "target") if self.seq2seq else causal_positions(text_config)
        limits = [limit for limit in (positions, max_seq_length(transformer)) if limit]
        self.positions = min(limits, default=math.inf)
        self._check(given, is_greedy=is_greedy)
        self.processors = Processors(self._values, self.eos_tokens)

    def _check(self, given: dict[str, Any], *, is_greedy: bool) -> None:
        """Refuses settings that cannot work together, and warns of those that have no effect."""
        if self.seq2seq and (given.get("max_new_tokens") or 0) > self.positions:
            raise SteelyardError(
                f"max_new_tokens is {given['max_new_tokens']:,}, but the decoder has {self.positions:,} positions. "
                "Lower it."
            )
        if self.samples > 1 and (not self["do_sample"] or self["num_beams"] > 1):
            raise SteelyardError(
                f"samples is {self.samples}, which needs sampling. Leave out do_sample and num_beams, and set "
                "temperature above 0; or set samples to 1."
            )
        if self["do_sample"] and self["num_beams"] > 1:
            raise SteelyardError("do_sample and num_beams exclude each other. Set one of them.")
        unused = [name for name in _SAMPLING if name in given]
        if unused and not self["do_sample"]:
            reason = "At a temperature of 0" if is_greedy else "Without do_sample"
            warn_once(f"{reason}, {' and '.join(unused)} can have no effect.")

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def max_new_tokens(self, prompt_length: int) -> int:
        """Returns the most new tokens after a prompt. An encoder-decoder's prompt is its one start token."""
        default = self["max_length"] - 1 if self["max_length"] else DEFAULT_NEW_TOKENS
        wanted = self["max_new_tokens"] or default
        room = self.positions - prompt_length + 1
        if room <= 0:  # the user has allowed prompts that are longer than the model's positions
            return wanted
        return int(min(wanted, room))

    def stops(self, index: int) -> Stops:
        """Returns the stop strings of the prompt with this index."""
        turn = self._turns[index] if self._turns else None
        strings = self._stop_strings + self._syntax.end_texts
        if turn and strings:
            return ReplyStops(strings, self.tokenizer, turn, self._syntax.leads)
        return Stops(self._stop_strings, self.tokenizer)


def _as_greedy(given: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Replaces a temperature of 0, by which no logit can be divided, with the settings of greedy decoding."""
    greedy = given | {"do_sample": False}
    if "temperature" in given:
        del greedy["temperature"]
        if "num_beams" not in given and (config.get("num_beams") or 1) > 1:
            warn_once("The model's generation config sets num_beams, which is left out at a temperature of 0.")
            greedy["num_beams"] = 1
    elif given.get("do_sample"):
        warn_once("The model's generation config has a temperature of 0, which is greedy. To sample, set temperature.")
    return greedy


def _from_config(config: dict[str, Any], given: dict[str, Any], seq2seq: bool) -> dict[str, Any]:
    """Returns the config's settings that the user has not overridden. Warns of those, and of unsupported ones."""
    found = {name: config[name] for name, default in _DEFAULTS.items() if config.get(name) not in (None, default)}
    overridden = {
        "max_length": "max_new_tokens" in given or found.get("max_length") == _OLD_DEFAULT_MAX_LENGTH,
        "min_length": "min_new_tokens" in given,
        "num_beams": (found | given).get("do_sample"),
        "do_sample": given.get("num_beams", 1) > 1,
    }
    if overridden["num_beams"] and "num_beams" in found and "num_beams" not in given:
        warn_once("The model's generation config sets num_beams, which is left out while sampling.")
    found = {name: value for name, value in found.items() if name not in given and not overridden.get(name)}
    if not (given | found).get("do_sample"):
        found = {name: value for name, value in found.items() if name not in _SAMPLING}
    ignored = [name for name, neutral in _UNSUPPORTED.items() if config.get(name) not in (None, neutral)]
    if not seq2seq and found.pop("max_length", None):  # for a causal model, it would count the prompt's tokens too
        ignored.append("max_length")
    # Steelyard saves its own default cap in a model's config, since transformers' differs, so that needs no warning.
    unusual = {name: value for name, value in found.items() if (name, value) != ("max_new_tokens", DEFAULT_NEW_TOKENS)}
    shown = [f"{name} {value}" for name, value in unusual.items() if not isinstance(value, list | dict)]
    if shown:
        warn_once(f"From the model's generation config: {', '.join(shown)}.")
    if ignored:
        warn_once(f"The model's generation config sets {', '.join(ignored)}, which Steelyard does not follow.")
    return found
