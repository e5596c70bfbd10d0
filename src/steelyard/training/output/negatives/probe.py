"""Measures the model before step 1 and after the last step, and keeps the first measurement for a resumed run."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from steelyard.data.store.table import Examples
from steelyard.distributed import fsdp
from steelyard.distributed.process_group import ALONE, Ranks
from steelyard.logging import warn, warning_on_failure
from steelyard.losses.selection import trains_questions
from steelyard.report.verdict import judge
from steelyard.runs.records import GeneratedText, NegativesEffect
from steelyard.runs.run_dir import FIRST_SCORES, RunDir
from steelyard.settings.training import TrainSettings
from steelyard.training.output.negatives.gains import gains_at
from steelyard.training.output.negatives.harm import harm_warning
from steelyard.training.output.negatives.measuring import Measurer
from steelyard.training.output.negatives.sample import Sample, pick_sample
from steelyard.training.output.negatives.texts import Texts

_FILE = "negatives.json"
_STORED_DTYPE = "<f4"


class _Before(BaseModel, ser_json_inf_nan="constants"):
    """The first measurement. A run without a folder has no report, and so has only `logprobs`."""

    sample: Sample
    logprobs: list[float]  # of the positive tokens
    probabilities: str = ""  # [positions, vocabulary], in base64; all are kept because any token may gain
    outputs: dict[int, str] = {}  # by the index of the prompt


class NegativesProbe:
    """Finds out what the negative weights did. Every rank calls every method.

    Normally the main rank measures alone, and a failure gives only a warning. A sharded model needs all ranks, so a
    failure then ends the run, because the other ranks are waiting inside a collective operation.
    """

    def __init__(
        self, model: Any, tokenizer: Any, settings: TrainSettings, ranks: Ranks, run_dir: RunDir | None
    ) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._ranks = ranks
        self._run_dir = run_dir
        self._is_sharded = fsdp.is_sharded(model)
        self._takes_part = ranks.is_main or self._is_sharded
        self._measurer = Measurer(model, tokenizer, settings, ranks if self._is_sharded else ALONE)
        self._before: _Before | None = None

    def measure_before(self, sets: Mapping[str, Examples]) -> None:
        """Call it before step 1 changes the model, but after step 0 is logged, since that replaces `FIRST_SCORES`."""
        # A question's wrong choices have negative weights only to tell them from the right one.
        if self._takes_part and not trains_questions(self._settings):
            with self._guarded():
                self._measure_before(sets)
        if self._before and self._run_dir and self._ranks.is_main:
            with warning_on_failure("keep the measurement of the negatives for a resumed run"):
                self._run_dir.manifest.write(_path_in(self._run_dir), self._before.model_dump_json())
        self._ranks.barrier()

    def measure_after(self, history: Sequence[Mapping[str, Any]]) -> NegativesEffect | None:
        """Warns if the positive rows have lost probability, and returns what the report shows."""
        effect = None
        before = None
        if self._takes_part:
            before = self._before or self._stored()
        if before:
            effect = NegativesEffect(step=history[-1]["step"] if history else 0)
            with self._guarded():
                self._judge_harm(before, history, effect)
                if before.probabilities:
                    self._compare(before, effect)
        self._ranks.barrier()
        return effect

    def _measure_before(self, sets: Mapping[str, Examples]) -> None:
        # Only the main rank's sets count, so that all run the same passes even if their data differs.
        sample = self._measurer.ranks.broadcast(pick_sample(sets, self._tokenizer))
        if sample is None:
            return
        # Each part is stored as soon as it is measured, because the next one may fail.
        self._before = _Before(sample=sample, logprobs=self._first_logprobs(sample))
        if self._run_dir:
            probabilities = self._measurer.probabilities(sample.positions)
            self._before.probabilities = b64encode(probabilities.astype(_STORED_DTYPE).tobytes()).decode()
            if self._are_finite(probabilities):
                self._before.outputs = self._outputs(sample)

    def _first_logprobs(self, sample: Sample) -> list[float]:
        # Without `reference_model`, the reference pass has just scored these tokens with this very model.
        if self._settings.reference_model is None and all(each.reference_logprobs for each in sample.positives):
            return [value for each in sample.positives for value in each.reference_logprobs]
        return self._measurer.logprobs(sample.positives).tolist()

    def _judge_harm(self, before: _Before, history: Sequence[Mapping[str, Any]], effect: NegativesEffect) -> None:
        old = np.array(before.logprobs)
        new = self._measurer.logprobs(before.sample.positives)
        has_diverged = judge(history).divergence is not None
        texts = Texts(self._tokenizer)
        effect.warning = harm_warning(before.sample, old, new, self._settings, texts, has_diverged=has_diverged)
        if effect.warning and self._ranks.is_main:
            warn(effect.warning)

    def _compare(self, before: _Before, effect: NegativesEffect) -> None:
        sample = before.sample
        new = self._measurer.probabilities(sample.positions)
        old = np.frombuffer(b64decode(before.probabilities), _STORED_DTYPE).reshape(new.shape)
        if not self._are_finite(old + new):  # the run reports weights that are not finite by itself
            return
        texts = Texts(self._tokenizer)
        effect.gains = gains_at(sample.positions, old, new, texts)
        outputs = self._outputs(sample) if before.outputs else {}
        effect.generated = [
            GeneratedText(prompt=texts.context(prompt), before=before.outputs[index], after=outputs[index])
            for index, prompt in enumerate(sample.prompts)
            if index in before.outputs and index in outputs
        ]

    def _outputs(self, sample: Sample) -> dict[int, str]:
        texts = Texts(self._tokenizer)
        outputs = self._measurer.generate(sample.prompts)
        return {index: texts.output(outputs[index]) for index in sorted(outputs)}

    def _are_finite(self, values: Any) -> bool:
        return not self._measurer.ranks.any(not np.isfinite(values).all())

    def _stored(self) -> _Before | None:
        """Reads the first measurement of a resumed run. A run without negatives, or of an earlier release, has none."""
        before = None
        if self._run_dir and self._ranks.is_main:
            path = _path_in(self._run_dir)
            if path.is_file():
                with warning_on_failure(f"read {path}", " The report will not show what the negatives did."):
                    before = _Before.model_validate_json(path.read_bytes())
        return self._measurer.ranks.broadcast(before)

    def _guarded(self) -> AbstractContextManager[None]:
        return nullcontext() if self._is_sharded else warning_on_failure("measure what the negatives did")


def _path_in(run_dir: RunDir) -> Path:
    return run_dir.path / FIRST_SCORES / _FILE
