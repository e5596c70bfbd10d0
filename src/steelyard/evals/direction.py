"""Says which metric picks the best model and which way it improves, in the loop and in a Trainer alike.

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
# In order.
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
# These objectives may well raise the loss on positive tokens.
_FIRST_METRIC = {"answer": ("/reward_acc",), "question": ("/acc",)}


def lower_is_better(metric: str, best_is: str = "auto") -> bool:
    """Goes by the setting `best_is`, or else by the metric's name."""
    if best_is != "auto":
        return best_is == "lowest"
    name = metric.split("/")[1].lower()
    if name in _RATES_OF_FAULTS:
        return True
    return bool(_LOWER_IS_BETTER_PARTS.search(name) or _LOWER_IS_BETTER_WORDS & set(re.findall("[a-z]+", name)))


def is_built_in(metric: str) -> bool:
    """Whether a metric is one of Steelyard's. The direction of any other is a guess."""
    return metric.split("/")[1].partition("@")[0] in _BUILT_IN_METRICS


def default_metric(known: Collection[str], unit: str | None = None) -> str | None:
    """Chooses the metric that picks the best model. `unit` is that of the objective."""
    suffixes = (*_FIRST_METRIC.get(unit or "", ()), *_DEFAULT_METRICS)
    # A reward says nothing of what is to be avoided, and passing takes both.
    if any(name.endswith("/pass@1") for name in known):
        avoids = any(name.endswith(_RATES_OF_FAULTS) for name in known)
        suffixes = ("/pass@1",) if avoids else ("/reward",)
    return next((name for suffix in suffixes for name in known if name.endswith(suffix)), None)


def describe_best(metric: str, *, is_lowest: bool) -> str:
    return f"The best model is the one with the {'lowest' if is_lowest else 'highest'} {metric}."
