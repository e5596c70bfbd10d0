"""Applies `formatting_func` and `dataset_text_field` to rows, and keeps their weights and other columns."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from steelyard.data.encode import is_encoded
from steelyard.data.formats.base import format_fields
from steelyard.data.formats.questions import CHOICE_FIELDS
from steelyard.data.readers.mixture import set_spec
from steelyard.data.readers.opening import open_reader
from steelyard.data.rows.fields import BadRow, Fields, Row, plain_name, shown
from steelyard.errors import first_line
from steelyard.logging import warn_once
from steelyard.settings.base import Settings
from steelyard.settings.evaluation import EvalSetSettings

# As in TRL, a row that has one of these fields is read in that field's format, even if it has the text field too.
_BEFORE_TEXT = ("input_ids", "pieces", "messages", "conversations", "prompt", "completion", "chosen")


@dataclass(frozen=True)
class RowFormatting:
    """How a trainer makes text of its rows.

    Attributes:
        function: Takes a row, and returns its text or a row in any format.
        text_field: The column that is trained, where a row has it.
        expects_whole_chats: Whether the base trainer would have trained the user's turns too.
    """

    function: Callable[[Any], Any] | None = None
    text_field: str | None = None
    expects_whole_chats: bool = False

    def __call__(self, given: Any, shared: Settings, *, where_it_fits: bool = False) -> Any:
        """Takes a set, as data or as a dict of `data` and settings, and returns it with formatted rows.

        With `where_it_fits`, rows with choices and rows that lack a column of the function stay as they are.
        """
        if self == RowFormatting():
            return given
        not_inherited = ["split"] if where_it_fits else []
        spec = set_spec("data", given, shared, EvalSetSettings, not_inherited)
        has_templates = spec.settings.prompt or spec.settings.completion or spec.settings.label_column
        if callable(spec.data) or is_encoded(spec.data) or has_templates:
            return given
        reader = open_reader(spec.data, spec.settings)

        def read(expected: Collection[str]) -> Iterator[Row | BadRow]:
            rows = reader.read([*expected, self.text_field or "text"])
            return (self._formatted(row, where_it_fits) for row in rows)

        formatted = replace(reader, read=read, transform=repr(self))
        if self.function:  # a change to its code cannot be detected, so its rows are not cached
            formatted = replace(formatted, files=[], dataset=None)
        if type(given) is dict:
            return given | {"data": formatted}
        return formatted

    def _formatted(self, row: Row | BadRow, where_it_fits: bool) -> Row | BadRow:
        if isinstance(row, BadRow):
            return row
        fields = Fields(row.fields)
        if where_it_fits and fields.has(*CHOICE_FIELDS):
            return row
        if self.function:
            try:
                made = self._call(row.fields)
            except KeyError as error:
                if where_it_fits:
                    return row
                return BadRow(f"formatting_func needs the column {error}. Add it.", row.place)
            except Exception as error:  # the user's code may raise anything
                return BadRow(f"formatting_func fails ({type(error).__name__}: {first_line(error)}).", row.place)
            if not isinstance(made, str | Mapping):
                return BadRow(f"formatting_func gave {shown(made)}. Return a string, or a row as a dict.", row.place)
        elif self.text_field in row.fields and not fields.has(*_BEFORE_TEXT):
            made = row.fields[self.text_field]
        elif self.text_field not in (None, "text") and not where_it_fits and not fields.has(*_BEFORE_TEXT):
            return BadRow(f"it has no column {self.text_field!r}. Correct dataset_text_field.", row.place)
        else:
            if self.expects_whole_chats and fields.has("messages", "conversations"):
                warn_once(
                    "Only the assistant's turns are trained, unlike in SFTTrainer. To hide this warning, set "
                    "assistant_only_loss=True. To train all turns, give the trainer prompt_weight=1."
                )
            return row
        used = {*format_fields(), plain_name(self.text_field or "text")}
        kept = {name: value for name, value in row.fields.items() if plain_name(name) not in used}
        new_fields = dict(made) if isinstance(made, Mapping) else {"text": made}
        return Row(kept | new_fields, row.place)

    def _call(self, row: dict[str, Any]) -> Any:
        """Calls the function on a row.

        Functions written for Unsloth return a list of texts, and most of them take a batch of columns. So if the call
        fails or returns a list, the function is tried again on a batch that holds the row twice.
        """
        assert self.function is not None
        failure = None
        try:
            made = self.function(dict(row))
        except Exception as error:
            made = []
            failure = error
        if not isinstance(made, list):
            return made
        with suppress(Exception):  # only a function that takes batches gives two texts for two rows
            texts = self.function({name: [value, value] for name, value in row.items()})
            if isinstance(texts, list) and len(texts) == 2:
                return texts[0]
        if failure:
            raise failure
        return made[0] if len(made) == 1 else made
