"""Chooses the metric that picks the best model, and its direction. The training loop and the Trainers share this.

A metric is named `NAME/METRIC`, perhaps with a group after that.
"""

import re
from collections.abc import Collection

_LOWER_IS_BETTER_PARTS = re.compile("loss|perplexity|bits|error")
_LOWER_IS_BETTER_WORDS = {
    *("wer", "cer", "ter", "mer", "err", "mae", "mse", "rmse", "mape", "nll", "ppl", "bpb", "ece", "brier"),
    *("kl", "entropy", "distance", "divergence", "cost", "latency"),
}
_RATES_OF_FAULTS = ("avoid_rate", "repeat_rate")
_BUILT_IN_METRICS = {
    *("reward", "pass", *_RATES_OF_FAULTS),
    *("loss", "positive_loss", "negative_loss", "perplexity", "bits_per_byte", "token_accuracy"),
    *("acc", "acc_norm", "macro_f1", "rouge1", "rouge2", "rougeL", "rougeLsum", "bleu", "chrf", "exact_match"),
    *("tool_name_acc", "tool_call_acc", "ece", "brier", "nll", "kl", "teacher_kl"),
    *("preference_acc", "preference_margin", "reward_acc", "reward_margin"),
}
# The first of these that a set reports picks the best model.
_DEFAULT_METRICS = (
    "/teacher_kl",
    "/positive_loss",
    "/acc",
    "/tool_call_acc",
    "/rougeL",
    "/exact_match",
    "/chrf",
    "/bleu",
)
# By the objective's unit. Such objectives may raise the loss on positive tokens, so another metric comes first.
_FIRST_METRIC = {"answer": ("/reward_acc",), "question": ("/acc",)}


def lower_is_better(metric: str, best_is: str = "auto") -> bool:
    """Decides by the setting `best_is`, or if that is `auto`, by the metric's name."""
    if best_is != "auto":
        return best_is == "lowest"
    name = metric.split("/")[1].lower()
    if name in _RATES_OF_FAULTS:
        return True
    words = re.findall("[a-z]+", name)
    return bool(_LOWER_IS_BETTER_PARTS.search(name) or _LOWER_IS_BETTER_WORDS.intersection(words))


def is_built_in(metric: str) -> bool:
    """Whether a metric is one of Steelyard's. The direction of any other is a guess."""
    return metric.split("/")[1].partition("@")[0] in _BUILT_IN_METRICS


def default_metric(known: Collection[str], unit: str | None = None) -> str | None:
    """Chooses the metric that picks the best model. `unit` is that of the objective."""
    suffixes = (*_FIRST_METRIC.get(unit or "", ()), *_DEFAULT_METRICS)
    # In a graded set, the reward ignores the text to avoid. pass@1 covers both, so it is used if there is such text.
    if any(name.endswith("/pass@1") for name in known):
        avoids = any(name.endswith(_RATES_OF_FAULTS) for name in known)
        suffixes = ("/pass@1",) if avoids else ("/reward",)
    for suffix in suffixes:
        for name in known:
            if name.endswith(suffix):
                return name
    return None


def describe_best(metric: str, *, is_lowest: bool) -> str:
    extreme = "lowest" if is_lowest else "highest"
    return f"The best model is the one with the {extreme} {metric}."
