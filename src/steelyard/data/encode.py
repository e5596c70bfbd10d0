"""`encode`: reads rows, formats and weights them, tokenises and truncates them, and stores the examples."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date
from itertools import product
from typing import Any, NamedTuple

from steelyard.data.chat.rendering import prints_the_date, template_text
from steelyard.data.formats.base import Formatter, format_fields
from steelyard.data.formats.preference import Preference
from steelyard.data.formats.spellings import resolve_spellings
from steelyard.data.groups.shared import mask_conflicts, mask_shared_start
from steelyard.data.rows.fields import (
    BadRow,
    BadRows,
    Fields,
    NoUsableRows,
    Row,
    RowError,
    RowWarnings,
    fields_of,
    plain_name,
)
from steelyard.data.rows.numbering import NumberingCheck, whole_number
from steelyard.data.rows.templates import label_names_of, label_text, templates_of
from steelyard.data.rows.unused import check_media, warn_of_unused_columns
from steelyard.data.sources.opening import DataSource, open_source
from steelyard.data.store.builder import ExamplesBuilder
from steelyard.data.store.cache import cache_key, cached
from steelyard.data.store.table import EncodingStats, Examples, TokenizedExample, columns_of, with_token_texts
from steelyard.data.tokens.limits import config_of, is_seq2seq, limits_of, vocabulary_size
from steelyard.data.tokens.tokenize import ExampleTokenizer, from_example, warn_of_unknown_tokens
from steelyard.data.tokens.truncation import OUTCOMES, truncate
from steelyard.data.weights.marks import Marks, RowWeights
from steelyard.data.weights.pieces import TextExample
from steelyard.data.weights.rewards import Reward, advantages, reward_of, rollouts_in
from steelyard.errors import SteelyardError, counted
from steelyard.example import Example
from steelyard.logging import recording_warnings, resuming, run_scope, warn
from steelyard.progress import progress_bar
from steelyard.settings.base import parse, part_of
from steelyard.settings.data import DataSettings

_CHUNK_ROWS, _CHUNK_CHARACTERS = 512, 2**20
_TEXT_SETTINGS = (
    *("prompt", "completion", "prompt_weight", "weight_rules", "reasoning_weight"),
    *("chat", "chat_template_kwargs", "split", "reward_column", "reward_group"),
)
_MOST_CLASSES, _ROWS_TO_GIVE_UP_AFTER = 10_000, 1000


@run_scope()
def encode(data: Any, tokenizer: Any, *, model: Any = None, **settings: Any) -> Examples:
    """Tokenises rows into examples, with a weight on every token.

    Args:
        data: A file, folder or glob, a hub name, a `Dataset`, a `DataFrame`, or any sequence of dicts.
        tokenizer: The model's transformers tokenizer.
        model: The model or its config, for its limits. An encoder-decoder takes each prompt as its source.
        **settings: Those on data in docs/settings.md, such as `prompt`, `completion` and `max_length`.

    Returns:
        A read-only sequence of `Example`s in the order of the rows; use `list()` to edit it. A preference pair makes
        two, chosen first. A chat, or a row that is split for its length, may make several.
    """
    return examples_of(data, tokenizer, config_of(model), parse(DataSettings, settings))


def examples_of(
    data: Any, tokenizer: Any, config: Any, settings: DataSettings, *, whole_rows: bool = False, progress: bool = False
) -> Examples:
    """Does the work of `encode`. With `whole_rows`, each example's meta is its row as it was read."""
    if not hasattr(tokenizer, "eos_token_id"):
        raise SteelyardError(f"Expected a transformers tokenizer, not {type(tokenizer).__name__}.")
    encoder = _DatasetEncoder(tokenizer, config, settings)
    if is_encoded(data):
        examples = encoder.from_examples(data)
    else:
        source = open_source(data, settings)
        if progress:
            source = _with_progress(source)
        key = None
        if settings.cache:
            model_key = (encoder.limits, encoder.vocabulary, is_seq2seq(config) and config.model_type)
            key = cache_key(source, tokenizer, encoder.settings, whole_rows, model_key, resuming.get())
        examples = cached(key, lambda builder: encoder.from_rows(source, builder, whole_rows=whole_rows))
    warn_of_unknown_tokens(examples, tokenizer)
    return with_token_texts(examples, tokenizer)


def _with_progress(source: DataSource) -> DataSource:
    def read(expected: Collection[str]) -> Iterator[Row | BadRow]:
        total = None if source.dataset is None else len(source.dataset)
        with progress_bar(total, "tokenising", "row", shown=True, leave=False, log_interval=5, delay=1) as bar:
            for row in source.read(expected):
                bar.update()
                yield row

    return replace(source, read=read)


def is_encoded(data: Any) -> bool:
    return isinstance(data, Sequence) and len(data) > 0 and isinstance(data[0], Example)


class _TextRow(NamedTuple):
    place: str
    examples: list[TextExample]  # a pair has two
    meta: dict[str, Any]
    marks: Marks
    reward: Reward | None = None
    reward_group: int = -1


class _Branch(NamedTuple):
    """A tokenised example, or one branch of a chat, with the text of its prompt."""

    tokenized: TokenizedExample
    prompt: str


class _RowConverter:
    """Turns each row of one set into text examples, and reads what it says of their weights."""

    def __init__(self, formatter: Formatter, label_names: Mapping[str, Sequence[str]], eos: int | None) -> None:
        self.formatter, self.settings, self.warnings = formatter, formatter.settings, formatter.warnings
        self.templates = templates_of(self.settings, label_names)
        self.templated = {column for template in self.templates.values() for column in template.columns}
        self.label_names = {plain_name(column): names for column, names in label_names.items()}
        self.weights = RowWeights(self.settings.weight_rules, self.label_names.get("label"), eos, self.warnings)
        self.numbering = NumberingCheck(self.settings.count_from)
        self.classes: set[str] = set()  # those seen in the label column
        used = {plain_name(path) for template in self.templates.values() for path in template.paths}
        for column in label_names_of({}, self.settings):
            if used and plain_name(column) not in used:
                raise SteelyardError(
                    f"label_names is for the column {column!r}, which no template uses. Set label_column, or give "
                    "the names under their column."
                )

    def __call__(self, row: Mapping[str, Any], place: str) -> _TextRow:
        """Returns the row's examples. Its marks are still to be applied to them."""
        fields, reward_column = Fields(row), self.settings.reward_column
        texts = self._render_templates(row, fields)
        # The columns of the templates and of the reward stay in the meta, and no format or mark may use them.
        templated = {key: fields.rest.pop(key) for key in row if texts and plain_name(key) in self.templated}
        if reward_column and fields.has(name := plain_name(reward_column)):
            templated[fields.key(name)] = fields.take(name)
        resolve_spellings(fields, self.warnings, find_answers="completion" not in texts)
        marks = self.weights.take_marks(fields)
        examples = self._from_templates(texts, fields) if texts else self.formatter.examples(fields)
        has_prompt = any(piece.role == "prompt" for piece in examples[0].pieces)
        examples = self.formatter.for_model(examples, fields)
        check_media(fields, self.warnings, refuse=has_prompt and not texts)
        unused = {key: value for key, value in fields.rest.items() if key != self.settings.reward_group}
        warn_of_unused_columns(unused, self.warnings, is_pair=examples[-1].rejected)
        meta = {key: value for key, value in row.items() if key in templated or key in fields.rest}
        if reward_column and marks.signed_weight(1.0) < 0:
            raise RowError("it is marked as negative, but its reward gives it its sign. Remove the mark.")
        reward = reward_of(row, examples, self.settings) if reward_column else None
        return _TextRow(place, examples, meta, marks, reward)

    def _render_templates(self, row: Mapping[str, Any], fields: Fields) -> dict[str, str]:
        for name in self.templated & self.label_names.keys():
            number = whole_number(fields.get(name))
            self.numbering.observe(number, len(self.label_names[name]), name, self.warnings.place)
        texts = {name: template.render(row) for name, template in self.templates.items()}
        column = self.settings.label_column
        if column and fields.has(column) and len(self.classes) < _MOST_CLASSES:
            self.classes.add(label_text(fields.get(column), self.label_names.get(plain_name(column)), column))
        return texts

    def _from_templates(self, texts: Mapping[str, str], fields: Fields) -> list[TextExample]:
        """Takes the prompt and the completion from their templates, and where one has none from the row."""
        if "completion" in texts or fields.has("completion"):
            completion = texts["completion"] if "completion" in texts else fields.take("completion")
            prompt = texts["prompt"] if "prompt" in texts else fields.take("prompt") or ""
            return self.formatter.answered(prompt, {"completion": completion}, fields)
        if fields.has("chosen", "rejected"):
            return Preference(self.formatter).examples(fields, texts["prompt"])
        raise RowError("there is a prompt template but nothing to train. Set completion, as in ' {answer}'.")


class _DatasetEncoder:
    """Runs the steps of `encode` for one tokenizer, model and settings."""

    def __init__(self, tokenizer: Any, config: Any, settings: DataSettings) -> None:
        if is_seq2seq(config) and settings.prompt_weight:
            raise SteelyardError("prompt_weight: an encoder-decoder cannot be trained on its source. Leave it out.")
        if settings.reward_group and not settings.reward_column:
            warn("reward_group has no effect without reward_column.")
        # The cache's key takes these as they are, so it needs the template's text, and the date only if that shows.
        template, today = template_text(settings.chat_template), None
        if prints_the_date(tokenizer, template):
            today = settings.chat_date or date.today()
        resolved = {"chat_template": template, "chat_date": today}
        self.settings = part_of(settings, DataSettings).model_copy(update=resolved)
        self.tokenizer, self.config, self.tokenize = tokenizer, config, ExampleTokenizer(tokenizer, config)
        self.limits, self.vocabulary = limits_of(settings, tokenizer, config), vocabulary_size(tokenizer, config)

    def from_rows(self, source: DataSource, builder: ExamplesBuilder, *, whole_rows: bool) -> Examples:
        writer, warnings = _ExampleWriter(self, builder), RowWarnings()
        stats = writer.stats
        formatter = Formatter(self.settings, self.tokenizer, self.config, warnings, self.limits.tokens)
        label_names = label_names_of(source.label_names, self.settings)
        convert = _RowConverter(formatter, label_names, self.tokenize.eos)
        with recording_warnings(stats.warnings):
            rows = self._text_rows(source, convert, writer, whole_rows)
            if self.settings.reward_column:
                rewarded = list(rows)
                if writer.bad.count and not (rewarded and self.settings.skip_bad_rows):
                    raise writer.bad.error(stats.rows)  # before the groups that they leave short are reported
                rows = self._with_advantages(rewarded)
            for row, examples in self._tokenized(self._chunks(rows, convert.weights, writer)):
                if row.examples[-1].rejected:
                    for chosen, rejected in product(*examples):
                        mask_shared_start(chosen.tokenized, rejected.tokenized)
                cut_at_turns = any(example.cut_at_turns for example in row.examples)
                writer.add(row.place, row.meta, examples, row.reward_group, cut_at_turns=cut_at_turns)
            if not stats.rows:
                raise SteelyardError(f"There are no rows in {source.name}.")
            convert.numbering.finish()
            result = writer.finish()
            warnings.emit()
            convert.weights.rules.warn_of_unused()
            formatter.chat.warn_of_unused_settings()
            stats.label_names = list(label_names.get(self.settings.label_column or "", []))
            stats.classes = stats.label_names or sorted(convert.classes)
            stats.stop_tokens = self._stop_tokens(formatter.chat.end_markers)
        return result

    def from_examples(self, examples: Sequence[Example]) -> Examples:
        """Takes examples that are already made. Only `max_rows` and the length limit still apply."""
        given = self.settings.model_copy(update={"chat": self.settings.chat or None}).model_dump(exclude_defaults=True)
        for name in _TEXT_SETTINGS:
            if name in given:
                warn(f"{name} does not apply to examples that are already encoded. Pass it to sy.encode.")
        examples, seq2seq = examples[: self.settings.max_rows], is_seq2seq(self.config)
        if isinstance(examples, Examples):
            longest, longest_source = (columns_of(examples)[name].max() for name in ("length", "source_length"))
            max_length, max_source_length = (limit or math.inf for limit in self.limits)
            if longest <= max_length and longest_source <= max_source_length and bool(longest_source) == seq2seq:
                return examples
        writer = _ExampleWriter(self, ExamplesBuilder())
        writer.stats.rows = len(examples)
        end_tokens = list(self.tokenizer.added_tokens_decoder)  # whichever of them the user's chats end on
        for number, example in enumerate(examples):
            if not isinstance(example, Example) or (example.source is not None) != seq2seq:
                wanted = f"an sy.Example {'with' if seq2seq else 'without'} a source"
                writer.bad.add(f"row {number}", f"it is not {wanted}. Pass rows through sy.encode, with model=.")
                continue
            tokenized = from_example(example, end_tokens)
            # An example with only negative weights is a bad row like any other, whose shared start is masked.
            tokenized.exact_weights = max(tokenized.weights, default=0) > 0
            writer.add(f"row {number}", example.meta, [[_Branch(tokenized, "")]], reward_group=-1, cut_at_turns=False)
        return writer.finish()

    def _text_rows(
        self, source: DataSource, convert: _RowConverter, writer: "_ExampleWriter", whole_rows: bool
    ) -> Iterator[_TextRow]:
        rows = source.rows(convert.templated or set(format_fields()), self.settings)
        if column := self.settings.reward_column:
            rows = (rollout for row in rows for rollout in rollouts_in(row, column))
        for row in rows:
            writer.stats.rows += 1
            convert.warnings.place = row.place
            try:
                fields = fields_of(row)
                converted = convert(fields, row.place)
            except RowError as error:
                writer.bad.add(row.place, error)
                all_are_bad = writer.bad.count == writer.stats.rows == _ROWS_TO_GIVE_UP_AFTER
                if all_are_bad and not self.settings.skip_bad_rows:
                    raise writer.bad.error(writer.stats.rows) from None  # the rest will be no better
                continue
            yield converted._replace(meta=fields) if whole_rows else converted

    def _with_advantages(self, rows: list[_TextRow]) -> Iterator[_TextRow]:
        """Multiplies each row's weight by its advantage, which needs all rewards first."""
        values, groups = advantages([row.reward for row in rows if row.reward], self.settings)
        for row, advantage, group in zip(rows, values.tolist(), groups.tolist(), strict=True):
            yield row._replace(marks=Marks(advantage * row.marks.signed_weight(1.0)), reward_group=group)

    def _chunks(
        self, rows: Iterable[_TextRow], weights: RowWeights, writer: "_ExampleWriter"
    ) -> Iterator[list[_TextRow]]:
        """Applies the weights. Yields enough rows at a time for the tokenizer's threads, and few enough for memory."""
        chunk, characters = [], 0
        for row in rows:
            try:
                chunk.append(row._replace(examples=[weights.apply(example, row.marks) for example in row.examples]))
            except RowError as error:
                writer.bad.add(row.place, error)
                continue
            characters += sum(len(piece.text) for example in row.examples for piece in example.pieces)
            if len(chunk) >= _CHUNK_ROWS or characters >= _CHUNK_CHARACTERS:
                yield chunk
                chunk, characters = [], 0
        yield chunk

    def _tokenized(self, chunks: Iterator[list[_TextRow]]) -> Iterator[tuple[_TextRow, list[list[_Branch]]]]:
        """Tokenises each chunk in a thread while the next is read, since the tokenizer releases the GIL."""

        def tokenize(rows: list[_TextRow]) -> list[tuple[_TextRow, list[list[_Branch]]]]:
            texts = [branch for row in rows for example in row.examples for branch in example.branches]
            results = map(_Branch, self.tokenize(texts), (text.prompt for text in texts))
            return [(row, [[next(results) for _ in example.branches] for example in row.examples]) for row in rows]

        with ThreadPoolExecutor(1) as worker:
            previous = worker.submit(tokenize, [])
            for rows in chunks:
                current = worker.submit(tokenize, rows)
                yield from previous.result()
                previous = current
            yield from previous.result()

    def _stop_tokens(self, markers: set[str]) -> list[int]:
        """Lists what generation should stop on: the EOS, and the markers that have ended a chat."""
        tokens = [] if self.tokenize.eos is None else [self.tokenize.eos]
        for marker in sorted(markers):
            (token,) = self.tokenize.last_token(marker)
            if token not in self.tokenizer.added_tokens_decoder:
                warn(
                    f"The end marker {marker.strip()!r} is not a token of this tokenizer, so generation will not "
                    "stop on it unless given it in stop_strings."
                )
            elif token not in tokens:
                tokens.append(token)
        return tokens


class _ExampleWriter:
    """Checks and truncates tokenised rows, stores them, and counts what happened to them."""

    def __init__(self, encoder: _DatasetEncoder, builder: ExamplesBuilder) -> None:
        self.encoder, self.builder, self.stats, self.bad = encoder, builder, EncodingStats(), BadRows()
        self._first_long_rows: dict[str, str] = {}
        self._chats = 0

    def add(
        self, place: str, meta: dict[str, Any], examples: list[list[_Branch]], reward_group: int, *, cut_at_turns: bool
    ) -> None:
        """Adds a row. `examples` has the branches of each of its examples."""
        try:
            truncated = [[self._truncated(branch.tokenized) for branch in branches] for branches in examples]
        except RowError as error:
            self.bad.add(place, error)
            return
        outcomes = {outcome for results in truncated for _, applied in results for outcome in applied}
        if cut_at_turns:
            outcomes.add("cut_turns")
        for outcome in sorted(outcomes):
            self.stats.long_rows[outcome] = self.stats.long_rows.get(outcome, 0) + 1
            self._first_long_rows.setdefault(outcome, place)
            if outcome == "drop":
                return
        self.builder.add_row(place, meta)
        for branches, results in zip(examples, truncated, strict=True):
            parts = [(part, branch.prompt) for branch, (cut, _) in zip(branches, results, strict=True) for part in cut]
            chat = -1
            if len(branches) > 1:
                chat, self._chats = self._chats, self._chats + 1
                # A branch may have lost its turn to `cut_end`, or to the mask on what a pair shares.
                parts = [(part, prompt) for part, prompt in parts if any(part.weights)] or parts[:1]
            self.builder.add_answer(parts, chat, reward_group)

    def finish(self) -> Examples:
        stats, limits = self.stats, self.encoder.limits
        self.bad.finish(stats.rows, skip=self.encoder.settings.skip_bad_rows)
        if self.bad.count + stats.long_rows.get("drop", 0) == stats.rows:
            raise NoUsableRows(f"Every row is longer than max_length ({limits}). Raise it, or change long_rows.")
        stats.skipped = self.bad.count
        stats.max_length, stats.max_source_length = limits
        for outcome, count in stats.long_rows.items():
            first = self._first_long_rows[outcome]
            warn(f"{counted(count, 'row')} over {limits}: {OUTCOMES[outcome]} (the first: {first}).")
        return mask_conflicts([self.builder.finish(stats)])[0]

    def _truncated(self, example: TokenizedExample) -> tuple[list[TokenizedExample], list[str]]:
        encoder = self.encoder
        if (highest := max(example.tokens + (example.source or []), default=0)) >= encoder.vocabulary:
            raise RowError(
                f"it holds token {highest}, but the model has {encoder.vocabulary:,}. After adding "
                "tokens, call model.resize_token_embeddings(len(tokenizer))."
            )
        return truncate(example, encoder.limits, encoder.settings.long_rows, encoder.tokenize.bos, encoder.tokenize.eos)
