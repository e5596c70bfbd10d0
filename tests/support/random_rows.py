"""Random data sets, the ways to write them as rows, and each objective's published formula on them.

The formulas use only the tokenizer and the model's own forward pass.
"""

import copy
import os
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from hf_ranks import arguments
from hypothesis import strategies as st
from objective_formulas import perturbed_copy
from tiny import gradients, tiny_model

import steelyard as sy
from benchmarks.chat_templates import byte_tokenizer
from steelyard.hf import WeightedTrainer

# Like Qwen3's chat template, this one shows only the reasoning of the last reply.
REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BETA = 0.3
SFT_WEIGHT = 0.5


def policy_gradient(targets):
    return -targets.weights * targets.logprobs


OBJECTIVES = {
    "auto": {},
    "tokens": {"negatives": "tokens"},
    "rows": {"negatives": "rows"},
    "contrast": {"negatives": "contrast"},
    "dpo": {"objective": "dpo", "beta": BETA, "sft_weight": SFT_WEIGHT},
    "kto": {"objective": "kto", "beta": BETA},
    "policy gradient": {"objective": policy_gradient},
}


@cache
def models():
    """Returns the model, its reference model and their tokenizer."""
    tokenizer = byte_tokenizer(REASONING)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    model = tiny_model(dtype=torch.float32)
    return model, perturbed_copy(model), tokenizer


def ids(text):
    _, _, tokenizer = models()
    return tokenizer(text, add_special_tokens=False).input_ids


class Reply(NamedTuple):
    text: str
    thought: str | None

    @property
    def message(self):
        return {"role": "assistant", "content": self.text, "reasoning_content": self.thought}

    @property
    def parts(self):
        """The reply as the model writes it, as `(text, is_syntax)`. Syntax is what the template or tokenizer adds."""
        thought = [("<think>", True), (self.thought, False), ("</think>", True)] if self.thought else []
        return [*thought, (self.text, False), ("<|im_end|>", True)]

    @property
    def tokens(self):
        tokens = []
        for text, _ in self.parts:
            tokens += ids(text)
        return tokens

    @property
    def is_syntax(self):
        """One flag for each token."""
        flags = []
        for text, is_syntax in self.parts:
            flags += [is_syntax] * len(ids(text))
        return flags


@dataclass(frozen=True)
class Task:
    question: str
    history: tuple[str, ...] | None  # earlier messages; None for plain text
    good: Reply
    bad: Reply
    weight: float

    @property
    def messages(self):
        texts = [*self.history, self.question]
        return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]

    @property
    def prompt(self):
        if self.history is None:
            return self.question
        _, _, tokenizer = models()
        return tokenizer.apply_chat_template(self.messages, add_generation_prompt=True, tokenize=False)

    @property
    def longest_answer_length(self):
        return max(len(self.good.tokens), len(self.bad.tokens))


@dataclass(frozen=True)
class Data:
    tasks: list[Task]
    max_length: int | None

    @property
    def is_chat(self):
        return self.tasks[0].history is not None


@st.composite
def data_sets(draw, min_tasks=2, max_tasks=3):
    """Answers are made of few letters, so that they often begin alike, or one is the start of the other."""
    kind = draw(st.sampled_from(["reasoning", "text", "chat"]))
    is_cut = draw(st.booleans())
    letters = st.text("ab", min_size=1, max_size=5)
    replies = st.builds(Reply, letters, letters if kind == "reasoning" else st.none())
    # A long chat is truncated between its turns. The formulas do not model that, so truncated chats have one turn.
    histories = st.sampled_from([()] if is_cut else [("Hi", "Hello"), (), ("Hi", "Yes")])
    tasks = []
    for number in range(draw(st.integers(min_tasks, max_tasks))):
        question = draw(st.text("xyz", min_size=3, max_size=12)) + f"{number}?"
        good, bad = draw(st.lists(replies, min_size=2, max_size=2, unique=True))
        history = None if kind == "text" else draw(histories)
        weight = draw(st.sampled_from([1, 2, 0.5]))
        tasks.append(Task(question, history, good, bad, weight))
    if not is_cut:
        return Data(tasks, max_length=None)
    room_for_prompt = draw(st.integers(3, 14))
    return Data(tasks, max(task.longest_answer_length for task in tasks) + room_for_prompt)


def spellings(data, objective):
    """Returns `(rows, settings)` for each way to write the data."""

    def prompt(task):
        return task.messages if data.is_chat else task.question

    def answer(reply):
        return [reply.message] if data.is_chat else reply.text

    def chat(task, reply):
        if objective in ("dpo", "kto"):
            return [*task.messages, reply.message]
        # The other objectives would train on a chat's earlier replies, but not on those in a prompt.
        earlier = [message | {"train": False} for message in task.messages]
        return [*earlier, reply.message]

    def pair_row(task):
        return {"prompt": prompt(task), "chosen": answer(task.good), "rejected": answer(task.bad)}

    def chat_pair_row(task):
        return {"chosen": chat(task, task.good), "rejected": chat(task, task.bad)}

    def label_row(task, reply, is_good):
        return {"prompt": prompt(task), "completion": answer(reply), "label": is_good}

    def reward_row(task, reply, is_good):
        return {"prompt": prompt(task), "completion": answer(reply), "r": is_good}

    def token_row(task, reply, is_good):
        context = ids(task.prompt)
        labels = [-100] * len(context) + reply.tokens
        return {"input_ids": context + reply.tokens, "labels": labels, "negative": not is_good}

    def chat_row(task, reply, is_good):
        return {"messages": chat(task, reply), "label": is_good}

    def pieces_row(task, reply, is_good):
        weight = 1 if is_good else -1
        return {"pieces": [[task.question, 0], [reply.text, weight]]}

    def template_row(task, reply, is_good):
        return {"q": task.question, "a": reply.text, "negative": not is_good}

    def for_each_task(make_row):
        return [make_row(task) | {"weight": task.weight} for task in data.tasks]

    def for_each_reply(make_row):
        rows = []
        for task in data.tasks:
            rows.append(make_row(task, task.good, is_good=True) | {"weight": task.weight})
            rows.append(make_row(task, task.bad, is_good=False) | {"weight": task.weight})
        return rows

    found = {
        "pairs": (for_each_task(pair_row), {}),
        "labels": (for_each_reply(label_row), {}),
        "rewards": (for_each_reply(reward_row), {"reward_column": "r"}),
    }
    if not data.tasks[0].good.thought:  # A row of tokens cannot say which of them the template wrote.
        found["tokens"] = (for_each_reply(token_row), {})
    if data.is_chat:
        found["chats"] = (for_each_reply(chat_row), {})
        found["pairs of chats"] = (for_each_task(chat_pair_row), {})
    else:
        found["pieces"] = (for_each_reply(pieces_row), {})
        found["templates"] = (for_each_reply(template_row), {"prompt": "{q}", "completion": "{a}"})
    return found


def logprobs(model, prompt, answer):
    tokens = torch.tensor([prompt + answer])
    table = model(tokens).logits[0, len(prompt) - 1 : -1].double().log_softmax(-1)
    return table[range(len(answer)), answer]


def kept_prompt(task, max_length):
    """Returns the prompt's tokens that are left after truncation."""
    prompt = ids(task.prompt)
    if not max_length:
        return prompt
    room = max_length - task.longest_answer_length
    return prompt[-room:]


def shared_start(task, data):
    """Returns how many of the bad answer's first tokens also begin a good answer to the same prompt."""
    prompt = kept_prompt(task, data.max_length)
    # Truncation may leave two questions with the same prompt.
    good_answers = [other.good.tokens for other in data.tasks if kept_prompt(other, data.max_length) == prompt]
    return max(len(os.path.commonprefix([answer, task.bad.tokens])) for answer in good_answers)


def formula(objective, data, model, reference_model):
    if objective == "kto":
        return kto_formula(data, model, reference_model)
    good_loss = 0
    good_weight = 0
    terms = []
    weights = []
    for task in data.tasks:
        prompt = kept_prompt(task, data.max_length)
        weight = task.weight
        good = logprobs(model, prompt, task.good.tokens)
        bad = logprobs(model, prompt, task.bad.tokens)
        is_syntax = task.bad.is_syntax
        penalised = [index for index in range(shared_start(task, data), len(bad)) if not is_syntax[index]]
        wrong = bad[penalised]
        good_loss = good_loss - weight * good.sum()
        good_weight += weight * len(good)
        if objective == "tokens":  # Welleck et al. 2019
            terms.append(-weight * (1 - wrong.exp()).log().sum())
            weights.append(weight * len(wrong))
        elif objective in ("auto", "rows") and len(wrong):
            terms.append(-weight * len(wrong) * (1 - wrong.mean().exp()).log())
            weights.append(weight * len(wrong))
        elif objective == "contrast" and len(wrong):
            terms.append(-weight * torch.stack([good.sum(), bad.sum()]).log_softmax(0)[0])
            weights.append(weight)
        elif objective == "policy gradient":  # The advantages are 1 and -1.
            terms.append(weight * bad.sum())
            weights.append(weight * len(bad))
        elif objective == "dpo":  # Rafailov et al. 2023
            reference_good = logprobs(reference_model, prompt, task.good.tokens)
            reference_bad = logprobs(reference_model, prompt, task.bad.tokens)
            reference_margin = (reference_good.sum() - reference_bad.sum()).detach()
            terms.append(-F.logsigmoid(BETA * weight * (good.sum() - bad.sum() - reference_margin)))
    if objective == "dpo":
        return sum(terms) / len(terms) + SFT_WEIGHT * good_loss / good_weight
    if objective == "contrast":
        return good_loss / good_weight + sum(terms) / (sum(weights) or 1)
    return (good_loss + sum(terms)) / (good_weight + sum(weights))


def kto_formula(data, model, reference_model):
    """Ethayarajh et al. 2024, without the start that a bad answer shares with the good one."""

    def log_ratio(prompt, answer, start):
        if data.max_length:
            prompt = prompt[-(data.max_length - len(answer)) :]
        ratios = logprobs(model, prompt, answer) - logprobs(reference_model, prompt, answer).detach()
        return ratios[start:].sum()

    prompts = [kept_prompt(task, data.max_length) for task in data.tasks]
    distinct = {tuple(prompt) for prompt in prompts}
    ordered = sorted(list(prompt) for prompt in distinct)
    rewards = []
    mismatched = []
    signs = []
    for task, prompt in zip(data.tasks, prompts, strict=True):
        # To estimate the baseline, each answer is also scored after a different prompt.
        other_prompt = ordered[(ordered.index(prompt) + len(ordered) // 2) % len(ordered)]
        for reply, start, sign in ((task.good, 0, 1), (task.bad, shared_start(task, data), -1)):
            rewards.append(task.weight * log_ratio(prompt, reply.tokens, start))
            mismatched.append(task.weight * log_ratio(other_prompt, reply.tokens, start))
            signs.append(sign)
    baseline = torch.stack(mismatched).mean().detach().clamp_min(0)
    values = torch.sigmoid(BETA * torch.tensor(signs) * (torch.stack(rewards) - baseline))
    return (1 - values).mean()


def expected_step(objective, data):
    model, reference_model, _ = models()
    model = copy.deepcopy(model).double()
    reference_model = copy.deepcopy(reference_model).double()
    loss = formula(objective, data, model, reference_model)
    return loss.item(), gradients(model, loss)


def actual_step(objective, data, rows, settings, trainer_folder=None):
    """The loss and the gradients of one step on all rows. The update is skipped, so that tests can share the model."""
    model, reference_model, tokenizer = models()
    settings = OBJECTIVES[objective] | settings | {"max_length": data.max_length}
    if objective in ("dpo", "kto"):
        settings["reference_model"] = reference_model
    found = {}

    def keep_gradients(*_, **__):
        found.update({name: parameter.grad.clone() for name, parameter in model.named_parameters()})

    with patch.object(torch.optim.AdamW, "step", keep_gradients):
        if trainer_folder:
            args = arguments(trainer_folder, gradient_accumulation_steps=8, max_grad_norm=0, max_steps=1)
            trainer = WeightedTrainer(model, args, train_dataset=rows, processing_class=tokenizer, **settings)
            return trainer.train().training_loss, found
        one_step = {"max_steps": 1, "batch_size": 16, "max_grad_norm": 0, "precision": "fp32", "progress": False}
        result = sy.train(model, tokenizer, rows, **one_step, **settings)
        return result.history[0]["loss"], found


def actual_steps(cases):
    return [actual_step(*case) for case in cases]
