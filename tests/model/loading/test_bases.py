"""An adapter starts from its seed, and is used on the base that it was trained on and on no other."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tiny import tiny_model
from tiny_tokenizers import tiny_tokenizer
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trials import ROWS

import steelyard as sy
from steelyard.model.loading import export, saving

TOKENS = torch.tensor([[1, 50, 51, 52]])
FAST = {"lr": 0.01, "precision": "fp32", "max_steps": 1, "progress": False}
NEW = [f"<{number}>" for number in range(20)]


def assert_same_logits(first, second):
    torch.testing.assert_close(first.eval()(TOKENS).logits, second.eval()(TOKENS).logits)


def save_model(folder, dtype=torch.float32, change=0.0):
    """`change` moves one matrix of each layer, as merging a small adapter does."""
    model = tiny_model(dtype=torch.float32, hidden_size=64, intermediate_size=64)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data += change
    model.to(dtype).save_pretrained(folder)
    tiny_tokenizer("bos").save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("loading", "training"),
    [
        pytest.param({"lora": 2}, {}, marks=pytest.mark.slow),
        ({"lora": 2, "add_tokens": NEW, "dora": True}, {}),
        pytest.param({"add_tokens": NEW}, {"lora": 2}, marks=pytest.mark.slow),
        pytest.param({"add_tokens": NEW}, {}, marks=pytest.mark.slow),
    ],
)
def test_the_runs_seed_decides_the_weights_that_load_has_drawn(loading, training, model_folder):
    state = torch.get_rng_state()
    model, tokenizer = sy.load(model_folder, precision="fp32", **loading)
    assert torch.equal(torch.get_rng_state(), state)
    parameters = set(model.parameters())
    first = sy.train(model, tokenizer, ROWS, seed=7, **FAST | training).model
    second = sy.train(model_folder, None, ROWS, seed=7, **FAST | loading | training).model
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert parameters <= set(first.parameters())


def test_the_first_weights_are_pefts_own_for_the_seed(model_folder):
    ours, _ = sy.load(model_folder, lora=2, lora_targets="q_proj", add_tokens=NEW, seed=7, precision="fp32")
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    torch.manual_seed(7)
    base.resize_token_embeddings(ours.config.vocab_size)
    theirs = get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj"]))
    name = "base_model.model.model.layers.1.self_attn.q_proj.lora_A.default.weight"
    assert torch.equal(ours.get_parameter(name), theirs.get_parameter(name))


@pytest.mark.parametrize("case", ["changed", "seeded"])
def test_an_adapter_that_is_the_users_is_not_drawn_again(case, model_folder):
    seed = {"seed": 3} if case == "seeded" else {}
    model, tokenizer = sy.load(model_folder, lora=2, precision="fp32", **seed)
    if case == "changed":
        [weight for weight in model.parameters() if weight.requires_grad][-1].data[-1, -1] += 1e-9
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    sy.train(model, tokenizer, ROWS, seed=7, **FAST | {"lr": 0})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with `base`, and `run` with an adapter on it."""
    root = tmp_path_factory.mktemp("trained")
    sy.train(save_model(root / "base"), None, ROWS, lora=2, save_every=1, out=root / "run", **FAST)
    return root


@pytest.fixture
def adapter(trained, tmp_path):
    """A copy of the run's adapter, whose base is at `models/base`."""
    adapter = shutil.copytree(trained / "run", tmp_path / "project/run") / "model"
    config = adapter / "adapter_config.json"
    base = shutil.copytree(trained / "base", tmp_path / "models/base")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(base)}))
    return adapter


@pytest.mark.parametrize("has_fingerprint", [True, False])
@pytest.mark.partly_slow(quick=1)
def test_a_moved_base_is_found_and_another_model_of_its_name_is_refused(has_fingerprint, adapter, tmp_path):
    if not has_fingerprint:  # the run's checkpoint can tell too
        (adapter / "steelyard_base.json").unlink()
    expected, _ = sy.load(adapter, precision="fp32")
    (tmp_path / "models/base").rename(tmp_path / "project/base")
    assert_same_logits(sy.load(adapter, precision="fp32")[0], expected)
    (tmp_path / "project/base").rename(tmp_path / "away")
    save_model(tmp_path / "project/base", change=1e-4)
    with pytest.raises(sy.SteelyardError, match="project/base is not the model that the adapter"):
        sy.load(adapter, precision="fp32")


def test_a_fine_tuned_copy_at_the_bases_path_is_refused(adapter, command, tmp_path, caplog):
    save_model(tmp_path / "models/base", change=1e-4)
    with pytest.raises(sy.SteelyardError, match="is not the model"):
        sy.load(adapter, quantize="4bit")
    status, _, error = command("export", adapter, "--out", tmp_path / "merged")
    assert status == 2
    assert "delete its steelyard_base.json" in error
    (adapter / "steelyard_base.json").unlink()
    sy.load(adapter, precision="fp32")
    assert "does not match the checkpoint" in caplog.text


def test_the_fingerprint_holds_for_any_way_to_load_or_store_the_base(adapter, tmp_path, warned):
    base = tmp_path / "models/base"
    for settings in ({"precision": "bf16"}, {"precision": "fp16"}, {"quantize": "4bit"}):
        sy.load(adapter, **settings)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    (base / "model.safetensors").unlink()
    torch.save(state, base / "pytorch_model.bin")
    sy.load(adapter)
    assert warned == []
    torch.save(state | {"model.norm.weight": 2 * state["model.norm.weight"]}, base / "pytorch_model.bin")
    with pytest.raises(sy.SteelyardError, match="is not the model"):
        sy.load(adapter)


def test_a_base_on_the_hub_is_checked_too(adapter, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--someone--base"
    save_model(repository / "snapshots" / ("a" * 40), change=1e-4)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    adapter = adapter.rename(tmp_path / "alone")
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "someone/base"}))
    with pytest.raises(sy.SteelyardError, match="someone/base is not the model"):
        sy.load(adapter)


@pytest.mark.parametrize("case", ["trained", "edited", "untouched", pytest.param("nameless", marks=pytest.mark.slow)])
@pytest.mark.partly_slow(quick=1)
def test_a_base_that_is_in_no_files_is_saved_with_the_run(case, model_folder, tmp_path):
    model, tokenizer = sy.load(model_folder)
    settings = {"lora": 2, "add_tokens": NEW}
    if case == "trained":
        sy.train(model, tokenizer, ROWS, **FAST)
    elif case == "nameless":
        model = tiny_model(dtype=torch.float32, tie_word_embeddings=True)
    elif case == "edited":
        model.get_input_embeddings().weight.data[51] = 0.5
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"]))
        settings = {}
    else:
        model.bfloat16()
    model = sy.train(model, tokenizer, ROWS, out=tmp_path / "a", **FAST | settings).model
    assert (tmp_path / "a/base").exists() == (case != "untouched")
    if case != "untouched":
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "a/base")
        assert_same_logits(PeftModel.from_pretrained(base, tmp_path / "a/model"), model)
        assert_same_logits(sy.load((tmp_path / "a").rename(tmp_path / "b") / "model", precision="fp32")[0], model)


def test_an_adapter_that_is_saved_without_its_changed_base_refuses_the_original(model_folder, tmp_path):
    model, tokenizer = sy.load(model_folder)
    model.model.norm.weight.data += 0.1
    saving.save(get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"])), tokenizer, tmp_path)
    with pytest.raises(sy.SteelyardError, match="was changed after it was loaded"):
        sy.load(tmp_path)


def test_an_adapter_is_evaluated_on_the_quantised_base_that_it_was_trained_on(trained, command, jsonl, tmp_path):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="fp4", bnb_4bit_compute_dtype=torch.float32)
    base = AutoModelForCausalLM.from_pretrained(trained / "base", quantization_config=config, device_map="cpu")
    result = sy.train(base, tiny_tokenizer("bos"), ROWS, evals={"v": ROWS}, lora=2, out=tmp_path / "a", **FAST)
    given = ["--model", tmp_path / "a/model", "--eval", f"v={jsonl(ROWS)}", "--precision", "fp32", "--as-json"]
    assert json.loads(command("eval", *given)[1])["v/loss"] == pytest.approx(result.metrics["v/loss"], rel=1e-5)

    output = command("export", tmp_path / "a", "--out", tmp_path / "b")[1]
    (moved,) = re.findall(r"trained on 4bit weights.* by (\S+) on average", output)
    tokens = torch.tensor([tiny_tokenizer("bos").encode(export._TEXT)[:32]])
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "b")
    before = result.model.eval()(tokens).logits[0].log_softmax(-1)
    after = merged.eval()(tokens).logits[0].log_softmax(-1)
    assert moved == f"{(before.exp() * (after - before).abs()).sum(-1).mean():.2g}"


def test_what_is_pushed_names_no_local_path(model_folder, tmp_path, monkeypatch):
    uploaded = {}

    def upload(_, repo_id, folder_path):
        uploaded.update({path.name: path.read_bytes() for path in Path(folder_path).iterdir()})

    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", lambda _, name, **__: SimpleNamespace(repo_id=name))
    monkeypatch.setattr("huggingface_hub.HfApi.upload_folder", upload)
    sy.train(model_folder, None, ROWS, lora=2, push_to_hub="a/b", out=tmp_path / "a", **FAST)
    assert uploaded.keys() == {path.name for path in (tmp_path / "a/model").iterdir()}
    assert [name for name, content in uploaded.items() if str(tmp_path.parent).encode() in content] == []
    assert json.loads((tmp_path / "a/model/adapter_config.json").read_text())["base_model_name_or_path"] == model_folder
