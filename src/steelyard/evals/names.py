"""Names the results of an evaluation during training. The training loop and the Trainers share this."""

from pathlib import Path

# A folder in a Trainer's `output_dir`. When a Trainer uploads that, it leaves out names that start with "_".
TRAINER_FOLDER = "_evals"


def seconds_metric(set_name: str) -> str:
    """Names the time that a set's evaluation took. Like every metric of a set, it is `NAME/METRIC`."""
    return f"{set_name}/seconds"


def step_rows_path(folder: Path, set_name: str, step: int) -> Path:
    """Returns the file of a set's rows with their results after a step."""
    return folder / set_name / f"step-{step:06d}.jsonl"
