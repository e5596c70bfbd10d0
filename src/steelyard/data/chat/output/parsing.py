"""Splits what a chat model has written into reasoning, content and tool calls.

A tokenizer with a `response_template` does that itself. Few have one, so the syntax is otherwise learnt from the chat
template, by having it render turns of placeholders as training would.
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
WRITTEN_BY_US = "(?#written by Steelyard)"  # a comment in the start anchor of a `response_template`


class Reply(NamedTuple):
    content: str
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = []  # noqa: RUF012


def has_foreign_response_template(tokenizer: Any) -> bool:
    """Whether the tokenizer came with a `response_template`.

    One that Steelyard wrote only imitates the syntax that it learns, and a saved model must be judged as in its run.
    """
    template = getattr(tokenizer, "response_template", None)
    return bool(template) and WRITTEN_BY_US not in str(template)


class ResponseParser:
    """Parses the outputs of one chat template.

    Attributes:
        needs_special_tokens: Whether a turn has more of those than its end marker, so that its parts run together
            without them.
        samples: Turns as the template writes them, with placeholders for their parts.
        reasoning_tags: Patterns for what opens reasoning and what closes it, in pairs.
        openers: What may stand before a turn's content.
    """

    def __init__(self, brancher: Brancher, is_tokenizers_template: bool) -> None:
        """The tokenizer's `response_template` is used only if the chat template is the tokenizer's too."""
        self._tokenizer = tokenizer = brancher.render.tokenizer
        self._has_response_template = is_tokenizers_template and has_foreign_response_template(tokenizer)
        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        special = {*tokenizer.all_special_tokens, *(token.content for token in added if token.special)}
        self._special = any_of(special)

        self._header = brancher.turns.generation_prompt  # after a tool's result, a model may have to write it
        self.samples = samples = _sample_turns(brancher)
        self.needs_special_tokens = any(len(self._special.findall(sample)) > 1 for sample in samples)
        self.reasoning_tags = _reasoning_tags(samples)
        # Reasoning that is cut off runs to the end.
        blocks = (rf"(?:{opener})(.*?)(?:{closer}|\Z)" for opener, closer in self.reasoning_tags)
        self._reasoning = re.compile(rf"\s*(?:{'|'.join(blocks)})", re.DOTALL)
        samples = [self.split_reasoning(sample)[1] for sample in samples]
        calling = [sample for sample in samples if NAME in sample]
        self._calls: CallParser | None = None
        with suppress(ValueError, IndexError):
            self._calls = CallParser(calling)

        # What stands before the content, and the tags that end it: in any turn, and in one with calls.
        leads = [sample.partition(CONTENT)[0] for sample in samples if CONTENT in sample]
        self.openers = sorted({lead.strip() for lead in leads if NAME not in lead}, key=len, reverse=True)
        self._after_calls = next((TAG.findall(lead)[-1] for lead in leads if NAME in lead and TAG.search(lead)), None)
        self._ends = _tags_after_content([sample for sample in samples if sample not in calling])
        opening_tags = {tag[0] for sample in calling if (tag := TAG.match(sample.lstrip()))}
        self._ends_before_calls = _tags_after_content(calling) | opening_tags

    def __call__(
        self, text: str, prompt: str, tools: Any = None, strings: StringArguments = (), *, keep_calls: bool = False
    ) -> Reply | None:
        """Parses `text`, which has its special tokens. Returns None if it is nothing but content.

        A call that is not well formed stays in the content, and with `keep_calls` so does any other.
        """
        if self._has_response_template and not keep_calls:
            with suppress(Exception):  # it raises whatever its parsers do for a bad call
                message = self._tokenizer.parse_response(text, prefix=prompt, tools=tools)
                reasoning = next((message[name] for name in REASONING_FIELDS if message.get(name)), "")
                return self._reply(message.get("content") or "", reasoning, list(message.get("tool_calls") or ()))
        opened = OPEN_REASONING.search(prompt[-_LONGEST_TAG:])
        reasoning, rest = self.split_reasoning((opened[0] if opened else "") + text.removeprefix(self._header))
        calls, start = self._calls(rest, strings) if self._calls else ([], 0)
        if keep_calls and calls:
            stop = min((rest.index(end) for end in self._ends if end in rest), default=None)
            return self._reply(rest[:stop], reasoning, calls)
        if calls and self._after_calls:
            rest = rest.rpartition(self._after_calls)[2]
            start = len(rest)
        ends = [*self._ends, *self._ends_before_calls] if calls else self._ends
        opener = next((opener for opener in self.openers if rest.lstrip().startswith(opener)), None)
        first = rest.index(opener) + len(opener) if opener else 0
        last = min([start if calls else len(rest), *(rest.index(end, first) for end in ends if end in rest[first:])])
        content = "" if calls and opener is None else rest[first:last]
        return None if content == text else self._reply(content, reasoning, calls)

    def _reply(self, content: str, reasoning: str, calls: list[dict[str, Any]]) -> Reply:
        return Reply(self._special.sub("", content).strip(), self._special.sub("", reasoning).strip(), calls)

    def split_reasoning(self, text: str) -> tuple[str, str]:
        """Returns the reasoning and what follows it."""
        match = self._reasoning.match(text)
        return (match[match.lastindex or 0], text[match.end() :]) if match else ("", text)


def _sample_turns(brancher: Brancher) -> list[str]:
    """Renders turns with and without each part, from the tag that opens reasoning if the prompt has that."""
    samples = []
    for names, reasoning, content in product(([], [NAME], [NAME, SECOND_NAME]), ("", REASONING), ("", CONTENT)):
        fields = in_every_field(reasoning) if reasoning else {}
        reply = Message("assistant", [Piece(content, 1.0)], 1.0, [call_of(name, ARGUMENTS) for name in names], fields)
        with suppress(RowError):
            if names or content:
                pieces = brancher.last_turn(Conversation([message_of("user", "a"), reply]), RowWarnings())
                context, answer = map(text_of, split_at_answer(pieces))
                opened = OPEN_REASONING.search(context)
                samples.append((opened[0] if opened else "") + answer)
    return samples


def _reasoning_tags(samples: list[str]) -> list[tuple[str, str]]:
    """Finds the usual tags, and those of a channel of the template's own, as gpt-oss has."""
    usual = (OPENS_REASONING, CLOSES_REASONING)
    for sample in samples:
        opener, found, rest = sample.partition(REASONING)
        if found and opener.strip() and not re.search(OPENS_REASONING, opener) and (closer := TAG.search(rest)):
            return [usual, (re.escape(opener.strip()), re.escape(closer[0]))]
    return [usual]


def _tags_after_content(samples: list[str]) -> set[str]:
    return {tag[0] for sample in samples if (tag := TAG.match(sample.partition(CONTENT)[2].lstrip()))}
