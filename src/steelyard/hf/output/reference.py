"""Keeps the reference model's log-probabilities with a Trainer's checkpoints."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from steelyard.hf.output.uploads import uploads_checkpoints
from steelyard.logging import warn
from steelyard.losses.selection import needs_reference
from steelyard.runs.checkpoint import REFERENCE_FILE
from steelyard.training.data.reference import Reference

_NOT_UPLOADED = (
    "_reference"  # beside checkpoints that the Trainer uploads whole, since the scores are of the user's data
)


class ReferenceSaver(TrainerCallback):
    def __init__(self, reference: Reference) -> None:
        self.reference = reference

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = Path(args.output_dir) / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        if not (args.should_save and self.reference.values and folder.is_dir()):
            return
        if uploads_checkpoints(args):
            folder = folder.parent / _NOT_UPLOADED
            folder.mkdir(exist_ok=True)
        self.reference.save(folder)


def restore(reference: Reference, checkpoint: str | bool, output_dir: str) -> None:
    """Loads from a checkpoint as `resume_from_checkpoint` names it."""
    folder = get_last_checkpoint(output_dir) if checkpoint is True else checkpoint
    if not isinstance(folder, str | Path):
        return  # the Trainer will say so
    for candidate in (Path(folder), Path(folder).parent / _NOT_UPLOADED):
        if (candidate / REFERENCE_FILE).is_file():
            reference.load(candidate)
            return
    if needs_reference(reference.settings) and reference.settings.reference_model is None:
        warn(f"{folder} has no {REFERENCE_FILE}, so the reference is the model as the trainer has it now.")
