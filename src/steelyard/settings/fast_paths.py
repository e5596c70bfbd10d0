"""The fast paths by name, and the switches that turn each on or off."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from steelyard.errors import did_you_mean
from steelyard.settings.base import Settings, parse

ENVIRONMENT_VARIABLE = "STEELYARD_FAST_PATHS"
# Whether each is on by default. docs/reference/gpu.md says what they do.
FAST_PATHS = {
    "prefix_tree": True,
    "padded_batches": True,
    "chunked_head": True,
    "flash_attention": True,
    "triton_softmax": False,  # ours, and not yet measured on a GPU
    "fused_adamw": True,
    "fused_gelu": True,
    "led_attention": True,
    "cpu_last_mlp": True,
    "cpu_lora": True,
    "cpu_matmuls": True,
    "cpu_packed_t5": True,
    "kv_cache": True,
    "shared_source": True,
    "drafts": True,
}
_switches: ContextVar[Mapping[str, bool]] = ContextVar("switches")


def _by_name(value: Any) -> Any:
    """Parses `NAME=on,NAME=off`, or a list of such, and checks the names."""
    texts = [value] if isinstance(value, str) else value
    if isinstance(texts, list | tuple):
        pairs = [item.partition("=") for text in texts for item in str(text).split(",") if item.strip()]
        if not all(equals for _, equals, _ in pairs):
            raise ValueError("Input should be NAME=on or NAME=off, as in prefix_tree=off")
        value = {name.strip(): state.strip() for name, _, state in pairs}
    for name in value if isinstance(value, Mapping) else ():
        if name not in FAST_PATHS:
            hint = did_you_mean(str(name), FAST_PATHS) or f" They are: {', '.join(FAST_PATHS)}."
            raise ValueError(f"{name!r} is no fast path.{hint}".removesuffix("."))
    return value


class FastPathSettings(Settings):
    """Which fast paths may run."""

    fast_paths: Annotated[dict[str, bool], BeforeValidator(_by_name)] = Field(default_factory=dict)
    """NAME=off or NAME=on, separated by commas, as in prefix_tree=off. They change time and memory only."""


def is_on(name: str) -> bool:
    """Whether a fast path may run: by the call's settings, or else the environment variable, or else the default."""
    switches = {**_from_environment(os.environ.get(ENVIRONMENT_VARIABLE, "")), **_switches.get({})}
    return switches.get(name, FAST_PATHS[name])


@contextmanager
def switched(switches: Mapping[str, bool]) -> Iterator[None]:
    """Temporarily turns fast paths on or off, in this thread."""
    token = _switches.set({**_switches.get({}), **switches})
    try:
        yield
    finally:
        _switches.reset(token)


@cache
def _from_environment(text: str) -> dict[str, bool]:
    return parse(FastPathSettings, {"fast_paths": text}, {"fast_paths": ENVIRONMENT_VARIABLE}).fast_paths
