"""Estimates a run's size and memory without loading the model's weights, and finds settings that would fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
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
_REMEDY_LORA_RANK = 16
_SHORTEST_LIMIT = 256  # no shorter length limit is suggested
_MAX_GPUS = 64


@dataclass(frozen=True)
class Remedy:
    """Changes to the settings with which a run would fit."""

    settings: dict[str, Any]
    memory: MemoryPlan


@dataclass(frozen=True)
class RunPlan:
    steps: int
    tokens: int  # in the examples of all steps
    computed_tokens: int  # after sharing prefixes, and with padding
    trainable_parameters: int
    parameters: int
    layout: str
    memory: MemoryPlan
    remedies: list[Remedy]


class Planner:
    """Makes a `RunPlan`. `config` must already include `new_tokens`, and `settings.precision` must not be `auto`."""

    def __init__(
        self,
        name: str,
        config: Any,
        new_tokens: list[int],
        data: TrainData,
        settings: TrainSettings,
        hardware: Hardware,
    ) -> None:
        self.name = name
        self.config = config
        self.new_tokens = new_tokens
        self.data = data
        self.settings = settings
        self.hardware = hardware
        self.largest_steps = data.steps.largest(data.total_steps)

    def plan(self) -> RunPlan:
        estimate = self._estimate({})
        if bits_per_weight(self.config, self.settings.quantize) and not has_adapter(estimate.model):
            raise SteelyardError(QUANTISED_NEEDS_LORA)
        shared_prefix = 0 if self.hardware.is_gpu else self.data.shared_prefix
        memory = estimate.choose(shared_prefix)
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
        """Counts a run's tokens before and after prefixes are shared. A long run is estimated from its first steps."""
        total_steps = self.data.total_steps
        given = 0
        computed = 0
        for number in range(1, min(total_steps, _SAMPLED_STEPS) + 1):
            examples = self.data.steps.step(number).examples
            for example in examples:
                given += len(example.tokens)
                if example.source:
                    given += len(example.source.tokens)
            step = StepLoss(estimate.model, examples, self.settings, estimate.paths)
            for micro_batches in ranks_micro_batches(step, max_tokens, self.hardware.ranks):
                computed += sum(map(num_tokens, micro_batches))
        if total_steps <= _SAMPLED_STEPS:
            return given, computed
        per_step = self.data.steps.tokens_per_epoch / self.data.steps_per_epoch
        total = per_step * total_steps
        return round(total), round(total * computed / given)

    def _remedies(self, estimate: MemoryEstimate) -> Iterator[Remedy]:
        """Yields changes that would make the run fit, starting with those that affect the result least."""
        smallest = estimate.smallest()
        if smallest.fits:  # only the user's settings keep the run from using this plan
            chosen = {name: getattr(smallest, name) for name in ("micro_batch_tokens", "activation_checkpointing")}
            changed = {name: value for name, value in chosen.items() if getattr(self.settings, name) != value}
            yield Remedy(changed, smallest)
            return

        is_quantised = bits_per_weight(self.config, self.settings.quantize) is not None
        candidates = self._lighter_settings(estimate.model, is_quantised=is_quantised)
        found: list[Remedy] = []
        for changes in candidates:
            remedy = self._try(changes)
            if remedy:
                found.append(remedy)
                if "lora" in remedy.settings:
                    break  # if an adapter is enough, there is no need to quantise as well
        yield from found

        shorter = self._shorter_examples({})
        if not shorter and not found and candidates:  # it may fit together with the change that saves most
            shorter = self._shorter_examples(candidates[-1])
        if shorter:
            yield shorter

        can_shard = self.hardware.is_gpu and not is_quantised and self.settings.optimizer != "adamw_8bit"
        if can_shard and (sharded := self._more_gpus()):
            yield sharded

    def _lighter_settings(self, model: Any, *, is_quantised: bool) -> list[dict[str, Any]]:
        """Lists the changes that shrink the weights or the optimizer's state, from the mildest to the strongest."""
        candidates: list[dict[str, Any]] = []
        lora: dict[str, Any] = {}
        if not has_adapter(model):
            if self.settings.optimizer != "adamw_8bit" and not self.hardware.sharded:
                candidates.append({"optimizer": "adamw_8bit"})
            lora = {"lora": _REMEDY_LORA_RANK}
            candidates.append(lora)
        if not is_quantised and not self.hardware.sharded and not getattr(self.config, "quantization_config", None):
            candidates.append(lora | {"quantize": "4bit"})
        return candidates

    def _shorter_examples(self, changes: dict[str, Any]) -> Remedy | None:
        """Finds the largest power of two that makes the run fit when it is the length limit."""
        longest = max(chain.from_iterable(self.largest_steps), key=_limited_length)
        name = "max_source_length" if longest.source else "max_length"
        limit = _power_of_two_below(_limited_length(longest))
        while limit >= _SHORTEST_LIMIT:
            if remedy := self._try(changes | {name: limit}, [[_cut(longest, limit)]]):
                return remedy
            limit //= 2
        return None

    def _more_gpus(self) -> Remedy | None:
        """Finds the smallest power of two of GPUs on which the run fits under FSDP."""
        count = 2
        while count <= _MAX_GPUS:
            if count >= self.hardware.ranks and (remedy := self._try({"parallel": "fsdp", "gpus": count})):
                return remedy
            count *= 2
        return None

    def _try(self, changes: dict[str, Any], steps: list[list[ExampleArrays]] | None = None) -> Remedy | None:
        estimate = self._estimate(changes, steps)
        if estimate.held > estimate.hardware.usable:
            return None
        smallest = estimate.smallest()
        if not smallest.fits:
            return None
        # `train` does not adjust these two if the user has set them, and never turns checkpointing on for a CPU.
        needed = {}
        if (self.settings.micro_batch_tokens or 0) > smallest.largest_micro_batch:
            needed["micro_batch_tokens"] = smallest.micro_batch_tokens
        is_allowed = estimate.may_checkpoint or self.settings.activation_checkpointing
        if smallest.activation_checkpointing and not is_allowed:
            needed["activation_checkpointing"] = True
        return Remedy(changes | needed, smallest)

    def _estimate(self, changes: dict[str, Any], steps: list[list[ExampleArrays]] | None = None) -> MemoryEstimate:
        changes = dict(changes)
        hardware = self.hardware
        if ranks := changes.pop("gpus", None):
            hardware = replace(hardware, ranks=ranks, shards=ranks)
        settings = self.settings.model_copy(update=changes)
        model = skeleton(self.name, self.config, self.new_tokens, settings)
        return MemoryEstimate(model, steps or self.largest_steps, settings, hardware)


def _power_of_two_below(number: int) -> int:
    return 2 ** ((number - 1).bit_length() - 1)


def _limited_length(example: ExampleArrays) -> int:
    """Returns the length that a suggested limit applies to. For an encoder-decoder, that is the source's."""
    return len((example.source or example).tokens)


def _cut(example: ExampleArrays, limit: int) -> ExampleArrays:
    """Truncates an example, or its source if it has one, to `limit` tokens. Every target gets a weight."""
    if example.source:
        tokens = example.tokens.tolist()
        source = example.source.tokens[:limit].tolist()
    else:
        tokens = example.tokens[:limit].tolist()
        source = None
    first_weight = 1.0 if source else 0.0  # without a source, nothing predicts the first token
    weights = [first_weight] + [1.0] * (len(tokens) - 1)
    return as_arrays(Example(tokens, weights, source))._replace(group=0, answer=0)
