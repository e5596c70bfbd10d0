"""Turns the rewards of rollouts into signed weights, by their advantage within a group."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steelyard.data.rows.fields import BadRow, Fields, Row, RowError, fields_of, is_message_list, plain_name, shown
from steelyard.data.rows.values import as_scalar, as_weight, is_blank, is_true_or_false, unpacked
from steelyard.data.store.schema import digest
from steelyard.errors import SteelyardError, counted, did_you_mean
from steelyard.example import Floats, Ints
from steelyard.logging import warn
from steelyard.settings.data import DataSettings

_LISTS_OF_COMPLETIONS = ("completions", "responses", "generations", "outputs")
_ROUNDING = 2 * float(np.finfo(np.float32).eps)  # a reward has often been stored in a float32 tensor


class Reward(NamedTuple):
    value: float
    group: int  # the prompt id, or a digest of the row's `reward_group`


def rollouts_in(row: Row | BadRow, column: str) -> Iterator[Row | BadRow]:
    """Yields a row for each rollout. A row may hold several, as objects that each have a reward, or as lists."""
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
    column = plain_name(column)
    values = {name: unpacked(value) for name, value in row.items()}
    rewards = Fields(values).get(column)
    if isinstance(rewards, list) and rewards:
        return _from_lists(row, values, len(rewards))
    if Fields(row).has(column):
        return {}
    found = {}
    rollout_columns = set()
    for name, value in values.items():
        items = {name: value}
        if isinstance(value, list):
            items = {f"{name}[{index}]": item for index, item in enumerate(value)}
        for place, item in items.items():
            if isinstance(item, Mapping) and Fields(item).knows(column) and not is_message_list([item]):
                found[place] = item
                rollout_columns.add(name)
    common = {name: value for name, value in row.items() if name not in rollout_columns}
    return {place: {**common, **item} for place, item in found.items()}


def _from_lists(row: Mapping[str, Any], values: Mapping[str, Any], count: int) -> dict[str, dict[str, Any]]:
    """Makes `count` rollouts, from the row's lists that have `count` items. `values` is the row, parsed."""
    completions = [name for name in values if plain_name(name) in _LISTS_OF_COMPLETIONS]
    lists = {}
    for name, value in values.items():
        if isinstance(value, list) and name != "tools" and (name in completions or not is_message_list(value)):
            lists[name] = value
    matching = {name: value for name, value in lists.items() if len(value) == count}
    only_rewards_match = len(matching) < 2 and count > 1
    if only_rewards_match or any(name in lists and name not in matching for name in completions):
        lengths = ", ".join(f"{name} has {len(value)}" for name, value in lists.items())
        raise RowError(f"its lists do not give one completion for each reward ({lengths}). Give them the same length.")
    completion_lists = [matching[name] for name in completions if name in matching]
    if completion_lists:
        matching["completion"] = completion_lists[0]
    rollouts = {}
    for index in range(count):
        own_fields = {name: items[index] for name, items in matching.items()}
        rollouts[f"rollout {index}"] = {**row, **own_fields}
    return rollouts


def reward_of(row: Mapping[str, Any], prompt_id: int, settings: DataSettings) -> Reward:
    """Reads a rollout's reward, and finds its group."""
    assert settings.reward_column is not None
    value = _required(row, settings.reward_column, "reward_column")
    if is_true_or_false(value):
        value = str(value).strip().lower() == "true"
    group = prompt_id
    if settings.reward_group:
        task = _required(row, settings.reward_group, "reward_group")
        group = digest(json.dumps(task, default=str).encode())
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
    value = as_scalar(fields.get(plain_name(column)))
    if is_blank(value):
        raise RowError(f"{column} is missing or null. Give it a value.")
    return value


def advantages(rewards: Sequence[Reward], settings: DataSettings) -> tuple[Floats, Ints]:
    """Returns each rollout's `(reward - mean) / standard deviation` within its group, and that group's number."""
    values = np.array([reward.value for reward in rewards])
    keys = np.array([reward.group for reward in rewards], dtype=np.uint64)
    _, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    # Dividing by each group's largest reward separates rounding errors from real differences, and prevents overflow.
    largest = np.full(len(sizes), np.finfo(float).tiny)
    np.maximum.at(largest, group, np.abs(values))
    values = values / largest[group]
    centred = values - (np.bincount(group, values) / sizes)[group]
    spread = np.zeros(len(sizes))
    np.maximum.at(spread, group, np.abs(centred))
    centred[(np.abs(centred) < _ROUNDING / 4) | (spread[group] < _ROUNDING)] = 0.0
    deviation = np.sqrt(np.bincount(group, centred**2) / sizes)
    is_flat = deviation == 0
    if is_flat.any():
        _report_flat_groups(is_flat, sizes, grouped_by=settings.reward_group or "prompt")
    return centred / np.where(is_flat, 1, deviation)[group], group


def _report_flat_groups(is_flat: NDArray[np.bool_], sizes: Ints, grouped_by: str) -> None:
    """Warns of the groups whose rewards are all equal, or raises an error if every group is like that."""
    num_groups = int(is_flat.sum())
    num_rows = int(sizes[is_flat].sum())
    have = "has" if num_groups == 1 else "have"
    get = "gets" if num_rows == 1 else "get"
    message = (
        f"{num_groups:,} of {counted(len(sizes), 'group')} of rollouts with the same {grouped_by} {have} no signal, "
        f"since all their rewards are equal, so {counted(num_rows, 'row')} {get} no weight."
    )
    if np.count_nonzero(sizes == 1) > len(sizes) / 2:
        message += " Most groups have one row. Set reward_group to the column that names a rollout's task."
    if is_flat.all():
        raise SteelyardError(f"reward_column: {message} To take a set as it is, set its reward_column to null.")
    warn(message)
