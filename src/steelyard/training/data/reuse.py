"""Keeps tokenised data in memory, so that a sweep's later trials can reuse it if they would get the same tokens."""

from collections.abc import Callable
from typing import Any, TypeVar

from steelyard.logging import CachedResult
from steelyard.settings.training import LoopSettings, TrackingSettings, TrainSettings

Result = TypeVar("Result")
_NO_EFFECT_ON_TOKENS = {
    *LoopSettings.model_fields,
    *TrackingSettings.model_fields,
    *("lora", "lora_alpha", "lora_dropout", "lora_targets", "dora", "quantize", "precision", "fast_paths"),
    *("batch_size", "shuffle", "shares", "micro_batch_tokens", "eval_micro_batch_tokens", "keep_best", "patience"),
    *("beta", "sft_weight", "negative_strength", "divide_by"),
}


class ReusedData:
    """A cache of encoded sets. All runs that share it must have the same model name, data and evaluation sets."""

    def __init__(self) -> None:
        self._results: dict[tuple[str, str], CachedResult[Any]] = {}

    def get(self, part: str, settings: TrainSettings, encode: Callable[[], Result], *, needs_seed: bool) -> Result:
        """Calls `encode`, unless it was already called for this part of the data with equivalent settings."""
        ignored = _NO_EFFECT_ON_TOKENS if needs_seed else _NO_EFFECT_ON_TOKENS | {"seed"}
        key = part, settings.model_dump_json(exclude=ignored)
        if key not in self._results:
            self._results[key] = CachedResult(encode)
        result: Result = self._results[key].get()
        return result
