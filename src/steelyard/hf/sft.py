"""TRL's `SFTTrainer` as the base of a weighted trainer: it loads and adapts the model, and Steelyard reads the rows."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from steelyard.data.tokens.limits import limits_of, max_seq_length
from steelyard.errors import counted
from steelyard.hf import feeding
from steelyard.hf.arguments import Arguments, TrainerSettings
from steelyard.logging import warn
from steelyard.model import introspect, patches
from steelyard.progress import show
from steelyard.settings.data import DataSettings

# These values keep SFTTrainer from checking or setting up its own collator and loss, which are not used.
_WHILE_CONSTRUCTED = {"packing": False, "padding_free": False, "assistant_only_loss": False, "loss_type": "nll"}
_DEFAULT_MAX_LENGTH = 1024  # of an SFTConfig, which does not record whether the user has set it


def is_sft_trainer(kind: type) -> bool:
    """Recognises the class by its name, since Unsloth replaces the class by an edited copy."""
    return any(base.__name__.endswith("SFTTrainer") and hasattr(base, "_prepare_dataset") for base in kind.__mro__)


def is_library_class(kind: type) -> bool:
    return kind.__module__.startswith(("trl.", "unsloth", "Unsloth"))


@contextmanager
def constructing(trainer: Any, arguments: Arguments) -> Iterator[None]:
    """Surrounds `SFTTrainer.__init__`, which accepts only data from the `datasets` library.

    Other data is replaced by a placeholder, and is put back afterwards.
    """
    from datasets import Dataset, IterableDataset

    others = {}
    for name in ("train_dataset", "eval_dataset"):
        data = arguments[name]
        if data is not None and not isinstance(data, Dataset | IterableDataset):
            others[name] = data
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


def with_sft_config(settings: TrainerSettings, trainer: Any, tokenizer: Any, asked: int | None) -> TrainerSettings:
    """Fills in the settings that were not given from the `SFTConfig`, and warns of its fields that cannot apply.

    `asked` is the config's `max_length` as the user passed it.
    """
    args = trainer.args
    mapped = _length_settings(trainer, tokenizer, asked)
    if args.completion_only_loss is False:
        mapped["prompt_weight"] = 1.0
    if args.loss_type == "dft":
        mapped["objective"] = "dft"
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


def _length_settings(trainer: Any, tokenizer: Any, asked: int | None) -> dict[str, Any]:
    """Returns `max_length` and `long_rows`. Only a limit that the user has chosen cuts a row at its end."""
    args = trainer.args
    if not args.max_length:
        return {}
    mapped: dict[str, Any] = {}
    is_from_unsloth = args.max_length != asked and args.max_length == max_seq_length(trainer.model)
    if args.max_length != _DEFAULT_MAX_LENGTH and not is_from_unsloth:
        positions = limits_of(DataSettings(), tokenizer, introspect.data_config(trainer.model)).tokens
        mapped["max_length"] = min(args.max_length, positions or args.max_length)
        mapped["long_rows"] = "cut_end"
    if getattr(args, "truncation_mode", None) == "keep_end":
        mapped["long_rows"] = "cut_prompt"
    if args.packing and args.packing_strategy != "bfd":
        mapped["long_rows"] = "split"
    return mapped


def tell_of_uncut_rows(trainer: Any) -> None:
    """Says so if examples are longer than TRL's default limit, since the user may have set that number on purpose."""
    items = trainer.train_dataset
    is_default = trainer.args.max_length == _DEFAULT_MAX_LENGTH and not trainer.steelyard_settings.max_length
    if not is_default or not isinstance(items, feeding.TrainItems) or not trainer.is_world_process_zero():
        return
    if count := items.count_longer(_DEFAULT_MAX_LENGTH):
        show(
            f"TRL's default max_length of {_DEFAULT_MAX_LENGTH:,} does not apply, and would cut "
            f"{counted(count, 'example')}. For that limit, give max_length={_DEFAULT_MAX_LENGTH} to the trainer itself."
        )
