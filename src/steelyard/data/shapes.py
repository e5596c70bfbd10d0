"""Recognises a row's shape from its fields, and makes drafts of it, before the row's own weight."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from numbers import Real
from typing import Any

from steelyard.corrections import corrected
from steelyard.data.chat.messages import (
    Message,
    is_chat,
    message_of,
    parse_history,
    parse_messages,
    parse_tools,
    with_loss_mask,
)
from steelyard.data.chat.turns import ChatFormat
from steelyard.data.pieces import Piece, TextExample, parse_pieces
from steelyard.data.pretokenised import TokenRows
from steelyard.data.rows import SHAPE_FIELDS, Fields, RowError, RowWarnings, near_miss, plain_name, shown
from steelyard.data.seq2seq import is_seq2seq
from steelyard.data.spans import with_spans
from steelyard.data.templates import label_text
from steelyard.data.values import as_answer, as_list, as_scalar, as_text, is_blank
from steelyard.settings.data import DataSettings

DOUBLE_SPACE = "The prompt ends in a space and the answer begins with one, which makes two. Remove the prompt's."
_PROMPT_NAMES = ("prompt", "question", "query", "instruction", "input", "problem", "source", "document", "article")
_ANSWER_NAMES = ("answer", "response", "output", "reply", "target", "solution", "summary", "label")


def vocabulary_size(tokenizer: Any, config: Any) -> int:
    return config.get_text_config(decoder=True).vocab_size if config else len(tokenizer)


class Shapes:
    """Each method takes the fields that it uses out of `fields`."""

    def __init__(self, settings: DataSettings, tokenizer: Any, config: Any, warnings: RowWarnings) -> None:
        self.settings, self.config, self.warnings = settings, config, warnings
        self.chat = ChatFormat(tokenizer, settings)
        self._token_rows = TokenRows(tokenizer, vocabulary_size(tokenizer, config), warnings)

    def recognised(self, fields: Fields) -> list[TextExample]:
        if fields.has("input_ids"):
            from_ids = self._token_rows.seq2seq if is_seq2seq(self.config) else self._token_rows.causal
            return [TextExample([], given=from_ids(fields))]
        if fields.has("pieces"):
            pieces = parse_pieces(fields.take("pieces"), "pieces", self.warnings)
            return [TextExample(with_spans(pieces, fields.take("spans"), "spans"))]
        if fields.has("chosen", "rejected") and not fields.has("completion"):
            return self.preference(fields, None)
        turns = fields.first("messages", "conversations")
        if turns and not fields.has("completion"):
            messages = parse_messages(fields.take(turns), turns, self.warnings)
            if not is_blank(fields.get("loss_mask")):
                messages = with_loss_mask(messages, fields.take("loss_mask"), "loss_mask")
            draft = self._chat(*self.in_context(messages, fields))
            return [replace(draft, has_earlier_replies=True)]
        if fields.has("instruction") and fields.has("output", "instances"):
            return self._alpaca(fields)
        if fields.has("completion") or (fields.has("prompt") and not fields.has("text")):
            if not fields.knows("completion"):
                raise RowError(f"completion is missing or null. {_template_hint(fields.rest)}")
            prompt = fields.take(fields.first("prompt") or turns or "prompt")
            return self.answered(prompt, {"completion": fields.take("completion")}, fields)
        if fields.has("text"):
            return [TextExample(_answer(as_text(fields.take("text"), "text"), "text", fields.take("spans")))]
        raise RowError(_unknown_shape(fields.rest))

    def answered(self, prompt: Any, answers: Mapping[str, Any], fields: Fields) -> list[TextExample]:
        """A draft for each answer to a prompt. Each of them is a string or messages."""
        spans = fields.take("spans") if len(answers) == 1 else None
        # A string that merely looks like messages may well be the text to train.
        if not (self.settings.chat or is_chat(prompt) or any(_is_turns(answer) for answer in answers.values())):
            asked = Piece(self.plain_prompt(prompt, fields), self.settings.prompt_weight, "prompt")
            for answer in (answer for answer in answers.values() if isinstance(answer, str)):
                if asked.text.endswith(" ") and answer.startswith(" ") and not answer.startswith("  "):
                    self.warnings.add(DOUBLE_SPACE)
                if is_chat(answer):
                    self.warnings.add(
                        "An answer looks like messages but its prompt does not, so it is trained as text."
                    )
            return [TextExample([asked, *_answer(answer, name, spans)]) for name, answer in answers.items()]
        if is_chat(prompt) or prompt == []:
            before = parse_messages(prompt, "prompt", self.warnings, trained=False)
        else:
            before = [message_of("user", as_text(prompt, "prompt"))]
        context, tools = self.in_context(before, fields)
        drafts = []
        for name, answer in answers.items():
            if _is_turns(answer) or (isinstance(prompt, str) and is_chat(prompt) and is_chat(answer)):
                replies = parse_messages([answer] if isinstance(answer, Mapping) else answer, name, self.warnings)
            else:
                replies = [Message("assistant", _answer(answer, name, spans), 1.0)]
            # Preference data often repeats the prompt in front of each answer.
            if [(m.role, m.text) for m in replies[: len(before)]] == [(m.role, m.text) for m in before]:
                replies = replies[len(before) :]
            drafts.append(self._chat(context + replies, tools))
        return drafts

    def in_context(self, messages: list[Message], fields: Fields) -> tuple[list[Message], Any]:
        """The messages with the row's system prompt and history, and the row's tools."""
        system, tools = fields.take("system"), fields.take("tools")
        messages = _with_system(messages, system)
        start = sum(1 for _ in takewhile(lambda message: message.role == "system", messages))
        messages = [*messages[:start], *self._history(fields), *messages[start:]]
        return messages, None if tools is None else parse_tools(tools)

    def plain_prompt(self, prompt: Any, fields: Fields) -> str:
        """A prompt that is no chat, after the row's history. Each earlier exchange is joined as the row's own is."""
        earlier = "".join(m.text + "\n\n" * (m.role != "user") for m in self._history(fields))
        return earlier + as_text(prompt, "prompt")

    def _history(self, fields: Fields) -> list[Message]:
        history = parse_history(fields.get("history"), self.warnings) if fields.has("history") else None
        if history is None:
            return []
        fields.take("history")
        if history:
            corrected("columns")
        return history

    def preference(self, fields: Fields, prompt: Any) -> list[TextExample]:
        """`prompt` is None unless a template made it."""
        chosen, rejected = fields.take("chosen"), fields.take("rejected")
        for name, answer in (("chosen", chosen), ("rejected", rejected)):
            if answer is None:
                raise RowError(f"{name} is missing or null. Give both chosen and rejected.")
        if all(is_chat(answer) and not isinstance(answer, Mapping) for answer in (chosen, rejected)):
            chosen, rejected = as_list(chosen, "chosen", "[]"), as_list(rejected, "rejected", "[]")
        shared = _shared_start(chosen, rejected)
        holds_its_prompt = shared and isinstance(chosen, list) and not is_chat(fields.get("prompt"))
        column = fields.first("prompt", "conversations", "messages", "question", "instruction")
        if prompt is None and column and not holds_its_prompt:
            prompt = fields.take(column)
            if column == "instruction" and (given := _input(fields.take("input"))):
                prompt = f"{as_text(prompt, column)}\n\n{given}"
        elif prompt is None:
            prompt = chosen[:shared] if shared else ""
            chosen, rejected = (chosen[shared:], rejected[shared:]) if shared else (chosen, rejected)
            if not shared:
                self.warnings.add("chosen and rejected have no prompt. If a column holds it, name that in prompt.")
        good, bad = self.answered(prompt, {"chosen": chosen, "rejected": rejected}, fields)
        return [good, replace(bad, rejected=True)]

    def _alpaca(self, fields: Fields) -> list[TextExample]:
        instruction, system = as_text(fields.take("instruction"), "instruction"), fields.take("system")
        history = as_list(fields.take("history") or [], "history", '[["question", "answer"]]')
        if any(not isinstance(pair, list | tuple) or len(pair) != 2 for pair in history):
            raise RowError(f'history is {shown(history)}. Give pairs such as [["question", "answer"]].')
        earlier = [(as_text(asked, "history"), "", _answer(answer, "history", None)) for asked, answer in history]
        own = [{"input": fields.take("input"), "output": fields.take("output")}] if fields.has("output") else None
        instances = own or as_list(fields.take("instances"), "instances", '[{"output": "..."}]')
        if not instances or not all(isinstance(instance, Mapping) for instance in instances):
            raise RowError(f"instances is {shown(instances)}. Give objects with input and output.")
        spans = fields.take("spans") if own else None
        last_turns = (
            (instruction, _input(i.get("input")), _answer(i.get("output"), "output", spans)) for i in instances
        )
        return [replace(self._instructed(system, [*earlier, turn]), has_earlier_replies=True) for turn in last_turns]

    def _instructed(self, system: Any, turns: list[tuple[str, str, list[Piece]]]) -> TextExample:
        """Turns of an instruction, its input and an output: as a chat if there is a template for one."""
        if self.chat.available if self.settings.chat is None else self.settings.chat:
            messages = []
            for instruction, given, output in turns:
                asked = message_of("user", f"{instruction}\n\n{given}" if given else instruction)
                messages += [asked, Message("assistant", output, 1.0)]
            return self._chat(_with_system(messages, system), None)
        pieces, before = [], f"{as_text(system, 'system')}\n\n" if system else ""
        for instruction, given, output in turns:
            prompt = f"{before}### Instruction:\n{instruction}\n\n" + f"### Input:\n{given}\n\n" * bool(given)
            pieces += [Piece(f"{prompt}### Response:\n", self.settings.prompt_weight, "prompt"), *output]
            before = "\n\n"
        return TextExample(pieces)

    def _chat(self, messages: list[Message], tools: Any) -> TextExample:
        return TextExample(self.chat.pieces(messages, tools, self.settings.prompt_weight, self.warnings), chat=True)


def _with_system(messages: list[Message], system: Any) -> list[Message]:
    if not system or any(message.role == "system" and message.text == system for message in messages[:1]):
        return messages
    return [message_of("system", as_text(system, "system")), *messages]


def _answer(text: Any, name: str, spans: Any) -> list[Piece]:
    return with_spans([Piece(as_answer(text, name), 1.0)], spans, "spans")


def _input(value: Any) -> str:
    return "" if value is None else label_text(value, None, "input").strip()


def _is_turns(value: Any) -> bool:
    return not isinstance(as_scalar(value), str | Real) and is_chat(value)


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
    return (
        f"its fields {shown(list(map(str, fields)))} make no known shape, such as text, pieces, messages, or prompt "
        f"and completion. {_template_hint(fields)}"
    )


def _template_hint(fields: Mapping[str, Any]) -> str:
    """Templates that would train this row, with the columns that are likeliest to be its prompt and its answer."""
    usable = {plain_name(name): name for name, value in fields.items() if _fits_a_template(value)}
    usable = {plain: name for plain, name in usable.items() if not re.search(r"(^|_)(id|idx|index)$", plain)} or usable
    answer = next((usable[name] for name in _ANSWER_NAMES if name in usable), None)
    prompts = [usable[name] for name in _PROMPT_NAMES if name in usable] + list(usable.values())
    prompt = next((name for name in prompts if name != answer), None)
    answer = answer or next((name for plain, name in usable.items() if plain.endswith(_ANSWER_NAMES)), None)
    answer = answer or next((name for name in reversed(usable.values()) if name != prompt), None)
    if prompt is None or answer is None:
        only = answer or prompt or "answer"
        return "Give the row an answer." if only == "prompt" else f"Name its text: --completion '{{{only}}}'."
    hint = f"Name the columns in templates: --prompt '{{{prompt}}}' --completion ' {{{answer}}}'."
    return hint + " If two are a good and a bad answer, rename them chosen and rejected." * (len(usable) == 3)


def _fits_a_template(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, str | Real) for item in items)
