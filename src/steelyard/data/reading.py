"""Reads the rows of one set: what each means, how it is weighted, and which of its columns have no effect."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from steelyard.data.formats.base import format_fields
from steelyard.data.formats.formatter import Formatter
from steelyard.data.formats.preference import Preference
from steelyard.data.formats.spellings import resolve_spellings
from steelyard.data.meaning import Meaning
from steelyard.data.readers.opening import DataReader
from steelyard.data.rows.fields import BadRow, Fields, Row, RowError, plain_name
from steelyard.data.rows.numbering import NumberingCheck, whole_number
from steelyard.data.rows.templates import label_names_of, label_text, template_columns, templates_of
from steelyard.data.rows.unused import check_media, warn_of_unused_columns
from steelyard.data.rows.unused_marks import UnusedMarks, bad_marks
from steelyard.data.rows.values import flag_in
from steelyard.data.scores.columns import SCORE_COLUMNS
from steelyard.data.weights.marks import Marks, RowMarks
from steelyard.data.weights.rewards import Reward, reward_of, rollouts_in
from steelyard.errors import SteelyardError
from steelyard.settings.data import DataSettings

EDITED = "edited_completion"  # the column of a bad sample that holds its text without the avoided phrases
_MOST_CLASSES = 10_000
_MOST_UNUSED_COLUMNS = 50


class Purpose(NamedTuple):
    """What the rows are read for, as far as that changes what they mean."""

    labels_are_signs: bool = False  # the objective judges answers, so a `label` of 0 marks a bad row in any format
    whole_rows: bool = False  # they are only evaluated, and an example's meta is its row as it was read
    with_digest: bool = False  # a checkpoint needs a digest of rows in memory; files always get one, as that is cheap
    reads_scores: bool = False  # a teacher's scores are taken from the meta

    @property
    def is_training(self) -> bool:
        return not self.whole_rows

    @property
    def answers_alone(self) -> bool:
        """Whether the context gets weight 0. Evaluation keeps those weights, to report the default objective's loss."""
        return self.labels_are_signs and self.is_training


class ReadRow(NamedTuple):
    place: str
    meanings: list[Meaning]
    prompt_ids: list[int]  # of each meaning
    weight: float  # signed
    reward: Reward | None
    source_inputs: dict[str, list[int]]
    meta: dict[str, Any]
    hit_cap: bool  # the answer was cut off as it was generated


class RowReader:
    """Turns each row of one set into its meaning, without rendering or tokenising it.

    Attributes:
        classes: The values of the label column that have been seen so far.
        unused_columns: The columns that have had no effect so far. It is a dict, used as an ordered set.
    """

    def __init__(self, data_reader: DataReader, formatter: Formatter, purpose: Purpose) -> None:
        self._data_reader = data_reader
        self._formatter = formatter
        self._purpose = purpose
        self._settings = formatter.settings
        self._warnings = formatter.warnings
        self.label_names = label_names_of(data_reader.label_names, self._settings)
        self.numbering = NumberingCheck(self._settings.count_from)
        self.classes: set[str] = set()
        self.unused_columns: dict[str, None] = {}
        self._templates = templates_of(self._settings, self.label_names)
        self._templated = {column for template in self._templates.values() for column in template.columns}
        self._names = {plain_name(column): names for column, names in self.label_names.items()}
        self._marks = RowMarks(self._names.get("label"), self._warnings, labels_are_signs=purpose.labels_are_signs)
        self._unused_marks = UnusedMarks(self._settings)
        used = {plain_name(path) for template in self._templates.values() for path in template.paths}
        for column in label_names_of({}, self._settings):
            if used and plain_name(column) not in used:
                raise SteelyardError(
                    f"label_names is for the column {column!r}, which no template uses. Set label_column, or give "
                    "the names under their column."
                )

    def rows(self) -> Iterator[Row | BadRow]:
        return rollout_rows(self._data_reader, expected_columns(self._settings), self._settings)

    def __call__(self, row: dict[str, Any], place: str) -> ReadRow:
        self._warnings.place = place
        self._warnings.inner_marks.clear()
        fields = Fields(row)
        reward_column = self._settings.reward_column
        texts = self._render_templates(row, fields)
        hit_cap, reserved = self._take_reserved_columns(row, fields, has_templates=bool(texts))
        resolve_spellings(fields, self._warnings, find_answers="completion" not in texts)
        marks = self._marks.take(fields)
        meanings = self._from_templates(texts, fields) if texts else self._formatter.meanings(fields)
        source_inputs = self._formatter.source_inputs(fields)
        unused = self._account_for_unused(fields, meanings[0], has_templates=bool(texts))
        meanings = self._with_verdict(meanings, marks)
        weight = marks.signed_weight(1.0)
        if self._purpose.is_training and weight > 0:
            self._refuse_unused_marks(unused, meanings, is_sample=hit_cap is not None and _is_graded(row))
        prompt_ids = [meaning.prompt_id for meaning in meanings]
        reward = reward_of(row, prompt_ids[0], self._settings) if reward_column else None
        kept = {key: value for key, value in row.items() if key in reserved or key in fields.rest}
        self._unused_marks.check_declared(row, kept, place)
        meta = row if self._purpose.whole_rows else kept
        return ReadRow(place, meanings, prompt_ids, weight, reward, source_inputs, meta, bool(hit_cap))

    def _take_reserved_columns(
        self, row: Mapping[str, Any], fields: Fields, *, has_templates: bool
    ) -> tuple[bool | None, dict[str, Any]]:
        """Takes the columns that stay in the meta, but that no format or mark may use. Returns `hit_cap` and them."""
        reserved = {}
        if has_templates:
            reserved = {key: fields.rest.pop(key) for key in row if plain_name(key) in self._templated}
        if self._settings.reward_column:
            name = plain_name(self._settings.reward_column)
            if fields.has(name):
                reserved[fields.key(name)] = fields.take(name)
        hit_cap = flag_in(fields.get("hit_cap"))
        if hit_cap is not None:
            reserved |= self._take_columns_of_sample(row, fields)
        if self._purpose.reads_scores:
            reserved |= {name: fields.rest.pop(name) for name in SCORE_COLUMNS if name in fields.rest}
        return hit_cap, reserved

    def _take_columns_of_sample(self, row: Mapping[str, Any], fields: Fields) -> dict[str, Any]:
        """Takes what `predict` or `sample` has added. A sample's reward has already decided whether it is negative."""
        names = ["hit_cap", EDITED]
        if fields.knows("negative") and _is_graded(row):
            names.append("reward")
            if self._settings.reward_column:  # Then the rewards decide the sign again.
                fields.drop("negative")
        return {fields.key(name): fields.take(name) for name in names if fields.has(name)}

    def _with_verdict(self, meanings: list[Meaning], marks: Marks) -> list[Meaning]:
        """Decides which turns the row's sign or reward applies to."""
        is_pair = len(meanings[0].answers) > 1
        is_negative = marks.signed_weight(1.0) < 0
        if self._settings.reward_column:
            if is_pair or len(meanings) > 1:
                held = "a chosen and a rejected answer" if is_pair else "several texts"
                raise RowError(f"it has {held}, so reward_column cannot apply. Leave that out.")
            if is_negative:
                raise RowError("it is marked as negative, but its reward gives it its sign. Remove the mark.")
            return [meanings[0].as_rollout()]
        if is_pair and is_negative:
            raise RowError("a row of chosen and rejected cannot be negative too. Swap the two instead.")
        if marks.negative or (self._purpose.answers_alone and not meanings[0].answers[0].tokenized):
            if not is_negative and meanings[0].has_earlier_replies:
                self._warnings.add("The objective judges a row's last answer, so what comes before that is context.")
            return [meaning.with_answers_alone() for meaning in meanings]
        return meanings

    def _account_for_unused(self, fields: Fields, meaning: Meaning, *, has_templates: bool) -> dict[str, Any]:
        """Warns of the row's unused columns, lists them, and returns them."""
        has_prompt = bool(meaning.context) and not meaning.is_inferred
        check_media(fields, self._warnings, refuse=has_prompt and not has_templates)
        group_column = self._settings.reward_column and plain_name(self._settings.reward_group or "")
        unused = {key: value for key, value in fields.rest.items() if plain_name(key) != group_column}
        warn_of_unused_columns(self._unused_marks.undeclared(unused), self._warnings, is_pair=len(meaning.answers) > 1)
        if unused and len(self.unused_columns) < _MOST_UNUSED_COLUMNS:
            self.unused_columns |= {str(key): None for key, value in unused.items() if value is not None}
        return unused

    def _refuse_unused_marks(self, unused: Mapping[str, Any], meanings: list[Meaning], *, is_sample: bool) -> None:
        """Refuses a row that would be trained as a good one, although a field without effect says that it is bad.

        `is_sample` means that `sample` has graded the row. Any other reward in it came with its prompt.
        """
        of_columns = bad_marks(unused)
        if not of_columns and not self._warnings.inner_marks:
            return
        weights: list[float] = []
        for meaning in meanings:
            for answer in meaning.answers:
                weights += meaning.weights(answer)
        if not any(weights) or min(weights) < 0:  # The row is not trained as a good one.
            return
        place = self._warnings.place
        has_verdict = is_sample or len(meanings[0].answers) > 1 or bool(self._settings.reward_column)
        self._unused_marks.refuse(of_columns, place, has_verdict=has_verdict)
        self._unused_marks.refuse(self._warnings.inner_marks, place, has_verdict=has_verdict, is_column=False)

    def _render_templates(self, row: Mapping[str, Any], fields: Fields) -> dict[str, str]:
        for name in self._templated & self._names.keys():
            number = whole_number(fields.get(name))
            self.numbering.observe(number, len(self._names[name]), name, self._warnings.place)
        texts = {name: template.render(row) for name, template in self._templates.items()}
        column = self._settings.label_column
        if column and fields.has(column) and len(self.classes) < _MOST_CLASSES:
            self.classes.add(label_text(fields.get(column), self._names.get(plain_name(column)), column))
        return texts

    def _from_templates(self, texts: Mapping[str, str], fields: Fields) -> list[Meaning]:
        """Takes the prompt and the completion from their templates. One without a template comes from the row."""
        if "completion" in texts or fields.has("completion"):
            completion = texts["completion"] if "completion" in texts else fields.take("completion")
            prompt = texts.get("prompt")
            if prompt is None:
                prompt = fields.take("prompt") or ""
            return [self._formatter.answered(prompt, {"completion": completion}, fields)]
        if fields.has("chosen", "rejected"):
            return Preference(self._formatter).meanings(fields, texts["prompt"])
        raise RowError("there is a prompt template but nothing to train. Set completion, as in ' {answer}'.")


def _is_graded(row: Mapping[str, Any]) -> bool:
    fields = Fields(row)
    return fields.knows("negative") and fields.knows("reward")


def expected_columns(settings: DataSettings) -> set[str]:
    """Returns the columns by which a table's header is found."""
    return template_columns(settings) or set(format_fields())


def rollout_rows(data_reader: DataReader, expected: Collection[str], settings: DataSettings) -> Iterator[Row | BadRow]:
    """Yields a set's rows as they are given, but with a row for each rollout, and for each edited sample."""
    rows = data_reader.rows(expected, settings)
    if column := settings.reward_column:
        return (rollout for row in rows for rollout in rollouts_in(row, column))
    return _with_edited_samples(rows)


def _with_edited_samples(rows: Iterator[Row | BadRow]) -> Iterator[Row | BadRow]:
    for row in rows:
        yield row
        if not isinstance(row, Row):
            continue
        text = row.fields.get(EDITED)
        if isinstance(text, str) and text:
            good = {"completion": text, "spans": [], "negative": False, "reward": 1.0, EDITED: None}
            yield Row({**row.fields, **good}, f"{row.place}, edited")
