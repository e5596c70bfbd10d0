"""Reads tool calls out of generated text, in the syntax that a chat template shows for them."""

import ast
import html
import json
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

# Placeholders for the sample calls that a template is asked to render.
NAME = "Qzname"
SECOND_NAME = "Qzsecond"
_WITH_QUOTES = "Qzvalueb'\""  # shows whether the template escapes a string
ARGUMENTS = {"Qzkeya": "Qzvaluea", "Qzkeyb": _WITH_QUOTES}

_RENDERED_ARGUMENTS = re.compile(r"(.*?)Qzkeya(.*?)Qzvaluea(.*?)Qzkeyb", re.DOTALL)
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_FAILURES = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_NAME_CHARACTER = r"""[^\s"'<>(){}\[\],]"""
_FIRST_UNIT = re.compile(r"<[^<>]+>|\[[A-Z_]+\]|.", re.DOTALL)
_XML_ENTITY = re.compile(r"&(?:amp|lt|gt|quot|apos|#\d+);")

# Templates write an argument's name unchanged, so it may not be a valid Python identifier.
_KEY = r"""[\w.-]+(?:=[\w.-]+)+|[^\s'"(),=](?:[^\n(),=]|,(?=\S)|\([^()\n]*\))*?"""
_PYTHON_KEY = re.compile(rf"\s*({_KEY})\s*=")
_PYTHON_END = re.compile(r"\s*\)")
_AFTER_VALUE = re.compile(rf",(?=\s*(?:{_KEY})\s*=)|,?(?=\s*\))")
# An unescaped string may contain a quote and a bracket, so more of the text after it has to match.
_AFTER_BARE_STRING = rf",(?= (?:{_KEY})=)|(?=\)\s*(?:[\]<]|,\s*{_NAME_CHARACTER}+\(|\Z))"

Arguments = tuple[dict[str, Any], int]  # the arguments, and the offset at which they end
StringArguments = Collection[tuple[str, str]]  # (function name, argument name) for each argument that is a string


class CallParser:
    """Parses tool calls.

    The arguments may be JSON, JSON with a special token for quotes, Python, or a pair of tags for each argument.
    """

    def __init__(self, samples: Sequence[str]) -> None:
        """`samples` are rendered turns that call `NAME`, and perhaps `SECOND_NAME`, with `ARGUMENTS`."""
        rendered = _RENDERED_ARGUMENTS.match(samples[0].rpartition(NAME)[2])
        if rendered is None:
            raise ValueError("the template shows no arguments")
        self._after_name, self._after_key, self._after_value = rendered.groups()
        self._is_python = self._after_name == "("
        head = call_head(samples, is_python=self._is_python).strip()
        name = _name_pattern(head, self._after_name)
        head_pattern = loose_pattern(head) if head else "^"
        self._head = re.compile(rf"{head_pattern}\s*({name})")
        self._next_head = re.compile(rf"\s*,?\s*({name})(?=\()")
        self._has_bare_strings = _WITH_QUOTES in samples[0]

    def __call__(self, text: str, strings: StringArguments) -> tuple[list[dict[str, Any]], int]:
        """Returns the well-formed calls in OpenAI's form, and the offset at which the first one begins."""
        calls: list[dict[str, Any]] = []
        start = len(text)
        head = self._head.search(text)
        while head:
            position = head.end()
            following = None
            name = _without_entities(head[1])
            string_keys = {key for function, key in strings if function == name}
            with suppress(*_FAILURES):
                arguments, position = self._arguments(text, position, string_keys)
                calls.append({"type": "function", "function": {"name": name, "arguments": arguments}})
                start = min(start, head.start())
                if self._is_python:
                    following = self._next_head.match(text, position)
            head = following or self._head.search(text, position)
        return calls, start

    def _arguments(self, text: str, position: int, strings: set[str]) -> Arguments:
        if self._is_python:
            return _python_arguments(text, position, self._has_bare_strings)
        if self._after_name == "{":
            return _quoted_arguments(text, position, quote=self._after_key.lstrip(": "))
        if not self._after_name.endswith('{"'):
            return self._tagged_arguments(text, position, strings)
        # If the name is inside a JSON object, the syntax must match exactly, or any object with a name would be a call.
        lead = self._after_name.removesuffix('{"')
        is_inside_object = '"' in lead
        pattern = rf"{loose_pattern(lead)}\s*(?={{)" if is_inside_object else r"[^{]{0,80}(?={)"
        opening = re.compile(pattern).match(text, position)
        if opening is None:
            raise ValueError
        return json.JSONDecoder(strict=False).raw_decode(text, opening.end())

    def _tagged_arguments(self, text: str, position: int, strings: set[str]) -> Arguments:
        closer, _, opener = self._after_value.partition(">")
        lead = re.compile(loose_pattern(self._after_name.removesuffix(opener.strip()))).match(text, position)
        if lead is None:
            raise ValueError
        between = re.escape(self._after_key).replace("true", "(?:true|false)")  # DeepSeek says whether it is a string
        pair = re.compile(rf"\s*{loose_pattern(opener)}((?:(?!</).)*?){between}(.*?){re.escape(closer)}>", re.DOTALL)
        arguments = {}
        position = lead.end()
        while match := pair.match(text, position):
            key = _without_entities(match[1])
            value = match[2]
            arguments[key] = value if key in strings else _typed(value)
            position = match.end()
        return arguments, position


def call_head(samples: Sequence[str], *, is_python: bool) -> str:
    """Returns the text that comes just before the function's name in every call of the sample turns."""
    # In a list of Python calls, only the first has a head.
    names = (NAME,) if is_python else (NAME, SECOND_NAME)
    leads = []
    for name in names:
        leads += [sample.rpartition(name)[0] for sample in samples if name in sample]
    return os.path.commonprefix([lead[::-1] for lead in leads])[::-1]  # their common suffix


def _name_pattern(head: str, after_name: str) -> str:
    """Makes a pattern for a function's name, from the syntax before and after it."""
    if head.endswith('"'):
        return r'[^"\n]+'
    word = rf"{_NAME_CHARACTER}+"
    ending = _FIRST_UNIT.match(after_name)
    if not head or ending is None:  # then a name with spaces cannot be distinguished from a sentence
        return word
    return rf"{_NAME_CHARACTER}[^\n<{{]*?(?= *(?:{re.escape(ending[0])}|</))|{word}"


def _without_entities(name: str) -> str:
    """Decodes XML entities, because some templates escape a name that they write as an XML attribute."""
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
    """Returns the literal at `position`, and the offset after it and its comma."""
    for after in _AFTER_VALUE.finditer(text, position):
        code = f"[{text[position : after.start()]}]"
        for candidate in (code, code.replace("\n", "\\n")):  # some templates do not escape a string's line breaks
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
    brackets = []  # the brackets that are still open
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
        if other in ("{", ",") and brackets[-1] == "{":
            key = bare_key.match(text, position)
            if key:
                parts.append(f"{json.dumps(key[1])}:")
                position = key.end()
    arguments = json.loads("".join("null" if part == "None" else part for part in parts))
    if not isinstance(arguments, dict):
        raise ValueError
    return arguments, position


def _typed(text: str) -> Any:
    """Reads a value whose type the syntax does not show: as JSON, or else as Python, or else as a string."""
    with suppress(*_FAILURES):
        return json.loads(text)
    with suppress(*_FAILURES):
        return _literal(ast.parse(text, mode="eval").body)
    return text


def _literal(node: ast.expr) -> Any:
    """Evaluates a Python literal, which may contain `true`, `false` and `null`, to a JSON value."""

    class Constants(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.expr:
            return ast.Constant(_JSON_CONSTANTS[name.id]) if name.id in _JSON_CONSTANTS else name

    return json.loads(json.dumps(ast.literal_eval(Constants().visit(node))))


def loose_pattern(syntax: str) -> str:
    """Makes a pattern that matches `syntax` with any whitespace, or none, wherever it has whitespace."""
    return r"\s*".join(map(re.escape, syntax.split()))
