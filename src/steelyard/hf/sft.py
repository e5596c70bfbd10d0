"""TRL's `SFTTrainer` as the base of a weighted trainer: it loads and adapts the model, and Steelyard reads the rows."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from steelyard.data.tokens.limits import limits_of
from steelyard.hf import feeding
from steelyard.hf.arguments import Arguments, TrainerSettings
from steelyard.logging import warn
from steelyard.model import introspect, patches
from steelyard.settings.data import DataSettings

# What SFTTrainer would check or set up for a collator and a loss that are not used.
_WHILE_CONSTRUCTED = {"packing": False, "padding_free": False, "assistant_only_loss": False, "loss_type": "nll"}


def is_sft_trainer(kind: type) -> bool:
    """Goes by the name, since Unsloth replaces the class by an edited copy."""
    return any(base.__name__.endswith("SFTTrainer") and hasattr(base, "_prepare_dataset") for base in kind.__mro__)


def is_library_class(kind: type) -> bool:
    return kind.__module__.startswith(("trl.", "unsloth", "Unsloth"))


@contextmanager
def constructing(trainer: Any, arguments: Arguments) -> Iterator[None]:
    """Spans `SFTTrainer.__init__`, which takes only data of the library `datasets`. Other data is put in afterwards."""
    from datasets import Dataset, IterableDataset

    others = {name: arguments[name] for name in ("train_dataset", "eval_dataset") if arguments[name] is not None}
    others = {name: data for name, data in others.items() if not isinstance(data, Dataset | IterableDataset)}
    for name in others:
        arguments[name] = Dataset.from_dict({"text": ["a placeholder"]})
    if arguments.accepts("data_collator"):
        arguments["data_collator"] = feeding.collate  # without one, Unsloth truncates and packs the rows
    with ExitStack() as stack:
        for name, value in _WHILE_CONSTRUCTED.items():
            if hasattr(arguments["args"], name):
                stack.enter_context(patches.replaced_attribute(arguments["args"], name, value))
        yield
    vars(trainer).update(others)


def with_sft_config(settings: TrainerSettings, trainer: Any, tokenizer: Any) -> TrainerSettings:
    """Fills in the settings that were not given from the `SFTConfig`, and warns of its fields that cannot apply."""
    args, config = trainer.args, introspect.data_config(trainer.model)
    mapped: dict[str, Any] = {}
    if args.max_length:
        positions = limits_of(DataSettings(), tokenizer, config).tokens
        mapped["max_length"] = min(args.max_length, positions or args.max_length)
        mapped["long_rows"] = "cut_prompt" if getattr(args, "truncation_mode", None) == "keep_end" else "cut_end"
        if args.packing and args.packing_strategy != "bfd":
            mapped["long_rows"] = "split"
    if args.completion_only_loss is False:
        mapped["prompt_weight"] = 1.0
    if args.loss_type == "dft":
        mapped["objective"] = dft
    if args.packing:
        warn(
            "packing: rows are always packed here, but the batch size counts rows and not blocks of max_length. "
            "For as many tokens in a step, raise per_device_train_batch_size."
        )
    if getattr(args, "shuffle_dataset", False) and args.train_sampling_strategy == "sequential":
        warn("shuffle_dataset has no effect. Set train_sampling_strategy to random.")
    if getattr(trainer, "aux_loss_enabled", False) and not introspect.auxiliary_coefficient(trainer.model):
        warn(
            "The experts' load-balancing loss is left out. To add it, set output_router_logits and "
            "router_aux_loss_coef in the model's config."
        )
    return settings.model_copy(update={name: mapped[name] for name in mapped.keys() - settings.model_fields_set})


def dft(targets: Any) -> Tensor:
    """TRL's `loss_type="dft"`: each token's cross-entropy, times its probability as a constant."""
    return -targets.weights * targets.logprobs.detach().exp() * targets.logprobs
