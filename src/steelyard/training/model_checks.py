"""Describes what a run trains, and warns of special tokens that it cannot teach."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steelyard.data.store.columns import flat
from steelyard.data.store.table import Examples, batches_of
from steelyard.logging import warn
from steelyard.model import introspect
from steelyard.model.loading.lora import has_adapter, lora_settings, trainable_tokens
from steelyard.model.loading.lora_targets import adapted_targets

# Pretraining pushes all unused rows of the LM head the same way, so they end up far closer together than used rows.
_SAME_ROW_DISTANCE = 0.1
_MAX_COMPARED_ROWS = 256


def describe_trained(model: Any) -> str:
    """Names what is trained, with the number of parameters."""
    transformer = introspect.transformer_of(model)
    parameters = introspect.text_parameters(model).values()
    trained = sum(p.numel() for p in parameters if p.requires_grad)
    total = transformer.num_parameters()
    what = "all weights" if all(p.requires_grad for p in parameters) else "the weights that are not frozen"
    if introspect.towers_of(model):
        what += " of the language model"
    if rank := lora_settings(model).get("lora"):
        targets = adapted_targets(model)
        experts = introspect.fused_experts_of(model)
        layers = sorted({path.removesuffix(".weight").rpartition(".")[2] for path in targets if path not in experts})
        parts = [*layers, "the routed experts"] if experts.keys() & targets else layers
        kind = "DoRA" if lora_settings(model)["dora"] else "LoRA"
        what = f"a {kind} adapter of rank {rank} on {', '.join(parts)}"
    elif has_adapter(model):
        what = "an adapter"
    count = f"{total:,}" if trained == total else f"{trained:,} of {total:,}"
    return f"{what}: {count} parameters"


def warn_of_untrained_tokens(model: Any, tokenizer: Any, sets: Iterable[Examples]) -> None:
    """Warns if the answers have special tokens that a frozen LM head cannot tell apart, as in many base models."""
    head = introspect.lm_head_of(model)
    head = getattr(head, "original_module", None) or head  # under PEFT's wrapper for trainable tokens
    if not has_adapter(model) or type(head) is not nn.Linear or head.weight.requires_grad:
        return
    special = [token for token in tokenizer.added_tokens_decoder if token < head.out_features]
    taught = sorted(_positive_among(sets, special) - set(trainable_tokens(model)))
    unused = range(len(tokenizer), head.out_features)
    others = [*special[:_MAX_COMPARED_ROWS], *unused[:_MAX_COMPARED_ROWS]]
    untrained = [token for token in taught if _is_untrained(head.weight, token, others)]
    if untrained:
        texts = ",".join(tokenizer.convert_ids_to_tokens(untrained))
        warn(
            f"The answers contain {texts}, which this model was never trained to write. An adapter alone cannot learn "
            f"such a token. To train its embeddings too, set add_tokens to {texts!r}."
        )


def _positive_among(sets: Iterable[Examples], tokens: list[int]) -> set[int]:
    """Returns those of `tokens` that have a positive weight somewhere."""
    found: set[int] = set()
    for examples in sets:
        for batch in batches_of(examples):
            all_tokens, _ = flat(batch["tokens"])
            weights, _ = flat(batch["weights"])
            positive = all_tokens[weights > 0]
            found.update(np.unique(positive[np.isin(positive, tokens)]).tolist())
    return found


@torch.no_grad()
def _is_untrained(weight: Tensor, token: int, others: list[int]) -> bool:
    row = weight[token].float()
    rest = weight[[other for other in others if other != token]].float()
    return bool(((rest - row).norm(dim=1) <= _SAME_ROW_DISTANCE * row.norm()).any())
