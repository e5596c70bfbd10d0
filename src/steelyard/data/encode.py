"""`encode`: reads what rows mean, weights and tokenises them, stores them, and compares the answers to each prompt."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import date
from itertools import filterfalse, islice
from typing import Any, NamedTuple

from steelyard.data.chat.rendering import prints_the_date, template_text
from steelyard.data.chat.template import ChatTemplate
from steelyard.data.formats.formatter import Formatter
from steelyard.data.readers.digest import RowsDigest
from steelyard.data.readers.opening import DataReader, open_reader
from steelyard.data.reading import Purpose, ReadRow, RowReader
from steelyard.data.rows.fields import BadRow, Row, RowError, RowWarnings, fields_of
from steelyard.data.rows.templates import template_columns
from steelyard.data.store.builder import ExamplesBuilder
from steelyard.data.store.cache import cache_key, cached
from steelyard.data.store.table import Examples, as_stored, columns_of, stats_of, with_stats, with_token_texts
from steelyard.data.tokens.inference import end_tokens_of, inferred, token_prompt_id
from steelyard.data.tokens.limits import config_of, is_seq2seq, limits_of, vocabulary_size
from steelyard.data.tokens.text_example import TextExample
from steelyard.data.tokens.tokenize import ExampleTokenizer, warn_of_unknown_tokens
from steelyard.data.weights.pieces import text_of
from steelyard.data.weights.rewards import Reward, advantages
from steelyard.data.weights.row_weight import with_row_weight
from steelyard.data.weights.spans import WeightRules
from steelyard.data.writing import ExampleWriter, TokenizedAnswer
from steelyard.errors import SteelyardError
from steelyard.example import Example
from steelyard.logging import recording_warnings, resuming, run_scope, warn
from steelyard.progress import progress_bar
from steelyard.settings.base import parse, part_of
from steelyard.settings.data import DataSettings

_CHUNK_ROWS = 512
_CHUNK_CHARACTERS = 2**20
_TEXT_SETTINGS = (
    "prompt",
    "completion",
    "prompt_weight",
    "weight_rules",
    "reasoning_weight",
    "chat",
    "chat_template_kwargs",
    "split",
    "reward_column",
    "reward_group",
    "unused_columns",
)
_ROWS_TO_GIVE_UP_AFTER = 1000


@run_scope()
def encode(data: Any, tokenizer: Any, *, model: Any = None, **settings: Any) -> Examples:
    """Tokenises rows into examples, with a weight on every token.

    Args:
        data: A file, folder or glob, a hub name, a `Dataset`, a `DataFrame`, or any sequence of dicts.
        tokenizer: The model's transformers tokenizer.
        model: The model or its config, for its limits. An encoder-decoder takes each prompt as its source.
        **settings: The data settings in docs/reference/settings.md, such as `prompt`, `completion` and `max_length`.

    Returns:
        A read-only sequence of `Example`s in the order of the rows; use `list()` to edit it. A preference pair makes
        two, chosen first. A chat, or a row that is split for its length, may make several.
    """
    return examples_of(data, tokenizer, config_of(model), parse(DataSettings, settings), Purpose())


def examples_of(
    data: Any, tokenizer: Any, config: Any, settings: DataSettings, purpose: Purpose, *, progress: bool = False
) -> Examples:
    """Does the work of `encode`."""
    check_tokenizer(tokenizer)
    encoder = _DatasetEncoder(tokenizer, config, settings)
    if is_encoded(data):
        examples = encoder.from_examples(data)
    else:
        data_reader = open_reader(data, settings)
        if progress:
            data_reader = _with_progress(data_reader)
        key = encoder.key_of(data_reader, purpose)
        examples = cached(key, lambda builder: encoder.from_rows(data_reader, builder, purpose))
    warn_of_unknown_tokens(examples, tokenizer)
    return with_token_texts(examples, tokenizer)


def key_of(data_reader: DataReader, tokenizer: Any, config: Any, settings: DataSettings, *more: Any) -> str | None:
    """Returns the cache key for a result that depends on these rows and on `more`, or None if it is not cached."""
    return _DatasetEncoder(tokenizer, config, settings).key_of(data_reader, *more)


def check_tokenizer(tokenizer: Any) -> None:
    if tokenizer is None:
        raise SteelyardError("The tokenizer is None. Pass the model's tokenizer.")
    if not hasattr(tokenizer, "eos_token_id"):
        raise SteelyardError(f"Expected a transformers tokenizer, not {type(tokenizer).__name__}.")


def _with_progress(data_reader: DataReader) -> DataReader:
    def read(expected: Collection[str]) -> Iterator[Row | BadRow]:
        total = None if data_reader.dataset is None else len(data_reader.dataset)
        with progress_bar(total, "tokenising", "row", shown=True, leave=False, log_interval=5, delay=1) as bar:
            for row in data_reader.read(expected):
                bar.update()
                yield row

    return replace(data_reader, read=read)


def is_encoded(data: Any) -> bool:
    return isinstance(data, Sequence) and len(data) > 0 and isinstance(data[0], Example)


@dataclass(slots=True)
class _TextAnswer:
    example: TextExample
    sign: float
    prompt_id: int
    is_inferred: bool


class _TextRow(NamedTuple):
    place: str
    meta: dict[str, Any]
    answers: list[_TextAnswer]
    weight: float
    reward: Reward | None
    reward_group: int = -1


class _DatasetEncoder:
    """Runs the steps of `encode` for one tokenizer, model and settings."""

    def __init__(self, tokenizer: Any, config: Any, settings: DataSettings) -> None:
        if is_seq2seq(config) and settings.prompt_weight:
            raise SteelyardError("prompt_weight: an encoder-decoder cannot be trained on its source. Leave it out.")
        if settings.reward_group and not settings.reward_column:
            warn("reward_group has no effect without reward_column.")
        # The settings go into the cache key. So they hold the template's text, and the date only if it is printed.
        template = template_text(settings.chat_template)
        today = None
        if prints_the_date(tokenizer, template):
            today = settings.chat_date or date.today()
        resolved = {"chat_template": template, "chat_date": today}
        self.settings = part_of(settings, DataSettings).model_copy(update=resolved)
        self.tokenizer = tokenizer
        self.config = config
        self.tokenize = ExampleTokenizer(tokenizer, config, allow_markers=settings.allow_turn_markers)
        self.limits = limits_of(settings, tokenizer, config)
        self.vocabulary = vocabulary_size(tokenizer, config)

    def key_of(self, data_reader: DataReader, *more: Any) -> str | None:
        if not self.settings.cache:
            return None
        model_key = (self.limits, self.vocabulary, is_seq2seq(self.config) and self.config.model_type)
        return cache_key(data_reader, self.tokenizer, self.settings, model_key, resuming.get(), *more)

    def from_rows(self, data_reader: DataReader, builder: ExamplesBuilder, purpose: Purpose) -> Examples:
        writer = self._writer(builder)
        stats = writer.stats
        formatter = Formatter(self.settings, self.tokenizer, self.config, RowWarnings(), self.limits.tokens)
        reader = RowReader(data_reader, formatter, purpose)
        rules = WeightRules(self.settings.weight_rules)
        digest = RowsDigest(data_reader) if data_reader.files or purpose.with_digest else None
        stats.is_plain_text = True
        with recording_warnings(stats.warnings):
            given_rows = reader.rows()
            if digest:
                given_rows = digest.following(given_rows)
            rows = self._text_rows(given_rows, reader, formatter, writer)
            if self.settings.reward_column:
                rows = self._with_advantages(list(rows), writer)
            for row, answers in self._tokenized(self._weighted_chunks(rows, rules, writer)):
                writer.add(row.place, row.meta, answers, row.reward_group)
            if not stats.rows:
                raise SteelyardError(f"There are no rows in {data_reader.name}.")
            reader.numbering.finish()
            result = writer.finish()
            formatter.warnings.emit()
            rules.warn_of_unused()
            formatter.chat.warn_of_unused_settings()
            stats.stop_tokens = self._stop_tokens(formatter.chat)
        stats.label_names = list(reader.label_names.get(self.settings.label_column or "", []))
        stats.classes = stats.label_names or sorted(reader.classes)
        stats.parts = list(self.tokenize.part_numbers)
        stats.unused_columns = list(reader.unused_columns)
        stats.rows_digest = digest.result() if digest else None
        stats.is_plain_text &= not columns_of(result)["has_bad_text"].any()
        return result

    def from_examples(self, examples: Sequence[Example]) -> Examples:
        """Takes examples that are already made. Only `max_rows` and the length limit still apply."""
        given = self.settings.model_copy(update={"chat": self.settings.chat or None}).model_dump(exclude_defaults=True)
        for name in _TEXT_SETTINGS:
            if name in given:
                warn(f"{name} does not apply to examples that are already encoded. Pass it to sy.encode.")
        examples = examples[: self.settings.max_rows]
        if isinstance(examples, Examples) and self._fit_the_model(examples):
            stats = replace(stats_of(examples), max_length=self.limits.tokens, max_source_length=self.limits.source)
            return with_stats(examples, stats)
        return self._stored_again(examples)

    def _fit_the_model(self, examples: Examples) -> bool:
        """Tells whether the examples are within the limits, and have sources only if the model takes them."""
        columns = columns_of(examples)
        longest = columns["length"].max()
        longest_source = columns["source_length"].max()
        return (
            longest <= (self.limits.tokens or math.inf)
            and longest_source <= (self.limits.source or math.inf)
            and bool(longest_source) == is_seq2seq(self.config)
        )

    def _stored_again(self, examples: Sequence[Example]) -> Examples:
        """Checks and truncates examples, and puts them in a new table."""
        seq2seq = is_seq2seq(self.config)
        writer = self._writer(ExamplesBuilder())
        writer.stats.rows = len(examples)
        end_tokens = end_tokens_of(self.tokenizer)
        has_chats = False
        for number, example in enumerate(examples):
            if not isinstance(example, Example) or (example.source is not None) != seq2seq:
                wanted = f"an sy.Example {'with' if seq2seq else 'without'} a source"
                writer.bad.add(f"row {number}", f"it is not {wanted}. Pass rows through sy.encode, with model=.")
                continue
            if stored := as_stored(example, end_tokens):
                has_chats |= bool(stored.stats.chat_systems)
                # The examples may come from several sets, and each set has numbered its own parts.
                numbers = self.tokenize.number_parts(["", *stored.stats.parts])
                stored.example.parts = [numbers[part] for part in stored.example.parts]
                # A repeated example counts as a new answer, although both copies come from one stored answer.
                is_repeat = number > 0 and example == examples[number - 1]
                identity = None if is_repeat else stored.answer
                answer = TokenizedAnswer([stored.example], stored.prompt_id, was_tokenized=False, identity=identity)
                writer.add(f"row {number}", example.meta, [answer])
                continue
            tokenized = inferred(example, end_tokens)
            # An example with no positive weight is a negative example like any other, so its shared start is masked.
            tokenized.exact_weights = max(tokenized.weights, default=0) > 0
            writer.add(f"row {number}", example.meta, [TokenizedAnswer([tokenized], token_prompt_id(tokenized))])
        names = list(self.tokenize.part_numbers)
        if names != ["reply"] or not has_chats:  # If chats have nothing but replies, there are no parts to report.
            writer.stats.parts = names
        return writer.finish()

    def _writer(self, builder: ExamplesBuilder) -> ExampleWriter:
        return ExampleWriter(builder, self.settings, self.tokenizer, self.limits, self.vocabulary)

    def _text_rows(
        self, rows: Iterable[Row | BadRow], reader: RowReader, formatter: Formatter, writer: ExampleWriter
    ) -> Iterator[_TextRow]:
        """Reads each row's meaning, and writes out each of its answers after its context."""
        stats = writer.stats
        for row in rows:
            stats.rows += 1
            try:
                read = reader(fields_of(row), row.place)
                answers = []
                for meaning, prompt_id in zip(read.meanings, read.prompt_ids, strict=True):
                    stats.has_rows_of_text |= meaning.system is None
                    if len(stats.chat_systems) < 2 and meaning.system not in (None, *stats.chat_systems):
                        stats.chat_systems.append(str(meaning.system))
                    for answer in meaning.answers:
                        example = formatter.example(meaning, answer, read.source_inputs)
                        example.hit_cap = read.hit_cap and self._is_generated_answer(read)
                        sign = -1.0 if answer.is_rejected else 1.0
                        answers.append(_TextAnswer(example, sign, prompt_id, meaning.is_inferred))
                        stats.is_plain_text &= not (example.chat or example.tokenized)
            except RowError as error:
                writer.bad.add(row.place, error)
                all_are_bad = writer.bad.count == stats.rows == _ROWS_TO_GIVE_UP_AFTER
                if all_are_bad and not self.settings.skip_bad_rows:
                    raise writer.bad.error(stats.rows) from None  # The remaining rows are surely bad too.
                continue
            if any(answer.example.hit_cap for answer in answers):
                stats.hit_cap += 1
            yield _TextRow(read.place, read.meta, answers, read.weight, read.reward)

    def _with_advantages(self, rows: list[_TextRow], writer: ExampleWriter) -> Iterator[_TextRow]:
        """Gives each rollout its advantage, which needs all rewards first."""
        if writer.bad.count and not (rows and self.settings.skip_bad_rows):
            # Missing rows leave reward groups incomplete, so report the bad rows before those groups.
            raise writer.bad.error(writer.stats.rows)
        values, groups = advantages([row.reward for row in rows if row.reward], self.settings)
        for row, advantage, group in zip(rows, values.tolist(), groups.tolist(), strict=True):
            yield row._replace(weight=row.weight * advantage, reward_group=group)

    def _weighted_chunks(
        self, rows: Iterable[_TextRow], rules: WeightRules, writer: ExampleWriter
    ) -> Iterator[list[_TextRow]]:
        """Applies the weights, and yields chunks that keep the tokenizer's threads busy but fit in memory."""
        chunk = []
        characters = 0
        for row in rows:
            try:
                for answer in row.answers:
                    escaped = self.tokenize.with_quotes_escaped(answer.example)
                    answer.example = with_row_weight(escaped, row.weight * answer.sign, rules)
                    characters += sum(len(piece.text) for piece in answer.example.pieces)
            except RowError as error:
                writer.bad.add(row.place, error)
                continue
            chunk.append(row)
            if len(chunk) >= _CHUNK_ROWS or characters >= _CHUNK_CHARACTERS:
                yield chunk
                chunk = []
                characters = 0
        yield chunk

    def _tokenized(self, chunks: Iterator[list[_TextRow]]) -> Iterator[tuple[_TextRow, list[TokenizedAnswer]]]:
        """Tokenises each chunk in a thread while the next is read, since the tokenizer releases the GIL."""
        with ThreadPoolExecutor(1) as worker:
            previous = worker.submit(self._tokenize_chunk, [])
            for rows in chunks:
                current = worker.submit(self._tokenize_chunk, rows)
                yield from previous.result()
                previous = current
            yield from previous.result()

    def _tokenize_chunk(self, rows: list[_TextRow]) -> list[tuple[_TextRow, list[TokenizedAnswer]]]:
        texts = []
        for row in rows:
            for answer in row.answers:
                texts += answer.example.branches
        results = iter(self.tokenize(texts))

        def tokenized(answer: _TextAnswer) -> TokenizedAnswer:
            branches = list(islice(results, len(answer.example.earlier_branches) + 1))
            for branch in branches:
                branch.is_inferred = answer.is_inferred
                branch.is_cut = answer.example.cut_at_turns
            return TokenizedAnswer(branches, answer.prompt_id, answer.example.tokenized is not None)

        return [(row, list(map(tokenized, row.answers))) for row in rows]

    def _is_generated_answer(self, row: ReadRow) -> bool:
        """Tells whether `hit_cap` describes the row's answer. Beside a `prediction`, that may be a reference text."""
        prediction = row.meta.get("prediction")
        if not isinstance(prediction, str) or "prediction" in template_columns(self.settings):
            return True
        answer = row.meanings[0].answers[0]
        text = answer.messages[-1].text if answer.messages else text_of(answer.pieces)
        return text.strip() == prediction.strip()

    def _stop_tokens(self, template: ChatTemplate) -> list[int]:
        """Lists what generation should stop on: the EOS, and the markers that have ended a chat's turn."""
        tokens = [] if self.tokenize.eos is None else [self.tokenize.eos]
        for marker in filterfalse(template.ends_each_call, sorted(template.end_markers)):
            (token,) = self.tokenize.last_token(marker)
            if token not in self.tokenizer.added_tokens_decoder:
                warn(
                    f"The end marker {marker.strip()!r} is not a token of this tokenizer, so the saved model will "
                    "not stop on it by itself. When you serve it, give that marker as a stop string."
                )
            elif token not in tokens:
                tokens.append(token)
        return tokens
