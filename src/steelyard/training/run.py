"""Sets a run up: checks everything and prepares the model, and then starts or resumes the loop."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import torch

from steelyard.data.chat.rendering import template_text
from steelyard.data.readers.inputs import input_paths
from steelyard.data.readers.mixture import recorded
from steelyard.device_memory import peak_memory_gb, reset_peak_memory, without_spilling
from steelyard.devices import default_device, fork_rng, input_device, seed_torch, warn_of_unused_gpu
from steelyard.distributed import fsdp
from steelyard.distributed.process_group import Ranks, launched_ranks, reporting_lost_ranks
from steelyard.distributed.sharded_loading import is_placeholder
from steelyard.errors import SteelyardError
from steelyard.logging import recording_warnings, resuming, temporarily, warn
from steelyard.losses.selection import needs_reference_model, with_imported_objective
from steelyard.model import introspect, patches
from steelyard.model.forward.fast_paths import fast_paths_for
from steelyard.model.kernels import flash
from steelyard.model.kernels.compiled import compiled_layers
from steelyard.model.loading import preparation
from steelyard.model.loading.bases import lacks_saved_base
from steelyard.model.loading.lora import (
    add_tokens,
    added_tokens,
    config_with_tokens,
    has_adapter,
    link_to_adapter,
    lora_settings,
    mark_as_trained,
)
from steelyard.model.loading.weights import move_to
from steelyard.model.structure import fixed_structure
from steelyard.runs.checkpoint import REFERENCE_FILE
from steelyard.runs.folder import RunFolder, is_in_folder, without_code
from steelyard.runs.migrations import chat_settings, recorded_negatives
from steelyard.runs.model_migrations import apply_lora_as_in_release
from steelyard.runs.origin import Origin, origin_of, set_origin
from steelyard.runs.run_dir import RunDir
from steelyard.runs.saved_models import SavedModel
from steelyard.settings.fast_paths import switched
from steelyard.settings.functions import load_function
from steelyard.settings.training import TrainSettings, seconds
from steelyard.training.data.reference import ReferenceScores, check_other_models
from steelyard.training.data.reuse import ReusedData
from steelyard.training.data.rounds import Trainee
from steelyard.training.data.train_data import TrainData
from steelyard.training.loop import TrainLoop
from steelyard.training.model_checks import warn_of_untrained_tokens
from steelyard.training.output.loggers import RunLogger
from steelyard.training.output.messages import announce_data, announce_training
from steelyard.training.output.result import TrainResult
from steelyard.training.output.runtime import runtime_of
from steelyard.training.output.trackers import check_installed
from steelyard.training.resolve import check_shardable, fit_to_memory, hardware_of, with_defaults
from steelyard.training.resuming.finished import complete_finished_run, recorded_result
from steelyard.training.resuming.identity import identity_of
from steelyard.training.resuming.start import Resumption, Start
from steelyard.version import __version__


@dataclass(frozen=True)
class RunInputs:
    """What a run reads.

    Attributes:
        model: The model's name.
        base: The name of the model under it, if it is an adapter.
        settings_file: The YAML file that the command was given.
        reused: What the earlier trials of a sweep have tokenised.
    """

    model: str
    data: Any
    evals: Any
    base: str | None = None
    settings_file: str | None = None
    reused: ReusedData | None = None


class Run:
    """Sets a run up. The constructor checks the folder and the data, so that mistakes show before any weights load."""

    def __init__(self, inputs: RunInputs, config: Any, tokenizer: Any, settings: TrainSettings) -> None:
        self.ranks = launched_ranks(seconds(settings.rank_timeout))
        self.tokenizer = tokenizer
        self.inputs = inputs
        self.is_runs_own_model = settings.resume and is_in_folder(inputs.model, settings.out)
        self.run_dir = self._open_run_dir(settings)
        check_installed(settings)
        resumed = self.run_dir if settings.resume else None
        settings = _with_chat_settings(settings, resumed, self.ranks)
        if resumed and "negatives" not in settings.model_fields_set:
            settings = settings.model_copy(update=recorded_negatives(resumed.earlier_config))
        callbacks = [load_function(callback, "callbacks", "event") for callback in settings.callbacks]
        settings = with_imported_objective(settings.model_copy(update={"callbacks": callbacks}))
        self.settings = settings if self.ranks.is_main else settings.model_copy(update={"progress": False})

        self.warnings: list[str] = []
        self.new_tokens = add_tokens(tokenizer, settings.add_tokens)
        config = config_with_tokens(config, self.new_tokens)
        self.begun_by = resumed.begun_by if resumed else None
        is_upgraded = self.begun_by not in (None, __version__)
        with recording_warnings(self.warnings), temporarily(resuming, is_upgraded):
            self.data = TrainData(
                inputs.data, inputs.evals, tokenizer, config, self.settings, ranks=self.ranks, reused=inputs.reused
            )
            if settings.warmup > self.data.total_steps:
                warn(
                    f"warmup is {settings.warmup:g} steps, but the run has {self.data.total_steps:,}, so the learning "
                    "rate never reaches lr. Lower warmup; below 1 it is a share of the steps."
                )

        # A resumed run does not need the reference model or the teacher, because its checkpoint has their scores.
        if not (resumed and resumed.earlier_config):
            check_other_models(self.data.sets, self.data.eval_sets, config, tokenizer, settings)
        self.sharded = self.ranks.size > 1 and _asks_for_sharding(settings)
        self.mesh: Any = None
        self.ranks.barrier()
        if self.sharded:
            check_shardable(config, self.data, settings)
            timeout = seconds(settings.rank_timeout)
            within_machines = settings.parallel == "hsdp"
            self.mesh = fsdp.device_mesh(default_device(), self.ranks, timeout, within_machines=within_machines)
        announce_data(self.data, self.settings)

    def train(self, model: Any) -> TrainResult:
        """Prepares the model, and starts or resumes the loop."""
        out = self.run_dir.path if self.run_dir else None
        if fsdp.is_sharded(model):
            raise SteelyardError("The model is already sharded. Load it again; parallel fsdp shards it.")
        device = input_device(model)
        if device.type == "cpu":
            device = default_device()
        self.ranks.barrier()  # every rank has looked at the folder before the main one writes to it
        with ExitStack() as stack:
            if self.run_dir and self.ranks.is_main:
                stack.enter_context(self.run_dir.locked())
            stack.enter_context(recording_warnings(self.warnings))
            stack.enter_context(switched(self.settings.fast_paths))
            warn_of_unused_gpu(device)
            stack.enter_context(without_spilling(device))
            stack.enter_context(fork_rng(device))
            seed_torch([self.settings.seed], device)

            given = model
            model = apply_lora_as_in_release(self.begun_by, model, self.new_tokens, self.settings)
            if model is not given:
                link_to_adapter(given, model)
            preparation.check_trainable(model, self.settings.quantize)
            settings = self._resolved_settings(model, device)
            start = self._find_start(model, settings)
            config = self._config(model, settings)
            remembered = without_code(config) | {"has_only_chats": self.data.has_only_chats}
            origin = Origin(remembered, origin_of(model).brings_settings, start.identity["start_weights"])
            if start.has_ended:
                assert self.run_dir is not None
                complete_finished_run(self.run_dir, settings, self.ranks)
                restored = None if self.sharded else model
                return recorded_result(RunFolder(self.run_dir.home), restored, settings, origin)

            warn_of_untrained_tokens(model, self.tokenizer, self.data.sets.values())
            runtime = self._prepare_model(model, device, settings, stack)
            announce_training(model, runtime, settings, start.total_steps)
            loop = self._make_loop(model, settings, start, runtime, stack)
            mark_as_trained(model)
            set_origin(model, origin)
            checkpoint = start.checkpoint
            if checkpoint is None:
                loop.start(config)
            elif loop.saver and loop.saver.is_finished(checkpoint):
                loop.history = loop.saver.load_finished(checkpoint)
                assert self.run_dir is not None
                complete_finished_run(self.run_dir, settings, self.ranks)
            else:
                loop.resume(checkpoint, config)
        self.ranks.barrier()  # no rank returns before the main one has written all files

        last = loop.history[-1] if loop.history else {}
        if checkpoint and (last.get("step", 0) < checkpoint.step or not {"loss", "elapsed"} <= last.keys()):
            raise SteelyardError(
                f"resume: {out}/metrics.jsonl lacks the line of the last step, so the run's results are lost. Its "
                "model is whole. Restore that file, or evaluate the model again."
            )
        return TrainResult(model, loop.history, last, loop.early_stopping.best_step, out, peak_memory_gb(device))

    def _open_run_dir(self, settings: TrainSettings) -> RunDir | None:
        if settings.push_to_hub and not settings.save_model:
            raise SteelyardError("push_to_hub uploads the saved model. Leave save_model on.")
        if not settings.out:
            for name in ("keep_best", "resume", "push_to_hub"):
                if getattr(settings, name):
                    raise SteelyardError(f"{name} needs the run's folder. Set out.")
            return None
        inputs = self.inputs
        names = [inputs.data, inputs.evals, settings.shots_data, settings.chat_template]
        for name in (settings.reference_model, settings.teacher):
            if isinstance(name, str) and Path(name).is_dir():
                other = SavedModel(name)
                names += [other.name, other.files, other.base]
        if not self.is_runs_own_model:
            names += [inputs.model, inputs.base]
        return RunDir(settings, input_paths(*names), inputs.settings_file)

    def _config(self, model: Any, settings: TrainSettings) -> dict[str, Any]:
        """Returns what `config.yaml` holds, apart from the versions."""
        inputs = self.inputs
        names = {"model": recorded(inputs.model), "data": recorded(inputs.data), "evals": recorded(inputs.evals or {})}
        config = names | settings.model_dump(mode="json", exclude={"overwrite", "resume"})
        # If the user changed the model before adding the adapter, the config must name the copy in `base/`.
        if self.run_dir and has_adapter(model) and not inputs.base and lacks_saved_base(model):
            config["model"] = str(self.run_dir.home.resolve() / "base")
        if tokens := added_tokens(model):
            config["add_tokens"] = settings.add_tokens or self.tokenizer.convert_ids_to_tokens(tokens)
        return config

    def _find_start(self, model: Any, settings: TrainSettings) -> Start:
        identity = identity_of(model, self.data, settings)
        # These two may differ between ranks: a model may be built without a seed, and a function may capture its rank.
        identity |= self.ranks.broadcast({name: identity[name] for name in ("start_weights", "functions")})
        if not settings.resume:
            return Start(identity, self.data.total_steps)
        assert self.run_dir is not None
        resumption = Resumption(self.run_dir, model, identity, self.data, settings, self.ranks, self.is_runs_own_model)
        return resumption.start()

    def _make_loop(
        self, model: Any, settings: TrainSettings, start: Start, runtime: dict[str, Any], stack: ExitStack
    ) -> TrainLoop:
        """Computes the reference scores, and builds the loop. Closing `stack` ends the loop's logger."""
        reference = ReferenceScores(model, self.tokenizer, settings, self.ranks)
        if start.checkpoint and REFERENCE_FILE in start.checkpoint.state["files"]:
            reference.load(start.checkpoint.path)
        if self.data.rounds:
            reference.prepare({}, self.data.eval_sets)
            prepare = partial(reference.prepare_round, self.data.eval_sets)
            self.data.rounds.trainee = Trainee(model, settings.precision, self.run_dir, prepare)
        else:
            self.data.sets.update(reference.prepare(self.data.sets, self.data.eval_sets))
        logger = None
        if self.ranks.is_main:
            logger = RunLogger(self.run_dir, settings, self.data, start, runtime, self.warnings, input_device(model))
            stack.push(lambda _, error, __: logger.end(error))
        stack.enter_context(reporting_lost_ranks())
        self.ranks.barrier()
        loop = TrainLoop(
            model,
            self.tokenizer,
            self.data,
            settings,
            total_steps=start.total_steps,
            ranks=self.ranks,
            run_dir=self.run_dir,
            identity=start.identity,
            reference=reference,
            logger=logger,
        )
        stack.enter_context(loop.train_step.patches)
        stack.enter_context(fixed_structure())
        stack.enter_context(flash.reporting_fallbacks())
        return loop

    def _prepare_model(
        self, model: Any, device: torch.device, settings: TrainSettings, stack: ExitStack
    ) -> dict[str, Any]:
        """Places, patches and shards the model, and returns its `runtime_of`. `stack` undoes the patches."""
        if not self.sharded and input_device(model) != device:
            move_to(model, device)
        reset_peak_memory(device)
        if settings.precision == "fp16":
            preparation.cast_frozen_to_fp16(model)
        stack.enter_context(patches.fp32_masters(model, settings.precision, permanent=self.sharded))
        stack.enter_context(patches.activation_checkpointing(model, settings.activation_checkpointing))
        stack.enter_context(patches.in_mode(model, training=True))
        stack.enter_context(patches.without_dropout(model, needs_reference_model(settings)))
        stack.enter_context(torch.enable_grad())
        # An adapter or an embedding that was made before the run may have been initialised differently on each rank.
        vocab_size = introspect.text_config(model).vocab_size
        may_differ = (p for p in model.parameters() if p.requires_grad or p.shape[:1] == (vocab_size,))
        self.ranks.copy_from_main([parameter for parameter in may_differ if not is_placeholder(parameter)])
        if self.sharded:
            fsdp.shard(model, self.mesh, settings.precision)
        fast_paths_for(model, settings.precision)  # it may turn hub kernels off, which then allows compiling
        compiled = stack.enter_context(compiled_layers(model, settings.precision, settings.compile))
        preparation.add_stop_tokens(model, self.tokenizer, self.data.stop_tokens)
        return runtime_of(model, settings, self.ranks.size, compiled=compiled)

    def _resolved_settings(self, model: Any, device: torch.device) -> TrainSettings:
        """Returns the settings with a value for each one that was left to Steelyard."""
        settings = with_defaults(self.settings, model, device, self.data)
        shards = self.mesh.shape[-1] if self.sharded else 1
        hardware = hardware_of(model, device, self.ranks, shards)
        settings = fit_to_memory(settings, model, hardware, self.data, self.data.total_steps)
        folder_name = self.run_dir.path.resolve().name if self.run_dir else None
        run_name = settings.run_name or folder_name
        # A saved adapter brings its own settings when the config is run again.
        adapter = {} if self.inputs.base else lora_settings(model)
        if self.is_runs_own_model and self.run_dir:
            earlier = self.run_dir.earlier_config
            adapter = {name: earlier.get(name, value) for name, value in lora_settings(model).items()}
        return settings.model_copy(update={"run_name": run_name} | adapter)


def _asks_for_sharding(settings: TrainSettings) -> bool:
    if settings.parallel == "auto":  # `accelerate launch` may have been asked for FSDP
        return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    return settings.parallel in ("fsdp", "hsdp")


def _with_chat_settings(settings: TrainSettings, resumed: RunDir | None, ranks: Ranks) -> TrainSettings:
    """Pins how chats are rendered, so that all ranks agree, and a resumed run renders them as it did at its start."""
    day = settings.chat_date
    branches = settings.chat_branches
    if resumed and resumed.earlier_config:
        first_day, had_branches = chat_settings(resumed.earlier_config, resumed.path / "config.yaml")
        day = day or first_day
        if branches is None:
            branches = had_branches
    fixed = ranks.broadcast({"chat_date": day or date.today(), "chat_branches": branches is not False})
    return settings.model_copy(update=fixed | {"chat_template": template_text(settings.chat_template)})
