"""Reads the lists and dicts that pandas and `datasets` print into a CSV cell.

`ast.literal_eval` alone would misread them: NumPy prints `['a' 'b']`, which to Python is the one string `ab`.
"""

import ast
import json
import re
from typing import Any

_TOKEN = re.compile(
    r"""(?P<skipped>[\s,)]+|dtype=(?:'[^']*'|\w+)|(?:array|np\.\w+)\()"""
    r"""|(?P<string>'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")"""
    r"""|(?P<number>-?\d+(?:\.\d*)?(?:e[+-]?\d+)?)(?=[\s,:)\]}])"""
    r"""|(?P<constant>(?:np\.)?(?:True|False|None|nan)_?)"""
    r"""|(?P<punctuation>[\[\]{}:])"""
)
_CONSTANTS = {"True": True, "False": False, "None": None, "nan": None}


def parse_repr(text: str) -> Any:
    """Raises `ValueError` unless `text` is a printed list or dict of strings, numbers, flags and None."""
    as_json: list[str] = []
    position = 0
    while position < len(text):
        match = _TOKEN.match(text, position)
        if match is None:
            raise ValueError(f"character {position} begins no value")
        position = match.end()
        if match.lastgroup == "skipped":
            continue
        token = match.group()
        if as_json and as_json[-1] not in ("[", "{", ":") and token not in ("]", "}", ":"):
            as_json.append(",")
        if match.lastgroup != "punctuation":
            token = json.dumps(_value(token, match.lastgroup))
        as_json.append(token)
    return json.loads("".join(as_json))


def _value(token: str, kind: str | None) -> Any:
    if kind == "constant":
        return _CONSTANTS[token.removeprefix("np.").removesuffix("_")]
    try:
        return ast.literal_eval(token)
    except SyntaxError as error:
        raise ValueError(error.msg) from None
