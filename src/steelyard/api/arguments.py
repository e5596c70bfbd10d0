"""Resolves the model, the tokenizer and the settings of a call. A run's folder can supply all three."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from steelyard.data.encode import is_encoded
from steelyard.data.formats.base import format_fields
from steelyard.data.readers.inputs import input_paths
from steelyard.data.readers.mixture import is_column_of_text, named_sets
from steelyard.data.readers.opening import open_reader
from steelyard.data.rows.fields import Fields, Row
from steelyard.data.rows.templates import Template
from steelyard.errors import SteelyardError
from steelyard.logging import warn, without_warnings
from steelyard.model import introspect
from steelyard.progress import note
from steelyard.runs.inherited import (
    PROMPT_SETTINGS,
    TEMPLATES,
    inherited_settings,
    settings_of_lone_set,
    trained_classes,
    warn_of_unused_run,
)
from steelyard.runs.origin import Origin, origin_of
from steelyard.runs.saved_models import SavedModel
from steelyard.settings.base import AnySettings, parse
from steelyard.settings.data import ReadSettings
from steelyard.settings.evaluation import SampleSettings
from steelyard.settings.model import ModelSettings, WeightsSettings
from steelyard.settings.run_choice import RunChoice


def saved_model(name: str | os.PathLike[str], settings: dict[str, Any]) -> SavedModel:
    """Finds a model by its name. Removes `best` and `step` from `settings`."""
    choice = _pop_settings(RunChoice, settings)
    return SavedModel(name, best=choice.best, step=choice.step)


def refuse_run_choice(settings: Mapping[str, Any]) -> None:
    for name in settings.keys() & RunChoice.model_fields.keys():
        raise SteelyardError(f"{name} chooses one of a run's models. Pass the run's folder instead of a model object.")


class ModelArguments:
    """The model and the tokenizer of a call that evaluates or generates. Weights are loaded only once they are needed.

    Attributes:
        given: The call's settings, except those for loading the model.
        inherited: The settings that the model's run supplies, once `parse` has been called.
    """

    def __init__(self, model: Any, tokenizer: Any, settings: Mapping[str, Any]) -> None:
        self.given = dict(settings)
        self.inherited: dict[str, Any] = {}
        self.saved: SavedModel | None = None
        self.origin: Origin
        self._model: Any = None
        self._loading = WeightsSettings()
        if isinstance(model, str | os.PathLike):
            self.saved = saved_model(model, self.given)
            self.origin = self.saved.origin
            if not self.origin.brings_settings:
                warn_of_unused_run(self.saved.name, settings.get("chat"))
            self._loading = _pop_settings(WeightsSettings, self.given)
            self.config, self.tokenizer = self.saved.config_and_tokenizer(self._loading, tokenizer)
        else:
            refuse_run_choice(settings)
            self._model = model
            self.config = introspect.data_config(model)
            self.origin = origin_of(model)
            self.tokenizer = tokenizer

    def parse(
        self, kind: type[AnySettings], rows: Any, *, predicts: bool, without: Collection[str] = ()
    ) -> AnySettings:
        """Parses the call's settings, with those of the model's run as defaults.

        Args:
            rows: The call's data. None means the run's own sets.
            predicts: Whether the call makes predictions, as opposed to scoring known answers.
            without: Settings that are not inherited from the run.
        """
        config = self.origin.config
        if self.origin.brings_settings:
            self.inherited = inherited_settings(config, kind, self.given, new_rows=rows is not None, predicts=predicts)
            if is_encoded(rows):  # examples have no columns to fill a template from
                without = (*without, *TEMPLATES, "label_names")
            for name in without:
                self.inherited.pop(name, None)
            if self.saved is None:  # whoever loaded the model has chosen its precision
                self.inherited.pop("precision", None)
            if predicts:  # so that sampling gives other texts each time
                self.inherited.pop("seed", None)
                self.inherited = without_unfitting_templates(self.inherited, rows, self.given)
        elif "labels" in kind.model_fields:
            self.inherited = trained_classes(config, self.given)
        return parse(kind, self.inherited | self.given)

    def inputs(self, data: Any) -> list[Path]:
        """Lists the files that the call reads."""
        return input_paths(data, self.given.get("shots_data"), self.given.get("chat_template"))

    @property
    def model(self) -> Any:
        self.load()
        return self._model

    def load(self) -> None:
        if self.saved and self._model is None:
            self._model = self.saved.weights(self.loading, to_evaluate=True)

    @property
    def loading(self) -> ModelSettings:
        precision = (self.inherited | self.given).get("precision", "auto")
        return ModelSettings(precision=precision, **self._loading.model_dump())


def as_prompt_rows(prompts: Any) -> Any:
    """Turns each string or chat into a row. A path or a table is returned unchanged."""
    is_table = isinstance(prompts, Mapping) or hasattr(prompts, "columns") or hasattr(prompts, "column_names")
    if is_table or isinstance(prompts, str) or not isinstance(prompts, Iterable):
        return prompts
    return [{"prompt": item} if isinstance(item, str | list | tuple) else item for item in prompts]


def with_prompt_rows(data: Any) -> Any:
    """Turns a list of strings or chats into rows, also inside named sets. A list of files is returned unchanged."""
    if type(data) is dict:
        return {name: _set_with_prompt_rows(given) for name, given in data.items()}
    is_prompts = isinstance(data, list) and data and (is_column_of_text(data) or isinstance(data[0], list | tuple))
    return as_prompt_rows(data) if is_prompts else data


def _set_with_prompt_rows(given: Any) -> Any:
    if type(given) is dict:
        return given | {"data": with_prompt_rows(given.get("data"))}
    return with_prompt_rows(given)


def has_sampling(settings: Mapping[str, Any], *sets: Any) -> bool:
    """Tells whether a call's settings, or those of one of its named sets, ask for samples."""
    all_settings = [settings]
    for named in sets:
        if type(named) is dict:
            all_settings += [given for given in named.values() if type(given) is dict]
    sampling_names = (*SampleSettings.model_fields, "rounds")
    return any(given.get(name) for given in all_settings for name in sampling_names)


def prompting_of(origin: Origin, data: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings to inherit from a model's run, so that the model is prompted as it was in training."""
    if not origin.brings_settings:
        return {}
    config = origin.config | settings_of_lone_set(origin.config, given)
    inherited = {
        name: config[name] for name in PROMPT_SETTINGS if config.get(name) not in (None, {}) and name not in given
    }
    for each in named_sets(data).values():
        if type(each) is not dict:
            inherited = without_unfitting_templates(inherited, each, given)
    if inherited:
        note(f"From the model's run: {', '.join(inherited)}.")
    return inherited


def without_unfitting_templates(inherited: dict[str, Any], data: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Drops a run's templates if the rows lack their columns but have a known format, such as ready-made prompts."""
    text = inherited.get("prompt") or inherited.get("completion")
    if not isinstance(text, str):
        return inherited
    row = _first_row(data, given)
    if not text or row is None or not Fields(row).has(*format_fields()):
        return inherited
    template = Template(text, "prompt", {})
    with suppress(ValueError):  # raised if the row lacks one of the columns
        for path in template.paths:
            template.value(row, path)
        return inherited
    warn(
        f"The rows lack the columns of the run's template {text!r}, so they are taken as they are. "
        "To use the template, give each row as a dict with those columns."
    )
    dropped = ("prompt", "completion") if inherited.get("labels") else (*TEMPLATES, "label_names")
    return {name: value for name, value in inherited.items() if name not in dropped}


def _first_row(data: Any, settings: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Peeks at data that can be read twice. Errors are ignored here, since the full read will report them."""
    if data is None or isinstance(data, Iterator) or is_encoded(data):
        return None
    with without_warnings(), suppress(SteelyardError):
        reading = parse(ReadSettings, {name: settings[name] for name in ReadSettings.model_fields if name in settings})
        for row in open_reader(data, reading).readable_rows(format_fields()):
            return row.fields if isinstance(row, Row) else None
    return None


def _pop_settings(kind: type[AnySettings], settings: dict[str, Any]) -> AnySettings:
    """Removes the settings of one class from `settings`, and parses them."""
    return parse(kind, {name: settings.pop(name) for name in kind.model_fields if name in settings})
