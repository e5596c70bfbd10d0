"""Writes a fine-tuned model or a merged adapter for other tools, and checks what it wrote."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steelyard import compat
from steelyard.devices import CPU, HALF_DTYPES
from steelyard.errors import SteelyardError
from steelyard.fileio import atomic_folder, flush, writing
from steelyard.logging import warning_on_failure
from steelyard.model import introspect
from steelyard.model.forward.encoder import start_token
from steelyard.model.loading.adapters import adapter_base, base_quantisation
from steelyard.model.loading.lora import has_adapter, merge_adapter
from steelyard.model.loading.quantisation import quantize_of
from steelyard.model.loading.saving import save
from steelyard.model.loading.weights import auto_class, load_config_and_tokenizer, load_weights, resolve_model_path
from steelyard.settings.model import ModelSettings

Loader = Callable[[ModelSettings, torch.device], Any]

_TEXT = "The ferry leaves at 7:45, and the crossing takes about an hour. When does it arrive?"
_MAX_TOKENS = 32
_TOLERANCE = 1e-3  # for the mean difference between two fp32 computations of the log-probabilities, in nats


class Exported(NamedTuple):
    """By how many nats each change to the model has moved a log-probability, on average."""

    rounding: float
    quantize: str | None  # how the adapter's base was quantised in training
    change_of_base: float | None  # from the quantised base to the unquantised one; None if it was not measured


def export(
    name: str,
    out: Path,
    dtype_name: str,
    *,
    trust_remote_code: bool,
    load: Loader | None = None,
    tokenizer: Any = None,
    quantize: str | None = None,
    finish: Callable[[Any, Any, Path], None] | None = None,
) -> Exported:
    """Writes the model to `out`, which appears only if plain transformers loads it with the same log-probabilities.

    Args:
        name: The model or the adapter. It supplies `load`, `tokenizer` and `quantize` where they are not given.
        load: Returns the model, on the device and quantised as the settings say.
        quantize: How an adapter's base was quantised in training.
        finish: Gets the model, the tokenizer and the folder, to add files to it.
    """
    _check_unused(out)
    settings = ModelSettings(precision="fp32", trust_remote_code=trust_remote_code)
    if tokenizer is None:
        _, tokenizer = load_config_and_tokenizer(name, settings)
    if load is None:
        load = partial(_load, name)
        if not quantize:
            quantize = _quantize_in_training(name)
    tokens = torch.tensor([tokenizer.encode(_TEXT)[:_MAX_TOKENS]])
    quantised = None
    if quantize:
        with warning_on_failure(f"run the adapter on {quantize} weights"):
            quantised_settings = settings.model_copy(update={"quantize": quantize})
            quantised = _logprobs(load(quantised_settings, CPU).eval(), tokens)

    model = load(settings, CPU).float().eval()  # unpacking a checkpoint may ignore the dtype
    trained = _logprobs(model, tokens)
    if has_adapter(model):
        model = merge_adapter(model)
        _check(_logprobs(model, tokens), trained, "Merging changes this adapter's results. Keep it beside its base.")

    rounded = _cast_and_score(model, dtype_name, tokens)

    with _new_folder(out) as folder:
        save(model, tokenizer, folder)
        if finish:
            finish(model, tokenizer, folder)
        model_class = auto_class(model.config)
        del model  # so that only one copy is held at a time
        _check_reloaded(model_class, folder, tokens, rounded, trust_remote_code=trust_remote_code)
    change_of_base = None if quantised is None else _mean_difference(trained, quantised)
    return Exported(_mean_difference(rounded, trained), quantize, change_of_base)


def _quantize_in_training(name: str) -> str | None:
    """Returns how an adapter's base was quantised in training; None if it was not, or if `name` is not an adapter."""
    path = resolve_model_path(name)
    if not adapter_base(path):
        return None
    return quantize_of(base_quantisation(path, by_run=True))


def _cast_and_score(model: Any, dtype_name: str, tokens: Tensor) -> Tensor:
    """Casts an fp32 model in place. Returns the log-probabilities that its rounded weights give, computed in fp32."""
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
    for key in model.config.sub_configs:  # transformers updates only the outer config
        sub_config = getattr(model.config, key, None)
        if sub_config is not None:
            sub_config.dtype = dtype
    return rounded


def _check_reloaded(
    model_class: Any, folder: Path, tokens: Tensor, expected: Tensor, *, trust_remote_code: bool
) -> None:
    """Checks the saved model. It is freed on return, since Windows cannot rename a folder whose files are mapped."""
    reloaded, report = model_class.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=trust_remote_code, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise SteelyardError(f"transformers does not find {missing[0]} in the saved model, so nothing was exported.")
    problem = "The saved model gives different results in transformers, so nothing was exported. Use the run's model."
    _check(_logprobs(reloaded, tokens), expected, problem)


def _load(name: str, settings: ModelSettings, device: torch.device) -> Any:
    return load_weights(name, settings, device=device)


def _check_unused(out: Path) -> None:
    if os.path.lexists(out) and (out.is_symlink() or not out.is_dir() or any(out.iterdir())):
        raise SteelyardError(f"out: {out} exists. Name a new folder.")


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """Yields a folder to fill, which appears as `out` once it is complete. Nothing that exists is replaced."""
    with writing(out.parent):
        out.parent.mkdir(parents=True, exist_ok=True)
        # `atomic_folder` deletes whatever has its temporary names. Next to `out`, that could be a file of the user's.
        scratch = Path(tempfile.mkdtemp(prefix=f"{out.name}.being-written-", dir=out.parent))
        try:
            with atomic_folder(scratch / "model") as folder:
                yield folder
            _check_unused(out)
            if out.exists():
                out.rmdir()
            (scratch / "model").rename(out)
            flush(out.parent)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@torch.no_grad()
def _logprobs(model: Any, tokens: Tensor) -> Tensor:
    """Returns `[length, vocabulary]` from the model's plain forward pass."""
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    if introspect.has_encoder(model):
        inputs["decoder_input_ids"] = torch.nn.functional.pad(tokens, (1, 0), value=start_token(model))
    return model(**inputs, use_cache=False).logits[0].float().log_softmax(dim=-1)


def _mean_difference(actual: Tensor, expected: Tensor) -> float:
    """Returns the mean absolute difference. Tokens are weighted by probability, since unlikely ones do not matter."""
    return float((expected.exp() * (actual - expected).abs()).nan_to_num(0.0).sum(dim=-1).mean())


def _check(actual: Tensor, expected: Tensor, problem: str) -> None:
    if actual.shape != expected.shape or actual.isnan().any() or _mean_difference(actual, expected) > _TOLERANCE:
        raise SteelyardError(problem)
