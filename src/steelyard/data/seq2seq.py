"""Rows for an encoder-decoder: the prompt is the source, and the answer is the target."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from steelyard.data.chat.markers import has_escapes
from steelyard.data.pieces import TextExample, end_weight, part_of_text, split_at_answer
from steelyard.data.rows import RowError, RowWarnings
from steelyard.data.tokenize import ExampleTokenizer, TokenizedExample
from steelyard.data.truncation import Limits
from steelyard.data.values import as_list, is_blank
from steelyard.errors import SteelyardError
from steelyard.example import global_mask


def is_seq2seq(config: Any) -> bool:
    return bool(getattr(config, "is_encoder_decoder", False))


def with_source(draft: TextExample, mask: Any, warnings: RowWarnings) -> TextExample:
    """The draft with its prompt as the source. Space at the join belongs to neither side."""
    if draft.given:
        return draft
    before, answer = split_at_answer(draft.pieces)
    source, text = "".join(piece.text for piece in before).rstrip(), "".join(piece.text for piece in answer)
    if not source:
        raise RowError("it has no prompt, which an encoder-decoder takes as its source. Give prompt and completion.")
    if any(piece.weight for piece in before):
        warnings.add("Only a row's last answer is an encoder-decoder's target. Earlier ones are part of the source.")
    pieces = part_of_text(answer, len(text) - len(text.lstrip()), len(text))
    return replace(draft, pieces=pieces, source=source, global_attention_mask=listed_mask(mask))


def listed_mask(value: Any) -> list[int] | None:
    """A row's `global_attention_mask`, where it has one."""
    if is_blank(value):
        return None
    items = as_list(value, "global_attention_mask", "[1, 0, 0]")
    try:
        return global_mask(items, len(items))
    except SteelyardError:
        raise RowError("global_attention_mask may hold only 0 and 1. Give one for each source token.") from None


def takes_global_attention(config: Any) -> bool:
    return is_seq2seq(config) and hasattr(config, "attention_window")


class Seq2SeqTokenizer(ExampleTokenizer):
    """Tokenises source and target apart, each as the tokenizer would."""

    def __call__(self, drafts: Sequence[TextExample]) -> list[TokenizedExample]:
        texts = list(dict.fromkeys(draft.source for draft in drafts if draft.source is not None))
        sources = dict(zip(texts, self._sources(texts), strict=True))
        for text in {draft.source or "" for draft in drafts if draft.chat and self.has_offsets}:
            if has_escapes(text):
                sources[text], _ = self._with_escapes(text, special=True)
        rows = super().__call__(drafts)
        for draft, row in zip(drafts, rows, strict=True):
            if draft.given:
                row.source, row.global_attention_mask = draft.given.source, draft.given.global_attention_mask
            else:
                row.source, row.global_attention_mask = sources[draft.source or ""], draft.global_attention_mask
            row.answer_start = 0 if draft.given else len(self.leading)
        return rows

    def _sources(self, texts: list[str]) -> list[list[int]]:
        rows = self.tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"] if texts else []
        for tokens in rows:  # a text may hold the special tokens that the tokenizer adds
            while tokens[:2] == [self.bos] * 2:
                del tokens[0]
            while tokens[-2:] == [self.eos] * 2:
                del tokens[-1]
        return rows

    def _tokenise(self, text: str | list[str], *, special: bool = False) -> Any:
        return self.tokenizer(text_target=text, add_special_tokens=special, return_attention_mask=False, verbose=False)

    def _opened(self, tokens: list[int], weights: list[float], draft: TextExample) -> tuple[list[int], list[float]]:
        """The decoder has to write its BOS, so that is trained with a right answer. It is no part of a choice."""
        opening = [] if tokens[: len(self.leading)] == self.leading else self.leading
        weight = end_weight(draft.pieces[::-1]) if self.with_eos else 0.0
        return opening + tokens, [weight] * len(opening) + weights


def truncate_seq2seq(
    row: TokenizedExample, limits: Limits, policy: str, example_tokenizer: ExampleTokenizer
) -> tuple[list[TokenizedExample], list[str]]:
    """The row within its limits, or nothing where it is dropped; and what was done to it."""
    outcomes, source, mask = [], row.source or [], row.global_attention_mask
    if mask is not None:
        if any(mask[len(source) :]):
            raise RowError(f"global_attention_mask marks a token beyond the source's {len(source):,}. Mend it.")
        mask = (mask + [0] * len(source))[: len(source)]
        row = replace(row, global_attention_mask=mask)
    if limits.source and len(source) > limits.source:
        if policy == "error":
            raise RowError(
                f"its source has {len(source):,} tokens. Raise max_source_length ({limits.source:,}), "
                "or change long_rows."
            )
        # The cut spares the special token at that end.
        if policy == "cut_prompt":
            first = int(source[0] == example_tokenizer.bos)
        else:
            first = limits.source - int(source[-1] == example_tokenizer.eos)
        rest = len(source) - (limits.source - first)
        source, mask = source[:first] + source[rest:], mask and mask[:first] + mask[rest:]
        row = replace(row, source=source, global_attention_mask=mask)
        outcomes.append("cut_prompt" if policy == "cut_prompt" else "cut_source")
    if limits.tokens and len(row.tokens) > limits.tokens:
        if policy not in ("cut_end", "drop") and any(row.weights[limits.tokens :]):
            raise RowError(
                f"its target has {len(row.tokens):,} tokens, and the limit is {limits.tokens:,}. "
                "Raise max_target_length if the model allows it, or set long_rows to cut_end or drop."
            )
        row = replace(row, tokens=row.tokens[: limits.tokens], weights=row.weights[: limits.tokens])
        outcomes.append("cut_end")
    return ([], ["drop"]) if outcomes and policy == "drop" else ([row], outcomes)
