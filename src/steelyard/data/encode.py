"""`encode`: from whatever a user has to examples."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from itertools import chain, pairwise
from typing import Any

from steelyard.corrections import corrected, is_resuming_0_1, recording_corrections
from steelyard.data.building import ExamplesBuilder, prompt_digest
from steelyard.data.cache import cached, fingerprint
from steelyard.data.chat.rendering import prints_the_date, template_text
from steelyard.data.dataset import EncodingStats, Examples, columns_of, decoded_by, stats_of
from steelyard.data.drafting import Drafter
from steelyard.data.masking import mute_pair
from steelyard.data.pieces import TextExample
from steelyard.data.rows import BadRow, BadRows, RowError, RowWarnings, plain_name
from steelyard.data.seq2seq import Seq2SeqTokenizer, is_seq2seq, truncate_seq2seq
from steelyard.data.shapes import Shapes, vocabulary_size
from steelyard.data.sources import Source, open_source
from steelyard.data.templates import label_names_of
from steelyard.data.tokenize import ExampleTokenizer, TokenizedExample
from steelyard.data.truncation import OUTCOMES, fit, limits_of
from steelyard.data.unknown_tokens import warn_of_unknown_tokens
from steelyard.errors import SteelyardError, counted
from steelyard.example import Example
from steelyard.logging import recording_warnings, run_scope, warn
from steelyard.settings.base import parse, part_of
from steelyard.settings.data import DataSettings

_CHUNK_ROWS, _CHUNK_CHARACTERS = 512, 2**20


@run_scope()
def encode(data: Any, tokenizer: Any, *, model: Any = None, **settings: Any) -> Examples:
    """Rows as a sequence of examples, in order.

    Args:
        data: A file, folder or glob, a hub name, a `Dataset`, a `DataFrame`, or any sequence of dicts.
        model: The model or its config, for its limits. An encoder-decoder takes each prompt as its source.
        **settings: Those on data in docs/settings.md, such as `prompt`, `completion` and `max_length`.
    """
    return examples_of(data, tokenizer, getattr(model, "config", model), parse(DataSettings, settings))


def examples_of(
    data: Any, tokenizer: Any, config: Any, settings: DataSettings, *, whole_rows: bool = False
) -> Examples:
    """With `whole_rows`, each example's meta is its row as it was read."""
    if not hasattr(tokenizer, "eos_token_id"):
        raise SteelyardError(f"Expected a transformers tokenizer, not {type(tokenizer).__name__}.")
    # Opened first, since the kind of the settings tells which split is the default.
    is_encoded = isinstance(data, Sequence) and len(data) and isinstance(data[0], Example)
    source = data if is_encoded or isinstance(data, Source) else open_source(data, settings)
    template = template_text(settings.chat_template)
    today = (settings.chat_date or date.today()) if prints_the_date(tokenizer, template) else None
    settings = part_of(settings, DataSettings).model_copy(update={"chat_template": template, "chat_date": today})
    encoder = _Encoder(tokenizer, config, settings, whole_rows)
    if is_encoded:
        examples = encoder.adopted(data)
    else:
        of_model = (encoder.limits, encoder.vocabulary, is_seq2seq(config) and config.model_type)
        key = settings.cache and fingerprint(source, tokenizer, settings, whole_rows, of_model, is_resuming_0_1())
        examples = cached(key or None, lambda builder: encoder.fill(builder, source))
    for name in stats_of(examples).corrections:
        corrected(name)
    warn_of_unknown_tokens(examples, tokenizer)
    return decoded_by(examples, tokenizer)


@dataclass(slots=True)
class _Shaped:
    place: str
    drafts: list[TextExample]
    meta: dict[str, Any]


class _Encoder:
    def __init__(self, tokenizer: Any, config: Any, settings: DataSettings, whole_rows: bool) -> None:
        self.tokenizer, self.config, self.settings, self.whole_rows = tokenizer, config, settings, whole_rows
        self.seq2seq = is_seq2seq(config)
        if self.seq2seq and settings.prompt_weight:
            raise SteelyardError("prompt_weight: an encoder-decoder cannot be trained on its source. Leave it out.")
        self.example_tokenizer = (Seq2SeqTokenizer if self.seq2seq else ExampleTokenizer)(tokenizer)
        self._first_long_rows: dict[str, str] = {}
        self.limits, self.vocabulary = limits_of(settings, tokenizer, config), vocabulary_size(tokenizer, config)

    def adopted(self, examples: Sequence[Example]) -> Examples:
        """Examples that are already made: only `max_rows` and the length limit still apply."""
        for name in ("prompt", "completion", "prompt_weight", "weight_rules", "chat", "split"):
            if getattr(self.settings, name):
                warn(f"{name} does not apply to examples that are already encoded. Pass it to sy.encode.")
        examples = examples[: self.settings.max_rows]
        if isinstance(examples, Examples):
            longest = [columns_of(examples)[name].max() for name in ("length", "source_length")]
            fits = all(length <= (limit or length) for length, limit in zip(longest, self.limits, strict=True))
            if fits and bool(longest[1]) == self.seq2seq:
                return examples
        return cached(None, lambda builder: self._adopt(builder, examples))

    def fill(self, builder: ExamplesBuilder, source: Source) -> EncodingStats:
        """Encodes every row into `builder`."""
        stats, bad, warnings = EncodingStats(), BadRows(), RowWarnings()
        shapes = Shapes(self.settings, self.tokenizer, self.config, warnings)
        label_names = label_names_of(source.label_names, self.settings)
        drafter = Drafter(shapes, label_names, self.example_tokenizer.eos)
        used = {plain_name(path) for template in drafter.templates.values() for path in template.paths}
        for column in label_names_of({}, self.settings):
            if used and plain_name(column) not in used:
                raise SteelyardError(
                    f"label_names is for the column {column!r}, which no template uses. Set label_column, or give "
                    "the names under their column."
                )
        with recording_warnings(stats.notices), recording_corrections(stats.corrections):
            for row, wholes in self._tokenised(self._chunks(source, drafter, stats, bad)):
                self._add(builder, row, wholes, stats, bad)
            if not stats.rows:
                raise SteelyardError(f"There are no rows in {source.name}.")
            drafter.numbering.conclude()
            self._conclude(stats, bad)
            warnings.give()
            drafter.rules.warn_of_unused()
            stats.label_names = label_names.get(self.settings.label_column or "", [])
            stats.classes = stats.label_names or sorted(drafter.classes)
            stats.stop_tokens += self._stop_tokens(shapes.chat.final_markers)
        return stats

    def _adopt(self, builder: ExamplesBuilder, examples: Sequence[Example]) -> EncodingStats:
        stats, bad = EncodingStats(rows=len(examples)), BadRows()
        ends = list(self.tokenizer.added_tokens_decoder)  # whichever of them the user's chats end on
        for number, example in enumerate(examples):
            if not isinstance(example, Example) or (example.source is not None) != self.seq2seq:
                wanted = f"an sy.Example {'with' if self.seq2seq else 'without'} a source"
                bad.add(f"row {number}", f"it is not {wanted}. Pass rows through sy.encode, with model=.")
                continue
            weights = example.weights if self.seq2seq else [0.0, *example.weights[1:]][: len(example.tokens)]
            whole = TokenizedExample(example.tokens, weights, None, ends, example.source, example.global_attention_mask)
            whole.exact_weights = max(weights, default=0) > 0
            self._add(builder, _Shaped(f"row {number}", [TextExample([])], example.meta), [whole], stats, bad)
        self._conclude(stats, bad)
        return stats

    def _chunks(self, source: Source, drafter: Drafter, stats: EncodingStats, bad: BadRows) -> Iterator[list[_Shaped]]:
        """Enough rows at a time for the tokenizer's threads, and few enough for memory."""
        chunk, characters = [], 0
        for row in source.rows(drafter.expected_columns, self.settings):
            stats.rows += 1
            drafter.warnings.place = row.place
            try:
                if isinstance(row, BadRow):
                    raise RowError(row.problem)
                drafts, meta = drafter(row.fields)
                chunk.append(_Shaped(row.place, drafts, row.fields if self.whole_rows else meta))
            except RowError as error:
                bad.add(row.place, error)
                if bad.count == stats.rows == 1000 and not self.settings.skip_bad_rows:
                    raise bad.error(stats.rows) from None  # the rest will be no better
                continue
            characters += sum(len(piece.text) for draft in chunk[-1].drafts for piece in draft.pieces)
            if len(chunk) >= _CHUNK_ROWS or characters >= _CHUNK_CHARACTERS:
                yield chunk
                chunk, characters = [], 0
        yield chunk

    def _tokenised(self, chunks: Iterator[list[_Shaped]]) -> Iterator[tuple[_Shaped, list[TokenizedExample]]]:
        """The tokenizer lets go of the GIL, so it takes each chunk while the next one is read."""
        with ThreadPoolExecutor(1) as worker:
            jobs = (
                (rows, worker.submit(self.example_tokenizer, [d for row in rows for d in row.drafts]))
                for rows in chunks
            )
            for (rows, job), _ in pairwise(chain(jobs, [([], Future[list[TokenizedExample]]())])):
                wholes = iter(job.result())
                yield from ((row, [next(wholes) for _ in row.drafts]) for row in rows)

    def _add(
        self, builder: ExamplesBuilder, row: _Shaped, wholes: list[TokenizedExample], stats: EncodingStats, bad: BadRows
    ) -> None:
        if row.drafts[-1].rejected:
            mute_pair(*wholes)
        try:
            fitted = [self._fitted(whole) for whole in wholes]
        except RowError as error:
            bad.add(row.place, error)
            return
        for outcome in sorted({outcome for _, outcomes in fitted for outcome in outcomes}):
            stats.long_rows[outcome] = stats.long_rows.get(outcome, 0) + 1
            self._first_long_rows.setdefault(outcome, row.place)
            if outcome == "drop":
                return
        builder.add_row(row.place, row.meta)
        for draft, (parts, _) in zip(row.drafts, fitted, strict=True):
            for part in parts:
                builder.add_example(part, prompt_digest(draft.prompt))

    def _fitted(self, whole: TokenizedExample) -> tuple[list[TokenizedExample], list[str]]:
        """The row's parts, and what was done to it."""
        if (highest := max(whole.tokens + (whole.source or []), default=0)) >= self.vocabulary:
            raise RowError(
                f"it holds token {highest}, but the model has {self.vocabulary:,}. After adding "
                "tokens, call model.resize_token_embeddings(len(tokenizer))."
            )
        if self.seq2seq:
            return truncate_seq2seq(whole, self.limits, self.settings.long_rows, self.example_tokenizer)
        if not self.limits.tokens or len(whole.tokens) <= self.limits.tokens:
            return [whole], []
        parts, outcome = fit(whole, self.limits.tokens, self.settings.long_rows, self.example_tokenizer.bos)
        return parts, [outcome]

    def _conclude(self, stats: EncodingStats, bad: BadRows) -> None:
        bad.conclude(stats.rows, skip=self.settings.skip_bad_rows)
        if bad.count + stats.long_rows.get("drop", 0) == stats.rows:
            raise SteelyardError(f"Every row is longer than max_length ({self.limits}). Raise it, or change long_rows.")
        stats.skipped, (stats.max_length, stats.max_source_length) = bad.count, self.limits
        for outcome, count in stats.long_rows.items():
            first = self._first_long_rows[outcome]
            warn(f"{counted(count, 'row')} over {self.limits}: {OUTCOMES[outcome]} (the first: {first}).")

    def _stop_tokens(self, markers: set[str]) -> list[int]:
        """What generation should stop on, after training on chats that end in these markers or on plain rows."""
        tokens = [] if self.example_tokenizer.eos is None else [self.example_tokenizer.eos]
        for marker in sorted(markers):
            (token,) = self.example_tokenizer.last_token(marker)
            if token not in self.tokenizer.added_tokens_decoder:
                warn(
                    f"The end marker {marker.strip()!r} is not a token of this tokenizer, so generation will not "
                    "stop on it unless given it in stop_strings."
                )
            elif token not in tokens:
                tokens.append(token)
        return tokens
