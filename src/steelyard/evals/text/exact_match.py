"""Whether a prediction gives the same answer as a reference."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

# Commas must group thousands, or the list "1,2" would be 12. A pattern often takes the sentence's punctuation along.
_NUMBER = re.compile(r"([-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+))[.,]*")


def matches(prediction: str, references: Sequence[str], pattern: re.Pattern[str] | None) -> bool:
    """Whether the prediction equals any reference, as stripped text or as a number.

    With a pattern, a text's answer is its last match that is not blank, or that match's first group if there are
    groups. A prediction without a match is wrong; a reference without one is compared whole.
    """
    answer = _answer(prediction, pattern)
    return answer is not None and any(_value(answer) == _value(_answer(text, pattern) or text) for text in references)


def _answer(text: str, pattern: re.Pattern[str] | None) -> str | None:
    if pattern is None:
        return text
    found = pattern.finditer(unicodedata.normalize("NFC", text))
    # In `a(x)|b(y)`, the first group is the first that took part.
    answers = [next(filter(None, match.groups() or [match[0]]), "") for match in found]
    return next((answer for answer in reversed(answers) if answer.strip()), None)


def _value(answer: str) -> str | Decimal:
    answer = unicodedata.normalize("NFC", answer).strip()
    number = _NUMBER.fullmatch(answer)
    return Decimal(number[1].replace(",", "")) if number else answer
