"""Today's checkpoints come back as they went in: their class, their tensors' names, their towers and side files."""

import json
import re
from itertools import chain
from pathlib import Path

import pytest
import torch
from checkpoints import CHECKPOINTS, published_class, save_checkpoint
from paths import ROOT
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import tiny_model
from transformers import AutoModelForCausalLM
from trials import ROWS, lines_of

import steelyard as sy
from steelyard.model.forward.fast_paths import fast_paths_for
from steelyard.model.loading import export
from steelyard.model.loading.lora_targets import adapted_targets

TOKENS = torch.tensor([[1, 50, 51, 52, 53, 54]])
FAST = {"lr": 0.01, "precision": "fp32", "max_steps": 2, "batch_size": 4}
FLAGS = list(chain.from_iterable((f"--{name}", value) for name, value in FAST.items()))
UNUSED_BY_TEXT = re.compile("vis(ion|ual)|audio|projector|^mtp")
USUAL_NAMES = "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    return lambda name: root / name if (root / name).exists() else save_checkpoint(name, root / name)


def tensors_in(folder):
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)
    return tensors


def assert_same_logits(first, second, atol=1e-4):
    torch.testing.assert_close(first.eval()(TOKENS).logits, second.eval()(TOKENS).logits, atol=atol, rtol=0)


def assert_whole(folder, base_folder):
    saved = tensors_in(folder)
    original = tensors_in(base_folder)
    assert saved.keys() == original.keys()
    assert all(torch.equal(saved[name].float(), original[name]) for name in original if UNUSED_BY_TEXT.search(name))
    assert {path.name for path in base_folder.glob("*.json")} <= {path.name for path in folder.iterdir()}
    classes = [json.loads((path / "config.json").read_text())["architectures"] for path in (folder, base_folder)]
    assert classes[0] == classes[1]
    assert "def predict(row)" in (folder / "README.md").read_text(encoding="utf-8")


def randomised(adapter):
    for name, weight in adapter.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.1)
    return adapter


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.partly_slow(quick=2)
def test_a_full_fine_tune(name, published, tmp_path):
    model, tokenizer = sy.load(published(name))
    history = sy.train(
        model, tokenizer, ROWS, evals={"val": ROWS}, out=tmp_path / "a", weight_decay=0.1, **FAST
    ).history
    assert history[-1]["val/loss"] < history[0]["val/loss"]
    assert_whole(tmp_path / "a/model", published(name))
    plain = published_class(name).from_pretrained(tmp_path / "a/model")
    assert_same_logits(plain, model)
    prompts = ["one", "the cat is good and"]
    options = {"max_new_tokens": 4, "do_sample": False}
    for prompt, text in zip(prompts, sy.generate(model, tokenizer, prompts, max_new_tokens=4), strict=True):
        ids = torch.tensor([tokenizer.encode(prompt)])
        output = plain.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :]
        assert text == tokenizer.decode(output, skip_special_tokens=True)


# These combine the kinds of layer that the others have.
ALIKE = ("Qwen3.5 MoE", "Qwen3-Next", "Gemma 4 MoE", "Qwen3-VL", "Gemma 3", "Mistral 3")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in ALIKE else name for name in CHECKPOINTS]
)
@pytest.mark.partly_slow(quick=1)
def test_an_adapter_trains_resumes_loads_in_peft_and_exports(name, published, command, jsonl, tmp_path):
    base_folder = published(name)
    run = tmp_path / "run"
    given = ["--model", base_folder, "--data", jsonl(ROWS), "--lora", 2, "--save-every", 1, "--out", run, *FLAGS]
    status, _, error = command("train", *given, "--activation-checkpointing")
    saved = tensors_in(run / "model")
    lines = lines_of(run)
    count = sum(tensor.numel() for tensor in saved.values())
    assert status == 0
    assert f": {count:,} of " in error
    assert [key for key in saved if re.search(rf"{UNUSED_BY_TEXT.pattern}|router|\.gate\.|expert_gate", key)] == []
    assert [key for key, tensor in saved.items() if "lora_B" in key and not tensor.any()] == []

    for folder in ("model", "checkpoints/step-000002"):
        (run / folder).rename(tmp_path / Path(folder).name)
    assert command("train", run / "config.yaml", "--resume")[0] == 0
    assert lines_of(run) == lines
    torch.testing.assert_close(tensors_in(run / "model"), saved, atol=0, rtol=0)

    ours, _ = sy.load(run / "model", precision="fp32")
    theirs = PeftModel.from_pretrained(published_class(name).from_pretrained(base_folder), run / "model")
    theirs.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(tensors_in(tmp_path / "again"), saved, atol=0, rtol=0)
    assert_same_logits(theirs, ours)

    assert command("export", run, "--out", tmp_path / "merged")[0] == 0
    assert_whole(tmp_path / "merged", base_folder)
    plain = published_class(name).from_pretrained(tmp_path / "merged")
    base = published_class(name).from_pretrained(base_folder)
    assert_same_logits(plain, ours)
    experts = {key: weight for key, weight in base.named_parameters() if weight.ndim == 3 and "experts" in key}
    assert not any(torch.equal(weight, plain.get_parameter(key)) for key, weight in experts.items())


@pytest.mark.slow
def test_the_table_of_families(published):
    lines = []
    for name in CHECKPOINTS:
        model, _ = sy.load(published(name), lora=2, precision="fp32")
        parts = {"attention": r"\.q_proj", "recurrent": r"(linear_attn|mixer|mamba)\.in_proj", "convolution": r"conv\."}
        parts |= {
            "MLP": r"(mlp|mixer|shared_expert)\.(up_proj|input_linear)|feed_forward\.w1",
            "experts": r"\.experts\.",
        }
        covered = [part for part, pattern in parts.items() if re.search(pattern, " ".join(adapted_targets(model)))]
        kept = {"towers": "vis", "processor": "preprocessor", "MTP": "mtp"}
        contents = " ".join([*tensors_in(published(name)), *(path.name for path in published(name).iterdir())])
        cells = [name, f"`{published_class(name).__name__}`", fast_paths_for(model).packing.layout, ", ".join(covered)]
        cells.append(", ".join(["merged", *(part for part, word in kept.items() if word in contents)]))
        lines.append(f"| {' | '.join(cells)} |")
    table = "\n".join(lines)
    assert table in (ROOT / "docs/reference/models.md").read_text(encoding="utf-8"), f"It is:\n{table}"


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.partly_slow(quick=6)
def test_the_usual_names_reach_attention_mlps_and_experts_but_no_tower(name, published):
    chosen = adapted_targets(sy.load(published(name), lora=2, lora_targets=USUAL_NAMES)[0])
    default = adapted_targets(sy.load(published(name), lora=2)[0])
    others = "linear_attn|in_proj|conv|per_layer"
    assert chosen == [path for path in default if not re.search(others, path)]


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (r"layers\.1\..*[qv]_proj", ["1.self_attn.q_proj", "1.self_attn.v_proj"]),
        (r"model\.layers\.1\.self_attn\.(q|o)_proj", ["1.self_attn.o_proj", "1.self_attn.q_proj"]),
        ("0.mlp.experts", ["0.mlp.experts.down_proj", "0.mlp.experts.gate_up_proj"]),
        ("2.mlp.gate,k_proj,linear_fc1", ["1.self_attn.k_proj", "2.mlp.gate.weight"]),
    ],
)
@pytest.mark.partly_slow(quick=2)
def test_regular_expressions_experts_and_routers_by_name(targets, expected, published, tmp_path):
    model, tokenizer = sy.load(published("Qwen3.5 MoE"), lora=2, lora_targets=targets, precision="fp32")
    assert adapted_targets(model) == [f"model.language_model.layers.{path}" for path in expected]
    sy.train(model, tokenizer, ROWS, lora=2, lora_targets=targets, out=tmp_path / "a", **FAST)
    assert_same_logits(sy.load(tmp_path / "a/model", precision="fp32")[0], model)


def test_what_the_adapter_or_quantize_leaves_out_is_said(published, caplog):
    model, _ = sy.load(published("gpt-oss"), lora=2, lora_dropout=0.1)
    assert "experts get no adapter" in caplog.text
    assert "experts" not in str(adapted_targets(model))
    sy.load(published("Gemma 3"), lora=2, lora_targets="q_proj,fc1")
    assert "the language model has no layer fc1" in caplog.text
    with pytest.raises(sy.SteelyardError, match="not a valid regular expression"):
        sy.load(published("Gemma 3"), lora=2, lora_targets="(q_proj")
    model, _ = sy.load(published("Qwen3 MoE"), quantize="4bit", precision="bf16")
    size = sum(weight.nbytes for name, weight in model.named_parameters() if ".experts." in name)
    assert f"They stay in 16 bits, and take {size / 1e9:,.3g} GB" in caplog.text


@pytest.mark.parametrize("targets", [["q_proj", "down_proj"], r"model\.layers\.1\..*_proj", "all-linear"], ids=str)
@pytest.mark.parametrize("name", ["Qwen3.5", "Qwen3.5 MoE"])
@pytest.mark.partly_slow(quick=2)
def test_an_adapter_of_the_text_only_class(name, targets, published, command, tmp_path):
    text_only = AutoModelForCausalLM.from_pretrained(published(name))
    rows = {"model.embed_tokens": [50], "lm_head": [51]}
    theirs = randomised(
        get_peft_model(text_only, LoraConfig(r=2, target_modules=targets, trainable_token_indices=rows))
    )
    theirs.save_pretrained(tmp_path / "a")
    assert command("export", tmp_path / "a", "--out", tmp_path / "merged")[0] == 0
    assert_whole(tmp_path / "merged", published(name))
    assert_same_logits(published_class(name).from_pretrained(tmp_path / "merged"), theirs)


@pytest.mark.parametrize("name", ["Qwen3.5", "Gemma 3", "Mistral 3", "Qwen3 MoE"])
def test_another_tools_adapter_on_the_published_class(name, published, tmp_path):
    base = published_class(name).from_pretrained(published(name))
    theirs = randomised(get_peft_model(base, LoraConfig(r=2, target_modules="all-linear")))
    theirs.save_pretrained(tmp_path)
    assert_same_logits(sy.load(tmp_path, precision="fp32")[0], theirs)


def test_an_adapter_with_the_names_of_transformers_4(published, tmp_path):
    base = published_class("Gemma 3").from_pretrained(published("Gemma 3"))
    theirs = randomised(get_peft_model(base, LoraConfig(r=2, target_modules=["up_proj"])))
    theirs.save_pretrained(tmp_path)
    old = {key.replace("model.language_model", "language_model.model"): t for key, t in tensors_in(tmp_path).items()}
    save_file(old, tmp_path / "adapter_model.safetensors")
    assert_same_logits(sy.load(tmp_path, precision="fp32")[0], theirs)


def test_a_tensor_without_a_place_is_an_error_and_a_missing_one_a_warning(published, command, jsonl, tmp_path):
    adapter = tmp_path / "a"
    sy.load(published("Qwen3.5"), lora=2)[0].save_pretrained(adapter)
    tensors = tensors_in(adapter)
    file = adapter / "adapter_model.safetensors"
    save_file({name.replace("layers.2", "layers.7"): tensor.clone() for name, tensor in tensors.items()}, file)
    for arguments in (["export", "--out", tmp_path / "b"], ["eval", "--data", jsonl(ROWS)]):
        status, _, error = command(*arguments, "--model", adapter)
        assert status == 2
        assert "would have no place" in error
        assert "layers.7" in error
    save_file({name: tensor.clone() for name, tensor in tensors.items() if "layers.2" not in name}, tmp_path / "new")
    (tmp_path / "new").replace(file)
    assert "that its config names" in command("eval", "--data", jsonl(ROWS), "--model", adapter)[2]


@pytest.mark.parametrize("name", ["Qwen3.5", pytest.param("Qwen3.5 MoE", marks=pytest.mark.slow)])
def test_a_text_only_model_is_saved_whole(name, published, tokenizer, tmp_path, caplog):
    model = AutoModelForCausalLM.from_pretrained(published(name))
    sy.train(model, tokenizer, ROWS, out=tmp_path / "a", **FAST)
    assert "text-only part" not in caplog.text
    assert_whole(tmp_path / "a/model", published(name))
    assert "AutoModelForMultimodalLM" in (tmp_path / "a/model/README.md").read_text(encoding="utf-8")
    for model_class in (published_class(name), AutoModelForCausalLM):
        assert_same_logits(model_class.from_pretrained(tmp_path / "a/model"), model)


def test_export_of_a_full_fine_tune_in_its_checkpoints_dtype(command, jsonl, tmp_path):
    base_folder = save_checkpoint("Qwen3.5", tmp_path / "base", torch.bfloat16)
    run = tmp_path / "run"
    data = jsonl(ROWS)
    given = ["--model", base_folder, "--data", data, "--eval", f"val={data}", "--out", run, *FLAGS]
    assert command("train", *given, "--keep-best", "--lr", 3, "--eval-every", 1)[0] == 0
    for flags, folder in (([], "model"), (["--best"], "best")):
        status, output, error = command("export", run, *flags, "--dtype", "bf16", "--out", tmp_path / folder)
        assert status == 0
        assert "Rounding to bf16" in output
        assert ("add --best" in error) == (not flags)
        expected = {name: tensor.bfloat16() for name, tensor in tensors_in(run / folder).items()}
        torch.testing.assert_close(tensors_in(tmp_path / folder), expected, atol=0, rtol=0)
        config = json.loads((tmp_path / folder / "config.json").read_text())
        assert config["dtype"] == "bfloat16"
        assert config["text_config"]["dtype"] == "bfloat16"
    assert not torch.equal(*(tensors_in(run / folder)["lm_head.weight"] for folder in ("model", "best")))


@pytest.mark.parametrize("damage", ["merge", "values", "name"])
def test_export_leaves_nothing_if_what_it_wrote_differs(damage, published, command, tmp_path, monkeypatch):
    randomised(sy.load(published("LFM2"), lora=2)[0]).save_pretrained(tmp_path / "a")
    save = export.save

    def save_badly(model, tokenizer, folder):
        save(model, tokenizer, folder)
        tensors = {name: tensor.clone() for name, tensor in tensors_in(folder).items()}
        name = "model.layers.0.feed_forward.w1.weight"
        weight = tensors.pop(name)
        if damage == "values":
            tensors[name] = 1.1 * weight
        save_file(tensors, folder / "model.safetensors")

    if damage == "merge":
        monkeypatch.setattr(export, "merge_adapter", lambda model: model.unload())
    else:
        monkeypatch.setattr(export, "save", save_badly)
    assert command("export", tmp_path / "a", "--out", tmp_path / "b")[0] == 2
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_checkpoint_in_mxfp4_is_unpacked_trained_and_exported(command, jsonl, tmp_path):
    base_folder = save_checkpoint("gpt-oss", tmp_path / "base", torch.bfloat16)
    tensors = {name: tensor.clone() for name, tensor in tensors_in(base_folder).items()}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(tensors, base_folder / "model.safetensors", {"format": "pt"})
    config = json.loads((base_folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (base_folder / "config.json").write_text(json.dumps(config))
    status, _, error = command(
        "train", "--model", base_folder, "--data", jsonl(ROWS), "--lora", 2, "--out", tmp_path / "a", *FLAGS
    )
    assert status == 0
    assert "stored in MXFP4" in error
    assert "the routed experts:" in error
    assert command("export", tmp_path / "a", "--out", tmp_path / "b")[0] == 0
    plain = published_class("gpt-oss").from_pretrained(tmp_path / "b")
    assert_same_logits(plain, sy.load(tmp_path / "a/model", precision="fp32")[0])

    model, tokenizer = sy.load(base_folder, precision="fp32")
    assert {p.dtype for p in model.parameters()} == {torch.float32}
    sy.train(model, tokenizer, ROWS, out=tmp_path / "c", **FAST)
    assert_same_logits(published_class("gpt-oss").from_pretrained(tmp_path / "c/model"), model)


def test_special_tokens_that_were_never_trained_get_a_warning_whose_remedy_works(model, tokenizer, tmp_path, caplog):
    special = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    chats = [{"messages": [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]}]
    for folder in ("trained", "untrained"):
        model.save_pretrained(tmp_path / folder)
        tokenizer.save_pretrained(tmp_path / folder)
        model.lm_head.weight.data[special] = 0.01
    sy.train(*sy.load(tmp_path / "trained"), chats, lora=2, **FAST)
    assert "add_tokens" not in caplog.text
    sy.train(*sy.load(tmp_path / "untrained"), chats, lora=2, **FAST)
    (remedy,) = re.findall("set add_tokens to '(.*)'", caplog.text)
    caplog.clear()
    model, tokenizer = sy.load(tmp_path / "untrained")
    trained = sy.train(model, tokenizer, chats, lora=2, add_tokens=remedy, **FAST | {"max_steps": 60}).model
    assert sy.logprobs(trained, sy.encode(chats, tokenizer))[0][-1].exp() > 0.5  # two equal rows would share it
    assert "add_tokens" not in caplog.text
    assert tokenizer.decode(special, skip_special_tokens=True) == ""


@pytest.mark.parametrize("name", ["Qwen3.5", "Gemma 3", "Gemma 4"])
@pytest.mark.partly_slow(quick=1)
def test_new_tokens_that_grow_the_embeddings_of_a_model_with_towers(name, published, command, tmp_path):
    model, tokenizer = sy.load(published(name), lora=2, precision="fp32", add_tokens=[f"<{n}>" for n in range(30)])
    rows = [{"prompt": "one <29>", "completion": "<28> two"}]
    sy.train(model, tokenizer, rows, out=tmp_path / "a", **FAST)
    assert command("export", tmp_path / "a", "--out", tmp_path / "b")[0] == 0
    tokens = torch.tensor([sy.encode(rows, tokenizer)[0].tokens])
    plain = published_class(name).from_pretrained(tmp_path / "b")
    torch.testing.assert_close(plain(tokens).logits, model.eval()(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["q_proj"], "modules_to_save": ["norm"]}, {"target_modules": ["embed_tokens", "lm_head"]}],
    ids=str,
)
def test_a_text_only_adapter_outside_the_layers_with_more_tokens_in_a_bin_file(options, published, tmp_path):
    text_only = AutoModelForCausalLM.from_pretrained(published("Qwen3.5"))
    text_only.resize_token_embeddings(310)
    theirs = randomised(get_peft_model(text_only, LoraConfig(r=2, **options)))
    theirs.save_pretrained(tmp_path, safe_serialization=False, save_embedding_layers=True)
    assert_same_logits(sy.load(tmp_path, precision="fp32")[0], theirs)


def test_an_adapter_that_does_not_fit_or_cannot_be_merged_is_named(published, command, tmp_path):
    base = published_class("LFM2").from_pretrained(published("LFM2"))
    get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj"], lora_bias=True)).save_pretrained(tmp_path / "a")
    assert "cannot be merged" in command("export", tmp_path / "a", "--out", tmp_path / "b")[2]
    config = tmp_path / "a/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"r": 3}))
    with pytest.raises(sy.SteelyardError, match=r"the adapter .* size mismatch"):
        sy.load(tmp_path / "a")


def test_a_checkpoint_in_several_files_with_layers_for_multi_token_prediction(tokenizer, tmp_path):
    shape = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
    model = tiny_model("glm4_moe", torch.float32, num_hidden_layers=3, num_nextn_predict_layers=1, **shape)
    model.config.num_hidden_layers = 2
    base_folder = tmp_path / "base"
    model.save_pretrained(base_folder, max_shard_size="40KB")
    tokenizer.save_pretrained(base_folder)
    sy.train(*sy.load(base_folder), ROWS, out=tmp_path / "a", **FAST)
    saved = tensors_in(tmp_path / "a/model")
    original = tensors_in(base_folder)
    assert (
        saved.keys()
        == original.keys()
        == json.loads(next(tmp_path.glob("a/model/*.index.json")).read_text())["weight_map"].keys()
    )
    assert all(torch.equal(saved[name], original[name]) for name in original if "layers.2" in name)


def test_layers_that_peft_leaves_out_are_named(published, monkeypatch, caplog):
    sy.load(published("LFM2"), lora=2, lora_targets="q_proj,v_proj")
    assert "PEFT has left" not in caplog.text
    monkeypatch.setattr("steelyard.model.loading.lora.peft_targets", lambda *_: {"target_modules": ["q_proj"]})
    sy.load(published("LFM2"), lora=2, lora_targets="q_proj,v_proj")
    assert "PEFT has left 1 layer out of the adapter, such as model.layers.1.self_attn.v_proj" in caplog.text
