"""Reads tool calls out of generated text, in the syntax that a chat template shows for them."""

import ast
import html
import json
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

# The calls that a template is shown.
NAME, SECOND_NAME = "Qzname", "Qzsecond"
_WITH_QUOTES = "Qzvalueb'\""  # shows whether the template escapes a string
ARGUMENTS = {"Qzkeya": "Qzvaluea", "Qzkeyb": _WITH_QUOTES}

_RENDERED_ARGUMENTS = re.compile(r"(.*?)Qzkeya(.*?)Qzvaluea(.*?)Qzkeyb", re.DOTALL)
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_FAILURES = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_NAME_CHARACTER = r"""[^\s"'<>(){}\[\],]"""
_FIRST_UNIT = re.compile(r"<[^<>]+>|\[[A-Z_]+\]|.", re.DOTALL)
_XML_ENTITY = re.compile(r"&(?:amp|lt|gt|quot|apos|#\d+);")

# Templates write an argument's name as it is, so it need not be one that Python allows.
_KEY = r"""[\w.-]+(?:=[\w.-]+)+|[^\s'"(),=](?:[^\n(),=]|,(?=\S)|\([^()\n]*\))*?"""
_PYTHON_KEY = re.compile(rf"\s*({_KEY})\s*=")
_PYTHON_END = re.compile(r"\s*\)")
_AFTER_VALUE = re.compile(rf",(?=\s*(?:{_KEY})\s*=)|,?(?=\s*\))")
# A string that is not escaped may hold a quote and a bracket, so more of what follows has to fit.
_AFTER_BARE_STRING = rf",(?= (?:{_KEY})=)|(?=\)\s*(?:[\]<]|,\s*{_NAME_CHARACTER}+\(|\Z))"

Arguments = tuple[dict[str, Any], int]  # and where they end
StringArguments = Collection[tuple[str, str]]  # a function's name, and that of an argument which is a string


class CallParser:
    """Parses calls whose arguments are JSON, JSON with a token for quotes, Python, or a pair of tags for each."""

    def __init__(self, samples: Sequence[str]) -> None:
        """`samples` are rendered turns that call `NAME`, and perhaps `SECOND_NAME`, with `ARGUMENTS`."""
        rendered = _RENDERED_ARGUMENTS.match(samples[0].rpartition(NAME)[2])
        if rendered is None:
            raise ValueError("the template shows no arguments")
        self._after_name, self._after_key, self._after_value = rendered.groups()
        self._is_python = self._after_name == "("
        # A Python call has no head of its own after the first.
        names = (NAME,) if self._is_python else (NAME, SECOND_NAME)
        leads = [sample.rpartition(name)[0][::-1] for sample in samples for name in names if name in sample]
        head = os.path.commonprefix(leads)[::-1].strip()
        name = _name_pattern(head, self._after_name)
        self._head = re.compile(rf"{_loosely(head) if head else '^'}\s*({name})")
        self._next_head = re.compile(rf"\s*,?\s*({name})(?=\()")
        self._has_bare_strings = _WITH_QUOTES in samples[0]

    def __call__(self, text: str, strings: StringArguments) -> tuple[list[dict[str, Any]], int]:
        """Returns the well-formed calls in OpenAI's form, and where the first begins."""
        calls: list[dict[str, Any]] = []
        start, head = len(text), self._head.search(text)
        while head:
            position = head.end()
            following = None
            name = _without_entities(head[1])
            with suppress(*_FAILURES):
                arguments, position = self._arguments(text, position, {key for of, key in strings if of == name})
                calls.append({"type": "function", "function": {"name": name, "arguments": arguments}})
                start = min(start, head.start())
                following = self._next_head.match(text, position) if self._is_python else None
            head = following or self._head.search(text, position)
        return calls, start

    def _arguments(self, text: str, position: int, strings: set[str]) -> Arguments:
        if self._is_python:
            return _python_arguments(text, position, self._has_bare_strings)
        if self._after_name == "{":
            return _quoted_arguments(text, position, quote=self._after_key.lstrip(": "))
        if not self._after_name.endswith('{"'):
            return self._tagged_arguments(text, position, strings)
        # Inside a JSON object the syntax must be exact, or any object with a name would be a call.
        lead = self._after_name[:-2]
        pattern = rf"{_loosely(lead)}\s*(?={{)" if '"' in lead else r"[^{]{0,80}(?={)"
        opening = re.compile(pattern).match(text, position)
        if opening is None:
            raise ValueError
        return json.JSONDecoder(strict=False).raw_decode(text, opening.end())

    def _tagged_arguments(self, text: str, position: int, strings: set[str]) -> Arguments:
        closer, _, opener = self._after_value.partition(">")
        lead = re.compile(_loosely(self._after_name.removesuffix(opener.strip()))).match(text, position)
        if lead is None:
            raise ValueError
        between = re.escape(self._after_key).replace("true", "(?:true|false)")  # DeepSeek says whether it is a string
        pair = re.compile(rf"\s*{_loosely(opener)}((?:(?!</).)*?){between}(.*?){re.escape(closer)}>", re.DOTALL)
        arguments, position = {}, lead.end()
        while match := pair.match(text, position):
            key = _without_entities(match[1])
            value = match[2]
            arguments[key] = value if key in strings else _typed(value)
            position = match.end()
        return arguments, position


def _name_pattern(head: str, after_name: str) -> str:
    """Makes a pattern for a function's name, from the syntax before and after it."""
    if head.endswith('"'):
        return r'[^"\n]+'
    word = rf"{_NAME_CHARACTER}+"
    ending = _FIRST_UNIT.match(after_name)
    if not head or ending is None:  # then nothing tells a name with spaces from a sentence
        return word
    return rf"{_NAME_CHARACTER}[^\n<{{]*?(?= *(?:{re.escape(ending[0])}|</))|{word}"


def _without_entities(name: str) -> str:
    """Some templates escape a name that they write as an attribute of XML."""
    return _XML_ENTITY.sub(lambda entity: html.unescape(entity[0]), name)


def _python_arguments(text: str, position: int, has_bare_strings: bool) -> Arguments:
    """Reads `(key=value, ...)`, in which only the values are Python."""
    if not text.startswith("(", position):
        raise ValueError
    arguments = {}
    position += 1
    while not (end := _PYTHON_END.match(text, position)):
        key = _PYTHON_KEY.match(text, position)
        if key is None:
            raise ValueError
        try:
            value, position = _python_value(text, key.end())
        except ValueError:
            if not has_bare_strings:
                raise
            value, position = _bare_string(text, key.end())
        arguments[key[1]] = value
    return arguments, end.end()


def _python_value(text: str, position: int) -> tuple[Any, int]:
    """Returns the literal at `position`, and where it ends with its comma."""
    for after in _AFTER_VALUE.finditer(text, position):
        source = f"[{text[position : after.start()]}]"
        for candidate in (source, source.replace("\n", "\\n")):  # some templates leave a string's line breaks bare
            with suppress(SyntaxError):  # that comma or bracket was inside the value
                (value,) = _literal(ast.parse(candidate, mode="eval").body)
                return value, after.end()
    raise ValueError


def _bare_string(text: str, position: int) -> tuple[str, int]:
    """Reads a string whose own quotes and backslashes are not escaped, such as `'it's'`."""
    match = re.compile(rf"""(['"])(.*?)\1(?:{_AFTER_BARE_STRING})""", re.DOTALL).match(text, position)
    if match is None:
        raise ValueError
    return match[2], match.end()


def _quoted_arguments(text: str, position: int, quote: str) -> Arguments:
    """Reads Gemma 4's objects, whose keys are bare and whose strings lie between two `quote`s."""
    quote = re.escape(quote)
    token = re.compile(rf"\s*(?:{quote}(.*?){quote}|([\w.+-]+|.))", re.DOTALL)
    # A key may hold a colon, so it ends at the first one that a value follows.
    value = rf"\s*(?:{quote}|[{{\[]|[\w.+-]+\s*[,}}])"
    bare_key = re.compile(rf"\s*(?![\s}}]|{quote})([^:]+(?::[^:,]+)*?):(?={value})")
    parts: list[str] = []
    brackets = []  # those that are open
    while match := token.match(text, position):
        string, other = match.groups()
        parts.append(other or json.dumps(string))
        position = match.end()
        if other in ("{", "["):
            brackets.append(other)
        elif other in ("}", "]") and brackets:
            brackets.pop()
        if not brackets:
            break
        if other in ("{", ",") and brackets[-1] == "{" and (key := bare_key.match(text, position)):
            parts.append(f"{json.dumps(key[1])}:")
            position = key.end()
    arguments = json.loads("".join("null" if part == "None" else part for part in parts))
    if not isinstance(arguments, dict):
        raise ValueError
    return arguments, position


def _typed(text: str) -> Any:
    """Reads a value whose type no syntax tells."""
    with suppress(*_FAILURES):
        return json.loads(text)
    with suppress(*_FAILURES):
        return _literal(ast.parse(text, mode="eval").body)
    return text


def _literal(node: ast.expr) -> Any:
    """Evaluates a literal of Python that may hold JSON's constants, to a value of JSON."""

    class Constants(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.expr:
            return ast.Constant(_JSON_CONSTANTS[name.id]) if name.id in _JSON_CONSTANTS else name

    return json.loads(json.dumps(ast.literal_eval(Constants().visit(node))))


def _loosely(syntax: str) -> str:
    """Makes a pattern for the syntax with any space, or none, where it has some."""
    return r"\s*".join(map(re.escape, syntax.split()))
