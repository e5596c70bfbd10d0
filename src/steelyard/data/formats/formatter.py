"""Finds a row's format, holds what several formats share, and writes out a row's meaning as weighted text."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from numbers import Real
from typing import Any

from steelyard.data.chat.blocks import text_in
from steelyard.data.chat.messages import (
    SYSTEM_ROLES,
    Conversation,
    Message,
    as_context,
    is_chat,
    message_of,
    parse_history,
    parse_messages,
    parse_tools,
)
from steelyard.data.chat.template import ChatTemplate
from steelyard.data.formats.base import Prompt, format_classes, format_fields
from steelyard.data.formats.hints import why_unknown
from steelyard.data.meaning import Answer, Meaning
from steelyard.data.rows.fields import Fields, RowError, RowWarnings, shown
from steelyard.data.rows.values import as_answer, as_list, as_scalar, as_text, is_blank, unpacked
from steelyard.data.tokens.limits import is_seq2seq
from steelyard.data.tokens.text_example import TextExample
from steelyard.data.weights.pieces import Piece, slice_pieces, split_at_answer, text_of
from steelyard.data.weights.spans import with_spans
from steelyard.example import SOURCE_INPUTS
from steelyard.settings.data import DataSettings
from steelyard.settings.hints import spelled


class Formatter:
    """Turns rows into text for one tokenizer and model, and holds what several formats share."""

    def __init__(
        self, settings: DataSettings, tokenizer: Any, config: Any, warnings: RowWarnings, limit: int | None = None
    ) -> None:
        """A chat of more than `limit` tokens is cut at turn borders."""
        self.settings = settings
        self.tokenizer = tokenizer
        self.config = config
        self.warnings = warnings
        self.chat = ChatTemplate(tokenizer, config, settings, warnings)
        self._limit = limit
        self.formats = [kind(self) for kind in format_classes()]
        self._known_fields = format_fields()
        self._is_seq2seq = is_seq2seq(config)

    def meanings(self, fields: Fields) -> list[Meaning]:
        for candidate in self.formats:
            if candidate.matches(fields):
                return candidate.meanings(fields)
        raise RowError(why_unknown(fields.rest, self._known_fields))

    def prompt(self, fields: Fields) -> Prompt:
        for candidate in self.formats:
            if candidate.matches_prompt(fields):
                return candidate.prompt(fields)
        names = shown(list(map(str, fields.rest)))
        raise RowError(f"its fields {names} hold no prompt. Name one, as in {spelled(prompt='{question}')}.")

    def answered(self, prompt: Any, answers: Mapping[str, Any], fields: Fields) -> Meaning:
        """Reads a prompt and its answers, each a string or messages. An answer named `rejected` is the worse one."""
        spans = fields.take("spans") if len(answers) == 1 else None
        # An answer that is a string may be text to train on, even if it looks like messages.
        if self.settings.chat or is_chat(prompt) or any(map(_is_parsed_chat, answers.values())):
            meaning = self._answered_chat(prompt, answers, spans, fields)
        else:
            context = Piece(self.plain_prompt(prompt, fields), self.settings.prompt_weight, "prompt")
            for answer in answers.values():
                if isinstance(answer, str):
                    self._warn_of_likely_mistakes(context.text, answer)
            meaning = Meaning([context], [Answer(answer_pieces(text, name, spans)) for name, text in answers.items()])
        for name, answer in zip(answers, meaning.answers, strict=True):
            answer.is_rejected = name == "rejected"
        return meaning

    def _answered_chat(self, prompt: Any, answers: Mapping[str, Any], spans: Any, fields: Fields) -> Meaning:
        prompt_messages = self.prompt_messages(prompt)
        prompt_turns = [(message.role, message.text) for message in prompt_messages]
        chat = self.conversation(prompt_messages, fields)
        all_replies = []
        for name, answer in answers.items():
            if _is_parsed_chat(answer) or (isinstance(prompt, str) and is_chat(prompt) and is_chat(answer)):
                given = [answer] if isinstance(answer, Mapping) else answer
                replies = parse_messages(given, name, self.warnings)
            else:
                replies = [Message("assistant", answer_pieces(answer, name, spans), 1.0)]
            # Preference data often repeats the prompt in front of each answer.
            if [(reply.role, reply.text) for reply in replies[: len(prompt_turns)]] == prompt_turns:
                replies = replies[len(prompt_turns) :]
            all_replies.append(replies)
        if len(all_replies) == 1:
            return Meaning.of_chat(chat.with_messages(chat.messages + all_replies[0]))
        # The turns that a pair's answers share belong to its prompt.
        shared = []
        for versions in zip(*(replies[:-1] for replies in all_replies), strict=False):
            if versions.count(versions[0]) != len(versions):
                break
            shared.append(versions[0])
        context = chat.with_messages(chat.messages + as_context(shared))
        return Meaning(context, [Answer(messages=replies[len(shared) :]) for replies in all_replies])

    def unanswered(self, prompt: Any, fields: Fields) -> Prompt:
        """Returns what `answered` would put before an answer."""
        if self.settings.chat or is_chat(prompt):
            return Prompt(TextExample([], chat=True), [], self.conversation(self.prompt_messages(prompt), fields))
        return Prompt.of_text(self.plain_prompt(prompt, fields), [])

    def example(self, meaning: Meaning, answer: Answer, source_inputs: dict[str, list[int]]) -> TextExample:
        """Writes out an answer after its context. For an encoder-decoder, the context becomes the source."""
        if answer.tokenized:
            return TextExample([], tokenized=answer.tokenized)
        if isinstance(meaning.context, Conversation):
            example = self.chat.example(meaning.conversation_with(answer), self._limit)
        else:
            has_context = any(piece.text for piece in meaning.context)
            example = TextExample([*meaning.context, *answer.pieces], is_document=not has_context)
        return self.for_model(example, source_inputs)

    def conversation(self, messages: list[Message], fields: Fields) -> Conversation:
        """Adds the row's system prompt, history, tools and template arguments to some messages."""
        messages = with_system(messages, fields.take("system"))
        tools = fields.take("tools")
        start = len(list(takewhile(lambda message: message.role in SYSTEM_ROLES, messages)))
        messages = [*messages[:start], *self._history(fields), *messages[start:]]
        kwargs = _template_kwargs(fields.take("chat_template_kwargs"))
        if tools is not None:
            tools = parse_tools(tools)
        return Conversation(messages, tools, kwargs)

    def source_inputs(self, fields: Fields) -> dict[str, list[int]]:
        """Takes the row's extra inputs for this model's encoder, such as a global attention mask."""
        if not self._is_seq2seq:
            return {}
        inputs = {}
        for name, config_field in SOURCE_INPUTS.items():
            if not hasattr(self.config, config_field):
                continue
            mask = fields.take(name)
            if not is_blank(mask):
                inputs[name] = as_list(mask, name, "[1, 0, 0]")
                if any(value not in (0, 1) for value in inputs[name]):
                    raise RowError(f"{name} may hold only 0 and 1. Give one for each source token.")
        return inputs

    def for_model(self, example: TextExample, inputs: dict[str, list[int]]) -> TextExample:
        """Makes the example's context its source, if the model is an encoder-decoder."""
        if not self._is_seq2seq:
            return example
        context, answer = split_at_answer(example.pieces)
        # A space between the prompt and the answer belongs to neither the source nor the target.
        source = text_of(context).rstrip()
        target = text_of(answer)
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
        """Puts the row's history before a plain-text prompt. As in the row itself, no separator precedes an answer."""
        text = ""
        for message in self._history(fields):
            text += message.text if message.role == "user" else f"{message.text}\n\n"
        return text + as_text(prompt, "prompt")

    def _history(self, fields: Fields) -> list[Message]:
        if not fields.has("history"):
            return []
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


def answer_pieces(text: Any, name: str, spans: Any = None) -> list[Piece]:
    return with_spans([Piece(as_answer(text, name), 1.0)], spans, "spans")


def with_system(messages: list[Message], system: Any) -> list[Message]:
    text = text_in(system, "system") if system else ""
    if not text or (messages and messages[0].role in SYSTEM_ROLES and messages[0].text == text):
        return messages
    return [message_of("system", text), *messages]


def _template_kwargs(value: Any) -> dict[str, Any]:
    if is_blank(value):
        return {}
    kwargs = unpacked(value)
    if not isinstance(kwargs, Mapping):
        raise RowError(f'chat_template_kwargs is {shown(value)}. Give an object such as {{"enable_thinking": false}}.')
    return {str(name): as_scalar(item) if hasattr(item, "item") else item for name, item in kwargs.items()}


def _is_parsed_chat(value: Any) -> bool:
    """Whether a value is messages as objects, and not a string that holds them."""
    return not isinstance(as_scalar(value), str | Real) and is_chat(value)
