"""`encode`: from whatever a user has to examples."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

from steelyard.data.building import Builder, prompt_digest
from steelyard.data.cache import cached, fingerprint
from steelyard.data.chat.rendering import template_text
from steelyard.data.chat.turns import ChatFormat
from steelyard.data.drafting import Drafter
from steelyard.data.long_rows import OUTCOMES, fit, length_limit
from steelyard.data.pieces import Draft
from steelyard.data.rejected import mute_pair
from steelyard.data.rows import BadRow, BadRows, Remarks, RowError, plain_name
from steelyard.data.shapes import Shapes
from steelyard.data.sources import Source, open_source
from steelyard.data.store import Examples, Tally, decoded_by
from steelyard.data.templates import label_names_of
from steelyard.data.tokenising import Tokenised, Tokeniser
from steelyard.errors import SteelyardError, counted
from steelyard.example import Example
from steelyard.notices import notice, recording
from steelyard.settings.base import parse, part_of
from steelyard.settings.groups import DataSettings

_CHUNK_ROWS, _CHUNK_CHARACTERS = 512, 2**20


def encode(data: Any, tokenizer: Any, *, model: Any = None, **settings: Any) -> Examples:
    """Rows as a sequence of examples, in order.

    Args:
        data: A file, folder or glob, a hub name, a `Dataset`, a `DataFrame`, or any sequence of dicts.
        model: The model or its config, for its limits.
        **settings: Those on data in docs/settings.md, such as `prompt`, `completion` and `max_length`.
    """
    return examples_of(data, tokenizer, getattr(model, "config", model), parse(DataSettings, settings))


def examples_of(
    data: Any, tokenizer: Any, config: Any, settings: DataSettings, *, whole_rows: bool = False
) -> Examples:
    """With `whole_rows`, each example's meta is its row as it was read."""
    if not hasattr(tokenizer, "eos_token_id"):
        raise SteelyardError(f"Expected a transformers tokenizer, not {type(tokenizer).__name__}.")
    if getattr(config, "is_encoder_decoder", False):
        raise SteelyardError("The model is an encoder-decoder. Steelyard takes causal models only.")
    encoder = _Encoder(tokenizer, config, part_of(settings, DataSettings), whole_rows)
    if isinstance(data, Sequence) and len(data) and isinstance(data[0], Example):
        return encoder.adopted(data)
    source = data if isinstance(data, Source) else open_source(data, settings)
    key = settings.cache and fingerprint(
        source, tokenizer, encoder.settings, whole_rows, encoder.template, encoder.max_length, encoder.vocabulary
    )
    return decoded_by(cached(key or None, lambda builder: encoder.fill(builder, source)), tokenizer)


@dataclass(slots=True)
class _Shaped:
    place: str
    drafts: list[Draft]
    meta: dict[str, Any]


class _Encoder:
    def __init__(self, tokenizer: Any, config: Any, settings: DataSettings, whole_rows: bool) -> None:
        self.tokenizer, self.settings, self.whole_rows = tokenizer, settings, whole_rows
        self.tokeniser = Tokeniser(tokenizer)
        self._first_long_rows: dict[str, str] = {}
        self.template = template_text(settings.chat_template)
        self.max_length = length_limit(settings.max_length, tokenizer, config)
        self.vocabulary = config.get_text_config(decoder=True).vocab_size if config else len(tokenizer)

    def adopted(self, examples: Sequence[Example]) -> Examples:
        """Examples that are already made: only `max_rows` and the length limit still apply."""
        for name in ("prompt", "completion", "prompt_weight", "weight_rules", "chat"):
            if getattr(self.settings, name):
                notice(f"{name} does not apply to examples that are already encoded. Pass it to sy.encode.")
        examples = examples[: self.settings.max_rows]
        if isinstance(examples, Examples) and examples._index["length"].max() <= (self.max_length or 2**31):
            return examples
        return decoded_by(cached(None, lambda builder: self._adopt(builder, examples)), self.tokenizer)

    def fill(self, builder: Builder, source: Source) -> Tally:
        """Encodes every row into `builder`."""
        tally, bad, remarks = Tally(max_length=self.max_length), BadRows(), Remarks()
        chat = ChatFormat(self.tokenizer, self.template)
        label_names = label_names_of(source.label_names, self.settings)
        drafter = Drafter(Shapes(self.settings, chat, self.vocabulary, remarks), label_names, self.tokeniser.eos)
        used = {plain_name(path) for template in drafter.templates.values() for path in template.paths}
        for column in label_names_of({}, self.settings):
            if used and plain_name(column) not in used:
                raise SteelyardError(
                    f"label_names is for the column {column!r}, which no template uses. Set label_column, or give "
                    "the names under their column."
                )
        with recording(tally.notices):
            for row, wholes in self._tokenised(self._chunks(source, drafter, tally, bad)):
                self._add(builder, row, wholes, tally, bad)
            if not tally.rows:
                raise SteelyardError(f"There are no rows in {source.name}.")
            self._conclude(tally, bad)
            remarks.give()
            drafter.rules.give_notices()
            tally.label_names = label_names.get(self.settings.label_column or "", [])
            tally.classes = tally.label_names or sorted(drafter.classes)
            tally.stop_tokens += self._stop_tokens(chat.final_markers)
        return tally

    def _adopt(self, builder: Builder, examples: Sequence[Example]) -> Tally:
        tally, bad = Tally(rows=len(examples), max_length=self.max_length), BadRows()
        ends = list(self.tokenizer.added_tokens_decoder)  # whichever of them the user's chats end on
        for number, example in enumerate(examples):
            if not isinstance(example, Example) or example.source is not None:
                bad.add(f"row {number}", "it is not an sy.Example without a source. Pass rows through sy.encode.")
                continue
            whole = Tokenised(example.tokens, [0.0, *example.weights[1:]], end_tokens=ends)
            del whole.weights[len(whole.tokens) :]
            self._add(builder, _Shaped(f"row {number}", [Draft([])], example.meta), [whole], tally, bad)
        self._conclude(tally, bad)
        return tally

    def _chunks(self, source: Source, drafter: Drafter, tally: Tally, bad: BadRows) -> Iterator[list[_Shaped]]:
        """Enough rows at a time for the tokenizer's threads, and few enough for memory."""
        chunk, characters = [], 0
        for row in source.rows(drafter.expected_columns, self.settings):
            tally.rows += 1
            drafter.remarks.place = row.place
            try:
                if isinstance(row, BadRow):
                    raise RowError(row.problem)
                drafts, meta = drafter(row.fields)
                chunk.append(_Shaped(row.place, drafts, row.fields if self.whole_rows else meta))
            except RowError as error:
                bad.add(row.place, error)
                if bad.count == tally.rows == 1000 and not self.settings.skip_bad_rows:
                    raise bad.error(tally.rows) from None  # the rest will be no better
                continue
            characters += sum(len(piece.text) for draft in chunk[-1].drafts for piece in draft.pieces)
            if len(chunk) >= _CHUNK_ROWS or characters >= _CHUNK_CHARACTERS:
                yield chunk
                chunk, characters = [], 0
        yield chunk

    def _tokenised(self, chunks: Iterator[list[_Shaped]]) -> Iterator[tuple[_Shaped, list[Tokenised]]]:
        """The tokenizer lets go of the GIL, so it takes each chunk while the next one is read."""
        with ThreadPoolExecutor(1) as worker:
            jobs = ((rows, worker.submit(self.tokeniser, [d for row in rows for d in row.drafts])) for rows in chunks)
            for (rows, job), _ in pairwise(chain(jobs, [([], Future[list[Tokenised]]())])):
                wholes = iter(job.result())
                yield from ((row, [next(wholes) for _ in row.drafts]) for row in rows)

    def _add(self, builder: Builder, row: _Shaped, wholes: list[Tokenised], tally: Tally, bad: BadRows) -> None:
        limit, policy = self.max_length, self.settings.long_rows
        if row.drafts[-1].rejected:
            mute_pair(*wholes)
        try:
            for whole in wholes:
                if max(whole.tokens, default=0) >= self.vocabulary:
                    raise RowError(
                        f"it holds token {max(whole.tokens)}, but the model has {self.vocabulary:,}. After adding "
                        "tokens, call model.resize_token_embeddings(len(tokenizer))."
                    )
            fitted = [
                fit(whole, limit, policy, self.tokeniser.bos) if limit and len(whole.tokens) > limit else ([whole], "")
                for whole in wholes
            ]
        except RowError as error:
            bad.add(row.place, error)
            return
        for outcome in {outcome for _, outcome in fitted if outcome}:
            tally.long_rows[outcome] = tally.long_rows.get(outcome, 0) + 1
            self._first_long_rows.setdefault(outcome, row.place)
            if outcome == "drop":
                return
        builder.add_row(row.place, row.meta)
        for draft, (parts, _) in zip(row.drafts, fitted, strict=True):
            for part in parts:
                builder.add_example(part, prompt_digest(draft.prompt))

    def _conclude(self, tally: Tally, bad: BadRows) -> None:
        if bad.count == tally.rows or (bad.count and not self.settings.skip_bad_rows):
            raise bad.error(tally.rows)
        if bad.count + tally.long_rows.get("drop", 0) == tally.rows:
            raise SteelyardError(
                f"Every row is longer than max_length ({tally.max_length}). Raise it, or change long_rows."
            )
        tally.skipped = bad.count
        if bad.count:
            notice(f"Skipped {counted(bad.count, 'bad row')}:\n{bad.listing()}")
        for outcome, count in tally.long_rows.items():
            first = self._first_long_rows[outcome]
            notice(
                f"{counted(count, 'row')} over {tally.max_length:,} tokens: {OUTCOMES[outcome]} (the first: {first})."
            )

    def _stop_tokens(self, markers: set[str]) -> list[int]:
        """What generation should stop on, after training on chats that end in these markers or on plain rows."""
        tokens = [] if self.tokeniser.eos is None else [self.tokeniser.eos]
        for marker in sorted(markers):
            (token,) = self.tokeniser.last_token(marker)
            if token not in self.tokenizer.added_tokens_decoder:
                notice(
                    f"The end marker {marker.strip()!r} is not a token of this tokenizer, so generation will not "
                    "stop on it unless given it in stop_strings."
                )
            elif token not in tokens:
                tokens.append(token)
        return tokens
