"""Plans a run from its settings and data, without the model's weights: its size, its memory, and what would fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from steelyard.errors import SteelyardError
from steelyard.example import Example, ExampleArrays, as_arrays
from steelyard.losses.step import StepLoss
from steelyard.model import introspect
from steelyard.model.loading.lora import has_adapter
from steelyard.model.loading.quantisation import QUANTISED_NEEDS_LORA, bits_per_weight
from steelyard.model.loading.skeleton import skeleton
from steelyard.settings.training import TrainSettings
from steelyard.training.data.train_data import TrainData
from steelyard.training.memory_estimate import Hardware, MemoryEstimate, MemoryPlan, num_tokens, ranks_micro_batches

_SAMPLED_STEPS = 200
_REMEDY_RANK, _SHORTEST_LIMIT, _MAX_GPUS = 16, 256, 64


@dataclass(frozen=True)
class Remedy:
    """Changes to the settings with which a run would fit."""

    settings: dict[str, Any]
    memory: MemoryPlan


@dataclass(frozen=True)
class RunPlan:
    steps: int
    tokens: int  # of all steps' examples
    computed_tokens: int  # after sharing prefixes, and with padding
    trainable_parameters: int
    parameters: int
    layout: str
    memory: MemoryPlan
    remedies: list[Remedy]


class Planner:
    """Makes a `RunPlan`. `config` must count the `new_tokens`, and `settings.precision` must be resolved."""

    def __init__(
        self,
        name: str,
        config: Any,
        new_tokens: list[int],
        data: TrainData,
        settings: TrainSettings,
        hardware: Hardware,
    ) -> None:
        self.name, self.config, self.new_tokens = name, config, new_tokens
        self.data, self.settings, self.hardware = data, settings, hardware
        self.largest_steps = data.steps.largest(data.total_steps)

    def plan(self) -> RunPlan:
        estimate = self._estimate({})
        if bits_per_weight(self.config, self.settings.quantize) and not has_adapter(estimate.model):
            raise SteelyardError(QUANTISED_NEEDS_LORA)
        memory = estimate.choose(0 if self.hardware.is_gpu else self.data.shared_prefix)
        tokens, computed_tokens = self._count_tokens(estimate, memory.micro_batch_tokens)
        return RunPlan(
            steps=self.data.total_steps,
            tokens=tokens,
            computed_tokens=computed_tokens,
            trainable_parameters=estimate.num_trained,
            parameters=introspect.transformer_of(estimate.model).num_parameters(),
            layout=estimate.paths.packing.layout,
            memory=memory,
            remedies=[] if memory.fits else list(self._remedies(estimate)),
        )

    def _count_tokens(self, estimate: MemoryEstimate, max_tokens: int) -> tuple[int, int]:
        """Counts a run's tokens before and after sharing. A long run's are scaled up from its first steps."""
        total_steps, given, computed = self.data.total_steps, 0, 0
        for number in range(1, min(total_steps, _SAMPLED_STEPS) + 1):
            examples = self.data.steps.step(number).examples
            given += sum(len(each.tokens) + (len(each.source.tokens) if each.source else 0) for each in examples)
            step = StepLoss(estimate.model, examples, self.settings, estimate.paths)
            shares = ranks_micro_batches(step, max_tokens, self.hardware.ranks)
            computed += sum(num_tokens(micro_batch) for share in shares for micro_batch in share)
        if total_steps <= _SAMPLED_STEPS:
            return given, computed
        per_step = self.data.steps.tokens_per_epoch / self.data.steps_per_epoch
        total = per_step * total_steps
        return round(total), round(total * computed / given)

    def _remedies(self, estimate: MemoryEstimate) -> Iterator[Remedy]:
        """Yields the ways to fit, first those that change the result least."""
        settings, model = self.settings, estimate.model
        if (smallest := estimate.smallest()).fits:  # the settings forbid it
            chosen = {name: getattr(smallest, name) for name in ("micro_batch_tokens", "activation_checkpointing")}
            yield Remedy({name: value for name, value in chosen.items() if getattr(settings, name) != value}, smallest)
            return
        is_quantised = bits_per_weight(self.config, settings.quantize) is not None
        lora = {} if has_adapter(model) else {"lora": _REMEDY_RANK}
        candidates: list[dict[str, Any]] = [lora] if lora else []
        if lora and settings.optimizer != "adamw_8bit" and not self.hardware.sharded:
            candidates.insert(0, {"optimizer": "adamw_8bit"})
        if not is_quantised and not self.hardware.sharded and not getattr(self.config, "quantization_config", None):
            candidates.append(lora | {"quantize": "4bit"})
        found: list[Remedy] = []
        for changes in candidates:
            # Quantising is no remedy where an adapter alone is one.
            if not any("lora" in remedy.settings for remedy in found) and (remedy := self._try(changes)):
                found.append(remedy)
        yield from found
        shorter = self._shorter_rows({})
        if not shorter and not found and candidates:  # shorter rows may be enough together with the strongest change
            shorter = self._shorter_rows(candidates[-1])
        if shorter:
            yield shorter
        if self.hardware.is_gpu and not is_quantised and settings.optimizer != "adamw_8bit":
            counts = (2**power for power in range(1, _MAX_GPUS.bit_length()) if 2**power >= self.hardware.ranks)
            fitting = (self._try({"parallel": "fsdp", "gpus": count}) for count in counts)
            if sharded := next(filter(None, fitting), None):
                yield sharded

    def _shorter_rows(self, changes: dict[str, Any]) -> Remedy | None:
        longest = max((example for step in self.largest_steps for example in step), key=_limited_length)
        name = "max_source_length" if longest.source else "max_length"
        limit = _limited_length(longest)
        while (limit := 2 ** ((limit - 1).bit_length() - 1)) >= _SHORTEST_LIMIT:  # the next lower power of two
            if remedy := self._try(changes | {name: limit}, [[_cut(longest, limit)]]):
                return remedy
        return None

    def _try(self, changes: dict[str, Any], steps: list[list[ExampleArrays]] | None = None) -> Remedy | None:
        estimate = self._estimate(changes, steps)
        if estimate.held > estimate.hardware.usable or not (smallest := estimate.smallest()).fits:
            return None
        # What the user has fixed, or a CPU does not choose by itself, may have to change too.
        needed = {}
        if (self.settings.micro_batch_tokens or 0) > smallest.largest_micro_batch:
            needed["micro_batch_tokens"] = smallest.micro_batch_tokens
        is_allowed = estimate.may_checkpoint or self.settings.activation_checkpointing
        if smallest.activation_checkpointing and not is_allowed:
            needed["activation_checkpointing"] = True
        return Remedy(changes | needed, smallest)

    def _estimate(self, changes: dict[str, Any], steps: list[list[ExampleArrays]] | None = None) -> MemoryEstimate:
        changes, hardware = dict(changes), self.hardware
        if ranks := changes.pop("gpus", None):
            hardware = replace(hardware, ranks=ranks, shards=ranks)
        settings = self.settings.model_copy(update=changes)
        model = skeleton(self.name, self.config, self.new_tokens, settings)
        return MemoryEstimate(model, steps or self.largest_steps, settings, hardware)


def _limited_length(example: ExampleArrays) -> int:
    return len((example.source or example).tokens)


def _cut(example: ExampleArrays, limit: int) -> ExampleArrays:
    """Returns a row of `limit` tokens, or with a source of that many, whose every target has weight."""
    tokens = example.tokens.tolist() if example.source else example.tokens[:limit].tolist()
    source = example.source.tokens[:limit].tolist() if example.source else None
    weights = [1.0 if source else 0.0] + [1.0] * (len(tokens) - 1)  # without a source, nothing predicts the first token
    return as_arrays(Example(tokens, weights, source))._replace(group=0, answer=0)
