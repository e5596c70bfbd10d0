"""Splits what a chat model has written into reasoning, content and tool calls.

A tokenizer with a `response_template` does this itself, but few have one. For the others, the syntax is learnt from
the chat template, by rendering sample turns that are made of placeholders.
"""

import re
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from steelyard.data.chat.branches import OPEN_REASONING, Brancher
from steelyard.data.chat.markers import any_of
from steelyard.data.chat.messages import REASONING_FIELDS, Conversation, Message, call_of, in_every_field, message_of
from steelyard.data.chat.output.call_parsing import ARGUMENTS, NAME, SECOND_NAME, CallParser, StringArguments
from steelyard.data.chat.sentinels import CLOSES_REASONING, OPENS_REASONING
from steelyard.data.rows.fields import RowError, RowWarnings
from steelyard.data.weights.pieces import Piece, split_at_answer, text_of

REASONING = "Qzreasoning"
CONTENT = "Qzcontent"
TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")
_LONGEST_TAG = 40
WRITTEN_BY_US = "(?#written by Steelyard)"  # a regex comment in a `response_template`'s `start_anchor_pattern`


class Reply(NamedTuple):
    content: str
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = []  # noqa: RUF012


def has_foreign_response_template(tokenizer: Any) -> bool:
    """Whether the tokenizer came with a `response_template`.

    One that Steelyard wrote does not count. It only approximates Steelyard's own parser, and a saved model must be
    evaluated in the same way as during its run.
    """
    template = getattr(tokenizer, "response_template", None)
    return bool(template) and WRITTEN_BY_US not in str(template)


class ResponseParser:
    """Parses the outputs of one chat template.

    Attributes:
        needs_special_tokens: Whether a turn has special tokens besides its end marker. Without them, its parts would
            run together.
        samples: Turns as the template writes them, with placeholders for their parts.
        reasoning_tags: Pairs of patterns, for the tag that opens reasoning and the tag that closes it.
        openers: The texts that may come before a turn's content.
    """

    def __init__(self, brancher: Brancher, is_tokenizers_template: bool) -> None:
        """The tokenizer's `response_template` is used only if the chat template is the tokenizer's too."""
        tokenizer = brancher.render.tokenizer
        self._tokenizer = tokenizer
        self._has_response_template = is_tokenizers_template and has_foreign_response_template(tokenizer)
        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        special = {*tokenizer.all_special_tokens, *(token.content for token in added if token.special)}
        self._special = any_of(special)

        self._header = brancher.turns.generation_prompt  # after a tool's result, a model may have to write it
        self.samples = _sample_turns(brancher)
        self.needs_special_tokens = any(len(self._special.findall(sample)) > 1 for sample in self.samples)
        self.reasoning_tags = _reasoning_tags(self.samples)
        # Reasoning that is cut off runs to the end.
        blocks = "|".join(rf"(?:{opener})(.*?)(?:{closer}|\Z)" for opener, closer in self.reasoning_tags)
        self._reasoning = re.compile(rf"\s*(?:{blocks})", re.DOTALL)
        samples = [self.split_reasoning(sample)[1] for sample in self.samples]
        with_calls = [sample for sample in samples if NAME in sample]
        self._calls: CallParser | None = None
        with suppress(ValueError, IndexError):
            self._calls = CallParser(with_calls)

        # What comes before the content. Some templates write the calls first, and then a tag marks where they end.
        leads = [sample.partition(CONTENT)[0] for sample in samples if CONTENT in sample]
        self.openers = sorted({lead.strip() for lead in leads if NAME not in lead}, key=len, reverse=True)
        self._after_calls = next((TAG.findall(lead)[-1] for lead in leads if NAME in lead and TAG.search(lead)), None)
        # The tags that end the content: in any turn, and in a turn with calls.
        self._ends = _tags_after_content([sample for sample in samples if NAME not in sample])
        self._ends_before_calls = _tags_after_content(with_calls) | _first_tags(with_calls)

    def __call__(
        self, text: str, prompt: str, tools: Any = None, strings: StringArguments = (), *, keep_calls: bool = False
    ) -> Reply | None:
        """Parses `text`, which has its special tokens. Returns None if it is nothing but content.

        A malformed call stays in the content. With `keep_calls`, every call does.
        """
        if self._has_response_template and not keep_calls:
            with suppress(Exception):  # it raises whatever its parsers do for a bad call
                message = self._tokenizer.parse_response(text, prefix=prompt, tools=tools)
                reasoning = next((message[name] for name in REASONING_FIELDS if message.get(name)), "")
                return self._reply(message.get("content") or "", reasoning, list(message.get("tool_calls") or ()))
        reopened = _open_reasoning_tag(prompt[-_LONGEST_TAG:])
        reasoning, rest = self.split_reasoning(reopened + text.removeprefix(self._header))
        calls, calls_start = self._calls(rest, strings) if self._calls else ([], 0)
        if not calls:
            content = self._content(rest, len(rest), has_calls=False)
        elif keep_calls:
            stop = min((rest.index(end) for end in self._ends if end in rest), default=None)
            return self._reply(rest[:stop], reasoning, calls)
        elif self._after_calls:
            rest = rest.rpartition(self._after_calls)[2]
            content = self._content(rest, len(rest), has_calls=True)
        else:
            content = self._content(rest, calls_start, has_calls=True)
        return None if content == text else self._reply(content, reasoning, calls)

    def _content(self, text: str, limit: int, *, has_calls: bool) -> str:
        """Returns the content in a turn without its reasoning. It stops at offset `limit`, or at an earlier tag."""
        opener = next((opener for opener in self.openers if text.lstrip().startswith(opener)), None)
        if has_calls and opener is None:
            return ""
        start = text.index(opener) + len(opener) if opener else 0
        ends = self._ends | self._ends_before_calls if has_calls else self._ends
        stops = [text.index(end, start) for end in ends if end in text[start:]]
        return text[start : min([limit, *stops])]

    def _reply(self, content: str, reasoning: str, calls: list[dict[str, Any]]) -> Reply:
        return Reply(self._special.sub("", content).strip(), self._special.sub("", reasoning).strip(), calls)

    def split_reasoning(self, text: str) -> tuple[str, str]:
        """Returns the reasoning and what follows it."""
        match = self._reasoning.match(text)
        if match is None:
            return "", text
        return match[match.lastindex or 0], text[match.end() :]


def _open_reasoning_tag(prompt: str) -> str:
    """Returns the tag that opens reasoning at the end of a prompt, or an empty string if there is none."""
    opened = OPEN_REASONING.search(prompt)
    return opened[0] if opened else ""


def _sample_turns(brancher: Brancher) -> list[str]:
    """Renders turns with and without each part. If the prompt opens a reasoning block, they start with its tag."""
    samples = []
    for names, reasoning, content in product(([], [NAME], [NAME, SECOND_NAME]), ("", REASONING), ("", CONTENT)):
        if not names and not content:
            continue
        fields = in_every_field(reasoning) if reasoning else {}
        reply = Message("assistant", [Piece(content, 1.0)], 1.0, [call_of(name, ARGUMENTS) for name in names], fields)
        with suppress(RowError):
            pieces = brancher.last_turn(Conversation([message_of("user", "a"), reply]), RowWarnings())
            context, answer = split_at_answer(pieces)
            samples.append(_open_reasoning_tag(text_of(context)) + text_of(answer))
    return samples


def _reasoning_tags(samples: list[str]) -> list[tuple[str, str]]:
    """Returns the usual reasoning tags, and the template's own if it has others, as gpt-oss does."""
    usual = (OPENS_REASONING, CLOSES_REASONING)
    for sample in samples:
        opener, found, rest = sample.partition(REASONING)
        closer = TAG.search(rest)
        if found and closer and opener.strip() and not re.search(OPENS_REASONING, opener):
            return [usual, (re.escape(opener.strip()), re.escape(closer[0]))]
    return [usual]


def _tags_after_content(samples: list[str]) -> set[str]:
    return _first_tags([sample.partition(CONTENT)[2] for sample in samples])


def _first_tags(texts: list[str]) -> set[str]:
    """Returns the tags with which the texts begin."""
    matches = [TAG.match(text.lstrip()) for text in texts]
    return {match[0] for match in matches if match}
