"""Chooses the layers and the routed experts that a LoRA adapter covers, and names them for PEFT."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from steelyard.errors import SteelyardError, did_you_mean
from steelyard.logging import warn_once
from steelyard.model import introspect

_QKV = ("qkv_proj", "c_attn", "query_key_value")
_GATE_UP = ("gate_up_proj", "input_linear", "input_linear.weight")
# Most recipes use Llama's layer names. These are the same layers in other families.
# A fused layer is selected by the name of any of its parts.
_OTHER_NAMES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), _QKV),
    "o_proj": ("self_attn.out_proj", "attn.c_proj"),
    "gate_proj": (*_GATE_UP, "w1"),
    "up_proj": (*_GATE_UP, "w3", "c_fc"),
    "down_proj": ("output_linear", "output_linear.weight", "w2", "mlp.c_proj"),
}
_FUSED_INTO = {"w1": "gate_up_proj", "w3": "gate_up_proj", "w2": "down_proj"}  # Mixtral's names for its experts
_ROUTER = re.compile(r"(^|\.)(router|gate|shared_expert_gate)(\.|$)")
_REGEX_CHARACTER = re.compile(r"[*+?|()\[\]{}^$\\]")
# In a mixture of experts, PEFT takes these names by themselves for old names of the experts or the router.
_AMBIGUOUS_NAMES = ("gate_proj", "up_proj", "down_proj", "gate", *_FUSED_INTO)


def choose_targets(model: nn.Module, names: Sequence[str] | None, dropout: float) -> list[str]:
    """Returns the paths of the layers and parameters that `names` select. Each is a name or a regular expression.

    The default is the language model's linear layers and routed experts, without the LM head and the routers.
    """
    layers = _Layers(model)
    chosen: set[str] = set()
    skipped = []
    for name in names or ["all-linear"]:
        if matches := layers.matching(name):
            chosen |= matches
        elif name in _OTHER_NAMES or layers.is_in_a_tower(name):
            skipped.append(name)
        else:
            raise layers.unknown(name)
    if not chosen:
        raise layers.unknown(skipped[0])
    if skipped:
        warn_once(f"lora_targets: the language model has no layer {', '.join(skipped)}, so that is not adapted.")
    chosen_modules = chosen & layers.modules.keys()
    if dropout and chosen_modules and chosen_modules != chosen:
        warn_once(
            "The routed experts get no adapter, since PEFT has no dropout for them. To adapt them, unset lora_dropout."
        )
        chosen = chosen_modules
    return sorted(chosen)


def check_dora_targets(model: nn.Module, chosen: Collection[str]) -> None:
    """Refuses the targets that are parameters and not layers, for which PEFT has no DoRA."""
    layers = _Layers(model)
    if parameters := sorted(set(chosen) - layers.modules.keys()):
        default = layers.matching("all-linear") & layers.linear
        usable = [name for name in _last_names(default) if layers.matching(name) <= default]
        raise SteelyardError(
            f"dora: PEFT has no DoRA for routed experts and routers, such as {parameters[0]}. Turn dora off, or set "
            f"lora_targets to {','.join(usable)}."
        )


def adapted_targets(model: nn.Module) -> list[str]:
    """Returns the paths of the layers and parameters that have LoRA weights."""
    paths = []
    for path, module in introspect.transformer_of(model).named_modules():
        if hasattr(module, "lora_A"):
            parameter = vars(module).get("parameter_name")
            paths.append(path.replace(".base_layer", "") + (f".{parameter}" if parameter else ""))
    return sorted(paths)


def short_names(model: nn.Module, targets: Collection[str]) -> list[str]:
    """Returns a value of `lora_targets` that selects `targets`: their last names, if those select nothing else."""
    layers = _Layers(model)
    names = _last_names(targets)
    selected = {path for name in names for path in layers.matching(name)}
    return names if selected == set(targets) else sorted(targets)


def peft_targets(model: nn.Module, targets: Collection[str]) -> dict[str, Any]:
    """Returns the arguments of a `LoraConfig` that adapts exactly `targets`."""
    layers = _Layers(model)
    chosen = set(targets)

    def shortest_suffix(path: str, among: Collection[str]) -> str:
        """Returns the shortest ending of `path` that selects only chosen paths."""
        parts = path.split(".")
        is_ambiguous = layers.experts and parts[-1] in _AMBIGUOUS_NAMES
        min_parts = 2 if is_ambiguous else 1
        for count in range(min_parts, len(parts)):
            suffix = ".".join(parts[-count:])
            if _ending_in(among, suffix) <= chosen:
                return suffix
        return path

    def covering_suffixes(paths: set[str], among: Collection[str]) -> list[str]:
        found: list[str] = []
        while paths:
            found.append(shortest_suffix(min(paths), among))
            paths -= _ending_in(paths, found[-1])
        return sorted(found)

    return {
        "target_modules": covering_suffixes(chosen & layers.modules.keys(), layers.modules),
        "target_parameters": covering_suffixes(chosen - layers.modules.keys(), layers.parameters) or None,
        "exclude_modules": towers_pattern(model),
    }


def towers_pattern(model: nn.Module) -> str | None:
    """Returns the `exclude_modules` that keeps PEFT out of the vision and audio towers, which reuse layer names."""
    towers = introspect.towers_of(model)
    if not towers:
        return None
    any_tower = "|".join(map(re.escape, towers))
    return rf"({any_tower})(\..*)?"


class _Layers:
    """The modules and parameters of a language model, by the paths that they have without an adapter."""

    def __init__(self, model: nn.Module) -> None:
        transformer = introspect.transformer_of(model)
        towers = introspect.towers_of(model)
        named = transformer.named_modules()
        modules = {path.replace(".base_layer", ""): module for path, module in named if ".lora_" not in path}
        self.in_towers = [path for path in modules if introspect.is_within(path, towers)]
        self.modules = {path: module for path, module in modules.items() if not introspect.is_within(path, towers)}
        self.parameters = [name.replace(".base_layer", "") for name, _ in transformer.named_parameters()]
        self.experts = {path for path in introspect.fused_experts_of(model) if not introspect.is_within(path, towers)}
        self.linear = {path for path, module in self.modules.items() if isinstance(module, nn.Linear | Conv1D)}
        self.embeddings = {path for path, module in self.modules.items() if isinstance(module, nn.Embedding)}
        self.head = introspect.lm_head_of(model)

    def matching(self, name: str) -> set[str]:
        """Returns the paths that one entry of `lora_targets` selects."""
        if name == "all-linear":
            return self._default()
        if _REGEX_CHARACTER.search(name):
            return self._matching_regex(name)
        found: set[str] = set()
        for path in _ending_in(self.modules, name):
            found |= self._adaptable(path)
        found |= _ending_in(self.experts, name) | _ending_in(self.experts, _FUSED_INTO.get(name, name))
        if name.endswith(".weight"):
            found |= {path for path in _ending_in(self.parameters, name) if _ROUTER.search(path)}
        for other in _OTHER_NAMES.get(name, ()):
            found |= _ending_in(self.linear | self.experts, other)
        return found

    def is_in_a_tower(self, name: str) -> bool:
        return bool(_ending_in(self.in_towers, name))

    def unknown(self, name: str) -> SteelyardError:
        layers = _last_names(self.linear | self.embeddings | self.experts)
        return SteelyardError(
            f"lora_targets: no layer is named {name!r}.{did_you_mean(name, layers)} The model has: {', '.join(layers)}."
        )

    def _matching_regex(self, regex: str) -> set[str]:
        try:
            pattern = re.compile(rf"(?:.*\.)?(?:{regex})")
        except re.error as error:
            raise SteelyardError(
                f"lora_targets: {regex!r} is not a valid regular expression ({error.msg}). Fix it."
            ) from None
        # A pattern that is written for the text-only class has no language_model in it.
        return {
            path
            for path in self.linear | self.experts
            if pattern.fullmatch(path) or pattern.fullmatch(path.replace(".language_model", ""))
        }

    def _adaptable(self, path: str) -> set[str]:
        """Returns what naming a module adapts: itself, a router's matrix, or the layers and experts inside it."""
        module = self.modules[path]
        if isinstance(module, nn.Linear | Conv1D | nn.Embedding | nn.Conv1d):
            return {path}
        if _ROUTER.search(path):
            inside = {layer for layer in self.linear if introspect.is_within(layer, [path])}
            return inside or {f"{path}.weight"}.intersection(self.parameters)
        return {inner for inner in self._default() if introspect.is_within(inner, [path])}

    def _default(self) -> set[str]:
        has_experts = any("expert" in path for path in self.modules) or self.experts
        head = set(self.head.modules()) if self.head is not None else set()
        chosen = set(self.experts)
        for path in self.linear:
            parent, _, name = path.rpartition(".")
            # Mamba's fused kernel reads out_proj's weight directly, so it would ignore an adapter on that layer.
            is_mamba_output = name == "out_proj" and all(hasattr(self.modules[parent], key) for key in ("A_log", "D"))
            is_router = has_experts and _ROUTER.search(path)
            if not (self.modules[path] in head or is_mamba_output or is_router):
                chosen.add(path)
        return chosen


def _last_names(paths: Collection[str]) -> list[str]:
    return sorted({path.removesuffix(".weight").rpartition(".")[2] for path in paths})


def _ending_in(paths: Collection[str], name: str) -> set[str]:
    return {path for path in paths if path == name or path.endswith(f".{name}")}
