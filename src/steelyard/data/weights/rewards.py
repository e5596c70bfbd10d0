"""Turns the rewards of rollouts into signed weights, by their advantage within a group."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.rows.fields import BadRow, Fields, Row, RowError, fields_of, is_message_list, plain_name, shown
from steelyard.data.rows.values import as_scalar, as_weight, is_blank, is_true_or_false, unpacked
from steelyard.data.store.schema import digest
from steelyard.errors import SteelyardError, counted, did_you_mean
from steelyard.example import Floats, Ints
from steelyard.logging import warn
from steelyard.settings.data import DataSettings

_LISTS_OF_COMPLETIONS = ("completions", "responses", "generations", "outputs")
_ROUNDING = 2 * float(np.finfo(np.float32).eps)  # a reward has often been through a float32 tensor


class Reward(NamedTuple):
    value: float
    group: int  # the prompt id, or a digest of the row's `reward_group`


def rollouts_in(row: Row | BadRow, column: str) -> Iterator[Row | BadRow]:
    """Yields a row for each rollout. A row may hold several: as objects that each have the reward, or as lists."""
    try:
        rollouts = _rollouts(fields_of(row), column)
    except RowError as error:
        yield BadRow(str(error), row.place)
        return
    if not rollouts:
        yield row
    for name, fields in rollouts.items():
        yield Row(fields, f"{row.place}, {name}")


def has_reward(row: Mapping[str, Any], column: str) -> bool:
    return Fields(row).knows(plain_name(column)) or bool(_rollouts(row, column))


def _rollouts(row: Mapping[str, Any], column: str) -> dict[str, dict[str, Any]]:
    """Returns the fields of each rollout by its place in the row, or nothing if the row is one rollout."""
    column, values = plain_name(column), {name: unpacked(value) for name, value in row.items()}
    if isinstance(rewards := Fields(values).get(column), list) and rewards:
        return _from_lists(row, values, len(rewards))
    if Fields(row).has(column):
        return {}
    found, rollout_columns = {}, set()
    for name, value in values.items():
        items = {f"{name}[{i}]": item for i, item in enumerate(value)} if isinstance(value, list) else {name: value}
        for place, item in items.items():
            if isinstance(item, Mapping) and Fields(item).knows(column) and not is_message_list([item]):
                found[place] = item
                rollout_columns.add(name)
    common = {name: value for name, value in row.items() if name not in rollout_columns}
    return {place: {**common, **item} for place, item in found.items()}


def _from_lists(row: Mapping[str, Any], values: Mapping[str, Any], count: int) -> dict[str, dict[str, Any]]:
    """Takes an item from each list that has one for each of the `count` rewards. `values` is the row, parsed."""
    completions = [name for name in values if plain_name(name) in _LISTS_OF_COMPLETIONS]
    lists = {
        name: value
        for name, value in values.items()
        if isinstance(value, list) and name != "tools" and (name in completions or not is_message_list(value))
    }
    matching = {name: value for name, value in lists.items() if len(value) == count}
    if (len(matching) < 2 and count > 1) or any(name in lists and name not in matching for name in completions):
        lengths = ", ".join(f"{name} has {len(value)}" for name, value in lists.items())
        raise RowError(f"its lists do not give one completion for each reward ({lengths}). Make them as long.")
    if name := next(filter(matching.__contains__, completions), None):
        matching["completion"] = matching[name]
    return {f"rollout {i}": {**row, **{name: items[i] for name, items in matching.items()}} for i in range(count)}


def reward_of(row: Mapping[str, Any], prompt_id: int, settings: DataSettings) -> Reward:
    """Reads a rollout's reward, and finds its group."""
    assert settings.reward_column is not None
    value = _required(row, settings.reward_column, "reward_column")
    if is_true_or_false(value):
        value = str(value).strip().lower() == "true"
    group = prompt_id
    if settings.reward_group:
        group = digest(json.dumps(_required(row, settings.reward_group, "reward_group"), default=str).encode())
    elif not prompt_id:
        raise RowError(
            "it has no prompt by which to group its reward. Set reward_group to a column that names its task."
        )
    return Reward(as_weight(value, settings.reward_column), group)


def _required(row: Mapping[str, Any], column: str, setting: str) -> Any:
    fields = Fields(row)
    if not fields.knows(plain_name(column)):
        names = list(map(str, row))
        hint = did_you_mean(column, names) or f" Name one of them; for a set that has none, set its {setting} to null."
        raise RowError(f"{setting} is {column!r}, but the row has {shown(names)}.{hint}")
    if is_blank(value := as_scalar(fields.get(plain_name(column)))):
        raise RowError(f"{column} is missing or null. Give it a value.")
    return value


def advantages(rewards: Sequence[Reward], settings: DataSettings) -> tuple[Floats, Ints]:
    """Returns each rollout's `(reward - mean) / standard deviation` within its group, and that group's number."""
    values = np.array([reward.value for reward in rewards])
    keys = np.array([reward.group for reward in rewards], dtype=np.uint64)
    _, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    # In units of a group's largest reward, so that rounding can be told from a signal and no square overflows.
    largest = np.full(len(sizes), np.finfo(float).tiny)
    np.maximum.at(largest, group, np.abs(values))
    values = values / largest[group]
    centred = values - (np.bincount(group, values) / sizes)[group]
    spread = np.zeros(len(sizes))
    np.maximum.at(spread, group, np.abs(centred))
    centred[(np.abs(centred) < _ROUNDING / 4) | (spread[group] < _ROUNDING)] = 0.0
    deviation = np.sqrt(np.bincount(group, centred**2) / sizes)
    if (flat := deviation == 0).any():
        grouped_by = settings.reward_group or "prompt"
        message = (
            f"{flat.sum():,} of {counted(len(sizes), 'group')} of rollouts with the same {grouped_by} "
            f"{'has' if flat.sum() == 1 else 'have'} no signal, since all their rewards are equal, so "
            f"{counted(int(sizes[flat].sum()), 'row')} {'gets' if sizes[flat].sum() == 1 else 'get'} no weight."
        )
        if 2 * (sizes == 1).sum() > len(sizes):
            message += " Most groups have one row. Set reward_group to the column that names a rollout's task."
        if flat.all():
            raise SteelyardError(f"reward_column: {message} To take a set as it is, set its reward_column to null.")
        warn(message)
    return centred / np.where(flat, 1, deviation)[group], group
