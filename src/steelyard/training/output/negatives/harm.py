"""Judges whether the negative rows have made the positive rows less likely, and writes the warning."""

import numpy as np

from steelyard.errors import counted
from steelyard.example import Floats, Ints
from steelyard.losses.selection import objective_class
from steelyard.settings.training import TrainSettings
from steelyard.training.output.negatives.sample import Sample
from steelyard.training.output.negatives.texts import Texts

# An example's summed loss has clearly risen if the rise is more than this many nats, plus this share of the old loss.
# The sum is used instead of the mean, so that a damaged ending is noticed in a long text too.
_CLEAR_RISE = 0.15
_CLEAR_SHARE = 0.1
# A learning rate that is too high harms all tokens. It is not the cause if penalised tokens lost this many times more.
_FAR_MORE = 5
# That comparison means little if the penalised tokens have this share of the weight or more.
_MAX_PENALISED_SHARE = 0.9
_MAJORITY = 0.5
_NAMED_TOKENS = 3
_MINOR_RATIO = 10  # a token is not named if it lost this many times less than the worst one


def harm_warning(
    sample: Sample, before: Floats, after: Floats, settings: TrainSettings, texts: Texts, *, has_diverged: bool
) -> str | None:
    """Returns the warning, or None if there is no harm.

    `before` and `after` are the log-probabilities of the sample's positive tokens, `[tokens]`.
    """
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
    # This compares the odds of the two shares. They are cross-multiplied, so that nothing is divided by zero.
    lost_far_more = share_of_loss * (1 - share_of_weight) > _FAR_MORE * (1 - share_of_loss) * share_of_weight
    is_singled_out = share_of_weight < _MAX_PENALISED_SHARE and lost_far_more
    if has_diverged and not is_singled_out:
        return None

    message = (
        "The positive rows lost probability although the run trains on them, which points to the negative ones. In "
        f"{counted(len(arrays), 'sampled example')}, the mean probability of a positive token fell from "
        f"{np.exp(-old_loss):.3g} to {np.exp(-new_loss):.3g}."
    )
    worst = _worst_tokens(tokens, np.where(is_penalised, weights * (before - after), 0))
    if share_of_loss > _MAJORITY and worst:
        named = ", ".join(
            f"{texts.token(token)!r} ({_mean(before[tokens == token])} to {_mean(after[tokens == token])})"
            for token in worst
        )
        message += f" Tokens that are also penalised account for {share_of_loss:.0%} of that, above all {named}."
    return f"{message} {_remedy(settings, may_be_lr=not is_singled_out)}"


def _worst_tokens(tokens: Ints, lost: Floats) -> list[int]:
    """Lists the few tokens that lost most over all their positions. Both arguments are `[tokens]`."""
    by_token = np.bincount(tokens, lost)
    worst = np.argsort(-by_token, kind="stable")[:_NAMED_TOKENS]
    return worst[by_token[worst] > max(by_token.max() / _MINOR_RATIO, 0)].tolist()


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
