"""Names the results of an evaluation during training, in the loop and in a Trainer alike."""

from pathlib import Path

TRAINER_FOLDER = "_evals"  # in a Trainer's `output_dir`, whose upload leaves out the names that start with "_"


def seconds_metric(set_name: str) -> str:
    """Names the time that a set's evaluation took. Like every metric of a set, it is `NAME/METRIC`."""
    return f"{set_name}/seconds"


def step_rows_path(folder: Path, set_name: str, step: int) -> Path:
    """Returns the file of a set's rows with their results after a step."""
    return folder / set_name / f"step-{step:06d}.jsonl"
