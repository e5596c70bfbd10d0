"""Turns multiple-choice questions into one example for each choice, after their few-shot examples."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from steelyard.corrections import note_correction
from steelyard.data.chat.messages import Message, is_chat, message_of, parse_messages
from steelyard.data.dataset import EncodingStats, Examples, ExamplesBuilder, TokenizedExample
from steelyard.data.format import Formatter
from steelyard.data.questions import Question, QuestionReader
from steelyard.data.rows import BadRow, BadRows, Fields, Row, RowError, fields_of
from steelyard.data.text_example import Piece, TextExample
from steelyard.data.tokenize import ExampleTokenizer, warn_of_unknown_tokens
from steelyard.data.truncation import limits_of, truncate
from steelyard.errors import SteelyardError
from steelyard.settings.evaluation import EvalSetSettings

_SHOT_SEPARATOR = "\n\n"


@dataclass(frozen=True)
class EncodedQuestion:
    """A row whose choices are the examples from `first` on."""

    fields: dict[str, Any]
    first: int
    lengths: list[int]  # of the choices, in characters
    gold: list[int]


class QuestionEncoder:
    def __init__(self, reader: QuestionReader, tokenizer: Any, config: Any, settings: EvalSetSettings) -> None:
        self.reader, self.settings, self.warnings = reader, settings, reader.warnings
        self.tokenize = ExampleTokenizer(tokenizer, config, with_eos=False)
        self.formatter = Formatter(settings, tokenizer, config, self.warnings)
        self.limits = limits_of(settings, tokenizer, config)
        self.separator = "" if reader.brings_separator else settings.separator  # a completion template has its own

    def __call__(
        self, rows: Sequence[Row | BadRow], shot_rows: Sequence[Row | BadRow]
    ) -> tuple[list[EncodedQuestion], Examples]:
        """Encodes every row. Of `shot_rows`, those past the number of shots are spares."""
        bad, bad_shots, count = BadRows(), BadRows(), self.settings.shots
        shots = []
        for row, shot in self._questions(shot_rows[:count], bad_shots):
            if not shot.gold:
                bad_shots.add(row.place, "it is a shot, but has no answer. Give it one, or set shots_data.")
            shots.append(shot)
        shots += [shot for _, shot in self._questions(shot_rows[count:], BadRows()) if shot.gold]
        questions = list(self._questions(rows, bad))
        self.reader.numbering.conclude()
        if bad_shots.count:
            raise SteelyardError(f"The shots cannot be used:\n{bad_shots.listing()}")
        builder, encoded, first = ExamplesBuilder(), [], 0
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
                builder.add_example(example, str(question.query))
            first += len(examples)
        bad.conclude(len(rows), skip=self.settings.skip_bad_rows)
        self.warnings.give()
        stored = builder.finish(EncodingStats(len(rows), bad.count, *self.limits))
        warn_of_unknown_tokens(stored, self.tokenize.tokenizer)
        return encoded, stored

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
        others = [shot for shot in shots if (shot.query, shot.choices) != (question.query, question.choices)]
        if others[:count] != shots[:count]:
            self.warnings.add("A scored row is also among the shots, so that shot is left out for it.")
            note_correction("shots")
        return others[:count]

    def _examples(self, question: Question, shots: list[Question], row: Row) -> list[TokenizedExample]:
        chat = bool(self.settings.chat) or is_chat(question.query)
        query, choices = self._as_chat(question, shots) if chat else self._as_text(question, shots)
        # As in lm-eval, whitespace at the end of the query is scored with the choice.
        context = query.rstrip()
        space = query[len(context) :]
        texts = [TextExample([Piece(context, 0.0), Piece(space + choice, 1.0)], chat) for choice in choices]
        tokenized = self.tokenize(self.formatter.for_model(texts, Fields(row.fields)))
        examples = [self._truncated(example, index) for index, example in enumerate(tokenized)]
        if len({tuple(example.tokens) for example in examples}) < len(set(choices)):
            self.warnings.add(
                "Different choices have the same tokens, so they always tie. The tokenizer lacks some text."
            )
        return examples

    def _as_text(self, question: Question, shots: list[Question]) -> tuple[str, list[str]]:
        answered = [f"{shot.query}{self.separator}{shot.choices[shot.gold[0]]}" for shot in shots]
        query = _SHOT_SEPARATOR.join([*answered, question.query])
        choices = [self.separator + choice for choice in question.choices]
        if query.endswith(" ") and choices[0].startswith(" "):
            self.warnings.add("The query ends in a space, which makes two spaces before each choice. Remove it.")
        return query, choices

    def _as_chat(self, question: Question, shots: list[Question]) -> tuple[str, list[str]]:
        chat, messages = self.formatter.chat, []
        for shot in shots:
            messages += [*self._messages(shot), message_of("assistant", shot.choices[shot.gold[0]])]
        query = chat.prompt(messages + self._messages(question), None, self.warnings)
        return query, [chat.reply(choice, self.warnings) for choice in question.choices]

    def _messages(self, question: Question) -> list[Message]:
        if is_chat(question.query):
            return parse_messages(question.query, "query", self.warnings, trained=False)
        return [message_of("user", question.query)]

    def _truncated(self, example: TokenizedExample, index: int) -> TokenizedExample:
        if not any(example.weights):
            raise RowError(f"choice {index} makes no token that can be scored. Give it text, and a query.")
        # The question stands at the end of the query, so that is kept.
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
            self.warnings.add(
                f"The start of the query is cut to fit {self.limits.source or self.limits.tokens:,} tokens."
            )
        return truncated
