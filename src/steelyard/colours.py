"""How a token and its weight look, in a terminal and in a notebook."""

from collections.abc import Callable, Sequence
from html import escape


def printable(text: str) -> str:
    """Text with line breaks, tabs and control codes made visible, so that data cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def harmless(message: str) -> str:
    """A message of several lines that may quote data."""
    return "\n".join(map(printable, message.split("\n")))


def token_texts(tokens: Sequence[int], decode: Callable[[list[int]], str]) -> list[str]:
    """Each token's text. A character made of several tokens stands with the last of them."""
    texts, start = [], 0
    for stop in range(1, len(tokens) + 1):
        # Decoding from the token before keeps a leading space, which some decoders drop.
        before = decode(list(tokens[max(start - 1, 0) : start]))
        text = decode(list(tokens[max(start - 1, 0) : stop]))[len(before) :]
        if text.endswith("\ufffd") and stop - start < 8 and stop < len(tokens):
            text = ""
        else:
            start = stop
        texts.append(text)
    return texts


def shade(weight: float, heaviest: float) -> str | None:
    """A background for dark text: green if positive and red if negative, deeper when heavier."""
    if not weight:
        return None
    light = round(225 - 110 * abs(weight) / heaviest)
    return f"#{light:02x}f0{light:02x}" if weight > 0 else f"#ff{light:02x}{light:02x}"


def tokens_html(texts: Sequence[str], weights: Sequence[float]) -> str:
    """Tokens on their shades. Pointing at one shows its position and weight."""
    heaviest = max(map(abs, weights), default=0)
    spans = []
    for position, (text, weight) in enumerate(zip(texts, weights, strict=True)):
        colour = shade(weight, heaviest)
        style = f"background:{colour};color:#000" if colour else "opacity:.6"
        shown = escape(printable(text)) + "\n" * text.endswith("\n")
        spans.append(f'<span title="{position}: weight {weight:g}" style="{style};margin-right:1px">{shown}</span>')
    return f'<pre style="white-space:pre-wrap">{"".join(spans)}</pre>'
