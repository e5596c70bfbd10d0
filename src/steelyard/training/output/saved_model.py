"""Saves a run's final or best model, with all that is needed to load it and to use it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from steelyard.data.store.table import Examples
from steelyard.distributed import fsdp
from steelyard.distributed.process_group import Ranks
from steelyard.fileio import remove
from steelyard.model.loading import bases, saving
from steelyard.model.loading.bare_copy import bare_copy
from steelyard.model.loading.lora import has_adapter
from steelyard.model.loading.pretrained_files import PretrainedFiles
from steelyard.report.card.usage_files import write_usage
from steelyard.report.runs import read_run
from steelyard.runs.folder import START
from steelyard.runs.run_dir import RunDir
from steelyard.settings.training import TrainSettings


class ModelSaver:
    """Writes the models in a run's folder. Every rank calls every method."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        settings: TrainSettings,
        run_dir: RunDir,
        ranks: Ranks,
        sets: Iterable[Examples] = (),
    ) -> None:
        """`sets` are the training sets. Without them, the model card explains use with both text and chats."""
        self.model = model
        self.tokenizer = tokenizer
        self.settings = settings
        self.run_dir = run_dir
        self.ranks = ranks
        self.sets = list(sets)
        self._names_own_base = False

    def save(self, name: str, step: int | None = None) -> None:
        """Writes the folder `name`, which is `model` or `best`. `step` defaults to the last step that was logged."""
        self.save_base()
        weights = self._gathered(self.model)
        if self.ranks.is_main:
            run = read_run(self.run_dir.path, self.settings.run_name)
            run = replace(run, config=run.config | self.settings.model_dump(mode="json"))
            with self.run_dir.manifest.replacing(self.run_dir.path / name) as folder:
                saving.save(self.model, self.tokenizer, folder, self.settings.chat_template, weights)
                step = run.last_step if step is None else step
                write_usage(self.model, self.tokenizer, folder, run, step=step, sets=self.sets)
            start = self.run_dir.path / START
            if name == "model" and not self.run_dir.manifest.user_files(start):
                remove(start)
        self.ranks.barrier()

    def save_start(self) -> None:
        """Writes the tokenizer and any adapter, which are needed to load a checkpoint before the run has a model."""
        path = self.run_dir.path / START
        if self.ranks.broadcast(path.is_dir() or (self.run_dir.path / "model").is_dir()):
            return
        weights = self._gathered(self.model) if has_adapter(self.model) else None
        if self.ranks.is_main:
            with self.run_dir.manifest.replacing(path) as folder:
                if has_adapter(self.model):
                    saving.save(self.model, self.tokenizer, folder, self.settings.chat_template, weights)
                else:
                    self.tokenizer.save_pretrained(folder)
        self.ranks.barrier()

    def save_base(self) -> None:
        """Writes the adapter's base model to the folder `base`, unless it is already saved somewhere."""
        if self._names_own_base or not has_adapter(self.model):
            return
        path = self.run_dir.path / "base"
        if not self.ranks.broadcast(bases.lacks_saved_base(self.model)):
            return
        if not self.ranks.broadcast(path.is_dir()):
            self.model.state_dict()  # FSDP puts back the shards of any weight that it has gathered
            base = bare_copy(self.model)
            weights = self._gathered(base)
            if self.ranks.is_main:
                with self.run_dir.manifest.replacing(path) as folder:
                    saving.save(base, self.tokenizer, folder, weights=weights)
        fingerprint = self.ranks.on_main(PretrainedFiles(str(path)).fingerprint)
        bases.name_copy_as_base(self.model, self.run_dir.home / "base", fingerprint)
        self._names_own_base = True

    def _gathered(self, model: Any) -> Any:
        """Gathers the tensors to save if the model is sharded. Otherwise it returns None."""
        if not fsdp.is_sharded(self.model):
            return None
        names = self.ranks.on_main(lambda: saving.saved_names(model))
        return fsdp.full_state_dict(model, names, self.ranks)
