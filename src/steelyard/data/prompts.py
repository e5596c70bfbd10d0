"""Rows as prompts to generate from, each with the references that its output is held against."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from steelyard.corrections import corrected
from steelyard.data.building import ExamplesBuilder, prompt_digest
from steelyard.data.chat.markers import unescaped
from steelyard.data.chat.messages import is_chat, message_of, parse_messages
from steelyard.data.dataset import EncodingStats, Examples
from steelyard.data.marks import take_marks
from steelyard.data.pieces import Piece, TextExample, split_at_answer
from steelyard.data.rows import BadRow, BadRows, Fields, Row, RowError, RowWarnings, shown
from steelyard.data.seq2seq import Seq2SeqTokenizer, is_seq2seq, listed_mask, takes_global_attention, truncate_seq2seq
from steelyard.data.shapes import Shapes
from steelyard.data.spellings import resolve_spellings
from steelyard.data.templates import Template, label_text, templates_of
from steelyard.data.tokenize import ExampleTokenizer, TokenizedExample
from steelyard.data.truncation import OUTCOMES, Limits, limits_of
from steelyard.data.unknown_tokens import warn_of_unknown_tokens
from steelyard.data.unused import check_media
from steelyard.data.values import as_text, flag_in, is_true_or_false, unpacked
from steelyard.errors import SteelyardError
from steelyard.example import Example
from steelyard.settings.evaluation import EvalSetSettings

DEFAULT_NEW_TOKENS = 256
# Stands in for the answer, to see which of a prompt's last spaces training would have joined to that.
_ANY_WORD = "the"


class Prompts(NamedTuple):
    examples: Examples  # each prompt as tokens without weights, or as a source; the meta is its row
    references: list[list[str]]


def row_of_example(example: Example, place: str) -> Row:
    """An encoded example as a row that `PromptEncoder` takes."""
    return Row({**example.meta, Example: example}, place)  # type: ignore[dict-item]


class PromptEncoder:
    """Never lets a reference near the prompt: a row gives the same tokens with and without one."""

    def __init__(
        self, tokenizer: Any, config: Any, settings: EvalSetSettings, label_names: Mapping[str, Sequence[str]]
    ) -> None:
        self.tokenizer, self.config, self.settings, self.warnings = tokenizer, config, settings, RowWarnings()
        self.seq2seq = is_seq2seq(config)
        self.example_tokenizer = (Seq2SeqTokenizer if self.seq2seq else ExampleTokenizer)(tokenizer, with_eos=False)
        self.shapes = Shapes(settings, tokenizer, config, self.warnings)
        self.templates = templates_of(settings, label_names)
        self.limits = limits_of(settings, tokenizer, config)
        if not self.seq2seq:
            self.limits = Limits(self._causal_room())

    def __call__(self, rows: Sequence[Row | BadRow]) -> Prompts:
        builder, references, bad = ExamplesBuilder(), [], BadRows()
        for row in rows:
            self.warnings.place = row.place
            try:
                if isinstance(row, BadRow):
                    raise RowError(row.problem)
                fields: dict[Any, Any] = dict(row.fields)
                given = fields.pop(Example, None)
                draft, own = self._from_example(given) if given else self._read(fields)
                own, fitted = self._references(fields, own, templated=not given), self._fitted(self._tokenised(draft))
            except RowError as error:
                bad.add(row.place, error)
                continue
            for prompt in fitted:
                builder.add_row(row.place, fields)
                builder.add_example(prompt, prompt_digest(draft.text))
                references.append(own)
        bad.conclude(len(rows), skip=self.settings.skip_bad_rows)
        self.warnings.give()
        if not references:
            raise SteelyardError(f"Every prompt is over {self.limits}. Raise the limit, or change long_rows.")
        examples = builder.finish(EncodingStats(len(rows), bad.count, *self.limits))
        warn_of_unknown_tokens(examples, self.tokenizer)
        return Prompts(examples, references)

    def _read(self, row: Mapping[str, Any]) -> tuple[TextExample, list[str]]:
        """The prompt, and the answers that the row's shape holds."""
        fields = Fields(row)
        resolve_spellings(fields, find_answers="prompt" not in self.templates)
        check_media(fields, self.warnings, refuse=False)
        answers: list[str] = []
        # In the order in which training tells shapes apart.
        if "prompt" in self.templates:
            for column in self.templates["prompt"].columns:
                fields.take(column)
            draft = self._asking(self.templates["prompt"].render(row), fields)
        elif fields.has("input_ids", "pieces", "chosen", "completion"):
            draft, answers = self._as_in_training(fields)
        elif name := fields.first("messages", "conversations"):
            messages = parse_messages(fields.get(name), name, self.warnings)
            if messages and messages[-1].role == "assistant":
                reply = messages.pop()
                answers = [] if (reply.weight or 0) < 0 else [reply.text]
            draft = self._chat(messages, fields)
        elif fields.has("instruction"):
            answered = fields.has("output", "instances")
            if not answered:
                fields.put("output", _ANY_WORD)
            draft, answers = self._as_in_training(fields)
            answers *= answered
        elif name := fields.first("prompt", "query"):
            draft = self._asking(fields.get(name), fields)
        elif fields.has("text"):
            draft = TextExample([Piece(as_text(fields.get("text"), "text"), 0.0)])
        else:
            raise RowError(
                f"its fields {shown(list(map(str, row)))} hold no prompt. Name one, as in --prompt '{{question}}'."
            )
        mask = listed_mask(row.get("global_attention_mask")) if takes_global_attention(self.config) else None
        return replace(draft, global_attention_mask=mask), answers

    def _as_in_training(self, fields: Fields) -> tuple[TextExample, list[str]]:
        answer = fields.get("completion")
        if isinstance(answer, list | tuple) and all(isinstance(item, str) for item in answer):
            fields.put("completion", _ANY_WORD)
        if fields.has("input_ids"):  # or a flag for the row would be taken for a mask of its tokens
            take_marks(fields, "row")
        whole = self.shapes.recognised(fields)[0]
        if whole.given:
            return self._from_example(whole.given)
        before, pieces = split_at_answer(whole.pieces)
        draft = TextExample([Piece("".join(piece.text for piece in before), 0.0)], whole.chat)
        return draft, [unescaped("".join(piece.text for piece in pieces if piece.role != "end"))]

    def _asking(self, prompt: Any, fields: Fields) -> TextExample:
        if is_chat(prompt):
            return self._chat(parse_messages(prompt, "prompt", self.warnings, trained=False), fields)
        if self.settings.chat:
            return self._chat([message_of("user", as_text(prompt, "prompt"))], fields)
        return TextExample([Piece(self.shapes.plain_prompt(prompt, fields), 0.0)])

    def _chat(self, messages: list[Any], fields: Fields) -> TextExample:
        if any(message.role == "system" for message in messages[:1]) and fields.get("system"):
            corrected("columns")
        text = self.shapes.chat.prompt(*self.shapes.in_context(messages, fields), self.warnings)
        return TextExample([Piece(text, 0.0)], chat=True)

    def _from_example(self, example: Example) -> tuple[TextExample, list[str]]:
        if (example.source is not None) != self.seq2seq:
            raise RowError("it was encoded for another kind of model. Pass model= to sy.encode.")
        # The answer is the last run of weighted tokens.
        starts = [
            i for i in range(1, len(example.weights)) if example.weights[i] and (i == 1 or not example.weights[i - 1])
        ]
        start = 0 if self.seq2seq else starts[-1] if starts else len(example.tokens)
        answer = self.tokenizer.decode(example.tokens[start:], skip_special_tokens=True)
        prompt = Example(example.tokens[:start], [0.0] * start, example.source, {}, example.global_attention_mask)
        return TextExample([], given=prompt), [answer] if max(example.weights, default=0) > 0 else []

    def _references(self, row: Mapping[str, Any], own: list[str], *, templated: bool) -> list[str]:
        fields, template = Fields(row), self.templates.get("completion") if templated else None
        if column := self.settings.reference_column:
            own = _texts(Template("", "reference_column", {}).value(row, column), column)
        elif name := fields.first("references", "reference"):
            own = _texts(fields.get(name), name)
        elif template and any(map(fields.has, template.columns)):
            own = [template.render(row)]
        elif templated and (name := fields.first("completion", "chosen", "output")):
            own = _texts(fields.get(name), name)
        if own and not column and self._is_negative(fields):
            self.warnings.add("The answer of a negative row is no reference, so its output is not judged.")
            return []
        return [text.strip() for text in own if text.strip()]

    def _is_negative(self, fields: Fields) -> bool:
        as_in_0_1 = fields.get("negative") is True or fields.get("label") is False
        for template in self.templates.values():
            for column in template.columns:
                fields.take(column)
        label, negative = fields.get("label"), False
        with suppress(RowError):  # these columns need not be marks in a set that is only generated for
            negative = take_marks(fields, "row").signed_weight(1.0) < 0
        negative |= is_true_or_false(label) and not flag_in(label)
        if negative != as_in_0_1:
            corrected("marks")
        return negative

    def _tokenised(self, draft: TextExample) -> TokenizedExample:
        text = draft.text
        if self.seq2seq:
            if not draft.given and not text.strip():
                raise RowError("its prompt is empty. Give the encoder some text.")
            (row,) = self.example_tokenizer([replace(draft, pieces=[], source=text.rstrip())])
            return replace(row, tokens=[], weights=[])
        if not draft.given and (not text or text[-1].isspace()):
            (row,) = self.example_tokenizer([replace(draft, pieces=[Piece(text, 0.0), Piece(_ANY_WORD, 1.0)])])
            tokens = row.tokens[: row.weights.index(1.0)] if 1.0 in row.weights else []
        else:
            tokens = self.example_tokenizer([draft])[0].tokens
        if not tokens:
            raise RowError("its prompt has no tokens, and the tokenizer has no BOS to start from. Give it text.")
        return TokenizedExample(tokens, [0.0] * len(tokens))

    def _fitted(self, row: TokenizedExample) -> list[TokenizedExample]:
        policy, limit = self.settings.long_rows, self.limits.tokens
        if self.seq2seq:
            rows, outcomes = truncate_seq2seq(row, self.limits, policy, self.example_tokenizer)
            for outcome in outcomes:
                self.warnings.add(f"A row over {self.limits.source:,} source tokens is {OUTCOMES[outcome]}.")
            return rows
        if not limit or len(row.tokens) <= limit:
            return [row]
        if policy == "error":
            raise RowError(
                f"its prompt has {len(row.tokens):,} tokens, and there is room for {limit:,}. "
                "Lower max_new_tokens, raise max_length, or change long_rows."
            )
        self.warnings.add(f"A prompt over {limit:,} tokens {'is dropped' if policy == 'drop' else 'loses its start'}.")
        kept = int(row.tokens[0] == self.example_tokenizer.bos and limit > 1)
        return (
            []
            if policy == "drop"
            else [TokenizedExample(row.tokens[:kept] + row.tokens[kept - limit :], [0.0] * limit)]
        )

    def _causal_room(self) -> int | None:
        """The longest prompt that leaves the model room to write."""
        positions = limits_of(self.settings.model_copy(update={"max_length": None}), self.tokenizer, self.config).tokens
        if not positions or (self.settings.max_length or 0) > positions:
            return self.limits.tokens
        new = self.settings.max_new_tokens or min(DEFAULT_NEW_TOKENS, positions // 2)
        if new >= positions:
            raise SteelyardError(f"max_new_tokens is {new:,}, but the model has {positions:,} positions. Lower it.")
        return min(self.limits.tokens or positions, positions - new)


def _texts(value: Any, name: str) -> list[str]:
    """One reference or a list of them. Of messages, the last one counts."""
    if is_chat(value) and (isinstance(value, str) or not all(isinstance(item, str | int | float) for item in value)):
        return [parse_messages([value] if isinstance(value, Mapping) else value, name, RowWarnings())[-1].text]
    # A completion that looks like a Python list may be the very text to write.
    starts = ('["',) if name in ("completion", "chosen", "output") else ('["', "['")
    items = unpacked(value) if isinstance(value, str) and value.startswith(starts) else value
    items = items if isinstance(items, list | tuple) else [value]
    return [label_text(item, None, name) for item in items if item is not None]
