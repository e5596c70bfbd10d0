"""Writes a fine-tuned model or a merged adapter for other tools, and checks what it wrote."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steelyard import compat
from steelyard.devices import CPU, HALF_DTYPES
from steelyard.errors import SteelyardError
from steelyard.fileio import atomic_folder
from steelyard.model import introspect
from steelyard.model.forward.encoder import start_token
from steelyard.model.loading.lora import has_adapter, merge_adapter
from steelyard.model.loading.saving import save
from steelyard.model.loading.weights import auto_class, load_config_and_tokenizer, load_weights
from steelyard.settings.model import ModelSettings

_TEXT = "The ferry leaves at 7:45, and the crossing takes about an hour. When does it arrive?"
_TOLERANCE = 1e-3  # of the mean difference between two fp32 computations of the log-probabilities, in nats


def export(name: str, out: Path, dtype_name: str, *, trust_remote_code: bool) -> float:
    """Writes the model to `out`, which appears only if plain transformers loads it with the same log-probabilities.

    Returns by how many nats rounding to the dtype has moved a log-probability, on average.
    """
    settings = ModelSettings(precision="fp32", trust_remote_code=trust_remote_code)
    _, tokenizer = load_config_and_tokenizer(name, settings)
    model = load_weights(name, settings, device=CPU).float().eval()  # unpacking a checkpoint may ignore the dtype
    tokens = torch.tensor([tokenizer.encode(_TEXT)[:32]])
    trained = _logprobs(model, tokens)
    if has_adapter(model):
        model = merge_adapter(model)
        _check(_logprobs(model, tokens), trained, "Merging changes this adapter's results. Keep it beside its base.")

    dtype = HALF_DTYPES.get(dtype_name, torch.float32)
    in_fp32 = compat.always_in_fp32(model)
    weights = [weight for path, weight in model.named_parameters() if not any(part in path for part in in_fp32)]
    for weight in weights:
        weight.data = weight.data.to(dtype).float()
    if not all(weight.isfinite().all() for weight in weights):
        raise SteelyardError(f"dtype: some weights are not finite in {dtype_name}. Use bf16 or fp32.")
    rounded = _logprobs(model, tokens)
    for weight in weights:
        weight.data = weight.data.to(dtype)
    for config in (getattr(model.config, key, None) for key in model.config.sub_configs):
        if config is not None:  # transformers updates only the outer one
            config.dtype = dtype

    with atomic_folder(out) as folder:
        save(model, tokenizer, folder)
        model_class = auto_class(model.config)
        del model, weights  # so that only one copy is held at a time
        reloaded, report = model_class.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=trust_remote_code, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):
            raise SteelyardError(
                f"transformers does not find {missing[0]} in the saved model, so nothing was exported."
            )
        problem = "transformers loads the saved model with other results, so nothing was exported. Use the run's model."
        _check(_logprobs(reloaded, tokens), rounded, problem)
        del reloaded  # Windows cannot rename a folder whose files are mapped
    return _mean_difference(rounded, trained)


@torch.no_grad()
def _logprobs(model: Any, tokens: Tensor) -> Tensor:
    """Returns `[length, vocabulary]` from the model's plain forward pass."""
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if introspect.has_encoder(model):
        inputs["decoder_input_ids"] = torch.nn.functional.pad(tokens, (1, 0), value=start_token(model))
    return model(**inputs, use_cache=False).logits[0].float().log_softmax(dim=-1)


def _mean_difference(actual: Tensor, expected: Tensor) -> float:
    """Weights each token by its probability, since those that would never be written do not matter."""
    return float((expected.exp() * (actual - expected).abs()).nan_to_num(0.0).sum(dim=-1).mean())


def _check(actual: Tensor, expected: Tensor, problem: str) -> None:
    if actual.shape != expected.shape or actual.isnan().any() or _mean_difference(actual, expected) > _TOLERANCE:
        raise SteelyardError(problem)
