"""Named sets of data, each with settings of its own if it needs them."""

import glob
import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from steelyard.data.readers.opening import has_splits
from steelyard.errors import SteelyardError
from steelyard.settings.base import AnySettings, Settings, parse


@dataclass(frozen=True)
class SetSpec(Generic[AnySettings]):
    data: Any
    settings: AnySettings


def set_spec(
    name: str, given: Any, shared: Settings, kind: type[AnySettings], not_inherited: Collection[str] = ()
) -> SetSpec[AnySettings]:
    """Reads a set. `given` is data, or a dict of `data` and the settings in which it differs from `shared`."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise SteelyardError(f"{name!r} cannot name a set. Use letters, digits, _, - and dots.")
    overrides = dict(given) if type(given) is dict else {"data": given}
    if overrides.get("data") is None:
        raise SteelyardError(f"The set {name!r} has no data. Give it as data, beside the set's settings.")
    data = overrides.pop("data")
    inherited = shared.model_dump(include=set(kind.model_fields) - set(not_inherited))
    return SetSpec(data, parse(kind, inherited | overrides, dict.fromkeys(overrides, f"set {name}")))


def data_sets(
    given: Mapping[str, Any], shared: Settings, kind: type[AnySettings], not_inherited: Collection[str] = ()
) -> dict[str, SetSpec[AnySettings]]:
    """Reads several sets. A shared `split` applies only to the sets that have splits, unless none has any."""
    sets = {name: set_spec(name, value, shared, kind, not_inherited) for name, value in given.items()}
    if getattr(shared, "split", None) and len(sets) > 1:
        unsplit = [name for name in sets if not has_splits(sets[name].data)]
        if len(unsplit) < len(sets):
            sets |= {name: set_spec(name, given[name], shared, kind, ("split", *not_inherited)) for name in unsplit}
    return sets


def named_sets(data: Any) -> Mapping[str, Any]:
    """Names the training sets. A plain dict holds several; anything else is the one set `train`."""
    if type(data) is not dict:
        return {"train": data}
    if not data or any(map(is_column_of_text, data.values())):
        raise SteelyardError("A dict as data maps names to sets. Give rows as a list of dicts, or a Dataset.")
    return data


def is_column_of_text(value: Any) -> bool:
    """Whether a value is a list of texts, as opposed to a list of paths or globs."""
    if not (isinstance(value, list) and value and isinstance(value[0], str)):
        return False
    path = os.path.expanduser(value[0][:1000])  # noqa: PTH111
    return not os.path.exists(path) and not any(glob.iglob(path, recursive=True))  # noqa: PTH110, PTH207


def recorded(given: Any) -> Any:
    """Returns a model or data as `config.yaml` names it: paths are absolute, and objects are None."""
    if type(given) is dict:
        if "data" in given and type(given["data"]) is not dict:
            paths = {key: recorded(given[key]) for key in ("shots_data", "chat_template") if given.get(key)}
            return json.loads(json.dumps({**given, **paths, "data": recorded(given["data"])}, default=str))
        return {name: recorded(value) for name, value in given.items()}
    if isinstance(given, list | tuple) and given and all(isinstance(item, str | os.PathLike) for item in given):
        return [recorded(item) for item in given]
    if not isinstance(given, str | os.PathLike) or not given:
        return None
    path = os.path.expanduser(given)  # noqa: PTH111
    local = os.path.exists(path) or (re.search(r"[*?]", path) and "{" not in path)  # noqa: PTH110
    return str(Path(path).resolve() if local else given)
