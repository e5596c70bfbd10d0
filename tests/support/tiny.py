"""Tiny random models, random examples, and the dense reference that results are held against."""

import copy
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import steelyard as sy

VOCABULARY = 300
_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
FAMILIES = {
    "llama": _DECODER,
    "qwen3": {**_DECODER, "head_dim": 8},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "mistral": {**_DECODER, "sliding_window": 12},
    "gemma2": {
        **_DECODER,
        "head_dim": 8,
        "query_pre_attn_scalar": 4,
        "sliding_window": 12,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "attn_implementation": "eager",  # transformers 5.17 would take SDPA, which leaves the cap out
    },
    "cohere": {**_DECODER, "logit_scale": 0.3},
    "granite": {**_DECODER, "logits_scaling": 3.0, "attention_multiplier": 0.2},
    "mixtral": {**_DECODER, "num_local_experts": 4, "experts_implementation": "eager"},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "phi": _DECODER,  # its head has a bias
    "lfm2": {**_DECODER, "layer_types": ["conv", "full_attention"]},
}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
_BART = {"d_model": 32} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
}
PAIRED = {
    "t5": _T5,
    "flan-t5": {**_T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "longt5": {**_T5, "local_radius": 5, "global_block_size": 4, "encoder_attention_type": "transient-global"},
    "bart": {**_BART, "max_position_embeddings": 128},
    "pegasus": {**_BART, "max_position_embeddings": 128, "decoder_start_token_id": 0},
    "led": {**_BART, "attention_window": 8, "max_encoder_position_embeddings": 1024},
}


def tiny_model(family="llama", dtype=torch.float64, **overrides):
    """In eval mode, with weights large enough that a wrong mask or position shows."""
    special = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    shape = PAIRED[family] | {"pad_token_id": 0} if family in PAIRED else FAMILIES.get(family, _DECODER)
    settings = {"vocab_size": VOCABULARY, **special, **shape, **overrides}
    torch.manual_seed(0)
    kind = AutoModelForSeq2SeqLM if family in PAIRED else AutoModelForCausalLM
    model = kind.from_config(AutoConfig.for_model(family.removeprefix("flan-"), **settings))
    if family == "flan-t5":  # as its checkpoint loads: the config says tied, and the weights are not
        model.lm_head.weight = torch.nn.Parameter(0.1 * torch.randn_like(model.lm_head.weight))
    with torch.no_grad():
        for parameter in [*model.parameters(), getattr(model, "final_logits_bias", torch.zeros(0))]:
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model.to(dtype).eval()


def random_examples(seed, count=6, longest=40, weights=(0, 0, 1, 1, 0.5, 4, -1, -0.25)):
    """Uneven rows with signed weights; about half begin as an earlier row does."""
    rng = random.Random(seed)
    examples = []
    for _ in range(count):
        tokens = [rng.randrange(VOCABULARY) for _ in range(rng.randint(2, longest))]
        if examples and rng.random() < 0.5:
            earlier = rng.choice(examples).tokens
            shared = rng.randint(1, len(earlier))
            tokens = earlier[:shared] + tokens[shared:] if shared > 1 else earlier
        row_weights = [0] + [rng.choice(weights) for _ in tokens[1:]]
        row_weights[rng.randrange(1, len(tokens))] = 1
        examples.append(sy.Example(tokens, row_weights))
    return examples


def random_pairs(seed, count=7):
    """Sources of uneven lengths, most of them with several targets, whose first tokens are weighted too."""
    rng = random.Random(seed)
    sources = [[rng.randrange(3, VOCABULARY) for _ in range(length)] for length in (37, 9, 21, 10)]
    rows = random_examples(seed, count, longest=14)
    return [sy.Example(row.tokens, [0.5, *row.weights[1:]], sources[i % 4]) for i, row in enumerate(rows)]


def source_inputs(model, source, global_attention_mask=None):
    inputs = {"input_ids": source, "attention_mask": [1] * len(source)}
    if model.config.model_type == "led":
        inputs["global_attention_mask"] = global_attention_mask or [1] + [0] * (len(source) - 1)
    return {name: torch.tensor([values], device=model.device) for name, values in inputs.items()}


def predicted(example):
    """The tokens that a model predicts, with their weights."""
    return list(zip(example.tokens, example.weights, strict=True))[example.source is None :]


def dense_logprobs(model, example):
    """`[predicted tokens, vocabulary]`, from the model's own forward pass on this row alone."""
    tokens = torch.tensor([example.tokens], device=model.device)
    if example.source is not None:
        inputs = source_inputs(model, example.source, example.global_attention_mask)
        return model(**inputs, labels=tokens, use_cache=False).logits[0].double().log_softmax(-1)
    return (
        model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
        .logits[0, -len(example.tokens) : -1]
        .double()
        .log_softmax(-1)
    )


def dense_weighted_logprobs(model, example):
    table = dense_logprobs(model, example)
    return torch.stack([table[i, token] for i, (token, weight) in enumerate(predicted(example)) if weight])


def dense_loss(model, examples):
    total = 0
    for example in examples:
        table = dense_logprobs(model, example)
        for row, (token, weight) in zip(table, predicted(example), strict=True):
            if weight > 0:
                total = total - weight * row[token]
            elif weight < 0:
                total = total + weight * torch.cat([row[:token], row[token + 1 :]]).logsumexp(0)
    return total / sum(abs(weight) for example in examples for _, weight in predicted(example))


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(actual, expected, tolerance):
    """Each tensor's error is measured against its own norm, with a floor for those that are zero in theory."""
    assert expected
    assert actual.keys() == expected.keys()
    floor = 1e-3 * max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        error = (actual[name].double() - gradient).norm() / max(gradient.norm(), floor)
        assert error <= tolerance, f"{name}: {error:.2e}"


def assert_matches_dense(model, examples, tolerance=1e-5, reference=None):
    """Loss and every gradient. Even in float64, transformers does norms and rotations in fp32."""
    reference = copy.deepcopy(reference or model).double()
    actual, expected = sy.loss(model, examples), dense_loss(reference, examples)
    assert abs(actual.item() - expected.item()) <= tolerance * expected.item()
    assert_same_gradients(gradients(model, actual), gradients(reference, expected), tolerance)


def spy(monkeypatch, owner, name):
    """Returns a list that gets the positional arguments of each call of `owner.name`."""
    calls = []
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or original(*args, **kwargs))
    return calls
