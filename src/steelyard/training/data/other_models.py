"""Runs a reference model or a teacher. Each scores the data once, and is then removed from memory."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np

from steelyard.data.store.columns import flat
from steelyard.data.store.table import Examples, batches_of
from steelyard.data.tokens.limits import is_seq2seq, vocabulary_size
from steelyard.distributed.process_group import Ranks
from steelyard.errors import SteelyardError
from steelyard.evals.runner import Runner, evaluation_mode
from steelyard.logging import without_warnings
from steelyard.model import introspect, patches
from steelyard.runs.saved_models import SavedModel
from steelyard.settings.evaluation import ComputeSettings
from steelyard.settings.model import ModelSettings

Result = TypeVar("Result")
_SAME_TOKENIZER = "Choose one with the same tokenizer."


def run_model(
    model: Any, work: Callable[[Runner], Result], settings: ComputeSettings, ranks: Ranks, bar: str = ""
) -> Result:
    """Calls `work` with a runner for `model`, and leaves the model as it was. `bar` names the progress bar, if any."""
    settings = settings.model_copy(update={"progress": settings.progress and bool(bar)})
    with evaluation_mode(model), patches.without_accelerate_autocast(model):
        return work(Runner(model, None, bar, settings, ranks=ranks))


class OtherModel:
    """A reference model or a teacher. If it is given by name, its weights are loaded on first use.

    Args:
        setting: The name of the setting that gives this model. Its error messages start with that name.
        given: A model, or the name of one.
        config: The config of the model that is trained or evaluated.
        tokenizer: The tokenizer of the model that is trained or evaluated.
    """

    def __init__(self, setting: str, given: Any, config: Any, tokenizer: Any, loading: ModelSettings) -> None:
        self._setting = setting
        self._given = given
        self._config = config
        self._tokenizer = tokenizer
        self._loading = loading
        self._loaded: Any = None

    def check(self, examples: Examples, *, whole_vocabulary: bool) -> None:
        """Checks that both models give the examples' tokens the same meaning. It loads no weights.

        With `whole_vocabulary`, it also checks every token that is not an added token.
        """
        with self._named_errors():
            config, tokenizer = self._config_and_tokenizer()
            if is_seq2seq(config) != is_seq2seq(self._config):
                raise SteelyardError("only one of it and the model is an encoder-decoder. Choose one of the same kind.")
            tokens = _tokens_in(examples)
            if whole_vocabulary:
                tokens |= set(range(len(self._tokenizer))) - self._tokenizer.added_tokens_decoder.keys()
            if tokenizer is not None:
                _check_same_tokens(tokens, self._tokenizer, tokenizer)
            size = vocabulary_size(tokenizer, config)
            if max(tokens) >= size:
                raise SteelyardError(f"it has only {size:,} tokens, and the model has more. {_SAME_TOKENIZER}")

    def run(self, work: Callable[[Runner], Result], settings: ComputeSettings, ranks: Ranks) -> Result:
        if settings.precision == "fp32":  # this model runs in whatever dtype it has
            settings = settings.model_copy(update={"precision": "auto"})
        with self._named_errors():
            model = self._given
            if isinstance(model, str):
                if self._loaded is None:
                    self._loaded = SavedModel(model).weights(self._loading, to_evaluate=True)
                model = self._loaded
            return run_model(model, work, settings, ranks, self._setting.removesuffix("_model"))

    def release(self) -> None:
        if self._loaded is not None:
            self._loaded = None
            gc.collect()  # a model has reference cycles, and the optimizer needs its memory

    def _config_and_tokenizer(self) -> tuple[Any, Any]:
        """For a model that is given as an object, the tokenizer is the one where it was loaded from, or None."""
        if isinstance(self._given, str):
            return SavedModel(self._given).config_and_tokenizer(self._loading)
        config = introspect.data_config(self._given)
        if config.name_or_path not in ("", self._config.name_or_path):
            with suppress(SteelyardError), without_warnings():
                tokenizer = SavedModel(config.name_or_path).config_and_tokenizer(self._loading)[1]
                # Tokens may have been added to both models since they were loaded.
                tokenizer.add_tokens(list(self._tokenizer.added_tokens_decoder.values()))
                return config, tokenizer
        return config, None

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except SteelyardError as error:
            message = str(error).removeprefix("model: ").replace("Pass model= to sy.encode", "Lower max_length")
            raise SteelyardError(f"{self._setting}: {message}") from error.__cause__


def _tokens_in(examples: Examples) -> set[int]:
    used: set[int] = set()
    for batch in batches_of(examples):
        for name in ("tokens", "source"):
            used.update(np.unique(flat(batch[name])[0]).tolist())
    return used


def _check_same_tokens(tokens: set[int], tokenizer: Any, other: Any) -> None:
    ours = {number: text for text, number in tokenizer.get_vocab().items()}
    theirs = {number: text for text, number in other.get_vocab().items()}
    for token in sorted(tokens):
        if ours.get(token) != theirs.get(token):
            raise SteelyardError(
                f"its token {token} is {theirs.get(token)!r}, and the model's is {ours.get(token)!r}. {_SAME_TOKENIZER}"
            )
