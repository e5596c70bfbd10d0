"""Whole training runs on a GPU: Steelyard's, and each peer's at its best settings."""

import tempfile
import time
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from transformers import AttentionInterface, DataCollatorWithFlattening, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import PrinterCallback

import steelyard as sy
from benchmarks.gpu.head import liger_loss
from benchmarks.gpu.work import LR, Work, tokenizer
from benchmarks.speed.training import NO_CHECKPOINTING
from steelyard.compat import VARLEN_GQA

SMALL_CARD_BYTES = 14.5 * 2**30  # what PyTorch can have of a 16 GB card


class Measured(NamedTuple):
    seconds: list[float]  # of each epoch
    losses: list[float]  # each epoch's mean
    allocated: float  # the peak, in GB
    reserved: float


def steelyard(work: Work, opt_in: bool = False) -> Measured:
    """`opt_in` adds compiled layers, which take the place of hub kernels, and the Triton softmax."""
    settings = {"batch_size": work.batch_size, "precision": "bf16"}
    settings |= {"compile": True, "fast_paths": {"triton_softmax": True}} if opt_in else {}
    return _steelyard(work, work.model(kernels=not opt_in), work.examples(), settings)


def steelyard_on_a_small_card(work: Work) -> Measured:
    """LoRA in fp16 on two long rows at once, with this process held to a small card's memory."""
    if work.device == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(SMALL_CARD_BYTES / torch.cuda.mem_get_info()[1], 1.0))
    settings = {"batch_size": 2, "precision": "fp16", "lora": 16, "micro_batch_tokens": 2 * work.longest}
    return _steelyard(work, work.model(torch.float16), work.weighted_examples(), settings)


def _steelyard(work: Work, model: Any, examples: list[sy.Example], settings: dict[str, Any]) -> Measured:
    settings |= {"epochs": work.epochs, "lr": LR, "schedule": "constant", "warmup": 0, "shuffle": False}
    history = sy.train(model, tokenizer(), examples, progress=False, **settings).history
    ends = [0.0] + [line["elapsed"] for line in history[work.steps - 1 :: work.steps]]
    return _measured(ends, np.reshape([line["loss"] for line in history], (-1, work.steps)).mean(axis=1).tolist())


def trl(work: Work, attention: str, layers: str = "plain", rows: int | None = None) -> Measured:
    """`layers` is `plain`, `compiled` or `liger`; `rows` is how many go through the model at once."""
    from trl import SFTConfig, SFTTrainer

    model = _peer_model(work, attention, kernels=layers == "plain")
    for layer in model.model.layers if layers == "compiled" else ():
        layer.compile(dynamic=True)
    options = {"padding_free": attention == "varlen", "max_length": None, "use_liger_kernel": layers == "liger"}
    arguments = SFTConfig(**options, **_arguments(work, rows or work.batch_size))
    return _timed(SFTTrainer(model, arguments, train_dataset=_labelled(work), processing_class=tokenizer()))


def trainer_with_liger(work: Work) -> Measured:
    """All of Liger's kernels, with its fused loss at the faster settings that Trainer does not offer."""
    from liger_kernel.transformers import functional

    functional.liger_fused_linear_cross_entropy = liger_loss
    arguments = TrainingArguments(use_liger_kernel=True, **_arguments(work, work.batch_size))
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    return _timed(Trainer(_peer_model(work, "varlen", kernels=False), arguments, collator, _labelled(work)))


def _peer_model(work: Work, attention: str, *, kernels: bool) -> Any:
    AttentionInterface.register("varlen", _varlen_attention)
    return work.model(attention=attention, kernels=kernels)


def _varlen_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **batch: Any
) -> tuple[Tensor, None]:
    """Stands in for the flash-attn package, with the FlashAttention-2 kernels that come with PyTorch."""
    from torch.nn.attention.varlen import varlen_attn

    parts = (part[0].transpose(0, 1).to(value.dtype).contiguous() for part in (query, key, value))
    layout = (batch[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
    return varlen_attn(*parts, *layout, scale=scaling, window_size=(-1, 0), **VARLEN_GQA)[None], None


def _arguments(work: Work, rows: int) -> dict[str, Any]:
    return {
        **NO_CHECKPOINTING,
        "output_dir": tempfile.mkdtemp(),
        "per_device_train_batch_size": rows,
        "gradient_accumulation_steps": work.batch_size // rows,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": work.epochs,
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "bf16": True,
        "use_cpu": work.device == "cpu",
        "logging_strategy": "epoch",
        "logging_nan_inf_filter": False,  # it waits for the GPU after every pass
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _labelled(work: Work) -> Dataset:
    examples = work.examples()
    labels = [[t if w else -100 for t, w in zip(e.tokens, e.weights, strict=True)] for e in examples]
    return Dataset.from_dict({"input_ids": [example.tokens for example in examples], "labels": labels})


class _EpochClock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())

    on_train_begin = on_epoch_end


def _timed(trainer: Trainer) -> Measured:
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(clock := _EpochClock())
    trainer.train()
    return _measured(clock.ends, [float(line["loss"]) for line in trainer.state.log_history if "loss" in line])


def _measured(ends: list[float], losses: list[float]) -> Measured:
    peaks = (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
    return Measured(np.diff(ends).tolist(), losses, *(peak / 1e9 for peak in peaks))
