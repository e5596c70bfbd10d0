"""Makes a Trainer save its model as `sy.train` does, with all the files and tensors that it came with."""

import json
import shutil
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers.utils import ADAPTER_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from steelyard.hf import integration
from steelyard.hf.integration import MixinBase
from steelyard.hf.output.uploads import BasePaths, clean_card
from steelyard.model import introspect, patches
from steelyard.model.loading.saving import save

_CONTINUED = ("README.md", "*processor_config.json")  # saving adds to these, or leaves them as they are
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "chat_template.jinja")


class SavingMixin(MixinBase):
    """A part of `WeightedLossMixin`."""

    _base_paths: BasePaths

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Calls the trainer's `save_model`, and adds all that `sy.train` saves with a model."""
        with _saving_whole(self, self._base_paths):
            super().save_model(*args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Writes the trainer's model card, without the local path of an adapter's base."""
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            clean_card(self.args.output_dir)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the trainer's `push_to_hub`. An adapter's base in a local folder is uploaded as that folder's name."""
        with self._base_paths.uploading():
            result = super().push_to_hub(*args, **kwargs)
        if not isinstance(result, Future):  # which may not have read the files yet
            self._base_paths.restore()
        return result


@contextmanager
def _saving_whole(trainer: Any, base_paths: BasePaths) -> Iterator[None]:
    """Replaces `save_pretrained` during `save_model`. The Trainer still picks the writing rank and gathers shards."""
    model: Any = introspect.unwrap(trainer.model)
    original = model.save_pretrained
    tokenizer_files: dict[Path, bytes] = {}

    def save_pretrained(folder: Any, *args: Any, state_dict: Any = None, **options: Any) -> None:
        if args or options.keys() - {"is_main_process"}:  # a subclass saves in a way of its own
            original(folder, *args, state_dict=state_dict, **options)
            return
        if not options.get("is_main_process", True):
            return
        for path in _save_into(Path(folder), model, trainer, state_dict):
            if path.name in _TOKENIZER_SETTINGS:
                tokenizer_files[path] = path.read_bytes()
            if path.name == ADAPTER_CONFIG_NAME:
                base_paths.add(path)

    with patches.replaced_attribute(model, "save_pretrained", save_pretrained):
        yield
    # The Trainer has saved the tokenizer again, without what the settings add to it, such as `chat_template`.
    for path, content in tokenizer_files.items():
        path.write_bytes(content)


def _save_into(folder: Path, model: Any, trainer: Any, weights: Any) -> list[Path]:
    """Saves into a folder that may hold an earlier model, or this model's pretrained files. Returns the files."""
    folder.mkdir(parents=True, exist_ok=True)
    # An upload that is under way leaves out a name that starts with "_".
    with TemporaryDirectory(prefix="_saving-", dir=folder) as name:
        staged = Path(name)
        for pattern in _CONTINUED:
            for path in folder.glob(pattern):
                shutil.copyfile(path, staged / path.name)
        save(model, integration.tokenizer_of(trainer), staged, trainer.steelyard_settings.chat_template, weights)
        if hasattr(model, "peft_config"):
            clean_card(staged)
        outdated: set[str] = set()
        if new_weight_files := _weight_files(staged):
            outdated = _weight_files(folder) - new_weight_files
        files = [path.relative_to(staged) for path in staged.rglob("*") if path.is_file()]
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (staged / file).replace(folder / file)
    for old_name in outdated:  # transformers would load a single file in place of new shards
        (folder / old_name).unlink()
    return [folder / file for file in files]


def _weight_files(folder: Path) -> set[str]:
    """Names the files of the whole model that a folder holds, if it holds one."""
    names = {SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME}
    index = folder / SAFE_WEIGHTS_INDEX_NAME
    if index.is_file():
        names.update(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values())
    return {path.name for path in folder.iterdir()} & names
