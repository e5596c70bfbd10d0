"""Finds a saved adapter's base model, and loads the adapter, refusing a wrong base and tensors that do not fit."""

import json
import os
import re
import warnings
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from steelyard.errors import SteelyardError, counted
from steelyard.logging import warn, warn_once
from steelyard.model import introspect
from steelyard.model.loading import bases, earlier_adapters
from steelyard.model.loading.lora import EMBEDDING, mark_as_trained, resize_embeddings
from steelyard.model.loading.lora_targets import towers_pattern
from steelyard.model.loading.pretrained_files import PretrainedFiles
from steelyard.model.loading.quantisation import quantisation_of
from steelyard.settings.model import DORA_ON_8_BITS

_ADAPTER_CONFIG = "adapter_config.json"
_PEFT_PREFIX = "base_model.model."


def load_adapter(model: Any, folder: str) -> Any:
    """Returns a PEFT model around `model`. The adapter may have been made on the family's text-only class."""
    from peft import PeftConfig, get_peft_model

    record = bases.read_record(folder)
    if record and record.fits(PretrainedFiles.of(model)) is False:
        raise _wrong_base_error(model.name_or_path, Path(folder), record)
    _match_vocabulary(model, folder)
    if (Path(folder) / "generation_config.json").is_file():  # it knows the end markers that were trained
        model.generation_config = GenerationConfig.from_pretrained(folder)
    config = PeftConfig.from_pretrained(folder)
    if getattr(config, "use_dora", False) and quantisation_of(model) == "8bit":
        raise SteelyardError(f"The adapter {folder} is a DoRA, and {DORA_ON_8_BITS}")
    config.inference_mode = False
    config.base_model_name_or_path = model.name_or_path
    key_mapping = _retarget_if_text_only(config, model, folder)

    adapter = get_peft_model(model, config)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*adapter keys")  # they are named below
        result = adapter.load_adapter(folder, "default", is_trainable=True, key_mapping=key_mapping, torch_device="cpu")
    lost = sorted(name for name in result.unexpected_keys if not _is_tied_copy(adapter, name))
    if lost:
        raise SteelyardError(
            f"model: {counted(len(lost), 'tensor')} of the adapter {folder} would have no place in "
            f"{type(model).__name__}, such as {lost[0]}. Name the model that it was trained on as "
            f"base_model_name_or_path in its {_ADAPTER_CONFIG}."
        )
    missing = sorted(introspect.text_parameters(adapter).keys() & result.missing_keys)
    if missing:
        warn(
            f"The adapter {folder} lacks {counted(len(missing), 'tensor')} that its config names, such as {missing[0]}."
        )
    if record is None:
        _check_base_by_checkpoint(adapter, Path(folder))
    mark_as_trained(adapter)
    return adapter


def _match_vocabulary(model: Any, folder: str) -> None:
    """Resizes the base's embeddings to the vocabulary that the adapter was trained with."""
    base_size = model.get_input_embeddings().num_embeddings
    size = adapter_vocabulary(folder, base_size)
    if size != base_size:
        # The adapter does not save the embeddings of a model with towers, or Gemma's per-layer embeddings.
        # So their new rows must start from the mean again, as they did in training.
        lacks_embeddings = introspect.towers_of(model) or hasattr(model.config, "vocab_size_per_layer_input")
        resize_embeddings(model, size, mean_resizing=bool(lacks_embeddings))


def _check_base_by_checkpoint(model: Any, adapter: Path) -> None:
    """Checks the base of an adapter that has no fingerprint, if its run has kept a checkpoint."""
    if earlier_adapters.fits_checkpoint(model, adapter) is not False:
        return
    base = introspect.transformer_of(model).name_or_path
    if Path(base).is_dir() and Path(base) not in _recorded_folders(_named_base(adapter), adapter):
        raise _wrong_base_error(base, adapter, None)
    warn_once(
        f"{base} does not match the checkpoint of the run that trained the adapter {adapter}. If that model has been "
        f"replaced since, the results are wrong: name the original as base_model_name_or_path in its {_ADAPTER_CONFIG}."
    )


def _wrong_base_error(base: str | Path, adapter: Path, record: bases.BaseRecord | None) -> SteelyardError:
    reason = "its weights differ"
    if record and record.is_changed:
        reason = "the model was changed after it was loaded from there"
    remedy = f"Name the right one as base_model_name_or_path in its {_ADAPTER_CONFIG}."
    if record:
        remedy += f" To use the adapter on another model on purpose, delete its {bases.RECORD_FILE}."
    return SteelyardError(f"{base} is not the model that the adapter {adapter} was trained on: {reason}. {remedy}")


def base_quantisation(folder: str, *, by_run: bool) -> dict[str, Any]:
    """Returns the `quantisation_options` that an adapter's base was trained with; empty if it was not quantised.

    With `by_run`, an adapter that has no record gets the options from its run's settings.
    """
    if record := bases.read_record(folder):
        return record.quantisation
    if not by_run or Path(folder).name not in ("model", "best"):
        return {}
    quantize = earlier_adapters.run_setting(Path(folder), "quantize")
    return {f"load_in_{quantize}": True} if quantize in ("4bit", "8bit") else {}


def _is_tied_copy(adapter: Any, name: str) -> bool:
    """Whether `name` is the trainable tokens of a tied matrix, which PEFT saves but takes from the embeddings."""
    owner = dict(adapter.named_modules()).get(name.removesuffix(".trainable_tokens_delta"))
    return bool(getattr(owner, "tied_adapter", None))


def _retarget_if_text_only(config: Any, model: Any, folder: str) -> dict[str, str] | None:
    """Updates the config of an adapter that was made on the text-only class, and returns PEFT's `key_mapping`."""
    from peft import load_peft_weights

    prefixes = introspect.text_only_prefixes(model)
    if not prefixes:
        return None
    tensor_names = [name.removeprefix(_PEFT_PREFIX) for name in load_peft_weights(folder, device="cpu")]
    multimodal_parts = {"language_model", *(tower.rpartition(".")[2] for tower in introspect.towers_of(model))}
    is_text_only = all(multimodal_parts.isdisjoint(name.split(".")) for name in tensor_names)
    if not is_text_only:
        return None
    old, new = prefixes
    _retarget(config, model, tensor_names, old, new)
    return {f"^{re.escape(old)}": new}


def _retarget(config: Any, model: Any, tensor_names: list[str], old: str, new: str) -> None:
    """Makes a text-only class's config select the same layers in the multimodal class, whose prefix is `new`."""
    from peft.tuners.tuners_utils import check_target_module_exists

    def renamed(name: str) -> str:
        return new + name.removeprefix(old) if name.startswith(old) else name

    if isinstance(config.target_modules, str) or getattr(config, "exclude_modules", None):
        paths = (path.replace(new, old, 1) for path, _ in model.named_modules())
        config.target_modules = {path for path in paths if check_target_module_exists(config, path)}
    config.exclude_modules = towers_pattern(model)
    if saved := getattr(config, "modules_to_save", None):  # exclude_modules does not apply to these
        paths = (path.replace(new, old, 1) for path, _ in model.named_modules() if path.endswith(tuple(saved)))
        config.modules_to_save = [path for path in paths if any(name.startswith(f"{path}.") for name in tensor_names)]
    for field in ("target_modules", "target_parameters", "modules_to_save"):
        if names := getattr(config, field, None):
            setattr(config, field, type(names)(map(renamed, names)))
    for field in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        values = getattr(config, field, None)
        if isinstance(values, dict):
            setattr(config, field, {renamed(name): value for name, value in values.items()})


def adapter_vocabulary(folder: str, base_size: int) -> int:
    """Returns the vocabulary size that an adapter was trained with, by its embeddings or its trainable tokens."""
    from peft import PeftConfig, load_peft_weights

    for name, tensor in load_peft_weights(folder, device="cpu").items():
        if EMBEDDING.search(name):
            return len(tensor)
    # PEFT saves no embeddings if the vocabulary size is in a nested config. Every new token is then a trainable one.
    tokens = getattr(PeftConfig.from_pretrained(folder), "trainable_token_indices", None) or []
    if isinstance(tokens, dict):  # a list for each layer
        tokens = list(chain.from_iterable(tokens.values()))
    return max(base_size, max(tokens, default=0) + 1)


def reads_base_weights(folder: str) -> bool:
    """Whether loading an adapter may read or change its base's layers, as PiSSA's and DoRA's do."""
    config = json.loads(Path(folder, _ADAPTER_CONFIG).read_text(encoding="utf-8"))
    is_plain = config.get("peft_type") == "LORA" and config.get("init_lora_weights", True) in (True, False, "gaussian")
    return not is_plain or bool(config.get("use_dora") or config.get("modules_to_save"))


def adapter_base(folder: str) -> str | None:
    """Returns the base model's name or absolute path, if `folder` holds an adapter."""
    adapter = Path(folder).expanduser()
    if not os.path.isfile(adapter / _ADAPTER_CONFIG):  # noqa: PTH113
        return None
    return _find_base(_named_base(adapter), adapter.absolute())


def _named_base(adapter: Path) -> str:
    path = adapter / _ADAPTER_CONFIG
    try:
        base = json.loads(path.read_text(encoding="utf-8"))["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError):
        base = None
    if not base or not isinstance(base, str):
        raise SteelyardError(f"{path} names no base model. Set base_model_name_or_path in it.")
    return base


def _find_base(base: str, adapter: Path) -> str:
    """Finds an adapter's base model. Its path may be relative to where it was trained, and both may have moved."""
    recorded = _recorded_folders(base, adapter)
    if not recorded:
        return base  # a name on the hub, which is checked once it is downloaded
    record = bases.read_record(adapter)
    moved = _possible_new_folders(base, adapter)
    if record and record.fingerprint:  # a run that has been extended keeps its former model beside the new one
        for folder in (*recorded, *moved):
            moved += sorted(folder.parent.glob("earlier_models/*"))
    rejected = []
    for folder in dict.fromkeys([*filter(Path.is_dir, recorded), *filter(_is_model, moved)]):
        fits = record.fits(PretrainedFiles(str(folder))) if record else None
        if fits is False:
            rejected.append(folder)
        elif fits or folder in recorded:
            return str(folder)
        elif not (record and record.fingerprint):
            warn_once(
                f"The adapter's base is no longer at {base}, so {folder} is used because it has the same name. The "
                "adapter has no fingerprint of its base, so make sure that this is the same model."
            )
            return str(folder)
    if rejected:
        raise _wrong_base_error(rejected[0], adapter, record)
    raise SteelyardError(
        f"The base of the adapter {adapter} is not at {base}. Set base_model_name_or_path in its {_ADAPTER_CONFIG}."
    )


def _recorded_folders(base: str, adapter: Path) -> list[Path]:
    """Lists where the base was when the adapter was trained. The list is empty if `base` is a name on the hub."""
    given = Path(base)
    trained_on = Path(str(earlier_adapters.run_setting(adapter, "model")))  # a run records an absolute path
    if not given.is_absolute() and trained_on.is_absolute() and trained_on.name == given.name:
        return [trained_on, given.absolute()]
    is_local = given.is_dir() or given.is_absolute() or base.startswith(".")
    return [given.absolute()] if is_local else []


def _possible_new_folders(base: str, adapter: Path) -> list[Path]:
    """Lists where a base may have moved to: each tail of its path, the longest first, in each parent of the adapter."""
    path = Path(base)
    parts = path.parts[1:] if path.is_absolute() else path.parts
    folders = []
    for start in range(len(parts)):
        folders += [parent.joinpath(*parts[start:]) for parent in adapter.parents]
    return folders


def _is_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() and not (folder / _ADAPTER_CONFIG).exists()


@cache
def downloaded_adapter(name: str) -> str | None:
    """Downloads a hub repository and returns its folder, if it holds an adapter."""
    from huggingface_hub import snapshot_download
    from transformers.utils import find_adapter_config_file

    # Whatever is wrong with the name is reported when it is loaded as a model.
    with suppress(OSError, ValueError):
        if find_adapter_config_file(name):
            return snapshot_download(name, ignore_patterns=["*/*"])
    return None
