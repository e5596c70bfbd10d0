"""Refuses the setups of a Trainer in which the weighted loss or an evaluation would be wrong."""

from typing import Any

from transformers import Trainer

from steelyard.distributed import fsdp
from steelyard.errors import SteelyardError
from steelyard.hf import sft
from steelyard.logging import warn
from steelyard.losses.selection import needs_reference, trains_questions
from steelyard.settings.evaluation import ChoiceSettings
from steelyard.settings.training import ObjectiveSettings

_NO_LOGITS = "needs all logits, which are never materialised"
_PER_BACKWARD = "updates in every backward pass, and a step has several. Choose another optimizer"


def check_bases(name: str, bases: tuple[type, ...]) -> None:
    """Checks the classes that come after `WeightedLossMixin` in a subclass."""
    for base in (base for base in bases if base is not Trainer):
        if not sft.is_library_class(base):
            for method in ("compute_loss", "_prepare_dataset"):
                if method in vars(base):
                    warn(f"WeightedLossMixin replaces {base.__name__}.{method}, which will not be called.")
        elif not base.__name__.endswith(("SFTTrainer", "BaseTrainer", "UnslothTrainer")):
            raise SteelyardError(
                f"{base.__name__} has a loss and batches of its own. Derive {name} from SFTTrainer or Trainer; "
                "objective='dpo' and objective='kto' train on preferences."
            )


def check_parallelism(trainer: Any) -> None:
    """Allows DDP and FSDP2, in which a rank can wait for the others with dummy passes."""
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    splits_rows = layout is not None and layout.total_size > layout.dp_replicate_size * layout.dp_shard_size
    by_transformers = getattr(trainer, "is_distributed_loading_by_transformers", False)
    obstacles = {
        "DeepSpeed is not supported. To shard the model, use FSDP2 or sy.train": trainer.is_deepspeed_enabled,
        "FSDP1 is not supported. Set fsdp_config={'version': 2}, or fsdp_version: 2 in Accelerate's config": (
            trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
        ),
        "Tensor and context parallelism, and sharding in from_pretrained, are not supported. Load the model whole, "
        "and use FSDP2": splits_rows or by_transformers or (getattr(trainer.model, "tp_size", None) or 1) > 1,
        "With layerdrop the ranks would gather different layers under FSDP. Set it to 0 in the model's config": (
            trainer.is_fsdp_enabled and fsdp.has_layerdrop(trainer.model.config)
        ),
    }
    _refuse(obstacles)


def check_generation(trainer: Any, *, generates: bool) -> None:
    if generates and trainer.is_fsdp_enabled and trainer.model.config.is_encoder_decoder:
        raise SteelyardError("An encoder-decoder cannot generate under FSDP. Use DDP, or evaluate the saved model.")


def check_objective(trainer: Any, settings: ObjectiveSettings) -> None:
    """Refuses what does not go with the objective."""
    if not trains_questions(settings):
        if name := min(settings.model_fields_set & ChoiceSettings.model_fields.keys(), default=None):
            raise SteelyardError(f"{name} is for objective='choices'. To evaluate choices, give it to EvalCallback.")
    elif trainer.args.metric_for_best_model in ("loss", "eval_loss"):
        raise SteelyardError("Choices are evaluated by accuracy, with no loss. Set metric_for_best_model to acc.")
    if trainer.model_init and needs_reference(settings) and settings.reference_model is None:
        raise SteelyardError("With model_init the reference model is not known before training. Set reference_model.")


def check_training(trainer: Any, *, has_collator: bool) -> None:
    """Raises one error that lists every obstacle to a weighted loss."""
    check_parallelism(trainer)
    args, loading = trainer.args, trainer.args.accelerator_config
    distributed, optimizer = args.world_size > 1, str(getattr(args.optim, "value", args.optim))
    is_unordered, has_static_graph = distributed and not args.dataloader_in_order, distributed and args.ddp_static_graph
    has_loss_func = callable(trainer.compute_loss_func)
    obstacles = {
        f"The Trainer would use DataParallel on {args.n_gpu} GPUs, which cannot split a packed batch. "
        "Launch with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES": args.n_gpu > 1,
        "data_collator would not be used, since Steelyard collates its own batches. Leave it out. "
        "To mask or weight tokens, give rows with a prompt and a completion, with pieces or with labels": has_collator,
        f"compute_loss_func {_NO_LOGITS}. Leave it out, and put weights in the rows": has_loss_func,
        f"compute_metrics {_NO_LOGITS}. Use EvalCallback, which takes functions too": trainer.compute_metrics,
        f"preprocess_logits_for_metrics {_NO_LOGITS}. Leave it out": trainer.preprocess_logits_for_metrics,
        f"label_smoothing_factor {_NO_LOGITS}. Set it to 0": args.label_smoothing_factor,
        "fp8 is not supported. Use bf16": trainer.accelerator.mixed_precision == "fp8",
        f"optim {optimizer} {_PER_BACKWARD}": "lomo" in optimizer or "layerwise" in optimizer,
        "train_sampling_strategy batch_rebalance evens out padding, and rows are packed here. "
        "Use random": args.train_sampling_strategy == "batch_rebalance",
        "dispatch_batches can send only tensors. Leave it out of accelerator_config": loading.dispatch_batches,
        "Without even_batches the ranks would take different numbers of steps. Turn it on: the rows that it "
        "repeats are not counted twice": distributed and not loading.even_batches,
        "Without dataloader_in_order the rows repeated in the last batch cannot be found. Turn it on": is_unordered,
        "ddp_static_graph needs the same micro-batches in every step. Turn it off": has_static_graph,
    }
    _refuse(obstacles)


def _refuse(obstacles: dict[str, Any]) -> None:
    if found := [f"{message}." for message, present in obstacles.items() if present]:
        raise SteelyardError("\n".join(found))
