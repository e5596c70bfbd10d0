"""Tiny random models, random examples, and the plain dense computation that results are compared with."""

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
_BART = {
    "d_model": 32,
    "encoder_layers": 2,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 48,
}
# The encoder-decoder families.
ENCODER_DECODERS = {
    "t5": _T5,
    "flan-t5": {**_T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "longt5": {**_T5, "local_radius": 5, "global_block_size": 4, "encoder_attention_type": "transient-global"},
    "bart": {**_BART, "max_position_embeddings": 128},
    "pegasus": {**_BART, "max_position_embeddings": 128, "decoder_start_token_id": 0},
    "led": {**_BART, "attention_window": 8, "max_encoder_position_embeddings": 1024},
}


def tiny_model(family="llama", dtype=torch.float64, **overrides):
    """Returns a model in eval mode. Its weights are large enough that a wrong mask or position changes the result."""
    special = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    if family in ENCODER_DECODERS:
        shape = ENCODER_DECODERS[family] | {"pad_token_id": 0}
        auto_class = AutoModelForSeq2SeqLM
    else:
        shape = FAMILIES.get(family, _DECODER)
        auto_class = AutoModelForCausalLM
    settings = {"vocab_size": VOCABULARY, **special, **shape, **overrides}
    torch.manual_seed(0)
    model = auto_class.from_config(AutoConfig.for_model(family.removeprefix("flan-"), **settings))
    if family == "flan-t5":  # As in the real checkpoint, the config says that the weights are tied, but they are not.
        model.lm_head.weight = torch.nn.Parameter(0.1 * torch.randn_like(model.lm_head.weight))
    with torch.no_grad():
        for parameter in [*model.parameters(), getattr(model, "final_logits_bias", torch.zeros(0))]:
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model.to(dtype).eval()


def random_examples(seed, count=6, longest=40, weights=(0, 0, 1, 1, 0.5, 4, -1, -0.25)):
    """Returns examples of uneven lengths with signed weights. About half share a prefix with an earlier example."""
    rng = random.Random(seed)
    examples = []
    for _ in range(count):
        tokens = [rng.randrange(VOCABULARY) for _ in range(rng.randint(2, longest))]
        if examples and rng.random() < 0.5:
            earlier = rng.choice(examples).tokens
            shared = rng.randint(1, len(earlier))
            tokens = earlier[:shared] + tokens[shared:] if shared > 1 else earlier
        token_weights = [0] + [rng.choice(weights) for _ in tokens[1:]]
        token_weights[rng.randrange(1, len(tokens))] = 1
        examples.append(sy.Example(tokens, token_weights))
    return examples


def random_pairs(seed, count=7):
    """Returns encoder-decoder examples. Most sources have several targets, and a target's first token has a weight."""
    rng = random.Random(seed)
    sources = []
    for length in (37, 9, 21, 10):
        sources.append([rng.randrange(3, VOCABULARY) for _ in range(length)])
    targets = random_examples(seed, count, longest=14)
    return [
        sy.Example(target.tokens, [0.5, *target.weights[1:]], sources[index % len(sources)])
        for index, target in enumerate(targets)
    ]


def source_inputs(model, source, global_attention_mask=None):
    inputs = {"input_ids": source, "attention_mask": [1] * len(source)}
    if model.config.model_type == "led":
        inputs["global_attention_mask"] = global_attention_mask or [1] + [0] * (len(source) - 1)
    return {name: torch.tensor([values], device=model.device) for name, values in inputs.items()}


def predicted(example):
    """The tokens that a model predicts, with their weights."""
    pairs = list(zip(example.tokens, example.weights, strict=True))
    if example.source is None:
        return pairs[1:]  # A decoder-only model has nothing from which to predict the first token.
    return pairs


def dense_logprobs(model, example):
    """Returns `[predicted tokens, vocabulary]`, from the model's own forward pass on this example alone."""
    tokens = torch.tensor([example.tokens], device=model.device)
    if example.source is not None:
        inputs = source_inputs(model, example.source, example.global_attention_mask)
        logits = model(**inputs, labels=tokens, use_cache=False).logits[0]
    else:
        output = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
        logits = output.logits[0, -len(example.tokens) : -1]
    return logits.double().log_softmax(-1)


def dense_weighted_logprobs(model, example):
    table = dense_logprobs(model, example)
    return torch.stack([table[i, token] for i, (token, weight) in enumerate(predicted(example)) if weight])


def dense_loss(model, examples):
    """Cross-entropy on the tokens with a positive weight, and unlikelihood on those with a negative weight."""
    total = 0
    weight_sizes = []
    for example in examples:
        table = dense_logprobs(model, example)
        for logprobs, (token, weight) in zip(table, predicted(example), strict=True):
            weight_sizes.append(abs(weight))
            if weight > 0:
                total = total - weight * logprobs[token]
            elif weight < 0:
                other_tokens = torch.cat([logprobs[:token], logprobs[token + 1 :]])
                total = total + weight * other_tokens.logsumexp(0)
    return total / sum(weight_sizes)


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
    """Compares the loss and every gradient with the dense computation on `reference`, or else on the model itself.

    The tolerance is needed even in float64, because transformers computes norms and rotations in fp32.
    """
    dense_model = copy.deepcopy(reference or model).double()
    actual = sy.loss(model, examples)
    expected = dense_loss(dense_model, examples)
    assert abs(actual.item() - expected.item()) <= tolerance * expected.item()
    assert_same_gradients(gradients(model, actual), gradients(dense_model, expected), tolerance)


def spy(monkeypatch, owner, name):
    """Returns a list that gets the positional arguments of each call of `owner.name`."""
    calls = []
    original = getattr(owner, name)

    def recording(*args, **kwargs):
        calls.append(args)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, recording)
    return calls
