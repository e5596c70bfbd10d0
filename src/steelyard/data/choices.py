"""Turns a set of questions into one example for each choice."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from steelyard.corrections import corrected
from steelyard.data.building import ExamplesBuilder, prompt_digest
from steelyard.data.chat.messages import Message, is_chat, message_of, parse_messages
from steelyard.data.chat.turns import ChatFormat
from steelyard.data.dataset import EncodingStats, Examples
from steelyard.data.pieces import Piece, TextExample
from steelyard.data.questions import Question, QuestionReader
from steelyard.data.rows import BadRow, BadRows, Row, RowError
from steelyard.data.seq2seq import Seq2SeqTokenizer, is_seq2seq, takes_global_attention, truncate_seq2seq, with_source
from steelyard.data.tokenize import ExampleTokenizer, TokenizedExample
from steelyard.data.truncation import fit, limits_of
from steelyard.data.unknown_tokens import warn_of_unknown_tokens
from steelyard.errors import SteelyardError
from steelyard.settings.evaluation import EvalSetSettings

_SHOT_SEPARATOR = "\n\n"


@dataclass(frozen=True)
class EncodedQuestion:
    """A row, whose choices are the examples from `first` on."""

    fields: dict[str, Any]
    first: int
    lengths: list[int]  # of the choices, in characters
    right: list[int]


class QuestionEncoder:
    def __init__(self, reader: QuestionReader, tokenizer: Any, config: Any, settings: EvalSetSettings) -> None:
        self.reader, self.settings = reader, settings
        self.config, self.seq2seq = config, is_seq2seq(config)
        self.example_tokenizer = (Seq2SeqTokenizer if self.seq2seq else ExampleTokenizer)(tokenizer, with_eos=False)
        self.chat = ChatFormat(tokenizer, settings)
        self.limits = limits_of(settings, tokenizer, config)
        self.warnings, self.bad = reader.warnings, BadRows()
        # A completion template holds its own space.
        self.separator = "" if reader.brings_separator else settings.separator

    def __call__(
        self, rows: Sequence[Row | BadRow], shot_rows: Sequence[Row | BadRow]
    ) -> tuple[list[EncodedQuestion], Examples]:
        """Of `shot_rows`, those past the number of shots are spares."""
        count = self.settings.shots
        shots = list(self._questions(shot_rows[:count], self.bad))
        for row, shot in shots:
            if not shot.right:
                self.bad.add(row.place, "it is a shot, but has no answer. Give it one, or set shots_data.")
        bad_shots = self.bad.count and self.bad.listing()
        shots += [(row, shot) for row, shot in self._questions(shot_rows[count:], BadRows()) if shot.right]
        questions = list(self._questions(rows, self.bad))
        self.reader.numbering.conclude()
        if bad_shots:
            raise SteelyardError(f"The shots cannot be used:\n{bad_shots}")
        builder, asked, first = ExamplesBuilder(), [], 0
        for row, question in questions:
            self.warnings.place = row.place
            try:
                examples = self._examples(question, self._shots_for(question, [shot for _, shot in shots]), row)
            except RowError as error:
                self.bad.add(row.place, error)
                continue
            asked.append(EncodedQuestion(row.fields, first, list(map(len, question.choices)), question.right))
            builder.add_row(row.place, row.fields)
            for example in examples:
                builder.add_example(example, prompt_digest(str(question.query)))
            first += len(examples)
        self.bad.conclude(len(rows), skip=self.settings.skip_bad_rows)
        self.warnings.give()
        stored = builder.finish(EncodingStats(len(rows), self.bad.count, *self.limits))
        warn_of_unknown_tokens(stored, self.example_tokenizer.tokenizer)
        return asked, stored

    def _shots_for(self, question: Question, shots: list[Question]) -> list[Question]:
        """A row is never its own shot, which would show the model its answer."""
        count = self.settings.shots
        others = [shot for shot in shots if (shot.query, shot.choices) != (question.query, question.choices)]
        if others[:count] != shots[:count]:
            self.warnings.add("A scored row is also among the shots, so that shot is left out for it.")
            corrected("shots")
        return others[:count]

    def _questions(self, rows: Iterable[Row | BadRow], bad: BadRows) -> Iterator[tuple[Row, Question]]:
        for row in rows:
            self.warnings.place = row.place
            try:
                if isinstance(row, BadRow):
                    raise RowError(row.problem)
                yield row, self.reader(row.fields)
            except RowError as error:
                bad.add(row.place, error)

    def _examples(self, question: Question, shots: list[Question], row: Row) -> list[TokenizedExample]:
        chat = bool(self.settings.chat) or is_chat(question.query)
        if chat:
            messages: list[Message] = []
            for shot in shots:
                messages += [*self._asking(shot), message_of("assistant", shot.choices[shot.right[0]])]
            query, separator = self.chat.prompt(messages + self._asking(question), None, self.warnings), ""
            choices = [self.chat.reply(choice, self.warnings) for choice in question.choices]
        else:
            answered = [f"{shot.query}{self.separator}{shot.choices[shot.right[0]]}" for shot in shots]
            query, separator = _SHOT_SEPARATOR.join([*answered, question.query]), self.separator
            choices = question.choices
            if query.endswith(" ") and (separator + choices[0]).startswith(" "):
                self.warnings.add("The query ends in a space, which makes two spaces before each choice. Remove it.")
        # As in lm-eval, whitespace at the end of the query is scored with the choice.
        context = query.rstrip()
        lead = query[len(context) :] + separator
        drafts = [TextExample([Piece(context, 0.0), Piece(lead + choice, 1.0)], chat) for choice in choices]
        if self.seq2seq:
            mask = row.fields.get("global_attention_mask") if takes_global_attention(self.config) else None
            drafts = [with_source(draft, mask, self.warnings) for draft in drafts]
        examples = [self._fitted(example, index) for index, example in enumerate(self.example_tokenizer(drafts))]
        if len({tuple(example.tokens) for example in examples}) < len(set(choices)):
            self.warnings.add(
                "Different choices have the same tokens, so they always tie. The tokenizer lacks some text."
            )
        return examples

    def _asking(self, question: Question) -> list[Message]:
        if is_chat(question.query):
            return parse_messages(question.query, "query", self.warnings, trained=False)
        return [message_of("user", question.query)]

    def _fitted(self, example: TokenizedExample, index: int) -> TokenizedExample:
        if not any(example.weights):
            raise RowError(f"choice {index} makes no token that can be scored. Give it text, and a query.")
        # The question stands at the end of the query, so that is kept.
        limit, policy = self.limits.tokens, "error" if self.settings.long_rows == "error" else "cut_prompt"
        if self.seq2seq:
            (example,), cuts = truncate_seq2seq(example, self.limits, policy, self.example_tokenizer)
            if cuts:
                self.warnings.add(f"The start of the query is cut to fit {self.limits.source:,} tokens.")
        if not limit or len(example.tokens) <= limit:
            return example
        self.warnings.add(f"The start of the query is cut to fit {limit:,} tokens.")
        try:
            return fit(example, limit, policy, self.example_tokenizer.bos)[0][0]
        except RowError:
            raise RowError(
                f"with choice {index} it has {len(example.tokens):,} tokens. Raise max_length ({limit:,})."
            ) from None
