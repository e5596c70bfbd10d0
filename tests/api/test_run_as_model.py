"""In Python, as in the command, a run's folder stands for its model, its tokenizer and its settings."""

import json
import shutil

import pytest
import torch
from paths import STORED
from peft import LoraConfig, get_peft_model
from tiny import dense_loss
from transformers import TrainingArguments
from trials import weights_of

import steelyard as sy
from steelyard import devices
from steelyard.hf import WeightedTrainer

ROWS = [{"q": "the cat" + " is" * n, "a": "good" + " one" * (n % 3)} for n in range(8)]
TASK = {"prompt": "two {q}", "completion": "{a}", "chat": True}
GENERATION = {"max_new_tokens": 4, "num_beams": 2}
NEW = [{"q": "football"}, {"q": "three"}]
USUAL = {"precision": "fp32", "progress": False, "lr": 3e-2, "batch_size": 4}


@pytest.fixture(scope="module", params=[{}, {"lora": 2, "add_tokens": ["cat is"]}], ids=["all weights", "adapter"])
def trained(request, model_folder, tmp_path_factory):
    """The best model is that of step 2, of 4."""
    folder = tmp_path_factory.mktemp("trained")
    data = folder / "data.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    scores = iter([0, 1, 5, 2, 3])
    evals = {"val": data, "own": lambda *_: next(scores), "text": {"data": data, "metrics": "chrf", "max_rows": 1}}
    settings = {"best_metric": "own/score", "eval_every": 1, "save_every": 1, "keep_checkpoints": 4, "max_steps": 4}
    settings |= request.param | USUAL | TASK | GENERATION
    return sy.train(model_folder, None, data, evals=evals, out=folder / "run", **settings)


@pytest.mark.parametrize(("choice", "step"), [({}, 4), ({"best": True}, 2), ({"step": 1}, 1), ({"step": 4}, 4)])
@pytest.mark.partly_slow(quick=2)
def test_each_model_of_a_run_gives_the_loss_of_its_step(choice, step, trained):
    expected = pytest.approx(trained.history[step]["val/loss"], rel=1e-5)
    assert sy.evaluate(trained.out, None, {"val": ROWS}, **choice)["val/loss"] == expected
    assert sy.evaluate(*sy.load(trained.out, **choice), {"val": ROWS})["val/loss"] == expected


def test_the_result_has_the_best_model_and_says_which_is_which(trained):
    tokenizer = sy.load(trained.out)[1]
    losses = [
        sy.evaluate(each, tokenizer, {"a": ROWS}, **TASK)["a/loss"] for each in (trained.best_model, trained.model)
    ]
    assert losses == pytest.approx([trained.history[step]["val/loss"] for step in (2, 4)], rel=1e-5)
    assert "result.model is the last step's. For the best, use result.best_model" in str(trained)


@pytest.mark.partly_slow(quick=1)
def test_a_checkpoint_is_a_model_in_python_and_in_every_command(trained, command, tmp_path):
    checkpoint = trained.out / "checkpoints/step-000003"
    expected = pytest.approx(trained.history[3]["val/loss"], rel=1e-4)
    assert sy.evaluate(checkpoint, None, None)["val/loss"] == expected
    for arguments in (["--model", checkpoint], [checkpoint], [trained.out, "--step", 3]):
        assert json.loads(command("eval", *arguments, "--json")[1])["val/loss"] == expected
    assert command("export", trained.out, "--step", 3, "--out", tmp_path / "exported")[0] == 0
    assert sy.evaluate(*sy.load(tmp_path / "exported"), {"val": ROWS}, **TASK)["val/loss"] == expected
    further = sy.train(trained.out, None, ROWS, step=3, evals={"val": ROWS}, max_steps=1, out=tmp_path / "b", **USUAL)
    assert further.history[0]["val/loss"] == expected
    assert sy.evaluate(further.out, None, {"val": ROWS})["val/loss"] == pytest.approx(further.metrics["val/loss"])


def test_a_checkpoint_of_an_unfinished_run_loads(trained, tmp_path):
    run = shutil.copytree(trained.out, tmp_path / "run", ignore=shutil.ignore_patterns("model", "best"))
    with pytest.raises(sy.SteelyardError, match=r"has saved no final model\. Add step=4"):
        sy.load(run)
    model, tokenizer = sy.load(run, step=4)
    tokens = torch.tensor([[5, 6, len(tokenizer) - 1]])
    torch.testing.assert_close(model(tokens).logits, trained.model.eval()(tokens).logits)
    assert sy.generate(model, tokenizer, NEW) == sy.generate(trained.out, None, NEW)


@pytest.mark.partly_slow(quick=1)
def test_new_rows_need_no_further_arguments(trained):
    chats = [[{"role": "user", "content": f"two {row['q']}"}] for row in NEW]
    tokenizer = sy.load(trained.out)[1]
    expected = sy.generate(trained.model, tokenizer, chats, **GENERATION)
    assert [row["prediction"] for row in sy.predict(trained.out, None, NEW)] == expected
    assert sy.generate(*sy.load(trained.out), NEW) == expected
    assert sy.generate(trained.out, None, [chat[0]["content"] for chat in chats]) == expected
    assert sy.generate(trained.out, None, chats) == expected
    assert sy.predict(trained.out, None, NEW, max_new_tokens=1)[0]["output_tokens"] == 1
    assert "two the cat" in str(sy.inspect(ROWS, trained.out, progress=False))


def test_encoded_examples_are_scored_as_they_are_and_not_through_the_runs_templates(trained):
    examples = [sy.Example([5, 6, 7, 8], [0, 0, 1, 1], meta=meta) for meta in ({}, ROWS[0])]
    expected = dense_loss(trained.model.eval(), examples[:1]).item()
    for example in examples:
        (row,) = sy.score(trained.out, None, [example])
        assert row["token_ids"] == [7, 8]
        assert row["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_run_in_fp32_is_loaded_in_fp32_on_a_device_with_bf16(trained, monkeypatch):
    monkeypatch.setattr(devices, "has_native_bf16", lambda _: True)

    def dtypes(**settings):
        return {weight.dtype for weight in sy.load(trained.out, lora=2, **settings)[0].parameters()}

    assert dtypes() == {torch.float32}
    assert torch.bfloat16 in dtypes(precision="auto")


@pytest.mark.parametrize("function", [sy.generate, sy.predict, sy.sample, sy.score_choices])
def test_a_model_object_needs_its_tokenizer(function, model):
    with pytest.raises(sy.SteelyardError, match=r"tokenizer is None.*Pass the model's tokenizer"):
        function(model, None, [{"prompt": "one"}])


def test_a_choice_that_the_run_does_not_have_is_explained(trained, model_folder, model, tokenizer):
    with pytest.raises(sy.SteelyardError, match=r"no model of step 9\. It has those of steps 1, 2, 3, 4"):
        sy.load(trained.out, step=9)
    with pytest.raises(sy.SteelyardError, match="Leave one of them out"):
        sy.load(trained.out, step=1, best=True)
    with pytest.raises(sy.SteelyardError, match="is not a run's folder"):
        sy.load(model_folder, best=True)
    with pytest.raises(sy.SteelyardError, match="Pass the run's folder"):
        sy.predict(model, tokenizer, ["one"], best=True)


def test_rows_without_a_label_get_one_of_the_trained_classes(model_folder, tmp_path):
    rows = [{"q": "one", "label": "good"}, {"q": "two", "label": "three"}]
    task = {"prompt": "{q}:", "label_column": "label"}
    model, tokenizer = sy.load(model_folder)
    sy.train(model, tokenizer, rows, out=tmp_path, **task, **USUAL)
    expected = sy.predict(model, tokenizer, rows, **task)[0]["probabilities"]
    for predicted in (
        sy.predict(model, tokenizer, [{"q": "one"}], **task),
        sy.predict(model, tokenizer, rows[:1], **task),
        sy.predict(tmp_path / "model", None, [{"q": "one"}], **task),
        sy.predict(tmp_path, None, [{"q": "one"}]),
        sy.predict(tmp_path, None, ["one:"]),
    ):
        assert predicted[0]["probabilities"] == pytest.approx(expected, rel=1e-4)


def test_predict_gives_each_row_its_loss_if_asked(model, tokenizer):
    losses = [row["loss"] for row in sy.predict(model, tokenizer, ROWS[:2], eval_kind="loss", **TASK)]
    alone = [sy.evaluate(model, tokenizer, {"a": [row]}, **TASK)["a/loss"] for row in ROWS[:2]]
    assert losses == pytest.approx(alone, rel=1e-5)


@pytest.mark.parametrize("run", ["format_1/run", "format_2/weighted"])
def test_the_checkpoints_of_earlier_releases_load(run, tmp_path, monkeypatch):
    folder, name = run.split("/")
    monkeypatch.chdir(shutil.copytree(STORED / folder, tmp_path / folder))
    shutil.rmtree(f"{name}/model", ignore_errors=True)
    shutil.rmtree(f"{name}/best", ignore_errors=True)
    stored = weights_of(f"{name}/checkpoints/step-000002")
    loaded = dict(sy.load(name, step=2)[0].named_parameters())
    weights = {key: tensor for key, tensor in stored.items() if "/" not in key}
    assert weights
    torch.testing.assert_close({key: loaded[key].detach() for key in weights}, weights, rtol=0, atol=0)


def test_a_checkpoint_has_the_users_own_adapter_and_tokens_before_any_model_is_saved(model_folder, tmp_path):
    model, tokenizer = sy.load(model_folder, add_tokens="cat is")
    model = get_peft_model(model, LoraConfig(r=8, use_rslora=True, target_modules="all-linear"))
    settings = TASK | USUAL | {"save_every": 2, "save_model": False, "out": tmp_path}
    expected = sy.train(model, tokenizer, ROWS, evals={"a": ROWS}, **settings).metrics["a/loss"]
    assert sy.evaluate(tmp_path, None, {"a": ROWS}, step=2)["a/loss"] == pytest.approx(expected, rel=1e-5)


def test_a_checkpoint_is_refused_on_other_frozen_weights(model_folder, tmp_path):
    model, tokenizer = sy.load(model_folder)
    model.model.layers[0].requires_grad_(False)
    for name in ("same", "other"):
        sy.train(model, tokenizer, ROWS, save_every=2, save_model=False, out=tmp_path / name, **TASK, **USUAL)
        model.model.layers[0].mlp.up_proj.weight.data *= 2
    sy.load(tmp_path / "same", step=2)
    with pytest.raises(sy.SteelyardError, match="the others were not those of"):
        sy.load(tmp_path / "other", step=2)


def test_an_adapter_keeps_its_base_when_that_run_is_extended(model_folder, tmp_path):
    base = tmp_path / "base_run"
    sy.train(model_folder, None, ROWS, out=base, **TASK, **USUAL)
    adapted = sy.train(base, None, ROWS, evals={"a": ROWS}, lora=2, out=tmp_path / "adapter", **USUAL)
    sy.train(base, None, ROWS, out=base, resume=True, epochs=2)
    assert sy.evaluate(adapted.out, None, {"a": ROWS})["a/loss"] == pytest.approx(adapted.metrics["a/loss"], rel=1e-5)
    with pytest.raises(sy.SteelyardError, match="resume continues from a run's last step"):
        sy.train(base, None, ROWS, step=2, out=base, resume=True, epochs=3)


def test_a_trainer_and_a_new_run_take_over_the_task(model_folder, tmp_path):
    rows = [{"q": "one", "y": 0}, {"q": "two", "y": 1}]
    task = {"prompt": "{q}:", "label_column": "y", "label_names": ["good", "three"]}
    sy.train(model_folder, None, rows, out=tmp_path / "a", **task, **USUAL)
    sy.train(tmp_path / "a", None, rows, out=tmp_path / "b", **USUAL)
    assert list(sy.predict(tmp_path / "b", None, [{"q": "one"}])[0]["probabilities"]) == ["good", "three"]
    arguments = TrainingArguments(tmp_path / "c", report_to="none")
    trainer = WeightedTrainer(model=str(tmp_path / "a"), args=arguments, train_dataset=rows)
    expected = sy.evaluate(tmp_path / "a", None, {"a": rows}, eval_kind="loss")["a/loss"]
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_plain_prompt_is_a_users_message_to_a_run_on_chats(model_folder, tmp_path):
    chat = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]
    sy.train(model_folder, None, [{"messages": chat}], out=tmp_path, max_new_tokens=6, **USUAL)
    assert sy.generate(tmp_path, None, ["one"]) == sy.generate(tmp_path, None, [chat[:1]])


def test_the_config_of_a_prepared_model_extends_its_run(model_folder, command, jsonl, tmp_path):
    model, tokenizer = sy.load(model_folder, add_tokens="cat is")
    sy.train(model, tokenizer, ROWS, **TASK, **USUAL)
    sy.train(model, tokenizer, jsonl(ROWS), lora=2, out=tmp_path / "run", **TASK, **USUAL)
    status, _, error = command("train", tmp_path / "run/config.yaml", "--resume", "--epochs", 2)
    assert status == 0, error


def test_another_tools_config_beside_a_model_is_not_read(model_folder, tmp_path):
    shutil.copytree(model_folder, tmp_path / "model")
    (tmp_path / "config.yaml").write_text("a: !include b.yaml")
    assert sy.load(tmp_path / "model")[0].name_or_path == str(tmp_path / "model")


@pytest.mark.parametrize(
    ("call", "name"), [(sy.predict, "a.csv"), (sy.sample, "a.parquet"), (sy.score, "a.XLSX"), (sy.score, "a.jsonl.gz")]
)
def test_a_file_name_that_promises_another_format_is_refused(call, name, model, tokenizer, tmp_path):
    with pytest.raises(sy.SteelyardError, match=r"written as JSON Lines.*\.jsonl\.$"):
        call(model, tokenizer, [{"prompt": "one", "completion": " two"}], out=tmp_path / name)
    assert not (tmp_path / name).exists()


def test_a_folder_needs_no_tokenizer_if_one_is_given(model, tokenizer, tmp_path):
    model.save_pretrained(tmp_path / "bare")
    rows = {"v": [{"prompt": "one", "completion": " two"}]}
    expected = sy.evaluate(model, tokenizer, rows)["v/loss"]
    assert sy.evaluate(tmp_path / "bare", tokenizer, rows, precision="fp32")["v/loss"] == pytest.approx(expected)
    assert "two" in str(sy.inspect(rows["v"], tokenizer, model=tmp_path / "bare"))
    with pytest.raises(sy.SteelyardError, match=r"AutoConfig\.from_pretrained"):
        sy.encode(rows["v"], tokenizer, model=tmp_path / "bare")
    result = sy.train(tmp_path / "bare", tokenizer, rows["v"], **USUAL)
    assert result.history[0]["loss"] == pytest.approx(expected)
