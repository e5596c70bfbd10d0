"""Copies a model without its adapter, and without copying any weight."""

from typing import Any

from torch import nn

from steelyard.model import introspect

_ADAPTER_ATTRIBUTES = ("peft_config", "save_pretrained")  # `lora.link_to_adapter` sets the second


def bare_copy(model: Any) -> Any:
    """Returns the transformers model as it was before PEFT put its layers into it.

    The copy shares the model's memory and config. It can be saved, resized or given another adapter, but not run.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    copies: dict[int, Any] = {}  # by the original's id, so that tied weights and shared modules stay shared

    def copy_of(value: Any) -> Any:
        while isinstance(value, BaseTunerLayer | AuxiliaryTrainingWrapper):
            value = value.get_base_layer() if isinstance(value, BaseTunerLayer) else value.original_module
        if id(value) in copies:
            return copies[id(value)]
        if type(value) is nn.Parameter:
            copies[id(value)] = nn.Parameter(value.data, value.requires_grad)
        elif isinstance(value, nn.Module):
            module = object.__new__(type(value))
            copies[id(value)] = module
            for name, attribute in vars(value).items():
                if isinstance(attribute, dict):  # a module keeps its children and its parameters in these
                    attribute = attribute.copy()
                    attribute.update({key: copy_of(item) for key, item in attribute.items()})
                if name not in _ADAPTER_ATTRIBUTES:
                    vars(module)[name] = attribute
        return copies.get(id(value), value)

    return copy_of(introspect.transformer_of(model))
