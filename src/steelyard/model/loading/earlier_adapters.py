"""Finds out about the base of an adapter that has no record of it, from the folder of the run that saved it."""

import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from steelyard.distributed.sharded_loading import first_values, is_placeholder
from steelyard.errors import SteelyardError
from steelyard.model import introspect
from steelyard.model.loading.pretrained_files import read_json
from steelyard.model.loading.quantisation import quantisation_of
from steelyard.yaml_file import read_yaml

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def run_setting(adapter: Path, name: str) -> Any:
    """Returns a setting of the run whose folder holds the adapter; None if there is no such run."""
    with suppress(SteelyardError):
        return read_yaml(adapter.parent / "config.yaml")[0].get(name)
    return None


def fits_checkpoint(model: Any, adapter: Path) -> bool | None:
    """Whether the loaded adapter's base is the one that its run's checkpoint has hashed. None if that cannot be told.

    The hash covers the weights' names and their first values in memory, so it can also differ for the right base.
    """
    states = sorted(adapter.parent.glob("checkpoints/step-*/state.json"))
    if not states or adapter.name not in ("model", "best"):
        return None
    try:
        state = read_json(states[-1])
        expected = state["fingerprints"]["the model"]
        run_dtype = _DTYPES[state["settings"]["precision"]]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    is_quantised = state["settings"].get("quantize") or quantisation_of(model)
    is_rounded = any(weight.dtype not in (torch.float32, run_dtype) or is_placeholder(weight) for weight in frozen)
    had_other_names = "steelyard" not in state and introspect.towers_of(model)  # 0.1 loaded the text-only class
    if state.get("format_version") not in (1, 2) or is_quantised or is_rounded or had_other_names:
        return None
    if any(_checksum(model, dtype) == expected for dtype in _DTYPES.values()):
        return True
    # A run in half precision may have held its base in fp32, whose values are lost in a base that is loaded in half.
    is_exact = all(weight.dtype == torch.float32 for weight in frozen)
    return False if is_exact else None


def _checksum(model: Any, dtype: torch.dtype) -> int:
    """Hashes the model as checkpoints of formats 1 and 2 do, as if its frozen weights were held in `dtype`."""
    checksum = 0
    for name, weight in model.named_parameters():
        start = []
        if not weight.requires_grad:
            start = torch.tensor(first_values(weight)).to(dtype).float().tolist()
        checksum = zlib.crc32(repr((name, tuple(weight.shape), start)).encode(), checksum)
    return checksum
