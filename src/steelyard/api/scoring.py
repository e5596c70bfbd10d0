"""The public function `score`."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from steelyard.api.arguments import ModelArguments
from steelyard.data.encode import examples_of, is_encoded
from steelyard.data.reading import Purpose
from steelyard.data.scores.columns import ENTROPIES, LOGPROBS, TOKEN_IDS, TOP_LOGPROBS, TOP_TOKEN_IDS
from steelyard.data.store.table import meta_of
from steelyard.distributed.process_group import ALONE, Ranks
from steelyard.evals.distributions.score_files import score_file
from steelyard.evals.distributions.scored_rows import first_examples, scores_by_block
from steelyard.evals.result_files import new_rows_file
from steelyard.evals.runner import Runner, evaluation_mode
from steelyard.example import Example
from steelyard.logging import run_scope
from steelyard.settings.evaluation import ScoreCall
from steelyard.settings.fast_paths import switched

_RESULTS = ("loss", TOKEN_IDS, LOGPROBS, ENTROPIES, TOP_TOKEN_IDS, TOP_LOGPROBS)


@run_scope()
def score(model: Any, tokenizer: Any, data: Any, **settings: Any) -> list[dict[str, Any]]:
    """Scores each row's weighted tokens. With `top_logprobs`, the rows can be trained on with `objective="distill"`.

    Args:
        model: A model, a name or a run's folder, as in `evaluate`.
        data: Whatever `encode` takes, or examples.
        **settings: `top_logprobs`, and the data settings in docs/reference/settings.md. `out` names a new `.jsonl` or
            `.parquet` file, to which the rows are written as they are scored.

    Returns:
        A dict for each row, with the row's columns and its `loss`. The lists `token_ids`, `logprobs` and `entropies`
        have one item for each weighted token. With `top_logprobs`, there are also `top_logprobs` and `top_token_ids`,
        which have a list for each weighted token. If a column has the same name as a result, it gets the prefix
        `input_`.
    """
    return list(scored_rows(ModelArguments(model, tokenizer, settings), data, ALONE))


def scored_rows(call: ModelArguments, data: Any, ranks: Ranks) -> Iterator[dict[str, Any]]:
    """Does the work of `score`, and yields each row once it is written."""
    parsed = call.parse(ScoreCall, data, predicts=False, without=("top_logprobs",))
    file = new_rows_file(parsed.out, call.inputs(data), may_be_parquet=True) if ranks.is_main else None
    if isinstance(data, list) and not data:
        return
    if is_encoded(data):
        data = list(map(_as_row, data))
    progress = parsed.progress and ranks.is_main
    examples = examples_of(data, call.tokenizer, call.config, parsed, Purpose(whole_rows=True), progress=progress)
    given = [_rename_clashing_columns(meta_of(examples, index)) for index in first_examples(examples)]
    runner = Runner(call.model, call.tokenizer, "score", parsed, ranks=ranks)
    remaining = iter(given)
    with (
        score_file(file.path, given) if file else nullcontext() as write,
        evaluation_mode(call.model),
        switched(parsed.fast_paths),
    ):
        for block in scores_by_block(runner, examples, parsed.top_logprobs):
            if write:
                write(block)
            for columns in block:
                yield next(remaining) | columns


def _as_row(example: Example) -> dict[str, Any]:
    row = example.meta | {"input_ids": example.tokens, "weights": example.weights}
    if example.source:
        row |= {"input_ids": example.source, "labels": example.tokens}
    if example.global_attention_mask:
        row["global_attention_mask"] = example.global_attention_mask
    return row


def _rename_clashing_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    renamed = {}
    for name, value in row.items():
        key = f"input_{name}" if name in _RESULTS else name
        renamed[key] = value
    return renamed
