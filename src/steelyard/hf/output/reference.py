"""Keeps the reference model's log-probabilities with a Trainer's checkpoints."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from steelyard.hf.output.uploads import uploads_checkpoints
from steelyard.logging import warn
from steelyard.losses.selection import needs_reference_model
from steelyard.runs.checkpoint import REFERENCE_FILE
from steelyard.training.data.reference import ReferenceScores

# The scores describe the user's data. If the Trainer uploads whole checkpoints, they go into this folder instead.
_NOT_UPLOADED = "_reference"


class ReferenceSaver(TrainerCallback):
    def __init__(self, scores: ReferenceScores) -> None:
        self.scores = scores

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = Path(args.output_dir) / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        if not (args.should_save and self.scores.values and folder.is_dir()):
            return
        if uploads_checkpoints(args):
            folder = folder.parent / _NOT_UPLOADED
            folder.mkdir(exist_ok=True)
        self.scores.save(folder)


def restore(scores: ReferenceScores, checkpoint: str | bool, output_dir: str) -> None:
    """Loads the reference scores from a checkpoint. `checkpoint` is the value of `resume_from_checkpoint`."""
    folder = get_last_checkpoint(output_dir) if checkpoint is True else checkpoint
    if not isinstance(folder, str | Path):
        return  # there is no checkpoint, which the Trainer will report
    for candidate in (Path(folder), Path(folder).parent / _NOT_UPLOADED):
        if (candidate / REFERENCE_FILE).is_file():
            scores.load(candidate)
            return
    if needs_reference_model(scores.settings) and scores.settings.reference_model is None:
        warn(f"{folder} has no {REFERENCE_FILE}, so the trainer's current model is used as the reference model.")
