"""The fast paths for a CPU give the model's own losses and gradients, and leave no trace."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import assert_same_gradients, dense_loss, gradients, random_examples, random_pairs, spy, tiny_model

import steelyard as sy
from steelyard import compat
from steelyard.model.forward.fast_paths import fast_paths_for, faster_ops
from steelyard.model.kernels import cpu_lora, cpu_matmuls, cpu_packed_t5, cpu_thin_linear
from steelyard.model.patches import activation_checkpointing


def with_lora(model, **options):
    config = LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False, **options)
    return get_peft_model(model, config).eval()


def assert_faster_ops_match_dense(model, examples, precision="fp32", tolerance=1e-4):
    plain = copy.deepcopy(model).double()
    expected = dense_loss(plain, examples)
    fast_paths_for(model)
    with faster_ops(model, precision):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = sy.loss(model, examples)
        actual = gradients(model, loss)
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance)
    assert_same_gradients(actual, gradients(plain, expected), tolerance)
    assert not any("forward" in vars(module) or module._forward_hooks for module in model.modules())


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("gpt2", {}), ("phi", {"use_rslora": True}), ("llama", {"use_dora": True})],
)
def test_fused_lora(family, options, monkeypatch):
    calls = spy(monkeypatch, cpu_lora, "_forward")
    assert_faster_ops_match_dense(with_lora(tiny_model(family, torch.float32), **options), random_examples(1))
    assert (len(calls) >= 8) == (not options.get("use_dora"))


def test_fused_lora_on_a_base_in_half_precision():
    model = with_lora(tiny_model(dtype=torch.bfloat16))
    assert_faster_ops_match_dense(model, random_examples(1), "bf16", tolerance=0.1)


def test_fused_lora_obeys_a_switch_between_passes():
    base = tiny_model()
    model = with_lora(base)
    examples = random_examples(2)
    with model.disable_adapter():
        expected = dense_loss(base, examples).item()
    with faster_ops(model, "fp32"), model.disable_adapter():
        assert sy.loss(model, examples).item() == pytest.approx(expected)
    assert sy.loss(model, examples).item() != pytest.approx(expected)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.1)])
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.partly_slow(quick=2)
def test_matmuls_through_onednn(adapted, precision, tolerance, monkeypatch):
    monkeypatch.setattr(cpu_matmuls, "_onednn_is_faster", lambda: True)
    monkeypatch.setattr(cpu_matmuls, "has_native_bf16", lambda _: False)
    monkeypatch.setattr(cpu_matmuls, "_MIN_DIMENSION", 2)
    monkeypatch.setattr(cpu_matmuls, "_MIN_HIDDEN_SIZE", 2)
    calls = spy(monkeypatch, compat, "onednn_matmul")
    model = tiny_model("phi", torch.float32)
    assert_faster_ops_match_dense(with_lora(model) if adapted else model, random_examples(3), precision, tolerance)
    assert len(calls) >= 3 * 12


def test_matmuls_through_fp32_are_bf16_matmuls(monkeypatch):
    monkeypatch.setattr(cpu_matmuls, "has_native_bf16", lambda _: False)
    left, right = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    with cpu_matmuls.fast_matmuls("bf16", 64):
        product = left @ right
    assert product.dtype == torch.bfloat16
    torch.testing.assert_close(product, (left.double() @ right.double()).bfloat16(), atol=1e-5, rtol=2**-7)


@pytest.mark.parametrize(("checkpointing", "positions"), [(False, 2), (True, 19)])
def test_the_last_mlp_skips_positions_without_targets(checkpointing, positions):
    model = tiny_model().train()
    examples = [sy.Example(list(range(20)), [0] * 18 + [1, -1])]
    seen = []
    expected = gradients(model, dense_loss(model, examples))
    fast_paths_for(model)
    model.model.layers[-1].mlp.up_proj.register_forward_hook(lambda _, args, __: seen.append(args[0].shape[1]))
    with activation_checkpointing(model, checkpointing):
        assert_same_gradients(gradients(model, sy.loss(model, examples)), expected, 1e-5)
    assert set(seen) == {positions}


@pytest.mark.parametrize("part", ["model.norm", "model.layers.1", "model.layers.1.mlp"])
@pytest.mark.parametrize("checked_before", [False, True])
def test_a_users_hook_sees_every_position(part, checked_before):
    model = tiny_model()
    example = sy.Example(list(range(20)), [0] * 19 + [1])
    seen = []
    if checked_before:
        fast_paths_for(model)
    model.get_submodule(part).register_forward_hook(lambda _, __, output: seen.append(output))
    sy.loss(model, [example])
    model(torch.tensor([example.tokens[:-1]]))
    torch.testing.assert_close(seen[-2], seen[-1])
    assert all(output.isfinite().all() for output in seen)


def test_a_last_layer_that_attention_follows_runs_everywhere(caplog):
    model = tiny_model(dtype=torch.bfloat16, num_hidden_layers=3)
    model.model.layers[2] = model.model.layers[0]
    paths = fast_paths_for(model)
    assert (paths.packing.layout, paths.trim_last_mlp) == ("tree", False)
    assert "runs at every position" in caplog.text


def test_a_retained_graph_gives_its_gradients_again():
    model = tiny_model()
    examples = random_examples(5)
    loss = 3 * sy.loss(model, examples)
    weight = model.lm_head.weight
    first, second = (torch.autograd.grad(loss, weight, retain_graph=keep)[0] for keep in (True, False))
    torch.testing.assert_close(first, second)
    torch.testing.assert_close(first, torch.autograd.grad(3 * dense_loss(model, examples), weight)[0])


def test_micro_batches_share_their_casts_of_the_weights(tokenizer):
    def grad_norms(tokens):
        settings = {"batch_size": 6, "epochs": 3, "lr": 1e-2, "precision": "bf16", "progress": False}
        model = tiny_model(dtype=torch.float32)
        history = sy.train(model, tokenizer, random_examples(6), micro_batch_tokens=tokens, **settings).history
        return [line["grad_norm"] for line in history]

    assert grad_norms(30) == pytest.approx(grad_norms(1000), rel=0.05)


@pytest.mark.parametrize(("shared", "tokens"), [(20, 1024), (300, 2048)])
def test_a_long_shared_prefix_gets_longer_micro_batches(shared, tokens, tokenizer, tmp_path):
    examples = [sy.Example([5] * n + [token], [0] * n + [1]) for n in (1, shared) for token in range(16)]
    sy.train(tiny_model(), tokenizer, examples, out=tmp_path / "run", save_model=False, shuffle=False)
    assert f"micro_batch_tokens: {tokens}" in (tmp_path / "run" / "config.yaml").read_text()


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_packed_t5_computes_no_padding_and_each_source_once(reentrant):
    model = tiny_model("t5", dropout_rate=0.0).train()
    examples = random_pairs(3)
    seen = []
    plain = copy.deepcopy(model)
    fast_paths_for(model)
    if reentrant is not None:
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": reentrant})
    for stack in (model.encoder, model.decoder):
        stack.final_layer_norm.register_forward_hook(lambda _, args, __: seen.append(args[0].shape[:2].numel()))
    actual = gradients(model, sy.loss(model, examples))
    assert_same_gradients(actual, gradients(plain, dense_loss(plain, examples)), 1e-5)
    up_to_last_target = [max(i + 1 for i, weight in enumerate(each.weights) if weight) for each in examples]
    assert seen == [37 + 9 + 21 + 10, sum(up_to_last_target)]
    assert not any("compute_bias" in vars(module) for module in model.modules())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_packed_t5_that_reads_another_examples_source_falls_back(dtype, monkeypatch, caplog):
    made = cpu_packed_t5._Packed
    monkeypatch.setattr(cpu_packed_t5, "_Packed", lambda *parts: made(*parts[:2], [0] * len(parts[2])))
    assert fast_paths_for(tiny_model("t5", dtype)).packing.layout == "seq2seq"
    assert "examples are padded instead of packed" in caplog.text


@pytest.mark.parametrize("family", ["phi", "t5"])
def test_linear_layers_for_few_tokens_change_no_text(family, tokenizer, monkeypatch):
    monkeypatch.setattr(cpu_thin_linear, "has_amd_with_mkl", lambda: True)
    model = tiny_model(family, torch.float32)
    prompts = ["one", "the cat is good", "two three"]
    settings = {"max_new_tokens": 8, "num_beams": 2}
    expected = sy.generate(model, tokenizer, prompts, fast_paths="cpu_matmuls=off", **settings)
    calls = spy(monkeypatch, cpu_thin_linear, "_forward")
    assert sy.generate(model, tokenizer, prompts, **settings) == expected
    assert any(layer is model.lm_head for layer, _ in calls)
    assert not any("forward" in vars(module) for module in model.modules())
