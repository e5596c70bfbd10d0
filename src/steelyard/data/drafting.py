"""A row to drafts with their final weights: templates, then the shape, the rules, and the row's weight and sign."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from steelyard.corrections import corrected
from steelyard.data.marks import Marks, take_marks
from steelyard.data.numbering import NumberingCheck, whole_number
from steelyard.data.pieces import TextExample, check_weights, last_reply_only, scaled, scaled_weights, with_ends_settled
from steelyard.data.rows import SHAPE_FIELDS, Fields, RowError, plain_name, shown
from steelyard.data.seq2seq import is_seq2seq, takes_global_attention, with_source
from steelyard.data.shapes import Shapes
from steelyard.data.spans import Rules
from steelyard.data.spellings import resolve_spellings
from steelyard.data.templates import label_text, templates_of
from steelyard.data.unused import check_media, remark_on_unused_columns
from steelyard.data.values import as_scalar, flag_in, is_blank, is_true_or_false
from steelyard.errors import SteelyardError

_VERDICTS = {"false", "no", "bad", "wrong", "incorrect", "rejected", "undesirable"}
_MOST_CLASSES = 10_000


class Drafter:
    def __init__(self, shapes: Shapes, label_names: Mapping[str, Sequence[str]], eos: int | None) -> None:
        self.shapes, self.settings, self.warnings, self.eos = shapes, shapes.settings, shapes.warnings, eos
        self.rules = Rules(self.settings.weight_rules)
        self.templates = templates_of(self.settings, label_names)
        self._templated = {column for template in self.templates.values() for column in template.columns}
        self._class_names = label_names.get(self.settings.label_column or "")
        self._label_names = {plain_name(column): names for column, names in label_names.items()}
        self.numbering = NumberingCheck(self.settings.count_from)
        self.classes: set[str] = set()  # those seen in the label column
        self._label_kinds: dict[bool, Any] = {}  # a label that is a flag, and one that is not

    @property
    def expected_columns(self) -> set[str]:
        """Names by which a table's header can be told from its other rows."""
        return self._templated or set(SHAPE_FIELDS)

    def __call__(self, row: Mapping[str, Any]) -> tuple[list[TextExample], dict[str, Any]]:
        """A row's drafts, and its meta."""
        fields = Fields(row)
        for name in self._templated & self._label_names.keys():
            self.numbering.see(whole_number(fields.get(name)), len(self._label_names[name]), name, self.warnings.place)
        texts = {name: template.render(row) for name, template in self.templates.items()}
        if (column := self.settings.label_column) and fields.has(column) and len(self.classes) < _MOST_CLASSES:
            self.classes.add(label_text(fields.get(column), self._class_names, column))
        # The columns that templates use stay in the meta, and mean nothing more.
        used = {key: fields.rest.pop(key) for key in row if plain_name(key) in self._templated} if texts else {}
        resolve_spellings(fields, find_answers="completion" not in texts)
        marks = take_marks(fields, "row")
        marks = marks._replace(negative=self._label_is_false(fields) | marks.negative)
        drafts = self._from_templates(fields, texts) if texts else self.shapes.recognised(fields)
        if is_seq2seq(self.shapes.config):
            mask = fields.take("global_attention_mask") if takes_global_attention(self.shapes.config) else None
            drafts = [with_source(draft, mask, self.warnings) for draft in drafts]
        is_an_answer = any(piece.role == "prompt" for piece in drafts[0].pieces) or drafts[0].source is not None
        check_media(fields, self.warnings, refuse=is_an_answer and not texts)
        remark_on_unused_columns(fields.rest, self.warnings, is_pair=drafts[-1].rejected)
        meta = {key: value for key, value in row.items() if key in used or key in fields.rest}
        return [self._weighed(draft, marks) for draft in drafts], meta

    def _from_templates(self, fields: Fields, texts: Mapping[str, str]) -> list[TextExample]:
        if "completion" in texts or fields.has("completion"):
            completion = texts["completion"] if "completion" in texts else fields.take("completion")
            prompt = texts["prompt"] if "prompt" in texts else fields.take("prompt") or ""
            return self.shapes.answered(prompt, {"completion": completion}, fields)
        if fields.has("chosen", "rejected"):
            return self.shapes.preference(fields, texts["prompt"])
        raise RowError("there is a prompt template but nothing to train. Set completion, as in ' {answer}'.")

    def _label_is_false(self, fields: Fields) -> bool:
        """TRL's `label`. Beside a completion any flag will do; elsewhere 0 and 1 are more likely classes."""
        label = as_scalar(fields.get("label"))
        if is_blank(label):
            return False
        if names := self._label_names.get("label"):
            if fields.has("completion") and flag_in(label) is False:
                corrected("class_label")
            if len(names) == 2 and _VERDICTS.intersection(map(str.lower, names)):
                self.warnings.add(f"label holds the classes {shown(names)}, so it marks no row as bad. Use negative.")
            return False
        flag = flag_in(label)
        if not fields.has("completion") and not is_true_or_false(label):
            if flag is False and fields.has("messages", "conversations", "pieces", "input_ids"):
                self.warnings.add(f"label {shown(label)} is only kept as meta. To mark a bad row, write false.")
            return False
        self._label_kinds[flag is None] = label
        if len(self._label_kinds) > 1:
            raise SteelyardError(
                f"{self.warnings.place}: label holds both {' and '.join(map(shown, self._label_kinds.values()))}, "
                "so it is unclear whether it marks bad completions or classes. If classes, rename the column."
            )
        if flag is not None:
            fields.take("label")
        if flag is False and not (isinstance(label, bool) and fields.has("completion", "messages", "conversations")):
            self.warnings.add(f"label {shown(label)} marks a negative row. If it is a class, rename the column.")
        return flag is False

    def _weighed(self, draft: TextExample, marks: Marks) -> TextExample:
        factor = marks.signed_weight(1.0)
        if draft.given:
            weights = scaled_weights(draft.given.weights, factor)
            if factor < 0 and draft.given.tokens[-1:] == [self.eos]:
                weights[-1] = 0.0
            return replace(draft, given=replace(draft.given, weights=weights))
        if draft.rejected and factor < 0:
            raise RowError("a row of chosen and rejected cannot be negative too. Swap the two instead.")
        pieces = self.rules(draft.pieces)
        if marks.negative and draft.has_earlier_replies and all(piece.weight >= 0 for piece in pieces):
            pieces = last_reply_only(pieces)
        pieces = scaled(pieces, -factor if draft.rejected else factor)
        check_weights(piece.weight for piece in pieces)
        return replace(draft, pieces=with_ends_settled(pieces) if draft.chat else pieces)
