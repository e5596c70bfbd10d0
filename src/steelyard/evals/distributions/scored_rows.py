"""Adds a model's scores to each row of a set."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.data.scores.columns import ENTROPIES, LOGPROBS, TOKEN_IDS, TOP_LOGPROBS, TOP_TOKEN_IDS
from steelyard.data.store.table import Examples, arrays_of, columns_of, lengths_of, select
from steelyard.evals.runner import Runner, TokenScores
from steelyard.losses.terms import token_losses
from steelyard.model.head import readouts
from steelyard.progress import progress_bar

_BLOCK_TOKENS = 2**16  # the rows of a block are scored together, so their shared prefixes are computed once
_DECIMALS = 6  # about the precision of a log-probability in fp32
_LOWEST_LOGPROB = -1e4  # JSON has no infinity


def first_examples(examples: Examples) -> NDArray[np.intp]:
    """Returns the index of each row's first example."""
    return np.flatnonzero(np.diff(columns_of(examples)["row"], prepend=-1))


def scores_by_block(runner: Runner, examples: Examples, top_logprobs: int) -> Iterator[list[dict[str, Any]]]:
    """Yields the new columns for one block of rows at a time, in order. A row's lists cover all its weighted tokens."""
    readout: readouts.Readout = readouts.entropy
    if top_logprobs:
        readout = readouts.together(readout, readouts.top_tokens(top_logprobs))
    starts = first_examples(examples)
    bounds = np.append(starts, len(examples))
    tokens_before = np.append(0, np.cumsum(lengths_of(examples)))[starts]
    first_rows = np.flatnonzero(np.diff(tokens_before // _BLOCK_TOKENS, prepend=-1))
    quiet = replace(runner, settings=runner.settings.model_copy(update={"progress": False}))
    shown = runner.settings.progress and runner.ranks.is_main
    with progress_bar(len(examples), runner.name, "example", shown=shown, leave=False) as bar:
        for first_row, stop_row in pairwise([*first_rows, len(starts)]):
            row_bounds = bounds[first_row : stop_row + 1] - bounds[first_row]
            block = select(examples, slice(bounds[first_row], bounds[stop_row]))
            scores = {}
            for index, of_example in quiet.score(block, readout):
                scores[index] = of_example
                bar.update(1)
            yield [_columns(block, range(*members), scores, top_logprobs) for members in pairwise(row_bounds)]


def _columns(
    examples: Examples, members: range, scores: Mapping[int, TokenScores], top_logprobs: int
) -> dict[str, Any]:
    names = [TOKEN_IDS, LOGPROBS, ENTROPIES]
    if top_logprobs:
        names += [TOP_TOKEN_IDS, TOP_LOGPROBS]
    lists: dict[str, list[Any]] = {name: [] for name in names}
    loss = 0.0
    total_weight = 0.0
    for index in members:
        if index not in scores:
            continue
        tokens, weights, *_ = arrays_of(examples, index)
        own = scores[index]
        lists[TOKEN_IDS] += tokens[weights != 0].tolist()
        lists[LOGPROBS] += _rounded(own.logprobs)
        lists[ENTROPIES] += _rounded(own.extras["entropy"])
        if top_logprobs:
            lists[TOP_TOKEN_IDS] += own.extras["tokens"].tolist()
            lists[TOP_LOGPROBS] += _rounded(own.extras["logprobs"])
        weights = weights[weights != 0]
        loss += np.abs(weights) @ token_losses(own.log_odds, weights)
        total_weight += np.abs(weights).sum()
    mean_loss = float(loss / total_weight) if total_weight else None
    return {"loss": mean_loss, **lists}


def _rounded(values: NDArray[Any]) -> list[Any]:
    return values.astype(float).clip(min=_LOWEST_LOGPROB).round(_DECIMALS).tolist()
