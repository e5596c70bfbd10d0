"""A row to drafts with their final weights: templates, then the shape, the rules, and the row's weight and sign."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from steelyard.data.fields import SHAPE_FIELDS, Fields
from steelyard.data.paired import is_paired, takes_global_attention, with_source
from steelyard.data.pieces import Draft, scaled, scaled_weights, with_ends_settled
from steelyard.data.rows import RowError, near_miss, plain_name, shown
from steelyard.data.shapes import Shapes
from steelyard.data.spans import Rules
from steelyard.data.templates import label_text, templates_of
from steelyard.data.values import as_flag, as_weight, flag_in
from steelyard.errors import SteelyardError

_CONTROL_FIELDS = ("weight", "negative", "spans", "tools", "labels", "attention_mask", "global_attention_mask")
_CONTENT_FIELDS = ("prompt", "completion", "chosen", "rejected", "pieces", "messages", "system")
_MOST_CLASSES = 10_000


class Drafter:
    def __init__(self, shapes: Shapes, label_names: Mapping[str, Sequence[str]], eos: int | None) -> None:
        self.shapes, self.settings, self.remarks, self.eos = shapes, shapes.settings, shapes.remarks, eos
        self.rules = Rules(self.settings.weight_rules)
        self.templates = templates_of(self.settings, label_names)
        self._templated = {column for template in self.templates.values() for column in template.columns}
        self._class_names = label_names.get(self.settings.label_column or "")
        self.classes: set[str] = set()  # those seen in the label column
        self._label_kinds: dict[bool, Any] = {}  # a label that is a flag, and one that is not

    @property
    def expected_columns(self) -> set[str]:
        """Names by which a table's header can be told from its other rows."""
        return self._templated or set(SHAPE_FIELDS)

    def __call__(self, row: Mapping[str, Any]) -> tuple[list[Draft], dict[str, Any]]:
        """A row's drafts, and its meta."""
        fields = Fields(row)
        factor = self._factor(fields)
        drafts = self._from_templates(fields, row) if self.templates else self.shapes.recognised(fields)
        if is_paired(self.shapes.config):
            mask = fields.take("global_attention_mask") if takes_global_attention(self.shapes.config) else None
            drafts = [with_source(draft, mask, self.remarks) for draft in drafts]
        if (column := self.settings.label_column) and fields.has(column) and len(self.classes) < _MOST_CLASSES:
            self.classes.add(label_text(fields.get(column), self._class_names, column))
        for name, meant in _suspect_columns(tuple(fields.rest)):
            blank = isinstance(fields.rest[name], str | None) and not fields.rest[name]
            if not blank and plain_name(name) not in self._templated:
                hint = "does not apply to this shape" if meant == plain_name(name) else f"is not {meant!r}"
                self.remarks.add(f"The column {name!r} {hint}, so it is only kept as meta.")
        return [self._weighed(draft, factor) for draft in drafts], fields.rest

    def _from_templates(self, fields: Fields, row: Mapping[str, Any]) -> list[Draft]:
        texts = {name: template.render(row) for name, template in self.templates.items()}
        # The columns that templates use stay in the meta, and mean nothing more.
        used = {key: fields.rest.pop(key) for key in list(fields.rest) if plain_name(key) in self._templated}
        if "completion" in texts or fields.has("completion"):
            completion = texts["completion"] if "completion" in texts else fields.take("completion")
            prompt = texts["prompt"] if "prompt" in texts else fields.take("prompt") or ""
            drafts = self.shapes.answered(prompt, {"completion": completion}, fields)
        elif fields.has("chosen", "rejected"):
            drafts = self.shapes.preference(fields, texts["prompt"])
        else:
            raise RowError("there is a prompt template but nothing to train. Set completion, as in ' {answer}'.")
        fields.rest = {key: value for key, value in row.items() if key in used or key in fields.rest}
        return drafts

    def _factor(self, fields: Fields) -> float:
        """The row's own weight, with its sign."""
        weight, negative = (None if name in self._templated else fields.take(name) for name in ("weight", "negative"))
        factor = as_weight(weight, "weight")
        return -abs(factor) if self._label_is_false(fields) | as_flag(negative, "negative") else factor

    def _label_is_false(self, fields: Fields) -> bool:
        """TRL's `label`. Beside a completion any flag will do; elsewhere 0 and 1 are more likely classes."""
        label = fields.get("label")
        if "label" in self._templated or label is None or not str(label).strip():
            return False
        flag = flag_in(label)
        if not fields.has("completion") and str(label).strip().lower() not in ("true", "false"):
            if flag is False and fields.has("messages", "conversations", "pieces"):
                self.remarks.add(f"label {shown(label)} is only kept as meta. To mark a bad row, write false.")
            return False
        self._label_kinds[flag is None] = label
        if len(self._label_kinds) > 1:
            raise SteelyardError(
                f"{self.remarks.place}: label holds both {' and '.join(map(shown, self._label_kinds.values()))}, "
                "so it is unclear whether it marks bad completions or classes. If classes, rename the column."
            )
        if flag is not None:
            fields.take("label")
        if flag is False and not (isinstance(label, bool) and fields.has("completion")):
            self.remarks.add(f"label {shown(label)} marks a negative row. If it is a class, rename the column.")
        return flag is False

    def _weighed(self, draft: Draft, factor: float) -> Draft:
        if draft.given:
            weights = scaled_weights(draft.given.weights, factor)
            if factor < 0 and draft.given.tokens[-1:] == [self.eos]:
                weights[-1] = 0.0
            return replace(draft, given=replace(draft.given, weights=weights))
        if draft.rejected and factor < 0:
            raise RowError("a row of chosen and rejected cannot be negative too. Swap the two instead.")
        pieces = scaled(self.rules(draft.pieces), -factor if draft.rejected else factor)
        return replace(draft, pieces=with_ends_settled(pieces) if draft.chat else pieces)


@lru_cache(maxsize=256)
def _suspect_columns(names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Those that look as if they should have had an effect, each with the field that it looks like."""
    found = []
    for name in names:
        plain = plain_name(name)
        meant = plain if plain in _CONTENT_FIELDS else near_miss(name, _CONTROL_FIELDS)
        if meant and plain != "label":
            found.append((name, meant))
    return found
