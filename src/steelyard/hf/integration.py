"""What `WeightedTrainer` and `EvalCallback` share: reading a Trainer's setup, checking it, and evaluating in it."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from steelyard.devices import HALF_DTYPES
from steelyard.distributed.process_group import Ranks
from steelyard.errors import SteelyardError
from steelyard.evals.sets import EvalSet, run_and_write, warn_if_no_metrics
from steelyard.losses.base import Denominators
from steelyard.losses.selection import needs_reference
from steelyard.losses.step import MicroBatch, StepLoss
from steelyard.model import patches
from steelyard.settings.evaluation import ChoiceSettings, ComputeSettings
from steelyard.settings.training import ObjectiveSettings

_NO_LOGITS = "needs all logits, which are never materialised"
_PER_BACKWARD = "updates in every backward pass, and a step has several. Choose another optimizer"


class StepMetrics:
    """Sums one rank's shares of the objective's metrics until the Trainer logs."""

    def __init__(self) -> None:
        self.steps = 0
        self._sums: Counter[str] = Counter()

    def add(
        self, step_loss: StepLoss, micro_batch: MicroBatch, log_odds: Tensor | None, denominators: Denominators
    ) -> None:
        shares = step_loss.metrics([], np.zeros(0), denominators)
        if shares and log_odds is not None:  # only then is it worth waiting for the device
            shares = step_loss.metrics([micro_batch], log_odds.cpu().double().numpy(), denominators)
        self._sums.update(shares)

    def pop(self) -> dict[str, float]:
        """Returns the means over the steps, and starts afresh. Every rank must call it."""
        sums, steps, self._sums, self.steps = self._sums, self.steps, Counter(), 0
        if not sums:
            return {}
        return dict(zip(sums, (Ranks.present().all_reduce(list(sums.values())) / steps).tolist(), strict=True))


def tokenizer_of(trainer: Any) -> Any:
    given = trainer.processing_class
    if given is None:
        raise SteelyardError("The trainer has no tokenizer. Give it one as processing_class.")
    return given if hasattr(given, "eos_token_id") else getattr(given, "tokenizer", given)


def precision_of(trainer: Any) -> str:
    """Returns the trainer's mixed precision, or `auto`, which runs the model as it is."""
    accelerator = trainer.accelerator
    mixed = accelerator.native_amp and accelerator.mixed_precision in HALF_DTYPES
    return str(accelerator.mixed_precision) if mixed else "auto"


def evaluate(trainer: Any, eval_set: EvalSet, settings: ComputeSettings, path: Path | None = None) -> dict[str, float]:
    """Returns a set's metrics as `NAME/METRIC`, the same on every rank. Only numbers, since trackers take no tables."""
    if callable(getattr(trainer.optimizer, "eval", None)):
        trainer.optimizer.eval()  # a schedule-free optimizer keeps other weights for evaluation
    if settings.precision == "auto":
        settings = settings.model_copy(update={"precision": precision_of(trainer)})
    ranks = Ranks.present()
    with patches.without_accelerate_autocast(trainer.model):
        result = run_and_write(trainer.model, tokenizer_of(trainer), eval_set, settings, path, ranks)
    warn_if_no_metrics(result, eval_set.name)
    # The ranks must agree on the best model and on early stopping, and a user's function may differ between them.
    return ranks.broadcast({name: value for name, value in result.metrics.items() if isinstance(value, int | float)})


def check_whole_model(trainer: Any) -> None:
    """Refuses a sharded model, since the ranks run different numbers of forward passes."""
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    sharded = getattr(trainer, "is_distributed_loading_by_transformers", False) or (
        layout is not None and layout.total_size > layout.dp_replicate_size
    )
    kinds = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP": trainer.is_fsdp_enabled or trainer.args.fsdp,
        "Tensor, context or shard parallelism": sharded or (getattr(trainer.model, "tp_size", None) or 1) > 1,
    }
    for name, used in kinds.items():
        if used:
            raise SteelyardError(
                f"{name} is not supported inside a Trainer. Launch with plain torchrun; "
                "to shard the model, use sy.train with parallel set to fsdp."
            )


def check_objective(trainer: Any, settings: ObjectiveSettings) -> None:
    """Refuses what does not go with the objective."""
    if settings.objective != "choices":
        for name in sorted(settings.model_fields_set & ChoiceSettings.model_fields.keys()):
            raise SteelyardError(f"{name} is for objective='choices'. To evaluate choices, give it to EvalCallback.")
    elif trainer.args.metric_for_best_model in ("loss", "eval_loss"):
        raise SteelyardError("Choices are evaluated by accuracy, with no loss. Set metric_for_best_model to acc.")
    if trainer.model_init and needs_reference(settings) and settings.reference_model is None:
        raise SteelyardError("With model_init the reference model is not known before training. Set reference_model.")


def check_training(trainer: Any, *, has_collator: bool) -> None:
    """Raises one error that lists every obstacle to a weighted loss."""
    check_whole_model(trainer)
    args, loading = trainer.args, trainer.args.accelerator_config
    distributed, optimizer = args.world_size > 1, str(getattr(args.optim, "value", args.optim))
    obstacles = {
        f"The Trainer would use DataParallel on {args.n_gpu} GPUs, which cannot split a packed batch. "
        "Launch with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES": args.n_gpu > 1,
        "data_collator would not be used, since Steelyard collates its own batches. Leave it out, "
        "and put labels or weights in the rows": has_collator,
        f"compute_loss_func {_NO_LOGITS}. Leave it out, and put weights in the rows": trainer.compute_loss_func,
        f"compute_metrics {_NO_LOGITS}. Use EvalCallback, which takes functions too": trainer.compute_metrics,
        f"preprocess_logits_for_metrics {_NO_LOGITS}. Leave it out": trainer.preprocess_logits_for_metrics,
        f"label_smoothing_factor {_NO_LOGITS}. Set it to 0": args.label_smoothing_factor,
        "neftune_noise_alpha scales its noise by the length of a padded batch, and rows are packed here. "
        "Leave it out": args.neftune_noise_alpha,
        "use_liger_kernel replaces lm_head's loss, as Steelyard does. Turn it off": args.use_liger_kernel,
        "torch_compile would be bypassed, since hooks take over lm_head. Turn it off": args.torch_compile
        or trainer.accelerator.state.dynamo_plugin.backend != "NO",
        "fp8 is not supported. Use bf16": trainer.accelerator.mixed_precision == "fp8",
        f"optim {optimizer} {_PER_BACKWARD}": "lomo" in optimizer or "layerwise" in optimizer,
        "train_sampling_strategy batch_rebalance evens out padding, and rows are packed here. "
        "Use random": args.train_sampling_strategy == "batch_rebalance",
        "dispatch_batches can send only tensors. Leave it out of accelerator_config": loading.dispatch_batches,
        "Without even_batches the ranks would take different numbers of steps. Turn it on: the rows that it "
        "repeats are not counted twice": distributed and not loading.even_batches,
        "Without dataloader_in_order the rows repeated in the last batch cannot be found. Turn it on": distributed
        and not args.dataloader_in_order,
        "ddp_static_graph needs the same micro-batches in every step. Turn it off": distributed
        and args.ddp_static_graph,
    }
    if found := [f"{message}." for message, present in obstacles.items() if present]:
        raise SteelyardError("\n".join(found))
