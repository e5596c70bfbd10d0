"""Holds Steelyard's masks against every chat template that the installed trl ships, read in place.

Each token is one byte, so a mask is checked character by character. Where a template marks its own turns with
`{% generation %}`, which Steelyard does not read, those marks are a second reference.
"""

import logging
import re
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import steelyard as sy
from benchmarks.harness import print_table

_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}, "required": ["city"]}
CHATS: dict[str, dict[str, Any]] = {
    "plain": {
        "messages": [
            {"role": "user", "content": "ASKED: say Reply one"},
            {"role": "assistant", "content": "Reply one"},
            {"role": "user", "content": "ASKED again"},
            {"role": "assistant", "content": "Reply two"},
        ]
    },
    "system": {
        "messages": [
            {"role": "system", "content": "ASKED to be brief"},
            {"role": "user", "content": "ASKED once"},
            {"role": "assistant", "content": "Reply one"},
        ]
    },
    "reasoning": {
        "messages": [
            {"role": "user", "content": "ASKED once"},
            {"role": "assistant", "content": "Reply one", "reasoning_content": "Thought one"},
            {"role": "user", "content": "ASKED again"},
            {"role": "assistant", "content": "Reply two", "reasoning_content": "Thought two"},
        ]
    },
    "tools": {
        "messages": [
            {"role": "user", "content": "ASKED once"},
            {"role": "assistant", "content": None, "tool_calls": [_CALL]},
            {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": "ASKED result"},
            {"role": "assistant", "content": "Reply one"},
        ],
        "tools": [{"type": "function", "function": {"name": "weather", "description": "ASKED", "parameters": _SCHEMA}}],
    },
}
# What may stand around a reply's own text: tags, the names of channels and recipients, and space.
_MARKUP = re.compile(r"<\|start\|>assistant|<[^<>]+>|\[/?[A-Z_]+\]|\b(final|analysis|thought|to=\w+)\b|\s")


_OPENERS = ("<|start|>", "<|im_start|>", "<|start_header_id|>", "<start_of_turn>", "<|START_OF_TURN_TOKEN|>")


def trl_templates() -> dict[str, str]:
    spec = find_spec("trl")
    assert spec is not None
    assert spec.origin is not None
    files = sorted((Path(spec.origin).parent / "chat_templates").glob("*.jinja"))
    return {file.stem: file.read_text(encoding="utf-8") for file in files}


def byte_tokenizer() -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>")


def masked_runs(tokenizer: Any, tokens: list[int], mask: list[Any]) -> list[str]:
    marked = [token if weight else tokenizer.encode("\0")[0] for token, weight in zip(tokens, mask, strict=True)]
    return [run for run in tokenizer.decode(marked).split("\0") if run]


def verdict(tokenizer: Any, template: str, kind: str) -> str:
    """`right`, `refused`, or what is wrong."""
    row, tokenizer.chat_template = CHATS[kind], template
    try:
        (example,) = sy.encode([row], tokenizer)
    except sy.SteelyardError:
        return "refused"
    text, runs = tokenizer.decode(example.tokens), masked_runs(tokenizer, example.tokens, example.weights)
    trained = "".join(runs)
    replies = [message["content"] for message in row["messages"] if message["role"] == "assistant"]
    wanted = [phrase for phrase in (*filter(None, replies), "Thought one", "Thought two", "Oslo") if phrase in text]
    if "ASKED" in trained or any(trained.count(phrase) != 1 for phrase in wanted) or "Reply one" not in wanted:
        return f"wrong text in {runs}"
    header = _generation_prompt(tokenizer)
    if any(run.startswith(header.strip()) or run.endswith(_OPENERS) for run in runs):
        return f"the generation prompt in {runs}"
    if re.search(r"{%-?\s*generation", template) and (own := _own_runs(tokenizer, row, text)) is not None:
        return "right" if _same_turns(runs, own, header) else f"{runs} differ from the template's own {own}"
    if kind != "tools" and _MARKUP.sub("", re.sub(r"(Reply|Thought) \w\w\w", "", trained)):
        return f"more than markup in {runs}"
    # A turn must end on a marker, unless the template has none.
    if any(not run.rstrip().endswith((">", "]")) and not text.rstrip().endswith(run.rstrip()) for run in runs):
        return f"no end marker in {runs}"
    return "right"


def _generation_prompt(tokenizer: Any) -> str:
    """What follows a question. Templates for images take content only in parts."""
    for content in ("ASKED", [{"type": "text", "text": "ASKED"}]):
        with suppress(Exception):
            chat = [{"role": "user", "content": content}]
            return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True).split("ASKED")[1]
    raise AssertionError("the template renders no question")


def _own_runs(tokenizer: Any, row: dict[str, Any], text: str) -> list[str] | None:
    for empty in ("", None):
        messages = [message | {"content": message["content"] or empty} for message in row["messages"]]
        try:
            own = tokenizer.apply_chat_template(messages, tools=row.get("tools"), return_assistant_tokens_mask=True)
        except Exception:  # it takes this chat only in another form
            continue
        if tokenizer.decode(own["input_ids"]) == text:
            return masked_runs(tokenizer, own["input_ids"], own["assistant_masks"])
    return None


def _same_turns(ours: list[str], theirs: list[str], header: str) -> bool:
    """Some templates also mark what a model is never asked to write: the generation prompt, an empty thought
    that replaces it, and space or a second EOS after the end marker. Nothing else may differ."""
    for mine, own in zip(ours, theirs, strict=False):
        before, found, after = own.partition(mine.strip())
        if not found or after.strip() not in ("", "<eos>"):
            return False
        if re.sub(r"</?think>|\s", "", before) not in re.sub(r"\s", "", header):
            return False
    return len(ours) == len(theirs)


def verdicts() -> dict[str, dict[str, str]]:
    tokenizer = byte_tokenizer()
    return {name: {kind: verdict(tokenizer, text, kind) for kind in CHATS} for name, text in trl_templates().items()}


def main() -> None:
    logging.getLogger("steelyard").setLevel(logging.ERROR)
    results, rows = verdicts(), []
    for kind in CHATS:
        counts = Counter(own[kind] for own in results.values())
        rows.append((kind, counts["right"], counts["refused"], len(results) - counts["right"] - counts["refused"]))
        for name, own in results.items():
            if own[kind] not in ("right", "refused") or (kind, own[kind]) == ("plain", "refused"):
                print(f"{name}, {kind}: {own[kind]}")
    print_table(("Chat", "Right", "Refused", "Otherwise"), rows)


if __name__ == "__main__":
    main()
