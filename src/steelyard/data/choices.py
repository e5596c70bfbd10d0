"""Turns multiple-choice questions into one example for each choice, after their few-shot examples."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from steelyard.data.chat.messages import SYSTEM_ROLES, Message, is_chat, message_of
from steelyard.data.formats.formatter import Formatter
from steelyard.data.formats.questions import Question, QuestionReader
from steelyard.data.formats.spellings import resolve_spellings
from steelyard.data.meaning import prompt_id_of
from steelyard.data.rows.fields import BadRow, BadRows, Fields, Row, RowError, fields_of
from steelyard.data.store.builder import ExamplesBuilder
from steelyard.data.store.schema import EncodingStats, TokenizedExample
from steelyard.data.store.table import Examples
from steelyard.data.tokens.limits import Limits, limits_of
from steelyard.data.tokens.quoted_eos import QUOTED_EOS
from steelyard.data.tokens.text_example import TextExample
from steelyard.data.tokens.tokenize import ExampleTokenizer, warn_of_unknown_tokens
from steelyard.data.tokens.truncation import truncate
from steelyard.data.weights.pieces import Piece
from steelyard.errors import SteelyardError
from steelyard.settings.evaluation import EvalSetSettings

_SHOT_SEPARATOR = "\n\n"


@dataclass(frozen=True)
class EncodedQuestion:
    """A question whose choices are consecutive examples, beginning at the index `first`."""

    fields: dict[str, Any]
    first: int
    lengths: list[int]  # of the choices, in characters
    gold: list[int]


class QuestionEncoder:
    """Tokenises each choice of a row after its query, with weight on the choice alone."""

    def __init__(self, reader: QuestionReader, tokenizer: Any, config: Any, settings: EvalSetSettings) -> None:
        self.reader = reader
        self.settings = settings
        self.warnings = reader.warnings
        self.tokenize = ExampleTokenizer(tokenizer, config, with_eos=False, allow_markers=settings.allow_turn_markers)
        self.formatter = Formatter(settings, tokenizer, config, self.warnings)
        self.limits = limits_of(settings, tokenizer, config)
        # A completion template has a separator of its own.
        self.separator = "" if reader.has_completion_template else settings.separator

    def __call__(
        self, rows: Sequence[Row | BadRow], shot_rows: Sequence[Row | BadRow]
    ) -> tuple[list[EncodedQuestion], Examples]:
        """Encodes every row.

        `shot_rows` begins with the few-shot examples. The rest are spares, used when a scored row is itself a shot.
        """
        bad = BadRows()
        bad_shots = BadRows()
        shots = self._read_shots(shot_rows, bad_shots)
        questions = list(self._questions(rows, bad))
        self.reader.numbering.finish()
        if bad_shots.count:
            raise SteelyardError(f"The few-shot examples cannot be used:\n{bad_shots.listing()}")

        builder = ExamplesBuilder()
        encoded = []
        first = 0
        for row, question in questions:
            self.warnings.place = row.place
            try:
                examples = self._examples(question, self._shots_for(question, shots), row)
            except RowError as error:
                bad.add(row.place, error)
                continue
            encoded.append(EncodedQuestion(row.fields, first, list(map(len, question.choices)), question.gold))
            builder.add_row(row.place, row.fields)
            for example in examples:
                builder.add_answer([example], prompt_id_of(str(question.query)))
            first += len(examples)
        bad.finish(len(rows), skip=self.settings.skip_bad_rows)
        self.warnings.emit()
        self.formatter.chat.warn_of_unused_settings(is_training=False)
        stored = builder.finish(EncodingStats(len(rows), bad.count, *self.limits))
        warn_of_unknown_tokens(stored, self.tokenize.tokenizer)
        return encoded, stored

    def _read_shots(self, rows: Sequence[Row | BadRow], bad: BadRows) -> list[Question]:
        """Reads the few-shot examples, and then the spares. A spare that cannot be used is not reported."""
        count = self.settings.shots
        shots = []
        for row, shot in self._questions(rows[:count], bad):
            if not shot.gold:
                bad.add(row.place, "it is a few-shot example without an answer. Give it one, or set shots_data.")
            shots.append(shot)
        spares = [shot for _, shot in self._questions(rows[count:], BadRows()) if shot.gold]
        return shots + spares

    def _questions(self, rows: Iterable[Row | BadRow], bad: BadRows) -> Iterator[tuple[Row, Question]]:
        for row in rows:
            self.warnings.place = row.place
            try:
                yield Row(fields_of(row), row.place), self.reader(fields_of(row))
            except RowError as error:
                bad.add(row.place, error)

    def _shots_for(self, question: Question, shots: list[Question]) -> list[Question]:
        """Leaves the row itself out of its shots, where it would show the model its answer."""
        count = self.settings.shots
        others = [shot for shot in shots if replace(shot, gold=question.gold) != question]
        if others[:count] != shots[:count]:
            self.warnings.add("A scored row is also a few-shot row. It is left out of its own few-shot prompt.")
        return others[:count]

    def _examples(self, question: Question, shots: list[Question], row: Row) -> list[TokenizedExample]:
        chat = bool(self.settings.chat) or is_chat(question.query)
        texts = []
        render = self._as_chat if chat else self._as_text
        for variant in question.by_context():
            query, choices = render(variant, shots, self._context_fields(row))
            # As in lm-eval, whitespace at the end of the query is scored with the choice.
            context = query.rstrip()
            space = query[len(context) :]
            prompt = Piece(context, 0.0, "prompt")
            texts += [TextExample([prompt, Piece(space + choice, 1.0)], chat) for choice in choices]
        inputs = self.formatter.source_inputs(Fields(row.fields))
        tokenized = self.tokenize([self.formatter.for_model(text, inputs) for text in texts])
        if any(example.quoted_eos for example in tokenized):
            self.warnings.add(QUOTED_EOS)
        examples = [self._truncated(example, index) for index, example in enumerate(tokenized)]
        if question.contexts is None and any(example.is_cut for example in examples):
            examples = self._with_same_query(tokenized)
        num_distinct_examples = len({tuple(example.tokens) for example in examples})
        num_distinct_texts = len({text.text for text in texts})
        if num_distinct_examples < num_distinct_texts:
            self.warnings.add(
                "Different choices have the same tokens, so they always tie. The tokenizer lacks some text."
            )
        return examples

    def _context_fields(self, row: Row) -> Fields:
        """Returns the fields that training would put before the query, such as `system`."""
        fields = Fields(row.fields)
        if self.reader.prompt:
            fields.drop(*self.reader.prompt.columns)
        resolve_spellings(fields, self.warnings, find_answers=False)
        return fields

    def _as_text(self, question: Question, shots: list[Question], fields: Fields) -> tuple[str, list[str]]:
        answered = [self.separator.join(shot.answered()) for shot in shots]
        query = _SHOT_SEPARATOR.join([*answered, self.formatter.plain_prompt(question.query, fields)])
        choices = [self.separator + choice for choice in question.choices]
        if query.endswith(" ") and choices[0].startswith(" "):
            self.warnings.add("The query ends in a space, which makes two spaces before each choice. Remove it.")
        return query, choices

    def _as_chat(self, question: Question, shots: list[Question], fields: Fields) -> tuple[str, list[str]]:
        """Returns the query after its shots, and each choice, as the chat template writes them."""
        formatter = self.formatter
        shot_messages = []
        for shot in shots:
            query, answer = shot.answered()
            messages, prefill = self._split_at_open_turn(formatter.prompt_messages(query, "query"))
            shot_messages += [*messages, message_of("assistant", self._continued(prefill, answer))]

        messages, prefill = self._split_at_open_turn(formatter.prompt_messages(question.query, "query"))
        chat = formatter.conversation(messages, fields)
        if shot_messages:  # The system prompt appears only once, before the shots.
            system = [message for message in chat.messages if message.role in SYSTEM_ROLES]
            turns = [message for message in [*shot_messages, *chat.messages] if message.role not in SYSTEM_ROLES]
            chat = chat.with_messages(system + turns)

        replies = [formatter.chat.reply(self._continued(prefill, choice), chat) for choice in question.choices]
        rendered_prefill = ""
        if prefill:  # It belongs to the query, so it is not scored.
            rendered_prefill = os.path.commonprefix([formatter.chat.reply(prefill.rstrip(), chat), *replies])
        room = self.limits.tokens
        if room:
            room -= len(self.tokenize.tokenizer.tokenize(max(replies, key=len)))
        prompt = formatter.chat.prompt(chat, room, with_opening=True) + rendered_prefill
        return prompt, [reply[len(rendered_prefill) :] for reply in replies]

    @staticmethod
    def _split_at_open_turn(messages: list[Message]) -> tuple[list[Message], str]:
        """Separates the prefill from the messages. That is the start of the reply, which each choice continues."""
        if messages and messages[-1].role == "assistant" and not messages[-1].calls:
            return messages[:-1], messages[-1].text
        return messages, ""

    def _continued(self, prefill: str, choice: str) -> str:
        needs_separator = prefill[-1:].strip() and choice[:1].strip()
        return prefill + self.settings.separator + choice if needs_separator else prefill + choice

    def _with_same_query(self, examples: list[TokenizedExample]) -> list[TokenizedExample]:
        """Cuts as much from the query of each choice as the longest needs, so that their scores can be compared."""
        assert self.limits.tokens is not None
        excess = max(len(example.tokens) for example in examples) - self.limits.tokens
        truncated = []
        for example in examples:
            limits = Limits(len(example.tokens) - excess)
            parts, _ = truncate(example, limits, "cut_prompt", self.tokenize.bos, self.tokenize.eos)
            truncated.append(parts[0])
        return truncated

    def _truncated(self, example: TokenizedExample, index: int) -> TokenizedExample:
        if not any(example.weights):
            raise RowError(f"choice {index} makes no token that can be scored. Give it text, and a query.")
        # The question is at the end of the query, so the start is what gets cut.
        policy = "error" if self.settings.long_rows == "error" else "cut_prompt"
        try:
            (truncated,), outcomes = truncate(example, self.limits, policy, self.tokenize.bos, self.tokenize.eos)
        except RowError:
            if example.source is not None:
                raise
            raise RowError(
                f"with choice {index} it has {len(example.tokens):,} tokens. Raise max_length ({self.limits.tokens:,})."
            ) from None
        if outcomes:
            limit = self.limits.source or self.limits.tokens
            self.warnings.add(f"The start of the query is cut to fit {limit:,} tokens.")
        return truncated
