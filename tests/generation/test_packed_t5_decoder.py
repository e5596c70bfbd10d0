"""T5 decodes without padding on a CPU, and writes what `model.generate` writes."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import source_inputs, tiny_model

import steelyard as sy
from steelyard.generation import packed_t5_decoder
from steelyard.generation.packed_t5_decoder import PackedT5Decoder

# The first is so long that the others would be mostly padding.
SOURCES = [np.random.RandomState(length).randint(5, 300, length).tolist() for length in (90, 28, 30, 45, 27)]
EXAMPLES = [sy.Example([5], [1], source) for source in SOURCES]


@pytest.fixture
def batches(monkeypatch):
    """Gets the number of prompts in each batch that is decoded without padding."""
    sizes = []
    start = PackedT5Decoder.start

    def recording_start(decoder):
        sizes.append(len(decoder.prompts))
        return start(decoder)

    monkeypatch.setattr(PackedT5Decoder, "start", recording_start)
    return sizes


def t5_with_many_ends(tokenizer):
    model = tiny_model("t5", torch.float32)
    model.generation_config.eos_token_id = [
        *tokenizer.convert_tokens_to_ids(["</s>", "<|im_end|>"]),
        *range(20, 300, 35),
    ]
    return model


def plain_texts(model, tokenizer, **settings):
    texts = []
    for source in SOURCES:
        tokens = model.generate(**source_inputs(model, source), **settings)[0, 1:].tolist()
        if tokens[-1] in model.generation_config.eos_token_id:
            tokens.pop()
        texts.append(tokenizer.decode(tokens, skip_special_tokens=True))
    return texts


@pytest.mark.parametrize("settings", [{}, {"no_repeat_ngram_size": 2}, {"num_beams": 3, "min_new_tokens": 4}], ids=str)
def test_each_search_equals_generate(settings, tokenizer, batches, warned):
    model = t5_with_many_ends(tokenizer)
    settings = settings | {"max_new_tokens": 40}
    expected = plain_texts(model, tokenizer, **settings)
    assert sy.generate(model, tokenizer, EXAMPLES, **settings) == expected
    assert len(set(expected)) > 1
    assert batches[-1] == len(SOURCES)
    assert not [message for message in warned if "pads" in message]


def test_samples_with_an_adapter_equal_those_from_padded_sources(tokenizer, batches):
    lora = LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=["k", "v", "o"], init_lora_weights=False)
    model = get_peft_model(t5_with_many_ends(tokenizer), lora)
    settings = {"do_sample": True, "max_new_tokens": 10, "seed": 3}
    expected = sy.generate(model, tokenizer, EXAMPLES, fast_paths="cpu_packed_t5=off", **settings)
    assert not batches
    assert sy.generate(model, tokenizer, EXAMPLES, **settings) == expected
    assert batches[-1] == len(SOURCES)


def test_bf16_passes_the_check(warned):
    assert packed_t5_decoder.can_decode_packed(tiny_model("t5", torch.bfloat16), "bf16")
    assert not warned


def test_a_decoder_that_fails_the_check_gives_way_to_padding(tokenizer, monkeypatch, warned):
    model = t5_with_many_ends(tokenizer)
    bias = PackedT5Decoder.position_bias
    monkeypatch.setattr(PackedT5Decoder, "position_bias", lambda *arguments: bias(*arguments).nan_to_num(neginf=0))
    assert sy.generate(model, tokenizer, EXAMPLES, max_new_tokens=9) == plain_texts(model, tokenizer, max_new_tokens=9)
    assert any("generation pads its sources" in message for message in warned)
