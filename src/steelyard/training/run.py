"""`train`: checks everything, then runs the loop."""

import math
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from steelyard.data.sets import paths_in, recorded
from steelyard.data.store import tally_of
from steelyard.errors import SteelyardError
from steelyard.evals.generated import GenerationSet
from steelyard.model import anatomy, preparation, sharding
from steelyard.model.adapters import adapted, adapter_base, has_adapter, lora_settings
from steelyard.model.cuda.layers import compiled_layers, worth_compiling
from steelyard.model.devices import default_device, input_device, own_random_state, resolve_precision, seed_torch
from steelyard.model.limits import micro_batch_tokens
from steelyard.model.quantisation import quantisation_of
from steelyard.model.ranks import launched_ranks
from steelyard.model.vocabulary import add_tokens, with_room_for
from steelyard.notices import recording
from steelyard.progress import show
from steelyard.report.runs import read_overview
from steelyard.report.summary import short_form
from steelyard.settings.base import parse
from steelyard.settings.training import TrainSettings
from steelyard.training.checkpoints import Checkpoint, Checkpoints
from steelyard.training.folder import RunFolder
from steelyard.training.identity import check_same, identity_of
from steelyard.training.loop import Loop
from steelyard.training.material import Material, encode_sets
from steelyard.training.record import Record
from steelyard.training.showing import Showing
from steelyard.training.step import Stepper
from steelyard.training.trackers import check_installed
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
        self.ranks, self.tokenizer, self.folder = launched_ranks(), tokenizer, None
        self.settings = settings if self.ranks.is_main else settings.model_copy(update={"progress": False})
        self.inputs = {"model": recorded(name), "data": recorded(data), "evals": recorded(evals or {})}
        if settings.out:
            inputs = paths_in(self.inputs)
            self.folder = RunFolder(settings.out, overwrite=settings.overwrite, resume=settings.resume, inputs=inputs)
        elif wanted := [name for name in ("keep_best", "resume", "push_to_hub") if getattr(settings, name)]:
            raise SteelyardError(f"{wanted[0]} needs the run's folder. Set out.")
        if settings.push_to_hub and not settings.save_model:
            raise SteelyardError("push_to_hub uploads the saved model. Leave save_model on.")
        check_installed(settings)
        self.notices: list[str] = []
        self.new_tokens = add_tokens(tokenizer, settings.add_tokens)
        config = with_room_for(config, self.new_tokens)
        with recording(self.notices):
            self.material = Material(
                encode_sets(data, tokenizer, config, settings), data, evals, tokenizer, config, settings
            )
        self.total_steps = settings.max_steps or math.ceil(settings.epochs * self.material.plan.steps_per_epoch)
        asked_of_launcher = settings.parallel == "auto" and os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        self.sharded = self.ranks.size > 1 and (settings.parallel == "fsdp" or asked_of_launcher)
        if self.sharded:
            self._check_shardable(config)
        if self.settings.progress:
            show(short_form(self.material.summaries))

    def train(self, model: Any) -> TrainResult:
        ranks, material, out = self.ranks, self.material, self.folder.path if self.folder else None
        if sharding.is_sharded(model):
            raise SteelyardError("The model is already sharded. Load it again; parallel fsdp shards it.")
        device = default_device() if input_device(model).type == "cpu" else input_device(model)
        ranks.any(True)  # every process has looked at the folder before the main one writes to it
        with ExitStack() as stack:
            if self.folder and ranks.is_main:
                stack.enter_context(self.folder.locked())
            stack.enter_context(recording(self.notices))
            stack.enter_context(own_random_state(device))
            seed_torch([self.settings.seed], device)
            model = adapted(model, self.new_tokens, self.settings)
            preparation.check_trainable(model, self.settings.quantize)
            settings = self._resolved(model, device)
            watch = Watch(material.eval_sets, material.plan.steps_per_epoch, settings, out, ranks)
            identity = identity_of(model, material, settings)
            checkpoint = self._checkpoint(identity) if settings.resume else None
            self._make_ready(model, device, settings, stack)
            showing = Showing(out, settings, material, self.total_steps, self.notices) if ranks.is_main else None
            if showing:
                stack.push(lambda _, error, __: showing.end(error))
            record = Record(self.folder, Stepper(model, ranks, settings), watch, self.tokenizer, identity, showing)
            config = self.inputs | settings.model_dump(mode="json", exclude={"overwrite", "resume"})
            loop = Loop(material, record, self.total_steps)
            if checkpoint:
                loop.resume(checkpoint, config)
            else:
                loop.begin(config)
        ranks.any(True)  # the files are there for every process that returns
        return TrainResult(model, record.history, record.history[-1], watch.progress.best_step, out)

    def _make_ready(self, model: Any, device: torch.device, settings: TrainSettings, stack: ExitStack) -> None:
        """`stack` undoes what is for the length of the run."""
        if not self.sharded and input_device(model) != device:
            model.to(device)
        stack.enter_context(preparation.fp32_masters(model, settings.precision, for_good=self.sharded))
        stack.enter_context(preparation.activation_checkpointing(model, settings.activation_checkpointing))
        stack.enter_context(anatomy.in_mode(model, training=True))
        stack.enter_context(torch.enable_grad())
        # An adapter or an embedding that was made before the run may have begun differently in each process.
        rows = anatomy.text_config(model).vocab_size
        self.ranks.copy_from_main([p for p in model.parameters() if p.requires_grad or p.shape[:1] == (rows,)])
        if self.sharded:
            sharding.shard(model, device, self.ranks)
        stack.enter_context(compiled_layers(model, settings.precision, settings.compile))
        preparation.stop_on(model, self.tokenizer, self.material.stop_tokens)

    def _checkpoint(self, identity: dict[str, Any]) -> Checkpoint | None:
        assert self.folder is not None
        checkpoints = Checkpoints(self.folder.path / "checkpoints", self.ranks)
        checkpoint = self.ranks.of_main(checkpoints.last_whole() if self.ranks.is_main else None)
        if checkpoint is not None:
            check_same(checkpoint.state, identity)
            if not checkpoint.path.is_dir():
                raise SteelyardError(f"resume: this machine has no {checkpoint.path}. Share the folder, or copy it.")
        elif (earlier := self.folder.earlier_config) and not self.settings.overwrite:
            # A fresh start replaces what is there, which must be an unfinished attempt at this very run.
            if (self.folder.path / "model").exists() or read_overview(self.folder.path).get("ended") == "finished":
                raise SteelyardError(
                    f"resume: the run in {self.settings.out} is finished, and has no checkpoint. Choose another "
                    "folder, or replace it with overwrite."
                )
            check_same(identity | {"settings": earlier}, identity)
        return checkpoint

    def _check_shardable(self, config: Any) -> None:
        generates = any(isinstance(own.evaluator, GenerationSet) for own in self.material.eval_sets)
        obstacles = {
            "quantised weights": self.settings.quantize or getattr(config, "quantization_config", None),
            "layerdrop": any(value for name, value in vars(config).items() if name.endswith("layerdrop")),
            "adamw_8bit": self.settings.optimizer == "adamw_8bit",
            "generation with an encoder-decoder": generates and config.is_encoder_decoder,
        }
        for name, present in obstacles.items():
            if present:
                raise SteelyardError(f"parallel: fsdp does not work with {name}. Use ddp.")

    def _resolved(self, model: Any, device: torch.device) -> TrainSettings:
        """The settings with every choice made that was left to Steelyard."""
        given = self.settings
        tokens = micro_batch_tokens(
            model,
            training=True,
            checkpointing=given.activation_checkpointing,
            device=device,
            shared_prefix=self.material.shared_prefix,
            shards=self.ranks.size if self.sharded else 1,
        )
        precision = resolve_precision(given.precision, device, anatomy.text_config(model))
        run_tokens = self.total_steps * given.batch_size * self.material.mean_length
        long_run = worth_compiling(model, device, precision, run_tokens / self.ranks.size)
        chosen = {
            "precision": precision,
            "compile": long_run if given.compile is None else given.compile,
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
