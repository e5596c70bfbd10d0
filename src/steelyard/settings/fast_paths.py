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
    "triton_softmax": False,  # Steelyard's own kernel, which has not been measured on a GPU yet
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
    """Parses `NAME=on,NAME=off`, or a list of such strings, and checks the names."""
    if isinstance(value, str):
        value = [value]
    if isinstance(value, list | tuple):
        value = _parse_switches(",".join(map(str, value)))
    if isinstance(value, Mapping):
        for name in value:
            if name not in FAST_PATHS:
                hint = did_you_mean(str(name), FAST_PATHS) or f" They are: {', '.join(FAST_PATHS)}."
                raise ValueError(f"{name!r} is not a fast path.{hint}".removesuffix("."))
    return value


def _parse_switches(text: str) -> dict[str, str]:
    switches = {}
    for item in text.split(","):
        if not item.strip():
            continue
        name, equals, state = item.partition("=")
        if not equals:
            raise ValueError("Input should be NAME=on or NAME=off, as in prefix_tree=off")
        switches[name.strip()] = state.strip()
    return switches


class FastPathSettings(Settings):
    """Which fast paths may run."""

    fast_paths: Annotated[dict[str, bool], BeforeValidator(_by_name)] = Field(default_factory=dict)
    """Turn individual speed optimisations on or off, as in prefix_tree=off. Separate several with commas. They affect
    only speed and memory use."""


def is_on(name: str) -> bool:
    """Tells whether a fast path may run. The call's settings override the environment, which overrides the default."""
    from_environment = _from_environment(os.environ.get(ENVIRONMENT_VARIABLE, ""))
    switches = {**from_environment, **_switches.get({})}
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
