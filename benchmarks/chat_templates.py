"""Checks Steelyard's chats against every chat template that the installed trl ships.

Each token is one byte, so everything is checked character by character. For each of the assistant's turns:

- It is trained once, with its reasoning wherever the template has a place for that, and ends on a marker.
- What precedes it is what `apply_chat_template` gives at inference.
- Generation starts from the same tokens, and a choice is scored after the same tokens as the same reply is trained.
- The parser gives back the reasoning, content and tool calls from the trained text.

Steelyard does not read `{% generation %}`. Where a template marks its own turns with it, they are compared too.
"""

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import steelyard as sy
from benchmarks.harness import print_table
from steelyard.data.choices import QuestionEncoder
from steelyard.data.formats.questions import QuestionReader
from steelyard.data.prompts import PromptEncoder
from steelyard.data.rows.fields import Row
from steelyard.settings.evaluation import EvalSetSettings

Message = dict[str, Any]

_ARGUMENTS = {"city": "Oslo", "days": 2, "zip": "1234", "where": {"near": ["fjord", 1.5], "dry": True}}
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": _ARGUMENTS}}
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}, "required": ["city"]}
_TOOLS = [{"type": "function", "function": {"name": "weather", "description": "ASKED", "parameters": _SCHEMA}}]
_RESULT = {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": "ASKED result"}
_THINKING = {"enable_thinking": True, "thinking": True}


def _asked(text: str, role: str = "user") -> Message:
    return {"role": role, "content": f"ASKED {text}"}


def _reply(content: str, reasoning: str = "", **fields: Any) -> Message:
    message = {"role": "assistant", "content": content, **fields}
    if reasoning:
        message["reasoning_content"] = reasoning
    return message


CHATS: dict[str, dict[str, Any]] = {
    "plain": {"messages": [_asked("for Reply one"), _reply("Reply one"), _asked("again"), _reply("Reply two")]},
    "system": {
        "messages": [
            _asked("nicely", "system"),
            _asked("once"),
            _reply("Reply one"),
            _asked("on"),
            _reply("Reply two"),
        ],
        "chat_template_kwargs": {"enable_thinking": False, "reasoning_effort": "high"},
    },
    "reasoning": {
        "messages": [
            _asked("once"),
            _reply("Reply one", "Thought one"),
            _asked("again"),
            _reply("Reply two", "Thought two"),
        ],
        "chat_template_kwargs": _THINKING,
    },
    "tools": {
        "messages": [_asked("once"), _reply("", tool_calls=[_CALL]), _RESULT, _reply("Reply one")],
        "tools": _TOOLS,
    },
    "agent": {
        "messages": [
            _asked("once"),
            _reply("", "Thought one", tool_calls=[_CALL]),
            _RESULT,
            _reply("Reply one", "Thought two"),
            _asked("again"),
            _reply("Reply two", "Thought six"),
        ],
        "tools": _TOOLS,
        "chat_template_kwargs": _THINKING,
    },
}
# What may stand around a reply's own text: tags, the names of channels and recipients, and space.
_MARKUP = re.compile(
    r"<\|start\|>assistant|<\|turn>model|<[^<>]+>|\[/?[A-Z_]+\]|\b(final|analysis|thought|to=\w+)\b|\s"
)
_OPENERS = ("<|start|>", "<|im_start|>", "<|start_header_id|>", "<start_of_turn>", "<|START_OF_TURN_TOKEN|>")


def trl_templates() -> dict[str, str]:
    spec = find_spec("trl")
    assert spec is not None
    assert spec.origin is not None
    files = sorted((Path(spec.origin).parent / "chat_templates").glob("*.jinja"))
    return {file.stem: file.read_text(encoding="utf-8") for file in files}


def byte_tokenizer(template: str | None = None) -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    special = {"bos_token": "<bos>", "eos_token": "<eos>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def masked_runs(tokenizer: Any, tokens: list[int], mask: list[Any]) -> list[tuple[str, str]]:
    """Returns a pair for each run of weighted tokens: all the text before it, and its own text."""
    runs = []
    start = 0
    for weighted, run in groupby(map(bool, mask)):
        stop = start + len(list(run))
        if weighted:
            runs.append((tokenizer.decode(tokens[:start]), tokenizer.decode(tokens[start:stop])))
        start = stop
    return runs


def verdict(tokenizer: Any, kind: str) -> str:
    """Returns `right`, or `refused` with the reason, or the first problem that is found."""
    row = CHATS[kind]
    try:
        examples = sy.encode([row], tokenizer)
    except sy.SteelyardError as error:
        if "leaves out" in str(error):
            return "refused: it has no syntax for calls"
        return "refused: it raises an error"
    runs = []
    for example in examples:
        runs += masked_runs(tokenizer, example.tokens, example.weights)
    turns = [index for index, message in enumerate(row["messages"]) if message["role"] == "assistant"]
    if len(runs) != len(turns):
        return f"{len(runs)} runs for {len(turns)} turns: {[text for _, text in runs]}"
    for index, (context, text) in zip(turns, runs, strict=True):
        chat = row | {"messages": row["messages"][: index + 1]}
        problems = [
            *_training_problems(tokenizer, chat, context, text),
            *_eval_problems(tokenizer, chat, context, text),
        ]
        if problems:
            return f"turn {index}: {problems[0]}"
    return "right"


def _training_problems(tokenizer: Any, chat: dict[str, Any], context: str, text: str) -> Iterator[str]:
    *earlier, reply = chat["messages"]
    wholes = _rendered(tokenizer, chat, chat["messages"], add_generation_prompt=False)
    prompts = _rendered(tokenizer, chat, earlier, add_generation_prompt=True)
    thought = reply.get("reasoning_content", "")
    wanted = [reply["content"]]
    has_place_for_thought = any(thought in whole for whole in wholes) or re.search(r"<think>\s*$", context)
    if has_place_for_thought:
        wanted.append(thought)
    if "tool_calls" in reply:
        wanted.append("Oslo")
    if "ASKED" in text or any(text.count(phrase) != 1 for phrase in wanted if phrase):
        yield f"wrong text in {text!r}"
    # A template without a generation prompt writes the turn's header itself.
    is_bare = set(prompts) == set(_rendered(tokenizer, chat, earlier, add_generation_prompt=False))
    if not any(context == prompt or (is_bare and context.startswith(prompt)) for prompt in prompts):
        yield f"it follows {context[-150:]!r}, and at inference {prompts[0][-150:]!r}"
    around_reply = re.sub(r"(Reply|Thought) \w\w\w", "", text)
    if "tool_calls" not in reply and _MARKUP.sub("", around_reply):
        yield f"more than markup in {text!r}"
    if text.endswith(_OPENERS) or not text.rstrip().endswith((">", "]")):
        yield f"no end marker in {text!r}"
    own = _own_last_turn(tokenizer, chat, context + text)
    if own is not None and not _same_turn(text, own, context):
        yield f"{text!r} differs from the template's own {own!r}"


def _eval_problems(tokenizer: Any, chat: dict[str, Any], context: str, text: str) -> Iterator[str]:
    *earlier, reply = chat["messages"]
    encode_prompts, encode_questions = _encoders(tokenizer)
    (prompt,), _, (turn,) = encode_prompts([Row(chat, "row")])
    if tokenizer.decode(prompt.tokens) != context:
        yield f"generation starts from {tokenizer.decode(prompt.tokens)[-150:]!r}, not {context[-150:]!r}"
    assert turn is not None
    calls = [{"type": "function", "function": call["function"]} for call in reply.get("tool_calls", ())]
    thought = reply.get("reasoning_content", "")
    wanted = (reply["content"], thought if thought in text else "", calls)
    for written in (text, re.sub(r"<[^<>]+>$", "", text)):  # generation leaves the EOS out
        parsed = turn.parse(written) or (written.strip(), "", [])
        if parsed != wanted:
            yield f"{written!r} is parsed as {parsed}"
    if not calls and not thought:
        question = {**chat, "query": earlier, "choices": [reply["content"]]}
        examples = encode_questions([Row(question, "row")], [])[1]
        scored = tokenizer.decode(examples[0].tokens)
        if not (context + text).startswith(scored):
            yield f"a choice is scored as {scored[-150:]!r}"


@lru_cache(maxsize=1)
def _encoders(tokenizer: Any) -> tuple[PromptEncoder, QuestionEncoder]:
    settings = EvalSetSettings()
    reader = QuestionReader(settings, {})
    return PromptEncoder(tokenizer, None, settings, {}), QuestionEncoder(reader, tokenizer, None, settings)


def _rendered(
    tokenizer: Any, chat: dict[str, Any], messages: list[Message], *, add_generation_prompt: bool
) -> list[str]:
    """Renders messages with plain transformers, in each form that the template takes."""
    texts = []
    for form in (_as_given, _with_json_arguments, _without_content, _in_parts, _for_olmo):
        formed = [form(dict(message)) for message in messages]
        if form is _for_olmo and chat.get("tools"):
            formed[0]["functions"] = json.dumps(chat["tools"])
        with suppress(Exception):  # the template does not take this form
            text = tokenizer.apply_chat_template(
                formed, chat.get("tools"), tokenize=False, add_generation_prompt=add_generation_prompt, **_kwargs(chat)
            )
            texts.append(text)
    return texts


def _kwargs(chat: dict[str, Any]) -> dict[str, Any]:
    return chat.get("chat_template_kwargs", {})


def _as_given(message: Message) -> Message:
    thought = message.get("reasoning_content")
    if not thought:
        return message
    return message | {"thinking": thought, "reasoning": thought}


def _with_json_arguments(message: Message) -> Message:
    if "tool_calls" in message:
        call = _CALL | {"function": {"name": "weather", "arguments": json.dumps(_ARGUMENTS)}}
        message = message | {"tool_calls": [call]}
    return _as_given(message)


def _without_content(message: Message) -> Message:
    return _with_json_arguments(message | {"content": message["content"] or None})


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _for_olmo(message: Message) -> Message:
    if "tool_calls" in message:
        arguments = ", ".join(f"{name}={json.dumps(value)}" for name, value in _ARGUMENTS.items())
        message["function_calls"] = f"weather({arguments})"
    if message["role"] == "tool":
        return message | {"role": "environment"}
    return message


def _own_last_turn(tokenizer: Any, chat: dict[str, Any], text: str) -> str | None:
    """Returns the last text that the template marks with `{% generation %}`, if its rendering begins with `text`."""
    if re.search(r"{%-?\s*generation", tokenizer.chat_template):
        with suppress(Exception):  # it takes this chat only in another form
            messages = list(map(_as_given, chat["messages"]))
            own = tokenizer.apply_chat_template(
                messages, chat.get("tools"), return_assistant_tokens_mask=True, **_kwargs(chat)
            )
            if tokenizer.decode(own["input_ids"]).startswith(text):
                return masked_runs(tokenizer, own["input_ids"], own["assistant_masks"])[-1][1]
    return None


def _same_turn(ours: str, own: str, context: str) -> bool:
    """Some templates also mark what a model is never asked to write: the end of the generation prompt, and space or
    a second EOS after the end marker. Nothing else may differ."""
    # After a tool's result, DiffusionGemma's prompt lacks the header that its rendering has, so the model writes it.
    before, found, after = own.partition(ours.removeprefix("<|turn>model").strip())
    return bool(found) and after.strip() in ("", "<eos>") and context.rstrip().endswith(before.strip())


def verdicts(template: str) -> dict[str, str]:
    tokenizer = byte_tokenizer(template)
    return {kind: verdict(tokenizer, kind) for kind in CHATS}


def main() -> None:
    logging.getLogger("steelyard").setLevel(logging.ERROR)
    results = {name: verdicts(template) for name, template in trl_templates().items()}
    rows = []
    for kind in CHATS:
        names_of = defaultdict(list)
        for name, own in results.items():
            names_of[own[kind]].append(name)
        for result, names in names_of.items():
            if result != "right":
                print(f"{kind}, {result} ({len(names)}): {' '.join(names)}")
        counts = Counter(own[kind].partition(":")[0] for own in results.values())
        rows.append((kind, counts["right"], counts["refused"], len(results) - counts["right"] - counts["refused"]))
    print_table(("Chat", "Right", "Refused", "Otherwise"), rows)


if __name__ == "__main__":
    main()
