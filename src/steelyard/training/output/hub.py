"""Uploads a run's final model to the Hugging Face Hub, with local paths removed from its files."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from steelyard.logging import warn, warning_on_failure
from steelyard.progress import note

_BASE = "base_model_name_or_path"
_PATH_KEY = re.compile(r"name_or_path$|_file$")
_IN_HUB_CACHE = re.compile(r"models--([^/]+)/snapshots/\w+$")


def push_to_hub(folder: Path, repository: str) -> None:
    from huggingface_hub import HfApi

    cleaned = _without_local_paths(folder)
    remedy = f"try: hf upload {repository} {folder}"
    if cleaned:  # uploading the folder as it is would publish the local paths
        remedy = f"export it, and try: hf upload {repository} EXPORT"
    with warning_on_failure("push to the hub", f" The model is safe; {remedy}"):
        created = HfApi().create_repo(repository, private=True, exist_ok=True)
        with _with_files_replaced(folder, cleaned) as uploaded:
            HfApi().upload_folder(repo_id=created.repo_id, folder_path=uploaded)
        note(f"Pushed the model to {created}.")
        adapter_config = json.loads(cleaned.get("adapter_config.json", "{}"))
        if str(adapter_config.get(_BASE)).startswith("./"):
            warn(
                "The adapter's base is a local folder, which was not uploaded. To publish a model that needs no base, "
                "export the run and upload that."
            )


def _without_local_paths(folder: Path) -> dict[str, str]:
    """Returns a new text for each of the folder's files that names a local path."""
    cleaned = {}
    public: dict[str, str] = {}  # the name that replaces each local path

    def clean(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: clean(item, name) for name, item in value.items()}
        if isinstance(value, str) and _PATH_KEY.search(key) and _is_local(value):
            return public.setdefault(value, _public_name(value))
        return value

    for path in sorted(folder.rglob("*config.json")):
        with suppress(OSError, ValueError):  # a file of the user's need not be readable
            config = json.loads(path.read_bytes())
            new_config = clean(config)
            if new_config != config:
                cleaned[path.relative_to(folder).as_posix()] = json.dumps(new_config, indent=2) + "\n"
    # PEFT's model card names the base model's path. That card is still there if ours could not be written.
    with suppress(OSError, ValueError):
        card = (folder / "README.md").read_text(encoding="utf-8")
        new_card = card
        for local in sorted(filter(os.path.isabs, public), key=len, reverse=True):
            new_card = new_card.replace(local, public[local])
        if new_card != card:
            cleaned["README.md"] = new_card
    return cleaned


def _is_local(name: str) -> bool:
    return Path(name).is_absolute() or os.path.isdir(name)  # noqa: PTH112


def _public_name(path: str) -> str:
    """Returns a name to publish for a local model. A bare name would be mistaken for a model on the Hub."""
    if cached := _IN_HUB_CACHE.search(Path(path).as_posix()):
        return cached[1].replace("--", "/")
    return f"./{Path(path).name}"


@contextmanager
def _with_files_replaced(folder: Path, texts: dict[str, str]) -> Iterator[Path]:
    """Yields a copy of `folder` in which these files have the given texts, so that one commit uploads everything."""
    if not texts:
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder.absolute(), Path(scratch, folder.name), copy_function=_link_or_copy)
        for name, text in texts.items():
            (copy / name).unlink()
            (copy / name).write_text(text, encoding="utf-8")
        yield copy


def _link_or_copy(original: str, target: str) -> None:
    try:
        Path(target).symlink_to(original)
    except OSError:  # on Windows, most users may not create links
        shutil.copyfile(original, target)
