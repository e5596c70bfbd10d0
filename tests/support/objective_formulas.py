"""Rows for each objective, the objectives' formulas on a model's own logits, and the gradient that a step takes."""

import copy
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from hf_ranks import arguments, model_and_tokenizer
from tiny import dense_logprobs, dense_weighted_logprobs, gradients, predicted

import steelyard as sy
from steelyard.hf import WeightedTrainer

QUIET = {"progress": False, "precision": "fp32"}
PAIRS = [
    {"prompt": "the cat is", "chosen": " good", "rejected": " one two"},
    {"prompt": "one two", "chosen": " three is good", "rejected": " three is football"},
    {"prompt": "football", "chosen": " is good the cat", "rejected": " is good"},  # only its EOS is wrong
    {"prompt": "the cat is", "chosen": " one two", "rejected": " three", "weight": 2},  # chooses what row 0 rejects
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
    probabilities = targets.logprobs.detach().exp()
    return -targets.weights * probabilities * targets.logprobs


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


def perturbed_copy(model):
    """Returns a reference model that finds the tokens less likely than `model` does, so KTO's baseline is above 0."""
    other = copy.deepcopy(model)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in other.parameters():
            parameter.mul_(1.25).add_(torch.randn(parameter.shape, generator=generator), alpha=0.02)
    return other


def logprobs(model, tokenizer, prompt, completion):
    """The log-probabilities of the completion's tokens, from the model's own forward pass."""
    (example,) = sy.encode([{"prompt": prompt, "completion": completion}], tokenizer, model=model)
    return dense_weighted_logprobs(model, example)


def distributions(model, tokenizer, prompt, completion):
    """The completion's tokens, and the log-probabilities of the whole vocabulary at each."""
    (example,) = sy.encode([{"prompt": prompt, "completion": completion}], tokenizer, model=model)
    tokens = torch.tensor([token for token, _ in predicted(example)])
    is_weighted = torch.tensor([weight != 0 for _, weight in predicted(example)])
    return tokens[is_weighted], dense_logprobs(model, example)[is_weighted]


def dense_kl(model, other, tokenizer, prompt, completion, entries=None):
    """KL(other || model) at each token of the completion.

    With `entries`, only that many of `other`'s likeliest tokens and the completion's own token are kept apart. The rest
    of the vocabulary counts as one token.
    """
    tokens, ours = distributions(model, tokenizer, prompt, completion)
    theirs = distributions(other, tokenizer, prompt, completion)[1].detach()
    terms = theirs.exp() * (theirs - ours)
    if entries is None:
        return terms.sum(1)
    is_kept = theirs >= theirs.topk(entries).values[:, -1:]
    is_kept[range(len(tokens)), tokens] = True
    our_rest = ours.exp().where(~is_kept, 0).sum(1)
    their_rest = theirs.exp().where(~is_kept, 0).sum(1)
    return terms.where(is_kept, 0).sum(1) + their_rest * (their_rest / our_rest).log()


def token_mean(terms):
    """The weighted mean over all tokens. Each term is a row's weight and a value for each of its tokens."""
    total = sum(weight * values.sum() for weight, values in terms)
    return total / sum(weight * len(values) for weight, values in terms)


class Answer(NamedTuple):
    """A completion, with the scores of its tokens."""

    prompt: str
    completion: str
    weight: float
    is_good: bool
    logprobs: torch.Tensor
    log_ratios: torch.Tensor  # the model's log-probabilities minus the reference model's


def sft_loss(answers):
    return token_mean([(answer.weight, -answer.logprobs) for answer in answers if answer.is_good])


class Formulas:
    """The loss of each case in `CASES`, computed from the models' own logits."""

    def __init__(self, model, reference_model, tokenizer):
        self.model = model
        self.reference_model = reference_model
        self.tokenizer = tokenizer
        # An encoder-decoder's targets begin with a BOS, and a decoder's completions do not.
        self.bos_length = 1 if model.config.is_encoder_decoder else 0

    def loss(self, case):
        rows, settings = CASES[case]
        if case == "choices":
            return self.choices(rows, settings)
        if case == "dpo":
            return self.dpo(rows, settings)

        answers = [self.score(row["prompt"], row["completion"], row["weight"], row.get("label", True)) for row in rows]
        if case.startswith("distill"):
            entries = None if case == "distill" else 5
            kl = self.mean_kl(answers, entries)
            return (1 + settings.get("anchor", 0)) * kl + settings.get("sft_weight", 0) * sft_loss(answers)
        if "keep_tokens" in settings:
            return self.kept_tokens(answers, settings)
        if case == "entropy":
            return self.with_entropy(answers)
        if case == "kto":
            return self.kto(answers, settings)
        if case == "dft":
            return self.dft(answers)
        if case == "anchor":
            return self.anchored_unlikelihood(answers, settings)
        return token_mean([(answer.weight, answer.log_ratios.cosh()) for answer in answers])  # `near_the_reference`

    def score(self, prompt, completion, weight, is_good):
        ours = logprobs(self.model, self.tokenizer, prompt, completion)
        theirs = logprobs(self.reference_model, self.tokenizer, prompt, completion).detach()
        return Answer(prompt, completion, weight, is_good, ours, ours - theirs)

    def kl(self, answer, entries=None):
        return dense_kl(self.model, self.reference_model, self.tokenizer, answer.prompt, answer.completion, entries)

    def mean_kl(self, answers, entries=None):
        return token_mean([(answer.weight, self.kl(answer, entries)) for answer in answers])

    def choices(self, rows, settings):
        terms = []
        sft_terms = []
        for row in rows:
            weight = row.get("weight", 1)
            totals = []
            right_indices = []
            for index, choice in enumerate(row["choices"]):
                values = logprobs(self.model, self.tokenizer, row["query"], f" {choice}")
                values = values[self.bos_length : -1]  # A choice has neither BOS nor EOS.
                totals.append(values.sum())
                is_right = index == row["answer"] if "answer" in row else row["choices"][choice]
                if is_right:
                    right_indices.append(index)
                    sft_terms.append((weight, -values))
            right_share = torch.stack(totals).softmax(0)[right_indices].sum(0, keepdim=True)
            terms.append((weight, -right_share.log()))
        return token_mean(terms) + settings["sft_weight"] * token_mean(sft_terms)

    def dpo(self, rows, settings):
        answers = []
        margins = []
        for row in rows:
            weight = row.get("weight", 1)
            chosen = self.score(row["prompt"], row["chosen"], weight, is_good=True)
            rejected = self.score(row["prompt"], row["rejected"], weight, is_good=False)
            answers += [chosen, rejected]
            margins.append(weight * (chosen.log_ratios.sum() - rejected.log_ratios.sum()))
        preference = -F.logsigmoid(settings["beta"] * torch.stack(margins)).mean()
        return preference + settings["sft_weight"] * sft_loss(answers) + settings["anchor"] * self.mean_kl(answers)

    def kept_tokens(self, answers, settings):
        weights = torch.cat([torch.full_like(answer.logprobs, answer.weight) for answer in answers])
        values = torch.cat([answer.logprobs for answer in answers])
        log_ratios = torch.cat([answer.log_ratios for answer in answers])
        kept = log_ratios.argsort()[: round(settings["keep_tokens"] * len(log_ratios))]
        losses = -values
        if settings.get("objective") == "dft":
            losses = losses * values.detach().exp()
        return weights[kept] @ losses[kept] / weights[kept].sum()

    def with_entropy(self, answers):
        terms = []
        entropies = []
        for answer in answers:
            sign = 1 if answer.is_good else -1
            terms.append((answer.weight, -sign * answer.logprobs))
            _, table = distributions(self.model, self.tokenizer, answer.prompt, answer.completion)
            entropies.append((answer.weight, -(table.exp() * table).sum(1)))
        return token_mean(terms) - 0.3 * token_mean(entropies)

    def kto(self, answers, settings):
        # To estimate the baseline, each answer is scored after a different prompt.
        prompts = sorted((answer.prompt for answer in answers), key=lambda prompt: self.tokenizer(prompt).input_ids)
        mismatched = []
        for answer in answers:
            other_prompt = prompts[(prompts.index(answer.prompt) + len(prompts) // 2) % len(prompts)]
            moved = self.score(other_prompt, answer.completion, answer.weight, answer.is_good)
            mismatched.append(moved.weight * moved.log_ratios.sum())
        baseline = torch.stack(mismatched).mean().detach()
        assert baseline > 0.05

        terms = []
        for answer in answers:
            value = torch.sigmoid(settings["beta"] * (answer.weight * answer.log_ratios.sum() - baseline))
            if answer.is_good:
                terms.append(1 - value)
            else:
                terms.append(settings["negative_strength"] * value)
        return torch.stack(terms).mean() + settings["sft_weight"] * sft_loss(answers)

    def dft(self, answers):
        terms = []
        for answer in answers:
            sign = 1 if answer.is_good else -1
            terms.append((answer.weight, -sign * answer.logprobs.detach().exp() * answer.logprobs))
        return token_mean(terms)

    def anchored_unlikelihood(self, answers, settings):
        terms = []
        divergences = []
        for answer in answers:
            if answer.is_good:
                kept = slice(None)
                losses = -answer.logprobs
            else:
                kept = slice(self.bos_length, -1)  # Unlikelihood skips a bad answer's BOS and EOS.
                values = answer.logprobs[kept]
                probability = values.mean().exp()
                losses = -torch.log1p(-probability).expand(len(values))
            terms.append((answer.weight, losses))
            divergences.append((answer.weight, self.kl(answer)[kept]))
        return token_mean(terms) + settings["anchor"] * token_mean(divergences)


@contextmanager
def first_gradients(model):
    """Yields a dict that gets the gradients of the first optimizer step."""
    found = {}
    step = torch.optim.AdamW.step

    def spy(optimizer, *args, **kwargs):
        if not found:
            for name, parameter in model.named_parameters():
                if hasattr(parameter.grad, "full_tensor"):  # FSDP has sharded it.
                    found[name] = parameter.grad.full_tensor()
                elif parameter.grad is not None:
                    found[name] = parameter.grad.clone()
        return step(optimizer, *args, **kwargs)

    with patch.object(torch.optim.AdamW, "step", spy):
        yield found


def model_for(family):
    """Returns a model, its reference model and a tokenizer. `lora` is a Llama with an adapter that is not zero."""
    model, tokenizer = model_and_tokenizer(family.replace("lora", "llama"))
    if family == "lora":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    model.eval()
    return model, perturbed_copy(model), tokenizer


def expected_step(case, family):
    model, reference_model, tokenizer = model_for(family)
    loss = Formulas(model.double(), reference_model.double(), tokenizer).loss(case)
    return loss.item(), gradients(model, loss)


def arguments_for(case, reference_model, tokenizer):
    """The rows and the settings of a case. In distillation, `reference_model` is also the teacher."""
    rows, settings = CASES[case]
    if case == "distill from stored scores":
        return sy.score(reference_model, tokenizer, rows, top_logprobs=5), settings
    if case.startswith("distill"):
        settings = settings | {"teacher": reference_model}
    if case not in ("choices", "dft", "entropy", "distill"):
        settings = settings | {"reference_model": reference_model}
    return rows, settings


def first_step(case, family, trainer_folder=None, **changes):
    """The loss and the gradients of one step on all rows, by `sy.train` or, given a folder, by `WeightedTrainer`."""
    model, reference_model, tokenizer = model_for(family)
    rows, settings = arguments_for(case, reference_model, tokenizer)
    settings = settings | changes
    with first_gradients(model) as found:
        if trainer_folder is None:
            result = sy.train(model, tokenizer, rows, max_grad_norm=0, **settings, **QUIET)
            return result.history[0]["loss"], found
        args = arguments(trainer_folder, gradient_accumulation_steps=3, max_grad_norm=0)
        trainer = WeightedTrainer(model, args, train_dataset=rows, processing_class=tokenizer, **settings)
        return trainer.train().training_loss, found


def first_steps(folder, cases):
    """Takes the first step of each case in every way of training on several ranks."""
    ways = {"ddp": {}, "trainer": {"trainer_folder": folder}, "fsdp": {"parallel": "fsdp"}}
    steps = {}
    for way, options in ways.items():
        for case in cases:
            steps[case, way] = first_step(case, "llama", **options)
    return steps
