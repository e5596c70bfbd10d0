"""Encoder-decoders: their data, loss, scores and training."""

import copy
import json

import pytest
import torch
from tiny import (
    ENCODER_DECODERS,
    assert_matches_dense,
    assert_same_gradients,
    dense_loss,
    dense_weighted_logprobs,
    gradients,
    random_pairs,
    tiny_model,
)
from tiny_tokenizers import runs, tiny_tokenizer

import steelyard as sy
from steelyard.devices import resolve_precision
from steelyard.model.forward.fast_paths import fast_paths_for, faster_ops
from steelyard.model.patches import activation_checkpointing
from steelyard.settings.fast_paths import switched

ROWS = [{"prompt": "the cat is " * n, "completion": " one two"[: 4 * (n % 2 + 1)]} for n in (1, 2, 5, 3)]


@pytest.fixture
def tokenizer():
    return tiny_tokenizer("metaspace")  # it adds BOS and EOS, as BART's does


@pytest.mark.parametrize("family", ENCODER_DECODERS)
def test_loss_and_gradients_equal_those_of_dense_logits(family, caplog):
    model = tiny_model(family)
    assert_matches_dense(model, random_pairs(0))
    layout = "packed_seq2seq" if family in ("t5", "flan-t5") else "seq2seq"
    assert (fast_paths_for(model).packing.layout, fast_paths_for(model).head) == (layout, "linear")
    assert not [record for record in caplog.records if record.name == "steelyard"]


def test_t5_on_padded_batches_equals_the_dense_loss():
    model = tiny_model("t5")
    with switched({"cpu_packed_t5": False}):
        assert_matches_dense(model, random_pairs(0))
        assert fast_paths_for(model).packing.layout == "seq2seq"


@pytest.mark.parametrize("family", ["t5", "led"])
def test_logprobs_are_the_models_own_and_a_target_of_five_has_five(family):
    model = tiny_model(family)
    examples = [*random_pairs(1), sy.Example([5, 6, 7, 8, 2], [1] * 5, [9, 9])]
    with torch.no_grad():
        actual = sy.logprobs(model, examples)
    for values, example in zip(actual, examples, strict=True):
        torch.testing.assert_close(values, dense_weighted_logprobs(model, example), rtol=0, atol=1e-5)
    assert len(actual[-1]) == 5


def test_a_shared_source_is_encoded_once():
    model = tiny_model("bart")
    seen = []
    fast_paths_for(model)
    model.get_encoder().layers[0].register_forward_hook(lambda _, args, __: seen.append(len(args[0])))
    sy.loss(model, random_pairs(0, count=12))
    assert seen == [4]


@pytest.mark.parametrize("family", ["t5", "bart", "led"])
@pytest.mark.parametrize("tokens", [1, 60, 4000])
@pytest.mark.partly_slow(quick=4)
def test_a_step_does_not_depend_on_its_micro_batches(family, tokens, tokenizer):
    model = tiny_model(family, dropout=0.0, dropout_rate=0.0)
    examples = random_pairs(2)
    plain = copy.deepcopy(model)
    expected = dense_loss(plain, examples)
    expected.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in plain.parameters() if p.grad is not None])
    line = sy.train(model, tokenizer, examples, micro_batch_tokens=tokens, precision="fp32", progress=False).metrics
    assert [line["loss"], line["grad_norm"]] == pytest.approx([expected.item(), norm.item()], rel=1e-5)


def test_the_prompt_is_the_source_and_both_are_tokenised_as_the_tokenizer_would(tokenizer):
    rows = [
        {"prompt": "the cat is ", "completion": "bad"},
        {"pieces": [["the cat is", 0], [" bad", 1]]},
        {"input_ids": [*tokenizer("the cat is").input_ids, 0], "attention_mask": [1] * 5 + [0]}
        | {"labels": [*tokenizer("bad").input_ids, -100]},
    ]
    for example in sy.encode(rows, tokenizer, model=tiny_model("bart")):
        assert (example.source, example.tokens) == (tokenizer("the cat is").input_ids, tokenizer("bad").input_ids)
        assert set(example.weights) == {1}


def test_a_rejected_target_is_masked_while_it_agrees_with_the_chosen_one(tokenizer):
    rows = [
        {"prompt": "one", "completion": f"the cat is {word}", "negative": word == "bad"} for word in ("good", "bad")
    ]
    example = sy.encode(rows, tokenizer, model=tiny_model("t5"))[1]
    assert [weight for _, weight in runs(example, tokenizer)] == [0, -1, 0]
    assert runs(example, tokenizer)[1][0] == "bad"


def test_source_and_target_have_their_own_limits(tokenizer, caplog):
    model = tiny_model("led")
    long = "one two three " * 400
    (example,) = sy.encode([{"prompt": long, "completion": "one"}], tokenizer, model=model, max_source_length=10)
    assert example.source == [*tokenizer(long).input_ids[:9], 2]
    assert "cut at the end of the source" in caplog.text
    with pytest.raises(sy.SteelyardError, match=r"row 0: its target has 1,203 tokens, and the limit is 1,024"):
        sy.encode([{"prompt": "one", "completion": long}], tokenizer, model=model)
    (cut,) = sy.encode([{"prompt": "one", "completion": long}], tokenizer, model=model, long_rows="cut_end")
    assert cut.tokens == tokenizer(long).input_ids[:1024]
    with pytest.raises(sy.SteelyardError, match="max_target_length is 2,000, but the model has 1,024"):
        sy.encode(ROWS, tokenizer, model=model, max_target_length=2000)
    with pytest.raises(sy.SteelyardError, match="1,200 tokens, but the decoder has 1,024"):
        sy.loss(model, [sy.Example([5] * 1200, [1] * 1200, [5])])
    with pytest.raises(sy.SteelyardError, match="the encoder has 1,024"):
        sy.loss(model, [sy.Example([5], [1], [5] * 1025)])


def test_what_cannot_be_a_source_is_refused(tokenizer):
    model = tiny_model("t5")
    with pytest.raises(sy.SteelyardError, match="no prompt"):
        sy.encode([{"text": "one two"}], tokenizer, model=model)
    with pytest.raises(sy.SteelyardError, match="prompt_weight"):
        sy.encode(ROWS, tokenizer, model=model, prompt_weight=1)
    with pytest.raises(sy.SteelyardError, match="no source, but the model has an encoder"):
        sy.loss(model, sy.encode(ROWS, tokenizer))


def test_led_has_one_global_attention_mask_in_training_and_generation(tokenizer):
    model = tiny_model("led", torch.float32)
    seen = []
    rows = [{"prompt": "one " * 28, "completion": "two"}, {"prompt": "one " * 698, "completion": "two"}]
    rows[0]["global_attention_mask"] = [0, 1, 0, 1]
    examples = sy.encode(rows, tokenizer, model=model)
    assert [len(example.source) for example in examples] == [30, 700]
    assert_matches_dense(model, examples)
    sy.generate(model, tokenizer, rows, max_new_tokens=1)

    def note(_, __, kwargs):
        seen.extend(mask.nonzero()[:, 0].tolist() for mask in kwargs["global_attention_mask"])

    model.get_encoder().register_forward_pre_hook(note, with_kwargs=True)
    sy.loss(model, examples)
    sy.generate(model, tokenizer, rows, max_new_tokens=1)
    assert sorted(seen[:2]) == sorted(seen[2:]) == [[0], [1, 3]]


def test_choices_are_scored_as_targets(tokenizer):
    model = tiny_model("bart")
    (scores,) = sy.score_choices(model, tokenizer, [{"query": "the cat is", "choices": ["good", "one two"]}])
    for score, choice in zip(scores, ["good", "one two"], strict=True):
        tokens = tokenizer(choice).input_ids[:-1]
        example = sy.Example(tokens, [0] + [1] * (len(tokens) - 1), tokenizer("the cat is").input_ids)
        assert score == pytest.approx(dense_weighted_logprobs(model, example).sum().item(), abs=1e-5)


def test_sources_survive_the_cache_on_disk(tokenizer, jsonl, tmp_path):
    rows = [{**ROWS[i % 4], "global_attention_mask": [0, 1] if i % 2 else None, "pad": "x" * 9000} for i in range(130)]
    model = tiny_model("led")
    assert sy.encode(jsonl(rows), tokenizer, model=model) == sy.encode(rows, tokenizer, model=model)
    assert list((tmp_path / "cache").iterdir())


def test_auto_never_picks_fp16_for_t5(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    chosen = [resolve_precision("auto", torch.device("cuda"), tiny_model(f).config) for f in ("t5", "longt5", "bart")]
    assert chosen == ["fp32", "fp32", "fp16"]


def test_the_commands_take_an_encoder_decoder(command, jsonl, tokenizer, tmp_path):
    folder = tmp_path / "t5"
    tiny_model("t5", torch.float32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    data = jsonl(ROWS)
    given = ["--model", folder, "--data", data]
    assert "source «0»<s> the cat is</s>\ntarget «1»<s> one two</s>" in command("inspect", *given)[1]
    flags = ["--eval", f"val={data}", "--metrics", "rouge", "--max-new-tokens", 4, "--lora", 2, "--precision", "bf16"]
    assert command("train", *given, *flags, "--out", tmp_path / "run")[0] == 0
    assert command("train", tmp_path / "run" / "config.yaml", "--out", tmp_path / "again")[0] == 0
    status, out, _ = command("eval", tmp_path / "run" / "config.yaml", "--json")
    last = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert (status, json.loads(out)["val/output_tokens"]) == (0, last["val/output_tokens"])


@pytest.mark.parametrize("checkpointing", [False, True])
def test_leds_attention_in_blocks_gives_its_own_loss_and_gradients(checkpointing):
    model = tiny_model("led", torch.float32, attention_window=[4, 8], dropout=0.0)
    examples = random_pairs(0)
    for example, marked in zip(examples, ([0, 5, 6, 36], [], [3]), strict=False):
        example.global_attention_mask = [int(i in marked) for i in range(len(example.source))]
    # In float64, LED's own gradients are NaN for a source without a global token.
    plain = copy.deepcopy(model)
    expected = dense_loss(plain, examples)
    with activation_checkpointing(model.train(), checkpointing), faster_ops(model, "fp32"):
        assert "forward" in vars(model.get_encoder().layers[1].self_attn.longformer_self_attn)
        loss = sy.loss(model, examples)
        actual = gradients(model, loss)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(actual, gradients(plain, expected), 1e-5)
    assert not any("forward" in vars(module) for module in model.modules())
