"""Uploads a run's final model to the hub."""

from pathlib import Path

from steelyard.logging import warn, warning_on_failure


def push_to_hub(folder: Path, repository: str) -> None:
    from huggingface_hub import HfApi

    with warning_on_failure("push to the hub", f" The model is safe; try: hf upload {repository} {folder}"):
        created = HfApi().create_repo(repository, private=True, exist_ok=True)
        HfApi().upload_folder(repo_id=created.repo_id, folder_path=folder)
        warn(f"Pushed the model to {created}.")
