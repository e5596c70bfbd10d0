"""Deals with the changes that Unsloth makes to a model and to torch. Unsloth itself is never imported."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.utils.checkpoint
from torch import nn

from steelyard.data.tokens.limits import max_seq_length
from steelyard.model import introspect, patches
from steelyard.model.structure import found_once


@contextmanager
def allowing_length(model: nn.Module, length: int) -> Iterator[None]:
    """Temporarily raises `max_seq_length` for a prefix tree, which is one long sequence although each path fits."""
    limit = max_seq_length(model)
    with ExitStack() as stack:
        if limit and length > limit:
            for module in _limited_modules(model):
                stack.enter_context(patches.replaced_attribute(module, "max_seq_length", length))
        yield


@found_once
def _limited_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if "max_seq_length" in vars(module)]


def drop_decoding_buffers(model: nn.Module) -> None:
    """Makes attention read the KV cache that it is given.

    After the first new token, Unsloth's attention would otherwise read a copy of its own.
    """
    for module in introspect.attention_modules(model):
        vars(module).pop("paged_attention", None)


def torch_checkpoint() -> Callable[..., Any]:
    """Returns torch's `checkpoint`. Unsloth puts a reentrant one in its place, which is made for decoder layers."""
    return getattr(torch.utils.checkpoint, "_unsloth_pristine_checkpoint", None) or torch.utils.checkpoint.checkpoint
