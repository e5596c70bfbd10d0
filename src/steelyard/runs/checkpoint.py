"""Saves and loads checkpoints: folders of safetensors and JSON, so that loading one runs no code."""

import json
import zlib
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.numpy import save_file
from torch import Tensor, nn

from steelyard import compat
from steelyard.distributed.process_group import Ranks
from steelyard.errors import SteelyardError
from steelyard.fileio import checksum, remove, write_atomic, writing
from steelyard.logging import warn, warn_once
from steelyard.model import introspect
from steelyard.runs.folder import RunFolder
from steelyard.runs.manifest import Manifest

if TYPE_CHECKING:
    from steelyard.runs.checkpoint_files import TensorReader

REFERENCE_FILE = "reference.safetensors"
FORMAT_VERSION = 2  # in format 1, each tensor was whole and rank 0 wrote them all
_STATE = "state.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]
    text_only: bool = False  # whether it is of the model's text-only class, which has other names and no towers

    @property
    def step(self) -> int:
        return self.state["step"]

    @property
    def early_stopping(self) -> dict[str, Any]:
        return dict(self.state["watch"])

    @property
    def unlogged_metrics(self) -> dict[str, Any] | None:
        """The step's metrics, if its evaluation was interrupted before they were logged."""
        return self.state["unrecorded"]

    def step_state(self, rank: int) -> dict[str, Any]:
        """Returns a rank's `StepState` as a dict. The checkpoint may have been written by fewer ranks."""
        return self.state["adjustments"][rank % len(self.state["adjustments"])]

    def load(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Loads the tensors. A key is a parameter's name, or `NAME/MOMENT` for the optimizer's state."""
        reader, targets = self._open(model, _changing_tensors(model))
        if missing := sorted(targets.keys() - reader.stored.keys()):
            raise SteelyardError(
                f"{self.path} lacks {missing[0]}, which this model trains. Resume with the run's model."
            )

        optimizer.state.clear()
        for name, numbers in self.state["optimizer"].items():
            if name in targets:
                optimizer.state[targets[name]] = dict(numbers)
        tensors = {name: tensor.detach() for name, tensor in targets.items()}
        for key in sorted(reader.stored.keys() - targets.keys()):
            name, _, moment = key.partition("/")
            size = reader.stored[key].size
            dtype = reader.stored[key].properties.dtype
            if size == targets[name].shape and moment != "step":  # it is sharded as its weight is
                tensors[key] = torch.empty_like(targets[name], dtype=dtype)
            else:
                on_host = moment == "step" and not optimizer.defaults.get("fused")
                device = "cpu" if on_host else targets[name].device
                tensors[key] = torch.empty(size, dtype=dtype, device=device)
            optimizer.state[targets[name]][moment] = tensors[key]
        reader.read_into(tensors)

    def load_weights(self, model: nn.Module) -> set[str]:
        """Loads the weights that the run has trained, and returns their names. The model's others stay as they are."""
        reader, targets = self._open(model, _changing_tensors(model) | dict(model.named_parameters()))
        reader.read_into({name: tensor.detach() for name, tensor in targets.items() if name in reader.stored})
        return set(reader.stored)

    def _open(self, model: nn.Module, targets: dict[str, Tensor]) -> tuple["TensorReader", dict[str, Tensor]]:
        """Returns a reader, and `targets` under the checkpoint's names. Raises if a stored tensor has no target."""
        from steelyard.runs.checkpoint_files import TensorReader  # slow to import

        if self.text_only:
            targets = _with_text_only_names(targets, model)
        reader = TensorReader([self.path / name for name in self.state["files"] if name != REFERENCE_FILE])
        for key, stored in reader.stored.items():
            name, _, moment = key.partition("/")
            if name not in targets or (not moment and targets[name].shape != stored.size):
                raise SteelyardError(f"{self.path} holds {name}, which this model lacks or has in another shape.")
        return reader, targets


class Checkpoints:
    """The checkpoints of one run."""

    def __init__(self, manifest: Manifest, ranks: Ranks) -> None:
        self.manifest = manifest
        self.ranks = ranks

    @property
    def path(self) -> Path:
        return self.manifest.folder / "checkpoints"

    def latest(self) -> Checkpoint | None:
        """Returns the last undamaged checkpoint. Raises if all are damaged, since a fresh start would delete them."""
        for step in sorted(self._steps(), reverse=True):
            checkpoint = read_checkpoint(self._folder(step))
            if checkpoint is not None:
                return checkpoint
            warn(f"{self._folder(step)} is damaged, so it is skipped.")
        if self._steps():
            raise SteelyardError(f"Every checkpoint in {self.path} is damaged. Remove that folder to start afresh.")
        return None

    def save(
        self,
        state: Mapping[str, Any],
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        reference_scores: Mapping[str, Any],
    ) -> None:
        """Saves a checkpoint. Every rank must call it, and writes a part of the tensors."""
        from steelyard.runs.checkpoint_files import write_tensors  # slow to import

        tensors, numbers = _tensors_and_numbers(model, optimizer)
        replacing = self.manifest.replacing(self._folder(state["step"])) if self.ranks.is_main else nullcontext()
        with replacing as made:
            folder = self.ranks.broadcast(made.absolute() if made else Path())
            with writing(self.path):
                files = write_tensors(tensors, folder, self.ranks)
            if self.ranks.is_main:
                if reference_scores:
                    save_file(dict(reference_scores), folder / REFERENCE_FILE)
                    files[REFERENCE_FILE] = checksum(folder / REFERENCE_FILE)
                _write_state(folder, {"format_version": FORMAT_VERSION, **state, "optimizer": numbers, "files": files})

    def update_state(self, state: Mapping[str, Any]) -> None:
        """Rewrites the state of a step that is already saved, and keeps its tensors."""
        if self.ranks.is_main:
            folder = self._folder(state["step"])
            with writing(folder):
                _write_state(folder, json.loads((folder / _STATE).read_bytes()) | dict(state))

    def at(self, step: int) -> Checkpoint | None:
        return read_checkpoint(self._folder(step))

    def has_later(self, step: int) -> bool:
        return max(self._steps(), default=0) > step

    def prune(self, count: int, best_step: int | None, *, up_to: int) -> None:
        """Removes all but the last `count` and the best, and whatever lies after the step `up_to`."""
        if not self.ranks.is_main:
            return
        steps = sorted(step for step in self._steps() if step <= up_to)
        with writing(self.path):
            for step in set(self._steps()) - {*steps[-count:], best_step}:
                if user_files := self.manifest.user_files(self._folder(step)):
                    warn_once(
                        f"Steelyard did not write {user_files[0]}, so the checkpoint that holds it is not removed."
                    )
                else:
                    remove(self._folder(step))

    def _steps(self) -> list[int]:
        return RunFolder(self.manifest.folder).checkpoint_steps()

    def _folder(self, step: int) -> Path:
        return RunFolder(self.manifest.folder).checkpoint_path(step)


def _changing_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the trained weights and the persistent buffers, which a forward pass may update."""
    tensors: dict[str, Tensor] = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for prefix, module in model.named_modules():
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if compat.is_persistent_buffer(module, name.rpartition(".")[2]):
                tensors[name] = buffer
    return tensors


def _tensors_and_numbers(
    model: nn.Module, optimizer: torch.optim.Optimizer
) -> tuple[dict[str, Tensor], dict[str, dict[str, Any]]]:
    """Returns the tensors to save, and the part of the optimizer's state that is plain numbers and goes into JSON."""
    tensors = _changing_tensors(model)
    numbers: dict[str, dict[str, Any]] = {}
    for name, parameter in list(tensors.items()):
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor):
                tensors[f"{name}/{key}"] = value
            else:
                numbers.setdefault(name, {})[key] = value
    return tensors, numbers


def _with_text_only_names(tensors: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Names the tensors as the model's text-only class does, and drops those of its towers."""
    prefixes = introspect.text_only_prefixes(model)
    if not prefixes:
        return tensors
    old, new = prefixes
    towers = introspect.towers_of(model)
    kept = [name for name in tensors if not any(f"{tower}." in name for tower in towers)]
    return {name.replace(new, old, 1): tensors[name] for name in kept}


def _write_state(folder: Path, state: dict[str, Any]) -> None:
    write_atomic(folder / _STATE, json.dumps(state | {"checksum": _state_checksum(state)}, indent=1))


def read_checkpoint(folder: Path) -> Checkpoint | None:
    """Returns None for a checkpoint that is missing or damaged."""
    try:
        state = json.loads((folder / _STATE).read_bytes())
        version = state["format_version"]
        if version in (1, FORMAT_VERSION):
            return Checkpoint(folder, state) if _is_intact(folder, state) else None
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        return None
    except OSError as error:  # it may be undamaged, and would be deleted if it were skipped
        raise SteelyardError(f"Cannot read {folder} ({error.strerror}). Try again, or remove it.") from error
    raise SteelyardError(f"{folder} has format {version}, which this release cannot read. Upgrade Steelyard.")


def _is_intact(folder: Path, state: Mapping[str, Any]) -> bool:
    if state["checksum"] != _state_checksum(state):
        return False
    # A name with a folder in it could point outside the checkpoint.
    return all(Path(name).name == name and checksum(folder / name) == saved for name, saved in state["files"].items())


def _state_checksum(state: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: value for key, value in state.items() if key != "checksum"}).encode())
