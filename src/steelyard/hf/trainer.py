"""`WeightedLossMixin` and `WeightedTrainer`: the weighted loss inside a transformers Trainer."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer

from steelyard.data.store.table import Examples
from steelyard.device_memory import trim_cache, without_spilling
from steelyard.devices import input_device, mixed_precision
from steelyard.distributed import fsdp
from steelyard.distributed.process_group import ALONE, Ranks
from steelyard.errors import SteelyardError
from steelyard.example import ExampleArrays, Floats
from steelyard.hf import checks, datasets, feeding, integration, options, overrides, sft
from steelyard.hf.arguments import Arguments, load_model
from steelyard.hf.evaluation import best_model
from steelyard.hf.evaluation.mixin import EvaluationMixin
from steelyard.hf.evaluation.running import StartEvaluation
from steelyard.hf.formatting import RowFormatting
from steelyard.hf.output.reference import ReferenceSaver, restore
from steelyard.hf.output.saving import SavingMixin
from steelyard.hf.output.state import StateSaver
from steelyard.hf.output.uploads import BasePaths
from steelyard.hf.precision import precision_of, training_in_fp32
from steelyard.hf.streaming import StreamedBatches
from steelyard.logging import run_scope, warn
from steelyard.losses.base import Denominators
from steelyard.losses.selection import needs_reference_model, needs_teacher, objective_class
from steelyard.losses.step import (
    MicroBatch,
    StepLoss,
    dummy_loss,
    example_indices,
    grouped_examples,
    num_dummy_micro_batches,
)
from steelyard.losses.token_selection import with_kept_tokens
from steelyard.model import introspect, patches
from steelyard.model.forward.fast_paths import faster_ops
from steelyard.model.forward.loss_scale import scaled_gradients, static_loss_scale
from steelyard.model.kernels import flash, hub_kernels
from steelyard.model.kernels.compiled import compiled_layers
from steelyard.model.loading import preparation
from steelyard.model.memory import micro_batch_tokens
from steelyard.model.structure import fixed_structure
from steelyard.settings.fast_paths import switched
from steelyard.settings.training import TrainSettings
from steelyard.training.data.reference import ReferenceScores, score_examples, sets_with_kl


@dataclass(frozen=True)
class _Work:
    """Some examples of a step. It is not a tuple, since the Trainer takes those apart in search of tensors."""

    step_loss: StepLoss
    denominators: Denominators  # of the whole step, on all ranks
    micro_batch: MicroBatch | None = None  # None for all of `step_loss`
    losses: list[Tensor] = field(default_factory=list)  # what the mixin's `compute_loss` has returned for it


class WeightedLossMixin(EvaluationMixin, SavingMixin):
    """Gives a subclass of `Trainer` or `SFTTrainer` Steelyard's loss. Put it first: `Mine(WeightedLossMixin, ...)`.

    Args:
        model: A model, or its name.
        train_dataset: Examples, or any data that `sy.encode` takes. `eval_dataset` takes the same.
        peft_config: One of PEFT's configs, to add an adapter.
        formatting_func: Takes a row, and returns its text or a row in any format.
        **kwargs: The settings on data and on the objective, `micro_batch_tokens` and `fast_paths`. All other arguments
            go to the trainer.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        later = cls.__mro__[cls.__mro__.index(WeightedLossMixin) + 1 :]
        if Trainer in cls.__mro__ and Trainer not in later:
            raise SteelyardError(f"WeightedLossMixin has no effect after the trainer. Put it first in {cls.__name__}.")
        checks.check_bases(cls.__name__, later)

    @run_scope()
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = Arguments(super().__init__, args, kwargs)
        is_sft = sft.is_sft_trainer(type(self))
        # A user's base class that declares `formatting_func` or `peft_config` keeps that argument.
        function = None
        if is_sft or not arguments.declares("formatting_func"):
            function = arguments.take("formatting_func")
        if not is_sft:  # SFTTrainer loads the model and adds the adapter itself
            peft_config = None
            if not arguments.declares("peft_config"):
                peft_config = arguments.take("peft_config")
            load_model(arguments, peft_config)
        given = arguments.take_settings(has_formatting=function is not None)
        has_collator = arguments["data_collator"] is not None
        if function and (given.prompt or given.completion or given.label_column):
            raise SteelyardError("formatting_func and templates both make a row's text. Leave one of them out.")
        asked_length = getattr(arguments["args"], "max_length", None)  # Unsloth is about to overwrite it

        with sft.constructing(self, arguments) if is_sft else nullcontext():
            super().__init__(*arguments.args, **arguments.kwargs)
        introspect.unwrap(self.model)  # refuses a model that is wrapped in DataParallel
        checks.check_training(self, has_collator=has_collator)
        options.keep_ligers_layers(self.args)

        self.steelyard_formatting = RowFormatting(function)
        if is_sft:
            given = sft.with_sft_config(given, self, integration.tokenizer_of(self), asked_length)
            whole_chats = not (self.args.assistant_only_loss or given.prompt_weight)
            self.steelyard_formatting = RowFormatting(function, self.args.dataset_text_field, whole_chats)
        elif sft.is_library_class(type(self.args)):
            warn(
                f"The fields that {type(self.args).__name__} adds to TrainingArguments are ignored. Give max_length "
                "and other data settings to the trainer itself, or derive it from WeightedLossMixin and SFTTrainer."
            )
        checks.check_objective(self, given)
        if self.args.neftune_noise_alpha and needs_reference_model(given):
            warn("neftune_noise_alpha has no effect: its noise would show as a difference from the reference model.")
        batch_size = self.get_total_train_batch_size(self.args)
        self.steelyard_settings = TrainSettings().model_copy(
            update=dict(given) | {"batch_size": batch_size, "progress": not self.args.disable_tqdm}
        )

        self.data_collator = feeding.collate
        # Either flag stops the Trainer from dividing the loss by the number of accumulation steps.
        self.loss_is_scaled_for_ga = True  # only transformers after 5.17 reads this one
        self.model_accepts_loss_kwargs = True
        self._max_tokens: int | None = None
        self._is_prepared = False
        self._compiles = False
        self._patches = ExitStack()
        self._resumed_from: str | bool | None = None
        self._step_metrics = integration.StepMetrics()
        self._base_paths = BasePaths(self.args)

        self.train_dataset: Any = datasets.train_items(self, self.train_dataset)
        self.eval_dataset: Any = datasets.eval_dataset(self, self.eval_dataset)
        if is_sft:
            sft.tell_of_uncut_rows(self)
        integration.add_once(self, StartEvaluation())
        integration.add_once(self, best_model.DefaultMetric(self))
        integration.add_once(self, StateSaver())
        best_model.set_direction(self.args, best_model.metric_of_eval_dataset(self))

    @run_scope()
    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """Scores the data with any reference model or teacher, then returns the result of the trainer's `train`."""
        self.train_dataset = datasets.train_items(self, self.train_dataset)
        self._max_tokens = None
        self._is_prepared = False
        self._resumed_from = resume_from_checkpoint
        with (
            training_in_fp32(self),
            self._patches,
            switched(self.steelyard_settings.fast_paths),
            without_spilling(self.args.device),
            fixed_structure(),
            flash.reporting_fallbacks(),
        ):
            self._compiles = self._patches.enter_context(options.without_neftune_and_compile(self))
            if not self.is_fsdp_enabled:  # under FSDP, the other ranks may have no weights yet
                self._prepare_data()
            output = super().train(resume_from_checkpoint, *args, **kwargs)
        self._base_paths.restore()  # the Trainer has waited for its uploads
        return output

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Returns the trainer's loader, or for a stream one that Accelerate does not split among the ranks again."""
        if isinstance(self.train_dataset, StreamedBatches):
            return DataLoader(self.train_dataset, batch_size=None, collate_fn=dict)
        return super().get_train_dataloader()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Adds the objective's metrics to the training loss, as means over the steps since they were last logged."""
        if "loss" in logs:
            logs = logs | self._step_metrics.pop()
        super().log(logs, *args, **kwargs)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Any]], int]:
        """Returns this rank's batches of one step, each with the step's denominators, and the step's token count."""
        loader = self.callback_handler.train_dataloader
        batches = []
        for batch in islice(epoch_iterator, num_batches):
            batch = feeding.without_repeats(batch, loader, self.accelerator)
            batches.append(feeding.with_token_counts(batch))
        if not batches:
            return [], 0
        self._step_metrics.begin_step()
        # The kernels to verify are those for training, and the Trainer sets that mode only in `training_step`.
        if not introspect.transformer_of(self.model).training:
            hub_kernels.set_mode(self.model_wrapped, training=True)
        losses = self._step_losses(self.model_wrapped, batches, Ranks.present())
        denominators = _summed_denominators(losses)
        for batch, step_loss in zip(batches, losses, strict=True):
            batch["work"] = _Work(step_loss, denominators)
            del batch["sizes"], batch["members"]
        return batches, int(denominators["tokens"])

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Calls the Trainer's `training_step` once for each micro-batch of the batch."""
        if self._max_tokens is None:
            self._max_tokens = self._prepare_model()
        work = self._work(model, inputs)
        micro_batches = work.step_loss.micro_batches(self._max_tokens)
        is_sharded = fsdp.is_sharded(model)
        if is_sharded:  # an empty micro-batch stands for a dummy pass
            micro_batches += [[]] * num_dummy_micro_batches(micro_batches, Ranks.present())
        # DDP needs exactly one synchronised forward pass from each rank. Where there is none, a dummy one is added.
        if not micro_batches or (self.args.world_size > 1 and len(micro_batches[-1]) > 1):
            micro_batches.append([])
        longest = max((len(each.source or each.tokens) for each in inputs["examples"]), default=1)
        accumulates = len(micro_batches) > 1 or self.args.gradient_accumulation_steps > 1
        has_reference = needs_reference_model(self.steelyard_settings)
        neftune_alpha = None if has_reference else self.args.neftune_noise_alpha
        tokens = work.denominators["tokens"]
        losses = []
        with (
            options.staying_in_train_mode(model),
            faster_ops(model, precision_of(self)),
            patches.without_dropout(model, has_reference),
            options.neftune(model, neftune_alpha, longest),
            self._loss_scaling(tokens),
            self._checking_override(accumulates),
        ):
            for number, micro_batch in enumerate(micro_batches, start=1):
                num_targets = sum(len(batch.targets.target) for batch in micro_batch)
                micro_inputs = {
                    "examples": [inputs["examples"][index] for index in example_indices(micro_batch)],
                    "share": self.args.world_size * num_targets / work.denominators["targets"],
                    "work": replace(work, micro_batch=micro_batch, losses=[]),
                }
                # Under FSDP, a pass without synchronisation would keep whole gradients.
                synchronises = is_sharded or number == len(micro_batches)
                with nullcontext() if synchronises else self.accelerator.no_sync(model):
                    losses.append(super().training_step(model, micro_inputs, int(tokens)))
                trim_cache(self.args.device)
        return torch.stack(losses).sum().to(self.args.device)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Returns a micro-batch's share of its step's loss, times the world size, since DDP averages gradients.

        `inputs["examples"]` are its examples, and `inputs["share"]` is the factor for a term that an override adds.
        For a batch straight from the data loader, it returns that batch's own loss.
        """
        work = self._work(model, inputs)
        micro_batches = work.step_loss.micro_batches() if work.micro_batch is None else [work.micro_batch]
        with (
            patches.without_accelerate_autocast(model),
            mixed_precision(precision_of(self), input_device(model)),
        ):
            results = [work.step_loss(batches, work.denominators) for batches in micro_batches if batches]
            losses = [result.loss for result in results]
            loss = torch.stack(losses).sum() if losses else dummy_loss(model)
        if work.micro_batch is not None:
            result = results[0] if results else None
            self._step_metrics.add(work.step_loss, work.micro_batch, result, work.denominators)
        num_ranks = self.args.world_size if "work" in inputs else 1
        loss = loss * num_ranks
        work.losses.append(loss)
        loss = loss.clone()  # an override may add to it in place
        if return_outputs:
            return loss, overrides.Outputs(loss=loss)
        return loss

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Keeps `SFTTrainer` from tokenising and packing the rows, which would lose their weights."""
        return dataset

    @contextmanager
    def _checking_override(self, accumulates: bool) -> Iterator[None]:
        if getattr(self.compute_loss, "__func__", None) is WeightedLossMixin.compute_loss:
            yield
            return
        with (
            overrides.checking(self.compute_loss, accumulates=accumulates) as checked,
            patches.replaced_attribute(self, "compute_loss", checked),
        ):
            yield

    @contextmanager
    def _loss_scaling(self, tokens: float) -> Iterator[None]:
        """Scales the loss for the backward pass through fp16 weights, if the trainer has no gradient scaler."""
        scale = static_loss_scale(self.model, tokens)
        backward = self.accelerator.backward
        if scale == 1 or self.accelerator.scaler is not None or self.is_fsdp_enabled:
            yield
            return

        def scaled_backward(loss: Tensor, **options: Any) -> None:
            backward(loss * scale, **options)

        with (
            scaled_gradients(self.model, scale),
            patches.replaced_attribute(self.accelerator, "backward", scaled_backward),
        ):
            yield

    def _work(self, model: nn.Module, inputs: dict[str, Any]) -> _Work:
        if "work" in inputs:
            return inputs["work"]
        (step_loss,) = self._step_losses(model, [inputs], ALONE)
        return _Work(step_loss, step_loss.denominators)

    def _step_losses(self, model: nn.Module, batches: list[dict[str, Any]], ranks: Ranks) -> list[StepLoss]:
        """Makes a loss for each batch. `ranks` are those that hold the step's other batches."""
        settings = self._settings_with_precision()

        def score(examples: Examples) -> list[Floats]:
            with fsdp.in_lockstep(model, Ranks.present()):  # each rank has examples of its own
                return score_examples(introspect.unwrap(model), examples, settings, ALONE)

        arrays = [self._arrays(batch, settings) for batch in batches]
        if settings.keep_tokens < 1:
            kept = iter(with_kept_tokens(list(chain.from_iterable(arrays)), settings.keep_tokens, score, ranks))
            arrays = [list(islice(kept, len(examples))) for examples in arrays]
        losses = [StepLoss(model, examples, settings, precision=settings.precision) for examples in arrays]
        for step_loss in losses:
            step_loss.measure(score)
            # For `share`. The denominator `tokens` would not do, since an objective may leave targets out of it.
            step_loss.denominators["targets"] = sum(len(example.target) for example in step_loss.shifted)
        return losses

    def _arrays(self, batch: dict[str, Any], settings: TrainSettings) -> list[ExampleArrays]:
        has_members = all(batch.get("members", [None]))
        needs_members = settings.objective != "weighted" or needs_reference_model(settings)
        if not needs_members and not (has_members and objective_class(settings).compares_answers):
            return grouped_examples(batch["examples"], settings)
        # The other objectives need the columns and groups of the training set, which an `Example` does not have.
        if not has_members:
            raise SteelyardError(
                "With this objective, compute_loss takes only batches from trainer.get_train_dataloader()."
            )
        self._prepare_data()
        return self.train_dataset.arrays(batch["members"])

    def _prepare_data(self) -> None:
        """Computes the reference scores, or loads them from the checkpoint. That is done once in each `train`."""
        if self._is_prepared or not isinstance(self.train_dataset, feeding.TrainItems):
            return
        settings = self._settings_with_precision()
        given = [self.eval_dataset]
        if isinstance(self.eval_dataset, dict):
            given = list(self.eval_dataset.values())
        eval_sets = [items.eval_set for items in given if isinstance(items, feeding.EvalItems)]
        reference_scores = ReferenceScores(self.model, integration.tokenizer_of(self), settings, Ranks.present())
        if needs_reference_model(settings) or needs_teacher(settings) or sets_with_kl(eval_sets, settings):
            if self._resumed_from:
                restore(reference_scores, self._resumed_from, self.args.output_dir)
            if not reference_scores.values:
                self.train_dataset.check_other_models(eval_sets, settings)
            self.remove_callback(ReferenceSaver)
            self.add_callback(ReferenceSaver(reference_scores))
        elif settings.reference_model is not None:
            warn("reference_model has no effect with this objective and without an eval_dataset.")
        self.train_dataset.prepare(reference_scores, eval_sets)
        self._is_prepared = True

    def _settings_with_precision(self) -> TrainSettings:
        return self.steelyard_settings.model_copy(update={"precision": precision_of(self)})

    def _prepare_model(self) -> int:
        """Checks the model as training finds it, which may be new from `model_init`. Returns micro_batch_tokens."""
        model = self.model
        preparation.check_trainable(model, None)
        preparation.add_stop_tokens(
            model, integration.tokenizer_of(self), getattr(self.train_dataset, "stop_tokens", ())
        )
        patches.copy_quantised_queries(model)
        self._patches.enter_context(compiled_layers(model, precision_of(self), self._compiles))
        chosen = self.steelyard_settings.micro_batch_tokens
        return chosen or micro_batch_tokens(model, training=True, checkpointing=introspect.is_checkpointed(model))


def _summed_denominators(losses: list[StepLoss]) -> dict[str, float]:
    """Adds up each denominator over a step's batches, on all ranks."""
    names = list(losses[0].denominators)
    local = np.zeros(len(names))
    for index, name in enumerate(names):
        local[index] = sum(step_loss.denominators[name] for step_loss in losses)
    return dict(zip(names, Ranks.present().all_reduce(local).tolist(), strict=True))


class WeightedTrainer(WeightedLossMixin, Trainer):
    """A `Trainer` whose loss is `sum(|w| * l) / sum(|w|)` over each whole optimizer step, on all ranks.

    It takes the Trainer's arguments, and those that `WeightedLossMixin` adds.
    """
