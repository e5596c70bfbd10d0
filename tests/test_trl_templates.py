"""Every chat template that the installed trl ships, by the benchmark's own checks."""

import pytest

from benchmarks.chat_templates import byte_tokenizer, trl_templates, verdict

pytest.importorskip("trl", minversion="1.20")  # the versions that go with older libraries lack these templates


# The floors are the counts for trl 1.20. Without them, refusing every template would pass.
@pytest.mark.parametrize(
    ("kind", "allowed", "floor"),
    [("plain", ["right"], 202), ("system", ["right", "refused"], 198), ("tools", ["right", "refused"], 144)],
)
def test_each_template_gives_the_right_mask_or_a_clear_refusal(kind, allowed, floor):
    tokenizer = byte_tokenizer()
    verdicts = {name: verdict(tokenizer, template, kind) for name, template in trl_templates().items()}
    assert {name: result for name, result in verdicts.items() if result not in allowed} == {}
    assert list(verdicts.values()).count("right") >= floor
    assert verdicts["qwen3"] == verdicts["llama3_1"] == verdicts["gptoss"] == "right"


def test_reasoning():
    tokenizer = byte_tokenizer()
    right = {name for name, template in trl_templates().items() if verdict(tokenizer, template, "reasoning") == "right"}
    assert right >= {"qwen3", "gptoss", "mistral_large_4_v2", "glm4moe"}
    assert len(right) >= 199
