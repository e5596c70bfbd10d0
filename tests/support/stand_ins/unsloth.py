"""Stand-ins for what Unsloth 2026.10.9 does only on a GPU. They use tiny random weights and plain torch.

The tests in `real_unsloth/` cover everything that Unsloth's CPU back end has.

| Kind      | Stands for                      | Differs from the plain model by                                   |
|-----------|---------------------------------|-------------------------------------------------------------------|
| `patched` | Llama, Mistral, Qwen 3, Gemma 2 | `_LanguageModel` and `_Backbone`                                  |
| `sinks`   | gpt-oss                         | Attention that is plainly causal in train mode                    |
| `cutting` | None of Unsloth's               | `_LanguageModel` and a cut, on layers that can take a prefix tree |

All have a `max_seq_length`, reentrant checkpointing, `for_training` and `for_inference`.
"""

import copy
import os
from functools import partial

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from peft import LoraConfig, get_peft_model
from tiny import tiny_model
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb
from trl import SFTTrainer

_TORCH_CHECKPOINT = torch.utils.checkpoint.checkpoint
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def reentrant_checkpoint(function, *args, use_reentrant=None, **kwargs):
    return _TORCH_CHECKPOINT(partial(function, **kwargs), *args, use_reentrant=True)


def patch_torch(monkeypatch):
    """When Unsloth loads a model, it replaces torch's `checkpoint` with one that is always reentrant."""
    monkeypatch.setattr(torch.utils.checkpoint, "checkpoint", reentrant_checkpoint)
    monkeypatch.setattr(torch.utils.checkpoint, "_unsloth_pristine_checkpoint", _TORCH_CHECKPOINT, raising=False)


def model_pair(kind="patched", dtype=torch.float32, max_seq_length=48, family="llama", **lora):
    """A stand-in with LoRA, in train mode as Unsloth leaves it, and the plain model with the same weights in fp32."""
    model = tiny_model(family, dtype)
    plain = copy.deepcopy(model).float()
    model.config.dtype = dtype
    adapted = with_lora(as_loaded(model, kind, max_seq_length), **lora)
    plain = get_peft_model(plain, copy.deepcopy(adapted.peft_config["default"]))
    plain.load_state_dict(adapted.state_dict())
    return adapted, plain.eval()


def as_loaded(model, kind, max_seq_length):
    if kind in ("patched", "cutting"):
        _replace_forward(model, _LanguageModel)
    if kind == "patched":
        _replace_forward(model.model, _Backbone)
    if kind == "cutting":
        model.model.register_forward_pre_hook(cut_inputs, with_kwargs=True)
    if kind == "sinks":
        for layer in model.model.layers:
            layer.self_attn.register_forward_hook(_causal_in_training, with_kwargs=True)
    for module in model.modules():
        module.max_seq_length = max_seq_length
    return model


def with_lora(model, r=4, **options):
    """The adapter is in fp32, and the embeddings' output asks for a gradient, as reentrant checkpointing needs."""
    options = {"target_modules": PROJECTIONS, "init_lora_weights": False, "task_type": "CAUSAL_LM"} | options
    adapted = get_peft_model(model, LoraConfig(r=r, **options))
    model.enable_input_require_grads()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for module in adapted.modules():
        module.max_seq_length = model.max_seq_length
        if hasattr(module, "gradient_checkpointing"):
            module._gradient_checkpointing_func = reentrant_checkpoint
    adapted.for_training = partial(_set_mode, adapted, True)
    adapted.for_inference = partial(_set_mode, adapted, False)
    return adapted.for_training()


def _set_mode(model, training, **_):
    for module in model.modules():
        if "_gradient_checkpointing_func" in vars(module):
            module.gradient_checkpointing = training
    return model.train(training)


def _replace_forward(module, stand_in):
    """Unsloth patches transformers' classes, so a model keeps its class's name and module."""
    original = type(module)
    attributes = {"forward": stand_in.forward, "__module__": original.__module__}
    module.__class__ = type(original.__name__, (original,), attributes)


def cut_inputs(module, args, kwargs, length=None):
    names = [name for name in ("input_ids", "position_ids") if kwargs.get(name) is not None]
    if kwargs["input_ids"].shape[1] > 1 and kwargs.get("attention_mask") is not None:
        names.append("attention_mask")
    return args, kwargs | {name: kwargs[name][:, : length or module.max_seq_length] for name in names}


class _LanguageModel:
    def forward(
        self,
        input_ids=None,
        attention_mask=None,
        position_ids=None,
        past_key_values=None,
        labels=None,
        use_cache=None,
        logits_to_keep=0,
        **_,
    ):
        assert labels is None, "with labels there would be a fused loss, and no logits"
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        output = self.model(**inputs, past_key_values=past_key_values, use_cache=use_cache)
        hidden = output.last_hidden_state[:, -logits_to_keep:]
        if os.environ.get("UNSLOTH_RETURN_HIDDEN_STATES") == "1":
            return CausalLMOutputWithPast(logits=hidden, past_key_values=output.past_key_values)
        is_one_token = output.last_hidden_state.shape[:2] == (1, 1)
        hidden = hidden.to(self.lm_head.weight.dtype)
        logits = F.linear(hidden, self.lm_head.weight) if is_one_token else self.lm_head(hidden)
        # The scale and the cap come after the cast.
        logits = logits.to(self.config.dtype) * getattr(self.config, "logit_scale", 1)
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return CausalLMOutputWithPast(logits=logits, past_key_values=output.past_key_values)


class _Backbone:
    """It ignores transformers' attention interface, calls no layer as a module, and keeps its KV cache in tuples."""

    def forward(self, input_ids, attention_mask, position_ids, past_key_values, use_cache):
        mask = attention_mask
        if past_key_values is None:
            input_ids = input_ids[:, : self.max_seq_length]
            mask = mask[:, : self.max_seq_length]
        hidden = self.embed_tokens(input_ids).to(self.config.dtype)
        length = input_ids.shape[1]
        if self.training:  # Padding is set to zero, but it is not masked.
            hidden = hidden * mask[..., None]
            mask = torch.ones_like(mask)

        positions = torch.arange(length)[None] if position_ids is None else position_ids[:, :length]
        rotation = self.rotary_emb(hidden, positions)
        keys = torch.arange(mask.shape[1])
        queries = keys[-length:, None]
        allowed = (keys <= queries) & mask.bool()[:, None, None]
        allowed |= keys == queries  # Even a padding token attends to itself.

        cache = []
        for index, layer in enumerate(self.layers):
            past = past_key_values[index] if past_key_values else None
            run = partial(_layer, layer, rotation, allowed, past, cache)
            is_checkpointed = self.gradient_checkpointing and self.training
            hidden = reentrant_checkpoint(run, hidden) if is_checkpointed else run(hidden)
        return BaseModelOutputWithPast(self.norm(hidden), tuple(cache) if use_cache else None)


def _layer(layer, rotation, allowed, past, cache, hidden):
    hidden = hidden + _attention(layer.self_attn, layer.input_layernorm(hidden), rotation, allowed, past, cache)
    normed = layer.post_attention_layernorm(hidden)
    gate = F.silu(_project(layer.mlp.gate_proj, normed))
    up = _project(layer.mlp.up_proj, normed)
    return hidden + _project(layer.mlp.down_proj, gate * up)


def _attention(module, hidden, rotation, allowed, past, cache):
    def heads(projection):
        return _project(projection, hidden).unflatten(-1, (-1, module.head_dim)).transpose(1, 2)

    query = heads(module.q_proj)
    key = heads(module.k_proj)
    value = heads(module.v_proj)
    query, key = apply_rotary_pos_emb(query, key, *rotation)
    # Unsloth copies the KV cache for the first new token. Later tokens read that copy, whatever cache they are given.
    copied = vars(module).pop("paged_attention", past)
    if past:
        key = torch.cat([copied[0], key], 2)
        value = torch.cat([copied[1], value], 2)
        module.paged_attention = (key, value)
    cache.append((key, value))
    output = F.scaled_dot_product_attention(query, key, value, allowed, is_causal=allowed is None, enable_gqa=True)
    return _project(module.o_proj, output.transpose(1, 2).flatten(2))


def _project(projection, hidden):
    """Fused LoRA reads the weights, and calls none of PEFT's modules."""
    output = F.linear(hidden, projection.weight)
    if getattr(projection, "disable_adapters", True):
        return output
    down = projection.lora_A["default"].weight.to(hidden.dtype)
    up = projection.lora_B["default"].weight.to(hidden.dtype)
    return output + projection.scaling["default"] * F.linear(F.linear(hidden, down), up)


def _causal_in_training(module, _, kwargs, output):
    if not module.training:
        return output
    rotation = kwargs["position_embeddings"]
    return _attention(module, kwargs["hidden_states"], rotation, allowed=None, past=None, cache=[]), None


class UnslothSFTTrainer(SFTTrainer.__base__):
    """As on a GPU, it does not inherit from `SFTTrainer`, takes config fields as keywords, and assigns `self.train`."""

    def __init__(self, model, args=None, data_collator=None, train_dataset=None, tokenizer=None, **kwargs):
        for name in kwargs.keys() & {"dataset_text_field", "max_seq_length", "packing"}:
            setattr(args, name, kwargs.pop(name))
        args.max_length = min(getattr(args, "max_seq_length", model.max_seq_length), model.max_seq_length)
        assert data_collator is not None, "Unsloth would pack the rows"
        assert len(train_dataset) > 0
        assert "labels" not in train_dataset[0]
        train_dataset = self._prepare_dataset(train_dataset, tokenizer, args, args.packing, None, "train")
        super().__init__(model, args, data_collator, train_dataset, processing_class=tokenizer, **kwargs)
        model.eval()
        self.train = lambda *args: type(self).train(self, *args)

    def _prepare_dataset(self, *_):
        raise AssertionError("Unsloth would tokenise the rows")

    def compute_loss(self, *_, **__):
        raise AssertionError("Unsloth's loss has no weights")


UnslothSFTTrainer.__module__ = "UnslothSFTTrainer"
