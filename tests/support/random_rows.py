"""Random data sets, the ways to spell them as rows, and each objective's published formula on them.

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
from objective_formulas import worse
from tiny import gradients, tiny_model

import steelyard as sy
from benchmarks.chat_templates import byte_tokenizer
from steelyard.hf import WeightedTrainer

# Like Qwen3's, it shows the reasoning of the last reply alone.
REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BETA = 0.3


def policy_gradient(targets):
    return -targets.weights * targets.logprobs


OBJECTIVES = {
    "auto": {},
    "tokens": {"negatives": "tokens"},
    "rows": {"negatives": "rows"},
    "contrast": {"negatives": "contrast"},
    "dpo": {"objective": "dpo", "beta": BETA, "sft_weight": 0.5},
    "kto": {"objective": "kto", "beta": BETA},
    "policy gradient": {"objective": policy_gradient},
}


@cache
def models():
    tokenizer = byte_tokenizer(REASONING)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    model = tiny_model(dtype=torch.float32)
    return model, worse(model), tokenizer


def ids(text):
    return models()[2](text, add_special_tokens=False).input_ids


class Reply(NamedTuple):
    text: str
    thought: str | None

    @property
    def message(self):
        return {"role": "assistant", "content": self.text, "reasoning_content": self.thought}

    @property
    def parts(self):
        """Its text as the model writes it, each part with whether the template or the tokenizer adds it."""
        thought = [("<think>", True), (self.thought, False), ("</think>", True)] if self.thought else []
        return [*thought, (self.text, False), ("<|im_end|>", True)]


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
        return models()[2].apply_chat_template(self.messages, add_generation_prompt=True, tokenize=False)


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
    # A chat of several turns is cut at its turns, which the formulas do not follow.
    histories = st.sampled_from([()] if is_cut else [("Hi", "Hello"), (), ("Hi", "Yes")])
    tasks = []
    for number in range(draw(st.integers(min_tasks, max_tasks))):
        question = draw(st.text("xyz", min_size=3, max_size=12)) + f"{number}?"
        good, bad = draw(st.lists(replies, min_size=2, max_size=2, unique=True))
        history = None if kind == "text" else draw(histories)
        tasks.append(Task(question, history, good, bad, draw(st.sampled_from([1, 2, 0.5]))))
    longest = max(len(answer_of(reply)[0]) for task in tasks for reply in (task.good, task.bad))
    return Data(tasks, longest + draw(st.integers(3, 14)) if is_cut else None)


def answer_of(reply):
    """Its tokens, and whether each is syntax."""
    tokens = [(token, is_syntax) for text, is_syntax in reply.parts for token in ids(text)]
    return [token for token, _ in tokens], [is_syntax for _, is_syntax in tokens]


def spellings(data, objective):
    """Each way to write the data, as rows and settings."""
    judges = objective in ("dpo", "kto")

    def prompt(task):
        return task.messages if data.is_chat else task.question

    def answer(reply):
        return [reply.message] if data.is_chat else reply.text

    def rows(make):
        answers = [(task, reply, reply is task.good) for task in data.tasks for reply in (task.good, task.bad)]
        return [make(*each) | {"weight": each[0].weight} for each in answers]

    def completion(task, reply):
        return {"prompt": prompt(task), "completion": answer(reply)}

    def chat(task, reply):
        # Elsewhere a chat's earlier replies are trained, which a prompt's are not.
        earlier = task.messages if judges else [message | {"train": False} for message in task.messages]
        return [*earlier, reply.message]

    def tokens(task, reply):
        context, answer = ids(task.prompt), answer_of(reply)[0]
        return {"input_ids": context + answer, "labels": [-100] * len(context) + answer}

    def pairs(make):
        return [make(task) | {"weight": task.weight} for task in data.tasks]

    found = {
        "pairs": (pairs(lambda t: {"prompt": prompt(t), "chosen": answer(t.good), "rejected": answer(t.bad)}), {}),
        "labels": (rows(lambda task, reply, good: completion(task, reply) | {"label": good}), {}),
        "rewards": (rows(lambda task, reply, good: completion(task, reply) | {"r": good}), {"reward_column": "r"}),
    }
    if not data.tasks[0].good.thought:  # tokens do not say which of them a template wrote
        found["tokens"] = rows(lambda task, reply, good: tokens(task, reply) | {"negative": not good}), {}
    if data.is_chat:
        found["chats"] = rows(lambda task, reply, good: {"messages": chat(task, reply), "label": good}), {}
        found["pairs of chats"] = pairs(lambda t: {"chosen": chat(t, t.good), "rejected": chat(t, t.bad)}), {}
        return found
    found["pieces"] = rows(lambda t, reply, good: {"pieces": [[t.question, 0], [reply.text, 1 if good else -1]]}), {}
    found["templates"] = (
        rows(lambda task, reply, good: {"q": task.question, "a": reply.text, "negative": not good}),
        {"prompt": "{q}", "completion": "{a}"},
    )
    return found


def logprobs(model, prompt, answer):
    tokens = torch.tensor([prompt + answer])
    table = model(tokens).logits[0, len(prompt) - 1 : -1].double().log_softmax(-1)
    return table[range(len(answer)), answer]


def kept_prompt(task, max_length):
    longest = max(len(answer_of(reply)[0]) for reply in (task.good, task.bad))
    return ids(task.prompt)[-(max_length - longest) :] if max_length else ids(task.prompt)


def shared_start(task, data):
    """Truncation may leave two questions the same prompt, so every good answer after it counts."""
    prompt, bad = kept_prompt(task, data.max_length), answer_of(task.bad)[0]
    good = [answer_of(each.good)[0] for each in data.tasks if kept_prompt(each, data.max_length) == prompt]
    return max(len(os.path.commonprefix([answer, bad])) for answer in good)


def formula(objective, data, model, reference):
    prompts = [kept_prompt(task, data.max_length) for task in data.tasks]
    good_terms, good_weight = 0, 0
    terms, weights = [], []
    for task, prompt in zip(data.tasks, prompts, strict=True):
        good_tokens, (bad_tokens, is_syntax) = answer_of(task.good)[0], answer_of(task.bad)
        good, bad, w = logprobs(model, prompt, good_tokens), logprobs(model, prompt, bad_tokens), task.weight
        wrong = bad[[index for index in range(shared_start(task, data), len(bad)) if not is_syntax[index]]]
        good_terms, good_weight = good_terms - w * good.sum(), good_weight + w * len(good)
        if objective == "tokens":  # Welleck et al. 2019
            terms.append(-w * (1 - wrong.exp()).log().sum())
            weights.append(w * len(wrong))
        elif objective in ("auto", "rows") and len(wrong):
            terms.append(-w * len(wrong) * (1 - wrong.mean().exp()).log())
            weights.append(w * len(wrong))
        elif objective == "contrast" and len(wrong):
            terms.append(-w * torch.stack([good.sum(), bad.sum()]).log_softmax(0)[0])
            weights.append(w)
        elif objective == "policy gradient":  # the advantages are 1 and -1
            terms.append(w * bad.sum())
            weights.append(w * len(bad))
        elif objective == "dpo":  # Rafailov et al. 2023
            before = logprobs(reference, prompt, good_tokens).sum() - logprobs(reference, prompt, bad_tokens).sum()
            terms.append(-F.logsigmoid(BETA * w * (good.sum() - bad.sum() - before.detach())))
    if objective == "kto":
        return kto_formula(data, prompts, model, reference)
    if objective == "dpo":
        return sum(terms) / len(terms) + 0.5 * good_terms / good_weight
    if objective == "contrast":
        return good_terms / good_weight + sum(terms) / (sum(weights) or 1)
    return (good_terms + sum(terms)) / (good_weight + sum(weights))


def kto_formula(data, prompts, model, reference):
    """Ethayarajh et al. 2024, without the start that a bad answer shares with the good one."""

    def log_ratio(prompt, answer, start):
        if data.max_length:
            prompt = prompt[-(data.max_length - len(answer)) :]
        return (logprobs(model, prompt, answer) - logprobs(reference, prompt, answer).detach())[start:].sum()

    own, mismatched, signs = [], [], []
    ordered = sorted(map(list, set(map(tuple, prompts))))
    for task, prompt in zip(data.tasks, prompts, strict=True):
        other = ordered[(ordered.index(prompt) + len(ordered) // 2) % len(ordered)]
        good, bad = answer_of(task.good)[0], answer_of(task.bad)[0]
        for answer, start, sign in ((good, 0, 1), (bad, shared_start(task, data), -1)):
            own.append(task.weight * log_ratio(prompt, answer, start))
            mismatched.append(task.weight * log_ratio(other, answer, start))
            signs.append(sign)
    baseline = torch.stack(mismatched).mean().detach().clamp_min(0)
    return (1 - torch.sigmoid(BETA * torch.tensor(signs) * (torch.stack(own) - baseline))).mean()


def expected_step(objective, data):
    model, reference = (copy.deepcopy(each).double() for each in models()[:2])
    loss = formula(objective, data, model, reference)
    return loss.item(), gradients(model, loss)


def actual_step(objective, data, rows, settings, trainer_folder=None):
    """The loss and the gradients of one step on all rows. The update is left out, so that one model serves all."""
    model, reference, tokenizer = models()
    settings = OBJECTIVES[objective] | settings | {"max_length": data.max_length}
    if objective in ("dpo", "kto"):
        settings["reference_model"] = reference
    found = {}

    def keep_gradients(*_, **__):
        found.update({name: parameter.grad.clone() for name, parameter in model.named_parameters()})

    with patch.object(torch.optim.AdamW, "step", keep_gradients):
        if trainer_folder:
            args = arguments(trainer_folder, gradient_accumulation_steps=8, max_grad_norm=0, max_steps=1)
            trainer = WeightedTrainer(model, args, train_dataset=rows, processing_class=tokenizer, **settings)
            return trainer.train().training_loss, found
        run = {"max_steps": 1, "batch_size": 16, "max_grad_norm": 0, "precision": "fp32", "progress": False}
        return sy.train(model, tokenizer, rows, **run, **settings).history[0]["loss"], found


def actual_steps(cases):
    return [actual_step(*case) for case in cases]
