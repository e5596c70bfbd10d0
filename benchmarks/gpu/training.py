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
    if opt_in:
        settings |= {"compile": True, "fast_paths": {"triton_softmax": True}}
    return _steelyard(work, work.model(kernels=not opt_in), work.examples(), settings)


def steelyard_on_a_small_card(work: Work) -> Measured:
    """Trains LoRA in fp16 on two long examples at once, with this process held to a small card's memory."""
    if work.device == "cuda":
        _, total_bytes = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(min(SMALL_CARD_BYTES / total_bytes, 1.0))
    settings = {"batch_size": 2, "precision": "fp16", "lora": 16, "micro_batch_tokens": 2 * work.longest}
    return _steelyard(work, work.model(torch.float16), work.weighted_examples(), settings)


def _steelyard(work: Work, model: Any, examples: list[sy.Example], settings: dict[str, Any]) -> Measured:
    settings |= {"epochs": work.epochs, "lr": LR, "schedule": "constant", "warmup": 0, "shuffle": False}
    history = sy.train(model, tokenizer(), examples, progress=False, **settings).history
    last_steps = history[work.steps - 1 :: work.steps]  # of each epoch
    ends = [0.0] + [line["elapsed"] for line in last_steps]
    losses = np.reshape([line["loss"] for line in history], (-1, work.steps))  # [epochs, steps]
    return _measured(ends, losses.mean(axis=1).tolist())


def trl(work: Work, attention: str, layers: str = "plain", micro_batch_size: int | None = None) -> Measured:
    """`layers` is `plain`, `compiled` or `liger`. By default a whole batch goes through the model at once."""
    from trl import SFTConfig, SFTTrainer

    model = _peer_model(work, attention, kernels=layers == "plain")
    if layers == "compiled":
        for layer in model.model.layers:
            layer.compile(dynamic=True)
    options = {"padding_free": attention == "varlen", "max_length": None, "use_liger_kernel": layers == "liger"}
    arguments = SFTConfig(**options, **_arguments(work, micro_batch_size or work.batch_size))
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

    # The batch is one packed sequence, and the kernel takes it as [tokens, heads, head size].
    packed = [part[0].transpose(0, 1).to(value.dtype).contiguous() for part in (query, key, value)]
    layout = [batch[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")]
    output = varlen_attn(*packed, *layout, scale=scaling, window_size=(-1, 0), **VARLEN_GQA)
    return output[None], None


def _arguments(work: Work, micro_batch_size: int) -> dict[str, Any]:
    return {
        **NO_CHECKPOINTING,
        "output_dir": tempfile.mkdtemp(),
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": work.batch_size // micro_batch_size,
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
    labels = []
    for example in examples:
        pairs = zip(example.tokens, example.weights, strict=True)
        labels.append([token if weight else -100 for token, weight in pairs])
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
    clock = _EpochClock()
    trainer.add_callback(clock)
    trainer.train()
    losses = [float(line["loss"]) for line in trainer.state.log_history if "loss" in line]
    return _measured(clock.ends, losses)


def _measured(ends: list[float], losses: list[float]) -> Measured:
    allocated = torch.cuda.max_memory_allocated() / 1e9
    reserved = torch.cuda.max_memory_reserved() / 1e9
    return Measured(np.diff(ends).tolist(), losses, allocated, reserved)
