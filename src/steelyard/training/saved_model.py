"""Saves a run's final or best model, with its model card."""

from pathlib import Path
from typing import Any

from steelyard.distributed import fsdp
from steelyard.distributed.process_group import Ranks
from steelyard.logging import warning_on_failure
from steelyard.model.loading import saving
from steelyard.report.card import model_card
from steelyard.report.runs import read_run
from steelyard.runs.run_dir import RunDir
from steelyard.settings.training import TrainSettings

_NOT_IN_CARD = {"out", "run_name", "overwrite", "resume", "progress", "push_to_hub", "trackers", "project", "chat_date"}


class ModelSaver:
    """Writes the models in a run's folder. Every rank calls every method."""

    def __init__(self, model: Any, tokenizer: Any, settings: TrainSettings, run_dir: RunDir, ranks: Ranks) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.settings = settings
        self.run_dir = run_dir
        self.ranks = ranks

    def save(self, name: str) -> None:
        """Writes the folder `name`, which is `model` or `best`."""
        weights = None
        if fsdp.is_sharded(self.model):
            names = self.ranks.on_main(lambda: saving.saved_names(self.model))
            weights = fsdp.full_state_dict(self.model, names, self.ranks)
        if self.ranks.is_main:
            with self.run_dir.manifest.replacing(self.run_dir.path / name) as folder:
                saving.save(self.model, self.tokenizer, folder, self.settings.chat_template, weights)
                with warning_on_failure("write the model card"):
                    self._write_card(folder)
        self.ranks.barrier()

    def _write_card(self, folder: Path) -> None:
        changed = self.settings.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_IN_CARD)
        if self.settings.chat_template:
            changed["chat_template"] = "chat_template.jinja"  # the copy that is saved with the model
        adapter = (folder / "adapter_config.json").exists()
        card = model_card(read_run(self.run_dir.path, self.settings.run_name), changed, adapter=adapter)
        (folder / "README.md").write_text(card, encoding="utf-8")
