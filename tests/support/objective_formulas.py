"""Rows for each objective, the objectives' formulas on a model's own logits, and the gradient that a step takes."""

import copy
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.nn.functional as F
from hf_ranks import arguments, made
from tiny import dense_logprobs, gradients, predicted

import steelyard as sy
from steelyard.hf import WeightedTrainer

QUIET = {"progress": False, "precision": "fp32"}
PAIRS = [
    {"prompt": "the cat is", "chosen": " good", "rejected": " one two"},
    {"prompt": "one two", "chosen": " three is good", "rejected": " three is football"},
    {"prompt": "football", "chosen": " is good the cat", "rejected": " is good"},  # only its EOS is wrong
    {"prompt": "the cat is", "chosen": " one two", "rejected": " three", "weight": 2},  # the first row's loser wins
    {"prompt": "two", "chosen": " one", "rejected": " the cat football", "weight": 0.5},
]
UNPAIRED = [
    {"prompt": prompt, "completion": completion, "label": label, "weight": weight}
    for prompt, completion, label, weight in [
        ("the cat is", " good", True, 1),
        ("one two", " three", False, 2),
        ("football is good", " the cat is", True, 0.5),
        ("two", " one two three", False, 1),
        ("three", " football", True, 1),
    ]
]
QUESTIONS = [
    {"query": "the cat is", "choices": ["good", "one two", "one three"], "answer": 1},
    {"query": "one two", "choices": ["three", "football"], "answer": 0, "weight": 3},
    {"query": "football", "choices": {"is good": 1, "the cat": 0, "two": 1, "is": 0}},
]


def dft(targets):
    p = targets.logprobs
    return -targets.weights * p.detach().exp() * p


def near_the_reference(targets):
    return targets.weights.abs() * (targets.logprobs - targets.reference_logprobs).cosh()


def with_entropy(targets):
    return -targets.weights * targets.logprobs - 0.3 * targets.weights.abs() * targets.entropy


GOOD = [row | {"label": True} for row in UNPAIRED] + [{"prompt": "the cat is", "completion": " good one", "weight": 3}]
CASES = {
    "dpo": (PAIRS, {"objective": "dpo", "beta": 0.3, "sft_weight": 0.5, "anchor": 0.2}),
    "kto": (UNPAIRED, {"objective": "kto", "beta": 0.3, "sft_weight": 0.5, "negative_strength": 0.7}),
    "choices": (QUESTIONS, {"objective": "choices", "sft_weight": 0.5}),
    "anchor": (UNPAIRED, {"anchor": 0.2}),
    "dft": (UNPAIRED, {"objective": dft}),
    "distill": (GOOD, {"objective": "distill", "top_logprobs": 300, "sft_weight": 0.5}),
    "distill from 5 entries": (GOOD, {"objective": "distill", "top_logprobs": 5, "anchor": 0.2}),
    "distill from stored scores": (GOOD, {"objective": "distill"}),
    "keep_tokens": (GOOD, {"keep_tokens": 0.6}),
    "built-in dft on kept tokens": (GOOD, {"objective": "dft", "keep_tokens": 0.6}),
    "entropy": (UNPAIRED, {"objective": with_entropy}),
    "own with a reference": (UNPAIRED, {"objective": near_the_reference}),
}


def worse(model):
    """A reference that is no copy of the model, and gives the tokens less, so that KTO's baseline is above 0."""
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in other.parameters():
            parameter.mul_(1.25).add_(torch.randn(parameter.shape, generator=generator), alpha=0.02)
    return other


def logprobs(model, tokenizer, prompt, completion):
    """Those of the completion's tokens, from the model's own forward pass."""
    (example,) = sy.encode([{"prompt": prompt, "completion": completion}], tokenizer, model=model)
    table = dense_logprobs(model, example)
    return torch.stack([table[i, token] for i, (token, weight) in enumerate(predicted(example)) if weight])


def distributions(model, tokenizer, prompt, completion):
    """The completion's tokens, and the log-probabilities of the whole vocabulary at each."""
    (example,) = sy.encode([{"prompt": prompt, "completion": completion}], tokenizer, model=model)
    tokens, weights = map(torch.tensor, zip(*predicted(example), strict=True))
    return tokens[weights != 0], dense_logprobs(model, example)[weights != 0]


def dense_kl(model, other, tokenizer, prompt, completion, entries=None):
    """At each token. With `entries`, all but that many of the other's likeliest tokens and the text's are one."""
    tokens, ours = distributions(model, tokenizer, prompt, completion)
    theirs = distributions(other, tokenizer, prompt, completion)[1].detach()
    terms = theirs.exp() * (theirs - ours)
    if entries is None:
        return terms.sum(1)
    is_kept = theirs >= theirs.topk(entries).values[:, -1:]
    is_kept[range(len(tokens)), tokens] = True
    our_rest, their_rest = ((values.exp() * ~is_kept).sum(1) for values in (ours, theirs))
    return (terms * is_kept).sum(1) + their_rest * (their_rest / our_rest).log()


def formula(case, model, reference, tokenizer):
    rows, settings = CASES[case]

    def divergence(prompt, completion, entries=None):
        return dense_kl(model, reference, tokenizer, prompt, completion, entries)

    def scores(prompt, completion):
        own = logprobs(model, tokenizer, prompt, completion)
        return own, own - logprobs(reference, tokenizer, prompt, completion).detach()

    def mean(terms):
        """Of `(weight, values)`, over tokens."""
        return sum(weight * values.sum() for weight, values in terms) / sum(w * len(values) for w, values in terms)

    if case == "choices":
        terms, right = [], []
        for row in rows:
            marks = (
                row["choices"] if "answer" not in row else {c: i == row["answer"] for i, c in enumerate(row["choices"])}
            )
            start = int(model.config.is_encoder_decoder)  # a choice has neither BOS nor EOS
            each = {choice: logprobs(model, tokenizer, row["query"], f" {choice}")[start:-1] for choice in marks}
            shares = torch.stack([values.sum() for values in each.values()]).softmax(0)
            terms.append((row.get("weight", 1), -shares[torch.tensor(list(marks.values())).bool()].sum().log()[None]))
            right += [(row.get("weight", 1), -each[choice]) for choice in marks if marks[choice]]
        return mean(terms) + settings["sft_weight"] * mean(right)
    if case == "dpo":
        pairs = [
            (row.get("weight", 1), *(scores(row["prompt"], row[side]) for side in ("chosen", "rejected")))
            for row in rows
        ]
        margins = torch.stack([weight * (good[1].sum() - bad[1].sum()) for weight, good, bad in pairs])
        sft = mean([(weight, -good[0]) for weight, good, _ in pairs])
        sides = ("chosen", "rejected")
        kl = mean([(row.get("weight", 1), divergence(row["prompt"], row[side])) for row in rows for side in sides])
        return -F.logsigmoid(settings["beta"] * margins).mean() + settings["sft_weight"] * sft + settings["anchor"] * kl

    answers = [(row["weight"], row.get("label"), *scores(row["prompt"], row["completion"])) for row in rows]
    if case.startswith("distill"):
        entries = None if case == "distill" else 5
        kl = mean([(row["weight"], divergence(row["prompt"], row["completion"], entries)) for row in rows])
        sft = mean([(weight, -own) for weight, _, own, _ in answers])
        return (1 + settings.get("anchor", 0)) * kl + settings.get("sft_weight", 0) * sft
    if "keep_tokens" in settings:
        weights = torch.cat([torch.full_like(own, weight) for weight, _, own, _ in answers])
        own, ratios = (torch.cat([answer[index] for answer in answers]) for index in (2, 3))
        kept = ratios.argsort()[: round(0.6 * len(ratios))]
        losses = -own * own.detach().exp() if "dft" in case else -own
        return weights[kept] @ losses[kept] / weights[kept].sum()
    if case == "entropy":
        tables = [(row["weight"], distributions(model, tokenizer, row["prompt"], row["completion"])[1]) for row in rows]
        entropy = mean([(weight, -(table.exp() * table).sum(1)) for weight, table in tables])
        return mean([(w, -own if good else own) for w, good, own, _ in answers]) - 0.3 * entropy
    if case == "kto":
        ordered = sorted(rows, key=lambda row: tokenizer(row["prompt"]).input_ids)
        others = [ordered[(ordered.index(row) + len(rows) // 2) % len(rows)] for row in rows]
        mismatched = [
            row["weight"] * scores(other["prompt"], row["completion"])[1].sum()
            for row, other in zip(rows, others, strict=True)
        ]
        baseline = torch.stack(mismatched).mean().detach()
        assert baseline > 0.05
        terms = []
        for weight, good, _, ratios in answers:
            value = torch.sigmoid(settings["beta"] * (weight * ratios.sum() - baseline))
            terms.append(1 - value if good else settings["negative_strength"] * value)
        sft = mean([(weight, -own) for weight, good, own, _ in answers if good])
        return torch.stack(terms).mean() + settings["sft_weight"] * sft

    if case == "dft":
        return mean([(w, (-1 if good else 1) * own.detach().exp() * own) for w, good, own, _ in answers])
    if case == "anchor":
        start = int(model.config.is_encoder_decoder)  # unlikelihood skips a bad answer's EOS, and a decoder's BOS
        terms, divergences = [], []
        for row, (weight, good, own, _) in zip(rows, answers, strict=True):
            kept = slice(None) if good else slice(start, -1)
            terms.append((weight, -own if good else -(-own[kept].mean().exp()).log1p().expand(len(own[kept]))))
            divergences.append((weight, divergence(row["prompt"], row["completion"])[kept]))
        return mean(terms) + settings["anchor"] * mean(divergences)
    return mean([(weight, ratios.cosh()) for weight, _, _, ratios in answers])


@contextmanager
def first_gradients(model):
    """Yields a dict that gets the gradients of the first optimizer step."""
    found, step = {}, torch.optim.AdamW.step

    def spy(optimizer, *args, **kwargs):
        if not found:
            for name, parameter in model.named_parameters():
                if (gradient := parameter.grad) is not None:
                    found[name] = gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient.clone()
        return step(optimizer, *args, **kwargs)

    with patch.object(torch.optim.AdamW, "step", spy):
        yield found


def model_for(family):
    """With a reference for it. `lora` is a Llama with an adapter that has already learnt something."""
    model, tokenizer = made(family.replace("lora", "llama"))
    if family == "lora":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    return model.eval(), worse(model.eval()), tokenizer


def expected_step(case, family):
    model, reference, tokenizer = model_for(family)
    loss = formula(case, model.double(), reference.double(), tokenizer)
    return loss.item(), gradients(model, loss)


def arguments_for(case, reference, tokenizer):
    """The rows and the settings of a case, with `reference` as its teacher or reference model."""
    rows, settings = CASES[case]
    if case == "distill from stored scores":
        return sy.score(reference, tokenizer, rows, top_logprobs=5), settings
    if case.startswith("distill"):
        settings = settings | {"teacher": reference}
    if case not in ("choices", "dft", "entropy", "distill"):
        settings = settings | {"reference_model": reference}
    return rows, settings


def first_step(case, family, trainer_folder=None, **changes):
    """The loss and the gradients of one step on all rows, by `sy.train` or, given a folder, by `WeightedTrainer`."""
    model, reference, tokenizer = model_for(family)
    rows, settings = arguments_for(case, reference, tokenizer)
    settings = settings | changes
    with first_gradients(model) as found:
        if trainer_folder is None:
            return sy.train(model, tokenizer, rows, max_grad_norm=0, **settings, **QUIET).history[0]["loss"], found
        args = arguments(trainer_folder, gradient_accumulation_steps=3, max_grad_norm=0)
        trainer = WeightedTrainer(model, args, train_dataset=rows, processing_class=tokenizer, **settings)
        return trainer.train().training_loss, found


def first_steps(folder, cases):
    """Some cases in every way that several ranks can take it."""
    ways = {"ddp": {}, "trainer": {"trainer_folder": folder}, "fsdp": {"parallel": "fsdp"}}
    return {(case, way): first_step(case, "llama", **options) for way, options in ways.items() for case in cases}
