"""What a dataset format is, and the table of them that training and generation both go through."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from numbers import Real
from typing import Any, ClassVar, NamedTuple

from steelyard.data.chat.blocks import text_in
from steelyard.data.chat.messages import (
    Conversation,
    Message,
    is_chat,
    message_of,
    parse_history,
    parse_messages,
    parse_tools,
)
from steelyard.data.chat.template import ChatTemplate
from steelyard.data.rows.fields import Fields, RowError, RowWarnings, near_miss, plain_name, shown, words_of
from steelyard.data.rows.values import as_answer, as_list, as_scalar, as_text, is_blank, unpacked
from steelyard.data.tokens.limits import is_seq2seq
from steelyard.data.weights.pieces import Piece, TextExample, slice_pieces, split_at_answer, text_of
from steelyard.data.weights.spans import with_spans
from steelyard.example import SOURCE_INPUTS
from steelyard.plugins import FORMATS, load_plugin, plugin_names
from steelyard.settings.data import DataSettings
from steelyard.settings.hints import spelled

_PROMPT_NAMES = ("prompt", "question", "query", "instruction", "input", "problem", "source", "document", "article")
_ANSWER_NAMES = ("answer", "response", "output", "reply", "target", "solution", "summary", "label")
_BAD_ANSWER_WORDS = {"incorrect", "wrong", "worse", "worst", "bad", "rejected", "false", "negative", "loser", "losing"}


class Prompt(NamedTuple):
    """A row to generate from: text without weights, or a chat."""

    example: TextExample  # a chat's is still empty, but for its conversation, which may end with the reference
    references: list[str]

    @classmethod
    def of_chat(cls, chat: Conversation) -> "Prompt":
        last = chat.messages[-1:]
        references = [reply.text for reply in last if reply.role == "assistant" and (reply.weight or 0) >= 0]
        return cls(TextExample([], chat=True, conversation=chat), references)


class Format:
    """One way in which a row gives its context and its answer. A module of `data/formats` names one as `FORMAT`.

    Its methods `take` the fields that they use. The rest become the example's meta.
    """

    order: ClassVar[int]  # of the formats that match a row, the lowest is used
    fields: ClassVar[tuple[str, ...]]  # by which a table's header is found, and a misspelt column gets a hint

    def __init__(self, formatter: "Formatter") -> None:
        self.formatter, self.settings, self.warnings = formatter, formatter.settings, formatter.warnings

    def matches(self, fields: Fields) -> bool:
        return fields.has(*self.fields)

    def examples(self, fields: Fields) -> list[TextExample]:
        """Makes the row's examples, before its own weight and sign are applied."""
        raise NotImplementedError

    def matches_prompt(self, fields: Fields) -> bool:
        """Whether a row to generate from has this format. Override it if such rows may lack their answer."""
        return self.matches(fields)

    def prompt(self, fields: Fields) -> Prompt:
        """Returns what training puts before the row's last answer, with that answer as the reference."""
        example = self.examples(fields)[0]
        if example.conversation:
            messages = list(example.conversation.messages)
            while len(messages) > 1 and messages[-1].role != "assistant":
                messages.pop()
            return Prompt.of_chat(example.conversation.with_messages(messages))
        context, answer = split_at_answer(example.pieces)
        return Prompt(TextExample([Piece(text_of(context), 0.0)]), [text_of(answer)])


def format_classes() -> list[type[Format]]:
    modules = [load_plugin(FORMATS, name) for name in plugin_names(FORMATS)]
    return sorted((module.FORMAT for module in modules if hasattr(module, "FORMAT")), key=lambda kind: kind.order)


def format_fields() -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for kind in format_classes() for name in kind.fields))


class Formatter:
    """Turns rows into text for one tokenizer and model, and holds what several formats share."""

    def __init__(
        self, settings: DataSettings, tokenizer: Any, config: Any, warnings: RowWarnings, limit: int | None = None
    ) -> None:
        """A chat of more than `limit` tokens is cut at turn borders."""
        self.settings, self.tokenizer, self.config, self.warnings = settings, tokenizer, config, warnings
        self.chat, self._limit = ChatTemplate(tokenizer, config, settings, warnings), limit
        self.formats, self._known_fields = [kind(self) for kind in format_classes()], format_fields()

    def examples(self, fields: Fields) -> list[TextExample]:
        for candidate in self.formats:
            if candidate.matches(fields):
                return candidate.examples(fields)
        raise RowError(self._why_unknown(fields.rest))

    def prompt(self, fields: Fields) -> Prompt:
        for candidate in self.formats:
            if candidate.matches_prompt(fields):
                return candidate.prompt(fields)
        names = shown(list(map(str, fields.rest)))
        raise RowError(f"its fields {names} hold no prompt. Name one, as in {spelled(prompt='{question}')}.")

    def answered(self, prompt: Any, answers: Mapping[str, Any], fields: Fields) -> list[TextExample]:
        """Makes an example for each answer to a prompt. The prompt and the answers are strings or messages."""
        spans = fields.take("spans") if len(answers) == 1 else None
        # A string that merely looks like messages may well be the text to train.
        if not (self.settings.chat or is_chat(prompt) or any(map(_is_parsed_chat, answers.values()))):
            context = Piece(self.plain_prompt(prompt, fields), self.settings.prompt_weight, "prompt")
            for answer in answers.values():
                if isinstance(answer, str):
                    self._warn_of_likely_mistakes(context.text, answer)
            return [TextExample([context, *answer_pieces(answer, name, spans)]) for name, answer in answers.items()]
        prompt_messages = self.prompt_messages(prompt)
        prompt_turns = [(message.role, message.text) for message in prompt_messages]
        chat = self.conversation(prompt_messages, fields)
        examples = []
        for name, answer in answers.items():
            if _is_parsed_chat(answer) or (isinstance(prompt, str) and is_chat(prompt) and is_chat(answer)):
                replies = parse_messages([answer] if isinstance(answer, Mapping) else answer, name, self.warnings)
            else:
                replies = [Message("assistant", answer_pieces(answer, name, spans), 1.0)]
            # Preference data often repeats the prompt in front of each answer.
            if [(m.role, m.text) for m in replies[: len(prompt_turns)]] == prompt_turns:
                replies = replies[len(prompt_turns) :]
            example = self.chat_example(chat.with_messages(chat.messages + replies))
            examples.append(replace(example, has_earlier_replies=True))
        return examples

    def unanswered(self, prompt: Any, fields: Fields) -> Prompt:
        """Returns what `answered` would put before an answer."""
        if self.settings.chat or is_chat(prompt):
            chat = self.conversation(self.prompt_messages(prompt), fields)
            return Prompt(TextExample([], chat=True, conversation=chat), [])
        return Prompt(TextExample([Piece(self.plain_prompt(prompt, fields), 0.0)]), [])

    def chat_example(self, chat: Conversation) -> TextExample:
        return self.chat.example(chat, self._limit)

    def conversation(self, messages: list[Message], fields: Fields) -> Conversation:
        """Adds the row's system prompt, history, tools and template arguments to some messages."""
        messages, tools = with_system(messages, fields.take("system")), fields.take("tools")
        start = len(list(takewhile(lambda message: message.role == "system", messages)))
        messages = [*messages[:start], *self._history(fields), *messages[start:]]
        kwargs = _template_kwargs(fields.take("chat_template_kwargs"))
        return Conversation(messages, None if tools is None else parse_tools(tools), kwargs)

    def for_model(self, examples: list[TextExample], fields: Fields) -> list[TextExample]:
        """Makes each example's prompt its source, if the model is an encoder-decoder."""
        if not is_seq2seq(self.config):
            return examples
        inputs = self.source_inputs(fields)
        return [example if example.tokenized else self._with_source(example, inputs) for example in examples]

    def source_inputs(self, fields: Fields) -> dict[str, list[int]]:
        """Takes the row's further arguments for this model's encoder."""
        inputs = {}
        for name, config_field in SOURCE_INPUTS.items():
            model_takes_it = is_seq2seq(self.config) and hasattr(self.config, config_field)
            if model_takes_it and not is_blank(mask := fields.take(name)):
                inputs[name] = as_list(mask, name, "[1, 0, 0]")
                if any(value not in (0, 1) for value in inputs[name]):
                    raise RowError(f"{name} may hold only 0 and 1. Give one for each source token.")
        return inputs

    def _with_source(self, example: TextExample, inputs: dict[str, list[int]]) -> TextExample:
        context, answer = split_at_answer(example.pieces)
        source, target = text_of(context).rstrip(), text_of(answer)  # space at the join belongs to neither side
        if not source:
            raise RowError(
                "it has no prompt, which an encoder-decoder takes as its source. Give prompt and completion."
            )
        if any(piece.weight for piece in context):
            self.warnings.add(
                "Only a row's last answer is an encoder-decoder's target. Earlier ones are part of the source."
            )
        pieces = slice_pieces(answer, len(target) - len(target.lstrip()), len(target))
        return replace(example, pieces=pieces, source=source, source_inputs=inputs)

    def prompt_messages(self, prompt: Any, name: str = "prompt") -> list[Message]:
        if is_chat(prompt) or prompt == []:
            return parse_messages(prompt, name, self.warnings, trained=False)
        return [message_of("user", as_text(prompt, name))]

    def plain_prompt(self, prompt: Any, fields: Fields) -> str:
        """Puts the row's history before a prompt that is no chat. Each exchange is joined as the row's own is."""
        text = ""
        for message in self._history(fields):
            text += message.text if message.role == "user" else f"{message.text}\n\n"
        return text + as_text(prompt, "prompt")

    def _history(self, fields: Fields) -> list[Message]:
        history = parse_history(fields.get("history"), self.warnings)
        if history is None:
            if not is_blank(fields.get("history")):
                remedy = 'To put it before the prompt, give messages or [["question", "answer"]].'
                self.warnings.add(f"history is only kept as meta. {remedy}")
            return []
        fields.take("history")
        return history

    def _warn_of_likely_mistakes(self, prompt: str, answer: str) -> None:
        if prompt.endswith(" ") and answer.startswith(" ") and not answer.startswith("  "):
            self.warnings.add("The prompt ends in a space and the answer begins with one, which makes two. Remove one.")
        if is_chat(answer):
            self.warnings.add("An answer looks like messages but its prompt does not, so it is trained as text.")

    def _why_unknown(self, fields: Mapping[str, Any]) -> str:
        for name, value in fields.items():
            if meant := near_miss(name, self._known_fields):
                if value is None:
                    return f"{name} is missing or null. Give it a value."
                if meant != plain_name(name):
                    return f"it has no known format. Did you mean {meant!r} for {name!r}?"
        if {"role", "content"} <= fields.keys():
            return "it is one message, and a row is a whole chat. Put each chat's messages in a list of its own."
        return (
            f"its fields {shown(list(map(str, fields)))} make no known format, such as text, pieces, messages, or "
            f"prompt and completion. {template_hint(fields)}"
        )


def answer_pieces(text: Any, name: str, spans: Any = None) -> list[Piece]:
    return with_spans([Piece(as_answer(text, name), 1.0)], spans, "spans")


def with_system(messages: list[Message], system: Any) -> list[Message]:
    text = text_in(system, "system") if system else ""
    if not text or (messages and messages[0].role == "system" and messages[0].text == text):
        return messages
    return [message_of("system", text), *messages]


def _template_kwargs(value: Any) -> dict[str, Any]:
    if is_blank(value):
        return {}
    if not isinstance(kwargs := unpacked(value), Mapping):
        raise RowError(f'chat_template_kwargs is {shown(value)}. Give an object such as {{"enable_thinking": false}}.')
    return {str(name): as_scalar(item) if hasattr(item, "item") else item for name, item in kwargs.items()}


def _is_parsed_chat(value: Any) -> bool:
    """Whether a value is messages as objects, and not a string that holds them."""
    return not isinstance(as_scalar(value), str | Real) and is_chat(value)


def template_hint(fields: Mapping[str, Any]) -> str:
    """Suggests templates for a row, with the columns that are likeliest to be its prompt and its answer."""
    usable = {plain_name(name): name for name, value in fields.items() if _fits_a_template(value)}
    usable = {plain: name for plain, name in usable.items() if not re.search(r"(^|_)(id|idx|index)$", plain)} or usable
    has_bad_answer = any(_BAD_ANSWER_WORDS.intersection(words_of(name)) for name in usable.values())
    usable = {plain: name for plain, name in usable.items() if _BAD_ANSWER_WORDS.isdisjoint(words_of(name))}
    answer = next((usable[name] for name in _ANSWER_NAMES if name in usable), None)
    prompts = [usable[name] for name in _PROMPT_NAMES if name in usable] + list(usable.values())
    prompt = next((name for name in prompts if name != answer), None)
    answer = answer or next((name for plain, name in usable.items() if plain.endswith(_ANSWER_NAMES)), None)
    answer = answer or next((name for name in reversed(usable.values()) if name != prompt), None)
    if prompt is None or answer is None:
        only = answer or prompt or "answer"
        if only == "prompt":
            return "Give the row an answer."
        return f"Name its text: {spelled(completion=f'{{{only}}}')}."
    hint = f"Name the columns in templates: {spelled(prompt=f'{{{prompt}}}', completion=f' {{{answer}}}')}."
    if has_bad_answer or len(usable) == 3:
        hint += " If two are a good and a bad answer, rename them chosen and rejected."
    return hint


def _fits_a_template(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, str | Real) for item in items)
