"""Generation from prompts that begin alike, against `model.generate` on each alone."""

import pytest
import torch
from checkpoints import tiny_checkpoint
from peft import LoraConfig, get_peft_model

import steelyard as sy
from steelyard.generation import tree_decoder
from steelyard.generation.tree_decoder import can_decode_on_tree
from tests.generation.test_generate import PROMPTS, SEARCHES, generate_alone, with_many_ends

PREFIX = "the football is good, the cat is bad. " * 4
# These have two levels of sharing, a prompt that is the start of another, and a prompt that comes twice.
SHARING = [PREFIX + middle + end for middle in ("", "Answer: no " * 3) for end in (*PROMPTS[2:], "", PROMPTS[2])]


def embedded_tokens(model, run):
    counts = []
    with model.get_input_embeddings().register_forward_hook(lambda _, args, __: counts.append(args[0].numel())):
        run()
    return counts


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.partly_slow(quick=2)
def test_each_search(search, tokenizer, monkeypatch):
    monkeypatch.setattr(tree_decoder, "_CPU_BLOCK", 4)  # so that attention takes several blocks
    model = with_many_ends("llama").double()
    settings = {"max_new_tokens": 8, **SEARCHES[search]}
    expected = [generate_alone(model, tokenizer, prompt, **settings) for prompt in SHARING]
    assert sy.generate(model, tokenizer, SHARING, **settings) == expected
    assert len(set(expected)) > 4


@pytest.mark.parametrize(
    "family", ["gpt2", "mistral", "gemma2", "mixtral", "gpt-oss", "Gemma 4", "lora", "bloom", "lfm2"]
)
@pytest.mark.partly_slow(quick=3)
def test_each_family(family, tokenizer, caplog):
    if family == "lora":
        config = LoraConfig(init_lora_weights=False, target_modules="all-linear")
        model = get_peft_model(with_many_ends("llama"), config).eval()
    elif family in ("gpt-oss", "Gemma 4"):
        model = tiny_checkpoint(family, torch.float32)
    else:
        model = with_many_ends(family)
    settings = {"max_new_tokens": 16, "min_new_tokens": 14, "num_beams": 2}
    prompts = SHARING[7:13]
    actual = sy.generate(model, tokenizer, prompts, **settings)
    assert actual == [generate_alone(model, tokenizer, prompt, **settings) for prompt in prompts]
    assert can_decode_on_tree(model) == (family not in ("bloom", "lfm2"))


def test_a_shared_token_is_computed_once(model, tokenizer):
    def generate(**settings):
        return sy.generate(model, tokenizer, SHARING, max_new_tokens=3, min_new_tokens=3, **settings)

    prompts = tokenizer(SHARING).input_ids
    texts = generate()
    prefixes = set()
    for prompt in prompts:
        prefixes.update(tuple(prompt[: n + 1]) for n in range(len(prompt)))
    assert embedded_tokens(model, generate) == [len(prefixes), len(prompts), len(prompts)]
    assert generate(micro_batch_tokens=20) == generate(fast_paths="prefix_tree=off") == texts


def test_a_tree_that_decodes_wrongly_is_not_used(model, tokenizer, monkeypatch, caplog):
    def everything_visible(_, block):
        return (block.keys >= 0) & (block.queries[:, None] >= 0)

    monkeypatch.setattr(tree_decoder._DecodingMask, "visible", everything_visible)
    expected = [generate_alone(model, tokenizer, prompt, max_new_tokens=4) for prompt in SHARING[:4]]
    assert sy.generate(model, tokenizer, SHARING[:4], max_new_tokens=4) == expected
    assert "computes a shared prefix for each prompt" in caplog.text
