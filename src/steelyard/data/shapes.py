"""Recognises a row's shape from its fields, and makes drafts of it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from typing import Any

from steelyard.data.chat.messages import Message, is_chat, message_of, parse_messages, parse_tools
from steelyard.data.chat.turns import ChatFormat
from steelyard.data.pieces import Draft, Piece, parse_pieces, scaled, scaled_weights, with_ends_settled
from steelyard.data.pretokenised import example_from_ids
from steelyard.data.rows import (
    Remarks,
    RowError,
    as_flag,
    as_list,
    as_text,
    as_weight,
    flag_in,
    near_miss,
    plain_name,
    shown,
)
from steelyard.data.sources import Source
from steelyard.data.spans import Rules, with_spans
from steelyard.data.templates import Template
from steelyard.errors import SteelyardError
from steelyard.settings.groups import DataSettings

SHAPE_FIELDS = (
    *("input_ids", "pieces", "chosen", "rejected", "messages", "conversations"),
    *("prompt", "completion", "instruction", "output", "text"),
)
_CONTROL_FIELDS = ("weight", "negative", "spans", "tools", "labels", "attention_mask")


class Fields:
    """A row's fields by their plain names. What is never taken is the row's meta."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.rest = dict(fields)
        self._keys = _keys_by_name(tuple(fields))

    def get(self, name: str) -> Any:
        return self.rest.get(self._keys.get(name, name))

    def take(self, name: str) -> Any:
        return self.rest.pop(self._keys.get(name, name), None)

    def knows(self, name: str) -> bool:
        return name in self._keys

    def has(self, *names: str) -> bool:
        return any(self.get(name) is not None for name in names)


class Shaper:
    def __init__(
        self,
        settings: DataSettings,
        chat: ChatFormat,
        vocabulary: int,
        label_names: Mapping[str, Sequence[str]],
        remarks: Remarks,
    ) -> None:
        self.settings, self.chat, self.vocabulary, self.remarks = settings, chat, vocabulary, remarks
        self.rules = Rules(settings.weight_rules)
        texts = {"prompt": settings.prompt, "completion": completion_template(settings)}
        self.templates = {name: Template(t, name, label_names) for name, t in texts.items() if t is not None}
        self._templated = {column for template in self.templates.values() for column in template.columns}
        self._label_kinds: dict[bool, Any] = {}  # a label that is a flag, and one that is not

    @property
    def expected_columns(self) -> set[str]:
        """Names by which a table's header can be told from its other rows."""
        return self._templated or set(SHAPE_FIELDS)

    def __call__(self, row: Mapping[str, Any]) -> tuple[list[Draft], dict[str, Any]]:
        """A row's drafts, with their final weights, and its meta."""
        fields = Fields(row)
        factor = self._factor(fields)
        drafts = self._from_templates(fields, row) if self.templates else self._from_fields(fields)
        for name, meant in _near_misses(tuple(fields.rest)):
            blank = isinstance(fields.rest[name], str | None) and not fields.rest[name]
            if not blank and plain_name(name) not in self._templated:
                hint = "does not apply to this shape" if meant == plain_name(name) else f"is not {meant!r}"
                self.remarks.add(f"The column {name!r} {hint}, so it is only kept as meta.")
        return [self._weighed(draft, factor) for draft in drafts], fields.rest

    def _factor(self, fields: Fields) -> float:
        """The row's own weight, with its sign. A column that a template uses is text, whatever its name."""
        weight, negative = (None if n in self._templated else fields.take(n) for n in ("weight", "negative"))
        factor = as_weight(weight, "weight")
        return -abs(factor) if self._label_is_false(fields) | as_flag(negative, "negative") else factor

    def _label_is_false(self, fields: Fields) -> bool:
        """TRL's `label`. Beside a completion any flag will do; elsewhere 0 and 1 are more likely classes."""
        label = fields.get("label")
        if self.templates or label is None or not str(label).strip():
            return False
        if not fields.has("completion") and str(label).strip().lower() not in ("true", "false"):
            return False
        flag = flag_in(label)
        self._label_kinds[flag is None] = label
        if len(self._label_kinds) > 1:
            raise SteelyardError(
                f"{self.remarks.place}: label holds both {' and '.join(map(shown, self._label_kinds.values()))}, "
                "so it is unclear whether it marks bad completions or classes. If classes, rename the column."
            )
        if flag is not None:
            fields.take("label")
        if flag is False and not isinstance(label, bool):
            self.remarks.add(f"label {shown(label)} marks a negative row. If it is a class, rename the column.")
        return flag is False

    def _weighed(self, draft: Draft, factor: float) -> Draft:
        if draft.given:
            return replace(draft, given=replace(draft.given, weights=scaled_weights(draft.given.weights, factor)))
        if draft.rejected and factor < 0:
            raise RowError("a row of chosen and rejected cannot be negative too. Swap the two instead.")
        pieces = self.rules(draft.pieces)
        factor = -factor if draft.rejected else factor
        rejected = factor < 0 and all(piece.weight >= 0 for piece in pieces)
        pieces = scaled(pieces, factor)
        return Draft(with_ends_settled(pieces) if draft.chat else pieces, draft.chat, rejected)

    def _from_templates(self, fields: Fields, row: Mapping[str, Any]) -> list[Draft]:
        texts = {name: template.render(row) for name, template in self.templates.items()}
        if "completion" not in texts and not fields.has("completion"):
            raise RowError("there is a prompt template but nothing to train. Set completion, as in ' {answer}'.")
        completion = texts["completion"] if "completion" in texts else fields.take("completion")
        own_prompt = "prompt" not in texts and "prompt" not in self._templated
        prompt = (fields.take("prompt") if own_prompt else None) or texts.get("prompt", "")
        return [self._answered(prompt, completion, "completion", fields, self._tools(fields))]

    def _from_fields(self, fields: Fields) -> list[Draft]:
        if fields.has("input_ids"):
            return [Draft([], given=example_from_ids(fields.take, self.vocabulary))]
        if fields.has("pieces"):
            return [Draft(with_spans(parse_pieces(fields.take("pieces"), "pieces"), fields.take("spans"), "spans"))]
        if fields.has("chosen", "rejected") and not fields.has("completion"):
            return self._preference(fields)
        for name in ("messages", "conversations"):
            if fields.has(name):
                messages = self._system(fields) + parse_messages(fields.take(name), name, self.remarks)
                return [self._chat(messages, self._tools(fields))]
        if fields.has("instruction") and fields.has("output", "instances"):
            return self._alpaca(fields)
        if fields.has("completion") or (fields.has("prompt") and not fields.has("text")):
            prompt, completion = fields.take("prompt"), fields.take("completion")
            return [self._answered(prompt, completion, "completion", fields, self._tools(fields))]
        if fields.has("text"):
            return [
                Draft(with_spans([Piece(as_text(fields.take("text"), "text"), 1.0)], fields.take("spans"), "spans"))
            ]
        raise RowError(_unknown_shape(fields.rest))

    def _answered(self, prompt: Any, answer: Any, name: str, fields: Fields, tools: Any) -> Draft:
        """A prompt and an answer, each a string or messages."""
        if not (is_chat(prompt) or is_chat(answer) or self.settings.chat):
            pieces = with_spans([Piece(as_text(answer, name), 1.0)], fields.take("spans"), "spans")
            return Draft([Piece(as_text(prompt, "prompt"), self.settings.prompt_weight, "prompt"), *pieces])
        if is_chat(prompt) or prompt == []:
            asked = parse_messages(prompt, "prompt", self.remarks, trained=False)
        else:
            asked = [message_of("user", as_text(prompt, "prompt"))]
        if is_chat(answer):
            replies = parse_messages([answer] if isinstance(answer, Mapping) else answer, name, self.remarks)
        else:
            reply = message_of("assistant", as_text(answer, name))
            replies = [replace(reply, pieces=with_spans(reply.pieces, fields.take("spans"), "spans"))]
        # Preference data often repeats the prompt in front of each answer.
        if [(m.role, m.text) for m in replies[: len(asked)]] == [(m.role, m.text) for m in asked]:
            replies = replies[len(asked) :]
        return self._chat(self._system(fields, keep=True) + asked + replies, tools)

    def _preference(self, fields: Fields) -> list[Draft]:
        chosen, rejected, tools = fields.take("chosen"), fields.take("rejected"), self._tools(fields)
        for name, answer in (("chosen", chosen), ("rejected", rejected)):
            if answer is None:
                raise RowError(f"{name} is missing or null. Give both chosen and rejected.")
        prompt: Any
        if all(is_chat(a) and not isinstance(a, Mapping) for a in (chosen, rejected)):
            chosen, rejected = as_list(chosen, "chosen", "[]"), as_list(rejected, "rejected", "[]")
        shared = _shared_start(chosen, rejected)
        if shared and (isinstance(chosen, list) and not is_chat(fields.get("prompt"))):
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        elif name := next((n for n in ("prompt", "conversations", "messages") if fields.has(n)), ""):
            prompt = fields.take(name)
        elif isinstance(chosen, str):
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        else:
            raise RowError("chosen and rejected share no prompt. Add a prompt field.")
        good = self._answered(prompt, chosen, "chosen", fields, tools)
        return [good, replace(self._answered(prompt, rejected, "rejected", fields, tools), rejected=True)]

    def _alpaca(self, fields: Fields) -> list[Draft]:
        instruction, system = as_text(fields.take("instruction"), "instruction"), self._system(fields)
        history = as_list(fields.take("history") or [], "history", '[["question", "answer"]]')
        if any(not isinstance(pair, list | tuple) or len(pair) != 2 for pair in history):
            raise RowError(f'history is {shown(history)}. Give pairs such as [["question", "answer"]].')
        own = [{"input": fields.take("input"), "output": fields.take("output")}] if fields.has("output") else None
        drafts = []
        for instance in own or as_list(fields.take("instances"), "instances", '[{"output": "..."}]'):
            if not isinstance(instance, Mapping):
                raise RowError(f"instances holds {shown(instance)}. Give objects with input and output.")
            given = as_text(instance.get("input") or "", "input").strip()
            turns = [(as_text(q, "history"), "", as_text(a, "history")) for q, a in history]
            turns.append((instruction, given, as_text(instance.get("output"), "output")))
            drafts.append(self._instructed(system, turns, fields.take("spans")))
        return drafts

    def _instructed(self, system: list[Message], turns: list[tuple[str, str, str]], spans: Any) -> Draft:
        """Turns of an instruction, its input and an output: as a chat if there is a template for one."""
        outputs = [[Piece(output, 1.0)] for _, _, output in turns]
        outputs[-1] = with_spans(outputs[-1], spans, "spans")
        if self.chat.available if self.settings.chat is None else self.settings.chat:
            messages = list(system)
            for (instruction, given, _), output in zip(turns, outputs, strict=True):
                messages.append(message_of("user", f"{instruction}\n\n{given}" if given else instruction))
                messages.append(replace(message_of("assistant", ""), pieces=output))
            return self._chat(messages, None)
        pieces, before = [], "".join(f"{message.text}\n\n" for message in system)
        for (instruction, given, _), output in zip(turns, outputs, strict=True):
            prompt = f"{before}### Instruction:\n{instruction}\n\n" + f"### Input:\n{given}\n\n" * bool(given)
            pieces += [Piece(f"{prompt}### Response:\n", self.settings.prompt_weight, "prompt"), *output]
            before = "\n\n"
        return Draft(pieces)

    def _chat(self, messages: list[Message], tools: Any) -> Draft:
        return Draft(self.chat.pieces(messages, tools, self.settings.prompt_weight, self.remarks), chat=True)

    def _system(self, fields: Fields, *, keep: bool = False) -> list[Message]:
        system = fields.get("system") if keep else fields.take("system")
        return [message_of("system", as_text(system, "system"))] if system else []

    def _tools(self, fields: Fields) -> Any:
        return parse_tools(fields.take("tools")) if fields.has("tools") and "tools" not in self._templated else None


def completion_template(settings: DataSettings) -> str | None:
    if settings.completion is not None or settings.label_column is None:
        return settings.completion
    return " " * (not settings.chat) + f"{{{settings.label_column}}}"


def label_names_of(source: Source, settings: DataSettings) -> dict[str, list[str]]:
    """A bare list of names is for the label column, whatever that is called."""
    given = dict(settings.label_names)
    if settings.label_column and list(given) == ["label"]:
        given = {settings.label_column: given["label"]}
    return source.label_names | given


@lru_cache(maxsize=256)
def _keys_by_name(keys: tuple[str, ...]) -> dict[str, str]:
    return {plain_name(key): key for key in keys} | {key: key for key in keys}


@lru_cache(maxsize=256)
def _near_misses(names: tuple[str, ...]) -> list[tuple[str, str]]:
    candidates = ((name, near_miss(name, _CONTROL_FIELDS)) for name in names if plain_name(name) != "label")
    return [(name, meant) for name, meant in candidates if meant]


def _shared_start(chosen: Any, rejected: Any) -> int:
    """How much two answers share: whole messages, or whole words. Some of each is left."""
    if type(chosen) is not type(rejected) or not isinstance(chosen, str | list):
        return 0
    if isinstance(chosen, list):
        pairs = zip(chosen[:-1], rejected[:-1], strict=False)
        return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    shared = os.path.commonprefix([chosen, rejected])
    return max(shared.rfind(" "), shared.rfind("\n"), 0)


def _unknown_shape(fields: Mapping[str, Any]) -> str:
    for name, value in fields.items():
        if meant := near_miss(name, SHAPE_FIELDS):
            if value is None:
                return f"{name} is missing or null. Give it a value."
            if meant != plain_name(name):
                return f"it has no known shape. Did you mean {meant!r} for {name!r}?"
    names = [str(name) for name in fields]
    first, last = (names[0], names[-1]) if len(names) > 1 else ("question", "answer")
    return (
        f"its fields {shown(names)} make no known shape, such as text, pieces, messages, or prompt and "
        f"completion. Name the columns in templates: --prompt '{{{first}}}' --completion ' {{{last}}}'."
    )
