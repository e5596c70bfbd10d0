"""The loss of named pieces, and of a chat's reasoning, reply and tool calls."""

import pytest
import torch
from tiny import tiny_model
from tiny_tokenizers import KINDS, tiny_tokenizer

import steelyard as sy

THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PIECES = [
    {"text": "the cat " * 4 + "is", "weight": 0, "name": "question"},
    {"text": " one two ", "name": "steps"},
    {"text": "three", "weight": 4, "name": "answer"},
]
SPANS = [{"start": 0, "end": 9, "name": "steps"}, {"start": 9, "end": 14, "weight": 4, "name": "answer"}]


def weighted_tokens(example):
    return [token for token, weight in zip(example.tokens, example.weights, strict=True) if weight]


def part_losses(model, tokenizer, rows, **settings):
    metrics = sy.evaluate(model, tokenizer, {"v": rows}, **settings)
    return {name.removeprefix("v/loss/part="): value for name, value in metrics.items() if "/part=" in name}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("family", "settings"), [("llama", {}), ("llama", {"max_length": 16}), ("bart", {})])
def test_each_name_has_the_loss_of_its_tokens(kind, family, settings):
    model = tiny_model(family, torch.float32)
    tokenizer = tiny_tokenizer(kind)
    (example,) = sy.encode([{"pieces": PIECES}], tokenizer, model=model, **settings)
    losses = -sy.logprobs(model, [example])[0].detach()
    weights = torch.tensor([weight for weight in example.weights if weight])
    is_text = torch.tensor(weighted_tokens(example)) > 2  # This leaves out EOS, whose id is 2.
    expected = {
        "steps": losses[is_text & (weights == 1)].mean().item(),
        "answer": losses[is_text & (weights == 4)].mean().item(),
    }
    for row in ({"pieces": PIECES}, {"prompt": PIECES[0]["text"], "completion": " one two three", "spans": SPANS}):
        assert part_losses(model, tokenizer, [row], **settings) == pytest.approx(expected, rel=1e-5)


def test_a_chat_has_its_parts_without_being_asked(model):
    tokenizer = tiny_tokenizer("bos", THINKING)
    question = {"role": "user", "content": "one"}
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    reply = {"role": "assistant", "reasoning_content": "two three", "content": "the cat", "tool_calls": [call]}
    rows = [{"messages": [question, reply]}]
    (example,) = sy.encode(rows, tokenizer)
    losses = (-sy.logprobs(model, [example])[0]).tolist()
    texts = [tokenizer.decode(token) for token in weighted_tokens(example)]

    def loss_of(text):
        start = next(n for n in range(len(texts)) if "".join(texts[n:]).startswith(text))
        stop = next(n for n in range(start, len(texts)) if "".join(texts[start:n]) == text)
        return sum(losses[start:stop]) / (stop - start)

    actual = part_losses(model, tokenizer, rows)
    expected = {"reasoning": loss_of("two three"), "reply": loss_of("the cat"), "tool_calls": loss_of('f{"a": 1')}
    assert actual == pytest.approx(expected, rel=1e-5)
    assert part_losses(model, tokenizer, [{"messages": [question, {"role": "assistant", "content": "two"}]}]) == {}


def test_a_holdout_has_them_and_names_change_no_training(model, tokenizer):
    rows = [{"pieces": [{"text": str(number), "weight": 0}, *PIECES]} for number in range(4)]
    unnamed = []
    for row in rows:
        pieces = [[piece["text"], piece.get("weight", 1)] for piece in row["pieces"]]
        unnamed.append({"pieces": pieces})
    for named, plain in zip(sy.encode(rows, tokenizer), sy.encode(unnamed, tokenizer), strict=True):
        assert (named.tokens, named.weights) == (plain.tokens, plain.weights)
    history = sy.train(model, tokenizer, rows, holdout=0.25, lr=1e-2, epochs=3).history
    assert history[-1]["holdout/loss/part=answer"] < history[0]["holdout/loss/part=answer"]


def test_a_list_of_examples_keeps_them(model, tokenizer):
    rows = [{"pieces": PIECES}, {"pieces": [PIECES[0], {"text": " good", "name": "answer"}]}]
    examples = sy.encode(rows[:1], tokenizer) + sy.encode(rows[1:], tokenizer)
    expected = part_losses(model, tokenizer, rows)
    assert expected.keys() == {"steps", "answer"}
    assert part_losses(model, tokenizer, examples) == pytest.approx(expected)
    chats = sy.encode([{"prompt": "one", "completion": "two"}], tokenizer, chat=True)
    assert part_losses(model, tokenizer, list(chats)) == {}


def test_a_runs_closing_summary_shows_each_part_after_its_sets_loss(model, tokenizer):
    rows = [{"pieces": PIECES}]
    result = sy.train(model, tokenizer, rows, evals={"v": rows}, progress=False)
    lines = [line.split() for line in repr(result).splitlines() if line.strip().startswith("v/")]
    assert lines[0][0] == "v/loss"
    assert sorted(line[0] for line in lines[1:]) == ["v/loss/part=answer", "v/loss/part=steps"]
    assert all(f"{result.metrics[line[0]]:.4f}" in line for line in lines)
