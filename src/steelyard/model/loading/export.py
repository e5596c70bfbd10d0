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
_TOLERANCE = 1e-3  # of the mean difference between two fp32 computations of the log-probabilities, in nats


class Exported(NamedTuple):
    """By how many nats each change to the model has moved a log-probability, on average."""

    rounding: float
    quantize: str | None  # how the adapter's base was quantised in training
    change_of_base: float | None  # from that to the unquantised base; None if it was not measured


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
        name: The model or the adapter. It supplies whichever of the next three is not given.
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
        if not quantize and adapter_base(path := resolve_model_path(name)):
            quantize = quantize_of(base_quantisation(path, by_run=True))
    tokens = torch.tensor([tokenizer.encode(_TEXT)[:32]])
    quantised = None
    if quantize:
        with warning_on_failure(f"run the adapter on {quantize} weights"):
            quantised = _logprobs(load(settings.model_copy(update={"quantize": quantize}), CPU).eval(), tokens)

    model = load(settings, CPU).float().eval()  # unpacking a checkpoint may ignore the dtype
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

    with _new_folder(out) as folder:
        save(model, tokenizer, folder)
        if finish:
            finish(model, tokenizer, folder)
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
    change_of_base = None if quantised is None else _mean_difference(trained, quantised)
    return Exported(_mean_difference(rounded, trained), quantize, change_of_base)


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
        # `atomic_folder` clears the names that it uses, which beside `out` may be the user's.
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
    """Weights each token by its probability, since those that would never be written do not matter."""
    return float((expected.exp() * (actual - expected).abs()).nan_to_num(0.0).sum(dim=-1).mean())


def _check(actual: Tensor, expected: Tensor, problem: str) -> None:
    if actual.shape != expected.shape or actual.isnan().any() or _mean_difference(actual, expected) > _TOLERANCE:
        raise SteelyardError(problem)
