"""Generation from prompts that begin alike, against `model.generate` on each alone."""

import pytest
import torch
from checkpoints import tiny_checkpoint
from peft import LoraConfig, get_peft_model

import steelyard as sy
from steelyard.generation import tree_decoder
from steelyard.generation.tree_decoder import can_decode_on_tree
from tests.generation.test_generate import PROMPTS, SEARCHES, alone, ending

PREFIX = "the football is good, the cat is bad. " * 4
# Two levels of sharing, a prompt that is another's start, one that comes twice, and more rows than a block has.
SHARING = [PREFIX + middle + end for middle in ("", "Answer: no " * 3) for end in (*PROMPTS[2:], "", PROMPTS[2])]


def embedded_tokens(model, run):
    counts = []
    with model.get_input_embeddings().register_forward_hook(lambda _, args, __: counts.append(args[0].numel())):
        run()
    return counts


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.partly_slow(quick=2)
def test_each_search(search, tokenizer):
    model, settings = ending("llama").double(), {"max_new_tokens": 8, **SEARCHES[search]}
    expected = [alone(model, tokenizer, prompt, **settings) for prompt in SHARING]
    assert sy.generate(model, tokenizer, SHARING, **settings) == expected
    assert len(set(expected)) > 4


@pytest.mark.parametrize(
    "family", ["gpt2", "mistral", "gemma2", "mixtral", "gpt-oss", "Gemma 4", "lora", "bloom", "lfm2"]
)
@pytest.mark.partly_slow(quick=3)
def test_each_family(family, tokenizer, caplog):
    if family == "lora":
        model = get_peft_model(ending("llama"), LoraConfig(init_lora_weights=False, target_modules="all-linear")).eval()
    else:
        model = tiny_checkpoint(family, torch.float32) if family in ("gpt-oss", "Gemma 4") else ending(family)
    settings, prompts = {"max_new_tokens": 16, "min_new_tokens": 14, "num_beams": 2}, SHARING[7:13]
    assert sy.generate(model, tokenizer, prompts, **settings) == [
        alone(model, tokenizer, p, **settings) for p in prompts
    ]
    assert can_decode_on_tree(model) == (family not in ("bloom", "lfm2"))


def test_a_shared_token_is_computed_once(model, tokenizer):
    def generate(**settings):
        return sy.generate(model, tokenizer, SHARING, max_new_tokens=3, min_new_tokens=3, **settings)

    rows = tokenizer(SHARING).input_ids
    texts, prefixes = generate(), {tuple(row[: n + 1]) for row in rows for n in range(len(row))}
    assert embedded_tokens(model, generate) == [len(prefixes), len(rows), len(rows)]
    assert generate(micro_batch_tokens=20) == generate(fast_paths="prefix_tree=off") == texts


def test_a_tree_that_decodes_wrongly_is_not_used(model, tokenizer, monkeypatch, caplog):
    monkeypatch.setattr(tree_decoder._DecodingMask, "visible", lambda _, b: (b.keys >= 0) & (b.queries[:, None] >= 0))
    expected = [alone(model, tokenizer, prompt, max_new_tokens=4) for prompt in SHARING[:4]]
    assert sy.generate(model, tokenizer, SHARING[:4], max_new_tokens=4) == expected
    assert "computes a shared prefix for each prompt" in caplog.text
