"""What differs on a GPU, with stand-ins for it."""

from datetime import timedelta

import pytest
import torch
from checkpoints import tiny_checkpoint
from transformers import LlamaForCausalLM
from transformers.activations import NewGELUActivation
from trials import ROWS

import steelyard as sy
from steelyard import compat, devices
from steelyard.distributed.process_group import set_local_gpu


@pytest.mark.parametrize("lora", [None, 2])
def test_training_leaves_the_inference_kernels_after_each_evaluation(lora, model, tokenizer):
    class WithHubKernels(LlamaForCausalLM):
        def train(self, mode=True):
            self.kernels_have_backward = mode
            return super().train(mode)

    model.__class__ = WithHubKernels
    seen = []

    def record_kernels(*_):
        if torch.is_grad_enabled():
            seen.append(model.kernels_have_backward)

    model.eval().model.embed_tokens.register_forward_hook(record_kernels)
    sy.train(model, tokenizer, ROWS, evals={"val": ROWS}, eval_every=1, max_steps=3, lora=lora)
    assert set(seen) == {True}
    assert model.kernels_have_backward == model.training


def test_gemma_3_gets_fp32_on_a_gpu_without_bf16(monkeypatch):
    monkeypatch.setattr(devices, "has_native_bf16", lambda _: False)
    gemma = tiny_checkpoint("Gemma 3").config
    other = tiny_checkpoint("LFM2").config
    configs = (gemma, gemma.text_config, other)
    chosen = [devices.resolve_precision("auto", torch.device("cuda"), config) for config in configs]
    assert chosen == ["fp32", "fp32", "fp16"]


@pytest.mark.parametrize(("driver", "visible", "warns"), [(True, "0", True), (True, "-1", False), (False, "0", False)])
def test_a_torch_without_cuda_beside_a_gpu_is_named(driver, visible, warns, monkeypatch, caplog):
    monkeypatch.setattr("shutil.which", lambda _: driver)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    devices.warn_of_unused_gpu(devices.CPU)
    assert ("built without CUDA" in caplog.text) == warns


def test_a_slurm_task_that_sees_one_gpu_takes_it(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    for name in ("WORLD_SIZE", "LOCAL_RANK", "SLURM_LOCALID"):
        monkeypatch.setenv(name, "3")
    set_local_gpu()
    assert chosen == [0]
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "a")  # then torchrun has started several ranks in the one task
    with pytest.raises(sy.SteelyardError, match="more ranks than GPUs"):
        set_local_gpu()


def test_a_groups_timeout_is_set_through_the_public_function_where_there_is_one(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.distributed, "set_timeout", lambda *args: calls.append(args), raising=False)
    compat.set_group_timeout("a group", timedelta(seconds=5))
    assert calls == [(timedelta(seconds=5), "a group")]


def test_a_callback_that_changes_the_model_is_followed(model, tokenizer):
    """A run searches for the modules to patch once, and searches again after a user's code has run."""
    seen = []

    def swap_activation(event):
        activation = NewGELUActivation()
        event.model.model.layers[0].mlp.act_fn = activation
        activation.register_forward_hook(lambda module, *_: seen.append("forward" in vars(module)))

    sy.train(model, tokenizer, ROWS, max_steps=2, callbacks=swap_activation)
    assert set(seen) == {True}  # the fused GELU has taken the place of its forward
