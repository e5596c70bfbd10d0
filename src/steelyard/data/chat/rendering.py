"""Renders a chat by the tokenizer's template, in a form that the template takes, and says what it lost."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, TemplateSyntaxError

from steelyard.data.chat.messages import TRIAL_TOOL, Conversation, Message, call_of, message_of
from steelyard.data.chat.sentinels import DIALECTS, Anchor, Dialect, SentinelChat, plain
from steelyard.data.rows.fields import RowError, RowWarnings
from steelyard.data.rows.values import as_text
from steelyard.errors import SteelyardError, first_line
from steelyard.settings.hints import spelled

_CACHED_FRAMES = 256
_CACHED_TEMPLATES = 16
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_REMEDY = "Fix the row, or supply another template with chat_template."
_QUOTED_DEVELOPER = re.compile(r"""["']developer\\?["']""")
_TOOLS_TEMPLATE = "examples/tools/tools.jinja from Steelyard's repository"


def template_text(setting: str | None) -> str | None:
    """Reads the `chat_template` setting, which is a file or the text itself."""
    if setting is None or "{%" in setting or "{{" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SteelyardError(f"chat_template: cannot read {setting} ({error}). Give a Jinja file.") from None


def prints_the_date(tokenizer: Any, template: str | None) -> bool:
    """Whether the template that applies asks for today's date, as those of Llama 3.2 and gpt-oss do."""
    return "strftime_now" in str(template or getattr(tokenizer, "chat_template", None))


@dataclass
class Rendering:
    text: str
    sentinels: SentinelChat
    anchors: list[Anchor]  # those that are in the text, in its order
    lost: list[Anchor]  # those that the template left out


class Renderer:
    """Calls `apply_chat_template` with fixed template arguments and a fixed date."""

    def __init__(self, tokenizer: Any, template: str | None, today: date | None, kwargs: dict[str, Any]) -> None:
        self.tokenizer, self.template, self._kwargs = tokenizer, template, kwargs
        self._today = today or date.today()
        self._prints_the_date = prints_the_date(tokenizer, template)
        self.source = str(template or getattr(tokenizer, "chat_template", None))
        # OLMo 3 Think reads the tools from a message.
        self._takes_functions = "message['functions']" in self.source and not re.search(r"\btools\b", self.source)
        self._frames: dict[tuple[Any, ...], list[str] | None] = {}

    @property
    def available(self) -> bool:
        return bool(self.template or getattr(self.tokenizer, "chat_template", None))

    @property
    def counts_messages(self) -> bool:
        """Whether the template may treat a turn differently for its number, as one with a periodic reminder does."""
        templates = self.template or getattr(self.tokenizer, "chat_template", None) or ""
        if isinstance(templates, dict):
            return any(map(_singles_out_numbers, templates.values()))
        return _singles_out_numbers(templates)

    def __call__(self, messages: list[dict[str, Any]], tools: Any, *, prompt: bool = False) -> str:
        """Renders a chat. With `prompt`, the text goes on to where the assistant would begin."""
        if any(message["role"] == "developer" for message in messages) and not self._has_developer_role:
            messages = [_developer_as_system(message) for message in messages]
        return self._apply(messages, tools, prompt)

    def _apply(self, messages: list[dict[str, Any]], tools: Any, prompt: bool) -> str:
        if not self.available:
            raise SteelyardError(
                "The data holds chats, but the tokenizer has no chat template. Use the model's chat variant, or "
                f"supply one with {spelled(chat_template='FILE.jinja')}."
            )
        try:
            template = self._dated(tools) if self._prints_the_date else self.template
            if tools and self._takes_functions and messages:
                messages = [messages[0] | {"functions": json.dumps(tools, ensure_ascii=False)}, *messages[1:]]
            arguments = {"tools": tools, "chat_template": template, "add_generation_prompt": prompt}
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **arguments, **self._kwargs)
        except TemplateSyntaxError as error:
            raise SteelyardError(f"The chat template is not valid Jinja, line {error.lineno}: {error}") from None
        except Exception as error:  # a template is a program, and may fail in any way
            raise RowError(f"the chat template refuses it ({first_line(error)[:200]}). {_REMEDY}") from None

    @cached_property
    def _has_developer_role(self) -> bool:
        """A template that prints any role it is given does not count, since its model has never seen this one."""
        if not _QUOTED_DEVELOPER.search(self.source):
            return False
        messages = [message_of("developer", "Qzinstruction"), message_of("user", "a")]
        for dialect in DIALECTS:
            with suppress(RowError):
                if "Qzinstruction" in self._apply(plain(messages, dialect), None, prompt=False):
                    return True
        return False

    @cached_property
    def _lacks_tool_calls(self) -> bool:
        """Whether the template writes a plain reply, but a call in no dialect."""
        question = message_of("user", "a")
        calling = Message("assistant", [], 1.0, [call_of("f", {"x": "y"})])
        return self._takes([question, message_of("assistant", "b")]) and not self._takes([question, calling])

    def _takes(self, messages: list[Message]) -> bool:
        for dialect in DIALECTS:
            with suppress(RowError):
                self._in_dialect(messages, [TRIAL_TOOL], dialect)
                return True
        return False

    def _no_tool_calls_error(self) -> RowError:
        problem = "this model's chat template has no tool calls, so it leaves out the tool calls of any chat."
        if "<|im_start|>" in self.source and "<|im_end|>" in self.source:
            return RowError(f"{problem} Set chat_template to one that has them, such as {_TOOLS_TEMPLATE}.")
        return RowError(
            f"{problem} Set chat_template to one that has them, such as a copy of {_TOOLS_TEMPLATE}, with this "
            "model's turn markers in place of <|im_start|> and <|im_end|>."
        )

    def _dated(self, tools: Any) -> str:
        """Returns the template with the date written in, since transformers lets no function be passed to one."""
        template = self.tokenizer.get_chat_template(self.template, tools)
        return _DATE_CALL.sub(lambda call: json.dumps(self._today.strftime(call[2]), ensure_ascii=False), template)

    def anchored(self, messages: Sequence[Message], tools: Any) -> Rendering:
        """Renders a chat in the first dialect that keeps every tool call, or else every weighted one."""
        errors, lossy = [], []
        for dialect in DIALECTS:
            try:
                rendering = self._in_dialect(messages, tools, dialect)
            except RowError as error:
                errors.append(error)
                continue
            if all(anchor.kind != "call" for anchor in rendering.lost):
                return rendering
            lossy.append(rendering)
        if lossy:
            return lossy[0]
        if any(message.calls or message.role == "tool" for message in messages) and self._lacks_tool_calls:
            raise self._no_tool_calls_error()
        raise errors[0]

    def _in_dialect(self, messages: Sequence[Message], tools: Any, dialect: Dialect) -> Rendering:
        text = as_text(self(plain(messages, dialect), tools), "the chat")
        sentinels = SentinelChat(messages, dialect, avoiding=text)
        # Most chats differ from an earlier one only in their anchors' text, which spares the second rendering.
        anchors = sentinels.anchors
        structure = (dialect, *(message.role for message in messages), *((a.message, a.kind) for a in anchors))
        if not sentinels.fit(self._frames.get(structure), text):
            if sentinels.locate(self(sentinels.messages, tools)) != text:
                raise RowError(f"the chat template rewrites its text, so the turns cannot be found. {_REMEDY}")
            if structure in self._frames or len(self._frames) < _CACHED_FRAMES:
                self._frames[structure] = sentinels.frame(text)
        found = sorted((anchor for anchor in anchors if anchor.stop >= 0), key=lambda anchor: anchor.start)
        lost = [anchor for anchor in anchors if anchor.stop < 0]
        shown = {anchor.message for anchor in found}
        for anchor in lost:
            if anchor.kind == "call" and messages[anchor.message].weight:
                raise RowError(f"the chat template leaves out the tool call of message {anchor.message}. {_REMEDY}")
        if lost and not any(messages[index].role in ("user", "assistant") for index in shown):
            raise RowError(f"the chat template leaves out its messages. {_REMEDY}")
        if not dialect.arguments_as_json:
            quoted = [each for message in messages for each in (message.text, *message.reasoning.values())]
            for arguments in (call["function"]["arguments"] for message in messages for call in message.calls):
                if arguments and (printed := repr(arguments)) in text and not any(printed in each for each in quoted):
                    raise RowError(f"the chat template prints a tool's arguments as Python. {_REMEDY}")
        return Rendering(text, sentinels, found, lost)


@lru_cache(_CACHED_TEMPLATES)
def _singles_out_numbers(template: str) -> bool:
    """Looks for a remainder or a test for one number. Up to 2, these only check that the roles alternate."""
    try:
        tokens = [(kind, text) for _, kind, text in Environment().lex(template) if kind != "whitespace"]
    except TemplateSyntaxError:
        return True
    for (_, operand), token, (kind, text) in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if operand == "year":  # one of Mistral's templates looks for leap years
            continue
        if token == ("name", "divisibleby") or (token == ("operator", "%") and text != "2"):
            return True
        if token in (("operator", "=="), ("operator", "!=")) and kind == "integer" and text not in ("0", "1", "2"):
            return True
    return False


def _developer_as_system(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"role": "system"} if message["role"] == "developer" else message


def lost_weighted_text(rendering: Rendering, messages: Sequence[Message]) -> list[Anchor]:
    return [a for a in rendering.lost if messages[a.message].weight and any(piece.weight for piece in a.pieces)]


def warn_of_lost_text(rendering: Rendering, chat: Conversation, warnings: RowWarnings) -> None:
    for anchor in lost_weighted_text(rendering, chat.messages):
        remedy = "Supply another template with chat_template."
        if anchor.message < len(chat.messages) - 1:
            remedy = "To train an earlier turn's reasoning, leave chat_branches on."
        elif anchor.is_reasoning:
            remedy = "Set its switch for reasoning in chat_template_kwargs, or supply another with chat_template."
        what = "reasoning" if anchor.is_reasoning else "text beside a tool call"
        warnings.add(f"The chat template removes weighted text, such as {what}, so that is not trained. {remedy}")
    for anchor in rendering.lost:
        role = chat.messages[anchor.message].role
        if anchor.kind == "call":
            warnings.add("The chat template leaves out a tool call of the context.")
        elif role != "assistant":
            warnings.add(f"The chat template leaves out text of a {role} message.")
    if chat.tools and str(chat.tools[0]["function"].get("name", "")) not in rendering.text:
        warnings.add("The chat template does not show the tools.")
