"""Helpers that build chat messages, and byte-level tokenizers that use TRL's chat templates."""

import re
from functools import cache

import pytest
from tiny_tokenizers import weighted_runs

import steelyard as sy
from benchmarks.chat_templates import byte_tokenizer, trl_templates

needs_trl_templates = pytest.mark.skipif("qwen3_8" not in trl_templates(), reason="this trl has few templates")
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides", "parameters": {"properties": {}}}}]


@cache
def tokenizer_under(name):
    """Returns a tokenizer with that chat template. Each `<|...|>` in the template is a special token."""
    template = trl_templates()[name]
    tokenizer = byte_tokenizer(template)
    special_tokens = sorted(set(re.findall(r"<\|\w+\|>", template)))
    tokenizer.add_special_tokens({"additional_special_tokens": special_tokens})
    return tokenizer


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def system(content):
    return {"role": "system", "content": content}


def reply(content="", thought=None, calls=(), **fields):
    message = {"role": "assistant", "content": content}
    if thought:
        message["reasoning_content"] = thought
    if calls:
        message["tool_calls"] = list(calls)
    return message | fields


def call(name="tide", marks=None, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": "abcdefghi", "type": "function", "function": function, **(marks or {})}


def result(content):
    return {"role": "tool", "tool_call_id": "abcdefghi", "content": content}


def trained(messages, template, row=None, **settings):
    """The weighted runs of each of a chat's branches."""
    tokenizer = tokenizer_under(template)
    examples = sy.encode([{"messages": messages, **(row or {})}], tokenizer, **settings)
    return [weighted_runs(example, tokenizer) for example in examples]
