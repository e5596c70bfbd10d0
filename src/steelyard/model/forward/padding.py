"""Tells transformers whether a batch has padding. It would otherwise wait for the GPU to find that out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from steelyard import compat
from steelyard.logging import temporarily
from steelyard.model import patches

_has_padding: ContextVar[bool | None] = ContextVar("has_padding", default=None)  # None in any other thread


@contextmanager
def known_padding(device: torch.device, has_padding: bool) -> Iterator[None]:
    """Temporarily keeps transformers from reading the attention masks of a forward pass on an accelerator.

    With `has_padding`, transformers builds every mask, which is always correct. Without, it skips those that it can.
    """
    with ExitStack() as stack:
        if device.type != "cpu":
            stack.enter_context(temporarily(_has_padding, has_padding))
            stack.enter_context(patches.shared_wrapper(masking_utils, "is_tracing", _is_unreadable))
            for name in compat.MASK_SHORTCUTS:
                stack.enter_context(patches.shared_wrapper(masking_utils, name, _shortcut))
        yield


def _is_unreadable(is_tracing: Callable[..., bool], *args: Any) -> bool:
    """Pretends that the mask is being traced, because transformers never reads the values of a traced tensor."""
    return _has_padding.get() is not None or is_tracing(*args)


def _shortcut(original: Callable[..., bool], padding_mask: Tensor | None, *args: Any, **kwargs: Any) -> bool:
    if _has_padding.get() is False:
        padding_mask = None
    return original(padding_mask, *args, **kwargs)
