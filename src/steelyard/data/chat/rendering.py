"""Renders a chat with the chat template, and reports any text that the template leaves out."""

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
from steelyard.data.chat.sentinels import DIALECTS, Dialect, SentinelChat, TextLocation, plain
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
    locations: list[TextLocation]  # of the messages' text, in the order of the rendering
    lost: list[TextLocation]  # the messages' text that the template left out


class Renderer:
    """Calls `apply_chat_template` with fixed template arguments and a fixed date."""

    def __init__(self, tokenizer: Any, template: str | None, today: date | None, kwargs: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self._kwargs = kwargs
        self._today = today or date.today()
        self._prints_the_date = prints_the_date(tokenizer, template)
        self.jinja = str(template or getattr(tokenizer, "chat_template", None))
        # OLMo 3 Think reads the tools from a message.
        self._takes_functions = "message['functions']" in self.jinja and not re.search(r"\btools\b", self.jinja)
        self._frames: dict[tuple[Any, ...], list[str] | None] = {}

    @property
    def available(self) -> bool:
        return bool(self.template or getattr(self.tokenizer, "chat_template", None))

    @property
    def counts_messages(self) -> bool:
        """Whether a turn's position may change how it is rendered, as in a template with a periodic reminder."""
        templates = self.template or getattr(self.tokenizer, "chat_template", None) or ""
        if isinstance(templates, dict):
            return any(map(_may_count_messages, templates.values()))
        return _may_count_messages(templates)

    def __call__(self, messages: list[dict[str, Any]], tools: Any, *, prompt: bool = False) -> str:
        """Renders a chat. With `prompt`, the generation prompt is added."""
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
        """Whether the template handles this role by name. Printing any given role does not count as handling it."""
        if not _QUOTED_DEVELOPER.search(self.jinja):
            return False
        messages = [message_of("developer", "Qzinstruction"), message_of("user", "a")]
        for dialect in DIALECTS:
            with suppress(RowError):
                if "Qzinstruction" in self._apply(plain(messages, dialect), None, prompt=False):
                    return True
        return False

    @cached_property
    def _lacks_tool_calls(self) -> bool:
        """Whether the template renders a plain reply, but cannot render a tool call in any dialect."""
        question = message_of("user", "a")
        calling = Message("assistant", [], 1.0, [call_of("f", {"x": "y"})])
        renders_replies = self._can_render([question, message_of("assistant", "b")])
        return renders_replies and not self._can_render([question, calling])

    def _can_render(self, messages: list[Message]) -> bool:
        for dialect in DIALECTS:
            with suppress(RowError):
                self._in_dialect(messages, [TRIAL_TOOL], dialect)
                return True
        return False

    def _no_tool_calls_error(self) -> RowError:
        problem = "this model's chat template has no tool calls, so it leaves out the tool calls of any chat."
        if "<|im_start|>" in self.jinja and "<|im_end|>" in self.jinja:
            return RowError(f"{problem} Set chat_template to one that has them, such as {_TOOLS_TEMPLATE}.")
        return RowError(
            f"{problem} Set chat_template to one that has them, such as a copy of {_TOOLS_TEMPLATE}, with this "
            "model's turn markers in place of <|im_start|> and <|im_end|>."
        )

    def _dated(self, tools: Any) -> str:
        """Returns the template with the date written in, because transformers cannot pass it another clock."""
        template = self.tokenizer.get_chat_template(self.template, tools)
        return _DATE_CALL.sub(lambda call: json.dumps(self._today.strftime(call[2]), ensure_ascii=False), template)

    def locate(self, messages: Sequence[Message], tools: Any) -> Rendering:
        """Renders a chat, and finds each message's text in the result.

        It uses the first dialect that keeps every tool call. Failing that, it uses the first that keeps every
        weighted call.
        """
        errors = []
        lossy = []
        for dialect in DIALECTS:
            try:
                rendering = self._in_dialect(messages, tools, dialect)
            except RowError as error:
                errors.append(error)
                continue
            if all(location.kind != "call" for location in rendering.lost):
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
        self._set_offsets(sentinels, messages, tools, text)
        found = [location for location in sentinels.locations if location.stop >= 0]
        found.sort(key=lambda location: location.start)
        lost = [location for location in sentinels.locations if location.stop < 0]

        for location in lost:
            if location.kind == "call" and messages[location.message].weight:
                raise RowError(f"the chat template leaves out the tool call of message {location.message}. {_REMEDY}")
        if lost and not any(messages[location.message].role in ("user", "assistant") for location in found):
            raise RowError(f"the chat template leaves out its messages. {_REMEDY}")
        if not dialect.arguments_as_json and _has_arguments_as_python(text, messages):
            raise RowError(f"the chat template prints a tool's arguments as Python. {_REMEDY}")
        return Rendering(text, sentinels, found, lost)

    def _set_offsets(self, sentinels: SentinelChat, messages: Sequence[Message], tools: Any, text: str) -> None:
        """Sets where each of the text locations starts and stops in `text`, the rendering without sentinels."""
        roles = [message.role for message in messages]
        parts = [(location.message, location.kind) for location in sentinels.locations]
        structure = (sentinels.dialect, *roles, *parts)
        # Most chats differ from an earlier one only in their messages' text, which saves the second rendering.
        if sentinels.locate_by_frame(self._frames.get(structure), text):
            return
        if sentinels.locate(self(sentinels.messages, tools)) != text:
            raise RowError(f"the chat template rewrites its text, so the turns cannot be found. {_REMEDY}")
        if structure in self._frames or len(self._frames) < _CACHED_FRAMES:
            self._frames[structure] = sentinels.frame(text)


def _has_arguments_as_python(text: str, messages: Sequence[Message]) -> bool:
    """Whether a rendering has a call's arguments as a Python dict, although no message quotes them in that form."""
    own_texts = []
    calls = []
    for message in messages:
        own_texts += [message.text, *message.reasoning.values()]
        calls += message.calls
    for call in calls:
        arguments = call["function"]["arguments"]
        printed = repr(arguments)
        if arguments and printed in text and not any(printed in own_text for own_text in own_texts):
            return True
    return False


@lru_cache(_CACHED_TEMPLATES)
def _may_count_messages(template: str) -> bool:
    """Looks for a modulo or a comparison with an integer. Those with 2 or less only check that roles alternate."""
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


def lost_weighted_text(rendering: Rendering, messages: Sequence[Message]) -> list[TextLocation]:
    """Returns the text that should be trained, but that the template left out."""
    return [lost for lost in rendering.lost if messages[lost.message].weight and any(p.weight for p in lost.pieces)]


def warn_of_lost_text(rendering: Rendering, chat: Conversation, warnings: RowWarnings) -> None:
    for location in lost_weighted_text(rendering, chat.messages):
        remedy = "Supply another template with chat_template."
        if location.message < len(chat.messages) - 1:
            remedy = "To train an earlier turn's reasoning, leave chat_branches on."
        elif location.is_reasoning:
            remedy = "Set its switch for reasoning in chat_template_kwargs, or supply another with chat_template."
        what = "reasoning" if location.is_reasoning else "text beside a tool call"
        warnings.add(f"The chat template removes weighted text, such as {what}, so that is not trained. {remedy}")
    for location in rendering.lost:
        role = chat.messages[location.message].role
        if location.kind == "call":
            warnings.add("The chat template leaves out a tool call of the context.")
        elif role != "assistant":
            warnings.add(f"The chat template leaves out text of a {role} message.")
    if chat.tools and str(chat.tools[0]["function"].get("name", "")) not in rendering.text:
        warnings.add("The chat template does not show the tools.")
