"""What happens to a row that is longer than the limit."""

from dataclasses import replace
from typing import Any, NamedTuple

from steelyard.data.rows import RowError
from steelyard.data.tokenize import TokenizedExample
from steelyard.errors import SteelyardError
from steelyard.logging import warn
from steelyard.settings.data import DataSettings

OUTCOMES = {
    "cut_prompt": "cut at the start of the prompt",
    "cut_end": "cut at the end",
    "cut_source": "cut at the end of the source",
    "split": "split into parts",
    "drop": "dropped",
}
_NO_LIMIT = 10**8  # tokenizers without a limit claim a huge one


class Limits(NamedTuple):
    tokens: int | None  # of a causal model's row, or of a target
    source: int | None = None

    def __str__(self) -> str:
        if self.source is None:
            return f"{self.tokens:,} tokens"
        return f"{self.source:,} source tokens" + (f" or {self.tokens:,} target tokens" if self.tokens else "")


def limits_of(settings: DataSettings, tokenizer: Any, config: Any) -> Limits:
    """The settings, checked against the model; or else the model's limits; or else the tokenizer's."""
    stated = getattr(tokenizer, "model_max_length", _NO_LIMIT)
    stated = stated if stated < _NO_LIMIT else None
    if getattr(config, "is_encoder_decoder", False):
        target, source = (_stack_limit(settings, config, side) for side in ("target", "source"))
        return Limits(target, source or stated)
    for name in ("max_source_length", "max_target_length"):
        if getattr(settings, name):
            raise SteelyardError(f"{name} is for encoder-decoders. Pass one as the model, or set max_length.")
    return Limits(settings.max_length or stated if config is None else _causal_limit(settings.max_length, config))


def stack_positions(config: Any, side: str) -> int | None:
    """How many positions an encoder-decoder has for its `source` or its `target`; None if they are relative."""
    stack = "encoder" if side == "source" else "decoder"
    own = getattr(config, stack, config)  # a model that is made of two has a config for each
    return getattr(own, f"max_{stack}_position_embeddings", None) or getattr(own, "max_position_embeddings", None)


def _stack_limit(settings: DataSettings, config: Any, side: str) -> int | None:
    given, positions = getattr(settings, f"max_{side}_length"), stack_positions(config, side)
    if given and positions and given > positions:
        raise SteelyardError(f"max_{side}_length is {given:,}, but the model has {positions:,} positions. Lower it.")
    return given or min(filter(None, (settings.max_length, positions)), default=None)


def _causal_limit(max_length: int | None, config: Any) -> int | None:
    config = config.get_text_config(decoder=True)
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not positions or positions < 0:
        return max_length
    if max_length and max_length > positions:
        message = f"max_length is {max_length:,}, but the model has {positions:,} positions."
        if not getattr(config, "rope_parameters", None):
            raise SteelyardError(f"{message} Lower it.")
        warn(f"{message} It will do badly beyond them unless its RoPE is scaled.")
    return max_length or positions


def fit(row: TokenizedExample, limit: int, policy: str, bos: int | None) -> tuple[list[TokenizedExample], str]:
    """The parts that a long row becomes, and the policy that made them. Each part keeps the row's BOS."""
    if policy == "error":
        raise RowError(f"it has {len(row.tokens):,} tokens. Raise max_length ({limit:,}), or change long_rows.")
    if policy == "drop":
        return [], policy
    weighted = [index for index, weight in enumerate(row.weights) if weight]
    beginning = replace(row, tokens=row.tokens[:limit], weights=row.weights[:limit])
    if policy == "cut_end" or not weighted or weighted[-1] < limit:
        return [beginning], "cut_end"
    kept = int(row.tokens[0] == bos)
    room, end = limit - kept, weighted[-1] + 1

    def part(start: int, first_target: int, stop: int) -> TokenizedExample:
        context = [0.0] * (kept + first_target - start)
        tokens, weights = row.tokens[:kept] + row.tokens[start:stop], context + row.weights[first_target:stop]
        answer = row.answer_start
        answer = answer - start + kept if answer is not None and start <= answer < stop else None
        return TokenizedExample(tokens, weights, answer, row.end_tokens)

    # A weighted prompt gives way only where the user asked for it to be cut.
    first = row.answer_start if policy == "cut_prompt" and row.answer_start else weighted[0]
    if policy != "split" and end - first < room:
        return [part(end - room, max(weighted[0], end - room + 1), end)], "cut_prompt"
    if policy == "cut_prompt":
        raise RowError(
            f"its weighted tokens span {end - first:,}, which leaves no prompt within max_length "
            f"({limit:,}). Raise that, or set long_rows to split."
        )
    # Each later part repeats a little as context, so that no target is lost to being a part's first token.
    overlap, parts, stop = max(1, room // 8), [], 0
    for index in weighted:
        if index >= stop:
            start = kept if index < limit else min(index - overlap, end - room)
            stop = start + room
            parts.append(part(start, index, stop))
    return parts, "split"
