"""Generation, compared with `model.generate` on each prompt alone."""

import json
from collections import Counter

import pytest
import torch
import transformers
from packaging.version import Version
from peft import PromptTuningConfig, get_peft_model
from tiny import ENCODER_DECODERS, source_inputs, tiny_model
from tiny_tokenizers import tiny_tokenizer

import steelyard as sy
from steelyard.generation.decoders import CausalDecoder, SharedSourceDecoder, decoder_for
from steelyard.settings.fast_paths import switched

WORDS = ["one", "two", "three", "the", "cat", "is", "good", "football"]
# Beam scores are fp32 for any model, so no prompt may lead to a near tie. The prompt of 8 words would.
PROMPTS = [" ".join(WORDS[(i * n) % 8] for i in range(n)) for n in (2, 39, 7, 10, 20, 3, 11, 5, 9, 13, 7)]
SEARCHES = {
    "greedy": {},
    "two beams": {"num_beams": 2},
    "penalties": {"num_beams": 3, "length_penalty": 2.0, "no_repeat_ngram_size": 2, "min_new_tokens": 3},
    "early": {"num_beams": 3, "early_stopping": True, "length_penalty": 0.5},
    "never": {"num_beams": 2, "early_stopping": "never"},
    "repetition": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 3},
}


def with_many_ends(family, **overrides):
    """Returns a model that has many end tokens, so that its outputs end at different steps."""
    model = tiny_model(family, torch.float32, **overrides)
    model.generation_config.eos_token_id = [2, *range(20, 300, 14)]
    model.generation_config.pad_token_id = 0
    return model


def generate_alone(model, tokenizer, prompt, **settings):
    tokens = tokenizer(prompt).input_ids if isinstance(prompt, str) else prompt
    ends = model.generation_config.eos_token_id
    if not isinstance(ends, list):
        ends = [ends]
    ends = [*ends, *tokenizer.convert_tokens_to_ids(["</s>", "<|im_end|>"])]
    output = model.generate(**source_inputs(model, tokens), eos_token_id=sorted(set(ends)), **settings)[0].tolist()
    start = 1 if model.config.is_encoder_decoder else len(tokens)
    new_tokens = output[start:]
    if new_tokens[-1] in ends:
        new_tokens.pop()
    return tokenizer.decode(new_tokens, skip_special_tokens=True)


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("family", ["llama", "t5", "bart"])
@pytest.mark.partly_slow(quick=8)
def test_each_search_equals_generate_row_by_row(family, search, tokenizer):
    model = with_many_ends(family).double()
    settings = {"max_new_tokens": 12, **SEARCHES[search]}
    expected = [generate_alone(model, tokenizer, prompt, **settings) for prompt in PROMPTS]
    assert sy.generate(model, tokenizer, PROMPTS, **settings) == expected
    assert len(set(expected)) > 1


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2", "bloom", "mamba", "lfm2", *ENCODER_DECODERS])
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.partly_slow(quick=10)
def test_each_family_equals_generate_row_by_row(family, beams, tokenizer):
    model = with_many_ends(family)
    settings = {"max_new_tokens": 8, "num_beams": beams}
    expected = [generate_alone(model, tokenizer, prompt, **settings) for prompt in PROMPTS[:5]]
    assert sy.generate(model, tokenizer, PROMPTS[:5], **settings) == expected
    decoder_class = SharedSourceDecoder if family in ENCODER_DECODERS else CausalDecoder
    assert decoder_for(model) == (decoder_class, True)


def test_a_model_that_fails_the_check_generates_without_a_cache(model, tokenizer, caplog):
    tuned = get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    (text,) = sy.generate(tuned, tokenizer, ["one two"], max_new_tokens=5)
    tokens = tokenizer("one two").input_ids
    for _ in range(5):
        tokens.append(int(tuned(input_ids=torch.tensor([tokens])).logits[0, -1].argmax()))
    assert text == tokenizer.decode(tokens[-5:])
    assert "without a cache" in caplog.text


def test_the_models_config_is_honoured_or_reported(tokenizer, caplog):
    model = with_many_ends("bart")
    model.generation_config.update(num_beams=2, min_length=5, max_length=9, forced_bos_token_id=7, suppress_tokens=[9])
    actual = sy.generate(model, tokenizer, PROMPTS[:4])
    assert actual == [generate_alone(model, tokenizer, prompt) for prompt in PROMPTS[:4]]
    assert "num_beams 2" in caplog.text
    model.generation_config.encoder_no_repeat_ngram_size = 3
    sy.generate(model, tokenizer, PROMPTS[:1])
    assert "sets encoder_no_repeat_ngram_size, which Steelyard does not follow" in caplog.text


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(
    "rules",
    [
        {"min_length": 14, "forced_eos_token_id": 2},
        {"forced_bos_token_id": 7, "begin_suppress_tokens": list(range(100, 200)), "suppress_tokens": [9, 34]},
        {"sequence_bias": [[[11, 12], 9.0], [[12, 13], 9.0], [[11], 2.0]], "bad_words_ids": [[11, 12, 13], [48], [2]]},
    ],
    ids=lambda rules: next(iter(rules)),
)
@pytest.mark.partly_slow(quick=3)
def test_rules_on_lengths_and_tokens_hold_for_each_row_of_a_padded_batch(rules, beams, tokenizer):
    model = with_many_ends("llama").double()
    settings = {"max_new_tokens": 6, "num_beams": beams}
    prompts = [[11], [11, 12], [5, 6, 11], list(range(30, 39)), list(range(50, 62)), list(range(70, 90))]
    if "sequence_bias" in rules and Version(transformers.__version__) < Version("5.27"):
        prompts = prompts[2:]  # In 5.17, `model.generate` misses a sequence that begins with the whole prompt.
    without_rules = [generate_alone(model, tokenizer, prompt, **settings) for prompt in prompts]
    model.generation_config.update(**rules)
    expected = [generate_alone(model, tokenizer, prompt, **settings) for prompt in prompts]
    assert expected != without_rules
    examples = [sy.Example(prompt, [0] * len(prompt)) for prompt in prompts]
    assert sy.generate(model, tokenizer, examples, **settings) == expected


def test_there_is_no_hidden_cap_and_the_share_at_the_cap_is_reported(tokenizer):
    model = tiny_model("t5", torch.float32)
    rows = [{"prompt": "one", "completion": "two"}]
    model.generation_config.max_length = 20
    metrics = sy.evaluate(model, tokenizer, {"a": rows}, metrics="rouge", min_new_tokens=60)
    assert metrics["a/output_tokens"] > 60
    metrics = sy.evaluate(model, tokenizer, {"a": rows}, metrics="rouge", min_new_tokens=5, max_new_tokens=5)
    assert (metrics["a/output_tokens"], metrics["a/hit_cap"]) == (5, 1)


def test_samples_follow_the_probabilities_and_not_the_batch(model, tokenizer):
    settings = {"do_sample": True, "top_k": 3, "temperature": 0.2, "seed": 1}
    counts = Counter(sy.generate(model, tokenizer, ["one two"] * 1000, max_new_tokens=1, **settings))
    logits, tokens = model(torch.tensor([tokenizer("one two").input_ids])).logits[0, -1].topk(3)
    expected = Counter()
    for token, share in zip(tokens.tolist(), (logits / 0.2).softmax(0).tolist(), strict=True):
        expected[tokenizer.decode(token, skip_special_tokens=True)] += share
    assert {text: count / 1000 for text, count in counts.items()} == pytest.approx(expected, abs=0.05)
    together = sy.generate(model, tokenizer, PROMPTS, max_new_tokens=6, **settings)
    assert together == sy.generate(model, tokenizer, PROMPTS, max_new_tokens=6, micro_batch_tokens=1, **settings)
    unseeded = [sy.generate(model, tokenizer, ["one"], max_new_tokens=9, do_sample=True) for _ in range(2)]
    assert unseeded[0] != unseeded[1]


def test_an_output_ends_before_a_stop_string(model, tokenizer):
    (whole,) = sy.generate(model, tokenizer, ["one two"], max_new_tokens=30)
    character_pairs = [whole[i : i + 2] for i in range(4, len(whole))]
    stop = next(pair for pair in character_pairs if pair.isascii())
    assert sy.generate(model, tokenizer, ["one two"], max_new_tokens=30, stop_strings=stop) == [whole.split(stop)[0]]


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("end", ["</s>", "<|im_end|>"])
def test_the_eos_and_the_end_marker_stop_whatever_the_config_says(end, beams, model, tokenizer):
    model.generation_config.eos_token_id = 299
    model.generation_config.sequence_bias = [[[tokenizer.convert_tokens_to_ids(end)], 100.0]]
    rows = [{"prompt": "one"}, {"messages": [{"role": "user", "content": "two"}]}]
    results = sy.predict(model, tokenizer, rows, max_new_tokens=9, min_new_tokens=3, num_beams=beams)
    assert [(row["output_tokens"], row["hit_cap"]) for row in results] == [(4, False)] * 2
    assert model.generation_config.eos_token_id == 299


@pytest.mark.parametrize("config", [{}, {"do_sample": True, "temperature": 2.0}, {"num_beams": 3}])
@pytest.mark.parametrize("do_sample", [None, False, True])
@pytest.mark.partly_slow(quick=4)
def test_a_temperature_of_zero_is_greedy(do_sample, config, tokenizer, warned):
    model = with_many_ends("llama")
    expected = [generate_alone(model, tokenizer, prompt, max_new_tokens=8) for prompt in PROMPTS[:4]]
    model.generation_config.update(**config)
    state = torch.get_rng_state()
    assert sy.generate(model, tokenizer, PROMPTS[:4], max_new_tokens=8, temperature=0, do_sample=do_sample) == expected
    assert torch.equal(torch.get_rng_state(), state)
    assert len(warned) == (1 if "num_beams" in config else 0)


def test_a_temperature_of_zero_in_the_config_is_greedy_and_beams_can_still_be_asked_for(tokenizer):
    model = with_many_ends("llama")
    greedy = sy.generate(model, tokenizer, PROMPTS[:4], max_new_tokens=8)
    beams = sy.generate(model, tokenizer, PROMPTS[:4], max_new_tokens=8, num_beams=3)
    assert beams != greedy
    settings = {"max_new_tokens": 8, "do_sample": True}
    assert sy.generate(model, tokenizer, PROMPTS[:4], temperature=0, num_beams=3, **settings) == beams
    model.generation_config.temperature = 0.0
    assert sy.generate(model, tokenizer, PROMPTS[:4], **settings) == greedy


@pytest.mark.parametrize("kind", ["plain", "bos", "metaspace"])
@pytest.mark.parametrize("prompt", ["Answer:", "Answer: ", "Answer:  ", "Answer:\n"])
@pytest.mark.partly_slow(quick=6)
def test_generation_continues_from_what_training_saw(kind, prompt, model):
    tokenizer = tiny_tokenizer(kind)
    seen = []
    completion = " the cat" if prompt.endswith(":") else "the cat"
    (example,) = sy.encode([{"prompt": prompt, "completion": completion}], tokenizer)
    sy.generate(model, tokenizer, ["this verifies the fast paths"], max_new_tokens=1)
    model.model.embed_tokens.register_forward_hook(lambda _, args, __: seen.append(args[0][0].tolist()))
    sy.generate(model, tokenizer, [prompt], max_new_tokens=1)
    assert seen == [example.tokens[: example.weights.index(1)]]


def test_chats_rows_and_examples_are_prompts_and_the_reference_never_matters(model, tokenizer):
    chat = [{"role": "user", "content": "one two"}]
    answered = {"messages": [*chat, {"role": "assistant", "content": "three"}]}
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    reply = answered["messages"][1:]
    as_in_training = [
        {"instruction": "one two", "output": "cat", "text": "one two cat", "query": "three"},
        {"prompt": "one two", **answered},
        {"prompt": "one two", "completion": reply},
        {"prompt": "one two", "chosen": reply, "rejected": reply},
    ]
    prompts = [*as_in_training, chat, answered, {"instruction": "one two"}, {"instruction": "one two", "output": "cat"}]
    expected = generate_alone(model, tokenizer, tokens, max_new_tokens=5)
    assert sy.generate(model, tokenizer, prompts, max_new_tokens=5) == [expected] * 8
    assert sy.generate(model, tokenizer, sy.encode([answered], tokenizer), max_new_tokens=5) == [expected]


@pytest.mark.parametrize("family", ["llama", "led"])
def test_under_checkpointing_the_decoder_gets_one_token_a_step_and_finished_rows_leave(family, tokenizer):
    model = with_many_ends(family)
    batch_sizes = []
    rows = [{"prompt": prompt, "completion": " one"} for prompt in PROMPTS[2:8]]
    model.config.use_cache = False
    model.generation_config.use_cache = False
    with switched({"drafts": False}):
        decoder_for(model)

    def note(module, args, _):
        if not module.training and args[0].shape[1] == 1:
            batch_sizes.append(len(args[0]))

    model.get_decoder().layers[0].register_forward_hook(note)
    settings = {"metrics": "rouge", "max_new_tokens": 20, "activation_checkpointing": True, "lr": 0}
    settings["fast_paths"] = "drafts=off"
    first, _ = sy.train(model, tokenizer, rows, evals={"a": rows}, precision="fp32", **settings).history
    decoding_steps = first["a/output_tokens"]
    if family == "llama":
        decoding_steps -= 1  # A causal model's first token comes from its pass over the prompt.
    evaluations = 2
    assert sum(batch_sizes) / evaluations == pytest.approx(len(rows) * decoding_steps)


def test_beams_share_the_keys_of_their_source(tokenizer):
    model = with_many_ends("led")
    seen = set()
    decoder_for(model)
    attention = model.get_decoder().layers[0].encoder_attn
    attention.register_forward_hook(
        lambda _, __, kwargs, ___: seen.add(len(kwargs["key_value_states"])), with_kwargs=True
    )
    sy.generate(model, tokenizer, ["one two"], num_beams=4, max_new_tokens=4)
    assert seen == {1}


def test_a_long_prompt_loses_its_start_and_says_so(tokenizer, caplog):
    model = tiny_model("gpt2", torch.float32, n_positions=32)
    tokens = tokenizer(PROMPTS[1]).input_ids
    expected = generate_alone(model, tokenizer, tokens[:1] + tokens[-23:], max_new_tokens=8)
    assert sy.generate(model, tokenizer, [PROMPTS[1]], max_new_tokens=8) == [expected]
    assert "A prompt over 24 tokens loses its start" in caplog.text


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("gpt2", {"n_positions": 32}),
        ("llama", {"max_position_embeddings": 32}),
        ("mpt", {"max_position_embeddings": None, "max_seq_len": 32}),
    ],
)
def test_the_default_cap_gives_way_to_a_prompt_that_fits(family, shape, tokenizer, caplog):
    model = tiny_model(family, torch.float32, **shape)
    model.generation_config.suppress_tokens = [2, 4]  # so that no output ends by itself
    prompts = ["x" * (length - 1) for length in (25, 31, 20, 40)]
    *fitting, too_long = tokenizer(prompts).input_ids
    kept = [*fitting, too_long[:1] + too_long[-15:]]
    # The last token needs no position, since it is not fed to the model.
    expected = [(generate_alone(model, tokenizer, each, max_length=33), 33 - len(each), True) for each in kept]
    rows = sy.predict(model, tokenizer, prompts)
    assert [(row["prediction"], row["output_tokens"], row["hit_cap"]) for row in rows] == expected
    assert "A prompt over 31 tokens loses its start. (1 row; the first: row 3)" in caplog.text
    assert sy.generate(model, tokenizer, prompts[:1], long_rows="error") == [expected[0][0]]
    assert sy.predict(model, tokenizer, prompts[1:2], min_new_tokens=5)[0]["output_tokens"] >= 5


def test_a_chat_that_fits_keeps_its_first_turns_in_an_evaluation(tokenizer, tmp_path):
    turns = [{"role": role, "content": "one two"} for role in ["user", "assistant"] * 3]
    tokens = tokenizer.apply_chat_template(turns[:-1], add_generation_prompt=True, return_dict=False)
    model = tiny_model("gpt2", torch.float32, n_positions=len(tokens) + 4)
    metrics = sy.evaluate(model, tokenizer, {"a": [{"messages": turns}]}, metrics="chrf", out=tmp_path)
    assert (metrics["a/output_tokens"], metrics["a/hit_cap"]) == (5, 1)
    row = json.loads((tmp_path / "a.results.jsonl").read_text())
    assert row["prediction"] == generate_alone(model, tokenizer, tokens, max_new_tokens=5).strip()


def test_out_of_memory_halves_the_batch_and_names_a_row_that_cannot_fit(model, tokenizer):
    expected = sy.generate(model, tokenizer, PROMPTS, max_new_tokens=4)

    def limited(_, args):
        if args[0].numel() > most:
            raise torch.OutOfMemoryError

    model.model.embed_tokens.register_forward_pre_hook(limited)
    most = 90
    assert sy.generate(model, tokenizer, PROMPTS, max_new_tokens=4) == expected
    most = 35
    with pytest.raises(sy.SteelyardError, match="row 1 does not fit in memory"):
        sy.generate(model, tokenizer, PROMPTS, max_new_tokens=4)


def test_metrics_of_a_set_are_those_of_its_outputs(model, tokenizer, tmp_path):
    outputs = sy.generate(model, tokenizer, PROMPTS[:4], max_new_tokens=6)
    reference_texts = [[outputs[0], "one"], ["two"], [outputs[2][:-1] + " cat"], ["the cat"]]
    rows = [{"q": PROMPTS[i], "refs": texts, "part": i % 2} for i, texts in enumerate(reference_texts)]

    def longest(predictions, references):
        return {"longest": max(map(len, predictions)), "most": max(map(len, references))}

    settings = {"prompt": "{q}", "reference_column": "refs", "max_new_tokens": 6, "group_by": "part", "out": tmp_path}
    metrics = sy.evaluate(model, tokenizer, {"a": rows}, metrics=["rouge", "exact_match", longest], **settings)
    rouge_scores = {name: metrics[f"a/{name}"] for name in ("rouge1", "rouge2", "rougeL", "rougeLsum")}
    assert rouge_scores == pytest.approx(sy.rouge(outputs, reference_texts))
    assert (metrics["a/exact_match"], metrics["a/exact_match/part=0"], metrics["a/most"]) == (0.25, 0.5, 2)
    lines = [json.loads(line) for line in (tmp_path / "a.results.jsonl").read_text(encoding="utf-8").split("\n")[:-1]]
    assert [line["prediction"] for line in lines] == outputs
    assert not list(tmp_path.glob("*.so-far"))


def test_predictions_are_on_disk_as_they_come_and_a_time_budget_marks_the_result(
    model, tokenizer, tmp_path, monkeypatch
):
    rows = [{"prompt": prompt, "completion": "one"} for prompt in PROMPTS]
    clock = [0.0]
    so_far = tmp_path / "a.results.jsonl.so-far"
    settings = {"micro_batch_tokens": 1, "max_new_tokens": 20}

    def tick(*_):
        if so_far.exists() and so_far.read_bytes().count(b"\n") == 3:
            clock[0] = 100.0

    model.model.register_forward_hook(tick)
    monkeypatch.setattr("steelyard.generation.batches.time.perf_counter", lambda: clock[0])
    metrics = sy.evaluate(model, tokenizer, {"a": rows}, metrics="chrf", time_budget=60, out=tmp_path, **settings)
    assert (metrics["a/partial"], metrics["a/rows"]) == (True, 3)


def test_predict_writes_generated_rows_in_order(command, model_folder, jsonl):
    data = jsonl([{"prompt": prompt, "id": number} for number, prompt in enumerate(PROMPTS)])
    flags = ["--max-new-tokens", 5, "--num-beams", 2, "--stop-strings", r"\n", "--stop-strings", "END"]
    status, out, _ = command("predict", "--model", model_folder, "--data", data, *flags)
    lines = [json.loads(line) for line in out.split("\n")[:-1]]
    assert (status, [line["id"] for line in lines]) == (0, list(range(len(PROMPTS))))
    expected = sy.generate(*sy.load(model_folder), PROMPTS, max_new_tokens=5, num_beams=2, stop_strings=["\n", "END"])
    assert [line["prediction"] for line in lines] == expected


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ("one", {}, "Pass a list"),
        (["one"], {"do_sample": True, "num_beams": 2}, "exclude each other"),
        (["one"], {"max_new_tokens": 600}, "the model has 512 positions"),
        (["one"], {"max_tokens": 5}, "Did you mean 'max_new_tokens'"),
        (["one", {"question": "two"}], {}, "row 1: "),
    ],
)
def test_bad_input_is_refused(prompts, settings, message, model, tokenizer):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.generate(model, tokenizer, prompts, **settings)


def test_training_rows_are_judged_as_the_same_rows_in_a_set_of_their_own(model, tokenizer):
    roles = ["user", "assistant"] * 2
    turns = [{"role": role, "content": f"{word} ё"} for role, word in zip(roles, WORDS, strict=False)]
    rows = [{"messages": turns}, {"prompt": "one", "completion": " two\nthree"}]
    seen = []

    def record_texts(predictions, reference_texts):
        seen.append((predictions, reference_texts))
        return 0

    settings = {"metrics": record_texts, "max_new_tokens": 4, "prompt_weight": 0.1, "lr": 0}
    sy.train(model, tokenizer, rows, evals={"own": rows}, eval_train=True, precision="fp32", **settings)
    assert seen[0] == seen[1]
    assert seen[0][1] == ["the ё", "two\nthree"]


def test_predict_applies_its_prompt_to_rows_without_an_answer(command, model_folder, jsonl):
    flags = ["--model", model_folder, "--data", jsonl([{"text": "cat"}]), "--max-new-tokens", 4]
    out = command("predict", *flags, "--prompt", "the {text} is", "--completion", "{summary}")[1]
    assert [json.loads(out)["prediction"]] == sy.generate(*sy.load(model_folder), ["the cat is"], max_new_tokens=4)
    assert "Did you mean 'text'" in command("predict", *flags, "--prompt", "the {txet} is")[2]
    misspelt = jsonl([{"query": "one", "choises": ["a", "b"]}])
    assert "is not 'choices'" in command("predict", "--model", model_folder, "--data", misspelt)[2]


def test_settings_on_the_models_own_config_are_followed_and_saved(tokenizer, tmp_path):
    model = with_many_ends("bart")
    expected = sy.generate(model, tokenizer, PROMPTS[:3], num_beams=3, max_new_tokens=4)
    model.config.num_beams = 3
    model.config.max_length = 5
    assert sy.generate(model, tokenizer, iter(PROMPTS[:3])) == expected
    sy.train(model, tokenizer, [{"prompt": "one", "completion": "two"}], lr=0, out=tmp_path / "a")
    assert sy.generate(*sy.load(tmp_path / "a" / "model"), PROMPTS[:3]) == expected


def test_a_template_that_refuses_other_chats_than_the_users_does_not_stop_generation(model, tokenizer):
    chat = [{"role": "system", "content": "one"}, {"role": "user", "content": "two"}]
    settings = {"max_new_tokens": 4, "stop_strings": "END"}
    expected = sy.generate(model, tokenizer, [chat, "three"], **settings)
    check = "{% if messages[0].role != 'system' %}{{ raise_exception('No system message.') }}{% endif %}"
    tokenizer.chat_template = check + tokenizer.chat_template
    assert sy.generate(model, tokenizer, [chat, "three"], **settings) == expected
    tokenizer.chat_template = "{% broken"
    assert sy.generate(model, tokenizer, ["three"], **settings) == expected[1:]
