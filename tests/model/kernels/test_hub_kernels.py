"""Hub kernels are tried as each call will use them. One that fails is turned off, with one warning."""

import sys
from contextlib import ExitStack

import pytest
import torch
from accelerate import Accelerator
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from checkpoints import tiny_checkpoint
from hf_ranks import Gradients, arguments
from processes import on_ranks
from stand_ins import hub as hub_stand_ins
from stand_ins.hub import RaisingSilu, Rope, RopeWithoutBackward, Silu, SiluWithoutBackward, kernel_for, offering
from tiny import assert_same_gradients, dense_loss, gradients, random_examples, tiny_model
from transformers import PreTrainedModel
from trials import ROWS

import steelyard as sy
from steelyard import compat
from steelyard.generation.decoders import CausalDecoder, decoder_for
from steelyard.hf import WeightedTrainer
from steelyard.model.forward.tree_recurrence import mixers_of
from steelyard.model.kernels import hub_kernels

pytestmark = pytest.mark.skipif(not compat.loads_hub_kernels_by_default(), reason="transformers loads no kernels")
WARNING = "Going without hub kernels"


@pytest.fixture
def hub():
    with ExitStack() as stack:
        yield lambda training, inference, name="SiLU": stack.enter_context(offering(name, training, inference))


def gate_moves(model, tokenizer, **settings):
    before = model.model.layers[0].mlp.gate_proj.weight.clone()
    sy.train(model, tokenizer, ROWS, evals={"val": ROWS}, eval_every=1, max_steps=2, lr=1e-2, warmup=0, **settings)
    return not torch.equal(before, model.model.layers[0].mlp.gate_proj.weight)


def test_training_uses_the_hub_kernels_for_training(hub, model_folder, caplog):
    hub(training=Silu, inference=SiluWithoutBackward)
    model, tokenizer = sy.load(model_folder)
    assert gate_moves(model, tokenizer)
    assert hub_kernels.in_use(model)
    assert "Going without" not in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_a_hub_kernel_without_a_backward_pass_is_turned_off(training, dtype, hub, model_folder, caplog):
    hub(training=SiluWithoutBackward, inference=SiluWithoutBackward)
    model = sy.load(model_folder)[0].to(dtype).train(training)
    examples = random_examples(0, longest=200)
    assert hub_kernels.in_use(model)
    actual = gradients(model, sy.loss(model, examples))
    plain = tiny_model(dtype=dtype)
    assert_same_gradients(actual, gradients(plain, dense_loss(plain, examples)), 0.05)
    assert caplog.text.count(WARNING) == 1


@pytest.mark.parametrize("inference", [None, Silu], ids=["at loading", "at training"])
def test_offline_a_run_goes_on_without_hub_kernels(inference, hub, model_folder, caplog):
    hub(training=None, inference=inference)
    assert gate_moves(*sy.load(model_folder))
    assert WARNING in caplog.text


@pytest.mark.parametrize(
    ("name", "kernel", "is_kept"),
    [
        ("rotary_pos_emb", Rope, True),
        ("rotary_pos_emb", RopeWithoutBackward, False),
        ("rotary_pos_emb", hub_stand_ins.RopeWithoutGradientOfQueries, False),
        ("RMSNorm", hub_stand_ins.NormWithoutGradientOfWeight, False),
        ("SiLU", hub_stand_ins.WrongSilu, False),
    ],
)
def test_the_gradients_are_right_whatever_a_kernel_does(name, kernel, is_kept, hub, model_folder, model, caplog):
    hub(kernel, kernel, name)
    loaded = sy.load(model_folder)[0].train()
    examples = random_examples(0)
    assert hub_kernels.in_use(loaded)
    actual = gradients(loaded, sy.loss(loaded, examples))
    assert_same_gradients(actual, gradients(model, dense_loss(model, examples)), 1e-4)
    assert bool(hub_kernels.in_use(loaded)) == is_kept
    assert caplog.text.count(f"{WARNING}, which is slower (the kernel for {name}") == (not is_kept)


def gate_has_gradient_in_train(model, tokenizer, _):
    return gate_moves(model, tokenizer, precision="bf16")


def gate_has_gradient_under_autocast(model, *_):
    with torch.autocast("cpu", torch.bfloat16):
        loss = sy.loss(model.train(), random_examples(0))
    return "model.layers.0.mlp.gate_proj.weight" in gradients(model, loss)


def gate_has_gradient_under_accelerate(model, *_):
    model = Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    return "model.layers.0.mlp.gate_proj.weight" in gradients(model, sy.loss(model.train(), random_examples(0)))


def gate_has_gradient_in_the_trainer(model, tokenizer, folder):
    seen = Gradients()
    args = arguments(folder, bf16=True, max_steps=1)
    WeightedTrainer(model, args, train_dataset=ROWS, processing_class=tokenizer, callbacks=[seen]).train()
    return "model.layers.0.mlp.gate_proj.weight" in seen.steps[0]


@pytest.mark.parametrize(
    "has_gradient",
    [
        gate_has_gradient_in_train,
        gate_has_gradient_under_autocast,
        gate_has_gradient_under_accelerate,
        gate_has_gradient_in_the_trainer,
    ],
)
def test_a_kernel_that_passed_in_fp32_is_tried_again_in_bf16(has_gradient, hub, model_folder, tmp_path, caplog):
    hub(hub_stand_ins.SiluWithoutBackwardInHalfPrecision, Silu)
    model, tokenizer = sy.load(model_folder)
    sy.loss(model.train(), random_examples(0))
    assert WARNING not in caplog.text
    assert has_gradient(model.eval(), tokenizer, tmp_path)
    assert WARNING in caplog.text


def test_a_kernel_for_half_precision_alone_serves_a_run_in_bf16(hub, model_folder, caplog):
    hub(hub_stand_ins.SiluForHalfPrecision, hub_stand_ins.SiluForHalfPrecision)
    model, tokenizer = sy.load(model_folder)
    assert gate_moves(model, tokenizer, precision="bf16")
    assert hub_kernels.in_use(model)
    assert "slower" not in caplog.text


CALLS = {
    "evaluate": lambda model, tokenizer: sy.evaluate(model, tokenizer, {"a": ROWS})["a/loss"],
    "generate": lambda model, tokenizer: sy.generate(model, tokenizer, ["one", "the cat is"], max_new_tokens=4),
    "generate on a tree": lambda *given: sy.generate(*given, ["one " * 20 + end for end in "ab"], max_new_tokens=4),
    "loss": lambda model, _: sy.loss(model, random_examples(0)).item(),
    "logprobs": lambda model, _: torch.no_grad()(sy.logprobs)(model, random_examples(0))[0].tolist(),
    "train": lambda *given: sy.train(*given, ROWS, evals={"a": ROWS}, max_steps=1).metrics["a/loss"],
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.partly_slow(quick=3)
def test_every_call_goes_on_without_a_kernel_that_raises(call, hub, model_folder, model, tokenizer, warned):
    expected = CALLS[call](model, tokenizer)
    hub(RaisingSilu, RaisingSilu)
    assert CALLS[call](*sy.load(model_folder)) == expected
    (message,) = [message for message in warned if "slower" in message]
    assert message.startswith(WARNING)
    assert "no kernel image" in message


def raising(*_, **__):
    raise RuntimeError("no kernel image is available for execution on the device")


def test_a_kernel_that_only_decoding_calls_does_not_cost_the_kv_cache(hub, tokenizer, warned):
    model = tiny_checkpoint("LFM2")
    settings = {"max_new_tokens": 4}
    expected = sy.generate(model, tokenizer, ["one two"], **settings)
    kernel = kernel_for(sys.modules[type(model).__module__].causal_conv1d_update, raising)
    hub(kernel, kernel, "causal_conv1d_update")
    model.set_use_kernels(True)
    assert sy.generate(model, tokenizer, ["one two"], **settings) == expected
    assert decoder_for(model).decoder is CausalDecoder
    assert [message.startswith(WARNING) for message in warned if "slower" in message] == [True]


@pytest.mark.parametrize("is_right", [True, False])
def test_a_fused_kernel_without_code_of_its_own_is_compared_with_its_layer(is_right, hub):
    model = tiny_checkpoint("Granite 4").train()
    mixer = mixers_of(model)[0]
    plain = mixers_of(tiny_checkpoint("Granite 4"))[0]
    plain.in_proj = torch.nn.Identity()

    def fused(_, projected, *args, **kwargs):
        plain.in_proj.register_forward_hook(lambda *_: projected)
        plain.load_state_dict({name: p for name, p in mixer.state_dict().items() if "in_proj" not in name})
        return (1 if is_right else 2) * plain(projected[..., : mixer.hidden_size])

    kernel = kernel_for(sys.modules[type(mixer).__module__].mamba2_split_conv1d_scan_combined, fused)
    hub(kernel, kernel, "mamba_split_conv1d_scan_combined")
    model.set_use_kernels(True)
    with torch.no_grad():
        sy.logprobs(model, random_examples(0))
    assert bool(hub_kernels.in_use(model)) == is_right


def test_a_kernel_behind_the_hook_of_a_device_map_is_turned_off_and_the_hook_stays(hub, model, caplog):
    examples = random_examples(0)
    expected = gradients(model, dense_loss(model, examples))
    hub(SiluWithoutBackward, SiluWithoutBackward)
    activation = add_hook_to_module(model.model.layers[0].mlp.act_fn, AlignDevicesHook(execution_device="cpu"))
    hooked_forward = activation.forward
    model.train().set_use_kernels(True)
    assert_same_gradients(gradients(model, sy.loss(model, examples)), expected, 1e-4)
    assert activation.forward is hooked_forward


def test_a_kernel_that_the_user_put_in_is_turned_off_too(hub, model):
    from kernels import Mode, kernelize

    examples = random_examples(0)
    expected = gradients(model, dense_loss(model, examples))
    hub(RopeWithoutBackward, RopeWithoutBackward, "rotary_pos_emb")
    kernelize(model, mode=Mode.TRAINING)
    assert_same_gradients(gradients(model, sy.loss(model, examples)), expected, 1e-4)


def test_offline_the_weights_are_read_once(hub, model_folder, monkeypatch, caplog):
    hub(None, None)
    loads = []
    post_init = PreTrainedModel.post_init
    monkeypatch.setattr(PreTrainedModel, "post_init", lambda self: loads.append(type(self).__name__) or post_init(self))
    sy.load(model_folder)
    assert loads.count("LlamaForCausalLM") == 1
    assert WARNING in caplog.text


def test_the_environment_can_forbid_kernels(hub, model_folder, monkeypatch, caplog):
    hub(Silu, Silu)
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    assert not hub_kernels.in_use(sy.load(model_folder)[0])
    assert WARNING not in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's loopback")
@pytest.mark.slow
def test_under_fsdp_all_ranks_keep_their_kernels_or_none_does(model_folder, model, tokenizer):
    grad_norm = pytest.approx(
        sy.train(model, tokenizer, ROWS, max_steps=1, precision="fp32").metrics["grad_norm"], 1e-4
    )
    cases = [
        ("SiLU", (Silu, Silu)),
        ("rotary_pos_emb", (RopeWithoutBackward, RopeWithoutBackward)),
        ("rotary_pos_emb", (Rope, None)),
        ("SiLU", (SiluWithoutBackward, RaisingSilu)),
        ("rotary_pos_emb", (Rope, RopeWithoutBackward)),
    ]
    expected = [(grad_norm, True, False)] + [(grad_norm, False, True)] * 4
    assert on_ranks(2, hub_stand_ins.sharded_runs, model_folder, cases) == [expected, expected]
