"""`train`: checks everything, then runs the loop."""

import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from steelyard.data.chat.rendering import template_text
from steelyard.data.sets import paths_in, recorded
from steelyard.data.store import tally_of
from steelyard.errors import SteelyardError
from steelyard.evals.files import write_rows
from steelyard.evals.running import Outcome
from steelyard.example import Example
from steelyard.model import anatomy, preparation
from steelyard.model.adapters import adapted, adapter_base, add_tokens, has_adapter, lora_settings, with_room_for
from steelyard.model.devices import input_device, own_random_state, resolve_precision
from steelyard.model.limits import micro_batch_tokens
from steelyard.model.quantisation import quantisation_of
from steelyard.notices import notice
from steelyard.progress import progress_bar, show
from steelyard.report.summary import short_form
from steelyard.settings.base import parse
from steelyard.settings.groups import TrainSettings
from steelyard.training.folder import RunFolder, whole_folder
from steelyard.training.material import Material, encode_sets
from steelyard.training.schedule import learning_rate
from steelyard.training.step import Stepper, StepResult
from steelyard.training.watch import Watch


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns.

    Attributes:
        model: The trained model: the one given, or the PEFT model around it if `lora` was set.
        history: The lines of `metrics.jsonl`.
        metrics: The last of them, which holds the final evaluations.
        best_step: The step with the best `best_metric`, where one is watched.
        out: The run's folder, if it has one.
    """

    model: Any = field(repr=False)
    history: list[dict[str, Any]] = field(repr=False)
    metrics: dict[str, Any]
    best_step: int | None
    out: Path | None


def train(
    model: Any, tokenizer: Any, data: Any, *, evals: Mapping[str, Any] | None = None, **settings: Any
) -> TrainResult:
    """Fine-tunes `model` in place.

    Args:
        data: Whatever `encode` takes, or examples, or a dict of several such sets by name.
        evals: Sets to evaluate while training, as `evaluate` takes them.
        **settings: Those in docs/settings.md, such as `out`, `epochs`, `batch_size` and `lr`.
            Without `out`, nothing is written.
    """
    config = anatomy.transformer_of(model).config
    return Run(config.name_or_path, config, tokenizer, data, evals, parse(TrainSettings, settings)).train(model)


class Run:
    """Making one checks the folder and the data, which needs no weights and so fails early."""

    def __init__(self, name: str, config: Any, tokenizer: Any, data: Any, evals: Any, settings: TrainSettings) -> None:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise SteelyardError("Steelyard trains in one process. Start it without torchrun.")
        self.tokenizer, self.settings, self.folder = tokenizer, settings, None
        self.inputs = {"model": recorded(name), "data": recorded(data), "evals": recorded(evals or {})}
        if settings.out:
            self.folder = RunFolder(settings.out, overwrite=settings.overwrite, inputs=paths_in(self.inputs))
        elif settings.keep_best:
            raise SteelyardError("keep_best saves to the run's folder. Set out.")
        self.new_tokens = add_tokens(tokenizer, settings.add_tokens)
        config = with_room_for(config, self.new_tokens)
        self.material = Material(encode_sets(data, tokenizer, config, settings), evals, tokenizer, config, settings)
        self.total_steps = settings.max_steps or math.ceil(settings.epochs * self.material.plan.steps_per_epoch)
        self.history: list[dict[str, Any]] = []
        if settings.progress:
            show(short_form(self.material.summaries()))

    def train(self, model: Any) -> TrainResult:
        with _own_accelerator() as accelerator, _seeded(self.settings.seed, accelerator.device):
            model = adapted(model, self.new_tokens, self.settings)
            preparation.check_trainable(model, self.settings.quantize)
            prepared = accelerator.prepare_model(model, device_placement=input_device(model).type == "cpu")
            settings = self.settings = self._resolved(model)
            watch = Watch(
                self.material.eval_sets, self.material.plan.steps_per_epoch, settings, self.folder and self.folder.path
            )
            with (
                preparation.fp32_masters(model, settings.precision),
                preparation.activation_checkpointing(model, settings.activation_checkpointing),
                anatomy.in_mode(model, training=True),
                torch.enable_grad(),
            ):
                stepper = Stepper(prepared, accelerator, settings)
                preparation.stop_on(model, self.tokenizer, self.material.stop_tokens)
                # Step 0 may still refuse a setting, so an earlier run is replaced only after it.
                outcomes = watch.evaluate(model, self.tokenizer, 0, everything=True)
                if self.folder:
                    self.folder.begin(self.inputs | settings.model_dump(mode="json", exclude={"overwrite"}))
                if outcomes:
                    self._record({"step": 0}, outcomes, model, watch)
                self._loop(model, stepper, watch)
        if settings.save_model:
            self._save(model, "model")
        return TrainResult(
            model, self.history, self.history[-1], watch.best_step, self.folder.path if self.folder else None
        )

    def _loop(self, model: Any, stepper: Stepper, watch: Watch) -> None:
        settings, seen, busy, start = self.settings, 0, 0.0, time.perf_counter()
        with progress_bar(self.total_steps, settings.run_name or "train", "step", shown=settings.progress) as bar:
            for step in range(1, self.total_steps + 1):
                began = time.perf_counter()
                line = self._step(step, stepper)
                line["elapsed"] = time.perf_counter() - start
                seen, busy = seen + line["tokens"], busy + time.perf_counter() - began
                bar.set_postfix_str(f"loss {line['loss']:.4f}, {seen / busy:,.0f} tokens/s", refresh=False)
                bar.update()
                outcomes: dict[str, Outcome] = {}
                try:
                    outcomes = watch.evaluate(model, self.tokenizer, step, everything=step == self.total_steps)
                    if watch.out_of_patience:
                        outcomes |= watch.evaluate(model, self.tokenizer, step, everything=True)
                finally:
                    self._record(line, outcomes, model, watch)
                if watch.out_of_patience and step < self.total_steps:
                    notice(f"Stopped after step {step:,}: {watch.metric} was best at step {watch.best_step}.")
                    return

    def _step(self, step: int, stepper: Stepper) -> dict[str, Any]:
        members, lr = self.material.step(step), learning_rate(step, self.total_steps, self.settings)
        several = len(self.material.sets) > 1
        result = stepper.step([example for _, example in members], lr, by_example=several)
        if not result.applied:
            raise SteelyardError(
                f"Step {step} has loss {result.loss} and gradient norm {result.grad_norm}, and was not applied. "
                f"Lower lr, use bf16 or fp32, or check its rows: {'; '.join(self.material.places(step)[:16])}."
            )
        line = {"step": step, "loss": result.loss, "grad_norm": result.grad_norm, "lr": lr}
        line["tokens"] = sum(len(example.tokens) + len(example.source or ()) for _, example in members)
        return line | (_by_set(members, result) if several else {})

    def _record(self, line: dict[str, Any], outcomes: dict[str, Outcome], model: Any, watch: Watch) -> None:
        for outcome in outcomes.values():
            line |= outcome.metrics
        self.history.append(line)
        if self.folder:
            self.folder.log(line)
            for name, outcome in outcomes.items():
                if outcome.evaluation:
                    write_rows(
                        outcome.evaluation.rows(), self.folder.path / "evals" / name / f"step-{line['step']:06d}.jsonl"
                    )
        if watch.keeps_best and watch.best_step == line["step"]:
            self._save(model, "best")

    def _save(self, model: Any, name: str) -> None:
        if self.folder:
            with whole_folder(self.folder.path / name) as destination:
                preparation.save(model, self.tokenizer, destination, template_text(self.settings.chat_template))

    def _resolved(self, model: Any) -> TrainSettings:
        """The settings with every choice made that was left to Steelyard."""
        given = self.settings
        tokens = micro_batch_tokens(model, training=True, checkpointing=given.activation_checkpointing)
        chosen = {
            "precision": resolve_precision(given.precision, input_device(model), anatomy.text_config(model)),
            "quantize": quantisation_of(model),
            "lr": (2e-4 if has_adapter(model) else 2e-5) if given.lr is None else given.lr,
            "micro_batch_tokens": given.micro_batch_tokens or tokens,
            "run_name": given.run_name or (self.folder.path.resolve().name if self.folder else None),
        }
        if list(self.material.sets) == ["train"]:
            tally = tally_of(self.material.sets["train"])
            of_pairs = {"max_source_length": tally.max_source_length, "max_target_length": tally.max_length}
            chosen |= of_pairs if anatomy.has_encoder(model) else {"max_length": tally.max_length}
        # A saved adapter brings its own settings when the config is run again.
        adapter = {} if adapter_base(self.inputs["model"] or "") else lora_settings(model)
        return given.model_copy(update=chosen | adapter | {"labels": self.material.labels})


def _by_set(members: list[tuple[str, Example]], result: StepResult) -> dict[str, float]:
    sums: dict[str, list[float]] = {}
    for (name, example), loss in zip(members, result.example_losses.tolist(), strict=True):
        own = sums.setdefault(name, [0.0, 0.0])
        own[0], own[1] = own[0] + loss, own[1] + sum(map(abs, example.weights))
    return {f"{name}/train_loss": loss / weight for name, (loss, weight) in sums.items()}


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
    with own_random_state(device):
        torch.manual_seed(seed)
        yield
