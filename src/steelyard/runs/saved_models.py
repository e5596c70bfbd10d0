"""Loads a model by any name: one on the hub, a model's folder, a run's folder, or one of a run's checkpoints."""

import os
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from steelyard.errors import SteelyardError
from steelyard.model.loading import lora, preparation
from steelyard.model.loading.adapters import adapter_base
from steelyard.model.loading.bases import BaseRecord
from steelyard.model.loading.pretrained_files import PretrainedFiles
from steelyard.model.loading.weights import load_config_and_tokenizer, load_weights, resolve_model_path
from steelyard.runs.checkpoint import Checkpoint, read_checkpoint
from steelyard.runs.fingerprint import frozen_weights_fingerprint
from steelyard.runs.folder import START, RunFolder, is_checkpoint, model_path
from steelyard.runs.migrations import release_of
from steelyard.runs.model_migrations import apply_lora_as_in_release, with_current_names
from steelyard.runs.origin import Origin, set_origin
from steelyard.settings.base import parse
from steelyard.settings.model import ModelSettings, WeightsSettings


class SavedModel:
    """A model that is not loaded yet.

    Attributes:
        name: Its hub name or its folder, which may be a checkpoint's.
        run: The run that it is a part of, if any.
        origin: What the loaded model will know about that run.
    """

    def __init__(self, name: str | os.PathLike[str], *, best: bool = False, step: int | None = None) -> None:
        given = os.fspath(name)
        self.name = model_path(given, best=best, step=step)
        self.run = RunFolder.containing(self.name)
        self.is_checkpoint = is_checkpoint(self.name)
        self.origin = Origin()
        if self.run and self.run.has_config and Path(self.name).name != "base":
            self.origin = Origin(
                self.run.config,
                brings_settings=self.is_checkpoint or self.name != given,
                start_weights=self.run.overview.get("identity", {}).get("start_weights"),
            )

    @property
    def base(self) -> str | None:
        """The base model, if this is an adapter."""
        base = adapter_base(resolve_model_path(self.files))
        if base is None and self._is_rebuilt and self._run_settings().lora:
            return self.files
        return base

    def config_and_tokenizer(self, settings: WeightsSettings, given: Any = None) -> tuple[Any, Any]:
        """Loads the config, and the tokenizer unless one is `given`. It does not touch the weights."""
        if not self._is_rebuilt:
            return load_config_and_tokenizer(self.files, settings, given)
        config, tokenizer = load_config_and_tokenizer(self.files, settings)
        tokenizer, new_tokens = self._tokenizer_of_run(tokenizer, settings)
        tokenizer.chat_template = self.origin.config.get("chat_template") or tokenizer.chat_template
        return lora.config_with_tokens(config, new_tokens), tokenizer if given is None else given

    def weights(self, settings: ModelSettings, *, mesh: Any = None, **options: Any) -> Any:
        """Loads the model, with no new adapter. The options are those of `load_weights`."""
        # An adapter from an earlier release does not record how its base was quantised, so its run's setting is used.
        is_as_trained = self.origin.brings_settings and mesh is None and "device" not in options
        if is_as_trained and not settings.quantize:
            settings = settings.model_copy(update={"quantize": self.origin.config.get("quantize")})
        if self.is_checkpoint:
            model = self._from_checkpoint(settings, options)
        else:
            model = load_weights(self.name, settings, mesh=mesh, **options)
        if self.run:
            set_origin(model, self.origin)
        return model

    @property
    def files(self) -> str:
        """The name or folder that transformers loads. For a checkpoint, it supplies all but the trained weights."""
        if not self.is_checkpoint:
            return self.name
        if not self._is_rebuilt:
            return str(self._saved_by_run())
        assert self.run is not None
        start = self.run.saved_model("base") or self.run.config.get("model")
        if not start:
            raise SteelyardError(
                f"{self.name} holds only the weights that were trained, and its run began on a model that has no "
                "name. Finish the run with resume, and then load the checkpoint."
            )
        if is_checkpoint(str(start)):
            return SavedModel(start).files
        return str(start)

    @property
    def _is_rebuilt(self) -> bool:
        """Whether this is a checkpoint of a run that has saved no model, so it is rebuilt from the run's settings."""
        return self.is_checkpoint and self._saved_by_run() is None

    def _saved_by_run(self) -> Path | None:
        assert self.run is not None
        saved = self.run.saved_model("model") or self.run.saved_model("best")
        start = self.run.saved_model(START)
        if saved:
            return saved
        if start and (start / "adapter_config.json").is_file():
            return start
        return None

    def _tokenizer_of_run(self, tokenizer: Any, settings: WeightsSettings) -> tuple[Any, list[int]]:
        """Returns the run's tokenizer and its new tokens, given that of the model which the run began with."""
        assert self.run is not None
        known = len(tokenizer)
        if start := self.run.saved_model(START):
            tokenizer = AutoTokenizer.from_pretrained(start, trust_remote_code=settings.trust_remote_code)
        new_tokens = lora.add_tokens(tokenizer, self._run_settings().add_tokens)
        return tokenizer, new_tokens or list(range(known, len(tokenizer)))

    def _run_settings(self) -> ModelSettings:
        config = self.origin.config
        return parse(ModelSettings, {name: config[name] for name in ModelSettings.model_fields if name in config})

    def _from_checkpoint(self, settings: ModelSettings, options: dict[str, Any]) -> Any:
        checkpoint = read_checkpoint(Path(self.name).expanduser())
        if checkpoint is None:
            raise SteelyardError(f"The checkpoint {self.name} is missing or damaged. Choose another step.")
        model = load_weights(self.files, settings, **options)
        if self._is_rebuilt:
            model = self._rebuild(model, checkpoint, settings)
        loaded = with_current_names(checkpoint, model).load_weights(model)
        expected = checkpoint.state.get("frozen_weights")
        can_check = self._is_rebuilt and not settings.quantize and expected is not None
        if can_check and frozen_weights_fingerprint(model, loaded) != expected:
            raise SteelyardError(
                f"{self.name} holds only the weights that were trained, and the others were not those of "
                f"{self.files}. Finish the run with resume and save_model, and then load the checkpoint."
            )
        lora.mark_as_trained(model)
        return model

    def _rebuild(self, model: Any, checkpoint: Checkpoint, settings: ModelSettings) -> Any:
        """Gives the model that the run began with the run's adapter, new tokens and stop tokens."""
        record = BaseRecord.model_validate(checkpoint.state.get("base") or {})
        if record.fits(PretrainedFiles(str(self.base))) is False:
            raise SteelyardError(
                f"{self.base} is not the model that {self.name} was trained on. Restore it, or put its new "
                "path into the run's config.yaml."
            )
        run_settings = self._run_settings()
        _, tokenizer = load_config_and_tokenizer(self.files, settings)
        _, new_tokens = self._tokenizer_of_run(tokenizer, settings)
        model = apply_lora_as_in_release(release_of(checkpoint.state), model, new_tokens, run_settings).eval()
        preparation.stop_on(model, checkpoint.state.get("stop_tokens", []))
        return model
