"""Judges whether the negative rows have cost the positive ones probability, and words the warning."""

import numpy as np

from steelyard.errors import counted
from steelyard.example import Floats, Ints
from steelyard.losses.selection import objective_class
from steelyard.settings.training import TrainSettings
from steelyard.training.output.negatives.sample import Sample
from steelyard.training.output.negatives.texts import Texts

# An example's summed loss has clearly risen if it has by this many nats, plus this share of what it was. The sum is
# judged, and not the mean, so that a damaged ending counts in a long text too.
_CLEAR_RISE = 0.15
_CLEAR_SHARE = 0.1
# Too high a learning rate harms all tokens. It is not the cause if the penalised ones lost this many times as much.
_FAR_MORE = 5
_NAMED_TOKENS = 3


def harm_warning(
    sample: Sample, before: Floats, after: Floats, settings: TrainSettings, texts: Texts, *, has_diverged: bool
) -> str | None:
    """`before` and `after` are the log-probabilities of the sample's positive tokens, `[tokens]`."""
    trains_negatives = settings.negative_strength or "negative_strength" not in objective_class(settings).used_settings
    if not sample.positives or not trains_negatives or not np.isfinite([before, after]).all():
        return None
    arrays = [example.arrays() for example in sample.positives]
    tokens = np.concatenate([example.tokens[example.weights > 0] for example in arrays])
    weights = np.concatenate([example.weights[example.weights > 0] for example in arrays])
    weights /= weights.sum()
    old_loss = -float(weights @ before)
    new_loss = -float(weights @ after)
    tokens_per_example = len(tokens) / len(arrays)
    if new_loss - old_loss <= _CLEAR_RISE / tokens_per_example + _CLEAR_SHARE * old_loss:
        return None

    lost = weights * (before - after).clip(min=0)
    is_penalised = np.isin(tokens, sample.negative_tokens)
    share_of_loss = lost[is_penalised].sum() / lost.sum()
    share_of_weight = weights[is_penalised].sum()
    # The odds of the loss against those of the weight, multiplied out. They say little if few tokens are left over.
    is_singled_out = share_of_weight < 0.9 and (
        share_of_loss * (1 - share_of_weight) > _FAR_MORE * (1 - share_of_loss) * share_of_weight
    )
    if has_diverged and not is_singled_out:
        return None

    message = (
        "The positive rows lost probability although the run trains on them, which points to the negative ones. In "
        f"{counted(len(arrays), 'sampled example')}, the mean probability of a positive token fell from "
        f"{np.exp(-old_loss):.3g} to {np.exp(-new_loss):.3g}."
    )
    worst = _worst_tokens(tokens, weights * (before - after) * is_penalised)
    if share_of_loss > 0.5 and worst:
        named = ", ".join(
            f"{texts.token(token)!r} ({_mean(before[tokens == token])} to {_mean(after[tokens == token])})"
            for token in worst
        )
        message += f" Tokens that are also penalised account for {share_of_loss:.0%} of that, above all {named}."
    return f"{message} {_remedy(settings, may_be_lr=not is_singled_out)}"


def _worst_tokens(tokens: Ints, lost: Floats) -> list[int]:
    """Lists the few tokens that lost most over all their places. Both arguments are `[tokens]`."""
    by_token = np.bincount(tokens, lost)
    worst = np.argsort(-by_token, kind="stable")[:_NAMED_TOKENS]
    return worst[by_token[worst] > max(by_token.max() / 10, 0)].tolist()


def _mean(logprobs: Floats) -> str:
    """Formats the geometric mean of some probabilities."""
    return f"{np.exp(logprobs.mean()):.3g}"


def _remedy(settings: TrainSettings, *, may_be_lr: bool) -> str:
    used_settings = objective_class(settings).used_settings
    if "sft_weight" in used_settings:
        return "Raise sft_weight, or lower lr." if settings.sft_weight else "Set sft_weight to 1."
    if "negative_strength" not in used_settings:
        return "Give a negative weight to the bad words alone, or lower lr."
    lowered = "negative_strength or lr" if may_be_lr else "negative_strength"
    remedy = f"a negative weight to the bad words alone, or lower {lowered}."
    if settings.objective == "weighted" and settings.negatives == "tokens":
        return f"If whole rows are bad, set negatives to auto. Otherwise give {remedy}"
    return f"Give {remedy}"
