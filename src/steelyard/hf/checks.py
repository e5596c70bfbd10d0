"""Refuses the setups of a Trainer in which the weighted loss or an evaluation would be wrong."""

from typing import Any

from transformers import Trainer

from steelyard.distributed import fsdp
from steelyard.errors import SteelyardError
from steelyard.hf import sft
from steelyard.logging import warn
from steelyard.losses.selection import needs_reference_model, trains_questions
from steelyard.settings.evaluation import ChoiceSettings
from steelyard.settings.training import ObjectiveSettings

_NO_LOGITS = "needs all the logits at once, and Steelyard never holds them"


def check_bases(name: str, bases: tuple[type, ...]) -> None:
    """Checks the classes that come after `WeightedLossMixin` in a subclass."""
    for base in bases:
        if base is Trainer:
            continue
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
    splits_sequences = layout is not None and layout.total_size > layout.dp_replicate_size * layout.dp_shard_size
    splits_tensors = (getattr(trainer.model, "tp_size", None) or 1) > 1
    is_sharded_in_loading = getattr(trainer, "is_distributed_loading_by_transformers", False)
    problems = []
    if trainer.is_deepspeed_enabled:
        problems.append("DeepSpeed is not supported. To shard the model, use FSDP2 or sy.train.")
    if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        problems.append(
            "FSDP1 is not supported. Set fsdp_config={'version': 2}, or fsdp_version: 2 in Accelerate's config."
        )
    if splits_sequences or splits_tensors or is_sharded_in_loading:
        problems.append(
            "Tensor and context parallelism, and sharding in from_pretrained, are not supported. Load the model whole, "
            "and use FSDP2."
        )
    if trainer.is_fsdp_enabled and fsdp.has_layerdrop(trainer.model.config):
        problems.append(
            "With layerdrop the ranks would gather different layers under FSDP. Set it to 0 in the model's config."
        )
    _refuse(problems)


def check_generation(trainer: Any, *, generates: bool) -> None:
    if generates and trainer.is_fsdp_enabled and trainer.model.config.is_encoder_decoder:
        raise SteelyardError("An encoder-decoder cannot generate under FSDP. Use DDP, or evaluate the saved model.")


def check_objective(trainer: Any, settings: ObjectiveSettings) -> None:
    """Refuses settings and arguments that do not work with the objective."""
    if not trains_questions(settings):
        choice_settings = settings.model_fields_set & ChoiceSettings.model_fields.keys()
        if choice_settings:
            name = min(choice_settings)
            raise SteelyardError(f"{name} is for objective='choices'. To evaluate choices, give it to EvalCallback.")
    elif trainer.args.metric_for_best_model in ("loss", "eval_loss"):
        raise SteelyardError("Choices are evaluated by accuracy, with no loss. Set metric_for_best_model to acc.")
    if trainer.model_init and needs_reference_model(settings) and settings.reference_model is None:
        raise SteelyardError("With model_init the reference model is not known before training. Set reference_model.")


def check_training(trainer: Any, *, has_collator: bool) -> None:
    """Raises one error that lists every obstacle to a weighted loss."""
    check_parallelism(trainer)
    args = trainer.args
    optimizer = str(getattr(args.optim, "value", args.optim))
    problems = []
    if args.n_gpu > 1:
        problems.append(
            f"The Trainer would use DataParallel on {args.n_gpu} GPUs, which cannot split a packed batch. "
            "Launch with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
    if has_collator:
        problems.append(
            "data_collator would not be used, since Steelyard collates its own batches. Leave it out. "
            "To mask or weight tokens, give rows with a prompt and a completion, with pieces or with labels."
        )
    if callable(trainer.compute_loss_func):
        problems.append(f"compute_loss_func {_NO_LOGITS}. Leave it out, and put weights in the rows.")
    if trainer.compute_metrics:
        problems.append(f"compute_metrics {_NO_LOGITS}. Use EvalCallback, which takes functions too.")
    if trainer.preprocess_logits_for_metrics:
        problems.append(f"preprocess_logits_for_metrics {_NO_LOGITS}. Leave it out.")
    if args.label_smoothing_factor:
        problems.append(f"label_smoothing_factor {_NO_LOGITS}. Set it to 0.")
    if trainer.accelerator.mixed_precision == "fp8":
        problems.append("fp8 is not supported. Use bf16.")
    if "lomo" in optimizer or "layerwise" in optimizer:
        problems.append(
            f"optim {optimizer} updates in every backward pass, and a step has several. Choose another optimizer."
        )
    if args.train_sampling_strategy == "batch_rebalance":
        problems.append(
            "train_sampling_strategy batch_rebalance evens out padding, but Steelyard packs its examples. Use random."
        )
    if args.accelerator_config.dispatch_batches:
        problems.append("dispatch_batches can send only tensors. Leave it out of accelerator_config.")
    if args.world_size > 1:
        problems += _problems_with_several_ranks(args)
    _refuse(problems)


def _problems_with_several_ranks(args: Any) -> list[str]:
    problems = []
    if not args.accelerator_config.even_batches:
        problems.append(
            "Without even_batches the ranks would take different numbers of steps. Turn it on: the examples that it "
            "repeats are not counted twice."
        )
    if not args.dataloader_in_order:
        problems.append(
            "Without dataloader_in_order the examples that are repeated in the last batch cannot be found. Turn it on."
        )
    if args.ddp_static_graph:
        problems.append("ddp_static_graph needs the same micro-batches in every step. Turn it off.")
    return problems


def _refuse(problems: list[str]) -> None:
    if problems:
        raise SteelyardError("\n".join(problems))
