"""Where a saved adapter is, and which base model it belongs to."""

import json
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from safetensors import safe_open

from steelyard.errors import SteelyardError
from steelyard.fileio import read_yaml
from steelyard.logging import warn_once

EMBEDDING = re.compile(
    r"(embed_tokens|wte|word_embeddings|embed_in|shared|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$"
)
_CONFIG = "adapter_config.json"


def located(name: str) -> str:
    """An absolute path for a folder, or for an adapter on the hub, which is downloaded. Other names stay."""
    folder = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(folder):  # noqa: PTH112
        return str(Path(folder).absolute())
    return _downloaded_adapter(name) or name


def adapter_base(folder: str) -> str | None:
    """The base model's name or absolute path, if `folder` holds an adapter."""
    path = Path(folder).expanduser() / _CONFIG
    if not os.path.isfile(path):  # noqa: PTH113
        return None
    try:
        base = json.loads(path.read_text(encoding="utf-8"))["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):
        base = None
    if not base or not isinstance(base, str):
        raise SteelyardError(f"{path} names no base model. Set base_model_name_or_path in it.")
    return _found(base, path.parent.absolute())


def adapter_vocabulary(folder: str) -> int | None:
    """The size of the embedding that was saved with an adapter, as it is after tokens were added."""
    path = Path(folder) / "adapter_model.safetensors"
    if not path.is_file():
        return None
    with safe_open(path, "pt") as weights:
        names = [name for name in weights.keys() if EMBEDDING.search(name)]  # noqa: SIM118
        return weights.get_slice(names[0]).get_shape()[0] if names else None


def _found(base: str, adapter: Path) -> str:
    """An adapter may name its base relative to where it was trained, and both may have moved since."""
    given, trained_on = Path(base), None
    with suppress(SteelyardError):
        trained_on = read_yaml(adapter.parent / "config.yaml")[0].get("model")  # a run records an absolute path
    was_a_folder = (
        isinstance(trained_on, str) and Path(trained_on).is_absolute() and Path(trained_on).name == given.name
    )
    if was_a_folder and not given.is_absolute() and _is_model(Path(str(trained_on))):
        return str(trained_on)
    if given.is_dir():
        return str(given.absolute())
    if was_a_folder or given.is_absolute() or base.startswith("."):
        tails = [Path(*given.parts[start:]) for start in range(given.is_absolute(), len(given.parts))]
        for folder in (parent / tail for tail in tails for parent in adapter.parents):
            if _is_model(folder):
                warn_once(f"The adapter's base is no longer at {base}, so {folder} is taken for it.")
                return str(folder)
        raise SteelyardError(
            f"The base of the adapter {adapter} is not at {base}. Set base_model_name_or_path in its {_CONFIG}."
        )
    return base


def _is_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() and not (folder / _CONFIG).exists()


@cache
def _downloaded_adapter(name: str) -> str | None:
    from huggingface_hub import snapshot_download
    from transformers.utils import find_adapter_config_file

    # Whatever is wrong with the name will be said when it is loaded as a model.
    with suppress(OSError, ValueError):
        if find_adapter_config_file(name):
            return snapshot_download(name, ignore_patterns=["*/*"])
    return None
