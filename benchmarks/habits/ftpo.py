"""Final-token preference optimisation (FTPO; Paech et al. 2025, arXiv 2510.15061), plainly and with dense logits.

At the first token of each avoided span, it raises the logits of other likely tokens above that token's. Two squared
errors hold all logits near those of the model as it began. The constants are the defaults of the authors' trainer.
"""

import math
import random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import steelyard as sy

MARGIN = 2.0
TARGET_PENALTY = 0.05
TARGET_SLACK = 0.5
OTHERS_PENALTY = 0.4
MIN_P = 0.01
MAX_CHOSEN = 20


def train_ftpo(model: Any, tokenizer: Any, rows: list[dict[str, Any]], *, steps: int, lr: float, seed: int) -> None:
    """Makes one pass over the marked rows, in `steps` steps."""
    contexts, rejected = _first_avoided_tokens(model, tokenizer, rows)
    model.eval()
    with torch.no_grad():
        reference_logits = _last_logits(model, contexts)
    chosen = _alternatives(contexts, rejected, reference_logits)

    order = [index for index in range(len(contexts)) if chosen[index]]
    random.Random(seed).shuffle(order)
    size = math.ceil(len(order) / steps)
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    for start in range(0, len(order), size):
        batch = order[start : start + size]
        all_logits = _last_logits(model, [contexts[index] for index in batch])
        losses = [
            _loss(logits, reference_logits[index], chosen[index], rejected[index])
            for index, logits in zip(batch, all_logits, strict=True)
        ]
        torch.stack(losses).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def _first_avoided_tokens(model: Any, tokenizer: Any, rows: list[dict[str, Any]]) -> tuple[list[list[int]], list[int]]:
    """Returns, for the rows that have spans, the tokens before the first avoided token, and that token."""
    contexts = []
    rejected = []
    for row in rows:
        if row["spans"]:
            (example,) = sy.encode([row], tokenizer, model=model)
            first = next(index for index, weight in enumerate(example.weights) if weight < 0)
            contexts.append(example.tokens[:first])
            rejected.append(example.tokens[first])
    return contexts, rejected


def _alternatives(contexts: list[list[int]], rejected: list[int], reference_logits: Tensor) -> list[list[int]]:
    """Returns the likely tokens after each context, without those that begin an avoided span."""
    banned = {(*context, token) for context, token in zip(contexts, rejected, strict=True)}
    # A context that several samples share counts as the start of a reply. Its rejected tokens are banned everywhere.
    banned_at_start = {token for context, token in zip(contexts, rejected, strict=True) if contexts.count(context) > 1}
    chosen = []
    for context, logits in zip(contexts, reference_logits, strict=True):
        best = logits.softmax(dim=0).topk(MAX_CHOSEN)
        likely = best.indices[best.values >= MIN_P * best.values[0]].tolist()
        chosen.append([token for token in likely if (*context, token) not in banned and token not in banned_at_start])
    return chosen


def _loss(logits: Tensor, reference_logits: Tensor, chosen: list[int], rejected: int) -> Tensor:
    shortfall = MARGIN - (logits[chosen] - logits[rejected])
    preference = ((shortfall / MARGIN).clamp(0, 1) * F.softplus(shortfall)).mean()
    is_target = torch.zeros_like(logits, dtype=torch.bool)
    is_target[[*chosen, rejected]] = True
    change = logits - reference_logits
    target_error = (change[is_target].abs() - TARGET_SLACK).clamp_min(0).square().mean()
    others_error = change[~is_target].square().mean()
    return preference + TARGET_PENALTY * target_error + OTHERS_PENALTY * others_error


def _last_logits(model: Any, contexts: list[list[int]]) -> Tensor:
    """Returns `[contexts, vocabulary]`. Equal contexts are computed once, and padding on the right needs no mask."""
    distinct = list(dict.fromkeys(map(tuple, contexts)))
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(context) for context in distinct], batch_first=True)
    hidden = model.base_model(tokens, use_cache=False).last_hidden_state
    last_positions = [len(context) - 1 for context in distinct]
    logits = model.lm_head(hidden[range(len(distinct)), last_positions])
    return logits[[distinct.index(tuple(context)) for context in contexts]]
