"""Turns a set of questions into one example for each choice."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from steelyard.data.building import Builder, prompt_digest
from steelyard.data.chat.anchors import Dialect, plain
from steelyard.data.chat.messages import Message, is_chat, message_of, parse_messages
from steelyard.data.chat.rendering import Renderer, template_text
from steelyard.data.long_rows import fit, limits_of
from steelyard.data.paired import PairTokeniser, fit_pair, is_paired, takes_global_attention, with_source
from steelyard.data.pieces import Draft, Piece
from steelyard.data.questions import Question, QuestionReader
from steelyard.data.rows import BadRow, BadRows, Row, RowError
from steelyard.data.store import Examples, Tally
from steelyard.data.tokenising import Tokenised, Tokeniser
from steelyard.errors import SteelyardError
from steelyard.settings.evaluation import EvalSetSettings

_SHOT_SEPARATOR = "\n\n"


@dataclass(frozen=True)
class Asked:
    """A row, whose choices are the examples from `first` on."""

    fields: dict[str, Any]
    first: int
    lengths: list[int]  # of the choices, in characters
    right: list[int]


class QuestionEncoder:
    def __init__(self, reader: QuestionReader, tokenizer: Any, config: Any, settings: EvalSetSettings) -> None:
        self.reader, self.settings = reader, settings
        self.config, self.paired = config, is_paired(config)
        self.tokeniser = (PairTokeniser if self.paired else Tokeniser)(tokenizer, with_eos=False)
        self.render = Renderer(tokenizer, template_text(settings.chat_template))
        self.limits = limits_of(settings, tokenizer, config)
        self.remarks, self.bad = reader.remarks, BadRows()
        # A completion template holds its own space.
        self.separator = "" if reader.brings_separator else settings.separator

    def __call__(self, rows: Sequence[Row | BadRow], shot_rows: Sequence[Row | BadRow]) -> tuple[list[Asked], Examples]:
        shots = list(self._questions(shot_rows))
        for row, shot in shots:
            if not shot.right:
                self.bad.add(row.place, "it is a shot, but has no answer. Give it one, or set shots_data.")
        if self.bad.count:
            raise SteelyardError(f"The shots cannot be used:\n{self.bad.listing()}")
        builder, asked, count = Builder(), [], 0
        for row, question in self._questions(rows):
            try:
                examples = self._examples(question, [shot for _, shot in shots], row)
            except RowError as error:
                self.bad.add(row.place, error)
                continue
            asked.append(Asked(row.fields, count, list(map(len, question.choices)), question.right))
            builder.add_row(row.place, row.fields)
            for example in examples:
                builder.add_example(example, prompt_digest(str(question.query)))
            count += len(examples)
        self.bad.conclude(len(rows), skip=self.settings.skip_bad_rows)
        self.remarks.give()
        return asked, builder.finish(Tally(len(rows), self.bad.count, *self.limits))

    def _questions(self, rows: Iterable[Row | BadRow]) -> Iterator[tuple[Row, Question]]:
        for row in rows:
            self.remarks.place = row.place
            try:
                if isinstance(row, BadRow):
                    raise RowError(row.problem)
                yield row, self.reader(row.fields)
            except RowError as error:
                self.bad.add(row.place, error)

    def _examples(self, question: Question, shots: list[Question], row: Row) -> list[Tokenised]:
        chat = bool(self.settings.chat) or is_chat(question.query)
        if chat:
            messages: list[Message] = []
            for shot in shots:
                messages += [*self._asking(shot), message_of("assistant", shot.choices[shot.right[0]])]
            query, separator = (self.render(plain(messages + self._asking(question), Dialect()), None, prompt=True), "")
        else:
            answered = [f"{shot.query}{self.separator}{shot.choices[shot.right[0]]}" for shot in shots]
            query, separator = _SHOT_SEPARATOR.join([*answered, question.query]), self.separator
        # As in lm-eval, whitespace at the end of the query is scored with the choice.
        context = query.rstrip()
        lead = query[len(context) :] + separator
        drafts = [Draft([Piece(context, 0.0), Piece(lead + choice, 1.0)], chat) for choice in question.choices]
        if self.paired:
            mask = row.fields.get("global_attention_mask") if takes_global_attention(self.config) else None
            drafts = [with_source(draft, mask, self.remarks) for draft in drafts]
        return [self._fitted(example, index) for index, example in enumerate(self.tokeniser(drafts))]

    def _asking(self, question: Question) -> list[Message]:
        if is_chat(question.query):
            return parse_messages(question.query, "query", self.remarks, trained=False)
        return [message_of("user", question.query)]

    def _fitted(self, example: Tokenised, index: int) -> Tokenised:
        if not any(example.weights):
            raise RowError(f"choice {index} makes no token that can be scored. Give it text, and a query.")
        # The question stands at the end of the query, so that is kept.
        limit, policy = self.limits.tokens, "error" if self.settings.long_rows == "error" else "cut_prompt"
        if self.paired:
            (example,), cuts = fit_pair(example, self.limits, policy, self.tokeniser)
            if cuts:
                self.remarks.add(f"The start of the query is cut to fit {self.limits.source:,} tokens.")
        if not limit or len(example.tokens) <= limit:
            return example
        self.remarks.add(f"The start of the query is cut to fit {limit:,} tokens.")
        try:
            return fit(example, limit, policy, self.tokeniser.bos)[0][0]
        except RowError:
            raise RowError(
                f"with choice {index} it has {len(example.tokens):,} tokens. Raise max_length ({limit:,})."
            ) from None
