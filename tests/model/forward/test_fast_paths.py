"""Which path each model takes, and that a model which breaks a fast path gets a safe one."""

import copy

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from tiny import assert_matches_dense, dense_weighted_logprobs, random_examples, tiny_model
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import steelyard as sy
from steelyard.model.forward.fast_paths import fast_paths_for
from steelyard.model.forward.verify import verify_kernel

FAST = ["llama", "qwen3", "gpt2", "mistral", "gemma2", "cohere", "granite", "mixtral", "phi", "lfm2"]


def path(model):
    paths = fast_paths_for(model)
    return paths.packing.layout, paths.head


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", FAST)
def test_common_families_take_the_fast_path(family, dtype, caplog):
    assert path(tiny_model(family, dtype)) == ("tree", "linear")
    assert not [record for record in caplog.records if record.name == "steelyard"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["bloom", "mamba"])
def test_families_that_would_leak_are_padded_and_told_once(family, dtype, caplog):
    model = tiny_model(family, dtype)
    for _ in range(2):
        sy.loss(model, random_examples(0))
    assert path(model) == ("padded", "linear")
    assert caplog.text.count("padded instead of packed") == 1


def test_gemma_4_with_shared_keys_and_gemma_3_inside_its_image_model():
    shape = {"head_dim": 8, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"] * 2}
    shape |= {"num_hidden_layers": 4}
    sharing = {"num_kv_shared_layers": 2, "global_head_dim": 8, "vocab_size_per_layer_input": 300}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = tiny_model("gemma3_text", **shape).config
    with_images = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    )
    for model in (tiny_model("gemma4_text", **shape, **sharing, pad_token_id=0), with_images.double().eval()):
        assert path(model) == ("tree", "linear")
        assert_matches_dense(model, random_examples(0), tolerance=1e-4)


def test_a_cap_too_wide_to_show_on_real_logits_is_found():
    assert fast_paths_for(tiny_model("gemma2", final_logit_softcapping=5000.0)).transform.cap == 5000


def test_unknown_work_after_the_head_gets_dense_logits(caplog):
    model = tiny_model()
    assert path(model) == ("tree", "linear")
    forward = model.forward

    def clamped(**inputs):
        output = forward(**inputs)
        output.logits = output.logits.clamp(max=30)
        return output

    model.forward = clamped
    assert path(model) == ("tree", "dense")
    assert "unknown way" in caplog.text


def test_a_hook_on_the_head_is_honoured():
    model = tiny_model()
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.sin())
    assert path(model) == ("tree", "module")
    assert_matches_dense(model, random_examples(0))


def test_a_bias_added_after_the_head():
    model = tiny_model()
    model.register_buffer("final_logits_bias", torch.randn(1, 300, dtype=torch.float64))

    def add_bias(module, inputs, output):
        output.logits = output.logits + module.final_logits_bias

    model.register_forward_hook(add_bias)
    assert_matches_dense(model, random_examples(0))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_layer_that_mixes_tokens_is_caught(dtype):
    model = tiny_model(dtype=dtype)
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, out: out + 0.1 * out.cumsum(dim=1))
    assert path(model) == ("padded", "linear")


def test_a_model_that_sees_the_future_runs_one_example_at_a_time():
    model = tiny_model()
    model.model.norm.register_forward_hook(lambda module, inputs, out: out + out.mean(dim=1, keepdim=True))
    assert path(model) == ("single", "linear")
    assert_matches_dense(model, random_examples(0))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {
            "rope_type": "longrope",
            "factor": 2.0,
            "short_factor": [1.0] * 4,
            "long_factor": [5.0] * 4,
            "original_max_position_embeddings": 20,
        },
    ],
)
def test_rope_that_depends_on_the_length(rope):
    def fresh():
        return tiny_model(max_position_embeddings=20, rope_parameters={"rope_theta": 100.0, **rope})

    model = fresh()
    examples = random_examples(1, count=10)
    for _ in range(2):
        for actual, example in zip(sy.logprobs(model, examples), examples, strict=True):
            torch.testing.assert_close(actual, dense_weighted_logprobs(fresh(), example), atol=1e-5, rtol=0)
    assert path(model) == ("tree", "linear")


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_prompt_tuning():
    model = get_peft_model(tiny_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert_matches_dense(model, random_examples(0))


def test_the_model_is_left_as_it_was():
    model = tiny_model("gpt2").train()
    model.transformer.h[0].eval()

    def state():
        modules = [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
        return modules, model.config.to_dict(), model.config._attn_implementation

    before = state()
    random_state = torch.get_rng_state()
    fast_paths_for(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    sy.loss(model, random_examples(0)).backward()
    assert state() == before
    prompt = torch.tensor([[5, 6, 7]])
    outputs = [m.eval().generate(prompt, max_new_tokens=5, pad_token_id=0) for m in (model, tiny_model("gpt2"))]
    assert torch.equal(*outputs)


def test_a_model_without_a_head_is_refused():
    with pytest.raises(sy.SteelyardError, match="AutoModelForCausalLM"):
        sy.loss(AutoModel.from_config(tiny_model().config), random_examples(0))


def test_the_autocast_that_accelerate_puts_into_a_model_is_no_mismatch(model, caplog):
    model._original_forward = model.forward
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    assert (fast_paths_for(model).packing.layout, fast_paths_for(model).head, caplog.text) == ("tree", "linear", "")


def test_a_copy_is_verified_afresh():
    model = tiny_model()
    assert path(model) == ("tree", "linear")
    leaky = copy.deepcopy(model)
    leaky.model.layers[0].mlp.register_forward_hook(lambda module, inputs, out: out + 0.1 * out.cumsum(dim=1))
    assert (path(leaky), path(model)) == (("padded", "linear"), ("tree", "linear"))


def test_running_out_of_memory_in_a_check_is_no_mismatch():
    def check():
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    with pytest.raises(RuntimeError, match="allocate"):
        verify_kernel("a kernel", check, torch.device("cpu"))
