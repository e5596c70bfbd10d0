"""`train`: checks everything, then runs the loop."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from steelyard.batching.plan import Plan
from steelyard.data.encoding import examples_of
from steelyard.data.store import Examples, index_of, place_of, select, tally_of
from steelyard.errors import SteelyardError, counted
from steelyard.model import anatomy, preparation
from steelyard.model.adapters import add_lora, has_adapter
from steelyard.model.devices import input_device, resolve_precision
from steelyard.model.limits import micro_batch_tokens
from steelyard.notices import notice
from steelyard.report.progress import progress_bar
from steelyard.settings import DataSettings, TrainSettings, parse, part_of
from steelyard.training.folder import RunFolder
from steelyard.training.schedule import learning_rate
from steelyard.training.step import Stepper


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns.

    Attributes:
        model: The trained model: the one given, or the PEFT model around it if `lora` was set.
        history: The lines of `metrics.jsonl`.
        out: The run's folder, if it has one.
    """

    model: Any = field(repr=False)
    history: list[dict[str, Any]] = field(repr=False)
    out: Path | None


def train(model: Any, tokenizer: Any, data: Any, **settings: Any) -> TrainResult:
    """Fine-tunes `model` in place.

    Args:
        data: Whatever `encode` takes, or examples.
        **settings: Those of `steelyard train`, such as `out`, `epochs`, `batch_size` and `lr`.
            Without `out`, nothing is written.
    """
    config = anatomy.transformer_of(model).config
    return Run(config.name_or_path, config, tokenizer, data, parse(TrainSettings, settings)).train(model)


class Run:
    """Making one checks the folder and the data, which needs no weights and so fails early."""

    def __init__(self, name: str, config: Any, tokenizer: Any, data: Any, settings: TrainSettings) -> None:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise SteelyardError("Steelyard trains in one process. Start it without torchrun.")
        self.tokenizer, self.settings = tokenizer, settings
        self.inputs = {"model": _recorded(name), "data": _recorded(data)}
        paths = [path for path in self.inputs.values() if path]
        self.folder = (
            RunFolder(settings.out, overwrite=settings.overwrite, inputs=paths) if settings.out else None
        )
        self.examples = _trainable(
            examples_of(data, tokenizer, config, part_of(settings, DataSettings)), settings
        )
        self.plan = Plan(len(self.examples), settings.batch_size, settings.seed, settings.shuffle)
        self.total_steps = settings.max_steps or math.ceil(settings.epochs * self.plan.steps_per_epoch)

    def train(self, model: Any) -> TrainResult:
        with _own_accelerator() as accelerator, _seeded(self.settings.seed, accelerator.device):
            if self.settings.lora:
                model = add_lora(model, self.settings)
            if not any(parameter.requires_grad for parameter in model.parameters()):
                raise SteelyardError("Every parameter of the model is frozen. Unfreeze some, or set lora.")
            prepared = accelerator.prepare_model(model, device_placement=input_device(model).type == "cpu")
            settings = self._resolved(model)
            preparation.keep_fp32_masters(model, settings.precision)
            stepper = Stepper(prepared, accelerator, settings)
            with (
                preparation.activation_checkpointing(model, settings.activation_checkpointing),
                anatomy.in_mode(model, training=True),
                torch.enable_grad(),
            ):
                preparation.stop_on(model, self.tokenizer, tally_of(self.examples).stop_tokens)
                if self.folder:
                    self.folder.begin(self.inputs | settings.model_dump(mode="json", exclude={"overwrite"}))
                history = self._loop(stepper, settings)
        if self.folder and settings.save_model:
            with self.folder.whole("model") as destination:
                preparation.save(model, self.tokenizer, destination)
        return TrainResult(model, history, self.folder.path if self.folder else None)

    def _loop(self, stepper: Stepper, settings: TrainSettings) -> list[dict[str, Any]]:
        history, seen, start = [], 0, time.perf_counter()
        with progress_bar(
            self.total_steps, settings.run_name or "train", "step", shown=settings.progress
        ) as bar:
            for step in range(1, self.total_steps + 1):
                indices = self.plan.indices(step)
                examples = [self.examples[index] for index in indices]
                lr = learning_rate(step, self.total_steps, settings)
                result = stepper.step(examples, lr)
                if not result.applied and not stepper.may_skip:
                    places = "; ".join(place_of(self.examples, index) for index in indices[:16])
                    raise SteelyardError(
                        f"Step {step} has loss {result.loss} and gradient norm {result.grad_norm}, and was not "
                        f"applied. Lower lr, use bf16 or fp32, or check its rows: {places}."
                    )
                tokens = sum(len(example.tokens) for example in examples)
                elapsed, seen = time.perf_counter() - start, seen + tokens
                line = {"step": step, "loss": result.loss, "grad_norm": result.grad_norm, "lr": lr}
                line |= {"tokens": tokens, "elapsed": elapsed} | ({} if result.applied else {"skipped": True})
                history.append(line)
                if self.folder:
                    self.folder.log(line)
                bar.set_postfix_str(f"loss {result.loss:.4f}, {seen / elapsed:,.0f} tokens/s", refresh=False)
                bar.update()
        return history

    def _resolved(self, model: Any) -> TrainSettings:
        """The settings with every choice made that was left to Steelyard."""
        given = self.settings
        tokens = micro_batch_tokens(model, training=True, checkpointing=given.activation_checkpointing)
        chosen = {
            "precision": resolve_precision(given.precision, input_device(model)),
            "lr": (2e-4 if has_adapter(model) else 2e-5) if given.lr is None else given.lr,
            "micro_batch_tokens": given.micro_batch_tokens or tokens,
            "max_length": tally_of(self.examples).max_length,
            "run_name": given.run_name or (self.folder.path.resolve().name if self.folder else None),
        }
        return given.model_copy(update=chosen)


def _trainable(examples: Examples, settings: TrainSettings) -> Examples:
    """Leaves out the examples without weight, and warns of what would surprise the user."""
    index = index_of(examples)
    weighted = index["top_weight"] > 0
    if not weighted.any():
        raise SteelyardError(
            "No row has a weighted token, so there is nothing to train. Check the weights and max_length; "
            "a row's first token cannot be trained."
        )
    if not weighted.all():
        first = place_of(examples, int(weighted.argmin()))
        notice(f"Left out {counted(int((~weighted).sum()), 'row')} with no weight (the first: {first}).")
    if not index["stops"].any():
        notice("No EOS is trained, so the model will not learn to stop. Give the end of some rows a weight.")
    alone = settings.batch_size == 1 and settings.divide_by == "weight"
    if alone and np.any(index["top_weight"][weighted] != 1):
        notice(
            "With batch_size 1 a row's own weight cancels out, since weights are relative within a step. "
            "Raise batch_size, or set divide_by to tokens."
        )
    return select(examples, weighted)


def _recorded(given: Any) -> str | None:
    """A model or data as `config.yaml` names it: paths are absolute, and objects cannot be named."""
    if not isinstance(given, str | os.PathLike) or not given:
        return None
    return str(Path(given).resolve() if Path(given).exists() else given)


@contextmanager
def _own_accelerator() -> Iterator[Accelerator]:
    """Accelerate keeps its state for the whole process, where it would bind a later `Trainer`."""
    existed = bool(AcceleratorState._shared_state)
    accelerator = Accelerator()
    # Precision and accumulation are Steelyard's, whatever the environment or an earlier Trainer has set.
    accelerator.native_amp, accelerator.scaler, accelerator.gradient_accumulation_steps = False, None, 1
    try:
        yield accelerator
    finally:
        if not existed:
            AcceleratorState._reset_state(reset_partial_state=True)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(seed)
        yield
