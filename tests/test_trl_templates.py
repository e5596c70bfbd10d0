"""Every chat template that the installed trl ships, by the benchmark's own checks."""

import pytest

from benchmarks.chat_templates import byte_tokenizer, trl_templates, verdict

pytest.importorskip("trl", minversion="1.20")  # the versions that go with older libraries lack these templates


@pytest.mark.parametrize(("kind", "allowed"), [("plain", ["right"]), ("tools", ["right", "refused"])])
def test_each_template_gives_the_right_mask_or_a_clear_refusal(kind, allowed):
    tokenizer = byte_tokenizer()
    verdicts = {name: verdict(tokenizer, template, kind) for name, template in trl_templates().items()}
    assert {name: own for name, own in verdicts.items() if own not in allowed} == {}
    assert verdicts["qwen3"] == verdicts["llama3_1"] == verdicts["gptoss"] == "right"


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "mistral_large_4_v2", "glm4moe"])
def test_reasoning(name):
    assert verdict(byte_tokenizer(), trl_templates()[name], "reasoning") == "right"
