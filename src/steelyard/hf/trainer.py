"""`WeightedLossMixin` and `WeightedTrainer`."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput

from steelyard.devices import HALF_DTYPES, input_device, mixed_precision
from steelyard.distributed.process_group import ALONE, Ranks
from steelyard.errors import SteelyardError
from steelyard.hf import feeding, integration
from steelyard.hf.reference import ReferenceSaver, restore
from steelyard.logging import run_scope, warn
from steelyard.losses.base import Denominators
from steelyard.losses.selection import needs_reference, with_imported_objective
from steelyard.losses.step import MicroBatch, StepLoss, checked_examples, dummy_loss, example_indices
from steelyard.model import introspect, loading, patches
from steelyard.model.fast_paths import faster_ops
from steelyard.model.loss_scale import scaled_gradients, static_loss_scale
from steelyard.model.memory import micro_batch_tokens
from steelyard.settings.base import Count, parse
from steelyard.settings.data import DataSettings
from steelyard.settings.evaluation import ChoiceSettings
from steelyard.settings.fast_paths import FastPathSettings, switched
from steelyard.settings.training import ObjectiveSettings, TrainSettings
from steelyard.training.reference import Reference, scored

_Base: Any = object  # so that a type checker allows what the mixin takes from the trainer after it


class TrainerSettings(ObjectiveSettings, ChoiceSettings, DataSettings, FastPathSettings):
    """All that a weighted trainer takes besides the Trainer's own arguments."""

    micro_batch_tokens: Count | None = None


@dataclass(frozen=True)
class _Work:
    """Some examples of a step. It is no tuple, since the Trainer takes those apart in search of tensors."""

    step_loss: StepLoss
    denominators: Denominators  # of the whole step, on all ranks
    micro_batch: MicroBatch | None = None  # None for all of `step_loss`


class WeightedLossMixin(_Base):
    """Gives a subclass of `Trainer` Steelyard's loss. Put it first: `class Mine(WeightedLossMixin, MyTrainer)`.

    `train_dataset` and `eval_dataset` are examples, or whatever `sy.encode` takes. The settings on data and on the
    objective, `micro_batch_tokens` and `fast_paths` are keyword arguments; all others go to the trainer.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        later = order[order.index(WeightedLossMixin) + 1 :]
        if Trainer in order and Trainer not in later:
            raise SteelyardError(f"WeightedLossMixin has no effect after the trainer. Put it first in {cls.__name__}.")
        for base in (base for base in later if base is not Trainer):
            if base.__module__.startswith("trl."):
                raise SteelyardError(
                    f"{base.__name__} tokenises and packs rows itself, which loses their weights. Derive "
                    f"{cls.__name__} from WeightedTrainer, which reads the same rows."
                )
            if "compute_loss" in vars(base):
                warn(f"WeightedLossMixin replaces {base.__name__}.compute_loss, which will not be called.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        signature = inspect.signature(super().__init__)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        ours = [
            name
            for name in kwargs
            if name not in signature.parameters and (name in TrainerSettings.model_fields or not takes_any)
        ]
        given = with_imported_objective(parse(TrainerSettings, {name: kwargs.pop(name) for name in ours}))
        if any(inspect.isfunction(callback) for callback in kwargs.get("callbacks") or ()):
            raise SteelyardError("callbacks: a Trainer takes a TrainerCallback. A function (event) is for sy.train.")
        collator = (signature.bind_partial(*args, **kwargs).arguments | kwargs).get("data_collator")
        if any(inspect.isfunction(callback) for callback in kwargs.get("callbacks") or ()):
            raise SteelyardError("callbacks: a Trainer takes a TrainerCallback. A function (event) is for sy.train.")
        super().__init__(*args, **kwargs)
        introspect.unwrap(self.model)
        integration.check_training(self, has_collator=collator is not None)
        if type(self.args).__module__.startswith("trl."):
            warn(
                f"Of {type(self.args).__name__}, only the fields of TrainingArguments apply. "
                "Give max_length and other settings on data to the trainer itself."
            )
        integration.check_objective(self, given)
        batch_size = self.get_total_train_batch_size(self.args)
        self._weighting = TrainSettings().model_copy(
            update=dict(given) | {"batch_size": batch_size, "progress": not self.args.disable_tqdm}
        )
        self.data_collator = feeding.collate
        # Either stops the Trainer from dividing by the accumulation; the first is newer than transformers 5.17.
        self.loss_is_scaled_for_ga = self.model_accepts_loss_kwargs = True
        self._max_tokens: int | None = None
        self._is_prepared = False
        self._step_metrics = integration.StepMetrics()
        self.train_dataset: Any = self._items(feeding.TrainItems, self.train_dataset)
        self.eval_dataset: Any = (
            {name: self._items(feeding.EvalItems, data) for name, data in self.eval_dataset.items()}
            if isinstance(self.eval_dataset, dict)
            else self._items(feeding.EvalItems, self.eval_dataset)
        )

    @run_scope()
    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        self.train_dataset, self._max_tokens = self._items(feeding.TrainItems, self.train_dataset), None
        with switched(self._weighting.fast_paths):
            self._prepare_data(resume_from_checkpoint)
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Adds the objective's metrics to the training loss, as means over the steps since they were last logged."""
        super().log(logs | self._step_metrics.pop() if "loss" in logs else logs, *args, **kwargs)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Any]], int]:
        """Returns this rank's batches of one step, each with the step's denominators, and the step's token count."""
        batches, loader = [], self.callback_handler.train_dataloader
        for _, batch in zip(range(num_batches), epoch_iterator, strict=False):
            batches.append(feeding.with_token_counts(feeding.without_repeats(batch, loader, self.accelerator)))
        if not batches:
            return [], 0
        losses = [self._step_loss(self.model_wrapped, batch) for batch in batches]
        names, self._step_metrics.steps = list(losses[0].denominators), self._step_metrics.steps + 1
        local = np.array([sum(step_loss.denominators[name] for step_loss in losses) for name in names], dtype=float)
        denominators = dict(zip(names, Ranks.present().all_reduce(local).tolist(), strict=True))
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
        # DDP needs exactly one synchronised forward pass from each rank. Where there is none, an idle one is added.
        if not micro_batches or (self.args.world_size > 1 and len(micro_batches[-1]) > 1):
            micro_batches.append([])
        losses = []
        for micro_batch in micro_batches:
            micro_inputs = {
                "examples": [inputs["examples"][index] for index in example_indices(micro_batch)],
                "work": replace(work, micro_batch=micro_batch),
            }
            with (
                nullcontext() if micro_batch is micro_batches[-1] else self.accelerator.no_sync(model),
                faster_ops(model, integration.precision_of(self)),
                patches.without_dropout(model, needs_reference(self._weighting)),
                self._loss_scaling(work.denominators["tokens"]),
            ):
                losses.append(super().training_step(model, micro_inputs, int(work.denominators["tokens"])))
        return torch.stack(losses).sum().to(self.args.device)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Returns a micro-batch's share of its step's loss, times the world size, since DDP averages gradients.

        `inputs["examples"]` are its examples. For a batch straight from the data loader, that batch's own loss.
        """
        work = self._work(model, inputs)
        micro_batches = work.step_loss.micro_batches() if work.micro_batch is None else [work.micro_batch]
        with (
            patches.without_accelerate_autocast(model),
            mixed_precision(integration.precision_of(self), input_device(model)),
        ):
            results = [work.step_loss(batches, work.denominators) for batches in micro_batches if batches]
            loss = torch.stack([result.loss for result in results]).sum() if results else dummy_loss(model)
        if work.micro_batch is not None:
            self._step_metrics.add(
                work.step_loss, work.micro_batch, results[0].log_odds if results else None, work.denominators
            )
        loss = loss * (self.args.world_size if "work" in inputs else 1)
        return (loss, {"loss": loss}) if return_outputs else loss

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        """Returns a loader of the whole set. `evaluation_loop` splits it among the ranks, and repeats no row."""
        if isinstance(eval_dataset, str) and isinstance(self.eval_dataset, dict):
            eval_dataset = self.eval_dataset.get(eval_dataset, eval_dataset)
        items = self._items(feeding.EvalItems, self.eval_dataset if eval_dataset is None else eval_dataset)
        if items is None:
            raise SteelyardError("There is nothing to evaluate. Give the trainer an eval_dataset, or an EvalCallback.")
        return DataLoader(items, self.args.eval_batch_size, collate_fn=feeding.collate)

    def evaluation_loop(
        self,
        dataloader: DataLoader[Any],
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Computes the metrics of a loss set, each as a total over a total."""
        items = self._items(feeding.EvalItems, dataloader.dataset)
        results = integration.evaluate(self, items.eval_set, self._weighting)
        metrics = {f"{metric_key_prefix}_{name.partition('/')[2]}": value for name, value in results.items()}
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=metrics, num_samples=len(items))

    def predict(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SteelyardError(
            "predict returns all logits, which are never made. Use trainer.evaluate for the loss, and sy.logprobs, "
            "sy.score_choices or sy.generate on trainer.model for each row."
        )

    @contextmanager
    def _loss_scaling(self, tokens: float) -> Iterator[None]:
        """Scales the backward pass through fp16 weights, where the arguments ask for no scaler."""
        scale, backward = static_loss_scale(self.model, tokens), self.accelerator.backward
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

    def _items(self, kind: type[feeding.TrainItems | feeding.EvalItems], data: Any) -> Any:
        if (
            isinstance(data, feeding.TrainItems)
            and kind is feeding.TrainItems
            and data.objective != self._weighting.objective
        ):
            raise SteelyardError("train_dataset is encoded for another trainer's objective. Give this one the rows.")
        if data is None or isinstance(data, kind):
            return data
        if isinstance(data, feeding.TrainItems | feeding.EvalItems):
            data = [example for index in range(len(data)) for example in data[index]["examples"]]
        if isinstance(data, IterableDataset) and not self._weighting.max_rows:
            raise SteelyardError("A stream is read to its end before training, and may have none. Set max_rows.")
        settings = self._weighting
        if kind is feeding.EvalItems and settings.objective == "choices":  # a class that a set lacks still competes
            settings = settings.model_copy(update={"labels": getattr(self.train_dataset, "labels", settings.labels)})
        return kind(data, integration.tokenizer_of(self), introspect.transformer_of(self.model).config, settings)

    def _work(self, model: nn.Module, inputs: dict[str, Any]) -> _Work:
        if "work" in inputs:
            return inputs["work"]
        step_loss = self._step_loss(model, inputs)
        return _Work(step_loss, step_loss.denominators)

    def _step_loss(self, model: nn.Module, batch: dict[str, Any]) -> StepLoss:
        settings = self._settings_with_precision()
        if settings.objective == "weighted" and not settings.anchor:
            return StepLoss(model, checked_examples(batch["examples"]), settings)
        # The other objectives need the columns and groups of the training set, which an `Example` does not have.
        if not all(batch.get("members", [None])):
            raise SteelyardError(
                "This objective takes only batches of the trainer's train_dataset, as it collates them."
            )
        if not self._is_prepared:
            self._prepare_data(None)
        step_loss = StepLoss(model, self.train_dataset.steps.arrays(batch["members"]), settings)
        step_loss.measure(partial(scored, introspect.unwrap(model), settings=settings, ranks=ALONE))
        return step_loss

    def _prepare_data(self, checkpoint: str | bool | None) -> None:
        """Makes the reference pass, or takes it from the checkpoint."""
        if self.train_dataset is None:
            return
        settings = self._settings_with_precision()
        reference = Reference(self.model, integration.tokenizer_of(self), settings, Ranks.present())
        if needs_reference(settings):
            if checkpoint:
                restore(reference, checkpoint, self.args.output_dir)
            self.remove_callback(ReferenceSaver)
            self.add_callback(ReferenceSaver(reference))
        given = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        eval_sets = [items.eval_set for items in given if isinstance(items, feeding.EvalItems)]
        self.train_dataset.prepare(reference, eval_sets)
        self._is_prepared = True

    def _settings_with_precision(self) -> TrainSettings:
        return self._weighting.model_copy(update={"precision": integration.precision_of(self)})

    def _prepare_model(self) -> int:
        """Checks the model as training finds it, which may be new from `model_init`. Returns micro_batch_tokens."""
        model = self.model
        loading.check_trainable(model, None)
        loading.add_stop_tokens(model, integration.tokenizer_of(self), getattr(self.train_dataset, "stop_tokens", ()))
        if any(p.requires_grad and p.dtype in HALF_DTYPES.values() for p in model.parameters()):
            warn(
                "Some trained weights are in half precision, where small updates vanish. "
                "Load the model in fp32, and set bf16 or fp16 in the TrainingArguments."
            )
        chosen = self._weighting.micro_batch_tokens
        return chosen or micro_batch_tokens(model, training=True, checkpointing=introspect.is_checkpointed(model))


class WeightedTrainer(WeightedLossMixin, Trainer):
    """A `Trainer` whose loss is `sum(|w| * l) / sum(|w|)` over each whole optimizer step, on all ranks.

    It takes the Trainer's arguments. `train_dataset` and `eval_dataset` are examples, or whatever `sy.encode` takes.
    Further keyword arguments are the settings on data and on the objective, `micro_batch_tokens` and `fast_paths`.
    """
