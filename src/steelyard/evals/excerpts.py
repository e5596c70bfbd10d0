"""Adds to an evaluated row a short excerpt of what the model saw and wrote, which is all that a report quotes.

An excerpt is decoded from the tokens, so it cannot hold a column or a field that did not reach the model.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, TypedDict

import numpy as np

from steelyard.data.store.table import Examples, arrays_of
from steelyard.example import ExampleArrays, Ints, shared_length
from steelyard.logging import temporarily

EXCERPT = "report_excerpt"  # the field of an evaluated row
_HEAD_CHARACTERS = 120
_TAIL_CHARACTERS = 280  # rows often share their start, and differ at their end
_are_kept = ContextVar("excerpts_are_kept", default=False)


class Excerpt(TypedDict, total=False):
    prompt: str
    answer: str  # the gold answer
    bad_answer: str
    output: str  # what the model wrote or chose


def keeping_excerpts() -> AbstractContextManager[None]:
    """Makes evaluations inside the block add excerpts to their rows. `evaluate` and `predict` do not use this."""
    return temporarily(_are_kept, True)


def keeps_excerpts() -> bool:
    return _are_kept.get()


def shortened(text: str) -> str:
    """Cuts the middle out of a long text."""
    if len(text) <= _HEAD_CHARACTERS + _TAIL_CHARACTERS:
        return text
    return f"{text[:_HEAD_CHARACTERS]} … {text[-_TAIL_CHARACTERS:]}"


def decoded(tokens: Ints, tokenizer: Any) -> str:
    """Decodes the start and the end of some tokens, without the BOS and the EOS."""
    if len(tokens) and tokens[0] == tokenizer.bos_token_id:
        tokens = tokens[1:]
    # In some encoder-decoders the BOS can come last, since it begins the target.
    while len(tokens) and tokens[-1] in (tokenizer.eos_token_id, tokenizer.bos_token_id):
        tokens = tokens[:-1]
    parts = [tokens]
    if len(tokens) > _HEAD_CHARACTERS + _TAIL_CHARACTERS:  # most tokens have at least one character
        parts = [tokens[:_HEAD_CHARACTERS], tokens[-_TAIL_CHARACTERS:]]
    texts = [tokenizer.decode(part.tolist(), clean_up_tokenization_spaces=False) for part in parts]
    return shortened(" … ".join(texts))


def reply_text(texts: Sequence[Any], calls: Sequence[Mapping[str, Any]]) -> str:
    """Joins a reply's text, or several reference texts, with its tool calls."""
    written = [json.dumps(call.get("function", call), ensure_ascii=False, default=str) for call in calls]
    parts = [" | ".join(map(str, texts)), *written]
    return shortened(" ".join(part for part in parts if part))


def loss_excerpt(examples: Examples, indices: range, tokenizer: Any) -> Excerpt:
    """Quotes the prompt of a row's examples, with its first good answer and its first bad one."""
    excerpt: Excerpt = {}
    for index in indices:
        example = arrays_of(examples, index)
        start = example.answer_start
        weights = example.weights[start:]
        if not weights.any():
            continue
        if "prompt" not in excerpt:
            prompt = example.source.tokens if example.source else example.tokens[:start]
            excerpt["prompt"] = decoded(prompt, tokenizer)
        answer = example.tokens[start : start + np.flatnonzero(weights)[-1] + 1]
        if weights.max() > 0:
            excerpt.setdefault("answer", decoded(answer, tokenizer))
        else:
            excerpt.setdefault("bad_answer", decoded(answer, tokenizer))
    return excerpt


def choice_excerpt(
    chosen: ExampleArrays, gold: list[ExampleArrays], others: list[ExampleArrays], tokenizer: Any
) -> Excerpt:
    """Quotes the query that a question's examples share, the chosen answer, and the right answers."""
    tokens = _with_source(chosen)
    # The query ends where a choice begins, or earlier if each choice has a context of its own.
    end = len(tokens) - len(chosen.tokens) + int(np.flatnonzero(chosen.weights)[0])
    for other in (*gold, *others):
        end = shared_length(tokens[:end], _with_source(other))
    excerpt: Excerpt = {"prompt": decoded(tokens[:end], tokenizer), "output": decoded(tokens[end:], tokenizer).strip()}
    if gold:
        excerpt["answer"] = reply_text([decoded(_with_source(each)[end:], tokenizer).strip() for each in gold], [])
    return excerpt


def _with_source(example: ExampleArrays) -> Ints:
    return np.append(example.source.tokens, example.tokens) if example.source else example.tokens
