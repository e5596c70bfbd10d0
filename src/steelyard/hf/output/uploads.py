"""Keeps the local path of an adapter's base out of what a Trainer uploads."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, HubStrategy
from transformers.utils import ADAPTER_CONFIG_NAME

from steelyard.fileio import write_atomic

_BASE = "base_model_name_or_path"
_BASE_TAG = "base_model:adapter:"


def uploads_checkpoints(args: Any) -> bool:
    """Whether the Trainer uploads every file of a checkpoint."""
    return args.push_to_hub and args.hub_strategy in (HubStrategy.CHECKPOINT, HubStrategy.ALL_CHECKPOINTS)


class BasePaths:
    """Shortens the base's path in each adapter config that may be uploaded, until the uploads are over.

    The Trainer uploads the same files that the user loads from the disk, and those need the whole path.
    """

    def __init__(self, args: Any) -> None:
        self._args = args
        self._is_uploading = False
        self._bases: dict[Path, str] = {}  # for each config that this trainer has saved with an absolute path

    def add(self, path: Path) -> None:
        """Registers an adapter config that has just been saved, and shortens its path if it may be uploaded."""
        base = _base_in(path)
        if not _is_absolute(base):
            return
        self._bases[path] = base
        if self._args.push_to_hub:  # the Trainer copies each checkpoint's config into `output_dir`
            self._bases[Path(self._args.output_dir) / ADAPTER_CONFIG_NAME] = base
        if self._args.push_to_hub or self._is_uploading:
            _replace_base(path, base, _shortened(base))

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """Shortens the paths for `push_to_hub`. If that fails, nothing is being uploaded, so they are put back."""
        folder = Path(self._args.output_dir).resolve()
        for path, base in self._bases.items():
            if path.resolve().is_relative_to(folder) and not path.parent.name.startswith(f"{PREFIX_CHECKPOINT_DIR}-"):
                _replace_base(path, base, _shortened(base))
        self._is_uploading = True
        try:
            yield
        except BaseException:
            self.restore()
            raise
        finally:
            self._is_uploading = False

    def restore(self) -> None:
        for path, base in self._bases.items():
            _replace_base(path, _shortened(base), base)


def clean_card(folder: str | Path) -> None:
    """Removes the base's path from the metadata that PEFT puts into a model card."""
    path = Path(folder) / "README.md"
    if not path.is_file():
        return
    card = ModelCard.load(path)
    tags = card.data.get("tags") or []
    kept = [tag for tag in tags if not _is_absolute(tag.removeprefix(_BASE_TAG))]
    has_path = _is_absolute(card.data.get("base_model"))
    if has_path:
        card.data["base_model"] = None
    if has_path or kept != tags:
        card.data["tags"] = kept
        card.save(path)


def _is_absolute(name: Any) -> bool:
    return isinstance(name, str) and Path(name).is_absolute()


def _shortened(base: str) -> str:
    return f"./{Path(base).name}"  # a bare name would stand for a model on the hub


def _base_in(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8")).get(_BASE)


def _replace_base(path: Path, old: str, new: str) -> None:
    if path.is_file() and _base_in(path) == old:  # the Trainer removes old checkpoints, and the user may edit a file
        config = json.loads(path.read_text(encoding="utf-8"))
        write_atomic(path, json.dumps(config | {_BASE: new}, indent=2, sort_keys=True))
