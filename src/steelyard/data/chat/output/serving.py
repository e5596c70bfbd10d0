"""Writes what a run knows about its chat template in the forms that other tools read.

There are two: defaults for the template's variables, and a `response_template`, with which transformers parses a reply.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from steelyard.data.chat.messages import REASONING_FIELDS
from steelyard.data.chat.output.call_parsing import NAME, SECOND_NAME, call_head, loose_pattern
from steelyard.data.chat.output.parsing import CONTENT, REASONING, TAG, WRITTEN_BY_US, Reply, ResponseParser
from steelyard.data.chat.sentinels import OPENS_REASONING

_NAME = r"""[^\s"'<>(){}\[\],]+"""
_QUOTES_IN_VALUE = re.compile(r"""(?<=Qzvalueb)\\?'\\?\"""")  # `call_parsing.ARGUMENTS` has them
# The groups are the text after the function's name, after the first key, after the first value and after the last one.
_ARGUMENTS = re.compile(r"(.*?)Qzkeya(.*?)Qzvaluea(.*?)Qzkeyb.*?Qzvalueb(.*)", re.DOTALL)
_END_OF_A_TAG = re.compile(r"\A[^<>]*>")  # the suffix that two different tags have in common
_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}

Field = dict[str, Any]  # of a `response_template`


def with_defaults(template: Any, variables: Mapping[str, Any]) -> Any:
    """Returns the template with default values for its variables. It may also be a dict of named templates."""
    if isinstance(template, Mapping):
        return {name: with_defaults(text, variables) for name, text in template.items()}
    lines = []
    for name, value in variables.items():
        if name.isidentifier() and re.search(rf"\b{name}\b", template):
            # transformers always passes `documents`, so that variable is never undefined.
            is_missing = "documents is none" if name == "documents" else f"{name} is not defined"
            # Jinja removes the line break after a block, as transformers sets it up.
            lines.append(f"{{%- if {is_missing} %}}{{%- set {name} = {_as_jinja(value)} %}}{{%- endif %}}\n")
    return "".join(lines) + template


def _as_jinja(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_as_jinja(key)}: {_as_jinja(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_jinja, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def response_template(parser: ResponseParser, tokenizer: Any) -> dict[str, Any] | None:
    """Returns a `response_template` with which transformers parses the sample turns in the same way as `parser`.

    If it cannot describe the syntax of the calls, they stay in the content. Returns None if even the turns without
    calls are parsed differently.
    """
    samples = [_QUOTES_IN_VALUE.sub("", sample) for sample in parser.samples]
    plain = [sample for sample in samples if NAME not in sample]
    candidates: list[tuple[Field | None, list[str]]] = []
    with suppress(ValueError, IndexError):  # the template has no calls, or they are in none of the known forms
        calling = [parser.split_reasoning(sample)[1] for sample in samples if NAME in sample]
        candidates.append((_calls_field(calling), samples))
    for calls, turns in [*candidates, (None, plain)]:
        with suppress(Exception):  # transformers raises whatever its parsers do, and older versions have none
            template = _template(parser, tokenizer, calls, turns)
            if turns and all(_is_read_alike(turn, template, parser, tokenizer) for turn in turns):
                return template
    return None


def content_start(parser: ResponseParser) -> str:
    """Returns a pattern for all that comes before a reply's content: space, reasoning and the template's syntax."""
    reasoning = []
    for opener, closer in parser.reasoning_tags:
        # There are many usual tags, so the pattern has only those that this template uses.
        for sample in parser.samples:
            if match := re.search(rf"({opener}).*?({closer})", sample, re.DOTALL):
                reasoning.append((re.escape(match[1]), re.escape(match[2])))
    opener, closer = reasoning[0] if reasoning else ("<think>", "</think>")
    pattern = rf"(?s)\s*(?:{opener}.*?(?:{closer}|\Z))?\s*"
    if openers := "|".join(re.escape(text) for text in parser.openers if text):
        pattern += rf"(?:{openers})?\s*"
    return pattern


def _template(parser: ResponseParser, tokenizer: Any, calls: Field | None, turns: list[str]) -> dict[str, Any]:
    openers = "|".join(opener for opener, _ in parser.reasoning_tags)
    closers = "|".join(closer for _, closer in parser.reasoning_tags)
    reasoning_field = _reasoning_field(str(tokenizer.chat_template))
    fields: dict[str, Field] = {reasoning_field: {"open_pattern": rf"\A\s*(?:{openers})", "close_pattern": closers}}
    if calls:
        fields["tool_calls"] = calls
    # Each piece of markup closes the content, which then continues. This drops the markup.
    markup = sorted(set(_markup(parser, tokenizer, calls, turns)), key=lambda pattern: (-len(pattern), pattern))
    fields["content"] = {"close_pattern": "|".join(markup), "repeats": True, "join": ""}
    return {
        "defaults": {"role": "assistant", "content": ""},
        # The reply begins after the prompt, or at the tag with which the prompt opens the reasoning.
        "start_anchor_pattern": rf"{WRITTEN_BY_US}\A.*?(?=(?:{OPENS_REASONING})\s*\Z)|\A.*",
        "fields": fields,
    }


def _reasoning_field(chat_template: str) -> str:
    """Returns the name of the field from which a chat template reads reasoning."""
    for name in REASONING_FIELDS:
        if re.search(rf"""\.{name}\b|["']{name}["']""", chat_template):
            return name
    return REASONING_FIELDS[0]


def _markup(parser: ResponseParser, tokenizer: Any, calls: Field | None, turns: list[str]) -> Iterator[str]:
    """Yields patterns for everything in the turns except their reasoning, content and calls."""
    yield from map(re.escape, filter(None, (tokenizer.eos_token, tokenizer.pad_token)))
    separators = [CONTENT, REASONING]
    if calls:
        separators.append(f"(?:{calls['open_pattern']}).*?(?:{calls['close_pattern']})".replace("?P<name>", "?:"))
    for turn in turns:
        for piece in re.split("|".join(separators), parser.split_reasoning(turn)[1], flags=re.DOTALL):
            if calls and re.search(f"{NAME}|{SECOND_NAME}", piece):  # a call names its function twice
                before_call = calls["open_pattern"].replace("?P<name>", "?:")
                yield re.sub(f"{NAME}|{SECOND_NAME}", lambda _: _NAME, loose_pattern(piece)) + f"(?={before_call})"
            elif TAG.search(piece):
                yield loose_pattern(piece)
                yield from map(re.escape, TAG.findall(piece))


def _calls_field(turns: list[str]) -> Field:
    """Returns the field that describes the calls in the sample turns. The last turn has the most calls."""
    arguments = _ARGUMENTS.match(turns[-1].rpartition(NAME)[2])
    if arguments is None:
        raise ValueError("the template shows no arguments")
    after_name, after_key, after_value, rest = arguments.groups()
    is_python = after_name == "("
    head = _END_OF_A_TAG.sub("", call_head(turns, is_python=is_python)).strip()
    if not head:
        raise ValueError("nothing marks a call")
    end_tags = TAG.findall(rest.partition("}")[2] if "{" in after_name else rest)

    if is_python:
        call = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
        field = {"content": "python-call-list", "transform": call, "transform_each": True}
        return _delimited(field, loose_pattern(head.removesuffix("[")), re.escape(end_tags[0]))

    field = {"repeats": True, "transform": _CALL}
    opening = rf"{loose_pattern(head)}\s*(?P<name>{_NAME})"
    if after_name.endswith(("{", '{"')):
        field["content"] = "json"
        if after_name == "{":  # Gemma 4 has bare keys, and a token for quotes
            quote = after_key.lstrip(": ")
            field["content_args"] = {"unquoted_keys": True, "string_delims": [[quote, quote]]}
        lead = loose_pattern(after_name.rpartition("{")[0])
        closer = loose_pattern(rest.partition("}")[2].partition(end_tags[0])[0])
        following = "|".join([*map(re.escape, dict.fromkeys(end_tags)), r"\Z"])
        return _delimited(field, rf"{opening}\s*{lead}\s*(?=\{{)", rf"(?<=\}})\s*{closer}(?=\s*(?:{following}))")

    # Each argument is between a pair of tags.
    closer, _, opener = after_value.partition(">")
    between = re.escape(after_key).replace("true", "(?:true|false)")  # DeepSeek says whether a value is a string
    field["content"] = "xml-inline"
    # The values stay text, and transformers gives them the types of the tools' schemas.
    field["content_args"] = {
        "tag_pattern": rf"{loose_pattern(opener)}(?P<key>.*?){between}(?P<value>.*?){re.escape(closer)}>"
    }
    lead = loose_pattern(after_name.removesuffix(opener.strip()))
    return _delimited(field, opening + lead, re.escape(end_tags[1]))


def _delimited(field: Field, opening: str, closing: str) -> Field:
    """Adds the field's delimiters. It opens only if it also closes, so that a cut-off call stays in the content."""
    return {"open_pattern": rf"{opening}(?=.*?(?:{closing}))", "close_pattern": closing, **field}


def _is_read_alike(turn: str, template: dict[str, Any], parser: ResponseParser, tokenizer: Any) -> bool:
    message = tokenizer.parse_response(turn, template, prefix="")
    reasoning = next((message[name] for name in REASONING_FIELDS if name in message), "")
    parsed_by_transformers = Reply(message["content"], reasoning, message.get("tool_calls", []))
    return parsed_by_transformers == (parser(turn, "") or Reply(turn))
