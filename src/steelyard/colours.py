"""Escapes text for display, and colours tokens by their weight, for terminals and notebooks."""

from collections.abc import Callable, Sequence
from html import escape

_MAX_TOKENS_PER_CHARACTER = 8


def printable(text: str) -> str:
    """Escapes line breaks, tabs and control codes, so that data cannot control a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(message: str) -> str:
    """Escapes a message that may quote data, keeping its line breaks."""
    return "\n".join(map(printable, message.split("\n")))


def token_texts(tokens: Sequence[int], decode: Callable[[list[int]], str]) -> list[str]:
    """Decodes each token. A character that spans several tokens goes to the last of them."""
    texts = []
    start = 0
    for stop in range(1, len(tokens) + 1):
        # Decoding from the token before keeps a leading space, which some decoders drop.
        previous = max(start - 1, 0)
        before = decode(list(tokens[previous:start]))
        text = decode(list(tokens[previous:stop]))[len(before) :]
        ends_inside_character = text.endswith("\ufffd")
        if ends_inside_character and stop - start < _MAX_TOKENS_PER_CHARACTER and stop < len(tokens):
            text = ""
        else:
            start = stop
        texts.append(text)
    return texts


def shade(weight: float, max_weight: float) -> str | None:
    """Picks a background colour: green for a positive weight and red for a negative one, darker when larger."""
    if not weight:
        return None
    light = round(225 - 110 * abs(weight) / max_weight)
    if weight > 0:
        return f"#{light:02x}f0{light:02x}"
    return f"#ff{light:02x}{light:02x}"


def tokens_html(texts: Sequence[str], weights: Sequence[float]) -> str:
    """Renders tokens coloured by weight, each with its position and weight as a tooltip."""
    max_weight = max(map(abs, weights), default=0)
    spans = []
    for position, (text, weight) in enumerate(zip(texts, weights, strict=True)):
        colour = shade(weight, max_weight)
        style = f"background:{colour};color:#000" if colour else "opacity:.6"
        shown = escape(printable(text))
        if text.endswith("\n"):
            shown += "\n"
        spans.append(f'<span title="{position}: weight {weight:g}" style="{style};margin-right:1px">{shown}</span>')
    return f'<pre style="white-space:pre-wrap">{"".join(spans)}</pre>'
